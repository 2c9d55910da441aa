"""Scheduling of study jobs on local threads, a `concurrent.futures` executor or a Dask cluster."""

from __future__ import annotations

import os
import pickle
import platform
import queue
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, override

from .._backends.extension import (
    TaskHandle,
    resolve_thread_count,
)
from .._backends.protocol import Backend, ScopeActivator
from .._ir.callback import pop_callback_warning
from .._optimize.result import DivergenceError, Interrupted
from .._utils.progress import ProgressBar
from .arguments import ExecutionOptions

_POLL_INTERVAL_SECONDS = 0.05
# Executors do not expose their concurrency, so this value is assumed.
_REMOTE_WORKER_COUNT = 16
# Limits the retries on a Dask cluster that repeatedly loses the payload.
_MAX_SCATTER_COUNT = 6

# The host name and the process id.
type _WorkerId = tuple[str, int]


class Job[T](Protocol):
    """A study that is divisible into independent work units. It must be picklable."""

    run_count: int
    backend: Backend

    def split_units(self, worker_count: int) -> Sequence[Any]:
        """Return hashable work units. The merged result must not depend on `worker_count`."""

    def run_unit(self, unit: Any, task_handle: TaskHandle, threads: int) -> Any:
        """Compute the output of `unit`, and report progress to `task_handle`."""

    def merge_outputs(self, outputs: Mapping[Any, Any], stop_reason: str | None) -> T:
        """Build the result from `outputs` by unit. If `stop_reason` is set, some are missing."""


class Task(NamedTuple):
    job_index: int
    unit: Any
    threads: int


_EMPTY_TASK = Task(-1, None, 0)


class StudyInterrupted(Interrupted):
    def __init__(self, result: Any) -> None:
        KeyboardInterrupt.__init__(self, "the exception's `.result` contains the completed runs")
        self.result = result


def run_job[T](job: Job[T], options: ExecutionOptions) -> T:
    result: T = run_jobs([job], options, lambda results, _: results[0])
    return result


def run_jobs[T](
    jobs: Sequence[Job[Any]],
    options: ExecutionOptions,
    combine_results: Callable[[list[Any], str | None], T],
    continues_after_divergence: bool = False,
) -> T:
    """Run `jobs` and return ``combine_results(job_results, stop_reason)``.

    With `continues_after_divergence`, a DivergenceError becomes the result of its job and is not
    raised.
    """
    is_local = options.executor is None
    threads = resolve_thread_count(options.threads)
    # If any job uses a batched backend, a single local worker drives its device.
    backend = next((job.backend for job in jobs if job.backend.is_batched), jobs[0].backend)
    worker_count = threads if is_local else _REMOTE_WORKER_COUNT
    worker_count = 1 if is_local and backend.is_batched else worker_count
    units_by_job = [job.split_units(-(-worker_count // len(jobs))) for job in jobs]
    # With fewer concurrent units than threads, the surplus parallelises the full-batch passes.
    threads_per_worker = threads // min(worker_count, sum(map(len, units_by_job)))
    threads_per_task = max(threads_per_worker, 1) if is_local else options.threads or 1
    tasks = [
        Task(job_index, unit, threads_per_task)
        for job_index, units in enumerate(units_by_job)
        for unit in units
    ]
    runs_per_unit = [
        job.run_count / len(units) for job, units in zip(jobs, units_by_job, strict=True)
    ]
    outputs_by_job: list[dict[Any, Any]] = [{} for _ in jobs]

    def build_result(stop_reason: str | None) -> T:
        job_results = [
            build_job_result(job, units, outputs, stop_reason)
            for job, units, outputs in zip(jobs, units_by_job, outputs_by_job, strict=True)
        ]
        return combine_results(job_results, stop_reason)

    scheduler: _Scheduler
    if is_local:
        scheduler = _ThreadScheduler(jobs, worker_count, backend.create_call_scope(None))
    elif hasattr(options.executor, "scatter"):
        scheduler = _DaskScheduler(jobs, options.executor)
    else:
        scheduler = _FuturesScheduler(jobs, options.executor)
    pending_count, completed_runs = len(tasks), 0.0
    total_run_count = sum(job.run_count for job in jobs)
    try:
        with ProgressBar(options.progress, total_run_count, "run") as progress_bar:
            for task in tasks:
                scheduler.submit_task(task)
            while pending_count and (timeout := options.deadline - time.perf_counter()) > 0:
                for task, output in scheduler.poll_outputs(min(timeout, _POLL_INTERVAL_SECONDS)):
                    if isinstance(output, DivergenceError) and not continues_after_divergence:
                        raise output
                    outputs_by_job[task.job_index][task.unit] = output
                    pending_count -= 1
                    completed_runs += runs_per_unit[task.job_index]
                partial_runs = sum(
                    runs_per_unit[task.job_index] * completed_fraction
                    for task, completed_fraction in scheduler.get_running_tasks()
                )
                progress_bar.update(round(completed_runs + partial_runs))
    except KeyboardInterrupt:
        scheduler.close()
        raise StudyInterrupted(build_result("Interrupted")) from None
    finally:
        scheduler.close()
    return build_result("Reached max_time" if pending_count else None)


def build_job_result[T](
    job: Job[T], units: Sequence[Any], outputs: Mapping[Any, Any], stop_reason: str | None
) -> T | DivergenceError:
    """Merge the available `outputs` in the order of `units`, or return the first error."""
    ordered_outputs = {unit: outputs[unit] for unit in units if unit in outputs}
    for output in ordered_outputs.values():
        if isinstance(output, DivergenceError):
            return output
    is_complete = len(ordered_outputs) == len(units)
    return job.merge_outputs(ordered_outputs, None if is_complete else stop_reason)


def _run_task(jobs: Sequence[Job[Any]], task: Task, task_handle: TaskHandle) -> Any:
    pop_callback_warning()  # Discards any callback warning from this thread's previous task.
    try:
        return jobs[task.job_index].run_unit(task.unit, task_handle, task.threads)
    except DivergenceError as error:
        return error


class _Scheduler(ABC):
    """Submits tasks to `executor` and collects their outputs."""

    def __init__(self, jobs: Sequence[Job[Any]], executor: Any) -> None:
        self.jobs, self.executor = jobs, executor
        self.pending_tasks: dict[Future[Any], Task] = {}
        self._completed_futures: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    @abstractmethod
    def submit_task(self, task: Task) -> None: ...

    def resolve_future(self, task: Task, future: Future[Any]) -> list[tuple[Task, Any]]:
        """Return ``[(task, output)]``, or an empty list if `task` was resubmitted."""
        return [(task, future.result())]

    def get_running_tasks(self) -> list[tuple[Task, float]]:
        """Return the running tasks that report progress, with their completed fractions."""
        return []

    def submit_call(self, task: Task, *arguments: Any, **options: Any) -> Future[Any]:
        """Call ``executor.submit(*arguments, **options)``, and register the future for `task`."""
        future: Future[Any] = self.executor.submit(*arguments, **options)
        self.pending_tasks[future] = task
        future.add_done_callback(self._completed_futures.put)
        return future

    def poll_outputs(self, timeout: float) -> list[tuple[Task, Any]]:
        """Wait up to `timeout` seconds for one future, and resolve it."""
        try:
            future = self._completed_futures.get(timeout=timeout)
        except queue.Empty:
            return []
        return self.resolve_future(self.pending_tasks.pop(future), future)

    def close(self) -> None:
        for future in self.pending_tasks:
            future.cancel()


class _ThreadScheduler(_Scheduler):
    """Runs tasks on a private thread pool, with progress reporting and cancellation."""

    def __init__(
        self,
        jobs: Sequence[Job[Any]],
        worker_count: int,
        activate_scope: ScopeActivator,
    ) -> None:
        super().__init__(jobs, ThreadPoolExecutor(worker_count, "storm_fast"))
        self._task_handles: dict[Task, TaskHandle] = {}
        self._activate_scope, self._is_closed = activate_scope, False

    @override
    def submit_task(self, task: Task) -> None:
        self.submit_call(task, self._run_cancellable_task, task)

    def _run_cancellable_task(self, task: Task) -> Any:
        task_handle = self._task_handles[task] = TaskHandle()
        try:
            with self._activate_scope():
                return None if self._is_closed else _run_task(self.jobs, task, task_handle)
        finally:
            del self._task_handles[task]

    @override
    def get_running_tasks(self) -> list[tuple[Task, float]]:
        return [
            (task, task_handle.completed_fraction)
            for task, task_handle in self._task_handles.copy().items()
        ]

    @override
    def close(self) -> None:
        self._is_closed = True
        for task_handle in self._task_handles.copy().values():
            task_handle.cancel()
        # A cancelled task may first complete a pass over the data, so do not block on it.
        self.executor.shutdown(wait=not self.pending_tasks, cancel_futures=True)


class _CacheMiss(NamedTuple):
    """The response of a worker whose job cache does not contain the study."""

    worker_id: _WorkerId


# In a worker process: the jobs of the most recent study, by study id.
_job_cache: dict[str, Sequence[Job[Any]]] = {}
_job_cache_lock = threading.Lock()


def _run_remote_task(study_id: str, task: Task, payload: Any = None) -> Any:
    """Run `task` in a worker. `payload`, if not None, contains the jobs, optionally pickled."""
    with _job_cache_lock:
        if study_id not in _job_cache and payload is not None:
            _job_cache.clear()
            _job_cache[study_id] = pickle.loads(payload) if isinstance(payload, bytes) else payload
        jobs = _job_cache.get(study_id)
    if jobs is None:
        return _CacheMiss((platform.node(), os.getpid()))
    return _run_task(jobs, task, TaskHandle())


class _RemoteScheduler(_Scheduler):
    """Base class for user-supplied executors, whose workers cache the jobs under `study_id`."""

    def __init__(self, jobs: Sequence[Job[Any]], executor: Any) -> None:
        super().__init__(jobs, executor)
        self.study_id = uuid.uuid4().hex

    @override
    def close(self) -> None:
        super().close()
        # The workers may be threads of this process.
        _job_cache.pop(self.study_id, None)


class _FuturesScheduler(_RemoteScheduler):
    """Runs tasks on a `concurrent.futures` executor, which cannot address a specific worker.

    Tasks are submitted without the payload, and resubmitted with it after a cache miss. The worker
    that reported the miss is idle, so it usually receives the resubmitted task.
    """

    def __init__(self, jobs: Sequence[Job[Any]], executor: Any) -> None:
        super().__init__(jobs, executor)
        self._payload_futures: dict[_WorkerId, Future[Any]] = {}

    @override
    def submit_task(self, task: Task) -> None:
        self.submit_call(task, _run_remote_task, self.study_id, task)

    @override
    def resolve_future(self, task: Task, future: Future[Any]) -> list[tuple[Task, Any]]:
        response = future.result()
        if not isinstance(response, _CacheMiss):
            return [(task, response)]
        if self._payload_futures.get(response.worker_id) in self.pending_tasks:
            self.submit_task(task)
        else:
            self._payload_futures[response.worker_id] = self.submit_call(
                task, _run_remote_task, self.study_id, task, self.jobs
            )
        return []


class _DaskScheduler(_RemoteScheduler):
    """Runs tasks on a Dask client, and scatters the payload again if every replica is lost.

    It uses native Dask futures, because those of `client.get_executor()` never complete if a worker
    fails between finishing a task and transferring its result.

    Scattering blocks until there is a worker, which an adaptive cluster starts only for a task. So
    an empty task precedes it, and the study's tasks wait for that.
    """

    def __init__(self, jobs: Sequence[Job[Any]], client: Any) -> None:
        super().__init__(jobs, client)
        self._payload: Any = None
        self._scatter_count = 0
        self._waiting_tasks: list[Task] = []

    @override
    def submit_task(self, task: Task) -> None:
        if self._payload is not None and self._payload.status == "finished":
            self.submit_call(task, _run_remote_task, self.study_id, task, self._payload, pure=False)
            return
        if not self._waiting_tasks:
            self.submit_call(_EMPTY_TASK, int, pure=False)
        self._waiting_tasks.append(task)

    def _scatter_payload(self) -> None:
        import cloudpickle

        self._scatter_count += 1
        if self._scatter_count > _MAX_SCATTER_COUNT:
            raise RuntimeError(
                f"the Dask cluster lost the study's data {_MAX_SCATTER_COUNT} times; check the "
                "worker logs for out-of-memory errors"
            )
        pickled_jobs = cloudpickle.dumps(self.jobs)
        self._payload = self.executor.scatter(pickled_jobs, broadcast=True, hash=False)

    @override
    def resolve_future(self, task: Task, future: Any) -> list[tuple[Task, Any]]:
        if task is _EMPTY_TASK:
            self._scatter_payload()
            tasks, self._waiting_tasks = self._waiting_tasks, []
            for waiting_task in tasks:
                self.submit_task(waiting_task)
            return []
        # Blocking on a lost result would delay progress updates and the max_time check.
        if future.status != "lost":
            with suppress(CancelledError):
                return [(task, future.result())]
        self.submit_task(task)
        return []
