import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.base import clone
from storm_fast.estimators import PortfolioOptimizer

from tests.estimators.cases import RETURNS, WEIGHTS
from tests.support.tail_risks import compute_cvar, compute_evar, solve_min_cvar, solve_min_evar

ASSETS = list("abcd")


@pytest.mark.parametrize(
    ("risk", "build_problem"),
    [
        ("variance", sf.problems.mean_variance),
        ("deviation", sf.problems.mean_deviation),
        ("semideviation", sf.problems.mean_semideviation),
        ("entropic", sf.problems.entropic_risk),
    ],
)
def test_portfolio_weights_match_scipy(risk, build_problem):
    model = PortfolioOptimizer(risk, risk_aversion=5, min_weight=0.05, max_weight=0.4, tol=1e-10)
    model.fit(RETURNS, sample_weight=WEIGHTS[:500])
    problem = build_problem(RETURNS.repeat(WEIGHTS[:500], axis=0), risk_aversion=5)
    reference_solution = optimize.minimize(
        lambda w: 1e3 * problem.value(w),
        np.full(4, 0.25),
        bounds=[(0.05, 0.4)] * 4,
        constraints=optimize.LinearConstraint(np.ones(4), 1, 1),
        tol=1e-12,
    )
    assert_allclose(model.weights_, reference_solution.x, atol=1e-3)
    portfolio_returns = RETURNS @ model.weights_
    assert model.score(RETURNS) == pytest.approx(portfolio_returns.mean() / portfolio_returns.std())


@pytest.mark.parametrize("risk", ["deviation", "cvar"])
def test_portfolio_partial_fit_matches_fit_on_window(risk):
    model = PortfolioOptimizer(risk, window=300, tol=1e-12).fit(RETURNS[:50])
    for chunk in np.split(RETURNS[50:], [1, 2, 200]):
        model.partial_fit(chunk)
    assert_allclose(model.weights_, clone(model).fit(RETURNS[-300:]).weights_, atol=1e-4)


def generate_stocks_and_bonds():
    rng = np.random.default_rng(0)
    volatilities = np.repeat([0.02, 0.02 / 30], [20, 3])
    return volatilities * (0.05 + rng.standard_t(5, (500, 23)) + rng.normal(size=(500, 1)) / 2)


@pytest.mark.parametrize("risk_aversion", [None, 0.02, 1])
def test_cvar_portfolio_matches_linear_program(risk_aversion):
    returns = generate_stocks_and_bonds()
    model = PortfolioOptimizer("cvar", risk_aversion=risk_aversion).fit(returns)
    # CVaR is translation equivariant, so the mean term is a shift of each asset's returns.
    shifted = returns if risk_aversion is None else risk_aversion * returns + returns.mean(axis=0)
    expected = compute_cvar(-shifted @ solve_min_cvar(shifted, 0.95), 0.95)
    assert model.objective_ == pytest.approx(expected, rel=2e-6)
    assert model.objective_ == pytest.approx(compute_cvar(-shifted @ model.weights_, 0.95))


def test_evar_portfolio_matches_scipy():
    model = PortfolioOptimizer("evar", risk_aversion=0.5, confidence=0.9).fit(RETURNS)
    shifted = 0.5 * RETURNS + RETURNS.mean(axis=0)
    expected = compute_evar(-shifted @ solve_min_evar(shifted, 0.9), 0.9)
    assert model.objective_ == pytest.approx(expected, rel=2e-6)
    assert model.objective_ == pytest.approx(compute_evar(-shifted @ model.weights_, 0.9))


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("bound_type", [pd.Series, dict])
def test_bounds_are_aligned_by_label(frame_type, bound_type):
    frame = frame_type(dict(zip(ASSETS, RETURNS.T, strict=True)))
    bounds = {"min_weight": np.array([0, 0.3, 0, 0.05]), "max_weight": np.array([0.1, 1, 0.2, 1])}
    expected = PortfolioOptimizer(**bounds).fit(RETURNS).weights_
    rng = np.random.default_rng(0)
    for _ in range(3):
        labeled = {
            name: bound_type({ASSETS[index]: values[index] for index in rng.permutation(4)})
            for name, values in bounds.items()
        }
        assert_allclose(PortfolioOptimizer(**labeled).fit(frame).weights_, expected)
    with pytest.raises(ValueError, match="missing label 'd'"):
        PortfolioOptimizer(max_weight=bound_type(dict.fromkeys("abc", 1))).fit(frame)


def test_bounds_are_aligned_with_each_other_for_unlabeled_returns():
    lower = pd.Series([0.4, 0, 0, 0], ASSETS)
    model = PortfolioOptimizer(min_weight=lower, max_weight=lower[::-1] + 0.2).fit(RETURNS)
    assert 0.4 <= model.weights_[0] <= 0.6 + 1e-12
    assert model.weights_[1:].max() <= 0.2


@pytest.mark.parametrize("rate", [0, 1e-4, 0.03])
@pytest.mark.parametrize("risk", ["deviation", "semideviation", "cvar", "evar"])
def test_all_cash_portfolio_scores_zero(risk, rate):
    returns = np.column_stack([RETURNS - RETURNS.mean(axis=0), np.full(500, rate)])
    model = PortfolioOptimizer(risk).fit(returns)
    assert model.weights_[-1] == pytest.approx(1)
    assert model.score(returns) == 0


DATES = pd.date_range("2020-01-01", periods=500)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (DATES.strftime("%Y%m%d").astype(int), "yyyymmdd"),
        (np.random.default_rng(0).permutation(DATES.strftime("%Y%m%d").astype(int)), "yyyymmdd"),
        (DATES.astype(int), "dates"),
        (DATES.year, "dates"),
        (np.arange(500), "row numbers"),
        (np.cumprod(1 + RETURNS[:, 0]), "prices"),
    ],
)
def test_column_that_is_not_returns_is_refused(method, column, message):
    frame = pd.DataFrame(RETURNS, columns=ASSETS).assign(other=column)
    with pytest.raises(ValueError, match=f"'other' of X holds .*{message}"):
        getattr(PortfolioOptimizer(), method)(frame)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("row_count", [3, 30, 500])
def test_prices_are_refused(row_count, is_shuffled):
    prices = np.cumprod(1 + RETURNS[:row_count], axis=0) * [1, 20, 300, 5]
    with pytest.raises(ValueError, match="holds prices"):
        PortfolioOptimizer().fit(
            np.random.default_rng(0).permutation(prices) if is_shuffled else prices
        )


@pytest.mark.parametrize("code", [-99.99, -999])
def test_missing_value_code_is_refused(code):
    returns = 100 * RETURNS
    returns[70, 2] = code
    with pytest.raises(ValueError, match=f"column 2 of X has {code} in row 70"):
        PortfolioOptimizer().fit(returns)


@pytest.mark.parametrize("method", ["partial_fit", "score"])
def test_prices_are_refused_after_a_fit_to_returns(method):
    with pytest.raises(ValueError, match="holds prices"):
        getattr(PortfolioOptimizer().fit(RETURNS), method)(50 * np.cumprod(1 + RETURNS, axis=0))


def test_few_positive_returns_in_percent_are_accepted():
    model = PortfolioOptimizer().partial_fit([[3.1, 0.9, 5.0], [3.3, 1.0, 8.0]])
    assert_allclose(model.weights_, [0, 0, 1], atol=1e-6)


def test_annual_gross_returns_are_accepted():
    returns = np.random.default_rng(0).normal([0.15, 0.08, 0.05], [0.2, 0.15, 1e-3], (90, 3))
    expected = PortfolioOptimizer().fit(returns).weights_
    assert_allclose(PortfolioOptimizer().fit(1 + returns).weights_, expected, atol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (100, 0), (1e4, 0), (1, 1)])
def test_riskless_rates_are_accepted_in_any_unit(scale, shift):
    returns = np.column_stack([RETURNS, np.linspace(0, 0.01, 500)])
    expected = PortfolioOptimizer().fit(returns).weights_
    assert_allclose(PortfolioOptimizer().fit(scale * returns + shift).weights_, expected, atol=1e-3)


def test_unbounded_portfolio_raises():
    with pytest.raises(ValueError, match="unbounded"):
        PortfolioOptimizer("variance", risk_aversion=0, min_weight=None).fit(RETURNS)
