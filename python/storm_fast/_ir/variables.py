"""Descriptions of decision variables and their constraints."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from .._data.labels import AxisLabels, VariableLabels
from .._utils.pickling import set_realigned_state
from .._utils.types import Floats, Shape
from .graph import Node, create_node

NO_BOUNDS: Floats = np.empty(0)


class Constraint(NamedTuple):
    """A domain resolved for one variable. `size` is its total or radius; the bounds are flat."""

    kind: str
    size: float
    lower: Floats
    upper: Floats


FREE = Constraint("free", 0.0, NO_BOUNDS, NO_BOUNDS)


class SupportsResolve(Hashable, Protocol):
    """The interface of `Domain` that backends use."""

    def resolve(self, shape: Shape) -> Constraint: ...


class DeferredDomain(SupportsResolve, Protocol):
    """A domain that `Problem` resolves, once the variable's labels are known."""

    def get_bound_labels(self, shape: Shape) -> list[AxisLabels]: ...

    def resolve_labeled(self, shape: Shape, labels: VariableLabels) -> Constraint: ...


@dataclass(frozen=True)
class VariableSpec:
    """A variable without its graph node. Equality is preserved by pickling."""

    shape: Shape = field(compare=False)
    constraint: Constraint = field(compare=False)
    name: str | None = field(compare=False)
    creation_index: int = field(default_factory=itertools.count().__next__)
    # Distinguishes variables that have the same `creation_index` in different processes.
    token: bytes = field(default_factory=partial(os.urandom, 8))
    # With a `deferred_domain`, `constraint` is free until a problem resolves it.
    deferred_domain: DeferredDomain | None = field(default=None, compare=False)
    # Inferred by each problem, whose graph therefore has a separate node for the variable.
    labels: VariableLabels = field(default=(), hash=False)

    __setstate__ = set_realigned_state


def create_variable_node(spec: VariableSpec) -> Node:
    return create_node("variable", (), math.prod(spec.shape), spec)
