"""The only importer of the Rust extension. It re-exports the names that other modules use."""

from __future__ import annotations

import os
from functools import lru_cache

import numpy as np

from .. import _core as core

__all__ = [
    "TILE_WIDTH",
    "VERSION",
    "Diverged",
    "MomentumKernel",
    "ProjectionKernel",
    "Solver",
    "SolverState",
    "TaskHandle",
    "core",
    "evaluate_levels",
    "get_jit_threshold",
    "get_simd_level",
    "resolve_thread_count",
]

VERSION = core.__version__
# The number of coupled runs that the CPU advances as one unit.
TILE_WIDTH = core.TILE_WIDTH
_MAX_THREAD_COUNT = 1024

Diverged = core.Diverged
MomentumKernel = core.MomentumKernel
ProjectionKernel = core.ProjectionKernel
Solver = core.Solver
SolverState = core.SolverState
TaskHandle = core.TaskHandle
evaluate_levels = core.evaluate_levels


def get_jit_threshold() -> int:
    # Read on each call, because tests patch it.
    return core.JIT_THRESHOLD


def get_simd_level() -> str:
    return os.environ.get("STORM_FAST_SIMD") or core.detect_simd_levels()[0]


def resolve_thread_count(threads: int | None) -> int:
    """Validate the `threads` argument. None selects the cores that the process may use."""
    if threads is None:
        affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return _count_default_threads(affinity, os.environ.get("OMP_NUM_THREADS", ""))
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or threads < 1:
        raise ValueError(f"threads must be an integer of at least 1, or None, not {threads!r}")
    return min(int(threads), _MAX_THREAD_COUNT)


@lru_cache(maxsize=1)
def _count_default_threads(affinity_count: int | None, openmp_limit: str) -> int:
    """Cached by `affinity_count`, because the query reads several system files.

    joblib and Dask pass a worker's thread limit as OMP_NUM_THREADS, which may be a list.
    """
    limit = openmp_limit.partition(",")[0].strip()
    max_count = int(limit) if limit.isdecimal() else 0
    return min(core.get_available_thread_count(), max_count or _MAX_THREAD_COUNT)
