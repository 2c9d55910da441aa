"""User-defined levels, and the exact value of their composition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._modeling.dataset import Dataset

type Array = NDArray[np.float64]
type Batch = NDArray[np.int64]
type RowSource = int | Dataset


@dataclass(frozen=True)
class Level:
    """One function f_k of the objective f_K(…f_1(x)).

    Parameters
    ----------
    value, jacobian
        Called as ``value(u, *batches)``, with the output u of the previous level and one array of
        row indices for each stream. They return means over those rows, of shapes (m,) and (m,
        len(u)). With several streams, each element is a sum of means that read one stream each.
    rows
        The number of rows that the level samples from, or a tuple with one count per stream. Pass a
        `Dataset` instead of a count to use its row weights. A deterministic level has ``()``.
    passes
        The number of leading elements of u that pass through unchanged, before the value. No
        Jacobian is stored for them.
    """

    value: Callable[..., ArrayLike]
    jacobian: Callable[..., ArrayLike]
    rows: RowSource | tuple[RowSource, ...]
    passes: int = 0

    def __post_init__(self) -> None:
        if any(get_row_count(source) < 1 for source in self.sources):
            raise ValueError(f"rows must be at least 1 for each stream, not {self.rows}")
        if self.passes < 0:
            raise ValueError(f"passes must be at least 0, not {self.passes}")

    @property
    def sources(self) -> tuple[RowSource, ...]:
        return self.rows if isinstance(self.rows, tuple) else (self.rows,)

    def f(self, u: Array, batches: Sequence[Batch]) -> Array:
        value = np.array(self.value(u, *batches), np.float64, ndmin=1)
        if value.ndim != 1:
            raise ValueError(f"a level's value must have shape (m,), not {value.shape}")
        return value

    def df(self, u: Array, batches: Sequence[Batch]) -> Array:
        jacobian = np.array(self.jacobian(u, *batches), np.float64, ndmin=2)
        if jacobian.shape[1:] != u.shape:
            raise ValueError(
                f"a level's Jacobian must have shape (m, {len(u)}), not {jacobian.shape}"
            )
        return jacobian

    def output(self, u: Array, value: Array) -> Array:
        """Return the next level's input: the pass-through elements of `u`, then `value`."""
        if self.passes > len(u):
            raise ValueError(f"passes={self.passes} exceeds the level's input size, {len(u)}")
        return np.concatenate([u[: self.passes], value])

    def pull_back(self, gradient: Array, jacobian: Array) -> Array:
        """Return the vector-Jacobian product: the gradient with respect to this level's input."""
        result: Array = gradient[self.passes :] @ jacobian
        result[: self.passes] += gradient[: self.passes]
        return result

    def norm(self, at: Array, u: Array, v: Array) -> float:
        """Return the norm that `radius` bounds, at input `at`, value `u` and Jacobian `v`."""
        return float(np.linalg.norm(v))

    def exact(self, function: Callable[[Array, Sequence[Batch]], Array], u: Array) -> Array:
        """Evaluate `function`, which is `self.f` or `self.df`, as a weighted mean over all rows."""
        weights = [
            source.weights if isinstance(source, Dataset) else None for source in self.sources
        ]
        if all(stream_weights is None for stream_weights in weights):
            return function(u, [np.arange(get_row_count(source)) for source in self.sources])
        # The function is additive over streams, so vary one stream and fix the others at one row.
        fixed_batches = [
            np.array([0 if stream_weights is None else stream_weights.argmax()])
            for stream_weights in weights
        ]
        base = function(u, fixed_batches)
        total = (1 - len(fixed_batches)) * base
        for stream, source in enumerate(self.sources):
            for group_weight, row_indices in group_rows_by_weight(
                get_row_count(source), weights[stream]
            ):
                total += group_weight * function(
                    u, [*fixed_batches[:stream], row_indices, *fixed_batches[stream + 1 :]]
                )
        return total


def get_row_count(source: RowSource) -> int:
    return len(source) if isinstance(source, Dataset) else source


def compute_exact_value(levels: Sequence[Level], x: Array) -> float:
    for level in levels:
        x = level.output(x, level.exact(level.f, x))
    return float(x.item())


def group_rows_by_weight(n: int, weights: Array | None) -> Iterator[tuple[float, Batch]]:
    """Yield the total weight and the row indices of each group of equal, positive weights."""
    if weights is None:
        yield 1.0, np.arange(n)
        return
    order = np.argsort(weights)
    for row_indices in np.split(order, np.flatnonzero(np.diff(weights[order])) + 1):
        if weights[row_indices[0]] > 0:
            yield weights[row_indices].sum(), row_indices
