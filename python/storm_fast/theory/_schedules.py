"""The schedules of Theorems 6 and 11, and the limits on the step and on β."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compiler.levels import MAX_LEVEL_COUNT
from .._methods.named import COVER, STORM, SVMR, Method
from .._utils.formatting import format_value
from .._utils.validation import check_integer, check_non_negative, check_positive
from ._constants import check_row_counts


@dataclass(frozen=True)
class Schedule:
    """A theorem's settings: ``minimize(problem, s.method(problem.levels), **s.arguments)``.

    They are intended for studying the theory, and converge slowly in practice.
    """

    steps: int
    step: float
    beta: float
    output: str
    mu: float | None = None

    def method(self, levels: int, radius: float | None = None) -> Method:
        """Return the method that the paper analyses for `levels` levels, with batch size 1."""
        return get_analysed_method(_check_level_count(levels))(
            self.step, self.beta, 1, radius=radius
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords `steps`, `output` and `mu` of `minimize` and the studies."""
        return {"steps": self.steps, "output": self.output, "mu": self.mu}


def convex_schedule(n: int | Sequence[int]) -> Schedule:
    """Theorem 6: ``T = n ** (5/2)`` steps with ``η = β = T ** (-4/5)``, and the mean iterate.

    `n` is the number of rows, or one row count per level, of which the maximum is used.
    """
    steps = round(max(check_row_counts(n)) ** (5 / 2))
    rate = steps ** (-4 / 5)
    return Schedule(steps, rate, rate, "average")


def strongly_convex_schedule(n: int | Sequence[int], mu: float) -> Schedule:
    """Theorem 11: ``T = n ** (7/6)`` steps with ``η = β = T ** (-6/7)``, and a weighted mean.

    `n` is as in `convex_schedule`, and `mu` is the objective's strong convexity. The theorem prints
    the exponent of η as -7/6 at more than one level, but its proofs use -6/7 throughout.
    """
    steps = round(max(check_row_counts(n)) ** (7 / 6))
    rate = steps ** (-6 / 7)
    return Schedule(steps, rate, rate, "weighted", check_positive("mu", mu))


def step_limit(
    levels: int, smoothness: float, strong_convexity: float = 0.0, *, method: type | None = None
) -> float:
    """The largest step for which the stability theorems are stated.

    With S = L + μ it is ``2 / (3 S)`` for STORM, ``1 / (4 S)`` for COVER and
    ``2 / (S K (K + 2))`` for SVMR. `method` is by default the one that the paper analyses for
    `levels` levels; pass `SVMR` for its limit at two levels.
    """
    levels = _check_level_count(levels)
    if method not in (None, SVMR, get_analysed_method(levels)):
        raise ValueError(
            f"the paper has no step limit for {format_value(method)} with levels={levels}"
        )
    curvature = check_non_negative("smoothness", smoothness)
    curvature += check_non_negative("strong_convexity", strong_convexity)
    coefficient = 1 / 4 if levels == 2 and method is not SVMR else 2 / (levels * (levels + 2))
    return coefficient / curvature if curvature else math.inf


def beta_limit(levels: int, lipschitz: float) -> float:
    """The β below which SVMR's estimator errors are analysed: ``min(1, 1 / (8 K Σ (2 L_f²)^k))``.

    The paper prints max where its proofs need min. No run enforces the limit, which decreases
    exponentially with `levels`: it is 1e-39 for ``levels=10, lipschitz=50``, and 0.0 on underflow.
    """
    return math.exp(
        compute_log_beta_limit(
            _check_level_count(levels), check_non_negative("lipschitz", lipschitz)
        )
    )


def compute_log_beta_limit(levels: int, lipschitz: float) -> float:
    return min(0.0, -math.log(8 * levels) - compute_log_amplification(levels, lipschitz))


def compute_log_amplification(levels: int, lipschitz: float) -> float:
    """The logarithm of the sum of ``(2 L_f²) ** k`` for k = 1..K."""
    if lipschitz == 0:
        return -math.inf
    factor = math.log(2) + 2 * math.log(lipschitz)
    return float(np.logaddexp.reduce(factor * np.arange(1, levels + 1)))


def get_analysed_method(levels: int) -> type[Method]:
    return {1: STORM, 2: COVER}.get(levels, SVMR)


def _check_level_count(levels: int) -> int:
    return check_integer("levels", levels, 1, MAX_LEVEL_COUNT)
