"""Recognises the subgraphs that `build` and `logarithms` create for composite functions."""

from __future__ import annotations

from .build import get_scalar_value, negate_mask
from .elementwise import OPS, Domain
from .graph import Node


def skip_indexing(node: Node) -> Node:
    """Return the node whose elements `node` gathers or repeats."""
    while node.op in ("gather", "repeat"):
        node = node.args[0]
    return node


def match_chain(node: Node, *ops: str) -> Node | None:
    """Follow last arguments from `node`. If their ops are `ops`, return the last node."""
    for op in ops[:-1]:
        if node.op != op:
            return None
        node = node.args[-1]
    return node if node.op == ops[-1] else None


def match_segment_max(node: Node) -> Node | None:
    """If `node` is the result of `build.segment_max`, return its `scatter_max`."""
    sign = match_chain(node, "div", "scatter", "sub", "square", "sign")
    if sign is None or (difference := sign.args[0]).op not in ("add", "sub"):
        return None
    maximum = skip_indexing(difference.args[1])
    if maximum.op == "mul":
        maximum = skip_indexing(maximum.args[1])
    return maximum if maximum.op == "scatter_max" else None


def match_logaddexp(node: Node) -> Node | None:
    """If `node` is a `logaddexp`, return the `max` within it."""
    is_match = match_chain(node, "add", "log1p", "exp_neg_abs") and node.args[0].op == "max"
    return node.args[0] if is_match else None


def match_where(node: Node) -> tuple[Node, Node, Node] | None:
    """If `node` is a `where` with two nonzero branches, return its mask and its branches."""
    if node.op != "add" or any(arg.op != "multiply_or_zero" for arg in node.args):
        return None
    (mask, if_true), (complement, if_false) = (arg.args for arg in node.args)
    return (mask, if_true, if_false) if complement is negate_mask(mask) else None


def get_root_exponent(node: Node) -> float | None:
    """Return the exponent of a square root, or of a power with a scalar exponent in (0, 1)."""
    if node.op == "sqrt":
        return 0.5
    exponent = get_scalar_value(node.args[1]) if node.op == "pow" else None
    return exponent if exponent is not None and 0 < exponent < 1 else None


def get_domain(node: Node) -> Domain | None:
    """Return the restriction that `node` certainly puts on an argument."""
    if node.op != "pow":
        return spec.domain if (spec := OPS.get(node.op)) else None
    exponent = get_scalar_value(node.args[1])
    if exponent is None or exponent.is_integer():
        return None
    return Domain(0.0, "closed" if exponent > 0 else "open")
