"""Seeded synthetic data. For one seed, the float32 output is the rounded float64 output."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._utils.validation import check_non_negative

type Floats = NDArray[np.floating[Any]]

_BLOCK_ELEMENT_COUNT = 1 << 20


def regression(
    n: int,
    d: int,
    *,
    noise: float = 1.0,
    condition: float = 1.0,
    dtype: DTypeLike = np.float64,
    seed: int = 0,
) -> tuple[Floats, Floats]:
    """Features of shape (n, d), and targets x·w + noise·N(0, 1) of shape (n,).

    The features are Gaussian with mean variance 1, and `condition` is the condition number of their
    covariance. The true coefficient vector w gives x·w variance 1, and depends on the seed but not
    on n.
    """
    check_non_negative("noise", noise)
    rng, error_rng = np.random.default_rng(seed).spawn(2)
    features, signal = _sample_gaussian_rows(rng, n, d, condition, dtype)
    return features, (signal + noise * error_rng.standard_normal(n)).astype(dtype)


def classification(
    n: int,
    d: int,
    *,
    separation: float = 2.0,
    condition: float = 1.0,
    dtype: DTypeLike = np.float64,
    seed: int = 0,
) -> tuple[Floats, Floats]:
    """Features as in `regression`, and labels 0 or 1 with P(1) = sigmoid(separation·x·w)."""
    check_non_negative("separation", separation)
    rng, error_rng = np.random.default_rng(seed).spawn(2)
    features, signal = _sample_gaussian_rows(rng, n, d, condition, dtype)
    return features, (separation * signal > error_rng.logistic(size=n)).astype(dtype)


def returns(
    n: int, d: int, *, condition: float = 10.0, dtype: DTypeLike = np.float64, seed: int = 0
) -> Floats:
    """Returns of d assets over n periods, in percent, of shape (n, d).

    They are Gaussian with mean variance 1, and `condition` is the condition number of their
    covariance. Each asset's expected return lies between 0 and 0.2.
    """
    rng, mean_rng = np.random.default_rng(seed).spawn(2)
    rows, _ = _sample_gaussian_rows(rng, n, d, condition, dtype)
    rows += mean_rng.uniform(0, 0.2, d)
    return rows


class Transitions(NamedTuple):
    """One transition per row, in the order of `problems.bellman_residual`'s arguments."""

    features: Floats
    rewards: Floats
    next_features: Floats
    states: NDArray[np.int64]


def random_mdp(
    n: int, d: int, *, states: int = 50, dtype: DTypeLike = np.float64, seed: int = 0
) -> Transitions:
    """n transitions of a random Markov decision process under a fixed policy.

    Each state has d Gaussian features, a mean reward from 0 to 1, and five equally likely
    successors. A transition starts in a uniformly drawn state, and its reward has noise of standard
    deviation 0.1. The process depends on the seed but not on n.
    """
    if min(map(operator.index, (n, d, states))) < 1:
        raise ValueError(f"n, d and states must be at least 1, not {n}, {d} and {states}")
    process_rng, rng = np.random.default_rng(seed).spawn(2)
    state_features, _ = _sample_gaussian_rows(process_rng, states, d, 1.0, dtype)
    mean_rewards, successors = (
        process_rng.random(states),
        process_rng.integers(states, size=(states, 5)),
    )
    current_states = rng.integers(states, size=n)
    next_states = successors[current_states, rng.integers(5, size=n)]
    rewards = (mean_rewards[current_states] + 0.1 * rng.standard_normal(n)).astype(dtype)
    return Transitions(
        state_features[current_states], rewards, state_features[next_states], current_states
    )


def _sample_gaussian_rows(
    rng: np.random.Generator, n: int, d: int, condition: float, dtype: DTypeLike
) -> tuple[Floats, Floats]:
    """Return correlated Gaussian rows, and a linear function of them with variance 1."""
    if operator.index(n) < 1 or operator.index(d) < 1:
        raise ValueError(f"n and d must be at least 1, not {n} and {d}")
    if not 1 <= condition < math.inf:
        raise ValueError(f"condition must be finite and at least 1, not {condition!r}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    direction = rng.standard_normal(d)
    direction /= np.linalg.norm(direction)
    mixing = None
    if condition > 1:
        # Rotated, so that rescaling the columns does not undo the conditioning.
        variances = np.geomspace(1, 1 / condition, d)
        rotation, _ = np.linalg.qr(rng.standard_normal((d, d)))
        mixing = np.sqrt(variances / variances.mean())[:, None] * rotation

    rows, signal = np.empty((n, d), dtype), np.empty(n)
    # Generate in blocks to avoid a second (n, d) allocation.
    block_size = max(1, _BLOCK_ELEMENT_COUNT // d)
    for start in range(0, n, block_size):
        white_noise = rng.standard_normal((min(block_size, n - start), d))
        rows[start : start + block_size] = white_noise if mixing is None else white_noise @ mixing
        signal[start : start + block_size] = white_noise @ direction
    return rows, signal
