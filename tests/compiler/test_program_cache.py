"""The cache of compiled programs, against fresh compilation."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import storm_fast as sf
from scipy import sparse
from storm_fast._problem import program_cache
from storm_fast._problem.problem import get_compiled
from storm_fast.estimators import PortfolioOptimizer

from .test_random_structure import generate_formula

OPTIONS = {
    "width": [3, 4],
    "row_count": [20, 31],
    "constant": [0.5, 2.0, -0.1, 0.0, 0.5 + 1e-16],
    "is_parameter": [False, True],
    "l1": [0.0, 0.1, 0.2],
    "domain": [None, sf.Box(0, 1), sf.Box(-1, 1), sf.Simplex(), sf.Ball(1), sf.Ball(2)],
    "storage": ["float64", "float32", "sparse", "frame", "reversed_frame"],
    "column": ["y", "z"],
    "group_count": [2, 3],
    "is_weighted": [False, True],
    "is_same_dataset": [False, True],
    "is_intercept_first": [False, True],
    "data_seed": [0, 1, 2],
}
RISKS = {
    "mean": lambda loss, groups: sf.mean(loss**2),
    "deviation": lambda loss, groups: sf.std(loss) + sf.mean(abs(loss)),
    "groups": lambda loss, groups: sf.logsumexp(sf.mean(loss**2, by=groups)),
    "moments": lambda loss, groups: sf.mean(loss**2) - sf.mean(loss) ** 2,
    "cvar": lambda loss, groups: sf.cvar(loss**2, 0.8),
}


def build_problem(risk, case):
    rng = np.random.default_rng(case["data_seed"])
    row_count, width = case["row_count"], case["width"]
    x, offsets = rng.normal(size=(row_count, width)), np.linspace(0, 1, width)
    if "frame" in case["storage"]:
        names = list("abcd"[:width])
        offsets = pd.Series(offsets, names)
        x = pd.DataFrame(x, columns=names if case["storage"] == "frame" else names[::-1])
    else:
        x = (
            sparse.csr_array(x * (x > 0))
            if case["storage"] == "sparse"
            else x.astype(case["storage"])
        )
    y, z = rng.normal(size=(2, row_count))
    data = sf.Dataset(
        {"x": x, "y": y, "z": z, "g": np.arange(row_count) % case["group_count"]},
        row_weights=rng.uniform(1, 2, row_count) if case["is_weighted"] else None,
    )
    other = data if case["is_same_dataset"] else sf.Dataset(z=-z)
    b = sf.Variable(name="b") if case["is_intercept_first"] else None
    w = sf.Variable(width, case["domain"], name="w")
    b = sf.Variable(name="b") if b is None else b
    constant = sf.Parameter(case["constant"]) if case["is_parameter"] else case["constant"]
    objective = RISKS[risk](data["x"] @ w + b - data[case["column"]], data["g"])
    objective += constant * sf.sum((w - offsets) ** 2) + sf.mean((b - other["z"]) ** 2)
    return sf.Problem(objective + case["l1"] * sf.norm1(w))


def describe_solve(problem):
    result = sf.minimize(problem, steps=4)
    compiled = get_compiled(problem)
    labels = [spec.labels for spec in compiled.variables]
    summary = result.x.tobytes(), result.fun, result.gap, result.lower_bound, result.status
    return compiled.fingerprint[:3], compiled.layout.fingerprint, labels, summary


@pytest.mark.parametrize("risk", RISKS)
def test_cached_program_equals_fresh_compilation(risk, monkeypatch):
    rng = np.random.default_rng(len(risk))
    base = {name: values[rng.integers(len(values))] for name, values in OPTIONS.items()}
    shared_entries = {}
    for name in ["data_seed", *OPTIONS]:
        alternatives = [value for value in OPTIONS[name] if value != base[name]]
        case = base | {name: alternatives[rng.integers(len(alternatives))]}
        monkeypatch.setattr(program_cache, "_entries", shared_entries)
        cached = describe_solve(build_problem(risk, case))
        monkeypatch.setattr(program_cache, "_entries", {})
        assert cached == describe_solve(build_problem(risk, case)), name
        base = case


@pytest.mark.parametrize("seed", range(40))
def test_random_formula_with_parameters_equals_literal(seed):
    rng = np.random.default_rng(seed)
    formula = generate_formula(rng, 3).replace("0.3", "p").replace("+ 1)", "+ p)")
    data = sf.Dataset(x=rng.normal(size=(6, 3)), y=rng.normal(size=6), g=np.arange(6) % 2)
    namespace = {name: getattr(sf, name) for name in find_function_names(formula)}
    namespace |= {name: data[name] for name in "xyg"} | {"np": np, "w": sf.Variable(3)}
    namespace["average"] = lambda e: sf.mean(e + 0 * data["y"])

    def build(p, c):
        source = f"average(({formula}).sum() + p * (c @ w))"
        return sf.Problem(eval(source, namespace | {"p": p, "c": c}))

    problem = build(sf.Parameter(0.3, "p"), sf.Parameter([1, 2, 3], "c"))
    for p in (2.0, -0.5, 0.0, 0.7):
        c, x = rng.uniform(0.5, 1, 3), rng.uniform(0.1, 1, 3)
        expected = build(p, c).value_and_gradient(x)
        if np.isfinite(np.hstack(expected)).all():
            actual = problem.with_parameters({"p": p, "c": c}).value_and_gradient(x)
            np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), 1e-8, 1e-10)


def find_function_names(formula):
    return [name for name in sf.__all__ if f"{name}(" in formula]


@pytest.mark.parametrize("risk", ["semideviation", "cvar", "evar"])
def test_refit_is_not_compiled(risk, compilations):
    returns = np.random.default_rng(0).normal(0.001, 0.01, (220, 5))
    PortfolioOptimizer(risk).fit(returns[:200])
    compilations.clear()
    PortfolioOptimizer(risk).fit(returns[5:210]).partial_fit(returns[210:])
    assert not compilations


def test_cache_references_no_rows_labels_or_callbacks():
    def compute_square(u):
        return u @ u, 2 * u

    rows = np.ones((5, 2))
    data, w = sf.Dataset(x=rows), sf.Variable(2, name="private_name")
    objective = sf.log(sf.mean(sf.exp(data["x"] @ w))) + sf.sum(abs(w) * 1.2345)
    sf.minimize(sf.Problem(objective))
    sf.minimize(sf.Problem(objective + sf.Level(compute_square)(w)))
    references = [*map(weakref.ref, (rows, data, compute_square))]
    del rows, data, objective, compute_square
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert b"private_name" not in pickle.dumps(program_cache._entries)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRY_COUNT", 3), ("MAX_BYTE_COUNT", 20_000)])
def test_cache_is_bounded_under_threads(limit, value, monkeypatch):
    monkeypatch.setattr(program_cache, "_entries", {})
    monkeypatch.setattr(program_cache, limit, value)

    def solve(center):
        return sf.minimize(sf.Problem((sf.Variable() - center) ** 2)).x[0]

    centers = np.random.default_rng(0).integers(1, 12, 80)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(solve, centers)), centers, 1e-6)
    assert 0 < len(program_cache._entries) <= 5
