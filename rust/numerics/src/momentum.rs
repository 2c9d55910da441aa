//! The recursive-momentum update on `f32` or `f64` arrays.

use std::cell::Cell;

use fearless_simd::{Level, Simd};
use fearless_simd_macros::simd;

use crate::dispatch;
use crate::simd::{ReadF64, StorageFloat, as_cells};
use crate::vector::combine_linearly;

/// The number of elements converted to `f64` at a time; small enough to stay in registers.
const BLOCK_SIZE: usize = 16;

pub trait FromF64: StorageFloat {
    fn from_f64(value: f64) -> Self;
}

impl FromF64 for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl FromF64 for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }
}

/// Computes `v = current + one_minus_beta * (v - previous)`. `current` and `previous` may be `v`.
pub fn update_momentum<V: FromF64, G: StorageFloat>(
    level: Level,
    v: &[Cell<V>],
    gradients: [&[Cell<G>]; 2],
    one_minus_beta: f64,
) {
    dispatch!(level, simd => update_with_simd(simd, v, gradients, one_minus_beta));
}

#[simd]
fn update_with_simd<S: Simd, V: FromF64, G: StorageFloat>(
    simd: S,
    v: &[Cell<V>],
    [current, previous]: [&[Cell<G>]; 2],
    one_minus_beta: f64,
) {
    let tail_start = v.len() - v.len() % BLOCK_SIZE;
    update_blocks::<S, V, G, BLOCK_SIZE>(simd, v, [current, previous], one_minus_beta);
    let tails = [&current[tail_start..], &previous[tail_start..]];
    update_blocks::<S, V, G, 1>(simd, &v[tail_start..], tails, one_minus_beta);
}

/// Updates each full block of `N` elements.
#[inline(always)]
fn update_blocks<S: Simd, V: FromF64, G: StorageFloat, const N: usize>(
    simd: S,
    v: &[Cell<V>],
    [current, previous]: [&[Cell<G>]; 2],
    one_minus_beta: f64,
) {
    let gradients = current.as_chunks::<N>().0.iter().zip(previous.as_chunks::<N>().0);
    for (v, (current, previous)) in v.as_chunks::<N>().0.iter().zip(gradients) {
        let (mut current, mut previous, mut momentum) =
            (load_as_f64(current), load_as_f64(previous), load_as_f64(v));
        let terms = [
            (1.0, as_cells(&mut current)),
            (-one_minus_beta, as_cells(&mut previous)),
            (one_minus_beta, as_cells(&mut momentum)),
        ];
        let mut sums = [0.0; N];
        combine_linearly::<S, f64, 3, 0>(simd, as_cells(&mut sums), terms, []);
        for i in 0..N {
            v[i].set(V::from_f64(sums[i]));
        }
    }
}

#[inline(always)]
fn load_as_f64<T: ReadF64, const N: usize>(source: &[T; N]) -> [f64; N] {
    let mut values = [0.0; N];
    for i in 0..N {
        values[i] = source[i].read_f64();
    }
    values
}
