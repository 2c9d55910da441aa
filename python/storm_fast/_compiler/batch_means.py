"""Builds batch means, with as much work as possible outside the loop over rows."""

from __future__ import annotations

from collections.abc import Container

from .._ir.build import (
    MAX_REWRITE_DEPTH,
    apply_op,
    broadcast,
    constant,
    get_scalar_value,
    is_safe_coefficient,
    matmul,
    mul,
    scale,
    split_coefficient,
)
from .._ir.graph import BatchReduction, Node, create_node


def build_batch_mean(mean_node: Node, jacobian_nodes: Container[Node]) -> Node:
    """Return the batch value of `mean_node`, at a level whose Jacobians compute `jacobian_nodes`.

    If it is affine in other `row_dot` nodes, the rows are averaged before the product. The
    mean row is then reused for the current point, the previous point and the Jacobian.
    """
    reduction = mean_node.attributes

    def reduce_before_product(a: Node, max_depth: int) -> Node | None:
        if not a.datasets or a.op == "load":
            return reduce_batch(a, reduction)
        if a.op == "row_dot" and a not in jacobian_nodes:
            mean_row = reduce_batch(constant(1), reduction._replace(outer_field=a.attributes))
            return matmul(a.args[0], mean_row, a.size, a.attributes.width, 1)
        is_row_independent = [not arg.datasets for arg in a.args]
        is_linear = a.op in ("add", "sub") or (a.op == "mul" and any(is_row_independent))
        if not max_depth or not (is_linear or (a.op == "div" and is_row_independent[1])):
            return None
        left, right = (reduce_before_product(arg, max_depth - 1) for arg in a.args)
        return left and right and apply_op(a.op, left, right)

    term = mean_node.args[0]
    return (
        None if reduction.group_keys else reduce_before_product(term, MAX_REWRITE_DEPTH)
    ) or reduce_batch(term, reduction)


def reduce_batch(a: Node, reduction: BatchReduction, max_depth: int = MAX_REWRITE_DEPTH) -> Node:
    """Return the batch mean of `a`, with linear operations hoisted out of the row loop."""
    factor, operand = split_coefficient(a)
    if factor != 1:
        return scale(factor, reduce_batch(operand, reduction, max_depth))
    is_simple_mean = not reduction.group_keys and reduction.outer_field is None
    if (
        not is_simple_mean
        and (value := get_scalar_value(a))
        and value != 1
        and is_safe_coefficient(value)
    ):
        return scale(value, reduce_batch(broadcast(constant(1), a.size), reduction, max_depth))
    if is_simple_mean and not a.datasets:
        return a
    if is_simple_mean and a.op == "repeat":
        return broadcast(reduce_batch(a.args[0], reduction, max_depth), a.size)
    if reduction.outer_field is None and a.size > 1:
        if a.op == "load":
            return reduce_batch(constant(1), reduction._replace(outer_field=a.attributes))
        for first, second in (a.args, a.args[::-1]) if a.op == "mul" else ():
            if is_simple_mean and max_depth and not first.datasets:
                return mul(first, reduce_batch(second, reduction, max_depth - 1))
            if first.size == 1 and second.op == "load":
                return reduce_batch(first, reduction._replace(outer_field=second.attributes))
        if is_simple_mean and max_depth and a.op in ("add", "sub"):
            return apply_op(a.op, *(reduce_batch(arg, reduction, max_depth - 1) for arg in a.args))
    return create_node(
        "batch_mean",
        (a,),
        reduction.group_count
        * a.size
        * (reduction.outer_field.width if reduction.outer_field else 1),
        reduction,
    )
