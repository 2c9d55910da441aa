"""Runs the passes that the default solver needs: smoothing, Hessians and structure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._data.table import Table
from .._ir.graph import sort_topologically
from .._ir.objective import CompiledObjective
from .._ir.objective_graph import ObjectiveGraph
from .._ir.program import Program
from .curvature import Curvature, build_curvature
from .smoothing import NonsmoothTerm, smooth_objective
from .structure import Structure, analyze_structure


class SolverPrograms(NamedTuple):
    """The results of the passes. They reference no table."""

    # None if the objective is smooth.
    smoothed: Program | None
    nonsmooth_terms: list[NonsmoothTerm]
    # Of the smoothed objective. None if a callback leaves its second derivatives unknown.
    curvature: Curvature | None
    structure: Structure


def build_solver_programs(objective: CompiledObjective, tables: Sequence[Table]) -> SolverPrograms:
    program = objective.program
    assert program.graph
    graph = ObjectiveGraph.unpack(program.graph, tables)
    order = sort_topologically([graph.root])
    structure = analyze_structure(graph, order, objective.variables)
    terms: list[NonsmoothTerm] = []
    if smoothed := smooth_objective(graph, order):
        program, graph, terms = smoothed
    curvature = None if program.callbacks else build_curvature(program, graph)
    return SolverPrograms(program if smoothed else None, terms, curvature, structure)
