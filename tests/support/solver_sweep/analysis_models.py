"""Special-function curve fits, piecewise-quadratic losses, string groups and solution paths."""

from __future__ import annotations

import numpy as np
import storm_fast as sf
from scipy import optimize, special

from tests.support.solver_sweep import data
from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import EXPRESSION_OPERATIONS, Block, define_case
from tests.support.solver_sweep.references import run_newton, solve_newton_system

# Each model is amplitude * shape(m, t, a, b) + baseline, with t in [0, 5] and a and b near 1.
CURVE_SHAPES = {
    "sinusoid": lambda m, t, a, b: np.sin(3 * a * t + b),
    "damped": lambda m, t, a, b: np.exp(-a * t / 2) * np.cos(4 * b * t),
    "arctan": lambda m, t, a, b: np.arctan(3 * a * (t - 2.5 * b)),
    "erf": lambda m, t, a, b: m.erf((t - 2.5 * b) / a),
    "box_cox": lambda m, t, a, b: np.expm1(a / 2 * np.log(t + b**2)) / a,
    "delayed_rise": lambda m, t, a, b: np.where(t > 1, -np.expm1(-a * abs(t - 1) ** b), 0),
}


def generate_special_curve_case(rng):
    name, row_count = choose_option(rng, *CURVE_SHAPES), round(draw_log_uniform(rng, 30, 1500))
    unit, time_unit = choose_option(rng, 1, 1, 1e-6, 1e6), choose_option(rng, 1, 1e-3, 1e4)
    t, baseline = np.sort(rng.uniform(0.01, 5, row_count)), choose_option(rng, 1, 1, 1000)
    noise, delta = choose_option(rng, 1e-4, 0.03, 0.3), choose_option(rng, None, 0.1 * unit)
    curve = CURVE_SHAPES[name](special, t, *rng.uniform(0.8, 1.25, 2))
    y = unit * (curve + baseline + noise * rng.standard_t(3, row_count))
    units, spread = np.array([unit, unit, 1 / time_unit, 1]), choose_option(rng, 0.1, 0.5)
    # Without these bounds, noisy data can have its infimum at infinite shape parameters.
    lower, upper = units * [[-np.inf, -np.inf, 0.2, 0.2], [np.inf, np.inf, 5, 5]]

    def compute_objective(m, d, p):
        shape = CURVE_SHAPES[name](m, d["t"], p[2] * time_unit, p[3])
        residual = p[0] * shape + p[1] - d["y"]
        return m.mean(m.huber(residual, delta=delta) if delta else residual**2)

    return define_case(
        compute_objective,
        Block(4, lower=lower, upper=upper, unit=units),
        datasets=({"t": t, "y": y},),
        x0=np.clip(units * [1, baseline, 1, 1] * rng.lognormal(0, spread, 4), lower, upper),
        is_local=True,
        is_rescalable=unit >= 1,  # An offset would round away an objective of 1e-12.
        description=f"{name} {row_count} {unit=:g} {time_unit=:g} {baseline=} {noise=} {delta=}",
    )


def draw_regression_data(rng, max_row_count, max_column_count):
    kind = choose_option(rng, *data.FEATURE_KINDS, *data.SPARSE_KINDS)
    shape = [round(draw_log_uniform(rng, *r)) for r in ((40, max_row_count), (4, max_column_count))]
    x, latent = data.generate_features(rng, kind, *shape)
    noise = choose_option(rng, 0.1, 1) * rng.standard_t(3, shape[0])
    y = data.generate_scores(rng, latent, 1)[:, 0] + noise + choose_option(rng, 0, 0, 100)
    order = np.argsort(y) if rng.integers(2) else np.arange(len(y))
    x = x[order].astype(choose_option(rng, np.float64, np.float64, np.float32))
    return x, data.convert_to_dense(x).astype(float), y[order], f"{x.shape} {kind} {x.dtype}"


def compute_whitening_basis(design):
    """Return B such that `design @ B` is an orthonormal basis of the column span."""
    norms = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
    _, values, vectors = np.linalg.svd(design / norms, full_matrices=False)
    return (vectors / norms)[values > 1e-12].T / values[values > 1e-12]


def define_regression(objective, columns, optimum, description, **fields):
    """The variables are the weights of the column "x" and the remaining entries of `optimum`."""
    units = 1 / np.maximum(data.compute_column_deviations(columns["x"]), 1e-3)
    blocks = Block(len(units), unit=units), Block(len(optimum) - len(units))
    fields |= {"datasets": (columns,), "optimum": optimum, "description": description}
    return define_case(objective, *blocks, **fields)


def generate_piecewise_quadratic_case(rng):
    """Expectile, asymmetric Huber and squared epsilon-insensitive losses, and their mixtures."""
    x, dense, y, description = draw_regression_data(rng, 3000, 120)
    tau, l2 = choose_option(rng, 0.5, 0.9, 0.99, 0.02), choose_option(rng, 0, 1e-6, 1e-2)
    epsilon, delta = choose_option(rng, 0, 0, 0.1, 1), choose_option(rng, np.inf, np.inf, 1, 0.05)
    means, row_count = dense.mean(axis=0), len(y)
    design = np.column_stack([dense - means, np.ones(row_count)])
    ridge = np.sqrt(2 * l2 * row_count) * np.eye(len(means), len(means) + 1)
    basis = compute_whitening_basis(np.vstack([design, ridge]))
    design, ridge = design @ basis, ridge @ basis

    def compute_objective(m, d, w, b):
        residual = d["y"] - d["x"] @ w - b[0]
        parts = (m.maximum(e - epsilon, 0) for e in (residual, -residual))
        upper, lower = (e**2 / 2 if delta == np.inf else m.huber(e, delta=delta) for e in parts)
        value = m.mean(tau * upper + (1 - tau) * lower)
        return value + l2 * (w @ w) if l2 else value

    def evaluate_sum(u):
        residual = y - design @ u
        excess, weights = np.maximum(abs(residual) - epsilon, 0), abs(tau - (residual < 0))
        clipped = np.minimum(excess, delta)
        gradient = ridge.T @ (ridge @ u) - design.T @ (weights * np.sign(residual) * clipped)
        value = weights @ (clipped * (excess - clipped / 2)) + ((ridge @ u) ** 2).sum() / 2
        return value, (gradient, weights * ((excess > 0) & (excess < delta)))

    def compute_step(derivatives):
        gradient, curvatures = derivatives
        damping = min(1e-2 * np.linalg.norm(gradient), 1e-3) * np.eye(len(gradient))
        hessian = (design.T * curvatures) @ design + ridge.T @ ridge + damping
        return gradient, solve_newton_system(hessian, gradient, None)

    optimum = basis @ run_newton(evaluate_sum, compute_step, design.T @ y, 0, 500)
    optimum[-1] -= means @ optimum[:-1]
    description = f"{description} {tau=} {epsilon=} {delta=} {l2=}"
    return define_regression(compute_objective, {"x": x, "y": y}, optimum, description)


def generate_string_group_case(rng):
    """Least squares with an effect for each string label, and a penalty on the group means."""
    x, dense, y, description = draw_regression_data(rng, 1500, 30)
    numbers = rng.zipf(choose_option(rng, 1.2, 2), len(y)) % choose_option(rng, 3, 20, 100)
    labels = [f"site {number}" for number in numbers]
    names, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    y = y + choose_option(rng, 0.1, 30) * rng.standard_normal(len(names))[codes]
    l2, between = choose_option(rng, 0, 1e-6, 0.1), choose_option(rng, 0, 1, 1e4)
    is_balanced, is_within = rng.integers(2, size=2).tolist()
    indicators = np.eye(len(names))[codes]
    rows = np.column_stack([dense, np.ones(len(y)) if is_within else indicators, y])
    group_means = indicators.T @ rows / sizes[:, None]
    weights = 1 / (len(names) * sizes[codes, None]) if is_balanced else 1 / len(y)
    deviations = np.sqrt(weights) * (rows - is_within * group_means[codes])
    ridge = np.sqrt(l2) * np.eye(rows.shape[1])[dense.shape[1] : -1]
    between += 1e-3 * is_within
    system = np.vstack([deviations, np.sqrt(between) * group_means, ridge])
    basis = compute_whitening_basis(system[:, :-1])
    optimum = basis @ np.linalg.lstsq(system[:, :-1] @ basis, system[:, -1])[0]

    def compute_objective(m, d, w, effects, key="code"):
        residual = d["x"] @ w + effects[0 if is_within else d[key]] - d["y"]
        means = m.mean(residual, by=d[key])
        loss = (residual - means[d[key]] if is_within else residual) ** 2
        value = m.mean(loss, by=d[key]).sum() / len(names) if is_balanced else m.mean(loss)
        return value + between * (means @ means) + l2 * (effects @ effects)

    return define_regression(
        compute_objective,
        {"x": x, "y": y, "code": codes, "name": names[codes]},
        optimum,
        f"{description} groups={len(names)} {is_balanced=} {is_within=} {between=} {l2=}",
        expression=lambda *arguments: compute_objective(EXPRESSION_OPERATIONS, *arguments, "name"),
    )


def solve_lasso(x, y, penalty):
    """Minimise |y - x w|² / 2 + penalty |w|₁, by NNLS on the least-distance form of the dual."""
    norms = np.tile(np.maximum(np.linalg.norm(x, axis=0), 1e-12), 2)
    signed, unit = np.hstack([x, -x]) / norms, np.linalg.norm(y)
    bounds = (signed.T @ y - penalty / norms) / unit
    v = optimize.nnls(np.vstack([signed, bounds]), np.r_[0 * y, 1], maxiter=10_000)[0]
    return np.subtract(*np.split(unit * v / (1 - bounds @ v) / norms, 2))


def solve_quantile_regression(x, y, tau):
    """Return the weights and the intercept, which are the multipliers of the dual program."""
    basis = compute_whitening_basis(design := np.column_stack([x, np.ones(len(y))]))
    constraints = (design @ basis).T
    solution = optimize.linprog(
        -y, A_eq=constraints, b_eq=np.zeros(basis.shape[1]), bounds=(tau - 1, tau)
    )
    return -basis @ solution.eqlin.marginals


def generate_path_case(rng):
    """The last point of a `solve_path` of random length, over a penalty or a quantile."""
    model = choose_option(rng, "lasso", "lasso", "ridge", "quantile")
    x, dense, y, description = draw_regression_data(rng, 500, 12 if model == "quantile" else 100)
    means, centred_y = dense.mean(axis=0), y - y.mean()
    centred, point_count = dense - means, int(rng.integers(2, 7))
    largest = np.abs(centred.T @ centred_y).max() / len(y)
    values = largest * np.geomspace(1, draw_log_uniform(rng, 1e-6, 0.5), point_count)
    if model == "quantile":
        values = np.sort(rng.uniform(0.02, 0.98, point_count))
    values = values[:: choose_option(rng, 1, 1, -1)]
    parameter = sf.Parameter(values[-1])
    if model == "quantile":
        optimum = solve_quantile_regression(centred, y, values[-1])
    elif model == "lasso":
        optimum = np.r_[solve_lasso(centred, centred_y, len(y) * values[-1]), y.mean()]
    else:
        design = np.vstack([centred, np.sqrt(len(y) * values[-1]) * np.eye(len(means))])
        basis = compute_whitening_basis(design)
        optimum = np.r_[basis @ ((centred @ basis).T @ centred_y), y.mean()]
    optimum[-1] -= means @ optimum[:-1]

    def compute_objective(m, d, w, b, value=values[-1]):
        residual = d["y"] - d["x"] @ w - b[0]
        if model == "quantile":
            return m.mean(m.maximum(value * residual, (value - 1) * residual))
        return m.mean(residual**2) / 2 + value * (m.norm1(w) if model == "lasso" else w @ w / 2)

    return define_regression(
        compute_objective,
        {"x": x, "y": y},
        optimum,
        f"{model} {description} {point_count} points from {values[0]:.2g} to {values[-1]:.2g}",
        expression=lambda d, w, b: compute_objective(EXPRESSION_OPERATIONS, d, w, b, parameter),
        solver=lambda problem, **options: sf.solve_path(problem, {parameter: values}, **options)[
            -1
        ],
    )
