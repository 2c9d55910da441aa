"""The families of random problems. A seed determines the family and the case."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tests.support.solver_sweep import data
from tests.support.solver_sweep.convex import ConvexCase, Domain
from tests.support.solver_sweep.curves import generate_curve_case
from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula_families import generate_formula_case, select_formula_family

REGRESSION_LOSSES = ("squared", "huber", "absolute", "quantile")
MARGIN_LOSSES = ("logistic", "hinge", "squared_hinge")
SCALAR_LOSSES = (*REGRESSION_LOSSES, *MARGIN_LOSSES)
# These have no minimiser on separable rows, unless a penalty or the domain bounds the weights.
EXPONENTIAL_TAIL_LOSSES = ("logistic", "multinomial", "poisson")
PENALTIES = ("none", "none", "l2", "l1", "elastic_net", "group")
DOMAINS = ("box", "nonnegative", "ball", "l1_ball", "simplex", "capped_simplex")


def draw_size(rng, lower, upper):
    return round(draw_log_uniform(rng, lower, upper))


def draw_small_shape(rng):
    column_count = draw_size(rng, 4, 60)
    if column_count > 20 and rng.random() < 0.4:
        return draw_size(rng, 12, column_count), column_count
    return draw_size(rng, max(20, 2 * column_count), min(3000, 40_000 / column_count)), column_count


def generate_domain(rng, kind, weight_count, weight_scale):
    size = weight_scale * draw_log_uniform(rng, 0.1, 3)
    match kind:
        case "box":
            bound = size / np.sqrt(weight_count)
            return Domain(kind="box", size=size, lower=-bound / 2, upper=bound)
        case "nonnegative":
            return Domain(kind="box", size=size, lower=0.0)
        case "simplex":
            return Domain(kind="simplex", size=weight_scale, lower=0.0)
        case "capped_simplex":
            uniform = weight_scale / weight_count
            lower, upper = uniform * choose_option(rng, 0, 0, -1), uniform * rng.uniform(1.2, 4)
            return Domain(kind="simplex", size=weight_scale, lower=lower, upper=upper)
    return Domain(kind=kind, size=size)


def add_penalty(rng, case, kind, loss_scale, weight_scale):
    l1 = loss_scale / weight_scale * draw_log_uniform(rng, 1e-4, 0.2)
    l2 = loss_scale / weight_scale**2 * draw_log_uniform(rng, 1e-6, 1)
    fields = {
        "none": {},
        "l2": {"l2": l2},
        "l1": {"l1": l1},
        "elastic_net": {"l1": l1, "l2": l2},
        "group": {"group_penalty": l1, "group_size": max(2, case.weight_count // 6)},
    }[kind]
    return replace(case, **fields)


def add_risk(rng, case, risk, loss_scale):
    parameter = loss_scale * draw_log_uniform(rng, 0.05, 5)
    fields = {}
    if risk == "mean":
        return case
    if risk == "cvar":
        parameter = choose_option(rng, 0.5, 0.9, 0.95)
    elif risk == "group_robust":
        group_count, row_count = int(rng.integers(2, 7)), len(case.targets)
        fields = {"row_groups": np.arange(row_count) ** 2 * group_count // row_count**2}
    elif risk in ("variance", "deviation", "semideviation"):
        # The mean plus at most one semideviation is monotone, so convex for any convex loss.
        parameter = draw_log_uniform(rng, 0.1, 50 if case.loss == "linear" else 1)
        parameter /= loss_scale if risk == "variance" else 1
    return replace(case, risk=risk, risk_parameter=parameter, **fields)


def generate_targets(rng, loss, latent, class_count, has_intercept):
    """Return the targets, their unit, and the loss parameter."""
    scores = data.generate_scores(rng, latent, class_count)
    if loss == "multinomial":
        return data.generate_labels(rng, scores), 1.0, 0.0
    if loss in MARGIN_LOSSES:
        return 2 * data.generate_labels(rng, scores * [0, 1]) - 1, 1.0, 0.0
    if loss == "poisson":
        mean_count = choose_option(rng, 0.5, 5, 1e3, 1e5) if has_intercept else 1
        return data.generate_counts(rng, scores, mean_count), 1.0, 0.0
    unit, noise_scale = choose_option(rng, 1, 1, 1, 1e-6, 1e6), draw_log_uniform(rng, 0.01, 2)
    noise = noise_scale * rng.standard_t(choose_option(rng, 2, 100), len(scores))
    offset = choose_option(rng, 0, 3, 1000) * has_intercept
    delta = unit * noise_scale * draw_log_uniform(rng, 0.3, 3)
    parameter = delta if loss == "huber" else choose_option(rng, 0.1, 0.5, 0.75, 0.95)
    return unit * (scores[:, 0] + noise + offset), unit, parameter


def generate_model(rng, shape, kind, loss, *, penalty, domain="none", risk="mean", class_count=2):
    """A linear model. The penalty and the domain are scaled to the data, so that they matter."""
    features, latent = data.generate_features(rng, kind, *shape)
    has_intercept = loss != "linear" and rng.random() < 0.8
    targets, unit, loss_parameter = generate_targets(rng, loss, latent, class_count, has_intercept)
    tags = [kind]
    if kind == "one_hot" and shape[1] <= 200 and rng.random() < 0.5:
        features = features.toarray()
        tags.append("dense")
    if kind in ("gaussian", "correlated") and rng.random() < 0.3:
        features = features * choose_option(rng, 1e-6, 1e6)
        tags.append("rescaled")
    deviations = data.compute_column_deviations(features)
    weight_scale = unit / np.median(deviations[deviations > 0])
    if rng.random() < 0.15:
        features = features.astype(np.float32)
        tags.append("float32")

    if loss == "poisson" and "simplex" in domain and abs(features).max() * weight_scale > 30:
        domain = "ball"  # The exponential would overflow at the centre of the simplex.
    if loss in EXPONENTIAL_TAIL_LOSSES and penalty == "none" and domain in ("none", "nonnegative"):
        if shape[1] > 60:
            penalty = "l2"
        else:
            labels = [1.0] if loss == "poisson" else np.unique(targets)
            features, targets = data.append_spanning_rows(features, targets, labels)
    if rng.random() < 0.2:
        order = np.argsort(targets, kind="stable")
        features, targets = features[order], targets[order]
        tags.append("sorted")

    case = ConvexCase(
        data_description=",".join(tags + [f"unit={unit:.0e}"] * (unit != 1)),
        features=features,
        targets=targets,
        loss=loss,
        loss_parameter=loss_parameter,
        output_count=class_count if loss == "multinomial" else 1,
        has_intercept=has_intercept,
        mean_weight=float(loss != "linear"),
    )
    loss_scale = {"squared": unit**2, "huber": unit * min(unit, loss_parameter)}.get(loss, unit)
    loss_scale = targets.mean() if loss == "poisson" else loss_scale
    case = add_penalty(
        rng, add_risk(rng, case, risk, loss_scale), penalty, loss_scale, weight_scale
    )
    return replace(case, domain=generate_domain(rng, domain, case.weight_count, weight_scale))


def generate_crossed_model(rng, shape, losses, risk="mean"):
    loss, penalty = choose_option(rng, *losses), choose_option(rng, *PENALTIES)
    class_count = 2
    if loss == "multinomial":
        class_count, shape = int(rng.integers(3, 6)), (min(shape[0], 600), min(shape[1], 15))
        penalty = "l2" if penalty == "group" else penalty
    domain = choose_option(rng, *DOMAINS) if rng.random() < 0.45 else "none"
    kind = choose_option(rng, *data.FEATURE_KINDS)
    return generate_model(
        rng, shape, kind, loss, penalty=penalty, domain=domain, risk=risk, class_count=class_count
    )


def generate_linear_case(rng):
    losses = (*SCALAR_LOSSES, "squared", *EXPONENTIAL_TAIL_LOSSES)
    return generate_crossed_model(rng, draw_small_shape(rng), losses)


def generate_nested_case(rng, shape=None):
    risks = ("variance", "deviation", "semideviation", "tilted", "group_robust", "cvar")
    risk = choose_option(rng, *risks, "tilted")
    losses = SCALAR_LOSSES if shape else (*SCALAR_LOSSES, "squared", "logistic", "multinomial")
    # A variance or a deviation is convex only for a loss that is linear in the weights.
    losses = ("linear",) if risk in ("variance", "deviation") else losses
    return generate_crossed_model(rng, shape or draw_small_shape(rng), losses, risk)


def generate_portfolio_case(rng, shape=None):
    row_count, asset_count = shape or draw_small_shape(rng)
    kind, unit = (
        choose_option(rng, *data.RETURN_KINDS),
        choose_option(rng, 0.02, 0.02, 1, 1e-6, 1e6),
    )
    returns = unit * data.generate_returns(rng, kind, row_count, asset_count)
    tags = [f"{kind}_returns", f"unit={unit:.0e}"]
    if rng.random() < 0.15:
        returns = returns[np.argsort(returns.sum(axis=1))]
        tags.append("sorted")
    if rng.random() < 0.15:
        returns = returns.astype(np.float32)
        tags.append("float32")
    case = ConvexCase(
        data_description=",".join(tags),
        features=returns,
        targets=np.zeros(row_count),
        loss="linear",
    )
    risk = choose_option(rng, "variance", "deviation", "semideviation", "entropic", "cvar")
    domain = choose_option(rng, *DOMAINS, "none", *["simplex", "capped_simplex"] * 4)
    penalty = choose_option(rng, *PENALTIES, *["none"] * 4)
    if domain in ("none", "nonnegative"):
        penalty = choose_option(rng, "l2", "elastic_net")  # Otherwise it may be unbounded.
    case = add_penalty(rng, add_risk(rng, case, risk, unit), penalty, 0.1 * unit, 1.0)
    return replace(case, domain=generate_domain(rng, domain, asset_count, 1.0))


def generate_any_case(rng, shape):
    variant = rng.random()
    if variant < 0.6:
        return generate_crossed_model(
            rng, shape, (*SCALAR_LOSSES, "squared", "logistic", "poisson")
        )
    return (generate_nested_case if variant < 0.8 else generate_portfolio_case)(rng, shape)


def generate_smooth_case(rng, column_count):
    """A case with many columns, restricted to the structures that have a cheap reference."""
    structure = choose_option(rng, "one_hot", "one_hot", "sparse", "dual", "lasso", "lasso", "tall")
    loss = choose_option(rng, "squared", "squared", "logistic", "poisson", "huber", "squared_hinge")
    kind = choose_option(rng, *data.DENSE_KINDS)
    if structure in data.SPARSE_KINDS:
        shape = round(column_count * rng.uniform(2, 6)), column_count
        is_unpenalised = structure == "one_hot" and loss == "squared" and rng.random() < 0.6
        return generate_model(
            rng, shape, structure, loss, penalty="none" if is_unpenalised else "l2"
        )
    if structure == "tall":
        shape = round(min(column_count, 1500) * rng.uniform(1.5, 3)), min(column_count, 1500)
        kind, loss = choose_option(rng, kind, "collinear"), loss if shape[1] < 400 else "squared"
        return generate_model(rng, shape, kind, loss, penalty=choose_option(rng, "none", "l2"))
    shape = draw_size(rng, 40, 200), column_count
    if structure == "dual":
        return generate_model(rng, shape, kind, loss, penalty="l2")
    kind, loss = choose_option(rng, kind, kind, "sparse"), choose_option(rng, "squared", "logistic")
    case = generate_model(rng, shape, kind, loss, penalty=choose_option(rng, "l1", "elastic_net"))
    residuals = case.targets - case.targets.mean() * case.has_intercept
    max_l1 = np.abs(residuals @ case.features).max() / len(residuals) / (1 + (loss == "logistic"))
    return replace(case, l1=max_l1 * draw_log_uniform(rng, 0.02, 0.5))


def generate_medium_case(rng):
    variant = rng.random()
    if variant < 0.45:
        return generate_any_case(rng, (draw_size(rng, 25, 500), draw_size(rng, 100, 150)))
    if variant < 0.55:
        shape, kind = (draw_size(rng, 300, 1000), draw_size(rng, 20, 60)), "gaussian"
        class_count = draw_size(rng, 11, 30)
        return generate_model(
            rng, shape, kind, "multinomial", penalty="l2", class_count=class_count
        )
    return generate_smooth_case(rng, draw_size(rng, 201, 1000))


def generate_tall_case(rng):
    return generate_any_case(rng, (draw_size(rng, 50_000, 70_000), draw_size(rng, 4, 10)))


def generate_wide_case(rng):
    return generate_smooth_case(rng, int(rng.integers(1000, 5001)))


# The probability and the generator of each family.
FAMILIES = {
    "linear": (0.40, generate_linear_case),
    "nested": (0.23, generate_nested_case),
    "portfolio": (0.20, generate_portfolio_case),
    "curve": (0.10, generate_curve_case),
    "medium": (0.045, generate_medium_case),
    "tall": (0.015, generate_tall_case),
    "wide": (0.01, generate_wide_case),
}


def select_family(seed):
    if family := select_formula_family(seed):
        return family
    probabilities = [probability for probability, _ in FAMILIES.values()]
    return str(np.random.default_rng([seed, 0]).choice(list(FAMILIES), p=probabilities))


def generate_case(seed):
    if select_formula_family(seed):
        return generate_formula_case(seed)
    return FAMILIES[select_family(seed)][1](np.random.default_rng([seed, 1]))
