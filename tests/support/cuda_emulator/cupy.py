"""Emulates the subset of CuPy that storm_fast uses, and rejects calls that are invalid on a GPU."""

import weakref
from types import SimpleNamespace

import numpy as np

from . import host, nvrtc

# The emulated GPU is small to keep tests fast. Tests modify it, and inspect the three logs.
hardware = SimpleNamespace()
launches, sources, transfers = [], [], []
# Functions that emulate work queued on another stream. A device synchronization runs them.
pending_writes = []

_DEFAULT_SHARED_BYTES = 48 << 10
_ALIGNMENT = 256
_DLPACK_CUDA, _LEGACY_DEFAULT_STREAM = 2, 1


def reset():
    vars(hardware).update(
        multiprocessor_count=3,
        max_block_size=64,
        shared_bytes=64 << 10,
        free_bytes=1 << 27,
        capability="90",
        device_count=1,
        current_device=0,
    )
    for log in (launches, sources, transfers, pending_writes):
        log.clear()


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class KernelFault(AssertionError):
    """A data race, an invalid or uninitialised memory access, or a barrier error."""


class Device:
    def __init__(self, device_id=None):
        if not hardware.device_count:
            raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        self.id = hardware.current_device if device_id is None else device_id
        self.compute_capability, self._previous_devices = hardware.capability, []
        self.attributes = {
            "MaxThreadsPerBlock": hardware.max_block_size,
            "MaxSharedMemoryPerBlockOptin": hardware.shared_bytes,
            "MultiProcessorCount": hardware.multiprocessor_count,
        }

    def use(self):
        assert self.id < hardware.device_count
        hardware.current_device = self.id

    def synchronize(self):
        while pending_writes:
            pending_writes.pop(0)()

    def __enter__(self):
        self._previous_devices.append(hardware.current_device)
        self.use()
        return self

    def __exit__(self, *_):
        hardware.current_device = self._previous_devices.pop()


cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda: SimpleNamespace(
        synchronize=lambda: transfers.append(("synchronize", 0))
    ),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
)


class ndarray:
    """A device array. As in CuPy, it neither converts to nor operates with NumPy arrays."""

    __array_ufunc__ = None

    def __init__(self, view, device=None):
        self._view, self.device = view, device or Device()
        self.shape, self.dtype, self.size, self.ndim = view.shape, view.dtype, view.size, view.ndim
        self.data = SimpleNamespace(ptr=view.ctypes.data if view.size else 0)
        self.nbytes = view.nbytes
        self.flags = SimpleNamespace(c_contiguous=view.flags.c_contiguous)
        self.__cuda_array_interface__ = view.__array_interface__

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None):
        return self

    def __len__(self):
        return len(self._view)

    def __reduce__(self):
        return asarray, (self.get(),)

    def __getitem__(self, key):
        return self._wrap_result(self._view[_unwrap(key)])

    def __setitem__(self, key, values):
        self._view[_unwrap(key)] = _unwrap(values)
        part = self._view[key]
        if part.size and part.flags.c_contiguous:
            host.load_runtime().emulator_track_initialization(part.ctypes.data, part.nbytes, True)

    def _wrap_result(self, result):
        is_view = isinstance(result, np.ndarray) and np.may_share_memory(result, self._view)
        return ndarray(result, self.device) if is_view else _copy_to_device(result)

    def _read(self):
        view = self._view
        is_checkable = view.size and view.flags.c_contiguous
        if is_checkable and not host.load_runtime().emulator_track_initialization(
            view.ctypes.data, view.nbytes, False
        ):
            raise KernelFault("the host read uninitialised device memory")
        return view

    def get(self):
        transfers.append(("device_to_host", self._view.nbytes))
        return self._read().copy()

    def reshape(self, *shape):
        return self._wrap_result(self._view.reshape(*shape))

    @property
    def T(self):
        return ndarray(self._view.T, self.device)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value._read() if isinstance(value, ndarray) else value


def _wrap_operation(function):
    return lambda *args, **options: _copy_to_device(function(*map(_unwrap, args), **options))


for _name in (
    "all",
    "argmin",
    "astype",
    "copy",
    "max",
    "min",
    "sum",
    "__sub__",
    "__mul__",
    "__matmul__",
):
    setattr(ndarray, _name, _wrap_operation(getattr(np.ndarray, _name)))
isfinite, sqrt = _wrap_operation(np.isfinite), _wrap_operation(np.sqrt)


def empty(shape, dtype=float):
    dtype = np.dtype(dtype)
    assert dtype.kind in "biuf", f"CuPy does not support {dtype}"
    size = int(np.prod(shape)) * dtype.itemsize
    if size > hardware.free_bytes:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
    memory = np.full(size + 2 * _ALIGNMENT, 255, np.uint8)
    padding = -memory.ctypes.data % _ALIGNMENT
    host.load_runtime().emulator_allocate(memory.ctypes.data + padding, size)
    weakref.finalize(memory, host.load_runtime().emulator_release, memory.ctypes.data + padding)
    return ndarray(memory[padding : padding + size].view(dtype).reshape(shape))


def _copy_to_device(values):
    values = np.asarray(values)
    array = empty(values.shape, values.dtype)
    array._view[...] = values
    host.load_runtime().emulator_track_initialization(array.data.ptr, values.nbytes, True)
    return array


def asarray(source):
    if hasattr(source, "__cuda_array_interface__"):
        # Tests emulate a third-party array with an object whose `array` attribute is an ndarray.
        array = getattr(source, "array", source)
        return (
            array if array.device.id == hardware.current_device else _copy_to_device(array._read())
        )
    transfers.append(("host_to_device", np.asarray(source).nbytes))
    return _copy_to_device(source)


def from_dlpack(source):
    assert source.__dlpack_device__()[0] == _DLPACK_CUDA
    return source.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)


def ascontiguousarray(array, dtype=None):
    assert isinstance(array, ndarray)
    if array.flags.c_contiguous and array.dtype == (dtype or array.dtype):
        return array
    return _copy_to_device(np.ascontiguousarray(array._read(), dtype))


def zeros(shape, dtype=float):
    return _copy_to_device(np.zeros(shape, dtype))


class RawModule:
    def __init__(self, *, code, options=(), enable_cooperative_groups=False):
        assert type(code) is str and type(options) is tuple and "#include" not in code
        self._code, self._options, self._is_cooperative = code, options, enable_cooperative_groups

    def get_function(self, name):
        nvrtc.check_source(self._code, self._options)
        sources.append((self._code, self._options))
        return RawKernel(self._code, name, self._is_cooperative)


class RawKernel:
    def __init__(self, code, name, is_cooperative):
        self._code, self._name, self._is_cooperative = code, name, is_cooperative
        self.max_dynamic_shared_size_bytes = _DEFAULT_SHARED_BYTES

    def __call__(self, grid, block, args, *, shared_mem=0):
        library = host.load_kernel(self._code, self._name)
        assert (type(grid), type(block), type(args)) == (tuple,) * 3
        (block_count,), (block_size,) = grid, block
        assert block_count >= 1 and (
            block_count <= hardware.multiprocessor_count or not self._is_cooperative
        )
        assert block_size == library.get_block_size() <= hardware.max_block_size
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert max(shared_mem, self.max_dynamic_shared_size_bytes) <= hardware.shared_bytes
        signature = library.get_signature().decode()
        codes, kinds = signature[: len(signature) // 2], signature[len(signature) // 2 :]
        words = np.array(
            [_encode_argument(*arg) for arg in zip(args, codes, kinds, strict=True)], np.uint64
        )
        launches.append((self._name, block_count, block_size))
        failure = host.load_runtime().emulator_launch(
            library.invoke_kernel,
            words.ctypes.data,
            len(args),
            block_count,
            block_size,
            shared_mem,
            self._is_cooperative,
        )
        if failure:
            raise KernelFault(f"{self._name}: {failure.decode()}")


def _encode_argument(arg, code, kind):
    """Check the type of `arg` and return its bits. CuPy itself passes arguments unchecked."""
    assert isinstance(arg, ndarray if kind == "*" else np.generic), f"{arg!r} for {code}{kind}"
    assert arg.dtype == np.dtype(code), f"{arg.dtype} for {np.dtype(code)}"
    if kind != "*":
        return int(arg.view(np.uint64))
    assert arg.flags.c_contiguous, "kernels ignore strides"
    assert arg.device.id == hardware.current_device, "the array is on another GPU"
    return arg.data.ptr


reset()
