//! Stratified samples of the rows, which represent sorted data as well as shuffled data.

use storm_numerics::random::{CounterRng, RowIndices};
use storm_runtime::data::Table;
use storm_runtime::model::Model;
use storm_solver::Rows;

/// Adjacent rows are drawn as runs of this many bytes, since memory is read in cache lines.
const RUN_BYTES: usize = 8192;
/// Runs are shortened so that a sample has at least this many.
const MIN_RUN_COUNT: usize = 4096;
/// Distinct from every stream of a named method.
const FIRST_STREAM: u64 = 1 << 33;

/// For each dataset its equally weighted rows, or None for all rows with their weights.
pub(super) struct Sample(Vec<Option<RowIndices>>);

impl Sample {
    pub(super) fn new(model: &Model, rows: Rows, seed: u64) -> Self {
        let Rows::Sample { size, sample_index } = rows else { return Self(Vec::new()) };
        let draw_indices = |(dataset, table): (usize, &Table)| {
            let rng = CounterRng::new(seed, FIRST_STREAM + dataset as u64);
            let draw_fraction = |slot: usize| {
                (rng.generate_bits(sample_index, slot as u64) >> 11) as f64 / (1_u64 << 53) as f64
            };
            let run_length =
                (RUN_BYTES / model.get_row_bytes(dataset).max(1)).min(size / MIN_RUN_COUNT).max(1);
            (size < table.row_count()).then(|| {
                RowIndices::new(match table.weights() {
                    None => sample_uniform_rows(
                        table.row_count(),
                        size / run_length,
                        run_length,
                        draw_fraction,
                    ),
                    Some(weights) => draw_weighted(weights, size, draw_fraction),
                })
            })
        };
        Self(model.tables.iter().enumerate().map(draw_indices).collect())
    }

    pub(super) fn get_indices(&self, dataset: usize) -> Option<&RowIndices> {
        self.0.get(dataset)?.as_ref()
    }

    /// The number of rows of `dataset`, including those of weight 0.
    pub(super) fn count_rows(&self, model: &Model, dataset: usize) -> usize {
        self.get_indices(dataset)
            .map_or(model.tables[dataset].row_count(), |indices| indices.as_slice().len())
    }

    /// Each row of `dataset` that has a positive weight, with that weight.
    pub(super) fn iter_rows<'a>(
        &'a self,
        model: &'a Model,
        dataset: usize,
    ) -> impl Iterator<Item = (usize, f64)> {
        let (table, indices) =
            (&model.tables[dataset], self.get_indices(dataset).map(RowIndices::as_slice));
        let count = self.count_rows(model, dataset);
        let (weights, uniform) =
            (table.weights().filter(|_| indices.is_none()), 1.0 / count as f64);
        let rows =
            (0..count).map(move |position| indices.map_or(position, |indices| indices[position]));
        rows.map(move |row| (row, weights.map_or(uniform, |weights| weights[row])))
            .filter(|&(_, weight)| weight > 0.0)
    }
}

/// One run from each of `stratum_count` equal ranges of the rows.
fn sample_uniform_rows(
    row_count: usize,
    stratum_count: usize,
    run_length: usize,
    draw_fraction: impl Fn(usize) -> f64,
) -> Vec<usize> {
    let stratum_length = row_count as f64 / stratum_count as f64;
    let mut indices = Vec::with_capacity(stratum_count * run_length);
    for stratum in 0..stratum_count {
        let row = ((stratum as f64 + draw_fraction(stratum)) * stratum_length) as usize;
        let first = (row / run_length * run_length).min(row_count - run_length);
        indices.extend(first..first + run_length);
    }
    indices
}

/// One row from each of `size` equal fractions of `weights`, which sum to 1.
fn draw_weighted(weights: &[f64], size: usize, draw_fraction: impl Fn(usize) -> f64) -> Vec<usize> {
    let last = weights.iter().rposition(|&weight| weight > 0.0).unwrap_or(0);
    let (mut row, mut cumulative) = (0, weights[0]);
    let draw_row = |stratum: usize| {
        let quantile = (stratum as f64 + draw_fraction(stratum)) / size as f64;
        while cumulative <= quantile && row < last {
            row += 1;
            cumulative += weights[row];
        }
        row
    };
    (0..size).map(draw_row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stratum_gives_one_run() {
        assert_eq!(sample_uniform_rows(40, 2, 2, |_| 0.5), [10, 11, 30, 31]);
    }

    #[test]
    fn rows_are_drawn_in_proportion_to_weights() {
        assert_eq!(draw_weighted(&[0.25, 0.0, 0.75, 0.0], 4, |_| 0.5), [0, 2, 2, 2]);
    }
}
