"""Studies on `concurrent.futures` executors and on a local Dask cluster, and their interruption."""

import _thread
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import pytest
import storm_fast as sf
from numpy.testing import assert_array_equal
from storm_fast import datasets, problems

METHOD = sf.SVMR(0.05, 0.2, 16)


@pytest.fixture(scope="module")
def problem():
    x, y = datasets.regression(4000, 10, seed=0)
    return problems.robust_logistic(x, y > 0, temperature=2)


def compute_sweep_paths(problem, executor=None):
    over = {"step": [0.05, 0.01], "batch": [8, 32]}
    # With max_time, a task that never completes fails the test instead of hanging it.
    options = {"steps": 1500, "executor": executor, "max_time": 60}
    result = sf.sweep(sf.stability, problem, METHOD, over=over, **options)
    return [study.paths for study in result.results]


class SizeRecordingExecutor(ProcessPoolExecutor):
    """Records the pickled size in bytes of each submitted call."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.message_sizes = []

    def submit(self, *arguments):
        self.message_sizes.append(len(pickle.dumps(arguments)))
        return super().submit(*arguments)


def test_thread_and_process_executors_match_local_result(problem):
    expected = compute_sweep_paths(problem)
    with ThreadPoolExecutor(3) as executor:
        assert_array_equal(compute_sweep_paths(problem, executor), expected)
    with SizeRecordingExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert_array_equal(compute_sweep_paths(problem, executor), expected)
    # The 4 grid points and 40 tasks share one serialised copy of the dataset.
    payload_sizes = [size for size in executor.message_sizes if size > 1000]
    dataset_bytes = 4000 * 11 * 8
    assert len(executor.message_sizes) > 40
    assert len(payload_sizes) == 1 and dataset_bytes < payload_sizes[0] < 2 * dataset_bytes


# Dask does not close the sockets of terminated workers before garbage collection.
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
# With one worker, its failure also loses the only replica of the payload.
@pytest.mark.parametrize("worker_count", [2, 1])
def test_dask_matches_local_result_after_worker_failure(problem, worker_count, tmp_path):
    distributed = pytest.importorskip("distributed")
    crash_marker_path = tmp_path / "crashed"

    class CrashPlugin(distributed.WorkerPlugin):
        """Terminates the first worker that starts its fifth task."""

        started_count = 0

        def transition(self, key, start, finish, **_):
            self.started_count += finish == "executing"
            if self.started_count == 5:
                with suppress(FileExistsError):
                    crash_marker_path.touch(exist_ok=False)
                    os._exit(1)

    def compute_gaps(executor=None):
        population = datasets.Quintic(levels=2)
        return sf.generalization_gap(population, METHOD, n=50, steps=50, executor=executor).gaps

    expected = compute_sweep_paths(problem)
    options = {"n_workers": worker_count, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", silence_logs=50, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_array_equal(compute_sweep_paths(problem, client), expected)
        assert_array_equal(compute_gaps(client), compute_gaps())
        client.register_plugin(CrashPlugin())
        assert_array_equal(compute_sweep_paths(problem, client), expected)
        assert crash_marker_path.exists()
        client.wait_for_workers(worker_count, timeout=120)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_dask_cluster_that_starts_with_no_worker(problem):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 0, "processes": False, "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(host="127.0.0.1", protocol="tcp://", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        timed_out = sf.convergence(problem, METHOD, steps=20, executor=client, max_time=0.1)
        assert not timed_out.success and "max_time" in timed_out.message
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
        actual = sf.convergence(problem, METHOD, steps=20, executor=client, max_time=60)
    assert_array_equal(actual.values, sf.convergence(problem, METHOD, steps=20).values)


@pytest.mark.parametrize("study", [sf.stability, sf.convergence])
def test_keyboard_interrupt_stops_worker_threads(problem, study):
    initial_threads = set(threading.enumerate())
    threading.Timer(0.15, _thread.interrupt_main).start()
    with pytest.raises(sf.Interrupted) as exception_info:
        study(problem, sf.SVMR(1e-3, 0.2, 16), steps=10**12, threads=2)
    partial_result = exception_info.value.result
    assert not partial_result.success and "Interrupted" in partial_result.message
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(10)
        assert not thread.is_alive()


def test_keyboard_interrupt_preserves_completed_repeats(problem):
    class InterruptingPopulation:
        risk = staticmethod(problem.value)

        def sample(self, n, seed):
            if seed == 3:
                raise KeyboardInterrupt
            return problem

    with pytest.raises(sf.Interrupted) as exception_info:
        sf.convergence(InterruptingPopulation(), METHOD, n=1, steps=20, threads=1)
    partial_result = pickle.loads(pickle.dumps(exception_info.value)).result
    assert partial_result.seeds == (0, 1, 2)
    assert_array_equal(
        partial_result.values, sf.convergence(problem, METHOD, steps=20, repeats=3).values
    )


def test_progress_bar_counts_runs(problem, capsys):
    sf.stability(problem, METHOD, rows=5, repeats=3, steps=5, progress=True)
    assert "15.0/15.0" in capsys.readouterr().err
