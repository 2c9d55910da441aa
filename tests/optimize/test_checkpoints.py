"""Saving, loading and resuming a `State`, and rejection of invalid checkpoint files."""

import copy
import hashlib
import json
import os
import pickle
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from storm_fast._compiler import levels
from storm_fast._ir import program
from storm_fast._problem import program_cache
from storm_fast._problem.problem import get_compiled
from storm_fast.schedules import Adaptive, PowerDecay

FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures/format-1.checkpoint"
# No random generator, so that the values are the same in every NumPy version.
ROWS = (np.arange(60 * 20).reshape(60, 20) ** 2 % 101 - 50) / 50
TARGETS = np.arange(60) % 7 - 3.0


def build_three_levels(rows=ROWS, ridge=0.1, domain=None):
    """Three levels, with a vector mean, two variables and a mean that must be rescaled."""
    data = sf.Dataset(x=rows, y=TARGETS)
    w, b = sf.Variable(20, domain or sf.Ball(2)), sf.Variable()
    error = (data["x"] - sf.mean(data["x"])) @ w + b - data["y"]
    return sf.Problem(sf.log(sf.mean(sf.exp(500 + error**2 / 20))) + ridge * (w @ w))


def run_fixture_method(steps):
    method = sf.SVMR(PowerDecay(0.1, 0.5), 0.2, [4, 8] * 30, radius=50)
    return sf.minimize(build_three_levels(), method, steps=steps, seed=7, output="average")


def build_one_level():
    return sf.problems.least_squares(ROWS, TARGETS, l1=0.01)


def build_two_levels():
    return sf.problems.mean_variance(ROWS, row_weights=TARGETS + 3)


@pytest.fixture
def checkpoint_path(tmp_path):
    run_fixture_method(20).state.save(tmp_path / "run")
    return tmp_path / "run"


def save_and_load(state, directory):
    state.save(directory / "state")
    return sf.State.load(str(directory / "state"))


@pytest.mark.parametrize(
    ("build", "method", "options"),
    [
        (build_one_level, sf.STORM(*[Adaptive(0.1, 1, 10)] * 2, 2), {"output": "uniform"}),
        (build_one_level, sf.SGD(np.linspace(0.1, 0.01, 50), 3), {"output": "weighted", "mu": 0.5}),
        (
            build_two_levels,
            sf.COVER(0.05, PowerDecay(0.5, 0.5), 1, radius=0.5),
            {"seed": 2**64 - 1},
        ),
        (build_two_levels, sf.SARAHC(0.05, 2, period=7), {}),
        (build_two_levels, sf.SARAHC(0.05, 2, period=7, refresh=(9, 5, 6)), {}),
        (build_three_levels, sf.SVMR(0.05, 0.1, PowerDecay(1, -0.5), 16), {"output": "average"}),
        (build_three_levels, sf.SVMR(0.05, 0.1, 1, radius=0.3), {}),
        (build_three_levels, sf.NASA(0.05, 0.3, 4), {}),
        (build_three_levels, sf.SCGD(0.05, 0.3, 4), {}),
        (build_three_levels, sf.SCSC(0.05, 0.3, 4), {}),
    ],
)
def test_run_resumed_from_file_equals_uninterrupted_run(build, method, options, tmp_path):
    uninterrupted = sf.minimize(build(), method, steps=50, **options)
    run = sf.minimize(build(), method, steps=0, **options)
    for steps in (1, 13, 0, 36):
        state = pickle.loads(pickle.dumps(save_and_load(run.state, tmp_path)))
        assert state.method == method
        assert_array_equal(state.x, run.x)
        run = sf.minimize(build(), resume=state, steps=steps)
    assert_array_equal(run.x, uninterrupted.x)
    for name in ("fun", "steps", "passes", "guards", "radius_share", "oracle_calls"):
        assert getattr(run, name) == getattr(uninterrupted, name)


@pytest.mark.parametrize("build", [build_three_levels, build_two_levels, build_one_level])
def test_default_solver_resumes_from_file(build, tmp_path):
    uninterrupted = sf.minimize(build(), tol=1e-12)
    state = save_and_load(sf.minimize(build(), tol=1e-12, steps=1).state, tmp_path)
    resumed = sf.minimize(build(), resume=state)
    assert (state.method, resumed.success) == (None, True)
    assert_allclose(resumed.x, uninterrupted.x, atol=1e-6)


@pytest.mark.parametrize("saved_step_count", [100, 20_000])
def test_resume_is_exact_across_jit_threshold(saved_step_count, tmp_path):
    method = sf.SVMR(0.001, 0.1, 1)
    state = save_and_load(
        sf.minimize(build_three_levels(), method, steps=saved_step_count).state, tmp_path
    )
    resumed = sf.minimize(build_three_levels(), resume=state, steps=30_000 - saved_step_count)
    assert_array_equal(resumed.x, sf.minimize(build_three_levels(), method, steps=30_000).x)


def test_format_1_fixture_resumes():
    """Never regenerate the fixture. If this test fails, `State.load` must convert the format."""
    resumed = sf.minimize(build_three_levels(), resume=sf.State.load(FORMAT_1_PATH), steps=40)
    assert resumed.guards.rescales > 0
    assert_allclose(resumed.x, run_fixture_method(60).x, rtol=0, atol=1e-11)


def test_checkpoint_resumes_after_tape_and_layout_change(checkpoint_path, monkeypatch):
    before, uninterrupted = build_three_levels(), run_fixture_method(60)
    jacobians = levels.compute_jacobians
    monkeypatch.setattr(
        levels, "compute_jacobians", lambda *a: dict(reversed(jacobians(*a).items()))
    )
    monkeypatch.setattr(program, "_CACHE_LINE_SIZE", 1)
    monkeypatch.setattr(program_cache, "_entries", {})
    after = build_three_levels()
    assert (
        get_compiled(after).fingerprint.objective_hash
        != get_compiled(before).fingerprint.objective_hash
    )
    assert not np.array_equal(
        get_compiled(after).layout.indices, get_compiled(before).layout.indices
    )
    resumed = sf.minimize(after, resume=sf.State.load(checkpoint_path), steps=40)
    assert_allclose(resumed.x, uninterrupted.x, rtol=0, atol=1e-11)


def test_state_of_another_problem_is_rejected(checkpoint_path):
    modified_rows = ROWS.copy()
    modified_rows[1] += 1
    for problem, message in [
        (build_one_level(), "another problem; "),
        (build_three_levels(ridge=0.2), "another problem; "),
        (build_three_levels(domain=sf.Ball(3)), "another problem; "),
        (build_three_levels(ROWS * 1.001), "other rows"),
        (build_three_levels(modified_rows), "other rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            sf.minimize(problem, resume=sf.State.load(checkpoint_path), steps=1)
    with pytest.raises(ValueError, match="not its kind"):
        sf.minimize(
            build_three_levels(),
            sf.NASA(0.1, 0.1, 1),
            resume=sf.State.load(checkpoint_path),
            steps=1,
        )


def test_checkpoint_resumes_on_replaced_rows(checkpoint_path):
    def build_with_new_rows():
        problem = build_three_levels()
        return problem.with_data({problem.datasets[0]: sf.Dataset(x=-ROWS[:9], y=TARGETS[:9])})

    sf.minimize(build_with_new_rows(), resume=sf.State.load(checkpoint_path), steps=5).state.save(
        checkpoint_path
    )
    for problem in (build_with_new_rows(), build_three_levels()):
        assert sf.minimize(problem, resume=sf.State.load(checkpoint_path), steps=5).steps == 30


def test_truncation_and_bit_flips_are_detected(checkpoint_path):
    content = checkpoint_path.read_bytes()
    for offset in [*range(40), *range(40, len(content), 13), len(content) - 1]:
        checkpoint_path.write_bytes(content[:offset])
        with pytest.raises(ValueError, match="truncated"):
            sf.State.load(checkpoint_path)
        checkpoint_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        )
        with pytest.raises(ValueError, match=r"corrupted|not a storm_fast checkpoint"):
            sf.State.load(checkpoint_path)


def test_other_file_format_is_rejected_without_execution(checkpoint_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(checkpoint_path.with_name("ran")),)

    for content in (b"a,b\n1,2\n", b"\0" * 1000, pickle.dumps(MkdirOnUnpickle())):
        checkpoint_path.write_bytes(content)
        with pytest.raises(ValueError, match="not a storm_fast checkpoint"):
            sf.State.load(checkpoint_path)
    assert not checkpoint_path.with_name("ran").exists()


def test_newer_format_error_suggests_upgrade(checkpoint_path):
    checkpoint_path.write_bytes(
        checkpoint_path.read_bytes().replace(b"checkpoint 1", b"checkpoint 2")
    )
    with pytest.raises(ValueError, match=r"newer format 2.*upgrade"):
        sf.State.load(checkpoint_path)


@pytest.mark.parametrize("value", [None, -1, 1e308, "os.system", [], {"kind": "x"}, {"floats": 2}])
def test_edited_header_with_valid_checksum_runs_or_is_rejected(checkpoint_path, value):
    format_line, header, arrays = checkpoint_path.read_bytes()[:-32].split(b"\n", 2)
    problem, rejection_count = build_three_levels(), 0
    for key in json.loads(header):
        content = b"\n".join(
            [format_line, json.dumps(json.loads(header) | {key: value}).encode(), arrays]
        )
        checkpoint_path.write_bytes(content + hashlib.sha256(content).digest())
        try:
            sf.minimize(problem, resume=sf.State.load(checkpoint_path), steps=1)
        except ValueError:
            rejection_count += 1
    assert rejection_count >= 8


SAVE_LOOP_SCRIPT = """
import sys, numpy as np, storm_fast as sf
problem = sf.problems.least_squares(np.ones((2, 100_000)), np.ones(2))
state = sf.minimize(problem, sf.SGD(1e-6, 1), steps=3).state
state.save(sys.argv[1])
print(flush=True)
while True:
    state.save(sys.argv[1])
"""


def test_kill_during_save_keeps_previous_checkpoint(tmp_path):
    checkpoint_path = tmp_path / "run"
    with subprocess.Popen(
        [sys.executable, "-c", SAVE_LOOP_SCRIPT, checkpoint_path], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline()
            deadline = time.monotonic() + 20
            while len(os.listdir(tmp_path)) < 2:
                assert time.monotonic() < deadline, "no temporary file appeared within 20 seconds"
        finally:
            process.kill()
    assert sf.State.load(checkpoint_path).steps == 3


@pytest.mark.parametrize("method", [None, sf.SVMR(0.01, 0.1, 8)], ids=["solver", "svmr"])
def test_state_resumes_on_rows_that_differ_in_last_bit(method):
    state = sf.minimize(build_three_levels(), method, steps=3).state
    expected, actual = (
        sf.minimize(build_three_levels(rows), resume=state, steps=20)
        for rows in (ROWS, np.nextafter(ROWS, np.inf))
    )
    assert actual.fun == pytest.approx(expected.fun, 1e-9)


def test_save_syncs_directory_after_rename(tmp_path, monkeypatch):
    path, synced = tmp_path / "state", []

    def record_sync(descriptor):
        synced.append((os.path.samestat(os.fstat(descriptor), tmp_path.stat()), path.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    run_fixture_method(5).state.save(path)
    assert synced == [(False, False), (True, True)]


def test_failed_save_keeps_checkpoint_and_removes_temporary_file(checkpoint_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        run_fixture_method(5).state.save(checkpoint_path)
    with pytest.raises(ValueError, match="not a regular file"):
        run_fixture_method(5).state.save(checkpoint_path.parent)
    assert sf.State.load(checkpoint_path).steps == 20
    assert os.listdir(checkpoint_path.parent) == [checkpoint_path.name]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
def test_save_preserves_permissions_and_symlinks(checkpoint_path):
    checkpoint_path.chmod(0o600)
    link = checkpoint_path.with_name("latest")
    link.symlink_to(checkpoint_path)
    run_fixture_method(5).state.save(link)
    assert link.is_symlink()
    assert (sf.State.load(checkpoint_path).steps, stat.S_IMODE(checkpoint_path.stat().st_mode)) == (
        5,
        0o600,
    )


def test_interrupted_result_is_saved_without_rows(tmp_path):
    def raise_interrupt(iterate):
        if iterate.steps == 10:
            raise KeyboardInterrupt

    method = sf.SGD(0.01, 2)
    with pytest.raises(sf.Interrupted) as exception_info:
        sf.minimize(build_one_level(), method, steps=30, callback=raise_interrupt)
    assert len(pickle.dumps(exception_info.value.result)) < ROWS.nbytes / 2
    state = save_and_load(exception_info.value.result.state, tmp_path)
    resumed = sf.minimize(build_one_level(), resume=state, steps=20)
    assert_array_equal(resumed.x, sf.minimize(build_one_level(), method, steps=30).x)


@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_problem_method_and_result_support_copy_and_pickle(copy_object):
    problem, method = build_three_levels(), sf.SVMR(PowerDecay(0.1, 0.5), 0.2, 4)
    w = problem.variables[0]
    run = sf.minimize(problem, method, steps=10)
    rerun = sf.minimize(copy_object(problem), copy_object(method), steps=10)
    for result in (rerun, copy_object(run)):
        assert_array_equal(result[w], run[copy_object(w)])
        assert_array_equal(result.history.objective, run.history.objective)
        assert result.fun == run.fun
