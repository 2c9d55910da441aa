//! A run of a named method, which Python advances in time slices.

use std::time::Duration;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use storm_engine::methods::output::OutputRule;
use storm_engine::methods::run::{RunSettings, Snapshot, StepState};
use storm_engine::methods::schedule::Schedule;
use storm_engine::methods::{Method, MethodKind, run};
use storm_engine::safeguards::SafeguardCounts;
use storm_runtime::streams::IndexSequence;

use crate::model::{Array, Model};
use crate::{Signals, convert_error};

#[derive(FromPyObject)]
pub(crate) struct PySchedule<'py>(String, Array<'py>);

/// Mirrors `_methods.settings.EngineSettings`.
#[derive(FromPyObject)]
pub(crate) struct PySettings<'py> {
    method_name: String,
    step_size: PySchedule<'py>,
    beta: PySchedule<'py>,
    batch_size: PySchedule<'py>,
    initial_batch_size: usize,
    radius: Option<f64>,
    period: u64,
    refresh_batch_sizes: Option<[usize; 3]>,
    seed: u64,
    index_sequences: Option<Vec<(Array<'py, i64>, Array<'py, i64>)>>,
    output: String,
    mu: f64,
    jit_threshold: u64,
}

/// The state, output point, counts and accumulators of a `_backends.protocol.RunSnapshot`.
type PySnapshot<A> = (A, A, [u64; 6], [f64; 3]);
type Floats<'py> = Bound<'py, PyArray1<f64>>;

impl PySchedule<'_> {
    fn convert(&self) -> PyResult<Schedule> {
        Ok(match (self.0.as_str(), self.1.as_slice()?) {
            ("constant", &[value]) => Schedule::Constant(value),
            ("power", &[initial, power, offset]) => Schedule::Power { initial, power, offset },
            ("adaptive", &[k, w, c]) => Schedule::Adaptive { k, w, c },
            ("sequence", values) => Schedule::Sequence(values.to_vec()),
            (kind, parameters) => {
                let message = format!("invalid schedule {kind:?} with parameters {parameters:?}");
                return Err(PyValueError::new_err(message));
            }
        })
    }
}

/// Returns the batch size of `schedule` at each of `indices`. Index `t` applies to step `t + 1`.
#[pyfunction]
pub(crate) fn compute_batch_sizes<'py>(
    py: Python<'py>,
    schedule: PySchedule,
    indices: Array<i64>,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let schedule = schedule.convert()?;
    let get_batch_size = |&t: &i64| schedule.get_batch_size(t.max(0) as u64) as i64;
    Ok(PyArray1::from_iter(py, indices.as_slice()?.iter().map(get_batch_size)))
}

/// Returns the first step after `step` that a run's history records.
#[pyfunction]
pub(crate) fn get_next_record_step(step: u64) -> u64 {
    run::get_next_record_step(step)
}

impl PySettings<'_> {
    pub(crate) fn convert(&self) -> PyResult<RunSettings> {
        let kind = match self.method_name.as_str() {
            "storm" | "svmr" => MethodKind::Svmr,
            "cover" => MethodKind::Cover,
            "sarahc" => MethodKind::Sarah {
                period: self.period,
                refresh_batch_sizes: self.refresh_batch_sizes,
            },
            "sgd" => MethodKind::Sgd,
            "scgd" => MethodKind::Scgd,
            "scsc" => MethodKind::Scsc,
            "nasa" => MethodKind::Nasa,
            other => return Err(PyValueError::new_err(format!("unknown method {other:?}"))),
        };
        let output_rule = match self.output.as_str() {
            "last" => OutputRule::Last,
            "average" | "weighted" => OutputRule::Weighted { mu: self.mu },
            "uniform" => OutputRule::Uniform,
            other => return Err(PyValueError::new_err(format!("unknown output {other:?}"))),
        };
        // Copied, because unchecked reads rely on the indices and Python could mutate the arrays.
        let copy_indices = |array: &Array<i64>| {
            PyResult::Ok(array.as_slice()?.iter().map(|&i| i as usize).collect())
        };
        let convert_sequence = |(row_indices, step_offsets): &(Array<i64>, Array<i64>)| {
            Ok(IndexSequence {
                row_indices: copy_indices(row_indices)?,
                step_offsets: copy_indices(step_offsets)?,
            })
        };
        let index_sequences = self
            .index_sequences
            .as_ref()
            .map(|sequences| sequences.iter().map(convert_sequence).collect::<PyResult<_>>());
        let method = Method {
            kind,
            step_size: self.step_size.convert()?,
            beta: self.beta.convert()?,
            batch_size: self.batch_size.convert()?,
            initial_batch_size: self.initial_batch_size,
            radius: self.radius,
        };
        Ok(RunSettings {
            method,
            seed: self.seed,
            index_sequences: index_sequences.transpose()?,
            output_rule,
            jit_threshold: self.jit_threshold,
        })
    }
}

#[pyclass(module = "storm_fast._core")]
pub struct Run {
    run: run::Run,
    signals: Signals,
}

#[pymethods]
impl Run {
    #[staticmethod]
    fn start(
        py: Python,
        model: &Model,
        settings: PySettings,
        threads: usize,
        x0: Array,
    ) -> PyResult<Self> {
        let (settings, x0, signals) = (settings.convert()?, x0.to_vec()?, Signals::default());
        let (model, parallel_context) = (model.0.clone(), signals.create_parallel_context(threads));
        let run =
            signals.run_detached(py, || run::Run::start(model, settings, parallel_context, &x0))?;
        Ok(Self { run, signals })
    }

    #[staticmethod]
    fn resume(
        model: &Model,
        settings: PySettings,
        threads: usize,
        snapshot: PySnapshot<Array>,
    ) -> PyResult<Self> {
        let (state, output, counts, [squared_norm_sum, divergence_threshold, output_weight]) =
            snapshot;
        let [step, rows_read, clip_count, reset_count, rescale_count, restart_count] = counts;
        let step_state = StepState {
            step,
            rows_read,
            clip_count,
            squared_norm_sum,
            divergence_threshold,
            output: output.to_vec()?,
            output_weight,
        };
        let snapshot = Snapshot {
            state: state.to_vec()?,
            step_state,
            safeguard_counts: SafeguardCounts { reset_count, rescale_count, restart_count },
        };
        let signals = Signals::default();
        let run = run::Run::resume(
            model.0.clone(),
            settings.convert()?,
            signals.create_parallel_context(threads),
            snapshot,
        )
        .map_err(convert_error)?;
        Ok(Self { run, signals })
    }

    fn advance(&mut self, py: Python, end_step: u64, seconds: f64) -> PyResult<()> {
        let time_limit = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        self.signals.run_detached(py, || self.run.advance(end_step, time_limit))
    }

    #[getter]
    fn step(&self) -> u64 {
        self.run.step_state.step
    }

    #[getter]
    fn rows_read(&self) -> u64 {
        self.run.step_state.rows_read
    }

    /// Always false, because a named method has no termination criterion.
    #[getter]
    fn finished(&self) -> bool {
        false
    }

    fn x<'py>(&self, py: Python<'py>) -> Floats<'py> {
        PyArray1::from_slice(py, self.run.estimators.x())
    }

    fn output<'py>(&self, py: Python<'py>) -> Floats<'py> {
        PyArray1::from_slice(py, self.run.output())
    }

    fn create_snapshot<'py>(&self, py: Python<'py>) -> PySnapshot<Floats<'py>> {
        let Snapshot { state, step_state, safeguard_counts } = self.run.create_snapshot();
        let counts = [
            step_state.step,
            step_state.rows_read,
            step_state.clip_count,
            safeguard_counts.reset_count,
            safeguard_counts.rescale_count,
            safeguard_counts.restart_count,
        ];
        let accumulators = [
            step_state.squared_norm_sum,
            step_state.divergence_threshold,
            step_state.output_weight,
        ];
        (
            PyArray1::from_vec(py, state),
            PyArray1::from_vec(py, step_state.output),
            counts,
            accumulators,
        )
    }

    /// Returns five values per record: step, rows read, seconds, objective and gradient norm.
    fn history<'py>(&self, py: Python<'py>) -> Floats<'py> {
        let records = self.run.history.iter();
        let values = records.flat_map(|record| {
            [
                record.step as f64,
                record.rows_read as f64,
                record.seconds,
                record.estimate,
                record.gradient_norm,
            ]
        });
        PyArray1::from_iter(py, values)
    }
}
