"""Compares `stability` with separate `minimize` calls on modified copies of the data."""

from unittest import mock

import numpy as np
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import sparse
from storm_fast import _core
from storm_fast._data.columns import SparseRows

from tests.support.problems import ROW_COUNT

# One full SIMD tile, and a remainder on the scalar path. Row 5 is replaced twice.
REPLACED_ROWS = [5, *range(0, ROW_COUNT, 5)][:18]


def convert_to_dense(dataset):
    dense_arrays = {}
    for name, column in dataset.columns.items():
        values = column.values
        if isinstance(values, SparseRows):
            shape = column.rows, values.width
            values = sparse.csr_array((values.data, values.indices, values.indptr), shape).toarray()
        dense_arrays[name] = values.astype(float).reshape(-1, *column.shape)
    return dense_arrays


def resample_columns(dataset, row_count, seed=1):
    """Return `row_count` rows, with each column of `dataset` resampled independently."""
    rng = np.random.default_rng(seed)
    columns = convert_to_dense(dataset).items()
    return sf.Dataset(
        {name: values[rng.integers(len(values), size=row_count)] for name, values in columns}
    )


def compute_brute_force_distances(problem, method, dataset, fresh, rows, seed=0, **options):
    """Return the distances from separate `minimize` calls, and their total safeguard counts."""
    base = sf.minimize(problem, method, seed=seed, **options)
    distances, guard_counts, fresh_columns = [], np.zeros(3, int), convert_to_dense(fresh)
    for i, row in enumerate(rows):
        columns = convert_to_dense(dataset)
        for name in fresh_columns:
            columns[name][row] = fresh_columns[name][i]
        modified_dataset = sf.Dataset(columns, row_weights=dataset.weights)
        run = sf.minimize(
            problem.with_data({dataset: modified_dataset}), method, seed=seed, **options
        )
        distances.append(np.linalg.norm(run.x - base.x))
        guard_counts += run.guards
    return np.array(distances), guard_counts


def assert_matches_brute_force(
    problem,
    method,
    *,
    dataset=0,
    fresh=None,
    rows=REPLACED_ROWS,
    steps=25,
    expects_nonzero=True,
    **options,
):
    """Compare interpreted and compiled `stability` with brute force; return safeguard counts."""
    dataset = problem.datasets[dataset]
    rows = np.array(rows) % len(dataset)
    fresh = resample_columns(dataset, len(rows)) if fresh is None else fresh
    options = {"x0": np.cos(np.arange(problem.size)) / problem.size, "steps": steps, **options}
    expected, guard_counts = compute_brute_force_distances(
        problem, method, dataset, fresh, rows, **options
    )
    assert expected.any() or not expects_nonzero
    options |= {"dataset": dataset, "fresh": fresh, "rows": rows, "repeats": 1, "threads": 1}
    for jit_threshold in (2**62, 0):
        with mock.patch.object(_core, "JIT_THRESHOLD", jit_threshold):
            actual = sf.stability(problem, method, **options).distances[:, 0]
        case_label = f"{method}, compiled after {jit_threshold}"
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, err_msg=case_label)
    return dict(zip(("resets", "rescales", "restarts"), guard_counts, strict=True))
