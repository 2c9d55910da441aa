"""Detects columns that were passed as returns but hold prices, dates or missing-value codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data.device_rows import DeviceRows
from .._data.labels import Labels

_PREFIX_LENGTH = 32
# As in Kenneth French's data library.
_MISSING_VALUE_CODES = (-99.99, -999)
# mean(diff²) / variance is near 2 for returns, and near 6 / n for n steps of a random walk.
_MAX_LEVEL_RATIO, _MIN_RETURN_RATIO = 0.5, 1.0
_MIN_STEP_COUNT = 10
# With fewer rows or values, returns can resemble prices by chance.
MIN_SIGNIFICANT_ROW_COUNT, _MIN_VALUE_COUNT = 20, 8
# In any row order, no return always exceeds the range of the signed columns by this factor.
_MAX_SCALE_RATIO = 10
# A riskless rate is persistent too, but it is below this value or within the range of the returns.
_MAX_RATE, _RANGE_DEVIATIONS = 0.25, 3
# A gross return, 1 + r or 100 + r, has a mean within this fraction of its base, up to its noise.
_GROSS_BASES, _MAX_MEAN_RETURN = (1, 100), 0.02


def check_returns(returns: Any, labels: Labels | None) -> None:
    """Raise ValueError if a column of `returns` holds dates, prices or another level."""
    if (minimum := _find_minimum(returns)) in _MISSING_VALUE_CODES:
        row, index = np.unravel_index(np.asarray(returns).argmin(), returns.shape)
        raise ValueError(
            f"{_format_column(index, labels)} has {minimum:g} in row {row}, which is a code for a "
            "missing return; drop or fill it"
        )
    if not (returns[:_PREFIX_LENGTH].min(axis=0) >= 0).any():
        return
    returns = np.asarray(returns)
    minima, means = returns.min(axis=0), returns.mean(axis=0)
    for index in np.flatnonzero((minima > 18e6) & (minima < 22e6)):
        year_months, days = np.divmod(returns[:, index], 100)
        if np.isin(days, range(1, 32)).all() and np.isin(year_months % 100, range(1, 13)).all():
            raise ValueError(
                f"{_format_column(index, labels)} holds yyyymmdd dates, not returns; drop it or "
                "make it the index, as with read_csv(index_col=0)"
            )
    is_candidate = (minima >= 0) & (means > _MAX_RATE)
    if len(returns) < 2 or not is_candidate.any():
        return
    steps = np.diff(returns, axis=0)
    variances, squared_steps = returns.var(axis=0), np.square(steps).mean(axis=0)
    ranges = np.abs(means) + _RANGE_DEVIATIONS * np.sqrt(variances)
    is_return = (minima < 0) | (squared_steps > _MIN_RETURN_RATIO * variances)
    # A few sorted values that repeat are not a random walk.
    is_moving = np.count_nonzero(steps, axis=0) > max(len(steps) / 2, _MIN_STEP_COUNT)
    is_persistent = is_moving & (squared_steps < _MAX_LEVEL_RATIO * variances)
    is_level = is_persistent & (means > ranges.max(where=is_return, initial=0))
    if (minima < 0).any():
        is_level |= minima > _MAX_SCALE_RATIO * ranges[minima < 0].max()
    elif len(means) > 1 and minima.min() > _MAX_RATE:
        is_level |= _is_price_level(returns, means, variances)
    is_level &= is_candidate
    if is_level.any():
        index = is_level.argmax()
        raise ValueError(
            f"{_format_column(index, labels)} holds prices, dates or row numbers, not returns: it "
            f"has the mean {means[index]:.6g} and is never negative. "
            "Convert prices with pct_change().dropna(), and drop other such columns"
        )


def _find_minimum(returns: Any) -> float:
    """Return the minimum without float32's rounding error, and without copying rows from a GPU."""
    minimum = returns.array.min().get() if isinstance(returns, DeviceRows) else returns.min()
    return round(float(minimum), 4)


def _is_price_level(values: Any, means: Any, variances: Any) -> Any:
    """Flag, in any row order, the columns of positive `values` that are not gross returns."""
    margins = _RANGE_DEVIATIONS * np.sqrt(variances / len(values))
    base = min(_GROSS_BASES, key=lambda base: abs(np.log(np.median(means) / base)))
    # Over a long period the mean return is larger, and so is the deviation.
    tolerance = _MAX_MEAN_RETURN * base + np.sqrt(variances.max()) / 2
    # A table of whole numbers holds counts or scores, which are left to the caller.
    has_fractions = (values % 1).any()
    # A few returns in percent can all be large gains, but are unlikely to be nearly constant too.
    is_steady = values.size >= _MIN_VALUE_COUNT and (variances < (means / 10) ** 2).all()
    is_significant = has_fractions and (is_steady or len(values) >= MIN_SIGNIFICANT_ROW_COUNT)
    return is_significant & (np.abs(means - base) > tolerance + margins)


def _format_column(index: Any, labels: Labels | None) -> str:
    return f"column {index if labels is None else repr(labels.names[index])} of X"
