//! Kernels on a block of dense rows: dot products with weights, and weighted sums of rows.

use std::cell::Cell;

use fearless_simd::f64x4;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use storm_numerics::prefetch::{prefetch_line, prefetch_range};
use storm_numerics::simd::{FloatVector, MAX_LANES, ReadF64, StorageFloat, get_cell_pointer};

use crate::batch::Rows;
use crate::data::Field;

/// The number of rows processed together, which share each load of the weights.
const ROW_GROUP_SIZE: usize = 4;

/// The weights of a dot product, and the destination of its result for each row.
pub(crate) type DotOperands<'a> = (&'a [Cell<f64>], &'a [Cell<f64>]);

/// Selected rows of a row-major matrix. For each of `row_indices`, `get_row` returns a pointer that
/// is valid for `width` elements.
#[derive(Clone, Copy)]
pub(crate) struct DenseBlock<'a, T> {
    start: *const T,
    stride: usize,
    pub(super) width: usize,
    pub(super) row_indices: &'a [usize],
    /// Rows to prefetch during the kernel, at most one for each of `row_indices`.
    pub prefetch_indices: &'a [usize],
}

impl<'a, T> DenseBlock<'a, T> {
    /// Selects `rows` of a dense `field`, whose elements are `values`.
    #[inline(always)]
    pub(crate) fn new(
        field: &Field,
        values: &'a [T],
        rows: Rows<'a>,
        prefetch_indices: &'a [usize],
    ) -> Self {
        let &Field { start, stride, width, .. } = field;
        let has_rows = rows.bound().checked_mul(stride).is_some_and(|len| len <= values.len());
        assert!(has_rows && start <= stride && width <= stride - start, "a row exceeds its field");
        let start = values.as_ptr().wrapping_add(start);
        Self { start, stride, width, row_indices: rows.as_slice(), prefetch_indices }
    }

    /// Checks the operands of a dot product kernel that stores `group_size` results at a time.
    #[inline(always)]
    pub(super) fn get_dot_pointers<const N: usize>(
        &self,
        pairs: [DotOperands; N],
        group_size: usize,
    ) -> ([*const f64; N], [*mut f64; N]) {
        let (mut weights, mut destinations) = ([std::ptr::null(); N], [std::ptr::null_mut(); N]);
        for i in 0..N {
            weights[i] = get_cell_pointer(pairs[i].0, self.width).cast_const();
            destinations[i] =
                get_cell_pointer(pairs[i].1, self.row_indices.len().next_multiple_of(group_size));
        }
        (weights, destinations)
    }

    #[inline(always)]
    pub(crate) fn get_row(&self, row: usize) -> *const T {
        self.start.wrapping_add(row * self.stride)
    }

    #[inline(always)]
    fn prefetch_row(&self, position: usize) {
        if let Some(&row) = self.prefetch_indices.get(position) {
            prefetch_range(self.get_row(row), self.width);
        }
    }
}

/// The last vector of a row is loaded so that it ends at `width`. The mask is 0 in the lanes that
/// overlap the preceding vector, and 1 in the others.
#[inline(always)]
pub(crate) fn build_tail_mask<S: Simd, V: FloatVector<S>>(simd: S, width: usize) -> V {
    static MASK_TABLE: [f64; 2 * MAX_LANES] = {
        let mut table = [0.0; 2 * MAX_LANES];
        table.split_at_mut(MAX_LANES).1.copy_from_slice(&[1.0; MAX_LANES]);
        table
    };
    let tail_length = (width - 1) % V::LEN + 1;
    V::from_slice(simd, &MASK_TABLE[MAX_LANES + tail_length - V::LEN..][..V::LEN])
}

/// `destination[position] = row · weights` for each selected row and each of `pairs`. The
/// destinations must be padded to a multiple of 4.
#[simd]
#[inline(never)]
pub(crate) fn compute_row_dots<S: Simd, V: FloatVector<S>, T: StorageFloat, const N: usize>(
    simd: S,
    rows: DenseBlock<T>,
    pairs: [DotOperands; N],
) {
    let (weights, destinations) = rows.get_dot_pointers(pairs, ROW_GROUP_SIZE);
    let row_count = rows.row_indices.len();
    // SAFETY: every load ends within `rows.width`, positions are clamped to `row_count - 1`, and
    // the destinations are padded for the last store.
    unsafe {
        if rows.width < V::LEN {
            for (position, &row) in rows.row_indices.iter().enumerate() {
                rows.prefetch_row(position);
                for (weights, destination) in weights.into_iter().zip(destinations) {
                    let compute_term =
                        |j: usize| rows.get_row(row).add(j).read().to_f64() * *weights.add(j);
                    *destination.add(position) = (0..rows.width % V::LEN).map(compute_term).sum();
                }
            }
            return;
        }
        let tail_offset = rows.width - V::LEN;
        let tail_mask = build_tail_mask::<S, V>(simd, rows.width);
        let mut tail_weights = [tail_mask; N];
        for (masked_weights, weights) in tail_weights.iter_mut().zip(weights) {
            *masked_weights *= V::read(simd, weights.add(tail_offset));
        }
        for first_position in (0..row_count).step_by(ROW_GROUP_SIZE) {
            let mut row_pointers = [rows.start; ROW_GROUP_SIZE];
            let mut sums = [[tail_mask; ROW_GROUP_SIZE]; N];
            for r in 0..ROW_GROUP_SIZE {
                row_pointers[r] = rows.get_row(
                    *rows.row_indices.get_unchecked((first_position + r).min(row_count - 1)),
                );
                let row_vector = V::read(simd, row_pointers[r].add(tail_offset));
                for i in 0..N {
                    sums[i][r] = row_vector * tail_weights[i];
                }
            }
            if first_position < rows.prefetch_indices.len() {
                (first_position..first_position + ROW_GROUP_SIZE)
                    .for_each(|position| rows.prefetch_row(position));
            }
            let mut offset = 0;
            while offset < tail_offset {
                let mut weight_vectors = [tail_mask; N];
                for (weight_vector, weights) in weight_vectors.iter_mut().zip(weights) {
                    *weight_vector = V::read(simd, weights.add(offset));
                }
                for r in 0..ROW_GROUP_SIZE {
                    let row_vector = V::read(simd, row_pointers[r].add(offset));
                    for i in 0..N {
                        sums[i][r] = row_vector.mul_add(weight_vectors[i], sums[i][r]);
                    }
                }
                offset += V::LEN;
            }
            for (sums, destination) in sums.into_iter().zip(destinations) {
                reduce_each(simd, sums).write(destination.add(first_position));
            }
        }
    }
}

/// The horizontal sum of each of four vectors.
#[inline(always)]
pub(crate) fn reduce_each<S: Simd, V: FloatVector<S>>(
    simd: S,
    vectors: [V; ROW_GROUP_SIZE],
) -> f64x4<S> {
    let [a, b, c, d] = vectors;
    let (ab, cd) = (sum_pairs::<S, V>(a, b), sum_pairs::<S, V>(c, d));
    if V::LEN < ROW_GROUP_SIZE {
        return f64x4::simd_from(simd, [ab[0], ab[1], cd[0], cd[1]]);
    }
    let mut sums = sum_pairs::<S, V>(ab, cd);
    if V::LEN > ROW_GROUP_SIZE {
        sums = sum_pairs::<S, V>(sums, sums);
    }
    f64x4::from_slice(simd, &sums.as_slice()[..ROW_GROUP_SIZE])
}

/// The sums of adjacent lanes of `a`, followed by those of `b`.
#[inline(always)]
fn sum_pairs<S: Simd, V: FloatVector<S>>(a: V, b: V) -> V {
    a.unzip_low(b) + a.unzip_high(b)
}

/// `destination += Σ factors[position] * row` over the selected rows.
#[simd]
#[inline(never)]
pub(crate) fn accumulate_rows<S: Simd, V: FloatVector<S>, T: StorageFloat, F: ReadF64>(
    simd: S,
    mut rows: DenseBlock<T>,
    factors: &[F],
    destination: &[Cell<f64>],
) {
    let factors = factors[..rows.row_indices.len()].as_ptr();
    let destination = get_cell_pointer(destination, rows.width);
    // SAFETY: both lengths were checked above, and each strip starts within `rows.width`.
    unsafe {
        if rows.width < V::LEN {
            let mut sums = [0.0; MAX_LANES];
            for (position, &row) in rows.row_indices.iter().enumerate() {
                rows.prefetch_row(position);
                for (j, sum) in sums[..rows.width % V::LEN].iter_mut().enumerate() {
                    *sum += (*factors.add(position)).read_f64()
                        * rows.get_row(row).add(j).read().to_f64();
                }
            }
            return (0..rows.width).for_each(|j| *destination.add(j) += sums[j]);
        }
        let vector_count = rows.width.div_ceil(V::LEN);
        let mut vector_index = 0;
        while vector_index < vector_count {
            let offset = vector_index * V::LEN;
            // About eight independent accumulators hide the multiply-add latency.
            vector_index += match vector_count - vector_index {
                1 => accumulate_strip::<S, V, T, F, 1, 4>(simd, rows, factors, destination, offset),
                2 => accumulate_strip::<S, V, T, F, 2, 4>(simd, rows, factors, destination, offset),
                3 => accumulate_strip::<S, V, T, F, 3, 2>(simd, rows, factors, destination, offset),
                4 => accumulate_strip::<S, V, T, F, 4, 2>(simd, rows, factors, destination, offset),
                5 | 7 | 9 | 10 => {
                    accumulate_strip::<S, V, T, F, 5, 2>(simd, rows, factors, destination, offset)
                }
                6 => accumulate_strip::<S, V, T, F, 6, 1>(simd, rows, factors, destination, offset),
                _ => accumulate_strip::<S, V, T, F, 8, 1>(simd, rows, factors, destination, offset),
            };
            rows.prefetch_indices = &[];
        }
    }
}

/// [`accumulate_rows`] for `N` vectors starting at `offset`, unrolled over `UNROLL` rows. Returns
/// `N`.
///
/// # Safety
/// `destination` must have `rows.width` elements, and `factors` one per row. `rows.width` must be
/// at least one vector, and all `N` vectors must start within it.
#[inline(always)]
unsafe fn accumulate_strip<
    S: Simd,
    V: FloatVector<S>,
    T: StorageFloat,
    F: ReadF64,
    const N: usize,
    const UNROLL: usize,
>(
    simd: S,
    rows: DenseBlock<T>,
    factors: *const F,
    destination: *mut f64,
    offset: usize,
) -> usize {
    let tail_offset = (offset + (N - 1) * V::LEN).min(rows.width - V::LEN);
    let get_offset = |i: usize| if i + 1 == N { tail_offset } else { offset + i * V::LEN };
    let mut sums = [[V::splat(simd, 0.0); N]; UNROLL];
    let row_count = rows.row_indices.len();
    // SAFETY: `tail_offset` is clamped so that every vector ends within `rows.width`, and positions
    // are below `row_count`.
    unsafe {
        macro_rules! add_row {
            ($sums:expr, $position:expr) => {
                let row = rows.get_row(*rows.row_indices.get_unchecked($position));
                let factor = V::splat(simd, (*factors.add($position)).read_f64());
                for (i, sum) in $sums.iter_mut().enumerate() {
                    *sum = V::read(simd, row.add(get_offset(i))).mul_add(factor, *sum);
                }
            };
        }
        let unrolled_count = row_count - row_count % UNROLL;
        for first_position in (0..unrolled_count).step_by(UNROLL) {
            if first_position < rows.prefetch_indices.len() {
                (first_position..first_position + UNROLL)
                    .for_each(|position| rows.prefetch_row(position));
            }
            for (r, sums) in sums.iter_mut().enumerate() {
                add_row!(sums, first_position + r);
            }
        }
        for position in unrolled_count..row_count {
            rows.prefetch_row(position);
            add_row!(sums[0], position);
        }
        let mut totals = sums[0];
        for partial_sums in &sums[1..] {
            for (total, sum) in totals.iter_mut().zip(partial_sums) {
                *total += *sum;
            }
        }
        // Overlapping vectors within a strip store identical values. A strip that is only the tail
        // vector overlaps the previous strip, so it is masked.
        if N == 1 && tail_offset < offset {
            totals[0] *= build_tail_mask::<S, V>(simd, rows.width);
        }
        for (i, total) in totals.iter_mut().enumerate() {
            *total += V::read(simd, destination.add(get_offset(i)));
        }
        for (i, total) in totals.into_iter().enumerate() {
            total.write(destination.add(get_offset(i)));
        }
    }
    N
}

/// `destination[j * destination_stride + position] = row[j]` for each selected row.
#[inline(always)]
pub(crate) fn load_rows<T: StorageFloat>(
    rows: DenseBlock<T>,
    destination: &[Cell<f64>],
    destination_stride: usize,
) {
    assert!(rows.row_indices.len() <= destination_stride);
    let destination = get_cell_pointer(destination, rows.width.saturating_mul(destination_stride));
    // SAFETY: `j < rows.width` and `position < destination_stride`, so the length above suffices.
    unsafe {
        if rows.width == 1 {
            for &row in rows.prefetch_indices {
                prefetch_line(rows.get_row(row));
            }
            for (position, &row) in rows.row_indices.iter().enumerate() {
                *destination.add(position) = rows.get_row(row).read().to_f64();
            }
            return;
        }
        for (position, &row) in rows.row_indices.iter().enumerate() {
            rows.prefetch_row(position);
            for j in 0..rows.width {
                *destination.add(j * destination_stride + position) =
                    rows.get_row(row).add(j).read().to_f64();
            }
        }
    }
}
