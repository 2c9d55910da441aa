//! The error type shared by all crates.

use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Invalid input, with a message that describes it.
    #[error("{0}")]
    Invalid(String),
    /// The interrupt poll requested a stop. The state is that of the last completed step.
    #[error("the computation was interrupted")]
    Interrupted,
    /// An estimate at the 1-based `level` diverged. The state is that of the preceding step.
    #[error("level {level} diverged at step {step}")]
    Diverged { step: u64, level: usize },
    /// A user-defined function failed. The state is that of the last completed step.
    #[error(transparent)]
    Callback(Arc<dyn std::error::Error + Send + Sync>),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

/// Returns [`Error::Invalid`] with `message` unless `condition` is true.
pub fn require(condition: bool, message: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Invalid(message.into())) }
}
