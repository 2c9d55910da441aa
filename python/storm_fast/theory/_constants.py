"""The constants that the theorems assume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._methods.settings import MAX_STEP_COUNT
from .._utils.formatting import format_value
from .._utils.types import Floats
from .._utils.validation import check_finite, check_integer, check_non_negative

# A scalar for all levels, or one value per level, innermost first.
type PerLevel = float | Sequence[float] | Floats

_PER_LEVEL_FIELDS = ("lipschitz", "level_smoothness", "value_noise", "jacobian_noise")


@dataclass(frozen=True)
class Constants:
    """The problem constants that the theorems assume. A bound requires only those that it uses.

    Those marked "per level" are a scalar for all levels, or a sequence with the innermost first.

    Parameters
    ----------
    lipschitz
        Per level: the largest norm of one row's Jacobian. This is L_g and L_f in Pan et al., and
        M_g and M_f for SARAH-Compositional.
    smoothness
        L, the Lipschitz constant of the objective's gradient. With one level it must hold for each
        row's gradient.
    strong_convexity
        μ, the objective's minimum curvature: 0 if it is only convex, and negative if it is not.
    level_smoothness
        Per level: the Lipschitz constant of one row's Jacobian. This is C_f in Pan et al., and L_g
        and L_f for SARAH-Compositional.
    value_noise, jacobian_noise
        Per level: the root-mean-square distance of one row's value, or Jacobian, from the mean over
        all rows. These are the σ's.
    estimated
        Whether the numbers were measured at a few points, and so may be too small. Every result
        that is computed from them inherits this flag.
    """

    lipschitz: PerLevel
    smoothness: float | None = None
    strong_convexity: float = 0.0
    level_smoothness: PerLevel | None = None
    value_noise: PerLevel | None = None
    jacobian_noise: PerLevel | None = None
    estimated: bool = False

    def __post_init__(self) -> None:
        for name in _PER_LEVEL_FIELDS:
            value = getattr(self, name)
            if value is not None or name == "lipschitz":
                object.__setattr__(self, name, check_non_negative_values(name, value))
        mu = check_finite("strong_convexity", self.strong_convexity)
        object.__setattr__(self, "strong_convexity", mu)
        if self.smoothness is not None:
            smoothness = check_non_negative("smoothness", self.smoothness)
            object.__setattr__(self, "smoothness", smoothness)
            if mu > smoothness:
                raise ValueError(f"strong_convexity, {mu:g}, is above smoothness, {smoothness:g}")


def get_per_level(constants: Constants, name: str, level_count: int) -> Floats:
    return broadcast_to_levels(name, get_required(constants, name), level_count)


def get_common_lipschitz(constants: Constants, level_count: int) -> float:
    """Return the single L_f of the K-level theorems, which also bounds level smoothness."""
    largest = get_per_level(constants, "lipschitz", level_count).max()
    if constants.level_smoothness is not None:
        largest = max(largest, get_per_level(constants, "level_smoothness", level_count).max())
    return float(largest)


def get_required(constants: Constants, name: str) -> Any:
    if getattr(constants, name) is None:
        raise ValueError(
            f"the constant {name} is required; pass it to Constants, or use estimate_constants"
        )
    return getattr(constants, name)


def check_constants(constants: Constants) -> Constants:
    if not isinstance(constants, Constants):
        raise TypeError(f"constants must be a theory.Constants, not {format_value(constants)}")
    return constants


def check_non_negative_values(name: str, value: Any) -> float | tuple[float, ...]:
    if np.ndim(value) == 0:
        return check_non_negative(name, value)
    return tuple(check_non_negative(f"{name}[{k}]", element) for k, element in enumerate(value))


def broadcast_to_levels(name: str, value: Any, level_count: int) -> Floats:
    values = check_non_negative_values(name, value)
    if isinstance(values, tuple) and len(values) != level_count:
        raise ValueError(f"{name} must be a scalar or have length {level_count}, not {len(values)}")
    return np.full(level_count, values, np.float64)


def check_row_counts(n: Any) -> list[int]:
    """Return `n` as one row count per level. A scalar denotes a single level."""
    counts = [check_integer("n", count, 1, MAX_STEP_COUNT) for count in (n if np.ndim(n) else [n])]
    if not counts:
        raise ValueError("n is an empty sequence")
    return counts
