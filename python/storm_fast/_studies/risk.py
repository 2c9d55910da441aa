"""Out-of-sample performance: the generalisation gap and the excess risk."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack, override

import numpy as np

from .._data.subsets import create_split_rng, get_nonzero_weight_rows, restrict_to_rows
from .._methods.named import Method
from .._modeling.dataset import Dataset
from .._optimize.minimize import minimize
from .._problem.problem import Problem, get_compiled
from .._utils.formatting import format_count, format_value
from .._utils.types import Floats
from .._utils.validation import check_finite, check_fraction
from .arguments import Options, Population, StudyConfig, pop_execution_options
from .batches import BatchRunner
from .executors import run_job
from .intervals import Estimate, estimate_mean
from .repeats import RepeatedRunJob, RunRecord
from .rows import split_group_representatives
from .study import Study, StudyMetadata

DEFAULT_TEST_FRACTION = 0.25
RISK_TERM_NAMES = ("generalization", "optimization", "sampling")
# The error of the empirical minimum must be negligible relative to the optimisation term.
_SOLVER_TOLERANCE = 1e-9

type TestSpec = Dataset | Mapping[Dataset, Dataset] | float


@dataclass(frozen=True, eq=False, repr=False)
class GeneralizationGap(Study):
    """The result of `generalization_gap`.

    Attributes
    ----------
    gap, curve
        The mean of test minus training objective at the last step, and at each of `steps`.
    train, test, gaps
        Each run's training objective, test objective and gap, of shape (repeats, len(steps)).
    x
        Each run's last output, of shape (repeats, size).
    basis
        The source of the test objective: "population" or "held-out rows".
    """

    x: Floats
    train: Floats
    test: Floats
    basis: str

    @property
    def gaps(self) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.test - self.train

    @cached_property
    def curve(self) -> Estimate:
        return estimate_mean(self.gaps, self.confidence)

    @property
    def gap(self) -> Estimate:
        return self.curve[-1]

    @override
    def summary(self) -> dict[str, Estimate]:
        return {
            "gap": self.gap,
            "train": estimate_mean(self.train[:, -1], self.confidence),
            "test": estimate_mean(self.test[:, -1], self.confidence),
        }

    @override
    def _build_columns(self) -> dict[str, Any]:
        return {
            **self._build_index_columns(),
            "train": self.train,
            "test": self.test,
            "gap": self.gaps,
        }


@dataclass(frozen=True, eq=False, repr=False)
class ExcessRisk(Study):
    """The result of `excess_risk`. F is the population risk, and F_S the training objective.

    Attributes
    ----------
    total, curve
        The mean of F(x) − min F at the last step, and at each of `steps`.
    generalization, optimization, sampling
        The means of F(x) − F_S(x), F_S(x) − min F_S and min F_S − min F, which sum to `total`.
    terms
        Each run's generalisation, optimisation and sampling terms, of shape (repeats, 3).
    totals
        Each run's excess risk, of shape (repeats, len(steps)).
    x
        Each run's last output, of shape (repeats, size).
    """

    x: Floats
    totals: Floats
    terms: Floats

    @cached_property
    def curve(self) -> Estimate:
        return estimate_mean(self.totals, self.confidence)

    @property
    def total(self) -> Estimate:
        return self.curve[-1]

    @property
    def generalization(self) -> Estimate:
        return estimate_mean(self.terms[:, 0], self.confidence)

    @property
    def optimization(self) -> Estimate:
        return estimate_mean(self.terms[:, 1], self.confidence)

    @property
    def sampling(self) -> Estimate:
        return estimate_mean(self.terms[:, 2], self.confidence)

    @override
    def summary(self) -> dict[str, Estimate]:
        return {name: getattr(self, name) for name in ("total", *RISK_TERM_NAMES)}

    @override
    def _build_columns(self) -> dict[str, Any]:
        terms = dict(zip(RISK_TERM_NAMES, self.terms.T, strict=True))
        return {"seed": np.array(self.seeds), "total": self.totals[:, -1], **terms}


def generalization_gap(
    source: Problem | Population,
    method: Method,
    *,
    test: TestSpec | None = None,
    **options: Unpack[Options],
) -> GeneralizationGap:
    """Measure the test objective minus the training objective along repeated runs of `method`.

    Parameters
    ----------
    source
        A population, whose exact risk is the test objective, or a problem.
    test
        For a problem: a Dataset of held-out rows, a mapping ``{train: test}`` if it has several
        datasets, or the fraction of each dataset that every repeat holds out at random. The
        default is 0.25.
    **options
        As for `convergence`.

    Notes
    -----
    A nested mean over m held-out rows has a bias of order 1/m. For a problem, the intervals are
    conditional on its data: they cover only the minibatch sampling and the random splits.
    """
    arguments: dict[str, Any] = dict(options)
    execution_options = pop_execution_options(arguments)
    return run_job(GeneralizationGapJob(source, method, test=test, **arguments), execution_options)


def excess_risk(source: Population, method: Method, **options: Unpack[Options]) -> ExcessRisk:
    """Measure the excess risk of the output of `method` over independent samples of size `n`.

    The default solver computes the minimum of each training objective. The arguments are as for
    `convergence`.
    """
    arguments: dict[str, Any] = dict(options)
    execution_options = pop_execution_options(arguments)
    return run_job(ExcessRiskJob(source, method, **arguments), execution_options)


class GeneralizationGapJob(RepeatedRunJob[GeneralizationGap]):
    def __init__(
        self,
        source: Problem | Population,
        method: Method,
        *,
        test: TestSpec | None = None,
        **arguments: Any,
    ) -> None:
        config = StudyConfig(source, method, **arguments)
        curve_shape = (config.record_count,)
        super().__init__(config, (config.dimension,), curve_shape, curve_shape)
        self.test: Population | Problem | float
        if isinstance(source, Problem):
            self.test = _resolve_test_spec(source, DEFAULT_TEST_FRACTION if test is None else test)
        elif test is None:
            self.test = source
        else:
            raise ValueError("test must be None for a population, whose risk is the test objective")
        if isinstance(self.test, float) and config.settings.index_sequences is not None:
            raise ValueError(
                "indices may select any row, so none can be held out; pass a Dataset as test"
            )

    @override
    def build_problems(self, repeat: int) -> tuple[Problem, list[Problem]]:
        train, test = self.config.sample_problem(repeat), self.test
        if isinstance(test, float):
            train, test = _split_train_test(train, test, self.config.get_seed(repeat))
        return train, [train, test] if isinstance(test, Problem) else [train]

    @override
    def measure_run(self, run: RunRecord, runner: BatchRunner) -> Sequence[Any]:
        final_x = run.trajectory[-1].copy()
        if isinstance(self.test, Problem | float):
            return final_x, *run.objective_values
        return final_x, *run.objective_values, [self.test.risk(x) for x in run.trajectory]

    @override
    def build_result(self, metadata: StudyMetadata, *arrays: Floats) -> GeneralizationGap:
        x, train, test = arrays
        basis, note = "held-out rows", "Tested on the held-out rows passed as test."
        if isinstance(self.test, float):
            note = f"Each run held out {100 * self.test:g}% of the rows at random as its test set."
        elif not isinstance(self.test, Problem):
            basis, note = "population", "Tested on the population."
        return GeneralizationGap(*metadata.with_note(note), x, train, test, basis)


class ExcessRiskJob(RepeatedRunJob[ExcessRisk]):
    def __init__(self, source: Population, method: Method, **arguments: Any) -> None:
        if not hasattr(source, "optimal_risk"):
            raise TypeError(
                "source must be a population with the attribute optimal_risk, such as those in "
                f"storm_fast.datasets, not {format_value(source)}; for a Problem, use "
                "generalization_gap"
            )
        config = StudyConfig(source, method, **arguments)
        super().__init__(
            config, (config.dimension,), (config.record_count,), (len(RISK_TERM_NAMES),), ()
        )
        self.population = source
        self.optimal_risk = check_finite("optimal_risk", source.optimal_risk)

    @override
    def measure_run(self, run: RunRecord, runner: BatchRunner) -> Sequence[Any]:
        problem, x = run.problem, run.trajectory[-1].copy()
        risks = [self.population.risk(point) for point in run.trajectory]
        solution = minimize(
            problem,
            x0=x,
            tol=_SOLVER_TOLERANCE,
            callback=lambda _: runner.report_progress(1),
            progress=False,
            threads=runner.threads,
            device=runner.backend.name,
        )
        compiled = get_compiled(problem).to_backend(runner.backend)
        empirical_risk = compiled.compute_value(compiled.flatten_point(x), runner.threads)
        min_empirical_risk = min(solution.fun, empirical_risk)
        terms = (
            risks[-1] - empirical_risk,
            empirical_risk - min_empirical_risk,
            min_empirical_risk - self.optimal_risk,
        )
        return x, np.subtract(risks, self.optimal_risk), terms, solution.success

    @override
    def build_result(self, metadata: StudyMetadata, *arrays: Floats) -> ExcessRisk:
        x, totals, terms, is_solved = arrays
        if unsolved_count := int((is_solved == 0).sum()):
            metadata = metadata._replace(success=False).with_note(
                f"The minimum of {format_count(unsolved_count, 'training set')} was not verified, "
                "so `optimization` may be underestimated and `sampling` equally overestimated."
            )
        return ExcessRisk(*metadata, x, totals, terms)


def _resolve_test_spec(problem: Problem, test: TestSpec) -> Problem | float:
    """Return `problem` bound to the test data, or the validated test fraction."""
    if isinstance(test, Dataset):
        if len(problem.datasets) != 1:
            raise ValueError(
                f"the problem reads {len(problem.datasets)} datasets, so test must be a mapping "
                "from training datasets to test datasets: {train: test}"
            )
        test = {problem.datasets[0]: test}
    if isinstance(test, Mapping):
        return problem.with_data(test)
    if not isinstance(test, numbers.Real):
        raise TypeError(
            f"test must be a Dataset, a mapping or a fraction, not {format_value(test)}"
        )
    return check_fraction("test", test, "(0, 1)")


def _split_train_test(problem: Problem, test_fraction: float, seed: int) -> tuple[Problem, Problem]:
    """Split each dataset at random, so that both resulting problems contain every group."""
    rng, train, test = create_split_rng(seed), {}, {}
    for dataset in problem.datasets:
        rows = rng.permutation(get_nonzero_weight_rows(dataset))
        test_count = min(max(round(test_fraction * len(rows)), 1), len(rows) - 1)
        train_rows, rows = split_group_representatives(problem, dataset, rows)
        test_rows, rows = split_group_representatives(problem, dataset, rows)
        if test_count == 0 or (len(train_rows) and not len(test_rows)):
            raise ValueError(f"{dataset!r} has too few rows to split; pass a Dataset as test")
        split_index = max(test_count - len(test_rows), 0)
        test[dataset] = restrict_to_rows(dataset, np.concatenate([test_rows, rows[:split_index]]))
        train[dataset] = restrict_to_rows(dataset, np.concatenate([train_rows, rows[split_index:]]))
    return problem.with_data(train), problem.with_data(test)
