"""Parameter sweeps: one study at every point of a grid."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data.subsets import create_split_rng, get_nonzero_weight_rows, restrict_to_rows
from .._methods.named import Method
from .._optimize.result import DivergenceError
from .._problem.problem import Problem
from .._utils.formatting import format_count, format_value
from .._utils.validation import check_integer
from .arguments import SEED_MODULUS, ExecutionOptions, Options, Population, pop_execution_options
from .coupled import StabilityJob, stability
from .executors import Job, run_jobs
from .intervals import Estimate
from .repeats import BatchedJob, RepeatedRunJob
from .risk import ExcessRiskJob, GeneralizationGapJob, excess_risk, generalization_gap
from .rows import split_group_representatives
from .study import Study
from .tracking import ConvergenceJob, EstimatorErrorJob, convergence, estimator_error

if TYPE_CHECKING:
    import pandas

MAX_POINT_COUNT = 100_000
_MAX_REPR_POINT_COUNT = 24
_JOB_TYPES: dict[Callable[..., Study], Callable[..., Job[Any]]] = {
    convergence: ConvergenceJob,
    stability: StabilityJob,
    estimator_error: EstimatorErrorJob,
    generalization_gap: GeneralizationGapJob,
    excess_risk: ExcessRiskJob,
}
_MISSING_ESTIMATE = Estimate(math.nan, math.nan, math.nan, math.nan)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep`.

    Attributes
    ----------
    over
        The values of each swept parameter.
    points, results, messages
        The parameter values, study result and status message of each grid point, with the last
        parameter varying fastest. The result is None if a run raised `DivergenceError`.
    success
        Whether every study has `success`.
    """

    over: dict[str, list[Any]]
    points: list[dict[str, Any]]
    results: list[Any]
    messages: list[str]
    success: bool

    def estimate(self, name: str | None = None) -> Estimate:
        """Return the summary estimate `name`, by default the first, in the shape of the grid."""
        summaries = self._collect_summaries()
        names = [*dict.fromkeys(itertools.chain(*summaries))]
        if name is not None and names and name not in names:
            raise KeyError(f"name must be one of {names}, not {name!r}")
        key = name or next(iter(names), "")
        estimates = [summary.get(key, _MISSING_ESTIMATE) for summary in summaries]
        fields = np.array([dataclasses.astuple(estimate) for estimate in estimates]).T
        return Estimate(*fields.reshape(4, *map(len, self.over.values())))

    def to_frame(self) -> pandas.DataFrame:
        """Return a pandas DataFrame with the parameters, estimates and intervals of each point."""
        import pandas

        records = [dict(point) for point in self.points]
        for record, summary in zip(records, self._collect_summaries(), strict=True):
            for name, estimate in summary.items():
                # The suffix avoids overwriting the column of a swept parameter.
                record[f"{name}_value" if name in self.over else name] = estimate.value
                record.update({f"{name}_low": estimate.low, f"{name}_high": estimate.high})
        return pandas.DataFrame(records).assign(message=self.messages)

    def _collect_summaries(self) -> list[dict[str, Estimate]]:
        return [{} if result is None else result.summary() for result in self.results]

    def __repr__(self) -> str:
        lines = [f"Sweep of {format_count(len(self.points), 'point')}"]
        for point, result in zip(self.points[:_MAX_REPR_POINT_COUNT], self.results, strict=False):
            label = ", ".join(f"{name}={format_value(value)}" for name, value in point.items())
            summary = result.summary() if result else {}
            estimates = (f"{name} {estimate!r}" for name, estimate in summary.items())
            suffix = " (no success)" if result and not result.success else ""
            lines.append(f"  {label}: {next(estimates, 'diverged')}{suffix}")
        return "\n".join(lines + ["  ..."] * (len(self.points) > _MAX_REPR_POINT_COUNT))


def sweep(
    study: Callable[..., Study],
    source: Problem | Population | Callable[..., Problem | Population],
    method: Method | Callable[..., Method] | None = None,
    *,
    over: Mapping[str, Iterable[Any]],
    **arguments: Any,
) -> Sweep:
    """Run `study` at every combination of the values in `over`, on one shared pool of workers.

    Parameters
    ----------
    study
        `convergence`, `stability`, `estimator_error`, `generalization_gap` or `excess_risk`.
    source, method, **arguments
        The arguments of `study`. Each may instead be a function of swept parameters, as in
        ``lambda K: population(K)`` or ``steps=lambda n: 10 * n``.
    over
        The values of each swept parameter. A key names an argument of `study`, such as "n", "seed"
        or "method", or a field of `method`, such as "step", "beta" or "batch". For a problem, "n"
        selects a random subsample of n rows from each dataset.
    """
    if study not in _JOB_TYPES:
        study_names = [function.__name__ for function in _JOB_TYPES]
        raise TypeError(f"study must be one of {study_names}, not {format_value(study)}")
    execution_options, grid = pop_execution_options(arguments), _check_grid(over)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    resolvers = {
        name: _ArgumentResolver(value, grid)
        for name, value in {"source": source, "method": method, **arguments}.items()
    }
    study_parameters = {*inspect.signature(study).parameters, *Options.__annotations__}
    study_parameters -= {"options", "max_time", *ExecutionOptions._fields}
    jobs = [
        _JOB_TYPES[study](**_resolve_arguments(point, resolvers, study_parameters))
        for point in points
    ]

    def build_sweep(job_results: list[Any], stop_reason: str | None) -> Sweep:
        results = [
            None if isinstance(result, DivergenceError) else result for result in job_results
        ]
        messages = [
            result.message if isinstance(result, Study) else str(result) for result in job_results
        ]
        is_successful = not stop_reason and all(result and result.success for result in results)
        return Sweep(grid, points, results, messages, is_successful)

    batched_jobs = [
        job for job in jobs if isinstance(job, RepeatedRunJob) and job.backend.is_batched
    ]
    if len(batched_jobs) == len(jobs):
        return run_jobs(
            [BatchedJob(batched_jobs)],
            execution_options,
            lambda results, stop_reason: build_sweep(results[0], stop_reason),
        )
    return run_jobs(jobs, execution_options, build_sweep, continues_after_divergence=True)


class _ArgumentResolver:
    """A study argument that is either constant or a function of swept parameters.

    Function results are memoised, so that grid points with equal dependencies share their data.
    """

    def __init__(self, argument: Any, grid: Mapping[str, list[Any]]) -> None:
        self._argument = argument
        self._cache: dict[tuple[int, ...], Any] = {}
        self._is_function = callable(argument) and (
            isinstance(argument, type) or not isinstance(argument, Population)
        )
        parameters = inspect.signature(argument).parameters if self._is_function else {}
        has_var_keyword = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        self.dependencies = [name for name in grid if has_var_keyword or name in parameters]

    def resolve_value(self, point: Mapping[str, Any]) -> Any:
        if not self._is_function:
            return self._argument
        key = tuple(id(point[name]) for name in self.dependencies)
        if key not in self._cache:
            self._cache[key] = self._argument(**{name: point[name] for name in self.dependencies})
        return self._cache[key]


def _check_grid(over: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    """Validate `over`, and convert its values to lists."""
    if not (isinstance(over, Mapping) and over):
        raise TypeError('over must map parameter names to values, as in {"step": [0.1, 0.01]}')
    grid = {}
    for name, values in over.items():
        if isinstance(values, str) or not np.iterable(values):
            raise TypeError(f"over[{name!r}] must be a list of values, not {format_value(values)}")
        values = values.tolist() if isinstance(values, np.ndarray) else values
        grid[name] = list(itertools.islice(values, MAX_POINT_COUNT + 1))
    if not 1 <= math.prod(map(len, grid.values())) <= MAX_POINT_COUNT:
        raise ValueError(f"over must define from 1 to {MAX_POINT_COUNT:,} grid points")
    return grid


def _resolve_arguments(
    point: Mapping[str, Any],
    resolvers: Mapping[str, _ArgumentResolver],
    study_parameters: set[str],
) -> dict[str, Any]:
    """Return the keyword arguments of the study at the grid point `point`."""
    arguments = {name: resolver.resolve_value(point) for name, resolver in resolvers.items()}
    arguments.update({name: value for name, value in point.items() if name in study_parameters})
    method, source = arguments["method"], arguments["source"]
    fields = dataclasses.fields(method) if isinstance(method, Method) else ()
    method_parameters = {field.name for field in fields if field.init}
    method_parameters -= {*resolvers["method"].dependencies}
    if overrides := {name: value for name, value in point.items() if name in method_parameters}:
        arguments["method"] = dataclasses.replace(method, **overrides)
    for name in point.keys() - study_parameters - method_parameters:
        if not any(name in resolver.dependencies for resolver in resolvers.values()):
            raise ValueError(
                f"over[{name!r}] is unused: it is not a parameter of the study or of "
                f"{method!r:.120}, and no argument is a function such as `lambda {name}: ...`"
            )
    if "n" in point and isinstance(source, Problem):
        n = arguments.pop("n")
        if "n" not in resolvers["source"].dependencies:
            arguments.update(_subsample_arguments(source, n, arguments))
    return arguments


def _subsample_arguments(problem: Problem, n: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the argument overrides that restrict each dataset of `problem` to `n` rows.

    For a fixed seed, the subsamples are nested as `n` increases.
    """
    seed = arguments.get("seed")
    seed = check_integer("seed", 0 if seed is None else seed, 0, SEED_MODULUS - 1)
    # The offset makes this stream independent of those of the study.
    rng, subsamples = create_split_rng(SEED_MODULUS + seed), {}
    for dataset in problem.datasets:
        rows = rng.permutation(get_nonzero_weight_rows(dataset))
        rows = np.concatenate(split_group_representatives(problem, dataset, rows))
        subsamples[dataset] = restrict_to_rows(dataset, rows[: check_integer("n", n, 1, len(rows))])
    overrides: dict[str, Any] = {"source": problem.with_data(subsamples)}
    if any(arguments.get("dataset") is dataset for dataset in subsamples):
        overrides["dataset"] = subsamples[arguments["dataset"]]
    if isinstance(test := arguments.get("test"), Mapping):
        overrides["test"] = {
            subsamples.get(train, train): test_dataset for train, test_dataset in test.items()
        }
    return overrides
