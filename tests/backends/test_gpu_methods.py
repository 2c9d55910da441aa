"""Compares named methods on the GPU with the CPU backend, on identical samples."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_array_equal
from storm_fast import datasets, problems
from storm_fast.schedules import Adaptive, PowerDecay

from tests.support.cuda_emulator import REAL_GPU, emulator, requires_emulator
from tests.support.gpu_cases import (
    PROBLEM_FACTORIES,
    ROW_COUNT,
    assert_close,
    assert_devices_agree,
    assert_same_result,
    make_column,
    make_data,
    make_test_point,
)

pytestmark = pytest.mark.usefixtures("cupy")

SVMR = sf.SVMR(0.05, 0.2, 5, 40)
# This batch is large enough to be partitioned across blocks on any GPU.
LARGE_BATCH_SVMR = sf.SVMR(0.05, 0.2, 1100)


@pytest.mark.parametrize("name", PROBLEM_FACTORIES)
def test_predefined_problem_matches_cpu(name):
    problem = PROBLEM_FACTORIES[name](*make_data(11, np.float32 if len(name) % 2 else np.float64))
    assert_devices_agree(problem, SVMR)
    assert_devices_agree(problem, LARGE_BATCH_SVMR, steps=2)


@pytest.mark.parametrize(
    "method",
    [
        sf.COVER(0.05, 0.2, 3, radius=0.1),
        sf.SVMR(0.05, 0.2, 1, radius=0.1),
        sf.SARAHC(0.05, 2, 3),
        sf.SARAHC(0.05, 2, 3, (40, 9, 17)),
        sf.SGD(0.05, 4),
        sf.SCGD(0.05, 0.2, 4),
        sf.SCSC(0.05, 0.2, 4),
        sf.NASA(PowerDecay(0.5, 1), PowerDecay(0.9, 0.5), 2),
    ],
    ids=repr,
)
def test_method_matches_cpu(method):
    result = assert_devices_agree(
        PROBLEM_FACTORIES["mean_variance"](*make_data(11)), method, steps=7, seed=3
    )
    assert (result.radius_share > 0) == (method.radius is not None)


@pytest.mark.parametrize(
    "method",
    [
        sf.STORM(PowerDecay(0.2, 0.5, 3), PowerDecay(0.9, 1), PowerDecay(1.5, -1)),
        sf.STORM([0.1, 0.3, 0.2] * 2, [1, 0, 0.5] * 2, [4, 1, 400] * 2),
        sf.STORM(Adaptive(0.3, 2, 5), Adaptive(0.3, 2, 5), 2),
    ],
)
def test_schedule_matches_cpu(method):
    assert_devices_agree(PROBLEM_FACTORIES["least_squares"](*make_data(11)), method)


@pytest.mark.parametrize("output", ["average", "weighted", "uniform"])
def test_output_mode_matches_cpu(output):
    options = {"output": output, "seed": 2**64 - 1, "mu": 3 if output == "weighted" else None}
    assert_devices_agree(
        PROBLEM_FACTORIES["mean_variance"](*make_data(11)), SVMR, steps=20, **options
    )


@pytest.mark.parametrize("method", [SVMR, sf.SARAHC(0.05, 2, 3, (20, 3, 17))], ids=repr)
def test_replayed_indices_match_cpu(method):
    problem, rng = PROBLEM_FACTORIES["mean_variance"](*make_data(11)), np.random.default_rng(0)
    indices = [
        [rng.integers(ROW_COUNT, size=size) for size in (30, 1, 5, 1200, 1, 2, 3)] for _ in range(2)
    ]
    assert_devices_agree(problem, method, indices=indices)


def test_row_weights_match_cpu():
    x, y, groups = make_data(11, n=1500)
    x[0] = 1e200  # This row has weight 0, so it must be ignored.
    problem = PROBLEM_FACTORIES["group_robust"](
        x, y, groups, row_weights=np.arange(1500) % 4 * np.exp(y / 3)
    )
    assert_devices_agree(problem, SVMR)


def test_domains_with_l1_penalty_match_cpu():
    x, y, _ = make_data(7)
    data = sf.Dataset(x=x, y=y)
    bounded = sf.Simplex(0.5, lower=-0.1, upper=np.linspace(0.05, 0.3, 7))
    domains = [sf.Box(-0.02, None), sf.Ball(0.1), sf.L1Ball(0.2), sf.Simplex(2), bounded, None]
    variables = [sf.Variable(7, domain) for domain in domains]
    total = sum((k + 1) / 6 * w for k, w in enumerate(variables))
    penalty = sum(0.1 * sf.norm1(w[2:]) for w in variables)
    problem = sf.Problem(sf.mean((data["x"] @ total - data["y"]) ** 2) + penalty)
    assert (assert_devices_agree(problem, sf.STORM(0.3, 0.2, 9), steps=10).x == 0).any()


def make_network_problem(x, y, _):
    data, hidden, output = sf.Dataset(x=x, y=y), sf.Variable((x.shape[1], 20)), sf.Variable(20)
    error = sf.tanh(data["x"] @ hidden) @ output - data["y"]
    return sf.Problem(sf.mean(error**2) + sf.mean(error) ** 2)


def make_embedding_problem(x, y, _):
    data = sf.Dataset(x=x, y=y, item=np.arange(ROW_COUNT) % 23, group=np.arange(ROW_COUNT) % 31)
    table = sf.Variable((23, x.shape[1]))
    error = table[data["item"]] @ data["x"] - data["y"]
    return sf.Problem(sf.logsumexp(sf.mean(abs(error) ** 1.5, by=data["group"])))


def make_vector_problem(x, y, _):
    data, w = sf.Dataset(x=x, y=y), sf.Variable(x.shape[1])
    moments = np.cos(np.arange(2 * x.shape[1])).reshape(2, -1) @ sf.mean(sf.sigmoid(data["x"] * w))
    other = sf.Dataset(z=x[:50, None, :6].reshape(50, 2, 3))
    return sf.Problem(sf.mean(sf.logsumexp(moments @ other["z"] + w[[4, 0, 2]])))


@pytest.mark.parametrize(
    ("make_problem", "d"),
    [(make_network_problem, 9), (make_embedding_problem, 5), (make_vector_problem, 70)],
)
def test_per_row_vectors_match_cpu(make_problem, d):
    problem = make_problem(*make_data(d))
    assert_devices_agree(problem, SVMR, steps=3)
    assert_devices_agree(problem, sf.SVMR(0.05, 0.2, 300), steps=1)


# d = 700 spans several warps. d = 11,000 exceeds the registers, and its state exceeds shared
# memory.
@pytest.mark.parametrize(("d", "dtype"), [(700, np.float64), (11_000, np.float32)])
def test_wide_rows_match_cpu(d, dtype):
    problem = PROBLEM_FACTORIES["entropic_risk"](*make_data(d, dtype, n=9))
    assert_devices_agree(problem, sf.SVMR(0.05, 0.2, 7, radius=0.3), steps=2, output="average")


@requires_emulator
def test_hardware_block_size_matches_cpu():
    vars(emulator.hardware).update(
        max_block_size=1024, multiprocessor_count=2, shared_bytes=227 << 10
    )
    assert_devices_agree(
        PROBLEM_FACTORIES["mean_semideviation"](*make_data(40, n=300)),
        sf.SVMR(0.05, 0.2, 300),
        steps=2,
    )
    assert emulator.launches[0] == ("run", 2, 512)


@pytest.fixture(params=["shared", "device"])
def state_padding(request, cupy):
    """An objective term that sizes the state for shared memory or for device memory.

    Safeguards run per block in the first case, and across the grid in the second.
    """
    size = 1 if request.param == "shared" else 11_000 if REAL_GPU else 90
    if request.param == "device" and not REAL_GPU:
        emulator.hardware.shared_bytes = 4096
    return sf.sum(sf.Variable(size) ** 2)


def test_domain_violation_triggers_reset_and_restart(state_padding):
    # These indices make the corrected estimate negative, and then the minibatch mean too.
    x = sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(make_column([0, 2, -1, 9]) * x**2)) + state_padding)
    options = {"x0": np.ones(problem.size), "steps": 4}
    method = sf.SVMR([0.3, 0.01, 0.01, 0.01], 0.1, 1)
    assert assert_devices_agree(
        problem, method, indices=[[[0, 1], [3], [2], [2], [1]]], **options
    ).guards.resets
    assert assert_devices_agree(
        problem, method, indices=[[[2], [3], [2], [0], [1]]], **options
    ).guards.restarts


def test_mean_of_exponentials_is_rescaled(state_padding):
    x, b = sf.Variable(), make_column([*np.linspace(0, 1, 19), 3])
    tilted = 0.001 * sf.log(sf.mean(sf.exp((x - b) ** 2 / 2 / 0.001)))
    problem = sf.Problem(tilted + state_padding)
    for method in (sf.SVMR(1e-3, 0.9, 300), sf.SVMR(0.03, 0.5, 2)):
        assert assert_devices_agree(
            problem, method, x0=np.zeros(problem.size), steps=12
        ).guards.rescales


def test_drifting_mean_is_rescaled_without_reset():
    x = sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(sf.exp(30 * x + make_column(np.linspace(0, 1, 9))))))
    result = assert_devices_agree(problem, sf.SVMR(0.01, 1, 3), x0=[0], steps=60)
    assert result.guards.rescales and not result.guards.resets


def test_row_dependent_domain_triggers_restart():
    x, a = sf.Variable(), make_column([0.0, 1, 2, 3])
    problem = sf.Problem(sf.mean(sf.log(sf.mean(a * x**2) + a)))
    indices = [[[1], [3], [1]], [[1], [0], [1]]]
    assert assert_devices_agree(
        problem, sf.SVMR(0.8, 0.01, 1), x0=[1], indices=indices, steps=2
    ).guards.restarts


def test_divergence_error_and_last_result_match_cpu():
    problem, errors = problems.mean_variance(datasets.returns(50, 3), domain=None), []
    for device in ("cuda", "cpu"):
        with pytest.raises(sf.DivergenceError) as exception_info:
            sf.minimize(problem, sf.SVMR(1e3, 0.1, 4), steps=500, device=device)
        errors.append(exception_info.value)
    assert str(errors[0]) == str(errors[1])
    assert_same_result(errors[0].result, errors[1].result)
    with pytest.raises(sf.DivergenceError, match="x0"):
        sf.minimize(problem, SVMR, x0=[1e300] * 3, device="cuda")


def test_state_resumes_on_either_device():
    problem = PROBLEM_FACTORIES["mean_variance"](*make_data(11))
    options = {"x0": make_test_point(problem), "output": "average"}
    uninterrupted = sf.minimize(problem, LARGE_BATCH_SVMR, steps=4, device="cuda", **options)
    for first_device, second_device in [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")]:
        first_half = sf.minimize(problem, LARGE_BATCH_SVMR, steps=2, device=first_device, **options)
        resumed = sf.minimize(problem, resume=first_half.state, steps=2, device=second_device)
        (assert_array_equal if first_device == second_device else assert_close)(
            resumed.x, uninterrupted.x
        )


def test_callback_matches_cpu_and_interrupt_is_resumable():
    problem, iterates = PROBLEM_FACTORIES["mean_variance"](*make_data(11)), []
    assert_devices_agree(
        problem,
        SVMR,
        steps=9,
        every=4,
        callback=lambda iterate: iterates.append([iterate.steps, *iterate.x]),
    )
    assert_close(iterates[:3], iterates[3:])

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(sf.Interrupted) as exception_info:
        sf.minimize(problem, SVMR, steps=9, every=4, callback=raise_interrupt, device="cuda")
    resumed = sf.minimize(problem, resume=exception_info.value.result.state, steps=5, device="cuda")
    assert_array_equal(resumed.x, sf.minimize(problem, SVMR, steps=9, device="cuda").x)


def test_max_time_stops_run():
    problem = PROBLEM_FACTORIES["mean_variance"](*make_data(11))
    sf.minimize(problem, SVMR, steps=1, device="cuda")
    result = sf.minimize(problem, SVMR, steps=10**15, max_time=0.2, device="cuda")
    assert not result.success and "max_time" in result.message


@requires_emulator
def test_launch_executes_multiple_steps(monkeypatch):
    monkeypatch.setattr("storm_fast._backends.cuda.runs.time.perf_counter", lambda: 0.0)
    assert_devices_agree(
        PROBLEM_FACTORIES["mean_variance"](*make_data(11)), sf.SVMR(0.05, 0.2, 1), steps=200
    )
    assert [name for name, *_ in emulator.launches] == ["run"] * 3 + ["evaluate"]


def test_huber_loss_matches_cpu():
    x, y = make_data(11)[:2]
    data = sf.Dataset(x=x, y=y)
    error = data["x"] @ sf.Variable(11) - data["y"]
    assert_devices_agree(sf.Problem(sf.mean(sf.huber(error, 0.5))), SVMR)


def test_accurate_variants_match_cpu():
    x, y = make_data(11)[:2]
    data, w = sf.Dataset(x=x, y=y), sf.Variable(11)
    error = data["x"] @ w - data["y"]
    variance = sf.mean((error + 1e6) ** 2) - sf.mean(error + 1e6) ** 2
    problem = sf.Problem(variance + 1e14 * sf.log(sf.mean(sf.exp(1e-14 * error**2))))
    point = make_test_point(problem)
    result = sf.minimize(problem, SVMR, x0=point, steps=0, device="cuda")
    errors = x @ point - y
    assert result.fun == pytest.approx(np.var(errors) + np.mean(errors**2), rel=1e-8)
