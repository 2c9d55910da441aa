"""The first fuzzer cases, and regression tests for bugs that the fuzzer found."""

import dataclasses

import numpy as np
import pytest
import storm_fast as sf
from scipy import sparse
from storm_fast._studies import intervals

from tests.support import fuzz
from tests.support.fuzz_cases import FUZZ_TARGETS

RAGGED = [[1, [2, 3]], [3]]
PROBLEM = sf.problems.least_squares(*sf.datasets.regression(40, 3))


@pytest.mark.parametrize("target", FUZZ_TARGETS)
def test_first_cases_succeed_or_raise_validation_errors(target):
    case_ids = range([*FUZZ_TARGETS].index(target), 8 * len(FUZZ_TARGETS), len(FUZZ_TARGETS))
    success_count, rejection_count = map(sum, zip(*map(fuzz.run_case, case_ids), strict=True))
    assert success_count > 0 and rejection_count > 0


def test_infinite_objective_fails_even_if_smoothed_objective_is_finite():
    x, w = sf.Dataset(x=[0.0, 1.0, 2.0])["x"], sf.Variable()
    result = sf.minimize(sf.Problem(sf.mean(1 / abs(x * w)) + w**2), x0=[1.0])
    assert result.fun == np.inf and not result.success


@pytest.mark.parametrize("name", ["device", "output", "rows", "indices", "x0", "seed"])
@pytest.mark.parametrize(
    "value", [np.zeros(0), np.array(0.5), np.ones((2, 3)), RAGGED, "all", object()]
)
def test_invalid_setting_error_names_parameter(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        sf.sweep(sf.stability, PROBLEM, sf.SGD(0.01, 2), over={"n": [20]}, steps=2, **{name: value})
    if name != "rows":
        with pytest.raises((ValueError, TypeError), match=name):
            sf.minimize(PROBLEM, **{name: value})


@pytest.mark.parametrize("function", [sf.Box, sf.exp])
def test_ragged_constant_or_bound_is_rejected(function):
    with pytest.raises(ValueError, match="rows of different lengths"):
        function(RAGGED)


def test_gap_between_infinite_objectives_is_nan():
    gap = sf.generalization_gap(PROBLEM, sf.SGD(0.01, 2), test=0.5, steps=1, repeats=1)
    infinite = np.full_like(gap.train, np.inf)
    assert np.isnan(dataclasses.replace(gap, train=infinite, test=infinite).gaps).all()


def test_batch_schedule_with_subnormal_offset_is_rejected_without_overflow():
    with pytest.raises(ValueError, match="batch would grow"):
        sf.minimize(PROBLEM, sf.SGD(0.01, sf.schedules.PowerDecay(2, -1, 5e-324)), steps=9)


def test_interval_overflow_emits_no_warning():
    assert intervals.estimate_root_mean_square(np.full(3, 1e200), 0.9).value == np.inf
    assert intervals.estimate_two_way_mean(np.full((2, 2), np.inf), 0.9).value == np.inf


def test_corrupt_sparse_matrix_is_rejected_as_setting():
    corrupt_matrix = sparse.csc_matrix(np.ones((4, 2), int))
    corrupt_matrix.indices[1] = 2**30
    with pytest.raises(ValueError, match="must have shape"):
        sf.minimize(PROBLEM, sf.SGD(0.01, 2), indices=[corrupt_matrix])
    with pytest.raises(TypeError, match="step"):
        sf.SGD(corrupt_matrix, 2)
