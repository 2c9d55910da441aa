//! The rows of a tile of runs, for which every element of every space is a [`Lanes`].

pub mod moment_sketch;
pub mod row_table;
mod split_pass;
pub mod stage;

use std::cell::Cell;

use fearless_simd::Simd;
use storm_ir::plan::{Address, FieldRead};

use self::row_table::DescriptorBlock;
use super::Block;
use crate::data::Field;
use crate::kernels::tile::{Lanes, apply_weight, multiply_rows};
use crate::kernels::value::{Value, map_vectors};
use crate::spaces::Spaces;

impl Block for DescriptorBlock<'_> {
    type Value = Lanes;

    #[inline(always)]
    fn row_count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn element_stride(&self) -> usize {
        self.element_stride
    }

    #[inline(always)]
    fn is_chunked(&self) -> bool {
        false
    }

    #[inline(always)]
    fn is_sparse(&self, field: usize) -> bool {
        self.layout().locate_field(field).is_none()
    }

    #[inline(always)]
    fn get_source(&self, field: usize, position: usize) -> (&Field, usize) {
        let (fields, row) = self.sources()[position];
        (&fields[field], row)
    }

    /// The scheduler prefetches once for all tiles.
    #[inline(always)]
    fn prefetch_rows(&self, _: FieldRead) {}

    #[inline(always)]
    fn scale_factor(&self, factor: Lanes) -> Lanes {
        factor
    }

    #[inline(always)]
    fn apply_weights<S: Simd>(&self, simd: S, vector: Lanes, position: usize) -> Lanes {
        map_vectors!(Lanes, simd, [&vector, self.get_weights(position)], |[a, b]| apply_weight([
            a, b
        ]))
    }

    #[inline(always)]
    fn load_rows(&self, read: FieldRead, destination: &[Cell<Lanes>]) {
        for position in 0..self.len() {
            for (element, &value) in self.get_dense_row(read.field, position).iter().enumerate() {
                destination[element * self.element_stride + position].set(Lanes::splat(value));
            }
        }
    }

    #[inline(always)]
    fn compute_row_dots<S: Simd>(
        &self,
        simd: S,
        spaces: &Spaces<Lanes>,
        pairs: &[(Address, Address)],
        read: FieldRead,
    ) {
        let rows = self.get_dense_rows(read.field);
        for &(weights, destination) in pairs {
            let (weights, destination) =
                (self.get_cells(spaces, weights), self.get_cells(spaces, destination));
            multiply_rows::<S, false>(simd, destination, rows, weights);
        }
    }

    #[inline(always)]
    fn accumulate_rows<S: Simd>(
        &self,
        simd: S,
        read: FieldRead,
        factors: &[Cell<Lanes>],
        (destination, offsets): (&[Cell<Lanes>], &[usize]),
    ) {
        let rows = self.get_dense_rows(read.field);
        for (element, &offset) in offsets.iter().enumerate() {
            let factors = &factors[element * self.element_stride..];
            multiply_rows::<S, true>(simd, &destination[offset..], rows, factors);
        }
    }

    #[inline(always)]
    fn accumulate_row<S: Simd>(
        &self,
        simd: S,
        field: usize,
        position: usize,
        factors: &[Cell<Lanes>],
        destination: &[Cell<Lanes>],
    ) {
        let row = self.slice(position..position + 1).get_dense_rows(field);
        multiply_rows::<S, true>(simd, destination, row, factors);
    }
}
