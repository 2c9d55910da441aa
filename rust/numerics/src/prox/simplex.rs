//! Projection on the standard simplex and on the L1 ball.
//!
//! Both subtract one threshold from every value (an element, or its magnitude if `ABS`) and clip at
//! 0. For any subset of the values, (sum - total) / count is a lower bound on the threshold, with
//! equality for the support of the projection.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x4, f64x8};

use super::{is_all_finite, max, min};
use crate::simd::load_unvectorized;

/// The maximum ratio of the subtracted amount to the total before cancellation is significant.
pub const CANCELLATION_LIMIT: f64 = 256.0;

pub(super) fn project_on_simplex(level: Level, x: &mut [f64], total: f64) {
    dispatch_by_length::<false>(level, x, total);
}

pub(super) fn project_on_l1_ball(level: Level, x: &mut [f64], radius: f64) {
    dispatch_by_length::<true>(level, x, radius);
}

#[inline(always)]
fn dispatch_by_length<const ABS: bool>(level: Level, x: &mut [f64], total: f64) {
    macro_rules! match_length {
        ($($len:literal)*) => {
            match x.len() {
                $($len => project_by_sorting::<$len, ABS>(x, total),)*
                _ => project_iteratively::<ABS>(level, x, total),
            }
        };
    }
    match_length!(2 3 4 5 6 7 8 9 10 11 12 13 14)
}

#[inline(always)]
fn get_value<const ABS: bool>(x: f64) -> f64 {
    if ABS { x.abs() } else { x }
}

/// Returns the projection of element `x`, whose value exceeds the threshold by `excess`.
#[inline(always)]
fn clip_excess<const ABS: bool>(x: f64, excess: f64) -> f64 {
    // Adding 0 turns -0 into 0.
    if ABS { max(excess, 0.0).copysign(x) + 0.0 } else { max(excess, 0.0) }
}

/// For short vectors, a sorting network in registers is faster than iteration: it has no branch
/// mispredictions and no horizontal reductions.
#[inline(never)]
fn project_by_sorting<const N: usize, const ABS: bool>(x: &mut [f64], total: f64) {
    let x = &mut x[..N];
    let elements: [f64; N] = std::array::from_fn(|i| load_unvectorized(&x[i]));
    let mut sorted = elements.map(get_value::<ABS>);
    let sum: f64 = sorted.iter().sum();
    if ABS && sum <= total {
        return;
    }
    let minimum = sorted.into_iter().fold(f64::INFINITY, min);
    let mut threshold = (sum - total) * (1.0 / N as f64);
    if minimum < threshold {
        sort_descending(&mut sorted);
        let mut excess = -total;
        for (i, value) in sorted[..N - 1].iter().enumerate() {
            excess += value;
            threshold = max(threshold, excess * (1.0 / (i + 1) as f64));
        }
    }
    if sum.is_finite() && threshold.abs() * N as f64 <= CANCELLATION_LIMIT * total {
        x.copy_from_slice(
            &elements.map(|x| clip_excess::<ABS>(x, get_value::<ABS>(x) - threshold)),
        );
    } else {
        project_relative_to_max::<ABS>(x, total);
    }
}

#[inline(always)]
fn sort_descending<const N: usize>(values: &mut [f64; N]) {
    let (pairs, count) = const { &build_sorting_network(N) };
    // Loops of eight iterations are reliably unrolled, which keeps the values in registers.
    macro_rules! apply_comparators {
        ($($start:literal)*) => {$(
            for &(i, j) in &pairs[$start.min(*count)..($start + 8).min(*count)] {
                (values[i], values[j]) = (max(values[i], values[j]), min(values[i], values[j]));
            }
        )*};
    }
    apply_comparators!(0 8 16 24 32 40 48 56);
}

/// Returns the comparators of Batcher's merge-exchange sort for `len` (2 to 16) values, and their
/// count.
pub const fn build_sorting_network(len: usize) -> ([(usize, usize); 63], usize) {
    let (mut pairs, mut count) = ([(0, 0); 63], 0);
    let highest_bit = len.next_power_of_two() / 2;
    let mut bit = highest_bit;
    while bit > 0 {
        let (mut merge_bit, mut expected_bit, mut distance) = (highest_bit, 0, bit);
        while distance > 0 {
            let mut i = 0;
            while i + distance < len {
                if i & bit == expected_bit {
                    pairs[count] = (i, i + distance);
                    count += 1;
                }
                i += 1;
            }
            (distance, merge_bit, expected_bit) = (merge_bit - bit, merge_bit / 2, bit);
        }
        bit /= 2;
    }
    (pairs, count)
}

#[inline(never)]
fn project_iteratively<const ABS: bool>(level: Level, x: &mut [f64], total: f64) {
    if x.len() < 64 {
        dispatch!(level, simd => project_michelot::<_, f64x4<_>, ABS>(simd, x, total));
    } else {
        dispatch!(level, simd => project_michelot::<_, f64x8<_>, ABS>(simd, x, total));
    }
}

/// Per-lane statistics of the values above a threshold.
struct ActiveSet<V> {
    sum: V,
    count: V,
    minimum: V,
}

/// Michelot's algorithm (Newton's method on the threshold): each iteration removes the values below
/// the current bound from the active set, until the set is unchanged.
#[inline(always)]
fn project_michelot<S: Simd, V: SimdFloat<S, Element = f64>, const ABS: bool>(
    simd: S,
    x: &mut [f64],
    total: f64,
) {
    let len = x.len() as f64;
    let (body, remainder) = x.split_at(x.len() - x.len() % V::LEN);
    let splat = |value| V::splat(simd, value);
    let (zero, one, infinity) = (splat(0.0), splat(1.0), splat(f64::INFINITY));
    let create_active_set = || ActiveSet { sum: zero, count: zero, minimum: infinity };
    // Padding lanes are below every threshold.
    let tail =
        V::from_fn(simd, |i| remainder.get(i).map_or(f64::NEG_INFINITY, |&x| get_value::<ABS>(x)));
    macro_rules! load {
        ($chunk:expr) => {
            if ABS { V::from_slice(simd, $chunk).abs() } else { V::from_slice(simd, $chunk) }
        };
    }
    macro_rules! accumulate_active {
        ($active:ident, $values:expr, $threshold:expr) => {
            let is_active = $values.simd_gt($threshold);
            $active.sum += is_active.select($values, zero);
            $active.count += is_active.select(one, zero);
            $active.minimum = $active.minimum.min(is_active.select($values, infinity));
        };
    }

    // The first pass evaluates two subsets: all values, which is exact in the interior of the
    // simplex, and the positive values, which is nearly exact on a face.
    let (mut sums, mut minima, mut active) = (zero, infinity, create_active_set());
    for chunk in body.chunks_exact(V::LEN) {
        let values = load!(chunk);
        sums += values;
        minima = minima.min(values);
        accumulate_active!(active, values, zero);
    }
    accumulate_active!(active, tail, zero);
    let sum = sums.reduce_sum() + remainder.iter().map(|&x| get_value::<ABS>(x)).sum::<f64>();
    if ABS && sum <= total {
        return;
    }
    let mut minimum = min(
        minima.reduce_min(),
        remainder.iter().fold(f64::INFINITY, |minimum, &x| min(minimum, get_value::<ABS>(x))),
    );
    let (mut count, mut threshold) = (len, (sum - total) * (1.0 / len));
    if minimum < threshold {
        threshold = max(threshold, (active.sum.reduce_sum() - total) / active.count.reduce_sum());
        count = f64::INFINITY;
    }
    while minimum < threshold {
        let (mut active, bound) = (create_active_set(), splat(threshold));
        accumulate_active!(active, tail, bound);
        for chunk in body.chunks_exact(V::LEN) {
            let values = load!(chunk);
            accumulate_active!(active, values, bound);
        }
        // Each further iteration removes at least the minimum, so the loop terminates.
        (count, minimum) = (active.count.reduce_sum(), active.minimum.reduce_min());
        threshold = (active.sum.reduce_sum() - total) / count;
    }
    if sum.is_finite() && threshold.abs() * count <= CANCELLATION_LIMIT * total {
        x.iter_mut().for_each(|x| *x = clip_excess::<ABS>(*x, get_value::<ABS>(*x) - threshold));
    } else {
        project_relative_to_max::<ABS>(x, total);
    }
}

/// The fallback for values much larger than `total`. Subtracting the maximum avoids cancellation.
#[cold]
fn project_relative_to_max<const ABS: bool>(x: &mut [f64], total: f64) {
    if !is_all_finite(x) {
        return;
    }
    let maximum = x.iter().fold(f64::NEG_INFINITY, |maximum, &x| max(maximum, get_value::<ABS>(x)));
    let subtract_max = |x: f64| get_value::<ABS>(x) - maximum;
    let mut threshold = -total;
    loop {
        let active =
            x.iter().map(|&x| subtract_max(x)).filter(|&difference| difference > threshold);
        let (sum, count) =
            active.fold((0.0, 0.0), |(sum, count), difference| (sum + difference, count + 1.0));
        match (sum - total) / count {
            next if next > threshold => threshold = next,
            _ => break,
        }
    }
    x.iter_mut().for_each(|x| *x = clip_excess::<ABS>(*x, subtract_max(*x) - threshold));
}
