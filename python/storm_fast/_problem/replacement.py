"""Checks that one table can replace another in a compiled program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._data.labels import check_column_order, format_labels, select_target
from .._data.table import Table
from .._ir.objective import CompiledObjective
from .._ir.program import FieldSpec
from .._ir.variables import VariableSpec


def check_replacement(old: Table, new: Table, fields: Sequence[FieldSpec]) -> None:
    """Raise ValueError unless `new` is compatible with `old` in each of `fields`."""
    for field in fields:
        name = field.name
        if name not in new:
            raise ValueError(
                f"the formula reads column {name!r}, which is missing from the new dataset"
            )
        old_column, new_column = old.columns[name], new.columns[name]
        if old_column.shape != new_column.shape:
            raise ValueError(
                f"rows of column {name!r} have shape {old_column.shape}, "
                f"but the new ones have {new_column.shape}"
            )
        check_column_order(
            new_column.labels and new_column.labels._replace(source=f"the new column {name!r}"),
            old_column.labels and old_column.labels._replace(source="the old one"),
        )
        if field.kind == "groups":
            _check_labels(name, old.groups(name).labels, new.groups(name).labels)
        elif (old_column.categories is None) != (new_column.categories is None):
            raise ValueError(f"column {name!r} is categorical in only one of the two datasets")
        elif field.kind == "index":
            new.check_index(name, field.limit)
        elif field.kind == "values" and old_column.categories is not None:
            _check_labels(name, old_column.categories, new_column.categories)


def check_allowed_values(table: Table, allowed_values: Mapping[str, tuple[int, ...]]) -> None:
    """Raise ValueError if a column of `table` has a value that is not in `allowed_values`."""
    for name, allowed in allowed_values.items():
        values = np.asarray(table.columns[name].values)[:, 0]
        if (is_invalid := np.isin(values, allowed, invert=True, kind="sort")).any():
            row = is_invalid.argmax()
            raise ValueError(
                f"the new column {name!r} has {values[row]:g} in row {row}, but the problem was "
                f"built for the values {allowed}; recode it, or build a new problem"
            )


def label_replaced_variables(
    objective: CompiledObjective, tables: Sequence[Table]
) -> list[VariableSpec]:
    """Return the variables, with labels from any frame that replaced an array in `row @ w`.

    Raises ValueError if a variable already has the frame's labels in another order.
    """
    specs, program = list(objective.variables), objective.program
    columns = [tables[field.dataset].columns[field.name] for field in program.fields]
    if not any(column.labels for column in columns):
        return specs
    sizes = [math.prod(spec.shape) for spec in specs]
    indices = {sum(sizes[:i]): i for i, spec in enumerate(specs) if len(spec.shape) == 1}
    for op, args, size, ints, _ in program.tape:
        if op != "row_dot" or size > 1 or (weights := program.tape[args[0]]).op != "input":
            continue
        index, labels = indices.get(int(weights.ints[0])), columns[ints[0]].labels
        if index is None or labels is None or len(labels.names) != sizes[index]:
            continue
        candidates = specs[index].labels[0] if specs[index].labels else ()
        if not candidates:
            specs[index] = replace(specs[index], labels=((labels,),))
        elif all(other.names != labels.names for other in candidates):
            check_column_order(labels, select_target(labels, candidates))
    return specs


def _check_labels(name: str, old_labels: Any, new_labels: Any) -> None:
    if not np.array_equal(old_labels, new_labels):
        old, new = set(old_labels.tolist()), set(new_labels.tolist())
        relation, difference = ("is missing", old - new) if old - new else ("has extra", new - old)
        raise ValueError(
            f"the new column {name!r} must have the same groups as the old one, but {relation} "
            f"{format_labels(sorted(difference))}"
        )
