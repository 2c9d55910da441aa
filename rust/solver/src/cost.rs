//! A deterministic cost model, in approximate nanoseconds.

use crate::feasible_set::FeasibleSet;
use crate::oracle::{Computation, Oracle};

/// A cost that is negligible beside the overhead of a call: 0.1 ms.
pub(crate) const NEGLIGIBLE_COST: f64 = 1e5;
/// A dense Hessian and its factor take 16 bytes for each pair of variables.
const MAX_DENSE_SIZE: usize = 6000;
/// The number of factorisations in a typical constrained step.
const CONSTRAINED_FACTOR_COUNT: f64 = 2.0;

#[derive(Clone, Copy)]
pub(crate) struct CostModel<'a> {
    pub(crate) oracle: &'a dyn Oracle,
    dimension: usize,
    is_unconstrained: bool,
}

impl<'a> CostModel<'a> {
    pub(crate) fn new(oracle: &'a dyn Oracle, set: &FeasibleSet) -> Self {
        Self { oracle, dimension: set.dimension(), is_unconstrained: set.is_unconstrained }
    }

    /// A gradient on all rows.
    pub(crate) fn estimate_pass(&self) -> f64 {
        self.oracle.estimate_cost(Computation::Gradient, self.oracle.row_count())
    }

    /// One step, with a dense Hessian on `dense_size` variables.
    pub(crate) fn estimate_step(&self, row_count: usize, dense_size: usize) -> f64 {
        let per_variable = if self.is_unconstrained { 20.0 } else { 60.0 };
        self.oracle.estimate_cost(Computation::Gradient, row_count)
            + per_variable * self.dimension as f64
            + 0.5 * (dense_size as f64).powi(2)
    }

    /// One iteration of conjugate gradients.
    pub(crate) fn estimate_product(&self, row_count: usize, dense_size: usize) -> f64 {
        self.oracle.estimate_cost(Computation::HessianProduct, row_count)
            + 20.0 * self.dimension as f64
            + 1.5 * (dense_size as f64).powi(2)
    }

    pub(crate) fn estimate_diagonal(&self, row_count: usize) -> f64 {
        self.oracle.estimate_cost(Computation::DiagonalHessian, row_count)
    }

    /// A dense Hessian and its factorisation. Infinite if it would be too large.
    pub(crate) fn estimate_dense(&self, row_count: usize, variable_count: usize) -> f64 {
        if variable_count > MAX_DENSE_SIZE {
            return f64::INFINITY;
        }
        let size = variable_count as f64;
        let factor_count = if self.is_unconstrained { 1.0 } else { CONSTRAINED_FACTOR_COUNT };
        self.oracle.estimate_cost(Computation::DenseHessian { variable_count }, row_count)
            + size * size * (4.0 + factor_count * (2.0 + size / 90.0))
    }
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::{Regression, assert_close, build_set, build_simplex};

    #[test]
    fn constraints_add_one_factorization_to_dense_cost() {
        let oracle = Regression::least_squares(10, 90);
        let [free, constrained] = [Domain::Free, build_simplex(90)].map(|domain| {
            CostModel::new(&oracle, &build_set(domain, 90, 0.0)).estimate_dense(10, 90)
        });
        assert_close(&[constrained - free], &[2.0 * 90.0 * 90.0 + 90.0_f64.powi(3) / 90.0], 1e-12);
    }

    #[test]
    fn dense_cost_is_infinite_above_max_size() {
        let oracle = Regression::least_squares(10, 2);
        let costs = CostModel::new(&oracle, &build_set(Domain::Free, 2, 0.0));
        assert!(costs.estimate_dense(10, MAX_DENSE_SIZE).is_finite());
        assert!(costs.estimate_dense(10, MAX_DENSE_SIZE + 1).is_infinite());
    }
}
