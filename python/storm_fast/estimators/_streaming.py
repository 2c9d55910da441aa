"""`partial_fit` of the linear estimators: it fits the model to a bounded summary of the stream."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import issparse

from .._data.columns import validate_column
from .._modeling.dataset import Dataset
from ._coreset import (
    RowGradients,
    WeightedRows,
    build_moment_coreset,
    concatenate_rows,
    sample_rows,
    thin_rows,
)
from ._linear import AnchorTerm, LinearEstimator, VariableValues
from ._risk import Risk
from ._stream import MAX_ELEMENT_COUNT, Anchor, StreamSummary, compress_rows, get_coreset_size

# The attributes that are computed on first access after `partial_fit`.
_DEFERRED_ATTRIBUTES = ("coef_", "intercept_", "objective_", "n_iter_", "_risk")
# The bound on the number of feature values that `fit` stores for a later `partial_fit`.
_MAX_FIT_ELEMENT_COUNT = 1 << 18
# Fewer rows than this per coefficient do not represent a risk.
_MIN_ROWS_PER_COEFFICIENT = 8
# A sample is selected from at most this multiple of its size, which bounds the cost to `fit`.
_CANDIDATE_RATIO = 8


class _DeferredSolve:
    """The solve of one `partial_fit`. It never writes to the estimator, which may have changed."""

    def __init__(self, estimator: StreamingEstimator) -> None:
        self._type, self._state = type(estimator), vars(estimator).copy()

    @cached_property
    def attributes(self) -> dict[str, Any]:
        snapshot = object.__new__(self._type)
        snapshot.__dict__.update(self._state)
        snapshot._solve_stream()
        return {name: vars(snapshot)[name] for name in _DEFERRED_ATTRIBUTES}


class StreamingEstimator(LinearEstimator):
    _stream: StreamSummary
    # The initial point of the stream's solves. It does not depend on when attributes are read.
    _stream_start: VariableValues
    # The parameters of the last `partial_fit` that solved immediately.
    _stream_parameters: dict[str, Any] | None

    def __sklearn_is_fitted__(self) -> bool:
        return "_stream" in vars(self) or "coef_" in vars(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _DEFERRED_ATTRIBUTES and (solve := vars(self).get("_deferred_solve")):
                return solve.attributes[name]
            return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        deferred_names = _DEFERRED_ATTRIBUTES if "_deferred_solve" in vars(self) else ()
        return [*{*super().__dir__(), *deferred_names}]

    def __getstate__(self) -> Any:
        state = dict(super().__getstate__())
        solve = state.pop("_deferred_solve", None)
        return solve.attributes | state if solve else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_seen" in state:  # Version 0.1.0. Its stream continues as after `fit`.
            risk = self._risk
            if self.tail == 1:
                self.smoothing = None
            self._risk = Risk(risk.tilt, risk.tail, risk.smoothing, vars(risk)["unit"])
            self._reset_stream(self.__dict__.pop("_seen").state["weight"])

    def _fit(self, rows: Any, y: Any, weights: Any, sample_group: Any) -> None:
        targets, weights = self._encode_targets(y, weights)
        self._fit_rows(rows, targets, weights, sample_group)
        weights = np.ones(len(targets)) if weights is None else weights
        self._reset_stream(weights.sum())
        if sample_group is None and (issparse(rows) or isinstance(rows, np.ndarray)):
            self._stream = self._summarize_fit(WeightedRows(rows, targets, weights))

    def _summarize_fit(self, rows: WeightedRows) -> StreamSummary:
        """Return a summary from which `partial_fit` can continue with differently distributed rows.

        The anchor alone has no curvature or tail of its own.
        """
        coefficient_count = self.coef_.size + np.size(self.intercept_)
        size = 2 * (get_coreset_size(coefficient_count, self._get_oversampling()) or 0)
        row_width = coefficient_count if self._is_quadratic() else rows.row_width
        size = min(size, int(_MAX_FIT_ELEMENT_COUNT / max(row_width, 1)))
        anchor = self._stream.anchor
        if size < min(rows.row_count, _MIN_ROWS_PER_COEFFICIENT * coefficient_count):
            return self._stream
        is_complete = rows.row_count <= size
        if is_complete:
            sample = rows.select(np.flatnonzero(rows.weights))
        elif self.tilt or self.tail < 1:
            sample, is_complete = self._sample_by_risk(rows, size), True
        else:
            sample = thin_rows(rows, size, self._create_generator())
        if self._is_quadratic():
            sample = build_moment_coreset(sample.to_dense())
        assert anchor
        if is_complete:
            return StreamSummary().append(sample)
        return StreamSummary(anchor=anchor._replace(sample=sample))

    def _sample_by_risk(self, rows: WeightedRows, size: int) -> WeightedRows:
        """Return at most `size` reweighted rows, which favour those that determine the risk."""
        losses = self._compute_losses(self._predict_rows(rows.features), rows.targets)
        losses[rows.weights == 0] = -np.inf
        extreme_indices = np.argpartition(losses, -size // 4)[-size // 4 :]
        extreme_rows = rows.select(extreme_indices[rows.weights[extreme_indices] > 0])
        rows = rows._replace(weights=rows.weights.copy())
        rows.weights[extreme_indices] = 0
        rows = thin_rows(rows, _CANDIDATE_RATIO * size, rng := self._create_generator())
        if not rows.row_count:
            return extreme_rows
        gradients = self._compute_row_gradients(concatenate_rows(rows, extreme_rows))
        scores = gradients.risk_factors * np.linalg.norm(gradients.residuals, axis=1)
        size = min(size - extreme_rows.row_count, rows.row_count)
        sample = sample_rows(rows, scores[: rows.row_count], size, rng)
        return concatenate_rows(sample, extreme_rows)

    def _reset_stream(self, total_weight: float) -> None:
        """Replace the stream's rows, of `total_weight`, by the model that fits them."""
        self.__dict__.pop("_deferred_solve", None)
        anchor = self._create_anchor(total_weight, self.objective_) if total_weight else None
        self._stream = StreamSummary(anchor=anchor)
        self._stream_start, self._stream_parameters = anchor.values if anchor else {}, None

    def _create_anchor(self, weight: float, objective: float) -> Anchor:
        risk_value = objective - self._compute_penalty()
        return Anchor(weight, risk_value, self.l1, self.l2, self._get_fitted_values())

    def _partial_fit(self, rows: Any, y: Any, weights: Any) -> None:
        column = validate_column("X", rows)
        targets, weights = self._encode_targets(y, weights)
        weights = np.ones(len(targets)) if weights is None else weights
        chunk = WeightedRows(rows if issparse(rows) else column.values, targets, weights)
        # Indexing copies the rows, so the caller may reuse its buffers.
        chunk = chunk.select(np.flatnonzero(weights))
        class_count = self._get_loss_spec().class_count
        if "_stream" not in vars(self):
            output_shape = (class_count,) if class_count else ()
            coefficients = np.zeros((self.n_features_in_, *output_shape))
            self._set_coefficients(coefficients, np.zeros(output_shape))
            self._risk, self.objective_, self.n_iter_ = self._create_risk(), 0.0, 0
            self._reset_stream(0)
        if not chunk.row_count:
            return
        self._stream = stream = self._stream.append(chunk)
        for name in (*_DEFERRED_ATTRIBUTES, "_deferred_solve"):
            self.__dict__.pop(name, None)

        size = get_coreset_size(
            (self.n_features_in_ + 1) * (class_count or 1), self._get_oversampling()
        )
        is_full = stream.row_count >= 2 * size if size else stream.element_count > MAX_ELEMENT_COUNT
        parameters = {k: v for k, v in vars(self).items() if "_" not in (k[0], k[-1])}
        # Solving after each change of the parameters reports an invalid one in this call.
        if not is_full and parameters == self._stream_parameters:
            self._deferred_solve = _DeferredSolve(self)
            return
        stored_rows, objective = self._solve_stream()
        self._stream_start = self._get_fitted_values()
        if is_full and size:
            self._stream = stream.replace_rows(self._compress_rows(stored_rows, size))
        elif is_full:
            self._stream = self._merge_into_anchor(stored_rows, objective)
        self._stream_parameters = parameters

    def _is_quadratic(self) -> bool:
        return self._get_loss_spec().loss == "squared" and not self.tilt and self.tail == 1

    def _get_oversampling(self) -> float:
        """Return the factor on the coreset's size."""
        if self._is_quadratic():
            return 1 / 8  # Its coreset is small and exact.
        match self._get_loss_spec().loss:
            case "squared" if self.tilt > 0:
                return 3  # This risk is close to a maximum over the rows.
            case "logistic":
                return 2  # Two classes share one set of coefficients.
        return 1

    def _solve_stream(self) -> tuple[WeightedRows, float]:
        """Fit the model to the stream's summary. Return the stored rows, and their objective."""
        rows = concatenate_rows(*self._stream.parts)
        weights = self._balance_weights(rows.targets, rows.weights)
        data = Dataset(features=rows.features, targets=rows.targets, row_weights=weights)
        anchor = self._stream.anchor
        anchor_term = anchor and self._build_anchor_term(anchor, rows)
        self._minimize_risk(data, self._create_risk(), self._stream_start, anchor_term)

        chunk, objective = self._stream.parts[-1], self.objective_
        chunk_weights = weights[-chunk.row_count :]
        losses = self._compute_losses(self._predict_rows(chunk.features), chunk.targets)
        risk_value = self._risk.compute_value(losses, chunk_weights / chunk_weights.sum())
        self.objective_ = risk_value + self._compute_penalty()
        return rows, objective

    def _build_anchor_term(self, anchor: Anchor, new_rows: WeightedRows) -> AnchorTerm:
        """Model the risk of the anchor's rows by its value and gradient at their optimum.

        The curvature is that of the mean loss of the anchor's sample, or else of `new_rows`, as in
        a Bregman divergence.
        """
        fraction = anchor.weight / (anchor.weight + new_rows.weights.sum())
        rows, data, curvature = anchor.sample or new_rows, None, 1.0
        weights = self._balance_weights(rows.targets, rows.weights)
        if anchor.sample:
            data = Dataset(features=rows.features, targets=rows.targets, row_weights=weights)
        elif not self._is_quadratic():
            # Other rows give only a local model, so it decays once they outweigh the anchor.
            curvature = min(1, 2 * fraction) ** 2
        if self._get_loss_spec().loss == "squared" and self.tilt > 0:
            curvature *= 1 + 2 * self.tilt * max(anchor.risk_value, 0)  # 1 + tilt * residual²
        weights = curvature * weights / weights.sum()
        coefficients = anchor.values["weights"]
        predictions = rows.features @ coefficients + anchor.values["intercept"]
        residuals = weights[:, None] * self._compute_residuals(predictions, rows.targets)
        penalty_gradient = anchor.l1 * np.sign(coefficients) + anchor.l2 * coefficients
        loss_gradient = (rows.features.T @ residuals).reshape(coefficients.shape)
        slopes = {"weights": loss_gradient + penalty_gradient, "intercept": residuals.sum(axis=0)}
        offset = anchor.risk_value - weights @ self._compute_losses(predictions, rows.targets)
        for name, slope in slopes.items():
            offset += np.vdot(slope, anchor.values[name])
        return AnchorTerm(fraction, curvature, slopes, offset, data)

    def _compute_penalty(self) -> float:
        coefficients = self.coef_.ravel()
        return float(self.l1 * abs(coefficients).sum() + self.l2 * coefficients @ coefficients / 2)

    def _compress_rows(self, rows: WeightedRows, size: int) -> WeightedRows:
        gradients = None if self._is_quadratic() else self._compute_row_gradients(rows)
        return compress_rows(rows, gradients, size, self._create_generator())

    def _compute_row_gradients(self, rows: WeightedRows) -> RowGradients:
        predictions = self._predict_rows(rows.features)
        losses = self._compute_losses(predictions, rows.targets)
        weights = self._balance_weights(rows.targets, rows.weights)
        risk_weights = self._risk.compute_row_weights(losses, weights / weights.sum(), None)
        residuals = self._compute_residuals(predictions, rows.targets)
        return RowGradients(losses, risk_weights / rows.weights, residuals)

    def _merge_into_anchor(self, rows: WeightedRows, objective: float) -> StreamSummary:
        """Return a summary in which the fitted model and a sample represent all rows so far."""
        anchor, weight = self._stream.anchor, rows.weights.sum()
        if anchor:
            weight += anchor.weight
            rows = concatenate_rows(anchor.sample, rows) if anchor.sample else rows
        residuals = self._compute_residuals(self._predict_rows(rows.features), rows.targets)
        size = math.ceil(rows.row_count * MAX_ELEMENT_COUNT / rows.features.size)
        sample = sample_rows(
            rows, np.linalg.norm(residuals, axis=1), size, self._create_generator()
        )
        return StreamSummary(
            anchor=self._create_anchor(weight, objective)._replace(sample=sample),
            compression_count=self._stream.compression_count + 1,
        )

    def _create_generator(self) -> np.random.Generator:
        return np.random.default_rng([self._resolve_seed(), self._stream.compression_count])
