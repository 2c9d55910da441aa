"""Timing utilities for the benchmarks. This module must not import a numerical library."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

type Job = Callable[[], Any]


def restrict_to_one_core() -> None:
    """Limit the process to one core and each library to one thread. Call it before any import."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These overrides slow NumPy down.
        os.environ.pop(name, None)
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def time_call(job: Job) -> tuple[float, Any]:
    """Call `job` once, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def time_interleaved(
    job_factories: Mapping[str, Callable[[], Job]], repeat_count: int
) -> dict[str, tuple[float, Any]]:
    """Return the median seconds and the last result of each job, by name.

    The calls of `job_factories` are not timed. The jobs run in round-robin order, so that drift in
    processor speed affects all of them equally.
    """
    timings: dict[str, list[tuple[float, Any]]] = {name: [] for name in job_factories}
    for _ in range(repeat_count):
        for name, create_job in job_factories.items():
            timings[name].append(time_call(create_job()))
    return {
        name: (statistics.median(seconds for seconds, _ in samples), samples[-1][1])
        for name, samples in timings.items()
    }


def get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


def format_table_row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
