"""A convex test case, as a storm_fast formula and as an independent NumPy objective."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import storm_fast as sf
from scipy import sparse

EPSILON = np.finfo(float).eps


def compute_logsumexp(values):
    """Log-sum-exp over the last axis, in the precision of `values`."""
    maximum = values.max(axis=-1, keepdims=True)
    return maximum[..., 0] + np.log(np.exp(values - maximum).sum(axis=-1))


@dataclass(frozen=True, slots=True, kw_only=True)
class Domain:
    """`size` is the radius of a ball or the total of a simplex. Infinite bounds are open."""

    kind: str = "none"
    size: float = 1.0
    lower: float = -np.inf
    upper: float = np.inf

    def build_domain(self):
        upper = self.upper if np.isfinite(self.upper) else None
        match self.kind:
            case "box":
                return sf.Box(self.lower, upper)
            case "simplex":
                return sf.Simplex(total=self.size, lower=self.lower, upper=upper)
            case "ball":
                return sf.Ball(self.size)
            case "l1_ball":
                return sf.L1Ball(self.size)
        return None

    def is_feasible(self, weights):
        excess = {
            "simplex": abs(weights.sum() - self.size),
            "ball": np.linalg.norm(weights) - self.size,
            "l1_ball": np.abs(weights).sum() - self.size,
        }.get(self.kind, 0)
        violation = max(excess, self.lower - weights.min(), weights.max() - self.upper)
        return violation <= 1e-10 * self.size


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvexCase:
    """risk(loss(features @ weights + intercept)) + penalties, with the weights in `domain`.

    A point holds the weights, then the intercepts, then the threshold of the CVaR.
    `loss_parameter` is Huber's delta or the quantile. `risk_parameter` is the risk aversion, the
    temperature or the confidence. `mean_weight` multiplies the mean loss in a dispersion risk.
    """

    data_description: str
    features: Any
    targets: np.ndarray
    loss: str
    loss_parameter: float = 0.0
    output_count: int = 1
    has_intercept: bool = False
    risk: str = "mean"
    risk_parameter: float = 0.0
    mean_weight: float = 1.0
    row_groups: np.ndarray | None = None
    l1: float = 0.0
    l2: float = 0.0
    group_penalty: float = 0.0
    group_size: int = 1
    domain: Domain = Domain()
    x0: None = None

    def __str__(self):
        penalties = {"l1": self.l1, "l2": self.l2, "group": self.group_penalty}
        terms = [
            "{}x{}".format(*self.features.shape),
            self.data_description,
            self.loss + (f"({self.output_count})" if self.output_count > 1 else ""),
            self.risk + (f"({self.risk_parameter:.2g})" if self.risk_parameter else ""),
            *(["intercept"] if self.has_intercept else []),
            *(f"{name}={value:.1e}" for name, value in penalties.items() if value),
            *([self.domain.kind] if self.domain.kind != "none" else []),
        ]
        return " ".join(terms)

    @property
    def weight_count(self):
        return self.features.shape[1] * self.output_count

    @property
    def group_slices(self):
        starts = range(0, self.weight_count, self.group_size) if self.group_penalty else ()
        return [slice(start, min(start + self.group_size, self.weight_count)) for start in starts]

    def compute_checksum(self):
        values = self.features.data if sparse.issparse(self.features) else self.features
        parameters = f"{self} {self.domain} {self.loss_parameter} {self.group_size}".encode()
        return zlib.crc32(values.tobytes(), zlib.crc32(parameters + self.targets.tobytes()))

    def build_problem(self):
        columns = {} if self.row_groups is None else {"group": self.row_groups}
        data = sf.Dataset(x=self.features, y=self.targets, **columns)
        output_shape = (self.output_count,) if self.output_count > 1 else ()
        weights = sf.Variable((self.features.shape[1], *output_shape), self.domain.build_domain())
        score = data["x"] @ weights
        if self.has_intercept:
            score = score + sf.Variable(output_shape)
        objective = self.build_risk(self.build_loss(score, data["y"]), data)
        if self.l1:
            objective = objective + self.l1 * sf.norm1(weights)
        if self.l2:
            objective = objective + self.l2 / 2 * sf.sum(weights**2)
        for group in self.group_slices:
            objective = objective + self.group_penalty * sf.norm2(weights[group])
        return sf.Problem(objective)

    def build_loss(self, z, y):
        parameter = self.loss_parameter
        return {
            "linear": lambda: y - z,
            "squared": lambda: (z - y) ** 2 / 2,
            "huber": lambda: sf.huber(z - y, delta=parameter),
            "absolute": lambda: sf.abs(z - y),
            "quantile": lambda: sf.maximum(parameter * (y - z), (parameter - 1) * (y - z)),
            "logistic": lambda: sf.softplus(-y * z),
            "hinge": lambda: sf.maximum(1 - y * z, 0),
            "squared_hinge": lambda: sf.maximum(1 - y * z, 0) ** 2,
            "poisson": lambda: sf.exp(z) - y * z,
            "multinomial": lambda: sf.logsumexp(z) - z[y],
        }[self.loss]()

    def build_risk(self, loss, data):
        parameter = self.risk_parameter
        match self.risk:
            case "mean":
                return sf.mean(loss)
            case "entropic" | "tilted":
                return parameter * sf.log(sf.mean(sf.exp(loss / parameter)))
            case "group_robust":
                return parameter * sf.logsumexp(sf.mean(loss, by=data["group"]) / parameter)
            case "cvar":
                threshold = sf.Variable()
                return threshold + sf.mean(sf.maximum(loss - threshold, 0)) / (1 - parameter)
            case "variance":
                dispersion = sf.var(loss)
            case "deviation":
                dispersion = sf.std(loss)
            case _:
                dispersion = sf.sqrt(sf.mean(sf.maximum(loss - sf.mean(loss), 0) ** 2))
        risk = parameter * dispersion
        return risk + self.mean_weight * sf.mean(loss) if self.mean_weight else risk

    def compute_scores(self, features, x):
        scores = features @ x[: self.weight_count].reshape(-1, self.output_count)
        if self.has_intercept:
            scores += x[self.weight_count : self.weight_count + self.output_count]
        return scores

    def compute_losses(self, scores):
        z, y, parameter = scores[:, 0], self.targets, self.loss_parameter
        if self.loss == "multinomial":
            return compute_logsumexp(scores) - scores[np.arange(len(y)), y.astype(int)]
        if self.loss == "huber":
            clipped = np.minimum(np.abs(z - y), parameter)
            return clipped * (np.abs(z - y) - clipped / 2)
        return {
            "linear": lambda: y - z,
            "squared": lambda: (z - y) ** 2 / 2,
            "absolute": lambda: np.abs(z - y),
            "quantile": lambda: np.maximum(parameter * (y - z), (parameter - 1) * (y - z)),
            "logistic": lambda: np.logaddexp(0, -y * z),
            "hinge": lambda: np.maximum(1 - y * z, 0),
            "squared_hinge": lambda: np.maximum(1 - y * z, 0) ** 2,
            "poisson": lambda: np.exp(z) - y * z,
        }[self.loss]()

    def compute_risk(self, losses, x):
        parameter = self.risk_parameter
        match self.risk:
            case "mean":
                return losses.mean()
            case "entropic" | "tilted":
                maximum = losses.max()
                return maximum + parameter * np.log(np.exp((losses - maximum) / parameter).mean())
            case "group_robust":
                groups = range(self.row_groups.max() + 1)
                means = np.array([losses[self.row_groups == group].mean() for group in groups])
                return parameter * compute_logsumexp(means / parameter)
            case "cvar":
                return x[-1] + np.maximum(losses - x[-1], 0).mean() / (1 - parameter)
            case "variance":
                dispersion = losses.var()
            case "deviation":
                dispersion = losses.std()
            case _:
                dispersion = np.sqrt(np.mean(np.maximum(losses - losses.mean(), 0) ** 2))
        return self.mean_weight * losses.mean() + parameter * dispersion

    def compute_penalty(self, x):
        weights = x[: self.weight_count]
        norms = sum(np.sqrt(weights[group] @ weights[group]) for group in self.group_slices)
        elastic_net = self.l1 * np.abs(weights).sum() + self.l2 / 2 * (weights @ weights)
        return elastic_net + self.group_penalty * norms

    def compute_objective(self, x):
        """Return F(x), computed in extended precision, and a bound on its float64 rounding."""
        magnitudes = self.compute_scores(abs(self.features), np.abs(x))
        x = x.astype(np.longdouble)
        scores = self.compute_scores(self.features.astype(np.longdouble), x)
        losses = self.compute_losses(scores)
        risk, penalty = self.compute_risk(losses, x), self.compute_penalty(x)

        score_errors = 4 * EPSILON * magnitudes
        if self.loss == "multinomial":
            loss_errors = 2 * score_errors.max(axis=1)
        else:
            perturbed = [self.compute_losses(scores + sign * score_errors) for sign in (1, -1)]
            loss_errors = np.abs(perturbed - losses).max(axis=0)
        if self.loss == "poisson":
            loss_errors += 4 * EPSILON * np.exp(scores[:, 0])
        # The dispersion risks are not monotone in the losses, so both sign patterns are needed.
        propagated_error = max(
            abs(self.compute_risk(losses + signs * loss_errors, x) - risk)
            for signs in (1, np.sign(losses - losses.mean()))
        )
        magnitude = abs(risk) + penalty + np.abs(losses).mean()
        if self.risk in ("entropic", "tilted", "group_robust"):
            magnitude += self.risk_parameter
        summation_error = (16 + np.sqrt(len(losses))) * EPSILON * magnitude
        return float(risk + penalty), float(propagated_error + summation_error)

    def is_feasible(self, x):
        return self.domain.is_feasible(x[: self.weight_count])
