"""The base class of study results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from .._utils.formatting import format_count
from .._utils.types import Ints
from .intervals import Estimate

if TYPE_CHECKING:
    import pandas


class StudyMetadata(NamedTuple):
    """The fields of `Study`, in constructor order."""

    seeds: tuple[int, ...]
    steps: Ints
    confidence: float
    success: bool
    message: str

    def with_divergences(self, descriptions: Iterable[str | None]) -> Self:
        """Report the runs that have a description from `BatchRunner.describe_divergences`."""
        if not (diverged := [*filter(None, descriptions)]):
            return self
        count = format_count(len(diverged), "run")
        note = f"{diverged[0]} In total {count} diverged; try a smaller step."
        return self._replace(success=False).with_note(note)

    def with_note(self, note: str) -> Self:
        return self._replace(message=f"{self.message} {note}")


@dataclass(frozen=True, eq=False, repr=False)
class Study(ABC):
    """The fields and methods common to all study results.

    Attributes
    ----------
    seeds
        The seed of each completed repeat.
    steps
        The recorded steps.
    confidence
        The confidence level of the intervals.
    success
        Whether every run completed, and none ended far above its start.
    message
        A description of the runs and of any early termination.
    """

    seeds: tuple[int, ...]
    steps: Ints
    confidence: float
    success: bool
    message: str

    @abstractmethod
    def summary(self) -> dict[str, Estimate]:
        """Return the main estimates at the last step, by name."""

    @abstractmethod
    def _build_columns(self) -> dict[str, Any]:
        """Return the columns of `to_frame`, as arrays that broadcast to one shape."""

    def to_frame(self) -> pandas.DataFrame:
        """Return the measurements as a pandas DataFrame in long format."""
        import pandas

        columns = self._build_columns()
        arrays = np.broadcast_arrays(*columns.values())
        return pandas.DataFrame(
            {name: array.flatten() for name, array in zip(columns, arrays, strict=True)}
        )

    def _build_index_columns(self) -> dict[str, Any]:
        return {"seed": np.array(self.seeds)[:, None], "step": self.steps}

    def __repr__(self) -> str:
        header = f"{type(self).__name__}, with {100 * self.confidence:g}% intervals"
        lines = [f"  {name}: {estimate!r}" for name, estimate in self.summary().items()]
        return "\n".join([header, *lines, f"  {self.message}"])
