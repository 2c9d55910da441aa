//! The state of a run, and its snapshot.

use std::sync::Arc;

use storm_numerics::error::Result;

use super::{Settings, Solver};
use crate::continuation::{Continuation, Solution};
use crate::hessian::HessianModel;
use crate::history::History;
use crate::oracle::{Iterate, Oracle};
use crate::sample_schedule::SampleSchedule;
use crate::snapshot::{Persist, compute_checksum, persist_fields};
use crate::termination::Status;
use crate::tolerance::Tolerance;

/// The first element of an encoded snapshot. Another version resumes as a warm start.
const SNAPSHOT_VERSION: f64 = 2.0;

#[derive(Clone)]
pub(super) struct State {
    pub(super) has_started: bool,
    pub(super) step_count: usize,
    pub(super) status: Option<Status>,
    pub(super) gap: f64,
    pub(super) iterate: Arc<Iterate>,
    /// The run's x0 and the lowest point so far. Their values are NaN until all rows have been read.
    pub(super) origin: Solution,
    pub(super) best: Solution,
    /// The value from which the current sample's progress is counted.
    pub(super) stage_start_value: f64,
    /// Whether x0 is a warm start that has not yet been compared with a start on samples.
    pub(super) is_warm_start_untested: bool,
    /// Whether the last quasi-Newton step failed.
    pub(super) needs_verification: bool,
    /// The number of steps that were too small for the objective to confirm.
    pub(super) unconfirmed_step_count: usize,
    /// The variables that cancel in the objective and are fixed, and the number of searches for them.
    pub(super) null_variables: Vec<usize>,
    pub(super) null_search_count: usize,
    pub(super) model: Option<HessianModel>,
    pub(super) history: History,
    pub(super) schedule: SampleSchedule,
    pub(super) continuation: Continuation,
    pub(super) tolerance: Tolerance,
}

persist_fields!(State {
    has_started,
    step_count,
    status,
    gap,
    iterate,
    origin,
    best,
    stage_start_value,
    is_warm_start_untested,
    needs_verification,
    unconfirmed_step_count,
    null_variables,
    null_search_count,
    model,
    history,
    schedule,
    continuation,
    tolerance
});

impl State {
    pub(super) fn new(settings: &Settings) -> Self {
        let origin = Solution { x: Arc::new(settings.x0.clone()), value: f64::NAN };
        Self {
            has_started: false,
            step_count: 0,
            status: None,
            gap: f64::INFINITY,
            iterate: Arc::new(Iterate {
                x: settings.x0.clone(),
                value: f64::NAN,
                gradient: Vec::new(),
            }),
            best: origin.clone(),
            origin,
            stage_start_value: f64::INFINITY,
            is_warm_start_untested: settings.x0 != settings.start,
            needs_verification: false,
            unconfirmed_step_count: 0,
            null_variables: Vec::new(),
            null_search_count: 0,
            model: None,
            history: History::default(),
            schedule: SampleSchedule::default(),
            continuation: Continuation::default(),
            tolerance: Tolerance::new(settings.tol),
        }
    }
}

/// A paused run. It shares its arrays with the solver, so that pausing copies no data.
#[derive(Clone)]
pub struct Snapshot {
    state: State,
    oracle_state: Vec<f64>,
}

persist_fields!(Snapshot { state, oracle_state });

impl Snapshot {
    pub fn encode(&self) -> Vec<f64> {
        let mut values = vec![SNAPSHOT_VERSION];
        self.write(&mut values);
        values.push(compute_checksum(&values));
        values
    }

    /// Returns None if `values` is damaged or of another version.
    pub fn decode(values: &[f64]) -> Option<Self> {
        let (checksum, content) = values.split_last()?;
        let [SNAPSHOT_VERSION, input @ ..] = content else { return None };
        (*checksum == compute_checksum(content)).then(|| Self::read(&mut &input[..]))?
    }
}

impl<O: Oracle> Solver<O> {
    pub fn save_snapshot(&mut self) -> Snapshot {
        let mut state = self.state.clone();
        state.model.iter_mut().for_each(HessianModel::discard_factor);
        Snapshot { state, oracle_state: self.oracle.save_state() }
    }

    /// Continues a new solver from `snapshot`. If there is none, or if the objective or `tol` has
    /// changed since, x0 remains as a warm start.
    pub fn resume(
        &mut self,
        snapshot: Option<Snapshot>,
        step_count: usize,
        rows_read: u64,
    ) -> Result<()> {
        if let Some(Snapshot { state, oracle_state }) =
            snapshot.filter(|snapshot| self.is_compatible(&snapshot.state))
        {
            let initial = std::mem::replace(&mut self.state, state);
            self.apply_continuation();
            self.oracle.restore_state(&oracle_state);
            let expected = self.state.iterate.clone();
            let actual = self.oracle.evaluate(expected.x.clone(), self.state.schedule.rows())?;
            self.oracle.restore_state(&oracle_state);
            let is_same_objective = (actual.value - expected.value).abs()
                <= 1e-13 * actual.value.abs()
                && (actual.gradient.iter().zip(&expected.gradient))
                    .all(|(a, b)| (a - b).abs() <= 1e-6 * a.abs().max(actual.value.abs() * 1e-6));
            if !is_same_objective {
                self.state = initial;
                self.apply_continuation();
            }
        }
        self.state.step_count = step_count;
        self.set_rows_read(rows_read);
        Ok(())
    }

    fn is_compatible(&self, state: &State) -> bool {
        let satisfies_tol = state.tolerance.tol() == self.settings.tol
            || state.status.is_some_and(Status::is_converged)
                && state.tolerance.tol() < self.settings.tol;
        state.has_started
            && satisfies_tol
            && state.iterate.x.len() == self.domain.dimension()
            && state.continuation.term_count() == self.structure.smoothing_triggers.len()
    }
}
