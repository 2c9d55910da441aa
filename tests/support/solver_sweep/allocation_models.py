"""Small allocation problems and portfolios on constrained domains."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import special

from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, define_case


def generate_allocation_models(rng):
    row_count, count = round(draw_log_uniform(rng, 100, 1000)), int(rng.integers(3, 13))
    returns = rng.standard_t(5, (row_count, count)) + rng.standard_normal((row_count, 1))
    returns = np.clip(0.02 * returns * rng.uniform(0.3, 2, count), -0.5, 0.5)
    returns += rng.uniform(0.001, 0.01, count) - returns.mean(axis=0)
    costs = draw_log_uniform(rng, 0.1, 50) * rng.standard_normal(count)
    prior, other_prior = rng.dirichlet(np.ones(count), 2)
    aversion, penalty = choose_option(rng, 0.5, 2, 5, 20), draw_log_uniform(rng, 1e-5, 1e-1)
    simplex = Block(count, "simplex", lower=0.0)
    positive = Block(count, lower=0.0)
    is_fixed = np.arange(count) % 3 == 0
    fixed_bounds = {
        "lower": np.where(is_fixed, 0.1, np.where(np.arange(count) % 2, 0, -np.inf)),
        "upper": np.where(is_fixed, 0.1, np.inf),
    }
    capped = Block(
        count, "simplex", lower=0.1 / count * is_fixed, upper=np.where(is_fixed, 0.1 / count, 1)
    )
    define = partial(define_case, datasets=({"r": returns},), description=f"{row_count}x{count}")

    def compute_evar(m, d, w, z):
        return z * (np.log(m.mean(np.exp(-(d["r"] @ w) / z))) - np.log(0.05))

    def compute_mean_variance(m, gain):
        return aversion * m.var(gain) - m.mean(gain)

    return {
        "kl": define_case(
            lambda m, d, w: w @ costs + w @ np.log(w / prior),
            simplex,
            optimum=special.softmax(np.log(prior) - costs),
        ),
        "unnormalised_entropy": define_case(
            lambda m, d, w: w @ (costs / 5) + w @ np.log(w) - m.sum(w),
            positive,
            optimum=np.exp(-costs / 5),
        ),
        "reverse_kl": define_case(lambda m, d, w: -(np.log(w) @ prior), simplex, optimum=prior),
        "two_entropies": define_case(
            lambda m, d, u, v: u @ costs + u @ np.log(u) - np.log(v) @ other_prior,
            *(simplex, simplex),
            optimum=np.r_[special.softmax(-costs), other_prior],
        ),
        "root_utility": define_case(
            lambda m, d, w: -(np.sqrt(w) @ prior), simplex, optimum=prior**2 / (prior @ prior)
        ),
        "power_production": define_case(
            lambda m, d, w: w @ np.abs(costs) - w**0.3 @ prior,
            positive,
            optimum=(0.3 * prior / np.abs(costs)) ** (1 / 0.7),
        ),
        "reciprocal": define_case(
            lambda m, d, w: m.sum(prior / w), simplex, optimum=prior**0.5 / np.sum(prior**0.5)
        ),
        "log_barrier": define_case(
            lambda m, d, w: w @ costs - penalty * m.sum(np.log(w) + np.log(1 - w)),
            Block(count),
            x0=np.full(count, 0.5),
            optimum=2 * penalty / (costs + 2 * penalty + np.hypot(costs, 2 * penalty)),
        ),
        "linear_on_domains": define_case(
            lambda m, d, u, v: u @ costs + v @ prior,
            *(simplex, Block(count, "ball", size=3.0)),
            optimum=np.r_[costs == costs.min(), -3 * prior / np.linalg.norm(prior)],
        ),
        "kelly": define(lambda m, d, w: -m.mean(np.log(1 + d["r"] @ w)), simplex),
        "leveraged_kelly": define(lambda m, d, w: -m.mean(np.log(1 + d["r"] @ w)), positive),
        "power_utility": define(
            lambda m, d, w: m.mean((1 + d["r"] @ w) ** (1 - aversion)) / (aversion - 1), simplex
        ),
        "entropy_portfolio": define(
            lambda m, d, w: compute_mean_variance(m, d["r"] @ w) + penalty * (w @ np.log(w)),
            simplex,
        ),
        "risk_parity": define(
            lambda m, d, w: m.var(d["r"] @ w) / 2 - np.log(w) @ prior,
            Block(count, lower=1e-9, unit=10.0),
        ),
        "evar": define(
            compute_evar, simplex, Block(lower=choose_option(rng, 1e-12, 1e-6), unit=0.1)
        ),
        "sharpe": define(lambda m, d, w: -m.mean(d["r"] @ w) / m.std(d["r"] @ w), simplex),
        "omega": define(
            lambda m, d, w: -m.mean(d["r"] @ w) / m.mean(m.maximum(-(d["r"] @ w), 0)),
            simplex,
            is_smooth=False,
        ),
        "two_simplices": define(
            lambda m, d, u, v: compute_mean_variance(m, d["r"] @ u - d["r"] @ v),
            *(simplex, Block(count, "simplex", lower=0.0, size=0.3)),
        ),
        "two_balls": define(
            lambda m, d, u, v: compute_mean_variance(m, d["r"] @ u + d["r"] @ (prior * v)),
            *(Block(count, "ball", size=0.2), Block(count, "ball", size=2.0)),
        ),
        "fixed_box": define(
            lambda m, d, w: compute_mean_variance(m, d["r"] @ w), Block(count, **fixed_bounds)
        ),
        "fixed_simplex": define(lambda m, d, w: compute_mean_variance(m, d["r"] @ w), capped),
        "turnover": define(
            lambda m, d, w: (
                compute_mean_variance(m, d["r"] @ w) + penalty / 10 * m.sum(m.abs(w - prior))
            ),
            simplex,
            is_smooth=False,
        ),
    }
