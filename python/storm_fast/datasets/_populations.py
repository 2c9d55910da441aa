"""Distributions of training sets, whose risk and optimum are known exactly."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from .._compiler.levels import MAX_LEVEL_COUNT
from .._methods.settings import MAX_STEP_COUNT
from .._modeling import functions as f
from .._modeling.dataset import Dataset
from .._modeling.domains import Box
from .._modeling.expression import Expression, Variable
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .._utils.types import Floats
from .._utils.validation import check_integer, check_non_negative

_MAX_SEED = 2**128
_POWERS = np.arange(6)
# E[t ** (i + j)] for t uniform on [-1, 1].
_MOMENTS = (np.add.outer(_POWERS, _POWERS) % 2 == 0) / (np.add.outer(_POWERS, _POWERS) + 1)


class _CompositionalPopulation(ABC):
    """K - 1 levels that are the identity in expectation, then a loss. Each has one dataset."""

    def __init__(self, levels: int, x: Variable, optimum: Floats, optimal_risk: float) -> None:
        self.levels = check_integer("levels", levels, 1, MAX_LEVEL_COUNT)
        self.optimum, self.optimal_risk = optimum, optimal_risk
        optimum.flags.writeable = False
        *inner_datasets, loss_dataset = self._sample_datasets([1] * self.levels, 0)
        h: Expression = x
        for data in inner_datasets:
            h = f.mean(self._build_inner_level(data, h))
        self._template = Problem(f.mean(self._build_loss(loss_dataset, h)))

    def sample(self, n: int | Sequence[int], seed: int = 0) -> Problem:
        """Sample a training problem with `n` rows per level, or ``n[k]`` rows at level k + 1.

        Populations that differ only in `levels` share the rows of their last levels.
        """
        row_counts = [n] * self.levels if np.ndim(n) == 0 else np.asarray(n).tolist()
        if len(row_counts) != self.levels:
            raise ValueError(
                f"n must be a scalar or have length {self.levels}, not {len(row_counts)}"
            )
        datasets = self._sample_datasets(
            [check_integer("n", row_count, 1, MAX_STEP_COUNT) for row_count in row_counts],
            check_integer("seed", seed, 0, _MAX_SEED),
        )
        return self._template.with_data(dict(zip(self._template.datasets, datasets, strict=True)))

    def risk(self, x: Point) -> float:
        """Return F(x): the objective with every mean over rows replaced by its expectation."""
        return self.optimal_risk + self._compute_excess_risk(
            get_compiled(self._template).flatten_point(x) - self.optimum
        )

    def _sample_datasets(self, row_counts: list[int], seed: int) -> list[Dataset]:
        *inner_rngs, loss_rng = np.random.default_rng(seed).spawn(self.levels)[::-1]
        inner_datasets = [
            self._sample_inner_dataset(rng, n)
            for rng, n in zip(inner_rngs, row_counts, strict=False)
        ]
        return [*inner_datasets, self._sample_loss_dataset(loss_rng, row_counts[-1])]

    @abstractmethod
    def _sample_inner_dataset(self, rng: np.random.Generator, n: int) -> Dataset: ...

    @abstractmethod
    def _sample_loss_dataset(self, rng: np.random.Generator, n: int) -> Dataset: ...

    @abstractmethod
    def _build_inner_level(self, data: Dataset, h: Expression) -> Expression: ...

    @abstractmethod
    def _build_loss(self, data: Dataset, h: Expression) -> Expression: ...

    @abstractmethod
    def _compute_excess_risk(self, offset: Floats) -> float:
        """Return the excess risk at ``optimum + offset``."""


class Bowl(_CompositionalPopulation):
    """A convex or strongly convex population that meets the assumptions of the paper's theorems.

    x lies in the box [-1, 1]^d. Each of the first K - 1 levels is ``h ↦ mean(gain * h + shift)``,
    and the last is ``mean(sum(weight * r ** p / p + tilt * r))`` with ``r = h - optimum``. Gains
    and weights are uniform on [0.5, 1.5], and shifts and tilts on [-noise, noise]. So every row is
    smooth and bounded, every training objective is convex, and the risk is
    ``sum((x - optimum) ** p) / p``.

    Parameters
    ----------
    levels, d
        K, and the number of decision variables.
    strongly_convex
        If true, p = 2 and the risk has μ = 1. Otherwise p = 4, and the risk has no curvature at its
        optimum.
    noise
        The maximum absolute value of the shifts and tilts.

    Attributes
    ----------
    optimum, optimal_risk
        x*, whose elements alternate between 0.5 and -0.5, and F(x*) = 0.
    strong_convexity
        The risk's μ.
    """

    def __init__(
        self, levels: int = 1, d: int = 4, *, strongly_convex: bool = True, noise: float = 1.0
    ) -> None:
        d = check_integer("d", d, 1, 2**24)
        self.noise = check_non_negative("noise", noise)
        self.strong_convexity = 1.0 if strongly_convex else 0.0
        self._power = 2 if strongly_convex else 4
        super().__init__(levels, Variable(d, domain=Box(-1, 1)), np.resize([0.5, -0.5], d), 0.0)

    def __repr__(self) -> str:
        return (
            f"Bowl(levels={self.levels}, d={self.optimum.size}, "
            f"strongly_convex={self._power == 2}, noise={self.noise})"
        )

    def _sample_inner_dataset(self, rng: np.random.Generator, n: int) -> Dataset:
        return Dataset(gain=rng.uniform(0.5, 1.5, n), shift=self._sample_noise(rng, n))

    def _sample_loss_dataset(self, rng: np.random.Generator, n: int) -> Dataset:
        return Dataset(weight=rng.uniform(0.5, 1.5, n), tilt=self._sample_noise(rng, n))

    def _sample_noise(self, rng: np.random.Generator, n: int) -> Floats:
        return rng.uniform(-self.noise, self.noise, (n, self.optimum.size))

    def _build_inner_level(self, data: Dataset, h: Expression) -> Expression:
        return data["gain"] * h + data["shift"]

    def _build_loss(self, data: Dataset, h: Expression) -> Expression:
        r = h - self.optimum
        return data["weight"] * f.sum(r**self._power / self._power) + f.sum(data["tilt"] * r)

    def _compute_excess_risk(self, offset: Floats) -> float:
        return float(np.sum(offset**self._power) / self._power)


class Quintic(_CompositionalPopulation):
    """The population of the paper's experiments: a polynomial of degree 5, fitted by least squares.

    Inputs t are uniform on [-1, 1], and targets are the polynomial's values with Gaussian noise. x
    holds the six coefficients, the constant first. With K levels, K - 1 levels
    ``h ↦ mean(h + noise)`` are applied to x before the squared error is evaluated at h.

    Parameters
    ----------
    levels
        K.
    variance
        The variance of the targets' noise, and of each element of the other levels' noise.
    seed
        The seed of the true coefficients, which are N(0, 1). `sample` takes a separate seed for the
        rows.

    Attributes
    ----------
    optimum, optimal_risk
        The true coefficients, and `variance`.
    """

    def __init__(self, levels: int = 1, *, variance: float = 3.0, seed: int = 0) -> None:
        self.variance = check_non_negative("variance", variance)
        self.seed = check_integer("seed", seed, 0, _MAX_SEED)
        coefficients = np.random.default_rng(self.seed).standard_normal(_POWERS.size)
        super().__init__(levels, Variable(_POWERS.size), coefficients, self.variance)

    def __repr__(self) -> str:
        return f"Quintic(levels={self.levels}, variance={self.variance}, seed={self.seed})"

    def _sample_inner_dataset(self, rng: np.random.Generator, n: int) -> Dataset:
        return Dataset(noise=rng.normal(0, math.sqrt(self.variance), (n, _POWERS.size)))

    def _sample_loss_dataset(self, rng: np.random.Generator, n: int) -> Dataset:
        powers = np.vander(rng.uniform(-1, 1, n), _POWERS.size, increasing=True)
        return Dataset(powers=powers, y=rng.normal(powers @ self.optimum, math.sqrt(self.variance)))

    def _build_inner_level(self, data: Dataset, h: Expression) -> Expression:
        return h + data["noise"]

    def _build_loss(self, data: Dataset, h: Expression) -> Expression:
        return (data["powers"] @ h - data["y"]) ** 2

    def _compute_excess_risk(self, offset: Floats) -> float:
        return float(offset @ _MOMENTS @ offset)
