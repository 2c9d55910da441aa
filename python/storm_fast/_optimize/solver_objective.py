"""Prepares a problem for the default solver: its structure, smoothing and Hessian programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._backends.cpu import bind_model
from .._backends.protocol import BoundModel, ExternalPasses
from .._compiler.curvature import Curvature
from .._compiler.smoothing import NonsmoothTerm
from .._compiler.structure import Structure
from .._ir.objective import ProxBlock
from .._problem.compiled import CompiledProblem
from .._problem.solver_cache import get_solver_programs
from .._utils.types import Floats

# Returns the value and gradient from a point and the smoothing parameters.
type _PassFunction = Callable[[Floats, Floats], tuple[float, Floats]]


class Evaluator(NamedTuple):
    model: BoundModel
    # If `model` holds a sample: a pass over the full problem, the row count of its largest dataset,
    # and the rows that the pass reads.
    external_pass: tuple[_PassFunction, int, int] | None


class SolverObjective(NamedTuple):
    """The input of `Solver`, which reads these fields by name."""

    original: Evaluator
    smoothed: Evaluator | None
    nonsmooth_terms: list[NonsmoothTerm]
    curvature: Curvature | None
    structure: Structure
    blocks: list[ProxBlock]


def build_solver_objective(problem: CompiledProblem, seed: int) -> SolverObjective:
    objective = problem.objective
    tables, passes = problem.backend.create_oracle(problem.model, objective, problem.datasets, seed)

    def build_evaluator(
        model: BoundModel, bind_pass: Callable[[ExternalPasses], _PassFunction]
    ) -> Evaluator:
        if passes is None:
            return Evaluator(model, None)
        row_count = max(map(len, problem.datasets), default=0)
        rows_per_pass = sum(len(stream.dataset) for stream in problem.streams)
        return Evaluator(model, (bind_pass(passes), row_count, rows_per_pass))

    host_model = bind_model(objective, tables) if passes else problem.model
    original = build_evaluator(host_model, lambda passes: lambda x, _: passes.evaluate(x))
    program, terms, curvature, structure = get_solver_programs(objective, problem.datasets)
    smoothed = None
    if program:
        smoothed_model = bind_model(objective._replace(program=program), tables)
        smoothed = build_evaluator(smoothed_model, lambda passes: passes.bind_smoothed(program))
    return SolverObjective(original, smoothed, terms, curvature, structure, objective.prox_blocks)
