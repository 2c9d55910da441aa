"""Random features, targets and returns with the numerical difficulties of real data."""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse, special

DENSE_KINDS = ("gaussian", "correlated", "uncentred", "collinear", "scaled", "heavy_tails")
SPARSE_KINDS = ("one_hot", "sparse")
FEATURE_KINDS = (*DENSE_KINDS, *SPARSE_KINDS, "polynomial")
RETURN_KINDS = ("independent", "factor", "heavy_tails", "collinear", "riskless", "scaled")


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def draw_log_uniform(rng, lower, upper):
    return float(np.exp(rng.uniform(np.log(lower), np.log(upper))))


def convert_to_dense(features):
    return features.toarray() if sparse.issparse(features) else features


def compute_column_deviations(features):
    if not sparse.issparse(features):
        return features.std(axis=0, dtype=float)
    return np.sqrt(np.maximum((features**2).mean(axis=0) - features.mean(axis=0) ** 2, 0))


def generate_one_hot(rng, row_count, column_count):
    """Indicators of one categorical column, followed by nearly collinear numeric columns."""
    numeric_count = min(int(rng.integers(2, 6)), column_count - 2)
    category_count = column_count - numeric_count
    frequencies = np.arange(1.0, category_count + 1) ** -choose_option(rng, 0, 1)
    categories = rng.choice(category_count, row_count, p=frequencies / frequencies.sum())
    indicators = sparse.csr_array(
        (np.ones(row_count), (np.arange(row_count), categories)), (row_count, category_count)
    )
    latent = rng.standard_normal((row_count, numeric_count))
    numeric = latent.copy()
    numeric[:, 1] = latent[:, 0] + draw_log_uniform(rng, 1e-4, 1) * latent[:, 1]
    numeric += choose_option(rng, 0, 0, 100)
    return tuple(sparse.hstack([indicators, block], format="csr") for block in (numeric, latent))


def generate_features(rng, kind, row_count, column_count):
    """Return the features, and a well-conditioned matrix with about the same column span."""
    shape = row_count, column_count
    if kind == "one_hot":
        return generate_one_hot(rng, *shape)
    if kind == "sparse":
        density = min(0.3, rng.uniform(3, 20) / column_count)
        features = sparse.random_array(shape, density=density, rng=rng, format="csr")
        return features, features
    latent = rng.standard_t(2.5, shape) if kind == "heavy_tails" else rng.standard_normal(shape)
    features = latent.copy()
    if kind == "correlated":
        features = np.cumsum(latent, axis=1) / np.sqrt(np.arange(1, column_count + 1))
    elif kind == "uncentred":
        features += draw_log_uniform(rng, 10, 1e6) * rng.uniform(0.5, 1, column_count)
    elif kind == "collinear":
        for index in range(0, min(column_count - 1, rng.integers(1, 7)), 2):
            separation = draw_log_uniform(rng, 1e-6, 1e-2)
            features[:, index + 1] = latent[:, index] + separation * latent[:, index + 1]
    elif kind == "scaled":
        features *= 10 ** (choose_option(rng, 2, 4, 6) * rng.uniform(-1, 1, column_count))
    elif kind == "polynomial":
        powers = np.arange(1, min(column_count, rng.integers(2, 5)) + 1)
        position = rng.uniform(-1, 1, (row_count, 1))
        features[:, : len(powers)] = (choose_option(rng, 15, 50, 2005) + 15 * position) ** powers
        latent[:, : len(powers)] = position**powers
    return features, latent


def generate_scores(rng, latent, output_count):
    """Standardised linear scores of shape (row_count, output_count)."""
    coefficients = rng.standard_normal((latent.shape[1], output_count))
    coefficients[2:-2] *= rng.random((len(coefficients[2:-2]), 1)) < choose_option(rng, 0.1, 1)
    scores = latent @ coefficients
    return (scores - scores.mean(axis=0)) / np.maximum(scores.std(axis=0), 1e-12)


def generate_labels(rng, scores):
    """Labels from a softmax model. Every class occurs."""
    logits = choose_option(rng, 0.5, 2, 5) * scores + rng.standard_normal(scores.shape[1])
    labels = np.argmax(logits + rng.gumbel(size=scores.shape), axis=1)
    labels[: scores.shape[1]] = np.arange(scores.shape[1])
    return labels.astype(float)


def generate_counts(rng, scores, mean_count):
    counts = rng.poisson(mean_count * np.exp(np.clip(0.5 * scores[:, 0], -3, 3)))
    counts[0] += 1
    return counts.astype(float)


def append_spanning_rows(features, targets, labels):
    """Append rows that span the row space once for each label, which prevents separation."""
    dense = convert_to_dense(features).astype(float)
    centred = dense - dense.mean(axis=0)
    scaled = centred / np.maximum(centred.std(axis=0), 1e-300)
    design = np.column_stack([scaled, np.ones(len(dense))])
    pivots = linalg.qr(design.T, mode="r", pivoting=True)[1][: design.shape[1]]
    indices = np.concatenate([np.arange(len(dense)), np.tile(pivots, len(labels))])
    return features[indices], np.concatenate([targets, np.repeat(labels, len(pivots))])


def generate_returns(rng, kind, row_count, asset_count):
    """Asset returns with a volatility of about 1."""
    shape = row_count, asset_count
    returns = rng.standard_t(3, shape) if kind == "heavy_tails" else rng.standard_normal(shape)
    if kind != "independent":
        loadings = rng.normal(0.5, 0.4, (3, asset_count))
        returns = 0.5 * (returns + rng.standard_normal((row_count, 3)) @ loadings)
    returns += 0.1 * special.expit(rng.standard_normal(asset_count))
    if kind == "collinear":
        returns[:, 1] = returns[:, 0] + draw_log_uniform(rng, 1e-6, 1e-2) * returns[:, 1]
    elif kind == "riskless":
        returns[:, 0] = 0.01
    elif kind == "scaled":
        returns *= 10 ** rng.uniform(-2, 1, asset_count)
    return returns


def draw_regression(rng):
    """Return features with a constant first column, true weights, and the unit of each weight."""
    row_count, column_count = round(draw_log_uniform(rng, 60, 600)), int(rng.integers(4, 9))
    features = rng.standard_normal((row_count, column_count))
    features += choose_option(rng, 0, 0, 3) * rng.standard_normal((row_count, 1))
    features /= features.std()
    features[:, 0] = 1
    units = 10 ** (choose_option(rng, 0, 0, 3) * rng.uniform(-1, 1, column_count))
    units[0] = 1
    return features / units, 0.5 * rng.standard_normal(column_count) * units, units
