"""Proves that a graph is nondecreasing in some of its nodes, by the signs of its derivatives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import inf

import numpy as np

from .._ir import build
from .._ir.elementwise import OPS, OpSpec
from .._ir.graph import Node, sort_topologically
from .._ir.patterns import match_logaddexp

# The nonzero signs that a value or a derivative may have.
type _Signs = frozenset[int]
type _Interval = tuple[float, float]

_POSITIVE, _NEGATIVE, _ANY = frozenset({1}), frozenset({-1}), frozenset({1, -1})
_INDEXING_OPS = ("gather", "repeat", "lookup", "mean", "tail_risk", "slot")


def find_nonmonotone_nodes(root: Node, nodes: list[Node]) -> list[Node]:
    """Return those of `nodes` in which `root` is not provably nondecreasing."""
    order = sort_topologically([root])
    intervals: dict[Node, _Interval] = {}
    for node in order:
        intervals[node] = _infer_interval(node, [intervals[arg] for arg in node.args])
    signs = {node: _get_signs(interval) for node, interval in intervals.items()}
    adjoint_signs: dict[Node, _Signs] = defaultdict(frozenset, {root: _POSITIVE})
    for node in reversed(order):
        for arg, derivative_signs in _infer_derivative_signs(node, signs):
            adjoint_signs[arg] |= _multiply_signs(adjoint_signs[node], derivative_signs)
    return [node for node in nodes if -1 in adjoint_signs[node]]


def _infer_derivative_signs(
    node: Node, signs: Mapping[Node, _Signs]
) -> Iterator[tuple[Node, _Signs]]:
    op, args = node.op, node.args
    if op == "scatter_max" or (op == "sign" and _is_difference_from_maximum(args[0])):
        # They are the shift of a logsumexp and the mask of a maximum, which cancel.
        return
    if match_logaddexp(node):
        yield args[0], _POSITIVE
    elif op in (*_INDEXING_OPS, "scatter", "concat"):
        yield from ((arg, _POSITIVE) for arg in args)
    elif (spec := OPS.get(op)) and spec.monotonicity:
        known_signs = {"increasing": _POSITIVE, "decreasing": _NEGATIVE, "any": _ANY}
        for arg, direction in zip(args, spec.monotonicity, strict=False):
            yield arg, signs[arg] if direction == "even" else known_signs[direction]
    elif op in ("mul", "matmul"):
        yield from ((args[0], signs[args[1]]), (args[1], signs[args[0]]))
    elif op == "div":
        yield args[0], signs[args[1]]
        has_pole = signs[args[1]] == _ANY
        yield args[1], _ANY if has_pole else _multiply_signs(_NEGATIVE, signs[args[0]])
    elif op == "pow":
        exponent = build.get_scalar_value(args[1])
        has_nonnegative_base = signs[args[0]] <= _POSITIVE or (exponent or 0) % 1
        yield from ((args[0], signs[args[1]] if has_nonnegative_base else _ANY), (args[1], _ANY))
    else:
        yield from ((arg, _ANY) for arg in args)


def _is_difference_from_maximum(node: Node) -> bool:
    maximum = build.split_coefficient(node.args[1])[1] if node.op in ("add", "sub") else node
    return (maximum.args[0] if maximum.op == "gather" else maximum).op == "scatter_max"


def _infer_interval(node: Node, args: list[_Interval]) -> _Interval:
    """Return bounds on every element of `node`."""
    lowers, uppers = [lower for lower, _ in args], [upper for _, upper in args]
    match node.op:
        case "constant":
            return float(node.attributes.min()), float(node.attributes.max())
        case "variable" if (constraint := node.attributes.constraint).lower.size:
            return float(constraint.lower.min()), float(constraint.upper.max())
        case "sub":
            return lowers[0] - uppers[1], uppers[0] - lowers[1]
        case "concat":
            return min(lowers), max(uppers)
        case "square":
            magnitude = max(-lowers[0], uppers[0])
            return 0, magnitude * magnitude
        case "mul" | "multiply_or_zero":
            products = [a and b and a * b for a in args[0] for b in args[1]]
            return min(products), max(products)
        case "matmul" if node.size == 1 and node.args[0] is node.args[1]:
            return 0, inf
        case "matmul" | "div":
            return _get_interval(_multiply_signs(*map(_get_signs, args)))
        case "pow" if lowers[0] >= 0:
            return 0, inf
        case "onehot" | "inverse_group_fractions":
            return 0, inf
        case "scatter" | "mean":
            return _get_interval(_get_signs(args[0]))
        case op if op in _INDEXING_OPS:
            return args[0]
        case op if spec := OPS.get(op):
            return _infer_elementwise_interval(spec, args)
    return -inf, inf


def _infer_elementwise_interval(spec: OpSpec, args: list[_Interval]) -> _Interval:
    if spec.evaluate is None or spec.monotonicity != ("increasing",) * len(args):
        return spec.bounds
    with np.errstate(all="ignore"):
        lower, upper = spec.evaluate(*map(np.array, args)).tolist()
    # An end point outside the domain gives NaN, which both comparisons discard.
    return max(spec.bounds[0], lower), min(spec.bounds[1], upper)


def _get_signs(interval: _Interval) -> _Signs:
    return frozenset([-1] * (not interval[0] >= 0) + [1] * (not interval[1] <= 0))


def _get_interval(signs: _Signs) -> _Interval:
    return -inf if -1 in signs else 0, inf if 1 in signs else 0


def _multiply_signs(left: _Signs, right: _Signs) -> _Signs:
    return frozenset(a * b for a in left for b in right)
