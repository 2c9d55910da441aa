"""The cases of the step benchmark: experimental design, hyperparameters and data."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BETA = 0.1
RIDGE = 0.01  # The logistic objective adds RIDGE / 2 * |w|².
TEMPERATURE = 2.0  # The temperature of the KL-robust objective.
RISK_AVERSION = 0.5  # Mean-variance is RISK_AVERSION * variance - mean.
SHIFT_COUNT = 9  # The chain's inner levels, each h -> mean(h + noise).

IN_CACHE_BYTES, IN_CACHE_ROW_COUNT = 4 << 20, 2000
OUT_OF_CACHE_BYTES = 256 << 20

# The level count and the sampling stream count. A deterministic last level has no stream.
LEVEL_AND_STREAM_COUNTS = {
    "logistic": (1, 1),
    "kl-robust": (2, 1),
    "mean-variance": (2, 2),
    "semideviation": (3, 2),
    "chain": (SHIFT_COUNT + 1, SHIFT_COUNT + 1),
}

type Data = tuple[np.ndarray, ...]
type RunResult = tuple[np.ndarray, float]  # The last iterate and its exact objective.
# Takes the step count and optional row indices of shape (streams, steps + 1, batch).
type Runner = Callable[[int, np.ndarray | None], RunResult]


@dataclass(frozen=True)
class Case:
    objective: str
    d: int
    batch: int
    dtype: str
    in_cache: bool

    @property
    def name(self) -> str:
        cache_label = "in" if self.in_cache else "out"
        prefix = f"K{self.level_count}/{self.objective}/d{self.d}/b{self.batch}"
        return f"{prefix}/{self.dtype}/{cache_label}"

    @property
    def level_count(self) -> int:
        return LEVEL_AND_STREAM_COUNTS[self.objective][0]

    @property
    def stream_count(self) -> int:
        return LEVEL_AND_STREAM_COUNTS[self.objective][1]

    @property
    def is_on_simplex(self) -> bool:
        return self.objective in ("mean-variance", "semideviation")

    @property
    def n(self) -> int:
        """The row count of each dataset."""
        dataset_count = SHIFT_COUNT + 1 if self.objective == "chain" else 1
        row_bytes = dataset_count * self.d * np.dtype(self.dtype).itemsize
        if self.in_cache:
            return min(IN_CACHE_ROW_COUNT, IN_CACHE_BYTES // row_bytes)
        return OUT_OF_CACHE_BYTES // row_bytes

    @property
    def step(self) -> float:
        """A step size at which the final objective depends little on the sampled indices."""
        return (1e-3 / self.d if self.is_on_simplex else 2e-3) * self.batch**0.5

    @property
    def x0(self) -> np.ndarray:
        return np.full(self.d, 1 / self.d if self.is_on_simplex else 0.0)

    def count_sampled_rows(self, step_count: int) -> int:
        return (step_count + 1) * self.stream_count * self.batch

    def generate_data(self) -> Data:
        """Return (returns,), (features, labels) or (features, targets, noise by level)."""
        rng = np.random.default_rng(0)
        rows = rng.standard_normal((self.n, self.d), dtype=self.dtype)
        if self.is_on_simplex:
            market = rng.standard_normal((self.n, 1), dtype=self.dtype)
            rows += market
            rows += rng.uniform(0, 0.2, self.d).astype(self.dtype)
            return (rows,)
        rows *= self.d**-0.5
        targets = rows @ rng.standard_normal(self.d, dtype=self.dtype)
        targets += rng.standard_normal(self.n, dtype=self.dtype)
        if self.objective != "chain":
            return rows, np.where(targets > 0, 1, -1).astype(self.dtype)
        noise = rng.standard_normal((SHIFT_COUNT, self.n, self.d), dtype=self.dtype)
        noise *= 0.1
        return rows, targets, noise


def build_case_grid() -> list[Case]:
    """Return an orthogonal array of 32 cases.

    For any two of levels, d, batch, float type and cache, every pair of values occurs equally
    often. Each factor is a different parity of the five bits of the case index.
    """
    cases = []
    for depth_index, dimension_index, parity_bit in itertools.product(range(4), range(4), range(2)):
        two_level_objective = ("kl-robust", "mean-variance")[dimension_index & 1]
        cases.append(
            Case(
                objective=("logistic", two_level_objective, "semideviation", "chain")[depth_index],
                d=(6, 32, 128, 1024)[dimension_index],
                batch=(1, 16, 128, 1024)[dimension_index ^ depth_index ^ (parity_bit << 1)],
                dtype=("float64", "float32")[parity_bit ^ (depth_index & 1)],
                in_cache=not parity_bit ^ (dimension_index & 1) ^ (depth_index >> 1),
            )
        )
    return cases
