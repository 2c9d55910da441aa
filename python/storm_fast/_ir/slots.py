"""Slots: constants whose values are written into a program after it is compiled.

In a formula, a "slot" node has its value as a constant argument. The compiler receives the node
without that argument, so it can depend only on the sign class in `Slot`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._utils.types import Floats
from .graph import Node, create_node, rewrite_graph


class Slot(NamedTuple):
    """The attributes of a "slot" node, and the `ints` of its instruction."""

    number: int
    has_negative: bool
    has_zero: bool
    has_positive: bool

    @property
    def bounds(self) -> tuple[float, float]:
        """An interval that contains every element."""
        min_magnitude = 0.0 if self.has_zero else math.ulp(0.0)
        return (
            -math.inf if self.has_negative else min_magnitude,
            math.inf if self.has_positive else 0.0 - min_magnitude,
        )


def create_slot_node(number: int, values: Floats) -> Node:
    """`number` keeps slots distinct when their values happen to be equal."""
    slot = Slot(number, bool(values.min() < 0), not values.all(), bool(values.max() > 0))
    return create_node("slot", (_create_constant_node(values),), values.size, slot)


def get_lower_bound(node: Node) -> float:
    """Return a lower bound on the elements of a constant or a slot, and -inf for any other node."""
    if node.op == "constant":
        return float(node.attributes.min())
    return float(node.attributes.bounds[0]) if node.op == "slot" else -math.inf


def replace_slots(roots: list[Node], values: Sequence[Floats]) -> list[Node]:
    """Replace each slot of a compiled graph by the constant at its number in `values`."""
    return rewrite_graph(
        roots,
        lambda old, _: (
            _create_constant_node(values[old.attributes.number]) if old.op == "slot" else None
        ),
    )


def _create_constant_node(values: Floats) -> Node:
    # `build.constant` would turn equal elements into a broadcast, which changes the structure.
    return create_node("constant", (), values.size, values)
