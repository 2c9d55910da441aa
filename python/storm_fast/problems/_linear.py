"""Linear models: regression, classification and their robust variants."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data.subsets import take_column_rows
from .._data.table import create_table_like, normalize_weights
from .._modeling.dataset import Dataset
from .._modeling.expression import Variable
from .._modeling.functions import mean
from .._modeling.parameter import Coefficient, check_coefficient
from .._problem.problem import Problem
from .._utils.validation import check_finite, check_positive
from ._terms import (
    Loss,
    build_linear_loss,
    build_penalized_problem,
    build_tilted_mean,
    build_worst_group_loss,
    get_binary_labels,
    get_column_width,
    get_scalar_column,
)


def least_squares(
    features: Any,
    targets: Any,
    *,
    intercept: bool = True,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """Linear regression, with one level::

        mean((x·w + b − y)²) / 2 + l1 ‖w‖₁ + l2 ‖w‖² / 2

    `features` has shape (n, d) and `targets` has shape (n,).
    """
    data = Dataset(features=features, targets=targets, row_weights=row_weights)
    loss, w = build_linear_loss("squared", data, "targets", intercept)
    return build_penalized_problem(mean(loss), w, l1, l2)


def logistic(
    features: Any,
    labels: Any,
    *,
    intercept: bool = True,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """Logistic regression, with one level::

        mean(log(1 + exp(−y (x·w + b)))) + l1 ‖w‖₁ + l2 ‖w‖² / 2

    `labels` are 0 and 1, −1 and +1, booleans, or two strings. y is +1 for a label of 1 or for the
    last string in `result.labels["labels"]`, and −1 otherwise.
    """
    data = Dataset(features=features, labels=labels, row_weights=row_weights)
    loss, w = build_linear_loss("logistic", data, "labels", intercept)
    return build_penalized_problem(mean(loss), w, l1, l2)


def multinomial_logistic(
    features: Any,
    labels: Any,
    *,
    intercept: bool = True,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """Softmax regression on k classes, with one level::

        mean(logsumexp(z) − z[y]) + l1 ‖W‖₁ + l2 ‖W‖² / 2,    z = x W + b

    `labels` are integers or strings. The weights W have shape (d, k) and the intercept b has shape
    (k,), with the classes in ascending order, as in `result.labels["labels"]`.
    """
    data = Dataset(features=features, labels=labels, row_weights=row_weights)
    loss, w = build_linear_loss("multinomial", data, "labels", intercept)
    return build_penalized_problem(mean(loss), w, l1, l2)


def robust_logistic(
    features: Any,
    labels: Any,
    *,
    temperature: Coefficient = 1.0,
    intercept: bool = True,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """Distributionally robust logistic regression, with two levels::

        λ log(mean(exp(loss / λ))) + l1 ‖w‖₁ + l2 ‖w‖² / 2

    The loss and labels are those of `logistic`, and λ is `temperature`. The first term is the
    largest E_q[loss] − λ KL(q ‖ p) over reweightings q of the rows' distribution p. It tends to the
    mean loss as λ grows, and to the maximum loss as λ tends to 0.
    """
    temperature = check_coefficient(check_positive, "temperature", temperature)
    data = Dataset(features=features, labels=labels, row_weights=row_weights)
    loss, w = build_linear_loss("logistic", data, "labels", intercept)
    return build_penalized_problem(build_tilted_mean(loss, 1 / temperature), w, l1, l2)


def tilted(
    features: Any,
    targets: Any,
    *,
    tilt: Coefficient = 1.0,
    loss: Loss = "squared",
    intercept: bool = True,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """The tilted loss of a linear model (Li et al., 2021), with two levels::

        log(mean(exp(tilt · loss))) / tilt + l1 ‖w‖₁ + l2 ‖w‖² / 2

    `loss` is "squared", "logistic" or "multinomial", as in `least_squares`, `logistic` and
    `multinomial_logistic`. A positive `tilt` upweights high-loss rows. A negative `tilt`
    downweights outliers, and is not convex. A `tilt` of 0 gives the mean loss.
    """
    tilt = check_coefficient(check_finite, "tilt", tilt)
    data = Dataset(features=features, targets=targets, row_weights=row_weights)
    row_loss, w = build_linear_loss(loss, data, "targets", intercept)
    return build_penalized_problem(build_tilted_mean(row_loss, tilt), w, l1, l2)


def group_robust(
    features: Any,
    targets: Any,
    groups: Any,
    *,
    temperature: Coefficient = 1.0,
    loss: Loss = "squared",
    intercept: bool = True,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """A soft maximum of the mean losses L_g of G groups, with two levels::

        λ log(Σ_g exp(L_g / λ) / G) + l1 ‖w‖₁ + l2 ‖w‖² / 2

    `groups` contains an integer or a string for each row, `loss` is as in `tilted`, and λ is
    `temperature`. The first term is within λ log G of the worst group's loss.
    """
    data = Dataset(features=features, targets=targets, groups=groups, row_weights=row_weights)
    row_loss, w = build_linear_loss(loss, data, "targets", intercept)
    return build_penalized_problem(
        build_worst_group_loss(row_loss, get_scalar_column(data, "groups"), temperature), w, l1, l2
    )


def auc(
    features: Any,
    labels: Any,
    *,
    l1: Coefficient = 0.0,
    l2: Coefficient = 0.0,
    row_weights: Any = None,
) -> Problem:
    """The square surrogate of the area under the ROC curve, with two levels.

    With scores s = x·w, it is the mean of (1 − s₊ + s₋)² over all pairs of a positive and a
    negative row, computed without enumerating the pairs::

        (1 − mean(s₊) + mean(s₋))² + var(s₊) + var(s₋) + l1 ‖w‖₁ + l2 ‖w‖² / 2

    The labels are those of `logistic`. An intercept would cancel, so there is none. Each class is
    copied to a separate dataset, positives first, so that every batch contains both classes.
    """
    data = Dataset(features=features, labels=labels, row_weights=row_weights)
    w = Variable(get_column_width(data, "features"), name="weights")
    is_positive = get_binary_labels(data, "labels") == 1
    s, t = (_select_class(data, mask)["features"] @ w for mask in (is_positive, ~is_positive))
    variance = mean((s - mean(s)) ** 2) + mean((t - mean(t)) ** 2)
    return build_penalized_problem((1 - mean(s) + mean(t)) ** 2 + variance, w, l1, l2)


def _select_class(data: Dataset, is_member: Any) -> Dataset:
    """Copy the features of the rows that have `is_member` set and a positive weight."""
    row_indices = np.flatnonzero(
        is_member if data.weights is None else is_member & (data.weights > 0)
    )
    if not row_indices.size:
        raise ValueError("labels must contain both classes")
    columns = {
        name: take_column_rows(column, row_indices, on_device=True)
        for name, column in data.columns.items()
        # A categorical column supplies the result's labels.
        if name == "features" or column.categories is not None
    }
    weights = None if data.weights is None else data.weights[row_indices]
    return create_table_like(
        data,
        columns,
        None if weights is None else normalize_weights(weights, len(weights)),
    )
