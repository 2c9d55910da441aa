"""Formatting of values in messages."""

from __future__ import annotations

_MAX_WIDTH = 80


def format_value(value: object) -> str:
    """Return a one-line `repr`: the heading of a multi-line report, or else truncated text."""
    text = repr(value)
    heading = text.partition("\n")[0]
    if heading.startswith(f"{type(value).__name__} "):
        text = heading
    elif heading != text:
        text = " ".join(text.split())
    return text if len(text) <= _MAX_WIDTH else text[:_MAX_WIDTH].rsplit(" ", 1)[0] + " ..."


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
