"""Builds the domain and overflow checks of tracked means, and rescales means of exponentials."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._ir import build
from .._ir.elementwise import OPS
from .._ir.graph import Node, create_node, find_users, rewrite_graph, sort_topologically
from .._ir.logarithms import extract_exponent, has_exponential
from .._ir.objective_graph import RescaledMeans
from .._ir.patterns import get_domain, match_where
from .._ir.slots import get_lower_bound
from .._utils.types import Ints
from .branches import match_restricted_argument
from .derivatives import compute_jacobians

# A rescaled mean stays within this factor of 1, so its square and Jacobian do not overflow.
RESCALED_RANGE = 1e100
_UNSELECTED_EXPONENT = -1e300

# Up to these sizes, each checked element is traced to the mean elements on which it depends.
_MAX_TRACED_PATH_LENGTH = 32
_MAX_TRACED_PAIR_COUNT = 2**20

_REDUCING_OPS = ("scatter", "scatter_max", "matmul", "call")
_SIGN_PRESERVING_OPS = ("mean", "gather", "repeat", "scatter", "lookup", "matmul")


def rescale_exponentials(order: list[Node]) -> tuple[Node, RescaledMeans]:
    """Rewrite each `log(mean(exp(z)))` as `log(mean(exp(z - m))) + m`. The engine selects m."""
    objective = order[-1]
    if not any(a.op == "log" and a.depth for a in order):
        return objective, {}
    users = find_users(order)

    def has_only_log_users(a: Node) -> bool:
        return bool(users[a]) and all(
            user.op == "log"
            or (_strip_indexing_and_scaling(user) is not user and has_only_log_users(user))
            for user in users[a]
        )

    shifts = {
        a: create_node("shift", (), a.size, index)
        for index, a in enumerate(order)
        if a.op == "mean" and has_only_log_users(a) and _split_exponential(a.args[0])
    }
    rescaled = {}

    def rewrite_node(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old in shifts and (factors := _split_exponential(args[0])):
            exponent, shift = build.broadcast(factors[0], args[0].size), shifts[old]
            for key in old.attributes.group_keys:
                shift = build.take(shift, key)
            term = build.mul(
                build.apply_op("exp", build.apply_op("sub", exponent, shift)), factors[1]
            )
            mean = create_node("mean", (term,), old.size, old.attributes)
            rescaled[mean] = (
                shifts[old],
                create_node("batch_max", (exponent,), old.size, old.attributes),
            )
            return mean
        if old.op == "log" and _strip_indexing_and_scaling(old.args[0]) in shifts:
            return build.apply_op(
                "add", build.apply_op("log", *args), _build_shift(old.args[0], shifts)
            )
        return None

    return (rewrite_graph([objective], rewrite_node)[0] if shifts else objective), rescaled


def _split_exponential(a: Node, max_depth: int = 4) -> tuple[Node, Node] | None:
    """Return (z, factor) with a = exp(z) * factor, or None if `a` has no exponential factor."""
    if has_exponential(a) and (z := extract_exponent(a, include_means=False)):
        return z, build.constant(1)
    if max_depth and a.op in ("mul", "div"):
        for first, second in (a.args, a.args[::-1])[: 1 + (a.op == "mul")]:
            if factors := _split_exponential(first, max_depth - 1):
                return factors[0], (build.mul if a.op == "mul" else build.div)(factors[1], second)
    if max_depth and a.op == "multiply_or_zero":
        mask, factors = a.args[0], _split_exponential(a.args[1], max_depth - 1)
        # An unselected row must not determine the shift.
        return factors and (
            build.where(mask, factors[0], build.constant(_UNSELECTED_EXPONENT)),
            build.apply_mask(mask, factors[1]),
        )
    if max_depth and (parts := match_where(a)):
        mask, *branches = parts
        if_true, if_false = (_split_exponential(branch, max_depth - 1) for branch in branches)
        if if_true and if_false:
            exponent = build.where(mask, if_true[0], if_false[0])
            return exponent, build.where(mask, if_true[1], if_false[1])
    return None


def _strip_indexing_and_scaling(a: Node) -> Node:
    """Return the node under any indexing, broadcasts and scalar coefficients of `a`."""
    while True:
        inner = (
            a.args[0] if a.op in ("gather", "repeat", "lookup") else build.split_coefficient(a)[1]
        )
        if inner is a:
            return a
        a = inner


def _build_shift(a: Node, shifts: dict[Node, Node]) -> Node:
    if a in shifts:
        return shifts[a]
    inner = _build_shift(a.args[-1], shifts)
    return inner if a.op == "mul" else create_node(a.op, (inner,), a.size, a.attributes)


class Limit(NamedTuple):
    """Bounds on a function of tracked means."""

    bounded: Node
    lower: float
    upper: float
    # Elements of `bounded`, with a mean and its elements to reset if those are out of bounds.
    dependencies: list[tuple[Ints, Node, Ints]]


class _Provenance(NamedTuple):
    """A node's deepest means, the longest path from them, and whether any path has a reduction."""

    means: dict[Node, None]
    path_length: int = 0
    has_reduction: bool = False


def find_limits(order: list[Node], rescaled: Iterable[Node]) -> Iterator[Limit]:
    bounds: dict[Node, tuple[float, float]] = {}
    for arg, lower in _find_lower_bounds(order):
        bounds[arg] = max(bounds.get(arg, (lower, math.inf)), (lower, math.inf))
    bounds.update(dict.fromkeys(rescaled, (1 / RESCALED_RANGE, RESCALED_RANGE)))
    provenance = _trace_provenance(sort_topologically(bounds))
    for arg, (lower, upper) in bounds.items():
        means, path_length, has_reduction = provenance[arg]
        pair_count = arg.size * sum(mean.size for mean in means)
        if path_length <= _MAX_TRACED_PATH_LENGTH and (
            pair_count <= _MAX_TRACED_PAIR_COUNT or not has_reduction
        ):
            dependencies = [
                (j.rows, mean, j.columns)
                for mean, j in compute_jacobians(arg).items()
                if mean in means
            ]
            yield Limit(arg, lower, upper, dependencies)
        else:
            negated_minimum = create_node(
                "scatter_max", (build.scale(-1, arg),), 1, np.zeros(arg.size, np.int64)
            )
            dependencies = [
                (np.zeros(mean.size, np.int64), mean, np.arange(mean.size)) for mean in means
            ]
            yield Limit(negated_minimum, -math.inf, -lower, dependencies)


def _trace_provenance(order: list[Node]) -> dict[Node, _Provenance]:
    provenance: dict[Node, _Provenance] = {}
    for a in order:
        if a.op == "mean":
            provenance[a] = _Provenance({a: None})
        elif a.depth and not a.datasets:
            sources = [provenance[arg] for arg in a.args if arg.depth == a.depth]
            provenance[a] = _Provenance(
                sources[0].means
                if len(sources) == 1
                else {m: None for source in sources for m in source.means},
                1 + max(source.path_length for source in sources),
                a.op in _REDUCING_OPS or any(source.has_reduction for source in sources),
            )
    return provenance


def _find_lower_bounds(order: list[Node]) -> Iterator[tuple[Node, float]]:
    """Yield functions of tracked means, each with the lower bound of its user's domain."""
    if not any(a.depth and get_domain(a) for a in order):
        return
    nonnegative_nodes: set[Node] = set()
    for a in order:
        if _is_nonnegative(a, [arg in nonnegative_nodes for arg in a.args]):
            nonnegative_nodes.add(a)
        if not a.depth or not (domain := get_domain(a)):
            continue
        arg, lower = a.args[domain.argument], domain.boundary
        if arg.op == "detach":
            arg = arg.args[1]
        # In a branch of `where`, only an error of estimation can violate a bound that always holds.
        if (operand := match_restricted_argument(arg)) in nonnegative_nodes and arg.datasets:
            arg = operand
        if domain.kind == "pole" and arg not in nonnegative_nodes:
            continue
        if domain.kind != "closed":
            lower = max(math.nextafter(lower, math.inf), lower + sys.float_info.min)
        # A check on a square would not detect a sign change of its argument.
        while arg.op == "lookup" or (
            lower > 0 and arg.op == "square" and arg.args[0] in nonnegative_nodes
        ):
            arg = arg.args[0]
        if arg.depth and not arg.datasets:
            yield arg, lower


def _is_nonnegative(a: Node, has_nonnegative_args: list[bool]) -> bool:
    if spec := OPS.get(a.op):
        preserves_sign = spec.preserves_sign
        return spec.bounds[0] >= 0 or bool(preserves_sign and preserves_sign(has_nonnegative_args))
    return (
        (a.op in _SIGN_PRESERVING_OPS and all(has_nonnegative_args))
        or a.op == "inverse_group_fractions"
        or (a.op == "matmul" and a.size == 1 and a.args[0] is a.args[1])
        or get_lower_bound(a) >= 0
    )
