"""Finds the ridge and group penalties among the additive terms of an objective."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from .._ir.build import get_constant
from .._ir.convexity import Properties
from .._ir.graph import Node
from .._utils.types import Floats, Ints
from .affine import AffineMatcher, ElementwiseAffine

# Bounds the traversal of a radicand, whose paths may be exponentially many.
_MAX_VISIT_COUNT = 10_000


def find_additive_terms(
    order: list[Node], properties: Mapping[Node, Properties]
) -> dict[Node, Floats]:
    """Return the objective's nonlinear terms, with the (broadcast) weight of each element."""
    weights = {order[-1]: np.ones(1)}
    terms = {}
    for node in reversed(order):
        if (weight := weights.pop(node, None)) is None:
            continue
        if not (operands := _transpose_linear_op(node, weight)):
            terms[node] = weight
        for operand, operand_weight in operands:
            if properties[operand].degree > 1:
                total = weights.get(operand)
                weights[operand] = operand_weight if total is None else total + operand_weight
    return terms


def _transpose_linear_op(node: Node, weight: Floats) -> list[tuple[Node, Floats]]:
    """Return the weights of a linear node's operands, or [] for any other node."""
    op, args, size = node.op, node.args, node.size
    if op == "scatter":
        return [(args[0], weight if weight.size == 1 else weight[node.attributes])]
    if op == "mean":
        return [] if node.attributes.group_keys else [(args[0], weight)]
    if op == "gather":
        return [
            (args[0], np.bincount(node.attributes, np.broadcast_to(weight, size), args[0].size))
        ]
    if op == "concat":
        ends = np.cumsum([arg.size for arg in args[:-1]])
        return list(zip(args, np.split(np.broadcast_to(weight, size), ends), strict=True))
    operands = []
    if op in ("add", "sub", "repeat"):
        operands = [(arg, weight) for arg in args]
        if op == "sub":
            operands[1] = (args[1], -weight)
    elif op == "div" and (divisor := get_constant(args[1])) is not None:
        operands = [(args[0], weight / divisor)]
    elif (op == "mul" or (op == "matmul" and size == 1)) and (split := _split_constant(args)):
        operands = [(split[1], weight * split[0])]
    # A broadcast operand contributes to every element.
    return [
        (arg, part if arg.size >= size else np.broadcast_to(part, size).sum(keepdims=True))
        for arg, part in operands
    ]


def _split_constant(args: tuple[Node, ...]) -> tuple[Floats, Node] | None:
    for factor, operand in (args, args[::-1]):
        if (constant := get_constant(factor)) is not None:
            return constant, operand
    return None


def _is_elementwise_product(node: Node) -> bool:
    """Whether it multiplies corresponding elements. An inner product then sums them."""
    op = node.op
    return op in ("square", "mul") or (op == "matmul" and node.size == 1)


def compute_ridge(terms: Mapping[Node, Floats], matcher: AffineMatcher, dimension: int) -> Floats:
    """Return each variable's coefficient of x ** 2 / 2 in `terms`, or 0 if that is negative."""
    ridge = np.zeros(dimension)
    has_ridge = False
    for node, weight in terms.items():
        if not _is_elementwise_product(node):
            continue
        args = node.args
        left, right = matcher.match_node(args[0]), matcher.match_node(args[-1])
        if left and right and (left is right or np.array_equal(left.variables, right.variables)):
            np.add.at(ridge, left.variables, (2 * weight * left.scale * right.scale).squeeze())
            has_ridge = True
    if has_ridge and not (ridge.min() >= 0 and ridge.max() < np.inf):
        ridge[~((ridge >= 0) & (ridge < np.inf))] = 0
    return ridge


def find_penalized_groups(terms: Mapping[Node, Floats], matcher: AffineMatcher) -> Iterator[Ints]:
    """Yield the variables of each Euclidean norm in `terms` that has a positive weight."""
    for node, weight in terms.items():
        if node.op != "sqrt":
            continue
        labels = np.where(weight > 0, np.arange(node.size), -1)
        if not (members := _find_squared_variables(node.args[0], labels, matcher)):
            continue
        labels, variables = map(np.concatenate, zip(*members, strict=True))
        stride = variables.max() + 1
        labels, variables = np.divmod(np.sort((labels * stride + variables)[labels >= 0]), stride)
        is_first = np.ones(labels.size, bool)
        is_first[1:] = labels[1:] != labels[:-1]
        is_distinct = is_first.copy()
        is_distinct[1:] |= variables[1:] != variables[:-1]
        yield from np.split(variables[is_distinct], np.flatnonzero(is_first[is_distinct]))[1:]


def _find_squared_variables(
    radicand: Node, labels: Ints, matcher: AffineMatcher
) -> list[tuple[Ints, Ints]]:
    """Return (labels, variables) pairs if `radicand` is a weighted sum of squared variables.

    A label is the element of `radicand` to which a variable contributes, or -1 for none.
    """
    members: list[tuple[Ints, Ints]] = []
    pending = [(radicand, labels)]
    for _ in range(_MAX_VISIT_COUNT):
        if not pending:
            return members
        node, labels = pending.pop()
        op, args, size = node.op, node.args, node.size
        if labels.size > size:
            break
        if op == "scatter":
            pending.append(
                (args[0], labels if labels.size == 1 == size else labels[node.attributes])
            )
        elif op == "add":
            pending += [(arg, labels) for arg in args]
        elif affine := _match_square(node, matcher):
            labels = np.where(affine.scale != 0, labels, -1)
            members.append((np.broadcast_to(labels, affine.variables.size), affine.variables))
        elif (
            _is_elementwise_product(node)
            and op != "square"
            and (split := _split_constant(args))
            and split[0].min() >= 0
        ):
            labels = np.where(split[0] > 0, labels, -1)
            size = max(labels.size, split[1].size)
            pending.append((split[1], np.broadcast_to(labels, size)))
        else:
            break
    return []


def _match_square(node: Node, matcher: AffineMatcher) -> ElementwiseAffine | None:
    """Return the base of a square or a self inner product, if it is linear in single variables."""
    selection = None
    if node.op == "gather":
        selection, (node,) = node.attributes, node.args
    if not _is_elementwise_product(node) or node.args[0] is not node.args[-1]:
        return None
    affine = matcher.match_node(node.args[0])
    if not affine or affine.offset.any():
        return None
    return affine if selection is None else affine.select_elements(selection)
