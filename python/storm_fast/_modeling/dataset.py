"""`Dataset`: a table built from user input, whose columns can be used in expressions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from .._data.columns import Column, validate_column
from .._data.frames import Frame, get_row_index, read_frame
from .._data.labels import Labels
from .._data.table import Table, normalize_weights
from .expression import Expression, create_column_expression


class Dataset(Table):
    """Named columns that are sampled jointly by row. ``data["name"]`` is a per-row expression.

    Parameters
    ----------
    columns
        A mapping from names to columns, or a pandas, polars or PyArrow frame, each of whose columns
        becomes a column of the dataset.
    row_weights
        One non-negative number per row. Rows are sampled in proportion to their weights, and exact
        means are weighted by them.
    **named
        Additional columns. A column has shape (n,), (n, d) or (n, k, d), and (n, 1) is treated as
        (n,). It may be an array, a list, a series, a frame, a SciPy sparse matrix or a GPU array.
        A column of strings or dates is categorical: it can group a mean or index, and one of
        strings can be compared with a label.

    Notes
    -----
    A C-contiguous float32 or float64 NumPy array, including a memory map, is shared like a view.
    Frames, series, sparse matrices and other inputs are copied.
    """

    def __init__(self, columns: Any = None, /, *, row_weights: Any = None, **named: Any) -> None:
        validated: dict[str, Column] = {}
        sources: dict[str, Any] = {}
        frame = read_frame(columns)
        for label, source in [*_get_labeled_sources(columns, frame), *named.items()]:
            name = str(label)
            if name in validated:
                raise ValueError(f"two columns are named {name!r}")
            sources[f"column {name!r}"] = source
            validated[name] = validate_column(f"column {name!r}", source, allow_categories=True)
        if frame is not None and not frame.has_default_names:
            for label in frame.names:
                labels = Labels((label,), "implicit", "the columns of the dataset")
                validated[str(label)] = replace(validated[str(label)], labels=labels)
        row_count = _check_row_counts(validated)
        weights = None if row_weights is None else normalize_weights(row_weights, row_count)
        _check_row_order({**sources, "row_weights": row_weights})
        super().__init__(validated, weights)

    def __getitem__(self, name: str | int) -> Expression:
        name = str(name)
        return create_column_expression(self, name, self._get_column(name).shape)

    # Disables the fallback iteration through `__getitem__`.
    __iter__ = None


def _get_labeled_sources(columns: Any, frame: Frame | None) -> list[tuple[Hashable, Any]]:
    if columns is None:
        return []
    if isinstance(columns, Mapping):
        return list(columns.items())
    if frame is not None:
        return [(label, series.to_native()) for label, series in frame.get_items()]
    raise TypeError(
        f"the first argument of Dataset must be a mapping or a frame, not "
        f"{type(columns).__name__}; pass an array by keyword, as in Dataset(x=array)"
    )


def _check_row_counts(columns: Mapping[str, Column]) -> int:
    """Return the row count common to all `columns`."""
    if not columns:
        raise ValueError("a Dataset needs at least one column, as in Dataset(x=array)")
    first_name = next(iter(columns))
    row_count = columns[first_name].rows
    for name, column in columns.items():
        if column.rows != row_count:
            raise ValueError(
                f"columns differ in length: {first_name!r} has {row_count} rows "
                f"and {name!r} has {column.rows}"
            )
    return row_count


def _check_row_order(sources: Mapping[str, Any]) -> None:
    """Reject pandas objects that align differently by position and by index label."""
    distinct_indexes: list[tuple[str, Any]] = []
    for name, source in sources.items():
        if (index := get_row_index(source)) is None:
            continue
        if any(index.equals(other_index) for _, other_index in distinct_indexes):
            continue
        for other_name, other_index in distinct_indexes:
            if set(index) == set(other_index):
                row = int((index != other_index).argmax())
                raise ValueError(
                    f"{other_name} and {name} have the same row labels in different orders: row "
                    f"{row} is {other_index.tolist()[row]!r} and {index.tolist()[row]!r}; "
                    "reindex one to align rows by label, or pass .to_numpy() to align by position"
                )
        distinct_indexes.append((name, index))
