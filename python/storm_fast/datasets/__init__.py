"""Synthetic datasets, populations with known risk, and train/test splits."""

from ._populations import Bowl, Quintic
from ._split import split
from ._synthetic import classification, random_mdp, regression, returns

__all__ = ["Bowl", "Quintic", "classification", "random_mdp", "regression", "returns", "split"]
