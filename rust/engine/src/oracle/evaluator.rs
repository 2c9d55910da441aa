//! The value and gradient of one model, on a sample or on all rows.

use std::ops::Range;
use std::sync::Arc;

use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::UpdateRule;
use storm_ir::program::Operation;
use storm_numerics::error::{Error, Result};
use storm_runtime::model::Model;
use storm_runtime::parallel::ParallelContext;
use storm_solver::Iterate;

use super::sample::Sample;
use crate::estimators::{EstimatorUpdate, Estimators, LevelRule, UpdateMode};

/// From this cost of a pass on, an affine first level is read only once.
const MIN_COST_TO_CACHE: f64 = 1e5;

/// Passes over all rows on another device. The model then holds a sample of the rows.
pub trait ExternalPass: Send + Sync {
    /// The value and gradient at `x`, with these smoothing parameters.
    fn evaluate(&mut self, x: &[f64], smoothing: &[f64]) -> Result<(f64, Vec<f64>)>;
    /// The rows of the largest dataset.
    fn row_count(&self) -> usize;
    /// The rows that one evaluation reads, over all levels.
    fn rows_per_pass(&self) -> u64;
}

pub struct Evaluator {
    pub(super) model: Arc<Model>,
    pub(super) estimators: Estimators,
    pub(super) rows_read: u64,
    pub(super) external: Option<Box<dyn ExternalPass>>,
    /// Where the state holds the smoothing parameters.
    smoothing_range: Range<usize>,
    /// Whether the first level is affine and expensive, as a portfolio's mean return is. Caching it
    /// halves each pass, and removes most of the noise from each sample.
    caches_first_level: bool,
    /// The state at x = 0, once that level has been read.
    affine_state: Option<Vec<f64>>,
    /// Approximate nanoseconds for a row of each dataset at one level, and for all other work.
    row_costs: Vec<f64>,
    fixed_cost: f64,
}

impl Evaluator {
    /// The state of `model` ends with `term_count` smoothing parameters.
    pub fn new(
        model: Arc<Model>,
        context: ParallelContext,
        external: Option<Box<dyn ExternalPass>>,
        term_count: usize,
    ) -> Result<Self> {
        let state_size = model.program.state_size;
        let Some(smoothing_start) = state_size.checked_sub(term_count) else {
            return Err(Error::Invalid(format!(
                "state size {state_size} is below term_count {term_count}"
            )));
        };
        let (row_costs, fixed_cost) = estimate_costs(&model);
        let level = &model.program.levels[0];
        let is_affine = level.rescaled_means.is_empty()
            && level
                .jacobians
                .iter()
                .all(|output| !model.instruction_info[output.instruction].depends_on_state);
        let mut evaluator = Self {
            estimators: Estimators::new(model.clone(), context),
            rows_read: 0,
            external,
            smoothing_range: smoothing_start..state_size,
            caches_first_level: false,
            affine_state: None,
            row_costs,
            fixed_cost,
            model,
        };
        evaluator.caches_first_level =
            is_affine && evaluator.estimate_cost(usize::MAX) >= MIN_COST_TO_CACHE;
        Ok(evaluator)
    }

    /// The cost of an evaluation on at most `row_count` rows of each dataset.
    pub(super) fn estimate_cost(&self, row_count: usize) -> f64 {
        let estimate = |dataset: usize| {
            self.row_costs[dataset] * row_count.min(self.model.tables[dataset].row_count()) as f64
        };
        self.fixed_cost
            + self
                .model
                .iter_stream_datasets()
                .skip(self.count_cached_streams())
                .map(estimate)
                .sum::<f64>()
    }

    fn count_cached_streams(&self) -> usize {
        if self.caches_first_level { self.model.program.levels[0].datasets.len() } else { 0 }
    }

    pub(super) fn state(&self) -> &[f64] {
        &self.estimators.executor.current
    }

    pub(super) fn set_smoothing(&mut self, parameters: &[f64]) {
        let state = &mut self.estimators.executor.current[self.smoothing_range.clone()];
        state.iter_mut().zip(parameters).for_each(|(element, parameter)| *element = *parameter);
    }

    /// The state offsets of the rescaled means' log scales, which persist between evaluations.
    pub(super) fn list_log_scale_offsets(&self) -> Vec<usize> {
        let program = &self.model.program;
        let means = program.levels.iter().flat_map(|level| &level.rescaled_means);
        means.flat_map(|mean| program.get_state_range(mean.batch_max)).collect()
    }

    pub(super) fn evaluate(&mut self, x: Vec<f64>, sample: &Sample) -> Result<Iterate> {
        self.estimators.executor.poll_interrupt()?;
        self.update_state(&x, sample, false)?;
        Ok(self.read_iterate(x))
    }

    /// Evaluates on all rows of the full problem.
    pub(super) fn evaluate_exactly(&mut self, x: Vec<f64>) -> Result<Iterate> {
        let Some(external) = &mut self.external else {
            return self.evaluate(x, &Sample::new(&self.model, storm_solver::Rows::All, 0));
        };
        self.estimators.executor.poll_interrupt()?;
        let (value, gradient) = external
            .evaluate(&x, &self.estimators.executor.current[self.smoothing_range.clone()])?;
        self.rows_read += external.rows_per_pass();
        if gradient.len() != x.len() {
            return Err(Error::Invalid(format!(
                "gradient has length {}, expected {}",
                gradient.len(),
                x.len()
            )));
        }
        Ok(Iterate { x, value, gradient })
    }

    /// Evaluates two points with one read of each row, unless a mean needs a safeguard.
    pub(super) fn evaluate_pair(
        &mut self,
        [first, second]: [Vec<f64>; 2],
        sample: &Sample,
        needs_second_gradient: bool,
    ) -> Result<[Iterate; 2]> {
        if self.update_both_states([&first, &second], sample, needs_second_gradient)? {
            let second = self.read_iterate(second);
            self.estimators.executor.swap_states();
            return Ok([self.read_iterate(first), second]);
        }
        let second = self.evaluate(second, sample)?;
        Ok([self.evaluate(first, sample)?, second])
    }

    /// Computes every level at `x`. Constant Jacobians are stored only with `stores_constants`.
    pub(super) fn update_state(
        &mut self,
        x: &[f64],
        sample: &Sample,
        stores_constants: bool,
    ) -> Result<()> {
        self.set_point(x)?;
        self.set_batches(sample)?;
        let build_rule = |level| LevelRule {
            estimate: EstimateSpec {
                has_radius: stores_constants,
                ..self.build_estimate(level, UpdateRule::Minibatch, UpdateRule::Minibatch)
            },
            should_clip: false,
            split_batch_sizes: None,
        };
        let rules = (0..self.model.level_count()).map(build_rule);
        let update = EstimatorUpdate::new(&self.model, rules, Some(UpdateRule::Minibatch), false)?;
        self.estimators.apply_update(&update, UpdateMode::Normal)
    }

    /// Leaves the second point in the current state. Returns false if a check fails.
    fn update_both_states(
        &mut self,
        [first, second]: [&[f64]; 2],
        sample: &Sample,
        needs_second_gradient: bool,
    ) -> Result<bool> {
        self.set_point(second)?;
        let executor = &mut self.estimators.executor;
        executor.previous.copy_from_slice(&executor.current);
        self.set_point(first)?;
        self.set_batches(sample)?;
        let jacobian_rule =
            if needs_second_gradient { UpdateRule::TwoPoint } else { UpdateRule::Minibatch };
        for level in 0..self.model.level_count() {
            let estimate = self.build_estimate(level, UpdateRule::TwoPoint, jacobian_rule);
            let (executor, check) =
                (&mut self.estimators.executor, self.model.get_plan(Task::Check { level })?);
            executor.run_task(Task::Estimate(estimate))?;
            for _ in 0..2 {
                if !executor.execute_plan(&check)? {
                    return Ok(false);
                }
                executor.swap_states();
            }
        }
        let direction = Task::Direction { rule: UpdateRule::Minibatch, has_radius: false };
        let executor = &mut self.estimators.executor;
        executor.run_task(direction)?;
        executor.swap_states();
        executor.run_task(direction).map(|()| true)
    }

    fn build_estimate(
        &self,
        level: usize,
        value_rule: UpdateRule,
        jacobian_rule: UpdateRule,
    ) -> EstimateSpec {
        let is_needed = level > 0 || self.affine_state.is_none();
        EstimateSpec {
            value_rule: is_needed.then_some(value_rule),
            jacobian_rule: is_needed.then_some(jacobian_rule),
            ..EstimateSpec::new_values_only(level)
        }
    }

    fn read_iterate(&self, x: Vec<f64>) -> Iterate {
        let value =
            self.state()[self.model.objective_offset()] + self.model.prox.compute_penalty(&x);
        Iterate { x, value, gradient: self.estimators.direction().to_vec() }
    }

    /// Writes `x` to the state, and with it a cached first level.
    pub(super) fn set_point(&mut self, x: &[f64]) -> Result<()> {
        if self.caches_first_level && self.affine_state.is_none() {
            self.cache_first_level()?;
        }
        let (state, program) = (&mut self.estimators.executor.current, &self.model.program);
        state[..x.len()].copy_from_slice(x);
        let (Some(affine_state), level) = (&self.affine_state, &program.levels[0]) else {
            return Ok(());
        };
        for &output in level.values.iter().chain(&level.jacobians) {
            let range = program.get_state_range(output);
            state[range.clone()].copy_from_slice(&affine_state[range]);
        }
        for [entry, mean, input] in program.iter_jacobian_entries(level) {
            state[mean] += state[entry] * state[input];
        }
        Ok(())
    }

    fn cache_first_level(&mut self) -> Result<()> {
        let estimate = EstimateSpec {
            has_radius: true,
            ..self.build_estimate(0, UpdateRule::Minibatch, UpdateRule::Minibatch)
        };
        let (model, executor) = (&self.model, &mut self.estimators.executor);
        executor.current[..model.dimension()].fill(0.0);
        executor.streams.select_all_rows(0);
        executor.run_task(Task::Estimate(estimate))?;
        self.affine_state = Some(executor.current.to_vec());
        let datasets = model.program.levels[0].datasets.iter();
        self.rows_read +=
            datasets.map(|&dataset| model.tables[dataset].row_count() as u64).sum::<u64>();
        Ok(())
    }

    fn set_batches(&mut self, sample: &Sample) -> Result<()> {
        for (stream, dataset) in
            self.model.iter_stream_datasets().enumerate().skip(self.count_cached_streams())
        {
            self.estimators.executor.streams.set_batch(stream, sample.get_indices(dataset))?;
            self.rows_read += self.estimators.executor.streams.get_batch(stream).row_count as u64;
        }
        Ok(())
    }

    /// The first element of an instruction of `level`, in the current state and on the current batches.
    pub(super) fn evaluate_instruction(&mut self, level: usize, instruction: usize) -> Result<f64> {
        if level >= self.model.level_count() || instruction >= self.model.program.instructions.len()
        {
            return Err(Error::Invalid(format!(
                "level {level} or instruction {instruction} does not exist"
            )));
        }
        let (plan, operand) = self.model.build_value_plan(level, instruction)?;
        self.estimators.executor.execute_plan(&plan)?;
        Ok(self.estimators.executor.read_operand(operand)[0])
    }
}

fn estimate_costs(model: &Model) -> (Vec<f64>, f64) {
    let (mut row_costs, mut fixed_cost) = (vec![1.0; model.tables.len()], 1000.0);
    for (instruction, info) in model.program.instructions.iter().zip(&model.instruction_info) {
        let cost = match instruction.operation {
            Operation::Matmul { m, k, n } => 0.1 * (m * k * n) as f64,
            Operation::RowDot { field } => {
                let field = &model.fields[field];
                let per_element = if field.csr_index.is_some() { 1.5 } else { 0.15 };
                per_element * (field.elements_per_row() * (instruction.size + 1)) as f64
            }
            // A callback's cost is unknown. This is that of a few lines of NumPy.
            Operation::Call { ref call, .. } => {
                let element_count: usize =
                    call.fields.iter().map(|&field| model.fields[field].elements_per_row()).sum();
                call.dataset.inspect(|&dataset| row_costs[dataset] += 5.0 + element_count as f64);
                5000.0 + instruction.size as f64
            }
            _ => 0.3 * instruction.size as f64,
        };
        *info.dataset.map_or(&mut fixed_cost, |dataset| &mut row_costs[dataset]) += cost;
    }
    (row_costs, fixed_cost)
}
