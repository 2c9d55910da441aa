"""The papers' schedules, limits and bounds, for comparison with the results of studies.

The theorems are those of Pan et al. (2024, arXiv:2407.05286), and for SARAH-Compositional those of
Hu et al. (NeurIPS 2019). They are the papers' bounds and not certificates: some steps of the proofs
drop constants, and a constant that is estimated from a problem may be an underestimate.
"""

from ._bounds import Bound, generalization_bound, stability_bound
from ._constants import Constants
from ._estimate import estimate_constants
from ._sarah import SarahChoice, sarah_finite_sum, sarah_online
from ._schedules import (
    Schedule,
    beta_limit,
    convex_schedule,
    step_limit,
    strongly_convex_schedule,
)

__all__ = [
    "Bound",
    "Constants",
    "SarahChoice",
    "Schedule",
    "beta_limit",
    "convex_schedule",
    "estimate_constants",
    "generalization_bound",
    "sarah_finite_sum",
    "sarah_online",
    "stability_bound",
    "step_limit",
    "strongly_convex_schedule",
]
