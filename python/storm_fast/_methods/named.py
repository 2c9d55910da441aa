"""The named methods: immutable settings, validated on construction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._utils.formatting import format_value
from .._utils.validation import check_finite, check_positive
from ..schedules import Adaptive, PowerDecay

MAX_BATCH_SIZE = 2**27

# The accepted types of a setting. It is stored as a number, a tuple or a schedule object.
type Schedule = float | Sequence[float] | NDArray[Any] | PowerDecay | Adaptive


class _ValueRange(NamedTuple):
    """The values that a setting may take. `contains` accepts a number or an array."""

    description: str
    contains: Callable[[Any], Any]
    number_type: type[int] | type[float]


_STEP_RANGE = _ValueRange("positive and finite", lambda v: (v > 0) & (v < math.inf), float)
_BETA_RANGE = _ValueRange("between 0 and 1", lambda v: (v >= 0) & (v <= 1), float)
_BATCH_RANGE = _ValueRange(
    f"an integer from 1 to {MAX_BATCH_SIZE} (2**27)",
    lambda v: (v >= 1) & (v <= MAX_BATCH_SIZE) & (v == np.floor(v)),
    int,
)
_PERIOD_RANGE = _ValueRange(
    "an integer from 1 to 2**53", lambda v: (v >= 1) & (v <= 2**53) & (v == np.floor(v)), int
)


@dataclass(frozen=True)
class Method:
    """The settings that the named methods share.

    Parameters
    ----------
    step
        The step size η: a positive number or a schedule.
    beta
        The fraction β of an estimator that each new batch replaces, from 0 to 1: a number or
        a schedule. With 1 the estimators are plain batch means.
    batch
        Rows drawn for each step, with replacement, from each dataset at each level: an integer
        or a schedule.
    init_batch
        Rows that initialise the estimators. By default, as many as the first step draws, or all
        rows if that could miss a group of a tracked mean.
    radius
        If given, each tracked Jacobian is scaled down to at most this Frobenius norm. Active
        clipping shifts the point to which the run converges.

    Notes
    -----
    A schedule is a sequence of numbers or an object from `storm_fast.schedules`. Its element t,
    counted from 0, is used for step t + 1.
    """

    step: Schedule
    beta: Schedule
    batch: Schedule
    init_batch: int | None = None
    radius: float | None = None

    name: ClassVar[str]
    # The number of levels that a problem must have, or None for any.
    levels: ClassVar[int | None]
    _supports_adaptive: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not hasattr(self, "name"):
            raise TypeError("Method is only a base class; use a subclass, such as SVMR")
        for name, value_range in (
            ("step", _STEP_RANGE),
            ("beta", _BETA_RANGE),
            ("batch", _BATCH_RANGE),
        ):
            object.__setattr__(
                self, name, _validate_schedule(name, getattr(self, name), value_range)
            )
        if self.init_batch is not None:
            object.__setattr__(
                self, "init_batch", _validate_number("init_batch", self.init_batch, _BATCH_RANGE)
            )
        if self.radius is not None:
            object.__setattr__(self, "radius", check_positive("radius", self.radius))
        self._check_adaptive()

    @property
    def start_batch(self) -> int:
        """Rows that initialise the estimators: `init_batch`, or else the first step's batch."""
        if self.init_batch is not None:
            return self.init_batch
        if isinstance(self.batch, PowerDecay):
            return math.ceil(self.batch.initial)
        batch: Any = self.batch
        return int(batch[0] if isinstance(batch, tuple) else batch)

    def check(self, levels: int, description: str) -> None:
        """Raise ValueError unless the method supports `levels` levels. `description` is quoted."""
        if self.levels is not None and levels != self.levels:
            raise ValueError(
                f"{type(self).__name__} needs a problem with {self.levels} "
                f"level{'s' if self.levels > 1 else ''}, but this one has {levels}:\n"
                f"{description}\nUse SVMR, which takes any number of levels."
            )

    def _check_adaptive(self) -> None:
        if isinstance(self.batch, Adaptive):
            raise ValueError("batch cannot be Adaptive, which sets only step and beta")
        is_adaptive = isinstance(self.step, Adaptive) or isinstance(self.beta, Adaptive)
        if is_adaptive and not self._supports_adaptive:
            raise ValueError(f"Adaptive is a schedule for STORM only, not {type(self).__name__}")
        if isinstance(self.beta, Adaptive) and self.beta != self.step:
            raise ValueError("an Adaptive beta follows the step, so pass the same Adaptive as step")


@dataclass(frozen=True)
class STORM(Method):
    """Stochastic recursive momentum, for a problem with one level.

    Each step moves against the estimate v of the gradient, and then corrects v with the gradient g
    of one new batch at both the new and the old point::

        x' = P(x - step * v)
        v' = g(x') + (1 - beta) * (v - g(x))

    P projects onto the variables' domains. `step` and `beta` may be `schedules.Adaptive`.

    Parameters
    ----------
    step, beta, batch
        The step size, the fraction of v that a new batch replaces (0 to 1), and the batch size.
        Each is a number, a sequence or a schedule from `storm_fast.schedules`.
    init_batch
        Rows that initialise v. By default, as many as the first step draws.
    radius
        If given, v is scaled down to at most this norm.
    """

    name = "storm"
    levels = 1
    _supports_adaptive = True


@dataclass(frozen=True)
class COVER(Method):
    """Recursive momentum for a problem with two levels, ``f(g(x))``.

    The inner level's value u and Jacobian v are tracked as in `SVMR`. The outer gradient is that of
    the current batch, with no estimator and no radius::

        x' = P(x - step * grad_f(u) @ v)

    Parameters
    ----------
    step, beta, batch
        The step size, the fraction of u and v that a new batch replaces (0 to 1), and the batch
        size at each level. Each is a number, a sequence or a `schedules.PowerDecay`.
    init_batch
        Rows that initialise the estimators. The default is as for `SVMR`.
    radius
        If given, v is scaled down to at most this Frobenius norm.
    """

    name = "cover"
    levels = 2


@dataclass(frozen=True)
class SVMR(Method):
    """Recursive momentum at every level, for a problem with any number of levels.

    Level k stores estimates u[k] of its value f and v[k] of its Jacobian J. With u[0] = x, and one
    new batch for each level that is evaluated at both its new and its old input::

        x'    = P(x - step * v[K] @ ... @ v[1])
        u'[k] = f(u'[k-1]) + (1 - beta) * (u[k] - f(u[k-1]))
        v'[k] = J(u'[k-1]) + (1 - beta) * (v[k] - J(u[k-1]))

    Value and Jacobian share a batch, so on a nested objective a constant `beta` leaves a bias of
    order ``beta / batch``.

    Parameters
    ----------
    step, beta, batch
        The step size, the fraction of u and v that a new batch replaces (0 to 1), and the batch
        size at each level. Each is a number, a sequence or a `schedules.PowerDecay`.
    init_batch
        Rows that initialise the estimators. By default, as many as the first step draws, or all
        rows if that could miss a group of a tracked mean.
    radius
        If given, each v[k] is scaled down to at most this Frobenius norm.
    """

    name = "svmr"
    levels = None


@dataclass(frozen=True)
class SARAHC(Method):
    """SARAH-Compositional (Hu et al., 2019), for a problem with two levels, ``f(g(x))``.

    Every `period` steps it refreshes the inner value u, the inner Jacobian v and the gradient F.
    In between, each is corrected on one batch at the new and the old point::

        x' = P(x - step * F)
        u' = u + g(x') - g(x)
        v' = v + J(x') - J(x)
        F' = F + grad_f(u') @ v' - grad_f(u) @ v

    A result's `oracle_calls` counts its work as the paper does.

    Parameters
    ----------
    step, batch
        The step size, and the rows drawn at each level for a step that does not refresh. Each is a
        number, a sequence or a `schedules.PowerDecay`.
    period
        Steps from one refresh to the next.
    refresh
        By default a refresh reads all rows, which is the finite-sum method. For the online one,
        pass the sample sizes for u, v and the outer gradient: three integers, or one for all three.
    """

    beta: Schedule = field(default=0.0, init=False, repr=False)
    init_batch: int | None = field(default=None, init=False, repr=False)
    radius: float | None = field(default=None, init=False, repr=False)
    period: int
    refresh: int | Sequence[int] | None = None

    name = "sarahc"
    levels = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "period", _validate_number("period", self.period, _PERIOD_RANGE))
        if self.refresh is not None:
            source = _validate_schedule("refresh", self.refresh, _BATCH_RANGE)
            sizes = (source,) * 3 if isinstance(source, int) else source
            if not isinstance(sizes, tuple) or len(sizes) != 3:
                raise ValueError(
                    f"refresh must be one batch size or three, not {format_value(source)}"
                )
            object.__setattr__(self, "refresh", sizes)


@dataclass(frozen=True)
class SGD(Method):
    """Stochastic gradient descent, as a baseline: `SVMR` with ``beta = 1``.

    Each level's value and Jacobian are those of the current batch. With more than one level the
    gradient is biased, so the run does not converge to the optimum for any step size.

    Parameters
    ----------
    step, batch, init_batch, radius
        As for `SVMR`.
    """

    beta: Schedule = field(default=1.0, init=False, repr=False)

    name = "sgd"
    levels = None


@dataclass(frozen=True)
class SCGD(Method):
    """Stochastic compositional gradient descent (Wang, Fang and Liu, 2017), as a baseline.

    Each level's value is a moving average, which lags behind x, and its Jacobian is the batch's::

        u'[k] = (1 - beta) * u[k] + beta * f(u'[k-1])

    Parameters
    ----------
    step, beta, batch, init_batch, radius
        As for `SVMR`. The step should be small relative to `beta`.
    """

    name = "scgd"
    levels = None


@dataclass(frozen=True)
class SCSC(Method):
    """The stochastically corrected method (Chen, Sun and Yin, 2021), as a baseline.

    Each level's value is tracked as in `SVMR`, and its Jacobian is the batch's.

    Parameters
    ----------
    step, beta, batch, init_batch, radius
        As for `SVMR`.
    """

    name = "scsc"
    levels = None


@dataclass(frozen=True)
class NASA(Method):
    """Nested averaged stochastic approximation (Ghadimi, Ruszczyński and Wang, 2020), a baseline.

    The values u and the gradient z are moving averages, the Jacobians J are the batch's, and x
    moves part of the way to the projected point, so about ``beta * step`` times the gradient::

        x'    = (1 - beta) * x + beta * P(x - step * z)
        u'[k] = (1 - beta) * u[k] + beta * f(u'[k-1])
        z'    = (1 - beta) * z + beta * J[K] @ ... @ J[1]

    Parameters
    ----------
    step, beta, batch, init_batch, radius
        As for `SVMR`.
    """

    name = "nasa"
    levels = None


def _validate_schedule(name: str, value: Any, value_range: _ValueRange) -> Schedule:
    if isinstance(value, Adaptive):
        return value
    if isinstance(value, PowerDecay):
        if value_range is _BATCH_RANGE:
            _validate_number(f"the first {name}", math.ceil(value.initial), value_range)
        elif value.power < 0:
            raise ValueError(f"{name} would grow without limit; its PowerDecay needs power >= 0")
        else:
            _validate_number(f"the first {name}", value.initial, value_range)
        return value
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    if is_sequence or (not hasattr(value, "tocsr") and np.ndim(value) > 0):
        return _validate_sequence(name, value, value_range)
    return _validate_number(name, value, value_range)


def _validate_number(name: str, value: object, value_range: _ValueRange) -> float:
    number = check_finite(name, value)
    if not value_range.contains(number):
        raise ValueError(f"{name} must be {value_range.description}, not {value}")
    return value_range.number_type(number)


def _validate_sequence(name: str, source: Any, value_range: _ValueRange) -> tuple[float, ...]:
    elements = source.tolist() if isinstance(source, np.ndarray) else list(source)
    if not elements:
        raise ValueError(f"{name} is an empty sequence")
    # Homogeneous sequences are validated in NumPy. The fallback names the invalid element.
    if set(map(type, elements)) in ({float}, {int}):
        values = np.array(elements)
        if values.dtype != object and value_range.contains(values).all():
            return tuple(values.astype(value_range.number_type).tolist())
    return tuple(
        _validate_number(f"{name}[{t}]", element, value_range) for t, element in enumerate(elements)
    )
