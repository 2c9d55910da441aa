"""Recognises values whose every element is an affine function of one variable element."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._ir.build import get_constant
from .._ir.graph import Node
from .._utils.types import Floats, Ints


class ElementwiseAffine(NamedTuple):
    """The value `scale * x[variables] + offset`, where `scale` and `offset` are broadcast."""

    variables: Ints
    scale: Floats
    offset: Floats

    def select_elements(self, indices: Ints) -> ElementwiseAffine:
        scale, offset = (part if part.size == 1 else part[indices] for part in self[1:])
        return ElementwiseAffine(self.variables[indices], scale, offset)

    def broadcast_to(self, size: int) -> ElementwiseAffine:
        if self.variables.size == size:
            return self
        return self._replace(variables=np.broadcast_to(self.variables, size))


class AffineMatcher:
    """Matches nodes against `ElementwiseAffine`, and caches the results."""

    def __init__(self, offsets: Mapping[Node, int]) -> None:
        self._offsets = offsets
        self._matches: dict[Node, ElementwiseAffine | None] = {}

    def match_node(self, node: Node) -> ElementwiseAffine | None:
        if node.datasets or node.depth:
            return None
        path = []
        while node not in self._matches:
            operands = [arg for arg in node.args if get_constant(arg) is None]
            if node.op == "variable":
                variables = np.arange(self._offsets[node], self._offsets[node] + node.size)
                self._matches[node] = ElementwiseAffine(variables, np.ones(1), np.zeros(1))
            elif len(operands) == 1 and (
                node.op in ("gather", "repeat", "add", "sub", "mul")
                or (node.op == "div" and operands[0] is node.args[0])
            ):
                path.append(node)
                node = operands[0]
            else:
                self._matches[node] = None
        affine = self._matches[node]
        for user in reversed(path):
            affine = self._matches[user] = affine and self._apply_node(user, node, affine)
            node = user
        return affine

    @staticmethod
    def _apply_node(node: Node, operand: Node, affine: ElementwiseAffine) -> ElementwiseAffine:
        op, args = node.op, node.args
        if op == "gather":
            return affine.select_elements(node.attributes)
        variables, scale, offset = affine = affine.broadcast_to(node.size)
        is_left = args[0] is operand
        constant = get_constant(args[-1] if is_left else args[0])
        # The entropy rewrite adds the smallest normal number, which is not a real offset.
        if constant is None or (op == "add" and constant[0] == sys.float_info.min):
            return affine
        if op == "add":
            offset = offset + constant
        elif op == "sub":
            scale, offset = (scale, offset - constant) if is_left else (-scale, constant - offset)
        else:
            factor = constant if op == "mul" else 1 / constant
            scale, offset = scale * factor, offset * factor
        return ElementwiseAffine(variables, scale, offset)
