"""Warm starts, tolerances and termination statuses of the default solver."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_array_equal
from storm_fast import datasets, problems

X, Y = datasets.classification(40_000, 10, condition=100)
RETURNS = datasets.returns(40_000, 10)


def build_absolute_error(row_count):
    data = sf.Dataset(x=X[:row_count], y=Y[:row_count])
    return sf.Problem(sf.mean(sf.abs(data["x"] @ sf.Variable(10) - data["y"])))


SMOOTH_PROBLEMS = {
    "small": problems.logistic(X[:300], Y[:300]),
    "sampled": problems.robust_logistic(X, Y),
    "lasso": problems.logistic(X, Y, l1=0.01),
    "simplex": problems.mean_semideviation(RETURNS),
}
PROBLEMS = SMOOTH_PROBLEMS | {"nonsmooth": build_absolute_error(500)}


def parametrize_problems(problems_by_name):
    return pytest.mark.parametrize("problem", problems_by_name.values(), ids=problems_by_name)


@parametrize_problems(SMOOTH_PROBLEMS)
def test_warm_start_converges_in_few_steps(problem):
    optimum = sf.minimize(problem, tol=1e-10)
    from_optimum = sf.minimize(problem, x0=optimum.x)
    assert from_optimum.success and from_optimum.steps == 0
    from_nearby = sf.minimize(problem, x0=optimum.x + 1e-3 * np.cos(np.arange(problem.size)))
    assert from_nearby.success and from_nearby.steps <= 3
    assert from_nearby.fun == pytest.approx(optimum.fun, rel=1e-6)


@parametrize_problems(PROBLEMS)
def test_distant_x0_does_not_relax_tolerance(problem):
    optimum, initial_value = sf.minimize(problem, tol=1e-10), sf.minimize(problem, steps=0).fun
    result = sf.minimize(problem, x0=100 * np.cos(np.arange(problem.size)))
    assert result.success
    assert result.fun - optimum.fun <= 1e-6 * min(abs(optimum.fun), initial_value - optimum.fun)


@parametrize_problems(PROBLEMS)
def test_result_is_never_worse_than_x0(problem):
    for x0 in [sf.minimize(problem, tol=tol).x for tol in (0.5, 1e-3, 1e-12)]:
        for steps in (0, 1, 2, 3, None):
            result = sf.minimize(problem, x0=x0, steps=steps)
            assert result.fun == pytest.approx(problem.value(result.x), rel=1e-13)
            assert result.fun <= problem.value(x0) + 1e-14


@parametrize_problems(PROBLEMS)
def test_optimality_gap_is_within_tol(problem):
    optimum, initial_value = sf.minimize(problem, tol=0), sf.minimize(problem, steps=0).fun
    assert optimum.success
    for tol in (1e-2, 1e-4, 1e-8, 1e-10):
        result = sf.minimize(problem, tol=tol)
        assert result.success
        assert result.fun - optimum.fun <= tol * min(abs(optimum.fun), initial_value - optimum.fun)


@parametrize_problems(PROBLEMS)
def test_result_is_independent_of_resume_and_thread_count(problem):
    uninterrupted, partial = (
        sf.minimize(problem, threads=1),
        sf.minimize(problem, steps=2, threads=2),
    )
    assert not partial.success and "resume=result.state" in partial.message
    resumed = sf.minimize(problem, resume=partial.state, threads=2)
    assert (resumed.success, resumed.steps) == (True, uninterrupted.steps)
    assert_array_equal(resumed.x, uninterrupted.x)


def test_max_time_reports_failure():
    problem = PROBLEMS["sampled"]
    result = sf.minimize(problem, max_time=0)
    assert not result.success
    assert "max_time" in result.message and "resume=result.state" in result.message
    assert sf.minimize(problem, resume=result.state).success


def build_linear(row_count):
    return sf.Problem(sf.mean(sf.Dataset(r=RETURNS[:row_count])["r"] @ sf.Variable(10)))


def build_logarithmic():
    return sf.Problem(-sf.log1p(sf.mean((sf.Dataset(a=[1, 2])["a"] * sf.Variable() + 1) ** 2)))


UNBOUNDED_PROBLEMS = {
    "few rows": problems.mean_variance(datasets.returns(20, 100), domain=None),
    "deviation": problems.mean_deviation(RETURNS[:500], risk_aversion=0.01, domain=None),
    "linear": build_linear(100),
    "linear and sampled": build_linear(40_000),
    "logarithmic": build_logarithmic(),
}


@parametrize_problems(UNBOUNDED_PROBLEMS)
def test_unbounded_problem_is_reported(problem):
    result = sf.minimize(problem)
    assert not result.success
    assert "unbounded" in result.message and "domain" in result.message
    assert np.isfinite(result.x).all() and result.fun < sf.minimize(problem, steps=0).fun


def test_stall_is_reported():
    # The objective decreases up to x = 1, and is undefined for x > 1.
    a, x = sf.Dataset(a=[1.0, 2.0])["a"], sf.Variable()
    result = sf.minimize(sf.Problem(sf.mean((a - x) ** 1.5) - x))
    assert not result.success
    assert "Stalled" in result.message and "try a domain" in result.message
    assert result.x == pytest.approx(1, abs=1e-3)


def test_non_finite_initial_value_is_reported():
    a, x = sf.Dataset(a=[1.0, 2.0])["a"], sf.Variable()
    result = sf.minimize(sf.Problem(sf.mean(x - sf.log(a * x))), x0=[-1])
    assert not result.success and "not finite at the start" in result.message
