"""Labelled values are aligned by label wherever they meet a variable or each other."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal

RNG = np.random.default_rng(0)
RETURNS = pd.DataFrame(RNG.normal([0.3, 0.1, 0.1], 0.5, (200, 3)), columns=list("abc"))
SERIES = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
ORDERED = np.array([1.0, 2.0, 3.0])
POINT = np.array([0.5, -0.2, 0.7])


def build_problem(build_term, frame=RETURNS, domain=None):
    """Add `build_term(row, w)` to a formula that pairs `w` with `frame` only afterwards."""
    data, w = sf.Dataset(r=frame), sf.Variable(frame.shape[1], domain, name="w")
    term = sf.mean(sf.sum(build_term(data["r"], w)) + 0 * data["r"][0])
    return sf.Problem(term + sf.mean((data["r"] @ w) ** 2))


@pytest.mark.parametrize("domain_type", [sf.Simplex, sf.Box])
@pytest.mark.parametrize("convert", [pd.Series, dict, lambda bounds: pl.DataFrame([bounds])])
def test_bound_applies_to_its_label(domain_type, convert):
    domain = domain_type(upper=convert({"c": 1.0, "b": 1.0, "a": 0.1}))
    for copy in (domain, replace(domain, lower=0), pickle.loads(pickle.dumps(domain))):
        result = sf.minimize(sf.problems.mean_variance(RETURNS, domain=copy))
        assert result.named("weights")["a"] == pytest.approx(0.1)


def test_bounds_are_compared_after_alignment():
    box = sf.Box(SERIES - 0.5, SERIES[::-1])
    assert_allclose(sf.minimize(build_problem(lambda r, w: 0, domain=box)).x, ORDERED - 0.5)
    mixed = sf.Box(ORDERED - 0.5, SERIES)
    assert_allclose(sf.minimize(build_problem(lambda r, w: 0, domain=mixed)).x, ORDERED - 0.5)
    with pytest.raises(ValueError, match="no point satisfies"):
        build_problem(lambda r, w: 0, domain=sf.Box(SERIES.to_numpy(), SERIES))


def test_variable_is_labeled_separately_by_each_problem():
    w = sf.Variable(3, sf.Box(upper=SERIES))
    problems = []
    for names in ("abc", "bca"):
        data = sf.Dataset(r=RETURNS[list(names)] ** 2)
        problems.append(sf.Problem(-sf.mean(data["r"] @ w)))
        assert problems[-1].variables == (w,)
        (w,) = problems[-1].variables
    assert_allclose([sf.minimize(problem)[w] for problem in problems], [[1, 2, 3], [2, 3, 1]])


@pytest.mark.parametrize(
    "build_term",
    [
        lambda r, w, s: w @ s,
        lambda r, w, s: sf.stack(s) @ w,
        lambda r, w, s: (s - w)[0] + (w - s) @ POINT,
        lambda r, w, s: (r - s) ** 2 * POINT,
        lambda r, w, s: sf.stack([w, s, r])[:, 0] ** 2,
        lambda r, w, s: sf.mean(r) * s * w,
        lambda r, w, s: sf.var(r) @ s,
        lambda r, w, s: np.maximum(s, 5 * w),
        lambda r, w, s: w.reshape(1, 3).T.ravel() * s,
        lambda r, w, s: (w[:, None] * w).sum(axis=0) / s,
        lambda r, w, s: sf.log(sf.sum(s * sf.exp(2000 * w))),
    ],
)
def test_series_equals_array_in_column_order(build_term):
    actual = build_problem(lambda r, w: build_term(r, w, SERIES))
    expected = build_problem(lambda r, w: build_term(r, w, ORDERED), RETURNS.to_numpy())
    assert_allclose(actual.value(POINT), expected.value(POINT), rtol=1e-13)
    assert_allclose(actual.gradient(POINT), expected.gradient(POINT), rtol=1e-13)


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (SERIES.drop("b"), "missing label 'b'"),
        (SERIES[["a"]], "missing labels 'b', 'c'"),
        (pd.concat([SERIES, pd.Series({"z": 1.0})]), "extra label 'z'"),
        (SERIES.rename({"b": "z"}), "missing label 'b' and has the extra label 'z'"),
        (SERIES.rename({"b": "a"}), "duplicate label 'a'"),
        (SERIES.rename(str.upper), "missing labels 'a', 'b', 'c'"),
    ],
)
@pytest.mark.parametrize(
    "use_series",
    [
        lambda s: build_problem(lambda r, w: w @ s),
        lambda s: build_problem(lambda r, w: w - s),
        lambda s: build_problem(lambda r, w: r - s),
        lambda s: build_problem(lambda r, w: 0, domain=sf.Simplex(upper=s / 10)),
        lambda s: build_problem(lambda r, w: 0).value(s),
        lambda s: sf.minimize(build_problem(lambda r, w: 0), x0={"w": s}),
    ],
)
def test_label_mismatch_error_names_label(use_series, series, message):
    with pytest.raises(ValueError, match=message):
        use_series(series)


def test_default_range_index_is_positional():
    expected = build_problem(lambda r, w: w @ ORDERED).value(POINT)
    problem = build_problem(lambda r, w: w @ pd.Series(ORDERED))
    assert problem.value(pd.Series(POINT)) == expected
    unnamed = pd.DataFrame(RETURNS.to_numpy())
    assert build_problem(lambda r, w: w @ SERIES.sort_index(), unnamed).value(POINT) == expected


def test_frames_with_no_common_name_are_positional():
    data, w = sf.Dataset(x=RETURNS, z=RETURNS.rename(columns=str.upper) ** 2), sf.Variable(3)
    loss = sf.mean((data["x"] + data["z"]) @ w) + sf.mean(data["z"] @ w)
    problem = sf.Problem(loss + w @ SERIES + w @ SERIES.rename(str.upper))
    assert_allclose(problem.gradient(POINT), (RETURNS + 2 * RETURNS**2).mean() + 2 * ORDERED)


@pytest.mark.parametrize(
    "build_term",
    [
        lambda r, w: (r[1:] - r[:-1]) @ w[1:],
        lambda r, w: (r - r[::-1]) @ w,
        lambda r, w: r[::-1] @ w + r @ w[::-1],
        lambda r, w: sf.stack([r[2], r[0], r[1]]) @ w,
        lambda r, w: r[0] * w[1] + r[1] * w[1],
    ],
)
def test_explicit_indexing_is_positional(build_term):
    expected = build_problem(build_term, RETURNS.to_numpy())
    assert_allclose(build_problem(build_term).gradient(POINT), expected.gradient(POINT), rtol=1e-13)


def test_labels_propagate_to_slices_and_elements_of_variable():
    data, w = sf.Dataset(r=RETURNS), sf.Variable(4)
    costs = pd.concat([SERIES, pd.Series({"intercept": 9.0})])
    for prediction in (data["r"] @ w[1:], sum(w[i + 1] * data["r"][i] for i in range(3))):
        problem = sf.Problem(sf.mean(w[0] + prediction) + w @ costs + w[1:] @ SERIES)
        assert_allclose(problem.gradient(np.zeros(4)), [10, *(RETURNS.mean() + 2 * ORDERED)])


def test_scalar_columns_of_frame_label_elements_of_variable():
    data, w = sf.Dataset(RETURNS), sf.Variable(3)
    prediction = sum(data[name] * w[i] for i, name in enumerate("abc"))
    problem = sf.Problem(sf.mean(prediction) + w @ SERIES)
    assert_allclose(problem.gradient(POINT), RETURNS.mean() + ORDERED)


def test_frame_with_one_column_labels_variable():
    assert list(sf.minimize(sf.problems.mean_variance(RETURNS[["b"]])).named("weights")) == ["b"]
    with pytest.raises(ValueError, match="missing label 'b'"):
        sf.problems.mean_variance(RETURNS[["b"]], domain=sf.Simplex(upper=SERIES[["a"]]))


def test_boolean_series_selects_by_label():
    mask = SERIES > 1.5
    actual = build_problem(lambda r, w: w[mask] * SERIES[mask] + r[mask] * w[mask])
    expected = build_problem(lambda r, w: w[1:] * ORDERED[1:] + r[1:] * w[1:])
    assert_allclose(actual.gradient(POINT), expected.gradient(POINT))


def test_intervals_are_accepted_as_groups():
    bins = pd.cut(RETURNS["a"], [-9, 0, 0.5, 9])
    result = sf.minimize(sf.problems.group_robust(RETURNS[["a", "c"]], RETURNS["b"], bins))
    assert list(result.labels["groups"]) == list(bins.cat.categories)


def test_labels_propagate_to_combined_variables_and_linear_maps():
    data, u, v = sf.Dataset(r=RETURNS), sf.Variable(3), sf.Variable(3, sf.Box(SERIES))
    result = sf.minimize(sf.Problem(sf.mean((data["r"] @ u) ** 2) + sf.sum((u - v) ** 2)))
    assert_allclose(result[v], ORDERED)
    loadings, z = RNG.normal(size=(3, 2)), sf.Variable(2)
    problem = sf.Problem((2 * (loadings @ z)) @ SERIES + sf.mean(data["r"] @ (loadings @ z)))
    assert_allclose(problem.gradient([0, 0]), (2 * ORDERED + RETURNS.mean()) @ loadings)


def test_combined_variables_with_reordered_frames_are_refused():
    data, u, v = sf.Dataset(x=RETURNS, z=RETURNS[list("bac")]), sf.Variable(3), sf.Variable(3)
    loss = sf.mean((data["x"] @ u - data["z"] @ v - 1) ** 2) + u @ u + v @ v
    assert list(sf.minimize(sf.Problem(loss)).named(v)) == list("bac")
    with pytest.raises(ValueError, match=r"different orders.*'b'.*'a'"):
        sf.Problem(loss + sf.sum((u - v) ** 2))


def test_level_pairs_its_input_with_frame():
    def compute_loss(w, batch):
        gradient = -(batch["r"] ** 2).mean(axis=0)
        return gradient @ w, gradient

    w = sf.Variable(3, sf.Box(0, SERIES))
    problem = sf.Problem(sf.Level(compute_loss, data=sf.Dataset(r=RETURNS))(w))
    assert_allclose(sf.minimize(problem)[w], ORDERED)
    with pytest.raises(ValueError, match="'b' at index 0"):
        sf.Level(compute_loss, data=sf.Dataset(r=RETURNS, s=RETURNS[list("bac")]))(w)


@pytest.mark.parametrize("convert", [pd.Series, dict])
def test_labeled_rows_are_aligned_with_first_row(convert):
    rows = [convert(SERIES.sort_index()), convert(SERIES)]
    column = sf.Dataset(x=rows).columns["x"]
    assert_array_equal(column.values, [ORDERED, ORDERED])
    assert column.labels.names == ("a", "b", "c")
    w = sf.Variable(3)
    assert sf.Problem(sf.sum(rows @ w)).value(ORDERED) == 28


def test_flat_series_is_aligned_with_several_variables():
    problem = sf.problems.least_squares(RETURNS, RNG.normal(size=200))
    expected = problem.value([1, 2, 3, 9])
    for name in ("intercept", "constant"):
        assert problem.value(pd.concat([pd.Series({name: 9.0}), SERIES])) == expected
    assert problem.value({"weights": SERIES.to_dict(), "intercept": 9}) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (pa.table(RETURNS), pa.table(RETURNS[list("bac")])),
        (pl.DataFrame(RETURNS), RETURNS[list("bac")]),
        (RETURNS.set_axis([7, 8, 9], axis=1), RETURNS.set_axis([8, 7, 9], axis=1)),
        (pd.DataFrame(RETURNS.to_numpy()), pd.DataFrame(RETURNS.to_numpy())[[1, 0, 2]]),
    ],
)
def test_with_data_refuses_reordered_columns(old, new):
    problem = build_problem(lambda r, w: 0, old)
    with pytest.raises(ValueError, match=r"has the label .* at index 0"):
        problem.with_data({problem.datasets[0]: sf.Dataset(r=new)})


def test_frame_that_replaces_array_labels_variable():
    problem = sf.problems.mean_variance(RETURNS.to_numpy())
    labeled = problem.with_data({problem.datasets[0]: sf.Dataset(returns=RETURNS)})
    assert labeled.value(SERIES) == problem.value(ORDERED)
    assert list(sf.minimize(labeled).named("weights")) == list("abc")
    bounded = sf.problems.mean_variance(RETURNS.to_numpy(), domain=sf.Simplex(upper=SERIES))
    with pytest.raises(ValueError, match="'a' at index 0"):
        bounded.with_data({bounded.datasets[0]: sf.Dataset(returns=RETURNS)})


TASK_NAMES = [np.array([1, 2, 3]), np.array([0, 1, 2]), np.array(["x", "y", "z"])]


@pytest.mark.parametrize("names", TASK_NAMES)
@pytest.mark.parametrize("query_tasks", [[0, 1], [2, 1, 2], [2]])
def test_lookup_in_grouped_mean_uses_labels(names, query_tasks):
    tasks, w = np.arange(9) % 3, sf.Variable()
    support = sf.Dataset(task=names[tasks], y=10.0 * (tasks + 1))
    query = sf.Dataset(task=names[query_tasks], y=10.0 * (np.array(query_tasks) + 1))
    means = sf.mean(w * support["y"], by=support["task"])
    result = sf.minimize(sf.Problem(sf.mean((means[query["task"]] - query["y"]) ** 2)))
    assert result[w] == pytest.approx(1)


@pytest.mark.parametrize("names", TASK_NAMES)
def test_grouped_means_with_different_labels_are_refused(names):
    first, second = sf.Dataset(g=names[:2], y=[1, 2]), sf.Dataset(g=names[1:], y=[1, 2])
    means = sf.mean(first["y"], by=first["g"])
    with pytest.raises(ValueError, match=f"missing label {names[0].item()!r}"):
        means - sf.mean(second["y"], by=second["g"])
    with pytest.raises(ValueError, match=f"{names[2].item()}"):
        means[second["g"]]


@pytest.mark.parametrize("names", TASK_NAMES)
def test_series_and_variable_are_aligned_with_groups(names):
    data, offsets = sf.Dataset(g=names[[2, 0, 1, 2]], y=[30, 10, 20, 30]), sf.Variable(3)
    series = pd.Series([3.0, 1.0, 2.0], names[[2, 0, 1]])
    errors = sf.mean(data["y"] + sf.stack(series)[data["g"]], by=data["g"]) + series - offsets
    result = sf.minimize(sf.Problem(errors @ errors))
    assert result.named(offsets) == pytest.approx(dict(zip(names, [12, 24, 36], strict=True)))
    assert_array_equal(result.labels["g"], names)


def test_string_column_indexes_variable_by_label():
    train, test = sf.Dataset(g=list("cabc"), y=[3, 1, 2, 3]), sf.Dataset(g=list("cb"), y=[3, 2])
    w = sf.Variable(3)
    losses = [sf.mean((w[data["g"]] - data["y"]) ** 2) for data in (test, train)]
    result = sf.minimize(sf.Problem(sum(losses) + sf.sum((w - SERIES) ** 2)))
    assert result.named(w) == pytest.approx({"a": 1, "b": 2, "c": 3})
    with pytest.raises(ValueError, match="missing label 'z'"):
        sf.Problem(losses[1] + sf.mean(w[sf.Dataset(g=["z"])["g"]]))


CATEGORICAL_FORMATS = [
    list,
    np.array,
    pd.Series,
    lambda names: pd.Series(names, dtype=pd.CategoricalDtype(["unused", "z", "y", "x"])),
    lambda names: pd.Categorical(names),
    lambda names: pd.DataFrame({"name": names}),
    pl.Series,
    lambda names: pl.Series(names, dtype=pl.Categorical),
    lambda names: pl.Series(names, dtype=pl.Enum(["z", "y", "x"])),
    pa.array,
    lambda names: pa.array(names).dictionary_encode(),
]


@pytest.mark.parametrize("convert", CATEGORICAL_FORMATS)
@pytest.mark.parametrize(
    ("column_name", "label_count", "build"),
    [
        ("labels", 2, lambda labels: sf.problems.logistic(RETURNS, labels)),
        ("labels", 2, lambda labels: sf.problems.auc(RETURNS, labels)),
        ("labels", 3, lambda labels: sf.problems.multinomial_logistic(RETURNS, labels, l2=1)),
        ("groups", 3, lambda groups: sf.problems.group_robust(RETURNS, RETURNS.a, groups)),
        ("states", 3, lambda s: sf.problems.bellman_residual(RETURNS, RETURNS.a, RETURNS**2, s)),
    ],
)
def test_strings_equal_integer_codes(column_name, label_count, build, convert):
    codes = (np.arange(200)[::-1] // 7) % label_count
    problem, expected = build(convert(["xyz"[code] for code in codes])), build(codes)
    x = np.linspace(-1, 1, problem.size)
    assert_allclose(problem.gradient(x), expected.gradient(x), rtol=1e-12)
    result = sf.minimize(problem, sf.SVMR(0.01, 0.1, 8), steps=1)
    assert list(result.labels[column_name]) == list("xyz")[:label_count]
    assert list(result.named("weights")) == list("abc")


def test_classes_label_multinomial_variables():
    classes = np.array(["z", "x", "y"])[RETURNS.to_numpy().argmax(axis=1)]
    result = sf.minimize(sf.problems.multinomial_logistic(RETURNS, classes, l2=0.01))
    assert list(result.named("intercept")) == list("xyz")
    assert [w.argmax() for w in result.named("weights", axis=1).values()] == [1, 2, 0]


def test_string_column_is_compared_with_label_but_is_not_numeric():
    data, w = sf.Dataset(g=list("abab"), y=[1, 2, 3, 4]), sf.Variable()
    assert sf.Problem(w * sf.mean((data["g"] == "b") * data["y"])).value(1) == 1.5
    assert sf.Problem(w * sf.mean((data["g"] != "b") * data["y"])).value(1) == 1
    with pytest.raises(ValueError, match="no label 'c'"):
        _ = data["g"] == "c"
    for term in (data["g"], sf.exp(data["g"]), data["g"] > 0):
        with pytest.raises(TypeError, match="column 'g' contains text, such as 'a'"):
            sf.Problem(sf.mean(w * term))


def test_with_data_matches_string_groups_by_label():
    data, w = sf.Dataset(g=list("abc"), y=[1, 2, 3]), sf.Variable(3)
    problem = sf.Problem(w @ sf.mean(data["y"], by=data["g"]))
    reordered = problem.with_data({data: sf.Dataset(g=list("cab"), y=[3, 1, 2])})
    assert_allclose(reordered.gradient(POINT), ORDERED)
    with pytest.raises(ValueError, match="missing label 'c'"):
        problem.with_data({data: sf.Dataset(g=list("abd"), y=[3, 1, 2])})


def test_study_on_string_groups_equals_integer_codes():
    codes, method = np.arange(200) % 3, sf.SVMR(0.01, 0.1, 8)
    studies = [
        sf.stability(
            sf.problems.group_robust(RETURNS, RETURNS.a, groups), method, steps=9, rows=4, repeats=2
        )
        for groups in (codes, np.array(list("xyz"))[codes])
    ]
    pd.testing.assert_frame_equal(studies[0].to_frame(), studies[1].to_frame())


@pytest.mark.parametrize("labels", [list("abc"), [7, 5, 6], pd.date_range("2020", periods=3)])
def test_result_and_checkpoint_are_aligned_as_points(labels, tmp_path):
    frame, order = RETURNS.set_axis(labels, axis=1), [2, 0, 1]
    result = sf.minimize(sf.problems.least_squares(frame, RETURNS @ ORDERED + 4))
    result.state.save(tmp_path / "run")
    permuted = sf.problems.least_squares(frame.iloc[:, order], RETURNS @ ORDERED + 4)
    for point in (result, result.state, sf.State.load(tmp_path / "run")):
        run = sf.minimize(permuted, sf.SGD(1e-12, 1), x0=point, steps=1)
        assert_allclose(run.x, [3, 1, 2, 4], atol=1e-6)
    with pytest.raises(ValueError, match=r"another order.*x0=state,"):
        sf.minimize(permuted, resume=result.state)
    with pytest.raises(ValueError, match=r"x0 with the variables.* extra label"):
        sf.minimize(sf.problems.least_squares(frame.iloc[:, :2], RETURNS["a"]), x0=result)


def test_result_is_aligned_along_features_and_classes():
    classes = np.array(list("uvw"))[RETURNS.to_numpy().argmax(axis=1)]
    result = sf.minimize(sf.problems.multinomial_logistic(RETURNS, classes, l2=0.1))
    permuted = sf.problems.multinomial_logistic(RETURNS[list("cab")], classes, l2=0.1)
    assert permuted.value(result) == pytest.approx(result.fun)


@pytest.mark.parametrize("is_projected", [False, True])
def test_weights_have_the_order_of_features_not_of_next_features(is_projected):
    def compute_value(next_features):
        arguments = RETURNS, RETURNS["a"], next_features
        if is_projected:
            return sf.problems.projected_bellman_error(*arguments).value(POINT)
        return sf.problems.bellman_residual(*arguments, np.arange(200) % 5).value(POINT)

    next_features = RETURNS.shift(-1).fillna(0)
    assert compute_value(next_features[list("cab")]) == pytest.approx(compute_value(next_features))


def test_numpy_dot_is_aligned():
    expected = build_problem(lambda r, w: 2 * (w @ ORDERED)).value(POINT)
    problem = build_problem(lambda r, w: np.dot(SERIES, w) + np.dot(w, SERIES))
    assert problem.value(POINT) == pytest.approx(expected)


MONTHS = pd.date_range("2020", periods=3, freq="MS")


@pytest.mark.parametrize(
    "labels",
    [
        pd.CategoricalIndex([0.25, 0.5, 2.0]),
        MONTHS,
        MONTHS.as_unit("ns"),
        MONTHS.to_period("M"),
        pd.Index(MONTHS.date),
    ],
)
def test_dates_and_fractional_categoricals_are_groups(labels):
    codes = 2 - np.arange(30) % 3
    data = sf.Dataset(group=pd.Series(labels[codes]), y=1.0 + codes)
    w = sf.Variable(3, name="w")
    offsets = pd.Series([30.0, 20.0, 10.0], labels[::-1])
    means = sf.mean(data["y"], by=data["group"])
    result = sf.minimize(sf.Problem(sf.sum((w - means - offsets) ** 2)))
    assert result.named(w) == pytest.approx(dict(zip(labels, [11, 22, 33], strict=True)))


@pytest.mark.parametrize(("old", "new"), [((0, 1), (-1, 1)), ((-1, 1), (0, 1)), ((0, 1), (1, 2))])
def test_with_data_refuses_another_coding_of_binary_labels(old, new):
    def replace_labels(problem, coding):
        data = sf.Dataset(features=RETURNS, labels=np.resize(coding, 200))
        return problem.with_data({problem.datasets[0]: data})

    problem = sf.problems.logistic(RETURNS, np.resize(old, 200))
    copy = pickle.loads(pickle.dumps(replace_labels(problem, old)))
    for candidate in (problem, copy):
        with pytest.raises(ValueError, match=r"'labels' has -?\d in row \d.*built for the values"):
            replace_labels(candidate, new)
