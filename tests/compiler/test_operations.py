"""Every primitive of the operation table on each backend, against NumPy and closed forms."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import special
from storm_fast import _core
from storm_fast._ir import build
from storm_fast._ir.elementwise import OPS, PRIMITIVES
from storm_fast._modeling.expression import apply_elementwise

from tests.studies.test_stability import assert_matches_brute_force

from .hessian_programs import compute_hessian

# Within the domain of every case, and away from every breakpoint.
REGULAR_POINTS = np.array([0.3, 0.55, 1.1, 2.5])
SMALL, LARGE = [1e-300, 1e-17, 1e-8], [19.0, 700.0, 1e6 + 0.1, 1e15, 1e22, 1e100]
POSITIVE = [1e-100, *SMALL[1:], *LARGE]
REAL = [0.0, *(sign * point for point in [*SMALL, 0.9, *LARGE] for sign in (1, -1))]
# Smaller results may be flushed to 0.
UNDERFLOW = 1e-240
NAN, B = np.nan, 0.7


class Case(NamedTuple):
    """A function of one argument of an operation, and its first two derivatives."""

    functions: tuple
    edge_points: list = REAL
    argument: int = 0
    # The other argument of a binary operation.
    operand: Any = B
    # The absolute error of the derivatives.
    tolerance: float = UNDERFLOW


def compute_step(a):
    return np.heaviside(a, 0.5)


def compute_logistic_density(a):
    return special.expit(a) * special.expit(-a)


def compute_gaussian(a):
    return 2 / np.sqrt(np.pi) * np.exp(-a * a)


def restrict_to_positive(function):
    return lambda a: np.where(a < 0, NAN, function(a))


CASES = {
    "add": [Case((lambda a: a + B, 1, 0), argument=index) for index in (0, 1)],
    "sub": [Case((lambda a: a - B, 1, 0)), Case((lambda b: B - b, -1, 0), argument=1)],
    "mul": [Case((lambda a: a * B, B, 0), argument=index) for index in (0, 1)],
    "div": [
        Case((lambda a: a / B, 1 / B, 0)),
        Case((lambda b: B / b, lambda b: -B / b**2, lambda b: 2 * B / b**3), [-3, *POSITIVE], 1),
    ],
    "square": [Case((np.square, lambda a: 2 * a, 2))],
    "pow": [
        Case(
            (lambda a: a**B, lambda a: B * a ** (B - 1), lambda a: B * (B - 1) * a ** (B - 2)),
            [-1, *POSITIVE],
        ),
        Case(tuple(lambda b, k=k: B**b * np.log(B) ** k for k in range(3)), [0, -700, *LARGE], 1),
    ],
    "sqrt": [Case((np.sqrt, lambda a: 0.5 * a**-0.5, lambda a: -0.25 * a**-1.5), [-1, *POSITIVE])],
    "exp": [Case((np.exp,) * 3, [*REAL, 709.7, 709.8])],
    "expm1": [Case((np.expm1, np.exp, np.exp), [*REAL, 709.7, 709.8])],
    "log": [
        Case(
            (np.log, restrict_to_positive(np.reciprocal), restrict_to_positive(lambda a: -(a**-2))),
            [-1, 0, 1 - 1e-16, *POSITIVE],
        )
    ],
    "log1p": [
        Case(
            (np.log1p, lambda a: 1 / (1 + a), lambda a: -((1 + a) ** -2)),
            [-1, -1 + 1e-16, -1e-17, 0, *POSITIVE],
        )
    ],
    "tanh": [
        Case(
            (np.tanh, lambda a: np.cosh(a) ** -2, lambda a: -2 * np.tanh(a) / np.cosh(a) ** 2),
            tolerance=1e-15,
        )
    ],
    "sin": [Case((np.sin, np.cos, lambda a: -np.sin(a)), [*REAL, np.pi, 1.7e308])],
    "cos": [
        Case((np.cos, lambda a: -np.sin(a), lambda a: -np.cos(a)), [*REAL, np.pi / 2, 1.7e308])
    ],
    "arctan": [
        Case((np.arctan, lambda a: 1 / (1 + a * a), lambda a: -2 * a / (1 + a * a) / (1 + a * a)))
    ],
    "erf": [Case((special.erf, compute_gaussian, lambda a: -2 * a * compute_gaussian(a)))],
    "abs": [Case((np.abs, np.sign, 0))],
    "max": [
        Case((lambda a: np.maximum(a, B), lambda a: compute_step(a - B), 0), [B, *REAL], index)
        for index in (0, 1)
    ],
    "min": [
        Case((lambda a: np.minimum(a, B), lambda a: compute_step(B - a), 0), [B, *REAL], index)
        for index in (0, 1)
    ],
    "exp_neg_abs": [
        Case(tuple(lambda a, k=k: np.exp(-abs(a)) * (-np.sign(a)) ** k for k in range(3)))
    ],
    "softplus": [
        Case((lambda a: np.logaddexp(0, a), special.expit, compute_logistic_density), operand=None)
    ],
    "sigmoid": [
        Case(
            (
                special.expit,
                compute_logistic_density,
                lambda a: -np.tanh(a / 2) * compute_logistic_density(a),
            ),
            operand=None,
            tolerance=1e-15,
        )
    ],
    "huber": [
        Case((lambda a: special.huber(B, a), lambda a: np.clip(a, -B, B), lambda a: abs(a) < B))
    ],
    "clip": [Case((lambda a: np.clip(a, -B, B), lambda a: abs(a) < B, 0))],
    "sign": [Case((np.sign, 0, 0))],
    "heaviside": [Case((lambda a: compute_step(a - B), 0, 0), [B, *REAL])],
    "divide_or_zero": [
        Case((lambda a: a / B, 1 / B, 0)),
        Case((0, 0, 0), operand=0.0),
        Case((lambda b: B / b, lambda b: -B / b**2, lambda b: 2 * B / b**3), POSITIVE, 1),
    ],
    "multiply_or_zero": [
        Case((lambda a: a, 1, 0), argument=1, operand=1.0),
        Case((0, 0, 0), argument=1, operand=0.0),
    ],
    "nonnegative": [Case((restrict_to_positive(lambda a: a), 1, 0))],
}
ALL_CASES = [(op, case) for op in CASES for case in CASES[op]]
parametrize_cases = pytest.mark.parametrize(
    ("op", "case"), ALL_CASES, ids=[f"{op}-{case.argument}" for op, case in ALL_CASES]
)


def apply_case(op, case, a, order=0):
    """Return the operation on `a`, or with `order` 1, its derivative according to the table."""

    def build_node(node):
        args = [node]
        if case.operand is None:
            args.append(build.apply_op("exp_neg_abs", node))
        elif len(OPS[op].vjps) == 2:
            args.insert(1 - case.argument, build.constant(case.operand))
        result, rule = build.apply_op(op, *args), OPS[op].vjps[case.argument]
        if order:
            result = rule(build, build.constant(1), result, *args) if rule else build.constant(0)
        return build.broadcast(result, node.size)

    return apply_elementwise(op, build_node, a)


@np.errstate(all="ignore")
def compute_expected(case, points):
    """Return the values and both derivatives, with shape (3, *points.shape)."""
    return np.array(
        [np.broadcast_to(f(points) if callable(f) else f, points.shape) for f in case.functions],
        float,
    )


def build_problem(cases, point_sets):
    """Return a problem whose gradient at 0 has each case's values and both derivatives."""
    data, objective = sf.Dataset({str(i): [points] * 2 for i, points in enumerate(point_sets)}), 0
    for i, (op, case) in enumerate(cases):
        points = data[str(i)]
        factor, first_shift, second_shift = (sf.Variable(points.size) for _ in range(3))
        objective += sf.sum((1 + factor) * apply_case(op, case, points + first_shift))
        objective += sf.sum(apply_case(op, case, points + second_shift, 1) + 0 * second_shift)
    return sf.Problem(sf.mean(objective))


def assert_matches_cases(gradient, cases, point_sets):
    parts = np.split(gradient, np.cumsum([3 * len(points) for points in point_sets])[:-1])
    for (op, case), points, part in zip(cases, point_sets, parts, strict=True):
        actual, expected = part.reshape(3, -1), compute_expected(case, points)
        assert_allclose(actual[0], expected[0], rtol=1e-13, atol=UNDERFLOW, err_msg=op)
        assert_allclose(actual[1:], expected[1:], rtol=1e-12, atol=case.tolerance, err_msg=op)


def get_points(case):
    return np.array([*REGULAR_POINTS, *case.edge_points], float)


def test_python_table_equals_rust_table():
    arities = {op: len(OPS[op].vjps) for op in PRIMITIVES}
    assert arities | {"repeat": 1} == _core.ELEMENTWISE_ARITIES
    assert CASES.keys() == PRIMITIVES.keys()


@parametrize_cases
def test_table_row_is_consistent_with_definition(op, case):
    spec, points = OPS[op], np.sort(get_points(case))
    values = compute_expected(case, points)[0]
    folded = build.get_constant(apply_case(op, case, points)._node)
    assert_allclose(np.broadcast_to(folded, points.size), values, rtol=1e-13, atol=UNDERFLOW)
    points, values = points[~np.isnan(values)], values[~np.isnan(values)]
    assert spec.bounds[0] <= values.min() and values.max() <= spec.bounds[1]
    assert not spec.is_finite or np.isfinite(compute_expected(case, points)).all()
    if spec.preserves_sign:
        assert values[points >= 0].min() >= 0
    if spec.monotonicity:
        direction = spec.monotonicity[case.argument]
        keys = {"increasing": points, "decreasing": -points, "even": abs(points)}[direction]
        ordered = values[np.argsort(keys)]
        assert (ordered[1:] >= ordered[:-1]).all()


@parametrize_cases
def test_interpreter_matches_closed_forms(op, case, monkeypatch):
    for simd_level in _core.detect_simd_levels():
        monkeypatch.setenv("STORM_FAST_SIMD", simd_level)
        problem = build_problem([(op, case)], [get_points(case)])
        gradient = problem.gradient(np.zeros(problem.size))
        assert_matches_cases(gradient, [(op, case)], [get_points(case)])


def select_bounded_points(case):
    """Return the points near which a named method does not report divergence."""
    points = get_points(case)
    expected = compute_expected(case, np.array([points, points - 1e-30]))
    return points[(abs(expected) < 1e20).all(axis=(0, 1))]


def compute_gradient_by_one_step(problem, batch, **options):
    x0, step = np.zeros(problem.size), 2.0**-200
    return -sf.minimize(problem, sf.SGD(step, batch), x0=x0, steps=1, **options).x / step


@parametrize_cases
def test_machine_code_matches_closed_forms(op, case, monkeypatch):
    monkeypatch.setattr(_core, "JIT_THRESHOLD", 0)
    points = select_bounded_points(case)
    for batch in (1, 16):
        gradient = compute_gradient_by_one_step(build_problem([(op, case)], [points]), batch)
        assert_matches_cases(gradient, [(op, case)], [points])


@pytest.mark.usefixtures("cupy")
def test_cuda_matches_closed_forms():
    cases = [(op, CASES[op][0]) for op in CASES]
    point_sets = [select_bounded_points(case) for _, case in cases]
    gradient = compute_gradient_by_one_step(build_problem(cases, point_sets), 1, device="cuda")
    assert_matches_cases(gradient, cases, point_sets)


@parametrize_cases
def test_coupled_runs_match_separate_runs(op, case):
    data, w = sf.Dataset(x=np.linspace(0.3, 2.5, 21)), sf.Variable()
    terms = [apply_case(op, case, data["x"] * w, order) for order in (0, 1)]
    problem = sf.Problem(sf.mean(sum(terms) * w + (data["x"] - w) ** 2))
    assert_matches_brute_force(problem, sf.SGD(0.003, 4), x0=[1.0], steps=8)


@pytest.mark.parametrize(("op", "case"), [item for item in ALL_CASES if item[1].functions[2]])
def test_hessian_vector_products_match_closed_forms(op, case):
    points = select_bounded_points(case)
    data, w = sf.Dataset(x=[points]), sf.Variable(points.size)
    problem = sf.Problem(sf.mean(sf.sum(apply_case(op, case, data["x"] + w) + w)))
    expected = np.diag(compute_expected(case, points)[2])
    actual = compute_hessian(problem, np.zeros(points.size))
    assert_allclose(actual, expected, rtol=1e-12, atol=case.tolerance)


@pytest.mark.parametrize("level_count", [1, 2])
@pytest.mark.parametrize("op", [op for op in CASES if not OPS[op].smoothing and OPS[op].vjps[0]])
def test_first_solver_step_is_newton_step(op, level_count):
    """With two levels, the engine assembles the Hessian from Hessian-vector products."""
    case, rows = CASES[op][-1], np.outer([0.9, 1, 1.1], REGULAR_POINTS)
    x0, w = np.ones(4), sf.Variable(4)
    value, first, second = compute_expected(case, rows)
    gradient, curvature = (rows * first).mean(0), np.diag((rows**2 * second).mean(0))
    inner = sf.mean(sf.sum(apply_case(op, case, sf.Dataset(x=rows)["x"] * w)))
    if level_count == 2:
        inner += (inner - value.mean(0).sum()) ** 2 / 2
        curvature += np.outer(gradient, gradient)
    residual = 1e-5 * np.array([1, -2, 3, 1])
    problem = sf.Problem(inner + 2 * sf.sum((w - x0) ** 2) + (residual - gradient) @ w)
    result = sf.minimize(problem, x0=x0, steps=1, tol=0)
    assert_allclose((curvature + 4 * np.eye(4)) @ (x0 - result.x), residual, rtol=1e-3)
