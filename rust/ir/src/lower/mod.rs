//! Lowers parts of a program to plans.

mod builder;
mod pass;
pub mod tasks;
mod terms;

pub use builder::PlanBuilder;
