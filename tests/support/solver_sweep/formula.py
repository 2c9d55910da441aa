"""Cases whose objective is one function, evaluated on both storm_fast expressions and arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import storm_fast as sf
from scipy import optimize, special

from tests.support.solver_sweep.convex import EPSILON
from tests.support.solver_sweep.data import choose_option
from tests.support.tail_risks import compute_cvar, compute_evar

EXPRESSION_OPERATIONS = SimpleNamespace(**{name: getattr(sf, name) for name in sf.__all__})
EXPRESSION_OPERATIONS.max = lambda e: e.max(axis=-1)
EXPRESSION_OPERATIONS.select = lambda e, index: e[index]
SMOOTHING_PARAMETERS = (1e-2, 1e-4, 1e-6, 1e-8)
LOCAL_RADIUS = 0.03


class ArrayOperations:
    """Operations on arrays whose first axis is the row. They support complex-step derivatives."""

    def __init__(self, row_weights=None, smoothing_parameter=0.0):
        self.row_weights, self.smoothing_parameter = row_weights, smoothing_parameter

    def mean(self, e, by=None):
        weights = np.ones(len(e)) if self.row_weights is None else self.row_weights
        if by is None:
            return (e.T * weights).sum(axis=-1).T / weights.sum()
        memberships = (by == np.arange(by.max() + 1)[:, None]) * weights
        return (memberships / memberships.sum(axis=1, keepdims=True)) @ e

    def var(self, e):
        return self.mean((e - self.mean(e)) ** 2)

    def std(self, e):
        return np.sqrt(self.var(e) + self.smoothing_parameter**2)

    def cvar(self, e, confidence):
        return compute_cvar(e, confidence, self.row_weights)

    def evar(self, e, confidence):
        return compute_evar(e.astype(float), confidence, self.row_weights)

    def sum(self, e):
        return e.sum(axis=-1)

    def abs(self, e):
        return (
            np.sqrt(e * e + self.smoothing_parameter**2)
            if self.smoothing_parameter
            else np.where(e.real < 0, -e, e)
        )

    def norm1(self, e):
        return self.abs(e).sum()

    def norm2(self, e, axis=None):
        return np.sqrt((e * e).sum(axis=axis) + self.smoothing_parameter**2)

    def maximum(self, a, b):
        if self.smoothing_parameter:
            return (a + b + self.abs(a - b)) / 2
        return np.where(np.real(a) > np.real(b), a, b)

    def max(self, e):
        return (
            self.smoothing_parameter * self.logsumexp(e / self.smoothing_parameter)
            if self.smoothing_parameter
            else e.max(axis=-1)
        )

    def logsumexp(self, e):
        shift = e.real.max(axis=-1)
        return shift + np.log(np.exp(e - shift[..., None]).sum(axis=-1))

    def softplus(self, e):
        return np.where(e.real > 0, e, 0) + np.log1p(np.exp(np.where(e.real > 0, -e, e)))

    def erf(self, e):
        return special.erf(e if np.iscomplexobj(e) else e.astype(float))

    def huber(self, e, delta):
        magnitude = np.where(e.real < 0, -e, e)
        return np.where(magnitude.real < delta, e * e / 2, delta * (magnitude - delta / 2))

    def stack(self, entries):
        return np.stack(entries, axis=-1)

    def select(self, e, index):
        return e[np.arange(len(e)), index]


@dataclass(frozen=True, slots=True)
class Block:
    """A variable. `size` is a simplex's total or a ball's radius, and `unit` a typical entry."""

    shape: tuple[int, ...] | int = ()
    kind: str = "box"
    lower: float | np.ndarray = -np.inf
    upper: float | np.ndarray = np.inf
    size: float = 1.0
    unit: float | np.ndarray = 1.0

    @property
    def entry_count(self):
        return int(np.prod(self.shape))

    def build_variable(self):
        lower, upper = (None if np.isinf(b).all() else b for b in (self.lower, self.upper))
        if self.kind == "simplex":
            return sf.Variable(self.shape, sf.Simplex(self.size, lower, upper))
        if self.kind == "ball":
            return sf.Variable(self.shape, sf.Ball(self.size))
        is_free = lower is None and upper is None
        return sf.Variable(self.shape, None if is_free else sf.Box(lower, upper))

    def project_point(self, x):
        if self.kind == "ball":
            return x * self.size / max(np.linalg.norm(x), self.size)
        projection = np.clip(x, self.lower, self.upper)
        if self.kind == "box" or abs(projection.sum() - self.size) < 4 * EPSILON * self.size:
            return projection
        lower, upper = x.min() - self.size, x.max() + self.size
        for _ in range(80):
            shift = (lower + upper) / 2
            projection = np.clip(x - shift, self.lower, self.upper)
            lower, upper = (shift, upper) if projection.sum() > self.size else (lower, shift)
        return projection


@dataclass(frozen=True, slots=True, kw_only=True)
class FormulaCase:
    """F = scale * (objective(operations, columns, *variables) + offset).

    `optimum` is a minimiser from an independent method. Without it SLSQP finds one: from
    `interior_point` if every local minimum is global, and otherwise within a small box around
    the result. `expression` replaces `objective` in the problem, for example with a `Level`.
    `lower_bound` must not exceed F at any of `sample_points`. `solver` is called like `minimize`.
    """

    objective: Callable
    blocks: tuple[Block, ...]
    datasets: tuple[dict, ...] = ()
    description: str = ""
    expression: Callable | None = None
    solver: Callable = sf.minimize
    row_weights: np.ndarray | None = None
    x0: np.ndarray | None = None
    optimum: np.ndarray | None = None
    interior_point: np.ndarray | None = None
    sample_points: np.ndarray | None = None
    infimum: float | None = None
    is_smooth: bool = True
    is_local: bool = False
    is_stall_allowed: bool = False
    is_rescalable: bool = True
    tolerance: float | None = None
    scale: float = 1.0
    offset: float = 0.0

    def __str__(self):
        return self.description

    def build_problem(self):
        datasets = [sf.Dataset(**data, row_weights=self.row_weights) for data in self.datasets]
        columns = {
            name: dataset[name]
            for data, dataset in zip(self.datasets, datasets, strict=True)
            for name in data
        }
        variables = [block.build_variable() for block in self.blocks]
        if self.expression:
            objective = self.expression(*datasets, *variables)
        else:
            objective = self.objective(EXPRESSION_OPERATIONS, columns, *variables)
        objective = objective + self.offset if self.offset else objective
        return sf.Problem(objective if self.scale == 1 else self.scale * objective)

    def split_point(self, x):
        start = 0
        for block in self.blocks:
            yield block, slice(start, start + block.entry_count), x[start:][: block.entry_count]
            start += block.entry_count

    def concatenate_field(self, name):
        return np.concatenate([np.full(b.entry_count, getattr(b, name)) for b in self.blocks])

    def project_point(self, x):
        return np.concatenate([block.project_point(part) for block, _, part in self.split_point(x)])

    def is_feasible(self, x):
        return bool(np.abs(self.project_point(x) - x).max() <= 1e-12 * max(1, np.abs(x).max()))

    def evaluate_unscaled(self, x, smoothing_parameter=0.0):
        columns = {name: column for data in self.datasets for name, column in data.items()}
        variables = [part.reshape(block.shape) for block, _, part in self.split_point(x)]
        return self.objective(
            ArrayOperations(self.row_weights, smoothing_parameter), columns, *variables
        )

    def compute_objective(self, x):
        """Return F(x), computed in extended precision, and an estimate of its float64 rounding."""
        # The offset evaluates 0 log 0 as its limit.
        x = np.where(x == 0, 1e-300, x)
        value = self.evaluate_unscaled(x.astype(np.longdouble))
        perturbations = 2 * EPSILON * np.random.default_rng(0).choice([-1, 0, 1], (4, len(x)))
        errors = [abs(self.evaluate_unscaled(x + x * factors) - value) for factors in perturbations]
        rounding = 16 * np.fmax.reduce([0, *errors]) + 64 * EPSILON * (
            abs(value) + abs(self.offset)
        )
        return float(self.scale * (value + self.offset)), float(self.scale * rounding)

    def build_constraints(self, x, units):
        constraints = []
        for block, indices, _ in self.split_point(x):
            weights = np.zeros(len(x))
            weights[indices] = units[indices] / block.size
            if block.kind == "simplex":
                constraints.append(optimize.LinearConstraint(weights, 1, 1))
            elif block.kind == "ball":
                constraints.append(
                    {
                        "type": "ineq",
                        "fun": lambda z, squares=weights**2: 1 - squares @ z**2,
                        "jac": lambda z, squares=weights**2: -2 * squares * z,
                    }
                )
        return constraints

    def run_slsqp(self, x, smoothing_parameters, radius=np.inf):
        """Return the best feasible point of a continuation over `smoothing_parameters`."""
        units = self.concatenate_field("unit")
        radii = radius * np.maximum(np.abs(x), 0.3 * units)
        lower = np.maximum(self.concatenate_field("lower"), x - radii)
        upper = np.minimum(self.concatenate_field("upper"), x + radii)
        lower = np.where((lower == 0) & (upper > 0), np.minimum(1e-14 * units, upper), lower)
        magnitude = np.clip(np.nan_to_num(abs(self.evaluate_unscaled(x)), nan=1), 1e-3, 1e3)
        steps = 1e-30j * np.diag(units)

        def compute_value(z, smoothing_parameter):
            value = self.evaluate_unscaled(z * units, smoothing_parameter) / magnitude
            return value if np.isfinite(value) else 1e30

        def compute_gradient(z, smoothing_parameter):
            values = [
                self.evaluate_unscaled(z * units + step, smoothing_parameter) for step in steps
            ]
            return np.imag(values) * 1e30 / magnitude

        points = [x]
        for smoothing_parameter in smoothing_parameters:
            solution = optimize.minimize(
                compute_value,
                points[-1] / units,
                args=(smoothing_parameter,),
                jac=compute_gradient,
                method="SLSQP",
                bounds=optimize.Bounds(lower / units, upper / units),
                constraints=self.build_constraints(x, units),
                options={"ftol": 1e-13, "maxiter": 100},
            )
            points.append(self.project_point(solution.x * units))
        return min(points, key=lambda x: np.nan_to_num(self.evaluate_unscaled(x), nan=np.inf))

    @np.errstate(all="ignore")
    def solve_reference(self):
        if self.optimum is not None:
            return self.optimum
        x = self.interior_point
        x = self.project_point(0.1 * self.concatenate_field("unit") if x is None else x)
        return self.run_slsqp(x, (0.0,) if self.is_smooth else SMOOTHING_PARAMETERS)

    @np.errstate(all="ignore")
    def compute_reference(self, x):
        """Return the reference value for a result `x`, and its rounding error."""
        if self.infimum is not None:
            rounding = 64 * EPSILON * (1 + abs(self.infimum) + abs(self.offset))
            return self.scale * (self.infimum + self.offset), self.scale * rounding
        if not self.is_local:
            return self.compute_objective(self.solve_reference())
        # The perturbation leaves a saddle point, where the gradient is zero.
        perturbation = np.random.default_rng(0).standard_normal(len(x))
        start = self.project_point(x + 1e-3 * self.concatenate_field("unit") * perturbation)
        point = self.run_slsqp(start, (0.0,) if self.is_smooth else (1e-7,), LOCAL_RADIUS)
        return min(self.compute_objective(point), self.compute_objective(x))


def define_case(objective, *blocks, **fields):
    return FormulaCase(objective=objective, blocks=blocks, **fields)


def vary_options(rng, case):
    """Change the scale of F, its constant, `tol` or `x0`, none of which moves the minimiser."""
    rescalings = ["scale", "offset"] if case.is_rescalable else []
    options = ["default", "default", *rescalings, "tol"]
    if not case.is_local and case.infimum is None:
        options += ["warm", "poor"]
    match option := choose_option(rng, *options):
        case "scale":
            case = replace(case, scale=choose_option(rng, 1e-12, 1e12))
            option = f"scale={case.scale:g}"
        case "offset":
            case = replace(case, offset=choose_option(rng, -1e6, -1e3, 1e3, 1e6))
            option = f"offset={case.offset:g}"
        case "tol":
            case = replace(case, tolerance=choose_option(rng, 1e-2, 1e-4, 1e-9, 0.0))
            option = f"tol={case.tolerance:g}"
        case "warm" | "poor":
            optimum = case.solve_reference()
            noise = rng.standard_normal(len(optimum))
            if option == "warm":
                x0 = optimum * (1 + choose_option(rng, 1e-2, 1e-4) * noise)
            else:
                x0 = optimum + choose_option(rng, 10, 1e3) * case.concatenate_field("unit") * noise
            x0 = case.project_point(x0)
            with np.errstate(all="ignore"):
                is_defined = np.isfinite(case.evaluate_unscaled(x0))
            case = replace(case, optimum=optimum, x0=x0 if is_defined else case.x0)
            option = option if is_defined else "default"
    return replace(case, description=f"{case.description} {option}".strip())
