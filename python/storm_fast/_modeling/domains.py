"""Constraint sets for variables. The engine computes the exact projection onto each."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data.labels import (
    AxisLabels,
    LabeledArray,
    VariableLabels,
    align_to_variable,
    read_labeled_array,
    squeeze_frame,
)
from .._ir.variables import NO_BOUNDS, Constraint
from .._utils.validation import check_finite, check_positive, is_masked, to_rectangular_array

# Tolerance between a simplex's total and its summed bounds: 49 * (1 / 49) is below 1.
_RELATIVE_TOLERANCE = 1e-12

type Bound = ArrayLike | Mapping[Any, float | None] | None


class Domain(ABC):
    """A closed convex set for all the elements of one variable."""

    @abstractmethod
    def resolve(self, shape: tuple[int, ...]) -> Constraint:
        """Return the constraint for a variable of `shape`, or raise ValueError if infeasible."""


@dataclass(frozen=True)
class _LabeledBound:
    """An immutable copy of a series, frame or mapping."""

    values: tuple[Any, ...]
    axes: AxisLabels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype)

    def __repr__(self) -> str:
        labels = self.axes[0]
        return repr(dict(zip(labels.names, self.values, strict=True)) if labels else self.values)


class BoundedDomain(Domain):
    """A domain with elementwise bounds. It implements `DeferredDomain`."""

    lower: Bound
    upper: Bound

    @property
    def has_labels(self) -> bool:
        return isinstance(self.lower, _LabeledBound) or isinstance(self.upper, _LabeledBound)

    def get_bound_labels(self, shape: tuple[int, ...]) -> list[AxisLabels]:
        """Return the labels that each labelled bound has along the axes of `shape`."""
        bounds = [_read_bound(self, side) for side in ("lower", "upper")]
        return [
            ((None,) * len(shape) + bound.axes)[len(bound.axes) :]
            for bound in bounds
            if any(bound.axes)
        ]

    def resolve_labeled(self, shape: tuple[int, ...], labels: VariableLabels) -> Constraint:
        """Return the constraint for a variable of `shape` that has `labels`."""
        bounds = {
            side: align_to_variable(_read_bound(self, side), labels) for side in ("lower", "upper")
        }
        return replace(self, **bounds).resolve(shape)  # type: ignore[type-var]

    def _resolve_by_bound_labels(self, shape: tuple[int, ...]) -> Constraint:
        """With no data, the first labelled bound gives the order."""
        axes = zip(*self.get_bound_labels(shape), strict=True)
        return self.resolve_labeled(shape, [[*filter(None, labels)][:1] for labels in axes])


@dataclass(frozen=True)
class Box(BoundedDomain):
    """``lower <= x <= upper``, elementwise.

    A bound is a number or an array that broadcasts to the variable. A series, frame or mapping is
    aligned with the variable's labels. None or an infinite element leaves that side unbounded.
    """

    lower: Bound = None
    upper: Bound = None

    def __post_init__(self) -> None:
        _freeze_bounds(self)

    def resolve(self, shape: tuple[int, ...]) -> Constraint:
        if self.has_labels:
            return self._resolve_by_bound_labels(shape)
        return Constraint("box", 0.0, *_flatten_bounds(self, shape))


@dataclass(frozen=True)
class Simplex(BoundedDomain):
    """``sum(x) == total`` and ``lower <= x <= upper``, the sum being over every element.

    The default is the probability simplex, as for long-only portfolios. Bounds are as for `Box`,
    and a negative `lower` allows short positions. Array bounds must be feasible for `total`.
    """

    total: float = 1.0
    lower: Bound = 0.0
    upper: Bound = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", check_finite("a Simplex's total", self.total))
        if (bounds := _freeze_bounds(self)) is None:
            return
        lower, upper = bounds
        if lower.size > 1:
            self._check_total(lower, upper)
        elif not _has_feasible_length(self.total, lower.item(), upper.item()):
            raise ValueError(
                f"no point satisfies these Simplex bounds: no number of elements between "
                f"{lower.item()} and {upper.item()} can sum to the total {self.total}"
            )

    def resolve(self, shape: tuple[int, ...]) -> Constraint:
        if self.has_labels:
            return self._resolve_by_bound_labels(shape)
        lower, upper = _flatten_bounds(self, shape)
        self._check_total(lower, upper)
        return Constraint("simplex", self.total, lower, upper)

    def _check_total(self, lower: NDArray[np.float64], upper: NDArray[np.float64]) -> None:
        for side, bounds, sign in (("lower", lower, 1), ("upper", upper, -1)):
            with np.errstate(over="ignore", invalid="ignore"):
                bound_sum, tolerance = (
                    float(bounds.sum()),
                    float((_RELATIVE_TOLERANCE * np.abs(bounds)).sum()),
                )
            if sign * (bound_sum - self.total) > tolerance:
                raise ValueError(
                    f"no point satisfies these Simplex bounds: the {side} bounds of {bounds.size} "
                    f"elements sum to {bound_sum:.15g}, but the total is {self.total}"
                )


@dataclass(frozen=True)
class Ball(Domain):
    """``sqrt(sum(x ** 2)) <= radius``."""

    radius: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", check_positive("a Ball's radius", self.radius))

    def resolve(self, shape: tuple[int, ...]) -> Constraint:
        return Constraint("ball", self.radius, NO_BOUNDS, NO_BOUNDS)


@dataclass(frozen=True)
class L1Ball(Domain):
    """``sum(abs(x)) <= radius``."""

    radius: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", check_positive("an L1Ball's radius", self.radius))

    def resolve(self, shape: tuple[int, ...]) -> Constraint:
        return Constraint("l1ball", self.radius, NO_BOUNDS, NO_BOUNDS)


def _freeze_bounds(domain: BoundedDomain) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
    """Check the bounds, store them as floats or tuples, and return them in one shape.

    Returns None if they have labels, since they can be compared only after alignment.
    """
    kind = type(domain).__name__
    bounds = {side: _read_bound(domain, side) for side in ("lower", "upper")}
    for side, (values, axes) in bounds.items():
        if getattr(domain, side) is not None:
            frozen = _to_nested_tuples(values.tolist())
            object.__setattr__(domain, side, _LabeledBound(frozen, axes) if any(axes) else frozen)
    if domain.has_labels:
        return None
    lower, upper = (bound.values for bound in bounds.values())
    try:
        lower, upper = np.broadcast_arrays(lower, upper)
    except ValueError:
        raise ValueError(
            f"the bounds of a {kind} have shapes {lower.shape} and {upper.shape}, which differ"
        ) from None
    is_empty = (lower > upper) | (lower == math.inf) | (upper == -math.inf)
    if is_empty.any():
        index = int(is_empty.argmax())
        location = f" at element {index}" if is_empty.ndim else ""
        raise ValueError(
            f"no point satisfies these {kind} bounds: lower is {lower.flat[index]} "
            f"and upper is {upper.flat[index]}{location}"
        )
    return lower, upper


def _read_bound(domain: BoundedDomain, side: str) -> LabeledArray:
    name = f"the {side} bound of a {type(domain).__name__}"
    value = getattr(domain, side)
    if isinstance(value, _LabeledBound):
        return LabeledArray(np.asarray(value), value.axes)
    array = read_labeled_array(name, value)
    bound, axes = squeeze_frame(array) if array.values.shape[:1] == (1,) else array
    if bound.dtype == object:
        unbounded = -math.inf if side == "lower" else math.inf
        elements = [unbounded if element is None else element for element in bound.flat]
        bound = to_rectangular_array(name, elements).reshape(bound.shape)
    if bound.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, an array of numbers or None")
    if bound.size == 0:
        raise ValueError(f"{name} is empty")
    if np.isnan(bound).any() or is_masked(value):
        raise ValueError(f"{name} contains NaN or a masked element; use None or inf for no bound")
    return LabeledArray(bound.astype(np.float64), axes)


def _to_nested_tuples(nested: Any) -> Any:
    return tuple(map(_to_nested_tuples, nested)) if isinstance(nested, list) else nested


def _flatten_bounds(
    domain: BoundedDomain, shape: tuple[int, ...]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    def flatten_bound(side: str) -> NDArray[np.float64]:
        bound = _read_bound(domain, side).values
        try:
            return np.broadcast_to(bound, shape).flatten()
        except ValueError:
            raise ValueError(
                f"the {side} bound of a {type(domain).__name__} has shape {bound.shape}, "
                f"which does not fit a variable of shape {shape}"
            ) from None

    return flatten_bound("lower"), flatten_bound("upper")


def _has_feasible_length(total: float, lower: float, upper: float) -> bool:
    """Whether ``n * lower <= total <= n * upper`` for some integer n >= 1."""
    if total < 0:
        total, lower, upper = -total, -upper, -lower
    if total == 0 or upper <= 0:
        return lower <= total <= upper
    min_length = max(1.0, float(np.ceil(total / upper * (1 - _RELATIVE_TOLERANCE))))
    return lower <= 0 or min_length * lower <= total * (1 + _RELATIVE_TOLERANCE)
