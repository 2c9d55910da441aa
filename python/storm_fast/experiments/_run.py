"""Runs the experiments in a process pool, and writes their figures and statistics."""

from __future__ import annotations

import io
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from .._studies import Estimate
from .._utils.progress import ProgressBar
from . import _paper, _report, _theorems
from ._theorems import Case


def run_experiments(output_directory: Path, seed_count: int, worker_count: int) -> list[str]:
    """Write the figures and numbers.json to `output_directory`, and return the summary lines."""
    repeat_count = max(2, seed_count // 2)
    configurations = list(product((False, True), _theorems.LEVEL_COUNTS))
    stability_cases = [
        Case(*configuration, n, repeat_count)
        for configuration in configurations
        for n in _theorems.STABILITY_ROW_COUNTS
    ]
    risk_cases = [
        Case(*configuration, n, repeat_count)
        for configuration in configurations
        for n in _theorems.RISK_ROW_COUNTS[configuration[0]]
    ]
    risks, comparisons, per_seed_results = _run_jobs(
        worker_count,
        (_theorems.compute_risk_terms, risk_cases),
        (_theorems.compare_stability, stability_cases),
        (_paper.run_seed, list(range(seed_count))),
    )
    seed_results = _paper.SeedResult(*map(np.array, zip(*per_seed_results, strict=True)))
    reports = {
        "storm-and-sgd": _report.build_baseline_report(seed_results),
        "levels": _report.build_level_report(seed_results),
        "first-batch": _report.build_initial_batch_report(seed_results),
        "noise": _report.build_noise_report(seed_results),
        "stability": _report.build_stability_report(
            dict(zip(stability_cases, comparisons, strict=True))
        ),
        "excess-risk": _report.build_excess_risk_report(dict(zip(risk_cases, risks, strict=True))),
    }
    statistics: dict[str, Any] = {"seeds": seed_count, "repeats": repeat_count}
    lines = []
    for name, report in reports.items():
        _save_figure(report.figure, output_directory / f"{name}.png")
        statistics[name] = {"findings": report.findings, "curves": report.curves}
        lines += [
            name,
            *(f"  {key}: {_format_finding(finding)}" for key, finding in report.findings.items()),
        ]
    (output_directory / "numbers.json").write_text(
        json.dumps(statistics, default=_serialize_estimate) + "\n"
    )
    return [*lines, f"Intervals are 95%. The figures and numbers.json are in {output_directory}."]


def _run_jobs(worker_count: int, *jobs: tuple[Callable[[Any], Any], list[Any]]) -> list[list[Any]]:
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))
    try:
        futures = [[pool.submit(function, item) for item in items] for function, items in jobs]
        pending = [future for job_futures in futures for future in job_futures]
        with ProgressBar(None, len(pending), "job") as bar:
            for completed_count, future in enumerate(pending, 1):
                future.result()
                bar.update(completed_count)
    finally:
        pool.shutdown(cancel_futures=True)
    return [[future.result() for future in job_futures] for job_futures in futures]


def _save_figure(figure: Figure, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=90)
    # Palette quantisation reduces the file size by two thirds.
    Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )


def _serialize_estimate(estimate: Estimate) -> dict[str, Any]:
    arrays = {name: np.asarray(getattr(estimate, name)) for name in ("value", "low", "high")}
    return {
        name: np.char.mod("%.5g", array).astype(float).tolist() for name, array in arrays.items()
    }


def _format_finding(finding: Estimate | float | str) -> str:
    return f"{finding:.3g}" if isinstance(finding, float) else str(finding)
