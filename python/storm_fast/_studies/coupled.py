"""Algorithmic stability: the change in a method's output when one training row is replaced."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Unpack, override

import numpy as np

from .._backends.extension import TILE_WIDTH, TaskHandle
from .._backends.protocol import CouplingOutput
from .._data.subsets import create_split_rng, get_nonzero_weight_rows, restrict_to_rows, take_rows
from .._methods.named import Method
from .._modeling.dataset import Dataset
from .._problem.problem import Problem
from .._utils.formatting import format_count, format_value
from .._utils.types import Floats, Ints
from .._utils.validation import check_integer
from .arguments import (
    MAX_STORED_VALUE_COUNT,
    SEED_MODULUS,
    Options,
    Population,
    StudyConfig,
    check_integer_array,
    pop_execution_options,
)
from .batches import BatchRunner, CoupledRunner, CoupledRunSpec, RunSpec
from .executors import run_job
from .intervals import (
    Estimate,
    estimate_max_mean,
    estimate_nonnegative_mean,
    estimate_two_way_mean,
    widen_zero_estimates,
)
from .rows import (
    build_replacement_problem,
    compute_auxiliary_values,
    replace_row,
    split_group_representatives,
)
from .study import Study, StudyMetadata

DEFAULT_REPLACED_ROW_COUNT = 64
# At most 1 / _HOLDOUT_DIVISOR of the rows, rounded up, are held out as replacements.
_HOLDOUT_DIVISOR = 10
# Bounds the memory of a partition, which stores one base-run state per tile.
_MAX_TILES_PER_PARTITION = 64
_GPU_RUNS_PER_UNIT = 8192

type RowSelection = int | Sequence[int] | Ints


class StabilityUnit(NamedTuple):
    """A work unit: one partition of the coupled runs, for a range of repeats."""

    repeats: range
    partition_index: int
    partition_count: int


class _UnitOutput(NamedTuple):
    run_indices: Ints
    distances: Floats
    # For each run that was checked, why it has diverged, or None.
    divergences: list[str | None]


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Study):
    """The result of `stability`.

    Attributes
    ----------
    distances
        Of shape (len(rows), repeats): the distance between the outputs of the runs with seed
        ``seeds[r]`` before and after row ``rows[i]`` is replaced by row i of `fresh`.
    mean, curve
        The mean distance at the last step, and at each of `steps`.
    worst
        The maximum over `rows` of the mean distance, an estimate of the stability constant ε.
    by_row
        Each row's mean distance.
    paths
        The distances at each of `steps`, of shape (len(rows), repeats, len(steps)).
    problem, fresh
        The training problem, and the replacement rows. Held-out rows have weight 0 in `problem`.
    sampled
        Whether `rows` were sampled at random. If so, the intervals of `mean` and `curve` are for
        the mean over all rows of the dataset; otherwise, for the mean over `rows`.
    """

    rows: Ints
    paths: Floats
    problem: Problem
    fresh: Dataset
    sampled: bool

    @property
    def distances(self) -> Floats:
        return self.paths[..., -1]

    @cached_property
    def curve(self) -> Estimate:
        return widen_zero_estimates(self._estimate_mean_distance(self.paths), self.steps > 0)

    @cached_property
    def mean(self) -> Estimate:
        return widen_zero_estimates(
            self._estimate_mean_distance(self.distances), self.steps[-1] > 0
        )

    @cached_property
    def worst(self) -> Estimate:
        return widen_zero_estimates(
            estimate_max_mean(self.distances.T, self.confidence), self.steps[-1] > 0
        )

    @cached_property
    def by_row(self) -> Estimate:
        return widen_zero_estimates(
            estimate_nonnegative_mean(self.distances.T, self.confidence), self.steps[-1] > 0
        )

    def top_rows(self, count: int = 5) -> Ints:
        """Return the `count` distinct rows with the largest mean distance, in descending order."""
        count = check_integer("count", count, 0, MAX_STORED_VALUE_COUNT)
        ranked_rows = self.rows[np.argsort(-self.by_row.value, kind="stable")]
        return np.array([*dict.fromkeys(ranked_rows.tolist())][:count], np.int64)

    @override
    def summary(self) -> dict[str, Estimate]:
        return {"mean": self.mean, "worst": self.worst}

    def _estimate_mean_distance(self, distances: Floats) -> Estimate:
        if self.sampled:
            return estimate_two_way_mean(distances, self.confidence)
        return estimate_nonnegative_mean(distances.mean(0), self.confidence)

    @override
    def _build_columns(self) -> dict[str, Any]:
        return {"row": self.rows[:, None], "seed": np.array(self.seeds), "distance": self.distances}


def stability(
    source: Problem | Population,
    method: Method,
    *,
    dataset: Dataset | int | None = None,
    fresh: Dataset | None = None,
    rows: RowSelection | None = None,
    **options: Unpack[Options],
) -> Stability:
    """Measure the change in the output of `method` when one training row is replaced.

    ``distances[i, r]`` is the Euclidean distance between the outputs of two calls of `minimize`
    with the seed ``seed + r`` and the same initial point: one on the problem, and one with row
    ``rows[i]`` replaced by row i of `fresh`. A replacement row inherits the original row's weight.

    Parameters
    ----------
    source
        A problem, or a population. For a population, one sample of size `n` is the training set
        and an independent sample provides the replacement rows.
    dataset
        The dataset whose rows are replaced, or its index in `problem.datasets`. Required only if
        the problem has several datasets.
    fresh
        The replacement rows, with the columns of `dataset`. By default, up to 10% of the rows of
        `dataset` are held out from training and used as replacements.
    rows
        The indices of the rows to replace, or the number of rows to sample at random. The default
        is ``len(fresh)``, or 64 without `fresh`.
    **options
        As for `convergence`.
    """
    arguments: dict[str, Any] = dict(options)
    execution_options = pop_execution_options(arguments)
    job = StabilityJob(source, method, dataset=dataset, fresh=fresh, rows=rows, **arguments)
    return run_job(job, execution_options)


class StabilityJob:
    def __init__(
        self,
        source: Problem | Population,
        method: Method,
        *,
        dataset: Dataset | int | None = None,
        fresh: Dataset | None = None,
        rows: RowSelection | None = None,
        **arguments: Any,
    ) -> None:
        config = self.config = StudyConfig(source, method, **arguments)
        problem, rng = config.sample_problem(0), create_split_rng(config.seed)
        dataset_index = _resolve_dataset_index(problem, dataset)
        train = problem.datasets[dataset_index]
        if not (fresh is None or isinstance(fresh, Dataset)):
            raise TypeError(
                f"fresh must be a Dataset with the same columns, not {format_value(fresh)}"
            )

        self.is_sampled = not np.iterable(rows)
        if rows is None:
            rows = min(DEFAULT_REPLACED_ROW_COUNT, len(train)) if fresh is None else len(fresh)
        if self.is_sampled:
            requested_rows: Ints = np.zeros(0, np.int64)
            row_count = check_integer("rows", rows, 1, MAX_STORED_VALUE_COUNT)
        else:
            requested_rows = _check_row_indices(train, rows)
            row_count = len(requested_rows)
        config.check_storage_limit(row_count * config.record_count, config.dimension)

        self.message_suffix = ""
        if fresh is not None:
            if len(fresh) < row_count:
                raise ValueError(f"rows selects {row_count} rows, but fresh has {len(fresh)}")
            fresh_rows = np.arange(row_count)
        elif isinstance(source, Problem):
            if config.settings.index_sequences is not None:
                raise ValueError("indices may select any row, so none can be held out; pass fresh")
            fresh_rows, train_rows = _hold_out_rows(problem, train, requested_rows, row_count, rng)
            problem = problem.with_data({train: restrict_to_rows(train, train_rows)})
            fresh, train = train, problem.datasets[dataset_index]
            self.message_suffix = (
                f" With fresh=None, {len(fresh_rows):,} of the dataset's rows were held out as"
                f" replacements, and the runs trained on the other {len(train_rows):,}."
            )
        else:
            # This offset avoids the training seeds of all repeats and of studies with nearby seeds.
            fresh_seed = (config.seed + SEED_MODULUS // 2) % SEED_MODULUS
            fresh = source.sample(config.sample_size, fresh_seed).datasets[dataset_index]
            fresh_rows = get_nonzero_weight_rows(fresh)

        self.rows = (
            _sample_rows(problem, train, row_count, rng) if self.is_sampled else requested_rows
        )
        self.problem, self.fresh = problem, take_rows(fresh, np.resize(fresh_rows, row_count))
        fresh_problem = build_replacement_problem(problem, train, self.fresh, self.rows)
        base_run = config.build_run_spec(problem, 0)
        auxiliary_values = compute_auxiliary_values(
            problem, fresh_problem, dataset_index, self.rows, base_run.x0
        )
        spec = CoupledRunSpec(base_run, dataset_index, self.rows, fresh_problem, auxiliary_values)
        self.run_count, self.backend = row_count * config.repeat_count, config.backend
        self.runner = CoupledRunner(spec, config.backend)

    def split_units(self, worker_count: int) -> list[StabilityUnit]:
        repeats = range(self.config.repeat_count)
        repeats_per_unit, partition_count = 1, 1
        if self.backend.is_batched:
            repeats_per_unit = max(1, _GPU_RUNS_PER_UNIT // len(self.rows))
        else:
            partition_count = self._select_partition_count(worker_count)
        return [
            StabilityUnit(repeats[start : start + repeats_per_unit], index, partition_count)
            for start in repeats[::repeats_per_unit]
            for index in range(partition_count)
        ]

    def _select_partition_count(self, worker_count: int) -> int:
        """Return the smallest count that balances the load and bounds memory.

        Each partition recomputes the base run, so additional partitions duplicate work.
        """
        repeat_count, multiple = self.config.repeat_count, 1
        if repeat_count < 8 * worker_count:
            # Makes the unit count divisible by `worker_count`.
            multiple = worker_count // math.gcd(worker_count, repeat_count)
        tile_count = -(-len(self.rows) // TILE_WIDTH)
        return min(tile_count, multiple * -(-tile_count // (multiple * _MAX_TILES_PER_PARTITION)))

    def run_unit(self, unit: StabilityUnit, task_handle: TaskHandle, threads: int) -> _UnitOutput:
        seeds = [self.config.get_seed(repeat) for repeat in unit.repeats]
        partition = unit.partition_index, unit.partition_count
        output = self.runner.compute_distances(seeds, partition, task_handle)
        base_run = self.runner.spec.base_run
        runs = [base_run._replace(settings=base_run.settings._replace(seed=s)) for s in seeds]
        runner = BatchRunner(self.backend, threads, task_handle.report_progress)
        divergences = []
        # Every partition computes the same base runs.
        if unit.partition_index == 0:
            divergences = runner.describe_divergences(runs, output.base_outputs)
        if not any(divergences):
            divergences += self._describe_coupled_divergences(runner, runs, output)
        return _UnitOutput(output.run_indices, output.distances, divergences)

    def _describe_coupled_divergences(
        self, runner: BatchRunner, base_runs: Sequence[RunSpec], output: CouplingOutput
    ) -> list[str | None]:
        """For each seed, repeat and check the coupled run that ends farthest from its base run.

        A backend returns only distances. The check is skipped unless that distance exceeds the
        base run's own displacement, so it adds no run to a stable study.
        """
        spec, size = self.runner.spec, self.problem.size
        descriptions: list[str | None] = []
        for run, base_output, distances in zip(
            base_runs, output.base_outputs, output.distances[..., -1].T, strict=True
        ):
            if not distances.max(initial=0) > np.linalg.norm((base_output - run.x0)[:size]):
                continue
            index = output.run_indices[distances.argmax()]
            row = spec.rows[index]
            problem = replace_row(run.problem, spec.fresh_problem, spec.dataset_index, row, index)
            x0 = np.append(run.x0[:size], spec.auxiliary_values[index])
            runs = [run._replace(problem=problem, x0=x0)]
            points = runner.compute_trajectories(runs, False)[:, -1]
            (description,) = runner.describe_divergences(runs, points)
            descriptions.append(description and f"{description} It had row {row} replaced.")
        return descriptions

    def merge_outputs(
        self, outputs: Mapping[StabilityUnit, _UnitOutput], stop_reason: str | None
    ) -> Stability:
        config, rows, fresh = self.config, self.rows, self.fresh
        paths = np.full((len(rows), config.repeat_count, config.record_count), np.nan)
        for unit, (run_indices, distances, _) in outputs.items():
            paths[run_indices, unit.repeats.start : unit.repeats.stop] = distances
        repeats = np.arange(config.repeat_count)
        if stop_reason:
            # Keep the complete repeats or, if there are none, the complete runs of repeat 0.
            is_complete = ~np.isnan(paths[..., -1])
            repeats, run_indices = repeats[is_complete.all(0)], np.arange(len(rows))
            if not repeats.size and is_complete[:, 0].any():
                repeats, run_indices = np.zeros(1, np.int64), run_indices[is_complete[:, 0]]
            paths = paths[run_indices][:, repeats]
            rows, fresh = rows[run_indices], take_rows(fresh, run_indices)
        description = (
            f"{format_count(len(rows), 'row')} replaced in {format_count(len(repeats), 'run')} "
            f"of {format_count(config.record_steps[-1], 'step')}"
        )
        message = f"{stop_reason} with {description}." if stop_reason else f"{description}."
        metadata = StudyMetadata(
            seeds=tuple(map(config.get_seed, repeats.tolist())),
            steps=config.record_steps,
            confidence=config.confidence,
            success=not stop_reason,
            message=message + self.message_suffix,
        ).with_divergences(d for output in outputs.values() for d in output.divergences)
        return Stability(*metadata, rows, paths, self.problem, fresh, self.is_sampled)


def _resolve_dataset_index(problem: Problem, dataset: Dataset | int | None) -> int:
    datasets = problem.datasets
    if not datasets:
        raise ValueError("the problem has no dataset, so there are no rows to replace")
    if dataset is None:
        if len(datasets) > 1:
            raise ValueError(
                f"the problem reads {len(datasets)} datasets, so pass `dataset` to select the one "
                f"whose rows are replaced: {datasets!r:.400}"
            )
        return 0
    if not isinstance(dataset, Dataset):
        return check_integer("dataset", dataset, 0, len(datasets) - 1)
    if dataset not in datasets:
        raise ValueError(f"dataset must be one of problem.datasets, not {dataset!r}")
    return datasets.index(dataset)


def _check_row_indices(dataset: Dataset, rows: Any) -> Ints:
    row_indices = check_integer_array("rows", rows, len(dataset) - 1)
    if not row_indices.size:
        raise ValueError("rows is empty; pass at least one row index")
    return row_indices


def _sample_rows(
    problem: Problem, dataset: Dataset, row_count: int, rng: np.random.Generator
) -> Ints:
    """Sample `row_count` rows by cycling through a permutation that omits one row per group."""
    permutation = rng.permutation(get_nonzero_weight_rows(dataset))
    _, candidates = split_group_representatives(problem, dataset, permutation[::-1])
    return np.resize(candidates[::-1] if candidates.size else permutation, row_count)


def _hold_out_rows(
    problem: Problem,
    dataset: Dataset,
    excluded_rows: Ints,
    max_count: int,
    rng: np.random.Generator,
) -> tuple[Ints, Ints]:
    """Return up to `max_count` held-out rows, none in `excluded_rows`, and the remaining rows."""
    permutation = rng.permutation(get_nonzero_weight_rows(dataset))
    eligible_rows = permutation[~np.isin(permutation, excluded_rows)]
    _, candidates = split_group_representatives(problem, dataset, eligible_rows)
    row_count = len(permutation)
    holdout_rows = candidates[: min(max_count, -(-row_count // _HOLDOUT_DIVISOR), row_count - 1)]
    if not holdout_rows.size:
        raise ValueError("no row can be held out as a replacement; pass fresh, or fewer rows")
    return holdout_rows, permutation[~np.isin(permutation, holdout_rows)]
