//! The solver's public interface. `iteration` has the algorithm, and `actions` each of its steps.

mod actions;
mod completion;
mod iteration;
mod state;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use state::Snapshot;
use state::State;
use storm_numerics::error::{Error, Result};

use crate::feasible_set::{ConstraintKind, FeasibleSet};
use crate::lower_bound::compute_lower_bound;
use crate::oracle::{Oracle, Structure};
use crate::termination::Status;
use crate::vector::dot;

pub struct Settings {
    pub tol: f64,
    pub seed: u64,
    /// Where the run begins. It lies in the domain.
    pub x0: Vec<f64>,
    /// The default start, from which the tolerance counts the decrease.
    pub start: Vec<f64>,
}

#[derive(Clone, Copy)]
pub struct IterationRecord {
    pub step: usize,
    pub rows_read: u64,
    pub seconds: f64,
    pub value: f64,
    pub gradient_norm: f64,
}

pub struct Solver<O> {
    oracle: O,
    structure: Structure,
    domain: FeasibleSet,
    /// The domain of the current subproblem.
    set: FeasibleSet,
    settings: Settings,
    /// The state that an iteration mutates. A cheap copy rolls back an interrupted iteration.
    state: State,
    /// The rows read before this solver resumed the run, less those read in order to resume it.
    row_offset: i64,
    records: Vec<IterationRecord>,
    start_time: Instant,
}

impl<O: Oracle> Solver<O> {
    pub fn new(
        oracle: O,
        mut structure: Structure,
        domain: FeasibleSet,
        settings: Settings,
    ) -> Result<Self> {
        let dimension = domain.dimension();
        let singular = structure.singularities.iter().map(|singularity| &singularity.variable);
        if [settings.x0.len(), settings.start.len(), structure.ridge.len()] != [dimension; 3]
            || singular.chain(structure.penalized_groups.iter().flatten()).any(|&j| j >= dimension)
        {
            return Err(Error::Invalid(format!(
                "x0, start and structure must describe {dimension} variables"
            )));
        }
        // A variable in a ball gets no margin, so it can land where its derivative is taken as 0.
        if structure.singularities.iter().any(|singularity| {
            let constraint = domain.find_constraint(singularity.variable);
            constraint.is_some_and(|constraint| constraint.kind != ConstraintKind::Sum)
        }) {
            (structure.is_convex, structure.has_singular_root) = (false, true);
        }
        Ok(Self {
            state: State::new(&settings),
            set: domain.clone(),
            oracle,
            structure,
            domain,
            settings,
            row_offset: 0,
            records: Vec::new(),
            start_time: Instant::now(),
        })
    }

    pub fn oracle(&self) -> &O {
        &self.oracle
    }

    pub fn step_count(&self) -> usize {
        self.state.step_count
    }

    pub fn rows_read(&self) -> u64 {
        self.oracle.rows_read().saturating_add_signed(self.row_offset)
    }

    pub fn x(&self) -> &[f64] {
        &self.state.iterate.x
    }

    pub fn status(&self) -> Option<Status> {
        self.state.status
    }

    pub fn records(&self) -> &[IterationRecord] {
        &self.records
    }

    /// The verified estimate of F - F*, or infinity if there is none.
    pub fn gap(&self) -> f64 {
        self.state.gap
    }

    /// A proved bound on F*, or -∞.
    pub fn compute_lower_bound(&self) -> f64 {
        let State { iterate, .. } = &self.state;
        let bound = if self.structure.is_nonnegative { 0.0 } else { f64::NEG_INFINITY };
        if self.structure.is_convex && self.has_exact_iterate() && iterate.is_finite() {
            return compute_lower_bound(&self.domain, &self.structure.ridge, iterate).max(bound);
        }
        bound
    }

    /// Whether the iterate's value is the true objective on all rows.
    fn has_exact_iterate(&self) -> bool {
        let State { has_started, schedule, continuation, .. } = &self.state;
        *has_started && !schedule.is_sampled() && !continuation.is_smoothed()
    }

    /// Iterates until step `until`, for about `duration`, or until the run has a status. After an
    /// error, the state is that of the last complete iteration.
    pub fn advance(&mut self, until: usize, duration: Duration) -> Result<()> {
        let start_time = Instant::now();
        while self.state.status.is_none() && self.state.step_count < until {
            let previous = self.state.clone();
            let result = if previous.has_started { self.run_iteration() } else { self.start() };
            if result.is_err() {
                self.state = previous;
                self.apply_continuation();
                return result;
            }
            if !previous.has_started
                || self.state.step_count > previous.step_count
                || self.state.status.is_some()
            {
                self.add_record();
            }
            if start_time.elapsed() > duration {
                break;
            }
        }
        Ok(())
    }

    /// Gives the run a status if that takes no further step, and otherwise changes nothing.
    pub fn finish_without_step(&mut self) -> Result<()> {
        let (previous, oracle_state) = (self.state.clone(), self.oracle.save_state());
        let (records, rows_read) = (self.records.clone(), self.rows_read());
        let result = self.advance(previous.step_count + 1, Duration::MAX);
        if self.state.status.is_none() || self.state.step_count > previous.step_count {
            (self.state, self.records) = (previous, records);
            self.apply_continuation();
            self.oracle.restore_state(&oracle_state);
            self.set_rows_read(rows_read);
        }
        result
    }

    fn set_rows_read(&mut self, rows_read: u64) {
        self.row_offset = (rows_read as i64).saturating_sub(self.oracle.rows_read() as i64);
    }

    fn add_record(&mut self) {
        let State { iterate, best, status, step_count, .. } = &self.state;
        self.records.pop_if(|record| record.step == *step_count);
        self.records.push(IterationRecord {
            step: *step_count,
            rows_read: self.rows_read(),
            seconds: self.start_time.elapsed().as_secs_f64(),
            value: if status.is_some() { best.value } else { iterate.value },
            gradient_norm: dot(&iterate.gradient, &iterate.gradient).sqrt(),
        });
    }

    /// The best point and its true value. Unless `may_evaluate`, no row is read and the value may be NaN.
    pub fn get_solution(&mut self, may_evaluate: bool) -> Result<(Vec<f64>, f64)> {
        let State { iterate, best, status, .. } = &self.state;
        let (mut x, mut value) = (best.x.to_vec(), best.value);
        if status.is_some() || self.has_exact_iterate() || !may_evaluate && value.is_finite() {
            return Ok((x, value));
        }
        if !may_evaluate {
            return Ok((iterate.x.clone(), f64::NAN));
        }
        if value.is_nan() {
            value = self.oracle.evaluate_unsmoothed(&x)?;
        }
        if iterate.x != x {
            let current = self.oracle.evaluate_unsmoothed(&iterate.x)?;
            if current < value || value.is_nan() {
                (x, value) = (iterate.x.clone(), current);
            }
        }
        Ok((x, value))
    }
}
