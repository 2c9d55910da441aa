"""Small problems with one to three levels, and the methods that apply to them."""

from functools import cache

import numpy as np
import storm_fast as sf
from storm_fast import datasets, problems

ROW_COUNT = 90


@cache
def generate_rows(d, dtype=np.float64, seed=0):
    """Return features with row norms near 1, targets, and labels from 0 to 2."""
    features, targets = datasets.regression(ROW_COUNT, d, dtype=dtype, seed=seed)
    return features / dtype(d**0.5), targets, np.arange(ROW_COUNT) * 7 % 3


def generate_methods(level_count, batch):
    step, beta, options = 0.05, 0.2, {"init_batch": 40}
    yield sf.SVMR(step, beta, batch, **options)
    yield sf.SGD(step, batch, **options)
    yield from (
        method_type(step, beta, batch, **options) for method_type in (sf.SCGD, sf.SCSC, sf.NASA)
    )
    if level_count == 1:
        yield sf.STORM(step, beta, batch)
    if level_count == 2:
        yield sf.COVER(step, beta, batch, **options)
        yield from (sf.SARAHC(step, batch, 3, refresh) for refresh in (None, 30, (40, 9, 17)))


def build_network(x, y, labels, **options):
    data = sf.Dataset(x=x, y=y, **options)
    hidden, output = sf.Variable((x.shape[1], 3)), sf.Variable(3, sf.Ball(0.3))
    error = sf.tanh(data["x"] @ hidden) @ output - data["y"]
    return sf.Problem(sf.mean(error**2) + sf.mean(error) ** 2)


def build_vector_mean(x, y, labels, **options):
    data, w = sf.Dataset(x=x, y=y, **options), sf.Variable(x.shape[1], sf.L1Ball(2))
    moments = sf.mean(data["x"] * (data["x"] @ w - data["y"]))
    return sf.Problem(moments @ moments + sf.sum(sf.mean(sf.sigmoid(data["x"] * w))) ** 2 / 99)


def build_table_lookup(x, y, labels, **options):
    data = sf.Dataset(x=x, y=y, label=labels, **options)
    table = sf.Variable((3, x.shape[1]), sf.Box(-0.2, 0.3))
    error = table[data["label"]] @ data["x"] - data["y"]
    return sf.Problem(sf.mean(abs(error - sf.mean(error)) ** 1.5))


def build_semideviation(x, y, labels, **options):
    data, w = sf.Dataset(r=x, **options), sf.Variable(x.shape[1], sf.Simplex())
    mu = sf.mean(data["r"] @ w)
    return sf.Problem(sf.sqrt(1 + sf.mean(sf.maximum(mu - data["r"] @ w, 0) ** 2)) - mu)


FORMULAS = {
    "lasso": lambda x, y, _, **options: problems.least_squares(x, y, l1=0.05, l2=0.1, **options),
    "logistic": lambda x, y, _, **options: problems.logistic(x, y > 0, intercept=False, **options),
    "multinomial": lambda x, _, labels, **options: problems.multinomial_logistic(
        x, labels, **options
    ),
    "robust": lambda x, y, _, **options: problems.robust_logistic(
        x, y > 0, temperature=2, l2=0.1, **options
    ),
    "groups": lambda x, y, labels, **options: problems.group_robust(
        x, y, labels, temperature=3, **options
    ),
    "auc": lambda x, y, _, **options: problems.auc(x, y > 0, **options),
    "bellman": lambda x, y, labels, **options: problems.bellman_residual(
        x, y, x[::-1], labels, **options
    ),
    "variance": lambda x, *_, **options: problems.mean_variance(x, **options),
    "deviation": build_semideviation,
    "network": build_network,
    "vector mean": build_vector_mean,
    "lookup": build_table_lookup,
}
