"""Column values stored in GPU memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from .device_arrays import DeviceArray, import_cupy, translate_memory_errors

# Elements processed at a time, which bounds the size of temporaries.
_CHUNK_SIZE = 1 << 26


@dataclass(frozen=True, eq=False)
class DeviceRows:
    """Contiguous floats of shape (n, width). Indexing copies the selection to the host."""

    array: DeviceArray

    @classmethod
    def from_array(cls, array: DeviceArray) -> Self:
        """Wrap `array`, which is copied only if it is not contiguous float32 or float64."""
        dtype = np.float32 if array.dtype.kind == "f" and array.dtype.itemsize <= 4 else np.float64
        with array.device, translate_memory_errors():
            return cls(import_cupy().ascontiguousarray(array, dtype).reshape(len(array), -1))

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape[0], self.array.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return cast("np.dtype[Any]", self.array.dtype)

    def __len__(self) -> int:
        return len(self.array)

    def select_on_device(self, key: Any) -> DeviceArray:
        # Any stream of any library may have a pending write to the array.
        self.array.device.synchronize()
        with self.array.device, translate_memory_errors():
            return self.array[import_cupy().asarray(key) if isinstance(key, np.ndarray) else key]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        with self.array.device, translate_memory_errors():
            return np.asarray(self.select_on_device(key).get())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __matmul__(self, coefficients: NDArray[Any]) -> NDArray[Any]:
        """Compute the product on the GPU, and return it on the host."""
        # Chunks bound the temporary copy in which float32 rows are promoted to float64.
        chunk_rows = max(_CHUNK_SIZE // self.shape[1], 1)
        with self.array.device, translate_memory_errors():
            factor = import_cupy().asarray(coefficients)
            return np.concatenate(
                [
                    (self.select_on_device(slice(start, start + chunk_rows)) @ factor).get()
                    for start in range(0, len(self), chunk_rows)
                ]
            )

    def find_non_finite(self) -> int | None:
        """Return the flat index of the first NaN or infinity, if any."""
        with self.array.device, translate_memory_errors():
            flat = self.array.reshape(-1)
            for start in range(0, flat.size, _CHUNK_SIZE):
                is_finite = import_cupy().isfinite(flat[start : start + _CHUNK_SIZE])
                if not is_finite.all():
                    return start + int(is_finite.argmin())
        return None
