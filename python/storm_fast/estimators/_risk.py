"""Risk measures that aggregate per-row losses, and their derivatives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq, lsq_linear
from scipy.special import expit, logit, logsumexp, softmax

from .._modeling.expression import Expression
from .._modeling.functions import mean, softplus, sum
from .._modeling.tail_risks import cvar
from .._utils.types import Floats
from .._utils.validation import check_finite, check_fraction, check_positive
from ..problems._terms import build_smoothed_cvar, build_tilted_mean, build_worst_group_loss

# Losses that are this close to the tail's threshold, relative to the risk, count as tied with it.
_TIE_TOLERANCE = 1e-3
# Beyond this many gradient entries, tied rows share their weight in proportion to sample_weight.
_MAX_TIE_ELEMENT_COUNT = 1 << 22


@dataclass(frozen=True)
class Risk:
    tilt: float = 0.0
    tail: float = 1.0
    smoothing: float | None = None
    # The typical loss magnitude. `smoothing` is relative to it.
    loss_scale: float = 1.0

    def __post_init__(self) -> None:
        check_finite("tilt", self.tilt)
        if self.smoothing is not None:
            check_positive("smoothing", self.smoothing)
        check_fraction("tail", self.tail, "(0, 1]")
        if self.tilt and self.tail < 1:
            raise ValueError(
                f"set only one of tilt and tail, not tilt={self.tilt}, tail={self.tail}"
            )

    @property
    def is_exact_tail(self) -> bool:
        return self.tail < 1 and self.smoothing is None

    @property
    def is_smoothed_tail(self) -> bool:
        return self.tail < 1 and self.smoothing is not None

    @property
    def _width(self) -> float:
        return (self.smoothing or 0) * self.loss_scale

    def check_supports_groups(self) -> None:
        if self.tilt < 0 or self.tail < 1:
            raise ValueError(
                "sample_group requires tilt >= 0 and tail=1, "
                f"not tilt={self.tilt}, tail={self.tail}"
            )

    @property
    def threshold_scale(self) -> float:
        """The scale at which the tail threshold needs the same step size as the coefficients."""
        return math.sqrt(self.loss_scale)

    def build_objective(self, loss: Expression, groups: Expression | None) -> Expression:
        if groups is not None:
            if self.tilt:
                return build_worst_group_loss(loss, groups, 1 / self.tilt)
            losses = mean(loss, by=groups)
            return sum(losses) / losses.size
        if self.is_smoothed_tail:
            scale = self.threshold_scale
            return scale * build_smoothed_cvar(loss / scale, 1 - self.tail, self._width / scale)
        if self.is_exact_tail:
            return cvar(loss, 1 - self.tail)
        return build_tilted_mean(loss, self.tilt)

    def combine(self, first: Expression, second: Expression, fraction: float) -> Expression:
        """Merge the risks of two sets of rows, of which the second has `fraction` of the weight."""
        if self.tilt <= 0:
            return (1 - fraction) * first + fraction * second
        first = first + math.log1p(-fraction) / self.tilt
        second = second + math.log(fraction) / self.tilt
        return second + softplus(self.tilt * (first - second)) / self.tilt

    def compute_value(self, losses: Floats, probabilities: Floats) -> float:
        """Evaluate the risk on `losses`. `probabilities` are positive and sum to 1."""
        if self.is_exact_tail:
            return float(self.compute_row_weights(losses, probabilities, None) @ losses)
        if self.is_smoothed_tail:
            threshold, width = self._find_threshold(losses, probabilities), self._width
            smoothed_excess = np.logaddexp(0, (losses - threshold) / width)
            return float(threshold + width * probabilities @ smoothed_excess / self.tail)
        if self.tilt:
            return float(logsumexp(self.tilt * losses + np.log(probabilities)) / self.tilt)
        return float(probabilities @ losses)

    def compute_row_weights(self, losses: Floats, probabilities: Floats, groups: Any) -> Floats:
        """Return d(risk) / d(loss) for each row. `probabilities` are positive and sum to 1."""
        if groups is not None:
            _, groups = np.unique(groups, return_inverse=True)
            within_group_weights = probabilities / np.bincount(groups, probabilities)[groups]
            group_losses = np.bincount(groups, within_group_weights * losses)
            weights = within_group_weights * softmax(self.tilt * group_losses)[groups]
        elif self.is_exact_tail:
            _, ranks = np.unique(-losses, return_inverse=True)
            masses = np.bincount(ranks, probabilities)
            tail_masses = np.clip(self.tail - (np.cumsum(masses) - masses), 0, masses)
            weights = probabilities * (tail_masses / masses)[ranks]
        elif self.is_smoothed_tail:
            threshold = self._find_threshold(losses, probabilities)
            weights = probabilities * self._compute_tail_membership(losses, threshold)
        else:
            weights = softmax(self.tilt * losses + np.log(probabilities))
        return np.asarray(weights / weights.sum())

    def _find_threshold(self, losses: Floats, probabilities: Floats) -> float:
        """Return the smoothed quantile of `losses` that the fraction `tail` of the rows exceeds."""
        width = self._width
        margin = width * (abs(logit(self.tail)) + 1) + 1e-9 * np.abs(losses).max()
        return float(
            brentq(
                lambda threshold: (
                    probabilities @ self._compute_tail_membership(losses, threshold) - self.tail
                ),
                losses.min() - margin,
                losses.max() + margin,
                xtol=1e-12 * width,
                maxiter=1000,
            )
        )

    def _compute_tail_membership(self, losses: Floats, threshold: float) -> Any:
        return expit((losses - threshold) / self._width)


def resolve_tail_ties(
    weights: Floats, max_weights: Floats, losses: Floats, gradients: Any, penalty_gradient: Floats
) -> Floats:
    """Reassign the tail `weights` of the rows at the threshold, to make the gradient vanish.

    At a minimum several rows are tied there, and their losses alone do not determine the weights.
    `gradients` is sparse, with the gradient of each row's loss.
    """
    is_tied = np.abs(losses - losses[weights > 0].min()) <= _TIE_TOLERANCE * (weights @ losses)
    tie_count = np.count_nonzero(is_tied)
    if tie_count < 2 or tie_count * gradients.shape[1] > _MAX_TIE_ELEMENT_COUNT:
        return weights
    # The unknowns are fractions of `max_weights`. The last equation preserves the total weight.
    bounds, tied_weight = max_weights[is_tied], weights[is_tied].sum()
    matrix = np.vstack([gradients[is_tied].toarray().T, np.ones(tie_count)]) * bounds
    fixed_gradient = gradients.T @ np.where(is_tied, 0, weights) + penalty_gradient
    scales = np.linalg.norm(matrix, axis=1)
    scales[scales == 0] = np.inf
    scales[-1] /= 100
    right_side = np.append(-fixed_gradient, tied_weight) / scales
    tied_weights = bounds * lsq_linear(matrix / scales[:, None], right_side, (0, 1), tol=1e-14).x
    weights = weights.copy()
    weights[is_tied] = tied_weights * (tied_weight / tied_weights.sum())
    return weights
