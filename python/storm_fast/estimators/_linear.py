"""Base class of the classifier and the regressor: a linear model under a risk measure."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_consistent_length, column_or_1d

from .._data.columns import encode_categories
from .._data.device_arrays import to_host
from .._data.frames import convert_series, read_series
from .._modeling.dataset import Dataset
from .._modeling.expression import Expression, Variable
from .._modeling.functions import mean, sum
from .._optimize.result import Result, Status, get_variable_specs
from .._problem.problem import Problem
from .._utils.types import Floats
from ..problems._terms import Loss, build_linear_loss, build_penalized_problem
from ._base import Estimator, merge_duplicate_rows, reject_masked, validate_sample_weight
from ._risk import Risk, resolve_tail_ties

# Continuation in the tilt: the ratio between stages, and the maximum stage count.
_TILT_FACTOR, _MAX_TILT_STAGES = 3.0, 20
# The largest tilt * mean loss that float64 resolves. The risk is then the maximum loss within 1e-7.
_MAX_RELATIVE_TILT = 1e7
_ZERO_LOG_LOSS = 1e-14

# Values of variables, by name.
type VariableValues = dict[str, Any]


class LossSpec(NamedTuple):
    loss: Loss
    # The number of classes under the multinomial loss.
    class_count: int | None


class AnchorTerm(NamedTuple):
    """The risk of the anchor's rows, ``curvature * mean(loss) - slopes · x + offset``."""

    # The anchor's fraction of the stream's total weight.
    fraction: float
    curvature: float
    slopes: VariableValues
    offset: float
    # The rows of the mean loss, or None for those of the risk.
    data: Dataset | None


class LinearEstimator(Estimator, ABC):
    tilt: float
    tail: float
    smoothing: float | None
    l1: float
    l2: float
    fit_intercept: bool
    warm_start: bool
    coef_: Floats
    intercept_: Any
    objective_: float

    @abstractmethod
    def _get_loss_spec(self) -> LossSpec: ...

    @abstractmethod
    def _compute_losses(self, predictions: Floats, targets: Any) -> Floats: ...

    @abstractmethod
    def _compute_residuals(self, predictions: Floats, targets: Any) -> Floats:
        """Return d(loss) / d(prediction), with one column per output."""

    @abstractmethod
    def _encode_targets(self, y: Any, weights: Any) -> tuple[Any, Any]:
        """Return `y` in the encoding that the loss requires, and the row weights."""

    def _balance_weights(self, targets: Any, weights: Any) -> Any:
        """Apply the weight factors that depend on all rows."""
        return weights

    @abstractmethod
    def _set_coefficients(self, weights: Floats, intercept: Any) -> None:
        """Set `coef_` and `intercept_`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def worst_case_weights(
        self, X: Any, y: Any, sample_weight: Any = None, sample_group: Any = None
    ) -> Floats:
        """Return the weight of each row in the fitted model's risk. The weights sum to 1.

        On the training data, a mean-loss fit with these as `sample_weight` gives the same model.
        Under a negative `tilt`, outliers have weights near 0.
        """
        rows = self._prepare_predict_input(X)
        targets, weights = self._encode_targets(*self._validate_targets(rows, y, sample_weight))
        weights = self._balance_weights(targets, weights)
        weights = np.ones(len(targets)) if weights is None else weights / weights.max()
        is_active, risk = weights > 0, self._risk
        groups = None if sample_group is None else _encode_groups(sample_group, risk, y)[is_active]
        predictions, targets = self._predict_rows(rows)[is_active], targets[is_active]
        losses = self._compute_losses(predictions, targets)
        probabilities = weights[is_active] / weights.sum()
        row_weights = risk.compute_row_weights(losses, probabilities, groups)
        if risk.is_exact_tail:
            residuals = self._compute_residuals(predictions, targets)
            gradients, penalty_gradient = self._compute_gradients(rows[is_active], residuals)
            row_weights = resolve_tail_ties(
                row_weights, probabilities / risk.tail, losses, gradients, penalty_gradient
            )
        weights[is_active] = row_weights
        return np.asarray(weights)

    def _compute_gradients(self, rows: Any, residuals: Floats) -> tuple[Any, Floats]:
        """Return the gradients of each row's loss and of the penalty, where that has one."""
        intercepts = np.full((len(residuals), 1), float(self.fit_intercept))
        design = sparse.hstack([sparse.csr_array(rows), intercepts], format="csr")
        blocks = [sparse.diags_array(residual) @ design for residual in residuals.T]
        coefficients = np.atleast_2d(self.coef_)
        penalty = np.pad(self.l1 * np.sign(coefficients) + self.l2 * coefficients, [(0, 0), (0, 1)])
        is_smooth = np.pad((coefficients != 0) | (not self.l1), [(0, 0), (0, 1)], constant_values=1)
        return sparse.hstack(blocks, format="csr")[:, is_smooth.ravel()], penalty[is_smooth]

    def _validate_targets(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        y = to_host("y", y)
        reject_masked("y", y)
        series = read_series(y)
        y = column_or_1d(y if series is None else convert_series("y", series), warn=True)
        if y.dtype == object:
            encode_categories("y", y)  # Names the row of a missing value.
        check_consistent_length(X, y)
        return y, validate_sample_weight(sample_weight, len(y))

    def _compute_predictions(self, X: Any) -> Floats:
        return self._predict_rows(self._prepare_predict_input(X))

    def _create_risk(self) -> Risk:
        risk = Risk(self.tilt, self.tail, self.smoothing)
        if self.smoothing is not None and self.tail == 1:
            self._warn(f"ignores smoothing={self.smoothing}, which applies only to a tail below 1")
        return risk

    def _fit_rows(self, rows: Any, targets: Any, weights: Any, sample_group: Any) -> None:
        risk = self._create_risk()
        groups = {}
        if sample_group is not None:
            groups["groups"] = _encode_groups(sample_group, risk, targets)
        if weights is not None and not weights.any():
            raise ValueError("every row has weight 0 after class_weight is applied")
        if not groups:
            rows, targets, weights = merge_duplicate_rows(rows, targets, weights)
        weights = self._balance_weights(targets, weights)
        data = Dataset(groups, features=rows, targets=targets, row_weights=weights)
        self._minimize_risk(data, risk, self._get_fitted_values() if self.warm_start else {})

    def _minimize_risk(
        self,
        data: Dataset,
        risk: Risk,
        initial_values: VariableValues,
        anchor_term: AnchorTerm | None = None,
    ) -> None:
        """Solve, and set the fitted attributes."""

        def solve_stage(risk: Risk, initial_values: VariableValues) -> Result:
            problem = self._build_problem(data, risk, anchor_term)
            return self._solve(
                problem, _build_point(problem, initial_values) if initial_values else None
            )

        def solve_mean_loss(
            risk: Risk, initial_values: VariableValues
        ) -> tuple[Risk, VariableValues]:
            result = solve_stage(Risk(), initial_values)
            return replace(risk, loss_scale=abs(result.fun) or 1.0), _get_variable_values(result)

        def solve_by_continuation(risk: Risk, values: VariableValues) -> Result:
            for stage in range(_MAX_TILT_STAGES, 0, -1):
                if abs(tilt := risk.tilt / _TILT_FACTOR**stage) * risk.loss_scale > 0.1:
                    values = _get_variable_values(solve_stage(Risk(tilt), values))
            return solve_stage(risk, values)

        # From a zero initial point, extreme target scales make tilt * loss lose all precision.
        needs_mean_loss_start = (
            risk.tilt > 0 and not initial_values and self._get_loss_spec().loss == "squared"
        )
        if needs_mean_loss_start or risk.tilt < 0 or risk.is_smoothed_tail:
            risk, initial_values = solve_mean_loss(risk, initial_values)
            initial_values["threshold"] = risk.threshold_scale
        # A negative tilt is nonconvex. Continuation from the mean-loss solution selects the local
        # minimum that fits the majority of the rows.
        result = (solve_by_continuation if risk.tilt < 0 else solve_stage)(risk, initial_values)
        if risk.tilt > 0 and result.status == Status.STALLED:
            risk, initial_values = solve_mean_loss(risk, initial_values)
            risk = replace(risk, tilt=min(risk.tilt, _MAX_RELATIVE_TILT / risk.loss_scale))
            result = solve_by_continuation(risk, initial_values)
        # Rows of one class have no minimiser to verify, but a log loss of 0 is the infimum.
        if self._get_loss_spec().loss == "squared" or not abs(result.fun) < _ZERO_LOG_LOSS:
            self._check_result(result, len(data))
        values = _get_variable_values(result)
        weights = values["weights"]
        self._set_coefficients(weights, values.get("intercept", np.zeros(weights.shape[1:])))
        self._risk, self.n_iter_, self.objective_ = risk, result.steps, result.fun

    def _predict_rows(self, features: Any) -> Floats:
        return np.asarray(features @ self.coef_.T + self.intercept_)

    def _build_problem(self, data: Dataset, risk: Risk, anchor_term: AnchorTerm | None) -> Problem:
        loss_name, class_count = self._get_loss_spec()
        variables: dict[str, Variable] = {}

        def build_loss(data: Dataset) -> Expression:
            return build_linear_loss(
                loss_name, data, "targets", self.fit_intercept, class_count, variables
            )[0]

        loss = build_loss(data)
        objective = risk.build_objective(loss, data["groups"] if "groups" in data.columns else None)
        if anchor_term:
            anchor_loss = loss if anchor_term.data is None else build_loss(anchor_term.data)
            anchor_risk = anchor_term.curvature * mean(anchor_loss) + anchor_term.offset
            for name, variable in variables.items():
                anchor_risk -= sum(anchor_term.slopes[name].reshape(variable.shape) * variable)
            objective = risk.combine(objective, anchor_risk, anchor_term.fraction)
        return build_penalized_problem(objective, variables["weights"], self.l1, self.l2)

    def _get_fitted_values(self) -> VariableValues:
        if not hasattr(self, "coef_"):
            return {}
        return {"weights": self.coef_.T, "intercept": self.intercept_}


def _get_variable_values(result: Result) -> VariableValues:
    return {str(spec.name): result[str(spec.name)] for spec in get_variable_specs(result)}


def _build_point(problem: Problem, values: VariableValues) -> VariableValues:
    """Build a point from `values`, with zeros where a value is missing or has another shape."""
    point = {}
    for variable in problem.variables:
        value = np.asarray(values.get(str(variable.name), ()))
        has_matching_shape = value.squeeze().shape == np.empty(variable.shape).squeeze().shape
        point[str(variable.name)] = (
            value.reshape(variable.shape) if has_matching_shape else np.zeros(variable.shape)
        )
    return point


def _encode_groups(sample_group: Any, risk: Risk, aligned_array: Any) -> Any:
    risk.check_supports_groups()
    _, codes = encode_categories("sample_group", to_host("sample_group", sample_group))
    check_consistent_length(aligned_array, codes)
    return codes
