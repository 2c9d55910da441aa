//! The proximal map of a feasible set in a diagonal metric.

use super::{BlockConstraint, ConstraintKind, FeasibleSet};
use crate::vector::dot;

const MAX_NEWTON_ITERATIONS: usize = 30;
const MAX_MULTIPLIER: f64 = 1e300;

impl FeasibleSet {
    /// The nearest feasible point in the metric `weights`.
    pub(crate) fn project(&self, target: &[f64], weights: &[f64]) -> Vec<f64> {
        self.apply_scaled_prox(target, weights, 0.0).0
    }

    /// The minimiser of `Σ weights (z - target)² / 2 + l1_factor * l1(z)`, and the multiplier of
    /// each block constraint.
    pub(crate) fn apply_scaled_prox(
        &self,
        target: &[f64],
        weights: &[f64],
        l1_factor: f64,
    ) -> (Vec<f64>, Vec<f64>) {
        let solve_element = |j: usize| {
            let value = soft_threshold(target[j], l1_factor * self.l1[j] / weights[j]);
            value.max(self.lower[j]).min(self.upper[j])
        };
        let mut z: Vec<f64> = (0..target.len()).map(solve_element).collect();
        let solve_block = |constraint: &BlockConstraint| {
            MultiplierSearch { set: self, constraint, target, weights, l1_factor }
                .find_root(&mut z[constraint.variables.clone()])
        };
        let multipliers = self.constraints.iter().map(solve_block).collect();
        (z, multipliers)
    }
}

fn soft_threshold(value: f64, threshold: f64) -> f64 {
    value - value.max(-threshold).min(threshold)
}

/// One block of the proximal map, as a function of its constraint's multiplier.
struct MultiplierSearch<'a> {
    set: &'a FeasibleSet,
    constraint: &'a BlockConstraint,
    target: &'a [f64],
    weights: &'a [f64],
    l1_factor: f64,
}

impl MultiplierSearch<'_> {
    /// Fills `z`. Returns its constraint violation, and the Newton step for the multiplier.
    fn evaluate(&self, multiplier: f64, z: &mut [f64]) -> (f64, f64) {
        let Self { set, constraint, target, weights, l1_factor } = *self;
        let (mut total, mut derivative) = (0.0, 0.0);
        for (z, j) in z.iter_mut().zip(constraint.variables.clone()) {
            let inverse = weights[j].recip();
            let threshold = l1_factor * set.l1[j] * inverse;
            let (value, rate) = match constraint.kind {
                ConstraintKind::Sum => {
                    (soft_threshold(target[j] - multiplier * inverse, threshold), inverse)
                }
                ConstraintKind::L1Ball => {
                    (soft_threshold(target[j], threshold + multiplier * inverse), inverse)
                }
                ConstraintKind::Ball => {
                    let value = soft_threshold(target[j], threshold) / (1.0 + multiplier * inverse);
                    (value, value * value / (weights[j] + multiplier))
                }
            };
            *z = value.max(set.lower[j]).min(set.upper[j]);
            total += match constraint.kind {
                ConstraintKind::Sum => *z,
                ConstraintKind::L1Ball => z.abs(),
                ConstraintKind::Ball => *z * *z,
            };
            derivative += if *z == value && value != 0.0 { rate } else { 0.0 };
        }
        if constraint.kind == ConstraintKind::Ball {
            // The Newton step for 1 / |z|, which is nearly linear in the multiplier.
            let violation = total.sqrt() - constraint.bound;
            return (violation, violation / constraint.bound * total / derivative);
        }
        (total - constraint.bound, (total - constraint.bound) / derivative)
    }

    /// A bracketed Newton search. Makes `z` feasible, and returns the multiplier.
    fn find_root(&self, z: &mut [f64]) -> f64 {
        let mut multiplier = 0.0;
        let mut bracket = [-MAX_MULTIPLIER, MAX_MULTIPLIER];
        for iteration in 0.. {
            let (violation, step) = self.evaluate(multiplier, z);
            let rounding = 2.0 * f64::EPSILON * z.iter().map(|z| z.abs()).sum::<f64>();
            let is_inactive =
                iteration == 0 && violation < 0.0 && self.constraint.kind != ConstraintKind::Sum;
            if is_inactive || violation.abs() <= rounding || violation.is_nan() {
                return multiplier;
            }
            bracket[usize::from(violation < 0.0)] = multiplier;
            let is_bracketed = |value: f64| bracket[0] < value && value < bracket[1];
            let min_step = 4.0 * f64::EPSILON * multiplier.abs();
            multiplier += step.abs().max(min_step).copysign(violation);
            if iteration >= MAX_NEWTON_ITERATIONS || !is_bracketed(multiplier) {
                multiplier = bisect_bits(bracket);
            }
            if !is_bracketed(multiplier) {
                break;
            }
        }
        self.interpolate_bracket(bracket, z);
        multiplier
    }

    /// For a root between two adjacent floats, interpolates between their two points.
    fn interpolate_bracket(&self, bracket: [f64; 2], z: &mut [f64]) {
        let mut infeasible = z.to_vec();
        let above = self.evaluate(bracket[0], &mut infeasible).0;
        let below = self.evaluate(bracket[1], z).0;
        if above > 0.0 && below < 0.0 {
            let fraction = below / (below - above);
            for (z, &other) in z.iter_mut().zip(&infeasible) {
                *z = (*z + fraction * (other - *z)).max(z.min(other)).min(z.max(other));
            }
        } else if below > 0.0 && bracket[1] < MAX_MULTIPLIER || above < 0.0 {
            z.copy_from_slice(&infeasible);
        }
        if self.constraint.kind == ConstraintKind::Ball {
            let scale = (self.constraint.bound / dot(z, z).sqrt()).min(1.0);
            z.iter_mut().for_each(|z| *z *= scale);
        }
    }
}

/// The midpoint of two floats of one sign in bit order, so that 64 bisections find any root.
fn bisect_bits([low, high]: [f64; 2]) -> f64 {
    f64::from_bits(low.abs().to_bits().midpoint(high.abs().to_bits())).copysign(low + high)
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use crate::testing::{assert_close, build_set, build_simplex};

    #[test]
    fn weights_divide_correction_on_simplex() {
        let projected =
            build_set(build_simplex(3), 3, 0.0).project(&[1.0, 1.0, -5.0], &[1.0, 3.0, 1.0]);
        assert_close(&projected, &[0.25, 0.75, 0.0], 1e-15);
    }

    #[test]
    fn balls_shrink_infeasible_points() {
        let project = |domain| build_set(domain, 2, 0.0).project(&[3.0, -4.0], &[1.0; 2]);
        assert_close(&project(Domain::Ball { radius: 1.0 }), &[0.6, -0.8], 1e-15);
        assert_close(&project(Domain::L1Ball { radius: 2.0 }), &[0.5, -1.5], 1e-15);
    }
}
