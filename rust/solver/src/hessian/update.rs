//! Obtains an initial Hessian from the oracle.

use std::sync::Arc;

use storm_numerics::error::Result;

use super::{CenteredDiagonal, DenseHessian, HessianModel, InitialHessian};
use crate::feasible_set::FeasibleSet;
use crate::oracle::{DiagonalHessian, Iterate, Oracle, Rows};
use crate::vector::dot;

pub(crate) struct HessianRequest<'a> {
    pub(crate) iterate: &'a Iterate,
    pub(crate) rows: Rows,
    /// A dense Hessian on fewer rows than this imputes the curvature that its sample has missed.
    pub(crate) imputation_row_count: usize,
    /// The magnitude of the objective's changes, which scales variables that have no curvature.
    pub(crate) value_scale: f64,
    pub(crate) previous: Option<&'a HessianModel>,
}

impl HessianRequest<'_> {
    fn count_rows(&self, oracle: &dyn Oracle) -> usize {
        match self.rows {
            Rows::All => oracle.max_sample_size(),
            Rows::Sample { size, .. } => size.min(oracle.max_sample_size()),
        }
    }

    pub(crate) fn compute_dense(
        &self,
        oracle: &mut dyn Oracle,
        variables: Vec<usize>,
    ) -> Result<HessianModel> {
        let matrix = oracle.compute_hessian(&self.iterate.x, self.rows, &variables)?;
        let (gradient, row_count) = (&self.iterate.gradient, self.count_rows(oracle));
        let mut dense = DenseHessian::new(variables, matrix, gradient, self.value_scale);
        if row_count < self.imputation_row_count {
            dense.fill_unsampled(gradient, self.value_scale, row_count);
        }
        Ok(HessianModel::new(InitialHessian::Dense(Arc::new(dense)), row_count, self.previous))
    }

    pub(crate) fn compute_diagonal(
        &self,
        oracle: &mut dyn Oracle,
        set: &FeasibleSet,
        ridge: &[f64],
    ) -> Result<HessianModel> {
        let hessian = oracle.compute_diagonal(&self.iterate.x, self.rows)?;
        Ok(self.build_diagonal_model(hessian, oracle, set, ridge))
    }

    /// `compute_diagonal` on the rows of `sample`, unless they miss a variable that other rows affect.
    pub(crate) fn estimate_diagonal(
        &self,
        sample: Rows,
        oracle: &mut dyn Oracle,
        set: &FeasibleSet,
        ridge: &[f64],
    ) -> Result<HessianModel> {
        let Iterate { x, gradient, .. } = self.iterate;
        let hessian = oracle.compute_diagonal(x, sample)?.filter(|hessian| {
            (0..x.len()).all(|j| {
                hessian.diagonal[j] > (1.0 + 1e-9) * ridge[j] || gradient[j] == ridge[j] * x[j]
            })
        });
        if hessian.is_none() {
            return self.compute_diagonal(oracle, set, ridge);
        }
        Ok(Self { rows: sample, ..*self }.build_diagonal_model(hessian, oracle, set, ridge))
    }

    fn build_diagonal_model(
        &self,
        hessian: Option<DiagonalHessian>,
        oracle: &dyn Oracle,
        set: &FeasibleSet,
        ridge: &[f64],
    ) -> HessianModel {
        let Iterate { x, gradient, .. } = self.iterate;
        let mut diagonal = match hessian {
            Some(hessian) => CenteredDiagonal::new(hessian, set, gradient, self.value_scale),
            None => {
                // A multiple of the identity, whose first step predicts a decrease of the right order.
                let diagonal = vec![dot(gradient, gradient) / self.value_scale; x.len()];
                let hessian = DiagonalHessian { diagonal, columns: Vec::new() };
                CenteredDiagonal::new(hessian, set, gradient, self.value_scale)
            }
        };
        diagonal.inflate_ridge(ridge, oracle.row_count().max(1));
        let initial = InitialHessian::Diagonal(Arc::new(diagonal));
        HessianModel::new(initial, self.count_rows(oracle), self.previous)
    }
}
