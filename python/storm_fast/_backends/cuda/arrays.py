"""`storm_fast.kernels` for device arrays."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ..._data.device_arrays import (
    DeviceArray,
    as_cupy,
    get_address,
    import_cupy,
    is_on_gpu,
    translate_memory_errors,
)
from ..._ir.graph import MAX_ELEMENT_COUNT
from ..._ir.variables import SupportsResolve
from ..._utils.validation import check_unmasked, check_update_source, check_update_target
from ..extension import core
from . import structs
from .device import DeviceProperties, Kernel, get_device_properties, read_source_file, upload
from .domains import generate_prox_calls
from .statements import ConstantPool

# From this size on, the parallelism of a grid launch outweighs the cost of its barriers.
_MIN_GRID_PROJECTION_SIZE = 1 << 15


def update_momentum(v: DeviceArray, new: Any, old: Any, beta: float) -> None:
    target = _validate_target("v", v)
    with target.device, translate_memory_errors():
        contiguous = import_cupy().ascontiguousarray(target)
        sources = (
            _validate_source("new", new, target, contiguous),
            _validate_source("old", old, target, contiguous),
        )
        if contiguous.size:
            properties = get_device_properties()
            kernel = _compile_momentum_kernel(
                properties, *(array.dtype.itemsize for array in (contiguous, *sources))
            )
            kernel(
                math.ceil(contiguous.size / properties.max_block_size),
                contiguous,
                *sources,
                1 - beta,
                contiguous.size,
            )
            _copy_back(target, contiguous)
            _synchronize_if_imported(v, new, old)


def project(x: DeviceArray, domain: SupportsResolve) -> None:
    target = _validate_target("x", x)
    if not 0 < target.size <= MAX_ELEMENT_COUNT:
        raise ValueError(
            f"x must have from 1 to {MAX_ELEMENT_COUNT:,} elements, but has shape {target.shape}"
        )
    with target.device, translate_memory_errors():
        kernel, block_count, constants = _compile_projection_kernel(
            get_device_properties(), domain, target.shape
        )
        contiguous = import_cupy().ascontiguousarray(target, np.float64)
        grid_memory = import_cupy().zeros(structs.get_grid_memory_size(block_count), np.uint64)
        kernel(block_count, contiguous, contiguous.size, constants, grid_memory)
        _copy_back(target, contiguous)
        _synchronize_if_imported(x)


def _validate_target(name: str, array: DeviceArray) -> DeviceArray:
    target = as_cupy(name, array)
    # CuPy discards the read-only flag of an imported array.
    is_read_only = getattr(array, "__cuda_array_interface__", {"data": (0, False)})["data"][1]
    check_update_target(name, target, is_writable=not is_read_only)
    return target


def _validate_source(
    name: str, values: Any, target: DeviceArray, contiguous: DeviceArray
) -> DeviceArray:
    """Return `values` as a contiguous float array that does not partially overlap `contiguous`."""
    check_unmasked(name, values)
    array = import_cupy().asarray(as_cupy(name, values) if is_on_gpu(values) else values)
    check_update_source(name, array, target)
    array = import_cupy().ascontiguousarray(
        array, np.float32 if array.dtype == "f4" else np.float64
    )
    (start, end), (target_start, target_end) = (
        (get_address(a), get_address(a) + a.nbytes) for a in (array, contiguous)
    )
    has_overlap = (
        start < target_end and target_start < end and (start, end) != (target_start, target_end)
    )
    return array.copy() if has_overlap else array


def _copy_back(target: DeviceArray, contiguous: DeviceArray) -> None:
    if get_address(contiguous) != get_address(target):
        target[...] = contiguous.reshape(target.shape)


def _synchronize_if_imported(*operands: Any) -> None:
    """Wait for the kernel, since another library's streams are not ordered after CuPy's."""
    cupy = import_cupy()
    if any(not isinstance(array, cupy.ndarray) and is_on_gpu(array) for array in operands):
        cupy.cuda.get_current_stream().synchronize()


@cache
def _compile_momentum_kernel(properties: DeviceProperties, *itemsizes: int) -> Kernel:
    types = zip(("Estimate", "NewValue", "OldValue"), itemsizes, strict=True)
    lines = [
        f"constexpr int BLOCK_SIZE = {properties.max_block_size};",
        *(f"using {name} = {'float' if size == 4 else 'double'};" for name, size in types),
        read_source_file("momentum.cu"),
    ]
    return Kernel("\n".join(lines), "momentum", properties.max_block_size, 0, is_cooperative=False)


@lru_cache(maxsize=16)
def _compile_projection_kernel(
    properties: DeviceProperties, domain: SupportsResolve, shape: tuple[int, ...]
) -> tuple[Kernel, int, DeviceArray]:
    is_cooperative = math.prod(shape) >= _MIN_GRID_PROJECTION_SIZE
    pool = ConstantPool(0, np.float64)
    calls = generate_prox_calls(
        "x",
        "size",
        domain.resolve(shape),
        np.zeros(0),
        lambda values: f"constants + {pool.add(values)}",
    )
    lines = [
        f"constexpr int BLOCK_SIZE = {properties.max_block_size};",
        f"constexpr bool RUN_GROUP_IS_GRID = {str(is_cooperative).lower()};",
        read_source_file("thread_groups.cuh"),
        core.generate_cuda_prelude(),
        read_source_file("prox.cuh"),
        "using RunGroup = GroupSelector<RUN_GROUP_IS_GRID>::Threads;",
        "INLINE void project_onto_domain(double* x, int size, const double* constants,",
        "                                double step = 0.0) {",
        *calls,
        "}",
        read_source_file("project.cu"),
    ]
    shared_bytes = structs.get_sync_state_bytes(properties.max_block_size)
    kernel = Kernel(
        "\n".join(lines),
        "project",
        properties.max_block_size,
        shared_bytes,
        is_cooperative=is_cooperative,
    )
    return kernel, properties.multiprocessor_count if is_cooperative else 1, upload(pool.to_array())
