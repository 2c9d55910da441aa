"""Time the default solver from raw arrays to a verified 1e-6, on one core.

The storm_fast time includes data validation, compilation and the termination test. The peers are in
solve_peers.py. NumPy checks every solution against the optimum F*, relative to the smaller of |F*|
and F(x0) − F*. A peer times out at 4 times the best time of the preceding peers. Arguments select
cases by words in their names, as in `solve.py "robust 1,000,000"`.

The time in parentheses is for a second problem with the same formula and cached Hessian programs.
"""

from timing import (
    format_table_row,
    get_processor_name,
    restrict_to_one_core,
    time_call,
    time_interleaved,
)

restrict_to_one_core()

# ruff: noqa: E402
import sys
import warnings
from functools import cache, partial

import numpy as np
import scipy.sparse
import solve_peers as peers
import storm_fast as sf
from sklearn.linear_model import LogisticRegression
from storm_fast._problem.program_cache import clear_program_cache

TOL = 1e-6
SHAPES = [
    (500, 10),
    (2_000, 100),
    (20_000, 30),
    (1_000_000, 10),
    (1_000_000, 100),
    (10_000, 500),
    (100_000, 1_000),
]
# Rows, columns and nonzeros per row.
SPARSE_SHAPE = (200_000, 100_000, 50)


@cache
def generate_normal_matrix(n, d):
    return np.random.default_rng(0).standard_normal((n, d))


def generate_features(n, d, is_ill_conditioned):
    """Ill-conditioned features are a random walk along each row, with scales from 0.1 to 10."""
    if not is_ill_conditioned:
        return generate_normal_matrix(n, d)
    random_walk = np.cumsum(generate_normal_matrix(n, d), axis=1)
    random_walk *= np.random.default_rng(1).permutation(np.geomspace(0.1, 10, d)) / np.sqrt(
        np.arange(d) + 1
    )
    return random_walk


def sample_labels(rows, scales):
    rng = np.random.default_rng(2)
    score = rows @ (rng.standard_normal(rows.shape[1]) / scales)
    return np.where(1.5 * score / score.std() + rng.logistic(size=len(score)) > 0, 1.0, -1.0)


def build_logistic_case(rows, is_robust):
    labels, l2 = sample_labels(rows, rows[:1000].std(axis=0)), 1 / len(rows)
    build_problem = sf.problems.robust_logistic if is_robust else sf.problems.logistic
    create_objective = partial(peers.Logistic, rows, labels, l2, is_robust)
    solvers = [peers.run_whitened_lbfgs, peers.run_newton, peers.run_lbfgs, peers.run_spectral]
    return partial(build_problem, rows, labels, l2=l2), create_objective, solvers


def build_portfolio_case(rows):
    rng = np.random.default_rng(3)
    returns = rows * (0.01 * rng.uniform(0.5, 2, rows.shape[1]) / rows[:1000].std(axis=0))
    returns += rng.uniform(0, 1e-3, rows.shape[1])
    create_objective = partial(peers.Semideviation, returns)
    return (
        partial(sf.problems.mean_semideviation, returns),
        create_objective,
        [peers.run_spectral, peers.run_slsqp],
    )


def compute_target_value(build_problem, create_objective):
    """Return the target objective value, after checking the reference optimum with NumPy."""
    optimum = sf.minimize(build_problem(), tol=1e-11).x
    numpy_objective = create_objective(-np.inf, np.inf)
    (min_value, gradient), (initial_value, initial_gradient) = (
        numpy_objective.evaluate(optimum),
        numpy_objective.evaluate(numpy_objective.x0),
    )
    if isinstance(numpy_objective, peers.Semideviation):
        gradient, initial_gradient = (
            gradient @ optimum - gradient.min(),
            initial_gradient @ numpy_objective.x0 - initial_gradient.min(),
        )
    assert np.abs(gradient).max() < 1e-4 * np.abs(initial_gradient).max()
    return min_value + TOL * min(abs(min_value), initial_value - min_value)


def compare_with_peers(name, build_problem, target_value, compute_value, peer_jobs):
    """Print one table row. Each of `peer_jobs` takes a timeout and returns x or None."""

    def solve_warm():
        return sf.minimize(build_problem(), threads=1)

    def solve_cold():
        clear_program_cache()  # Includes compilation in the time.
        return solve_warm()

    timeout, peer_seconds = 10 * time_call(solve_cold)[0] + 0.1, {}
    for peer_name, job in peer_jobs.items():
        seconds, x = time_call(partial(job, timeout if peer_seconds else 5 * timeout))
        if x is not None:
            peer_seconds[peer_name], timeout = seconds, min(timeout, 4 * seconds + 0.01)
    competitive_peers = [
        peer_name
        for peer_name in peer_seconds
        if peer_seconds[peer_name] < 1.5 * min(peer_seconds.values())
    ]
    jobs = {"cold": solve_cold} | {
        peer_name: partial(peer_jobs[peer_name], np.inf) for peer_name in competitive_peers
    }
    repeat_count = 3 if min(peer_seconds.values()) > 0.1 else 9
    if min(peer_seconds.values()) < 0.02:
        jobs["warm"] = solve_warm
    timings = time_interleaved(
        {job_name: partial(lambda job: job, job) for job_name, job in jobs.items()}, repeat_count
    )
    seconds, result = timings.pop("cold")
    warm_time_label = f" ({1e3 * timings.pop('warm')[0]:.1f})" if "warm" in timings else ""
    assert result.success and compute_value(result.x) <= target_value, name
    peer_name = min(timings, key=lambda peer_name: timings[peer_name][0])
    assert compute_value(timings[peer_name][1]) <= target_value
    best_peer_seconds = timings[peer_name][0]
    cells = [
        f"{1e3 * seconds:.1f}{warm_time_label}",
        f"{result.passes:.1f}",
        peer_name,
        f"{1e3 * best_peer_seconds:.1f}",
    ]
    print(format_table_row(name, *cells, f"{best_peer_seconds / seconds:.2f}"), flush=True)


def run_dense_case(name, build_case, n, d, is_ill_conditioned):
    build_problem, create_objective, solvers = build_case(
        generate_features(n, d, is_ill_conditioned)
    )
    target_value, numpy_objective = (
        compute_target_value(build_problem, create_objective),
        create_objective(-np.inf, np.inf),
    )
    peer_jobs = {
        peer.__name__.removeprefix("run_"): partial(
            lambda peer, timeout: peers.run_peer(peer, create_objective(target_value, timeout)),
            peer,
        )
        for peer in solvers
    }
    compare_with_peers(
        name, build_problem, target_value, lambda x: numpy_objective.evaluate(x)[0], peer_jobs
    )


def build_sklearn_job(rows, labels, solver, options, is_accurate):
    """Return a job that fits with the largest `tol` that reaches the target value."""

    def fit_model(tol):
        model = LogisticRegression(solver=solver, tol=tol, max_iter=300, **options)
        model.fit(rows, labels)
        return np.append(model.coef_, model.intercept_)

    tol = next((tol for tol in np.geomspace(1e-3, 1e-9, 13) if is_accurate(fit_model(tol))), None)
    return lambda _: None if tol is None else fit_model(tol)


def generate_sparse_features(is_skewed):
    """With `is_skewed`, column frequencies follow Zipf's law: column k has frequency about 1/k."""
    (n, d, nonzeros_per_row), rng = SPARSE_SHAPE, np.random.default_rng(0)
    uniform = rng.random(n * nonzeros_per_row)
    columns = (d**uniform - 1 if is_skewed else d * uniform).astype(np.int32)
    indptr = np.arange(0, n * nonzeros_per_row + 1, nonzeros_per_row, dtype=np.int32)
    rows = scipy.sparse.csr_array(
        (rng.random(n * nonzeros_per_row) / 4, columns, indptr), shape=(n, d)
    )
    rows.sum_duplicates()
    return rows


def run_sklearn_case(name, generate_rows, solvers, is_lasso=False):
    """Use scikit-learn's default regularisation strength, as an L2 or an L1 penalty."""
    rows = generate_rows()
    labels, strength = sample_labels(rows, 1), 1 / rows.shape[0]
    l1, l2 = (strength, 0) if is_lasso else (0, strength)
    # liblinear would penalise an intercept.
    build_problem = partial(
        sf.problems.logistic, rows, labels, l1=l1, l2=l2, intercept=not is_lasso
    )
    numpy_objective = peers.Logistic(rows, labels, l2, False, -np.inf, np.inf)

    def compute_value(x):
        x = np.append(x, 0)[: len(numpy_objective.x0)]
        return numpy_objective.evaluate(x)[0] + l1 * np.abs(x[:-1]).sum()

    min_value = compute_value(sf.minimize(build_problem(), tol=1e-10).x)
    target_value = min_value + TOL * min(min_value, np.log(2) - min_value)
    options = {"l1_ratio": 1, "fit_intercept": False} if is_lasso else {}
    peer_jobs = {
        f"scikit-learn {solver}": build_sklearn_job(
            rows, labels, solver, options, lambda x: compute_value(x) <= target_value
        )
        for solver in solvers
    }
    compare_with_peers(name, build_problem, target_value, compute_value, peer_jobs)


def generate_cases():
    case_builders = {
        "logistic": partial(build_logistic_case, is_robust=False),
        "robust": partial(build_logistic_case, is_robust=True),
        "portfolio": build_portfolio_case,
    }
    for n, d in SHAPES:
        for is_ill_conditioned in (False, True):
            for kind, build_case in case_builders.items():
                name = f"{kind} {n:,}×{d:,} {'badly' if is_ill_conditioned else 'well'}"
                yield name, partial(run_dense_case, name, build_case, n, d, is_ill_conditioned)
        generate_normal_matrix.cache_clear()
    name = "scikit-learn dense 1,000,000×100"
    yield (
        name,
        partial(
            run_sklearn_case,
            name,
            partial(generate_normal_matrix, 10**6, 100),
            ["lbfgs", "newton-cholesky"],
        ),
    )
    for is_skewed in (False, True):
        for penalty, solvers in (("L2", ["lbfgs", "newton-cg"]), ("L1", ["liblinear"])):
            distribution = "skewed" if is_skewed else "even"
            name = f"sparse {SPARSE_SHAPE[0]:,}×{SPARSE_SHAPE[1]:,} {distribution} {penalty}"
            yield (
                name,
                partial(
                    run_sklearn_case,
                    name,
                    partial(generate_sparse_features, is_skewed),
                    solvers,
                    penalty == "L1",
                ),
            )


def main():
    warnings.simplefilter("ignore")
    print(f"{get_processor_name()}, one core\n")
    print(format_table_row("Case", "storm_fast, ms", "Passes", "Fastest peer", "Peer, ms", "Ratio"))
    print(format_table_row(*["---"] * 6))
    for name, run_case in generate_cases():
        words = [*name.split(), *name.replace("×", " ").split()]
        if any(set(pattern.split()) <= set(words) for pattern in sys.argv[1:] or [""]):
            run_case()


if __name__ == "__main__":
    main()
