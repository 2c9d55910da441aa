"""`cvar` and `evar`: risk measures of the upper tail of a per-row loss."""

from __future__ import annotations

from .._ir import build
from .._ir.tail_risk import TailRisk, TailRiskKind, create_tail_risk_node
from .._utils.validation import check_fraction
from .expression import Expression, Operand, as_expression, get_axes, get_node
from .functions import mean
from .parameter import Coefficient, check_coefficient


def cvar(loss: Operand, confidence: Coefficient = 0.95) -> Expression:
    """The conditional value at risk: the mean of the highest `1 - confidence` of the rows' losses.

    It is the minimum over t of `t + mean(maximum(loss - t, 0)) / (1 - confidence)`, for each
    element of `loss`. The objective must be nondecreasing in it. t is no part of `x`.
    """
    return _build_tail_risk("cvar", loss, confidence)


def evar(loss: Operand, confidence: Coefficient = 0.95) -> Expression:
    """The entropic value at risk, which is between `cvar` and the maximum loss.

    It is the infimum over s > 0 of `s * log(mean(exp(loss / s)) / (1 - confidence))`, for each
    element of `loss`. The objective must be nondecreasing in it. s is no part of `x`.
    """
    return _build_tail_risk("evar", loss, confidence)


def _build_tail_risk(kind: TailRiskKind, loss: Operand, confidence: Coefficient) -> Expression:
    confidence = check_coefficient(check_fraction, "confidence", confidence, "[0, 1)")
    arg = as_expression(loss)
    node = get_node(arg)
    if len(node.datasets) != 1:
        raise ValueError(
            f"`{kind}` reduces over the rows of one dataset, and `loss` reads {len(node.datasets)} "
            "outside its means; put the rows in one Dataset and use data['name']"
        )
    if isinstance(confidence, Expression):
        risk, extra_args = TailRisk(kind, 0.0), [get_node(confidence)]
    else:
        risk, extra_args = TailRisk(kind, 1 - confidence), []
    if risk.tail == 1:
        return mean(arg)
    parts = [
        create_tail_risk_node(risk, build.gather(node, [i]), *extra_args) for i in range(node.size)
    ]
    return Expression(build.concat(parts), arg.shape, get_axes(arg))
