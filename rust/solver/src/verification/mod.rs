//! Bounds the optimality gap by a duality gap, or by the Newton decrement with true curvature.
//!
//! The checks are tried from the cheapest: a duality gap, a dense Hessian at the iterate, and
//! conjugate gradients on Hessian-vector products. A check that fails yields a Newton step.

mod margins;

use storm_numerics::error::Result;

use crate::cost::{CostModel, NEGLIGIBLE_COST};
use crate::hessian::{HessianRequest, InitialHessian};
use crate::history::History;
use crate::lower_bound::compute_duality_gap;
use crate::oracle::{Iterate, Rows, Structure};
use crate::sample_schedule::{Purpose, draw_rows};
use crate::subproblem::{Curvature, ExactCurvature, Step, Subproblem, working_set};

struct Options {
    /// Quasi-Newton steps continue while they can close the duality gap, since they are cheaper
    /// than Hessian-vector products: while it is at most this multiple of their predicted decrease.
    max_deferred_gap_ratio: f64,
    min_deferred_decrease: f64,
    /// The expected number of such steps.
    deferred_step_count: f64,
    /// Descent is sustained if this fraction of all steps has decreased F by the tolerance.
    sustained_step_divisor: usize,
    /// A fraction f of the rows has at most 1/f times the curvature of all rows. The sample is
    /// large enough that this worst case exceeds the tolerance by at most this factor.
    max_sample_gap_ratio: f64,
    /// The size of the smallest sample.
    rows_per_variable: usize,
    min_row_count: usize,
    /// A sample is used only if its products cost at most this fraction of those on all rows.
    max_sample_cost_fraction: f64,
    /// That worst case does not hold if a few rows have most of the weight.
    min_effective_row_fraction: f64,
    /// A sample whose gap exceeds this multiple of the tolerance may have missed rare columns.
    max_sample_disagreement: f64,
    /// The expected number of products with a dense preconditioner, and with a diagonal one.
    product_counts: [f64; 2],
    min_product_count: f64,
    /// Under smoothing, a dense Hessian of up to this cost replaces a diagonal preconditioner.
    smoothed_dense_budget: f64,
    /// Where no dense Hessian is possible, products may cost this multiple of the run's total cost.
    product_cost_ratio: f64,
    /// The minimum curvature that is resolved at the default tolerance, relative to the diagonal.
    curvature_floor: f64,
    default_relative_tolerance: f64,
    /// Applies if rounding raises that floor, after steps that found less curvature than predicted.
    raised_floor_margin: f64,
    /// The minimum ratio of the true curvature to that of an earlier dense Hessian.
    min_stale_ratio: f64,
    /// A finite difference changes the objective by this fraction of its scale.
    difference_fraction: f64,
}

const OPTIONS: Options = Options {
    max_deferred_gap_ratio: 1e4,
    min_deferred_decrease: 1e-12,
    deferred_step_count: 4.0,
    sustained_step_divisor: 6,
    max_sample_gap_ratio: 8.0,
    rows_per_variable: 5,
    min_row_count: 500,
    max_sample_cost_fraction: 0.6,
    min_effective_row_fraction: 0.1,
    max_sample_disagreement: 100.0,
    product_counts: [5.0, 20.0],
    min_product_count: 30.0,
    smoothed_dense_budget: 100.0 * NEGLIGIBLE_COST,
    product_cost_ratio: 8.0,
    curvature_floor: 1e-23,
    default_relative_tolerance: 1e-6,
    raised_floor_margin: 1e4,
    min_stale_ratio: 1e-3,
    difference_fraction: 1e-14,
};

/// The Newton decrement is the gap on an exponential tail, and twice the gap on a parabola.
pub(crate) const GAP_PER_PREDICTED_DECREASE: f64 = 2.0;

pub(crate) struct Verification<'a, 'b> {
    pub(crate) subproblem: &'a mut Subproblem<'b>,
    pub(crate) structure: &'a Structure,
    pub(crate) history: &'a mut History,
    pub(crate) iterate: &'a Iterate,
    pub(crate) max_gap: f64,
    /// The scales of the tolerance, and of the objective's changes.
    pub(crate) progress: f64,
    pub(crate) value_scale: f64,
    pub(crate) step_count: usize,
    pub(crate) is_smoothed: bool,
    /// Whether the last step on all rows confirmed the model, so that a sample can represent them.
    pub(crate) allows_sample: bool,
    /// Whether no step has shown that the curvature holds over the length of the Newton step.
    pub(crate) needs_trial_step: bool,
    /// Whether quasi-Newton steps have failed.
    pub(crate) has_quasi_newton_failed: bool,
}

pub(crate) enum Check {
    /// `step` is a Newton step, and `gap` bounds the optimality gap. It may be infinite.
    Measured { step: Step, gap: f64 },
    /// More quasi-Newton steps are the cheapest way to a bound.
    Deferred,
}

impl<'a> Verification<'a, '_> {
    /// `step` is the quasi-Newton step from the iterate.
    pub(crate) fn bound_gap(&mut self, step: &Step) -> Result<Check> {
        let duality_gap = self.compute_duality_gap();
        if duality_gap <= self.max_gap {
            return Ok(Check::Measured { step: step.clone(), gap: duality_gap });
        }
        let variables = working_set::select(self.subproblem.set, self.iterate, true).variables;
        let row_count = self.select_row_count(step.predicted_decrease, variables.len());
        let is_dense_cheap = self.is_dense_cheap(row_count, variables.len());
        let is_step_cheaper = match self.subproblem.model.dense() {
            Some(_) => self.is_step_cheaper_than_sample(row_count, variables.len()),
            None => {
                let costs = self.get_costs();
                let step_cost = costs.estimate_step(costs.oracle.row_count(), 0);
                let budget = (OPTIONS.deferred_step_count * step_cost).max(3.0 * NEGLIGIBLE_COST);
                !self.has_quasi_newton_failed
                    && costs.estimate_dense(row_count, variables.len()) > budget
                    && duality_gap <= OPTIONS.max_deferred_gap_ratio * step.predicted_decrease
            }
        };
        if (is_step_cheaper || self.is_descent_sustained(row_count, variables.len()))
            && step.predicted_decrease > OPTIONS.min_deferred_decrease * self.iterate.value.abs()
        {
            return Ok(Check::Deferred);
        }
        self.prepare_model(row_count, &variables, is_dense_cheap)?;
        let (mut step, mut gap) = self.measure_gap(row_count, variables.len())?;
        let all_rows = self.subproblem.oracle.row_count();
        if row_count < all_rows && gap > OPTIONS.max_sample_disagreement * self.max_gap {
            self.prepare_model(
                all_rows,
                &variables,
                self.is_dense_cheap(all_rows, variables.len()),
            )?;
            (step, gap) = self.measure_gap(all_rows, variables.len())?;
        }
        let is_inconclusive = step.remainder > step.predicted_decrease.max(self.max_gap);
        let dense_cost = self.get_costs().estimate_dense(all_rows, variables.len());
        if is_inconclusive && dense_cost.is_finite() && !self.has_current_dense(all_rows) {
            self.compute_dense(all_rows, &variables)?;
            (step, gap) = self.measure_gap(all_rows, variables.len())?;
        }
        let gap = self.apply_trial_steps(&step, gap)?;
        Ok(Check::Measured { step, gap })
    }

    /// Whether cheap steps still decrease a non-convex objective by more than the tolerance. Their
    /// predictions then understate the gap, so an expensive check would fail.
    fn is_descent_sustained(&self, row_count: usize, variable_count: usize) -> bool {
        let step_cost = self.get_costs().estimate_step(row_count, 0);
        !self.structure.is_convex
            && !self.has_quasi_newton_failed
            && self.subproblem.model.dense().is_none()
            && self.get_costs().estimate_dense(row_count, variable_count)
                > OPTIONS.min_product_count * step_cost
            && self.history.sum_recent_decrease(self.step_count / OPTIONS.sustained_step_divisor)
                > self.max_gap
    }

    fn measure_gap(&mut self, row_count: usize, variable_count: usize) -> Result<(Step, f64)> {
        let step = self.compute_newton_step(row_count, variable_count)?;
        let gap = self.compute_gap(&step, row_count);
        Ok((step, gap))
    }

    /// Whether a dense Hessian costs less than the expected Hessian-vector products.
    fn is_dense_cheap(&self, row_count: usize, variable_count: usize) -> bool {
        let budget = self.estimate_products(row_count).max(3.0 * NEGLIGIBLE_COST);
        // Smoothed terms leave directions that are too flat for a diagonal to bound.
        let needs_dense = self.is_smoothed && self.subproblem.model.dense().is_none();
        let budget = if needs_dense { budget.max(OPTIONS.smoothed_dense_budget) } else { budget };
        self.get_costs().estimate_dense(row_count, variable_count) <= budget
    }

    fn estimate_products(&self, row_count: usize) -> f64 {
        let dense = self.subproblem.model.dense();
        let dense_size = dense.map_or(0, |dense| dense.variables.len());
        OPTIONS.product_counts[usize::from(dense.is_none())]
            * self.get_costs().estimate_product(row_count, dense_size)
    }

    /// Another step reduces the predicted decrease, and so the sample that has to verify it.
    fn is_step_cheaper_than_sample(&self, row_count: usize, variable_count: usize) -> bool {
        let costs = self.get_costs();
        let estimate_check = |row_count| {
            costs.estimate_dense(row_count, variable_count).min(self.estimate_products(row_count))
        };
        let smallest = self.select_row_count(0.0, variable_count);
        estimate_check(row_count) - estimate_check(smallest)
            > costs.estimate_step(costs.oracle.row_count(), variable_count)
    }

    /// Whether the model's initial Hessian was computed where the curvature equals the iterate's.
    fn is_model_current(&self) -> bool {
        self.subproblem.model.age() == 0 || self.structure.is_quadratic
    }

    fn compute_duality_gap(&self) -> f64 {
        let (Iterate { x, gradient, .. }, set) = (self.iterate, self.subproblem.set);
        match self.subproblem.model.initial() {
            _ if !self.structure.is_convex => f64::INFINITY,
            InitialHessian::Dense(_) => {
                compute_duality_gap(set, &self.structure.ridge, x, gradient)
            }
            InitialHessian::Diagonal(diagonal) => {
                // An intercept has no L2 term, but it is eliminated with the data's curvature.
                let (mut ridge, mut centered) = (self.structure.ridge.clone(), gradient.clone());
                diagonal.center_gradient(&mut centered);
                diagonal
                    .bound_intercept_curvatures()
                    .for_each(|(j, curvature)| ridge[j] = ridge[j].max(curvature));
                compute_duality_gap(set, &ridge, x, &centered)
            }
        }
    }

    fn get_costs(&self) -> CostModel<'_> {
        CostModel::new(self.subproblem.oracle, self.subproblem.set)
    }

    /// The rows on which to measure curvature.
    pub(crate) fn select_row_count(&self, predicted_decrease: f64, variable_count: usize) -> usize {
        let oracle = &self.subproblem.oracle;
        let all_rows = oracle.row_count();
        // The factor of 2 allows for a larger predicted decrease on the sample.
        let fraction = 2.0 * predicted_decrease / (OPTIONS.max_sample_gap_ratio * self.max_gap);
        let model = &self.subproblem.model;
        let row_count = (OPTIONS.min_row_count.max(OPTIONS.rows_per_variable * variable_count))
            .max((fraction * all_rows as f64) as usize)
            .max(model.dense().map_or(0, |_| model.row_count()));
        let is_cheap = self.get_costs().estimate_dense(all_rows, variable_count) <= NEGLIGIBLE_COST;
        let is_useful = row_count <= (all_rows / 2).min(oracle.max_sample_size())
            && self.get_costs().estimate_product(row_count, 0)
                <= OPTIONS.max_sample_cost_fraction
                    * self.get_costs().estimate_product(all_rows, 0);
        let is_valid = self.allows_sample
            && oracle.compute_effective_row_fraction() >= OPTIONS.min_effective_row_fraction;
        if is_valid && is_useful && !is_cheap { row_count } else { all_rows }
    }

    fn draw_rows(&self, row_count: usize) -> Rows {
        draw_rows(self.subproblem.oracle, row_count, self.step_count, Purpose::Verification)
    }

    /// Whether the model is a dense Hessian at the iterate, on as many of `row_count` as possible.
    fn has_current_dense(&self, row_count: usize) -> bool {
        let Subproblem { oracle, model, .. } = &*self.subproblem;
        self.is_model_current()
            && model.dense().is_some()
            && model.row_count() >= row_count.min(oracle.max_sample_size())
    }

    fn compute_dense(&mut self, row_count: usize, variables: &[usize]) -> Result<()> {
        self.history.add_hessian(self.get_costs().estimate_dense(row_count, variables.len()));
        let (iterate, rows, value_scale) =
            (self.iterate, self.draw_rows(row_count), self.value_scale);
        let request =
            HessianRequest { iterate, rows, imputation_row_count: 0, value_scale, previous: None };
        *self.subproblem.model =
            request.compute_dense(self.subproblem.oracle, variables.to_vec())?;
        Ok(())
    }

    /// Makes the model either the true Hessian, or a preconditioner for the entire working set.
    fn prepare_model(
        &mut self,
        row_count: usize,
        variables: &[usize],
        is_dense_cheap: bool,
    ) -> Result<()> {
        let (costs, model) = (self.get_costs(), &*self.subproblem.model);
        let dense_cost = costs.estimate_dense(row_count, variables.len());
        let is_covered = model.dense().is_none_or(|dense| {
            !dense.is_imputed
                && working_set::is_sufficient(self.subproblem.set, self.iterate, &dense.variables)
        });
        let is_diagonal_worthwhile = self.has_quasi_newton_failed
            || costs.estimate_diagonal(row_count)
                <= OPTIONS.product_counts[0] * costs.estimate_product(row_count, 0)
            || costs.estimate_diagonal(row_count).is_infinite();
        if is_covered && self.has_current_dense(row_count) {
            self.subproblem.model.clear_corrections();
        } else if is_dense_cheap
            || !is_covered && dense_cost <= OPTIONS.product_cost_ratio * self.history.total_cost()
        {
            self.compute_dense(row_count, variables)?;
        } else if is_covered && model.dense().is_some() {
            self.subproblem.model.clear_corrections();
        } else if !is_covered || !self.is_model_current() && is_diagonal_worthwhile {
            let previous = (!self.has_quasi_newton_failed).then(|| model.clone());
            let (iterate, rows, value_scale) =
                (self.iterate, self.draw_rows(row_count), self.value_scale);
            let request = HessianRequest {
                iterate,
                rows,
                imputation_row_count: 0,
                value_scale,
                previous: previous.as_ref(),
            };
            let Subproblem { oracle, set, model } = self.subproblem;
            **model = request.compute_diagonal(*oracle, set, &self.structure.ridge)?;
        }
        Ok(())
    }

    /// The settings for Hessian-vector products on `row_count` rows.
    pub(crate) fn describe_curvature(
        &self,
        row_count: usize,
        max_product_count: usize,
    ) -> ExactCurvature<'a> {
        let model = &self.subproblem.model;
        let tightening = OPTIONS.default_relative_tolerance * self.progress / self.max_gap;
        let mut row_fraction =
            (model.row_count() as f64 / row_count.max(1) as f64).clamp(1e-6, 1.0);
        if row_fraction < 1.0 {
            row_fraction *= self.subproblem.oracle.compute_effective_row_fraction();
        }
        ExactCurvature {
            iterate: self.iterate,
            rows: self.draw_rows(row_count),
            tolerance: 0.1 * self.max_gap / self.compute_worst_case(row_count).max(1.0),
            curvature_floor: OPTIONS.curvature_floor * tightening.max(1.0),
            raised_floor_margin: if self.history.has_recent_long_step() {
                OPTIONS.raised_floor_margin
            } else {
                0.0
            },
            min_preconditioner_ratio: row_fraction
                * if self.is_model_current() { 1.0 } else { OPTIONS.min_stale_ratio },
            strong_convexity: if self.structure.is_convex { &self.structure.ridge } else { &[] },
            difference_scale: OPTIONS.difference_fraction * self.value_scale,
            max_product_count,
        }
    }

    fn compute_newton_step(&mut self, row_count: usize, variable_count: usize) -> Result<Step> {
        let model = &self.subproblem.model;
        let is_true_hessian = self.has_current_dense(row_count)
            && model.row_count() >= row_count
            && model.dense().is_some_and(|dense| dense.is_finite);
        if is_true_hessian {
            let curvature = Curvature::Dense(self.describe_curvature(row_count, 0));
            let step = self.subproblem.solve(self.iterate, curvature)?;
            if self.subproblem.model.indefiniteness() > 1.0 && !self.structure.is_convex {
                // The shift inflates the remainder, which the margin on the decrease already covers.
                let remainder = step.remainder.min(0.1 * self.max_gap);
                return Ok(Step { remainder, has_negative_curvature: true, ..step });
            }
            if step.remainder <= 0.1 * step.predicted_decrease.max(self.max_gap) {
                return Ok(step);
            }
        }
        let costs = self.get_costs();
        let dense_size = self.subproblem.model.dense().map_or(0, |dense| dense.variables.len());
        let product_cost = costs.estimate_product(row_count, dense_size);
        let dense_cost = costs.estimate_dense(costs.oracle.row_count(), variable_count);
        let mut budget = OPTIONS.product_cost_ratio
            * self.history.total_cost().max(OPTIONS.min_product_count * product_cost);
        if dense_cost.is_finite() && !self.has_current_dense(row_count) {
            budget = dense_cost.max(OPTIONS.min_product_count * product_cost);
        }
        let curvature =
            Curvature::Exact(self.describe_curvature(row_count, (budget / product_cost) as usize));
        let rows_read = self.subproblem.oracle.rows_read();
        let step = self.subproblem.solve(self.iterate, curvature)?;
        let product_count =
            (self.subproblem.oracle.rows_read() - rows_read) as f64 / row_count.max(1) as f64;
        self.history.add_cost((product_count * product_cost).min(budget));
        Ok(step)
    }

    /// The factor on a gap that was measured on `row_count` rows.
    fn compute_worst_case(&self, row_count: usize) -> f64 {
        let fraction = row_count.max(1) as f64 / self.subproblem.oracle.row_count() as f64;
        (fraction * OPTIONS.max_sample_gap_ratio).recip()
    }
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::oracle::Oracle;
    use crate::testing::{
        Regression, assert_close, build_dense_model, build_set, compute_squared_loss,
    };

    /// The verified gap at `x` of a convex `loss` with the target 0, and the L2 coefficient `ridge`.
    fn compute_verified_gap(loss: fn(f64, f64) -> [f64; 3], x: f64, ridge: f64) -> f64 {
        let mut oracle = Regression::from_scalar_loss(loss, vec![0.0]);
        let iterate = oracle.evaluate(vec![x], Rows::All).unwrap();
        let mut model = build_dense_model(&mut oracle, &iterate, Rows::All);
        let set = build_set(Domain::Free, 1, 0.0);
        let mut subproblem = Subproblem { oracle: &mut oracle, set: &set, model: &mut model };
        let step = subproblem.solve(&iterate, Curvature::QuasiNewton).unwrap();
        let mut verification = Verification {
            subproblem: &mut subproblem,
            structure: &Structure { is_convex: true, ridge: vec![ridge], ..Structure::default() },
            history: &mut History::default(),
            iterate: &iterate,
            max_gap: 0.1,
            progress: 1.0,
            value_scale: 1.0,
            step_count: 0,
            is_smoothed: false,
            allows_sample: false,
            needs_trial_step: true,
            has_quasi_newton_failed: false,
        };
        match verification.bound_gap(&step).unwrap() {
            Check::Measured { gap, .. } => gap,
            Check::Deferred => panic!("verification at x = {x} was deferred"),
        }
    }

    #[test]
    fn gap_is_duality_gap_with_ridge_and_newton_decrement_without() {
        let gaps = [1.0, 0.0].map(|ridge| compute_verified_gap(compute_squared_loss, 0.2, ridge));
        assert_close(&gaps, &[0.2 * 0.2 / 2.0, 0.2 * 0.2], 1e-9);
    }

    #[test]
    fn gap_is_exact_on_exponential_tail() {
        let gap = compute_verified_gap(|x, _| [(-x).exp(), -(-x).exp(), (-x).exp()], 3.0, 0.0);
        assert_close(&[gap], &[(-3.0_f64).exp()], 1e-9);
    }

    #[test]
    fn trial_step_rejects_local_curvature() {
        // At x = 1e-6, x log x has a Newton decrement of 1.6e-4 and a gap of 1/e.
        let loss = |x: f64, _| [x * x.ln(), x.ln() + 1.0, x.recip()];
        assert_eq!(compute_verified_gap(loss, 1e-6, 0.0), f64::INFINITY);
    }
}
