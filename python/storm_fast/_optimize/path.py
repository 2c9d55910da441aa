"""`solve_path`: a sequence of warm-started solves at different values of the parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from .._methods.named import Method
from .._modeling.expression import Variable
from .._modeling.parameter import Parameter, ParameterSpec, restore_parameter
from .._problem.parametric import find_parameters
from .._problem.points import Point, find_variable_index
from .._problem.problem import Problem, get_parameter_specs
from .._utils.formatting import format_count, format_value
from .._utils.progress import ProgressBar
from .._utils.types import Floats
from .minimize import minimize
from .result import (
    DivergenceError,
    Interrupted,
    Result,
    Status,
    get_complete_labels,
    get_variable_specs,
)

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class SolutionPath(Sequence[Result]):
    """The outcome of `solve_path`: a sequence with one `Result` for each point.

    `path[w]` is the value of variable `w`, and `path[p]` that of the swept parameter `p`, at each
    point along a new first axis. Either may be given by name.
    """

    results: tuple[Result, ...]
    # The values of each swept parameter, with the points along the first axis.
    parameters: Mapping[Parameter, Floats]

    @overload
    def __getitem__(self, key: int) -> Result: ...
    @overload
    def __getitem__(self, key: slice) -> SolutionPath: ...
    @overload
    def __getitem__(self, key: Variable | Parameter | str) -> Floats: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            parameters = {parameter: values[key] for parameter, values in self.parameters.items()}
            return SolutionPath(self.results[key], parameters)
        if not isinstance(key, Variable | Parameter | str):
            return self.results[key]
        for parameter, values in self.parameters.items():
            if key == parameter or (isinstance(key, str) and key == parameter.name):
                return values
        if isinstance(key, Parameter):
            raise KeyError(f"{key!r} was not swept")
        return np.array([result[key] for result in self.results])

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    @property
    def x(self) -> Floats:
        """The solutions, with a row for each point."""
        return np.array([result.x for result in self.results])

    @property
    def fun(self) -> Floats:
        """The objective at each point."""
        return np.array([result.fun for result in self.results])

    @property
    def success(self) -> bool:
        """Whether every point succeeded."""
        return all(result.success for result in self.results)

    def to_frame(self) -> pandas.DataFrame:
        """Return a pandas DataFrame with a row for each point.

        Its columns are the swept scalar parameters, "status", "success", "fun", "gap", "steps", and
        each element of the variables, as in "weights[3]", or "weights[AAPL]" if it has a label.
        """
        import pandas

        columns: list[tuple[str, Any]] = [*get_scalar_parameters(self)]
        columns.append(("status", [str(result.status) for result in self.results]))
        columns += [
            (name, [getattr(result, name) for result in self.results])
            for name in ("success", "fun", "gap", "steps")
        ]
        summary = pandas.DataFrame(dict(enumerate(values for _, values in columns)))
        names, elements = get_element_columns(self, None)
        frame = pandas.concat([summary, pandas.DataFrame(elements)], axis=1)
        return frame.set_axis([*(name for name, _ in columns), *names], axis=1)

    def __repr__(self) -> str:
        statuses = [result.status for result in self.results]
        counts = [f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)]
        return f"<SolutionPath of {format_count(len(self), 'point')}: {', '.join(counts)}>"


class PathInterrupted(Interrupted):
    """Ctrl-C stopped `solve_path`. `path` has the points so far, and `result` is its last."""

    def __init__(self, path: SolutionPath) -> None:
        super().__init__(path[-1])
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)


def get_scalar_parameters(path: SolutionPath) -> list[tuple[str, Floats]]:
    """Return the name and values of each swept scalar parameter."""
    return [
        (parameter.name or f"parameter_{index}", values)
        for index, (parameter, values) in enumerate(path.parameters.items())
        if not parameter.shape
    ]


def get_element_columns(
    path: SolutionPath, variable: Variable | str | None
) -> tuple[list[str], Floats]:
    """Return the names of the elements of `variable`, or of all, and a column for each."""
    if not path:
        return [], np.zeros((0, 0))
    specs = get_variable_specs(path[0])
    indices = range(len(specs)) if variable is None else [find_variable_index(variable, specs)]
    names = []
    for index in indices:
        spec = specs[index]
        axes = [get_complete_labels(spec, axis) for axis in range(len(spec.shape))]
        name = spec.name or f"variable_{index}"
        for element in np.ndindex(spec.shape):
            keys = [str(a.names[i] if a else i) for a, i in zip(axes, element, strict=True)]
            names.append(f"{name}[{', '.join(keys)}]" if keys else name)
    return names, path.x if variable is None else path[variable].reshape(len(path), -1)


def solve_path(
    problem: Problem,
    values: Mapping[Any, Iterable[Any]],
    method: Method | None = None,
    *,
    x0: Point | None = None,
    progress: bool | None = None,
    **options: Any,
) -> SolutionPath:
    """Minimise `problem` at each of a sequence of values of its parameters.

    Each point starts from the last successful one, and has its own status: a point that fails or
    diverges does not stop the path.

    Parameters
    ----------
    values
        A mapping from each `Parameter`, or its name, to a sequence of its values. Several
        parameters advance together, so their sequences have the same length.
    x0
        The initial point of the first solve.
    progress
        Whether to show a progress bar over the points, with the default of `minimize`.
    method, **options
        The other arguments of `minimize`, except `resume`. They apply to each point separately.

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `.path` has the points so far.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"solve_path takes a Problem, not {format_value(problem)}")
    if options.get("resume") is not None:
        raise ValueError("solve_path takes no `resume`; to start from a state, pass x0=state.x")
    sequences = _read_sequences(values, get_parameter_specs(problem))
    point_count = len(next(iter(sequences.values())))
    results: list[Result] = []

    def solve_point(instance: Problem, start: Point | None) -> Result:
        try:
            return minimize(instance, method, x0=start, progress=False, **options)
        except DivergenceError as error:
            if error.result is None:
                raise
            return error.result

    start = x0
    try:
        with ProgressBar(progress, point_count, "point") as bar:
            for index in range(point_count):
                bar.update(index)
                instance = problem.with_parameters({p: v[index] for p, v in sequences.items()})
                result = solve_point(instance, start)
                # The previous solution may be outside the region where this objective is defined.
                if result.status is Status.STALLED and start is not x0:
                    retry = solve_point(instance, x0)
                    result = retry if retry.success or not math.isfinite(result.fun) else result
                results.append(result)
                start = result.x if result.success else start
            bar.update(point_count)
    except KeyboardInterrupt as interrupt:
        results += [interrupt.result] if isinstance(interrupt, Interrupted) else []
        if not results:
            raise
        path = SolutionPath((*results,), {p: v[: len(results)] for p, v in sequences.items()})
        raise PathInterrupted(path) from None
    return SolutionPath((*results,), sequences)


def _read_sequences(
    values: Mapping[Any, Iterable[Any]], specs: Iterable[ParameterSpec]
) -> dict[Parameter, Floats]:
    if not (isinstance(values, Mapping) and values):
        raise TypeError(
            f"values must map at least one Parameter to its values, not {format_value(values)}"
        )
    sequences = {}
    for spec, sequence in zip(find_parameters(values, specs), values.values(), strict=True):
        parameter = restore_parameter(spec)
        # Iterating over these gives keys, and not values.
        has_keys = isinstance(sequence, Mapping) or hasattr(sequence, "columns")
        if has_keys or not np.iterable(sequence):
            raise TypeError(
                f"{parameter!r} needs a sequence with a value for each point, "
                f"not {format_value(sequence)}"
            )
        sequences[parameter] = np.array([*map(spec.read_value, sequence)])
    lengths = [*map(len, sequences.values())]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise ValueError(
            f"parameters advance together, so their sequences must have the same nonzero length, "
            f"not {lengths}"
        )
    return sequences
