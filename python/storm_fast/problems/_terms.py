"""The losses, risks and penalties shared by the predefined problems and the estimators."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from .._data.labels import format_labels
from .._modeling.dataset import Dataset
from .._modeling.expression import Expression, Variable, get_group_field, select_by_label
from .._modeling.functions import exp, log, logsumexp, mean, norm1, softplus, stack, sum, where
from .._modeling.parameter import Coefficient, check_coefficient, is_literal_zero
from .._problem.problem import Problem
from .._utils.validation import check_fraction, check_non_negative, check_positive

Loss = Literal["squared", "logistic", "multinomial"]


def build_linear_loss(
    kind: Loss,
    data: Dataset,
    target: str,
    intercept: bool,
    classes: int | None = None,
    variables: dict[str, Variable] | None = None,
) -> tuple[Expression, Variable]:
    """One row's loss under a linear model of `data["features"]`, and the model's weights.

    A multinomial loss has a class for each label that occurs, or else `classes`, counted from 0.
    `variables` receives the model's variables by name, and supplies those that it already has.
    """
    if kind not in ("squared", "logistic", "multinomial"):
        raise ValueError(f'loss must be "squared", "logistic" or "multinomial", not {kind!r}')
    y = get_scalar_column(data, target)
    labels = get_group_field(y, target) if kind == "multinomial" and not classes else None
    output_shape = (labels.limit,) if labels else (classes,) if classes else ()
    if output_shape == (1,):
        raise ValueError(f"{target} must contain at least two classes")
    variables = {} if variables is None else variables
    weight_shape = (get_column_width(data, "features"), *output_shape)
    w = variables.setdefault("weights", Variable(weight_shape, name="weights"))
    prediction = data["features"] @ w
    if intercept:
        prediction += variables.setdefault("intercept", Variable(output_shape, name="intercept"))
    if kind == "multinomial":
        target_logit = select_by_label(prediction, y, target) if labels else prediction[y]
        return logsumexp(prediction) - target_logit, w
    if kind == "squared":
        return (prediction - y) ** 2 / 2, w
    is_signed = get_binary_labels(data, target).min() < 0
    if data.columns[target].categories is None:
        data.allowed_values = {target: (-1, 1) if is_signed else (0, 1)}
    else:
        y = select_by_label(stack([0, 1]), y, target)
    return softplus(-(y if is_signed else 2 * y - 1) * prediction), w


def build_tilted_mean(loss: Expression, tilt: Coefficient) -> Expression:
    if is_literal_zero(tilt):
        return mean(loss)
    tilted_mean = log(mean(exp(tilt * loss))) / tilt
    return where(tilt, tilted_mean, mean(loss)) if isinstance(tilt, Expression) else tilted_mean


def build_worst_group_loss(
    loss: Expression, groups: Expression, temperature: Coefficient
) -> Expression:
    temperature = check_coefficient(check_positive, "temperature", temperature)
    losses = mean(loss, by=groups)
    return temperature * (logsumexp(losses / temperature) - math.log(losses.size))


def build_smoothed_cvar(
    loss: Expression, confidence: Coefficient, smoothing: Coefficient
) -> Expression:
    """The smoothed conditional value at risk. It introduces a new variable, named "threshold"."""
    confidence = check_coefficient(check_fraction, "confidence", confidence, "(0, 1)")
    s, t = check_coefficient(check_positive, "smoothing", smoothing), Variable(name="threshold")
    return t + s * mean(softplus((loss - t) / s)) / (1 - confidence)


def build_penalized_problem(
    objective: Expression, w: Variable, l1: Coefficient, l2: Coefficient
) -> Problem:
    if not is_literal_zero(l2 := check_coefficient(check_non_negative, "l2", l2)):
        objective = objective + l2 / 2 * sum(w**2)
    if not is_literal_zero(l1 := check_coefficient(check_non_negative, "l1", l1)):
        objective = objective + l1 * norm1(w)
    return Problem(objective)


def get_column_width(data: Dataset, name: str) -> int:
    if data[name].ndim > 1:
        raise ValueError(f"{name} must have shape (n, d), not {(len(data), *data[name].shape)}")
    return data[name].size


def get_scalar_column(data: Dataset, name: str) -> Expression:
    if data[name].shape:
        raise ValueError(f"{name} must have shape (n,), not {(len(data), *data[name].shape)}")
    return data[name]


def get_binary_labels(data: Dataset, name: str) -> Any:
    """Return a number for each row, which is 1 for the positive class."""
    get_scalar_column(data, name)
    if data.columns[name].categories is not None:
        classes = data.get_group_labels(name).names
        if len(classes) != 2:
            raise ValueError(f"{name} must contain two classes, not the {format_labels(classes)}")
        return data.groups(name).codes[:, 0]
    values = np.asarray(data.columns[name].values)[:, 0]
    negative_count = len(values) - np.count_nonzero(values == 1)
    if all(np.count_nonzero(values == other) != negative_count for other in (0, -1)):
        labels = np.unique(values)
        label_text = ", ".join(f"{label:g}" for label in labels[:5]) + ", …" * (len(labels) > 5)
        raise ValueError(f"{name} must be 0 and 1, -1 and 1, or booleans; found {label_text}")
    return values
