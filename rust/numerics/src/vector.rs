//! BLAS-like kernels on dense vectors. Each panics if an operand is too short.

use std::cell::Cell;

use fearless_simd::prelude::*;

use crate::simd::{FloatVector, ReadF64, get_cell_pointer};

/// A scalar factor and the vector that it multiplies.
pub type ScaledVector<'a, T = Cell<f64>> = (f64, &'a [T]);

/// Computes `destination = Σ terms + Σ rows` elementwise. A term may be `destination` itself.
#[inline(always)]
pub fn combine_linearly<S: Simd, T: ReadF64, const N: usize, const M: usize>(
    simd: S,
    destination: &[Cell<f64>],
    terms: [ScaledVector; N],
    rows: [ScaledVector<T>; M],
) {
    let (len, lane_count) = (destination.len(), S::f64s::LEN);
    let vectorized_len = len - len % lane_count;
    let (terms, rows) = (get_term_pointers(terms, len), get_term_pointers(rows, len));
    let destination = get_cell_pointer(destination, len);
    // SAFETY: every access is below `len`, and every operand has that many elements.
    unsafe {
        for offset in (0..vectorized_len).step_by(lane_count) {
            let mut sum = S::f64s::splat(simd, 0.0);
            for (i, (factor, source)) in terms.into_iter().enumerate() {
                let term = S::f64s::read(simd, source.add(offset));
                sum = if i == 0 { term * factor } else { term.mul_add(factor, sum) };
            }
            for (factor, source) in rows {
                sum = S::f64s::read(simd, source.add(offset)).mul_add(factor, sum);
            }
            sum.write(destination.add(offset));
        }
        for offset in vectorized_len..vectorized_len + len % lane_count {
            let mut sum = -0.0;
            for (factor, source) in terms {
                sum += factor * (*source.add(offset)).get();
            }
            for (factor, source) in rows {
                sum += factor * (*source.add(offset)).read_f64();
            }
            *destination.add(offset) = if N == 0 { sum + 0.0 } else { sum };
        }
    }
}

/// Checks that each vector has `len` elements. Iterating over references by value would add a null
/// test for each of them to the inner loop.
#[inline(always)]
fn get_term_pointers<T, const N: usize>(
    terms: [ScaledVector<T>; N],
    len: usize,
) -> [(f64, *const T); N] {
    let mut pointers = [(0.0, std::ptr::null()); N];
    for i in 0..N {
        pointers[i] = (terms[i].0, terms[i].1[..len].as_ptr());
    }
    pointers
}

/// Computes the dot product of `row` with each of `weights`, reading `row` once.
#[inline(always)]
pub fn compute_dot_products<S: Simd, T: ReadF64, W: ReadF64, const N: usize>(
    simd: S,
    row: &[T],
    weights: [&[W]; N],
) -> [f64; N] {
    // Independent accumulators hide the multiply-add latency.
    const ACCUMULATOR_COUNT: usize = 4;
    let (len, lane_count) = (row.len(), S::f64s::LEN);
    let weights = get_term_pointers(weights.map(|weights| (1.0, weights)), len);
    let mut sums = [[S::f64s::splat(simd, 0.0); N]; ACCUMULATOR_COUNT];
    let mut tails = [0.0; N];
    let mut offset = 0;
    // SAFETY: vector reads require `offset + lane_count <= len`, and the scalar tail ends at `len`.
    unsafe {
        macro_rules! add_products {
            ($sums:expr) => {
                let values = S::f64s::read(simd, row.as_ptr().add(offset));
                for (sum, (_, weights)) in $sums.iter_mut().zip(weights) {
                    *sum = values.mul_add(S::f64s::read(simd, weights.add(offset)), *sum);
                }
                offset += lane_count;
            };
        }
        while offset + ACCUMULATOR_COUNT * lane_count <= len {
            for sums in &mut sums {
                add_products!(sums);
            }
        }
        for sums in &mut sums[..ACCUMULATOR_COUNT - 1] {
            if offset + lane_count <= len {
                add_products!(sums);
            }
        }
        for offset in offset..offset + len % lane_count {
            for (tail, (_, weights)) in tails.iter_mut().zip(weights) {
                *tail += row.get_unchecked(offset).read_f64() * (*weights.add(offset)).read_f64();
            }
        }
    }
    for (i, tail) in tails.iter_mut().enumerate() {
        *tail += ((sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i])).reduce_sum();
    }
    tails
}

#[inline(always)]
pub fn sum<S: Simd>(simd: S, values: &[impl ReadF64]) -> f64 {
    let lane_count = S::f64s::LEN;
    let mut sums = [S::f64s::splat(simd, 0.0); 2];
    let mut chunks = values.chunks_exact(2 * lane_count);
    for chunk in &mut chunks {
        sums[0] += S::f64s::load(simd, chunk);
        sums[1] += S::f64s::load(simd, &chunk[lane_count..]);
    }
    chunks
        .remainder()
        .iter()
        .fold((sums[0] + sums[1]).reduce_sum(), |sum, value| sum + value.read_f64())
}

/// Computes the row-major product `destination = a b`, with `a` of shape (m, k) and `b` of shape
/// (k, n). `destination` must overlap neither input.
#[inline(always)]
pub fn matmul<S: Simd>(
    simd: S,
    destination: &[Cell<f64>],
    [a, b]: [&[Cell<f64>]; 2],
    [m, k, n]: [usize; 3],
) {
    for i in 0..m {
        let (destination, a) = (&destination[i * n..][..n], &a[i * k..][..k]);
        if n == 1 {
            destination[0].set(compute_dot_products(simd, a, [b])[0]);
            continue;
        }
        let get_term = |j: usize| (a[j].get(), &b[j * n..]);
        combine_linearly::<S, f64, 1, 0>(simd, destination, [get_term(0)], []);
        let unrolled_count = (k - 1) / 3 * 3;
        for j in (1..=unrolled_count).step_by(3) {
            let terms = [(1.0, destination), get_term(j), get_term(j + 1), get_term(j + 2)];
            combine_linearly::<S, f64, 4, 0>(simd, destination, terms, []);
        }
        for j in unrolled_count + 1..k {
            combine_linearly::<S, f64, 2, 0>(
                simd,
                destination,
                [(1.0, destination), get_term(j)],
                [],
            );
        }
    }
}
