//! Lowers plans to the vector IR.

mod interleaved;
pub(crate) mod ops;
pub(crate) mod rows;
mod simplex;
mod store_cache;
pub(crate) mod tile;
