"""The interface to CuPy: device queries, memory transfers and kernel launches."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._data.device_arrays import DeviceArray, import_cupy, translate_memory_errors

WARP_SIZE = 32
# At this occupancy per multiprocessor, each thread can use 128 registers.
RESIDENT_THREAD_COUNT = 512
NVRTC_OPTIONS = ("--std=c++17",)

_MIN_COMPUTE_CAPABILITY = 70
# CuPy stages an upload in pinned memory of the same size, so large uploads are chunked.
_UPLOAD_BYTES = 1 << 26


class DeviceProperties(NamedTuple):
    """Properties of a GPU."""

    device_id: int
    multiprocessor_count: int
    # Per-block limits used by the backend.
    max_block_size: int
    shared_bytes: int


def get_device_properties() -> DeviceProperties:
    cupy = import_cupy()
    try:
        device = cupy.cuda.Device()
        attributes, capability = device.attributes, int(device.compute_capability)
    except RuntimeError as error:
        raise RuntimeError(f'device="cuda" found no usable GPU: {error}') from error
    if capability < _MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(
            f"the GPU has compute capability {capability / 10}, but at least 7.0 is required"
        )
    block_size = min(attributes["MaxThreadsPerBlock"], RESIDENT_THREAD_COUNT)
    shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
    return DeviceProperties(device.id, attributes["MultiProcessorCount"], block_size, shared_bytes)


@translate_memory_errors()
def empty(shape: int | tuple[int, ...], dtype: Any = np.float64) -> DeviceArray:
    return import_cupy().empty(shape, dtype)


@translate_memory_errors()
def upload(array: NDArray[Any]) -> DeviceArray:
    """Copy `array` to a flat device array. Structured dtypes are copied as 64-bit words."""
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(np.uint64) if flat.dtype.names else flat
    cupy, chunk_size = import_cupy(), _UPLOAD_BYTES // flat.itemsize
    if flat.size <= chunk_size:
        return cupy.asarray(flat)
    device_array = cupy.empty(flat.size, flat.dtype)
    for start in range(0, flat.size, chunk_size):
        device_array[start : start + chunk_size] = cupy.asarray(flat[start : start + chunk_size])
    return device_array


def check_current_device(
    argument_name: str, array: DeviceArray, properties: DeviceProperties
) -> None:
    if array.device.id != properties.device_id:
        raise ValueError(
            f"{argument_name} is on GPU {array.device.id}, but the current GPU is "
            f"{properties.device_id}; make the call inside "
            f"`with cupy.cuda.Device({array.device.id}):`"
        )


@cache
def read_source_file(name: str) -> str:
    from importlib import resources  # Slow to import, and required only for GPU runs.

    return (resources.files(__package__) / "source" / name).read_text(encoding="utf-8")


class Kernel:
    """A kernel, which CuPy compiles with NVRTC and caches on disk."""

    def __init__(
        self, source: str, name: str, block_size: int, shared_bytes: int, is_cooperative: bool
    ) -> None:
        module = import_cupy().RawModule(
            code=source, options=NVRTC_OPTIONS, enable_cooperative_groups=is_cooperative
        )
        self._function = module.get_function(name)
        self._function.max_dynamic_shared_size_bytes = shared_bytes
        self._block_size, self._shared_bytes = block_size, shared_bytes

    def __call__(self, block_count: int, *args: DeviceArray | int | float) -> None:
        """Launch the kernel, passing each int as an i64 and each float as a double."""
        typed_args = tuple(
            np.int64(a) if isinstance(a, int) else np.float64(a) if isinstance(a, float) else a
            for a in args
        )
        self._function(
            (block_count,), (self._block_size,), typed_args, shared_mem=self._shared_bytes
        )
