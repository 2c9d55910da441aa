"""The `tail_risk` node, and the graphs that replace it before compilation.

Its argument is `mean(loss)`, so that it has the depth and the datasets of a mean.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from . import build
from .graph import BatchReduction, Node, create_node

type TailRiskKind = Literal["cvar", "evar"]

# The size of the `parameters` of `build_exact_risk`.
PARAMETER_COUNTS = {"cvar": 3, "evar": 2}


class TailRisk(NamedTuple):
    """The attributes of a `tail_risk` node. `tail` is 1 - confidence."""

    kind: TailRiskKind
    tail: float


def create_tail_risk_node(risk: TailRisk, loss: Node, *confidence: Node) -> Node:
    """A `confidence` that depends on parameters determines `risk.tail` when they get values."""
    return create_node("tail_risk", (build_row_mean(loss), *confidence), 1, risk)


def build_row_mean(a: Node) -> Node:
    return build.mean(a, BatchReduction(a.datasets[0]))


def build_upper_bound(risk: TailRisk, loss: Node, auxiliary: Node) -> Node:
    """Return a function whose infimum over `auxiliary` is the risk.

    That is the threshold of Rockafellar and Uryasev for CVaR, and a positive temperature for EVaR.
    """
    if risk.kind == "evar":
        return _build_chernoff_bound(loss, auxiliary, risk.tail)
    excess = build.apply_op("max", build.sub(loss, auxiliary), build.constant(0))
    return build.add(auxiliary, build.scale(1 / risk.tail, build_row_mean(excess)))


def build_exact_risk(risk: TailRisk, loss: Node, parameters: Node) -> Node:
    """Return a function that has the risk's value and gradient where `parameters` were computed.

    For CVaR they are (lower, upper, fraction): the tail contains the losses above `upper`, and
    `fraction` of those in (lower, upper]. For EVaR they are an offset of the losses and the
    logarithm of the temperature.
    """
    elements = [build.gather(parameters, [index]) for index in range(parameters.size)]
    if risk.kind == "evar":
        offset, temperature = elements[0], build.apply_op("exp", elements[1])
        bound = _build_chernoff_bound(build.sub(loss, offset), temperature, risk.tail)
        return build.add(offset, bound)
    lower, upper, fraction = elements
    is_above = build.compare(">", loss, upper)
    is_on_boundary = build.sub(build.compare(">", loss, lower), is_above)
    membership = build.add(is_above, build.mul(fraction, is_on_boundary))
    excess = build.mul(membership, build.sub(loss, upper))
    return build.add(upper, build.scale(1 / risk.tail, build_row_mean(excess)))


def _build_chernoff_bound(loss: Node, temperature: Node, tail: float) -> Node:
    moment = build_row_mean(build.apply_op("exp", build.div(loss, temperature)))
    log_ratio = build.add(build.apply_op("log", moment), build.constant(-math.log(tail)))
    return build.mul(temperature, log_ratio)
