//! A few synthetic rows that replace a batch in sums that are polynomials of the row.
//!
//! An affine sum depends only on the mean of the rows, and a quadratic sum also on their
//! covariance. Computing these costs about one pass of one tile, and all tiles reuse the result.

use fearless_simd::f64x4;
use fearless_simd::prelude::*;
use storm_ir::tile::RowLayout;
use storm_numerics::simd::{StorageFloat, as_cells};
use storm_numerics::{dispatch, vector};

use crate::batch::Rows;
use crate::kernels::rows;
use crate::kernels::rows::DenseBlock;
use crate::model::Model;
use crate::with_floats;

/// A replaced row is subtracted from the sketch. If the other rows contribute less than this
/// fraction of a column's sum of squares, cancellation loses too much precision.
const MIN_REMAINDER_FRACTION: f64 = 1e-4;

#[derive(Default)]
pub struct MomentSketch {
    /// The synthetic rows, concatenated, each with the layout's dense fields in order.
    pub rows: Vec<f64>,
    /// The deviations from the mean, in column-major order.
    columns: Vec<f64>,
}

impl MomentSketch {
    /// Resets the sketch to one zero row, which accumulates a mean.
    pub fn clear(&mut self, layout: &RowLayout) {
        self.rows.clear();
        self.rows.resize(layout.element_count, 0.0);
    }

    pub fn add_to_mean(&mut self, model: &Model, layout: &RowLayout, rows: Rows, weights: &[f64]) {
        let mut sums = as_cells(&mut self.rows);
        for field in layout.dense_fields.iter().map(|&field| &model.fields[field]) {
            with_floats!(&field.values, values => {
                let rows = DenseBlock::new(field, values, rows, &[]);
                dispatch!(model.simd, simd => rows::accumulate_rows::<_, f64x4<_>, _, _>(simd, rows, weights, sums));
            });
            sums = &sums[field.width..];
        }
    }

    /// Builds `2 * layout.element_count` rows that, with uniform weights, have the mean and
    /// covariance of `row_indices`. Returns false if the batch is too small, `weights` are not
    /// uniform, or one row dominates a column.
    pub fn match_moments(
        &mut self,
        model: &Model,
        layout: &RowLayout,
        row_indices: &[usize],
        weights: &[f64],
    ) -> bool {
        let has_uniform_weights = || weights.iter().all(|&weight| weight == weights[0]);
        (1..=row_indices.len() / 4).contains(&layout.element_count)
            && has_uniform_weights()
            && dispatch!(model.simd, simd => simd.vectorize(
                #[inline(always)]
                || {
                    let is_well_conditioned = self.center_columns(simd, model, layout, row_indices);
                    if is_well_conditioned {
                        self.factorize_deviations(simd, row_indices.len());
                    }
                    is_well_conditioned
                },
            ))
    }

    /// Computes the mean and the deviations. Returns false if one row dominates a column.
    #[inline(always)]
    fn center_columns<S: Simd>(
        &mut self,
        simd: S,
        model: &Model,
        layout: &RowLayout,
        row_indices: &[usize],
    ) -> bool {
        let row_count = row_indices.len();
        self.rows.clear();
        self.columns.resize(layout.element_count * row_count, 0.0);
        let mut columns = self.columns.chunks_exact_mut(row_count);
        for field in layout.dense_fields.iter().map(|&field| &model.fields[field]) {
            for (element, column) in (field.start..).zip(columns.by_ref().take(field.width)) {
                with_floats!(&field.values, values => for (value, row) in column.iter_mut().zip(row_indices) {
                    *value = values[row * field.stride + element].to_f64();
                });
                if is_dominated(column, row_indices, dot(simd, column, column)) {
                    return false;
                }
                let mean = vector::sum(simd, column) / row_count as f64;
                column.iter_mut().for_each(|value| *value -= mean);
                self.rows.push(mean);
            }
        }
        true
    }

    /// Sets the rows to the mean plus and minus each scaled row of R, where QR factorises the
    /// deviations. Modified Gram-Schmidt avoids forming the Gram matrix, so small residuals keep
    /// their precision.
    #[inline(always)]
    fn factorize_deviations<S: Simd>(&mut self, simd: S, row_count: usize) {
        let element_count = self.rows.len();
        (1..2 * element_count).for_each(|_| self.rows.extend_from_within(..element_count));
        let scale = (element_count as f64 / row_count as f64).sqrt();
        for (k, row_pair) in self.rows.chunks_exact_mut(2 * element_count).enumerate() {
            let (pivot_column, remaining_columns) =
                self.columns[k * row_count..].split_at_mut(row_count);
            let squared_norm = dot(simd, pivot_column, pivot_column);
            if squared_norm < f64::MIN_POSITIVE {
                continue;
            }
            let mut set_deviation = |element: usize, dot_product: f64| {
                let deviation = scale * dot_product / squared_norm.sqrt();
                (row_pair[element], row_pair[element_count + element]) =
                    (row_pair[element] + deviation, row_pair[element_count + element] - deviation);
            };
            set_deviation(k, squared_norm);
            for (element, column) in (k + 1..).zip(remaining_columns.chunks_exact_mut(row_count)) {
                let dot_product = dot(simd, pivot_column, column);
                set_deviation(element, dot_product);
                let coefficient = dot_product / squared_norm;
                column
                    .iter_mut()
                    .zip(&*pivot_column)
                    .for_each(|(value, pivot)| *value -= coefficient * pivot);
            }
        }
    }
}

/// Whether one row, counted with its multiplicity, contributes nearly all of `sum_of_squares`.
#[inline(always)]
fn is_dominated(column: &[f64], row_indices: &[usize], sum_of_squares: f64) -> bool {
    // Magnitudes order like their bit patterns, and an integer maximum vectorises.
    let get_magnitude_bits = |value: &f64| value.abs().to_bits();
    let max_bits = column.iter().map(get_magnitude_bits).max().unwrap_or(0);
    let row = row_indices
        [column.iter().position(|value| get_magnitude_bits(value) == max_bits).unwrap_or(0)];
    let multiplicity = row_indices.iter().filter(|&&index| index == row).count() as f64;
    !sum_of_squares.is_finite()
        || multiplicity * f64::from_bits(max_bits).powi(2)
            > (1.0 - MIN_REMAINDER_FRACTION) * sum_of_squares
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f64], b: &[f64]) -> f64 {
    vector::compute_dot_products(simd, a, [b])[0]
}
