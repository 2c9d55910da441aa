//! Builds a model from the compiler's tuples and NumPy's arrays.

use std::sync::Arc;

use numpy::{Element, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use storm_engine::estimators::Estimators;
use storm_engine::validation::check_length;
use storm_ir::program::{
    BoundsCheck, FieldShape, Instruction, Level, Operation, Output, Program, RescaledMean,
};
use storm_numerics::prox::{Domain, Prox, VariableBlock};
use storm_runtime::data::{ArrayView, CsrIndex, Field, FloatArray, Table};

use crate::callback::PyCallback;
use crate::{Signals, convert_error};

pub(crate) type Array<'py, T = f64> = PyReadonlyArray1<'py, T>;
pub(crate) type PyOutput = (usize, usize);

#[derive(FromPyObject)]
pub(crate) struct PyInstruction<'py>(String, Vec<usize>, usize, Array<'py, i64>, Array<'py>);

#[derive(FromPyObject)]
struct PyCheck<'py>(usize, f64, f64, Array<'py, i64>, Array<'py, i64>);

#[derive(FromPyObject)]
struct PyLevel<'py> {
    datasets: Vec<usize>,
    values: Vec<PyOutput>,
    jacobians: Vec<PyOutput>,
    rows: Array<'py, i64>,
    columns: Array<'py, i64>,
    squared_norm: usize,
    checks: Vec<PyCheck<'py>>,
    rescaled: Vec<(usize, PyOutput)>,
}

#[derive(FromPyObject)]
struct PyFieldSpec {
    dataset: usize,
    start: usize,
    width: usize,
    limit: usize,
}

#[derive(FromPyObject)]
struct PyProgram<'py> {
    tape: Vec<PyInstruction<'py>>,
    fields: Vec<PyFieldSpec>,
    levels: Vec<PyLevel<'py>>,
    gradient: Vec<PyOutput>,
    folded_gradient: Vec<PyOutput>,
    state_size: usize,
    callbacks: Vec<Bound<'py, PyAny>>,
}

#[derive(FromPyObject)]
enum PyFloatArray<'py> {
    F64(Array<'py>),
    F32(Array<'py, f32>),
}

/// A column's flat values, its width, any CSR row starts and column indices, and its group
/// fractions.
#[derive(FromPyObject)]
struct PyColumn<'py>(
    PyFloatArray<'py>,
    usize,
    Option<(Array<'py, i64>, Array<'py, i32>)>,
    Array<'py>,
);

/// A variable's length, its domain's kind, size and bounds, and its L1 weights.
#[derive(FromPyObject)]
pub(crate) struct PyBlock<'py>(usize, (String, f64, Array<'py>, Array<'py>), Array<'py>);

pub(crate) fn parse_simd_level(name: &str) -> PyResult<fearless_simd::Level> {
    let detected_level =
        storm_numerics::simd::detect_simd_levels().into_iter().find(|level| level.0 == name);
    let create_error =
        || PyValueError::new_err(format!("this CPU does not support SIMD level {name:?}"));
    detected_level.map(|level| level.1).ok_or_else(create_error)
}

fn borrow_array<T: Element>(array: &Array<T>) -> PyResult<ArrayView<T>> {
    let owner = Arc::new(array.as_any().clone().unbind());
    // SAFETY: `owner` is a strong reference to the array, and NumPy neither frees nor reallocates
    // the buffer of a referenced array unless `resize` is called with `refcheck=False`.
    Ok(unsafe { ArrayView::new(array.as_slice()?, owner) })
}

fn convert_pairs<T>(
    a: &Array<i64>,
    b: &Array<i64>,
    convert: impl Fn(i64) -> T,
) -> PyResult<Vec<(T, T)>> {
    Ok(a.as_slice()?.iter().zip(b.as_slice()?).map(|(&a, &b)| (convert(a), convert(b))).collect())
}

fn convert_output((instruction, offset): PyOutput) -> Output {
    Output { instruction, offset }
}

pub(crate) fn convert_outputs(outputs: &[PyOutput]) -> Vec<Output> {
    outputs.iter().copied().map(convert_output).collect()
}

impl PyInstruction<'_> {
    pub(crate) fn convert(&self) -> PyResult<Instruction> {
        let Self(name, args, size, ints, floats) = self;
        let operation =
            Operation::parse(name, ints.as_slice()?, floats.as_slice()?).map_err(convert_error)?;
        Ok(Instruction { operation, args: args.clone(), size: *size })
    }
}

impl PyLevel<'_> {
    fn convert(&self) -> PyResult<Level> {
        let convert_check =
            |PyCheck(instruction, lower, upper, element_indices, mean_offsets): &PyCheck| {
                let dependencies = convert_pairs(element_indices, mean_offsets, |i| i as usize)?;
                Ok(BoundsCheck {
                    instruction: *instruction,
                    lower: *lower,
                    upper: *upper,
                    dependencies,
                })
            };
        Ok(Level {
            datasets: self.datasets.clone(),
            values: convert_outputs(&self.values),
            jacobians: convert_outputs(&self.jacobians),
            jacobian_indices: convert_pairs(&self.rows, &self.columns, |i| i as u32)?,
            squared_norm_instruction: self.squared_norm,
            checks: self.checks.iter().map(convert_check).collect::<PyResult<_>>()?,
            rescaled_means: self
                .rescaled
                .iter()
                .map(|&(mean_offset, batch_max)| RescaledMean {
                    mean_offset,
                    batch_max: convert_output(batch_max),
                })
                .collect(),
        })
    }
}

impl PyProgram<'_> {
    fn convert(&self, callbacks: &[PyCallback]) -> PyResult<Program> {
        let get_field_shape = |&PyFieldSpec { dataset, width, limit, .. }| FieldShape {
            dataset,
            width,
            cardinality: limit,
        };

        Ok(Program {
            instructions: self.tape.iter().map(PyInstruction::convert).collect::<PyResult<_>>()?,
            fields: self.fields.iter().map(get_field_shape).collect(),
            levels: self.levels.iter().map(PyLevel::convert).collect::<PyResult<_>>()?,
            gradient: convert_outputs(&self.gradient),
            folded_gradient: convert_outputs(&self.folded_gradient),
            state_size: self.state_size,
            callbacks: callbacks.iter().map(PyCallback::signature).collect(),
        })
    }
}

impl PyColumn<'_> {
    fn create_field(
        &self,
        &PyFieldSpec { start, width, limit, .. }: &PyFieldSpec,
    ) -> PyResult<Field> {
        let Self(values, stride, csr_index, group_fractions) = self;
        let values = match values {
            PyFloatArray::F64(values) => FloatArray::F64(borrow_array(values)?),
            PyFloatArray::F32(values) => FloatArray::F32(borrow_array(values)?),
        };
        let csr_index = match csr_index {
            Some((row_starts, columns)) => Some(CsrIndex {
                row_starts: borrow_array(row_starts)?,
                columns: borrow_array(columns)?,
            }),
            None => None,
        };
        Ok(Field {
            values,
            csr_index,
            stride: *stride,
            start,
            width,
            cardinality: limit,
            group_fractions: group_fractions.to_vec()?,
        })
    }
}

impl PyBlock<'_> {
    pub(crate) fn convert(&self) -> PyResult<VariableBlock> {
        let Self(len, (kind, size, lower, upper), l1) = self;
        let (lower, upper) = (lower.to_vec()?, upper.to_vec()?);
        let domain = match kind.as_str() {
            "free" => Domain::Free,
            "box" => Domain::Box { lower, upper },
            "ball" => Domain::Ball { radius: *size },
            "l1ball" => Domain::L1Ball { radius: *size },
            "simplex" => Domain::Simplex { total: *size, lower, upper },
            _ => return Err(PyValueError::new_err(format!("unknown domain kind {kind:?}"))),
        };
        Ok(VariableBlock { len: *len, domain, l1: l1.to_vec()? })
    }
}

#[pyclass(frozen, module = "storm_fast._core")]
pub struct Model(pub Arc<storm_runtime::model::Model>);

#[pymethods]
impl Model {
    #[new]
    fn new(
        program: PyProgram,
        tables: Vec<(usize, Option<Array>)>,
        columns: Vec<PyColumn>,
        blocks: Vec<PyBlock>,
        simd: &str,
    ) -> PyResult<Self> {
        let create_table = |(row_count, weights): &(usize, Option<Array>)| {
            Table::new(*row_count, weights.as_ref().map(borrow_array).transpose()?)
                .map_err(convert_error)
        };
        let tables = tables.iter().map(create_table).collect::<PyResult<_>>()?;
        let fields =
            columns.iter().zip(&program.fields).map(|(column, spec)| column.create_field(spec));
        let fields = fields.collect::<PyResult<_>>()?;
        let prox = Prox::new(blocks.iter().map(PyBlock::convert).collect::<PyResult<_>>()?)
            .map_err(PyValueError::new_err)?;
        let simd = parse_simd_level(simd)?;
        let callbacks: Vec<_> =
            program.callbacks.iter().map(PyCallback::new).collect::<PyResult<_>>()?;
        let program = program.convert(&callbacks)?;
        let callbacks = callbacks.into_iter().map(|callback| Box::new(callback) as _).collect();
        let model =
            storm_runtime::model::Model::new(program, tables, fields, callbacks, prox, simd)
                .map_err(convert_error)?;
        Ok(Self(Arc::new(model)))
    }

    #[getter]
    fn state_size(&self) -> usize {
        self.0.state_size()
    }

    /// Returns the full-batch objective, and its gradient if `with_gradient` is set.
    fn evaluate<'py>(
        &self,
        py: Python<'py>,
        x: Array,
        with_gradient: bool,
        threads: usize,
    ) -> PyResult<(f64, Bound<'py, PyArray1<f64>>)> {
        let (x, signals) = (x.to_vec()?, Signals::default());
        let mut estimators =
            Estimators::new(self.0.clone(), signals.create_parallel_context(threads));
        let value =
            signals.run_detached(py, || estimators.evaluate_objective(&x, with_gradient))?;
        Ok((
            value,
            PyArray1::from_slice(py, if with_gradient { estimators.direction() } else { &[] }),
        ))
    }

    fn find_initial_point<'py>(
        &self,
        py: Python<'py>,
        threads: usize,
    ) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let signals = Signals::default();
        let parallel_context = signals.create_parallel_context(threads);
        Ok(PyArray1::from_vec(
            py,
            signals.run_detached(py, || {
                storm_engine::initial_point::find_initial_point(&self.0, parallel_context)
            })?,
        ))
    }

    /// Returns the projection of `x` onto the variables' domains.
    fn project<'py>(&self, py: Python<'py>, x: Array) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let mut x = x.to_vec()?;
        check_length("x", x.len(), self.0.dimension()).map_err(convert_error)?;
        self.0.prox.apply(self.0.simd, &mut x, 0.0);
        Ok(PyArray1::from_vec(py, x))
    }
}
