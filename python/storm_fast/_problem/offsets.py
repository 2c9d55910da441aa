"""Locates a program's outputs in an engine's state vector."""

from __future__ import annotations

import numpy as np

from .._ir.program import Output, Program
from .._utils.types import Floats, Ints


def get_state_indices(program: Program, outputs: list[Output]) -> Ints:
    """Return the concatenated state indices of `outputs`."""
    ranges = [offset + np.arange(program.tape[index].size) for index, offset in outputs]
    return np.concatenate([np.zeros(0, np.int64), *ranges])


def compute_log_scales(program: Program, state: Floats) -> Floats:
    """Return each state element's log scale: 0, except for rescaled means and their Jacobians."""
    log_scales = np.zeros_like(state)
    for level in program.levels:
        for mean_offset, shift in level.rescaled:
            shifts = state[get_state_indices(program, [shift])]
            log_scales[mean_offset : mean_offset + len(shifts)] = shifts
        jacobian_indices = get_state_indices(program, level.jacobians)
        log_scales[jacobian_indices] = log_scales[level.rows] - log_scales[level.columns]
    return log_scales
