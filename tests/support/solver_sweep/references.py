"""Reference solvers for convex cases. Each returns a feasible point, so an upper bound on F*."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from tests.support.solver_sweep import barrier
from tests.support.solver_sweep.data import convert_to_dense

RELATIVE_TOLERANCE = 1e-8
BARRIER_REDUCTION = 0.1
MAX_STAGE_COUNT = 24
MAX_DENSE_WEIGHT_COUNT = 200


def solve_newton_system(hessian, gradient, normal):
    """The Newton step, orthogonal to `normal` unless that is None."""
    scale = 1 / np.sqrt(np.maximum(hessian.diagonal(), 1e-200))
    scaled = hessian * scale * scale[:, None]
    for damping in (1e-15, 1e-13, 1e-11, 1e-8, 1e-4, 1):
        factor, error_code = linalg.lapack.dpotrf(scaled + damping * np.eye(len(scale)))
        if error_code == 0:
            break

    def solve_system(vector):
        return scale * linalg.lapack.dpotrs(factor, scale * vector)[0]

    if normal is None:
        return -solve_system(gradient)
    direction = solve_system(normal)
    step = -solve_system(gradient - normal * (direction @ gradient) / (direction @ normal))
    return step - direction * (normal @ step) / (normal @ direction)


def run_newton(evaluate_objective, compute_step, x, tolerance, max_step_count):
    """Damped Newton steps until the decrement is below `tolerance` or at rounding level."""
    value, derivatives = evaluate_objective(x)
    for _ in range(max_step_count):
        gradient, step = compute_step(derivatives)
        decrement = -gradient @ step
        if not decrement > 1e-15 * abs(value):
            break
        for length in 0.4 ** np.arange(50):
            trial_value, trial_derivatives = evaluate_objective(x + length * step)
            if trial_value <= value - 0.1 * length * decrement:
                break
        if not trial_value < value:
            break
        x, value, derivatives = x + length * step, trial_value, trial_derivatives
        if decrement < tolerance:
            break
    return x


def build_interior_point(case):
    domain, weight_count = case.domain, case.weight_count
    x = np.zeros(weight_count + case.has_intercept * case.output_count + (case.risk == "cvar"))
    if domain.kind == "simplex":
        x[:weight_count] = domain.size / weight_count
    elif domain.lower == 0:
        bounds = np.minimum(domain.size, 1 / abs(case.features).max(axis=0))
        x[:weight_count] = 1e-3 * np.repeat(bounds, case.output_count)
    if case.has_intercept and case.loss in ("squared", "huber", "absolute", "quantile"):
        x[weight_count] = np.median(case.targets)
    return x


def solve_by_barrier(case):
    """Follow the central path. A smooth unconstrained case takes one stage of Newton's method."""
    design = case.features
    if case.has_intercept:
        design = np.column_stack([design, np.ones(len(design))])
    x = build_interior_point(case)
    normal = 1.0 * (np.arange(len(x)) < case.weight_count)
    normal = normal if case.domain.kind == "simplex" else None

    def compute_objective(x):
        losses = case.compute_losses(case.compute_scores(case.features, x))
        return case.compute_risk(losses, x) + case.compute_penalty(x)

    def compute_step(compute_derivatives):
        gradient, hessian = compute_derivatives()
        return gradient, solve_newton_system(hessian, gradient, normal)

    def evaluate_objective(x):
        return barrier.evaluate_barrier(case, design, x, mu)

    barrier_count, mu = barrier.count_barriers(case), 0.0
    if not barrier_count:
        return run_newton(evaluate_objective, compute_step, x, 0, 100)
    best_x = previous_x = x
    best_value = initial_value = compute_objective(x)
    scale = max(abs(initial_value), 0.1 * np.abs(case.targets).mean())
    if case.loss == "linear":
        scale = max(scale, np.median(design.std(axis=0)) * case.domain.size)
    mu = scale / barrier_count
    for _ in range(MAX_STAGE_COUNT):
        predicted_x = x + BARRIER_REDUCTION * (x - previous_x)
        previous_x = x
        if evaluate_objective(predicted_x)[0] < evaluate_objective(x)[0]:
            x = predicted_x
        x = run_newton(evaluate_objective, compute_step, x, 0.1 * mu, 100)
        value = compute_objective(x)
        if value < best_value and case.is_feasible(x):
            best_x, best_value = x, value
        decrease = max(initial_value - best_value, 1e-3 * abs(best_value))
        accuracy = RELATIVE_TOLERANCE * min(abs(best_value), decrease)
        if mu * barrier_count < max(accuracy, 1e-18 * scale):
            break
        mu *= BARRIER_REDUCTION
    return best_x


def solve_dense(case):
    """Centre the columns, change the basis where the case is invariant to it, and solve."""
    features = convert_to_dense(case.features).astype(float)
    means = features.mean(axis=0) * case.has_intercept
    features -= means
    row_count, column_count = features.shape
    basis = None
    if not (case.l1 or case.group_penalty) and case.domain.kind == "none":
        if not case.l2 and min(features.shape) <= MAX_DENSE_WEIGHT_COUNT:
            norms = np.linalg.norm(features, axis=0)
            norms[norms == 0] = 1
            _, singular_values, vectors = np.linalg.svd(features / norms, full_matrices=False)
            rank = np.count_nonzero(singular_values > 1e-13 * singular_values[0])
            basis = vectors[:rank].T / singular_values[:rank] / norms[:, None]
        elif row_count < column_count:
            basis = np.linalg.qr(features.T)[0]
    reduced = replace(case, features=features if basis is None else features @ basis)
    weights, remainder = np.split(solve_by_barrier(reduced), [reduced.weight_count])
    weights = weights.reshape(-1, case.output_count)
    weights = weights if basis is None else basis @ weights
    if case.has_intercept:
        remainder[: case.output_count] -= means @ weights
    return np.concatenate([weights.ravel(), remainder])


def solve_by_working_set(case):
    """Solve a smooth mean loss with an L1 penalty on the columns that violate optimality."""
    column_count = case.weight_count
    x, columns = np.zeros(column_count + case.has_intercept), np.arange(1)
    for _ in range(12):
        x[:column_count] = 0
        indices = np.concatenate([columns, np.arange(column_count, len(x))])
        x[indices] = solve_dense(replace(case, features=case.features[:, columns]))
        derivatives = barrier.differentiate_losses(case, case.compute_scores(case.features, x), 0)[
            1
        ]
        if case.has_intercept:
            derivatives -= derivatives.mean()
        ratios = np.abs(derivatives @ case.features) / (len(derivatives) * case.l1)
        columns = np.union1d(columns[ratios[columns] > 0.9], columns[:1])
        ratios[columns] = 0
        if ratios.max() <= 1:
            break
        columns = np.union1d(columns, np.argsort(-ratios)[:40])
    return x


def solve_by_newton_cg(case):
    """Solve a smooth mean loss with an L2 penalty by Jacobi-preconditioned Newton-CG."""
    design = sparse.csr_array(case.features, dtype=float)
    row_count, output_count = len(case.targets), case.output_count
    if case.has_intercept:
        design = sparse.hstack([design, np.ones((row_count, 1))], format="csr")
    if not sparse.issparse(case.features):
        design = design.toarray()
    transposed, size = design.T, design.shape[1] * output_count
    ridge = case.l2 * (np.arange(size) < case.weight_count)

    def evaluate_objective(x):
        scores = design @ x.reshape(-1, output_count)
        losses, derivatives, curvatures = barrier.differentiate_losses(case, scores, 0)
        return losses.mean() + ridge @ x**2 / 2, (x, derivatives, curvatures.reshape(row_count, -1))

    def compute_step(evaluation):
        x, derivatives, curvatures = evaluation

        def multiply_hessian(vector):
            products = curvatures * (design @ vector.reshape(-1, output_count))
            if output_count > 1:
                products -= curvatures * products.sum(axis=1, keepdims=True)
            return (transposed @ products).ravel() / row_count + ridge * vector

        gradient = (transposed @ derivatives).ravel() / row_count + ridge * x
        diagonal = (transposed**2 @ curvatures).ravel() / row_count + ridge
        preconditioner = sparse.diags_array(1 / np.where(diagonal > 0, diagonal, 1))
        hessian = LinearOperator((size, size), multiply_hessian, dtype=float)
        return gradient, cg(hessian, -gradient, rtol=1e-6, maxiter=300, M=preconditioner)[0]

    return run_newton(evaluate_objective, compute_step, np.zeros(size), 0, 150)


@np.errstate(all="ignore")  # Line searches reject trial points by their non-finite values.
def solve_reference(case):
    if case.weight_count > MAX_DENSE_WEIGHT_COUNT:
        if case.l1:
            return solve_by_working_set(case)
        if sparse.issparse(case.features) or case.output_count > 1:
            return solve_by_newton_cg(case)
    return solve_dense(case)
