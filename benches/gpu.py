"""Run the GPU tests, then benchmark the CUDA backend against memory bandwidth and JAX.

Requires storm_fast with a CUDA extra, pytest-xdist, and JAX with CUDA. Times are medians, and each
run and study uses a new Problem. Compilation time is excluded for both JAX and NVRTC. A failed test
or an incorrect result exits with an error.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import step_storm_fast
import storm_fast as sf
from stability_cases import StabilityCase, time_against_jax
from step_cases import Case, Data
from timing import format_table_row, time_interleaved

ROOT = Path(__file__).resolve().parent.parent
# Each process has a CUDA context, which occupies about 0.5 GB of GPU memory.
MAX_TEST_PROCESS_COUNT = 8


@dataclass(frozen=True)
class SizedCase(Case):
    in_cache: bool = False
    data_bytes: int = 256 << 20

    @property
    def n(self) -> int:
        return self.data_bytes // (self.d * np.dtype(self.dtype).itemsize)


class BenchmarkConfig(NamedTuple):
    studies: list[StabilityCase]
    runs: list[SizedCase]
    steps: int
    # The rows of these cases are tiled `copy_count` times, to exceed the GPU's cache.
    passes: list[SizedCase]
    copy_count: int
    repeat_count: int


FULL_CONFIG = BenchmarkConfig(
    studies=[
        StabilityCase("logistic", 20, 32, run_count=4096, train_row_count=8192),
        StabilityCase("kl-robust", 20, 32, run_count=4096, train_row_count=8192),
        StabilityCase("semideviation", 10, 32, run_count=4096, train_row_count=8192),
    ],
    runs=[
        SizedCase("logistic", 128, 16384, "float32"),
        SizedCase("kl-robust", 1024, 4096, "float64"),
        SizedCase("semideviation", 128, 16384, "float64"),
    ],
    steps=2000,
    passes=[
        SizedCase("logistic", 128, 1, "float32"),
        SizedCase("kl-robust", 1024, 1, "float64"),
        SizedCase("semideviation", 32, 1, "float64"),
    ],
    copy_count=16,
    repeat_count=5,
)
EMULATOR_CONFIG = BenchmarkConfig(
    studies=[
        replace(case, run_count=4, train_row_count=16, min_step_count=1)
        for case in FULL_CONFIG.studies
    ],
    runs=[replace(case, batch=64, data_bytes=1 << 16) for case in FULL_CONFIG.runs],
    steps=2,
    passes=[replace(case, data_bytes=1 << 16) for case in FULL_CONFIG.passes],
    copy_count=2,
    repeat_count=1,
)

# (case name, storm_fast seconds, baseline seconds)
Comparison = tuple[str, float, float]


def run_tests(use_real_gpu: bool) -> bool:
    """Run the tests in parallel, since compilation dominates, and return whether all pass."""
    # Warnings from the installed CuPy or driver must not fail the tests.
    options = ["-q", "-W", "default", "-n", "auto", f"--maxprocesses={MAX_TEST_PROCESS_COUNT}"]
    environment = {**os.environ, "STORM_FAST_REAL_GPU": str(int(use_real_gpu))}
    # Other test modules import libraries that a GPU host may lack.
    paths = [path for path in ROOT.glob("tests/*/test_*.py") if b"cupy" in path.read_bytes()]
    command = [sys.executable, "-m", "pytest", *options, "-m", "gpu", *sorted(paths)]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def build_problem(case: Case, columns: Data) -> sf.Problem:
    return sf.Problem(
        step_storm_fast.build_formula(case, [sf.Dataset(dict(zip("xy", columns, strict=False)))])
    )


def time_studies(config: BenchmarkConfig) -> Iterator[Comparison]:
    for study in config.studies:
        yield study.name, *time_against_jax(study, config.repeat_count, device="cuda")


def time_single_runs(config: BenchmarkConfig, cupy: Any) -> Iterator[Comparison]:
    import step_jax

    def run_case(case: Case, problem: sf.Problem, steps: int, **options: Any) -> tuple[Any, float]:
        result = sf.minimize(
            problem, step_storm_fast.build_method(case), steps=steps, progress=False, **options
        )
        return result.x, result.fun

    def prepare_job(case: Case, columns: Data) -> Any:
        return functools.partial(run_case, case, build_problem(case, columns), config.steps)

    for case in config.runs:
        data = case.generate_data()
        # The JAX variant that generates row indices on the device, as storm_fast does.
        jax_runner, columns = step_jax.build_runners(case, data)[0], tuple(map(cupy.asarray, data))
        indices = np.random.default_rng(0).integers(case.n, size=(case.stream_count, 4, case.batch))
        actual = run_case(case, build_problem(case, columns), 3, indices=list(indices))
        tolerance = 1e-9 if case.dtype == "float64" else 1e-3
        np.testing.assert_allclose(
            np.hstack(actual), np.hstack(jax_runner(3, indices)), 0, tolerance
        )
        job = functools.partial(jax_runner, config.steps, None)
        job()
        job_factories = {
            "storm_fast": functools.partial(prepare_job, case, columns),
            "jax": lambda j=job: j,
        }
        times = time_interleaved(job_factories, config.repeat_count)
        yield case.name, times["storm_fast"][0], times["jax"][0]


def measure_median_seconds(job: Any, repeat_count: int) -> float:
    job()
    return time_interleaved({"job": lambda: job}, 4 * repeat_count)["job"][0]


def measure_bandwidth(config: BenchmarkConfig, cupy: Any) -> float:
    """Return the higher throughput of a sum and of a copy, in bytes per second."""
    source, target = (
        cupy.zeros(config.copy_count * config.passes[0].data_bytes // 16) for _ in range(2)
    )

    def copy_array() -> None:
        target[...] = source
        target[:1].get()

    read_seconds = measure_median_seconds(lambda: source.sum().get(), config.repeat_count)
    return float(
        source.nbytes
        / min(read_seconds, measure_median_seconds(copy_array, config.repeat_count) / 2)
    )


def tile_on_device(array: np.ndarray, copy_count: int, cupy: Any) -> Any:
    tiled = cupy.empty((copy_count, *array.shape), array.dtype)
    tiled[...] = cupy.asarray(array)
    return tiled.reshape(-1, *array.shape[1:])


def time_full_batch_passes(config: BenchmarkConfig, cupy: Any) -> Iterator[Comparison]:
    def time_pass(case: Case) -> Comparison:
        data, x = case.generate_data(), np.abs(np.sin(np.arange(case.d))) / case.d
        problem = build_problem(
            case, tuple(tile_on_device(column, config.copy_count, cupy) for column in data)
        )
        job = functools.partial(problem.value_and_gradient, x)
        expected = build_problem(case, data).value_and_gradient(x)
        np.testing.assert_allclose(np.hstack(job()), np.hstack(expected), 1e-9, 1e-11)
        # Each level reads the rows once.
        bytes_read = case.stream_count * config.copy_count * sum(column.nbytes for column in data)
        name = f"K{case.level_count}/{case.objective}/d{case.d}/{case.dtype}"
        return name, measure_median_seconds(job, config.repeat_count), bytes_read / bytes_per_second

    bytes_per_second = measure_bandwidth(config, cupy)
    yield from map(time_pass, config.passes)
    print(f"\nMeasured memory bandwidth: {bytes_per_second / 1e9:,.0f} GB/s.")


def print_table(title: str, baseline_name: str, comparisons: Iterator[Comparison]) -> None:
    print(f"\n{title}\n")
    print(format_table_row("case", "storm_fast, ms", f"{baseline_name}, ms", "ratio"))
    print(format_table_row("---", *["--:"] * 3))
    ratios = []
    for name, seconds, baseline_seconds in comparisons:
        ratios.append(baseline_seconds / seconds)
        cells = f"{1e3 * seconds:.2f}", f"{1e3 * baseline_seconds:.2f}", f"{ratios[-1]:.2f}"
        print(format_table_row(name, *cells), flush=True)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def install_emulator() -> Any:
    """Register the CUDA emulator as the `cupy` module, and return it."""
    sys.path.insert(0, str(ROOT))
    from tests.support.cuda_emulator import emulator

    sys.modules["cupy"] = emulator
    print("Running on the CUDA emulator. The times do not represent GPU performance.")
    return emulator


def import_cupy() -> Any:
    # JAX would otherwise preallocate 75% of the GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    print(f"{properties['name'].decode()}, CuPy {cupy.__version__}", flush=True)
    return cupy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument(
        "--emulator", action="store_true", help="run small cases on the CUDA emulator"
    )
    arguments, start_time = parser.parse_args(), time.perf_counter()
    config, cupy = (
        (EMULATOR_CONFIG, install_emulator())
        if arguments.emulator
        else (FULL_CONFIG, import_cupy())
    )
    if arguments.only != "benchmark" and not run_tests(use_real_gpu=not arguments.emulator):
        sys.exit("The tests failed, so nothing was timed.")
    if arguments.only != "tests":
        print_table(
            "Full-batch value and gradient",
            "at full bandwidth",
            time_full_batch_passes(config, cupy),
        )
        import jax

        if jax.default_backend() != "gpu" and not arguments.emulator:
            sys.exit('JAX found no GPU; pip install "jax[cuda12]" or "jax[cuda13]"')
        print_table("A single run with large batches", "JAX scan", time_single_runs(config, cupy))
        print_table("A stability study", "JAX vmap", time_studies(config))
    print(f"\nFinished in {time.perf_counter() - start_time:.0f} s.")


if __name__ == "__main__":
    main()
