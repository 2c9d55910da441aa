"""A NumPy interpreter for a compiled problem's tape, exposed as a list of `Level` objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from .._data.columns import SparseRows
from .._ir.elementwise import PRIMITIVES
from .._ir.program import Instruction, Output
from .._problem.problem import Problem, get_compiled
from .levels import Array, Batch, Level, group_rows_by_weight
from .projections import Prox, apply_prox


@dataclass(frozen=True)
class CompiledLevel(Level):
    """A level whose input is the variables and all earlier means, which it passes through."""

    # Mask over the input, then the value: the means of exponentials inside a logarithm.
    is_log_scaled: Any = None

    @override
    def norm(self, at: Array, u: Array, v: Array) -> float:
        scales = np.where(self.is_log_scaled, np.concatenate([at, u]), 1.0)
        return float(np.linalg.norm(v * scales[: len(at)] / scales[len(at) :, None]))

    @override
    def exact(self, function: Callable[[Array, Sequence[Any]], Array], u: Array) -> Array:
        return function(u, [None] * len(self.sources))


def build_levels(problem: Problem) -> list[Level]:
    """Build the problem's levels, with dense Jacobians."""
    levels: list[Level] = []
    inputs = np.arange(get_compiled(problem).objective.dimension)
    for k in range(problem.levels):
        level, inputs = _build_level(problem, k, inputs)
        levels.append(level)
    return levels


def build_problem_prox(problem: Problem) -> Prox:
    """Build the proximal operator of each variable's domain and L1 penalty."""
    objective = get_compiled(problem).objective
    specs, l1 = objective.variables, objective.l1_weights
    split_indices = _get_split_indices(problem)

    def apply_problem_prox(y: Array, step: float) -> Array:
        parts = zip(np.split(y, split_indices), specs, l1, strict=True)
        return np.concatenate(
            [
                apply_prox(part, spec.constraint, step * w if w.size else 0.0)
                for part, spec, w in parts
            ]
        )

    return apply_problem_prox


def compute_l1_penalty(problem: Problem, x: Array) -> float:
    parts = np.split(x, _get_split_indices(problem))
    terms = zip(get_compiled(problem).objective.l1_weights, parts, strict=True)
    return sum(float(weights @ np.abs(part)) for weights, part in terms if weights.size)


def _get_split_indices(problem: Problem) -> Batch:
    return np.cumsum([size for size, _, _ in get_compiled(problem).objective.prox_blocks])[:-1]


def _build_level(problem: Problem, k: int, inputs: Batch) -> tuple[Level, Batch]:
    """Build level k, which reads the state indices `inputs`. Also return the next level's."""
    program = get_compiled(problem).program
    level_spec, tape = program.levels[k], program.tape
    outputs = np.concatenate(
        [output.offset + np.arange(tape[output.instruction].size) for output in level_spec.values]
    )
    next_inputs = np.concatenate([inputs, outputs])
    rows = np.searchsorted(outputs, level_spec.rows)
    columns = np.searchsorted(inputs, level_spec.columns)
    is_log_scaled = np.zeros(program.state_size, bool)
    for mean, batch_max in (pair for level in program.levels for pair in level.rescaled):
        is_log_scaled[mean : mean + tape[batch_max.instruction].size] = True

    def build_evaluator(requested: list[Output]) -> Callable[..., Array]:
        order = _find_dependencies(tape, requested)

        def evaluate(u: Array, *batches: Batch | None) -> Array:
            state = np.zeros(program.state_size)
            state[inputs] = u
            reader = _BatchReader(problem, dict(zip(level_spec.datasets, batches, strict=True)))
            results: dict[int, Array] = {}
            with np.errstate(all="ignore"):
                for i in order:
                    results[i] = _evaluate_instruction(
                        tape[i], [results[arg] for arg in tape[i].args], state, reader
                    )
            return np.concatenate([[], *(results[output.instruction][0] for output in requested)])

        return evaluate

    evaluate_nonzeros = build_evaluator(level_spec.jacobians)

    def evaluate_jacobian(u: Array, *batches: Batch | None) -> Array:
        dense = np.zeros((len(outputs), len(inputs)))
        dense[rows, columns] = evaluate_nonzeros(u, *batches)
        return dense

    datasets = tuple(problem.datasets[dataset_index] for dataset_index in level_spec.datasets)
    pass_through_count = len(inputs) if k + 1 < problem.levels else 0
    return CompiledLevel(
        build_evaluator(level_spec.values),
        evaluate_jacobian,
        datasets,
        pass_through_count,
        is_log_scaled[next_inputs],
    ), next_inputs


def _find_dependencies(tape: list[Instruction], outputs: list[Output]) -> list[int]:
    visited, pending = set(), [output.instruction for output in outputs]
    while pending:
        if (i := pending.pop()) not in visited:
            visited.add(i)
            pending.extend(tape[i].args)
    return sorted(visited)


class _BatchReader:
    """Reads the batch of each dataset. A batch of None selects all rows, with their weights."""

    def __init__(self, problem: Problem, batches: dict[int, Batch | None]) -> None:
        program = get_compiled(problem).program
        self.fields, self.callbacks, self._datasets = (
            program.fields,
            program.callbacks,
            problem.datasets,
        )
        self._rows: dict[int, Batch] = {}
        self.row_weights: dict[int, Array] = {}
        for dataset_index, batch in batches.items():
            weights = self._datasets[dataset_index].weights
            if batch is None and weights is not None:
                self._rows[dataset_index], self.row_weights[dataset_index] = (
                    weights.nonzero()[0],
                    weights[weights > 0],
                )
            else:
                rows = np.arange(len(self._datasets[dataset_index])) if batch is None else batch
                self._rows[dataset_index], self.row_weights[dataset_index] = (
                    rows,
                    np.full(len(rows), 1 / len(rows)),
                )

    def read_values(self, field: int) -> Array:
        dataset_index, name, start, width, kind, _ = self.fields[field]
        dataset, rows = self._datasets[dataset_index], self._rows[dataset_index]
        column = dataset.groups(name).codes if kind == "groups" else dataset.columns[name].values
        if not isinstance(column, SparseRows):
            return column[rows, start : start + width].astype(np.float64, copy=False)
        dense = np.zeros((len(rows), column.width))
        for target, row in zip(dense, rows, strict=True):
            span = slice(*column.indptr[row : row + 2])
            target[column.indices[span]] = column.data[span]
        return dense[:, start : start + width]

    def read_column(self, field: int) -> Any:
        """Return the column in the form passed to callbacks: in its row shape, or sparse."""
        dataset_index, name, *_ = self.fields[field]
        column, values = self._datasets[dataset_index].columns[name], self.read_values(field)
        if isinstance(column.values, SparseRows):
            from scipy.sparse import csr_array

            return csr_array(values)
        return values.reshape(-1, *column.shape)

    def read_indices(self, field: int) -> Batch:
        return self.read_values(field)[:, 0].astype(np.int64)

    def get_group_weights(self, field: int) -> Array:
        dataset_index, name, *_ = self.fields[field]
        return self._datasets[dataset_index].groups(name).fractions


def _evaluate_instruction(
    instruction: Instruction, args: list[Array], state: Array, reader: _BatchReader
) -> Array:
    """Evaluate one instruction. The result has one row per batch row, or one broadcast row."""
    op, _, size, ints, floats = instruction
    match op:
        case "constant":
            return floats[None]
        case "input":
            return state[None, ints[0] : ints[0] + size]
        case "inverse_group_fractions":
            return 1 / reader.get_group_weights(ints[0])[None]
        case "load":
            return reader.read_values(ints[0])
        case "row_dot":
            return np.asarray(reader.read_values(ints[0]) @ args[0].reshape(size, -1).T)
        case "lookup":
            return args[0].reshape(-1, size)[reader.read_indices(ints[0])]
        case "onehot":
            return np.equal.outer(reader.read_indices(ints[0]), np.arange(size)).astype(np.float64)
        case "repeat":
            return np.repeat(args[0], size, axis=1)
        case "gather":
            return args[0][:, ints]
        case "scatter" | "scatter_max":
            return _scatter_reduce(args[0].T, ints, size, op == "scatter_max").T
        case "concat":
            row_count = max(map(len, args))
            return np.hstack([np.broadcast_to(arg, (row_count, arg.shape[1])) for arg in args])
        case "matmul":
            m, k, n = ints
            return (args[0].reshape(-1, m, k) @ args[1].reshape(-1, k, n)).reshape(-1, size)
        case "call" | "call_jacobian":
            return _evaluate_callback(instruction, args, reader)[None]
        case "batch_mean" | "batch_max":
            return _reduce_batch(instruction, args[0], reader).reshape(1, size)
    return PRIMITIVES[op](*args)


def _evaluate_callback(instruction: Instruction, args: list[Array], reader: _BatchReader) -> Array:
    callback_index, dataset, *fields = instruction.ints
    callback = reader.callbacks[callback_index]
    inputs = [arg.reshape(shape) for arg, shape in zip(args, callback.input_shapes, strict=True)]

    def invoke_callback(*batch_arguments: Any) -> Array:
        if instruction.op == "call":
            return np.asarray(callback.compute_value(*inputs, *batch_arguments))
        return np.hstack(
            [block.ravel() for block in callback.compute_jacobians(*inputs, *batch_arguments)]
        )

    if dataset < 0:
        return invoke_callback()
    row_weights, total = reader.row_weights[dataset], np.zeros(instruction.size)
    batch = {
        name: reader.read_column(field)
        for (name, _), field in zip(callback.columns, fields, strict=True)
    }
    if callback.accepts_weights:
        return invoke_callback(batch, row_weights)
    for group_weight, group_indices in group_rows_by_weight(len(row_weights), row_weights):
        total += group_weight * invoke_callback(
            {name: column[group_indices] for name, column in batch.items()}
        )
    return total


def _reduce_batch(instruction: Instruction, terms: Array, reader: _BatchReader) -> Array:
    dataset, outer_field, *group_keys = instruction.ints
    row_weights = reader.row_weights[dataset]
    group_indices, group_count = np.zeros(len(row_weights), np.int64), 1
    for group_key in group_keys:
        limit = reader.fields[group_key].limit
        group_indices, group_count = (
            group_indices * limit + reader.read_indices(group_key),
            group_count * limit,
        )
    if instruction.op == "batch_max":
        return _scatter_reduce(terms, group_indices, group_count, use_maximum=True)
    terms = row_weights[:, None] * terms
    if not group_keys:
        return terms.sum(axis=0) if outer_field < 0 else terms.T @ reader.read_values(outer_field)
    if outer_field >= 0:
        terms = terms[:, :, None] * reader.read_values(outer_field)[:, None, :]
    return _scatter_reduce(terms, group_indices, group_count, use_maximum=False)


def _scatter_reduce(terms: Array, indices: Batch, size: int, use_maximum: bool) -> Array:
    """Scatter `terms` to `indices`, reducing by maximum if `use_maximum` and otherwise by sum."""
    result = np.full((size, *terms.shape[1:]), -np.inf if use_maximum else 0.0)
    (np.maximum if use_maximum else np.add).at(result, indices, terms)
    return result
