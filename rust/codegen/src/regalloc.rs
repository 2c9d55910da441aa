//! Linear register allocation. Eviction prefers values that are already in memory, then the
//! furthest next use.

use storm_numerics::simd::MAX_LANES;

use crate::vector_ir::{
    BaseRegister, BinaryOp, Instruction, MemoryOperand, Opcode, POINTER_COUNT, ValueId,
    VectorFunction,
};
use crate::x86_64::{Assembler, FusedForm, SourceOperand};

const NO_USE: usize = usize::MAX;

#[derive(Clone, Copy)]
struct ValueLocation {
    register: Option<u8>,
    /// The memory operand that holds the value: a stack slot, a constant or a folded load.
    spill_slot: Option<MemoryOperand>,
    next_use: usize,
}

struct Allocator<'a> {
    assembler: &'a mut Assembler,
    values: Vec<ValueLocation>,
    register_values: Vec<Option<ValueId>>,
    /// A bit for each register that the current instruction reads.
    pinned_registers: u32,
    free_slots: Vec<MemoryOperand>,
    spill_slot_count: usize,
}

/// Allocates registers and encodes `function`. Returns the number of stack spill slots.
pub(crate) fn allocate_registers(function: &VectorFunction, assembler: &mut Assembler) -> usize {
    let unused = ValueLocation { register: None, spill_slot: None, next_use: NO_USE };
    let mut values = vec![unused; function.values.len()];
    let mut has_multiple_uses = vec![false; values.len()];
    // The backward pass eliminates dead code and records the next use of each argument.
    let mut live = Vec::with_capacity(function.instructions.len());
    let mut next_effect = NO_USE;
    for (index, instruction) in function.instructions.iter().enumerate().rev() {
        let Some(result) = instruction.result.map(|result| result as usize) else {
            if !matches!(
                instruction.opcode,
                Opcode::Prefetch(_) | Opcode::SetPointer { pointer: POINTER_COUNT, .. }
            ) {
                next_effect = index;
            }
            live.push((
                instruction,
                record_uses(instruction, index, &mut values, &mut has_multiple_uses),
            ));
            continue;
        };
        let value = &mut values[result];
        let can_fold_load = !has_multiple_uses[result] && value.next_use <= next_effect;
        match instruction.opcode {
            _ if value.next_use == NO_USE => {}
            Opcode::Constant(operand) => value.spill_slot = Some(operand),
            Opcode::Load { source, lane_count }
                if lane_count == assembler.width && !source.is_f32 && can_fold_load =>
            {
                value.spill_slot = Some(source);
            }
            _ => live.push((
                instruction,
                record_uses(instruction, index, &mut values, &mut has_multiple_uses),
            )),
        }
    }
    let register_values = vec![None; assembler.register_count()];
    let mut allocator = Allocator {
        assembler,
        values,
        register_values,
        pinned_registers: 0,
        free_slots: Vec::new(),
        spill_slot_count: 0,
    };
    for (instruction, next_uses) in live.into_iter().rev() {
        allocator.allocate_instruction(instruction, next_uses);
    }
    allocator.spill_slot_count
}

fn record_uses(
    instruction: &Instruction,
    index: usize,
    values: &mut [ValueLocation],
    has_multiple_uses: &mut [bool],
) -> [usize; 4] {
    let mut next_uses = [NO_USE; 4];
    for (next_use, &arg) in next_uses.iter_mut().zip(instruction.args()) {
        *next_use = values[arg as usize].next_use;
    }
    for &arg in instruction.args() {
        has_multiple_uses[arg as usize] |=
            std::mem::replace(&mut values[arg as usize].next_use, index) != NO_USE;
    }
    next_uses
}

impl Allocator<'_> {
    fn allocate_instruction(&mut self, instruction: &Instruction, next_uses: [usize; 4]) {
        let args = instruction.args();
        self.pinned_registers = args
            .iter()
            .filter_map(|&arg| self.get_location(arg).register)
            .fold(0, |bits, r| bits | 1 << r);
        for (&arg, next_use) in args.iter().zip(next_uses) {
            self.values[arg as usize].next_use = next_use;
        }
        let destination = match (instruction.opcode, args) {
            (Opcode::Load { source, lane_count }, _) => {
                let destination = self.allocate_register();
                self.assembler.emit_load(destination, source, lane_count);
                destination
            }
            (Opcode::Binary(operation), &[mut a, mut b]) => {
                let commutes = matches!(operation, BinaryOp::Add | BinaryOp::Mul | BinaryOp::And);
                if commutes && self.get_location(a).register.is_none() {
                    (a, b) = (b, a);
                }
                let (a, b, destination) =
                    (self.load_register(a), self.get_source(b), self.select_destination(args));
                self.assembler.emit_binary(operation, destination, a, b);
                destination
            }
            (Opcode::MulAdd, &[a, b, c]) => self.allocate_mul_add(a, b, c),
            (Opcode::Sqrt, &[a]) => {
                let (a, destination) = (self.get_source(a), self.select_destination(args));
                self.assembler.emit_sqrt(destination, a);
                destination
            }
            (Opcode::Shift { is_left, bit_count }, &[a]) => {
                let (a, destination) = (self.load_register(a), self.select_destination(args));
                self.assembler.emit_shift(destination, a, is_left, bit_count);
                destination
            }
            (Opcode::Select(predicate), &[a, b, if_true, if_false]) => {
                let (a, if_false) = (self.load_register(a), self.load_register(if_false));
                let (b, if_true, destination) =
                    (self.get_source(b), self.get_source(if_true), self.select_destination(args));
                self.assembler.emit_compare(predicate, a, b);
                self.assembler.emit_blend(destination, if_false, if_true);
                destination
            }
            (Opcode::MapLanes { predicate, function }, &[a, b, source]) => {
                let (a, source) = (self.load_register(a), self.load_register(source));
                let (b, destination) = (self.get_source(b), self.select_destination(args));
                let live_registers: Vec<u8> = (0..self.register_values.len() as u8)
                    .filter(|&register| self.register_values[usize::from(register)].is_some())
                    .collect();
                self.assembler.emit_compare(predicate, a, b);
                self.assembler.emit_lane_calls_if_any(
                    function,
                    destination,
                    source,
                    &live_registers,
                );
                destination
            }
            (Opcode::Store { destination, lane_count }, &[value]) => {
                let value = self.load_register(value);
                self.assembler.emit_store(destination, value, lane_count);
                0
            }
            (Opcode::ExitIf { predicate, lane_count, exit_code }, &[a, b]) => {
                let (a, b) = (self.load_register(a), self.get_source(b));
                self.assembler.emit_compare(predicate, a, b);
                self.assembler.emit_exit_if_any(lane_count, exit_code);
                0
            }
            (opcode, _) => {
                if matches!(
                    opcode,
                    Opcode::Call { .. } | Opcode::LoopBegin(_) | Opcode::LoopEnd { .. }
                ) {
                    (0..self.register_values.len() as u8)
                        .for_each(|register| self.evict_register(register));
                }
                self.assembler.emit_scalar(opcode);
                0
            }
        };
        self.release_dead_values(args);
        if let Some(result) = instruction.result {
            self.bind_register(destination, result);
        }
    }

    /// FMA overwrites one of its operands, so this selects the form that overwrites a dead value.
    fn allocate_mul_add(&mut self, mut a: ValueId, mut b: ValueId, c: ValueId) -> u8 {
        let is_reusable = |allocator: &Self, v: ValueId| {
            allocator.get_location(v).next_use == NO_USE
                && allocator.get_location(v).register.is_some()
        };
        if self.get_location(a).register.is_none()
            || (is_reusable(self, b) && !is_reusable(self, a))
        {
            (a, b) = (b, a);
        }
        let (form, destination, second, third) = if is_reusable(self, a) && !is_reusable(self, c) {
            match self.get_location(b).register {
                Some(b) => (FusedForm::Fmadd213, self.load_register(a), b, self.get_source(c)),
                None => (
                    FusedForm::Fmadd132,
                    self.load_register(a),
                    self.load_register(c),
                    self.get_source(b),
                ),
            }
        } else {
            let (a, b) = (self.load_register(a), self.get_source(b));
            let destination =
                if is_reusable(self, c) { self.load_register(c) } else { self.copy_to_register(c) };
            (FusedForm::Fmadd231, destination, a, b)
        };
        self.assembler.emit_mul_add(form, destination, second, third);
        destination
    }

    fn get_location(&self, value: ValueId) -> ValueLocation {
        self.values[value as usize]
    }

    fn get_source(&self, value: ValueId) -> SourceOperand {
        let ValueLocation { register, spill_slot, .. } = self.get_location(value);
        register
            .map(SourceOperand::Register)
            .or(spill_slot.map(SourceOperand::Memory))
            .expect("a value is defined before its use")
    }

    fn load_register(&mut self, value: ValueId) -> u8 {
        self.get_location(value).register.unwrap_or_else(|| {
            let register = self.copy_to_register(value);
            self.bind_register(register, value);
            register
        })
    }

    fn copy_to_register(&mut self, value: ValueId) -> u8 {
        let destination = self.allocate_register();
        self.assembler.emit_move(destination, self.get_source(value));
        self.pinned_registers |= 1 << destination;
        destination
    }

    fn bind_register(&mut self, register: u8, value: ValueId) {
        self.register_values[usize::from(register)] = Some(value);
        self.values[value as usize].register = Some(register);
    }

    fn select_destination(&mut self, args: &[ValueId]) -> u8 {
        let dead_args =
            args.iter().map(|&arg| self.get_location(arg)).filter(|arg| arg.next_use == NO_USE);
        dead_args.filter_map(|arg| arg.register).next().unwrap_or_else(|| self.allocate_register())
    }

    fn release_dead_values(&mut self, args: &[ValueId]) {
        for &arg in args {
            let value = &mut self.values[arg as usize];
            if value.next_use == NO_USE {
                if let Some(register) = value.register.take() {
                    self.register_values[usize::from(register)] = None;
                }
                self.free_slots.extend(
                    value
                        .spill_slot
                        .take()
                        .filter(|spill_slot| spill_slot.base == BaseRegister::Stack),
                );
            }
        }
    }

    fn allocate_register(&mut self) -> u8 {
        let iter_unpinned = || {
            (0..self.register_values.len())
                .filter(|register| self.pinned_registers & (1 << register) == 0)
        };
        if let Some(register) =
            iter_unpinned().find(|&register| self.register_values[register].is_none())
        {
            return register as u8;
        }
        // Evicting a value that is already in memory needs no store.
        let get_eviction_priority = |&register: &usize| {
            self.register_values[register].map(|value| {
                (self.get_location(value).spill_slot.is_some(), self.get_location(value).next_use)
            })
        };
        let register = iter_unpinned()
            .max_by_key(get_eviction_priority)
            .expect("no instruction reads every register") as u8;
        self.evict_register(register);
        register
    }

    fn evict_register(&mut self, register: u8) {
        let Some(value) = self.register_values[usize::from(register)].take() else { return };
        let value = &mut self.values[value as usize];
        value.register = None;
        if value.spill_slot.is_none() {
            let slot = self.free_slots.pop().unwrap_or_else(|| {
                self.spill_slot_count += 1;
                MemoryOperand::new(BaseRegister::Stack, (self.spill_slot_count - 1) * MAX_LANES)
            });
            self.assembler.emit_store(slot, register, self.assembler.width);
            value.spill_slot = Some(slot);
        }
    }
}
