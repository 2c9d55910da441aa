"""Degenerate, badly scaled and large inputs for the default solver, with independent optima."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn.datasets import load_breast_cancer
from storm_fast import datasets, problems

X, Y = datasets.classification(20_000, 8, condition=10)
LOGISTIC_LOSS_AT_ZERO = np.log(2)


def solve_successfully(problem, **options):
    result = sf.minimize(problem, **options)
    assert result.success, result.message
    return result


def assert_optimal(result, optimal_value, initial_value=LOGISTIC_LOSS_AT_ZERO):
    assert abs(result.fun - optimal_value) <= 1e-6 * min(
        abs(optimal_value), initial_value - optimal_value
    )


def compute_logistic_optimum(x, y, l2=0.0, robust=False):
    """Return the optimal value from SciPy's trust-region Newton method, with exact derivatives."""
    rows = np.column_stack([x, np.ones(len(x))]) * (1 - 2 * y)[:, None]
    scales = np.sqrt(np.mean(rows**2, axis=0))
    rows, ridge = rows / scales, np.append(l2 / scales[:-1] ** 2, 0)

    def compute_derivatives(w):
        losses, probabilities = np.logaddexp(0, rows @ w), special.expit(rows @ w)
        if robust:
            value, row_derivatives = (
                special.logsumexp(losses, b=1 / len(x)),
                special.softmax(losses) * probabilities,
            )
            hessian = (rows.T * row_derivatives) @ rows - np.outer(
                row_derivatives @ rows, row_derivatives @ rows
            )
        else:
            value, row_derivatives = losses.mean(), probabilities / len(x)
            hessian = (rows.T * (row_derivatives * (1 - probabilities))) @ rows
        return (
            value + ridge @ w**2 / 2,
            row_derivatives @ rows + ridge * w,
            hessian + np.diag(ridge),
        )

    return optimize.minimize(
        lambda w: compute_derivatives(w)[:2],
        np.zeros(len(ridge)),
        method="trust-exact",
        jac=True,
        hess=lambda w: compute_derivatives(w)[2],
        options={"gtol": 1e-9},
    ).fun


def test_l1_term_does_not_cause_termination_at_zero():
    data, w = sf.Dataset(x=[-2, 0, 2], y=[-2, 0, 2]), sf.Variable()
    problem = sf.Problem(sf.mean((data["x"] * w - data["y"]) ** 2) / 2 + 0.5 * sf.norm1(w))
    assert_allclose(solve_successfully(problem).x, 0.8125, rtol=1e-9)


@pytest.mark.parametrize("row_count", [200, 100_000])
def test_coefficients_converge_despite_large_intercept(row_count):
    x, y = datasets.regression(row_count, 5)
    optimal_x = np.linalg.lstsq(np.column_stack([x, np.ones(row_count)]), y + 1e4)[0]
    assert_allclose(solve_successfully(problems.least_squares(x, y + 1e4)).x, optimal_x, atol=2e-3)


DEGENERATE_DATA = {
    "one column scaled": lambda: (X * [1e5, *[1] * 7], Y),
    "sorted by label": lambda: (X[np.argsort(Y)], np.sort(Y)),
    "sorted by a column": lambda: (X[np.argsort(X[:, 0])], Y[np.argsort(X[:, 0])]),
    "duplicate columns": lambda: (np.column_stack([X, X[:, :3]]), Y),
    "constant columns": lambda: (np.column_stack([X, np.full(len(X), 7), np.zeros(len(X))]), Y),
    "far from the origin": lambda: (X + 1e3, Y),
}


@pytest.mark.parametrize("robust", [False, True])
def test_degenerate_data_has_optimum_of_original_data(robust):
    optimal_value = compute_logistic_optimum(X, Y, robust=robust)
    for transform_data in DEGENERATE_DATA.values():
        build = problems.robust_logistic if robust else problems.logistic
        assert_optimal(solve_successfully(build(*transform_data())), optimal_value)


@pytest.mark.parametrize("robust", [False, True])
def test_unscaled_breast_cancer_data_converges(robust):
    x, y = load_breast_cancer(return_X_y=True)
    result = solve_successfully(
        (problems.robust_logistic if robust else problems.logistic)(x, y, l2=1e-4)
    )
    assert_optimal(result, compute_logistic_optimum(x, y, 1e-4, robust))
    assert result.passes < 100


@pytest.mark.parametrize("row_count", [300, 20_000])
def test_integer_weights_equal_repeated_rows(row_count):
    counts = np.random.default_rng(0).integers(4, size=row_count)
    x, y = X[:row_count].copy(), Y[:row_count]
    optimal_value = compute_logistic_optimum(
        x.repeat(counts, axis=0), y.repeat(counts), robust=True
    )
    x[counts == 0] *= 1e6
    assert_optimal(
        solve_successfully(problems.robust_logistic(x, y, row_weights=counts)), optimal_value
    )


@pytest.mark.parametrize("row_count", [1000, 50_000])
def test_dominant_row_weight_converges(row_count):
    x, y = datasets.regression(row_count, 5)
    weights = np.append(0.99, np.full(row_count - 1, 0.01 / (row_count - 1)))
    scaled = np.column_stack([x, np.ones(row_count), y]) * np.sqrt(weights)[:, None]
    optimal_value = np.linalg.lstsq(scaled[:, :-1], scaled[:, -1])[1][0] / 2
    assert_optimal(
        solve_successfully(problems.least_squares(x, y, row_weights=weights)), optimal_value, np.inf
    )


def test_auc_with_one_positive_row_converges():
    x = X[:1000]
    mean_difference = x[0] - x[1:].mean(axis=0)
    optimal_x = np.linalg.solve(
        np.cov(x[1:].T, bias=True) + np.outer(mean_difference, mean_difference), mean_difference
    )
    assert_optimal(
        solve_successfully(problems.auc(x, np.arange(1000) == 0)),
        1 - mean_difference @ optimal_x,
        1,
    )


@pytest.mark.parametrize("build", [problems.mean_deviation, problems.mean_semideviation])
@pytest.mark.parametrize("row_count", [200, 30_000])
def test_riskless_asset_optimum_at_sqrt_singularity_is_found(build, row_count):
    returns = np.column_stack([datasets.returns(row_count, 4), np.full(row_count, 0.05)])
    result = solve_successfully(build(returns, risk_aversion=2))
    assert_optimal(result, -0.05)
    assert_allclose(result.x, [0, 0, 0, 0, 1], atol=1e-6)


def test_single_row_or_column_converges():
    assert solve_successfully(problems.least_squares([[1.0, 2.0]], [3.0])).fun < 1e-20
    assert_allclose(solve_successfully(problems.mean_variance([[1.0, 2.0, 0.0]])).x, [0, 1, 0])
    assert_allclose(
        solve_successfully(problems.least_squares([[0], [1], [2]], [1, 3, 5])).x, [2, 1]
    )
    assert_array_equal(solve_successfully(problems.mean_semideviation(X[:, :1])).x, [1])


def test_solver_escapes_initial_saddle_point():
    x, y = datasets.regression(200, 1)
    data, a, b = sf.Dataset(x=x, y=y), sf.Variable(), sf.Variable()
    result = solve_successfully(sf.Problem(sf.mean((a * b * data["x"] - data["y"]) ** 2)))
    assert_optimal(result, np.linalg.lstsq(x, y)[1][0] / 200, np.mean(y**2))


def test_flat_objective_is_reported():
    data = sf.Dataset(x=[1.0, 2.0])
    result = sf.minimize(sf.Problem(sf.mean(sf.maximum(data["x"] * sf.Variable() - 5, 0) ** 2)))
    assert (result.fun, *result.x) == (0, 0)
    assert "flat" in result.message


def test_infeasible_simplex_bounds_are_rejected():
    with pytest.raises(ValueError, match="total"):
        sf.Variable(3, sf.Simplex(upper=0.3))


def test_two_levels_on_one_dataset_are_unbiased():
    a, x = sf.Dataset(a=[0, 2])["a"], sf.Variable()
    inner = sf.mean(a * x)
    assert_allclose(solve_successfully(sf.Problem(sf.mean(a * inner**2 / 2 - inner))).x, 1)


def test_outlier_rows_absent_from_subsamples_converge():
    x, y = datasets.classification(100_000, 5)
    x[np.random.default_rng(0).choice(len(x), 3)] *= -50
    problem, optimal_value = (
        problems.robust_logistic(x, y),
        compute_logistic_optimum(x, y, robust=True),
    )
    for seed in range(20):
        assert_optimal(solve_successfully(problem, seed=seed), optimal_value)


def test_rare_features_absent_from_subsamples_converge():
    rng = np.random.default_rng(0)
    rare_features = np.zeros((len(X), 10))
    for column in rare_features.T:
        for label, count in enumerate([1, 6]):
            column[rng.choice(np.flatnonzero(label == Y), count)] = 1
    x = np.column_stack([X, rare_features])
    optimal_value = compute_logistic_optimum(x, Y)
    for seed in range(20):
        result = solve_successfully(problems.logistic(x, Y), seed=seed)
        assert_optimal(result, optimal_value)
        assert result.passes < 60


def test_1000_dense_columns_converge():
    x, y = datasets.regression(3000, 1000, condition=1e4)
    optimal_x = np.linalg.solve(x.T @ x, x.T @ y)
    result = solve_successfully(problems.least_squares(x, y, intercept=False))
    assert_optimal(result, np.mean((x @ optimal_x - y) ** 2) / 2, np.mean(y**2) / 2)


def test_500_assets_converge():
    returns = datasets.returns(2000, 500)
    problem = problems.mean_semideviation(returns)
    result = solve_successfully(problem)
    # The Frank-Wolfe gap bounds the suboptimality of a convex objective on the simplex.
    gradient = problem.gradient(optimal_x := solve_successfully(problem, tol=1e-14).x)
    assert gradient @ optimal_x - gradient.min() < 1e-8
    assert_optimal(result, problem.value(optimal_x), problem.value(np.full(500, 1 / 500)))
    assert result.passes < 100


def test_100000_sparse_columns_converge():
    rng = np.random.default_rng(0)
    columns = (100_000 ** rng.random(100_000)).astype(int)
    x = sparse.csr_array(
        (rng.random(100_000), (np.arange(100_000) // 20, columns)), (5000, 100_000)
    )
    y = x @ rng.normal(size=100_000) + rng.normal(size=5000)
    optimal_x = sparse.linalg.lsqr(x, y, damp=1, atol=1e-10, btol=1e-10)[0]
    optimal_value = (np.sum((x @ optimal_x - y) ** 2) + optimal_x @ optimal_x) / 10_000
    result = solve_successfully(problems.least_squares(x, y, l2=1 / 5000, intercept=False))
    assert_optimal(result, optimal_value, np.mean(y**2) / 2)


def test_six_levels_converge():
    data, w = sf.Dataset(x=X[:500], y=Y[:500]), sf.Variable(8)
    loss = (data["x"] @ w - data["y"]) ** 2
    risk = sf.mean(loss)
    for _ in range(5):
        risk = risk + 0.3 * sf.mean(sf.softplus(loss - risk))

    def compute_value(w):
        losses = (X[:500] @ w - Y[:500]) ** 2
        risk = losses.mean()
        for _ in range(5):
            risk += 0.3 * np.logaddexp(0, losses - risk).mean()
        return risk

    optimal_value = optimize.minimize(compute_value, np.zeros(8)).fun
    assert_optimal(solve_successfully(sf.Problem(risk)), optimal_value, compute_value(np.zeros(8)))
