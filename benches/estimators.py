"""Time the classifier against scikit-learn's solvers on plain logistic loss, on one core.

Each solver uses the largest `tol`, from 1e-2 to 1e-10, at which it reaches a relative error
(F − F*) / (F(0) − F*) of 1e-6. The search for `tol` is not timed, and skips a solver that exceeds
1.5 times the best time. The reported time is that of `fit`, including input validation.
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
import argparse
import functools
import warnings

import numpy as np
from scipy import sparse, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from storm_fast.estimators import RobustClassifier

TARGET_ERROR = 1e-6


def generate_dense_data(row_count, correlation):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, 100))
    if correlation:
        lags = abs(np.subtract.outer(np.arange(100), np.arange(100)))
        x = x @ np.linalg.cholesky(correlation**lags).T
    return x, sample_labels(x, rng.standard_normal(100) / 5, rng)


def generate_sparse_data(row_count):
    rng = np.random.default_rng(0)
    data_and_indices = (
        rng.standard_normal(50 * row_count),
        rng.integers(100_000, size=50 * row_count, dtype=np.int32),
    )
    x = sparse.csr_array(
        (*data_and_indices, 50 * np.arange(row_count + 1, dtype=np.int32)), (row_count, 100_000)
    )
    x.sum_duplicates()
    return x, sample_labels(x, rng.standard_normal(100_000) / 4, rng)


def sample_labels(x, true_weights, rng):
    return (rng.random(x.shape[0]) < special.expit(x @ true_weights + 0.3)).astype(int)


CASES = {
    "independent": (
        "1e6 × 100, independent",
        lambda: generate_dense_data(1_000_000, 0),
        "newton-cholesky",
    ),
    "correlated": (
        "1e6 × 100, correlated",
        lambda: generate_dense_data(1_000_000, 0.9),
        "newton-cholesky",
    ),
    "small": ("2,000 × 100, correlated", lambda: generate_dense_data(2000, 0.9), "newton-cholesky"),
    "sparse": (
        "1e5 × 1e5, 50 nonzeros per row",
        lambda: generate_sparse_data(100_000),
        "newton-cg",
    ),
}


def compare_solvers(x, y, solvers, repeat_count):
    """Return the seconds and the relative error of storm_fast and of each solver, by name."""
    l2 = 1 / x.shape[0]

    def compute_objective(model):
        w = model.coef_[0]
        return np.logaddexp(0, (1 - 2 * y) * (x @ w + model.intercept_)).mean() + l2 * w @ w / 2

    def build_sklearn_model(solver, tol):
        # liblinear penalises the intercept, which a large intercept_scaling mitigates.
        return LogisticRegression(solver=solver, tol=tol, max_iter=1000, intercept_scaling=10)

    min_objective = compute_objective(RobustClassifier(l2=l2, tol=1e-12).fit(x, y))

    def compute_relative_error(model):
        return (compute_objective(model) - min_objective) / (np.log(2) - min_objective)

    models, best_seconds = {"storm_fast": RobustClassifier(l2=l2)}, np.inf
    for solver in solvers:
        for tol in 10.0 ** -np.arange(2, 11):
            seconds, model = time_call(
                functools.partial(build_sklearn_model(solver, tol).fit, x, y)
            )
            if compute_relative_error(model) <= TARGET_ERROR:
                models[solver], best_seconds = model, min(best_seconds, seconds)
            if solver in models or seconds > 1.5 * best_seconds:
                break
    factories = {
        name: lambda model=model: functools.partial(model.fit, x, y)
        for name, model in models.items()
    }
    timings = time_interleaved(factories, repeat_count)
    results = {
        name: (seconds, compute_relative_error(model)) for name, (seconds, model) in timings.items()
    }
    assert all(-TARGET_ERROR / 100 <= error <= TARGET_ERROR for _, error in results.values()), (
        results
    )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--also", nargs="*", default=[], help="additional solvers, such as saga")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(f"Seconds to a relative error of {TARGET_ERROR:g}, one core of {get_processor_name()}\n")
    print(
        format_table_row(
            "Data", "storm_fast", "scikit-learn", "Best / storm_fast", "Errors: storm_fast, best"
        )
    )
    print(format_table_row(*["---"] * 5))
    for case in options.cases:
        title, generate_data, newton_solver = CASES[case]
        solvers = ["lbfgs", newton_solver, *["liblinear"] * (case == "sparse"), *options.also]
        results = compare_solvers(*generate_data(), solvers, options.repeats)
        storm_fast_result = results.pop("storm_fast")
        best_result = min(results.values())
        peer_times = ", ".join(f"{name} {seconds:.3g}" for name, (seconds, _) in results.items())
        ratio, errors = (
            f"{best_result[0] / storm_fast_result[0]:.1f}",
            f"{storm_fast_result[1]:.0e}, {best_result[1]:.0e}",
        )
        print(
            format_table_row(title, f"{storm_fast_result[0]:.3g}", peer_times, ratio, errors),
            flush=True,
        )


if __name__ == "__main__":
    main()
