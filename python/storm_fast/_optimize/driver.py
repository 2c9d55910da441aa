"""Advances a run in time slices, between which Python reports progress and may stop it."""

from __future__ import annotations

import time

import numpy as np

from .._utils.progress import ProgressBar
from .options import IterateCallback, MonitorOptions
from .result import Iterate, Status
from .run import Run, Stop, count_passes

_SLICE_SECONDS = 0.1


def run_until_stopped(run: Run, monitor: MonitorOptions) -> Stop | None:
    """Advance `run` to its end. Return the reason if `monitor` stopped it early."""
    engine, end_step = run.engine, run.end_step
    interval = monitor.callback_interval or (1 if monitor.callback else None)
    with ProgressBar(monitor.show_progress, None if run.is_open_ended else end_step) as bar:
        while engine.step < end_step and not engine.finished:
            remaining_seconds = monitor.deadline - time.perf_counter()
            if remaining_seconds <= 0:
                reason = f"Reached max_time after {engine.step:,} steps"
                return Stop(Status.LIMIT, reason, is_urgent=run.is_open_ended)
            target_step = end_step
            if interval:
                target_step = min(end_step, (engine.step // interval + 1) * interval)
            engine.advance(target_step, min(remaining_seconds, _SLICE_SECONDS))
            bar.update(engine.step)
            callback = monitor.callback if engine.step == target_step else None
            if callback and _invoke_callback(callback, run) and target_step < end_step:
                return Stop(
                    Status.INTERRUPTED, f"Stopped by the callback after {engine.step:,} steps"
                )
    return None


def _invoke_callback(callback: IterateCallback, run: Run) -> bool:
    """Return whether the callback requests a stop."""
    engine, problem = run.engine, run.problem
    passes = count_passes(engine.rows_read, run)
    iterate = Iterate(engine.x()[: problem.dimension], engine.step, passes, problem.variables)
    try:
        response = callback(iterate)
    except StopIteration:
        return True
    return response is True or response is np.True_
