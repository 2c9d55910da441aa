//! The intermediate representation: programs, their memory layout and the plans lowered from them.
//!
//! This crate holds no row data and no machine code.

#![forbid(unsafe_code)]

pub mod analysis;
pub mod layout;
pub mod lower;
pub mod plan;
pub mod program;
pub mod tile;
mod validate;
