"""Inputs that are edited later, contain nulls, or come from unaligned buffers."""

import array
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import storm_fast as sf
from numpy.testing import assert_array_equal
from scipy import sparse

MATRIX = np.random.default_rng(0).normal(size=(40, 3))


def build_problem(data):
    return sf.Problem(sf.mean(sf.sum((data["x"] * sf.Variable()) ** 2)))


@pytest.mark.parametrize("names", [["x"], ["x", "y"]])
@pytest.mark.parametrize(
    "build_dataset",
    [sf.Dataset, lambda frame: sf.Dataset(x=frame), lambda frame: sf.Dataset(x=frame["x"])],
)
@pytest.mark.parametrize(
    "wrap_array",
    [
        lambda a, names: pd.DataFrame(a, columns=names, copy=False),
        lambda a, names: pl.DataFrame(dict(zip(names, a.T, strict=True))),
        lambda a, names: pa.table(dict(zip(names, a.T, strict=True))),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_editing_frame_does_not_change_dataset(order, wrap_array, build_dataset, names):
    buffer = np.array(MATRIX[:, : len(names)], order=order)
    frame = wrap_array(buffer, names)
    problem = build_problem(build_dataset(frame))
    expected = problem.value(1)
    if isinstance(frame, pd.DataFrame):
        frame.loc[0, "x"] = np.nan
    buffer[1] = np.nan
    assert problem.value(1) == expected


def test_editing_buffer_does_not_change_dataset():
    buffer = array.array("d", [1, 2])
    problem = build_problem(sf.Dataset(x=buffer))
    buffer[0] = 9
    assert problem.value(1) == 2.5


@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_editing_sparse_matrix_does_not_change_dataset(sparse_type, index_dtype):
    matrix = sparse_type(MATRIX)
    matrix.indices, matrix.indptr = (a.astype(index_dtype) for a in (matrix.indices, matrix.indptr))
    matrix.data[::2] = 0
    problem = sf.problems.least_squares(matrix, MATRIX[:, 0], intercept=False)
    expected = problem.value([1, 2, 3])
    matrix.eliminate_zeros()
    matrix.data *= 2
    assert problem.value([1, 2, 3]) == expected


def test_read_only_sparse_data_is_not_copied():
    matrix = sparse.csr_array(MATRIX)
    matrix.data.flags.writeable = False
    assert np.shares_memory(sf.Dataset(x=matrix).columns["x"].values.data, matrix.data)


@pytest.mark.parametrize("build_table", [pa.table, pa.record_batch])
def test_arrow_table_is_accepted(build_table):
    table = build_table({"a": pa.array([5, 6, 5]).dictionary_encode(), "b": [0.5, 1.5, 2.5]})
    assert_array_equal(sf.Dataset(table).columns["a"].values, [[5], [6], [5]])
    column = sf.Dataset(x=table).columns["x"]
    assert_array_equal(column.values, [[5, 0.5], [6, 1.5], [5, 2.5]])
    assert column.labels.names == ("a", "b")


@pytest.mark.parametrize(
    "values",
    [
        pa.array([5, None, 7]).dictionary_encode(),
        pa.array([5.0, None, 7.0]).dictionary_encode(),
        pa.array(["a", None, "b"]).dictionary_encode(),
        pa.DictionaryArray.from_arrays([0, 1, 2], pa.array([5, None, 7])),
        pa.array([5.0, None, 7.0]),
        pa.array([True, None, False]),
    ],
)
@pytest.mark.parametrize(
    "build_dataset",
    [
        lambda a: sf.Dataset(x=a),
        lambda a: sf.Dataset(x=pa.chunked_array([a])),
        lambda a: sf.Dataset(pa.table({"x": a})),
        lambda a: sf.Dataset(x=pa.table({"a": [1.0, 2.0, 3.0], "b": a})),
        lambda a: sf.Dataset(x=pd.Series(pd.arrays.ArrowExtensionArray(a))),
        lambda a: sf.Dataset(x=pd.arrays.ArrowExtensionArray(a)),
        lambda a: sf.Dataset(x=pl.Series(a)),
    ],
)
def test_null_is_refused_with_its_row(build_dataset, values):
    with pytest.raises(ValueError, match=r"column 'x'.*missing value in row 1"):
        build_dataset(values)


def test_null_in_constant_or_point_is_refused():
    values, w = pa.array([5, None, 7]).dictionary_encode(), sf.Variable(3)
    for use_values in (lambda a: w @ a, lambda a: sf.Box(a), sf.Problem(w @ w).value):
        with pytest.raises(ValueError, match="missing value in row 1"):
            use_values(values)


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table])
def test_large_integers_in_frame_behave_as_in_array(frame_type):
    exact, inexact = np.array([2**60, 1]), np.array([1, 2**53 + 1])
    values = sf.Dataset(x=frame_type({"a": exact, "b": [0.5, 1.0]})).columns["x"].values
    assert_array_equal(values[:, 0], sf.Dataset(x=exact).columns["x"].values[:, 0])
    for source in (inexact, frame_type({"a": inexact, "b": [0.5, 1.0]})):
        with pytest.raises(ValueError, match="9007199254740993 in row 1"):
            sf.Dataset(x=source)


def test_lazy_frame_error_names_cause():
    with pytest.raises(TypeError, match="collect"):
        sf.Dataset(pl.LazyFrame({"a": [1]}))


def copy_through_unaligned_buffers(value):
    buffers = []
    data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    storage = [np.frombuffer(b"\0" + bytes(buffer), np.uint8)[1:] for buffer in buffers]
    assert storage and all(buffer.ctypes.data % 8 for buffer in storage if buffer.size)
    return pickle.loads(data, buffers=storage)


def build_composite_objective():
    columns = {"x": MATRIX, "s": sparse.csr_array(MATRIX), "g": 7 * (np.arange(40) % 3)}
    data = sf.Dataset(columns, row_weights=1 + np.arange(40))
    w = sf.Variable(3, sf.Box([-1, -2, -3], 1))
    gain = data["x"] @ (w * [1, 2, 3]) + data["s"] @ w[[2, 0, 1]]
    variance = sf.mean(gain**2) - sf.mean(gain) ** 2
    return variance + sf.cvar(gain) + sf.logsumexp(sf.mean(gain, by=data["g"])) + sf.norm1(w)


@pytest.mark.parametrize("method", [None, sf.SVMR(0.001, 0.1, 8)])
def test_unpickling_from_unaligned_buffers_preserves_results(method):
    objective = build_composite_objective()
    problem = sf.Problem(objective)
    expected = sf.minimize(problem, method, steps=20)
    for copy in (
        copy_through_unaligned_buffers(problem),
        sf.Problem(copy_through_unaligned_buffers(objective)),
    ):
        assert_array_equal(sf.minimize(copy, method, steps=20).x, expected.x)


@pytest.mark.parametrize(
    "compare",
    [
        lambda data: data["t"] >= data["t"],
        lambda data: np.less(data["t"][:, None], data["t"]),
        lambda data: sf.log(data["t"]) == sf.log(data["t"]),
        lambda data: data["t"] - data["t"] >= 0,
    ],
)
def test_comparing_row_with_itself_is_refused(compare):
    with pytest.raises(ValueError, match="compares each row with itself"):
        compare(sf.Dataset(t=[1.0, 2.0]))


def test_comparing_elements_within_row_is_accepted():
    row = sf.Dataset(x=[[1, 2], [4, 3]])["x"]
    assert sf.Problem(sf.Variable() * sf.mean(sf.sum(row[:, None] >= row))).value(1) == 3


@pytest.mark.parametrize("domain", [None, sf.Simplex()])
@pytest.mark.parametrize(
    "build_objective",
    [
        lambda data, w: sf.sum(w**2),
        lambda data, w: sf.mean((data["y"] - w @ w) ** 2),
        lambda data, w: sf.mean(data["y"] * w)[0],
        lambda data, w: sf.mean(w[data["y"]]),
        lambda data, w: sf.sum(w[:, None] * [1, 2]),
        lambda data, w: sf.Level(sum)(w),
    ],
)
def test_oversized_formula_is_refused_before_allocation(build_objective, domain):
    data = sf.Dataset(y=[0, 1])
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit is 33,554,432"):
            sf.Problem(build_objective(data, sf.Variable(30_000_000, domain)))
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
