"""Reads pandas, polars and PyArrow objects through narwhals, which is imported on first use."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import narwhals

_PLAIN_TYPES = (np.ndarray, np.generic, int, float, list, tuple, dict, str, type(None))


class Frame(NamedTuple):
    """A narwhals frame, and the column names of its source, which may have duplicates."""

    table: narwhals.DataFrame[Any]
    names: tuple[Hashable, ...]
    # Whether `names` come from a default RangeIndex.
    has_default_names: bool

    def get_items(self) -> list[tuple[Hashable, narwhals.Series[Any]]]:
        return list(zip(self.names, self.table.iter_columns(), strict=True))


def read_frame(source: Any) -> Frame | None:
    """Return `source` as a `Frame`, or None if it is not a data frame."""
    if isinstance(source, _PLAIN_TYPES):
        return None
    import narwhals as nw

    if nw.dependencies.is_pandas_like_dataframe(source):
        # narwhals rejects duplicate names.
        table = nw.from_native(source.set_axis(range(source.shape[1]), axis=1), eager_only=True)
        return Frame(table, tuple(source.columns), is_default_index(source.columns))
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(source, pyarrow.RecordBatch):
        source = pyarrow.table(source)
    frame = nw.from_native(source, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"a lazy {type(source).__name__} has no rows yet; collect or compute it")
    return Frame(frame, tuple(frame.columns), False) if isinstance(frame, nw.DataFrame) else None


def read_series(source: Any) -> narwhals.Series[Any] | None:
    """Return `source` as a narwhals series, or None if it is not a series."""
    if isinstance(source, _PLAIN_TYPES):
        return None
    import narwhals as nw

    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(source, pyarrow.Array):
        source = pyarrow.chunked_array([source])
    series = nw.from_native(source, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def convert_series(name: str, series: narwhals.Series[Any]) -> NDArray[Any]:
    """Return the values of `series`, possibly as a view. Raises ValueError for a null."""
    # `to_numpy` replaces a null of an Arrow dictionary with an arbitrary value.
    if series.null_count():
        row = series.is_null().arg_true()[0]
        raise ValueError(f"{name} has NaN or a missing value in row {row}; drop or fill it")
    return series.to_numpy()


def get_row_index(source: Any) -> Any:
    """Return the index of a pandas frame or series, and otherwise None."""
    if isinstance(source, _PLAIN_TYPES):
        return None
    import narwhals as nw

    is_frame = nw.dependencies.is_pandas_like_dataframe(source)
    return source.index if is_frame or nw.dependencies.is_pandas_like_series(source) else None


def is_default_index(index: Any) -> bool:
    """Whether a pandas index is a RangeIndex that counts from 0."""
    return getattr(index, "start", None) == 0 and (len(index) < 2 or index.step == 1)
