"""SIMD levels as test parameters, so that an unsupported level is reported as a skip."""

import platform

import pytest
from storm_fast import _core

AVAILABLE_LEVELS = _core.detect_simd_levels()
IS_X86_64 = platform.machine().lower() in ("x86_64", "amd64")
SIMD_LEVELS = [
    pytest.param(
        level,
        marks=pytest.mark.skipif(
            level not in AVAILABLE_LEVELS,
            reason=f"{level} is unsupported here, so no test runs its kernels or JIT code",
        ),
    )
    for level in (["avx512", "avx2", "baseline"] if IS_X86_64 else AVAILABLE_LEVELS)
]
