//! Bindings for coupled runs and level evaluation, which the studies use.

use std::sync::Arc;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use storm_engine::coupled;
use storm_engine::coupled::CoupledError;
use storm_numerics::error::Error;

use crate::model::{Array, Model};
use crate::run::PySettings;
use crate::{Diverged, Signals, convert_error};

/// Shares a task's progress and cancellation flag between threads.
#[pyclass(frozen, module = "storm_fast._core")]
pub struct TaskHandle(Arc<coupled::TaskHandle>);

#[pymethods]
impl TaskHandle {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    #[getter]
    fn completed_fraction(&self) -> f64 {
        self.0.completed_fraction()
    }

    /// Stores `completed_fraction`. Raises `KeyboardInterrupt` if the task has been cancelled.
    fn report_progress(&self, completed_fraction: f64) -> PyResult<()> {
        self.0.report_progress(completed_fraction).map_err(convert_error)
    }
}

type Vector<'py> = Bound<'py, PyArray1<f64>>;

/// The model, settings, initial point and recorded steps of a `_backends.protocol.RunRequest`.
#[derive(FromPyObject)]
pub(crate) struct PyRunRequest<'py>(PyRef<'py, Model>, PySettings<'py>, Array<'py>, Vec<u64>);

#[pyclass(frozen, module = "storm_fast._core")]
pub struct Coupling(coupled::Coupling);

#[pymethods]
impl Coupling {
    #[new]
    fn new(
        base: PyRunRequest,
        replacement_model: &Model,
        dataset: usize,
        replaced_rows: Vec<usize>,
        auxiliary_values: Vec<Vec<f64>>,
    ) -> PyResult<Self> {
        let PyRunRequest(model, settings, x0, record_steps) = base;
        let base = (model.0.clone(), settings.convert()?, x0.to_vec()?, record_steps);
        Ok(Self(
            coupled::Coupling::new(
                base,
                replacement_model.0.clone(),
                dataset,
                replaced_rows,
                auxiliary_values,
            )
            .map_err(convert_error)?,
        ))
    }

    /// Returns the run indices of one `partition`, their concatenated distances, and the base run's
    /// last output. The arguments of a `Diverged` exception include the run index.
    fn compute_distances<'py>(
        &self,
        py: Python<'py>,
        seed: u64,
        partition: (usize, usize),
        task_handle: &TaskHandle,
    ) -> PyResult<(Vec<usize>, Vector<'py>, Vector<'py>)> {
        match py.detach(|| self.0.compute_distances(seed, partition, &task_handle.0)) {
            Ok((run_indices, distances, output)) => {
                Ok((run_indices, PyArray1::from_vec(py, distances), PyArray1::from_vec(py, output)))
            }
            Err(CoupledError { error: Error::Diverged { step, level }, run_index }) => {
                Err(Diverged::new_err((step, level, run_index)))
            }
            Err(coupled_error) => Err(convert_error(coupled_error.error)),
        }
    }
}

/// Returns each level's minibatch values and Jacobians at the inputs stored in `state`, in the
/// state layout.
#[pyfunction]
pub(crate) fn evaluate_levels<'py>(
    py: Python<'py>,
    model: &Model,
    state: Array,
    batches: Option<Vec<Vec<usize>>>,
    with_constants: bool,
    threads: usize,
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let (state, signals) = (state.to_vec()?, Signals::default());
    let (model, parallel_context) = (model.0.clone(), signals.create_parallel_context(threads));
    let evaluate = || {
        coupled::evaluate_levels(
            model,
            &state,
            batches.as_deref(),
            with_constants,
            parallel_context,
        )
    };
    Ok(PyArray1::from_vec(py, signals.run_detached(py, evaluate)?))
}
