"""The Rust engine against the NumPy reference, with the same sampled rows."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from storm_fast import _core, datasets, problems, reference
from storm_fast.reference import Level
from storm_fast.schedules import Adaptive, PowerDecay

from tests.support.problems import (
    FORMULAS,
    ROW_COUNT,
    build_semideviation,
    generate_methods,
    generate_rows,
)
from tests.support.reference import assert_matches_reference

parametrize_formulas = pytest.mark.parametrize("name", FORMULAS)


@parametrize_formulas
@pytest.mark.parametrize("batch", [1, 5])
def test_every_method_matches_reference(name, batch):
    problem = FORMULAS[name](*generate_rows(6))
    for method in generate_methods(problem.levels, batch):
        assert_matches_reference(problem, method, seed=3)


@parametrize_formulas
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_widths_and_batch_sizes_match_reference(name, dtype):
    for d, batch in [(1, 3), (2, 1), (8, 32), (13, 300), (16, 1), (37, 2), (70, 17), (259, 1)]:
        problem = FORMULAS[name](*generate_rows(d, dtype))
        assert_matches_reference(problem, sf.SVMR(0.05, 0.2, batch, 20), steps=3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unrolled_loops_match_reference_at_every_width(dtype):
    for d in [*range(1, 70), 127, 128, 129, 200]:
        x, y, _ = generate_rows(d, dtype)
        problem = problems.least_squares(x, y, intercept=False)
        assert_matches_reference(problem, sf.STORM(0.1, 0.2, 1 + d % 3 * d // 2), steps=2)


@parametrize_formulas
@pytest.mark.parametrize("data_format", ["weighted", "sparse", "sparse float32"])
def test_weighted_and_sparse_rows_match_reference(name, data_format):
    x, y, labels = generate_rows(
        60 if "32" in data_format else 11, np.float32 if "32" in data_format else np.float64
    )
    if data_format == "weighted":
        problem = FORMULAS[name](x, y, labels, row_weights=np.arange(ROW_COUNT) % 4 * np.exp(y / 3))
    else:
        problem = FORMULAS[name](sparse.csr_array(x * (x > x.std())), y, labels)
    for method in [sf.SVMR(0.05, 0.2, batch, 20) for batch in (1, 19)]:
        assert_matches_reference(problem, method, steps=4)
    if problem.levels == 2:
        assert_matches_reference(problem, sf.SARAHC(0.05, 2, 3), steps=4)


@parametrize_formulas
def test_jacobian_clipping_matches_reference(name):
    problem = FORMULAS[name](*generate_rows(6))
    method_types = [sf.SVMR, sf.SCSC, *[sf.COVER] * (problem.levels == 2)]
    for method_type, batch in zip(method_types, (1, 6, 3), strict=False):
        result = assert_matches_reference(problem, method_type(0.05, 0.2, batch, 20, radius=0.1))
        assert 0 < result.radius_share <= 1


@pytest.mark.parametrize(
    "method",
    [
        sf.STORM(PowerDecay(0.2, 0.5, 3), PowerDecay(0.9, 1), PowerDecay(1.5, -1)),
        sf.STORM([0.1, 0.3, 0.2] * 3, [1, 0, 0.5] * 3, [4, 1, 40] * 3),
        sf.STORM(Adaptive(0.3, 2, 5), Adaptive(0.3, 2, 5), 1),
        sf.STORM(Adaptive(0.3, 2, 5), 0.3, 4, radius=0.3),
        sf.NASA(PowerDecay(0.5, 1), PowerDecay(0.9, 0.5), 2),
    ],
)
def test_schedules_match_reference(method):
    assert_matches_reference(FORMULAS["lasso"](*generate_rows(6)), method)


@pytest.mark.parametrize("output", ["last", "average", "weighted", "uniform"])
@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_output_modes_match_reference(output, seed):
    options = {"output": output, "seed": seed, "mu": 3 if output == "weighted" else None}
    method = sf.SVMR(PowerDecay(0.2, 0.5), 0.2, 2)
    assert_matches_reference(build_semideviation(*generate_rows(6)), method, steps=20, **options)


@pytest.mark.parametrize(
    "batch_sizes", [[1] * 8, [9] + [1] * 7, [4] * 8, [30, 1, 5, 200, 1, 1, 2, 3]]
)
def test_explicit_indices_match_reference(batch_sizes):
    problem, rng = FORMULAS["auc"](*generate_rows(6)), np.random.default_rng(0)
    indices = [
        [rng.integers(len(stream.dataset), size=size) for size in batch_sizes]
        for stream in problem.streams
    ]
    if len(set(batch_sizes)) == 1:
        indices = [np.array(stream_indices, np.int32) for stream_indices in indices]
    for method in generate_methods(2, 4):
        assert_matches_reference(problem, method, indices=indices)


@pytest.mark.parametrize("name", ["robust", "groups", "deviation"])
def test_result_is_independent_of_thread_count(name):
    features, targets = datasets.regression(60_000, 40, dtype=np.float32)
    problem = FORMULAS[name](features / 6, targets, np.arange(len(targets)) % 3)
    options = {"method": sf.SVMR(0.05, 0.2, 50_000), "steps": 1}
    serial, parallel = (
        sf.minimize(problem, threads=thread_count, **options) for thread_count in (1, 3)
    )
    assert_array_equal([*serial.x, serial.fun], [*parallel.x, parallel.fun])
    expected = reference.minimize(problem, **options)
    assert_allclose([*serial.x, serial.fun], [*expected.x, expected.fun], rtol=1e-9, atol=1e-11)


def test_run_across_jit_threshold_matches_reference(monkeypatch):
    monkeypatch.setattr(_core, "JIT_THRESHOLD", 1100)
    x, y, _ = generate_rows(6)
    options = {"method": sf.STORM(0.01, 0.05, 1), "x0": np.zeros(6), "steps": 2200}
    result = sf.minimize(problems.least_squares(x, y, intercept=False), **options)
    assert_allclose(
        result.x, reference.minimize([build_squared_error_level(x, y)], **options).x, rtol=1e-9
    )


def build_squared_error_level(x, y):
    return Level(
        lambda w, i: [np.mean((x[i] @ w - y[i]) ** 2) / 2],
        lambda w, i: [(x[i] @ w - y[i]) @ x[i] / len(i)],
        len(x),
    )


def build_one_level():
    x, y, _ = generate_rows(5)
    return problems.least_squares(x, y, intercept=False), [build_squared_error_level(x, y)], None


def build_two_levels():
    """The mean of one dataset's features, fitted to another's targets."""
    (a, *_), (b, y, _) = generate_rows(5), generate_rows(5, seed=1)
    inner, outer, w = sf.Dataset(a=a), sf.Dataset(b=b[:50], y=y[:50]), sf.Variable(5, sf.Ball(0.3))
    formula = sf.mean((outer["b"] @ sf.mean(sf.tanh(inner["a"] + w)) - outer["y"]) ** 2) / 2
    features = Level(
        lambda w, i: np.tanh(a[i] + w).mean(0),
        lambda w, i: np.diag((np.cosh(a[i] + w) ** -2).mean(0)),
        ROW_COUNT,
    )
    return sf.Problem(formula), [features, build_squared_error_level(b[:50], y[:50])], sf.Ball(0.3)


def build_three_levels():
    """log(1 + mean_b((b·w − m)²) + p²) − m, where m = mean_a(a·w) and p = mean_b(exp(b·w))."""
    a, b, d = generate_rows(5)[0], generate_rows(5, seed=1)[0][:50], 5
    data_a, data_b, w = sf.Dataset(a=a), sf.Dataset(b=b), sf.Variable(d, sf.Simplex())
    m, p = sf.mean(data_a["a"] @ w), sf.mean(sf.exp(data_b["b"] @ w))
    formula = sf.log(1 + sf.mean((data_b["b"] @ w - m) ** 2) + p**2) - m

    def compute_variance_jacobian(u, j):
        return [2 * (b[j] @ u[:d] - u[d]) @ np.c_[b[j], -np.ones(len(j)), 0 * j] / len(j)]

    def compute_outer_jacobian(u):
        return [[0] * d + [-1, *np.array([2 * u[-2], 1]) / (1 + u[-1] + u[-2] ** 2)]]

    levels = [
        Level(
            lambda w, i, j: [np.mean(a[i] @ w), np.mean(np.exp(b[j] @ w))],
            lambda w, i, j: [a[i].mean(0), np.exp(b[j] @ w) @ b[j] / len(j)],
            (ROW_COUNT, 50),
            passes=d,
        ),
        Level(
            lambda u, j: [np.mean((b[j] @ u[:d] - u[d]) ** 2)],
            compute_variance_jacobian,
            50,
            passes=d + 2,
        ),
        Level(lambda u: [np.log(1 + u[-1] + u[-2] ** 2) - u[d]], compute_outer_jacobian, ()),
    ]
    return sf.Problem(formula), levels, sf.Simplex()


def build_fifty_levels():
    h, levels = sf.Variable(3), []
    for noise in np.random.default_rng(0).normal(0, 0.3, (49, 20, 3)):
        h = sf.mean(h + sf.Dataset(noise=noise)["noise"])
        levels.append(Level(lambda h, i, e=noise: h + e[i].mean(0), lambda h, i: np.eye(3), 20))
    x, y, _ = generate_rows(3)
    data = sf.Dataset(x=x, y=y)
    formula = sf.mean((data["x"] @ h - data["y"]) ** 2) / 2
    return sf.Problem(formula), [*levels, build_squared_error_level(x, y)], None


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize(
    ("build_problem", "level_count"),
    [
        (build_one_level, 1),
        (build_two_levels, 2),
        (build_three_levels, 3),
        (build_fifty_levels, 50),
    ],
)
def test_engine_matches_hand_written_levels(build_problem, level_count, batch):
    problem, levels, domain = build_problem()
    assert problem.levels == level_count
    clipped_method = sf.SVMR(0.05, 0.2, batch, radius=1.7 if level_count == 50 else 0.4)
    for method in [*generate_methods(level_count, batch), clipped_method]:
        assert_matches_reference(problem, method, levels, domain)


@pytest.mark.parametrize(
    ("method", "expected_call_count"),
    [
        # Steps 0, 4 and 8 refresh, and the other seven apply the recursive update.
        (sf.SARAHC(0.01, 1, 4), 3 * (2 * ROW_COUNT + 50) + 7 * 6),
        (sf.SARAHC(0.01, 3, 4, (5, 7, 11)), 3 * 23 + 7 * 6 * 3),
        (sf.SARAHC(0.01, range(1, 11), 4, 2), 3 * 6 + 6 * (1 + 2 + 3 + 5 + 6 + 7 + 9)),
        (sf.SARAHC(0.01, PowerDecay(0.99, -1), 4, 2), 3 * 6 + 6 * (1 + 2 + 3 + 5 + 6 + 7 + 9)),
        (sf.SVMR(0.01, 0.1, 1), None),
    ],
)
def test_oracle_calls_match_closed_form(method, expected_call_count):
    problem = build_two_levels()[0]
    assert sf.minimize(problem, method, steps=10).oracle_calls == expected_call_count
    partial = sf.minimize(problem, method, steps=5)
    assert sf.minimize(problem, resume=partial.state, steps=5).oracle_calls == expected_call_count


def test_oracle_calls_with_explicit_indices_and_exact_outer_level():
    indices = [[[0] * size for size in (9, 2, 6, 3, 1)]]
    method = sf.SARAHC(0.01, 1, 2, (8, 4, 5))
    result = sf.minimize(FORMULAS["robust"](*generate_rows(6)), method, indices=indices)
    assert result.oracle_calls == (8 + 4 + 1) + (4 * 2 + 2) + (6 + 4 + 1) + (4 * 3 + 2)


# Imported by tests/studies.
N, methods_for, rows = ROW_COUNT, generate_methods, generate_rows
