"""The data, formulas, NumPy objectives and peers of solve_workloads.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import celer
import numpy as np
import storm_fast as sf
from scipy import linalg, optimize, sparse, special
from sklearn.datasets import load_digits
from sklearn.linear_model import Lasso, LogisticRegression
from storm_fast import problems

HIDDEN_UNIT_COUNT = 32
NETWORK_L2 = 3e-3
NONZEROS_PER_ROW = 30


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """Peers take a tolerance or a target objective value, and return a point as in `result.x`.

    `nonconvex_objective` returns the value and the gradient, for polishing a local minimum.
    """

    solve: Callable
    compute_objective: Callable
    x0: np.ndarray
    solve_tightly: Callable
    tolerance_peers: dict[str, Callable] = field(default_factory=dict)
    target_peers: dict[str, Callable] = field(default_factory=dict)
    nonconvex_objective: Callable | None = None


def run_lbfgs(evaluate_objective, x0, target_value=-np.inf):
    """Run SciPy's L-BFGS until the objective reaches `target_value` or stops decreasing."""

    def stop_at_target(intermediate_result):
        if intermediate_result.fun <= target_value:
            raise StopIteration

    options = {"ftol": 1e-15, "gtol": 0, "maxcor": 20, "maxiter": 20_000, "maxfun": 40_000}
    return optimize.minimize(
        evaluate_objective,
        x0,
        jac=True,
        method="L-BFGS-B",
        callback=stop_at_target,
        options=options,
    ).x


def build_lbfgs_workload(solve, evaluate_objective, x0, **fields):
    return Workload(
        solve=solve,
        compute_objective=lambda x: evaluate_objective(x)[0],
        x0=x0,
        solve_tightly=partial(run_lbfgs, evaluate_objective, x0),
        target_peers={"SciPy L-BFGS": partial(run_lbfgs, evaluate_objective, x0)},
        **fields,
    )


def generate_linear_data(row_count, column_count, output_shape=()):
    """Gaussian features, linear scores of unit variance, and the generator."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((row_count, column_count))
    coefficients = rng.standard_normal((column_count, *output_shape)) / np.sqrt(column_count)
    return features, features @ coefficients, rng


def build_network(row_count, column_count):
    features, scores, rng = generate_linear_data(row_count, column_count, (4,))
    targets = np.tanh(2 * scores).sum(axis=1) + rng.normal(0, 0.3, row_count)
    shapes = (column_count, HIDDEN_UNIT_COUNT), (HIDDEN_UNIT_COUNT,), (HIDDEN_UNIT_COUNT,)
    offsets = np.cumsum([np.prod(shape) for shape in shapes])
    x0 = rng.normal(0, 0.2, offsets[-1])

    def solve():
        data = sf.Dataset(x=features, y=targets)
        inner, bias, outer = variables = [sf.Variable(shape) for shape in shapes]
        error = sf.tanh(data["x"] @ inner + bias) @ outer - data["y"]
        ridge = sum(sf.sum(variable**2) for variable in variables)
        problem = sf.Problem(sf.mean(error**2) / 2 + NETWORK_L2 / 2 * ridge)
        return sf.minimize(problem, x0=x0, threads=1)

    design = np.column_stack([features, np.ones(row_count)])
    hidden = np.empty((row_count, HIDDEN_UNIT_COUNT))

    def evaluate_objective(x):
        # The bias is the last row of the inner weights, and `hidden` is updated in place.
        inner, outer = x[: offsets[1]].reshape(-1, HIDDEN_UNIT_COUNT), x[offsets[1] :]
        np.tanh(np.matmul(design, inner, out=hidden), out=hidden)
        errors = hidden @ outer - targets
        outer_gradient = errors @ hidden
        np.subtract(1, np.square(hidden, out=hidden), out=hidden)
        inner_gradient = (design.T * errors) @ hidden * outer
        value = errors @ errors / (2 * row_count) + NETWORK_L2 / 2 * (x @ x)
        return value, np.append(inner_gradient, outer_gradient) / row_count + NETWORK_L2 * x

    return build_lbfgs_workload(
        solve, evaluate_objective, x0, nonconvex_objective=evaluate_objective
    )


def build_huber(row_count, column_count):
    features, scores, rng = generate_linear_data(row_count, column_count)
    targets = 2 * scores + 1 + rng.standard_t(2, row_count)

    def solve():
        data = sf.Dataset(x=features, y=targets)
        error = data["x"] @ sf.Variable(column_count) + sf.Variable() - data["y"]
        return sf.minimize(sf.Problem(sf.mean(sf.huber(error))), threads=1)

    def evaluate_objective(x):
        errors = features @ x[:-1] + (x[-1] - targets)
        derivatives = np.clip(errors, -1, 1)
        value = derivatives @ errors - derivatives @ derivatives / 2
        return value / row_count, np.append(derivatives @ features, derivatives.sum()) / row_count

    return build_lbfgs_workload(solve, evaluate_objective, np.zeros(column_count + 1))


def build_python_level(row_count, column_count):
    features, scores, rng = generate_linear_data(row_count, column_count)
    columns = {"x": features, "y": np.sign(scores + rng.standard_normal(row_count))}

    def evaluate_probit(w, batch):
        margins = batch["y"] * (batch["x"] @ w)
        log_probabilities = special.log_ndtr(margins)
        hazards = np.exp(-(margins**2) / 2 - log_probabilities) / np.sqrt(2 * np.pi)
        return -log_probabilities.mean(), -(hazards * batch["y"]) @ batch["x"] / len(margins)

    def solve():
        level = sf.Level(evaluate_probit, data=sf.Dataset(**columns))
        return sf.minimize(sf.Problem(level(sf.Variable(column_count))), threads=1)

    evaluate_objective = partial(evaluate_probit, batch=columns)
    return build_lbfgs_workload(solve, evaluate_objective, np.zeros(column_count))


def build_classifier(features, labels, solvers, *, l1=0.0, l2=0.0):
    """Logistic regression. Under L1 it has no intercept, which liblinear would penalise."""
    (row_count, column_count), class_count = features.shape, labels.max() + 1
    output_count, has_intercept = 1 if class_count == 2 else class_count, not l1
    weight_count = column_count * output_count
    build_problem = problems.logistic if class_count == 2 else problems.multinomial_logistic

    def compute_objective(x):
        weights = x[:weight_count]
        scores = features @ weights.reshape(column_count, -1)
        scores += x[weight_count:] if has_intercept else 0
        if class_count == 2:
            scores = scores * [0, 1]
        losses = special.logsumexp(scores, axis=1) - scores[np.arange(row_count), labels]
        return losses.mean() + l1 * np.abs(weights).sum() + l2 / 2 * (weights @ weights)

    def solve_sklearn(solver, tolerance):
        model = LogisticRegression(
            alpha=(l1 + l2) * row_count,
            l1_ratio=l1 / (l1 + l2),
            fit_intercept=has_intercept,
            solver=solver,
            tol=tolerance,
            max_iter=1000,
            random_state=0,
        ).fit(features, labels)
        return np.append(model.coef_.T, model.intercept_ if has_intercept else [])

    return Workload(
        solve=lambda: sf.minimize(
            build_problem(features, labels, l1=l1, l2=l2, intercept=has_intercept), threads=1
        ),
        compute_objective=compute_objective,
        x0=np.zeros(weight_count + has_intercept * output_count),
        solve_tightly=partial(solve_sklearn, solvers[0], 1e-7 if l1 else 1e-10),
        tolerance_peers={f"sklearn {solver}": partial(solve_sklearn, solver) for solver in solvers},
    )


def build_logistic(row_count, column_count):
    features, scores, rng = generate_linear_data(row_count, column_count)
    labels = (2 * scores + rng.logistic(size=row_count) > 0).astype(int)
    return build_classifier(features, labels, ("newton-cg", "lbfgs"), l2=1e-3)


def build_sparse_logistic(row_count, column_count, *, l1=0.0, l2=0.0):
    """Rows of about unit norm whose column frequencies follow Zipf's law, as in text."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(row_count, dtype=np.int32), NONZEROS_PER_ROW)
    ranks = (column_count ** rng.random(len(rows))).astype(np.int32) - 1
    columns = rng.permutation(column_count).astype(np.int32)[ranks]
    values = rng.uniform(0.5, 1.5, len(rows)) / np.sqrt(NONZEROS_PER_ROW)
    features = sparse.csr_array((values, (rows, columns)), shape=(row_count, column_count))
    scores = features @ rng.standard_normal(column_count)
    labels = (3 * (scores - scores.mean()) + rng.logistic(size=row_count) > 0).astype(int)
    solvers = ("liblinear", "newton-cd") if l1 else ("newton-cg", "lbfgs")
    return build_classifier(features, labels, solvers, l1=l1, l2=l2)


def build_multinomial(row_count, column_count, *, class_count):
    features, scores, rng = generate_linear_data(row_count, column_count, (class_count,))
    labels = np.argmax(2 * scores + rng.gumbel(size=scores.shape), axis=1)
    labels[:class_count] = np.arange(class_count)
    return build_classifier(features, labels, ("newton-cg", "lbfgs"), l2=1e-3)


def build_digits():
    features, labels = load_digits(return_X_y=True)
    solvers = "newton-cg", "lbfgs", "newton-cholesky"
    return build_classifier(features / 16, labels, solvers, l2=1e-3)


def build_regression(features, targets, l1=0.0, **fields):
    def compute_objective(x):
        return np.mean((features @ x[:-1] + x[-1] - targets) ** 2) / 2 + l1 * np.abs(x[:-1]).sum()

    return Workload(
        solve=lambda: sf.minimize(problems.least_squares(features, targets, l1=l1), threads=1),
        compute_objective=compute_objective,
        x0=np.zeros(features.shape[1] + 1),
        **fields,
    )


def build_lasso(row_count, column_count):
    features, _, rng = generate_linear_data(row_count, column_count)
    targets = features[:, :30] @ rng.standard_normal(30) + rng.standard_normal(row_count)
    l1 = 0.02 * np.abs((targets - targets.mean()) @ features).max() / row_count

    def solve_lasso(estimator_type, tolerance, **options):
        model = estimator_type(alpha=l1, tol=tolerance, **options).fit(features, targets)
        return np.append(model.coef_, model.intercept_)

    peers = {
        "celer": partial(solve_lasso, celer.Lasso),
        "sklearn": partial(solve_lasso, Lasso, max_iter=10_000),
    }
    if row_count > column_count:
        peers["sklearn, Gram"] = partial(peers["sklearn"], precompute=True)
    solve_tightly = partial(peers["sklearn"], 1e-12)
    return build_regression(
        features, targets, l1, solve_tightly=solve_tightly, tolerance_peers=peers
    )


def build_least_squares(row_count, column_count):
    features, scores, rng = generate_linear_data(row_count, column_count)
    targets = scores + 1 + rng.standard_normal(row_count)

    def solve_normal_equations(_target_value):
        means = np.ones(row_count) @ features / row_count
        gram = features.T @ features - row_count * np.outer(means, means)
        factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
        weights = linalg.cho_solve(
            factor, (targets - targets.mean()) @ features, check_finite=False
        )
        return np.append(weights, targets.mean() - means @ weights)

    return build_regression(
        features,
        targets,
        solve_tightly=lambda: linalg.lstsq(np.c_[features, np.ones(row_count)], targets)[0],
        target_peers={"Normal equations": solve_normal_equations},
    )


# The name, builder, shape, and target for the ratio of the peer's time to ours.
WORKLOADS = [
    (f"Neural network, {HIDDEN_UNIT_COUNT} units", build_network, (5000, 30), 2),
    ("Logistic", build_logistic, (5000, 2000), 2),
    ("Lasso", build_lasso, (500, 5000), 3),
    ("Lasso", build_lasso, (20_000, 300), 1.5),
    ("Huber", build_huber, (200_000, 50), 8),
    ("Sparse logistic, L2", partial(build_sparse_logistic, l2=1e-5), (100_000, 1_000_000), 5),
    ("Sparse logistic, L1", partial(build_sparse_logistic, l1=1e-5), (100_000, 1_000_000), 2),
    ("Multinomial, 10 classes", partial(build_multinomial, class_count=10), (20_000, 100), 3),
    ("Multinomial, 100 classes", partial(build_multinomial, class_count=100), (10_000, 100), 3),
    ("Multinomial, digits", build_digits, (), 3),
    ("Least squares", build_least_squares, (10_000, 500), 1),
    ("Python level, probit", build_python_level, (2000, 10), 1),
    ("Python level, probit", build_python_level, (20_000, 100), 1),
]


def list_workloads(scale):
    """Yield each workload's name, builder and target ratio, with dimensions times `scale`."""
    for name, build_workload, full_shape, target_ratio in WORKLOADS:
        shape = [max(min(size, 30), round(scale * size)) for size in full_shape]
        suffix = ", {:,} × {:,}".format(*shape) if shape else ""
        yield name + suffix, partial(build_workload, *shape), target_ratio
