//! Plans: subsets of a program, bound to addresses and fused with an estimator's update.
//!
//! A program defines each level at one point. A plan evaluates the level at the current and the
//! previous point from one read of each row, and accumulates directly into the estimate.

mod call;
mod pass;

pub use call::{CallbackOp, OutputRequest};
pub use pass::{
    MAX_BLOCK_SIZE, MEMORY_STREAM_COUNT, MIN_LONG_ROW_WIDTH, MIN_MATRIX_COLUMN_COUNT, Pass,
    ReductionTarget,
};

use storm_numerics::elementwise::Function;

/// The buffers that a plan addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Space {
    /// The state after this step.
    Current,
    /// The state before this step.
    Previous,
    /// A state-sized buffer for auxiliary results.
    Scratch,
    /// The model's constants.
    Constants,
    /// The [`Setting`]s, followed by row-independent intermediate values.
    Temporaries,
    /// The values of one row. A backend that processes a block of rows multiplies these offsets by
    /// its element stride.
    RowValues,
    /// The partial sums of one chunk of a chunked pass.
    PartialSums,
}

pub const SPACE_COUNT: usize = Space::PartialSums as usize + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    pub space: Space,
    pub offset: usize,
}

impl Space {
    #[inline]
    pub fn get_address(self, offset: usize) -> Address {
        Address { space: self, offset }
    }
}

impl std::ops::Add<usize> for Address {
    type Output = Self;

    fn add(self, element_count: usize) -> Self {
        self.space.get_address(self.offset + element_count)
    }
}

/// Scalar parameters that may change between executions of a plan.
#[derive(Clone, Copy)]
pub enum Setting {
    StepSize,
    Beta,
    /// 1 - beta.
    OneMinusBeta,
    Radius,
    /// Written by plans: positive once the radius has scaled a Jacobian down.
    ClipFlag,
}

/// The number of slots reserved for [`Setting`]s at the start of [`Space::Temporaries`].
pub const SETTING_SLOT_COUNT: usize = 8;

impl Setting {
    #[inline]
    pub fn address(self) -> Address {
        Space::Temporaries.get_address(self as usize)
    }
}

/// A constant, optionally multiplied by a scalar in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Factor {
    pub constant: f64,
    pub multiplier: Option<Address>,
}

impl Factor {
    pub const ONE: Self = Self { constant: 1.0, multiplier: None };

    pub fn from_setting(constant: f64, setting: Setting) -> Self {
        Self { constant, multiplier: Some(setting.address()) }
    }
}

/// The update of an estimate from a minibatch function f.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UpdateRule {
    /// `f(current)`.
    Minibatch,
    /// `beta f(current) + (1 - beta) estimate`.
    MovingAverage,
    /// `f(current) + (1 - beta) (estimate - f(previous))`.
    RecursiveMomentum,
    /// `f(current)`, with `f(previous)` stored in the previous state.
    TwoPoint,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: Address,
    pub size: usize,
}

#[derive(Clone, Debug)]
pub enum Op {
    Map {
        function: Function,
        destination: Operand,
        args: [Operand; 2],
    },
    /// `destination = Σ terms`, plus a multiple of a field if the batch is a single row.
    LinearCombination {
        destination: Address,
        size: usize,
        terms: Vec<(Factor, Address)>,
        row: Option<RowTerm>,
    },
    Gather {
        destination: Operand,
        source: Operand,
        indices: Vec<usize>,
    },
    Scatter {
        destination: Operand,
        source: Operand,
        indices: Vec<usize>,
        is_max: bool,
    },
    Matmul {
        destination: Operand,
        args: [Operand; 2],
        shape: [usize; 3],
    },
    /// Makes the plan report failure if an element is out of bounds.
    Check {
        source: Operand,
        lower: f64,
        upper: f64,
    },
    /// The model's proximal map for the current step size, in place in the current state.
    Prox {
        x: Address,
    },
    Pass(Pass),
    Call(CallbackOp),
    // The remaining variants occur only in a pass.
    Load {
        destination: Operand,
        read: FieldRead,
    },
    /// Dot products with a field. Each pair is `(weights, destination)`.
    RowDot {
        pairs: Vec<(Address, Address)>,
        read: FieldRead,
    },
    Lookup {
        destination: Operand,
        table: Address,
        read: FieldRead,
    },
    OneHot {
        destination: Operand,
        read: FieldRead,
    },
    /// A row's contribution to a mean: `Σ terms`, multiplied by the row's weight in the batch.
    WeightedSum {
        destination: Operand,
        terms: Vec<(Factor, Operand)>,
    },
    Accumulate(Accumulation),
}

/// A read of a field. The first read in a pass prefetches subsequent rows.
#[derive(Clone, Copy, Debug)]
pub struct FieldRead {
    pub field: usize,
    pub should_prefetch: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct RowTerm {
    pub factor: Address,
    pub field: usize,
}

/// Adds each row's `source[i]`, optionally multiplied by `outer_field`, to `target` at
/// `offsets[i] + Σ key * stride`.
#[derive(Clone, Debug)]
pub struct Accumulation {
    pub source: Operand,
    pub outer_field: Option<FieldRead>,
    /// Pairs of an index field and its stride in the target.
    pub group_keys: Vec<(FieldRead, usize)>,
    pub offsets: Vec<usize>,
    /// Whether `offsets` are consecutive.
    pub is_contiguous: bool,
    pub target: ReductionTarget,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub ops: Vec<Op>,
    pub temporaries_size: usize,
    pub row_values_size: usize,
}
