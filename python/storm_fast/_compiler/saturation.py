"""Gives finite derivatives where a zero in the data makes only an intermediate value infinite.

In 1 / (1 + (a / x) ** b) at x = 0, the infinite values do not change with the variables. The chain
rule would give 0 * inf, so an operation passes on no derivative where an argument is infinite.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from .._ir import build
from .._ir.elementwise import OPS
from .._ir.graph import Node, RewriteRule
from .._ir.slots import get_lower_bound

# Larger magnitudes count as infinite.
_MAX_FINITE_MAGNITUDE = 1e300
_MAX_FACTOR_DEPTH = 4
_LINEAR_OPS = ("add", "sub", "gather", "repeat", "concat", "scatter")


def create_saturation_rule(order: list[Node]) -> RewriteRule | None:
    """Return a rule for `rewrite_graph`, or None if no infinite value can become finite again."""
    poles = {node: argument for node in order if (argument := _find_data_pole(node)) is not None}
    if not poles:
        return None
    unbounded = set(poles)
    for node in order:
        if (node.op in OPS or node.op in _LINEAR_OPS) and not unbounded.isdisjoint(node.args):
            unbounded.add(node)
    # The nodes that may make an infinite argument finite, and the unbounded nodes before them.
    saturated: set[Node] = set()
    for node in reversed(order):
        if node in unbounded and (node in saturated or _may_saturate(node, unbounded)):
            saturated.update([node, *(arg for arg in node.args if arg in unbounded)])
    targets = {node for node in saturated if node.is_varying and _has_unbounded_derivative(node)}

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in targets:
            return None
        limit = build.constant(_MAX_FINITE_MAGNITUDE)
        is_singular = [
            build.apply_op("heaviside", build.apply_op("abs", arg), limit)
            for original, arg in zip(node.args, args, strict=True)
            if original in unbounded
        ]
        # The derivatives of a power are already finite at a base of 0.
        if node in poles and node.op != "pow":
            is_singular.append(build.negate_mask(build.to_mask(args[poles[node]])))
        if not is_singular:
            return None
        mask = build.negate_mask(reduce(build.add, is_singular))
        return apply_detached(node.op, mask, args)

    return rewrite_node if targets else None


def apply_detached(op: str, mask: Node, args: tuple[Node, ...]) -> Node:
    """Apply `op`, with no derivative where `mask` is 0."""
    operands = [build.apply_op("detach", mask, arg) if arg.is_varying else arg for arg in args]
    # Second derivatives also flow from the arguments towards the result.
    return build.apply_op("detach", mask, build.apply_op(op, *operands))


def build_finite_mask(node: Node) -> Node:
    limit = build.constant(_MAX_FINITE_MAGNITUDE)
    return build.apply_op("heaviside", limit, build.apply_op("abs", node))


def _find_data_pole(node: Node) -> int | None:
    """If data may make `node` infinite, return the index of the argument that is then 0."""
    if node.op == "constant":
        return 0 if node.size > 1 and np.isinf(node.attributes).any() else None
    domain = spec.domain if (spec := OPS.get(node.op)) else None
    if domain is None or domain.kind == "closed" or domain.boundary or _is_positive_power(node):
        return None
    return domain.argument if _has_data_factor(node.args[domain.argument]) else None


def _has_data_factor(node: Node, max_depth: int = _MAX_FACTOR_DEPTH) -> bool:
    """Whether `node` may be 0 at every value of the variables."""
    if node.op == "constant":
        return not node.attributes.all()
    if node.op == "slot":
        return bool(node.attributes.has_zero)
    if not node.is_varying:
        return bool(node.datasets) and not _is_positive(node)
    if node.op == "multiply_or_zero":
        return True
    if node.op == "add" and node.args[0].op == "multiply_or_zero":
        # A `where` is 0 wherever its selected branch is.
        branches = [arg.args[1] for arg in node.args if arg.op == "multiply_or_zero"]
        return any(max_depth > 0 and _has_data_factor(a, max_depth - 1) for a in branches)
    factors = node.args if node.op == "mul" else node.args[:1]
    is_product = node.op in ("mul", "div", "square", "sqrt", "pow", "gather", "repeat")
    return is_product and max_depth > 0 and any(_has_data_factor(a, max_depth - 1) for a in factors)


def _is_positive(node: Node) -> bool:
    """Whether `node` is an exponential, or a positive number plus a nonnegative function."""
    return node.op == "exp" or any(
        offset.size == 1
        and get_lower_bound(offset) > 0
        and term.op in OPS
        and OPS[term.op].bounds[0] >= 0
        for offset, term in ((node.args, node.args[::-1]) if node.op == "add" else ())
    )


def _is_positive_power(node: Node) -> bool:
    return node.op == "pow" and (build.get_scalar_value(node.args[1]) or 0) > 0


def _may_saturate(node: Node, unbounded: set[Node]) -> bool:
    if node.op == "div":
        return node.args[1] in unbounded
    if node.op not in OPS or OPS[node.op].preserves_infinity or _is_positive_power(node):
        return False
    return not unbounded.isdisjoint(node.args)


def _has_unbounded_derivative(node: Node) -> bool:
    """Whether `node` is neither linear nor piecewise linear."""
    if node.op in _LINEAR_OPS or build.split_linear_terms(node):
        return False
    spec = OPS[node.op]
    is_piecewise_linear = spec.smoothing and spec.smoothing.kind == "breakpoint"
    return not (is_piecewise_linear or spec.expand or node.op == "multiply_or_zero")
