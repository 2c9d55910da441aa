"""Seeded train and test splits."""

from __future__ import annotations

from .._data.subsets import create_split_rng, get_nonzero_weight_rows, take_rows
from .._data.table import create_table_like, normalize_weights
from .._modeling.dataset import Dataset
from .._utils.types import Ints
from .._utils.validation import check_fraction, check_integer


def split(data: Dataset, test: float = 0.25, *, seed: int = 0) -> tuple[Dataset, Dataset]:
    """Randomly split a copy of `data` into a training set and a test set of fraction `test`.

    Both parts preserve the row order and weights, and have at least one row. Rows of weight 0 are
    dropped. Datasets of equal length get the same partition from the same `seed`.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"split takes a Dataset, as in Dataset(x=array), not {type(data).__name__}")
    check_fraction("test", test, "(0, 1)")
    row_indices = get_nonzero_weight_rows(data)
    if len(row_indices) < 2:
        raise ValueError(f"split requires at least 2 rows of positive weight, but {data!r} has 1")
    test_count = min(max(round(test * len(row_indices)), 1), len(row_indices) - 1)
    rng = create_split_rng(check_integer("seed", seed, 0, 2**64 - 1))
    is_test = rng.permutation(len(row_indices)) < test_count
    return _select_rows(data, row_indices[~is_test]), _select_rows(data, row_indices[is_test])


def _select_rows(data: Dataset, row_indices: Ints) -> Dataset:
    subset = take_rows(data, row_indices)
    if data.weights is None:
        return subset
    weights = normalize_weights(data.weights[row_indices], len(row_indices))
    return create_table_like(subset, subset.columns, weights)
