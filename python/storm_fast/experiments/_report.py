"""The figure, plotted values and summary statistics of each experiment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import plot
from .._studies import Estimate
from .._studies.intervals import estimate_mean
from .._utils.types import Floats
from . import _paper
from ._paper import SeedResult
from ._theorems import Case, Comparison

_GAP_LABEL = "generalisation gap"
# The level count and the noise variance at which the paper reports a change of slope.
_LEVEL_BREAKPOINT, _VARIANCE_BREAKPOINT = 35, 1.5
_CONVEXITY_LABELS = {False: "convex", True: "strongly convex"}


@dataclass
class Report:
    figure: Figure
    findings: dict[str, Estimate | float | str] = field(default_factory=dict)
    curves: dict[str, dict[str, Any]] = field(default_factory=dict)

    def draw_curve(
        self, ax: Axes, x: Sequence[float], samples: Floats, label: str, **style: Any
    ) -> None:
        """Plot the mean of `samples` over axis 0, and record it in `curves`."""
        estimate = _estimate_mean(samples)
        plot.band(x, estimate, label, ax=ax, **style)
        self.record_curve(ax, x, estimate, label)

    def record_curve(
        self, ax: Axes, x: Sequence[float], y: Estimate | list[float], label: str
    ) -> None:
        self.curves[f"{ax.get_title()}: {label}"] = {"x": list(x), "y": y}


def build_baseline_report(seed_results: SeedResult) -> Report:
    titles = {
        "Loss": "squared error on the test rows",
        "Gap": _GAP_LABEL,
        "STORM less SGD": "difference",
    }
    report, (*panels, difference_ax) = _create_report("step", titles)
    difference_ax.axhline(0, color="gray", linewidth=0.8)
    for method_index, name in enumerate(_paper.BASELINES):
        report.record_curve(
            panels[0],
            _paper.RECORDED_STEPS,
            _estimate_mean(seed_results.train[:, method_index]),
            f"{name}, in training",
        )
    quantities = {"test loss": seed_results.test, "gap": seed_results.test - seed_results.train}
    for ax, (quantity, values), colour in zip(
        panels, quantities.items(), ("C2", "C4"), strict=True
    ):
        for method_index, name in enumerate(_paper.BASELINES):
            report.draw_curve(
                ax,
                _paper.RECORDED_STEPS,
                values[:, method_index],
                name,
                linestyle=("-", "--")[method_index],
            )
        report.draw_curve(
            difference_ax,
            _paper.RECORDED_STEPS,
            values[:, 0] - values[:, 1],
            quantity,
            color=colour,
        )
        storm, sgd = values[..., -len(_paper.FINAL_STEPS) :].mean(axis=-1).T
        for name, samples in (("STORM", storm), ("SGD", sgd), ("STORM minus SGD", storm - sgd)):
            report.findings[f"{quantity}, {name}"] = _estimate_mean(samples)
    return report


def build_level_report(seed_results: SeedResult) -> Report:
    report, (ax,) = _create_report("levels K", {"Number of levels": _GAP_LABEL})
    level_counts, gaps = np.array(_paper.LEVEL_COUNTS), seed_results.gap_by_levels
    report.draw_curve(ax, _paper.LEVEL_COUNTS, gaps, "on the test rows")
    report.draw_curve(
        ax,
        _paper.LEVEL_COUNTS,
        seed_results.exact_gap_by_levels,
        "on the exact risk",
        linestyle="--",
    )
    for k in (1, 10, 20, _LEVEL_BREAKPOINT, level_counts[-1]):
        report.findings[f"gap at K = {k}"] = _estimate_mean(gaps[:, _paper.LEVEL_COUNTS.index(k)])
    report.findings[f"exact gap at K = {level_counts[-1]}"] = _estimate_mean(
        seed_results.exact_gap_by_levels[:, -1]
    )
    _compare_slopes(report, level_counts, gaps, _LEVEL_BREAKPOINT)
    return report


def build_initial_batch_report(seed_results: SeedResult) -> Report:
    titles = {"First batch": _GAP_LABEL, "Paired with batch 128": "change in the gap"}
    report, panels = _create_report("batch of the first five steps", titles)
    sizes, gaps = _paper.INITIAL_BATCH_SIZES, seed_results.gap_by_initial_batch
    changes = gaps - gaps[:, [sizes.index(_paper.BATCH_SIZE)]]
    for ax, samples in zip(panels, (gaps, changes), strict=True):
        report.draw_curve(ax, sizes, samples, f"K = {_paper.FIXED_LEVEL_COUNT}", marker="o")
        ax.set_xscale("log")
        _set_x_ticks(ax, sizes)
        ax.axhline(0, color="gray", linewidth=0.8)
    for size, change in zip(sizes, changes.T, strict=True):
        if size != _paper.BATCH_SIZE:
            report.findings[f"gap at {size} minus gap at {_paper.BATCH_SIZE}"] = _estimate_mean(
                change
            )
    return report


def build_noise_report(seed_results: SeedResult) -> Report:
    report, (ax,) = _create_report("variance of the noise", {"Noise": _GAP_LABEL})
    variances, gaps = _paper.VARIANCES, seed_results.gap_by_variance
    report.draw_curve(ax, variances, gaps, f"K = {_paper.FIXED_LEVEL_COUNT}")
    for variance in (variances[0], _VARIANCE_BREAKPOINT, variances[-1]):
        report.findings[f"gap at {variance}"] = _estimate_mean(gaps[:, variances.index(variance)])
    _compare_slopes(report, np.array(variances), gaps, _VARIANCE_BREAKPOINT)
    return report


def build_stability_report(results: Mapping[Case, Comparison]) -> Report:
    report = Report(Figure((11, 6.4), layout="constrained"))
    panels = report.figure.subplots(2, 3, sharex=True).flat
    for ax, (case, row_counts, comparisons) in zip(panels, _group_cases(results), strict=True):
        theorem = comparisons[0].lemma_bound.theorem
        name = f"Theorem {theorem}"
        title = f"{name}: K = {case.levels}, {_CONVEXITY_LABELS[case.strongly_convex]}"
        ax.set(title=title, xscale="log", yscale="log")
        bounds = {
            "bound, errors from the lemmas": [
                comparison.lemma_bound.value for comparison in comparisons
            ],
            "bound, errors measured": [
                comparison.measured_error_bound.value for comparison in comparisons
            ],
        }
        for (label, values), linestyle in zip(bounds.items(), (":", "--"), strict=True):
            ax.plot(row_counts, values, linestyle, color="black", label=label)
            report.record_curve(ax, row_counts, values, label)
        worst, mean = (
            _aggregate_datasets(comparisons, name, theorem == 8) for name in ("worst", "mean")
        )
        for label, estimate in (("worst row", worst), ("mean over rows", mean)):
            plot.band(row_counts, estimate, f"measured ε, {label}", ax=ax)
            report.record_curve(ax, row_counts, estimate, f"measured ε, {label}")
        ax.legend().remove()
        _set_x_ticks(ax, row_counts)
        # The limits in the messages vary slightly with n, so report one case.
        violations = max((comparison.lemma_bound.broken for comparison in comparisons), key=len)
        report.findings[f"{name}: broken assumptions"] = "; ".join(violations) or "none"
        for label, values in bounds.items():
            ratios = values / worst.value
            report.findings[f"{name}: {label}, minimum ratio to worst ε"] = ratios.min()
            report.findings[f"{name}: {label}, maximum ratio to worst ε"] = ratios.max()
        # Shape (repeat, n): the mean over the rows of every dataset.
        means = np.transpose(
            [
                np.mean([study.distances for study in comparison.studies], axis=(0, 1))
                for comparison in comparisons
            ]
        )
        report.findings[f"{name}: slope of mean ε in n"] = estimate_log_slope(row_counts, means)
        if sgd := [
            comparison.sgd.distances.mean(axis=0)
            for comparison in comparisons
            if comparison.sgd is not None
        ]:
            ratios = (means / np.transpose(sgd)).mean(axis=1)
            report.findings[f"{name}: STORM's ε over SGD's"] = _estimate_mean(ratios)
    report.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    report.figure.supxlabel("rows n at each level", fontsize="medium")
    return report


def build_excess_risk_report(results: Mapping[Case, Floats]) -> Report:
    titles = ("Theorem 6: convex", "Theorem 11: strongly convex")
    report, panels = _create_report("rows n at each level", dict.fromkeys(titles, "excess risk"))
    for case, row_counts, case_terms in _group_cases(results):
        ax, terms = panels[case.strongly_convex], np.stack(case_terms, axis=1)
        total, name = terms.sum(axis=2), f"{ax.get_title()}, K = {case.levels}"
        if not ax.lines:
            reference_line = total[:, 0].mean() * np.sqrt(row_counts[0] / np.array(row_counts))
            ax.plot(row_counts, reference_line, ":", color="black", label="slope −1/2")
            ax.set(xscale="log", yscale="log")
            _set_x_ticks(ax, row_counts)
        report.draw_curve(ax, row_counts, total, f"K = {case.levels}", marker="o")
        for term, label in enumerate(("generalisation", "optimisation", "sampling")):
            report.record_curve(
                ax, row_counts, _estimate_mean(terms[..., term]), f"K = {case.levels}, {label}"
            )
        report.findings[f"{name}: slope"] = estimate_log_slope(row_counts, total)
        report.findings[f"{name}: slope from n = {row_counts[-3]}"] = estimate_log_slope(
            row_counts[-3:], total[:, -3:]
        )
        report.findings[f"{name}: excess risk at n = {row_counts[-1]}"] = _estimate_mean(
            total[:, -1]
        )
        report.findings[f"{name}: optimisation term"] = _estimate_mean(terms[:, -1, 1])
    return report


def estimate_log_slope(x: Sequence[float], samples: Floats) -> Estimate:
    """Estimate the least-squares slope of log(mean of `samples`) against log(`x`).

    The interval uses the delta method on each repeat, so repeats may be paired across `x`.
    """
    means = samples.mean(axis=0)
    return _estimate_mean(_fit_slopes(np.log(x), np.log(means) + samples / means - 1))


def _estimate_mean(samples: Floats) -> Estimate:
    return estimate_mean(samples, 0.95)


def _fit_slopes(x: Floats, samples: Floats) -> Floats:
    return np.polyfit(x, samples.T, 1)[0]  # type: ignore[no-any-return]


def _compare_slopes(report: Report, x: Floats, gaps: Floats, change_point: float) -> None:
    before, after = (
        _fit_slopes(x[mask], gaps[:, mask]) for mask in (x <= change_point, x >= change_point)
    )
    report.findings[f"slope up to {change_point}"] = _estimate_mean(before)
    report.findings[f"slope from {change_point}"] = _estimate_mean(after)
    report.findings["change of slope"] = _estimate_mean(after - before)


def _aggregate_datasets(comparisons: list[Comparison], attribute: str, use_sum: bool) -> Estimate:
    """For each n, the sum (Theorem 8) or else the maximum of the datasets' estimates of ε."""
    estimates = np.array(
        [
            [astuple(getattr(study, attribute)) for study in comparison.studies]
            for comparison in comparisons
        ]
    )
    return Estimate(*(estimates.sum(axis=1) if use_sum else estimates.max(axis=1)).T)


def _group_cases[T](results: Mapping[Case, T]) -> Iterator[tuple[Case, list[int], list[T]]]:
    """Group cases that differ only in n. Yield the first case, the row counts and the results."""
    for _, group in groupby(results, lambda case: (case.strongly_convex, case.levels)):
        cases = list(group)
        yield cases[0], [case.n for case in cases], [results[case] for case in cases]


def _create_report(x_label: str, titles: Mapping[str, str]) -> tuple[Report, list[Axes]]:
    """Create a report with one row of panels. `titles` maps each title to its y-axis label."""
    figure = Figure((min(1.2 + 4.2 * len(titles), 11), 3.4), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for ax, (title, y_label) in zip(panels, titles.items(), strict=True):
        ax.set(title=title, xlabel=x_label, ylabel=y_label)
    return Report(figure), panels


def _set_x_ticks(ax: Axes, positions: Sequence[int]) -> None:
    ax.set_xticks(positions, [str(position) for position in positions])
    ax.set_xticks([], minor=True)
