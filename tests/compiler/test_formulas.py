"""The formula compiler: levels, NumPy interoperability, stable rewrites, tape size and errors."""

import pickle

import numpy as np
import pandas as pd
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import sparse, special
from storm_fast import exp, log, mean
from storm_fast._problem.problem import get_compiled

ROW_COUNT, D = 40, 5
RNG = np.random.default_rng(0)
X, Y, LABELS = (
    RNG.standard_normal((ROW_COUNT, D)),
    RNG.standard_normal(ROW_COUNT),
    np.arange(ROW_COUNT) % 3,
)
POINT, COSTS = RNG.standard_normal(D), np.array([1.0, -2, 0, 3, 0.5])
data = sf.Dataset(x=X, y=Y, label=LABELS, sector=10 + 5 * LABELS)
other_data = sf.Dataset(z=Y[:7])
x, y, w = data["x"], data["y"], sf.Variable(D)
r, R = x @ w, X @ POINT


def assert_matches_numpy(objective, compute_expected, point=POINT):
    problem, h = sf.Problem(objective), 1e-6
    differences = [
        (compute_expected(point + e) - compute_expected(point - e)) / (2 * h)
        for e in h * np.eye(len(point))
    ]
    assert_allclose(problem.value(point), compute_expected(point), rtol=1e-12)
    assert_allclose(problem.gradient(point), differences, rtol=1e-5, atol=1e-6)
    return problem


@pytest.mark.parametrize(
    ("objective", "streams", "level_count"),
    [
        (w @ w, [], 1),
        (mean(r**2) + w @ w, [(1, data)], 1),
        (w[0] * mean(r) / w[1] - mean(other_data["z"] * w[2]), [(1, data), (1, other_data)], 1),
        (mean(r) * mean(y), [(1, data)], 2),
        (log(mean(exp(r))), [(1, data)], 2),
        (mean((r - mean(y)) ** 2), [(1, data), (2, data)], 2),
        (mean(r) ** 2 * mean(other_data["z"] * mean(r)), [(1, data), (2, other_data)], 2),
        (sf.sqrt(mean((r - mean(r)) ** 2)) - mean(r), [(1, data), (2, data)], 3),
    ],
)
def test_levels_and_streams_follow_nesting(objective, streams, level_count):
    problem = sf.Problem(objective)
    assert (problem.levels, list(problem.streams)) == (level_count, streams)
    assert f"level {level_count}: the objective" in repr(problem)


def test_with_data_evaluates_formula_on_new_rows():
    problem = sf.Problem(mean(r**2, by=data["label"]) @ [1, 2, 3] + mean(other_data["z"]) * w[0])
    subset = sf.Dataset(x=sparse.csr_array(X[:3]), label=LABELS[:3])
    expected = R[:3] ** 2 @ [1, 2, 3] + Y[:7].mean() * POINT[0]
    assert_allclose(problem.with_data({data: subset}).value(POINT), expected)
    for message, replacement in [
        ("missing from the new dataset", sf.Dataset(x=X)),
        ("shape", sf.Dataset(x=X[:, :2], label=LABELS)),
        ("groups", sf.Dataset(x=X, label=LABELS % 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            problem.with_data({data: replacement})


def test_group_means_are_indexed_by_group_column():
    sector = data["sector"]

    def compute_within_group_variance(v):
        return np.mean([np.var(X[k == LABELS] @ v) for k in LABELS])

    assert_matches_numpy(mean((r - mean(r, by=sector)[sector]) ** 2), compute_within_group_variance)


@pytest.mark.parametrize(
    "relation", [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
)
def test_comparisons_of_data_are_indicators(relation):
    indicator = relation(data["label"], 1)
    assert_matches_numpy(
        mean(indicator * r) / mean(indicator), lambda v: np.mean(X[relation(LABELS, 1)] @ v)
    )


def test_comparison_operators_count_matching_rows():
    label = data["label"]
    indicators = [label < 1, label <= 1, label > 1, label >= 1, label == 1, label != 1, y > mean(y)]
    counts = [14, 27, 13, 26, 13, 27, np.sum(Y.mean() < Y)]
    assert_allclose(
        sf.Problem(mean(indicators) @ sf.Variable(7)).gradient([0] * 7) * ROW_COUNT, counts
    )


def test_variables_support_hashing_and_membership():
    problem = sf.Problem(mean(r))
    assert w in problem.variables
    assert sf.Variable(D) not in problem.variables
    assert {w: 1}[problem.variables[0]] == 1


@pytest.mark.parametrize(
    "formula",
    [
        lambda v: np.sum(np.exp(v) * COSTS),
        lambda v: np.max(v * COSTS) - v.min(),
        lambda v: (COSTS[:, None] * v).max(axis=1).dot(v.ravel()),
        lambda v: np.logaddexp(v[0], v[1]) + np.float64(2) ** v[2],
        lambda v: (
            sum(element**2 * k for k, element in enumerate(v)) + sum(v[k % D] for k in range(9))
        ),
        lambda v: np.ones((2, 2)) @ np.exp(v[:2]) @ [v[3], 1],
    ],
)
def test_numpy_functions_accept_expressions(formula):
    assert_matches_numpy(formula(w), formula)


def test_reductions_accept_lists_and_generators():
    assert_matches_numpy(
        sf.sum(w[k] ** 2 for k in range(D)) + sf.logsumexp([w[0], 0]),
        lambda v: v @ v + np.logaddexp(v[0], 0),
    )


@pytest.mark.parametrize("entropy", [sf.sum(0.5 * w * log(w)) * 2, w @ log(w / 2) + np.log(2)])
def test_entropy_is_finite_at_zero(entropy):
    value, gradient = sf.Problem(entropy).value_and_gradient([0.5, 0.5, 0, 0, 0])
    assert_allclose(value, -np.log(2))
    assert -1000 < gradient[2] < -100


def test_unpickled_formula_keeps_variable_identity():
    copied = pickle.loads(pickle.dumps(mean(r**2)))
    assert_matches_numpy(copied + w @ w, lambda v: np.mean((X @ v) ** 2) + v @ v)


def test_tied_maxima_split_gradient():
    assert_allclose(sf.Problem(w.max()).gradient([1, 0, 1, 0, 0]), [0.5, 0, 0.5, 0, 0])
    assert_allclose(sf.Problem(np.logaddexp(w[0], w[1])).gradient(np.zeros(D))[:2], 0.5)


def test_norm1_accepts_slices_and_weights():
    problem = sf.Problem((mean(r) + sf.norm1(COSTS * w)) / 2 + sf.norm1(-w[1:3] / [2, 4]))
    penalty = np.abs(COSTS * POINT).sum() / 2 + np.abs(POINT[1:3] / [2, 4]).sum()
    assert_allclose(problem.value(POINT), R.mean() / 2 + penalty)
    assert_allclose(problem.gradient(POINT), X.mean(axis=0) / 2)


def compute_log_mean_exp(z, factors=1):
    return special.logsumexp(z, b=factors * np.ones(np.shape(z)) / ROW_COUNT)


LARGE_SCALE = 900
logits = LARGE_SCALE * x * w


@pytest.mark.parametrize(
    ("objective", "compute_expected"),
    [
        (mean(log(1 + exp(LARGE_SCALE * r))), lambda z, _: np.logaddexp(0, z).mean()),
        (mean(log(1 - sf.sigmoid(LARGE_SCALE * r))), lambda z, _: special.log_expit(-z).mean()),
        (mean(log(1 / (1 + exp(-LARGE_SCALE * r)))), lambda z, _: special.log_expit(z).mean()),
        (
            mean(exp(LARGE_SCALE * r) / (exp(LARGE_SCALE * r) + 1)),
            lambda z, _: special.expit(z).mean(),
        ),
        (mean(log(exp(LARGE_SCALE * r) + exp(y))), lambda z, _: np.logaddexp(z, Y).mean()),
        (
            mean(log((exp(logits) / sf.sum(exp(logits)))[data["label"]])),
            lambda _, z: special.log_softmax(z, axis=1)[range(ROW_COUNT), LABELS].mean(),
        ),
        (log(3 * mean(exp(LARGE_SCALE * r))), lambda z, _: compute_log_mean_exp(z, 3)),
        (
            log(mean(exp(LARGE_SCALE * r) / (1 + y**2))),
            lambda z, _: compute_log_mean_exp(z, 1 / (1 + Y**2)),
        ),
        (
            log(mean(exp(LARGE_SCALE * r) ** 2 * exp(y))),
            lambda z, _: compute_log_mean_exp(2 * z + Y),
        ),
        (
            log(mean(exp(LARGE_SCALE * r) + exp(-LARGE_SCALE * r))),
            lambda z, _: compute_log_mean_exp([z, -z]),
        ),
        (log(mean(sf.sum(exp(logits)))), lambda _, z: compute_log_mean_exp(z)),
        (
            log(mean(exp(LARGE_SCALE * r)) / mean(exp(-LARGE_SCALE * r))),
            lambda z, _: compute_log_mean_exp(z) - compute_log_mean_exp(-z),
        ),
    ],
)
def test_naive_exponential_formulas_do_not_overflow(objective, compute_expected):
    assert_matches_numpy(
        objective, lambda v: compute_expected(LARGE_SCALE * X @ v, LARGE_SCALE * X * v)
    )


@pytest.mark.parametrize(
    "build_prediction",
    [
        lambda x, w, y: sf.sum(w * x * y),
        lambda x, w, y: (1 + x) @ w,
        lambda x, w, y: ((x - np.arange(len(w))) / np.arange(1, len(w) + 1)) @ w,
        lambda x, w, y: (x - mean(x)) @ w,
        lambda x, w, y: x[::2] @ w[::2],
        lambda x, w, y: x @ w.reshape(-1, 1)[:, [0, 0]] @ [1, 2],
        lambda x, w, y: x @ exp(w - sf.logsumexp(w)) - mean(x @ w),
        lambda x, w, y: sf.sum(x) * w[0],
    ],
)
def test_affine_maps_preserve_sparsity_and_linear_jacobian_size(build_prediction):
    d = 300
    dataset = sf.Dataset(x=sparse.csr_array(np.eye(ROW_COUNT, d)), y=Y)
    error = build_prediction(dataset["x"], sf.Variable(d), dataset["y"]) - dataset["y"]
    program = sf.Problem(mean(error**2))._compiled.program
    assert all(instruction.size == 1 for instruction in program.tape if instruction.op == "load")
    assert max(program.state_size, *(instruction.size for instruction in program.tape)) < 6 * d


def test_feature_table_is_indexed_before_product():
    features, states = RNG.standard_normal((99, D)), RNG.integers(99, size=ROW_COUNT)
    values = (features @ w)[sf.Dataset(state=states)["state"]]
    problem = assert_matches_numpy(mean(values**2), lambda v: np.mean((features[states] @ v) ** 2))
    assert all(instruction.size != 99 for instruction in get_compiled(problem).program.tape)


@pytest.mark.parametrize(
    "build_prediction",
    [
        lambda group_weights, x: group_weights @ x,
        lambda group_weights, x: x @ group_weights,
        lambda group_weights, x: (group_weights * x).sum(),
        lambda group_weights, x: group_weights @ (2 * x - 0.1),
    ],
)
def test_product_with_group_weights_preserves_sparsity(build_prediction):
    dense = np.eye(ROW_COUNT, 50) + np.eye(ROW_COUNT, 50, 7)
    dataset, table = sf.Dataset(x=sparse.csr_array(dense), g=LABELS), sf.Variable((3, 50))

    def compute_expected(v):
        return np.mean(np.square([*map(build_prediction, v.reshape(3, 50)[LABELS], dense)]))

    objective = mean(build_prediction(table[dataset["g"]], dataset["x"]) ** 2)
    tape = assert_matches_numpy(
        objective, compute_expected, RNG.standard_normal(150)
    )._compiled.program.tape
    assert all(
        instruction.size <= 3 for instruction in tape if instruction.op in ("load", "lookup")
    )


@pytest.mark.parametrize(
    "build_table", [lambda v, y: v * y, lambda v, y: np.tanh(y - v**2) / 2 + v]
)
@pytest.mark.parametrize("shape", [(6,), (3, 2)])
def test_lookup_precedes_broadcast_of_row_scalars(build_table, shape):
    def compute_expected(v):
        return np.mean(
            [build_table(v.reshape(shape), Y[i])[LABELS[i]].sum() ** 2 for i in range(ROW_COUNT)]
        )

    objective = mean(build_table(sf.Variable(shape), y)[data["label"]].sum() ** 2)
    tape = assert_matches_numpy(
        objective, compute_expected, RNG.standard_normal(6)
    )._compiled.program.tape
    assert all(instruction.op != "onehot" for instruction in tape)


@pytest.mark.parametrize("is_inside_mean", [True, False])
def test_deep_nesting_compiles(is_inside_mean):
    def nest_expression(e, library):
        for _ in range(1100):
            e = library.sqrt(0.001 + e**2)
        return e

    if is_inside_mean:
        assert_matches_numpy(
            mean(nest_expression(r, sf)), lambda v: nest_expression(X @ v, np).mean()
        )
    else:
        assert_matches_numpy(
            nest_expression(mean(r), sf), lambda v: nest_expression(np.mean(X @ v), np)
        )


def test_domain_check_resets_mean_through_deep_expression():
    u = mean((sf.Dataset(a=[0, 2])["a"] * sf.Variable()) ** 2)
    for _ in range(20):
        u = sf.maximum(u, u - 1)
    method = sf.SVMR([0.5 / 2**0.5, 0.01], 0.1, 1)
    result = sf.minimize(sf.Problem(sf.sqrt(u)), method, x0=[1], indices=[[[0, 1], [1], [1]]])
    assert_allclose([*result.x, result.guards.resets], [0.48, 1])


def build_too_many_levels():
    e = w[0]
    for _ in range(1001):
        e = mean(e + y)
    return e


def build_oversized_jacobian():
    row = sf.Dataset(x=sparse.csr_array((2, 10**5)))["x"]
    return sf.sum(mean(row * (row @ sf.Variable(10**5))) ** 2)


@pytest.mark.parametrize(
    ("message", "build_objective"),
    [
        ("limit is 1,000", build_too_many_levels),
        ("limit is 33,554,432", build_oversized_jacobian),
        ("limit is 33,554,432", lambda: sf.Variable((10**6, 10**6))),
        ("reads several", lambda: mean(r * other_data["z"])),
        ("reads none", lambda: mean(w)),
        (r"outside every mean.*mean\(loss\)", lambda: r),
        (r"scalar.*\(5,\)", lambda: w),
        ("each row in the Dataset", lambda: mean((r - Y) ** 2)),
        ("no Variable", lambda: mean(y)),
        (r"`\+`.*\(5,\) and \(3,\)", lambda: x + np.ones(3)),
        (r"`@`.*\(5,\) and \(3,\)", lambda: x @ sf.Variable(3)),
        (r"`stack`.*\(5,\) and \(\)", lambda: sf.stack([x, y])),
        ("no axis 1", lambda: sf.sum(x, axis=1)),
        (r"shape \(5,\)", lambda: x[5]),
        ("from 0 to 4.*contains 10", lambda: w[data["sector"]]),
        ("integers", lambda: mean(r, by=y)),
        ("must be a column", lambda: mean(r, by=y > 0)),
        ("finite", lambda: mean(r) * np.nan),
        ("real numbers", lambda: mean(r) + "1"),
        ("share a name", lambda: sf.Variable(name="a") + sf.Variable(name="a")),
        ("only be added", lambda: sf.norm1(w) ** 2),
        ("at least 0", lambda: mean(r) - sf.norm1(w)),
        (r"sum\(abs", lambda: sf.norm1(w - 1)),
        ("no useful gradient", lambda: mean(r > 0)),
        ("no useful gradient", lambda: mean(y == mean(r))),
        ("neither true nor false", lambda: r if y > 0 else -r),
        (r"storm_fast\.mean", lambda: np.mean(r)),
        (r"numpy\.floor", lambda: np.floor(w)),
        ("no value for NumPy", lambda: COSTS[data["label"]]),
    ],
)
def test_invalid_formula_error_names_cause(message, build_objective):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        sf.Problem(build_objective())


@pytest.mark.parametrize(
    ("constant", "conversion"),
    [
        (pd.Series(COSTS), "to_numpy"),
        (pd.DataFrame(X).cov(), "to_numpy"),
        (sparse.csr_array(X[:D]), "toarray"),
        (sparse.csr_matrix(X[:D]), "toarray"),
    ],
)
def test_product_with_frame_or_sparse_matrix_works_or_suggests_conversion(constant, conversion):
    w, array = sf.Variable(D), getattr(constant, conversion)()
    with pytest.raises(TypeError, match=rf"\.{conversion}\(\) @ w"):
        constant @ w
    assert sf.Problem((array @ w).sum()).value(POINT) == pytest.approx((array @ POINT).sum())
    if conversion == "toarray":
        with pytest.raises(TypeError, match=r"\.toarray\(\)"):
            w @ constant
    else:
        assert sf.Problem((w @ constant).sum()).value(POINT) == pytest.approx((POINT @ array).sum())
