"""The log-barrier approximation of a convex case, with its gradient and Hessian.

Every nonsmooth term is an epigraph constraint whose auxiliary variable is eliminated in closed
form. `mu` is the weight of each barrier, so the approximation error is about `mu * barrier_count`.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from tests.support.solver_sweep.convex import compute_logsumexp

PIECEWISE_LINEAR_LOSSES = ("absolute", "quantile", "hinge")


def smooth_root(square, smoothing_parameter):
    """Smooth sqrt(square) by min over t of t - smoothing_parameter * log(t² - square) + C.

    Returns the value and its first two derivatives with respect to `square`.
    """
    root = np.sqrt(smoothing_parameter**2 + square)
    t = smoothing_parameter + root
    return (
        root - smoothing_parameter * np.log(t / (2 * smoothing_parameter)),
        0.5 / t,
        -0.25 / (t * t * root),
    )


def smooth_absolute(residual, smoothing_parameter):
    root = np.sqrt(smoothing_parameter**2 + residual**2)
    t = smoothing_parameter + root
    return (
        root - smoothing_parameter * np.log(t / (2 * smoothing_parameter)),
        residual / t,
        smoothing_parameter / (t * root),
    )


def smooth_hinge(residual, smoothing_parameter):
    value, derivative, curvature = smooth_absolute(residual, smoothing_parameter)
    return (value + residual) / 2, (derivative + 1) / 2, curvature / 2


def count_barriers(case):
    row_count, weight_count = len(case.targets), case.weight_count
    return (
        row_count * ((case.loss in PIECEWISE_LINEAR_LOSSES) + (case.risk == "cvar"))
        + weight_count * (bool(case.l1) + (case.domain.kind != "none"))
        + len(case.group_slices)
        + (case.risk not in ("mean", "variance"))
    )


def differentiate_losses(case, scores, mu):
    """Return each row's loss, derivative and curvature (the softmax, for a multinomial loss)."""
    z, y, parameter = scores[:, 0], case.targets, case.loss_parameter
    smoothing_parameter = mu * len(y)
    if case.loss == "absolute":
        return smooth_absolute(z - y, smoothing_parameter)
    if case.loss == "quantile":
        value, derivative, curvature = smooth_hinge(z - y, smoothing_parameter)
        return value - parameter * (z - y), derivative - parameter, curvature
    if case.loss == "hinge":
        value, derivative, curvature = smooth_hinge(1 - y * z, smoothing_parameter)
        return value, -y * derivative, curvature
    losses = case.compute_losses(scores)
    # The small positive curvatures keep the Newton system nonsingular on linear pieces.
    match case.loss:
        case "linear":
            return losses, -np.ones_like(z), np.zeros_like(z)
        case "squared":
            return losses, z - y, np.ones_like(z)
        case "huber":
            distance = np.maximum(np.abs(z - y) / parameter, 1)
            return losses, (z - y) / distance, np.where(distance > 1, 1e-3 / distance, 1)
        case "logistic":
            probability = special.expit(-y * z)
            return losses, -y * probability, probability * (1 - probability) + 1e-12
        case "squared_hinge":
            return losses, -2 * y * np.maximum(1 - y * z, 0), np.where(y * z < 1, 2, 1e-9)
        case "poisson":
            return losses, np.exp(z) - y, np.exp(z)
    probabilities = np.exp(scores - compute_logsumexp(scores)[:, None])
    return losses, probabilities - np.eye(case.output_count)[y.astype(int)], probabilities


def compute_gram(matrix, row_weights):
    scaled = matrix * np.sqrt(np.maximum(row_weights, 0))[:, None]
    return scaled.T @ scaled


def differentiate_risk(case, losses, mu, min_temperature):
    """Return the risk, its gradient in the losses, and the function J -> Jᵀ (its Hessian) J."""
    row_count, parameter = len(losses), case.risk_parameter
    uniform = np.full(row_count, 1 / row_count)
    if case.risk == "mean":
        return losses.mean(), uniform, None
    if case.risk == "cvar":
        weight = uniform / (1 - parameter)
        value, derivative, curvature = smooth_hinge(losses, mu * row_count)
        return weight @ value, weight * derivative, lambda j: compute_gram(j, weight * curvature)
    if case.risk in ("entropic", "tilted"):
        temperature = max(parameter, min_temperature)
        total = compute_logsumexp(losses / temperature)
        q = np.exp(losses / temperature - total)
        q /= q.sum()
        return temperature * total, q, lambda j: compute_gram(j - q @ j, q / temperature)
    if case.risk == "group_robust":
        temperature = max(parameter, min_temperature)
        membership = np.arange(case.row_groups.max() + 1)[:, None] == case.row_groups
        averaging = membership / membership.sum(axis=1, keepdims=True)
        logits = averaging @ losses / temperature
        total = compute_logsumexp(logits)
        q = np.exp(logits - total)
        q /= q.sum()
        derivative = q @ averaging
        return (
            temperature * total,
            derivative,
            lambda j: compute_gram(averaging @ j - derivative @ j, q / temperature),
        )

    deviations = losses - losses.mean()
    active = deviations > 0 if case.risk == "semideviation" else np.ones(row_count)
    deviations = deviations * active
    square = deviations @ deviations / row_count
    square_derivative = 2 * (deviations - deviations.mean()) / row_count
    value, first, second = (
        (square, 1, 0) if case.risk == "variance" else smooth_root(square, mu / parameter)
    )

    def compute_hessian(jacobian):
        gradient = square_derivative @ jacobian
        gram = compute_gram(jacobian - jacobian.mean(axis=0), 2 * active / row_count)
        return parameter * (first * gram + second * np.outer(gradient, gradient))

    derivative = case.mean_weight * uniform + parameter * first * square_derivative
    return case.mean_weight * losses.mean() + parameter * value, derivative, compute_hessian


def differentiate_l1_ball(weights, radius, mu):
    """The barrier of |weights| <= bounds and sum(bounds) <= radius, minimised over the bounds."""
    slack = (radius - np.abs(weights).sum()) / (len(weights) + 1)
    if not slack > 0:
        return np.inf, 0, 0, []
    for _ in range(6):
        roots = np.sqrt(slack**2 + weights**2)
        derivative = 1 + len(weights) + (slack / roots).sum()
        slack -= (slack * (1 + len(weights)) + roots.sum() - radius) / derivative
    bounds = slack + roots
    value = -mu * (np.log(slack * bounds / radius**2).sum() + np.log(slack / radius))
    rank_one = mu / (slack**2 * derivative), weights / roots
    return value, mu * weights / (slack * bounds), mu / (bounds * roots), [rank_one]


def differentiate_regulariser(case, weights, mu):
    """Penalties and domain barriers: value, gradient, Hessian diagonal and rank-one terms."""
    domain = case.domain
    ones = np.ones_like(weights)
    terms = [(case.l2 / 2 * (weights @ weights), case.l2 * weights, case.l2 * ones, [])]
    if case.l1:
        value, derivative, curvature = smooth_absolute(case.l1 * weights, mu)
        terms.append((value.sum(), case.l1 * derivative, case.l1**2 * curvature, []))
    if case.group_penalty:
        labels = np.arange(len(weights)) // case.group_size
        scale = case.group_penalty**2
        value, first, second = smooth_root(scale * np.bincount(labels, weights**2), mu)
        diagonal = 2 * scale * first[labels]
        vectors = 2 * scale * weights * (labels == np.arange(len(value))[:, None])
        rank_ones = list(zip(second, vectors, strict=True))
        terms.append((value.sum(), diagonal * weights, diagonal, rank_ones))
    for sign, bound in ((1, domain.lower), (-1, domain.upper)):
        if np.isfinite(bound):
            slack = sign * (weights - bound)
            value = -mu * np.log(slack / domain.size).sum()
            terms.append((value, -sign * mu / slack, mu / slack**2, []))
    if domain.kind == "ball":
        slack = domain.size**2 - weights @ weights
        value, rank_one = -mu * np.log(slack / domain.size**2), (4 * mu / slack**2, weights)
        terms.append((value, 2 * mu * weights / slack, 2 * mu / slack, [rank_one]))
    elif domain.kind == "l1_ball":
        terms.append(differentiate_l1_ball(weights, domain.size, mu))
    values, gradients, diagonals, rank_ones = zip(*terms, strict=True)
    return sum(values), sum(gradients), sum(diagonals), [t for ts in rank_ones for t in ts]


def evaluate_barrier(case, design, x, mu):
    """Return the barrier objective, and a function that computes its gradient and Hessian.

    `design` is the dense feature matrix, with a column of ones for an intercept. The value is
    infinite or NaN outside the domain.
    """
    weight_count, output_count = case.weight_count, case.output_count
    linear_count = design.shape[1] * output_count
    penalty, penalty_gradient, diagonal, rank_ones = differentiate_regulariser(
        case, x[:weight_count], mu
    )
    if not np.isfinite(penalty):
        return np.inf, None
    threshold = x[linear_count:].sum()
    scores = design @ x[:linear_count].reshape(-1, output_count)
    losses, derivatives, curvatures = differentiate_losses(case, scores, mu)
    risk, row_weights, compute_risk_hessian = differentiate_risk(
        case, losses - threshold, mu, 0.1 * mu * count_barriers(case)
    )

    def expand_rows(factors):
        return (design[:, :, None] * factors.reshape(len(design), 1, -1)).reshape(len(design), -1)

    def compute_derivatives():
        gradient, hessian = np.zeros(len(x)), np.zeros((len(x), len(x)))
        gradient[:linear_count] = ((derivatives.T * row_weights) @ design).T.ravel()
        gradient[linear_count:] = 1 - row_weights.sum()
        linear_block = hessian[:linear_count, :linear_count]
        if output_count > 1:
            linear_block -= compute_gram(expand_rows(curvatures), row_weights)
            for k in range(output_count):
                block = compute_gram(design, row_weights * (curvatures[:, k] + 1e-12))
                linear_block[k::output_count, k::output_count] += block
        elif case.loss != "linear":
            linear_block += compute_gram(design, row_weights * curvatures)
        if compute_risk_hessian:
            threshold_column = -np.ones((len(design), len(x) - linear_count))
            hessian += compute_risk_hessian(np.hstack([expand_rows(derivatives), threshold_column]))
        gradient[:weight_count] += penalty_gradient
        hessian[np.diag_indices(weight_count)] += diagonal
        if rank_ones:
            factors, vectors = map(np.array, zip(*rank_ones, strict=True))
            hessian[:weight_count, :weight_count] += (vectors.T * factors) @ vectors
        return gradient, hessian

    return risk + threshold + penalty, compute_derivatives
