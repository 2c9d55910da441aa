"""Coupled runs against independent runs on copies of the data."""

import subprocess
import sys

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from storm_fast import _core, problems
from storm_fast.schedules import Adaptive, PowerDecay

from tests.compiler.test_random_formulas import random_problem
from tests.integration.test_engine import FORMULAS, N, methods_for, rows
from tests.support.stability import (
    REPLACED_ROWS,
    assert_matches_brute_force,
    compute_brute_force_distances,
    convert_to_dense,
    resample_columns,
)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("batch", [1, 40])
def test_distances_match_for_every_method(name, batch):
    problem = FORMULAS[name](*rows(6))
    for method in methods_for(problem.levels, batch):
        assert_matches_brute_force(problem, method, seed=3)


def test_formulas_cover_one_to_three_levels():
    assert {build_problem(*rows(6)).levels for build_problem in FORMULAS.values()} >= {1, 2, 3}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("data_format", ["weights", "sparse", "float32", "wide"])
def test_distances_match_for_every_data_format(name, data_format):
    x, y, labels = rows(
        50 if data_format == "wide" else 7, np.float32 if data_format == "float32" else np.float64
    )
    x = sparse.csr_array(x * (abs(x) > 0.3)) if data_format == "sparse" else x
    options = {"row_weights": np.arange(N) % 4} if data_format == "weights" else {}
    problem = FORMULAS[name](x, y, labels, **options)
    assert_matches_brute_force(problem, sf.SVMR(0.05, 0.2, 9, radius=0.7), output="average")
    assert_matches_brute_force(
        problem, sf.SARAHC(0.05, 1, 4) if problem.levels == 2 else sf.SVMR(0.05, 0.2, 1, 30)
    )


@pytest.mark.parametrize("simd", _core.detect_simd_levels())
@pytest.mark.parametrize("d", [1, 2, 3, 4, 5, 7, 8, 9, 13, 17, 33])
def test_distances_match_for_every_dimension_and_instruction_set(monkeypatch, simd, d):
    monkeypatch.setenv("STORM_FAST_SIMD", simd)
    x, y, _ = rows(d)
    assert_matches_brute_force(
        problems.logistic(x, y > 0, intercept=False), sf.STORM(0.3, 0.2, d + 2), steps=9
    )


@pytest.mark.parametrize("seed", range(60))
def test_distances_match_for_random_formula(seed):
    problem, x0, _ = random_problem(seed)
    for dataset in range(len(problem.datasets)):
        assert_matches_brute_force(
            problem,
            sf.SVMR(1e-3, 0.3, 5, 20),
            dataset=dataset,
            x0=x0,
            steps=4,
            expects_nonzero=False,
        )


ADAPTIVE = Adaptive(0.3, 1.0, 2.0)


@pytest.mark.parametrize(
    "method",
    [
        sf.STORM(ADAPTIVE, ADAPTIVE, 3),
        sf.STORM(ADAPTIVE, 0.3, 1, radius=0.4),
        sf.STORM(PowerDecay(0.2, 0.5), PowerDecay(0.9, 0.7), PowerDecay(1, -0.8)),
        sf.STORM(np.linspace(0.2, 0.1, 25), np.linspace(1, 0, 25), [1, 4, 2, 70, 1] * 5),
    ],
)
@pytest.mark.parametrize("output", ["last", "average", "weighted", "uniform"])
def test_distances_match_for_schedules_and_output_modes(method, output):
    options = {"mu": 1.5} if output == "weighted" else {}
    assert_matches_brute_force(
        FORMULAS["lasso"](*rows(6)), method, output=output, seed=1, **options
    )


@pytest.mark.parametrize("sizes", [[1], [3], [1, 6, 2]])
def test_distances_match_with_explicit_indices(sizes):
    problem, rng = FORMULAS["deviation"](*rows(6)), np.random.default_rng(0)
    indices = [[rng.integers(N, size=b) for b in sizes * 30] for _ in problem.streams]
    assert_matches_brute_force(problem, sf.SVMR(0.05, 0.2, 1), indices=indices, steps=None)


def test_distances_match_for_each_of_multiple_datasets():
    x, y, _ = rows(4)
    w, noise, data = sf.Variable(4), sf.Dataset(e=x[::-1] / 3), sf.Dataset(x=x, y=y)
    shifted = sf.mean(w + noise["e"]) + sf.mean(data["x"])
    problem = sf.Problem(sf.mean((data["x"] @ shifted - data["y"]) ** 2))
    for dataset in range(2):
        assert_matches_brute_force(problem, sf.COVER(0.05, 0.2, 6), dataset=dataset)
    with pytest.raises(ValueError, match="reads 2 datasets"):
        sf.stability(problem, sf.COVER(0.05, 0.2, 6))


@pytest.mark.parametrize("step", [1e-3, 1, 30])
def test_distances_match_in_simplex_interior_and_at_vertices(step):
    x, y, _ = rows(9)
    data = sf.Dataset(x=x, y=y)
    w, v = sf.Variable(9, sf.Simplex()), sf.Variable(9, sf.Simplex(3))
    loss = sf.sigmoid(data["x"] @ (w - v) - data["y"])
    # With a large step, the linear term makes subtracting the projection threshold lose precision.
    problem = sf.Problem(sf.mean(loss) + 50 * sf.sum(w))
    assert_matches_brute_force(problem, sf.STORM(step, 0.2, 30), output="average")


def test_non_finite_values_in_masked_lanes_are_ignored():
    # Every SIMD lane evaluates each fresh row, whose square root is NaN in runs with opposite b.
    data, w = sf.Dataset(a=np.ones(N), b=np.zeros(N)), sf.Variable()
    problem = sf.Problem(sf.mean(data["a"] * w**2 - sf.sqrt(data["b"] * w + 1)))
    fresh = sf.Dataset(a=np.ones(len(REPLACED_ROWS)), b=np.resize([-9.0, 9.0], len(REPLACED_ROWS)))
    assert_matches_brute_force(problem, sf.SGD(0.1, 200), fresh=fresh, x0=[0], steps=100)


def test_distances_match_after_estimator_reset():
    data, w = sf.Dataset(r=rows(6)[0]), sf.Variable(6, sf.Simplex())
    gain = data["r"] @ w
    problem = sf.Problem(sf.log(sf.mean(gain**2)) + sf.mean(gain))
    assert assert_matches_brute_force(problem, sf.SVMR(0.01, 0.05, 1, 10), steps=80)["resets"]


def test_distances_match_after_log_scale_renormalization():
    x, y, _ = rows(6)
    data, w = sf.Dataset(x=x, y=y), sf.Variable(6)
    problem = sf.Problem(sf.log(sf.mean(sf.exp(800 * w[0] + data["x"] @ w))) / 800)
    guard_counts = assert_matches_brute_force(
        problem, sf.SVMR(0.02, 0.9, 4), x0=np.ones(6), steps=100
    )
    assert guard_counts["rescales"] > len(REPLACED_ROWS)


def test_distances_match_when_restart_reads_unsampled_rows():
    # The initial batch contains only row 0, so its mean is outside the logarithm's domain.
    data, w = sf.Dataset(a=np.r_[-1.0, np.linspace(1, 2, N - 1)]), sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(data["a"] + 0.1 * w**2)))
    indices = [np.arange(3).reshape(3, 1)]
    guard_counts = assert_matches_brute_force(
        problem, sf.SVMR(0.1, 0.1, 1), indices=indices, steps=2, rows=[*range(9, 27)]
    )
    assert guard_counts["restarts"]


@pytest.mark.parametrize("name", ["robust", "deviation", "bellman"])
@pytest.mark.parametrize(("batch", "steps"), [(1, 1500), (700, 4)])
def test_distances_match_across_many_command_buffers(name, batch, steps):
    assert_matches_brute_force(
        FORMULAS[name](*rows(6, np.float32)), sf.SVMR(0.01, 0.1, batch, 50), steps=steps
    )


@pytest.mark.parametrize("degeneracy", ["none", "outlier", "collinear", "exact fit"])
def test_moment_sketch_preserves_precision_of_quadratic(degeneracy):
    x, y, _ = (array.copy() for array in rows(3))
    options = {}
    if degeneracy == "outlier":
        y[5] = 1e9
    elif degeneracy == "collinear":
        x[:, 1], x[:, 2] = 3 * x[:, 0], 0.5
    elif degeneracy == "exact fit":
        y, options = x.sum(1) + 1e-6 * y, {"x0": np.ones(3), "steps": 3}
    data, w = sf.Dataset(x=x, y=y), sf.Variable(3)
    problem = sf.Problem(sf.sqrt(sf.mean((data["x"] @ w - data["y"]) ** 2)))
    options["fresh"] = sf.Dataset(x=x[40:60], y=y[40:60])
    assert_matches_brute_force(
        problem, sf.SVMR(1e-7 if degeneracy == "exact fit" else 0.05, 0.2, 150), **options
    )


@pytest.fixture
def logistic_case():
    problem = FORMULAS["logistic"](*rows(6))
    return problem, sf.STORM(0.2, 0.2, 2), resample_columns(problem.datasets[0], 70)


def test_paths_match_for_each_repeat_and_recorded_step(logistic_case):
    problem, method, fresh = logistic_case
    options = {"output": "average", "seed": 7}
    study = sf.stability(
        problem, method, fresh=fresh, rows=REPLACED_ROWS, repeats=3, steps=40, every=15, **options
    )
    assert study.seeds == (7, 8, 9) and study.steps.tolist() == [0, 15, 30, 40]
    for repeat, record in np.ndindex(3, 4):
        options |= {"seed": 7 + repeat, "steps": study.steps[record]}
        expected, _ = compute_brute_force_distances(
            problem, method, *problem.datasets, fresh, REPLACED_ROWS, **options
        )
        assert_allclose(study.paths[:, repeat, record], expected, rtol=1e-9, atol=1e-13)
        assert_array_equal(study.paths[:, repeat, record] == 0, expected == 0)
    assert_allclose(study.curve.value, study.paths.mean((0, 1)))
    assert_allclose(float(study.worst), study.distances.mean(1).max())
    assert len(study.to_frame()) == study.distances.size


def test_paths_are_independent_of_thread_count(logistic_case):
    problem, method, fresh = logistic_case
    serial_paths, *parallel_paths = (
        sf.stability(problem, method, fresh=fresh, repeats=2, steps=60, threads=threads).paths
        for threads in (1, 2, 3, 16)
    )
    assert serial_paths.shape[:2] == (70, 2)
    for paths in parallel_paths:
        assert_array_equal(paths, serial_paths)


def test_outlier_row_has_largest_distance():
    values = np.random.default_rng(0).normal(size=40)
    values[17] = 50
    data, w = sf.Dataset(z=values), sf.Variable()
    problem = sf.Problem(sf.mean((w - data["z"]) ** 2))
    fresh = sf.Dataset(z=np.zeros(40))
    study = sf.stability(problem, sf.STORM(0.05, 0.1, 8), fresh=fresh, rows=range(40), steps=200)
    assert study.top_rows(3)[0] == 17
    assert study.worst.low < 50 / 40 < study.worst.high


@pytest.mark.parametrize("name", ["logistic", "groups"])
@pytest.mark.parametrize("row_selection", [None, 12, REPLACED_ROWS])
def test_rows_are_held_out_when_fresh_is_omitted(name, row_selection):
    problem, method = FORMULAS[name](*rows(6)), sf.SVMR(0.1, 0.2, 4)
    study = sf.stability(problem, method, rows=row_selection, repeats=1, steps=30)
    assert "9 of the dataset's rows were held out" in repr(study)
    (train,) = study.problem.datasets
    held_out_rows = np.flatnonzero(train.weights == 0)
    assert len(held_out_rows) == 9 and not np.isin(study.rows, held_out_rows).any()
    name = next(iter(train.columns))
    assert np.isin(
        convert_to_dense(study.fresh)[name], convert_to_dense(train)[name][held_out_rows]
    ).all()
    expected, _ = compute_brute_force_distances(
        study.problem, method, train, study.fresh, study.rows, steps=30
    )
    assert_allclose(study.distances[:, 0], expected, rtol=1e-9, atol=1e-12)


def test_sparse_fresh_rows_replace_dense_rows():
    x, y, _ = rows(6)
    data, w = sf.Dataset(x=x, y=y), sf.Variable(6)
    fresh = sf.Dataset(y=y[::-1].astype("f4"), x=sparse.csr_array(x * (x > 0)))
    assert_matches_brute_force(
        sf.Problem(sf.mean((data["x"] @ w - data["y"]) ** 2)), sf.STORM(0.1, 0.2, 1), fresh=fresh
    )


def test_replacement_that_adds_or_removes_group_is_rejected():
    data, w = sf.Dataset(z=np.arange(6.0), g=[0, 0, 0, 4, 4, 9]), sf.Variable()
    problem = sf.Problem(sf.logsumexp(sf.mean((w - data["z"]) ** 2 / 9, by=data["g"])))
    method = sf.SVMR(0.01, 0.2, 3)
    assert_matches_brute_force(problem, method, fresh=sf.Dataset(z=[1, 2], g=[9, 4]), rows=[5, 0])
    with pytest.raises(ValueError, match="row 5 is the only row of its group"):
        sf.stability(problem, method, fresh=sf.Dataset(z=[1], g=[0]), rows=[5])
    with pytest.raises(ValueError, match="has the group 7"):
        sf.stability(problem, method, fresh=sf.Dataset(z=[1], g=[7]), rows=[0])
    assert 5 not in sf.stability(problem, method, steps=3).rows


@pytest.mark.parametrize("row_count", [2, 16])
def test_divergence_error_reports_seed_and_row(row_count):
    data, w = sf.Dataset(x=np.ones(20)), sf.Variable()
    problem = sf.Problem(sf.mean((data["x"] * w - 1) ** 2))
    fresh = sf.Dataset(x=np.r_[1.0, 1e4, np.ones(row_count - 2)])
    with pytest.raises(sf.DivergenceError, match="seed 4 and row 3 replaced diverged at step"):
        sf.stability(
            problem,
            sf.STORM(0.1, 0.5, 8),
            fresh=fresh,
            rows=range(2, 2 + row_count),
            seed=4,
            repeats=1,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [N]}, f"from 0 to {N - 1}, not {N}"),
        ({"rows": [-1]}, "not -1"),
        ({"rows": [0.5]}, "not 0.5"),
        ({"rows": [True, False]}, "sequence of integers"),
        ({"rows": []}, "rows is empty"),
        ({"rows": 71}, "fresh has 70"),
        ({"rows": range(N), "fresh": None}, "no row can be held out"),
        ({"fresh": np.zeros((3, 6))}, "must be a Dataset"),
        ({"fresh": sf.Dataset(other=[1.0])}, "missing from the new dataset"),
        ({"fresh": None, "indices": [np.zeros((3, 1), int)]}, "pass fresh"),
        ({"dataset": sf.Dataset(z=[1.0])}, "one of problem.datasets"),
        ({"repeats": 0}, "repeats must be"),
        ({"repeats": 10**7}, "the limit is"),
        ({"confidence": 95}, "such as 0.95"),
        ({"at": [11], "steps": 10}, "from 0 to 10"),
        ({"n": 10}, "population"),
        ({"executor": 4}, "executor must be"),
        ({"tol": 1e-3}, "no argument 'tol'"),
    ],
)
def test_invalid_arguments_are_rejected(logistic_case, options, message):
    problem, method, fresh = logistic_case
    with pytest.raises((TypeError, ValueError), match=message):
        sf.stability(problem, method, **{"fresh": fresh, **options})


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_memory_does_not_scale_with_rows_times_runs():
    script = """
import numpy as np, storm_fast as sf
# getrusage would inherit the peak RSS of the parent process.
def read_peak_bytes():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
x = np.random.default_rng(0).random((30_000, 200))
data, w = sf.Dataset(x=x[:20_000]), sf.Variable(200)
problem, fresh = sf.Problem(sf.mean((data["x"] @ w - 1) ** 2)), sf.Dataset(x=x[20_000:].copy())
initial_peak_bytes = read_peak_bytes()
study = sf.stability(problem, sf.STORM(1e-3, 0.1, 256), fresh=fresh, steps=40, repeats=1, threads=2)
added_bytes = read_peak_bytes() - initial_peak_bytes
print(study.distances.size, np.count_nonzero(study.distances), added_bytes)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    run_count, nonzero_count, added_bytes = map(int, output.split())
    assert run_count == 10_000 and nonzero_count > 3000
    # The study adds about 40 MB, including a 16 MB copy of the fresh rows. Storing one byte for
    # each pair of a row and a run would add 200 MB; the limit is half of that.
    assert added_bytes < 20_000 * run_count // 2


def test_unsampled_row_gives_no_upper_bound():
    problem = problems.least_squares(*sf.datasets.regression(100_000, 2))
    study = sf.stability(problem, sf.SGD(0.1, 1), rows=[7], steps=2, repeats=3)
    assert not study.distances.any()
    assert study.mean.high == study.worst.high == study.by_row.high[0] == np.inf
    assert study.curve.high.tolist() == [0, np.inf, np.inf]
