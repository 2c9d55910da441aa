"""Keeps the unselected branch of a `where` from contributing NaN to derivatives and guards.

`multiply_or_zero` discards a branch's value, but its zero adjoint would still meet infinite
derivatives. So each operation that may not be finite reads 1 wherever its result is not needed.
"""

from __future__ import annotations

import numpy as np

from .._ir import build
from .._ir.elementwise import OPS
from .._ir.graph import Node, create_node, rewrite_graph, sort_topologically
from .._ir.logarithms import extract_exponent
from .._ir.patterns import match_segment_max
from .._utils.types import Ints

# The arguments of these cannot read the row that selects a branch: see `shared_operands`.
_SHARED_OPERAND_OPS = ("row_dot", "lookup", "mean", "call")


def restrict_branches(root: Node) -> Node:
    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "multiply_or_zero":
            return None
        return build.apply_op(node.op, args[0], _restrict_branch(args[1], args[0]))

    return rewrite_graph([root], rewrite_node)[0]


def match_restricted_argument(node: Node) -> Node | None:
    """If `node` replaces the unneeded elements of an argument by 1, return that argument."""
    if node.op != "add" or node.args[0].op != "multiply_or_zero":
        return None
    mask, argument = node.args[0].args
    return argument if node.args[1] is build.negate_mask(mask) else None


def is_masked_shared_operand(node: Node) -> bool:
    """Whether `node` masks the result of an operation whose arguments are not restricted."""
    return node.op == "multiply_or_zero" and node.args[1].op in _SHARED_OPERAND_OPS


def _restrict_branch(branch: Node, mask: Node) -> Node:
    """Return a graph that equals `branch` where `mask` is 1, and is finite where it is 0."""

    def is_opaque(node: Node) -> bool:
        is_batch_dependent = bool(mask.datasets or mask.depth)
        if _is_rescalable_logarithm(node):
            return is_batch_dependent or node.size > 1
        if node.op == "mean":
            return is_batch_dependent or bool(node.attributes.group_keys)
        return node.op in _SHARED_OPERAND_OPS

    (branch,) = rewrite_graph([branch], _push_down_lookup, is_opaque)
    order = sort_topologically([branch], is_opaque)
    unsafe_nodes = find_unsafe_nodes(sort_topologically([branch]))

    def is_leaf(node: Node) -> bool:
        return node not in unsafe_nodes or is_opaque(node)

    # For each unsafe node, 1 at the elements that are needed.
    masks = {branch: _reduce_mask(mask, branch.size)}
    for node in reversed(order):
        for index, arg in enumerate(() if is_leaf(node) else node.args):
            if arg in unsafe_nodes:
                arg_mask = _transpose_mask(node, index, masks[node])
                if arg_mask.datasets and not (mask.datasets or arg.datasets):
                    # The mask of a nested branch must not add a dataset to a mean's argument.
                    arg_mask = build.constant(1)
                previous = masks.setdefault(arg, arg_mask)
                if previous is not arg_mask:
                    masks[arg] = build.apply_op("max", previous, arg_mask)

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node in unsafe_nodes and (is_opaque(node) or not args):
            return _replace_unneeded(node, masks[node])
        if not _is_unsafe(node):
            return None
        restricted = [
            arg if build.get_scalar_value(arg) is not None else _replace_unneeded(arg, masks[node])
            for arg in args
        ]
        return build.broadcast(build.apply_op(node.op, *restricted), node.size)

    return rewrite_graph([branch], rewrite_node, is_leaf)[0]


def find_unsafe_nodes(order: list[Node]) -> set[Node]:
    """Return the nodes of a post-order that may not be finite, or depend on one that may not be."""
    unsafe_nodes: set[Node] = set()
    for node in order:
        if _is_unsafe(node) or not unsafe_nodes.isdisjoint(node.args):
            unsafe_nodes.add(node)
    return unsafe_nodes


def _replace_unneeded(node: Node, mask: Node) -> Node:
    return build.add(build.apply_mask(mask, node), build.negate_mask(mask))


def _is_unsafe(node: Node) -> bool:
    """Whether `node` or its derivative may not be finite for finite arguments."""
    if node.op == "call":
        return True
    if node.op == "constant":
        return not np.isfinite(node.attributes).all()
    if (spec := OPS.get(node.op)) is None or spec.is_finite or match_segment_max(node):
        return False
    # These are positive by construction, and other passes must still recognise them.
    return not (
        (node.op == "log" and extract_exponent(node.args[0]))
        or (node.op == "log1p" and node.args[0].op == "exp_neg_abs")
    )


def _is_rescalable_logarithm(node: Node) -> bool:
    """Whether `node` is a `log(mean(exp(z)))` with a finite z, which `guards` keeps finite."""
    if node.op != "log" or not node.depth or node.datasets or _is_unsafe(node):
        return False
    return sum(map(_is_unsafe, sort_topologically([node]))) == 1


def _push_down_lookup(node: Node, _: tuple[Node, ...]) -> Node | None:
    """Rewrite `f(table)[g]` as `f(table[g])` for an elementwise f that may not be finite."""
    if node.op != "lookup":
        return None
    (table,) = node.args
    source = table.args[0] if table.op == "gather" else table

    def is_leaf(part: Node) -> bool:
        return part.op not in OPS or part.size < source.size

    def rewrite_part(part: Node, args: tuple[Node, ...]) -> Node:
        if not is_leaf(part):
            return build.apply_op(part.op, *args)
        if part.size < source.size:
            return part
        part = part if source is table else build.gather(part, table.attributes)
        return create_node("lookup", (part,), node.size, node.attributes)

    order = sort_topologically([source], is_leaf)
    if all(is_leaf(part) or not _is_unsafe(part) for part in order):
        return None
    return build.broadcast(rewrite_graph([source], rewrite_part, is_leaf)[0], node.size)


def _transpose_mask(node: Node, index: int, mask: Node) -> Node:
    """Return the elements of an argument of `node` that its elements in `mask` depend on."""
    size = node.args[index].size
    if node.op == "multiply_or_zero" and index == 1:
        mask = build.apply_mask(mask, node.args[0])
    if mask.size == 1 or node.op in OPS:
        return _reduce_mask(mask, size)
    match node.op:
        case "gather":
            return _scatter_mask(mask, node.attributes, size)
        case "scatter" | "scatter_max":
            return build.gather(mask, node.attributes)
        case "concat":
            return build.gather(mask, sum(arg.size for arg in node.args[:index]) + np.arange(size))
        case "mean":
            return mask
        case "matmul":
            m, k, n = node.attributes
            if index == 0:
                rows = _scatter_mask(mask, np.arange(m * n) // n, m)
                return build.gather(rows, np.arange(size) // k)
            return build.gather(_scatter_mask(mask, np.arange(m * n) % n, n), np.arange(size) % n)
    return _reduce_mask(mask, 1)


def _reduce_mask(mask: Node, size: int) -> Node:
    """Return the mask of an operand of `size` elements, which is broadcast if it has one."""
    return mask if mask.size <= size else _scatter_mask(mask, np.zeros(mask.size, np.int64), 1)


def _scatter_mask(mask: Node, index: Ints, size: int) -> Node:
    return build.apply_op("sign", build.scatter(mask, index, size))
