//! Repairs a level whose tracked means violate their domain, overflow or underflow.
//!
//! Safeguards run only after a failed bounds check, so they do not otherwise change a run's
//! results.

use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::{Op, Space};
use storm_numerics::error::Result;
use storm_runtime::executor::Executor;
use storm_runtime::model::{Model, ValidatedPlan};

/// A rescaled mean is renormalized only if its absolute logarithm exceeds this value.
pub const RENORMALIZATION_THRESHOLD: f64 = 20.0;
/// A log scale is reset only if it differs from the batch maximum by more than this value.
pub const LOG_SCALE_RESET_THRESHOLD: f64 = 10.0 * RENORMALIZATION_THRESHOLD;

/// The number of times that each safeguard was triggered.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SafeguardCounts {
    /// Resets of a level's means to their minibatch estimates or previous values.
    pub reset_count: u64,
    /// Changes to the log scale of a mean of exponentials.
    pub rescale_count: u64,
    /// Reinitializations of all estimates, or of one level from all rows.
    pub restart_count: u64,
}

pub struct Safeguards {
    pub counts: SafeguardCounts,
    /// For each state offset, whether the mean stored there caused a bounds violation.
    violation_mask: Vec<bool>,
}

impl Safeguards {
    pub fn new(model: &Model) -> Self {
        let has_checks = model.program.levels.iter().any(|level| !level.checks.is_empty());
        Self {
            counts: SafeguardCounts::default(),
            violation_mask: vec![false; if has_checks { model.state_size() } else { 0 }],
        }
    }

    /// Repairs `estimate.level` after `check_plan` failed. Returns whether a log scale changed, in
    /// which case the outer levels must be reinitialized.
    #[cold]
    pub fn repair_level(
        &mut self,
        executor: &mut Executor,
        estimate: EstimateSpec,
        check_plan: &ValidatedPlan,
        has_previous_state: bool,
    ) -> Result<bool> {
        let (level, minibatch_estimate) = (estimate.level, estimate.reinitialize());
        self.find_violations(executor, level, check_plan)?;
        let is_tracked = estimate.value_rule != minibatch_estimate.value_rule;
        if is_tracked && self.renormalize(executor, level) {
            executor.run_task(Task::Estimate(estimate))?;
            if !self.find_violations(executor, level, check_plan)? {
                return Ok(false);
            }
        }
        let mut has_new_log_scale = self.reset_log_scales(executor, level)?;
        if is_tracked {
            self.counts.reset_count += 1;
            executor.scratch.copy_from_slice(&executor.current);
            executor.run_task(Task::Estimate(EstimateSpec {
                with_batch_jacobian: false,
                ..minibatch_estimate
            }))?;
            self.restore_means(executor, level, Space::Scratch, false);
        } else if has_new_log_scale {
            executor.run_task(Task::Estimate(minibatch_estimate))?;
        }
        let is_full_batch = executor
            .model()
            .iter_streams(level)
            .all(|(_, stream)| executor.streams.get_batch(stream).is_full());
        if is_full_batch || !self.find_violations(executor, level, check_plan)? {
            return Ok(has_new_log_scale);
        }
        // The minibatch estimate also violates the bounds.
        if has_previous_state {
            self.counts.reset_count += u64::from(!is_tracked);
            self.restore_means(executor, level, Space::Previous, true);
        } else {
            self.counts.restart_count += 1;
            executor.streams.select_all_rows(level);
            executor.run_task(Task::Estimate(minibatch_estimate))?;
            has_new_log_scale |= !executor.execute_plan(check_plan)?
                && self.repair_level(executor, minibatch_estimate, check_plan, false)?;
        }
        Ok(has_new_log_scale)
    }

    /// Recomputes `violation_mask`, and returns whether any bound is violated.
    fn find_violations(
        &mut self,
        executor: &mut Executor,
        level: usize,
        check_plan: &ValidatedPlan,
    ) -> Result<bool> {
        self.violation_mask.fill(false);
        if executor.execute_plan(check_plan)? {
            return Ok(false);
        }
        let values = check_plan.ops.iter().filter_map(|op| match op {
            Op::Check { source, .. } => Some(executor.read_operand(*source)),
            _ => None,
        });
        for (values, check) in values.zip(&executor.model().program.levels[level].checks) {
            for &(element_index, mean_offset) in &check.dependencies {
                self.violation_mask[mean_offset] |=
                    !(check.lower..=check.upper).contains(&values[element_index]);
            }
        }
        Ok(true)
    }

    /// Shifts the log scale of each violating rescaled mean that is far from 1, so that its
    /// previous value becomes 1. The previous state represents the same estimates afterwards.
    /// Returns whether any log scale changed.
    fn renormalize(&mut self, executor: &mut Executor, level: usize) -> bool {
        let model = &executor.model().clone();
        let Executor { current, previous, scratch: factors, .. } = executor;
        let has_drifted = |&(mean_offset, _): &(usize, usize)| {
            self.violation_mask[mean_offset]
                && previous[mean_offset].ln().abs() > RENORMALIZATION_THRESHOLD
        };
        let drifted_means: Vec<(usize, usize)> =
            iter_rescaled_offsets(model, level).filter(has_drifted).collect();
        if drifted_means.is_empty() {
            return false;
        }
        self.counts.rescale_count += 1;
        factors.fill(1.0);
        for (mean_offset, log_scale_offset) in drifted_means {
            let log_scale = previous[log_scale_offset] + previous[mean_offset].ln();
            factors[mean_offset] = (previous[log_scale_offset] - log_scale).exp();
            previous[mean_offset] *= factors[mean_offset];
            (previous[log_scale_offset], current[log_scale_offset]) = (log_scale, log_scale);
        }
        for level in &model.program.levels[level..] {
            for [offset, output_offset, input_offset] in model.program.iter_jacobian_entries(level)
            {
                previous[offset] *= factors[output_offset] / factors[input_offset];
            }
        }
        true
    }

    /// Sets the log scale of each violating rescaled mean to the batch's largest exponent, if the
    /// two differ by more than [`LOG_SCALE_RESET_THRESHOLD`]. Returns whether any log scale
    /// changed.
    fn reset_log_scales(&mut self, executor: &mut Executor, level: usize) -> Result<bool> {
        if !iter_rescaled_offsets(executor.model(), level)
            .any(|(mean_offset, _)| self.violation_mask[mean_offset])
        {
            return Ok(false);
        }
        executor.run_task(Task::BatchMax { level })?;
        let mut has_changed = false;
        for (mean_offset, log_scale_offset) in
            iter_rescaled_offsets(&executor.model().clone(), level)
        {
            let batch_max = executor.scratch[log_scale_offset];
            if self.violation_mask[mean_offset]
                && batch_max.is_finite()
                && (batch_max - executor.current[log_scale_offset]).abs()
                    > LOG_SCALE_RESET_THRESHOLD
            {
                executor.current[log_scale_offset] = batch_max;
                has_changed = true;
            }
        }
        self.counts.rescale_count += u64::from(has_changed);
        Ok(has_changed)
    }

    /// Copies from `space` each mean whose `violation_mask` element equals `is_violating`, with its
    /// Jacobian and its log scale.
    fn restore_means(
        &self,
        executor: &mut Executor,
        level: usize,
        space: Space,
        is_violating: bool,
    ) {
        let model = &executor.model().clone();
        let Executor { current, previous, scratch, .. } = executor;
        let (source, program) =
            (if space == Space::Previous { previous } else { scratch }, &model.program);
        let level_spec = &program.levels[level];
        let value_offsets = level_spec
            .values
            .iter()
            .flat_map(|&output| program.get_state_range(output))
            .map(|offset| (offset, offset));
        let jacobian_offsets =
            program.iter_jacobian_entries(level_spec).map(|[offset, output, _]| (output, offset));
        for (mean_offset, offset) in
            value_offsets.chain(jacobian_offsets).chain(iter_rescaled_offsets(model, level))
        {
            if self.violation_mask[mean_offset] == is_violating {
                current[offset] = source[offset];
            }
        }
    }
}

/// Yields the state offsets of each element of a rescaled mean and of its log scale.
fn iter_rescaled_offsets(model: &Model, level: usize) -> impl Iterator<Item = (usize, usize)> {
    let means = model.program.levels[level].rescaled_means.iter();
    means.flat_map(|rescaled_mean| {
        (rescaled_mean.mean_offset..).zip(model.program.get_state_range(rescaled_mean.batch_max))
    })
}
