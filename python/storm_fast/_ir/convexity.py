"""The composition rules of disciplined convex programming, with intervals and degrees.

Every rule also holds after smoothing, which increases maxima, absolute values and roots, and
decreases minima. A function with a restricted domain, such as `log`, has its properties on that
domain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

# Absorbs the rounding in (1 / p) * p.
_ORDER_TOLERANCE = 1e-14
_MAX_EXP_ARGUMENT = 700.0


class Properties(NamedTuple):
    """Properties that every element of a value has, as a function of the variables."""

    # An upper bound on the polynomial degree: 0 for a constant, inf for a non-polynomial.
    degree: float
    is_convex: bool
    is_concave: bool
    lower: float
    upper: float
    # A p >= 1 such that the value is nonnegative and its p-th root is convex, or else 0. It is 2
    # for a sum of squares, and inf for a log-convex value.
    root_order: float


def create_properties(
    degree: float,
    lower: float = -inf,
    upper: float = inf,
    *,
    is_convex: bool = False,
    is_concave: bool = False,
    root_order: float = 0.0,
) -> Properties:
    """Return the arguments with the properties that they imply. A NaN bound is no bound."""
    lower, upper = lower if lower < inf else -inf, upper if upper > -inf else inf
    if degree <= 1:
        is_convex = is_concave = True
    if root_order >= 1 - _ORDER_TOLERANCE:
        is_convex, lower, root_order = True, max(lower, 0.0), max(root_order, 1.0)
    else:
        root_order = float(is_convex and lower >= 0)
    if degree == 0 and lower >= 0:
        root_order = inf
    return Properties(degree, is_convex, is_concave, lower, upper, root_order)


UNKNOWN = create_properties(inf)
DATA = create_properties(0)
ZERO = create_properties(0, 0.0, 0.0)
ONE = create_properties(0, 1.0, 1.0)


def infer_negation(a: Properties) -> Properties:
    return create_properties(
        a.degree, -a.upper, -a.lower, is_convex=a.is_concave, is_concave=a.is_convex
    )


def infer_addition(a: Properties, b: Properties) -> Properties:
    return create_properties(
        max(a.degree, b.degree),
        a.lower + b.lower,
        a.upper + b.upper,
        is_convex=a.is_convex and b.is_convex,
        is_concave=a.is_concave and b.is_concave,
        root_order=min(a.root_order, b.root_order),
    )


def infer_sum(a: Properties, min_count: int, max_count: int) -> Properties:
    """The sum of `min_count` to `max_count` elements of `a`."""
    lower, upper = _multiply_intervals(a.lower, a.upper, min_count, max_count)
    return Properties(a.degree, a.is_convex, a.is_concave, lower, upper, a.root_order)


def infer_concatenation(parts: Sequence[Properties]) -> Properties:
    degree, is_convex, is_concave, lower, upper, root_order = zip(*parts, strict=True)
    return Properties(
        max(degree), all(is_convex), all(is_concave), min(lower), max(upper), min(root_order)
    )


def infer_product(a: Properties, b: Properties) -> Properties:
    lower, upper = _multiply_intervals(a.lower, a.upper, b.lower, b.upper)
    if b.degree == 0:
        a, b = b, a
    if a.degree > 0:
        root_order = inf if a.root_order == b.root_order == inf else 0.0
        return create_properties(a.degree + b.degree, lower, upper, root_order=root_order)
    is_nonnegative, is_nonpositive = a.lower >= 0, a.upper <= 0
    return create_properties(
        b.degree,
        lower,
        upper,
        is_convex=(is_nonnegative and b.is_convex) or (is_nonpositive and b.is_concave),
        is_concave=(is_nonnegative and b.is_concave) or (is_nonpositive and b.is_convex),
        root_order=b.root_order if is_nonnegative else 0.0,
    )


def infer_masked(mask: Properties, a: Properties) -> Properties:
    """The product of `a` and a value that is 0 or 1."""
    return infer_product(create_properties(mask.degree, 0.0, 1.0), a)


def infer_power(a: Properties, exponent: float) -> Properties:
    if exponent == 0:
        return ONE
    if exponent == 1:
        return a
    is_integer = exponent.is_integer()
    degree = a.degree * exponent if is_integer and exponent > 0 else _infer_degree(a)
    if is_integer and a.lower < 0:
        is_even = exponent % 2 == 0
        if a.upper <= 0:
            reflected = infer_power(infer_negation(a), exponent)
            return reflected if is_even else infer_negation(reflected)
        root_order = exponent if is_even and exponent > 0 and a.degree <= 1 else 0.0
        return create_properties(degree, 0.0 if is_even else -inf, root_order=root_order)
    # From here on the base is nonnegative wherever the power is defined.
    lower, upper = (_raise_bound(bound, exponent) for bound in (a.lower, a.upper))
    if exponent < 0:
        return create_properties(degree, upper, lower, root_order=inf if a.is_concave else 0.0)
    return create_properties(
        degree,
        lower,
        inf if exponent < 1 and degree else upper,
        is_concave=exponent < 1 and a.is_concave,
        root_order=exponent * max(a.root_order, a.degree <= 1),
    )


def infer_pow(base: Properties, exponent: Properties) -> Properties:
    if exponent.degree == 0 and exponent.lower == exponent.upper:
        return infer_power(base, exponent.lower)
    if base.degree == 0 and base.lower > 0:
        return infer_exp(infer_product(infer_log(base), exponent))
    return infer_bounded((base, exponent), 0.0 if base.lower >= 0 else -inf, inf)


def infer_exp(a: Properties) -> Properties:
    return create_properties(
        _infer_degree(a),
        math.exp(min(a.lower, _MAX_EXP_ARGUMENT)),
        math.exp(a.upper) if a.upper < _MAX_EXP_ARGUMENT else inf,
        root_order=inf if a.is_convex else 0.0,
    )


def infer_expm1(a: Properties) -> Properties:
    return infer_addition(infer_exp(a), infer_negation(ONE))


def infer_log(a: Properties) -> Properties:
    lower, upper = (math.log(bound) if bound > 0 else -inf for bound in (a.lower, a.upper))
    return create_properties(
        _infer_degree(a), lower, upper, is_convex=a.root_order == inf, is_concave=a.is_concave
    )


def infer_maximum(a: Properties, b: Properties) -> Properties:
    """Any convex nondecreasing function that is at least max(a, b), such as `logaddexp`."""
    return create_properties(
        _infer_degree(a, b), max(a.lower, b.lower), is_convex=a.is_convex and b.is_convex
    )


def infer_minimum(a: Properties, b: Properties) -> Properties:
    return infer_negation(infer_maximum(infer_negation(a), infer_negation(b)))


def infer_even_loss(a: Properties) -> Properties:
    """Any even, convex and nonnegative function, such as `abs`."""
    is_convex = a.degree <= 1 or a.root_order > 0 or (a.is_concave and a.upper <= 0)
    return create_properties(_infer_degree(a), 0.0, is_convex=is_convex)


def infer_bounded(args: Sequence[Properties], lower: float, upper: float) -> Properties:
    """Any function of `args` with values from `lower` to `upper`."""
    return create_properties(_infer_degree(*args), lower, upper)


def _infer_degree(*args: Properties) -> float:
    """The degree of a non-polynomial function of `args`."""
    for arg in args:
        if arg.degree:
            return inf
    return 0


def _multiply_intervals(a: float, b: float, c: float, d: float) -> tuple[float, float]:
    """The interval [a, b] * [c, d], where 0 * inf is 0."""
    products = (a and c and a * c, a and d and a * d, b and c and b * c, b and d and b * d)
    return min(products), max(products)


def _raise_bound(bound: float, exponent: float) -> float:
    try:
        return math.pow(max(bound, 0.0), exponent)
    except (OverflowError, ValueError):
        return inf
