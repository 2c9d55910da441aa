"""SARAH-Compositional's parameters, as its Theorems 1 and 2 choose them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._methods.named import SARAHC
from .._methods.settings import MAX_STEP_COUNT
from .._utils.validation import check_integer, check_non_negative, check_positive
from ._constants import (
    Constants,
    check_constants,
    get_per_level,
)

# One inner value, inner Jacobian and outer gradient, each at two points.
_CALLS_PER_STEP = 6


@dataclass(frozen=True)
class SarahChoice:
    """Parameters for SARAH-Compositional, and the oracle complexity from its theorems.

    Attributes
    ----------
    step, period
        As in `SARAHC`.
    refresh
        The sample sizes of a refresh for the inner value, inner Jacobian and outer gradient.
    online
        Whether a refresh samples its rows. Otherwise it reads the full datasets.
    estimated
        Whether the parameters were computed from estimated constants.
    """

    step: float
    period: int
    refresh: tuple[int, int, int]
    online: bool
    estimated: bool

    def method(self) -> SARAHC:
        """Return the method with batch size 1. The theorems assume ``output="uniform"``."""
        return SARAHC(self.step, 1, self.period, self.refresh if self.online else None)

    def steps(self, gap: float, accuracy: float) -> int:
        """Return the step count for a mean squared gradient norm of ``accuracy ** 2``.

        The online guarantee is twice that value. `gap` is the initial optimality gap.
        """
        gap, accuracy = check_non_negative("gap", gap), check_positive("accuracy", accuracy)
        return math.ceil(2 * gap / self.step / accuracy / accuracy)

    def oracle_calls(self, steps: int) -> int:
        """Return the number of single-row value and derivative evaluations in `steps` steps."""
        steps = check_integer("steps", steps, 0, MAX_STEP_COUNT**2)
        refresh_count = -(-steps // self.period)
        return sum(self.refresh) * refresh_count + _CALLS_PER_STEP * (steps - refresh_count)


def sarah_finite_sum(inner_rows: int, outer_rows: int, constants: Constants) -> SarahChoice:
    """Period ``N / 3`` and step ``(6 N C) ** (-1/2)``, where ``N = 2 inner_rows + outer_rows``.

    ``C = M_g⁴ L_f² + M_f² L_g²`` comes from the `lipschitz` (M) and `level_smoothness` (L) of
    `constants`, for the inner level g and the outer level f.
    """
    m = check_integer("inner_rows", inner_rows, 1, MAX_STEP_COUNT)
    n = check_integer("outer_rows", outer_rows, 1, MAX_STEP_COUNT)
    return _build_choice((m, m, n), False, check_constants(constants))


def sarah_online(accuracy: float, constants: Constants) -> SarahChoice:
    """Choose parameters for the online setting, for a gradient norm of about `accuracy`, ε.

    A refresh draws ``3 H₁ M_g² L_f² / ε²``, ``3 H₂ M_f² / ε²`` and ``3 H₃ M_g² / ε²`` rows, and
    their sum replaces N in `sarah_finite_sum`. H₁ is the inner `value_noise` of
    `constants`, squared, and H₂ and H₃ are the inner and outer `jacobian_noise`, squared.
    """
    accuracy = check_positive("accuracy", accuracy)
    m_g, m_f = get_per_level(check_constants(constants), "lipschitz", 2).tolist()
    _, l_f = get_per_level(constants, "level_smoothness", 2).tolist()
    value_noise, _ = get_per_level(constants, "value_noise", 2).tolist()
    inner_noise, outer_noise = get_per_level(constants, "jacobian_noise", 2).tolist()
    ratios = [
        deviation / accuracy
        for deviation in (value_noise * m_g * l_f, inner_noise * m_f, outer_noise * m_g)
    ]
    sizes = [3 * ratio * ratio for ratio in ratios]
    if not sum(sizes) <= MAX_STEP_COUNT:
        raise ValueError(f"accuracy={accuracy:g} requires {sum(sizes):.1e} rows per refresh")
    # Round before `ceil`, so that floating-point error does not add a row.
    a, b, c = (max(1, math.ceil(round(size, 6))) for size in sizes)
    return _build_choice((a, b, c), True, constants)


def _build_choice(refresh: tuple[int, int, int], online: bool, constants: Constants) -> SarahChoice:
    m_g, m_f = get_per_level(constants, "lipschitz", 2).tolist()
    l_g, l_f = get_per_level(constants, "level_smoothness", 2).tolist()
    root_c = math.hypot(m_g * m_g * l_f, m_f * l_g)
    if not 0 < root_c < math.inf:
        raise ValueError(f"constants give sqrt(C) = {root_c}, which must be positive and finite")
    row_count = sum(refresh)
    step = 1 / (math.sqrt(6 * row_count) * root_c)
    return SarahChoice(step, row_count // 3, refresh, online, constants.estimated)
