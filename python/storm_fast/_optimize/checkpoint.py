"""The schema of checkpoint format 1.

Every JSON key, kind string and array position is a literal here, so that renaming or reordering a
field elsewhere cannot change the format. `_problem/fingerprints.py` and `_problem/layout.py` fix
the hashes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._backends.extension import VERSION
from .._backends.protocol import RunAccumulators, RunCounts, RunSnapshot, SolverSnapshot
from .._data.labels import Labels, VariableLabels
from .._methods.named import COVER, NASA, SARAHC, SCGD, SCSC, SGD, STORM, SVMR, Method
from .._methods.settings import MAX_SEED, MAX_STEP_COUNT
from .._problem.fingerprints import ProblemFingerprint
from .._problem.points import convert_labels_to_text
from .._utils.types import Floats
from .._utils.validation import check_integer
from ..schedules import Adaptive, PowerDecay
from .checkpoint_file import decode_record, encode_record

_METHOD_KEYS = ("step", "beta", "batch", "init_batch", "radius")
# The only classes that a file can instantiate, by kind. Keys are public constructor parameters.
_SETTING_SCHEMAS: dict[str, tuple[type, tuple[str, ...]]] = {
    "power_decay": (PowerDecay, ("initial", "power", "offset")),
    "adaptive": (Adaptive, ("k", "w", "c")),
    "storm": (STORM, _METHOD_KEYS),
    "cover": (COVER, _METHOD_KEYS),
    "svmr": (SVMR, _METHOD_KEYS),
    "sarahc": (SARAHC, ("step", "batch", "period", "refresh")),
    "sgd": (SGD, ("step", "batch", "init_batch", "radius")),
    "scgd": (SCGD, _METHOD_KEYS),
    "scsc": (SCSC, _METHOD_KEYS),
    "nasa": (NASA, _METHOD_KEYS),
}


class Checkpoint(NamedTuple):
    # None for the default solver.
    method: Method | None
    seed: int
    output: str
    mu: float | None
    problem_fingerprint: ProblemFingerprint
    layout_fingerprint: str
    # The `state` of a `RunSnapshot` is in the canonical order of `Layout`.
    snapshot: RunSnapshot | SolverSnapshot
    objective_value: float
    oracle_calls: int | None
    auxiliary_count: int
    start_point: Floats | None
    variable_labels: Sequence[VariableLabels]


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    fingerprint = checkpoint.problem_fingerprint
    return encode_record(
        {
            "release": VERSION,
            "method": _encode_setting(checkpoint.method),
            "seed": checkpoint.seed,
            "output": checkpoint.output,
            "mu": None if checkpoint.mu is None else float(checkpoint.mu),
            "problem": {
                "formula": fingerprint.objective_hash,
                "rows": fingerprint.data_hash,
                "first_rows": fingerprint.original_data_hash,
                "family": fingerprint.lineage_id,
            },
            "layout": checkpoint.layout_fingerprint,
            **_encode_snapshot(checkpoint.snapshot),
            # A string, because JSON cannot represent infinity.
            "fun": repr(float(checkpoint.objective_value)),
            "oracle_calls": checkpoint.oracle_calls,
            # These keys are absent if they have their defaults.
            **({"auxiliaries": count} if (count := checkpoint.auxiliary_count) else {}),
            **({} if (start := checkpoint.start_point) is None else {"start": start}),
            **_encode_labels(checkpoint.variable_labels),
        }
    )


def read_checkpoint(file: BinaryIO, source_name: str) -> Checkpoint:
    """Decode `file`, or raise a ValueError that names `source_name`."""
    try:
        return _decode_checkpoint(decode_record(file))
    except ValueError as error:
        raise ValueError(f"cannot load {source_name}: {error}") from None
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"cannot load {source_name}: it contains a value that is unknown to this release "
            f"({error!r:.200})"
        ) from None


def _decode_checkpoint(record: Any) -> Checkpoint:
    method = _decode_setting(record["method"])
    if not isinstance(method, Method | None):
        raise TypeError('"method" is neither a method nor null')
    return Checkpoint(
        method=method,
        seed=check_integer("seed", record["seed"], 0, MAX_SEED),
        output=str(record["output"]),
        mu=None if record["mu"] is None else float(record["mu"]),
        problem_fingerprint=ProblemFingerprint(
            objective_hash=str(record["problem"]["formula"]),
            data_hash=str(record["problem"]["rows"]),
            original_data_hash=str(record["problem"]["first_rows"]),
            lineage_id=str(record["problem"]["family"]),
        ),
        layout_fingerprint=str(record["layout"]),
        snapshot=_decode_snapshot(record, is_solver=method is None),
        objective_value=float(record["fun"]),
        oracle_calls=None if record["oracle_calls"] is None else int(record["oracle_calls"]),
        auxiliary_count=check_integer("auxiliaries", record.get("auxiliaries", 0), 0, 2**31),
        start_point=np.asarray(record["start"], np.float64) if "start" in record else None,
        variable_labels=[
            [[*map(_decode_labels, candidates)] for candidates in axes]
            for axes in record.get("labels", ())
        ],
    )


def _encode_labels(variable_labels: Sequence[VariableLabels]) -> dict[str, Any]:
    encoded = [
        [
            [{"kind": labels.kind, "names": list(labels.names)} for labels in candidates]
            for candidates in convert_labels_to_text(axes, "")
        ]
        for axes in variable_labels
    ]
    return {"labels": encoded} if any(map(any, encoded)) else {}


def _decode_labels(record: Any) -> Labels:
    return Labels(tuple(record["names"]), record["kind"], "the checkpoint")


def _encode_snapshot(snapshot: RunSnapshot | SolverSnapshot) -> dict[str, Any]:
    if isinstance(snapshot, SolverSnapshot):
        output = snapshot.x
        counts = [snapshot.step_count, snapshot.rows_read, 0, 0, 0, 0]
        sums = [snapshot.tol, 0.0, 0.0]
    else:
        output = snapshot.output
        counts = [
            snapshot.counts.step_count,
            snapshot.counts.rows_read,
            snapshot.counts.clip_count,
            snapshot.counts.reset_count,
            snapshot.counts.rescale_count,
            snapshot.counts.restart_count,
        ]
        sums = [
            snapshot.accumulators.squared_norm_sum,
            snapshot.accumulators.divergence_threshold,
            snapshot.accumulators.output_weight,
        ]
    state = snapshot.state
    return {
        "estimates": state if isinstance(state, np.ndarray) else state.encode(),
        "output_point": output,
        "counts": [*map(int, counts)],
        "sums": np.array(sums),
    }


def _decode_snapshot(record: Any, is_solver: bool) -> RunSnapshot | SolverSnapshot:
    state, output, sums = record["estimates"], record["output_point"], record["sums"]
    counts = [check_integer("a count", count, 0, 2**63) for count in record["counts"]]
    check_integer("the step count", counts[0], 0, MAX_STEP_COUNT)
    if not all(isinstance(array, np.ndarray) for array in (state, output, sums)):
        raise TypeError('"estimates", "output_point" and "sums" must be arrays')
    if (len(counts), len(sums)) != (6, 3):
        raise TypeError('"counts" must have length 6, and "sums" length 3')
    sums = sums.tolist()
    if is_solver:
        return SolverSnapshot(
            state=state, x=output, step_count=counts[0], rows_read=counts[1], tol=sums[0]
        )
    return RunSnapshot(
        state=state,
        output=output,
        counts=RunCounts(
            step_count=counts[0],
            rows_read=counts[1],
            clip_count=counts[2],
            reset_count=counts[3],
            rescale_count=counts[4],
            restart_count=counts[5],
        ),
        accumulators=RunAccumulators(
            squared_norm_sum=sums[0], divergence_threshold=sums[1], output_weight=sums[2]
        ),
    )


def _encode_setting(setting: Any) -> Any:
    """Encode a method, a schedule, a tuple of numbers, a number or None."""
    if isinstance(setting, tuple):
        return np.array(setting)
    if setting is None or isinstance(setting, int | float):
        return setting
    for kind, (setting_class, keys) in _SETTING_SCHEMAS.items():
        if isinstance(setting, setting_class):
            return {"kind": kind, **{key: _encode_setting(getattr(setting, key)) for key in keys}}
    raise TypeError(f"a checkpoint cannot store a {type(setting).__name__}")


def _decode_setting(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    arguments = {key: _decode_setting(value) for key, value in record.items() if key != "kind"}
    setting_class, _ = _SETTING_SCHEMAS[record["kind"]]
    return setting_class(**arguments)
