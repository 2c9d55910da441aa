"""Small inputs that break an unguarded recursion, with analytically known results."""

import pickle

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from storm_fast import _core, datasets, problems

from tests.support.arrays import copy_read_only, copy_unaligned


@pytest.fixture(params=["interpreted", "compiled"])
def execution_mode(request, monkeypatch):
    monkeypatch.setattr(_core, "JIT_THRESHOLD", 0 if request.param == "compiled" else 2**62)


pytestmark = pytest.mark.usefixtures("execution_mode")


def build_column(values):
    return sf.Dataset(a=values)["a"]


@pytest.mark.parametrize(
    ("outer", "gradients"),
    [
        (sf.sqrt, (2**0.5, 2)),
        (sf.log, (2, 4)),
        (lambda u: u**0.25, (2**-0.75, 1)),
        (lambda u: -1 / u, (1, 4)),
        (lambda u: -(u**-2), (1, 8)),
        (lambda u: sf.log1p(2 * u), (8 / 5, 8 / 3)),
    ],
)
def test_estimate_outside_function_domain_is_reset(outer, gradients):
    # u starts at 2, and the update would give -0.8 at x = 0.5. That batch has u = 1 and v = 4.
    problem = sf.Problem(outer(sf.mean((build_column([0, 2]) * sf.Variable()) ** 2)))
    method = sf.SVMR([0.5 / gradients[0], 0.01], 0.1, 1)
    result = sf.minimize(problem, method, x0=[1], indices=[[[0, 1], [1], [1]]])
    assert_allclose(result.x, [0.5 - 0.01 * gradients[1]])
    assert result.guards.resets == 1


@pytest.mark.parametrize("outer", [sf.sqrt, sf.log])
def test_root_mean_square_fits_stay_finite(outer):
    features, targets = datasets.regression(200, 3, noise=0.3)
    data, w = sf.Dataset(x=features, y=targets), sf.Variable(3)
    problem = sf.Problem(outer(sf.mean((data["x"] @ w - data["y"]) ** 2)))
    optimal_x = np.linalg.lstsq(features, targets, rcond=None)[0]
    method = sf.SVMR(0.01, 0.01, 1, 4)
    runs = [sf.minimize(problem, method, steps=5000, seed=s, output="average") for s in range(10)]
    assert all(run.success for run in runs)
    assert sum(run.guards.resets for run in runs) > 0
    assert np.median([np.linalg.norm(run.x - optimal_x) for run in runs]) < 0.1


def test_sqrt_derivative_at_zero_is_zero():
    problem = problems.mean_semideviation(datasets.returns(50, 3))
    for seed in range(8):
        assert sf.minimize(problem, sf.SVMR(0.01, 0.1, 1), steps=200, seed=seed).success
    riskless = problems.mean_deviation([[1.0, 0], [1, 4]])
    assert_allclose(riskless.gradient([1, 0]), [-1, -2])


@pytest.mark.parametrize(("z", "expected"), [([1, 2], 1.9993069), ([-1, -2], -1.0006931)])
def test_log_mean_exp_does_not_overflow(z, expected):
    problem = sf.Problem(0.001 * sf.log(sf.mean(sf.exp(build_column(z) * sf.Variable() / 0.001))))
    assert_allclose(problem.value([1]), expected, atol=1e-7)
    assert_allclose(problem.gradient([1]), [max(z)])


def test_mean_of_exponentials_is_rescaled_up_and_down():
    b = build_column([*np.linspace(0, 1, 19), 3])
    problem = sf.Problem(0.001 * sf.log(sf.mean(sf.exp((sf.Variable() - b) ** 2 / 2 / 0.001))))
    result = sf.minimize(problem, sf.SVMR(1e-5, 0.1, 32), x0=[0], steps=110_000)
    assert_allclose(result.x, [1.5], atol=0.01)
    assert result.guards.rescales > 0


@pytest.mark.parametrize(
    "method",
    [
        sf.SVMR(0.05, 0.1, 4),
        sf.SVMR(0.05, 0.1, 4, radius=0.5),
        sf.COVER(0.05, 0.1, 1),
        sf.SARAHC(0.05, 2, 5),
        sf.SARAHC(0.05, 2, 5, (9, 9, 1)),
        sf.NASA(0.05, 0.5, 2),
    ],
)
@pytest.mark.parametrize("offset", [2000, -2000, 230])
def test_result_is_invariant_to_rescaling(method, offset):
    z = (sf.Variable() - build_column(np.linspace(0, 1, 9))) ** 2
    unshifted, shifted = (
        sf.minimize(sf.Problem(sf.log(sf.mean(sf.exp(e)))), method, x0=[1.5], steps=30)
        for e in (z, z + offset)
    )
    assert_allclose([*shifted.x, shifted.fun - offset], [*unshifted.x, unshifted.fun], rtol=1e-9)
    assert shifted.guards.rescales > unshifted.guards.rescales == 0


def test_groups_are_rescaled_independently():
    z, groups = np.array([900.0, 901, -900, -902]), [5, 5, 7, 7]
    data = sf.Dataset(z=z, group=groups)
    terms = sf.mean(sf.exp(data["z"] * sf.Variable()), by=data["group"])
    expected = special.logsumexp(z.reshape(2, 2), axis=1, b=0.5)
    assert_allclose(sf.Problem(sf.log(terms) @ [1, 2]).value([1]), expected @ [1, 2])


def test_jacobian_clipping_is_off_by_default():
    problem = sf.Problem(sf.mean((sf.Variable() - build_column([0] * 9 + [10])) ** 2) / 2)
    unclipped, clipped = (
        sf.minimize(problem, sf.STORM(0.01, 0.1, 1, None, radius), steps=200_000, output="average")
        for radius in (None, 1)
    )
    assert_allclose(unclipped.x, [1], atol=0.03)
    assert unclipped.radius_share == 0 < clipped.radius_share < 0.1
    assert clipped.x[0] < 0.97
    assert f"{clipped.radius_share:.1%}" in clipped.message


def test_float32_rows_are_tracked_in_float64():
    # The box fixes x, so the gradient estimate is a moving average of the column.
    data = sf.Dataset(a=np.array([1000, 1001], np.float32))
    problem = sf.Problem(sf.mean(data["a"] * sf.Variable(domain=sf.Box(0, 0))))
    row_indices = np.zeros((10_000_001, 1), np.int8)
    row_indices[0] = 1
    result = sf.minimize(problem, sf.STORM(1, 1e-6, 1), indices=[row_indices])
    assert_allclose(result.history.gradient_norm[-1], 1000 + (1 - 1e-6) ** 1e7, rtol=1e-10)


def test_levels_on_one_dataset_sample_independently():
    a = build_column([0, 2])
    y = sf.mean(a * sf.Variable())
    problem = sf.Problem(sf.mean(a * y**2 / 2 - y))
    result = sf.minimize(problem, sf.SVMR(0.002, 0.1, 1), x0=[1], steps=400_000, output="average")
    assert_allclose(result.x, [0.95], atol=0.01)


def test_estimator_error_is_constant_with_zero_beta():
    b = np.random.default_rng(0).standard_normal(20)
    problem = sf.Problem(sf.mean((sf.Variable() - build_column(b)) ** 2) / 2)
    iterates = [1.0]
    sf.minimize(
        problem,
        sf.STORM(0.1, 0, 1),
        x0=iterates,
        steps=30,
        callback=lambda iterate: iterates.extend(iterate.x),
    )
    errors = -np.diff(iterates) / 0.1 - (np.array(iterates[:-1]) - b.mean())
    assert_allclose(errors, errors[0])
    assert abs(errors[0]) > 1e-3


def build_expanding_chain():
    h = sf.Variable()
    for noise in np.random.default_rng(0).standard_normal((29, 10)):
        h = sf.mean(1.1 * h + build_column(noise))
    return sf.Problem(sf.mean((1.1 * h - build_column([0, 1])) ** 2))


@pytest.mark.parametrize(
    ("build_problem", "step"),
    [
        (lambda: problems.least_squares(*datasets.regression(50, 3)), 100),
        (lambda: problems.mean_variance(datasets.returns(50, 3), domain=None), 1e3),
        (lambda: sf.Problem(sf.mean(sf.exp((sf.Variable() - build_column([1, 2])) ** 2))), 1),
        (build_expanding_chain, 0.01),
    ],
)
def test_divergence_error_has_step_level_and_last_finite_result(build_problem, step):
    problem, method = build_problem(), sf.SVMR(step, 0.1, 4)
    with pytest.raises(sf.DivergenceError) as exception_info:
        sf.minimize(problem, method, steps=5000)
    error = pickle.loads(pickle.dumps(exception_info.value))
    assert f"step {error.step}, level {error.level}" in str(error)
    assert 1 <= error.level <= problem.levels
    assert not error.result.success
    assert_array_equal(error.result.x, sf.minimize(problem, method, steps=error.step - 1).x)


def test_undefined_start_is_perturbed_unless_explicit():
    problem = sf.Problem(sf.mean(build_column([1, 3]) * (x := sf.Variable()) - sf.log(x)))
    assert_allclose(sf.minimize(problem, sf.STORM(1e-3, 0.01, 8), steps=9000).x, [0.5], atol=0.05)
    with pytest.raises(sf.DivergenceError, match="x0"):
        sf.minimize(problem, sf.STORM(0.01, 0.1, 1), x0=[-1])


def build_non_canonical_coo(array):
    rows, columns = np.tile(np.nonzero(array), 2)[:, ::-1]
    return sparse.coo_array((array[rows, columns] / 2, (rows, columns)), shape=array.shape)


@pytest.mark.parametrize(
    "convert_array",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        copy_unaligned,
        copy_read_only,
        build_non_canonical_coo,
        np.ma.array,
        lambda a: np.repeat(a, 2, axis=1)[::-1, ::2][::-1],
        *[
            lambda a, dtype=dtype: a.astype(dtype)
            for dtype in (bool, "u1", "i8", "f2", ">f8", ">f4")
        ],
    ],
)
def test_input_format_does_not_affect_result(convert_array):
    rng = np.random.default_rng(0)
    features, targets = rng.integers(0, 2, (30, 4)) * 1.0, rng.integers(0, 2, (30, 1)) * 1.0
    expected, actual = (
        sf.minimize(problems.tilted(*data), sf.SVMR(0.1, 0.1, 3), steps=20)
        for data in ((features, targets[:, 0]), (convert_array(features), convert_array(targets)))
    )
    assert_allclose([*actual.x, actual.fun], [*expected.x, expected.fun], rtol=1e-12)


@pytest.mark.parametrize("missing_value", [np.nan, np.inf, np.ma.masked])
def test_missing_value_is_rejected_under_maximum(missing_value):
    values = np.ma.array([1.0, 2, 3])
    values[1] = missing_value
    with pytest.raises(ValueError, match=r"'a'.* row 1"):
        sf.Problem(sf.mean(sf.maximum(build_column(values) * sf.Variable(), 0)))
