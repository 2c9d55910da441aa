"""Validation of domains, and their resolution to flat bounds."""

import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from storm_fast._modeling.domains import Ball, Box, L1Ball, Simplex

INF = np.inf


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (Simplex(), ("simplex", 1, [0] * 4, [INF] * 4)),
        (Simplex(0, None, 2), ("simplex", 0, [-INF] * 4, [2] * 4)),
        (Box([0, None], [[1], [INF]]), ("box", 0, [0, -INF, 0, -INF], [1, 1, INF, INF])),
        (Ball(np.float32(2)), ("ball", 2, [], [])),
        (L1Ball(3), ("l1ball", 3, [], [])),
    ],
)
def test_domain_resolves_to_flat_bounds(domain, expected):
    kind, size, lower, upper = domain.resolve((2, 2))
    assert (kind, size, lower.tolist(), upper.tolist()) == expected
    assert lower.dtype == upper.dtype == np.float64
    assert {pickle.loads(pickle.dumps(domain))} == {domain}


@pytest.mark.parametrize(
    "build",
    [
        lambda: Box(1, 0),
        lambda: Box([0, 2], 1),
        lambda: Box(INF, None),
        lambda: Simplex(lower=2),
        lambda: Simplex(upper=0),
        lambda: Simplex(-1),
        lambda: Simplex(0, lower=0.1),
        lambda: Simplex(lower=0.4, upper=0.45),
        lambda: Simplex(lower=[0.6, 0.6]),
        lambda: Simplex(upper=[0.3, 0.3, 0.3]),
    ],
)
def test_empty_domain_is_rejected_at_construction(build):
    with pytest.raises(ValueError, match="no point"):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(np.nan, 1), "NaN"),
        (lambda: Box("0", 1), "must be a number"),
        (lambda: Box([0, 0], [1, 1, 1]), "shapes"),
        (lambda: Box([0, 0], 1).resolve((3,)), "does not fit"),
        (lambda: Simplex(INF), "finite"),
        (lambda: Simplex(upper=0.1).resolve((9,)), "no point"),
        (lambda: Simplex(lower=0.1).resolve((11,)), "no point"),
        (lambda: Ball(-1), "positive"),
        (lambda: L1Ball(True), "must be a number"),
    ],
)
def test_invalid_domain_error_names_cause(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_bounds_that_sum_to_total_up_to_rounding_are_accepted():
    for n in range(1, 200):
        assert Simplex(lower=1 / n, upper=1 / n).resolve((n,)).upper.tolist() == [1 / n] * n


def test_domains_are_immutable():
    bounds = np.zeros(2)
    box = Box(bounds, 1)
    bounds[0] = 5
    assert box.resolve((2,)).lower.tolist() == [0, 0]
    with pytest.raises(FrozenInstanceError):
        box.upper = 2
