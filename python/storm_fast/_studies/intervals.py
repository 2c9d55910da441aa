"""Point estimates with confidence intervals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.types import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A point estimate `value`, its confidence interval (`low`, `high`) and its standard `error`.

    All four are scalars, or arrays of one shape; indexing an estimate indexes each of them. With a
    single repeat, `error` is NaN and the interval is unbounded.
    """

    value: Any
    low: Any
    high: Any
    error: Any

    def __float__(self) -> float:
        return float(self.value)

    def __getitem__(self, index: Any) -> Estimate:
        return Estimate(*(field[index] for field in vars(self).values()))

    __iter__ = None

    def __repr__(self) -> str:
        if np.ndim(self.value):
            return f"Estimate(value={self.value!r}, low=..., high=..., error=...)"
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


def estimate_mean(samples: Floats, confidence: float) -> Estimate:
    """Estimate the mean over axis 0, with Student's t interval."""
    mean, variance = _compute_mean_and_variance(samples)
    return _build_t_interval(mean, variance, len(samples) - 1, confidence)


def estimate_nonnegative_mean(samples: Floats, confidence: float) -> Estimate:
    """Estimate the mean of nonnegative `samples` over axis 0, with a log-scale interval."""
    return _to_log_scale_interval(estimate_mean(samples, confidence))


@np.errstate(over="ignore", invalid="ignore")
def estimate_root_mean_square(samples: Floats, confidence: float) -> Estimate:
    """Estimate the root mean square over axis 0, with a delta-method standard error."""
    mean_square = estimate_nonnegative_mean(samples**2, confidence)
    value = np.sqrt(mean_square.value)
    error = _divide_or_zero(mean_square.error, 2 * value)
    return Estimate(value, np.sqrt(mean_square.low), np.sqrt(mean_square.high), error)


@np.errstate(over="ignore", invalid="ignore")
def estimate_two_way_mean(samples: Floats, confidence: float) -> Estimate:
    """Estimate the mean of nonnegative `samples` over axes 0 and 1, two crossed random factors.

    Elements in the same row or column are dependent, so the variance is that of a two-way
    random-effects model, with Satterthwaite's degrees of freedom (dof).
    """
    row_count, column_count = samples.shape[:2]
    if min(row_count, column_count) < 2:
        flattened = samples.reshape(row_count * column_count, *samples.shape[2:])
        mean = estimate_nonnegative_mean(flattened, confidence).value
        return _to_log_scale_interval(_build_t_interval(mean, mean * np.nan, 0, confidence))
    row_means, column_means = samples.mean(1), samples.mean(0)
    mean, row_variance = _compute_mean_and_variance(row_means)
    column_variance = _compute_mean_and_variance(column_means)[1]
    residuals = samples - row_means[:, None] - column_means + mean
    residual_dof = (row_count - 1) * (column_count - 1)
    # Both marginal variances include the residual variance, so it is subtracted once.
    residual_variance = (residuals**2).sum((0, 1)) / (residual_dof * row_count * column_count)
    row_variance = np.maximum(row_variance, residual_variance)
    column_variance = np.maximum(column_variance, residual_variance)
    variance = row_variance + column_variance - residual_variance
    components = (
        (row_variance, row_count - 1),
        (column_variance, column_count - 1),
        (residual_variance, residual_dof),
    )
    inverse_dof = sum(
        _divide_or_zero(component, variance) ** 2 / component_dof
        for component, component_dof in components
    )
    dof = np.maximum(_divide_or_zero(1.0, inverse_dof), min(row_count, column_count) - 1)
    return _to_log_scale_interval(_build_t_interval(mean, variance, dof, confidence))


def estimate_max_mean(samples: Floats, confidence: float) -> Estimate:
    """Estimate the maximum of the column means of nonnegative `samples`.

    A maximum of sample means is biased upward, so the lower bound has a Bonferroni correction.
    """
    pointwise = estimate_nonnegative_mean(samples, confidence)
    simultaneous = estimate_nonnegative_mean(samples, 1 - (1 - confidence) / samples.shape[1])
    maximum = pointwise[np.argmax(pointwise.value)]
    return Estimate(maximum.value, simultaneous.low.max(), pointwise.high.max(), maximum.error)


def widen_zero_estimates(estimate: Estimate, is_random: Any) -> Estimate:
    """Remove the upper bound where `is_random` and all samples are 0, which shows no spread."""
    high = np.where((estimate.value == 0) & is_random, np.inf, estimate.high)[()]
    return Estimate(estimate.value, estimate.low, high, estimate.error)


def _compute_mean_and_variance(samples: Floats) -> tuple[Any, Any]:
    """Return the sample mean over axis 0 and the variance of that mean, or NaN if undefined."""
    undefined = np.full(samples.shape[1:], np.nan)[()]
    with np.errstate(invalid="ignore", over="ignore"):
        mean = samples.mean(0) if len(samples) else undefined
        return mean, samples.var(0, ddof=1) / len(samples) if len(samples) > 1 else undefined


def _build_t_interval(
    mean: Any, variance: Any, degrees_of_freedom: Any, confidence: float
) -> Estimate:
    from scipy.special import stdtrit

    error = np.sqrt(variance)
    margin = stdtrit(np.maximum(degrees_of_freedom, 1), (1 + confidence) / 2) * error
    margin = np.where(np.isnan(margin), np.inf, margin)
    with np.errstate(invalid="ignore"):
        return Estimate(mean, mean - margin, mean + margin, error)


def _to_log_scale_interval(estimate: Estimate) -> Estimate:
    """Make the interval symmetric in log space, which improves coverage for right-skewed data."""
    with np.errstate(over="ignore", invalid="ignore"):
        margin = estimate.high - estimate.value
        factor = np.exp(_divide_or_zero(margin, estimate.value))
        high = np.where(np.isinf(margin), np.inf, estimate.value * factor)[()]
        return Estimate(estimate.value, estimate.value / factor, high, estimate.error)


def _divide_or_zero(numerator: Any, denominator: Any) -> Any:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(denominator == 0, 0.0, np.divide(numerator, denominator))[()]
