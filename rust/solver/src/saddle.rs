//! Searches for a lower point near a stationary point that may not be a minimum.

use std::ops::Range;

use storm_numerics::error::Result;

use crate::oracle::{Iterate, Rows, Structure};
use crate::subproblem::working_set::compute_violations;
use crate::subproblem::{Curvature, ExactCurvature, Subproblem};
use crate::termination::measure_resolution;
use crate::vector::{compute_max_norm, displace, dot, sample_uniform, subtract};

struct Options {
    /// Trial displacements, relative to |x| + 1, are `max_displacement / displacement_ratio^k`.
    max_displacement: f64,
    displacement_ratio: f64,
    displacement_count: i32,
    /// The relative displacement at which the power iteration measures curvature.
    probe_displacement: f64,
    power_iteration_count: usize,
    /// The increase, in tolerances, at which the curvature along the step is checked.
    probe_increase: f64,
    /// The ratios of actual to predicted increase that confirm that curvature.
    probe_ratios: Range<f64>,
    /// A Newton step of this relative size causes a search along its ray, at these displacements.
    min_tail_displacement: f64,
    ray_displacements: [f64; 7],
    /// The dominant elements of a direction exceed this fraction of the largest one.
    dominant_fraction: f64,
    gradient_sample_count: u64,
    /// The relative displacements that are tried near breakpoints. Gradients are sampled at the first.
    breakpoint_displacements: [f64; 2],
    /// A variable within this relative distance of 0 or of a bound may be beside a singularity, if
    /// its gradient predicts more than the tolerance over `steep_displacement`.
    singularity_distance: f64,
    steep_displacement: f64,
}

const OPTIONS: Options = Options {
    max_displacement: 4.0,
    displacement_ratio: 6.0,
    displacement_count: 9,
    probe_displacement: 1e-4,
    power_iteration_count: 40,
    probe_increase: 100.0,
    probe_ratios: 0.25..4.0,
    min_tail_displacement: 1e-2,
    ray_displacements: [1e1, 1e3, 1e6, 1e12, 1e24, 1e48, 1e110],
    dominant_fraction: 0.5,
    gradient_sample_count: 8,
    singularity_distance: 1e-9,
    steep_displacement: 1e-6,
    breakpoint_displacements: [3e-4, 3e-3],
};

/// The limit on Hessian-vector products in a search for negative curvature.
pub(crate) const MAX_PRODUCT_COUNT: usize = 25;

pub(crate) struct SaddleSearch<'a, 'b> {
    pub(crate) subproblem: &'a mut Subproblem<'b>,
    pub(crate) structure: &'a Structure,
    pub(crate) iterate: &'a Iterate,
    pub(crate) min_decrease: f64,
    /// The decrease to search for across breakpoints, once their smoothing is negligible.
    pub(crate) breakpoint_decrease: Option<f64>,
    pub(crate) seed: u64,
    pub(crate) step_count: usize,
}

impl SaddleSearch<'_, '_> {
    pub(crate) fn find_lower_point(
        &mut self,
        curvature: ExactCurvature,
    ) -> Result<Option<Iterate>> {
        let random_direction =
            sample_uniform(self.seed, self.step_count as u64, self.iterate.x.len());
        let model = &self.subproblem.model;
        let is_positive_definite = model.dense().is_some() && model.indefiniteness() <= 1.0;
        if !is_positive_definite
            && let Some(direction) = self.subproblem.find_negative_curvature(
                self.iterate,
                curvature,
                &random_direction,
            )?
        {
            if let Some(lower_iterate) = self.search_line(&direction)? {
                return Ok(Some(lower_iterate));
            }
            if let Some(lower_iterate) = self.search_ray(&direction)? {
                return Ok(Some(lower_iterate));
            }
        }
        if let Some(lower_iterate) = self.search_degenerate_variables(&random_direction)? {
            return Ok(Some(lower_iterate));
        }
        if let Some(lower_iterate) = self.search_past_tail()? {
            return Ok(Some(lower_iterate));
        }
        match self.breakpoint_decrease {
            Some(min_decrease) => self.search_sampled_gradients(min_decrease),
            None => self.search_past_inflection(),
        }
    }

    /// Just beside a singularity, as in `a log a` at a = 1e-200, huge curvature hides a steep descent
    /// from the Newton step. This follows the gradient of the variables that may be there.
    pub(crate) fn search_beside_singularity(&mut self) -> Result<Option<Iterate>> {
        let (Iterate { x, gradient, .. }, set) = (self.iterate, self.subproblem.set);
        let violations = compute_violations(set, self.iterate);
        let select = |j: usize| {
            let distance = x[j].abs().min(x[j] - set.lower[j]).min(set.upper[j] - x[j]);
            let is_near = distance <= OPTIONS.singularity_distance * (1.0 + x[j].abs());
            let is_steep = OPTIONS.steep_displacement * violations[j] > self.min_decrease;
            if is_near && is_steep && set.find_constraint(j).is_none() { gradient[j] } else { 0.0 }
        };
        self.search_line(&(0..x.len()).map(select).collect::<Vec<f64>>())
    }

    /// Smoothing averages the two gradients at a concave breakpoint, although each is a descent
    /// direction. This tries nearby gradients, and the directions along the breakpoints between them.
    fn search_sampled_gradients(&mut self, min_decrease: f64) -> Result<Option<Iterate>> {
        let (Iterate { x, value, .. }, set) = (self.iterate, self.subproblem.set);
        let weights = vec![1.0; x.len()];
        let mut gradients: Vec<Vec<f64>> = Vec::new();
        for index in 0..OPTIONS.gradient_sample_count {
            let random_direction = sample_uniform(self.seed, u64::MAX / 2 + index, x.len());
            let direction: Vec<f64> = random_direction
                .iter()
                .zip(x)
                .map(|(factor, x)| factor * (x.abs() + 1.0))
                .collect();
            let point = set
                .project(&displace(x, OPTIONS.breakpoint_displacements[0], &direction), &weights);
            let latest_gradient = self.subproblem.oracle.evaluate(point, Rows::All)?.gradient;
            gradients.push(latest_gradient.clone());
            for gradient in &gradients {
                let direction = compute_min_norm_point(gradient, &latest_gradient);
                let unit_length = -self.compute_relative_norm(&direction).recip();
                if !unit_length.is_normal() {
                    continue;
                }
                let points = OPTIONS.breakpoint_displacements.map(|displacement| {
                    set.project(&displace(x, displacement * unit_length, &direction), &weights)
                });
                let trials = self.subproblem.oracle.evaluate_pair(points, Rows::All, true)?;
                let is_lower =
                    |trial: &Iterate| trial.is_finite() && trial.value < value - min_decrease;
                if let Some(lower_iterate) = trials.into_iter().rfind(is_lower) {
                    return Ok(Some(lower_iterate));
                }
            }
        }
        Ok(None)
    }

    /// An objective with no lower bound can decrease too slowly for the Newton decrement to show it.
    /// The Newton step is then still large relative to x.
    pub(crate) fn search_past_tail(&mut self) -> Result<Option<Iterate>> {
        let step = self.subproblem.solve(self.iterate, Curvature::QuasiNewton)?;
        let direction = subtract(&step.x, &self.iterate.x);
        if self.compute_relative_norm(&direction) < OPTIONS.min_tail_displacement {
            return Ok(None);
        }
        match self.search_ray(&direction)? {
            None => self.search_ray(&self.iterate.x),
            lower_iterate => Ok(lower_iterate),
        }
    }

    /// Follows `direction`, and then its dominant elements alone, while the objective decreases.
    fn search_ray(&mut self, direction: &[f64]) -> Result<Option<Iterate>> {
        let (Iterate { x, value, .. }, norm) =
            (self.iterate, self.compute_relative_norm(direction));
        if self.structure.is_nonnegative || !norm.is_normal() {
            return Ok(None);
        }
        for min_fraction in [0.0, OPTIONS.dominant_fraction] {
            let select = |(change, x): (&f64, &f64)| {
                f64::from(change.abs() >= min_fraction * norm * (x.abs() + 1.0)) * change / norm
            };
            let direction: Vec<f64> = direction.iter().zip(x).map(select).collect();
            let mut previous_decrease = 0.0;
            for length in OPTIONS.ray_displacements {
                let point = self
                    .subproblem
                    .set
                    .project(&displace(x, length, &direction), &vec![1.0; x.len()]);
                let trial = self.subproblem.oracle.evaluate(point, Rows::All)?;
                let decrease = value - trial.value;
                if !(trial.is_finite() && decrease > previous_decrease) {
                    break;
                }
                // A logarithm may never exceed the tolerance, but it doubles with the exponent.
                let is_diverging = OPTIONS.ray_displacements.last() == Some(&length)
                    && decrease > 2.0 * previous_decrease;
                previous_decrease = decrease;
                if (decrease > self.min_decrease || is_diverging)
                    && decrease > measure_resolution(self.subproblem.oracle, &trial, self.seed)?
                {
                    return Ok(Some(trial));
                }
            }
        }
        Ok(None)
    }

    /// Perturbs the variables whose derivatives determine no descent direction.
    fn search_degenerate_variables(&mut self, random_direction: &[f64]) -> Result<Option<Iterate>> {
        let (Iterate { x, gradient, .. }, set) = (self.iterate, self.subproblem.set);
        let is_degenerate = |j: usize| {
            let is_on_boundary = x[j] == 0.0 || !set.is_interior(j, x[j]);
            gradient[j] == 0.0 || self.structure.has_singular_root && is_on_boundary
        };
        let scales: Vec<f64> =
            (0..x.len()).map(|j| f64::from(is_degenerate(j)) * (x[j].abs() + 1.0)).collect();
        let perturbation: Vec<f64> =
            scales.iter().zip(random_direction).map(|(scale, factor)| scale * factor).collect();
        let get_inward_change = |j: usize| {
            if x[j] < set.upper[j] { perturbation[j].abs() } else { -perturbation[j].abs() }
        };
        let inward_perturbation: Vec<f64> = (0..x.len()).map(get_inward_change).collect();
        for direction in [&perturbation, &inward_perturbation] {
            if let Some(lower_iterate) = self.search_line(direction)? {
                return Ok(Some(lower_iterate));
            }
        }
        for start in [perturbation, inward_perturbation] {
            let direction = self.minimize_curvature(start.clone())?;
            if direction != start
                && let Some(lower_iterate) = self.search_line(&direction)?
            {
                return Ok(Some(lower_iterate));
            }
        }
        Ok(None)
    }

    /// A projected power iteration, which finds a feasible direction of low curvature.
    fn minimize_curvature(&mut self, mut direction: Vec<f64>) -> Result<Vec<f64>> {
        let (Iterate { x, gradient, .. }, set) = (self.iterate, self.subproblem.set);
        let weights = vec![1.0; x.len()];
        let (is_free, mut max_change): (Vec<bool>, f64) =
            (direction.iter().map(|&change| change != 0.0).collect(), 0.0);
        for _ in 0..OPTIONS.power_iteration_count {
            let length = OPTIONS.probe_displacement / self.compute_relative_norm(&direction);
            if !length.is_normal() {
                break;
            }
            let point = set.project(&displace(x, length, &direction), &weights);
            let probe = self.subproblem.oracle.evaluate(point, Rows::All)?;
            let mut change = subtract(&probe.gradient, gradient);
            change
                .iter_mut()
                .zip(&is_free)
                .for_each(|(change, &is_free)| *change *= f64::from(is_free));
            max_change = max_change.max(compute_max_norm(&change));
            let step_size = 0.5 * compute_max_norm(&subtract(&probe.x, x)) / max_change;
            if !(step_size.is_normal() && probe.is_finite()) {
                break;
            }
            direction =
                subtract(&set.project(&displace(&probe.x, -step_size, &change), &weights), x);
        }
        Ok(direction)
    }

    /// Newton steps also converge to an inflection point. There, the curvature along the step does
    /// not hold over the distance at which it would increase the objective measurably.
    fn search_past_inflection(&mut self) -> Result<Option<Iterate>> {
        let Iterate { x, value, gradient } = self.iterate;
        let step = self.subproblem.solve(self.iterate, Curvature::QuasiNewton)?;
        let direction = subtract(&step.x, x);
        let expected_increase = OPTIONS.probe_increase * self.min_decrease;
        let length = 2.0 + (expected_increase / step.predicted_decrease).sqrt();
        if self.structure.is_quadratic {
            return Ok(None);
        }
        if !length.is_finite() || step.x == *x {
            let is_below_resolution = self.subproblem.set.is_unconstrained;
            return if is_below_resolution { self.search_line(gradient) } else { Ok(None) };
        }
        let point =
            self.subproblem.set.project(&displace(x, length, &direction), &vec![1.0; x.len()]);
        let increase = self.subproblem.oracle.evaluate(point, Rows::All)?.value - value;
        let expected_increase = step.predicted_decrease * length * (length - 2.0);
        if OPTIONS.probe_ratios.contains(&(increase / expected_increase)) {
            return Ok(None);
        }
        self.search_line(&direction)
    }

    fn compute_relative_norm(&self, direction: &[f64]) -> f64 {
        let pairs = direction.iter().zip(&self.iterate.x);
        pairs.map(|(change, x)| change.abs() / (x.abs() + 1.0)).fold(0.0, f64::max)
    }

    /// The lowest trial point along ±`direction`, over a geometric sequence of step lengths.
    pub(crate) fn search_line(&mut self, direction: &[f64]) -> Result<Option<Iterate>> {
        let x = &self.iterate.x;
        let max_length = OPTIONS.max_displacement / self.compute_relative_norm(direction);
        if !max_length.is_normal() {
            return Ok(None);
        }
        let (mut best, mut threshold) = (None, self.iterate.value - self.min_decrease);
        let weights = vec![1.0; x.len()];
        for exponent in (0..OPTIONS.displacement_count).rev() {
            let length = max_length / OPTIONS.displacement_ratio.powi(exponent);
            let points = [length, -length].map(|length| {
                self.subproblem.set.project(&displace(x, length, direction), &weights)
            });
            let previous_threshold = threshold;
            for trial in self.subproblem.oracle.evaluate_pair(points, Rows::All, true)? {
                if trial.is_finite() && trial.value < threshold {
                    (threshold, best) = (trial.value, Some(trial));
                }
            }
            if best.is_some() && threshold == previous_threshold {
                break;
            }
        }
        Ok(best)
    }
}

/// The point of the segment from `a` to `b` that is nearest to the origin.
fn compute_min_norm_point(a: &[f64], b: &[f64]) -> Vec<f64> {
    let difference = subtract(b, a);
    let fraction = -dot(a, &difference) / dot(&difference, &difference).max(f64::MIN_POSITIVE);
    displace(a, fraction.clamp(0.0, 1.0), &difference)
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::oracle::Oracle;
    use crate::testing::{
        Regression, assert_close, build_dense_model, build_set, compute_squared_loss,
    };

    /// Searches from `x` on `loss` with the target 0.
    fn search_scalar_loss(loss: fn(f64, f64) -> [f64; 3], x: f64) -> Option<Iterate> {
        let mut oracle = Regression::from_scalar_loss(loss, vec![0.0]);
        let iterate = oracle.evaluate(vec![x], Rows::All).unwrap();
        let mut model = build_dense_model(&mut oracle, &iterate, Rows::All);
        let set = build_set(Domain::Free, 1, 0.0);
        let curvature = ExactCurvature {
            iterate: &iterate,
            rows: Rows::All,
            tolerance: 0.0,
            curvature_floor: 1e-23,
            raised_floor_margin: 0.0,
            min_preconditioner_ratio: 1.0,
            strong_convexity: &[],
            difference_scale: 1e-14,
            max_product_count: MAX_PRODUCT_COUNT,
        };
        let mut search = SaddleSearch {
            subproblem: &mut Subproblem { oracle: &mut oracle, set: &set, model: &mut model },
            structure: &Structure::default(),
            iterate: &iterate,
            min_decrease: 1e-6,
            breakpoint_decrease: None,
            seed: 0,
            step_count: 0,
        };
        search.find_lower_point(curvature).unwrap()
    }

    #[test]
    fn search_escapes_maximum_but_not_minimum() {
        let double_well =
            |x: f64, _| [x.powi(4) - x * x, 4.0 * x.powi(3) - 2.0 * x, 12.0 * x * x - 2.0];
        // The minimum is -1/4.
        assert!(search_scalar_loss(double_well, 0.0).unwrap().value < -0.2);
        assert!(search_scalar_loss(compute_squared_loss, 0.0).is_none());
        assert!(search_scalar_loss(compute_squared_loss, 1e-4).is_none());
    }

    #[test]
    fn search_passes_inflection_point_with_positive_curvature() {
        let iterate = search_scalar_loss(|x, _| [x.powi(3), 3.0 * x * x, 6.0 * x], 1e-3).unwrap();
        assert!(iterate.x[0] < -1.0);
    }

    #[test]
    fn min_norm_point_is_clamped_to_segment() {
        assert_close(&compute_min_norm_point(&[-1.0, 2.0], &[3.0, 2.0]), &[0.0, 2.0], 1e-15);
        assert_close(&compute_min_norm_point(&[1.0, 2.0], &[3.0, 2.0]), &[1.0, 2.0], 1e-15);
    }
}
