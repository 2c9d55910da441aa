"""Random formulas over every operation, against NumPy row by row and finite differences."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from storm_fast import _core, reference

from tests.support.random_formulas import generate_random_problem


@pytest.mark.parametrize("seed", range(200))
def test_random_formula_matches_numpy_and_reference(seed, monkeypatch):
    simd_levels = _core.detect_simd_levels()
    monkeypatch.setenv("STORM_FAST_SIMD", simd_levels[seed % len(simd_levels)])
    problem, x, value = generate_random_problem(seed)
    assert_allclose(problem.value(x), value, rtol=1e-11, atol=1e-11)
    h = 1e-6
    differences = [
        (problem.value(x + e) - problem.value(x - e)) / (2 * h) for e in h * np.eye(len(x))
    ]
    assert_allclose(problem.gradient(x), differences, rtol=1e-6, atol=1e-6)

    for batch in (1, 21):
        method = sf.SVMR(0.002, 0.05, batch, 50, radius=0.7 if seed % 5 == 0 else None)
        expected = reference.minimize(problem, method, x0=x, steps=3)
        for jit_threshold in (2**62, 0):
            monkeypatch.setattr(_core, "JIT_THRESHOLD", jit_threshold)
            result = sf.minimize(problem, method, x0=x, steps=3)
            assert not any(result.guards)
            assert_allclose(result.x - x, expected.x - x, rtol=1e-9, atol=1e-13)


# Imported by tests/studies.
random_problem = generate_random_problem
