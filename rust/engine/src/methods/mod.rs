//! The named methods. They differ only in the rule by which each estimate is updated.

pub mod output;
pub mod run;
pub mod schedule;

use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::UpdateRule;
use storm_ir::plan::UpdateRule::{Minibatch, MovingAverage, RecursiveMomentum, TwoPoint};
use storm_numerics::error::{Result, require};
use storm_runtime::model::Model;

use self::schedule::Schedule;
use crate::estimators::{EstimatorUpdate, LevelRule};

pub const MAX_BATCH_SIZE: usize = 1 << 27;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MethodKind {
    /// With one level, this is STORM.
    Svmr,
    Cover,
    /// Refreshes every `period` steps, from all rows or with `refresh_batch_sizes` for the inner
    /// value, the inner Jacobian and the outer gradient.
    Sarah {
        period: u64,
        refresh_batch_sizes: Option<[usize; 3]>,
    },
    Sgd,
    Scgd,
    Scsc,
    Nasa,
}

#[derive(Clone, Debug)]
pub struct Method {
    pub kind: MethodKind,
    pub step_size: Schedule,
    pub beta: Schedule,
    pub batch_size: Schedule,
    /// 0 selects all rows.
    pub initial_batch_size: usize,
    pub radius: Option<f64>,
}

impl MethodKind {
    /// Returns the update rules of a level's value and of its Jacobian.
    fn get_level_rules(self, is_outermost: bool) -> (UpdateRule, UpdateRule) {
        match self {
            Self::Cover if is_outermost => (Minibatch, Minibatch),
            Self::Sarah { .. } if is_outermost => (Minibatch, TwoPoint),
            Self::Svmr | Self::Cover | Self::Sarah { .. } => (RecursiveMomentum, RecursiveMomentum),
            Self::Sgd => (Minibatch, Minibatch),
            Self::Scgd | Self::Nasa => (MovingAverage, Minibatch),
            Self::Scsc => (RecursiveMomentum, Minibatch),
        }
    }

    /// Returns the rule that updates the gradient estimate from the product of the Jacobians.
    fn get_direction_rule(self) -> UpdateRule {
        match self {
            Self::Sarah { .. } => RecursiveMomentum,
            Self::Nasa => MovingAverage,
            _ => Minibatch,
        }
    }
}

/// The kinds of update in a run.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Start,
    Refresh,
    Step { is_single_row: bool },
}

impl Method {
    pub fn validate(&self, model: &Model) -> Result<()> {
        let (kind, level_count) = (self.kind, model.level_count());
        if matches!(kind, MethodKind::Cover | MethodKind::Sarah { .. }) && level_count != 2 {
            return Err(format!("{kind:?} requires 2 levels, not {level_count}").into());
        }
        if self.is_adaptive() && level_count != 1 {
            return Err(format!("an adaptive step size requires 1 level, not {level_count}").into());
        }
        require(
            !matches!(kind, MethodKind::Sarah { period: 0, .. }),
            "period must be positive, not 0",
        )
    }

    pub fn is_adaptive(&self) -> bool {
        matches!(self.step_size, Schedule::Adaptive { .. })
    }

    pub fn get_proximal_task(&self) -> Task {
        Task::ProximalStep { is_averaged: self.kind == MethodKind::Nasa }
    }

    /// Yields the tasks of a step with this `update`, if all bounds checks pass.
    pub fn iter_step_tasks(&self, update: &EstimatorUpdate) -> impl Iterator<Item = Task> {
        [self.get_proximal_task()].into_iter().chain(update.iter_tasks())
    }

    /// Returns the step size and beta of step `t`, which is at least 1.
    #[inline(always)]
    pub fn get_step_parameters(&self, t: u64, squared_norm_sum: f64) -> (f64, f64) {
        let step_size = self.step_size.get_value(t - 1, squared_norm_sum);
        (step_size, self.beta.get_beta(t - 1, step_size))
    }

    pub fn build_update(&self, model: &Model, phase: Phase) -> Result<EstimatorUpdate> {
        let is_regular_step = matches!(phase, Phase::Step { .. });
        let rules = model.program.levels.iter().enumerate().map(|(level, level_spec)| {
            let is_outermost = level + 1 == model.level_count();
            let (value_rule, mut jacobian_rule) = self.kind.get_level_rules(is_outermost);
            let should_clip =
                self.radius.is_some() && !(is_outermost && self.kind == MethodKind::Cover);
            // The correction term of a level without data is zero unless its Jacobian is clipped.
            if jacobian_rule == RecursiveMomentum && level_spec.datasets.is_empty() && !should_clip
            {
                jacobian_rule = Minibatch;
            }
            let estimate = EstimateSpec {
                level,
                // No step reads the objective value, which is the outermost level's output.
                value_rule: (!is_outermost).then_some(value_rule),
                jacobian_rule: Some(jacobian_rule),
                has_radius: self.radius.is_some(),
                is_single_row: phase == Phase::Step { is_single_row: true },
                with_batch_jacobian: self.is_adaptive(),
            };
            let split_batch_sizes = match self.kind {
                MethodKind::Sarah {
                    refresh_batch_sizes: Some([value_size, jacobian_size, _]),
                    ..
                } if !is_regular_step && level == 0 && value_size != jacobian_size => {
                    Some([value_size, jacobian_size])
                }
                _ => None,
            };
            LevelRule {
                estimate: if is_regular_step { estimate } else { estimate.reinitialize() },
                should_clip,
                split_batch_sizes,
            }
        });
        let direction_rule =
            if is_regular_step { self.kind.get_direction_rule() } else { Minibatch };
        EstimatorUpdate::new(model, rules, Some(direction_rule), phase != Phase::Start)
    }

    #[inline(always)]
    pub fn is_refresh_step(&self, step: u64) -> bool {
        matches!(self.kind, MethodKind::Sarah { period, .. } if step.is_multiple_of(period))
    }

    /// Returns the number of steps after `step` that have the same step size and beta, and need no
    /// per-step statistics.
    #[inline(always)]
    pub fn count_equivalent_steps(&self, step: u64) -> u64 {
        match (&self.step_size, &self.beta, self.radius, self.kind) {
            (Schedule::Constant(_), _, None, MethodKind::Sarah { period, .. }) => {
                period - 1 - step % period
            }
            (Schedule::Constant(_), Schedule::Constant(_), None, _) => u32::MAX.into(),
            _ => 0,
        }
    }

    /// Returns the batch size of `level` at an initial or refresh step, or `None` for all rows.
    pub fn get_refresh_batch_size(&self, level: usize) -> Option<usize> {
        match self.kind {
            MethodKind::Sarah { refresh_batch_sizes, .. } => {
                refresh_batch_sizes.map(|[value_size, jacobian_size, outer_size]| {
                    if level == 0 { value_size.max(jacobian_size) } else { outer_size }
                })
            }
            _ => Some(self.initial_batch_size).filter(|&batch_size| batch_size > 0),
        }
        .map(|batch_size| batch_size.clamp(1, MAX_BATCH_SIZE))
    }

    /// Returns the batch size of each stream at any other step.
    #[inline(always)]
    pub fn get_batch_size(&self, step: u64) -> usize {
        self.batch_size.get_batch_size(step - 1)
    }
}
