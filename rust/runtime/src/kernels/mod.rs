//! Inner loops, generic over the instruction set and the storage type of the data.
//!
//! Operands are slices of cells, because an update may be in place. Every kernel panics if an
//! operand is too short. The row kernels check that once, and then use raw pointers.

pub mod lanes;
pub(crate) mod long_rows;
pub(crate) mod matrix;
pub(crate) mod rows;
#[cfg(test)]
mod tests;
pub mod tile;
pub(crate) mod tile_simplex;
pub mod value;
