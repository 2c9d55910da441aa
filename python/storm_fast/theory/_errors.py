"""The sums of estimator errors in the stability bounds: measured, or from the paper's lemmas."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from .._methods.named import STORM, SVMR
from .._utils.formatting import format_value
from .._utils.types import Floats
from ._constants import Constants, get_common_lipschitz, get_per_level
from ._log_space import log, logsumexp
from ._schedules import compute_log_amplification

if TYPE_CHECKING:
    from .._studies import EstimatorError

# This many steps are summed exactly. After them, the error is treated as constant on intervals that
# grow geometrically by 0.2%.
_EXACT_STEP_COUNT = 2048
_INTERVAL_GROWTH = 1.002


def compute_log_error_sums(
    method_type: type,
    method: Any,
    level_count: int,
    steps: int,
    decay_rate: float,
    constants: Constants,
    errors: EstimatorError | None,
) -> tuple[Floats, Floats]:
    """Per level, ``log Σ_t (1 - decay_rate)^(T-1-t) error_t`` for the values and the Jacobians."""
    edges = _compute_interval_edges(steps)
    starts, lengths, remaining_steps = edges[:-1], np.diff(edges), steps - edges[1:]
    if errors is not None:
        values, jacobians = _interpolate_measured_errors(errors, level_count, steps, starts)
    elif method_type is SVMR:
        values, jacobians = _bound_svmr_errors(method, level_count, constants, starts)
    else:
        values, jacobians = _bound_first_level_errors(
            method_type, method, level_count, constants, starts
        )
    log_weights = log(lengths)
    if decay_rate:
        decayed_fraction = -np.expm1(_compute_log_decay(decay_rate, lengths))
        log_weights = log(decayed_fraction / decay_rate) + _compute_log_decay(
            decay_rate, remaining_steps
        )

    def sum_curves(curves: list[Floats]) -> Floats:
        return np.broadcast_to([logsumexp(curve + log_weights) for curve in curves], level_count)

    return sum_curves(values), sum_curves(jacobians)


def _compute_interval_edges(steps: int) -> Floats:
    """Return the first step of each summation interval, and the end of the last interval."""
    interval_count = math.ceil(math.log(max(steps / _EXACT_STEP_COUNT, 1), _INTERVAL_GROWTH))
    geometric_edges = np.floor(
        _EXACT_STEP_COUNT * _INTERVAL_GROWTH ** np.arange(interval_count + 1)
    )
    return np.unique(np.minimum([*range(_EXACT_STEP_COUNT), *geometric_edges, steps], float(steps)))


def _compute_log_decay(rate: float, steps: Floats) -> Floats:
    """Return the logarithm of ``(1 - rate) ** steps``."""
    return steps * math.log1p(-rate) if rate < 1 else np.where(steps > 0, -np.inf, 0.0)


# The logarithms of the root-mean-square errors of the values and of the Jacobians at steps `t`: one
# curve per level, or one curve for all levels.
type _ErrorCurves = tuple[list[Floats], list[Floats]]


def _interpolate_measured_errors(
    errors: EstimatorError, level_count: int, steps: int, t: Floats
) -> _ErrorCurves:
    if not hasattr(errors, "jacobian"):
        raise TypeError(f"errors must be the result of estimator_error, not {format_value(errors)}")
    recorded_steps = errors.steps
    measured_level_count = np.shape(errors.jacobian.value)[1]
    if measured_level_count != level_count:
        raise ValueError(
            f"errors has {measured_level_count} levels, but the problem has {level_count}"
        )
    if recorded_steps[0] > 0 or recorded_steps[-1] < steps - 1:
        raise ValueError(
            f"errors covers steps {recorded_steps[0]} to {recorded_steps[-1]}, but the bound "
            f"requires steps 0 to {steps - 1}"
        )

    def interpolate_curves(table: Any) -> list[Floats]:
        # NaN marks a quantity that the method does not track, which appears in no bound.
        return [log(np.interp(t, recorded_steps, column)) for column in np.nan_to_num(table).T]

    return interpolate_curves(errors.value.value), interpolate_curves(errors.jacobian.value)


def _bound_first_level_errors(
    method_type: type, method: Any, level_count: int, constants: Constants, t: Floats
) -> _ErrorCurves:
    """Lemmas 6, 12 and 13: ``(1 - β)^t σ² / init_batch + 2 β σ² + 2 (drift η)² / β``."""
    beta = _check_positive_beta(method)
    lipschitz = log(get_per_level(constants, "lipschitz", level_count))
    drift = lipschitz.sum() + (
        log(constants.smoothness or 0) if method_type is STORM else lipschitz[0]
    )
    drift_term = log(2) + 2 * (drift + log(method.step)) - log(beta)
    noise_factor = np.logaddexp(
        _compute_log_decay(beta, t) - log(method.start_batch), log(2 * beta)
    )

    def compute_curve(name: str) -> list[Floats]:
        noise = 2 * log(get_per_level(constants, name, level_count)[0])
        return [np.logaddexp(noise + noise_factor, drift_term) / 2]

    return [log(0 * t)] if method_type is STORM else compute_curve("value_noise"), compute_curve(
        "jacobian_noise"
    )


def _bound_svmr_errors(
    method: Any, level_count: int, constants: Constants, t: Floats
) -> _ErrorCurves:
    """Lemmas 19 and 20. They bound the sum of all levels' squared errors, and so each one."""
    beta = _check_positive_beta(method)
    lipschitz = get_common_lipschitz(constants, level_count)
    growth = compute_log_amplification(level_count, lipschitz)
    values, jacobians = (
        2 * log(get_per_level(constants, name, level_count))
        for name in ("value_noise", "jacobian_noise")
    )
    initial_term = _compute_log_decay(beta / 2, t) - log(method.start_batch)
    noise = log(4 * beta * level_count)
    # A squared step is at most η² L^(2K), where the lemmas print L^K.
    drift_term = growth + 2 * (log(method.step) + level_count * log(lipschitz)) - log(beta)
    value, jacobian = values.max(), jacobians.max()
    value_floor = [noise + value, noise + value + growth, log(2) + drift_term]
    jacobian_floor = [noise + value, noise + jacobian, noise + log(2) + value + growth]
    jacobian_floor.append(log(4) + drift_term)
    return (
        [np.logaddexp(initial_term + logsumexp(values), logsumexp(value_floor)) / 2],
        [
            np.logaddexp(initial_term + logsumexp([values, jacobians]), logsumexp(jacobian_floor))
            / 2
        ],
    )


def _check_positive_beta(method: Any) -> float:
    if method.beta == 0:
        raise ValueError("the paper's lemmas give no bound at beta = 0; pass errors=")
    return float(method.beta)
