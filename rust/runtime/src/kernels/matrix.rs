//! The transposed product of a block of dense rows with many per-row values, in register tiles.

use std::cell::Cell;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use storm_numerics::simd::{FloatVector, StorageFloat, get_cell_pointer};

use super::rows::{DenseBlock, build_tail_mask};

/// A tile has this many vectors of up to six outputs, which fills the 16 registers of AVX2.
const TILE_VECTOR_COUNT: usize = 2;

/// `destination[offsets[i]..] += Σ factors[i * factor_stride + position] * row` for each output `i`.
#[simd]
#[inline(never)]
pub(crate) fn accumulate_outer_products<S: Simd, T: StorageFloat>(
    simd: S,
    rows: DenseBlock<T>,
    (factors, factor_stride): (&[Cell<f64>], usize),
    (destination, offsets): (&[Cell<f64>], &[usize]),
) {
    assert!(rows.width >= S::f64s::LEN && rows.row_indices.len() <= factor_stride);
    let factors = (
        get_cell_pointer(factors, offsets.len().saturating_mul(factor_stride)).cast_const(),
        factor_stride,
    );
    let max_offset = offsets.iter().copied().max().unwrap_or(0);
    let destination = get_cell_pointer(destination, max_offset.saturating_add(rows.width));
    for column in (0..rows.width).step_by(TILE_VECTOR_COUNT * S::f64s::LEN) {
        let mut output = 0;
        while output < offsets.len() {
            let factors = (factors.0.wrapping_add(output * factors.1), factors.1);
            let outputs = (destination, &offsets[output..]);
            // SAFETY: the lengths were checked above, `column < rows.width`, and each tile has at
            // most the remaining outputs.
            output += unsafe {
                match offsets.len() - output {
                    1 => accumulate_tile::<S, T, 1>(simd, rows, factors, outputs, column),
                    2 | 3 => accumulate_tile::<S, T, 2>(simd, rows, factors, outputs, column),
                    4 | 5 | 8 | 9 => {
                        accumulate_tile::<S, T, 4>(simd, rows, factors, outputs, column)
                    }
                    _ => accumulate_tile::<S, T, 6>(simd, rows, factors, outputs, column),
                }
            };
        }
    }
}

/// [`accumulate_outer_products`] for the first `N` outputs, from `column` on. Returns `N`.
///
/// # Safety
/// `rows.width` must be at least one vector and exceed `column`. `destination` must have
/// `rows.width` elements at each offset, and `factors` one for each of `N` outputs and each row.
#[inline(always)]
unsafe fn accumulate_tile<S: Simd, T: StorageFloat, const N: usize>(
    simd: S,
    rows: DenseBlock<T>,
    (factors, factor_stride): (*const f64, usize),
    (destination, offsets): (*mut f64, &[usize]),
    column: usize,
) -> usize {
    let (lane_count, tail_column) = (S::f64s::LEN, rows.width - S::f64s::LEN);
    let columns = [column.min(tail_column), (column + lane_count).min(tail_column)];
    let mut sums = [[S::f64s::splat(simd, 0.0); TILE_VECTOR_COUNT]; N];
    // SAFETY: `columns` are clamped so that every vector ends within a row, and the caller
    // guarantees the factors and the destination.
    unsafe {
        for (position, &row) in rows.row_indices.iter().enumerate() {
            let row = rows.get_row(row);
            let vectors = [
                S::f64s::read(simd, row.add(columns[0])),
                S::f64s::read(simd, row.add(columns[1])),
            ];
            for (output, sums) in sums.iter_mut().enumerate() {
                let factor = S::f64s::splat(simd, *factors.add(output * factor_stride + position));
                *sums = [vectors[0].mul_add(factor, sums[0]), vectors[1].mul_add(factor, sums[1])];
            }
        }
        for vector in 0..TILE_VECTOR_COUNT {
            let start = column + vector * lane_count;
            if start >= rows.width {
                break;
            }
            let mask = if start > tail_column {
                build_tail_mask::<S, S::f64s>(simd, rows.width)
            } else {
                S::f64s::splat(simd, 1.0)
            };
            for output in 0..N {
                let target = destination.add(offsets[output] + columns[vector]);
                sums[output][vector].mul_add(mask, S::f64s::read(simd, target)).write(target);
            }
        }
    }
    N
}
