"""Launch configurations, and the upload of a kernel's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._data.device_arrays import DeviceArray, get_address
from ..._data.table import Table
from ..._ir.program import Program
from ..._utils.types import Floats, Ints
from . import structs
from .device import (
    RESIDENT_THREAD_COUNT,
    WARP_SIZE,
    Kernel,
    empty,
    get_device_properties,
    upload,
)
from .kernel_source import KernelSource
from .row_pass import LaunchConfig, StoredField, get_row_group_size, round_up_to_power_of_two
from .uploads import upload_immutable

# A block that executes one run has one thread for this many state elements.
_STATE_ELEMENTS_PER_THREAD = 64


class RunData(NamedTuple):
    """The device data of a run."""

    program: Program
    datasets: Sequence[Table]
    # For each field: its column, and the column that supplies the replacement row in a coupled run.
    columns: list[DeviceArray]
    fresh_columns: list[DeviceArray | None]
    index_sequences: Sequence[tuple[Ints, Ints]] | None

    @property
    def storage_layout(self) -> tuple[tuple[StoredField, ...], tuple[bool, ...]]:
        """The storage of each field, and which datasets are weighted. Kernels specialize on it."""
        fields = []
        for field, column, fresh_column in zip(
            self.program.fields, self.columns, self.fresh_columns, strict=True
        ):
            stride = column.size // len(self.datasets[field.dataset])
            fields.append(
                StoredField(
                    column.dtype.itemsize,
                    stride,
                    field.width,
                    field.limit,
                    fresh_column is not None,
                )
            )
        return tuple(fields), tuple(dataset.weights is not None for dataset in self.datasets)

    def get_group_weights(self, field: int) -> Floats:
        spec = self.program.fields[field]
        return self.datasets[spec.dataset].groups(spec.name).fractions


class CompiledKernel(NamedTuple):
    kernel: Kernel
    config: LaunchConfig
    source: KernelSource
    # For each group field: its index, and the offset of its reciprocal weights in `constants`.
    group_weight_offsets: list[tuple[int, int]]
    constants: DeviceArray
    tables: DeviceArray

    @property
    def bytes_per_run(self) -> int:
        source = self.source
        return 8 * (source.run_group_memory_size + source.block_memory_size + source.constants.size)


def create_grid_launch() -> LaunchConfig:
    """Return the configuration in which all blocks cooperate on one run."""
    properties = get_device_properties()
    return LaunchConfig(
        properties.max_block_size, True, properties.max_block_size, properties.shared_bytes
    )


def create_block_launch(
    data: RunData, state_size: int, run_count: int, batch_size: int
) -> LaunchConfig:
    """Return the configuration that assigns one block to each of `run_count` runs."""
    properties, row_group_size = get_device_properties(), get_row_group_size(data.storage_layout[0])
    block_size = max(
        WARP_SIZE, row_group_size, round_up_to_power_of_two(state_size / _STATE_ELEMENTS_PER_THREAD)
    )
    # Use larger blocks if there are too few runs to saturate the GPU.
    while (
        block_size < batch_size * row_group_size
        and 2 * block_size * run_count <= properties.multiprocessor_count * RESIDENT_THREAD_COUNT
    ):
        block_size *= 2
    block_size = min(block_size, properties.max_block_size)
    shared_bytes = min(
        properties.shared_bytes,
        2 * properties.shared_bytes * block_size // properties.max_block_size,
    )
    return LaunchConfig(
        block_size, False, min(round_up_to_power_of_two(batch_size), block_size), shared_bytes
    )


class Launch:
    """A kernel bound to its `LaunchData`. It retains every array that the kernel points to.

    `jobs["data"]` contains indices into `data`. `get_group_weights(field)` returns each job's
    weights for a group field; by default they are taken from the job's data.
    """

    def __init__(
        self,
        compiled: CompiledKernel,
        jobs: NDArray[Any],
        data: Sequence[RunData],
        run_count: int,
        get_group_weights: Callable[[int], Floats] | None = None,
    ) -> None:
        self._kernel, self._retained_arrays = compiled.kernel, [compiled.constants, compiled.tables]
        self._replay_addresses: dict[int, int] = {}
        source, is_cooperative, jobs = compiled.source, compiled.config.is_cooperative, jobs.copy()
        self._block_count = (
            get_device_properties().multiprocessor_count if is_cooperative else run_count
        )
        data_indices = jobs["data"].astype(np.int64)
        jobs["constants"] = get_address(compiled.constants)
        if compiled.group_weight_offsets:
            constants = np.tile(source.constants, (len(jobs), 1))
            for field, offset in compiled.group_weight_offsets:
                weights = (
                    get_group_weights(field)
                    if get_group_weights
                    else np.array([item.get_group_weights(field) for item in data])[data_indices]
                )
                constants[:, offset : offset + weights.shape[1]] = 1 / weights
            jobs["constants"] = self._upload_rows(constants)
        data_addresses = self._upload_rows(np.concatenate([*map(self._build_run_data, data)]))
        jobs["data"] = data_addresses[data_indices]
        run_group_count = 1 if source.run_group_is_grid else self._block_count
        launch_data = (
            self._retain(upload(jobs)),
            get_address(compiled.tables),
            self._retain(empty(run_group_count * source.run_group_memory_size)),
            self._retain(empty(self._block_count * source.block_memory_size + source.totals_size)),
            self._retain(upload(np.zeros(structs.get_grid_memory_size(self._block_count))))
            if is_cooperative
            else 0,
        )
        self._launch_data = upload(np.array([launch_data], structs.LAUNCH_DATA))

    def __call__(self, *args: DeviceArray | int) -> None:
        self._kernel(self._block_count, self._launch_data, *args)

    def _retain(self, array: DeviceArray) -> int:
        self._retained_arrays.append(array)
        return get_address(array)

    def _upload_rows(self, items: NDArray[Any]) -> NDArray[np.uint64]:
        offsets = np.arange(len(items), dtype=np.uint64) * np.uint64(items.nbytes // len(items))
        return offsets + np.uint64(self._retain(upload(items)))

    def _build_run_data(self, data: RunData) -> NDArray[Any]:
        fields, levels = data.program.fields, data.program.levels
        streams = [(k, index) for k, level in enumerate(levels) for index in level.datasets]
        record = np.zeros(1, structs.create_run_data_dtype(len(fields), len(streams)))
        for name, arrays in (("columns", data.columns), ("fresh_columns", data.fresh_columns)):
            for index, (field, array) in enumerate(zip(fields, arrays, strict=True)):
                if array is not None:
                    record[name][0, index] = (
                        self._retain(array) + field.start * array.dtype.itemsize
                    )
        for stream, (level, index) in enumerate(streams):
            dataset = data.datasets[index]
            replay = (
                map(self._upload_replay, data.index_sequences[stream])
                if data.index_sequences
                else (0, 0)
            )
            record["streams"][0, stream] = (
                level,
                len(dataset),
                *self._upload_weights(dataset),
                *replay,
            )
        return record

    def _upload_replay(self, indices: Ints) -> int:
        if id(indices) not in self._replay_addresses:
            self._replay_addresses[id(indices)] = self._retain(
                upload(np.asarray(indices, np.int64))
            )
        return self._replay_addresses[id(indices)]

    def _upload_weights(self, dataset: Table) -> tuple[int, int]:
        weights, cumulative_weights = dataset.weights, dataset.cumulative_weights
        if weights is None or cumulative_weights is None:
            return 0, 0
        return (
            self._retain(upload_immutable(dataset, "weights", weights)),
            self._retain(upload_immutable(dataset, "cumulative weights", cumulative_weights)),
        )
