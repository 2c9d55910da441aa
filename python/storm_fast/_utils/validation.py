"""Argument checks. Each takes the argument's name for its error message."""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


def check_finite(name: str, value: object) -> float:
    """Return `value` as a float. Booleans, NaN and infinities are rejected."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    return number


def check_positive(name: str, value: object) -> float:
    number = check_finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, not {value}")
    return number


def check_non_negative(name: str, value: object) -> float:
    number = check_finite(name, value)
    if number < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return number


def check_fraction(
    name: str, value: object, interval: Literal["[0, 1]", "[0, 1)", "(0, 1]", "(0, 1)"]
) -> float:
    number = check_finite(name, value)
    is_end_point = (number, interval[0]) == (0, "[") or (number, interval[-1]) == (1, "]")
    if not (0 < number < 1 or is_end_point):
        raise ValueError(f"{name} must be between 0 and 1, in {interval}, not {value}")
    return number


def resolve_timeout(max_time: object) -> float:
    """Return `max_time` in seconds. None means no limit."""
    return math.inf if max_time in (None, math.inf) else check_non_negative("max_time", max_time)


def check_integer(name: str, value: Any, lower: int, upper: int) -> int:
    """Return `value` as an int in [lower, upper]. Integral floats such as 1e6 are accepted."""
    if type(value) is int and lower <= value <= upper:
        return value
    is_integral = isinstance(value, int | np.integer) or check_finite(name, value).is_integer()
    if isinstance(value, bool) or not is_integral or not lower <= value <= upper:
        raise ValueError(f"{name} must be an integer from {lower} to {upper}, not {value}")
    return int(value)


def to_rectangular_array(name: str, source: Any) -> NDArray[Any]:
    try:
        return np.asarray(source)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths") from error


def check_update_target(name: str, array: Any, *, is_writable: bool) -> None:
    """Check a NumPy or CuPy array that a kernel changes in place."""
    if array.dtype.type not in (np.float64, np.float32):
        raise TypeError(f"{name} must contain float64 or float32, not {array.dtype}")
    if not is_writable:
        raise ValueError(f"{name} is changed in place, but it is read-only")


def check_update_source(name: str, array: Any, target: Any) -> None:
    """Check a NumPy or CuPy array that a kernel combines with `target`, the argument `v`."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must contain real numbers, not {array.dtype}")
    if array.shape != target.shape:
        raise ValueError(f"{name} has shape {array.shape}, but v has {target.shape}")


def check_unmasked(name: str, values: Any) -> None:
    if is_masked(values):
        raise ValueError(f"{name} has a masked element; replace it with .filled()")


def is_masked(values: Any) -> bool:
    # The attribute test avoids importing numpy.ma for ordinary values.
    has_mask = hasattr(type(values), "mask") and isinstance(values, np.ma.MaskedArray)
    return has_mask and bool(np.ma.is_masked(values))
