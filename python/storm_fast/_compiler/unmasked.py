"""Rebuilds a program as the first release compiled it, since that release's checkpoints hash it."""

from __future__ import annotations

from collections.abc import Sequence

from .._data.table import Table
from .._ir.graph import Node, create_node, sort_topologically
from .._ir.objective_graph import ObjectiveGraph, rewrite_objective
from .._ir.patterns import get_domain
from .._ir.program import Program
from .levels import lower_objective


def build_unmasked_program(program: Program, tables: Sequence[Table]) -> Program:
    """Return `program` without the masks that keep 0 * inf out of its derivatives."""

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "pow" or get_domain(node):
            return None
        return create_node("unmasked_pow", args, node.size)

    assert program.graph
    graph = ObjectiveGraph.unpack(program.graph, tables)
    root, rescaled = rewrite_objective(graph.root, graph.rescaled, rewrite_node)
    order = sort_topologically([root])
    return lower_objective(order, graph.variables, rescaled, masks_derivatives=False)[0]
