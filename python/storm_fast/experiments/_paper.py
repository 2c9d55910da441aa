"""The four experiments of the paper's section 5, on paired seeds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .._methods.named import SGD, STORM, SVMR, Method
from .._modeling.dataset import Dataset
from .._problem.problem import Problem
from .._studies import generalization_gap
from .._utils.types import Floats
from ..datasets import Quintic, split

ROW_COUNT, TEST_FRACTION, VARIANCE = 2000, 0.4, 3.0
STEP_COUNT, BETA, BATCH_SIZE = 500, 0.1, 128
RECORDED_STEPS = (*range(0, STEP_COUNT - 10, 20), *range(STEP_COUNT - 9, STEP_COUNT + 1))
FINAL_STEPS = RECORDED_STEPS[-10:]

BASELINES = {"STORM": STORM(0.001, BETA, BATCH_SIZE), "SGD": SGD(0.001, BATCH_SIZE)}
LEVEL_COUNTS = tuple(range(1, 51))
INITIAL_BATCH_SIZES = (16, 32, 64, 128, 256, 512)
VARIANCES = tuple(tenths / 10 for tenths in range(1, 31))
FIXED_LEVEL_COUNT = 10


class SeedResult(NamedTuple):
    """The results of one seed, or of several seeds stacked along axis 0."""

    # Objective values, indexed by method in `BASELINES` and step in `RECORDED_STEPS`.
    train: Floats
    test: Floats
    # Generalisation gaps for `LEVEL_COUNTS`, `INITIAL_BATCH_SIZES` and `VARIANCES`.
    gap_by_levels: Floats
    gap_by_initial_batch: Floats
    gap_by_variance: Floats
    # The last iterate's exact risk minus its training objective.
    exact_gap_by_levels: Floats


def run_seed(seed: int) -> SeedResult:
    """Run all four experiments with the coefficients, data and minibatches of `seed`."""
    data = _SeedData(max(LEVEL_COUNTS), VARIANCE, seed)
    baseline_runs = [data.run_method(1, method, RECORDED_STEPS) for method in BASELINES.values()]
    level_runs = [data.run_method(level_count, _create_svmr()) for level_count in LEVEL_COUNTS]
    initial_batch_runs = [
        data.run_method(FIXED_LEVEL_COUNT, _create_svmr(size)) for size in INITIAL_BATCH_SIZES
    ]
    variance_runs = [
        _SeedData(FIXED_LEVEL_COUNT, v, seed).run_method(FIXED_LEVEL_COUNT, _create_svmr())
        for v in VARIANCES
    ]
    return SeedResult(
        train=np.array([run.train for run in baseline_runs]),
        test=np.array([run.test for run in baseline_runs]),
        gap_by_levels=_compute_final_gaps(level_runs),
        gap_by_initial_batch=_compute_final_gaps(initial_batch_runs),
        gap_by_variance=_compute_final_gaps(variance_runs),
        exact_gap_by_levels=np.array([run.risk - run.train[-1] for run in level_runs]),
    )


class _RunResult(NamedTuple):
    train: Floats
    test: Floats
    risk: float


class _SeedData:
    """The train/test splits of one seed. A problem with K levels uses the last K datasets."""

    def __init__(self, level_count: int, variance: float, seed: int) -> None:
        self._seed = seed
        self._population = Quintic(level_count, variance=variance, seed=seed)
        datasets = self._population.sample(ROW_COUNT, seed).datasets
        splits = [split(data, TEST_FRACTION, seed=seed) for data in datasets]
        self._train, self._test = zip(*splits, strict=True)
        # Control variates: the loss of the true coefficients minus its known expectation.
        # Subtracting them adds no bias and removes most of the variance between seeds.
        self._train_control_variate, self._test_control_variate = (
            _build_problem(subsets[-1:]).value(self._population.optimum, threads=1) - variance
            for subsets in (self._train, self._test)
        )

    def run_method(
        self, level_count: int, method: Method, recorded_steps: Sequence[int] = FINAL_STEPS
    ) -> _RunResult:
        train, test = self._train[-level_count:], self._test[-level_count:]
        study = generalization_gap(
            _build_problem(train),
            method,
            test=dict(zip(train, test, strict=True)),
            steps=STEP_COUNT,
            at=recorded_steps,
            seed=self._seed,
            repeats=1,
            progress=False,
            threads=1,
        )
        return _RunResult(
            study.train[0] - self._train_control_variate,
            study.test[0] - self._test_control_variate,
            self._population.risk(study.x[0]),
        )


def _create_svmr(initial_batch_size: int = BATCH_SIZE) -> SVMR:
    batch = (
        BATCH_SIZE
        if initial_batch_size == BATCH_SIZE
        else [initial_batch_size] * 5 + [BATCH_SIZE] * (STEP_COUNT - 5)
    )
    return SVMR(0.01, BETA, batch, radius=50)


def _compute_final_gaps(runs: list[_RunResult]) -> Floats:
    return np.array([(run.test - run.train).mean() for run in runs])


def _build_problem(datasets: Sequence[Dataset]) -> Problem:
    template = _build_template(len(datasets))
    return template.with_data(dict(zip(template.datasets, datasets, strict=True)))


@cache
def _build_template(level_count: int) -> Problem:
    return Quintic(level_count).sample(1)
