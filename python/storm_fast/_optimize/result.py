"""The values that a run returns, passes to callbacks, or raises."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from .._data.labels import Labels, VariableLabels
from .._ir.variables import VariableSpec
from .._modeling.expression import Variable, restore_variable
from .._problem.points import LabeledPoint, find_variable_index
from .._utils.types import Floats, Ints
from .state import LazyFloat, State

_MAX_LISTED_LABELS = 12


class Status(StrEnum):
    """The termination status of a run. Each member equals its name in lower case."""

    CONVERGED = "converged"
    """The default solver has verified that `tol` is met."""
    COMPLETED = "completed"
    """A named method ran all its steps."""
    STALLED = "stalled"
    """The default solver can neither make progress nor verify the point."""
    UNBOUNDED = "unbounded"
    """The objective has no lower bound."""
    INFEASIBLE = "infeasible"
    """No point satisfies the constraints. No run returns this, since domains are checked first."""
    DIVERGED = "diverged"
    """A named method's estimates became non-finite, or its objective ended far above the start."""
    LIMIT = "limit"
    """`max_time`, or the default solver's limit of `steps`, was reached."""
    INTERRUPTED = "interrupted"
    """Ctrl-C or a callback stopped the run."""


@dataclass(frozen=True, eq=False)
class History:
    """Arrays indexed by recorded step. `pandas.DataFrame(vars(history))` makes a frame.

    Attributes
    ----------
    steps, passes
        The step count and the pass count at each record, as in `Result`.
    seconds
        The elapsed time of the run.
    objective, gradient_norm
        For a named method these are stochastic estimates. The default solver's early records are
        from a row sample on large data.
    """

    steps: Ints
    passes: Floats
    seconds: Floats
    objective: Floats
    gradient_norm: Floats

    def __len__(self) -> int:
        return len(self.steps)


class Guards(NamedTuple):
    """The trigger count of each safeguard. If all are 0, the recursion was unmodified."""

    resets: int = 0
    """A tracked mean left its function's domain, and was reset to its batch value."""
    rescales: int = 0
    """A mean of exponentials was rescaled to prevent overflow or underflow."""
    restarts: int = 0
    """The search direction was not finite, and every estimator was reinitialised."""


@dataclass(frozen=True, eq=False)
class Iterate(LabeledPoint):
    """The argument of a callback. Index it by a variable or its name to get that value."""

    x: Floats
    """All variables, flattened in order of creation."""
    steps: int
    """The step count so far."""
    passes: float
    """The rows read so far, divided by the total row count of the problem's datasets."""
    _variables: list[VariableSpec] = field(repr=False)

    def __getitem__(self, variable: Variable | str) -> Any:
        index = find_variable_index(variable, self._variables)
        start = sum(math.prod(spec.shape) for spec in self._variables[:index])
        shape = self._variables[index].shape
        return self.x[start : start + math.prod(shape)].reshape(shape)[()]

    __iter__ = None

    def _get_labeled_point(self) -> tuple[Floats, Sequence[VariableLabels]]:
        return self.x, [spec.labels for spec in self._variables]


def get_variable_specs(iterate: Iterate) -> list[VariableSpec]:
    return iterate._variables  # noqa: SLF001


@dataclass(frozen=True, eq=False, repr=False)
class Result(Iterate):
    """The outcome of `minimize`. `result[w]` is the value of variable `w`, in its shape.

    Attributes
    ----------
    x
        All variables, flattened in order of creation.
    fun
        The objective at `x`, on all rows.
    status, success, message
        Why the run ended. `success` is true for "converged", where the default solver has verified
        that `tol` is met, and for "completed", where a named method ran all its steps. The message
        gives the reason and, on failure, a hint.
    gap
        The default solver's estimate of F - F*, which is infinite if it has none. None for a named
        method.
    lower_bound
        A proved lower bound on F*, or None.
    steps, passes
        The step count, and the rows read divided by the total row count of all datasets. Both
        include the work done before a resume.
    history
        The progress of this call.
    guards, radius_share
        The trigger count of each safeguard, and the fraction of steps at which a Jacobian was
        clipped to the radius.
    oracle_calls
        For SARAHC, the number of single-row values and gradients computed so far. Otherwise None.
    labels
        For each column of strings, groups or classes, its distinct values in ascending order, by
        column name.
    state
        Pass it as `resume` to continue the run.
    """

    status: Status
    message: str
    history: History
    state: State
    # After an interrupt, the full-data evaluation is deferred until `fun` is read.
    _fun: LazyFloat
    guards: Guards = field(default_factory=Guards)
    radius_share: float = 0.0
    gap: float | None = None
    lower_bound: float | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)

    def named(self, variable: Variable | str, axis: int | None = None) -> dict[Hashable, Any]:
        """A variable's elements, keyed by the frame columns, groups or classes that they meet.

        For a matrix, each label of `axis` maps to a vector. The default is the first axis that has
        labels. `pandas.Series(result.named(w))` makes a series.
        """
        spec = self._variables[find_variable_index(variable, self._variables)]
        axes = range(len(spec.shape))
        for candidate in axes if axis is None else [axes[axis]]:
            if labels := get_complete_labels(spec, candidate):
                values = np.moveaxis(self[variable], candidate, 0)
                items = values.tolist() if values.ndim == 1 else values
                return dict(zip(labels.names, items, strict=True))
        raise ValueError(
            f"{variable!r} corresponds to no named columns; pass its data as a frame whose "
            "columns have distinct names"
        )

    @property
    def success(self) -> bool:
        return self.status in (Status.CONVERGED, Status.COMPLETED)

    @property
    def fun(self) -> float:
        value = self._fun() if callable(self._fun) else self._fun
        object.__setattr__(self, "_fun", value)
        return value

    @property
    def oracle_calls(self) -> int | None:
        return self.state.oracle_calls

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fun": self.fun}

    def __repr__(self) -> str:
        attribute_names = ("success", "status", "message", "fun", "x", "steps", "passes")
        lines = [f"{name}={getattr(self, name)!r}" for name in attribute_names]
        for spec in self._variables:
            if len(spec.shape) == 1 and (labels := get_complete_labels(spec, 0)):
                values = self[restore_variable(spec)]
                pairs = zip(labels.names[:_MAX_LISTED_LABELS], values, strict=False)
                items = ", ".join(f"{name!r}: {value:.6g}" for name, value in pairs)
                ellipsis = ", ..." * (len(labels.names) > _MAX_LISTED_LABELS)
                lines.append(f"{spec.name or 'named'}={{{items}{ellipsis}}}")
        return "Result(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def get_complete_labels(spec: VariableSpec, axis: int) -> Labels | None:
    """Return the first labels that give each index of `axis` a distinct name."""
    for labels in spec.labels[axis] if spec.labels else ():
        if len(set(labels.names) - {None}) == len(labels.names):
            return labels
    return None


class DivergenceError(FloatingPointError):
    """A run diverged at `step`, first at `level`. `result` is the last finite step, if any."""

    def __init__(self, message: str, step: int, level: int, result: Result | None) -> None:
        super().__init__(message)
        self.step, self.level, self.result = step, level, result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.step, self.level, self.result)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `result` is the partial result, whose `state` can be resumed."""

    def __init__(self, result: Result) -> None:
        super().__init__(
            f"stopped at step {result.steps:,}; the exception's `.result` is the partial result"
        )
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)
