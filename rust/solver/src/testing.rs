//! Analytic objectives and assertions for the unit tests.

use faer::Mat;
use storm_numerics::error::{Error, Result};
use storm_numerics::prox::{Domain, VariableBlock};

use crate::feasible_set::FeasibleSet;
use crate::hessian::{HessianModel, HessianRequest};
use crate::oracle::{Computation, DiagonalHessian, Iterate, Oracle, Rows};
use crate::vector::{add_scaled, dot, sample_uniform};

#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * (1.0 + b.abs());
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} != {expected:?}"
    );
}

pub(crate) fn build_positive_definite(size: usize, seed: u64) -> Mat<f64> {
    let columns: Vec<_> =
        (0..size as u64).map(|sample_index| sample_uniform(seed, sample_index, 2 * size)).collect();
    Mat::from_fn(size, size, |i, j| dot(&columns[i], &columns[j]))
}

pub(crate) fn multiply(matrix: &Mat<f64>, vector: &[f64]) -> Vec<f64> {
    (0..matrix.ncols()).map(|j| dot(matrix.col_as_slice(j), vector)).collect()
}

pub(crate) fn build_simplex(size: usize) -> Domain {
    Domain::Simplex { total: 1.0, lower: vec![0.0; size], upper: vec![f64::INFINITY; size] }
}

pub(crate) fn build_set(domain: Domain, len: usize, l1: f64) -> FeasibleSet {
    FeasibleSet::new(vec![VariableBlock { len, domain, l1: vec![l1; len] }])
}

pub(crate) fn build_dense_model(
    oracle: &mut dyn Oracle,
    iterate: &Iterate,
    rows: Rows,
) -> HessianModel {
    let request =
        HessianRequest { iterate, rows, imputation_row_count: 0, value_scale: 1.0, previous: None };
    request.compute_dense(oracle, (0..iterate.x.len()).collect()).unwrap()
}

pub(crate) fn compute_squared_loss(prediction: f64, target: f64) -> [f64; 3] {
    [0.5 * (prediction - target).powi(2), prediction - target, 1.0]
}

/// The mean over rows of a loss of `features · x`, plus `l1 |x|`.
#[derive(Clone)]
pub(crate) struct Regression {
    pub(crate) features: Vec<Vec<f64>>,
    pub(crate) targets: Vec<f64>,
    /// The value and two derivatives, from a prediction and a target.
    pub(crate) loss: fn(f64, f64) -> [f64; 3],
    pub(crate) l1: f64,
    /// Multiplies the cost of a dense Hessian.
    pub(crate) dense_cost_factor: f64,
    /// The number of polls until an interrupt.
    pub(crate) remaining_poll_count: usize,
    /// Each nonsmooth term's magnitude, and the increase of the value per unit of its smoothing.
    pub(crate) nonsmooth_terms: Vec<[f64; 2]>,
    smoothing_error: f64,
    rows_read: u64,
}

impl Regression {
    pub(crate) fn least_squares(row_count: usize, dimension: usize) -> Self {
        let features: Vec<_> =
            (0..row_count as u64).map(|row| sample_uniform(1, row, dimension)).collect();
        let (weights, noise) = (sample_uniform(2, 0, dimension), sample_uniform(3, 0, row_count));
        Self {
            targets: features
                .iter()
                .zip(noise)
                .map(|(row, noise)| dot(row, &weights) + noise)
                .collect(),
            features,
            loss: compute_squared_loss,
            l1: 0.0,
            dense_cost_factor: 1.0,
            remaining_poll_count: usize::MAX,
            nonsmooth_terms: Vec::new(),
            smoothing_error: 0.0,
            rows_read: 0,
        }
    }

    pub(crate) fn logistic(row_count: usize, dimension: usize) -> Self {
        let loss = |prediction: f64, target: f64| {
            let margin = target.signum() * prediction;
            let probability = 1.0 / (1.0 + margin.exp());
            [
                (-margin).exp().ln_1p(),
                -target.signum() * probability,
                probability * (1.0 - probability),
            ]
        };
        Self { loss, ..Self::least_squares(row_count, dimension) }
    }

    /// The mean of `loss(x, target)` over `targets`, for one variable x.
    pub(crate) fn from_scalar_loss(loss: fn(f64, f64) -> [f64; 3], targets: Vec<f64>) -> Self {
        Self {
            features: vec![vec![1.0]; targets.len()],
            targets,
            loss,
            ..Self::least_squares(0, 1)
        }
    }

    /// Calls `visit` with each row, and its loss and derivatives divided by the number of rows.
    fn visit_rows(
        &mut self,
        x: &[f64],
        rows: Rows,
        mut visit: impl FnMut(&[f64], [f64; 3]),
    ) -> Result<()> {
        self.poll()?;
        let (stride, sample_index) = match rows {
            Rows::All => (1, 0),
            Rows::Sample { size, sample_index } => {
                ((self.row_count() / size).max(1), sample_index as usize)
            }
        };
        let indices = (sample_index % stride..self.row_count()).step_by(stride);
        let count = indices.len();
        for row in indices {
            let terms = (self.loss)(dot(&self.features[row], x), self.targets[row]);
            visit(&self.features[row], terms.map(|term| term / count as f64));
        }
        self.rows_read += count as u64;
        Ok(())
    }
}

impl Oracle for Regression {
    fn row_count(&self) -> usize {
        self.features.len()
    }

    fn rows_read(&self) -> u64 {
        self.rows_read
    }

    fn evaluate(&mut self, x: Vec<f64>, rows: Rows) -> Result<Iterate> {
        let mut value = self.smoothing_error + self.l1 * x.iter().map(|x| x.abs()).sum::<f64>();
        let mut gradient = vec![0.0; x.len()];
        self.visit_rows(&x, rows, |row, [loss, derivative, _]| {
            value += loss;
            add_scaled(&mut gradient, derivative, row);
        })?;
        Ok(Iterate { x, value, gradient })
    }

    fn evaluate_pair(
        &mut self,
        [a, b]: [Vec<f64>; 2],
        rows: Rows,
        _: bool,
    ) -> Result<[Iterate; 2]> {
        let first = self.evaluate(a, rows)?;
        let rows_read = self.rows_read;
        let second = self.evaluate(b, rows)?;
        self.rows_read = rows_read;
        Ok([first, second])
    }

    fn evaluate_unsmoothed(&mut self, x: &[f64]) -> Result<f64> {
        Ok(self.evaluate(x.to_vec(), Rows::All)?.value - self.smoothing_error)
    }

    fn set_smoothing(&mut self, parameters: &[f64]) {
        let terms = parameters.iter().zip(&self.nonsmooth_terms);
        self.smoothing_error = terms.map(|(parameter, [_, weight])| parameter * weight).sum();
    }

    fn measure_nonsmooth_terms(&mut self, _: &[f64]) -> Result<Vec<f64>> {
        Ok(self.nonsmooth_terms.iter().map(|&[magnitude, _]| magnitude).collect())
    }

    fn compute_hessian(&mut self, x: &[f64], rows: Rows, variables: &[usize]) -> Result<Mat<f64>> {
        let mut matrix = Mat::zeros(variables.len(), variables.len());
        self.visit_rows(x, rows, |row, [_, _, curvature]| {
            let row = crate::vector::gather(row, variables);
            (0..row.len())
                .for_each(|j| add_scaled(matrix.col_as_slice_mut(j), curvature * row[j], &row));
        })?;
        Ok(matrix)
    }

    fn compute_diagonal(&mut self, x: &[f64], rows: Rows) -> Result<Option<DiagonalHessian>> {
        let mut diagonal = vec![0.0; x.len()];
        self.visit_rows(x, rows, |row, [_, _, curvature]| {
            diagonal.iter_mut().zip(row).for_each(|(sum, value)| *sum += curvature * value * value);
        })?;
        Ok(Some(DiagonalHessian { diagonal, columns: Vec::new() }))
    }

    fn multiply_hessian(
        &mut self,
        iterate: &Iterate,
        rows: Rows,
        direction: &[f64],
        _: f64,
    ) -> Result<Vec<f64>> {
        let mut product = vec![0.0; direction.len()];
        self.visit_rows(&iterate.x, rows, |row, [_, _, curvature]| {
            add_scaled(&mut product, curvature * dot(row, direction), row);
        })?;
        Ok(product)
    }

    fn estimate_cost(&self, computation: Computation, row_count: usize) -> f64 {
        let pass = row_count as f64 * (20.0 + self.features[0].len() as f64);
        match computation {
            Computation::DenseHessian { variable_count } => {
                pass * self.dense_cost_factor * (2.0 + variable_count as f64 / 20.0)
            }
            _ => pass,
        }
    }

    fn poll(&mut self) -> Result<()> {
        self.remaining_poll_count = self.remaining_poll_count.wrapping_sub(1);
        if self.remaining_poll_count == 0 { Err(Error::Interrupted) } else { Ok(()) }
    }
}
