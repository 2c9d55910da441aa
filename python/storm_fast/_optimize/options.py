"""Validates the arguments of `minimize`, and applies their defaults."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .._backends.extension import resolve_thread_count
from .._methods.named import Method
from .._methods.settings import MAX_SEED, MAX_STEP_COUNT
from .._problem.points import Point
from .._utils.formatting import format_value
from .._utils.validation import check_integer, resolve_timeout
from .result import Iterate
from .settings import Indices
from .state import State

type IterateCallback = Callable[[Iterate], Any]


class RunOptions(NamedTuple):
    """The arguments that define the computation."""

    # None for the default solver.
    method: Method | None
    x0: Point | None
    steps: int | None
    tol: float | None
    seed: int
    output: str
    mu: float | None
    indices: Indices | None
    resume: State | None
    threads: int


class MonitorOptions(NamedTuple):
    """The arguments that report progress or stop a run early."""

    # On the clock of `time.perf_counter`.
    deadline: float
    callback: IterateCallback | None
    callback_interval: int | None
    show_progress: bool | None


def resolve_run_options(
    *,
    method: Method | None,
    x0: Point | None,
    steps: int | None,
    tol: float | None,
    seed: int | None,
    output: str | None,
    mu: float | None,
    indices: Indices | None,
    resume: State | None,
    threads: int | None,
) -> RunOptions:
    if not (output is None or isinstance(output, str)):
        raise TypeError(f'output must be a name, such as "average", not {format_value(output)}')
    if resume is not None:
        if not isinstance(resume, State):
            raise TypeError(f"resume takes a result's `.state`, not {format_value(resume)}")
        if x0 is not None:
            raise ValueError("a resumed run continues from the saved point, so it takes no x0")
        method = method or resume.method
        seed = resume.seed if seed is None else seed
        output = output or resume.output
        mu = resume.mu if mu is None else mu
    if method is None:
        if output not in (None, "last") or mu is not None or indices is not None:
            raise ValueError("output, mu and indices belong to a named method, such as SVMR")
    elif tol is not None:
        raise ValueError("a named method runs for `steps` and has no tol; the default solver has")
    seed = 0 if seed is None else check_integer("seed", seed, 0, MAX_SEED)
    output, threads = "last" if output is None else output, resolve_thread_count(threads)
    return RunOptions(method, x0, steps, tol, seed, output, mu, indices, resume, threads)


def resolve_monitor_options(
    max_time: float | None,
    callback: IterateCallback | None,
    every: int | None,
    progress: bool | None,
) -> MonitorOptions:
    timeout = resolve_timeout(max_time)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function, not {format_value(callback)}")
    interval = None if every is None else check_integer("every", every, 1, MAX_STEP_COUNT)
    return MonitorOptions(time.perf_counter() + timeout, callback, interval, progress)
