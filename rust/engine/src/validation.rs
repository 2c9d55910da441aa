//! Argument checks that the engine and its bindings share.

use storm_numerics::error::{Error, Result};

/// Returns an error unless the argument `name` has the `expected` length.
#[inline]
pub fn check_length(name: &str, actual: usize, expected: usize) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} has length {actual}, expected {expected}")))
}
