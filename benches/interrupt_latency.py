"""Measure how long after `max_time`, and after SIGINT, `minimize` returns, on one core.

Each workload is built to spend most of its time in one phase of the default solver. It is stopped
at evenly spaced instants, and the table shows the worst latency, which must not exceed 0.2 s.
"""

from timing import format_table_row, get_processor_name, restrict_to_one_core

restrict_to_one_core()

# ruff: noqa: E402
import argparse
import signal
import sys
import threading
import time

import numpy as np
import storm_fast as sf
from scipy import sparse, special

MAX_LATENCY = 0.2


def draw_correlated_columns(rng, row_count, column_count):
    """Return random walks along the rows, whose Hessian no diagonal approximates."""
    increments = rng.standard_normal((row_count, column_count), dtype=np.float32)
    return increments.cumsum(axis=1) / np.float32(np.sqrt(column_count))


def draw_labels(rng, features):
    margins = features @ rng.standard_normal(features.shape[1]).astype(features.dtype)
    return np.sign(margins / margins.std() + rng.logistic(size=margins.size))


def build_logistic_problem(rng, features, l2):
    data = sf.Dataset(x=features, y=draw_labels(rng, features))
    w = sf.Variable(features.shape[1])
    return sf.Problem(sf.mean(sf.softplus(-data["y"] * (data["x"] @ w))) + l2 * sf.sum(w**2))


def build_difference_residual(rng, variable_count):
    """Return the residuals of second differences, which are sparse and ill-conditioned."""
    shape = (variable_count, variable_count)
    stencil = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=shape, format="csr")
    data = sf.Dataset(x=stencil, y=rng.standard_normal(variable_count))
    return data["x"] @ sf.Variable(variable_count) - data["y"]


def build_active_set_workload(rng):
    features = draw_correlated_columns(rng, 1600, 1500)
    data = sf.Dataset(x=features, y=features @ rng.standard_normal(1500))
    w = sf.Variable(1500, domain=sf.Box(-1, 1))
    return sf.Problem(sf.mean((data["x"] @ w - data["y"]) ** 2) + 1e-6 * sf.norm1(w)), {}


def build_factorisation_workload(rng):
    residual = build_difference_residual(rng, 5000)
    # A loose tol starts the verification early, which falls back on a dense Hessian.
    return sf.Problem(sf.mean(residual**2 + residual**4)), {"tol": 0.1}


def build_dense_hessian_workload(rng):
    return build_logistic_problem(rng, draw_correlated_columns(rng, 15_000, 1500), 1e-9), {}


def build_conjugate_gradient_workload(rng):
    # A loose tol starts the verification early, and the variables are too many for a dense Hessian.
    return sf.Problem(sf.mean(build_difference_residual(rng, 200_000) ** 2)), {"tol": 0.1}


def build_sparse_workload(rng):
    features = sparse.random_array((100_000, 1_000_000), density=3e-5, format="csr", rng=rng)
    return build_logistic_problem(rng, features, 1e-10), {}


def build_python_level_workload(rng):
    def compute_loss(w, batch):
        margins = batch["y"] * (batch["x"] @ w)
        gradient = -(special.expit(-margins) * batch["y"]) @ batch["x"] / len(margins)
        return np.logaddexp(0, -margins).mean(), gradient

    features = draw_correlated_columns(rng, 5000, 400).astype(float)
    data = sf.Dataset(x=features, y=draw_labels(rng, features))
    return sf.Problem(sf.Level(compute_loss, data=data)(sf.Variable(400))), {}


# Each builder returns a problem and options. The number is the last instant, in seconds.
WORKLOADS = {
    "Active-set subproblem": (build_active_set_workload, 1.0),
    "Factorisation, 5,000 variables": (build_factorisation_workload, 6.0),
    "Dense Hessian": (build_dense_hessian_workload, 1.5),
    "Conjugate gradients": (build_conjugate_gradient_workload, 1.0),
    "1,000,000 sparse columns": (build_sparse_workload, 1.5),
    "Python level": (build_python_level_workload, 1.0),
}


def measure_max_time_latency(problem, options, instant):
    """Return the seconds from `instant` to the return, or None if the run ended before it."""
    deadline = time.perf_counter() + instant
    result = sf.minimize(problem, max_time=instant, progress=False, **options)
    latency = time.perf_counter() - deadline
    return latency if latency >= 0 or result.status == "limit" else None


def measure_sigint_latency(problem, options, instant):
    """The same for SIGINT. It includes any delay of the timer thread by the GIL."""
    timer = threading.Timer(instant, signal.raise_signal, [signal.SIGINT])
    deadline = time.perf_counter() + instant
    try:
        timer.start()
        sf.minimize(problem, progress=False, **options)
        timer.cancel()
        timer.join()
    except KeyboardInterrupt:
        return time.perf_counter() - deadline
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instants", type=int, default=5, help="for each workload and cause")
    instant_count = parser.parse_args().instants
    if instant_count < 1:
        parser.error(f"--instants must be at least 1, not {instant_count}")
    # Background jobs of a shell ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    print(f"{get_processor_name()}, one core. Worst latency in seconds.\n")
    print(format_table_row("Phase", "max_time", "SIGINT", "Runs stopped"))
    print(format_table_row(*["---"] * 4))
    all_latencies = []
    for name, (build_workload, last_instant) in WORKLOADS.items():
        problem, options = build_workload(np.random.default_rng(0))
        sf.minimize(problem, steps=0)  # Excludes compilation from the timings.
        # The two causes alternate, so that no instant is used twice.
        instants = np.linspace(0, last_instant, 2 * instant_count + 1)[1:]
        cells, latencies = [], []
        for measure_latency, schedule in (
            (measure_max_time_latency, instants[1::2]),
            (measure_sigint_latency, instants[::2]),
        ):
            samples = [measure_latency(problem, options, instant) for instant in schedule]
            samples = [latency for latency in samples if latency is not None]
            cells.append(f"{max(samples):.3f}" if samples else "not stopped")
            latencies += samples
        print(format_table_row(name, *cells, f"{len(latencies)} of {instants.size}"), flush=True)
        all_latencies += latencies
    if (worst := max(all_latencies, default=0.0)) > MAX_LATENCY:
        sys.exit(f"The worst latency, {worst:.3f} s, exceeds {MAX_LATENCY} s.")


if __name__ == "__main__":
    main()
