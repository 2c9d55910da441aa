"""With default settings, the default solver converges to independently computed optima.

Each case generates its data from a seed. It returns the problem, the same objective in NumPy, and
the minimiser from SciPy or a closed form. The real datasets are scikit-learn's, unscaled.
"""

from functools import cache

import numpy as np
import pytest
import storm_fast as sf
from scipy import optimize, sparse
from sklearn import datasets as sklearn_datasets
from storm_fast import datasets, problems

SEEDS = range(20)
CASES = []


def register_case(build_case):
    CASES.append(pytest.param(build_case, id=build_case.__name__.removeprefix("build_")))
    return build_case


def get_row_count(seed):
    """The last seed has enough rows for the solver to start with subsampling."""
    return 20_000 if seed == SEEDS[-1] else 100 + 10 * seed


def generate_regression(seed):
    x, y = datasets.regression(get_row_count(seed), 4, condition=100, seed=seed)
    return x, y + 3


def generate_returns(seed, row_count=None):
    return datasets.returns(row_count or get_row_count(seed), 5, seed=seed) + 0.2


@cache
def load_dataset(name, **options):
    return getattr(sklearn_datasets, f"load_{name}")(return_X_y=True, **options)


def resample_dataset(name, seed, column_count, **options):
    """Return a bootstrap sample of a real dataset, with `column_count` random columns."""
    (x, y), rng = load_dataset(name, **options), np.random.default_rng(seed)
    rows = rng.integers(len(x), size=len(x))
    return x[rows][:, rng.choice(x.shape[1], column_count, replace=False)], y[rows]


def append_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def compute_log_mean_exp(values):
    return values.max() + np.log(np.exp(values - values.max()).mean())


def compute_group_means(values, groups):
    return np.bincount(groups, values) / np.bincount(groups)


def run_slsqp(compute_value, x0, **constraints):
    options = {"ftol": 1e-13, "maxiter": 500}
    return optimize.minimize(compute_value, x0, method="SLSQP", options=options, **constraints).x


def minimize_whitened(compute_value, x, output_count=1):
    """Minimise over a linear model's weights and intercepts, in whitened coordinates."""
    basis = np.linalg.inv(np.linalg.qr(append_ones(x), "r")) * np.sqrt(len(x))
    basis = np.kron(basis, np.eye(output_count))
    return basis @ run_slsqp(lambda z: compute_value(basis @ z), np.zeros(len(basis)))


def minimize_on_simplex(compute_value, asset_count, free_count=0):
    sum_constraint = optimize.LinearConstraint([1] * asset_count + [0] * free_count, 1, 1)
    bounds = [(0, 1)] * asset_count + [(None, None)] * free_count
    return run_slsqp(
        compute_value,
        [1 / asset_count] * asset_count + [0] * free_count,
        bounds=bounds,
        constraints=sum_constraint,
    )


def minimize_hinge_loss(costs, rows, thresholds, weight, **constraints):
    """Minimise costs·x + weight · mean(max(rows·x − thresholds, 0)) as a linear program."""
    n, d = rows.shape
    bounds = constraints.get("bounds", [(None, None)] * d) + [(0, None)] * n
    equalities = (
        {"A_eq": [[*constraints["normalization"], *[0] * n]], "b_eq": [1]} if constraints else {}
    )
    inequalities = sparse.hstack([rows, -sparse.eye(n)])
    return optimize.linprog(
        [*costs, *[weight / n] * n], inequalities, thresholds, bounds=bounds, **equalities
    ).x[:d]


# The predefined problems.


@register_case
def build_least_squares(seed):
    x, y = resample_dataset("diabetes", seed, 10, scaled=False)
    rows = append_ones(x)
    optimal_x = np.linalg.lstsq(rows, y)[0]
    return problems.least_squares(x, y), lambda w: np.mean((rows @ w - y) ** 2) / 2, optimal_x


@register_case
def build_elastic_net(seed):
    x, y = generate_regression(seed)
    rows = append_ones(x)

    def compute_smooth_term(w):
        return np.mean((rows @ w - y) ** 2) / 2 + 0.005 * w[:4] @ w[:4]

    # Split each weight into its positive and negative parts.
    parts = run_slsqp(
        lambda z: compute_smooth_term(z[:5] - z[5:]) + 0.1 * (z[:4] + z[5:9]).sum(),
        np.zeros(10),
        bounds=[(0, None)] * 10,
    )
    problem = problems.least_squares(x, y, l1=0.1, l2=0.01)
    return problem, lambda w: compute_smooth_term(w) + 0.1 * abs(w[:4]).sum(), parts[:5] - parts[5:]


def build_logistic_losses(x, y):
    signed_rows = append_ones(x) * (1 - 2 * y)[:, None]
    return lambda w: np.logaddexp(0, signed_rows @ w)


@register_case
def build_logistic(seed):
    x, y = resample_dataset("breast_cancer", seed, 5)
    compute_losses = build_logistic_losses(x, y)

    def compute_value(w):
        return compute_losses(w).mean()

    return problems.logistic(x, y), compute_value, minimize_whitened(compute_value, x)


@register_case
def build_robust_logistic(seed):
    x, y = datasets.classification(get_row_count(seed), 4, condition=100, seed=seed)
    compute_losses = build_logistic_losses(x, y)

    def compute_value(w):
        return 0.5 * compute_log_mean_exp(compute_losses(w) / 0.5) + 0.005 * w[:4] @ w[:4]

    return (
        problems.robust_logistic(x, y, temperature=0.5, l2=0.01),
        compute_value,
        minimize_whitened(compute_value, x),
    )


@register_case
def build_multinomial_logistic(seed):
    x, y = resample_dataset("wine", seed, 2)

    def compute_value(w):
        scores = append_ones(x) @ w.reshape(3, 3)
        label_scores = scores[np.arange(len(y)), y]
        return np.mean(np.logaddexp.reduce(scores, axis=1) - label_scores) + 5e-4 * w[:6] @ w[:6]

    return (
        problems.multinomial_logistic(x, y, l2=1e-3),
        compute_value,
        minimize_whitened(compute_value, x, output_count=3),
    )


@register_case
def build_tilted(seed):
    x, y = generate_regression(seed)

    def compute_value(w):
        return compute_log_mean_exp(0.3 * (x @ w[:4] + w[4] - y) ** 2 / 2) / 0.3

    return problems.tilted(x, y, tilt=0.3), compute_value, minimize_whitened(compute_value, x)


@register_case
def build_group_robust(seed):
    x, y = generate_regression(seed)
    groups = np.arange(len(y)) % 3
    y = y + groups * x[:, 0]

    def compute_value(w):
        return 0.1 * compute_log_mean_exp(
            compute_group_means((x @ w[:4] + w[4] - y) ** 2 / 2, groups) / 0.1
        )

    return (
        problems.group_robust(x, y, groups, temperature=0.1),
        compute_value,
        minimize_whitened(compute_value, x),
    )


@register_case
def build_auc(seed):
    x, y = resample_dataset("breast_cancer", seed, 30)
    positives, negatives = x[y == 1], x[y == 0]
    mean_difference = positives.mean(axis=0) - negatives.mean(axis=0)
    covariance = np.cov(positives.T, bias=True) + np.cov(negatives.T, bias=True)
    optimal_x = np.linalg.solve(
        covariance + np.outer(mean_difference, mean_difference), mean_difference
    )
    return (
        problems.auc(x, y),
        lambda w: (1 - mean_difference @ w) ** 2 + w @ covariance @ w,
        optimal_x,
    )


@register_case
def build_bellman_residual(seed):
    mdp = datasets.random_mdp(get_row_count(seed), 4, states=10, seed=seed)
    feature_differences = mdp.features - 0.9 * mdp.next_features
    rows = np.column_stack(
        [compute_group_means(column, mdp.states)[mdp.states] for column in feature_differences.T]
    )
    rewards = compute_group_means(mdp.rewards, mdp.states)[mdp.states]
    optimal_x = np.linalg.lstsq(rows, rewards)[0]
    return problems.bellman_residual(*mdp), lambda w: np.mean((rows @ w - rewards) ** 2), optimal_x


@register_case
def build_projected_bellman_error(seed):
    mdp = datasets.random_mdp(get_row_count(seed), 4, states=10, seed=seed)
    features, row_count = mdp.features, len(mdp.rewards)
    whitening = np.linalg.inv(np.linalg.cholesky(features.T @ features / row_count))
    matrix = whitening @ features.T @ (features - 0.9 * mdp.next_features) / row_count
    target = whitening @ features.T @ mdp.rewards / row_count
    return (
        problems.projected_bellman_error(features, mdp.rewards, mdp.next_features, l2=0.02),
        lambda w: np.sum((matrix @ w - target) ** 2) + 0.01 * w @ w,
        np.linalg.solve(matrix.T @ matrix + 0.01 * np.eye(4), matrix.T @ target),
    )


def build_portfolio(seed, build, compute_risk):
    r = generate_returns(seed)
    return (
        build(r),
        lambda w: compute_risk(r @ w),
        minimize_on_simplex(lambda w: compute_risk(r @ w), 5),
    )


@register_case
def build_mean_variance(seed):
    return build_portfolio(seed, problems.mean_variance, lambda g: g.var() - g.mean())


@register_case
def build_mean_deviation(seed):
    return build_portfolio(seed, problems.mean_deviation, lambda g: g.std() - g.mean())


@register_case
def build_mean_semideviation(seed):
    def compute_value(g):
        return np.sqrt(np.mean(np.maximum(g.mean() - g, 0) ** 2)) - g.mean()

    return build_portfolio(seed, problems.mean_semideviation, compute_value)


@register_case
def build_entropic_risk(seed):
    return build_portfolio(seed, problems.entropic_risk, lambda g: compute_log_mean_exp(-g))


@register_case
def build_smoothed_cvar(seed):
    r = generate_returns(seed)

    def compute_value(x):
        return x[5] + 0.05 * np.logaddexp(0, (-r @ x[:5] - x[5]) / 0.05).mean() / 0.05

    return (
        problems.smoothed_cvar(r, smoothing=0.05),
        compute_value,
        minimize_on_simplex(compute_value, 5, free_count=1),
    )


def test_every_predefined_problem_has_case():
    assert set(problems.__all__) <= {parameter.id for parameter in CASES}


# Hand-written formulas.


def build_gain(r):
    return sf.Dataset(r=r)["r"] @ sf.Variable(r.shape[1], sf.Simplex())


def build_prediction(x, **columns):
    data = sf.Dataset(x=x, **columns)
    return data["x"] @ sf.Variable(x.shape[1]) + sf.Variable(), data


@register_case
def build_sharpe_ratio(seed):
    r = generate_returns(seed)
    g = build_gain(r)
    problem = sf.Problem(-sf.mean(g) / sf.sqrt(sf.mean((g - sf.mean(g)) ** 2)))
    # Regressing 1 on the returns gives the tangency portfolio.
    optimal_x = optimize.nnls(r, np.ones(len(r)))[0]
    return problem, lambda w: -(r @ w).mean() / (r @ w).std(), optimal_x / optimal_x.sum()


@register_case
def build_omega_ratio(seed):
    r = generate_returns(seed, row_count=100 + 10 * seed) - 0.1
    g = build_gain(r)
    problem = sf.Problem(-sf.mean(sf.maximum(g, 0)) / sf.mean(sf.maximum(-g, 0)))
    # The ratio is 1 + mean gain / mean loss, at any scale of the weights.
    constraints = {"normalization": r.mean(axis=0), "bounds": [(0, None)] * 5}
    optimal_x = minimize_hinge_loss(np.zeros(5), -r, np.zeros(len(r)), 1, **constraints)
    return problem, lambda w: np.maximum(r @ w, 0).sum() / np.minimum(r @ w, 0).sum(), optimal_x


@register_case
def build_rayleigh_quotient(seed):
    x, _ = resample_dataset("wine", seed, 6)
    x, w = x - x.mean(axis=0), sf.Variable(6)
    problem = sf.Problem(-sf.mean((sf.Dataset(x=x)["x"] @ w) ** 2) / sf.sum(w**2))
    return problem, lambda w: -np.mean((x @ w) ** 2) / (w @ w), np.linalg.svd(x, False)[2][0]


@register_case
def build_instrumental_variables(seed):
    """The mean is a vector, with an element for each instrument."""
    x, y = generate_regression(seed)
    rng = np.random.default_rng(seed)
    z = append_ones(x) @ rng.normal(size=(5, 8)) + rng.normal(size=(len(x), 8))
    prediction, data = build_prediction(x, y=y, z=z)
    problem = sf.Problem(sf.sum(sf.mean(data["z"] * (prediction - data["y"])) ** 2))
    jacobian, moments = z.T @ append_ones(x) / len(x), z.T @ y / len(x)
    optimal_x = np.linalg.lstsq(jacobian, moments)[0]
    return problem, lambda w: np.sum((jacobian @ w - moments) ** 2), optimal_x


@register_case
def build_worst_group_mean(seed):
    x, y = generate_regression(seed)
    groups = np.arange(len(y)) % 4
    y = y + groups * x[:, 0]
    prediction, data = build_prediction(x, y=y, group=groups)
    problem = sf.Problem(sf.mean((prediction - data["y"]) ** 2, by=data["group"]).max())

    def compute_losses(w):
        return compute_group_means((x @ w[:4] + w[4] - y) ** 2, groups)

    epigraph_constraint = {"type": "ineq", "fun": lambda z: z[5] - compute_losses(z)}
    optimal_x = run_slsqp(lambda z: z[5], [0, 0, 0, 0, 3, 100], constraints=epigraph_constraint)[:5]
    return problem, lambda w: compute_losses(w).max(), optimal_x


@register_case
def build_quantile_regression(seed):
    x, y = resample_dataset("diabetes", seed, 4, scaled=False)
    prediction, data = build_prediction(x, y=y)
    problem = sf.Problem(
        sf.mean(sf.maximum(0.2 * (prediction - data["y"]), 0.8 * (data["y"] - prediction)))
    )
    rows = append_ones(x)
    optimal_x = minimize_hinge_loss(-0.8 * rows.mean(axis=0), rows, y, 1)
    return (
        problem,
        lambda w: np.maximum(0.2 * (rows @ w - y), 0.8 * (y - rows @ w)).mean(),
        optimal_x,
    )


@register_case
def build_exact_cvar(seed):
    r = generate_returns(seed, row_count=100 + 10 * seed)
    g, t = build_gain(r), sf.Variable()
    problem = sf.Problem(t + 10 * sf.mean(sf.maximum(-g - t, 0)))
    constraints = {"normalization": [1] * 5 + [0], "bounds": [(0, None)] * 5 + [(None, None)]}
    optimal_x = minimize_hinge_loss(
        [0] * 5 + [1], -append_ones(r), np.zeros(len(r)), 10, **constraints
    )
    return problem, lambda x: x[5] + 10 * np.maximum(-append_ones(r) @ x, 0).mean(), optimal_x


@register_case
def build_poisson_regression(seed):
    x, y = resample_dataset("diabetes", seed, 5, scaled=False)
    prediction, data = build_prediction(x, y=y)

    def compute_value(w):
        return np.mean(np.exp(np.minimum(append_ones(x) @ w, 50)) - y * (append_ones(x) @ w))

    optimal_x = minimize_whitened(lambda w: compute_value(w) / 200, x)
    return (
        sf.Problem(sf.mean(sf.exp(prediction) - data["y"] * prediction)),
        compute_value,
        optimal_x,
    )


@register_case
def build_gaussian_likelihood(seed):
    x, y = resample_dataset("diabetes", seed, 5, scaled=False)
    (prediction, data), log_sigma = build_prediction(x, y=y), sf.Variable()
    problem = sf.Problem(
        log_sigma + sf.mean(((prediction - data["y"]) * sf.exp(-log_sigma)) ** 2) / 2
    )
    w, residual_sum = np.linalg.lstsq(append_ones(x), y)[:2]

    def compute_value(z):
        return z[6] + np.mean((append_ones(x) @ z[:6] - y) ** 2) * np.exp(-2 * z[6]) / 2

    return problem, compute_value, np.append(w, np.log(residual_sum / len(y)) / 2)


@register_case
def build_bounded_kelly(seed):
    r = generate_returns(seed) / 10
    gain = sf.Dataset(r=r)["r"] @ sf.Variable(5, sf.Box(-0.1, 0.3))

    def compute_value(w):
        return -np.log1p(r @ w).mean()

    optimal_x = run_slsqp(lambda w: 100 * compute_value(w), np.zeros(5), bounds=[(-0.1, 0.3)] * 5)
    return sf.Problem(-sf.mean(sf.log1p(gain))), compute_value, optimal_x


@register_case
def build_variance_penalised_loss(seed):
    x, y = datasets.classification(get_row_count(seed), 4, condition=100, seed=seed)
    prediction, data = build_prediction(x, sign=1 - 2 * y)
    loss, compute_losses = sf.softplus(data["sign"] * prediction), build_logistic_losses(x, y)
    problem = sf.Problem(sf.mean(loss) + 0.1 * sf.mean((loss - sf.mean(loss)) ** 2))

    def compute_value(w):
        return compute_losses(w).mean() + 0.1 * compute_losses(w).var()

    return problem, compute_value, minimize_whitened(compute_value, x)


@register_case
def build_density_ratio(seed):
    """Two datasets, one of them under a logarithm."""
    p, q = generate_returns(seed) + 0.5, generate_returns(seed + 100)
    w = sf.Variable(5, sf.Ball(0.5))
    normaliser = sf.log(sf.mean(sf.exp(sf.Dataset(q=q)["q"] @ w)))
    problem = sf.Problem(normaliser - sf.mean(sf.Dataset(p=p)["p"] @ w))

    def compute_value(w):
        return compute_log_mean_exp(q @ w) - (p @ w).mean()

    ball_constraint = {"type": "ineq", "fun": lambda w: 0.25 - w @ w}
    return (
        problem,
        compute_value,
        run_slsqp(compute_value, np.zeros(5), constraints=ball_constraint),
    )


@register_case
def build_geometric_median(seed):
    x, _ = resample_dataset("iris", seed, 4)
    problem = sf.Problem(sf.mean(sf.sqrt(sf.sum((sf.Dataset(x=x)["x"] - sf.Variable(4)) ** 2))))

    def compute_value(centre):
        return np.linalg.norm(x - centre, axis=1).mean()

    return problem, compute_value, run_slsqp(compute_value, x.mean(axis=0))


@pytest.mark.parametrize("build_case", CASES)
def test_solver_converges_to_optimum(build_case):
    for seed in SEEDS:
        problem, compute_value, optimal_x = build_case(seed)
        result, optimal_value = sf.minimize(problem, seed=seed), compute_value(optimal_x)
        initial_value = compute_value(sf.minimize(problem, steps=0).x)
        assert result.success, (seed, result.message)
        assert result.fun == pytest.approx(compute_value(result.x), rel=1e-10), seed
        assert abs(result.fun - optimal_value) <= 1e-6 * min(
            abs(optimal_value), initial_value - optimal_value
        ), seed
