"""Models of 50 to 10,000 variables whose optimum has a closed form or a direct method."""

from __future__ import annotations

import numpy as np
from scipy import optimize, sparse, special
from scipy.sparse.linalg import spsolve

from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, define_case


def generate_entropy_case(rng, count):
    costs = choose_option(rng, 1, 30) * rng.standard_normal(count)
    return define_case(
        lambda m, d, w: w @ costs + w @ np.log(w),
        Block(count, "simplex", lower=0.0, unit=1 / count),
        optimum=special.softmax(-costs),
    )


def generate_root_utility_case(rng, count):
    gains = np.exp(choose_option(rng, 1, 3) * rng.standard_normal(count))
    return define_case(
        lambda m, d, w: -(np.sqrt(w) @ gains),
        Block(count, "simplex", lower=0.0, unit=1 / count),
        optimum=gains**2 / (gains @ gains),
    )


def generate_water_filling_case(rng, count):
    noise = np.exp(choose_option(rng, 1, 4) * rng.standard_normal(count)) / count
    simplex = Block(count, "simplex", lower=0.0, unit=1 / count)
    level = np.min((1 + np.cumsum(np.sort(noise))) / np.arange(1, count + 1))
    return define_case(
        lambda m, d, w: -m.sum(np.log1p(w / noise)), simplex, optimum=np.maximum(level - noise, 0)
    )


def generate_smoother_case(rng, count):
    """A Whittaker smoother of second differences, with a fraction of the points observed."""
    signal = np.sin(np.linspace(0, 9, count)) + 0.2 * rng.standard_normal(count)
    mask = 1.0 * (np.arange(count) % choose_option(rng, 1, 20) == 0)
    penalty = draw_log_uniform(rng, 1, 1e8)
    differences = sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(count - 2, count))
    system = sparse.diags_array(mask) + penalty * differences.T @ differences
    return define_case(
        lambda m, d, w: (
            (w - signal) ** 2 @ mask + penalty * m.sum((w[2:] - 2 * w[1:-1] + w[:-2]) ** 2)
        ),
        Block(count),
        optimum=spsolve(system.tocsc(), mask * signal),
        description=f"penalty={penalty:.0e} observed={mask.mean():.2f}",
    )


def generate_total_variation_case(rng, count):
    """On a sorted signal, the solution is an isotonic fit after shifting both end points."""
    signal = np.sort(rng.standard_normal(count))
    penalty = count * draw_log_uniform(rng, 1e-3, 0.3)
    shifted = signal + penalty * np.r_[1, np.zeros(count - 2), -1]
    return define_case(
        lambda m, d, w: m.sum((w - signal) ** 2) / 2 + penalty * m.sum(m.abs(w[1:] - w[:-1])),
        Block(count),
        optimum=optimize.isotonic_regression(shifted).x,
    )


def generate_isotonic_case(rng, count):
    """The penalty exceeds every multiplier of the order constraints, so it is exact."""
    signal = np.linspace(0, 3, count) + rng.standard_normal(count)
    return define_case(
        lambda m, d, w: m.sum((w - signal) ** 2) / 2 + count * m.sum(m.maximum(w[:-1] - w[1:], 0)),
        Block(count),
        optimum=optimize.isotonic_regression(signal).x,
    )


def generate_group_shrinkage_case(rng, count):
    signal, penalty = rng.standard_normal((count // 5, 5)), rng.uniform(1, 3)
    factors = np.maximum(1 - penalty / np.linalg.norm(signal, axis=1, keepdims=True), 0)
    return define_case(
        lambda m, d, w: ((w - signal) ** 2).sum() / 2 + penalty * m.sum(m.norm2(w, axis=1)),
        Block(signal.shape),
        optimum=(factors * signal).ravel(),
    )


def generate_minimax_case(rng, count):
    costs = np.exp(rng.standard_normal(count))
    return define_case(
        lambda m, d, w: m.max(costs * w),
        Block(count, "simplex", lower=0.0, unit=1 / count),
        optimum=1 / costs / np.sum(1 / costs),
    )


def generate_ellipsoid_case(rng, count):
    """A diagonal quadratic on a ball, solved by its secular equation."""
    curvatures = 10 ** (choose_option(rng, 1, 4) * rng.uniform(-1, 1, count))
    center = rng.standard_normal(count)
    optimum = curvatures * center / (curvatures + draw_log_uniform(rng, 1e-4, 10))
    return define_case(
        lambda m, d, w: (w - center) ** 2 @ curvatures,
        Block(count, "ball", size=np.linalg.norm(optimum)),
        optimum=optimum,
    )


def generate_low_rank_case(rng, count):
    """Every local minimum of the factorisation is global, and the default start is a saddle."""
    matrix = rng.standard_normal((count // 10, 8)) * choose_option(rng, 0.9, 0.3) ** np.arange(8)
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    return define_case(
        lambda m, d, u, v: ((u @ v - matrix) ** 2).sum(),
        *(Block((len(matrix), 4)), Block((4, 8))),
        optimum=np.r_[(left * singular_values)[:, :4].ravel(), right[:4].ravel()],
    )


def generate_double_well_case(rng, count):
    """The default start is optimal in all entries but one, where it is a maximum."""
    curvatures = 10 ** rng.uniform(-2, 2, count)
    curvatures[count // 3] = -draw_log_uniform(rng, 1e-2, 1)
    return define_case(
        lambda m, d, w: w**2 @ curvatures + m.sum(w**4),
        Block(count),
        optimum=np.sqrt(np.maximum(-curvatures / 2, 0)),
    )


def generate_quantile_table_case(rng, count):
    """One median for each category."""
    targets = rng.standard_t(2, (count, 5)) + 3 * rng.standard_normal((count, 1))
    return define_case(
        lambda m, d, w: m.mean(m.abs(w[d["g"]] - d["y"])),
        Block(count),
        datasets=({"g": np.repeat(np.arange(count), 5), "y": targets.ravel()},),
        optimum=np.median(targets, axis=1),
    )


def generate_rate_table_case(rng, count):
    """One Poisson rate for each category, over many orders of magnitude."""
    counts = 1.0 + rng.poisson(np.exp(3 * rng.standard_normal((count, 1))), (count, 4))
    return define_case(
        lambda m, d, w: m.mean(np.exp(w[d["g"]]) - d["y"] * w[d["g"]]),
        Block(count),
        datasets=({"g": np.repeat(np.arange(count), 4), "y": counts.ravel()},),
        optimum=np.log(counts.mean(axis=1)),
    )


GENERATORS = {
    "entropy": generate_entropy_case,
    "root_utility": generate_root_utility_case,
    "water_filling": generate_water_filling_case,
    "smoother": generate_smoother_case,
    "total_variation": generate_total_variation_case,
    "isotonic": generate_isotonic_case,
    "group_shrinkage": generate_group_shrinkage_case,
    "minimax": generate_minimax_case,
    "ellipsoid": generate_ellipsoid_case,
    "low_rank": generate_low_rank_case,
    "double_well": generate_double_well_case,
    "quantile_table": generate_quantile_table_case,
    "rate_table": generate_rate_table_case,
}


def generate_high_dimensional_models(rng):
    count = choose_option(rng, 50, 200, 200, 1000, 10_000)
    return {f"{name}({count})": generate(rng, count) for name, generate in GENERATORS.items()}
