"""Compiles CUDA source with g++ for execution on runtime.cpp."""

import ctypes
import hashlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path

_SOURCE_DIRECTORY = Path(__file__).parent
# Compiled kernels are cached across test runs, keyed by a hash of their source and flags.
_CACHE_DIRECTORY = _SOURCE_DIRECTORY.parents[2] / "target" / "cuda-emulator"
_INSTRUMENTATION_FLAGS = (
    "-fsanitize=thread",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
    "-Og",
    "-Werror=return-type",
)


def _build_library(source, options, mode):
    options = ("-std=c++17", "-fPIC", "-U_FORTIFY_SOURCE", *options)
    path = (
        _CACHE_DIRECTORY / f"{hashlib.sha256(repr((source, options)).encode()).hexdigest()[:32]}.so"
    )
    if not path.exists():
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE_DIRECTORY) as build_directory:
            Path(build_directory, "code.cpp").write_text(source)
            # Link separately, so that the ThreadSanitizer runtime is not linked in.
            for command in ([*options, "-c", "code.cpp"], ["-shared", "code.o", "-o", "code.so"]):
                process = subprocess.run(
                    ["g++", *command], cwd=build_directory, capture_output=True, text=True
                )
                assert process.returncode == 0, process.stderr[:4000]
            Path(build_directory, "code.so").replace(path)
    # PyDLL calls hold the GIL, which serializes access to the non-thread-safe runtime.
    return ctypes.PyDLL(str(path), mode)


@cache
def load_runtime():
    # RTLD_GLOBAL lets kernels resolve the runtime's symbols, which no other library defines.
    library = _build_library(
        (_SOURCE_DIRECTORY / "runtime.cpp").read_text(), ["-O2"], ctypes.RTLD_GLOBAL
    )
    size, unsigned, pointer = ctypes.c_size_t, ctypes.c_uint, ctypes.c_void_p
    library.emulator_allocate.argtypes, library.emulator_release.argtypes = (size, size), (size,)
    library.emulator_track_initialization.argtypes = (size, size, ctypes.c_bool)
    library.emulator_track_initialization.restype = ctypes.c_bool
    library.emulator_launch.argtypes = (
        pointer,
        pointer,
        unsigned,
        unsigned,
        unsigned,
        size,
        ctypes.c_bool,
    )
    library.emulator_launch.restype = ctypes.c_char_p
    return library


@cache
def load_kernel(source, name):
    load_runtime()
    header = (_SOURCE_DIRECTORY / "cuda.h").read_text()
    full_source = f"{header}\n#line 1\n{source}\nEMULATOR_KERNEL({name})\n"
    library = _build_library(full_source, _INSTRUMENTATION_FLAGS, ctypes.RTLD_LOCAL)
    library.get_signature.restype = ctypes.c_char_p
    return library
