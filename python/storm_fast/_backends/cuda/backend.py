"""The implementation of `Backend` for CUDA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import override

import numpy as np

from ..._data.table import Table
from ..._ir.objective import CompiledObjective
from ..._methods.settings import EngineSettings
from ..._utils.types import Floats
from ..cpu import as_cpu_model
from ..extension import TaskHandle
from ..protocol import (
    Backend,
    BatchModel,
    BoundModel,
    CouplingOutput,
    CouplingRequest,
    MethodEngine,
    Oracle,
    ProgressCallback,
    RunRequest,
    RunSnapshot,
    ScopeActivator,
)
from .batches import compute_distances, compute_trajectories, evaluate_objectives
from .model import Model, as_cuda_model, check_supported
from .oracle import create_sampled_oracle
from .runs import Run
from .uploads import CallScope


class CudaBackend(Backend):
    name = "cuda"
    is_batched = True

    def __reduce__(self) -> str:
        # Backends are compared by identity, so they are pickled as references.
        return "CUDA_BACKEND"

    @override
    def check_support(self, objective: CompiledObjective, tables: Sequence[Table]) -> None:
        check_supported(objective, tables)

    @override
    def bind(
        self,
        objective: CompiledObjective,
        tables: Sequence[Table],
        source: BoundModel | None = None,
    ) -> BoundModel:
        return Model(objective, tables, None if source is None else as_cpu_model(source))

    @override
    def evaluate(
        self, models: Sequence[BatchModel], points: Floats, threads: int, report: ProgressCallback
    ) -> Floats:
        if not models:
            return np.empty(points.shape[:2])
        return evaluate_objectives(models, points, report)

    @override
    def create_run(
        self, model: BoundModel, settings: EngineSettings, threads: int, start: Floats | RunSnapshot
    ) -> MethodEngine:
        if isinstance(start, RunSnapshot):
            return Run.resume(as_cuda_model(model), settings, threads, start)
        return Run.start(as_cuda_model(model), settings, threads, start)

    @override
    def create_oracle[T: Table](
        self, model: BoundModel, objective: CompiledObjective, tables: Sequence[T], seed: int
    ) -> Oracle[T]:
        return create_sampled_oracle(model, objective, tables, seed)

    @override
    def run_batch(
        self,
        requests: Sequence[RunRequest],
        records_states: bool,
        threads: int,
        report: ProgressCallback,
    ) -> Floats:
        return compute_trajectories(requests, report, records_states)

    @override
    def prepare_coupling(self, request: CouplingRequest) -> CouplingRequest:
        # The kernel depends on the number of seeds, so `run_coupled` compiles it.
        return request

    @override
    def run_coupled(
        self,
        coupling: CouplingRequest,
        seeds: Sequence[int],
        partition: tuple[int, int],
        handle: TaskHandle,
    ) -> CouplingOutput:
        return compute_distances(coupling, seeds, handle.report_progress)

    @override
    def create_call_scope(self, tables: Sequence[Table] | None) -> ScopeActivator:
        return CallScope(tables).activate


CUDA_BACKEND = CudaBackend()
