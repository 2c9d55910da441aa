"""Formula cases on ill-conditioned features, whose reference is solved in whitened coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import storm_fast as sf
from scipy import sparse

from tests.support.solver_sweep import data
from tests.support.solver_sweep.data import choose_option, draw_log_uniform
from tests.support.solver_sweep.formula import EXPRESSION_OPERATIONS, Block, FormulaCase

MIN_SINGULAR_VALUE = 1e-12


@dataclass(frozen=True, slots=True, kw_only=True)
class WhitenedCase(FormulaCase):
    """The first block is unconstrained and multiplies the column "x". `l2` is its ridge weight.

    The problem has the rows `row_indices`, whose multiplicities are the reference's `row_weights`.
    With `initial_row_count`, it is solved on that many rows first, and rebound by `with_data`.
    `problem_factory` builds it from the columns and row weights, in place of `objective`.
    """

    l2: float = 0.0
    is_sparse: bool = False
    row_indices: np.ndarray | None = None
    initial_row_count: int | None = None
    problem_factory: Callable | None = None

    def select_rows(self, indices):
        columns = {name: column[indices] for name, column in self.datasets[0].items()}
        if self.is_sparse:
            columns["x"] = sparse.csr_array(columns["x"])
        has_weights = self.row_weights is not None and self.row_indices is None
        return columns, self.row_weights[indices] if has_weights else None

    def build_dataset(self, indices):
        columns, row_weights = self.select_rows(indices)
        return sf.Dataset(**columns, row_weights=row_weights)

    def build_problem(self):
        indices = slice(None) if self.row_indices is None else self.row_indices
        if self.problem_factory:
            return self.problem_factory(*self.select_rows(indices))
        dataset = self.build_dataset(
            slice(self.initial_row_count) if self.initial_row_count else indices
        )
        variables = [block.build_variable() for block in self.blocks]
        objective = self.objective(EXPRESSION_OPERATIONS, dataset, *variables)
        objective = objective + self.offset if self.offset else objective
        problem = sf.Problem(objective if self.scale == 1 else self.scale * objective)
        if not self.initial_row_count:
            return problem
        sf.minimize(problem, steps=20, threads=1, progress=False)
        return problem.with_data({dataset: self.build_dataset(indices)})

    def run_slsqp(self, x, smoothing_parameters, radius=np.inf):
        features, units = self.datasets[0]["x"], self.blocks[0].unit
        count = len(units)
        design = np.vstack([features / np.sqrt(len(features)), np.sqrt(self.l2) * np.eye(count)])
        norms = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
        _, values, vectors = np.linalg.svd(design / norms, full_matrices=False)
        values, vectors = values[values > MIN_SINGULAR_VALUE], vectors[values > MIN_SINGULAR_VALUE]
        basis, rank = (vectors / norms).T / values, len(values)
        whitened = FormulaCase(
            objective=lambda m, d, u, *others: self.objective(m, d, basis @ u, *others),
            blocks=(Block(rank), *self.blocks[1:]),
            datasets=self.datasets,
            row_weights=self.row_weights,
        )
        start = np.r_[values * (vectors @ (norms * x[:count])), x[count:]]
        solution = whitened.run_slsqp(start, smoothing_parameters, radius)
        return np.r_[basis @ solution[:rank], solution[rank:]]


def draw_design(rng):
    """Return features with a constant last column, true scores, and `WhitenedCase` fields."""
    kind = choose_option(rng, *data.DENSE_KINDS, "one_hot", "polynomial")
    row_count, count = round(draw_log_uniform(rng, 150, 500)), int(rng.integers(4, 8))
    features, latent = data.generate_features(rng, kind, row_count, count)
    scores = np.clip(data.generate_scores(rng, latent, 1)[:, 0], -4, 4)
    features = np.column_stack([data.convert_to_dense(features), np.ones(row_count)])
    features = features.astype(choose_option(rng, np.float64, np.float64, np.float32))
    weighting = choose_option(rng, "uniform", "uniform", "lognormal", "zeros")
    row_weights = {
        "uniform": None,
        "lognormal": rng.lognormal(0, 1, row_count),
        "zeros": 1.0 * rng.integers(0, 4, row_count),
    }[weighting]
    fields = {
        "row_weights": row_weights,
        "l2": choose_option(rng, 0.0, 1e-8, 1e-3),
        "is_sparse": kind == "one_hot",
    }
    description = f"{row_count}x{count} {kind} {features.dtype} {weighting} l2={fields['l2']:g}"
    return features, scores, fields | {"description": description}


def define_whitened_case(columns, fields, objective, *blocks, **options):
    """Add the ridge term to `objective`, and the block of weights before `blocks`."""
    units = 1 / np.maximum(np.sqrt(np.mean(columns["x"].astype(float) ** 2, axis=0)), 1e-8)
    l2 = fields["l2"]

    def compute_objective(m, d, w, *others):
        value = objective(m, d, d["x"] @ w, *others)
        return value + l2 * (w @ w) if l2 else value

    return WhitenedCase(
        objective=compute_objective,
        blocks=(Block(len(units), unit=units), *blocks),
        datasets=(columns,),
        **fields | options,
    )


def replicate_rows(rng, case):
    """Return `case` on about 100,000 rows, with multiplicities from 1 to many thousands."""
    columns = case.datasets[0]
    frequencies = rng.lognormal(0, choose_option(rng, 0.3, 1.5), len(columns["x"]))
    frequencies[np.argsort(-columns["x"][:, 0])[:8]] *= choose_option(rng, 0, 1)
    counts = 1 + (100_000 * frequencies / frequencies.sum()).astype(int)
    indices = np.repeat(np.arange(len(counts)), counts)
    order = choose_option(rng, "grouped", "shuffled", "sorted")
    if order == "shuffled":
        rng.shuffle(indices)
    elif order == "sorted":
        indices = indices[np.argsort(columns["y"][indices], kind="stable")]
    description = f"{case.description} {order}"
    return replace(case, row_indices=indices, row_weights=1.0 * counts, description=description)
