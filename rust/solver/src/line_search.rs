//! A line search for the strong Wolfe conditions, which also extends a step that ends too early.

use storm_numerics::error::Result;

use crate::feasible_set::{ConstraintKind, FeasibleSet};
use crate::oracle::Iterate;
use crate::vector::{compute_max_norm, displace, dot, subtract};

struct Options {
    sufficient_decrease: f64,
    /// The search ends at this fraction of the initial derivative. A new dense Hessian is expensive
    /// enough to justify a more accurate search.
    curvature_tolerance: f64,
    newton_curvature_tolerance: f64,
    max_trial_count: usize,
    max_arc_trial_count: i32,
    /// The limit on trials after an acceptable point is bracketed.
    max_refinement_count: usize,
    /// The limit on the growth of x in one search.
    max_growth: f64,
    /// The first trial predicts a decrease of at most this many times the objective's scale.
    max_decrease_ratio: f64,
    /// A full step whose decrease is within this fraction of the prediction needs no search.
    prediction_tolerance: f64,
}

const OPTIONS: Options = Options {
    sufficient_decrease: 1e-4,
    curvature_tolerance: 0.8,
    newton_curvature_tolerance: 0.3,
    max_trial_count: 50,
    max_arc_trial_count: 8,
    max_refinement_count: 6,
    max_growth: 1e6,
    max_decrease_ratio: 1e3,
    prediction_tolerance: 0.2,
};

pub(crate) struct LineSearch<'a> {
    pub(crate) from: &'a Iterate,
    /// The point at length 1.
    pub(crate) to: &'a [f64],
    pub(crate) set: &'a FeasibleSet,
    pub(crate) is_newton_step: bool,
    pub(crate) predicted_decrease: f64,
    /// The magnitude of the objective's changes.
    pub(crate) value_scale: f64,
}

#[derive(Default)]
pub(crate) struct SearchResult {
    /// A lower point and its step length, if one was found.
    pub(crate) accepted: Option<(Iterate, f64)>,
    pub(crate) trial_count: usize,
    pub(crate) has_negative_infinity: bool,
}

#[derive(Clone, Copy)]
struct Trial {
    length: f64,
    value: f64,
    derivative: f64,
}

impl LineSearch<'_> {
    pub(crate) fn find_step_length(
        &self,
        mut evaluate: impl FnMut(Vec<f64>) -> Result<Iterate>,
    ) -> Result<SearchResult> {
        let (from, direction) = (self.from, subtract(self.to, &self.from.x));
        let derivative =
            dot(&from.gradient, &direction) + self.set.compute_penalty_change(&from.x, self.to);
        if derivative >= 0.0 && self.predicted_decrease > 0.0 && self.to != from.x {
            return self.search_arc(&direction, evaluate);
        }
        let tolerance = if self.is_newton_step {
            OPTIONS.newton_curvature_tolerance
        } else {
            OPTIONS.curvature_tolerance
        };
        let (mut low, mut high) = (Trial { length: 0.0, value: from.value, derivative }, None);
        let (mut result, mut refinement_count) = (SearchResult::default(), 0);
        let is_plausible = self.predicted_decrease <= OPTIONS.max_decrease_ratio * self.value_scale;
        let mut length =
            if is_plausible { 1.0 } else { self.value_scale / self.predicted_decrease };
        while result.trial_count < OPTIONS.max_trial_count {
            let x = self.compute_point(length, &direction);
            let best = result.accepted.as_ref().map_or(from, |(iterate, _)| iterate);
            if x == best.x || -derivative * length <= 0.1 * f64::EPSILON * from.value.abs() {
                break;
            }
            let iterate = evaluate(x)?;
            result.trial_count += 1;
            result.has_negative_infinity |= iterate.value == f64::NEG_INFINITY;
            let trial = Trial {
                length,
                value: iterate.value,
                derivative: self.compute_derivative(&iterate, &direction),
            };
            let threshold = from.value + OPTIONS.sufficient_decrease * length.min(1.0) * derivative;
            if iterate.is_finite() && iterate.value <= threshold && iterate.value < best.value {
                let prediction_error = (from.value - iterate.value) / self.predicted_decrease - 1.0;
                let is_final = trial.derivative.abs() <= -tolerance * derivative
                    || length == 1.0 && prediction_error.abs() <= OPTIONS.prediction_tolerance
                    || compute_max_norm(&iterate.x)
                        > OPTIONS.max_growth * (1.0 + compute_max_norm(self.to));
                result.accepted = Some((iterate, length));
                if is_final {
                    break;
                }
                if trial.derivative > 0.0 { high = Some(trial) } else { low = trial }
            } else if result.accepted.as_ref().is_some_and(|&(_, accepted)| length < accepted) {
                low = trial;
            } else {
                high = Some(trial);
            }
            refinement_count += usize::from(result.accepted.is_some() && high.is_some());
            if refinement_count > OPTIONS.max_refinement_count {
                break;
            }
            length = match high {
                // A shortened first trial may show that the full step is acceptable.
                None if length < 1.0 && result.trial_count > 2 => 1.0,
                None => length * ((1 + result.trial_count.pow(2)) as f64).max(2.5),
                Some(high) if result.accepted.is_some() => interpolate(low, high, 1),
                Some(high) => interpolate(low, high, result.trial_count),
            };
        }
        Ok(result)
    }

    /// Backtracks along the boundary of each ball. A concave objective increases along the chord.
    fn search_arc(
        &self,
        direction: &[f64],
        mut evaluate: impl FnMut(Vec<f64>) -> Result<Iterate>,
    ) -> Result<SearchResult> {
        let balls = self.set.constraints.iter().filter(|ball| ball.kind == ConstraintKind::Ball);
        let mut result = SearchResult::default();
        let trial_count = if balls.clone().count() > 0 { OPTIONS.max_arc_trial_count } else { 1 };
        for length in (0..trial_count).map(|exponent| 0.3_f64.powi(exponent)) {
            let mut x = self.compute_point(length, direction);
            for ball in balls.clone() {
                let scale = ball.evaluate(self.to) / ball.evaluate(&x).max(f64::MIN_POSITIVE);
                x[ball.variables.clone()].iter_mut().for_each(|value| *value *= scale);
            }
            let iterate = evaluate(x)?;
            result.trial_count += 1;
            let min_decrease = OPTIONS.sufficient_decrease * length * self.predicted_decrease;
            if iterate.is_finite() && iterate.value < self.from.value - min_decrease {
                result.accepted = Some((iterate, length));
                break;
            }
        }
        Ok(result)
    }

    fn compute_point(&self, length: f64, direction: &[f64]) -> Vec<f64> {
        if length == 1.0 {
            return self.to.to_vec();
        }
        let mut x = displace(&self.from.x, length, direction);
        if length < 1.0 || self.set.is_unconstrained {
            return x;
        }
        // Variables that the step set to zero stay there.
        x.iter_mut().zip(self.to).filter(|(_, to)| **to == 0.0).for_each(|(x, _)| *x = 0.0);
        // Each variable then absorbs the projection in proportion to its change.
        let max_change = compute_max_norm(direction);
        let weights: Vec<f64> =
            direction.iter().map(|change| (change.abs() / max_change).max(1e-12).recip()).collect();
        self.set.project(&x, &weights)
    }

    /// The directional derivative from the left at `iterate`.
    fn compute_derivative(&self, iterate: &Iterate, direction: &[f64]) -> f64 {
        if self.set.is_unconstrained {
            return dot(&iterate.gradient, direction);
        }
        let compute_term = |j: usize| {
            let sign = if iterate.x[j] == 0.0 { -direction[j] } else { iterate.x[j] };
            (iterate.gradient[j] + self.set.l1[j].copysign(sign)) * direction[j]
        };
        (0..direction.len()).map(compute_term).sum()
    }
}

/// The next length within a bracket. It may lie nearer to `low` after more failed trials.
fn interpolate(low: Trial, high: Trial, trial_count: usize) -> f64 {
    if high.length > 100.0 * low.length && low.length > 0.0 {
        return (low.length * high.length).sqrt();
    }
    let (width, increase) = (high.length - low.length, high.value - low.value);
    // The minimisers of a parabola and of a piecewise-linear function. `min` skips a NaN.
    let parabola = -0.5 * low.derivative * width / (increase - low.derivative * width);
    let corner = (high.derivative - increase / width) / (high.derivative - low.derivative);
    let fraction = if increase < 0.0 && high.derivative > 0.0 {
        parabola.midpoint(corner)
    } else {
        parabola.min(if corner > 0.0 { corner } else { f64::NAN })
    };
    low.length + width * fraction.max(0.1_f64.powi(trial_count.min(8) as i32)).min(0.9)
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::build_set;

    fn search_parabola(to: f64) -> SearchResult {
        let evaluate = |x: Vec<f64>| {
            Ok(Iterate { value: (x[0] - 1.0).powi(2), gradient: vec![2.0 * (x[0] - 1.0)], x })
        };
        let (from, set) = (evaluate(vec![0.0]).unwrap(), build_set(Domain::Free, 1, 0.0));
        LineSearch {
            from: &from,
            to: &[to],
            set: &set,
            is_newton_step: true,
            predicted_decrease: to.abs(),
            value_scale: 1.0,
        }
        .find_step_length(evaluate)
        .unwrap()
    }

    #[test]
    fn short_and_long_steps_find_minimum() {
        for to in [1e-4, 1.0, 1e12] {
            let result = search_parabola(to);
            assert!((result.accepted.unwrap().0.x[0] - 1.0).abs() <= 0.3, "to = {to}");
            assert!(result.trial_count <= 8, "to = {to}");
        }
    }

    #[test]
    fn ascent_direction_is_rejected() {
        assert!(search_parabola(-1.0).accepted.is_none());
    }
}
