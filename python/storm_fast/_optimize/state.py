"""`State`, from which a run resumes, and the checks of its compatibility with a problem.

The checkpoint modules are imported on first use, to reduce the package's import time.
"""

# The functions of this module create and read the private fields of `State`.
# ruff: noqa: SLF001

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from .._backends.protocol import RunSnapshot, SolverSnapshot
from .._data.labels import VariableLabels
from .._methods.named import Method
from .._problem.compiled import CompiledProblem
from .._problem.fingerprints import ProblemFingerprint
from .._problem.points import LabeledPoint
from .._utils.types import Floats

# A value, or a function that computes it on demand.
type LazyFloat = float | Callable[[], float]


@dataclass(frozen=True, eq=False)
class State(LabeledPoint):
    """A run at its last step. Pass it as `resume` to continue exactly as if it had not stopped.

    It contains no data rows. It can be pickled, or stored in a file with `save` and `State.load`.
    """

    # None for the default solver.
    method: Method | None
    seed: int
    output: str
    mu: float | None
    _problem_fingerprint: ProblemFingerprint = field(repr=False)
    _layout_fingerprint: str = field(repr=False)
    # The `state` of a `RunSnapshot` is in the canonical order of `Layout`.
    _snapshot: RunSnapshot | SolverSnapshot = field(repr=False)
    # The objective at `x`, which identifies the problem even if it is compiled differently.
    _objective_value: LazyFloat = field(repr=False)
    oracle_calls: int | None = field(default=None, repr=False)
    # The number of auxiliary variables at the end of the snapshot's points.
    _auxiliary_count: int = field(default=0, repr=False)
    # The point against which a named method's divergence is measured, or None for the default.
    _start_point: Floats | None = field(default=None, repr=False)
    _variable_labels: Sequence[VariableLabels] = field(default=(), repr=False)

    @property
    def steps(self) -> int:
        """The number of steps taken so far."""
        snapshot = self._snapshot
        return (snapshot.counts if isinstance(snapshot, RunSnapshot) else snapshot).step_count

    @property
    def x(self) -> Floats:
        """The point that the run returned."""
        snapshot = self._snapshot
        if isinstance(snapshot, SolverSnapshot):
            point = snapshot.x
        else:
            is_last = self.output == "last"
            point = snapshot.state[: len(snapshot.output)] if is_last else snapshot.output
        return point[: point.size - self._auxiliary_count].copy()

    def _get_labeled_point(self) -> tuple[Floats, Sequence[VariableLabels]]:
        return self.x, self._variable_labels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint atomically: a killed process leaves an earlier one at `path` valid."""
        from .checkpoint_file import write_atomically

        write_atomically(path, _encode_state(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> State:
        """Read a checkpoint, without running any code from it.

        Raises
        ------
        ValueError
            If the file is truncated, corrupted, not a checkpoint, or of a newer format.
        """
        with open(os.fspath(path), "rb") as file:
            return _read_state(file, repr(os.fspath(path)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_state, (_encode_state(self),)


def create_state(
    problem: CompiledProblem,
    snapshot: RunSnapshot | SolverSnapshot,
    *,
    method: Method | None,
    seed: int,
    output: str,
    mu: float | None,
    objective_value: LazyFloat,
    oracle_calls: int | None,
    start_point: Floats | None,
) -> State:
    if isinstance(snapshot, RunSnapshot):
        snapshot = RunSnapshot(problem.layout.pack_state(snapshot.state), *snapshot[1:])
    return State(
        method=method,
        seed=seed,
        output=output,
        mu=mu,
        _problem_fingerprint=problem.fingerprint,
        _layout_fingerprint=problem.layout.fingerprint,
        _snapshot=snapshot,
        _objective_value=objective_value,
        oracle_calls=oracle_calls,
        _auxiliary_count=problem.objective.auxiliary_count,
        _start_point=start_point,
        _variable_labels=[spec.labels for spec in problem.variables],
    )


def get_start_point(state: State, problem: CompiledProblem) -> Floats | None:
    """Return the start of the run that `state` continues. On other rows, that is `state.x`."""
    is_same_data = state._problem_fingerprint.data_hash == problem.fingerprint.data_hash
    return state._start_point if is_same_data else state.x


def restore_run_snapshot(
    state: State,
    problem: CompiledProblem,
    method: Method,
    output: str,
    mu: float | None,
    threads: int,
) -> RunSnapshot:
    """Return the engine state of a named method, or raise ValueError if `state` is incompatible."""
    _check_problem(state, problem, threads)
    _check_settings(state, method, output, mu)
    snapshot = state._snapshot
    assert isinstance(snapshot, RunSnapshot)
    return snapshot._replace(state=problem.layout.unpack_state(snapshot.state))


def restore_solver_snapshot(state: State, problem: CompiledProblem, threads: int) -> SolverSnapshot:
    """Return the default solver's state, or raise ValueError if `state` is incompatible."""
    _check_problem(state, problem, threads)
    _check_settings(state, None, "last", None)
    assert isinstance(state._snapshot, SolverSnapshot)
    return state._snapshot._replace(x=state.x)


def _check_settings(state: State, method: Method | None, output: str, mu: float | None) -> None:
    if _get_method_kind(method) != _get_method_kind(state.method):
        source = repr(state.method) if state.method else "the default solver"
        raise ValueError(
            f"this state comes from {source:.200}; a resumed run may change the method's numeric "
            "parameters, but not its kind or whether it has a radius. "
            "To start from its point, pass x0=state.x"
        )
    if (output, mu) != (state.output, state.mu):
        raise ValueError(f"this state has output={state.output!r} and mu={state.mu}; keep them")


def _get_method_kind(method: Method | None) -> tuple[str, bool] | None:
    return None if method is None else (method.name, method.radius is None)


def _check_problem(state: State, problem: CompiledProblem, threads: int) -> None:
    saved, current = state._problem_fingerprint, problem.fingerprint
    if saved.lineage_id == current.lineage_id:
        return
    # This also raises if a label is missing.
    if (
        any(state._variable_labels)
        and state.x.size == problem.dimension
        and (problem.flatten_point(state, "this state") != state.x).any()
    ):
        raise ValueError(
            "this state has the labels of the problem's variables in another order; select the "
            "columns in their original order, or pass x0=state, which is aligned by label"
        )
    is_same_objective = problem.matches_objective_hash(saved.objective_hash)
    if state._layout_fingerprint == problem.layout.fingerprint:
        if saved.data_hash == current.data_hash:
            if _has_same_value(state, problem, threads, default=is_same_objective):
                return
        elif (
            is_same_objective and _get_data_hashes(saved) & _get_data_hashes(current)
        ) or _has_same_value_to_rounding(state, problem, threads):
            return
    if is_same_objective:
        raise ValueError(
            "this state belongs to another problem, with the same formula but other rows; to start "
            "from its point, pass x0=state.x, or build the problem on its original rows and "
            "replace them with `problem.with_data`"
        )
    raise ValueError(
        "this state belongs to another problem; to start from its point, pass x0=state.x"
    )


def _get_data_hashes(fingerprint: ProblemFingerprint) -> set[str]:
    return {fingerprint.data_hash, fingerprint.original_data_hash}


def _has_same_value(state: State, problem: CompiledProblem, threads: int, default: bool) -> bool:
    """Compare the objective at `state.x` with the saved value, unless that is not finite."""
    saved_value = _get_objective_value(state)
    if not math.isfinite(saved_value):
        return default
    x = problem.flatten_point(state.x)
    # Older checkpoints store the value of the literal program, including its cancellation error.
    return any(
        math.isclose(model.evaluate(x, False, threads)[0], saved_value, rel_tol=1e-9, abs_tol=1e-14)
        for model in ((problem,) if problem.tail_risks else (problem, problem.model))
    )


def _has_same_value_to_rounding(state: State, problem: CompiledProblem, threads: int) -> bool:
    """Whether the rows can differ by rounding only, as if another processor recomputed them."""
    value, saved_value = problem.compute_value(state.x, threads), _get_objective_value(state)
    # An objective near 0 has the rounding error of its terms, which the default start estimates.
    rounding_error = 1e-15 * abs(problem.compute_default_value(threads))
    return math.isfinite(value + rounding_error) and math.isclose(
        value, saved_value, rel_tol=1e-12, abs_tol=rounding_error
    )


def _get_objective_value(state: State) -> float:
    value = state._objective_value
    return value() if callable(value) else value


def _encode_state(state: State) -> bytes:
    from .checkpoint import Checkpoint, encode_checkpoint

    checkpoint = Checkpoint(
        method=state.method,
        seed=state.seed,
        output=state.output,
        mu=state.mu,
        problem_fingerprint=state._problem_fingerprint,
        layout_fingerprint=state._layout_fingerprint,
        snapshot=state._snapshot,
        objective_value=_get_objective_value(state),
        oracle_calls=state.oracle_calls,
        auxiliary_count=state._auxiliary_count,
        start_point=state._start_point,
        variable_labels=state._variable_labels,
    )
    return encode_checkpoint(checkpoint)


def _read_state(file: BinaryIO, source_name: str) -> State:
    from .checkpoint import read_checkpoint

    checkpoint = read_checkpoint(file, source_name)
    return State(
        method=checkpoint.method,
        seed=checkpoint.seed,
        output=checkpoint.output,
        mu=checkpoint.mu,
        _problem_fingerprint=checkpoint.problem_fingerprint,
        _layout_fingerprint=checkpoint.layout_fingerprint,
        _snapshot=checkpoint.snapshot,
        _objective_value=checkpoint.objective_value,
        oracle_calls=checkpoint.oracle_calls,
        _auxiliary_count=checkpoint.auxiliary_count,
        _start_point=checkpoint.start_point,
        _variable_labels=checkpoint.variable_labels,
    )


def _unpickle_state(content: bytes) -> State:
    return _read_state(io.BytesIO(content), "a pickled state")
