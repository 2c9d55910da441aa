"""Measure how the default solver's time and memory scale with 10 times the rows, on one core.

Added memory is the increase in the peak RSS of a new process, after it has loaded the arrays and
solved a warm-up problem of 1,000 rows. It is read from /proc, which requires Linux.
"""

from timing import format_table_row, get_processor_name, restrict_to_one_core, time_call

restrict_to_one_core()

# ruff: noqa: E402
import multiprocessing
import re
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import storm_fast as sf
from storm_fast import datasets, problems

SHAPES = [(100_000, 100), (500_000, 10)]
REPEAT_COUNT = 5


def read_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure_solve(build_problem, paths, row_count):
    """Return the median milliseconds and added megabytes of a solve on `row_count` rows."""
    arrays = [np.load(path, mmap_mode="r")[:row_count] for path in paths]
    for array in arrays:
        array.sum()  # Loads the memory-mapped pages.

    def solve_prefix(prefix_length):
        assert sf.minimize(
            build_problem(*(array[:prefix_length] for array in arrays)), threads=1
        ).success

    solve_prefix(1000)
    initial_peak = read_peak_megabytes()
    solve_prefix(row_count)
    added_megabytes = read_peak_megabytes() - initial_peak
    return 1e3 * statistics.median(
        time_call(lambda: solve_prefix(row_count))[0] for _ in range(REPEAT_COUNT)
    ), added_megabytes


def save_arrays(directory, *arrays):
    paths = [Path(directory, f"{index}.npy") for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    return paths


def measure_in_subprocess(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_solve, *arguments).result()


def report_case(build_problem, paths, n, d):
    small_result, large_result = (
        measure_in_subprocess(build_problem, paths, row_count) for row_count in (n, 10 * n)
    )
    cells = [f"{a:.1f} → {b:.1f}" for a, b in zip(small_result, large_result, strict=True)]
    name = f"{build_problem.__name__} {n:,}×{d}"
    print(
        format_table_row(name, cells[0], f"{large_result[0] / small_result[0]:.1f}", cells[1]),
        flush=True,
    )


def main():
    print(f"{get_processor_name()}, one core\n")
    print(format_table_row("Case, at n and 10 n rows", "Time, ms", "Ratio", "Added memory, MB"))
    print(format_table_row(*["---"] * 4))
    for n, d in SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            paths = save_arrays(directory, *datasets.classification(10 * n, d))
            report_case(problems.logistic, paths, n, d)
            report_case(problems.robust_logistic, paths, n, d)
            report_case(
                problems.mean_semideviation,
                save_arrays(directory, datasets.returns(10 * n, d)),
                n,
                d,
            )


if __name__ == "__main__":
    main()
