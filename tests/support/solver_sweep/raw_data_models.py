"""Models on data with no preprocessing: redundant columns, physical units and sorted rows.

In an objective, `m` holds the operations, `d` the columns and `z` the linear score of a row.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import optimize, special

from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, define_case
from tests.support.solver_sweep.whitened import define_whitened_case, draw_design


def draw_redundant_design(rng):
    """Return the values of `draw_design`, with exactly dependent columns and sorted rows."""
    features, scores, fields = draw_design(rng)
    indicators = np.eye(3)[np.arange(len(scores)) % 3]
    redundancies = {
        "duplicate": features[:, :2],
        "multiple": -1024 * features[:, :1],
        "zero": 0 * features[:, :1],
        "constant": 2024 * features[:, -1:],
        "all_indicators": indicators,
    }
    kind = choose_option(rng, *redundancies)
    features = np.column_stack([redundancies[kind].astype(features.dtype), features])
    order = np.argsort(scores)
    return (
        features[order],
        scores[order],
        fields | {"description": f"{fields['description']} {kind}"},
    )


def generate_redundant_models(rng):
    features, scores, fields = draw_redundant_design(rng)
    y = scores + rng.logistic(size=len(scores))
    fraction = special.expit(y)
    columns = {"x": features, "y": y, "fraction": fraction, "amount": np.exp(y / 2)}
    define = partial(define_whitened_case, columns, fields)

    def compute_tobit(m, d, z, k):
        u = k * d["y"] - z
        density_loss = m.softplus(u) + m.softplus(-u) - np.log(k)
        return m.mean((d["y"] > 0) * density_loss + (d["y"] <= 0) * m.softplus(z))

    def compute_hazard(m, d, z):
        return m.mean((1 - d["fraction"]) * np.exp(z) + d["fraction"] * m.softplus(-z))

    return {
        "tobit": define(compute_tobit, Block(lower=1e-3, unit=10.0)),
        "hazard": define(compute_hazard),
        "fractional": define(lambda m, d, z: m.mean(m.softplus(z) - d["fraction"] * z)),
        "log_cosh": define(lambda m, d, z: m.mean(m.softplus(2 * (z - d["y"])) - z + d["y"])),
        "pseudo_huber": define(lambda m, d, z: m.mean(np.sqrt(1e-2 + (z - d["y"]) ** 2))),
        "linex": define(lambda m, d, z: m.mean(np.exp((z - d["y"]) / 2) - (z - d["y"]) / 2 - 1)),
        "log_rmse": define(lambda m, d, z: np.log(m.mean((z - d["y"]) ** 2)) / 2),
        "quartic": define(lambda m, d, z: m.mean((z - d["y"]) ** 4) ** 0.25),
        "interval": define(
            lambda m, d, z: m.mean(
                m.maximum(z - d["y"] - 1, 0) ** 2 + m.maximum(d["y"] - z, 0) ** 2
            )
        ),
        "percentage_error": define(
            lambda m, d, z: m.mean(m.abs(z - d["amount"]) / d["amount"]), is_smooth=False
        ),
        "bias_penalty": define(
            lambda m, d, z: m.std(z - d["y"]) + m.abs(m.mean(z - d["y"])), is_smooth=False
        ),
    }


def generate_bounded_case(rng):
    """A monotone function of the MSE, in a box. BVLS gives the minimiser."""
    features, scores, fields = draw_redundant_design(rng)
    scale, loss = (
        choose_option(rng, 1e-6, 1.0, 1.0, 1e6),
        choose_option(rng, "mse", "rmse", "log", "relative_mse"),
    )
    y = scale * (scores + choose_option(rng, 1e-3, 1) * rng.standard_normal(len(scores)))
    count, row_weights = features.shape[1], fields["row_weights"]
    roots = np.ones(len(y)) if row_weights is None else np.sqrt(row_weights)
    design = roots[:, None] * features
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    units = scale * np.sqrt(len(y)) / norms
    bounds = {
        "nonnegative": (np.zeros(count), np.full(count, np.inf)),
        "signs": np.array([[0, -np.inf, -np.inf], [np.inf, 0, np.inf]])[
            :, rng.integers(0, 3, count)
        ],
        "unit_box": (np.zeros(count), np.ones(count)),
        "loose_box": (np.full(count, -1e9), np.full(count, 1e9)),
        "relative_box": (-0.3 * units, 0.3 * units),
    }
    kind = choose_option(rng, *bounds)
    lower, upper = bounds[kind]
    scaled_bounds = lower * norms / scale, upper * norms / scale
    solution = optimize.lsq_linear(design / norms, roots * y / scale, scaled_bounds, "bvls", 1e-15)

    def compute_objective(m, d, w):
        mse = m.mean((d["x"] @ w - d["y"]) ** 2)
        if loss == "relative_mse":
            return mse / m.var(d["y"])
        return {"mse": mse, "rmse": np.sqrt(mse), "log": np.log(mse)}[loss]

    return define_case(
        compute_objective,
        Block(count, lower=lower, upper=upper, unit=units),
        datasets=({"x": features, "y": y},),
        row_weights=row_weights,
        optimum=np.clip(solution.x * scale / norms, lower, upper),
        description=f"{loss} {kind} y*{scale:g} {fields['description']}",
    )


def generate_physical_unit_models(rng):
    """Fits of one or two parameters, whose optimum is orders of magnitude from the start."""
    row_count, unit = round(draw_log_uniform(rng, 30, 500)), 10.0 ** rng.integers(-6, 7)
    location = choose_option(rng, 0, 10, 1e4) * unit
    y, t = location + unit * rng.standard_t(5, row_count), unit * rng.lognormal(0, 1, row_count)
    columns = {"y": np.sort(y), "t": t.astype(choose_option(rng, np.float64, np.float32))}
    quantile = np.quantile(columns["t"].astype(float), [0.9], method="inverted_cdf")
    huber_location = location + unit * optimize.brentq(
        lambda u: np.clip((y - location) / unit - u, -1, 1).sum(), -10, 10
    )
    centre, positive = Block(unit=unit), Block(lower=0.0, unit=unit)
    rate = Block(lower=0.0, unit=1 / unit)

    def define(objective, blocks, interior_point, **fields):
        point = np.array(interior_point, dtype=float)
        case = define_case(objective, *blocks, datasets=(columns,), interior_point=point, **fields)
        return replace(case, description=f"n={row_count} unit={unit:g} location={location:g}")

    def compute_logistic(m, d, mu, s):
        return m.mean(m.softplus((d["y"] - mu) / s) + m.softplus((mu - d["y"]) / s)) + np.log(s)

    def compute_gumbel(m, d, s):
        u = (d["y"] - location) / s
        return np.log(s) + m.mean(u) + np.log(m.mean(np.exp(-u)))

    def compute_normal(m, d, mu, k):
        return m.mean((d["y"] - mu) ** 2) * np.exp(-2 * k) / 2 + k

    def compute_newsvendor(m, d, q):
        return m.mean(9 * m.maximum(d["t"] - q, 0) + m.maximum(q - d["t"], 0))

    return {
        "logistic": define(compute_logistic, (centre, positive), [location, unit]),
        "gumbel": define(compute_gumbel, (positive,), [2 * unit]),
        "normal": define(compute_normal, (centre, Block()), [location, np.log(unit)]),
        "exponential": define(lambda m, d, r: m.mean(r * d["t"] - np.log(r)), (rate,), [1 / unit]),
        "rayleigh": define(
            lambda m, d, s: m.mean((d["t"] / s) ** 2 / 2 + 2 * np.log(s)), (positive,), [unit]
        ),
        "order_quantity": define(
            lambda m, d, q: m.mean(d["t"] / q + q / unit), (positive,), [unit]
        ),
        "newsvendor": define(compute_newsvendor, (positive,), [unit], optimum=quantile),
        "pricing": define(
            lambda m, d, p: -p * m.mean(np.exp(-p / d["t"])), (positive,), [unit], is_local=True
        ),
        "cauchy": define(
            lambda m, d, mu, s: m.mean(np.log1p(((d["y"] - mu) / s) ** 2)) + np.log(s),
            (centre, positive),
            [location, unit],
        ),
        "huber": define(
            lambda m, d, mu: m.mean(m.huber(d["y"] - mu, unit)),
            (centre,),
            [location],
            optimum=np.array([huber_location]),
        ),
        "certainty_equivalent": define(
            lambda m, d, c: c + unit * m.mean(np.exp((d["y"] - location - c) / unit)),
            (centre,),
            [unit],
        ),
    }


def generate_ensemble_models(rng):
    """Weights for nearly identical predictors, calibration, and entropic transport."""
    row_count, count = round(draw_log_uniform(rng, 40, 300)), int(rng.integers(3, 7))
    spread, gain = draw_log_uniform(rng, 1e-5, 1), choose_option(rng, 1e-3, 1, 5, 30)
    scores = rng.standard_normal(row_count)
    logits = scores[:, None] + spread * rng.standard_t(3, (row_count, count))
    logits[:, 1] = logits[:, choose_option(rng, 0, 1)]
    classes = rng.standard_normal((row_count, count))
    label = np.argmax(classes + rng.gumbel(size=classes.shape), axis=1)
    label[:count] = np.arange(count)
    columns = {
        "logits": logits,
        "forecasts": 1e3 * gain + logits,
        "y": 1e3 * gain + scores + 0.1 * rng.standard_normal(row_count),
        "density": np.exp(-np.minimum(gain * logits**2, 300)),
        "classes": gain * classes,
        "label": label,
        "outcome": 1.0 * (scores + rng.logistic(size=row_count) > 0),
        "cost": gain * (scores[:, None] - np.linspace(-2, 2, count)) ** 2,
    }
    simplex, vector = Block(count, "simplex", lower=0.0), Block(count)
    description = f"{row_count}x{count} spread={spread:.1e} gain={gain:g}"
    define = partial(define_case, datasets=(columns,), description=description)

    def compute_cross_entropy(m, d, logits):
        return m.mean(m.logsumexp(logits) - m.select(logits, d["label"]))

    def compute_pool(m, d, w):
        return m.mean(m.softplus(d["logits"] @ w) - d["outcome"] * (d["logits"] @ w))

    return {
        "density_stacking": define(lambda m, d, w: -m.mean(np.log(d["density"] @ w)), simplex),
        "logarithmic_pool": define(compute_pool, Block(count, lower=0.0)),
        "forecast_mse": define(lambda m, d, w: m.mean((d["forecasts"] @ w - d["y"]) ** 2), simplex),
        "forecast_mae": define(
            lambda m, d, w: m.mean(m.abs(d["forecasts"] @ w - d["y"])), simplex, is_smooth=False
        ),
        "temperature": define(
            lambda m, d, t: compute_cross_entropy(m, d, d["classes"] / t),
            Block(lower=0.0, unit=gain),
            interior_point=np.array([1.0 * gain]),
        ),
        "vector_scaling": define(
            lambda m, d, a, b: compute_cross_entropy(m, d, d["classes"] * a + b) + 1e-4 * (a @ a),
            *(Block(count, unit=1 / gain), vector),
        ),
        "entropic_transport": define(
            lambda m, d, v: 0.1 * m.mean(m.logsumexp((v - d["cost"]) / 0.1)) - v.sum() / count,
            vector,
        ),
        "transport": define(
            lambda m, d, v: m.mean(m.max(v - d["cost"])) - v.sum() / count,
            Block(count, unit=gain),
            is_smooth=False,
        ),
    }
