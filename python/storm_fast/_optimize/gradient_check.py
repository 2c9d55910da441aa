"""Checks the Jacobians of Python levels against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._backends.cpu import bind_model
from .._data.table import reweight_table
from .._ir.callback import Callback
from .._problem.compiled import CompiledProblem
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .._utils.formatting import format_value
from .._utils.types import Floats, Ints
from .._utils.validation import check_positive
from .settings import get_initial_point

_MAX_ROW_COUNT = 32
# A larger input is perturbed in this many groups of elements.
_MAX_DIRECTION_COUNT = 128
# No single step suits every scale and precision, so an element passes if any step agrees.
_DIFFERENCE_STEPS = (1e-5, 1e-7, 1e-3, 1e-2)


def check_gradient(problem: Problem, x: Point | None = None, *, tol: float = 1e-3) -> float:
    """Check each `Level` of `problem` on a few rows, at the inputs that it has at `x`.

    Its Jacobian must agree with central differences of its value, and its value must be a mean over
    the batch. `x` is by default a random point near the default start.

    Returns
    -------
    float
        The largest relative error of a Jacobian's element.

    Raises
    ------
    ValueError
        If an error is above `tol`. It names the level and the element.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"check_gradient takes a Problem, not {format_value(problem)}")
    compiled = get_compiled(problem)
    if not compiled.program.callbacks:
        raise ValueError("this problem has no Level to check; a formula's derivatives are exact")
    tol = check_positive("tol", tol)
    rng = np.random.default_rng(0)
    if x is None:
        # An incorrect derivative is often correct at 0.
        x = (
            get_initial_point(compiled, None, 1)[: problem.size]
            + rng.uniform(0, 0.1, problem.size) / problem.size**0.5
        )
        x = compiled.project(x)
    point = compiled.append_auxiliary_values(compiled.flatten_point(x), 1)
    checkers = [_CallChecker(*call, tol, rng) for call in _record_calls(compiled, point)]
    errors = [checker.check_call() for checker in checkers]
    if not (errors and np.isfinite(problem.value(x))):
        raise ValueError("the objective is not finite at x; pass an x at which it is defined")
    return max(errors)


def _record_calls(problem: CompiledProblem, x: Floats) -> list[tuple[Callback, tuple[Any, ...]]]:
    """The arguments of each function's first call at each of its inputs, in an exact pass."""
    calls: dict[Any, tuple[Callback, tuple[Any, ...]]] = {}

    def wrap_callback(callback: Callback) -> Callback:
        def value(*arguments: Any) -> Any:
            inputs = (array.tobytes() for array in arguments[: len(callback.input_shapes)])
            # The function may mutate the batch dict.
            copied = tuple(dict(array) if isinstance(array, dict) else array for array in arguments)
            calls.setdefault((callback, *inputs), (callback, copied))
            return callback.value(*arguments)

        return replace(callback, value=value)

    objective = problem.objective
    program = objective.program._replace(
        callbacks=(*map(wrap_callback, objective.program.callbacks),)
    )
    # With distinct weights, each call would receive a single row.
    datasets = [
        table if table.weights is None else reweight_table(table, np.sign(table.weights))
        for table in problem.datasets
    ]
    bind_model(objective._replace(program=program), datasets).evaluate(x, False, 1)
    return list(calls.values())


class _CallChecker:
    """Checks one function at fixed inputs, on the first rows of a batch."""

    def __init__(
        self, callback: Callback, arguments: tuple[Any, ...], tol: float, rng: np.random.Generator
    ) -> None:
        self.callback, self.tol, self.rng = callback, tol, rng
        input_count = len(callback.input_shapes)
        self.inputs = list(arguments[:input_count])
        self.batch: dict[str, Any] = arguments[input_count] if callback.columns else {}
        row_count = min([_MAX_ROW_COUNT, *(column.shape[0] for column in self.batch.values())])
        self.weights = (
            rng.uniform(1, 2, row_count) if callback.accepts_weights else np.ones(row_count)
        )
        self.rows = np.arange(row_count)

    def check_call(self) -> float:
        value = self._call_on_rows(self.callback.compute_value, self.inputs, self.rows)
        jacobians = self._call_on_rows(self.callback.compute_jacobians, self.inputs, self.rows)
        for input_index, output in [(None, value), *enumerate(jacobians)]:
            if not np.isfinite(output).all():
                description = self.callback.get_output_name(input_index)
                raise self._create_error(
                    f"has a {description} that is not finite at x; try another x"
                )
        if self.batch and len(self.rows) > 1:
            self._check_mean(value)
        return max(
            self._check_columns(input_index, np.arange(jacobian.shape[1]), value, jacobian)
            for input_index, jacobian in enumerate(jacobians)
        )

    def _call_on_rows(self, function: Callable[..., Any], inputs: list[Floats], rows: Ints) -> Any:
        batch = {name: column[rows] for name, column in self.batch.items()}
        batch_arguments = [batch, self.weights[rows] / self.weights[rows].sum()]
        return function(
            *(array.copy() for array in inputs),
            *batch_arguments[: bool(batch) + self.callback.accepts_weights],
        )

    def _check_mean(self, value: Floats) -> None:
        row_values = [
            self._call_on_rows(self.callback.compute_value, self.inputs, row)
            for row in self.rows[:, None]
        ]
        mean, magnitude = (
            np.average(array, 0, self.weights) for array in (row_values, np.abs(row_values))
        )
        mismatches = np.flatnonzero(
            ~(np.abs(mean - value) <= self.tol * magnitude + 1e-9 * magnitude.max())
        )
        if mismatches.size:
            raise self._create_error(
                f"is not a mean over its batch: on {len(self.rows)} rows it gives "
                f"{value[mismatches[0]]:.6g}, but the per-row values average "
                f"{mean[mismatches[0]]:.6g}. Divide a sum by the number of rows, and move any "
                "function of a mean to the next level"
            )

    def _check_columns(
        self, input_index: int, columns: Ints, value: Floats, jacobian: Floats
    ) -> float:
        """The largest error in these columns of a Jacobian."""
        max_error = 0.0
        scales = np.maximum(np.abs(self.inputs[input_index]).ravel(), 1)
        # Differences cannot resolve derivatives far below the largest, or below rounding error.
        floor = 1e-3 * np.abs(jacobian * scales).max(1) + 1e-6 * np.abs(value) + 1e-300
        for group in np.array_split(columns, min(len(columns), _MAX_DIRECTION_COUNT)):
            signs = self.rng.choice([-1.0, 1.0], len(group)) if len(group) > 1 else 1.0
            direction = signs * scales[group]
            analytic = jacobian[:, group] @ direction
            errors, numeric = self._compare_differences(
                input_index, group, direction, analytic, floor
            )
            if errors.max() <= self.tol:
                max_error = max(max_error, errors.max())
            elif len(group) > 1:
                max_error = max(max_error, self._check_columns(input_index, group, value, jacobian))
            else:
                row, shape = errors.argmax(), self.callback.jacobian_shapes[input_index]
                index = [*map(int, np.unravel_index(row * len(scales) + group[0], shape))]
                raise self._create_error(
                    f"has {analytic[row] / direction[0]:.6g} at {index} of its "
                    f"{self.callback.get_output_name(input_index)}, but differences of its value "
                    f"give {numeric[row] / direction[0]:.6g}. If it is nonsmooth there, try "
                    "another x"
                )
        return float(max_error)

    def _compare_differences(
        self, input_index: int, group: Ints, direction: Floats, analytic: Floats, floor: Floats
    ) -> tuple[Floats, Floats]:
        """Return the smallest relative error along `direction` per output, and its estimate."""
        errors, numeric = np.full(len(analytic), np.inf), np.full(len(analytic), np.nan)
        min_magnitude = float(np.abs(self.inputs[input_index].ravel()[group] / direction).min())
        for step in (
            *_DIFFERENCE_STEPS,
            *[_DIFFERENCE_STEPS[0] * min_magnitude] * (0 < min_magnitude < 1),
        ):
            values = []
            for signed_step in (step, -step):
                inputs = [np.array(array) for array in self.inputs]
                inputs[input_index].reshape(-1)[group] += signed_step * direction
                values.append(self._call_on_rows(self.callback.compute_value, inputs, self.rows))
            with np.errstate(all="ignore"):
                derivatives = (values[0] - values[1]) / (2 * step)
                step_errors = np.abs(derivatives - analytic) / (
                    np.maximum(np.abs(derivatives), np.abs(analytic)) + floor
                )
            numeric, errors = (
                np.where(step_errors < errors, derivatives, numeric),
                np.fmin(step_errors, errors),
            )
            if errors.max() <= self.tol:
                break
        return errors, numeric

    def _create_error(self, description: str) -> ValueError:
        return ValueError(f"level {self.callback.name!r} {description}")
