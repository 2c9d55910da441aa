//! Maps generated machine code into executable memory and calls it.
//!
//! Dispatch dominates the cost of interpreting a step on a few short rows. Long vectors, sparse
//! rows and processors without AVX2 use the interpreter.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};
use storm_codegen::{Compiler, MachineCode, RowOrder, RuntimeAbi, SpillLayout, TILE_BLOCK_SIZE};
use storm_ir::lower::tasks::Task;
use storm_ir::plan::{Op, Pass, Plan, SPACE_COUNT, Space};
use storm_ir::tile::RowLayout;
use storm_numerics::simd::get_jit_vector_width;

use crate::data::Field;
use crate::frame::Frame;
use crate::interpreter::pass::PassExecution;
use crate::interpreter::tile::row_table::DescriptorBlock;
use crate::kernels::tile::Lanes;
use crate::model::{Model, ValidatedPlan};
use crate::spaces::Spaces;
use crate::streams::RawBatch;

macro_rules! define_entry_points {
    ($abi:literal) => {
        /// Takes the frame or only its spaces, a row index or the address of row indices or
        /// descriptors, and a loop's trip count.
        type EntryPoint = unsafe extern $abi fn(*const c_void, usize, usize) -> i64;

        /// The interpreter entry point that machine code calls for ops that were not compiled.
        ///
        /// # Safety
        /// `ops` must point to `op_count` operations of a validated plan.
        unsafe extern $abi fn interpret(frame: &mut Frame, ops: *const Op, op_count: usize) -> bool {
            // SAFETY: the caller guarantees the operations.
            frame.execute_ops(unsafe { std::slice::from_raw_parts(ops, op_count) })
        }
    };
}
cfg_select! {
    target_arch = "x86_64" => { define_entry_points!("sysv64"); }
    _ => { define_entry_points!("C"); }
}

/// Returns `None` if the instruction set of `model` has no code generator.
fn create_compiler(model: &Model) -> Option<Compiler<'_>> {
    let abi = RuntimeAbi {
        interpreter_address: (interpret as *const ()).addr(),
        // A frame starts with its spaces, and those with their pointers.
        spaces_offset: 0,
        batches_offset: Frame::BATCHES_OFFSET,
        batch_stride: size_of::<RawBatch>(),
        row_indices_offset: RawBatch::ROW_INDICES_OFFSET,
    };
    let vector_width = get_jit_vector_width(model.simd)?;
    let field_addresses = model.fields.iter().map(Field::base_address).collect();
    Some(Compiler { model, field_addresses, vector_width, abi })
}

/// Machine code on spaces of `V`.
struct ExecutableFunction<V> {
    bytes: Mmap,
    entry_offset: usize,
    /// The number of values of each space that the code accesses.
    space_lengths: [usize; SPACE_COUNT],
    value: PhantomData<V>,
}

impl<V> ExecutableFunction<V> {
    /// Returns `None` if the operating system denies executable memory.
    fn new(code: &MachineCode) -> Option<Self> {
        let mut bytes = MmapMut::map_anon(code.bytes.len()).ok()?;
        bytes.copy_from_slice(&code.bytes);
        Some(Self {
            bytes: bytes.make_exec().ok()?,
            entry_offset: code.entry_offset,
            space_lengths: code.space_bytes.map(|bytes| bytes.div_ceil(size_of::<V>())),
            value: PhantomData,
        })
    }

    #[inline(always)]
    fn check_spaces(&self, spaces: &Spaces<V>) {
        assert!(spaces.has_lengths(&self.space_lengths), "a space is too short for machine code");
    }

    /// # Safety
    /// `spaces` must pass [`Self::check_spaces`], and for a step it must point to a whole frame.
    /// The rows that the code reads must be valid, and a loop's `trip_count` must be positive.
    #[inline(always)]
    unsafe fn call(&self, spaces: *const Spaces<V>, rows: usize, trip_count: usize) -> i64 {
        // SAFETY: the assembler emitted a function with signature `EntryPoint` at `entry_offset`,
        // and the caller guarantees its arguments.
        unsafe {
            let entry_point: EntryPoint =
                std::mem::transmute(self.bytes.as_ptr().add(self.entry_offset));
            entry_point(spaces.cast(), rows, trip_count)
        }
    }
}

/// The tasks of one step, compiled into one function.
pub struct CompiledStep {
    function: ExecutableFunction<f64>,
    pub(crate) temporaries_size: usize,
    pub(crate) row_values_size: usize,
    /// The row count of every batch, if the code is specialized for one.
    batch_size: Option<usize>,
    /// The model whose field addresses the code embeds.
    model_id: usize,
    /// Keeps alive the ops whose addresses the code embeds.
    _plans: Vec<Arc<ValidatedPlan>>,
}

impl CompiledStep {
    /// `batch_size` is the number of row indices in every stream's batch, if that is fixed.
    pub(crate) fn new(model: &Model, tasks: &[Task], batch_size: Option<usize>) -> Option<Self> {
        let validated_plans: Vec<Arc<ValidatedPlan>> =
            tasks.iter().map(|&task| model.get_plan(task).ok()).collect::<Option<_>>()?;
        let plans: Vec<&Plan> = validated_plans.iter().map(|plan| &***plan).collect();
        let mut code = create_compiler(model)?.compile_step(tasks, &plans, batch_size)?;
        // The two states are swapped between repetitions.
        let [current, previous] = [Space::Current as usize, Space::Previous as usize];
        let state_bytes = code.space_bytes[current].max(code.space_bytes[previous]);
        (code.space_bytes[current], code.space_bytes[previous]) = (state_bytes, state_bytes);
        Some(Self {
            function: ExecutableFunction::new(&code)?,
            temporaries_size: plans.iter().map(|plan| plan.temporaries_size).max()?,
            row_values_size: plans.iter().map(|plan| plan.row_values_size).max()?,
            batch_size,
            model_id: model.id,
            _plans: validated_plans,
        })
    }

    /// Executes the step, and repeats it on the buffered batches while `should_continue` accepts
    /// the new state. Returns the level whose bounds check failed, and the number of repetitions.
    #[inline(always)]
    pub(crate) fn execute_repeatedly(
        &self,
        mut frame: Frame,
        mut should_continue: impl FnMut(&[f64]) -> bool,
    ) -> (Option<usize>, u64) {
        let (spaces, streams, _) = frame.split_borrows();
        self.function.check_spaces(spaces);
        assert!(streams.model().id == self.model_id, "the step belongs to another model");
        let max_repeat_count = self.batch_size.map_or(0, |batch_size| {
            assert!(streams.has_sampled_batches(batch_size), "a batch does not fit the step");
            streams.count_buffered_steps()
        });
        let mut repeat_count = 0;
        loop {
            // SAFETY: the spaces, the model and the batches were checked above, and `advance_step`
            // preserves those checks. A step has no trip count.
            let exit_code = unsafe { self.function.call((&raw mut frame).cast(), 0, 0) };
            let failed_level = usize::try_from(exit_code).ok();
            if failed_level.is_some()
                || frame.split_borrows().2.error.is_some()
                || repeat_count == max_repeat_count
                || !should_continue(frame.get_state_mut().0)
            {
                return (failed_level, repeat_count);
            }
            repeat_count += 1;
            frame.advance_step();
        }
    }
}

/// The full blocks of one chunk of a pass, compiled.
pub(crate) struct CompiledChunk {
    function: ExecutableFunction<f64>,
    block_size: usize,
    /// The ids of the model and the pass, and the row order.
    key: (usize, usize, RowOrder),
}

impl CompiledChunk {
    pub(crate) fn new(model: &Model, pass: &Pass, order: RowOrder) -> Option<Self> {
        let (code, block_size) = create_compiler(model)?.compile_chunk(pass, order)?;
        let key = (model.id, pass.id, order);
        Some(Self { function: ExecutableFunction::new(&code)?, block_size, key })
    }

    /// Adds leading rows at positions `range` of the batch to the partial sums. Returns their count.
    pub(crate) fn execute(
        &self,
        execution: PassExecution,
        spaces: &Spaces<f64>,
        range: Range<usize>,
    ) -> usize {
        let PassExecution { pass, model, batch } = execution;
        let (order, first_row, row_count, bound) = match batch.buffered_rows {
            None => {
                let row_count = if range.len() == pass.chunk_size { range.len() } else { 0 };
                (RowOrder::Consecutive, range.start, row_count, range.end)
            }
            Some(rows) => {
                // The last rows are interpreted, because prefetching would read past the indices.
                let indices = &rows[range.start..batch.row_count];
                let row_count =
                    range.len().min(indices.len().saturating_sub(pass.prefetch_distance));
                (RowOrder::Indexed, indices.as_ptr().expose_provenance(), row_count, rows.bound())
            }
        };
        assert!(self.key == (model.id, pass.id, order) && bound <= model.row_counts[pass.dataset]);
        self.function.check_spaces(spaces);
        let block_count = row_count / self.block_size;
        if block_count > 0 {
            // SAFETY: the spaces and the rows were checked above. Consecutive rows are a full
            // chunk, and indexed rows are followed by `prefetch_distance` more indices.
            unsafe { self.function.call(spaces, first_row, block_count) };
        }
        block_count * self.block_size
    }
}

/// Operations of a tile, compiled.
pub struct CompiledTile {
    function: ExecutableFunction<Lanes>,
    /// The row layout and the block size, which is a power of two. `None` if no rows are read.
    rows: Option<(Arc<RowLayout>, usize)>,
}

impl CompiledTile {
    /// Compiles operations that read no rows.
    pub(crate) fn from_ops(model: &Model, ops: &[Op]) -> Option<Self> {
        let code = create_compiler(model)?.compile_tile_ops(ops)?;
        Some(Self { function: ExecutableFunction::new(&code)?, rows: None })
    }

    /// Compiles a pass for each block size up to `batch_size`, largest first, until one fails.
    pub(crate) fn compile_blocks(
        model: &Model,
        (ops, layout): (&[Op], &Arc<RowLayout>),
        batch_size: usize,
        spill_layout: Option<SpillLayout>,
    ) -> Vec<Self> {
        let compile = |block_size| {
            let code = create_compiler(model)?.compile_tile_pass(
                (ops, layout),
                block_size,
                spill_layout,
            )?;
            Some(Self {
                function: ExecutableFunction::new(&code)?,
                rows: Some((layout.clone(), block_size)),
            })
        };
        [TILE_BLOCK_SIZE, 1]
            .into_iter()
            .filter(|&size| size <= batch_size)
            .map_while(compile)
            .collect()
    }

    #[inline(always)]
    pub(crate) fn block_size(&self) -> usize {
        self.rows.as_ref().map_or(0, |rows| rows.1)
    }

    /// Executes the operations on at most `max_block_count` leading blocks of `rows`, or once if
    /// they read no rows. Returns the number of rows read.
    #[inline(always)]
    pub(crate) fn execute(
        &self,
        spaces: &Spaces<Lanes>,
        rows: &DescriptorBlock,
        max_block_count: usize,
    ) -> usize {
        let block_count = self.rows.as_ref().map_or(1, |(layout, block_size)| {
            assert!(std::ptr::eq(&**layout, rows.layout()), "the rows belong to another pass");
            // A division would cost as much as several rows.
            max_block_count.min(rows.len() >> block_size.trailing_zeros())
        });
        if block_count > 0 {
            self.function.check_spaces(spaces);
            // SAFETY: the spaces were checked, and `rows` has valid descriptors for `block_count`
            // blocks in the layout that was compiled.
            unsafe { self.function.call(spaces, rows.get_address(), block_count) };
        }
        block_count * self.block_size()
    }
}
