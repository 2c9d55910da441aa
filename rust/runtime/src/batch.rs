//! Batches of row indices, and iteration over their weighted rows.

use std::ops::{Deref, Range};

use crate::data::Table;

/// The maximum number of rows that [`Batch::for_each_chunk`] visits at a time.
pub const MAX_CHUNK_ROWS: usize = 128;

/// Row indices that are all below `bound`, so that a kernel checks them in constant time.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    indices: &'a [usize],
    bound: usize,
}

impl<'a> Rows<'a> {
    pub(crate) const EMPTY: Self = Self { indices: &[], bound: 0 };

    /// # Panics
    /// If an index is not below `bound`.
    #[inline(always)]
    pub fn new(indices: &'a [usize], bound: usize) -> Self {
        // This vectorizes without a 64-bit comparison: the sign bit marks an index out of range.
        let last_index = bound.min(isize::MAX as usize).wrapping_sub(1);
        let bits =
            indices.iter().fold(0, |bits, &index| bits | index | last_index.wrapping_sub(index));
        assert!(bits.cast_signed() >= 0, "a row index is not below {bound}");
        Self { indices, bound }
    }

    /// # Safety
    /// Every index must be below `bound`.
    #[inline(always)]
    pub(crate) unsafe fn new_unchecked(indices: &'a [usize], bound: usize) -> Self {
        Self { indices, bound }
    }

    #[inline(always)]
    pub(crate) fn bound(self) -> usize {
        self.bound
    }

    #[inline(always)]
    pub fn as_slice(self) -> &'a [usize] {
        self.indices
    }

    #[inline(always)]
    pub(crate) fn slice(self, positions: Range<usize>) -> Self {
        Self { indices: &self.indices[positions], ..self }
    }
}

impl Deref for Rows<'_> {
    type Target = [usize];

    #[inline(always)]
    fn deref(&self) -> &[usize] {
        self.indices
    }
}

/// The rows that one stream reads in a step.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub row_count: usize,
    /// The equally weighted rows, followed by any that are available for prefetching. `None` for
    /// all rows of the dataset, in order and with their weights.
    pub(crate) buffered_rows: Option<Rows<'a>>,
}

impl<'a> Batch<'a> {
    #[inline(always)]
    pub fn is_full(self) -> bool {
        self.buffered_rows.is_none()
    }

    /// Returns `None` for all rows of the dataset.
    #[inline(always)]
    pub fn get_row_indices(self) -> Option<&'a [usize]> {
        self.buffered_rows.map(|rows| &rows.indices[..self.row_count])
    }

    /// Calls `visit` with the indices and weights of at most `chunk_size` rows of `table` at a
    /// time. Rows with zero weight are skipped.
    #[inline(always)]
    pub fn for_each_chunk<E>(
        self,
        table: &Table,
        chunk_size: usize,
        mut visit: impl FnMut(Rows, &[f64]) -> Result<(), E>,
    ) -> Result<(), E> {
        if let (Some(rows), 1) = (self.buffered_rows, self.row_count) {
            return visit(rows.slice(0..1), &[1.0]);
        }
        let chunk_size = chunk_size.min(MAX_CHUNK_ROWS);
        let uniform_weights = [1.0 / self.row_count as f64; MAX_CHUNK_ROWS];
        let mut visit_block = |rows: Rows, weights: Option<&[f64]>| {
            visit(rows, &weights.unwrap_or(&uniform_weights)[..rows.len()])
        };
        let Some(Rows { indices, bound }) = self.buffered_rows else {
            let (indices, weights) = (&mut [0; MAX_CHUNK_ROWS], &mut [0.0; MAX_CHUNK_ROWS]);
            return table.for_each_block(
                0..self.row_count,
                &mut indices[..chunk_size],
                weights,
                visit_block,
            );
        };
        indices[..self.row_count]
            .chunks(chunk_size)
            .try_for_each(|indices| visit_block(Rows { indices, bound }, None))
    }
}

impl Table {
    /// Calls `visit` with up to `index_buffer.len()` of `rows` at a time. If the table has weights,
    /// it also receives all of `weight_buffer`, which starts with them.
    ///
    /// Zero-weight rows are skipped, because 0 times an infinite value is NaN.
    #[inline(always)]
    pub(crate) fn for_each_block<E>(
        &self,
        mut rows: impl Iterator<Item = usize>,
        index_buffer: &mut [usize],
        weight_buffer: &mut [f64],
        mut visit: impl FnMut(Rows, Option<&[f64]>) -> Result<(), E>,
    ) -> Result<(), E> {
        loop {
            let mut row_count = 0;
            if let Some(weights) = self.weights() {
                let weighted_rows = rows.by_ref().filter(|&row| weights[row] > 0.0);
                for (index, row) in index_buffer.iter_mut().zip(weighted_rows) {
                    (*index, weight_buffer[row_count]) = (row, weights[row]);
                    row_count += 1;
                }
            } else {
                for (index, row) in index_buffer.iter_mut().zip(&mut rows) {
                    *index = row;
                    row_count += 1;
                }
            }
            if row_count == 0 {
                return Ok(());
            }
            let weights = self.weights().map(|_| &*weight_buffer);
            visit(Rows::new(&index_buffer[..row_count], self.row_count()), weights)?;
        }
    }
}
