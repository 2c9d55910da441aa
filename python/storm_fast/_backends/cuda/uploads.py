"""Device copies of host data.

A host column can share memory with a user's array, which may change between two calls. Its device
copy is therefore valid for one call only. Arrays that a table owns are immutable, and their copies
are cached for the lifetime of the table.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from ..._data.device_arrays import DeviceArray, import_cupy
from ..._data.device_rows import DeviceRows
from ..._data.table import Table
from ..._ir.program import FieldSpec
from .device import check_current_device, get_device_properties, upload

# For each column or table: its device arrays, by device id and name.
type _DeviceCopies = WeakKeyDictionary[object, dict[tuple[int, str], DeviceArray]]

_immutable_copies: _DeviceCopies = WeakKeyDictionary()


class CallScope:
    """The device data of one call, which reads `tables`, or any table if `tables` is None."""

    def __init__(self, tables: Collection[Table] | None) -> None:
        self._tables = tables
        self._copies: _DeviceCopies = WeakKeyDictionary()
        self._device_id = get_device_properties().device_id
        # Any stream of any library may have a pending write to a device column.
        import_cupy().cuda.Device().synchronize()

    def includes(self, tables: Iterable[Table]) -> bool:
        return self._tables is None or all(table in self._tables for table in tables)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this scope, and the device on which it was created, current in this thread."""
        import_cupy().cuda.Device(self._device_id).use()
        token = _current_scope.set(self)
        try:
            yield
        finally:
            _current_scope.reset(token)

    def get_device_column(self, table: Table, field: FieldSpec) -> DeviceArray:
        column = table.columns[field.name]
        if is_mutable_host_field(table, field):
            return _upload_once(self._copies, column, "values", column.values)
        if field.kind == "groups":
            codes = table.groups(field.name).codes
            return upload_immutable(table, f"groups of {field.name}", codes)
        assert isinstance(column.values, DeviceRows)
        check_current_device(f"column {field.name!r}", column.values.array, get_device_properties())
        return column.values.array


_current_scope: ContextVar[CallScope | None] = ContextVar("current_scope", default=None)


def get_call_scope(tables: Collection[Table]) -> CallScope:
    """Return the current scope if it includes `tables`, and otherwise a new one."""
    scope = _current_scope.get()
    return scope if scope and scope.includes(tables) else CallScope(tables)


def is_mutable_host_field(table: Table, field: FieldSpec) -> bool:
    """Return whether `field` reads host memory that `table` does not own."""
    values = table.columns[field.name].values
    if field.kind == "groups":
        return table.groups(field.name).codes is values
    return not isinstance(values, DeviceRows)


def upload_immutable(table: Table, name: str, values: NDArray[Any]) -> DeviceArray:
    return _upload_once(_immutable_copies, table, name, values)


def _upload_once(copies: _DeviceCopies, owner: object, name: str, values: Any) -> DeviceArray:
    arrays, key = copies.setdefault(owner, {}), (get_device_properties().device_id, name)
    if key not in arrays:
        arrays[key] = upload(values)
    return arrays[key]
