"""Substitutes values for the `Parameter`s of a formula.

A constant that is derived from parameters becomes a slot, so that one program serves all its values
of one sign class. It is a literal constant, and part of the cache key, where its value determines
the graph: as an exponent, a condition or a confidence, or if it is 0 or not finite.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from .._compiler.penalty import split_penalty
from .._ir import build, logarithms
from .._ir.elementwise import OPS
from .._ir.graph import Node, create_node, rewrite_graph
from .._ir.slots import create_slot_node
from .._modeling.parameter import ParameterSpec
from .._utils.types import Floats

_BUILDERS: dict[str, Callable[..., Node]] = {
    "add": build.add,
    "mul": build.mul,
    "div": build.div,
    "pow": build.power,
    "multiply_or_zero": build.apply_mask,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
}
# The argument of each operation that is always a literal.
_LITERAL_ARGUMENTS = {"pow": 1, "multiply_or_zero": 0, "tail_risk": 1}


def substitute_parameters(
    order: list[Node], values: Mapping[ParameterSpec, Floats]
) -> tuple[Node, dict[Node, Floats]]:
    """Return the smooth part of a formula with slots, and each penalised variable's L1 weights.

    `order` is the formula's post-order.
    """
    # Each node that depends on a parameter or a `norm1`, with literal constants and with slots.
    literals: dict[Node, Node] = {}
    slotted: dict[Node, Node] = {}
    for number, node in enumerate(order):
        if node.op == "placeholder":
            literal = build.constant(values[node.attributes])
        elif node.op == "norm1" or any(arg in literals for arg in node.args):
            literal = _rebuild_node(node, [literals.get(arg, arg) for arg in node.args])
        else:
            continue
        literals[node] = literal
        constant = build.get_constant(literal)
        if node.op == "norm1":
            slotted[node] = build.constant(0)
        elif constant is not None and node.op != "repeat" and not node.is_varying:
            slotted[node] = _create_slot(number, np.resize(constant, node.size))
        else:
            slotted[node] = _rebuild_with_slots(number, node, literals, slotted)
    return slotted[order[-1]], split_penalty(literals[order[-1]])[1]


def inline_slots(root: Node) -> Node:
    """Return the formula with literal constants for its slots."""

    def rewrite_node(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old.op == "slot":
            return build.constant(args[0].attributes)
        return None if args == old.args else _rebuild_node(old, [*args])

    return rewrite_graph([root], rewrite_node)[0]


def _create_slot(number: int, values: Floats) -> Node:
    is_literal = not (values.any() and np.isfinite(values).all())
    return build.constant(values) if is_literal else create_slot_node(number, values)


def _rebuild_with_slots(
    number: int, node: Node, literals: Mapping[Node, Node], slotted: Mapping[Node, Node]
) -> Node:
    args = [slotted.get(arg, arg) for arg in node.args]
    index = _LITERAL_ARGUMENTS.get(node.op)
    if index is not None and index < len(args) and args[index].op == "slot":
        args[index] = literals[node.args[index]]
    if node.op in ("mul", "div") and args[1].op == "slot" and args[1].size == 1:
        # As for a literal, the coefficient is the first factor, and a division is avoided.
        if node.op == "mul":
            args.reverse()
        elif build.is_safe_coefficient(divisor := args[1].args[0].attributes.item()):
            return build.mul(_create_slot(number, np.array([1 / divisor])), args[0])
    if node.op == "mul" and _is_penalty_term(node, args):
        return build.broadcast(build.constant(0), node.size)
    return _rebuild_node(node, args)


def _is_penalty_term(node: Node, args: list[Node]) -> bool:
    """Whether the product is that of a slot and the 0 that remains of a `norm1`."""
    is_zero = any(build.get_scalar_value(arg) == 0 for arg in args)
    return is_zero and any(arg.op == "slot" for arg in args)


def _rebuild_node(node: Node, args: list[Node]) -> Node:
    """Apply the operation of `node` to `args`, with the simplifications that constants allow."""
    match node.op:
        case "check":
            node.attributes.check_value(build.get_scalar_value(args[0]))
            return args[0]
        case "repeat":
            return build.broadcast(args[0], node.size)
        case "gather":
            return build.gather(args[0], node.attributes)
        case "scatter" if build.get_constant(args[0]) is not None:
            return build.scatter(args[0], node.attributes, node.size)
        case "concat":
            return build.concat(args)
        case "mean" if not args[0].datasets:
            return args[0]
        case "tail_risk":
            return _rebuild_tail_risk(node, *args)
        case op if op in _BUILDERS:
            return build.broadcast(_BUILDERS[op](*args), node.size)
        case op if op in OPS:
            return build.broadcast(build.apply_op(op, *args), node.size)
    return create_node(node.op, (*args,), node.size, node.attributes)


def _rebuild_tail_risk(node: Node, mean: Node, confidence: Node | None = None) -> Node:
    risk = node.attributes
    if confidence is not None:
        value = build.get_scalar_value(confidence)
        assert value is not None
        risk = risk._replace(tail=1 - value)
    is_mean = risk.tail == 1 or mean.op != "mean"
    return mean if is_mean else create_node("tail_risk", (mean,), 1, risk)
