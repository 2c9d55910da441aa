//! A tile of coupled runs, one in each SIMD lane.
//!
//! If a check fails in a lane, a scalar run repeats that lane's step and applies the safeguards.

use fearless_simd::Simd;
use storm_ir::plan::{Setting, Space};
use storm_ir::tile::TILE_WIDTH;
use storm_numerics::dispatch;
use storm_runtime::interpreter::tile::stage::Stage;
use storm_runtime::kernels::tile::{LaneMask, Lanes, iter_lanes};
use storm_runtime::kernels::value::Value;
use storm_runtime::tile::{ReplacedRow, TileExecutor, extract_lane, insert_lane};

use super::scheduler::{CommandBuffer, StepProgram};
use super::{CoupledResult, CoupledRun, Coupling};
use crate::methods::output::OutputRule;
use crate::methods::run::{Run, RunSettings, Snapshot, is_step_bounded};

#[derive(Clone, Copy)]
pub(super) enum Command<'a> {
    /// Begins step `t`. An adaptive schedule overrides `step_size` and `beta` per lane.
    BeginStep { t: u64, step_size: f64, beta: f64 },
    /// Any stage other than a pass over rows.
    Stage(&'a Stage),
    /// A pass over one segment of the row table. If `is_sketch` is set, the rows are a moment
    /// sketch of the batch.
    Rows { segment: usize, is_sketch: bool },
    /// Ends a step. If `is_scalar_step` is set, it had no stages and a scalar run executes it for
    /// each lane.
    EndStep { is_scalar_step: bool },
}

pub(super) struct Tile<'a> {
    coupling: &'a Coupling,
    settings: &'a RunSettings,
    pub runs: &'a [CoupledRun],
    /// Sorted by `command_index`.
    pub replaced_rows: Vec<ReplacedRow>,
    /// The last completed step.
    pub step: u64,
    is_step_active: bool,
    /// The lanes in which a check has failed during the active step.
    failed_lanes: LaneMask,
    executor: TileExecutor<'a>,
    /// This and the following fields store the `StepState` fields of the same name per lane.
    squared_norm_sum: Lanes,
    divergence_threshold: Lanes,
    output: Vec<Lanes>,
    output_weight: Lanes,
}

impl<'a> Tile<'a> {
    /// Creates a tile of `runs` from their `snapshots`, which must all have the same step.
    pub(super) fn new(
        (coupling, settings, step_program): (&'a Coupling, &'a RunSettings, &StepProgram),
        runs: &'a [CoupledRun],
        snapshots: &[Snapshot],
    ) -> Self {
        let output_size =
            if settings.output_rule == OutputRule::Last { 0 } else { coupling.model.dimension() };
        let substitutions = runs
            .iter()
            .map(|coupled_run| {
                (coupling.replaced_rows[coupled_run.run_index], coupled_run.run_index)
            })
            .collect();
        let mut tile = Self {
            coupling,
            settings,
            runs,
            replaced_rows: Vec::new(),
            step: snapshots[0].step_state.step,
            is_step_active: false,
            failed_lanes: 0,
            executor: TileExecutor::new(
                &coupling.model,
                &coupling.replacement_model,
                substitutions,
                step_program.space_sizes,
            ),
            squared_norm_sum: Lanes::default(),
            divergence_threshold: Lanes::default(),
            output: vec![Lanes::default(); output_size],
            output_weight: Lanes::default(),
        };
        // Unused lanes duplicate other runs, so that they contain finite values.
        for (lane, (coupled_run, snapshot)) in
            runs.iter().zip(snapshots).cycle().take(TILE_WIDTH).enumerate()
        {
            let Snapshot { state, step_state, .. } = snapshot;
            let constants = coupling.create_row_override(coupled_run.run_index).constants;
            insert_lane(
                tile.executor.get_space_mut(Space::Constants),
                lane,
                constants.as_ref().unwrap_or(&coupling.model.constants),
            );
            insert_lane(tile.executor.get_space_mut(Space::Current), lane, state);
            insert_lane(tile.executor.get_space_mut(Space::Previous), lane, state);
            insert_lane(&mut tile.output, lane, &step_state.output);
            tile.squared_norm_sum.0[lane] = step_state.squared_norm_sum;
            tile.divergence_threshold.0[lane] = step_state.divergence_threshold;
            tile.output_weight.0[lane] = step_state.output_weight;
        }
        let radius = settings.method.radius.unwrap_or(f64::INFINITY);
        tile.executor.get_space_mut(Space::Temporaries)[Setting::Radius as usize] =
            Lanes::splat(radius);
        tile
    }

    pub(super) fn iter_output(&self, lane: usize) -> impl Iterator<Item = f64> {
        let x = self.executor.get_space(Space::Current);
        (if self.output.is_empty() { x } else { &self.output })
            .iter()
            .map(move |element| element.0[lane])
    }

    /// Executes the buffered commands of all steps after `self.step`.
    pub(super) fn execute_commands(
        &mut self,
        buffer: &CommandBuffer<'a>,
        scalar_run: &mut Run,
    ) -> CoupledResult<()> {
        let mut replaced_rows = std::mem::take(&mut self.replaced_rows);
        dispatch!(self.coupling.model.simd, simd => simd.vectorize(
            #[inline(always)]
            || self.execute_commands_with_simd(simd, buffer, &replaced_rows, scalar_run),
        ))?;
        replaced_rows.clear();
        self.replaced_rows = replaced_rows;
        Ok(())
    }

    #[inline(always)]
    fn execute_commands_with_simd<S: Simd>(
        &mut self,
        simd: S,
        buffer: &CommandBuffer<'a>,
        mut replaced_rows: &[ReplacedRow],
        scalar_run: &mut Run,
    ) -> CoupledResult<()> {
        for (command_index, &command) in buffer.commands.iter().enumerate() {
            match command {
                Command::BeginStep { t, step_size, beta } if t > self.step => {
                    self.begin_step(t, step_size, beta)
                }
                Command::Rows { segment, is_sketch } => {
                    let replacement_count = replaced_rows
                        .iter()
                        .take_while(|replaced_row| replaced_row.command_index == command_index)
                        .count();
                    let command_replacements =
                        replaced_rows.split_off(..replacement_count).unwrap_or_default();
                    if self.is_step_active {
                        self.executor.execute_pass(
                            simd,
                            &buffer.row_table,
                            segment,
                            command_replacements,
                            is_sketch,
                        );
                    }
                }
                _ if !self.is_step_active => {}
                Command::Stage(stage) => {
                    self.failed_lanes |= self.executor.execute_stage(simd, stage)
                }
                Command::EndStep { is_scalar_step } => {
                    self.end_step(simd, is_scalar_step, scalar_run)?
                }
                Command::BeginStep { .. } => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn begin_step(&mut self, t: u64, step_size: f64, beta: f64) {
        let method = &self.settings.method;
        let (mut step_size, mut beta) = (Lanes::splat(step_size), Lanes::splat(beta));
        if method.is_adaptive() {
            for lane in 0..TILE_WIDTH {
                (step_size.0[lane], beta.0[lane]) =
                    method.get_step_parameters(t, self.squared_norm_sum.0[lane]);
            }
        }
        let temporaries = self.executor.get_space_mut(Space::Temporaries);
        temporaries[Setting::StepSize as usize] = step_size;
        temporaries[Setting::Beta as usize] = beta;
        temporaries[Setting::OneMinusBeta as usize] = Lanes(beta.0.map(|beta| 1.0 - beta));
        self.executor.swap_states();
        (self.is_step_active, self.failed_lanes) = (true, 0);
    }

    #[inline(always)]
    fn end_step<S: Simd>(
        &mut self,
        simd: S,
        is_scalar_step: bool,
        scalar_run: &mut Run,
    ) -> CoupledResult<()> {
        let (model, squared_norm_sum) = (&*self.coupling.model, self.squared_norm_sum);
        let step_size = self.executor.get_space_mut(Space::Temporaries)[Setting::StepSize as usize];
        let squared_norm = &self.executor.get_space(Space::Current)[model.squared_norm_offset];
        let failed_lanes = self.failed_lanes
            | Lanes::find_failing_lanes(|lane| {
                is_step_bounded(
                    step_size.0[lane],
                    squared_norm.0[lane],
                    self.divergence_threshold.0[lane],
                )
            });
        if self.settings.method.is_adaptive() {
            for &output in &model.program.levels[0].jacobians {
                for derivative in
                    &self.executor.get_space(Space::Scratch)[model.program.get_state_range(output)]
                {
                    self.squared_norm_sum =
                        self.squared_norm_sum.add_product(simd, derivative, derivative);
                }
            }
        }
        for lane in iter_lanes(if is_scalar_step { LaneMask::MAX } else { failed_lanes }) {
            if lane < self.runs.len() {
                self.run_scalar_step(lane, squared_norm_sum.0[lane], scalar_run)?;
            }
        }
        (self.step, self.is_step_active) = (self.step + 1, false);
        if !self.output.is_empty() {
            self.update_average(simd, &step_size);
        }
        Ok(())
    }

    /// Repeats the active step of `lane` in `scalar_run`. `squared_norm_sum` is the lane's value
    /// before that step.
    #[cold]
    fn run_scalar_step(
        &mut self,
        lane: usize,
        squared_norm_sum: f64,
        scalar_run: &mut Run,
    ) -> CoupledResult<()> {
        let (coupled_run, executor) = (self.runs[lane], &mut scalar_run.estimators.executor);
        executor.row_override = Some(self.coupling.create_row_override(coupled_run.run_index));
        extract_lane(&mut executor.current, self.executor.get_space_mut(Space::Previous), lane);
        let step_state = &mut scalar_run.step_state;
        (step_state.step, step_state.squared_norm_sum, step_state.divergence_threshold) =
            (self.step, squared_norm_sum, self.divergence_threshold.0[lane]);
        scalar_run.take_step().map_err(|error| coupled_run.wrap_error(error))?;
        insert_lane(
            self.executor.get_space_mut(Space::Current),
            lane,
            &scalar_run.estimators.executor.current,
        );
        self.squared_norm_sum.0[lane] = scalar_run.step_state.squared_norm_sum;
        Ok(())
    }

    /// Updates each lane's output with its new iterate.
    #[inline(always)]
    fn update_average<S: Simd>(&mut self, simd: S, step_size: &Lanes) {
        // The update is linear, so applying it to output 0 and iterate 1 gives its weight.
        let (mut weights, rng_key) = (Lanes::default(), (self.settings.seed, self.step));
        for (lane, total_weight) in self.output_weight.0.iter_mut().enumerate() {
            let weight = &mut weights.0[lane..=lane];
            self.settings.output_rule.update_average(
                weight,
                total_weight,
                &[1.0],
                rng_key,
                step_size.0[lane],
            );
        }
        for (point, x) in self.output.iter_mut().zip(self.executor.get_space(Space::Current)) {
            let difference = x.add_product(simd, point, &Lanes::splat(-1.0));
            *point = point.add_product(simd, &weights, &difference);
        }
    }
}
