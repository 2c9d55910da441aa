"""Reproduce the four experiments of Pan et al. (2024), and compare its bounds with measurements."""

import argparse
from pathlib import Path

from .._backends.extension import resolve_thread_count
from ._run import run_experiments


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m storm_fast.experiments", description=__doc__)
    parser.add_argument(
        "output_directory",
        nargs="?",
        type=Path,
        default="results",
        help="destination of the figures and numbers.json",
    )
    parser.add_argument("--seeds", type=int, default=128, help="paired seeds (default: 128)")
    parser.add_argument(
        "--workers",
        type=int,
        default=resolve_thread_count(None),
        help="processes (default: one per core)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="allow a non-empty output_directory"
    )
    options = parser.parse_args()
    if options.seeds < 2 or options.workers < 1:
        parser.error("--seeds must be at least 2 and --workers at least 1")
    try:
        options.output_directory.mkdir(parents=True, exist_ok=True)
        if any(options.output_directory.iterdir()) and not options.overwrite:
            parser.error(
                f"{options.output_directory} is not empty; "
                "choose another output_directory, or pass --overwrite"
            )
    except OSError as error:
        parser.error(str(error))
    print(*run_experiments(options.output_directory, options.seeds, options.workers), sep="\n")


if __name__ == "__main__":
    main()
