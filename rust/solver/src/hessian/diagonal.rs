//! A centred Jacobi preconditioner: `L D Lᵀ`, where `L` eliminates a few unconstrained intercepts.

use super::compute_scaling;
use crate::feasible_set::FeasibleSet;
use crate::oracle::DiagonalHessian;
use crate::snapshot::persist_fields;
use crate::subproblem::FaceBasis;
use crate::vector::{add_scaled, dot, gather};

/// An intercept with less than this fraction of its curvature left depends on earlier ones.
const MIN_PIVOT_FRACTION: f64 = 1e-9;
/// Below this fraction of the uncentred diagonal, the centred one is mostly rounding error.
const MIN_CENTERED_FRACTION: f64 = 1e-14;
const MIN_INTERCEPT_RATIO: f64 = 1e-3;
const INFLATION_BISECTIONS: usize = 10;
const INFLATION_SAMPLE_SIZE: usize = 4096;

/// One column of `L`, without its unit diagonal element.
struct Pivot {
    variable: usize,
    multipliers: Vec<f64>,
}

persist_fields!(Pivot { variable, multipliers });

pub(crate) struct CenteredDiagonal {
    pub(crate) centered: Vec<f64>,
    pub(crate) uncentered: Vec<f64>,
    pivots: Vec<Pivot>,
}

persist_fields!(CenteredDiagonal { centered, uncentered, pivots });

impl CenteredDiagonal {
    pub(crate) fn new(
        hessian: DiagonalHessian,
        set: &FeasibleSet,
        gradient: &[f64],
        value_scale: f64,
    ) -> Self {
        let uncentered = compute_scaling(&hessian.diagonal, gradient, value_scale);
        let (mut centered, mut pivots) = (uncentered.clone(), Vec::<Pivot>::new());
        for (variable, mut column) in hessian.columns {
            for pivot in &pivots {
                let factor = pivot.multipliers[variable] * centered[pivot.variable];
                add_scaled(&mut column, -factor, &pivot.multipliers);
                column[pivot.variable] = 0.0;
            }
            let curvature = std::mem::take(&mut column[variable]);
            let is_usable = curvature > MIN_PIVOT_FRACTION * uncentered[variable];
            if !(is_usable
                && set.is_variable_unconstrained(variable)
                && dot(&column, &column).is_finite())
            {
                centered[variable] = uncentered[variable];
                continue;
            }
            for (diagonal, element) in centered.iter_mut().zip(&mut column) {
                *diagonal -= *element * *element / curvature;
                *element /= curvature;
            }
            centered[variable] = curvature;
            pivots.push(Pivot { variable, multipliers: column });
        }
        for (centered, uncentered) in centered.iter_mut().zip(&uncentered) {
            *centered = centered.abs().max(MIN_CENTERED_FRACTION * uncentered);
        }
        Self { centered, uncentered, pivots }
    }

    /// With more variables than rows, most directions have only the ridge's curvature, and Jacobi
    /// scaling would spread their eigenvalues. Raising the diagonal to κ times the ridge keeps them
    /// equal, where κ solves `Σ a / (a + κ ridge) = row_count (1 - 1/κ)` for the data's diagonal a.
    pub(crate) fn inflate_ridge(&mut self, ridge: &[f64], row_count: usize) {
        let stride = (ridge.len() / INFLATION_SAMPLE_SIZE) | 1;
        let count_degrees_of_freedom = |factor: f64| {
            let pairs =
                self.centered.iter().zip(ridge).step_by(stride).filter(|(_, ridge)| **ridge > 0.0);
            let fractions = pairs.map(|(diagonal, ridge)| {
                let data = (diagonal - ridge).max(0.0);
                data / (data + factor * ridge)
            });
            stride as f64 * fractions.sum::<f64>()
        };
        let (mut low, mut high) = (1.0_f64, 1e30_f64);
        for _ in 0..INFLATION_BISECTIONS {
            let middle = (low * high).sqrt();
            let is_too_low =
                count_degrees_of_freedom(middle) > row_count as f64 * (1.0 - middle.recip());
            *if is_too_low { &mut low } else { &mut high } = middle;
        }
        self.centered
            .iter_mut()
            .zip(ridge)
            .for_each(|(diagonal, ridge)| *diagonal = diagonal.max(low * ridge));
    }

    pub(crate) fn has_intercepts(&self) -> bool {
        !self.pivots.is_empty()
    }

    /// Each intercept, with a lower bound on its curvature at a later iterate.
    pub(crate) fn bound_intercept_curvatures(&self) -> impl Iterator<Item = (usize, f64)> {
        let variables = self.pivots.iter().map(|pivot| pivot.variable);
        variables.map(|j| (j, MIN_INTERCEPT_RATIO * self.centered[j]))
    }

    /// `variables` is ascending, and includes every pivot.
    pub(crate) fn restrict(&self, variables: &[usize]) -> Self {
        let restrict_pivot = |pivot: &Pivot| Pivot {
            variable: variables.partition_point(|&j| j < pivot.variable),
            multipliers: gather(&pivot.multipliers, variables),
        };
        Self {
            centered: gather(&self.centered, variables),
            uncentered: gather(&self.uncentered, variables),
            pivots: self.pivots.iter().map(restrict_pivot).collect(),
        }
    }

    pub(crate) fn multiply(&self, scale: f64, vector: &[f64]) -> Vec<f64> {
        let mut product: Vec<f64> = vector
            .iter()
            .zip(&self.centered)
            .map(|(value, diagonal)| scale * diagonal * value)
            .collect();
        for pivot in &self.pivots {
            product[pivot.variable] +=
                scale * self.centered[pivot.variable] * dot(&pivot.multipliers, vector);
        }
        for pivot in self.pivots.iter().rev() {
            let factor = product[pivot.variable];
            add_scaled(&mut product, factor, &pivot.multipliers);
        }
        product
    }

    /// Applies `L⁻¹`, which gives the gradient with respect to centred columns.
    pub(crate) fn center_gradient(&self, gradient: &mut [f64]) {
        for pivot in &self.pivots {
            let factor = gradient[pivot.variable];
            add_scaled(gradient, -factor, &pivot.multipliers);
        }
    }

    /// Applies `L⁻ᵀ`, which moves each intercept to offset the columns' means.
    fn offset_intercepts(&self, direction: &mut [f64]) {
        for pivot in self.pivots.iter().rev() {
            direction[pivot.variable] -= dot(&pivot.multipliers, direction);
        }
    }

    /// Solves with all variables free.
    pub(crate) fn solve_in_place(&self, scale: f64, vector: &mut [f64]) {
        self.center_gradient(vector);
        vector
            .iter_mut()
            .zip(&self.centered)
            .for_each(|(value, diagonal)| *value /= scale * diagonal);
        self.offset_intercepts(vector);
    }

    /// The direction within a face for a reduced `residual`, with `ridge` added to the diagonal.
    pub(crate) fn solve_on_face(
        &self,
        scale: f64,
        basis: &FaceBasis,
        ridge: &[f64],
        residual: &[f64],
    ) -> Vec<f64> {
        let mut centered = residual.to_vec();
        self.center_gradient(&mut centered);
        let get_inverse = |j: usize| (scale * self.centered[j] + ridge[j]).recip();
        let mut direction = vec![0.0; residual.len()];
        basis.independent.iter().for_each(|&j| direction[j] = centered[j] * get_inverse(j));
        for (dependent, positions) in &basis.dependent {
            let block = &basis.independent[positions.clone()];
            let members = || block.iter().chain([dependent]);
            let multiplier = members().map(|&j| centered[j] * get_inverse(j)).sum::<f64>()
                / members().map(|&j| get_inverse(j)).sum::<f64>();
            block.iter().for_each(|&j| direction[j] -= multiplier * get_inverse(j));
        }
        basis.fill_dependent(&mut direction);
        self.offset_intercepts(&mut direction);
        direction
    }
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::{assert_close, build_set};

    /// The Hessian of least squares on two uncorrelated columns with means 100 and -3.
    fn build_uncentered() -> CenteredDiagonal {
        let hessian = DiagonalHessian {
            diagonal: vec![10_004.0, 10.0, 1.0],
            columns: vec![(2, vec![100.0, -3.0, 1.0])],
        };
        CenteredDiagonal::new(hessian, &build_set(Domain::Free, 3, 0.0), &[0.0; 3], 1.0)
    }

    #[test]
    fn elimination_of_intercept_recovers_variances() {
        let model = build_uncentered();
        assert_close(&model.centered, &[4.0, 1.0, 1.0], 1e-12);
        assert_close(&model.multiply(1.0, &[1.0, 0.0, 0.0]), &[10_004.0, -300.0, 100.0], 1e-12);
    }

    #[test]
    fn solve_inverts_multiply() {
        let model = build_uncentered();
        let mut vector = model.multiply(2.0, &[1.0, 2.0, 3.0]);
        model.solve_in_place(2.0, &mut vector);
        assert_close(&vector, &[1.0, 2.0, 3.0], 1e-10);
    }

    #[test]
    fn ridge_is_inflated_only_on_wide_data() {
        let inflate = |row_count| {
            let hessian = DiagonalHessian { diagonal: vec![1.0; 1000], columns: Vec::new() };
            let set = build_set(Domain::Free, 1000, 0.0);
            let mut model = CenteredDiagonal::new(hessian, &set, &[0.0; 1000], 1.0);
            model.inflate_ridge(&[1e-6; 1000], row_count);
            model.centered[0]
        };
        assert!(inflate(100_000) < 1.001);
        assert!((8.0..10.0).contains(&inflate(100)));
    }
}
