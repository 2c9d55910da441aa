"""Tall dense regressions, matrix variables, tail risks and custom loss functions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import storm_fast as sf
from scipy import linalg, optimize, sparse, special

from tests.support.solver_sweep import data
from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, define_case
from tests.support.solver_sweep.references import run_newton, solve_newton_system
from tests.support.solver_sweep.whitened import define_whitened_case, draw_design

# Each loss has one value per output, except "softmax" and "radial", which have one per row.
LOSSES = {
    "squared": lambda m, z, y: (z - y) ** 2,
    "huber": lambda m, z, y: m.huber(z - y, delta=1.0),
    "logistic": lambda m, z, y: m.softplus(z) - y * z,
    "poisson": lambda m, z, y: np.exp(z) - y * z,
    "softmax": lambda m, z, y: m.logsumexp(z) - m.sum(y * z),
    "radial": lambda m, z, y: np.sqrt(1 + m.sum((z - y) ** 2)),
}
ELEMENTWISE_LOSSES = ("squared", "huber", "logistic", "poisson")


def differentiate_loss(loss, z, y):
    """Return each row's loss and gradient, and (c, p) of its Hessian diag(c) - p p'."""
    if loss == "softmax":
        p = special.softmax(z, axis=1)
        return special.logsumexp(z, axis=1) - (y * z).sum(axis=1), p - y, p, p
    if loss == "radial":
        norms = np.sqrt(1 + ((z - y) ** 2).sum(axis=1, keepdims=True))
        return norms[:, 0], (z - y) / norms, np.ones_like(z) / norms, (z - y) / norms**1.5
    if loss == "logistic":
        p = special.expit(z)
        return (np.logaddexp(0, z) - y * z).sum(axis=1), p - y, p * (1 - p), None
    if loss == "poisson":
        return (np.exp(z) - y * z).sum(axis=1), np.exp(z) - y, np.exp(z), None
    if loss == "huber":
        return special.huber(1, z - y).sum(1), np.clip(z - y, -1, 1), (abs(z - y) < 1) + 1e-9, None
    return ((z - y) ** 2).sum(axis=1), 2 * (z - y), np.full_like(z, 2), None


@np.errstate(all="ignore")
def solve_linear_model(loss, features, targets, l2, row_weights):
    """Return the weights, then the intercepts, from Newton's method on whitened columns."""
    features, targets = data.convert_to_dense(features), targets.reshape(len(targets), -1)
    means, (row_count, output_count) = features.mean(axis=0, dtype=float), targets.shape
    design = np.column_stack([features - means, np.ones(row_count)])
    root = np.vstack([np.linalg.qr(design, "r") / row_count**0.5, l2**0.5 * np.eye(len(means) + 1)])
    norms = np.maximum(np.linalg.norm(root, axis=0), 1e-300)
    _, values, vectors = np.linalg.svd(root / norms, full_matrices=False)
    basis = (vectors / norms)[values > 1e-12].T / values[values > 1e-12]
    design, ridge = design @ basis, 2 * l2 * basis[:-1].T @ basis[:-1]
    weights = np.ones(row_count) if row_weights is None else row_weights
    weights = weights[:, None] / weights.sum()

    def evaluate_objective(x):
        u = x.reshape(output_count, -1)
        losses, *derivatives = differentiate_loss(loss, design @ u.T, targets)
        return losses @ weights[:, 0] + l2 * ((u @ basis[:-1].T) ** 2).sum(), (u, *derivatives)

    def compute_step(evaluation):
        u, slopes, curvatures, factors = evaluation
        gradient = ((weights * slopes).T @ design + u @ ridge).ravel()
        roots = (design * c[:, None] for c in np.sqrt(weights * curvatures).T)
        hessian = linalg.block_diag(*(root.T @ root + ridge for root in roots))
        if factors is not None:
            outer = ((weights**0.5 * factors)[:, :, None] * design[:, None]).reshape(row_count, -1)
            hessian -= outer.T @ outer
        return gradient, solve_newton_system(hessian, gradient, None)

    x = run_newton(evaluate_objective, compute_step, np.zeros(output_count * len(ridge)), 0, 60)
    solution = basis @ x.reshape(output_count, -1).T
    return np.r_[solution[:-1].ravel(), solution[-1] - means @ solution[:-1]]


def draw_targets(rng, loss, scores):
    if loss == "softmax":
        return np.eye(scores.shape[1])[data.generate_labels(rng, scores).astype(int)]
    if loss in ("logistic", "poisson"):
        counts = rng.poisson(np.exp(np.clip(scores, -3, 3) + choose_option(rng, -3, 0, 1)))
        counts[0], counts[1] = 0, 1
        return 1.0 * (counts > 0 if loss == "logistic" else counts)
    return scores + choose_option(rng, 0.05, 1) * rng.standard_t(4, scores.shape)


def define_linear_model(rng, loss, features, targets, description, row_weights=None):
    # The L2 term keeps the minimiser finite on separable rows.
    l2 = choose_option(rng, 1e-6 if loss in ("logistic", "poisson", "softmax") else 0, 1e-5, 1e-2)
    output_shape, column_count = targets.shape[1:], features.shape[1]
    units = 1 / np.maximum(data.compute_column_deviations(features), 1e-3)

    def compute_objective(m, d, w, b):
        losses = LOSSES[loss](m, d["x"] @ w + b, d["y"])
        value = m.mean(m.sum(losses) if output_shape and loss in ELEMENTWISE_LOSSES else losses)
        return value + l2 * (w**2).sum() if l2 else value

    return l2, define_case(
        compute_objective,
        Block((column_count, *output_shape), unit=np.repeat(units, targets[0].size)),
        Block(output_shape),
        datasets=({"x": features, "y": targets},),
        row_weights=row_weights,
        optimum=solve_linear_model(loss, features, targets, l2, row_weights),
        description=f"{loss} {features.shape}x{output_shape} {description} l2={l2:g}",
    )


def generate_tall_dense_case(rng):
    row_count, count = (round(draw_log_uniform(rng, *r)) for r in ((2e4, 1e5), (100, 600)))
    kind, loss = choose_option(rng, *data.DENSE_KINDS), choose_option(rng, *ELEMENTWISE_LOSSES)
    features, latent = data.generate_features(rng, kind, row_count, count)
    scores = data.generate_scores(rng, latent, 1)
    indicator_count, outlier_count = choose_option(rng, 0, 5, 40), choose_option(rng, 0, 3, 30)
    for column in range(count - indicator_count, count):
        rows = rng.choice(row_count, choose_option(rng, 1, 3, 20), replace=False)
        features[:, column] = np.isin(np.arange(row_count), rows)
        scores[rows] += choose_option(rng, 1, 10) * rng.standard_normal()
    features[:, 10] = features[:, 11] + choose_option(rng, 1, 1e-2, 1e-4) * features[:, 10]
    features[:, 12:20] += choose_option(rng, 0, 2000)
    features[rng.choice(row_count, outlier_count), 20:50] *= choose_option(rng, 30, 1000)
    targets = draw_targets(rng, loss, scores)[:, 0]
    key = choose_option(rng, "none", "target", "column")
    order = np.argsort({"none": 0 * targets, "target": targets, "column": features[:, 0]}[key])
    features = features[order].astype(choose_option(rng, np.float64, np.float32))
    description = f"{kind} {features.dtype} rare={indicator_count} outliers={outlier_count} {key=}"
    return define_linear_model(rng, loss, features, targets[order], description)[1]


def draw_linear_model(rng, loss, output_count, max_weight_count):
    count = round(draw_log_uniform(rng, 4, min(40, max_weight_count / output_count)))
    row_count, kind = round(draw_log_uniform(rng, 100, 800)), rng.choice(data.FEATURE_KINDS)
    features, latent = data.generate_features(rng, kind, row_count, count)
    targets = draw_targets(rng, loss, data.generate_scores(rng, latent, output_count))
    row_weights = choose_option(rng, None, None, rng.lognormal(0, 1, row_count))
    description = f"{kind} weighted={row_weights is not None}"
    return define_linear_model(rng, loss, features, targets, description, row_weights)


def generate_multi_output_case(rng):
    loss = choose_option(rng, *LOSSES, "softmax")
    return draw_linear_model(rng, loss, round(draw_log_uniform(rng, 4, 60)), 400)[1]


def generate_custom_loss_case(rng):
    """A `Level` of two inputs. Each outer function is increasing, so the minimiser is unchanged."""
    loss, outer = choose_option(rng, *LOSSES), choose_option(rng, "none", "none", "level", "sum")
    l2, case = draw_linear_model(rng, loss, int(rng.integers(2, 7)), 60)

    def evaluate_loss(w, b, batch, weights):
        with np.errstate(all="ignore"):
            losses, slopes, *_ = differentiate_loss(loss, batch["x"] @ w + b, batch["y"])
            return weights @ losses, (batch["x"].T @ (weights[:, None] * slopes), weights @ slopes)

    def build_expression(dataset, w, b):
        value = sf.Level(evaluate_loss, data=dataset, weighted=True)(w, b)
        if outer == "sum":
            return value + sf.Level(lambda w: (l2 * np.vdot(w, w), 2 * l2 * w))(w)
        value = value + l2 * (w**2).sum()
        return value if outer == "none" else sf.Level(np.asinh, lambda v: 1 / np.hypot(1, v))(value)

    return replace(
        case,
        objective=(lambda *a: np.asinh(case.objective(*a))) if outer == "level" else case.objective,
        expression=build_expression,
        description=f"{case.description} {outer=}",
    )


def generate_factorised_case(rng):
    """Low-rank models whose local minima are all global, and are given by an SVD."""
    model = choose_option(rng, "reduced_rank", "autoencoder", "embeddings")
    count, output_count = int(rng.integers(5, 16)), round(draw_log_uniform(rng, 4, 60))
    rank, kind = int(rng.integers(1, 4)), choose_option(rng, *data.DENSE_KINDS)
    x, latent = data.generate_features(rng, kind, round(draw_log_uniform(rng, 60, 400)), count)
    x -= x.mean(axis=0)
    y, l2 = draw_targets(rng, "squared", data.generate_scores(rng, latent, output_count)), 0
    columns, table = {"x": x, "y": y}, y[:count]
    if model == "reduced_rank":
        coefficients = np.linalg.lstsq(x / x.std(axis=0), y)[0] / x.std(axis=0)[:, None]
        right = np.linalg.svd(x @ coefficients, full_matrices=False)[2][:rank]
        left = coefficients @ right.T
    elif model == "autoencoder":
        _, values, vectors = np.linalg.svd(y / len(y) ** 0.5, full_matrices=False)
        l2, columns = values[0] ** 2 * draw_log_uniform(rng, 1e-4, 0.5), {"x": y, "y": y}
        left = vectors[:rank].T * np.sqrt(np.maximum(1 - l2 / values[:rank] ** 2, 0))
        right = left.T
    else:
        left, values, right = np.linalg.svd(table, full_matrices=False)
        l2 = values[0] * draw_log_uniform(rng, 1e-4, 0.5) / table.size
        roots = np.sqrt(np.maximum(values[:rank] - l2 * table.size, 0))
        left, right = left[:, :rank] * roots, roots[:, None] * right[:rank]
        columns = dict(zip("ij", np.indices(table.shape).reshape(2, -1), strict=True))
        columns["y"] = table.ravel()

    def compute_objective(m, d, u, v):
        if model == "embeddings":
            losses = (m.sum(u[d["i"]] * v.T[d["j"]]) - d["y"]) ** 2
        else:
            losses = m.sum((d["x"] @ u @ v - d["y"]) ** 2)
        return m.mean(losses) + l2 * ((u**2).sum() + (v**2).sum()) if l2 else m.mean(losses)

    return define_case(
        compute_objective,
        *(Block(left.shape), Block(right.shape)),
        datasets=(columns,),
        optimum=np.r_[left.ravel(), right.ravel()],
        description=f"{model} {y.shape} {count=} {rank=} {kind} l2={l2:.1e}",
    )


def solve_with_auxiliary(case, risk, unit):
    """Return `case` with an optimum from SLSQP on the variational form of its one tail risk."""

    def compute_bound(m, d, *variables):
        t = variables[-1]

        def compute_entropic_bound(e, confidence):
            shift = e.real.max()
            return shift + t * np.log(m.mean(np.exp((e - shift) / t)) / (1 - confidence))

        m.cvar = lambda e, confidence: t + m.mean(m.maximum(e - t, 0)) / (1 - confidence)
        m.evar = compute_entropic_bound
        return case.objective(m, d, *variables[:-1])

    auxiliary = Block(lower=1e-9 * unit if risk == "evar" else -np.inf, unit=10 * unit)
    extended = replace(case, objective=compute_bound, blocks=(*case.blocks, auxiliary))
    return replace(case, optimum=extended.solve_reference()[:-1])


def generate_tail_portfolio_case(rng):
    risk, kind = choose_option(rng, "cvar", "cvar", "evar"), rng.choice(data.RETURN_KINDS)
    row_count = round(draw_log_uniform(rng, 100, 1500))
    count = round(draw_log_uniform(rng, 4, 60 if risk == "cvar" else 12))
    returns, unit = data.generate_returns(rng, kind, row_count, count), 10.0 ** -rng.integers(3)
    confidence, reward = choose_option(rng, 0.5, 0.9, 0.95, 0.99), choose_option(rng, 0, 1, 10)
    lower, upper = choose_option(rng, (0.0, np.inf), (0.0, 2 / count), (-0.3, 1.0))
    weights = choose_option(rng, None, None, 0.01 ** np.linspace(1, 0, row_count))
    case = define_case(
        lambda m, d, w: getattr(m, risk)(-(d["r"] @ w), confidence) - reward * m.mean(d["r"] @ w),
        Block(count, "simplex", lower=lower, upper=upper),
        datasets=({"r": unit * returns},),
        row_weights=weights,
        description=f"{risk}({confidence}) {returns.shape} {kind} {unit=:g} {reward=} {lower=}",
    )
    if risk == "evar":
        return solve_with_auxiliary(case, risk, unit)
    masses = np.ones(row_count) / row_count if weights is None else weights / weights.sum()
    solution = optimize.linprog(
        np.r_[-reward * masses @ returns, 1, masses / (1 - confidence)],
        A_ub=-sparse.hstack([returns, np.ones((row_count, 1)), sparse.eye_array(row_count)]),
        b_ub=np.zeros(row_count),
        A_eq=[np.arange(count + 1 + row_count) < count],
        b_eq=[1],
        bounds=[(lower, upper)] * count + [(None, None)] + [(0, None)] * row_count,
    )
    return replace(case, optimum=case.project_point(solution.x[:count]))


def generate_tail_regression_case(rng):
    features, scores, fields = draw_design(rng)
    risk, confidence = choose_option(rng, "cvar", "evar"), choose_option(rng, 0.5, 0.8, 0.95)
    losses = LOSSES | {"absolute": lambda m, z, y: m.abs(z - y)}
    loss, mean_weight = choose_option(rng, *ELEMENTWISE_LOSSES, "absolute"), rng.integers(2)
    if not fields["l2"] and loss in ("logistic", "poisson"):
        fields |= {"l2": 1e-8, "description": fields["description"].replace("l2=0", "l2=1e-08")}
    fields["description"] = (
        f"{risk}({confidence}) {loss} mean={mean_weight} {fields['description']}"
    )

    def compute_objective(m, d, z):
        values = losses[loss](m, z, d["y"])
        value = getattr(m, risk)(values, confidence)
        return value + m.mean(values) if mean_weight else value

    columns = {"x": features, "y": draw_targets(rng, loss, scores)}
    case = define_whitened_case(columns, fields, compute_objective, is_smooth=False)
    return solve_with_auxiliary(case, risk, 1.0)
