"""Axis labels, and the only implementation of matching them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._utils.types import Ints
from .._utils.validation import to_rectangular_array
from .frames import Frame, convert_series, get_row_index, is_default_index, read_frame, read_series

_MAX_LISTED_LABELS = 8


class Labels(NamedTuple):
    """A name for each index along one axis.

    | kind | Origin | Matched by position |
    |---|---|---|
    | index | A pandas index, or the keys of a mapping | Never |
    | columns | A frame's column names | With columns that have no name in common |
    | groups | The distinct values of a column | If 0 to n - 1, with other kinds that have none |
    | implicit | Stacked scalar columns, or integer indices | With any labels that have none |
    | default | A default RangeIndex | Always |
    """

    # A variable's axis has None where an index has no name.
    names: Sequence[Hashable]
    kind: Literal["index", "columns", "groups", "implicit", "default"]
    # Identifies the labelled value in error messages.
    source: str
    # If a formula selected these names by position: the names from which it selected.
    parent: Sequence[Hashable] | None = None
    # False for the labels of a dataset.
    is_constant: bool = False

    def select(self, indices: Iterable[int]) -> Labels:
        names = tuple(self.names[index] for index in indices)
        if names == self.names:
            return self
        return self._replace(names=names, parent=self.names if self.parent is None else self.parent)


# The labels of each axis of an array.
type AxisLabels = tuple[Labels | None, ...]
# For each axis of a variable, the alternative labels that it has, in order of preference.
type VariableLabels = Sequence[Sequence[Labels]]


class LabeledArray(NamedTuple):
    values: NDArray[Any]
    axes: AxisLabels


def read_column_labels(name: str, source: Any) -> Labels | None:
    """Return the column names of a frame, and None for any other `source`."""
    frame = read_frame(source)
    return None if frame is None else create_column_labels(name, frame)


def create_column_labels(name: str, frame: Frame) -> Labels:
    return Labels(frame.names, "default" if frame.has_default_names else "columns", name)


def has_labels(source: Any) -> bool:
    """Whether `source` is a frame, a pandas series or a mapping."""
    return isinstance(source, dict) or get_row_index(source) is not None or bool(read_frame(source))


def read_labeled_array(name: str, source: Any) -> LabeledArray:
    """Convert an array-like, series, frame or mapping. `name` identifies it in error messages."""
    if isinstance(source, LabeledArray):
        return source
    if isinstance(source, Mapping):
        values = to_rectangular_array(name, list(source.values()))
        keys = Labels(tuple(source), "index", name, is_constant=True)
        return LabeledArray(values, (keys, *[None] * (values.ndim - 1)))
    index, rows = get_row_index(source), None
    if index is not None and not is_default_index(index):
        rows = Labels(tuple(index), "index", name, is_constant=True)
    if (frame := read_frame(source)) is not None:
        values = frame.table.to_numpy()
        if values.dtype == object or not frame.table.implementation.is_pandas():
            values = np.column_stack([_read_values(name, item) for _, item in frame.get_items()])
        labels = create_column_labels(name, frame)._replace(is_constant=True)
        columns = None if frame.has_default_names else labels
        # polars and PyArrow have no index, so a covariance matrix has only column names.
        if rows is None and _is_symmetric(values):
            rows = columns
        return LabeledArray(values, (rows, columns))
    series = read_series(source)
    values = to_rectangular_array(name, source) if series is None else _read_values(name, series)
    return LabeledArray(values, (rows,) if rows else (None,) * values.ndim)


def squeeze_frame(array: LabeledArray) -> LabeledArray:
    """Convert a labelled frame with one row or one column to a vector.

    A frame with one row is the only labelled vector that polars and PyArrow have.
    """
    values, axes = array
    if values.ndim != 2 or 1 not in values.shape or not any(axes):
        return array
    labels = axes[1 if len(values) == 1 else 0]
    return LabeledArray(values.reshape(-1), (labels and labels._replace(kind="index"),))


def _read_values(name: str, series: Any) -> NDArray[Any]:
    # Callers reject NaN with their message, and a domain's bound may contain None.
    is_pandas = series.implementation.is_pandas()
    values: NDArray[Any] = series.to_numpy() if is_pandas else convert_series(name, series)
    return np.array(values.tolist()) if values.dtype == object else values


def _is_symmetric(values: NDArray[Any]) -> bool:
    if values.dtype.kind not in "iuf" or not 1 < len(values) == values.shape[1]:
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.abs(values - values.T).max() <= 1e-6 * np.abs(values).max())


def is_positional(first: Labels, second: Labels) -> bool:
    """Whether two axes are matched by position although their names may differ."""
    kinds = {first.kind, second.kind}
    if "default" in kinds or is_explicit_selection(first, second):
        return True
    allows_disjoint = (
        kinds == {"columns"}
        or "implicit" in kinds
        or (len(kinds) == 2 and any(map(_has_ordinal_groups, (first, second))))
    )
    return allows_disjoint and set(first.names).isdisjoint(second.names)


def is_explicit_selection(first: Labels, second: Labels) -> bool:
    """Whether the formula pairs two axes by indexing, as in `x[1:] - x[:-1]` or `x - x[::-1]`."""
    if first.is_constant != second.is_constant:
        return False
    are_both_selected = first.parent is not None and second.parent is not None
    return are_both_selected or first.parent == second.names or second.parent == first.names


def _has_ordinal_groups(labels: Labels) -> bool:
    names = labels.parent or labels.names
    return labels.kind == "groups" and names == tuple(range(len(names)))


def match_labels(labels: Labels, target: Labels, *, allow_extra: bool = False) -> Ints | None:
    """Return the index in `labels` of each name of `target`, or None if no reordering applies.

    Raises ValueError that names any missing, extra or duplicate label.
    """
    if labels.names == target.names or is_positional(labels, target):
        return None
    indices = {name: index for index, name in enumerate(labels.names)}
    target_names = set(target.names)
    faults = []
    if missing := [name for name in target.names if name not in indices]:
        faults.append(f"is missing {format_labels(missing)}")
    if not allow_extra and (extra := [name for name in indices if name not in target_names]):
        faults.append(f"has the extra {format_labels(extra)}")
    if duplicates := _find_duplicates(labels.names):
        faults.append(f"has the duplicate {format_labels(duplicates)}")
    if not faults and (duplicates := _find_duplicates(target.names)):
        faults.append(f"matches the duplicate {format_labels(duplicates)}")
    if faults:
        raise ValueError(
            f"cannot align {labels.source} with {target.source}: the former "
            f"{' and '.join(faults)}. Use the same labels, or arrays to match by position"
        )
    return np.array([indices[name] for name in target.names], np.int64)


def select_target(labels: Labels, candidates: Sequence[Labels]) -> Labels | None:
    """Return the labels of a variable's axis with which `labels` must be aligned.

    An axis has several `candidates` if it meets frames that have no name in common. Its indices
    with no name take the remaining names of `labels`, in order.
    """
    candidates = [
        candidate
        for candidate in candidates
        if candidate.kind != "default" and any(name is not None for name in candidate.names)
    ]
    if not candidates:
        return None
    names = set(labels.names)
    target = max(candidates, key=lambda candidate: len(names.intersection(candidate.names)))
    if names.isdisjoint(target.names):
        target = min(candidates, key=lambda candidate: is_positional(labels, candidate))
    if is_positional(labels, target):
        return None
    assigned = set(target.names)
    remaining = (name for name in labels.names if name not in assigned)
    completed = [next(remaining, None) if name is None else name for name in target.names]
    return target._replace(names=tuple(completed))


def align_array(array: LabeledArray, targets: Sequence[Labels | None]) -> NDArray[Any]:
    """Reorder `array` to the labels of `targets`. Axes correspond as in broadcasting."""
    return align_to_variable(array, [(target,) if target else () for target in targets])


def align_to_variable(array: LabeledArray, variable_labels: VariableLabels) -> NDArray[Any]:
    """Reorder `array` to the labels of a variable. Axes correspond as in broadcasting."""
    values = array.values
    for axis in range(-min(values.ndim, len(variable_labels)), 0):
        labels = array.axes[axis]
        if labels is None or (values.ndim > 1 and values.shape[axis] == 1):
            continue
        target = select_target(labels, variable_labels[axis])
        if target and (indices := match_labels(labels, target)) is not None:
            values = values.take(indices, axis)
    return values


def check_column_order(labels: Labels | None, expected: Labels | None) -> None:
    """Raise ValueError unless two frames that must be interchangeable have the same columns."""
    if labels is None or expected is None or labels.names == expected.names:
        return
    # A permutation of a default RangeIndex is a reordering of the same frame.
    if "default" in (labels.kind, expected.kind) and set(labels.names) != set(expected.names):
        return
    match_labels(labels._replace(kind="index"), expected._replace(kind="index"))
    index = next(i for i, name in enumerate(labels.names) if name != expected.names[i])
    raise ValueError(
        f"{labels.source} has the label {labels.names[index]!r} at index {index}, where "
        f"{expected.source} has {expected.names[index]!r}; select the same labels in the same order"
    )


def format_labels(names: Sequence[Hashable]) -> str:
    listed = ", ".join(map(repr, names[:_MAX_LISTED_LABELS]))
    omitted_count = len(names) - _MAX_LISTED_LABELS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"{'label' if len(names) == 1 else 'labels'} {listed}{suffix}"


def _find_duplicates(names: Sequence[Hashable]) -> list[Hashable]:
    return [name for name, count in Counter(names).items() if count > 1]
