//! Compiles plans to AVX2 or AVX-512 machine code.
//!
//! Plans are unrolled for their exact sizes into a vector IR, registers are allocated, and the
//! result is encoded as bytes. The caller maps the bytes into executable memory.

#![forbid(unsafe_code)]

mod compiler;
mod lower;
mod regalloc;
#[cfg(test)]
mod tests;
mod vector_ir;
mod x86_64;

pub use compiler::{Compiler, MachineCode, RuntimeAbi};
pub use lower::rows::RowOrder;
pub use lower::tile::{SpillLayout, TILE_BLOCK_SIZE, is_unrollable_op, should_unroll_products};
