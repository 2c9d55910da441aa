"""The recursions: Algorithms 1 to 3 of Pan et al. (2024), SARAH-Compositional and the baselines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._methods.named import SARAHC, Method, Schedule
from .._modeling.domains import Domain
from ..schedules import Adaptive, PowerDecay
from .levels import Array, Batch, Level
from .projections import Prox, build_prox
from .sampling import BatchSampler, Indices


class Estimate(NamedTuple):
    """One level's estimators, and the input at which they were last updated."""

    level_input: Array
    u: Array
    v: Array


class Iterate(NamedTuple):
    x: Array
    eta: float  # The step size that produced x.
    estimates: list[Estimate]


# An update rule takes the batch value at the new input, the previous estimate, a function that
# evaluates the same batch at the previous input, and beta. It returns the new estimate.
type UpdateRule = Callable[[Array, Array, Callable[[], Array], float], Array]


def apply_minibatch(
    batch_value: Array, previous: Array, evaluate_previous: Callable[[], Array], beta: float
) -> Array:
    return batch_value


def apply_moving_average(
    batch_value: Array, previous: Array, evaluate_previous: Callable[[], Array], beta: float
) -> Array:
    return beta * batch_value + (1 - beta) * previous


def apply_recursive_momentum(
    batch_value: Array, previous: Array, evaluate_previous: Callable[[], Array], beta: float
) -> Array:
    return batch_value + (1 - beta) * (previous - evaluate_previous())


# The update rules for a level's value and for its Jacobian, by method name.
UPDATE_RULES: dict[str, tuple[UpdateRule, UpdateRule]] = {
    "storm": (apply_recursive_momentum, apply_recursive_momentum),
    "cover": (apply_recursive_momentum, apply_recursive_momentum),
    "svmr": (apply_recursive_momentum, apply_recursive_momentum),
    "sarahc": (apply_recursive_momentum, apply_recursive_momentum),
    "sgd": (apply_minibatch, apply_minibatch),
    "scgd": (apply_moving_average, apply_minibatch),
    "scsc": (apply_recursive_momentum, apply_minibatch),
    "nasa": (apply_moving_average, apply_minibatch),
}


def update_level(
    level: Level,
    method: Method,
    previous: Estimate | None,
    level_input: Array,
    batches: Sequence[Batch],
    beta: float,
) -> Estimate:
    """Update one level's estimators, evaluating one batch at the new and the previous input."""
    u, v = level.f(level_input, batches), level.df(level_input, batches)
    if len(u) != len(v):
        raise ValueError(f"a level has {len(u)} values but {len(v)} rows in its Jacobian")
    if previous is not None:
        value_rule, jacobian_rule = UPDATE_RULES[method.name]
        u = value_rule(u, previous.u, lambda: level.f(previous.level_input, batches), beta)
        v = jacobian_rule(v, previous.v, lambda: level.df(previous.level_input, batches), beta)
    return Estimate(level_input, u, v)


def update_levels(
    levels: Sequence[Level],
    method: Method,
    previous: Sequence[Estimate | None],
    x: Array,
    batches: Sequence[Sequence[Batch]],
    beta: float,
) -> list[Estimate]:
    """Update the estimators of every level, innermost first. STORM is SVMR with one level."""
    level_input, estimates = x, []
    for k, level in enumerate(levels):
        previous_estimate = previous[k] if is_tracked(method, k) else None
        estimates.append(
            update_level(level, method, previous_estimate, level_input, batches[k], beta)
        )
        level_input = level.output(level_input, estimates[-1].u)
    return clip_jacobians(levels, method, estimates)


def is_tracked(method: Method, level_index: int) -> bool:
    """COVER's outer level has no estimator and is not clipped."""
    return not (method.name == "cover" and level_index == 1)


def clip_jacobians(
    levels: Sequence[Level], method: Method, estimates: list[Estimate]
) -> list[Estimate]:
    """Scale each Jacobian whose norm exceeds the method's radius down to that."""
    clipped, radius = list(estimates), method.radius
    for k, (level, estimate) in enumerate(zip(levels, estimates, strict=True)):
        if (
            radius is not None
            and is_tracked(method, k)
            and (norm := level.norm(*estimate)) > radius
        ):
            clipped[k] = estimate._replace(v=estimate.v * (radius / norm))
    return clipped


def compute_exact_estimates(levels: Sequence[Level], x: Array) -> list[Estimate]:
    """Return every level's value and Jacobian on all rows."""
    estimates, level_input = [], x
    for level in levels:
        u, v = level.exact(level.f, level_input), level.exact(level.df, level_input)
        estimates.append(Estimate(level_input, u, v))
        level_input = level.output(level_input, u)
    return estimates


def compute_gradient(levels: Sequence[Level], estimates: Sequence[Estimate]) -> Array:
    """Return the chain-rule product vᴷ ⋯ v¹."""
    product = np.ones(1)
    if (output_size := levels[-1].passes + len(estimates[-1].u)) != 1:
        raise ValueError(f"the last level must output a scalar, not {output_size} values")
    for level, estimate in zip(reversed(levels), reversed(estimates), strict=True):
        product = level.pull_back(product, estimate.v)
    return product


def iterate_momentum(
    levels: Sequence[Level],
    method: Method,
    x: Array,
    prox: Prox,
    sampler: BatchSampler,
    starts_from_all_rows: bool,
) -> Iterator[Iterate]:
    """Yield the iterates of any method except SARAH-Compositional."""
    batches = sampler.sample_batches(0, method.start_batch)
    if starts_from_all_rows:
        estimates = clip_jacobians(levels, method, compute_exact_estimates(levels, x))
    else:
        estimates = update_levels(levels, method, [None] * len(levels), x, batches, 1.0)
    direction, squared_norm_sum = compute_gradient(levels, estimates), 0.0
    for t in itertools.count(1):
        if isinstance(method.step, Adaptive):
            squared_norm_sum += float(np.sum(levels[0].df(x, batches[0]) ** 2))
            eta = method.step.k / (method.step.w + squared_norm_sum) ** (1 / 3)
        else:
            eta = evaluate_schedule("step", method.step, t)
        if isinstance(method.beta, Adaptive):
            beta = min(1.0, method.beta.c * eta**2)
        else:
            beta = evaluate_schedule("beta", method.beta, t)

        proximal_point = prox(x - eta * direction, eta)
        x = beta * proximal_point + (1 - beta) * x if method.name == "nasa" else proximal_point
        batches = sampler.sample_batches(t, math.ceil(evaluate_schedule("batch", method.batch, t)))
        estimates = update_levels(levels, method, estimates, x, batches, beta)
        product = compute_gradient(levels, estimates)
        direction = beta * product + (1 - beta) * direction if method.name == "nasa" else product
        yield Iterate(x, eta, estimates)


def iterate_sarah(
    levels: Sequence[Level], method: SARAHC, x: Array, prox: Prox, sampler: BatchSampler
) -> Iterator[Iterate]:
    """Yield the iterates of SARAH-Compositional, with inner level g and outer level f."""
    g, f = levels

    def append_outer_estimate(inner: Estimate, batches: Sequence[Batch] | None) -> list[Estimate]:
        level_input = g.output(inner.level_input, inner.u)
        if batches is None:
            return [
                inner,
                Estimate(level_input, f.exact(f.f, level_input), f.exact(f.df, level_input)),
            ]
        return [inner, update_level(f, method, None, level_input, batches, 0.0)]

    def refresh_estimates(t: int) -> list[Estimate]:
        if not isinstance(method.refresh, tuple):
            return append_outer_estimate(Estimate(x, g.exact(g.f, x), g.exact(g.df, x)), None)
        # The value and the Jacobian each use a prefix of the same sample.
        value_size, jacobian_size, outer_size = method.refresh
        batches = sampler.sample_batches(t, max(value_size, jacobian_size))[0]
        value_batches, jacobian_batches = (
            [batch if value_size == jacobian_size else batch[:size] for batch in batches]
            for size in (value_size, jacobian_size)
        )
        return append_outer_estimate(
            Estimate(x, g.f(x, value_batches), g.df(x, jacobian_batches)),
            sampler.sample_batches(t, outer_size)[1],
        )

    estimates = refresh_estimates(0)
    direction = compute_gradient(levels, estimates)
    for t in itertools.count(1):
        eta = evaluate_schedule("step", method.step, t)
        x = prox(x - eta * direction, eta)
        if t % method.period == 0:
            estimates = refresh_estimates(t)
            direction = compute_gradient(levels, estimates)
        else:
            batches, outer_batches = sampler.sample_batches(
                t, math.ceil(evaluate_schedule("batch", method.batch, t))
            )
            previous_estimates = append_outer_estimate(estimates[0], outer_batches)
            estimates = append_outer_estimate(
                update_level(g, method, estimates[0], x, batches, 0.0), outer_batches
            )
            direction = (
                direction
                + compute_gradient(levels, estimates)
                - compute_gradient(levels, previous_estimates)
            )
        yield Iterate(x, eta, estimates)


def generate_iterates(
    levels: Sequence[Level],
    method: Method,
    x0: Array,
    *,
    seed: int = 0,
    indices: Indices | None = None,
    domain: Domain | Prox | None = None,
    starts_from_all_rows: bool = False,
) -> Iterator[Iterate]:
    """Yield the infinite sequence x_1, x_2, …"""
    prox, sampler = build_prox(domain, len(x0)), BatchSampler(levels, seed, indices)
    if isinstance(method, SARAHC):
        return iterate_sarah(levels, method, x0, prox, sampler)
    return iterate_momentum(levels, method, x0, prox, sampler, starts_from_all_rows)


def evaluate_schedule(name: str, schedule: Schedule, t: int) -> float:
    """Return the value of `schedule` at step t = 1, 2, …"""
    if isinstance(schedule, PowerDecay):
        return float(schedule.initial * (1 + (t - 1) / schedule.offset) ** -schedule.power)
    if isinstance(schedule, tuple):
        if t > len(schedule):
            raise ValueError(f"{name} has {len(schedule)} elements, too few for step {t}")
        return float(schedule[t - 1])
    assert isinstance(schedule, int | float)
    return schedule
