//! Coupled runs, which use the row indices of a base run on data with one row replaced.
//!
//! A coupled run equals the base run until it first reads the replaced row, so it forks there from
//! a snapshot of the base run. Runs with nearby fork steps form a [`Tile`], which advances one run
//! in each SIMD lane. The fallback is a scalar [`Run`] with a [`RowOverride`]. No data is copied.

mod scheduler;
mod tile;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use self::scheduler::{StepProgram, TileScheduler};
use self::tile::Tile;
use once_cell::race::OnceBox;
use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::UpdateRule;
use storm_ir::tile::TILE_WIDTH;
use storm_numerics::error::{Error, Result, require};
use storm_numerics::random::RowIndices;
use storm_runtime::executor::Executor;
use storm_runtime::model::Model;
use storm_runtime::parallel::ParallelContext;
use storm_runtime::row_override::RowOverride;

use crate::methods::run::{Run, RunSettings, Snapshot, StepState};
use crate::validation::check_length;

/// Below this run count, scalar runs are faster than a tile.
const MIN_TILE_RUN_COUNT: usize = 4;
/// The fork step of a run that never reads its replaced row.
const NO_FORK_STEP: u64 = u64::MAX;

/// Shares a task's progress and cancellation flag between threads.
#[derive(Default)]
pub struct TaskHandle {
    is_cancelled: AtomicBool,
    completed_fraction: AtomicU64,
}

impl TaskHandle {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// The most recently reported fraction of the work.
    pub fn completed_fraction(&self) -> f64 {
        f64::from_bits(self.completed_fraction.load(Relaxed))
    }

    pub fn report_progress(&self, completed_fraction: f64) -> Result<()> {
        self.completed_fraction.store(completed_fraction.to_bits(), Relaxed);
        self.check_cancelled()
    }

    #[inline(always)]
    fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn create_parallel_context(self: &Arc<Self>, thread_count: usize) -> ParallelContext {
        let task_handle = self.clone();
        ParallelContext::new(thread_count, Box::new(move || task_handle.check_cancelled().is_err()))
    }
}

/// An error with the index of the coupled run that raised it, or `None` for the base run.
#[derive(Debug)]
pub struct CoupledError {
    pub error: Error,
    pub run_index: Option<usize>,
}

pub type CoupledResult<T> = std::result::Result<T, CoupledError>;

impl From<Error> for CoupledError {
    fn from(error: Error) -> Self {
        Self { error, run_index: None }
    }
}

/// One coupled run, with the step at which it first differs from the base run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CoupledRun {
    fork_step: u64,
    run_index: usize,
}

impl CoupledRun {
    fn wrap_error(self, error: Error) -> CoupledError {
        CoupledError { error, run_index: Some(self.run_index) }
    }
}

/// Run `i` reads row `i` of `replacement_model` wherever the base run reads row `replaced_rows[i]`
/// of `dataset`.
pub struct Coupling {
    model: Arc<Model>,
    /// The same program, bound to the replacement rows of `dataset`.
    replacement_model: Arc<Model>,
    dataset: usize,
    replaced_rows: Vec<usize>,
    /// For each run, the initial values of the auxiliary variables at the end of `x0`, which a
    /// distance excludes.
    auxiliary_values: Vec<Vec<f64>>,
    /// The `seed` field is ignored.
    settings: RunSettings,
    x0: Vec<f64>,
    /// The steps to record, in ascending order. The last one ends the runs.
    record_steps: Vec<u64>,
    step_program: OnceBox<Result<Option<StepProgram>>>,
}

/// The results of the base run that the coupled runs use.
struct BaseRunResult {
    /// The output at each recorded step.
    outputs: Vec<Vec<f64>>,
    snapshots: HashMap<u64, Snapshot>,
    /// Whether a safeguard restarted the run, which can read rows outside its batches.
    has_restarted: bool,
}

impl Coupling {
    pub fn new(
        (model, settings, x0, record_steps): (Arc<Model>, RunSettings, Vec<f64>, Vec<u64>),
        replacement_model: Arc<Model>,
        dataset: usize,
        replaced_rows: Vec<usize>,
        auxiliary_values: Vec<Vec<f64>>,
    ) -> Result<Self> {
        let coupling = Self {
            model,
            replacement_model,
            dataset,
            replaced_rows,
            auxiliary_values,
            settings,
            x0,
            record_steps,
            step_program: OnceBox::new(),
        };
        coupling.validate().map(|()| coupling)
    }

    /// Returns the indices of the runs in one partition, their distances from the base run at each
    /// recorded step, and the base run's last output. The partitions cover all runs, and results do
    /// not depend on `partition_count`.
    pub fn compute_distances(
        &self,
        seed: u64,
        (partition_index, partition_count): (usize, usize),
        task_handle: &Arc<TaskHandle>,
    ) -> CoupledResult<(Vec<usize>, Vec<f64>, Vec<f64>)> {
        let settings = &RunSettings { seed, ..self.settings.clone() };
        require(
            partition_index < partition_count,
            "partition_index must be less than partition_count",
        )?;
        // `advance` is never called on these runs, so they are never JIT-compiled. JIT code would
        // bypass the row override.
        let create_run = || {
            Run::new(self.model.clone(), settings.clone(), task_handle.create_parallel_context(1))
        };
        let (mut batch_sampler, mut scalar_run) = (create_run()?, create_run()?);
        let coupled_runs = self.find_fork_steps(&mut batch_sampler, task_handle)?;
        let mut groups: Vec<Vec<CoupledRun>> = coupled_runs
            .chunks(TILE_WIDTH)
            .skip(partition_index)
            .step_by(partition_count)
            .map(Vec::from)
            .collect();
        let run_indices: Vec<usize> =
            groups.iter().flatten().map(|coupled_run| coupled_run.run_index).collect();
        let snapshot_steps = groups.iter().map(|group| get_snapshot_step(group)).chain([0]);
        let base = self.execute_base_run(settings, snapshot_steps.collect(), task_handle)?;
        for group in &mut groups {
            if base.has_restarted {
                group.iter_mut().for_each(|coupled_run| coupled_run.fork_step = 0);
            }
            group.retain(|coupled_run| coupled_run.fork_step != NO_FORK_STEP);
        }
        let record_count = self.record_steps.len();
        let mut distances = vec![0.0; run_indices.len() * record_count];
        let mut record_distance =
            |(group_index, lane): (usize, usize),
             record_index: usize,
             output: &mut dyn Iterator<Item = f64>| {
                // A row first affects `x` one step after it is read.
                if self.record_steps[record_index] > groups[group_index][lane].fork_step {
                    let squared_differences = output
                        .zip(&base.outputs[record_index])
                        .take(self.distance_dimension())
                        .map(|(a, b)| (a - b) * (a - b));
                    distances[(group_index * TILE_WIDTH + lane) * record_count + record_index] =
                        squared_differences.sum::<f64>().sqrt();
                }
            };
        let create_initial_snapshots =
            |group: &[CoupledRun], scalar_run: &mut Run| -> CoupledResult<Vec<Snapshot>> {
                let get_base_snapshot = || &base.snapshots[&get_snapshot_step(group)];
                group
                    .iter()
                    .map(|&coupled_run| {
                        self.create_initial_snapshot(scalar_run, coupled_run, get_base_snapshot())
                    })
                    .collect()
            };
        let report_progress = |group_index: usize, group_count: usize, fraction: f64| {
            task_handle.report_progress(
                (group_index as f64 + fraction * group_count as f64) / groups.len() as f64,
            )
        };
        // Runs are sorted by fork step, so only the last nonempty group can be incomplete.
        let mut tiled_group_count =
            groups.partition_point(|group| group.len() >= MIN_TILE_RUN_COUNT);
        let get_step_program = || {
            self.step_program
                .get_or_init(|| Box::new(StepProgram::new(self)))
                .as_ref()
                .map_err(Error::clone)
        };
        if tiled_group_count > 0
            && let Some(step_program) = get_step_program()?
        {
            let (context, max_tile_count) =
                ((self, settings, step_program), step_program.max_tile_count());
            for (first_group_index, chunk) in (0..)
                .step_by(max_tile_count)
                .zip(groups[..tiled_group_count].chunks(max_tile_count))
            {
                let create_tile = |group| {
                    Ok(Tile::new(
                        context,
                        group,
                        &create_initial_snapshots(group, &mut scalar_run)?,
                    ))
                };
                let tiles = chunk
                    .iter()
                    .map(Vec::as_slice)
                    .map(create_tile)
                    .collect::<CoupledResult<_>>()?;
                let mut scheduler =
                    TileScheduler::new(context, tiles, &mut scalar_run, task_handle);
                for (record_index, &step) in self.record_steps.iter().enumerate() {
                    scheduler.advance(step, &mut batch_sampler)?;
                    for (group_index, tile) in (first_group_index..).zip(&scheduler.tiles) {
                        for lane in 0..tile.runs.len() {
                            record_distance(
                                (group_index, lane),
                                record_index,
                                &mut tile.iter_output(lane),
                            );
                        }
                    }
                    report_progress(
                        first_group_index,
                        chunk.len(),
                        step as f64 / self.final_step().max(1) as f64,
                    )?;
                }
            }
        } else {
            tiled_group_count = 0;
        }
        for (group_index, group) in groups.iter().enumerate().skip(tiled_group_count) {
            for (lane, snapshot) in
                create_initial_snapshots(group, &mut scalar_run)?.into_iter().enumerate()
            {
                let coupled_run = group[lane];
                scalar_run.estimators.executor.row_override =
                    Some(self.create_row_override(coupled_run.run_index));
                scalar_run.estimators.executor.current.copy_from_slice(&snapshot.state);
                scalar_run.step_state = snapshot.step_state;
                for (record_index, &step) in self.record_steps.iter().enumerate() {
                    while scalar_run.step_state.step < step {
                        task_handle.check_cancelled()?;
                        scalar_run.take_step().map_err(|error| coupled_run.wrap_error(error))?;
                    }
                    record_distance(
                        (group_index, lane),
                        record_index,
                        &mut scalar_run.output().iter().copied(),
                    );
                }
                report_progress(group_index, 1, (lane + 1) as f64 / group.len() as f64)?;
            }
        }
        Ok((run_indices, distances, base.outputs.last().cloned().unwrap_or_default()))
    }

    fn create_row_override(&self, run_index: usize) -> RowOverride {
        RowOverride::new(
            &self.model,
            self.dataset,
            self.replaced_rows[run_index],
            &self.replacement_model,
            run_index,
        )
    }

    fn distance_dimension(&self) -> usize {
        self.x0.len().saturating_sub(self.auxiliary_values.first().map_or(0, Vec::len))
    }

    fn final_step(&self) -> u64 {
        self.record_steps.last().copied().unwrap_or(0)
    }

    fn validate(&self) -> Result<()> {
        let (model, replacement_model) = (&self.model, &self.replacement_model);
        let has_same_fields = model.fields.len() == replacement_model.fields.len()
            && model.fields.iter().zip(&replacement_model.fields).all(|(a, b)| {
                (a.width, a.cardinality, a.csr_index.is_some())
                    == (b.width, b.cardinality, b.csr_index.is_some())
            })
            && (model.program.fields.iter().zip(&replacement_model.program.fields))
                .all(|(a, b)| a.dataset == b.dataset);
        let get_row_count =
            |model: &Model| model.tables.get(self.dataset).map_or(0, |table| table.row_count());
        require(has_same_fields, "replacement_model must have the same fields as the base model")?;
        check_length("auxiliary_values", self.auxiliary_values.len(), self.replaced_rows.len())?;
        check_length("replaced_rows", self.replaced_rows.len(), get_row_count(replacement_model))?;
        require(
            self.replaced_rows.len() < RowLookup::NONE as usize,
            "the run count must be less than 2^32 - 1",
        )?;
        let row_count = get_row_count(model);
        if let Some(row) = self.replaced_rows.iter().find(|&&row| row >= row_count) {
            return Err(format!("replaced row {row} is out of range for {row_count} rows").into());
        }
        require(
            !self.record_steps.is_empty() && self.record_steps.is_sorted(),
            "record_steps must be nonempty and sorted",
        )
    }

    /// Returns all coupled runs, sorted by fork step.
    fn find_fork_steps(
        &self,
        batch_sampler: &mut Run,
        task_handle: &TaskHandle,
    ) -> Result<Vec<CoupledRun>> {
        let create_run = |run_index: usize| {
            let fork_step = if !self.x0.ends_with(&self.auxiliary_values[run_index])
                || self.create_row_override(run_index).has_modified_constants()
            {
                0
            } else {
                NO_FORK_STEP
            };
            CoupledRun { fork_step, run_index }
        };
        let mut coupled_runs: Vec<CoupledRun> =
            (0..self.replaced_rows.len()).map(create_run).collect();
        let mut unforked_count =
            coupled_runs.iter().filter(|coupled_run| coupled_run.fork_step == NO_FORK_STEP).count();
        let row_lookup = RowLookup::new(self.replaced_rows.clone());
        let streams = self.model.iter_stream_datasets().enumerate();
        let streams: Vec<usize> = streams
            .filter_map(|(stream, dataset)| (dataset == self.dataset).then_some(stream))
            .collect();
        let mut step = 0;
        while unforked_count > 0 && step < self.final_step() {
            task_handle.check_cancelled()?;
            batch_sampler.sample_step_batches(step)?;
            let mut set_fork_step = |run_index: usize| {
                if coupled_runs[run_index].fork_step == NO_FORK_STEP {
                    coupled_runs[run_index].fork_step = step;
                    unforked_count -= 1;
                }
            };
            for &stream in &streams {
                match batch_sampler.estimators.executor.streams.get_batch(stream).get_row_indices()
                {
                    None => (0..self.replaced_rows.len()).for_each(&mut set_fork_step),
                    Some(row_indices) => {
                        row_indices
                            .iter()
                            .flat_map(|&row| row_lookup.find_positions(row))
                            .for_each(&mut set_fork_step);
                    }
                }
            }
            step += 1;
        }
        coupled_runs.sort_unstable();
        Ok(coupled_runs)
    }

    /// Executes the base run, and takes a snapshot at each of `snapshot_steps`.
    fn execute_base_run(
        &self,
        settings: &RunSettings,
        snapshot_steps: Vec<u64>,
        task_handle: &Arc<TaskHandle>,
    ) -> Result<BaseRunResult> {
        let mut run = Run::start(
            self.model.clone(),
            settings.clone(),
            task_handle.create_parallel_context(1),
            &self.x0,
        )?;
        let mut breakpoints: Vec<(u64, bool)> =
            self.record_steps.iter().map(|&step| (step, true)).collect();
        breakpoints.extend(
            snapshot_steps
                .into_iter()
                .filter(|&step| step != NO_FORK_STEP)
                .map(|step| (step, false)),
        );
        breakpoints.sort_unstable();
        let (mut outputs, mut snapshots) = (Vec::new(), HashMap::new());
        for (step, is_recorded) in breakpoints {
            run.advance(step, Duration::MAX)?;
            run.history.clear();
            if is_recorded {
                outputs.push(run.output().to_vec());
            } else {
                snapshots.entry(step).or_insert_with(|| run.create_snapshot());
            }
        }
        Ok(BaseRunResult {
            outputs,
            snapshots,
            has_restarted: run.estimators.safeguards.counts.restart_count > 0,
        })
    }

    /// Returns the state of `coupled_run` at the step of `base_snapshot`.
    fn create_initial_snapshot(
        &self,
        scalar_run: &mut Run,
        coupled_run: CoupledRun,
        base_snapshot: &Snapshot,
    ) -> CoupledResult<Snapshot> {
        if coupled_run.fork_step > 0 {
            return Ok(base_snapshot.clone());
        }
        scalar_run.estimators.executor.row_override =
            Some(self.create_row_override(coupled_run.run_index));
        scalar_run.estimators.executor.current.fill(0.0);
        scalar_run.step_state = StepState::default();
        scalar_run.history.clear();
        let auxiliary_values = &self.auxiliary_values[coupled_run.run_index];
        let x0 = [&self.x0[..self.distance_dimension()], auxiliary_values].concat();
        scalar_run.initialize(&x0).map_err(|error| coupled_run.wrap_error(error))?;
        Ok(scalar_run.create_snapshot())
    }
}

/// Returns the step before the first fork step of the sorted `group`, saturating at 0, or
/// [`NO_FORK_STEP`] if none of its runs forks.
fn get_snapshot_step(group: &[CoupledRun]) -> u64 {
    match group.first() {
        Some(first) if first.fork_step != NO_FORK_STEP => first.fork_step.saturating_sub(1),
        _ => NO_FORK_STEP,
    }
}

/// A chained hash table from a row index to its positions in a list. Most lookups miss, which takes
/// a single memory access.
struct RowLookup {
    row_indices: Vec<usize>,
    /// For each bucket, selected by a row index's low bits, the last position in the bucket.
    bucket_heads: Vec<u32>,
    /// For each position, the previous position in the same bucket.
    chain_links: Vec<u32>,
}

impl RowLookup {
    const NONE: u32 = u32::MAX;

    fn new(row_indices: Vec<usize>) -> Self {
        let mut bucket_heads = vec![Self::NONE; (8 * row_indices.len()).next_power_of_two()];
        let mask = bucket_heads.len() - 1;
        let links = row_indices
            .iter()
            .zip(0..)
            .map(|(row, position)| std::mem::replace(&mut bucket_heads[row & mask], position));
        Self { chain_links: links.collect(), bucket_heads, row_indices }
    }

    #[inline(always)]
    fn find_positions(&self, row: usize) -> impl Iterator<Item = usize> {
        let decode_link = |position: u32| (position != Self::NONE).then_some(position as usize);
        let first = decode_link(self.bucket_heads[row & (self.bucket_heads.len() - 1)]);
        std::iter::successors(first, move |&position| decode_link(self.chain_links[position]))
            .filter(move |&position| self.row_indices[position] == row)
    }
}

/// Returns each level's values and Jacobians at the inputs stored in `state`, in the state layout.
/// They are means over `batches`, one per stream, or over all rows if it is `None`.
pub fn evaluate_levels(
    model: Arc<Model>,
    state: &[f64],
    batches: Option<&[Vec<usize>]>,
    with_constants: bool,
    parallel_context: ParallelContext,
) -> Result<Vec<f64>> {
    check_length("state", state.len(), model.state_size())?;
    let mut executor = Executor::new(model.clone(), parallel_context);
    executor.current.copy_from_slice(state);
    if let Some(batches) = batches {
        check_length("batches", batches.len(), model.iter_stream_datasets().count())?;
        for (stream, batch) in batches.iter().enumerate() {
            executor.streams.set_batch(stream, Some(&RowIndices::new(batch.clone())))?;
        }
    }
    // Outermost first, so that no level's inputs are overwritten before it reads them.
    for level in (0..model.level_count()).rev() {
        executor.run_task(Task::Estimate(EstimateSpec {
            jacobian_rule: Some(UpdateRule::Minibatch),
            has_radius: with_constants,
            ..EstimateSpec::new_values_only(level)
        }))?;
    }
    Ok(executor.current.to_vec())
}

#[cfg(test)]
mod tests {
    use super::RowLookup;

    #[test]
    fn row_lookup_finds_duplicates_and_skips_collisions() {
        // There are 32 buckets, so rows 5, 37 and 69 collide.
        let lookup = RowLookup::new(vec![5, 37, 5, 2]);
        let positions = [5, 37, 69, 3].map(|row| Vec::from_iter(lookup.find_positions(row)));
        assert_eq!(positions, [vec![2, 0], vec![1], vec![], vec![]]);
    }
}
