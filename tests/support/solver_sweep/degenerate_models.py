"""Small models that start at a stationary point, or have no minimiser."""

from __future__ import annotations

from functools import partial

import numpy as np

from tests.support.solver_sweep.data import choose_option, draw_log_uniform, draw_regression
from tests.support.solver_sweep.formula import Block, define_case


def generate_saddle_models(rng):
    """Non-convex models whose default start, or `x0`, is a saddle point or a maximum."""
    row_count, count = round(draw_log_uniform(rng, 50, 400)), int(rng.integers(3, 6))
    features = rng.standard_normal((row_count, count)) * rng.uniform(0.5, 2, count)
    signal, amplitude = rng.standard_normal(count), choose_option(rng, 1, 1, 1e-2, 1e2)
    columns = {
        "x": features,
        "y": amplitude * (np.tanh(features @ signal) + 0.3 * rng.standard_normal(row_count)),
        "intensity": (features @ signal) ** 2 + 0.1 * rng.standard_normal(row_count),
        "z": rng.choice([-2, 2], row_count) + rng.standard_normal(row_count),
        "i": np.arange(row_count) % 4,
        "j": rng.permutation(row_count) % 3,
    }
    matrix = amplitude * rng.standard_normal((count, 4))
    covariance = np.cov(features.T)
    eigenvector = np.linalg.eigh(covariance)[1][:, 0]
    description = f"{row_count}x{count} amplitude={amplitude:g}"
    define = partial(define_case, datasets=(columns,), description=description, is_local=True)
    define_exact = partial(define, datasets=())
    unit, ball = np.sqrt(amplitude), Block(count, "ball")

    def compute_mixture(m, d, means):
        densities = np.exp(-((d["z"] - means[0]) ** 2) / 2) + np.exp(
            -((d["z"] - means[1]) ** 2) / 2
        )
        return -m.mean(np.log(densities))

    def compute_network(m, d, w, v):
        penalty = 1e-3 * (amplitude**2 * (w**2).sum() + v @ v)
        return m.mean((np.tanh(d["x"] @ w) @ v - d["y"]) ** 2) + penalty

    return {
        "factorisation": define_exact(
            lambda m, d, u, v: ((u @ v - matrix) ** 2).sum(),
            *(Block((count, 2), unit=unit), Block((2, 4), unit=unit)),
        ),
        "nonnegative_factorisation": define_exact(
            lambda m, d, u, v: ((u @ v - np.abs(matrix)) ** 2).sum(),
            *(Block((count, 2), lower=0.0, unit=unit), Block((2, 4), lower=0.0, unit=unit)),
        ),
        "symmetric_factorisation": define_exact(
            lambda m, d, u: ((u @ u.T - covariance) ** 2).sum(), Block((count, 2))
        ),
        "embeddings": define(
            lambda m, d, u, v: (
                m.mean((m.sum(u[d["i"]] * v[d["j"]]) - d["y"]) ** 2)
                + 1e-3 * amplitude * ((u**2).sum() + (v**2).sum())
            ),
            *(Block((4, 2), unit=unit), Block((3, 2), unit=unit)),
        ),
        "network": define(compute_network, Block((count, 2)), Block(2, unit=amplitude)),
        "phase_retrieval": define(
            lambda m, d, w: m.mean(((d["x"] @ w) ** 2 - d["intensity"]) ** 2), Block(count)
        ),
        "pca": define(lambda m, d, w: -m.var(d["x"] @ w), ball),
        "pca_from_eigenvector": define(lambda m, d, w: -m.var(d["x"] @ w), ball, x0=eigenvector),
        "rayleigh": define(
            lambda m, d, w: -m.var(d["x"] @ w) / (w @ w), Block(count), x0=eigenvector
        ),
        "concave_box": define(
            lambda m, d, w: -m.var(d["x"] @ w), Block(count, lower=0.0, upper=1.0)
        ),
        "concave_simplex": define_exact(
            lambda m, d, w: -(w @ w), Block(count, "simplex", lower=0.0)
        ),
        "indefinite_box": define_exact(
            lambda m, d, w: w @ ((covariance - np.diag(covariance.diagonal())) @ w),
            Block(count, lower=0.0, upper=1.0),
        ),
        "mixture": define(compute_mixture, Block(2)),
        "cubic_saddle": define_exact(lambda m, d, w: m.sum(w**4) + w**3 @ signal, Block(count)),
        "three_factors": define(
            lambda m, d, w, a, b: m.mean((a * b * (d["x"] @ w) - d["y"]) ** 2),
            *(Block(count, unit=amplitude), Block(), Block()),
        ),
        "kurtosis": define(lambda m, d, w: -m.mean((d["x"] @ w) ** 4), ball),
    }


def generate_unbounded_models(rng):
    """Models with no minimiser. An `infimum` of -inf must not be reported as converged."""
    features, weights, _ = draw_regression(rng)
    row_count, count = features.shape
    scores, slope = features @ weights, draw_log_uniform(rng, 1e-7, 1)
    returns = 0.01 + 0.05 * rng.standard_normal((row_count, count))
    returns[:, 1] = returns[:, 0] + slope / 100
    columns = {"x": features, "y": scores, "sign": np.sign(scores), "r": returns}
    description = f"{row_count}x{count} slope={slope:.0e}"
    define = partial(define_case, datasets=(columns,), description=description, infimum=-np.inf)
    vector = Block(count)

    def compute_mse(m, d, w):
        return 1 + m.mean((d["x"] @ w - d["y"]) ** 2)

    def add_scalar_term(function, lower=-np.inf, **fields):
        return define(
            lambda m, d, w, t: compute_mse(m, d, w) + function(m, t),
            vector,
            Block(lower=lower),
            **fields,
        )

    return {
        "linear": add_scalar_term(lambda m, t: slope * t),
        "logarithm": add_scalar_term(lambda m, t: -slope * np.log(t), 1.0),
        "root": add_scalar_term(lambda m, t: -slope * np.sqrt(t), 0.0),
        "concave": add_scalar_term(lambda m, t: -slope * t**2),
        "weak_l1": add_scalar_term(lambda m, t: m.norm1(t) - (1 + slope) * t),
        "weak_absolute": add_scalar_term(lambda m, t: m.abs(t) - (1 + slope) * t),
        "weak_softplus": add_scalar_term(lambda m, t: m.softplus(t) - (1 + slope) * t),
        "arbitrage": define(lambda m, d, w: m.var(d["r"] @ w) - m.mean(d["r"] @ w), vector),
        "kelly_arbitrage": define(lambda m, d, w: -m.mean(np.log(1 + d["r"] @ w)), vector),
        "reciprocal_infimum": add_scalar_term(lambda m, t: 1 / t, 1.0, infimum=1.0),
        "root_infimum": add_scalar_term(lambda m, t: t**-0.25, 1.0, infimum=1.0),
        "exponential_infimum": add_scalar_term(lambda m, t: np.exp(-slope * t), infimum=1.0),
        "tanh_infimum": add_scalar_term(lambda m, t: np.tanh(t), infimum=0.0),
        "separable": define(
            lambda m, d, w: 1 + m.mean(m.softplus(-d["sign"] * (d["x"] @ w))), vector, infimum=1.0
        ),
    }
