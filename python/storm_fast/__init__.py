"""Compositional optimisation: minimise an objective with nested means, written as a formula."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import schedules
from ._backends.extension import VERSION as _VERSION
from ._methods.named import COVER, NASA, SARAHC, SCGD, SCSC, SGD, STORM, SVMR
from ._modeling.dataset import Dataset
from ._modeling.domains import Ball, Box, L1Ball, Simplex
from ._modeling.expression import Expression, Variable
from ._modeling.functions import (
    abs,
    arctan,
    cos,
    erf,
    exp,
    expm1,
    huber,
    log,
    log1p,
    logsumexp,
    maximum,
    mean,
    minimum,
    norm1,
    norm2,
    sigmoid,
    sin,
    softplus,
    sqrt,
    stack,
    std,
    sum,
    tanh,
    var,
    where,
)
from ._modeling.parameter import Parameter
from ._modeling.tail_risks import cvar, evar
from ._optimize.minimize import minimize
from ._optimize.result import DivergenceError, Interrupted, Result, Status
from ._optimize.state import State
from ._problem.problem import Problem

if TYPE_CHECKING:
    from . import datasets as datasets
    from . import estimators as estimators
    from . import kernels as kernels
    from . import plot as plot
    from . import problems as problems
    from . import reference as reference
    from . import theory as theory
    from ._modeling.level import Level
    from ._optimize.gradient_check import check_gradient
    from ._optimize.path import SolutionPath, solve_path
    from ._studies import (
        Convergence,
        Estimate,
        EstimatorError,
        ExcessRisk,
        GeneralizationGap,
        Population,
        Stability,
        Sweep,
        convergence,
        estimator_error,
        excess_risk,
        generalization_gap,
        stability,
        sweep,
    )

__version__ = _VERSION

# Imported on first use, to reduce the import time and avoid loading optional dependencies.
_LAZY_MODULES = (
    "datasets",
    "estimators",
    "kernels",
    "plot",
    "problems",
    "reference",
    "theory",
)
# The other lazily imported names of `__all__` are in `_studies`.
_LAZY_ATTRIBUTE_MODULES = {
    "Level": "_modeling.level",
    "check_gradient": "_optimize.gradient_check",
    "SolutionPath": "_optimize.path",
    "solve_path": "_optimize.path",
}

__all__ = [
    "COVER",
    "NASA",
    "SARAHC",
    "SCGD",
    "SCSC",
    "SGD",
    "STORM",
    "SVMR",
    "Ball",
    "Box",
    "Convergence",
    "Dataset",
    "DivergenceError",
    "Estimate",
    "EstimatorError",
    "ExcessRisk",
    "Expression",
    "GeneralizationGap",
    "Interrupted",
    "L1Ball",
    "Level",
    "Parameter",
    "Population",
    "Problem",
    "Result",
    "Simplex",
    "SolutionPath",
    "Stability",
    "State",
    "Status",
    "Sweep",
    "Variable",
    "__version__",
    "abs",
    "arctan",
    "check_gradient",
    "convergence",
    "cos",
    "cvar",
    "erf",
    "estimator_error",
    "evar",
    "excess_risk",
    "exp",
    "expm1",
    "generalization_gap",
    "huber",
    "log",
    "log1p",
    "logsumexp",
    "maximum",
    "mean",
    "minimize",
    "minimum",
    "norm1",
    "norm2",
    "schedules",
    "sigmoid",
    "sin",
    "softplus",
    "solve_path",
    "sqrt",
    "stability",
    "stack",
    "std",
    "sum",
    "sweep",
    "tanh",
    "var",
    "where",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        module_name = _LAZY_ATTRIBUTE_MODULES.get(name, "_studies")
        return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]
