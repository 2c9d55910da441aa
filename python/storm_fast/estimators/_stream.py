"""The state of `partial_fit`: a summary of all rows so far, whose size is bounded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ._coreset import (
    RowGradients,
    WeightedRows,
    build_moment_coreset,
    concatenate_rows,
    sample_coreset,
)
from ._legacy_pickles import get_legacy_class

_ROWS_PER_COEFFICIENT, _MIN_CORESET_SIZE = 32, 512
# The bound on the number of stored feature values, and on the size of a dense temporary.
MAX_ELEMENT_COUNT = 1 << 23

__getattr__ = get_legacy_class


class Anchor(NamedTuple):
    """Rows that are not stored: their total weight, and their optimum under these penalties."""

    weight: float
    risk_value: float
    l1: float
    l2: float
    values: dict[str, Any]
    # A reweighted sample of the rows.
    sample: WeightedRows | None = None


@dataclass(frozen=True, slots=True)
class StreamSummary:
    """Weighted rows in `parts`, of which the last is the latest chunk, and the earlier `anchor`."""

    parts: tuple[WeightedRows, ...] = ()
    anchor: Anchor | None = None
    row_count: int = 0
    element_count: int = 0
    compression_count: int = 0

    def append(self, chunk: WeightedRows) -> StreamSummary:
        parts = list(self.parts)
        # Merging as in a binary counter keeps the number of parts logarithmic.
        while len(parts) > 1 and parts[-2].row_count <= parts[-1].row_count:
            parts[-2:] = [concatenate_rows(*parts[-2:])]
        return replace(
            self,
            parts=(*parts, chunk),
            row_count=self.row_count + chunk.row_count,
            element_count=self.element_count + chunk.features.size,
        )

    def replace_rows(self, coreset: WeightedRows) -> StreamSummary:
        summary = StreamSummary(anchor=self.anchor, compression_count=self.compression_count + 1)
        return summary.append(coreset)


def get_coreset_size(coefficient_count: int, oversampling: float) -> int | None:
    """Return the maximum row count of a coreset, or None if the model is too large for one."""
    size = round(_ROWS_PER_COEFFICIENT * oversampling * coefficient_count)
    size = max(size, round(_MIN_CORESET_SIZE * max(oversampling, 1)))
    return size if 2 * size * coefficient_count <= MAX_ELEMENT_COUNT else None


def compress_rows(
    rows: WeightedRows,
    gradients: RowGradients | None,
    size: int,
    rng: np.random.Generator,
) -> WeightedRows:
    """Reduce `rows` to a coreset. Without `gradients`, it is exact for the mean squared loss."""
    # Blocks bound the temporaries of a large or sparse chunk.
    output_count = 1 if gradients is None else gradients.residuals.shape[1]
    block_size = MAX_ELEMENT_COUNT // ((rows.features.shape[1] + 1) * output_count)
    coreset, kept_indices = rows.select(slice(0)).to_dense(), np.empty(0, int)
    for start in range(0, rows.row_count, block_size):
        block = rows.select(slice(start, start + block_size)).to_dense()
        merged = concatenate_rows(coreset, block)
        if gradients is None:
            coreset = build_moment_coreset(merged)
            continue
        indices = np.append(kept_indices, start + np.arange(block.row_count))
        block_gradients = RowGradients(*(array[indices] for array in gradients))
        selected, weights = sample_coreset(merged, block_gradients, size, rng)
        coreset = merged.select(selected)._replace(weights=weights)
        kept_indices = indices[selected]
    return coreset
