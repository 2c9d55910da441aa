"""Hashes by which a checkpoint identifies its problem.

The hashed bytes are part of checkpoint format 1 and must not change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._data.columns import SparseRows
from .._data.table import Table
from .._ir.objective import CompiledObjective
from .._ir.program import FieldSpec, Program
from .program_cache import ProgramMemo

_SAMPLED_ROW_COUNT = 16
_STRUCTURE_DIGESTS = ProgramMemo[hashlib.blake2b]()

# These tables map a name in the IR to its spelling in format 1. Never change a value. An operation
# that is not listed is spelled by its name, so a renamed one needs an entry.
_OP_SPELLINGS = {
    "heaviside": "above",
    "exp_neg_abs": "decay",
    "batch_max": "peak",
    "row_dot": "project",
    "divide_or_zero": "ratio",
    "inverse_group_fractions": "shares",
    "call_jacobian": "slopes",
    "batch_mean": "total",
}
_FIELD_KIND_SPELLINGS = {"values": "values", "index": "index", "groups": "groups"}
_CONSTRAINT_KIND_SPELLINGS = {
    "free": "free",
    "box": "box",
    "simplex": "simplex",
    "ball": "ball",
    "l1ball": "l1ball",
}


class ProblemFingerprint(NamedTuple):
    objective_hash: str
    data_hash: str
    # The data hash before any `with_data`.
    original_data_hash: str
    # Generated randomly when a problem is built, and preserved by copies and by `with_data`.
    lineage_id: str


def hash_objective(objective: CompiledObjective) -> str:
    """Return a hash that is equal for the same formula in any process."""
    program = objective.program
    digest = _STRUCTURE_DIGESTS.get_value(program, lambda: _hash_structure(program)).copy()
    for instruction in program.tape:
        digest.update(instruction.ints.tobytes())
        digest.update(instruction.floats.tobytes())
    digest.update(hash_variables(objective))
    return digest.hexdigest()


def _hash_structure(program: Program) -> hashlib.blake2b:
    instructions = [
        (_OP_SPELLINGS.get(instruction.op, instruction.op), instruction.args, instruction.size)
        for instruction in program.tape
    ]
    fields = [
        (field.start, field.width, _FIELD_KIND_SPELLINGS[field.kind], field.limit)
        for field in program.fields
    ]
    digest = hashlib.blake2b(digest_size=16)
    digest.update(repr(instructions).encode())
    digest.update(repr(fields).encode())
    for callback in program.callbacks:
        digest.update(repr(callback.name).encode())
    return digest


def hash_variables(objective: CompiledObjective) -> bytes:
    """Return a hash of the variables' shapes, constraints and L1 weights."""
    digest = hashlib.blake2b(digest_size=16)
    for spec, l1_weights in zip(objective.variables, objective.l1_weights, strict=True):
        constraint = spec.constraint
        kind = _CONSTRAINT_KIND_SPELLINGS[constraint.kind]
        digest.update(repr((spec.shape, kind, constraint.size)).encode())
        for array in (constraint.lower, constraint.upper, l1_weights):
            digest.update(array.tobytes())
    return digest.digest()


def hash_data(fields: Sequence[FieldSpec], tables: Sequence[Table]) -> str:
    """Return a constant-time hash of each column's length and a few of its rows.

    It does not depend on the order of `fields`.
    """
    digests = []
    for table_index, name in dict.fromkeys((field.dataset, field.name) for field in fields):
        table = tables[table_index]
        values = table.columns[name].values
        digest = hashlib.blake2b(len(table).to_bytes(8, "little"), digest_size=16)
        for array in (values.data if isinstance(values, SparseRows) else values, table.weights):
            if array is not None:
                sample = array[:: len(array) // _SAMPLED_ROW_COUNT + 1]
                digest.update(sample.astype(np.float64).tobytes())
        digests.append(digest.digest())
    return hashlib.blake2b(b"".join(sorted(digests)), digest_size=16).hexdigest()
