//! The subproblem's quadratic form, and its minimisation on a face by preconditioned conjugate
//! gradients. All vectors have one element for each variable of the working set.

use std::sync::Arc;

use storm_numerics::error::Error;

use super::FaceBasis;
use crate::hessian::{
    CenteredDiagonal, DenseFactor, DenseHessian, HessianModel, InitialHessian, LowRankCorrection,
};
use crate::oracle::{Iterate, Oracle, Rows};
use crate::vector::{add_scaled, dot, scatter};

struct Options {
    /// The squared relative residual at which a quasi-Newton system is solved.
    model_tolerance: f64,
    /// The number of secant pairs in a constrained step.
    pair_count: usize,
    /// An exact solve ends once its remainder is this fraction of the predicted decrease.
    remainder_fraction: f64,
    /// The minimum curvature that an exact solve allows for, relative to a centred diagonal.
    centered_floor: f64,
    /// A negative curvature below this, relative to the diagonal, is rounding error.
    max_product_error: f64,
}

const OPTIONS: Options = Options {
    model_tolerance: 1e-4,
    pair_count: 8,
    remainder_fraction: 0.1,
    centered_floor: 1e-15,
    max_product_error: 1e-13,
};

#[derive(Clone, Copy)]
pub(crate) enum Curvature<'a> {
    /// The Hessian model with its secant pairs.
    QuasiNewton,
    /// The dense initial Hessian, which was computed at the iterate.
    Dense(ExactCurvature<'a>),
    /// Hessian-vector products from the oracle, with the initial Hessian as preconditioner.
    Exact(ExactCurvature<'a>),
}

#[derive(Clone, Copy)]
pub(crate) struct ExactCurvature<'a> {
    pub(crate) iterate: &'a Iterate,
    pub(crate) rows: Rows,
    /// A remainder that is small enough whatever the predicted decrease.
    pub(crate) tolerance: f64,
    /// Curvature below this fraction of the Hessian's diagonal is raised to it, so that the
    /// gradient's rounding error predicts no decrease in a null space.
    pub(crate) curvature_floor: f64,
    /// The decrease that may be missed, relative to the predicted one, if rounding raises the floor.
    pub(crate) raised_floor_margin: f64,
    /// A lower bound on the ratio of the true curvature to a dense preconditioner's.
    pub(crate) min_preconditioner_ratio: f64,
    /// A proved lower bound on the Hessian, as a diagonal over all variables. May be empty.
    pub(crate) strong_convexity: &'a [f64],
    /// The change of the objective over which a finite difference is taken.
    pub(crate) difference_scale: f64,
    pub(crate) max_product_count: usize,
}

pub(super) enum Failure {
    /// The model needs a larger shift.
    Indefinite,
    /// Hessian-vector products have this rounding error, relative to the diagonal.
    InexactCurvature(f64),
    Oracle(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Oracle(error)
    }
}

pub(super) struct FaceStep {
    pub(super) direction: Vec<f64>,
    /// The quadratic form times `direction`, without the ridge.
    pub(super) product: Vec<f64>,
    pub(super) remainder: f64,
    /// The decrease according to the recurrence of conjugate gradients, or 0 after a direct solve.
    pub(super) recurrence_decrease: f64,
    pub(super) negative_curvature: Option<Vec<f64>>,
}

enum Preconditioner {
    Dense(Arc<DenseHessian>),
    Diagonal(CenteredDiagonal),
}

pub(super) struct Quadratic<'a> {
    oracle: &'a mut dyn Oracle,
    model: &'a mut HessianModel,
    variables: &'a [usize],
    curvature: Curvature<'a>,
    preconditioner: Preconditioner,
    correction: LowRankCorrection,
    /// Added to the diagonal of an exact Hessian.
    floor: Vec<f64>,
    product_count: usize,
}

impl<'a> Quadratic<'a> {
    pub(super) fn new(
        oracle: &'a mut dyn Oracle,
        model: &'a mut HessianModel,
        variables: &'a [usize],
        curvature: Curvature<'a>,
    ) -> Self {
        let preconditioner = match model.initial() {
            InitialHessian::Dense(dense) => Preconditioner::Dense(dense.clone()),
            InitialHessian::Diagonal(diagonal) => {
                Preconditioner::Diagonal(diagonal.restrict(variables))
            }
        };
        let floor = match (curvature, &preconditioner) {
            (Curvature::Exact(exact), Preconditioner::Dense(dense)) => {
                dense.scaling.iter().map(|scale| exact.curvature_floor * scale).collect()
            }
            (Curvature::Exact(exact), Preconditioner::Diagonal(diagonal)) => {
                let pairs = diagonal.centered.iter().zip(&diagonal.uncentered);
                pairs
                    .map(|(centered, uncentered)| {
                        (OPTIONS.centered_floor * centered.min(*uncentered))
                            .max(exact.curvature_floor * uncentered)
                    })
                    .collect()
            }
            _ => Vec::new(),
        };
        let correction = LowRankCorrection::default();
        let mut quadratic = Self {
            oracle,
            model,
            variables,
            curvature,
            preconditioner,
            correction,
            floor,
            product_count: 0,
        };
        if matches!(curvature, Curvature::QuasiNewton) {
            let multiply = |vector: &[f64]| quadratic.multiply_initial(vector);
            quadratic.correction =
                quadratic.model.pairs().unroll(variables, OPTIONS.pair_count, multiply);
        }
        quadratic
    }

    pub(super) fn diagonal(&self) -> &[f64] {
        match &self.preconditioner {
            Preconditioner::Dense(dense) => &dense.scaling,
            Preconditioner::Diagonal(diagonal) => &diagonal.centered,
        }
    }

    /// Changes a gradient to its value after optimising a diagonal's intercepts.
    pub(super) fn center_gradient(&self, gradient: &mut [f64]) {
        if let (Preconditioner::Diagonal(diagonal), Curvature::QuasiNewton) =
            (&self.preconditioner, self.curvature)
        {
            diagonal.center_gradient(gradient);
        }
    }

    /// The absolute accuracy that the solution needs, if it is to bound the optimality gap.
    pub(super) fn tolerance(&self) -> Option<f64> {
        match self.curvature {
            Curvature::QuasiNewton => None,
            Curvature::Dense(exact) | Curvature::Exact(exact) => Some(exact.tolerance),
        }
    }

    /// Whether the form is too inaccurate to justify an exact minimisation.
    pub(super) fn is_approximate(&self) -> bool {
        self.tolerance().is_none() && matches!(self.preconditioner, Preconditioner::Diagonal(_))
    }

    pub(super) fn is_budget_exhausted(&self) -> bool {
        matches!(self.curvature, Curvature::Exact(exact) if self.product_count >= exact.max_product_count)
    }

    fn multiply_initial(&self, vector: &[f64]) -> Vec<f64> {
        match &self.preconditioner {
            Preconditioner::Dense(dense) => dense.multiply(self.model.shift(), vector),
            Preconditioner::Diagonal(diagonal) => diagonal.multiply(self.model.scale(), vector),
        }
    }

    pub(super) fn multiply(&mut self, vector: &[f64]) -> Result<Vec<f64>, Failure> {
        self.oracle.poll()?;
        let mut product = self.multiply_initial(vector);
        let Curvature::Exact(exact) = self.curvature else {
            self.correction.add_product(&mut product, vector);
            return Ok(product);
        };
        let difference_step = (exact.difference_scale / dot(vector, &product).abs()).sqrt();
        if !difference_step.is_normal() {
            return Ok(product);
        }
        self.product_count += 1;
        let direction = scatter(vec![0.0; exact.iterate.x.len()], self.variables, vector);
        let product =
            self.oracle.multiply_hessian(exact.iterate, exact.rows, &direction, difference_step)?;
        let terms = self.variables.iter().zip(&self.floor).zip(vector);
        Ok(terms.map(|((&j, floor), value)| product[j] + floor * value).collect())
    }

    /// Minimises on a face. `descent` is the negative gradient, `ridge` adds to the diagonal, and
    /// `decrease` is the predicted decrease on earlier faces.
    pub(super) fn solve_on_face(
        &mut self,
        basis: &FaceBasis,
        ridge: &[f64],
        descent: &[f64],
        mut decrease: f64,
    ) -> Result<FaceStep, Failure> {
        let factor = match &self.preconditioner {
            Preconditioner::Dense(dense) => Some(
                self.model
                    .factorize(dense, basis, ridge, self.oracle)?
                    .ok_or(Failure::Indefinite)?,
            ),
            Preconditioner::Diagonal(_) => None,
        };
        let face = Face { basis, ridge, factor: factor.as_deref() };
        let mut residual = basis.reduce(descent);
        let mut search = self.precondition(&face, &residual);
        if self.correction.rank() == 0 && !matches!(self.curvature, Curvature::Exact(_)) {
            return self.finish_direct_solve(&face, search);
        }
        let zeros = || vec![0.0; descent.len()];
        let mut step = FaceStep {
            direction: zeros(),
            product: zeros(),
            remainder: 0.0,
            recurrence_decrease: 0.0,
            negative_curvature: None,
        };
        let mut norm = dot(&residual, &search);
        let (initial_norm, mut preconditioned) = (norm, search.clone());
        for iteration in 0.. {
            step.remainder = self.bound_remainder(&face, &residual, &preconditioned);
            let is_solved = match self.tolerance() {
                Some(tolerance) => {
                    step.remainder <= tolerance.max(OPTIONS.remainder_fraction * decrease)
                }
                None => {
                    norm <= OPTIONS.model_tolerance * initial_norm
                        || iteration > self.correction.rank()
                }
            };
            if is_solved || !norm.is_normal() || self.is_budget_exhausted() {
                break;
            }
            let product = self.multiply(&search)?;
            let mut regularized = product.clone();
            regularized
                .iter_mut()
                .zip(ridge)
                .zip(&search)
                .for_each(|((sum, ridge), value)| *sum += ridge * value);
            let curvature = dot(&search, &regularized);
            if curvature <= 0.0 {
                self.check_negative_curvature(curvature, &search)?;
            }
            let length = norm / curvature.abs();
            if !length.is_normal() {
                break;
            }
            add_scaled(&mut step.direction, length, &search);
            add_scaled(&mut step.product, length, &product);
            step.recurrence_decrease += 0.5 * length * norm;
            if curvature < 0.0 {
                (step.remainder, step.negative_curvature) = (0.0, Some(search));
                break;
            }
            decrease += 0.5 * length * norm;
            add_scaled(&mut residual, -length, &basis.reduce(&regularized));
            preconditioned = self.precondition(&face, &residual);
            let ratio = dot(&residual, &preconditioned) / norm;
            norm *= ratio;
            search
                .iter_mut()
                .zip(&preconditioned)
                .for_each(|(search, value)| *search = value + ratio * *search);
        }
        Ok(step)
    }

    /// Fails if rounding error explains a negative `curvature` along `direction`.
    fn check_negative_curvature(&self, curvature: f64, direction: &[f64]) -> Result<(), Failure> {
        let Curvature::Exact(exact) = self.curvature else { return Ok(()) };
        let diagonal = match &self.preconditioner {
            Preconditioner::Dense(dense) => &dense.scaling,
            Preconditioner::Diagonal(diagonal) => &diagonal.uncentered,
        };
        let error = -curvature
            / direction
                .iter()
                .zip(diagonal)
                .map(|(value, scale)| scale * value * value)
                .sum::<f64>();
        let is_rounding = error.max(exact.curvature_floor) < OPTIONS.max_product_error;
        if is_rounding { Err(Failure::InexactCurvature(error)) } else { Ok(()) }
    }

    /// Gives each element of a random residual its variable's unit.
    pub(super) fn scale_random_residual(&self, random_residual: &mut [f64]) {
        random_residual
            .iter_mut()
            .zip(self.diagonal())
            .for_each(|(value, diagonal)| *value *= diagonal.sqrt());
    }

    /// Completes a step whose direction the preconditioner has solved for exactly.
    fn finish_direct_solve(
        &mut self,
        face: &Face,
        direction: Vec<f64>,
    ) -> Result<FaceStep, Failure> {
        let mut remainder = f64::INFINITY;
        if self.tolerance().is_some() {
            // Only the shift separates the factored matrix from the true one.
            let shift = self.model.shift();
            let terms = direction.iter().zip(self.diagonal());
            let residual: Vec<f64> = terms.map(|(value, scale)| shift * scale * value).collect();
            let residual = face.basis.reduce(&residual);
            remainder = self.bound_remainder(face, &residual, &self.precondition(face, &residual));
        }
        Ok(FaceStep {
            product: self.multiply(&direction)?,
            direction,
            remainder,
            recurrence_decrease: 0.0,
            negative_curvature: None,
        })
    }

    fn precondition(&self, face: &Face, residual: &[f64]) -> Vec<f64> {
        match (&self.preconditioner, face.factor) {
            (Preconditioner::Diagonal(diagonal), _) => {
                diagonal.solve_on_face(self.model.scale(), face.basis, face.ridge, residual)
            }
            (_, factor) => factor.expect("a dense face has a factor").solve(residual),
        }
    }

    /// An upper bound on `residualᵀ H⁻¹ residual / 2`, from a lower bound on the true Hessian H.
    fn bound_remainder(&self, face: &Face, residual: &[f64], preconditioned: &[f64]) -> f64 {
        let (Curvature::Dense(exact) | Curvature::Exact(exact)) = self.curvature else {
            return f64::INFINITY;
        };
        let norm = match (&self.preconditioner, face.factor) {
            (Preconditioner::Dense(dense), Some(factor)) => {
                dot(residual, preconditioned) / exact.min_preconditioner_ratio
                    + dense.bound_shift_error(factor, preconditioned, exact.curvature_floor)
            }
            (Preconditioner::Diagonal(diagonal), _) => {
                let mut centered = residual.to_vec();
                diagonal.center_gradient(&mut centered);
                let mut norm = 0.0;
                for (j, curvature) in diagonal.bound_intercept_curvatures() {
                    norm += std::mem::take(&mut centered[j]).powi(2) / curvature;
                }
                let compute_term = |&j: &usize| {
                    let proved = exact.strong_convexity.get(self.variables[j]).unwrap_or(&0.0);
                    centered[j] * centered[j] / (self.floor[j] + proved + face.ridge[j])
                };
                norm + face.basis.independent.iter().map(compute_term).sum::<f64>()
            }
            _ => f64::INFINITY,
        };
        if norm.is_nan() { f64::INFINITY } else { 0.5 * norm }
    }
}

struct Face<'a> {
    basis: &'a FaceBasis,
    ridge: &'a [f64],
    factor: Option<&'a DenseFactor>,
}
