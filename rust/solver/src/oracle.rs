//! The interface between the solver and an objective.

use faer::Mat;
use storm_numerics::error::Result;

use crate::snapshot::persist_fields;
use crate::vector::is_finite;

#[derive(Clone, Default)]
pub struct Iterate {
    pub x: Vec<f64>,
    /// Includes the L1 terms, which `gradient` excludes.
    pub value: f64,
    pub gradient: Vec<f64>,
}

persist_fields!(Iterate { x, value, gradient });

impl Iterate {
    pub fn is_finite(&self) -> bool {
        self.value.is_finite() && is_finite(&self.gradient)
    }
}

/// The rows that an evaluation reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rows {
    All,
    /// A stratified sample of at most `size` rows of each dataset, determined by `sample_index`.
    Sample {
        size: usize,
        sample_index: u64,
    },
}

#[derive(Clone, Copy)]
pub enum Computation {
    Gradient,
    HessianProduct,
    DiagonalHessian,
    DenseHessian { variable_count: usize },
}

/// The diagonal of a Hessian, and the full columns of its intercepts, which centre the others.
#[derive(Default)]
pub struct DiagonalHessian {
    pub diagonal: Vec<f64>,
    pub columns: Vec<(usize, Vec<f64>)>,
}

/// A value of one variable at which a derivative is unbounded, as 0 is for `sqrt(x)`.
#[derive(Clone, Copy)]
pub struct Singularity {
    pub variable: usize,
    pub location: f64,
    /// Whether feasible points lie above `location`.
    pub is_lower_bound: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SmoothingTrigger {
    Start,
    /// The term's argument nears 0, or steps fail. A norm over rows is rarely 0 at the optimum.
    Collapse,
    /// The line search repeatedly backtracks, as with few rows in a Huber function's quadratic part.
    ShortSteps,
}

/// Properties that the compiler has proved of the objective.
#[derive(Clone, Default)]
pub struct Structure {
    pub is_convex: bool,
    pub is_nonnegative: bool,
    /// Whether the Hessian is constant.
    pub is_quadratic: bool,
    /// Whether it has a root whose derivative is taken as 0 where it is really unbounded.
    pub has_singular_root: bool,
    /// For each variable, the coefficient of `x² / 2` in an L2 term of the objective.
    pub ridge: Vec<f64>,
    /// One for each nonsmooth term. All terms are smoothed from the first trigger on.
    pub smoothing_triggers: Vec<SmoothingTrigger>,
    pub singularities: Vec<Singularity>,
    /// The variables under each group penalty.
    pub penalized_groups: Vec<Vec<usize>>,
}

/// An objective whose nonsmooth terms can be smoothed. Any method may return an interrupt.
pub trait Oracle {
    /// The number of rows in the largest dataset.
    fn row_count(&self) -> usize;

    /// The largest available sample. It is below `row_count` if the rows are on another device, and
    /// then limits dense and diagonal Hessians too.
    fn max_sample_size(&self) -> usize {
        self.row_count()
    }

    /// Kish's effective sample size over the row count. It is 1 for equal weights.
    fn compute_effective_row_fraction(&self) -> f64 {
        1.0
    }

    /// The number of rows read so far.
    fn rows_read(&self) -> u64;

    fn evaluate(&mut self, x: Vec<f64>, rows: Rows) -> Result<Iterate>;

    /// Evaluates two points with one read of each row. The second gradient is valid only with
    /// `needs_second_gradient`.
    fn evaluate_pair(
        &mut self,
        points: [Vec<f64>; 2],
        rows: Rows,
        needs_second_gradient: bool,
    ) -> Result<[Iterate; 2]>;

    /// The objective on all rows, with no smoothing.
    fn evaluate_unsmoothed(&mut self, x: &[f64]) -> Result<f64>;

    /// Sets the smoothing parameter of each nonsmooth term.
    fn set_smoothing(&mut self, parameters: &[f64]);

    /// The typical magnitude of each nonsmooth term's argument.
    fn measure_nonsmooth_terms(&mut self, x: &[f64]) -> Result<Vec<f64>>;

    /// The Hessian restricted to `variables`.
    fn compute_hessian(&mut self, x: &[f64], rows: Rows, variables: &[usize]) -> Result<Mat<f64>>;

    /// Returns None if the objective has no second derivatives.
    fn compute_diagonal(&mut self, x: &[f64], rows: Rows) -> Result<Option<DiagonalHessian>>;

    /// The Hessian at `iterate` times `direction`. A finite difference would displace the point by
    /// `difference_step * direction`.
    fn multiply_hessian(
        &mut self,
        iterate: &Iterate,
        rows: Rows,
        direction: &[f64],
        difference_step: f64,
    ) -> Result<Vec<f64>>;

    /// Approximate nanoseconds. They are counted and not timed, so that runs are reproducible.
    fn estimate_cost(&self, computation: Computation, row_count: usize) -> f64;

    /// Returns an error if the run must stop.
    fn poll(&mut self) -> Result<()>;

    /// State that one evaluation passes to the next, and that affects only rounding.
    fn save_state(&mut self) -> Vec<f64> {
        Vec::new()
    }

    fn restore_state(&mut self, _state: &[f64]) {}
}
