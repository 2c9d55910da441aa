"""Non-convex least-squares curve fits, whose reference is a local minimum near the result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import storm_fast as sf
from scipy.optimize import least_squares

from tests.support.solver_sweep.convex import EPSILON
from tests.support.solver_sweep.data import choose_option, draw_log_uniform

# Each model has a function, which takes arrays or expressions, and typical parameters for inputs
# in (0, 5]. The last two lists are each parameter's exponents of the target and input units.
MODELS = {
    "decay": (lambda p, t: p[0] * np.exp(-p[1] * t) + p[2], [2, 1, 0.5], [1, 0, 1], [0, -1, 0]),
    "growth": (
        lambda p, t: p[0] / (1 + np.exp(-p[1] * (t - p[2]))),
        *([3, 2, 2.5], [1, 0, 0], [0, -1, 1]),
    ),
    "saturation": (lambda p, t: p[0] * t / (p[1] + t), [2, 1], [1, 0], [0, 1]),
    "peak": (
        lambda p, t: p[0] * np.exp(-(((t - p[1]) / p[2]) ** 2)) + p[3],
        *([2, 2.5, 1, 0.3], [1, 0, 0, 1], [0, 1, 1, 0]),
    ),
    "power": (lambda p, t: p[0] * t ** p[1] + p[2], [1, 0.7, 1], [1, 0, 1], [-0.7, 0, 0]),
    "double_decay": (
        lambda p, t: p[0] * np.exp(-p[1] * t) + p[2] * np.exp(-p[3] * t),
        *([2, 4, 1, 0.4], [1, 0, 1, 0], [0, -1, 0, -1]),
    ),
    "gompertz": (
        lambda p, t: p[0] * np.exp(-p[1] * np.exp(-p[2] * t)),
        *([3, 4, 1], [1, 0, 0], [0, 0, -1]),
    ),
    "tanh_units": (
        lambda p, t: p[0] * np.tanh(p[1] * (t - p[2])) - p[3] * np.tanh(p[4] * (t - p[5])),
        *([1, 2, 1.2, 1.5, 2, 3.5], [1, 0, 0, 1, 0, 0], [0, -1, 1, 0, -1, 1]),
    ),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class CurveCase:
    model: str
    inputs: np.ndarray
    targets: np.ndarray
    x0: np.ndarray

    def __str__(self):
        scales = f"inputs={self.inputs.max():.0e} targets={self.targets.max():.0e}"
        return f"{self.model} {len(self.inputs)} rows {scales}"

    def build_problem(self):
        data = sf.Dataset(t=self.inputs, y=self.targets)
        prediction = MODELS[self.model][0](sf.Variable(len(self.x0)), data["t"])
        return sf.Problem(sf.mean((prediction - data["y"]) ** 2))

    def compute_residuals(self, x):
        return MODELS[self.model][0](x, self.inputs.astype(x.dtype)) - self.targets

    def compute_objective(self, x):
        """Return F(x), computed in extended precision, and a bound on its float64 rounding."""
        x = x.astype(np.longdouble)
        residuals = self.compute_residuals(x)
        errors = 8 * EPSILON * (np.abs(self.targets) + np.abs(residuals))
        for perturbed in x * (1 + 8 * EPSILON * np.eye(len(x))):
            errors += np.abs(self.compute_residuals(perturbed) - residuals)
        rounding = np.mean(errors * (2 * np.abs(residuals) + errors))
        return float(np.mean(residuals**2)), float(rounding)

    def is_feasible(self, x):
        return bool(np.isfinite(x).all())

    def polish_point(self, x):
        """Descend from `x` with a small initial trust region, which keeps to the same basin."""
        units = 1e-3 * np.maximum(np.abs(x), 1e-3 * np.abs(self.x0))
        target_scale = np.abs(self.targets).max()
        # The offset leaves a saddle point, where the gradient is zero.
        offset = 1e-2 * np.cos(np.arange(len(x)))
        solution = least_squares(
            lambda step: self.compute_residuals(x + units * step) / target_scale,
            offset,
            jac="cs",
            ftol=1e-13,
            xtol=1e-13,
            gtol=None,
            max_nfev=100,
        )
        return x + units * solution.x


def generate_curve_case(rng):
    model = choose_option(rng, *MODELS)
    function, typical, target_exponents, input_exponents = MODELS[model]
    target_unit, input_unit = choose_option(rng, 1, 1, 1e-6, 1e6), choose_option(rng, 1, 1e-2, 1e3)
    units = target_unit ** np.array(target_exponents) * input_unit ** np.array(
        input_exponents, float
    )
    parameters = units * typical * rng.uniform(0.8, 1.25, len(units))
    inputs = input_unit * np.sort(rng.uniform(0.01, 5, int(draw_log_uniform(rng, 30, 2000))))
    targets = function(parameters, inputs)
    noise = rng.standard_t(choose_option(rng, 3, 100), len(inputs))
    targets += draw_log_uniform(rng, 1e-4, 0.1) * targets.std() * noise
    x0 = parameters * np.exp(choose_option(rng, 0.1, 0.4) * rng.uniform(-1, 1, len(units)))
    return CurveCase(model=model, inputs=inputs, targets=targets, x0=x0)
