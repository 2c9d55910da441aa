"""Non-convex models with concave kinks, plateaus or latent classes. Success must be local."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, define_case


def generate_nonconvex_models(rng):
    row_count, count = round(draw_log_uniform(rng, 60, 400)), int(rng.integers(3, 6))
    features, signal = rng.standard_normal((row_count, count)), rng.standard_normal(count)
    scores, noise = features @ signal, rng.standard_normal(row_count)
    columns = {
        "x": features,
        "y": scores + 0.3 * noise + 8 * (rng.random(row_count) < 0.1),
        "mixed": rng.choice([-1, 1], row_count) * scores + 0.3 * noise,
        "magnitude": np.abs(scores) + 0.1 * noise,
        "sign": np.sign(scores + noise),
        "dose": np.repeat([0, 0.1, 1, 3, 10, 30], row_count)[::6],
        "r": 0.002 + 0.02 * rng.standard_t(5, (row_count, count)),
    }
    columns["response"] = columns["dose"] / (2 + columns["dose"]) + 0.05 * noise
    penalty, spread = draw_log_uniform(rng, 1e-3, 0.3), choose_option(rng, 0, 0, 1, 5)
    description = f"{row_count}x{count} penalty={penalty:.1e} spread={spread}"
    vector, simplex = Block(count), Block(count, "simplex", lower=0.0)

    def define(objective, *blocks, **fields):
        case = define_case(objective, *blocks, datasets=(columns,), is_local=True)
        x0 = spread * rng.standard_normal(sum(block.entry_count for block in blocks))
        defaults = {"x0": case.project_point(x0) if spread else None, "description": description}
        return replace(case, **(defaults | fields))

    define_nonsmooth = partial(define, is_smooth=False)

    def compute_error(d, w):
        return d["x"] @ w - d["y"]

    def compute_mse(m, d, w):
        return m.mean(compute_error(d, w) ** 2)

    def compute_mixed_losses(m, d, u, v):
        return m.stack([(d["x"] @ u - d["mixed"]) ** 2, (d["x"] @ v - d["mixed"]) ** 2])

    def compute_risk_contributions(m, d, w):
        contributions = w * m.mean((d["r"].T * (d["r"] @ w)).T)
        return m.sum((contributions / m.sum(contributions) - 1 / count) ** 2) + 1e-3

    return {
        "regression_mixture": define(
            lambda m, d, u, v: -m.mean(m.logsumexp(-compute_mixed_losses(m, d, u, v))),
            vector,
            vector,
        ),
        "hard_mixture": define_nonsmooth(
            lambda m, d, u, v: -m.mean(m.max(-compute_mixed_losses(m, d, u, v))), vector, vector
        ),
        "negative_tilt": define(
            lambda m, d, w: -np.log(m.mean(np.exp(-((d["x"] @ w - d["mixed"]) ** 2)))), vector
        ),
        "welsch": define(lambda m, d, w: -m.mean(np.exp(-(compute_error(d, w) ** 2))), vector),
        "cauchy": define(lambda m, d, w: m.mean(np.log1p((d["x"] @ w - d["mixed"]) ** 2)), vector),
        "truncated": define_nonsmooth(
            lambda m, d, w: -m.mean(m.maximum(-(compute_error(d, w) ** 2), -4)), vector
        ),
        "sigmoid_loss": define(
            lambda m, d, w: m.mean(1 - np.tanh(d["sign"] * (d["x"] @ w))) + penalty * (w @ w),
            vector,
        ),
        "magnitude_retrieval": define_nonsmooth(
            lambda m, d, w: m.mean((m.abs(d["x"] @ w) - d["magnitude"]) ** 2), vector
        ),
        "relu_unit": define_nonsmooth(
            lambda m, d, w: m.mean((m.maximum(d["x"] @ w, 0) - d["magnitude"]) ** 2), vector
        ),
        "relu_network": define_nonsmooth(
            lambda m, d, w, v: (
                m.mean((m.maximum(d["x"] @ w, 0) @ v - d["magnitude"]) ** 2)
                + 1e-3 * ((w**2).sum() + v @ v)
            ),
            *(Block((count, 2)), Block(2)),
        ),
        "l1_pca": define_nonsmooth(
            lambda m, d, w: -m.mean(m.abs(d["x"] @ w)), Block(count, "ball")
        ),
        "deviation_pca": define_nonsmooth(lambda m, d, w: -m.std(d["x"] @ w), Block(count, "ball")),
        "log_penalty": define_nonsmooth(
            lambda m, d, w: compute_mse(m, d, w) + penalty * m.sum(np.log1p(10 * m.abs(w))), vector
        ),
        "l1_minus_l2": define_nonsmooth(
            lambda m, d, w: compute_mse(m, d, w) + penalty * (m.norm1(w) - m.norm2(w)), vector
        ),
        "trilateration": define_nonsmooth(
            lambda m, d, w: m.mean((m.norm2(d["x"] - w, axis=-1) - 3 - d["magnitude"]) ** 2), vector
        ),
        "sphere_penalty": define_nonsmooth(
            lambda m, d, w: m.var(d["x"] @ w) + 10 * (m.norm2(w) - 1) ** 2, vector
        ),
        "hill": define(
            lambda m, d, a, b: m.mean((1 - 1 / (1 + (d["dose"] / a) ** b) - d["response"]) ** 2),
            *(Block(lower=1e-3), Block(lower=0.1)),
        ),
        "equal_risk": define(compute_risk_contributions, simplex),
        "skewness": define(
            lambda m, d, w: (
                -m.mean((d["r"] @ w - m.mean(d["r"] @ w)) ** 3) / m.var(d["r"] @ w) ** 1.5
            ),
            simplex,
        ),
        "bilinear_simplices": define(lambda m, d, u, v: -(u @ v), simplex, simplex, datasets=()),
        "concave_logsumexp": define(lambda m, d, w: -m.logsumexp(3 * w), simplex, datasets=()),
        "softmax_weights": define(
            lambda m, d, w: m.var(d["r"] @ np.exp(w - m.logsumexp(w))), vector
        ),
        "squared_weights": define(lambda m, d, w: compute_mse(m, d, w**2), vector),
    }
