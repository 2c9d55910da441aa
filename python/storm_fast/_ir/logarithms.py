"""Rewrites logarithms of exponentials, so that no intermediate value overflows."""

from __future__ import annotations

import sys

import numpy as np

from . import build
from .graph import Node, create_node

_MAX_REWRITE_DEPTH = 6
_POSITIVITY_PRESERVING_OPS = (
    "mul",
    "div",
    "add",
    "square",
    "sqrt",
    "scatter",
    "gather",
    "repeat",
    "lookup",
    "align",
)


def log(a: Node) -> Node:
    return extract_exponent(a) or build.apply_op("log", a)


def log1p(a: Node) -> Node:
    z = extract_exponent(a, include_means=False) if has_exponential(a) else None
    return build.logistic("softplus", z) if z else build.apply_op("log1p", a)


def regularize_entropy_factors(a: Node, b: Node) -> tuple[Node, Node]:
    """Return factors for `a * b` such that an entropy's 0 log 0 is 0, with a finite derivative."""

    def regularize_factor(cofactor: Node, factor: Node) -> Node:
        if factor.op != "log":
            return factor
        argument, weight = factor.args[0], build.split_coefficient(cofactor)[1]
        argument_factors = {"mul": argument.args, "div": argument.args[:1]}.get(argument.op, ())
        if weight is not argument and weight not in argument_factors:
            return factor
        return build.apply_op("log", build.add(argument, build.constant(sys.float_info.min)))

    return regularize_factor(b, a), regularize_factor(a, b)


def logaddexp(a: Node, b: Node) -> Node:
    if build.get_scalar_value(b) is not None:
        a, b = b, a
    if build.get_scalar_value(a) == 0:
        return build.broadcast(build.logistic("softplus", b), max(a.size, b.size))
    # The derivative is also correct at a tie, where `max` contributes 1/2 and `exp_neg_abs` 0.
    correction = build.apply_op("log1p", build.apply_op("exp_neg_abs", build.sub(a, b)))
    return build.add(build.apply_op("max", a, b), correction)


def extract_exponent(
    a: Node, max_depth: int = _MAX_REWRITE_DEPTH, include_means: bool = True
) -> Node | None:
    """Return z with a = exp(z) if `a` is positive by construction, and otherwise None.

    With `include_means`, a mean of exponentials counts as positive, except as a term of a sum,
    where a negative estimate of it is valid.
    """
    if a.op == "exp":
        return a.args[0]
    if a.op == "sigmoid":
        return build.scale(-1, build.logistic("softplus", build.scale(-1, a.args[0])))
    if a.op == "constant":
        return build.constant(np.log(a.attributes)) if (a.attributes > 0).all() else None
    if a.op == "slot":
        return build.apply_op("log", a) if a.attributes.bounds[0] > 0 else None
    if a.op == "mean":
        is_positive = (
            include_means
            and max_depth
            and extract_exponent(a.args[0], max_depth - 1, include_means=False)
        )
        return build.apply_op("log", a) if is_positive else None
    is_selection = a.op == "matmul" and a.args[0].op == "onehot"
    if not max_depth or not (is_selection or a.op in _POSITIVITY_PRESERVING_OPS):
        return None
    exponents = []
    for arg in a.args[is_selection:]:
        exponent = extract_exponent(
            arg, max_depth - 1, include_means and a.op not in ("add", "scatter")
        )
        if exponent is None:
            return None
        exponents.append(exponent)
    match a.op:
        case "mul":
            return build.add(*exponents)
        case "div":
            return build.sub(*exponents)
        case "add":
            return logaddexp(*exponents)
        case "square" | "sqrt":
            return build.scale(2 if a.op == "square" else 0.5, exponents[0])
        case "scatter":
            return build.logsumexp(exponents[0], a.attributes, a.size)
        case "gather":
            return build.gather(exponents[0], a.attributes)
    return create_node(a.op, (*a.args[:is_selection], *exponents), a.size, a.attributes)


def has_exponential(a: Node, max_depth: int = _MAX_REWRITE_DEPTH) -> bool:
    """Whether `extract_exponent` could visit an `exp`, and not only bounded ops like `sigmoid`."""
    should_descend = max_depth > 0 and (a.op in _POSITIVITY_PRESERVING_OPS or a.op == "matmul")
    return a.op == "exp" or (
        should_descend and any(has_exponential(arg, max_depth - 1) for arg in a.args)
    )
