"""CuPy arrays as data and in `kernels`, full-batch evaluation, the default solver, and errors."""

import pickle
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from packaging.requirements import Requirement
from scipy import sparse
from storm_fast import kernels
from storm_fast._backends.cuda import oracle
from storm_fast._backends.cuda.device import NVRTC_OPTIONS, Kernel
from storm_fast._problem.problem import get_compiled

from tests.support.cuda_emulator import emulator, nvrtc, requires_emulator, requires_real_gpu
from tests.support.gpu_cases import (
    PROBLEM_FACTORIES,
    assert_close,
    assert_same_result,
    make_data,
    make_test_point,
)

pytestmark = pytest.mark.usefixtures("cupy")

METHOD = sf.SVMR(0.05, 0.2, 5, 40)


@pytest.mark.parametrize("name", ["group_robust", "multinomial_logistic", "mean_semideviation"])
def test_problem_with_cupy_arrays_defaults_to_gpu(cupy, name):
    arrays = make_data(11, np.float32 if len(name) % 2 else np.float64, n=1500)
    host_problem = PROBLEM_FACTORIES[name](*arrays)
    problem = PROBLEM_FACTORIES[name](*map(cupy.asarray, arrays))
    x = make_test_point(host_problem)
    for actual, expected in zip(
        problem.value_and_gradient(x), host_problem.value_and_gradient(x), strict=True
    ):
        assert_close(actual, expected)
    expected = sf.minimize(host_problem, METHOD, steps=3)
    assert_same_result(sf.minimize(problem, METHOD, steps=3), expected)
    assert_array_equal(sf.minimize(problem, METHOD, steps=3, device="cpu").x, expected.x)
    assert pickle.loads(pickle.dumps(problem)).value(x) == problem.value(x)


@pytest.mark.parametrize("name", PROBLEM_FACTORIES)
def test_predefined_problem_keeps_data_on_device(cupy, name):
    x, y, groups = make_data(11)
    device_problem = PROBLEM_FACTORIES[name](cupy.asarray(x), y, groups)
    assert get_compiled(device_problem).backend.name == "cuda"


@requires_emulator
def test_device_column_is_zero_copy(cupy):
    returns = cupy.asarray(make_data(11, n=5000)[0])
    emulator.transfers.clear()
    problem = PROBLEM_FACTORIES["mean_variance"](returns)
    sf.minimize(problem, METHOD, steps=2)
    assert problem.datasets[0].columns["returns"].values.array.data.ptr == returns.data.ptr
    assert sum(size for _, size in emulator.transfers) < returns.nbytes / 20


def test_noncontiguous_and_integer_arrays_are_converted(cupy):
    integers = np.random.default_rng(0).integers(-3, 4, (11, 90))
    weights, x = np.arange(90) % 3, np.full(11, 1 / 11)
    expected = PROBLEM_FACTORIES["mean_variance"](integers.T, row_weights=weights).value(x)
    for array in (cupy.asarray(integers).T, cupy.asarray(integers.astype(float)).T):
        problem = PROBLEM_FACTORIES["mean_variance"](array, row_weights=cupy.asarray(weights))
        assert_close(problem.value(x), expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1, 2], [3, np.nan]], "NaN or a missing value in row 1"),
        ([1, 2, -np.inf], "-inf in row 2"),
        ([0, 2**53 + 1], "cannot represent exactly"),
        (np.zeros((0, 2)), "no rows"),
    ],
)
def test_invalid_values_raise_descriptive_error(cupy, values, message):
    with pytest.raises(ValueError, match=message):
        sf.Dataset(a=cupy.asarray(np.array(values)))


def test_initial_point_checks_full_data_before_perturbing(cupy):
    # All probe rows are 0, so the logarithm of their mean is undefined.
    a, x = np.arange(128.0) % 2, sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(sf.Dataset(a=cupy.asarray(a))["a"] + x**2)))
    assert sf.minimize(problem, METHOD, steps=0).x == [0]


@pytest.mark.parametrize("name", ["group_robust", "mean_semideviation"])
def test_default_solver_matches_cpu(cupy, monkeypatch, name):
    monkeypatch.setattr(oracle, "_MIN_SAMPLE_ROWS", 500)
    arrays = make_data(11, np.float32 if len(name) % 2 else np.float64, n=1500)
    host_problem = PROBLEM_FACTORIES[name](*arrays)
    expected = sf.minimize(host_problem, tol=1e-10)
    for result in (
        sf.minimize(host_problem, tol=1e-8, device="cuda"),
        sf.minimize(PROBLEM_FACTORIES[name](*map(cupy.asarray, arrays)), tol=1e-8),
    ):
        assert result.success, result.message
        assert_close(result.fun, host_problem.value(result.x))
        assert_allclose(result.fun, expected.fun, rtol=1e-6)
    partial_result = sf.minimize(host_problem, steps=1, device="cuda")
    for device in ("cuda", "cpu"):
        resumed = sf.minimize(host_problem, resume=partial_result.state, tol=1e-8, device=device)
        assert_allclose(resumed.fun, expected.fun, rtol=1e-6)


def test_default_solver_on_nonsmooth_objective():
    x, y, _ = make_data(2, n=400)
    data = sf.Dataset(x=x, y=y)
    problem = sf.Problem(sf.mean(abs(data["x"] @ sf.Variable(2) - data["y"])))
    result = sf.minimize(problem, device="cuda")
    assert result.success, result.message
    assert_allclose(result.fun, sf.minimize(problem).fun, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_momentum_matches_cpu(cupy, dtype):
    v, new, old = np.random.default_rng(0).standard_normal((3, 7, 100)).astype(dtype)
    for select_operands in (
        lambda v, new, old: (v, new, old),
        lambda v, new, old: (v.T, new.T, old.T),
        lambda v, new, old: (v, v, old),
        lambda v, new, old: (v[1:], v[:-1], old[1:]),
    ):
        host_arrays, device_arrays = [v.copy(), new, old], [cupy.asarray(a) for a in (v, new, old)]
        for arrays in (host_arrays, device_arrays):
            kernels.momentum(*select_operands(*arrays), 0.3)
        assert_allclose(device_arrays[0].get(), host_arrays[0], atol=10 * np.finfo(dtype).eps)
    with pytest.raises(ValueError, match="shape"):
        kernels.momentum(device_arrays[0], device_arrays[1][1:], device_arrays[2], 0.3)


@pytest.mark.parametrize(
    "domain",
    [sf.Box(-0.5, None), sf.Ball(2), sf.L1Ball(3), sf.Simplex(), sf.Simplex(2, -0.2, 0.7)],
    ids=repr,
)
def test_projection_matches_cpu(cupy, domain):
    rng = np.random.default_rng(0)
    cases = [rng.standard_normal(40_000), rng.standard_normal((5, 9)).astype(np.float32)]
    cases += [scale * rng.standard_normal(131) for scale in (0, 1e-250, 1e-3, 1, 1e9, 1e200)]
    for x in cases:
        device_array = cupy.asarray(x)
        kernels.project(device_array, domain)
        kernels.project(x, domain)
        assert_allclose(device_array.get(), x, rtol=1e-9, atol=1e3 * np.finfo(x.dtype).eps)
    for nonfinite_value in (np.nan, np.inf, -np.inf):
        device_array = cupy.asarray(np.array([0.1, nonfinite_value, 0.3]))
        kernels.project(device_array, domain)
        assert not np.isfinite(device_array.get()).all()


@requires_real_gpu
def test_emulator_uses_the_flags_that_cupy_passes(cupy, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    program = cupy.cuda.compiler._NVRTCProgram
    with patch.object(program, "compile", autospec=True, side_effect=program.compile) as spy:
        Kernel('extern "C" __global__ void probe() {}', "probe", 32, 0, is_cooperative=True)
    flags = [flag for flag in spy.call_args.args[1] if not flag.startswith("-I")]
    expected = nvrtc.get_flags(cupy.cuda.Device().compute_capability, NVRTC_OPTIONS)
    assert sorted(flags) == sorted(expected)


def test_extras_exclude_cupy_versions_that_compile_relocatable_code():
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    for extra in ("cuda12", "cuda13"):
        (requirement,) = map(Requirement, pyproject["project"]["optional-dependencies"][extra])
        assert not [*requirement.specifier.filter(["14.0.1", "14.1.1"])]


def test_sparse_column_is_rejected():
    x, y, _ = make_data(5)
    with pytest.raises(ValueError, match=r"'features' is sparse.*toarray"):
        sf.minimize(sf.problems.least_squares(sparse.csr_array(x), y), METHOD, device="cuda")


@pytest.mark.parametrize("method", [METHOD, None])
def test_missing_cupy_raises_import_error(monkeypatch, method):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"cuda12.*cuda13"):
        sf.minimize(PROBLEM_FACTORIES["mean_variance"](*make_data(11)), method, device="cuda")


@requires_emulator
@pytest.mark.parametrize("method", [METHOD, None])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"device_count": 0}, "no usable GPU"),
        ({"free_bytes": 999}, "memory"),
        ({"capability": "61"}, "7.0"),
    ],
)
def test_unusable_gpu_raises_runtime_error(method, overrides, message):
    vars(emulator.hardware).update(overrides)
    with pytest.raises(RuntimeError, match=message):
        sf.minimize(PROBLEM_FACTORIES["mean_variance"](*make_data(11)), method, device="cuda")


def test_cpu_backend_does_not_import_cupy():
    code = "import sys, storm_fast as sf; sf.minimize(sf.problems.mean_variance([[1, 2], [3, 1]]))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'cupy' not in sys.modules"], check=True)
