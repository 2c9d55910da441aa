"""Generates the calls to source/prox.cuh for one variable."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._ir.variables import Constraint
from ..._utils.types import Floats

_PROJECTIONS = {
    "box": "project_box",
    "ball": "project_ball",
    "l1ball": "project_l1_ball",
    "simplex": "project_simplex",
}


def generate_prox_calls(
    x: str, size: str, constraint: Constraint, l1: Floats, add_constants: Callable[[Floats], str]
) -> list[str]:
    """Return the statements that apply the proximal operator to `x`.

    They require `RunGroup` and `step` in scope. `add_constants` stores an array and returns a C++
    pointer expression for it.
    """
    kind, extent, lower, upper = constraint
    weights = add_constants(l1) if l1.any() else None

    def format_call(function: str, *args: str) -> str:
        return f"prox::{function}<RunGroup>({', '.join([x, size, *args])});"

    def format_extent() -> str:
        return f"*({add_constants(np.array([extent]))})"

    if kind == "simplex" and (lower.any() or (upper < extent).any()):
        bounds = add_constants(lower), add_constants(upper)
        return [
            format_call(
                "project_bounded_simplex", format_extent(), *bounds, weights or "nullptr", "step"
            )
        ]
    calls = (
        [format_call("subtract_l1" if kind == "simplex" else "soft_threshold", weights, "step")]
        if weights
        else []
    )
    if kind == "box":
        calls.append(format_call(_PROJECTIONS[kind], add_constants(lower), add_constants(upper)))
    elif kind != "free":
        calls.append(format_call(_PROJECTIONS[kind], format_extent()))
    return calls
