"""Separates an objective's `norm1` terms, which the proximal map handles, from its smooth part."""

from __future__ import annotations

from .._ir import build
from .._ir.graph import Node, sort_topologically
from .._ir.l1_weights import extract_l1_weights
from .._utils.types import Floats


def split_penalty(objective: Node) -> tuple[Node, dict[Node, Floats]]:
    """The objective without its L1 terms, and each penalised variable's weight per element."""
    order = sort_topologically([objective])
    # Each node that contains a norm1, with its coefficient in the objective.
    factors: dict[Node, float] = {}
    for node in order:
        if node.op == "norm1" or any(arg in factors for arg in node.args):
            factors[node] = 1.0 if node is objective else 0.0
    if not factors:
        return objective, {}
    smooth = build.constant(0)
    weights: dict[Node, Floats] = {}
    for node in reversed(factors):
        factor = factors[node]
        if node.op == "norm1":
            if factor < 0:
                raise ValueError(f"norm1 needs a factor of at least 0, got {factor}")
            variable, element_weights = extract_l1_weights(node.args[0])
            weights[variable] = weights.get(variable, 0) + factor * element_weights
            continue
        if not (terms := build.split_linear_terms(node)):
            raise ValueError(
                "norm1 can only be added to the objective, as in `mean(loss) + 0.1 * norm1(w)`; "
                "elsewhere write `sum(abs(w))`"
            )
        for arg, sign in reversed(terms):
            if arg in factors:
                factors[arg] += sign * factor
            else:
                smooth = build.add(build.scale(sign * factor, arg), smooth)
    return smooth, weights
