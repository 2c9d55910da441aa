"""CVaR and EVaR by sorting, one-dimensional search and SciPy, as independent references."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog, minimize, minimize_scalar
from scipy.special import logsumexp, softmax


def get_probabilities(losses, row_weights):
    weights = np.ones(len(losses)) if row_weights is None else np.asarray(row_weights, float)
    return weights / weights.sum()


def compute_cvar(losses, confidence, row_weights=None):
    order, tail = np.argsort(-losses), 1 - confidence
    cumulative = np.minimum(np.cumsum(get_probabilities(losses, row_weights)[order]), tail)
    return np.diff(cumulative, prepend=0) @ losses[order] / tail


def compute_evar(losses, confidence, row_weights=None):
    probabilities = get_probabilities(losses, row_weights)
    losses, probabilities = losses[probabilities > 0], probabilities[probabilities > 0]
    maximum, scale = losses.max(), losses.std() or 1.0

    def compute_bound(log_temperature):
        temperature = np.exp(log_temperature)
        exponents = (losses - maximum) / scale / temperature
        return temperature * (logsumexp(exponents, b=probabilities) - np.log1p(-confidence))

    search = minimize_scalar(compute_bound, bounds=(-35, 10), options={"xatol": 1e-10})
    return maximum + scale * min(search.fun, 0)


def solve_min_cvar(returns, confidence):
    """Return the long-only weights of minimum CVaR, from the linear program."""
    row_count, width = returns.shape
    solution = linprog(
        np.r_[np.zeros(width), 1, np.full(row_count, 1 / ((1 - confidence) * row_count))],
        A_ub=sparse.hstack(
            [-returns / returns.std(), -np.ones((row_count, 1)), -sparse.eye(row_count)]
        ),
        b_ub=np.zeros(row_count),
        A_eq=[np.r_[np.ones(width), np.zeros(row_count + 1)]],
        b_eq=[1],
        bounds=[(0, None)] * width + [(None, None)] + [(0, None)] * row_count,
    )
    return solution.x[:width]


def solve_min_evar(returns, confidence):
    """Return the better of the minimax weights and SLSQP's, which needs a positive temperature."""
    row_count, width = returns.shape
    column_scales = np.maximum(returns.std(0), 1e-3 * returns.std())
    scaled, log_tail = returns / column_scales, np.log((1 - confidence) * row_count)
    budget = np.append(column_scales.min() / column_scales, 0)

    def compute_bound(z):
        exponents = -scaled @ z[:-1] / z[-1]
        slope, probabilities = logsumexp(exponents) - log_tail, softmax(exponents)
        return z[-1] * slope, np.append(-probabilities @ scaled, slope - probabilities @ exponents)

    solution = minimize(
        compute_bound,
        np.append(np.full(width, 1 / budget.sum()), 1),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * width + [(1e-9, None)],
        constraints={"type": "eq", "fun": lambda z: budget @ z - 1, "jac": lambda _: budget},
        options={"ftol": 1e-15, "maxiter": 500},
    )
    weights = solution.x[:-1] / column_scales
    candidates = weights / weights.sum(), solve_min_cvar(returns, 1 - 1 / row_count)
    return min(candidates, key=lambda w: compute_evar(-returns @ w, confidence))
