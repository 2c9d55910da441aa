"""Time a stability study of 256 coupled runs against JAX, on one core.

Prints a Markdown table of nanoseconds per sampled row per run. Each row is sampled at least 8 times
on average, so forking a coupled run lazily saves little time. JAX samples the same indices, and its
compile time is excluded. The faster of its two array layouts is reported, and its distances must
match those of storm_fast. With --threads, compares one thread with two instead. With --memory,
reports the increase in peak memory as the run count grows (Linux only).
"""

import sys

from timing import format_table_row, get_processor_name, restrict_to_one_core, time_interleaved

if "--threads" not in sys.argv:
    restrict_to_one_core()

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np
from stability_cases import StabilityCase, build_storm_fast_factory, time_against_jax

CASES = [
    StabilityCase("logistic", 6, 128),
    StabilityCase("logistic", 50, 32),
    StabilityCase("logistic", 20, 1),
    StabilityCase("logistic", 20, 16, seed_count=8),
    StabilityCase("logistic", 20, 32, "float32"),
    StabilityCase("kl-robust", 20, 32),
    StabilityCase("kl-robust", 128, 8),
    StabilityCase("mean-variance", 10, 4),
    StabilityCase("semideviation", 10, 128),
    StabilityCase("chain", 6, 128),
]


def time_two_threads_and_one(
    case: StabilityCase, repeat_count: int, step_multiplier: int
) -> tuple[float, float]:
    factories = {
        thread_count: build_storm_fast_factory(
            case, threads=thread_count, steps=step_multiplier * case.step_count
        )
        for thread_count in (2, 1)
    }
    times = time_interleaved(factories, repeat_count)
    np.testing.assert_array_equal(times[2][1], times[1][1])
    return times[2][0], times[1][0]


def report_memory() -> None:
    def read_peak_megabytes() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    print(format_table_row("runs", "data, MB", "results, MB", "peak increase, MB"))
    print(format_table_row(*["--:"] * 4))
    for run_count in (100, 1000, 10_000):
        case = StabilityCase("logistic", 200, 256, run_count=run_count, train_row_count=20_000)
        job = build_storm_fast_factory(case, steps=200)()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS.
        initial_peak, paths = read_peak_megabytes(), job().base
        sizes = (
            case.n * (case.d + 1) * 8 / 2**20,
            paths.nbytes / 2**20,
            read_peak_megabytes() - initial_peak,
        )
        print(format_table_row(run_count, *(f"{size:.1f}" for size in sizes)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain any of these")
    parser.add_argument("--threads", action="store_true", help="time two threads against one")
    parser.add_argument("--scale", type=int, default=8, help="step count multiplier for --threads")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    if args.memory:
        return report_memory()
    step_multiplier = args.scale if args.threads else 1
    time_case = functools.partial(time_against_jax, threads=1)
    if args.threads:
        time_case = functools.partial(time_two_threads_and_one, step_multiplier=step_multiplier)
    names = ("two threads", "one thread") if args.threads else ("storm_fast", "JAX")
    print(get_processor_name(), end="\n\n")
    print(format_table_row("levels/objective/d/batch/data/rows x seeds", "steps", *names, "ratio"))
    print(format_table_row("---", *["--:"] * 4))
    ratios = []
    for case in CASES:
        if args.only and not any(pattern in case.name for pattern in args.only):
            continue
        seconds = time_case(case, args.repeats)
        ratios.append(seconds[1] / seconds[0])
        step_count = step_multiplier * case.step_count
        nanoseconds = (
            f"{1e9 * elapsed / (case.run_count * case.count_sampled_rows(step_count)):.2f}"
            for elapsed in seconds
        )
        print(
            format_table_row(case.name, step_count, *nanoseconds, f"{ratios[-1]:.2f}"), flush=True
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, minimum {min(ratios):.2f}")


if __name__ == "__main__":
    main()
