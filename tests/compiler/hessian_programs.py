"""Interprets the default solver's Hessian programs in NumPy, for a problem with one level."""

import numpy as np
from storm_fast.reference.tape import _BatchReader, _evaluate_instruction

from .smoothed_model import build_programs


def run_program(program, segments, reader, result_sizes):
    """Return the results, with one row for each row of the data or one in all."""
    row_count = max(len(segment) for segment in segments)
    inputs = np.hstack([np.broadcast_to(part, (row_count, part.shape[1])) for part in segments])
    values = []
    for instruction in program.tape:
        op, arg_indices, size, ints, _ = instruction
        args = [values[index] for index in arg_indices]
        if op == "input":
            values.append(inputs[:, ints[0] : ints[0] + size])
        else:
            args = [args[0][:1]] if op in ("row_dot", "lookup") else args
            values.append(_evaluate_instruction(instruction, args, None, reader))
    results = [np.zeros((row_count, size)) for size in result_sizes]
    for result, outputs in zip(results, program.results, strict=True):
        for index, offset in outputs:
            result[:, offset : offset + program.tape[index].size] += values[index]
    return results


def compute_predictor_jacobians(predictors, reader, coefficient_count):
    """Return each row's Jacobian of the predictors with respect to the coefficients."""
    blocks, row_count = [], len(reader.row_weights[0])
    for op, field, size, offset in predictors:
        factors = np.ones((row_count, 1))
        if op == "row_dot":
            factors = reader.read_values(field)
        elif op == "lookup":
            factors = np.eye(reader.fields[field].limit)[reader.read_indices(field)]
        pairs = [(row, np.eye(size))[:: -1 if op == "row_dot" else 1] for row in factors]
        block = np.array([np.kron(*pair) for pair in pairs])
        padding = offset, coefficient_count - offset - block.shape[2]
        blocks.append(np.pad(block, [(0, 0), (0, 0), padding]))
    return np.concatenate(blocks, axis=1)


@np.errstate(all="ignore")
def compute_hessian(problem, x, smoothing_parameter=0.0):
    """Return the smoothed Hessian of a problem with one dataset, one product at a time."""
    assert problem.levels == 1
    smoothed, terms, (shared, (rows,)), _ = build_programs(problem._compiled)
    reader, dimension = _BatchReader(problem, {0: None}), len(x)
    reader.fields = smoothed.fields if smoothed else reader.fields
    segments = [np.zeros((1, size)) for size in shared.segment_sizes]
    state, adjoints, _, coefficient_gradient, direction, coefficient_product = segments
    state[0, :dimension], adjoints[0, -1] = x, 1
    state[0, state.size - len(terms) :] = smoothing_parameter
    jacobians = compute_predictor_jacobians(rows.predictors, reader, coefficient_product.size)
    sizes = [direction.size, coefficient_product.size, rows.program.segment_sizes[0]]

    def run_rows(coefficient_direction, shared_values):
        inputs = [shared_values, jacobians @ coefficient_direction[0]]
        results = run_program(rows.program, inputs, reader, [jacobians.shape[1]] * 2)
        return np.einsum("r,krp,rpc->kc", reader.row_weights[0], results, jacobians)

    coefficient_gradient[:] = run_rows(*run_program(shared, segments, reader, sizes)[1:])[0]
    products = []
    for unit_vector in np.eye(dimension):
        direction[0, :dimension] = unit_vector
        coefficient_product[:] = run_rows(*run_program(shared, segments, reader, sizes)[1:])[1]
        products.append(run_program(shared, segments, reader, sizes)[0][0, :dimension])
    return np.array(products)
