"""The interface common to named methods and the default solver, and the assembly of a `Result`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._backends.protocol import Engine, RunSnapshot, SolverSnapshot
from .._problem.compiled import CompiledProblem
from .._utils.types import Floats
from .options import RunOptions
from .result import Guards, History, Result, Status
from .state import LazyFloat, create_state

_NO_GUARDS = Guards()


class Stop(NamedTuple):
    """The status and reason of a run that was stopped early."""

    status: Status
    reason: str
    # Whether the caller waits for a prompt return, so that a pass over the data must be deferred.
    is_urgent: bool = False


@dataclass(slots=True, kw_only=True)
class RunSummary:
    """The algorithm-specific parts of a `Result`."""

    x: Floats
    objective_value: LazyFloat
    status: Status
    message: str
    step_count: int
    rows_read: int
    snapshot: RunSnapshot | SolverSnapshot
    guards: Guards = _NO_GUARDS
    clipped_fraction: float = 0.0
    oracle_calls: int | None = None
    # A named method's `x0`, or None for the default.
    start_point: Floats | None = None
    gap: float | None = None
    lower_bound: float | None = None


class Run(Protocol):
    """An engine that has been initialised for one call of `minimize`."""

    problem: CompiledProblem
    options: RunOptions
    end_step: int
    # The total row count of the full problem's datasets.
    row_count: int
    # Whether the engine may finish before `end_step`.
    is_open_ended: bool

    @property
    def engine(self) -> Engine: ...

    def build_summary(self, stop: Stop | None) -> RunSummary:
        """Summarise the run."""


def count_passes(rows_read: Any, run: Run) -> Any:
    """Convert a row count, or an array of them, to passes over the data."""
    return rows_read / (run.row_count or math.inf)


def build_result(run: Run, summary: RunSummary) -> Result:
    problem, options = run.problem, run.options
    records = run.engine.history()
    steps, passes = records[::5].astype(np.int64), count_passes(records[1::5], run)
    value = summary.objective_value
    state = create_state(
        problem,
        summary.snapshot,
        method=options.method,
        seed=options.seed,
        output=options.output,
        mu=options.mu,
        objective_value=value,
        oracle_calls=summary.oracle_calls,
        start_point=summary.start_point,
    )
    return Result(
        x=summary.x[: problem.dimension],
        steps=summary.step_count,
        passes=count_passes(summary.rows_read, run),
        status=summary.status,
        message=summary.message,
        history=History(steps, passes, records[2::5], records[3::5], records[4::5]),
        state=state,
        guards=summary.guards,
        radius_share=summary.clipped_fraction,
        gap=summary.gap,
        lower_bound=summary.lower_bound,
        _fun=value,
        _variables=problem.variables,
        labels=problem.group_labels,
    )
