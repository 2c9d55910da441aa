"""The problems and runs that produced the checkpoints in tests/fixtures/checkpoints.

Fingerprints hash the bytes of the data and of the constants. Both therefore come from correctly
rounded arithmetic only, with no random generator, BLAS or libm. Together the problems use every
tape operation, field kind and domain kind of format 1.

Never change a case or regenerate its files: if a test fails, `State.load` must convert the old
format. `python -m tests.support.checkpoint_cases` writes the files of new cases only.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import storm_fast as sf
from scipy import sparse
from storm_fast.schedules import Adaptive, PowerDecay

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/checkpoints"
ROW_COUNT = 48
FEATURES = (np.arange(ROW_COUNT * 4).reshape(ROW_COUNT, 4) ** 2 % 101 - 50) / 53
TARGETS = (np.arange(ROW_COUNT) * 5 % 17 - 8) / 7
LABELS = np.arange(ROW_COUNT) % 3
# Powers of two, so that their sum is exact in any order.
ROW_WEIGHTS = np.array([1, 2, 4, 1] * (ROW_COUNT // 4))
SAVED_STEP_COUNT, RESUMED_STEP_COUNT = 23, 17


def build_dataset(features=FEATURES, **options):
    return sf.Dataset(x=features, y=TARGETS, label=LABELS, **options)


def build_elementwise():
    """One level, with the elementwise operations, a box and an L1 term."""
    data, w = build_dataset(), sf.Variable(4, sf.Box(-0.5, [1, 1, 0.25, None]))
    score = data["x"] @ w
    error = score - data["y"]
    loss = sf.softplus(error) + sf.sigmoid(score) * sf.tanh(error) + sf.log1p(error**2)
    loss += sf.abs(error) + sf.maximum(error, 0.25) - sf.minimum(score, data["y"])
    loss += sf.sqrt(1 + error**2) / (2 + sf.exp(score)) + (1 + score**2) ** 0.75
    return sf.Problem(sf.mean(loss) + sf.norm1(w) / 64)


def build_multinomial():
    """One level, with a matrix variable, an index column and sparse float32 rows."""
    data = build_dataset(sparse.csr_array((FEATURES * (FEATURES > 0)).astype(np.float32)))
    w = sf.Variable((4, 3), sf.L1Ball(1.5))
    logits = data["x"] @ w
    return sf.Problem(sf.mean(sf.logsumexp(logits) - logits[data["label"]]) + sf.sum(w**2) / 16)


def build_grouped():
    """Two levels, with weighted rows and group means, whose Jacobian is block diagonal."""
    data, table = build_dataset(row_weights=ROW_WEIGHTS), sf.Variable((3, 4), sf.Ball(1))
    offsets = sf.Variable(3)
    error = table[data["label"]] @ data["x"] + offsets[data["label"]] - data["y"]
    diagonal = sf.mean(sf.tanh(data["x"] + table[0]))
    return sf.Problem(sf.logsumexp(sf.mean(error**2, by=data["label"])) + diagonal @ diagonal)


def build_factorized():
    """Two levels on two datasets, with matrix products, stacking and broadcasting."""
    data, other = build_dataset(), sf.Dataset(z=TARGETS[:20])
    left, right, bias = sf.Variable((4, 2)), sf.Variable((2, 2)), sf.Variable()
    hidden = sf.mean(sf.tanh(data["x"] @ (left @ right) + bias))
    terms = sf.stack([hidden * other["z"], hidden - other["z"], bias * np.ones(2)])
    return sf.Problem(sf.mean(sf.sum((terms - 1) ** 2)) + sf.sum(right) ** 2 + bias**2)


def build_semideviation():
    """Three levels, on a capped simplex."""
    gain = build_dataset()["x"] @ sf.Variable(4, sf.Simplex(upper=0.5))
    mean_gain = sf.mean(gain)
    return sf.Problem(sf.sqrt(sf.mean(sf.maximum(mean_gain - gain, 0) ** 2)) - mean_gain)


def build_safeguarded():
    """Two levels. With seed 2, the radius and the three safeguards all have distinct counts."""
    data, w = build_dataset(), sf.Variable(4, sf.Ball(2))
    error = data["x"] @ w - data["y"]
    rare_loss = sf.mean((data["label"] == 0) * error**2)
    return sf.Problem(sf.log(sf.mean(sf.exp(500 + 100 * error**2))) / 400 + sf.log(rare_loss) / 8)


def compute_squared_error(w, batch):
    error = batch["x"] @ w - batch["y"]
    return np.mean(error**2), 2 * error @ batch["x"] / len(error)


def build_python_level():
    level = sf.Level(compute_squared_error, data=build_dataset(), name="squared_error")
    return sf.Problem(sf.log(1 + level(sf.Variable(4))))


def build_absolute_error():
    data, w = build_dataset(), sf.Variable(4)
    return sf.Problem(sf.mean(sf.abs(data["x"] @ w - data["y"])) + sf.norm1(w) / 64)


def build_reciprocal_data():
    """One level, with a variable exponent and a division by data, whose derivatives have masks."""
    data, w = build_dataset(), sf.Variable(3, sf.Box(0.0625, 4))
    response = w[2] / (1 + (w[0] / (data["y"] - 0.0625) ** 2) ** w[1])
    return sf.Problem(sf.mean((response - data["y"] ** 2) ** 2))


def build_group_means():
    """Two levels, with a scalar mean for each group."""
    data, w = build_dataset(), sf.Variable(4)
    losses = sf.mean((data["x"] @ w - data["y"]) ** 2, by=data["label"])
    return sf.Problem(sf.logsumexp(4 * losses) / 4 + sf.sum(w**2) / 16)


def build_dense_multinomial():
    """One level, with dense rows, intercepts and no constraint."""
    data, w, intercepts = build_dataset(), sf.Variable((4, 3)), sf.Variable(3)
    logits = data["x"] @ w + intercepts
    return sf.Problem(sf.mean(sf.logsumexp(logits) - logits[data["label"]]) + sf.sum(w**2) / 16)


class Case(NamedTuple):
    build_problem: Callable[[], sf.Problem]
    method: Any
    options: dict[str, Any]


ADAPTIVE = Adaptive(k=0.125, w=2, c=8)
METHOD_CASES = {
    "storm": Case(build_elementwise, sf.STORM(ADAPTIVE, ADAPTIVE, 3), {"output": "average"}),
    "sgd": Case(
        build_multinomial,
        sf.SGD([0.25, 0.125] * 20, [2, 5] * 20, init_batch=7),
        {"output": "weighted", "mu": 0.5},
    ),
    "cover": Case(
        build_grouped,
        sf.COVER(0.03, PowerDecay(0.5, 0.5, 4), 6, radius=1.5),
        {"output": "uniform", "seed": 2**64 - 1},
    ),
    "sarahc": Case(build_factorized, sf.SARAHC(0.01, 2, period=7), {}),
    "sarahc_online": Case(build_grouped, sf.SARAHC(0.02, 4, period=5, refresh=(30, 20, 9)), {}),
    "svmr": Case(
        build_semideviation, sf.SVMR(PowerDecay(0.1, 0.5), 0.25, PowerDecay(8.25, -0.25)), {}
    ),
    "svmr_safeguards": Case(build_safeguarded, sf.SVMR(0.25, 0.125, 1, radius=150), {"seed": 2}),
    "scgd": Case(build_python_level, sf.SCGD(0.05, 0.25, 4), {"seed": 7}),
    "scsc": Case(build_factorized, sf.SCSC(0.01, 0.25, 3), {"output": "average"}),
    "nasa": Case(build_semideviation, sf.NASA(0.1, 0.25, 8), {}),
    "storm_reciprocal_data": Case(build_reciprocal_data, sf.STORM(0.05, 0.25, 4), {}),
    "svmr_group_means": Case(build_group_means, sf.SVMR(0.02, 0.25, 6), {}),
    "storm_multinomial": Case(build_dense_multinomial, sf.STORM(0.1, 0.25, 16), {}),
}
# Each run stops at `steps`, before it converges.
SOLVER_CASES = {
    "solver_smooth": Case(build_grouped, None, {"steps": 2}),
    "solver_simplex": Case(build_semideviation, None, {"steps": 1}),
    "solver_nonsmooth": Case(build_absolute_error, None, {"steps": 6}),
    "solver_reciprocal_data": Case(build_reciprocal_data, None, {"steps": 2}),
    "solver_multinomial": Case(build_dense_multinomial, None, {"steps": 1}),
}


def summarize_result(result):
    """Return `x`, `fun` and every counter that a checkpoint restores."""
    return {
        "x": result.x.tolist(),
        "fun": result.fun,
        "steps": result.steps,
        "passes": result.passes,
        "guards": list(result.guards),
        "radius_share": result.radius_share,
        "oracle_calls": result.oracle_calls,
    }


def write_fixture(name, case):
    problem = case.build_problem()
    options = {"x0": (np.arange(problem.size) * 3 % 7 + 1) / 19, **case.options}
    partial = sf.minimize(problem, case.method, **{"steps": SAVED_STEP_COUNT, **options})
    if case.method:
        options["steps"] = SAVED_STEP_COUNT + RESUMED_STEP_COUNT
    else:
        assert not partial.success
        options |= {"steps": None, "tol": 1e-12}
    final = sf.minimize(problem, case.method, **options)
    assert final.success
    partial.state.save(FIXTURE_DIRECTORY / f"{name}.checkpoint")
    expected = json.dumps({"saved_x": partial.x.tolist(), **summarize_result(final)})
    (FIXTURE_DIRECTORY / f"{name}.json").write_text(expected + "\n", encoding="utf-8")


if __name__ == "__main__":
    for name, case in (METHOD_CASES | SOLVER_CASES).items():
        if not (FIXTURE_DIRECTORY / f"{name}.checkpoint").exists():
            write_fixture(name, case)
