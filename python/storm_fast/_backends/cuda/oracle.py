"""Full-batch evaluation on the GPU for the default solver.

The solver's early stages and its Hessian model use a row sample on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..._data.columns import validate_column
from ..._data.table import Table, create_table_like, normalize_weights
from ..._ir.objective import CompiledObjective
from ..._ir.program import FieldSpec, Program
from ..._utils.types import Floats, Ints
from ..protocol import BoundModel, ExternalPasses, Oracle
from .model import Evaluation, Model, as_cuda_model
from .uploads import get_call_scope

_MIN_SAMPLE_ROWS, _ROWS_PER_VARIABLE = 20_000, 50
_MAX_SAMPLE_ELEMENTS = 1 << 27


def create_sampled_oracle[T: Table](
    model: BoundModel, objective: CompiledObjective, tables: Sequence[T], seed: int
) -> Oracle[T]:
    """Return a host-side row sample of `tables`, and full-batch passes of `model` on the GPU."""
    scope = get_call_scope(tables)
    rng, samples = np.random.default_rng(seed), []
    for table_index, table in enumerate(tables):
        fields = [field for field in objective.program.fields if field.dataset == table_index]
        width = max(sum(field.width for field in fields), 1)
        sample_size = min(_ROWS_PER_VARIABLE * objective.dimension, _MAX_SAMPLE_ELEMENTS // width)
        rows = _sample_rows(table, fields, max(_MIN_SAMPLE_ROWS, sample_size), rng)
        samples.append(_build_subset(table, fields, rows))

    def bind_pass(model: Model) -> Callable[[Floats], tuple[float, Floats]]:
        # The solver may not need every pass, so each is compiled on first use.
        @cache
        def get_evaluation(point_size: int) -> Evaluation:
            return Evaluation(model, True, scope, point_size - model.dimension)

        return lambda point: get_evaluation(point.size)(point)

    def bind_smoothed(program: Program) -> Callable[[Floats, Floats], tuple[float, Floats]]:
        evaluate = bind_pass(Model(objective._replace(program=program), tables))
        return lambda x, parameters: evaluate(np.concatenate([x, parameters]))

    passes = ExternalPasses(bind_pass(as_cuda_model(model)), bind_smoothed)
    return Oracle(samples, passes)


def _sample_rows(
    table: Table, fields: list[FieldSpec], sample_size: int, rng: np.random.Generator
) -> Ints:
    """Sample one row per stratum, since the data may be sorted, and one row per group."""
    weighted_rows = None if table.weights is None else np.flatnonzero(table.weights)
    row_count = len(table) if weighted_rows is None else weighted_rows.size
    sample_size = min(sample_size, row_count)
    edges = np.arange(sample_size + 1) * row_count // sample_size
    row_sets = [rng.integers(edges[:-1], edges[1:])]
    for field in fields:
        if field.kind == "groups":
            codes = table.groups(field.name).codes[:, 0]
            row_sets.append(
                np.unique(codes if weighted_rows is None else codes[weighted_rows], True)[1]
            )
    rows = np.unique(np.concatenate(row_sets))
    return rows if weighted_rows is None else weighted_rows[rows]


def _build_subset[T: Table](table: T, fields: list[FieldSpec], rows: Ints) -> T:
    columns = {}
    for name in dict.fromkeys([field.name for field in fields] or list(table.columns)[:1]):
        column = table.columns[name]
        values = np.reshape(column.values[rows], (len(rows), *column.shape))
        columns[name] = validate_column(f"column {name!r}", values)
    weights = None if table.weights is None else normalize_weights(table.weights[rows], len(rows))
    return create_table_like(table, columns, weights)
