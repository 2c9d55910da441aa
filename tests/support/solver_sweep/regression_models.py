"""Small regressions: likelihoods, nonsmooth terms, and grouped or weighted rows."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import special

from tests.support.solver_sweep.data import choose_option, draw_log_uniform, draw_regression
from tests.support.solver_sweep.formula import Block, define_case


def generate_likelihood_models(rng):
    features, weights, units = draw_regression(rng)
    row_count, count = features.shape
    scores, sigma = features @ weights, draw_log_uniform(rng, 1e-3, 1e3)
    level = choose_option(rng, 0, 0, 5, 12)
    columns = {
        "x": features,
        "y": sigma * (scores + rng.standard_t(5, row_count)),
        "t": np.exp(scores + level) * rng.weibull(rng.uniform(0.7, 4), row_count),
        "count": rng.negative_binomial(3, 3 / (3 + np.exp(scores + level))).astype(float),
        "event": 1.0 * (rng.random(row_count) < 0.7),
    }
    description = f"{row_count}x{count} sigma={sigma:.0e} level={level}"
    define = partial(define_case, datasets=(columns,), description=description)
    location, coefficients = Block(count, unit=sigma * units), Block(count, unit=units)
    scale = Block(lower=choose_option(rng, 1e-12, 1e-6), unit=sigma)
    start = np.r_[level, np.zeros(count - 1)]
    scale_start = np.r_[np.zeros(count), 2 * sigma]
    solution = np.linalg.lstsq(features, columns["y"])[0]
    deviation = np.std(features @ solution - columns["y"])

    def compute_error(d, w):
        return d["x"] @ w - d["y"]

    def compute_gaussian(m, d, w, s):
        return m.mean(compute_error(d, w) ** 2 / (2 * s**2) + np.log(s))

    def compute_weibull(m, d, w, k):
        z = k * (np.log(d["t"]) - d["x"] @ w)
        return m.mean(np.exp(z) - d["event"] * (z + np.log(k)))

    def compute_weibull_power(m, d, a, k):
        return m.mean((d["t"] / a) ** k - np.log(k / a) - (k - 1) * np.log(d["t"] / a))

    return {
        "gaussian_scale": define(
            compute_gaussian, location, scale, optimum=np.r_[solution, deviation]
        ),
        "gaussian_log_scale": define(
            lambda m, d, w, s: compute_gaussian(m, d, w, np.exp(s)),
            *(location, Block()),
            optimum=np.r_[solution, np.log(deviation)],
        ),
        "gaussian_variance": define(
            lambda m, d, w, v: m.mean(compute_error(d, w) ** 2) / v + np.log(v),
            *(location, Block(lower=1e-12, unit=sigma**2)),
            optimum=np.r_[solution, deviation**2],
        ),
        "gaussian_precision": define(
            lambda m, d, w, p: m.mean((d["x"] @ w - p * d["y"]) ** 2) / 2 - np.log(p),
            *(coefficients, Block(lower=1e-12, unit=1 / sigma)),
            optimum=np.r_[solution, 1] / deviation,
        ),
        "profile": define(
            lambda m, d, w: np.log(m.mean(compute_error(d, w) ** 2)), location, optimum=solution
        ),
        "heteroscedastic": define(
            lambda m, d, w, v: m.mean(
                compute_error(d, w) ** 2 * np.exp(-(d["x"] @ v)) + d["x"] @ v
            ),
            *(location, coefficients),
            is_local=True,
        ),
        "student": define(
            lambda m, d, w, s: (
                m.mean(2.5 * np.log1p((compute_error(d, w) / s) ** 2 / 4)) + np.log(s)
            ),
            *(location, scale),
            is_local=True,
        ),
        "laplace": define(
            lambda m, d, w, s: m.mean(m.abs(compute_error(d, w) / s)) + np.log(s),
            *(location, scale),
            interior_point=scale_start,
            is_smooth=False,
        ),
        "concomitant_huber": define(
            lambda m, d, w, s: s * (0.3 + m.mean(m.huber(compute_error(d, w) / s, delta=1.35))),
            *(location, scale),
            interior_point=scale_start,
        ),
        "gamma": define(
            lambda m, d, w: m.mean(d["t"] * np.exp(-(d["x"] @ w)) + d["x"] @ w),
            coefficients,
            interior_point=start,
        ),
        "tweedie": define(
            lambda m, d, w: m.mean(d["count"] * np.exp(-(d["x"] @ w) / 2) + np.exp(d["x"] @ w / 2)),
            coefficients,
            interior_point=start,
        ),
        "negative_binomial": define(
            lambda m, d, w: m.mean(
                (d["count"] + 3) * np.log(3 + np.exp(d["x"] @ w)) - d["count"] * (d["x"] @ w)
            ),
            coefficients,
            interior_point=start,
        ),
        "weibull": define(
            compute_weibull,
            *(coefficients, Block(lower=1e-6)),
            interior_point=np.r_[start, 1],
        ),
        "weibull_power": define(
            compute_weibull_power,
            *(Block(lower=1e-6, unit=columns["t"].mean()), Block(lower=1e-6)),
            interior_point=np.r_[columns["t"].mean(), 1],
        ),
        "identity_poisson": define(
            lambda m, d, w: m.mean(d["x"] ** 2 @ w - d["count"] * np.log(d["x"] ** 2 @ w)),
            Block(count, lower=0.0, unit=np.exp(level) * units**2),
            x0=np.ones(count),
        ),
    }


def generate_nonsmooth_models(rng):
    features, weights, units = draw_regression(rng)
    row_count, count = features.shape
    features, weights = features * units, weights / units
    columns = {"x": features, "y": features @ weights + rng.standard_t(3, row_count) / 2}
    columns["label"] = np.digitize(columns["y"], np.quantile(columns["y"], [0.3, 0.7]))
    columns["sign"] = np.where(columns["y"] > np.median(columns["y"]), 1.0, -1.0)
    columns["group"] = np.arange(row_count) % 5
    penalty, power = draw_log_uniform(rng, 1e-3, 1), choose_option(rng, 1.1, 1.5, 3, 8)
    signal = np.repeat(rng.standard_normal(4), 4) + 0.3 * rng.standard_normal(16)
    matrix, targets, points = features[:30], columns["y"][:30], features[:9, 1:]
    description = f"{row_count}x{count} penalty={penalty:.1e} power={power}"
    define = partial(define_case, datasets=(columns,), description=description, is_smooth=False)
    vector = Block(count)

    def compute_error(d, w):
        return d["x"] @ w - d["y"]

    def compute_mse(m, d, w):
        return m.mean(compute_error(d, w) ** 2)

    def compute_multiclass_hinge(m, d, w):
        scores, margins = d["x"] @ np.eye(count, 4) @ w, m.stack(1 - np.eye(3))[d["label"]]
        return (
            m.mean(m.max(scores + margins) - m.select(scores, d["label"])) + penalty * (w**2).sum()
        )

    return {
        "p_loss": define(lambda m, d, w: m.mean(m.abs(compute_error(d, w)) ** power), vector),
        "p_norm_loss": define(
            lambda m, d, w: m.mean(m.abs(compute_error(d, w)) ** power) ** (1 / power), vector
        ),
        "p_norm_penalty": define(
            lambda m, d, w: (
                compute_mse(m, d, w) + penalty * m.sum(m.abs(w) ** power) ** (1 / power)
            ),
            vector,
        ),
        "bridge": define(
            lambda m, d, w: compute_mse(m, d, w) + penalty * m.sum(m.abs(w) ** power), vector
        ),
        "max_penalty": define(
            lambda m, d, w: compute_mse(m, d, w) + penalty * m.max(m.abs(w)), vector
        ),
        "chebyshev": define(
            lambda m, d, w: m.max(m.abs(matrix @ w - targets)), vector, datasets=()
        ),
        "matrix_game": define(
            lambda m, d, w: m.max(matrix @ w), Block(count, "simplex", lower=0.0), datasets=()
        ),
        "geometric_median": define(
            lambda m, d, w: m.sum(m.norm2(points - w, axis=1)), Block(count - 1), datasets=()
        ),
        "worst_group": define(
            lambda m, d, w: m.max(m.mean(compute_error(d, w) ** 2, by=d["group"])), vector
        ),
        "insensitive": define(
            lambda m, d, w: (
                m.mean(m.maximum(m.abs(compute_error(d, w)) - 0.3, 0)) + penalty * (w @ w)
            ),
            vector,
        ),
        "elastic_hinge": define(
            lambda m, d, w: (
                m.mean(m.maximum(1 - d["sign"] * (d["x"] @ w), 0))
                + penalty / 5 * (m.norm1(w) + w @ w)
            ),
            vector,
        ),
        "multiclass_hinge": define(compute_multiclass_hinge, Block((4, 3))),
        "total_variation": define(
            lambda m, d, w: m.sum((w - signal) ** 2) + 5 * penalty * m.sum(m.abs(w[1:] - w[:-1])),
            Block(16),
            datasets=(),
        ),
        "trend_filter": define(
            lambda m, d, w: (
                m.sum((w - signal) ** 2) + 5 * penalty * m.sum(m.abs(w[2:] - 2 * w[1:-1] + w[:-2]))
            ),
            Block(16),
            datasets=(),
        ),
        "fused_lasso": define(
            lambda m, d, w: (
                compute_mse(m, d, w) + penalty * m.sum(m.abs(w[1:] - w[:-1])) + penalty * m.norm1(w)
            ),
            vector,
        ),
        "overlapping_groups": define(
            lambda m, d, w: compute_mse(m, d, w) + penalty * (m.norm2(w[:3]) + m.norm2(w[2:])),
            vector,
        ),
        "sparse_groups": define(
            lambda m, d, w: (
                compute_mse(m, d, w) + penalty * (m.norm2(w[:2]) + m.norm2(w[2:]) + m.norm1(w) / 2)
            ),
            vector,
        ),
        "root_lasso": define(
            lambda m, d, w: np.sqrt(compute_mse(m, d, w)) + penalty * m.norm1(w), vector
        ),
        "exact_penalty": define(
            lambda m, d, w: (
                compute_mse(m, d, w) + 1e3 * (m.abs(m.sum(w) - 1) + m.maximum(w[0] - w[1], 0))
            ),
            vector,
        ),
        "squared_l1": define(
            lambda m, d, w: compute_mse(m, d, w) + penalty * m.sum(m.abs(w)) ** 2, vector
        ),
    }


def generate_structured_models(rng):
    features, weights, units = draw_regression(rng)
    row_count, count = features.shape
    noise = rng.standard_normal(row_count)
    groups = np.r_[np.arange(5), rng.choice(5, row_count - 5, p=rng.dirichlet(np.full(5, 0.5)))]
    targets = features @ weights + noise + rng.standard_normal(5)[groups]
    columns = {"x": features, "y": targets, "g": groups, "h": rng.permutation(row_count) % 4}
    columns["z"] = rng.standard_normal((row_count, count + 2))
    columns["z"][:, :count] += draw_log_uniform(rng, 1e-2, 3) * features * units
    columns["label"] = 1.0 * (rng.random(row_count) < special.expit(targets / 2))
    other = {"u": features[:40] + rng.standard_normal((40, count)) / units}
    row_weights = choose_option(
        rng,
        None,
        np.exp(rng.standard_normal(row_count)),
        np.exp(4 * rng.standard_normal(row_count)),
    )
    penalty = draw_log_uniform(rng, 1e-4, 10)
    description = f"{row_count}x{count} weighted={row_weights is not None} penalty={penalty:.1e}"
    define = partial(define_case, datasets=(columns,), description=description)
    define_weighted = partial(define, row_weights=row_weights)
    vector = Block(count, unit=units)

    def compute_error(d, w):
        return d["x"] @ w - d["y"]

    def compute_logistic(m, d, w):
        return m.softplus(d["x"] @ w) - d["label"] * (d["x"] @ w) + 1e-4 * m.sum((w / units) ** 2)

    def compute_within_variance(m, d, w):
        error = compute_error(d, w)
        return m.mean((error - m.mean(error, by=d["g"])[d["g"]]) ** 2)

    def compute_moment_norm(m, d, w):
        return m.sum(m.mean((d["z"].T * compute_error(d, w)).T) ** 2)

    return {
        "logistic": define_weighted(lambda m, d, w: m.mean(compute_logistic(m, d, w)), vector),
        "median": define_weighted(
            lambda m, d, w: m.mean(m.abs(compute_error(d, w))), vector, is_smooth=False
        ),
        "balanced_groups": define_weighted(
            lambda m, d, w: m.sum(m.mean(compute_logistic(m, d, w), by=d["g"])), vector
        ),
        "within_groups": define_weighted(compute_within_variance, vector),
        "group_parity": define_weighted(
            lambda m, d, w: (
                m.mean(compute_logistic(m, d, w))
                + penalty * m.sum((m.mean(d["x"] @ w, by=d["g"]) - m.mean(d["x"] @ w)) ** 2)
            ),
            vector,
        ),
        "two_way_effects": define_weighted(
            lambda m, d, w, a, b: m.mean((compute_error(d, w) + a[d["g"]] + b[d["h"]]) ** 2),
            *(vector, Block(5), Block(4)),
        ),
        "bradley_terry": define_weighted(
            lambda m, d, a: (
                m.mean(m.softplus((1 - 2 * d["label"]) * (a[d["g"]] - a[d["h"]]))) + 1e-5 * (a @ a)
            ),
            Block(5),
        ),
        "instruments": define_weighted(compute_moment_norm, vector),
        "bellman_residual": define_weighted(
            lambda m, d, v: m.sum(m.mean(d["y"] + 0.99 * v[d["h"]] - v[d["g"]], by=d["g"]) ** 2),
            Block(5, unit=30.0),
        ),
        "mean_alignment": define(
            lambda m, d, w: (
                m.mean(compute_logistic(m, d, w))
                + penalty * (m.mean(d["x"] @ w) - m.mean(d["u"] @ w)) ** 2
            ),
            vector,
            datasets=(columns, other),
        ),
        "density_ratio": define(
            lambda m, d, w: (
                np.log(m.mean(np.exp(d["x"] @ w)))
                - m.mean(d["u"] @ w)
                + penalty * m.sum((w / units) ** 2)
            ),
            vector,
            datasets=(columns, other),
        ),
    }
