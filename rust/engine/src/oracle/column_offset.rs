//! Detects columns whose variation is lost in rounding beside their mean.

use storm_ir::program::Operation;
use storm_runtime::model::Model;
use storm_solver::Rows;

use super::hessian::for_each_element;
use super::sample::Sample;

const SAMPLE_SIZE: usize = 64;
/// Above this ratio, a column is constant up to rounding.
const CONSTANT_RATIO: f64 = 1e14;

/// The largest ratio of mean to standard deviation among the columns that a weight vector multiplies.
pub(super) fn compute_max_mean_to_std(model: &Model) -> f64 {
    let sample = Sample::new(model, Rows::Sample { size: SAMPLE_SIZE, sample_index: 0 }, 0);
    let mut fields: Vec<usize> = (model.program.instructions.iter())
        .filter_map(|instruction| match instruction.operation {
            Operation::RowDot { field } | Operation::Load { field } => Some(field),
            _ => None,
        })
        .collect();
    fields.sort_unstable();
    fields.dedup();
    let compute_ratio = |field: usize| {
        let rows: Vec<usize> = sample
            .iter_rows(model, model.program.fields[field].dataset)
            .map(|(row, _)| row)
            .collect();
        // Only a column that the first row stores can be far from 0 in every row.
        let mut columns: Vec<(usize, f64, [f64; 3])> = Vec::new();
        for_each_element(&model.fields[field], rows[0], |column, value| {
            columns.push((column, value, [0.0; 3]))
        });
        for &row in &rows {
            let mut position = 0;
            for_each_element(&model.fields[field], row, |column, value| {
                position +=
                    columns[position..].iter().take_while(|stored| stored.0 < column).count();
                if let Some((_, first, [count, sum, squares])) =
                    columns.get_mut(position).filter(|stored| stored.0 == column)
                {
                    let deviation = value - *first;
                    (*count, *sum, *squares) =
                        (*count + 1.0, *sum + deviation, *squares + deviation * deviation);
                }
            });
        }
        let complete =
            columns.into_iter().filter(|(_, _, [count, ..])| *count == rows.len() as f64);
        let ratios = complete.map(|(_, first, [count, sum, squares])| {
            first.abs() / ((squares - sum * sum / count) / count).sqrt()
        });
        ratios.filter(|&ratio| ratio < CONSTANT_RATIO).fold(0.0, f64::max)
    };
    fields.into_iter().map(compute_ratio).fold(0.0, f64::max)
}
