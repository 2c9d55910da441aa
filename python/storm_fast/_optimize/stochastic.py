"""A run of a named stochastic method."""

from __future__ import annotations

from functools import partial

from .._backends.extension import Diverged
from .._backends.protocol import RunAccumulators, RunCounts, RunSnapshot
from .._ir.callback import pop_callback_warning
from .._methods.named import SARAHC, Method
from .._problem.compiled import CompiledProblem
from .._utils.types import Floats
from .divergence import describe_divergence
from .options import RunOptions
from .oracle_calls import count_oracle_calls
from .result import DivergenceError, Guards, Status
from .run import RunSummary, Stop
from .settings import build_engine_settings, get_initial_point
from .state import get_start_point, restore_run_snapshot


class StochasticRun:
    """Implements `Run`. Raises `DivergenceError` if the initial estimates are not finite."""

    is_open_ended = False

    def __init__(self, problem: CompiledProblem, method: Method, options: RunOptions) -> None:
        self.problem, self.options, self.row_count = problem, options, problem.row_count
        resume, threads = options.resume, options.threads
        self._start_step = resume.steps if resume else 0
        self._settings, self.end_step = build_engine_settings(
            problem,
            method,
            steps=options.steps,
            seed=options.seed,
            output=options.output,
            mu=options.mu,
            indices=options.indices,
            start_step=self._start_step,
        )
        start: Floats | RunSnapshot
        if resume:
            start = restore_run_snapshot(
                resume, problem, method, options.output, options.mu, threads
            )
            self._start_point = get_start_point(resume, problem)
        else:
            start = get_initial_point(problem, options.x0, threads)
            self._start_point = None if options.x0 is None else start[: problem.dimension]
        try:
            self.engine = problem.backend.create_run(problem.model, self._settings, threads, start)
        except Diverged as error:
            level = error.args[1]
            message = (
                f"level {level} or its gradient is not finite at step 0, at the start; "
                f"pass an x0 at which the objective is defined.{pop_callback_warning()}"
            )
            raise DivergenceError(message, 0, level, None) from None

    def build_summary(self, stop: Stop | None) -> RunSummary:
        x = self.engine.output()
        state, output, raw_counts, accumulators = self.engine.create_snapshot()
        counts = RunCounts(*raw_counts)
        step_count = counts.step_count
        clipped_fraction = counts.clip_count / max(step_count, 1)
        compute_value = partial(self.problem.compute_value, x, self.options.threads)
        value = compute_value if stop and stop.is_urgent else compute_value()
        if stop is None and not callable(value):
            cause = describe_divergence(
                self.problem, value, self._start_point, self.options.threads
            )
            if cause:
                reason = (
                    f"Diverged: {cause} after {step_count:,} steps; try a smaller step or a domain"
                )
                stop = Stop(Status.DIVERGED, reason)
        message = f"{stop.reason}." if stop else f"Ran {step_count:,} steps."
        if counts.clip_count:
            message += (
                f" Jacobian clipping was active in {clipped_fraction:.1%} of steps, which shifts x."
            )
        return RunSummary(
            x=x,
            objective_value=value,
            status=stop.status if stop else Status.COMPLETED,
            message=message,
            step_count=step_count,
            rows_read=counts.rows_read,
            snapshot=RunSnapshot(state, output, counts, RunAccumulators(*accumulators)),
            guards=Guards(counts.reset_count, counts.rescale_count, counts.restart_count),
            clipped_fraction=clipped_fraction,
            oracle_calls=self._count_oracle_calls(step_count),
            start_point=self._start_point,
        )

    def _count_oracle_calls(self, step_count: int) -> int | None:
        if not isinstance(self.options.method, SARAHC):
            return None
        resume = self.options.resume
        previous_count = (resume and resume.oracle_calls) or 0
        return previous_count + count_oracle_calls(
            self.problem, self._settings, self._start_step, step_count
        )
