//! The extension module `storm_fast._core`. It converts arguments and releases the GIL.

mod callback;
mod coupled;
mod kernels;
mod model;
mod plans;
mod run;
mod solver;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::create_exception;
use pyo3::exceptions::{PyArithmeticError, PyKeyboardInterrupt, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use storm_numerics::error::Error;
use storm_runtime::parallel::ParallelContext;

create_exception!(
    storm_fast._core,
    Diverged,
    PyArithmeticError,
    "A run diverged. `args` is (step, level)."
);

/// The minimum interval between signal checks, which can block while acquiring the GIL.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(40);

fn convert_error(error: Error) -> PyErr {
    match error {
        Error::Invalid(message) => PyValueError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        Error::Callback(error) => match error.downcast_ref::<PyErr>() {
            Some(exception) => Python::attach(|py| exception.clone_ref(py)),
            None => PyRuntimeError::new_err(error.to_string()),
        },
        Error::Diverged { step, level } => Diverged::new_err((step, level)),
    }
}

/// Runs Python's signal handlers during long computations, and stores any exception they raise.
#[derive(Clone, Default)]
struct Signals(Arc<Mutex<Option<PyErr>>>);

impl Signals {
    fn create_parallel_context(&self, thread_count: usize) -> ParallelContext {
        ParallelContext::new(thread_count, Box::new(self.create_poll()))
    }

    fn create_poll(&self) -> impl FnMut() -> bool + use<> {
        let (exception, mut last_check_time) = (self.0.clone(), Instant::now());
        move || {
            if last_check_time.elapsed() < SIGNAL_CHECK_INTERVAL {
                return false;
            }
            last_check_time = Instant::now();
            let error = Python::try_attach(|py| py.check_signals().err()).flatten();
            let mut exception = exception.lock().unwrap_or_else(PoisonError::into_inner);
            *exception = error;
            exception.is_some()
        }
    }

    /// Runs `operation` with the GIL released. A signal handler's exception replaces its error.
    fn run_detached<T: Send>(
        &self,
        py: Python,
        operation: impl FnOnce() -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let take_exception = || self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(operation)
            .map_err(|error| take_exception().unwrap_or_else(|| convert_error(error)))
    }
}

#[pymodule]
mod _core {
    use pyo3::prelude::*;
    use pyo3::types::IntoPyDict;
    use storm_numerics::elementwise::Function;

    #[pymodule_export]
    use super::{Diverged, model::Model};

    #[pymodule_export]
    use super::run::{Run, compute_batch_sizes, get_next_record_step};

    #[pymodule_export]
    use super::kernels::{MomentumKernel, ProjectionKernel};

    #[pymodule_export]
    use super::coupled::{Coupling, TaskHandle, evaluate_levels};

    #[pymodule_export]
    const TILE_WIDTH: usize = storm_ir::tile::TILE_WIDTH;

    #[pymodule_export]
    use super::plans::{export_plans, generate_cuda_prelude};

    #[pymodule_export]
    use super::solver::{Solver, SolverState};

    #[pymodule_export]
    const JIT_THRESHOLD: u64 = storm_engine::methods::run::JIT_THRESHOLD;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialize_module(module: &Bound<PyModule>) -> PyResult<()> {
        let arities = Function::ALL.iter().map(|function| (function.name(), function.arity()));
        module.add("ELEMENTWISE_ARITIES", arities.into_py_dict(module.py())?)
    }

    #[pyfunction]
    fn detect_simd_levels() -> Vec<&'static str> {
        storm_numerics::simd::detect_simd_levels().into_iter().map(|(name, _)| name).collect()
    }

    /// Follows the CPU affinity and a container's CPU quota, which Python cannot query.
    #[pyfunction]
    fn get_available_thread_count() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }
}
