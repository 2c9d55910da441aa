"""Compiles CUDA source to machine code with NVRTC, which requires no GPU."""

import ctypes
from functools import cache
from importlib import metadata

# The flags that CuPy adds to the options of a `RawModule`, other than include directories.
_CUPY_FLAGS = ("-ftz=true", "--device-as-default-execution-space")


def find_distribution():
    """Return the installed NVRTC wheel, or None."""
    # The wheel for CUDA 13 has no suffix.
    names = ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc")
    wheels = [wheel for name in names for wheel in metadata.distributions(name=name)]
    return wheels[0] if wheels else None


@cache
def _load_library():
    wheel = find_distribution()
    files = {file.name: str(file.locate()) for file in wheel.files if ".alt." not in file.name}
    ctypes.CDLL(next(files[name] for name in files if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(next(files[name] for name in files if name.startswith("libnvrtc.so")))


def get_flags(architecture, options):
    return [*options, *_CUPY_FLAGS, f"-arch=sm_{architecture}"]


@cache
def check_source(source, options):
    """Fail the test on a syntax or type error. This is 10 to 40 times faster than compilation."""
    _run_compiler(source, [*get_flags(90, options), "--fdevice-syntax-only"])


def compile_source(architecture, source, options):
    """Compile to machine code, and return the log, which includes register usage."""
    return _run_compiler(source, [*get_flags(architecture, options), "--ptxas-options=-v"])


def _run_compiler(source, flags):
    nvrtc, program, size = _load_library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    encoded_flags = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
    status = nvrtc.nvrtcCompileProgram(program, len(flags), encoded_flags)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not status, log.value.decode()[:4000]
    return log.value.decode()
