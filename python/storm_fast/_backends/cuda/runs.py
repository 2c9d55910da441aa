"""Runs of a named method on the GPU, advanced together in short launches."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._data.device_arrays import DeviceArray, get_address
from ..._methods.settings import EngineSettings
from ..._utils.types import Floats
from ..extension import Diverged, core
from ..protocol import RunSnapshot
from . import structs
from .device import empty, upload
from .kernel_source import KernelOptions
from .launch import Launch, create_grid_launch
from .model import Model
from .uploads import get_call_scope

LAUNCH_SECONDS = 0.05
# Maximum ratio of the work in a launch to the work in the previous launch.
_MAX_LAUNCH_GROWTH = 16.0
_INITIAL_STEP_LIMIT, _INITIAL_ROW_LIMIT = 16, 1 << 14
_RECORD_SIZE = 3


def get_kernel_options(settings: EngineSettings) -> KernelOptions:
    return KernelOptions(
        "run",
        has_radius=settings.radius is not None,
        is_adaptive=settings.step_size[0] == "adaptive",
        has_refresh=settings.method_name == "sarahc",
        has_split_refresh=settings.refresh_batch_sizes is not None
        and settings.refresh_batch_sizes[0] != settings.refresh_batch_sizes[1],
    )


class JobTable:
    """The `Job` struct of each run. Retains the device sequences that the structs point to."""

    def __init__(self, runs: Sequence[EngineSettings]) -> None:
        self._sequences: dict[int, DeviceArray] = {}
        # Most runs differ only in their seeds, so each distinct job is built once.
        job_indices: dict[tuple[Any, ...], int] = {}
        distinct_jobs: list[tuple[Any, ...]] = []
        run_job_indices = []
        for settings in runs:
            schedules = id(settings.step_size), id(settings.beta), id(settings.batch_size)
            scalars = (
                settings.initial_batch_size,
                settings.radius,
                settings.period,
                settings.refresh_batch_sizes,
                settings.output,
                settings.mu,
            )
            run_job_indices.append(
                job_indices.setdefault((*schedules, *scalars), len(distinct_jobs))
            )
            if run_job_indices[-1] == len(distinct_jobs):
                distinct_jobs.append(self._build_job(settings))
        self.array = np.array(distinct_jobs, structs.JOB)[run_job_indices]
        self.array["seed"] = np.array([settings.seed for settings in runs], np.uint64)

    def _build_job(self, settings: EngineSettings) -> tuple[Any, ...]:
        refresh_sizes, split_sizes = [settings.initial_batch_size] * 2, (0, 0)
        if settings.method_name == "sarahc":
            values, jacobians, outer = settings.refresh_batch_sizes or (0, 0, 0)
            refresh_sizes, split_sizes = [max(values, jacobians), outer], (values, jacobians)
        radius = math.inf if settings.radius is None else settings.radius
        schedules = map(
            self._build_schedule, (settings.step_size, settings.beta, settings.batch_size)
        )
        output = structs.OUTPUT_KINDS[settings.output]
        # The seed, the two pointers and the replaced row are assigned later.
        seed, constants, data, replaced_row, fresh_row = 0, 0, 0, -1, 0
        return (
            seed,
            *schedules,
            refresh_sizes,
            split_sizes,
            settings.period,
            radius,
            output,
            settings.mu,
            constants,
            data,
            replaced_row,
            fresh_row,
        )

    def _build_schedule(self, schedule: tuple[str, Floats]) -> tuple[Any, ...]:
        name, parameters = schedule
        kind = structs.SCHEDULE_KINDS.index(name)
        if name != "sequence":
            return kind, np.resize(parameters, 3), 0, 0
        if id(parameters) not in self._sequences:
            self._sequences[id(parameters)] = upload(parameters)
        return kind, np.zeros(3), get_address(self._sequences[id(parameters)]), parameters.size


def get_max_batch_size(runs: Sequence[EngineSettings], last_step: int) -> int:
    """Return the largest regular batch size of any stream up to `last_step`."""
    if runs[0].index_sequences:
        return max(
            int(np.diff(offsets[1:]).max(initial=1)) for _, offsets in runs[0].index_sequences
        )
    max_size = 1
    for kind, parameters in {id(run.batch_size): run.batch_size for run in runs}.values():
        # All other schedules are monotonic.
        indices = np.arange(parameters.size) if kind == "sequence" else np.array([0, last_step])
        max_size = max(max_size, int(core.compute_batch_sizes((kind, parameters), indices).max()))
    return max_size


class RunBatch:
    """Runs that share a kernel. Each launch advances them toward the last record step."""

    def __init__(self, model: Model, launch: Launch, run_count: int) -> None:
        self._launch = launch
        # Each row is a run's state followed by its output point.
        self.states = empty((run_count, model.state_size + model.dimension))
        self._device_step_states = empty(run_count * structs.STEP_STATE.itemsize // 8, np.uint64)
        self._cached_step_states: NDArray[Any] | None = None
        self._step_limit, self._row_limit = float(_INITIAL_STEP_LIMIT), float(_INITIAL_ROW_LIMIT)

    @property
    def step_states(self) -> NDArray[Any]:
        # Downloaded lazily, so that a KeyboardInterrupt cannot leave a stale copy.
        if self._cached_step_states is None:
            self._cached_step_states = self._device_step_states.get().view(structs.STEP_STATE)
        return self._cached_step_states

    def start(self, x0: Floats, record_steps: DeviceArray, record_buffer: DeviceArray) -> None:
        self._launch_kernel(upload(x0), 1, record_steps, record_steps.size, record_buffer, 0, 0)

    def restore(self, state: Floats, step_states: NDArray[Any]) -> None:
        self.states, self._device_step_states = upload(state).reshape(1, -1), upload(step_states)
        self._cached_step_states = None

    def advance(
        self, record_steps: DeviceArray, record_buffer: DeviceArray, seconds: float
    ) -> None:
        """Launch once, with work limits extrapolated from earlier launches to last `seconds`."""
        previous_counts, start_time = self.step_states["counts"][:, :2], time.perf_counter()
        limits = max(int(self._step_limit), 1), int(self._row_limit)
        self._launch_kernel(self.states, 0, record_steps, record_steps.size, record_buffer, *limits)
        step_count, row_count = (
            (self.step_states["counts"][:, :2] - previous_counts).max(axis=0).tolist()
        )
        growth = min(seconds / max(time.perf_counter() - start_time, 1e-9), _MAX_LAUNCH_GROWTH)
        self._step_limit = max(step_count * growth, self._step_limit * (growth >= 1))
        self._row_limit = max(row_count * growth, self._row_limit * (growth >= 1))

    def _launch_kernel(self, *args: DeviceArray | int) -> None:
        self._cached_step_states = None
        self._launch(self._device_step_states, self.states, *args)

    def find_divergence(self, has_started: bool) -> tuple[int, int, int] | None:
        """Return (step, level, run index) of the first diverged run, or None."""
        for run in np.flatnonzero(self.step_states["diverged_level"])[:1].tolist():
            step_state = self.step_states[run]
            return (
                int(step_state["counts"][0]) + has_started,
                int(step_state["diverged_level"]),
                run,
            )
        return None


class Run:
    """A single run on all multiprocessors, which implements `MethodEngine`."""

    finished = False

    def __init__(self, model: Model, settings: EngineSettings) -> None:
        data = model.get_run_data(get_call_scope(model.datasets), settings.index_sequences)
        compiled = model.compile(settings, get_kernel_options(settings), data, create_grid_launch())
        self._model, self._is_last_output = model, settings.output == "last"
        self._jobs = JobTable([settings])
        self._runs = RunBatch(model, Launch(compiled, self._jobs.array, [data], 1), 1)
        self._start_time = time.perf_counter()
        self._history: dict[int, tuple[float, ...]] = {}
        # (record steps, record buffer, first step, start time) of the last launch, until read.
        self._pending_records: tuple[list[int], DeviceArray, int, float] | None = None

    @classmethod
    def start(cls, model: Model, settings: EngineSettings, threads: int, x0: Floats) -> Run:
        run = cls(model, settings)
        run._runs.start(x0, *run._prepare_records([0], -1))
        run._check_divergence(has_started=False)
        return run

    @classmethod
    def resume(
        cls, model: Model, settings: EngineSettings, threads: int, snapshot: RunSnapshot
    ) -> Run:
        if (snapshot.state.size, snapshot.output.size) != (model.state_size, model.dimension):
            raise ValueError(
                f"this state belongs to another problem: it has {snapshot.state.size} state and "
                f"{snapshot.output.size} output elements, expected {model.state_size} and "
                f"{model.dimension}"
            )
        run = cls(model, settings)
        step_states = np.array([(snapshot.counts, snapshot.accumulators, 0)], structs.STEP_STATE)
        run._runs.restore(np.concatenate([snapshot.state, snapshot.output]), step_states)
        return run

    @property
    def step(self) -> int:
        return int(self._runs.step_states["counts"][0, 0])

    @property
    def rows_read(self) -> int:
        return int(self._runs.step_states["counts"][0, 1])

    def advance(self, until: int, seconds: float) -> None:
        """Launch once. The caller repeats this until the run reaches step `until`."""
        if self.step < until:
            buffers = self._prepare_records(_select_record_steps(self.step, until), self.step)
            self._runs.advance(*buffers, min(seconds, LAUNCH_SECONDS))
            self._check_divergence(has_started=True)

    def x(self) -> Floats:
        return np.asarray(self._runs.states[0, : self._model.dimension].get())

    def output(self) -> Floats:
        if self._is_last_output:
            return self.x()
        return np.asarray(self._runs.states[0, self._model.state_size :].get())

    def create_snapshot(self) -> tuple[Floats, Floats, list[int], list[float]]:
        state, output = np.split(self._runs.states.get()[0], [self._model.state_size])
        step_states = self._runs.step_states[0]
        return state, output, step_states["counts"].tolist(), step_states["sums"].tolist()

    def history(self) -> Floats:
        self._read_records()
        return np.array(
            [(step, *metrics) for step, metrics in self._history.items()], float
        ).reshape(-1)

    def _prepare_records(
        self, record_steps: list[int], step: int
    ) -> tuple[DeviceArray, DeviceArray]:
        record_buffer = upload(np.zeros(len(record_steps) * _RECORD_SIZE))
        self._pending_records = record_steps, record_buffer, step, time.perf_counter()
        return upload(np.array(record_steps, np.uint64)), record_buffer

    def _check_divergence(self, has_started: bool) -> None:
        self._read_records()
        if divergence := self._runs.find_divergence(has_started):
            raise Diverged(*divergence[:2])

    def _read_records(self) -> None:
        if self._pending_records is None:
            return
        (record_steps, record_buffer, first_step, start_time) = self._pending_records
        last_step = self.step
        if record_steps[0] <= last_step:
            seconds = time.perf_counter() - start_time
            for record_step, (row_count, *metrics) in zip(
                record_steps, record_buffer.get().reshape(-1, _RECORD_SIZE), strict=True
            ):
                if record_step <= last_step:
                    # Within a launch, times are interpolated.
                    elapsed_seconds = (
                        start_time
                        - self._start_time
                        + seconds * (record_step - first_step) / (last_step - first_step)
                    )
                    self._history[record_step] = (row_count, elapsed_seconds, *metrics)
        self._pending_records = None


def _select_record_steps(step: int, until: int) -> list[int]:
    """Return the steps after `step` that the history records, up to and including `until`."""
    record_steps = []
    while step < until:
        step = min(core.get_next_record_step(step), until)
        record_steps.append(step)
    return record_steps
