"""Constructors of graph nodes, which apply local algebraic simplifications."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import ArrayLike

from .._data.columns import SparseRows
from .._utils.types import Floats, Ints
from .elementwise import OPS, PRIMITIVES
from .graph import BatchReduction, Field, Node, check_element_count, create_node, sort_topologically

# Up to this k, a product with a (k, d) column is k `row_dot` nodes. Larger columns are loaded.
_MAX_ROW_DOT_COUNT = 16
# Up to this length, all rows of a lookup table are computed at each step.
_MAX_PRECOMPUTED_TABLE_LENGTH = 32
# Bounds the recursion of a rewrite, so that deep formulas do not overflow the stack.
MAX_REWRITE_DEPTH = 8


def constant(values: ArrayLike) -> Node:
    # A zero is excluded, because -0.0 equals 0.0 as a cache key.
    if isinstance(values, (int, float)) and values:
        return _create_scalar(values)
    flat_values = np.array(values, dtype=np.float64).ravel()
    if flat_values.size > 1 and (flat_values == flat_values[0]).all():
        return broadcast(constant(flat_values[0]), flat_values.size)
    return create_node("constant", (), flat_values.size, flat_values)


@lru_cache(maxsize=64)
def _create_scalar(value: float) -> Node:
    return create_node("constant", (), 1, np.array([value], np.float64))


def get_constant(a: Node) -> Floats | None:
    """Return the elements of a constant, or its only element if it is broadcast."""
    a = _strip_broadcast(a)
    return a.attributes if a.op == "constant" else None


def get_scalar_value(a: Node) -> float | None:
    """Return the value of a constant whose elements are all equal, and otherwise None."""
    if a.op == "repeat":
        a = a.args[0]
    return a.attributes.item() if a.op == "constant" and a.size == 1 else None


def broadcast(a: Node, size: int) -> Node:
    """Return `a`, or its only element repeated `size` times."""
    return a if a.size == size else create_node("repeat", (a,), size)


def _strip_broadcast(a: Node) -> Node:
    return a.args[0] if a.op == "repeat" else a


def split_coefficient(a: Node) -> tuple[float, Node]:
    """Return a scalar coefficient and a node whose product is `a`."""
    if a.op == "mul" and (factor := get_scalar_value(a.args[0])) is not None:
        return factor, a.args[1]
    return 1.0, a


def split_linear_terms(a: Node) -> list[tuple[Node, float]]:
    """Return the operands and coefficients of a sum or scalar multiple, and otherwise no terms."""
    if a.op in ("add", "sub"):
        return [(a.args[0], 1.0), (a.args[1], 1.0 if a.op == "add" else -1.0)]
    factor, operand = split_coefficient(a)
    return [] if operand is a else [(operand, factor)]


def apply_op(op: str, *args: Node) -> Node:
    """Apply an elementwise operation. An argument of size 1 is broadcast."""
    size = operand_size = 1
    operands, is_constant = [], True
    for arg in args:
        operand = arg.args[0] if arg.op == "repeat" else arg
        operands.append(operand)
        is_constant = is_constant and operand.op == "constant"
        if arg.size > size:
            size = arg.size
        if operand.size > operand_size:
            operand_size = operand.size
    if is_constant:
        with np.errstate(all="ignore"):
            return broadcast(constant(PRIMITIVES[op](*(a.attributes for a in operands))), size)
    return broadcast(create_node(op, tuple(operands), operand_size), size)


def add(a: Node, b: Node) -> Node:
    size = max(a.size, b.size)
    if get_scalar_value(a) == 0 or get_scalar_value(b) == 0:
        return broadcast(b if get_scalar_value(a) == 0 else a, size)
    if a is b:
        return scale(2.0, a)
    factor, operand = split_coefficient(b)
    return apply_op("sub", a, operand) if factor == -1 else apply_op("add", a, b)


def sub(a: Node, b: Node) -> Node:
    if get_scalar_value(a) == 1 and b.op == "sigmoid":
        return logistic("sigmoid", scale(-1, b.args[0]))
    return add(a, scale(-1.0, b))


def scale(factor: float, a: Node) -> Node:
    inner_factor, operand = split_coefficient(_strip_broadcast(a))
    if is_safe_coefficient(factor) and is_safe_coefficient(inner_factor):
        factor, a = factor * inner_factor, broadcast(operand, a.size)
    return a if factor == 1 else apply_op("mul", constant(factor), a)


def is_safe_coefficient(factor: float) -> bool:
    """Whether `factor` can be reassociated within a product without a risk of overflow."""
    return 1e-30 < abs(factor) < 1e30


def mul(a: Node, b: Node) -> Node:
    size = max(a.size, b.size)
    for first, second in ((a, b), (b, a)):
        if (factor := get_scalar_value(first)) is not None:
            return broadcast(scale(factor, second), size)
    # Scalar coefficients are hoisted, so that they fold into the batch mean's factor 1/B.
    (p, left), (q, right) = (
        split_coefficient(_strip_broadcast(a)),
        split_coefficient(_strip_broadcast(b)),
    )
    if not (is_safe_coefficient(p) and is_safe_coefficient(q)):
        return apply_op("mul", a, b)
    product = apply_op("square", left) if left is right else apply_op("mul", left, right)
    return broadcast(scale(p * q, left if _is_hinge_and_derivative(left, right) else product), size)


def _is_hinge_and_derivative(a: Node, b: Node) -> bool:
    """Whether `a` is a hinge at 0 and `b` is its derivative, so that `a * b` equals `a`."""
    if a.op not in ("max", "min") or b.op != "heaviside" or set(a.args) != set(b.args):
        return False
    return get_scalar_value(b.args[1] if a.op == "max" else b.args[0]) == 0


def div(a: Node, b: Node) -> Node:
    divisor = get_scalar_value(b)
    if divisor is not None and is_safe_coefficient(divisor):
        return broadcast(scale(1 / divisor, a), max(a.size, b.size))
    # The explicit form of the logistic function overflows, as does its derivative.
    for first, second in (b.args, b.args[::-1]) if b.op == "add" else ():
        if get_scalar_value(first) == 1 and second.op == "exp":
            if a is second:
                return logistic("sigmoid", second.args[0])
            return mul(a, logistic("sigmoid", scale(-1, second.args[0])))
    return apply_op("div", a, b)


def power(a: Node, b: Node) -> Node:
    size, exponent = max(a.size, b.size), get_scalar_value(b)
    if exponent == 0.5:
        return broadcast(apply_op("sqrt", a), size)
    if exponent is None or not exponent.is_integer() or not 0 < abs(exponent) <= 16:
        return apply_op("pow", a, b)
    if exponent < 0:
        return broadcast(div(constant(1), power(a, constant(-exponent))), size)
    if exponent == 1:
        return broadcast(a, size)
    half_power = power(a, constant(exponent // 2))
    return broadcast(
        mul(mul(half_power, half_power), a) if exponent % 2 else mul(half_power, half_power), size
    )


def logistic(op: str, a: Node) -> Node:
    """Apply `softplus` or `sigmoid`, which have the common subexpression exp(-|a|)."""
    factor, operand = split_coefficient(a)
    return apply_op(op, a, apply_op("exp_neg_abs", operand if factor == -1 else a))


def logsumexp(a: Node, index: Ints, size: int) -> Node:
    maxima = create_node("scatter_max", (a,), size, index)
    terms = apply_op("exp", sub(a, gather(maxima, index)))
    return add(apply_op("log", scatter(terms, index, size)), maxima)


def segment_max(a: Node, index: Ints, size: int) -> Node:
    """Return the maximum for each value of `index`. Tied elements split the gradient equally."""
    is_maximum = compare("==", a, gather(create_node("scatter_max", (a,), size, index), index))
    return div(scatter(mul(is_maximum, a), index, size), scatter(is_maximum, index, size))


def compare(relation: str, a: Node, b: Node) -> Node:
    """Return 1 where `relation` is true, and 0 otherwise."""
    sign = apply_op("sign", sub(b, a) if relation in ("<", ">=") else sub(a, b))
    indicator = (
        apply_op("square", sign) if relation in ("==", "!=") else apply_op("max", sign, constant(0))
    )
    return indicator if relation in ("<", ">", "!=") else sub(constant(1), indicator)


def to_mask(a: Node) -> Node:
    """Return 0 where `a` is 0, and otherwise 1."""
    return apply_op("square", apply_op("sign", a))


def negate_mask(mask: Node) -> Node:
    """Return 1 where `mask` is 0, and 0 where it is at least 1."""
    return apply_op("heaviside", constant(0.5), mask)


def apply_mask(mask: Node, a: Node) -> Node:
    """Return `a` where `mask` is 1, and 0 where it is 0, even if `a` is not finite."""
    size, mask_value = max(mask.size, a.size), get_scalar_value(mask)
    if mask_value == 0 or get_scalar_value(a) == 0:
        return broadcast(constant(0), size)
    return broadcast(a, size) if mask_value == 1 else apply_op("multiply_or_zero", mask, a)


def where(condition: Node, if_true: Node, if_false: Node) -> Node:
    mask = to_mask(condition)
    return add(apply_mask(mask, if_true), apply_mask(negate_mask(mask), if_false))


def _is_range(index: Ints) -> bool:
    return index.size == 1 or (int(index[-1] - index[0]) == index.size - 1 and is_increasing(index))


def is_increasing(index: Ints) -> bool:
    return index.size <= 1 or np.count_nonzero(index[1:] <= index[:-1]) == 0


def gather(a: Node, index: ArrayLike) -> Node:
    """Return `a[index]`."""
    flat_index: Ints = np.asarray(index, dtype=np.int64).ravel()
    a = _strip_broadcast(a)
    if a.size == 1:
        return broadcast(a, flat_index.size)
    if a.op == "gather":
        a, flat_index = a.args[0], a.attributes[flat_index]
    if a.op == "constant":
        return constant(a.attributes[flat_index])
    if _is_range(flat_index):
        if flat_index.size == a.size:
            return a
        if a.op == "load":
            return load(
                a.attributes._replace(
                    start=a.attributes.start + int(flat_index[0]), width=flat_index.size
                )
            )
    elif (flat_index == flat_index[0]).all():
        return broadcast(gather(a, flat_index[:1]), flat_index.size)
    return create_node("gather", (a,), flat_index.size, flat_index)


def scatter(a: Node, index: ArrayLike, size: int) -> Node:
    """Return a vector of `size` zeros, with `a[i]` added at `index[i]`."""
    flat_index: Ints = np.asarray(index, dtype=np.int64).ravel()
    a = broadcast(a, flat_index.size)
    if flat_index.size == size and _is_range(flat_index):
        return a
    if a.op == "constant" or get_scalar_value(a) is not None:
        return constant(
            np.bincount(
                flat_index, np.resize(_strip_broadcast(a).attributes, flat_index.size), size
            )
        )
    factor, operand = split_coefficient(a)
    if (
        size == 1
        and operand.op in ("mul", "square")
        and all(b.size == a.size for b in operand.args)
    ):
        return scale(factor, matmul(operand.args[0], operand.args[-1], 1, a.size, 1))
    ones = broadcast(constant(1), a.size)
    if size == 1 and a.datasets and (row_sum := _build_row_dot(a, ones, a.size, MAX_REWRITE_DEPTH)):
        return row_sum
    return scale(factor, create_node("scatter", (operand,), size, flat_index))


def concat(parts: Sequence[Node]) -> Node:
    if len(parts) == 1:
        return parts[0]
    if all(part.op == "constant" for part in parts):
        return constant(np.concatenate([part.attributes for part in parts]))
    return create_node("concat", tuple(parts), sum(part.size for part in parts))


def transpose(a: Node, row_count: int, column_count: int) -> Node:
    if row_count == 1 or column_count == 1:
        return a
    return gather(a, np.arange(a.size).reshape(row_count, column_count).T)


def load(field: Field) -> Node:
    return create_node("load", (), field.width, field)


def matmul(a: Node, b: Node, m: int, k: int, n: int) -> Node:
    """Return the product of `a` as (m, k) and `b` as (k, n)."""
    check_element_count(m * n)
    if k == 1 and (m == 1 or n == 1):
        return mul(a, b)
    product = None
    if a.datasets and not b.datasets and m <= _MAX_ROW_DOT_COUNT:
        product = _build_row_dot(a, transpose(b, k, n), k, MAX_REWRITE_DEPTH)
    elif b.datasets and not a.datasets and n == 1:
        product = _build_row_dot(b, a, k, MAX_REWRITE_DEPTH)
    elif a.op == "lookup" and n == 1:
        product = _build_lookup_row_dot(b, a)
    if not product and b.op == "lookup" and m == n == 1:
        product = _build_lookup_row_dot(a, b)
    return product or create_node("matmul", (a, b), m * n, (m, k, n))


def _build_row_dot(rows: Node, weights: Node, width: int, max_depth: int) -> Node | None:
    """Return `rows @ weights.T` in terms of `row_dot`, or None unless `rows` is affine in the data.

    Row-independent factors are folded into `weights`, which preserves the sparsity of a row.
    """
    output_count = weights.size // width
    if rows.op == "load":
        field = rows.attributes
        starts = range(field.start, field.start + rows.size, width)
        fields = [field._replace(start=start, width=width) for start in starts]
        return concat([create_node("row_dot", (weights,), output_count, field) for field in fields])
    is_vector = rows.size == width
    if is_vector and not rows.datasets:
        return matmul(weights, rows, output_count, width, 1)
    if is_vector and rows.op == "row_dot" and output_count < width:
        combined_weights = matmul(weights, rows.args[0], output_count, width, rows.attributes.width)
        return create_node("row_dot", (combined_weights,), output_count, rows.attributes)
    if is_vector and rows.op == "gather" and (source := rows.args[0]).op == "load":
        indices = np.arange(output_count)[:, None] * source.size + rows.attributes
        return _build_row_dot(
            source, scatter(weights, indices, output_count * source.size), source.size, 0
        )
    if max_depth == 0 or rows.op not in ("add", "sub", "mul", "div"):
        return None
    left, right = rows.args
    if rows.op in ("add", "sub"):
        first = _build_row_dot(broadcast(left, rows.size), weights, width, max_depth - 1)
        second = first and _build_row_dot(
            broadcast(right, rows.size), weights, width, max_depth - 1
        )
        return first and second and apply_op(rows.op, first, second)
    if rows.op == "mul" and (left.size == 1 or not left.datasets):
        left, right = right, left
    operation = mul if rows.op == "mul" else div
    if left.size != rows.size or not left.datasets:
        return None
    if right.size == 1:
        first = _build_row_dot(left, weights, width, max_depth - 1)
        return first and operation(first, right)
    if right.datasets or not is_vector:
        return None
    factors = gather(right, np.tile(np.arange(width), output_count))
    return _build_row_dot(left, operation(weights, factors), width, max_depth - 1)


def _build_lookup_row_dot(row: Node, weights: Node) -> Node | None:
    """Rewrite `table[g] @ row` as `(table @ row)[g]`, if that is cheaper than densifying `row`."""
    field, (table,) = weights.attributes, weights.args
    loaded_fields = [
        a.attributes for a in sort_topologically([row], lambda a: not a.datasets) if a.op == "load"
    ]
    if not 0 < field.limit * sum(map(count_stored_elements, loaded_fields)) < row.size:
        return None
    products = _build_row_dot(row, table, row.size, MAX_REWRITE_DEPTH)
    return products and take(products, field)


def count_stored_elements(field: Field) -> float:
    """Return the mean number of stored elements that a load of `field` reads per row."""
    values = field.dataset.columns[field.name].values
    if isinstance(values, SparseRows):
        return max(1, len(values.data) / len(field.dataset))
    return field.width


def take(table: Node, field: Field) -> Node:
    """Split `table` into `field.limit` equal slices, and select one by each row's index."""
    size = table.size // field.limit
    if table.datasets:
        selected = _push_down_lookup(table, field, MAX_REWRITE_DEPTH)
        return selected or matmul(
            create_node("onehot", (), field.limit, field), table, 1, field.limit, size
        )
    if table.op == "matmul" and table.attributes[0] == field.limit > _MAX_PRECOMPUTED_TABLE_LENGTH:
        # `(features @ w)[state]` needs one state's features, and not the values of all states.
        (left, right), (_, k, n) = table.args, table.attributes
        if left.op in ("constant", "align"):
            return matmul(take(left, field), right, 1, k, n)
    return create_node("lookup", (table,), size, field)


def _push_down_lookup(table: Node, field: Field, max_depth: int) -> Node | None:
    """Rewrite `(V * y)[s]` as `V[s] * y`, if every per-row operand of `table` is a scalar."""
    if table.size == 1:
        return table
    if not table.datasets:
        return take(table, field)
    if table.op == "repeat":
        return broadcast(table.args[0], table.size // field.limit)
    if not max_depth or table.op not in OPS:
        return None
    args = [_push_down_lookup(arg, field, max_depth - 1) for arg in table.args]
    return apply_op(table.op, *filter(None, args)) if all(args) else None


def mean(a: Node, reduction: BatchReduction) -> Node:
    """Return the mean of `a` over all rows, or within each group of `reduction`."""
    size = reduction.group_count * a.size
    for key in reduction.group_keys:
        a = mul(a, _build_group_factor(key))
    return create_node("mean", (a,), size, reduction)


def get_mean_argument(mean_node: Node) -> Node:
    """Return the `a` that was passed to `mean`, without the factor that normalises its group."""
    (argument,) = mean_node.args
    if not mean_node.attributes.group_keys:
        return argument
    coefficient, product = split_coefficient(_strip_broadcast(argument))
    product = _strip_broadcast(product)
    operand = product.args[0] if product.op == "mul" else constant(1)
    return broadcast(scale(coefficient, operand), argument.size)


def subtract_mean(mean_node: Node) -> Node:
    """Return each row's deviation from `mean_node`."""
    center = reduce(take, mean_node.attributes.group_keys, mean_node)
    deviation = sub(get_mean_argument(mean_node), center)
    # The division stops `reduce_batch` from splitting the batch mean of a vector's deviation into a
    # difference of large means, whose rounding error would be amplified in the gradient.
    return apply_op("div", deviation, constant(1)) if deviation.size > 1 else deviation


def _build_group_factor(key: Field) -> Node:
    return take(create_node("inverse_group_fractions", (), key.limit, key), key)
