//! Executes a pass over a batch, block by block.

use std::convert::Infallible;
use std::ops::Range;

use storm_ir::plan::{MAX_BLOCK_SIZE, MEMORY_STREAM_COUNT, Pass};
use storm_numerics::dispatch;

use super::execute_ops;
use super::row_block::RowBlock;
use crate::batch::Batch;
use crate::model::Model;
use crate::parallel::{ParallelContext, execute_in_chunks};
use crate::spaces::Spaces;
use crate::streams::Streams;

#[inline(always)]
pub(crate) fn execute_pass(
    pass: &Pass,
    spaces: &Spaces<f64>,
    streams: &Streams,
    context: &mut ParallelContext,
) {
    let (model, batch) = (&**streams.model(), streams.get_batch(pass.stream));
    let execution = PassExecution { pass, model, batch };
    if pass.is_chunked(batch.row_count) || (pass.is_constant && batch.is_full()) {
        execute_in_chunks(execution, spaces, context);
    } else {
        execution.execute_range(spaces, 0..batch.row_count, false);
    }
}

/// A pass with the data that it reads.
#[derive(Clone, Copy)]
pub(crate) struct PassExecution<'a> {
    pub pass: &'a Pass,
    pub model: &'a Model,
    pub batch: Batch<'a>,
}

impl PassExecution<'_> {
    /// Executes the pass on positions `range` of the batch. With `is_chunked`, the caller divides
    /// unweighted sums by the row count.
    #[inline(always)]
    pub(crate) fn execute_range(self, spaces: &Spaces<f64>, range: Range<usize>, is_chunked: bool) {
        let Self { pass, model, batch } = self;
        let mut block = RowBlock {
            fields: &model.fields,
            scale: if is_chunked { 1.0 } else { 1.0 / batch.row_count as f64 },
            element_stride: pass.block_size,
            is_chunked,
            is_prefetch_split: pass.has_two_reads,
            ..RowBlock::EMPTY
        };
        let Some(buffered_rows) = batch.buffered_rows else {
            return self.execute_consecutive_range(spaces, range, block);
        };
        let mut block_start = range.start;
        while block_start < range.end {
            let block_end = range.end.min(block_start + pass.block_size);
            block.rows = buffered_rows.slice(block_start..block_end);
            if pass.prefetch_distance > 0 {
                let end = buffered_rows.len().min(block_end + pass.prefetch_distance);
                let prefetch_range = block_start + pass.prefetch_distance..end;
                block.prefetch_indices =
                    buffered_rows.as_slice().get(prefetch_range).unwrap_or_default();
            }
            if let (1, &[row]) = (pass.block_size, block.prefetch_indices) {
                pass.fields.iter().for_each(|&field| model.fields[field].prefetch_row(row));
                block.prefetch_indices = &[];
            }
            self.execute_block(spaces, &block);
            block_start = block_end;
        }
    }

    #[inline(always)]
    pub(crate) fn execute_block(self, spaces: &Spaces<f64>, block: &RowBlock) {
        dispatch!(self.model.simd, simd => execute_ops(simd, &self.pass.ops, spaces, block));
    }

    /// [`Self::execute_range`] for a full batch. A chunk is read as `MEMORY_STREAM_COUNT`
    /// interleaved sequences.
    #[inline(never)]
    fn execute_consecutive_range(self, spaces: &Spaces<f64>, range: Range<usize>, block: RowBlock) {
        let segment_length = if block.is_chunked { range.len() / MEMORY_STREAM_COUNT } else { 0 };
        let get_row_index = |i: usize| {
            let is_interleaved = i < MEMORY_STREAM_COUNT * segment_length;
            let interleaved = i % MEMORY_STREAM_COUNT * segment_length + i / MEMORY_STREAM_COUNT;
            range.start + if is_interleaved { interleaved } else { i }
        };
        let Ok(()) = self.model.tables[self.pass.dataset].for_each_block::<Infallible>(
            (0..range.len()).map(get_row_index),
            &mut [0; MAX_BLOCK_SIZE][..self.pass.block_size],
            &mut [0.0; MAX_BLOCK_SIZE],
            |rows, weights| {
                let scale = if weights.is_some() { 1.0 } else { block.scale };
                self.execute_block(spaces, &RowBlock { rows, weights, scale, ..block });
                Ok(())
            },
        );
    }
}
