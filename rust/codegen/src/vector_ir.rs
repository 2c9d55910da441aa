//! The vector IR: a linear list of SSA instructions. Arithmetic on a [`TracedValue`] appends to it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{Add, Div, Mul, Neg, Sub};

use storm_ir::plan::{Address, Op, SPACE_COUNT, Space};
use storm_numerics::elementwise::{Real, ScalarFunction};
use storm_numerics::simd::MAX_LANES;

/// An SSA value. No value stays in a register across a call or a loop boundary.
pub(crate) type ValueId = u32;

/// The number of recent results that common subexpression elimination searches.
const CSE_WINDOW_SIZE: usize = 24;

/// The number of row pointer registers. One additional register is reserved for prefetching.
pub(crate) const POINTER_COUNT: u8 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BaseRegister {
    Space(Space),
    Pointer(u8),
    Constants,
    Stack,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MemoryOperand {
    pub base: BaseRegister,
    pub byte_offset: usize,
    /// Whether the elements are `f32` instead of `f64`.
    pub is_f32: bool,
}

impl MemoryOperand {
    pub(crate) fn new(base: BaseRegister, element_offset: usize) -> Self {
        Self { base, byte_offset: 8 * element_offset, is_f32: false }
    }

    pub(crate) fn add_elements(self, element_count: usize) -> Self {
        Self {
            byte_offset: self.byte_offset + element_count * if self.is_f32 { 4 } else { 8 },
            ..self
        }
    }
}

impl From<Address> for MemoryOperand {
    fn from(address: Address) -> Self {
        Self::new(BaseRegister::Space(address.space), address.offset)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum BinaryOp {
    /// `Max` and `Min` return the second argument if the comparison is false or unordered.
    Max,
    Min,
    Add,
    Sub,
    Mul,
    Div,
    And,
    Xor,
    AddBits,
    /// The even, or the odd, lanes of both arguments, interleaved.
    UnpackLanes {
        is_odd: bool,
    },
    /// Swaps lane `i` with lane `i ^ (1 << stage)`. Both arguments must be the same vector.
    Exchange {
        stage: u32,
    },
    /// The even, or the odd, pairs of lanes of the first argument and then of the second.
    UnpackPairs {
        is_odd: bool,
    },
}

/// The discriminants are the `vcmppd` immediates.
#[derive(Clone, Copy)]
pub(crate) enum Predicate {
    Equal = 0x00,
    Less = 0x11,
    NotLessOrEqual = 0x16,
}

#[derive(Clone, Copy)]
pub(crate) enum Opcode {
    Constant(MemoryOperand),
    /// Broadcasts one element if `lane_count` is 1. Otherwise zeroes the lanes from `lane_count`
    /// on.
    Load {
        source: MemoryOperand,
        lane_count: usize,
    },
    Store {
        destination: MemoryOperand,
        lane_count: usize,
    },
    Binary(BinaryOp),
    MulAdd,
    Sqrt,
    Shift {
        is_left: bool,
        bit_count: u32,
    },
    /// `if predicate(args[0], args[1]) { args[2] } else { args[3] }` in each lane.
    Select(Predicate),
    /// Applies `function` to every lane of `args[2]` if `predicate(args[0], args[1])` is true in any
    /// lane. Otherwise the result is unspecified.
    MapLanes {
        predicate: Predicate,
        function: ScalarFunction,
    },
    /// Returns `exit_code` if `predicate` is true in any of the first `lane_count` lanes.
    ExitIf {
        predicate: Predicate,
        lane_count: usize,
        exit_code: usize,
    },
    /// Calls the interpreter on `ops`. Returns `exit_code` if one of their checks fails.
    Call {
        ops: *const Op,
        op_count: usize,
        exit_code: Option<usize>,
    },
    /// Loads the row index pointer of the batch of `stream`.
    SelectBatch {
        stream: usize,
    },
    /// Sets `pointer` to a row of the field whose address is stored at `base_address`. The row is
    /// the one at `position` in the current index list, or the current consecutive row if `None`.
    SetPointer {
        pointer: u8,
        base_address: MemoryOperand,
        stride: usize,
        position: Option<usize>,
    },
    /// Copies one element without conversion.
    Copy {
        source: MemoryOperand,
        destination: MemoryOperand,
    },
    Prefetch(MemoryOperand),
    /// Begins a loop with this trip count, or with the function's `trip_count` argument if `None`.
    LoopBegin(Option<usize>),
    /// Ends the loop, and advances the row cursor by `increment`.
    LoopEnd {
        increment: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    pub opcode: Opcode,
    pub result: Option<ValueId>,
    args: [ValueId; 4],
    arity: u8,
}

impl Instruction {
    pub(crate) fn new_effect(opcode: Opcode, operands: &[ValueId]) -> Self {
        let mut args = [0; 4];
        args[..operands.len()].copy_from_slice(operands);
        Self { opcode, result: None, args, arity: operands.len() as u8 }
    }

    pub(crate) fn args(&self) -> &[ValueId] {
        &self.args[..self.arity.into()]
    }
}

/// Static information about the lanes of a value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LaneContents {
    Any,
    AllEqual,
    ZerosFrom(usize),
}

#[derive(Default)]
pub(crate) struct VectorFunction {
    pub instructions: Vec<Instruction>,
    pub constants: Vec<[u64; MAX_LANES]>,
    pub values: Vec<LaneContents>,
    splats: HashMap<u64, ValueId>,
    /// The results available for common subexpression elimination.
    recent_results: Vec<(BinaryOp, [ValueId; 2], ValueId)>,
}

impl VectorFunction {
    /// Returns, for each space, the end of the last byte range that an instruction accesses.
    pub(crate) fn compute_space_bytes(&self) -> [usize; SPACE_COUNT] {
        let mut space_bytes = [0; SPACE_COUNT];
        for instruction in &self.instructions {
            let (operand, lane_count) = match instruction.opcode {
                Opcode::Load { source, lane_count } => (source, lane_count),
                Opcode::Store { destination, lane_count } => (destination, lane_count),
                // The source is a row.
                Opcode::Copy { destination, .. } => (destination, 1),
                _ => continue,
            };
            if let BaseRegister::Space(space) = operand.base {
                let end = operand.add_elements(lane_count).byte_offset;
                space_bytes[space as usize] = space_bytes[space as usize].max(end);
            }
        }
        space_bytes
    }
}

pub(crate) struct IrBuilder {
    /// Lanes in a vector: 4 or 8.
    pub width: usize,
    pub function: RefCell<VectorFunction>,
}

impl IrBuilder {
    pub(crate) fn emit_effect(&self, opcode: Opcode, args: &[ValueId]) {
        let mut function = self.function.borrow_mut();
        if matches!(opcode, Opcode::Call { .. } | Opcode::LoopBegin(_) | Opcode::LoopEnd { .. }) {
            function.recent_results.clear();
        }
        function.instructions.push(Instruction::new_effect(opcode, args));
    }

    pub(crate) fn emit_value(&self, opcode: Opcode, args: &[ValueId]) -> TracedValue<'_> {
        let mut function = self.function.borrow_mut();
        let value = function.values.len() as ValueId;
        let is_splat = |&arg: &ValueId| function.values[arg as usize] == LaneContents::AllEqual;
        let contents = match opcode {
            Opcode::Load { lane_count: lane_count @ 2.., .. } => {
                LaneContents::ZerosFrom(lane_count)
            }
            Opcode::Constant(_) => LaneContents::Any,
            _ if args.iter().all(is_splat) => LaneContents::AllEqual,
            _ => LaneContents::Any,
        };
        function.values.push(contents);
        let instruction =
            Instruction { result: Some(value), ..Instruction::new_effect(opcode, args) };
        function.instructions.push(instruction);
        TracedValue { builder: self, id: value }
    }

    pub(crate) fn emit_constant(&self, lanes: [u64; MAX_LANES]) -> TracedValue<'_> {
        self.emit_value(Opcode::Constant(self.intern_constant(lanes)), &[])
    }

    /// Returns the operand of `lanes` in the constant pool, adding it if absent.
    pub(crate) fn intern_constant(&self, lanes: [u64; MAX_LANES]) -> MemoryOperand {
        let constants = &mut self.function.borrow_mut().constants;
        let index = constants.iter().position(|existing| *existing == lanes).unwrap_or_else(|| {
            constants.push(lanes);
            constants.len() - 1
        });
        MemoryOperand::new(BaseRegister::Constants, index * MAX_LANES)
    }

    pub(crate) fn emit_splat(&self, bits: u64) -> TracedValue<'_> {
        let existing = self.function.borrow().splats.get(&bits).copied();
        let value = existing.unwrap_or_else(|| self.emit_constant([bits; MAX_LANES]).id);
        let mut function = self.function.borrow_mut();
        function.splats.insert(bits, value);
        function.values[value as usize] = LaneContents::AllEqual;
        TracedValue { builder: self, id: value }
    }

    pub(crate) fn emit_load(&self, source: MemoryOperand, lane_count: usize) -> TracedValue<'_> {
        self.emit_value(Opcode::Load { source, lane_count }, &[])
    }

    /// One stage of a transposing reduction, which adds adjacent lanes of one or two vectors. After
    /// log2(width) stages, lane `i` holds the sum of input vector `i`.
    pub(crate) fn sum_pairs<'c>(&'c self, pair: &[TracedValue<'c>], stage: u32) -> TracedValue<'c> {
        let [even, odd] = [false, true].map(|is_odd| {
            let unpack = if stage == 0 {
                BinaryOp::UnpackLanes { is_odd }
            } else {
                BinaryOp::UnpackPairs { is_odd }
            };
            pair[0].emit_binary(unpack, pair[pair.len() - 1])
        });
        even + odd
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TracedValue<'c> {
    builder: &'c IrBuilder,
    pub id: ValueId,
}

impl TracedValue<'_> {
    fn emit_binary(self, operation: BinaryOp, other: Self) -> Self {
        let args = [self.id, other.id];
        let is_match = |existing: &&(BinaryOp, [ValueId; 2], ValueId)| {
            (existing.0, existing.1) == (operation, args)
        };
        if let Some(&(.., value)) = self
            .builder
            .function
            .borrow()
            .recent_results
            .iter()
            .rev()
            .take(CSE_WINDOW_SIZE)
            .find(is_match)
        {
            return Self { id: value, ..self };
        }
        let result = self.builder.emit_value(Opcode::Binary(operation), &args);
        self.builder.function.borrow_mut().recent_results.push((operation, args, result.id));
        result
    }

    /// Bitwise AND with `mask`, whose lanes are all ones or all zeros.
    pub(crate) fn apply_mask(self, mask: Self) -> Self {
        self.emit_binary(BinaryOp::And, mask)
    }

    /// The sum of the lanes, in every lane.
    pub(crate) fn reduce_sum(self) -> Self {
        (0..self.builder.width.ilog2())
            .fold(self, |sums, stage| sums + sums.emit_binary(BinaryOp::Exchange { stage }, sums))
    }

    pub(crate) fn contents(self) -> LaneContents {
        self.builder.function.borrow().values[self.id as usize]
    }

    /// Zeroes the lanes from `lane_count` on.
    pub(crate) fn truncate_lanes(self, lane_count: usize) -> Self {
        if lane_count == self.builder.width
            || self.contents() == LaneContents::ZerosFrom(lane_count)
        {
            return self;
        }
        let mask = std::array::from_fn(|lane| if lane < lane_count { u64::MAX } else { 0 });
        self.emit_binary(BinaryOp::And, self.builder.emit_constant(mask))
    }
}

macro_rules! impl_binary_operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for TracedValue<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.emit_binary(BinaryOp::$trait, other)
            }
        }
    )*};
}
impl_binary_operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for TracedValue<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.emit_binary(BinaryOp::Xor, self.splat(-0.0))
    }
}

impl Real for TracedValue<'_> {
    /// The comparison is emitted at each use, so masks need no register allocation.
    type Mask = (Predicate, ValueId, ValueId);

    fn splat(self, value: f64) -> Self {
        self.builder.emit_splat(value.to_bits())
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.builder.emit_value(Opcode::MulAdd, &[self.id, factor.id, addend.id])
    }

    fn sqrt(self) -> Self {
        self.builder.emit_value(Opcode::Sqrt, &[self.id])
    }

    fn abs(self) -> Self {
        self.emit_binary(BinaryOp::And, self.builder.emit_splat(u64::MAX >> 1))
    }

    fn less_than(self, other: Self) -> Self::Mask {
        (Predicate::Less, self.id, other.id)
    }

    fn equals(self, other: Self) -> Self::Mask {
        (Predicate::Equal, self.id, other.id)
    }

    fn select((predicate, a, b): Self::Mask, if_true: Self, if_false: Self) -> Self {
        let is_non_nan_constant = |value: ValueId| {
            let splats = &if_true.builder.function.borrow().splats;
            splats
                .iter()
                .any(|(&bits, &existing)| existing == value && !f64::from_bits(bits).is_nan())
        };
        match predicate {
            Predicate::Equal if a == b && is_non_nan_constant(a) => if_true,
            Predicate::Less if (if_true.id, if_false.id) == (b, a) => {
                if_true.emit_binary(BinaryOp::Max, if_false)
            }
            Predicate::Less if (if_true.id, if_false.id) == (a, b) => {
                if_true.emit_binary(BinaryOp::Min, if_false)
            }
            _ => if_true
                .builder
                .emit_value(Opcode::Select(predicate), &[a, b, if_true.id, if_false.id]),
        }
    }

    fn map_lanes(self, (predicate, a, b): Self::Mask, function: ScalarFunction) -> Self {
        self.builder.emit_value(Opcode::MapLanes { predicate, function }, &[a, b, self.id])
    }

    fn add_bits(self, bits: u64) -> Self {
        self.emit_binary(BinaryOp::AddBits, self.builder.emit_splat(bits))
    }

    fn shift_left(self, bit_count: u32) -> Self {
        self.builder.emit_value(Opcode::Shift { is_left: true, bit_count }, &[self.id])
    }

    fn shift_right(self, bit_count: u32) -> Self {
        self.builder.emit_value(Opcode::Shift { is_left: false, bit_count }, &[self.id])
    }
}
