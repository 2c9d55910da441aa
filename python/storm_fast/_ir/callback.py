"""The Python functions of a `Level`, and the validation of their return values."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.formatting import format_value
from .._utils.types import Floats, Shape

_thread_state = threading.local()


def pop_callback_warning() -> str:
    """Return and clear this thread's last non-finite callback output, as a message suffix.

    A run may recover from a non-finite value, so only a failed run reports it.
    """
    warning: str = vars(_thread_state).pop("warning", "")
    return warning and f" {warning}"


@dataclass(frozen=True, eq=False)
class Callback:
    """A level's functions and signature. It references no table, so `with_data` frees old rows.

    The extension accesses the fields, `jacobian_shapes`, `unpack_pair`, `unpack_jacobians`,
    `validate_output`, `record_non_finite` and `create_csr_array` by name.
    """

    name: str
    # If `jacobian` is None, `value` returns the pair (value, Jacobian).
    value: Callable[..., Any]
    jacobian: Callable[..., Any] | None
    shape: Shape
    input_shapes: tuple[Shape, ...]
    # The name and row shape of each column.
    columns: tuple[tuple[str, Shape], ...]
    accepts_weights: bool

    @property
    def jacobian_shapes(self) -> list[Shape]:
        return [self.shape + shape for shape in self.input_shapes]

    def compute_value(self, *arguments: Any) -> Floats:
        """Return the flattened value."""
        output = self.value(*arguments)
        value = self.unpack_pair(output)[0] if self.jacobian is None else output
        return self.validate_output(value, None).ravel()

    def compute_jacobians(self, *arguments: Any) -> list[Floats]:
        """Return the Jacobian matrix with respect to each input."""
        if self.jacobian is None:
            output = self.unpack_pair(self.value(*arguments))[1]
        else:
            output = self.jacobian(*arguments)
        jacobians = self.unpack_jacobians(output) if len(self.input_shapes) > 1 else [output]
        size = np.prod(self.shape, dtype=int)
        return [
            self.validate_output(matrix, i).reshape(size, -1) for i, matrix in enumerate(jacobians)
        ]

    def unpack_pair(self, output: Any) -> tuple[Any, ...]:
        """Unpack `output` as (value, Jacobian)."""
        requirement = "has no `jacobian`, so its function must return the pair (value, Jacobian)"
        return self._unpack_tuple(output, 2, requirement)

    def unpack_jacobians(self, output: Any) -> tuple[Any, ...]:
        """Unpack `output` as one Jacobian per input."""
        input_count = len(self.input_shapes)
        requirement = f"must return a tuple of {input_count} Jacobians, one per input"
        return self._unpack_tuple(output, input_count, requirement)

    def validate_output(self, output: Any, input_index: int | None) -> Floats:
        """Return a float64 copy of the Jacobian for `input_index`, or of the value if None."""
        output_name = self.get_output_name(input_index)
        shape = self.shape if input_index is None else self.jacobian_shapes[input_index]
        try:
            array = np.asarray(output.toarray() if hasattr(output, "toarray") else output)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._create_type_error(output_name, output) from error
        if array.dtype.kind not in "biuf" or getattr(output, "_mask", np.False_).any():
            raise self._create_type_error(output_name, output)
        if array.shape != shape and _squeeze_shape(array.shape) != _squeeze_shape(shape):
            hint = "the level's `shape`" + ("" if input_index is None else ", then the input's")
            if self.columns and _squeeze_shape(array.shape[1:]) == _squeeze_shape(shape):
                hint += "; return the mean over the batch, not per-row values"
            raise ValueError(
                f"level {self.name!r} returned a {output_name} of shape {array.shape}, "
                f"but it must have shape {shape}: {hint}"
            )
        return np.array(array, np.float64, order="C")

    def get_output_name(self, input_index: int | None) -> str:
        if input_index is None:
            return "value"
        return "Jacobian" + f" in input {input_index}" * (len(self.input_shapes) > 1)

    def record_non_finite(self, element: float, input_index: int | None) -> None:
        """Record a non-finite output for `pop_callback_warning`."""
        output_name = self.get_output_name(input_index)
        _thread_state.warning = f"Level {self.name!r} returned {element} in its {output_name}."

    @staticmethod
    def create_csr_array(arrays: tuple[Any, Any, Any], width: int) -> Any:
        """Wrap (data, indices, indptr) as a SciPy CSR array."""
        from scipy.sparse import csr_array

        return csr_array(arrays, shape=(len(arrays[2]) - 1, width))

    def _unpack_tuple(self, output: Any, length: int, requirement: str) -> tuple[Any, ...]:
        if not isinstance(output, tuple | list) or len(output) != length:
            raise TypeError(
                f"level {self.name!r} {requirement}, but it returned {_describe_output(output)}"
            )
        return tuple(output)

    def _create_type_error(self, output_name: str, output: Any) -> TypeError:
        return TypeError(
            f"level {self.name!r} must return its {output_name} as real numbers, "
            f"but it returned {_describe_output(output)}"
        )


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _describe_output(output: Any) -> str:
    type_name = type(output).__name__
    if isinstance(output, tuple | list):
        return f"a {type_name} of {len(output)}"
    if getattr(output, "shape", ()):
        return f"an array ({type_name}) of shape {tuple(output.shape)} and type {output.dtype}"
    return format_value(output)
