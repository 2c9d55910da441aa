"""Regressions with thousands of categories, or with many irregular rows."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import Block, FormulaCase

TALL_ROW_COUNT = 300_000


def solve_categorical(categories, numeric, targets, ridge):
    """Minimise the squared error plus ridge * |w|², by eliminating the category weights."""
    counts = np.bincount(categories)
    joined = np.column_stack([numeric, targets])
    means = np.column_stack([np.bincount(categories, column) / counts for column in joined.T])
    shrinkage = counts / (counts + ridge)
    system = np.vstack(
        [
            joined - means[categories],
            np.sqrt(ridge * shrinkage)[:, None] * means,
            np.sqrt(ridge) * np.eye(joined.shape[1])[:-1],
        ]
    )
    norms = np.linalg.norm(system[:, :-1], axis=0)
    weights = np.linalg.lstsq(system[:, :-1] / norms, system[:, -1], rcond=1e-14)[0] / norms
    return np.r_[shrinkage * (means[:, -1] - means[:, :-1] @ weights), weights]


def generate_categorical_case(rng):
    category_count = choose_option(rng, 300, 2400, 3000, 3000, 5500, 8000)
    row_count = category_count * choose_option(rng, 3, 10)
    frequencies = np.arange(1, category_count + 1) ** -choose_option(rng, 0.0, 1.0)
    categories = rng.choice(category_count, row_count, p=frequencies / frequencies.sum())
    categories[:category_count] = np.arange(category_count)
    collinearity, l2 = (
        draw_log_uniform(rng, 1e-8, 1e-3),
        choose_option(rng, 0, 0, 1e-12, 1e-8, 1e-4),
    )
    numeric = rng.standard_normal((row_count, int(rng.integers(3, 7))))
    targets = rng.standard_normal(category_count)[categories] + numeric[:, 2]
    targets += choose_option(rng, 1, 0.03) * numeric[:, 1] + 0.3 * rng.standard_normal(row_count)
    # Column 1 is nearly equal to column 0, or nearly constant within each category.
    source = choose_option(rng, "column", "column", "category")
    base = numeric[:, 0] if source == "column" else rng.standard_normal(category_count)[categories]
    numeric[:, 1] = base + collinearity * numeric[:, 1]
    numeric[:, 2] += choose_option(rng, 0, 2000)
    numeric *= 10 ** (choose_option(rng, 0, 3) * rng.uniform(-1, 1, numeric.shape[1]))
    indicators = sparse.csr_array((np.ones(row_count), (np.arange(row_count), categories)))
    layout = choose_option(rng, "sparse", "sparse", "lookup")
    columns = {"x": numeric, "g": categories, "y": targets}
    blocks = (Block(category_count), Block(numeric.shape[1]))
    if layout == "sparse":
        columns = {"x": sparse.hstack([indicators, numeric], format="csr"), "y": targets}
        blocks = (Block(columns["x"].shape[1]),)

    def compute_objective(m, d, *variables):
        error = d["x"] @ variables[-1] - d["y"]
        error = error + variables[0][d["g"]] if layout == "lookup" else error
        return m.mean(error**2) + sum(l2 * (w @ w) for w in variables if l2)

    return FormulaCase(
        objective=compute_objective,
        blocks=blocks,
        datasets=(columns,),
        optimum=solve_categorical(categories, numeric, targets, l2 * row_count),
        description=f"{row_count}x{category_count} {layout} {source}={collinearity:.0e} l2={l2:g}",
    )


def solve_by_newton(features, differentiate_loss, l2):
    """Minimise a mean loss plus l2 * |w|². `differentiate_loss` maps scores to three arrays."""
    w, row_count = np.zeros(features.shape[1]), len(features)
    losses, derivatives, curvatures = differentiate_loss(features @ w)
    for _ in range(50):
        value, gradient = (
            losses.mean() + l2 * w @ w,
            derivatives @ features / row_count + 2 * l2 * w,
        )
        hessian = (features.T * curvatures) @ features / row_count + 2 * l2 * np.eye(len(w))
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-13 * abs(value):
            break
        for length in 0.3 ** np.arange(20):
            trial = w - length * step
            losses, derivatives, curvatures = differentiate_loss(features @ trial)
            if losses.mean() + l2 * trial @ trial < value:
                w = trial
                break
    return w


def generate_irregular_case(rng):
    features = rng.standard_normal((TALL_ROW_COUNT, 6))
    features[:, 0] = 1
    defect = choose_option(rng, "rare", "rare_difference", "leverage", "outliers", "periodic")
    rows = rng.choice(TALL_ROW_COUNT, choose_option(rng, 2, 5, 30), replace=False)
    is_selected = np.isin(np.arange(TALL_ROW_COUNT), rows)
    if defect == "periodic":
        is_selected = np.arange(TALL_ROW_COUNT) % 1024 == 1023
    scores = features @ (0.4 * rng.standard_normal(6)) + choose_option(rng, 1, 4) * is_selected
    loss = choose_option(rng, "squared", "logistic", "poisson")
    if loss == "squared":
        y = scores + choose_option(rng, 1, 0.01) * rng.standard_normal(TALL_ROW_COUNT)
    elif loss == "logistic":
        y = 1.0 * (rng.random(TALL_ROW_COUNT) < special.expit(scores - choose_option(rng, 0, 8)))
    else:
        y = 1.0 * rng.poisson(np.exp(scores))
    match defect:
        case "rare" | "periodic":
            features[:, 1] = is_selected
        case "rare_difference":
            features[:, 1] = features[:, 2] + is_selected
        case "leverage":
            features[rows, 1:3] *= 1e4
        case "outliers":
            y[rows] = 1 - y[rows] if loss == "logistic" else 1e5
    if is_sorted := defect != "periodic" and choose_option(rng, False, True):
        order = np.argsort(y, kind="stable")
        features, y = features[order], y[order]
    l2 = 1e-10 if loss != "squared" else 0

    def differentiate_loss(z):
        if loss == "squared":
            return (z - y) ** 2, 2 * (z - y), 2.0
        if loss == "poisson":
            rates = np.exp(z)
            return rates - y * z, rates - y, rates
        probabilities = special.expit(z)
        return np.logaddexp(0, z) - y * z, probabilities - y, probabilities * (1 - probabilities)

    def compute_objective(m, d, w):
        z = d["x"] @ w
        if loss == "squared":
            return m.mean((z - d["y"]) ** 2)
        return m.mean((np.exp(z) if loss == "poisson" else m.softplus(z)) - d["y"] * z) + l2 * (
            w @ w
        )

    with np.errstate(all="ignore"):
        optimum = solve_by_newton(features, differentiate_loss, l2)
    return FormulaCase(
        objective=compute_objective,
        blocks=(Block(6),),
        datasets=({"x": features, "y": y},),
        optimum=optimum,
        description=f"{loss} {defect}={is_selected.sum()} sorted={is_sorted}",
    )


def generate_dominant_row_case(rng):
    """Least squares with a rare column, and a row whose weight or leverage exceeds all others."""
    row_count = TALL_ROW_COUNT // 2
    features = rng.standard_normal((row_count, 5))
    targets = features[:, :4].sum(axis=1) + rng.standard_normal(row_count)
    dominant_row, *rare_rows = rng.choice(row_count, 4, replace=False)
    features[:, 4] = np.isin(np.arange(row_count), rare_rows)
    effect, factor = draw_log_uniform(rng, 0.5, 300), draw_log_uniform(rng, 1e4, 1e8)
    targets[rare_rows] += effect
    row_weights = np.where(np.arange(row_count) == dominant_row, factor, 1)
    scaled_features, scaled_targets = (
        features * row_weights[:, None] ** 0.5,
        targets * row_weights**0.5,
    )
    kind = choose_option(rng, "weight", "leverage")
    if kind == "leverage":
        features, targets, row_weights = scaled_features, scaled_targets, None
    return FormulaCase(
        objective=lambda m, d, w: m.mean((d["x"] @ w - d["y"]) ** 2),
        blocks=(Block(5),),
        datasets=({"x": features, "y": targets},),
        row_weights=row_weights,
        optimum=np.linalg.lstsq(scaled_features, scaled_targets)[0],
        description=f"{kind}={factor:.0e} effect={effect:.1f}",
    )
