//! Kernels on values with one lane for each of the [`TILE_WIDTH`] runs of a tile.

use std::cell::Cell;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use storm_ir::tile::TILE_WIDTH;
use storm_numerics::elementwise::{NativeVector, Real, select_max};
use storm_numerics::simd::{FloatVector, StorageFloat, get_cell_pointer};

use super::lanes::{self, StridedView};
use super::value::{Term, Value, map_vectors};
use crate::interpreter::tile::row_table::DenseRows;

/// One bit for each run of a tile.
pub type LaneMask = u16;

/// One value for each run of a tile.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Lanes(pub [f64; TILE_WIDTH]);

impl Lanes {
    /// The lanes for which `predicate` is false.
    #[inline(always)]
    pub fn find_failing_lanes(predicate: impl Fn(usize) -> bool) -> LaneMask {
        if (0..TILE_WIDTH).fold(true, |all_passed, lane| all_passed & predicate(lane)) {
            return 0;
        }
        (0..TILE_WIDTH).fold(0, |mask, lane| mask | LaneMask::from(!predicate(lane)) << lane)
    }
}

impl Value for Lanes {
    type Vector<S: Simd> = Self;
    const HAS_TWO_ACCUMULATORS: bool = true;

    #[inline(always)]
    fn splat(value: f64) -> Self {
        Self([value; TILE_WIDTH])
    }

    #[inline(always)]
    fn add<S: Simd>(&self, simd: S, other: &Self) -> Self {
        map_vectors!(Self, simd, [self, other], |[a, b]| a + b)
    }

    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, other: &Self) -> Self {
        map_vectors!(Self, simd, [self, other], |[a, b]| a * b)
    }

    #[inline(always)]
    fn add_product<S: Simd>(&self, simd: S, a: &Self, b: &Self) -> Self {
        map_vectors!(Self, simd, [a, b, self], |[a, b, sum]| a.mul_add(b, sum))
    }

    #[inline(always)]
    fn select_max<S: Simd>(&self, simd: S, other: &Self) -> Self {
        map_vectors!(Self, simd, [self, other], |[a, b]| select_max([a, b]))
    }

    #[inline(always)]
    fn find_violations(&self, lower: f64, upper: f64) -> LaneMask {
        Self::find_failing_lanes(|lane| (lower <= self.0[lane]) & (self.0[lane] <= upper))
    }

    #[inline(always)]
    fn get_vector_len<S: Simd>() -> usize {
        1
    }

    #[inline(always)]
    fn broadcast<S: Simd>(self, _: S) -> Self {
        self
    }

    #[inline(always)]
    fn read_vector<S: Simd>(_: S, source: &[Cell<Self>], offset: usize) -> Self {
        source[if source.len() == 1 { 0 } else { offset }].get()
    }

    #[inline(always)]
    fn write_vector<S: Simd>(vector: Self, destination: &[Cell<Self>]) {
        destination[0].set(vector);
    }

    // LLVM would vectorize plain array loops across elements, with gathers.
    #[inline(always)]
    fn map_vectors<S: Simd, const N: usize>(
        simd: S,
        args: [&Self; N],
        function: impl Fn([NativeVector<S>; N]) -> NativeVector<S>,
    ) -> Self {
        let (mut result, len) = (Self::default(), S::f64s::LEN);
        for vector in 0..TILE_WIDTH / len {
            let mut vectors = [NativeVector(S::f64s::splat(simd, 0.0)); N];
            for i in 0..N {
                vectors[i].0 = S::f64s::load(simd, &args[i].0[vector * len..]);
            }
            function(vectors).0.store_slice(&mut result.0[vector * len..][..len]);
        }
        result
    }

    #[inline(always)]
    fn add_sum<S: Simd>(mut self, simd: S, values: &[Cell<Self>]) -> Self {
        for value in values {
            self = self.add(simd, &value.get());
        }
        self
    }

    #[inline(always)]
    fn combine_linearly<S: Simd, T: StorageFloat, const N: usize, const M: usize>(
        simd: S,
        destination: &[Cell<Self>],
        terms: [Term<Self>; N],
        rows: [Term<Self, T>; M],
    ) {
        // With equal lengths, the loop needs no bounds checks.
        let (mut factors, mut sources) = ([Self::default(); N], [destination; N]);
        for i in 0..N {
            (factors[i], sources[i]) = (terms[i].0, &terms[i].1[..destination.len()]);
        }
        for (element, cell) in destination.iter().enumerate() {
            let mut sum = Self::default();
            for i in 0..N {
                let (factor, value) = (&factors[i], sources[i][element].get());
                sum = if i == 0 {
                    factor.multiply(simd, &value)
                } else {
                    sum.add_product(simd, factor, &value)
                };
            }
            for (factor, source) in &rows {
                sum = sum.add_product(simd, factor, &Self::splat(source[element].to_f64()));
            }
            cell.set(sum);
        }
    }

    #[inline(always)]
    fn matmul<S: Simd>(
        simd: S,
        destination: &[Cell<Self>],
        [a, b]: [&[Cell<Self>]; 2],
        shape: [usize; 3],
    ) {
        let create_view = |cells| StridedView { cells, element_stride: 1, lane_count: 1 };
        lanes::matmul(simd, create_view(destination), [create_view(a), create_view(b)], shape);
    }
}

/// `value * weight`, or zero if `weight` is zero, even for a non-finite `value`.
#[inline(always)]
pub fn apply_weight<R: Real>([value, weight]: [R; 2]) -> R {
    R::select(weight.equals(weight.splat(0.0)), weight, value * weight)
}

/// The lanes whose bits are set.
pub fn iter_lanes(mut mask: LaneMask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// `destination = rows * input`, or `destination += rowsᵀ * input` if `TRANSPOSE`. This is the hot
/// loop of coupled runs: each matrix element is loaded once for many runs.
#[simd]
#[inline(never)]
pub(crate) fn multiply_rows<S: Simd, const TRANSPOSE: bool>(
    simd: S,
    destination: &[Cell<Lanes>],
    rows: DenseRows,
    input: &[Cell<Lanes>],
) {
    let [len, input_len] =
        if TRANSPOSE { [rows.width(), rows.row_count()] } else { [rows.row_count(), rows.width()] };
    let (destination, input) =
        (get_cell_pointer(destination, len), get_cell_pointer(input, input_len));
    // The largest strip whose accumulators fit in the registers.
    let max_strip_size = if S::f64s::LEN == 8 { 8 } else { 6 };
    let mut offset = 0;
    while offset < len {
        let remaining_count = len - offset;
        // A short last strip would be latency-bound, so the last two strips are balanced.
        let strip_size = if remaining_count > max_strip_size {
            max_strip_size.min(remaining_count.div_ceil(2))
        } else {
            remaining_count
        };
        macro_rules! run_strip {
            ($strip_size:literal) => {
                multiply_strip::<S, TRANSPOSE, $strip_size>(
                    simd,
                    destination,
                    offset,
                    rows,
                    input,
                    input_len,
                )
            };
        }
        // SAFETY: the strips partition `0..len`, and both lengths were checked above.
        unsafe {
            match strip_size {
                1 => run_strip!(1),
                2 => run_strip!(2),
                3 => run_strip!(3),
                4 => run_strip!(4),
                5 => run_strip!(5),
                7 if max_strip_size > 6 => run_strip!(7),
                8 if max_strip_size > 6 => run_strip!(8),
                _ => run_strip!(6),
            }
        }
        offset += strip_size;
    }
}

/// Computes `M` outputs of [`multiply_rows`] starting at `offset`, two SIMD vectors at a time.
///
/// # Safety
/// After any transposition, `rows` must have at least `offset + M` rows and `input_len` columns.
/// `destination` and `input` must be valid for those lengths.
#[inline(always)]
unsafe fn multiply_strip<S: Simd, const TRANSPOSE: bool, const M: usize>(
    simd: S,
    destination: *mut Lanes,
    offset: usize,
    rows: DenseRows,
    input: *const Lanes,
    input_len: usize,
) {
    let vector_width = S::f64s::LEN;
    let get_lane =
        |lanes: *const Lanes, lane: usize| lanes.cast::<f64>().cast_mut().wrapping_add(lane);
    // SAFETY: outputs are below `offset + M`, inputs are below `input_len`, and both vectors are
    // within `TILE_WIDTH`.
    unsafe {
        for pair in 0..TILE_WIDTH / (2 * vector_width) {
            let lanes = [2 * pair * vector_width, (2 * pair + 1) * vector_width];
            let mut sums = [[S::f64s::splat(simd, 0.0); 2]; M];
            let mut row_pointers = [std::ptr::null(); M];
            for i in 0..M {
                if TRANSPOSE {
                    let destination = destination.add(offset + i);
                    sums[i] = [
                        S::f64s::read(simd, get_lane(destination, lanes[0])),
                        S::f64s::read(simd, get_lane(destination, lanes[1])),
                    ];
                } else {
                    row_pointers[i] = rows.get_row(offset + i);
                }
            }
            for inner in 0..input_len {
                let input = input.add(inner);
                let (low, high) = (
                    S::f64s::read(simd, get_lane(input, lanes[0])),
                    S::f64s::read(simd, get_lane(input, lanes[1])),
                );
                for i in 0..M {
                    let pointer = if TRANSPOSE {
                        rows.get_row(inner).add(offset + i)
                    } else {
                        row_pointers[i].add(inner)
                    };
                    let coefficient = S::f64s::splat(simd, *pointer);
                    sums[i] = [
                        low.mul_add(coefficient, sums[i][0]),
                        high.mul_add(coefficient, sums[i][1]),
                    ];
                }
            }
            for (i, [low, high]) in sums.into_iter().enumerate() {
                low.write(get_lane(destination.add(offset + i), lanes[0]));
                high.write(get_lane(destination.add(offset + i), lanes[1]));
            }
        }
    }
}
