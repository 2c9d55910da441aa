"""Splits an objective into levels, and lays out their tracked values and Jacobians."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .._data.table import Table
from .._ir import build
from .._ir.graph import (
    Node,
    check_element_count,
    create_node,
    rewrite_graph,
    sort_topologically,
)
from .._ir.objective_graph import ObjectiveGraph, RescaledMeans, rewrite_objective
from .._ir.program import Check, Level, Output, Program, ProgramBuilder, assign_offsets
from .._utils.types import Ints
from .batch_means import build_batch_mean
from .branches import restrict_branches
from .derivatives import Jacobian, compute_jacobians
from .guards import Limit, find_limits, rescale_exponentials
from .shared_operands import create_masking_rule

MAX_LEVEL_COUNT = 1000

_LINEAR_OPS = ("add", "sub", "gather", "repeat", "scatter", "concat")
_NO_INTS = np.zeros(0, np.int64)

# The Jacobians of one level: (its output, one of its inputs) -> Jacobian.
Blocks = dict[tuple[Node, Node], Jacobian]


def compile_objective(objective: Node, variables: Sequence[Node]) -> tuple[Program, list[Table]]:
    """Return the program, and the datasets that it references by index."""
    order = sort_topologically([objective])
    if any(node.op == "multiply_or_zero" for node in order):
        order = sort_topologically([restrict_branches(objective)])
    objective, rescaled = rescale_exponentials(order)
    if rescaled:
        order = sort_topologically([objective])
    program, graph, _ = lower_objective(order, variables, rescaled)
    return program._replace(graph=graph.pack()), graph.tables


def lower_objective(
    order: list[Node],
    variables: Sequence[Node],
    rescaled: RescaledMeans,
    *,
    tables: Sequence[Table] = (),
    parameters: Sequence[Node] = (),
    extra_outputs: Sequence[Node] = (),
    supports_clipping: bool = True,
    masks_derivatives: bool = True,
) -> tuple[Program, ObjectiveGraph, list[int]]:
    """Return the program, its graph, and the instruction of each of `extra_outputs`.

    `order` is the objective's post-order. `tables` keep their indices, and `parameters` are
    appended to the state. Without `masks_derivatives`, the chain rule may give 0 * inf.
    """
    objective = order[-1]
    original = objective, variables, rescaled
    if masks_derivatives and (rule := create_masking_rule(order, rescaled)):
        objective, rescaled = rewrite_objective(objective, rescaled, rule)
        extra_outputs = rewrite_graph([*extra_outputs], rule)
        order = sort_topologically([objective])
    # Levels nest, so the objective's depth is that of its deepest means.
    depth = objective.depth
    is_top_level_affine = depth > 0 and _is_affine_in_deepest_means(objective, order)
    level_count = depth if is_top_level_affine else depth + 1
    if level_count > MAX_LEVEL_COUNT:
        raise ValueError(
            f"this formula has {level_count:,} levels, and the limit is {MAX_LEVEL_COUNT:,}"
        )
    means: list[list[Node]] = [[] for _ in range(level_count)]
    for mean in order:
        if mean.op == "mean":
            means[mean.depth - 1].append(mean)

    # The last level's only output is the objective, and any means there are part of it.
    objective_output = create_node("objective", (), 1)
    blocks: list[Blocks] = [{} for _ in means[:-1]]
    element_count = 0
    for mean in (mean for level_means in means[:-1] for mean in level_means):
        for source, jacobian in compute_jacobians(mean, [mean]).items():
            blocks[mean.depth - 1][mean, source] = jacobian
            # Checked incrementally, to reject many large Jacobians before memory is exhausted.
            check_element_count(element_count := element_count + jacobian.rows.size)
    top_jacobians = compute_jacobians(objective, set(means[-1]))
    values = []
    for level_means, jacobians in zip(
        means, [*(block.values() for block in blocks), top_jacobians.values()], strict=True
    ):
        jacobian_nodes = set(
            sort_topologically((j.values for j in jacobians), lambda a: a.op == "mean")
        )
        values.append({mean: build_batch_mean(mean, jacobian_nodes) for mean in level_means})
    value, *derivatives = rewrite_graph(
        [objective, *(j.values for j in top_jacobians.values())],
        lambda old, _: values[-1].get(old),
        stop=lambda a: a.op == "mean",
    )
    values[-1] = {objective_output: value}
    blocks.append(
        {
            (objective_output, source): j._replace(values=derivative)
            for (source, j), derivative in zip(top_jacobians.items(), derivatives, strict=True)
        }
    )

    stored = {
        key: create_node("jacobian", (), j.rows.size, key)
        for level_blocks in blocks
        for key, j in level_blocks.items()
    }
    shifts = [shift for shift, _ in rescaled.values()]
    tracked = {output: value for outputs in values for output, value in outputs.items()}
    offsets, state_size = assign_offsets(
        [*variables, *tracked, *shifts, *stored.values(), *parameters]
    )
    check_element_count(state_size)
    builder = ProgramBuilder(offsets, tables)
    limits: list[list[Limit]] = [[] for _ in range(level_count)]
    for limit in find_limits(order, rescaled):
        limits[limit.bounded.depth - 1].append(limit)

    levels = []
    for k, (outputs, level_blocks) in enumerate(zip(values, blocks, strict=True)):
        coordinates = [
            (offsets[output] + j.rows, offsets[source] + j.columns)
            for (output, source), j in level_blocks.items()
        ]
        level = Level(
            datasets=[
                builder.register_dataset(d)
                for d in dict.fromkeys(m.attributes.dataset for m in means[k])
            ],
            values=[Output(builder.emit_node(value), offsets[a]) for a, value in outputs.items()],
            jacobians=[
                Output(builder.emit_node(j.values), offsets[stored[key]])
                for key, j in level_blocks.items()
            ],
            rows=np.concatenate([_NO_INTS, *(rows for rows, _ in coordinates)]),
            columns=np.concatenate([_NO_INTS, *(columns for _, columns in coordinates)]),
            squared_norm=builder.emit_node(
                _build_squared_norm(
                    level_blocks if supports_clipping else {}, stored, set(rescaled)
                )
            ),
            checks=[_emit_check(limit, builder, offsets) for limit in limits[k]],
            rescaled=[
                (
                    offsets[mean],
                    Output(builder.emit_node(batch_max), offsets[shift]),
                )
                for mean, (shift, batch_max) in rescaled.items()
                if mean.depth == k + 1
            ],
        )
        levels.append(level)
    # Backends do not estimate a Jacobian whose instruction is a constant, which a slot becomes.
    constants = {
        key: j.values
        for level_blocks in blocks
        for key, j in level_blocks.items()
        if (j.values.args[0] if j.values.op == "repeat" else j.values).op in ("constant", "slot")
    }

    def emit_gradient(elements: dict[tuple[Node, Node], Node]) -> list[Output]:
        adjoints, zero = _apply_chain_rule(objective_output, blocks, elements), build.constant(0)
        return [
            Output(
                builder.emit_node(adjoints.get(v) or build.broadcast(zero, v.size)),
                offsets[v],
            )
            for v in variables
        ]

    gradient = folded_gradient = emit_gradient(stored if supports_clipping else stored | constants)
    if supports_clipping and constants:
        folded_gradient = emit_gradient(stored | constants)
    extra_indices = [*map(builder.emit_node, extra_outputs)]
    program = builder.build_program(levels, gradient, folded_gradient, state_size)
    input_offsets = {node: offsets[node] for node in (*variables, *tracked, *shifts, *parameters)}
    graph = ObjectiveGraph(*original, tracked, input_offsets, list(builder.datasets))
    return program, graph, extra_indices


def _is_affine_in_deepest_means(objective: Node, order: list[Node]) -> bool:
    for a in order:
        if a.depth < objective.depth or a.op == "mean" or a.op in _LINEAR_OPS:
            continue
        is_deepest = [arg.depth == objective.depth for arg in a.args]
        if not (
            (a.op in ("mul", "matmul") and sum(is_deepest) == 1)
            or (a.op == "div" and not is_deepest[1])
        ):
            return False
    return True


def _emit_check(limit: Limit, builder: ProgramBuilder, offsets: Mapping[Node, int]) -> Check:
    elements = np.concatenate([_NO_INTS, *(elements for elements, _, _ in limit.dependencies)])
    mean_offsets = np.concatenate(
        [
            _NO_INTS,
            *(offsets[mean] + mean_elements for _, mean, mean_elements in limit.dependencies),
        ]
    )
    return Check(builder.emit_node(limit.bounded), limit.lower, limit.upper, elements, mean_offsets)


def _build_squared_norm(
    blocks: Blocks, stored: dict[tuple[Node, Node], Node], rescaled: set[Node]
) -> Node:
    """Return the squared Jacobian norm for clipping, with rescaled means on a log scale."""
    result = build.constant(0)
    for (output, source), jacobian in blocks.items():
        elements = stored[output, source]
        if output in rescaled:
            elements = build.apply_op(
                "divide_or_zero", elements, build.gather(output, jacobian.rows)
            )
        if source in rescaled:
            elements = build.mul(elements, build.gather(source, jacobian.columns))
        result = build.add(result, build.matmul(elements, elements, 1, elements.size, 1))
    return result


def _apply_chain_rule(
    objective_output: Node, blocks: list[Blocks], stored: dict[tuple[Node, Node], Node]
) -> dict[Node, Node]:
    """Return each node's adjoint: the product of the `stored` Jacobians from the objective."""
    adjoints = {objective_output: build.constant(1)}
    for level in reversed(blocks):
        for (output, source), (rows, columns, _) in level.items():
            if output not in adjoints:
                continue
            adjoint, elements = adjoints[output], stored[output, source]
            width = int(np.argmax(rows != rows[0])) or rows.size
            if 1 < width < rows.size and _is_dense(rows, columns, width):
                row_adjoints = build.gather(adjoint, rows[::width])
                terms, columns = (
                    build.matmul(row_adjoints, elements, 1, row_adjoints.size, width),
                    columns[:width],
                )
            else:
                terms = build.mul(build.gather(adjoint, rows), elements)
            term = build.scatter(terms, columns, source.size)
            adjoints[source] = build.add(adjoints[source], term) if source in adjoints else term
    return adjoints


def _is_dense(rows: Ints, columns: Ints, width: int) -> bool:
    if rows.size % width:
        return False
    rows, columns = rows.reshape(-1, width), columns.reshape(-1, width)
    return bool((rows == rows[:, :1]).all() and (columns == columns[0]).all())
