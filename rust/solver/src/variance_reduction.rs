//! SARAH iterations, which refine a step before it is evaluated on all rows.
//!
//! Each corrects the gradient from one batch evaluated at two points. The error of that correction
//! is proportional to the distance between them.

use storm_numerics::error::Result;

use crate::cost::NEGLIGIBLE_COST;
use crate::oracle::{Computation, Iterate};
use crate::sample_schedule::{Purpose, draw_rows};
use crate::subproblem::{Curvature, Step, Subproblem};
use crate::vector::{add_scaled, subtract};

struct Options {
    min_pass_cost: f64,
    max_iteration_count: usize,
    /// The gap that sampling error may leave, as a fraction of the tolerance.
    error_fraction: f64,
    /// The factor on the size of later batches, so that the first batch's error dominates.
    later_batch_factor: f64,
    /// A batch above `max_batch_fraction` of all rows is reduced to `fallback_batch_fraction`.
    max_batch_fraction: f64,
    fallback_batch_fraction: f64,
    /// An iteration is accepted only if it reduces the predicted decrease by this factor.
    max_rate: f64,
}

const OPTIONS: Options = Options {
    min_pass_cost: 10.0 * NEGLIGIBLE_COST,
    max_iteration_count: 4,
    error_fraction: 0.24,
    later_batch_factor: 4.0,
    max_batch_fraction: 0.7,
    fallback_batch_fraction: 0.125,
    max_rate: 0.25,
};

/// Whether passes are expensive enough, and the model accurate enough, for `refine_step`.
pub(crate) fn is_applicable(subproblem: &Subproblem) -> bool {
    let Subproblem { oracle, model, .. } = subproblem;
    let row_count = oracle.row_count();
    model.dense().is_some()
        && model.row_count() < row_count / 2
        && oracle.max_sample_size() == row_count
        && oracle.estimate_cost(Computation::Gradient, row_count) >= OPTIONS.min_pass_cost
}

/// Returns the refined end point of `step`. `tolerance` is the predicted decrease at which steps end.
pub(crate) fn refine_step(
    subproblem: &mut Subproblem,
    iterate: &Iterate,
    mut step: Step,
    tolerance: f64,
    step_count: usize,
) -> Result<Vec<f64>> {
    let row_count = subproblem.oracle.row_count() as f64;
    let hessian_row_count = subproblem.model.row_count() as f64;
    let dimension = subproblem.model.dense().map_or(0, |dense| dense.variables.len()) as f64;
    let (mut current, mut error) = (iterate.clone(), OPTIONS.error_fraction * tolerance);
    for iteration in 0..OPTIONS.max_iteration_count {
        // A sample of m rows leaves a gap of about `variance / m`.
        let variance = dimension * step.predicted_decrease;
        let size = variance / error * if iteration == 0 { 1.0 } else { OPTIONS.later_batch_factor };
        // Rows are drawn without replacement.
        let mut size = size / (1.0 + size / row_count);
        if size.is_nan() || size >= OPTIONS.max_batch_fraction * row_count {
            size = OPTIONS.fallback_batch_fraction * row_count;
        }
        if size <= hessian_row_count || 4.0 * variance / hessian_row_count <= error {
            break;
        }
        let rows = draw_rows(
            subproblem.oracle,
            size as usize,
            step_count,
            Purpose::VarianceReduction(iteration),
        );
        let [next, previous] =
            subproblem.oracle.evaluate_pair([step.x.clone(), current.x], rows, true)?;
        add_scaled(&mut current.gradient, 1.0, &subtract(&next.gradient, &previous.gradient));
        current.x = next.x;
        error = error.max(variance * (size.recip() - row_count.recip()));
        let refined = subproblem.solve(&current, Curvature::QuasiNewton)?;
        if refined.predicted_decrease >= OPTIONS.max_rate * step.predicted_decrease {
            break;
        }
        step = refined;
    }
    Ok(step.x)
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::oracle::{Oracle, Rows};
    use crate::testing::{
        Regression, assert_close, build_dense_model, build_set, compute_squared_loss,
    };

    #[test]
    fn refinement_converges_linearly_with_inexact_hessian() {
        const ROW_COUNT: usize = 1000;
        // Every batch has the curvature 1 and the model has 1.25, so each step divides the error by 5.
        let mut oracle = Regression::from_scalar_loss(compute_squared_loss, vec![1.0; ROW_COUNT]);
        let mut inexact_oracle =
            Regression::from_scalar_loss(|_, _| [0.0, 0.0, 1.25], vec![1.0; ROW_COUNT]);
        let iterate = oracle.evaluate(vec![0.0], Rows::All).unwrap();
        let mut model = build_dense_model(
            &mut inexact_oracle,
            &iterate,
            Rows::Sample { size: 10, sample_index: 0 },
        );
        let set = build_set(Domain::Free, 1, 0.0);
        let mut subproblem = Subproblem { oracle: &mut oracle, set: &set, model: &mut model };
        let step = subproblem.solve(&iterate, Curvature::QuasiNewton).unwrap();
        assert_close(&step.x, &[0.8], 1e-9);

        // After two iterations, the gap of 6.4e-4 is below the sampling error of 2.8e-3.
        let x = refine_step(&mut subproblem, &iterate, step.clone(), 1e-9, 0).unwrap();
        assert_close(&x, &[1.0 - 0.2_f64.powi(3)], 1e-9);
        assert_eq!(refine_step(&mut subproblem, &iterate, step.clone(), 1.0, 0).unwrap(), step.x);
    }
}
