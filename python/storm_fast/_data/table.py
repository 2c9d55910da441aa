"""Named columns of equal length, with optional row weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._utils.pickling import set_realigned_state
from .._utils.types import AnyFloats, Floats
from .columns import CHUNK_SIZE, Column, SparseRows, validate_column
from .labels import Labels

_MAX_LISTED_COLUMNS = 30


class Groups(NamedTuple):
    """The rows of a table, grouped by the values of one column."""

    # The distinct values, sorted.
    labels: NDArray[Any]
    # Each row's index into `labels`.
    codes: AnyFloats
    # Each group's fraction of the total row weight.
    fractions: Floats


class Table:
    """Validated columns and normalised row weights. Tables compare and hash by identity."""

    # By column name: the only values for which a predefined problem's formula is valid.
    allowed_values: Mapping[str, tuple[int, ...]] = MappingProxyType({})

    def __init__(
        self,
        columns: dict[str, Column],
        weights: Floats | None = None,
        groups: Mapping[str, Groups] | None = None,
    ) -> None:
        self._columns = columns
        self._row_count = next(iter(columns.values())).rows
        self._weights = weights
        self._integer_ranges: dict[str, tuple[float, float]] = {}
        self._groups = dict(groups or {})
        self._group_labels: dict[str, Labels] = {}

    __setstate__ = set_realigned_state

    @property
    def columns(self) -> Mapping[str, Column]:
        """The validated columns, by name."""
        return MappingProxyType(self._columns)

    @property
    def weights(self) -> Floats | None:
        """The row weights normalised to sum to 1, or None for an unweighted dataset."""
        return self._weights

    @cached_property
    def cumulative_weights(self) -> Floats | None:
        """Cumulative sums of `weights`, exactly 1 from the last row with nonzero weight."""
        if self._weights is None:
            return None
        sums = np.cumsum(self._weights)
        sums /= sums[-1]
        sums.flags.writeable = False
        return sums

    def __len__(self) -> int:
        return self._row_count

    def __contains__(self, name: object) -> bool:
        return str(name) in self._columns

    def __repr__(self) -> str:
        columns = _format_list([_format_column(*item) for item in self._columns.items()])
        weighted = "" if self._weights is None else " weighted"
        return f"<{type(self).__name__} of {self._row_count}{weighted} rows: {columns}>"

    def check_index(self, name: str, size: int) -> None:
        """Raise ValueError unless column `name` contains only integers in [0, size)."""
        minimum, maximum = self._get_integer_range(name, "an index")
        if minimum < 0 or maximum >= size:
            values = self._get_scalars(name, "an index")
            row = int(((values < 0) | (values >= np.float64(size))).argmax())
            raise ValueError(
                f"column {name!r} is used as an index, so its values must be from 0 to "
                f"{size - 1}, but row {row} contains {int(values[row, 0])}"
            )

    def groups(self, name: str) -> Groups:
        """Group the rows by column `name`, omitting groups with zero weight."""
        if name not in self._groups:
            self._groups[name] = self._compute_groups(name)
        return self._groups[name]

    def get_group_labels(self, name: str) -> Labels:
        if name not in self._group_labels:
            names = tuple(self.groups(name).labels.tolist())
            self._group_labels[name] = Labels(names, "groups", f"the groups of column {name!r}")
        return self._group_labels[name]

    def _compute_groups(self, name: str) -> Groups:
        values, categories = self._get_scalars(name, "group labels"), self._columns[name].categories
        if self._columns[name].has_fractional_categories:
            categories, indices = np.unique(values[:, 0], return_inverse=True)
            values, minimum, maximum = indices[:, None] * 1.0, 0.0, len(categories) - 1.0
        else:
            minimum, maximum = self._get_integer_range(name, "group labels")
        if minimum < -(2**63) or maximum >= 2**63:
            raise ValueError(f"column {name!r} has group labels that do not fit in 64 bits")
        if maximum - minimum < self._row_count:  # Counting is much faster than sorting.
            labels = int(minimum) + np.arange(int(maximum - minimum) + 1)
            label_indices = values[:, 0].astype(np.int64) - int(minimum)
        else:
            labels, label_indices = np.unique(values[:, 0].astype(np.int64), return_inverse=True)
        totals = np.bincount(label_indices, self._weights)
        has_weight = totals > 0
        if minimum == 0 and maximum == len(labels) - 1 and has_weight.all():
            codes = values
        else:
            label_codes = np.where(has_weight, np.cumsum(has_weight) - 1.0, 0.0)
            codes = label_codes[label_indices].reshape(-1, 1)
        if categories is not None:
            labels = categories[labels]
            _reject_padded_duplicates(name, labels[has_weight])
        groups = Groups(labels[has_weight], codes, totals[has_weight] / totals.sum())
        for array in groups:
            array.flags.writeable = False
        return groups

    def _get_column(self, name: str) -> Column:
        if name not in self._columns:
            names = _format_list([*map(repr, self._columns)])
            raise KeyError(f"no column is named {name!r}; the columns are {names}")
        return self._columns[name]

    def _get_scalars(self, name: str, usage: str) -> AnyFloats:
        column = self._get_column(name)
        if column.shape or isinstance(column.values, SparseRows):
            raise ValueError(
                f"column {name!r} is used as {usage}, so it must contain one number per row, "
                f"but its rows have shape {column.shape}"
            )
        return np.asarray(column.values)

    def _get_integer_range(self, name: str, usage: str) -> tuple[float, float]:
        if name not in self._integer_ranges:
            values = self._get_scalars(name, usage)[:, 0]
            for start in range(0, self._row_count, CHUNK_SIZE):
                chunk = values[start : start + CHUNK_SIZE]
                is_fractional = chunk != np.floor(chunk)
                if is_fractional.any():
                    row = start + int(is_fractional.argmax())
                    raise ValueError(
                        f"column {name!r} is used as {usage}, so it must contain integers, "
                        f"but row {row} contains {values[row]}"
                    )
            self._integer_ranges[name] = float(values.min()), float(values.max())
        return self._integer_ranges[name]


def _reject_padded_duplicates(name: str, labels: NDArray[Any]) -> None:
    first_spellings: dict[str, str] = {}
    for label in (label for label in labels if isinstance(label, str)):
        if (first := first_spellings.setdefault(label.strip(), label)) != label:
            raise ValueError(
                f"column {name!r} has the labels {first!r} and {label!r}, which differ only in "
                "surrounding whitespace; strip it"
            )


def create_table_like[T: Table](
    prototype: T,
    columns: Mapping[str, Column],
    weights: Floats | None = None,
    groups: Mapping[str, Groups] | None = None,
) -> T:
    """Return a table of the class of `prototype`, without validating or copying the columns."""
    table = object.__new__(type(prototype))
    Table.__init__(table, dict(columns), weights, groups)
    return table


def reweight_table[T: Table](table: T, weights: Floats) -> T:
    """Return a table that shares the columns of `table`, with weights proportional to `weights`."""
    normalized = weights / weights.sum()
    normalized.flags.writeable = False
    return create_table_like(table, table.columns, normalized)


def normalize_weights(row_weights: Any, row_count: int) -> Floats:
    """Validate `row_weights`, and return a read-only copy that sums to 1."""
    column = validate_column("row_weights", row_weights)
    if column.shape or column.rows != row_count:
        shape = (column.rows, *column.shape)
        raise ValueError(
            f"row_weights must have shape ({row_count},), one for each row, not {shape}"
        )
    weights = np.array(column.values, dtype=np.float64).reshape(-1)
    if weights.min() < 0:
        row = int((weights < 0).argmax())
        raise ValueError(f"row_weights has the negative weight {weights[row]} in row {row}")
    if weights.max() == 0:
        raise ValueError("row_weights are all zero, so no row can be sampled")
    # Scaling by a power of two is exact, and prevents overflow of the sum.
    np.ldexp(weights, -math.frexp(weights.max())[1], out=weights)
    weights /= weights.sum()
    weights.flags.writeable = False
    return weights


def _format_column(name: str, column: Column) -> str:
    values = column.values
    if column.categories is not None:
        return f"{name!r} categorical"
    dtype = f"sparse {values.data.dtype}" if isinstance(values, SparseRows) else values.dtype
    return f"{name!r} {dtype}{list(column.shape) or ''}"


def _format_list(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_COLUMNS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_COLUMNS]) + suffix
