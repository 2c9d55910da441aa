"""Portfolio optimisation under several risk measures."""

from __future__ import annotations

from typing import Any

from .._modeling.dataset import Dataset
from .._modeling.domains import Domain, Simplex
from .._modeling.expression import Expression, Variable
from .._modeling.functions import maximum, mean, sqrt
from .._modeling.parameter import Coefficient, check_coefficient
from .._problem.problem import Problem
from .._utils.validation import check_fraction, check_non_negative
from ._terms import build_smoothed_cvar, build_tilted_mean, get_column_width

_LONG_ONLY = Simplex()


def mean_variance(
    returns: Any,
    *,
    risk_aversion: Coefficient = 1.0,
    domain: Domain | None = _LONG_ONLY,
    row_weights: Any = None,
) -> Problem:
    """The Markowitz portfolio, with two levels::

        risk_aversion · mean((r·w − μ)²) − μ,    μ = mean(r·w)

    `returns` has a row for each period and a column for each asset. By default the weights w are
    non-negative and sum to 1.
    """
    period_return, mu = _build_returns(returns, domain, row_weights)
    return Problem(
        check_coefficient(check_non_negative, "risk_aversion", risk_aversion)
        * mean((period_return - mu) ** 2)
        - mu
    )


def mean_deviation(
    returns: Any,
    *,
    risk_aversion: Coefficient = 1.0,
    domain: Domain | None = _LONG_ONLY,
    row_weights: Any = None,
) -> Problem:
    """The portfolio whose risk is the standard deviation, with three levels::

        risk_aversion · sqrt(mean((r·w − μ)²)) − μ,    μ = mean(r·w)

    The arguments are those of `mean_variance`.
    """
    period_return, mu = _build_returns(returns, domain, row_weights)
    risk = sqrt(mean((period_return - mu) ** 2))
    return Problem(
        check_coefficient(check_non_negative, "risk_aversion", risk_aversion) * risk - mu
    )


def mean_semideviation(
    returns: Any,
    *,
    risk_aversion: Coefficient = 1.0,
    domain: Domain | None = _LONG_ONLY,
    row_weights: Any = None,
) -> Problem:
    """The portfolio whose risk is the lower semideviation of its returns, with three levels::

        risk_aversion · sqrt(mean(max(μ − r·w, 0)²)) − μ,    μ = mean(r·w)

    The arguments are those of `mean_variance`.
    """
    period_return, mu = _build_returns(returns, domain, row_weights)
    risk = sqrt(mean(maximum(mu - period_return, 0) ** 2))
    return Problem(
        check_coefficient(check_non_negative, "risk_aversion", risk_aversion) * risk - mu
    )


def entropic_risk(
    returns: Any,
    *,
    risk_aversion: Coefficient = 1.0,
    domain: Domain | None = _LONG_ONLY,
    row_weights: Any = None,
) -> Problem:
    """The portfolio of an investor with exponential utility, with two levels::

        log(mean(exp(−γ r·w))) / γ

    γ is `risk_aversion`. At 0 it is the mean loss, with one level. The other arguments are those of
    `mean_variance`.
    """
    period_return, _ = _build_returns(returns, domain, row_weights)
    return Problem(
        build_tilted_mean(
            -period_return, check_coefficient(check_non_negative, "risk_aversion", risk_aversion)
        )
    )


def smoothed_cvar(
    returns: Any,
    *,
    confidence: Coefficient = 0.95,
    smoothing: Coefficient | None = None,
    domain: Domain | None = _LONG_ONLY,
    row_weights: Any = None,
) -> Problem:
    """The portfolio that minimises the conditional value at risk, with one level::

        t + mean(max(−r·w − t, 0)) / (1 − confidence)

    This is Rockafellar and Uryasev's form, whose scalar t, named "threshold", is the value at risk
    at the optimum. It is exact unless `smoothing` is given: a number s in the unit of the returns,
    which replaces max(e, 0) by s · softplus(e / s). The other arguments are those of
    `mean_variance`.
    """
    confidence = check_coefficient(check_fraction, "confidence", confidence, "(0, 1)")
    loss = -_build_returns(returns, domain, row_weights)[0]
    if smoothing is not None:
        return Problem(build_smoothed_cvar(loss, confidence, smoothing))
    t = Variable(name="threshold")
    return Problem(t + mean(maximum(loss - t, 0)) / (1 - confidence))


def _build_returns(
    returns: Any, domain: Domain | None, row_weights: Any
) -> tuple[Expression, Expression]:
    """Return the per-period portfolio return r·w, and its mean."""
    data = Dataset(returns=returns, row_weights=row_weights)
    period_return = data["returns"] @ Variable(
        get_column_width(data, "returns"), domain, name="weights"
    )
    return period_return, mean(period_return)
