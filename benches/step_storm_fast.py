"""The step benchmark's objectives as storm_fast formulas, and as hand-written NumPy levels."""

import functools
from collections.abc import Callable

import numpy as np
import storm_fast as sf
from step_cases import BETA, RIDGE, RISK_AVERSION, TEMPERATURE, Case, Data, Runner, RunResult
from storm_fast.reference import Level


def build_method(case: Case):
    method_type = {"logistic": sf.STORM, "kl-robust": sf.COVER}.get(case.objective, sf.SVMR)
    return method_type(step=case.step, beta=BETA, batch=case.batch)


def build_domain(case: Case):
    return sf.Simplex() if case.is_on_simplex else None


def build_formula(case: Case, datasets):
    data, *noise_datasets = datasets
    w = sf.Variable(case.d, domain=build_domain(case))
    if case.objective == "chain":
        for noise in noise_datasets:
            w = sf.mean(w + noise["x"])
        return sf.mean((data["x"] @ w - data["y"]) ** 2) / 2
    z = data["x"] @ w
    if case.objective == "mean-variance":
        mu = sf.mean(z)
        return RISK_AVERSION * sf.mean((z - mu) ** 2) - mu
    if case.objective == "semideviation":
        mu = sf.mean(z)
        return sf.sqrt(sf.mean(sf.maximum(mu - z, 0) ** 2)) - mu
    loss = sf.softplus(-data["y"] * z)
    if case.objective == "logistic":
        return sf.mean(loss) + RIDGE / 2 * sf.sum(w**2)
    return TEMPERATURE * sf.log(sf.mean(sf.exp(loss / TEMPERATURE)))


def build_runner_factory(case: Case, data: Data) -> Callable[[], Runner]:
    """Each runner uses a new Problem, so that its time includes first-call compilation."""
    datasets = [sf.Dataset(dict(zip("xy", data, strict=False)))]
    if case.objective == "chain":
        datasets += [sf.Dataset(x=noise) for noise in data[2]]
    settings = build_method(case)

    def run_steps(problem, step_count: int, indices: np.ndarray | None) -> RunResult:
        index_lists = None if indices is None else list(indices)
        result = sf.minimize(
            problem, settings, steps=step_count, seed=0, indices=index_lists, threads=1
        )
        return result.x, result.fun

    return lambda: functools.partial(run_steps, sf.Problem(build_formula(case, datasets)))


def build_reference_levels(case: Case, data: Data) -> list[Level]:
    if case.is_on_simplex:
        return build_portfolio_levels(case, *data)
    return (
        build_chain_levels(case, *data)
        if case.objective == "chain"
        else build_logistic_levels(case, *data)
    )


def build_logistic_levels(case, x, y):
    def compute_losses(w, rows, i):
        return np.logaddexp(0, -y[i] * (rows @ w))

    def compute_value(w, i):
        losses = compute_losses(w, x[i], i)
        if case.objective == "logistic":
            return [losses.mean() + RIDGE / 2 * (w @ w)]
        return [np.exp(losses / TEMPERATURE).mean()]

    def compute_jacobian(w, i):
        rows = x[i]
        derivatives = -y[i] / (1 + np.exp(y[i] * (rows @ w))) / len(i)
        if case.objective == "logistic":
            return [derivatives @ rows + RIDGE * w]
        return [
            (np.exp(compute_losses(w, rows, i) / TEMPERATURE) / TEMPERATURE * derivatives) @ rows
        ]

    log_level = Level(lambda u: TEMPERATURE * np.log(u), lambda u: [TEMPERATURE / u], ())
    return [Level(compute_value, compute_jacobian, case.n), log_level][: case.level_count]


def build_portfolio_levels(case, r):
    d, is_semideviation = case.d, case.objective == "semideviation"

    def compute_deviations(u, rows):
        deviations = rows @ u[:d] - u[d]
        return np.minimum(deviations, 0) if is_semideviation else deviations

    def compute_mean_square(u, i):
        return [np.mean(compute_deviations(u, r[i]) ** 2)]

    def compute_mean_square_jacobian(u, i):
        rows = r[i]
        derivatives = 2 / len(i) * compute_deviations(u, rows)
        return np.append(derivatives @ rows, -derivatives.sum())[None]

    def compute_root_jacobian(u):
        return [np.append(np.zeros(d), [-1, 0.5 / np.sqrt(u[-1]) if u[-1] > 0 else 0])]

    mean_level = Level(
        lambda w, i: [np.mean(r[i] @ w)], lambda w, i: [r[i].mean(0, float)], case.n, passes=d
    )
    if is_semideviation:
        root_level = Level(lambda u: [np.sqrt(max(u[-1], 0)) - u[d]], compute_root_jacobian, ())
        return [
            mean_level,
            Level(compute_mean_square, compute_mean_square_jacobian, case.n, passes=d + 1),
            root_level,
        ]
    mean_indicator = np.arange(d + 1) == d
    utility_level = Level(
        lambda u, i: [RISK_AVERSION * compute_mean_square(u, i)[0] - u[d]],
        lambda u, i: RISK_AVERSION * compute_mean_square_jacobian(u, i) - mean_indicator,
        case.n,
    )
    return [mean_level, utility_level]


def build_chain_levels(case, x, y, noise):
    identity = np.eye(case.d)

    def build_shift_level(rows):
        return Level(lambda h, i: h + rows[i].mean(0, float), lambda h, i: identity, case.n)

    def compute_jacobian(h, i):
        rows = x[i]
        return [(rows @ h - y[i]) / len(i) @ rows]

    least_squares_level = Level(
        lambda h, i: [np.mean((x[i] @ h - y[i]) ** 2) / 2], compute_jacobian, case.n
    )
    return [*map(build_shift_level, noise), least_squares_level]
