"""Run the sweep, and print one line for each finding and a summary by family."""

from __future__ import annotations

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path

from threadpoolctl import threadpool_limits

from tests.support.solver_sweep.families import FAMILIES, generate_case, select_family
from tests.support.solver_sweep.formula_families import FIRST_SEEDS
from tests.support.solver_sweep.runner import Finding, load_reference, run_case

MAX_UNSOLVED_FRACTION = 0.01
NONFATAL_FINDINGS = (Finding.UNSOLVED, Finding.SLOW, Finding.WEAK_REFERENCE)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--first",
        type=int,
        default=0,
        help="the first seed, counted from the start of the family's range",
    )
    parser.add_argument("--count", type=int, default=5000, help="the number of seeds")
    parser.add_argument(
        "--family", choices=[*FAMILIES, *FIRST_SEEDS], help="skip the seeds of other families"
    )
    parser.add_argument("--case", type=int, nargs="+", metavar="SEED", help="run only these seeds")
    parser.add_argument("--cache", type=Path, metavar="DIRECTORY", help="stores reference values")
    parser.add_argument("--max-time", type=float, default=30.0, help="seconds for each solve")
    parser.add_argument("--references-only", action="store_true", help="only fill the cache")
    return parser.parse_args()


def print_summary(counts_by_family):
    columns = ["cases", *Finding, "seconds"]
    print("\nfamily      ", *columns)
    for family, counts in counts_by_family.items():
        print(f"{family:12}", *(f"{counts[column]:{len(column)}.0f}" for column in columns))


def run_sweep(arguments):
    """Return whether the sweep passes."""
    counts_by_family = defaultdict(Counter)
    first_seed = FIRST_SEEDS.get(arguments.family, 0) + arguments.first
    for seed in arguments.case or range(first_seed, first_seed + arguments.count):
        family = select_family(seed)
        if arguments.family not in (None, family):
            continue
        if arguments.references_only:
            if family != "curve" and family in FAMILIES:
                load_reference(seed, generate_case(seed), arguments.cache)
            continue
        case_result = run_case(seed, cache_directory=arguments.cache, max_time=arguments.max_time)
        counts_by_family[family].update(["cases", *case_result.findings])
        counts_by_family[family]["seconds"] += case_result.seconds
        messages = case_result.findings or ({"ok": "solved"} if arguments.case else {})
        for finding, message in messages.items():
            prefix = f"{finding.upper()} seed={seed} {family} [{case_result.description}]"
            print(prefix, case_result.details, "|", message, flush=True)
    total = sum(counts_by_family.values(), Counter())
    print_summary(dict(sorted(counts_by_family.items())) | {"total": total})
    has_error = any(total[finding] for finding in Finding if finding not in NONFATAL_FINDINGS)
    return not has_error and total[Finding.UNSOLVED] <= MAX_UNSOLVED_FRACTION * total["cases"]


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(0 if run_sweep(parse_arguments()) else 1)
