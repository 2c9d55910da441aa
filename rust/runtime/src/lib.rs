//! Executes plans on data, by interpretation or as machine code.

pub mod batch;
mod cache;
pub mod callback;
pub mod data;
pub mod executable;
pub mod executor;
mod frame;
pub mod interpreter;
pub mod kernels;
pub mod model;
pub mod parallel;
pub mod row_override;
mod spaces;
pub mod streams;
#[cfg(test)]
mod tests;
pub mod tile;
