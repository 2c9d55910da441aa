"""Converts a user's point to the flat vector `x`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data.labels import (
    LabeledArray,
    Labels,
    VariableLabels,
    align_array,
    align_to_variable,
    has_labels,
    match_labels,
    read_labeled_array,
    select_target,
    squeeze_frame,
)
from .._ir.variables import VariableSpec
from .._modeling.expression import Variable, get_variable_spec, restore_variable
from .._utils.formatting import format_value
from .._utils.types import Floats, Ints, Shape


class LabeledPoint(ABC):
    """A result or a state: a flat point that has the labels of its problem's variables."""

    @abstractmethod
    def _get_labeled_point(self) -> tuple[Floats, Sequence[VariableLabels]]:
        """Return the point, and the labels of each variable."""


# All variables flattened in order of creation, or a mapping from variables or names to values.
type Point = ArrayLike | Mapping[Any, ArrayLike] | LabeledPoint


def flatten_point(point: Point, specs: Sequence[VariableSpec], dimension: int, name: str) -> Floats:
    """Validate `point` and return a flat copy. `name` identifies it in error messages."""
    if type(point) is np.ndarray:
        pass  # The tests below would dominate a small call.
    elif isinstance(point, LabeledPoint):
        point = _align_point(point, specs, name)
    elif isinstance(point, Mapping):
        point = _concatenate_values(point, specs, name)
    elif has_labels(point):
        array = read_labeled_array(name, point)
        point = _align_value(array, specs[0]) if len(specs) == 1 else _align_flat(array, specs)
    x = _to_finite_floats(point, name).reshape(-1)
    if x.size != dimension:
        raise ValueError(f"{name} has {x.size} elements, but the variables have {dimension}")
    if len(specs) == 1 and np.ndim(point) == 2:
        _check_shape(np.shape(point), specs[0], name)
    return x


def convert_labels_to_text(variable_labels: VariableLabels, source: str) -> VariableLabels:
    """Return the labels in the form that a checkpoint stores, whose names are strings."""
    return [
        [
            Labels(tuple(n if n is None else str(n) for n in labels.names), labels.kind, source)
            for labels in candidates
            if labels.kind != "default"
        ]
        for candidates in variable_labels
    ]


def _align_point(point: LabeledPoint, specs: Sequence[VariableSpec], name: str) -> Floats:
    """Reorder each variable of `point` to the labels of the variable with the same index."""
    x, point_labels = point._get_labeled_point()  # noqa: SLF001
    indices_by_variable, start = [], 0
    for spec, given in zip(specs, [*point_labels, *[()] * len(specs)], strict=False):
        size = math.prod(spec.shape)
        indices, start = np.arange(start, start + size).reshape(spec.shape), start + size
        targets = convert_labels_to_text(spec.labels, "the variables")
        for axis, (candidates, target_candidates) in enumerate(
            zip(convert_labels_to_text(given, name), targets, strict=False)
        ):
            for labels in candidates:
                if target := select_target(labels, target_candidates):
                    indices = _reorder_named_indices(indices, axis, labels, target)
                    break
        indices_by_variable.append(indices)
    # The caller reports a point of another size.
    return x[np.concatenate(indices_by_variable, axis=None)] if x.size == start else x


def _reorder_named_indices(indices: Ints, axis: int, labels: Labels, target: Labels) -> Ints:
    """Match the indices of `axis` that have no name in order, and the others by name."""

    def number_unnamed(labels: Labels) -> Labels:
        counter = count()
        names = tuple(next(counter) if name is None else name for name in labels.names)
        return labels._replace(names=names)

    order = match_labels(number_unnamed(labels), number_unnamed(target))
    return indices if order is None else indices.take(order, axis)


def _align_value(array: LabeledArray, spec: VariableSpec) -> NDArray[Any]:
    """Reorder `array` to the labels of one variable. Axes of length 1 are ignored."""
    axes = [axis for axis, length in enumerate(spec.shape) if length > 1]
    labels = [spec.labels[axis] for axis in axes] if spec.labels else []
    return align_to_variable(array if len(axes) > 1 else squeeze_frame(array), labels)


def _align_flat(array: LabeledArray, specs: Sequence[VariableSpec]) -> NDArray[Any]:
    """Reorder a vector that concatenates all variables. Elements with no label keep their order."""
    array, names = squeeze_frame(array), list[Hashable]()
    given = array.axes[0].names if array.values.ndim == 1 and array.axes[0] else ()
    for spec in specs:
        candidates = spec.labels[0] if len(spec.shape) == 1 and spec.labels else ()
        if candidates and candidates[0].kind not in ("default", "implicit"):
            names += candidates[0].names
        else:
            is_named = not spec.shape and spec.name in given
            names += [spec.name if is_named else None] * math.prod(spec.shape)
    if all(name in (None, other) for name, other in zip(names, given, strict=False)):
        return array.values
    return align_array(array, [Labels(tuple(names), "index", "the variables")])


def find_variable_index(key: object, specs: Sequence[VariableSpec]) -> int:
    """Return the index in `specs` of a variable or a variable's name."""
    for index, spec in enumerate(specs):
        if isinstance(key, Variable):
            if get_variable_spec(key).token == spec.token:
                return index
        elif key is not None and key == spec.name:
            return index
    variables = [*map(restore_variable, specs)]
    raise KeyError(f"{key!r} is not one of this problem's variables: {variables}")


def _concatenate_values(
    values: Mapping[Any, ArrayLike], specs: Sequence[VariableSpec], name: str
) -> Floats:
    values_by_spec = {specs[find_variable_index(key, specs)]: v for key, v in values.items()}
    arrays = []
    for spec in specs:
        if spec not in values_by_spec:
            raise ValueError(f"{name} has no value for {restore_variable(spec)!r}")
        value = values_by_spec[spec]
        if has_labels(value):
            value = _align_value(read_labeled_array(name, value), spec)
        arrays.append(_to_finite_floats(value, name))
        _check_shape(arrays[-1].shape, spec, name)
    return np.concatenate(arrays, axis=None)


def _to_finite_floats(values: ArrayLike, name: str) -> Floats:
    array = values if type(values) is np.ndarray else read_labeled_array(name, values).values
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must contain real numbers, not {format_value(values)}")
    if not np.isfinite(array).all() or np.any(getattr(values, "_mask", False)):
        raise ValueError(f"{name} must contain finite numbers")
    return np.array(array, np.float64, order="C")


def _check_shape(shape: Shape, spec: VariableSpec, name: str) -> None:
    is_transposed = sum(length > 1 for length in shape) > 1 and shape != spec.shape
    if is_transposed or math.prod(shape) != math.prod(spec.shape):
        raise ValueError(f"{name} has shape {shape} for a variable of shape {spec.shape}")
