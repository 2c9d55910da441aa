"""Estimates a problem's constants from evaluations at a few points."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .._backends.cpu import CPU_BACKEND, as_cpu_model
from .._backends.extension import (
    Diverged,
    evaluate_levels,
    resolve_thread_count,
)
from .._ir.program import Program
from .._methods.named import MAX_BATCH_SIZE, SGD, Method
from .._modeling.dataset import Dataset
from .._optimize.minimize import minimize
from .._optimize.settings import build_engine_settings, get_initial_point
from .._problem.compiled import CompiledProblem
from .._problem.offsets import compute_log_scales, get_state_indices
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .._utils.formatting import format_value
from .._utils.types import Floats, Ints
from .._utils.validation import check_integer
from ._constants import Constants

_POINT_COUNT = 8
# The sample size for estimating the input of each level.
_INPUT_SAMPLE_SIZE = 4096
# Up to this dimension the full Hessian is computed. Above it, Lanczos iteration estimates the
# extreme eigenvalues.
_MAX_DENSE_HESSIAN_SIZE = 50
_LANCZOS_STEPS = 20
# Curvature below this fraction of the maximum is finite-difference error.
_CURVATURE_TOLERANCE = 1e-6
_NOT_FINITE_MESSAGE = (
    "a level or its Jacobian is not finite at or near an element of points, so its constants "
    "cannot be estimated; pass points at which the objective is smooth"
)


def estimate_constants(
    problem: Problem, points: Sequence[Point] | None = None, *, rows: int = 256, seed: int = 0
) -> Constants:
    """Estimate the theorems' constants at `points`. The result has `estimated` set.

    Each constant is an extremum over the sampled points and rows, so the true constant can only be
    less favourable, and may not exist on an unbounded domain. Jacobians are measured in the
    Frobenius norm, as `radius` is. With more than 50 decision variables, `strong_convexity` is
    never positive.

    Parameters
    ----------
    points
        The evaluation points, which are projected onto the domain. By default the initial point of
        `minimize`, and seven random points within distance 1 of it. Each costs up to 100 exact
        gradients.
    rows
        The maximum number of rows of each dataset to evaluate individually.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"estimate_constants takes a Problem, not {format_value(problem)}")
    compiled = get_compiled(problem).to_backend(CPU_BACKEND)
    rows = check_integer("rows", rows, 1, MAX_BATCH_SIZE)
    rng = np.random.default_rng(check_integer("seed", seed, 0, 2**64 - 1))
    if points is None:
        start = get_initial_point(compiled, None, 1)[: problem.size]
        offsets = rng.standard_normal((_POINT_COUNT - 1, problem.size))
        points = [start, *(start + offsets / np.linalg.norm(offsets, axis=1, keepdims=True))]
    if len(points) == 0 or (problem.size > 1 and np.isscalar(points[0])):
        raise ValueError("points must be a list of one or more points, as in [result.x]")

    min_curvature, max_curvature, evaluation_points = np.inf, 0.0, []
    for point in points:
        x = compiled.append_auxiliary_values(
            compiled.project(compiled.flatten_point(point, "a point")), 1
        )
        curvatures, dominant_direction = _compute_curvatures(compiled, x, rng)
        min_curvature, max_curvature = (
            min(min_curvature, curvatures.min()),
            max(max_curvature, np.abs(curvatures).max()),
        )
        # A nearby point gives a finite-difference estimate of each row's smoothness.
        neighbour = compiled.model.project(x + 1e-3 * _compute_scale(x) * dominant_direction)
        evaluation_points += [x, neighbour]
    if abs(min_curvature) <= _CURVATURE_TOLERANCE * max_curvature or (
        min_curvature > 0 and problem.size > _MAX_DENSE_HESSIAN_SIZE
    ):
        min_curvature = 0.0

    lipschitz, level_smoothness, value_noise, jacobian_noise = _estimate_row_constants(
        compiled, evaluation_points, rows, rng
    )
    return Constants(
        lipschitz,
        max(max_curvature, level_smoothness[0]) if problem.levels == 1 else max_curvature,
        min_curvature,
        level_smoothness,
        value_noise,
        jacobian_noise,
        estimated=True,
    )


def estimate_constants_along_run(
    problem: Problem, method: Method, steps: int, x0: Point | None
) -> Constants:
    """Apply `estimate_constants` to the iterates at step 0 and at geometrically spaced steps."""
    run = minimize(problem, method, x0=x0, steps=0)
    points = [run.x]
    for stop in np.unique(np.geomspace(1, steps, _POINT_COUNT - 1).round()) if steps else ():
        run = minimize(problem, resume=run.state, steps=min(int(stop), steps) - run.steps)
        points.append(run.x)
    return estimate_constants(problem, points)


def _compute_scale(x: Floats) -> float:
    return max(1.0, float(np.linalg.norm(x)))


def _compute_gradient(problem: CompiledProblem, x: Floats) -> Floats:
    return problem.model.evaluate(x, True, resolve_thread_count(None))[1]


def _compute_curvatures(
    problem: CompiledProblem, x: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the Hessian's eigenvalues, or Ritz values, and its dominant eigenvector."""
    h, is_dense = 1e-5 * _compute_scale(x), x.size <= _MAX_DENSE_HESSIAN_SIZE
    basis = np.eye(x.size) if is_dense else np.zeros((_LANCZOS_STEPS, x.size))
    hessian_products = np.zeros_like(basis)
    for i in range(len(basis)):
        if not is_dense:
            direction = hessian_products[i - 1]
            # A small random perturbation avoids breakdown when the Krylov subspace is exhausted.
            direction = direction + rng.normal(0, 1e-8 * np.abs(direction).max() or 1, x.size)
            for _ in range(2):
                direction -= basis.T @ (basis @ direction)
            basis[i] = direction / np.linalg.norm(direction)
        forward_gradient, backward_gradient = (
            _check_finite(_compute_gradient(problem, x + s * basis[i])) for s in (h, -h)
        )
        hessian_products[i] = (forward_gradient - backward_gradient) / (2 * h)
    hessian = basis @ hessian_products.T
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return values, vectors[:, np.abs(values).argmax()] @ basis


def _estimate_row_constants(
    problem: CompiledProblem, points: list[Floats], max_row_count: int, rng: np.random.Generator
) -> Floats:
    """Return a (4, levels) array: Lipschitz constant, smoothness, value noise, Jacobian noise."""
    model = as_cpu_model(problem.model)
    program, streams = problem.program, problem.streams
    inputs = [[_sample_rows(stream.dataset, _INPUT_SAMPLE_SIZE, rng)] for stream in streams]
    settings, _ = build_engine_settings(problem, SGD(1, 1), steps=0, indices=inputs)
    try:
        runs = (problem.backend.create_run(problem.model, settings, 1, x) for x in points)
        states = np.array([run.create_snapshot()[0] for run in runs])
    except Diverged:
        raise ValueError(_NOT_FINITE_MESSAGE) from None
    sampled_indices = [_sample_rows(stream.dataset, max_row_count, rng) for stream in streams]
    row_counts = [1] * problem.level_count
    for stream, indices in zip(streams, sampled_indices, strict=True):
        row_counts[stream.level - 1] = max(row_counts[stream.level - 1], len(indices))

    with np.errstate(over="ignore", invalid="ignore"):
        scales = np.exp([compute_log_scales(program, state) for state in states])
        levels = [
            _LevelAccumulator(program, k, states * scales) for k in range(problem.level_count)
        ]
        for i in range(max(row_counts)):
            row = [indices[[i % len(indices)]] for indices in sampled_indices]
            outputs = scales * [evaluate_levels(model, s, row, True, 1) for s in states]
            for level, row_count in zip(levels, row_counts, strict=True):
                if i < row_count:
                    level.add_sample(outputs)
        return _check_finite(np.array([level.compute_constants() for level in levels]).T)


def _sample_rows(dataset: Dataset, max_row_count: int, rng: np.random.Generator) -> Ints:
    if dataset.weights is not None:
        return rng.choice(len(dataset), max_row_count, p=dataset.weights)
    return rng.choice(len(dataset), min(max_row_count, len(dataset)), replace=False)


class _LevelAccumulator:
    """Accumulates one level's constants, one row at a time, from its outputs at every point."""

    def __init__(self, program: Program, k: int, states: Floats) -> None:
        level = program.levels[k]
        self._value_indices = get_state_indices(program, level.values)
        self._jacobian_indices = get_state_indices(program, level.jacobians)
        # An earlier value that a later level reads passes through this level with derivative 1.
        first_value_index = self._value_indices.min()
        self._has_pass_through = any(
            (later_level.columns < first_value_index).any()
            for later_level in program.levels[k + 1 :]
        )
        inputs = states[:, np.unique(level.columns)]
        distances = np.array([np.linalg.norm(b - a) for a, b in pairwise(inputs)])
        self._distances = np.where(
            distances > 1e-9 * np.linalg.norm(inputs[1:], axis=1), distances, np.inf
        )
        self._max_norm = self._max_smoothness = 0.0
        self._variances = _RunningVariance(), _RunningVariance()

    def add_sample(self, outputs: Floats) -> None:
        values, jacobians = outputs[:, self._value_indices], outputs[:, self._jacobian_indices]
        changes = np.linalg.norm(np.diff(jacobians, axis=0), axis=1)
        self._max_norm = np.linalg.norm(jacobians, axis=1).max(initial=self._max_norm)
        self._max_smoothness = (changes / self._distances).max(initial=self._max_smoothness)
        for variance, sample in zip(self._variances, (values, jacobians), strict=True):
            variance.add_sample(sample)

    def compute_constants(self) -> list[float]:
        noises = (variance.compute_max_std() for variance in self._variances)
        return [
            np.hypot(self._max_norm, float(self._has_pass_through)),
            self._max_smoothness,
            *noises,
        ]


class _RunningVariance:
    """Welford's running variance of vectors, at each point."""

    def __init__(self) -> None:
        self._count, self._mean, self._squared_deviations = 0, np.zeros(()), np.zeros(())

    def add_sample(self, sample: Floats) -> None:
        self._count += 1
        delta = sample - self._mean
        self._mean = self._mean + delta / self._count
        self._squared_deviations = self._squared_deviations + (delta * (sample - self._mean)).sum(
            axis=1
        )

    def compute_max_std(self) -> float:
        return float(np.sqrt(np.abs(self._squared_deviations).max() / self._count))


def _check_finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise ValueError(_NOT_FINITE_MESSAGE)
    return values
