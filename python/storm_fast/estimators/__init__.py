"""scikit-learn estimators: linear models with robust objectives, and a portfolio optimiser.

They need scikit-learn, which the "estimators" extra installs.
"""

from ._classifier import RobustClassifier
from ._portfolio import PortfolioOptimizer
from ._regressor import RobustRegressor

__all__ = ["PortfolioOptimizer", "RobustClassifier", "RobustRegressor"]
