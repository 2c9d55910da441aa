"""A distributionally robust classifier for the Wisconsin breast-cancer data in scikit-learn.

The objective, λ log mean(exp(loss / λ)), upweights the rows with high loss. The columns
are left unscaled, and range from 0.001 to 4,000.
"""

import numpy as np
import storm_fast as sf
from sklearn.datasets import load_breast_cancer

TEMPERATURE = 2.0

features, labels = load_breast_cancer(return_X_y=True)
signs = 2 * labels - 1

data = sf.Dataset(x=features, y=signs)
w, b = sf.Variable(features.shape[1]), sf.Variable()
loss = sf.softplus(-data["y"] * (data["x"] @ w + b))
ridge = 1e-3 * sf.sum(w**2)

robust_problem = sf.Problem(TEMPERATURE * sf.log(sf.mean(sf.exp(loss / TEMPERATURE))) + ridge)
mean_loss_problem = sf.Problem(sf.mean(loss) + ridge)
print(robust_problem)

for name, problem in [("robust", robust_problem), ("mean loss", mean_loss_problem)]:
    result = sf.minimize(problem)
    margins = signs * (features @ result[w] + result[b])
    print(
        f"{name}: objective {result.fun:.6f} in {result.passes:.0f} passes, training accuracy "
        f"{np.mean(margins > 0):.1%}, worst loss {np.logaddexp(0, -margins).max():.2f}"
    )
    print(f"  {result.message}")
