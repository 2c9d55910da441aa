"""The graph of a compiled objective, on which the default solver's passes work."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import batched, chain, islice
from typing import NamedTuple

from .._data.table import Table
from .graph import Node, RewriteRule, create_node, rewrite_graph
from .template import GraphTemplate, separate_tables

# For each mean of exp(z - m): its shift m, and the batch maximum of z.
type RescaledMeans = dict[Node, tuple[Node, Node]]


def rewrite_objective(
    root: Node, rescaled: RescaledMeans, rule: RewriteRule
) -> tuple[Node, RescaledMeans]:
    """Apply `rewrite_graph` to an objective and to its rescaled means."""
    root, *nodes = rewrite_graph([root, *_flatten_rescaled(rescaled)], rule)
    return root, _group_rescaled(nodes)


def _flatten_rescaled(rescaled: RescaledMeans) -> list[Node]:
    return [node for mean, nodes in rescaled.items() for node in (mean, *nodes)]


def _group_rescaled(nodes: list[Node]) -> RescaledMeans:
    return {mean: (shift, batch_max) for mean, shift, batch_max in batched(nodes, 3)}


class ObjectiveGraph(NamedTuple):
    root: Node
    variables: Sequence[Node]
    rescaled: RescaledMeans
    # The batch value of each tracked mean, level by level, and last that of the objective.
    batch_values: dict[Node, Node]
    # The state offsets of the variables, the keys of `batch_values`, the shifts and any parameters.
    offsets: dict[Node, int]
    tables: list[Table]

    def pack(self) -> GraphTemplate:
        """Return the graph in a form that references no table."""
        parts = (
            [self.root],
            self.variables,
            _flatten_rescaled(self.rescaled),
            [*chain(*self.batch_values.items())],
            self.offsets,
        )
        attributes = (*map(len, parts),), (*self.offsets.values(),)
        return GraphTemplate(create_node("tuple", (*chain(*parts),), 0, attributes), self.tables)

    @classmethod
    def unpack(cls, template: GraphTemplate, tables: Sequence[Table]) -> ObjectiveGraph:
        tables = separate_tables(tables)
        packed = template.build_graph(tables)
        nodes, (lengths, offsets) = iter(packed.args), packed.attributes
        (root,), variables, rescaled, values, inputs = ([*islice(nodes, n)] for n in lengths)
        return cls(
            root,
            variables,
            _group_rescaled(rescaled),
            dict(zip(values[::2], values[1::2], strict=True)),
            dict(zip(inputs, offsets, strict=True)),
            tables,
        )
