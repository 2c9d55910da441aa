"""Compares the estimators on GPU arrays, and with `device="cuda"`, with their CPU results."""

from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose
from storm_fast._backends.cuda.model import Evaluation

from tests.support.cuda_emulator import emulator, requires_emulator
from tests.support.gpu_cases import DLPackArray, assert_close, make_data

estimators = pytest.importorskip("storm_fast.estimators")
pytestmark = pytest.mark.usefixtures("cupy")

FEATURES, TARGETS, GROUPS = make_data(4, np.float32)
CASES = {
    "classifier": (estimators.RobustClassifier, {"l2": 0.01}, GROUPS),
    "regressor": (estimators.RobustRegressor, {"l1": 0.01}, TARGETS),
    "portfolio": (estimators.PortfolioOptimizer, {"risk": "variance"}, TARGETS),
}


def create_estimator(name, **options):
    estimator_class, parameters, y = CASES[name]
    return estimator_class(tol=1e-9, **parameters, **options), y


def fit_and_count_gpu_passes(estimator, *arguments, **options):
    with patch.object(
        Evaluation, "__call__", autospec=True, side_effect=Evaluation.__call__
    ) as spy:
        estimator.fit(*arguments, **options)
    return spy.call_count


@pytest.mark.parametrize("name", CASES)
def test_device_parameter_selects_backend(cupy, name):
    expected, y = create_estimator(name)
    expected.fit(FEATURES, y)
    for X, device in [(FEATURES, "cuda"), (cupy.asarray(FEATURES), "cpu")]:
        actual, _ = create_estimator(name, device=device)
        assert (fit_and_count_gpu_passes(actual, X, y) > 0) == (device == "cuda")
        assert_allclose(actual.objective_, expected.objective_, rtol=1e-7)
    with pytest.raises(ValueError, match='device must be "cpu" or "cuda"'):
        create_estimator(name, device="gpu")[0].fit(FEATURES, y)


@pytest.mark.parametrize("name", CASES)
def test_gpu_arrays_match_host_arrays(cupy, monkeypatch, name):
    monkeypatch.setattr("storm_fast._data.device_rows._CHUNK_SIZE", 100)
    (actual, y), (expected, _) = create_estimator(name), create_estimator(name)
    host_arrays = FEATURES, y, GROUPS + 1
    device_arrays = [DLPackArray(cupy.asarray(array)) for array in host_arrays]
    assert fit_and_count_gpu_passes(actual, *device_arrays) > 0
    assert_allclose(actual.objective_, expected.fit(*host_arrays).objective_, rtol=1e-7)
    assert actual.n_features_in_ == 4
    assert_close(actual.predict(device_arrays[0]), actual.predict(FEATURES))
    assert_close(actual.score(*device_arrays), actual.score(*host_arrays))
    if name != "portfolio":
        assert_allclose(
            actual.worst_case_weights(*device_arrays),
            actual.worst_case_weights(*host_arrays),
            atol=1e-9,
        )


@pytest.mark.parametrize("name", CASES)
def test_partial_fit_accepts_gpu_chunks(cupy, name):
    objectives = []
    for convert in (cupy.asarray, np.asarray):
        estimator, y = create_estimator(name)
        options = {"classes": convert(np.arange(3))} if name == "classifier" else {}
        for rows in (slice(50), slice(50, None)):
            estimator.partial_fit(convert(FEATURES[rows]), convert(y[rows]), **options)
        objectives.append(estimator.objective_)
    assert_allclose(*objectives, rtol=1e-6)


def test_gpu_groups_and_wide_data_match_host_arrays(cupy):
    for row_count, options in [(90, {"sample_group": GROUPS}), (8, {})]:
        arrays = {"X": FEATURES[:row_count], "y": TARGETS[:row_count], **options}
        device_arrays = {name: cupy.asarray(array) for name, array in arrays.items()}
        objectives = [
            estimators.RobustRegressor(tilt=0.5, l2=0, tol=1e-9).fit(**arguments).objective_
            for arguments in (device_arrays, arrays)
        ]
        assert_allclose(*objectives, rtol=1e-7)


@requires_emulator
def test_fit_and_predict_download_only_a_sample_of_features(cupy, monkeypatch):
    monkeypatch.setattr("storm_fast._backends.cuda.oracle._MIN_SAMPLE_ROWS", 1)
    features, targets, _ = make_data(4, n=3000)
    X = cupy.asarray(features)
    estimators.RobustRegressor().fit(X, targets).predict(X)
    download_sizes = [size for kind, size in emulator.transfers if kind == "device_to_host"]
    assert sum(download_sizes) < X.nbytes / 2


def test_invalid_gpu_features_raise_descriptive_error(cupy):
    estimator = estimators.RobustRegressor().fit(FEATURES, TARGETS)
    for features, message in [
        (FEATURES[:, 0], r"shape \(n_samples, n_features\)"),
        (FEATURES[:, :3], "3 features"),
        (np.where(GROUPS[:, None] == 2, np.nan, FEATURES), "NaN.*row 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.predict(cupy.asarray(features))
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        estimator.fit(cupy.asarray(FEATURES), cupy.asarray(TARGETS[1:]))
