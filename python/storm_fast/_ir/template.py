"""A graph in a form that can be stored with a problem and rebuilt on other datasets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from .._data.table import Table
from .graph import BatchReduction, CallbackCall, Field, Node, create_node, sort_topologically

_DATASET_ATTRIBUTE_TYPES = (Field, BatchReduction, CallbackCall)


class GraphTemplate:
    """A flat list of nodes. It references no dataset, and is pickled without recursion."""

    def __init__(self, root: Node, tables: Sequence[Table]) -> None:
        indices = {node: index for index, node in enumerate(sort_topologically([root]))}
        # Each node's op, argument indices, size and attributes, with datasets replaced by indices.
        self._records = [
            (
                node.op,
                [indices[arg] for arg in node.args],
                node.size,
                _map_datasets(node.attributes, tables.index),
            )
            for node in indices
        ]

    def build_graph(self, tables: Sequence[Table]) -> Node:
        """Return the root of the graph, with `tables` substituted for those of the constructor."""
        nodes: list[Node] = []
        for op, arg_indices, size, attributes in self._records:
            args = tuple([nodes[index] for index in arg_indices])
            nodes.append(create_node(op, args, size, _map_datasets(attributes, tables.__getitem__)))
        return nodes[-1]


def separate_tables(tables: Sequence[Table]) -> list[Table]:
    """Replace each repeated table by a shallow copy, so that a graph does not merge their nodes."""
    return [copy(table) if table in tables[:index] else table for index, table in enumerate(tables)]


def _map_datasets(attributes: Any, function: Callable[[Any], Any]) -> Any:
    if type(attributes) not in _DATASET_ATTRIBUTE_TYPES:
        return attributes
    if type(attributes) is Field:
        return Field(function(attributes.dataset), *attributes[1:])
    if type(attributes) is CallbackCall:
        return attributes._replace(fields=_map_fields(attributes.fields, function))
    dataset, group_keys, outer_field = attributes
    return BatchReduction(
        function(dataset), _map_fields(group_keys, function), _map_datasets(outer_field, function)
    )


def _map_fields(fields: tuple[Field, ...], function: Callable[[Any], Any]) -> tuple[Field, ...]:
    return tuple([_map_datasets(field, function) for field in fields])
