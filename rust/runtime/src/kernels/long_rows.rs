//! The kernels of [`super::rows`] for long rows, which stream several rows concurrently.

use std::cell::Cell;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use storm_numerics::prefetch::{CACHE_LINE_BYTES, prefetch_line};
use storm_numerics::simd::{FloatVector, StorageFloat, get_cell_pointer};

use super::rows::{DenseBlock, DotOperands, build_tail_mask, reduce_each};

/// The part of each upcoming row that a kernel prefetches. If two kernels read the rows, each
/// prefetches half, so that memory transfers overlap both.
#[derive(Clone, Copy)]
pub(crate) enum PrefetchRange {
    Full,
    FirstHalf,
    SecondHalf,
}

/// Pointers to the `R` rows from `row_indices[first_position]`, padded by repeating the last row.
#[inline(always)]
fn get_row_pointers<T, const R: usize>(
    rows: &DenseBlock<T>,
    row_indices: &[usize],
    first_position: usize,
) -> [*const T; R] {
    std::array::from_fn(|r| {
        rows.get_row(row_indices[(first_position + r).min(row_indices.len() - 1)])
    })
}

/// Invokes `$body!` with the offset of each SIMD vector of a row, and a mask for the last vector.
/// Prefetches the `R` upcoming rows at `$first_position` meanwhile.
macro_rules! for_each_vector {
    ($simd:ident, $rows:ident, $first_position:ident, $prefetch_range:ident, $body:ident) => {
        let (lane_count, cache_line_length) = (S::f64s::LEN, CACHE_LINE_BYTES / size_of::<T>());
        let (tail_offset, mut offset) = ($rows.width - lane_count, 0);
        if $first_position < $rows.prefetch_indices.len() {
            let (mut prefetch_offset, prefetch_stride) = match $prefetch_range {
                PrefetchRange::Full => (0, cache_line_length),
                PrefetchRange::FirstHalf => (0, cache_line_length / 2),
                PrefetchRange::SecondHalf => ($rows.width / 2, cache_line_length / 2),
            };
            let prefetch_pointers =
                get_row_pointers::<T, R>(&$rows, $rows.prefetch_indices, $first_position);
            while offset + cache_line_length <= tail_offset {
                prefetch_pointers
                    .iter()
                    .for_each(|row| prefetch_line(row.wrapping_add(prefetch_offset)));
                prefetch_offset += prefetch_stride;
                for _ in 0..cache_line_length / lane_count {
                    $body!(offset,);
                    offset += lane_count;
                }
            }
            for prefetch_offset in [prefetch_offset, prefetch_offset + prefetch_stride - 1] {
                prefetch_pointers
                    .iter()
                    .for_each(|row| prefetch_line(row.wrapping_add(prefetch_offset)));
            }
        }
        while offset + 2 * lane_count <= tail_offset {
            $body!(offset,);
            $body!(offset + lane_count,);
            offset += 2 * lane_count;
        }
        while offset < tail_offset {
            $body!(offset,);
            offset += lane_count;
        }
        let tail_mask = build_tail_mask::<S, S::f64s>($simd, $rows.width);
        $body!(tail_offset, tail_mask);
    };
}

/// As [`super::rows::compute_row_dots`], with the destinations padded to a multiple of `R`, which
/// must be a multiple of 4.
#[simd]
#[inline(never)]
pub(crate) fn compute_row_dots<S: Simd, T: StorageFloat, const N: usize, const R: usize>(
    simd: S,
    rows: DenseBlock<T>,
    prefetch_range: PrefetchRange,
    pairs: [DotOperands; N],
) {
    assert!(rows.width >= S::f64s::LEN);
    let (weights, destinations) = rows.get_dot_pointers(pairs, R);
    let zero = S::f64s::splat(simd, 0.0);
    for first_position in (0..rows.row_indices.len()).step_by(R) {
        let row_pointers = get_row_pointers::<T, R>(&rows, rows.row_indices, first_position);
        let mut sums = [[zero; R]; N];
        macro_rules! accumulate_vector {
            ($offset:expr, $($mask:expr)?) => {
                let mut weight_vectors = [zero; N];
                for (weight_vector, weights) in weight_vectors.iter_mut().zip(weights) {
                    // SAFETY: the vector at `$offset` ends within the `rows.width` weights.
                    *weight_vector = unsafe { S::f64s::read(simd, weights.add($offset)) } $(* $mask)?;
                }
                for r in 0..R {
                    // SAFETY: the row is in range, and the vector at `$offset` ends within it.
                    let row_vector = unsafe { S::f64s::read(simd, row_pointers[r].add($offset)) };
                    for i in 0..N {
                        sums[i][r] = row_vector.mul_add(weight_vectors[i], sums[i][r]);
                    }
                }
            };
        }
        for_each_vector!(simd, rows, first_position, prefetch_range, accumulate_vector);
        for (sums, destination) in sums.iter().zip(destinations) {
            for (i, &sum_chunk) in sums.as_chunks::<4>().0.iter().enumerate() {
                // SAFETY: the destination is padded to a multiple of `R`.
                unsafe {
                    reduce_each(simd, sum_chunk).write(destination.add(first_position + 4 * i))
                };
            }
        }
    }
}

/// As [`super::rows::accumulate_rows`].
#[simd]
#[inline(never)]
pub(crate) fn accumulate_rows<S: Simd, T: StorageFloat, const R: usize>(
    simd: S,
    rows: DenseBlock<T>,
    prefetch_range: PrefetchRange,
    factors: &[Cell<f64>],
    destination: &[Cell<f64>],
) {
    assert!(rows.width >= S::f64s::LEN);
    let row_count = rows.row_indices.len();
    let (factors, destination) = (&factors[..row_count], get_cell_pointer(destination, rows.width));
    for first_position in (0..row_count).step_by(R) {
        let row_pointers = get_row_pointers::<T, R>(&rows, rows.row_indices, first_position);
        let mut scales = [S::f64s::splat(simd, 0.0); R];
        for (r, scale) in
            scales.iter_mut().enumerate().filter(|(r, _)| first_position + r < row_count)
        {
            *scale = S::f64s::splat(simd, factors[first_position + r].get());
        }
        macro_rules! accumulate_vector {
            ($offset:expr, $($mask:expr)?) => {
                // SAFETY: the vector at `$offset` ends within each row and within `destination`.
                unsafe {
                    let mut sum = S::f64s::read(simd, destination.add($offset));
                    for r in 0..R {
                        sum = (S::f64s::read(simd, row_pointers[r].add($offset)) $(* $mask)?).mul_add(scales[r], sum);
                    }
                    sum.write(destination.add($offset));
                }
            };
        }
        for_each_vector!(simd, rows, first_position, prefetch_range, accumulate_vector);
    }
}
