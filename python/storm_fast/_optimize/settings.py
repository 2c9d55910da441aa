"""Validates a named method against a problem, and converts it to `EngineSettings`."""

from __future__ import annotations

import math
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from .._backends.extension import get_jit_threshold
from .._methods.named import MAX_BATCH_SIZE, SARAHC, SGD, Method, Schedule
from .._methods.settings import (
    ALL_ROWS,
    MAX_SEED,
    MAX_STEP_COUNT,
    EncodedSchedule,
    EngineSettings,
    IndexSequence,
)
from .._problem.compiled import CompiledProblem
from .._problem.points import Point
from .._utils.formatting import format_value
from .._utils.types import Floats
from .._utils.validation import check_finite, check_integer, to_rectangular_array
from ..schedules import Adaptive, PowerDecay

_OUTPUT_KINDS = ("last", "average", "weighted", "uniform")
_DEFAULT_STEP_COUNT = 1000
# A batch covers a group from this expected row count: it misses it with a probability of 1e-7.
_MIN_EXPECTED_GROUP_ROWS = 16

# Per stream: an integer array of shape (steps + 1, batch), or a list of rows.
type Indices = Sequence[Any]


def build_engine_settings(
    problem: CompiledProblem,
    method: Method,
    *,
    steps: int | None,
    seed: int = 0,
    output: str = "last",
    mu: float | None = None,
    indices: Indices | None = None,
    start_step: int = 0,
) -> tuple[EngineSettings, int]:
    """Return the settings, and the step at which the run ends."""
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be one such as SVMR(step, beta, batch), not {format_value(method)}"
        )
    if method.levels not in (None, problem.level_count):
        method.check(problem.level_count, repr(problem))
    index_sequences = None if indices is None else _encode_indices(problem, indices)
    end_step = _resolve_end_step(method, index_sequences, steps, start_step)
    if isinstance(method.batch, PowerDecay) and index_sequences is None:
        _check_batch_growth(method.batch, end_step)
    settings = EngineSettings(
        method_name=method.name,
        step_size=_encode_schedule(method.step),
        beta=_encode_schedule(method.beta),
        batch_size=_encode_schedule(method.batch),
        initial_batch_size=select_initial_batch_size(problem, method, indices),
        radius=method.radius,
        period=getattr(method, "period", 0),
        refresh_batch_sizes=getattr(method, "refresh", None),
        seed=check_integer("seed", seed, 0, MAX_SEED),
        index_sequences=index_sequences,
        output=output,
        mu=_resolve_mu(output, mu, method.step),
        jit_threshold=get_jit_threshold(),
    )
    return settings, end_step


def select_initial_batch_size(problem: CompiledProblem, method: Method, indices: object) -> int:
    """Return `method.start_batch`, or ALL_ROWS if that default could miss a tracked group."""
    batch_size, is_explicit = (
        method.start_batch,
        not (method.init_batch is None and indices is None),
    )
    if is_explicit or problem.level_count == 1 or isinstance(method, SGD | SARAHC):
        return batch_size
    is_covered = batch_size * problem.min_group_fraction >= _MIN_EXPECTED_GROUP_ROWS
    return batch_size if is_covered else ALL_ROWS


def get_initial_point(problem: CompiledProblem, x0: Point | None, threads: int) -> Floats:
    """Return the projection of `x0` onto the domain, or the model's default if `x0` is None.

    It is an engine's point, which includes any auxiliary variables.
    """
    if x0 is None:
        x = problem.model.find_initial_point(threads)[: problem.dimension]
    else:
        x = problem.project(problem.flatten_point(x0, "x0"))
    return problem.append_auxiliary_values(x, threads)


def _resolve_end_step(
    method: Method, index_sequences: list[IndexSequence] | None, steps: int | None, start_step: int
) -> int:
    lengths = {
        f"the {name} sequence": len(schedule)
        for name in ("step", "beta", "batch")
        if isinstance(schedule := getattr(method, name), tuple)
    }
    for i, (_, offsets) in enumerate(index_sequences or ()):
        lengths[f"indices[{i}], whose row 0 initialises the estimators,"] = len(offsets) - 2
    if steps is None:
        end_step = max(start_step, min(lengths.values(), default=start_step + _DEFAULT_STEP_COUNT))
    else:
        end_step = start_step + check_integer("steps", steps, 0, MAX_STEP_COUNT)
    for name, length in lengths.items():
        if length < end_step:
            raise ValueError(f"{name} covers {length} steps, but the run ends at step {end_step}")
    return end_step


def _check_batch_growth(batch: PowerDecay, end_step: int) -> None:
    log_growth = math.log(batch.offset + max(end_step - 1, 0)) - math.log(batch.offset)
    if math.log(batch.initial) - batch.power * log_growth > math.log(MAX_BATCH_SIZE):
        raise ValueError(
            f"the batch would grow beyond the limit of {MAX_BATCH_SIZE} by step {end_step}"
        )


def _encode_schedule(schedule: Schedule) -> EncodedSchedule:
    if isinstance(schedule, PowerDecay):
        return "power", np.array([schedule.initial, schedule.power, schedule.offset])
    if isinstance(schedule, Adaptive):
        return "adaptive", np.array([schedule.k, schedule.w, schedule.c])
    if isinstance(schedule, tuple):
        return "sequence", np.array(schedule, np.float64)
    return "constant", np.array((schedule,), np.float64)


def _resolve_mu(output: str, mu: float | None, step: Schedule) -> float:
    if not isinstance(output, str) or output not in _OUTPUT_KINDS:
        raise ValueError(f"output must be one of {_OUTPUT_KINDS}, not {output!r}")
    if (output == "weighted") != (mu is not None):
        raise ValueError('output="weighted" needs mu, and no other output takes it')
    if mu is None:
        return 0.0
    mu = check_finite("mu", mu)
    if isinstance(step, Adaptive):
        max_step = step.k / step.w ** (1 / 3)
    else:
        max_step = step.initial if isinstance(step, PowerDecay) else float(np.max(step))
    if not 0 <= mu * max_step <= 2:
        raise ValueError(f"mu * step must be from 0 to 2, but reaches {mu * max_step:g}")
    return mu


def _encode_indices(problem: CompiledProblem, indices: Indices) -> list[IndexSequence]:
    streams = problem.streams
    if not (isinstance(indices, Sized) and np.iterable(indices)) or len(indices) != len(streams):
        raise ValueError(
            f"indices must be a list with an element for each of the problem's {len(streams)} "
            "streams, each of shape (steps + 1, batch)"
        )
    return [
        _encode_batches(f"indices[{i}]", batches, len(stream.dataset))
        for i, (batches, stream) in enumerate(zip(indices, streams, strict=True))
    ]


def _encode_batches(name: str, batches: Any, row_count: int) -> IndexSequence:
    if isinstance(batches, np.ndarray) and batches.ndim == 2:
        arrays, sizes = [batches.reshape(-1)], np.full(len(batches), batches.shape[1])
    else:
        # SciPy would iterate over a sparse matrix without validating it.
        is_dense_iterable = not hasattr(batches, "tocsr") and np.iterable(batches)
        arrays = [to_rectangular_array(name, row) for row in batches] if is_dense_iterable else []
        sizes = np.array([array.size for array in arrays], np.int64)
    if not sizes.size or not sizes.all() or any(array.ndim != 1 for array in arrays):
        raise ValueError(f"{name} must have shape (steps + 1, batch), or be a list of such rows")
    if any(array.dtype.kind not in "iu" for array in arrays):
        raise TypeError(f"{name} must contain integers")
    rows = np.concatenate(arrays, dtype=np.int64, casting="unsafe")
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if rows.min() < 0 or rows.max() >= row_count:
        offset = int(((rows < 0) | (rows >= row_count)).argmax())
        step = np.searchsorted(offsets, offset, side="right") - 1
        raise ValueError(
            f"{name} has the index {rows[offset]} in row {step}, which is out of range for a "
            f"dataset of {row_count} rows"
        )
    return rows, offsets
