//! The recent steps, which are the input of the other components' policies.

use crate::snapshot::persist_fields;

const MAX_RECORD_COUNT: usize = 128;
/// A step is accurate if its decrease is within this fraction of the prediction.
const MAX_PREDICTION_ERROR: f64 = 0.4;
/// A ratio of 2 means that the objective had no curvature along the step.
const MAX_DECREASE_RATIO: f64 = 1.7;

const RECENT_STEP_COUNT: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct StepRecord {
    pub(crate) predicted_decrease: f64,
    pub(crate) actual_decrease: f64,
    pub(crate) length: f64,
}

persist_fields!(StepRecord { predicted_decrease, actual_decrease, length });

impl StepRecord {
    /// Whether the curvature along the step was within a small factor of the model's.
    pub(crate) fn confirms_curvature(&self) -> bool {
        self.length == 1.0 && self.actual_decrease < MAX_DECREASE_RATIO * self.predicted_decrease
    }
}

#[derive(Clone, Default)]
pub(crate) struct History {
    /// The steps since the rows or the smoothing last changed.
    steps: Vec<StepRecord>,
    /// Whether the last step, before such a change too, matched its prediction.
    was_accurate: bool,
    /// Whether a long step preceded the steps that values were too coarse to confirm.
    has_earlier_long_step: bool,
    cost_since_hessian: f64,
    total_cost: f64,
}

persist_fields!(History {
    steps,
    was_accurate,
    has_earlier_long_step,
    cost_since_hessian,
    total_cost
});

impl History {
    pub(crate) fn steps(&self) -> &[StepRecord] {
        &self.steps
    }

    pub(crate) fn was_accurate(&self) -> bool {
        self.was_accurate
    }

    pub(crate) fn cost_since_hessian(&self) -> f64 {
        self.cost_since_hessian
    }

    pub(crate) fn total_cost(&self) -> f64 {
        self.total_cost
    }

    /// The factor by which each of the last `step_count` steps reduced the predicted decrease.
    pub(crate) fn compute_rate(&self, predicted_decrease: f64, step_count: usize) -> Option<f64> {
        let earlier = self.steps[self.steps.len().checked_sub(step_count)?].predicted_decrease;
        Some((predicted_decrease / earlier).powf(1.0 / step_count as f64))
    }

    /// The largest factor by which one of the last `step_count` steps changed the predicted decrease.
    pub(crate) fn compute_worst_rate(&self, predicted_decrease: f64, step_count: usize) -> f64 {
        let mut later = predicted_decrease;
        let earlier = self.steps.iter().rev().take(step_count).map(|step| step.predicted_decrease);
        earlier.map(|earlier| std::mem::replace(&mut later, earlier) / earlier).fold(0.0, f64::max)
    }

    /// Whether there are `step_count` last steps, of which the line search has shortened none.
    pub(crate) fn ends_with_full_steps(&self, step_count: usize) -> bool {
        self.steps.iter().rev().take_while(|step| step.length >= 1.0).count() >= step_count
    }

    /// The decrease of the last `step_count` steps, as far as they are recorded.
    pub(crate) fn sum_recent_decrease(&self, step_count: usize) -> f64 {
        self.steps.iter().rev().take(step_count).map(|step| step.actual_decrease).sum()
    }

    /// Whether the line search has recently extended a step, since the model overstated the curvature.
    pub(crate) fn has_recent_long_step(&self) -> bool {
        self.steps.iter().rev().take(RECENT_STEP_COUNT).any(|step| step.length > 2.0)
            || self.has_earlier_long_step && self.steps.len() < RECENT_STEP_COUNT
    }

    pub(crate) fn add_step(&mut self, step: StepRecord) {
        let error = (step.actual_decrease - step.predicted_decrease).abs();
        self.was_accurate =
            step.length == 1.0 && error < MAX_PREDICTION_ERROR * step.predicted_decrease;
        if self.steps.len() == MAX_RECORD_COUNT {
            self.steps.remove(0);
        }
        self.steps.push(step);
    }

    pub(crate) fn add_cost(&mut self, cost: f64) {
        self.cost_since_hessian += cost;
        self.total_cost += cost;
    }

    pub(crate) fn add_hessian(&mut self, cost: f64) {
        self.cost_since_hessian = 0.0;
        self.total_cost += cost;
    }

    /// Discards the steps, whose values are not comparable with later ones.
    pub(crate) fn restart(&mut self, keeps_accuracy: bool) {
        self.steps.clear();
        self.was_accurate &= keeps_accuracy;
        self.has_earlier_long_step = false;
    }

    /// Restores that evidence after a restart that changed neither the objective nor its curvature.
    pub(crate) fn restore_long_step(&mut self, has_long_step: bool) {
        self.has_earlier_long_step = has_long_step;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_is_geometric_mean_over_steps() {
        let mut history = History::default();
        for predicted_decrease in [16.0, 8.0] {
            history.add_step(StepRecord { predicted_decrease, actual_decrease: 9.0, length: 1.0 });
        }
        assert!(history.was_accurate());
        assert_eq!(history.compute_rate(1.0, 2), Some(0.25));
        assert_eq!(history.compute_rate(1.0, 3), None);
        assert_eq!([1, 2].map(|count| history.compute_worst_rate(1.0, count)), [0.125, 0.5]);
    }
}
