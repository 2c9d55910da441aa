"""Intermediate representations: the expression graph and the compiled program."""
