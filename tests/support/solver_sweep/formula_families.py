"""The families of `FormulaCase`s. Each has its own range of seeds, above the random families.

A generator returns one case, or a dict of models by name on one random dataset. In an objective,
`m` holds the operations and `d` the columns.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tests.support.solver_sweep import (
    allocation_models,
    analysis_models,
    applied_models,
    degenerate_models,
    high_dimensional_models,
    large_models,
    level_models,
    nonconvex_models,
    random_expressions,
    raw_data_models,
    regression_models,
    workload_models,
)
from tests.support.solver_sweep.formula import vary_options

SEEDS_PER_FAMILY = 1_000_000
# Append new families at the end, since the position determines the seeds.
GENERATORS = {
    "allocation": allocation_models.generate_allocation_models,
    "likelihood": regression_models.generate_likelihood_models,
    "nonsmooth": regression_models.generate_nonsmooth_models,
    "structured": regression_models.generate_structured_models,
    "level": level_models.generate_level_models,
    "saddle": degenerate_models.generate_saddle_models,
    "unbounded": degenerate_models.generate_unbounded_models,
    "categorical": large_models.generate_categorical_case,
    "irregular": large_models.generate_irregular_case,
    "direct": high_dimensional_models.generate_high_dimensional_models,
    "nonconvex": nonconvex_models.generate_nonconvex_models,
    "expression": random_expressions.generate_expression_case,
    "dominant_row": large_models.generate_dominant_row_case,
    "statistical": applied_models.generate_statistical_models,
    "robust": applied_models.generate_robust_models,
    "predefined": applied_models.generate_predefined_models,
    "trading": applied_models.generate_trading_models,
    "replicated": applied_models.generate_replicated_case,
    "rebound": applied_models.generate_rebound_case,
    "shift_invariant": applied_models.generate_shift_invariant_models,
    "redundant": raw_data_models.generate_redundant_models,
    "bounded": raw_data_models.generate_bounded_case,
    "physical_unit": raw_data_models.generate_physical_unit_models,
    "ensemble": raw_data_models.generate_ensemble_models,
    "tall_dense": workload_models.generate_tall_dense_case,
    "multi_output": workload_models.generate_multi_output_case,
    "factorised": workload_models.generate_factorised_case,
    "tail_portfolio": workload_models.generate_tail_portfolio_case,
    "tail_regression": workload_models.generate_tail_regression_case,
    "custom_loss": workload_models.generate_custom_loss_case,
    "special_curve": analysis_models.generate_special_curve_case,
    "piecewise_quadratic": analysis_models.generate_piecewise_quadratic_case,
    "string_group": analysis_models.generate_string_group_case,
    "path": analysis_models.generate_path_case,
}
FIRST_SEEDS = {name: SEEDS_PER_FAMILY * index for index, name in enumerate(GENERATORS, start=1)}


def select_formula_family(seed):
    """Return the family whose range contains `seed`, or None."""
    return next(
        (name for name, first in FIRST_SEEDS.items() if 0 <= seed - first < SEEDS_PER_FAMILY), None
    )


def generate_formula_case(seed):
    """Consecutive seeds cycle through the models of a family."""
    rng = np.random.default_rng([seed, 1])
    case = GENERATORS[select_formula_family(seed)](rng)
    if isinstance(case, dict):
        name, case = list(case.items())[seed % SEEDS_PER_FAMILY % len(case)]
        case = replace(case, description=f"{name} {case.description}".strip())
    return vary_options(rng, case)
