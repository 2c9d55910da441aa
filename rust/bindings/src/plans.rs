//! Exports a model's plans as tuples, from which `_backends/cuda` generates CUDA source.

use numpy::PyArray1;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use storm_engine::estimators::EstimatorUpdate;
use storm_engine::methods::output::OUTPUT_STREAM;
use storm_engine::methods::run::DIVERGENCE_FACTOR;
use storm_engine::methods::{MAX_BATCH_SIZE, Phase};
use storm_engine::safeguards::{LOG_SCALE_RESET_THRESHOLD, RENORMALIZATION_THRESHOLD};
use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::{
    Accumulation, Address, Factor, Op, Operand, SETTING_SLOT_COUNT, Space, UpdateRule,
};
use storm_ir::program::Operation;
use storm_numerics::elementwise::generate_cuda_functions;
use storm_numerics::prox::{CANCELLATION_LIMIT, MAX_UNSAFEGUARDED_ITERATIONS};

use crate::convert_error;
use crate::model::Model;
use crate::run::PySettings;

type Object<'py> = Bound<'py, PyAny>;
/// A plan's role, level, operations and temporaries size.
type ExportedPlan<'py> = (&'static str, usize, Vec<Object<'py>>, usize);
/// A memory space, an offset and a size.
type Span = (&'static str, usize, usize);

/// Returns CUDA source for the elementwise functions, and for the constants of the step loop, the
/// safeguards and the projections.
#[pyfunction]
pub(crate) fn generate_cuda_prelude() -> String {
    macro_rules! declare_constants {
        ($($c_type:literal $name:ident),*) => {
            [$(format!("constexpr {} {} = {:?};\n", $c_type, stringify!($name), $name)),*].concat()
        };
    }
    let constants = declare_constants!(
        "double" CANCELLATION_LIMIT,
        "double" DIVERGENCE_FACTOR,
        "double" LOG_SCALE_RESET_THRESHOLD,
        "double" RENORMALIZATION_THRESHOLD,
        "int" MAX_BATCH_SIZE,
        "int" MAX_UNSAFEGUARDED_ITERATIONS,
        "u64" OUTPUT_STREAM
    );
    constants + &generate_cuda_functions()
}

/// Returns the name of `space` in the exported tuples.
fn get_space_name(space: Space) -> &'static str {
    match space {
        Space::Current => "current",
        Space::Previous => "previous",
        Space::Scratch => "scratch",
        Space::Constants => "constants",
        Space::Temporaries => "temporaries",
        Space::RowValues => "row_values",
        Space::PartialSums => "partial_sums",
    }
}

/// Returns the plans of a method, or of a full-batch evaluation if `settings` is `None`.
///
/// Also returns the constants that they read and, for each group field, its index and the offset of
/// its inverse group fractions in those constants.
#[pyfunction]
#[expect(clippy::type_complexity)]
pub(crate) fn export_plans<'py>(
    py: Python<'py>,
    model: &Model,
    settings: Option<PySettings>,
    with_gradient: bool,
) -> PyResult<(Vec<ExportedPlan<'py>>, Bound<'py, PyArray1<f64>>, Vec<(usize, usize)>)> {
    let model = &*model.0;
    let mut tasks = Vec::new();
    let update = match settings {
        None => EstimatorUpdate::new_minibatch(model, with_gradient).map_err(convert_error)?,
        Some(settings) => {
            let method = settings.convert()?.method;
            method.validate(model).map_err(convert_error)?;
            let last_level = model.level_count() - 1;
            tasks.push(("proximal_step", 0, method.get_proximal_task()));
            tasks.push((
                "objective",
                last_level,
                Task::Estimate(EstimateSpec::new_values_only(last_level)),
            ));
            method
                .build_update(model, Phase::Step { is_single_row: false })
                .map_err(convert_error)?
        }
    };
    tasks.extend(update.iter_tasks().flat_map(list_task_variants));
    let export_plan = |(role, level, task)| {
        let plan = model.get_plan(task).map_err(convert_error)?;
        let ops = Exporter { py }.export_ops(&plan.ops)?;
        PyResult::Ok((role, level, ops, plan.temporaries_size.max(SETTING_SLOT_COUNT)))
    };
    let group_fraction_offsets =
        model.program.instructions.iter().enumerate().filter_map(|(index, instruction)| {
            match instruction.operation {
                Operation::InverseGroupFractions { field } => {
                    Some((field, model.get_constant_address(index).offset))
                }
                _ => None,
            }
        });
    Ok((
        tasks.into_iter().map(export_plan).collect::<PyResult<_>>()?,
        PyArray1::from_slice(py, &model.constants),
        group_fraction_offsets.collect(),
    ))
}

/// Returns `task` and the variants that initialization, a refresh or a safeguard can substitute for
/// it, each with its role and level.
fn list_task_variants(task: Task) -> Vec<(&'static str, usize, Task)> {
    match task {
        Task::Estimate(tracked @ EstimateSpec { level, .. }) => {
            let reinitialized = tracked.reinitialize();
            let mut estimates = vec![
                ("tracked", tracked),
                ("reinitialized", reinitialized),
                ("values", EstimateSpec { jacobian_rule: None, ..reinitialized }),
                ("jacobians", EstimateSpec { value_rule: None, ..reinitialized }),
            ];
            if tracked.value_rule != reinitialized.value_rule {
                estimates
                    .push(("reset", EstimateSpec { with_batch_jacobian: false, ..reinitialized }));
            }
            let tasks =
                estimates.into_iter().map(|(role, spec)| (role, level, Task::Estimate(spec)));
            tasks.chain([("batch_max", level, Task::BatchMax { level })]).collect()
        }
        Task::Check { level } => vec![("check", level, task)],
        Task::ClipJacobian { level } => vec![("clip_jacobian", level, task)],
        Task::Direction { has_radius, .. } => vec![
            ("tracked_direction", 0, task),
            (
                "reinitialized_direction",
                0,
                Task::Direction { rule: UpdateRule::Minibatch, has_radius },
            ),
        ],
        _ => Vec::new(),
    }
}

/// Converts operations to tuples.
struct Exporter<'py> {
    py: Python<'py>,
}

impl<'py> Exporter<'py> {
    fn export_span(&self, Address { space, offset }: Address, size: usize) -> Span {
        (get_space_name(space), offset, size)
    }

    fn export_operand(&self, operand: &Operand) -> Span {
        self.export_span(operand.address, operand.size)
    }

    fn export_term(
        &self,
        Factor { constant, multiplier }: Factor,
        source: Span,
    ) -> (f64, Option<Span>, Span) {
        (constant, multiplier.map(|multiplier| self.export_span(multiplier, 1)), source)
    }

    fn export_indices(&self, indices: &[usize]) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_iter(self.py, indices.iter().map(|&i| i as i64))
    }

    fn export_ops(&self, ops: &[Op]) -> PyResult<Vec<Object<'py>>> {
        ops.iter().map(|op| self.export_op(op)).collect()
    }

    fn export_op(&self, op: &Op) -> PyResult<Object<'py>> {
        let (py, get_span) = (self.py, |operand| self.export_operand(operand));
        match op {
            Op::Map { function, destination, args: [a, b] } => {
                let name = function.name();
                ("map", get_span(destination), name, get_span(a), get_span(b)).into_bound_py_any(py)
            }
            Op::LinearCombination { destination, size, terms, row: None } => {
                let terms = terms.iter().map(|&(factor, address)| {
                    self.export_term(factor, self.export_span(address, *size))
                });
                ("linear_combination", self.export_span(*destination, *size), Vec::from_iter(terms))
                    .into_bound_py_any(py)
            }
            Op::WeightedSum { destination, terms } => {
                let terms = terms
                    .iter()
                    .map(|(factor, source)| self.export_term(*factor, get_span(source)));
                ("weighted_sum", get_span(destination), Vec::from_iter(terms)).into_bound_py_any(py)
            }
            Op::Gather { destination, source, indices } => {
                ("gather", get_span(destination), get_span(source), self.export_indices(indices))
                    .into_bound_py_any(py)
            }
            Op::Scatter { destination, source, indices, is_max } => (
                "scatter",
                get_span(destination),
                get_span(source),
                self.export_indices(indices),
                is_max,
            )
                .into_bound_py_any(py),
            Op::Matmul { destination, args: [a, b], shape } => {
                ("matmul", get_span(destination), get_span(a), get_span(b), shape)
                    .into_bound_py_any(py)
            }
            Op::Check { source, lower, upper } => {
                ("check", get_span(source), lower, upper).into_bound_py_any(py)
            }
            Op::Prox { x } => ("prox", self.export_span(*x, 0)).into_bound_py_any(py),
            Op::Pass(pass) => {
                let ops = self.export_ops(&pass.ops)?;
                ("pass", pass.dataset, pass.stream, ops).into_bound_py_any(py)
            }
            Op::Load { destination, read } => {
                ("load", get_span(destination), read.field).into_bound_py_any(py)
            }
            Op::RowDot { pairs, read } => {
                let pairs = pairs.iter().map(|&(coefficients, destination)| {
                    (self.export_span(coefficients, 0), self.export_span(destination, 1))
                });
                ("row_dot", Vec::from_iter(pairs), read.field).into_bound_py_any(py)
            }
            Op::Lookup { destination, table, read } => {
                ("lookup", get_span(destination), self.export_span(*table, 0), read.field)
                    .into_bound_py_any(py)
            }
            Op::OneHot { destination, read } => {
                ("onehot", get_span(destination), read.field).into_bound_py_any(py)
            }
            Op::Accumulate(Accumulation {
                source,
                outer_field,
                group_keys,
                offsets,
                target,
                ..
            }) => {
                let group_keys =
                    Vec::from_iter(group_keys.iter().map(|(read, stride)| (read.field, stride)));
                let (destination, outer_field) = (
                    self.export_span(target.destination, target.size),
                    outer_field.map(|read| read.field),
                );
                (
                    "accumulate",
                    destination,
                    get_span(source),
                    outer_field,
                    group_keys,
                    self.export_indices(offsets),
                    target.is_max,
                )
                    .into_bound_py_any(py)
            }
            _ => Err(PyValueError::new_err(
                "the GPU backend does not support an operation of this problem",
            )),
        }
    }
}
