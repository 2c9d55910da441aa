"""Coresets: a few weighted rows whose risk approximates that of many rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from .._utils.types import Floats

# Relative to a unit diagonal. It bounds the effect of nearly collinear columns.
_RIDGE = 1e-6
# A sum of squares below this may have lost its precision to underflow.
_UNDERFLOW_THRESHOLD = 1e-200
# Calibration multiplies or divides a weight by at most this factor.
_MAX_CALIBRATION_FACTOR = 3.0
_SLOPE_MULTIPLES = (1, 2, 8)
# The fraction of a coreset that is reserved for the most extreme rows.
_REGRESSION_RESERVE, _CLASSIFICATION_RESERVE = 0.4, 0.1


class WeightedRows(NamedTuple):
    """Dense or CSR features, float targets or integer class indices, and positive weights."""

    features: Any
    targets: Any
    weights: Floats

    @property
    def row_count(self) -> int:
        return len(self.weights)

    @property
    def row_width(self) -> float:
        """The mean number of stored feature values in a row."""
        return float(self.features.size / self.row_count)

    def select(self, indices: Any) -> WeightedRows:
        return WeightedRows(*(array[indices] for array in self))

    def to_dense(self) -> WeightedRows:
        features = self.features.toarray() if sparse.issparse(self.features) else self.features
        return self._replace(features=np.asarray(features, np.float64))


class RowGradients(NamedTuple):
    """Each row's loss at a reference model, with the derivatives of the risk and of the loss."""

    losses: Floats
    # d(risk) / d(loss) per unit of row weight, up to a common factor.
    risk_factors: Floats
    # d(loss) / d(prediction), with one column per output.
    residuals: Floats


def concatenate_rows(*parts: WeightedRows) -> WeightedRows:
    features, targets, weights = zip(*parts, strict=True)
    if any(map(sparse.issparse, features)):
        stacked = sparse.vstack([sparse.csr_array(part) for part in features], format="csr")
    else:
        stacked = np.concatenate(features)
    return WeightedRows(stacked, np.concatenate(targets), np.concatenate(weights))


def build_moment_coreset(rows: WeightedRows) -> WeightedRows:
    """Return at most 2 (d + 1) synthetic rows with the same mean squared loss at every model."""
    values, total_weight = np.column_stack([rows.features, rows.targets]), rows.weights.sum()
    mean = rows.weights @ values / total_weight
    factor = np.linalg.qr((values - mean) * np.sqrt(rows.weights / total_weight)[:, None], "r")
    points = mean + math.sqrt(len(factor)) * np.vstack([factor, -factor])
    weights = np.full(len(points), total_weight / len(points))
    return WeightedRows(points[:, :-1], points[:, -1], weights)


def sample_coreset(
    rows: WeightedRows,
    gradients: RowGradients,
    size: int,
    rng: np.random.Generator,
) -> tuple[Any, Floats]:
    """Return the indices and the new weights of `size` of the dense `rows`.

    Importance sampling keeps the rows that matter at the reference model or could matter at a
    later one. Calibration then restores the risk's gradient and each class's feature means.
    """
    weights = rows.weights / rows.weights.sum()
    losses, risk_factors, residuals = gradients
    is_regression = rows.targets.dtype.kind == "f"
    strata = np.zeros(rows.row_count, int) if is_regression else rows.targets.astype(int)
    design = np.column_stack([np.ones(len(weights)), rows.features - weights @ rows.features])
    pseudoinverse = _solve_normal_equations(design, weights, np.eye(design.shape[1])) @ design.T
    leverages = np.einsum("ij,ji->i", design, pseudoinverse)
    gradient_norms = risk_factors * np.linalg.norm(residuals, axis=1) * np.sqrt(leverages)
    errors, margins = (
        np.sqrt(losses),
        np.sqrt(leverages * (weights @ losses) / (weights @ leverages)),
    )
    # The loss that a row can reach at a nearby model grows with its leverage.
    criteria = [errors, errors + margins, errors + 4 * margins, leverages]
    if is_regression:
        # In a regression that is sorted by the target, the least-squares slope keeps growing.
        predictions = design @ (pseudoinverse @ (weights * rows.targets))
        for multiple in _SLOPE_MULTIPLES:
            criteria += [
                multiple * predictions - rows.targets,
                rows.targets - multiple * predictions,
            ]
    order = np.argsort((-np.array(criteria)).argsort().argsort().min(axis=0))
    exceedances = np.empty_like(weights)
    exceedances[order] = np.cumsum(weights[order])
    class_balance = 1 / np.bincount(strata, weights)[strata]
    scores = (class_balance, leverages, gradient_norms, gradient_norms, 1 / exceedances)
    importances = weights * sum(score / (weights @ score or 1) for score in scores)
    # Under a large tilt, a single omitted row can dominate the risk.
    reserve = _REGRESSION_RESERVE if is_regression else _CLASSIFICATION_RESERVE
    importances[order[: int(reserve * size)]] = importances.sum()
    probabilities = _compute_inclusion_probabilities(importances, size)
    # Systematic sampling in this order balances the sample over the strata and the residuals.
    indices = _sample_systematically(probabilities, np.lexsort((residuals[:, 0], strata)), rng)

    indicators = strata[:, None] == np.arange(strata.max() + 1)
    multipliers = np.column_stack([indicators, risk_factors[:, None] * residuals])
    risk_terms = np.column_stack([risk_factors, risk_factors * losses])
    totals = np.append((weights[:, None] * multipliers).T @ design, weights @ risk_terms)
    products = multipliers[indices, :, None] * design[indices, None, :]
    sampled = np.column_stack([products.reshape(len(indices), -1), risk_terms[indices]])
    new_weights = weights[indices] / probabilities[indices]
    # The generalised regression estimator. Rows of probability 1 have no sampling variance.
    variances = new_weights**2 * (1 - probabilities[indices])
    errors = totals - new_weights @ sampled
    errors[np.abs(errors) <= _RIDGE * (new_weights @ np.abs(sampled))] = 0
    factors = 1 + variances / new_weights * (
        sampled @ _solve_normal_equations(sampled, variances, errors[:, None])[:, 0]
    )
    new_weights *= np.clip(factors, 1 / _MAX_CALIBRATION_FACTOR, _MAX_CALIBRATION_FACTOR)
    return indices, new_weights * (rows.weights.sum() / new_weights.sum())


def sample_rows(
    rows: WeightedRows, scores: Floats, size: int, rng: np.random.Generator
) -> WeightedRows:
    """Return `size` reweighted rows, drawn half by weight and half by weight times `scores`."""
    importances = rows.weights * (1 + scores / (np.average(scores, weights=rows.weights) or 1))
    probabilities = _compute_inclusion_probabilities(importances, size)
    indices = _sample_systematically(probabilities, np.lexsort((scores, rows.targets)), rng)
    return rows.select(indices)._replace(weights=(rows.weights / probabilities)[indices])


def thin_rows(rows: WeightedRows, size: int, rng: np.random.Generator) -> WeightedRows:
    """Return at most `size` reweighted rows of positive weight, in time linear in the row count."""
    if np.count_nonzero(rows.weights) <= size:
        return rows.select(np.flatnonzero(rows.weights))
    totals = np.cumsum(rows.weights)
    spacing = totals[-1] / size
    draws = np.searchsorted(totals, spacing * (np.arange(1, size + 1) - rng.random(size)))
    indices, counts = np.unique(np.minimum(draws, totals.argmax()), return_counts=True)
    return rows.select(indices)._replace(weights=spacing * counts)


def _sample_systematically(probabilities: Floats, order: Any, rng: np.random.Generator) -> Any:
    counts = np.floor(np.cumsum(np.append(rng.random(), probabilities[order])))
    return np.sort(order[np.diff(counts) > 0])


def _solve_normal_equations(matrix: Floats, weights: Floats, right_sides: Floats) -> Floats:
    scaled = matrix * np.sqrt(weights)[:, None]
    gram = scaled.T @ scaled
    is_significant = gram.diagonal() > _UNDERFLOW_THRESHOLD
    scales = np.sqrt(np.where(is_significant, gram.diagonal(), np.inf))[:, None]
    gram = gram / scales / scales.T + _RIDGE * np.eye(len(gram))
    factor = linalg.cho_factor(gram, check_finite=False)
    return np.asarray(linalg.cho_solve(factor, right_sides / scales, check_finite=False) / scales)


def _compute_inclusion_probabilities(importances: Floats, size: int) -> Floats:
    """Return ``minimum(1, c * importances)``, with c such that the sum is `size`."""
    remaining_totals = np.cumsum(np.sort(importances))[::-1][:size]
    return np.asarray(
        np.minimum(1, importances * np.max(np.arange(size, 0, -1) / remaining_totals))
    )
