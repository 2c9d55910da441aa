"""Compares a run of the engine with the NumPy reference."""

import os
from unittest import mock

import numpy as np
import storm_fast as sf
from numpy.testing import assert_allclose
from storm_fast import _core, reference


def assert_matches_reference(
    problem, method, levels=None, domain=None, *, steps=7, x0=None, **options
):
    """Compare at every SIMD level, both interpreted and JIT-compiled. Return the last result."""
    x0 = np.sin(np.arange(1, problem.size + 1)) / problem.size**0.5 / 2 if x0 is None else x0
    options |= {"x0": x0, "steps": steps}
    expected = reference.minimize(levels or problem, method, domain=domain, **options)
    for simd in _core.detect_simd_levels():
        with mock.patch.dict(os.environ, STORM_FAST_SIMD=simd):
            # The SIMD level is read when a problem is bound to its data.
            rebound_problem = problem.with_data({})
            for jit_threshold in (2**62, 0):
                with mock.patch.object(_core, "JIT_THRESHOLD", jit_threshold):
                    result = sf.minimize(rebound_problem, method, **options)
                context = f"{method} on {simd}, compiled from step {jit_threshold}"
                assert not any(result.guards), context
                assert_allclose(result.x, expected.x, rtol=1e-9, atol=1e-11, err_msg=context)
                assert_allclose(result.fun, expected.fun, rtol=1e-9, atol=1e-11, err_msg=context)
    return result
