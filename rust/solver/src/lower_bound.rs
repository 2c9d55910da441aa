//! A proved lower bound on the minimum of a convex objective.
//!
//! The objective lies above its linearisation plus its L2 term. That function is separable once each
//! block constraint has a multiplier, and by weak duality any multipliers give a bound.

use crate::feasible_set::{ConstraintKind, FeasibleSet};
use crate::oracle::Iterate;
use crate::vector::{compute_max_norm, dot};

/// Replaces a missing L2 term when multipliers are estimated, relative to the gradient.
const PROXIMAL_WEIGHT: f64 = 1e-9;
/// Allows for rounding in the value and the gradient.
const ROUNDING_FRACTION: f64 = 1e-12;

/// `iterate` is evaluated on all rows with no smoothing. The result may be -∞.
pub(crate) fn compute_lower_bound(set: &FeasibleSet, ridge: &[f64], iterate: &Iterate) -> f64 {
    let Iterate { x, value, gradient } = iterate;
    let gap = compute_duality_gap(set, ridge, x, gradient);
    value - gap - ROUNDING_FRACTION * (value.abs() + gap + dot(gradient, x).abs())
}

/// The largest decrease of the linearisation plus the L2 term. The result may be +∞.
pub(crate) fn compute_duality_gap(
    set: &FeasibleSet,
    ridge: &[f64],
    x: &[f64],
    gradient: &[f64],
) -> f64 {
    let get_ridge = |j: usize| ridge.get(j).copied().unwrap_or(0.0);
    let get_term = |j: usize| Term {
        x: x[j],
        linear: gradient[j],
        quadratic: get_ridge(j),
        l1: set.l1[j],
        bounds: [set.lower[j], set.upper[j]],
    };
    let separable = (0..x.len()).filter(|&j| set.find_constraint(j).is_none());
    let mut change: f64 = separable.map(|j| get_term(j).minimize()).sum();
    if !set.constraints.is_empty() && change.is_finite() {
        let min_weight = (PROXIMAL_WEIGHT * compute_max_norm(gradient) / compute_max_norm(x))
            .clamp(1e-200, 1e200);
        let weights: Vec<f64> = (0..x.len()).map(|j| get_ridge(j).max(min_weight)).collect();
        let target: Vec<f64> = (0..x.len()).map(|j| x[j] - gradient[j] / weights[j]).collect();
        let multipliers = set.apply_scaled_prox(&target, &weights, 1.0).1;
        for (constraint, multiplier) in set.constraints.iter().zip(multipliers) {
            let (variables, bound, norm) =
                (constraint.variables.clone(), constraint.bound, constraint.evaluate(x));
            let factor =
                if constraint.kind == ConstraintKind::Ball { norm.midpoint(bound) } else { 1.0 };
            change += multiplier * factor * (norm - bound);
            let slack = bound - set.lower[variables.clone()].iter().sum::<f64>();
            for mut term in variables.map(get_term) {
                match constraint.kind {
                    ConstraintKind::Sum => {
                        term.linear += multiplier;
                        term.bounds[1] = term.bounds[1].min(term.bounds[0] + slack);
                    }
                    ConstraintKind::L1Ball => {
                        (term.l1, term.bounds) = (term.l1 + multiplier, [-bound, bound])
                    }
                    ConstraintKind::Ball => {
                        term.linear += multiplier * term.x;
                        (term.quadratic, term.bounds) =
                            (term.quadratic + multiplier, [-bound, bound]);
                    }
                }
                change += term.minimize();
            }
        }
    }
    if change.is_nan() { f64::INFINITY } else { (-change).max(0.0) }
}

/// `linear d + quadratic d² / 2 + l1 (|x + d| - |x|)`, with `x + d` in `bounds`.
struct Term {
    x: f64,
    linear: f64,
    quadratic: f64,
    l1: f64,
    bounds: [f64; 2],
}

impl Term {
    fn minimize(self) -> f64 {
        let Self { x, linear, quadratic, l1, bounds: [lower, upper] } = self;
        let gradient_at_zero = linear - quadratic * x;
        let excess = gradient_at_zero - gradient_at_zero.max(-l1).min(l1);
        let z = if excess == 0.0 { 0.0 } else { -excess / quadratic }.max(lower).min(upper);
        if z.is_infinite() {
            return f64::NEG_INFINITY;
        }
        (linear + 0.5 * quadratic * (z - x)) * (z - x) + l1 * (z.abs() - x.abs())
    }
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::{build_set, build_simplex};

    fn compute_bound(domain: Domain, ridge: f64) -> f64 {
        let iterate = Iterate { x: vec![0.5, 0.5], value: 10.0, gradient: vec![3.0, 4.0] };
        compute_lower_bound(&build_set(domain, 2, 0.0), &[ridge; 2], &iterate)
    }

    #[test]
    fn bound_equals_minimum_of_linear_and_ridge_objectives() {
        for (domain, ridge, expected) in [
            (build_simplex(2), 0.0, 9.5),
            (Domain::Ball { radius: 1.0 }, 0.0, 1.5),
            (Domain::L1Ball { radius: 1.0 }, 0.0, 2.5),
            (Domain::Free, 2.0, 3.75),
        ] {
            let bound = compute_bound(domain, ridge);
            assert!(bound <= expected && bound > expected - 1e-6, "{bound} for {expected}");
        }
    }

    #[test]
    fn free_variable_without_ridge_gives_no_bound() {
        assert_eq!(compute_bound(Domain::Free, 0.0), f64::NEG_INFINITY);
    }
}
