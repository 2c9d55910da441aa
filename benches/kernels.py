"""Time `storm_fast.kernels` against in-place NumPy and hand-written numba, on one core.

python benches/kernels.py
"""

from timing import format_table_row, get_processor_name, restrict_to_one_core, time_interleaved

restrict_to_one_core()

# ruff: noqa: E402
import numba
import numpy as np
import storm_fast as sf
from storm_fast import kernels

SIZES = (10, 1_000, 1_000_000)


def update_momentum_numpy(v, new_gradient, old_gradient, beta):
    v -= old_gradient
    v *= 1 - beta
    v += new_gradient


@numba.njit(fastmath=True)
def update_momentum_numba(v, new_gradient, old_gradient, beta):
    one_minus_beta = v.dtype.type(1 - beta)
    for i in range(len(v)):
        v[i] = new_gradient[i] + one_minus_beta * (v[i] - old_gradient[i])


def project_simplex_numpy(x, total):
    thresholds = (np.cumsum(np.sort(x)[::-1]) - total) / np.arange(1, len(x) + 1)
    x -= thresholds.max()
    np.maximum(x, 0, out=x)


@numba.njit(fastmath=True)
def project_simplex_numba(x, total):
    """Michelot's algorithm, which requires no sort."""
    threshold, previous_count = x.max() - total, len(x) + 1
    while True:
        active_sum, active_count = 0.0, 0
        for element in x:
            active_sum += element if element > threshold else 0.0
            active_count += element > threshold
        if active_count >= previous_count:
            break
        threshold, previous_count = (active_sum - total) / active_count, active_count
    for i in range(len(x)):
        x[i] = max(x[i] - threshold, 0.0)


def project_l1_ball_numpy(x, radius):
    magnitudes = np.abs(x)
    if magnitudes.sum() > radius:
        project_simplex_numpy(magnitudes, radius)
        np.copysign(magnitudes, x, out=x)


@numba.njit(fastmath=True)
def project_l1_ball_numba(x, radius):
    magnitudes = np.abs(x)
    if magnitudes.sum() > radius:
        project_simplex_numba(magnitudes, radius)
        for i in range(len(x)):
            x[i] = np.copysign(magnitudes[i], x[i])


def project_ball_numpy(x, radius):
    norm = (x @ x) ** 0.5
    if norm > radius:
        x *= radius / norm


@numba.njit(fastmath=True)
def project_ball_numba(x, radius):
    squared_norm = 0.0
    for element in x:
        squared_norm += element * element
    if squared_norm > radius * radius:
        x *= radius / np.sqrt(squared_norm)


def project_box_numpy(x, upper):
    x.clip(0.0, upper, out=x)


@numba.njit(fastmath=True)
def project_box_numba(x, upper):
    for i in range(len(x)):
        x[i] = min(max(x[i], 0.0), upper)


def generate_cases(size):
    """Yield each case's name, initial array, and (function, extra arguments) per implementation."""
    rng = np.random.default_rng(0)
    for dtype in (np.float64, np.float32):
        v, new_gradient, old_gradient = rng.normal(size=(3, size)).astype(dtype)
        updates = (kernels.momentum, update_momentum_numpy, update_momentum_numba)
        yield (
            f"momentum, {dtype.__name__}",
            v,
            [(update, (new_gradient, old_gradient, 0.1)) for update in updates],
        )
    # A perturbed simplex point, which is outside all four domains.
    x = (1 + 2 * rng.normal(size=size)) / size
    for domain, bound, *peers in (
        (sf.Simplex(), 1.0, project_simplex_numpy, project_simplex_numba),
        (sf.L1Ball(1), 1.0, project_l1_ball_numpy, project_l1_ball_numba),
        (sf.Ball(1 / size), 1 / size, project_ball_numpy, project_ball_numba),
        (sf.Box(0, 1 / size), 1 / size, project_box_numpy, project_box_numba),
    ):
        implementations = [(kernels.project, (domain,)), *((peer, (bound,)) for peer in peers)]
        yield f"project, {type(domain).__name__}", x, implementations


def build_job_factory(function, arguments, initial_array, call_count):
    function(initial_array.copy(), *arguments)

    def create_job():
        argument_lists = [(row, *arguments) for row in np.tile(initial_array, (call_count, 1))]

        def run_calls():
            for call_arguments in argument_lists:
                function(*call_arguments)
            return argument_lists[0][0]

        return run_calls

    return create_job


def main():
    print(f"Microseconds per call, one core of {get_processor_name()}\n")
    print(
        format_table_row(
            "Call", "Elements", "storm_fast", "NumPy", "numba", "Best peer / storm_fast"
        )
    )
    print(format_table_row(*["---"] * 6))
    for size in SIZES:
        call_count = max(1, min(1000, 50_000 // size))
        for name, initial_array, implementations in generate_cases(size):
            factories = {
                str(i): build_job_factory(*implementation, initial_array, call_count)
                for i, implementation in enumerate(implementations)
            }
            seconds, results = zip(*time_interleaved(factories, 15).values(), strict=True)
            for result in results[1:]:
                np.testing.assert_allclose(result, results[0], atol=1e-5 * abs(initial_array).max())
            microseconds = (f"{1e6 * elapsed / call_count:,.2f}" for elapsed in seconds)
            print(
                format_table_row(
                    name, f"{size:,}", *microseconds, f"{min(seconds[1:]) / seconds[0]:.1f}"
                )
            )


if __name__ == "__main__":
    main()
