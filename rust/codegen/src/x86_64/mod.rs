//! x86-64 instructions for AVX2 and AVX-512, in the System V calling convention.
//!
//! The output consists of the constants, the exit stubs, the body and finally the entry point.
//! Every jump between them is therefore backward to a known address, and the prologue is emitted
//! once the frame size is known.

mod lane_calls;

use iced_x86::Code::*;
use iced_x86::Register::{
    AL, EAX, K0, K1, R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RIP, RSI,
    RSP, XMM0, YMM0, ZMM0,
};
use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand as EncodedOperand, Register};
use storm_ir::plan::Space;
use storm_numerics::simd::MAX_LANES;

use crate::compiler::RuntimeAbi;
use crate::vector_ir::{BaseRegister, BinaryOp, MemoryOperand, Opcode, Predicate};

const VECTOR_BYTES: usize = 8 * MAX_LANES;
const PAGE_BYTES: usize = 4096;

const FRAME: Register = RBX;
const CONSTANTS: Register = RBP;
/// The second and third arguments: the row cursor, and the remaining trip count.
const ROWS: Register = RSI;
const TRIP_COUNT: Register = RDX;
const SCRATCH: Register = RAX;
const POINTERS: [Register; 5] = [RCX, RDI, R8, RAX, R9];
const CALLEE_SAVED: [Register; 6] = [RBX, RBP, R12, R13, R14, R15];
const SPACES: [(Space, Register); 6] = [
    (Space::Scratch, R10),
    (Space::PartialSums, R11),
    (Space::Current, R12),
    (Space::Previous, R13),
    (Space::Temporaries, R14),
    (Space::RowValues, R15),
];
/// AVX2 has no mask registers, so this vector register is reserved for masks.
const MASK: u8 = 15;
/// The spill slots start above the slot that saves the caller's stack pointer.
const SPILL_OFFSET: usize = VECTOR_BYTES;

#[derive(Clone, Copy)]
pub(crate) enum SourceOperand {
    Register(u8),
    Memory(MemoryOperand),
}

/// The operand order of a fused multiply-add, named after the x86 mnemonic.
#[derive(Clone, Copy)]
pub(crate) enum FusedForm {
    Fmadd231,
    Fmadd213,
    Fmadd132,
}

pub(crate) struct Assembler {
    pub width: usize,
    abi: RuntimeAbi,
    encoder: Encoder,
    offset: usize,
    has_failed: bool,
    /// The offset of two vectors that follow the function's constants: all ones, then all zeros.
    masks_offset: usize,
    /// Bit `n` is set if mask register `n` currently holds the mask of `n` lanes.
    initialized_masks: u8,
    exits: Vec<(usize, usize)>,
    epilogue_offset: usize,
    body_offset: usize,
    loop_start: usize,
}

/// Builds a full-width instruction that has one [`SourceOperand`].
macro_rules! with_source {
    (
        $assembler:ident, $constructor:ident, $codes:expr,
        [$($leading:expr),*], $source:expr $(, $trailing:expr)?
    ) => {
        match ($assembler.select_code($codes), $source) {
            (code, SourceOperand::Register(index)) => {
                let register = $assembler.get_vector_register(index);
                Instruction::$constructor(code, $($leading,)* register $(, $trailing)?)
            }
            (code, SourceOperand::Memory(operand)) => {
                let memory = encode_memory(operand);
                Instruction::$constructor(code, $($leading,)* memory $(, $trailing)?)
            }
        }
    };
}

fn encode_address(base: Register, byte_offset: usize) -> EncodedOperand {
    EncodedOperand::with_base_displ(base, byte_offset as i64)
}

fn encode_memory(MemoryOperand { base, byte_offset, .. }: MemoryOperand) -> EncodedOperand {
    match base {
        BaseRegister::Space(space) => encode_address(
            SPACES.iter().find(|entry| entry.0 == space).map_or(Register::None, |entry| entry.1),
            byte_offset,
        ),
        BaseRegister::Pointer(pointer) => {
            encode_address(POINTERS[usize::from(pointer)], byte_offset)
        }
        BaseRegister::Constants => encode_address(CONSTANTS, byte_offset),
        BaseRegister::Stack => encode_address(RSP, SPILL_OFFSET + byte_offset),
    }
}

impl Assembler {
    pub(crate) fn new(
        abi: RuntimeAbi,
        width: usize,
        constants: &[[u64; MAX_LANES]],
        exit_codes: impl Iterator<Item = usize>,
    ) -> Self {
        let constant_pool = constants.iter().chain(&[[u64::MAX; MAX_LANES], [0; MAX_LANES]]);
        let bytes: Vec<u8> = constant_pool.flatten().flat_map(|bits| bits.to_le_bytes()).collect();
        let (offset, masks_offset) = (bytes.len(), constants.len() * VECTOR_BYTES);
        let mut encoder = Encoder::new(64);
        encoder.set_buffer(bytes);
        let mut assembler = Self {
            abi,
            width,
            encoder,
            offset,
            has_failed: false,
            masks_offset,
            initialized_masks: 0,
            exits: Vec::new(),
            epilogue_offset: offset,
            body_offset: 0,
            loop_start: 0,
        };
        assembler.emit(Instruction::with2(Mov_r64_rm64, RSP, encode_address(RSP, 0)));
        CALLEE_SAVED
            .iter()
            .rev()
            .for_each(|&register| assembler.emit(Instruction::with1(Pop_r64, register)));
        assembler.emit(Ok(Instruction::with(VEX_Vzeroupper)));
        assembler.emit(Ok(Instruction::with(Retnq)));
        for exit_code in exit_codes {
            assembler.exits.push((exit_code, assembler.offset));
            assembler.emit_return(exit_code as i64);
        }
        assembler.body_offset = assembler.offset;
        assembler
    }

    /// Returns the code and its entry offset, or `None` if an instruction could not be encoded.
    pub(crate) fn finish(
        mut self,
        exit_code: i64,
        spill_slot_count: usize,
    ) -> Option<(Vec<u8>, usize)> {
        self.emit_return(exit_code);
        let entry_offset = self.offset;
        CALLEE_SAVED.iter().for_each(|&register| self.emit(Instruction::with1(Push_r64, register)));
        self.emit(Instruction::with2(Mov_r64_rm64, SCRATCH, RSP));
        self.emit(Instruction::with2(And_rm64_imm8, RSP, -(VECTOR_BYTES as i32)));
        let stack_bytes = SPILL_OFFSET + spill_slot_count * VECTOR_BYTES;
        // Probe the stack incrementally, so that the guard page is never skipped.
        for probed_bytes in (0..stack_bytes).step_by(PAGE_BYTES / 2) {
            self.emit(Instruction::with2(
                Sub_rm64_imm32,
                RSP,
                (stack_bytes - probed_bytes).min(PAGE_BYTES / 2) as i32,
            ));
            self.emit(Instruction::with2(Mov_rm64_r64, encode_address(RSP, 0), SCRATCH));
        }
        self.emit(Instruction::with2(Mov_r64_rm64, FRAME, RDI));
        self.emit(Instruction::with2(Lea_r64_m, CONSTANTS, encode_address(RIP, 0)));
        self.emit_space_loads(&SPACES);
        self.emit_jump(Jmp_rel32_64, self.body_offset);
        (!self.has_failed).then(|| (self.encoder.take_buffer(), entry_offset))
    }

    pub(crate) fn register_count(&self) -> usize {
        if self.width == MAX_LANES { 32 } else { MASK.into() }
    }

    fn emit(&mut self, instruction: Result<Instruction, IcedError>) {
        match instruction
            .and_then(|instruction| self.encoder.encode(&instruction, self.offset as u64))
        {
            Ok(length) => self.offset += length,
            Err(error) => {
                debug_assert!(false, "{error}");
                self.has_failed = true;
            }
        }
    }

    /// Selects `codes[0]` for AVX2 and `codes[1]` for AVX-512.
    fn select_code(&self, codes: [Code; 2]) -> Code {
        codes[usize::from(self.width == MAX_LANES)]
    }

    fn get_vector_register(&self, register: u8) -> Register {
        (if self.width == MAX_LANES { ZMM0 } else { YMM0 }) + u32::from(register)
    }

    /// Returns the mask register that selects the first `lane_count` (2 to 7) lanes.
    fn load_mask_register(&mut self, lane_count: usize) -> Register {
        let register = K0 + lane_count as u32;
        if self.initialized_masks & (1 << lane_count) == 0 {
            self.initialized_masks |= 1 << lane_count;
            self.emit(Instruction::with3(VEX_Kxnorb_kr_kr_kr, register, K0, K0));
            let cleared_count = (MAX_LANES - lane_count) as u32;
            self.emit(Instruction::with3(
                VEX_Kshiftrb_kr_kr_imm8,
                register,
                register,
                cleared_count,
            ));
        }
        register
    }

    /// Loads the AVX2 mask of the first `byte_count` bytes into the reserved register.
    fn load_mask_vector(&mut self, byte_count: usize) {
        let source = encode_address(CONSTANTS, self.masks_offset + VECTOR_BYTES - byte_count);
        self.emit(Instruction::with2(
            VEX_Vmovupd_ymm_ymmm256,
            self.get_vector_register(MASK),
            source,
        ));
    }

    fn emit_masked(
        &mut self,
        instruction: Result<Instruction, IcedError>,
        mask: Register,
        is_zeroing: bool,
    ) {
        self.emit(instruction.map(|mut instruction| {
            instruction.set_op_mask(mask);
            instruction.set_zeroing_masking(is_zeroing);
            instruction
        }));
    }

    pub(crate) fn emit_move(&mut self, destination: u8, source: SourceOperand) {
        let codes = [VEX_Vmovupd_ymm_ymmm256, EVEX_Vmovupd_zmm_k1z_zmmm512];
        self.emit(with_source!(
            self,
            with2,
            codes,
            [self.get_vector_register(destination)],
            source
        ));
    }

    pub(crate) fn emit_load(&mut self, destination: u8, source: MemoryOperand, lane_count: usize) {
        let (full, low, address) = (
            self.get_vector_register(destination),
            XMM0 + u32::from(destination),
            encode_memory(source),
        );
        let half = (if self.width == MAX_LANES { YMM0 } else { XMM0 }) + u32::from(destination);
        let convert =
            self.select_code([VEX_Vcvtps2pd_ymm_xmmm128, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae]);
        match (lane_count, source.is_f32) {
            (1, false) => {
                let code =
                    self.select_code([VEX_Vbroadcastsd_ymm_m64, EVEX_Vbroadcastsd_zmm_k1z_xmmm64]);
                self.emit(Instruction::with2(code, full, address));
            }
            (1, true) => {
                let code =
                    self.select_code([VEX_Vbroadcastss_xmm_m32, EVEX_Vbroadcastss_ymm_k1z_xmmm32]);
                self.emit(Instruction::with2(code, half, address));
                self.emit(Instruction::with2(convert, full, half));
            }
            (_, false) if lane_count == self.width => {
                self.emit_move(destination, SourceOperand::Memory(source))
            }
            (_, true) if lane_count == self.width => {
                self.emit(Instruction::with2(convert, full, address))
            }
            (2, false) => {
                let code =
                    self.select_code([VEX_Vmovupd_xmm_xmmm128, EVEX_Vmovupd_xmm_k1z_xmmm128]);
                self.emit(Instruction::with2(code, low, address));
            }
            (4, false) => {
                self.emit(Instruction::with2(EVEX_Vmovupd_ymm_k1z_ymmm256, half, address))
            }
            (_, is_f32) if self.width == MAX_LANES => {
                let (code, mask) = (
                    if is_f32 { convert } else { EVEX_Vmovupd_zmm_k1z_zmmm512 },
                    self.load_mask_register(lane_count),
                );
                self.emit_masked(Instruction::with2(code, full, address), mask, true);
            }
            (_, false) => {
                self.load_mask_vector(8 * lane_count);
                self.emit(Instruction::with3(
                    VEX_Vmaskmovpd_ymm_ymm_m256,
                    full,
                    self.get_vector_register(MASK),
                    address,
                ));
            }
            (_, true) => {
                self.load_mask_vector(4 * lane_count);
                self.emit(Instruction::with3(
                    VEX_Vmaskmovps_xmm_xmm_m128,
                    low,
                    XMM0 + u32::from(MASK),
                    address,
                ));
                self.emit(Instruction::with2(convert, full, low));
            }
        }
    }

    pub(crate) fn emit_store(&mut self, destination: MemoryOperand, value: u8, lane_count: usize) {
        let (code, base_register) = match lane_count {
            1 => (self.select_code([VEX_Vmovsd_m64_xmm, EVEX_Vmovsd_m64_k1_xmm]), XMM0),
            2 => (self.select_code([VEX_Vmovupd_xmmm128_xmm, EVEX_Vmovupd_xmmm128_k1z_xmm]), XMM0),
            4 => (self.select_code([VEX_Vmovupd_ymmm256_ymm, EVEX_Vmovupd_ymmm256_k1z_ymm]), YMM0),
            MAX_LANES => (EVEX_Vmovupd_zmmm512_k1z_zmm, ZMM0),
            _ if self.width == MAX_LANES => {
                let store = Instruction::with2(
                    EVEX_Vmovupd_zmmm512_k1z_zmm,
                    encode_memory(destination),
                    self.get_vector_register(value),
                );
                let mask = self.load_mask_register(lane_count);
                return self.emit_masked(store, mask, false);
            }
            _ => {
                // AVX2's masked store is slow on some processors.
                self.emit_store(destination, value, 2);
                let high = XMM0 + u32::from(MASK);
                self.emit(Instruction::with3(
                    VEX_Vextractf128_xmmm128_ymm_imm8,
                    high,
                    self.get_vector_register(value),
                    1,
                ));
                return self.emit_store(destination.add_elements(2), MASK, 1);
            }
        };
        self.emit(Instruction::with2(
            code,
            encode_memory(destination),
            base_register + u32::from(value),
        ));
    }

    pub(crate) fn emit_binary(
        &mut self,
        operation: BinaryOp,
        destination: u8,
        a: u8,
        b: SourceOperand,
    ) {
        let (destination, a) = (self.get_vector_register(destination), self.get_vector_register(a));
        let codes = match operation {
            BinaryOp::Add => [VEX_Vaddpd_ymm_ymm_ymmm256, EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er],
            BinaryOp::Sub => [VEX_Vsubpd_ymm_ymm_ymmm256, EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er],
            BinaryOp::Mul => [VEX_Vmulpd_ymm_ymm_ymmm256, EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er],
            BinaryOp::Div => [VEX_Vdivpd_ymm_ymm_ymmm256, EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er],
            BinaryOp::And => [VEX_Vandpd_ymm_ymm_ymmm256, EVEX_Vandpd_zmm_k1z_zmm_zmmm512b64],
            BinaryOp::Xor => [VEX_Vxorpd_ymm_ymm_ymmm256, EVEX_Vxorpd_zmm_k1z_zmm_zmmm512b64],
            BinaryOp::AddBits => [VEX_Vpaddq_ymm_ymm_ymmm256, EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64],
            BinaryOp::UnpackLanes { is_odd: false } => {
                [VEX_Vunpcklpd_ymm_ymm_ymmm256, EVEX_Vunpcklpd_zmm_k1z_zmm_zmmm512b64]
            }
            BinaryOp::UnpackLanes { is_odd: true } => {
                [VEX_Vunpckhpd_ymm_ymm_ymmm256, EVEX_Vunpckhpd_zmm_k1z_zmm_zmmm512b64]
            }
            BinaryOp::Max => [VEX_Vmaxpd_ymm_ymm_ymmm256, EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae],
            BinaryOp::Min => [VEX_Vminpd_ymm_ymm_ymmm256, EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae],
            BinaryOp::Exchange { stage: 0 } => {
                let codes =
                    [VEX_Vshufpd_ymm_ymm_ymmm256_imm8, EVEX_Vshufpd_zmm_k1z_zmm_zmmm512b64_imm8];
                return self.emit(with_source!(self, with4, codes, [destination, a], b, 0x55));
            }
            BinaryOp::UnpackPairs { .. } | BinaryOp::Exchange { .. } => {
                let codes = [
                    VEX_Vperm2f128_ymm_ymm_ymmm256_imm8,
                    EVEX_Vshuff64x2_zmm_k1z_zmm_zmmm512b64_imm8,
                ];
                let selector = match (operation, self.width == MAX_LANES) {
                    (BinaryOp::UnpackPairs { is_odd }, true) => {
                        if is_odd {
                            0xDD
                        } else {
                            0x88
                        }
                    }
                    (BinaryOp::UnpackPairs { is_odd }, false) => {
                        if is_odd {
                            0x31
                        } else {
                            0x20
                        }
                    }
                    (BinaryOp::Exchange { stage: 1 }, true) => 0xB1,
                    (_, true) => 0x4E,
                    (_, false) => 0x01,
                };
                return self.emit(with_source!(self, with4, codes, [destination, a], b, selector));
            }
        };
        self.emit(with_source!(self, with3, codes, [destination, a], b));
    }

    pub(crate) fn emit_mul_add(
        &mut self,
        form: FusedForm,
        first: u8,
        second: u8,
        third: SourceOperand,
    ) {
        let codes = match form {
            FusedForm::Fmadd231 => {
                [VEX_Vfmadd231pd_ymm_ymm_ymmm256, EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er]
            }
            FusedForm::Fmadd213 => {
                [VEX_Vfmadd213pd_ymm_ymm_ymmm256, EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er]
            }
            FusedForm::Fmadd132 => {
                [VEX_Vfmadd132pd_ymm_ymm_ymmm256, EVEX_Vfmadd132pd_zmm_k1z_zmm_zmmm512b64_er]
            }
        };
        self.emit(with_source!(
            self,
            with3,
            codes,
            [self.get_vector_register(first), self.get_vector_register(second)],
            third
        ));
    }

    pub(crate) fn emit_sqrt(&mut self, destination: u8, a: SourceOperand) {
        let codes = [VEX_Vsqrtpd_ymm_ymmm256, EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er];
        self.emit(with_source!(self, with2, codes, [self.get_vector_register(destination)], a));
    }

    pub(crate) fn emit_shift(&mut self, destination: u8, a: u8, is_left: bool, bit_count: u32) {
        let code = self.select_code(if is_left {
            [VEX_Vpsllq_ymm_ymm_imm8, EVEX_Vpsllq_zmm_k1z_zmmm512b64_imm8]
        } else {
            [VEX_Vpsrlq_ymm_ymm_imm8, EVEX_Vpsrlq_zmm_k1z_zmmm512b64_imm8]
        });
        self.emit(Instruction::with3(
            code,
            self.get_vector_register(destination),
            self.get_vector_register(a),
            bit_count,
        ));
    }

    /// Emits the comparison for the next [`Self::emit_blend`] or [`Self::emit_exit_if_any`].
    pub(crate) fn emit_compare(&mut self, predicate: Predicate, a: u8, b: SourceOperand) {
        let destination = if self.width == MAX_LANES { K1 } else { self.get_vector_register(MASK) };
        let codes = [VEX_Vcmppd_ymm_ymm_ymmm256_imm8, EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae];
        self.emit(with_source!(
            self,
            with4,
            codes,
            [destination, self.get_vector_register(a)],
            b,
            predicate as u32
        ));
    }

    pub(crate) fn emit_blend(&mut self, destination: u8, if_false: u8, if_true: SourceOperand) {
        let (destination, if_false) =
            (self.get_vector_register(destination), self.get_vector_register(if_false));
        let codes = [VEX_Vblendvpd_ymm_ymm_ymmm256_ymm, EVEX_Vblendmpd_zmm_k1z_zmm_zmmm512b64];
        if self.width == MAX_LANES {
            self.emit_masked(
                with_source!(self, with3, codes, [destination, if_false], if_true),
                K1,
                false,
            );
        } else {
            self.emit(with_source!(
                self,
                with4,
                codes,
                [destination, if_false],
                if_true,
                self.get_vector_register(MASK)
            ));
        }
    }

    pub(crate) fn emit_exit_if_any(&mut self, lane_count: usize, exit_code: usize) {
        let mask = if self.width == MAX_LANES { K1 } else { self.get_vector_register(MASK) };
        self.emit(Instruction::with2(
            self.select_code([VEX_Vmovmskpd_r32_ymm, VEX_Kmovb_r32_kr]),
            EAX,
            mask,
        ));
        self.emit(Instruction::with2(Test_EAX_imm32, EAX, (1 << lane_count) - 1));
        self.emit_exit_jump(Jne_rel32_64, exit_code);
    }

    /// Emits an instruction that has no vector operand.
    pub(crate) fn emit_scalar(&mut self, opcode: Opcode) {
        match opcode {
            Opcode::Call { ops, op_count, exit_code } => {
                self.emit(Instruction::with2(Mov_r64_rm64, RDI, FRAME));
                let interpreter_address = self.abi.interpreter_address;
                for (register, immediate) in
                    [(RSI, ops.addr()), (RDX, op_count), (RAX, interpreter_address)]
                {
                    self.emit(Instruction::with2(Mov_r64_imm64, register, immediate as u64));
                }
                // The callee starts with SSE instructions, which stall on dirty upper halves.
                self.emit(Ok(Instruction::with(VEX_Vzeroupper)));
                self.emit(Instruction::with1(Call_rm64, RAX));
                self.emit_space_loads(&SPACES[..2]);
                self.initialized_masks = 0;
                if let Some(exit_code) = exit_code {
                    self.emit(Instruction::with2(Test_rm8_r8, AL, AL));
                    self.emit_exit_jump(Je_rel32_64, exit_code);
                }
            }
            Opcode::SelectBatch { stream } => {
                let offset = stream * self.abi.batch_stride + self.abi.row_indices_offset;
                self.emit(Instruction::with2(
                    Mov_r64_rm64,
                    ROWS,
                    encode_address(FRAME, self.abi.batches_offset),
                ));
                self.emit(Instruction::with2(Mov_r64_rm64, ROWS, encode_address(ROWS, offset)));
            }
            Opcode::SetPointer { pointer, base_address, stride, position } => {
                let (destination, stride) = (POINTERS[usize::from(pointer)], stride as i32);
                self.emit(match position {
                    Some(position) => Instruction::with3(
                        Imul_r64_rm64_imm32,
                        destination,
                        encode_address(ROWS, 8 * position),
                        stride,
                    ),
                    None => Instruction::with3(Imul_r64_rm64_imm32, destination, ROWS, stride),
                });
                self.emit(Instruction::with2(
                    Add_r64_rm64,
                    destination,
                    encode_memory(base_address),
                ));
            }
            Opcode::Copy { source, destination } => {
                let (read, write, scratch) = if source.is_f32 {
                    (Mov_r32_rm32, Mov_rm32_r32, EAX)
                } else {
                    (Mov_r64_rm64, Mov_rm64_r64, RAX)
                };
                self.emit(Instruction::with2(read, scratch, encode_memory(source)));
                self.emit(Instruction::with2(write, encode_memory(destination), scratch));
            }
            Opcode::Prefetch(operand) => {
                self.emit(Instruction::with1(Prefetcht0_m8, encode_memory(operand)))
            }
            Opcode::LoopBegin(trip_count) => {
                if let Some(trip_count) = trip_count {
                    self.emit(Instruction::with2(Mov_r64_imm64, TRIP_COUNT, trip_count as u64));
                }
                self.loop_start = self.offset;
            }
            Opcode::LoopEnd { increment } => {
                self.emit(Instruction::with2(Add_rm64_imm32, ROWS, increment as i32));
                self.emit(Instruction::with1(Dec_rm64, TRIP_COUNT));
                self.emit_jump(Jne_rel32_64, self.loop_start);
            }
            _ => self.has_failed = true,
        }
    }

    fn emit_space_loads(&mut self, spaces: &[(Space, Register)]) {
        for &(space, register) in spaces {
            let offset = self.abi.spaces_offset + 8 * space as usize;
            self.emit(Instruction::with2(Mov_r64_rm64, register, encode_address(FRAME, offset)));
        }
    }

    fn emit_return(&mut self, exit_code: i64) {
        self.emit(Instruction::with2(Mov_r64_imm64, RAX, exit_code));
        self.emit_jump(Jmp_rel32_64, self.epilogue_offset);
    }

    fn emit_exit_jump(&mut self, condition: Code, exit_code: usize) {
        match self.exits.iter().find(|exit| exit.0 == exit_code) {
            Some(&(_, offset)) => self.emit_jump(condition, offset),
            None => self.has_failed = true,
        }
    }

    fn emit_jump(&mut self, code: Code, target_offset: usize) {
        self.emit(Instruction::with_branch(code, target_offset as u64));
    }
}
