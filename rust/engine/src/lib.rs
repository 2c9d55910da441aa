//! The optimization engine: the named stochastic methods, coupled runs and the solver's oracle.

#![forbid(unsafe_code)]

pub mod coupled;
pub mod estimators;
pub mod initial_point;
pub mod methods;
pub mod oracle;
pub mod safeguards;
pub mod validation;
