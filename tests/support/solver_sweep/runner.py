"""Solves one seeded case with the default solver, and checks the result against the reference."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import storm_fast as sf

from tests.support.solver_sweep.convex import EPSILON
from tests.support.solver_sweep.curves import CurveCase
from tests.support.solver_sweep.families import generate_case
from tests.support.solver_sweep.formula import FormulaCase
from tests.support.solver_sweep.references import solve_reference

TOLERANCE = 1e-6
# The accuracy that is required with tol=0.
MIN_TOLERANCE = 1e-12
SLOW_SECONDS = 2.0
# The square of a smaller value underflows, as it does inside a deviation.
SQUARE_UNDERFLOW = np.sqrt(np.finfo(float).tiny)


class Finding(StrEnum):
    FALSE_SUCCESS = "false_success"
    UNSOLVED = "unsolved"
    LOW_GAP = "low_gap"
    HIGH_LOWER_BOUND = "high_lower_bound"
    WRONG_FUN = "wrong_fun"
    INFEASIBLE = "infeasible"
    EXCEPTION = "exception"
    SLOW = "slow"
    WEAK_REFERENCE = "weak_reference"


@dataclass(frozen=True, slots=True, kw_only=True)
class CaseResult:
    description: str
    findings: dict[Finding, str]
    details: str = ""
    seconds: float = 0.0


@np.errstate(all="ignore")
def load_reference(seed, case, cache_directory=None):
    """Return the objective at a convex case's reference point, and its rounding error."""
    path = cache_directory and cache_directory / f"{seed}-{case.compute_checksum():08x}.json"
    if path and path.exists():
        return tuple(json.loads(path.read_text()))
    x = solve_reference(case)
    if not case.is_feasible(x):
        raise AssertionError(f"the reference point of seed {seed} is infeasible")
    reference = case.compute_objective(x)
    if path:
        cache_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{time.time_ns()}")
        temporary_path.write_text(json.dumps(reference))
        temporary_path.replace(path)
    return reference


@np.errstate(all="ignore")
def check_result(case, result, default_start, reference, tolerance=TOLERANCE):
    """Return the findings and a line of values. `reference` is the pair of `load_reference`."""
    reference_value, reference_rounding = reference
    value, rounding = case.compute_objective(result.x)
    start_value = case.compute_objective(default_start)[0]
    is_local = isinstance(case, CurveCase) or (isinstance(case, FormulaCase) and case.is_local)
    if not is_local and case.is_feasible(default_start):
        reference_value = np.fmin(reference_value, start_value)
    optimum = np.fmin(reference_value, value)
    decrease = start_value - optimum if np.isfinite(start_value) else np.inf
    scale = max(min(abs(optimum), decrease), 0)
    # The cap prevents a result with huge weights from being accepted because of its rounding error.
    allowed_rounding = reference_rounding + np.fmin(rounding, 1000 * reference_rounding)
    allowed_rounding += SQUARE_UNDERFLOW
    if abs(optimum) <= EPSILON * decrease < np.inf:
        # A relative tolerance is undefined at F* = 0, so use the resolution of the decrease.
        allowed_rounding += EPSILON * decrease
    threshold = 10 * max(tolerance, MIN_TOLERANCE) * scale + allowed_rounding
    true_gap = value - optimum

    findings = {}
    if not result.success:
        findings[Finding.UNSOLVED] = f"{result.status}: {result.message}"
    elif not true_gap <= threshold:
        findings[Finding.FALSE_SUCCESS] = f"{true_gap / threshold:.3g} times the threshold"
    if result.gap is not None and result.gap < (true_gap - allowed_rounding) / 10:
        findings[Finding.LOW_GAP] = f"status={result.status}"
    if result.lower_bound is not None and not result.lower_bound <= optimum + allowed_rounding:
        findings[Finding.HIGH_LOWER_BOUND] = f"excess={result.lower_bound - optimum:.3g}"
    if not abs(result.fun - value) <= 4 * rounding + allowed_rounding + 1e-12 * abs(value):
        findings[Finding.WRONG_FUN] = f"fun - F={result.fun - value:.3g} rounding={rounding:.1e}"
    if not case.is_feasible(result.x):
        findings[Finding.INFEASIBLE] = "result.x is outside the domain"
    if not reference_value - value <= threshold / 10 + allowed_rounding:
        findings[Finding.WEAK_REFERENCE] = f"reference - F={reference_value - value:.3g}"
    gap = "None" if result.gap is None else f"{result.gap:.2g}"
    details = (
        f"F={value:.9g} reference={reference_value:.9g} true_gap={true_gap:.2g} gap={gap} "
        f"threshold={threshold:.2g} steps={result.steps} passes={result.passes:.1f}"
    )
    return findings, details


def check_unbounded_result(result):
    """Return the findings and a line of values, for an objective with no lower bound."""
    findings = {}
    if result.success:
        findings[Finding.FALSE_SUCCESS] = result.message
    elif result.status != "unbounded":
        findings[Finding.UNSOLVED] = f"{result.status}: {result.message}"
    if result.lower_bound is not None:
        findings[Finding.HIGH_LOWER_BOUND] = f"lower_bound={result.lower_bound:.3g}"
    return findings, f"F={result.fun:.9g} reference=-inf steps={result.steps}"


@np.errstate(all="ignore")
def check_lower_bound(case, result):
    """Return the findings of comparing `lower_bound` with F at the case's sample points."""
    if result.lower_bound is None:
        return {}
    value, rounding = case.compute_objective(min(case.sample_points, key=case.evaluate_unscaled))
    if result.lower_bound > value + rounding + SQUARE_UNDERFLOW:
        return {Finding.HIGH_LOWER_BOUND: f"excess={result.lower_bound - value:.3g}"}
    return {}


def run_case(seed, *, cache_directory=None, max_time=30.0):
    case = generate_case(seed)
    tolerance = TOLERANCE
    if isinstance(case, FormulaCase) and case.tolerance is not None:
        tolerance = case.tolerance
    solve_problem = case.solver if isinstance(case, FormulaCase) else sf.minimize
    try:
        problem = case.build_problem()
        start_time = time.perf_counter()
        result = solve_problem(
            problem, x0=case.x0, tol=tolerance, threads=1, max_time=max_time, progress=False
        )
        seconds = time.perf_counter() - start_time
        default_start = sf.minimize(problem, steps=0, threads=1, progress=False).x
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        return CaseResult(description=str(case), findings={Finding.EXCEPTION: repr(error)})
    if isinstance(case, CurveCase):
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(case.compute_residuals(result.x)).all()
            reference = case.compute_objective(
                case.polish_point(result.x if is_finite else case.x0)
            )
    elif isinstance(case, FormulaCase):
        reference = case.compute_reference(result.x)
    else:
        reference = load_reference(seed, case, cache_directory)
    if reference[0] == -np.inf:
        findings, details = check_unbounded_result(result)
    else:
        findings, details = check_result(case, result, default_start, reference, tolerance)
    if isinstance(case, FormulaCase) and case.is_stall_allowed:
        findings.pop(Finding.UNSOLVED, None)
    if isinstance(case, FormulaCase) and case.sample_points is not None:
        findings |= check_lower_bound(case, result)
    if seconds > SLOW_SECONDS:
        findings[Finding.SLOW] = f"{seconds:.1f} s"
    return CaseResult(description=str(case), findings=findings, details=details, seconds=seconds)
