//! Everything that the execution of a plan for one run accesses.

use std::cell::Cell;
use std::mem::offset_of;

use storm_ir::plan::{Op, Setting, Space};
use storm_numerics::buffer::Buffer;
use storm_numerics::dispatch;
use storm_numerics::simd::{as_cells, get_cell_pointer};

use crate::interpreter::call::invoke_callback;
use crate::interpreter::execute_ops;
use crate::interpreter::pass::execute_pass;
use crate::interpreter::row_block::RowBlock;
use crate::model::Model;
use crate::parallel::ParallelContext;
use crate::spaces::Spaces;
use crate::streams::{RawBatch, Streams};

/// Machine code reads the first two fields.
#[repr(C)]
pub(crate) struct Frame<'a> {
    /// Borrows the buffers exclusively, except for the constants.
    spaces: Spaces<'a, f64>,
    batches: *const RawBatch,
    streams: &'a mut Streams,
    context: &'a mut ParallelContext,
}

impl<'a> Frame<'a> {
    pub(crate) const BATCHES_OFFSET: usize = offset_of!(Frame, batches);

    /// `buffers` are the current, previous and scratch states, the temporaries and the row values.
    /// `constants` replaces those of the model.
    #[inline(always)]
    pub(crate) fn new(
        buffers: [&'a mut Buffer; 5],
        constants: Option<&'a Buffer>,
        streams: &'a mut Streams,
        context: &'a mut ParallelContext,
    ) -> Self {
        let [current, previous, scratch, temporaries, row_values] =
            buffers.map(|buffer| as_cells(buffer.get_padded_mut()));
        let (start, len) = constants.unwrap_or(&streams.model().constants).get_raw_parts();
        // SAFETY: `constants` and the model of `streams` live for `'a`, and a `Cell<f64>` has the
        // layout of an `f64`. A frame executes only validated plans, which never write to constants.
        let constants = unsafe { std::slice::from_raw_parts(start.cast::<Cell<f64>>(), len) };
        let spaces =
            Spaces::new([current, previous, scratch, constants, temporaries, row_values, &[]]);
        Self { spaces, batches: streams.get_raw_batches(), streams, context }
    }

    #[inline(always)]
    pub(crate) fn split_borrows(&mut self) -> (&Spaces<'_, f64>, &Streams, &mut ParallelContext) {
        (&self.spaces, self.streams, self.context)
    }

    /// The current state, followed by padding, and the model.
    #[inline(always)]
    pub(crate) fn get_state_mut(&mut self) -> (&mut [f64], &Model) {
        let state = self.spaces.get_space(Space::Current);
        let start = get_cell_pointer(state, state.len());
        // SAFETY: the frame borrows the state exclusively, and lends its cells only for the
        // duration of a borrow of `self`.
        (unsafe { std::slice::from_raw_parts_mut(start, state.len()) }, self.streams.model())
    }

    /// Swaps the current and the previous state, and moves to the next buffered batches.
    #[inline(always)]
    pub(crate) fn advance_step(&mut self) {
        let current = self.spaces.get_space(Space::Current);
        self.spaces.set_space(Space::Current, self.spaces.get_space(Space::Previous));
        self.spaces.set_space(Space::Previous, current);
        self.streams.advance_batches();
    }

    /// Interprets `ops` of a validated plan, and returns whether all their bounds checks passed.
    #[inline(never)]
    pub(crate) fn execute_ops(&mut self, mut ops: &[Op]) -> bool {
        let is_control_op = |op: &Op| matches!(op, Op::Prox { .. } | Op::Pass(_) | Op::Call(_));
        let mut failed_lanes = 0;
        while let Some(op) = ops.first() {
            let mut op_count = 1;
            match op {
                Op::Prox { x } => {
                    let step_size =
                        self.spaces.get_space(Space::Temporaries)[Setting::StepSize as usize].get();
                    let (state, model) = self.get_state_mut();
                    model.prox.apply(model.simd, &mut state[x.offset..], step_size);
                }
                Op::Pass(pass) => execute_pass(pass, &self.spaces, self.streams, self.context),
                Op::Call(call) => invoke_callback(call, self, None),
                _ => {
                    op_count = ops.iter().position(is_control_op).unwrap_or(ops.len());
                    let (ops, block) = (&ops[..op_count], &RowBlock::EMPTY);
                    failed_lanes |= dispatch!(self.streams.model().simd, simd => execute_ops(simd, ops, &self.spaces, block));
                }
            }
            ops = &ops[op_count..];
        }
        failed_lanes == 0
    }
}
