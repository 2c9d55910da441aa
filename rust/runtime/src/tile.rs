//! The memory of a tile of coupled runs, and the execution of stages on it.
//!
//! A row that a run replaces gets weight zero in that run's lane. The replacement row is then read
//! with weight zero in all other lanes.

use fearless_simd::Simd;
use storm_ir::plan::{SPACE_COUNT, Setting, Space};
use storm_ir::tile::TILE_WIDTH;
use storm_numerics::simd::load_unvectorized;

use crate::interpreter::execute_ops;
use crate::interpreter::tile::row_table::{DescriptorBlock, RowTable, RowWeights};
use crate::interpreter::tile::stage::{Stage, TilePass};
use crate::kernels::tile::{LaneMask, Lanes, iter_lanes};
use crate::kernels::tile_simplex;
use crate::model::Model;
use crate::spaces::OwnedSpaces;

/// An occurrence, at `position` in a command's batch, of the row that `lane` replaces.
#[derive(Clone, Copy)]
pub struct ReplacedRow {
    pub command_index: usize,
    pub position: usize,
    pub lane: usize,
    pub weight: f64,
}

/// Executes stages and passes that were built for `model`.
pub struct TileExecutor<'a> {
    model: &'a Model,
    /// The same program, bound to the replacement rows.
    replacement_model: &'a Model,
    /// For each run: the replaced row of `model`, and its replacement in `replacement_model`.
    substitutions: Vec<(usize, usize)>,
    spaces: OwnedSpaces<Lanes>,
    /// Scratch memory for the iterate of each run.
    points: Vec<f64>,
    /// Scratch memory for the replacement rows and masked weights.
    scratch_table: RowTable<'a>,
}

impl<'a> TileExecutor<'a> {
    /// `space_sizes` must cover every stage and pass that will be executed.
    pub fn new(
        model: &'a Model,
        replacement_model: &'a Model,
        substitutions: Vec<(usize, usize)>,
        space_sizes: [usize; SPACE_COUNT],
    ) -> Self {
        let spaces = OwnedSpaces::new(space_sizes);
        Self {
            model,
            replacement_model,
            substitutions,
            spaces,
            points: Vec::new(),
            scratch_table: RowTable::default(),
        }
    }

    #[inline(always)]
    pub fn get_space(&self, space: Space) -> &[Lanes] {
        self.spaces.get_space(space)
    }

    #[inline(always)]
    pub fn get_space_mut(&mut self, space: Space) -> &mut [Lanes] {
        self.spaces.get_space_mut(space)
    }

    /// Exchanges the current and the previous state.
    #[inline(always)]
    pub fn swap_states(&mut self) {
        self.spaces.swap_states();
    }

    /// Executes a stage that reads no rows, and returns the lanes in which it failed.
    #[inline(always)]
    pub fn execute_stage<S: Simd>(&mut self, simd: S, stage: &Stage) -> LaneMask {
        let mut failed_lanes = 0;
        match stage {
            Stage::Interpreted(ops) => {
                let spaces = self.spaces.borrow_cells();
                failed_lanes = execute_ops(simd, ops, spaces, &DescriptorBlock::new_empty());
            }
            Stage::Compiled(compiled_tile) => {
                compiled_tile.execute(self.spaces.borrow_cells(), &DescriptorBlock::new_empty(), 1);
            }
            Stage::Prox => self.apply_prox(),
            Stage::Simplices(simplices) => {
                for (range, total) in simplices {
                    let x = &mut self.get_space_mut(Space::Current)[range.clone()];
                    failed_lanes |= tile_simplex::project_on_simplex(simd, x, *total);
                }
            }
            Stage::Pass(_) => {}
        }
        failed_lanes
    }

    /// Executes the pass of one `segment` of `table` on its rows. `is_sketch` is true if they are a
    /// moment sketch of the batch.
    #[inline(always)]
    pub fn execute_pass<S: Simd>(
        &mut self,
        simd: S,
        table: &RowTable<'a>,
        segment: usize,
        replaced_rows: &[ReplacedRow],
        is_sketch: bool,
    ) {
        let (pass, rows) = table.get_segment(segment);
        if replaced_rows.is_empty() {
            pass.execute_rows(simd, self.spaces.borrow_cells(), rows);
        } else {
            self.execute_pass_with_replacements(simd, pass, rows, replaced_rows, is_sketch);
        }
    }

    /// Executes `pass` with each lane's row substituted. A moment sketch includes the replaced
    /// rows, so they are subtracted with a negative weight.
    #[inline(never)]
    fn execute_pass_with_replacements<S: Simd>(
        &mut self,
        simd: S,
        pass: &'a TilePass,
        rows: DescriptorBlock,
        replaced_rows: &[ReplacedRow],
        is_sketch: bool,
    ) {
        let (spaces, table) = (self.spaces.borrow_cells(), &mut self.scratch_table);
        let masks =
            replaced_rows.iter().map(|replaced_row| (replaced_row.position, replaced_row.lane));
        pass.execute_rows(
            simd,
            spaces,
            if is_sketch { rows } else { table.mask_weights(rows, masks) },
        );

        let mut replaced_weights = [0.0; TILE_WIDTH];
        for replaced_row in replaced_rows {
            replaced_weights[replaced_row.lane] += replaced_row.weight;
        }
        let affected_lanes = Lanes::find_failing_lanes(|lane| replaced_weights[lane] == 0.0);
        let row_count = (1 + usize::from(is_sketch)) * affected_lanes.count_ones() as usize;
        table.reset(row_count * pass.layout().element_count, row_count);
        let segment = table.begin_segment(pass);
        for lane in iter_lanes(affected_lanes) {
            let (row, replacement_row) = self.substitutions[lane];
            let signed_rows =
                [(self.replacement_model, replacement_row, 1.0), (self.model, row, -1.0)];
            for (model, row, sign) in signed_rows.into_iter().take(1 + usize::from(is_sketch)) {
                let mut weights = Lanes::default();
                weights.0[lane] = sign * replaced_weights[lane];
                table.push_rows(&model.fields, &[row], RowWeights::PerLane(&weights));
            }
        }
        pass.execute_rows(simd, spaces, table.get_segment(segment).1);
    }

    /// Applies the proximal map to each run separately.
    #[inline(always)]
    fn apply_prox(&mut self) {
        let (model, step_sizes) =
            (self.model, self.get_space_mut(Space::Temporaries)[Setting::StepSize as usize]);
        let (x, dimension) = (self.spaces.get_space_mut(Space::Current), model.dimension());
        self.points.resize(self.substitutions.len() * dimension, 0.0);
        for (lane, point) in self.points.chunks_exact_mut(dimension).enumerate() {
            extract_lane(point, x, lane);
        }
        for (point, step_size) in self.points.chunks_exact_mut(dimension).zip(step_sizes.0) {
            model.prox.apply(model.simd, point, step_size);
        }
        for (lane, point) in self.points.chunks_exact(dimension).enumerate() {
            insert_lane(x, lane, point);
        }
    }
}

#[inline(always)]
pub fn extract_lane(destination: &mut [f64], source: &[Lanes], lane: usize) {
    for (destination, source) in destination.iter_mut().zip(source) {
        *destination = load_unvectorized(&source.0[lane]);
    }
}

#[inline(always)]
pub fn insert_lane(destination: &mut [Lanes], lane: usize, source: &[f64]) {
    for (destination, source) in destination.iter_mut().zip(source) {
        destination.0[lane] = load_unvectorized(source);
    }
}
