"""Conversion and validation of a `Dataset`'s columns, row weights and groups."""

import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from storm_fast._modeling.dataset import Dataset

from tests.support.arrays import copy_unaligned

MATRIX = np.array([[1.0, 0.0, 3.0], [0.0, 0.0, 0.0], [4.0, 5.0, 0.0], [0.0, 7.0, 8.0]])


def build_column(source):
    return Dataset(x=source).columns["x"]


def convert_to_dense(rows):
    shape = (len(rows.indptr) - 1, rows.width)
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), shape=shape).toarray()


@pytest.mark.parametrize(
    "source",
    [
        MATRIX.tolist(),
        *(MATRIX.astype(dtype) for dtype in ["i1", "u8", "f2", ">f4", ">f8", ">i4", "g", "O"]),
        np.asfortranarray(MATRIX),
        np.repeat(MATRIX, 2, axis=1)[:, ::2],
        copy_unaligned(MATRIX),
        np.ma.array(MATRIX, mask=False),
        [[Decimal(value) for value in row] for row in MATRIX],
        pd.DataFrame(MATRIX),
        pd.DataFrame(MATRIX).astype({0: "Int64", 1: "float32", 2: "category"}),
        pd.Series(list(MATRIX)),
        pl.DataFrame(MATRIX),
        pl.DataFrame(MATRIX).cast({"column_0": pl.Int32}),
        pl.Series(MATRIX.tolist()),
    ],
)
def test_every_input_format_converts_to_contiguous_floats(source):
    values = build_column(source).values
    assert_array_equal(values, MATRIX)
    assert values.dtype in (np.dtype("f4"), np.dtype("f8"))
    assert type(values) is np.ndarray and values.flags.c_contiguous and values.flags.aligned


def test_column_shape_is_row_shape():
    assert_array_equal(build_column([True, False]).values, [[1.0], [0.0]])
    assert build_column(MATRIX[:, 0]).shape == build_column(MATRIX[:, :1]).shape == ()
    assert build_column(sparse.csr_array(MATRIX[:, :1])).values.shape == (4, 1)
    matrix_column = build_column(np.zeros((5, 2, 3)))
    assert (matrix_column.shape, matrix_column.values.shape) == ((2, 3), (5, 6))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_contiguous_arrays_and_memory_maps_are_not_copied(dtype, tmp_path):
    array = np.ones((100_000, 40), dtype)
    np.save(tmp_path / "x.npy", array)
    for source in (array, np.load(tmp_path / "x.npy", mmap_mode="r")):
        tracemalloc.start()
        values = build_column(source).values
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.shares_memory(values, source) and peak_bytes < 2e6
    assert array.flags.writeable


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("convert_array", [np.asarray, np.float32, sparse.csr_array, pl.DataFrame])
def test_non_finite_error_names_column_and_row(value, convert_array):
    array = np.ones((100_000, 3))
    array[99_998, 2] = value
    with pytest.raises(ValueError, match=r"column 'x'.* row 99998"):
        build_column(convert_array(array))


def test_extreme_finite_values_are_accepted():
    assert build_column([1e308, -1e308]).rows == build_column(np.float32([3e38, 3e38])).rows == 2
    assert build_column([2**60, -(2**63)]).values[0, 0] == 2**60


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "masked element in row 1"),
        ([np.ma.array([1, 2]), np.ma.array([1, 2], mask=[0, 1])], "masked element in row 1"),
        ([1.0, None], "missing value in row 1"),
        (pd.Series([True, None], dtype="boolean"), "missing value in row 1"),
        (pl.Series([1, None]), "missing value in row 1"),
        ([], "no rows"),
        (np.zeros((3, 0)), "empty rows"),
        (1.0, "must be an array"),
        (np.zeros((2, 2, 2, 2)), "must be an array"),
        ([[1, 2], [3]], "different lengths"),
        ([["1", "2"]], "numbers stored as text"),
        (["a", None], "missing value in row 1"),
        (["a", np.nan], "missing value in row 1"),
        (["a", 1], "different types"),
        (pd.DataFrame({"a": [1], "b": ["1"]}), "'b'.* text"),
        (pl.DataFrame({"a": [1], "b": np.array(["2020-01-01"], "M8[D]")}), "'b'.* dates"),
        ([1j], "complex"),
        (sparse.csr_array([[1j, 0]]), "complex"),
        ([0, 2**53 + 1], "9007199254740993 in row 1"),
        ([2**63 - 1], "cannot represent"),
        ([2**70 + 1], "cannot represent"),
        (pd.DataFrame({"a": [0.5], "b": [2**53 + 1]}), "'b'.* cannot represent"),
        (sparse.csr_array([[1, 1], [0, 2**53 + 1]]), "row 1, which float64 cannot represent"),
    ],
)
def test_invalid_column_error_names_cause(source, message):
    with pytest.raises((TypeError, ValueError), match=f"column 'x'.*{message}"):
        build_column(source)


def test_invalid_dataset_error_names_cause():
    with pytest.raises(ValueError, match="'a' has 2 rows and 'b' has 1"):
        Dataset(a=[1, 2], b=[1])
    with pytest.raises(ValueError, match="at least one column"):
        Dataset()
    with pytest.raises(ValueError, match="two columns are named 'a'"):
        Dataset({"a": [1]}, a=[2])
    with pytest.raises(TypeError, match="mapping or a frame"):
        Dataset(MATRIX)
    with pytest.raises(KeyError, match="'a', 'b'"):
        Dataset(a=[1], b=[2])["c"]


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_frame_column_names_are_preserved(frame_type):
    frame = frame_type({"a": [1.0, 2.0], "b": [3, 4]})
    assert list(Dataset(frame, c=[5, 6]).columns) == ["a", "b", "c"]
    assert build_column(frame).labels.names == ("a", "b")


def test_misaligned_pandas_indexes_are_rejected():
    series = pd.Series([1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match="different orders"):
        Dataset(x=series, y=series[::-1])
    assert len(Dataset(today=series[:-1], tomorrow=series[1:])) == 2


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csr_matrix])
def test_sparse_formats_match_dense(layout, sparse_type):
    rows = build_column(sparse_type(MATRIX.astype(int)).asformat(layout)).values
    assert_array_equal(convert_to_dense(rows), MATRIX)
    assert (rows.indptr.dtype, rows.indices.dtype, rows.data.dtype) == ("i8", "i4", "f8")


def test_sparse_indices_are_canonicalised_without_mutating_input():
    matrix = sparse.csr_array(([1.0, 2.0, 4.0], np.int64([2, 0, 2]), np.int64([0, 3])), (1, 3))
    rows = build_column(matrix).values
    assert (rows.indices.tolist(), rows.data.tolist()) == ([0, 2], [2.0, 5.0])
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([2, 0, 2], [1.0, 2.0, 4.0])


@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("index", [-1, 9])
def test_sparse_indices_are_range_checked(sparse_type, index):
    matrix = sparse_type(MATRIX)
    matrix.indices[1] = index
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        build_column(matrix)


@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.coo_array])
def test_sparse_vector_is_validated_before_densification(sparse_type):
    vector = sparse_type(np.array([1.0, 0, 2]))
    assert build_column(vector).values.ravel().tolist() == [1, 0, 2]
    (vector.indices if sparse_type is sparse.csr_array else vector.col)[1] = 2**30
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        build_column(vector)


@pytest.mark.parametrize("scale", [1.0, 5e307, 5e-324])
def test_weights_are_normalised(scale):
    row_weights = scale * np.array([0.0, 1.0, 3.0, 0.0])
    data = Dataset(x=MATRIX, row_weights=row_weights)
    assert data.weights.tolist() == [0, 0.25, 0.75, 0]
    assert data.cumulative_weights.tolist() == [0, 0.25, 1, 1]
    assert row_weights[1] == scale
    assert Dataset(x=MATRIX).weights is Dataset(x=MATRIX).cumulative_weights is None


def test_cumulative_weights_end_at_exactly_one():
    weights = np.append(np.random.default_rng(0).random(10_000), [0, 0])
    sums = Dataset(x=weights, row_weights=weights).cumulative_weights
    assert (np.diff(sums) >= 0).all() and sums[-3:].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "negative.* row 1"), ([0, 0], "all zero"), ([1], "shape"), ([1, np.nan], "row 1")],
)
def test_invalid_row_weights_are_rejected(weights, message):
    with pytest.raises(ValueError, match=f"row_weights.*{message}"):
        Dataset(x=[1, 2], row_weights=weights)


def test_index_column_requires_integers_in_range():
    data = Dataset(valid=[0, 2], negative=[0, -1], fraction=[0, 0.5], wide=np.zeros((2, 2)))
    data.check_index("valid", 3)
    messages = {
        "valid": "1 contains 2",
        "negative": "1 contains -1",
        "fraction": "0.5",
        "wide": "shape",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=f"'{name}'.*{message}"):
            data.check_index(name, 2)


@pytest.mark.parametrize("labels", [[0, 1, 2], [-1, 0, 2], [5, 6, 7], [-7, 3, 10**12]])
def test_groups_have_sorted_labels_codes_and_weights(labels):
    codes = [2, 0, 1, 2, 2]
    data = Dataset(g=np.take(labels, codes))
    groups = data.groups("g")
    assert (groups.labels.tolist(), groups.codes[:, 0].tolist()) == (labels, codes)
    assert_allclose(groups.fractions, [0.2, 0.2, 0.6])
    assert (groups.codes is data.columns["g"].values) == (labels == [0, 1, 2])


def test_zero_weight_groups_are_dropped():
    groups = Dataset(g=[0, 1, 2, 3, 2], row_weights=[1, 0, 3, 0, 0]).groups("g")
    assert (groups.labels.tolist(), groups.fractions.tolist()) == ([0, 2], [0.25, 0.75])
    assert groups.codes[:, 0].tolist() == [0, 0, 1, 0, 1]
    with pytest.raises(ValueError, match="integers"):
        Dataset(g=[0.5]).groups("g")


def test_dataset_supports_identity_hash_pickle_and_repr():
    data = Dataset(x=MATRIX, s=sparse.csr_array(MATRIX), y=MATRIX[:, 0], row_weights=[1, 1, 1, 1])
    copy = pickle.loads(pickle.dumps(data))
    assert len({data, copy, data}) == 2 and len(copy) == 4
    assert_array_equal(copy.columns["x"].values, MATRIX)
    assert repr(copy) == (
        "<Dataset of 4 weighted rows: 'x' float64[3], 's' sparse float64[3], 'y' float64>"
    )
