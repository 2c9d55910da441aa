"""Accuracy of uncentred covariances, and of `log(mean(exp(z)))` for z near 0."""

import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import special
from storm_fast import exp, log, mean, problems
from storm_fast._problem import variants
from storm_fast._problem.problem import get_compiled

RNG = np.random.default_rng(0)
NOISE, Y, GROUPS = RNG.standard_normal((60, 3)), RNG.standard_normal(60), np.arange(60) % 2
X, POINT = 1e6 + NOISE, np.array([0.5, 0.3, 0.2])
data, w = sf.Dataset(x=X, y=1e6 + Y, noise=NOISE, group=GROUPS), sf.Variable(3)
z, y, u, group = data["x"] @ w, data["y"], data["x"] * w, data["group"]
score = data["noise"] @ w


def compute_covariance(a, b):
    return np.mean((a - a.mean()) * (b - b.mean()))


@pytest.mark.parametrize(
    ("objective", "compute_expected"),
    [
        (mean(z**2) - mean(z) ** 2, lambda v: np.var(NOISE @ v)),
        (-mean(z) * mean(z) + w[0] + mean(z * z), lambda v: np.var(NOISE @ v) + v[0]),
        (sf.sqrt(mean(z**2) - mean(z) ** 2), lambda v: np.std(NOISE @ v)),
        (0.1 * 3 * mean(z**2) - 0.3 * mean(z) ** 2, lambda v: 0.3 * np.var(NOISE @ v)),
        (mean(z**2 / 2) - mean(z) ** 2 / 2, lambda v: np.var(NOISE @ v) / 2),
        (mean((3 * z) ** 2) - mean(3 * z) ** 2, lambda v: 9 * np.var(NOISE @ v)),
        (mean(z * y) - mean(y) * mean(z), lambda v: compute_covariance(NOISE @ v, Y)),
        (
            mean(z**2) + mean(y**2) - mean(z) ** 2 - mean(y) ** 2,
            lambda v: np.var(NOISE @ v) + np.var(Y),
        ),
        ((mean(u**2) - mean(u) ** 2) @ [1, 2, 3], lambda v: np.var(NOISE * v, 0) @ [1, 2, 3]),
        (sf.var(u) @ [1, 2, 3], lambda v: np.var(NOISE * v, 0) @ [1, 2, 3]),
        (mean(u @ u) - mean(u) @ mean(u), lambda v: np.var(NOISE * v, 0).sum()),
        (
            sf.sum(mean(u[:, None] * u) - mean(u)[:, None] * mean(u)),
            lambda v: np.var(NOISE @ v),
        ),
        (
            (mean(z**2, by=group) - mean(z, by=group) ** 2) @ [1, 2],
            lambda v: np.var(NOISE[::2] @ v) + 2 * np.var(NOISE[1::2] @ v),
        ),
        (
            mean((score - (mean(z**2) - mean(z) ** 2)) ** 2),
            lambda v: np.mean((NOISE @ v - np.var(NOISE @ v)) ** 2),
        ),
    ],
)
def test_uncentered_covariance_is_accurate(objective, compute_expected):
    value, gradient = sf.Problem(objective).value_and_gradient(POINT)
    differences = [
        (compute_expected(POINT + step) - compute_expected(POINT - step)) / 2e-6
        for step in 1e-6 * np.eye(3)
    ]
    assert_allclose(value, compute_expected(POINT), rtol=1e-8)
    assert_allclose(gradient, differences, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "objective",
    [
        sf.var(z),
        mean(z**2) + mean(z) ** 2,
        mean(z**2) - 0.999 * mean(z) ** 2,
        mean(z * y) - mean(z) ** 2,
        sf.sum(mean(z**2, by=group) - mean(z) ** 2),
        log(mean(exp(score))),
        sf.logsumexp(log(mean(exp(score), by=group))),
    ],
)
def test_formula_without_cancellation_is_compiled_once(objective, monkeypatch):
    problem = sf.Problem(objective)
    monkeypatch.delattr(variants, "get_program")
    compiled = get_compiled(problem)
    assert compiled.get_accurate_variant(problem.value(POINT)) is compiled


def test_named_method_keeps_literal_levels_and_reports_accurate_value():
    problem = sf.Problem(mean(z**2) - mean(z) ** 2)
    assert (problem.levels, list(problem.streams)) == (2, [(1, data)])
    result = sf.minimize(problem, sf.SVMR(1e-9, 0.5, 4), x0=POINT, steps=3)
    assert_allclose(result.fun, np.var(NOISE @ result.x), rtol=1e-8)
    assert sf.minimize(sf.Problem(mean(z**2) - mean(z) ** 2), resume=result.state, steps=1).success


@pytest.mark.parametrize("method", [None, sf.SVMR(1e-9, 0.5, 4)])
def test_checkpoint_with_literal_value_resumes(method):
    problem, rebuilt_problem = (sf.Problem(mean(z**2) - mean(z) ** 2) for _ in range(2))
    state = sf.minimize(problem, method, x0=POINT, steps=0).state
    literal_value = get_compiled(problem).model.evaluate(state.x, False, 1)[0]
    assert literal_value != pytest.approx(problem.value(state.x), rel=1e-6)
    state = dataclasses.replace(state, _objective_value=literal_value)
    assert sf.minimize(rebuilt_problem, resume=state, steps=1).steps <= 1


@pytest.mark.parametrize("scale", [1e-300, 1e-14, 1e-9, 1e-3])
@pytest.mark.parametrize("tilt", [1, -1e-6])
def test_tilted_loss_is_accurate_for_small_exponents(scale, tilt):
    targets, point = scale**0.5 * Y, scale**0.5 * POINT
    errors = NOISE @ point - targets
    exponents = tilt * errors**2 / 2
    problem = problems.tilted(NOISE, targets, tilt=tilt, intercept=False)
    value, gradient = problem.value_and_gradient(point)
    assert_allclose(value, np.log1p(np.expm1(exponents).mean()) / tilt, rtol=1e-9)
    assert_allclose(gradient, (special.softmax(exponents) * errors) @ NOISE, rtol=1e-9)


def test_log_mean_exp_is_accurate_by_group_and_in_ratio():
    terms = np.expm1(1e-14 * NOISE @ POINT)
    logarithms = log(mean(exp(1e-14 * score), by=group))
    first, second = terms[::2].mean(), terms[1::2].mean()
    assert_allclose(sf.Problem(logarithms @ [1e14, 0]).value(POINT), 1e14 * first, rtol=1e-10)
    ratio = sf.Problem(logarithms[0] / logarithms[1])
    assert_allclose(ratio.value(POINT), first / second, rtol=1e-10)


@pytest.mark.parametrize("scale", [0, 0.1, 1, 3, 1e3])
@pytest.mark.parametrize("offset", [-1e4, -40, -0.5, 0, 0.5, 1e4])
def test_log1p_variant_is_valid_for_all_exponents(scale, offset):
    compiled = get_compiled(sf.Problem(log(mean(exp(score + offset)))))
    variant, exponents = compiled.get_accurate_variant(0.0), scale * NOISE @ POINT + offset
    assert variant is not compiled
    value, gradient = variant.model.evaluate(scale * POINT, True, 1)
    assert_allclose(value, special.logsumexp(exponents, b=1 / 60), rtol=1e-13, atol=1e-15)
    assert_allclose(gradient, special.softmax(exponents) @ NOISE, rtol=1e-10)


def test_variants_support_pickling_and_release_replaced_data():
    def build_problem(rows):
        gain = rows["x"] @ w
        return sf.Problem(1e-14 * (mean(gain**2) - mean(gain) ** 2) + log(mean(exp(1e-20 * gain))))

    old_data = sf.Dataset(x=X[:7])
    problem = build_problem(old_data).with_data({old_data: data})
    old_reference = weakref.ref(old_data)
    del old_data
    gc.collect()
    assert old_reference() is None
    expected = 1e-14 * np.var(NOISE @ POINT) + 1e-20 * np.mean(X @ POINT)
    for _ in ("before compilation", "after compilation"):
        assert_allclose(pickle.loads(pickle.dumps(problem)).value(POINT), expected, rtol=1e-8)
        assert_allclose(problem.value(POINT), expected, rtol=1e-8)


def test_variant_of_merged_datasets_is_not_reused_for_distinct_datasets():
    other_data = sf.Dataset(x=NOISE[:9])
    problem = sf.Problem(mean(other_data["x"] @ w) * w[0] + mean(z**2) - mean(z) ** 2)
    for rows, replacement in ((X, data), (NOISE[:9], other_data)):
        expected = np.mean(rows @ POINT) * POINT[0] + np.var(NOISE @ POINT)
        assert_allclose(problem.with_data({other_data: replacement}).value(POINT), expected)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (mean(z**2) - mean(z) ** 2, np.var(NOISE @ POINT)),
        (log(mean(exp(1e-14 * score))), 1e-14 * np.mean(NOISE @ POINT)),
    ],
)
def test_named_methods_and_studies_report_accurate_values(objective, expected):
    problem, method = sf.Problem(objective), sf.SVMR(1e-30, 0.5, 4)
    options = {"x0": POINT, "steps": 2}
    gap = sf.generalization_gap(problem, method, test=data, repeats=2, **options)
    assert_allclose([sf.minimize(problem, method, **options).fun, *gap.train.flat], expected, 1e-8)
    assert_allclose(gap.test, expected, rtol=1e-8)
