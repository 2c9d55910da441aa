"""Validated columns and tables, on the host or on a GPU."""
