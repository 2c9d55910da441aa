"""Emits a pass over rows: the row group size, and the storage of per-row values and sums."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._utils.types import Ints
from .device import WARP_SIZE
from .statements import ConstantPools, Op, Span, StatementEmitter, Term

# Every thread of a row group repeats the row's scalar work, so each takes as many elements as fit
# in its registers. Up to four threads share a shorter row, so that their loads fill a memory
# sector.
_ELEMENTS_PER_THREAD, _BYTES_PER_THREAD, _THREADS_PER_SECTOR = 16, 64, 4
# Computed vectors cost more per element than loaded ones.
_COMPUTED_ELEMENTS_PER_THREAD = 8
# Maximum accumulator count per thread. Must equal MAX_REGISTER_SLOTS in rows.cuh.
_MAX_REGISTER_SLOTS = 20


class StoredField(NamedTuple):
    """The storage properties of a field that the generated source depends on."""

    itemsize: int
    stride: int
    width: int
    limit: int
    is_coupled: bool


class LaunchConfig(NamedTuple):
    """The block size, shared memory and work distribution of a launch."""

    block_size: int
    # Whether all blocks execute one run. Otherwise each block executes a separate run.
    is_cooperative: bool
    # Upper bound on the regular batch size. Row groups are widened to use otherwise idle threads.
    batch_size: int
    shared_bytes: int


class ScratchSizes(NamedTuple):
    """Per-block buffer sizes of a pass, in doubles."""

    row_values: int
    partial_sums: int
    sums: int


class _Accumulation(NamedTuple):
    destination: Span
    source: Span
    outer_field: int | None
    group_keys: list[tuple[int, int]]
    offsets: Ints
    is_max: bool


def round_up_to_power_of_two(value: float) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (max(math.ceil(value), 1) - 1).bit_length()


def get_row_group_size(fields: Sequence[StoredField], max_vector_size: int = 1) -> int:
    thread_counts = [max_vector_size / _COMPUTED_ELEMENTS_PER_THREAD]
    for field in fields:
        coalescing = min(field.width * field.itemsize / _BYTES_PER_THREAD, _THREADS_PER_SECTOR)
        thread_counts += [coalescing, field.width / _ELEMENTS_PER_THREAD]
    return round_up_to_power_of_two(max(thread_counts))


def emit_pass(
    run_group: StatementEmitter,
    stream: int,
    has_weights: bool,
    ops: Sequence[Op],
    fields: Sequence[StoredField],
    config: LaunchConfig,
) -> ScratchSizes:
    """Append the pass to `run_group`, and return the buffer sizes that it requires."""
    row_group = _RowGroupEmitter(run_group.pools, ops, fields, config)
    op = "Max" if row_group.accumulations[0].is_max else "Add"
    accumulations, offsets = row_group.accumulations, row_group.offsets
    register_indices = [index for index in offsets if index in row_group.register_indices]
    register_sum_count = sum(row_group.get_sum_count(accumulations[i]) for i in register_indices)
    sum_count = sum(map(row_group.get_sum_count, accumulations))
    partition_count = config.block_size // max(row_group.group_size, WARP_SIZE)
    partial_sums = "m.partial_sums" if partition_count > 1 else "m.sums"
    prefetches = " ".join(f"F{f}::prefetch<G>(row);" for f in row_group.field_indices)
    lines = [
        f"constexpr int G = {row_group.group_size}, PITCH = {row_group.pitch};",
        f"const BatchRows<{stream}, {str(has_weights).lower()}> rows(batch);",
        "const int block_count = get_active_block_count<G>(rows.count);",
    ]
    if row_group.pitch:
        lines.append("double* const row_values = m.row_values + threadIdx.x / G * PITCH;")
    for index in register_indices:
        sum_shape = ", ".join(map(str, row_group.get_sum_shape(accumulations[index])))
        lines.append(f"RegisterSums<G, {sum_shape}> s{index};")
    if sum_count > register_sum_count:
        lines.append(f"clear_sums<{op}>(m, block_count, {register_sum_count}, {sum_count});")
    lines += [
        f"const auto prefetch = [](i64 row) {{ {prefetches} }};",
        "for_each_row<G>(rows, block_count, prefetch,",
        "                [&](i64 row, double weight, bool is_active) {",
        *(f"    {line}" for line in row_group.lines),
        "});",
    ]
    for index in register_indices:
        destination = f"{partial_sums} + {offsets[index]}"
        lines.append(f"s{index}.store_partial_sums({destination}, {register_sum_count});")
    if register_indices and partition_count > 1:
        lines.append(f"add_partial_sums<{partition_count}>(m, {register_sum_count});")
    lines.append(f"totals = reduce_across_blocks<{op}, {sum_count}>(m, block_count);")
    run_group.emit_barrier()
    run_group.lines += ["{", *(f"    {line}" for line in lines), "}"]
    for index, accumulation in enumerate(accumulations):
        totals = ("totals", offsets[index], row_group.get_sum_count(accumulation))
        indices = row_group.get_destination_indices(accumulation)
        run_group.emit_op(
            ("scatter", accumulation.destination, totals, indices, accumulation.is_max, True)
        )
    row_group_count = config.block_size // row_group.group_size
    return ScratchSizes(
        row_group_count * row_group.pitch,
        partition_count * register_sum_count * (partition_count > 1),
        sum_count,
    )


class _RowGroupEmitter(StatementEmitter):
    """Emits the code for one row. Scalars are in registers, and vectors in row group memory."""

    def __init__(
        self,
        pools: ConstantPools,
        ops: Sequence[Op],
        fields: Sequence[StoredField],
        config: LaunchConfig,
    ) -> None:
        super().__init__("Group<G>", pools)
        self._fields = fields
        self.accumulations = [_Accumulation(*op[1:]) for op in ops if op[0] == "accumulate"]
        self.field_indices = sorted({field for op in ops for field in _get_fields(op)})
        values = _merge_spans([span for span in _iter_spans(ops) if span[0] == "row_values"])
        self._value_starts = [start for start, _ in values]
        # Each value's offset in row group memory, or None if it is in a register.
        self._value_offsets: list[int | None] = []
        self._tile_offset = 0
        for _, size in values:
            self._value_offsets.append(self._tile_offset if size > 1 else None)
            self._tile_offset += size if size > 1 else 0
        self.group_size = self._select_group_size(max(size for _, size in values), config)
        self.register_indices = self._select_register_accumulations()
        self.offsets, end = {}, 0
        for index in sorted(
            range(len(self.accumulations)), key=lambda index: index not in self.register_indices
        ):
            self.offsets[index], end = end, end + self.get_sum_count(self.accumulations[index])
        tile_sizes = [
            2 + accumulation.source[2]
            for index, accumulation in enumerate(self.accumulations)
            if index not in self.register_indices
        ]
        required_size = self._tile_offset + max(tile_sizes, default=0)
        # An odd pitch avoids shared memory bank conflicts between row groups.
        self.pitch = required_size and required_size | 1
        self._emit_ops(ops)

    def get_sum_shape(self, accumulation: _Accumulation) -> tuple[int, int, int]:
        """Return (group count, element count, width) of the accumulation's sums."""
        group_count = math.prod(self._fields[field].limit for field, _ in accumulation.group_keys)
        if accumulation.outer_field is None:
            return group_count, 1, accumulation.source[2]
        return group_count, accumulation.source[2], self._fields[accumulation.outer_field].width

    def get_sum_count(self, accumulation: _Accumulation) -> int:
        return math.prod(self.get_sum_shape(accumulation))

    def get_destination_indices(self, accumulation: _Accumulation) -> Ints:
        """Return the index in the accumulation's destination of each of its sums."""
        offsets: Ints = np.zeros(1, np.int64)
        for field, stride in accumulation.group_keys:
            offsets = np.add.outer(offsets, stride * np.arange(self._fields[field].limit))
        width = (
            1 if accumulation.outer_field is None else self._fields[accumulation.outer_field].width
        )
        offsets = np.add.outer(offsets, accumulation.offsets)
        return np.add.outer(offsets, np.arange(width)).reshape(-1)

    def get_register(self, span: Span) -> str | None:
        if span[0] != "row_values":
            return None
        index = bisect_right(self._value_starts, span[1]) - 1
        return f"v{index}" if self._value_offsets[index] is None else None

    def format_pointer(self, span: Span) -> str:
        if span[0] != "row_values":
            return super().format_pointer(span)
        index = bisect_right(self._value_starts, span[1]) - 1
        offset = (self._value_offsets[index] or 0) + span[1] - self._value_starts[index]
        return f"row_values + {offset}"

    def _count_registers(self, accumulation: _Accumulation, group_size: int) -> int:
        group_count, element_count, width = self.get_sum_shape(accumulation)
        return group_count * element_count * math.ceil(width / group_size)

    def _select_group_size(self, max_vector_size: int, config: LaunchConfig) -> int:
        fields = [self._fields[field] for field in self.field_indices]
        max_useful_size = min(
            WARP_SIZE, round_up_to_power_of_two(max([max_vector_size, *(f.width for f in fields)]))
        )
        group_size = max(
            get_row_group_size(fields, max_vector_size),
            min(max_useful_size, config.block_size // config.batch_size),
        )
        while (
            group_size < max_useful_size
            and sum(self._count_registers(s, group_size) for s in self.accumulations)
            > _MAX_REGISTER_SLOTS
        ):
            group_size *= 2
        return min(group_size, config.block_size)

    def _select_register_accumulations(self) -> set[int]:
        costs = [
            self._count_registers(accumulation, self.group_size)
            for accumulation in self.accumulations
        ]
        register_indices, free_register_count = set(), _MAX_REGISTER_SLOTS
        for index in np.argsort(costs, kind="stable").tolist():
            free_register_count -= costs[index]
            if free_register_count >= 0 and not self.accumulations[index].is_max:
                register_indices.add(index)
        return register_indices

    def _emit_ops(self, ops: Sequence[Op]) -> None:
        loaded_fields = {op[2] for op in ops if op[0] == "row_dot"}
        outer_fields = {self.accumulations[index].outer_field for index in self.register_indices}
        loaded_fields |= outer_fields - {None}
        self.lines += [f"const Row<F{field}, G> r{field}(row);" for field in sorted(loaded_fields)]
        if scalars := [f"v{n}" for n, offset in enumerate(self._value_offsets) if offset is None]:
            self.lines.append(f"double {', '.join(scalars)};")
        self._emitted_accumulation_count = 0
        for op in ops:
            self.emit_op(op)
        # The next row reuses the row group's memory.
        if self._tile_offset:
            self.emit_barrier()

    def _emit_load(self, destination: Span, field: int) -> None:
        self.emit_assignment(destination, lambda i: f"F{field}::load_value(row, {i})")

    def _emit_lookup(self, destination: Span, table: Span, field: int) -> None:
        pointer, offset = (
            self.format_pointer(table),
            f"F{field}::load_index(row) * {destination[2]}",
        )
        self.emit_assignment(destination, lambda i: f"({pointer})[{offset} + {i}]")

    def _emit_onehot(self, destination: Span, field: int) -> None:
        self.emit_assignment(destination, lambda i: f"F{field}::load_index(row) == {i}")

    def _emit_weighted_sum(self, destination: Span, terms: Sequence[Term]) -> None:
        self.emit_assignment(
            destination, lambda i: f"weight * ({self._format_sum(destination, terms, i)})"
        )

    def _emit_row_dot(self, pairs: Sequence[tuple[Span, Span]], field: int) -> None:
        width = self._fields[field].width
        for weights, destination in self._merge_row_dots(pairs, width):
            if name := self.get_register(destination):
                self.emit(f"{name} = r{field}.dot({self.format_pointer(weights)});")
                continue
            self.emit(
                f"for (int i = 0; i < {destination[2]}; ++i) {{ "
                f"const double dot = r{field}.dot({self.format_pointer(weights)} + i * {width}); "
                "if (i % G == Group<G>::rank()) "
                f"{self.format_element(destination, 'i', True, True)} = dot; }}"
            )

    def _merge_row_dots(
        self, pairs: Sequence[tuple[Span, Span]], width: int
    ) -> list[tuple[Span, Span]]:
        """Merge dot products whose weights and destination elements are both contiguous."""
        merged_pairs: list[tuple[Span, Span]] = []
        for weights, destination in pairs:
            if merged_pairs and destination[1] not in self._value_starts:
                first, (_, start, count) = merged_pairs[-1]
                if (
                    weights[:2] == (first[0], first[1] + count * width)
                    and destination[1] == start + count
                ):
                    merged_pairs[-1] = first, ("row_values", start, count + 1)
                    continue
            merged_pairs.append((weights, destination))
        return merged_pairs

    def _emit_accumulate(self, *_: object) -> None:
        index = self._emitted_accumulation_count
        accumulation = self.accumulations[index]
        self._emitted_accumulation_count += 1
        group = "0"
        for field, _stride in accumulation.group_keys:
            group = f"({group}) * {self._fields[field].limit} + F{field}::load_index(row)"
        group = f"is_active ? {group} : -1"
        if index in self.register_indices:
            if accumulation.outer_field is None:
                term = self.format_element(accumulation.source, "j", is_thread_local=True)
            else:
                element = self.format_element(accumulation.source, "element")
                term = f"{element} * r{accumulation.outer_field}.registers[slot]"
            self.emit(
                f"s{index}.add({group}, [&](int element, int slot, int j) {{ return {term}; }});"
            )
            return
        element_count, tile_offset = accumulation.source[2], self._tile_offset
        self.lines.append(
            "if (Group<G>::rank() == 0) "
            f"row_values[{tile_offset}] = row, row_values[{tile_offset + 1}] = {group};"
        )
        source = self.format_element(accumulation.source, "i", is_thread_local=True)
        self.emit(
            f"FOR_EACH(Group<G>, i, {element_count}) row_values[{tile_offset + 2} + i] = {source};"
        )
        width = (
            1 if accumulation.outer_field is None else self._fields[accumulation.outer_field].width
        )
        outer_factor = (
            "1.0"
            if accumulation.outer_field is None
            else f"F{accumulation.outer_field}::load_value(row, j)"
        )
        op = "Max" if accumulation.is_max else "Add"
        self.lines.append(
            f"accumulate_tile<{op}, G, {element_count}, {width}>("
            f"m.sums + {self.offsets[index]}, m.row_values + {tile_offset}, PITCH, "
            f"[](i64 row, int j) {{ return {outer_factor}; }});"
        )


def _get_fields(op: Op) -> list[int]:
    if op[0] == "accumulate":
        accumulation = _Accumulation(*op[1:])
        fields = [field for field, _ in accumulation.group_keys]
        return fields if accumulation.outer_field is None else [*fields, accumulation.outer_field]
    return [op[-1]] if op[0] in ("load", "row_dot", "lookup", "onehot") else []


def _iter_spans(node: object) -> Iterator[Span]:
    if isinstance(node, tuple) and len(node) == 3 and tuple(map(type, node)) == (str, int, int):
        yield node
    elif isinstance(node, tuple | list):
        for item in node:
            yield from _iter_spans(item)


def _merge_spans(spans: list[Span]) -> list[tuple[int, int]]:
    """Return (start, size) of each interval in the union of overlapping spans."""
    intervals: list[tuple[int, int]] = []
    for _, start, size in sorted(spans):
        if intervals and start < sum(intervals[-1]):
            first, length = intervals[-1]
            intervals[-1] = first, max(length, start + size - first)
        else:
            intervals.append((start, size))
    return intervals
