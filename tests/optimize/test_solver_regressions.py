"""Inputs that mislead a solver's termination check, each with an independent optimum."""

import numpy as np
import pytest
import storm_fast as sf
from scipy import linalg, optimize, sparse, special
from storm_fast import datasets, problems

from tests.support.solver_sweep.convex import ConvexCase, Domain
from tests.support.solver_sweep.references import solve_reference
from tests.support.solver_sweep.runner import Finding, run_case

# Ten times the default `tol`.
RELATIVE_TOLERANCE = 1e-5
SIMPLEX = Domain(kind="simplex", lower=0.0)


def assert_converged(result, optimum, *, rtol=RELATIVE_TOLERANCE, rounding=1e-9):
    """`rounding` is the relative error of `optimum` and of `result.fun`."""
    assert result.status == "converged", result.message
    assert result.success
    assert result.fun == pytest.approx(optimum, rel=rtol, abs=0)
    allowed_error = rounding * abs(optimum)
    assert result.gap >= (result.fun - optimum - allowed_error) / 10
    assert result.lower_bound is None or result.lower_bound <= optimum + allowed_error


def compute_reference_optimum(features, targets, **fields):
    case = ConvexCase(data_description="", features=features, targets=targets, **fields)
    return case.compute_objective(solve_reference(case))[0]


def compute_least_squares_optimum(features, targets):
    design = np.column_stack([features, np.ones(len(targets))])
    residuals = design @ linalg.lstsq(design, targets)[0] - targets
    return np.mean(residuals**2) / 2


def test_least_squares_resolves_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((10_000, 1500))
    targets = latent @ rng.normal(0, 0.05, 1500) + 2 * latent[:, 1] + rng.normal(0, 0.5, 10_000)
    # The latent columns have the same span, and are well conditioned for the normal equations.
    centred, centred_targets = latent - latent.mean(axis=0), targets - targets.mean()
    weights = linalg.solve(centred.T @ centred, centred_targets @ centred, assume_a="pos")
    optimum = np.mean((centred @ weights - centred_targets) ** 2) / 2
    latent[:, 1] = latent[:, 0] + 1e-4 * latent[:, 1]
    assert_converged(sf.minimize(problems.least_squares(latent, targets)), optimum)


@pytest.mark.parametrize("category_count", [2400, 3000])
def test_one_hot_regression_resolves_nearly_collinear_times(category_count):
    rng = np.random.default_rng(0)
    row_count = 20_000
    categories = np.arange(row_count) % category_count
    order_time, delay = rng.uniform(0, 8760, row_count), rng.exponential(0.5, row_count)
    times = np.column_stack([order_time, order_time + delay])
    times = (times - times.mean(axis=0)) / times.std(axis=0)
    effects = rng.standard_normal(category_count)
    targets = effects[categories] + 4 * delay + rng.normal(0, 0.5, row_count)
    indicators = sparse.eye_array(category_count, format="csr")[categories]

    # Subtracting the category means eliminates the indicators (Frisch-Waugh-Lovell).
    columns = np.column_stack([times, targets])
    columns -= (indicators.T @ columns / np.bincount(categories)[:, None])[categories]
    optimum = compute_least_squares_optimum(columns[:, :2], columns[:, 2])
    features = sparse.hstack([indicators, times], format="csr")
    assert_converged(sf.minimize(problems.least_squares(features, targets)), optimum)


def test_multinomial_resolves_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    row_count, column_count, class_count = 6000, 60, 50
    latent = rng.standard_normal((row_count, column_count))
    coefficients = rng.normal(0, 0.1, (column_count, class_count))
    coefficients[1] *= 10
    labels = np.argmax(latent @ coefficients + rng.gumbel(size=(row_count, class_count)), axis=1)
    optimum = compute_reference_optimum(
        latent, labels, loss="multinomial", output_count=class_count, has_intercept=True
    )
    latent[:, 1] = latent[:, 0] + 1e-4 * latent[:, 1]
    assert_converged(sf.minimize(problems.multinomial_logistic(latent, labels)), optimum)


def test_least_squares_on_powers_of_years_matches_svd():
    years = np.repeat(np.arange(1990.0, 2021.0), 10)[:, None]
    powers, position = np.arange(1, 5), (years - 2005) / 15
    noise = np.random.default_rng(0).normal(0, 0.007, len(years))
    targets = position**powers @ [0.5, -1, 0.5, 1] + noise
    optimum = compute_least_squares_optimum(position**powers, targets)
    result = sf.minimize(problems.least_squares(years**powers, targets))
    # The terms of a prediction are 1e9 times its size, so F has about 4 digits in float64.
    assert_converged(result, optimum, rtol=1e-3, rounding=1e-3)


@pytest.mark.parametrize("risk", ["deviation", "semideviation"])
@pytest.mark.parametrize("risk_aversion", [1, 5, 50])
def test_wide_portfolio_leaves_suboptimal_zero_variance_point(risk, risk_aversion):
    returns = np.random.default_rng(0).normal(0.001, 0.02, (25, 120))
    optimum = compute_reference_optimum(
        returns,
        np.zeros(25),
        loss="linear",
        risk=risk,
        risk_parameter=risk_aversion,
        domain=SIMPLEX,
    )
    problem = getattr(problems, f"mean_{risk}")(returns, risk_aversion=risk_aversion)
    assert_converged(sf.minimize(problem), optimum, rounding=1e-7)


@pytest.mark.parametrize("seed", range(15))
def test_entropic_value_at_risk_leaves_tiny_lower_bound(seed):
    returns = datasets.returns(2000, 10, seed=seed)

    def evaluate_objective(x):
        logits = -returns @ x[:-1] / x[-1]
        bound = special.logsumexp(logits) - np.log(0.05 * len(logits))
        row_weights = special.softmax(logits)
        return x[-1] * bound, np.append(-row_weights @ returns, bound - row_weights @ logits)

    reference = optimize.minimize(
        evaluate_objective,
        np.append(np.full(10, 0.1), 1),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * 10 + [(1e-3, None)],
        constraints=optimize.LinearConstraint(np.append(np.ones(10), 0), 1, 1),
        options={"ftol": 1e-13},
    )
    weights, scale = sf.Variable(10, sf.Simplex()), sf.Variable((), sf.Box(1e-12, None))
    loss = -(sf.Dataset(r=returns)["r"] @ weights)
    problem = sf.Problem(scale * (sf.log(sf.mean(sf.exp(loss / scale))) - np.log(0.05)))
    assert_converged(sf.minimize(problem), reference.fun)


@pytest.mark.parametrize("seed", range(3))
def test_poisson_estimate_is_within_tenth_of_standard_error(seed):
    rng = np.random.default_rng(seed)
    design = np.column_stack([rng.standard_normal((100_000, 5)), np.ones(100_000)])
    estimate = np.append(rng.normal(0, 0.1, 5), np.log(1e5))
    counts = rng.poisson(np.exp(design @ estimate))
    for _ in range(4):
        rates = np.exp(design @ estimate)
        covariance = np.linalg.inv((design.T * rates) @ design)
        estimate += covariance @ ((counts - rates) @ design)

    data = sf.Dataset(x=design[:, :5], y=counts)
    score = data["x"] @ sf.Variable(5) + sf.Variable()
    result = sf.minimize(sf.Problem(sf.mean(sf.exp(score) - data["y"] * score)))
    assert result.status == "converged", result.message
    assert np.max(np.abs(result.x - estimate) / np.sqrt(covariance.diagonal())) < 0.1


@pytest.mark.parametrize("domain", [None, sf.Simplex(lower=None)], ids=["free", "budget"])
def test_long_short_arbitrage_is_unbounded(domain):
    returns = np.random.default_rng(0).normal(0.001, 0.02, (500, 5))
    returns[:, 1] = returns[:, 0] + 1e-7
    result = sf.minimize(problems.mean_variance(returns, domain=domain))
    assert result.status == "unbounded", result.message
    assert not result.success


def test_descent_into_pole_is_unbounded():
    data = sf.Dataset(y=np.array([1.0, 2.0, 3.0]))
    result = sf.minimize(sf.Problem(sf.mean(1 / (sf.Variable() - data["y"]))))
    assert result.status == "unbounded", result.message
    assert not result.success


@pytest.mark.parametrize("domain", [None, sf.Box(0, None)], ids=["free", "nonnegative"])
def test_square_root_of_variable_is_minimised_inside_its_domain(domain):
    data, w = sf.Dataset(y=np.array([5.0, 10.0, 15.0])), sf.Variable((), domain)
    result = sf.minimize(sf.Problem(sf.mean(data["y"] * w / 2 - sf.sqrt(w))))
    assert_converged(result, -0.05)
    assert result[w] == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_entropy_on_simplex_matches_logsumexp(seed):
    costs = 30 * np.random.default_rng(seed).standard_normal(50)
    w = sf.Variable(50, sf.Simplex())
    assert_converged(sf.minimize(sf.Problem(w @ costs + w @ sf.log(w))), -special.logsumexp(-costs))


def test_power_of_zero_row_contributes_zero_gradient():
    inputs = np.linspace(0, 5, 21)
    targets = (inputs / 2) ** 0.7 + np.random.default_rng(0).normal(0, 0.05, 21)
    data, a, b = sf.Dataset(x=inputs, y=targets), sf.Variable(), sf.Variable()
    problem = sf.Problem(sf.mean(((data["x"] / a) ** b - data["y"]) ** 2))

    start = np.array([1.5, 0.5])
    ratios = inputs[1:] / 1.5
    jacobian = np.sqrt(ratios) * [np.full(20, -0.5 / 1.5), np.log(ratios)]
    expected_gradient = 2 * jacobian @ (np.sqrt(ratios) - targets[1:]) / 21
    np.testing.assert_allclose(problem.gradient(start), expected_gradient, rtol=1e-12)
    reference = optimize.least_squares(
        lambda p: (inputs / p[0]) ** p[1] - targets, start, ftol=1e-14
    )
    assert_converged(sf.minimize(problem, x0=start), np.mean(reference.fun**2))


@pytest.mark.parametrize(
    "build_variance",
    [lambda z: sf.mean(z**2) - sf.mean(z) ** 2, lambda z: sf.var(z), lambda z: sf.std(z) ** 2],
    ids=["raw_moments", "var", "std"],
)
def test_variance_with_large_mean_has_no_cancellation(build_variance):
    features, targets = datasets.regression(1000, 3, noise=0.2)
    targets = targets + 1e6
    data = sf.Dataset(x=features, y=targets)
    result = sf.minimize(sf.Problem(build_variance(data["y"] - data["x"] @ sf.Variable(3))))
    optimum = 2 * compute_least_squares_optimum(features, targets - 1e6)
    assert_converged(result, optimum, rounding=1e-8)
    assert result.fun == pytest.approx(np.var(targets - 1e6 - features @ result.x), rel=1e-8)


def test_tilted_loss_with_tiny_targets_has_no_cancellation():
    features, targets = datasets.regression(1000, 3)
    # Losses near 1e-14 make the tilt negligible, so the optimum is that of least squares.
    optimum = compute_least_squares_optimum(features, 1e-7 * targets)
    assert_converged(sf.minimize(problems.tilted(features, 1e-7 * targets)), optimum)


@pytest.mark.parametrize("l2", [1e-4, 1e-2, 1])
def test_wide_ridge_with_scaled_correlated_columns_converges(l2):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((100, 2600)) + 3 * rng.standard_normal((100, 1))
    targets = features[:, :10].sum(axis=1) + rng.standard_normal(100)
    features *= 10 ** rng.uniform(-2, 2, 2600)
    vectors, singular_values, _ = linalg.svd(features - features.mean(axis=0), full_matrices=False)
    projections = (targets - targets.mean()) @ vectors
    optimum = l2 / 2 * np.sum(projections**2 / (singular_values**2 + 100 * l2))
    assert_converged(sf.minimize(problems.least_squares(features, targets, l2=l2)), optimum)


@pytest.mark.parametrize(("row_count", "column_count"), [(50, 200), (200, 1000)])
def test_lasso_cost_is_independent_of_column_means(row_count, column_count):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((row_count, column_count))
    targets = features[:, :5].sum(axis=1) + rng.normal(0, 0.5, row_count)
    optimum = compute_reference_optimum(
        features, targets, loss="squared", has_intercept=True, l1=0.05
    )
    # `max_time` only ends a failing run.
    centred, shifted = (
        sf.minimize(problems.least_squares(features + offset, targets, l1=0.05), max_time=20)
        for offset in (0, 100)
    )
    assert_converged(centred, optimum, rounding=1e-7)
    assert_converged(shifted, optimum, rounding=1e-7)
    assert shifted.steps <= 2 * centred.steps + 3
    assert shifted.passes <= 2 * centred.passes + 5


@pytest.mark.parametrize(
    ("domain", "optimum"), [(sf.Ball(1), -(3**0.75)), (sf.L1Ball(1), -(3**0.5))]
)
def test_square_root_on_ball_leaves_singularity(domain, optimum):
    result = sf.minimize(sf.Problem(-sf.sum(sf.sqrt(sf.Variable(3, domain)))))
    assert_converged(result, optimum)


def test_zero_initial_value_does_not_imply_convergence():
    w = sf.Variable(3)
    result = sf.minimize(sf.Problem(sf.sum(w**2.5) + w @ np.array([-1.0, 1.0, -1.0])))
    # t^2.5 - t has its minimum at t^1.5 = 0.4.
    assert_converged(result, 2 * -0.6 * 0.4 ** (2 / 3))


@pytest.mark.parametrize("separation", [1e-7, 1e-8])
def test_python_level_with_collinear_columns_has_no_false_success(separation):
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((300, 3))
    latent *= np.sign(latent @ [1, 2, 3] + rng.standard_normal(300))[:, None]
    features = latent.copy()
    features[:, 1] = latent[:, 0] + separation * latent[:, 1]

    def compute_loss(w, batch):
        return np.logaddexp(0, -batch["x"] @ w).mean()

    def compute_gradient(w, batch):
        return -special.expit(-batch["x"] @ w) @ batch["x"] / len(batch["x"])

    level = sf.Level(compute_loss, compute_gradient, data=sf.Dataset(x=features))
    # Both matrices have the same column space.
    reference = optimize.minimize(
        compute_loss, np.zeros(3), args=({"x": latent},), jac=compute_gradient, tol=1e-9
    )
    result = sf.minimize(sf.Problem(level(sf.Variable(3))))
    assert not result.success or result.fun == pytest.approx(reference.fun, rel=RELATIVE_TOLERANCE)


@pytest.mark.parametrize(("effect", "tol"), [(300, 1e-2), (30, 1e-4)])
def test_rare_column_is_fitted_despite_dominant_row_weight(effect, tol):
    rng, row_count = np.random.default_rng(0), 300_000
    features = rng.standard_normal((row_count, 5))
    features[:, 4] = 0
    features[[7, row_count // 2 + 3, row_count - 5], 4] = 1
    targets = features @ [1, 1, 1, 1, effect] + rng.standard_normal(row_count)
    weights = np.ones(row_count)
    weights[12_345] = 1e6
    data = sf.Dataset(x=features, y=targets, row_weights=weights)
    problem = sf.Problem(sf.mean((data["x"] @ sf.Variable(5) - data["y"]) ** 2))
    scales = np.sqrt(weights / weights.sum())
    optimum = linalg.lstsq(features * scales[:, None], targets * scales)[1]
    assert_converged(sf.minimize(problem, tol=tol), optimum, rtol=tol)


@pytest.mark.parametrize(
    "seed", [52, 6082, 7_000_118, 7_006_037, 7_006_063, 7_006_084, 19_008_093, 13_000_080]
)
def test_sweep_case_has_no_findings(seed):
    assert run_case(seed).findings.keys() <= {Finding.SLOW, Finding.WEAK_REFERENCE}


@pytest.mark.parametrize(
    "seed", [30_000_009, 30_000_028, 30_000_042, 30_000_064, 30_000_066, 30_000_203]
)
def test_custom_loss_on_ill_conditioned_columns_is_solved(seed):
    assert run_case(seed).findings.keys() <= {Finding.SLOW, Finding.WEAK_REFERENCE}


@pytest.mark.parametrize("seed", [28_000_004, 28_000_041, 29_000_026, 29_000_055, 29_000_078])
def test_evar_near_zero_temperature_is_solved(seed):
    assert run_case(seed).findings.keys() <= {Finding.SLOW, Finding.WEAK_REFERENCE}


@pytest.mark.parametrize("seed", [9595, 17_431, 18_154])
def test_piecewise_quadratic_loss_with_few_curved_rows_is_solved(seed):
    assert run_case(seed).findings.keys() <= {Finding.SLOW, Finding.WEAK_REFERENCE}


def test_lasso_on_wide_uncentred_columns_checks_variables_outside_working_set():
    assert run_case(24_271).findings.keys() <= {Finding.SLOW, Finding.WEAK_REFERENCE}


@pytest.mark.parametrize("seed", [28_218, 27_000_216, 29_000_120])
def test_case_at_precision_limit_has_no_false_success(seed):
    assert Finding.FALSE_SUCCESS not in run_case(seed).findings


@pytest.mark.parametrize("seed", range(10))
def test_covariate_that_is_constant_within_groups_stays_bounded(seed):
    rng, groups = np.random.default_rng(seed), np.arange(300) % 10
    features = np.column_stack([rng.normal(size=(300, 3)), rng.normal(size=10)[groups]])
    targets = features[:, 0] + rng.normal(size=300)
    design = np.column_stack([features[:, :3], np.eye(10)[groups]])
    optimum = linalg.lstsq(design, targets)[1] / 300

    data = sf.Dataset(x=features, y=targets, g=groups)
    error = data["x"] @ sf.Variable(4) - data["y"]
    within_error = error - sf.mean(error, by=data["g"])[data["g"]]
    result = sf.minimize(sf.Problem(sf.mean(within_error**2)))
    assert_converged(result, optimum)
    assert abs(result.x[3]) < 1e4


@pytest.mark.parametrize("seed", [6, 10, 19])
def test_tilted_loss_converges_from_distant_start(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(200, 6))
    problem = problems.tilted(features, features[:, 0] + rng.normal(size=200), tilt=5)
    optimum = optimize.minimize(problem.value, np.zeros(7)).fun
    assert_converged(sf.minimize(problem, x0=1000 * rng.normal(size=7)), optimum, rounding=1e-6)


def test_entropy_of_composite_argument_leaves_singularity():
    rows = [
        [0, 0, 0],
        [0.26, -0.55, -0.1],
        [0.57, 1.38, 0.26],
        [0.38, 1.03, 0.63],
        [-0.26, 0.48, 1.33],
    ]
    data = sf.Dataset(x=rows, y=[0, 1, 1, 1, 1], row_weights=[2, 1, 1, 1, 1])
    w = sf.Variable(3, sf.Box(0, 1))
    a = sf.where(data["y"] > 0, data["x"] * w, 1 - w[::-1]) + 1.01 * w
    problem = sf.Problem(sf.mean((a * sf.log(a)).sum()))
    reference = optimize.minimize(problem.value, np.full(3, 0.3), bounds=[(1e-6, 1)] * 3, tol=1e-14)
    assert_converged(sf.minimize(problem), reference.fun)
