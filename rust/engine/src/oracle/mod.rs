//! The default solver's [`Oracle`] for a compiled model.

mod column_offset;
mod evaluator;
mod hessian;
mod sample;

use std::sync::Arc;

pub use evaluator::{Evaluator, ExternalPass};
use faer::Mat;
pub use hessian::{
    HessianProgram, LagrangianHessian, Predictor, PredictorKind, ProgramSource, RowHessian,
};
use sample::Sample;
use storm_numerics::error::Result;
use storm_solver::vector::dot;
use storm_solver::{Computation, DiagonalHessian, Iterate, Oracle, Rows, finite_differences};

/// The rows on which the magnitude of a nonsmooth term is measured.
const MAGNITUDE_SAMPLE: Rows = Rows::Sample { size: 1000, sample_index: 0 };
/// A quadratic's gradient is affine, so a very long difference gives its exact Hessian product.
const QUADRATIC_STEP_FACTOR: f64 = 1e20;
const SAMPLE_CACHE_SIZE: usize = 2;

/// A term that the compiler has smoothed.
pub struct NonsmoothTerm {
    pub level: usize,
    /// The instruction that gives the typical magnitude of its argument.
    pub magnitude_instruction: usize,
}

pub struct OracleSource {
    /// The objective with its nonsmooth terms smoothed.
    pub evaluator: Evaluator,
    /// The objective as it was written, if that differs.
    pub unsmoothed: Option<Evaluator>,
    pub nonsmooth_terms: Vec<NonsmoothTerm>,
    /// None if the objective has no second derivatives.
    pub hessian: Option<LagrangianHessian>,
    pub is_quadratic: bool,
    pub seed: u64,
}

pub struct ModelOracle {
    source: OracleSource,
    is_smoothed: bool,
    /// The most recently used samples, newest last.
    samples: Vec<(Rows, Arc<Sample>)>,
    /// The point and rows at which the Hessian is linearised.
    linearization: Option<(Vec<f64>, Rows)>,
    /// The evaluation on a sample from which finite differences were last taken.
    difference_center: Option<(Iterate, Rows)>,
}

impl ModelOracle {
    pub fn new(source: OracleSource) -> Self {
        Self {
            source,
            is_smoothed: false,
            samples: Vec::new(),
            linearization: None,
            difference_center: None,
        }
    }

    /// The largest ratio of a column's mean to its standard deviation.
    pub fn compute_max_mean_to_std(&self) -> f64 {
        column_offset::compute_max_mean_to_std(&self.source.evaluator.model)
    }

    fn get_sample(&mut self, rows: Rows) -> Arc<Sample> {
        let cached = self.samples.extract_if(.., |(key, _)| *key == rows).next();
        let sample = cached.map_or_else(
            || Arc::new(Sample::new(&self.source.evaluator.model, rows, self.source.seed)),
            |(_, sample)| sample,
        );
        if self.samples.len() == SAMPLE_CACHE_SIZE {
            self.samples.remove(0);
        }
        self.samples.push((rows, sample.clone()));
        sample
    }

    /// The evaluator of values and gradients. Until smoothing starts, the original objective is
    /// cheaper, unless it would repeat the work on inner levels that the Hessian shares.
    fn select_evaluator(&mut self) -> &mut Evaluator {
        let OracleSource { evaluator, unsmoothed, .. } = &mut self.source;
        match unsmoothed {
            Some(original) if !self.is_smoothed && original.model.level_count() == 1 => original,
            _ => evaluator,
        }
    }

    fn is_external(&self, rows: Rows) -> bool {
        rows == Rows::All && self.max_sample_size() < self.row_count()
    }

    /// Calls `action` with the Hessian linearised at `x`, unless there are no second derivatives.
    fn with_hessian<T>(
        &mut self,
        x: &[f64],
        rows: Rows,
        action: impl FnOnce(&mut LagrangianHessian, &mut Evaluator, &Sample) -> Result<T>,
    ) -> Result<Option<T>> {
        let sample = self.get_sample(rows);
        let OracleSource { evaluator, hessian: Some(hessian), .. } = &mut self.source else {
            return Ok(None);
        };
        if self.linearization.as_ref().is_none_or(|(point, key)| *key != rows || point != x) {
            self.linearization = None;
            hessian.linearize(evaluator, x, &sample)?;
            self.linearization = Some((x.to_vec(), rows));
        }
        action(hessian, evaluator, &sample).map(Some)
    }
}

impl Oracle for ModelOracle {
    fn row_count(&self) -> usize {
        let external = self.source.evaluator.external.as_ref();
        external.map_or_else(|| self.max_sample_size(), |external| external.row_count())
    }

    fn max_sample_size(&self) -> usize {
        self.source.evaluator.model.tables.iter().map(|table| table.row_count()).max().unwrap_or(0)
    }

    fn compute_effective_row_fraction(&self) -> f64 {
        let weights = self.source.evaluator.model.tables.iter().filter_map(|table| table.weights());
        let fractions =
            weights.map(|weights| (weights.len() as f64 * dot(weights, weights)).recip());
        fractions.fold(1.0, f64::min)
    }

    fn rows_read(&self) -> u64 {
        self.source.evaluator.rows_read
            + self.source.unsmoothed.as_ref().map_or(0, |evaluator| evaluator.rows_read)
    }

    fn evaluate(&mut self, x: Vec<f64>, rows: Rows) -> Result<Iterate> {
        if rows == Rows::All {
            return self.select_evaluator().evaluate_exactly(x);
        }
        let sample = self.get_sample(rows);
        self.select_evaluator().evaluate(x, &sample)
    }

    fn evaluate_pair(
        &mut self,
        points: [Vec<f64>; 2],
        rows: Rows,
        needs_second_gradient: bool,
    ) -> Result<[Iterate; 2]> {
        if rows == Rows::All && self.source.evaluator.external.is_some() {
            let [first, second] = points;
            return Ok([self.evaluate(first, rows)?, self.evaluate(second, rows)?]);
        }
        let sample = self.get_sample(rows);
        self.select_evaluator().evaluate_pair(points, &sample, needs_second_gradient)
    }

    fn evaluate_unsmoothed(&mut self, x: &[f64]) -> Result<f64> {
        let OracleSource { evaluator, unsmoothed, .. } = &mut self.source;
        Ok(unsmoothed.as_mut().unwrap_or(evaluator).evaluate_exactly(x.to_vec())?.value)
    }

    fn set_smoothing(&mut self, parameters: &[f64]) {
        (self.linearization, self.difference_center) = (None, None);
        self.is_smoothed = parameters.iter().any(|&parameter| parameter != 0.0);
        self.source.evaluator.set_smoothing(parameters);
    }

    fn measure_nonsmooth_terms(&mut self, x: &[f64]) -> Result<Vec<f64>> {
        if self.source.nonsmooth_terms.is_empty() {
            return Ok(Vec::new());
        }
        let sample = self.get_sample(MAGNITUDE_SAMPLE);
        let OracleSource { evaluator, nonsmooth_terms, .. } = &mut self.source;
        evaluator.update_state(x, &sample, false)?;
        nonsmooth_terms
            .iter()
            .map(|term| evaluator.evaluate_instruction(term.level, term.magnitude_instruction))
            .collect()
    }

    fn compute_hessian(&mut self, x: &[f64], rows: Rows, variables: &[usize]) -> Result<Mat<f64>> {
        let matrix = self.with_hessian(x, rows, |hessian, evaluator, sample| {
            hessian.compute_dense(evaluator, sample, variables)
        })?;
        let rows = if self.is_external(rows) {
            Rows::Sample { size: usize::MAX, sample_index: 0 }
        } else {
            rows
        };
        matrix.map_or_else(|| finite_differences::compute_hessian(self, x, rows, variables), Ok)
    }

    fn compute_diagonal(&mut self, x: &[f64], rows: Rows) -> Result<Option<DiagonalHessian>> {
        self.with_hessian(x, rows, LagrangianHessian::compute_diagonal)
    }

    fn multiply_hessian(
        &mut self,
        iterate: &Iterate,
        rows: Rows,
        direction: &[f64],
        mut difference_step: f64,
    ) -> Result<Vec<f64>> {
        if self.source.is_quadratic && rows == Rows::All {
            difference_step *= QUADRATIC_STEP_FACTOR;
        } else if !self.is_external(rows)
            && let Some(product) =
                self.with_hessian(&iterate.x, rows, |hessian, evaluator, sample| {
                    hessian.multiply(evaluator, sample, direction)
                })?
        {
            return Ok(product);
        }
        if rows == Rows::All {
            return finite_differences::multiply_hessian(
                self,
                iterate,
                rows,
                direction,
                difference_step,
            );
        }
        let center = match self.difference_center.take() {
            Some((center, key)) if key == rows && center.x == iterate.x => center,
            _ => self.evaluate(iterate.x.clone(), rows)?,
        };
        let product =
            finite_differences::multiply_hessian(self, &center, rows, direction, difference_step);
        self.difference_center = Some((center, rows));
        product
    }

    fn estimate_cost(&self, computation: Computation, row_count: usize) -> f64 {
        let OracleSource { evaluator, hessian, is_quadratic, .. } = &self.source;
        let gradient_cost = evaluator.estimate_cost(row_count);
        match (computation, hessian) {
            (Computation::Gradient, _) => gradient_cost,
            (Computation::HessianProduct, _)
                if row_count >= self.row_count()
                    && (*is_quadratic || self.is_external(Rows::All)) =>
            {
                gradient_cost
            }
            (Computation::HessianProduct, None) => gradient_cost,
            (Computation::DiagonalHessian, None) => f64::INFINITY,
            (Computation::DenseHessian { variable_count }, None) => {
                (variable_count + 1) as f64 * gradient_cost
            }
            (_, Some(hessian)) => hessian.estimate_cost(evaluator, computation, row_count),
        }
    }

    fn poll(&mut self) -> Result<()> {
        self.source.evaluator.estimators.executor.poll_interrupt()
    }

    fn save_state(&mut self) -> Vec<f64> {
        let evaluators = std::iter::once(&self.source.evaluator).chain(&self.source.unsmoothed);
        evaluators
            .flat_map(|evaluator| {
                evaluator
                    .list_log_scale_offsets()
                    .into_iter()
                    .map(|offset| evaluator.state()[offset])
            })
            .collect()
    }

    fn restore_state(&mut self, state: &[f64]) {
        let mut values = state.iter();
        for evaluator in
            std::iter::once(&mut self.source.evaluator).chain(&mut self.source.unsmoothed)
        {
            for (offset, &value) in evaluator.list_log_scale_offsets().into_iter().zip(&mut values)
            {
                evaluator.estimators.executor.current[offset] = value;
            }
        }
    }
}
