"""The training objective and the estimator errors along the trajectory of a method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack, override

import numpy as np

from .._backends.cpu import CPU_BACKEND, as_cpu_model
from .._backends.extension import evaluate_levels
from .._ir.program import Output, Program
from .._methods.named import Method
from .._problem.offsets import compute_log_scales, get_state_indices
from .._problem.problem import Problem, get_compiled
from .._utils.types import Floats
from .arguments import Options, Population, StudyConfig, pop_execution_options
from .batches import BatchRunner
from .executors import run_job
from .intervals import Estimate, estimate_mean, estimate_root_mean_square
from .repeats import RepeatedRunJob, RunRecord
from .study import Study, StudyMetadata


@dataclass(frozen=True, eq=False, repr=False)
class Convergence(Study):
    """The result of `convergence`.

    Attributes
    ----------
    objective, curve
        The mean objective at the last step, and at each of `steps`.
    values
        Each run's objective on all its training rows, of shape (repeats, len(steps)).
    x
        Each run's last output, of shape (repeats, size).
    """

    x: Floats
    values: Floats

    @cached_property
    def curve(self) -> Estimate:
        return estimate_mean(self.values, self.confidence)

    @property
    def objective(self) -> Estimate:
        return self.curve[-1]

    @override
    def summary(self) -> dict[str, Estimate]:
        return {"objective": self.objective}

    @override
    def _build_columns(self) -> dict[str, Any]:
        return {**self._build_index_columns(), "objective": self.values}


@dataclass(frozen=True, eq=False, repr=False)
class EstimatorError(Study):
    """The result of `estimator_error`.

    Attributes
    ----------
    value, jacobian
        The root mean square over the runs of each level's error, of shape (len(steps), levels). The
        last level's value is NaN, since no method tracks it.
    value_norms, jacobian_norms
        Each run's error norms, of shape (repeats, len(steps), levels).
    """

    value_norms: Floats
    jacobian_norms: Floats

    @cached_property
    def value(self) -> Estimate:
        return estimate_root_mean_square(self.value_norms, self.confidence)

    @cached_property
    def jacobian(self) -> Estimate:
        return estimate_root_mean_square(self.jacobian_norms, self.confidence)

    @override
    def summary(self) -> dict[str, Estimate]:
        levels = range(self.value_norms.shape[2])
        jacobians = {f"jacobian_{k + 1}": self.jacobian[-1, k] for k in levels}
        return jacobians | {f"value_{k + 1}": self.value[-1, k] for k in levels[:-1]}

    @override
    def _build_columns(self) -> dict[str, Any]:
        return {
            **{name: column[..., None] for name, column in self._build_index_columns().items()},
            "level": np.arange(self.value_norms.shape[2]) + 1,
            "value": self.value_norms,
            "jacobian": self.jacobian_norms,
        }


def convergence(
    source: Problem | Population, method: Method, **options: Unpack[Options]
) -> Convergence:
    """Measure the exact training objective along repeated runs of `method`.

    Parameters
    ----------
    source
        A problem, or a population, from which each repeat samples a training set of size `n`.
    repeats, seed
        Repeat r runs with ``seed + r``, and trains on ``source.sample(n, seed + r)``. By default
        there are 10 repeats, or one with `indices`.
    at, every
        The steps to record, or the interval between them. The default is step 0 and 20 evenly
        spaced steps. The last step is always recorded.
    confidence
        The confidence level of the intervals. The default is 0.95.
    executor
        A Dask Client or a `concurrent.futures` executor that executes the runs.
    x0, steps, output, mu, indices, max_time, progress, threads, device
        As for `minimize`. With `executor`, `threads` is the thread count per task.

    Raises
    ------
    DivergenceError
        If a run diverges.
    Interrupted
        On Ctrl-C. Its `.result` contains the completed repeats.
    """
    arguments: dict[str, Any] = dict(options)
    execution_options = pop_execution_options(arguments)
    return run_job(ConvergenceJob(source, method, **arguments), execution_options)


def estimator_error(
    source: Problem | Population, method: Method, **options: Unpack[Options]
) -> EstimatorError:
    """Measure the error of each level's value and Jacobian estimates along runs of `method`.

    Level k's exact value and Jacobian are means over all training rows, evaluated at the estimated
    value of level k − 1. Errors are Euclidean and Frobenius norms. The arguments are as for
    `convergence`.
    """
    arguments: dict[str, Any] = dict(options)
    execution_options = pop_execution_options(arguments)
    return run_job(EstimatorErrorJob(source, method, **arguments), execution_options)


class ConvergenceJob(RepeatedRunJob[Convergence]):
    def __init__(self, source: Problem | Population, method: Method, **arguments: Any) -> None:
        config = StudyConfig(source, method, **arguments)
        super().__init__(config, (config.dimension,), (config.record_count,))

    @override
    def build_problems(self, repeat: int) -> tuple[Problem, list[Problem]]:
        problem = self.config.sample_problem(repeat)
        return problem, [problem]

    @override
    def measure_run(self, run: RunRecord, runner: BatchRunner) -> Sequence[Any]:
        return run.trajectory[-1].copy(), *run.objective_values

    @override
    def build_result(self, metadata: StudyMetadata, *arrays: Floats) -> Convergence:
        return Convergence(*metadata, *arrays)


class EstimatorErrorJob(RepeatedRunJob[EstimatorError]):
    records_states = True

    def __init__(self, source: Problem | Population, method: Method, **arguments: Any) -> None:
        config = StudyConfig(source, method, **arguments)
        norms_shape = config.record_count, config.level_count
        super().__init__(config, norms_shape, norms_shape)

    @override
    def measure_run(self, run: RunRecord, runner: BatchRunner) -> Sequence[Any]:
        problem = get_compiled(run.problem).to_backend(CPU_BACKEND)
        model, errors = as_cpu_model(problem.model), []
        # Without a radius, a constant Jacobian is exact and is not stored in the state.
        includes_constants = self.config.method.radius is not None
        for state in run.trajectory:
            runner.report_progress(1)
            exact_state = evaluate_levels(model, state, None, includes_constants, runner.threads)
            errors.append(_compute_error_norms(problem.program, state, exact_state))
        return list(np.transpose(errors, (2, 0, 1)))

    @override
    def build_result(self, metadata: StudyMetadata, *arrays: Floats) -> EstimatorError:
        return EstimatorError(*metadata, *arrays)


def _compute_error_norms(
    program: Program, state: Floats, exact_state: Floats
) -> list[tuple[float, float]]:
    """Return the norms of the value error and of the Jacobian error for each level."""
    with np.errstate(all="ignore"):
        absolute_errors = np.exp(
            np.log(np.abs(state - exact_state)) + compute_log_scales(program, state)
        )

    def compute_norm(outputs: list[Output]) -> float:
        return float(
            np.hypot.reduce(absolute_errors[get_state_indices(program, outputs)], initial=0)
        )

    norms = [
        (compute_norm(level.values), compute_norm(level.jacobians)) for level in program.levels
    ]
    return [*norms[:-1], (np.nan, norms[-1][1])]
