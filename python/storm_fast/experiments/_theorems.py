"""Measured stability compared with the paper's bounds, and excess risk under its schedules."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import theory
from .._methods.named import COVER, SGD, STORM, Method
from .._studies import Stability, estimator_error, excess_risk, stability
from .._utils.types import Floats
from ..datasets import Bowl
from ..theory._schedules import get_analysed_method

LEVEL_COUNTS = (1, 2, 3)
STABILITY_ROW_COUNTS = (25, 50, 100, 200, 400, 800)
STEP_SIZE, BETA, STEP_COUNT = 0.01, 0.1, 1000
# Keyed by strong convexity. Theorem 6 requires a million steps at 256 rows.
RISK_ROW_COUNTS = {False: (16, 32, 64, 128, 256), True: (16, 64, 256, 1024, 4096, 16384, 65536)}


class Case(NamedTuple):
    strongly_convex: bool
    levels: int
    n: int
    repeats: int

    def create_population(self) -> Bowl:
        return Bowl(self.levels, strongly_convex=self.strongly_convex)


class Comparison(NamedTuple):
    # One study per dataset and, for single-level problems, the same study with SGD.
    studies: list[Stability]
    sgd: Stability | None
    measured_error_bound: theory.Bound
    lemma_bound: theory.Bound


def compare_stability(case: Case) -> Comparison:
    population = case.create_population()
    problem = population.sample(case.n)
    corner = np.sign(population.optimum)
    # The corner opposite the optimum has the largest gradients, and the optimum the smallest
    # curvature.
    points = [-corner, 0 * corner, population.optimum, corner]
    constants = theory.estimate_constants(problem, points, rows=case.n)
    if not case.strongly_convex:
        constants = replace(constants, strong_convexity=0.0)
    # The radius that each theorem assumes: L_g for COVER, and L_f for the others.
    lipschitz = np.asarray(constants.lipschitz)
    method_type = get_analysed_method(case.levels)
    method = method_type(
        STEP_SIZE, BETA, 1, radius=lipschitz[0] if method_type is COVER else lipschitz.max()
    )

    def measure_stability(method: Method, dataset_index: int) -> Stability:
        return stability(
            population,
            method,
            n=case.n,
            dataset=dataset_index,
            rows=min(case.n, 64),
            steps=STEP_COUNT,
            repeats=case.repeats,
            progress=False,
            threads=1,
        )

    errors = estimator_error(
        problem, method, steps=STEP_COUNT, every=5, repeats=case.repeats, progress=False, threads=1
    )
    return Comparison(
        [measure_stability(method, dataset_index) for dataset_index in range(case.levels)],
        measure_stability(SGD(STEP_SIZE, 1), 0) if method_type is STORM else None,
        theory.stability_bound(
            problem, method, steps=STEP_COUNT, constants=constants, errors=errors
        ),
        theory.stability_bound(problem, method, steps=STEP_COUNT, constants=constants),
    )


def compute_risk_terms(case: Case) -> Floats:
    """Return the three terms of the excess risk for each repeat, under the theorem's schedule."""
    population = case.create_population()
    if case.strongly_convex:
        schedule = theory.strongly_convex_schedule(case.n, population.strong_convexity)
    else:
        schedule = theory.convex_schedule(case.n)
    return excess_risk(
        population,
        schedule.method(case.levels),
        n=case.n,
        at=[schedule.steps],
        repeats=case.repeats,
        progress=False,
        threads=1,
        **schedule.arguments,
    ).terms
