"""The one-dimensional minimisations that define CVaR and EVaR.

They read the losses only through means, so they need no memory per row and run on any backend.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .._utils.types import Floats

THRESHOLD_COUNT = 32
# Losses are tied if they differ by this fraction of their magnitude.
_TIE_TOLERANCE = 1e-13
# If the tail ends exactly between two rows, rounding error must not decide which is selected.
_MASS_TOLERANCE = 1e-11
# Bounds on the temperature, relative to the standard deviation of the losses. At the lower one,
# EVaR is the maximum loss to 10 digits.
_MIN_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE = -27.0, 50.0
# Keeps the square of the reciprocal temperature finite if all losses are equal.
_MIN_STD = 1e-130


class Moments(NamedTuple):
    mean: float
    std: float


def find_quantile_bracket(
    compute_survival: Callable[[Floats], Floats], moments: Moments, tail: float, max_mass: float
) -> Floats:
    """Return the parameters (lower, upper, fraction) of an exact CVaR.

    `compute_survival` returns the fraction of the losses above each of `THRESHOLD_COUNT`
    thresholds. The bracket contains tied losses only, or a fraction of at most `max_mass`.
    """

    def compute_tolerance(magnitude: float) -> float:
        return _TIE_TOLERANCE * (magnitude + moments.std / 100) + sys.float_info.min

    if moments.std == 0:
        return np.array([moments.mean - compute_tolerance(abs(moments.mean)), moments.mean, tail])
    # By Chebyshev's inequality, the quantile is within this distance of the mean.
    radius = 2 * moments.std / math.sqrt(min(tail, 1 - tail)) + compute_tolerance(abs(moments.mean))
    bracket, survival = moments.mean + np.array([-radius, radius]), np.array([np.inf, 0.0])
    while survival[0] - survival[1] > max_mass:
        tolerance = compute_tolerance(np.abs(bracket).max())
        is_tie = not bracket[1] - bracket[0] > 2 * tolerance
        # The margin keeps rounding error from moving a tied loss out of the bracket.
        margin = tolerance if is_tie else 0.0
        thresholds = np.linspace(bracket[0] - margin, bracket[1] + margin, THRESHOLD_COUNT)
        fractions = compute_survival(thresholds)
        index = min(
            max(int(np.count_nonzero(fractions > tail * (1 + _MASS_TOLERANCE))), 1),
            THRESHOLD_COUNT - 1,
        )
        indices = [0, -1] if is_tie else [index - 1, index]
        bracket, survival = thresholds[indices], fractions[indices]
        if is_tie:
            break
    mass = survival[0] - survival[1]
    return np.append(bracket, (tail - survival[1]) / mass if mass > 0 else 0.0)


def find_temperature(compute_slope: Callable[[Floats], float], moments: Moments) -> Floats:
    """Return the parameters (offset, log temperature) of an exact EVaR.

    `compute_slope` returns the derivative of the Chernoff bound by the temperature at such
    parameters. It is increasing, and positive everywhere if EVaR is the maximum loss.
    """
    from scipy.optimize import brentq  # Deferred to reduce the package's import time.

    def create_parameters(log_ratio: float) -> Floats:
        return np.array([moments.mean, math.log(max(moments.std, _MIN_STD)) + log_ratio])

    @cache
    def compute_relative_slope(log_ratio: float) -> float:
        return compute_slope(create_parameters(log_ratio))

    current, step = 0.0, -1.0 if compute_relative_slope(0.0) > 0 else 1.0
    while _MIN_LOG_TEMPERATURE < current < _MAX_LOG_TEMPERATURE:
        previous, current = current, max(current + step, _MIN_LOG_TEMPERATURE)
        if compute_relative_slope(previous) * compute_relative_slope(current) <= 0:
            return create_parameters(brentq(compute_relative_slope, previous, current, xtol=1e-10))
        step *= 2
    return create_parameters(current)
