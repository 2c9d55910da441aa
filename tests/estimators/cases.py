"""Data and reference computations that the estimators' tests share."""

import numpy as np
from scipy import special
from storm_fast.estimators import RobustClassifier, RobustRegressor

from tests.support.tail_risks import compute_cvar

RNG = np.random.default_rng(0)
N, TRUE_COEFFICIENTS = 6000, np.array([1.0, -2.0, 0.0, 0.5])
X = RNG.normal(size=(N, 4))
Y = X @ TRUE_COEFFICIENTS + 3 + RNG.normal(size=N) * (1 + (X[:, 2] > 1))
LABELS = {2: np.where(Y > 3.5, "yes", "no"), 3: np.array([7, -1, 4])[np.digitize(Y, [2, 4])]}
GROUPS = np.array(["small", "large"])[(X[:, 2] < 1).astype(int)]
WEIGHTS = RNG.integers(0, 4, N)
RETURNS = (X * [1, 2, 3, 1.5] + [0.1, 0.3, 0.5, 0.1])[:500] / 100
TASKS = [(RobustRegressor, Y), (RobustClassifier, LABELS[2]), (RobustClassifier, LABELS[3])]


def fit_in_chunks(model, x, y, chunk_size, weights=None):
    class_arguments = {"classes": np.unique(y)} if isinstance(model, RobustClassifier) else {}
    for start in range(0, len(y), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk_weights = None if weights is None else weights[rows]
        model.partial_fit(x[rows], y[rows], sample_weight=chunk_weights, **class_arguments)
    return model


def compute_objective(model, x, y):
    """Evaluate the documented objective from the model's predictions."""
    if isinstance(model, RobustRegressor):
        losses = (model.predict(x) - y) ** 2 / 2
    else:
        losses = -model.predict_log_proba(x)[np.arange(len(y)), np.searchsorted(model.classes_, y)]
    if model.tilt:
        risk = special.logsumexp(model.tilt * losses, b=1 / len(y)) / model.tilt
    else:
        risk = compute_cvar(losses, 1 - model.tail) if model.tail < 1 else losses.mean()
    return risk + model.l1 * abs(model.coef_).sum() + model.l2 * (model.coef_**2).sum() / 2
