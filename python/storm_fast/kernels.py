"""The engine's momentum update and projections, for custom training loops.

Each is one call that works in place on a float64 or float32 array of any shape, and computes in
float64. Contiguous arrays are not copied; other layouts use a temporary copy. A CuPy array is
updated on its GPU.
"""

from __future__ import annotations

import math
import weakref
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._backends.cuda import arrays as gpu
from ._backends.extension import MomentumKernel, ProjectionKernel, get_simd_level
from ._data.device_arrays import is_on_gpu
from ._data.labels import align_array, has_labels, read_labeled_array
from ._modeling.domains import Domain
from ._utils.formatting import format_value
from ._utils.types import AnyFloats
from ._utils.validation import (
    check_fraction,
    check_unmasked,
    check_update_source,
    check_update_target,
)

__all__ = ["momentum", "project"]

_apply_momentum = MomentumKernel(get_simd_level()).apply
# The latest projection of each live domain. Hashing a domain costs more than projecting.
_projections_by_domain_id: dict[int, ProjectionKernel] = {}


def momentum(v: AnyFloats, new: ArrayLike, old: ArrayLike, beta: float) -> None:
    """The recursive-momentum update, in place: ``v = new + (1 - beta) * (v - old)``.

    Parameters
    ----------
    v
        The running estimate of a gradient, a value or a Jacobian. In float32 it cannot represent a
        change below 6e-8 of its size, so keep it in float64 if `beta` is very small.
    new, old
        That quantity on one batch, at the new and at the old point. Both have the shape of `v`,
        and may share memory with it.
    beta
        The fraction of `v` that the batch replaces, from 0 to 1.
    """
    if not _apply_momentum(v, new, old, beta):
        _update_momentum_fallback(v, new, old, beta)


def project(x: AnyFloats, domain: Domain) -> None:
    """Move `x`, in place, to the nearest point of a `Simplex`, `Box`, `Ball` or `L1Ball`.

    All elements of `x` count as one vector. If it contains NaN or an infinity, so does the result,
    so that a bound cannot mask divergence. Create the domain once, outside the loop.
    """
    projection = _projections_by_domain_id.get(id(domain))
    if projection is None or not projection.apply(x):
        _project_fallback(x, domain)


def _update_momentum_fallback(v: Any, new: Any, old: Any, beta: float) -> None:
    beta = check_fraction("beta", beta, "[0, 1]")
    if is_on_gpu(v):
        return gpu.update_momentum(v, new, old, beta)
    target = _check_target("v", v)
    if has_labels(new) and has_labels(old):
        old = align_array(read_labeled_array("old", old), read_labeled_array("new", new).axes)
    new, old = _check_source("new", new, target), _check_source("old", old, target)
    if target.size and not _apply_momentum(target, new, old, beta):
        copy, new, old = (_to_contiguous(array) for array in (target.copy(), new, old))
        _apply_momentum(copy, new, old, beta)
        target[...] = copy


def _project_fallback(x: Any, domain: Domain) -> None:
    if not isinstance(domain, Domain):
        raise TypeError(
            f"domain must be a Simplex, Box, Ball or L1Ball, not {format_value(domain)}"
        )
    if is_on_gpu(x):
        return gpu.project(x, domain)
    target = _check_target("x", x)
    if not target.size:
        raise ValueError(f"x has no elements: its shape is {target.shape}")
    projection = _create_projection(domain, target.shape)
    if id(domain) not in _projections_by_domain_id:
        weakref.finalize(domain, _projections_by_domain_id.pop, id(domain), None)
    _projections_by_domain_id[id(domain)] = projection
    if not projection.apply(target):
        copy = _to_contiguous(target)
        projection.apply(copy)
        target[...] = copy


@lru_cache(maxsize=16)
def _create_projection(domain: Domain, shape: tuple[int, ...]) -> ProjectionKernel:
    block = (math.prod(shape), domain.resolve(shape), np.zeros(0))
    return ProjectionKernel(block, shape, get_simd_level())


def _check_target(name: str, array: Any) -> AnyFloats:
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} is changed in place, so it must be a NumPy array, not {type(array).__name__}"
        )
    check_update_target(name, array, is_writable=array.flags.writeable)
    return _to_unmasked_array(name, array)


def _check_source(name: str, values: Any, target: AnyFloats) -> NDArray[Any]:
    array = _to_unmasked_array(name, values)
    check_update_source(name, array, target)
    return array


def _to_unmasked_array(name: str, values: Any) -> NDArray[Any]:
    check_unmasked(name, values)
    return np.asarray(values)


def _to_contiguous(array: NDArray[Any]) -> AnyFloats:
    return np.require(array, np.float64, ["C", "A"])
