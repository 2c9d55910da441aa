"""Finds the nonsmooth nodes of an objective."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from .._ir.build import get_constant
from .._ir.elementwise import OPS
from .._ir.graph import Node, find_users
from .._ir.patterns import get_root_exponent, match_logaddexp, match_segment_max, skip_indexing
from .inference import infer_radicand_bounds


def find_squared_hinges(order: list[Node]) -> dict[Node, Hashable]:
    """Return the per-row hinges of a single level that are differentiable, like
    `maximum(e, 0) ** 2`. They need smoothing only if few rows have curvature."""
    hinges = [n for n in _filter_variable_dependent(order) if n.op in ("max", "min") and n.datasets]
    if not hinges or order[-1].depth > 1:
        return {}
    users = find_users(order)
    return {n: n for n in hinges if users[n] and all(_is_high_power(u, n) for u in users[n])}


def find_nonsmooth_nodes(order: list[Node]) -> dict[Node, Hashable]:
    """Return the nodes to smooth, each with a key. Equal keys share a smoothing parameter."""
    nodes: dict[Node, Hashable] = {}
    users, lower_bounds = None, None
    for node in _filter_variable_dependent(order):
        if not (spec := OPS.get(node.op)):
            continue
        match spec.smoothing and spec.smoothing.kind:
            case "breakpoint":
                users = users or find_users(order)
                if not _is_differentiable(node, users):
                    operands = map(skip_indexing, node.args)
                    nodes[node] = frozenset(arg for arg in operands if arg.is_varying)
            case "root" if get_root_exponent(node):
                # Smoothing a root whose radicand can be negative would extend its domain.
                lower_bounds = lower_bounds or infer_radicand_bounds(order)
                if lower_bounds[node.args[0]] == 0:
                    nodes[node] = node
            case "narrow":
                nodes[node] = tuple(map(skip_indexing, node.args))
            case None if match_segment_max(node):
                nodes[node] = node
    return nodes


def _filter_variable_dependent(order: list[Node]) -> Iterator[Node]:
    """Yield the nodes that depend on a variable. A condition like `x > mean(x)` must stay exact."""
    nodes: set[Node] = set()
    for node in order:
        if node.op == "variable" or not nodes.isdisjoint(node.args):
            nodes.add(node)
            yield node


def _is_differentiable(node: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Whether the users of a piecewise-linear node are differentiable at its breakpoint."""
    constants = [arg.attributes for arg in node.args if arg.op == "constant"]
    if not all(np.isfinite(values).all() for values in constants):
        return True
    is_zero_at_breakpoint = len(node.args) == 1 or any(not values.any() for values in constants)
    return bool(users[node]) and all(
        match_logaddexp(user) is node or (is_zero_at_breakpoint and _is_high_power(user, node))
        for user in users[node]
    )


def _is_high_power(user: Node, base: Node) -> bool:
    """Whether `user` is `base` to a power of at least 2, whose derivative is 0 where `base` is."""
    if user.op == "pow":
        exponents = get_constant(user.args[1])
        return exponents is not None and bool(exponents.min() >= 2)
    if user.op == "mul":
        return any(arg.op == "square" and arg.args[0] is base for arg in user.args)
    return user.op == "square"
