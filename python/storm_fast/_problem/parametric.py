"""The formula of a problem that has parameters, from which it is rebuilt at other values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._data.table import Table
from .._ir.graph import BatchReduction, CallbackCall, Field, Node
from .._ir.program import FieldSpec
from .._ir.template import GraphTemplate
from .._modeling.expression import get_node
from .._modeling.parameter import Parameter, ParameterSpec, restore_parameter
from .._utils.formatting import format_value
from .._utils.types import Floats
from .replacement import check_replacement


class ParametricFormula(NamedTuple):
    template: GraphTemplate
    # These include any in a branch of `where` that the current values do not select.
    tables: list[Table]
    fields: list[FieldSpec]
    values: dict[ParameterSpec, Floats]

    def replace_values(self, values: Mapping[Any, Any]) -> ParametricFormula:
        specs = find_parameters(values, self.values)
        updates = {
            spec: spec.read_value(value) for spec, value in zip(specs, values.values(), strict=True)
        }
        return self._replace(values=self.values | updates)

    def replace_tables(self, replacements: Mapping[Any, Table]) -> ParametricFormula:
        for old, new in replacements.items():
            fields = [field for field in self.fields if self.tables[field.dataset] is old]
            check_replacement(old, new, fields)
        return self._replace(tables=[replacements.get(table, table) for table in self.tables])


def create_parametric_formula(order: list[Node]) -> ParametricFormula:
    """`order` is the post-order of a formula. Its parameters have their initial values."""
    specs = [node.attributes for node in order if node.op == "placeholder"]
    names = [spec.name for spec in specs if spec.name is not None]
    if len(set(names)) < len(names):
        raise ValueError(f"two parameters share a name: {names}")
    fields = dict.fromkeys(field for node in order for field in _get_fields(node))
    tables = list(dict.fromkeys(field.dataset for field in fields))
    return ParametricFormula(
        GraphTemplate(order[-1], tables),
        tables,
        [FieldSpec(tables.index(field.dataset), *field[1:]) for field in fields],
        {spec: spec.initial_value for spec in specs},
    )


def _get_fields(node: Node) -> tuple[Field, ...]:
    match node.attributes:
        case Field() as field:
            return (field,)
        case BatchReduction(group_keys=fields) | CallbackCall(fields=fields):
            return fields
    return ()


def find_parameters(keys: Iterable[Any], specs: Iterable[ParameterSpec]) -> list[ParameterSpec]:
    """Return the element of `specs` for each key, which is a `Parameter` or its name."""
    candidates = list(specs)
    matches: list[ParameterSpec] = []
    for key in keys:
        if not isinstance(key, Parameter | str):
            raise TypeError(f"a key must be a Parameter or its name, not {format_value(key)}")
        if isinstance(key, str):
            match = next((spec for spec in candidates if spec.name == key), None)
        else:
            match = get_node(key).attributes
        if match is None or match not in candidates:
            raise ValueError(
                f"this problem has no parameter {key!r}; it has "
                f"{[*map(restore_parameter, candidates)] or 'none'}"
            )
        if match in matches:
            raise ValueError(f"{restore_parameter(match)!r} is given twice")
        matches.append(match)
    return matches
