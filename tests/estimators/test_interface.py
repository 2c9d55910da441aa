import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from storm_fast.estimators import PortfolioOptimizer, RobustClassifier, RobustRegressor, _base

from tests.estimators.cases import (
    GROUPS,
    LABELS,
    RETURNS,
    WEIGHTS,
    X,
    Y,
    fit_in_chunks,
)
from tests.support.tail_risks import solve_min_cvar

RISKS = ["variance", "deviation", "semideviation", "entropic", "cvar", "evar"]
LINEAR_OPTIONS = [{}, {"l2": 0}, {"tilt": -0.5, "l1": 0.01}, {"tail": 0.5, "warm_start": True}]


@pytest.mark.parametrize(
    "estimator",
    [
        *(RobustRegressor(**options) for options in LINEAR_OPTIONS),
        *(RobustClassifier(**options) for options in LINEAR_OPTIONS[:2]),
        RobustClassifier(class_weight="balanced", tilt=0.5, fit_intercept=False),
        PortfolioOptimizer(),
        PortfolioOptimizer("cvar", min_weight=-0.5, warm_start=True),
        PortfolioOptimizer("evar", max_weight=0.8),
    ],
    ids=str,
)
def test_scikit_learn_estimator_checks(estimator):
    assert len(check_estimator(estimator, on_skip=None)) > 40


@pytest.mark.parametrize(
    ("model", "y", "grid", "expected"),
    [
        (RobustClassifier(tilt=0.1), LABELS[3], {"l2": [100, 0.001]}, 0.001),
        (RobustRegressor(tail=0.5), Y, {"l1": [100, 0]}, 0),
        (PortfolioOptimizer(), None, {"max_weight": [0.25, 1]}, 1),
    ],
)
def test_pipeline_in_parallel_grid_search(model, y, grid, expected):
    x = pd.DataFrame(X[:600] + np.array([1, 0, -1, -1]), columns=list("abcd"))
    pipeline = make_pipeline(StandardScaler(with_mean=False).set_output(transform="pandas"), model)
    grid = {f"{pipeline.steps[1][0]}__{name}": values for name, values in grid.items()}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2, error_score="raise")
    search.fit(x, y if y is None else y[:600])
    assert next(iter(search.best_params_.values())) == expected
    assert list(search.best_estimator_[-1].feature_names_in_) == list("abcd")


@pytest.mark.parametrize("class_weight", [None, {1: 5}])
@pytest.mark.parametrize("class_count", [2, 3])
def test_bagging_accepts_bootstrap_samples_without_rare_class(class_count, class_weight):
    y = (class_count - 1) * (Y[:300] > 3) * (class_count > 2)
    y[:2] = 1
    probabilities = [
        BaggingClassifier(model, 12, random_state=0).fit(X[:300], y).predict_proba(X[:300])
        for model in (
            RobustClassifier(l2=0.01, class_weight=class_weight),
            LogisticRegression(alpha=3, class_weight=class_weight),
        )
    ]
    assert_allclose(*probabilities, atol=0.02)


@pytest.mark.parametrize("class_count", [2, 3])
def test_class_with_zero_weight_is_never_predicted(class_count):
    y = LABELS[class_count][:500]
    class_weight = {y[0].item(): 0}
    model = RobustClassifier(l2=0.01, class_weight=class_weight).fit(X[:500], y)
    reference = LogisticRegression(alpha=0.01 * np.sum(y != y[0]), class_weight=class_weight)
    assert_allclose(model.predict_proba(X), reference.fit(X[:500], y).predict_proba(X), atol=0.01)


def test_calibration_corrects_tilted_probabilities():
    x, y, model = X[:1000], LABELS[2][:1000], RobustClassifier(tilt=2)
    calibrated_loss = log_loss(y, CalibratedClassifierCV(model, cv=2).fit(x, y).predict_proba(x))
    assert calibrated_loss < 1.02 * RobustClassifier().fit(x, y).objective_
    assert calibrated_loss < 0.8 * log_loss(y, model.fit(x, y).predict_proba(x))


CHANGED_VALUES = {
    "tilt": 0.7,
    "tail": 0.8,
    "smoothing": 0.5,
    "l1": 0.05,
    "l2": 0.05,
    "fit_intercept": False,
    "class_weight": {"yes": 3},
    "risk": "entropic",
    "risk_aversion": 3,
    "confidence": 0.7,
    "min_weight": 0.24,
    "max_weight": 0.26,
    "window": 50,
    "max_iter": 0,
}
# These do not change the optimum, so they need not change the result.
SOLVER_PARAMETERS = {"warm_start", "tol", "random_state", "threads", "device"}


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    "model",
    [
        *(
            estimator_type(**mode)
            for estimator_type in (RobustRegressor, RobustClassifier)
            for mode in ({}, {"tilt": 0.3}, {"tilt": -0.1}, {"tail": 0.6})
        ),
        *(PortfolioOptimizer(risk) for risk in RISKS),
    ],
    ids=str,
)
def test_every_parameter_changes_result_or_is_reported(model, method):
    x, y = RETURNS[:100] * 100, (LABELS[2] if isinstance(model, RobustClassifier) else Y)[:100]

    def fit_model(**parameters):
        changed = clone(model).set_params(**parameters)
        fitted = changed.fit(x, y) if method == "fit" else fit_in_chunks(changed, x, y, 100)
        return fitted.predict(x).tolist(), fitted.objective_, fitted.n_iter_

    unchanged_result, ignored_names = fit_model(), []
    for name in model.get_params().keys() - SOLVER_PARAMETERS:
        # `window` is documented to apply only to `partial_fit`.
        if getattr(model, name) == CHANGED_VALUES[name] or (name, method) == ("window", "fit"):
            continue
        try:
            if fit_model(**{name: CHANGED_VALUES[name]}) == unchanged_result:
                ignored_names.append(name)
        except (ValueError, UserWarning) as error:
            if name not in str(error) and not isinstance(error, ConvergenceWarning):
                raise
    assert not ignored_names
    with mock.patch.object(_base, "minimize", wraps=sf.minimize) as minimize:
        fit_model(random_state=7, threads=3, tol=1e-4)
    assert minimize.call_args.kwargs.items() >= {"seed": 7, "threads": 3, "tol": 1e-4}.items()


MODELS = [RobustRegressor(), RobustClassifier(), PortfolioOptimizer()]


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(
    ("frame_type", "names"),
    [
        (pd.DataFrame, [2001, 2002, 2003, 2004]),
        (pd.DataFrame, range(4)),
        (pd.DataFrame, "abcd"),
        (pl.DataFrame, "abcd"),
        (pa.table, "abcd"),
    ],
)
def test_reordered_columns_are_refused(model, frame_type, names):
    columns, y = list(zip(names, RETURNS.T, strict=True)), (Y[:500] > 3).astype(int)
    frame = pd.DataFrame(RETURNS) if names == range(4) else frame_type(dict(columns))
    fitted = clone(model).fit(frame, y)
    assert_allclose(fitted.predict(frame), clone(model).fit(RETURNS, y).predict(RETURNS))
    reordered = frame_type(dict(columns[::-1]))
    for method in (lambda x, _: fitted.predict(x), fitted.score, fitted.partial_fit):
        with pytest.raises(ValueError, match="same order"):
            method(reordered, y)


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table])
def test_large_integers_in_frame_are_read_as_in_array(frame_type):
    x = (X[:200, :2] * 1e17).astype(np.int64) + 1
    frame = frame_type({"a": x[:, 0], "b": x[:, 1]})
    expected = RobustRegressor().fit(x, Y[:200]).predict(x)
    assert_array_equal(RobustRegressor().fit(frame, Y[:200]).predict(frame), expected)


def test_null_in_arrow_dictionary_is_refused():
    valid, invalid = (pa.array([5, value, 7]).dictionary_encode() for value in (6, None))
    model = RobustRegressor().fit(pa.table({"a": valid}), valid)
    with pytest.raises(ValueError, match="missing value in row 1"):
        model.predict(pa.table({"a": invalid}))
    with pytest.raises(ValueError, match="missing value in row 1"):
        model.fit(pa.table({"a": valid}), invalid)


@pytest.mark.parametrize("dtype", ["string", "category", object])
def test_missing_group_or_class_is_refused_by_row(dtype):
    labels = pd.Series(GROUPS, dtype=dtype)
    expected = RobustRegressor(tilt=1).fit(X, Y, sample_group=GROUPS).coef_
    assert_array_equal(RobustRegressor(tilt=1).fit(X, Y, sample_group=labels).coef_, expected)
    labels[17] = pd.NA
    with pytest.raises(ValueError, match=r"sample_group .* row 17"):
        RobustRegressor().fit(X, Y, sample_group=labels)
    with pytest.raises(ValueError, match=r"y .* row 17"):
        RobustClassifier().fit(X, labels)


def test_estimators_pickled_by_first_release_predict_and_continue():
    with mock.patch.dict(sys.modules), mock.patch.dict(vars(sys.modules["storm_fast._problem"])):
        fixture = pickle.loads(Path(__file__).with_name("estimators-0.1.0.pickle").read_bytes())
    x, y = fixture["X"], fixture["y"]
    for model, expected in fixture["models"].values():
        assert_allclose(pickle.loads(pickle.dumps(model)).predict(x), expected)
        if isinstance(model, PortfolioOptimizer):
            assert model.partial_fit(x / 100).weights_ == pytest.approx(solve_min_cvar(x, 0.95))
            continue
        targets = model.predict(x) if isinstance(model, RobustClassifier) else y
        assert model.worst_case_weights(x, targets).sum() == pytest.approx(1)
        assert model.partial_fit(x, targets).score(x, targets) > 0.7


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        (RobustRegressor(tilt=1, tail=0.5), {}, "only one"),
        (RobustRegressor(tail=0), {}, "tail must be"),
        (RobustRegressor(l2=-1), {}, "l2 must be"),
        (RobustRegressor(tilt=-1), {"sample_group": GROUPS}, "sample_group requires"),
        (RobustRegressor(), {"sample_group": np.where(Y > 0, 1, np.nan)}, "missing value"),
        (RobustRegressor(), {"X": np.ma.masked_greater(X, 3)}, "masked element"),
        (RobustRegressor(), {"y": np.ma.masked_greater(Y, 3)}, "masked element"),
        (RobustRegressor(), {"X": pd.DataFrame({"age": np.where(Y > 0, 1, np.nan)})}, "'age'"),
        (RobustRegressor(), {"sample_weight": -WEIGHTS}, "negative"),
        (RobustClassifier(class_weight={"maybe": 2}), {"y": LABELS[2]}, "class_weight has keys"),
        (RobustClassifier(class_weight={"no": -1}), {"y": LABELS[2]}, "class_weight must"),
        (PortfolioOptimizer("median"), {}, "risk must be"),
        (PortfolioOptimizer(max_weight=0.1), {}, "no point satisfies"),
    ],
)
def test_invalid_input_raises_and_leaves_estimator_unfitted(model, overrides, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": Y} | overrides)
    with pytest.raises(NotFittedError):
        model.predict(X)
