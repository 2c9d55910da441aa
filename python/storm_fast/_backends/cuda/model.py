"""A compiled objective bound to device data, which implements `BoundModel`."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._data.columns import SparseRows
from ..._data.table import Table
from ..._ir.elementwise import PRIMITIVES
from ..._ir.objective import CompiledObjective
from ..._methods.settings import EngineSettings
from ..._utils.types import Floats, Ints
from ..cpu import bind_model
from ..extension import core
from ..protocol import BoundModel
from . import structs
from .device import Kernel, empty, get_device_properties, upload
from .kernel_source import KernelOptions, Plans, generate_source
from .launch import CompiledKernel, Launch, RunData, create_grid_launch
from .row_pass import LaunchConfig
from .uploads import CallScope, get_call_scope, is_mutable_host_field

_SUPPORTED_OPS = {
    *PRIMITIVES,
    "constant",
    "input",
    "inverse_group_fractions",
    "load",
    "row_dot",
    "lookup",
    "onehot",
    "repeat",
    "gather",
    "scatter",
    "scatter_max",
    "concat",
    "matmul",
    "batch_mean",
    "batch_max",
}
# The number of rows on which the Rust engine tests an initial point.
_PROBE_ROW_COUNT = 64


class Model:
    """A model whose passes over the data run on the GPU.

    `host_model` supplies the plans. By default it is bound to a small subset of the rows.
    """

    def __init__(
        self,
        objective: CompiledObjective,
        datasets: Sequence[Table],
        host_model: core.Model | None = None,
    ) -> None:
        check_supported(objective, datasets)
        self.objective, self.datasets = objective, datasets
        self._host_model = host_model or bind_model(
            objective, datasets, [*map(_select_probe_rows, datasets)]
        )
        self.dimension = objective.dimension
        self.state_size = self._host_model.state_size
        self._kernel_cache: dict[tuple[Any, ...], CompiledKernel] = {}
        self._evaluations: dict[tuple[int, bool], Evaluation] = {}
        self._has_mutable_host_fields = any(
            is_mutable_host_field(datasets[field.dataset], field)
            for field in objective.program.fields
        )

    def project(self, x: Floats) -> Floats:
        return self._host_model.project(x)

    def find_initial_point(self, threads: int) -> Floats:
        x = self._host_model.find_initial_point(threads)
        projected_origin = self.project(np.zeros(self.dimension))
        if np.array_equal(x, projected_origin):
            return x
        # The objective can be undefined on the probe rows but defined on the full data.
        value, gradient = self.evaluate(projected_origin, True)
        return projected_origin if math.isfinite(value) and np.isfinite(gradient).all() else x

    def evaluate(self, x: Floats, with_gradient: bool, threads: int = 1) -> tuple[float, Floats]:
        scope = get_call_scope(self.datasets)
        if self._has_mutable_host_fields:
            return Evaluation(self, with_gradient, scope)(x)
        key = get_device_properties().device_id, with_gradient
        if key not in self._evaluations:
            self._evaluations[key] = Evaluation(self, with_gradient, scope)
        return self._evaluations[key](x)

    def get_run_data(
        self, scope: CallScope, index_sequences: Sequence[tuple[Ints, Ints]] | None = None
    ) -> RunData:
        program = self.objective.program
        columns = [
            scope.get_device_column(self.datasets[field.dataset], field) for field in program.fields
        ]
        return RunData(program, self.datasets, columns, [None] * len(columns), index_sequences)

    def compile(
        self,
        settings: EngineSettings | None,
        options: KernelOptions,
        data: RunData,
        config: LaunchConfig,
        with_gradient: bool = False,
    ) -> CompiledKernel:
        """Return the kernel of a method or, if `settings` is None, of a full-batch evaluation."""
        method = settings.method_name if settings else with_gradient
        storage_layout = data.storage_layout
        key = get_device_properties().device_id, method, options, config, storage_layout
        if key not in self._kernel_cache:
            plans = Plans(*core.export_plans(self._host_model, settings, with_gradient))
            source = generate_source(
                self.objective, plans, self.state_size, *storage_layout, config, options
            )
            kernel = Kernel(
                source.text,
                options.kernel_name,
                config.block_size,
                source.shared_bytes,
                config.is_cooperative,
            )
            arrays = upload(source.constants), upload(source.tables)
            self._kernel_cache[key] = CompiledKernel(
                kernel, config, source, plans.group_weight_offsets, *arrays
            )
        return self._kernel_cache[key]


class Evaluation:
    """A full-batch pass over the columns of `scope`."""

    def __init__(
        self, model: Model, with_gradient: bool, scope: CallScope, smoothing_count: int = 0
    ) -> None:
        data = model.get_run_data(scope)
        options = KernelOptions("evaluate", smoothing_count=smoothing_count)
        compiled = model.compile(None, options, data, create_grid_launch(), with_gradient)
        self._launch = Launch(compiled, np.zeros(1, structs.JOB), [data], 1)
        self._job_indices = upload(np.zeros(1, np.int64))
        self._result_size = 1 + with_gradient * model.dimension
        # All calls share the launch's device buffers.
        self._lock = threading.Lock()

    def __call__(self, x: Floats) -> tuple[float, Floats]:
        """Return the value and gradient. `x` ends with the smoothing parameters."""
        with self._lock:
            device_result = empty(self._result_size)
            point = upload(np.asarray(x, np.float64))
            self._launch(self._job_indices, point, device_result, self._result_size)
            result = device_result.get()
        return float(result[0]), result[1:]


def as_cuda_model(model: BoundModel) -> Model:
    assert isinstance(model, Model)
    return model


def _select_probe_rows(dataset: Table) -> Ints:
    rows = np.arange(0, len(dataset), math.ceil(len(dataset) / _PROBE_ROW_COUNT))
    if dataset.weights is None or dataset.weights[rows].any():
        return rows
    return np.array([dataset.weights.argmax()])


def check_supported(objective: CompiledObjective, datasets: Sequence[Table]) -> None:
    if any(instruction.op not in _SUPPORTED_OPS for instruction in objective.program.tape):
        raise ValueError(
            "a level given as a Python function cannot run on the GPU; write it as a formula, or "
            'use device="cpu" with the data in NumPy arrays'
        )
    for field in objective.program.fields:
        if isinstance(datasets[field.dataset].columns[field.name].values, SparseRows):
            raise ValueError(
                f"column {field.name!r} is sparse, and the GPU reads dense rows only; convert it "
                'with .toarray(), or use device="cpu" with the data in NumPy arrays'
            )
