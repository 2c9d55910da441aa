"""Checkpoints of format 1, written by the first release, still load and resume."""

import json

import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.checkpoint_cases import (
    FEATURES,
    FIXTURE_DIRECTORY,
    LABELS,
    METHOD_CASES,
    RESUMED_STEP_COUNT,
    SAVED_STEP_COUNT,
    SOLVER_CASES,
    TARGETS,
    summarize_result,
)

CASES = METHOD_CASES | SOLVER_CASES


def load_state(name):
    return sf.State.load(FIXTURE_DIRECTORY / f"{name}.checkpoint")


def load_expected(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def read_header(path):
    """Return the JSON line of a checkpoint, without the number of the release that wrote it."""
    return json.loads(path.read_bytes().split(b"\n")[1]) | {"release": None}


@pytest.mark.parametrize("name", CASES)
def test_load_restores_method_and_point(name):
    state = load_state(name)
    assert state.method == CASES[name].method
    assert_array_equal(state.x, load_expected(name)["saved_x"])


@pytest.mark.parametrize("name", METHOD_CASES)
def test_named_method_resumes_to_stored_result(name):
    problem, expected = METHOD_CASES[name].build_problem(), load_expected(name)
    actual = summarize_result(
        sf.minimize(problem, resume=load_state(name), steps=RESUMED_STEP_COUNT)
    )
    # Rounding differs between processors.
    for key in ("x", "fun"):
        assert_allclose(actual.pop(key), expected[key], rtol=1e-9, atol=1e-11)
    assert actual == {key: expected[key] for key in actual}


@pytest.mark.parametrize("name", CASES)
def test_run_resumes_on_replaced_rows(name):
    """With other rows, only the formula's fingerprint can identify the problem."""
    problem, state = CASES[name].build_problem(), load_state(name)
    data = sf.Dataset(x=-FEATURES, y=-TARGETS, label=LABELS)
    result = sf.minimize(problem.with_data({problem.datasets[0]: data}), resume=state, steps=1)
    assert result.steps == CASES[name].options.get("steps", SAVED_STEP_COUNT) + 1


@pytest.mark.parametrize("name", METHOD_CASES)
def test_save_writes_header_of_format_1(name, tmp_path):
    load_state(name).save(tmp_path / "copy")
    assert read_header(tmp_path / "copy") == read_header(FIXTURE_DIRECTORY / f"{name}.checkpoint")


@pytest.mark.parametrize("name", SOLVER_CASES)
def test_default_solver_resumes_to_optimum(name):
    result = sf.minimize(SOLVER_CASES[name].build_problem(), resume=load_state(name))
    assert result.success, result.message
    assert result.fun == pytest.approx(load_expected(name)["fun"], rel=1e-6)
