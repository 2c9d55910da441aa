"""`status`, `gap` and `lower_bound` of a result."""

import math
import pickle
import signal
import time

import numpy as np
import pytest
import storm_fast as sf
from scipy import optimize

ROW_COUNT, COLUMN_COUNT = 400, 6
RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((ROW_COUNT, COLUMN_COUNT)) + RNG.standard_normal((ROW_COUNT, 1))
TARGETS = FEATURES @ [2.0, -1.0, 0.0, 0.0, 0.5, 1.0] + RNG.standard_normal(ROW_COUNT)
DATA = sf.Dataset(x=FEATURES, y=TARGETS)
METHOD = sf.STORM(step=0.01, beta=0.1, batch=16)


def build_squared_error(w):
    return sf.mean((DATA["x"] @ w - DATA["y"]) ** 2)


def build_quartic_problem():
    """Return a problem that takes several Newton steps."""
    return sf.Problem(sf.mean((DATA["x"] @ sf.Variable(COLUMN_COUNT) - DATA["y"]) ** 4))


def compute_squared_error(x):
    return np.mean((FEATURES @ x - TARGETS) ** 2)


def build_ridge_case():
    w = sf.Variable(COLUMN_COUNT)
    gram = FEATURES.T @ FEATURES / ROW_COUNT + 0.1 * np.eye(COLUMN_COUNT)
    x = np.linalg.solve(gram, FEATURES.T @ TARGETS / ROW_COUNT)
    return build_squared_error(w) + 0.1 * sf.sum(w**2), compute_squared_error(x) + 0.1 * x @ x


def build_box_case():
    w = sf.Variable(COLUMN_COUNT, domain=sf.Box(-0.5, 0.8))
    x = optimize.lsq_linear(FEATURES, TARGETS, bounds=(-0.5, 0.8), method="bvls").x
    return build_squared_error(w), compute_squared_error(x)


def build_simplex_case():
    """The exponentials are equal at the optimum, which is interior."""
    w, offsets = sf.Variable(3, domain=sf.Simplex()), np.array([0.0, 0.1, 0.3])
    return sf.sum(sf.exp(w + offsets)), 3 * math.exp((1 + offsets.sum()) / 3)


def build_ball_case():
    w = sf.Variable(2, domain=sf.Ball(2.0))
    return sf.exp(w @ np.array([0.3, 0.4])) - 5, math.exp(-1) - 5


def build_l1_ball_case():
    w = sf.Variable(3, domain=sf.L1Ball(1.0))
    return sf.sum((w - np.array([2.0, -1.5, 0.1])) ** 2) - 10, 2 * 1.25**2 + 0.1**2 - 10


def build_entropy_case():
    w, costs = sf.Variable(3, domain=sf.Simplex()), np.array([0.0, 1.0, 3.0])
    return sf.sum(w * sf.log(w)) + w @ costs, -math.log(np.exp(-costs).sum())


def build_median_case():
    optimum = np.abs(TARGETS - np.median(TARGETS)).mean()
    return sf.mean(sf.abs(sf.Variable() - DATA["y"])), optimum


SMOOTH_CASES = [
    build_ridge_case,
    build_box_case,
    build_simplex_case,
    build_ball_case,
    build_l1_ball_case,
]
CASES = [*SMOOTH_CASES, build_entropy_case, build_median_case]
ROUNDING_ERROR = 1e-12


def assert_failure(result, expected_status):
    assert result.status == expected_status, result.message
    assert not result.success


def send_sigint(_iterate):
    signal.raise_signal(signal.SIGINT)


def test_solver_reports_converged():
    result = sf.minimize(build_quartic_problem())
    assert result.status == "converged"
    assert result.success
    assert pickle.loads(pickle.dumps(result)).status is result.status


def test_solver_reports_converged_at_flat_start():
    result = sf.minimize(sf.Problem(sf.sum(sf.Variable(2) ** 2)))
    assert (result.status, result.steps, result.gap) == ("converged", 0, 0.0)


@pytest.mark.parametrize("options", [{"steps": 0}, {"steps": 1}, {"max_time": 1e-9}])
def test_solver_reports_limit(options):
    result = sf.minimize(build_quartic_problem(), **options)
    assert_failure(result, "limit")
    assert result.steps == options.get("steps", 0)


def test_solver_reports_unbounded():
    w = sf.Variable(2)
    result = sf.minimize(sf.Problem(w[0] ** 2 - w[1]))
    assert_failure(result, "unbounded")
    assert (result.gap, result.lower_bound) == (math.inf, None)


def test_solver_reports_stalled_for_wrong_gradient():
    level = sf.Level(lambda w: (((w - 1) ** 2).sum(), 2 * (w + 1)))
    result = sf.minimize(sf.Problem(level(sf.Variable(2))))
    assert_failure(result, "stalled")
    assert result.gap == math.inf


def test_solver_reports_stalled_for_undefined_start():
    level = sf.Level(lambda w: (math.nan, np.zeros_like(w)))
    result = sf.minimize(sf.Problem(level(sf.Variable(2))), x0=np.ones(2))
    assert_failure(result, "stalled")
    assert "not finite" in result.message
    assert result.gap == math.inf


@pytest.mark.parametrize("method", [None, METHOD], ids=["solver", "named"])
def test_callback_stop_reports_interrupted(method):
    result = sf.minimize(build_quartic_problem(), method, callback=lambda _: True)
    assert_failure(result, "interrupted")
    assert result.steps == 1


@pytest.mark.parametrize("method", [None, METHOD], ids=["solver", "named"])
def test_sigint_reports_interrupted(method):
    with pytest.raises(sf.Interrupted) as caught:
        sf.minimize(build_quartic_problem(), method, callback=send_sigint)
    assert_failure(caught.value.result, "interrupted")


def test_named_method_reports_completed_without_bounds():
    problem = sf.Problem(build_squared_error(sf.Variable(COLUMN_COUNT)))
    result = sf.minimize(problem, METHOD, steps=10)
    assert result.status == "completed"
    assert result.success
    assert (result.gap, result.lower_bound) == (None, None)


def test_named_method_reports_limit():
    assert_failure(sf.minimize(build_quartic_problem(), METHOD, max_time=1e-9), "limit")


def test_named_method_reports_diverged():
    with pytest.raises(sf.DivergenceError) as caught:
        sf.minimize(build_quartic_problem(), sf.STORM(step=1e3, beta=0.1, batch=16))
    assert_failure(caught.value.result, "diverged")


@pytest.mark.parametrize("tol", [1e-2, 1e-6, 1e-9])
@pytest.mark.parametrize("build_case", CASES)
def test_gap_bounds_true_gap_and_meets_tol(build_case, tol):
    objective, optimum = build_case()
    result = sf.minimize(sf.Problem(objective), tol=tol)
    assert result.status == "converged", result.message
    assert -ROUNDING_ERROR <= result.fun - optimum <= 10 * result.gap + ROUNDING_ERROR
    assert 0 <= result.gap <= tol * abs(result.fun)


@pytest.mark.parametrize("steps", [0, 1, 2, None])
@pytest.mark.parametrize("build_case", CASES)
def test_lower_bound_never_exceeds_optimum(build_case, steps):
    objective, optimum = build_case()
    result = sf.minimize(sf.Problem(objective), steps=steps)
    assert result.lower_bound is None or result.lower_bound <= optimum + ROUNDING_ERROR
    assert result.fun - optimum <= 10 * result.gap + ROUNDING_ERROR


@pytest.mark.parametrize("build_case", SMOOTH_CASES)
def test_lower_bound_is_tight_with_l2_term_or_bounded_domain(build_case):
    objective, optimum = build_case()
    result = sf.minimize(sf.Problem(objective), tol=0)
    assert result.lower_bound == pytest.approx(optimum, rel=1e-6)


def test_lower_bound_of_nonnegative_objective_is_at_least_zero():
    assert sf.minimize(build_quartic_problem(), steps=1).lower_bound == 0


def test_nonconvex_objective_has_no_lower_bound():
    w = sf.Variable(2)
    result = sf.minimize(sf.Problem(sf.sum(w**4 - w**2)))
    assert result.fun == pytest.approx(-0.5)
    assert (result.status, result.lower_bound) == ("converged", None)


def test_norm2_penalty_matches_group_soft_threshold():
    centers = np.array([[3.0, 4.0], [0.3, -0.4], [-0.6, 0.7], [0.0, 1.5]])
    groups = [sf.Variable(2) for _ in centers]
    objective = sum(
        0.5 * sf.sum((group - center) ** 2) + sf.norm2(group)
        for group, center in zip(groups, centers, strict=True)
    )
    result = sf.minimize(sf.Problem(objective))
    expected = centers * np.maximum(1 - 1 / np.linalg.norm(centers, axis=1, keepdims=True), 0)
    assert result.status == "converged"
    np.testing.assert_array_equal(result.x.reshape(-1, 2)[1:3], 0)
    np.testing.assert_allclose(result.x, expected.ravel(), atol=1e-2)


def test_norm2_penalty_zeroes_irrelevant_slice_exactly():
    w, weight = sf.Variable(COLUMN_COUNT), 0.5
    penalty = sum(sf.norm2(w[start : start + 2]) for start in (0, 2, 4))
    result = sf.minimize(sf.Problem(build_squared_error(w) + weight * penalty))
    gradient = 2 * (FEATURES @ result.x - TARGETS) @ FEATURES / ROW_COUNT
    assert result.status == "converged"
    assert np.linalg.norm(gradient[2:4]) < weight
    np.testing.assert_array_equal(result.x == 0, [False, False, True, True, False, False])


@pytest.mark.parametrize("delayed_call", [3, 12, 20])
def test_max_time_inside_step_resumes_to_optimum(delayed_call):
    """One call of a level sleeps past `max_time`, which fixes where the run is stopped."""
    max_time, call_count, delayed_index = 0.25, 0, None

    def compute_loss(w):
        nonlocal call_count
        call_count += 1
        if call_count == delayed_index:
            time.sleep(max_time)
        return (np.exp(w) - rates * w).sum(), np.exp(w) - rates

    rates = np.arange(2.0, 8.0)
    problem = sf.Problem(sf.Level(compute_loss)(sf.Variable(rates.size)))
    expected = sf.minimize(problem)
    call_count, delayed_index = 0, delayed_call
    paused = sf.minimize(problem, max_time=max_time)
    assert_failure(paused, "limit")
    assert call_count <= delayed_call + 1
    assert paused.steps < expected.steps

    delayed_index = None
    result = sf.minimize(problem, resume=paused.state)
    assert (result.status, result.steps) == ("converged", expected.steps)
    np.testing.assert_array_equal(result.x, expected.x)
    np.testing.assert_allclose(result.x, np.log(rates), atol=1e-3)


def test_run_converged_at_step_zero_can_resume():
    problem = sf.Problem(build_squared_error(sf.Variable(COLUMN_COUNT)))
    optimum = np.linalg.lstsq(FEATURES, TARGETS, rcond=None)[0]
    first = sf.minimize(problem, x0=optimum)
    resumed = sf.minimize(problem, resume=first.state)
    assert (first.steps, resumed.steps, resumed.status) == (0, 0, "converged")
    assert resumed.fun == pytest.approx(compute_squared_error(optimum))


def test_timeout_before_first_step_suggests_longer_max_time():
    problem = build_quartic_problem()
    paused = sf.minimize(problem, steps=1)
    result = sf.minimize(problem, resume=paused.state, max_time=1e-9)
    assert (result.status, result.steps) == ("limit", 1)
    assert "max_time must be longer" in result.message


def test_run_converges_exactly_at_step_limit():
    problem = build_quartic_problem()
    unlimited = sf.minimize(problem)
    result = sf.minimize(problem, steps=unlimited.steps)
    assert (result.status, result.steps) == ("converged", unlimited.steps)
    assert result.fun == pytest.approx(unlimited.fun)
    assert sf.minimize(problem, steps=unlimited.steps - 1).status == "limit"


@pytest.mark.parametrize(
    ("curvature", "domain", "optimum"), [(1e-17, None, -2.5e16), (0.0, sf.Box(0, 1e18), -1e18)]
)
def test_distant_minimum_is_not_unbounded(curvature, domain, optimum):
    w = sf.Variable(domain=domain)
    result = sf.minimize(sf.Problem(curvature * w**2 - w if curvature else -w))
    assert result.status == "converged", result.message
    assert result.fun == pytest.approx(optimum)


@pytest.mark.parametrize("seed", range(3))
def test_continuous_objective_on_box_is_not_unbounded(seed):
    features = np.random.default_rng(seed).standard_normal((30, 2))
    z = sf.Dataset(x=features)["x"] @ sf.Variable(2, sf.Box(-2, 2))
    result = sf.minimize(sf.Problem(-sf.mean(sf.exp((z - sf.mean(z)) ** 2 * abs(z) / 3))))
    assert result.status != "unbounded"
    # The default start is a local maximum with the value -1.
    assert result.fun < -1
