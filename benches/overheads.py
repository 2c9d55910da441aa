"""Measure overheads on one core: full-batch passes, small calls, import time and peak memory."""

from timing import (
    format_table_row,
    get_processor_name,
    restrict_to_one_core,
    time_call,
    time_interleaved,
)

restrict_to_one_core()

# ruff: noqa: E402
import argparse
import functools
import statistics
import subprocess
import sys

import numpy as np
import step_storm_fast
import storm_fast as sf
from step_cases import Case

DIMENSIONS = (10, 50, 300, 2000)
OBJECTIVES = ("logistic", "kl-robust", "semideviation")

IMPORT_TIME_SCRIPT = """
import time, numpy
start = time.perf_counter()
import storm_fast
print(time.perf_counter() - start)
"""

PEAK_MEMORY_SCRIPT = """
import resource, numpy as np, storm_fast as sf
rows = np.random.default_rng(0).standard_normal(({n}, 64), dtype="{dtype}")
read_peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
initial_peak = read_peak()
problem = sf.problems.mean_semideviation(rows)
sf.minimize(problem, sf.SVMR(1e-4, 0.1, 128), steps=20_000, threads=1)
print((read_peak() - initial_peak) / 1024)
"""


def run_script(script: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", script]))


def time_matvec_and_full_pass(case: Case) -> tuple[float, float]:
    """Return the seconds of `X @ w`, and of a full-batch value and gradient per sampled level."""
    data = case.generate_data()
    problem = sf.Problem(
        step_storm_fast.build_formula(case, [sf.Dataset(dict(zip("xy", data, strict=False)))])
    )
    x = case.x0 + 1e-3
    jobs = {
        "matvec": functools.partial(np.dot, data[0], x.astype(case.dtype)),
        "exact": functools.partial(problem.value_and_gradient, x, threads=1),
    }
    times = time_interleaved({name: lambda job=job: job for name, job in jobs.items()}, 7)
    return times["matvec"][0], times["exact"][0] / case.stream_count


def report_full_passes() -> None:
    print("An exact value and gradient over 256 MB, per sampled level, as a multiple of X @ w.\n")
    print(format_table_row("Objective", "Type", *(f"d = {d:,}" for d in DIMENSIONS)))
    print(format_table_row("---", "---", *["---:"] * len(DIMENSIONS)))
    for objective in OBJECTIVES:
        for dtype in ("float64", "float32"):
            times = [
                time_matvec_and_full_pass(Case(objective, d, 1, dtype, in_cache=False))
                for d in DIMENSIONS
            ]
            print(
                format_table_row(
                    objective,
                    dtype,
                    *(
                        f"{pass_seconds / matvec_seconds:.2f}"
                        for matvec_seconds, pass_seconds in times
                    ),
                )
            )


def report_small_calls() -> None:
    returns = sf.datasets.returns(100, 5)
    problem, method = sf.problems.mean_semideviation(returns), sf.SVMR(0.01, 0.1, 8)
    jobs = {
        "`minimize`, one step of SVMR": lambda: sf.minimize(problem, method, steps=1),
        "`minimize`, a complete default solve": lambda: sf.minimize(problem),
        "`problem.value`": lambda: problem.value(np.full(5, 0.2)),
        "Building the problem": lambda: sf.problems.mean_semideviation(returns),
    }
    print("Calls on a semideviation portfolio of 100 × 5.\n")
    print(format_table_row("Call", "µs"), format_table_row("---", "---:"), sep="\n")
    for name, job in jobs.items():
        print(
            format_table_row(
                name, f"{1e6 * statistics.median(time_call(job)[0] for _ in range(301)):,.0f}"
            )
        )
    seconds = statistics.median(run_script(IMPORT_TIME_SCRIPT) for _ in range(11))
    print(format_table_row("`import storm_fast`, after NumPy", f"{1e6 * seconds:,.0f}"))


def report_memory() -> None:
    print("Increase in peak memory from building a problem and running SVMR, with d = 64.\n")
    print(format_table_row("Rows", "Type", "Data, MB", "Added, MB"))
    print(format_table_row("---:", "---", "---:", "---:"))
    for n, dtype in ((200_000, "float64"), (2_000_000, "float64"), (2_000_000, "float32")):
        added_megabytes = run_script(PEAK_MEMORY_SCRIPT.format(n=n, dtype=dtype))
        data_megabytes = n * 64 * np.dtype(dtype).itemsize / 2**20
        print(format_table_row(f"{n:,}", dtype, f"{data_megabytes:,.0f}", f"{added_megabytes:.1f}"))


def main() -> None:
    # Memory is measured first, because a child process inherits its parent's peak RSS.
    sections = {"memory": report_memory, "calls": report_small_calls, "exact": report_full_passes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    selected_section = parser.parse_args().only
    print(f"On one core of {get_processor_name()}.")
    for name, report_section in sections.items():
        if selected_section in (None, name):
            print()
            report_section()


if __name__ == "__main__":
    main()
