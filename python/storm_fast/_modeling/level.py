"""Levels given as Python functions, for models that a formula cannot express."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from .._data.labels import check_column_order
from .._ir.callback import Callback
from .._ir.graph import (
    BatchReduction,
    CallbackCall,
    Field,
    check_element_count,
    check_gradient_size,
    create_node,
)
from .._utils.formatting import format_value
from .._utils.types import Shape
from .axes import Tensor, align_axes
from .dataset import Dataset
from .expression import Expression, Operand, as_expression, get_node, get_tensor


class Level:
    """A mean over a dataset's rows, or an exact function, that Python code computes.

    Calling it on variables or other expressions gives an expression, which counts as one `mean`
    over `data`. So ``outer(inner(w))`` has two levels, and formulas can precede or follow either.

    Parameters
    ----------
    value
        ``value(*inputs, batch)`` returns the mean over the batch's rows. Each input is a read-only
        float64 array in the shape of its expression, and `batch` is a dict with the sampled rows of
        each column. Without `data` there is no `batch`.
    jacobian
        Takes the same arguments, and returns the derivative of that mean, of shape
        ``shape + input.shape``, or a tuple with one for each input if there are several. Without
        it, `value` returns the pair (value, Jacobian).
    shape
        The shape of the value, by default a scalar.
    data
        The rows to average over. Without it the function is exact, as `log` is.
    weighted
        Whether the functions take the rows' weights, which sum to 1, after `batch`. Otherwise an
        exact pass over a dataset with `row_weights` makes one call for each distinct weight.
    name
        The level's name in messages, by default the name of `value`.

    Examples
    --------
    >>> def loss(w, batch):
    ...     error = batch["x"] @ w - batch["y"]
    ...     return error @ error / len(error), 2 * error @ batch["x"] / len(error)
    >>> problem = Problem(Level(loss, data=data)(w) + 0.1 * norm1(w))  # doctest: +SKIP
    """

    def __init__(
        self,
        value: Callable[..., Any],
        jacobian: Callable[..., Any] | None = None,
        *,
        shape: int | Shape = (),
        data: Dataset | None = None,
        weighted: bool = False,
        name: str | None = None,
    ) -> None:
        if not callable(value):
            raise TypeError(f"value must be a function, not {format_value(value)}")
        if not (jacobian is None or callable(jacobian)):
            raise TypeError(f"jacobian must be a function or None, not {format_value(jacobian)}")
        if not isinstance(data, Dataset | None):
            raise TypeError(
                f"data must be a Dataset, as in Dataset(x=array), not {format_value(data)}"
            )
        if weighted and data is None:
            raise ValueError("a level with no `data` has no rows to weight")
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
        if any(size < 1 for size in sizes):
            raise ValueError(f"a level's value cannot be empty, but its shape is {shape}")
        self._functions, self._shape, self._data = (value, jacobian), sizes, data
        self._weighted = bool(weighted)
        self._name = _get_function_name(value) if name is None else str(name)
        # Cached by input shapes, so that equal uses of the level are one node and one call.
        self._callbacks: dict[tuple[Shape, ...], Callback] = {}

    def __call__(self, *inputs: Operand) -> Expression:
        args = [as_expression(operand) for operand in inputs]
        if not args:
            raise TypeError(f"level {self._name!r} needs an input, as in level(w)")
        if any(get_node(arg).datasets for arg in args):
            raise ValueError(
                f"an input of level {self._name!r} is a per-row expression; inputs are "
                "variables and means, and the function reads rows from its `data`"
            )
        size, data = math.prod(self._shape), self._data
        if data is not None:
            args = [_pair_with_frames(arg, data) for arg in args]
        check_element_count(size * sum(arg.size for arg in args))
        for arg in args:
            check_gradient_size(get_node(arg))
        callback, fields = self._get_callback(tuple(arg.shape for arg in args)), []
        if data is not None:
            fields = [Field(data, name, 0, math.prod(shape)) for name, shape in callback.columns]
        node = create_node(
            "call",
            tuple(get_node(arg) for arg in args),
            size,
            CallbackCall(callback, tuple(fields)),
        )
        if data is not None:
            node = create_node("mean", (node,), size, BatchReduction(data))
        return Expression(node, self._shape)

    def _get_callback(self, shapes: tuple[Shape, ...]) -> Callback:
        table_columns = {} if self._data is None else self._data.columns
        columns = tuple((name, column.shape) for name, column in table_columns.items())
        callback = Callback(
            self._name, *self._functions, self._shape, shapes, columns, self._weighted
        )
        return self._callbacks.setdefault(shapes, callback)

    def __repr__(self) -> str:
        source = "exact" if self._data is None else f"from {self._data!r}"
        return f"<Level {self._name!r} of shape {self._shape}, {source}>"


def _pair_with_frames(arg: Expression, data: Dataset) -> Expression:
    """Give `arg` the column order of a frame in `data`, if exactly one axis has its width."""
    frames = [column.labels for column in data.columns.values() if column.labels and column.shape]
    tensor = get_tensor(arg)
    for axis, length in enumerate(arg.shape):
        candidates = [labels for labels in frames if len(labels.names) == length]
        if not candidates or arg.shape.count(length) > 1:
            continue
        # The function reads its batch by position, so frames cannot be aligned with each other.
        for labels in candidates[1:]:
            if set(labels.names) == set(candidates[0].names):
                check_column_order(labels, candidates[0])
        labels = candidates[0]
        if labels.kind != "default":
            columns = Tensor(get_node(arg), (length,), (labels._replace(kind="implicit"),))
            paired = [columns, tensor]
            align_axes(paired, [(0, 0), (1, axis)])
            tensor = paired[1]
    return Expression(*tensor)


def _get_function_name(function: Any) -> str:
    wrapped = getattr(function, "func", function)  # Unwraps `functools.partial`.
    return str(getattr(wrapped, "__name__", type(wrapped).__name__))
