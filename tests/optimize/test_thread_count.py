"""The default thread count follows the limits of the process."""

import os

import pytest
from storm_fast._backends.extension import resolve_thread_count


@pytest.fixture
def core_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return resolve_thread_count(None)


@pytest.mark.parametrize(
    ("value", "limit"), [("1", 1), (" 1,4", 1), ("9999", None), ("0", None), ("x", None)]
)
def test_openmp_limit(core_count, monkeypatch, value, limit):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert resolve_thread_count(None) == (limit or core_count)
    assert resolve_thread_count(3) == 3


def test_joblib_worker_limit(core_count):
    joblib = pytest.importorskip("joblib")
    with joblib.parallel_config("loky", inner_max_num_threads=1, idle_worker_timeout=1):
        assert joblib.Parallel(2)([joblib.delayed(resolve_thread_count)(None)]) == [1]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_change(core_count):
    affinity = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(affinity)])
        assert resolve_thread_count(None) == 1
    finally:
        os.sched_setaffinity(0, affinity)
    assert resolve_thread_count(None) == core_count
