//! Second derivatives from differences of gradients, for oracles that have no others.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par, Side};
use storm_numerics::error::Result;

use crate::oracle::{Iterate, Oracle, Rows};
use crate::vector::{displace, scatter};

const RELATIVE_STEP: f64 = 1e-6;
const MAX_ATTEMPT_COUNT: usize = 3;
/// A Hessian is refined if its scaled form has an eigenvalue below this, and if it is small enough
/// for an eigendecomposition, which cannot be interrupted.
const MIN_RESOLVED_EIGENVALUE: f64 = 1e-4;
const MAX_REFINED_SIZE: usize = 400;
/// The step of a central difference, relative to the distance over which F changes by |F|, and to x.
const CENTRAL_STEPS: [f64; 2] = [1e-5, 1e-10];

/// The Hessian at `center`, which was evaluated on `rows`, times `direction`.
pub fn multiply_hessian(
    oracle: &mut dyn Oracle,
    center: &Iterate,
    rows: Rows,
    direction: &[f64],
    mut step: f64,
) -> Result<Vec<f64>> {
    let mut displaced = oracle.evaluate(displace(&center.x, step, direction), rows)?;
    if !displaced.is_finite() {
        step = -step;
        displaced = oracle.evaluate(displace(&center.x, step, direction), rows)?;
    }
    Ok(displaced.gradient.iter().zip(&center.gradient).map(|(a, b)| (a - b) / step).collect())
}

pub fn compute_hessian(
    oracle: &mut dyn Oracle,
    x: &[f64],
    rows: Rows,
    variables: &[usize],
) -> Result<Mat<f64>> {
    let center = oracle.evaluate(x.to_vec(), rows)?;
    let mut matrix = Mat::zeros(variables.len(), variables.len());
    for (position, &j) in variables.iter().enumerate() {
        let mut direction = vec![0.0; x.len()];
        direction[j] = 1.0;
        let mut step = RELATIVE_STEP * (1.0 + x[j].abs());
        for _ in 0..MAX_ATTEMPT_COUNT {
            let column = multiply_hessian(oracle, &center, rows, &direction, step)?;
            (0..variables.len()).for_each(|row| matrix[(row, position)] = column[variables[row]]);
            // The variable's scale is the change over which its curvature adds up to the objective.
            let scaled_step =
                RELATIVE_STEP * ((center.value / column[j]).abs().sqrt() + x[j].abs());
            if !scaled_step.is_normal() || (1e-2..1e2).contains(&(scaled_step / step)) {
                break;
            }
            step = scaled_step;
        }
    }
    let estimate = symmetrize(&matrix);
    Ok(refine_hessian(oracle, &center, rows, variables, &estimate)?.unwrap_or(estimate))
}

/// Differences along the coordinates lose the small eigenvalues of an ill-conditioned Hessian, as
/// with uncentred columns. This repeats them along the eigenvectors of `estimate`, each with its own
/// step. Returns None if that is unnecessary or impossible.
fn refine_hessian(
    oracle: &mut dyn Oracle,
    center: &Iterate,
    rows: Rows,
    variables: &[usize],
    estimate: &Mat<f64>,
) -> Result<Option<Mat<f64>>> {
    let size = variables.len();
    if !(2..=MAX_REFINED_SIZE).contains(&size) || !estimate.is_all_finite() {
        return Ok(None);
    }
    let compute_scale = |j: usize| {
        Some(estimate[(j, j)].abs().sqrt()).filter(|scale| scale.is_normal()).unwrap_or(1.0)
    };
    let scales: Vec<f64> = (0..size).map(compute_scale).collect();
    let scaled = Mat::from_fn(size, size, |i, j| estimate[(i, j)] / (scales[i] * scales[j]));
    let Some((values, vectors)) = decompose_symmetric(&scaled) else { return Ok(None) };
    if values.iter().all(|value| value.abs() >= MIN_RESOLVED_EIGENVALUE) {
        return Ok(None);
    }
    let roots: Vec<f64> =
        values.iter().map(|value| value.abs().max(RELATIVE_STEP).sqrt()).collect();
    let basis = Mat::from_fn(size, size, |i, j| vectors[(i, j)] / (scales[i] * roots[j]));
    let x_scale = (0..size).map(|i| (scales[i] * center.x[variables[i]]).abs()).fold(0.0, f64::max);
    let step = (CENTRAL_STEPS[0] * center.value.abs().sqrt()).max(CENTRAL_STEPS[1] * x_scale);
    let mut products = Mat::zeros(size, size);
    for j in 0..size {
        let direction = scatter(vec![0.0; center.x.len()], variables, basis.col_as_slice(j));
        let points = [step, -step].map(|step| displace(&center.x, step, &direction));
        let [forward, backward] = oracle.evaluate_pair(points, rows, true)?;
        for (product, &i) in products.col_as_slice_mut(j).iter_mut().zip(variables) {
            *product = (forward.gradient[i] - backward.gradient[i]) / (2.0 * step);
        }
    }
    let inverse = Mat::from_fn(size, size, |i, j| roots[i] * vectors[(j, i)] * scales[j]);
    let whitened = symmetrize(&multiply(basis.transpose(), products.as_ref()));
    let refined =
        multiply(inverse.transpose(), multiply(whitened.as_ref(), inverse.as_ref()).as_ref());
    Ok(refined.is_all_finite().then(|| symmetrize(&refined)))
}

fn symmetrize(matrix: &Mat<f64>) -> Mat<f64> {
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |i, j| {
        f64::midpoint(matrix[(i, j)], matrix[(j, i)])
    })
}

fn multiply(left: MatRef<f64>, right: MatRef<f64>) -> Mat<f64> {
    let mut product = Mat::zeros(left.nrows(), right.ncols());
    matmul(&mut product, Accum::Replace, left, right, 1.0, Par::Seq);
    product
}

/// The eigenvalues and eigenvectors. Without faer's `rayon` feature, this uses one thread.
fn decompose_symmetric(matrix: &Mat<f64>) -> Option<(Vec<f64>, Mat<f64>)> {
    let eigen = matrix.self_adjoint_eigen(Side::Lower).ok()?;
    Some((eigen.S().column_vector().iter().copied().collect(), eigen.U().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Regression, assert_close};

    #[test]
    fn differences_match_exact_hessian() {
        let (mut oracle, x) = (Regression::logistic(200, 3), [0.3, -0.2, 0.1]);
        let expected = oracle.compute_hessian(&x, Rows::All, &[0, 2]).unwrap();
        let actual = compute_hessian(&mut oracle, &x, Rows::All, &[0, 2]).unwrap();
        (0..2).for_each(|j| assert_close(actual.col_as_slice(j), expected.col_as_slice(j), 1e-6));
    }
}
