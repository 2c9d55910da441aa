"""The properties of an objective that the default solver's certificates rely on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._ir.build import get_scalar_value
from .._ir.convexity import Properties
from .._ir.graph import Node
from .._ir.objective_graph import ObjectiveGraph
from .._ir.patterns import get_root_exponent
from .._ir.variables import VariableSpec
from .._utils.types import Floats, Ints
from .affine import AffineMatcher
from .inference import infer_properties, infer_radicand_bounds
from .regularizers import compute_ridge, find_additive_terms, find_penalized_groups
from .singularities import Singularity, find_singularities, get_radius


class Structure(NamedTuple):
    """Proved properties of an objective without its `norm1` terms, on the variables' domains.

    False means unproved. Convexity and nonnegativity also hold after smoothing.
    """

    is_convex: bool
    is_nonnegative: bool
    # Whether it is a polynomial of degree at most 2.
    is_quadratic: bool
    # Each variable's coefficient of x ** 2 / 2. If `is_convex`, the remainder is convex too.
    ridge: Floats
    singularities: list[Singularity]
    # Whether an unbounded derivative of a root is neither smoothed nor among `singularities`.
    has_singular_root: bool
    # The variables of each Euclidean norm that is a term of the objective.
    penalized_groups: list[Ints]


def analyze_structure(
    graph: ObjectiveGraph, order: list[Node], specs: Sequence[VariableSpec]
) -> Structure:
    """Analyse an unsmoothed objective. `order` is the post-order of `graph.root`."""
    bounds = dict(zip(graph.variables, map(_get_variable_bounds, specs), strict=True))
    properties, matcher = infer_properties(order, bounds), AffineMatcher(graph.offsets)
    result, dimension = properties[graph.root], sum(node.size for node in graph.variables)
    # Extreme constants may overflow. Non-finite results are discarded.
    with np.errstate(all="ignore"):
        terms = find_additive_terms(order, properties)
        has_singular_root = _has_singular_root(order, properties, matcher)
        return Structure(
            is_convex=result.is_convex and not has_singular_root,
            is_nonnegative=result.lower >= 0,
            is_quadratic=result.degree <= 2,
            ridge=compute_ridge(terms, matcher, dimension),
            singularities=find_singularities(order, matcher, specs),
            has_singular_root=has_singular_root,
            penalized_groups=list(find_penalized_groups(terms, matcher)),
        )


def _get_variable_bounds(spec: VariableSpec) -> tuple[float, float]:
    """Return an interval that contains all elements of a variable."""
    _, _, lower, upper = spec.constraint
    radius = get_radius(spec)
    return (lower.min().item(), upper.max().item()) if lower.size else (-radius, radius)


def _has_singular_root(
    order: list[Node], properties: Mapping[Node, Properties], matcher: AffineMatcher
) -> bool:
    if any(node.op == "pow" and _is_singular_power(node, properties, matcher) for node in order):
        return True
    radicands = [
        radicand
        for radicand in (node.args[0] for node in order if get_root_exponent(node))
        if properties[radicand].degree
        and properties[radicand].lower <= 0
        and not matcher.match_node(radicand)
    ]
    bounds = infer_radicand_bounds(order) if radicands else {}
    return any(bounds[radicand] < 0 for radicand in radicands)


def _is_singular_power(
    node: Node, properties: Mapping[Node, Properties], matcher: AffineMatcher
) -> bool:
    """Whether it may be a root of 0 whose exponent, not being one number, prevents smoothing."""
    if get_scalar_value(node.args[1]) is not None:
        return False
    base, exponent = (properties[arg] for arg in node.args)
    if not base.degree or base.lower > 0 or exponent.lower >= 1 or exponent.upper <= 0:
        return False
    return node.args[1].op != "constant" or not matcher.match_node(node.args[0])
