"""Smooths the nonsmooth terms of an objective, so that the default solver can use its Hessian.

With a smoothing parameter μ, |a| becomes sqrt(a² + μ²), and `max` and `min` change accordingly.
The p-th root of q becomes that of q + μᵖ, and the maximum of a vector becomes its logsumexp at
temperature μ. A Huber function's quadratic part is widened to μ, and its tails are curved.
The smoothing parameters are appended to the state.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from .._ir import build
from .._ir.build import apply_op
from .._ir.elementwise import OPS
from .._ir.graph import BatchReduction, Node, create_node, sort_topologically
from .._ir.objective_graph import ObjectiveGraph, rewrite_objective
from .._ir.patterns import match_logaddexp, match_segment_max
from .._ir.program import Program
from .levels import lower_objective
from .nonsmooth import find_nonsmooth_nodes, find_squared_hinges

# When smoothing starts. The root of a mean is rarely 0 at the optimum, and a Huber function or a
# squared hinge needs smoothing only if few rows are in its quadratic part.
type Trigger = Literal["start", "collapse", "short_steps"]


class NonsmoothTerm(NamedTuple):
    level: int
    # The instruction that computes the typical magnitude of the term's argument.
    magnitude: int
    trigger: Trigger


class SmoothedObjective(NamedTuple):
    program: Program
    graph: ObjectiveGraph
    # In the order of their parameters.
    terms: list[NonsmoothTerm]


def smooth_objective(graph: ObjectiveGraph, order: list[Node]) -> SmoothedObjective | None:
    """Return None if the objective is smooth. `order` is the post-order of `graph.root`."""
    required = find_nonsmooth_nodes(order)
    if not (keys := required or find_squared_hinges(order)):
        return None
    parameters: dict[Hashable, Node] = {}
    # The first node of each parameter, with the magnitude of its argument and its trigger.
    measurements: dict[Node, tuple[Node, Trigger]] = {}

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node | None:
        if match_logaddexp(node) in keys:
            # A `logaddexp` is smooth, but shares its maximum with a term that is not.
            return apply_op("add", apply_op("max", *args[0].args[:2]), args[1])
        if (key := keys.get(node)) is None:
            return None
        is_first = key not in parameters
        if is_first:
            parameters[key] = create_node("parameter", (), 1, len(parameters))
        rebuilt = create_node(node.op, args, node.size, node.attributes)
        smoothed, operands, trigger = _smooth_node(rebuilt, parameters[key])
        if is_first:
            measurements[node] = _build_magnitude(operands), trigger if required else "short_steps"
        return smoothed

    root, rescaled = rewrite_objective(graph.root, graph.rescaled, rewrite_node)
    program, smoothed_graph, magnitudes = lower_objective(
        sort_topologically([root]),
        graph.variables,
        rescaled,
        tables=graph.tables,
        parameters=list(parameters.values()),
        extra_outputs=[magnitude for magnitude, _ in measurements.values()],
        supports_clipping=False,
    )
    levels = _find_first_levels(order, len(program.levels))
    terms = [
        NonsmoothTerm(levels[node], magnitude, trigger)
        for (node, (_, trigger)), magnitude in zip(measurements.items(), magnitudes, strict=True)
    ]
    return SmoothedObjective(program, smoothed_graph, terms)


def _smooth_node(node: Node, parameter: Node) -> tuple[Node, tuple[Node, ...], Trigger]:
    """Return the smoothed form, the operands that set the scale of `parameter`, and its trigger."""
    if maximum := match_segment_max(node):
        (elements,), index = maximum.args, maximum.attributes
        difference = build.sub(elements, build.gather(maximum, index))
        inverse = apply_op("divide_or_zero", build.constant(1), parameter)
        terms = apply_op("exp", build.mul(difference, inverse))
        logarithm = apply_op("unguarded_log", build.scatter(terms, index, node.size))
        return build.add(build.mul(parameter, logarithm), maximum), (difference,), "start"
    smoothing = OPS[node.op].smoothing
    assert smoothing
    smoothed = smoothing.build(build, parameter, *node.args)
    match smoothing.kind:
        case "root":
            return (
                smoothed,
                (smoothed,),
                "collapse" if node.depth and not node.datasets else "start",
            )
        case "narrow":
            return smoothed, node.args[:1], "short_steps"
    return smoothed, node.args, "start"


def _build_magnitude(operands: tuple[Node, ...]) -> Node:
    """Return the mean absolute value of one operand, or of the difference of two."""
    magnitude = apply_op("abs", build.sub(*operands) if len(operands) == 2 else operands[0])
    if len(operands) == 2 and not magnitude.datasets:
        # The difference is 0 at a tie, so the smaller operand provides a floor.
        smaller = apply_op("min", *(apply_op("abs", operand) for operand in operands))
        magnitude = apply_op("max", magnitude, build.scale(0.1, smaller))
    total = build.scatter(magnitude, np.zeros(magnitude.size, np.int64), 1)
    if total.datasets:
        total = create_node("batch_mean", (total,), 1, BatchReduction(total.datasets[0]))
    return build.scale(1 / magnitude.size, total)


def _find_first_levels(order: list[Node], level_count: int) -> dict[Node, int]:
    """Return the first level that computes each node."""
    levels = {order[-1]: level_count - 1}
    for node in reversed(order):
        level = node.depth - 1 if node.op == "mean" else levels[node]
        for arg in node.args:
            levels[arg] = min(level, levels.get(arg, level))
    return levels
