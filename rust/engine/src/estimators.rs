//! Updates the estimates of each level, innermost first, and then the gradient estimate.

use std::sync::Arc;

use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::UpdateRule;
use storm_numerics::error::Result;
use storm_runtime::executor::Executor;
use storm_runtime::model::{Model, ValidatedPlan};
use storm_runtime::parallel::ParallelContext;

use crate::safeguards::Safeguards;
use crate::validation::check_length;

/// The update rule of one level.
#[derive(Clone, Copy)]
pub struct LevelRule {
    pub estimate: EstimateSpec,
    /// Whether the Jacobian estimate is clipped to the radius.
    pub should_clip: bool,
    /// The lengths of the batch prefixes used for the values and for the Jacobians. `None` uses the
    /// full batch for both.
    pub split_batch_sizes: Option<[usize; 2]>,
}

struct LevelUpdate {
    rule: LevelRule,
    estimate_plan: Arc<ValidatedPlan>,
    check_plan: Arc<ValidatedPlan>,
    clip_plan: Option<Arc<ValidatedPlan>>,
}

/// The update rules of all levels and of the gradient estimate, with their cached plans.
pub struct EstimatorUpdate {
    levels: Vec<LevelUpdate>,
    direction: Option<(Task, Arc<ValidatedPlan>)>,
    /// Whether the previous state contains estimates that a safeguard can restore.
    pub has_previous_state: bool,
}

impl EstimatorUpdate {
    pub fn new(
        model: &Model,
        rules: impl IntoIterator<Item = LevelRule>,
        direction: Option<UpdateRule>,
        has_previous_state: bool,
    ) -> Result<Self> {
        let mut levels = Vec::new();
        for (level, rule) in rules.into_iter().enumerate() {
            levels.push(LevelUpdate {
                rule,
                estimate_plan: model.get_plan(Task::Estimate(rule.estimate))?,
                check_plan: model.get_plan(Task::Check { level })?,
                clip_plan: rule
                    .should_clip
                    .then(|| model.get_plan(Task::ClipJacobian { level }))
                    .transpose()?,
            });
        }
        let has_radius = levels.iter().any(|level| level.rule.estimate.has_radius);
        let direction = direction.map(|rule| Task::Direction { rule, has_radius });
        let direction =
            direction.map(|task| model.get_plan(task).map(|plan| (task, plan))).transpose()?;
        Ok(Self { levels, direction, has_previous_state })
    }

    /// Creates an update that computes plain minibatch estimates of the values and, if
    /// `with_gradient` is set, of the gradient.
    pub fn new_minibatch(model: &Model, with_gradient: bool) -> Result<Self> {
        let rule = with_gradient.then_some(UpdateRule::Minibatch);
        let rules = (0..model.level_count()).map(|level| LevelRule {
            estimate: EstimateSpec { jacobian_rule: rule, ..EstimateSpec::new_values_only(level) },
            should_clip: false,
            split_batch_sizes: None,
        });
        Self::new(model, rules, rule, false)
    }

    /// Yields the tasks that the update executes if all bounds checks pass.
    pub fn iter_tasks(&self) -> impl Iterator<Item = Task> {
        let levels = self.levels.iter().enumerate().flat_map(|(level, level_update)| {
            let clip_task = level_update.rule.should_clip.then_some(Task::ClipJacobian { level });
            [Task::Estimate(level_update.rule.estimate), Task::Check { level }]
                .into_iter()
                .chain(clip_task)
        });
        levels.chain(self.direction.as_ref().map(|direction| direction.0))
    }
}

/// The entry point of an update.
#[derive(Clone, Copy, PartialEq)]
pub enum UpdateMode {
    Normal,
    /// JIT code has already estimated this level, and its bounds check failed.
    Repair(usize),
    /// Every estimate is replaced by its minibatch estimate.
    Reinitialize,
}

/// The estimator state of one run, with the safeguards that repair it.
pub struct Estimators {
    pub executor: Executor,
    pub safeguards: Safeguards,
}

impl Estimators {
    pub fn new(model: Arc<Model>, parallel_context: ParallelContext) -> Self {
        Self {
            safeguards: Safeguards::new(&model),
            executor: Executor::new(model, parallel_context),
        }
    }

    pub fn x(&self) -> &[f64] {
        &self.executor.current[..self.executor.model().dimension()]
    }

    /// The estimate of the gradient.
    pub fn direction(&self) -> &[f64] {
        &self.executor.current
            [self.executor.model().direction_offset..self.executor.model().squared_norm_offset]
    }

    #[inline(always)]
    pub fn squared_norm(&self) -> f64 {
        self.executor.current[self.executor.model().squared_norm_offset]
    }

    /// Returns the full-batch objective at `x`. If `with_gradient` is set, its gradient is stored
    /// in [`Self::direction`].
    pub fn evaluate_objective(&mut self, x: &[f64], with_gradient: bool) -> Result<f64> {
        let model = self.executor.model().clone();
        check_length("x", x.len(), model.dimension())?;
        self.executor.current[..x.len()].copy_from_slice(x);
        (0..model.level_count()).for_each(|level| self.executor.streams.select_all_rows(level));
        self.apply_update(
            &EstimatorUpdate::new_minibatch(&model, with_gradient)?,
            UpdateMode::Normal,
        )?;
        Ok(self.executor.current[model.objective_offset()] + model.prox.compute_penalty(x))
    }

    /// Updates the current state's estimates to its `x`, using the executor's batches.
    #[inline]
    pub fn apply_update(&mut self, update: &EstimatorUpdate, mode: UpdateMode) -> Result<()> {
        let first_level = if let UpdateMode::Repair(level) = mode { level } else { 0 };
        let mut should_reinitialize = mode == UpdateMode::Reinitialize;
        for (level, level_update) in update.levels.iter().enumerate().skip(first_level) {
            let estimate = if should_reinitialize {
                level_update.rule.estimate.reinitialize()
            } else {
                level_update.rule.estimate
            };
            if should_reinitialize {
                self.executor.run_task(Task::Estimate(estimate))?;
            } else if let Some(batch_sizes) = level_update.rule.split_batch_sizes {
                self.estimate_with_split_batch(estimate, batch_sizes)?;
            } else if mode != UpdateMode::Repair(level) {
                self.executor.execute_plan(&level_update.estimate_plan)?;
            }
            if !self.executor.execute_plan(&level_update.check_plan)? {
                should_reinitialize |= self.safeguards.repair_level(
                    &mut self.executor,
                    estimate,
                    &level_update.check_plan,
                    update.has_previous_state,
                )?;
            }
            if let Some(clip_plan) = &level_update.clip_plan {
                self.executor.execute_plan(clip_plan)?;
            }
        }
        match &update.direction {
            &Some((Task::Direction { has_radius, .. }, _)) if should_reinitialize => {
                self.executor.run_task(Task::Direction { rule: UpdateRule::Minibatch, has_radius })
            }
            Some((_, plan)) => self.executor.execute_plan(plan).map(drop),
            None => Ok(()),
        }
    }

    fn estimate_with_split_batch(
        &mut self,
        estimate: EstimateSpec,
        batch_sizes: [usize; 2],
    ) -> Result<()> {
        let specs = [
            EstimateSpec { jacobian_rule: None, ..estimate },
            EstimateSpec { value_rule: None, ..estimate },
        ];

        for (spec, batch_size) in specs.into_iter().zip(batch_sizes) {
            self.executor.run_task_on_prefix(Task::Estimate(spec), estimate.level, batch_size)?;
        }
        Ok(())
    }
}
