"""Policy evaluation in Markov decision processes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data.columns import SparseRows
from .._data.subsets import get_nonzero_weight_rows
from .._ir.graph import check_element_count
from .._modeling.dataset import Dataset
from .._modeling.expression import Expression, Variable
from .._modeling.functions import mean, sum
from .._modeling.parameter import Coefficient, check_coefficient, is_literal_zero
from .._problem.problem import Problem
from .._utils.types import Floats
from .._utils.validation import check_fraction
from ._terms import build_penalized_problem, get_column_width, get_scalar_column

_MAX_UNREPEATED_FRACTION = 0.5
_RANK_TOLERANCE = 1e-14


def bellman_residual(
    features: Any,
    rewards: Any,
    next_features: Any,
    states: Any,
    *,
    discount: Coefficient = 0.9,
    deterministic: bool = False,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """Policy evaluation with the linear value function φ·w, with two levels::

        mean(δ[state]²) + l1 ‖w‖₁ + l2 ‖w‖² / 2,    δ = mean(r + discount · φ'·w − φ·w, by=state)

    Each row is a transition: the features φ of its state, its reward r, the features φ' of the next
    state (zeros where an episode ends), and a label that identifies its state. Squaring the
    per-row error instead would add the variance of the next value, and bias w. That is what a state
    with one transition does, so data in which most do is refused, unless `deterministic` declares
    that a state determines its successor.
    """
    data = Dataset(
        features=features,
        next_features=next_features,
        rewards=rewards,
        states=states,
        row_weights=row_weights,
    )
    row_error, w = _build_temporal_difference(data, discount)
    state = get_scalar_column(data, "states")
    error = mean(row_error, by=state)
    if not (is_literal_zero(discount) or deterministic):
        _check_repeated_states(data)
    return build_penalized_problem(mean(error[state] ** 2), w, l1, l2)


def projected_bellman_error(
    features: Any,
    rewards: Any,
    next_features: Any,
    *,
    discount: Coefficient = 0.9,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """The mean squared projected Bellman error of the value function φ·w, with two levels::

        gᵀ C⁺ g + l1 ‖w‖₁ + l2 ‖w‖² / 2,    g = mean((r + discount · φ'·w − φ·w) φ)

    The rows are those of `bellman_residual`, and no state needs to repeat. Without a penalty the
    minimum is the LSTD solution. C = mean(φ φᵀ) is a constant, which `with_data` does not change.
    """
    data = Dataset(
        features=features, next_features=next_features, rewards=rewards, row_weights=row_weights
    )
    row_error, w = _build_temporal_difference(data, discount)
    check_element_count(w.size**2)
    correlation = mean(row_error * data["features"]).reshape(-1)
    return build_penalized_problem(sum((_compute_whitening(data) @ correlation) ** 2), w, l1, l2)


def _build_temporal_difference(data: Dataset, discount: Coefficient) -> tuple[Expression, Variable]:
    """Return each row's r + discount · φ'·w − φ·w, and w."""
    discount = check_coefficient(check_fraction, "discount", discount, "[0, 1]")
    if get_column_width(data, "next_features") != get_column_width(data, "features"):
        raise ValueError("next_features must have as many columns as features")
    w = Variable(get_column_width(data, "features"), name="weights")
    value = data["features"] @ w
    return get_scalar_column(data, "rewards") + discount * (data["next_features"] @ w) - value, w


def _check_repeated_states(data: Dataset) -> None:
    groups = data.groups("states")
    counts = np.bincount(groups.codes[get_nonzero_weight_rows(data), 0].astype(np.int64))
    if (fraction := groups.fractions[counts == 1].sum()) > _MAX_UNREPEATED_FRACTION:
        raise ValueError(
            f"{fraction:.0%} of the transitions are the only one from their state, so the Bellman "
            "residual is biased by the variance of the next state; use `projected_bellman_error`, "
            "or pass deterministic=True if each state has one possible successor"
        )


def _compute_whitening(data: Dataset) -> Floats:
    """Return a matrix W such that Wᵀ W is a generalised inverse of mean(φ φᵀ)."""
    from scipy import sparse  # Deferred, since only this function needs it.

    rows: Any = data.columns["features"].values
    if isinstance(rows, SparseRows):
        rows = sparse.csr_array((rows.data, rows.indices, rows.indptr), (len(data), rows.width))
    else:
        rows = np.asarray(rows)
    weights = np.full(len(data), 1 / len(data)) if data.weights is None else data.weights
    weighted_rows = rows * np.sqrt(weights)[:, None]
    moments = weighted_rows.T @ weighted_rows
    moments = moments.toarray() if sparse.issparse(moments) else moments
    # The rank is determined after scaling, so that it does not depend on the columns' units.
    scales = np.sqrt(np.where(moments.diagonal() > 0, moments.diagonal(), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(moments / np.outer(scales, scales))
    is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
    inverse_roots = np.divide(1, np.sqrt(np.abs(eigenvalues)), where=is_nonzero, out=0 * scales)
    return np.asarray((eigenvectors * inverse_roots).T / scales)
