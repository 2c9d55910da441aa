"""SARAH-Compositional's oracle count. One call is one row's value or gradient at one point."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends.extension import core
from .._methods.settings import EngineSettings
from .._problem.compiled import CompiledProblem

_CHUNK_SIZE = 1 << 16


def count_oracle_calls(
    problem: CompiledProblem, settings: EngineSettings, start_step: int, end_step: int
) -> int:
    """Count the calls for the gradient estimates at x_t, for t in [start_step, end_step)."""
    period, refresh = settings.period, settings.refresh_batch_sizes
    refresh_count = (end_step - 1) // period - (start_step - 1) // period
    correction_count = end_step - start_step - refresh_count
    call_count = 0
    for stream_index, (level, dataset) in enumerate(problem.streams):
        # An inner row provides a value and a Jacobian, and an outer row only a gradient.
        *inner_sizes, outer_size = refresh or [len(dataset)] * 3
        sizes = inner_sizes if level == 1 else [outer_size]
        if settings.index_sequences is None:
            correction_rows = _count_correction_rows(settings, start_step, end_step)
            refresh_calls = refresh_count * sum(sizes)
        else:
            batch_sizes = np.diff(settings.index_sequences[stream_index][1])[start_step:end_step]
            refresh_sizes = batch_sizes[-start_step % period :: period]
            correction_rows = int(batch_sizes.sum() - refresh_sizes.sum())
            if refresh is None:
                refresh_calls = refresh_count * sum(sizes)
            elif len(set(sizes)) == 1:
                refresh_calls = len(sizes) * int(refresh_sizes.sum())
            else:
                refresh_calls = int(np.minimum.outer(refresh_sizes, sizes).sum())
        call_count += refresh_calls + 2 * len(sizes) * correction_rows
    # An exact outer level counts as a single function.
    if all(stream.level == 1 for stream in problem.streams):
        call_count += refresh_count + 2 * correction_count
    return call_count


def _count_correction_rows(settings: EngineSettings, start_step: int, end_step: int) -> int:
    """Count the rows that one stream samples at the steps that do not refresh."""
    (kind, parameters), period = settings.batch_size, settings.period
    if kind == "constant":
        refresh_count = (end_step - 1) // period - (start_step - 1) // period
        return int(parameters[0]) * (end_step - start_step - refresh_count)
    row_count = 0
    for chunk_start in range(start_step, end_step, _CHUNK_SIZE):
        steps: Any = np.arange(chunk_start, min(chunk_start + _CHUNK_SIZE, end_step))
        indices = steps[steps % period > 0] - 1
        row_count += int(core.compute_batch_sizes(settings.batch_size, indices).sum())
    return row_count
