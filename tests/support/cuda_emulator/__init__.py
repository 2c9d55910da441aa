"""Runs the GPU tests on the host. With STORM_FAST_REAL_GPU=1 they use CuPy and a real GPU."""

import os
import shutil
import sys
from functools import cache

import pytest

from . import cupy as emulator
from . import nvrtc

__all__ = ["REAL_GPU", "emulator", "find_skip_reason", "requires_emulator", "requires_real_gpu"]

REAL_GPU = os.environ.get("STORM_FAST_REAL_GPU") == "1"
requires_emulator = pytest.mark.skipif(REAL_GPU, reason="inspects or configures the CUDA emulator")
requires_real_gpu = pytest.mark.skipif(not REAL_GPU, reason="requires STORM_FAST_REAL_GPU=1")


@cache
def find_skip_reason():
    """Return why the GPU tests cannot run on this machine, or None if they can."""
    if REAL_GPU:
        return None
    if sys.platform != "linux":
        return f"the CUDA emulator requires Linux, but the platform is {sys.platform}"
    if shutil.which("g++") is None:
        return "the CUDA emulator requires g++, which is not on PATH"
    if nvrtc.find_distribution() is None:
        return "the GPU tests require NVRTC; install the test extra"
    return None
