"""Python levels against the reference, equivalent formulas and brute force."""

import gc
import itertools
import pickle
import signal
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from storm_fast import reference

from tests.support.problems import generate_methods
from tests.support.reference import assert_matches_reference
from tests.support.stability import assert_matches_brute_force

ROW_COUNT, D = 90, 4
RNG = np.random.default_rng(0)
X, Y, Z = RNG.normal(size=(ROW_COUNT, D)), RNG.normal(size=ROW_COUNT), RNG.normal(size=(50, 3))
A = RNG.normal(size=(3, D)) / 2
WEIGHTS = RNG.integers(0, 4, ROW_COUNT)
X0 = np.array([0.3, -0.2, 0.1, 0.4])
METHOD = sf.SVMR(0.05, 0.2, 8)


def compute_loss(w, batch):
    error = batch["x"] @ w - batch["y"]
    return error @ error / len(error)


def compute_loss_gradient(w, batch):
    return 2 * (batch["x"] @ w - batch["y"]) @ batch["x"] / len(batch["y"])


def compute_weighted_loss(w, batch, weights):
    error = batch["x"] @ w - batch["y"]
    return weights @ error**2, 2 * (weights * error) @ batch["x"]


def compute_features(w, batch):
    return np.tanh(A @ w + (batch["x"] @ w)[:, None]).mean(0)


def compute_features_jacobian(w, batch):
    derivatives = 1 - np.tanh(A @ w + (batch["x"] @ w)[:, None]) ** 2
    return derivatives.mean(0)[:, None] * A + derivatives.T @ batch["x"] / len(derivatives)


def compute_distance(u, batch):
    return ((u - batch["z"]) ** 2).sum(1).mean()


def compute_distance_gradient(u, batch):
    return 2 * (u - batch["z"].mean(0))


def compute_root(u):
    return np.sqrt(1 + u)


def compute_root_derivative(u):
    return 0.5 / np.sqrt(1 + u)


# Each function with its Jacobian, the shape of its value, and its columns.
CHAINS = {
    1: [(compute_loss, compute_loss_gradient, (), {"x": X, "y": Y})],
    2: [
        (compute_features, compute_features_jacobian, 3, {"x": X}),
        (compute_distance, compute_distance_gradient, (), {"z": Z}),
    ],
}
CHAINS[3] = [*CHAINS[2], (compute_root, compute_root_derivative, (), None)]


def build_chain(level_count, domain=None):
    e = sf.Variable(D, domain)
    for value, jacobian, shape, columns in CHAINS[level_count]:
        e = sf.Level(value, jacobian, shape=shape, data=columns and sf.Dataset(columns))(e)
    return sf.Problem(e)


def build_reference_level(value, jacobian, _, columns):
    if columns is None:
        return reference.Level(value, jacobian, ())

    def bind_rows(function):
        return lambda u, rows: function(u, {name: column[rows] for name, column in columns.items()})

    return reference.Level(bind_rows(value), bind_rows(jacobian), len(next(iter(columns.values()))))


def build_single_level(value, jacobian=None, **options):
    return sf.Problem(
        sf.Level(value, jacobian, data=sf.Dataset(x=X, y=Y), **options)(sf.Variable(D))
    )


def build_equivalent_problems(x=X, weighted=False, **options):
    """Return one objective twice: as Python levels nested with formulas, and as a pure formula."""

    def compute_variance(w, centre, batch):
        error = batch["x"] @ w - centre
        return np.mean(error**2), (2 * error @ batch["x"] / len(error), -2 * error.mean())

    data, w = sf.Dataset(x=x, y=Y, **options), sf.Variable(D, sf.Ball(2))
    score = data["x"] @ w
    centre, common_terms = sf.mean(score), sf.mean(sf.softplus(score)) + 0.01 * sf.norm1(w)
    loss_functions = (compute_weighted_loss,) if weighted else (compute_loss, compute_loss_gradient)
    with_levels = sf.Level(compute_root, compute_root_derivative)(
        sf.Level(compute_variance, data=data)(w, centre)
    )
    with_levels += sf.log(1 + sf.Level(*loss_functions, data=data, weighted=weighted)(sf.tanh(w)))
    with_formulas = sf.sqrt(1 + sf.mean((score - centre) ** 2))
    with_formulas += sf.log(1 + sf.mean((data["x"] @ sf.tanh(w) - data["y"]) ** 2))
    return sf.Problem(with_levels + common_terms), sf.Problem(with_formulas + common_terms)


DATA_OPTIONS = {
    "float64": {},
    "float32": {"x": X.astype(np.float32)},
    "sparse": {"x": sparse.csr_array(X * (X > 0))},
    "row weights": {"row_weights": WEIGHTS},
    "weights argument": {"row_weights": WEIGHTS, "weighted": True},
    "uniform weights argument": {"weighted": True},
}


@pytest.mark.parametrize("level_count", CHAINS)
@pytest.mark.parametrize("batch", [1, 17])
def test_every_method_matches_reference(level_count, batch):
    problem = build_chain(level_count, sf.Ball(0.5))
    assert problem.levels == level_count
    for method in [*generate_methods(level_count, batch), sf.SVMR(0.05, 0.2, batch, radius=0.3)]:
        assert_matches_reference(
            problem,
            method,
            [build_reference_level(*level) for level in CHAINS[level_count]],
            sf.Ball(0.5),
        )


@pytest.mark.parametrize("data_name", DATA_OPTIONS)
def test_python_levels_compose_with_formulas(data_name):
    with_levels, with_formulas = build_equivalent_problems(**DATA_OPTIONS[data_name])
    assert with_levels.levels == with_formulas.levels == 3
    for actual, expected in zip(
        *(p.value_and_gradient(X0) for p in (with_levels, with_formulas)), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-12)
    result = assert_matches_reference(with_levels, METHOD, x0=X0)
    assert_allclose(
        result.x, sf.minimize(with_formulas, METHOD, x0=X0, steps=result.steps).x, rtol=1e-9
    )
    optimum = sf.minimize(with_levels, tol=1e-10)
    assert optimum.success
    assert optimum.fun == pytest.approx(sf.minimize(with_formulas, tol=1e-10).fun, rel=1e-9)
    assert sf.check_gradient(with_levels) < 1e-6


def test_matrix_arguments_keep_shape():
    def compute_product(m, batch):
        assert (m.shape, batch["x"].shape[1:], batch["x"].dtype) == ((2, 3), (2, 2), np.float64)
        assert not (m.flags.writeable or batch["x"].flags.writeable)
        rows = batch["x"].mean(0)
        return rows @ m, np.einsum("ik,jl->ijkl", rows, np.eye(3))

    data, m = sf.Dataset(x=X.reshape(ROW_COUNT, 2, 2)), sf.Variable((2, 3))
    means = sf.Level(compute_product, shape=(2, 3), data=data)(m), sf.mean(data["x"] @ m)
    x = np.arange(6.0)
    assert_allclose(*(sf.Problem(sf.sum(sf.exp(e * [1, 2, 3]))).gradient(x) for e in means))


def test_large_dataset_is_evaluated_in_batches_and_solved():
    x, y = sf.datasets.classification(40_000, D)
    batch_sizes = []

    def record_batch_size(w, batch):
        batch_sizes.append(len(batch["y"]))
        return compute_loss(w, batch), compute_loss_gradient(w, batch)

    problem = sf.Problem(sf.Level(record_batch_size, data=sf.Dataset(x=x, y=y))(sf.Variable(D)))
    assert problem.value(X0) == pytest.approx(compute_loss(X0, {"x": x, "y": y}), rel=1e-12)
    assert len(batch_sizes) > 1 and sum(batch_sizes) == len(y)
    assert_allclose(sf.minimize(problem, tol=1e-12).x, np.linalg.lstsq(x, y, None)[0], atol=1e-6)


def test_default_solver_escapes_saddle_and_backtracks_from_nan():
    def compute_saddle(w):
        return (w[0] * w[1] - 1) ** 2, 2 * (w[0] * w[1] - 1) * w[::-1]

    def compute_barrier(u):
        return (50 * u - np.log(u), 50 - 1 / u) if u > 0 else (np.nan, np.nan)

    assert sf.minimize(sf.Problem(sf.Level(compute_saddle)(sf.Variable(2)))).fun < 1e-6
    result = sf.minimize(sf.Problem(sf.Level(compute_barrier)(sf.Variable())), tol=1e-12)
    assert result.success and "returned" not in result.message
    assert result.x == pytest.approx(0.02, rel=1e-5)


@pytest.mark.parametrize("level_count", CHAINS)
def test_stability_matches_brute_force(level_count):
    problem = build_chain(level_count)
    for method, dataset in itertools.product(
        generate_methods(level_count, 6), range(min(level_count, 2))
    ):
        assert_matches_brute_force(
            problem, method, dataset=dataset, rows=[5, 5, 0, 17, 40], steps=12
        )


@pytest.mark.parametrize("data_name", DATA_OPTIONS)
def test_stability_of_mixed_problem_matches_brute_force(data_name):
    assert_matches_brute_force(
        build_equivalent_problems(**DATA_OPTIONS[data_name])[0], METHOD, rows=range(6)
    )


class RegressionPopulation:
    optimal_risk = 1.0

    def __init__(self, has_python_level):
        self.has_python_level = has_python_level

    def sample(self, n, seed):
        rows = np.random.default_rng(seed).normal(size=(n, D + 1))
        data, w = sf.Dataset(x=rows[:, 1:], y=rows[:, 1:] @ X0 + rows[:, 0]), sf.Variable(D)
        if self.has_python_level:
            return sf.Problem(sf.Level(compute_loss, compute_loss_gradient, data=data)(w))
        return sf.Problem(sf.mean((data["x"] @ w - data["y"]) ** 2))

    def risk(self, x):
        return 1 + np.sum((x - X0) ** 2)


def assert_same_summary(actual, expected, rtol):
    for name, estimate in expected.summary().items():
        assert_allclose(actual.summary()[name].value, estimate.value, rtol, 1e-13, err_msg=name)


@pytest.mark.parametrize(
    "study", [sf.convergence, sf.estimator_error, sf.generalization_gap, sf.stability]
)
def test_studies_match_equivalent_formula(study):
    options = {"steps": 12, "repeats": 3, "x0": X0, "over": {"step": [0.01, 0.05]}}
    actual, expected = (
        sf.sweep(study, problem, METHOD, **options) for problem in build_equivalent_problems()
    )
    for pair in zip(actual.results, expected.results, strict=True):
        assert_same_summary(*pair, rtol=1e-9)


def test_excess_risk_matches_equivalent_formula():
    options = {"n": 40, "steps": 20, "repeats": 3}
    results = (
        sf.excess_risk(RegressionPopulation(has_python_level), METHOD, **options)
        for has_python_level in (True, False)
    )
    assert_same_summary(*results, rtol=1e-5)


def test_problem_pickles_resumes_and_runs_on_executor():
    problem, options = build_chain(3), {"steps": 10, "repeats": 2}
    state = sf.minimize(problem, METHOD, steps=5).state
    uninterrupted = sf.minimize(problem, METHOD, steps=10)
    for problem_copy in (pickle.loads(pickle.dumps(problem)), build_chain(3)):
        assert_array_equal(sf.minimize(problem_copy, resume=state, steps=5).x, uninterrupted.x)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        remote = sf.convergence(problem, METHOD, executor=executor, **options)
    assert_array_equal(remote.x[0], uninterrupted.x)


def test_state_of_different_functions_is_rejected():
    state = sf.minimize(
        build_single_level(compute_loss, compute_loss_gradient), METHOD, steps=3
    ).state
    with pytest.raises(ValueError, match="another problem; to start from its point"):
        sf.minimize(
            build_single_level(lambda w, batch: 2 * compute_loss(w, batch), compute_loss_gradient),
            resume=state,
        )


def test_reference_cycle_through_bound_method_is_collected():
    class Model:
        def __init__(self):
            self.problem = build_single_level(self.compute_value, compute_loss_gradient)

        def compute_value(self, w, batch):
            return compute_loss(w, batch)

    model = Model()
    sf.minimize(model.problem, METHOD, steps=3)
    model = weakref.ref(model)
    gc.collect()  # The first pass frees the compiler's graph, and the second its referents.
    gc.collect()
    assert model() is None


def build_failing_problem(failing_call_index, raise_error):
    call_counter = itertools.count()

    def compute_or_fail(w, batch):
        if next(call_counter) == failing_call_index:
            raise_error()
        return compute_loss(w, batch), compute_loss_gradient(w, batch)

    data, w = sf.Dataset(x=X, y=Y), sf.Variable(D)
    objective = sf.log(sf.Level(compute_or_fail, data=data)(w)) + sf.mean(sf.abs(data["x"] @ w - 1))
    return sf.Problem(objective), call_counter


ENTRY_POINTS = {
    "named": lambda problem: sf.minimize(problem, METHOD, steps=6),
    "default": lambda problem: sf.minimize(problem, steps=6),
    "stability": lambda problem: sf.stability(problem, METHOD, rows=2, repeats=1, steps=6),
    "error": lambda problem: sf.estimator_error(problem, METHOD, repeats=1, steps=3),
    "gradient": lambda problem: problem.gradient(X0),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("jit_threshold", [0, 2**62])
def test_exception_at_any_call_propagates_unchanged(entry_point, jit_threshold, monkeypatch):
    def raise_error():
        raise error

    monkeypatch.setattr(sf._core, "JIT_THRESHOLD", jit_threshold)
    problem, call_counter = build_failing_problem(None, raise_error)
    ENTRY_POINTS[entry_point](problem)
    error_types = itertools.cycle([ValueError, ZeroDivisionError, SystemExit, StopIteration])
    for call_index in range(next(call_counter)):
        error = next(error_types)("user error")
        problem, call_counter = build_failing_problem(call_index, raise_error)
        with pytest.raises(type(error)) as exception_info:
            ENTRY_POINTS[entry_point](problem)
        assert exception_info.value is error and exception_info.traceback[-1].name == "raise_error"
        assert next(call_counter) == call_index + 1


@pytest.mark.parametrize("method", [METHOD, None])
def test_keyboard_interrupt_in_level_keeps_resumable_state(method):
    problem, _ = build_failing_problem(25, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(sf.Interrupted) as exception_info:
        sf.minimize(problem, method)
    partial = exception_info.value.result
    resumed = sf.minimize(problem, resume=partial.state, steps=40 - partial.steps)
    uninterrupted = sf.minimize(problem, method, steps=40)
    assert partial.steps < uninterrupted.steps
    assert_allclose(resumed.x, uninterrupted.x, rtol=0, atol=0 if method else 1e-2)


@pytest.mark.parametrize(
    ("return_value", "error_type", "message"),
    [
        (1.0, TypeError, r"'custom' has no `jacobian`.*pair.*returned 1.0"),
        ((1.0, X0, X0), TypeError, "a tuple of 3"),
        ((None, X0), TypeError, "its value as real numbers, but it returned None"),
        ((1j, X0), TypeError, "real numbers"),
        ((1.0, [[1], [1, 2]]), TypeError, "its Jacobian as real numbers"),
        ((1.0, np.ma.masked_less(X0, 0)), TypeError, "real numbers"),
        ((Y, X0), ValueError, r"value of shape \(90,\).*mean over the batch"),
        ((1.0, X), ValueError, r"Jacobian of shape \(90, 4\).*\(4,\).*mean over the batch"),
        ((1.0, 1.0), ValueError, r"Jacobian of shape \(\)"),
    ],
)
def test_invalid_return_value_error_names_cause(return_value, error_type, message):
    with pytest.raises(error_type, match=message):
        sf.minimize(build_single_level(lambda w, batch: return_value, name="custom"), METHOD)


def test_jacobian_accepts_any_array_format_but_not_transpose():
    def compute_gradient(jacobian):
        level = sf.Level(lambda w: A @ w, lambda w: jacobian, shape=3)
        return sf.Problem(sf.sum(level(sf.Variable(D)))).gradient(X0)

    with pytest.raises(ValueError, match=r"shape \(4, 3\), but it must have shape \(3, 4\)"):
        compute_gradient(A.T)
    jacobians = A.tolist(), np.asfortranarray(A), A.astype(">f8"), A[None], sparse.csr_array(A)
    for converted in (*jacobians, A.astype(np.float32)):
        assert_allclose(compute_gradient(converted), A.sum(0), rtol=1e-6)


def test_non_finite_return_value_is_reported_and_not_passed_to_outer_level():
    def compute_inner(w, batch):
        return compute_loss(w, batch) if w[0] > 0 else np.nan, compute_loss_gradient(w, batch)

    def compute_outer(u):
        assert np.isfinite(u)
        return compute_root(u), compute_root_derivative(u)

    w = sf.Variable(D)
    problem = sf.Problem(
        sf.Level(compute_outer)(sf.Level(compute_inner, data=sf.Dataset(x=X, y=Y))(w)) + w[0]
    )
    message = "Level 'compute_inner' returned nan in its value"
    for x0 in (X0, -X0):
        for run in (sf.minimize, sf.convergence, sf.stability):
            with pytest.raises(sf.DivergenceError, match=message):
                run(problem, METHOD, x0=x0)
    for result in (
        sf.minimize(problem, x0=-X0),
        sf.minimize(build_single_level(compute_inner), METHOD, x0=-10 * X0, steps=1),
    ):
        assert not result.success and message in result.message
    with pytest.raises(sf.DivergenceError, match="returned inf in its Jacobian"):
        sf.minimize(build_single_level(compute_loss, lambda w, batch: np.full(D, np.inf)), METHOD)
    problem.value(-X0)
    assert "inner" not in sf.minimize(build_chain(3), steps=0).message


def test_cuda_device_is_rejected():
    for run, method in [(sf.minimize, None), (sf.minimize, METHOD), (sf.stability, METHOD)]:
        with pytest.raises(ValueError, match="Python function cannot run on the GPU"):
            run(build_chain(1), method, device="cuda")
    with pytest.raises(ValueError, match="Python function cannot run on the GPU"):
        sf.sweep(sf.convergence, build_chain(1), METHOD, over={"step": [0.1]}, device="cuda")


def test_invalid_level_arguments_are_rejected():
    data, w = sf.Dataset(x=X), sf.Variable(D)
    for error_type, message, build in [
        (TypeError, "value must be a function", lambda: sf.Level(X)),
        (TypeError, "jacobian must be a function", lambda: sf.Level(compute_loss, data)),
        (TypeError, "must be a Dataset", lambda: sf.Level(compute_loss, data=X)),
        (ValueError, "no rows to weight", lambda: sf.Level(compute_loss, weighted=True)),
        (ValueError, "cannot be empty", lambda: sf.Level(compute_loss, shape=0)),
        (TypeError, "needs an input", lambda: sf.Level(compute_loss)()),
        (
            ValueError,
            "is a per-row expression",
            lambda: sf.Level(compute_loss, data=data)(data["x"] @ w),
        ),
        (ValueError, "the limit is", lambda: sf.Level(compute_loss, shape=10**8)(w)),
        (ValueError, "SVMR", lambda: sf.minimize(build_chain(3), sf.COVER(0.1, 0.1, 4))),
    ]:
        with pytest.raises(error_type, match=message):
            build()


def test_check_gradient_accepts_correct_jacobians():
    def wrap_float32(function):
        def call_in_float32(w, batch):
            return function(
                np.float32(w), {name: np.float32(column) for name, column in batch.items()}
            )

        return call_in_float32

    assert sf.check_gradient(build_chain(3, sf.Simplex())) < 1e-6
    assert (
        sf.check_gradient(
            build_single_level(wrap_float32(compute_loss), wrap_float32(compute_loss_gradient))
        )
        < 1e-3
    )
    logarithm = sf.Level(lambda u: np.log(u) if u > 0 else np.nan, lambda u: 1 / u)
    assert sf.check_gradient(sf.Problem(logarithm(sf.Variable())), 1e-12) < 1e-6


def test_check_gradient_error_names_cause():
    def compute_with_one_wrong_element(w):
        return w @ w, 2 * w * np.where(np.arange(w.size) == 777, 1.5, 1)

    def compute_with_unweighted_gradient(w, batch, weights):
        return compute_weighted_loss(w, batch, weights)[0], compute_loss_gradient(w, batch)

    def compute_sum(w, batch):
        return compute_weighted_loss(w, batch, np.ones(len(batch["y"])))

    for problem, message in [
        (
            build_single_level(
                compute_loss, lambda w, b: compute_loss_gradient(w, b) * [1, 1, 1.01, 1]
            ),
            r"'compute_loss' has .* at \[2\]",
        ),
        (build_single_level(compute_loss, lambda w, b: 0 * w), r"has 0 at \[0\] of its Jacobian"),
        (sf.Problem(sf.Level(compute_with_one_wrong_element)(sf.Variable(1000))), r"at \[777\]"),
        (
            build_single_level(compute_with_unweighted_gradient, weighted=True),
            "differences of its value",
        ),
        (build_single_level(compute_sum), "not a mean over its batch"),
        (build_single_level(lambda w, b: (np.nan, w)), "value that is not finite"),
        (build_equivalent_problems()[1], "no Level"),
    ]:
        with pytest.raises(ValueError, match=message):
            sf.check_gradient(problem)


def test_stored_batch_is_read_only_and_outlives_problem():
    batches = []

    def evaluate_loss(w, batch):
        batches.append(batch["y"])
        return np.mean((w - batch["y"]) ** 2), 2 * np.mean(w - batch["y"])

    level = sf.Level(evaluate_loss, data=sf.Dataset(y=np.arange(50_000.0)))
    sf.Problem(level(sf.Variable())).value(0.0)
    del level
    gc.collect()
    assert np.concatenate(batches).tolist() == list(range(50_000))
    assert not batches[0].flags.writeable
