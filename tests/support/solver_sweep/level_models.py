"""Small models whose loss is a `Level`."""

from __future__ import annotations

from functools import partial

import numpy as np
import storm_fast as sf
from scipy import optimize, special

from tests.support.solver_sweep.data import choose_option, draw_log_uniform, draw_regression
from tests.support.solver_sweep.formula import Block, define_case


def generate_level_models(rng):
    features, weights, units = draw_regression(rng)
    row_count, count = features.shape
    targets = features @ weights + rng.standard_normal(row_count)
    if choose_option(rng, False, True):
        features[:, 2] = features[:, 1] * units[1] / units[2] + 1e-3 * features[:, 2]
    penalty = draw_log_uniform(rng, 1e-3, 0.3)
    columns = {
        "x": features,
        "y": targets,
        "sign": np.where(targets > np.median(targets), 1.0, -1.0),
    }
    define = partial(define_case, datasets=(columns,), description=f"{row_count}x{count}")
    vector, solution = Block(count, unit=units), np.linalg.lstsq(features, targets)[0]

    def evaluate_squared(w, batch):
        error = batch["x"] @ w - batch["y"]
        return np.mean(error**2), 2 * error @ batch["x"] / len(error)

    def evaluate_absolute(w, batch):
        error = batch["x"] @ w - batch["y"]
        return np.abs(error).mean(), np.sign(error) @ batch["x"] / len(error)

    def evaluate_logistic(w, batch):
        margins = -batch["sign"] * (batch["x"] @ w)
        derivatives = -batch["sign"] * special.expit(margins)
        return np.logaddexp(0, margins).mean(), derivatives @ batch["x"] / len(margins)

    def evaluate_moments(w, batch):
        error = batch["x"] @ w - batch["y"]
        derivatives = np.stack([np.ones_like(error), 2 * error]) @ batch["x"] / len(error)
        return np.array([error.mean(), np.mean(error**2)]), derivatives

    def evaluate_rosenbrock(w):
        return optimize.rosen(w), optimize.rosen_der(w)

    def build_deviation(data, w):
        first, second = sf.Level(evaluate_moments, shape=2, data=data)(w)
        return sf.sqrt(second - first**2) + first**2

    def compute_mse(m, d, w):
        return m.mean((d["x"] @ w - d["y"]) ** 2)

    def build_mse(data, w):
        return sf.Level(evaluate_squared, data=data)(w)

    return {
        "squared": define(compute_mse, vector, expression=build_mse, optimum=solution),
        "nonnegative": define(
            compute_mse, Block(count, lower=0.0, unit=units), expression=build_mse
        ),
        "simplex": define(compute_mse, Block(count, "simplex", lower=0.0), expression=build_mse),
        "logarithm": define(
            lambda m, d, w: np.log(compute_mse(m, d, w)),
            vector,
            expression=lambda data, w: sf.log(build_mse(data, w)),
            optimum=solution,
        ),
        "logistic_l1": define(
            lambda m, d, w: (
                m.mean(m.softplus(-d["sign"] * (d["x"] @ w))) + penalty * m.norm1(w / units)
            ),
            vector,
            expression=lambda data, w: (
                sf.Level(evaluate_logistic, data=data)(w) + penalty * sf.norm1(1 / units * w)
            ),
            is_smooth=False,
        ),
        "moments": define(
            lambda m, d, w: m.std(d["x"] @ w - d["y"]) + m.mean(d["x"] @ w - d["y"]) ** 2,
            vector,
            expression=build_deviation,
            optimum=solution,
        ),
        "absolute": define(
            lambda m, d, w: m.mean(m.abs(d["x"] @ w - d["y"])),
            vector,
            expression=lambda data, w: sf.Level(evaluate_absolute, data=data)(w),
            # The solver cannot smooth a kink inside a Level.
            is_stall_allowed=True,
            is_smooth=False,
        ),
        "rosenbrock": define_case(
            lambda m, d, w: 1 + m.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2),
            Block(count),
            expression=lambda w: 1 + sf.Level(evaluate_rosenbrock)(w),
            is_local=True,
        ),
    }
