"""Portfolio optimisation on a matrix of returns."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from .. import problems
from .._data.columns import validate_column
from .._data.labels import align_array, read_labeled_array, squeeze_frame
from .._methods.settings import MAX_STEP_COUNT
from .._modeling.dataset import Dataset
from .._modeling.domains import Simplex
from .._modeling.expression import Variable
from .._modeling.functions import mean
from .._modeling.tail_risks import cvar, evar
from .._problem.problem import Problem
from .._utils.types import Floats
from .._utils.validation import check_integer, check_non_negative
from ._base import Estimator, merge_duplicate_rows, validate_sample_weight
from ._returns import MIN_SIGNIFICANT_ROW_COUNT, check_returns

_PROBLEM_BUILDERS: dict[str, Any] = {
    "variance": problems.mean_variance,
    "deviation": problems.mean_deviation,
    "semideviation": problems.mean_semideviation,
    "entropic": problems.entropic_risk,
}
_TAIL_RISKS = {"cvar": cvar, "evar": evar}
_DEFAULT_CONFIDENCE = 0.95
# A standard deviation below this fraction of the largest asset return is rounding or solver error.
_RISKLESS_TOLERANCE = 1e-9


class PortfolioOptimizer(Estimator):
    """A portfolio that optimises the trade-off between return and risk. Its weights sum to 1.

    `X` holds returns, with a row for each period and a column for each asset.

    Parameters
    ----------
    risk
        "variance", "deviation", "semideviation" or "entropic", whose formulas are in
        `storm_fast.problems`, or "cvar" or "evar", which minimise
        ``risk_aversion * risk(-returns) - mean(returns)``.
    risk_aversion
        The coefficient of the risk term. None means 1, except that "cvar" then minimises the CVaR
        alone.
    confidence
        For "cvar" and "evar", the fraction of periods that lie outside the tail.
    min_weight, max_weight
        Bounds on the weights: a scalar, one value per asset, or None for no bound. A series or a
        dict is aligned with the columns of `X`. A negative `min_weight` allows short positions.
    window
        The number of most recent rows that are stored for `partial_fit`.
    tol, max_iter, warm_start, random_state, threads, device
        As for `RobustClassifier`.

    Attributes
    ----------
    weights_
        The weight of each asset, in the order of the columns and of `feature_names_in_`.
    objective_, n_iter_
        The objective value on the fitted data, and the number of iterations.
    """

    def __init__(
        self,
        risk: str = "semideviation",
        *,
        risk_aversion: float | None = None,
        confidence: float = _DEFAULT_CONFIDENCE,
        min_weight: Any = 0.0,
        max_weight: Any = None,
        window: int = 50_000,
        tol: float = 1e-6,
        max_iter: int | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
        threads: int | None = None,
        device: str | None = None,
    ) -> None:
        self.risk = risk
        self.risk_aversion = risk_aversion
        self.confidence = confidence
        self.min_weight = min_weight
        self.max_weight = max_weight
        self.window = window
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.threads = threads
        self.device = device

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_kept" in state:  # Version 0.1.0, in which "cvar" did not use `risk_aversion`.
            self._window_arrays = self.__dict__.pop("_kept")
            if self.risk == "cvar":
                self.risk_aversion = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to all rows of `X`. `y` is ignored."""
        with self._restore_on_error():
            self._fit(self._validate_returns(X, sample_weight, reset=True), self.warm_start)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Append the rows of `X`, and refit to the most recent `window` rows."""
        is_first_call = not hasattr(self, "weights_")
        with self._restore_on_error():
            arrays = self._validate_returns(X, sample_weight, reset=is_first_call)
            if not is_first_call:
                self._check_later_returns(arrays[0])
                arrays = [
                    np.concatenate(pair) for pair in zip(self._window_arrays, arrays, strict=True)
                ]
            self._fit(self._truncate_to_window(arrays), warm_start=True)
        return self

    def predict(self, X: Any) -> Floats:
        """Return the portfolio's return in each period."""
        return np.asarray(self._prepare_predict_input(X) @ self.weights_)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the Sharpe ratio per period: the mean return divided by its standard deviation.

        It is 0 for a portfolio whose return is constant, such as one that holds only cash.
        """
        returns = self._prepare_predict_input(X)
        self._check_later_returns(returns)
        portfolio_returns = returns @ self.weights_
        weights = validate_sample_weight(sample_weight, len(returns))
        mean_return = float(np.average(portfolio_returns, weights=weights))
        deviation = math.sqrt(np.average((portfolio_returns - mean_return) ** 2, weights=weights))
        is_riskless = deviation <= _RISKLESS_TOLERANCE * np.abs(returns).max()
        return 0.0 if is_riskless else mean_return / deviation

    def _validate_returns(self, X: Any, sample_weight: Any, reset: bool) -> list[Any]:
        """Validate the input, and return the arrays of returns and row weights."""
        returns = validate_column("X", self._prepare_fit_input(X, reset))
        weights = validate_sample_weight(sample_weight, returns.rows)
        return [returns.values, np.ones(returns.rows) if weights is None else weights]

    def _check_later_returns(self, returns: Any) -> None:
        if len(returns) >= MIN_SIGNIFICANT_ROW_COUNT:
            check_returns(returns, self._column_labels)

    def _truncate_to_window(self, arrays: list[Any]) -> list[Any]:
        return [
            array[-check_integer("window", self.window, 1, MAX_STEP_COUNT) :] for array in arrays
        ]

    def _fit(self, arrays: list[Any], warm_start: bool) -> None:
        self._window_arrays = [array.copy() for array in self._truncate_to_window(arrays)]
        returns, weights = arrays
        check_returns(returns, self._column_labels)
        problem = self._build_problem(returns, None if (weights == 1).all() else weights)
        can_warm_start = warm_start and len(getattr(self, "weights_", ())) == problem.size
        result = self._solve(problem, self.weights_ if can_warm_start else None)
        self._check_result(result, len(returns))
        self.weights_: Floats = result["weights"].copy()
        self.n_iter_, self.objective_ = result.steps, result.fun

    def _build_problem(self, returns: Any, row_weights: Any) -> Problem:
        risk_names = [*_PROBLEM_BUILDERS, *_TAIL_RISKS]
        if self.risk not in risk_names:
            raise ValueError(f"risk must be one of {risk_names}, not {self.risk!r}")
        returns, _, row_weights = merge_duplicate_rows(returns, np.zeros(len(returns)), row_weights)
        domain = self._build_domain()
        risk_aversion = 1.0 if self.risk_aversion is None else self.risk_aversion
        if self.risk in _PROBLEM_BUILDERS:
            if self.confidence != _DEFAULT_CONFIDENCE:
                self._warn(
                    f"ignores confidence={self.confidence} under risk={self.risk!r}; it applies "
                    f"only to {list(_TAIL_RISKS)}"
                )
            problem: Problem = _PROBLEM_BUILDERS[self.risk](
                returns, risk_aversion=risk_aversion, domain=domain, row_weights=row_weights
            )
            return problem
        data = Dataset(returns=returns, row_weights=row_weights)
        period_return = data["returns"] @ Variable(returns.shape[1], domain, name="weights")
        risk = _TAIL_RISKS[self.risk](-period_return, self.confidence)
        if self.risk == "cvar" and self.risk_aversion is None:
            return Problem(risk)
        risk_aversion = check_non_negative("risk_aversion", risk_aversion)
        return Problem(risk_aversion * risk - mean(period_return))

    def _build_domain(self) -> Simplex:
        """Return the simplex, with `min_weight` and `max_weight` in the order of the columns."""
        bounds = [
            squeeze_frame(read_labeled_array(name, getattr(self, name)))
            for name in ("min_weight", "max_weight")
        ]
        labels = self._column_labels
        if labels is None or labels.kind == "default":
            # The bounds must still agree with each other.
            labels = next((bound.axes[-1] for bound in bounds if any(bound.axes)), None)
        lower, upper = (align_array(bound, [labels]) for bound in bounds)
        try:
            domain = Simplex(1.0, lower, upper)
            domain.resolve((self.n_features_in_,))
        except ValueError as error:
            raise ValueError(
                f"invalid min_weight or max_weight for n_features={self.n_features_in_}: {error}"
            ) from None
        return domain
