"""Repairs arrays that were unpickled from out-of-band buffers, which may be unaligned."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np


def realign_arrays(value: Any) -> Any:
    """Return `value` with a copy of each unaligned array, which the extension cannot read.

    It descends into tuples, lists, dicts and this package's objects, and updates the last in place.
    """
    if isinstance(value, np.ndarray):
        return value if value.flags.aligned else value.copy()
    if isinstance(value, tuple | list):
        items = [*map(realign_arrays, value)]
        if all(item is original for item, original in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        return {key: realign_arrays(item) for key, item in value.items()}
    is_package_object = type(value).__module__.startswith("storm_fast._")
    if is_package_object and not isinstance(value, Enum) and hasattr(value, "__dict__"):
        set_realigned_state(value, vars(value))
    return value


def set_realigned_state(instance: object, state: dict[str, Any]) -> None:
    """An implementation of `__setstate__`."""
    vars(instance).update(realign_arrays(state))
