import math
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import storm_fast as sf
from storm_fast import theory
from storm_fast.datasets import Bowl
from storm_fast.theory import Constants

STEP, BETA, T = 0.002, 0.1, 40


def test_schedules_match_theorems():
    convex = theory.convex_schedule([9, 16, 4])
    assert (convex.steps, convex.output) == (1024, "average")
    assert convex.step == convex.beta == pytest.approx(1 / 256)
    strongly_convex = theory.strongly_convex_schedule(64, mu=2)
    assert strongly_convex.arguments == {"steps": 128, "output": "weighted", "mu": 2}
    assert strongly_convex.step == strongly_convex.beta == pytest.approx(1 / 64)
    for levels, method_type in ((1, sf.STORM), (2, sf.COVER), (5, sf.SVMR)):
        assert strongly_convex.method(levels) == method_type(
            strongly_convex.step, strongly_convex.beta, 1
        )
        assert sf.minimize(
            Bowl(levels).sample(64), strongly_convex.method(levels), **strongly_convex.arguments
        ).success


def test_step_and_beta_limits_match_formulas():
    assert theory.step_limit(1, 4) == pytest.approx(2 / 12)
    assert theory.step_limit(2, 4, 1) == pytest.approx(1 / 20)
    assert theory.step_limit(5, 4, 1) == pytest.approx(2 / (5 * 5 * 7))
    assert theory.beta_limit(3, 1) == pytest.approx(1 / (24 * (2 + 4 + 8)))
    assert theory.beta_limit(10, 50) == pytest.approx(1.28e-39, rel=0.01, abs=0)
    assert theory.beta_limit(1, 0.01) == 1
    assert theory.beta_limit(1000, 50) == 0


def test_sarah_parameters_match_formulas():
    constants = Constants((2, 3), level_smoothness=(5, 7), value_noise=1, jacobian_noise=(2, 0.5))
    c = 2**4 * 7**2 + 3**2 * 5**2
    finite_sum = theory.sarah_finite_sum(100, 40, constants)
    assert finite_sum.method() == sf.SARAHC(finite_sum.step, 1, 80)
    assert finite_sum.step == pytest.approx((6 * 240 * c) ** -0.5)
    steps = finite_sum.steps(gap=3, accuracy=0.1)
    assert steps == math.ceil(600 / finite_sum.step)
    # The oracle complexity that the theorem states.
    assert finite_sum.oracle_calls(steps) <= 240 + math.sqrt(1944 * 240 * c) * 3 / 0.1**2
    assert finite_sum.oracle_calls(81) == 2 * 240 + 6 * 79

    online = theory.sarah_online(0.1, constants)
    assert online.method().refresh == (300 * 4 * 49, 300 * 4 * 9, 300)
    d0 = 3 * (4 * 49 + 4 * 9 + 1)
    assert online.period == 100 * d0 / 3
    assert online.step == pytest.approx(0.1 / math.sqrt(6 * d0 * c))


def test_sarah_reaches_guaranteed_accuracy():
    problem = Bowl(2).sample(30)
    choice = theory.sarah_finite_sum(30, 30, theory.estimate_constants(problem))
    gap = problem.value(np.zeros(4)) - sf.minimize(problem, choice.method(), steps=9000).fun
    steps = choice.steps(gap, 0.2)
    points = [
        sf.minimize(problem, choice.method(), steps=steps, output="uniform", seed=seed).x
        for seed in range(100)
    ]
    assert choice.estimated
    assert np.mean([np.sum(problem.gradient(x) ** 2) for x in points]) < 0.2**2


def test_generalization_bound_matches_formula():
    constants = Constants(2, value_noise=(3, 5, 7))
    expected = 8 * 0.3 + 4 * 8 * (0.1 + 0.2) + 4 * 3 / 10 + 2 * 5 / 4
    bound = theory.generalization_bound([0.1, 0.2, 0.3], [100, 16, 9], constants)
    assert bound.value == pytest.approx(expected)
    assert theory.generalization_bound(0.1, 50, Constants(2)).value == pytest.approx(0.2)


def test_generalization_bound_holds_for_counterexample_to_printed_theorem():
    # x + N(0, 1), then 10 y, then -10 |y|, and an algorithm that always returns 0.
    gap = 100 * math.sqrt(2 / math.pi) / math.sqrt(100)
    bound = theory.generalization_bound(0, [100] * 3, Constants(10, value_noise=(1, 0, 0)))
    assert gap < bound.value == pytest.approx(10)


def create_measured_errors(values, jacobians, steps=None):
    return SimpleNamespace(
        steps=np.arange(len(values)) if steps is None else np.array(steps),
        value=SimpleNamespace(value=values),
        jacobian=SimpleNamespace(value=jacobians),
    )


def compute_expected_bound(method_type, row_counts, c, u, v):
    """Evaluate the six bounds term by term, as the proofs state them."""
    L, mu, n, K, steps = c.smoothness, c.strong_convexity, min(row_counts), len(row_counts), len(u)
    weights = STEP * (1 - 2 * STEP * L * mu / (L + mu)) ** np.arange(steps)[::-1]
    u, v = weights @ u, weights @ v
    m = (L + mu) / (L * mu) if mu else None
    if method_type is sf.STORM:
        Lf = c.lipschitz
        if mu:
            return 6 * v[0] + math.sqrt(m * STEP * Lf**2 / (2 * n)) + Lf * m / n
        return 6 * v[0] + STEP * Lf * math.sqrt(steps / n) + 2 * Lf * STEP * steps / n
    if method_type is sf.COVER:
        (Lg, Lf), Cf, sigma = c.lipschitz, c.level_smoothness[1], c.jacobian_noise[1]
        errors = Lg * Cf * u[0] + Lf * v[0]
        if mu:
            row_term = sum(Lf * Lg * (math.sqrt(2 * STEP * m / k) + 2 * m / k) for k in row_counts)
            return 20 * errors + row_term + 8 * math.sqrt(Lg**2 * sigma**2 * STEP * m)
        row_term = Lg * Lf * STEP * (2 * math.sqrt(steps / n) + 4 * steps / n)
        return 10 * errors + 4 * Lf * sigma * STEP * math.sqrt(steps) + row_term
    Lf, total = Fraction(c.lipschitz), 0
    for i in range(1, K + 1):
        total += 6 * Lf ** (K - i + (i - 1) * i // 2) * Fraction(v[i - 1])
        total += sum(6 * Lf ** (K - j + (i - 1) * i // 2) * Fraction(u[j - 1]) for j in range(1, i))
    if mu:
        return total + Lf**K * Fraction(math.sqrt(2 * STEP * m / n) + 2 * m / n)
    return total + Lf**K * Fraction(2 * STEP * math.sqrt(steps / n) + 4 * STEP * steps / n)


STORM_CONSTANTS = Constants(3, 4, jacobian_noise=0.7)
COVER_CONSTANTS = Constants(
    (2, 3), 4, 0, (0.5, 1.5), value_noise=(0.6, 9), jacobian_noise=(0.7, 0.9)
)
SVMR_CONSTANTS = Constants(1.5, 4, value_noise=0.6, jacobian_noise=0.7)
CASES = [
    (sf.STORM, [30], STORM_CONSTANTS, (2, 7)),
    (sf.COVER, [50, 30], COVER_CONSTANTS, (3, 8)),
    (sf.SVMR, [30, 50], SVMR_CONSTANTS, (4, 9)),
    (sf.SVMR, [50, 30, 70, 40], SVMR_CONSTANTS, (4, 9)),
    (sf.SVMR, [30] * 50, replace(SVMR_CONSTANTS, lipschitz=50), (4, 9)),
]


@pytest.mark.parametrize("mu", [0, 1])
@pytest.mark.parametrize(("method_type", "row_counts", "constants", "theorems"), CASES)
def test_stability_bounds_match_sums_in_proofs(method_type, row_counts, constants, theorems, mu):
    constants = replace(constants, strong_convexity=mu)
    u, v = np.random.default_rng(0).uniform(0, 0.1, (2, T + 1, len(row_counts)))
    expected = Fraction(compute_expected_bound(method_type, row_counts, constants, u[:T], v[:T]))
    u[:, -1] = np.nan
    bound = theory.stability_bound(
        row_counts,
        method_type(STEP, BETA, 1),
        steps=T,
        constants=constants,
        errors=create_measured_errors(u, v),
    )
    log10 = math.log10(expected.numerator) - math.log10(expected.denominator)
    assert bound.log10 == pytest.approx(log10, abs=1e-10)
    assert bound.value == (math.inf if len(row_counts) == 50 else pytest.approx(float(expected)))
    assert bound.theorem == theorems[mu]
    assert "inf" not in repr(bound)


@pytest.mark.parametrize(("mu", "steps", "tolerance"), [(1, T, 1e-12), (0.01, 50_000, 1e-3)])
@pytest.mark.parametrize(("method_type", "row_counts", "constants", "_"), CASES[:4])
def test_lemma_bounds_replace_measured_errors(
    method_type, row_counts, constants, _, mu, steps, tolerance
):
    constants, K, beta = replace(constants, strong_convexity=mu), len(row_counts), 1e-4
    t = np.arange(steps)[:, None] * np.ones(K)
    if method_type is sf.SVMR:
        S, initial_term = sum(4.5**i for i in range(1, K + 1)), K * (1 - beta / 2) ** t / 4
        drift_term = S * STEP**2 * 1.5 ** (2 * K) / beta
        u = initial_term * 0.36 + 4 * beta * 0.36 * K * (S + 1) + 2 * drift_term
        v = initial_term * 0.85 + 4 * beta * K * (0.85 + 2 * 0.36 * S) + 4 * drift_term
    else:
        drift_term = 2 * (4**2 * 3**2 if K == 1 else 2**4 * 3**2) * STEP**2 / beta
        u, v = (s * ((1 - beta) ** t / 4 + 2 * beta) + drift_term for s in (0.36, 0.49))
    bound = theory.stability_bound(
        row_counts, method_type(STEP, beta, 1, 4), steps=steps, constants=constants
    )
    expected = float(compute_expected_bound(method_type, row_counts, constants, u**0.5, v**0.5))
    assert bound.value == pytest.approx(expected, rel=tolerance)
    assert not bound.estimated


def test_stability_bound_memory_is_sublinear_in_step_count():
    schedule = theory.convex_schedule(10**6)
    bound = theory.stability_bound(
        10**6, schedule.method(1), steps=schedule.steps, constants=STORM_CONSTANTS
    )
    # The error reaches its stationary value within the first 0.1% of the steps.
    stationary_term = 6 * math.sqrt(2 * 0.49e-12 + 2 * 144e-12) * 1000
    assert 10 ** bound.log10_terms["Jacobian estimates"] > stationary_term
    assert 10 ** bound.log10_terms["replaced row"] == pytest.approx(6e-3, rel=1e-4)
    assert (
        theory.stability_bound(9, schedule.method(1), steps=0, constants=STORM_CONSTANTS).value == 0
    )


def test_violated_assumptions_are_reported():
    def find_violations(problem, method, constants=SVMR_CONSTANTS):
        return theory.stability_bound(problem, method, steps=T, constants=constants).broken

    valid_method = sf.SVMR(STEP, 1e-5, 1, radius=1.5)
    assert find_violations(Bowl(3).sample(9), valid_method) == ()
    for overrides, expected_message in [
        ({"batch": 2}, "batch"),
        ({"radius": None}, "no radius"),
        ({"radius": 2}, "radius is above"),
        ({"step": 0.04}, "limit of 0.0333"),
        ({"beta": 0.1}, "limit of 0.00036"),
        ({"beta": 1}, "strictly between"),
    ]:
        (reason,) = find_violations([9] * 3, replace(valid_method, **overrides))
        assert expected_message in reason
    assert find_violations([9] * 3, valid_method, replace(SVMR_CONSTANTS, strong_convexity=-1)) == (
        "the objective is not convex",
    )
    a, b = sf.Dataset(r=[1, 2], row_weights=[1, 2]), sf.Dataset(r=[3, 4])
    x = sf.Variable()
    inner = sf.mean(a["r"] * x) + sf.mean(b["r"] * x)
    assert find_violations(
        sf.Problem(sf.mean((inner - a["r"]) ** 2) + sf.norm1(x)), valid_method
    ) == (
        "a dataset is shared by levels",
        "a level reads several datasets",
        "the rows have weights",
        "a norm1 term is not smooth",
    )


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_measured_stability_is_below_bound(levels):
    population, method = Bowl(levels), replace(theory.convex_schedule(9).method(levels), beta=0.1)
    study = sf.stability(population, method, n=40, dataset=0, rows=8, steps=100, repeats=8)
    errors = sf.estimator_error(study.problem, method, steps=100, repeats=8)
    measured_error_bound = theory.stability_bound(study.problem, method, steps=100, errors=errors)
    lemma_bound = theory.stability_bound(study.problem, method, steps=100)
    assert 0 < study.worst.value < measured_error_bound.value < lemma_bound.value
    assert lemma_bound.estimated
    assert "(an estimate)" in repr(lemma_bound)


def test_estimated_constants_of_least_squares():
    rng = np.random.default_rng(0)
    A, y, points = rng.normal(size=(30, 3)), rng.normal(size=30), rng.normal(size=(4, 3))
    data, w = sf.Dataset(a=A, y=y), sf.Variable(3)
    constants = theory.estimate_constants(
        sf.Problem(sf.mean((data["a"] @ w - data["y"]) ** 2)), points
    )
    residuals = points @ A.T - y
    gradients = 2 * residuals[..., None] * A
    assert constants.estimated
    assert constants.lipschitz == pytest.approx([np.linalg.norm(gradients, axis=2).max()], rel=0.01)
    assert constants.jacobian_noise == pytest.approx(
        [gradients.var(1).sum(1).max() ** 0.5], rel=0.01
    )
    assert constants.value_noise == pytest.approx([(residuals**2).std(1).max()], rel=0.01)
    assert constants.strong_convexity == pytest.approx(np.linalg.eigvalsh(A.T @ A / 15)[0])
    assert 0.8 < constants.smoothness / (2 * (A**2).sum(1).max()) <= 1 + 1e-9


def test_estimated_constants_of_each_level():
    problem = Bowl(3, d=1).sample([20, 30, 40])
    first, second, last = (
        {name: column.values[:, 0] for name, column in data.columns.items()}
        for data in problem.datasets
    )
    constants = theory.estimate_constants(problem, [[-1.0]])
    h1 = first["shift"] - first["gain"]
    h2 = second["gain"] * h1.mean() + second["shift"]
    derivatives = last["weight"] * (h2.mean() - 0.5) + last["tilt"]
    expected = [first["gain"].max(), second["gain"].max(), np.abs(derivatives).max()]
    assert constants.lipschitz == pytest.approx(expected, rel=0.01)
    assert constants.level_smoothness == pytest.approx([0, 0, last["weight"].max()])
    assert constants.value_noise[:2] == pytest.approx([h1.std(), h2.std()], rel=0.01)
    curvature = (first["gain"].mean() * second["gain"].mean()) ** 2 * last["weight"].mean()
    assert (constants.smoothness, constants.strong_convexity) == pytest.approx([curvature] * 2)


def test_estimated_constants_are_independent_of_log_scaling():
    a, x = np.array([250.0, 251.0]), sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(sf.exp(sf.Dataset(a=a)["a"] + x))))
    constants = theory.estimate_constants(problem, [0.0])
    assert constants.lipschitz == pytest.approx(
        [np.exp(251), 1 / np.exp(a).mean()], rel=0.01, abs=0
    )


@pytest.mark.parametrize(
    ("d", "min_eigenvalue"), [(5, -2), (5, 0), (5, 1), (80, 0), (80, -2), (80, 1)]
)
def test_estimated_curvature_matches_hessian_eigenvalues(d, min_eigenvalue):
    x, data = sf.Variable(d), sf.Dataset(a=[1.0])
    scales = np.array([min_eigenvalue, *np.linspace(2, 3, d - 2), 7])
    problem = sf.Problem(sf.mean(data["a"] * sf.sum(scales * x**2)) / 2)
    constants = theory.estimate_constants(problem)
    assert constants.smoothness == pytest.approx(7)
    assert constants.strong_convexity == pytest.approx(
        min_eigenvalue if d == 5 else min(min_eigenvalue, 0)
    )


def compute_bound(method=None, problem=9, **arguments):
    arguments = {"steps": T, "constants": STORM_CONSTANTS, **arguments}
    return theory.stability_bound(problem, method or sf.STORM(STEP, BETA, 1), **arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Constants(-1), "lipschitz must be at least 0"),
        (lambda: Constants(1, 1, 2), "above smoothness"),
        (lambda: compute_bound(constants=Constants(1)), "smoothness is required"),
        (lambda: compute_bound(constants=Constants(1, 1)), "jacobian_noise is required"),
        (lambda: compute_bound(constants=COVER_CONSTANTS), "have length 1, not 2"),
        (lambda: compute_bound(constants=None), "only from a Problem"),
        (lambda: compute_bound(sf.SGD(STEP, 1)), "STORM, COVER or SVMR"),
        (lambda: compute_bound(sf.STORM([STEP] * T, BETA, 1)), "constant step"),
        (lambda: compute_bound(sf.STORM(STEP, 0, 1)), "beta = 0"),
        (lambda: compute_bound(problem=[9, 9]), "Use SVMR"),
        (
            lambda: compute_bound(
                errors=create_measured_errors(np.ones((2, 1)), np.ones((2, 1)), [0, 9])
            ),
            "0 to 39",
        ),
        (lambda: theory.convex_schedule([]), "empty"),
        (lambda: theory.sarah_online(1e-200, COVER_CONSTANTS), "rows per refresh"),
        (lambda: theory.estimate_constants(Bowl().sample(9), np.zeros(4)), "list of one or more"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
