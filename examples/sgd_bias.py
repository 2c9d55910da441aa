"""SGD is biased on a compositional objective, and the methods that track inner means are not.

A line is fitted to data in which 10% of the rows have a different slope. The tilted loss upweights
high-loss rows. A small batch gives a biased estimate of those weights, so SGD drifts toward the
least-squares solution.

Usage: python examples/sgd_bias.py [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import storm_fast as sf
from storm_fast.schedules import PowerDecay

STEP_COUNT, BATCH_SIZE = 200_000, 2
INITIAL_POINT = [0.0, -0.2]

rng = np.random.default_rng(0)
inputs = rng.uniform(0, 2, 2000)
slopes = np.where(rng.random(2000) < 0.1, -0.5, 1.0)
data = sf.Dataset(x=inputs, y=slopes * inputs + 0.1 * rng.standard_normal(2000))
slope, intercept = sf.Variable(), sf.Variable()
loss = (slope * data["x"] + intercept - data["y"]) ** 2
problem = sf.Problem(sf.log(sf.mean(sf.exp(loss))))
optimum = sf.minimize(problem, tol=1e-12)

step, beta = PowerDecay(0.002, 1, offset=3000), PowerDecay(0.01, 0.7, offset=3000)
methods = {
    "SGD": sf.SGD(step, BATCH_SIZE),
    "SCSC": sf.SCSC(step, beta, BATCH_SIZE, init_batch=200),
    "SVMR": sf.SVMR(step, beta, BATCH_SIZE, init_batch=200),
    "SARAHC": sf.SARAHC(0.001, BATCH_SIZE, period=100),
}

figure, (trajectory_ax, gap_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
grid = np.meshgrid(np.linspace(-0.05, 0.85, 60), np.linspace(-0.25, 0.45, 60))
grid_gaps = np.apply_along_axis(problem.value, 0, grid) - optimum.fun
trajectory_ax.contour(*grid, grid_gaps, np.geomspace(0.01, 3, 7), colors="0.8", linewidths=0.8)
for name, method in methods.items():
    iterates = []
    result = sf.minimize(
        problem, method, x0=INITIAL_POINT, steps=STEP_COUNT, callback=iterates.append, every=100
    )
    print(f"{name:7} x = {result.x.round(3)}, F - F* = {result.fun - optimum.fun:.1e}")
    (line,) = trajectory_ax.plot(
        *np.transpose([INITIAL_POINT, *(iterate.x for iterate in iterates)]), linewidth=0.8
    )
    trajectory_ax.plot(*result.x, "o", color=line.get_color())
    plotted_iterates = [
        iterates[i - 1] for i in np.unique(np.geomspace(1, len(iterates), 120).astype(int))
    ]
    gaps = [problem.value(iterate.x) - optimum.fun for iterate in plotted_iterates]
    gap_ax.loglog([iterate.passes for iterate in plotted_iterates], gaps, label=name)
trajectory_ax.plot(*optimum.x, "k*", markersize=9, label="optimum")
trajectory_ax.set(xlabel="slope", ylabel="intercept", title="Trajectories")
gap_ax.set(xlabel="passes over the data", ylabel="F − F*", title="Optimality gap", ylim=(1e-8, 3))
gap_ax.set_xlim(0.1, 300)
trajectory_ax.legend()
gap_ax.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "sgd_bias.png", dpi=130)
