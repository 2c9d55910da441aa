"""Infers the labels of each variable from a formula, and aligns everything that meets it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._data.columns import describe_text
from .._data.labels import Labels, format_labels, is_positional, match_labels, select_target
from .._data.table import Table
from .._ir import build
from .._ir.graph import Node, rewrite_graph, sort_topologically
from .._ir.variables import VariableSpec, create_variable_node
from .._modeling.axes import Alignment, AxisSlice, create_deferred_axis, gather_axis
from .._utils.types import Ints

# The result of these operations does not range over the axis of their arguments.
_REDUCING_OPS = ("align", "call", "lookup", "matmul", "row_dot", "scatter", "scatter_max")


def resolve_labels(root: Node) -> Node:
    """Return the formula without "align" nodes, and with labels and bounds in its variables' specs.

    Raises ValueError if labels conflict, and TypeError if the formula computes with text.
    """
    order = sort_topologically([root])
    alignments: list[Alignment] = []
    specs: list[VariableSpec] = []
    tables: dict[Table, None] = {}
    for node in order:
        if node.op == "align":
            alignments.append(node.attributes)
        elif node.op == "variable":
            specs.append(node.attributes)
        elif node.op in ("load", "row_dot"):
            _reject_categorical_field(node)
            tables[node.attributes.dataset] = None
    alignments = [*(item for spec in specs for item in _get_bound_alignments(spec)), *alignments]
    if not alignments and not any(spec.deferred_domain for spec in specs):
        return root
    # Among a dataset's frames, the first gives the order, wherever the formula reads it.
    columns = (column for table in tables for column in table.columns.values())
    ranks = {column.labels: rank for rank, column in enumerate(columns) if column.shape}
    alignments.sort(key=lambda item: (_get_priority(item), ranks.get(item.labels, 0)))
    resolver = _LabelResolver(order)
    indices = {
        alignment: resolver.resolve_alignment(alignment) for alignment in dict.fromkeys(alignments)
    }

    def rewrite_node(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old.op == "align":
            alignment, selection = old.attributes, indices[old.attributes]
            if selection is None:
                return args[0]
            return gather_axis(args[0], alignment.shape, alignment.axis, selection)
        if old.op == "variable":
            return create_variable_node(resolver.label_variable(old.attributes))
        if args == old.args:
            return None
        if old.op == "gather":
            return build.gather(args[0], old.attributes)
        if old.op in ("mul", "div") and any(arg.op == "repeat" for arg in args):
            return (build.mul if old.op == "mul" else build.div)(*args)
        return None

    return rewrite_graph([root], rewrite_node)[0]


def _reject_categorical_field(node: Node) -> None:
    field = node.attributes
    categories = field.dataset.columns[field.name].categories
    if categories is not None:
        raise TypeError(
            f"column {field.name!r} contains {describe_text(categories)}, so it can only be used "
            "in `by=`, as an index, or in `==` with a label; convert it to real numbers first"
        )


def _get_bound_alignments(spec: VariableSpec) -> Iterator[Alignment]:
    for axes in spec.deferred_domain.get_bound_labels(spec.shape) if spec.deferred_domain else ():
        for axis, labels in enumerate(axes):
            if labels:
                target = create_deferred_axis(spec, axis, spec.shape[axis])
                yield Alignment("constant", labels, target, spec.shape, axis)


def _get_priority(alignment: Alignment) -> int:
    """The first alignment of an axis determines its order, so the data precedes the constants."""
    role, labels, target, _, _ = alignment
    is_complete = len(labels.names) == len(target.slices[0].indices)
    if role == "index" or labels.kind == "default":
        return 6
    if role == "data" and not labels.is_constant:
        return 0 if labels.parent is None else 1
    if role == "lookup":
        return 2 if is_complete else 5
    return 3 if is_complete else 4


class _Layer(NamedTuple):
    """Names for some indices of an axis. Frames with no name in common have different layers."""

    names: dict[int, Hashable]
    # The first labels that were added, which give the kind and source of the layer.
    origin: Labels
    first_slice: AxisSlice


class _LabelResolver:
    def __init__(self, order: Sequence[Node]) -> None:
        self._order = order
        self._layers: dict[tuple[Hashable, int], list[_Layer]] = defaultdict(list)
        # The labels that each axis has taken by position.
        self._definitions: set[Hashable] = set()
        # The first order in which each set of names occurs, and the axis that it labels.
        self._orders: dict[frozenset[Hashable], tuple[Labels, AxisSlice]] = {}

    def resolve_alignment(self, alignment: Alignment) -> Ints | None:
        """Record the labels of `alignment`, and return the indices that its node gathers."""
        role, labels, (slices,), _, _ = alignment
        length = len(slices[0].indices)
        if role == "index":
            return self._resolve_index(slices, labels)
        matches = [self._find_target(part, labels) for part in slices]
        target = next(filter(None, matches), None)
        if target is None and role == "constant" and len(labels.names) == length:
            # A variable that meets no data takes the order of the same labels elsewhere.
            target, _ = self._orders.get(frozenset(labels.names), (None, None))
        if target is None and len(labels.names) != length:
            if role == "constant" and len(labels.names) == 1:
                return np.zeros(length, np.int64)
            raise ValueError(
                f"{labels.source} has {len(labels.names)} {format_labels(labels.names)}, but "
                f"meets an axis of length {length}"
            )
        if target is None:
            indices, target = None, labels
        elif role == "constant":
            indices = match_labels(labels, target)
        else:
            indices = match_labels(target, labels, allow_extra=role == "lookup")
        for part, match in zip(slices, matches, strict=True):
            if match is not None and match_labels(match, target) is not None:
                raise _create_order_error(match, target)
            self._add_names(part, target, is_new=match is None)
        return indices

    def _resolve_index(self, slices: Sequence[AxisSlice], indices: Labels) -> Ints | None:
        """Integers index an entire axis by label if it has integer labels."""
        for part in slices:
            for layer in self._layers.get((part.owner, part.axis), ()):
                if layer.first_slice == part and layer.origin.parent is None:
                    names = tuple(indices.names)
                    return match_labels(layer.origin, indices._replace(names=names))
        return None

    def label_variable(self, spec: VariableSpec) -> VariableSpec:
        labels = tuple(
            tuple(
                layer.origin._replace(
                    names=tuple(layer.names.get(index) for index in range(length)), parent=None
                )
                for layer in self._layers.get((spec, axis), ())
            )
            for axis, length in enumerate(spec.shape)
        )
        if domain := spec.deferred_domain:
            constraint = domain.resolve_labeled(spec.shape, labels)
            return replace(spec, labels=labels, constraint=constraint)
        return replace(spec, labels=labels) if any(labels) else spec

    def _find_target(self, part: AxisSlice, labels: Labels) -> Labels | None:
        """Return the labels of `part` with which `labels` must be aligned."""
        # One frame may meet several slices, as in `x @ w[1:] + x @ w[:-1]`.
        if (part.owner, part.axis, labels.names, labels.is_constant) in self._definitions:
            return None
        return select_target(
            labels,
            [
                layer.origin._replace(names=tuple(map(layer.names.get, part.indices)))
                for layer in self._layers.get((part.owner, part.axis), ())
            ],
        )

    def _add_names(self, part: AxisSlice, labels: Labels, is_new: bool) -> None:
        names = dict(zip(part.indices, labels.names, strict=True))
        layers = self._layers[part.owner, part.axis]
        for layer in layers:
            is_compatible = (layer.origin.kind == "default") == (labels.kind == "default")
            if is_compatible and all(layer.names.get(i, name) == name for i, name in names.items()):
                layer.names.update(names)
                break
        else:
            layers.append(_Layer(names, labels, part))
        if is_new and labels.kind != "default":
            self._definitions.add((part.owner, part.axis, labels.names, labels.is_constant))
            other, other_part = self._orders.setdefault(frozenset(labels.names), (labels, part))
            is_reordered = other.names != labels.names and not is_positional(other, labels)
            if is_reordered and self._are_combined(part.owner, other_part.owner):
                raise _create_order_error(labels, other)

    def _are_combined(self, first: Hashable, second: Hashable) -> bool:
        """Whether the formula pairs the elements of two variables, as in `w - v` or `w @ v`."""
        owners: dict[Node, set[Hashable]] = {}
        for node in self._order if first != second else ():
            found = {node.attributes} if node.op == "variable" else set()
            found.update(*(owners[arg] for arg in node.args))
            if {first, second} <= found:
                return True
            owners[node] = set() if node.size == 1 or node.op in _REDUCING_OPS else found
        return False


def _create_order_error(first: Labels, second: Labels) -> ValueError:
    a, b = next(pair for pair in zip(first.names, second.names, strict=True) if pair[0] != pair[1])
    return ValueError(
        f"the formula combines two variables whose labels are in different orders: {first.source} "
        f"has {a!r} where {second.source} has {b!r}; select the labels in the same order"
    )
