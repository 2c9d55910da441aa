import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from storm_fast.estimators import RobustClassifier, RobustRegressor

from tests.estimators.cases import (
    GROUPS,
    LABELS,
    TASKS,
    TRUE_COEFFICIENTS,
    WEIGHTS,
    N,
    X,
    Y,
    compute_objective,
    fit_in_chunks,
)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_mean_loss_classifier_matches_logistic_regression(class_count, class_weight):
    model = RobustClassifier(l2=0.01, class_weight=class_weight, tol=1e-13).fit(
        X, LABELS[class_count]
    )
    reference_model = LogisticRegression(
        alpha=0.01 * N, class_weight=class_weight, solver="newton-cg", tol=1e-10
    )
    reference_model.fit(X, LABELS[class_count])
    for name in ("coef_", "intercept_"):
        assert_allclose(
            getattr(model, name), getattr(reference_model, name), atol=1e-5, strict=True
        )
    assert_array_equal(model.predict(X[:200]), reference_model.predict(X[:200]))
    assert_allclose(model.predict_proba(X), reference_model.predict_proba(X), atol=1e-5)


def test_class_in_last_row_is_included_unless_weight_is_zero():
    y = np.append(LABELS[2][:-1], "rare")
    assert RobustClassifier().fit(X, y).classes_.tolist() == ["no", "rare", "yes"]
    assert RobustClassifier().fit(X, y, y != "rare").classes_.tolist() == ["no", "yes"]


def test_unscaled_features_converge_with_default_parameters():
    x, y = load_breast_cancer(return_X_y=True)
    reference_solution = LogisticRegression(
        alpha=1e-4 * len(y), solver="newton-cholesky", tol=1e-12
    ).fit(x, y)
    expected_objective = (
        log_loss(y, reference_solution.predict_proba(x))
        + 1e-4 * (reference_solution.coef_**2).sum() / 2
    )
    assert RobustClassifier().fit(x, y).objective_ == pytest.approx(expected_objective, abs=1e-6)


@pytest.mark.parametrize("convert", [np.array, sparse.csc_array, pd.DataFrame, pl.DataFrame])
def test_mean_loss_regressor_matches_ridge_and_elastic_net(convert):
    ridge = Ridge(alpha=0.1 * WEIGHTS.sum(), fit_intercept=False).fit(X, Y, WEIGHTS)
    model = RobustRegressor(l2=0.1, fit_intercept=False, tol=1e-13).fit(convert(X), Y, WEIGHTS)
    assert_allclose(model.predict(convert(X)), ridge.predict(X), atol=1e-5)
    elastic_net = ElasticNet(alpha=0.2, tol=1e-12).fit(X, Y)
    model = RobustRegressor(l1=0.1, l2=0.1, tol=1e-13).fit(convert(X), Y)
    assert_allclose(
        [*model.coef_, model.intercept_], [*elastic_net.coef_, elastic_net.intercept_], atol=1e-5
    )
    assert model.coef_[2] == 0


@pytest.mark.parametrize(("estimator_type", "y"), TASKS)
def test_sparse_input_matches_dense_in_fit_and_partial_fit(estimator_type, y):
    x = np.where(abs(X) > 1, X, 0)
    for fit_model in (
        lambda x: estimator_type(tol=1e-13).fit(x, y),
        lambda x: fit_in_chunks(estimator_type(), x, y[:300], 30),
    ):
        assert_allclose(fit_model(sparse.csr_array(x)).coef_, fit_model(x).coef_, atol=1e-5)


def compute_losses(point):
    return (X @ point[:4] + point[4] - Y) ** 2 / 2


@pytest.mark.parametrize(
    ("settings", "groups", "risk", "tolerance"),
    [
        ({"tilt": 0.2}, None, lambda z: special.logsumexp(0.2 * z, b=1 / N) / 0.2, 1e-5),
        ({"tail": 0.1}, None, lambda z: np.sort(z)[-N // 10 :].mean(), 1e-5),
        ({"tail": 0.1, "smoothing": 0.003}, None, lambda z: np.sort(z)[-N // 10 :].mean(), 1e-4),
        ({}, GROUPS, lambda z: pd.Series(z).groupby(GROUPS).mean().mean(), 1e-5),
        ({"tilt": 50}, GROUPS, lambda z: z[GROUPS == "small"].mean(), 1e-5),
    ],
)
def test_risk_minimum_matches_scipy(settings, groups, risk, tolerance):
    model = RobustRegressor(l2=0, **settings).fit(X, Y, sample_group=groups)
    reference_solution = optimize.minimize(
        lambda point: risk(compute_losses(point)), [*TRUE_COEFFICIENTS, 3]
    )
    assert (
        risk(compute_losses(np.append(model.coef_, model.intercept_)))
        < reference_solution.fun + tolerance
    )


@pytest.mark.parametrize(("estimator_type", "y"), TASKS)
@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        ({"tilt": 0.3}, None),
        ({"tilt": -0.3}, None),
        ({"tail": 0.6}, None),
        ({"tail": 0.6, "smoothing": 0.1}, None),
        ({"tilt": 2}, GROUPS),
    ],
)
def test_mean_loss_fit_with_worst_case_weights_matches_robust_fit(
    estimator_type, y, settings, groups
):
    robust_model = estimator_type(l2=0.01, tol=1e-13, **settings).fit(X, y, WEIGHTS, groups)
    worst_case_weights = robust_model.worst_case_weights(X, y, WEIGHTS, groups)
    assert worst_case_weights.sum() == pytest.approx(1)
    assert not worst_case_weights[WEIGHTS == 0].any()
    mean_loss_model = estimator_type(l2=0.01, tol=1e-13)
    assert_allclose(
        mean_loss_model.fit(X, y, worst_case_weights).coef_, robust_model.coef_, atol=2e-5
    )
    assert abs(mean_loss_model.fit(X, y, WEIGHTS).coef_ - robust_model.coef_).max() > 1e-3


def test_negative_tilt_downweights_outliers():
    is_outlier = np.arange(N) % 4 == 0
    y = 1e4 + np.where(is_outlier, 300 + 50 * X[:, 0], Y)
    model = RobustRegressor(tilt=-0.1).fit(X, y)
    assert_allclose([*model.coef_, model.intercept_], [*TRUE_COEFFICIENTS, 1e4 + 3], atol=0.1)
    assert model.worst_case_weights(X, y)[is_outlier].sum() < 1e-9


@pytest.mark.parametrize(("estimator_type", "y"), TASKS)
def test_warm_start_reduces_iterations_and_accepts_new_feature_count(estimator_type, y):
    model = estimator_type(warm_start=True).fit(X[:150], y[:150])
    cold_steps, cold_objective = model.n_iter_, model.objective_
    assert model.fit(X[:150], y[:150]).n_iter_ <= cold_steps
    assert model.set_params(max_iter=cold_steps).objective_ <= cold_objective
    with pytest.warns(ConvergenceWarning):
        assert model.set_params(max_iter=0, l2=1).fit(X[:150], y[:150]).coef_.any()
    model.set_params(max_iter=None).fit(X[:, :2], y)
    assert_allclose(model.coef_, clone(model).fit(X[:, :2], y).coef_, atol=5e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e8), (1e6, 0), (1e-8, 0)])
def test_tilted_fit_handles_extreme_target_scales(scale, shift):
    x, y = X[:500], scale * Y[:500] + shift
    mean_loss_model, tilted_model = (
        RobustRegressor(tilt=tilt, l2=0).fit(x, y) for tilt in (0, 0.1)
    )
    assert (
        abs(tilted_model.predict(x) - y).max() < 1.001 * abs(mean_loss_model.predict(x) - y).max()
    )


@pytest.mark.parametrize("tail", [0.2, 1e-4])
def test_tail_objective_is_exact_and_minimal(tail):
    x, y = X[:200] * [1, 100, 1, 0.01], Y[:200].round()
    model = RobustRegressor(tail=tail, l2=0).fit(x, y)
    assert model.objective_ == pytest.approx(compute_objective(model, x, y), rel=1e-12)
    # By weak duality, least squares under any feasible tail weights is a lower bound.
    weights = clone(model).set_params(tol=1e-12).fit(x, y).worst_case_weights(x, y)
    assert weights.max() <= (1 + 1e-6) / (200 * tail)
    residuals = Ridge(alpha=0).fit(x, y, weights).predict(x) - y
    assert model.objective_ == pytest.approx(weights @ residuals**2 / 2, rel=2e-6)
