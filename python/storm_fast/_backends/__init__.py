"""Devices that execute a compiled objective, behind the `Backend` protocol."""

from __future__ import annotations

from collections.abc import Sequence

from .._data.device_rows import DeviceRows
from .._data.table import Table
from .._ir.program import Program
from .cpu import CPU_BACKEND
from .protocol import Backend


def get_backend(device: str) -> Backend:
    """Return the backend named `device`. The CUDA backend is imported on first use."""
    if not isinstance(device, str) or device not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}')
    if device == CPU_BACKEND.name:
        return CPU_BACKEND
    from .cuda.backend import CUDA_BACKEND

    return CUDA_BACKEND


def infer_backend(program: Program, tables: Sequence[Table]) -> Backend:
    """Return the CUDA backend if `program` reads a column in GPU memory, else the CPU backend."""
    for field in program.fields:
        if isinstance(tables[field.dataset].columns[field.name].values, DeviceRows):
            return get_backend("cuda")
    return CPU_BACKEND
