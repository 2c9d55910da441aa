"""Equivalent programs of an objective that avoid catastrophic cancellation.

Named methods always run the literal formula, since their recursions depend on its levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from .._compiler.covariance import center_covariances
from .._compiler.log_mean_exp import estimate_error_gain, refine_log_mean_exp
from .._data.table import Table
from .._ir.graph import Node
from .._ir.objective import CompiledObjective
from .._ir.template import GraphTemplate
from .._ir.variables import create_variable_node
from .program_cache import get_program
from .substitution import inline_slots

# Below this ratio of |F| to the error gain, the literal `log(mean(exp(z)))` has under 10 digits.
_MIN_VALUE_TO_GAIN_RATIO = 1e-6


class VariantKind(Enum):
    CENTERED = auto()
    # Its covariances are centred too.
    LOG1P = auto()


class Variant(NamedTuple):
    objective: CompiledObjective
    # For each of its datasets, the index among those of the literal program.
    table_indices: list[int]


class VariantCompiler:
    """Selects and lazily compiles variants. It contains no data, so `with_data` shares it."""

    def __init__(self, smooth_part: Node, tables: Sequence[Table], *, has_slots: bool) -> None:
        centered = literal = center_covariances(smooth_part)
        if has_slots:
            inlined = inline_slots(centered)
            literal = center_covariances(inlined)
            # The terms of this covariance match only at these values of the slots.
            centered = centered if literal is inlined else literal
        self._has_covariance = centered is not smooth_part
        self._error_gain = estimate_error_gain(literal)
        self.has_variants = self._has_covariance or self._error_gain > 0
        self._template = GraphTemplate(centered, tables) if self.has_variants else None
        self._variants: dict[VariantKind, Variant | None] = {}

    def select_kind(self, value: float | None) -> VariantKind | None:
        """Return the variant needed where the objective is `value`, or None for the literal one."""
        if value is not None and abs(value) < _MIN_VALUE_TO_GAIN_RATIO * self._error_gain:
            return VariantKind.LOG1P
        return VariantKind.CENTERED if self._has_covariance else None

    def compile_variant(
        self, kind: VariantKind, literal: CompiledObjective, tables: Sequence[Table]
    ) -> Variant | None:
        """Return None if the variant exceeds the compiler's limit on levels or elements."""
        if kind in self._variants:
            return self._variants[kind]
        assert self._template
        root = self._template.build_graph(tables)
        variables = [*map(create_variable_node, literal.variables)]
        try:
            if kind is VariantKind.LOG1P:
                root = refine_log_mean_exp(root)
            program, variant_tables, slot_values = get_program(root, variables)
            objective = literal._replace(program=program, slot_values=slot_values)
            variant = Variant(objective, [*map(tables.index, variant_tables)])
        except ValueError:
            variant = None
        # A repeated table is merged in the program, which is then invalid for distinct tables.
        if len(set(tables)) == len(tables):
            self._variants[kind] = variant
        return variant
