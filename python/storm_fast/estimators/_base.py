"""Base class of the estimators: input validation and the call to the default solver."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.columns import reject_saved_index, validate_column
from .._data.device_arrays import as_cupy, is_on_gpu
from .._data.frames import Frame, convert_series, read_frame
from .._data.labels import Labels, check_column_order, create_column_labels
from .._optimize.minimize import minimize
from .._optimize.result import Result, Status
from .._problem.points import Point
from .._problem.problem import Problem

# With at most this many rows per column, a minimiser may be ill-determined or not unique.
_WIDE_ROW_RATIO, _MAX_MERGE_ELEMENT_COUNT = 4, 1 << 14


class Estimator(BaseEstimator):  # type: ignore[misc]
    tol: float
    max_iter: int | None
    random_state: Any
    threads: int | None
    # The default applies to pickles of version 0.1.0.
    device: str | None = None
    # The column names of the fitted frame. Unlike `feature_names_in_`, they may be integers.
    _column_labels: Labels | None = None

    @contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        """Restore the fitted attributes after any exception, including `KeyboardInterrupt`."""
        saved_attributes = vars(self).copy()
        try:
            yield
        except BaseException:
            self.__dict__ = saved_attributes
            raise

    def _validate_data(self, X: Any, reset: bool, is_fitting: bool) -> Any:
        reject_masked("X", X)
        if is_on_device := is_on_gpu(X):
            X = _validate_device_matrix(X)
        frame = read_frame(X)
        if frame and not reset:
            self._check_column_order(X, frame)
        # scikit-learn's conversion of a frame misreads Arrow nulls and accepts dates.
        validated = validate_data(
            self,
            X,
            reset=reset,
            skip_check_array=is_on_device or frame is not None,
            accept_sparse=get_tags(self).input_tags.sparse and "csr",
            dtype=[np.float64, np.float32],
            ensure_all_finite=not is_fitting,
        )
        if reset:
            self._column_labels = frame and create_column_labels("the fitted X", frame)
        return validated if frame is None else _convert_frame(X, frame, not is_fitting)

    def _check_column_order(self, X: Any, frame: Frame) -> None:
        try:
            check_column_order(create_column_labels("X", frame), self._column_labels)
        except ValueError as error:
            # scikit-learn's checks require its message, which does not name a reordered column.
            try:
                validate_data(self, X, reset=False, skip_check_array=True)
            except ValueError as standard_error:
                raise ValueError(f"{str(standard_error).rstrip()}\n{error}") from None
            raise

    def _prepare_fit_input(self, X: Any, reset: bool) -> Any:
        """Convert `X` for `Dataset`, whose finiteness check is faster and reports the index."""
        validated = self._validate_data(X, reset, is_fitting=True)
        if issparse(validated):
            # At a density of 2/3 or more, dense storage is no larger and is solved faster.
            is_nearly_dense = 3 * validated.nnz >= 2 * math.prod(validated.shape)
            return validated.toarray() if is_nearly_dense else validated
        return validated

    def _prepare_predict_input(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._validate_data(X, reset=False, is_fitting=False)

    def _resolve_seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _solve(self, problem: Problem, x0: Point | None) -> Result:
        return minimize(
            problem,
            x0=x0,
            tol=self.tol,
            steps=self.max_iter,
            seed=self._resolve_seed(),
            threads=self.threads,
            device=self.device,
            progress=False,
        )

    def _check_result(self, result: Result, row_count: int) -> None:
        if result.status == Status.UNBOUNDED:
            raise ValueError(
                f"{type(self).__name__} has no optimum on these n_samples={row_count} rows. "
                f"{result.message}"
            )
        if not result.success:
            self._warn(f"did not converge. {result.message}", ConvergenceWarning)

    def _warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        message = f"{type(self).__name__} {message}"
        warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__),))


def _validate_device_matrix(X: Any) -> Any:
    """Return the `DeviceRows` of a finite GPU matrix."""
    array = as_cupy("X", X)
    if array.ndim != 2:
        raise ValueError(f"X must have shape (n_samples, n_features), not {array.shape}")
    return validate_column("X", array).values


def _convert_frame(source: Any, frame: Frame, allow_view: bool) -> Any:
    """Return `frame` as a finite array. Large integers are rounded, as those of an array are."""
    dtypes = set(frame.table.schema.dtypes())
    if allow_view and all(dtype.is_float() for dtype in dtypes):
        values = np.asarray(frame.table)
        if values.dtype.kind == "f" and values.size and np.isfinite(values).all():
            return values
    if not any(dtype.is_integer() for dtype in dtypes):
        return validate_column("X", source).values
    columns = []
    for label, series in frame.get_items():
        name, values = f"X ({label!r})", series.to_native()
        if series.dtype.is_integer():
            values = convert_series(name, series).astype(np.float64)
        columns.append(np.asarray(validate_column(name, values).values))
    array = np.hstack(columns)
    reject_saved_index("X", frame.names, array)
    return array


def merge_duplicate_rows(rows: Any, targets: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Sort and merge the rows of small, wide data, so that weights and duplicates agree."""
    row_count, width = rows.shape
    if row_count > _WIDE_ROW_RATIO * (width + 1) or row_count * width > _MAX_MERGE_ELEMENT_COUNT:
        return rows, targets, weights
    features = rows.toarray() if issparse(rows) else rows
    validate_column("X", features)  # Reports a non-finite value by its original row.
    table, inverse = np.unique(np.column_stack([features, targets]), return_inverse=True, axis=0)
    totals = np.bincount(inverse, weights)
    table = table[totals > 0]
    return table[:, :-1], table[:, -1].astype(targets.dtype), totals[totals > 0]


def reject_masked(argument_name: str, values: Any) -> None:
    """Raise if `values` has masked elements. scikit-learn's validation discards the mask."""
    if np.ma.is_masked(values):
        validate_column(argument_name, values)


def validate_sample_weight(sample_weight: Any, row_count: int) -> Any:
    """Return one non-negative weight per row, not all zero, or None for no weights."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(row_count, sample_weight)
    column = validate_column("sample_weight", sample_weight)
    if column.shape or column.rows != row_count:
        shape = (column.rows, *column.shape)
        raise ValueError(f"sample_weight must have shape ({row_count},), not {shape}")
    weights = np.asarray(column.values, np.float64)[:, 0]
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative in row {weights.argmin()}")
    if not weights.any():
        raise ValueError("sample_weight is all zero; at least one weight must be positive")
    return weights
