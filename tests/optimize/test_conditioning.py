"""Ill-conditioned problems, where a small predicted decrease does not imply a small gap."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import load_wine
from storm_fast import problems

TIMESTAMP = 1.7e9


def generate_regression(row_count, column_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count)) * rng.uniform(0.3, 3, column_count)
    return x, x[:, :3] @ [3, 2, 1] + rng.normal(size=row_count)


def compute_ridge_optimum(x, y, l2):
    x = x - x[0]
    x, y = x - x.mean(0), y - y.mean()
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    w = vt.T @ (s / (s**2 + len(y) * l2) * (u.T @ y))
    return np.mean((x @ w - y) ** 2) / 2 + l2 / 2 * w @ w


def assert_solved(problem, optimum, max_passes=np.inf, **options):
    result = sf.minimize(problem, **options)
    assert result.success, result.message
    assert result.fun == pytest.approx(optimum, rel=1e-6)
    assert result.passes < max_passes


@pytest.mark.parametrize("shape", [(100, 4000), (300, 1500)])
@pytest.mark.parametrize("shifted_columns", [slice(1), slice(None)])
@pytest.mark.parametrize("offset", [0, 2, 100, 1e5])
@pytest.mark.parametrize("l2", [1e-4, 1])
def test_wide_ridge_regression_needs_no_centring(shape, shifted_columns, offset, l2):
    x, y = generate_regression(*shape)
    x[:, shifted_columns] += offset
    assert_solved(
        problems.least_squares(x, y, l2=l2), compute_ridge_optimum(x, y, l2), max_passes=200
    )


WIDE_PROBLEMS = {
    "logistic": lambda x, y: problems.logistic(x, y > 0, l2=1e-3),
    "robust": lambda x, y: problems.robust_logistic(x, y > 0, l2=1e-3),
    "multinomial": lambda x, y: problems.multinomial_logistic(x, np.digitize(y, [-2, 2]), l2=1e-3),
    "elastic net": lambda x, y: problems.least_squares(x, y, l1=0.03, l2=1e-2),
}


@pytest.mark.parametrize("build", WIDE_PROBLEMS.values(), ids=WIDE_PROBLEMS)
def test_offset_column_among_sparse_columns_converges(build):
    rng = np.random.default_rng(0)
    sparse_features = sparse.random(4000, 3000, 0.005, "csr", random_state=0)
    year = rng.integers(-5, 6, (4000, 1))
    y = sparse_features @ rng.normal(size=3000) + year[:, 0] / 2 + rng.normal(size=4000)
    centred, uncentred = (
        sparse.hstack([sparse_features, year + offset], "csr") for offset in (0, 2015)
    )
    assert_solved(build(uncentred, y), sf.minimize(build(centred, y), tol=1e-9).fun, max_passes=500)


@pytest.mark.parametrize("span", [10, 60, 3600])
def test_timestamp_column_converges(span):
    x, y = generate_regression(500, 3)
    x[:, 0] = TIMESTAMP + span * x[:, 0] / 6
    assert_solved(problems.least_squares(x, y), compute_ridge_optimum(x, y, 0))
    centred = sf.minimize(problems.logistic(x - x[0], y > 0), tol=1e-10)
    assert_solved(problems.logistic(x, y > 0), centred.fun)


def test_column_constant_up_to_rounding_converges():
    x, y = generate_regression(500, 3)
    near_constant = (np.abs(x) / np.abs(x).sum(1, keepdims=True)).sum(1)
    assert_solved(
        problems.least_squares(np.c_[x, near_constant], y), compute_ridge_optimum(x, y, 0)
    )


def test_offset_beyond_float64_precision_is_reported():
    x, y = generate_regression(500, 3)
    x[:, 0] = TIMESTAMP + 1e-3 * x[:, 0]
    result = sf.minimize(problems.logistic(x, y > 0))
    assert not result.success and "Subtract" in result.message


@pytest.mark.parametrize(("shape", "offset"), [((100, 3000), 100), ((500, 3), 1e8)])
def test_resume_restores_preconditioner(shape, offset):
    x, y = generate_regression(*shape)
    problem = problems.logistic(x + offset, y > 0, l2=1e-3)
    resumed = sf.minimize(problem, resume=sf.minimize(problem, steps=2).state)
    assert_array_equal(resumed.x, sf.minimize(problem).x)


@pytest.mark.parametrize("x0", [None, [90.0]])
def test_large_initial_value_does_not_relax_tolerance(x0):
    error = sf.Dataset(z=[99.0, 100, 101])["z"] - sf.Variable()
    optimum = 1 + np.log(np.exp([-1, 0, 1]).mean())
    assert_solved(sf.Problem(sf.mean(sf.exp(error) - error)), optimum, x0=x0)


def test_likelihood_converges_from_tiny_standard_deviation():
    z = np.random.default_rng(0).normal(500, 200, 400)
    error, deviation = sf.Dataset(z=z)["z"] - sf.Variable(), sf.Variable((), sf.Box(1e-12, None))
    loss = error**2 / (2 * deviation**2) + sf.log(deviation)
    assert_solved(sf.Problem(sf.mean(loss)), 0.5 + np.log(z.std()))


def test_separable_classes_converge_to_rounding_level():
    result = sf.minimize(problems.multinomial_logistic(*load_wine(return_X_y=True)))
    assert result.success and result.fun < 1e-12
