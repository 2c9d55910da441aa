"""Finds the values of single variables at which a derivative of the objective is unbounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from .._ir.build import get_constant
from .._ir.elementwise import OPS
from .._ir.graph import Node, sort_topologically
from .._ir.variables import VariableSpec
from .._utils.types import Floats
from .affine import AffineMatcher, ElementwiseAffine
from .branches import is_masked_shared_operand

# (variable, location, whether feasible points lie above the location)
type Singularity = tuple[int, float, bool]

# A singularity at least this far outside the domain needs no margin.
_MIN_SAFE_DISTANCE = 0.01


def find_singularities(
    order: list[Node], matcher: AffineMatcher, specs: Sequence[VariableSpec]
) -> list[Singularity]:
    """Return the innermost singularity on each side of each variable."""
    # An unselected branch of `where` does not restrict the variables.
    order = sort_topologically(order[-1:], is_masked_shared_operand)
    arguments = [
        *((affine, False) for affine in _find_restricted_arguments(order, matcher)),
        *((affine, True) for affine in _find_divisors(order, matcher)),
    ]
    if not arguments:
        return []
    lower, upper = _concatenate_bounds(specs)
    singularities: list[Singularity] = []
    # Upper singularities are the lower singularities of -x.
    for sign, bounds in ((1, lower), (-1, -upper)):
        innermost = np.full(lower.size, -np.inf)
        for (variables, scale, offset), is_pole in arguments:
            locations = np.broadcast_to(-sign * offset / scale, variables.size)
            is_on_side = bounds[variables] >= locations if is_pole else sign * scale > 0
            is_selected = is_on_side & np.isfinite(locations)
            np.maximum.at(innermost, variables[is_selected], locations[is_selected])
        variables = np.flatnonzero(bounds - innermost < _MIN_SAFE_DISTANCE)
        # Adding 0 normalises a negative zero.
        locations = sign * innermost[variables] + 0.0
        singularities += zip(variables.tolist(), locations.tolist(), repeat(sign > 0))
    return singularities


def _find_restricted_arguments(
    order: list[Node], matcher: AffineMatcher
) -> Iterator[ElementwiseAffine]:
    """Yield the affine functions that a logarithm or a fractional power needs to be positive."""
    for node in order:
        domain = spec.domain if (spec := OPS.get(node.op)) else None
        if domain is None or domain.kind == "pole":
            continue
        if not (affine := matcher.match_node(node.args[domain.argument])):
            continue
        if node.op != "pow":
            yield affine._replace(offset=affine.offset - domain.boundary)
        elif (exponents := get_constant(node.args[1])) is not None:
            is_singular = np.broadcast_to(exponents % 1 != 0, node.size)
            yield affine.broadcast_to(node.size).select_elements(np.flatnonzero(is_singular))


def _find_divisors(order: list[Node], matcher: AffineMatcher) -> Iterator[ElementwiseAffine]:
    """Yield the affine factors of every denominator."""
    pending = []
    for node in order:
        if (spec := OPS.get(node.op)) and spec.domain and spec.domain.kind == "pole":
            pending.append(node.args[spec.domain.argument])
        elif (exponents := _get_exponents(node)) is not None and exponents.max() < 0:
            pending.append(node.args[0])
    visited = set()
    while pending:
        node = pending.pop()
        if node in visited or not node.is_varying:
            continue
        visited.add(node)
        exponents = _get_exponents(node)
        if affine := matcher.match_node(node):
            yield affine
        elif node.op in ("mul", "square", "repeat"):
            pending += node.args
        elif node.op == "div" or (exponents is not None and exponents.min() > 0):
            pending.append(node.args[0])


def _get_exponents(node: Node) -> Floats | None:
    return get_constant(node.args[1]) if node.op == "pow" else None


def _concatenate_bounds(specs: Sequence[VariableSpec]) -> tuple[Floats, Floats]:
    lower, upper = [], []
    for spec in specs:
        constraint = spec.constraint
        if constraint.lower.size:
            lower.append(constraint.lower)
            upper.append(constraint.upper)
        else:
            upper.append(np.full(spec.shape, get_radius(spec)).ravel())
            lower.append(-upper[-1])
    return np.concatenate(lower), np.concatenate(upper)


def get_radius(spec: VariableSpec) -> float:
    """Return the bound that a norm ball sets on each element's magnitude, or inf."""
    return spec.constraint.size if spec.constraint.kind in ("ball", "l1ball") else np.inf
