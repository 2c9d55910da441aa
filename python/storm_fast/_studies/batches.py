"""Execution of batches of independent or coupled runs on the selected device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends.extension import Diverged, TaskHandle
from .._backends.protocol import (
    Backend,
    CouplingOutput,
    CouplingRequest,
    ProgressCallback,
    RunRequest,
)
from .._ir.callback import pop_callback_warning
from .._methods.settings import EngineSettings
from .._optimize.divergence import describe_divergence
from .._optimize.result import DivergenceError
from .._problem.compiled import CompiledProblem
from .._problem.problem import Problem, get_compiled
from .._utils.types import Floats, Ints


class RunSpec(NamedTuple):
    problem: Problem
    settings: EngineSettings
    x0: Floats
    # The steps to record, in increasing order. The run ends with the last one.
    record_steps: Ints

    def build_request(self, backend: Backend) -> RunRequest:
        model = get_compiled(self.problem).to_backend(backend).batch_model
        return RunRequest(model, self.settings, self.x0, self.record_steps)


class CoupledRunSpec(NamedTuple):
    """Coupled run i reads row i of the fresh dataset wherever `base_run` reads row `rows[i]`."""

    base_run: RunSpec
    # An index into `base_run.problem.datasets`.
    dataset_index: int
    rows: Ints
    # The same objective, with the replacement rows substituted for that dataset.
    fresh_problem: Problem
    # By coupled run: the initial values of the auxiliary variables.
    auxiliary_values: Floats


class RunDivergedError(Exception):
    """The run with index `run_index` in its batch diverged; `error` is the user-facing error."""

    def __init__(self, run_index: int, error: DivergenceError) -> None:
        super().__init__(run_index, error)
        self.run_index, self.error = run_index, error


class BatchRunner(NamedTuple):
    """Executes independent runs and full-batch objective evaluations."""

    backend: Backend
    threads: int
    report_progress: ProgressCallback

    def compute_trajectories(self, runs: Sequence[RunSpec], records_states: bool) -> Floats:
        """Return each run's output or state at the recorded steps, which all `runs` must share."""
        requests = [run.build_request(self.backend) for run in runs]
        try:
            records = self.backend.run_batch(
                requests, records_states, self.threads, self.report_progress
            )
        except Diverged as error:
            step, level, run_index = error.args
            seed = runs[run_index].settings.seed
            raise RunDivergedError(run_index, _build_divergence_error(step, level, seed)) from None
        return (
            records if records_states else records[..., : get_compiled(runs[0].problem).dimension]
        )

    def evaluate_objectives(self, problems: Sequence[Problem], points: Floats) -> Floats:
        """Return the objective of `problems[i]` at each point of `points[i]`."""
        compiled = [get_compiled(problem).to_backend(self.backend) for problem in problems]
        # The runs are complete, so the progress reports only poll for cancellation.
        if not any(problem.tail_risks for problem in compiled):
            variants = [problem.get_accurate_variant() for problem in compiled]
            models = [variant.batch_model for variant in variants]
            values = self.backend.evaluate(
                models, points, self.threads, lambda _: self.report_progress(1)
            )
            # The value of least magnitude decides whether a problem needs a further variant.
            magnitudes = np.fmin.reduce(np.abs(values), axis=1)
            if [*map(CompiledProblem.get_accurate_variant, compiled, magnitudes)] == variants:
                return values
        values = np.empty(points.shape[:2])
        for i, j in np.ndindex(values.shape):
            self.report_progress(1)
            values[i, j] = compiled[i].compute_value(points[i, j], self.threads)
        return values

    def describe_divergences(
        self, runs: Sequence[RunSpec], outputs: Floats, values: Floats | None = None
    ) -> list[str | None]:
        """Return a sentence for each run that has diverged at its last output, and otherwise None.

        `values` contains each run's objective at its start and at that output, if they are known.
        """
        if values is None:
            dimension = get_compiled(runs[0].problem).dimension
            starts = [run.x0[:dimension] for run in runs]
            points = np.stack([starts, outputs[:, :dimension]], axis=1)
            values = self.evaluate_objectives([run.problem for run in runs], points)
        descriptions = []
        for run, (start_value, value) in zip(runs, values.tolist(), strict=True):
            problem = get_compiled(run.problem).to_backend(self.backend)
            cause = describe_divergence(problem, value, run.x0, self.threads, start_value)
            descriptions.append(
                cause and f"The run with seed {run.settings.seed} diverged: {cause}."
            )
        return descriptions


class CoupledRunner:
    """Executes the coupled runs of `spec`. Threads may share it, and its compiled code."""

    def __init__(self, spec: CoupledRunSpec, backend: Backend) -> None:
        self.spec, self.backend = spec, backend
        base_request = spec.base_run.build_request(backend)
        fresh_model = get_compiled(spec.fresh_problem).to_backend(backend).model
        self._coupling = backend.prepare_coupling(
            CouplingRequest(
                base_request, spec.dataset_index, spec.rows, fresh_model, spec.auxiliary_values
            )
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.backend)

    def compute_distances(
        self, seeds: Sequence[int], partition: tuple[int, int], task_handle: TaskHandle
    ) -> CouplingOutput:
        """Call `Backend.run_coupled`, and report a divergence by its seed and replaced row."""
        try:
            return self.backend.run_coupled(self._coupling, seeds, partition, task_handle)
        except Diverged as error:
            step, level, seed_index, run_index = error.args
            row = None if run_index is None else self.spec.rows[run_index]
            raise _build_divergence_error(step, level, seeds[seed_index], row) from None


def _build_divergence_error(
    step: int, level: int, seed: int, row: int | None = None
) -> DivergenceError:
    run_label = f"The run with seed {seed}" + ("" if row is None else f" and row {row} replaced")
    if step:
        hint = "try a smaller step, or set a radius"
    else:
        hint = "pass an x0 at which the objective is defined"
    message = f"{run_label} diverged at step {step}, level {level}; {hint}.{pop_callback_warning()}"
    return DivergenceError(message, step, level, None)
