//! The rows of one run, and the selection of a row kernel by their width and count.

use std::cell::Cell;

use fearless_simd::f64x4;
use fearless_simd::prelude::*;
use storm_ir::plan::{Address, FieldRead, MIN_LONG_ROW_WIDTH, MIN_MATRIX_COLUMN_COUNT};
use storm_numerics::elementwise::NativeVector;
use storm_numerics::simd::{FloatVector, MAX_LANES};
use storm_numerics::vector;

use super::Block;
use crate::batch::Rows;
use crate::data::Field;
use crate::kernels::long_rows::PrefetchRange;
use crate::kernels::rows::{DenseBlock, DotOperands};
use crate::kernels::{long_rows, matrix, rows};
use crate::spaces::Spaces;
use crate::with_floats;

/// The minimum row width for native-width vectors. Narrower rows waste fewer lanes with `f64x4`.
const MIN_NATIVE_VECTOR_ROW_WIDTH: usize = 32;
/// The number of row elements that fill half of the L1 cache.
const CACHED_ELEMENT_COUNT: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct RowBlock<'a> {
    pub fields: &'a [Field],
    pub rows: Rows<'a>,
    pub prefetch_indices: &'a [usize],
    /// The weight of a row is `scale`, multiplied by its element of `weights` if that is set.
    pub scale: f64,
    /// Padded to full vectors.
    pub weights: Option<&'a [f64]>,
    pub element_stride: usize,
    pub is_chunked: bool,
    /// Whether two kernels read each long row, and each prefetches half of it.
    pub is_prefetch_split: bool,
}

impl<'a> RowBlock<'a> {
    /// The block of ops outside a pass.
    pub(crate) const EMPTY: Self = Self {
        fields: &[],
        rows: Rows::EMPTY,
        prefetch_indices: &[],
        scale: 1.0,
        weights: None,
        element_stride: 1,
        is_chunked: false,
        is_prefetch_split: false,
    };

    /// At most `count` rows from position `start` on, without their weights.
    #[inline(always)]
    fn slice_rows(&self, start: usize, count: usize) -> Self {
        let rows = self.rows.slice(start..start + count.min(self.rows.len() - start));
        let remaining_indices = self.prefetch_indices.get(start..).unwrap_or_default();
        let prefetch_indices = &remaining_indices[..remaining_indices.len().min(count)];
        Self { rows, prefetch_indices, weights: None, ..*self }
    }

    #[inline(always)]
    fn create_dense_block<T>(
        &self,
        field: &Field,
        values: &'a [T],
        should_prefetch: bool,
    ) -> DenseBlock<'a, T> {
        let is_prefetched =
            should_prefetch || (self.is_prefetch_split && field.width >= MIN_LONG_ROW_WIDTH);
        DenseBlock::new(
            field,
            values,
            self.rows,
            if is_prefetched { self.prefetch_indices } else { &[] },
        )
    }

    #[inline(always)]
    fn select_prefetch_range(&self, is_first_read: bool) -> PrefetchRange {
        match (self.is_prefetch_split, is_first_read) {
            (false, _) => PrefetchRange::Full,
            (true, true) => PrefetchRange::FirstHalf,
            (true, false) => PrefetchRange::SecondHalf,
        }
    }

    #[inline(always)]
    fn dispatch_row_dots<S: Simd, const N: usize>(
        &self,
        simd: S,
        read: FieldRead,
        pairs: [DotOperands; N],
    ) {
        let field = &self.fields[read.field];
        with_floats!(&field.values, values => {
            if self.element_stride == 1 {
                self.prefetch_rows(read);
                let row = field.get_row(values, self.rows[0]);
                let sums = vector::compute_dot_products(simd, row, pairs.map(|pair| pair.0));
                return (0..N).for_each(|i| pairs[i].1[0].set(sums[i]));
            }
            let rows = self.create_dense_block(field, values, read.should_prefetch);
            let prefetch_range = self.select_prefetch_range(read.should_prefetch);
            let (is_long, has_wide_vectors) = (field.width >= MIN_LONG_ROW_WIDTH, S::f64s::LEN > 4);
            if is_long && has_wide_vectors && self.rows.len() > 4 && rows.prefetch_indices.is_empty() {
                long_rows::compute_row_dots::<S, _, N, 8>(simd, rows, prefetch_range, pairs);
            } else if is_long {
                long_rows::compute_row_dots::<S, _, N, 4>(simd, rows, prefetch_range, pairs);
            } else if has_wide_vectors && field.width >= MIN_NATIVE_VECTOR_ROW_WIDTH {
                rows::compute_row_dots::<S, S::f64s, _, N>(simd, rows, pairs);
            } else {
                rows::compute_row_dots::<S, f64x4<S>, _, N>(simd, rows, pairs);
            }
        });
    }
}

impl Block for RowBlock<'_> {
    type Value = f64;

    #[inline(always)]
    fn row_count(&self) -> usize {
        self.rows.len()
    }

    #[inline(always)]
    fn element_stride(&self) -> usize {
        self.element_stride
    }

    #[inline(always)]
    fn is_chunked(&self) -> bool {
        self.is_chunked
    }

    #[inline(always)]
    fn is_sparse(&self, field: usize) -> bool {
        self.fields[field].csr_index.is_some()
    }

    #[inline(always)]
    fn get_source(&self, field: usize, position: usize) -> (&Field, usize) {
        (&self.fields[field], self.rows[position])
    }

    #[inline(always)]
    fn prefetch_rows(&self, read: FieldRead) {
        if read.should_prefetch {
            self.prefetch_indices.iter().for_each(|&row| self.fields[read.field].prefetch_row(row));
        }
    }

    #[inline(always)]
    fn scale_factor(&self, factor: f64) -> f64 {
        match self.weights {
            Some(weights) if self.element_stride == 1 => self.scale * weights[0] * factor,
            _ => self.scale * factor,
        }
    }

    #[inline(always)]
    fn apply_weights<S: Simd>(
        &self,
        simd: S,
        vector: NativeVector<S>,
        position: usize,
    ) -> NativeVector<S> {
        match self.weights {
            Some(weights) if self.element_stride > 1 => {
                NativeVector(vector.0 * S::f64s::load(simd, &weights[position..]))
            }
            _ => vector,
        }
    }

    #[inline(always)]
    fn load_rows(&self, read: FieldRead, destination: &[Cell<f64>]) {
        let field = &self.fields[read.field];
        with_floats!(&field.values, values => {
            let rows = self.create_dense_block(field, values, read.should_prefetch);
            // A constant stride lets LLVM vectorize the copy of a single row.
            if self.element_stride == 1 {
                rows::load_rows(rows, destination, 1)
            } else {
                rows::load_rows(rows, destination, self.element_stride)
            }
        });
    }

    #[inline(always)]
    fn compute_row_dots<S: Simd>(
        &self,
        simd: S,
        spaces: &Spaces<f64>,
        pairs: &[(Address, Address)],
        read: FieldRead,
    ) {
        // Rows that many pairs read are processed in groups that stay in the L1 cache.
        let group_size = if pairs.len() >= MIN_MATRIX_COLUMN_COUNT {
            (CACHED_ELEMENT_COUNT / (self.fields[read.field].width + 1) / MAX_LANES).max(1)
                * MAX_LANES
        } else {
            usize::MAX
        };
        let ((chunks, remainder), mut start) = (pairs.as_chunks::<2>(), 0);
        while start < self.rows.len() {
            let (group, mut read) = (self.slice_rows(start, group_size), read);
            let get_operands = |(weights, destination)| {
                (self.get_cells(spaces, weights), &self.get_cells(spaces, destination)[start..])
            };
            for &[a, b] in chunks {
                group.dispatch_row_dots(simd, read, [get_operands(a), get_operands(b)]);
                read.should_prefetch = false;
            }
            for &pair in remainder {
                group.dispatch_row_dots(simd, read, [get_operands(pair)]);
            }
            start += group.rows.len();
        }
    }

    #[inline(always)]
    fn accumulate_rows<S: Simd>(
        &self,
        simd: S,
        read: FieldRead,
        factors: &[Cell<f64>],
        (destination, offsets): (&[Cell<f64>], &[usize]),
    ) {
        let (field, stride) = (&self.fields[read.field], self.element_stride);
        with_floats!(&field.values, values => {
            if offsets.len() >= MIN_MATRIX_COLUMN_COUNT && field.width >= S::f64s::LEN {
                self.prefetch_rows(read);
                let (rows, outputs) = (self.create_dense_block(field, values, false), (destination, offsets));
                return matrix::accumulate_outer_products(simd, rows, (factors, stride), outputs);
            }
            for (element, &offset) in offsets.iter().enumerate() {
                let (factors, sums) = (&factors[element * stride..], &destination[offset..]);
                let should_prefetch = read.should_prefetch && element == 0;
                let rows = self.create_dense_block(field, values, should_prefetch);
                let range = self.select_prefetch_range(should_prefetch);
                let is_long = field.width >= MIN_LONG_ROW_WIDTH;
                if is_long && self.rows.len() > 4 && rows.prefetch_indices.is_empty() {
                    long_rows::accumulate_rows::<S, _, 8>(simd, rows, range, factors, sums);
                } else if is_long {
                    long_rows::accumulate_rows::<S, _, 4>(simd, rows, range, factors, sums);
                } else if S::f64s::LEN > 4 && field.width >= MIN_NATIVE_VECTOR_ROW_WIDTH {
                    rows::accumulate_rows::<S, S::f64s, _, _>(simd, rows, factors, sums);
                } else {
                    rows::accumulate_rows::<S, f64x4<S>, _, _>(simd, rows, factors, sums);
                }
            }
        });
    }

    #[inline(always)]
    fn accumulate_row<S: Simd>(
        &self,
        simd: S,
        field: usize,
        position: usize,
        factors: &[Cell<f64>],
        destination: &[Cell<f64>],
    ) {
        let (field, row) = self.get_source(field, position);
        let destination = &destination[..field.width];
        with_floats!(&field.values, values => {
            let row = (factors[0].get(), field.get_row(values, row));
            vector::combine_linearly(simd, destination, [(1.0, destination)], [row]);
        });
    }
}
