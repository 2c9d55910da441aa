"""Time the steps of STORM, COVER and SVMR against JAX and numba, on one core.

Prints a Markdown table of nanoseconds per sampled row: the median time of a run, including the
final exact objective, divided by (steps + 1) × streams × batch. The peers' compile time is
excluded. The NumPy column times only the steps of the reference implementation, on a shorter run.

Every implementation must match numba's iterate on a short run with shared indices, and numba's
final objective within 5% on the timed run.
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
import functools
import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np
import step_storm_fast
from step_cases import Case, Data, Runner, build_case_grid
from storm_fast.reference import recursions

IN_CACHE_REPEAT_COUNT, OUT_OF_CACHE_REPEAT_COUNT = 5, 3
MIN_RUN_SECONDS = 0.08
# The minimum ratio of the time of the steps to that of the final objective evaluation.
MIN_STEP_TIME_RATIO = 3
REPLAY_STEP_COUNT = 8
PEERS = ("jax", "numba")


def calibrate_step_count(runner: Runner) -> int:
    evaluation_seconds = time_call(lambda: runner(0, None))[0]
    target_seconds = max(MIN_RUN_SECONDS, MIN_STEP_TIME_RATIO * evaluation_seconds)
    step_count = 16
    while (
        seconds := time_call(functools.partial(runner, step_count, None))[0] - evaluation_seconds
    ) < target_seconds / 4:
        step_count *= 4
    return int(step_count * target_seconds / seconds)


def select_fastest_runner(runners: list[Runner], step_count: int) -> Runner:
    def time_runner(runner: Runner) -> float:
        runner(step_count, None)  # Warm-up, which triggers compilation.
        return time_call(lambda: runner(step_count, None))[0]

    return min(runners, key=time_runner)


def time_reference(case: Case, data: Data) -> float:
    points = recursions.generate_iterates(
        step_storm_fast.build_reference_levels(case, data),
        step_storm_fast.build_method(case),
        case.x0,
        domain=step_storm_fast.build_domain(case),
    )
    next(points)
    start = time.perf_counter()
    for step_count in itertools.count(1):
        next(points)
        if (seconds := time.perf_counter() - start) > MIN_RUN_SECONDS:
            return 1e9 * seconds / (step_count * case.stream_count * case.batch)


def replay_reference(case: Case, data: Data, indices: np.ndarray) -> np.ndarray:
    points = recursions.generate_iterates(
        step_storm_fast.build_reference_levels(case, data),
        step_storm_fast.build_method(case),
        case.x0,
        indices=list(indices),
        domain=step_storm_fast.build_domain(case),
    )
    return next(itertools.islice(points, REPLAY_STEP_COUNT - 1, None)).x


def find_mismatches(
    case: Case, record: dict, replayed_iterates: dict[str, np.ndarray]
) -> list[str]:
    expected, expected_objective = np.array(record["replay"]), record["fun"]["numba"]
    tolerance = (1e-3 if case.dtype == "float32" else 1e-9) * np.abs(expected - case.x0).max()
    return [
        f"{case.name}: {name}'s replayed iterate differs from numba's by {error:.1e}"
        for name, x in replayed_iterates.items()
        if not (error := np.abs(x - expected).max()) <= tolerance
    ] + [
        f"{case.name}: the final objective is {objective_value:.5g} for {name}, "
        f"but {expected_objective:.5g} for numba"
        for name, objective_value in record["fun"].items()
        if not abs(objective_value - expected_objective) <= 0.05 * abs(expected_objective)
    ]


def measure_case(case: Case, saved: dict | None, includes_storm_fast: bool) -> dict:
    data = case.generate_data()
    shape = case.stream_count, REPLAY_STEP_COUNT + 1, case.batch
    indices = np.random.default_rng(1).integers(case.n, size=shape, dtype=np.int32)
    replayed_iterates, runner_factories = {}, {}
    if saved:
        record = saved
    else:
        # Imported lazily, because --peers-from does not need JAX or numba.
        import step_jax
        import step_numba

        numba_runner, jax_runners = (
            step_numba.build_runner(case, data),
            step_jax.build_runners(case, data),
        )
        record = {
            "replay": numba_runner(REPLAY_STEP_COUNT, indices)[0].tolist(),
            "ns": {},
            "fun": {},
        }
        record["steps"] = calibrate_step_count(numba_runner)
        jax_runner = select_fastest_runner(jax_runners, record["steps"])
        runner_factories = {"jax": lambda: jax_runner, "numba": lambda: numba_runner}
        replayed_iterates["jax"] = jax_runner(REPLAY_STEP_COUNT, indices)[0]
        replayed_iterates["numpy"] = replay_reference(case, data, indices)
        record["ns"]["numpy"] = time_reference(case, data)
    if includes_storm_fast:
        runner_factories["storm_fast"] = step_storm_fast.build_runner_factory(case, data)
        replayed_iterates["storm_fast"] = runner_factories["storm_fast"]()(
            REPLAY_STEP_COUNT, indices
        )[0]

    def create_job(name: str):
        return functools.partial(runner_factories[name](), record["steps"], None)

    job_factories = {name: functools.partial(create_job, name) for name in runner_factories}
    repeat_count = IN_CACHE_REPEAT_COUNT if case.in_cache else OUT_OF_CACHE_REPEAT_COUNT
    for name, (seconds, (_, objective_value)) in time_interleaved(
        job_factories, repeat_count
    ).items():
        record["ns"][name] = 1e9 * seconds / case.count_sampled_rows(record["steps"])
        record["fun"][name] = objective_value
    record["disagreements"] = find_mismatches(case, record, replayed_iterates)
    if includes_storm_fast:
        record["ratio"] = min(record["ns"][peer] for peer in PEERS) / record["ns"]["storm_fast"]
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the timings")
    parser.add_argument(
        "--only",
        default="",
        metavar="SUBSTRING",
        help="run the cases whose names contain it, such as K1/logistic/d6/b1/float64/in",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--peers-from", type=Path, metavar="FILE", help="reuse saved peer timings")
    source.add_argument("--peers-only", action="store_true", help="do not time storm_fast")
    args = parser.parse_args()
    cases = [case for case in build_case_grid() if args.only in case.name]
    if not cases:
        parser.error(
            "no case matches; the cases are " + ", ".join(case.name for case in build_case_grid())
        )
    saved = json.loads(args.peers_from.read_text()) if args.peers_from else {}

    print(f"Nanoseconds per sampled row, on one core of {get_processor_name()}.\n")
    print(format_table_row("Case", "Rows", "Steps", "storm_fast", "JAX", "numba", "NumPy", "Ratio"))
    print(format_table_row("---", *["---:"] * 7))
    records = {}
    for case in cases:
        record = records[case.name] = measure_case(case, saved.get(case.name), not args.peers_only)
        times = (record["ns"].get(name) for name in ("storm_fast", *PEERS, "numpy"))
        cells = [f"{ns:,.1f}" if ns else "" for ns in times]
        ratio = f"{record['ratio']:.2f}" if "ratio" in record else ""
        print(
            format_table_row(case.name, f"{case.n:,}", f"{record['steps']:,}", *cells, ratio),
            flush=True,
        )
        if args.json:
            args.json.write_text(json.dumps(records))
    if not args.peers_only:
        ratios = [record["ratio"] for record in records.values()]
        print(
            f"\nGeometric mean against the faster of JAX and numba: "
            f"{statistics.geometric_mean(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})"
        )
    if failures := [line for record in records.values() for line in record["disagreements"]]:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
