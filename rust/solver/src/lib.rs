//! The default solver: a subsampled proximal Newton method with L-BFGS corrections.
//!
//! [`Solver`] minimises any [`Oracle`] over a [`FeasibleSet`]. Its driver combines components that
//! do not read each other's state. Only `verification`, which uses true curvature or a duality gap,
//! can produce the gap on which a run converges.

#![forbid(unsafe_code)]

mod cholesky;
mod continuation;
mod cost;
mod driver;
mod feasible_set;
pub mod finite_differences;
mod hessian;
mod hessian_policy;
mod history;
mod line_search;
mod lower_bound;
mod null_variables;
mod oracle;
mod saddle;
mod sample_schedule;
mod snapshot;
mod subproblem;
mod term_scales;
mod termination;
#[cfg(test)]
mod testing;
mod tolerance;
mod variance_reduction;
pub mod vector;
mod verification;

pub use driver::{IterationRecord, Settings, Snapshot, Solver};
pub use feasible_set::FeasibleSet;
pub use oracle::{
    Computation, DiagonalHessian, Iterate, Oracle, Rows, Singularity, SmoothingTrigger, Structure,
};
pub use termination::Status;
