"""Time Python callback levels against the NumPy reference loop on the same functions.

python benches/levels.py
"""

from timing import format_table_row, get_processor_name, restrict_to_one_core, time_interleaved

restrict_to_one_core()

# ruff: noqa: E402
from functools import partial

import numpy as np
import storm_fast as sf
from storm_fast import reference

ROW_COUNT, STEP_COUNT = 10_000, 1500
# Level count, dimension and batch size.
CASES = [(1, 10, 1), (1, 10, 128), (1, 100, 128), (1, 1000, 128), (2, 10, 32), (2, 100, 128)]


def compute_loss(w, x):
    residuals = x @ w - 1
    return residuals @ residuals / len(x)


def compute_loss_gradient(w, x):
    return (x @ w - 1) @ x * (2 / len(x))


def compute_moments(w, x):
    returns = x @ w
    return np.array([returns.sum(), returns @ returns]) / len(x)


def compute_moments_jacobian(w, x):
    return np.array([x.sum(0), 2 * (x @ w) @ x]) / len(x)


def compute_risk(u):
    return u[1] - u[0] ** 2 - u[0]


def compute_risk_gradient(u):
    return np.array([-2 * u[0] - 1, 1])


def build_job_factories(level_count, dimension, batch):
    x = np.random.default_rng(0).normal(0.1, 1, (ROW_COUNT, dimension)) / dimension**0.5
    data, w = sf.Dataset(x=x), sf.Variable(dimension)
    functions = (
        (compute_loss, compute_loss_gradient)
        if level_count == 1
        else (compute_moments, compute_moments_jacobian)
    )
    callbacks = [lambda u, batch, f=f: f(u, batch["x"]) for f in functions]
    reference_levels = [
        reference.Level(*(lambda u, rows, f=f: f(u, x[rows]) for f in functions), ROW_COUNT)
    ]
    returns = data["x"] @ w
    if level_count == 1:
        callback_objective, formula_objective = (
            sf.Level(*callbacks, data=data)(w),
            sf.mean((returns - 1) ** 2),
        )
    else:
        callback_objective = sf.Level(compute_risk, compute_risk_gradient)(
            sf.Level(*callbacks, shape=2, data=data)(w)
        )
        formula_objective = compute_risk([sf.mean(returns), sf.mean(returns**2)])
        reference_levels.append(reference.Level(compute_risk, compute_risk_gradient, ()))
    options = {"method": sf.SVMR(0.01, 0.1, batch), "x0": np.zeros(dimension), "steps": STEP_COUNT}
    jobs = {
        "reference": partial(reference.minimize, reference_levels, **options),
        "Level": partial(sf.minimize, sf.Problem(callback_objective), **options),
        "formula": partial(sf.minimize, sf.Problem(formula_objective), **options),
    }
    return {name: lambda job=job: job for name, job in jobs.items()}


def main():
    print(f"{get_processor_name()}, one core. SVMR, microseconds per step.\n")
    print(format_table_row("Levels", "d", "Batch", "NumPy loop", "`Level`", "Speed-up", "Formula"))
    print(format_table_row(*["---"] * 7))
    for case in CASES:
        timings = time_interleaved(build_job_factories(*case), 5)
        for _, result in timings.values():
            np.testing.assert_allclose(result.x, timings["reference"][1].x, rtol=1e-9, atol=1e-12)
        reference_time, callback_time, formula_time = (
            1e6 * seconds / STEP_COUNT for seconds, _ in timings.values()
        )
        cells = (
            f"{reference_time:.1f}",
            f"{callback_time:.1f}",
            f"{reference_time / callback_time:.1f}×",
            f"{formula_time:.2f}",
        )
        print(format_table_row(*case, *cells))


if __name__ == "__main__":
    main()
