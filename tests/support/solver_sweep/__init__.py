"""A seeded sweep that compares the default solver with independent NumPy references.

Run `python -m tests.support.solver_sweep --help` for the options.
"""
