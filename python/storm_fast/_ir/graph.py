"""The expression graph: hash-consed nodes whose values are flat vectors.

Shapes belong to `Expression`. Here every rearrangement is a gather or a scatter with a fixed index,
which keeps the derivative rules and the engines small.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import ref

import numpy as np

from .._data.table import Table
from .._utils.pickling import realign_arrays
from .callback import Callback

MAX_ELEMENT_COUNT = 2**25
ROW_READING_OPS = ("load", "row_dot", "lookup", "onehot")


class Field(NamedTuple):
    """`width` consecutive elements of each row of a column.

    An "index" contains integers below `limit`; "groups" are a column's `limit` distinct labels.
    """

    dataset: Table
    name: str
    start: int
    width: int
    kind: Literal["values", "index", "groups"] = "values"
    limit: int = 0


class BatchReduction(NamedTuple):
    """The reduction over rows of a `mean`, `batch_mean` or `batch_max` node.

    Each row accumulates into the slot that its `group_keys` select. With `outer_field`, it
    contributes the outer product of the node's argument and that field.
    """

    dataset: Table
    group_keys: tuple[Field, ...] = ()
    outer_field: Field | None = None

    @property
    def group_count(self) -> int:
        return math.prod([key.limit for key in self.group_keys])


class CallbackCall(NamedTuple):
    """The Python function of a `call` or `call_jacobian` node, and its batch's columns, if any.

    The function averages its batch itself, so the node is not per-row.
    """

    callback: Callback
    fields: tuple[Field, ...]


class Node:
    """One operation. Equal operations on the same arguments are the same object."""

    __slots__ = (
        "__weakref__",
        "args",
        "attributes",
        "datasets",
        "depth",
        "is_varying",
        "op",
        "size",
    )

    def __init__(self, op: str, args: tuple[Node, ...], size: int, attributes: Any) -> None:
        self.op, self.args, self.size, self.attributes = op, args, size, attributes
        # A mean is an input of later levels, so it varies even with no variable in it.
        depth, is_varying = 0, op in ("variable", "mean")
        datasets: tuple[Table, ...] = (attributes.dataset,) if op in ROW_READING_OPS else ()
        for a in args:
            is_varying = is_varying or a.is_varying
            if a.depth > depth:
                depth = a.depth
            if a.datasets and a.datasets != datasets:
                datasets = (*dict.fromkeys(datasets + a.datasets),) if datasets else a.datasets
        # The datasets over whose rows the node has not been reduced.
        self.datasets: tuple[Table, ...] = (
            () if op in ("mean", "batch_mean", "batch_max") else datasets
        )
        # The number of nested means.
        self.depth: int = depth + (op == "mean")
        # Whether the node depends on a variable or a mean.
        self.is_varying: bool = is_varying

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied formula keeps reading the same variables.
        return _unpickle_node, (self.op, self.args, self.size, self.attributes)


# A `WeakValueDictionary` would double the cost of `create_node`, which dominates compilation.
_interned_nodes: dict[Hashable, ref[Node]] = {}


def create_node(op: str, args: tuple[Node, ...], size: int, attributes: Any = None) -> Node:
    attribute_key = attributes.tobytes() if type(attributes) is np.ndarray else attributes
    key = (op, size, attribute_key, *map(id, args))
    reference = _interned_nodes.get(key)
    if reference is None or (node := reference()) is None:
        if size > MAX_ELEMENT_COUNT:
            check_element_count(size)
        node = Node(op, args, size, attributes)
        _interned_nodes[key] = ref(node, partial(_remove_entry, _interned_nodes, key))
    return node


def _remove_entry(nodes: dict[Hashable, ref[Node]], key: Hashable, reference: ref[Node]) -> None:
    if nodes.get(key) is reference:
        del nodes[key]


def _unpickle_node(op: str, args: tuple[Node, ...], size: int, attributes: Any) -> Node:
    is_array = isinstance(attributes, np.ndarray)
    return create_node(op, args, size, realign_arrays(attributes) if is_array else attributes)


def check_gradient_size(node: Node) -> None:
    """Refuse a reduction of `node` before its indices are allocated, if the state cannot fit.

    The state contains each variable, and a derivative for each element that is reduced.
    """
    if 2 * node.size > MAX_ELEMENT_COUNT and any(
        part.op == "variable" and part.size == node.size for part in sort_topologically([node])
    ):
        check_element_count(2 * node.size)


def check_element_count(count: int) -> None:
    if count > MAX_ELEMENT_COUNT:
        raise ValueError(
            f"this formula needs a value or a Jacobian with {count:,} elements, and the limit is "
            f"{MAX_ELEMENT_COUNT:,}; reduce vectors to fewer elements inside the mean"
        )


def sort_topologically(
    roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """Return the nodes under `roots` in post-order, treating `stop` nodes as leaves."""
    order: list[Node] = []
    visited: set[Node] = set()
    # Iterative, because the graph's depth may exceed the recursion limit.
    path: list[Node] = []
    pending = [iter(roots)]
    while pending:
        for current in pending[-1]:
            if current not in visited:
                visited.add(current)
                if current.args and not stop(current):
                    path.append(current)
                    pending.append(iter(current.args))
                    break
                order.append(current)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def find_users(order: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    """Return, for each node, the nodes of `order` that have it as an argument."""
    users = defaultdict(list)
    for node in order:
        for arg in node.args:
            users[arg].append(node)
    return users


type RewriteRule = Callable[[Node, tuple[Node, ...]], Node | None]


def rewrite_graph(
    roots: list[Node],
    rule: RewriteRule,
    stop: Callable[[Node], bool] = lambda _: False,
) -> list[Node]:
    """Copy a graph. `rule(old, new_args)` returns the replacement, or None to keep its op."""
    replacements: dict[Node, Node] = {}
    for old in sort_topologically(roots, stop):
        args = old.args if stop(old) else tuple(replacements[arg] for arg in old.args)
        is_unchanged = args == old.args
        replacements[old] = rule(old, args) or (
            old if is_unchanged else create_node(old.op, args, old.size, old.attributes)
        )
    return [replacements[root] for root in roots]
