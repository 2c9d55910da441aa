"""Non-convex objectives with stationary points that are not local minima."""

import numpy as np
import pytest
import storm_fast as sf
from scipy import linalg, optimize, special, stats

from tests.support.solver_sweep.families import generate_case

# The minimum of t³ + t⁴, at t = -3/4.
QUARTIC_MINIMUM = -27 / 256


def assert_converged(result, expected):
    assert result.status == "converged", result.message
    assert result.fun == pytest.approx(expected, rel=1e-5, abs=0)


def generate_features(seed, row_count, column_count):
    return np.random.default_rng(seed).standard_normal((row_count, column_count))


def compute_max_variance(features):
    return np.linalg.eigvalsh(np.cov(features.T, bias=True))[-1]


def test_warm_start_converges_to_narrow_minimum():
    w = sf.Variable()
    problem = sf.Problem(sf.minimum(3 * sf.abs(w - 3), 1.0) + 0.05 * w**2)
    assert_converged(sf.minimize(problem, x0=[3.1]), 0.05 * 3**2)


@pytest.mark.parametrize("seed", range(3))
def test_truncated_regression_improves_warm_start(seed):
    rng = np.random.default_rng(seed)
    features, weights = rng.standard_normal((200, 2)), np.array([4.0, -3.0])
    targets = features.sum(axis=1) + rng.standard_normal(200)
    targets[:70] = features[:70] @ weights + 0.01 * rng.standard_normal(70)
    data = sf.Dataset(x=features, y=targets)
    loss = sf.minimum(sf.abs(data["x"] @ sf.Variable(2) - data["y"]), 0.2)
    result = sf.minimize(sf.Problem(sf.mean(loss)), x0=[4.05, -3.0])
    assert result.success, result.message
    assert result.fun <= np.minimum(np.abs(features @ weights - targets), 0.2).mean()


def test_cubic_on_box_passes_inflection_point():
    w = sf.Variable(3, sf.Box(-1, 1))
    assert_converged(sf.minimize(sf.Problem(sf.sum(w**3))), -3)


@pytest.mark.parametrize(
    ("offset", "sign", "x0"),
    [
        (0, 1, [2.0]),
        (1, 1, [2.0]),
        (1, -1, None),
    ],
)
def test_quartic_passes_inflection_point(offset, sign, x0):
    t = sign * (sf.Variable() - 1)
    result = sf.minimize(sf.Problem(t**3 + t**4 + offset), x0=x0)
    assert_converged(result, QUARTIC_MINIMUM + offset)


def test_variable_leaves_initial_inflection_point():
    w, t = sf.Variable(), sf.Variable()
    assert_converged(sf.minimize(sf.Problem(w**3 + w**4 + (t - 1) ** 2)), QUARTIC_MINIMUM)


def test_unconstrained_cubic_is_unbounded():
    assert sf.minimize(sf.Problem(sf.Variable() ** 3 + 1), x0=[1.0]).status == "unbounded"


def test_mixture_separates_equal_means():
    rng = np.random.default_rng(0)
    samples = rng.choice([-2, 2], 200) + rng.standard_normal(200)
    z, means = sf.Dataset(z=samples)["z"], sf.Variable(2)
    density = sf.exp(-((z - means[0]) ** 2) / 2) + sf.exp(-((z - means[1]) ** 2) / 2)
    reference = optimize.minimize(
        lambda x: -special.logsumexp(-((samples[:, None] - x) ** 2) / 2, axis=1).mean(), [-2, 2]
    )
    assert_converged(sf.minimize(sf.Problem(-sf.mean(sf.log(density)))), reference.fun)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("statistic", "exponent"), [(sf.var, 1.0), (sf.std, 0.5)])
def test_concave_objective_on_ball_finds_principal_component(statistic, exponent, seed):
    features = generate_features(seed, 200, 4)
    scores = sf.Dataset(x=features)["x"] @ sf.Variable(4, sf.Ball(1))
    result = sf.minimize(sf.Problem(-statistic(scores)))
    assert_converged(result, -(compute_max_variance(features) ** exponent))


def test_concave_l1_objective_on_ball_converges_to_fixed_point():
    features = generate_features(0, 200, 4)
    scores = sf.Dataset(x=features)["x"] @ sf.Variable(4, sf.Ball(1))
    result = sf.minimize(sf.Problem(-sf.mean(abs(scores))), x0=[1, 0, 0, 0])
    # The minimum over the ball for fixed signs of the scores.
    assert_converged(result, -np.linalg.norm(np.sign(features @ result.x) @ features) / 200)


@pytest.mark.parametrize("seed", range(6))
def test_indefinite_quadratic_leaves_degenerate_vertex(seed):
    matrix = generate_features(seed, 4, 4)
    matrix = matrix + matrix.T + 1
    np.fill_diagonal(matrix, 0)
    # With a zero diagonal, a negative element gives a feasible direction of negative curvature.
    assert matrix.min() < 0
    w = sf.Variable(4, sf.Box(0, 1))
    result = sf.minimize(sf.Problem(w @ (matrix @ w)))
    assert result.success, result.message
    assert result.fun < 0
    assert np.clip(result.x - 2 * matrix @ result.x, 0, 1) == pytest.approx(result.x, abs=1e-6)


def test_scaled_factorization_leaves_saddle_at_origin():
    scale = 1e-12
    for seed in range(20):
        matrix = generate_features(seed, 5, 4)
        residuals = sf.Variable((5, 2)) @ sf.Variable((2, 4)) - matrix
        result = sf.minimize(sf.Problem(scale * sf.sum(residuals**2)))
        assert_converged(result, scale * np.sum(linalg.svdvals(matrix)[2:] ** 2))


def test_concave_breakpoint_is_not_solution():
    w = sf.Variable(2, sf.Box(-2, 2))
    result = sf.minimize(sf.Problem(-sf.maximum(w[0], w[1]) + 0.01 * (w @ w)))
    assert_converged(result, -2 + 0.01 * 2**2)


@pytest.mark.parametrize("seed", [12_000_521, 12_001_572, 12_002_445, 12_002_820])
def test_nested_breakpoints_have_no_descent_direction(seed):
    case = generate_case(seed)
    problem = case.build_problem()
    result = sf.minimize(problem, tol=case.tolerance)
    assert result.success, result.message
    angles = np.linspace(0, 2 * np.pi, 100)
    neighbors = result.x + 1e-3 * np.column_stack([np.cos(angles), np.sin(angles)])
    assert min(map(problem.value, neighbors)) >= result.fun


@pytest.mark.parametrize("seed", range(3))
def test_location_scale_fit_converges_from_saturated_start(seed):
    values = 1e4 * np.random.default_rng(seed).standard_t(5, 150)
    location, scale = sf.Variable(), sf.Variable(domain=sf.Box(0, None))
    score = (sf.Dataset(y=values)["y"] - location) / scale
    problem = sf.Problem(sf.mean(sf.softplus(score) + sf.softplus(-score)) + sf.log(scale))
    result = sf.minimize(problem)
    assert result.success, result.message
    np.testing.assert_allclose(result.x, stats.logistic.fit(values), atol=50)
