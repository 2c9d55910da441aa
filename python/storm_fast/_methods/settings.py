"""The settings of a run, in the form that every backend accepts."""

from __future__ import annotations

from typing import NamedTuple

from .._utils.types import Floats, Ints

MAX_STEP_COUNT = 2**53
MAX_SEED = 2**64 - 1
ALL_ROWS = 0

# A schedule's kind ("constant", "sequence", "power" or "adaptive") and its parameters.
type EncodedSchedule = tuple[str, Floats]
# The concatenated row indices of one stream, and the offset of each step's batch.
type IndexSequence = tuple[Ints, Ints]


class EngineSettings(NamedTuple):
    """The extension reads these fields by name."""

    method_name: str
    step_size: EncodedSchedule
    beta: EncodedSchedule
    batch_size: EncodedSchedule
    # ALL_ROWS, or the size of a sample.
    initial_batch_size: int
    radius: float | None
    period: int
    refresh_batch_sizes: tuple[int, int, int] | None
    seed: int
    # Per stream: explicit row indices, which replace random sampling.
    index_sequences: list[IndexSequence] | None
    output: str
    mu: float
    # The step at which execution switches to the JIT, at small batch sizes.
    jit_threshold: int
