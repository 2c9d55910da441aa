"""Predefined problems on raw arrays. Each is a short formula that is also usable as a template.

Every problem has a variable named "weights", so `result["weights"]` is the solution. A linear model
with an intercept also has an unpenalised variable named "intercept". Every function takes
`row_weights`, one per row, which weight every mean.
"""

from ._linear import (
    auc,
    group_robust,
    least_squares,
    logistic,
    multinomial_logistic,
    robust_logistic,
    tilted,
)
from ._policy import bellman_residual, projected_bellman_error
from ._portfolio import (
    entropic_risk,
    mean_deviation,
    mean_semideviation,
    mean_variance,
    smoothed_cvar,
)

__all__ = [
    "auc",
    "bellman_residual",
    "entropic_risk",
    "group_robust",
    "least_squares",
    "logistic",
    "mean_deviation",
    "mean_semideviation",
    "mean_variance",
    "multinomial_logistic",
    "projected_bellman_error",
    "robust_logistic",
    "smoothed_cvar",
    "tilted",
]
