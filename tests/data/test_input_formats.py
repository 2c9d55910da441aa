"""Every supported input format, end to end from `Dataset` to `Result`."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tests.support.arrays import copy_read_only, copy_unaligned

RNG = np.random.default_rng(0)
COLUMN_NAMES = ["d", "b", "a", "c"]
# Zeros and ones, which every dtype represents exactly.
X = RNG.integers(0, 2, (200, 4)).astype(float)
Y = (X @ [1, -2, 0, 1] + RNG.normal(size=200) > 0).astype(float)
METHODS = [None, sf.SVMR(0.1, 0.1, 1), sf.SVMR(0.1, 0.1, 40)]
FRAME_FORMATS = [
    lambda a: pd.DataFrame(a, columns=COLUMN_NAMES),
    lambda a: pl.DataFrame(a, COLUMN_NAMES, orient="row"),
]


def solve_logistic(x, y=Y, method=None):
    options = {"steps": 100} if method else {"tol": 1e-13}
    return sf.minimize(sf.problems.robust_logistic(x, y, l2=0.01), method, **options)


def build_non_canonical_csr(a):
    """Return a CSR matrix with duplicate entries and descending column indices."""
    rows, columns = np.nonzero(a[:, ::-1])
    indptr = 2 * np.searchsorted(rows, np.arange(len(a) + 1))
    columns = np.repeat(a.shape[1] - 1 - columns, 2)
    return sparse.csr_matrix((a[np.repeat(rows, 2), columns] / 2, columns, indptr), a.shape)


def build_int64_csr(a):
    matrix = sparse.csr_array(a)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


DENSE_FORMATS = {
    "list": np.ndarray.tolist,
    "int": lambda a: a.astype(np.int16),
    "bool": lambda a: a.astype(bool),
    "float32": lambda a: a.astype(np.float32),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
    "read-only": copy_read_only,
    "unaligned": copy_unaligned,
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unmasked": np.ma.array,
    "pandas": lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
    "nullable": lambda a: pd.DataFrame(a).astype("Int64"),
    "polars": lambda a: pl.DataFrame(a, orient="row") if a.ndim == 2 else pl.Series(a),
    "one column": lambda a: a.reshape(len(a), -1),
}
SPARSE_FORMATS = [
    sparse.csr_array,
    sparse.csc_matrix,
    sparse.coo_array,
    build_non_canonical_csr,
    build_int64_csr,
]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format_name", DENSE_FORMATS)
def test_dense_format_matches_float64_array(format_name, method):
    result, expected = (
        solve_logistic(DENSE_FORMATS[format_name](X), DENSE_FORMATS[format_name](Y), method),
        solve_logistic(X, Y, method),
    )
    assert_allclose(result.x, expected.x, rtol=0, atol=1e-12 if format_name == "float32" else 0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("convert_array", SPARSE_FORMATS)
def test_sparse_format_matches_dense_array(convert_array, method):
    result, expected = solve_logistic(convert_array(X), Y, method), solve_logistic(X, Y, method)
    assert result.fun == pytest.approx(expected.fun, rel=1e-12)
    assert_allclose(result.x, expected.x, rtol=0, atol=1e-12 if method else 1e-5)


@pytest.mark.parametrize(
    "convert_array", [np.array, np.ma.masked_invalid, sparse.csr_array, *FRAME_FORMATS]
)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_element_is_rejected_under_maximum(convert_array, value):
    x = X.copy()
    x[17, 2] = value
    with pytest.raises(ValueError, match=r"column 'returns'.* row 17"):
        sf.problems.mean_semideviation(convert_array(x))


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("build_frame", FRAME_FORMATS)
def test_result_has_frame_column_names(build_frame, method):
    result = solve_logistic(build_frame(X), Y, method)
    for labeled_result in (result, pickle.loads(pickle.dumps(result))):
        assert list(labeled_result.named("weights").items()) == list(
            zip(COLUMN_NAMES, result.x, strict=False)
        )
    assert f"'d': {result.x[0]:.6g}" in repr(result)
    with pytest.raises(ValueError, match="no named columns"):
        result.named("intercept")


@pytest.mark.parametrize(
    ("shape", "build_term", "names"),
    [
        (4, lambda data, w: data["x"] - w, "dbac"),
        (4, lambda data, w: (data["x"] - sf.mean(data["x"])) @ w, "dbac"),
        (4, lambda data, w: w[::-1] @ data["x"], "cabd"),
        (2, lambda data, w: data["x"][1:3] @ w, "ba"),
        (2, lambda data, w: sf.stack([data["c"], data["d"]]) @ w, "cd"),
        ((4, 4), lambda data, w: data["x"] @ w, "dbac"),
        ((3, 4), lambda data, w: sf.tanh(w @ data["x"]), "dbac"),
    ],
)
def test_column_names_propagate_through_formula(shape, build_term, names):
    data, w = sf.Dataset(FRAME_FORMATS[0](X), x=FRAME_FORMATS[0](X)), sf.Variable(shape)
    problem = sf.Problem(sf.mean(sf.sum((build_term(data, w) - 1) ** 2)))
    result = sf.minimize(problem, sf.SGD(0.01, 5), steps=5)
    assert list(result.named(w)) == list(names)
    assert_array_equal(
        list(result.named(w).values()), result[w].T if shape == (3, 4) else result[w]
    )


def test_named_rejects_missing_or_duplicate_column_names():
    for x in (X, pd.DataFrame(X, columns=list("aabc"))):
        with pytest.raises(ValueError, match="no named columns"):
            solve_logistic(x, Y, METHODS[1]).named("weights")


def run_with_memory_limit(script, *arguments):
    """Run `script`, in which `limit_memory(size)` allows `size` more bytes of private memory."""
    prelude = """
import resource, sys, numpy as np, storm_fast as sf
def limit_memory(size):
    status = open("/proc/self/status").read()
    used = int(status.split("VmData:")[1].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + size, used + size))
    try:
        np.empty(2 * size, np.uint8)
    except MemoryError:
        return
    sys.exit("RLIMIT_DATA is not enforced")
"""
    subprocess.run([sys.executable, "-c", prelude + script, *arguments], check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="requires the RLIMIT_DATA semantics of Linux")
def test_memory_map_larger_than_memory_limit_is_solved(tmp_path):
    block = RNG.normal(size=(1000, 64)).astype(np.float32)
    targets = (block @ RNG.normal(size=64) + RNG.normal(size=1000)).astype(np.float32)
    with open(tmp_path / "x", "wb") as file:
        for _ in range(1000):
            block.tofile(file)
    np.tile(targets, 1000).tofile(tmp_path / "y")
    np.save(tmp_path / "optimum.npy", np.linalg.lstsq(block.astype(float), targets, rcond=None)[0])
    script = """
x = np.memmap(sys.argv[1] + "/x", np.float32, "r").reshape(-1, 64)
y, optimum = np.memmap(sys.argv[1] + "/y", np.float32, "r"), np.load(sys.argv[1] + "/optimum.npy")
limit_memory(x.nbytes // 8)
problem = sf.problems.least_squares(x, y, intercept=False)
assert abs(sf.minimize(problem, tol=1e-10, threads=2).x - optimum).max() < 1e-3
run = sf.minimize(problem, sf.STORM(0.01, 0.1, 64), steps=2000, threads=2)
assert abs(run.x - optimum).max() < 0.1
"""
    try:
        run_with_memory_limit(script, tmp_path)
    finally:
        (tmp_path / "x").unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="requires the RLIMIT_DATA semantics of Linux")
def test_wide_sparse_rows_are_not_densified():
    # One dense batch would take 1.6 GB.
    run_with_memory_limit("""
from scipy import sparse
rng, n, d = np.random.default_rng(0), 4000, 100_000
parts = rng.normal(size=50 * n), rng.integers(d, size=50 * n), 50 * np.arange(n + 1)
x, y = sparse.csr_array(parts, (n, d)), rng.choice([-1, 1], n)
limit_memory(100 << 20)
problem = sf.problems.robust_logistic(x, y, l2=1e-3)
run = sf.minimize(problem, sf.SVMR(2, 0.5, 2000), steps=20, threads=2)
optimum = sf.minimize(problem, threads=2)
assert optimum.success and optimum.fun < run.fun < 0.68, (optimum, run)
""")
