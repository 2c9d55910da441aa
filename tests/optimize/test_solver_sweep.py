"""A quick part of the solver sweep, and tests of the sweep's checks."""

from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from tests.support.solver_sweep.convex import ConvexCase
from tests.support.solver_sweep.families import select_family
from tests.support.solver_sweep.formula_families import FIRST_SEEDS
from tests.support.solver_sweep.runner import Finding, check_result, load_reference, run_case

CASE_COUNTS = {"linear": 50, "nested": 30, "portfolio": 30, "curve": 15, "medium": 4, "wide": 1}
# "tall_dense" is omitted, since one case takes about ten seconds.
FORMULA_CASE_COUNTS = {
    "allocation": 44,
    "likelihood": 30,
    "nonsmooth": 20,
    "structured": 22,
    "level": 8,
    "saddle": 32,
    "unbounded": 28,
    "categorical": 6,
    "irregular": 3,
    "direct": 13,
    "nonconvex": 23,
    "expression": 100,
    "dominant_row": 4,
    "statistical": 26,
    "robust": 18,
    "predefined": 10,
    "trading": 14,
    "replicated": 3,
    "rebound": 8,
    "shift_invariant": 60,
    "redundant": 11,
    "bounded": 60,
    "physical_unit": 11,
    "ensemble": 24,
    "multi_output": 4,
    "factorised": 6,
    "tail_portfolio": 5,
    "tail_regression": 4,
    "custom_loss": 8,
    "special_curve": 12,
    "piecewise_quadratic": 12,
    "string_group": 12,
    "path": 12,
}


def collect_failures(seeds):
    with threadpool_limits(1):
        results = {seed: run_case(seed) for seed in seeds}
    allowed = {Finding.SLOW, Finding.WEAK_REFERENCE}
    return {seed: result for seed, result in results.items() if result.findings.keys() - allowed}


@pytest.mark.parametrize("family", CASE_COUNTS)
def test_family_is_solved_without_false_success(family):
    seeds = [seed for seed in range(400) if select_family(seed) == family][: CASE_COUNTS[family]]
    assert len(seeds) == CASE_COUNTS[family]
    assert not collect_failures(seeds)


@pytest.mark.parametrize("family", FORMULA_CASE_COUNTS)
def test_formula_family_is_solved_without_false_success(family):
    seeds = range(FIRST_SEEDS[family], FIRST_SEEDS[family] + FORMULA_CASE_COUNTS[family])
    assert not collect_failures(seeds)


@pytest.mark.parametrize(
    ("weight", "fields", "expected"),
    [
        (2.0, {}, set()),
        (2.001, {"gap": 1e-7}, set()),
        (2.001, {"gap": 1e-8}, {Finding.LOW_GAP}),
        (2.01, {}, {Finding.FALSE_SUCCESS}),
        (2.01, {"success": False}, {Finding.UNSOLVED}),
        (2.0, {"lower_bound": 0.5 + 1e-9}, {Finding.HIGH_LOWER_BOUND}),
        (2.0, {"fun": 0.5 + 1e-9}, {Finding.WRONG_FUN}),
    ],
)
def test_check_result_reports_injected_errors(weight, fields, expected):
    # F(w) = 1/2 + (w - 2)²/2.
    case = ConvexCase(
        data_description="", features=np.ones((2, 1)), targets=np.array([1.0, 3.0]), loss="squared"
    )
    defaults = {"fun": 0.5 + (weight - 2) ** 2 / 2, "success": True, "gap": 1, "lower_bound": 0.5}
    result = SimpleNamespace(
        x=np.array([weight]), status="", message="", steps=1, passes=1, **(defaults | fields)
    )
    findings, _ = check_result(case, result, np.zeros(1), load_reference(0, case))
    assert findings.keys() == expected
