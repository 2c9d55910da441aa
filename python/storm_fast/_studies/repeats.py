"""Jobs that execute one independent run per seed, and measure it at the recorded steps."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._backends.extension import TaskHandle
from .._optimize.result import DivergenceError
from .._problem.problem import Problem
from .._utils.formatting import format_count
from .._utils.types import Floats
from .arguments import StudyConfig
from .batches import BatchRunner, RunDivergedError
from .executors import build_job_result
from .study import StudyMetadata

# More units per worker would only add scheduling overhead.
_UNITS_PER_WORKER = 16
# The capacity of one GPU batch, in runs and in values stored in host memory.
_MAX_GPU_RUN_COUNT = 4096
_MAX_GPU_VALUE_COUNT = 2**25


class RunRecord(NamedTuple):
    """One run on `problem`: its trajectory, and each requested objective along it."""

    problem: Problem
    trajectory: Floats
    objective_values: list[Floats]


class _Measurement(NamedTuple):
    arrays: Sequence[Any]
    # Why the run has diverged, or None.
    divergence: str | None


class RepeatedRunJob[T](ABC):
    """A job in which every repeat yields one array for each of `measurement_shapes`."""

    # Whether trajectories contain full estimator states instead of outputs.
    records_states: ClassVar[bool] = False

    def __init__(self, config: StudyConfig, *measurement_shapes: tuple[int, ...]) -> None:
        self.config, self.measurement_shapes = config, measurement_shapes
        self.run_count, self.backend = config.repeat_count, config.backend
        self.record_size = config.state_size if self.records_states else config.dimension
        config.check_storage_limit(sum(map(math.prod, measurement_shapes)), self.record_size)

    @property
    def gpu_load_per_repeat(self) -> float:
        """The fraction of the capacity of a GPU batch that one repeat occupies."""
        config = self.config
        # A repeat on a population stores a training set, and one on a problem only row weights.
        values_per_row = 1 if isinstance(config.source, Problem) else config.dimension + 1
        value_count = config.record_count * self.record_size + config.row_count * values_per_row
        return max(1 / _MAX_GPU_RUN_COUNT, value_count / _MAX_GPU_VALUE_COUNT)

    def split_units(self, worker_count: int) -> list[range]:
        if self.backend.is_batched:
            unit_size = max(1, int(1 / self.gpu_load_per_repeat))
        else:
            unit_size = -(-self.run_count // (_UNITS_PER_WORKER * worker_count))
        repeats = range(self.run_count)
        return [repeats[start : start + unit_size] for start in repeats[::unit_size]]

    def run_unit(self, unit: range, task_handle: TaskHandle, threads: int) -> list[Any]:
        measurements: list[Any] = []
        batch_size = len(unit) if self.backend.is_batched else 1

        def report_progress(batch_fraction: float) -> None:
            task_handle.report_progress(
                (len(measurements) + batch_fraction * batch_size) / len(unit)
            )

        runner = BatchRunner(self.backend, threads, report_progress)
        try:
            while repeats := unit[len(measurements) : len(measurements) + batch_size]:
                measurements += _measure_batch([(self, repeat) for repeat in repeats], runner)
        except RunDivergedError as divergence:
            raise divergence.error from None
        return measurements

    def merge_outputs(self, outputs: Mapping[range, list[Any]], stop_reason: str | None) -> T:
        config = self.config
        measurements = [measurement for output in outputs.values() for measurement in output]
        arrays = [
            np.array([measurement.arrays[i] for measurement in measurements]).reshape(-1, *shape)
            for i, shape in enumerate(self.measurement_shapes)
        ]
        description = (
            f"{format_count(len(measurements), 'run')} "
            f"of {format_count(config.record_steps[-1], 'step')}"
        )
        if not isinstance(config.source, Problem):
            description += f", each on a new sample of size {config.sample_size}"
        metadata = StudyMetadata(
            seeds=tuple(config.get_seed(repeat) for unit in outputs for repeat in unit),
            steps=config.record_steps,
            confidence=config.confidence,
            success=not stop_reason,
            message=f"{stop_reason} after {description}." if stop_reason else f"{description}.",
        ).with_divergences(measurement.divergence for measurement in measurements)
        return self.build_result(metadata, *arrays)

    def build_problems(self, repeat: int) -> tuple[Problem, list[Problem]]:
        """Return the training problem, and the problems to evaluate along the trajectory.

        If there are any, the first is the training problem.
        """
        return self.config.sample_problem(repeat), []

    @abstractmethod
    def measure_run(self, run: RunRecord, runner: BatchRunner) -> Sequence[Any]:
        """Return one array for each of `measurement_shapes`."""

    @abstractmethod
    def build_result(self, metadata: StudyMetadata, *arrays: Floats) -> T:
        """Build the result from the measurements, with the repeats stacked on axis 0."""


# Pairs of a job index and a range of that job's repeats.
type BatchedUnit = tuple[tuple[int, range], ...]


class BatchedJob:
    """Packs the runs of several jobs into shared GPU batches, and lists the jobs' results."""

    def __init__(self, jobs: Sequence[RepeatedRunJob[Any]]) -> None:
        self.jobs, self.run_count = jobs, sum(job.run_count for job in jobs)
        self.backend = jobs[0].backend

    def split_units(self, worker_count: int) -> list[BatchedUnit]:
        units: list[list[tuple[int, range]]] = []
        # Next-fit bin packing, with one open unit and its load for each trajectory layout.
        open_units: dict[tuple[bytes, int, int], tuple[list[tuple[int, range]], float]] = {}
        for job_index, job in enumerate(self.jobs):
            layout = job.config.record_steps.tobytes(), job.record_size, job.config.auxiliary_count
            for repeats in job.split_units(worker_count):
                unit, load = open_units.get(layout, ([], math.inf))
                added_load = len(repeats) * job.gpu_load_per_repeat
                if load + added_load > 1:
                    unit, load = [], 0
                    units.append(unit)
                unit.append((job_index, repeats))
                open_units[layout] = unit, load + added_load
        return [tuple(unit) for unit in units]

    def run_unit(self, unit: BatchedUnit, task_handle: TaskHandle, threads: int) -> list[Any]:
        """Run the batch, and retry it without a job whenever one of that job's runs diverges."""
        runner = BatchRunner(self.backend, threads, task_handle.report_progress)
        errors: dict[int, DivergenceError] = {}
        while True:
            run_keys = [(i, repeat) for i, repeats in unit if i not in errors for repeat in repeats]
            batch = [(self.jobs[i], repeat) for i, repeat in run_keys]
            try:
                measurements = iter(_measure_batch(batch, runner) if batch else [])
            except RunDivergedError as divergence:
                job_index, _ = run_keys[divergence.run_index]
                errors[job_index] = divergence.error
            else:
                return [
                    errors.get(i) or [next(measurements) for _ in repeats] for i, repeats in unit
                ]

    def merge_outputs(
        self, outputs: Mapping[BatchedUnit, list[Any]], stop_reason: str | None
    ) -> list[Any]:
        outputs_by_job: list[dict[range, Any]] = [{} for _ in self.jobs]
        for unit, unit_outputs in outputs.items():
            for (job_index, repeats), output in zip(unit, unit_outputs, strict=True):
                outputs_by_job[job_index][repeats] = output
        return [
            build_job_result(job, job.split_units(1), job_outputs, stop_reason)
            for job, job_outputs in zip(self.jobs, outputs_by_job, strict=True)
        ]


def _measure_batch(
    batch: Sequence[tuple[RepeatedRunJob[Any], int]], runner: BatchRunner
) -> list[Any]:
    """Run and measure each (job, repeat) of `batch`. All must have the same trajectory layout."""
    runner.report_progress(0)
    runs, evaluated_problems, run_indices = [], [], []
    for run_index, (job, repeat) in enumerate(batch):
        train_problem, problems = job.build_problems(repeat)
        runs.append(job.config.build_run_spec(train_problem, repeat))
        evaluated_problems += problems
        run_indices += [run_index] * len(problems)
    trajectories = runner.compute_trajectories(runs, batch[0][0].records_states)
    records = [
        RunRecord(run.problem, trajectory, [])
        for run, trajectory in zip(runs, trajectories, strict=True)
    ]
    objective_values = runner.evaluate_objectives(evaluated_problems, trajectories[run_indices])
    for run_index, values in zip(run_indices, objective_values, strict=True):
        records[run_index].objective_values.append(values)
    endpoint_values = None
    if records[0].objective_values and runs[0].record_steps[0] == 0:
        endpoint_values = np.array([record.objective_values[0][[0, -1]] for record in records])
    divergences = runner.describe_divergences(runs, trajectories[:, -1], endpoint_values)
    return [
        _Measurement(job.measure_run(record, runner), divergence)
        for (job, _), record, divergence in zip(batch, records, divergences, strict=True)
    ]
