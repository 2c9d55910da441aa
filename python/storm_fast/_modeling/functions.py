"""The functions of the modelling syntax."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from .._data.labels import has_labels
from .._ir import build
from .._ir.graph import BatchReduction, check_gradient_size, create_node
from .._ir.l1_weights import extract_l1_weights
from .._utils.validation import check_positive
from .axes import has_alignment
from .expression import (
    UFUNCS,
    Expression,
    Operand,
    apply_elementwise,
    as_expression,
    get_axes,
    get_group_field,
    get_node,
    move_first_axis,
    reduce_expression,
    stack_expressions,
)
from .parameter import Coefficient, check_coefficient, has_parameter
from .tensor_ops import Axis


def exp(e: Operand) -> Expression:
    """e to the power of each element."""
    return UFUNCS["exp"](e)


def expm1(e: Operand) -> Expression:
    """exp(e) - 1, accurate near 0."""
    return UFUNCS["expm1"](e)


def log(e: Operand) -> Expression:
    """The natural logarithm. `log(mean(exp(z)))` and `log(1 + exp(z))` do not overflow."""
    return UFUNCS["log"](e)


def log1p(e: Operand) -> Expression:
    """log(1 + e), accurate near 0."""
    return UFUNCS["log1p"](e)


def sqrt(e: Operand) -> Expression:
    """The square root. Its derivative at 0 is taken as 0."""
    return UFUNCS["sqrt"](e)


def abs(e: Operand) -> Expression:
    """The absolute value. Its derivative at 0 is taken as 0; for exact zeros use `norm1`."""
    return UFUNCS["absolute"](as_expression(e))


def tanh(e: Operand) -> Expression:
    """The hyperbolic tangent."""
    return UFUNCS["tanh"](e)


def sin(e: Operand) -> Expression:
    """The sine of an angle in radians."""
    return UFUNCS["sin"](e)


def cos(e: Operand) -> Expression:
    """The cosine of an angle in radians."""
    return UFUNCS["cos"](e)


def arctan(e: Operand) -> Expression:
    """The inverse tangent, from -π/2 to π/2."""
    return UFUNCS["arctan"](e)


def erf(e: Operand) -> Expression:
    """The error function, as `scipy.special.erf`."""
    return UFUNCS["erf"](e)


def sigmoid(e: Operand) -> Expression:
    """1 / (1 + exp(-e))."""
    return apply_elementwise("sigmoid", partial(build.logistic, "sigmoid"), e)


def softplus(e: Operand) -> Expression:
    """log(1 + exp(e))."""
    return apply_elementwise("softplus", partial(build.logistic, "softplus"), e)


def huber(e: Operand, delta: Coefficient = 1.0) -> Expression:
    """The elementwise Huber loss: e² / 2 if |e| ≤ `delta`, and otherwise delta (|e| - delta / 2).

    `delta` is a positive number. It equals `scipy.special.huber(delta, e)`.
    """
    delta = check_coefficient(check_positive, "delta", delta)
    return apply_elementwise("huber", partial(build.apply_op, "huber"), e, delta)


def maximum(a: Operand, b: Operand) -> Expression:
    """The larger of each pair of elements. A tie splits the gradient equally."""
    return UFUNCS["maximum"](a, b)


def minimum(a: Operand, b: Operand) -> Expression:
    """The smaller of each pair of elements. A tie splits the gradient equally."""
    return UFUNCS["minimum"](a, b)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expression:
    """`if_true` where `condition` is nonzero, and `if_false` elsewhere, broadcast as in NumPy.

    `condition` reads data and constants only. A branch may be undefined where it is not selected,
    as in `where(x > 0, log(x * w), 0)`: it contributes no NaN to the value or to any derivative.
    """
    return UFUNCS["where"](condition, if_true, if_false)


def stack(parts: Iterable[Operand], axis: int = 0) -> Expression:
    """Expressions of one shape, joined along a new axis.

    `stack(array)` creates a constant that a column can index. A series or frame keeps its labels.
    """
    is_array = isinstance(parts, np.ndarray | Expression) or has_labels(parts)
    stacked = as_expression(parts) if is_array else stack_expressions(parts)  # type: ignore[arg-type]
    return move_first_axis(stacked, axis)


def sum(e: Operand | Iterator[Operand], axis: Axis = None, *, keepdims: bool = False) -> Expression:
    """The sum of the elements within a row. To average over rows, use `mean`."""
    return as_expression(stack(e) if isinstance(e, Iterator) else e).sum(axis, keepdims=keepdims)


def logsumexp(e: Operand, axis: Axis = None, *, keepdims: bool = False) -> Expression:
    """log(sum(exp(e))) within a row, without overflow."""
    return reduce_expression(as_expression(e), "logsumexp", build.logsumexp, axis, keepdims)


def mean(e: Operand, by: Expression | None = None) -> Expression:
    """The mean of `e` over the rows of the dataset that it reads.

    With `by`, a column of integers or strings, it is the mean within each group, along a new first
    axis in ascending order of the labels. Index the result by a column of labels for each row's
    group.
    """
    arg = as_expression(e)
    node = get_node(arg)
    group_keys = () if by is None else (get_group_field(by, "`by`"),)
    if not node.datasets:
        raise ValueError(
            "`mean` averages over a dataset's rows, and this expression reads none: put the rows "
            "in a Dataset and use data['name'], or write `sum(e) / e.size` to average elements"
        )
    if len({*node.datasets, *(key.dataset for key in group_keys)}) > 1:
        raise ValueError(
            "a mean reads rows of one dataset, and this one reads several: use one mean "
            "for each, as in `mean(f(a) * mean(g(b)))`, or put paired columns in one Dataset"
        )
    check_gradient_size(node)
    shape = (*(key.limit for key in group_keys), *arg.shape)
    axes = (*(key.dataset.get_group_labels(key.name) for key in group_keys), *get_axes(arg))
    return Expression(build.mean(node, BatchReduction(node.datasets[0], group_keys)), shape, axes)


def var(e: Operand) -> Expression:
    """The variance of each element over rows: `mean((e - mean(e)) ** 2)`, which divides by n."""
    return _build_variance(e, "var")


def std(e: Operand) -> Expression:
    """The standard deviation of each element over rows: `sqrt(var(e))`, which divides by n."""
    return sqrt(_build_variance(e, "std"))


def _build_variance(e: Operand, function_name: str) -> Expression:
    arg = as_expression(e)
    dataset_count = len(get_node(arg).datasets)
    if dataset_count != 1:
        raise ValueError(
            f"`{function_name}` reduces over the rows of one dataset, and `e` reads "
            f"{dataset_count} outside its means; put the rows in one Dataset and use data['name']"
        )
    deviation = build.subtract_mean(get_node(mean(arg)))
    return mean(Expression(deviation, arg.shape, get_axes(arg)) ** 2)


def norm2(e: Operand, axis: Axis = None) -> Expression:
    """The Euclidean norm within a row: `sqrt(sum(e**2, axis))`. Its gradient at 0 is taken as 0."""
    return sqrt(reduce_expression(as_expression(e) ** 2, "norm2", build.scatter, axis, False))


def norm1(variable: Expression) -> Expression:
    """The L1 norm of a variable or a slice of one, to be added to the objective with a factor.

    It is applied by a proximal map, so elements become exactly zero. `norm1(costs * w)` gives each
    element a separate weight.
    """
    node = get_node(as_expression(variable))
    # `Problem` checks an argument whose labels or parameters it has yet to resolve.
    if not (has_alignment(node) or has_parameter(node)):
        extract_l1_weights(node)
    return Expression(create_node("norm1", (node,), 1), ())
