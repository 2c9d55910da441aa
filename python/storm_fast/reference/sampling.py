"""The engine's sampling function: a row index is a pure function of (seed, stream, step, slot)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._modeling.dataset import Dataset
from .levels import Batch, Level, RowSource, get_row_count

type Bits = NDArray[np.uint64]
# Row indices by stream (innermost level first), then by step (from 0), then by slot.
type Indices = Sequence[Any]

OUTPUT_STREAM = 2**32
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_STEP_STRIDE = 0xD1342543DE82EF95
_MASK = 2**64 - 1


def _mix_bits(z: Any) -> Any:
    """SplitMix64's finaliser, on a Python integer or an array of uint64."""
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)


def generate_bits(seed: int, stream: int, step: int, size: int) -> Bits:
    """Return 64 random bits for each of the slots 0, …, size − 1."""
    key = _mix_bits(
        (_mix_bits((seed + _GOLDEN_RATIO) & _MASK) + (stream + 1) * _GOLDEN_RATIO) & _MASK
    )
    counter = (key + step * _STEP_STRIDE) & _MASK
    mixed: Bits = _mix_bits(np.arange(size, dtype=np.uint64) * _GOLDEN_RATIO + np.uint64(counter))
    return mixed


def to_row_indices(bits: Bits, source: RowSource) -> Batch:
    """Map random bits to row indices of `source`, uniformly or by its row weights."""
    if isinstance(source, Dataset) and source.cumulative_weights is not None:
        return np.searchsorted(source.cumulative_weights, (bits >> 11) * 2.0**-53, side="right")
    # The high 64 bits of bits * n, in halves because NumPy has no 128-bit product.
    (n_high, n_low), high, low = divmod(int(get_row_count(source)), 2**32), bits >> 32, bits % 2**32
    middle = high * n_low + ((low * n_low) >> 32)
    carry = (middle >> 32) + ((middle % 2**32 + low * n_high) >> 32)
    return np.asarray(high * n_high + carry, np.int64)


def is_iterate_selected(seed: int, t: int) -> bool:
    """Whether reservoir sampling for the "uniform" output selects x_t, with probability 1 / t."""
    return bool(to_row_indices(generate_bits(seed, OUTPUT_STREAM, t, 1), t)[0] == 0)


class BatchSampler:
    """The batches of a run, drawn from `seed` or replayed from `indices`."""

    def __init__(self, levels: Sequence[Level], seed: int, indices: Indices | None) -> None:
        stream_count = sum(len(level.sources) for level in levels)
        if indices is not None and len(indices) != stream_count:
            raise ValueError(
                f"indices must have {stream_count} elements, one per stream, not {len(indices)}"
            )
        if not 0 <= seed <= _MASK:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
        self._levels, self._seed, self._indices = levels, int(seed), indices

    def sample_batches(self, step: int, size: int) -> list[list[Batch]]:
        """Return one batch for each stream of each level."""
        stream_indices = itertools.count()
        return [
            [
                self._sample_batch(source, next(stream_indices), step, size)
                for source in level.sources
            ]
            for level in self._levels
        ]

    def _sample_batch(self, source: RowSource, stream: int, step: int, size: int) -> Batch:
        if self._indices is None:
            return to_row_indices(generate_bits(self._seed, stream, step, size), source)
        if step >= len(self._indices[stream]):
            raise ValueError(
                f"indices[{stream}] has no row for step {step}; it needs steps + 1 rows"
            )
        batch, n = np.asarray(self._indices[stream][step]), get_row_count(source)
        if batch.ndim != 1 or not batch.size or batch.dtype.kind not in "iu":
            raise ValueError(f"indices[{stream}][{step}] must be a non-empty row of integers")
        if batch.min() < 0 or batch.max() >= n:
            raise ValueError(f"indices[{stream}][{step}] has an index outside [0, {n - 1}]")
        return batch
