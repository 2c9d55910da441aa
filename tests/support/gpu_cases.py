"""Small problems for the GPU tests, and assertions that compare with the CPU backend."""

import numpy as np
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from storm_fast import datasets, problems

ROW_COUNT = 90


def make_data(d, dtype=np.float64, n=ROW_COUNT, seed=0):
    """Return features with row norms near 1, targets, and labels in {0, 1, 2}."""
    features, targets = datasets.regression(n, d, dtype=dtype, seed=seed)
    return features / dtype(d**0.5), targets, np.arange(n) * 7 % 3


PROBLEM_FACTORIES = {
    "auc": lambda x, y, _, **options: problems.auc(x, y > 0, **options),
    "bellman_residual": lambda x, y, g, **options: problems.bellman_residual(
        x, y, x[::-1], g, **options
    ),
    "entropic_risk": lambda x, *_, **options: problems.entropic_risk(x, **options),
    "group_robust": lambda x, y, g, **options: problems.group_robust(
        x, y, g, temperature=3, **options
    ),
    "least_squares": lambda x, y, _, **options: problems.least_squares(
        x, y, l1=0.05, l2=0.1, **options
    ),
    "logistic": lambda x, y, _, **options: problems.logistic(x, y > 0, **options),
    "mean_deviation": lambda x, *_, **options: problems.mean_deviation(x, **options),
    "mean_semideviation": lambda x, *_, **options: problems.mean_semideviation(x, **options),
    "mean_variance": lambda x, *_, **options: problems.mean_variance(x, **options),
    "multinomial_logistic": lambda x, _, g, **options: problems.multinomial_logistic(
        x, g, **options
    ),
    "projected_bellman_error": lambda x, y, _, **options: problems.projected_bellman_error(
        x, y, x[::-1], **options
    ),
    "robust_logistic": lambda x, y, _, **options: problems.robust_logistic(
        x, y > 0, temperature=2, **options
    ),
    "smoothed_cvar": lambda x, *_, **options: problems.smoothed_cvar(x, smoothing=0.5, **options),
    "tilted": lambda x, y, _, **options: problems.tilted(x, y, tilt=0.1, **options),
}


class DLPackArray:
    """An array with only the DLPack protocol, which calls `on_export` when it is imported."""

    def __init__(self, array, on_export=lambda: None):
        self._array, self._on_export = array, on_export

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        self._on_export()
        return self._array.__dlpack__(**options)


def make_column(values):
    return sf.Dataset(a=values)["a"]


def make_test_point(problem):
    return np.sin(np.arange(1, problem.size + 1)) / problem.size**0.5 / 2


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


def assert_same_result(actual, expected):
    assert_close([*actual.x, actual.fun], [*expected.x, expected.fun])
    assert (actual.steps, actual.passes, actual.success, actual.guards, actual.radius_share) == (
        (expected.steps, expected.passes, expected.success, expected.guards, expected.radius_share)
    )
    assert_array_equal(actual.history.steps, expected.history.steps)
    for name in ("passes", "objective", "gradient_norm"):
        assert_close(getattr(actual.history, name), getattr(expected.history, name))
    for actual_part, expected_part in zip(
        actual.state._snapshot, expected.state._snapshot, strict=True
    ):
        assert_close(actual_part, expected_part)


def assert_devices_agree(problem, method, *, steps=6, **options):
    """Run on both devices, compare results and saved states to 1e-9, and return the GPU result."""
    options = {"x0": make_test_point(problem), "steps": steps, **options}
    actual = sf.minimize(problem, method, device="cuda", **options)
    assert_same_result(actual, sf.minimize(problem, method, device="cpu", **options))
    return actual
