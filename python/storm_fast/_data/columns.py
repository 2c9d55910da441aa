"""Validates user arrays, and converts them to the dense and sparse formats of the engines."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from .._utils.types import AnyFloats, Ints
from .._utils.validation import is_masked, to_rectangular_array
from .device_arrays import as_cupy, is_on_gpu
from .device_rows import DeviceRows
from .frames import Frame, convert_series, read_frame, read_series
from .labels import Labels, align_array, create_column_labels, has_labels, read_labeled_array

# Elements validated at a time, which bounds the size of temporaries.
CHUNK_SIZE = 1 << 18
_MAX_SPARSE_WIDTH = 2**31 - 1
_SAVED_INDEX_NAME = re.compile(r"(Unnamed: 0(\.\d+)?|__index_level_0__)?")
# Excludes yyyymmdd dates.
_MAX_ROW_NUMBER = 10**7
_KIND_NAMES = {"c": "complex numbers", "M": "dates"}


class SparseRows(NamedTuple):
    """A CSR matrix, whose indices are in range and strictly increase within a row."""

    indptr: NDArray[np.int64]
    indices: NDArray[np.int32]
    data: AnyFloats
    width: int


@dataclass(frozen=True, eq=False)
class Column:
    """Finite values with flattened rows. `shape` is the shape of one row before flattening."""

    shape: tuple[int, ...]
    # On a GPU these are `DeviceRows`, which are indexed as an array is.
    values: AnyFloats | SparseRows
    # The column names of the frame that was converted.
    labels: Labels | None = None
    # For a categorical column, its sorted distinct values. `values` are then indices into these.
    categories: NDArray[Any] | None = None
    # Whether `values` come from a categorical of non-integer numbers, which may also be groups.
    has_fractional_categories: bool = False

    @property
    def rows(self) -> int:
        values = self.values
        return len(values.indptr) - 1 if isinstance(values, SparseRows) else len(values)


def validate_column(name: str, source: Any, *, allow_categories: bool = False) -> Column:
    """Validate `source`, and convert it. `name` identifies it in error messages.

    The result shares memory only with a NumPy or GPU array, or with read-only sparse data. With
    `allow_categories`, a vector of text or dates is categorical.
    """
    if isinstance(source, DeviceRows):
        source = source.array
    if is_on_gpu(source):
        return _validate_device_column(name, as_cupy(name, source))
    if hasattr(type(source), "tocsr"):
        return _validate_sparse_column(name, source)
    frame, labels = read_frame(source), None
    if isinstance(source, list | tuple) and source and has_labels(source[0]):
        source, labels = _align_rows(name, source)
    if frame is not None:
        _check_shape(name, frame.table.shape)
        labels = create_column_labels(name, frame)
    if frame is not None and len(frame.names) > 1:
        array = _convert_frame(name, frame)
        reject_saved_index(name, frame.names, array)
    else:
        if frame is not None:
            ((label, source),) = frame.get_items()
            name = f"{name} ({label!r})"
        array = _to_array(name, source)
    _check_shape(name, array.shape)
    if allow_categories and array.size == len(array) and _is_categorical(source, array.reshape(-1)):
        categories, codes = _normalize_categories(*encode_categories(name, array.reshape(-1)))
        return Column((), _freeze_rows(codes.astype(np.float64)), labels, categories)
    floats = _to_floats(name, array)
    # A frame, series or buffer may be edited in place, which must not change the column.
    is_converted = isinstance(source, list | tuple) or (labels and len(labels.names) > 1)
    if not (isinstance(source, np.ndarray) or is_converted) and floats is array:
        floats = floats.copy()
    values = _freeze_rows(floats)
    index = _find_non_finite(values.reshape(-1))
    if index is not None:
        row, element = divmod(index, values.shape[1])
        source_name = f"{name} ({labels.names[element]!r})" if labels and is_converted else name
        raise _create_non_finite_error(source_name, values[row, element], row)
    shape = () if array.shape[1:] == (1,) else array.shape[1:]
    is_fractional = _has_categorical_dtype(source) and bool((values % 1).any())
    return Column(shape, values, labels, has_fractional_categories=is_fractional)


def encode_categories(name: str, source: Any) -> tuple[NDArray[Any], Ints]:
    """Return the sorted distinct values of a vector, and each row's index among them.

    Raises ValueError that names the row of a missing value.
    """
    array = _to_array(name, source)
    if array.size != len(array) if array.ndim else True:
        raise ValueError(f"{name} must have shape (n,), not {array.shape}")
    array = array.reshape(-1)
    if array.dtype.kind in "biufmM":
        if (is_missing := array != array).any():
            raise _create_missing_error(name, int(is_missing.argmax()))
        return np.unique(array, return_inverse=True)
    # Hashing the items is much faster than sorting them.
    items = array.tolist()
    distinct = list(dict.fromkeys(items))
    for item in filter(_is_missing, distinct):
        raise _create_missing_error(name, next(i for i, x in enumerate(items) if x is item))
    try:
        distinct.sort()
    except TypeError:
        row = next(i for i, item in enumerate(items) if type(item) is not type(items[0]))
        raise TypeError(
            f"{name} has values of different types: {items[0]!r} in row 0 and {items[row]!r} in "
            f"row {row}"
        ) from None
    codes = {item: code for code, item in enumerate(distinct)}
    return (
        np.fromiter(distinct, object, len(distinct)),
        np.fromiter(map(codes.__getitem__, items), np.int64, len(items)),
    )


def _normalize_categories(categories: NDArray[Any], codes: Ints) -> tuple[NDArray[Any], Ints]:
    """Order text such as "2", "10" or "+1" as numbers, and give dates a common unit."""
    if categories.dtype.kind == "M":
        # At this resolution, `tolist` returns `datetime` objects, which pandas compares as equal.
        rounded = categories.astype("datetime64[us]")
        return (rounded if (rounded == categories).all() else categories), codes
    try:
        order = np.argsort([*map(float, categories)], kind="stable")
    except (TypeError, ValueError):
        return categories, codes
    return categories[order], np.argsort(order)[codes]


def _is_categorical(source: Any, vector: NDArray[Any]) -> bool:
    if vector.dtype.kind == "O":
        # A pandas categorical may contain any objects, such as the intervals of `pandas.cut`.
        if _has_categorical_dtype(source):
            return not all(isinstance(item, numbers.Number) for item in vector)
        return any(isinstance(item, str | bytes) or _is_date(item) for item in vector)
    return vector.dtype.kind in "USTM"


def _has_categorical_dtype(source: Any) -> bool:
    if isinstance(source, np.ndarray):
        return False
    return str(getattr(source, "dtype", None)) in ("category", "Categorical")


def _is_date(item: object) -> bool:
    """Whether `item` is a date, a timestamp or a pandas period."""
    return isinstance(item, np.datetime64) or hasattr(item, "year")


def _is_missing(item: object) -> bool:
    is_nan = isinstance(item, float | np.floating) and math.isnan(item)
    return is_nan or item is None or type(item).__name__ in ("NAType", "NaTType")


def _freeze_rows(floats: AnyFloats) -> AnyFloats:
    values = floats.reshape(len(floats), -1)
    values.flags.writeable = False
    return values


def _validate_device_column(name: str, array: Any) -> Column:
    _check_shape(name, array.shape)
    kind = array.dtype.kind
    with array.device:
        has_large_integers = kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53
    if kind not in "biuf" or has_large_integers:
        validate_column(name, array.get())  # Raises the specific error, if any.
    values = DeviceRows.from_array(array)
    index = values.find_non_finite()
    if index is not None:
        row, element = divmod(index, values.shape[1])
        raise _create_non_finite_error(name, values[row][element], row)
    return Column(() if array.shape[1:] == (1,) else array.shape[1:], cast("AnyFloats", values))


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if not 1 <= len(shape) <= 3:
        raise ValueError(f"{name} must be an array of shape (n,), (n, d) or (n, k, d), not {shape}")
    if shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    if 0 in shape:
        raise ValueError(f"{name} has empty rows: its shape is {shape}")


def _to_array(name: str, source: Any) -> NDArray[Any]:
    # np.asarray would drop a mask and expose the values under it.
    if isinstance(source, list | tuple):
        if any(hasattr(kind, "mask") for kind in set(map(type, source))):
            _reject_masked(name, np.array([is_masked(row) for row in source]))
    elif is_masked(source):
        _reject_masked(name, np.atleast_1d(source.mask))
    elif hasattr(source, "__dlpack__") and not hasattr(source, "__array__"):
        source = np.from_dlpack(source)
    series = read_series(source)
    array = to_rectangular_array(name, source) if series is None else convert_series(name, series)
    # NumPy would convert the numbers of a list that also contains text, including NaN, to text.
    if array.dtype.kind in "US" and isinstance(source, list | tuple):
        array = np.array(source, object)
    has_objects = array.dtype == object and array.ndim == 1 and array.size > 0
    if has_objects and isinstance(array[0], list | tuple | np.ndarray):
        try:
            return np.stack([_to_array(f"row {i} of {name}", row) for i, row in enumerate(array)])
        except ValueError as error:
            raise ValueError(f"{name} has ragged or missing rows: {error}") from error
    return array


def _align_rows(name: str, rows: Sequence[Any]) -> tuple[list[NDArray[Any]], Labels | None]:
    """Reorder labelled rows to match the first, and return its labels if it is a vector."""
    arrays = [read_labeled_array(f"row {index} of {name}", row) for index, row in enumerate(rows)]
    axes = arrays[0].axes
    labels = axes[0] if len(axes) == 1 else None
    return (
        [align_array(array, axes) for array in arrays],
        labels and Labels(labels.names, "columns", name),
    )


def _reject_masked(name: str, mask: NDArray[np.bool_]) -> None:
    if mask.any():
        row = np.unravel_index(mask.argmax(), mask.shape)[0]
        raise ValueError(f"{name} has a masked element in row {row}; drop or fill it")


def _convert_frame(name: str, frame: Frame) -> NDArray[Any]:
    """Return a C-contiguous copy of `frame`."""
    table = frame.table
    if set(map(str, table.schema.dtypes())) in ({"Float32"}, {"Float64"}):
        floats = np.asarray(table)
        if floats.dtype.kind == "f":
            return np.array(floats, order="C")
    # `to_numpy` would round large integers and turn dates into numbers.
    array = np.empty(table.shape)
    for index, (label, series) in enumerate(frame.get_items()):
        source_name = f"{name} ({label!r})"
        values = _to_array(source_name, series)
        if values.ndim != 1:
            raise ValueError(
                f"{source_name} has several values per row; pass it as a separate column"
            )
        array[:, index] = _to_floats(source_name, values)
    return array


def reject_saved_index(name: str, labels: Sequence[Hashable], array: NDArray[Any]) -> None:
    """Refuse the row numbers that pandas writes to a file or an Arrow table by default."""
    for index, label in enumerate(labels):
        if isinstance(label, str) and _SAVED_INDEX_NAME.fullmatch(label):
            values = array[:, index]
            is_row_number = values == np.floor(values).clip(0, _MAX_ROW_NUMBER)
            if is_row_number.all() and len(np.unique(values)) == len(values):
                raise ValueError(
                    f"{name} ({label!r}) contains the row numbers of a saved index; drop it, or "
                    "read the file with index_col=0"
                )


def _to_floats(name: str, array: NDArray[Any], indptr: NDArray[Any] | None = None) -> AnyFloats:
    """Convert to contiguous floats. If `array` is CSR data, `indptr` gives its row offsets."""
    kind = array.dtype.kind
    if kind in "OUST":
        return _convert_objects(name, array)
    if kind not in "biuf":
        description = _KIND_NAMES.get(kind, f"values of type {array.dtype}")
        raise TypeError(f"{name} contains {description}; convert it to real numbers first")
    dtype = np.float32 if kind == "f" and array.itemsize <= 4 else np.float64
    with np.errstate(over="ignore"):
        floats: AnyFloats = np.require(array, dtype, ["C", "A"])
    if (index := _find_inexact_integer(array)) is not None:
        row = index // (array.size // len(array)) if indptr is None else _find_row(indptr, index)
        raise _create_inexact_error(name, array.flat[index], row)
    return floats


def _find_inexact_integer(array: NDArray[Any]) -> int | None:
    """Return the flat index of the first integer that float64 cannot represent."""
    if array.dtype.kind not in "iu" or not array.size:
        return None
    if max(int(array.max()), -int(array.min())) <= 2**53:
        return None
    floats = array.astype(np.float64)
    # The cast back saturates on some processors, so the maximum is tested separately.
    with np.errstate(invalid="ignore"):
        is_inexact = floats.astype(array.dtype) != array
    is_inexact |= floats >= float(np.iinfo(array.dtype).max)
    return int(is_inexact.argmax()) if is_inexact.any() else None


def _convert_objects(name: str, array: NDArray[Any]) -> AnyFloats:
    floats = np.empty(array.size)
    width = array.size // len(array)
    for index, item in enumerate(array.flat):
        row = index // width
        if _is_missing(item):
            raise _create_missing_error(name, row)
        # Decimal registers as Number, but not as Real or Complex.
        is_decimal = isinstance(item, numbers.Number) and not isinstance(item, numbers.Complex)
        if not (is_decimal or isinstance(item, numbers.Real | np.bool_)):
            raise _create_type_error(name, array, index)
        try:
            floats[index] = converted = float(item)
        except OverflowError:
            raise _create_non_finite_error(name, math.inf, row) from None
        if isinstance(item, numbers.Integral) and converted != int(item):
            raise _create_inexact_error(name, item, row)
    return floats.reshape(array.shape)


def _find_non_finite(flat: AnyFloats) -> int | None:
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, CHUNK_SIZE):
            chunk = flat[start : start + CHUNK_SIZE]
            # A sum of squares is the fastest test, but it can overflow on finite values. Small
            # columns skip it, because starting the BLAS threads would dominate their cost.
            if flat.size <= CHUNK_SIZE or not math.isfinite(chunk.dot(chunk)):
                is_finite = np.isfinite(chunk)
                if not is_finite.all():
                    return start + int(is_finite.argmin())
    return None


def _validate_sparse_column(name: str, matrix: Any) -> Column:
    if type(matrix).__module__.startswith("cupyx."):
        raise TypeError(f"{name} is sparse, and the GPU reads dense rows only; use .toarray()")
    _check_shape(name, matrix.shape)
    if len(matrix.shape) == 3:
        raise ValueError(f"{name} is sparse, so its shape must be (n, d), not {matrix.shape}")
    is_vector = len(matrix.shape) == 1
    width = 1 if is_vector else int(matrix.shape[1])
    if width > _MAX_SPARSE_WIDTH:
        raise ValueError(f"{name} has {width} elements per row; the limit is {_MAX_SPARSE_WIDTH}")
    try:
        rows = (
            _check_sparse_format(matrix)
            if is_vector
            else _to_canonical_csr(_check_sparse_format(matrix))
        )
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from error
    if width == 1:
        return validate_column(name, rows.toarray())
    # SciPy methods such as `eliminate_zeros` and `sort_indices` rewrite these arrays in place.
    indptr = _copy_if_shared(np.require(rows.indptr, np.int64, ["C", "A"]), matrix, "indptr")
    indices = _copy_if_shared(np.require(rows.indices, np.int32, ["C", "A"]), matrix, "indices")
    data = _copy_if_shared(_to_floats(name, rows.data, indptr), matrix, "data")
    index = _find_non_finite(data)
    if index is not None:
        raise _create_non_finite_error(name, data[index], _find_row(indptr, index))
    return Column((width,), SparseRows(indptr, indices, data, width))


def _copy_if_shared(array: NDArray[Any], matrix: Any, attribute: str) -> NDArray[Any]:
    """Copy `array` if the attribute of a CSR `matrix` can modify it."""
    if matrix.format != "csr":
        return array
    original = getattr(matrix, attribute)
    is_shared = original.flags.writeable and np.may_share_memory(array, original)
    return array.copy() if is_shared else array


def _check_sparse_format(matrix: Any) -> Any:
    # SciPy's routines trust the indices and cached flags. A new wrapper of the same arrays has no
    # stale flag, and checking it does not modify the user's object.
    if matrix.format in ("csr", "csc", "bsr"):
        matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        matrix.check_format(full_check=True)
        # SciPy skips this if the last element is 0.
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("indptr must not decrease")
    elif matrix.format == "coo":
        coordinates = (matrix.row, matrix.col)[-len(matrix.shape) :]
        matrix = type(matrix)((matrix.data, coordinates), shape=matrix.shape)
    return matrix


def _to_canonical_csr(matrix: Any) -> Any:
    rows = matrix.tocsr()
    if rows is not matrix:
        rows.check_format(full_check=True)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _find_row(indptr: NDArray[Any], index: int) -> int:
    return int(np.searchsorted(indptr, index, side="right")) - 1


def describe_text(values: Collection[Any]) -> str:
    """Describe text for an error message, preferring an item that is not a formatted number."""
    texts = [item for item in values if isinstance(item, str | bytes)]
    if not texts:
        return "dates" if any(map(_is_date, values)) else "categories"
    for text in texts:
        try:
            float(text)
        except ValueError:
            return f"text, such as {text!r:.40}"
    return f"numbers stored as text, such as {texts[0]!r:.40}"


def _create_type_error(name: str, array: NDArray[Any], index: int) -> TypeError:
    item = array.flat[index]
    if isinstance(item, str | bytes):
        description = describe_text(array.reshape(-1).tolist())
    else:
        description = f"a {type(item).__name__} value in row {index // (array.size // len(array))}"
    return TypeError(f"{name} contains {description}; convert it to real numbers first")


def _create_missing_error(name: str, row: int) -> ValueError:
    return ValueError(f"{name} has NaN or a missing value in row {row}; drop or fill it")


def _create_non_finite_error(name: str, value: Any, row: int) -> ValueError:
    description = "NaN or a missing value" if math.isnan(value) else value
    return ValueError(f"{name} has {description} in row {row}; every value must be finite")


def _create_inexact_error(name: str, value: object, row: int) -> ValueError:
    return ValueError(
        f"{name} has the integer {value} in row {row}, which float64 cannot represent exactly; "
        "recode it, or convert it to float yourself if rounding is acceptable"
    )
