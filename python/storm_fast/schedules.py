"""Settings that change during a run.

A method's `step`, `beta` and `batch` each take a number, a plain sequence of numbers or one of the
classes here. Element t of a schedule, counted from 0, is used for step t + 1.
"""

from __future__ import annotations

from dataclasses import dataclass

from ._utils.validation import check_finite, check_positive

__all__ = ["Adaptive", "PowerDecay"]


@dataclass(frozen=True)
class PowerDecay:
    """``initial * (1 + t / offset) ** -power`` at t = 0, 1, ...

    The value stays near `initial` for about `offset` steps and then falls like ``t ** -power``. As
    a `batch` it is rounded up, and a negative `power` makes it grow.
    """

    initial: float
    power: float
    offset: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "initial", check_positive("PowerDecay's initial", self.initial))
        object.__setattr__(self, "power", check_finite("PowerDecay's power", self.power))
        object.__setattr__(self, "offset", check_positive("PowerDecay's offset", self.offset))


@dataclass(frozen=True)
class Adaptive:
    """STORM's adaptive schedule (Cutkosky and Orabona, 2019).

    As `step` it gives ``eta = k / (w + S) ** (1 / 3)``, where S sums the squared norms of the batch
    gradients so far. Pass the same schedule as `beta` too, for ``beta = min(1, c * eta ** 2)``.
    """

    k: float
    w: float
    c: float

    def __post_init__(self) -> None:
        for name in ("k", "w", "c"):
            value = check_positive(f"Adaptive's {name}", getattr(self, name))
            object.__setattr__(self, name, value)
