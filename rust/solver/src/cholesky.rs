//! A Cholesky factorisation that can be interrupted between blocks of columns.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::prelude::Reborrow;
use faer::{Accum, Mat, Par};
use storm_numerics::error::Result;

use crate::vector::{add_scaled, dot};

const BLOCK_SIZE: usize = 96;

pub(crate) struct Cholesky(Mat<f64>);

impl Cholesky {
    /// Reads the lower triangle. Returns None unless the matrix is positive definite.
    pub(crate) fn new(
        mut matrix: Mat<f64>,
        mut poll: impl FnMut() -> Result<()>,
    ) -> Result<Option<Self>> {
        let size = matrix.nrows();
        let scratch = cholesky_in_place_scratch::<f64>(BLOCK_SIZE, Par::Seq, Default::default());
        let mut scratch = MemBuffer::new(scratch);
        for start in (0..size).step_by(BLOCK_SIZE) {
            poll()?;
            let width = BLOCK_SIZE.min(size - start);
            let (factored_columns, remaining) = matrix.get_mut(start.., ..).split_at_col_mut(start);
            let (factored_columns, mut panel) =
                (factored_columns.rb(), remaining.get_mut(.., ..width));
            let transposed = factored_columns.get(..width, ..).transpose();
            matmul(&mut panel, Accum::Add, factored_columns, transposed, -1.0, Par::Seq);
            let (mut block, below) = panel.split_at_row_mut(width);
            let (stack, parameters) = (MemStack::new(&mut scratch), Default::default());
            if cholesky_in_place(block.as_mut(), Default::default(), Par::Seq, stack, parameters)
                .is_err()
            {
                return Ok(None);
            }
            solve_lower_triangular_in_place(block.rb(), below.transpose_mut(), Par::Seq);
        }
        Ok(Some(Self(matrix)))
    }

    pub(crate) fn solve_in_place(&self, vector: &mut [f64]) {
        for j in 0..vector.len() {
            let (column, (head, tail)) = (self.0.col_as_slice(j), vector.split_at_mut(j + 1));
            head[j] /= column[j];
            add_scaled(tail, -head[j], &column[j + 1..]);
        }
        for j in (0..vector.len()).rev() {
            let column = self.0.col_as_slice(j);
            vector[j] = (vector[j] - dot(&column[j + 1..], &vector[j + 1..])) / column[j];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, build_positive_definite, multiply};
    use crate::vector::sample_uniform;

    #[test]
    fn solves_system_of_several_blocks() {
        let (matrix, expected) = (build_positive_definite(250, 0), sample_uniform(1, 0, 250));
        let mut solution = multiply(&matrix, &expected);
        Cholesky::new(matrix, || Ok(())).unwrap().unwrap().solve_in_place(&mut solution);
        assert_close(&solution, &expected, 1e-9);
    }

    #[test]
    fn rejects_indefinite_matrix() {
        let mut matrix = build_positive_definite(150, 0);
        matrix[(140, 140)] = -1.0;
        assert!(Cholesky::new(matrix, || Ok(())).unwrap().is_none());
    }
}
