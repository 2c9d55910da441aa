"""A run of the default solver."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from .._backends.extension import Solver
from .._backends.protocol import SolverSnapshot
from .._methods.settings import MAX_STEP_COUNT
from .._problem.compiled import CompiledProblem
from .._utils.formatting import format_count
from .._utils.types import Floats
from .._utils.validation import check_finite, check_integer
from .options import RunOptions
from .result import Status
from .run import RunSummary, Stop
from .settings import get_initial_point
from .solver_objective import build_solver_objective
from .state import restore_solver_snapshot

_DEFAULT_TOL = 1e-6
_DEFAULT_STEP_LIMIT = 20_000
_RECORD_SIZE = 5
# Ratios of a column's mean to its standard deviation: one that explains a stall, and one beyond
# which the curvature of the column's variation is too small for verification to resolve.
_SUSPECT_MEAN_TO_STD, _MAX_MEAN_TO_STD = 1e6, 3e11
# Where all losses are equal, EVaR is not differentiable and its verified gap is too small. So its
# gap is at least this fraction of the tolerance.
_MIN_EVAR_GAP_FRACTION = 0.1

type _SolverFactory = Callable[[CompiledProblem, Floats], Solver]

# The public status and the message of each status of the extension.
_TERMINATION_MESSAGES = {
    "Converged": (
        Status.CONVERGED,
        "Converged after {steps}: F - F* is about {gap:.1e}, within tol",
    ),
    "ConvergedToRounding": (
        Status.CONVERGED,
        "Converged after {steps}: F - F* is about {gap:.1e}, which is at rounding level",
    ),
    "NoDescent": (
        Status.STALLED,
        "Stalled after {steps}: the objective does not decrease along the Newton step. It may be "
        "discontinuous or undefined near x; try a domain that keeps it defined, a smooth form of "
        "it, or another x0",
    ),
    "Imprecise": (
        Status.STALLED,
        "Stalled after {steps}: rounding error in the objective exceeds tol. Centre the columns, "
        "drop those that are nearly collinear, or pass a larger tol",
    ),
    "Unverified": (
        Status.STALLED,
        "Stalled after {steps}: the Hessian is too ill-conditioned to verify that x is optimal. "
        "Add an L2 term, or drop columns that are nearly collinear",
    ),
    "Unbounded": (
        Status.UNBOUNDED,
        "The problem is unbounded: the objective has decreased to {value:.3g} and has no minimum. "
        "Give the variables a domain or add a penalty, and check the signs",
    ),
    "Undefined": (
        Status.STALLED,
        "The objective or its gradient is not finite at the start; pass an x0 at which it is "
        "defined, or give the variables a domain",
    ),
}


class SolverEngine:
    """Implements `Engine`. If F is so small that catastrophic cancellation occurs, the run
    continues on the problem's more accurate variant."""

    def __init__(self, problem: CompiledProblem, x0: Floats, create_solver: _SolverFactory) -> None:
        self._problem, self._create_solver = problem, create_solver
        self._variant = problem.get_accurate_variant()
        self.solver = create_solver(self._variant, x0)
        self._earlier_history: Floats | None = None
        self.step_limit = MAX_STEP_COUNT

    @property
    def step(self) -> int:
        return self.solver.step

    @property
    def rows_read(self) -> int:
        return self.solver.rows_read

    @property
    def finished(self) -> bool:
        return self.solver.finished

    def advance(self, end_step: int, seconds: float) -> None:
        solver = self.solver
        solver.advance(end_step, seconds, end_step == self.step_limit)
        if not solver.finished or self._earlier_history is not None:
            return
        x, value = solver.get_solution(False)
        if (variant := self._problem.get_accurate_variant(value)) is not self._variant:
            successor = self._create_solver(variant, x)
            successor.resume(np.zeros(0), solver.step, solver.rows_read)
            self.solver, self._earlier_history = successor, solver.history()[:-_RECORD_SIZE]

    def x(self) -> Floats:
        return self.solver.x()

    def history(self) -> Floats:
        if self._earlier_history is None:
            return self.solver.history()
        return np.concatenate([self._earlier_history, self.solver.history()])


class SolverRun:
    """Implements `Run`. `deadline` is on the clock of `time.perf_counter`."""

    is_open_ended = True

    def __init__(self, problem: CompiledProblem, options: RunOptions, deadline: float) -> None:
        self.problem, self.options, self.row_count = problem, options, problem.row_count
        threads, step_limit = options.threads, _DEFAULT_STEP_LIMIT
        if options.steps is not None:
            step_limit = check_integer("steps", options.steps, 0, MAX_STEP_COUNT)
        resume = options.resume
        snapshot = restore_solver_snapshot(resume, problem, threads) if resume else None
        self._tol = _resolve_tol(options.tol, snapshot)
        x0 = default_x0 = get_initial_point(problem, None, threads)
        if (requested_x0 := snapshot.x if snapshot else options.x0) is not None:
            x0 = get_initial_point(problem, requested_x0, threads)
        tol, self._start_points = self._tol, [x0] if x0 is default_x0 else [x0, default_x0]

        def create_solver(variant: CompiledProblem, x0: Floats) -> Solver:
            objective = build_solver_objective(variant, options.seed)
            timeout = deadline - time.perf_counter()
            return Solver(objective, tol, options.seed, threads, (x0, default_x0), timeout)

        self.engine = SolverEngine(problem, x0, create_solver)
        if snapshot:
            self.engine.solver.resume(snapshot.state, snapshot.step_count, snapshot.rows_read)
        self._first_step = self.engine.step
        self.end_step = self.engine.step_limit = self._first_step + step_limit

    def build_summary(self, stop: Stop | None) -> RunSummary:
        solver, may_evaluate = self.engine.solver, not (stop and stop.is_urgent)
        state, rows_read = solver.save_snapshot(), solver.rows_read
        x, value = solver.get_solution(may_evaluate)
        status, message = _describe_termination(solver, stop, value)
        if status is Status.LIMIT and stop and stop.is_urgent and solver.step == self._first_step:
            message += " No step was completed, so max_time must be longer for the run to advance."
        lower_bound = solver.compute_lower_bound()
        gap = solver.gap if status is Status.CONVERGED else math.inf
        compute_value = partial(self.problem.compute_value, x, self.options.threads)
        objective_value: float | Callable[[], float] = value
        if not may_evaluate and (math.isnan(value) or self.problem.tail_risks):
            objective_value = compute_value
        elif risks := self.problem.tail_risks:
            # The solver's value is that of the upper bound which it minimises.
            objective_value = compute_value()
            if risks.solver_bound and status is Status.CONVERGED:
                gap = max(gap, _MIN_EVAR_GAP_FRACTION * self._tol * abs(objective_value))
                x, objective_value = self._select_best_point(x, objective_value, gap)
        return RunSummary(
            x=x,
            objective_value=objective_value,
            status=status,
            message=message,
            step_count=solver.step,
            rows_read=rows_read,
            snapshot=SolverSnapshot(state, x.copy(), solver.step, rows_read, self._tol),
            gap=max(min(gap, value - lower_bound), 0.0),
            lower_bound=lower_bound if math.isfinite(lower_bound) else None,
        )

    def _select_best_point(self, x: Floats, value: float, gap: float) -> tuple[Floats, float]:
        """An optimal start with equal losses has an EVaR temperature of 0, which is a limit."""
        for start in self._start_points:
            start_value = self.problem.compute_value(start, self.options.threads)
            if value - 10 * gap <= start_value < value:
                x, value = (
                    np.append(start[: self.problem.dimension], x[self.problem.dimension :]),
                    start_value,
                )
        return x, value


def _resolve_tol(tol: float | None, snapshot: SolverSnapshot | None) -> float:
    if tol is None:
        tol = snapshot.tol if snapshot else _DEFAULT_TOL
    tol = check_finite("tol", tol)
    if not 0 <= tol < 1:
        raise ValueError(f"tol is a relative error, from 0 up to 1, not {tol}")
    return tol


def _describe_termination(solver: Solver, stop: Stop | None, value: float) -> tuple[Status, str]:
    steps = format_count(solver.step, "step")
    if solver.status is None:
        stop = stop or Stop(Status.LIMIT, f"Reached the limit of steps after {steps}")
        hint = "Pass resume=result.state to continue, or a larger tol."
        return stop.status, f"{stop.reason}, before tol was met. {hint}"
    status, template = _TERMINATION_MESSAGES[solver.status]
    if solver.status not in ("Unbounded", "Undefined"):
        ratio = solver.compute_max_mean_to_std()
        if ratio > (_MAX_MEAN_TO_STD if status is Status.CONVERGED else _SUSPECT_MEAN_TO_STD):
            return Status.STALLED, (
                f"Stalled after {steps}: a column's mean is about {ratio:.0e} times its standard "
                "deviation, so rounding error prevents verifying that x is optimal. Subtract the "
                "mean from each such column."
            )
    if status is Status.CONVERGED and solver.step == 0 and solver.history()[-1:].tolist() == [0]:
        return status, (
            "The objective is flat at the start, so no step was taken; if it is lower "
            "elsewhere, pass an x0 in that region."
        )
    return status, template.format(steps=steps, gap=solver.gap, value=value) + "."
