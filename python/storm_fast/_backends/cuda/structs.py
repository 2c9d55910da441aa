"""NumPy dtypes for the structs of source/frame.cuh and source/run.cu. Every member is 8 bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .device import WARP_SIZE

SCHEDULE_KINDS = ("constant", "power", "sequence", "adaptive")
OUTPUT_KINDS = {"last": 0, "average": 1, "weighted": 1, "uniform": 2}

_POINTER = "u8"
_MAX_REDUCED_COUNT = 3

SCHEDULE = np.dtype(
    [("kind", "i8"), ("parameters", "f8", 3), ("sequence", _POINTER), ("length", "i8")]
)
JOB = np.dtype(
    [
        ("seed", "u8"),
        ("step", SCHEDULE),
        ("beta", SCHEDULE),
        ("batch", SCHEDULE),
        ("refresh_batch_sizes", "i8", 2),
        ("split_batch_sizes", "i8", 2),
        ("period", "u8"),
        ("radius", "f8"),
        ("output", "i8"),
        ("mu", "f8"),
        ("constants", _POINTER),
        ("data", _POINTER),
        ("replaced_row", "i8"),
        ("fresh_row", "i8"),
    ]
)
STREAM = np.dtype(
    [
        ("level", "i8"),
        ("row_count", "i8"),
        *(
            (name, _POINTER)
            for name in ("weights", "cumulative_weights", "replay_indices", "replay_offsets")
        ),
    ]
)
LAUNCH_DATA = np.dtype(
    [(name, _POINTER) for name in ("jobs", "tables", "run_group_memory", "block_memory", "grid")]
)
# `counts` and `sums` have the layouts of `RunCounts` and `RunAccumulators`.
STEP_STATE = np.dtype([("counts", "u8", 6), ("sums", "f8", 3), ("diverged_level", "i8")])


def create_run_data_dtype(field_count: int, stream_count: int) -> np.dtype[Any]:
    pointers = [(name, _POINTER, (max(field_count, 1),)) for name in ("columns", "fresh_columns")]
    return np.dtype([*pointers, ("streams", STREAM, (max(stream_count, 1),))])


def get_sync_state_bytes(block_size: int) -> int:
    return 8 * (2 + block_size // WARP_SIZE * _MAX_REDUCED_COUNT)


def get_frame_bytes(block_size: int, field_count: int, stream_count: int, level_count: int) -> int:
    struct_bytes = (
        LAUNCH_DATA.itemsize
        + JOB.itemsize
        + create_run_data_dtype(field_count, stream_count).itemsize
    )
    return (
        get_sync_state_bytes(block_size) + struct_bytes + 8 * (max(stream_count, 1) + level_count)
    )


def get_grid_memory_size(block_count: int) -> int:
    """Return the size of a `GridMemory` in 64-bit words."""
    return 16 + _MAX_REDUCED_COUNT * block_count
