"""`Parameter`, `with_parameters` and `solve_path`, against formulas with literal constants."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import storm_fast as sf
from sklearn.linear_model import lasso_path
from storm_fast._problem import program_cache, solver_cache
from storm_fast._problem.problem import get_compiled

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
Y = X @ [1.0, -2.0, 0.0, 0.5] + RNG.normal(size=120)
GROUPS = np.arange(120) % 3
RETURNS = 0.01 * X + [0.002, 0.001, 0.0, 0.003]
DATA = sf.Dataset(x=X, y=Y, g=GROUPS, r=RETURNS)
W = sf.Variable(4, name="w")
PORTFOLIO = sf.Variable(4, sf.Simplex(), name="w")
BOXED = sf.Variable(4, sf.Box(-1, 1), name="w")
RESIDUAL, GAIN = DATA["x"] @ W - DATA["y"], DATA["r"] @ PORTFOLIO
LOSS = sf.mean(RESIDUAL**2)
VECTORS = [[1.0, 2, 3, 4], [0.5, 0.5, 0.5, 0.5], [0, 1, 0, 2], [0, 0, 0, 0], [0.1, -0.2, 0.3, 0]]

FORMULAS = {
    "ridge": (lambda p: LOSS + p * sf.sum(W**2), [1, 3, 0, -0.3, 1e-9]),
    "indefinite": (lambda p: LOSS - p * (W @ W), [0.1, 0.5, 5]),
    "lasso": (lambda p: LOSS + p * sf.norm1(W), [1, 0, 0.2, 10]),
    "scaled_lasso": (lambda p: (LOSS + sf.norm1(W[1:]) / p) * p, [1, 0.2, 10]),
    "l1_weights": (lambda p: LOSS + sf.norm1(p * W), VECTORS),
    "ridge_weights": (lambda p: LOSS + p @ W**2, VECTORS),
    "turnover": (lambda p: LOSS + sf.sum(abs(W - p)), VECTORS),
    "group_lasso": (lambda p: LOSS + p * sf.norm2(W[2:]), [0.1, 5, 0]),
    "exponent": (lambda p: sf.mean(abs(RESIDUAL) ** p), [2, 1, 1.5, 3]),
    "huber": (lambda p: sf.mean(sf.huber(RESIDUAL, p)), [1, 0.01, 30]),
    "hinge": (lambda p: sf.mean(sf.maximum(abs(RESIDUAL) - p, 0) ** 2), [1, 0, -1]),
    "root": (lambda p: sf.mean(sf.sqrt(RESIDUAL**2 + p)), [1, 1e-8, 0]),
    "shifted_root": (lambda p: sf.mean(sf.sqrt((RESIDUAL**2 + p) - 1)), [2, 1]),
    "temperature": (lambda p: p * sf.log(sf.mean(sf.exp(RESIDUAL**2 / p))), [1, 1e-2, 1e9]),
    "scaled_exponential": (lambda p: sf.log(p * sf.mean(sf.exp(90 * RESIDUAL**2))), [1, 2]),
    "frontier": (lambda p: p * sf.var(GAIN) - sf.mean(GAIN), [5, 50, 0]),
    "deviation": (lambda p: p * sf.std(GAIN) - sf.mean(GAIN), [1, 0.2, 0]),
    "moments": (lambda p: p * sf.mean((GAIN + 1e4) ** 2) - p * sf.mean(GAIN + 1e4) ** 2, [1, 3]),
    "covariance": (lambda p: sf.sqrt(PORTFOLIO @ p @ PORTFOLIO), [np.eye(4), np.cov(X.T)]),
    "cvar": (lambda p: p * sf.cvar(-GAIN, 0.9) - sf.mean(GAIN), [1, 0.1]),
    "confidence": (lambda p: sf.cvar(-GAIN, p), [0.9, 0.5, 0]),
    "evar": (lambda p: sf.evar(-GAIN, 0.8) + p * sf.sum(PORTFOLIO**2), [0.01, 0.1]),
    "group_weights": (lambda p: sf.mean(sf.stack(p)[DATA["g"]] * RESIDUAL**2), VECTORS[:3]),
    "branch": (lambda p: sf.where(p, LOSS / p, sf.mean(abs(RESIDUAL))), [2, 0, 3]),
    "threshold": (lambda p: sf.mean((DATA["y"] > p) * RESIDUAL**2), [0.5, 0, -1]),
    # The Jacobians of these two are parameters.
    "linear": (lambda p: p @ BOXED, VECTORS),
    "nested_mean": (lambda p: sf.mean(p * LOSS + DATA["y"]), [1, 2.5]),
    "vector_branch": (lambda p: LOSS + sf.sum(sf.where(p > 0.7, abs(W), W**2)), VECTORS),
    "barrier": (lambda p: sf.sum(BOXED) - sf.sum(sf.log(BOXED + p)), [2, 0.5, 1]),
}


def assert_same_solution(result, expected):
    assert result.status == expected.status
    if expected.success:
        assert result.fun == pytest.approx(expected.fun, rel=2e-6, abs=1e-12)
        assert result.lower_bound is None or result.lower_bound <= expected.fun + 1e-12


def get_structure(problem):
    compiled = get_compiled(problem)
    return solver_cache.get_solver_programs(compiled.objective, compiled.datasets).structure


@pytest.mark.parametrize("name", FORMULAS)
def test_parameter_equals_literal_constant(name):
    build_objective, values = FORMULAS[name]
    parameter = sf.Parameter(values[0])
    problem = sf.Problem(build_objective(parameter))
    x = np.array([0.1, 0.2, 0.3, 0.4])
    for value in values:
        problem = problem.with_parameters({parameter: value})
        literal = sf.Problem(build_objective(np.array(value, float)))
        assert problem.value(x) == pytest.approx(literal.value(x), rel=1e-9)
        np.testing.assert_allclose(problem.gradient(x), literal.gradient(x), 1e-9, 1e-12)
        actual, expected = get_structure(problem), get_structure(literal)
        assert actual[:3] == expected[:3]
        np.testing.assert_allclose(actual.ridge, expected.ridge)
        assert_same_solution(sf.minimize(problem), sf.minimize(literal))


@pytest.mark.parametrize(
    "name", ["ridge", "lasso", "temperature", "deviation", "cvar", "nested_mean"]
)
def test_named_method_equals_literal_constant(name):
    build_objective, values = FORMULAS[name]
    parameter, method = sf.Parameter(7.0), sf.SVMR(step=0.01, beta=0.5, batch=8)
    problem = sf.Problem(build_objective(parameter)).with_parameters({parameter: values[0]})
    literal = sf.Problem(build_objective(values[0]))
    result, expected = (sf.minimize(p, method, steps=30) for p in (problem, literal))
    np.testing.assert_allclose(result.x, expected.x, 1e-9, 1e-12)


@pytest.mark.parametrize("name", ["ridge", "lasso", "huber", "temperature", "deviation", "cvar"])
def test_new_value_is_not_compiled(name, compilations):
    parameter = sf.Parameter(0.7)
    problem = sf.Problem(FORMULAS[name][0](parameter))
    sf.minimize(problem)
    compilations.clear()
    assert sf.solve_path(problem, {parameter: [0.5, 1, 2, 3.3]}).success
    assert not compilations


PREDEFINED = [
    ("least_squares", (X, Y), {"l1": [0.1, 0], "l2": [0, 0.3]}),
    ("logistic", (X, Y > 0), {"l1": [0.01, 0], "l2": [0.1, 0.3]}),
    ("robust_logistic", (X, Y > 0), {"temperature": [1, 4]}),
    ("tilted", (X, Y), {"tilt": [0.5, 0, -0.1]}),
    ("group_robust", (X, Y, GROUPS), {"temperature": [1, 0.1]}),
    ("auc", (X, Y > 0), {"l2": [1, 0]}),
    ("mean_variance", (RETURNS,), {"risk_aversion": [10, 0]}),
    ("mean_semideviation", (RETURNS,), {"risk_aversion": [1, 0.3]}),
    ("entropic_risk", (RETURNS,), {"risk_aversion": [0, 10]}),
    ("smoothed_cvar", (RETURNS,), {"confidence": [0.9, 0.7], "smoothing": [0.01, 0.001]}),
    ("bellman_residual", (X, Y, X[::-1], GROUPS), {"discount": [0.9, 0], "l2": [0.1, 0.1]}),
    ("projected_bellman_error", (X, Y, X[::-1]), {"discount": [0.9, 0.2]}),
]


@pytest.mark.parametrize(
    ("name", "arrays", "sequences"), PREDEFINED, ids=[c[0] for c in PREDEFINED]
)
def test_path_of_predefined_problem_equals_separate_solves(name, arrays, sequences):
    build_problem = getattr(sf.problems, name)
    parameters = {key: sf.Parameter(values[0], key) for key, values in sequences.items()}
    path = sf.solve_path(build_problem(*arrays, **parameters), sequences)
    assert path.success
    for index, result in enumerate(path):
        literal = build_problem(*arrays, **{key: v[index] for key, v in sequences.items()})
        assert_same_solution(result, sf.minimize(literal))


def test_lasso_path_matches_scikit_learn():
    alphas, coefficients, _ = lasso_path(X, Y, alphas=12, tol=1e-12)
    l1 = sf.Parameter(1.0, "l1")
    problem = sf.problems.least_squares(X, Y, l1=l1, intercept=False)
    path = sf.solve_path(problem, {l1: alphas}, tol=1e-12)
    np.testing.assert_allclose(path["weights"], coefficients.T, atol=1e-5)
    np.testing.assert_array_equal(path[l1], alphas)
    np.testing.assert_array_equal(path[2:5]["l1"], alphas[2:5])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(path)).x, path.x)


def test_each_point_has_a_separate_status():
    p = sf.Parameter(0.0)
    problem = sf.Problem(LOSS + p * sf.sum(W**2))
    path = sf.solve_path(problem, {p: [1, -5, 2]})
    assert [result.status for result in path] == ["converged", "unbounded", "converged"]
    assert not path.success
    path = sf.solve_path(problem, {p: [1, 1e6, 2]}, sf.SGD(step=0.01, batch=8), steps=200)
    assert [result.status for result in path] == ["completed", "diverged", "completed"]


def test_warm_start_outside_the_domain_of_the_next_objective():
    p, v = sf.Parameter(1.0), sf.Variable()
    path = sf.solve_path(sf.Problem(-10 * v - sf.log(p - v)), {p: [5, 1]})
    np.testing.assert_allclose(path[v], [4.9, 0.9], atol=1e-3)
    assert path.success


def test_interrupt_keeps_the_finished_points():
    p = sf.Parameter(0.0)
    steps = []

    def interrupt_third_point(iterate):
        steps.append(iterate.steps)
        if len(steps) == 5:
            raise KeyboardInterrupt

    problem = sf.Problem(LOSS + p * sf.sum(W**2))
    with pytest.raises(sf.Interrupted) as error:
        sf.solve_path(
            problem,
            {p: range(9)},
            sf.SGD(step=0.01, batch=8),
            steps=2,
            callback=interrupt_third_point,
        )
    assert [result.status for result in error.value.path] == [*["completed"] * 2, "interrupted"]


def test_frame_plot_and_progress_bar(capsys):
    gamma = sf.Parameter(1.0, "gamma")
    returns = pd.DataFrame(RETURNS, columns=list("abcd"))
    problem = sf.problems.mean_variance(returns, risk_aversion=gamma)
    path = sf.solve_path(problem, {gamma: [1, 10, 100]}, progress=True)
    assert "3.00/3.00" in capsys.readouterr().err
    frame = path.to_frame()
    assert list(frame)[:7] == ["gamma", "status", "success", "fun", "gap", "steps", "weights[a]"]
    np.testing.assert_array_equal(frame.iloc[:, 6:], path.x)
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    ax = sf.plot.path(path, ax=figure_class().subplots())
    assert (ax.get_xlabel(), ax.get_xscale()) == ("gamma", "log")
    np.testing.assert_array_equal(ax.lines[3].get_ydata(), path.x[:, 3])


def test_labeled_values_are_aligned():
    data = sf.Dataset(x=pd.DataFrame(X, columns=list("abcd")), y=Y)
    costs = pd.Series([4.0, 0, 0.5, 1], list("dcba"))
    p = sf.Parameter(pd.Series(1.0, list("badc")))
    loss = sf.mean((data["x"] @ W - data["y"]) ** 2)
    problem = sf.Problem(loss + sf.norm1(p * W) + p @ W).with_parameters({p: costs})
    x, ordered = np.array([1, -2, 3, 4.0]), np.array([1, 0.5, 0, 4])
    assert problem.value(x) == pytest.approx(np.mean((X @ x - Y) ** 2) + ordered @ (abs(x) + x))
    with pytest.raises(ValueError, match="'e'"):
        problem.with_parameters({p: costs.rename({"a": "e"})})


def test_with_data_and_pickle_keep_the_values():
    l2, x = sf.Parameter(1.0), np.ones(5)
    data = sf.Dataset(features=X[:50], targets=Y[:50])
    original = sf.problems.least_squares(X.copy(), Y, l2=l2)
    problem = original.with_parameters({l2: 3}).with_data({original.datasets[0]: data})
    assert original.parameters == {l2: 1}
    reference = weakref.ref(original.datasets[0])
    del original
    gc.collect()
    assert reference() is None
    problem = pickle.loads(pickle.dumps(problem))
    assert problem.parameters == {l2: 3}
    for instance, value in [(problem, 3), (problem.with_parameters({l2: 5}), 5)]:
        literal = sf.problems.least_squares(X[:50], Y[:50], l2=value)
        assert instance.value(x) == pytest.approx(literal.value(x))
        assert_same_solution(sf.minimize(instance), sf.minimize(literal))


def test_unpickled_from_unaligned_buffers():
    p, buffers = sf.Parameter(1.0), []
    problem = sf.Problem(LOSS + p * sf.sum((W[[2, 0]] - [0.123, 4.56]) ** 2))
    expected = problem.with_parameters({p: 2}).value(np.ones(4))
    content = pickle.dumps(problem, 5, buffer_callback=buffers.append)
    unaligned = [memoryview(b"_" + bytes(buffer))[1:] for buffer in buffers]
    del problem, buffers
    program_cache.clear_program_cache()
    gc.collect()
    restored = pickle.loads(content, buffers=unaligned)
    assert restored.with_parameters({p: 2}).value(np.ones(4)) == expected


@pytest.mark.parametrize("key", ["l1", "l2"])
def test_checkpoint_identity_includes_the_values(key):
    p, method = sf.Parameter(0.1), sf.STORM(step=0.01, beta=0.5, batch=8)
    problem = sf.problems.least_squares(X, Y, **{key: p})
    state = sf.minimize(problem, method, steps=10).state
    rebuilt = sf.problems.least_squares(X, Y, **{key: sf.Parameter(2.0, "p")})
    resumed = sf.minimize(rebuilt.with_parameters({"p": 0.1}), resume=state, steps=10)
    np.testing.assert_array_equal(resumed.x, sf.minimize(problem, method, steps=20).x)
    with pytest.raises(ValueError, match="another problem"):
        sf.minimize(problem.with_parameters({p: 0.2}), resume=state)


def test_parameters_on_the_gpu(cupy):
    p, method = sf.Parameter(1.0), sf.SVMR(step=0.01, beta=0.5, batch=8)
    problem = sf.problems.least_squares(X, Y, l1=p / 10, l2=p)
    gpu_path, cpu_path = (
        sf.solve_path(problem, {p: [2.5, 3]}, method, steps=5, device=device)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(gpu_path.x, cpu_path.x, 1e-9)


def test_parameters_are_hashable_and_compare_by_identity():
    p, q = sf.Parameter(1.0), sf.Parameter(1.0)
    assert len({p, q, W, pickle.loads(pickle.dumps(p))}) == 3
    assert p in [W, q, p]
    assert W not in [p]


P = sf.Parameter(1.0, "p")
RIDGE = sf.problems.least_squares(X, Y, l2=P)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: sf.Parameter(np.nan), ValueError, "finite"),
        (lambda: sf.Parameter("a"), TypeError, "real numbers"),
        (lambda: RIDGE.with_parameters({P: -1}), ValueError, "l2 must be at least 0"),
        (lambda: RIDGE.with_parameters({P: [1, 2]}), ValueError, "must have shape"),
        (lambda: RIDGE.with_parameters({P: np.inf}), ValueError, "finite"),
        (lambda: RIDGE.with_parameters({"q": 1}), ValueError, "no parameter 'q'"),
        (lambda: RIDGE.with_parameters({P: 1, "p": 2}), ValueError, "twice"),
        (lambda: RIDGE.with_parameters({W: 1}), TypeError, "Parameter or its name"),
        (lambda: sf.Problem(LOSS).with_parameters({P: 1}), ValueError, "it has none"),
        (lambda: sf.Problem(LOSS * P + sf.Parameter(1, "p")), ValueError, "share a name"),
        (lambda: sf.Problem(LOSS - P * sf.norm1(W)), ValueError, "at least 0"),
        (lambda: sf.Problem(LOSS + sf.norm1(W - P)), ValueError, "`norm1` takes"),
        (lambda: sf.Problem(-P * sf.cvar(GAIN)), ValueError, "nondecreasing"),
        (lambda: sf.problems.logistic(X, Y > 0, l2=W[0]), TypeError, "scalar Parameter"),
        (lambda: sf.solve_path(RIDGE, {P: 1}), TypeError, "sequence"),
        (lambda: sf.solve_path(RIDGE, {P: []}), ValueError, "nonzero length"),
        (lambda: sf.solve_path(RIDGE, {}), TypeError, "at least one"),
    ],
)
def test_invalid_input(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
