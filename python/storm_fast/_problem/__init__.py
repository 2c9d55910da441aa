"""A compiled objective bound to its data."""
