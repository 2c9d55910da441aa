"""NumPy implementations of the solver benchmark's objectives, and tuned baseline solvers (peers).

Each peer stops at its first evaluation that reaches the target value, so its time includes neither
a termination test nor input validation.
"""

import time

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special


class StopOptimization(Exception):
    """Its argument is the first point that reached the target value, or None after a timeout."""


class Objective:
    """Subclasses define `x0`, and `evaluate`, which returns the value and the gradient."""

    def __init__(self, target_value, timeout):
        self.target_value, self.deadline = target_value, time.perf_counter() + timeout

    def __call__(self, x):
        value, gradient = self.evaluate(x)
        if value <= self.target_value:
            raise StopOptimization(x.copy())
        if time.perf_counter() > self.deadline:
            raise StopOptimization(None)
        return value, gradient


class Logistic(Objective):
    """Logistic loss with the intercept last; log(mean(exp(loss))) if `is_robust`."""

    def __init__(self, features, signs, l2, is_robust, target_value, timeout):
        super().__init__(target_value, timeout)
        self.features, self.signs, self.l2, self.is_robust = features, signs, l2, is_robust
        self.x0 = np.zeros(features.shape[1] + 1)

    def evaluate(self, x):
        w, n = x[:-1], len(self.signs)
        margins = self.features @ w
        margins += x[-1]
        margins *= -self.signs
        odds = np.exp(np.minimum(margins, 500, out=margins), out=margins)
        if self.is_robust:
            # exp(loss) is 1 + odds, so no logarithm or division is needed for each row.
            total = n + odds.sum()
            value, self.derivatives = np.log(total / n), odds * (1 / total)
        else:
            value, self.derivatives = np.log1p(odds).sum() / n, odds / ((1 + odds) * n)
        signed_derivatives = self.derivatives * self.signs
        self.loss_gradient = -np.append(
            self.features.T @ signed_derivatives, signed_derivatives.sum()
        )
        return value + self.l2 / 2 * (w @ w), self.loss_gradient + self.l2 * np.append(w, 0)

    def estimate_hessian(self, row_count, uses_x0=False):
        """Estimate the Hessian from about `row_count` rows, at `x0` or the last evaluated point."""
        n = len(self.signs)
        stride = max(1, n // row_count)
        subsample = self.features[::stride]
        if uses_x0:
            weights = np.full(len(subsample), 0.25 / len(subsample))
        else:
            derivatives = self.derivatives[::stride]
            weights = (derivatives if self.is_robust else derivatives * (1 - n * derivatives)) * (
                n / len(subsample)
            )
        scaled = np.empty((len(subsample), len(self.x0)))
        scaled[:, -1] = np.sqrt(weights)
        np.multiply(subsample, scaled[:, -1:], out=scaled[:, :-1])
        hessian = scaled.T @ scaled
        hessian.flat[: -1 : len(hessian) + 1] += self.l2
        return hessian


class Semideviation(Objective):
    def __init__(self, returns, target_value, timeout):
        super().__init__(target_value, timeout)
        n, d = returns.shape
        self.returns = returns
        self.means = np.full(n, 1 / n) @ returns
        self.x0 = np.full(d, 1 / d)

    def evaluate(self, w):
        n, mean = len(self.returns), self.means @ w
        shortfalls = self.returns @ w
        np.maximum(np.subtract(mean, shortfalls, out=shortfalls), 0, out=shortfalls)
        risk = np.sqrt(shortfalls @ shortfalls / n)
        risk_gradient = (self.means * shortfalls.sum() - shortfalls @ self.returns) / (n * risk)
        return risk - mean, risk_gradient - self.means


def project_simplex(v):
    sorted_values = np.sort(v)[::-1]
    thresholds = (np.cumsum(sorted_values) - 1) / np.arange(1, len(v) + 1)
    return np.maximum(v - thresholds[np.count_nonzero(sorted_values > thresholds) - 1], 0)


def run_lbfgs(objective, x0=None):
    options = {"maxiter": 10**6, "maxfun": 10**6, "ftol": 0, "gtol": 0}
    x0 = objective.x0 if x0 is None else x0
    scipy.optimize.minimize(objective, x0, jac=True, method="L-BFGS-B", options=options)


def run_whitened_lbfgs(objective):
    size = len(objective.x0)
    row_count = max(2000, size * (10 if size > 500 else 32))
    cholesky_factor = scipy.linalg.cholesky(
        objective.estimate_hessian(row_count, uses_x0=True), check_finite=False
    )

    def evaluate_whitened(z):
        value, gradient = objective(
            scipy.linalg.solve_triangular(cholesky_factor, z, check_finite=False)
        )
        return value, scipy.linalg.solve_triangular(
            cholesky_factor, gradient, trans="T", check_finite=False
        )

    run_lbfgs(evaluate_whitened, objective.x0)


def run_newton(objective):
    """Damped Newton's method, with a Hessian subsampled to about 200 rows per variable."""
    x = objective.x0
    value, gradient = objective(x)
    for _ in range(200):
        factor = scipy.linalg.cho_factor(
            objective.estimate_hessian(200 * len(x)), check_finite=False
        )
        step = -scipy.linalg.cho_solve(factor, gradient, check_finite=False)
        if objective.is_robust:
            # Sherman-Morrison correction for the rank-one term that the logarithm subtracts.
            step /= max(1 + objective.loss_gradient @ step, 0.25)
        while (trial := objective(x + step))[0] > value + 1e-4 * (gradient @ step):
            step /= 2
        x, (value, gradient) = x + step, trial


def run_spectral(objective):
    """Spectral projected gradient, with a nonmonotone line search over the last 10 values."""
    project = project_simplex if isinstance(objective, Semideviation) else lambda x: x
    x = objective.x0
    value, gradient = objective(x)
    values, step_length = [value], 0.1 / np.abs(gradient - gradient.mean()).max()
    for _ in range(10**6):
        step = project(x - step_length * gradient) - x
        while (trial := objective(x + step))[0] > max(values[-10:]) + 1e-4 * (gradient @ step):
            step *= 0.3
        curvature = step @ (trial[1] - gradient)
        if curvature <= 0:
            return
        x, gradient, step_length = x + step, trial[1], step @ step / curvature
        values.append(trial[0])


def run_slsqp(objective):
    size = len(objective.x0)
    scale = 1 / abs(objective(objective.x0)[0])
    scipy.optimize.minimize(
        lambda w: tuple(scale * output for output in objective(project_simplex(w))),
        objective.x0,
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * size,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": lambda _: np.ones(size)},
        options={"maxiter": 10**4, "ftol": 1e-16},
    )


def run_peer(peer, objective):
    """Return the point at which `peer` reached the target value, or None."""
    try:
        peer(objective)
    except StopOptimization as stop:
        return stop.args[0]
    return None
