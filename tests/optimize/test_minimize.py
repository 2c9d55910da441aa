"""`minimize` with a named method: callbacks, stopping, resuming and argument validation."""

import _thread
import pickle
import threading
from dataclasses import replace

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from storm_fast import _core, datasets, problems, reference
from storm_fast.schedules import Adaptive, PowerDecay

RETURNS = datasets.returns(40, 3)
PORTFOLIO = problems.mean_variance(RETURNS)
METHOD = sf.SVMR(0.05, 0.2, 4)
UNBOUNDED_STEP_COUNT = 10**14


def run_minimize(**options):
    return sf.minimize(**{"problem": PORTFOLIO, "method": METHOD} | options)


def test_result_reports_steps_passes_and_history():
    result = run_minimize(steps=100)
    assert (result.success, result.steps, result.passes) == (True, 100, 101 * 2 * 4 / 40)
    assert result.fun == PORTFOLIO.value(result.x)
    assert_array_equal(result["weights"], result.x)
    history = result.history
    assert [*history.steps[:3], history.steps[-1]] == [0, 1, 2, 100]
    assert_allclose(history.passes, (history.steps + 1) * 8 / 40)
    assert np.isfinite([history.objective, history.gradient_norm, history.seconds]).all()
    assert pickle.loads(pickle.dumps(result)).fun == result.fun


def test_variables_keep_creation_order_and_shape():
    matrix, scalar, vector = sf.Variable((2, 3)), sf.Variable(name="b"), sf.Variable(2)
    problem = sf.Problem(sf.sum(vector**2) + scalar**2 + sf.sum(matrix**2))
    x0 = {vector: [7, 8], "b": 6, matrix: np.arange(6).reshape(2, 3)}
    for minimize in (sf.minimize, reference.minimize):
        result = minimize(problem, sf.STORM(0.25, 0.5, 1), x0=x0, steps=1)
        assert_allclose(result.x, np.arange(9) / 2)
        assert (result[matrix].shape, result["b"], result[vector].shape) == ((2, 3), 3, (2,))
        with pytest.raises(KeyError, match="not one of"):
            result[sf.Variable()]


def test_x0_is_projected_and_not_mutated():
    x0 = np.array([2.0, 0, 0])
    assert_allclose(run_minimize(x0=x0, steps=0).x, [1, 0, 0])
    assert x0[0] == 2
    assert_allclose(run_minimize(steps=0).x, [1 / 3] * 3)


def test_seed_determines_sampling():
    assert_array_equal(run_minimize().x, run_minimize(seed=0).x)
    assert not np.allclose(run_minimize().x, run_minimize(seed=1).x)


def test_callback_receives_iterates_without_affecting_run():
    iterates = []

    def record_iterate(iterate):
        iterates.append((iterate.steps, iterate["weights"].copy()))
        iterate.x[:] = 0

    assert_array_equal(
        run_minimize(steps=10, callback=record_iterate, every=4).x, run_minimize(steps=10).x
    )
    assert [steps for steps, _ in iterates] == [4, 8, 10]
    assert_array_equal(iterates[1][1], run_minimize(steps=8).x)


def raise_stop_iteration(iterate):
    if iterate.steps == 5:
        raise StopIteration


@pytest.mark.parametrize("callback", [lambda iterate: iterate.steps == 5, raise_stop_iteration])
def test_callback_stops_run(callback):
    result = run_minimize(callback=callback)
    assert (result.steps, result.success) == (5, False)
    assert "callback" in result.message


def test_callback_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        run_minimize(callback=lambda _: 1 / 0)


def test_max_time_stops_run():
    result = run_minimize(steps=UNBOUNDED_STEP_COUNT, max_time=0.01)
    assert not result.success
    assert "max_time" in result.message
    assert_array_equal(result.x, run_minimize(steps=result.steps).x)


@pytest.mark.parametrize("method", [METHOD, sf.SVMR(0.05, 0.2, 10**6)])
def test_keyboard_interrupt_keeps_resumable_state(method):
    state = run_minimize(steps=0).state
    # The timer fires only if the run releases the GIL.
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(sf.Interrupted) as exception_info:
        run_minimize(method=method, resume=state, steps=UNBOUNDED_STEP_COUNT)
    result = exception_info.value.result
    assert not result.success
    uninterrupted = run_minimize(method=method, resume=state, steps=result.steps + 1)
    assert_array_equal(sf.minimize(PORTFOLIO, resume=result.state, steps=1).x, uninterrupted.x)


def test_progress_bar_is_opt_in_outside_terminal(capsys):
    run_minimize(steps=500)
    assert capsys.readouterr() == ("", "")
    run_minimize(steps=500, progress=True)
    assert "500/500" in capsys.readouterr().err


@pytest.mark.parametrize(
    "method",
    [
        sf.STORM(Adaptive(0.1, 1, 5), Adaptive(0.1, 1, 5), 1),
        sf.COVER(0.05, 0.2, 1, 8, radius=0.3),
        sf.SVMR(PowerDecay(0.05, 0.5), [0.3, 0.1] * 15, PowerDecay(1, -0.5)),
        sf.SARAHC(0.05, 2, 4),
        sf.NASA(0.05, 0.2, 3),
    ],
)
@pytest.mark.parametrize("output", ["last", "average", "weighted", "uniform"])
def test_resumed_run_equals_uninterrupted_run(method, output, monkeypatch):
    monkeypatch.setattr(_core, "JIT_THRESHOLD", 20)
    problem = problems.entropic_risk(RETURNS + 900, risk_aversion=0 if method.levels == 1 else 1)
    options = {"output": output, "mu": 2 if output == "weighted" else None, "seed": 5}
    uninterrupted = sf.minimize(problem, method, steps=30, **options)
    result = sf.minimize(problem, method, steps=0, **options)
    for steps in (13, 10, 7):
        problem, state = pickle.loads(pickle.dumps((problem, result.state)))
        result = sf.minimize(problem, resume=state, steps=steps)
    assert_array_equal(result.x, uninterrupted.x)
    for name in ("steps", "passes", "guards", "radius_share"):
        assert getattr(result, name) == getattr(uninterrupted, name)


def test_resume_accepts_new_hyperparameters_and_rows():
    partial = run_minimize(steps=3)
    resumed = run_minimize(method=replace(METHOD, step=0.01), resume=partial.state, steps=2)
    assert_array_equal(
        resumed.x, run_minimize(method=replace(METHOD, step=[0.05] * 3 + [0.01] * 2)).x
    )
    new_problem = PORTFOLIO.with_data({PORTFOLIO.datasets[0]: sf.Dataset(returns=RETURNS[:9])})
    assert run_minimize(problem=new_problem, resume=partial.state, steps=2).steps == 5


STATE = run_minimize(steps=1).state
ROW_INDICES = np.zeros((3, 2), int)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (r"(?s)STORM needs.*level 2.*SVMR", {"method": sf.STORM(0.1, 0.1, 1)}),
        (
            r"(?s)SARAHC needs.*level 3.*SVMR",
            {"method": sf.SARAHC(0.1, 1, 1), "problem": problems.mean_deviation(RETURNS)},
        ),
        ("method must", {"method": "svmr"}),
        ("method must", {"method": sf.SVMR}),
        ("Problem", {"problem": sf.Variable() ** 2}),
        ("x0 has 2 elements", {"x0": [1, 0]}),
        ("finite", {"x0": [1, 0, np.nan]}),
        ("steps", {"steps": -1}),
        ("steps", {"steps": 1.5}),
        ("seed", {"seed": -1}),
        ("tol", {"tol": 1e-3}),
        ("output", {"output": "best"}),
        ("needs mu", {"output": "weighted"}),
        (r"mu \* step", {"output": "weighted", "mu": 100}),
        ("threads", {"threads": 0}),
        ("device", {"device": "tpu"}),
        ("max_time", {"max_time": -1}),
        ("callback", {"callback": 3}),
        ("covers 2 steps", {"method": sf.SVMR([0.1, 0.1], 0.1, 1), "steps": 3}),
        ("covers 2 steps", {"indices": [ROW_INDICES, ROW_INDICES], "steps": 3}),
        ("2 streams", {"indices": [ROW_INDICES]}),
        ("index 40 in row 0.*out of range", {"indices": [ROW_INDICES, ROW_INDICES + 40]}),
        ("index -1", {"indices": [ROW_INDICES - 1, ROW_INDICES]}),
        ("integers", {"indices": [ROW_INDICES, ROW_INDICES + 0.5]}),
        ("shape", {"indices": [ROW_INDICES, [0, 1, 2]]}),
        ("grow beyond", {"method": sf.SVMR(0.1, 0.1, PowerDecay(1, -9))}),
        ("no x0", {"resume": STATE, "x0": [1, 0, 0]}),
        ("its kind", {"resume": STATE, "method": sf.SGD(0.1, 1)}),
        ("keep them", {"resume": STATE, "output": "average"}),
        ("another problem", {"resume": STATE, "problem": problems.entropic_risk(RETURNS)}),
        ("other rows", {"resume": STATE, "problem": problems.mean_variance(RETURNS + 1)}),
    ],
)
def test_invalid_argument_error_names_cause(message, options):
    with pytest.raises((TypeError, ValueError), match=message):
        run_minimize(**options)
