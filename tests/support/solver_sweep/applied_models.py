"""Models from statistics, robust learning and finance, on the designs of `draw_design`.

In an objective, `m` holds the operations, `d` the columns and `z` the linear score of a row.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import storm_fast as sf
from scipy import special

from tests.support.solver_sweep import data
from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, define_case
from tests.support.solver_sweep.whitened import define_whitened_case, draw_design, replicate_rows

GROUP_COUNT = 5


def draw_columns(rng):
    features, scores, fields = draw_design(rng)
    row_count = len(scores)
    probabilities = special.expit(0.7 * scores)
    label = 1.0 * (rng.random(row_count) < probabilities)
    exposure = rng.lognormal(0, 1, row_count)
    group = np.arange(row_count) % GROUP_COUNT
    return {
        "x": features,
        "y": scores + (0.5 + 0.2 * group) * rng.standard_t(6, row_count),
        "label": label,
        "group": group,
        "grade": np.digitize(scores + rng.logistic(size=row_count), [-1, 0, 1]),
        "exposure": exposure,
        "count": rng.poisson(exposure * np.exp(scores / 2)) * (rng.random(row_count) < 0.7) * 1.0,
        "duration": np.exp(scores / 2) * rng.gamma(3, 1 / 3, row_count),
        "event": 1.0 * (rng.random(row_count) < 0.7),
        "propensity": np.where(label, probabilities, 1 - probabilities),
    }, fields


def centre_reference_scores(z):
    """Prevent overflow in the reference of an objective that is invariant to a shift of `z`."""
    return z - z.mean() if isinstance(z, np.ndarray) else z


def compute_logistic_loss(m, d, z):
    return m.softplus(z) - d["label"] * z


def compute_squared_loss(m, d, z):
    return (z - d["y"]) ** 2 / 2


def generate_statistical_models(rng):
    define = partial(define_whitened_case, *draw_columns(rng))
    level = choose_option(rng, 0.5, 0.9, 0.99)
    levels = np.array([0.1, 0.5, 0.9])

    def compute_ordinal(m, d, z, gaps):
        cuts = gaps @ np.triu(np.ones((2, 3)), 1)
        grade = d["grade"]
        loss = (grade == 0) * m.softplus(z) + (grade == 3) * m.softplus(cuts[2] - z)
        for k in (1, 2):
            term = m.softplus(z - cuts[k]) + m.softplus(cuts[k - 1] - z)
            loss = loss + (grade == k) * (term - np.log(1 - np.exp(-gaps[k - 1])))
        return m.mean(loss)

    def compute_conditional_logit(m, d, z):
        z = centre_reference_scores(z)
        normalisers = np.log(m.mean(np.exp(z), by=d["group"]))
        return m.mean(d["label"] * (normalisers[d["group"]] - z))

    def compute_log_logistic(m, d, z, k):
        u = k * np.log(d["duration"]) - z
        return m.mean((1 + d["event"]) * m.softplus(u) - d["event"] * (u + np.log(k)))

    def compute_zero_inflated(m, d, z, p):
        rate = d["exposure"] * np.exp(z)
        zero_loss = -np.log(p + (1 - p) * np.exp(-rate))
        positive_loss = rate - d["count"] * z - np.log(1 - p)
        return m.mean((d["count"] == 0) * zero_loss + (d["count"] > 0) * positive_loss)

    def compute_expectile(m, d, z):
        error = d["y"] - z
        return m.mean(level * m.maximum(error, 0) ** 2 + (1 - level) * m.maximum(-error, 0) ** 2)

    def compute_composite_quantile(m, d, z, b):
        errors = [d["y"] - z - b[k] for k in range(3)]
        return m.mean(sum(m.maximum(e, 0) - q * e for e, q in zip(errors, levels, strict=True)))

    def compute_focal(m, d, z):
        margin = (2 * d["label"] - 1) * z
        return m.mean(m.softplus(-margin) * np.exp(-2 * m.softplus(margin)))

    def compute_group_variances(m, d, z, s):
        return m.mean((z - d["y"]) ** 2 * np.exp(-s[d["group"]]) + s[d["group"]])

    return {
        "ordinal": define(compute_ordinal, Block(2, lower=1e-6)),
        "conditional_logit": define(compute_conditional_logit),
        "log_logistic": define(compute_log_logistic, Block(lower=1e-6)),
        "zero_inflated": define(
            compute_zero_inflated, Block(lower=0.01, upper=0.99), is_local=True
        ),
        "expectile": define(compute_expectile),
        "composite_quantile": define(compute_composite_quantile, Block(3), is_smooth=False),
        "focal": define(compute_focal, is_local=True),
        "group_variances": define(compute_group_variances, Block(GROUP_COUNT), is_local=True),
        "exposure": define(lambda m, d, z: m.mean(d["exposure"] * np.exp(z) - d["count"] * z)),
        "inverse_gaussian": define(
            lambda m, d, z: m.mean(d["duration"] * np.exp(-2 * z) / 2 - np.exp(-z)), is_local=True
        ),
        "relative_error": define(
            lambda m, d, z: m.mean(m.abs(z / d["duration"] - 1)), is_smooth=False
        ),
        "rank_boost": define(
            lambda m, d, z: m.mean(d["label"] * np.exp(-z)) * m.mean((1 - d["label"]) * np.exp(z))
        ),
        "softplus_poisson": define(
            lambda m, d, z: m.mean(m.softplus(z) - d["count"] * np.log(m.softplus(z)))
        ),
    }


def generate_robust_models(rng):
    define = partial(define_whitened_case, *draw_columns(rng))
    compute_loss = choose_option(rng, compute_logistic_loss, compute_squared_loss)
    radius, penalty = draw_log_uniform(rng, 0.003, 0.2), draw_log_uniform(rng, 0.1, 1e4)

    def compute_chi_square(m, d, z, t):
        excess = m.maximum(compute_loss(m, d, z) - t, 0)
        return np.sqrt((1 + radius) * m.mean(excess**2)) + t

    def compute_kl_dual(m, d, z, t):
        return t * (np.log(m.mean(np.exp(compute_loss(m, d, z) / t))) + radius)

    def compute_deviation_penalty(m, d, z):
        return m.mean(compute_loss(m, d, z)) + radius * m.std(compute_loss(m, d, z))

    def compute_risk_extrapolation(m, d, z):
        risks = m.mean(compute_loss(m, d, z), by=d["group"])
        average = m.sum(risks) / GROUP_COUNT
        return average + penalty * m.sum((risks - average) ** 2)

    def compute_invariant_risk(m, d, z):
        derivatives = m.mean((z - d["y"]) * z, by=d["group"])
        return m.mean((z - d["y"]) ** 2) + penalty * m.sum(derivatives**2)

    def compute_parity_penalty(m, d, z):
        covariance = m.mean(z * d["exposure"]) - m.mean(z) * m.mean(d["exposure"])
        return m.mean(compute_loss(m, d, z)) + penalty * m.abs(covariance)

    def compute_policy_value(m, d, z):
        ratios = np.exp(-compute_logistic_loss(m, d, z)) / d["propensity"]
        return radius * m.mean(z**2) - m.mean(ratios * d["y"]) / m.mean(ratios)

    def compute_entropy_balancing(m, d, z):
        z = centre_reference_scores(z)
        treated_mean = m.mean(d["label"] * z) / m.mean(d["label"])
        return np.log(m.mean((1 - d["label"]) * np.exp(z))) - treated_mean

    def compute_group_cvar(m, d, z, t):
        return t + m.sum(m.maximum(m.mean(compute_loss(m, d, z), by=d["group"]) - t, 0)) / 2

    return {
        "chi_square": define(compute_chi_square, Block()),
        "kl_dual": define(compute_kl_dual, Block(lower=0.05, unit=10.0)),
        "deviation_penalty": define(compute_deviation_penalty, is_local=True),
        "risk_extrapolation": define(compute_risk_extrapolation, is_local=True),
        "invariant_risk": define(compute_invariant_risk, is_local=True),
        "parity_penalty": define(compute_parity_penalty, is_smooth=False),
        "policy_value": define(compute_policy_value, is_local=True),
        "entropy_balancing": define(compute_entropy_balancing),
        "group_cvar": define(compute_group_cvar, Block(), is_smooth=False),
    }


def generate_predefined_models(rng):
    """The functions of `storm_fast.problems`, with the intercept as a constant column."""
    columns, fields = draw_columns(rng)
    l2, temperature = fields["l2"], draw_log_uniform(rng, 0.03, 100)

    def define(objective, name, *arguments, is_local=False, **options):
        def build_problem(d, row_weights):
            arrays = [d[column] for column in ("x", *arguments)]
            return getattr(sf.problems, name)(
                *arrays, l2=2 * l2, row_weights=row_weights, **options
            )

        if name != "auc":
            options["intercept"] = False
        return define_whitened_case(
            columns,
            fields,
            objective,
            problem_factory=build_problem,
            is_rescalable=False,
            is_local=is_local,
        )

    def compute_tilted(compute_loss, tilt, m, d, z):
        exponents = tilt * compute_loss(m, d, z)
        shift = exponents.real.max()
        return (np.log(m.mean(np.exp(exponents - shift))) + shift) / tilt

    def compute_group_robust(m, d, z):
        risks = m.mean(compute_squared_loss(m, d, z), by=d["group"])
        return temperature * (m.logsumexp(risks / temperature) - np.log(GROUP_COUNT))

    def compute_auc(m, d, z):
        means = m.mean(z, by=d["label"])
        variances = m.mean((z - means[d["label"].astype(int)]) ** 2, by=d["label"])
        return (1 - means[1] + means[0]) ** 2 + variances.sum()

    tilt = 1 / temperature
    return {
        "robust_logistic": define(
            partial(compute_tilted, compute_logistic_loss, tilt),
            *("robust_logistic", "label"),
            temperature=temperature,
        ),
        "positive_tilt": define(
            partial(compute_tilted, compute_squared_loss, tilt), "tilted", "y", tilt=tilt
        ),
        "negative_tilt": define(
            partial(compute_tilted, compute_squared_loss, -tilt),
            *("tilted", "y"),
            tilt=-tilt,
            is_local=True,
        ),
        "group_robust": define(
            compute_group_robust, "group_robust", "y", "group", temperature=temperature
        ),
        "auc": define(compute_auc, "auc", "label"),
    }


def generate_trading_models(rng):
    kind, count = choose_option(rng, *data.RETURN_KINDS), int(rng.integers(3, 7))
    returns = 0.01 * data.generate_returns(rng, kind, round(draw_log_uniform(rng, 40, 400)), count)
    holdings, cost = rng.dirichlet(np.ones(count)), draw_log_uniform(rng, 1e-5, 1e-2)
    columns = {"r": returns, "benchmark": returns @ holdings + rng.normal(0, 1e-3, len(returns))}
    description = f"{len(returns)}x{count} {kind} cost={cost:.0e}"
    define = partial(define_case, datasets=(columns,), description=description, is_smooth=False)
    simplex, trades = Block(count, "simplex", lower=0.0), Block(count, lower=0.0, upper=0.3)

    def compute_risk(m, d, w):
        return 5 * m.var(d["r"] @ w) - m.mean(d["r"] @ w)

    def compute_two_periods(m, d, u, v):
        turnover = m.sum(m.abs(u - holdings)) + m.sum(m.abs(v - u))
        return compute_risk(m, d, u) + 20 * m.var(d["r"] @ v) + cost * turnover

    def compute_tail_deviation(m, d, w, t):
        return t + 3 * np.sqrt(m.mean(m.maximum(-(d["r"] @ w) - t, 0) ** 2))

    def compute_leverage_limit(m, d, w):
        return compute_risk(m, d, w) + cost * m.maximum(m.sum(m.abs(w)) - 1.6, 0)

    return {
        "market_impact": define(
            lambda m, d, w: compute_risk(m, d, w) + cost * m.sum(m.abs(w - holdings) ** 1.5),
            simplex,
        ),
        "buy_and_sell": define(
            lambda m, d, u, v: compute_risk(m, d, holdings + u - v) + cost * m.sum(u + v),
            *(trades, trades),
            is_smooth=True,
        ),
        "two_periods": define(compute_two_periods, simplex, simplex),
        "tail_deviation": define(compute_tail_deviation, simplex, Block(unit=0.01)),
        "leverage_limit": define(compute_leverage_limit, Block(count, lower=-2.0, upper=2.0)),
        "tracking": define(
            lambda m, d, w: m.std(d["r"] @ w - d["benchmark"]) + cost * m.norm2(w - holdings),
            simplex,
        ),
        "diversification": define(
            lambda m, d, w: m.std(d["r"] @ w) / (w @ returns.std(axis=0) + 1e-4), simplex
        ),
    }


def generate_shift_invariant_models(rng):
    """Objectives that do not depend on the weight of the constant column."""
    define = partial(define_whitened_case, *draw_columns(rng))

    def compute_error(d, z):
        return centre_reference_scores(z) - d["y"]

    def compute_absolute_deviation(m, d, z):
        return m.mean(m.abs(compute_error(d, z) - m.mean(compute_error(d, z))))

    def compute_within_groups(m, d, z):
        error = compute_error(d, z)
        return m.mean((error - m.mean(error, by=d["group"])[d["group"]]) ** 2)

    return {
        "variance": define(lambda m, d, z: m.var(compute_error(d, z))),
        "deviation": define(lambda m, d, z: m.std(compute_error(d, z))),
        "absolute_deviation": define(compute_absolute_deviation, is_smooth=False),
        "within_groups": define(compute_within_groups),
    }


def draw_named_case(rng, *generators):
    name, case = choose_option(rng, *choose_option(rng, *generators)(rng).items())
    return replace(case, description=f"{name} {case.description}")


def generate_replicated_case(rng):
    generators = generate_statistical_models, generate_robust_models, generate_predefined_models
    return replicate_rows(rng, draw_named_case(rng, *generators))


def generate_rebound_case(rng):
    """A problem that is solved on half of the rows, and then on all of them by `with_data`."""
    case = draw_named_case(rng, generate_statistical_models, generate_robust_models)
    return replace(case, initial_row_count=len(case.datasets[0]["x"]) // 2)
