"""The properties that the compiler proves of specific objectives."""

import numpy as np
import pytest
import storm_fast as sf
from storm_fast import problems

from .smoothed_model import build_programs

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 4)), RNG.normal(size=30)
GROUPS = np.arange(30) % 3
DATA = sf.Dataset(x=X, y=Y, g=GROUPS)
COVARIANCE = X.T @ X
COSTS = np.array([1.0, 2.0, 0.0, 4.0])

w, matrix = sf.Variable(4), sf.Variable((4, 3))
simplex, positive = sf.Variable(4, sf.Simplex()), sf.Variable(4, sf.Box(0, None))
NAMESPACE = {
    **{name: getattr(sf, name) for name in sf.__all__ if name.islower()},
    **{"np": np, "w": w, "W": matrix, "s": simplex, "p": positive, "S": COVARIANCE, "c": COSTS},
    **{"x": DATA["x"], "y": DATA["y"], "g": DATA["g"], "r": DATA["x"] @ w - DATA["y"]},
}


def analyze_problem(problem):
    if isinstance(problem, str):
        problem = sf.Problem(eval(problem, NAMESPACE))
    return build_programs(problem._compiled).structure


@pytest.mark.parametrize(
    ("problem", "is_nonnegative", "is_quadratic"),
    [
        (problems.least_squares(X, Y, l1=0.1, l2=0.1), True, True),
        (problems.logistic(X, Y > 0, l2=0.1), True, False),
        (problems.multinomial_logistic(X, GROUPS), True, False),
        (problems.robust_logistic(X, Y > 0), True, False),
        (problems.tilted(X, Y), True, False),
        (problems.tilted(X, GROUPS, loss="multinomial"), True, False),
        (problems.group_robust(X, Y, GROUPS), True, False),
        (problems.auc(X, Y > 0), True, True),
        (problems.bellman_residual(X, Y, X[::-1], GROUPS), True, True),
        (problems.mean_variance(X), False, True),
        (problems.mean_deviation(X), False, False),
        (problems.mean_semideviation(X), False, False),
        (problems.entropic_risk(X), False, False),
        (problems.smoothed_cvar(X), False, False),
    ],
)
def test_predefined_problem_is_convex(problem, is_nonnegative, is_quadratic):
    assert analyze_problem(problem)[:3] == (True, is_nonnegative, is_quadratic)


@pytest.mark.parametrize(
    "formula",
    [
        "mean(np.logaddexp(r, 2 * abs(r)))",
        "sum(mean(np.logaddexp(x * w, 1)))",
        "mean(np.logaddexp(r, 1) + maximum(r, 1))",
        "mean((x @ W).max())",
        "sum((W**2).max(axis=0)) - (3 * W).min()",
        "mean(abs(r), by=g).max()",
        "sum(logsumexp(W**2, axis=1))",
        "sum(log(mean(exp(r**2), by=g)))",
        "log(mean(exp(r)) + 1)",
        "sqrt(mean(maximum(r, 0) ** 2) + w @ w + 1)",
        "mean(abs(r) ** 3) ** (1 / 3)",
        "sum(abs(w) ** 1.5) ** (1 / 1.5)",
        "mean(r**6) + mean(minimum(r, 0) ** 2)",
        "sqrt(w @ S @ w) + 0.5 * w @ S @ w + w @ (c * w)",
        "s @ c + s @ log(s) + sum(s * log(s / (c + 1)))",
        "sum(1 / p + 1 / p**2 + p**3 - sqrt(p) - log(p))",
        "mean(exp(x @ w) - y * (x @ w))",
        "mean(expm1(r) + where(y > 0, -log(y * r), norm2(x * w)))",
        "mean(2**r) / mean(y**2)",
        "-mean(log(1 + x @ s))",
    ],
)
def test_convex_formula_is_recognized(formula):
    assert analyze_problem(formula).is_convex


@pytest.mark.parametrize(
    "formula",
    [
        "mean(y * r**2)",
        "-log(mean(exp(-(r**2))))",
        "log(mean(y * exp(r)))",
        "mean(sigmoid(r))",
        *(f"mean({name}(r))" for name in ("sin", "cos", "arctan", "erf", "-expm1")),
        "mean(where(y > 0, r**2, -abs(r)))",
        "mean(r**3)",
        "sum(1 / w)",
        "mean((abs(r) - 1) ** 2)",
        "sqrt(mean(abs(r)))",
        "mean(abs(r) ** 3) ** 0.25",
        "w @ (S - 30 * np.eye(4)) @ w",
        "(c * w) @ S @ w",
        "(c - 1) @ w**2",
        "mean((x @ W).min())",
        "-logsumexp(w)",
        "mean(minimum(r**2, 1))",
    ],
)
def test_convexity_is_not_claimed(formula):
    assert not analyze_problem(formula).is_convex


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("mean(r**2)", 0),
        ("mean(tanh(r)) + 0.5 * sum(w**2)", 1),
        ("mean(r**2 + w @ w) / 4", 0.5),
        ("sum(c * w**2) + w @ (c * w)", 4 * COSTS),
        ("sum((c * w - 1) ** 2)", 2 * COSTS**2),
        ("3 * sum(w[1:] ** 2) + w[1] ** 2 + sum((w**2)[[3, 3]])", [0, 8, 6, 10]),
        ("sum(w[0] ** 2 + c) + sum(stack([w[1] ** 2, w[2]]))", [8, 2, 0, 0]),
        ("(c - 1) @ w**2", [0, 2, 0, 6]),
        ("sqrt(w @ w) + sum(w) ** 2 + w[0] * w[1] + mean(y * (w @ w))", 0),
        ("sqrt(mean(r**2) + w @ w)", 0),
    ],
)
def test_ridge_coefficients(formula, expected):
    np.testing.assert_allclose(analyze_problem(formula).ridge, np.broadcast_to(expected, 4))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("s @ log(s)", [(j, 0.0, True) for j in range(4)]),
        ("mean(y * w[0] - sqrt(w[0]))", [(0, 0.0, True)]),
        ("log(4 - 2 * w[1]) + log1p(w[1]) + log(w[1] + 3)", [(1, -1.0, True), (1, 2.0, False)]),
        ("w[0] ** 1.5 + w[1] ** 2.5", [(0, 0.0, True), (1, 0.0, True)]),
        ("mean(y / (2 * p[0] ** 2) + 1 / (y * p[2]))", [(0, 0.0, True), (2, 0.0, True)]),
        ("sum(1 / w)", []),
        ("sum(log(p + 0.01)) + sqrt(p[3] + 0.005)", [(3, -0.005, True)]),
        ("mean(log(r)) + log(sum(w))", []),
    ],
)
def test_singularities(formula, expected):
    assert analyze_problem(formula).singularities == expected


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-sqrt(sum(p))", True),
        ("-mean((x @ w) ** 0.3)", True),
        ("-sqrt(p[0] * p[1])", True),
        ("-sqrt(1 - w @ w)", True),
        ("-mean(abs(r) ** w[0])", True),
        ("-sqrt(sum(p) + 1)", False),
        ("-sum(sqrt(w))", False),
        ("sqrt(mean(r**2) - mean(r) ** 2) + sqrt(w @ S @ w)", False),
        ("sum(abs(w) ** 0.5) + sqrt(mean(y))", False),
    ],
)
def test_singular_root(formula, expected):
    structure = analyze_problem(formula)
    assert structure.has_singular_root == expected
    assert not (expected and structure.is_convex)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("mean(r**2) + 2 * sqrt(sum(w[:2] ** 2)) + sqrt(w[2:] @ w[2:])", [[0, 1], [2, 3]]),
        ("sum(sqrt(sum(W**2, axis=1)))", np.arange(12).reshape(4, 3).tolist()),
        ("c @ sqrt(2 * sum(W**2, axis=1))", [[0, 1, 2], [3, 4, 5], [9, 10, 11]]),
        ("sum(sqrt(sum(W**2, axis=0)))", np.arange(12).reshape(4, 3).T.tolist()),
        ("sqrt(sum(c * w**2)) + sqrt(sum((c * w) ** 2))", [[0, 1, 3], [0, 1, 3]]),
        ("sqrt(w[0] ** 2 + 3 * w[2] ** 2) + sqrt(sum((w**2)[[1, 3, 1]]))", [[0, 2], [1, 3]]),
        ("sqrt(w @ w + 1) + sqrt(sum((w - 1) ** 2)) - sqrt(w @ w) + sqrt(mean(r**2))", []),
    ],
)
def test_penalized_groups(formula, expected):
    assert sorted(group.tolist() for group in analyze_problem(formula).penalized_groups) == expected


def test_deep_formula_needs_no_recursion():
    expression = w
    for _ in range(3000):
        expression = expression + 1
    assert analyze_problem(sf.Problem(sf.sum(expression**2))).ridge.tolist() == [2] * 4
