"""A bounded cache of compiled programs, keyed by the structure of the formula.

A key has every node's operation, size, arguments and attributes, which includes each constant and
domain. It omits what the compiler never receives: the values of slots, and the identities, names
and labels of variables and tables. So an entry references no rows.

Each access is an atomic operation on a dict, so there is no lock for a forked child to inherit. Two
threads that miss together both compile, and get equal programs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .._compiler.levels import compile_objective
from .._data.table import Table
from .._ir.build import count_stored_elements
from .._ir.graph import BatchReduction, Field, Node, create_node, rewrite_graph, sort_topologically
from .._ir.program import Instruction, Program
from .._ir.template import GraphTemplate
from .._ir.variables import VariableSpec, create_variable_node
from .._utils.types import Floats

MAX_ENTRY_COUNT = 128
# The default solver's programs, which live as long as an entry, are not counted.
MAX_BYTE_COUNT = 2**25
# The approximate size of an instruction's Python objects, with those of its node in the key.
_BYTES_PER_INSTRUCTION = 500


class ProgramInstance(NamedTuple):
    # Its slots are filled with `slot_values`, except in its `graph`.
    program: Program
    tables: list[Table]
    slot_values: tuple[Floats, ...]


class _Entry(NamedTuple):
    program: Program
    # For each dataset of `program`, its index in order of first occurrence in the formula.
    table_indices: list[int]
    byte_count: int


# From the least to the most recently used.
_entries: dict[Hashable, _Entry] = {}


class ProgramMemo[T]:
    """A value for each program, shared by all its instances and freed with the last of them.

    The value must not depend on anything that a key omits, except through unfilled slots.
    """

    def __init__(self) -> None:
        self._values: WeakKeyDictionary[GraphTemplate, T] = WeakKeyDictionary()

    def get_value(self, program: Program, compute: Callable[[], T]) -> T:
        # A callback may reference its problem, which would keep the value alive.
        if program.graph is None or program.callbacks:
            return compute()
        if (value := self._values.get(program.graph)) is None:
            value = self._values[program.graph] = compute()
        return value


def clear_program_cache() -> None:
    _entries.clear()


def get_program(root: Node, variables: Sequence[Node]) -> ProgramInstance:
    """Return the program of `root`, which is compiled unless it is cached."""
    order = sort_topologically([*variables, root], lambda node: node.op == "slot")
    slots = [node for node in order if node.op == "slot"]
    key, tables = _build_key(order, root, len(variables))
    if (entry := _entries.pop(key, None)) is not None:
        _entries[key] = entry
        program, tables = entry.program, [tables[index] for index in entry.table_indices]
    else:
        program, program_tables = _compile_anonymous(root, variables, slots)
        if key is not None:
            table_indices = [*map(tables.index, program_tables)]
            _insert_entry(key, _Entry(program, table_indices, _estimate_bytes(program, variables)))
        tables = program_tables
    values = tuple(node.args[0].attributes for node in slots)
    if values:
        program = program._replace(tape=fill_slots(program.tape, values))
    return ProgramInstance(program, tables, values)


def fill_slots(tape: list[Instruction], values: Sequence[Floats]) -> list[Instruction]:
    """Return `tape` with each slot replaced by the constant at its number in `values`."""
    return [
        Instruction("constant", (), instruction.size, floats=values[instruction.ints[0]])
        if instruction.op == "slot"
        else instruction
        for instruction in tape
    ]


def _build_key(
    order: list[Node], root: Node, variable_count: int
) -> tuple[Hashable | None, list[Table]]:
    """Return the key, or None if the formula is not cacheable, and its tables."""
    tables: dict[Table, int] = {}
    has_lookup = any(node.op == "lookup" for node in order)

    def describe_field(field: Field) -> Hashable:
        # The density of a sparse column selects the form of its product with a lookup.
        density = count_stored_elements(field) if has_lookup else None
        return tables.setdefault(field.dataset, len(tables)), field[1:], density

    indices: dict[Node, int] = {}
    records: list[Hashable] = []
    for index, node in enumerate(order):
        indices[node] = index
        attributes, args = node.attributes, node.args
        kind = type(attributes)
        if attributes is None or node.op == "matmul":
            pass
        elif kind is np.ndarray:
            attributes = attributes.tobytes()
        elif kind is Field:
            attributes = describe_field(attributes)
        elif kind is BatchReduction and attributes.outer_field is None:
            table_index = tables.setdefault(attributes.dataset, len(tables))
            attributes = table_index, *map(describe_field, attributes.group_keys)
        elif kind is VariableSpec:
            domain, size, lower, upper = attributes.constraint
            attributes = attributes.shape, domain, size, lower.tobytes(), upper.tobytes()
        elif node.op == "slot":
            attributes, args = attributes[1:], ()
        else:
            # In particular a callback, which may reference anything.
            return None, []
        records.append((node.op, node.size, attributes, *map(indices.__getitem__, args)))
    return (variable_count, indices[root], *records), list(tables)


def _compile_anonymous(
    root: Node, variables: Sequence[Node], slots: list[Node]
) -> tuple[Program, list[Table]]:
    """Compile `root` without the information that its key omits."""
    replacements = {
        node: create_variable_node(
            VariableSpec(node.attributes.shape, node.attributes.constraint, None)
        )
        for node in variables
    }
    for number, node in enumerate(slots):
        slot = node.attributes._replace(number=number)
        replacements[node] = create_node("slot", (), node.size, slot)
    (root,) = rewrite_graph([root], lambda old, _: replacements.get(old))
    return compile_objective(root, [replacements[node] for node in variables])


def _estimate_bytes(program: Program, variables: Sequence[Node]) -> int:
    arrays = [array for item in program.tape for array in (item.ints, item.floats)]
    arrays += [array for level in program.levels for array in (level.rows, level.columns)]
    arrays += [array for node in variables for array in node.attributes.constraint[2:]]
    # The key has a copy of most arrays.
    return 2 * sum(array.nbytes for array in arrays) + _BYTES_PER_INSTRUCTION * len(program.tape)


def _insert_entry(key: Hashable, entry: _Entry) -> None:
    if entry.byte_count > MAX_BYTE_COUNT:
        return
    _entries[key] = entry
    byte_count = 0
    for count, (other_key, other) in enumerate(reversed(_entries.copy().items()), 1):
        byte_count += other.byte_count
        if count > MAX_ENTRY_COUNT or byte_count > MAX_BYTE_COUNT:
            _entries.pop(other_key, None)
