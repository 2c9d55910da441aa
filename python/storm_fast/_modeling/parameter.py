"""`Parameter`: a constant of a formula that can be changed after compilation."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._data.labels import AxisLabels, align_array
from .._ir.graph import Node, create_node, sort_topologically
from .._utils.formatting import format_value
from .._utils.types import Floats, Shape
from .expression import Expression, Symbol, get_node, read_constant

# A number, or a scalar expression of parameters.
type Coefficient = float | Expression


class ParameterSpec(NamedTuple):
    """The attributes of a "placeholder" node. Equality is preserved by pickling."""

    token: bytes
    name: str | None
    shape: Shape
    axes: AxisLabels
    initial_bytes: bytes

    @property
    def initial_value(self) -> Floats:
        return np.frombuffer(self.initial_bytes).reshape(self.shape)

    def read_value(self, value: ArrayLike) -> Floats:
        """Validate `value`, and return a read-only copy in the order of the labels."""
        description = f"the value of {restore_parameter(self)!r}"
        array = align_array(read_constant(description, value), self.axes).astype(np.float64)
        if array.shape != self.shape:
            raise ValueError(f"{description} must have shape {self.shape}, not {array.shape}")
        array.flags.writeable = False
        return array


class Parameter(Symbol):
    """A scalar or array constant that `Problem.with_parameters` changes without recompilation.

    `value` is its value in a new `Problem`, and fixes its shape and any labels. If it has a `name`,
    that can be used as a key instead of it.
    """

    _spec: ParameterSpec

    def __init__(self, value: ArrayLike, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {format_value(name)}")
        array, axes = read_constant("the value of a Parameter", value)
        content = array.astype(np.float64).tobytes()
        self.__setstate__(ParameterSpec(os.urandom(8), name, array.shape, axes, content))

    @property
    def name(self) -> str | None:
        return self._spec.name

    @property
    def value(self) -> Any:
        """The initial value. `Problem.parameters` has the value in each problem."""
        return self._spec.initial_value[()]

    def __getstate__(self) -> ParameterSpec:
        return self._spec

    def __setstate__(self, spec: ParameterSpec) -> None:
        self._spec = spec
        node = create_node("placeholder", (), math.prod(spec.shape), spec)
        super().__init__(node, spec.shape, spec.axes)

    def __repr__(self) -> str:
        value = f"shape={self.shape}" if self.shape else f"{self.value:g}"
        return f"Parameter({value}{'' if self.name is None else f', name={self.name!r}'})"


def restore_parameter(spec: ParameterSpec) -> Parameter:
    parameter = Parameter.__new__(Parameter)
    parameter.__setstate__(spec)
    return parameter


def has_parameter(node: Node) -> bool:
    return any(part.op == "placeholder" for part in sort_topologically([node]))


class ValueCheck(NamedTuple):
    """The attributes of a "check" node, which validates each value of its argument."""

    function: Callable[..., float]
    name: str
    arguments: tuple[str, ...]

    def check_value(self, value: object) -> float:
        return self.function(self.name, value, *self.arguments)


def check_coefficient(
    function: Callable[..., float], name: str, value: Coefficient, *arguments: str
) -> Coefficient:
    """Validate a number by `function(name, value, *arguments)`, or a parameter at each value."""
    if not isinstance(value, Expression):
        return function(name, value, *arguments)
    node = get_node(value)
    if value.shape or node.is_varying or node.datasets:
        raise TypeError(f"{name} must be a number or a scalar Parameter, not {value!r}")
    return Expression(create_node("check", (node,), 1, ValueCheck(function, name, arguments)), ())


def is_literal_zero(value: Coefficient) -> bool:
    return not isinstance(value, Expression) and value == 0
