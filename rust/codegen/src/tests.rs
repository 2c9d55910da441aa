//! Tests of register allocation and encoding. They inspect the code and never execute it.

use storm_ir::plan::Space;

use crate::RuntimeAbi;
use crate::regalloc::allocate_registers;
use crate::vector_ir::{BinaryOp, IrBuilder, MemoryOperand, Opcode, TracedValue};
use crate::x86_64::{Assembler, SourceOperand};

const ABI: RuntimeAbi = RuntimeAbi {
    interpreter_address: 0,
    spaces_offset: 0,
    batches_offset: 64,
    batch_stride: 16,
    row_indices_offset: 0,
};

/// Returns the machine code and the spill slot count of the function that `build` emits.
fn compile_function(width: usize, build: impl FnOnce(&IrBuilder)) -> (Vec<u8>, usize) {
    let builder = IrBuilder { width, function: Default::default() };
    build(&builder);
    let function = builder.function.into_inner();
    let mut assembler = Assembler::new(ABI, width, &function.constants, std::iter::empty());
    let spill_slot_count = allocate_registers(&function, &mut assembler);
    (assembler.finish(-1, spill_slot_count).unwrap().0, spill_slot_count)
}

fn get_operand(index: usize) -> MemoryOperand {
    Space::Current.get_address(index).into()
}

fn emit_store(builder: &IrBuilder, index: usize, value: TracedValue) {
    let store = Opcode::Store { destination: get_operand(index), lane_count: 1 };
    builder.emit_effect(store, &[value.id]);
}

/// Emits `count` values that are all live at the same time.
fn emit_live_values(builder: &IrBuilder, count: usize) {
    let values: Vec<_> = (0..count).map(|i| builder.emit_load(get_operand(i), 1)).collect();
    for (index, value) in values.into_iter().enumerate() {
        emit_store(builder, index, value);
    }
}

#[test]
fn spills_only_values_that_exceed_register_count() {
    for (width, register_count) in [(4, 15), (8, 32)] {
        for excess in [0, 1, 5] {
            let (_, spill_slot_count) = compile_function(width, |builder| {
                emit_live_values(builder, register_count + excess);
            });
            assert_eq!(spill_slot_count, excess);
        }
    }
}

#[test]
fn reuses_spill_slots_of_dead_values() {
    let (_, spill_slot_count) = compile_function(4, |builder| {
        emit_live_values(builder, 18);
        emit_live_values(builder, 18);
    });
    assert_eq!(spill_slot_count, 3);
}

#[test]
fn eliminates_dead_code_and_common_subexpressions() {
    let expected = compile_function(4, |builder| {
        let x = builder.emit_load(get_operand(0), 1);
        let square = x * x;
        emit_store(builder, 0, square + square);
    });
    let actual = compile_function(4, |builder| {
        let x = builder.emit_load(get_operand(0), 1);
        let _unused = x / builder.emit_load(get_operand(1), 1);
        emit_store(builder, 0, x * x + x * x);
    });
    assert_eq!(actual, expected);
}

#[test]
fn encodes_addition_with_vex_or_evex_prefix() {
    // `vaddpd ymm0, ymm1, ymm2` and `vaddpd zmm0, zmm1, zmm2`.
    let cases: [(usize, &[u8]); 2] =
        [(4, &[0xC5, 0xF5, 0x58, 0xC2]), (8, &[0x62, 0xF1, 0xF5, 0x48, 0x58, 0xC2])];
    for (width, expected) in cases {
        let mut assembler = Assembler::new(ABI, width, &[], std::iter::empty());
        assembler.emit_binary(BinaryOp::Add, 0, 1, SourceOperand::Register(2));
        let (bytes, _) = assembler.finish(-1, 0).unwrap();
        assert!(bytes.windows(expected.len()).any(|window| window == expected), "{bytes:02X?}");
    }
}

#[test]
fn assembly_fails_for_undeclared_exit_code() {
    for (exit_code, is_declared) in [(2, true), (3, false)] {
        let mut assembler = Assembler::new(ABI, 4, &[], [2].into_iter());
        assembler.emit_exit_if_any(1, exit_code);
        assert_eq!(assembler.finish(-1, 0).is_some(), is_declared);
    }
}

#[test]
fn space_bytes_cover_every_load_and_store() {
    let builder = IrBuilder { width: 4, function: Default::default() };
    emit_store(&builder, 9, builder.emit_load(Space::Previous.get_address(2).into(), 3));
    assert_eq!(builder.function.into_inner().compute_space_bytes(), [80, 40, 0, 0, 0, 0, 0]);
}
