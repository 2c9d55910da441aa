"""Tracks what each axis of an expression ranges over, and aligns the axes that a formula pairs.

Two labelled axes are aligned at once. The labels of a variable depend on the entire formula, so
pairing one with labels inserts an "align" node, which `resolve_labels` replaces with a gather.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .._data.labels import Labels, is_explicit_selection, match_labels
from .._ir import build
from .._ir.graph import Node, create_node, sort_topologically
from .._utils.types import Ints, Shape


class AxisSlice(NamedTuple):
    """Some indices along one axis of a variable, or of an expression that has no labels."""

    owner: Hashable
    axis: int
    indices: range | tuple[int, ...]


class DeferredAxis(NamedTuple):
    """An axis whose labels `Problem` infers. It has several slices if variables were combined."""

    slices: tuple[AxisSlice, ...]


type AxisInfo = Labels | DeferredAxis | None
type Axes = tuple[AxisInfo, ...]
type AlignmentRole = Literal["data", "constant", "lookup", "index"]


class Tensor(NamedTuple):
    """The state of an `Expression`."""

    node: Node
    shape: Shape
    # A scalar that is an element of a vector, or a column of a frame, has one axis of length 1.
    axes: Axes


class Alignment(NamedTuple):
    """The attributes of an "align" node, which reorders `axis` of an argument of `shape`.

    For the role "constant", the argument has `labels` and takes the order of `target`. Otherwise
    it ranges over `target`, and takes the order of `labels`. A "lookup" may omit labels of
    `target`, and an "index" never gives it labels.
    """

    role: AlignmentRole
    labels: Labels
    target: DeferredAxis
    shape: Shape
    axis: int


def create_deferred_axis(owner: Hashable, axis: int, length: int) -> DeferredAxis:
    return DeferredAxis((AxisSlice(owner, axis, range(length)),))


def has_alignment(node: Node) -> bool:
    return any(part.op == "align" for part in sort_topologically([node]))


def select_axis(info: AxisInfo, key: slice | Sequence[int], length: int) -> AxisInfo:
    """Return what remains of an axis of `length` after indexing it by `key`."""
    if isinstance(info, Labels):
        return info.select(range(length)[key] if isinstance(key, slice) else key)
    if info is None:
        return None
    return DeferredAxis(
        tuple(
            part._replace(
                indices=part.indices[key]
                if isinstance(key, slice)
                else tuple(part.indices[index] for index in key)
            )
            for part in info.slices
        )
    )


def reshape_axes(tensor: Tensor, shape: Shape) -> Axes:
    """Return the axes for `shape`. They persist only if it adds or removes axes of length 1."""
    if shape == tensor.shape:
        return tensor.axes
    lengths = [length for length in tensor.shape if length > 1]
    if lengths != [length for length in shape if length > 1]:
        return (None,) * len(shape)
    infos = (info for info, length in zip(tensor.axes, tensor.shape, strict=False) if length > 1)
    return tuple(next(infos) if length > 1 else None for length in shape)


def gather_axis(node: Node, shape: Shape, axis: int, indices: Ints) -> Node:
    return build.gather(node, np.arange(node.size).reshape(shape).take(indices, axis))


def reorder_axis(tensor: Tensor, axis: int, indices: Ints | None) -> Tensor:
    if indices is None:
        return tensor
    node = gather_axis(tensor.node, tensor.shape, axis, indices)
    return Tensor(node, _replace_length(tensor.shape, axis, len(indices)), tensor.axes)


def defer_alignment(
    tensor: Tensor, axis: int, role: AlignmentRole, labels: Labels, target: DeferredAxis
) -> Tensor:
    length = len(target.slices[0].indices if role == "constant" else labels.names)
    shape = _replace_length(tensor.shape, axis, length)
    alignment = Alignment(role, labels, target, tensor.shape, axis)
    node = create_node("align", (tensor.node,), math.prod(shape), alignment)
    return Tensor(node, shape, tensor.axes)


def _replace_length(shape: Shape, axis: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[axis] = length
    return tuple(lengths)


def align_broadcast_axes(tensors: list[Tensor]) -> Axes:
    """Align `tensors` in place along the axes that broadcasting pairs. Return the result's axes."""
    ndim = max(len(tensor.shape) for tensor in tensors)
    if ndim == 0:
        _pair_elements(tensors)
        return ()
    axes = []
    for axis in range(-ndim, 0):
        indices = [i for i, tensor in enumerate(tensors) if len(tensor.shape) >= -axis]
        if any(tensors[i].shape[axis] > 1 for i in indices):
            indices = [i for i in indices if not _is_broadcast(tensors[i], axis)]
        info = align_axes(tensors, [(i, axis) for i in indices])
        length = max(tensors[i].shape[axis] for i in indices)
        axes.append(None if isinstance(info, Labels) and len(info.names) < length else info)
    return tuple(axes)


def _is_broadcast(tensor: Tensor, axis: int) -> bool:
    """Whether `axis` is repeated. A series or grouped mean with one label is not."""
    info = tensor.axes[axis]
    is_complete = (
        isinstance(info, Labels)
        and info.parent is None
        and (info.kind == "groups" or (info.kind == "index" and len(tensor.shape) == 1))
    )
    return tensor.shape[axis] == 1 and not is_complete


def _pair_elements(tensors: list[Tensor]) -> None:
    """Pair scalars that were selected from an axis, as in `w[i] * data["x"][i]`."""
    infos = [tensor.axes[0] if tensor.axes else None for tensor in tensors]
    labels = next((info for info in infos if isinstance(info, Labels)), None)
    if labels is None or labels.is_constant:
        return
    if labels.parent is None and labels.kind != "default":
        labels = labels._replace(kind="implicit", parent=())
    for i, info in enumerate(infos):
        if isinstance(info, DeferredAxis):
            element = tensors[i]._replace(shape=(1,))
            tensors[i] = defer_alignment(element, 0, "data", labels, info)._replace(shape=())


def align_axes(tensors: list[Tensor], paired_axes: list[tuple[int, int]]) -> AxisInfo:
    """Align in place the `paired_axes`, each a tensor's index and an axis. Return the common axis.

    The order is that of the data if it has labels, and otherwise that of the variables.
    """
    infos = [tensors[i].axes[axis] for i, axis in paired_axes]
    if len(infos) == 1:
        return infos[0]
    labeled = [info for info in infos if isinstance(info, Labels)]
    if not labeled:
        return _merge_deferred_axes(infos)
    leader = min(labeled, key=lambda labels: (labels.kind == "default", labels.is_constant))
    for k, (i, axis) in enumerate(paired_axes):
        info, (node, shape, _) = infos[k], tensors[i]
        is_unlabeled = info is None or (isinstance(info, Labels) and info.kind == "default")
        # Such an expression may meet other labels elsewhere in the formula.
        if is_unlabeled and (node.is_varying or (node.datasets and leader.is_constant)):
            infos[k] = create_deferred_axis((node, shape), axis % len(shape), shape[axis])
    target = _merge_deferred_axes(infos)
    is_target_leading = target is not None and leader.is_constant
    result: AxisInfo = target if is_target_leading else leader
    for info, (i, axis) in zip(infos, paired_axes, strict=True):
        if isinstance(info, DeferredAxis):
            if not leader.is_constant and tensors[i].shape[axis] == len(leader.names):
                tensors[i] = defer_alignment(tensors[i], axis, "data", leader, info)
        elif info is not None and target is not None and is_target_leading:
            tensors[i] = defer_alignment(tensors[i], axis, "constant", info, target)
        elif info is not None and info.names != leader.names:
            tensors[i] = reorder_axis(tensors[i], axis, match_labels(info, leader))
            if is_explicit_selection(info, leader):
                result = None
    return result


def _merge_deferred_axes(infos: Sequence[AxisInfo]) -> DeferredAxis | None:
    deferred = [info for info in infos if isinstance(info, DeferredAxis)]
    if len(deferred) < 2 or deferred.count(deferred[0]) == len(deferred):
        return deferred[0] if deferred else None
    slices = tuple(dict.fromkeys(part for info in deferred for part in info.slices))
    # Different slices of one axis, as in `w[1:] - w[:-1]`, have no common labels.
    is_consistent = len({(part.owner, part.axis) for part in slices}) == len(slices)
    return DeferredAxis(slices) if is_consistent else None


def get_stacked_labels(nodes: Sequence[Node]) -> Labels | None:
    """Return the names of stacked per-row scalars, if each is a function of a different column."""
    names: list[Hashable] = []
    parent: Sequence[Hashable] = ()
    for node in nodes:
        if node.is_varying or not node.datasets or node.size > 1:
            return None
        fields = [part.attributes for part in sort_topologically([node]) if part.op == "load"]
        if len(fields) != 1:
            return None
        column = fields[0].dataset.columns[fields[0].name]
        if column.shape and not column.labels:
            return None
        names.append(column.labels.names[fields[0].start] if column.labels else fields[0].name)
        parent = column.labels.names if column.labels and column.shape else parent
    if len(set(names)) < len(names):
        return None
    return Labels(tuple(names), "implicit", "the stacked columns", parent)
