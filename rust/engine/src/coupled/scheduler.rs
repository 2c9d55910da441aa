//! Advances several tiles through the same steps.
//!
//! Run-independent work is done once: sampling the rows, tabulating or sketching them, and finding
//! the replaced ones. The result is recorded in a command buffer, which each tile then executes
//! while its state stays in cache.

use storm_ir::plan::{Op, SETTING_SLOT_COUNT, SPACE_COUNT, Space};
use storm_ir::tile::TILE_WIDTH;
use storm_numerics::error::Result;
use storm_runtime::batch::{Batch, MAX_CHUNK_ROWS, Rows};
use storm_runtime::interpreter::tile::moment_sketch::MomentSketch;
use storm_runtime::interpreter::tile::row_table::{RowTable, RowWeights};
use storm_runtime::interpreter::tile::stage::{Stage, TilePass};
use storm_runtime::kernels::tile::Lanes;
use storm_runtime::tile::ReplacedRow;

use super::tile::{Command, Tile};
use super::{CoupledResult, Coupling, RowLookup, TaskHandle};
use crate::methods::run::{Run, RunSettings};
use crate::methods::{MethodKind, Phase};

/// A larger tile exceeds all caches, so scalar runs are used instead.
const MAX_TILE_BYTES: usize = 256 << 20;
/// The total size of the tiles that share one command buffer.
const MAX_TOTAL_TILE_BYTES: usize = 16 << 20;
const BUFFER_ROW_CAPACITY: usize = 1024;
/// Chosen so that the row data of one command buffer fits in the L2 cache.
const BUFFER_ELEMENT_CAPACITY: usize = 16 << 10;
/// The JIT threshold of a tile, as a multiple of that of a scalar run.
const JIT_THRESHOLD_FACTOR: u64 = 4;

/// A method's steps, lowered to tile stages.
pub(super) struct StepProgram {
    step_stages: Vec<Stage>,
    /// `None` if refresh steps require scalar runs.
    refresh_stages: Option<Vec<Stage>>,
    /// The element count of each of a tile's memory spaces.
    pub space_sizes: [usize; SPACE_COUNT],
}

impl StepProgram {
    /// Returns `None` if tiles cannot execute the method.
    pub(super) fn new(coupling: &Coupling) -> Result<Option<Self>> {
        let Coupling { model, settings, .. } = coupling;
        let method = &settings.method;
        let batch_size = method.get_batch_size(coupling.final_step().max(1));
        let tile_count = coupling.replaced_rows.len().div_ceil(TILE_WIDTH) as u64;
        let row_count =
            coupling.final_step().saturating_mul(tile_count).saturating_mul(batch_size as u64);
        let should_compile = row_count / JIT_THRESHOLD_FACTOR >= settings.jit_threshold;
        let mut temporaries_size = SETTING_SLOT_COUNT;
        let mut build_stages = |phase: Phase, batch_size: usize| -> Result<Option<Vec<Stage>>> {
            let mut ops: Vec<Op> = Vec::new();
            for task in method.iter_step_tasks(&method.build_update(model, phase)?) {
                let plan = model.get_plan(task)?;
                temporaries_size = temporaries_size.max(plan.temporaries_size);
                ops.extend_from_slice(&plan.ops);
            }
            Ok(Stage::build_stages(model, &ops, should_compile.then_some(batch_size)))
        };
        let batch_size =
            if settings.index_sequences.is_some() { MAX_CHUNK_ROWS } else { batch_size };
        let Some(step_stages) = build_stages(Phase::Step { is_single_row: false }, batch_size)?
        else {
            return Ok(None);
        };
        let refresh_stages = match method.kind {
            // A stage list cannot express different batch sizes for values and Jacobians.
            MethodKind::Sarah {
                refresh_batch_sizes: Some([value_size, jacobian_size, _]), ..
            } if value_size != jacobian_size => None,
            MethodKind::Sarah { .. } => build_stages(Phase::Refresh, MAX_CHUNK_ROWS)?,
            _ => None,
        };
        let all_stages = step_stages.iter().chain(refresh_stages.iter().flatten());
        let mut space_sizes = [0; SPACE_COUNT];
        for (space, size) in [
            (Space::Current, model.state_size()),
            (Space::Previous, model.state_size()),
            (Space::Scratch, if method.is_adaptive() { model.state_size() } else { 0 }),
            (Space::Constants, model.constants.len()),
            (Space::Temporaries, temporaries_size),
            (Space::RowValues, all_stages.map(Stage::row_values_size).max().unwrap_or(0)),
        ] {
            space_sizes[space as usize] = size;
        }
        let step_program = Self { step_stages, refresh_stages, space_sizes };
        Ok((step_program.get_tile_bytes() <= MAX_TILE_BYTES).then_some(step_program))
    }

    fn get_tile_bytes(&self) -> usize {
        self.space_sizes.iter().sum::<usize>().saturating_mul(size_of::<Lanes>())
    }

    pub(super) fn max_tile_count(&self) -> usize {
        (MAX_TOTAL_TILE_BYTES / self.get_tile_bytes()).max(1)
    }
}

/// The pending commands, which all tiles execute.
#[derive(Default)]
pub(super) struct CommandBuffer<'a> {
    pub commands: Vec<Command<'a>>,
    pub row_table: RowTable<'a>,
    /// The number of rows in the buffer, and of data elements that they reference.
    row_count: usize,
    element_count: usize,
}

pub(super) struct TileScheduler<'a> {
    coupling: &'a Coupling,
    settings: &'a RunSettings,
    step_program: &'a StepProgram,
    task_handle: &'a TaskHandle,
    /// Sorted by initial step.
    pub tiles: Vec<Tile<'a>>,
    /// The scalar fallback for steps that a lane cannot execute.
    scalar_run: &'a mut Run,
    /// The replaced rows. A position is `tile_index * TILE_WIDTH + lane`.
    row_lookup: RowLookup,
    step: u64,
    buffer: CommandBuffer<'a>,
    /// The replaced rows of the command under construction, with their tile indices.
    pending_replacements: Vec<(usize, ReplacedRow)>,
    sketch: MomentSketch,
}

impl<'a> TileScheduler<'a> {
    pub(super) fn new(
        (coupling, settings, step_program): (&'a Coupling, &'a RunSettings, &'a StepProgram),
        tiles: Vec<Tile<'a>>,
        scalar_run: &'a mut Run,
        task_handle: &'a TaskHandle,
    ) -> Self {
        let get_replaced_row = |tile: &Tile, lane: usize| {
            tile.runs.get(lane).map(|coupled_run| coupling.replaced_rows[coupled_run.run_index])
        };
        let rows = tiles
            .iter()
            .flat_map(|tile| (0..TILE_WIDTH).map(move |lane| get_replaced_row(tile, lane)));
        let row_lookup = RowLookup::new(rows.map(|row| row.unwrap_or(usize::MAX)).collect());
        let step = tiles.first().map_or(u64::MAX, |tile| tile.step);
        let (buffer, pending_replacements, sketch) = Default::default();
        Self {
            coupling,
            settings,
            step_program,
            task_handle,
            tiles,
            scalar_run,
            row_lookup,
            step,
            buffer,
            pending_replacements,
            sketch,
        }
    }

    /// Advances every tile whose initial step precedes `end_step` to that step, using the batches
    /// of `batch_sampler`.
    pub(super) fn advance(&mut self, end_step: u64, batch_sampler: &mut Run) -> CoupledResult<()> {
        let (method, step_program) = (&self.settings.method, self.step_program);
        while self.step < end_step {
            let t = self.step + 1;
            let (step_size, beta) = method.get_step_parameters(t, 0.0);
            self.buffer.commands.push(Command::BeginStep { t, step_size, beta });
            let stages = if method.is_refresh_step(t) {
                step_program.refresh_stages.as_ref()
            } else {
                Some(&step_program.step_stages)
            };
            batch_sampler.sample_step_batches(t)?;
            for stage in stages.into_iter().flatten() {
                match stage {
                    Stage::Pass(pass) => self.push_batch(
                        pass,
                        batch_sampler.estimators.executor.streams.get_batch(pass.stream),
                    )?,
                    _ => self.buffer.commands.push(Command::Stage(stage)),
                }
            }
            self.buffer.commands.push(Command::EndStep { is_scalar_step: stages.is_none() });
            self.step = t;
            // Counts the step itself, so that steps without rows also fill the buffer.
            self.reserve_capacity(1, self.coupling.model.dimension() / TILE_WIDTH, 0)?;
        }
        self.execute_commands(0)
    }

    /// Reserves capacity for `row_count` rows that reference `element_count` elements, of which
    /// `stored_element_count` are stored in the row table. Flushes the buffer first if it is full.
    #[inline(always)]
    fn reserve_capacity(
        &mut self,
        row_count: usize,
        element_count: usize,
        stored_element_count: usize,
    ) -> CoupledResult<()> {
        let buffer = &self.buffer;
        let is_full = buffer.row_count + row_count > BUFFER_ROW_CAPACITY
            || buffer.element_count + element_count > BUFFER_ELEMENT_CAPACITY;
        if is_full || !buffer.row_table.has_capacity(stored_element_count, row_count) {
            self.execute_commands(stored_element_count)?;
        }
        self.buffer.row_count += row_count;
        self.buffer.element_count += element_count;
        Ok(())
    }

    fn execute_commands(&mut self, min_element_capacity: usize) -> CoupledResult<()> {
        for tile in &mut self.tiles {
            self.task_handle.check_cancelled()?;
            tile.execute_commands(&self.buffer, self.scalar_run)?;
        }
        let buffer = &mut self.buffer;
        buffer.commands.clear();
        buffer
            .row_table
            .reset(min_element_capacity.max(BUFFER_ELEMENT_CAPACITY), BUFFER_ROW_CAPACITY);
        (buffer.row_count, buffer.element_count) = (0, 0);
        Ok(())
    }

    /// Appends the commands for one batch.
    fn push_batch(&mut self, pass: &'a TilePass, batch: Batch) -> CoupledResult<()> {
        let (model, layout) = (&*self.coupling.model, pass.layout());
        let prefetch_rows = |row_indices: &[usize]| {
            if !model.is_cache_resident() {
                for &field in &pass.fields {
                    row_indices.iter().for_each(|&row| model.fields[field].prefetch_row(row));
                }
            }
        };
        if pass.degree <= 1 && batch.row_count > 1 {
            self.sketch.clear(layout);
            let add_to_sketch = |row_indices: Rows, weights: &[f64]| {
                prefetch_rows(&row_indices);
                self.find_replaced_rows(pass, &row_indices, weights);
                self.sketch.add_to_mean(model, layout, row_indices, weights);
                self.task_handle.check_cancelled()
            };
            batch.for_each_chunk(&model.tables[pass.dataset], MAX_CHUNK_ROWS, add_to_sketch)?;
            return self.push_sketch(pass, 1.0);
        }
        let push_chunk = |row_indices: Rows, weights: &[f64]| {
            prefetch_rows(&row_indices);
            self.find_replaced_rows(pass, &row_indices, weights);
            if pass.degree == 2 && self.sketch.match_moments(model, layout, &row_indices, weights) {
                return self.push_sketch(pass, weights[0] * row_indices.len() as f64);
            }
            self.reserve_capacity(
                row_indices.len(),
                row_indices.len() * layout.element_count,
                row_indices.len() * layout.element_count,
            )?;
            let row_table = &mut self.buffer.row_table;
            let segment = row_table.begin_segment(pass);
            row_table.push_rows(&model.fields, &row_indices, RowWeights::PerRow(weights));
            self.push_rows_command(Command::Rows { segment, is_sketch: false });
            Ok(())
        };
        let chunk_size = 1
            << (BUFFER_ELEMENT_CAPACITY / layout.element_count.max(1))
                .clamp(TILE_WIDTH, MAX_CHUNK_ROWS)
                .ilog2();
        batch.for_each_chunk(&model.tables[pass.dataset], chunk_size, push_chunk)
    }

    #[inline(always)]
    fn find_replaced_rows(&mut self, pass: &TilePass, row_indices: &[usize], weights: &[f64]) {
        if pass.dataset != self.coupling.dataset {
            return;
        }
        for (position, (&row, &weight)) in row_indices.iter().zip(weights).enumerate() {
            for lookup_position in self.row_lookup.find_positions(row) {
                self.pending_replacements.push((
                    lookup_position / TILE_WIDTH,
                    ReplacedRow {
                        command_index: 0,
                        position,
                        lane: lookup_position % TILE_WIDTH,
                        weight,
                    },
                ));
            }
        }
    }

    #[inline(always)]
    fn push_rows_command(&mut self, command: Command<'a>) {
        let command_index = self.buffer.commands.len();
        for (tile_index, replaced_row) in self.pending_replacements.drain(..) {
            self.tiles[tile_index]
                .replaced_rows
                .push(ReplacedRow { command_index, ..replaced_row });
        }
        self.buffer.commands.push(command);
    }

    /// Appends the sketch's rows, with a total batch weight of `weight`.
    fn push_sketch(&mut self, pass: &'a TilePass, weight: f64) -> CoupledResult<()> {
        let (layout, element_count) = (pass.layout(), self.sketch.rows.len());
        let row_count = element_count.checked_div(layout.element_count).unwrap_or(1);
        self.reserve_capacity(row_count, element_count, element_count)?;
        let row_table = &mut self.buffer.row_table;
        let segment = row_table.begin_segment(pass);
        for row in 0..row_count {
            row_table.push_dense_row(
                &self.sketch.rows[row * layout.element_count..],
                weight / row_count as f64,
            );
        }
        self.push_rows_command(Command::Rows { segment, is_sketch: true });
        Ok(())
    }
}
