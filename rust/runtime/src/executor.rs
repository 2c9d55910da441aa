//! Owns the buffers and batches of a run, and executes plans on them.

use std::sync::Arc;

use storm_ir::lower::tasks::Task;
use storm_ir::plan::{Operand, SETTING_SLOT_COUNT, Setting, Space};
use storm_numerics::buffer::Buffer;
use storm_numerics::error::{Error, Result};

use crate::executable::CompiledStep;
use crate::frame::Frame;
use crate::model::{Model, ValidatedPlan};
use crate::parallel::ParallelContext;
use crate::row_override::RowOverride;
use crate::streams::Streams;

pub struct Executor {
    /// The current state, the previous state, and a state-sized buffer for auxiliary results.
    pub current: Buffer,
    pub previous: Buffer,
    pub scratch: Buffer,
    pub streams: Streams,
    /// A row substitution for interpreted plans. Compiled steps ignore it.
    pub row_override: Option<RowOverride>,
    temporaries: Buffer,
    row_values: Buffer,
    parallel_context: ParallelContext,
}

impl Executor {
    /// Creates an executor in which every stream reads all rows.
    pub fn new(model: Arc<Model>, parallel_context: ParallelContext) -> Self {
        let [current, previous, scratch] = [(); 3].map(|()| Buffer::zeros(model.state_size()));
        Self {
            current,
            previous,
            scratch,
            streams: Streams::new(model),
            row_override: None,
            temporaries: Buffer::zeros(SETTING_SLOT_COUNT),
            row_values: Buffer::zeros(0),
            parallel_context,
        }
    }

    #[inline(always)]
    pub fn model(&self) -> &Arc<Model> {
        self.streams.model()
    }

    #[inline(always)]
    pub fn setting_mut(&mut self, setting: Setting) -> &mut f64 {
        &mut self.temporaries[setting as usize]
    }

    /// Swaps the current and the previous state.
    #[inline(always)]
    pub fn swap_states(&mut self) {
        std::mem::swap(&mut self.current, &mut self.previous);
    }

    /// Runs `task` on at most the first `max_rows` rows of each batch of `level`.
    pub fn run_task_on_prefix(&mut self, task: Task, level: usize, max_rows: usize) -> Result<()> {
        let get_row_count = |(_, stream)| (stream, self.streams.get_batch(stream).row_count);
        let row_counts: Vec<_> = self.model().iter_streams(level).map(get_row_count).collect();
        for &(stream, row_count) in &row_counts {
            self.streams.resize_batch(stream, row_count.min(max_rows));
        }
        let result = self.run_task(task);
        for (stream, row_count) in row_counts {
            self.streams.resize_batch(stream, row_count);
        }
        result
    }

    pub fn poll_interrupt(&mut self) -> Result<()> {
        if (self.parallel_context.poll)() { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn run_task(&mut self, task: Task) -> Result<()> {
        let plan = self.model().get_plan(task)?;
        self.execute_plan(&plan).map(drop)
    }

    /// Executes a plan of this model, and returns whether its bounds checks passed.
    #[inline(always)]
    pub fn execute_plan(&mut self, plan: &ValidatedPlan) -> Result<bool> {
        if plan.ops.is_empty() {
            return Ok(true);
        }
        assert!(plan.model_id == self.model().id, "the plan belongs to another model");
        let (mut frame, row_override) =
            self.create_frame(plan.temporaries_size, plan.row_values_size);
        let checks_passed = match row_override {
            Some(row_override) => row_override.execute_ops(&plan.ops, &mut frame),
            None => frame.execute_ops(&plan.ops),
        };
        self.take_error().map(|()| checks_passed)
    }

    /// Executes a compiled step of this model on the batches from [`Streams::sample_batches`].
    /// Repeats it while further batches are buffered and `should_continue` accepts the new state.
    /// Returns the level whose checks failed, if any.
    #[inline(always)]
    pub fn repeat_compiled_step(
        &mut self,
        step: &CompiledStep,
        should_continue: impl FnMut(&[f64]) -> bool,
    ) -> Result<Option<usize>> {
        let (frame, _) = self.create_frame(step.temporaries_size, step.row_values_size);
        let (failed_level, repeat_count) = step.execute_repeatedly(frame, should_continue);
        self.streams.skip_steps(repeat_count);
        if repeat_count % 2 == 1 {
            self.swap_states();
        }
        self.take_error().map(|()| failed_level)
    }

    /// Reads an operand of the most recently executed plan.
    pub fn read_operand(&self, operand: Operand) -> &[f64] {
        let space = match operand.address.space {
            Space::Current => &self.current,
            Space::Constants => &self.model().constants,
            _ => &self.temporaries,
        };
        &space[operand.address.offset..][..operand.size]
    }

    #[inline(always)]
    fn create_frame(
        &mut self,
        temporaries_size: usize,
        row_values_size: usize,
    ) -> (Frame<'_>, Option<&RowOverride>) {
        let Self { current, previous, scratch, temporaries, row_values, row_override, .. } = self;
        temporaries.reserve(temporaries_size);
        row_values.reserve(row_values_size);
        let buffers = [current, previous, scratch, temporaries, row_values];
        let row_override = row_override.as_ref();
        let constants = row_override.and_then(|row_override| row_override.constants.as_ref());
        (
            Frame::new(buffers, constants, &mut self.streams, &mut self.parallel_context),
            row_override,
        )
    }

    /// Returns and clears the error of a callback or an interrupt.
    #[inline(always)]
    fn take_error(&mut self) -> Result<()> {
        self.parallel_context.error.take_if(|_| true).map_or(Ok(()), Err)
    }
}
