//! The step: the minimiser of a quadratic model plus the L1 terms, on the feasible set.
//!
//! `balls` searches for the multipliers of norm constraints. For each of them `active_set` searches
//! for the optimal face, and on each face `quadratic` runs conjugate gradients.

mod active_set;
mod balls;
mod face;
mod quadratic;
pub(crate) mod working_set;

pub(crate) use face::FaceBasis;
pub(crate) use quadratic::{Curvature, ExactCurvature};
use quadratic::{Failure, Quadratic};
use storm_numerics::error::Result;

use crate::feasible_set::FeasibleSet;
use crate::hessian::{HessianModel, InitialHessian};
use crate::oracle::{Iterate, Oracle};
use crate::vector::{dot, gather, is_finite, scatter, subtract};

/// The factor by which the curvature floor exceeds an observed rounding error.
const FLOOR_GROWTH: f64 = 10.0;

#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) x: Vec<f64>,
    pub(crate) predicted_decrease: f64,
    /// A bound on the further decrease that an exact solution would predict. It is infinite unless
    /// the curvature is true and the search has finished.
    pub(crate) remainder: f64,
    pub(crate) has_negative_curvature: bool,
}

impl Step {
    /// The result of a model that rounding has invalidated.
    fn failed(x: &[f64]) -> Self {
        let (predicted_decrease, remainder) = (f64::INFINITY, f64::INFINITY);
        Self { x: x.to_vec(), predicted_decrease, remainder, has_negative_curvature: false }
    }
}

pub(crate) struct Subproblem<'a> {
    pub(crate) oracle: &'a mut dyn Oracle,
    pub(crate) set: &'a FeasibleSet,
    pub(crate) model: &'a mut HessianModel,
}

impl Subproblem<'_> {
    pub(crate) fn solve(&mut self, iterate: &Iterate, mut curvature: Curvature) -> Result<Step> {
        if self.set.is_unconstrained && matches!(curvature, Curvature::QuasiNewton) {
            return self.solve_unconstrained(iterate);
        }
        let variables = self.select_variables(iterate, &curvature);
        let set = self.set.restrict(&variables, &iterate.x);
        let [x, gradient] =
            [&iterate.x, &iterate.gradient].map(|vector| gather(vector, &variables));
        let mut margin = 0.0;
        loop {
            let mut quadratic = Quadratic::new(self.oracle, self.model, &variables, curvature);
            match balls::solve(&mut quadratic, &set, &x, &gradient) {
                Ok(step) if is_finite(&step.x) && step.predicted_decrease.is_finite() => {
                    let remainder = step.remainder
                        + margin * (step.predicted_decrease + step.remainder).min(f64::MAX);
                    return Ok(Step {
                        x: scatter(iterate.x.clone(), &variables, &step.x),
                        remainder,
                        ..step
                    });
                }
                Err(Failure::Oracle(error)) => return Err(error),
                Err(Failure::Indefinite) if self.model.increase_shift() => {}
                Err(Failure::InexactCurvature(error))
                    if let Curvature::Exact(exact) = &mut curvature =>
                {
                    exact.curvature_floor = FLOOR_GROWTH * exact.curvature_floor.max(error);
                    exact.tolerance *= (1.0 + margin) / (1.0 + exact.raised_floor_margin);
                    margin = exact.raised_floor_margin;
                }
                _ => return Ok(Step::failed(&iterate.x)),
            }
        }
    }

    /// A direction of negative curvature within the face of `iterate`, from a random start.
    pub(crate) fn find_negative_curvature(
        &mut self,
        iterate: &Iterate,
        exact: ExactCurvature,
        random_residual: &[f64],
    ) -> Result<Option<Vec<f64>>> {
        let curvature = Curvature::Exact(exact);
        let variables = self.select_variables(iterate, &curvature);
        let set = self.set.restrict(&variables, &iterate.x);
        let [x, gradient, random_residual] = [&iterate.x[..], &iterate.gradient, random_residual]
            .map(|vector| gather(vector, &variables));
        let mut quadratic = Quadratic::new(self.oracle, self.model, &variables, curvature);
        match balls::find_negative_curvature(&mut quadratic, &set, &x, &gradient, random_residual) {
            Ok(direction) => {
                Ok(direction.map(|values| scatter(vec![0.0; iterate.x.len()], &variables, &values)))
            }
            Err(Failure::Indefinite | Failure::InexactCurvature(_)) => Ok(None),
            Err(Failure::Oracle(error)) => Err(error),
        }
    }

    fn select_variables(&self, iterate: &Iterate, curvature: &Curvature) -> Vec<usize> {
        match (self.model.dense(), curvature) {
            (Some(dense), _) => dense.variables.clone(),
            (None, Curvature::QuasiNewton) => {
                let violations =
                    working_set::compute_violations(self.set, &self.model.center_iterate(iterate));
                let is_selected =
                    |&j: &usize| violations[j] >= 0.0 || self.model.pairs().has_moved(j);
                (0..iterate.x.len()).filter(is_selected).collect()
            }
            (None, _) => (0..iterate.x.len()).collect(),
        }
    }

    fn solve_unconstrained(&mut self, iterate: &Iterate) -> Result<Step> {
        let mut direction = iterate.gradient.clone();
        match self.model.initial().clone() {
            InitialHessian::Diagonal(diagonal) => {
                let scale = self.model.scale();
                (self.model.pairs()).solve_in_place(&mut direction, |vector| {
                    diagonal.solve_in_place(scale, vector)
                });
            }
            InitialHessian::Dense(dense) => {
                let basis = FaceBasis::new(self.set, &dense.scaling);
                let ridge = vec![0.0; direction.len()];
                let factor = loop {
                    match self.model.factorize(&dense, &basis, &ridge, self.oracle)? {
                        Some(factor) => break factor,
                        None if self.model.increase_shift() => {}
                        None => return Ok(Step::failed(&iterate.x)),
                    }
                };
                self.model.pairs().solve_in_place(&mut direction, |vector| {
                    vector.copy_from_slice(&factor.solve(vector));
                });
            }
        }
        let predicted_decrease = 0.5 * dot(&iterate.gradient, &direction);
        Ok(if (0.0..f64::INFINITY).contains(&predicted_decrease) {
            let x = subtract(&iterate.x, &direction);
            Step { x, predicted_decrease, remainder: f64::INFINITY, has_negative_curvature: false }
        } else {
            Step::failed(&iterate.x)
        })
    }
}

#[cfg(test)]
mod tests;
