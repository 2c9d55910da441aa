"""Reruns the experiments of Pan et al. (2024). Run it as ``python -m storm_fast.experiments``."""
