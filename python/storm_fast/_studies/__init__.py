"""Measurements over many runs: convergence, stability, generalisation and excess risk."""

from .arguments import Population
from .coupled import Stability, stability
from .intervals import Estimate
from .risk import ExcessRisk, GeneralizationGap, excess_risk, generalization_gap
from .sweeps import Sweep, sweep
from .tracking import Convergence, EstimatorError, convergence, estimator_error

__all__ = [
    "Convergence",
    "Estimate",
    "EstimatorError",
    "ExcessRisk",
    "GeneralizationGap",
    "Population",
    "Stability",
    "Sweep",
    "convergence",
    "estimator_error",
    "excess_risk",
    "generalization_gap",
    "stability",
    "sweep",
]
