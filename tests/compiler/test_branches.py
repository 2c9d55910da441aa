"""`where`, and zeros in the data that make only intermediate values infinite."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import sparse
from storm_fast import _core, reference

from .hessian_programs import compute_hessian
from .smoothed_model import build_programs

X = np.array([0.0, 0.4, -1.5, 2.0, 0.9, -0.2, 1.3, 0.0])
GROUPS = np.array([0, 1, 0, 2, 1, 0, 2, 0])
POINT = np.array([1.3, 0.8, -0.6])
IS_POSITIVE = POINT > 0
w = sf.Variable(3)


def assert_derivatives_match(problem, compute_value):
    """Compare with differences of `compute_value`, and named methods with the reference."""
    steps = 1e-4 * np.eye(3)

    @np.errstate(all="ignore")
    def compute_gradient(v):
        return np.array([compute_value(v + h) - compute_value(v - h) for h in steps]) / 2e-4

    with np.errstate(all="ignore"):
        assert problem.value(POINT) == pytest.approx(compute_value(POINT), rel=1e-13)
    assert_allclose(problem.gradient(POINT), compute_gradient(POINT), rtol=1e-6, atol=1e-8)
    if problem.levels == 1:
        hessian = [
            (compute_gradient(POINT + h) - compute_gradient(POINT - h)) / 2e-4 for h in steps
        ]
        assert_allclose(compute_hessian(problem, POINT), hessian, rtol=1e-5, atol=1e-6)
    method, options = sf.SVMR(0.001, 0.1, 30, 200), {"x0": POINT, "steps": 3}
    expected = reference.minimize(problem, method, **options)
    for jit_threshold in (2**62, 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_core, "JIT_THRESHOLD", jit_threshold)
            result = sf.minimize(problem, method, **options)
        assert result.success and not any(result.guards)
        assert_allclose(result.x, expected.x, rtol=1e-11)


def assert_row_formula_matches_numpy(formula, x):
    data = sf.Dataset(x=x, g=GROUPS)
    problem = sf.Problem(sf.mean(sf.sum(formula(data["x"], data["g"], w))) + w @ w)
    assert_derivatives_match(
        problem,
        lambda v: (
            np.mean([np.sum(formula(*row, v)) for row in zip(x, GROUPS, strict=True)]) + v @ v
        ),
    )


BRANCH_FORMULAS = {
    "logarithm": lambda x, g, w: np.where(x > 0, np.log(x * w[0]), w[1] * x) ** 2,
    "undefined_data": lambda x, g, w: np.where(x <= 0, w[2], np.log(x) * w[0] + w[1] / x) ** 2,
    "power": lambda x, g, w: np.where(x > 0, (x * w[0]) ** w[1] + np.sqrt(x * w[1]), 0) * w[2],
    "overflow": lambda x, g, w: np.where(x < 0, np.exp(-1e3 * x * w[2] - 1), np.expm1(x * w[0])),
    "numeric_condition": lambda x, g, w: np.where(x, np.sin(w[0] * x) / x, w[0]) * w[1],
    "nested": lambda x, g, w: np.where(
        x > 0, np.where(np.log(x) > 0, np.log(np.log(x) * w[0]), np.sqrt(-np.log(x) * w[1])), 1
    ),
    "contradictory_conditions": lambda x, g, w: np.where(
        IS_POSITIVE, np.where(IS_POSITIVE, x * w[0] ** 2, np.log(w[2])), w
    ),
    "never_selected": lambda x, g, w: np.where(x > 9, np.log(w[2]), x * w[0] ** 3),
    "shared_operand": lambda x, g, w: np.where(x > 0, np.sqrt(x * w[0]), np.sqrt(0.1 - x * w[0])),
    "lookup": lambda x, g, w: np.where(g < 2, np.log(2 * w)[g], 0) * x,
    "reordered_lookup": lambda x, g, w: np.where(g > 0, np.log(w)[::-1][g], 0) * x,
    "per_element": lambda x, g, w: np.where(x * POINT > 0, np.log(x * w), w) * w[0],
    "constant_condition": lambda x, g, w: np.where(IS_POSITIVE, np.log(w), x * w) * x,
    "gather": lambda x, g, w: np.where((x * POINT)[::-1] > 0, np.log(x * w)[::-1], 0) * w,
    "broadcast": lambda x, g, w: np.where(x * POINT[:2] > 0.4, np.log(x * w[1]), 0) * w[2],
    "sum": lambda x, g, w: np.where(x * POINT > 0, np.log(x * w[:, None] * [1, 2]).sum(axis=1), 0),
    "product": lambda x, g, w: np.where(x * POINT > 0, np.log(x * w[:, None] * [1, 2]) @ w[:2], 0),
    "smooth_maximum": lambda x, g, w: np.where(x > 0, np.logaddexp(np.log(x) * w[0], w[1]), 0),
}


@pytest.mark.parametrize("name", BRANCH_FORMULAS)
def test_unselected_branch_contributes_no_nan(name):
    assert_row_formula_matches_numpy(BRANCH_FORMULAS[name], X)


ROWS = np.maximum(np.sin(np.arange(24.0)).reshape(8, 3), 0)
MATRIX_FORMULAS = {
    "logarithm": lambda r, x, g, w: np.where(x > 9, r @ np.log(w), r @ w) ** 2,
    "squared_product": lambda r, x, g, w: np.where(x > 9, (r @ np.sqrt(w)) ** 2, (r @ w) ** 2),
    "division": lambda r, x, g, w: np.where(x > 9, r @ (w / (w - POINT)) * w[0], (r @ w) ** 2),
    "overflow": lambda r, x, g, w: np.where(x > 9, r @ abs(np.exp(1e3 * w) * w), (r @ w) ** 2),
    "power": lambda r, x, g, w: np.where(x > 9, (r * w - 1) @ w ** w[0], (r @ w) ** 2),
    "vector_condition": lambda r, x, g, w: (
        np.where(IS_POSITIVE, r @ np.log(w * [[1], [2], [3]]), w) ** 2
    ),
    "row_vector_condition": lambda r, x, g, w: np.where(
        abs(x) * POINT > 0.5, np.sin(r @ np.log(w * [[1], [2], [3]])), w**2
    ),
    "matrix_product": lambda r, x, g, w: np.where(
        IS_POSITIVE, r @ (np.log(w[:, None] * [1, 2]) @ (w[:2, None] * w)).T, 0
    ),
    "lookup_of_product": lambda r, x, g, w: np.where(
        g < 2, (np.log(w[:, None] * [1, 2]) @ w[:2])[g] ** 2, 0
    ),
    "lookup_of_rows": lambda r, x, g, w: np.where(
        g < 2, (np.log(w[:, None] * [1, 2, 3])[g] @ r) ** 2, 0
    ),
    "nested": lambda r, x, g, w: np.where(
        x > 0, np.where(x < 0, r @ np.log(w), np.log(x * (1 + r @ np.exp(w)))), 0
    ),
    "selected": lambda r, x, g, w: np.where(x > 0, (r @ np.log(1 + w * w[0])) ** 2, 0),
}


def build_matrix_problem(names, convert_rows=np.asarray):
    data = sf.Dataset(r=convert_rows(ROWS), x=X, g=GROUPS)
    terms = [MATRIX_FORMULAS[name](data["r"], data["x"], data["g"], w) for name in names]
    return sf.Problem(sf.mean(sum(map(sf.sum, terms))) + w @ w)


@pytest.mark.parametrize("convert_rows", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", MATRIX_FORMULAS)
def test_unselected_matrix_product_contributes_no_nan(name, convert_rows):
    rows = list(zip(ROWS, X, GROUPS, strict=True))
    assert_derivatives_match(
        build_matrix_problem([name], convert_rows),
        lambda v: np.mean([np.sum(MATRIX_FORMULAS[name](*row, v)) for row in rows]) + v @ v,
    )


@pytest.mark.usefixtures("cupy")
def test_cuda_matches_reference_with_unselected_branches():
    problem = build_matrix_problem(["lookup_of_product"])
    method, options = sf.STORM(0.01, 0.1, 8), {"x0": POINT, "steps": 3}
    expected = reference.minimize(problem, method, **options)
    result = sf.minimize(problem, method, device="cuda", **options)
    assert result.success
    assert_allclose(result.x, expected.x, rtol=1e-11)


# Each is undefined at `POINT` and at the optimum.
UNDEFINED_BRANCHES = {
    "product": lambda r, x, g: r @ sf.log(w) + r @ (1 / w),
    "nonsmooth_product": lambda r, x, g: abs(r @ sf.sqrt(w)),
    "mean": lambda r, x, g: sf.mean(sf.log(x * w[0])) ** 2,
    "mean_with_pole": lambda r, x, g: sf.mean(1 / (1 + (x * w[0]) ** -1.5)),
    "log_mean_exp": lambda r, x, g: sf.log(sf.mean(sf.exp(x * sf.sqrt(w[2])))),
    "logsumexp": lambda r, x, g: sf.logsumexp(sf.sqrt(sf.mean(x * w[0], by=g))),
    "grouped_mean": lambda r, x, g: sf.sum(sf.mean(sf.log(w)[g], by=g)),
    "logarithm_of_mean": lambda r, x, g: sf.log(sf.mean(x**2 * w[2])),
}
FALSE_CONDITIONS = {"row": lambda x: x > 9, "mean": lambda x: sf.mean(x) > 9}


@pytest.mark.parametrize("condition", FALSE_CONDITIONS)
@pytest.mark.parametrize("name", UNDEFINED_BRANCHES)
def test_unselected_branch_does_not_change_optimum(name, condition):
    data = sf.Dataset(r=ROWS, x=X, g=GROUPS)
    branch = UNDEFINED_BRANCHES[name](data["r"], data["x"], data["g"])
    loss = sf.where(FALSE_CONDITIONS[condition](data["x"]), branch, data["x"] * w[0])
    problem = sf.Problem(sf.mean(loss) + sf.sum((w - POINT) ** 2))
    assert_allclose(problem.gradient(POINT), [X.mean(), 0, 0])
    for method, step_count in [(None, None), (sf.SVMR(0.1, 0.5, 64), 200)]:
        result = sf.minimize(problem, method, steps=step_count)
        assert result.success and not any(result.guards)
        assert_allclose(result.x, POINT - [X.mean() / 2, 0, 0], atol=0.1 if method else 1e-6)


def test_unselected_group_contributes_no_nan():
    g = sf.Dataset(g=GROUPS)["g"]
    means = sf.mean(sf.log(w[g]), by=g)
    for loss, weights in [
        (sf.sum(sf.where(IS_POSITIVE, means**2, 0)), [1, 1]),
        (sf.mean(sf.where(g < 2, means[g] ** 2, 0)), [4 / 8, 2 / 8]),
    ]:
        assert_derivatives_match(sf.Problem(loss), lambda v, p=weights: np.log(v[:2]) ** 2 @ p)


def test_selected_mean_may_be_undefined():
    x = sf.Dataset(x=X)["x"]
    problem = sf.Problem(sf.mean(sf.where(x > 0, sf.mean(sf.log(x * w[0])), 0)))
    assert np.isnan([problem.value(POINT), problem.gradient(POINT)[0]]).all()


@pytest.mark.parametrize("function", [np.log, lambda v: 1 / (1 + 1 / (v - POINT))])
@pytest.mark.parametrize("exponent", [1, 2])
def test_selected_matrix_product_may_be_undefined(function, exponent):
    data = sf.Dataset(r=ROWS, x=X)
    branch = (1 + data["r"] @ function(w)) ** exponent
    assert np.isnan(sf.Problem(sf.mean(sf.where(data["x"] > 0, branch, 0))).gradient(POINT)[2])


def test_unselected_mean_triggers_no_guard():
    data = sf.Dataset(x=X, g=GROUPS)
    x, g = data["x"], data["g"]

    def compute_group_means(v):
        return np.array([X[k == GROUPS].mean() * v[0] for k in range(3)])

    means = sf.mean(x * w[0], by=g)
    assert_derivatives_match(
        sf.Problem(sf.mean(sf.where(g > 0, sf.log(means)[g], 0)) + w @ w),
        lambda v: np.log(compute_group_means(v)[GROUPS[GROUPS > 0]]).sum() / 8 + v @ v,
    )
    assert_derivatives_match(
        sf.Problem(sf.sum(sf.where([0, 1, 1], sf.sqrt(means), 0)) + w @ w),
        lambda v: np.sqrt(compute_group_means(v)[1:]).sum() + v @ v,
    )


def test_selected_mean_keeps_its_guard():
    x = sf.Dataset(x=X)["x"]
    deviation = sf.sqrt(sf.mean((x - w[0]) ** 2))
    problem = sf.Problem(sf.mean(sf.where(x > 0, x * deviation, 0)) + w @ w)
    result = sf.minimize(problem, sf.SVMR(0.4, 0.05, 1), x0=[9, 0, 0], steps=200)
    assert result.success and any(result.guards)


def test_selected_branch_may_be_undefined():
    x = sf.Dataset(x=X)["x"]
    problem = sf.Problem(sf.mean(sf.where(x < 0, sf.log(x * w[0]), 0)))
    assert np.isnan([problem.value(POINT), problem.gradient(POINT)[0]]).all()


def test_masked_mean_of_exponentials_does_not_overflow():
    x = sf.Dataset(x=X)["x"]
    problem = sf.Problem(sf.log(sf.mean(sf.where(x > 0, sf.exp(x * w[0]), 0))))
    assert problem.value([1e3, 0, 0]) == pytest.approx(2e3 - np.log(8), rel=1e-14)


@pytest.mark.parametrize("has_second_branch", [False, True])
def test_unselected_rows_do_not_determine_rescaling(has_second_branch):
    x = sf.Dataset(x=X)["x"]
    second = sf.exp(-x * w[1] - 3e3) if has_second_branch else 0
    problem = sf.Problem(sf.log(sf.mean(sf.where(x > 0, sf.exp(x * w[0] - 3e3), second))))
    exponents = np.where(X > 0, X * POINT[0], -X * POINT[1] if has_second_branch else -np.inf)
    assert problem.value(POINT) == pytest.approx(np.log(np.exp(exponents).mean()) - 3e3, rel=1e-14)
    # Many batches of one row select no branch.
    assert sf.minimize(problem, sf.SVMR(1e-3, 0.1, 1), x0=POINT, steps=50).success


def test_mean_of_exponentials_in_branch_does_not_overflow():
    x = sf.Dataset(x=X)["x"]
    problem = sf.Problem(sf.mean(sf.where(x > 0, sf.log(sf.mean(sf.exp(x * w[0]))), 0)))
    assert problem.value([1e3, 0, 0]) == pytest.approx(1e3 - np.log(8) / 2, rel=1e-14)


def test_condition_on_variable_is_rejected():
    with pytest.raises(TypeError, match="`condition` of `where`"):
        sf.where(w, 1, 0)


def test_convex_branches_are_solved_with_certificate():
    x, v = sf.Dataset(x=X)["x"], sf.Variable()
    problem = sf.Problem(sf.mean(sf.where(x > 0, abs(sf.log(x) - v), (x - v) ** 2)) + v**2)
    assert build_programs(problem._compiled).structure.is_convex
    grid = np.linspace(-1, 1, 200_001)[:, None]
    losses = np.hstack([abs(np.log(X[X > 0]) - grid), (X[X <= 0] - grid) ** 2])
    optimum = (losses.mean(axis=1) + grid[:, 0] ** 2).min()
    result = sf.minimize(problem)
    assert result.success and result.lower_bound <= optimum
    assert result.fun == pytest.approx(optimum, rel=1e-5)


LIMIT_FORMULAS = {
    "hill": lambda x, g, w: w[2] / (1 + (w[0] / x) ** w[1]),
    "negative_exponent": lambda x, g, w: (w[0] / x) ** w[2],
    "integer_exponent": lambda x, g, w: w[2] / (1 + w[1] * (w[0] / x) ** 2),
    "scaled_power": lambda x, g, w: 1 / (1 + w[1] * (x / w[0]) ** w[2]),
    "arrhenius": lambda x, g, w: w[2] * np.exp(-w[0] / (w[1] * x)),
    "log_logistic": lambda x, g, w: w[2] / (1 + np.exp(-w[1] * np.log(x / w[0]))),
    "logarithm_of_data": lambda x, g, w: np.exp(w[1] * np.log(x) + w[0]) + w[2],
    "arctangent": lambda x, g, w: np.arctan(w / x) * w[0],
    "within_branch": lambda x, g, w: np.where(g < 2, np.exp(w[1] * np.log(x * w[0])), w[2]),
    "zero_branch": lambda x, g, w: np.exp(w[1] * np.log(np.where(g > 0, x * w[0], 0))),
    "selected_zero": lambda x, g, w: np.exp(-w[1] / np.where(g > 0, w[0], x * w[1] ** 2)),
    "constant_doses": lambda x, g, w: x / (1 + (w[0] / np.array([0, 1, 2])) ** w[1]),
}


@pytest.mark.parametrize("name", LIMIT_FORMULAS)
def test_infinite_intermediate_value_has_finite_derivatives(name):
    formula = LIMIT_FORMULAS[name]
    assert_row_formula_matches_numpy(lambda x, g, w: (formula(x, g, w) - x - 1) ** 2, abs(X))


@pytest.mark.parametrize("name", ["hill", "negative_exponent", "arrhenius", "logarithm_of_data"])
def test_mean_in_selected_branch_has_finite_derivatives_at_pole(name):
    x, formula = sf.Dataset(x=abs(X))["x"], LIMIT_FORMULAS[name]
    assert_derivatives_match(
        sf.Problem(sf.mean(sf.where(x > 0, sf.mean(formula(x, None, w)) ** 2, 0))),
        lambda v: 6 / 8 * formula(abs(X), None, v).mean() ** 2,
    )


def test_default_solver_fits_reciprocal_hill_curve():
    doses, formula = np.linspace(0, 10, 30), LIMIT_FORMULAS["hill"]
    with np.errstate(divide="ignore"):
        data = sf.Dataset(x=doses, y=formula(doses, None, [2, 1.5, 3]))
    problem = sf.Problem(sf.mean((formula(data["x"], None, w) - data["y"]) ** 2))
    result = sf.minimize(problem, x0=[1, 1, 1])
    assert result.success
    assert_allclose(result.x, [2, 1.5, 3], rtol=1e-3)
