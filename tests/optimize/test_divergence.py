"""A run that ends at a finite objective far above its start has no success."""

import pickle

import numpy as np
import pytest
import storm_fast as sf
from storm_fast import datasets, problems

PROBLEM = problems.least_squares(*datasets.regression(1000, 5))
UNSTABLE = sf.STORM(2.5, 0.1, 128)


def build_quadratic(offset=0.0):
    """F = (x - 1)² / 2 + offset. A step of 3 multiplies x - 1 by -2."""
    return sf.Problem(sf.mean((sf.Variable() - sf.Dataset(z=[1.0])["z"]) ** 2) / 2 + offset)


def test_finite_divergence_is_reported():
    result = sf.minimize(PROBLEM, UNSTABLE, steps=30)
    assert (result.status, result.success) == ("diverged", False)
    assert 1e6 < result.fun < np.inf and "rose from" in result.message


@pytest.mark.parametrize("offset", [0, 40, -40])
@pytest.mark.parametrize("x0", [None, 1.001, 30.0])
def test_status_follows_limit_also_when_resumed(offset, x0):
    problem, method = build_quadratic(offset), sf.SGD(3, 1)
    start, default = problem.value([x0 or 0]), problem.value([0])
    limit = start + 10 * max(abs(start), abs(default))
    resumed = sf.minimize(problem, method, x0=x0, steps=0)
    for steps in range(1, 17):
        result = sf.minimize(problem, method, x0=x0, steps=steps)
        resumed = sf.minimize(problem, resume=pickle.loads(pickle.dumps(resumed.state)), steps=1)
        expected = "diverged" if result.fun > limit else "completed"
        assert result.status == resumed.status == expected


def test_resume_on_other_rows_starts_from_saved_point():
    problem, method = build_quadratic(), sf.SGD(0.01, 1)
    state = sf.minimize(problem, method, steps=500).state
    replaced = problem.with_data({problem.datasets[0]: sf.Dataset(z=[0.0])})
    assert sf.minimize(replaced, resume=state, steps=2).success


@pytest.mark.parametrize("options", [{}, {"at": [10]}])
@pytest.mark.parametrize(
    "study", [sf.convergence, sf.stability, sf.generalization_gap, sf.estimator_error]
)
def test_studies_report_divergence(study, options):
    options = {"steps": 10, "repeats": 2, "seed": 4, **options}
    result = study(PROBLEM, UNSTABLE, **options)
    assert not result.success
    assert "seed 4 diverged" in result.message and "2 runs diverged" in result.message
    assert study(PROBLEM, sf.STORM(0.1, 0.1, 128), **options).success


def test_excess_risk_reports_divergence():
    class Population:
        optimal_risk, risk = 0.0, staticmethod(PROBLEM.value)

        def sample(self, n, seed):
            return PROBLEM

    assert not sf.excess_risk(Population(), UNSTABLE, n=1, steps=10, repeats=2).success


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sweep_and_device_report_divergence(device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    problem, options = build_quadratic(), {"steps": 4, "device": device}
    assert sf.minimize(problem, sf.SGD(3, 1), **options).status == "diverged"
    options |= {"over": {"step": [3, 0.5]}, "repeats": 1}
    for study, extra in ((sf.convergence, {}), (sf.stability, {"fresh": sf.Dataset(z=[2.0])})):
        grid = sf.sweep(study, problem, sf.SGD(3, 1), **options, **extra)
        assert not grid.success and "diverged" in grid.messages[0]
        assert [result.success for result in grid.results] == [False, True]


def test_context_of_divergence_error_pickles():
    """Dask pickles an exception's context too."""
    with pytest.raises(sf.DivergenceError) as exception_info:
        sf.minimize(PROBLEM, UNSTABLE, steps=1000)
    context = exception_info.value.__context__
    assert pickle.loads(pickle.dumps(context)).args == context.args


@pytest.mark.parametrize("row_weights", [None, np.ones(4)])
@pytest.mark.parametrize(("scale", "is_stable"), [(1.2, True), (8.0, False)])
def test_stability_reports_divergence_of_a_run_with_a_replaced_row(scale, is_stable, row_weights):
    problem = problems.least_squares(
        np.ones(4), np.ones(4), intercept=False, row_weights=row_weights
    )
    fresh = sf.Dataset(features=[1.0, scale], targets=[1.0, 1.0])
    study = sf.stability(problem, sf.SGD(0.5, 8), fresh=fresh, rows=[0, 2], steps=10, repeats=2)
    assert study.success == is_stable
    assert ("row 2 replaced" in study.message) != is_stable


@pytest.mark.parametrize(("step", "status"), [(0.01, "completed"), (2.5, "diverged")])
def test_large_data_needs_pass_at_start_only_near_limit(step, status):
    problem = sf.problems.least_squares(*sf.datasets.regression(20_000, 5))
    assert sf.minimize(problem, sf.STORM(step, 0.1, 128), steps=30).status == status
    assert (problem._compiled._default_value is None) == (status == "completed")
