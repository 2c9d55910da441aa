"""The functions of the modelling syntax, against NumPy, SciPy and finite differences."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import optimize, special
from storm_fast import _core

RNG = np.random.default_rng(0)
X, Y, POINT = RNG.standard_normal((41, 6)), RNG.standard_normal(41), RNG.standard_normal(6)
ROW_WEIGHTS = RNG.integers(1, 4, 41)
data, weighted_data = sf.Dataset(x=X, y=Y), sf.Dataset(x=X, row_weights=ROW_WEIGHTS)
w = sf.Variable(6)
x, residual = data["x"], data["x"] @ w - data["y"]


@pytest.mark.parametrize(
    ("objective", "compute_expected"),
    [
        (sf.var(residual), lambda v: np.var(X @ v - Y)),
        (sf.std(residual), lambda v: np.std(X @ v - Y)),
        (sf.std(x * w) @ POINT, lambda v: np.std(X * v, axis=0) @ POINT),
        (sf.var(weighted_data["x"] @ w), lambda v: np.var(np.repeat(X @ v, ROW_WEIGHTS))),
        (sf.mean(sf.huber(residual)), lambda v: special.huber(1, X @ v - Y).mean()),
        (
            sf.mean(sf.huber(x * w, 0.3)) @ POINT,
            lambda v: special.huber(0.3, X * v).mean(0) @ POINT,
        ),
        (
            sf.huber([0.1, -2, 0, 1, 5, -0.2], 0.5) @ w,
            lambda v: [0.005, 0.875, 0, 0.375, 2.375, 0.02] @ v,
        ),
        (sf.norm2(w), np.linalg.norm),
        (sf.norm2(-2 * w[0]), lambda v: abs(2 * v[0])),
        (sf.mean(sf.norm2(x - w)), lambda v: np.linalg.norm(X - v, axis=1).mean()),
        (
            sf.norm2(w.reshape(2, 3), axis=1) @ [1, 2],
            lambda v: np.linalg.norm(v.reshape(2, 3), axis=1) @ [1, 2],
        ),
    ],
)
def test_value_and_gradient_match_numpy(objective, compute_expected):
    value, gradient = sf.Problem(objective).value_and_gradient(POINT)
    differences = [
        (compute_expected(POINT + step) - compute_expected(POINT - step)) / 2e-6
        for step in 1e-6 * np.eye(6)
    ]
    assert_allclose(value, compute_expected(POINT), rtol=1e-13)
    assert_allclose(gradient, differences, rtol=1e-6, atol=1e-8)


def test_variance_is_accurate_with_large_mean():
    column = sf.Dataset(z=1e8 + Y)["z"]
    assert_allclose(sf.Problem(sf.var(column * sf.Variable())).value([1]), np.var(1e8 + Y))


@pytest.mark.parametrize("objective", [sf.std(x @ w), sf.norm2(w)])
def test_gradient_of_norm_is_zero_at_origin(objective):
    assert not sf.Problem(objective).gradient(np.zeros(6)).any()


@pytest.mark.parametrize("simd_level", _core.detect_simd_levels())
@pytest.mark.parametrize("argument", [0, 1e-150, -1.5, 1.5, 1.6, 1e17, -1e300])
def test_huber_is_accurate_at_all_magnitudes(argument, simd_level, monkeypatch):
    monkeypatch.setenv("STORM_FAST_SIMD", simd_level)
    value, gradient = sf.Problem(sf.huber(sf.Variable(), 1.5)).value_and_gradient([argument])
    assert_allclose(value, special.huber(1.5, argument), rtol=1e-15)
    assert gradient[0] == np.clip(argument, -1.5, 1.5)


def test_huber_propagates_nan():
    value, gradient = sf.Problem(sf.huber(sf.log(sf.Variable()))).value_and_gradient([-1])
    assert np.isnan([value, *gradient]).all()


def test_default_solver_matches_scipy_on_huber_regression():
    targets = Y + 100 * (np.arange(41) % 10 == 0)
    rows = sf.Dataset(x=X, y=targets)
    result = sf.minimize(sf.Problem(sf.mean(sf.huber(rows["x"] @ w - rows["y"], 0.7))), tol=1e-12)
    expected = optimize.least_squares(
        lambda v: X @ v - targets, np.zeros(6), loss="huber", f_scale=0.7, ftol=1e-15
    )
    assert result.success
    assert_allclose(result.x, expected.x, atol=1e-4)


@pytest.mark.parametrize(
    ("error_type", "message", "build_expression"),
    [
        (ValueError, "delta must be positive", lambda: sf.huber(w, 0)),
        (ValueError, "delta must be finite", lambda: sf.huber(w, np.inf)),
        (TypeError, "delta must be a number", lambda: sf.huber(w, w[0])),
        (ValueError, "`var`.*reads 0", lambda: sf.var(w)),
        (ValueError, "`std`.*reads 2", lambda: sf.std(x + weighted_data["x"])),
        (ValueError, "`norm2` has no axis 1", lambda: sf.norm2(w, axis=1)),
    ],
)
def test_invalid_argument_error_names_cause(error_type, message, build_expression):
    with pytest.raises(error_type, match=message):
        build_expression()


@pytest.mark.parametrize("ufunc", [np.sin, np.cos, np.arctan, np.expm1, special.erf])
def test_function_and_ufunc_match_numpy(ufunc):
    for function in (getattr(sf, ufunc.__name__), ufunc):
        problem = sf.Problem(sf.mean(function(residual)))
        assert problem.value(POINT) == pytest.approx(ufunc(X @ POINT - Y).mean(), rel=1e-13)


def test_damped_sinusoid_fit_matches_scipy():
    def compute_curve(t, k, omega, phase):
        return np.exp(-k * t) * np.sin(omega * t + phase)

    times, start = np.linspace(0, 8, 200), [0.2, 2.8, 0.3]
    noise = 0.03 * np.random.default_rng(1).standard_normal(200)
    observed = compute_curve(times, 0.35, 3, 0.5) + noise
    expected = optimize.least_squares(
        lambda v: compute_curve(times, *v) - observed, start, xtol=1e-14, ftol=1e-14
    )
    curve = sf.Dataset(t=times, y=observed)
    problem = sf.Problem(sf.mean((compute_curve(curve["t"], *sf.Variable(3)) - curve["y"]) ** 2))
    result = sf.minimize(problem, x0=start, tol=1e-12)
    assert result.success
    assert_allclose(result.x, expected.x, rtol=1e-6)
    assert result.fun == pytest.approx(2 * expected.cost / 200, rel=1e-10)
