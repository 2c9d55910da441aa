"""`Problem`: the public interface to a `CompiledProblem`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._backends.extension import resolve_thread_count
from .._compiler.penalty import split_penalty
from .._ir.graph import Node, sort_topologically
from .._modeling.dataset import Dataset
from .._modeling.expression import Expression, Variable, get_node, restore_variable
from .._modeling.parameter import Parameter, ParameterSpec, restore_parameter
from .._utils.formatting import format_value
from .._utils.pickling import realign_arrays
from .._utils.types import Floats
from .compiled import CompiledProblem, Stream, bind_formula
from .formula import compile_formula
from .labels import resolve_labels
from .parametric import ParametricFormula, create_parametric_formula, find_parameters
from .points import Point
from .replacement import check_allowed_values, check_replacement
from .substitution import substitute_parameters


class Problem:
    """A scalar objective to minimise. Its levels and derivatives are compiled on construction.

    A point `x` is all variables flattened, in order of creation. A mapping from variables, or their
    names, to values is also accepted.
    """

    def __init__(self, objective: Expression) -> None:
        _check_objective(objective)
        order = sort_topologically([resolve_labels(get_node(objective))])
        has_parameters = any(node.op == "placeholder" for node in order)
        self._formula = create_parametric_formula(order) if has_parameters else None
        self._compiled = _compile_problem(order, self._formula)
        self._allowed_values = [dict(dataset.allowed_values) for dataset in self.datasets]

    @property
    def levels(self) -> int:
        """K, the number of levels."""
        return self._compiled.level_count

    @property
    def size(self) -> int:
        """The length of `x`."""
        return self._compiled.dimension

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, in their order in `x`."""
        return tuple(map(restore_variable, self._compiled.variables))

    @property
    def parameters(self) -> dict[Parameter, Any]:
        """Each `Parameter` of the formula, with its value in this problem."""
        values = self._formula.values if self._formula else {}
        return {restore_parameter(spec): value.copy()[()] for spec, value in values.items()}

    @property
    def datasets(self) -> tuple[Dataset, ...]:
        """The datasets that the formula reads, innermost first."""
        return self._compiled.datasets

    @property
    def streams(self) -> tuple[Stream, ...]:
        """Each dataset at each level, innermost first. This is the order of `indices`."""
        return self._compiled.streams

    def value(self, x: Point, *, threads: int | None = None) -> float:
        """The objective on all rows, including `norm1` terms."""
        compiled = self._compiled
        return compiled.evaluate(compiled.flatten_point(x), False, resolve_thread_count(threads))[0]

    def gradient(self, x: Point, *, threads: int | None = None) -> Floats:
        """The gradient on all rows, flat like `x`, excluding `norm1` terms."""
        return self.value_and_gradient(x, threads=threads)[1]

    def value_and_gradient(self, x: Point, *, threads: int | None = None) -> tuple[float, Floats]:
        """`value` and `gradient` from the same passes over the rows."""
        flat_x = self._compiled.flatten_point(x)
        return self._compiled.evaluate(flat_x, True, resolve_thread_count(threads))

    def with_data(self, replacements: Mapping[Dataset, Dataset]) -> Problem:
        """The same formula on other datasets, passed as ``{old: new}``, without recompilation."""
        if not isinstance(replacements, Mapping):
            raise TypeError("with_data takes a mapping from old datasets to new: {old: new}")
        datasets, fields = self._compiled.datasets, self._compiled.program.fields
        for old, new in replacements.items():
            if not (isinstance(old, Dataset) and isinstance(new, Dataset)):
                raise TypeError("with_data takes a mapping from old datasets to new: {old: new}")
            if old not in datasets:
                raise ValueError(f"this problem does not read {old!r}; see its `.datasets`")
            old_fields = [field for field in fields if datasets[field.dataset] is old]
            check_replacement(old, new, old_fields)
            check_allowed_values(new, self._allowed_values[datasets.index(old)])
        new_datasets = [replacements.get(dataset, dataset) for dataset in datasets]
        formula = self._formula and self._formula.replace_tables(replacements)
        return _derive_problem(self, self._compiled.replace_datasets(new_datasets), formula)

    def with_parameters(self, values: Mapping[Any, Any]) -> Problem:
        """The same problem at other values of its parameters, passed as ``{parameter: value}``.

        A key is a `Parameter` or its name. A value has the shape of the initial one, and any labels
        are aligned with those. Other parameters keep their values in this problem.
        """
        if not isinstance(values, Mapping):
            raise TypeError("with_parameters takes a mapping: {parameter: value}")
        if self._formula is None:
            find_parameters(values, [])
            return self
        formula = self._formula.replace_values(values)
        order = sort_topologically([formula.template.build_graph(formula.tables)])
        compiled = _compile_problem(order, formula)
        original_hash = self._compiled.fingerprint.original_data_hash
        compiled.fingerprint = compiled.fingerprint._replace(original_data_hash=original_hash)
        return _derive_problem(self, compiled, formula)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _formula=realign_arrays(state["_formula"]))

    def __repr__(self) -> str:
        return repr(self._compiled)


def get_compiled(problem: Problem) -> CompiledProblem:
    return problem._compiled  # noqa: SLF001


def get_parameter_specs(problem: Problem) -> list[ParameterSpec]:
    formula = problem._formula  # noqa: SLF001
    return list(formula.values) if formula else []


def _derive_problem(
    parent: Problem, compiled: CompiledProblem, formula: ParametricFormula | None
) -> Problem:
    problem = Problem.__new__(Problem)
    vars(problem).update(vars(parent), _compiled=compiled, _formula=formula)
    return problem


def _check_objective(objective: Expression) -> None:
    if not isinstance(objective, Expression):
        raise TypeError(
            f"an objective is a formula with a Variable in it, not {format_value(objective)}"
        )
    root = get_node(objective)
    if root.datasets:
        raise ValueError(
            "the objective reads rows outside every mean; average them, as in `mean(loss)`"
        )
    if objective.size != 1:
        means = (node for node in sort_topologically([root]) if node.op == "mean")
        row_counts = {len(node.attributes.dataset) for node in means}
        hint = "reduce it, as in `sum(e)`"
        if row_counts.intersection(objective.shape):
            hint = f"put any array with an element for each row in the Dataset, or else {hint}"
        raise ValueError(f"the objective must be a scalar, but has shape {objective.shape}; {hint}")


def _compile_problem(order: list[Node], formula: ParametricFormula | None) -> CompiledProblem:
    variables = _find_variables(order)
    if formula:
        smooth_part, l1_weights = substitute_parameters(order, formula.values)
        order = sort_topologically([smooth_part])
    else:
        smooth_part, l1_weights = split_penalty(order[-1])
    if risk_nodes := [node for node in order if node.op == "tail_risk"]:
        from .tail_risks import compile_tail_risks  # Deferred to reduce the package's import time.

        return bind_formula(
            *compile_tail_risks(smooth_part, risk_nodes, variables, l1_weights, bind_formula)
        )
    return bind_formula(*compile_formula(smooth_part, variables, l1_weights))


def _find_variables(nodes: list[Node]) -> list[Node]:
    """Return the variables among `nodes`, in order of creation."""
    variables = [node for node in nodes if node.op == "variable"]
    if not variables:
        raise ValueError("the objective has no Variable, so there is nothing to minimise")
    variables.sort(key=lambda node: node.attributes.creation_index)
    names = [node.attributes.name for node in variables if node.attributes.name is not None]
    if len(set(names)) < len(names):
        raise ValueError(f"two variables share a name: {names}")
    return variables
