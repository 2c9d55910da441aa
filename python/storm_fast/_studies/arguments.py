"""Validation of the arguments common to all studies."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypedDict, runtime_checkable

import numpy as np

from .._backends.extension import resolve_thread_count
from .._data.labels import Labels, check_column_order
from .._methods.named import Method
from .._methods.settings import MAX_STEP_COUNT
from .._optimize.settings import Indices, build_engine_settings, get_initial_point
from .._problem.compiled import CompiledProblem
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .._utils.formatting import format_value
from .._utils.types import Floats, Ints
from .._utils.validation import check_finite, check_integer, resolve_timeout, to_rectangular_array
from .batches import RunSpec

DEFAULT_REPEAT_COUNT = 10
DEFAULT_RECORD_COUNT = 20
# 2 GiB of float64 values.
MAX_STORED_VALUE_COUNT = 2**28
MAX_RECORD_COUNT = MAX_STORED_VALUE_COUNT // 16
SEED_MODULUS = 2**64


@runtime_checkable
class Population(Protocol):
    """A data distribution whose risk can be computed exactly.

    `excess_risk` also reads the attribute `optimal_risk`, the minimum risk over the domain.
    """

    def sample(self, n: Any, seed: int) -> Problem:
        """Return the problem on a training set of size `n`, deterministic given `seed`."""

    def risk(self, x: Floats) -> float:
        """Return the population objective at `x`."""


class Options(TypedDict, total=False):
    """Keyword arguments accepted by every study."""

    n: Any
    repeats: int | None
    confidence: float
    at: Sequence[int] | Ints | None
    every: int | None
    x0: Point | None
    steps: int | None
    seed: int | None
    output: str | None
    mu: float | None
    indices: Indices | None
    max_time: float | None
    progress: bool | None
    threads: int | None
    device: str | None
    executor: Any


class ExecutionOptions(NamedTuple):
    """Scheduling options, which do not affect the result of any run."""

    # A `time.perf_counter` value.
    deadline: float
    progress: bool | None
    threads: int | None
    executor: Any


def pop_execution_options(arguments: dict[str, Any]) -> ExecutionOptions:
    """Remove `max_time`, `executor`, `threads` and `progress` from `arguments` and check them."""
    max_time = arguments.pop("max_time", None)
    timeout = resolve_timeout(max_time)
    executor, threads = arguments.pop("executor", None), arguments.pop("threads", None)
    if not (executor is None or callable(getattr(executor, "submit", None))):
        raise TypeError(
            "executor must be a Dask Client or a concurrent.futures executor, "
            f"not {format_value(executor)}"
        )
    threads = None if threads is None else resolve_thread_count(threads)
    progress = arguments.pop("progress", None)
    return ExecutionOptions(time.perf_counter() + timeout, progress, threads, executor)


class StudyConfig:
    """Validated settings of a study: one run per seed, on a problem or on population samples."""

    def __init__(
        self,
        source: Problem | Population,
        method: Method,
        *,
        n: Any = None,
        repeats: int | None = None,
        confidence: float = 0.95,
        at: Sequence[int] | Ints | None = None,
        every: int | None = None,
        x0: Point | None = None,
        steps: int | None = None,
        seed: int | None = None,
        output: str | None = None,
        mu: float | None = None,
        indices: Indices | None = None,
        device: str | None = None,
        **unexpected_arguments: Any,
    ) -> None:
        if unexpected_arguments:
            raise TypeError(
                f"this study has no argument {min(unexpected_arguments)!r}; "
                f"all studies accept {', '.join(Options.__annotations__)}"
            )
        _check_source(source, n)
        self.source, self.sample_size, self.method = source, n, method
        self.seed = check_integer("seed", 0 if seed is None else seed, 0, SEED_MODULUS - 1)
        if repeats is None:
            repeats = DEFAULT_REPEAT_COUNT if indices is None else 1
        self.repeat_count = check_integer("repeats", repeats, 1, MAX_STORED_VALUE_COUNT)
        self.confidence = check_finite("confidence", confidence)
        if not 0 < self.confidence < 1:
            raise ValueError(f"confidence must be between 0 and 1, such as 0.95, not {confidence}")
        self._column_labels: list[Labels] = []
        problem = get_compiled(self.sample_problem(0))
        self._column_labels = _get_column_labels(problem, "the first sample")
        self.settings, final_step = build_engine_settings(
            problem,
            method,
            steps=steps,
            output="last" if output is None else output,
            mu=mu,
            indices=indices,
        )
        self.record_steps = _select_record_steps(final_step, at, every)
        self.x0 = None if x0 is None else problem.project(problem.flatten_point(x0, "x0"))
        self.dimension = problem.dimension
        self.auxiliary_count = problem.objective.auxiliary_count
        self.level_count = problem.level_count
        self.row_count = problem.row_count
        self.state_size = problem.model.state_size
        self.backend = problem.select_backend(device)

    @property
    def record_count(self) -> int:
        return len(self.record_steps)

    @cached_property
    def _source_initial_point(self) -> Floats:
        return get_initial_point(get_compiled(self.sample_problem(0)), None, 1)

    def get_seed(self, repeat: int) -> int:
        return (self.seed + repeat) % SEED_MODULUS

    def sample_problem(self, repeat: int) -> Problem:
        """Return the population's sample for `repeat`, or `source` itself if it is a problem."""
        if isinstance(self.source, Problem):
            return self.source
        problem = self.source.sample(self.sample_size, self.get_seed(repeat))
        if not isinstance(problem, Problem):
            raise TypeError(f"source.sample must return a Problem, not {format_value(problem)}")
        if self._column_labels:  # `x0` and `source.risk` use the order of the first sample.
            labels = _get_column_labels(get_compiled(problem), f"the sample of repeat {repeat}")
            for actual, expected in zip(labels, self._column_labels, strict=False):
                check_column_order(actual, expected)
        return problem

    def build_run_spec(self, problem: Problem, repeat: int) -> RunSpec:
        if self.x0 is not None:
            x0 = get_compiled(problem).append_auxiliary_values(self.x0, 1)
        elif problem is self.source:
            x0 = self._source_initial_point
        else:
            x0 = get_initial_point(get_compiled(problem), None, 1)
        settings = self.settings._replace(seed=self.get_seed(repeat))
        return RunSpec(problem, settings, x0, self.record_steps)

    def check_storage_limit(self, values_per_repeat: int, values_per_record: int) -> None:
        """Raise ValueError if all repeats, or all records of one run, exceed the storage limit."""
        value_count = max(
            self.repeat_count * values_per_repeat, self.record_count * values_per_record
        )
        if value_count > MAX_STORED_VALUE_COUNT:
            raise ValueError(
                f"this study would store {value_count:,} values, and the limit is "
                f"{MAX_STORED_VALUE_COUNT:,}; record fewer steps with `at`, or reduce `repeats`"
            )


def _get_column_labels(problem: CompiledProblem, source_name: str) -> list[Labels]:
    """Return the column names that order each axis of each variable."""
    return [
        candidates[0]._replace(source=source_name)
        for spec in problem.variables
        for candidates in spec.labels
        if candidates and candidates[0].kind == "columns"
    ]


def check_integer_array(argument_name: str, values: Any, max_value: int) -> Ints:
    """Convert `values` to a vector of integers from 0 to `max_value`."""
    array = to_rectangular_array(argument_name, values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iuf"):
        raise TypeError(
            f"{argument_name} must be a sequence of integers, not {format_value(values)}"
        )
    is_invalid = ~((array >= 0) & (array <= max_value) & (array == np.floor(array)))
    if is_invalid.any():
        raise ValueError(
            f"{argument_name} must contain integers from 0 to {max_value}, "
            f"not {array[is_invalid][0]}"
        )
    return array.astype(np.int64)


def _check_source(source: object, n: Any) -> None:
    if isinstance(source, Problem):
        if n is not None:
            raise ValueError("n is the sample size for a population, but source is a Problem")
    elif not isinstance(source, Population):
        raise TypeError(
            "source must be a Problem, or a population with the methods sample and risk, "
            f"not {format_value(source)}"
        )
    elif n is None:
        raise ValueError("a study of a population requires n, the size of each training set")


def _select_record_steps(final_step: int, at: Any, every: int | None) -> Ints:
    """Return the increasing steps selected by `at` or `every`, ending with `final_step`."""
    if at is not None:
        if every is not None:
            raise ValueError("pass either `at` or `every`, not both")
        return np.union1d(check_integer_array("at", at, final_step), [final_step])
    if every is None:
        every = max(1, -(-final_step // DEFAULT_RECORD_COUNT))
    every = check_integer("every", every, 1, MAX_STEP_COUNT)
    if final_step // every > MAX_RECORD_COUNT:
        raise ValueError(f"every={every} would record more than {MAX_RECORD_COUNT:,} steps")
    return np.append(np.arange(0, final_step, every), final_step)
