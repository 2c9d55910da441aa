"""Caches the default solver's programs for as long as the program from which they are derived."""

from __future__ import annotations

from collections.abc import Sequence

from .._compiler.curvature import HessianProgram
from .._compiler.nonsmooth import find_nonsmooth_nodes
from .._compiler.solver_programs import SolverPrograms, build_solver_programs
from .._compiler.structure import analyze_structure
from .._data.table import Table
from .._ir.graph import sort_topologically
from .._ir.objective import CompiledObjective
from .._ir.objective_graph import ObjectiveGraph
from .._ir.slots import replace_slots
from .._ir.template import GraphTemplate, separate_tables
from .._utils.types import Floats
from .program_cache import ProgramMemo, fill_slots

_SOLVER_PROGRAMS = ProgramMemo[SolverPrograms]()


def get_solver_programs(objective: CompiledObjective, tables: Sequence[Table]) -> SolverPrograms:
    template, values = objective.program.graph, objective.slot_values
    assert template
    programs = _SOLVER_PROGRAMS.get_value(
        objective.program, lambda: build_solver_programs(objective, tables)
    )
    if not values:
        return programs

    # Convexity, the ridge and the singularities depend on the values, and not only on their signs.
    graph = ObjectiveGraph.unpack(template, tables)
    smoothed_nodes = find_nonsmooth_nodes(sort_topologically([graph.root]))
    root, *literal_nodes = replace_slots([graph.root, *smoothed_nodes], values)
    order = sort_topologically([root])
    # The structure assumes that the nonsmooth terms of the literal graph are the smoothed ones.
    if set(literal_nodes) != find_nonsmooth_nodes(order).keys():
        return _build_literal_programs(objective, template, tables)
    structure = analyze_structure(graph._replace(root=root), order, objective.variables)
    return _fill_programs(programs, values)._replace(structure=structure)


def _build_literal_programs(
    objective: CompiledObjective, template: GraphTemplate, tables: Sequence[Table]
) -> SolverPrograms:
    tables = separate_tables(tables)
    (packed,) = replace_slots([template.build_graph(tables)], objective.slot_values)
    program = objective.program._replace(graph=GraphTemplate(packed, tables))
    return build_solver_programs(objective._replace(program=program), tables)


def _fill_programs(programs: SolverPrograms, values: Sequence[Floats]) -> SolverPrograms:
    def fill_hessian(program: HessianProgram) -> HessianProgram:
        return program._replace(tape=fill_slots(program.tape, values))

    smoothed, curvature = programs.smoothed, programs.curvature
    if smoothed:
        smoothed = smoothed._replace(tape=fill_slots(smoothed.tape, values))
    if curvature:
        rows = [row._replace(program=fill_hessian(row.program)) for row in curvature.rows]
        curvature = curvature._replace(shared=fill_hessian(curvature.shared), rows=rows)
    return programs._replace(smoothed=smoothed, curvature=curvature)
