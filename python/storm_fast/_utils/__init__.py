"""Argument checks, type aliases, message formatting and the progress bar."""
