"""A stability study of the step benchmark's objectives, in storm_fast and in JAX."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import step_storm_fast
import storm_fast as sf
from step_cases import Case
from timing import Job, time_call, time_interleaved

SAMPLES_PER_ROW = 8


@dataclass(frozen=True)
class StabilityCase(Case):
    dtype: str = "float64"
    in_cache: bool = True
    seed_count: int = 1
    run_count: int = 256
    train_row_count: int = 2000
    min_step_count: int = 500

    @property
    def n(self) -> int:
        """The number of training rows plus replacement rows."""
        return self.train_row_count + self.run_count // self.seed_count

    @property
    def step_count(self) -> int:
        return max(self.min_step_count, SAMPLES_PER_ROW * self.train_row_count // self.batch)

    @property
    def name(self) -> str:
        shape = f"{self.run_count // self.seed_count}x{self.seed_count}"
        return f"K{self.level_count}/{self.objective}/d{self.d}/b{self.batch}/{self.dtype}/{shape}"

    def split_data(self):
        """Return the training data, the row indices to replace, and the replacement rows."""
        data, train_count = self.generate_data(), self.train_row_count
        train = [
            array[:, :train_count].copy() if array.ndim == 3 else array[:train_count]
            for array in data
        ]
        rows = np.random.default_rng(1).permutation(train_count)[: self.n - train_count]
        return train, rows, [array[train_count:] for array in data[:2]]


def build_storm_fast_factory(case: StabilityCase, **options) -> Callable[[], Job]:
    """Each job uses a new Problem, so that its time includes first-call compilation."""
    train, rows, fresh = case.split_data()
    datasets = [sf.Dataset(dict(zip("xy", train, strict=False)))]
    datasets += [sf.Dataset(x=noise) for noises in train[2:] for noise in noises]
    options = {
        "dataset": datasets[0],
        "fresh": sf.Dataset(dict(zip("xy", fresh, strict=False))),
        "rows": rows,
        "repeats": case.seed_count,
        "steps": case.step_count,
        "progress": False,
        **options,
    }

    def run_study(problem):
        return sf.stability(problem, step_storm_fast.build_method(case), **options).distances

    return lambda: functools.partial(
        run_study, sf.Problem(step_storm_fast.build_formula(case, datasets))
    )


def time_against_jax(case: StabilityCase, repeat_count: int, **options) -> tuple[float, float]:
    """Return the seconds of storm_fast and of the faster JAX layout, whose distances must match."""
    import stability_jax

    jax_jobs = stability_jax.build_jobs(case, *case.split_data(), case.step_count, case.seed_count)
    jax_job = min(jax_jobs, key=lambda job: (job(), time_call(job)[0])[1])
    times = time_interleaved(
        {"storm_fast": build_storm_fast_factory(case, **options), "jax": lambda: jax_job},
        repeat_count,
    )
    tolerance = 1e-9 if case.dtype == "float64" else 1e-4
    np.testing.assert_allclose(np.transpose(times["jax"][1]), times["storm_fast"][1], 0, tolerance)
    return times["storm_fast"][0], times["jax"][0]
