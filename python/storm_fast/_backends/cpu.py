"""The CPU backend, which is implemented by the Rust extension."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, override

import numpy as np

from .._data.columns import SparseRows
from .._data.table import Table
from .._ir.objective import CompiledObjective
from .._ir.program import FieldSpec
from .._methods.settings import EngineSettings
from .._utils.types import Floats, Ints
from .extension import Diverged, TaskHandle, core, get_simd_level
from .protocol import (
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

_NO_GROUP_WEIGHTS: Floats = np.zeros(0)
# The interval between progress reports, which are also cancellation points.
_SLICE_SECONDS = 0.05


class CpuBackend(Backend):
    name = "cpu"
    is_batched = False

    def __reduce__(self) -> str:
        # Backends are compared by identity, so they are pickled as references.
        return "CPU_BACKEND"

    @override
    def check_support(self, objective: CompiledObjective, tables: Sequence[Table]) -> None:
        """The CPU supports every objective."""

    @override
    def bind(
        self,
        objective: CompiledObjective,
        tables: Sequence[Table],
        source: BoundModel | None = None,
    ) -> BoundModel:
        return bind_model(objective, tables)

    @override
    def evaluate(
        self, models: Sequence[BatchModel], points: Floats, threads: int, report: ProgressCallback
    ) -> Floats:
        model_count, point_count = points.shape[:2]
        values = np.empty((model_count, point_count))
        for i, j in np.ndindex(model_count, point_count):
            report((i + j / point_count) / model_count)
            values[i, j] = models[i].model.evaluate(points[i, j], False, threads)[0]
        return values

    @override
    def create_run(
        self, model: BoundModel, settings: EngineSettings, threads: int, start: Floats | RunSnapshot
    ) -> MethodEngine:
        if isinstance(start, RunSnapshot):
            return core.Run.resume(as_cpu_model(model), settings, threads, start)
        return core.Run.start(as_cpu_model(model), settings, threads, start)

    @override
    def create_oracle[T: Table](
        self, model: BoundModel, objective: CompiledObjective, tables: Sequence[T], seed: int
    ) -> Oracle[T]:
        return Oracle(tables, None)

    @override
    def run_batch(
        self,
        requests: Sequence[RunRequest],
        records_states: bool,
        threads: int,
        report: ProgressCallback,
    ) -> Floats:
        records: list[list[Floats]] = [[] for _ in requests]
        for index, ((model, _), settings, x0, record_steps) in enumerate(requests):
            try:
                run = self.create_run(model, settings, threads, x0)
                for step in record_steps.tolist():
                    while run.step < step:
                        report((index + run.step / record_steps[-1]) / len(requests))
                        run.advance(step, _SLICE_SECONDS)
                    records[index].append(
                        run.create_snapshot()[0] if records_states else run.output()
                    )
            except Diverged as error:
                raise Diverged(*error.args, index) from None
        return np.array(records)

    @override
    def prepare_coupling(self, request: CouplingRequest) -> core.Coupling:
        (model, _), settings, x0, record_steps = request.base
        base = as_cpu_model(model), settings, x0, record_steps.tolist()
        fresh_model = as_cpu_model(request.fresh_model)
        return core.Coupling(
            base,
            fresh_model,
            request.table_index,
            request.rows.tolist(),
            request.auxiliary_values.tolist(),
        )

    @override
    def run_coupled(
        self,
        coupling: core.Coupling,
        seeds: Sequence[int],
        partition: tuple[int, int],
        handle: TaskHandle,
    ) -> CouplingOutput:
        (seed,) = seeds
        try:
            run_indices, distances, output = coupling.compute_distances(seed, partition, handle)
        except Diverged as error:
            step, level, run_index = error.args
            raise Diverged(step, level, 0, run_index) from None
        return CouplingOutput(
            np.array(run_indices, np.int64),
            distances.reshape(len(run_indices), 1, -1),
            output[None],
        )

    @override
    def create_call_scope(self, tables: Sequence[Table] | None) -> ScopeActivator:
        return nullcontext


CPU_BACKEND = CpuBackend()


def as_cpu_model(model: BoundModel) -> core.Model:
    assert isinstance(model, core.Model)
    return model


def bind_model(
    objective: CompiledObjective,
    tables: Sequence[Table],
    row_subsets: Sequence[Ints | None] | None = None,
) -> core.Model:
    """Bind `objective` to all rows, or to `row_subsets[i]` of each dense table i."""
    row_subsets = row_subsets or [None] * len(tables)
    table_specs = [_get_table_spec(*pair) for pair in zip(tables, row_subsets, strict=True)]
    columns = [
        _get_field_arrays(tables[field.dataset], field, row_subsets[field.dataset])
        for field in objective.program.fields
    ]
    return core.Model(
        objective.program, table_specs, columns, objective.prox_blocks, get_simd_level()
    )


def _get_table_spec(table: Table, rows: Ints | None) -> tuple[int, Floats | None]:
    """Return the row count and the normalised weights."""
    if rows is None:
        return len(table), table.weights
    weights = None if table.weights is None else table.weights[rows]
    return len(rows), None if weights is None else weights / weights.sum()


def _get_field_arrays(
    table: Table, field: FieldSpec, rows: Ints | None
) -> tuple[Any, int, Any, Floats]:
    """Return the flat values, the column width, any CSR index arrays, and the group weights."""
    selection = slice(None) if rows is None else rows
    if field.kind == "groups":
        groups = table.groups(field.name)
        return groups.codes[selection].reshape(-1), 1, None, groups.fractions
    values = table.columns[field.name].values
    if isinstance(values, SparseRows):
        return values.data, values.width, (values.indptr, values.indices), _NO_GROUP_WEIGHTS
    return values[selection].reshape(-1), values.shape[1], None, _NO_GROUP_WEIGHTS
