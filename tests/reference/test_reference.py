"""The NumPy reference against closed forms and SciPy."""

from pathlib import Path

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from storm_fast.reference import Level, minimize, sampling
from storm_fast.reference.projections import apply_prox
from storm_fast.reference.recursions import generate_iterates
from storm_fast.schedules import Adaptive, PowerDecay


def build_distance_level(b):
    """Build the level mean((x − b)²) / 2."""
    b = np.asarray(b, float)
    return Level(
        lambda x, i: [np.mean((x - b[i]) ** 2) / 2],
        lambda x, i: [x - b[i].mean()],
        len(b),
    )


def build_scaling_level(a):
    a = np.asarray(a, float)
    return Level(lambda x, i: a[i].mean() * x, lambda x, i: [[a[i].mean()]], len(a))


def build_semideviation_levels(r):
    n, d = r.shape

    def compute_shortfall(u, i):
        return np.maximum(u[d] - r[i] @ u[:d], 0)

    def compute_square_jacobian(u, i):
        return [2 * compute_shortfall(u, i) @ np.c_[-r[i], np.ones(len(i))] / len(i)]

    return [
        Level(lambda w, i: [np.mean(r[i] @ w)], lambda w, i: [r[i].mean(0)], n, passes=d),
        Level(
            lambda u, i: [np.mean(compute_shortfall(u, i) ** 2)],
            compute_square_jacobian,
            n,
            passes=d + 1,
        ),
        Level(lambda u: [u[-1] ** 0.5 - u[d]], lambda u: [[0] * d + [-1, 0.5 / u[-1] ** 0.5]], ()),
    ]


def compute_trajectory(levels, method, x0, steps, **options):
    run = generate_iterates(levels, method, np.array(x0, float), **options)
    return np.array([next(run).x for _ in range(steps)]).squeeze()


HALF_SQUARE = Level(lambda u: u**2 / 2, lambda u: [u], ())
PARABOLA = [build_distance_level([0.0])]  # Every batch gives the exact gradient x.


def test_storm_matches_closed_form():
    # v0 = 1, x1 = 0.5, v1 = -1.5 + 0.75 * (1 + 1) = 0, x2 = 0.5, v2 = -3.5 + 0.75 * 3.5.
    xs = compute_trajectory(
        [build_distance_level([0, 2, 4])],
        sf.STORM(0.5, 0.25, 1),
        [1],
        3,
        indices=[[[0], [1], [2], [0]]],
    )
    assert_allclose(xs, [0.5, 0.5, 0.9375])


def test_estimator_error_is_constant_when_beta_is_zero():
    b = np.random.default_rng(0).standard_normal(20)
    run = generate_iterates([build_distance_level(b)], sf.STORM(0.1, 0.0, 2), np.ones(1))
    errors = [point.estimates[0].v.item() - point.x.item() for point in (next(run) for _ in b)]
    assert_allclose(errors, errors[0])


def test_cover_and_svmr_differ_in_outer_level():
    # Both start at u = 1, v = 1, outer derivative 1, so x1 = 0.5. Then
    # u = 1.5 + (1 - 3) / 2 = 0.5 and v = 3 + (1 - 3) / 2 = 2. COVER's outer derivative is 0.5 - 2,
    # and SVMR adds (1 - (1 - 2)) / 2.
    levels, indices = (
        [build_scaling_level([1, 3]), build_distance_level([0, 2])],
        [[[0], [1], [0]]] * 2,
    )
    assert_allclose(
        compute_trajectory(levels, sf.COVER(0.5, 0.5, 1), [1], 2, indices=indices), [0.5, 2]
    )
    assert_allclose(
        compute_trajectory(levels, sf.SVMR(0.5, 0.5, 1), [1], 2, indices=indices), [0.5, 1]
    )


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        # All start at u = v = 1 and move to 0.5. That batch has value 1.5 and Jacobian 3.
        (sf.SGD(0.5, 1), 0.5 - 0.5 * 3 * (1.5 - 2)),
        (sf.SCGD(0.5, 0.5, 1), 0.5 - 0.5 * 3 * (1.25 - 2)),
        (sf.SCSC(0.5, 0.5, 1), 0.5 - 0.5 * 3 * (0.5 - 2)),
        (sf.NASA(1, 0.5, 1), 0.5 - 0.5 * (1 + 3 * (1.25 - 2)) / 2),
        # u = 1 + 1.5 - 3 and v = 1, so F = 1 + (u - 2) - (1 - 2).
        (sf.SARAHC(0.5, 1, period=9, refresh=1), 0.5 - 0.5 * (1 - 2.5 + 1)),
    ],
)
def test_baseline_methods_match_closed_form(method, expected):
    levels, indices = (
        [build_scaling_level([1, 3]), build_distance_level([0, 2])],
        [[[0], [1], [0]]] * 2,
    )
    assert_allclose(compute_trajectory(levels, method, [1], 2, indices=indices), [0.5, expected])


def test_sarahc_with_period_one_equals_gradient_descent():
    levels = [build_scaling_level([1, 3]), build_distance_level([0, 2])]  # The gradient is 4x - 2.
    assert_allclose(
        compute_trajectory(levels, sf.SARAHC(0.1, 1, 1), [1], 3), 0.5 + 0.5 * 0.6 ** np.arange(1, 4)
    )


@pytest.mark.parametrize(("method", "expected"), [(sf.SVMR, 0.6), (sf.COVER, 0.0)])
def test_radius_bounds_every_tracked_level(method, expected):
    # Both Jacobians are 5 at x = 1.
    run = minimize(
        [build_scaling_level([5]), HALF_SQUARE], method(0.1, 0.5, 1, radius=2), x0=[1], steps=1
    )
    assert_allclose(run.x, [expected], atol=1e-15)


def test_radius_does_not_clip_pass_through_values():
    inner = Level(lambda x: 0 * x, lambda x: [[0]], (), passes=1)
    outer = Level(lambda u: [0.1 * u[0]], lambda u: [[0.1, 0]], ())
    assert_allclose(
        compute_trajectory([inner, outer], sf.SVMR(1, 0.5, 1, radius=0.5), [0], 2), [-0.1, -0.2]
    )


def test_levels_sharing_dataset_sample_independently():
    a = np.array([0.0, 2.0])
    outer = Level(lambda y, i: a[i].mean() * y**2 / 2 - y, lambda y, i: [a[i].mean() * y - 1], 2)
    method = sf.SVMR(0.02, 0.1, 1, init_batch=64)
    run = minimize([build_scaling_level(a), outer], method, x0=[1], steps=10_000, output="average")
    assert_allclose(run.x, [0.95], atol=0.06)  # One batch for both levels would give 0.5.


def test_semideviation_portfolio_matches_scipy():
    r = np.random.default_rng(0).normal([0.1, 0.2, 0.3, -0.5], [1, 1.5, 2, 1], (300, 4))

    def compute_objective(w):
        return np.mean(np.minimum(r @ w - np.mean(r @ w), 0) ** 2) ** 0.5 - np.mean(r @ w)

    x0, simplex = np.full(4, 0.25), optimize.LinearConstraint(np.ones(4), 1, 1)
    scipy_result = optimize.minimize(
        compute_objective, x0, bounds=[(0, 1)] * 4, constraints=simplex, tol=1e-12
    )
    method = sf.SVMR(PowerDecay(0.05, 1, 50), PowerDecay(0.2, 1, 50), 256)
    run = minimize(build_semideviation_levels(r), method, x0=x0, steps=1000, domain=sf.Simplex())
    assert_allclose(run.fun, compute_objective(run.x), rtol=1e-12)
    assert_allclose(run.fun, scipy_result.fun, rtol=1e-3)


@pytest.mark.parametrize(
    ("step", "etas"),
    [([0.1, 0.5, 0.2], [0.1, 0.5, 0.2]), (PowerDecay(0.6, 1, 2), [0.6, 0.4, 0.3])],
)
def test_step_schedules(step, etas):
    assert_allclose(
        compute_trajectory(PARABOLA, sf.STORM(step, 0.3, 1), [1], 3), np.cumprod(1 - np.array(etas))
    )


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"batch": 2, "init_batch": 7}, [7, 2, 2, 2]),
        ({"batch": [3, 1, 2]}, [3, 3, 1, 2]),
        ({"batch": PowerDecay(1.5, -1)}, [2, 2, 3, 5]),
    ],
)
def test_batch_schedules(settings, sizes):
    batch_size_level = Level(lambda x, i: [len(i)], lambda x, i: [[len(i)]], 5)
    xs = compute_trajectory([batch_size_level], sf.STORM([1] * 3, 1, **settings), [0], 3)
    assert_allclose(xs, -np.cumsum(sizes[:3]))


def test_adaptive_schedule_matches_closed_form():
    # g0 = 1, so eta = 1 / 8^(1/3), x1 = 0.5 and beta = 0.25. Then g1 = -1.5 and v1 = 0.
    adaptive = Adaptive(k=1, w=7, c=1)
    indices = [[[0], [1], [2], [0]]]
    xs = compute_trajectory(
        [build_distance_level([0, 2, 4])], sf.STORM(adaptive, adaptive, 1), [1], 3, indices=indices
    )
    beta, eta = (8 + 1.5**2) ** (-2 / 3), (8 + 1.5**2 + 3.5**2) ** (-1 / 3)
    assert_allclose(xs, [0.5, 0.5, 0.5 + eta * beta * 3.5])


def test_output_modes_match_closed_form():
    xs, method = 0.8 ** np.arange(1, 7), sf.STORM(0.2, 0.5, 1)
    weights = (1 - 3 * 0.2 / 2) ** np.arange(5, -1, -1)
    for options, expected in [
        ({}, xs[-1]),
        ({"output": "average"}, xs.mean()),
        ({"output": "weighted", "mu": 3}, np.average(xs, weights=weights)),
    ]:
        run = minimize(PARABOLA, method, x0=[1], steps=6, **options)
        assert_allclose([*run.x, run.fun], [expected, expected**2 / 2])


def test_uniform_output_is_uniformly_distributed():
    method = sf.STORM(0.5, 0.5, 1)
    runs = (
        minimize(PARABOLA, method, x0=[1], steps=4, seed=s, output="uniform") for s in range(400)
    )
    values, counts = np.unique([run.x for run in runs], return_counts=True)
    assert_allclose(values, [1 / 16, 1 / 8, 1 / 4, 1 / 2])
    assert stats.chisquare(counts).pvalue > 1e-3


def test_exact_value_applies_row_weights_per_stream():
    a, b, weights = np.array([1e30, 1, 2, 5]), np.array([3.0, 4, 8]), [0, 1, 3, 1]
    rows = sf.Dataset(a=a, row_weights=weights), 3
    level = Level(lambda x, i, j: x * a[i].mean() + b[j].mean(), lambda x, i, j: [[0]], rows)
    assert_allclose(minimize([level], sf.STORM(1, 1, 1), x0=[2], steps=0).fun, 2 * 12 / 5 + 5)


def test_sampling_matches_fixture_vectors():
    weighted = sf.Dataset(a=np.zeros(7), row_weights=[0, 1, 0, 3, 1, 3, 0])
    vectors = np.loadtxt(
        Path(__file__).parents[1] / "fixtures/sampling_vectors.txt", np.uint64
    ).tolist()
    assert vectors
    for seed, stream, step, slot, expected_bits, n, row, weighted_row in vectors:
        bits = sampling.generate_bits(seed, stream, step, slot + 1)[slot:]
        actual = [
            bits.item(),
            sampling.to_row_indices(bits, n).item(),
            sampling.to_row_indices(bits, weighted).item(),
        ]
        assert actual == [expected_bits, row, weighted_row]


@pytest.mark.parametrize("n", [1, 7, 2**32 - 1, 2**32 + 5, 2**62 + 12345])
def test_uniform_row_index_is_high_half_of_product(n):
    bits = np.append(sampling.generate_bits(1, 2, 3, 200), np.array([0, 2**64 - 1], np.uint64))
    assert_array_equal(sampling.to_row_indices(bits, n), [int(value) * n >> 64 for value in bits])


def test_row_frequencies_match_weights():
    data = sf.Dataset(a=np.zeros(5), row_weights=[0, 1, 0, 3, 0])
    counts = np.bincount(
        sampling.to_row_indices(sampling.generate_bits(0, 0, 0, 8000), data), minlength=5
    )
    assert_allclose(counts, [0, 2000, 0, 6000, 0], rtol=0.06)


@pytest.mark.parametrize("penalised", [False, True])
@pytest.mark.parametrize(
    "domain",
    [
        sf.Box(-0.5, [1, 2, 0.1, np.inf, 0]),
        sf.Simplex(),
        sf.Simplex(2, -0.3, 0.9),
        sf.Simplex(-1, None, None),
        sf.Simplex(1, 0, 0.2),
        sf.Ball(1.5),
        sf.Ball(10),
        sf.L1Ball(1.5),
        sf.L1Ball(20),
    ],
    ids=repr,
)
def test_proximal_maps_match_scipy(domain, penalised):
    constraint = kind, size, lower, upper = domain.resolve((5,))
    difference_matrix = np.hstack(
        [np.eye(5), -np.eye(5)]
    )  # x = plus - minus makes the L1 norm smooth.
    inequality = {
        "ball": lambda z: size**2 - np.sum((difference_matrix @ z) ** 2),
        "l1ball": lambda z: size - z.sum(),
    }.get(
        kind,
        lambda z: np.minimum(
            np.r_[difference_matrix @ z - lower, upper - difference_matrix @ z], 1e3
        ),
    )
    constraints = [{"type": "ineq", "fun": inequality}]
    if kind == "simplex":
        constraints.append({"type": "eq", "fun": lambda z: np.sum(difference_matrix @ z) - size})
    rng = np.random.default_rng(0)
    for _ in range(5):
        y, l1 = 2 * rng.standard_normal(5), penalised * rng.uniform(0, 1, 5) * [0, 1, 1, 1, 1]
        scipy_result = optimize.minimize(
            lambda z, y=y, l1=l1: np.sum((difference_matrix @ z - y) ** 2) / 2 + np.tile(l1, 2) @ z,
            np.zeros(10),
            method="SLSQP",
            bounds=[(0, None)] * 10,
            constraints=constraints,
            tol=1e-13,
        )
        assert_allclose(
            apply_prox(y, constraint, l1), difference_matrix @ scipy_result.x, atol=1e-5
        )


def test_proximal_zeros_are_exact():
    x = apply_prox(np.array([2.0, 0.6, -1.0]), sf.Simplex(1, None).resolve((3,)), 1.5)
    assert_allclose(x, [1, 0, 0], rtol=1e-14)


@pytest.mark.parametrize(
    ("message", "overrides"),
    [
        ("SVMR", {"method": sf.COVER(0.1, 0.1, 1)}),
        ("requires mu", {"output": "weighted"}),
        ("output", {"output": "best"}),
        ("too few", {"method": sf.STORM([0.1], 0.1, 1)}),
        ("outside", {"indices": [[[0], [-1], [0]]]}),
        ("no row for step 2", {"indices": [[[0], [0]]]}),
        ("one per stream", {"indices": []}),
        ("Jacobian", {"problem": [Level(lambda x: x, lambda x: [[1, 1]], ())]}),
        ("must output a scalar", {"problem": [Level(lambda x: [1, 1], lambda x: [[1], [1]], ())]}),
    ],
)
def test_invalid_arguments_raise(message, overrides):
    arguments = {"problem": PARABOLA, "method": sf.STORM(0.1, 0.1, 1), "x0": [1], "steps": 2}
    with pytest.raises(ValueError, match=message):
        minimize(**arguments | overrides)


def test_radius_clips_initial_estimates_from_all_rows():
    data, w = sf.Dataset(x=[3.0, 4.0], group=[0, 1]), sf.Variable()
    problem = sf.Problem(sf.sum(sf.mean(data["x"] * w, by=data["group"]) ** 2) / 100)
    method, options = sf.SVMR(0.1, 0.5, 1, radius=1.0), {"x0": [1.0], "steps": 1}
    # The gradient is 0.5, and the inner Jacobian has norm 5.
    assert_allclose(minimize(problem, method, **options).x, [1 - 0.1 * 0.5 / 5])
    assert_allclose(sf.minimize(problem, method, **options).x, [1 - 0.1 * 0.5 / 5])
