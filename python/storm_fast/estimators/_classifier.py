"""Logistic regression under a robust objective."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self, override

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import ClassifierTags, assert_all_finite
from sklearn.utils.multiclass import check_classification_targets

from .._data.device_arrays import to_host
from .._utils.formatting import format_value
from .._utils.types import Floats
from .._utils.validation import check_non_negative
from ._linear import LossSpec
from ._streaming import StreamingEstimator

_CLASS_PREFIX_LENGTH = 256


class RobustClassifier(ClassifierMixin, StreamingEstimator):  # type: ignore[misc]
    """Logistic regression, multinomial for three classes or more, under a robust objective::

        risk(loss) + l1 ‖coef‖₁ + l2 ‖coef‖² / 2

    By default the risk is the mean loss, and this is scikit-learn's `LogisticRegression` with
    ``alpha = l2 * n``. Under any other risk, `predict_proba` ranks rows but is not calibrated.

    Parameters
    ----------
    tilt
        The risk is ``log(mean(exp(tilt * loss))) / tilt``. A positive value is robust to a
        distribution shift toward high-loss rows, and a negative value downweights outliers.
    tail
        The risk is the mean loss of this fraction of the rows, those with the highest loss (CVaR).
    smoothing
        None for the exact tail risk, or the width of its smoothing, relative to the optimal
        mean-loss objective.
    l1, l2
        The penalty coefficients. The intercept is not penalised.
    fit_intercept
        Whether the model has an intercept.
    class_weight
        A mapping from class labels to multipliers of the row weights, or "balanced".
    tol, max_iter, random_state, threads, device
        The default solver's `tol`, `steps`, `seed`, `threads` and `device`: see `minimize`.
    warm_start
        Whether `fit` starts from the last fit's coefficients.

    Attributes
    ----------
    classes_
        The sorted labels, excluding those whose `sample_weight` is all 0 if two others remain.
    coef_, intercept_
        The coefficients and intercepts: one row for two classes, otherwise one row per class.
    objective_, n_iter_
        The objective value on the most recently fitted data, and the number of iterations.
    """

    def __init__(
        self,
        *,
        tilt: float = 0.0,
        tail: float = 1.0,
        smoothing: float | None = None,
        l1: float = 0.0,
        l2: float = 1e-4,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
        threads: int | None = None,
        device: str | None = None,
    ) -> None:
        self.tilt = tilt
        self.tail = tail
        self.smoothing = smoothing
        self.l1 = l1
        self.l2 = l2
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.threads = threads
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # The first tag is `poor_score`: without an intercept, no class can be predicted everywhere.
        tags.classifier_tags = ClassifierTags(not self.fit_intercept)
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, sample_group: Any = None) -> Self:
        """Fit to `X`, dense or sparse. A `sample_weight` of 2 is equivalent to a duplicated row.

        With `sample_group`, one label per row, `tilt` applies to the mean losses of the groups. At
        0 the groups have equal weight, and as `tilt` grows the risk tends to the largest group
        loss.
        """
        with self._restore_on_error():
            rows = self._prepare_fit_input(X, reset=True)
            y, weights = self._validate_targets(rows, y, sample_weight)
            active_labels = y if weights is None else y[weights > 0]
            # A bootstrap sample may give a rare class no weight.
            is_constant = weights is not None and (active_labels == active_labels[0]).all()
            self.classes_ = _find_classes(y if is_constant else active_labels)
            self._fit(rows, y, weights, sample_group)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the model with one chunk of a stream, to approximate `fit` on all its rows.

        The first call must pass all `classes`.
        """
        classes = to_host("classes", classes)
        is_first_call = not self.__sklearn_is_fitted__()
        if is_first_call and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        with self._restore_on_error():
            rows = self._prepare_fit_input(X, reset=is_first_call)
            y, weights = self._validate_targets(rows, y, sample_weight)
            if is_first_call:
                self.classes_ = _find_classes(np.asarray(classes))
            elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(f"classes={classes!r} differs from the earlier {self.classes_!r}")
            self._partial_fit(rows, y, weights)
        return self

    def decision_function(self, X: Any) -> Floats:
        """Return the score of each class or, for two classes, the log odds of the second."""
        scores = self._compute_predictions(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Any:
        """Return the most probable class of each row."""
        class_indices = _to_logits(self._compute_predictions(X)).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> Floats:
        """Return the probability of each of `classes_`."""
        return np.asarray(softmax(_to_logits(self._compute_predictions(X)), axis=1))

    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of `predict_proba`, computed without underflow."""
        return np.asarray(log_softmax(_to_logits(self._compute_predictions(X)), axis=1))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        return float(super().score(X, to_host("y", y), to_host("sample_weight", sample_weight)))

    @override
    def _get_loss_spec(self) -> LossSpec:
        class_count = len(self.classes_)
        return (
            LossSpec("logistic", None) if class_count == 2 else LossSpec("multinomial", class_count)
        )

    @override
    def _compute_losses(self, predictions: Floats, targets: Any) -> Floats:
        log_probabilities = log_softmax(_to_logits(predictions), axis=1)
        return np.asarray(-log_probabilities[np.arange(len(targets)), targets])

    @override
    def _compute_residuals(self, predictions: Floats, targets: Any) -> Floats:
        residuals = softmax(_to_logits(predictions), axis=1)
        residuals[np.arange(len(targets)), targets] -= 1
        return np.asarray(residuals[:, -predictions.shape[1] :])

    @override
    def _encode_targets(self, y: Any, weights: Any) -> tuple[Any, Any]:
        classes = self.classes_
        if len(classes) == 2:  # Comparison is several times faster than a binary search.
            codes = (y == classes[1]).view(np.int8)
            is_unknown = (y == classes[0]) == codes
        else:
            codes = np.searchsorted(classes[:-1], y)
            is_unknown = classes[codes] != y
        if weights is not None:
            is_unknown &= weights > 0
        if is_unknown.any():
            row = is_unknown.argmax()
            raise ValueError(f"y has {y[row]} in row {row}, which is not in classes {classes}")
        if self.class_weight is None or self._is_balanced():
            return codes, weights
        factors = self._get_class_weights(y)[codes]
        return codes, factors if weights is None else weights * factors

    @override
    def _balance_weights(self, targets: Any, weights: Any) -> Any:
        if not self._is_balanced():
            return weights
        class_totals = np.bincount(targets, weights)
        factors = 1 / np.where(class_totals > 0, class_totals, 1)[targets]
        return factors if weights is None else weights * factors

    def _is_balanced(self) -> bool:
        return isinstance(self.class_weight, str) and self.class_weight == "balanced"

    def _get_class_weights(self, y: Any) -> Floats:
        class_weight, classes = self.class_weight, self.classes_.tolist()
        if not isinstance(class_weight, Mapping):
            raise ValueError(
                f'class_weight must be a dict, "balanced" or None, not {format_value(class_weight)}'
            )
        # `y` may also have classes whose sample_weight is 0.
        extra_keys = class_weight.keys() - set(classes)
        if extra_keys and not class_weight.keys() >= set(classes) and extra_keys - set(y.tolist()):
            raise ValueError(
                f"class_weight has keys {list(class_weight)}, but the classes are {classes}"
            )
        return np.array(
            [check_non_negative("class_weight", class_weight.get(label, 1)) for label in classes]
        )

    @override
    def _set_coefficients(self, weights: Floats, intercept: Any) -> None:
        self.coef_ = np.array(weights.T, ndmin=2, order="C")
        # Softmax is invariant to a common shift of the intercepts, so centre them.
        self.intercept_ = intercept - intercept.mean() if intercept.ndim else np.array([intercept])


def _find_classes(y: Any) -> Any:
    # A membership test against the classes of a prefix is much faster than a full sort.
    classes = np.unique(y[:_CLASS_PREFIX_LENGTH])
    classes = np.union1d(classes, y[np.isin(y, classes, invert=True, kind="sort")])
    assert_all_finite(classes, input_name="y")
    # Duplicate the labels: scikit-learn treats mostly unique labels as a regression target.
    check_classification_targets(np.repeat(classes, 2))
    if len(classes) < 2:
        raise ValueError(f"a classifier needs two classes or more, but y has one class: {classes}")
    return classes


def _to_logits(scores: Floats) -> Floats:
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
