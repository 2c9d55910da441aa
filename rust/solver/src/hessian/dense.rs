//! A dense Hessian on a working set, and its factorisation on a face.

use faer::Mat;
use storm_numerics::error::Result;

use super::compute_scaling;
use crate::cholesky::Cholesky;
use crate::oracle::Oracle;
use crate::snapshot::persist_fields;
use crate::subproblem::FaceBasis;
use crate::vector::{add_scaled, allocate_square_matrix, dot, gather, scatter};

/// All vectors have one element for each of `variables`.
pub(crate) struct DenseHessian {
    pub(crate) variables: Vec<usize>,
    /// The positive diagonal that regularisation multiplies.
    pub(crate) scaling: Vec<f64>,
    /// False if the oracle's matrix had elements that are not finite.
    pub(crate) is_finite: bool,
    /// Whether some curvature is imputed, which verification must not use.
    pub(crate) is_imputed: bool,
    matrix: Mat<f64>,
}

persist_fields!(DenseHessian { variables, scaling, is_finite, is_imputed, matrix });

impl DenseHessian {
    pub(crate) fn new(
        variables: Vec<usize>,
        mut matrix: Mat<f64>,
        gradient: &[f64],
        value_scale: f64,
    ) -> Self {
        let mut is_finite = true;
        for j in 0..variables.len() {
            for element in matrix.col_as_slice_mut(j).iter_mut().filter(|value| !value.is_finite())
            {
                (*element, is_finite) = (0.0, false);
            }
        }
        let diagonal: Vec<f64> = (0..variables.len()).map(|j| matrix[(j, j)]).collect();
        let scaling = compute_scaling(&diagonal, &gather(gradient, &variables), value_scale);
        Self { variables, scaling, is_finite, is_imputed: false, matrix }
    }

    /// Imputes a curvature for the variables that a sample of `row_count` rows has missed. Each
    /// affects only a few in `row_count` of all rows, so it typically achieves a small decrease.
    pub(crate) fn fill_unsampled(&mut self, gradient: &[f64], value_scale: f64, row_count: usize) {
        for (position, &j) in self.variables.iter().enumerate() {
            if self.scaling[position] > self.matrix[(position, position)].abs() {
                let curvature = gradient[j] * gradient[j] * row_count as f64 / value_scale;
                self.is_imputed |= curvature > 0.0;
                self.matrix[(position, position)] += curvature;
                self.scaling[position] = self.scaling[position].max(curvature);
            }
        }
    }

    /// `(H + shift * scaling) * vector`.
    pub(crate) fn multiply(&self, shift: f64, vector: &[f64]) -> Vec<f64> {
        let mut product: Vec<f64> =
            vector.iter().zip(&self.scaling).map(|(value, scale)| shift * scale * value).collect();
        for (j, &value) in vector.iter().enumerate().filter(|(_, value)| **value != 0.0) {
            add_scaled(&mut product, value, self.matrix.col_as_slice(j));
        }
        product
    }

    /// Returns None if the shifted matrix is not positive definite on the face.
    pub(crate) fn factorize(
        &self,
        key: FactorKey,
        oracle: &mut dyn Oracle,
    ) -> Result<Option<DenseFactor>> {
        let FactorKey { basis, shift, ridge } = &key;
        let size = basis.independent.len();
        let get_column = |j: usize| {
            let mut column = self.matrix.col_as_slice(j).to_vec();
            column[j] += shift * self.scaling[j] + ridge[j];
            column
        };
        let mut reduced = allocate_square_matrix(size, || oracle.poll())?;
        for (position, &j) in basis.independent.iter().enumerate() {
            oracle.poll()?;
            let mut column = get_column(j);
            if let Some((dependent, _)) =
                basis.dependent.iter().find(|(_, range)| range.contains(&position))
            {
                add_scaled(&mut column, -1.0, &get_column(*dependent));
            }
            let destination = reduced.col_as_slice_mut(position);
            (position..size).for_each(|row| destination[row] = column[basis.independent[row]]);
            for (dependent, positions) in &basis.dependent {
                destination[positions.clone()]
                    .iter_mut()
                    .for_each(|value| *value -= column[*dependent]);
            }
        }
        let cholesky = Cholesky::new(reduced, || oracle.poll())?;
        Ok(cholesky.map(|cholesky| DenseFactor { key, cholesky }))
    }

    /// The part of `residualᵀ (H + floor * scaling)⁻¹ residual` that the factor's shift omits, from
    /// `solution = factor.solve(residual)`. It is negligible if no eigenvalue is near the shift.
    pub(crate) fn bound_shift_error(
        &self,
        factor: &DenseFactor,
        solution: &[f64],
        floor: f64,
    ) -> f64 {
        let FactorKey { basis, shift, .. } = &factor.key;
        let apply_shift = |vector: &[f64]| -> Vec<f64> {
            vector.iter().zip(&self.scaling).map(|(value, scale)| shift * scale * value).collect()
        };
        let filtered = factor.solve(&basis.reduce(&apply_shift(solution)));
        dot(&filtered, &apply_shift(&filtered)) * shift / floor
    }
}

/// Everything that a factor depends on, besides the Hessian.
#[derive(PartialEq)]
pub(crate) struct FactorKey {
    pub(crate) basis: FaceBasis,
    pub(crate) shift: f64,
    /// Added to the diagonal.
    pub(crate) ridge: Vec<f64>,
}

pub(crate) struct DenseFactor {
    pub(crate) key: FactorKey,
    cholesky: Cholesky,
}

impl DenseFactor {
    /// The direction within the face for a reduced `residual`.
    pub(crate) fn solve(&self, residual: &[f64]) -> Vec<f64> {
        let basis = &self.key.basis;
        let mut reduced = gather(residual, &basis.independent);
        self.cholesky.solve_in_place(&mut reduced);
        let mut direction = scatter(vec![0.0; residual.len()], &basis.independent, &reduced);
        basis.fill_dependent(&mut direction);
        direction
    }
}

#[cfg(test)]
mod tests {
    use faer::mat;
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::{Regression, assert_close, build_set, build_simplex};

    fn build_hessian(matrix: Mat<f64>) -> DenseHessian {
        DenseHessian::new(vec![0, 1], matrix, &[0.0; 2], 1.0)
    }

    fn factorize_on_domain(
        hessian: &DenseHessian,
        domain: Domain,
        shift: f64,
    ) -> Option<DenseFactor> {
        let basis = FaceBasis::new(&build_set(domain, 2, 0.0), &hessian.scaling);
        let key = FactorKey { basis, shift, ridge: vec![0.0; 2] };
        hessian.factorize(key, &mut Regression::least_squares(1, 2)).unwrap()
    }

    #[test]
    fn indefinite_matrix_requires_shift() {
        let hessian = build_hessian(mat![[1.0, 2.0], [2.0, 1.0]]);
        assert!(factorize_on_domain(&hessian, Domain::Free, 0.5).is_none());
        let factor = factorize_on_domain(&hessian, Domain::Free, 2.0).unwrap();
        assert_close(&hessian.multiply(2.0, &[1.0, -2.0]), &[-1.0, -4.0], 1e-14);
        assert_close(&factor.solve(&[-1.0, -4.0]), &[1.0, -2.0], 1e-14);
    }

    #[test]
    fn factor_on_simplex_preserves_sum() {
        // The curvature along (1, -1) is 2 + 5 - 2 = 5, and the residual along it is 10.
        let hessian = build_hessian(mat![[2.0, 1.0], [1.0, 5.0]]);
        let factor = factorize_on_domain(&hessian, build_simplex(2), 0.0).unwrap();
        assert_close(&factor.solve(&factor.key.basis.reduce(&[13.0, 3.0])), &[2.0, -2.0], 1e-14);
    }

    #[test]
    fn non_finite_elements_are_replaced_by_zero() {
        let hessian = build_hessian(mat![[2.0, f64::NAN], [f64::NAN, f64::INFINITY]]);
        assert!(!hessian.is_finite);
        assert_eq!(hessian.multiply(0.0, &[1.0, 1.0]), [2.0, 0.0]);
    }
}
