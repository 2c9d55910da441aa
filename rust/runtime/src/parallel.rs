//! Parallel execution of a pass over a large batch, in chunks.
//!
//! Chunk boundaries depend only on the batch, and partial sums are merged in chunk order, so the
//! result is independent of the thread count.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use storm_codegen::RowOrder;
use storm_ir::plan::{Pass, ReductionTarget, Space};
use storm_numerics::buffer::Buffer;
use storm_numerics::error::Error;
use storm_numerics::simd::as_cells;

use crate::executable::CompiledChunk;
use crate::interpreter::pass::PassExecution;
use crate::spaces::Spaces;

const MIN_CHUNKS_PER_THREAD: usize = 3;
/// The chunk count at which compiling a pass amortises its cost.
const MIN_COMPILED_CHUNKS: usize = 6;

/// Polled every few milliseconds on the calling thread. Returns true to interrupt execution.
pub type InterruptPoll = Box<dyn FnMut() -> bool + Send + Sync>;

/// Settings and buffers for chunked passes. Threads are scoped to a single pass.
pub struct ParallelContext {
    pub(crate) thread_count: usize,
    pub(crate) scratch: Vec<Buffer>,
    pub(crate) poll: InterruptPoll,
    /// The interrupt or callback error that invalidates the results of the current plan.
    pub(crate) error: Option<Error>,
    /// The full-dataset sums of passes that do not depend on the state, keyed by pass id.
    pub(crate) cached_sums: BTreeMap<usize, Buffer>,
}

impl ParallelContext {
    pub fn new(thread_count: usize, poll: InterruptPoll) -> Self {
        Self { thread_count, scratch: Vec::new(), poll, error: None, cached_sums: BTreeMap::new() }
    }
}

/// The spaces that all threads of a pass read.
struct SharedSpaces<'a>(Spaces<'a, f64>);

// SAFETY: `sum_chunks` checks that the pass of a validated plan writes only to the row values and
// the partial sums, and `sum_chunk` replaces both with a buffer that is private to its thread.
unsafe impl Sync for SharedSpaces<'_> {}

/// Adds the weighted mean of a pass over its batch to its targets, or updates their maxima.
#[inline(never)]
pub(crate) fn execute_in_chunks(
    execution: PassExecution,
    spaces: &Spaces<f64>,
    context: &mut ParallelContext,
) {
    let PassExecution { pass, batch, .. } = execution;
    let mut sums = Buffer::default();
    let is_cacheable = pass.is_constant && batch.is_full();
    let sums = match context.cached_sums.get(&pass.id).filter(|_| is_cacheable) {
        Some(cached_sums) => cached_sums,
        None => {
            sums.reserve(pass.partial_sums_size);
            sum_chunks(execution, &SharedSpaces(*spaces), context, &mut sums);
            if is_cacheable && context.error.is_none() {
                context.cached_sums.insert(pass.id, sums.clone());
            }
            &sums
        }
    };
    let scale = if is_weighted(execution) { 1.0 } else { 1.0 / batch.row_count as f64 };
    for target in &pass.targets {
        let destination = &spaces.get_space(target.destination.space)[target.destination.offset..];
        merge_sums(target, destination, sums, scale);
    }
}

fn is_weighted(PassExecution { pass, model, batch }: PassExecution) -> bool {
    batch.is_full() && model.tables[pass.dataset].weights().is_some()
}

/// Reduces all chunks of the batch into `sums`, in chunk order.
fn sum_chunks(
    execution: PassExecution,
    spaces: &SharedSpaces,
    context: &mut ParallelContext,
    sums: &mut [f64],
) {
    let PassExecution { pass, model, batch } = execution;
    assert!(!pass.writes_state, "a plan for single rows received {} rows", batch.row_count);
    let ParallelContext { thread_count: max_thread_count, scratch, poll, error, .. } = context;
    let chunk_count = batch.row_count.div_ceil(pass.chunk_size);
    let order = if batch.is_full() { RowOrder::Consecutive } else { RowOrder::Indexed };

    let should_compile = chunk_count >= MIN_COMPILED_CHUNKS && !is_weighted(execution);
    let compiled_chunk = should_compile.then(|| model.get_compiled_chunk(pass, order)).flatten();
    let thread_count = (*max_thread_count).min(chunk_count / MIN_CHUNKS_PER_THREAD).max(1);
    scratch.resize_with(scratch.len().max(thread_count), Buffer::default);
    scratch
        .iter_mut()
        .for_each(|buffer| buffer.reserve(pass.partial_sums_size + pass.row_values_size()));
    let [caller_buffer, worker_buffers @ ..] = &mut scratch[..thread_count] else { return };
    clear_sums(pass, sums);
    // `merge_state` holds the index of the next chunk to merge, and the merged sums.
    let (next_chunk, merge_state, chunk_merged) =
        (AtomicUsize::new(0), Mutex::new((0, sums)), Condvar::new());
    let process_chunks = |buffer: &mut Buffer, should_stop: &mut dyn FnMut() -> bool| loop {
        if should_stop() {
            return next_chunk.store(chunk_count, Ordering::Relaxed);
        }
        let chunk = next_chunk.fetch_add(1, Ordering::Relaxed);
        if chunk >= chunk_count {
            return;
        }
        let range = chunk * pass.chunk_size..batch.row_count.min((chunk + 1) * pass.chunk_size);
        sum_chunk(execution, spaces, range, compiled_chunk.as_deref(), buffer);
        let guard = merge_state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = chunk_merged
            .wait_while(guard, |state| state.0 != chunk)
            .unwrap_or_else(PoisonError::into_inner);
        for target in &pass.targets {
            merge_sums(target, as_cells(&mut state.1[target.partial_offset..]), buffer, 1.0);
        }
        state.0 += 1;
        if thread_count > 1 {
            chunk_merged.notify_all();
        }
    };
    std::thread::scope(|scope| {
        for buffer in worker_buffers {
            // If spawning fails, the other threads process the remaining chunks.
            let _ = std::thread::Builder::new()
                .spawn_scoped(scope, || process_chunks(buffer, &mut || false));
        }
        process_chunks(caller_buffer, &mut || {
            if error.is_none() && poll() {
                *error = Some(Error::Interrupted);
            }
            error.is_some()
        });
    });
}

/// Reduces the rows at positions `range` of the batch. Writes only to `buffer`.
fn sum_chunk(
    execution: PassExecution,
    spaces: &SharedSpaces,
    mut range: Range<usize>,
    compiled_chunk: Option<&CompiledChunk>,
    buffer: &mut Buffer,
) {
    clear_sums(execution.pass, buffer);
    let (partial_sums, row_values) =
        as_cells(buffer.get_padded_mut()).split_at(execution.pass.partial_sums_size);
    let mut spaces = spaces.0;
    spaces.set_space(Space::PartialSums, partial_sums);
    spaces.set_space(Space::RowValues, row_values);
    if let Some(compiled_chunk) = compiled_chunk {
        range.start += compiled_chunk.execute(execution, &spaces, range.clone());
    }
    execution.execute_range(&spaces, range, true);
}

fn clear_sums(pass: &Pass, partial_sums: &mut [f64]) {
    for target in &pass.targets {
        let identity = if target.is_max { f64::NEG_INFINITY } else { 0.0 };
        partial_sums[target.partial_offset..][..target.size].fill(identity);
    }
}

fn merge_sums(
    target: &ReductionTarget,
    destination: &[Cell<f64>],
    partial_sums: &[f64],
    scale: f64,
) {
    for (sum, &partial_sum) in
        destination[..target.size].iter().zip(&partial_sums[target.partial_offset..][..target.size])
    {
        sum.update(
            |sum| if target.is_max { sum.max(partial_sum) } else { sum + scale * partial_sum },
        );
    }
}
