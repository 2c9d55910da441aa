"""Arithmetic on natural logarithms, which avoids overflow."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def log(values: ArrayLike) -> Any:
    """Return the logarithm, with -inf and no warning for 0."""
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, np.float64))


def logsumexp(logarithms: ArrayLike) -> float:
    return float(np.logaddexp.reduce(np.asarray(logarithms), axis=None, initial=-np.inf))
