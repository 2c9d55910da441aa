//! A compiled problem, as emitted by the Python package `storm_fast._compiler`.
//!
//! The soundness of the kernels' unchecked reads depends on [`Program::validate`].

use std::ops::Range;

use storm_numerics::elementwise::Function;
use storm_numerics::error::{Error, Result};

#[derive(Clone, Debug)]
pub enum Operation {
    Constant(Vec<f64>),
    Input { offset: usize },
    InverseGroupFractions { field: usize },
    Load { field: usize },
    RowDot { field: usize },
    Lookup { field: usize },
    OneHot { field: usize },
    Map(Function),
    Gather(Vec<usize>),
    Scatter { indices: Vec<usize>, is_max: bool },
    Concat,
    Matmul { m: usize, k: usize, n: usize },
    BatchReduction(BatchReduction),
    Call { call: CallSite, is_jacobian: bool },
}

/// A call of one of the program's callbacks, with the fields of its batch if it has a dataset.
#[derive(Clone, Debug, PartialEq)]
pub struct CallSite {
    pub callback_index: usize,
    pub dataset: Option<usize>,
    pub fields: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct BatchReduction {
    pub dataset: usize,
    pub outer_field: Option<usize>,
    pub group_keys: Vec<usize>,
    /// Whether the reduction is a maximum instead of a mean.
    pub is_max: bool,
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub operation: Operation,
    pub args: Vec<usize>,
    pub size: usize,
}

/// The dataset and dimensions of a field.
#[derive(Clone, Copy, Debug)]
pub struct FieldShape {
    pub dataset: usize,
    pub width: usize,
    /// The number of categories of an index field; 0 for other fields.
    pub cardinality: usize,
}

/// An instruction, and the state offset at which its result is stored.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub instruction: usize,
    pub offset: usize,
}

#[derive(Clone, Debug)]
pub struct BoundsCheck {
    pub instruction: usize,
    pub lower: f64,
    pub upper: f64,
    /// Pairs of an element index and the state offset of an estimate on which that element depends.
    pub dependencies: Vec<(usize, usize)>,
}

/// A mean of exponentials, stored divided by exp(shift) to avoid overflow.
#[derive(Clone, Copy, Debug)]
pub struct RescaledMean {
    pub mean_offset: usize,
    /// The batch's largest exponent, with the offset of the shift.
    pub batch_max: Output,
}

#[derive(Clone, Debug)]
pub struct Level {
    pub datasets: Vec<usize>,
    pub values: Vec<Output>,
    pub jacobians: Vec<Output>,
    /// The state offsets of the output and the input of each stored Jacobian entry.
    pub jacobian_indices: Vec<(u32, u32)>,
    pub squared_norm_instruction: usize,
    pub checks: Vec<BoundsCheck>,
    pub rescaled_means: Vec<RescaledMean>,
}

/// The interface of an external function. The runtime model holds the function itself.
#[derive(Clone, Copy, Debug)]
pub struct CallbackSignature {
    /// Whether the function accepts per-row weights.
    pub accepts_weights: bool,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    pub fields: Vec<FieldShape>,
    pub levels: Vec<Level>,
    pub gradient: Vec<Output>,
    /// The gradient with constant Jacobians folded in, instead of read from the state.
    pub folded_gradient: Vec<Output>,
    pub state_size: usize,
    pub callbacks: Vec<CallbackSignature>,
}

impl Operation {
    pub fn parse(name: &str, ints: &[i64], floats: &[f64]) -> Result<Self> {
        // A negative integer wraps to a large index, which `Program::validate` rejects.
        let collect_indices = || ints.iter().map(|&i| i as usize).collect::<Vec<_>>();
        Ok(match (name, ints) {
            ("constant", _) => Self::Constant(floats.to_vec()),
            ("input", &[offset]) => Self::Input { offset: offset as usize },
            ("inverse_group_fractions", &[field]) => {
                Self::InverseGroupFractions { field: field as usize }
            }
            ("load", &[field]) => Self::Load { field: field as usize },
            ("row_dot", &[field]) => Self::RowDot { field: field as usize },
            ("lookup", &[field]) => Self::Lookup { field: field as usize },
            ("onehot", &[field]) => Self::OneHot { field: field as usize },
            ("gather", _) => Self::Gather(collect_indices()),
            ("scatter" | "scatter_max", _) => {
                Self::Scatter { indices: collect_indices(), is_max: name == "scatter_max" }
            }
            ("concat", _) => Self::Concat,
            ("matmul", &[m, k, n]) => Self::Matmul { m: m as usize, k: k as usize, n: n as usize },
            ("batch_mean" | "batch_max", &[dataset, outer_field, ..]) => {
                Self::BatchReduction(BatchReduction {
                    dataset: dataset as usize,
                    outer_field: usize::try_from(outer_field).ok(),
                    group_keys: collect_indices().split_off(2),
                    is_max: name == "batch_max",
                })
            }
            ("call" | "call_jacobian", &[callback_index, dataset, ..]) => {
                let (callback_index, dataset) =
                    (callback_index as usize, usize::try_from(dataset).ok());
                let call =
                    CallSite { callback_index, dataset, fields: collect_indices().split_off(2) };
                Self::Call { call, is_jacobian: name == "call_jacobian" }
            }
            _ => Self::Map(
                Function::from_name(name)
                    .ok_or(Error::Invalid(format!("unknown operation {name}")))?,
            ),
        })
    }

    /// The field that the operation reads directly, if any.
    pub fn field(&self) -> Option<usize> {
        match *self {
            Self::Load { field }
            | Self::RowDot { field }
            | Self::Lookup { field }
            | Self::OneHot { field } => Some(field),
            _ => None,
        }
    }
}

impl Program {
    /// The number of variables, which come first in the state.
    pub fn dimension(&self) -> usize {
        self.gradient.iter().map(|output| self.instructions[output.instruction].size).sum()
    }

    pub fn get_state_range(&self, output: Output) -> Range<usize> {
        output.offset..output.offset + self.instructions[output.instruction].size
    }

    /// Yields the state offsets `[entry, output, input]` of each stored Jacobian entry of `level`.
    pub fn iter_jacobian_entries<'a>(
        &'a self,
        level: &'a Level,
    ) -> impl Iterator<Item = [usize; 3]> + 'a {
        let offsets = level.jacobians.iter().flat_map(|&output| self.get_state_range(output));
        offsets
            .zip(&level.jacobian_indices)
            .map(|(offset, &(row, column))| [offset, row as usize, column as usize])
    }
}
