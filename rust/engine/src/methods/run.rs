//! The step loop of a named method: sample batches, take a proximal step, update the estimates and
//! check for divergence.

use std::sync::Arc;
use std::time::{Duration, Instant};

use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::Setting;
use storm_numerics::error::{Error, Result, require};
use storm_runtime::executable::CompiledStep;
use storm_runtime::model::{Model, ValidatedPlan};
use storm_runtime::parallel::ParallelContext;
use storm_runtime::streams::IndexSequence;

use super::output::OutputRule;
use super::schedule::Schedule;
use super::{Method, Phase};
use crate::estimators::{EstimatorUpdate, Estimators, UpdateMode};
use crate::safeguards::SafeguardCounts;
use crate::validation::check_length;

/// A run has diverged if a step's length exceeds this multiple of the largest of 1, the norm of
/// `x0` and the first step's length.
pub const DIVERGENCE_FACTOR: f64 = 1e8;
/// The step count at which the interpreter's overhead at batch size 1 roughly equals the JIT
/// compilation time. It is a step count and not a duration, so that a resumed run is bit-identical
/// to an uninterrupted one.
pub const JIT_THRESHOLD: u64 = 1 << 10;
/// The number of rows whose interpreter overhead equals the fixed overhead of one step.
const STEP_OVERHEAD_ROW_COUNT: u64 = 128;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct RunSettings {
    pub method: Method,
    pub seed: u64,
    pub index_sequences: Option<Vec<IndexSequence>>,
    pub output_rule: OutputRule,
    pub jit_threshold: u64,
}

/// The counters and accumulators that resuming a run requires, besides the executor's state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepState {
    pub step: u64,
    pub rows_read: u64,
    /// The number of steps at which a Jacobian was clipped to the radius.
    pub clip_count: u64,
    /// The sum of the minibatch gradients' squared norms, for the adaptive schedule.
    pub squared_norm_sum: f64,
    /// The squared step length above which the run has diverged.
    pub divergence_threshold: f64,
    pub output: Vec<f64>,
    pub output_weight: f64,
}

impl StepState {
    #[inline(always)]
    fn complete_step(&mut self, settings: &RunSettings, x: &[f64], step_size: f64) {
        self.step += 1;
        let rng_key = (settings.seed, self.step);
        settings.output_rule.update_average(
            &mut self.output,
            &mut self.output_weight,
            x,
            rng_key,
            step_size,
        );
    }

    #[inline(always)]
    fn is_step_bounded(&self, step_size: f64, squared_norm: f64) -> bool {
        is_step_bounded(step_size, squared_norm, self.divergence_threshold)
    }
}

/// The divergence test. `squared_norm` is that of the direction, and a NaN fails the test.
#[inline(always)]
pub(crate) fn is_step_bounded(step_size: f64, squared_norm: f64, threshold: f64) -> bool {
    step_size * step_size * squared_norm <= threshold
}

#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub state: Vec<f64>,
    pub step_state: StepState,
    pub safeguard_counts: SafeguardCounts,
}

/// One record of a run's history.
#[derive(Clone, Copy, Debug)]
pub struct HistoryRecord {
    pub step: u64,
    pub rows_read: u64,
    pub seconds: f64,
    /// The objective on the step's batch, evaluated at the tracked inner means.
    pub estimate: f64,
    pub gradient_norm: f64,
}

pub struct Run {
    pub estimators: Estimators,
    pub step_state: StepState,
    pub history: Vec<HistoryRecord>,
    settings: RunSettings,
    proximal_plan: Arc<ValidatedPlan>,
    step_update: EstimatorUpdate,
    refresh_update: EstimatorUpdate,
    /// The batch size, if it is the same for all steps and streams.
    fixed_batch_size: Option<usize>,
    compiled_step: Option<Arc<CompiledStep>>,
    start_time: Instant,
}

impl Run {
    pub(crate) fn new(
        model: Arc<Model>,
        mut settings: RunSettings,
        parallel_context: ParallelContext,
    ) -> Result<Self> {
        let method = &settings.method;
        method.validate(&model)?;
        let mut estimators = Estimators::new(model.clone(), parallel_context);
        estimators.executor.streams.set_samplers(settings.seed, settings.index_sequences.take())?;
        let constant_batch_size =
            matches!(method.batch_size, Schedule::Constant(_)).then(|| method.get_batch_size(1));
        let mut batch_sizes = estimators
            .executor
            .streams
            .samplers()
            .iter()
            .map(|sampler| sampler.get_fixed_batch_size(constant_batch_size));
        let fixed_batch_size = batch_sizes
            .next()
            .unwrap_or(Some(1))
            .filter(|&first| batch_sizes.all(|size| size == Some(first)));
        let is_single_row = fixed_batch_size == Some(1);
        let step_update = method.build_update(&model, Phase::Step { is_single_row })?;
        let refresh_update = method.build_update(&model, Phase::Refresh)?;
        let proximal_plan = model.get_plan(method.get_proximal_task())?;
        settings.jit_threshold /=
            1 + fixed_batch_size.unwrap_or(1) as u64 / STEP_OVERHEAD_ROW_COUNT;

        *estimators.executor.setting_mut(Setting::Radius) = method.radius.unwrap_or(f64::INFINITY);
        let (step_state, history, start_time) = (StepState::default(), Vec::new(), Instant::now());
        Ok(Self {
            estimators,
            step_state,
            history,
            settings,
            proximal_plan,
            step_update,
            refresh_update,
            fixed_batch_size,
            compiled_step: None,
            start_time,
        })
    }

    /// Creates a run and initializes its estimators at `x0`, which must be feasible.
    pub fn start(
        model: Arc<Model>,
        settings: RunSettings,
        parallel_context: ParallelContext,
        x0: &[f64],
    ) -> Result<Self> {
        let mut run = Self::new(model, settings, parallel_context)?;
        run.initialize(x0)?;
        Ok(run)
    }

    /// Executes step 0. The current state must be zeroed.
    pub(crate) fn initialize(&mut self, x0: &[f64]) -> Result<()> {
        let model = self.estimators.executor.model().clone();
        check_length("x0", x0.len(), model.dimension())?;
        self.estimators.executor.current[..x0.len()].copy_from_slice(x0);
        self.step_state.output = x0.to_vec();
        let initial_update = self.settings.method.build_update(&model, Phase::Start)?;
        self.step_state.rows_read = self.sample_refresh_batches(0)?;
        self.estimators.apply_update(&initial_update, UpdateMode::Normal)?;
        self.recover_from_non_finite(0, &initial_update)?;
        self.update_statistics();
        let step_size =
            self.settings.method.step_size.get_value(0, self.step_state.squared_norm_sum);
        let first_squared_length = step_size * step_size * self.estimators.squared_norm();
        let squared_scale =
            x0.iter().map(|x| x * x).sum::<f64>().max(first_squared_length).max(1.0);
        self.step_state.divergence_threshold =
            DIVERGENCE_FACTOR * DIVERGENCE_FACTOR * squared_scale;
        self.step_state.clip_count = 0;
        self.record_history()
    }

    pub fn resume(
        model: Arc<Model>,
        settings: RunSettings,
        parallel_context: ParallelContext,
        snapshot: Snapshot,
    ) -> Result<Self> {
        let sizes = (snapshot.state.len(), snapshot.step_state.output.len());
        let expected_sizes = (model.state_size(), model.dimension());
        if sizes != expected_sizes {
            return Err(Error::Invalid(format!(
                "this state belongs to another problem: its state and output sizes are {sizes:?}, \
                 expected {expected_sizes:?}"
            )));
        }
        require(
            snapshot.step_state.step < 1 << 62,
            "the state's step count must be less than 2^62",
        )?;
        let mut run = Self::new(model, settings, parallel_context)?;
        run.estimators.executor.current.copy_from_slice(&snapshot.state);
        (run.step_state, run.estimators.safeguards.counts) =
            (snapshot.step_state, snapshot.safeguard_counts);
        Ok(run)
    }

    pub fn create_snapshot(&self) -> Snapshot {
        let (state, safeguard_counts) =
            (self.estimators.executor.current.to_vec(), self.estimators.safeguards.counts);
        Snapshot { state, step_state: self.step_state.clone(), safeguard_counts }
    }

    pub fn output(&self) -> &[f64] {
        if self.settings.output_rule == OutputRule::Last {
            self.estimators.x()
        } else {
            &self.step_state.output
        }
    }

    /// Advances to `end_step` and records it, or returns after about `time_limit`. After an error,
    /// the state is that of the last completed step.
    pub fn advance(&mut self, end_step: u64, time_limit: Duration) -> Result<()> {
        let start_time = Instant::now();
        let (mut steps_per_poll, mut last_poll_time) = (1, start_time);
        while self.step_state.step < end_step {
            let record_step = get_next_record_step(self.step_state.step).min(end_step);
            let mut slice_end_step = record_step.min(self.step_state.step + steps_per_poll);
            if self.step_state.step < self.settings.jit_threshold {
                slice_end_step = slice_end_step.min(self.settings.jit_threshold);
            } else if self.compiled_step.is_none() {
                self.compile_step();
            }
            while self.step_state.step < slice_end_step {
                self.execute_steps(slice_end_step)?;
            }
            if slice_end_step == record_step {
                self.record_history()?;
            }
            let now = Instant::now();
            steps_per_poll = if now - last_poll_time < POLL_INTERVAL {
                (2 * steps_per_poll).min(1 << 20)
            } else {
                steps_per_poll.div_ceil(2)
            };
            last_poll_time = now;
            self.estimators.executor.poll_interrupt()?;
            if now - start_time >= time_limit {
                break;
            }
        }
        Ok(())
    }

    /// Executes one step without recording it.
    pub(crate) fn take_step(&mut self) -> Result<()> {
        self.execute_steps(0)
    }

    /// Samples the executor's batches for step `t`, and returns their total row count.
    #[inline(always)]
    pub(crate) fn sample_step_batches(&mut self, t: u64) -> Result<u64> {
        let is_refresh = t == 0 || self.settings.method.is_refresh_step(t);
        if is_refresh { self.sample_refresh_batches(t) } else { self.sample_regular_batches(t) }
    }

    fn compile_step(&mut self) {
        let tasks: Vec<Task> = self.settings.method.iter_step_tasks(&self.step_update).collect();
        self.compiled_step =
            self.estimators.executor.model().get_compiled_step(&tasks, self.fixed_batch_size);
        if self.compiled_step.is_none() {
            self.settings.jit_threshold = u64::MAX;
        }
    }

    /// Executes one step, or several up to `end_step` if they differ only in their batches.
    #[inline(always)]
    fn execute_steps(&mut self, end_step: u64) -> Result<()> {
        let (method, t) = (&self.settings.method, self.step_state.step + 1);
        let (step_size, beta) = method.get_step_parameters(t, self.step_state.squared_norm_sum);
        let executor = &mut self.estimators.executor;
        *executor.setting_mut(Setting::StepSize) = step_size;
        *executor.setting_mut(Setting::Beta) = beta;
        *executor.setting_mut(Setting::OneMinusBeta) = 1.0 - beta;
        executor.swap_states();
        let saved_counts = self.estimators.safeguards.counts;
        match self.update_state(end_step, step_size) {
            Ok(row_count) => self.step_state.rows_read += row_count,
            Err(error) => {
                self.estimators.executor.swap_states();
                *self.estimators.executor.setting_mut(Setting::ClipFlag) = 0.0;
                self.estimators.safeguards.counts = saved_counts;
                return Err(error);
            }
        }
        self.step_state.complete_step(&self.settings, self.estimators.x(), step_size);
        self.update_statistics();
        Ok(())
    }

    /// Computes the current state from the previous one, and returns the sampled row count.
    #[inline(always)]
    fn update_state(&mut self, end_step: u64, step_size: f64) -> Result<u64> {
        let t = self.step_state.step + 1;
        let is_refresh = self.settings.method.is_refresh_step(t);
        let row_count = if is_refresh {
            self.sample_refresh_batches(t)?
        } else {
            self.sample_regular_batches(t)?
        };
        let estimators = &mut self.estimators;
        match &self.compiled_step {
            Some(compiled_step) if !is_refresh => {
                let Self { step_state, settings, .. } = self;
                let equivalent_step_count = settings.method.count_equivalent_steps(t);
                let model = estimators.executor.model();
                let (dimension, squared_norm_offset) =
                    (model.dimension(), model.squared_norm_offset);
                let should_continue = |state: &[f64]| {
                    let can_continue = step_state.step + 1
                        < end_step.min(t + equivalent_step_count)
                        && step_state.is_step_bounded(step_size, state[squared_norm_offset]);
                    if can_continue {
                        step_state.complete_step(settings, &state[..dimension], step_size);
                    }
                    can_continue
                };
                let failed_level =
                    estimators.executor.repeat_compiled_step(compiled_step, should_continue);
                let completed_step_count = step_state.step + 1 - t;
                step_state.rows_read += completed_step_count * row_count;

                if let Some(level) = failed_level? {
                    estimators.apply_update(&self.step_update, UpdateMode::Repair(level))?;
                }
            }
            _ => {
                estimators.executor.execute_plan(&self.proximal_plan)?;
                estimators.apply_update(
                    if is_refresh { &self.refresh_update } else { &self.step_update },
                    UpdateMode::Normal,
                )?;
            }
        }
        let is_bounded =
            |run: &Self| run.step_state.is_step_bounded(step_size, run.estimators.squared_norm());
        if !is_bounded(self) {
            let t = self.step_state.step + 1;
            let refresh_update = self
                .settings
                .method
                .build_update(self.estimators.executor.model(), Phase::Refresh)?;
            self.recover_from_non_finite(t, &refresh_update)?;
            if !is_bounded(self) {
                return Err(self.create_divergence_error(t));
            }
        }
        Ok(row_count)
    }

    #[inline(always)]
    fn sample_regular_batches(&mut self, t: u64) -> Result<u64> {
        let (method, executor) = (&self.settings.method, &mut self.estimators.executor);
        let (batch_size, is_constant) =
            (method.get_batch_size(t), matches!(method.batch_size, Schedule::Constant(_)));
        executor.streams.sample_batches(t, batch_size, is_constant)
    }

    fn sample_refresh_batches(&mut self, t: u64) -> Result<u64> {
        let executor = &mut self.estimators.executor;
        for stream in 0..executor.streams.samplers().len() {
            let level = executor.streams.samplers()[stream].level;
            match self.settings.method.get_refresh_batch_size(level) {
                Some(batch_size) => {
                    _ = executor.streams.sample_batch(stream, t, batch_size, false)?
                }
                None => executor.streams.select_all_rows(level),
            }
        }
        Ok(executor.streams.count_batch_rows())
    }

    /// If the gradient estimate is not finite, reinitializes all estimates from their batches, and
    /// then if necessary from all rows. This handles row-dependent domains, which the bounds checks
    /// cannot express.
    #[cold]
    fn recover_from_non_finite(&mut self, t: u64, update: &EstimatorUpdate) -> Result<()> {
        for uses_all_rows in [false, true] {
            if self.estimators.squared_norm().is_finite() {
                return Ok(());
            }
            let executor = &mut self.estimators.executor;
            if uses_all_rows {
                (0..executor.model().level_count())
                    .for_each(|level| executor.streams.select_all_rows(level));
            }
            self.estimators.safeguards.counts.restart_count += 1;
            self.estimators.apply_update(update, UpdateMode::Reinitialize)?;
        }
        if self.estimators.squared_norm().is_finite() {
            Ok(())
        } else {
            Err(self.create_divergence_error(t))
        }
    }

    /// Returns an error for the first level with a non-finite estimate, or else for the level whose
    /// estimates have the largest L1 norm.
    fn create_divergence_error(&self, step: u64) -> Error {
        let executor = &self.estimators.executor;
        let program = &executor.model().program;
        let mut largest = (0.0, 0);
        for (level, level_spec) in program.levels.iter().enumerate() {
            let values =
                if level + 1 < program.levels.len() { &level_spec.values[..] } else { &[] };
            let offsets = values
                .iter()
                .chain(&level_spec.jacobians)
                .flat_map(|&output| program.get_state_range(output));
            let norm: f64 = offsets.map(|offset| executor.current[offset].abs()).sum();
            if !norm.is_finite() {
                return Error::Diverged { step, level: level + 1 };
            }
            if norm > largest.0 {
                largest = (norm, level);
            }
        }
        Error::Diverged { step, level: largest.1 + 1 }
    }

    /// Updates `clip_count` and `squared_norm_sum` after an estimator update.
    #[inline(always)]
    fn update_statistics(&mut self) {
        let executor = &mut self.estimators.executor;
        if self.settings.method.radius.is_some() {
            self.step_state.clip_count +=
                u64::from(std::mem::take(executor.setting_mut(Setting::ClipFlag)) > 0.0);
        }
        if self.settings.method.is_adaptive() {
            let program = &executor.model().program;
            for &output in &program.levels[0].jacobians {
                let gradient = &executor.scratch[program.get_state_range(output)];
                self.step_state.squared_norm_sum += gradient.iter().map(|g| g * g).sum::<f64>();
            }
        }
    }

    fn record_history(&mut self) -> Result<()> {
        let executor = &mut self.estimators.executor;
        executor.run_task(Task::Estimate(EstimateSpec::new_values_only(
            executor.model().level_count() - 1,
        )))?;
        let objective_offset = executor.model().objective_offset();
        let objective = std::mem::take(&mut executor.current[objective_offset]);
        let model = self.estimators.executor.model();
        self.history.push(HistoryRecord {
            step: self.step_state.step,
            rows_read: self.step_state.rows_read,
            seconds: self.start_time.elapsed().as_secs_f64(),
            estimate: objective + model.prox.compute_penalty(self.estimators.x()),
            gradient_norm: self.estimators.squared_norm().sqrt(),
        });
        Ok(())
    }
}

/// Returns the first recorded step after `step`. Four steps are recorded per power of two, so the
/// number of records grows logarithmically.
pub fn get_next_record_step(step: u64) -> u64 {
    let spacing = 1 << (step / 4).max(1).ilog2();
    (step / spacing + 1) * spacing
}
