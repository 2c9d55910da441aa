//! The part of a plan that iterates over the rows of one batch.

use super::{Address, Op};

/// The maximum number of rows in a block.
pub const MAX_BLOCK_SIZE: usize = 128;
/// A chunk of consecutive rows is read as this many interleaved streams. The hardware prefetcher
/// tracks each, which gives more memory bandwidth than one stream.
pub const MEMORY_STREAM_COUNT: usize = 4;

/// The minimum width, in elements, at which the long-row kernels are used.
pub const MIN_LONG_ROW_WIDTH: usize = 192;
/// The minimum number of products with each dense row at which the matrix kernels are used.
pub const MIN_MATRIX_COLUMN_COUNT: usize = 4;

/// A vector into which a pass accumulates.
#[derive(Clone, Copy, Debug)]
pub struct ReductionTarget {
    pub destination: Address,
    pub size: usize,
    /// The offset in [`Space::PartialSums`](super::Space::PartialSums).
    pub partial_offset: usize,
    pub is_max: bool,
}

#[derive(Clone, Debug)]
pub struct Pass {
    pub dataset: usize,
    pub stream: usize,
    pub ops: Vec<Op>,
    /// Rows in a block. With 1, kernels vectorize over elements instead of over rows.
    pub block_size: usize,
    /// The size of [`Space::RowValues`](super::Space::RowValues) for one row.
    pub row_value_count: usize,
    pub fields: Vec<usize>,
    pub targets: Vec<ReductionTarget>,
    pub partial_sums_size: usize,
    /// The prefetch distance in rows; 0 disables software prefetching.
    pub prefetch_distance: usize,
    pub chunk_size: usize,
    /// Whether the sums are independent of the state, so that the executor can cache them.
    pub is_constant: bool,
    /// Whether an op writes outside the row values and `targets`, which threads must not do.
    pub writes_state: bool,
    /// Unique per lowered pass; the key of the runtime caches.
    pub id: usize,
    /// Whether the fields read by `RowDot` ops are exactly the outer fields of the accumulations.
    pub has_two_reads: bool,
}

impl Pass {
    /// The size of the row values of one block.
    pub fn row_values_size(&self) -> usize {
        self.row_value_count * self.block_size
    }

    #[inline]
    pub fn is_chunked(&self, row_count: usize) -> bool {
        row_count > 2 * self.chunk_size
    }
}
