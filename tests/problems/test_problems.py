"""Predefined problems compared with direct NumPy evaluation, and the synthetic datasets."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import logsumexp
from storm_fast import datasets, problems

N, D = 60, 4
FEATURES, TARGETS = datasets.regression(N, D, condition=10)
LABELS = datasets.classification(N, D, condition=10)[1]
RETURNS = datasets.returns(N, D)
ROW_WEIGHTS = np.random.default_rng(0).integers(0, 4, N)
PORTFOLIOS = [problems.mean_variance, problems.mean_deviation, problems.mean_semideviation]
parametrize_weights = pytest.mark.parametrize(
    "weights", [None, ROW_WEIGHTS], ids=["plain", "weighted"]
)


def repeat_by_weight(values, weights):
    return values if weights is None else np.repeat(values, weights)


def compute_central_differences(function, x, h=1e-6):
    return np.array([(function(x + e) - function(x - e)) / (2 * h) for e in h * np.eye(len(x))])


@parametrize_weights
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.3, 0), (0, 0.2), (0.3, 0.2)])
@pytest.mark.parametrize("name", ["least_squares", "logistic", "robust_logistic"])
def test_linear_model_value_and_gradient_match_numpy(name, l1, l2, intercept, weights):
    def compute_smooth_objective(x):
        prediction = FEATURES @ x[:D] + (x[D] if intercept else 0)
        ridge = l2 / 2 * np.sum(x[:D] ** 2)
        if name == "least_squares":
            return repeat_by_weight((prediction - TARGETS) ** 2, weights).mean() / 2 + ridge
        loss = repeat_by_weight(np.logaddexp(0, prediction) - LABELS * prediction, weights)
        if name == "logistic":
            return loss.mean() + ridge
        return 0.5 * logsumexp(loss / 0.5, b=1 / len(loss)) + ridge

    options = {"temperature": 0.5} if name == "robust_logistic" else {}
    y = TARGETS if name == "least_squares" else LABELS
    problem = getattr(problems, name)(
        FEATURES, y, intercept=intercept, l1=l1, l2=l2, row_weights=weights, **options
    )
    x = np.random.default_rng(1).standard_normal(D + intercept)
    assert problem.levels == (2 if name == "robust_logistic" else 1)
    assert [v.name for v in problem.variables] == ["weights", "intercept"][: 1 + intercept]
    assert_allclose(
        problem.value(x), compute_smooth_objective(x) + l1 * np.abs(x[:D]).sum(), rtol=1e-12
    )
    assert_allclose(
        problem.gradient(x), compute_central_differences(compute_smooth_objective, x), atol=1e-7
    )


@parametrize_weights
@pytest.mark.parametrize(
    ("build", "level_count", "risk"),
    [
        (problems.mean_variance, 2, np.var),
        (problems.mean_deviation, 3, np.std),
        (
            problems.mean_semideviation,
            3,
            lambda g: np.mean(np.minimum(g - g.mean(), 0) ** 2) ** 0.5,
        ),
    ],
)
def test_portfolio_value_and_gradient_match_numpy(build, level_count, risk, weights):
    def compute_expected(w):
        portfolio_returns = repeat_by_weight(RETURNS @ w, weights)
        return 0.7 * risk(portfolio_returns) - portfolio_returns.mean()

    problem = build(RETURNS, risk_aversion=0.7, row_weights=weights)
    w = np.array([0.1, 0.2, 0.3, 0.4])
    assert problem.levels == level_count
    assert_allclose(problem.value(w), compute_expected(w), rtol=1e-12)
    assert_allclose(
        problem.gradient(w), compute_central_differences(compute_expected, w), atol=1e-7
    )


GROUPS = np.random.default_rng(2).choice([-3, 4, 10], N)
NEXT_FEATURES = FEATURES[::-1].copy()


def compute_soft_maximum(values, temperature):
    return temperature * logsumexp(values / temperature, b=1 / len(values))


def compute_group_means(values, groups):
    return np.array([values[groups == label].mean() for label in np.unique(groups)])


def compute_softmax_loss(x, rows):
    logits = FEATURES[rows] @ x[:-3].reshape(D, 3) + x[-3:]
    label_logits = logits[np.arange(len(rows)), np.searchsorted([-3, 4, 10], GROUPS[rows])]
    return np.mean(logsumexp(logits, axis=1) - label_logits)


def compute_squared_loss(x, rows):
    return (FEATURES[rows] @ x[:D] + x[D] - TARGETS[rows]) ** 2 / 2


def compute_logistic_loss(x, rows):
    return np.logaddexp(0, (1 - 2 * LABELS[rows]) * (FEATURES[rows] @ x[:D] + x[D]))


def compute_pairwise_loss(x, rows):
    scores, is_positive = FEATURES[rows] @ x, LABELS[rows] == 1
    return np.mean((1 - np.subtract.outer(scores[is_positive], scores[~is_positive])) ** 2)


def compute_squared_bellman_error(x, rows):
    errors = TARGETS[rows] + (0.8 * NEXT_FEATURES[rows] - FEATURES[rows]) @ x
    counts = np.unique(GROUPS[rows], return_counts=True)[1]
    return np.average(compute_group_means(errors, GROUPS[rows]) ** 2, weights=counts)


def compute_tail_loss(x, rows):
    return x[D] + 0.2 * np.mean(np.logaddexp(0, (-RETURNS[rows] @ x[:D] - x[D]) / 0.2)) / 0.1


# The level count, the problem builder, and the expected objective on the selected rows.
PROBLEM_CASES = {
    "multinomial": (1, partial(problems.multinomial_logistic, labels=GROUPS), compute_softmax_loss),
    "tilted": (
        2,
        partial(problems.tilted, targets=TARGETS, tilt=-2),
        lambda *arguments: compute_soft_maximum(compute_squared_loss(*arguments), -0.5),
    ),
    "untilted": (
        1,
        partial(problems.tilted, targets=LABELS, tilt=0, loss="logistic"),
        lambda *arguments: compute_logistic_loss(*arguments).mean(),
    ),
    "group_robust": (
        2,
        partial(problems.group_robust, targets=TARGETS, groups=GROUPS, temperature=0.3),
        lambda x, rows: compute_soft_maximum(
            compute_group_means(compute_squared_loss(x, rows), GROUPS[rows]), 0.3
        ),
    ),
    "auc": (2, partial(problems.auc, labels=LABELS), compute_pairwise_loss),
    "bellman": (
        2,
        partial(
            problems.bellman_residual,
            rewards=TARGETS,
            next_features=NEXT_FEATURES,
            states=GROUPS,
            discount=0.8,
        ),
        compute_squared_bellman_error,
    ),
    "entropic": (
        2,
        partial(problems.entropic_risk, risk_aversion=4),
        lambda w, rows: compute_soft_maximum(-RETURNS[rows] @ w, 0.25),
    ),
    "cvar": (1, partial(problems.smoothed_cvar, confidence=0.9, smoothing=0.2), compute_tail_loss),
}


@parametrize_weights
@pytest.mark.parametrize("convert", [np.array, sparse.csc_array])
@pytest.mark.parametrize("name", PROBLEM_CASES)
def test_problem_value_and_gradient_match_numpy(name, convert, weights):
    level_count, build, compute_expected = PROBLEM_CASES[name]
    is_portfolio = name in ("entropic", "cvar")
    l1, l2 = (0, 0) if is_portfolio else (0.3, 0.2)
    penalties = {} if is_portfolio else {"l1": l1, "l2": l2}
    problem = build(
        convert(RETURNS if is_portfolio else FEATURES), row_weights=weights, **penalties
    )
    x, size = np.random.default_rng(1).standard_normal(problem.size), problem.variables[0].size

    def compute_smooth_objective(x):
        return compute_expected(x, repeat_by_weight(np.arange(N), weights)) + l2 / 2 * np.sum(
            x[:size] ** 2
        )

    assert problem.levels == level_count
    assert_allclose(
        problem.value(x), compute_smooth_objective(x) + l1 * np.abs(x[:size]).sum(), rtol=1e-12
    )
    assert_allclose(
        problem.gradient(x), compute_central_differences(compute_smooth_objective, x), atol=1e-6
    )


@pytest.mark.parametrize("build", PORTFOLIOS)
def test_portfolios_are_long_only_by_default(build):
    method = sf.SVMR(0.05, 0.2, 16)
    w = sf.minimize(build(RETURNS), method, steps=50)["weights"]
    assert w.min() >= 0
    assert_allclose(w.sum(), 1)
    w = sf.minimize(build(RETURNS, domain=sf.Simplex(total=2)), method, steps=50)["weights"]
    assert_allclose(w.sum(), 2)


def test_variance_is_accurate_with_large_mean():
    problem = problems.mean_variance(1e9 + np.array([[0.0], [1.0], [2.0]]))
    assert_allclose(problem.value([1.0]) + (1e9 + 1), 2 / 3, atol=1e-6)


def test_single_feature_accepts_vector_or_matrix():
    for features in (FEATURES[:, 0], FEATURES[:, :1]):
        value = problems.least_squares(features, TARGETS[:, None]).value([2.0, 1.0])
        assert_allclose(value, np.mean((2 * FEATURES[:, 0] + 1 - TARGETS) ** 2) / 2)


@pytest.mark.parametrize(
    "labels",
    [2 * LABELS - 1, LABELS == 1, LABELS.astype(int).tolist(), LABELS[:, None], pd.Series(LABELS)],
)
def test_label_encodings_are_equivalent(labels):
    x = np.linspace(-1, 1, D + 1)
    expected = problems.logistic(FEATURES, LABELS).value(x)
    assert_allclose(problems.logistic(FEATURES, labels).value(x), expected, rtol=1e-14)


@pytest.mark.parametrize("build", [problems.logistic, problems.robust_logistic])
@pytest.mark.parametrize("labels", [[1, 2, 1], [-1, 0, 1], [0, 0.5, 1], ["a", "b", "c"]])
def test_non_binary_labels_are_rejected(build, labels):
    with pytest.raises((ValueError, TypeError), match="labels"):
        build(FEATURES[:3], labels)


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("l1", lambda: problems.least_squares(FEATURES, TARGETS, l1=-1)),
        ("l2", lambda: problems.logistic(FEATURES, LABELS, l2=np.nan)),
        ("temperature", lambda: problems.robust_logistic(FEATURES, LABELS, temperature=0)),
        ("risk_aversion", lambda: problems.mean_variance(RETURNS, risk_aversion=-1)),
        ("targets", lambda: problems.least_squares(FEATURES, FEATURES)),
        ("loss", lambda: problems.tilted(FEATURES, TARGETS, loss="hinge")),
        ("both classes", lambda: problems.auc(FEATURES, LABELS, row_weights=LABELS)),
        ("two classes", lambda: problems.multinomial_logistic(FEATURES, np.ones(N))),
        ("integers|integers", lambda: problems.group_robust(FEATURES, TARGETS, TARGETS)),
        ("confidence", lambda: problems.smoothed_cvar(RETURNS, confidence=95)),
        ("next_features", lambda: problems.bellman_residual(FEATURES, TARGETS, TARGETS, GROUPS)),
        ("returns", lambda: problems.mean_deviation(np.ones((5, 2, 2)))),
    ],
)
def test_invalid_arguments_raise(message, build):
    with pytest.raises(ValueError, match=message):
        build()


def get_features(data):
    return data[0] if isinstance(data, tuple) else data


@pytest.mark.parametrize("build", [datasets.regression, datasets.classification, datasets.returns])
class TestSyntheticData:
    def test_condition_number(self, build):
        spectrum = np.linalg.eigvalsh(np.cov(get_features(build(50_000, 5, condition=1e3)).T))
        assert_allclose([spectrum[-1] / spectrum[0], spectrum.mean()], [1e3, 1], rtol=0.05)

    def test_seed_and_dtype(self, build):
        rows, float32_rows = (
            get_features(build(9, 3, dtype=t, seed=1)) for t in (np.float64, np.float32)
        )
        assert (rows.shape, float32_rows.dtype) == ((9, 3), np.float32)
        assert_allclose(float32_rows, rows, atol=1e-6)
        assert_array_equal(get_features(build(9, 3, seed=1)), rows)
        assert not np.allclose(get_features(build(9, 3, seed=2)), rows)

    @pytest.mark.parametrize("overrides", [{"n": 0}, {"condition": 0.5}, {"dtype": int}])
    def test_invalid_arguments_raise(self, build, overrides):
        with pytest.raises(ValueError, match=f"^{next(iter(overrides))} "):
            build(**{"n": 5, "d": 2, **overrides})


def test_regression_has_specified_signal_and_noise():
    features, targets = datasets.regression(50_000, 5, noise=0.5, condition=100)
    fit = features @ np.linalg.lstsq(features, targets, rcond=None)[0]
    assert_allclose([fit.std(), (targets - fit).std()], [1, 0.5], rtol=0.02)


def test_classification_follows_logistic_model():
    _, signal = datasets.regression(50_000, 3, noise=0)
    _, labels = datasets.classification(50_000, 3, separation=3)
    residual = labels - 1 / (1 + np.exp(-3 * signal))
    assert_allclose([residual.mean(), (residual * signal).mean()], 0, atol=0.006)


def test_random_mdp_has_consistent_states():
    features, rewards, next_features, states = datasets.random_mdp(2000, 3, states=7)
    state_features = np.array([features[states == state][0] for state in range(7)])
    assert_array_equal(features, state_features[states])
    assert {tuple(row) for row in next_features} <= {tuple(row) for row in state_features}
    assert_allclose([rewards[states == state].std() for state in range(7)], 0.1, rtol=0.2)
    assert_array_equal(
        np.unique(datasets.random_mdp(500, 3, states=7)[0], axis=0),
        np.unique(state_features, axis=0),
    )
