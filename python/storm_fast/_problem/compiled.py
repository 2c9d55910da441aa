"""The internal representation of a problem."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from .._backends import get_backend, infer_backend
from .._backends.protocol import Backend, BatchModel
from .._data.table import Table
from .._ir.objective import CompiledObjective
from .._modeling.dataset import Dataset
from .._utils.formatting import format_count
from .._utils.pickling import realign_arrays
from .._utils.types import Floats
from .fingerprints import ProblemFingerprint, hash_data, hash_objective
from .formula import CompiledFormula
from .layout import Layout, compute_layout
from .points import Point, flatten_point
from .replacement import label_replaced_variables
from .variants import Variant, VariantCompiler, VariantKind

if TYPE_CHECKING:
    from .tail_risks import TailRiskEvaluator, TailRisks

_MAX_LISTED_LEVELS = 12


class Stream(NamedTuple):
    """The samples from one dataset at one level. Levels are numbered from 1."""

    level: int
    dataset: Dataset


class CompiledProblem:
    """An objective, its datasets, and their model on one backend: initially that of the data.

    `parent` is the fingerprint of the problem from which this one is derived. Without a
    `variant_compiler`, `get_accurate_variant` returns `self`.

    `x`, `variables` and `dimension` exclude the auxiliary variables of `tail_risks`. `objective`,
    `model` and an engine's points include them.
    """

    def __init__(
        self,
        objective: CompiledObjective,
        datasets: Sequence[Dataset],
        parent: ProblemFingerprint | None = None,
        variant_compiler: VariantCompiler | None = None,
        tail_risks: TailRisks | None = None,
    ) -> None:
        self.objective, self.program, self.datasets = objective, objective.program, tuple(datasets)
        specs = label_replaced_variables(objective, datasets)
        self.variables = specs[: len(specs) - objective.auxiliary_count]
        self.dimension = objective.dimension - objective.auxiliary_count
        self.row_count, self.tail_risks = sum(map(len, datasets)), tail_risks
        self.backend = infer_backend(self.program, datasets)
        self.model = self.backend.bind(objective, datasets)
        data_hash = hash_data(self.program.fields, datasets)
        if parent:
            self.fingerprint = parent._replace(data_hash=data_hash)
        else:
            self.fingerprint = ProblemFingerprint(
                hash_objective(objective), data_hash, data_hash, os.urandom(8).hex()
            )
        self._copies_by_backend: dict[str, CompiledProblem] = {}
        self._default_value: float | None = None
        self._variant_compiler = variant_compiler
        self._variants: dict[VariantKind, CompiledProblem | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_problem, (
            self.objective,
            self.datasets,
            self.fingerprint,
            self._variant_compiler,
            self.tail_risks,
        )

    @property
    def level_count(self) -> int:
        return len(self.program.levels)

    @property
    def streams(self) -> tuple[Stream, ...]:
        return tuple(
            Stream(k, self.datasets[dataset_index])
            for k, level in enumerate(self.program.levels, 1)
            for dataset_index in level.datasets
        )

    @property
    def batch_model(self) -> BatchModel:
        return BatchModel(self.model, self.fingerprint.objective_hash)

    @cached_property
    def group_labels(self) -> dict[str, Any]:
        """The distinct values of each categorical column, and each that is read as groups."""
        labels = {
            name: column.categories
            for dataset in reversed(self.datasets)
            for name, column in dataset.columns.items()
            if column.categories is not None
        }
        for field in reversed(self.program.fields):
            if field.kind == "groups":
                labels[field.name] = self.datasets[field.dataset].groups(field.name).labels
        return labels

    @cached_property
    def layout(self) -> Layout:
        return compute_layout(self.objective, self.model.state_size)

    @cached_property
    def min_group_fraction(self) -> float:
        """The smallest fraction of the rows in any group of a grouped mean, or inf for none."""
        fields = [
            self.program.fields[instruction.ints[0]]
            for instruction in self.program.tape
            if instruction.op == "inverse_group_fractions"
        ]
        groups = (self.datasets[field.dataset].groups(field.name) for field in fields)
        return min((float(group.fractions.min()) for group in groups), default=math.inf)

    @cached_property
    def _tail_risk_evaluator(self) -> TailRiskEvaluator:
        assert self.tail_risks
        return self.tail_risks.bind(self.datasets, partial(bind_formula, backend=self.backend))

    def select_backend(self, device: str | None) -> Backend:
        """Validate the `device` argument. None selects the current backend."""
        if device is None:
            return self.backend
        backend = get_backend(device)
        backend.check_support(self.objective, self.datasets)
        return backend

    def to_backend(self, backend: Backend) -> CompiledProblem:
        """Return this problem bound to `backend`. The copy is cached, so data is moved once."""
        if backend is self.backend:
            return self
        if backend.name not in self._copies_by_backend:
            model = backend.bind(self.objective, self.datasets, self.model)
            copy = object.__new__(CompiledProblem)
            vars(copy).update(
                vars(self), backend=backend, model=model, _copies_by_backend={}, _variants={}
            )
            vars(copy).pop("_tail_risk_evaluator", None)
            self._copies_by_backend[backend.name] = copy
        return self._copies_by_backend[backend.name]

    def replace_datasets(self, datasets: Sequence[Dataset]) -> CompiledProblem:
        """Return the same objective on `datasets`, which must pass `check_replacement`."""
        problem = CompiledProblem(
            self.objective, datasets, self.fingerprint, self._variant_compiler, self.tail_risks
        )
        problem.layout = self.layout
        return problem

    def matches_objective_hash(self, objective_hash: str) -> bool:
        """Whether a checkpoint of any release with `objective_hash` has this formula."""
        if objective_hash == self.fingerprint.objective_hash:
            return True
        from .._compiler.unmasked import build_unmasked_program  # Deferred, for the import time.

        program = build_unmasked_program(self.program, self.datasets)
        return objective_hash == hash_objective(self.objective._replace(program=program))

    def flatten_point(self, point: Point, name: str = "x") -> Floats:
        return flatten_point(point, self.variables, self.dimension, name)

    def project(self, x: Floats) -> Floats:
        """Return the projection of `x` onto the variables' domains."""
        if not self.tail_risks:
            return self.model.project(x)
        return self.model.project(np.pad(x, (0, self.objective.auxiliary_count)))[: x.size]

    def append_auxiliary_values(self, x: Floats, threads: int) -> Floats:
        """Return the point at which an engine starts from `x`."""
        if not self.tail_risks:
            return x
        specs = self.objective.variables[len(self.variables) :]
        return np.append(x, self._tail_risk_evaluator.compute_auxiliary_values(x, specs, threads))

    def get_solver_problem(self) -> CompiledProblem:
        """Return the equivalent problem that the default solver minimises, usually `self`."""
        if not (self.tail_risks and (formula := self.tail_risks.solver_bound)):
            return self
        problem = bind_formula(formula, self.datasets, self.tail_risks, backend=self.backend)
        vars(problem).update(_tail_risk_evaluator=self._tail_risk_evaluator)
        problem.fingerprint = self.fingerprint._replace(
            objective_hash=problem.fingerprint.objective_hash
        )
        return problem

    def compute_value(self, x: Floats, threads: int) -> float:
        """Return the objective on all rows. `x` is not validated, and may be an engine's point."""
        return self.evaluate(x[: self.dimension], False, threads)[0]

    def compute_default_value(self, threads: int) -> float:
        """Return the objective at the default initial point. It is cached."""
        if self._default_value is None:
            x = self.model.find_initial_point(threads)
            self._default_value = self.compute_value(x, threads)
        return self._default_value

    def evaluate(self, x: Floats, with_gradient: bool, threads: int) -> tuple[float, Floats]:
        """Return the result of `BoundModel.evaluate` for the variant that is accurate at `x`."""
        if self.tail_risks:
            return self._tail_risk_evaluator.evaluate(x, with_gradient, threads)
        if self._variant_compiler is None:
            return self.model.evaluate(x, with_gradient, threads)
        variant = self.get_accurate_variant()
        value, gradient = variant.model.evaluate(x, with_gradient, threads)
        refined = self.get_accurate_variant(value)
        if refined is variant:
            return value, gradient
        return refined.model.evaluate(x, with_gradient, threads)

    def get_accurate_variant(self, value: float | None = None) -> CompiledProblem:
        """Return an equivalent problem without catastrophic cancellation, which is usually `self`.

        It has the same variables and backend, and centred covariances. If `value`, the objective at
        the current point, is near the rounding error of a `log(mean(exp(z)))` term, it also uses
        `log1p`. Variants are cached, and valid at every point.
        """
        compiler = self._variant_compiler
        if compiler is None or (kind := compiler.select_kind(value)) is None:
            return self
        if kind not in self._variants:
            variant = compiler.compile_variant(kind, self.objective, self.datasets)
            self._variants[kind] = self._bind_variant(variant) if variant else None
        return self._variants[kind] or self

    def _bind_variant(self, variant: Variant) -> CompiledProblem:
        datasets = [self.datasets[index] for index in variant.table_indices]
        return CompiledProblem(variant.objective, datasets).to_backend(self.backend)

    def __repr__(self) -> str:
        lines = []
        for k, level in enumerate(self.program.levels, 1):
            size = sum(self.program.tape[output.instruction].size for output in level.values)
            outputs = "the objective" if k == self.level_count else format_count(size, "mean")
            sources = " and ".join(repr(self.datasets[index]) for index in level.datasets)
            lines.append(f"  level {k}: {outputs}, {f'from {sources}' if sources else 'exact'}")
        if len(lines) > _MAX_LISTED_LEVELS:
            lines[_MAX_LISTED_LEVELS // 2 : -_MAX_LISTED_LEVELS // 2] = ["  ..."]
        levels = format_count(self.level_count, "level")
        variables = format_count(self.dimension, "decision variable")
        return "\n".join([f"Problem with {levels} and {variables}", *lines])


def _unpickle_problem(*arguments: Any) -> CompiledProblem:
    return CompiledProblem(*realign_arrays(arguments))


def bind_formula(
    formula: CompiledFormula,
    tables: Sequence[Table],
    tail_risks: TailRisks | None = None,
    *,
    backend: Backend | None = None,
) -> CompiledProblem:
    """Bind `formula` on `backend`, which by default is that of the data."""
    datasets = cast("list[Dataset]", [tables[index] for index in formula.table_indices])
    problem = CompiledProblem(
        formula.objective, datasets, None, formula.variant_compiler, tail_risks
    )
    return problem.to_backend(backend) if backend else problem
