import pickle

import numpy as np
import pytest
import scipy.sparse
import storm_fast as sf
from scipy.integrate import quad
from storm_fast.datasets import Bowl, Quintic, split

POPULATIONS = [
    *(
        Bowl(K, 3, strongly_convex=strongly_convex)
        for K in (1, 2, 4)
        for strongly_convex in (True, False)
    ),
    Bowl(2, 1, noise=0.3),
    Quintic(),
    Quintic(3, variance=0.5, seed=7),
]


def get_column(data, name):
    return data.columns[name].values


@pytest.mark.parametrize("population", POPULATIONS, ids=repr)
def test_expected_training_objective_equals_risk(population):
    points = np.random.default_rng(0).uniform(-1, 1, (3, population.optimum.size))
    points = [*points, population.optimum]
    problems = [population.sample(5000, seed) for seed in range(30)]
    assert problems[0].levels == len(problems[0].datasets) == population.levels
    for x in points:
        values = [problem.value(x) for problem in problems]
        standard_error = np.std(values) / np.sqrt(len(values))
        # A nested mean is biased by about 1 / n.
        assert np.mean(values) == pytest.approx(population.risk(x), abs=4 * standard_error + 1e-3)
        assert standard_error < 0.05
        assert population.risk(x) >= population.optimal_risk
    assert population.risk(population.optimum) == population.optimal_risk


def test_quintic_risk_equals_integrated_squared_error():
    population, x = Quintic(variance=2, seed=3), np.arange(6.0)
    error = np.polynomial.Polynomial(x - population.optimum)
    assert population.risk(x) == pytest.approx(2 + quad(lambda t: error(t) ** 2 / 2, -1, 1)[0])


def test_bowl_curvature_at_optimum():
    for strongly_convex, curvature in ((True, 1), (False, 0)):
        bowl = Bowl(d=1, strongly_convex=strongly_convex)
        assert bowl.strong_convexity == curvature
        assert 2 * bowl.risk(bowl.optimum + 1e-4) / 1e-8 == pytest.approx(curvature, abs=1e-7)


def test_sample_respects_seed_and_row_counts():
    population, x = Bowl(3), np.zeros(4)
    problem = population.sample([5, 7, 9], seed=2)
    assert [(s.level, len(s.dataset)) for s in problem.streams] == [(1, 5), (2, 7), (3, 9)]
    assert pickle.loads(pickle.dumps(population)).sample([5, 7, 9], 2).value(x) == problem.value(x)
    assert population.sample([5, 7, 9], seed=3).value(x) != problem.value(x)


def test_last_level_rows_are_independent_of_level_count():
    shallow_datasets, deep_datasets = (Quintic(K).sample(10, seed=1).datasets for K in (2, 5))
    assert np.array_equal(
        get_column(shallow_datasets[0], "noise"), get_column(deep_datasets[3], "noise")
    )
    assert np.array_equal(get_column(shallow_datasets[1], "y"), get_column(deep_datasets[4], "y"))
    assert not np.array_equal(
        get_column(deep_datasets[2], "noise"), get_column(deep_datasets[3], "noise")
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Bowl(0), "levels must be"),
        (lambda: Bowl(d=0), "d must be"),
        (lambda: Bowl(noise=-1), "noise must be at least 0"),
        (lambda: Quintic(variance=np.nan), "variance must be finite"),
        (lambda: Bowl(2).sample([5, 5, 5]), "have length 2, not 3"),
        (lambda: Bowl().sample(2.5), "n must be an integer"),
        (lambda: Bowl().risk([0, 0]), "2 elements"),
        (lambda: split(sf.Dataset(a=[1, 2]), 1.0), "between 0 and 1"),
        (lambda: split(sf.Dataset(a=[1])), "at least 2 rows"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_split_partitions_rows_and_preserves_storage_format():
    ids = np.arange(50, dtype=np.float32)
    data = sf.Dataset(
        id=ids,
        block=ids[:, None, None] * np.ones((2, 3)),
        sparse=scipy.sparse.eye(50, format="csr"),
        row_weights=ids + 1,
    )
    train, test = split(data, 0.4, seed=1)
    assert (len(train), len(test)) == (30, 20)
    assert sorted([*get_column(train, "id")[:, 0], *get_column(test, "id")[:, 0]]) == list(ids)
    for subset in (train, test):
        row_ids = get_column(subset, "id")[:, 0]
        assert row_ids.dtype == np.float32
        assert subset.columns["block"].shape == (2, 3)
        assert np.array_equal(get_column(subset, "block")[:, 5], row_ids)
        assert np.array_equal(get_column(subset, "sparse").indices, row_ids)
        np.testing.assert_allclose(subset.weights, (row_ids + 1) / (row_ids + 1).sum(), rtol=1e-6)
    assert np.array_equal(get_column(split(data, 0.4, seed=1)[1], "id"), get_column(test, "id"))
    assert not np.array_equal(get_column(split(data, 0.4, seed=2)[1], "id"), get_column(test, "id"))


@pytest.mark.parametrize("strongly_convex", [True, False])
def test_excess_risk_sampling_term_equals_bowl_training_minimum(strongly_convex):
    bowl = Bowl(3, strongly_convex=strongly_convex)
    study = sf.excess_risk(bowl, sf.SVMR(0.05, 0.1, 2), n=20, steps=50, repeats=3)
    for seed, terms in enumerate(study.terms):
        problem, gain, shift = bowl.sample(20, seed), 1, 0
        *inner, last = problem.datasets
        for data in inner:
            factor = get_column(data, "gain").mean()
            gain, shift = factor * gain, factor * shift + get_column(data, "shift").mean(axis=0)
        offset = -get_column(last, "tilt").mean(axis=0) / get_column(last, "weight").mean()
        expected_minimizer = np.clip(
            (bowl.optimum + (offset if strongly_convex else np.cbrt(offset)) - shift) / gain, -1, 1
        )
        assert terms[2] == pytest.approx(problem.value(expected_minimizer), abs=1e-9)
