"""Builds the programs that compute an objective's Hessian-vector products.

With each mean's adjoint as its multiplier, the objective's Hessian is that of the Lagrangian: the
sum of every level's values times their adjoints. That sum has a row-independent part and a part for
each row. A row depends on the variables only through a few predictors, such as `data["x"] @ w`, so
its Hessian is small. The engine maps it to the coefficients: the row-independent values, such as
`w`, that the predictors read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from .._ir import build
from .._ir.graph import ROW_READING_OPS, Field, Node, create_node, sort_topologically
from .._ir.objective_graph import ObjectiveGraph
from .._ir.program import Instruction, Output, Program, ProgramBuilder
from .dense_gradients import compute_dense_gradients

# The input segments of the shared program, in the order in which the engine fills them. The
# adjoints and the direction have the state's layout. The coefficient segments contain the rows'
# gradient and the rows' Hessian-vector product, with respect to the coefficients.
_STATE, _ADJOINTS, _ZEROS, _COEFFICIENT_GRADIENT, _DIRECTION, _COEFFICIENT_PRODUCT = range(6)
# The input segments of a row program: results of the shared program, and a predictor direction.
_SHARED_VALUES, _PREDICTOR_DIRECTION = range(2)


class HessianProgram(NamedTuple):
    """A tape whose input is a concatenation of segments, and the vectors that it computes."""

    tape: list[Instruction]
    segment_sizes: list[int]
    results: list[list[Output]]


class Predictor(NamedTuple):
    """Consecutive predictors: a coefficient, or its `row_dot` or `lookup` by `field`."""

    op: str
    field: int
    size: int
    coefficient_offset: int


class RowCurvature(NamedTuple):
    dataset: int
    predictors: list[Predictor]
    # Computes a row's gradient and Hessian-vector product with respect to its predictors.
    program: HessianProgram


class Curvature(NamedTuple):
    # Computes the Hessian-vector product, the coefficients' directional derivative, and then the
    # shared values that each element of `rows` reads.
    shared: HessianProgram
    rows: list[RowCurvature]


class _Segment:
    """Assigns consecutive offsets to nodes."""

    def __init__(self) -> None:
        self.offsets: dict[Node, int] = {}
        self.size = 0

    def register_node(self, node: Node) -> int:
        if node not in self.offsets:
            self.offsets[node] = self.size
            self.size += node.size
        return self.offsets[node]


class _Inputs:
    """The leaves of a program, which are read from its input segments."""

    def __init__(self) -> None:
        # The segment of each leaf, and its offset in that.
        self.locations: dict[Node, tuple[int, int]] = {}

    def create_leaf(
        self, size: int, segment: int, offset: int, *, is_varying: bool = False, key: int = 0
    ) -> Node:
        """Return a leaf. `key` distinguishes those that read the same location."""
        leaf = _create_leaf(size, is_varying, segment, offset, key)
        self.locations[leaf] = segment, offset
        return leaf

    def emit_program(
        self,
        segment_sizes: list[int],
        results: list[list[tuple[Node, int]]],
        fields: Sequence[Field] = (),
        row_reads: Mapping[Node, Node] | None = None,
    ) -> HessianProgram:
        starts = [0, *accumulate(segment_sizes)]
        offsets = {leaf: starts[index] + offset for leaf, (index, offset) in self.locations.items()}
        builder = ProgramBuilder(offsets, fields=fields, definitions=row_reads)
        outputs = [
            [Output(builder.emit_node(node), offset) for node, offset in result]
            for result in results
        ]
        return HessianProgram(builder.tape, segment_sizes, outputs)


def build_curvature(program: Program, graph: ObjectiveGraph) -> Curvature:
    """Return the Hessian programs of `graph`, which was lowered to `program` with no callback."""
    offsets, inputs = graph.offsets, _Inputs()
    shared = _build_shared_nodes(graph, inputs)
    gradients = compute_dense_gradients(
        (inputs.create_leaf(output.size, _ADJOINTS, offsets[output]), shared[value])
        for output, value in graph.batch_values.items()
    )

    fields = [Field._make((graph.tables[field.dataset], *field[1:])) for field in program.fields]
    coefficients = _Segment()
    builders: dict[int, _RowBuilder] = {}
    batch_means = [node for node in shared if node.op == "batch_mean"]
    for node in batch_means:
        if (adjoint := gradients.get(shared[node])) and (node.is_varying or adjoint.is_varying):
            dataset = graph.tables.index(node.attributes.dataset)
            if dataset not in builders:
                builders[dataset] = _RowBuilder(fields, shared, coefficients)
            builders[dataset].add_mean(node, adjoint)

    state_inputs = {leaf: offsets[node] for node, leaf in shared.items() if node in offsets}
    results = [
        *_build_shared_products(inputs, state_inputs, gradients, coefficients),
        *(list(builder.shared_values.offsets.items()) for builder in builders.values()),
    ]
    tracked_size = max(offsets[output] + output.size for output in graph.batch_values)
    segment_sizes = [
        program.state_size,
        tracked_size,
        max((node.size for node in batch_means), default=0),
        coefficients.size,
        tracked_size,
        coefficients.size,
    ]
    rows = [
        RowCurvature(dataset, builder.predictors, builder.build_program())
        for dataset, builder in builders.items()
    ]
    return Curvature(inputs.emit_program(segment_sizes, results, fields), rows)


def _build_shared_nodes(graph: ObjectiveGraph, inputs: _Inputs) -> dict[Node, Node]:
    """Return the counterpart in the shared program of each row-independent node."""
    offsets = graph.offsets
    nodes: dict[Node, Node] = {}
    for node in sort_topologically(graph.batch_values.values(), offsets.__contains__):
        if node in offsets:
            is_varying = node.op in ("variable", "mean")
            nodes[node] = inputs.create_leaf(
                node.size, _STATE, offsets[node], is_varying=is_varying
            )
        elif node.op == "batch_mean":
            # The Lagrangian is linear in a batch mean, whose part the row programs compute.
            nodes[node] = inputs.create_leaf(node.size, _ZEROS, 0, is_varying=True, key=len(nodes))
        elif not node.datasets:
            nodes[node] = _copy_node(node, nodes)
    return nodes


def _build_shared_products(
    inputs: _Inputs,
    state_inputs: Mapping[Node, int],
    gradients: Mapping[Node, Node],
    coefficients: _Segment,
) -> list[list[tuple[Node, int]]]:
    """Return the Hessian-vector product and the coefficients' directional derivative."""
    row_gradients = {
        inputs.create_leaf(node.size, _COEFFICIENT_GRADIENT, offset, is_varying=True): offset
        for node, offset in coefficients.offsets.items()
    }
    pulled_back = compute_dense_gradients(zip(coefficients.offsets, row_gradients, strict=True))
    pairs = [
        (inputs.create_leaf(leaf.size, _DIRECTION, offset), part[leaf])
        for part in (gradients, pulled_back)
        for leaf, offset in state_inputs.items()
        if leaf in part
    ]
    pairs += [
        (inputs.create_leaf(node.size, _COEFFICIENT_PRODUCT, offset), node)
        for node, offset in coefficients.offsets.items()
    ]
    products = compute_dense_gradients(pairs)
    return [_select_outputs(products, leaves) for leaves in (state_inputs, row_gradients)]


def _select_outputs(
    gradients: Mapping[Node, Node], offsets: Mapping[Node, int]
) -> list[tuple[Node, int]]:
    return [(gradients[leaf], offset) for leaf, offset in offsets.items() if leaf in gradients]


class _RowBuilder:
    """Builds one dataset's part of the Lagrangian, for a single row."""

    def __init__(
        self, fields: list[Field], shared: Mapping[Node, Node], coefficients: _Segment
    ) -> None:
        self._fields, self._shared, self._coefficients = fields, shared, coefficients
        self.predictors: list[Predictor] = []
        self.shared_values = _Segment()
        self._predictor_leaves = _Segment()
        self._inputs = _Inputs()
        self._nodes: dict[Node, Node] = {}
        # Pairs of vectors whose inner products sum to the Lagrangian.
        self._terms: list[tuple[Node, Node]] = []
        # The node that each leaf that reads the row stands for.
        self._row_reads: dict[Node, Node] = {}

    def add_mean(self, batch_mean: Node, adjoint: Node) -> None:
        """Add the row's term of `batch_mean`, weighted by `adjoint`."""
        _, group_keys, outer_field = batch_mean.attributes
        value = self._build_value(batch_mean.args[0])
        if group_keys:
            group_size = adjoint.size // group_keys[0].limit
            weight = self._create_read("lookup", group_keys[0], adjoint, group_size)
            if outer_field:
                row = self._create_read("load", outer_field, None, outer_field.width)
                weight = build.matmul(weight, row, value.size, row.size, 1)
        elif outer_field:
            weight = self._create_read("row_dot", outer_field, adjoint, value.size)
        else:
            weight = self._create_read("input", None, adjoint, adjoint.size)
        self._terms.append((weight, value))

    def build_program(self) -> HessianProgram:
        leaves = self._predictor_leaves.offsets
        gradients = compute_dense_gradients(self._terms)
        products = compute_dense_gradients(
            (self._inputs.create_leaf(gradient.size, _PREDICTOR_DIRECTION, offset), gradient)
            for gradient, offset in _select_outputs(gradients, leaves)
        )
        results = [_select_outputs(part, leaves) for part in (gradients, products)]
        segment_sizes = [self.shared_values.size, self._predictor_leaves.size]
        return self._inputs.emit_program(segment_sizes, results, self._fields, self._row_reads)

    def _build_value(self, root: Node) -> Node:
        nodes = self._nodes
        for node in sort_topologically(
            [root], lambda node: not node.datasets or node.op in ROW_READING_OPS or node in nodes
        ):
            if node in nodes:
                continue
            if not node.datasets:
                nodes[node] = self._create_read("input", None, self._shared[node], node.size)
            elif node.op in ROW_READING_OPS:
                source = self._shared[node.args[0]] if node.args else None
                nodes[node] = self._create_read(node.op, node.attributes, source, node.size)
            else:
                nodes[node] = _copy_node(node, nodes)
        return nodes[root]

    def _create_read(self, op: str, field: Field | None, source: Node | None, size: int) -> Node:
        """Return a leaf for `op` of `field` and shared `source`: a predictor if `source` varies."""
        field_index = self._fields.index(field) if field else 0
        if source is None:
            leaf = _create_leaf(size, False, op, field_index)
            self._row_reads[leaf] = create_node(op, (), size, field)
            return leaf
        if op == "input" and build.get_scalar_value(source) is not None:
            return source
        offset, is_varying = self.shared_values.register_node(source), source.is_varying
        leaf = self._inputs.create_leaf(
            source.size, _SHARED_VALUES, offset, is_varying=is_varying and op == "input"
        )
        if op != "input":
            read = create_node(op, (leaf,), size, field)
            leaf = _create_leaf(size, is_varying, op, field_index, offset)
            self._row_reads[leaf] = read
        if is_varying and leaf not in self._predictor_leaves.offsets:
            self._predictor_leaves.register_node(leaf)
            coefficient_offset = self._coefficients.register_node(source)
            self.predictors.append(Predictor(op, field_index, size, coefficient_offset))
        return leaf


def _create_leaf(size: int, is_varying: bool, *key: int | str) -> Node:
    return create_node("variable" if is_varying else "parameter", (), size, key)


def _copy_node(node: Node, replacements: Mapping[Node, Node]) -> Node:
    if not node.args:
        return node
    args = tuple([replacements[arg] for arg in node.args])
    copy = create_node(node.op, args, node.size, node.attributes)
    if node.op == "log1p" and args[0].op == "exp_neg_abs":
        return build.add(copy, _build_tie_curvature(args[0].args[0]))
    return copy


def _build_tie_curvature(difference: Node) -> Node:
    """Return 0 with the second derivative of `logaddexp` at a tie, which its |a - b| omits."""
    one = build.constant(1)
    is_tie = build.sub(one, build.apply_op("square", build.apply_op("sign", difference)))
    bounded = build.apply_op("clip", difference, one)
    return build.mul(build.scale(1 / 8, is_tie), build.apply_op("square", bounded))
