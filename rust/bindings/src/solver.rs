//! A run of the default solver, which Python advances in time slices.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use storm_engine::oracle::{
    Evaluator, ExternalPass, HessianProgram, LagrangianHessian, ModelOracle, NonsmoothTerm,
    OracleSource, Predictor, PredictorKind, ProgramSource, RowHessian,
};
use storm_numerics::error::{Error, Result};
use storm_numerics::prox::Prox;
use storm_runtime::parallel::ParallelContext;
use storm_solver::{FeasibleSet, Settings, Singularity, SmoothingTrigger, Snapshot, Structure};

use crate::model::{Array, Model, PyBlock, PyInstruction, PyOutput, convert_outputs};
use crate::{Signals, convert_error};

type Floats<'py> = Bound<'py, PyArray1<f64>>;

/// Mirrors `SolverObjective` in `_optimize/solver_objective.py`.
#[derive(FromPyObject)]
struct PyObjective<'py> {
    original: PyEvaluator<'py>,
    smoothed: Option<PyEvaluator<'py>>,
    nonsmooth_terms: Vec<(usize, usize, String)>,
    curvature: Option<PyCurvature<'py>>,
    structure: PyStructure<'py>,
    blocks: Vec<PyBlock<'py>>,
}

/// A model, and its `ExternalPass` if it has one: a function, a row count and the rows of a pass.
#[derive(FromPyObject)]
struct PyEvaluator<'py>(Bound<'py, Model>, Option<(Py<PyAny>, usize, u64)>);

/// Mirrors `Structure` in `_compiler/structure.py`.
#[derive(FromPyObject)]
struct PyStructure<'py> {
    is_convex: bool,
    is_nonnegative: bool,
    is_quadratic: bool,
    has_singular_root: bool,
    ridge: Array<'py>,
    singularities: Vec<(usize, f64, bool)>,
    penalized_groups: Vec<Vec<usize>>,
}

/// This and the next two mirror `_compiler/curvature.py`.
#[derive(FromPyObject)]
struct PyCurvature<'py>(PyProgram<'py>, Vec<(usize, Vec<PyPredictor>, PyProgram<'py>)>);

#[derive(FromPyObject)]
struct PyProgram<'py>(Vec<PyInstruction<'py>>, Vec<usize>, Vec<Vec<PyOutput>>);

#[derive(FromPyObject)]
struct PyPredictor(String, usize, usize, usize);

impl PyProgram<'_> {
    fn convert(
        self,
        model: &storm_runtime::model::Model,
        reads_rows: bool,
    ) -> PyResult<HessianProgram> {
        let instructions = self.0.iter().map(PyInstruction::convert).collect::<PyResult<_>>()?;
        let results = self.2.iter().map(|result| convert_outputs(result)).collect();
        HessianProgram::new(
            ProgramSource { instructions, segment_sizes: self.1, results },
            model,
            reads_rows,
        )
        .map_err(convert_error)
    }
}

impl PyPredictor {
    fn convert(&self) -> Predictor {
        let &Self(ref operation, field, size, coefficient_offset) = self;
        let kind = match operation.as_str() {
            "row_dot" => PredictorKind::RowDot { field },
            "lookup" => PredictorKind::Lookup { field },
            _ => PredictorKind::Direct,
        };
        Predictor { kind, size, coefficient_offset }
    }
}

impl PyCurvature<'_> {
    fn convert(
        self,
        model: &storm_runtime::model::Model,
        is_convex: bool,
    ) -> PyResult<LagrangianHessian> {
        let mut datasets = Vec::new();
        for (dataset, predictors, program) in self.1 {
            let predictors = predictors.iter().map(PyPredictor::convert).collect();
            datasets.push(RowHessian::new(dataset, predictors, program.convert(model, true)?));
        }
        Ok(LagrangianHessian::new(self.0.convert(model, false)?, datasets, model, is_convex))
    }
}

fn parse_trigger(name: &str) -> SmoothingTrigger {
    match name {
        "collapse" => SmoothingTrigger::Collapse,
        "short_steps" => SmoothingTrigger::ShortSteps,
        _ => SmoothingTrigger::Start,
    }
}

struct PyExternalPass {
    function: Py<PyAny>,
    row_count: usize,
    rows_per_pass: u64,
}

impl ExternalPass for PyExternalPass {
    fn evaluate(&mut self, x: &[f64], smoothing: &[f64]) -> Result<(f64, Vec<f64>)> {
        let result = Python::attach(|py| {
            let arguments = (PyArray1::from_slice(py, x), PyArray1::from_slice(py, smoothing));
            let (value, gradient): (f64, Array) =
                self.function.bind(py).call1(arguments)?.extract()?;
            Ok((value, gradient.as_array().to_vec()))
        });
        result.map_err(|exception: PyErr| Error::Callback(Arc::new(exception)))
    }

    fn row_count(&self) -> usize {
        self.row_count
    }

    fn rows_per_pass(&self) -> u64 {
        self.rows_per_pass
    }
}

/// Interrupts an iteration at `max_time`.
#[derive(Default)]
struct Deadline {
    instant: Option<Instant>,
    /// Only iterations are interrupted, and not the evaluation of a result.
    is_enabled: AtomicBool,
    has_interrupted: AtomicBool,
}

impl Deadline {
    fn should_interrupt(&self) -> bool {
        let is_due = self.is_enabled.load(Ordering::Relaxed)
            && self.instant.is_some_and(|instant| Instant::now() >= instant);
        self.has_interrupted.fetch_or(is_due, Ordering::Relaxed);
        is_due
    }
}

/// The state of a paused solver, which is encoded only when it is saved.
#[pyclass(module = "storm_fast._core", frozen)]
pub(crate) struct SolverState(Snapshot);

#[pymethods]
impl SolverState {
    fn encode<'py>(&self, py: Python<'py>) -> Floats<'py> {
        PyArray1::from_vec(py, py.detach(|| self.0.encode()))
    }
}

#[derive(FromPyObject)]
enum PySnapshot<'py> {
    Paused(Bound<'py, SolverState>),
    Encoded(Array<'py>),
}

#[pyclass(module = "storm_fast._core")]
pub(crate) struct Solver {
    solver: storm_solver::Solver<ModelOracle>,
    signals: Signals,
    deadline: Arc<Deadline>,
}

#[pymethods]
impl Solver {
    #[new]
    fn new(
        objective: PyObjective,
        tol: f64,
        seed: u64,
        threads: usize,
        points: (Array, Array),
        timeout: f64,
    ) -> PyResult<Self> {
        let PyObjective { original, smoothed, nonsmooth_terms, curvature, structure, blocks } =
            objective;
        let instant = Duration::try_from_secs_f64(timeout.max(0.0))
            .ok()
            .and_then(|timeout| Instant::now().checked_add(timeout));
        let (signals, deadline) =
            (Signals::default(), Arc::new(Deadline { instant, ..Deadline::default() }));
        let build_evaluator = |PyEvaluator(model, external), term_count| {
            let build_pass = |(function, row_count, rows_per_pass)| {
                Box::new(PyExternalPass { function, row_count, rows_per_pass }) as _
            };
            let (mut poll_signals, deadline) = (signals.create_poll(), deadline.clone());
            let context = ParallelContext::new(
                threads,
                Box::new(move || poll_signals() || deadline.should_interrupt()),
            );
            Evaluator::new(model.get().0.clone(), context, external.map(build_pass), term_count)
                .map_err(convert_error)
        };
        let model = smoothed.as_ref().unwrap_or(&original).0.get().0.clone();
        let original = build_evaluator(original, 0)?;
        let (evaluator, unsmoothed) = match smoothed {
            Some(smoothed) => (build_evaluator(smoothed, nonsmooth_terms.len())?, Some(original)),
            None => (original, None),
        };
        let oracle = ModelOracle::new(OracleSource {
            evaluator,
            unsmoothed,
            nonsmooth_terms: (nonsmooth_terms.iter())
                .map(|&(level, magnitude_instruction, _)| NonsmoothTerm {
                    level,
                    magnitude_instruction,
                })
                .collect(),
            hessian: curvature
                .map(|curvature| curvature.convert(&model, structure.is_convex))
                .transpose()?,
            is_quadratic: structure.is_quadratic,
            seed,
        });
        let structure = Structure {
            is_convex: structure.is_convex,
            is_nonnegative: structure.is_nonnegative,
            is_quadratic: structure.is_quadratic,
            has_singular_root: structure.has_singular_root,
            ridge: structure.ridge.to_vec()?,
            smoothing_triggers: nonsmooth_terms.iter().map(|term| parse_trigger(&term.2)).collect(),
            singularities: (structure.singularities.into_iter())
                .map(|(variable, location, is_lower_bound)| Singularity {
                    variable,
                    location,
                    is_lower_bound,
                })
                .collect(),
            penalized_groups: structure.penalized_groups,
        };
        let blocks: Vec<_> = blocks.iter().map(PyBlock::convert).collect::<PyResult<_>>()?;
        Prox::new(blocks.clone()).map_err(PyValueError::new_err)?;
        let settings = Settings { tol, seed, x0: points.0.to_vec()?, start: points.1.to_vec()? };
        let solver =
            storm_solver::Solver::new(oracle, structure, FeasibleSet::new(blocks), settings)
                .map_err(convert_error)?;
        Ok(Self { solver, signals, deadline })
    }

    fn resume(
        &mut self,
        py: Python,
        snapshot: PySnapshot,
        step_count: usize,
        rows_read: u64,
    ) -> PyResult<()> {
        let snapshot = match snapshot {
            PySnapshot::Paused(state) => Some(state.get().0.clone()),
            PySnapshot::Encoded(values) => Snapshot::decode(&values.to_vec()?),
        };
        self.signals.run_detached(py, || self.solver.resume(snapshot, step_count, rows_read))
    }

    /// With `is_step_limit`, a run that arrives at step `until` may still converge there.
    fn advance(
        &mut self,
        py: Python,
        until: usize,
        seconds: f64,
        is_step_limit: bool,
    ) -> PyResult<()> {
        let duration = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        self.signals.run_detached(py, || {
            self.deadline.is_enabled.store(true, Ordering::Relaxed);
            let mut result = self.solver.advance(until, duration);
            if result.is_ok() && is_step_limit && self.solver.step_count() == until {
                result = self.solver.finish_without_step();
            }
            self.deadline.is_enabled.store(false, Ordering::Relaxed);
            if self.deadline.has_interrupted.swap(false, Ordering::Relaxed) {
                Ok(())
            } else {
                result
            }
        })
    }

    #[getter]
    fn step(&self) -> usize {
        self.solver.step_count()
    }

    #[getter]
    fn rows_read(&self) -> u64 {
        self.solver.rows_read()
    }

    #[getter]
    fn finished(&self) -> bool {
        self.solver.status().is_some()
    }

    #[getter]
    fn status(&self) -> Option<String> {
        self.solver.status().map(|status| format!("{status:?}"))
    }

    #[getter]
    fn gap(&self) -> f64 {
        self.solver.gap()
    }

    fn compute_lower_bound(&self) -> f64 {
        self.solver.compute_lower_bound()
    }

    fn compute_max_mean_to_std(&self) -> f64 {
        self.solver.oracle().compute_max_mean_to_std()
    }

    fn x<'py>(&self, py: Python<'py>) -> Floats<'py> {
        PyArray1::from_slice(py, self.solver.x())
    }

    fn get_solution<'py>(
        &mut self,
        py: Python<'py>,
        may_evaluate: bool,
    ) -> PyResult<(Floats<'py>, f64)> {
        let (x, value) =
            self.signals.run_detached(py, || self.solver.get_solution(may_evaluate))?;
        Ok((PyArray1::from_vec(py, x), value))
    }

    fn save_snapshot(&mut self) -> SolverState {
        SolverState(self.solver.save_snapshot())
    }

    /// Five values per record: step, rows read, seconds, objective and gradient norm.
    fn history<'py>(&self, py: Python<'py>) -> Floats<'py> {
        let values = self.solver.records().iter().flat_map(|record| {
            [
                record.step as f64,
                record.rows_read as f64,
                record.seconds,
                record.value,
                record.gradient_norm,
            ]
        });
        PyArray1::from_iter(py, values)
    }
}
