"""The canonical order of an engine's state, which is independent of the compiler's offsets.

The order is x, each level's means, their shifts, the Jacobian elements by row and then column, the
search direction and its squared norm. Checkpoint format 1 fixes this order and its hash. The hash
covers the Jacobians' sparsity pattern, so a change in that pattern invalidates old checkpoints.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from .._ir.objective import CompiledObjective
from .._utils.types import Floats, Ints
from .fingerprints import hash_variables
from .offsets import get_state_indices
from .program_cache import ProgramMemo

_ORDERS = ProgramMemo[tuple[Ints, bytes]]()


class Layout(NamedTuple):
    # The engine's state index of each element, in canonical order.
    indices: Ints
    # The size of the engine's state, including padding.
    state_size: int
    # Equal for two problems with the same variables and corresponding state elements.
    fingerprint: str

    def pack_state(self, state: Floats) -> Floats:
        return state[self.indices]

    def unpack_state(self, packed_state: Floats) -> Floats:
        if packed_state.shape != self.indices.shape:
            raise ValueError("this state belongs to another problem")
        state = np.zeros(self.state_size)
        state[self.indices] = packed_state
        return state


def compute_layout(objective: CompiledObjective, state_size: int) -> Layout:
    indices, description = _ORDERS.get_value(
        objective.program, lambda: _compute_order(objective, state_size)
    )
    digest = hashlib.sha256(hash_variables(objective))
    digest.update(description)
    return Layout(indices, state_size, digest.hexdigest()[:32])


def _compute_order(objective: CompiledObjective, state_size: int) -> tuple[Ints, bytes]:
    """Return `Layout.indices`, and the bytes that describe the order in the fingerprint."""
    program, levels, dimension = objective.program, objective.program.levels, objective.dimension
    mean_indices = [get_state_indices(program, level.values) for level in levels]
    value_indices = np.concatenate([np.arange(dimension), *mean_indices])
    rank = np.zeros(state_size, np.int64)
    rank[value_indices] = np.arange(value_indices.size)
    rescaled = sorted((rank[mean], shift) for level in levels for mean, shift in level.rescaled)
    shift_indices = get_state_indices(program, [shift for _, shift in rescaled])
    jacobians = [output for level in levels for output in level.jacobians]
    jacobian_indices = get_state_indices(program, jacobians)
    pattern = np.concatenate(
        [rank[level.rows] * value_indices.size + rank[level.columns] for level in levels]
    )
    order = np.argsort(pattern, kind="stable")

    parts = [*map(len, mean_indices)], [mean for mean, _ in rescaled], pattern[order]
    description = b"".join(np.asarray(integers, "<i8").tobytes() + b";" for integers in parts)
    direction_indices = np.arange(state_size - dimension - 1, state_size)
    indices = np.concatenate(
        [value_indices, shift_indices, jacobian_indices[order], direction_indices]
    )
    return indices, description
