"""A plain NumPy implementation of the named methods: a readable test oracle for the engine."""

from .levels import Level
from .run import minimize

__all__ = ["Level", "minimize"]
