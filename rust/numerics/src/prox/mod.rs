//! The exact joint proximal map of the variables' domains and L1 terms.
//!
//! Vectors have fixed widths and use no fused multiply-add, so results are bit-identical at every
//! SIMD level.

mod bounded;
mod simplex;
#[cfg(test)]
mod tests;

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x8};

use self::bounded::BoundedSimplex;
use crate::simd::load_unvectorized;

pub use bounded::MAX_UNSAFEGUARDED_ITERATIONS;
pub use simplex::{CANCELLATION_LIMIT, build_sorting_network};

/// Blocks up to this length use scalar loops, because SIMD dispatch would cost more than it saves.
const MAX_SCALAR_LEN: usize = 8;

#[derive(Clone, Debug)]
pub enum Domain {
    Free,
    Box { lower: Vec<f64>, upper: Vec<f64> },
    Ball { radius: f64 },
    L1Ball { radius: f64 },
    Simplex { total: f64, lower: Vec<f64>, upper: Vec<f64> },
}

/// One variable. `l1` has a non-negative weight for each element, or is empty.
#[derive(Clone, Debug)]
pub struct VariableBlock {
    pub len: usize,
    pub domain: Domain,
    pub l1: Vec<f64>,
}

#[derive(Clone, Debug)]
pub struct Prox {
    len: usize,
    /// The blocks that have a domain or an L1 term.
    blocks: Vec<ProxBlock>,
}

#[derive(Clone, Debug)]
struct ProxBlock {
    range: Range<usize>,
    constraint: ConstraintSet,
    l1: Vec<f64>,
}

/// A validated domain, classified by its projection kernel.
#[derive(Clone, Debug)]
enum ConstraintSet {
    Free,
    Interval { lower: f64, upper: f64 },
    Box { lower: Vec<f64>, upper: Vec<f64> },
    Ball { radius: f64 },
    L1Ball { radius: f64 },
    Simplex { total: f64 },
    BoundedSimplex(BoundedSimplex),
}

impl Prox {
    /// `blocks` describes consecutive ranges of the variable vector.
    pub fn new(blocks: Vec<VariableBlock>) -> Result<Self, String> {
        let mut prox = Self { len: 0, blocks: Vec::new() };
        for VariableBlock { len, domain, mut l1 } in blocks {
            let start = prox.len;
            prox.len = start.checked_add(len).ok_or("the total variable size overflows usize")?;
            if !l1.is_empty() && l1.len() != len {
                return Err(format!("L1 weight count {}, expected {len}", l1.len()));
            }
            if !l1.iter().all(|weight| (0.0..f64::INFINITY).contains(weight)) {
                return Err("L1 weights must be finite and non-negative".into());
            }
            if l1.iter().all(|&weight| weight == 0.0) {
                l1 = Vec::new();
            }
            let constraint = ConstraintSet::new(domain, len)?;
            if !(matches!(constraint, ConstraintSet::Free) && l1.is_empty()) {
                prox.blocks.push(ProxBlock { range: start..prox.len, constraint, l1 });
            }
        }
        Ok(prox)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_identity(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Returns the range and total of each block if all are standard simplices with no L1 term.
    pub fn get_simplices(&self) -> Option<Vec<(Range<usize>, f64)>> {
        let as_simplex = |block: &ProxBlock| match block.constraint {
            ConstraintSet::Simplex { total } if block.l1.is_empty() => {
                Some((block.range.clone(), total))
            }
            _ => None,
        };
        self.blocks.iter().map(as_simplex).collect()
    }

    /// Evaluates the L1 terms at `x`, which must have at least `len()` elements.
    pub fn compute_penalty(&self, x: &[f64]) -> f64 {
        let terms =
            self.blocks.iter().flat_map(|block| block.l1.iter().zip(&x[block.range.clone()]));
        terms.fold(0.0, |sum, (weight, x)| sum + weight * x.abs())
    }

    /// Replaces `x` with the feasible z that minimizes `|z - x|² / 2 + step * penalty(z)`. `x` must
    /// have at least `len()` elements. A non-finite block remains non-finite.
    #[inline]
    pub fn apply(&self, level: Level, x: &mut [f64], step: f64) {
        for block in &self.blocks {
            block.apply(level, &mut x[block.range.clone()], step);
        }
    }
}

impl ProxBlock {
    #[inline(always)]
    fn apply(&self, level: Level, x: &mut [f64], step: f64) {
        if !self.l1.is_empty() {
            self.apply_l1_term(level, x, step);
        }
        match &self.constraint {
            ConstraintSet::Free => {}
            &ConstraintSet::Interval { lower, upper } => {
                update_elementwise(level, x, 0..x.len(), move |x, _| clamp_finite(x, lower, upper));
            }
            ConstraintSet::Box { lower, upper } => {
                let bounds = lower.iter().zip(upper);
                update_elementwise(level, x, bounds, |x, (&lower, &upper)| {
                    clamp_finite(x, lower, upper)
                });
            }
            &ConstraintSet::Ball { radius } => project_on_ball(level, x, radius),
            &ConstraintSet::L1Ball { radius } => simplex::project_on_l1_ball(level, x, radius),
            &ConstraintSet::Simplex { total } => simplex::project_on_simplex(level, x, total),
            ConstraintSet::BoundedSimplex(constraint) => constraint.apply(level, x, &self.l1, step),
        }
    }

    /// Applies the L1 term for the sets where applying it before the projection is exact.
    fn apply_l1_term(&self, level: Level, x: &mut [f64], step: f64) {
        let thresholds = self.l1.iter().map(move |weight| step * weight);
        match self.constraint {
            ConstraintSet::BoundedSimplex(_) => {}
            // Feasible elements are non-negative, so the L1 term is linear.
            ConstraintSet::Simplex { .. } => {
                update_elementwise(level, x, thresholds, |x, threshold| x - threshold)
            }
            _ => update_elementwise(level, x, thresholds, |x, threshold| {
                x - clamp(x, -threshold, threshold)
            }),
        }
    }
}

impl ConstraintSet {
    fn new(domain: Domain, len: usize) -> Result<Self, String> {
        let validate_radius = |radius: f64| match radius {
            0.0..f64::INFINITY => Ok(radius),
            _ => Err(format!("radius must be finite and non-negative, got {radius}")),
        };
        Ok(match domain {
            Domain::Free => Self::Free,
            Domain::Ball { radius } => Self::Ball { radius: validate_radius(radius)? },
            Domain::L1Ball { radius } => Self::L1Ball { radius: validate_radius(radius)? },
            Domain::Box { lower, upper } => {
                validate_bounds(&lower, &upper, len)?;
                match (get_uniform_value(&lower), get_uniform_value(&upper)) {
                    (Some(f64::NEG_INFINITY), Some(f64::INFINITY)) => Self::Free,
                    (Some(lower), Some(upper)) => Self::Interval { lower, upper },
                    _ => Self::Box { lower, upper },
                }
            }
            Domain::Simplex { total, lower, upper } => {
                validate_bounds(&lower, &upper, len)?;
                Self::new_simplex(total, lower, upper)?
            }
        })
    }

    fn new_simplex(total: f64, lower: Vec<f64>, upper: Vec<f64>) -> Result<Self, String> {
        if !total.is_finite() {
            return Err(format!("simplex total must be finite, got {total}"));
        }
        for (bounds, sign) in [(&lower, 1.0), (&upper, -1.0)] {
            let violation = sign * (bounds.iter().sum::<f64>() - total);
            let scale: f64 = bounds.iter().map(|bound| bound.abs()).sum();
            if violation > 1e-9 * scale {
                return Err(format!(
                    "infeasible simplex: no point within the bounds sums to {total}"
                ));
            }
            if scale.is_finite() && violation >= -1e-14 * scale {
                // Up to rounding error, `bounds` is the only feasible point.
                return Ok(Self::Box { lower: bounds.clone(), upper: bounds.clone() });
            }
        }
        if get_uniform_value(&lower) == Some(0.0) && upper.iter().all(|&upper| upper >= total) {
            return Ok(Self::Simplex { total });
        }
        Ok(Self::BoundedSimplex(BoundedSimplex { total, lower, upper }))
    }
}

fn validate_bounds(lower: &[f64], upper: &[f64], len: usize) -> Result<(), String> {
    if lower.len() != len || upper.len() != len {
        return Err(format!(
            "lower and upper bound counts {} and {}, expected {len}",
            lower.len(),
            upper.len()
        ));
    }
    let is_feasible =
        |i: usize| lower[i] <= upper[i] && lower[i] <= f64::MAX && upper[i] >= f64::MIN;
    match (0..len).find(|&i| !is_feasible(i)) {
        Some(i) => {
            Err(format!("infeasible bounds at index {i}: lower {}, upper {}", lower[i], upper[i]))
        }
        None => Ok(()),
    }
}

fn get_uniform_value(values: &[f64]) -> Option<f64> {
    values.first().copied().filter(|first| values.iter().all(|value| value == first))
}

/// Applies `update` to each element of `x` and its item, with SIMD if `x` is long enough.
#[inline(always)]
fn update_elementwise<I: Iterator>(
    level: Level,
    x: &mut [f64],
    items: I,
    update: impl Fn(f64, I::Item) -> f64,
) {
    if x.len() <= MAX_SCALAR_LEN {
        for (x, item) in x.iter_mut().zip(items) {
            *x = update(load_unvectorized(x), item);
        }
    } else {
        dispatch!(level, _simd => for (x, item) in x.iter_mut().zip(items) {
            *x = update(*x, item);
        });
    }
}

// `f64::max` and `f64::min` need extra instructions for NaN. These need one, and return `b` on NaN.
#[inline(always)]
fn max(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

#[inline(always)]
fn min(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

#[inline(always)]
fn clamp(x: f64, lower: f64, upper: f64) -> f64 {
    min(max(x, lower), upper)
}

/// Returns NaN for non-finite `x`, so that clamping cannot mask divergence.
#[inline(always)]
fn clamp_finite(x: f64, lower: f64, upper: f64) -> f64 {
    clamp(x, lower, upper) + 0.0 * x
}

#[inline(always)]
fn is_all_finite(x: &[f64]) -> bool {
    x.iter().fold(true, |is_finite, x| is_finite & x.is_finite())
}

fn project_on_ball(level: Level, x: &mut [f64], radius: f64) {
    let squared_norm = if x.len() <= MAX_SCALAR_LEN {
        x.iter().map(|x| load_unvectorized(x).powi(2)).sum()
    } else {
        dispatch!(level, simd => compute_squared_norm(simd, x))
    };
    if !(1e-200..1e200).contains(&squared_norm) {
        project_on_ball_rescaled(x, radius);
    } else if squared_norm > radius * radius {
        let factor = radius / squared_norm.sqrt();
        update_elementwise(level, x, 0..x.len(), move |x, _| x * factor);
    }
}

#[inline(always)]
fn compute_squared_norm<S: Simd>(simd: S, x: &[f64]) -> f64 {
    let (chunks, remainder) = x.as_chunks::<8>();
    let mut sums = f64x8::splat(simd, 0.0);
    for chunk in chunks {
        let values = f64x8::load_array_ref(simd, chunk);
        sums += values * values;
    }
    sums.reduce_sum() + remainder.iter().map(|x| x * x).sum::<f64>()
}

/// The fallback for elements whose squares may overflow or underflow.
#[cold]
fn project_on_ball_rescaled(x: &mut [f64], radius: f64) {
    let max_abs = x.iter().fold(0.0, |max_abs, x| max(max_abs, x.abs()));
    // NaN for a zero or non-finite `x`, which is then not modified.
    let relative_norm = x.iter().map(|x| (x / max_abs).powi(2)).sum::<f64>().sqrt();
    if max_abs * relative_norm > radius {
        x.iter_mut().for_each(|x| *x = *x / max_abs * (radius / relative_norm));
    }
}
