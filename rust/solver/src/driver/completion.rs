//! The transitions after a verified subproblem or a failed step.

use std::sync::Arc;

use storm_numerics::error::Result;

use super::Solver;
use super::actions::borrow_subproblem;
use super::state::State;
use crate::continuation::{ContinuationAction, Solution, list_active_margins};
use crate::cost::{CostModel, NEGLIGIBLE_COST};
use crate::oracle::{Iterate, Oracle, Rows};
use crate::saddle::{self, SaddleSearch};
use crate::subproblem::{Curvature, Step};
use crate::termination::{self, Status, Termination};
use crate::verification::GAP_PER_PREDICTED_DECREASE;

const MAX_UNCONFIRMED_STEP_COUNT: usize = 4;
/// A gradient step replaces a failed Newton step only if it reduces |F| by this fraction.
const MIN_GRADIENT_STEP_FRACTION: f64 = 1e-3;
/// An objective within this multiple of its minimum resolution of 0 counts as 0.
const VANISHED_RESOLUTION_COUNT: f64 = 10.0;
/// Where values are too coarse to confirm steps, the Newton decrement is too noisy to be a tight bound.
const GAP_PER_RESOLUTION: f64 = 30.0;
/// Above the default start's value, a Hessian that is more indefinite than this and gives no descent
/// is only rounding error.
const MAX_INDEFINITENESS: f64 = 1e9;
/// The maximum cost and number of the steps after convergence, which increase the accuracy of x.
const POLISH_BUDGET: f64 = 2.0 * NEGLIGIBLE_COST;
const MAX_POLISH_STEP_COUNT: usize = 6;
/// A `tol` below this requires an accurate x too, so at least one polishing step is taken.
const POLISH_TOL: f64 = 1e-8;

impl<O: Oracle> Solver<O> {
    pub(super) fn build_termination(&self) -> Termination<'_> {
        let State { iterate, schedule, tolerance, stage_start_value, .. } = &self.state;
        let start_value =
            if schedule.is_sampled() { *stage_start_value } else { tolerance.start_value() };
        Termination { iterate, start: &self.settings.start, start_value }
    }

    pub(super) fn is_bounded(&self) -> bool {
        self.compute_lower_bound().is_finite()
    }

    pub(super) fn finish(&mut self, status: Status, gap: f64) -> Result<()> {
        // A smoothed objective can be finite where the true one is not.
        let status = if !self.state.best.value.is_finite() {
            Status::Undefined
        } else if status != Status::Converged && self.is_bounded() {
            status
        } else {
            self.build_termination().classify(status)
        };
        self.state.gap = if status.is_converged() { gap } else { f64::INFINITY };
        (self.state.status, self.state.model) = (Some(status), None);
        Ok(())
    }

    pub(super) fn handle_unbounded(&mut self) -> Result<()> {
        if self.state.schedule.is_sampled() {
            self.state.model = None;
            return self.increase_sample_size(None);
        }
        self.evaluate_true_value()?;
        self.finish(Status::Unbounded, f64::INFINITY)
    }

    /// Starts the smoothing if the objective needs it, and returns whether it did.
    pub(super) fn start_smoothing(&mut self, is_forced: bool) -> Result<bool> {
        let x = self.state.iterate.x.clone();
        if !self.state.continuation.start_smoothing(
            &mut self.oracle,
            &self.structure,
            &self.state.history,
            &x,
            is_forced,
        )? {
            return Ok(false);
        }
        self.apply_continuation();
        let iterate = self.oracle.evaluate(x, self.state.schedule.rows())?;
        self.state.continuation.set_smoothing_error(iterate.value - self.state.iterate.value);
        self.state.model = None;
        self.restart(iterate, false);
        Ok(true)
    }

    /// Moves to a lower point near a saddle point, and returns whether there was one.
    fn escape_saddle(&mut self) -> Result<bool> {
        if self.structure.is_convex && (self.state.continuation.is_smoothed() || self.is_bounded())
        {
            return Ok(false);
        }
        let seed = self.settings.seed;
        let State { continuation, tolerance, .. } = &self.state;
        let max_gap = tolerance.compute_max_gap(self.get_reference_value());
        let breakpoint_decrease = (continuation.is_smoothed()
            && continuation.is_smoothing_error_within(max_gap))
        .then_some(max_gap);
        let lower_iterate = self.with_verification(|verification| {
            let row_count = verification.select_row_count(0.0, verification.iterate.x.len());
            let mut curvature =
                verification.describe_curvature(row_count, saddle::MAX_PRODUCT_COUNT);
            curvature.tolerance = 0.0;
            let (structure, iterate, step_count) =
                (verification.structure, verification.iterate, verification.step_count);
            let (subproblem, min_decrease) = (&mut *verification.subproblem, verification.max_gap);
            let mut search = SaddleSearch {
                subproblem,
                structure,
                iterate,
                min_decrease,
                breakpoint_decrease,
                seed,
                step_count,
            };
            if structure.is_convex {
                search.search_past_tail()
            } else {
                search.find_lower_point(curvature)
            }
        })?;
        self.move_to_lower(lower_iterate)
    }

    /// Far from the optimum, saturated losses can make the Newton step useless.
    fn descend_along_gradient(&mut self) -> Result<bool> {
        let min_decrease = MIN_GRADIENT_STEP_FRACTION * self.state.iterate.value.abs();
        self.move_by_search(min_decrease, |search| search.search_line(&search.iterate.gradient))
    }

    fn leave_singularity(&mut self) -> Result<bool> {
        if self.structure.is_quadratic || self.state.continuation.is_smoothed() {
            return Ok(false);
        }
        let min_decrease =
            self.state.tolerance.compute_max_rounding_gap(self.get_reference_value());
        self.move_by_search(min_decrease, |search| search.search_beside_singularity())
    }

    /// Moves to the point that `find_point` returns, if any, which is lower by `min_decrease`.
    fn move_by_search(
        &mut self,
        min_decrease: f64,
        find_point: impl FnOnce(&mut SaddleSearch) -> Result<Option<Iterate>>,
    ) -> Result<bool> {
        let (iterate, step_count) = (&self.state.iterate, self.state.step_count);
        let lower_iterate = find_point(&mut SaddleSearch {
            subproblem: &mut borrow_subproblem!(self),
            structure: &self.structure,
            iterate,
            min_decrease,
            breakpoint_decrease: None,
            seed: self.settings.seed,
            step_count,
        })?;
        self.move_to_lower(lower_iterate)
    }

    fn move_to_lower(&mut self, lower_iterate: Option<Iterate>) -> Result<bool> {
        let Some(iterate) = lower_iterate else { return Ok(false) };
        self.state.model = None;
        self.state.step_count += 1;
        self.restart(iterate, false);
        if self.build_termination().is_unbounded(0.0) && !self.is_bounded() {
            self.handle_unbounded()?;
        }
        Ok(true)
    }

    /// Continues from an iterate that is verified to be within `gap` of a stationary point.
    pub(super) fn finish_subproblem(&mut self, step: &Step, gap: f64) -> Result<()> {
        let is_indefinite = step.has_negative_curvature
            && self.state.iterate.value > self.state.tolerance.start_value()
            && self
                .state
                .model
                .as_ref()
                .is_some_and(|model| model.indefiniteness() > MAX_INDEFINITENESS);
        if self.release_null_variables()?
            || self.start_smoothing(false)?
            || self.leave_singularity()?
            || self.escape_saddle()?
        {
            return Ok(());
        }
        if is_indefinite {
            return self.finish_at_precision_limit(Status::Unverified);
        }
        // A Newton step that is below the resolution of x predicts no decrease, as it does at a pole.
        let resolution =
            if self.state.needs_verification { self.measure_resolution()? } else { 0.0 };
        if resolution > self.state.tolerance.compute_value_scale(self.state.iterate.value) {
            return self.finish(Status::Imprecise, f64::INFINITY);
        }
        let value = self.evaluate_true_value()?;
        let (x, reference) = (self.state.iterate.x.clone(), self.get_reference_value());
        let State { continuation, tolerance, .. } = &mut self.state;
        let max_gap = tolerance.compute_max_gap(reference);
        if self.structure.is_nonnegative && reference <= max_gap && continuation.is_smoothed() {
            return self.finish(Status::Converged, reference);
        }
        let is_on_margin =
            list_active_margins(&x, [&self.domain, &self.set], &self.structure).next().is_some();
        let solution = Solution { x: Arc::new(x.clone()), value };
        match continuation.update_subproblem(solution, gap, max_gap, is_on_margin) {
            ContinuationAction::Finished { .. } if self.is_above_best(value) => {
                self.restart_from_best()
            }
            ContinuationAction::Finished { gap } => {
                self.polish()?;
                let gap = gap.max(max_gap.min(GAP_PER_RESOLUTION * resolution));
                self.finish(
                    if gap <= max_gap { Status::Converged } else { Status::ConvergedToRounding },
                    gap,
                )
            }
            ContinuationAction::Exhausted => self.finish_at_precision_limit(Status::Imprecise),
            ContinuationAction::Subproblem(estimate) => {
                self.apply_continuation();
                let [estimate, current] =
                    self.oracle.evaluate_pair([self.project(&estimate), x], Rows::All, true)?;
                self.state.model.iter_mut().for_each(|model| model.clear_corrections());
                self.state.unconfirmed_step_count = 0;
                let is_better = estimate.is_finite() && estimate.value < current.value;
                self.restart(if is_better { estimate } else { current }, false);
                Ok(())
            }
        }
    }

    /// Whether a local minimum of this `value` exceeds the best point, which is then unverified.
    fn is_above_best(&self, value: f64) -> bool {
        let best = self.state.best.value;
        !self.structure.is_convex
            && value - best > self.state.tolerance.compute_max_rounding_gap(best)
    }

    /// Smoothing can remove a narrow minimum, so the run returns to it with less smoothing.
    fn restart_from_best(&mut self) -> Result<()> {
        if !self.state.continuation.restart() {
            return self.finish(Status::Unverified, f64::INFINITY);
        }
        self.apply_continuation();
        let iterate = self.oracle.evaluate(self.project(&self.state.best.x), Rows::All)?;
        self.state.continuation.set_smoothing_error(iterate.value - self.state.best.value);
        (self.state.model, self.state.unconfirmed_step_count) = (None, 0);
        self.restart(iterate, false);
        Ok(())
    }

    /// Ends a run whose subproblems have become too ill-conditioned to solve.
    fn finish_at_precision_limit(&mut self, failure: Status) -> Result<()> {
        let current = self.evaluate_true_value()?;
        if self.state.continuation.is_smoothed() && self.is_above_best(current) {
            return self.restart_from_best();
        }
        let (gap, value) = (self.state.continuation.previous_gap(), self.get_reference_value());
        let is_converged = gap <= self.state.tolerance.compute_max_smoothing_gap(value);
        self.finish(if is_converged { Status::ConvergedToRounding } else { failure }, gap)
    }

    /// Improves the final point where that is cheap, and selects it as the solution.
    fn polish(&mut self) -> Result<()> {
        if !self.state.continuation.is_smoothed() {
            self.take_polishing_steps()?;
            // Among values that differ by rounding, the verified point is the better one.
            if self.state.iterate.value <= self.state.origin.value {
                self.state.best = Solution {
                    x: Arc::new(self.state.iterate.x.clone()),
                    value: self.state.iterate.value,
                };
            }
        }
        let State { continuation, iterate, best, origin, tolerance, .. } = &mut self.state;
        if let Some(x) =
            continuation.extrapolate_limit(&iterate.x, [&self.domain, &self.set], &self.structure)
        {
            let value = self.oracle.evaluate_unsmoothed(&x)?;
            if value <= (best.value + 0.1 * tolerance.compute_max_gap(best.value)).min(origin.value)
            {
                *best = Solution { x: Arc::new(x), value };
            }
        }
        Ok(())
    }

    fn take_polishing_steps(&mut self) -> Result<()> {
        let cost =
            CostModel::new(&self.oracle, &self.set).estimate_step(self.oracle.row_count(), 0);
        let is_local = self.oracle.max_sample_size() == self.oracle.row_count();
        let step_count =
            if is_local { ((POLISH_BUDGET / cost) as usize).min(MAX_POLISH_STEP_COUNT) } else { 0 };
        let step_count = step_count.max(usize::from(self.settings.tol < POLISH_TOL));
        let mut previous_decrease = f64::INFINITY;
        for _ in 0..step_count {
            let current = self.state.iterate.clone();
            let step = borrow_subproblem!(self).solve(&current, Curvature::QuasiNewton)?;
            let rounding = 4.0 * f64::EPSILON * current.value.abs();
            if !(1e-8 * rounding < step.predicted_decrease
                && step.predicted_decrease < previous_decrease)
            {
                break;
            }
            let iterate = self.oracle.evaluate(step.x, Rows::All)?;
            if !(iterate.is_finite()
                && iterate.value <= (current.value + rounding).min(self.state.origin.value))
            {
                break;
            }
            previous_decrease = step.predicted_decrease;
            self.state.model.iter_mut().for_each(|model| model.add_step(&current, &iterate, 1.0));
            self.set_iterate(iterate);
        }
        Ok(())
    }

    fn measure_resolution(&mut self) -> Result<f64> {
        termination::measure_resolution(&mut self.oracle, &self.state.iterate, self.settings.seed)
    }

    /// No lower point was found along `step`, which has a `verified_gap` if it is a Newton step.
    pub(super) fn handle_failed_step(
        &mut self,
        step: &Step,
        verified_gap: Option<f64>,
    ) -> Result<()> {
        if self.state.schedule.is_sampled() {
            return self.increase_sample_size(Some(self.state.iterate.x.clone()));
        }
        let Some(mut gap) = verified_gap else {
            self.state.needs_verification = true;
            return Ok(());
        };
        let State { iterate, tolerance, .. } = self.state.clone();

        let (value, resolution) = (self.get_reference_value(), self.measure_resolution()?);
        let is_unobservable =
            step.predicted_decrease <= resolution.max(tolerance.compute_min_resolution(value));
        // A trial step, which makes the gap infinite if it fails, is meaningless at rounding level.
        if gap.is_infinite() && !step.has_negative_curvature {
            gap = GAP_PER_PREDICTED_DECREASE * step.predicted_decrease + step.remainder;
        }
        let is_acceptable = is_unobservable && gap <= tolerance.compute_max_rounding_gap(value);
        // The gradient is accurate where the value is not, so the step may still be valid.
        let max_step_count = if is_acceptable { 1 } else { MAX_UNCONFIRMED_STEP_COUNT };
        if is_unobservable
            && self.state.unconfirmed_step_count < max_step_count
            && step.x != iterate.x
        {
            let next = self.oracle.evaluate(step.x.clone(), Rows::All)?;
            if next.is_finite()
                && next.value
                    <= iterate.value + resolution.min(1e-3 * tolerance.compute_progress(value))
            {
                let has_long_step = self.state.history.has_recent_long_step();
                self.restart(next, false);
                self.state.history.restore_long_step(has_long_step);
                self.state.unconfirmed_step_count += 1;
                self.state.needs_verification = true;
                return Ok(());
            }
        }
        if is_acceptable {
            return self.finish_subproblem(step, gap);
        }
        // The gradient of an objective that has decreased to its rounding error is only noise.
        let min_resolution = tolerance.compute_min_resolution(value);
        let has_decreased = tolerance.start_value() > VANISHED_RESOLUTION_COUNT * min_resolution;
        if self.structure.is_convex
            && (self.structure.is_nonnegative || has_decreased)
            && iterate.value.abs() <= VANISHED_RESOLUTION_COUNT * min_resolution
        {
            return self.finish(Status::ConvergedToRounding, value.abs() + min_resolution);
        }
        if self.fix_null_variables()?
            || self.start_smoothing(true)?
            || self.escape_saddle()?
            || !is_unobservable && self.descend_along_gradient()?
        {
            return Ok(());
        }
        self.finish_at_precision_limit(match is_unobservable {
            false => Status::NoDescent,
            true if resolution > tolerance.compute_max_rounding_gap(value) => Status::Imprecise,
            true => Status::Unverified,
        })
    }
}
