//! The steps of an iteration. Each passes the state that it needs to one component.

use std::borrow::Cow;
use std::sync::Arc;

use storm_numerics::error::Result;

use super::Solver;
use super::state::State;
use crate::continuation::{Continuation, Solution};
use crate::cost::CostModel;
use crate::hessian::{HessianModel, HessianRequest};
use crate::hessian_policy::{HessianUpdate, HessianUpdatePolicy};
use crate::history::StepRecord;
use crate::line_search::{LineSearch, SearchResult};
use crate::null_variables::NullVariableSearch;
use crate::oracle::{Iterate, Oracle, Rows};
use crate::sample_schedule::{Purpose, SampleSchedule, draw_rows};
use crate::subproblem::working_set::{self, WorkingSet};
use crate::subproblem::{Curvature, Step};
use crate::termination::{self, Status};
use crate::variance_reduction;
use crate::verification::{Check, GAP_PER_PREDICTED_DECREASE, Verification};

/// After a step that exceeds the dense model's prediction by this factor, the next is a Newton step.
const MAX_UNDERESTIMATE: f64 = 10.0;
/// A convex run abandons an x0 that exceeds the default start's value by this many times that value.
const MAX_START_EXCESS: f64 = 1e3;
const MAX_NULL_SEARCH_COUNT: usize = 8;

/// The subproblem of a solver, which leaves the rest of its state free to borrow.
macro_rules! borrow_subproblem {
    ($solver:ident) => {
        $crate::subproblem::Subproblem {
            oracle: &mut $solver.oracle,
            set: &$solver.set,
            model: $solver.state.model.as_mut().expect("compute_step has built a model"),
        }
    };
}
pub(super) use borrow_subproblem;

impl<O: Oracle> Solver<O> {
    pub(super) fn start(&mut self) -> Result<()> {
        self.state.has_started = true;
        self.state.continuation =
            Continuation::new(&mut self.oracle, &self.structure, &self.settings.start)?;
        self.apply_continuation();
        // A given x0 may be better than any sample's minimiser.
        if !self.state.is_warm_start_untested {
            self.state.schedule = SampleSchedule::new(&self.oracle, self.set.dimension());
        }
        self.start_stage(None)
    }

    pub(super) fn apply_continuation(&mut self) {
        let continuation = &self.state.continuation;
        self.oracle.set_smoothing(&continuation.compute_smoothing_parameters());
        self.set = continuation.shrink_domain(&self.domain, &self.structure);
        for &j in &self.state.null_variables {
            let value = self.state.iterate.x[j];
            (self.set.lower[j], self.set.upper[j], self.set.is_unconstrained) =
                (value, value, false);
        }
    }

    /// Fixes the variables that cancel in the objective, and returns whether there were new ones.
    pub(super) fn fix_null_variables(&mut self) -> Result<bool> {
        let State { iterate, schedule, null_search_count, .. } = &mut self.state;
        if *null_search_count == MAX_NULL_SEARCH_COUNT {
            return Ok(false);
        }
        *null_search_count += 1;
        let (oracle, rows) = (&mut self.oracle, schedule.rows());
        let variables =
            NullVariableSearch { oracle, set: &self.set, iterate, rows }.find_variables()?;
        if variables.is_empty() {
            return Ok(false);
        }
        self.state.null_variables.extend(variables);
        self.reset_model();
        Ok(true)
    }

    /// Releases the fixed variables if one of them has an effect, and returns whether it did.
    pub(super) fn release_null_variables(&mut self) -> Result<bool> {
        let State { iterate, null_variables, .. } = &self.state;
        let mut search = NullVariableSearch {
            oracle: &mut self.oracle,
            set: &self.domain,
            iterate,
            rows: Rows::All,
        };
        if null_variables.is_empty() || search.confirm_variables(null_variables)? {
            return Ok(false);
        }
        self.state.null_variables.clear();
        self.reset_model();
        Ok(true)
    }

    fn reset_model(&mut self) {
        self.apply_continuation();
        (self.state.model, self.state.needs_verification) = (None, false);
        self.state.history.restart(false);
    }

    pub(super) fn project(&self, x: &[f64]) -> Vec<f64> {
        self.set.project(x, &vec![1.0; x.len()])
    }

    /// Continues on the current rows from `candidate`, unless x0 is better on them.
    fn start_stage(&mut self, candidate: Option<Vec<f64>>) -> Result<()> {
        let (rows, origin) = (self.state.schedule.rows(), self.state.origin.x.clone());
        let origin =
            if self.structure.singularities.is_empty() && self.state.null_variables.is_empty() {
                origin.to_vec()
            } else {
                self.project(&origin)
            };
        let is_warm = *self.state.origin.x != self.settings.start;
        let (iterate, other) = match (candidate, is_warm) {
            (None, false) => (self.oracle.evaluate(origin.clone(), rows)?, None),
            (candidate, _) => {
                let points = candidate
                    .map_or([origin.clone(), self.settings.start.clone()], |x| [x, origin.clone()]);
                let [iterate, other] = self.oracle.evaluate_pair(points, rows, false)?;
                (iterate, Some(other))
            }
        };
        let evaluated = [Some(&iterate), other.as_ref()];
        let find_value = |x: &[f64]| {
            evaluated.iter().flatten().find(|cached| cached.x == x).map(|cached| cached.value)
        };
        let origin_value = find_value(&origin).unwrap_or(f64::NAN);
        if rows == Rows::All && self.state.origin.value.is_nan() {
            let is_smoothed = self.state.continuation.is_smoothed();
            let mut evaluate = |x: &[f64]| match find_value(x) {
                Some(value) if !is_smoothed => Ok(value),
                _ => self.oracle.evaluate_unsmoothed(x),
            };
            let value = evaluate(&self.state.origin.x)?;
            self.state.tolerance.set_start_value(if is_warm {
                evaluate(&self.settings.start)?
            } else {
                value
            });
            (self.state.origin.value, self.state.best.value) = (value, value);
            self.state.continuation.set_smoothing_error(origin_value - value);
            self.state.tolerance.set_initial_gap(origin_value - value);
        }
        self.state.stage_start_value = if is_warm { f64::INFINITY } else { origin_value };
        let is_improvement =
            iterate.x == origin || iterate.is_finite() && iterate.value <= origin_value;
        let start_value = find_value(&self.settings.start).unwrap_or(f64::NAN);
        if self.structure.is_convex
            && iterate.value - start_value > MAX_START_EXCESS * start_value.abs()
            && self.structure.singularities.is_empty()
        {
            self.state.model = None;
            let iterate = self.oracle.evaluate(self.settings.start.clone(), rows)?;
            self.restart(iterate, false);
        } else if is_improvement {
            self.restart(iterate, true);
        } else {
            self.state.model = None;
            let iterate = self.oracle.evaluate(origin, rows)?;
            self.restart(iterate, false);
        }
        if self.state.iterate.is_finite() {
            return Ok(());
        }
        if self.state.schedule.is_sampled() {
            self.state.schedule.increase_sample_size();
        } else if self.state.continuation.reduce_smoothing() {
            self.apply_continuation();
        } else {
            return self.finish(Status::Undefined, f64::INFINITY);
        }
        self.start_stage(None)
    }

    /// Moves to an iterate whose value is not comparable with those before it.
    pub(super) fn restart(&mut self, iterate: Iterate, keeps_accuracy: bool) {
        self.add_step_cost(1);
        self.state.history.restart(keeps_accuracy);
        self.state.model.iter_mut().for_each(HessianModel::mark_stale);
        self.state.needs_verification = false;
        self.set_iterate(iterate);
    }

    pub(super) fn set_iterate(&mut self, iterate: Iterate) {
        self.state.iterate = Arc::new(iterate);
        if self.has_exact_iterate() {
            self.record_value(self.state.iterate.value);
        }
    }

    /// Records the true objective at the iterate.
    fn record_value(&mut self, value: f64) {
        if value <= self.state.best.value || self.state.best.value.is_nan() {
            self.state.best = Solution { x: Arc::new(self.state.iterate.x.clone()), value };
        }
    }

    /// The true objective at the iterate, which is on all rows.
    pub(super) fn evaluate_true_value(&mut self) -> Result<f64> {
        let iterate = self.state.iterate.clone();
        if !self.state.continuation.is_smoothed() {
            return Ok(iterate.value);
        }
        let value = self.oracle.evaluate_unsmoothed(&iterate.x)?;
        self.state.continuation.set_smoothing_error(iterate.value - value);
        self.record_value(value);
        Ok(value)
    }

    fn add_step_cost(&mut self, evaluation_count: usize) {
        let State { model, schedule, history, .. } = &mut self.state;
        let dense_size =
            model.as_ref().and_then(HessianModel::dense).map_or(0, |dense| dense.variables.len());
        let cost = CostModel::new(&self.oracle, &self.set)
            .estimate_step(schedule.get_row_count(&self.oracle), dense_size);
        history.add_cost(evaluation_count as f64 * cost);
    }

    /// The value to which tolerances are relative.
    pub(super) fn get_reference_value(&self) -> f64 {
        Some(self.state.best.value)
            .filter(|value| value.is_finite())
            .unwrap_or(self.state.iterate.value)
    }

    pub(super) fn compute_subproblem_gap(&self) -> f64 {
        self.state.continuation.compute_subproblem_gap(
            self.state.tolerance.compute_max_gap(self.get_reference_value()),
        )
    }

    /// Solves the quasi-Newton subproblem, with a new model if there is no usable one.
    pub(super) fn compute_step(&mut self) -> Result<Step> {
        let iterate = self.state.iterate.clone();
        let is_usable = self.state.model.as_ref().is_some_and(|model| {
            model.age() == 0
                || model.dense().is_none_or(|dense| {
                    !working_set::is_outdated(&self.set, &iterate, &dense.variables)
                })
        });
        if !is_usable {
            let had_model = self.state.model.is_some();
            self.compute_hessian(|policy| Some(policy.select_replacement(had_model)))?;
        }
        borrow_subproblem!(self).solve(&iterate, Curvature::QuasiNewton)
    }

    /// Computes a new Hessian if the policy selects an update, and returns whether it did.
    pub(super) fn update_hessian(&mut self, step: &Step) -> Result<bool> {
        let Some(model) = self.state.model.clone() else { return Ok(false) };
        let tolerance = self.compute_subproblem_gap() / GAP_PER_PREDICTED_DECREASE;
        self.compute_hessian(|policy| {
            policy.select_update(&model, step.predicted_decrease, tolerance)
        })
    }

    fn compute_hessian(
        &mut self,
        select: impl FnOnce(&HessianUpdatePolicy) -> Option<HessianUpdate>,
    ) -> Result<bool> {
        let State {
            iterate, model, history, schedule, continuation, tolerance, step_count, ..
        } = &mut self.state;
        let centered = match model.as_ref() {
            Some(model) if !self.set.is_unconstrained => model.center_iterate(iterate),
            _ => Cow::Borrowed(&**iterate),
        };
        let WorkingSet { variables, potential_size } =
            working_set::select(&self.set, &centered, false);
        let (costs, stage_row_count) =
            (CostModel::new(&self.oracle, &self.set), schedule.get_row_count(&self.oracle));
        let policy = HessianUpdatePolicy {
            costs,
            history,
            row_count: stage_row_count,
            variable_count: variables.len(),
            potential_variable_count: potential_size,
            is_convex: self.structure.is_convex,
            is_smoothed: continuation.is_smoothed(),
            is_last_sample: schedule.is_last_sample(),
            is_quadratic: self.structure.is_quadratic,
        };
        let Some(update) = select(&policy) else { return Ok(false) };
        let value_scale = tolerance.compute_value_scale(iterate.value);
        let mut request = HessianRequest {
            iterate,
            rows: schedule.rows(),
            imputation_row_count: stage_row_count,
            value_scale,
            previous: model.as_ref(),
        };
        *model = Some(match update {
            HessianUpdate::Dense { row_count } => {
                history.add_hessian(costs.estimate_dense(row_count, variables.len()));
                if row_count < stage_row_count {
                    request.rows =
                        draw_rows(&self.oracle, row_count, *step_count, Purpose::Hessian);
                }
                request.compute_dense(&mut self.oracle, variables)?
            }
            HessianUpdate::Diagonal => {
                history.add_hessian(0.0);
                request.compute_diagonal(&mut self.oracle, &self.set, &self.structure.ridge)?
            }
            HessianUpdate::SampledDiagonal { row_count } => {
                history.add_hessian(0.0);
                let sample = draw_rows(&self.oracle, row_count, *step_count, Purpose::Hessian);
                request.estimate_diagonal(
                    sample,
                    &mut self.oracle,
                    &self.set,
                    &self.structure.ridge,
                )?
            }
        });
        Ok(true)
    }

    /// Changes the rows if `step` shows that the current ones are too few or too many.
    pub(super) fn leave_stage(&mut self, step: &Step) -> Result<bool> {
        let State { iterate, history, schedule, tolerance, stage_start_value, .. } = &self.state;
        let progress = iterate.value.abs().min(stage_start_value - iterate.value);
        if schedule.is_stage_complete(history, step.predicted_decrease, progress) {
            self.state.step_count += 1;
            return self.increase_sample_size(Some(step.x.clone())).map(|()| true);
        }
        let is_near = SampleSchedule::is_step_small(
            step.predicted_decrease,
            tolerance.compute_progress(iterate.value),
        );
        if std::mem::take(&mut self.state.is_warm_start_untested) && !is_near {
            self.state.schedule = SampleSchedule::new(&self.oracle, self.set.dimension());
            if self.state.schedule.is_sampled() {
                return self.start_stage(None).map(|()| true);
            }
        }
        Ok(false)
    }

    pub(super) fn increase_sample_size(&mut self, candidate: Option<Vec<f64>>) -> Result<()> {
        self.state.schedule.increase_sample_size();
        self.start_stage(candidate)
    }

    fn is_within_tolerance(&self, step: &Step) -> bool {
        GAP_PER_PREDICTED_DECREASE * step.predicted_decrease <= self.compute_subproblem_gap()
    }

    pub(super) fn is_verification_due(&mut self, step: &Step) -> Result<bool> {
        let is_forced = self.state.needs_verification || self.has_stalled();
        if self.state.schedule.is_sampled() || !(is_forced || self.is_within_tolerance(step)) {
            return Ok(false);
        }
        // Each of these can tighten the tolerance.
        if self.state.continuation.is_smoothed() {
            self.evaluate_true_value()?;
        } else {
            self.estimate_sampling_error(step)?;
        }
        Ok(is_forced || self.is_within_tolerance(step))
    }

    fn estimate_sampling_error(&mut self, step: &Step) -> Result<()> {
        let (iterate, step_count) = (&self.state.iterate, self.state.step_count);
        let subproblem = &mut borrow_subproblem!(self);
        self.state.tolerance.estimate_sampling_error(
            subproblem,
            iterate,
            step.predicted_decrease,
            step_count,
        )
    }

    pub(super) fn has_stalled(&self) -> bool {
        termination::has_stalled(&self.state.history, self.compute_subproblem_gap())
    }

    /// Calls `action` with the verification of the current iterate.
    pub(super) fn with_verification<T>(
        &mut self,
        action: impl FnOnce(&mut Verification) -> T,
    ) -> T {
        let (value, max_gap) = (self.get_reference_value(), self.compute_subproblem_gap());
        let has_quasi_newton_failed = self.state.needs_verification || self.has_stalled();
        let has_confirming_step =
            self.state.history.steps().last().is_some_and(StepRecord::confirms_curvature);
        let State { continuation, tolerance, .. } = &self.state;
        let is_smoothed = continuation.is_smoothed();
        let needs_trial_step = if is_smoothed {
            continuation.is_smoothing_error_within(tolerance.compute_max_gap(value))
        } else {
            !has_confirming_step
        };
        action(&mut Verification {
            needs_trial_step,
            subproblem: &mut borrow_subproblem!(self),
            structure: &self.structure,
            history: &mut self.state.history,
            iterate: &self.state.iterate,
            max_gap,
            progress: self.state.tolerance.compute_progress(value),
            value_scale: self.state.tolerance.compute_value_scale(value),
            step_count: self.state.step_count,
            is_smoothed,
            allows_sample: has_confirming_step && !has_quasi_newton_failed && !is_smoothed,
            has_quasi_newton_failed,
        })
    }

    pub(super) fn verify(&mut self, step: &Step) -> Result<Check> {
        self.with_verification(|verification| verification.bound_gap(step))
    }

    pub(super) fn refine_step(&mut self, step: &Step, is_newton_step: bool) -> Result<Vec<f64>> {
        let is_model_reliable = self.has_exact_iterate() && self.state.history.was_accurate();
        if is_newton_step
            || !is_model_reliable
            || !variance_reduction::is_applicable(&borrow_subproblem!(self))
        {
            return Ok(step.x.clone());
        }
        self.estimate_sampling_error(step)?;
        let tolerance = self.compute_subproblem_gap() / GAP_PER_PREDICTED_DECREASE;
        let (iterate, step_count) = (&self.state.iterate, self.state.step_count);
        variance_reduction::refine_step(
            &mut borrow_subproblem!(self),
            iterate,
            step.clone(),
            tolerance,
            step_count,
        )
    }

    pub(super) fn search_line(
        &mut self,
        end_point: &[f64],
        step: &Step,
        is_newton_step: bool,
    ) -> Result<SearchResult> {
        let State { iterate, model, schedule, tolerance, .. } = &self.state;
        let is_newton_step = is_newton_step
            || model.as_ref().is_some_and(|model| model.age() == 0 && model.dense().is_some());
        let search = LineSearch {
            from: iterate,
            to: end_point,
            set: &self.set,
            is_newton_step,
            predicted_decrease: step.predicted_decrease,
            value_scale: tolerance.compute_value_scale(iterate.value),
        };
        let result = search.find_step_length(|x| self.oracle.evaluate(x, schedule.rows()))?;
        self.add_step_cost(result.trial_count);
        Ok(result)
    }

    pub(super) fn accept_step(
        &mut self,
        iterate: Iterate,
        step: &Step,
        length: f64,
        model_decrease: f64,
    ) -> Result<()> {
        let state = &mut self.state;
        let actual_decrease = state.iterate.value - iterate.value;
        state.model.iter_mut().for_each(|model| model.add_step(&state.iterate, &iterate, length));
        state.history.add_step(StepRecord {
            predicted_decrease: step.predicted_decrease,
            actual_decrease,
            length,
        });
        state.step_count += 1;
        // A dense Hessian that overstates the curvature has lost directions to rounding.
        state.needs_verification =
            state.model.as_ref().is_some_and(|model| model.dense().is_some())
                && actual_decrease > MAX_UNDERESTIMATE * model_decrease;
        self.set_iterate(iterate);
        if self.build_termination().is_unbounded(actual_decrease) && !self.is_bounded() {
            return self.handle_unbounded();
        }
        if !self.state.history.was_accurate() {
            self.start_smoothing(false)?;
        }
        Ok(())
    }
}
