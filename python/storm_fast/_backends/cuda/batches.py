"""Executes the runs of a study in batches, with one thread block per run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._data.device_arrays import DeviceArray, import_cupy, translate_memory_errors
from ..._methods.settings import EngineSettings
from ..._utils.types import Floats, Ints
from ..extension import Diverged
from ..protocol import BatchModel, CouplingOutput, CouplingRequest, ProgressCallback, RunRequest
from . import structs
from .device import empty, get_device_properties, upload
from .kernel_source import KernelOptions
from .launch import CompiledKernel, Launch, RunData, create_block_launch, create_grid_launch
from .model import Model, as_cuda_model
from .runs import LAUNCH_SECONDS, JobTable, RunBatch, get_kernel_options, get_max_batch_size
from .uploads import get_call_scope

# Device memory budget for the runs of one launch, excluding their data.
_LAUNCH_BYTES = 1 << 29
# Maximum element count of one evaluation launch, which bounds its duration.
_LAUNCH_ELEMENT_COUNT = 1 << 32
# From this element count on, a grid launch spends more time computing than in barriers.
_SATURATING_ELEMENT_COUNT = 1 << 21


def compute_trajectories(
    runs: Sequence[RunRequest], report_progress: ProgressCallback, records_states: bool
) -> Floats:
    """Return each run's output point, or its state, at the record steps that all runs share.

    Raises `Diverged` with the step, the level and the run index.
    """
    record_steps, completed_count = runs[0].record_steps, 0
    run_records: dict[int, Floats] = {}
    registry = _DataRegistry(run.model for run in runs)
    data_indices = np.array([registry.add(run.model, run.settings.index_sequences) for run in runs])
    kernel_keys = [
        (
            registry.kernel_keys[data_index],
            run.settings.method_name,
            get_kernel_options(run.settings),
        )
        for data_index, run in zip(data_indices.tolist(), runs, strict=True)
    ]
    for member_indices in _group_indices(kernel_keys):
        settings = [runs[i].settings for i in member_indices]
        model, data = registry.entries[data_indices[member_indices[0]]]
        options = get_kernel_options(settings[0])._replace(
            records_states=records_states, records_points=not records_states
        )
        launcher = _BatchLauncher(model, data, settings, options, len(member_indices), record_steps)
        jobs = JobTable(settings)
        for chunk in _iter_chunks(len(member_indices), launcher.capacity):
            chunk_jobs, selected_indices = jobs.array[chunk], member_indices[chunk]
            used_indices, chunk_jobs["data"] = np.unique(
                data_indices[selected_indices], return_inverse=True
            )
            launch = Launch(
                launcher.compiled, chunk_jobs, registry.select_data(used_indices), len(chunk_jobs)
            )
            x0 = np.array([runs[i].x0 for i in selected_indices])
            try:
                record_buffer = launcher.run(
                    launch,
                    x0,
                    _scale_progress(report_progress, completed_count, len(chunk_jobs), len(runs)),
                )
            except Diverged as error:
                raise Diverged(*error.args[:2], int(selected_indices[error.args[2]])) from None
            run_records.update(zip(selected_indices.tolist(), record_buffer.get(), strict=True))
            completed_count += len(chunk_jobs)
    return np.array([run_records[i] for i in range(len(runs))])


def evaluate_objectives(
    models: Sequence[BatchModel], points: Floats, report_progress: ProgressCallback
) -> Floats:
    """Return the objective of `models[i]` at each point in `points[i]`."""
    registry, (_, point_count, size) = _DataRegistry(models), points.shape
    data_indices = np.repeat([registry.add(model, None) for model in models], point_count)
    flat_points = points.reshape(-1, size)
    objective_values = np.empty(data_indices.size)
    completed_count = 0
    row_count = max(
        (len(table) for model, _ in registry.entries for table in model.datasets), default=1
    )
    for model_indices in _group_indices(
        [registry.kernel_keys[data_index] for data_index in data_indices[::point_count].tolist()]
    ):
        member_indices = np.ravel(model_indices[:, None] * point_count + np.arange(point_count))
        model, data = registry.entries[data_indices[member_indices[0]]]
        element_count = row_count * _estimate_row_cost(data)
        run_count = min(member_indices.size, _LAUNCH_ELEMENT_COUNT // element_count)
        is_sequential = _should_run_sequentially(run_count, element_count)
        config = (
            create_grid_launch()
            if is_sequential
            else create_block_launch(data, model.state_size, run_count, row_count)
        )
        compiled = model.compile(None, KernelOptions("evaluate"), data, config)
        capacity = 1 if is_sequential else min(run_count, _get_launch_capacity(compiled, size))
        for chunk in _iter_chunks(member_indices.size, capacity):
            selected_indices = member_indices[chunk]
            report_progress(completed_count / data_indices.size)
            used_indices, job_indices = np.unique(
                data_indices[selected_indices], return_inverse=True
            )
            jobs, results = np.zeros(used_indices.size, structs.JOB), empty(selected_indices.size)
            jobs["data"] = np.arange(used_indices.size)
            launch = Launch(
                compiled, jobs, registry.select_data(used_indices), selected_indices.size
            )
            launch(upload(job_indices), upload(flat_points[selected_indices]), results, 1)
            objective_values[selected_indices] = results.get()
            completed_count = completed_count + selected_indices.size
    return objective_values.reshape(len(models), point_count)


def compute_distances(
    request: CouplingRequest, seeds: Sequence[int], report_progress: ProgressCallback
) -> CouplingOutput:
    """Execute all coupled runs of `request` for each of `seeds`.

    Raises `Diverged` with the step, the level, the seed index and the row index (None for a base
    run).
    """
    base_model, settings, x0, record_steps = request.base
    model, row_count = as_cuda_model(base_model.model), len(request.rows)
    fresh_model = as_cuda_model(request.fresh_model)
    scope = get_call_scope([*model.datasets, *fresh_model.datasets])
    data = _build_coupled_data(
        model.get_run_data(scope, settings.index_sequences),
        fresh_model.get_run_data(scope),
        request.table_index,
    )
    options = get_kernel_options(settings)._replace(records_points=True)
    launcher = _BatchLauncher(
        model, data, [settings], options, (row_count + 1) * len(seeds), record_steps, min_capacity=2
    )
    template = JobTable([settings])
    run_distances = np.empty((row_count, len(seeds), len(record_steps)))
    dimension = model.dimension - request.auxiliary_values.shape[1]
    auxiliary_values = np.vstack([request.auxiliary_values, x0[dimension:]])
    base_outputs = np.empty((len(seeds), model.dimension))
    completed_count = 0
    for row_chunk in _iter_chunks(row_count, launcher.capacity - 1):
        # Each seed has a base run, with row -1, followed by its coupled runs.
        fresh_rows = np.append(-1, np.arange(row_count)[row_chunk])
        for seed_chunk in _iter_chunks(len(seeds), launcher.capacity // fresh_rows.size):
            chunk_seeds = np.array(seeds[seed_chunk], np.uint64)
            jobs = np.repeat(template.array, chunk_seeds.size * fresh_rows.size)
            jobs["seed"] = np.repeat(chunk_seeds, fresh_rows.size)
            jobs["fresh_row"] = np.tile(fresh_rows, chunk_seeds.size)
            jobs["replaced_row"] = np.append(request.rows, -1)[jobs["fresh_row"]]
            launch = Launch(
                launcher.compiled,
                jobs,
                [data],
                len(jobs),
                _create_group_weight_function(request, data, jobs),
            )
            run_count = chunk_seeds.size * (fresh_rows.size - 1)
            report_chunk_progress = _scale_progress(
                report_progress, completed_count, run_count, row_count * len(seeds)
            )
            initial_points = np.tile(x0, (len(jobs), 1))
            initial_points[:, dimension:] = auxiliary_values[jobs["fresh_row"]]
            try:
                record_buffer = launcher.run(launch, initial_points, report_chunk_progress)
            except Diverged as error:
                seed, run = divmod(error.args[2], fresh_rows.size)
                row = int(fresh_rows[run]) if run else None
                raise Diverged(*error.args[:2], seed_chunk.start + seed, row) from None
            with translate_memory_errors():
                record_buffer = record_buffer.reshape(
                    chunk_seeds.size, fresh_rows.size, len(record_steps), -1
                )
                base_outputs[seed_chunk] = record_buffer[:, 0, -1].get()
                points = record_buffer[..., :dimension]
                differences = points[:, 1:] - points[:, :1]
                norms = import_cupy().sqrt((differences * differences).sum(axis=3)).get()
            run_distances[row_chunk, seed_chunk] = norms.swapaxes(0, 1)
            completed_count = completed_count + run_count
    return CouplingOutput(np.arange(row_count), run_distances, base_outputs)


class _DataRegistry:
    """The distinct data of a set of runs. Entries with equal kernel keys can share a kernel."""

    def __init__(self, models: Iterable[BatchModel]) -> None:
        self._scope = get_call_scope(
            {table for model, _ in models for table in as_cuda_model(model).datasets}
        )
        self.entries: list[tuple[Model, RunData]] = []
        self.kernel_keys: list[int] = []
        self._data_indices: dict[tuple[int, int], int] = {}
        self._kernel_ids: dict[Hashable, int] = {}

    def add(self, batch_model: BatchModel, index_sequences: list[tuple[Ints, Ints]] | None) -> int:
        model = as_cuda_model(batch_model.model)
        data_index = self._data_indices.setdefault(
            (id(model), id(index_sequences)), len(self.entries)
        )
        if data_index == len(self.entries):
            data = model.get_run_data(self._scope, index_sequences)
            self.entries.append((model, data))
            kernel_key = batch_model.program_key, data.storage_layout
            self.kernel_keys.append(self._kernel_ids.setdefault(kernel_key, len(self._kernel_ids)))
        return data_index

    def select_data(self, data_indices: NDArray[Any]) -> list[RunData]:
        return [self.entries[data_index][1] for data_index in data_indices]


class _BatchLauncher:
    """The kernel for `run_count` runs. `capacity` is the number of runs per launch."""

    def __init__(
        self,
        model: Model,
        data: RunData,
        settings: Sequence[EngineSettings],
        options: KernelOptions,
        run_count: int,
        record_steps: Ints,
        min_capacity: int = 1,
    ) -> None:
        self._model, self._record_steps = model, record_steps
        self._record_size = model.state_size if options.records_states else model.dimension
        batch_size = get_max_batch_size(settings, int(record_steps[-1]))
        is_sequential = min_capacity == 1 and _should_run_sequentially(
            run_count, batch_size * _estimate_row_cost(data)
        )
        config = (
            create_grid_launch()
            if is_sequential
            else create_block_launch(data, model.state_size, run_count, batch_size)
        )
        self.compiled = model.compile(settings[0], options, data, config)
        element_count = 2 * model.state_size + 3 * len(record_steps) * self._record_size
        self.capacity = (
            1
            if is_sequential
            else max(_get_launch_capacity(self.compiled, element_count), min_capacity)
        )

    def run(self, launch: Launch, x0: Floats, report_progress: ProgressCallback) -> DeviceArray:
        runs, last_step = RunBatch(self._model, launch, len(x0)), int(self._record_steps[-1])
        device_record_steps = upload(self._record_steps.astype(np.uint64))
        record_buffer = empty((len(x0), len(self._record_steps), self._record_size))
        report_progress(0)
        runs.start(x0, device_record_steps, record_buffer)
        divergence = runs.find_divergence(has_started=False)
        while not divergence and (step := int(runs.step_states["counts"][:, 0].min())) < last_step:
            report_progress(step / last_step)
            runs.advance(device_record_steps, record_buffer, LAUNCH_SECONDS)
            divergence = runs.find_divergence(has_started=True)
        if divergence:
            raise Diverged(*divergence)
        return record_buffer


def _estimate_row_cost(data: RunData) -> int:
    """Return the element count of a row, plus a constant for its scalar arithmetic."""
    return 16 + sum(field.width for field in data.program.fields)


def _should_run_sequentially(run_count: int, element_count: int) -> bool:
    """Return whether the runs are too few to saturate the GPU, but each one is large enough."""
    return run_count < 1 or (
        2 * run_count < get_device_properties().multiprocessor_count
        and element_count >= _SATURATING_ELEMENT_COUNT
    )


def _get_launch_capacity(compiled: CompiledKernel, element_count: int) -> int:
    return max(_LAUNCH_BYTES // (compiled.bytes_per_run + 8 * element_count), 1)


def _iter_chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def _group_indices(keys: Sequence[Hashable]) -> list[NDArray[Any]]:
    indices: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(key, []).append(index)
    return [np.array(group) for group in indices.values()]


def _scale_progress(
    report_progress: ProgressCallback, completed_count: int, run_count: int, total_count: int
) -> ProgressCallback:
    return lambda fraction: report_progress((completed_count + fraction * run_count) / total_count)


def _build_coupled_data(base: RunData, other: RunData, dataset: int) -> RunData:
    """Return `base` with replacement columns from `other`, promoted to a common dtype."""
    columns, fresh_columns = list(base.columns), list(base.fresh_columns)
    converted: dict[int, DeviceArray] = {}

    def widen_to_float64(array: DeviceArray) -> DeviceArray:
        if id(array) not in converted:
            converted[id(array)] = array.astype(np.float64) if array.dtype == np.float32 else array
        return converted[id(array)]

    with translate_memory_errors():
        for field_index, field in enumerate(base.program.fields):
            if field.dataset == dataset:
                pair = columns[field_index], other.columns[field_index]
                is_same_dtype = pair[0].dtype == pair[1].dtype
                columns[field_index], fresh_columns[field_index] = (
                    pair if is_same_dtype else map(widen_to_float64, pair)
                )
    return base._replace(columns=columns, fresh_columns=fresh_columns)


def _create_group_weight_function(
    request: CouplingRequest, data: RunData, jobs: NDArray[Any]
) -> Callable[[int], Floats]:
    """Return each job's group weights, with the replaced row moved to the fresh row's group."""

    def get_group_weights(field: int) -> Floats:
        spec = data.program.fields[field]
        group_weights = np.tile(data.get_group_weights(field), (len(jobs), 1))
        if spec.dataset == request.table_index:
            base_dataset = data.datasets[request.table_index]
            fresh_dataset = as_cuda_model(request.fresh_model).datasets[request.table_index]
            runs = np.flatnonzero(jobs["replaced_row"] >= 0)
            rows, fresh_rows = jobs["replaced_row"][runs], jobs["fresh_row"][runs]
            old_groups = base_dataset.groups(spec.name).codes[rows, 0].astype(np.int64)
            new_groups = fresh_dataset.groups(spec.name).codes[fresh_rows, 0].astype(np.int64)
            weights = (
                1 / len(base_dataset)
                if base_dataset.weights is None
                else base_dataset.weights[rows]
            ) * (old_groups != new_groups)
            group_weights[runs, old_groups] -= weights
            group_weights[runs, new_groups] += weights
        return group_weights

    return get_group_weights
