"""Compiles and evaluates an objective that contains `cvar` or `evar`.

Engines minimise an upper bound, in which each risk has a scalar auxiliary variable after the
variables of `x`. The exact objective is a second program, whose parameters follow `x` instead. A
search computes each risk's parameters from probe programs, innermost risk first.

EVaR's temperature has two parameterisations. For named methods it is the softplus of a free
variable, since a noisy step to a temperature of 0 diverges. For the default solver it is a bounded
variable: the bound is then convex, and the solver approaches a temperature of 0 by continuation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from .._backends.protocol import BoundModel
from .._compiler.monotonicity import find_nonmonotone_nodes
from .._data.table import Table
from .._ir import build
from .._ir.graph import Node, rewrite_graph
from .._ir.tail_risk import (
    PARAMETER_COUNTS,
    TailRisk,
    build_exact_risk,
    build_row_mean,
    build_upper_bound,
)
from .._ir.variables import FREE, Constraint, VariableSpec, create_variable_node
from .._utils.types import Floats
from .formula import CompiledFormula, compile_formula
from .tail_search import THRESHOLD_COUNT, Moments, find_quantile_bracket, find_temperature


class _BoundFormula(Protocol):
    """The part of `CompiledProblem` that this module uses."""

    model: BoundModel

    def evaluate(self, x: Floats, with_gradient: bool, threads: int) -> tuple[float, Floats]: ...


type _Binder = Callable[[CompiledFormula, Sequence[Table]], _BoundFormula]

# Separates tied losses at the initial point, so that their standard deviation has a gradient.
_PERTURBATION = 2.0**-26
# An auxiliary variable's scale, relative to the norm of a row's loss gradient. At 1, a step would
# change the threshold as much as it changes a loss. The gradient by the temperature is noisier.
_SCALE_TO_GRADIENT_RATIOS = {"cvar": 1.0, "evar": 0.25}
_TEMPERATURE_BOUNDS = Constraint("box", 0.0, np.array([1e-14]), np.array([np.inf]))
# The lower bound on the initial temperature, relative to the standard deviation of the losses.
_MIN_INITIAL_TEMPERATURE = 1 / 16


class _Term(NamedTuple):
    """One risk. The variables of its probes are x, the earlier terms' parameters, and their own."""

    risk: TailRisk
    scale: float
    dataset_index: int
    # The inner product of its variable with the mean and standard deviation of the loss.
    moments_probe: CompiledFormula
    # For EVaR, the exact risk. For CVaR, its variables are thresholds and coefficients, and it is
    # the inner product of those with the fraction of the losses above each threshold.
    search_probe: CompiledFormula


class TailRisks(NamedTuple):
    """The data-independent programs. Their `table_indices` refer to the problem's datasets."""

    terms: list[_Term]
    exact: CompiledFormula
    # The default solver's upper bound, unless it is that of the named methods.
    solver_bound: CompiledFormula | None

    def bind(self, tables: Sequence[Table], bind: _Binder) -> TailRiskEvaluator:
        return TailRiskEvaluator(self, tables, bind)


def compile_tail_risks(
    root: Node,
    risk_nodes: list[Node],
    variables: list[Node],
    l1_weights: dict[Node, Floats],
    bind: _Binder,
) -> tuple[CompiledFormula, list[Table], TailRisks]:
    """Return the upper bound of `root`, its tables, and the programs of the exact objective.

    `risk_nodes` are the `tail_risk` nodes under `root`, in topological order.
    """
    for node in find_nonmonotone_nodes(root, risk_nodes):
        raise ValueError(
            f"the objective must be nondecreasing in `{node.attributes.kind}`: add it with a "
            "nonnegative factor, or apply an increasing function such as `maximum(risk, 0) ** 2`"
        )
    parameters = {
        node: _create_variable(PARAMETER_COUNTS[node.attributes.kind]) for node in risk_nodes
    }
    exact_root, *losses = _replace_risks(
        [root, *(node.args[0].args[0] for node in risk_nodes)],
        lambda node, loss: build_exact_risk(node.attributes, loss, parameters[node]),
    )
    dimension = sum(variable.size for variable in variables)
    inputs, scales, probes = list(variables), {}, []
    for node, loss in zip(risk_nodes, losses, strict=True):
        moments_probe = _compile_moments_probe(loss, inputs)
        scales[node] = _estimate_scale(node.attributes, bind(*moments_probe).model, dimension)
        probes.append((moments_probe, _compile_search_probe(node.attributes, loss, inputs)))
        inputs.append(parameters[node])

    compile_bound = partial(_compile_upper_bound, root, scales, variables, l1_weights)
    formula, tables = compile_bound(FREE)

    def index_tables(formula: CompiledFormula, formula_tables: list[Table]) -> CompiledFormula:
        return formula._replace(table_indices=[*map(tables.index, formula_tables)])

    terms = [
        _Term(
            node.attributes,
            scales[node],
            tables.index(loss.datasets[0]),
            index_tables(*moments_probe),
            index_tables(*search_probe),
        )
        for node, loss, (moments_probe, search_probe) in zip(
            risk_nodes, losses, probes, strict=True
        )
    ]
    exact = index_tables(*compile_formula(exact_root, inputs, l1_weights))
    has_temperature = any(term.risk.kind == "evar" for term in terms)
    solver_bound = index_tables(*compile_bound(_TEMPERATURE_BOUNDS)) if has_temperature else None
    return formula, tables, TailRisks(terms, exact, solver_bound)


def _compile_upper_bound(
    root: Node,
    scales: dict[Node, float],
    variables: list[Node],
    l1_weights: dict[Node, Floats],
    temperature_constraint: Constraint,
) -> tuple[CompiledFormula, list[Table]]:
    auxiliaries = {
        node: _create_variable(
            1, temperature_constraint if node.attributes.kind == "evar" else FREE
        )
        for node in scales
    }

    def build_bound(node: Node, loss: Node) -> Node:
        auxiliary = auxiliaries[node]
        if node.attributes.kind == "evar" and temperature_constraint is FREE:
            auxiliary = build.logistic("softplus", auxiliary)
        return build_upper_bound(node.attributes, loss, build.scale(scales[node], auxiliary))

    (bound,) = _replace_risks([root], build_bound)
    formula, tables = compile_formula(bound, [*variables, *auxiliaries.values()], l1_weights)
    objective = formula.objective._replace(auxiliary_count=len(auxiliaries))
    return formula._replace(objective=objective), tables


def _replace_risks(roots: list[Node], replace: Callable[[Node, Node], Node]) -> list[Node]:
    """Substitute `replace(node, loss)` for each `tail_risk` node."""
    return rewrite_graph(
        roots, lambda old, args: replace(old, args[0].args[0]) if old.op == "tail_risk" else None
    )


def _create_variable(size: int, constraint: Constraint = FREE) -> Node:
    return create_variable_node(VariableSpec((size,), constraint, None))


def _compile_moments_probe(loss: Node, inputs: list[Node]) -> tuple[CompiledFormula, list[Table]]:
    mean, coefficients = build_row_mean(loss), _create_variable(2)
    variance = build_row_mean(build.apply_op("square", build.subtract_mean(mean)))
    moments = build.concat([mean, build.apply_op("sqrt", variance)])
    return compile_formula(build.matmul(coefficients, moments, 1, 2, 1), [*inputs, coefficients])


def _compile_search_probe(
    risk: TailRisk, loss: Node, inputs: list[Node]
) -> tuple[CompiledFormula, list[Table]]:
    if risk.kind == "evar":
        parameters = _create_variable(PARAMETER_COUNTS["evar"])
        return compile_formula(build_exact_risk(risk, loss, parameters), [*inputs, parameters])
    thresholds, coefficients = _create_variable(THRESHOLD_COUNT), _create_variable(THRESHOLD_COUNT)
    survival = build_row_mean(build.compare(">", loss, thresholds))
    root = build.matmul(coefficients, survival, 1, THRESHOLD_COUNT, 1)
    return compile_formula(root, [*inputs, thresholds, coefficients])


def _estimate_scale(risk: TailRisk, model: BoundModel, dimension: int) -> float:
    """Return a scale at which an auxiliary variable needs the same step size as `x`.

    `model` is the moments probe. The scale is a power of two, so that rounding error in the data
    almost never changes the program.
    """
    start, direction = (
        model.find_initial_point(1),
        np.random.default_rng(0).uniform(0.5, 1, dimension),
    )

    def compute_gradient_norm(perturbation: float) -> float:
        point = start[:-2] + np.pad(perturbation * direction, (0, start.size - 2 - dimension))
        gradients = [model.evaluate(np.append(point, unit), True, 1)[1] for unit in np.eye(2)]
        return float(np.hypot.reduce(np.array(gradients)[:, :dimension].ravel()))

    norm = compute_gradient_norm(_PERTURBATION)
    # If every row's loss is stationary at the start, that norm only measures the perturbation.
    if compute_gradient_norm(4 * _PERTURBATION) > 2 * norm:
        norm = compute_gradient_norm(1.0)
    scale = _SCALE_TO_GRADIENT_RATIOS[risk.kind] * norm
    return 2.0 ** round(math.log2(scale)) if 0 < scale < math.inf else 1.0


class TailRiskEvaluator:
    """`TailRisks` bound to the datasets of one problem, on one backend."""

    def __init__(self, risks: TailRisks, tables: Sequence[Table], bind: _Binder) -> None:
        self._terms, self._exact = risks.terms, bind(risks.exact, tables)
        self._probes = [
            (bind(term.moments_probe, tables).model, bind(term.search_probe, tables).model)
            for term in risks.terms
        ]
        self._min_row_weights = [_get_min_weight(tables[t.dataset_index]) for t in risks.terms]

    def evaluate(self, x: Floats, with_gradient: bool, threads: int) -> tuple[float, Floats]:
        """Return the exact objective and its gradient by `x`."""
        point = x
        for index, min_weight in enumerate(self._min_row_weights):
            # Two rows have at least twice the minimum weight.
            _, parameters = self._find_parameters(index, point, 1.5 * min_weight, threads)
            point = np.concatenate([point, parameters])
        value, gradient = self._exact.evaluate(point, with_gradient, threads)
        return value, gradient[: x.size]

    def compute_auxiliary_values(
        self, x: Floats, specs: Sequence[VariableSpec], threads: int
    ) -> Floats:
        """Return the values of the auxiliary variables `specs` for an engine that starts at `x`."""
        point, values = x, []
        for index, (risk, scale, *_) in enumerate(self._terms):
            moments, parameters = self._find_parameters(index, point, 0.0, threads)
            point = np.concatenate([point, parameters])
            if risk.kind == "cvar":
                values.append((parameters[0] + parameters[1]) / 2 / scale)
            else:
                value = _select_initial_temperature(moments, parameters[1], scale) / scale
                is_softplus = specs[index].constraint.kind == "free"
                values.append(value + math.log(-math.expm1(-value)) if is_softplus else value)
        return np.asarray(np.nan_to_num(values, posinf=0, neginf=0), np.float64)

    def _find_parameters(
        self, index: int, point: Floats, max_mass: float, threads: int
    ) -> tuple[Moments, Floats]:
        risk, (moments_probe, search_probe) = self._terms[index].risk, self._probes[index]
        gradient = moments_probe.evaluate(np.append(point, [0.0, 0.0]), True, threads)[1]
        moments = Moments(*gradient[-2:].tolist())
        if not math.isfinite(moments.mean + moments.std):
            return moments, np.full(PARAMETER_COUNTS[risk.kind], np.nan)

        def compute_survival(thresholds: Floats) -> Floats:
            arguments = np.concatenate([point, thresholds, np.zeros(THRESHOLD_COUNT)])
            return search_probe.evaluate(arguments, True, threads)[1][-THRESHOLD_COUNT:]

        def compute_slope(parameters: Floats) -> float:
            gradient = search_probe.evaluate(np.concatenate([point, parameters]), True, threads)[1]
            return float(gradient[-1]) / math.exp(parameters[1])

        if risk.kind == "cvar":
            return moments, find_quantile_bracket(compute_survival, moments, risk.tail, max_mass)
        return moments, find_temperature(compute_slope, moments)


def _get_min_weight(table: Table) -> float:
    weights = table.weights
    return 1 / len(table) if weights is None else float(weights.min(initial=1, where=weights > 0))


def _select_initial_temperature(moments: Moments, log_temperature: float, scale: float) -> float:
    """Avoid a temperature near 0, where the bound is as nonsmooth as the maximum loss."""
    if not _PERTURBATION * min(abs(moments.mean), scale) < moments.std < math.inf:
        return scale
    return max(math.exp(log_temperature), _MIN_INITIAL_TEMPERATURE * moments.std)
