"""Which terms are smoothed, and the values and gradients of the smoothed programs."""

import numpy as np
import pytest
import storm_fast as sf

from .hessian_programs import compute_hessian
from .smoothed_model import bind_smoothed_model, build_programs

RNG = np.random.default_rng(0)
DATA = sf.Dataset(x=RNG.normal(size=(20, 4)), y=RNG.normal(size=20))
W = sf.Variable(4, sf.Box(0, None))
NAMESPACE = {name: getattr(sf, name) for name in sf.__all__} | {
    "np": np,
    "w": W,
    "x": DATA["x"],
    "r": DATA["x"] @ W - DATA["y"],
    "S": np.eye(4) + 1,
}


def compile_formula(formula):
    return sf.Problem(eval(formula, NAMESPACE))._compiled


@pytest.mark.parametrize(
    "formula",
    [
        "-sum(sqrt(w) + w**0.3)",
        "sqrt(sum(w)) + sqrt(w[0] * w[1]) + sqrt(1 - w @ w)",
        "sqrt(mean(r**2) + 1)",
        "mean(maximum(r - mean(r), 0) ** 2 + abs(r) ** 3)",
        "mean(np.logaddexp(r, 1)) + sum(mean(np.logaddexp(x * w, 1)))",
    ],
)
def test_formula_is_not_smoothed(formula):
    assert build_programs(compile_formula(formula)).smoothed is None


@pytest.mark.parametrize(
    ("formula", "row_norm_flags"),
    [
        ("sqrt(mean(r**2))", [True]),
        ("sqrt(mean(r**2) - mean(r) ** 2)", [True]),
        ("sqrt(w @ S @ w) + sqrt(w @ (S @ w))", [False, False]),
        ("sum(sqrt(sum(w.reshape(2, 2) ** 2, axis=1)))", [False]),
        ("mean(r**4) ** 0.25", [True]),
        ("sum(mean((x * w) ** 4)[[0, 0, 2]] ** 0.25)", [True]),
        ("mean(sum((x * w) ** 4) ** 0.25)", [False]),
        ("mean(abs(r) ** 1.5)", [False]),
        ("mean(abs(r) ** 1.5) ** (1 / 1.5)", [False, True]),
        ("mean(maximum(r, 0)) + mean((x * w).max())", [False, False]),
        ("sum(abs(w) + w ** w[0])", [False]),
        ("mean(huber(r, 0.01))", [False]),
        ("mean(maximum(r, 0) ** 2 + minimum(0, r - 1) ** 3)", [False, False]),
        ("mean(maximum(r, 0) ** 2 + abs(r))", [False]),
    ],
)
def test_smoothed_gradient_matches_finite_differences(formula, row_norm_flags):
    problem = compile_formula(formula)
    terms = build_programs(problem).nonsmooth_terms
    assert [term.trigger == "collapse" for term in terms] == row_norm_flags

    model, x = bind_smoothed_model(problem, 0.7), np.array([0.3, 0.1, 0.5, 0.2])
    differences = [
        model.evaluate(x + step, False, 1)[0] - model.evaluate(x - step, False, 1)[0]
        for step in 1e-6 * np.eye(4)
    ]
    gradient = model.evaluate(x, True, 1)[1]
    np.testing.assert_allclose(gradient, np.array(differences) / 2e-6, rtol=1e-6, atol=1e-8)
    exact_value = problem.model.evaluate(x, False, 1)[0]
    assert bind_smoothed_model(problem, 1e-9).evaluate(x, False, 1)[0] == pytest.approx(exact_value)


@pytest.mark.parametrize(
    "formula",
    [
        "mean(abs(r) * r) + sum(abs(w - 0.2))",
        "mean(maximum(r, w[0]) + minimum(2 * r, 0.1) ** 3 + minimum(r, 0))",
        "mean((x * w).max() + norm2(x * w) + huber(r, 0.1))",
        "mean(np.logaddexp(r, 1) + maximum(r, 1))",
    ],
)
def test_smoothed_hessian_matches_finite_differences(formula):
    problem, x = sf.Problem(eval(formula, NAMESPACE)), np.array([0.3, 0.1, 0.5, 0.2])
    model = bind_smoothed_model(problem._compiled, 0.7)
    differences = [
        model.evaluate(x + step, True, 1)[1] - model.evaluate(x - step, True, 1)[1]
        for step in 1e-6 * np.eye(4)
    ]
    hessian = compute_hessian(problem, x, 0.7)
    np.testing.assert_allclose(hessian, np.array(differences) / 2e-6, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("formula", ["sqrt(w @ w)", "sum(w**4) ** 0.25"])
def test_smoothed_norm_of_zero_equals_parameter(formula):
    model = bind_smoothed_model(compile_formula(formula), 0.01)
    assert model.evaluate(np.zeros(4), False, 1)[0] == pytest.approx(0.01)
