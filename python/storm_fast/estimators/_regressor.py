"""Linear regression under a robust objective."""

from __future__ import annotations

from typing import Any, Self, override

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from .._data.device_arrays import to_host
from .._utils.types import Floats
from ._linear import LossSpec
from ._streaming import StreamingEstimator


class RobustRegressor(RegressorMixin, StreamingEstimator):  # type: ignore[misc]
    """Linear regression under a robust objective, with ``loss = (prediction − y)² / 2``::

        risk(loss) + l1 ‖coef‖₁ + l2 ‖coef‖² / 2

    By default the risk is the mean loss, and this is scikit-learn's `Ridge` with
    ``alpha = l2 * n``.

    Parameters
    ----------
    tilt
        The risk is ``log(mean(exp(tilt * loss))) / tilt``. A positive value upweights high-loss
        rows. A negative value downweights residuals much larger than ``1 / sqrt(-tilt)`` as
        outliers.
    tail, smoothing, l1, l2, fit_intercept, tol, max_iter, warm_start, random_state, threads, device
        As for `RobustClassifier`.

    Attributes
    ----------
    coef_, intercept_
        One coefficient per feature, and the scalar intercept.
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
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.threads = threads
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None, sample_group: Any = None) -> Self:
        """Fit to `X`, dense or sparse. The other arguments are as for `RobustClassifier.fit`."""
        with self._restore_on_error():
            rows = self._prepare_fit_input(X, reset=True)
            self._fit(rows, *self._validate_targets(rows, y, sample_weight), sample_group)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the model with one chunk of a stream, to approximate `fit` on all its rows."""
        with self._restore_on_error():
            rows = self._prepare_fit_input(X, reset=not self.__sklearn_is_fitted__())
            self._partial_fit(rows, *self._validate_targets(rows, y, sample_weight))
        return self

    def predict(self, X: Any) -> Floats:
        """Return ``X @ coef_ + intercept_``."""
        return self._compute_predictions(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R²."""
        return float(super().score(X, to_host("y", y), to_host("sample_weight", sample_weight)))

    @override
    def _get_loss_spec(self) -> LossSpec:
        return LossSpec("squared", None)

    @override
    def _compute_losses(self, predictions: Floats, targets: Any) -> Floats:
        return np.asarray((predictions - targets) ** 2 / 2)

    @override
    def _compute_residuals(self, predictions: Floats, targets: Any) -> Floats:
        return np.asarray(predictions - targets)[:, None]

    @override
    def _encode_targets(self, y: Any, weights: Any) -> tuple[Any, Any]:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), weights

    @override
    def _set_coefficients(self, weights: Floats, intercept: Any) -> None:
        self.coef_, self.intercept_ = weights.copy(), float(intercept)
