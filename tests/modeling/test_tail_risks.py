"""`cvar` and `evar`, against sorting, one-dimensional search and SciPy's solvers."""

import copy
import pickle

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize_scalar
from storm_fast.schedules import PowerDecay

from tests.support.stability import assert_matches_brute_force
from tests.support.tail_risks import compute_cvar, compute_evar, solve_min_cvar, solve_min_evar

REFERENCES = {sf.cvar: compute_cvar, sf.evar: compute_evar}
SOLVERS = {sf.cvar: solve_min_cvar, sf.evar: solve_min_evar}
SVMR = sf.SVMR(0.3, 0.1, 64)
each_risk = pytest.mark.parametrize("risk", REFERENCES, ids=lambda risk: risk.__name__)


def make_returns(case="plain", seed=0):
    rng = np.random.default_rng(seed)
    returns = 0.01 * (rng.standard_t(5, (400, 8)) + rng.normal(size=(400, 1)) + 0.1)
    if case == "volatilities":
        returns[:, :3] /= 100
    elif case == "riskless":
        returns[:, 0] = 1e-4
    elif case == "ties":
        returns = returns[rng.integers(30, size=400)].round(2)
    return returns * {"tiny": 1e-6, "huge": 1e8}.get(case, 1)


def build_portfolio(risk, returns, confidence=0.9, row_weights=None):
    data = sf.Dataset(r=returns, row_weights=row_weights)
    weights = sf.Variable(returns.shape[1], sf.Simplex(), name="weights")
    return sf.Problem(risk(-data["r"] @ weights, confidence))


def compute_finite_differences(function, x, step=1e-7):
    return [(function(x + h) - function(x - h)) / (2 * step) for h in step * np.eye(x.size)]


@each_risk
@pytest.mark.parametrize("case", ["plain", "volatilities", "ties", "tiny", "huge"])
@pytest.mark.parametrize("confidence", [0, 1e-3, 0.5, 0.95, 0.9513, 0.999])
def test_value_is_exact_at_any_point(risk, case, confidence):
    returns, rng = make_returns(case), np.random.default_rng(1)
    for row_weights in (None, rng.integers(0, 4, 400) * rng.exponential(size=400)):
        problem = build_portfolio(risk, returns, confidence, row_weights)
        for x in (rng.normal(size=8), np.eye(8)[0], np.zeros(8)):
            losses = -returns @ x
            if confidence:
                expected = REFERENCES[risk](losses, confidence, row_weights)
            else:
                expected = np.average(losses, weights=row_weights)
            assert problem.value(x) == pytest.approx(expected, 1e-9, 1e-100)


@each_risk
@pytest.mark.parametrize("case", ["plain", "ties"])
@pytest.mark.parametrize("confidence", [0.9, 0.9513, 0.999])
def test_gradient_matches_finite_differences(risk, case, confidence):
    returns, x = make_returns(case), np.random.default_rng(2).normal(size=8)
    expected = compute_finite_differences(lambda x: REFERENCES[risk](-returns @ x, confidence), x)
    assert_allclose(build_portfolio(risk, returns, confidence).gradient(x), expected, atol=1e-7)


@each_risk
@pytest.mark.parametrize(
    ("case", "confidence", "seed"),
    [
        *((case, 0.95, 0) for case in ("plain", "volatilities", "riskless", "tiny", "huge")),
        *(("ties", 0.95, seed) for seed in (3, 10, 13)),
        ("plain", 0.99, 0),
        ("plain", 0.999, 0),
        ("volatilities", 0.999, 3),
    ],
)
def test_default_solver_finds_minimum(risk, case, confidence, seed):
    returns, compute_risk = make_returns(case, seed), REFERENCES[risk]
    result = sf.minimize(build_portfolio(risk, returns, confidence))
    assert result.success, result.message
    assert result.fun == pytest.approx(compute_risk(-returns @ result.x, confidence), 1e-9)
    expected = compute_risk(-returns @ SOLVERS[risk](returns, confidence), confidence)
    assert result.fun == pytest.approx(expected, 1e-6, 0)


@each_risk
@pytest.mark.parametrize("is_sparse", [False, True])
def test_nonlinear_loss_from_tied_start(risk, is_sparse):
    features, labels = sf.datasets.classification(500, 1, separation=6)
    margins = features * (2.0 * labels[:, None] - 1)
    data = sf.Dataset(m=sparse.csr_array(np.c_[margins, 0 * margins]) if is_sparse else margins)
    w = sf.Variable(1 + is_sparse)
    result = sf.minimize(sf.Problem(risk(sf.softplus(-data["m"] @ w), 0.2) + 0.01 * sf.norm1(w)))
    expected = minimize_scalar(
        lambda w: REFERENCES[risk](np.logaddexp(0, -margins[:, 0] * w), 0.2) + 0.01 * abs(w),
        bounds=(-20, 20),
        options={"xatol": 1e-9},
    )
    assert result.success
    assert result.fun == pytest.approx(expected.fun, 1e-6)


def test_nested_and_vector_risks():
    returns, other = make_returns(), make_returns(seed=1)
    w = sf.Variable(8, sf.Simplex())
    loss, other_loss = (-sf.Dataset(r=r)["r"] @ w for r in (returns, other))
    inner = sf.cvar(sf.stack([loss - sf.mean(loss), 2 * loss]), 0.8)
    problem = sf.Problem(sf.evar(sf.maximum(other_loss, inner[0]), 0.7) + inner.max())

    def compute_objective(x):
        a, b = -returns @ x, -other @ x
        first, second = compute_cvar(a - a.mean(), 0.8), compute_cvar(2 * a, 0.8)
        return compute_evar(np.maximum(b, first), 0.7) + max(first, second)

    x = np.random.default_rng(0).dirichlet(np.ones(8))
    value, gradient = problem.value_and_gradient(x)
    assert value == pytest.approx(compute_objective(x), 1e-9)
    assert_allclose(gradient, compute_finite_differences(compute_objective, x), atol=1e-7)
    result = sf.minimize(problem)
    assert result.success
    for mixture in (result.x + 0.01 * (vertex - result.x) for vertex in np.eye(8)):
        assert result.fun <= compute_objective(mixture) * (1 + 1e-6)


@each_risk
def test_objective_must_be_nondecreasing(risk):
    w, free, data = sf.Variable(8, sf.Simplex()), sf.Variable(), sf.Dataset(r=make_returns())
    gain = data["r"] @ w
    r = risk(-gain)
    for objective in (
        -(sf.mean(gain) - 2 * r),
        sf.maximum(r - 0.01, 0) ** 2 + sf.softplus(r) + sf.sigmoid(r),
        sf.logsumexp(sf.stack([r, free])) + np.logaddexp(r, free),
        r * sf.exp(free) + r * w[0] + r / (1 + free**2),
        -1 / sf.exp(r) + sf.mean((data["r"][0] > 0) * r),
    ):
        assert np.isfinite(sf.minimize(sf.Problem(objective), steps=0).fun)
    for objective in (-r, r**2, abs(r), r * free, r / sf.mean(gain), 1 / r, sf.mean(gain * r)):
        with pytest.raises(ValueError, match=f"nondecreasing in `{risk.__name__}`"):
            sf.Problem(objective)


@each_risk
def test_invalid_arguments(risk):
    w = sf.Variable(8)
    with pytest.raises(ValueError, match="rows of one dataset"):
        risk(w)
    for confidence in (1, -0.1, 95, np.nan):
        with pytest.raises(ValueError, match="confidence"):
            risk(sf.Dataset(r=make_returns())["r"] @ w, confidence)


@each_risk
@pytest.mark.parametrize("unit", [1e-4, 1, 1e6])
def test_named_methods_converge_in_any_unit(risk, unit):
    returns = sf.datasets.returns(2000, 6)
    problem = build_portfolio(risk, unit * returns)
    optimum, start = sf.minimize(problem).fun, problem.value(np.full(6, 1 / 6))
    step = PowerDecay(0.01 / unit, 1, 300)
    for method in (sf.SVMR(step, 0.1, 256), sf.SCSC(step, 0.1, 256)):
        result = sf.minimize(problem, method, steps=2000)
        assert result.success
        assert result.fun == pytest.approx(REFERENCES[risk](-unit * returns @ result.x, 0.9), 1e-9)
        assert result.fun - optimum < 0.03 * (start - optimum)


@each_risk
@pytest.mark.parametrize("method", [None, SVMR], ids=["solver", "svmr"])
def test_auxiliary_variable_is_hidden_and_checkpointed(risk, method, tmp_path):
    problem, x0, sizes = build_portfolio(risk, make_returns()), np.eye(8)[1], set()
    assert (problem.size, len(problem.variables)) == (8, 1)
    paused = sf.minimize(problem, method, x0=x0, steps=2, callback=lambda i: sizes.add(i.x.size))
    assert sizes == {8}
    assert paused.fun == problem.value(paused.x)
    paused.state.save(tmp_path / "state")
    state = sf.State.load(tmp_path / "state")
    assert_array_equal(state.x, paused["weights"])
    expected = sf.minimize(problem, method, x0=x0, steps=52)
    rebuilt = build_portfolio(risk, make_returns())
    for target in (rebuilt, copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))):
        assert_array_equal(sf.minimize(target, resume=state, steps=50).x, expected.x)


@each_risk
def test_with_data_recomputes_risk(risk):
    problem, other = build_portfolio(risk, make_returns()), make_returns("ties")[:7]
    x = np.full(8, 1 / 8)
    problem.value(x)
    replaced = problem.with_data({problem.datasets[0]: sf.Dataset(r=other)})
    assert replaced.value(x) == pytest.approx(REFERENCES[risk](-other @ x, 0.9), 1e-9)


@each_risk
def test_reference_matches_engine(risk):
    problem, method = build_portfolio(risk, make_returns()), sf.SVMR(0.1, 0.5, 128)
    actual, expected = (m.minimize(problem, method, steps=20) for m in (sf, sf.reference))
    assert_allclose(actual.x, expected.x, rtol=1e-9)
    assert actual.fun == pytest.approx(expected.fun, 1e-9)


@each_risk
def test_studies_report_exact_values(risk):
    returns, test = make_returns(), make_returns(seed=1)
    problem, options = build_portfolio(risk, returns), {"steps": 20, "x0": np.eye(8)[0]}
    study = sf.generalization_gap(problem, SVMR, test=sf.Dataset(r=test), repeats=2, **options)
    assert_array_equal(study.x[1], sf.minimize(problem, SVMR, seed=1, **options).x)
    for values, rows in ((study.train, returns), (study.test, test)):
        assert values[1, -1] == pytest.approx(REFERENCES[risk](-rows @ study.x[1], 0.9), 1e-9)
    assert np.isfinite(sf.estimator_error(problem, SVMR, repeats=2, **options).jacobian.value).all()


@each_risk
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_stability_distances_equal_those_of_minimize(risk, convert):
    returns = 100 * make_returns()[:90]
    problem = build_portfolio(risk, convert(returns))
    assert_matches_brute_force(problem, sf.SVMR(0.01, 0.2, 16), output="average")
    data = sf.Dataset(r=convert(returns), g=np.arange(90) % 3, row_weights=np.arange(90) % 4 + 1)
    loss = -data["r"] @ sf.Variable(8, sf.Simplex())
    grouped = sf.Problem(risk(loss - sf.mean(loss, by=data["g"])[data["g"]], 0.8))
    assert_matches_brute_force(grouped, sf.SVMR(0.01, 0.2, 64))


@each_risk
def test_problem_built_on_placeholder_rows(risk):
    placeholder, z = sf.Dataset(z=[0.0]), np.random.default_rng(0).uniform(0, 3, 500)
    template = sf.Problem(risk((sf.Variable() - placeholder["z"]) ** 2 / 2, 0.5))
    problem = template.with_data({placeholder: sf.Dataset(z=z)})
    result = sf.minimize(problem, sf.SVMR(PowerDecay(0.03, 1, 300), 0.1, 256), steps=2000)
    assert result.fun == pytest.approx(sf.minimize(problem).fun, 0.02)


def test_predefined_cvar_is_exact_by_default():
    returns = make_returns("volatilities")
    result = sf.minimize(sf.problems.smoothed_cvar(returns))
    assert result.fun == pytest.approx(
        compute_cvar(-returns @ solve_min_cvar(returns, 0.95), 0.95), 1e-6
    )
    assert result["threshold"] == pytest.approx(
        np.quantile(-returns @ result["weights"], 0.95), 0.05
    )


@each_risk
def test_gpu_matches_cpu(risk, cupy):
    returns = make_returns()[:60]
    problem, gpu_problem = (build_portfolio(risk, r) for r in (returns, cupy.asarray(returns)))
    actual, expected = (sf.minimize(p, SVMR, steps=5) for p in (gpu_problem, problem))
    assert_allclose(actual.x, expected.x, rtol=1e-8)
    assert actual.fun == pytest.approx(expected.fun, 1e-8)
    if risk is sf.evar:
        options = {"steps": 4, "rows": 3, "repeats": 1}
        actual, expected = (sf.stability(p, SVMR, **options) for p in (gpu_problem, problem))
        assert_allclose(actual.paths, expected.paths, rtol=1e-7)
