"""Emits a plan's vector operations as CUDA statements, with barriers only where required.

Operations are the tuples returned by `_core.export_plans`. The emitter is used both for a run
group, which updates a run's state, and for a row group, which processes one row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._utils.types import Floats, Ints

# (memory space, offset, size)
Span = tuple[str, int, int]
# (constant coefficient, optional scalar in memory, vector)
Term = tuple[float, Span | None, Span]
Op = tuple[Any, ...]
# Maps a C++ index expression to the C++ expression for that element.
ElementExpression = Callable[[str], str]

_SPACE_POINTERS = {
    "current": "m.current",
    "previous": "m.previous",
    "scratch": "m.scratch",
    "constants": "m.constants",
    "temporaries": "m.temporaries",
    "row_values": "row_values",
    "totals": "totals",
}
# A matrix product is reduced in parallel if its inner size is this many times its output size.
_PARALLEL_PRODUCT_RATIO = 16


class ConstantPool:
    """Deduplicated values that kernels load from memory, so that new values need no compilation."""

    def __init__(self, initial: Any, dtype: type) -> None:
        self._parts: list[NDArray[Any]] = [np.asarray(initial, dtype).reshape(-1)]
        self._offsets: dict[bytes, int] = {}
        self._size = self._parts[0].size

    def add(self, values: ArrayLike) -> int:
        part = np.asarray(values, self._parts[0].dtype).reshape(-1)
        offset = self._offsets.setdefault(part.tobytes(), self._size)
        if offset == self._size:
            self._parts.append(part)
            self._size += part.size
        return offset

    def to_array(self) -> Any:
        return np.concatenate(self._parts)


class ConstantPools(NamedTuple):
    constants: ConstantPool
    tables: ConstantPool

    def add_scalar(self, value: float) -> str:
        return f"m.constants[{self.constants.add(value)}]"

    def add_vector(self, values: Floats) -> str:
        return f"m.constants + {self.constants.add(values)}"

    def add_table(self, values: Ints) -> str:
        return f"m.tables + {self.tables.add(values)}"


class _Access(NamedTuple):
    span: Span
    is_write: bool
    # Whether element i of the span is accessed only by the thread of rank i % group size.
    is_thread_local: bool

    def has_race_with(self, other: _Access) -> bool:
        (space, start, size), (other_space, other_start, other_size) = self.span, other.span
        has_overlap = start < other_start + other_size and other_start < start + size
        is_same_thread = self.is_thread_local and other.is_thread_local and start == other_start
        has_conflict = space == other_space and has_overlap and (self.is_write or other.is_write)
        return has_conflict and not is_same_thread


class StatementEmitter:
    """Builds a function body that is executed by the C++ type `thread_group`."""

    def __init__(self, thread_group: str, pools: ConstantPools) -> None:
        self.lines: list[str] = []
        self.thread_group, self.pools = thread_group, pools
        self._unsynchronized_accesses: list[_Access] = []
        self._pending_accesses: list[_Access] = []

    def get_register(self, span: Span) -> str | None:
        """Return the per-thread variable that stores `span`, or None if it is in memory."""
        return None

    def format_pointer(self, span: Span) -> str:
        return f"{_SPACE_POINTERS[span[0]]} + {span[1]}"

    def format_element(
        self, span: Span, index: str, is_thread_local: bool = False, is_write: bool = False
    ) -> str:
        """Return the C++ for an element, and record the access for the next statement."""
        if name := self.get_register(span):
            return name
        self._pending_accesses.append(_Access(span, is_write, is_thread_local))
        return f"({self.format_pointer(span)})[{index if span[2] > 1 else 0}]"

    def emit(self, line: str) -> None:
        accesses, self._pending_accesses = self._pending_accesses, []
        if any(new.has_race_with(old) for new in accesses for old in self._unsynchronized_accesses):
            self.emit_barrier()
        self._unsynchronized_accesses += accesses
        self.lines.append(line)

    def emit_barrier(self) -> None:
        if self._unsynchronized_accesses:
            self.lines.append(f"{self.thread_group}::sync();")
        self._unsynchronized_accesses = []

    def emit_op(self, op: Op) -> None:
        getattr(self, f"_emit_{op[0]}")(*op[1:])

    def emit_assignment(self, destination: Span, value: ElementExpression) -> None:
        if name := self.get_register(destination):
            self.emit(f"{name} = {value('0')};")
        else:
            target = self.format_element(destination, "i", is_thread_local=True, is_write=True)
            self.emit(
                f"FOR_EACH({self.thread_group}, i, {destination[2]}) {target} = {value('i')};"
            )

    def format_operand(self, span: Span, destination: Span, index: str) -> str:
        """Return the element of `span` that corresponds to element `index` of `destination`."""
        return self.format_element(
            span,
            index,
            is_thread_local=span[2] == destination[2] and not self.get_register(destination),
        )

    def _emit_reduction(
        self, destination: Span, op: str, count: int, term: str, accumulate: bool = False
    ) -> None:
        total = f"reduce_range<{self.thread_group}, {op}>({count}, [&](int k) {{ return {term}; }})"
        if name := self.get_register(destination):
            self.emit(f"{name} = {total};")
            return
        target = self.format_element(destination, "0", is_thread_local=True, is_write=True)
        value = f"{op}::apply({target}, total)" if accumulate else "total"
        self.emit(
            f"{{ const double total = {total}; "
            f"if ({self.thread_group}::rank() == 0) {target} = {value}; }}"
        )

    def _emit_map(self, destination: Span, function: str, a: Span, b: Span) -> None:
        def format_call(index: str) -> str:
            left, right = (self.format_operand(span, destination, index) for span in (a, b))
            return f"fn::{function}({left}, {right})"

        self.emit_assignment(destination, format_call)

    def _format_sum(self, destination: Span, terms: Sequence[Term], index: str) -> str:
        products = []
        for constant, scale, source in terms:
            factors = [] if abs(constant) == 1 else [self.pools.add_scalar(abs(constant))]
            factors += [self.format_operand(scale, destination, "0")] if scale else []
            factors.append(self.format_operand(source, destination, index))
            products.append(f"{'-' if constant < 0 else '+'} {' * '.join(factors)}")
        return " ".join(products).removeprefix("+ ") or "0.0"

    def _emit_linear_combination(self, destination: Span, terms: Sequence[Term]) -> None:
        self.emit_assignment(destination, lambda i: self._format_sum(destination, terms, i))

    def _emit_gather(self, destination: Span, source: Span, index: Ints) -> None:
        step = int(index[min(1, index.size - 1)] - index[0])
        if (np.diff(index) == step).all():
            self.emit_assignment(
                destination, lambda i: self.format_element(source, f"{index[0]} + {step} * {i}")
            )
        else:
            table = self.pools.add_table(index)
            self.emit_assignment(
                destination, lambda i: self.format_element(source, f"__ldg({table} + {i})")
            )

    def _emit_scatter(
        self, destination: Span, source: Span, index: Ints, is_max: bool, accumulate: bool = False
    ) -> None:
        # With `accumulate`, the existing values of `destination` are included in the reduction.
        op = "Max" if is_max else "Add"
        if accumulate and (np.diff(index) == 1).all():
            target = (destination[0], destination[1] + int(index[0]), index.size)

            def format_update(i: str) -> str:
                left, right = (self.format_operand(span, target, i) for span in (target, source))
                return f"{op}::apply({left}, {right})"

            self.emit_assignment(target, format_update)
        elif destination[2] == 1:
            self._emit_reduction(
                destination,
                op,
                index.size,
                self.format_element(source, "k", is_thread_local=True),
                accumulate,
            )
        else:
            offsets = np.concatenate([[0], np.cumsum(np.bincount(index, minlength=destination[2]))])
            table = self.pools.add_table(
                np.concatenate([offsets + offsets.size, np.argsort(index, kind="stable")])
            )
            initial = (
                self.format_operand(destination, destination, "i")
                if accumulate
                else f"{op}::get_identity()"
            )
            term = f"[&](int k) {{ return {self.format_element(source, 'k')}; }}"
            self.emit_assignment(
                destination, lambda i: f"reduce_scattered<{op}>({initial}, {table}, {i}, {term})"
            )

    def _emit_matmul(self, destination: Span, a: Span, b: Span, shape: Sequence[int]) -> None:
        _, inner_size, n = shape
        if destination[2] == 1:
            left, right = (self.format_element(span, "k", is_thread_local=True) for span in (a, b))
            self._emit_reduction(destination, "Add", inner_size, f"{left} * {right}")
            return
        left = self.format_element(a, f"i / {n} * {inner_size} + k")
        right = self.format_element(b, f"k * {n} + i % {n}")
        term = f"[&](int k) {{ return {left} * {right}; }}"
        if inner_size < _PARALLEL_PRODUCT_RATIO * destination[2]:
            self.emit_assignment(destination, lambda _: f"sum_sequentially({inner_size}, {term})")
        else:
            total = f"reduce_range<{self.thread_group}, Add>({inner_size}, {term})"
            target = self.format_element(destination, "i", is_write=True)
            self.emit(
                f"for (int i = 0; i < {destination[2]}; ++i) {{ const double total = {total}; "
                f"if ({self.thread_group}::rank() == 0) {target} = total; }}"
            )
