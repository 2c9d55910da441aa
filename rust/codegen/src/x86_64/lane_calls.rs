//! Calls a scalar function on each lane, from the middle of code that keeps values in registers.

use iced_x86::Code::*;
use iced_x86::Register::{K0, K1, R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, RSP, XMM0};
use iced_x86::{Instruction, Register};
use storm_numerics::elementwise::ScalarFunction;
use storm_numerics::simd::MAX_LANES;

use super::{Assembler, MASK, VECTOR_BYTES, encode_address};

const CALLER_SAVED: [Register; 9] = [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11];
/// The stack frame is the shadow space of the Windows calling convention, the lanes, and one slot
/// of `VECTOR_BYTES` for each saved register.
const LANES_OFFSET: usize = VECTOR_BYTES;
const SAVED_REGISTERS_OFFSET: usize = 2 * VECTOR_BYTES;

impl Assembler {
    /// Sets `destination` to `function` of each lane of `source`, if the preceding comparison is
    /// true in any lane. Preserves `live_registers` and all general-purpose and mask registers.
    pub(crate) fn emit_lane_calls_if_any(
        &mut self,
        function: ScalarFunction,
        destination: u8,
        source: u8,
        live_registers: &[u8],
    ) {
        let mask = if self.width == MAX_LANES { K1 } else { self.get_vector_register(MASK) };
        let test = self.select_code([VEX_Vtestpd_ymm_ymmm256, VEX_Kortestb_kr_kr]);
        self.emit(Instruction::with2(test, mask, mask));
        self.emit_jump(Je_rel32_64, self.offset);
        let jump_end = self.offset;

        let vector_codes = [
            self.select_code([VEX_Vmovupd_ymmm256_ymm, EVEX_Vmovupd_zmmm512_k1z_zmm]),
            self.select_code([VEX_Vmovupd_ymm_ymmm256, EVEX_Vmovupd_zmm_k1z_zmmm512]),
        ];
        let masks =
            (2..MAX_LANES as u32).filter(|index| self.initialized_masks & (1 << index) != 0);
        // Each register with the instructions that store and load it.
        let saved_registers: Vec<_> = (live_registers.iter())
            .map(|&register| (self.get_vector_register(register), vector_codes))
            .chain(CALLER_SAVED.map(|register| (register, [Mov_rm64_r64, Mov_r64_rm64])))
            .chain(masks.map(|index| (K0 + index, [VEX_Kmovb_m8_kr, VEX_Kmovb_kr_km8])))
            .zip((SAVED_REGISTERS_OFFSET..).step_by(VECTOR_BYTES))
            .collect();
        // This is less than a page, so it needs no stack probe.
        let frame_bytes = (SAVED_REGISTERS_OFFSET + saved_registers.len() * VECTOR_BYTES) as i32;
        let lanes = encode_address(RSP, LANES_OFFSET);

        self.emit(Instruction::with2(Sub_rm64_imm32, RSP, frame_bytes));
        for &((register, [store, _]), offset) in &saved_registers {
            self.emit(Instruction::with2(store, encode_address(RSP, offset), register));
        }
        self.emit(Instruction::with2(vector_codes[0], lanes, self.get_vector_register(source)));
        self.emit(Ok(Instruction::with(VEX_Vzeroupper)));
        for lane in 0..self.width {
            let element = encode_address(RSP, LANES_OFFSET + 8 * lane);
            self.emit(Instruction::with2(VEX_Vmovsd_xmm_m64, XMM0, element));
            self.emit(Instruction::with2(Mov_r64_imm64, RAX, function as usize as u64));
            self.emit(Instruction::with1(Call_rm64, RAX));
            self.emit(Instruction::with2(VEX_Vmovsd_m64_xmm, element, XMM0));
        }
        for &((register, [_, load]), offset) in &saved_registers {
            self.emit(Instruction::with2(load, register, encode_address(RSP, offset)));
        }
        self.emit(Instruction::with2(
            vector_codes[1],
            self.get_vector_register(destination),
            lanes,
        ));
        self.emit(Instruction::with2(Add_rm64_imm32, RSP, frame_bytes));

        let mut bytes = self.encoder.take_buffer();
        let displacement = (self.offset - jump_end) as i32;
        bytes[jump_end - 4..jump_end].copy_from_slice(&displacement.to_le_bytes());
        self.encoder.set_buffer(bytes);
    }
}
