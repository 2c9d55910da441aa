"""Reverse-mode derivatives whose sparsity pattern is computed at compile time.

A Jacobian is stored in coordinate format, with a node for its values. A diagonal one has d
elements, and a gradient through `data["x"] @ w` has one coefficient per row of data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._ir import build
from .._ir.build import (
    add,
    broadcast,
    concat,
    constant,
    gather,
    is_increasing,
    matmul,
    mul,
    scatter,
    take,
    transpose,
)
from .._ir.elementwise import OPS
from .._ir.graph import (
    BatchReduction,
    Field,
    Node,
    check_element_count,
    create_node,
    sort_topologically,
)
from .._utils.types import Ints
from .batch_means import reduce_batch

# In a sum of Jacobians, the terms beyond this count are concatenated and scattered together.
_MAX_SCATTER_COUNT = 6


class Jacobian(NamedTuple):
    rows: Ints
    columns: Ints
    values: Node

    def select_elements(self, elements: Ints, columns: Ints) -> Jacobian:
        return Jacobian(self.rows[elements], columns, gather(self.values, elements))


def compute_jacobians(output: Node, batch_means: Collection[Node] = ()) -> dict[Node, Jacobian]:
    """Return the Jacobian of `output` with respect to each variable and mean that it reads.

    The means in `batch_means` are differentiated on a batch, and the others are inputs. `output`
    must be a scalar or one of `batch_means`.
    """
    # A row contributes only to its group's slice of a grouped mean, so one slice is seeded.
    group_keys = output.attributes.group_keys if output in batch_means else ()
    size = output.args[0].size if group_keys else output.size
    seed = Jacobian(np.arange(size), np.arange(size), broadcast(constant(1), size))
    return _backpropagate([(output, seed)], batch_means, group_keys, size)


def compute_gradients(products: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Return the gradient of a sum of inner products with respect to each variable."""
    seeds = [
        (a, Jacobian(np.zeros(a.size, np.int64), np.arange(a.size), b))
        for pair in products
        for a, b in (pair, pair[::-1])
        if a.is_varying
    ]
    return {a: scatter(j.values, j.columns, a.size) for a, j in _backpropagate(seeds).items()}


def _backpropagate(
    seeds: list[tuple[Node, Jacobian]],
    batch_means: Collection[Node] = (),
    group_keys: tuple[Field, ...] = (),
    size: int = 1,
) -> dict[Node, Jacobian]:
    def is_input(a: Node) -> bool:
        return a.op == "variable" or (a.op == "mean" and a not in batch_means)

    adjoint_terms: defaultdict[Node, list[Jacobian]] = defaultdict(list)
    for a, seed in seeds:
        adjoint_terms[a].append(seed)
    outputs, jacobians = list(adjoint_terms), {}
    for current in reversed(sort_topologically(outputs, lambda a: is_input(a) or not a.is_varying)):
        if current not in adjoint_terms:
            continue
        adjoint = _sum_jacobians(adjoint_terms.pop(current), current.size)
        if is_input(current):
            jacobians[current] = adjoint
        elif current.op == "mean":
            argument_adjoint = (
                adjoint if current in outputs else _compute_mean_argument_adjoint(current, adjoint)
            )
            adjoint_terms[current.args[0]].append(argument_adjoint)
        else:
            for arg, term in _apply_vjp(current, adjoint):
                if current.datasets and not arg.datasets:
                    term = _average_adjoint(current, term, group_keys, size)
                if term.rows.size:
                    adjoint_terms[arg].append(term)
    return jacobians


def _sum_jacobians(terms: list[Jacobian], width: int) -> Jacobian:
    """Return the sum of `terms`, without duplicate coordinates."""
    rows, columns, _ = terms[0]
    if len(terms) == 1 == rows.size:
        return terms[0]
    if len(terms) == 1 == width and not np.count_nonzero(rows):
        return Jacobian(rows[:1], columns[:1], scatter(terms[0].values, columns, 1))
    has_same_pattern = all(
        _is_equal(term.rows, rows) and _is_equal(term.columns, columns) for term in terms[1:]
    )
    if has_same_pattern and (rows.size == 1 or is_increasing(rows * width + columns)):
        values = [term.values for term in terms]
    else:
        keys = [term.rows * width + term.columns for term in terms]
        # Coordinates are ordered by first occurrence, longest term first, so that a row of data
        # maps to contiguous elements.
        order = sorted(range(len(terms)), key=lambda i: -keys[i].size)
        all_keys = np.concatenate([keys[i] for i in order])
        first_indices = _find_first_occurrences(all_keys)
        is_first = first_indices == np.arange(all_keys.size)
        unique_keys, targets = all_keys[is_first], (np.cumsum(is_first) - 1)[first_indices]
        # A scatter for each short term would cost the term count times the result's length.
        long_terms, short_terms = order[:_MAX_SCATTER_COUNT], order[_MAX_SCATTER_COUNT:]
        sources = [terms[i].values for i in long_terms]
        if short_terms:
            sources.append(concat([broadcast(terms[i].values, keys[i].size) for i in short_terms]))
        ends = np.cumsum([keys[i].size for i in long_terms])
        values = [
            scatter(source, target, unique_keys.size)
            for source, target in zip(sources, np.split(targets, ends), strict=False)
        ]
        rows, columns = np.divmod(unique_keys, width)
    return Jacobian(rows, columns, reduce(add, values))


def _is_equal(a: Ints, b: Ints) -> bool:
    return a is b or (a.size == b.size and np.count_nonzero(a != b) == 0)


def _find_first_occurrences(keys: Ints) -> Ints:
    """Return the index of each key's first occurrence."""
    if keys.max() > 4 * keys.size:
        _, starts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return starts[inverse]
    starts = np.full(keys.max() + 1, keys.size)  # Faster than sorting.
    np.minimum.at(starts, keys, np.arange(keys.size))
    return starts[keys]


def _compute_mean_argument_adjoint(mean: Node, adjoint: Jacobian) -> Jacobian:
    if not mean.attributes.group_keys:
        return adjoint
    size = mean.args[0].size
    table = scatter(adjoint.values, adjoint.columns, mean.size)
    return Jacobian(
        np.zeros(size, np.int64), np.arange(size), take(table, mean.attributes.group_keys[0])
    )


def _average_adjoint(
    user: Node, term: Jacobian, group_keys: tuple[Field, ...], stride: int
) -> Jacobian:
    """Return the batch mean of the adjoint that per-row `user` passes to a row-independent node."""
    reduction = BatchReduction(user.datasets[0], group_keys)
    if user.op == "row_dot":
        reduction = reduction._replace(outer_field=user.attributes)
    elif user.op == "lookup":
        reduction = reduction._replace(group_keys=(*group_keys, user.attributes))
    values = reduce_batch(term.values, reduction)
    width = reduction.outer_field.width if reduction.outer_field else 1
    if not reduction.group_keys:
        columns = (width * term.columns[:, None] + np.arange(width)).ravel()
        return Jacobian(term.rows.repeat(width), columns, values)
    shape = (
        group_keys[0].limit if group_keys else 1,
        user.attributes.limit if user.op == "lookup" else 1,
        term.rows.size,
        width,
    )
    group, table_index, element, offset = np.indices(shape, sparse=True)
    rows = group * stride + term.rows[element]
    columns = table_index * user.size + term.columns[element] * width + offset
    return Jacobian(
        np.broadcast_to(rows, shape).ravel(), np.broadcast_to(columns, shape).ravel(), values
    )


def _apply_vjp(a: Node, adjoint: Jacobian) -> Iterator[tuple[Node, Jacobian]]:
    """Yield each varying argument of `a`, with its vector-Jacobian product."""
    rows, columns, values = adjoint
    if spec := OPS.get(a.op):
        is_identity = a.size == columns.size and is_increasing(columns)
        operands = [
            broadcast(b, a.size) if is_identity else gather(b, columns) for b in (a, *a.args)
        ]
        for arg, rule in zip(a.args, spec.vjps, strict=True):
            if arg.is_varying and rule:
                product = rule(build, values, *operands)
                yield arg, Jacobian(rows, columns if arg.size == a.size else 0 * columns, product)
    elif a.op in ("row_dot", "lookup"):
        yield a.args[0], adjoint
    elif a.op == "repeat":
        yield a.args[0], Jacobian(rows, 0 * columns, values)
    elif a.op == "gather":
        yield a.args[0], Jacobian(rows, a.attributes[columns], values)
    elif a.op == "scatter":
        counts = np.bincount(a.attributes, minlength=a.size)
        source_counts = counts[columns]
        check_element_count(int(source_counts.sum()))
        elements = np.repeat(np.arange(columns.size), source_counts)
        offsets = (np.cumsum(counts) - counts)[columns] - (np.cumsum(source_counts) - source_counts)
        sources = np.argsort(a.attributes, kind="stable")[
            np.arange(elements.size) + offsets[elements]
        ]
        if elements.size:
            yield a.args[0], adjoint.select_elements(elements, sources)
    elif a.op == "concat":
        start = 0
        for arg in a.args:
            elements = np.flatnonzero((start <= columns) & (columns < start + arg.size))
            if arg.is_varying and elements.size:
                yield arg, adjoint.select_elements(elements, columns[elements] - start)
            start += arg.size
    elif a.op == "matmul":
        (left, right), (m, k, n) = a.args, a.attributes
        i, j = np.divmod(columns, n)
        if left.is_varying:
            term = _multiply_adjoint(adjoint, i, m, j, transpose(right, k, n), k)
            yield left, term
        if right.is_varying:
            term = _multiply_adjoint(adjoint, j, n, i, left, k)
            yield right, term._replace(columns=term.columns % k * n + term.columns // k)
    elif a.op == "call":
        jacobians = create_node(
            "call_jacobian", a.args, a.size * sum(arg.size for arg in a.args), a.attributes
        )
        start = 0
        for arg in a.args:
            if arg.is_varying:
                block = gather(jacobians, start + np.arange(a.size * arg.size))
                yield arg, _multiply_adjoint(adjoint, 0 * columns, 1, columns, block, arg.size)
            start += a.size * arg.size
    # The shift of a logsumexp, "scatter_max", cancels, so it is not differentiated.


def _multiply_adjoint(
    adjoint: Jacobian,
    free_indices: Ints,
    free_size: int,
    contracted_indices: Ints,
    matrix: Node,
    k: int,
) -> Jacobian:
    """Multiply each row of `adjoint`, as [free, contracted], by `matrix`, as [contracted, k]."""
    output_rows = adjoint.rows * free_size + free_indices
    output_row_indices = np.arange(output_rows.size)
    if not is_increasing(output_rows):
        output_rows, output_row_indices = np.unique(output_rows, return_inverse=True)
    check_element_count(output_rows.size * k)
    if output_rows.size == output_row_indices.size:
        output_rows = output_rows[output_row_indices]
        repeated_values = gather(adjoint.values, np.repeat(np.arange(output_row_indices.size), k))
        values = mul(
            repeated_values, gather(matrix, contracted_indices[:, None] * k + np.arange(k))
        )
    else:
        contracted_size = matrix.size // k
        dense = scatter(
            adjoint.values,
            output_row_indices * contracted_size + contracted_indices,
            output_rows.size * contracted_size,
        )
        values = matmul(dense, matrix, output_rows.size, contracted_size, k)
    columns = (output_rows % free_size)[:, None] * k + np.arange(k)
    return Jacobian(np.repeat(output_rows // free_size, k), columns.ravel(), values)
