//! Selects the default initial point.

use std::sync::Arc;

use storm_numerics::error::Result;
use storm_numerics::random::{CounterRng, RowIndices};
use storm_runtime::model::Model;
use storm_runtime::parallel::ParallelContext;

use crate::estimators::{EstimatorUpdate, Estimators, UpdateMode};

/// The maximum number of rows on which a candidate is first evaluated, so that the cost does not
/// depend on the dataset size.
const PROBE_ROW_COUNT: usize = 64;
const PERTURBATION_SCALES: [f64; 8] = [0.0, 1e-2, 1.0, -1e-2, -1.0, 1e2, -1e2, 1e4];

/// Returns the projection of 0, perturbed if the objective or its gradient is not finite there.
pub fn find_initial_point(
    model: &Arc<Model>,
    parallel_context: ParallelContext,
) -> Result<Vec<f64>> {
    let mut estimators = Estimators::new(model.clone(), parallel_context);
    let update = EstimatorUpdate::new_minibatch(model, true)?;
    let select_probe_rows = |dataset: usize| {
        let row_count = model.tables[dataset].row_count();
        let weights = model.tables[dataset].weights();
        let strided_rows = (0..row_count).step_by(row_count.div_ceil(PROBE_ROW_COUNT));
        strided_rows.filter(|&row| weights.is_none_or(|weights| weights[row] > 0.0)).collect()
    };
    let probe_batches: Vec<RowIndices> =
        model.iter_stream_datasets().map(select_probe_rows).map(RowIndices::new).collect();
    for scale in PERTURBATION_SCALES {
        let x = perturb_point(model, scale);
        let executor = &mut estimators.executor;
        executor.current[..x.len()].copy_from_slice(&x);
        for (stream, row_indices) in probe_batches.iter().enumerate() {
            if !row_indices.as_slice().is_empty() {
                executor.streams.set_batch(stream, Some(row_indices))?;
            }
        }
        estimators.apply_update(&update, UpdateMode::Normal)?;
        let is_finite =
            |value: f64, estimators: &Estimators| (value + estimators.squared_norm()).is_finite();
        // The objective can be finite on all rows even if it is not on a subsample.
        if is_finite(estimators.executor.current[model.objective_offset()], &estimators)
            || is_finite(estimators.evaluate_objective(&x, true)?, &estimators)
        {
            return Ok(x);
        }
    }
    Ok(perturb_point(model, 0.0))
}

/// Returns the projection of a pseudorandom point with elements between `scale / 2` and `scale`.
fn perturb_point(model: &Model, scale: f64) -> Vec<f64> {
    let sample_uniform = |index: usize| {
        (CounterRng::new(0, 0).generate_bits(0, index as u64) >> 11) as f64 / (1_u64 << 53) as f64
    };
    let mut x: Vec<f64> =
        (0..model.dimension()).map(|index| scale * (0.5 + 0.5 * sample_uniform(index))).collect();
    model.prox.apply(model.simd, &mut x, 0.0);
    x
}
