"""Detects a run that ends at a finite objective far above its start."""

from __future__ import annotations

import math

from .._backends.extension import Diverged
from .._methods.named import SGD
from .._problem.compiled import CompiledProblem
from .._utils.types import Floats
from .settings import build_engine_settings

# A run has diverged if it ends above F₀ + _MAX_INCREASE * max(|F₀|, |F at the default start|).
_MAX_INCREASE = 10
# From this row count on, a few batches replace the pass at the start if the run ends far below
# the limit. A short run on large data would otherwise spend much of its time on that pass.
_MIN_SAMPLED_ROW_COUNT = 10_000
_BATCH_COUNT, _BATCH_SIZE, _MAX_SAMPLED_RATIO = 3, 128, 3
_HISTORY_VALUE_INDEX = 3


def describe_divergence(
    problem: CompiledProblem,
    value: float,
    x0: Floats | None,
    threads: int,
    start_value: float | None = None,
) -> str | None:
    """Return why a run from `x0` that ends at the objective `value` has diverged, or None.

    `x0` is None for the default start. `start_value` is the objective at `x0`, if it is known.
    """
    if not math.isfinite(value):
        return f"the objective is {value}"
    # The limit is at least (_MAX_INCREASE - 1) times either magnitude, which usually saves a pass.
    if value <= 0 or (start_value is not None and value <= (_MAX_INCREASE - 1) * abs(start_value)):
        return None
    if value <= _MAX_SAMPLED_RATIO * _estimate_default_magnitude(problem, threads):
        return None
    default_value = problem.compute_default_value(threads)
    scale = abs(default_value) if math.isfinite(default_value) else 0.0
    if value <= (_MAX_INCREASE - 1) * scale:
        return None
    if start_value is None:
        start_value = default_value if x0 is None else problem.compute_value(x0, threads)
    if value > start_value + _MAX_INCREASE * max(abs(start_value), scale):
        return f"the objective rose from {start_value:.3g} to {value:.3g}"
    return None


def _estimate_default_magnitude(problem: CompiledProblem, threads: int) -> float:
    """Return a low estimate of |F| at the default start, or 0 if the batches disagree."""
    is_pass_expensive = (
        problem.row_count >= _MIN_SAMPLED_ROW_COUNT and problem.backend.name == "cpu"
    )
    if not is_pass_expensive or problem.tail_risks or math.isfinite(problem.min_group_fraction):
        return 0.0
    start, values = problem.model.find_initial_point(threads), []
    for seed in range(_BATCH_COUNT):
        settings, _ = build_engine_settings(problem, SGD(1.0, _BATCH_SIZE), steps=0, seed=seed)
        try:
            run = problem.backend.create_run(problem.model, settings, threads, start)
        except Diverged:
            return 0.0
        values.append(float(run.history()[_HISTORY_VALUE_INDEX]))
    magnitude = min(map(abs, values)) - (max(values) - min(values))
    return magnitude if 0 < magnitude < math.inf else 0.0
