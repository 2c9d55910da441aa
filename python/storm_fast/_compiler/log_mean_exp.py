"""Evaluates `log(mean(exp(z)))` accurately where z is near 0, and so the mean is near 1."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from .._ir import build
from .._ir.graph import Node, rewrite_graph, sort_topologically
from .._ir.logarithms import extract_exponent, has_exponential

# The `log1p` form is selected where the logarithm's magnitude is at most this.
_MAX_LOG1P_MAGNITUDE = 0.5
# Keeps the `log1p` form finite where it is not selected. Where it is, only a row with a weight
# below exp(-_MAX_EXPONENT) can exceed it.
_MAX_EXPONENT = 100.0


def refine_log_mean_exp(root: Node) -> Node:
    """Return an equivalent graph that computes `log1p(mean(expm1(z)))` for each mean near 1."""

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        exponent = _extract_mean_exponent(args[0]) if node.op == "log" else None
        if exponent is None:
            return None
        mean, logarithm = args[0], build.apply_op("log", args[0])
        clipped = build.apply_op("clip", exponent, build.constant(_MAX_EXPONENT))
        terms = build.apply_op("expm1", clipped)
        margin = build.constant(_MAX_LOG1P_MAGNITUDE**2), build.apply_op("square", logarithm)
        is_near_one = build.apply_op("sign", build.apply_op("heaviside", *margin))
        excess = build.mul(is_near_one, build.mean(terms, mean.attributes))
        fallback = build.mul(build.sub(build.constant(1), is_near_one), logarithm)
        return build.add(build.apply_op("log1p", excess), fallback)

    return rewrite_graph([root], rewrite_node)[0]


def estimate_error_gain(root: Node) -> float:
    """Estimate the derivative of `root` by its `log(mean(exp(z)))` terms, or return 0 for none.

    Such a term has an absolute error of one machine epsilon, however small its value. Only constant
    factors are known at compile time. The gain is infinite through an operation that is singular
    at 0, unless `exp` has moved the term away from 0.
    """
    order = sort_topologically([root], lambda node: not node.depth)
    if all(node.op != "log" for node in order):
        return 0.0
    gains: dict[Node, float] = defaultdict(float)
    has_exponentiated_terms: dict[Node, bool] = defaultdict(bool)
    for node in order:
        if node.op == "log" and _extract_mean_exponent(node.args[0]):
            gains[node] = 1.0
        for index, arg in enumerate(node.args):
            if not gains[arg]:
                continue
            is_exponentiated = has_exponentiated_terms[arg]
            has_exponentiated_terms[node] |= is_exponentiated or node.op == "exp"
            is_singular = node.op in ("log", "sqrt", "pow") or (node.op, index) == ("div", 1)
            if is_singular and not is_exponentiated:
                return math.inf
            gains[node] = max(gains[node], gains[arg] * _get_constant_factor(node, index))
    return gains[root]


def _get_constant_factor(node: Node, arg_index: int) -> float:
    """Return the largest constant by which `node` multiplies an argument, or 1 if there is none."""
    if node.op not in ("mul", "matmul", "div") or node.args[1 - arg_index].op != "constant":
        return 1.0
    magnitudes = np.abs(node.args[1 - arg_index].attributes)
    if node.op != "div":
        return float(magnitudes.max())
    return 1 / float(magnitudes.min()) if magnitudes.all() and arg_index == 0 else 1.0


def _extract_mean_exponent(node: Node) -> Node | None:
    """Return z if `node` is `mean(exp(z))`."""
    if node.op != "mean" or not has_exponential(argument := build.get_mean_argument(node)):
        return None
    exponent = extract_exponent(argument, include_means=False)
    return exponent and build.broadcast(exponent, argument.size)
