"""Compiles a graph to everything that a `CompiledProblem` needs, except for its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._data.table import Table
from .._ir.graph import Node
from .._ir.objective import CompiledObjective
from .._utils.types import Floats
from .program_cache import get_program
from .variants import VariantCompiler


class CompiledFormula(NamedTuple):
    objective: CompiledObjective
    variant_compiler: VariantCompiler | None
    # For each dataset of its program, the index in the sequence to which it is bound.
    table_indices: list[int]


def compile_formula(
    root: Node, variables: Sequence[Node], l1_weights: Mapping[Node, Floats] | None = None
) -> tuple[CompiledFormula, list[Table]]:
    """Return the compiled `root`, which has no `norm1` term, and the tables that it reads."""
    program, tables, slot_values = get_program(root, variables)
    objective = CompiledObjective(
        program,
        [node.attributes for node in variables],
        [(l1_weights or {}).get(node, np.zeros(0)) for node in variables],
        slot_values=slot_values,
    )
    compiler = VariantCompiler(root, tables, has_slots=bool(slot_values))
    table_indices = list(range(len(tables)))
    return CompiledFormula(
        objective, compiler if compiler.has_variants else None, table_indices
    ), tables
