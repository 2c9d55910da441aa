"""A progress bar that imports tqdm only when it is first displayed."""

from __future__ import annotations

import sys
import time
from typing import Any, Self

_DISPLAY_DELAY_SECONDS = 1.0


class ProgressBar:
    """With `enabled=None`, it appears after one second, and only in a terminal or a notebook."""

    def __init__(self, enabled: bool | None, total: int | None, unit: str = "step") -> None:
        self._enabled, self._total, self._unit = enabled, total, unit
        self._display_time = time.perf_counter() + (0 if enabled else _DISPLAY_DELAY_SECONDS)
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def update(self, completed_count: int) -> None:
        if self._bar is not None:
            self._bar.update(completed_count - self._bar.n)
        elif self._enabled is not False and time.perf_counter() >= self._display_time:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                total=self._total,
                initial=completed_count,
                unit=self._unit,
                unit_scale=True,
                # None disables the bar unless stderr is a terminal.
                disable=False if self._enabled or "ipykernel" in sys.modules else None,
            )

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
