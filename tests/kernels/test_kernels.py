"""The in-place `momentum` and `project` kernels."""

import gc

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from storm_fast import _core, kernels

from tests.support.arrays import copy_unaligned
from tests.support.simd import SIMD_LEVELS

FLOAT_DTYPES = [np.float64, np.float32]
DOMAINS = [
    sf.Simplex(),
    sf.Simplex(2, -0.1, 0.4),
    sf.Box(-0.5, 0.25),
    sf.Box(upper=np.linspace(-1, 1, 4)),
    sf.Ball(0.7),
    sf.L1Ball(1.5),
]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": copy_unaligned,
    "subclass": lambda a: np.ma.array(a, copy=True),
}


def generate_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def compute_expected_momentum(v, new, old, beta):
    v, new, old = (np.array(a, np.float64) for a in (v, new, old))
    return new + (1 - beta) * (v - old)


@pytest.mark.parametrize("simd", SIMD_LEVELS)
@pytest.mark.parametrize("estimate_dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("batch_dtype", FLOAT_DTYPES)
def test_momentum_writes_in_bounds_at_every_length(simd, estimate_dtype, batch_dtype):
    for length in [*range(1, 201), 40_001]:
        padded, new, old = generate_normal(3, length + 2)
        padded, new, old = (
            padded.astype(estimate_dtype),
            new[2:].astype(batch_dtype),
            old[2:].astype(batch_dtype),
        )
        expected = padded.astype(np.float64)
        expected[1:-1] = compute_expected_momentum(padded[1:-1], new, old, 0.3)
        assert _core.MomentumKernel(simd).apply(padded[1:-1], new, old, 0.3)
        assert (
            abs(padded - expected) <= np.finfo(estimate_dtype).eps * abs(expected) + 2e-15
        ).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("converted_indices", [[0], [1], [2], [0, 1, 2]])
def test_momentum_accepts_any_memory_layout(layout, converted_indices):
    arrays = list(generate_normal(3, 5, 4))
    expected = compute_expected_momentum(*arrays, 0.1)
    for index in converted_indices:
        arrays[index] = LAYOUTS[layout](arrays[index])
    kernels.momentum(*arrays, 0.1)
    assert_allclose(arrays[0], expected, rtol=0, atol=2e-15)


@pytest.mark.parametrize("offsets", [(0, 0), (0, 60), (-1, 60), (60, 1), (-17, 17)])
def test_momentum_handles_overlapping_arguments(offsets):
    buffer = generate_normal(200)
    v, new, old = (buffer[50 + offset :][:50] for offset in (0, *offsets))
    expected = compute_expected_momentum(v, new, old, 0.25)
    kernels.momentum(v, new, old, 0.25)
    assert_allclose(v, expected, rtol=0, atol=2e-15)


def test_momentum_accepts_lists_mixed_dtypes_and_any_shape():
    v = np.array([1.0, 2.0], np.float32)
    kernels.momentum(v, [3, 4], np.array([1, 1], np.float32), 0)
    assert v.tolist() == [3, 5]
    scalar, square = np.array(2.0), np.arange(4.0).reshape(2, 2)
    kernels.momentum(scalar, 1.0, 4.0, np.float32(0.5))
    kernels.momentum(square, square.T, square, 0.5)
    kernels.momentum(np.zeros(0), [], [], 0.5)
    assert (scalar, square.tolist()) == (0, [[0, 2], [1, 3]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"v": [0.0, 0.0]}, "must be a NumPy array"),
        ({"v": np.zeros(2, int)}, "float64 or float32"),
        ({"v": np.broadcast_to(0.0, 2)}, "read-only"),
        ({"new": np.ones(3)}, r"new has shape \(3,\)"),
        ({"old": np.ones((2, 1))}, r"old has shape \(2, 1\)"),
        ({"old": np.ones(2, complex)}, "real numbers"),
        ({"new": np.ma.array([1.0, 1.0], mask=[0, 1])}, "masked"),
        ({"beta": 1.5}, "between 0 and 1"),
        ({"beta": np.nan}, "finite"),
        ({"beta": "0.1"}, "number"),
    ],
)
def test_momentum_rejects_invalid_input_before_writing(overrides, message):
    arguments = {"v": np.zeros(2), "new": np.ones(2), "old": np.zeros(2), "beta": 0.5} | overrides
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.momentum(**arguments)
    assert not np.any(arguments["v"])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (sf.Simplex(), [0, 0, 1]),
        (sf.Simplex(2, -1, 2), [1, -1, 2]),
        (sf.Box([1, -9, 0], 3), [1, -3, 3]),
        (sf.Ball(2.5), [0, -1.5, 2]),
        (sf.L1Ball(3), [0, -1, 2]),
    ],
)
def test_projections_match_closed_forms(domain, expected, dtype):
    x = np.array([0, -3, 4], dtype)
    kernels.project(x, domain)
    assert_allclose(x, expected, atol=1e-14)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("domain", DOMAINS)
def test_projections_accept_any_memory_layout(layout, domain):
    expected, actual = generate_normal(5, 4), LAYOUTS[layout](generate_normal(5, 4))
    kernels.project(expected, domain)
    kernels.project(actual, domain)
    assert_array_equal(actual, expected)
    assert not np.array_equal(expected, generate_normal(5, 4))


def test_projection_cache_handles_many_shapes_and_evicts_collected_domains():
    simplex = sf.Simplex()
    for shape in [(3,), (2, 20_000), (3,), ()]:
        x = np.zeros(shape)
        kernels.project(x, simplex)
        assert_allclose(x, 1 / x.size)
    initial_cache_size = len(kernels._projections_by_domain_id)
    for radius in range(1, 100):
        x = np.array([1000.0])
        kernels.project(x, sf.Ball(radius))
        assert x[0] == pytest.approx(radius)
    gc.collect()
    assert (
        len(kernels._projections_by_domain_id)
        <= initial_cache_size + kernels._create_projection.cache_info().maxsize
    )


@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_projection_propagates_non_finite_values(domain, value):
    x = generate_normal(5, 4)
    x[2, 1] = value
    kernels.project(x, domain)
    assert not np.isfinite(x).all()


def test_project_rejects_invalid_input():
    with pytest.raises(TypeError, match="domain must be"):
        kernels.project(np.zeros(2), "simplex")
    with pytest.raises(ValueError, match="no point satisfies"):
        kernels.project(np.zeros(2), sf.Simplex(upper=0.25))
    box = sf.Box([0, 0])
    kernels.project(np.zeros((3, 2)), box)
    with pytest.raises(ValueError, match="does not fit"):
        kernels.project(np.zeros((2, 3)), box)
    with pytest.raises(ValueError, match="no elements"):
        kernels.project(np.zeros(0), box)


def test_kernel_loop_matches_engine_storm():
    rows, row_indices = generate_normal(30, 5), np.random.default_rng(1).integers(30, size=(41, 4))
    domain = sf.Simplex()
    x = np.full(5, 0.2)
    problem = sf.Problem(sf.mean((sf.Dataset(a=rows)["a"] @ sf.Variable(5, domain)) ** 2) / 2)
    run = sf.minimize(problem, sf.STORM(0.1, 0.2, 4), x0=x, indices=[row_indices])

    def compute_gradient(x, batch):
        return rows[batch].T @ (rows[batch] @ x) / len(batch)

    v = compute_gradient(x, row_indices[0])
    for batch in row_indices[1:]:
        old = compute_gradient(x, batch)
        x -= 0.1 * v
        kernels.project(x, domain)
        kernels.momentum(v, compute_gradient(x, batch), old, 0.2)
    assert_allclose(x, run.x, atol=1e-13)
