"""Compares studies on the GPU with the CPU backend."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from storm_fast import datasets
from storm_fast._backends.cuda import batches
from storm_fast._backends.cuda.model import Model
from storm_fast.schedules import Adaptive, PowerDecay

from tests.support.cuda_emulator import emulator, requires_emulator
from tests.support.gpu_cases import PROBLEM_FACTORIES, assert_close, make_column, make_data

pytestmark = pytest.mark.usefixtures("cupy")

SVMR = sf.SVMR(0.05, 0.2, 8, 40)
STUDY_OPTIONS = {"steps": 8, "every": 4, "repeats": 2, "seed": 5}


def run_on_both_devices(study, *args, **options):
    return [study(*args, device=device, **STUDY_OPTIONS | options) for device in ("cuda", "cpu")]


def assert_distances_agree(problem, method, **options):
    actual, expected = run_on_both_devices(sf.stability, problem, method, **{"rows": 5, **options})
    assert expected.distances.any()
    assert_allclose(actual.paths, expected.paths, rtol=1e-9, atol=1e-13)
    assert not actual.paths[expected.paths == 0].any()
    return actual


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("least_squares", sf.STORM(Adaptive(0.3, 2, 5), Adaptive(0.3, 2, 5), 8)),
        ("robust_logistic", sf.COVER(0.05, 0.2, 8, radius=0.1)),
        ("mean_semideviation", SVMR),
        ("group_robust", SVMR),
        ("mean_variance", sf.SARAHC(0.05, 2, 3)),
        ("mean_variance", sf.SGD(0.05, 8)),
        ("mean_variance", sf.SCGD(0.05, 0.2, 8)),
        ("mean_variance", sf.SCSC(0.05, 0.2, 8)),
        ("mean_variance", sf.NASA(PowerDecay(0.5, 1), PowerDecay(0.9, 0.5), 8)),
    ],
    ids=repr,
)
def test_stability_matches_cpu(name, method):
    assert_distances_agree(PROBLEM_FACTORIES[name](*make_data(6)), method, output="average")


def test_float32_device_rows_with_float64_fresh_rows(cupy):
    problem = PROBLEM_FACTORIES["mean_variance"](cupy.asarray(make_data(40, np.float32)[0]))
    fresh = sf.Dataset(returns=make_data(40, seed=1)[0])
    actual = assert_distances_agree(problem, SVMR, fresh=fresh)
    assert_array_equal(
        sf.stability(problem, SVMR, fresh=fresh, rows=5, **STUDY_OPTIONS).paths, actual.paths
    )


def test_stability_of_selected_dataset_with_replayed_indices():
    problem, rng = datasets.Quintic(levels=2).sample(20, 0), np.random.default_rng(0)
    indices = [rng.integers(20, size=(9, 4)) for _ in problem.streams]
    fresh = datasets.Quintic(levels=2).sample(20, 1).datasets[1]
    assert_distances_agree(problem, SVMR, dataset=1, fresh=fresh, indices=indices, repeats=1)


def test_safeguards_apply_per_run():
    x = sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(make_column([1, 2, 1, 9]) * x**2)))
    options = {"rows": range(4), "fresh": sf.Dataset(a=[-0.5, 30, 0, -1]), "x0": [1], "repeats": 4}
    assert_distances_agree(problem, sf.SVMR(0.1, 0.1, 1), **options)


def test_runs_are_split_across_launches(monkeypatch):
    problem = PROBLEM_FACTORIES["mean_variance"](*make_data(6))
    monkeypatch.setattr(batches, "_LAUNCH_BYTES", 8000)
    assert_distances_agree(problem, SVMR)
    actual, expected = run_on_both_devices(sf.convergence, problem, SVMR, repeats=7)
    assert_close(actual.values, expected.values)


def test_large_batches_use_sequential_grid_launches(monkeypatch):
    monkeypatch.setattr(batches, "_SATURATING_ELEMENT_COUNT", 1)
    problem, method = PROBLEM_FACTORIES["mean_variance"](*make_data(11)), sf.SVMR(0.05, 0.2, 300)
    actual, expected = run_on_both_devices(sf.convergence, problem, method, repeats=1, every=8)
    assert_close([*actual.values[0], *actual.x[0]], [*expected.values[0], *expected.x[0]])


def test_estimator_error_matches_cpu():
    actual, expected = run_on_both_devices(
        sf.estimator_error, PROBLEM_FACTORIES["mean_variance"](*make_data(6)), SVMR
    )
    assert_close(actual.value_norms, expected.value_norms)
    assert_close(actual.jacobian_norms, expected.jacobian_norms)


def test_generalization_gap_with_holdout_matches_cpu():
    actual, expected = run_on_both_devices(
        sf.generalization_gap, PROBLEM_FACTORIES["group_robust"](*make_data(6)), SVMR
    )
    assert_close([actual.train, actual.test], [expected.train, expected.test])


def test_excess_risk_matches_cpu():
    actual, expected = run_on_both_devices(sf.excess_risk, datasets.Quintic(levels=2), SVMR, n=60)
    assert_close(actual.totals, expected.totals)
    # The other two terms depend on the default solver's minimum.
    assert_close(actual.terms[:, 0], expected.terms[:, 0])
    assert_allclose(actual.terms, expected.terms, atol=1e-6)


def test_sweep_continues_after_divergence():
    problem = PROBLEM_FACTORIES["mean_variance"](*make_data(6), domain=None)
    over = {"step": [1e6, 0.05, 0.01], "batch": [2, 8]}
    actual, expected = run_on_both_devices(sf.sweep, sf.convergence, problem, SVMR, over=over)
    assert_array_equal(np.isnan(actual.estimate().value), [[True] * 2, [False] * 2, [False] * 2])
    assert_close(actual.estimate().value, expected.estimate().value)


@requires_emulator
def test_sweep_runs_share_launches():
    over = {"step": [0.05, 0.01], "beta": [0.1, 0.5, 0.9]}
    problem = PROBLEM_FACTORIES["mean_variance"](*make_data(6))
    sf.sweep(sf.convergence, problem, SVMR, over=over, device="cuda", **STUDY_OPTIONS)
    assert [launch[:2] for launch in emulator.launches] == [("run", 12)] * 2 + [("evaluate", 36)]


def test_study_computes_initial_point_and_evaluation_job_once_per_problem(cupy):
    problem = PROBLEM_FACTORIES["mean_variance"](cupy.asarray(make_data(6)[0]))
    with (
        patch.object(Model, "find_initial_point", autospec=True) as find_initial_point,
        patch.object(batches, "Launch", wraps=batches.Launch) as create_launch,
    ):
        find_initial_point.return_value = np.full(6, 1 / 6)
        sf.convergence(problem, SVMR, steps=2, repeats=5)
    assert find_initial_point.call_count == 1
    # The job counts of the runs and of the evaluation.
    assert [len(call.args[1]) for call in create_launch.call_args_list] == [5, 1]


def test_divergence_error_identifies_run():
    problem = sf.Problem(sf.mean((make_column(np.ones(20)) * sf.Variable() - 1) ** 2))
    options = {"fresh": sf.Dataset(a=[1, 1e4]), "rows": [2, 3], "seed": 4, "repeats": 1}
    messages = []
    for device in ("cuda", "cpu"):
        with pytest.raises(sf.DivergenceError, match="seed 4 and row 3 replaced") as exception_info:
            sf.stability(problem, sf.STORM(0.1, 0.5, 8), device=device, **options)
        messages.append(str(exception_info.value))
    assert messages[0] == messages[1]


def test_study_runs_on_executor():
    with ThreadPoolExecutor(1) as executor:
        assert_distances_agree(
            PROBLEM_FACTORIES["mean_variance"](*make_data(6)), SVMR, executor=executor
        )


def test_max_time_stops_study_and_threads():
    problem = PROBLEM_FACTORIES["mean_variance"](*make_data(6))
    study = sf.stability(problem, SVMR, rows=5, steps=10**12, max_time=0.2, device="cuda")
    assert not study.success and "max_time" in study.message
    for thread in threading.enumerate():
        if thread.name.startswith("storm_fast"):
            thread.join(60)
            assert not thread.is_alive()


@requires_emulator
@pytest.mark.parametrize("study", [sf.stability, sf.convergence])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"device_count": 0}, "no usable GPU"), ({"free_bytes": 999}, "memory")],
)
def test_unusable_gpu_raises_runtime_error(study, overrides, message):
    vars(emulator.hardware).update(overrides)
    with pytest.raises(RuntimeError, match=message):
        study(PROBLEM_FACTORIES["mean_variance"](*make_data(6)), SVMR, device="cuda")
