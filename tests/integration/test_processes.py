"""Concurrency, forked and spawned processes, and resource leaks."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_array_equal

# Enough rows for a pass to run on several threads.
RETURNS = np.random.default_rng(0).normal(0.05, 1, (40_000, 16))
JOBS = [
    {"method": None},
    {"method": sf.SVMR(0.01, 0.1, 1), "steps": 20_000},
    {"method": sf.SVMR(0.01, 0.1, 20_000), "steps": 2},
]
# Python warns on fork whenever any library has started a thread.
ignore_fork_warnings = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning"
)


def run_job(job_index, problem=None):
    problem = problem or sf.problems.mean_semideviation(RETURNS)
    return sf.minimize(problem, **JOBS[job_index % 3], seed=job_index, threads=2).x


@pytest.mark.parametrize("is_problem_shared", [True, False])
def test_concurrent_solves_match_sequential_solves(is_problem_shared):
    problem = sf.problems.mean_semideviation(RETURNS) if is_problem_shared else None
    with ThreadPoolExecutor(6) as pool:
        concurrent_results = list(pool.map(run_job, range(12), [problem] * 12))
    assert_array_equal(concurrent_results, [run_job(job_index) for job_index in range(12)])


@ignore_fork_warnings
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_during_solve_is_safe():
    problem = sf.problems.mean_semideviation(RETURNS)
    expected = [run_job(job_index, problem) for job_index in range(3)]
    stop_event = threading.Event()

    def solve_until_stopped():
        while not stop_event.is_set():
            run_job(2, problem)

    def run_child(job_index):
        assert_array_equal(run_job(job_index, problem), expected[job_index])
        assert_array_equal(run_job(job_index), expected[job_index])

    background_thread = threading.Thread(target=solve_until_stopped)
    background_thread.start()
    try:
        for job_index in [0, 1, 2] * 2:
            process = multiprocessing.get_context("fork").Process(
                target=run_child, args=(job_index,)
            )
            process.start()
            process.join(30)
            process.kill()
            assert process.exitcode == 0
    finally:
        stop_event.set()
        background_thread.join()


def test_problem_result_and_error_cross_process_boundary():
    problem = sf.problems.mean_semideviation(RETURNS[:500])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        partial = pool.submit(sf.minimize, problem, JOBS[1]["method"], steps=40).result()
        with pytest.raises(sf.DivergenceError) as exception_info:
            unstable = sf.problems.least_squares(RETURNS[:50], RETURNS[:50, 0])
            pool.submit(sf.minimize, unstable, sf.SGD(1e3, 1)).result()
    assert exception_info.value.result.steps == exception_info.value.step - 1
    resumed = sf.minimize(problem, resume=partial.state, steps=60)
    assert_array_equal(resumed["weights"], sf.minimize(problem, JOBS[1]["method"], steps=100).x)


@pytest.mark.parametrize("job", JOBS)
def test_result_holds_no_reference_to_rows(job):
    rows = RETURNS[:100].copy()
    rows_reference = weakref.ref(rows)
    result = sf.minimize(sf.problems.mean_semideviation(rows), **job)
    del rows
    gc.collect()
    assert result.success
    assert rows_reference() is None


LEAK_CHECK_SCRIPT = """
import gc, os, sys, numpy as np, storm_fast as sf
rows = np.random.default_rng(0).normal(size=(20, 3))

def measure_usage(solve_count):
    for i in range(solve_count):
        if i % 20 == 0:
            problem = sf.problems.mean_variance(rows + i, risk_aversion=1 + i / 1e5)
        steps = 17_000 if i % 100 == 1 else 5
        sf.minimize(problem, sf.COVER(1e-3, 0.1, 1), steps=steps) if i % 2 else sf.minimize(problem)
    gc.collect()
    page_count = int(open("/proc/self/statm").read().split()[1])
    handle_counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
    resident_bytes = page_count * os.sysconf("SC_PAGE_SIZE")
    return np.array([resident_bytes, sys.getallocatedblocks(), *handle_counts])

# A leak grows in every interval, unlike cache warm-up or heap fragmentation.
growth = np.diff([measure_usage(count) for count in (1000, 2500, 2500, 2500, 2500)], axis=0)
print(*growth[:, :2].min(axis=0), *growth[:, 2:].sum(axis=0))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repeated_solves_leak_no_memory_files_or_threads():
    output = subprocess.check_output([sys.executable, "-c", LEAK_CHECK_SCRIPT], timeout=300)
    resident_bytes, object_count, file_count, thread_count = map(int, output.split())
    assert resident_bytes < 40_000
    assert object_count < 100
    assert (file_count, thread_count) == (0, 0)
