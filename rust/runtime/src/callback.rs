//! User-defined functions that a program calls, such as a level written in Python.

use std::cell::Cell;

use storm_numerics::error::Result;

use crate::data::Field;
use crate::model::Model;

pub trait Callback: std::fmt::Debug + Send + Sync {
    /// Adds `weight` times the mean over `batch` to the outputs of each point. It is called only on
    /// the thread that executes the plan. An error ends the run.
    fn accumulate(
        &self,
        weight: f64,
        batch: Option<&CallbackBatch>,
        points: &[CallbackPoint],
    ) -> Result<()>;
}

/// The inputs of one evaluation, and buffers for the requested outputs.
pub struct CallbackPoint<'a> {
    pub inputs: Vec<&'a [Cell<f64>]>,
    pub value: Option<&'a [Cell<f64>]>,
    /// The dense Jacobians with respect to each input, concatenated.
    pub jacobian: Option<&'a [Cell<f64>]>,
}

/// Substitutes `replacement_row` of `replacement_model` for `row`.
#[derive(Clone, Copy)]
pub struct RowSubstitution<'a> {
    pub row: usize,
    pub replacement_model: &'a Model,
    pub replacement_row: usize,
}

pub struct CallbackBatch<'a> {
    pub model: &'a Model,
    /// The indices of the fields that the callback reads.
    pub fields: &'a [usize],
    pub row_indices: &'a [usize],
    /// Row weights that sum to 1, or `None` for uniform weights.
    pub weights: Option<&'a [f64]>,
    pub substitution: Option<RowSubstitution<'a>>,
}

impl CallbackBatch<'_> {
    /// For each row, the field and row index to read after applying `substitution`.
    pub fn iter_sources(&self, field: usize) -> impl Iterator<Item = (&Field, usize)> {
        self.row_indices.iter().map(move |&row| match self.substitution {
            Some(substitution) if substitution.row == row => {
                (&substitution.replacement_model.fields[field], substitution.replacement_row)
            }
            _ => (&self.model.fields[field], row),
        })
    }
}
