"""Permuting the labels of any one argument preserves the answer, or the error names a label."""

import inspect
import re
import zlib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from storm_fast import estimators, kernels, reference, theory

ROW_COUNT, WIDTH = 30, 4
METHOD = sf.SVMR(0.01, 0.1, 8)
STUDY_OPTIONS = {"steps": 5, "repeats": 2, "threads": 1}
# Each is a library and its column names. Only pandas has integer names.
FORMATS = {
    "pandas": (pd.DataFrame, ["p0", "p1", "p2", "p3"]),
    "pandas_integers": (pd.DataFrame, [7003, 7001, 7004, 7002]),
    "polars": (pl.DataFrame, ["p0", "p1", "p2", "p3"]),
    "pyarrow": (pa.table, ["p0", "p1", "p2", "p3"]),
}
LABEL_PATTERN = re.compile(r"'p\d'|700\d|'row\d+'")


class Arguments:
    """Creates labelled arguments. The one named `permuted_name` has its labels in another order."""

    def __init__(self, format_name, permuted_name=None):
        self.format_name = format_name
        self.frame_type, self.labels = FORMATS[format_name]
        self.permuted_name, self.created_names = permuted_name, {}
        self.seed = list(FORMATS).index(format_name)

    def get_order(self, name, length):
        self.created_names[name] = None
        order, rng = (
            np.arange(length),
            np.random.default_rng([self.seed, zlib.crc32(name.encode())]),
        )
        while name == self.permuted_name and (order == np.arange(length)).all():
            order = rng.permutation(length)
        return order

    def draw_values(self, name, shape):
        return np.random.default_rng(zlib.crc32(name.encode())).uniform(0.3, 1, shape)

    def build_frame(self, name, values):
        return self.frame_type({self.labels[i]: values[:, i] for i in self.get_order(name, WIDTH)})

    def create_frame(self, name):
        frame = self.build_frame(name, self.draw_values(name, (ROW_COUNT, WIDTH)) - 0.6)
        if self.frame_type is pd.DataFrame:
            frame.index = [f"row{i}" for i in range(ROW_COUNT)]
        return frame

    def create_vector(self, name, scale=1.0):
        """Return a series, or a frame with one row in a library whose series have no labels."""
        frame = self.build_frame(name, scale * self.draw_values(name, (1, WIDTH)))
        return frame.iloc[0] if self.frame_type is pd.DataFrame else frame

    def create_covariance(self, name):
        values = np.cov(self.draw_values(name, (WIDTH, 9)))
        if self.frame_type is not pd.DataFrame:
            return self.build_frame(name, values[self.get_order(name, WIDTH)])
        frame = self.build_frame(name, values).set_axis(self.labels)
        return frame.iloc[self.get_order(f"{name} rows", WIDTH)]

    def create_row_values(self, name, values):
        if self.frame_type is not pd.DataFrame:
            return values
        series = pd.Series(values, [f"row{i}" for i in range(ROW_COUNT)])
        return series.iloc[self.get_order(name, ROW_COUNT)]

    def create_simplex(self):
        return sf.Simplex(1, self.create_vector("lower", 0.2), self.create_vector("upper", 0.6))

    def create_problem(self):
        return sf.problems.mean_variance(self.create_frame("returns"))

    def get_by_label(self, result):
        values = result.named("weights")
        return [values[label] for label in self.labels]


def check_permutations(compute_answer, format_name):
    """Return the names of the arguments whose permutation was refused."""
    arguments, refused_names = Arguments(format_name), set()
    expected = compute_answer(arguments)
    assert arguments.created_names
    for name in arguments.created_names:
        try:
            actual = compute_answer(Arguments(format_name, name))
        except ValueError as error:
            assert LABEL_PATTERN.search(str(error)), (name, error)
            refused_names.add(name)
        else:
            assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, err_msg=name)
    return refused_names


def run_problem(arguments, problem):
    return arguments.get_by_label(sf.minimize(problem, METHOD, steps=5))


def compute_predefined_answer(build, arguments):
    codes = np.arange(ROW_COUNT) % 2
    row_values = {"row_weights": 1.0 + codes, "groups": codes, "states": codes, "labels": codes}
    row_values |= dict.fromkeys(["targets", "rewards"], np.linspace(0, 1, ROW_COUNT))
    options = {}
    for name, parameter in inspect.signature(build).parameters.items():
        if name in ("features", "next_features", "returns"):
            options[name] = arguments.create_frame(name)
        elif name in row_values:
            options[name] = arguments.create_row_values(name, row_values[name])
        elif name == "domain":
            options[name] = arguments.create_simplex()
        else:
            assert parameter.default is not parameter.empty, name
    return run_problem(arguments, build(**options))


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("name", sf.problems.__all__)
def test_predefined_problem(name, format_name):
    build = getattr(sf.problems, name)
    refused_names = check_permutations(partial(compute_predefined_answer, build), format_name)
    assert not refused_names & {"features", "next_features", "returns", "lower", "upper"}


ELEMENTWISE_FUNCTIONS = [
    sf.abs,
    sf.arctan,
    sf.cos,
    sf.erf,
    sf.exp,
    sf.expm1,
    sf.huber,
    sf.log,
    sf.log1p,
    sf.sigmoid,
    sf.sin,
    sf.softplus,
    sf.sqrt,
    sf.tanh,
]
# Each takes a per-row vector, a variable, a labelled vector and the `Arguments`.
TERMS = {
    "matmul": lambda r, w, s, a: s.ravel() @ w + r @ s.ravel(),
    "arithmetic": lambda r, w, s, a: (w - s) ** 2 + (r + s) * w / s + s**w,
    "covariance": lambda r, w, s, a: w @ a.create_covariance("covariance") @ w,
    "two_constants": lambda r, w, s, a: (s - a.create_vector("other")) * w,
    "comparison": lambda r, w, s, a: (r > s - 0.6) * w,
    "where": lambda r, w, s, a: sf.where(s > 0.6, w, r) * sf.where(r > 0, s, w),
    "maximum": lambda r, w, s, a: sf.maximum(w + 0.5, s) + sf.minimum(s, r + w + 0.5),
    "stack": lambda r, w, s, a: sf.stack([s.ravel(), w, r], axis=1).max(axis=1) * w,
    "logsumexp": lambda r, w, s, a: sf.logsumexp(s * w),
    "norm2": lambda r, w, s, a: sf.norm2(s - w),
    "row_reductions": lambda r, w, s, a: sum(f(r * w) * s for f in (sf.mean, sf.var, sf.std)),
    "elementwise": lambda r, w, s, a: sum(f(s) * f(r + 1) * w for f in ELEMENTWISE_FUNCTIONS),
}


def compute_formula_answer(build_term, arguments):
    data = sf.Dataset(x=arguments.create_frame("x"), r=arguments.create_frame("r"))
    lower, upper = arguments.create_vector("lower", -0.01), arguments.create_vector("upper", 0.01)
    w = sf.Variable(WIDTH, sf.Box(lower, upper), name="weights")
    term = build_term(data["r"], w, sf.stack(arguments.create_vector("constant")), arguments)
    problem = sf.Problem(sf.mean(sf.sum(term) + (data["x"] @ w - 1) ** 2))
    return [*run_problem(arguments, problem), problem.value(arguments.create_vector("point"))]


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("name", TERMS)
def test_formula(name, format_name):
    assert not check_permutations(partial(compute_formula_answer, TERMS[name]), format_name)


def compute_norm1_answer(arguments):
    data, w = sf.Dataset(x=arguments.create_frame("x")), sf.Variable(WIDTH, name="weights")
    penalty = sf.norm1(w * arguments.create_vector("costs", 0.01))
    return run_problem(arguments, sf.Problem(sf.mean((data["x"] @ w - 1) ** 2) + penalty))


def compute_tail_risk_answer(risk, arguments):
    data, w = sf.Dataset(x=arguments.create_frame("x")), sf.Variable(WIDTH)
    loss = (data["x"] - arguments.create_vector("offsets")) @ w
    return sf.Problem(risk(loss, 0.8)).value(arguments.create_vector("point"))


def compute_gradient_answer(arguments):
    problem, point = arguments.create_problem(), arguments.create_vector("x")
    order = np.argsort(arguments.get_order("returns", WIDTH))
    value, gradient = problem.value_and_gradient({"weights": point})
    return [value, *gradient[order], *problem.gradient(point)[order]]


def compute_with_data_answer(arguments):
    problem, data = arguments.create_problem(), sf.Dataset(returns=arguments.create_frame("new"))
    return run_problem(arguments, problem.with_data({problem.datasets[0]: data}))


def compute_level_answer(arguments):
    points = []

    def compute_loss(w, batch):
        points.append(w.copy())
        return (batch["x"] @ w).mean(), batch["x"].mean(axis=0)

    level = sf.Level(compute_loss, data=sf.Dataset(x=arguments.create_frame("x")))
    problem, point = sf.Problem(level(sf.Variable(WIDTH))), arguments.create_vector("point")
    sf.check_gradient(problem, point)
    return [problem.value(point), *points[0][np.argsort(arguments.get_order("x", WIDTH))]]


def compute_theory_answer(arguments):
    # The estimates use random directions, so they depend on the order of the problem's columns.
    problem = Arguments(arguments.format_name).create_problem()
    constants = theory.estimate_constants(problem, [arguments.create_vector("point")], rows=4)
    bound = theory.stability_bound(problem, METHOD, steps=5, x0=arguments.create_vector("x0"))
    return np.hstack([constants.lipschitz, *bound.log10_terms.values()])


def compute_kernel_answer(arguments):
    new = arguments.create_vector("new")
    estimate, point = np.zeros(new.shape), np.array([9.0, 0, 0, 0])
    kernels.momentum(estimate, new, arguments.create_vector("old"), 0.5)
    # `point` has no labels, so it is in the order of the first labelled bound.
    lower = Arguments(arguments.format_name).create_vector("lower")
    kernels.project(point, sf.Box(lower, arguments.create_vector("upper", 4)))
    return [*estimate.ravel()[np.argsort(arguments.get_order("new", WIDTH))], *point]


def run_study(study, arguments, dataset_parameter=None, **options):
    if dataset_parameter:
        options[dataset_parameter] = sf.Dataset(returns=arguments.create_frame(dataset_parameter))
    x0 = arguments.create_vector("x0")
    result = study(arguments.create_problem(), METHOD, x0=x0, **STUDY_OPTIONS, **options)
    return result.to_frame().select_dtypes("number").to_numpy()


def compute_excess_risk_answer(arguments):
    samples = [sf.problems.mean_variance(arguments.create_frame(name)) for name in ("0", "1")]
    population = SimpleNamespace(
        sample=lambda n, seed: samples[seed], risk=samples[0].value, optimal_risk=-1.0
    )
    x0 = arguments.create_vector("x0")
    study = sf.excess_risk(population, METHOD, n=ROW_COUNT, x0=x0, **STUDY_OPTIONS)
    return study.to_frame().select_dtypes("number").to_numpy()


def compute_sweep_answer(arguments):
    problem, x0 = arguments.create_problem(), arguments.create_vector("x0")
    result = sf.sweep(
        sf.convergence, problem, METHOD, x0=x0, **STUDY_OPTIONS, over={"batch": [4, 8]}
    )
    return result.to_frame().select_dtypes("number").to_numpy()


FUNCTIONS = {
    "norm1": compute_norm1_answer,
    "cvar": partial(compute_tail_risk_answer, sf.cvar),
    "evar": partial(compute_tail_risk_answer, sf.evar),
    "gradient": compute_gradient_answer,
    "with_data": compute_with_data_answer,
    "Level": compute_level_answer,
    "minimize": lambda a: a.get_by_label(
        sf.minimize(a.create_problem(), METHOD, x0=a.create_vector("x0"), steps=5)
    ),
    "default_solver": lambda a: (
        sf.minimize(
            sf.problems.mean_variance(a.create_frame("returns"), domain=a.create_simplex()),
            tol=1e-10,
        ).fun
    ),
    "reference": lambda a: reference.minimize(
        a.create_problem(), METHOD, x0=a.create_vector("x0"), steps=2
    ).x[np.argsort(a.get_order("returns", WIDTH))],
    "convergence": partial(run_study, sf.convergence),
    "estimator_error": partial(run_study, sf.estimator_error),
    "stability": partial(run_study, sf.stability, dataset_parameter="fresh", rows=2),
    "generalization_gap": partial(run_study, sf.generalization_gap, dataset_parameter="test"),
    "excess_risk": compute_excess_risk_answer,
    "sweep": compute_sweep_answer,
    "kernels": compute_kernel_answer,
    "theory": compute_theory_answer,
}


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, format_name):
    refused_names = check_permutations(FUNCTIONS[name], format_name)
    refusing_functions = ("with_data", "stability", "generalization_gap", "excess_risk")
    assert bool(refused_names) == (name in refusing_functions)


def compute_estimator_answer(estimator_name, method_name, arguments):
    """Fit an estimator, and then call one of its methods on a second frame."""
    y, options = np.arange(ROW_COUNT) % 2, {"tol": 1e-12}
    if estimator_name == "PortfolioOptimizer":
        options["min_weight"] = arguments.create_vector("min_weight", 0.2)
        options["max_weight"] = arguments.create_vector("max_weight", 0.6)
    estimator = getattr(estimators, estimator_name)(**options)
    first = arguments.create_frame("X")
    if method_name == "fit":
        return estimator.fit(first, y).score(first, y)
    method = getattr(estimator.fit(first, y), method_name)
    second = arguments.create_frame("second")
    output = method(second, y) if "y" in inspect.signature(method).parameters else method(second)
    return estimator.score(second, y) if output is estimator else output


ESTIMATOR_METHODS = [
    (estimator_name, method_name)
    for estimator_name in estimators.__all__
    for method_name, method in inspect.getmembers(getattr(estimators, estimator_name), callable)
    if not method_name.startswith("_") and "X" in inspect.signature(method).parameters
]


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(("estimator_name", "method_name"), ESTIMATOR_METHODS)
def test_estimator(estimator_name, method_name, format_name):
    compute_answer = partial(compute_estimator_answer, estimator_name, method_name)
    refused_names = check_permutations(compute_answer, format_name)
    assert refused_names == (set() if method_name == "fit" else {"X", "second"})


def test_class_weight():
    features, y = Arguments("pandas").create_frame("X"), np.array(list("uvw") * 10)
    coefficients = [
        estimators.RobustClassifier(class_weight=weights).fit(features, y).coef_
        for weights in ({"u": 1, "v": 2, "w": 5}, {"w": 5, "u": 1, "v": 2})
    ]
    assert_allclose(*coefficients)
