"""Loads the estimators that version 0.1.0 pickled, without the private state that has changed."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

# The classes that the pickle of a stream refers to, by module.
_STREAM_DEPENDENCIES = {
    "_binding": ["Formula", "Identity"],
    "_columns": ["Column"],
    "_compiler.tape": ["FieldSpec", "Instruction", "Level", "Output", "Program"],
    "_dataset": ["Dataset"],
    "_domains": ["Constraint"],
    "_expression": ["VariableSpec"],
    "_problem": ["Problem"],
    "_state": ["_unpickle"],
    "estimators._recent": ["Recent"],
}


class _Placeholder:
    """Accepts the constructor arguments and the state of any pickled object."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


def get_legacy_class(name: str) -> type:
    """Resolve the class `name` of the module `_stream` of version 0.1.0."""
    if name not in ("Seen", "Stream"):
        raise AttributeError(f"module {__package__}._stream has no attribute {name!r}")
    if name == "Stream":
        for path, class_names in _STREAM_DEPENDENCIES.items():
            module = sys.modules.setdefault(f"storm_fast.{path}", ModuleType(f"storm_fast.{path}"))
            for class_name in class_names:
                vars(module).setdefault(class_name, _Placeholder)
    return _Placeholder
