"""Group-aware row selection, and replacement rows for coupled runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._data.columns import Column, SparseRows
from .._data.subsets import get_nonzero_weight_rows, take_column_rows
from .._data.table import Groups, create_table_like
from .._ir.program import FieldSpec
from .._modeling.dataset import Dataset
from .._problem.problem import Problem, get_compiled
from .._problem.replacement import check_replacement
from .._utils.types import AnyFloats, Floats, Ints


def split_group_representatives(
    problem: Problem, dataset: Dataset, rows: Ints
) -> tuple[Ints, Ints]:
    """Split `rows` into the first row of each group that `problem` uses, and the remainder."""
    is_first = np.zeros(len(rows), bool)
    for field in _get_dataset_fields(problem, dataset):
        if field.kind == "groups":
            codes = dataset.groups(field.name).codes[rows, 0]
            is_first[np.unique(codes, return_index=True)[1]] = True
    return rows[is_first], rows[~is_first]


def build_replacement_problem(
    problem: Problem, original: Dataset, fresh: Dataset, rows: Ints
) -> Problem:
    """Bind `problem` to `fresh`, converted so that row i can replace `rows[i]` of `original`."""
    fields = _get_dataset_fields(problem, original)
    # `fresh` may contain only some of the groups, so `_encode_groups` checks those separately.
    ungrouped_fields = [
        field._replace(kind="") if field.kind == "groups" else field for field in fields
    ]
    check_replacement(original, fresh, ungrouped_fields)
    names = {field.name for field in fields}
    columns = {
        name: _match_storage_format(fresh.columns[name], original.columns[name]) for name in names
    }
    replacement = create_table_like(fresh, columns)
    groups = {
        name: _encode_groups(original, replacement, name, rows)
        for name in {field.name for field in fields if field.kind == "groups"}
    }
    return problem.with_data({original: create_table_like(fresh, columns, groups=groups)})


def compute_auxiliary_values(
    problem: Problem, fresh_problem: Problem, dataset_index: int, rows: Ints, x0: Floats
) -> Floats:
    """Return the auxiliary variables from which `minimize` starts once each of `rows` is replaced.

    `fresh_problem` is from `build_replacement_problem`, and `x0` is the base run's initial point.
    """
    compiled = get_compiled(problem)
    values = np.empty((len(rows), compiled.objective.auxiliary_count))
    if not values.size:
        return values
    original, fresh = (p.datasets[dataset_index] for p in (problem, fresh_problem))
    # A row is replaced by moving its weight to an appended row, so the data is copied once.
    columns, codes = _concatenate_datasets(problem, original, fresh)
    uniform_weights = np.full(len(original), 1 / len(original))
    for i, row in enumerate(rows):
        weights = np.pad(
            uniform_weights if original.weights is None else original.weights, (0, len(fresh))
        )
        weights[len(original) + i], weights[row] = weights[row], 0
        table = _create_dataset(original, columns, codes, weights)
        replaced = compiled.replace_datasets(
            [table if d is original else d for d in problem.datasets]
        )
        values[i] = replaced.append_auxiliary_values(x0[: problem.size], 1)[problem.size :]
    return values


def replace_row(
    problem: Problem, fresh_problem: Problem, dataset_index: int, row: int, fresh_row: int
) -> Problem:
    """Return `problem` on a copy of its dataset, with `row` replaced as in a coupled run."""
    original, fresh = (p.datasets[dataset_index] for p in (problem, fresh_problem))
    columns, codes = _concatenate_datasets(problem, original, fresh)
    indices = np.arange(len(original))
    indices[row] = len(original) + fresh_row
    columns = {name: take_column_rows(column, indices) for name, column in columns.items()}
    codes = {name: array[indices] for name, array in codes.items()}
    table = _create_dataset(original, columns, codes, original.weights)
    return problem.with_data({original: table})


def _concatenate_datasets(
    problem: Problem, original: Dataset, fresh: Dataset
) -> tuple[dict[str, Column], dict[str, AnyFloats]]:
    """Return the columns and the group codes of the rows of `original` and then of `fresh`."""
    columns = {
        name: _concatenate_rows(original.columns[name], column)
        for name, column in fresh.columns.items()
    }
    codes = {
        field.name: np.concatenate([table.groups(field.name).codes for table in (original, fresh)])
        for field in _get_dataset_fields(problem, original)
        if field.kind == "groups"
    }
    return columns, codes


def _create_dataset(
    original: Dataset,
    columns: Mapping[str, Column],
    codes: Mapping[str, AnyFloats],
    weights: Floats | None,
) -> Dataset:
    """Create a dataset whose groups have the labels of `original`, and these `codes`."""
    groups = {}
    for name, array in codes.items():
        totals = np.bincount(array[:, 0].astype(np.int64), weights)
        fractions = totals / (len(array) if weights is None else 1)
        groups[name] = original.groups(name)._replace(codes=array, fractions=fractions)
    return create_table_like(original, columns, weights, groups)


def _concatenate_rows(first: Column, second: Column) -> Column:
    a, b = first.values, second.values
    if not (isinstance(a, SparseRows) and isinstance(b, SparseRows)):
        return replace(first, values=np.concatenate([np.asarray(a), np.asarray(b)]))
    indptr = np.append(a.indptr, a.indptr[-1] + b.indptr[1:])
    indices, data = np.append(a.indices, b.indices), np.append(a.data, b.data)
    return replace(first, values=SparseRows(indptr, indices, data, a.width))


def _get_dataset_fields(problem: Problem, dataset: Dataset) -> list[FieldSpec]:
    fields = get_compiled(problem).program.fields
    return [field for field in fields if problem.datasets[field.dataset] is dataset]


def _match_storage_format(column: Column, template: Column) -> Column:
    """Convert `column` to sparse storage if `template` is sparse, and otherwise to dense."""
    values = column.values
    if isinstance(values, SparseRows) == isinstance(template.values, SparseRows):
        return column
    if isinstance(values, SparseRows):
        dense = np.zeros((column.rows, values.width))
        row_indices = np.repeat(np.arange(column.rows), np.diff(values.indptr))
        dense[row_indices, values.indices] = values.data
        return replace(column, values=dense)
    rows, indices = np.nonzero(values)
    indptr = np.searchsorted(rows, np.arange(column.rows + 1))
    sparse = SparseRows(indptr, indices.astype(np.int32), values[rows, indices], values.shape[1])
    return replace(column, values=sparse)


def _encode_groups(original: Dataset, replacement: Dataset, column_name: str, rows: Ints) -> Groups:
    """Encode the group labels of `replacement` with the codes that `original` uses.

    Raises ValueError if replacing one of `rows` would add or remove a group.
    """
    groups, replacement_groups = original.groups(column_name), replacement.groups(column_name)
    label_codes = {label: code for code, label in enumerate(groups.labels.tolist())}
    replacement_labels = replacement_groups.labels.tolist()
    if unknown_labels := [label for label in replacement_labels if label not in label_codes]:
        raise ValueError(
            f"fresh has the group {unknown_labels[0]!r} in column {column_name!r}, "
            f"but the training groups are {groups.labels}"
        )
    code_mapping = np.array([label_codes[label] for label in replacement_labels])
    codes = code_mapping[replacement_groups.codes[:, 0].astype(np.int64)]
    original_codes = groups.codes[rows, 0].astype(np.int64)
    group_sizes = np.bincount(groups.codes[get_nonzero_weight_rows(original), 0].astype(np.int64))
    is_group_removed = (group_sizes[original_codes] == 1) & (codes != original_codes)
    if is_group_removed.any():
        raise ValueError(
            f"row {rows[is_group_removed][0]} is the only row of its group in column "
            f"{column_name!r}, so its replacement must belong to the same group"
        )
    return groups._replace(codes=codes.astype(np.float64).reshape(-1, 1))
