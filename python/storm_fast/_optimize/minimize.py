"""`minimize`: the entry point of every run."""

from __future__ import annotations

from .._backends.extension import Diverged
from .._ir.callback import pop_callback_warning
from .._methods.named import Method
from .._problem.compiled import CompiledProblem
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .._utils.formatting import format_value
from .driver import run_until_stopped
from .options import (
    IterateCallback,
    MonitorOptions,
    RunOptions,
    resolve_monitor_options,
    resolve_run_options,
)
from .result import DivergenceError, Interrupted, Result, Status
from .run import Run, Stop, build_result
from .settings import Indices
from .state import State
from .stochastic import StochasticRun


def minimize(
    problem: Problem,
    method: Method | None = None,
    *,
    x0: Point | None = None,
    steps: int | None = None,
    tol: float | None = None,
    seed: int | None = None,
    output: str | None = None,
    mu: float | None = None,
    indices: Indices | None = None,
    resume: State | None = None,
    max_time: float | None = None,
    callback: IterateCallback | None = None,
    every: int | None = None,
    progress: bool | None = None,
    threads: int | None = None,
    device: str | None = None,
) -> Result:
    """Minimise `problem`, by the default solver or by a named `method`.

    Parameters
    ----------
    x0
        The initial point, which is projected onto the domain. By default the projection of 0,
        perturbed if the objective or its gradient is not finite there. A `Result` or a `State`
        is aligned by label, whereas its `x` is an array, which has no labels.
    steps
        The step count of a named method: by default the length that `indices` or a sequence
        schedule covers, or else 1,000. For the default solver it is an upper limit.
    tol
        The default solver's relative tolerance, by default 1e-6. Named methods have none.
    seed
        The seed of all random sampling, by default 0.
    output, mu
        Which point a named method returns: "last" (the default), "average", "uniform" (one iterate
        at random) or "weighted", where each step scales earlier weights by ``1 - mu * step / 2``.
    indices
        Row indices that replace random sampling: for each of `problem.streams`, an integer array of
        shape (steps + 1, batch) or a list of rows. Row 0 initialises the estimators, and row t is
        used for step t, also in a resumed run.
    resume
        An earlier `result.state`, to resume for `steps` more steps. Its method, seed and output
        are the defaults.
    max_time
        Seconds after which the run stops, with `success` false.
    callback, every
        ``callback(iterate)`` is called after each step, or each `every` steps. It stops the run by
        returning True or raising StopIteration. The history records those steps too; otherwise it
        records four steps per doubling of the step count.
    progress
        Whether to show a progress bar. By default, after a second in a terminal or a notebook.
    threads
        The maximum thread count, by default the available cores, up to OMP_NUM_THREADS. Results do
        not depend on it.
    device
        "cpu" or "cuda". By default "cuda" if the problem reads a GPU array, and otherwise "cpu".

    Raises
    ------
    DivergenceError
        If a named method overflows. Its `.result` is the last finite step. A run that only ends far
        above its start returns the status "diverged".
    Interrupted
        On Ctrl-C. It is a KeyboardInterrupt, whose `.result` is the partial result.
    """
    monitor = resolve_monitor_options(max_time, callback, every, progress)
    if not isinstance(problem, Problem):
        raise TypeError(
            f"minimize takes a Problem, as in Problem(objective), not {format_value(problem)}"
        )
    options = resolve_run_options(
        method=method,
        x0=x0,
        steps=steps,
        tol=tol,
        seed=seed,
        output=output,
        mu=mu,
        indices=indices,
        resume=resume,
        threads=threads,
    )

    compiled = get_compiled(problem)
    backend = compiled.select_backend(device)

    pop_callback_warning()  # Discard any warning from an earlier run.
    activate_scope = backend.create_call_scope(compiled.datasets)
    with activate_scope():
        run = _create_run(compiled.to_backend(backend), options, monitor.deadline)
        return _complete_run(run, monitor)


def _complete_run(run: Run, monitor: MonitorOptions) -> Result:
    try:
        summary = run.build_summary(run_until_stopped(run, monitor))
        if summary.status not in (Status.CONVERGED, Status.COMPLETED):
            summary.message += pop_callback_warning()
        return build_result(run, summary)
    except KeyboardInterrupt:
        reason = f"Interrupted after {run.engine.step:,} steps"
        summary = run.build_summary(Stop(Status.INTERRUPTED, reason, is_urgent=True))
        raise Interrupted(build_result(run, summary)) from None
    except Diverged as error:
        raise _create_divergence_error(run, *error.args) from None


def _create_run(problem: CompiledProblem, options: RunOptions, deadline: float) -> Run:
    if options.method is None:
        from .solver import SolverRun  # Deferred to reduce the package's import time.

        return SolverRun(problem.get_solver_problem(), options, deadline)
    return StochasticRun(problem, options.method, options)


def _create_divergence_error(run: Run, step: int, level: int) -> DivergenceError:
    reason = f"Diverged at step {step}, level {level}; try a smaller step, or set a radius"
    message = (
        f"{reason}.{pop_callback_warning()} The exception's `.result` is the last finite step."
    )
    summary = run.build_summary(Stop(Status.DIVERGED, reason))
    return DivergenceError(message, step, level, build_result(run, summary))
