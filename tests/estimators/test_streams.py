import pickle

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from storm_fast.estimators import RobustClassifier, RobustRegressor, _streaming

from tests.estimators.cases import (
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


def generate_stream(name, row_count=5000):
    """Return an estimator type, and features and targets that are not standardised."""
    rng = np.random.default_rng(1)
    z = rng.normal(size=(row_count, 5))
    signal, noise = z @ rng.normal(size=5), rng.normal(size=row_count)
    raw = (z @ rng.normal(size=(5, 5)) + 20) * [0.1, 1, 10, 100, 1000]
    match name:
        case "raw":
            return RobustRegressor, raw, signal + noise + 50
        case "shifted":
            return RobustRegressor, z, signal + noise + 8 * (rng.random(row_count) < 0.02)
        case "heavy tails":
            x = rng.standard_t(2, z.shape)
            return RobustRegressor, x, x @ rng.normal(size=5) + rng.standard_t(2.5, row_count)
        case "sparse":
            return RobustRegressor, sparse.csr_array(raw * (z > 1)), (z > 1) @ np.arange(5) + noise
        case "binary":
            return RobustClassifier, raw, 2 * signal + noise > 1
        case "multiclass":
            return RobustClassifier, np.exp(z), np.digitize(3 * signal + noise, [-1, 2])


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("raw", {}),
        ("raw", {"tilt": 5}),
        ("raw", {"tail": 0.05}),
        ("shifted", {"tilt": 1}),
        ("shifted", {"tilt": -0.3}),
        ("heavy tails", {"tilt": 0.1}),
        ("sparse", {"l1": 0.1}),
        ("sparse", {"tail": 0.2}),
        ("binary", {"l1": 0.01}),
        ("binary", {"tilt": 1}),
        ("binary", {"tail": 0.5}),
        ("multiclass", {}),
        ("multiclass", {"tilt": -0.2}),
    ],
)
def test_partial_fit_objective_is_within_five_percent_of_fit(name, settings, is_sorted):
    estimator_type, x, y = generate_stream(name)
    order = np.argsort(y, kind="stable") if is_sorted else np.arange(len(y))
    model = fit_in_chunks(estimator_type(**settings), x[order], y[order], 200)
    assert compute_objective(model, x, y) < 1.05 * clone(model).fit(x, y).objective_


def test_mean_loss_regression_stream_equals_ridge():
    _, x, y = generate_stream("raw")
    order, weights = np.argsort(y), 1 + WEIGHTS[: len(y)]
    model = fit_in_chunks(RobustRegressor(tol=1e-13), x[order], y[order], 300, weights[order])
    ridge = Ridge(alpha=1e-4 * weights.sum()).fit(x, y, weights)
    assert_allclose(model.predict(x), ridge.predict(x), atol=1e-5)


@pytest.mark.parametrize(("estimator_type", "y"), TASKS)
def test_single_row_chunks_from_reused_buffer_match_fit(estimator_type, y):
    model, buffer = estimator_type(tol=1e-12), np.empty((1, 4))
    classes = {"classes": np.unique(y)} if estimator_type is RobustClassifier else {}
    for index in range(100):
        buffer[0] = X[index]
        model.partial_fit(buffer, y[index : index + 1], **classes)
    assert_allclose(model.coef_, clone(model).fit(X[:100], y[:100]).coef_, atol=1e-4)


@pytest.mark.parametrize("fitted_row_count", [200, 2000, 2997])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("raw", {}), ("shifted", {"tilt": 1}), ("raw", {"tilt": -0.3}), ("binary", {"tail": 0.5})],
)
def test_partial_fit_continues_fit(name, settings, fitted_row_count):
    estimator_type, x, y = generate_stream(name, 3000)
    model = estimator_type(**settings).fit(x[:fitted_row_count], y[:fitted_row_count])
    model.partial_fit(x[fitted_row_count:], y[fitted_row_count:])
    assert compute_objective(model, x, y) < 1.05 * clone(model).fit(x, y).objective_


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("raw", {}),
        ("raw", {"tilt": 1}),
        ("shifted", {"tail": 0.1}),
        ("sparse", {"tail": 0.2}),
        ("multiclass", {}),
    ],
)
def test_partial_fit_continues_fit_after_distribution_shift(name, settings, is_weighted):
    estimator_type, x, y = generate_stream(name, 6000)
    order = np.argsort(y if estimator_type is RobustRegressor else x[:, 0], kind="stable")
    x, y, weights = x[order], y[order], np.arange(6000) % 3 if is_weighted else np.ones(6000, int)
    model = estimator_type(**settings).fit(x[:5000], y[:5000], weights[:5000])
    model.partial_fit(x[5000:], y[5000:], sample_weight=weights[5000:])
    rows = np.repeat(np.arange(6000), weights)
    expected = clone(model).fit(x, y, weights).objective_
    assert compute_objective(model, x[rows], y[rows]) < 1.05 * expected


def test_fit_stores_a_bounded_copy_and_no_rows_for_least_squares():
    _, x, y = generate_stream("raw", 20_000)
    assert len(pickle.dumps(RobustRegressor(tail=0.5).fit(x, y))) < x.nbytes / 10
    assert x[0].tobytes() not in pickle.dumps(RobustRegressor().fit(x[:100], y[:100]))
    buffer = x[:100].copy()
    model = RobustRegressor(tail=0.5).fit(buffer, y[:100])
    buffer[:] = 0
    model.partial_fit(x[100:200], y[100:200])
    expected = clone(model).fit(x[:200], y[:200]).objective_
    assert compute_objective(model, x[:200], y[:200]) == pytest.approx(expected, rel=1e-4)


def test_partial_fit_during_deferred_solve_is_not_overwritten(monkeypatch):
    model, solve = fit_in_chunks(RobustRegressor(), X, Y[:100], 50), RobustRegressor._solve_stream
    assert "coef_" in dir(model)

    def solve_with_concurrent_update(snapshot):
        monkeypatch.undo()
        model.partial_fit(X[100:150], Y[100:150])
        return solve(snapshot)

    monkeypatch.setattr(RobustRegressor, "_solve_stream", solve_with_concurrent_update)
    assert_allclose(model.coef_, clone(model).fit(X[:100], Y[:100]).coef_, atol=1e-4)
    assert_allclose(model.coef_, clone(model).fit(X[:150], Y[:150]).coef_, atol=1e-4)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("name", ["sparse", "binary", "multiclass"])
def test_stream_of_model_without_coreset_has_bounded_size(name, is_sorted, monkeypatch):
    monkeypatch.setattr(_streaming, "get_coreset_size", lambda *_: None)
    monkeypatch.setattr(_streaming, "MAX_ELEMENT_COUNT", 1500)
    estimator_type, x, y = generate_stream(name)
    order = np.argsort(y, kind="stable") if is_sorted else np.arange(len(y))
    model = fit_in_chunks(estimator_type(), x[order], y[order], 100)
    assert len(pickle.dumps(model)) < 100_000
    assert compute_objective(model, x, y) < 1.05 * clone(model).fit(x, y).objective_


@pytest.mark.parametrize("class_weight", ["balanced", {7: 0, 4: 3}])
def test_partial_fit_applies_class_weight(class_weight):
    order = np.argsort(-LABELS[3][:3000], kind="stable")
    x, y = X[order], LABELS[3][order]
    model = fit_in_chunks(RobustClassifier(class_weight=class_weight), x, y, 200)
    assert np.mean(model.predict(x) == clone(model).fit(x, y).predict(x)) > 0.97


def test_deferred_solve_uses_parameters_of_last_partial_fit():
    model = fit_in_chunks(RobustRegressor(), X, Y[:200], 50).set_params(l1=100)
    assert_allclose(model.coef_, RobustRegressor().fit(X[:200], Y[:200]).coef_, atol=1e-4)
    with pytest.raises(ValueError, match="l2 must be"):
        model.set_params(l2=-1).partial_fit(X[:5], Y[:5])
    with pytest.warns(ConvergenceWarning):
        model.set_params(l2=1, max_iter=0).partial_fit(X[:5], Y[:5])


@pytest.mark.parametrize("settings", [{"l1": 0.1}, {"tilt": 0.3}, {"tilt": -0.3}])
def test_partial_fit_reports_objective_of_last_chunk(settings):
    model = fit_in_chunks(RobustRegressor(**settings), X[:90], Y[:90], 30, WEIGHTS[:90])
    data = sf.Dataset(x=X[60:90], y=Y[60:90], row_weights=WEIGHTS[60:90])
    w, tilt = sf.Variable(4), model.tilt
    loss = (data["x"] @ w + model.intercept_ - data["y"]) ** 2 / 2
    risk = sf.log(sf.mean(sf.exp(tilt * loss))) / tilt if tilt else sf.mean(loss)
    problem = sf.Problem(risk + model.l1 * abs(w).sum() + model.l2 * (w @ w) / 2)
    assert model.objective_ == pytest.approx(problem.value(model.coef_))


def test_partial_fit_respects_sample_weight_and_handles_extreme_scales():
    is_corrupted = np.arange(N) // 100 % 2 == 1
    model = fit_in_chunks(
        RobustRegressor(), X, np.where(is_corrupted, -Y, Y), 100, np.where(is_corrupted, 1e-4, 1)
    )
    assert_allclose(model.coef_, TRUE_COEFFICIENTS, atol=0.15)
    assert fit_in_chunks(RobustRegressor(), 1e4 * X, Y + 1e6, 20).score(1e4 * X, Y + 1e6) > 0.6


def test_partial_fit_state_is_compact_picklable_and_unchanged_by_invalid_chunk():
    y = LABELS[3]
    uninterrupted = fit_in_chunks(RobustClassifier(tilt=0.5), X, y, 1000)
    interrupted = fit_in_chunks(RobustClassifier(tilt=0.5), X[:3000], y[:3000], 1000)
    with pytest.raises(ValueError, match="row 0, which is not in classes"):
        interrupted.partial_fit(X[:1], [99])
    with pytest.raises(ValueError, match="NaN"):
        interrupted.partial_fit(np.full((1, 4), np.nan), y[:1])
    assert len(pickle.dumps(interrupted)) < X[:1000].nbytes
    resumed = fit_in_chunks(pickle.loads(pickle.dumps(interrupted)), X[3000:], y[3000:], 1000)
    assert_array_equal(resumed.coef_, uninterrupted.coef_)
    assert not fit_in_chunks(resumed.set_params(l1=10), X, y, 1000).coef_.any()
