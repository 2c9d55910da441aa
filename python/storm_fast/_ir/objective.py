"""The data-independent part of a compiled problem."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._utils.types import Floats
from .program import Program
from .variables import Constraint, VariableSpec

# One variable's size, constraint and L1 weights: the input of its proximal map.
type ProxBlock = tuple[int, Constraint, Floats]


class CompiledObjective(NamedTuple):
    program: Program
    variables: list[VariableSpec]
    # Per variable: the weight of each element in the L1 term, or an empty array.
    l1_weights: list[Floats]
    # The last so many variables are scalars of `cvar` and `evar`, which users do not see.
    auxiliary_count: int = 0
    # By number, the values of the slots in `program.graph`. The tape already has them.
    slot_values: tuple[Floats, ...] = ()

    @property
    def dimension(self) -> int:
        """The total size of the variables, including the auxiliary ones."""
        return sum(math.prod(spec.shape) for spec in self.variables)

    @property
    def prox_blocks(self) -> list[ProxBlock]:
        return [
            (math.prod(spec.shape), spec.constraint, weights)
            for spec, weights in zip(self.variables, self.l1_weights, strict=True)
        ]
