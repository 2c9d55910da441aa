"""Row subsets of tables."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._utils.types import Ints
from .columns import Column, SparseRows
from .device_rows import DeviceRows
from .table import Table, create_table_like, reweight_table


def create_split_rng(seed: int) -> np.random.Generator:
    """Create a stream independent of `default_rng(seed)`, which may have generated the data."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[0x5704]))


def get_nonzero_weight_rows(table: Table) -> Ints:
    """Return the indices of the rows with nonzero weight."""
    return np.arange(len(table)) if table.weights is None else np.flatnonzero(table.weights)


def restrict_to_rows[T: Table](table: T, rows: Ints) -> T:
    """Return a zero-copy view of `table` with weight 0 outside `rows`. Indices are unchanged."""
    weights = np.zeros(len(table))
    weights[rows] = 1.0 if table.weights is None else table.weights[rows]
    return reweight_table(table, weights)


def take_rows[T: Table](table: T, rows: Ints) -> T:
    """Copy `rows` of `table` into a new, unweighted table."""
    return create_table_like(
        table, {name: take_column_rows(column, rows) for name, column in table.columns.items()}
    )


def take_column_rows(column: Column, rows: Ints, *, on_device: bool = False) -> Column:
    """Copy `rows` of `column`. Rows on a GPU are copied to the host unless `on_device` is set."""
    values = column.values
    if on_device and isinstance(values, DeviceRows):
        return replace(column, values=DeviceRows(values.select_on_device(rows)))
    if not isinstance(values, SparseRows):
        return replace(column, values=values[rows])
    nonzero_counts = values.indptr[rows + 1] - values.indptr[rows]
    indptr = np.concatenate([[0], np.cumsum(nonzero_counts)])
    offsets = np.repeat(values.indptr[rows] - indptr[:-1], nonzero_counts) + np.arange(indptr[-1])
    sparse = SparseRows(indptr, values.indices[offsets], values.data[offsets], values.width)
    return replace(column, values=sparse)
