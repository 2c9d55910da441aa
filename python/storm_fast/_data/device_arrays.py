"""Access to GPU arrays. CuPy is imported on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A cupy.ndarray.
type DeviceArray = Any

# kDLCUDA and kDLCUDAManaged.
_DLPACK_CUDA_DEVICE_TYPES = (2, 13)


def is_on_gpu(source: object) -> bool:
    return _has_dlpack_cuda_device(source) or hasattr(source, "__cuda_array_interface__")


def _has_dlpack_cuda_device(source: Any) -> bool:
    if not hasattr(type(source), "__dlpack_device__"):
        return False
    try:
        return source.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICE_TYPES
    except (BufferError, TypeError, ValueError):
        # Sharded JAX arrays and Arrow arrays of booleans or with nulls have no DLPack form.
        return False


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            'device="cuda" needs CuPy. Install the extra that matches the CUDA version shown by '
            'nvidia-smi: pip install ".[cuda12]" or ".[cuda13]" in the project root'
        ) from error
    return cupy


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Re-raise CuPy's `OutOfMemoryError` as a RuntimeError."""
    cupy = import_cupy()
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise RuntimeError(
            f"out of GPU memory. {error} Free device memory, or store the data as float32"
        ) from error


def as_cupy(name: str, source: Any) -> DeviceArray:
    """Return a zero-copy view of a GPU array. `name` identifies it in error messages."""
    cupy = import_cupy()
    if isinstance(source, cupy.ndarray):
        return source
    if _has_dlpack_cuda_device(source):
        # DLPack orders CuPy's current stream after the producer's.
        try:
            return cupy.from_dlpack(source)
        except BufferError as error:
            raise ValueError(f"{name} cannot be imported through DLPack: {error}") from error
    with translate_memory_errors():
        array = cupy.asarray(source)
    # `cupy.asarray` silently copies an array from another GPU.
    if array.size and get_address(array) != source.__cuda_array_interface__["data"][0]:
        raise ValueError(
            f"{name} is not on the current GPU; make the call inside "
            "`with cupy.cuda.Device(device_id):` for the GPU that stores it"
        )
    return array


def to_host(name: str, source: Any) -> Any:
    """Return a NumPy copy of a GPU array, and any other `source` unchanged."""
    if not is_on_gpu(source):
        return source
    array = as_cupy(name, source)
    array.device.synchronize()
    return array.get()


def get_address(array: DeviceArray | None) -> int:
    return 0 if array is None else int(array.data.ptr)
