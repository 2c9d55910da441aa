//! The entry points of code generation: lower, allocate registers, encode.

use storm_ir::layout::ModelLayout;
use storm_ir::lower::tasks::Task;
use storm_ir::plan::{Op, Pass, Plan, SPACE_COUNT};
use storm_ir::tile::RowLayout;

use crate::lower::ops::PlanLowerer;
use crate::lower::rows::{RowOrder, select_block_size};
use crate::lower::tile;
use crate::lower::tile::SpillLayout;
use crate::regalloc::allocate_registers;
use crate::vector_ir::{IrBuilder, Opcode};
use crate::x86_64::Assembler;

/// Bounds the compile time, which is not interruptible, and the instruction cache footprint.
const MAX_INSTRUCTIONS: usize = 50_000;
/// A step on at most this many elements is latency-bound, and 4-lane vectors have lower latency.
const MAX_NARROW_STEP_SIZE: usize = 16;

/// The return value of compiled code in which no check failed.
const SUCCESS_EXIT_CODE: i64 = -1;

/// The addresses and struct offsets through which compiled code reaches the runtime.
#[derive(Clone, Copy)]
pub struct RuntimeAbi {
    /// A System V function `(frame, ops, op_count) -> checks_passed` that interprets operations.
    pub interpreter_address: usize,
    /// The byte offset, in the frame, of the array of base pointers that `Space` indexes.
    pub spaces_offset: usize,
    /// The byte offset, in the frame, of the pointer to the array of batches.
    pub batches_offset: usize,
    /// The size in bytes of one element of that array.
    pub batch_stride: usize,
    /// The byte offset, in a batch, of the pointer to its row indices.
    pub row_indices_offset: usize,
}

/// A position-independent System V function `(frame, rows, trip_count) -> i64`.
pub struct MachineCode {
    pub bytes: Vec<u8>,
    pub entry_offset: usize,
    /// The number of bytes of each space that the code accesses.
    pub space_bytes: [usize; SPACE_COUNT],
}

/// Generates code for one model and one instruction set. Each method returns `None` if its input is
/// unsupported or too large.
pub struct Compiler<'a> {
    pub model: &'a ModelLayout,
    /// The address of the first element of each field, which the code embeds.
    pub field_addresses: Vec<usize>,
    /// Lanes in the widest vector: 4 or 8.
    pub vector_width: usize,
    pub abi: RuntimeAbi,
}

impl Compiler<'_> {
    /// Compiles the plans of a step, which must outlive the code. `batch_size` is the row count of
    /// every batch, if that is fixed. The code returns the level whose check failed, or -1.
    pub fn compile_step(
        &self,
        tasks: &[Task],
        plans: &[&Plan],
        batch_size: Option<usize>,
    ) -> Option<MachineCode> {
        let is_latency_bound =
            batch_size.is_some_and(|size| size * self.model.dimension() <= MAX_NARROW_STEP_SIZE);
        self.compile_function(if is_latency_bound { 4 } else { self.vector_width }, |builder| {
            let mut lowerer = PlanLowerer::new(self.model, &self.field_addresses, builder);
            tasks.iter().zip(plans).try_for_each(|(task, plan)| {
                let exit_code = if let Task::Check { level } = task { *level } else { 0 };
                lowerer.lower_plan(&plan.ops, batch_size, exit_code);
                (builder.function.borrow().instructions.len() <= MAX_INSTRUCTIONS).then_some(())
            })
        })
    }

    /// Compiles a loop over the full blocks of one chunk of `pass`. Also returns the block size.
    pub fn compile_chunk(&self, pass: &Pass, order: RowOrder) -> Option<(MachineCode, usize)> {
        let block_size = select_block_size(self.model, pass, self.vector_width, usize::MAX)?;
        // Memory operands have 32-bit displacements.
        let is_addressable =
            |&field: &usize| self.model.field_layouts[field].stride * pass.chunk_size < 1 << 27;
        if order == RowOrder::Consecutive && !pass.fields.iter().all(is_addressable) {
            return None;
        }
        let machine_code = self.compile_function(self.vector_width, |builder| {
            PlanLowerer::new(self.model, &self.field_addresses, builder)
                .lower_chunk(pass, block_size, order);
            Some(())
        })?;
        Some((machine_code, block_size))
    }

    /// Compiles operations of a tile that read no rows.
    pub fn compile_tile_ops(&self, ops: &[Op]) -> Option<MachineCode> {
        self.compile_function(self.vector_width, |builder| {
            tile::lower_ops(builder, self.model, (ops, None), 1, None)
        })
    }

    /// Compiles a loop of a tile over blocks of `block_size` rows. With a `spill_layout`, the trip
    /// count must be 1.
    pub fn compile_tile_pass(
        &self,
        pass: (&[Op], &RowLayout),
        block_size: usize,
        spill_layout: Option<SpillLayout>,
    ) -> Option<MachineCode> {
        self.compile_function(self.vector_width, |builder| {
            tile::lower_loop(builder, self.model, pass, block_size, spill_layout)
        })
    }

    fn compile_function(
        &self,
        width: usize,
        lower: impl FnOnce(&IrBuilder) -> Option<()>,
    ) -> Option<MachineCode> {
        let builder = IrBuilder { width, function: Default::default() };
        lower(&builder)?;
        let function = builder.function.into_inner();
        let mut exit_codes: Vec<usize> = (function.instructions.iter())
            .filter_map(|instruction| match instruction.opcode {
                Opcode::ExitIf { exit_code, .. } => Some(exit_code),
                Opcode::Call { exit_code, .. } => exit_code,
                _ => None,
            })
            .collect();
        exit_codes.dedup();
        let mut assembler =
            Assembler::new(self.abi, width, &function.constants, exit_codes.into_iter());
        let spill_slot_count = allocate_registers(&function, &mut assembler);
        let (bytes, entry_offset) = assembler.finish(SUCCESS_EXIT_CODE, spill_slot_count)?;
        Some(MachineCode { bytes, entry_offset, space_bytes: function.compute_space_bytes() })
    }
}
