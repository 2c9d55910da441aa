"""Expressions: NumPy's shapes, operators and indexing on top of the flat graph."""

# The functions of this module are the only accessors of an expression's private members.
# ruff: noqa: SLF001

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from .._data.labels import LabeledArray, format_labels, has_labels, read_labeled_array
from .._data.table import Table
from .._ir import build, logarithms
from .._ir.elementwise import OPS
from .._ir.graph import (
    MAX_ELEMENT_COUNT,
    Field,
    Node,
    check_element_count,
    sort_topologically,
)
from .._ir.variables import FREE, VariableSpec, create_variable_node
from .._utils.formatting import format_value
from .._utils.types import Shape
from .._utils.validation import is_masked
from .axes import (
    Axes,
    Tensor,
    create_deferred_axis,
    reshape_axes,
)
from .domains import BoundedDomain, Domain
from .indexing import as_group_field, index_tensor
from .tensor_ops import (
    Axis,
    SegmentReducer,
    broadcast_apply,
    multiply_matrices,
    permute_axes,
    reduce_axes,
    stack_tensors,
)

type Operand = Expression | ArrayLike


class Expression:
    """Part of a formula. If it reads a dataset outside any mean, it is a per-row expression."""

    # Makes pandas defer to the reflected operators. Its `@` ignores this and calls `__array__`.
    __pandas_priority__ = 5000

    def __init__(self, node: Node, shape: Shape, axes: Axes | None = None) -> None:
        self._node = node
        self.shape = shape
        self._axes = (None,) * len(shape) if axes is None else axes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def T(self) -> Expression:
        return Expression(*permute_axes(get_tensor(self), range(self.ndim)[::-1]))

    def reshape(self, *shape: int | Shape) -> Expression:
        new_shape = np.broadcast_to(False, self.size).reshape(*shape).shape  # type: ignore[arg-type]
        return Expression(self._node, new_shape, reshape_axes(get_tensor(self), new_shape))

    def ravel(self) -> Expression:
        return self.reshape(-1)

    def dot(self, other: Operand) -> Expression:
        return self @ other

    # `numpy.sum`, `numpy.max` and `numpy.min` call these methods with `out=None`.
    def sum(self, axis: Axis = None, *, keepdims: bool = False, out: None = None) -> Expression:
        """The sum of the elements within a row."""
        return reduce_expression(self, "sum", build.scatter, axis, keepdims)

    def max(self, axis: Axis = None, *, keepdims: bool = False, out: None = None) -> Expression:
        """The largest element within a row. Ties split the gradient equally."""
        return reduce_expression(self, "max", build.segment_max, axis, keepdims)

    def min(self, axis: Axis = None, *, keepdims: bool = False, out: None = None) -> Expression:
        """The smallest element within a row. Ties split the gradient equally."""
        return -reduce_expression(-self, "min", build.segment_max, axis, keepdims)

    def mean(self, *_: Any, **__: Any) -> NoReturn:
        """Raises TypeError, because it is ambiguous between a mean over rows and over elements."""
        raise TypeError(
            "write `storm_fast.mean(e)` to average over rows, or `e.sum() / e.size` over elements"
        )

    def __getitem__(self, key: Any) -> Expression:
        keys = [
            get_scalar_field(k, "an index expression") if isinstance(k, Expression) else k
            for k in (key if isinstance(key, tuple) else [key])
        ]
        return Expression(*index_tensor(get_tensor(self), keys))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar expression has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Expression]:
        return (self[i] for i in range(len(self)))

    def __add__(self, other: Operand) -> Expression:
        return apply_elementwise("+", build.add, self, other)

    def __radd__(self, other: Operand) -> Expression:
        return apply_elementwise("+", build.add, other, self)

    def __sub__(self, other: Operand) -> Expression:
        return apply_elementwise("-", build.sub, self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return apply_elementwise("-", build.sub, other, self)

    def __mul__(self, other: Operand) -> Expression:
        return apply_elementwise("*", _multiply_nodes, self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return apply_elementwise("*", _multiply_nodes, other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return apply_elementwise("/", build.div, self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return apply_elementwise("/", build.div, other, self)

    def __pow__(self, other: Operand) -> Expression:
        return apply_elementwise("**", build.power, self, other)

    def __rpow__(self, other: Operand) -> Expression:
        return apply_elementwise("**", build.power, other, self)

    def __matmul__(self, other: Operand) -> Expression:
        return _matmul(self, as_expression(other))

    def __rmatmul__(self, other: Operand) -> Expression:
        return _matmul(as_expression(other), self)

    def __neg__(self) -> Expression:
        return self * -1

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return apply_elementwise("abs", partial(build.apply_op, "abs"), self)

    def __lt__(self, other: Operand) -> Expression:
        return _compare_operands("<", self, other)

    def __le__(self, other: Operand) -> Expression:
        return _compare_operands("<=", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return _compare_operands(">", self, other)

    def __ge__(self, other: Operand) -> Expression:
        return _compare_operands(">=", self, other)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else _compare_operands("==", self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None else _compare_operands("!=", self, other)

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Operand, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options or name not in UFUNCS:
            raise TypeError(
                f"this use of numpy.{name} does not work on a formula; see storm_fast's functions"
            )
        return UFUNCS[name](*map(as_expression, args))

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return UFUNCS["where"](*args)
        if function is np.dot and len(args) == 2 and not options:
            a, b = map(as_expression, args)
            return a @ b if a.shape and b.shape else a * b
        return function.__wrapped__(*args, **options)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "an expression has no value for NumPy to read. A pandas object or a sparse matrix "
            "cannot be the left operand of `@`: `w @ series` and `stack(frame) @ w` align by "
            "label, and "
            "`frame.to_numpy() @ w` and `matrix.toarray() @ w` by position. "
            "Otherwise use storm_fast's functions, such as "
            "`stack([a, b])` for a vector, `sqrt(w @ w)` for a norm and "
            "`stack(array)[data['label']]` to index an array"
        )

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression is neither true nor false; use `maximum` or `minimum`")

    def __repr__(self) -> str:
        return f"<Expression of shape {self.shape}{' per row' if self._node.datasets else ''}>"


class Symbol(Expression):
    """A `Variable` or a `Parameter`. They are used as keys, so `==` compares their specs."""

    _spec: Hashable

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Symbol | str):
            return isinstance(other, Symbol) and self._spec == other._spec
        return super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        return not self == other if isinstance(other, Symbol | str) else super().__ne__(other)

    def __hash__(self) -> int:
        return hash(self._spec)


class Variable(Symbol):
    """A decision variable: a scalar, vector or matrix, optionally constrained to a `domain`.

    A result gives its value as `result[variable]`, or as `result[name]` if it has a name.
    """

    _spec: VariableSpec

    def __init__(
        self, shape: int | Shape = (), domain: Domain | None = None, *, name: str | None = None
    ) -> None:
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
        if len(sizes) > 2 or any(size < 1 for size in sizes):
            raise ValueError(
                f"a variable is a scalar, or a non-empty vector or matrix; got {shape}"
            )
        check_element_count(math.prod(sizes))
        if not isinstance(domain, Domain | None):
            raise TypeError(f"domain must be a Simplex, Box, Ball or L1Ball, got {domain!r}")
        # The bounds of a very large variable are not allocated unless its formula is accepted.
        is_large = 2 * math.prod(sizes) > MAX_ELEMENT_COUNT
        if isinstance(domain, BoundedDomain) and (is_large or domain.has_labels):
            self.__setstate__(VariableSpec(sizes, FREE, name, deferred_domain=domain))
        else:
            self.__setstate__(VariableSpec(sizes, domain.resolve(sizes) if domain else FREE, name))

    @property
    def name(self) -> str | None:
        return self._spec.name

    def __getstate__(self) -> VariableSpec:
        return self._spec

    def __setstate__(self, spec: VariableSpec) -> None:
        # Labels belong to one problem, and the variable may be used in another.
        if spec.labels:
            constraint = FREE if spec.deferred_domain else spec.constraint
            spec = replace(spec, constraint=constraint, labels=())
        self._spec = spec
        axes = tuple(create_deferred_axis(spec, *item) for item in enumerate(spec.shape))
        super().__init__(create_variable_node(spec), spec.shape, axes)

    def __repr__(self) -> str:
        return f"Variable({self.shape}{'' if self.name is None else f', name={self.name!r}'})"


def get_node(expression: Expression) -> Node:
    return expression._node


def get_axes(expression: Expression) -> Axes:
    """Return what each axis ranges over, for a result that has the same axes."""
    return expression._axes[: expression.ndim]


def get_tensor(expression: Expression) -> Tensor:
    return Tensor(expression._node, expression.shape, expression._axes)


def get_variable_spec(variable: Variable) -> VariableSpec:
    return variable._spec


def reduce_expression(
    expression: Expression, name: str, reducer: SegmentReducer, axis: Axis, keepdims: bool
) -> Expression:
    """Reduce along `axis` with a segment operation. `name` identifies it in error messages."""
    return Expression(*reduce_axes(get_tensor(expression), name, reducer, axis, keepdims))


def move_first_axis(expression: Expression, destination: int) -> Expression:
    order = list(range(1, expression.ndim))
    order.insert(np.lib.array_utils.normalize_axis_index(destination, expression.ndim), 0)
    return Expression(*permute_axes(get_tensor(expression), order))


def restore_variable(spec: VariableSpec) -> Variable:
    variable = Variable.__new__(Variable)
    variable.__setstate__(spec)
    return variable


def create_column_expression(table: Table, name: str, shape: Shape) -> Expression:
    labels = table.columns[name].labels
    node = build.load(Field(table, name, 0, math.prod(shape)))
    return Expression(node, shape, (labels,) if labels and len(shape) <= 1 else None)


def as_expression(value: Operand) -> Expression:
    if isinstance(value, Expression):
        return value
    # The common case of a number skips the array checks.
    if type(value) in (int, float) and abs(value) < 2**53:  # type: ignore[arg-type]
        return Expression(build.constant(value), ())
    if isinstance(value, list | tuple) and _has_expression(value):
        return stack_expressions(value)
    if hasattr(type(value), "tocsr"):
        raise TypeError(
            "a constant in a formula must be dense: use `matrix.toarray()`, or put sparse rows "
            "in a Dataset"
        )
    array, axes = read_constant("a constant in the formula", value)
    return Expression(build.constant(array), array.shape, axes)


def read_constant(description: str, value: Any) -> LabeledArray:
    """Convert `value`, which must contain finite real numbers."""
    array, axes = read_labeled_array(description, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a formula takes expressions and real numbers, got {format_value(value)}")
    if array.size == 0 or not np.isfinite(array).all() or is_masked(value):
        raise ValueError(f"{description} must contain finite numbers, got {format_value(value)}")
    return LabeledArray(array, axes)


def _has_expression(items: Iterable[Any]) -> bool:
    """Whether nested `items` contain an expression or a labelled value."""
    return any(
        _has_expression(item)
        if isinstance(item, list | tuple)
        else isinstance(item, Expression) or has_labels(item)
        for item in items
    )


def stack_expressions(parts: Iterable[Operand]) -> Expression:
    """Stack `parts` along a new first axis."""
    return Expression(*stack_tensors([get_tensor(as_expression(part)) for part in parts]))


def _compare_operands(relation: str, a: Operand, b: Operand) -> Expression:
    for column, label in ((a, b), (b, a)):
        if relation in ("==", "!=") and isinstance(label, str | bytes):
            is_equal = _compare_with_label(column, label)
            return is_equal if relation == "==" else 1 - is_equal
    result = apply_elementwise(relation, partial(_compare_nodes, relation), a, b)
    if _has_variable(result._node):
        raise TypeError(
            f"`{relation}` compares data and constants only, since a step function of a variable "
            "has no useful gradient; use `maximum`, `minimum`, `e.max()` or `sigmoid`"
        )
    return result


def _has_variable(node: Node) -> bool:
    order = sort_topologically([node], lambda part: not part.is_varying)
    return any(part.op == "variable" for part in order)


def _select_branches(condition: Node, if_true: Node, if_false: Node) -> Node:
    if _has_variable(condition):
        raise TypeError(
            "the `condition` of `where` may read data and constants only, since a step function of "
            "a variable has no useful gradient; use `maximum`, `minimum`, `huber` or `sigmoid`"
        )
    return build.where(condition, if_true, if_false)


def _compare_with_label(column: Operand, label: str | bytes) -> Expression:
    field = get_group_field(column, f"an expression that is compared with {label!r}")
    labels = field.dataset.get_group_labels(field.name).names
    if label not in labels:
        raise ValueError(
            f"column {field.name!r} has no label {label!r}; it has the {format_labels(labels)}"
        )
    return Expression(build.take(build.constant([name == label for name in labels]), field), ())


def _compare_nodes(relation: str, a: Node, b: Node) -> Node:
    for left, right in [(a, b), *(node.args for node in (a, b) if node.op == "sub")]:
        if left is right and left.datasets:
            raise ValueError(
                f"`{relation}` compares each row with itself, so its value is constant: both "
                "operands read the same row of one dataset. A comparison between different rows, "
                "such as the risk set of a Cox model, cannot be written this way"
            )
    return build.compare(relation, a, b)


def apply_elementwise(name: str, builder: Callable[..., Node], *operands: Operand) -> Expression:
    """Apply `builder` to the operands, broadcast as in NumPy."""
    args = [get_tensor(as_expression(operand)) for operand in operands]
    return Expression(*broadcast_apply(name, builder, args))


def _multiply_nodes(a: Node, b: Node) -> Node:
    return build.mul(*logarithms.regularize_entropy_factors(a, b))


def _matmul(a: Expression, b: Expression) -> Expression:
    return Expression(*multiply_matrices(get_tensor(a), get_tensor(b)))


def get_scalar_field(e: Any, argument_name: str) -> Field:
    """Return the field that `e` loads, which must have one number per row."""
    if isinstance(e, Expression) and e._node.op == "load":
        field: Field = e._node.attributes
        if field.dataset.columns[field.name].shape == ():
            return field
    raise TypeError(
        f"{argument_name} must be a column with one integer or string per row, as in data['label']"
    )


def get_group_field(e: Any, argument_name: str) -> Field:
    """Return the field that reads column `e` as each row's index among the distinct labels."""
    return as_group_field(get_scalar_field(e, argument_name))


def select_by_label(e: Expression, column: Expression, argument_name: str) -> Expression:
    """Return `e[column]`, where the first axis of `e` ranges over the labels of `column`."""
    return Expression(*index_tensor(get_tensor(e), [get_group_field(column, argument_name)]))


def _create_ufunc(name: str, op: str | Callable[..., Node]) -> Callable[..., Expression]:
    return partial(
        apply_elementwise, name, partial(build.apply_op, op) if isinstance(op, str) else op
    )


# Implementations of NumPy's ufuncs on expressions, also used by the exported functions.
UFUNCS: dict[str, Callable[..., Expression]] = {
    # Every differentiable unary primitive, unless a later entry simplifies it.
    **{
        op: _create_ufunc(op, op)
        for op, spec in OPS.items()
        if len(spec.vjps) == 1 and spec.vjps[0]
    },
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "matmul": operator.matmul,
    "negative": operator.neg,
    "absolute": operator.abs,
    "log": _create_ufunc("log", logarithms.log),
    "log1p": _create_ufunc("log1p", logarithms.log1p),
    "logaddexp": _create_ufunc("logaddexp", logarithms.logaddexp),
    "less": partial(_compare_operands, "<"),
    "less_equal": partial(_compare_operands, "<="),
    "greater": partial(_compare_operands, ">"),
    "greater_equal": partial(_compare_operands, ">="),
    "equal": partial(_compare_operands, "=="),
    "not_equal": partial(_compare_operands, "!="),
    "maximum": _create_ufunc("maximum", "max"),
    "minimum": _create_ufunc("minimum", "min"),
    "where": _create_ufunc("where", _select_branches),
}
