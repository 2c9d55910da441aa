"""Validation and value semantics of the method and schedule classes."""

import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
from storm_fast import COVER, NASA, SARAHC, SCGD, SCSC, SGD, STORM, SVMR
from storm_fast.schedules import Adaptive, PowerDecay

ADAPTIVE = Adaptive(0.1, 0.1, 10)
VALID_SETTINGS = {"step": 0.1, "beta": 0.5, "batch": 4}
INVALID_SETTINGS = {
    "step": [0, -1, np.inf, 10**400, PowerDecay(1, -1)],
    "beta": [-0.1, 1.1, PowerDecay(2, 1), ADAPTIVE],
    "batch": [0, 1.5, 2**27 + 1, [1, 2.5], PowerDecay(2**28, 1), ADAPTIVE],
}
ALWAYS_INVALID_VALUES = [True, np.True_, np.nan, "1", 1j, [], [1, True], [1.0, np.nan], [[1]], {1}]


@pytest.mark.parametrize("method_type", [STORM, COVER, SVMR, SCGD, SCSC, NASA])
def test_settings_are_immutable_hashable_values(method_type):
    steps = np.array([0.5, 0.25])
    settings = method_type(steps, np.float32(1), [np.int64(8), 4.0], np.int8(2), radius=np.array(3))
    steps[0] = 9
    assert repr(settings) == (
        f"{method_type.__name__}"
        "(step=(0.5, 0.25), beta=1.0, batch=(8, 4), init_batch=2, radius=3.0)"
    )
    assert {pickle.loads(pickle.dumps(settings))} == {settings}
    assert method_type.name == method_type.__name__.lower()
    with pytest.raises(FrozenInstanceError):
        settings.step = 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (name, value)
        for name, values in INVALID_SETTINGS.items()
        for value in [*values, None, *ALWAYS_INVALID_VALUES]
    ]
    + [
        (name, value)
        for name in ("init_batch", "radius")
        for value in [0, [1], *ALWAYS_INVALID_VALUES]
    ],
)
def test_invalid_setting_error_names_parameter(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        STORM(**{**VALID_SETTINGS, name: value})


def test_start_batch_defaults_to_first_batch_size():
    method = SVMR(1, 0, 2**27)
    assert method.start_batch == 2**27
    assert replace(method, batch=[16, 2]).start_batch == 16
    assert replace(method, batch=PowerDecay(2.5, -1)).start_batch == 3
    assert replace(method, init_batch=7).start_batch == 7


def test_adaptive_schedule_requires_storm():
    assert STORM(ADAPTIVE, ADAPTIVE, 1).beta == STORM(ADAPTIVE, 0.1, 1).step == ADAPTIVE
    with pytest.raises(ValueError, match="same Adaptive"):
        STORM(ADAPTIVE, Adaptive(1, 1, 1), 1)
    for method_type in (COVER, SVMR):
        with pytest.raises(ValueError, match="STORM only"):
            method_type(ADAPTIVE, 0.1, 1)


def test_invalid_schedule_error_names_parameter():
    with pytest.raises(ValueError, match="offset"):
        PowerDecay(1, 1, 0)
    with pytest.raises(ValueError, match="power"):
        PowerDecay(1, np.nan)
    with pytest.raises(ValueError, match="Adaptive's w"):
        Adaptive(1, 0, 1)


@pytest.mark.parametrize(("method_type", "level_count"), [(STORM, 1), (COVER, 2)])
def test_level_count_error_lists_levels_and_suggests_svmr(method_type, level_count):
    method_type(**VALID_SETTINGS).check(level_count, "the levels")
    SVMR(**VALID_SETTINGS).check(50, "the levels")
    with pytest.raises(ValueError, match=r"has 3:\nthe levels\nUse SVMR"):
        method_type(**VALID_SETTINGS).check(3, "the levels")


def test_sarahc_and_sgd_expose_only_applicable_settings():
    method = replace(SARAHC(0.1, 2, 5.0, 7), batch=3)
    assert repr(method) == "SARAHC(step=0.1, batch=3, period=5, refresh=(7, 7, 7))"
    assert pickle.loads(pickle.dumps(method)) == SARAHC(0.1, 3, 5, np.array([7, 7, 7]))
    assert (method.beta, SGD(0.1, 2).beta) == (0, 1)
    for name, value in [("period", 0), ("period", 1.5), ("refresh", (1, 2)), ("refresh", 0)]:
        with pytest.raises(ValueError, match=name):
            replace(method, **{name: value})
