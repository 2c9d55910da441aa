"""Policy evaluation, against LSTD and closed forms."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import sparse
from storm_fast import datasets, problems


def solve_lstd(features, rewards, next_features, weights):
    weighted = features.T * weights
    return np.linalg.solve(weighted @ (features - 0.9 * next_features), weighted @ rewards)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_projected_bellman_error_equals_lstd(convert, is_weighted):
    features, rewards, next_features, _ = datasets.random_mdp(500, 4, states=400)
    units = np.array([1e-5, 1, 30, 1e5])
    features, next_features = features * units, next_features * units
    weights = np.arange(500) % 3 if is_weighted else np.ones(500)
    problem = problems.projected_bellman_error(
        convert(features),
        rewards,
        convert(next_features),
        row_weights=weights if is_weighted else None,
    )
    result = sf.minimize(problem)
    assert result.success and problem.levels == 2
    assert_allclose(result.x, solve_lstd(features, rewards, next_features, weights), rtol=1e-6)
    w = 1 / units
    errors = rewards + (0.9 * next_features - features) @ w
    roots = np.sqrt(weights / weights.sum())
    basis = np.linalg.qr(roots[:, None] * features / units)[0]
    assert_allclose(problem.value(w), np.sum((basis.T @ (roots * errors)) ** 2), rtol=1e-9)


def test_projected_bellman_error_with_dependent_features():
    features, rewards, next_features, _ = datasets.random_mdp(500, 3)
    mixing = np.c_[np.eye(3), [1, 2, 0], np.zeros(3)]
    problem = problems.projected_bellman_error(features @ mixing, rewards, next_features @ mixing)
    expected = solve_lstd(features, rewards, next_features, 1)
    assert_allclose(mixing @ sf.minimize(problem).x, expected, rtol=1e-6)


def test_unrepeated_states_need_deterministic_transitions():
    rng = np.random.default_rng(0)
    x, states = rng.normal(size=20_000), np.arange(20_000)
    noisy_next = 0.8 * x + 0.6 * rng.normal(size=x.size)
    true_weight = 1 / (1 - 0.9 * 0.8)
    for labels in (states, np.maximum(states, 100)):
        with pytest.raises(ValueError, match="projected_bellman_error"):
            problems.bellman_residual(x, x, noisy_next, labels)
    projected = sf.minimize(problems.projected_bellman_error(x, x, noisy_next))
    assert_allclose(projected.x, true_weight, rtol=0.05)
    x, states = x[:200], states[:200]
    residual = problems.bellman_residual(x, x, 0.8 * x, states, deterministic=True)
    assert_allclose(sf.minimize(residual).x, true_weight, rtol=1e-6)


def test_first_estimate_covers_every_group():
    features, rewards, next_features, states = datasets.random_mdp(40_000, 20, states=2000)
    problem = problems.bellman_residual(features, rewards + features.sum(1), next_features, states)
    optimum, start = sf.minimize(problem).fun, problem.value(np.zeros(20))
    for steps in (100, 5000):
        result = sf.minimize(problem, sf.SVMR(0.01, 0.01, 128), steps=steps)
        assert result.success
        assert result.fun - optimum < 0.1 * (start - optimum)


@pytest.mark.parametrize("kind", [sf.SVMR, sf.COVER, sf.SCGD, sf.SCSC, sf.NASA])
def test_exact_first_estimate_matches_reference(kind):
    problem = problems.bellman_residual(*datasets.random_mdp(300, 3, states=30))
    method = kind(0.01, 0.1, 8)
    first = sf.minimize(problem, method, steps=0)
    assert first.history.gradient_norm[0] == pytest.approx(
        np.linalg.norm(problem.gradient(first.x))
    )
    actual, expected = (m.minimize(problem, method, steps=10) for m in (sf, sf.reference))
    assert_allclose(actual.x, expected.x, rtol=1e-9)
    assert sf.minimize(problem, kind(0.01, 0.1, 8, init_batch=15), steps=0).passes == 0.1


def test_exact_first_estimate_on_gpu(cupy):
    problem = problems.bellman_residual(*datasets.random_mdp(60, 3, states=6))
    actual, expected = (
        sf.minimize(problem, sf.SVMR(0.01, 0.1, 8), steps=3, device=device)
        for device in ("cuda", "cpu")
    )
    assert_allclose(actual.x, expected.x, rtol=1e-9)
    assert actual.passes == expected.passes > 2
