//! The current batch of each stream, and the samplers that generate them.

use std::mem::offset_of;
use std::sync::Arc;

use storm_ir::plan::Pass;
use storm_numerics::error::{Result, require};
use storm_numerics::random::{CounterRng, RowIndices};

use crate::batch::{Batch, Rows};
use crate::model::Model;

/// The approximate row count of one buffer refill, which covers many steps if batches are small.
const BUFFER_ROW_COUNT: usize = 512;

/// A [`Batch`] in the form that machine code reads.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RawBatch {
    /// Null for all rows. Otherwise it points to `buffered_count` indices below `bound`, which the
    /// enclosing [`Streams`] owns.
    row_indices: *const usize,
    row_count: usize,
    buffered_count: usize,
    /// The number of indices that machine code reads, including those that it prefetches.
    required_count: usize,
    bound: usize,
}

// SAFETY: `row_indices` is a read-only view of a vector that moves with the batch.
unsafe impl Send for RawBatch {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawBatch {}

impl RawBatch {
    pub(crate) const ROW_INDICES_OFFSET: usize = offset_of!(Self, row_indices);

    /// A batch of `rows`, or of all `bound` rows, which machine code cannot read.
    fn new(rows: Option<&[usize]>, bound: usize) -> Self {
        let (row_indices, row_count) =
            rows.map_or((std::ptr::null(), bound), |rows| (rows.as_ptr(), rows.len()));
        Self {
            row_indices,
            row_count,
            buffered_count: row_count,
            required_count: usize::MAX,
            bound,
        }
    }
}

/// Every method that changes a stream's indices also replaces its batch, so no batch dangles.
pub struct Streams {
    model: Arc<Model>,
    /// One per stream. Row indices point into `samplers` or `explicit_rows`.
    batches: Vec<RawBatch>,
    /// One per stream, or none before [`Self::set_samplers`].
    samplers: Vec<BatchSampler>,
    /// By stream, the indices last passed to [`Self::set_batch`].
    explicit_rows: Vec<Option<RowIndices>>,
}

impl Streams {
    /// Every stream initially reads all rows.
    pub(crate) fn new(model: Arc<Model>) -> Self {
        let create_batch = |dataset: usize| RawBatch::new(None, model.row_counts[dataset]);
        let batches: Vec<_> = model.iter_stream_datasets().map(create_batch).collect();
        Self { explicit_rows: vec![None; batches.len()], batches, samplers: Vec::new(), model }
    }

    #[inline(always)]
    pub(crate) fn model(&self) -> &Arc<Model> {
        &self.model
    }

    #[inline(always)]
    pub fn get_batch(&self, stream: usize) -> Batch<'_> {
        let RawBatch { row_indices, row_count, buffered_count, bound, .. } = self.batches[stream];
        // SAFETY: this is the invariant of `RawBatch`, and the indices change only through
        // `&mut self`.
        let buffered_rows = (!row_indices.is_null()).then(|| unsafe {
            Rows::new_unchecked(std::slice::from_raw_parts(row_indices, buffered_count), bound)
        });
        Batch { row_count, buffered_rows }
    }

    /// The address of the batches, which never changes.
    #[inline(always)]
    pub(crate) fn get_raw_batches(&self) -> *const RawBatch {
        self.batches.as_ptr()
    }

    /// Makes `level` read all rows.
    pub fn select_all_rows(&mut self, level: usize) {
        for (dataset, stream) in self.model.iter_streams(level) {
            self.batches[stream] = RawBatch::new(None, self.model.row_counts[dataset]);
        }
    }

    /// Makes `stream` read `rows`, equally weighted, or all rows if `rows` is `None`.
    pub fn set_batch(&mut self, stream: usize, rows: Option<&RowIndices>) -> Result<()> {
        let bound = self.batches[stream].bound;
        require(rows.is_none_or(|rows| rows.is_valid_for(bound)), "a row is out of range")?;
        // The clone shares the indices.
        self.explicit_rows[stream] = rows.cloned();
        self.batches[stream] = RawBatch::new(rows.map(RowIndices::as_slice), bound);
        Ok(())
    }

    /// Sets the row count of `stream`. The batch must have had at least that many rows.
    pub(crate) fn resize_batch(&mut self, stream: usize, row_count: usize) {
        let batch = &mut self.batches[stream];
        (batch.row_count, batch.required_count) = (row_count, usize::MAX);
    }

    /// The total number of rows in the batches of all streams.
    pub fn count_batch_rows(&self) -> u64 {
        self.batches.iter().map(|batch| batch.row_count as u64).sum()
    }

    /// Creates one sampler per stream, and resets every stream to all rows.
    pub fn set_samplers(&mut self, seed: u64, sequences: Option<Vec<IndexSequence>>) -> Result<()> {
        (0..self.model.level_count()).for_each(|level| self.select_all_rows(level));
        self.samplers = BatchSampler::create_per_stream(&self.model, seed, sequences)?;
        Ok(())
    }

    pub fn samplers(&self) -> &[BatchSampler] {
        &self.samplers
    }

    /// Samples the batch of `step` for one stream. An [`IndexSequence`] overrides `batch_size`.
    /// `is_constant_size` allows the following steps to be sampled in advance. Returns the row count.
    #[inline(always)]
    pub fn sample_batch(
        &mut self,
        stream: usize,
        step: u64,
        batch_size: usize,
        is_constant_size: bool,
    ) -> Result<u64> {
        let (sampler, batch) = (&mut self.samplers[stream], &mut self.batches[stream]);
        if !sampler.has_buffered_batch(step, batch_size) {
            // A refill that fails may already have reallocated the indices.
            *batch = RawBatch::new(None, batch.bound);
            sampler.refill_buffer(&self.model, step, batch_size, is_constant_size)?;
        }
        *batch = sampler.take_batch();
        Ok(batch.row_count as u64)
    }

    /// [`Self::sample_batch`] for all streams. Returns their total row count.
    #[inline(always)]
    pub fn sample_batches(
        &mut self,
        step: u64,
        batch_size: usize,
        is_constant_size: bool,
    ) -> Result<u64> {
        let mut row_count = 0;
        for stream in 0..self.samplers.len() {
            row_count += self.sample_batch(stream, step, batch_size, is_constant_size)?;
        }
        Ok(row_count)
    }

    /// Whether machine code for `batch_size` can read every batch.
    #[inline(always)]
    pub(crate) fn has_sampled_batches(&self, batch_size: usize) -> bool {
        self.batches.iter().all(|batch| {
            batch.row_count == batch_size && batch.buffered_count >= batch.required_count
        })
    }

    /// For a fixed batch size, the number of further steps that all streams have buffered.
    #[inline(always)]
    pub(crate) fn count_buffered_steps(&self) -> u64 {
        self.samplers.iter().map(BatchSampler::buffered_step_count).fold(u64::MAX, u64::min)
    }

    /// Moves every batch to the following buffered indices. [`Self::skip_steps`] then informs the
    /// samplers. Preserves [`Self::has_sampled_batches`].
    #[inline(always)]
    pub(crate) fn advance_batches(&mut self) {
        for batch in &mut self.batches {
            let remaining_count = batch.buffered_count.saturating_sub(batch.row_count);
            assert!(remaining_count >= batch.required_count, "the next batch is not buffered");
            batch.row_indices = batch.row_indices.wrapping_add(batch.row_count);
            batch.buffered_count = remaining_count;
        }
    }

    #[inline(always)]
    pub(crate) fn skip_steps(&mut self, step_count: u64) {
        self.samplers.iter_mut().for_each(|sampler| sampler.skip_steps(step_count));
    }
}

/// A predetermined row order: step `t` uses `row_indices[step_offsets[t]..step_offsets[t + 1]]`.
#[derive(Clone, Debug)]
pub struct IndexSequence {
    pub row_indices: Vec<usize>,
    pub step_offsets: Vec<usize>,
}

/// Generates the batches of one stream, randomly or from an [`IndexSequence`].
pub struct BatchSampler {
    pub level: usize,
    dataset: usize,
    /// The row count of the dataset, which every index is below.
    bound: usize,
    rng: CounterRng,
    /// The number of indices buffered beyond a batch, for prefetching.
    prefetch_distance: usize,
    row_indices: Vec<usize>,
    /// For an [`IndexSequence`], the offset of each step's batch in `row_indices`.
    step_offsets: Option<Vec<usize>>,
    /// The steps whose batches are buffered: `batch_size` indices each, starting at `position`.
    buffered_steps: std::ops::Range<u64>,
    batch_size: usize,
    position: usize,
}

impl BatchSampler {
    /// Creates one sampler for each stream of `model`.
    fn create_per_stream(
        model: &Model,
        seed: u64,
        sequences: Option<Vec<IndexSequence>>,
    ) -> Result<Vec<Self>> {
        let stream_count = model.iter_stream_datasets().count();
        require(
            sequences.as_ref().is_none_or(|sequences| sequences.len() == stream_count),
            "expected one index sequence for each stream",
        )?;
        let mut sequences = sequences.into_iter().flatten();
        let mut samplers = Vec::new();
        for level in 0..model.level_count() {
            for (dataset, stream) in model.iter_streams(level) {
                let (row_indices, step_offsets) = sequences
                    .next()
                    .map(|sequence| (sequence.row_indices, sequence.step_offsets))
                    .unzip();
                let mut row_indices = row_indices.unwrap_or_default();
                require(
                    row_indices.iter().all(|&row| row < model.tables[dataset].row_count()),
                    "a row index is out of range for its dataset",
                )?;
                let prefetch_distance = Pass::compute_prefetch_distance(model, dataset);
                let are_offsets_valid = |step_offsets: &Vec<usize>| {
                    step_offsets.is_sorted_by(|a, b| a < b)
                        && step_offsets.last() <= Some(&row_indices.len())
                };
                require(
                    step_offsets.as_ref().is_none_or(are_offsets_valid),
                    "`step_offsets` must be strictly increasing and within `row_indices`",
                )?;
                row_indices.resize(row_indices.len() + prefetch_distance, 0);
                let rng = CounterRng::new(seed, stream as u64);
                samplers.push(Self {
                    level,
                    dataset,
                    bound: model.tables[dataset].row_count(),
                    rng,
                    prefetch_distance,
                    row_indices,
                    step_offsets,
                    buffered_steps: 0..0,
                    batch_size: 0,
                    position: 0,
                });
            }
        }
        Ok(samplers)
    }

    /// The batch size of all steps after step 0, if it is constant. Returns `sampled_batch_size`
    /// unless the sampler has an [`IndexSequence`].
    pub fn get_fixed_batch_size(&self, sampled_batch_size: Option<usize>) -> Option<usize> {
        let Some(step_offsets) = &self.step_offsets else { return sampled_batch_size };
        let mut sizes = step_offsets.windows(2).skip(1).map(|pair| pair[1] - pair[0]);
        sizes.next().filter(|&first_size| sizes.all(|size| size == first_size))
    }

    #[inline(always)]
    fn has_buffered_batch(&self, step: u64, batch_size: usize) -> bool {
        step == self.buffered_steps.start
            && !self.buffered_steps.is_empty()
            && batch_size == self.batch_size
    }

    /// Returns the first buffered batch, which is valid until the next refill.
    #[inline(always)]
    fn take_batch(&mut self) -> RawBatch {
        let (row_indices, batch_size) = (&self.row_indices[self.position..], self.batch_size);
        self.position += batch_size;
        self.buffered_steps.start += 1;
        RawBatch {
            row_indices: row_indices.as_ptr(),
            row_count: batch_size,
            buffered_count: row_indices.len(),
            required_count: batch_size.saturating_add(self.prefetch_distance),
            bound: self.bound,
        }
    }

    /// For a fixed batch size, the number of steps buffered after the last returned batch.
    #[inline(always)]
    fn buffered_step_count(&self) -> u64 {
        let end = self
            .step_offsets
            .as_ref()
            .map_or(self.buffered_steps.end, |step_offsets| step_offsets.len() as u64 - 1);
        end - self.buffered_steps.start
    }

    /// Advances past `step_count` buffered steps.
    #[inline(always)]
    fn skip_steps(&mut self, step_count: u64) {
        self.position += step_count as usize * self.batch_size;
        self.buffered_steps.start += step_count;
    }

    fn refill_buffer(
        &mut self,
        model: &Model,
        step: u64,
        batch_size: usize,
        is_constant_size: bool,
    ) -> Result<()> {
        if let Some(step_offsets) = &self.step_offsets {
            let bounds = step_offsets.get(step as usize..).and_then(|rest| rest.first_chunk());
            let [start, end] = bounds.copied().unwrap_or_default();
            require(start < end, "the index sequence has no rows for the requested step")?;
            (self.position, self.batch_size, self.buffered_steps) =
                (start, end - start, step..step + 1);
            return Ok(());
        }
        if step + 1 == self.buffered_steps.start && batch_size == self.batch_size {
            // A coupled run repeats the step that was just sampled.
            (self.position, self.buffered_steps.start) = (self.position - batch_size, step);
            return Ok(());
        }
        let sampler = model.tables[self.dataset].get_sampler()?;
        let step_count = if is_constant_size { (BUFFER_ROW_COUNT / batch_size).max(1) } else { 1 };
        // The leading indices of a step do not depend on its batch size.
        let prefix_size = batch_size.min(self.prefetch_distance).max(1);
        self.row_indices.resize(
            step_count * batch_size + self.prefetch_distance.next_multiple_of(prefix_size),
            0,
        );
        let (batch_indices, prefetch_indices) =
            self.row_indices.split_at_mut(step_count * batch_size);
        sampler.fill_batches(self.rng, step, batch_size, batch_indices);
        sampler.fill_batches(self.rng, step + step_count as u64, prefix_size, prefetch_indices);
        (self.position, self.batch_size, self.buffered_steps) =
            (0, batch_size, step..step + step_count as u64);
        Ok(())
    }
}
