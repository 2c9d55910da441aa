//! Arithmetic on slices: SIMD kernels, elementwise functions, sampling and proximal maps.

pub mod buffer;
pub mod elementwise;
pub mod error;
pub mod momentum;
pub mod prefetch;
pub mod prox;
pub mod random;
pub mod simd;
pub mod vector;
