//! The proximal map of an L1 term on a simplex with any bounds.
//!
//! For a Lagrange multiplier t of the sum constraint, element i is `clamp(soft_threshold(x[i] - t,
//! step * l1[i]))`. The sum of the elements is piecewise linear and non-increasing in t. It is not
//! convex, so Newton's method is safeguarded by a bracket.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x4};

use super::{CANCELLATION_LIMIT, clamp, is_all_finite};

/// After this many iterations, every second one bisects the bracket in bit-pattern order, which
/// guarantees termination within 128 further iterations.
pub const MAX_UNSAFEGUARDED_ITERATIONS: u32 = 24;

#[derive(Clone, Debug)]
pub(super) struct BoundedSimplex {
    pub total: f64,
    pub lower: Vec<f64>,
    pub upper: Vec<f64>,
}

/// The sum constraint evaluated at one multiplier.
#[derive(Clone, Copy)]
struct Evaluation {
    multiplier: f64,
    /// The sum of the elements minus `total`.
    residual: f64,
    /// The number of elements with nonzero derivative with respect to the multiplier.
    free_count: f64,
    /// The L1 norm of the elements, which scales the tolerance.
    magnitude: f64,
}

/// The solution interpolates by `fraction` from the elements at `nearest` to those at the
/// multiplier `opposite`. `fraction` is 0 unless the root lies between two adjacent floats.
struct Root {
    nearest: Evaluation,
    opposite: f64,
    fraction: f64,
}

struct MultiplierSearch<'a, S> {
    simd: S,
    simplex: &'a BoundedSimplex,
    l1: &'a [f64],
    step: f64,
}

/// The inputs of four elements. Padding lanes are 0, so their bounds clamp them to 0.
#[derive(Clone, Copy)]
struct InputVector<S: Simd> {
    x: f64x4<S>,
    lower: f64x4<S>,
    upper: f64x4<S>,
    threshold: Option<f64x4<S>>,
}

impl<S: Simd> InputVector<S> {
    /// Returns the elements at `multiplier`, and an indicator (0 or 1) of the free ones.
    #[inline(always)]
    fn evaluate(&self, multiplier: f64) -> (f64x4<S>, f64x4<S>) {
        let mut value = self.x - multiplier;
        let (zero, mut is_free) = (f64x4::splat(value.simd, 0.0), f64x4::splat(value.simd, 1.0));
        if let Some(threshold) = self.threshold {
            is_free = value.abs().simd_ge(threshold).select(is_free, zero);
            value -= value.max(-threshold).min(threshold);
        }
        let is_inside = value.simd_gt(self.lower) & value.simd_lt(self.upper);
        (value.max(self.lower).min(self.upper), is_inside.select(is_free, zero))
    }

    #[inline(always)]
    fn evaluate_at_root(&self, root: &Root) -> f64x4<S> {
        let (nearest, _) = self.evaluate(root.nearest.multiplier);
        if root.fraction > 0.0 {
            (nearest + (self.evaluate(root.opposite).0 - nearest) * root.fraction)
                .max(self.lower)
                .min(self.upper)
        } else {
            nearest
        }
    }
}

impl BoundedSimplex {
    pub(super) fn apply(&self, level: Level, x: &mut [f64], l1: &[f64], step: f64) {
        dispatch!(level, simd => if is_all_finite(x) {
            MultiplierSearch { simd, simplex: self, l1, step }.apply(x);
        });
    }
}

impl<S: Simd> MultiplierSearch<'_, S> {
    #[inline(always)]
    fn apply(&self, x: &mut [f64]) {
        let mut is_recentered = false;
        let root = loop {
            let root = self.find_root(x);
            if is_recentered
                || root.nearest.multiplier.abs() <= CANCELLATION_LIMIT * root.nearest.magnitude
            {
                break root;
            }
            // A large multiplier has too little resolution. Subtracting it is exact for nearby
            // elements.
            x.iter_mut().for_each(|x| *x = clamp(*x - root.nearest.multiplier, f64::MIN, f64::MAX));
            is_recentered = true;
        };
        if root.nearest.residual.is_nan() {
            return x.fill(f64::NAN);
        }
        let tail = self.load_tail(x).evaluate_at_root(&root);
        let (chunks, remainder) = x.as_chunks_mut();
        for (index, chunk) in chunks.iter_mut().enumerate() {
            self.load_chunk(chunk, index).evaluate_at_root(&root).store_array(chunk);
        }
        for lane in 0..3 {
            if let Some(x) = remainder.get_mut(lane) {
                *x = tail[lane];
            }
        }
    }

    #[inline(always)]
    fn find_root(&self, x: &[f64]) -> Root {
        let tolerance = f64::EPSILON * (4.0 + (x.len() as f64).sqrt());
        let create_endpoint = |multiplier: f64| Evaluation {
            multiplier,
            residual: -multiplier,
            free_count: 0.0,
            magnitude: 0.0,
        };
        let (mut low, mut high) =
            (create_endpoint(f64::NEG_INFINITY), create_endpoint(f64::INFINITY));
        let (mut multiplier, mut expansion, mut iteration_count) = (0.0, 1.0, 0);
        let tail = self.load_tail(x);
        loop {
            let evaluation = self.evaluate_residual(x, &tail, multiplier);
            let is_converged =
                evaluation.residual.abs() <= tolerance * evaluation.magnitude.min(f64::MAX);
            if is_converged || evaluation.residual.is_nan() {
                return Root { nearest: evaluation, opposite: multiplier, fraction: 0.0 };
            }
            *(if evaluation.residual > 0.0 { &mut low } else { &mut high }) = evaluation;
            let (lower, upper) = (low.multiplier, high.multiplier);
            let is_in_bracket = |multiplier: f64| lower < multiplier && multiplier < upper;

            let mut next = multiplier + evaluation.residual / evaluation.free_count;
            if evaluation.free_count == 0.0 {
                next = multiplier + evaluation.residual * expansion;
                expansion *= 8.0;
            }
            if next == multiplier {
                next = if evaluation.residual > 0.0 { next.next_up() } else { next.next_down() };
            }
            if !is_in_bracket(next) {
                next = 0.5 * lower + 0.5 * upper;
            }
            iteration_count += 1;
            if !is_in_bracket(next)
                || (iteration_count > MAX_UNSAFEGUARDED_ITERATIONS && iteration_count % 2 == 0)
            {
                next = compute_bitwise_midpoint(lower, upper);
            }
            if !is_in_bracket(next) {
                let is_low_nearest = upper.is_infinite() || low.residual < -high.residual;
                let (nearest, opposite) = if is_low_nearest { (low, high) } else { (high, low) };
                let fraction = nearest.residual / (nearest.residual - opposite.residual);
                return Root { nearest, opposite: opposite.multiplier, fraction };
            }
            multiplier = next;
        }
    }

    #[inline(always)]
    fn evaluate_residual(&self, x: &[f64], tail: &InputVector<S>, multiplier: f64) -> Evaluation {
        let (mut sum, mut free_count) = tail.evaluate(multiplier);
        let mut magnitude = sum.abs();
        for (index, chunk) in x.as_chunks().0.iter().enumerate() {
            let (values, is_free) = self.load_chunk(chunk, index).evaluate(multiplier);
            sum += values;
            free_count += is_free;
            magnitude += values.abs();
        }
        Evaluation {
            multiplier,
            residual: sum.reduce_sum() - self.simplex.total,
            free_count: free_count.reduce_sum(),
            magnitude: magnitude.reduce_sum(),
        }
    }

    #[inline(always)]
    fn load_chunk(&self, x: &[f64; 4], index: usize) -> InputVector<S> {
        let get_chunk = |values: &[f64]| values.as_chunks().0[index];
        let l1 = (!self.l1.is_empty()).then(|| get_chunk(self.l1));
        self.load_inputs(*x, get_chunk(&self.simplex.lower), get_chunk(&self.simplex.upper), l1)
    }

    #[inline(always)]
    fn load_tail(&self, x: &[f64]) -> InputVector<S> {
        let pad_tail = |values: &[f64]| match *values.as_chunks::<4>().1 {
            [a] => [a, 0.0, 0.0, 0.0],
            [a, b] => [a, b, 0.0, 0.0],
            [a, b, c] => [a, b, c, 0.0],
            _ => [0.0; 4],
        };
        let l1 = (!self.l1.is_empty()).then(|| pad_tail(self.l1));
        self.load_inputs(
            pad_tail(x),
            pad_tail(&self.simplex.lower),
            pad_tail(&self.simplex.upper),
            l1,
        )
    }

    #[inline(always)]
    fn load_inputs(
        &self,
        x: [f64; 4],
        lower: [f64; 4],
        upper: [f64; 4],
        l1: Option<[f64; 4]>,
    ) -> InputVector<S> {
        let load = |values| f64x4::load_array(self.simd, values);
        let threshold = l1.map(|l1| load(l1.map(|weight| weight * self.step)));
        InputVector { x: load(x), lower: load(lower), upper: load(upper), threshold }
    }
}

/// Returns the float that has equally many representable values between it and each endpoint.
fn compute_bitwise_midpoint(lower: f64, upper: f64) -> f64 {
    let to_ordinal = |x: f64| x.abs().to_bits() as i64 * if x < 0.0 { -1 } else { 1 };
    let middle = to_ordinal(lower).midpoint(to_ordinal(upper));
    f64::from_bits(middle.unsigned_abs()).copysign(middle as f64)
}
