"""Reduces the argument of `norm1` to a variable and per-element weights."""

from __future__ import annotations

import numpy as np

from .._utils.types import Floats
from . import build
from .graph import Node


def extract_l1_weights(node: Node) -> tuple[Node, Floats]:
    """Return the variable that `node` indexes and scales, and its weights in `norm1(node)`."""
    weights = np.ones(node.size)
    while node.op != "variable":
        if node.op in ("gather", "repeat"):
            indices = node.attributes if node.op == "gather" else np.zeros(node.size, np.int64)
            node = node.args[0]
            weights = np.bincount(indices, weights, node.size).astype(float)
        elif node.op in ("mul", "div") and node.args[1].op == "constant":
            factors = np.abs(node.args[1].attributes)
            weights = weights * factors if node.op == "mul" else weights / factors
            node = build.broadcast(node.args[0], node.size)
        elif node.op == "mul" and node.args[0].op == "constant":
            weights = weights * np.abs(node.args[0].attributes)
            node = build.broadcast(node.args[1], node.size)
        else:
            raise ValueError(
                "`norm1` takes a variable or a slice of one, with any constant factors; "
                "otherwise use `sum(abs(e))`"
            )
    return node, weights
