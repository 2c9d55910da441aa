"""The lifetime of device copies of host columns, and arrays imported from other libraries."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import storm_fast as sf
from storm_fast import kernels, problems
from storm_fast._backends.cuda import uploads

from tests.support.cuda_emulator import emulator, requires_emulator, requires_real_gpu
from tests.support.gpu_cases import (
    PROBLEM_FACTORIES,
    DLPackArray,
    assert_close,
    make_data,
    make_test_point,
)

pytestmark = pytest.mark.usefixtures("cupy")

METHOD = sf.SVMR(0.05, 0.2, 8, 40)
STUDY_OPTIONS = {"steps": 2, "repeats": 2}
# Each function returns an array that depends on the problem's data.
CALLS = {
    "solver": lambda problem, device: sf.minimize(problem, tol=1e-13, device=device).fun,
    "method": lambda problem, device: sf.minimize(problem, METHOD, steps=2, device=device).fun,
    "convergence": lambda problem, device: (
        sf.convergence(problem, METHOD, device=device, **STUDY_OPTIONS).values
    ),
    "stability": lambda problem, device: (
        sf.stability(problem, METHOD, rows=20, device=device, **STUDY_OPTIONS).paths
    ),
}


@pytest.fixture
def uploaded_arrays(monkeypatch):
    """The size in bytes of each uploaded column, and a weak reference to its device copy."""
    records, upload = [], uploads.upload

    def record_upload(values):
        device_array = upload(values)
        records.append((values.nbytes, weakref.ref(device_array)))
        return device_array

    monkeypatch.setattr(uploads, "upload", record_upload)
    return records


@pytest.mark.parametrize("call", CALLS)
def test_host_column_modified_between_calls_is_uploaded_again(call):
    returns = make_data(6)[0]
    problem = problems.mean_variance(returns)
    original = CALLS[call](problem, "cuda")
    returns *= -2
    actual = CALLS[call](problem, "cuda")
    assert_close(actual, CALLS[call](problems.mean_variance(returns.copy()), "cpu"))
    assert not np.allclose(actual, original)


@pytest.mark.parametrize("name", ["targets", "groups"])
def test_value_reads_modified_host_column_beside_device_column(cupy, name):
    features, targets, groups = make_data(11)
    columns = {"targets": targets, "groups": groups.astype(float)}
    problem = problems.group_robust(cupy.asarray(features), **columns)
    x = make_test_point(problem)
    original = problem.value(x)
    # A permutation preserves the group sizes.
    columns[name][:] = np.sort(columns[name])
    expected = problems.group_robust(features, **columns).value(x)
    assert_close(problem.value(x), expected)
    assert not np.isclose(expected, original)


def test_callback_reads_modified_host_column_of_another_problem(cupy):
    features, targets, groups = make_data(11)
    validation = problems.group_robust(cupy.asarray(features), targets, groups)
    x = make_test_point(validation)

    def compare_values(_):
        targets[:] += 1
        assert_close(validation.value(x), problems.group_robust(features, targets, groups).value(x))

    problem = problems.mean_variance(make_data(6)[0])
    assert sf.minimize(problem, METHOD, steps=2, callback=compare_values, device="cuda").success


@pytest.mark.parametrize("call", CALLS)
def test_host_column_is_uploaded_once_per_call_and_then_freed(monkeypatch, uploaded_arrays, call):
    monkeypatch.setattr("storm_fast._studies.repeats._MAX_GPU_RUN_COUNT", 1)
    returns = make_data(6)[0]
    problem = problems.mean_variance(returns)
    gc.disable()
    try:
        CALLS[call](problem, "cuda")
        (reference,) = [array for size, array in uploaded_arrays if size == returns.nbytes]
        assert reference() is None
    finally:
        gc.enable()


def test_weights_and_group_codes_of_device_data_are_uploaded_once(cupy, uploaded_arrays):
    arrays = make_data(11)
    problem = problems.group_robust(*map(cupy.asarray, arrays), row_weights=arrays[2] + 1)
    for _ in range(2):
        sf.minimize(problem, METHOD, steps=1)
    # The group codes, the weights and the cumulative weights.
    assert len(uploaded_arrays) == 3


@requires_emulator
def test_large_column_is_uploaded_in_chunks(monkeypatch):
    monkeypatch.setattr("storm_fast._backends.cuda.device._UPLOAD_BYTES", 1024)
    returns = make_data(6)[0]
    problem = problems.mean_variance(returns)
    assert_close(CALLS["method"](problem, "cuda"), CALLS["method"](problem, "cpu"))
    assert emulator.transfers.count(("host_to_device", 1024)) == returns.nbytes // 1024


@requires_emulator
@pytest.mark.parametrize("call", [*CALLS, "value"])
def test_call_waits_for_writes_on_other_streams(cupy, call):
    returns = make_data(6)[0]
    compute = CALLS.get(call, lambda problem, _: problem.value(make_test_point(problem)))
    device_returns = cupy.asarray(returns)
    problem = problems.mean_variance(device_returns)
    compute(problem, None)
    emulator.pending_writes.append(
        lambda: device_returns.__setitem__(..., cupy.asarray(-2 * returns))
    )
    assert_close(compute(problem, None), compute(problems.mean_variance(-2 * returns), None))


def test_dlpack_column_is_zero_copy(cupy):
    returns = make_data(6)[0]
    device_returns, x = cupy.asarray(returns), np.full(6, 1 / 6)
    problem = problems.mean_variance(DLPackArray(device_returns))
    assert problem.datasets[0].columns["returns"].values.array.data.ptr == device_returns.data.ptr
    assert_close(problem.value(x), problems.mean_variance(DLPackArray(returns)).value(x))


def test_dlpack_export_error_names_column(cupy):
    def refuse_export():
        raise BufferError("use tensor.detach()")

    with pytest.raises(ValueError, match=r"column 'a'.*DLPack.*detach"):
        sf.Dataset(a=DLPackArray(cupy.zeros(3), refuse_export))


def test_host_array_without_dlpack_form_is_accepted():
    class ShardedArray:
        def __dlpack_device__(self):
            raise BufferError("only unsharded arrays are supported")

        def __array__(self, dtype=None, copy=None):
            return np.arange(3.0)

    assert len(sf.Dataset(a=ShardedArray())) == 3


@requires_emulator
def test_kernels_are_ordered_with_streams_of_imported_arrays(cupy):
    v, new, old = (cupy.zeros(2) for _ in range(3))
    pending_new = DLPackArray(new, lambda: new.__setitem__(..., 3.0))
    # Like a PyTorch tensor, it also has this interface, which does not synchronize.
    pending_new.__cuda_array_interface__ = new.__cuda_array_interface__
    kernels.momentum(DLPackArray(v), pending_new, old, 0.5)
    assert emulator.transfers[-1] == ("synchronize", 0)
    assert_close(v.get(), [3, 3])
    kernels.project(DLPackArray(v), sf.Simplex())
    assert emulator.transfers[-1] == ("synchronize", 0)
    kernels.momentum(v, new, old, 0.5)
    assert emulator.transfers.count(("synchronize", 0)) == 2
    assert_close(v.get(), [3.25, 3.25])


@requires_real_gpu
def test_pytorch_side_stream_is_ordered_with_calls():
    torch = pytest.importorskip("torch")
    returns, x = make_data(6)[0], np.full(6, 1 / 6)
    source = torch.asarray(returns, device="cuda")
    tensor, v = torch.zeros_like(source), torch.zeros_like(source)
    problem = problems.mean_variance(tensor)
    # Compile first, so that the side stream is still busy during the calls below.
    problem.value(x)
    kernels.momentum(v, tensor, tensor, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        tensor.copy_(source)
        assert_close(problem.value(x), problems.mean_variance(returns).value(x))
        torch.cuda._sleep(10**8)
        tensor.mul_(2)
        kernels.momentum(v, tensor, tensor, 1)
        assert_close(v.cpu().numpy(), 2 * returns)
    with pytest.raises(ValueError, match="detach"):
        sf.Dataset(a=source.requires_grad_())


@requires_real_gpu
def test_jax_array_is_imported_as_read_only():
    jax = pytest.importorskip("jax")
    returns, x = make_data(6, np.float32)[0], np.full(6, 1 / 6)
    array = jax.device_put(returns, jax.devices("gpu")[0])
    assert_close(problems.mean_variance(array).value(x), problems.mean_variance(returns).value(x))
    with pytest.raises(ValueError, match="read-only"):
        kernels.project(array, sf.Ball(1))


def make_foreign_array(array, read_only=False):
    """Return an object that exposes only `__cuda_array_interface__`."""
    interface = {**array.__cuda_array_interface__, "data": (array.data.ptr, read_only)}
    return SimpleNamespace(array=array, __cuda_array_interface__=interface)


def test_cuda_array_interface_is_accepted(cupy):
    x = cupy.asarray(np.array([3.0, 4.0]))
    with pytest.raises(ValueError, match="read-only"):
        kernels.project(make_foreign_array(x, read_only=True), sf.Ball(1))
    kernels.project(make_foreign_array(x), sf.Ball(1))
    assert_close(x.get(), [0.6, 0.8])
    mean = sf.mean(sf.Dataset(a=make_foreign_array(x, read_only=True))["a"] * sf.Variable())
    assert_close(sf.Problem(mean).value([1]), 0.7)


@requires_emulator
def test_array_on_other_gpu_is_not_copied(cupy):
    emulator.hardware.device_count = 2
    with cupy.cuda.Device(1):
        x, returns = cupy.asarray(np.array([3.0, 4.0])), cupy.asarray(make_data(11)[0])
    kernels.project(x, sf.Ball(1))
    assert_close(x.get(), [0.6, 0.8])
    with pytest.raises(ValueError, match="is not on the current GPU"):
        kernels.project(make_foreign_array(x), sf.Ball(1))
    problem = PROBLEM_FACTORIES["mean_variance"](returns)
    with pytest.raises(ValueError, match=r"is on GPU 1.*Device\(1\)"):
        sf.minimize(problem, METHOD, steps=1)
    with cupy.cuda.Device(1):
        assert sf.minimize(problem, METHOD, steps=1).success
