"""Theorem 1's bound on the generalisation gap, and the six bounds on stability.

Powers of a Lipschitz constant overflow from about 19 levels, so every term is a logarithm.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._methods.named import COVER, STORM, SVMR, Method
from .._methods.settings import MAX_STEP_COUNT
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .._utils.formatting import format_value
from .._utils.validation import check_integer
from ._constants import (
    Constants,
    PerLevel,
    broadcast_to_levels,
    check_constants,
    check_row_counts,
    get_common_lipschitz,
    get_per_level,
    get_required,
)
from ._errors import compute_log_error_sums
from ._estimate import estimate_constants_along_run
from ._log_space import log, logsumexp
from ._schedules import compute_log_beta_limit, step_limit

if TYPE_CHECKING:
    from .._studies import EstimatorError

# The theorem for a convex objective, and for a strongly convex one.
_THEOREMS = {STORM: (2, 7), COVER: (3, 8), SVMR: (4, 9)}


@dataclass(frozen=True, repr=False)
class Bound:
    """One of the paper's bounds. Print it to see its terms and caveats.

    Attributes
    ----------
    log10, value
        The bound's logarithm, and the bound itself, which is inf if too large for a float.
    theorem, of
        The theorem's number, and a description of the quantity that it bounds.
    log10_terms
        The logarithm of each term of the sum, keyed by its source.
    broken
        Each of the theorem's assumptions that the run is known to violate.
    estimated
        Whether the bound depends on estimated constants or measured errors.
    """

    theorem: int
    of: str
    log10_terms: Mapping[str, float]
    broken: tuple[str, ...]
    estimated: bool

    @property
    def log10(self) -> float:
        return logsumexp(np.array([*self.log10_terms.values()]) * math.log(10)) / math.log(10)

    @property
    def value(self) -> float:
        return 10**self.log10 if self.log10 < math.log10(sys.float_info.max) else math.inf

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        label = " (an estimate)" if self.estimated else ""
        lines = [f"Theorem {self.theorem}: {self.of} <= {_format_power_of_ten(self.log10)}{label}"]
        lines += [
            f"  {name}: {_format_power_of_ten(term)}" for name, term in self.log10_terms.items()
        ]
        return "\n".join(lines + [f"  broken assumption: {reason}" for reason in self.broken])


def generalization_bound(
    epsilon: PerLevel,
    n: int | Sequence[int],
    constants: Constants,
) -> Bound:
    """Theorem 1: the expected gap ``F(x) - F_S(x)`` of any algorithm that is ε-stable.

    It is ``L^K ε_K + Σ_{k<K} (4 L^K ε_k + L^(K-k) σ_k / √n_k)``. A power of L is the product of
    the `lipschitz` constants of the levels that it spans, and σ is `value_noise`. The paper prints
    L for ``L^(K-k)``, which is too small.

    Parameters
    ----------
    epsilon
        The stability in each level's dataset, innermost first, or a scalar for all levels.
    n
        The row count of each level. A scalar denotes a single-level problem.
    """
    row_counts = check_row_counts(n)
    level_count = len(row_counts)
    stabilities = broadcast_to_levels("epsilon", epsilon, level_count)
    lipschitz = log(get_per_level(check_constants(constants), "lipschitz", level_count))
    # Element k is the logarithm of the product over levels k and above.
    log_suffix_products = np.cumsum(lipschitz[::-1])[::-1]
    terms = {
        "stability": log_suffix_products[0] + log(4 * stabilities[:-1].sum() + stabilities[-1])
    }
    if level_count > 1:
        noise = get_per_level(constants, "value_noise", level_count) / np.sqrt(row_counts)
        terms["inner means"] = logsumexp(log_suffix_products[1:] + log(noise[:-1]))
    return _build_bound(1, "the expected gap", terms, (), constants.estimated)


def stability_bound(
    problem: Problem | int | Sequence[int],
    method: Method,
    *,
    steps: int,
    constants: Constants | None = None,
    errors: EstimatorError | None = None,
    x0: Point | None = None,
) -> Bound:
    """The paper's bound on the stability ε of the last iterate, with the constants of its proof.

    `method` selects the theorem: 2 or 7 for STORM, 3 or 8 for COVER, and 4 or 9 for SVMR. The
    second of each pair applies if `constants.strong_convexity` is positive. Theorem 8 bounds the
    sum of both datasets' ε. The others bound each one, and are evaluated for the smallest dataset.

    Parameters
    ----------
    problem
        A problem, or the row count of each level, innermost first.
    method
        STORM, COVER or SVMR, with a constant step and β.
    constants
        By default they are estimated at points that a run from `x0` visits, which requires
        executing that run.
    errors
        The result of `estimator_error` for this run, substituted for the theorems' "Var" terms. By
        default the paper's lemmas bound those terms from the constants, which is looser.
    """
    steps = check_integer("steps", steps, 0, MAX_STEP_COUNT)
    level_count, row_counts = _get_dimensions(problem)
    method_type, step, beta = _check_method(method, level_count, repr(problem))
    if constants is None:
        if not isinstance(problem, Problem):
            raise TypeError("constants can be estimated only from a Problem; pass constants=")
        constants = estimate_constants_along_run(problem, method, steps, x0)
    smoothness = get_required(check_constants(constants), "smoothness")
    mu = max(constants.strong_convexity, 0.0)
    # The decay time of a perturbation under strong convexity, in units of step × steps.
    time_constant = 1 / smoothness + 1 / mu if mu else None
    decay_rate = 2 * step / time_constant if time_constant else 0.0
    # Above twice the stable step size the paper's contraction factor is negative, so clip the rate.
    # The step limit is then reported as violated.
    log_value_errors, log_jacobian_errors = compute_log_error_sums(
        method_type, method, level_count, steps, min(decay_rate, 1.0), constants, errors
    )
    inputs = _BoundInputs(
        row_counts,
        step,
        steps,
        time_constant,
        constants,
        log_value_errors + log(step),
        log_jacobian_errors + log(step),
    )
    compute_terms = {
        STORM: _compute_storm_terms,
        COVER: _compute_cover_terms,
        SVMR: _compute_svmr_terms,
    }[method_type]
    terms = compute_terms(inputs)

    violations = [
        *_find_data_violations(problem),
        *_find_method_violations(method, method_type, level_count, beta, constants),
    ]
    limit = step_limit(level_count, smoothness, mu, method=method_type)
    if step > limit:
        violations.append(f"the step, {step:g}, exceeds the limit of {limit:.3g}")
    if constants.strong_convexity < 0:
        violations.append("the objective is not convex")
    theorem = _THEOREMS[method_type][mu > 0]
    quantity = (
        "ε" if level_count == 1 else "the sum of both datasets' ε" if theorem == 8 else "each ε"
    )
    return _build_bound(
        theorem, quantity, terms, violations, constants.estimated or errors is not None
    )


@dataclass(frozen=True, slots=True)
class _BoundInputs:
    row_counts: list[int]
    step: float
    steps: int
    # (L + μ) / (L μ), or None if the objective is only convex.
    time_constant: float | None
    constants: Constants
    # Per level, the logarithm of the step times the discounted sum of the estimator's errors.
    log_value_errors: Any
    log_jacobian_errors: Any


def _compute_storm_terms(inputs: _BoundInputs) -> dict[str, float]:
    (n,), (lipschitz,) = inputs.row_counts[:1], get_per_level(inputs.constants, "lipschitz", 1)
    if inputs.time_constant is None:
        row_term = inputs.step * (math.sqrt(inputs.steps / n) + 2 * inputs.steps / n)
    else:
        row_term = (
            math.sqrt(inputs.step * inputs.time_constant / (2 * n)) + inputs.time_constant / n
        )
    return {
        "replaced row": log(lipschitz) + log(row_term),
        "Jacobian estimates": log(6) + inputs.log_jacobian_errors[0],
    }


def _compute_cover_terms(inputs: _BoundInputs) -> dict[str, float]:
    inner, outer = log(get_per_level(inputs.constants, "lipschitz", 2))
    curvature = log(get_per_level(inputs.constants, "level_smoothness", 2)[1])
    noise = log(get_per_level(inputs.constants, "jacobian_noise", 2)[1])
    if inputs.time_constant is None:
        pass_count = inputs.steps / inputs.row_counts[0]
        factor, row_term = 10, inputs.step * (2 * math.sqrt(pass_count) + 4 * pass_count)
        batch_term = outer + log(4 * inputs.step * math.sqrt(inputs.steps))
    else:
        # Both levels may share one dataset, or the outer level may be deterministic.
        level_row_counts = [inputs.row_counts[0], inputs.row_counts[-1]]
        factor = 20
        row_term = sum(
            _compute_strongly_convex_row_term(inputs.step, inputs.time_constant, n)
            for n in level_row_counts
        )
        batch_term = inner + log(8 * math.sqrt(inputs.step * inputs.time_constant))
    return {
        "replaced row": inner + outer + log(row_term),
        "value estimates": log(factor) + inner + curvature + inputs.log_value_errors[0],
        "Jacobian estimates": log(factor) + outer + inputs.log_jacobian_errors[0],
        "outer batch": noise + batch_term,
    }


def _compute_svmr_terms(inputs: _BoundInputs) -> dict[str, float]:
    level_count, n = len(inputs.log_value_errors), inputs.row_counts[0]
    lipschitz = log(get_common_lipschitz(inputs.constants, level_count))
    k = np.arange(1, level_count + 1)
    triangular_numbers = k * (k - 1) / 2
    if inputs.time_constant is None:
        row_term = inputs.step * (2 * math.sqrt(inputs.steps / n) + 4 * inputs.steps / n)
    else:
        row_term = _compute_strongly_convex_row_term(inputs.step, inputs.time_constant, n)
    # Level j's value enters the Jacobian of each later level i, with L^(K - j + i (i - 1) / 2).
    log_suffix_sums = np.logaddexp.accumulate((triangular_numbers[1:] * lipschitz)[::-1])[::-1]
    value_terms = (
        (level_count - k[:-1]) * lipschitz + log_suffix_sums + inputs.log_value_errors[:-1]
    )
    jacobian_terms = (level_count - k + triangular_numbers) * lipschitz + inputs.log_jacobian_errors
    return {
        "replaced row": level_count * lipschitz + log(row_term),
        "value estimates": log(6) + logsumexp(value_terms),
        "Jacobian estimates": log(6) + logsumexp(jacobian_terms),
    }


def _compute_strongly_convex_row_term(step: float, time_constant: float, n: int) -> float:
    return math.sqrt(2 * step * time_constant / n) + 2 * time_constant / n


def _get_dimensions(problem: Problem | int | Sequence[int]) -> tuple[int, list[int]]:
    """Return the level count, and the row counts of the datasets in ascending order."""
    if not isinstance(problem, Problem):
        row_counts = check_row_counts(problem)
        return len(row_counts), sorted(row_counts)
    if not problem.datasets:
        raise ValueError("this problem reads no dataset, so it has no row to replace")
    return problem.levels, sorted(map(len, problem.datasets))


def _check_method(
    method: Method, level_count: int, description: str
) -> tuple[type[Method], float, float]:
    """Return the method type whose theorem applies, the step size and β."""
    if type(method) not in _THEOREMS:
        raise TypeError(f"method must be STORM, COVER or SVMR, not {format_value(method)}")
    method.check(level_count, description)
    if not (isinstance(method.step, float) and isinstance(method.beta, float)):
        raise ValueError("the paper's bounds require a constant step and beta, not a schedule")
    return STORM if level_count == 1 else type(method), method.step, method.beta


def _find_data_violations(problem: Problem | int | Sequence[int]) -> list[str]:
    if not isinstance(problem, Problem):
        return []
    streams = problem.streams
    checks = {
        "a dataset is shared by levels": len(streams) > len(problem.datasets),
        "a level reads several datasets": max(Counter(s.level for s in streams).values()) > 1,
        "the rows have weights": any(data.weights is not None for data in problem.datasets),
        "cvar or evar adds an auxiliary variable": get_compiled(problem).tail_risks is not None,
        "a norm1 term is not smooth": any(
            weights.any() for weights in get_compiled(problem).objective.l1_weights
        ),
    }
    return [reason for reason, is_violated in checks.items() if is_violated]


def _find_method_violations(
    method: Any, method_type: type, level_count: int, beta: float, constants: Constants
) -> list[str]:
    violations = []
    if method.batch != 1:
        violations.append("the batch is not one row")
    if method_type is SVMR:
        lipschitz = get_common_lipschitz(constants, level_count)
    else:
        lipschitz = get_per_level(constants, "lipschitz", level_count)[0]
    if method.radius is None:
        violations.append("there is no radius")
    elif method.radius > lipschitz:
        violations.append(f"the radius is above the Lipschitz constant, {lipschitz:.3g}")
    if not 0 < beta < 1:
        violations.append("beta is not strictly between 0 and 1")
    elif method_type is SVMR and math.log(beta) > (
        limit := compute_log_beta_limit(level_count, lipschitz)
    ):
        violations.append(
            f"beta, {beta:g}, exceeds the limit of {_format_power_of_ten(limit / math.log(10))}"
        )
    return violations


def _build_bound(
    theorem: int,
    quantity: str,
    terms: Mapping[str, float],
    violations: Sequence[str],
    estimated: bool,
) -> Bound:
    log10_terms = {name: float(term) / math.log(10) for name, term in terms.items()}
    return Bound(theorem, quantity, log10_terms, tuple(violations), estimated)


def _format_power_of_ten(log10: float) -> str:
    if abs(log10) < 300 or not math.isfinite(log10):
        return f"{10**log10:.3g}"
    return f"{10 ** (log10 % 1):.2f}e{math.floor(log10):+d}"
