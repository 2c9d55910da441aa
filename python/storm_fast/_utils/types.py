"""Type aliases shared by every layer."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
# float32 or float64.
type AnyFloats = NDArray[np.floating[Any]]
type Ints = NDArray[np.int64]
type Shape = tuple[int, ...]
