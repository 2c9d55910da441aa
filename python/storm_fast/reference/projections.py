"""Projections onto the domains, combined with an L1 penalty into one proximal operator."""

from __future__ import annotations

import bisect
from collections.abc import Callable

import numpy as np

from .._ir.variables import FREE, Constraint
from .._modeling.domains import Domain
from .levels import Array

type Prox = Callable[[Array, float], Array]  # Takes the point and the step size.


def build_prox(domain: Domain | Prox | None, size: int) -> Prox:
    if callable(domain):
        return domain
    constraint = FREE if domain is None else domain.resolve((size,))
    return lambda y, _: apply_prox(y, constraint)


def apply_prox(y: Array, constraint: Constraint, l1: Array | float = 0.0) -> Array:
    """Return the x in the domain that minimises ‖x − y‖² / 2 + Σ l1ᵢ |xᵢ|."""
    kind, size, lower, upper = constraint
    if kind == "simplex":
        return _apply_simplex_prox(y, size, lower, upper, l1)
    x = _soft_threshold(y, l1)
    if kind == "box":
        return np.clip(x, lower, upper)
    if kind == "ball" and (norm := float(np.linalg.norm(x))) > size:
        return x * (size / norm)
    if kind == "l1ball" and np.abs(x).sum() > size:
        return np.copysign(_apply_simplex_prox(np.abs(x), size, 0.0, np.inf, 0.0), x)
    return x


def _soft_threshold(y: Array, threshold: Array | float) -> Array:
    return y - np.minimum(np.maximum(y, -threshold), threshold)


def _apply_simplex_prox(
    y: Array, total: float, lower: Array | float, upper: Array | float, l1: Array | float
) -> Array:
    """Return the box-constrained proximal point of y + shift that sums to `total`.

    The sum is nondecreasing and piecewise linear in the shift, so bisect the breakpoints and
    interpolate.
    """

    def compute_point(shift: float) -> Array:
        return np.minimum(np.maximum(_soft_threshold(y + shift, l1), lower), upper)

    breakpoints = np.unique(
        [bound + offset - y for bound in (lower, 0.0, upper) for offset in (-l1, l1)]
    )
    breakpoints = breakpoints[np.isfinite(breakpoints)]
    if not len(breakpoints):  # y itself is not finite.
        return y
    margin = 1 + np.abs(breakpoints).max()
    shifts = [breakpoints[0] - margin, *breakpoints.tolist(), breakpoints[-1] + margin]
    i = bisect.bisect_left(
        shifts, total, 1, len(shifts) - 1, key=lambda shift: compute_point(shift).sum()
    )
    lower_point, upper_point = compute_point(shifts[i - 1]), compute_point(shifts[i])
    sum_increase = float((upper_point - lower_point).sum())
    return (
        lower_point + (upper_point - lower_point) * float(total - lower_point.sum()) / sum_increase
        if sum_increase > 0
        else upper_point
    )
