"""Keeps NaN out of derivatives where a branch of `where` reads a value that all rows share.

In `where(c, x @ log(w), 0)`, the logarithm cannot read a row's condition. If no row selects an
element, its adjoint is 0. So an operation that is not finite passes on 0 for an adjoint of 0, and
NaN for any other.
"""

from __future__ import annotations

import math
from collections.abc import Container
from functools import reduce

from .._ir import build
from .._ir.elementwise import OPS
from .._ir.graph import Node, RewriteRule, create_node, sort_topologically
from .branches import find_unsafe_nodes, is_masked_shared_operand
from .saturation import apply_detached, build_finite_mask, create_saturation_rule


def create_masking_rule(order: list[Node], rescaled: Container[Node]) -> RewriteRule | None:
    """Return a rule for `rewrite_graph` that includes `saturation`, or None if none is needed."""
    saturate = create_saturation_rule(order)
    unsafe_nodes = find_unsafe_nodes(sort_topologically(filter(is_masked_shared_operand, order)))
    targets = {
        node
        for node in unsafe_nodes
        if node.is_varying and (_is_nonlinear(node) or node.op == "mean") and node not in rescaled
    }

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        saturated = saturate(node, args) if saturate else None
        if node not in targets:
            return saturated
        value = create_node(node.op, args, node.size, node.attributes)
        mask = build_finite_mask(value)
        if node.op in OPS:
            sources = [arg for arg in args if arg.is_varying]
            mask = reduce(build.mul, map(build_finite_mask, args if saturated else sources), mask)
            result = apply_detached(node.op, mask, args)
            if saturated:
                # At a pole in the data, an infinite value has the derivative 0. Only NaN remains.
                mask = build.apply_op("heaviside", build.apply_op("abs", value), build.constant(-1))
        else:
            operands = tuple(build.apply_mask(build_finite_mask(arg), arg) for arg in args)
            sources = [create_node(node.op, operands, node.size, node.attributes)]
            if node.op == "mean":
                # Tracked values must be finite, so a second mean counts the terms that are not.
                is_undefined = build.negate_mask(build_finite_mask(args[0]))
                fraction = create_node("mean", (is_undefined,), node.size, node.attributes)
                mask, value = build.negate_mask(build.to_mask(fraction)), build.constant(math.nan)
            # Unlike `value`, this has no derivative.
            nonfinite = build.scale(math.inf, build.apply_op("sign", value))
            result = build.where(mask, sources[0], nonfinite)
        return reduce(build.add, [build.apply_op("nan_adjoint", mask, a) for a in sources], result)

    return rewrite_node if targets else saturate


def _is_nonlinear(node: Node) -> bool:
    """Whether the derivative of `node` depends on the value of an argument."""
    if node.op not in OPS:
        return node.op == "matmul"
    is_linear = node.op == "multiply_or_zero" or build.split_linear_terms(node)
    return any(OPS[node.op].vjps) and not is_linear
