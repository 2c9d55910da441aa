"""Searches for input that causes a panic, a crash, a hang, a wrong result or an unintended error.

    python -m tests.support.fuzz 60              # for 60 seconds, from case 0
    python -m tests.support.fuzz 60 --first 5000 --kinds checkpoints
    python -m tests.support.fuzz --case 1234     # one case, with its traceback

A case depends only on its ID. The only acceptable errors are validation errors: those from an
explicit `raise` in storm_fast's Python code.
"""

import argparse
import dis
import faulthandler
import itertools
import multiprocessing
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import storm_fast as sf

from tests.support.fuzz_cases import FUZZ_TARGETS, VALIDATION_ERRORS

PACKAGE_DIRECTORY = Path(sf.__file__).parent
CASE_TIMEOUT_SECONDS = 30
MEMORY_LIMIT_BYTES = 6 << 30


def is_validation_error(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    last_traceback = error.__traceback__
    while last_traceback.tb_next:
        last_traceback = last_traceback.tb_next
    is_explicit_raise = dis.opname[frame.f_code.co_code[last_traceback.tb_lasti]] == "RAISE_VARARGS"
    is_in_package = Path(frame.f_code.co_filename).is_relative_to(PACKAGE_DIRECTORY)
    # The only validation error that the Rust extension raises.
    is_explicit_raise |= str(error).startswith("this state belongs to another problem")
    return isinstance(error, VALIDATION_ERRORS) and is_explicit_raise and is_in_package


def run_case(case_id):
    """Return the counts of successful and rejected calls, or raise the first unexpected error."""
    counts = [0, 0]

    def try_call(function, *arguments, **options):
        try:
            result = function(*arguments, **options)
        except VALIDATION_ERRORS as error:
            if not is_validation_error(error):
                raise
            counts[1] += 1
            return None
        counts[0] += 1
        return result

    run_target = [*FUZZ_TARGETS.values()][case_id % len(FUZZ_TARGETS)]
    with warnings.catch_warnings(action="error"):
        run_target(np.random.default_rng(case_id), try_call)
    return counts


def run_worker(current_case_id, counters, targets, deadline):
    """Run cases until `deadline`, counting cases, successes, rejections and failures."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    faulthandler.enable()
    reported_signatures = set()
    for case_id in itertools.count(current_case_id.value):
        current_case_id.value = case_id
        if time.time() > deadline:
            return
        if [*FUZZ_TARGETS][case_id % len(FUZZ_TARGETS)] not in targets:
            continue
        faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
        counters[0] += 1
        try:
            success_count, rejection_count = run_case(case_id)
            counters[1] += success_count
            counters[2] += rejection_count
        except BaseException as error:  # PanicException does not derive from Exception.
            counters[3] += 1
            frames = traceback.extract_tb(error.__traceback__)
            package_frames = [
                frame for frame in frames if frame.filename.startswith(str(PACKAGE_DIRECTORY))
            ]
            frame = (package_frames or [frame for frame in frames if "fuzz" in frame.filename])[-1]
            description = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
            signature = (frame.filename, frame.lineno, re.sub(r"[-\d.e+]+", "", description)[:30])
            if signature not in reported_signatures:
                reported_signatures.add(signature)
                print(f"case {case_id}, {Path(frame.filename).name}:{frame.lineno}: {description}")


def run_fuzzer(seconds, first_case_id, targets):
    """Run cases in a child process, restarted after a crash or hang. Return the failure count."""
    context = multiprocessing.get_context("spawn")
    current_case_id, counters = context.RawValue("q", first_case_id), context.RawArray("q", 4)
    deadline = time.time() + seconds
    while time.time() < deadline:
        child = context.Process(
            target=run_worker, args=(current_case_id, counters, targets, deadline)
        )
        child.start()
        child.join()
        if child.exitcode:
            print(f"case {current_case_id.value} crashed or hung: exit code {child.exitcode}")
            current_case_id.value += 1
            counters[3] += 1
    case_count, success_count, rejection_count, failure_count = counters
    print(
        f"{case_count} cases from {first_case_id} up to {current_case_id.value}: "
        f"{success_count} calls succeeded, {rejection_count} were rejected, "
        f"{failure_count} failed"
    )
    return failure_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seconds", type=float, nargs="?", default=60)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=FUZZ_TARGETS, default=[*FUZZ_TARGETS])
    parser.add_argument("--case", type=int)
    arguments = parser.parse_args()
    if arguments.case is None:
        sys.exit(run_fuzzer(arguments.seconds, arguments.first, arguments.kinds) > 0)
    print("{} calls succeeded, and {} were rejected".format(*run_case(arguments.case)))
