"""Indexes an expression by NumPy keys, and by the columns of a dataset."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._data.frames import get_row_index
from .._data.labels import Labels, match_labels, read_labeled_array
from .._ir import build
from .._ir.graph import Field, Node, check_gradient_size, sort_topologically
from .._utils.types import Shape
from .axes import Axes, AxisInfo, DeferredAxis, Tensor, defer_alignment, reorder_axis, select_axis


def index_tensor(tensor: Tensor, keys: list[Any]) -> Tensor:
    """Return `tensor[*keys]`. A `Field` among `keys` selects by each row's value."""
    # A column of shape (n, 1) is a scalar in each row, and still has an element 0.
    if tensor.node.op == "load" and not tensor.shape:
        tensor = Tensor(tensor.node, (1,), (None,))
    for i, key in enumerate(keys):
        if get_row_index(key) is not None and np.asarray(key).dtype == bool:
            tensor = _align_with_mask(tensor, keys, i)
    static_keys = tuple(0 if isinstance(key, Field) else key for key in keys)
    try:
        shape = np.broadcast_to(False, tensor.shape)[static_keys].shape
    except IndexError as error:
        raise IndexError(f"indexing an expression of shape {tensor.shape}: {error}") from None
    axes = _index_axes(tensor, static_keys, shape)
    if all(key is None or key is Ellipsis or _is_full_slice(key) for key in keys):
        return Tensor(tensor.node, shape, axes)
    lookups = []
    for i, key in enumerate(keys):
        if isinstance(key, Field):
            axis = _find_key_axis(static_keys, i, len(tensor.shape))
            check_gradient_size(tensor.node)
            tensor, field = _prepare_lookup(tensor, axis, key)
            lookups.append((axis, field))
    selected = np.asarray(np.arange(tensor.node.size).reshape(tensor.shape)[static_keys])
    for axis, _ in reversed(lookups):
        stride = math.prod(tensor.shape[axis + 1 :])
        selected = np.add.outer(stride * np.arange(tensor.shape[axis]), selected)
    if selected.size == 0:
        raise ValueError(f"this index selects no element of an expression of shape {tensor.shape}")
    node = build.gather(tensor.node, selected)
    for _, field in lookups:
        node = build.take(node, field)
    return Tensor(node, shape, () if lookups and not shape else axes)


def as_group_field(field: Field) -> Field:
    """Return the field that reads a column as each row's index among its distinct labels."""
    return field._replace(kind="groups", limit=len(field.dataset.groups(field.name).labels))


def _align_with_mask(tensor: Tensor, keys: list[Any], key_index: int) -> Tensor:
    """Reorder the axis that the boolean series `keys[key_index]` selects from, to its labels."""
    axis = _find_key_axis(tuple(keys), key_index, len(tensor.shape))
    labels, *other_axes = read_labeled_array("the boolean index", keys[key_index]).axes
    if labels is None or other_axes or not 0 <= axis < len(tensor.shape):
        return tensor
    info = tensor.axes[axis]
    if isinstance(info, DeferredAxis):
        tensor = defer_alignment(tensor, axis, "data", labels, info)
    elif info is not None:
        tensor = reorder_axis(tensor, axis, match_labels(info, labels))
    return tensor._replace(axes=(*tensor.axes[:axis], labels, *tensor.axes[axis + 1 :]))


def _prepare_lookup(tensor: Tensor, axis: int, key: Field) -> tuple[Tensor, Field]:
    """Return `tensor`, reordered if necessary, and the field whose values index its `axis`."""
    table, info, length = key.dataset, tensor.axes[axis], tensor.shape[axis]
    is_by_label = key.kind == "groups" or table.columns[key.name].categories is not None
    if is_by_label or (isinstance(info, Labels) and _has_integer_keys(info, key)):
        labels = table.get_group_labels(key.name)
        if isinstance(info, DeferredAxis):
            tensor = defer_alignment(tensor, axis, "lookup", labels, info)
        elif info is not None:
            indices = match_labels(info._replace(parent=None), labels, allow_extra=True)
            tensor = reorder_axis(tensor, axis, indices)
        if tensor.shape[axis] != len(labels.names):
            raise ValueError(
                f"column {key.name!r} has {len(labels.names)} labels, but indexes an axis of "
                f"length {length} that has none"
            )
        return tensor, as_group_field(key)
    # Indexing group means by their grouping column selects the mean of each row's group.
    groups = key._replace(kind="groups", limit=length)
    if tensor.node.depth and any(
        node.op == "mean" and groups in node.attributes.group_keys
        for node in sort_topologically([tensor.node])
    ):
        return tensor, groups
    table.check_index(key.name, length)
    if isinstance(info, DeferredAxis) and _is_plain_table(tensor.node, info, length):
        labels = Labels(range(length), "implicit", f"the indices of column {key.name!r}")
        tensor = defer_alignment(tensor, axis, "index", labels, info)
    return tensor, key._replace(kind="index", limit=length)


def _is_plain_table(node: Node, axis: DeferredAxis, length: int) -> bool:
    """Whether `axis` is in its variables' order, and `build.take` has no rewrite for `node`."""
    is_in_order = all(part.indices == range(length) for part in axis.slices)
    return is_in_order and not node.datasets and node.op != "matmul"


def _has_integer_keys(labels: Labels, key: Field) -> bool:
    """Whether the integers of `key` are labels of an axis, rather than indices along it."""
    is_ordinal = labels.names == tuple(range(len(labels.names)))
    if is_ordinal or labels.kind == "default" or labels.parent is not None:
        return False
    values = key.dataset.get_group_labels(key.name).names
    return labels.kind == "groups" or not set(labels.names).isdisjoint(values)


def _is_full_slice(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _count_axes(key: Any) -> int:
    if isinstance(key, Field | slice | int) and not isinstance(key, bool):
        return 1
    return 0 if key is None else np.ndim(key) if np.asarray(key).dtype == bool else 1


def _find_key_axis(keys: tuple[Any, ...], key_index: int, ndim: int) -> int:
    """Return the axis that `keys[key_index]` indexes."""
    if any(key is Ellipsis for key in keys[:key_index]):
        return ndim - sum(map(_count_axes, keys[key_index:]))
    return sum(map(_count_axes, keys[:key_index]))


def _index_axes(tensor: Tensor, keys: tuple[Any, ...], shape: Shape) -> Axes:
    """Return the axes of `tensor[keys]`. An element of a vector retains an axis of length 1."""
    unlabeled = (None,) * len(shape)
    if not tensor.shape or not any(tensor.axes):
        return unlabeled
    axes: list[AxisInfo] = []
    axis, advanced_count, has_array = 0, 0, False
    for key in keys if any(key is Ellipsis for key in keys) else (*keys, Ellipsis):
        if key is None:
            axes.append(None)
            continue
        if key is Ellipsis:
            count = len(tensor.shape) - sum(k is not None and k is not Ellipsis for k in keys)
            axes += tensor.axes[axis : axis + count]
            axis += count
            continue
        if isinstance(key, slice):
            axes.append(select_axis(tensor.axes[axis], key, tensor.shape[axis]))
        else:
            array = np.asarray(key)
            if array.ndim > 1 or (array.dtype == bool and array.ndim == 0):
                return unlabeled
            indices = np.flatnonzero(array) if array.dtype == bool else array.ravel()
            if array.ndim or (not shape and len(tensor.shape) == 1):
                axes.append(select_axis(tensor.axes[axis], indices.tolist(), tensor.shape[axis]))
            advanced_count, has_array = advanced_count + 1, has_array or array.ndim > 0
        axis += 1
    # NumPy merges and moves the axes of several advanced indices.
    is_rearranged = has_array and advanced_count > 1 and (len(shape) > 1 or len(axes) > 1)
    return unlabeled if is_rearranged else tuple(axes)
