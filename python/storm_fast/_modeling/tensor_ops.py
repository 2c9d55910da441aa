"""NumPy's broadcasting, products, reductions and stacking, on the state of an expression."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._ir import build, logarithms
from .._ir.graph import Node, check_element_count, check_gradient_size
from .._utils.types import Ints
from .axes import Tensor, align_axes, align_broadcast_axes, get_stacked_labels

type Axis = int | tuple[int, ...] | None
# Reduces the elements of a node that have the same index, to a vector of the given size.
type SegmentReducer = Callable[[Node, Ints, int], Node]


def broadcast_apply(name: str, builder: Callable[..., Node], args: list[Tensor]) -> Tensor:
    """Apply an elementwise `builder`. `name` identifies it in error messages."""
    axes = align_broadcast_axes(args) if len(args) > 1 else args[0].axes
    distinct = {arg.shape for arg in args} - {()}
    try:
        shape = np.broadcast_shapes(*distinct) if len(distinct) > 1 else max(distinct, default=())
    except ValueError:
        shapes = " and ".join(str(arg.shape) for arg in args)
        raise ValueError(f"`{name}` cannot broadcast shapes {shapes}") from None
    size = math.prod(shape)
    check_element_count(size)
    nodes = [
        node
        if node.size in (1, size)
        else build.gather(node, np.broadcast_to(np.arange(node.size).reshape(arg_shape), shape))
        for node, arg_shape, _ in args
    ]
    return Tensor(builder(*nodes), shape, axes)


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    # A scalar is treated as a vector of length 1, since it may be a column of shape (n, 1).
    factors = [t if t.shape else Tensor(t.node, (1,), t.axes or (None,)) for t in (a, b)]
    align_axes(factors, [(0, -1), (1, 0)])
    left, right = factors
    if len(left.shape) > 2 or len(right.shape) > 2 or left.shape[-1] != right.shape[0]:
        raise ValueError(f"`@` cannot multiply shapes {a.shape} and {b.shape}")
    check_gradient_size(left.node)
    check_gradient_size(right.node)
    k = right.shape[0]
    nodes = logarithms.regularize_entropy_factors(left.node, right.node)
    node = build.matmul(*nodes, left.node.size // k, k, right.node.size // k)
    return Tensor(node, left.shape[:-1] + right.shape[1:], left.axes[:-1] + right.axes[1:])


def reduce_axes(
    tensor: Tensor, name: str, reducer: SegmentReducer, axis: Axis, keepdims: bool
) -> Tensor:
    """Reduce along `axis`. `name` identifies the operation in error messages."""
    node, shape, axes = tensor
    check_gradient_size(node)
    try:
        reduced_shape = np.broadcast_to(True, shape).any(axis, keepdims=True).shape
    except np.exceptions.AxisError:
        raise ValueError(f"`{name}` has no axis {axis} in shape {shape}") from None
    size, ndim = math.prod(reduced_shape), len(shape)
    index = np.broadcast_to(np.arange(size).reshape(reduced_shape), shape).ravel()
    reduced = range(ndim) if axis is None else np.array(axis, int, ndmin=1) % max(ndim, 1)
    kept = [i for i in range(ndim) if keepdims or i not in reduced]
    return Tensor(
        reducer(node, index, size),
        tuple(reduced_shape[i] for i in kept),
        tuple(None if i in reduced else axes[i] for i in kept),
    )


def permute_axes(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return tensor
    indices = np.arange(tensor.node.size).reshape(tensor.shape).transpose(order)
    axes = tuple(tensor.axes[axis] for axis in order)
    return Tensor(build.gather(tensor.node, indices), indices.shape, axes)


def stack_tensors(tensors: list[Tensor]) -> Tensor:
    """Stack `tensors` along a new first axis."""
    has_equal_ndim = len({len(tensor.shape) for tensor in tensors}) == 1
    axes = align_broadcast_axes(tensors) if has_equal_ndim and tensors[0].shape else ()
    shapes = list(dict.fromkeys(tensor.shape for tensor in tensors))
    if len(shapes) != 1:
        shape_list = " and ".join(map(str, shapes)) or "no expressions"
        raise ValueError(f"`stack` needs expressions of one shape, got {shape_list}")
    nodes = [tensor.node for tensor in tensors]
    return Tensor(build.concat(nodes), (len(nodes), *shapes[0]), (get_stacked_labels(nodes), *axes))
