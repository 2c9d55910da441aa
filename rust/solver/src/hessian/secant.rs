//! Limited-memory BFGS corrections to an initial Hessian.

use std::sync::Arc;

use crate::snapshot::persist_fields;
use crate::vector::{add_scaled, dot, gather};

const MAX_PAIR_COUNT: usize = 20;
/// Fewer pairs are stored beyond this many elements, since each step reads them all.
const MAX_ELEMENT_COUNT: usize = 1 << 21;
const MIN_PAIR_COUNT: usize = 4;
/// A correction that would cancel more of the initial curvature than this is mostly rounding error.
const MIN_CURVATURE_FRACTION: f64 = 1e-11;
/// Consecutive pairs describe one quadratic if their two cross curvatures differ by less than this.
const MAX_ASYMMETRY: f64 = 0.1;
/// A pair is made conjugate only if it keeps this fraction of its curvature.
const MIN_CONJUGATE_FRACTION: f64 = 0.01;

pub(super) struct SecantPair {
    pub(super) step: Vec<f64>,
    pub(super) gradient_change: Vec<f64>,
    pub(super) curvature: f64,
}

persist_fields!(SecantPair { step, gradient_change, curvature });

impl SecantPair {
    /// Removes the component along `previous`. On a quadratic, this is the pair that an exact line
    /// search would have given, so unit steps converge like conjugate gradients.
    fn make_conjugate(&mut self, previous: &Self) {
        let step_factor = dot(&self.step, &previous.gradient_change) / previous.curvature;
        let change_factor = dot(&previous.step, &self.gradient_change) / previous.curvature;
        let removed = step_factor * change_factor * previous.curvature;
        let asymmetry =
            (step_factor - change_factor).abs() * (previous.curvature / self.curvature).sqrt();
        // A variable that has reached a bound must leave the pairs, so that working sets can shrink.
        let has_same_support = || {
            self.step
                .iter()
                .zip(&previous.step)
                .all(|(step, previous)| *step != 0.0 || *previous == 0.0)
        };
        if asymmetry < MAX_ASYMMETRY
            && (0.0..(1.0 - MIN_CONJUGATE_FRACTION) * self.curvature).contains(&removed)
            && has_same_support()
        {
            add_scaled(&mut self.step, -step_factor, &previous.step);
            add_scaled(&mut self.gradient_change, -change_factor, &previous.gradient_change);
            self.curvature -= removed;
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct SecantPairs {
    pairs: Vec<Arc<SecantPair>>,
}

persist_fields!(SecantPairs { pairs });

impl SecantPairs {
    /// `curvature` is the positive product of `step` and `gradient_change`.
    pub(crate) fn push(&mut self, step: Vec<f64>, gradient_change: Vec<f64>, curvature: f64) {
        let capacity = (MAX_ELEMENT_COUNT / (2 * step.len())).clamp(MIN_PAIR_COUNT, MAX_PAIR_COUNT);
        if self.pairs.len() >= capacity {
            self.pairs.remove(0);
        }
        let mut pair = SecantPair { step, gradient_change, curvature };
        self.latest().inspect(|previous| pair.make_conjugate(previous));
        self.pairs.push(Arc::new(pair));
    }

    pub(super) fn latest(&self) -> Option<&SecantPair> {
        self.pairs.last().map(Arc::as_ref)
    }

    /// Whether a stored step changed variable `j`.
    pub(crate) fn has_moved(&self, j: usize) -> bool {
        self.pairs.iter().any(|pair| pair.step[j] != 0.0)
    }

    /// Multiplies by the inverse Hessian, by the two-loop recursion.
    pub(crate) fn solve_in_place(
        &self,
        vector: &mut [f64],
        solve_initial: impl FnOnce(&mut [f64]),
    ) {
        let mut coefficients = Vec::with_capacity(self.pairs.len());
        for pair in self.pairs.iter().rev() {
            let coefficient = dot(&pair.step, vector) / pair.curvature;
            add_scaled(vector, -coefficient, &pair.gradient_change);
            coefficients.push(coefficient);
        }
        solve_initial(vector);
        for (pair, coefficient) in self.pairs.iter().zip(coefficients.iter().rev()) {
            let correction = coefficient - dot(&pair.gradient_change, vector) / pair.curvature;
            add_scaled(vector, correction, &pair.step);
        }
    }

    /// The corrections of the latest `pair_count` pairs on `variables`, as rank-one terms.
    pub(crate) fn unroll(
        &self,
        variables: &[usize],
        pair_count: usize,
        multiply_initial: impl Fn(&[f64]) -> Vec<f64>,
    ) -> LowRankCorrection {
        let mut correction = LowRankCorrection::default();
        for pair in &self.pairs[self.pairs.len().saturating_sub(pair_count)..] {
            let step = gather(&pair.step, variables);
            let mut product = multiply_initial(&step);
            let initial_curvature = dot(&step, &product);
            correction.add_product(&mut product, &step);
            let curvature = dot(&step, &product);
            if curvature.min(pair.curvature) > MIN_CURVATURE_FRACTION * initial_curvature {
                let gradient_change = gather(&pair.gradient_change, variables);
                correction.terms.push((-curvature.recip(), product));
                correction.terms.push((pair.curvature.recip(), gradient_change));
            }
        }
        correction
    }
}

/// `Σ coefficient * vector * vectorᵀ`.
#[derive(Default)]
pub(crate) struct LowRankCorrection {
    terms: Vec<(f64, Vec<f64>)>,
}

impl LowRankCorrection {
    pub(crate) fn rank(&self) -> usize {
        self.terms.len()
    }

    pub(crate) fn add_product(&self, product: &mut [f64], direction: &[f64]) {
        for (coefficient, vector) in &self.terms {
            add_scaled(product, coefficient * dot(vector, direction), vector);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, build_positive_definite, multiply};
    use crate::vector::sample_uniform;

    #[test]
    fn consecutive_pairs_on_quadratic_become_conjugate() {
        let (matrix, mut pairs) = (build_positive_definite(6, 0), SecantPairs::default());
        for sample_index in 0..2 {
            let step = sample_uniform(5, sample_index, 6);
            let change = multiply(&matrix, &step);
            let curvature = dot(&step, &change);
            pairs.push(step, change, curvature);
        }
        let (first, second) = (&pairs.pairs[0], &pairs.pairs[1]);
        assert_close(&multiply(&matrix, &second.step), &second.gradient_change, 1e-12);
        let products = [&first.step, &second.step].map(|step| dot(step, &second.gradient_change));
        assert_close(&products, &[0.0, second.curvature], 1e-12);
    }

    #[test]
    fn unrolled_form_and_two_loop_recursion_satisfy_secant_equation() {
        let (matrix, mut pairs) = (build_positive_definite(6, 0), SecantPairs::default());
        for sample_index in 0..3 {
            let step = sample_uniform(5, sample_index, 6);
            let change = multiply(&matrix, &step);
            pairs.push(step.clone(), change.clone(), dot(&step, &change));
            let (mut product, mut solution) = (step.clone(), change.clone());
            pairs.unroll(&[0, 1, 2, 3, 4, 5], 9, <[f64]>::to_vec).add_product(&mut product, &step);
            pairs.solve_in_place(&mut solution, |_| {});
            assert_close(&product, &change, 1e-12);
            assert_close(&solution, &step, 1e-12);
        }
    }
}
