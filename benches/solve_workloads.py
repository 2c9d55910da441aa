"""Time one call of the default solver against the fastest peer, from raw arrays, on one core.

Each solution must be within 1e-6 of a tight optimum, relative to the smaller of |F*| and the total
decrease. Our time includes validation, compilation and the termination check. A library peer runs
at the loosest tolerance that reaches that accuracy, and L-BFGS stops at the first iterate that
does. Words select workloads by name, as in `solve_workloads.py lasso "sparse L1"`.
"""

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
import math
import sys
import warnings
from functools import partial

from solve_workload_cases import list_workloads, run_lbfgs

ACCURACY = 1e-6
PEER_TOLERANCES = [10.0**-exponent for exponent in range(2, 11)]
# Approximate time for the repeated calls of one workload.
TIMING_SECONDS = 4.0
MAX_REPEAT_COUNT = 7


def compute_target_value(workload, optimum):
    decrease = workload.compute_objective(workload.x0) - optimum
    return optimum + ACCURACY * min(abs(optimum), decrease)


def calibrate_tolerance(workload, solve_peer, target_value, max_seconds):
    """Return the seconds and the job at the loosest sufficient tolerance, or None if too slow."""
    for tolerance in PEER_TOLERANCES:
        seconds, x = time_call(partial(solve_peer, tolerance))
        if workload.compute_objective(x) <= target_value:
            looser_seconds, x = time_call(partial(solve_peer, 3 * tolerance))
            if workload.compute_objective(x) <= target_value:
                seconds, tolerance = looser_seconds, 3 * tolerance
            return seconds, partial(solve_peer, tolerance)
        if seconds > max_seconds:
            break
    return None


def select_fastest_peer(workload, target_value):
    """Return the seconds, name and job of the fastest peer that reaches `target_value`."""
    fastest = math.inf, None, None
    for name, solve_peer in workload.target_peers.items():
        job = partial(solve_peer, target_value)
        if (seconds := time_call(job)[0]) < fastest[0]:
            fastest = seconds, name, job
    for name, solve_peer in workload.tolerance_peers.items():
        calibration = calibrate_tolerance(workload, solve_peer, target_value, fastest[0])
        if calibration and calibration[0] < fastest[0]:
            fastest = calibration[0], name, calibration[1]
    if fastest[1] is None:
        raise RuntimeError(f"no peer reaches the target value {target_value}")
    return fastest


def run_workload(name, workload, target_ratio):
    """Print the workload's row, and return whether both solutions are accurate."""
    optimum = workload.compute_objective(workload.solve_tightly())
    target_value = compute_target_value(workload, optimum)
    peer_seconds, peer_name, peer_job = select_fastest_peer(workload, target_value)
    seconds, result = time_call(workload.solve)
    repeat_count = min(MAX_REPEAT_COUNT, int(TIMING_SECONDS / (seconds + peer_seconds)))
    jobs = {"storm_fast": lambda: workload.solve, "peer": lambda: peer_job}
    (seconds, result), (peer_seconds, peer_x) = time_interleaved(
        jobs, max(1, repeat_count)
    ).values()

    is_peer_accurate = workload.compute_objective(peer_x) <= target_value
    if workload.nonconvex_objective:
        # The two solvers may reach different local minima.
        optimum = workload.compute_objective(run_lbfgs(workload.nonconvex_objective, result.x))
        target_value = compute_target_value(workload, optimum)
    relative_error = (workload.compute_objective(result.x) - optimum) / (target_value - optimum)
    is_accurate = result.success and relative_error <= 1 and is_peer_accurate
    cells = (
        f"{1e3 * seconds:,.1f}",
        f"{result.passes:.1f}",
        peer_name,
        f"{1e3 * peer_seconds:,.1f}",
        f"{peer_seconds / seconds:.2f}",
        target_ratio,
        f"{ACCURACY * relative_error:.0e}" + ("" if is_accurate else " FAILED"),
    )
    print(format_table_row(name, *cells), flush=True)
    return is_accurate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selectors", nargs="*", help="words that a workload's name must contain")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the data dimensions")
    arguments = parser.parse_args()
    # The peers warn about loose tolerances and deprecated solvers.
    warnings.filterwarnings("ignore", module="sklearn|celer")

    print(f"{get_processor_name()}, one core, scale {arguments.scale:g}.\n")
    print(
        format_table_row("Workload", "ms", "Passes", "Peer", "Peer ms", "Ratio", "Target", "Error")
    )
    print(format_table_row(*["---"] * 8))
    failure_count = 0
    for name, build_workload, target_ratio in list_workloads(arguments.scale):
        selectors = [selector.lower().split() for selector in arguments.selectors] or [[]]
        if any(all(word in name.lower() for word in words) for words in selectors):
            failure_count += not run_workload(name, build_workload(), target_ratio)
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
