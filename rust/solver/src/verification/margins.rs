//! Converts a Newton step into a gap, with margins where the quadratic model is in doubt.

use storm_numerics::error::Result;

use super::{GAP_PER_PREDICTED_DECREASE, Verification};
use crate::oracle::Rows;
use crate::subproblem::{Curvature, Step, Subproblem, working_set};

struct Options {
    /// A trial Newton step must reduce the predicted decrease to `max_newton_rate`, just above an
    /// exponential tail's rate. A relative decrease below `negligible_decrease` needs no trial.
    max_newton_rate: f64,
    negligible_decrease: f64,
    /// The margin on a decrease that was predicted despite negative curvature.
    negative_curvature_margin: f64,
    /// Among the many checks of a long non-convex run, one may pass by chance. So such a run must
    /// end as Newton's method does near a minimum: with positive curvature and unshortened steps.
    long_run_step_count: usize,
    final_step_count: usize,
    /// Extended steps that converge at a worse rate indicate an inaccurate Hessian, and add a margin.
    stagnation_rate: f64,
    stagnation_margin: f64,
    /// One step at a fast rate may only have corrected the directions of high curvature.
    stagnation_step_count: usize,
    /// A non-convex gap is at least the decrease over this fraction of all steps. A run of that many
    /// steps also adds a margin if its Newton step does not decrease the objective.
    recent_step_divisor: usize,
    inaccurate_step_margin: f64,
    /// A smaller relative decrease is too close to rounding error to refute a gap.
    min_observable_decrease: f64,
}

const OPTIONS: Options = Options {
    max_newton_rate: 0.15,
    negligible_decrease: 1e-20,
    negative_curvature_margin: 1e6,
    long_run_step_count: 500,
    final_step_count: 4,
    stagnation_rate: 0.2,
    stagnation_margin: 1e2,
    stagnation_step_count: 2,
    recent_step_divisor: 50,
    inaccurate_step_margin: 1e4,
    min_observable_decrease: 1e-12,
};

impl Verification<'_, '_> {
    /// Increases an acceptable `gap` if the objective at the end of `step` contradicts the model.
    pub(super) fn apply_trial_steps(&mut self, step: &Step, mut gap: f64) -> Result<f64> {
        if gap <= self.max_gap && self.needs_trial_step && !self.is_model_valid(step)? {
            gap = f64::INFINITY;
        }
        if gap <= self.max_gap && self.is_working_set_incomplete(step)? {
            gap = f64::INFINITY;
        }
        if gap <= self.max_gap && self.is_newton_step_inaccurate(step, gap)? {
            gap *= OPTIONS.inaccurate_step_margin;
        }
        Ok(gap)
    }

    pub(super) fn compute_gap(&self, step: &Step, row_count: usize) -> f64 {
        let is_smooth = !self.is_smoothed;
        let is_long_nonconvex_run =
            is_smooth && !self.structure.is_convex && self.step_count > OPTIONS.long_run_step_count;
        if is_long_nonconvex_run
            && (step.has_negative_curvature
                || !self.history.ends_with_full_steps(OPTIONS.final_step_count))
        {
            // Infinity would denote a failed trial step, which is disregarded at rounding level.
            return f64::MAX;
        }
        let model = &self.subproblem.model;
        let rate =
            self.history.compute_worst_rate(step.predicted_decrease, OPTIONS.stagnation_step_count);
        let is_stagnating = is_smooth
            && (self.history.has_recent_long_step() || step.has_negative_curvature)
            && rate > OPTIONS.stagnation_rate;
        let stagnation_margin = if is_stagnating { OPTIONS.stagnation_margin } else { 1.0 };
        let margin = match model.indefiniteness() {
            _ if !step.has_negative_curvature => stagnation_margin,
            indefiniteness @ 1.0.. => indefiniteness * stagnation_margin,
            _ => OPTIONS.negative_curvature_margin,
        };
        let worst_case = self.compute_worst_case(row_count);
        let factor = GAP_PER_PREDICTED_DECREASE.max(worst_case);
        // With negative curvature, the remainder is a lost part of the predicted decrease.
        let remainder_margin = if step.predicted_decrease == 0.0
            && step.has_negative_curvature
            && model.dense().is_none()
        {
            margin
        } else {
            1.0
        };
        let gap = factor * margin * step.predicted_decrease
            + worst_case.max(1.0) * remainder_margin * step.remainder;
        if self.structure.is_convex
            || step.predicted_decrease <= OPTIONS.min_observable_decrease * self.progress
        {
            return gap;
        }
        // Each step along a curved path is small, so a long run must also have stopped descending.
        gap.max(self.history.sum_recent_decrease(self.step_count / OPTIONS.recent_step_divisor))
    }

    /// Whether the curvature holds along the Newton `step`. Where it is large only locally, as at a
    /// breakpoint with little smoothing or the boundary of F's domain, the decrement is too small.
    fn is_model_valid(&mut self, step: &Step) -> Result<bool> {
        if self.structure.is_quadratic
            || step.predicted_decrease <= OPTIONS.negligible_decrease * self.value_scale
        {
            return Ok(true);
        }
        let trial = self.subproblem.oracle.evaluate(step.x.clone(), Rows::All)?;
        let is_newton_step = self.has_current_dense(self.subproblem.oracle.row_count())
            && !step.has_negative_curvature;
        if !(trial.is_finite() && is_newton_step) {
            return Ok(trial.is_finite());
        }
        let next = self.subproblem.solve(&trial, Curvature::QuasiNewton)?;
        Ok(next.predicted_decrease
            <= OPTIONS.max_newton_rate * step.predicted_decrease + step.remainder)
    }

    /// Whether the Newton `step` makes a variable outside its working set violate the optimality
    /// conditions. With uncentred columns, a very small step changes every gradient.
    fn is_working_set_incomplete(&mut self, step: &Step) -> Result<bool> {
        let Subproblem { oracle, set, model } = self.subproblem;
        let Some(dense) = model.dense() else { return Ok(false) };
        if working_set::is_sufficient(set, self.iterate, &dense.variables) {
            return Ok(false);
        }
        let trial = oracle.evaluate(step.x.clone(), Rows::All)?;
        Ok(working_set::has_outside_violator(set, &trial, &dense.variables))
    }

    /// Whether a smooth non-convex objective fails to decrease along the Newton `step`. Its minimum
    /// can then be far away, along a curve that the quadratic model does not follow.
    fn is_newton_step_inaccurate(&mut self, step: &Step, gap: f64) -> Result<bool> {
        let is_relevant = !self.structure.is_convex
            && !self.is_smoothed
            && self.step_count >= OPTIONS.recent_step_divisor
            && OPTIONS.inaccurate_step_margin * gap > self.max_gap
            && step.predicted_decrease > OPTIONS.min_observable_decrease * self.value_scale;
        if !is_relevant {
            return Ok(false);
        }
        let trial = self.subproblem.oracle.evaluate(step.x.clone(), Rows::All)?;
        Ok(self.iterate.value - trial.value < 0.5 * step.predicted_decrease)
    }
}
