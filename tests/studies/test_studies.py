"""Study results against closed forms, and interval coverage against the confidence level."""

import pickle

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from storm_fast._studies import intervals

from tests.integration.test_engine import FORMULAS, rows


class LocationPopulation:
    """F(w) = E (w - z)² / 2 for a standard normal z."""

    optimal_risk = 0.5

    def __init__(self):
        self.data = sf.Dataset(z=[0.0])
        self.template = sf.Problem(sf.mean((sf.Variable() - self.data["z"]) ** 2) / 2)

    def sample_values(self, n, seed):
        return np.random.default_rng(seed).normal(size=n)

    def sample(self, n, seed):
        return self.template.with_data({self.data: sf.Dataset(z=self.sample_values(n, seed))})

    def risk(self, x):
        return (x[0] ** 2 + 1) / 2


LOCATION = LocationPopulation()
METHOD = sf.STORM(0.2, 0.3, 4)


def compute_coverage(estimates, true_value):
    """Return the fraction of `estimates` whose interval contains `true_value`."""
    return np.mean([estimate.low <= true_value <= estimate.high for estimate in estimates])


def test_convergence_matches_minimize_for_each_seed():
    problem, method = FORMULAS["deviation"](*rows(6)), sf.SVMR(0.05, 0.2, 4)
    study = sf.convergence(problem, method, steps=9, at=[4, 0], repeats=3, seed=5, output="average")
    assert study.steps.tolist() == [0, 4, 9] and study.success
    for repeat, record in np.ndindex(3, 3):
        steps = study.steps[record]
        run = sf.minimize(problem, method, steps=steps, seed=5 + repeat, output="average")
        assert study.values[repeat, record] == run.fun
    assert_array_equal(study.x[2], run.x)
    expected = stats.ttest_1samp(study.values[:, -1], 0).confidence_interval()
    assert_allclose([study.objective.low, study.objective.high], expected)


def test_estimator_error_of_linear_level_matches_closed_form():
    # The inner level is mean(a) w. Its Jacobian estimate is a moving average of batch means.
    a, step, beta, batch = np.random.default_rng(0).normal(1, 1, 50), 1e-9, 0.2, 3
    data, w = sf.Dataset(a=a), sf.Variable()
    problem = sf.Problem(sf.mean(data["a"] * w) ** 2)
    method = sf.SVMR(step, beta, batch)
    study = sf.estimator_error(
        problem, method, x0=2.0, steps=30, every=10, repeats=600, confidence=0.999
    )
    initial_weight = (1 - beta) ** (2 * study.steps)
    expected = np.sqrt(
        a.var() / batch * (initial_weight + (1 - initial_weight) * beta / (2 - beta))
    )
    for estimate, true_value in (
        (study.jacobian[:, 0], expected),
        (study.value[:, 0], 2 * expected),
    ):
        assert (estimate.low < true_value).all() and (true_value < estimate.high).all()
        assert_allclose(estimate.value, true_value, rtol=0.1)
    # The outer level is exact at its input, and its value is not tracked.
    assert not study.jacobian.value[:, 1].any() and np.isnan(study.value.value[:, 1]).all()
    assert list(study.summary()) == ["jacobian_1", "jacobian_2", "value_1"]


@pytest.mark.parametrize("offset", [0, 300])
def test_estimator_error_is_independent_of_internal_log_scale(offset):
    a = np.array([0.1, 0.5, 0.9]) + offset
    data, w = sf.Dataset(a=a), sf.Variable()
    problem = sf.Problem(sf.log(sf.mean(sf.exp(data["a"] * w))))
    study = sf.estimator_error(problem, sf.SVMR(0.1, 0.1, 1), x0=1.0, indices=[[[2]]])
    terms = np.exp(a)
    assert_allclose(study.value.value[0, 0], terms[2] - terms.mean())
    assert_allclose(study.jacobian.value[0, 0], a[2] * terms[2] - (a * terms).mean())


def test_population_gap_matches_closed_form():
    study = sf.generalization_gap(LOCATION, METHOD, n=10, steps=50, repeats=4, seed=3)
    assert study.basis == "population" and "population" in study.message
    for repeat, (x,) in enumerate(study.x):
        train = np.mean((x - LOCATION.sample_values(10, 3 + repeat)) ** 2) / 2
        assert_allclose(study.gaps[repeat, -1], (x**2 + 1) / 2 - train)


def test_gap_evaluates_explicit_test_dataset():
    problem, test_values = LOCATION.sample(20, 0), np.array([3.0, -1.0])
    for test in (sf.Dataset(z=test_values), {problem.datasets[0]: sf.Dataset(z=test_values)}):
        study = sf.generalization_gap(problem, METHOD, test=test, steps=20, repeats=2)
        assert study.basis == "held-out rows"
        assert_allclose(study.test[:, -1], ((study.x - test_values) ** 2).mean(1) / 2)


def test_held_out_rows_are_excluded_from_training():
    # Training on row i moves w[i] from 0 to 1, so w[i] == 0 means that row i was held out.
    data, w = sf.Dataset(i=np.arange(20), g=np.arange(20) < 2), sf.Variable(20)
    problem = sf.Problem(sf.sum(sf.mean((w[data["i"]] - 1) ** 2, by=data["g"])))
    study = sf.generalization_gap(problem, sf.SGD(0.3, 200), steps=200, repeats=6)
    assert_array_equal((study.x == 0).sum(1), 5)
    assert len(np.unique(study.x == 0, axis=0)) == 6
    assert_allclose([study.train[:, -1], study.test[:, -1]], [[0] * 6, [2] * 6], atol=1e-4)
    assert "held out 25%" in study.message


def test_excess_risk_terms_match_closed_form():
    study = sf.excess_risk(LOCATION, METHOD, n=15, steps=10, repeats=5)
    assert "not verified" not in study.message
    for repeat, (x,) in enumerate(study.x):
        z = LOCATION.sample_values(15, repeat)
        optimization, sampling = (x - z.mean()) ** 2 / 2, (z.var() - 1) / 2
        assert_allclose(study.terms[repeat, 1:], [optimization, sampling], atol=1e-12)
        assert_allclose([study.totals[repeat, -1], study.terms[repeat].sum()], x**2 / 2)
    terms = study.generalization, study.optimization, study.sampling
    assert_allclose(sum(map(float, terms)), float(study.total))


def test_gap_intervals_have_nominal_coverage():
    # One step of size 1 from 0 yields a batch mean, whose covariance with the sample mean is 1/n.
    result = sf.sweep(
        sf.generalization_gap,
        LOCATION,
        sf.SGD(1.0, 8),
        over={"seed": range(0, 3000, 10)},
        n=25,
        steps=1,
        confidence=0.9,
        threads=1,
    )
    assert 0.85 < compute_coverage([study.gap for study in result.results], 1 / 25) < 0.95


@pytest.mark.parametrize("sampled", [False, True])
def test_stability_intervals_have_nominal_coverage(sampled):
    # SGD's output is linear in the rows, and each row is sampled with probability 1/n.
    n, step, steps, row_count = 40, 0.1, 30, 12
    weight = (1 - (1 - step) ** steps) / n
    if sampled:
        source, options, true_value = (
            LOCATION,
            {"n": n, "rows": row_count},
            weight * 2 / np.sqrt(np.pi),
        )
    else:
        source, fresh = LOCATION.sample(n, 0), np.linspace(-1, 1, row_count)
        options = {"rows": range(row_count), "fresh": sf.Dataset(z=fresh)}
        row_distances = weight * abs(LOCATION.sample_values(n, 0)[:row_count] - fresh)
        true_value = row_distances.mean()
    options |= {"steps": steps, "at": [], "confidence": 0.9, "threads": 1}
    over = {"seed": range(0, 4000, 10)}
    studies = sf.sweep(sf.stability, source, sf.SGD(step, 8), over=over, **options).results
    assert 0.86 < compute_coverage([study.mean for study in studies], true_value) < 0.95
    if not sampled:
        assert (
            0.86 < compute_coverage([study.by_row[3] for study in studies], row_distances[3]) < 0.95
        )
        assert compute_coverage([study.worst for study in studies], row_distances.max()) > 0.88


def test_max_mean_interval_corrects_for_selection_bias():
    rng = np.random.default_rng(0)
    trials = rng.gamma(4, 1 / 4, (300, 10, 50))
    assert (
        compute_coverage([intervals.estimate_max_mean(samples, 0.9) for samples in trials], 1)
        > 0.85
    )


@pytest.mark.parametrize("study", [sf.convergence, sf.stability])
def test_single_repeat_has_unbounded_interval(study):
    for estimate in study(LOCATION, METHOD, n=9, steps=5, repeats=1).summary().values():
        assert estimate.low <= 0 < estimate.value < estimate.high == np.inf


@pytest.mark.parametrize(
    ("study", "columns", "row_count"),
    [
        (sf.convergence, "seed step objective", 6),
        (sf.stability, "row seed distance", 18),
        (sf.estimator_error, "seed step level value jacobian", 6),
        (sf.generalization_gap, "seed step train test gap", 6),
        (sf.excess_risk, "seed total generalization optimization sampling", 2),
    ],
)
def test_frame_is_invariant_to_pickling_and_thread_count(study, columns, row_count):
    serial, parallel = (
        study(LOCATION, METHOD, n=9, steps=4, every=2, repeats=2, threads=threads)
        for threads in (1, 3)
    )
    frame = serial.to_frame()
    assert list(frame) == columns.split() and len(frame) == row_count
    assert frame.equals(pickle.loads(pickle.dumps(parallel)).to_frame())
    assert "95% intervals" in repr(serial)
    timed_out = study(LOCATION, METHOD, n=9, max_time=0)
    assert not timed_out.success and "max_time" in repr(timed_out) and timed_out.to_frame().empty


def test_sweep_matches_individual_studies():
    over = {"n": [8, 16], "beta": np.array([0.1, 0.9]), "size": [1, 2, 3]}
    result = sf.sweep(
        sf.generalization_gap,
        LOCATION,
        lambda size: sf.STORM(0.1, 0.5, size),
        over=over,
        steps=lambda n, size: n + size,
        repeats=3,
    )
    expected = sf.generalization_gap(LOCATION, sf.STORM(0.1, 0.1, 3), n=16, steps=19, repeats=3)
    assert result.estimate().value.shape == (2, 2, 3) and result.success
    assert result.estimate()[1, 0, 2].high == expected.gap.high
    assert result.estimate("train").value[1, 0, 2] == expected.train[:, -1].mean()
    record = result.to_frame().iloc[8]
    assert (record["n"], record["beta"], record["size"], record["gap"]) == (
        16,
        0.1,
        3,
        expected.gap.value,
    )


def test_sweep_continues_after_divergence():
    problem = LOCATION.sample(10, 0)
    result = sf.sweep(sf.convergence, problem, METHOD, over={"step": [50, 0.1]}, steps=99)
    assert result.results[0] is None and "diverged" in result.messages[0] and not result.success
    assert_array_equal(np.isnan(result.estimate().value), [True, False])
    assert "step=50: diverged" in repr(result)


def test_sweep_over_methods_and_n_uses_nested_subsamples():
    problem, methods = LOCATION.sample(400, 0), [sf.SGD(0.1, 64), sf.STORM(0.1, 0.5, 64)]
    over = {"method": methods, "n": [20, 200]}
    fresh = sf.Dataset(z=LOCATION.sample_values(20, 1))
    result = sf.sweep(
        sf.stability, problem, over=over, dataset=problem.datasets[0], fresh=fresh, steps=100
    )
    small_mask, large_mask = (study.problem.datasets[0].weights > 0 for study in result.results[:2])
    assert (small_mask.sum(), large_mask.sum(), (small_mask & large_mask).sum()) == (20, 200, 20)
    small_n_distances, large_n_distances = result.estimate().value.T
    assert_allclose(small_n_distances / large_n_distances, 10, rtol=0.4)


@pytest.mark.parametrize(
    ("run_study", "message"),
    [
        (lambda p: sf.convergence(LOCATION, METHOD), "requires n"),
        (lambda p: sf.convergence(p.datasets[0], METHOD), "source must be a Problem"),
        (lambda p: sf.convergence(p, None), "method must be"),
        (lambda p: sf.convergence(p, METHOD, every=1, steps=10**12), "would record"),
        (lambda p: sf.excess_risk(p, METHOD), "optimal_risk"),
        (lambda p: sf.generalization_gap(p, METHOD, test=1), "between 0 and 1"),
        (lambda p: sf.generalization_gap(p, METHOD, test=[1.0]), "must be a Dataset"),
        (lambda p: sf.generalization_gap(LOCATION, METHOD, n=5, test=0.5), "test must be None"),
        (lambda p: sf.generalization_gap(LOCATION.template, METHOD), "too few rows"),
        (lambda p: sf.sweep(sf.minimize, p, METHOD, over={"seed": [1]}), "study must be one of"),
        (lambda p: sf.sweep(sf.stability, p, METHOD, over={"K": [1]}), "lambda K"),
        (lambda p: sf.sweep(sf.stability, p, METHOD, over={"step": 1}), "list of values"),
        (lambda p: sf.sweep(sf.stability, p, METHOD, over={"seed": range(10**9)}), "100,000"),
        (lambda p: sf.sweep(sf.stability, p, METHOD, over={"n": [11]}), "from 1 to 10"),
    ],
)
def test_invalid_arguments_are_rejected(run_study, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_study(LOCATION.sample(10, 0))


def test_error_message_shows_problem_header_and_marks_truncation():
    problem = sf.problems.mean_variance(sf.datasets.returns(50, 3))
    with pytest.raises(TypeError, match=r"not Problem with 2 levels and 3 [\w ]+; for a Problem"):
        sf.excess_risk(problem, sf.SVMR(0.1, 0.1, 4), steps=2)
    with pytest.raises(TypeError, match=r"not \[Problem with 2 levels [^\n]* \.\.\.$"):
        sf.minimize([problem])
