//! Calls a level's Python functions. Outputs that miss the fast path are validated and converted by
//! `_ir/callback.py`.

use std::cell::Cell;
use std::sync::Arc;

use numpy::ndarray::ArrayViewD;
use numpy::{PyArray1, PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyString, PyTuple, PyWeakrefReference};
use storm_engine::validation::check_length;
use storm_ir::program::CallbackSignature;
use storm_numerics::error::{Error, Result};
use storm_numerics::simd::ReadF64;
use storm_runtime::callback::{Callback, CallbackBatch, CallbackPoint};
use storm_runtime::data::{ArrayView, FloatArray};
use storm_runtime::with_floats;

use crate::convert_error;

type Object<'py> = Bound<'py, PyAny>;
type Shape = Vec<usize>;

/// The signature attributes of `_ir.callback.Callback`.
#[derive(Debug, FromPyObject)]
struct Signature {
    shape: Shape,
    input_shapes: Vec<Shape>,
    jacobian_shapes: Vec<Shape>,
    columns: Vec<(Py<PyString>, Shape)>,
    accepts_weights: bool,
}

#[derive(Debug)]
pub(crate) struct PyCallback {
    /// The problem owns the callback. A strong reference here would be invisible to the garbage
    /// collector, and would leak an object that stores a problem built from its bound methods.
    callback: Py<PyWeakrefReference>,
    signature: Signature,
}

impl Callback for PyCallback {
    fn accumulate(
        &self,
        weight: f64,
        batch: Option<&CallbackBatch>,
        points: &[CallbackPoint],
    ) -> Result<()> {
        let result = Python::try_attach(|py| self.call_functions(py, weight, batch, points));
        result.ok_or(Error::Interrupted)?.map_err(|exception| Error::Callback(Arc::new(exception)))
    }
}

impl PyCallback {
    pub(crate) fn new(callback: &Object) -> PyResult<Self> {
        Ok(Self {
            callback: PyWeakrefReference::new(callback)?.unbind(),
            signature: callback.extract()?,
        })
    }

    pub(crate) fn signature(&self) -> CallbackSignature {
        CallbackSignature { accepts_weights: self.signature.accepts_weights }
    }

    fn call_functions<'py>(
        &self,
        py: Python<'py>,
        weight: f64,
        batch: Option<&CallbackBatch>,
        points: &[CallbackPoint],
    ) -> PyResult<()> {
        let create_expired_error =
            || PyValueError::new_err("the problem of this run has been garbage-collected");
        let callback = self.callback.bind(py).upgrade().ok_or_else(create_expired_error)?;
        let value = callback.getattr(intern!(py, "value"))?;
        let jacobian = callback.getattr(intern!(py, "jacobian"))?;
        let batch_dict = batch.map(|batch| self.build_batch_dict(&callback, batch)).transpose()?;
        let weights = batch
            .filter(|_| self.signature.accepts_weights)
            .map(|batch| create_weight_array(py, batch));
        let weights = weights.transpose()?;
        for point in points {
            let mut inputs = Vec::with_capacity(point.inputs.len() + 2);
            for (elements, shape) in point.inputs.iter().zip(&self.signature.input_shapes) {
                inputs.push(create_readonly_array(py, shape, |destination| {
                    copy_as_f64(destination, elements)
                })?);
            }
            // Each call receives a copy of the dict, so that mutations do not affect other calls.
            let call_function = |function: &Object<'py>| {
                let batch_dict =
                    batch_dict.as_ref().map(|batch_dict| batch_dict.copy()).transpose()?;
                let extra_arguments =
                    batch_dict.as_ref().map(Bound::as_any).into_iter().chain(&weights);
                let arguments: Vec<&Object> = inputs.iter().chain(extra_arguments).collect();
                function.call1(PyTuple::new(py, arguments)?)
            };
            let pair = jacobian
                .is_none()
                .then(|| unpack_tuple(&callback, call_function(&value)?, 2, "unpack_pair"));
            let pair = pair.transpose()?;
            if let Some(destination) = point.value {
                let output =
                    pair.as_ref().map_or_else(|| call_function(&value), |pair| pair.get_item(0))?;
                accumulate_output(
                    &callback,
                    output,
                    None,
                    &self.signature.shape,
                    weight,
                    destination,
                )?;
            }
            if let Some(destination) = point.jacobian {
                let output = pair
                    .as_ref()
                    .map_or_else(|| call_function(&jacobian), |pair| pair.get_item(1))?;
                self.accumulate_jacobians(&callback, output, weight, destination)?;
            }
        }
        Ok(())
    }

    fn accumulate_jacobians<'py>(
        &self,
        callback: &Object<'py>,
        output: Object<'py>,
        weight: f64,
        mut destination: &[Cell<f64>],
    ) -> PyResult<()> {
        let shapes = &self.signature.jacobian_shapes;
        if let [shape] = &shapes[..] {
            return accumulate_output(callback, output, Some(0), shape, weight, destination);
        }
        let outputs = unpack_tuple(callback, output, shapes.len(), "unpack_jacobians")?;
        for (input_index, (output, shape)) in outputs.iter().zip(shapes).enumerate() {
            let jacobian = destination.split_off(..shape.iter().product()).unwrap_or_default();
            accumulate_output(callback, output, Some(input_index), shape, weight, jacobian)?;
        }
        Ok(())
    }

    fn build_batch_dict<'py>(
        &self,
        callback: &Object<'py>,
        batch: &CallbackBatch,
    ) -> PyResult<Bound<'py, PyDict>> {
        let batch_dict = PyDict::new(callback.py());
        for ((name, shape), &field) in self.signature.columns.iter().zip(batch.fields) {
            let column = match batch.model.fields[field].csr_index {
                Some(_) => gather_sparse_column(callback, batch, field)?,
                None => gather_dense_column(callback.py(), batch, field, shape)?,
            };
            batch_dict.set_item(name, column)?;
        }
        Ok(batch_dict)
    }
}

/// Creates an array and initializes it with `fill`. It is read-only, because calls share it.
fn create_readonly_array<'py>(
    py: Python<'py>,
    shape: &[usize],
    fill: impl FnOnce(&mut [f64]),
) -> PyResult<Object<'py>> {
    let array = PyArrayDyn::<f64>::zeros(py, shape, false);
    let mut elements = array.try_readwrite()?;
    fill(elements.as_slice_mut()?);
    elements.make_nonwriteable();
    Ok(array.into_any())
}

fn copy_as_f64<T: ReadF64>(destination: &mut [f64], source: &[T]) {
    destination
        .iter_mut()
        .zip(source)
        .for_each(|(destination, source)| *destination = source.read_f64());
}

fn create_weight_array<'py>(py: Python<'py>, batch: &CallbackBatch) -> PyResult<Object<'py>> {
    create_readonly_array(py, &[batch.row_indices.len()], |destination| match batch.weights {
        Some(weights) => copy_as_f64(destination, weights),
        None => destination.fill(1.0 / batch.row_indices.len() as f64),
    })
}

/// The base object of a view, which keeps a column's memory alive if the callback stores the view.
#[pyclass(module = "storm_fast._core", frozen)]
struct ColumnOwner {
    _values: ArrayView<f64>,
}

/// The batch's rows without a copy, if they are contiguous float64 values.
fn view_consecutive_rows<'py>(
    py: Python<'py>,
    batch: &CallbackBatch,
    field: usize,
    shape: &[usize],
) -> PyResult<Option<Object<'py>>> {
    let (field, rows) = (&batch.model.fields[field], batch.row_indices);
    let is_contiguous =
        field.stride == field.width && rows.is_sorted_by(|row, next| row + 1 == *next);
    let (FloatArray::F64(values), Some(first_row), true, None) =
        (&field.values, rows.first(), is_contiguous, batch.substitution)
    else {
        return Ok(None);
    };
    let elements = &values[first_row * field.stride + field.start..][..rows.len() * field.width];
    let view = ArrayViewD::from_shape(shape, elements)
        .map_err(|error| PyValueError::new_err(error.to_string()))?;
    let owner = Bound::new(py, ColumnOwner { _values: values.clone() })?.into_any();
    // SAFETY: `owner` keeps `elements` valid at their address for as long as the array is alive.
    let array = unsafe { PyArrayDyn::borrow_from_array(&view, owner) };
    array.try_readwrite()?.make_nonwriteable();
    Ok(Some(array.into_any()))
}

fn gather_dense_column<'py>(
    py: Python<'py>,
    batch: &CallbackBatch,
    field: usize,
    shape: &[usize],
) -> PyResult<Object<'py>> {
    let (width, shape) =
        (batch.model.fields[field].width, [&[batch.row_indices.len()], shape].concat());
    if let Some(view) = view_consecutive_rows(py, batch, field, &shape)? {
        return Ok(view);
    }
    create_readonly_array(py, &shape, |destination| {
        for (destination, (field, row)) in
            destination.chunks_mut(width).zip(batch.iter_sources(field))
        {
            let offset = row * field.stride + field.start;
            with_floats!(&field.values, values => copy_as_f64(destination, &values[offset..]));
        }
    })
}

fn gather_sparse_column<'py>(
    callback: &Object<'py>,
    batch: &CallbackBatch,
    field: usize,
) -> PyResult<Object<'py>> {
    let (mut values, mut columns, mut row_starts) = (Vec::new(), Vec::new(), vec![0]);
    for (field, row) in batch.iter_sources(field) {
        if let Some(csr_index) = &field.csr_index {
            field.for_each_nonzero(csr_index, row, |column, value| {
                values.push(value);
                columns.push(column as i64);
            });
        }
        row_starts.push(values.len() as i64);
    }
    let py = callback.py();
    let values = create_readonly_array(py, &[values.len()], |destination| {
        copy_as_f64(destination, &values)
    })?;
    let arrays = (values, PyArray1::from_vec(py, columns), PyArray1::from_vec(py, row_starts));
    callback
        .call_method1(intern!(py, "create_csr_array"), (arrays, batch.model.fields[field].width))
}

/// Returns `output` as a tuple of `length` elements. Any other object is passed to the callback's
/// method `fallback_method`, which converts it or raises.
fn unpack_tuple<'py>(
    callback: &Object<'py>,
    output: Object<'py>,
    length: usize,
    fallback_method: &str,
) -> PyResult<Bound<'py, PyTuple>> {
    match output.cast::<PyTuple>() {
        Ok(tuple) if tuple.len() == length => Ok(tuple.clone()),
        _ => Ok(callback.call_method1(fallback_method, (output,))?.cast_into()?),
    }
}

/// Adds `weight * output` to `destination`. `output` is the Jacobian for `input_index`, or the
/// value if that is `None`, and must have the given `shape`.
fn accumulate_output<'py>(
    callback: &Object<'py>,
    output: Object<'py>,
    input_index: Option<usize>,
    shape: &[usize],
    weight: f64,
    destination: &[Cell<f64>],
) -> PyResult<()> {
    let accumulate_elements = |elements: &[f64]| {
        check_length("the callback's output", elements.len(), destination.len())
            .map_err(convert_error)?;
        destination
            .iter()
            .zip(elements)
            .for_each(|(cell, element)| cell.update(|sum| sum + weight * element));
        // Not an error, because a run can recover from a trial point outside the domain.
        if let Some(&element) = elements.iter().find(|element| !element.is_finite()) {
            callback.call_method1("record_non_finite", (element, input_index))?;
        }
        Ok(())
    };
    if let (Ok(scalar), 1) = (output.cast::<PyFloat>(), shape.iter().product()) {
        return accumulate_elements(&[scalar.value()]);
    }
    let has_expected_layout = |array: &&Bound<PyArrayDyn<f64>>| {
        array.shape() == shape && array.is_c_contiguous() && array.is_aligned()
    };
    let array = match output.cast_exact().ok().filter(has_expected_layout) {
        Some(array) => array.try_readonly()?,
        None => callback
            .call_method1(intern!(callback.py(), "validate_output"), (output, input_index))?
            .extract()?,
    };
    accumulate_elements(array.as_slice()?)
}
