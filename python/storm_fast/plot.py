"""Plots of study results, with confidence intervals as bands.

This module requires matplotlib, which the ``plot`` extra installs. Each function takes one result,
or a mapping from labels to results. It draws on `ax`, by default a new figure, and returns the
axes. Labels are rendered literally, never as mathtext.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from ._methods.named import Method
from ._modeling.expression import Variable
from ._optimize.path import SolutionPath, get_element_columns, get_scalar_parameters
from ._optimize.result import Result
from ._studies import (
    Convergence,
    Estimate,
    EstimatorError,
    ExcessRisk,
    GeneralizationGap,
    Stability,
    Sweep,
)
from ._utils.formatting import format_value
from ._utils.validation import check_finite

__all__ = [
    "band",
    "convergence",
    "estimator_error",
    "excess_risk",
    "gap",
    "path",
    "stability",
    "sweep",
]

_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
# An axis is logarithmic if its values are positive and max / min exceeds this ratio.
_LOG_SCALE_RATIO = 30
_TICK_LABEL_WIDTH = 18
_MAX_LEGEND_ENTRY_COUNT = 10


def band(
    x: ArrayLike, estimate: Estimate, label: object = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """Plot `estimate` against `x` with its interval. `style` is passed to `Axes.plot`."""
    ax = _resolve_axes(ax)
    line = _draw_line(ax, x, estimate.value, label, **style)
    low, high = (
        np.where(np.isfinite(bound), bound, np.nan) for bound in (estimate.low, estimate.high)
    )
    ax.fill_between(np.asarray(x), low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return ax


def convergence(
    results: Convergence | Result | Mapping[Any, Convergence | Result],
    *,
    optimum: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the objective by step or, with `optimum`, the optimality gap on a log scale.

    A result of `convergence` gives the exact objective, with a band over its repeats. A result of
    `minimize` gives its history, which for a named method is a stochastic estimate.
    """
    baseline = 0.0 if optimum is None else check_finite("optimum", optimum)
    labelled_results = _label_results(results, (Convergence, Result))
    ax = _resolve_axes(ax)
    for label, result in labelled_results:
        if isinstance(result, Result):
            _draw_line(ax, result.history.steps, result.history.objective - baseline, label)
        else:
            value, low, high, error = astuple(result.curve)
            band(
                result.steps,
                Estimate(value - baseline, low - baseline, high - baseline, error),
                label,
                ax=ax,
            )
    if optimum is not None:
        ax.set_yscale("log")
    return _set_axis_labels(ax, "step", "objective" if optimum is None else "objective − optimum")


def stability(results: Stability | Mapping[Any, Stability], *, ax: Axes | None = None) -> Axes:
    """Plot the mean distance between coupled runs by step."""
    return _draw_curves(results, Stability, "stability ε, mean over rows", ax)


def gap(
    results: GeneralizationGap | Mapping[Any, GeneralizationGap], *, ax: Axes | None = None
) -> Axes:
    """Plot the generalisation gap by step."""
    return _draw_curves(results, GeneralizationGap, "generalisation gap", ax)


def excess_risk(results: ExcessRisk | Mapping[Any, ExcessRisk], *, ax: Axes | None = None) -> Axes:
    """Plot the excess risk by step."""
    return _draw_curves(results, ExcessRisk, "excess risk", ax)


def estimator_error(
    results: EstimatorError | Mapping[Any, EstimatorError], *, ax: Axes | None = None
) -> Axes:
    """Plot each level's estimator errors by step: Jacobian solid, value dashed."""
    labelled_results = _label_results(results, EstimatorError)
    ax = _resolve_axes(ax)
    for label, result in labelled_results:
        for k in range(np.shape(result.jacobian.value)[1]):
            name = f"level {k + 1}" if label is None else f"{label}, level {k + 1}"
            band(result.steps, result.jacobian[:, k], f"{name} Jacobian", ax=ax)
            value, colour = result.value[:, k], ax.lines[-1].get_color()
            if np.isfinite(value.value).any():
                band(result.steps, value, f"{name} value", ax=ax, color=colour, linestyle="--")
    return _set_axis_labels(ax, "step", "root-mean-square error")


def sweep(
    result: Sweep, name: str | None = None, *, x: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a sweep's estimate against parameter `x`, one curve per value of the other parameters.

    `name` is as in `Sweep.estimate`, and `x` is by default the first swept parameter. An axis whose
    values are positive and span more than a factor of 30 is logarithmic.
    """
    if not isinstance(result, Sweep):
        raise TypeError(f"result must be a Sweep, not {format_value(result)}")
    grid = {key: list(values) for key, values in result.over.items()}
    x = next(iter(grid)) if x is None else x
    if x not in grid:
        raise ValueError(f"{x!r} was not swept; the swept parameters are {list(grid)}")
    estimate, axis = result.estimate(name), list(grid).index(x)
    labels = {key: _format_values(values) for key, values in grid.items()}
    ticks = grid.pop(x)
    is_numeric = all(isinstance(tick, int | float | np.number) for tick in ticks)
    positions = np.array(ticks, np.float64) if is_numeric else np.arange(len(ticks))
    order = np.argsort(positions)
    ax = _resolve_axes(ax)
    for index in np.ndindex(*map(len, grid.values())):
        label = ", ".join(f"{key} = {labels[key][i]}" for key, i in zip(grid, index, strict=True))
        curve = estimate[(*index[:axis], order, *index[axis:])]
        band(positions[order], curve, label or None, ax=ax, marker="o")
    if not is_numeric:
        ax.set_xticks(
            positions, [textwrap.fill(text, _TICK_LABEL_WIDTH) for text in labels[x]], **_PLAIN_TEXT
        )
    for values, set_scale in ((positions, ax.set_xscale), (estimate.value, ax.set_yscale)):
        if _needs_log_scale(values):
            set_scale("log")
    study = next((candidate for candidate in result.results if candidate is not None), None)
    y_label = f"{type(study).__name__}: {name or next(iter(study.summary()))}" if study else ""
    return _set_axis_labels(ax, x, y_label)


def path(
    result: SolutionPath, variable: Variable | str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot each element of `variable`, by default of all variables, along a `solve_path` result.

    The x axis is the first swept scalar parameter, or else the index of the point. It is
    logarithmic as in `sweep`. A point that did not succeed is a gap in the curves.
    """
    if not isinstance(result, SolutionPath):
        raise TypeError(f"result must be a SolutionPath, not {format_value(result)}")
    x_label, x = next(iter(get_scalar_parameters(result)), ("point", np.arange(len(result))))
    names, elements = get_element_columns(result, variable)
    is_successful = [point.success for point in result]
    ax = _resolve_axes(ax)
    for name, column in zip(names, elements.T, strict=True):
        label = name if len(names) <= _MAX_LEGEND_ENTRY_COUNT else None
        _draw_line(ax, x, np.where(is_successful, column, np.nan), label)
    if _needs_log_scale(x):
        ax.set_xscale("log")
    return _set_axis_labels(ax, x_label, "value")


def _needs_log_scale(values: Any) -> bool:
    finite = np.extract(np.isfinite(values), values)
    return bool(finite.size and 0 < _LOG_SCALE_RATIO * finite.min() < finite.max())


def _format_values(values: list[Any]) -> list[str]:
    """Format each value, abbreviating methods to their class names if those are unique."""
    labels = [type(value).__name__ if isinstance(value, Method) else str(value) for value in values]
    return labels if len(set(labels)) == len(labels) else [str(value) for value in values]


def _draw_curves(results: Any, result_type: type, quantity: str, ax: Axes | None) -> Axes:
    labelled_results = _label_results(results, result_type)
    ax = _resolve_axes(ax)
    for label, result in labelled_results:
        band(result.steps, result.curve, label, ax=ax)
    return _set_axis_labels(ax, "step", quantity)


def _label_results(results: Any, result_types: type | tuple[type, ...]) -> list[tuple[Any, Any]]:
    labelled_results = list(results.items()) if isinstance(results, Mapping) else [(None, results)]
    for _, result in labelled_results:
        if not isinstance(result, result_types):
            expected = (
                result_types[0] if isinstance(result_types, tuple) else result_types
            ).__name__
            raise TypeError(
                f"results must be a {expected}, or a mapping from labels to {expected}, "
                f"not a {type(result).__name__}"
            )
    return labelled_results


def _resolve_axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _draw_line(ax: Axes, x: ArrayLike, y: ArrayLike, label: object, **style: Any) -> Line2D:
    (line,) = ax.plot(x, y, **style)
    if label is not None:
        line.set(label=str(label), gid=__name__)
        # Pass the handles explicitly: matplotlib omits labels that start with "_".
        handles = [
            handle
            for handle in ax.lines
            if handle.get_gid() == __name__ or str(handle.get_label())[:1] != "_"
        ]
        for text in ax.legend(handles, [str(handle.get_label()) for handle in handles]).get_texts():
            text.set(**_PLAIN_TEXT)
    return line


def _set_axis_labels(ax: Axes, x_label: str, y_label: str) -> Axes:
    ax.set_xlabel(x_label, **_PLAIN_TEXT)
    ax.set_ylabel(y_label, **_PLAIN_TEXT)
    return ax
