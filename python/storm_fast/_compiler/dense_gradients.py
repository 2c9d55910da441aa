"""Gradients with a fast path for the linear and ridge terms of long vectors.

`compute_gradients` builds index arrays as long as each vector. Those terms need none.
"""

from __future__ import annotations

from collections.abc import Iterable

from .._ir import build
from .._ir.graph import Node
from .derivatives import compute_gradients

# Bounds the number of paths that are expanded, which is exponential in the depth.
_MAX_EXPANSION_DEPTH = 4


def compute_dense_gradients(products: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Return the gradient of a sum of inner products with respect to each variable."""
    pending: list[tuple[Node, Node, int]] = []
    remaining: list[tuple[Node, Node]] = []
    leaf_terms: list[tuple[Node, Node]] = []
    for pair in products:
        for node, adjoint in (pair, pair[::-1]):
            if node.op == "variable" and (adjoint.op == "variable" or not adjoint.is_varying):
                leaf_terms.append((node, adjoint))
            elif node.is_varying and not adjoint.is_varying:
                pending.append((node, adjoint, 0))
            elif node.is_varying:
                remaining.append(pair)
                break
    while pending:
        node, adjoint, depth = pending.pop()
        if node.op == "variable":
            leaf_terms.append((node, adjoint))
        elif _is_squared_variable_norm(node):
            leaf_terms.append((node.args[0], build.mul(build.scale(2, adjoint), node.args[0])))
        elif depth < _MAX_EXPANSION_DEPTH and (terms := _transpose_linear_op(node, adjoint)):
            pending += [(arg, term, depth + 1) for arg, term in terms if arg.is_varying]
        else:
            remaining.append((node, adjoint))
    gradients = compute_gradients(remaining) if remaining else {}
    for leaf, term in leaf_terms:
        gradients[leaf] = build.add(gradients[leaf], term) if leaf in gradients else term
    return gradients


def _is_squared_variable_norm(node: Node) -> bool:
    if node.op != "matmul" or node.size > 1:
        return False
    return node.args[0] is node.args[1] and node.args[0].op == "variable"


def _transpose_linear_op(node: Node, adjoint: Node) -> list[tuple[Node, Node]]:
    """Return the arguments' adjoints if `node` is elementwise and linear, and otherwise []."""
    if node.op not in ("add", "sub", "mul"):
        return []
    if any(arg.is_varying and arg.size != node.size for arg in node.args):
        return []
    left, right = node.args
    if node.op != "mul":
        return [(left, adjoint), (right, adjoint if node.op == "add" else build.scale(-1, adjoint))]
    if left.is_varying and right.is_varying:
        return []
    operand, factor = (left, right) if left.is_varying else (right, left)
    return [(operand, build.mul(adjoint, factor))]
