"""Assembles a kernel's source from constants, the files in source/ and a problem's plans."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._ir.objective import CompiledObjective
from ..._ir.program import Check, Program
from ..._utils.types import Floats
from ..extension import core
from . import structs
from .device import RESIDENT_THREAD_COUNT, read_source_file
from .domains import generate_prox_calls
from .row_pass import LaunchConfig, ScratchSizes, StoredField, emit_pass
from .statements import ConstantPool, ConstantPools, Op, Span, StatementEmitter

# Compilation takes about 1 ms per operation, and grows superlinearly for large programs.
MAX_OP_COUNT = 50_000

# The `Estimate` enumerator for each plan role.
_ESTIMATE_KINDS = {
    "tracked": "TRACKED",
    "reinitialized": "REINITIALIZED",
    "reset": "RESET",
    "values": "VALUES",
    "jacobians": "JACOBIANS",
    "batch_max": "BATCH_MAXIMA",
    "objective": "OBJECTIVE",
}
_LOG_SCALE_MARKER = -2


class Plans(NamedTuple):
    """The result of `_core.export_plans`."""

    # (role, level, operations, temporary size) of each plan.
    plans: list[tuple[str, int, list[Op], int]]
    constants: Floats
    # For each group field: its index, and the offset of its reciprocal weights in `constants`.
    group_weight_offsets: list[tuple[int, int]]


class KernelOptions(NamedTuple):
    """Compile-time options of a kernel, other than its problem and launch configuration."""

    # "evaluate" for a full-batch evaluation, or "run" for the step loop.
    kernel_name: str
    has_radius: bool = False
    is_adaptive: bool = False
    has_refresh: bool = False
    has_split_refresh: bool = False
    records_points: bool = False
    records_states: bool = False
    # The number of smoothing parameters at the end of the program's state.
    smoothing_count: int = 0


class KernelSource(NamedTuple):
    text: str
    constants: Floats
    tables: NDArray[np.int32]
    shared_bytes: int
    # Device memory sizes in doubles: per run group, per block, and per launch.
    run_group_memory_size: int
    block_memory_size: int
    totals_size: int
    run_group_is_grid: bool


def generate_source(
    objective: CompiledObjective,
    plans: Plans,
    state_size: int,
    fields: Sequence[StoredField],
    is_weighted: Sequence[bool],
    config: LaunchConfig,
    options: KernelOptions,
) -> KernelSource:
    program = objective.program
    pools = ConstantPools(
        ConstantPool(plans.constants, np.float64),
        ConstantPool(_build_element_table(program, state_size), np.int32),
    )
    function_table = _FunctionTable(objective, pools, fields, is_weighted, config)
    required_plans = [
        plan for plan in plans.plans if _is_plan_required(plan[0], plan[1], program, options)
    ]
    op_count = sum(
        1 + (len(op[3]) if op[0] == "pass" else 0) for plan in required_plans for op in plan[2]
    )
    if op_count > MAX_OP_COUNT:
        raise ValueError(
            f"this formula needs {op_count:,} operations, and the GPU's limit is {MAX_OP_COUNT:,}"
        )
    for role, level, ops, _ in required_plans:
        function_table.add_plan(role, level, ops)
    tracked_levels = [level for role, level, *_ in plans.plans if role == "reset"]
    functions = function_table.generate_functions(tracked_levels)
    constants = pools.constants.to_array()
    stream_count = sum(len(level.datasets) for level in program.levels)
    frame_bytes = structs.get_frame_bytes(
        config.block_size, len(fields), stream_count, len(program.levels)
    )
    temporary_size = max(plan[3] for plan in required_plans)
    memory = _MemoryLayout(
        frame_bytes,
        config,
        function_table.scratch_sizes,
        state_size,
        temporary_size,
        constants.size,
    )
    dimension = sum(math.prod(spec.shape) for spec in objective.variables)
    blocks_per_multiprocessor = (
        1 if config.is_cooperative else RESIDENT_THREAD_COUNT // config.block_size
    )
    definitions: dict[str, int | bool] = {
        "BLOCK_SIZE": config.block_size,
        "BLOCKS_PER_MULTIPROCESSOR": blocks_per_multiprocessor,
        "IS_COOPERATIVE": config.is_cooperative,
        "LEVEL_COUNT": len(program.levels),
        "STREAM_COUNT": stream_count,
        "FIELD_COUNT": len(fields),
        "CONSTANT_COUNT": constants.size,
        "FRAME_BYTES": frame_bytes,
        "DIMENSION": dimension,
        "STATE_SIZE": state_size,
        "OBJECTIVE_OFFSET": program.levels[-1].values[0].offset,
        "DIRECTION_OFFSET": state_size - 1 - dimension,
        "SQUARED_NORM_OFFSET": state_size - 1,
        "SMOOTHING_OFFSET": program.state_size - options.smoothing_count,
        "HAS_RESCALING": any(level.rescaled for level in program.levels),
        **{
            name.upper(): value
            for name, value in options._asdict().items()
            if name != "kernel_name"
        },
    }
    parts = [
        *(_format_constant(name, value) for name, value in definitions.items()),
        *memory.iter_declarations(),
        read_source_file("thread_groups.cuh"),
        core.generate_cuda_prelude(),
        *map(read_source_file, ("frame.cuh", "math.cuh", "rows.cuh", "prox.cuh")),
        *(_format_field_type(index, field) for index, field in enumerate(fields)),
        *functions,
        *map(read_source_file, ("update.cuh", f"{options.kernel_name}.cu")),
    ]
    return KernelSource(
        "\n".join(parts),
        constants,
        pools.tables.to_array(),
        8 * memory.allocated_sizes["SHARED"],
        memory.allocated_sizes["PER_RUN_GROUP"],
        memory.allocated_sizes["PER_BLOCK"],
        function_table.scratch_sizes.sums,
        memory.run_group_is_grid,
    )


def _is_plan_required(role: str, level: int, program: Program, options: KernelOptions) -> bool:
    if role in ("values", "jacobians"):
        return options.has_split_refresh and level == 0
    if role == "objective":
        return not (options.records_points or options.records_states)
    if role == "reset":
        return bool(program.levels[level].checks)
    return role != "batch_max" or bool(program.levels[level].rescaled)


def _format_constant(name: str, value: int | bool) -> str:
    kind = "bool" if isinstance(value, bool) else "int"
    return f"constexpr {kind} {name} = {str(value).lower()};"


def _format_field_type(index: int, field: StoredField) -> str:
    storage_type = "float" if field.itemsize == 4 else "double"
    arguments = f"{index}, {field.stride}, {field.width}, {field.limit}"
    return f"using F{index} = Field<{storage_type}, {arguments}, {str(field.is_coupled).lower()}>;"


def _build_element_table(program: Program, state_size: int) -> NDArray[Any]:
    """Return the `ElementInfo` (update.cuh) of each state element."""

    def get_state_indices(outputs: Sequence[Any]) -> NDArray[Any]:
        ranges = [
            np.arange(program.tape[instruction].size) + offset for instruction, offset in outputs
        ]
        return np.concatenate([np.zeros(0, int), *ranges])

    table = np.full((state_size, 3), -1)
    for index, level in enumerate(program.levels):
        values, jacobians = get_state_indices(level.values), get_state_indices(level.jacobians)
        log_scales = get_state_indices([batch_max for _, batch_max in level.rescaled])
        means = get_state_indices(
            [(batch_max.instruction, mean) for mean, batch_max in level.rescaled]
        )
        table[np.concatenate([values, jacobians, log_scales]), 0] = index
        table[values, 1] = values
        table[jacobians, 1], table[jacobians, 2] = level.rows, level.columns
        table[log_scales, 1], table[log_scales, 2] = means, _LOG_SCALE_MARKER
    return table


class _MemoryLayout:
    """Assigns each buffer of frame.cuh to shared memory if it fits, or else to device memory."""

    def __init__(
        self,
        frame_bytes: int,
        config: LaunchConfig,
        scratch_sizes: ScratchSizes,
        state_size: int,
        temporary_size: int,
        constant_count: int,
    ) -> None:
        self._capacity = config.shared_bytes // 8
        if 2 * frame_bytes > config.shared_bytes:
            raise ValueError(
                f"the formula's levels and columns require {2 * frame_bytes:,} bytes of shared "
                f"memory, but the GPU provides {config.shared_bytes:,}"
            )
        self.allocated_sizes = {
            "SHARED": frame_bytes // 8,
            "PER_RUN_GROUP": 0,
            "PER_BLOCK": 0,
            "PER_JOB": 0,
        }
        self._locations: dict[str, tuple[str, int]] = {}
        for name, size in zip(("ROW_VALUES", "PARTIAL_SUMS", "SUMS"), scratch_sizes, strict=True):
            self._allocate(
                name, size, "SHARED" if self._has_shared_capacity(2 * size) else "PER_BLOCK"
            )
        space = (
            "SHARED"
            if self._has_shared_capacity(2 * state_size + temporary_size)
            else "PER_RUN_GROUP"
        )
        for name, size in (
            ("CURRENT", state_size),
            ("PREVIOUS", state_size),
            ("TEMPORARIES", temporary_size),
        ):
            self._allocate(name, size, space)
        self.run_group_is_grid = config.is_cooperative and space != "SHARED"
        self._allocate(
            "CONSTANTS",
            constant_count,
            "SHARED" if self._has_shared_capacity(constant_count) else "PER_JOB",
        )
        self._allocate("SCRATCH", state_size, "PER_RUN_GROUP")
        self._allocate("VIOLATION_MASK", state_size // 2 + 1, "PER_RUN_GROUP")
        # Other blocks read a block's sums from device memory.
        self._locations["PUBLISHED_SUMS"] = self._locations["SUMS"]
        if self._locations["SUMS"][0] == "SHARED":
            self._allocate(
                "PUBLISHED_SUMS", scratch_sizes.sums * config.is_cooperative, "PER_BLOCK"
            )

    def _has_shared_capacity(self, size: int) -> bool:
        return self.allocated_sizes["SHARED"] + size <= self._capacity

    def _allocate(self, name: str, size: int, space: str) -> None:
        self._locations[name] = space, self.allocated_sizes[space]
        # In device memory, each buffer starts on a cache line.
        self.allocated_sizes[space] += size if space == "SHARED" else size + -size % 16

    def iter_declarations(self) -> Iterator[str]:
        yield f"enum MemorySpace {{ {', '.join(self.allocated_sizes)} }};"
        yield _format_constant("RUN_GROUP_IS_GRID", self.run_group_is_grid)
        for name, space in (("RUN_GROUP", "PER_RUN_GROUP"), ("BLOCK", "PER_BLOCK")):
            yield f"constexpr long long {name}_MEMORY_SIZE = {self.allocated_sizes[space]};"
        for name, (space, offset) in self._locations.items():
            yield f"constexpr MemorySpace {name}_SPACE = {space};"
            yield f"constexpr long long {name}_OFFSET = {offset};"


class _FunctionTable:
    """Generates one function per distinct plan, and the dispatchers that the kernels call."""

    def __init__(
        self,
        objective: CompiledObjective,
        pools: ConstantPools,
        fields: Sequence[StoredField],
        is_weighted: Sequence[bool],
        config: LaunchConfig,
    ) -> None:
        self.objective, self.pools, self.scratch_sizes = objective, pools, ScratchSizes(0, 0, 0)
        self.fields, self.is_weighted, self.config = fields, is_weighted, config
        self._names: dict[tuple[str, str], str] = {}
        self._calls: dict[str, dict[int, str]] = {}

    def add_plan(self, role: str, level: int, ops: list[Op]) -> None:
        if not ops:
            return
        run_group = _RunGroupEmitter(self, self.objective.program.levels[level].checks)
        for op in ops:
            run_group.emit_op(op)
        run_group.emit_barrier()
        if role == "check":
            signature = "template <bool MARKS_VIOLATIONS> INLINE bool {}()"
            call = "{}<MARKS_VIOLATIONS>()"
            run_group.lines = ["bool is_valid = true;", *run_group.lines, "return is_valid;"]
        elif any(op[0] == "pass" for op in ops):
            signature, call = "NOINLINE void {}(Batch batch)", "{}(batch)"
            run_group.lines.insert(0, "const double* totals;")
        else:
            signature, call = "INLINE void {}()", "{}()"
        name = self._names.setdefault((signature, _format_body(run_group.lines)), f"{role}_{level}")
        self._calls.setdefault(role, {})[level] = call.format(name)

    def generate_functions(self, tracked_levels: list[int]) -> list[str]:
        def format_cases(role: str, label: str = "{}") -> list[str]:
            calls = self._calls.get(role, {}).items()
            return [f"case {label.format(level)}: return {call};" for level, call in calls]

        def format_switch(
            signature: str, selector: str, lines: list[str], default: str = ""
        ) -> str:
            lines = [f"switch ({selector}) {{", *lines, f"default: return {default};", "}"]
            return f"{signature} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"

        def format_level_predicate(name: str, levels: list[int]) -> str:
            lines = [f"case {level}: return true;" for level in levels]
            return format_switch(f"INLINE bool {name}(int level)", "level", lines, "false")

        levels = self.objective.program.levels
        estimates = [
            case
            for role, kind in _ESTIMATE_KINDS.items()
            for case in format_cases(role, f"{{}} * ESTIMATE_KIND_COUNT + {kind}")
        ]
        directions = format_cases("tracked_direction", "TRACKED")
        directions += format_cases("reinitialized_direction", "REINITIALIZED")
        return [
            f"enum Estimate {{ {', '.join(_ESTIMATE_KINDS.values())}, ESTIMATE_KIND_COUNT }};",
            *(signature.format(name) + body for (signature, body), name in self._names.items()),
            format_switch(
                "INLINE void compute_estimate(Estimate kind, int level, Batch batch)",
                "level * ESTIMATE_KIND_COUNT + kind",
                estimates,
            ),
            format_switch(
                "template <bool MARKS_VIOLATIONS> INLINE bool check_domain(int level)",
                "level",
                format_cases("check"),
                "true",
            ),
            format_switch(
                "INLINE void clip_jacobian(int level)", "level", format_cases("clip_jacobian")
            ),
            format_switch("INLINE void compute_direction(Estimate kind)", "kind", directions),
            format_switch(
                "INLINE void take_proximal_step(int level = 0)",
                "level",
                format_cases("proximal_step"),
            ),
            format_level_predicate("has_tracked_values", tracked_levels),
            format_level_predicate(
                "has_dataset", [k for k, level in enumerate(levels) if level.datasets]
            ),
            "INLINE double compute_penalty()" + _format_body(self._generate_penalty()),
        ]

    def iter_variables(self) -> Iterator[tuple[Span, Any, Floats]]:
        """Yield each variable's span in the current state, its constraint and its L1 weights."""
        start = 0
        for spec, l1 in zip(self.objective.variables, self.objective.l1_weights, strict=True):
            size = math.prod(spec.shape)
            yield ("current", start, size), spec.constraint, l1
            start += size

    def _generate_penalty(self) -> list[str]:
        terms = [
            f"sum += reduce_range<RunGroup, Add>({size}, [&](int i) "
            f"{{ return ({self.pools.add_vector(l1)})[i] * fabs(m.current[{start} + i]); }});"
            for (_, start, size), _, l1 in self.iter_variables()
            if l1.any()
        ]
        return ["double sum = 0.0;", *terms, "return sum;"]


def _format_body(lines: list[str]) -> str:
    return " {\n" + "".join(f"    {line}\n" for line in ["const Memory m;", *lines]) + "}\n"


class _RunGroupEmitter(StatementEmitter):
    """Emits the operations on a run's state."""

    def __init__(self, function_table: _FunctionTable, checks: list[Check]) -> None:
        super().__init__("RunGroup", function_table.pools)
        self._function_table, self._checks = function_table, iter(checks)

    def _emit_pass(self, dataset: int, stream: int, ops: list[Op]) -> None:
        function_table = self._function_table
        scratch_sizes = emit_pass(
            self,
            stream,
            function_table.is_weighted[dataset],
            ops,
            function_table.fields,
            function_table.config,
        )
        function_table.scratch_sizes = ScratchSizes(
            *map(max, function_table.scratch_sizes, scratch_sizes)
        )

    def _emit_check(self, values: Span, lower: float, upper: float) -> None:
        bounds = f"{self.pools.add_scalar(lower)}, {self.pools.add_scalar(upper)}"
        if values[2] == 1:
            self.emit(f"is_valid &= is_in_bounds({self.format_element(values, '0')}, {bounds});")
        else:
            element = self.format_element(values, "i")
            is_violating = f"[&](int i) {{ return !is_in_bounds({element}, {bounds}); }}"
            self.emit(f"is_valid &= !any_of<RunGroup>({values[2]}, {is_violating});")
        check = next(self._checks)
        pairs = self.pools.add_table(np.stack([check.element_indices, check.mean_offsets], axis=1))
        arguments = f"{self.format_pointer(values)}, {bounds}, {pairs}, {check.mean_offsets.size}"
        self.emit(f"if (MARKS_VIOLATIONS) mark_violations({arguments});")

    def _emit_prox(self, _x: Span) -> None:
        self.lines.append("const double step = m.temporaries[STEP];")
        for x, constraint, l1 in self._function_table.iter_variables():
            for call in generate_prox_calls(
                self.format_pointer(x), str(x[2]), constraint, l1, self.pools.add_vector
            ):
                self.format_element(x, "i", is_thread_local=True, is_write=True)
                self.emit(call)
