"""Rewrites `mean(a * b) - mean(a) * mean(b)` in centred form, which has no cancellation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from .._ir import build
from .._ir.graph import BatchReduction, Node, create_node, rewrite_graph, sort_topologically

# Coefficients that differ by this much, such as 0.1 * 3 and 0.3, are equal up to rounding.
_COEFFICIENT_TOLERANCE = 1e-15


class _Covariance(NamedTuple):
    """`second_moment` is the mean of `coefficient * a * b`, and `product` is mean(a) * mean(b)."""

    second_moment: Node
    coefficient: float
    product: Node


def center_covariances(root: Node) -> Node:
    """Return an equivalent graph with centred covariances, or `root` itself if it has none."""
    order = sort_topologically([root])
    covariances = list(_find_covariances(order))
    if not covariances:
        return root
    # The nodes that are linear combinations with one of the products as a term.
    sums = {covariance.product for covariance in covariances}
    for node in order:
        if any(term in sums for term, _ in build.split_linear_terms(node)):
            sums.add(node)
    replacements: dict[Node, Node] = {}

    def center_sum(node: Node) -> Node | None:
        terms, centered_terms = _collect_terms(node), []
        for second_moment, coefficient, product in covariances:
            factor = coefficient * terms.get(second_moment, 0)
            if factor and math.isclose(
                factor, -terms.get(product, 0), rel_tol=_COEFFICIENT_TOLERANCE
            ):
                del terms[second_moment], terms[product]
                centered_terms.append(build.scale(factor, _center_product(replacements[product])))
        if not centered_terms:
            return None
        other_terms = [build.scale(factor, replacements[term]) for term, factor in terms.items()]
        return build.broadcast(reduce(build.add, centered_terms + other_terms), node.size)

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node:
        centered = center_sum(node) if node in sums else None
        replacements[node] = centered or create_node(node.op, args, node.size, node.attributes)
        return replacements[node]

    return rewrite_graph([root], rewrite_node)[0]


def _find_covariances(order: list[Node]) -> Iterator[_Covariance]:
    means: defaultdict[tuple[Node, BatchReduction], list[tuple[Node, float]]] = defaultdict(list)
    for node in order:
        if node.op == "mean":
            coefficient, argument = build.split_coefficient(build.get_mean_argument(node))
            means[argument, node.attributes].append((node, coefficient))
    if len(means) < 2:
        return
    for product in order:
        if product.op not in ("mul", "square", "matmul"):
            continue
        left, right = _strip_gather(product.args[0]), _strip_gather(product.args[-1])
        if not (left.op == right.op == "mean" and left.attributes == right.attributes):
            continue
        a, b = (
            _apply_gather(factor, build.get_mean_argument(mean))
            for factor, mean in ((product.args[0], left), (product.args[-1], right))
        )
        is_commutative = product.op != "matmul" or product.size == 1
        for factors in ((a, b), (b, a)) if is_commutative else ((a, b),):
            scale, argument = build.split_coefficient(_multiply_like(product, *factors))
            for mean, coefficient in means.get((argument, left.attributes), ()):
                if scale and mean.size == product.size:
                    yield _Covariance(mean, coefficient / scale, product)


def _center_product(product: Node) -> Node:
    """Return mean((a - mean(a)) * (b - mean(b))), where `product` is mean(a) * mean(b)."""
    reduction = _strip_gather(product.args[0]).attributes
    deviations = [
        _apply_gather(factor, build.subtract_mean(_strip_gather(factor)))
        for factor in (product.args[0], product.args[-1])
    ]
    return build.mean(_multiply_like(product, *deviations), reduction)


def _multiply_like(product: Node, a: Node, b: Node) -> Node:
    return build.matmul(a, b, *product.attributes) if product.op == "matmul" else build.mul(a, b)


def _strip_gather(factor: Node) -> Node:
    """Return the operand of an index into an ungrouped mean, as in an outer product of means."""
    source = factor.args[0] if factor.op == "gather" else factor
    return source if source.op == "mean" and not source.attributes.group_keys else factor


def _apply_gather(factor: Node, source: Node) -> Node:
    """Index `source` as `factor` indexes its mean."""
    return build.gather(source, factor.attributes) if factor.op == "gather" else source


def _collect_terms(root: Node) -> dict[Node, float]:
    """Expand `root` as a linear combination, and return the coefficient of each term."""
    coefficients = defaultdict(float, {root: 1.0})
    for node in reversed(
        sort_topologically([root], lambda node: not build.split_linear_terms(node))
    ):
        if terms := build.split_linear_terms(node):
            coefficient = coefficients.pop(node)
            for term, factor in terms:
                coefficients[term] += factor * coefficient
    return dict(coefficients)
