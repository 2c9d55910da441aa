"""The compiled form of a problem: a flat instruction list that any backend can execute.

The extension reads the fields of `Program`, `Level` and `FieldSpec` by name, and the others by
position.

All estimates are stored in one state vector: the variables, the value of each level, the
shifts of rescaled means, and the stored entries of each level's Jacobian, in that order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._data.table import Table
from .._utils.types import Floats, Ints
from . import build
from .callback import Callback
from .elementwise import OPS
from .graph import BatchReduction, CallbackCall, Field, Node, sort_topologically
from .template import GraphTemplate

_NO_INTS: Ints = np.zeros(0, np.int64)
_NO_FLOATS: Floats = np.zeros(0)
_EXPANSIONS = {op: spec.expand for op, spec in OPS.items() if spec.expand}
_CACHE_LINE_SIZE = 8  # In elements. Long vectors are aligned to it.


class Instruction(NamedTuple):
    """A vector of `size` elements computed from earlier instructions; one per row if it reads data.

    | op | ints | result |
    |---|---|---|
    | constant | | `floats` |
    | slot | a `Slot` | a constant whose `floats` are filled in before a backend receives it |
    | input | offset | part of the state |
    | inverse_group_fractions | field | 1 / each group's fraction of the row weight |
    | load | field | the field of the row |
    | row_dot | field | `args[0]`, as (size, width), times the field |
    | lookup | field | the part of `args[0]` that the row's index selects |
    | onehot | field | 1 at the row's index, 0 elsewhere |
    | repeat | | the only element of `args[0]`, `size` times |
    | gather | index | `args[0][index]` |
    | scatter, scatter_max | index | the sum or maximum of the elements with the same index |
    | concat | | the arguments, concatenated |
    | matmul | m, k, n | (m, k) times (k, n) |
    | batch_mean | dataset, outer field or -1, *group keys | a batch mean; see `BatchReduction` |
    | batch_max | dataset, -1, *group keys | the batch maximum of `args[0]` |
    | call | callback, dataset, *fields | a function of `args`: its batch mean (dataset -1: exact) |
    | call_jacobian | callback, dataset, *fields | the dense Jacobian in each of `args` |

    Any other op is one of `PRIMITIVES`, where an argument of size 1 is broadcast.
    """

    op: str
    args: tuple[int, ...]
    size: int
    ints: Ints = _NO_INTS
    floats: Floats = _NO_FLOATS


class FieldSpec(NamedTuple):
    """A `Field`, that references its dataset by index, so that the dataset can be replaced."""

    dataset: int
    name: str
    start: int
    width: int
    kind: str
    limit: int


class Output(NamedTuple):
    instruction: int
    offset: int


class Check(NamedTuple):
    """Bounds on an instruction. A violation at `element_indices[i]` resets `mean_offsets[i]`."""

    instruction: int
    lower: float
    upper: float
    element_indices: Ints
    mean_offsets: Ints


class Level(NamedTuple):
    datasets: list[int]
    values: list[Output]
    jacobians: list[Output]
    # Stored Jacobian entry i is the derivative of state[rows[i]] by state[columns[i]].
    rows: Ints
    columns: Ints
    squared_norm: int
    checks: list[Check]
    # Per rescaled mean: its offset, and its batch's largest exponent with the offset of its shift.
    rescaled: list[tuple[int, Output]]


class Program(NamedTuple):
    tape: list[Instruction]
    fields: list[FieldSpec]
    levels: list[Level]
    # The product of the stored Jacobians, by offset in x.
    gradient: list[Output]
    # The same, with each constant Jacobian in place of its estimate, which only a radius changes.
    folded_gradient: list[Output]
    state_size: int
    callbacks: tuple[Callback, ...] = ()
    # The packed `ObjectiveGraph`, from which the default solver's programs are derived.
    graph: GraphTemplate | None = None


def assign_offsets(state: Sequence[Node]) -> tuple[dict[Node, int], int]:
    """Return the offset of each node in the state vector, and the size of that vector."""
    offsets, state_size = {}, 0
    for node in state:
        if node.op != "variable" and node.size >= 2 * _CACHE_LINE_SIZE:
            state_size += -state_size % _CACHE_LINE_SIZE
        offsets[node] = state_size
        state_size += node.size
    return offsets, state_size


class ProgramBuilder:
    """Emits graph nodes as instructions.

    A node in `offsets` becomes an input, and one in `definitions` is replaced by its value there.
    `tables` and `fields` keep their indices, and any others are appended.
    """

    def __init__(
        self,
        offsets: Mapping[Node, int],
        tables: Sequence[Table] = (),
        fields: Sequence[Field] = (),
        definitions: Mapping[Node, Node] | None = None,
    ) -> None:
        self._offsets, self._definitions = offsets, definitions or {}
        self.tape: list[Instruction] = []
        self._instruction_indices: dict[Node, int] = {}
        self._fields = {field: index for index, field in enumerate(fields)}
        self._callbacks: dict[Callback, int] = {}
        self.datasets = {table: index for index, table in enumerate(tables)}

    def register_dataset(self, dataset: Table) -> int:
        return self.datasets.setdefault(dataset, len(self.datasets))

    def emit_node(self, root: Node) -> int:
        """Return the index of the instruction that computes `root`."""
        indices, offsets = self._instruction_indices, self._offsets
        if root in indices:
            return indices[root]
        for node in sort_topologically([root], lambda node: node in offsets or node in indices):
            if node in indices:
                continue
            if node.op in _EXPANSIONS:
                indices[node] = self.emit_node(_EXPANSIONS[node.op](build, *node.args))
            elif node in self._definitions:
                indices[node] = self.emit_node(self._definitions[node])
            else:
                indices[node] = len(self.tape)
                self.tape.append(self._create_instruction(node))
        return indices[root]

    def build_program(
        self,
        levels: list[Level],
        gradient: list[Output],
        folded_gradient: list[Output],
        state_size: int,
    ) -> Program:
        fields = [
            FieldSpec(self.register_dataset(field.dataset), *field[1:]) for field in self._fields
        ]
        return Program(
            self.tape, fields, levels, gradient, folded_gradient, state_size, (*self._callbacks,)
        )

    def _register_field(self, field: Field) -> int:
        return self._fields.setdefault(field, len(self._fields))

    def _create_instruction(self, node: Node) -> Instruction:
        if node in self._offsets:
            return Instruction("input", (), node.size, np.array([self._offsets[node]], np.int64))
        if node.op == "constant":
            return Instruction(node.op, (), node.size, floats=node.attributes)
        ints = node.attributes
        if isinstance(ints, Field):
            ints = [self._register_field(ints)]
        elif isinstance(ints, BatchReduction):
            outer_field = self._register_field(ints.outer_field) if ints.outer_field else -1
            ints = [
                self.register_dataset(ints.dataset),
                outer_field,
                *map(self._register_field, ints.group_keys),
            ]
        elif isinstance(ints, CallbackCall):
            callback_index = self._callbacks.setdefault(ints.callback, len(self._callbacks))
            dataset = self.register_dataset(ints.fields[0].dataset) if ints.fields else -1
            ints = [callback_index, dataset, *map(self._register_field, ints.fields)]
        args = tuple([self._instruction_indices[arg] for arg in node.args])
        return Instruction(
            node.op, args, node.size, _NO_INTS if ints is None else np.asarray(ints, np.int64)
        )
