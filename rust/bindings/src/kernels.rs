//! The momentum update and the projections, applied in place to the caller's arrays.
//!
//! Each call returns `false` without writing unless it can access its arrays zero-copy. The Python
//! wrapper then copies them or raises an error.

use std::cell::Cell;

use fearless_simd::Level;
use numpy::npyffi::{
    NPY_ARRAY_ALIGNED, NPY_ARRAY_C_CONTIGUOUS, NPY_ARRAY_F_CONTIGUOUS, NPY_ARRAY_WRITEABLE,
    NPY_TYPES,
};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyFloat;
use storm_numerics::momentum::{FromF64, update_momentum};
use storm_numerics::prox::Prox;
use storm_numerics::simd::{ReadF64, get_cell_pointer};

use crate::model::{PyBlock, parse_simd_level};

/// From this element count on, the cost of releasing the GIL is negligible.
const MIN_DETACHED_LENGTH: usize = 1 << 15;
const CONTIGUOUS_FLAGS: i32 = NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS;

/// Cells, because the arrays of one call may be the same.
#[derive(Clone, Copy)]
enum Elements<'a> {
    F32(&'a [Cell<f32>]),
    F64(&'a [Cell<f64>]),
}

/// A borrowed, contiguous NumPy array of aligned floats in native byte order.
#[derive(Clone, Copy)]
struct NumpyView<'a> {
    elements: Elements<'a>,
    shape: &'a [usize],
    len: usize,
    flags: i32,
}

// SAFETY: the array is borrowed for `'a`, so its data outlives the view. As for NumPy's functions,
// the Python caller must not access the array concurrently from another thread.
unsafe impl Send for NumpyView<'_> {}

impl<'a> NumpyView<'a> {
    #[inline(always)]
    fn from_object(object: &'a Bound<PyAny>) -> Option<Self> {
        if !object.is_exact_instance(&object.py().get_type::<PyUntypedArray>()) {
            return None;
        }
        // SAFETY: the type of `object` was just checked to be exactly `numpy.ndarray`, and the
        // reference keeps it alive.
        let (array, fields) = unsafe {
            let array = object.cast_unchecked::<PyUntypedArray>();
            (array, &(*array.as_array_ptr()).fields)
        };
        let (dtype, len, flags) = (array.dtype(), array.len(), fields.flags);
        let is_supported = flags & NPY_ARRAY_ALIGNED != 0
            && flags & CONTIGUOUS_FLAGS != 0
            && dtype.is_native_byteorder() == Some(true)
            && len > 0;
        is_supported.then_some(())?;
        // SAFETY: the array has `len` aligned and contiguous elements of the matched type. Callers
        // write to the cells only if it is writable.
        let elements = unsafe {
            match dtype.num() {
                type_number if type_number == NPY_TYPES::NPY_DOUBLE as i32 => {
                    Elements::F64(std::slice::from_raw_parts(fields.data.cast(), len))
                }
                type_number if type_number == NPY_TYPES::NPY_FLOAT as i32 => {
                    Elements::F32(std::slice::from_raw_parts(fields.data.cast(), len))
                }
                _ => return None,
            }
        };
        Some(Self { elements, shape: array.shape(), len, flags })
    }

    /// A closure that calls this captures the whole view, which is `Send`.
    fn elements(self) -> Elements<'a> {
        self.elements
    }

    fn has_flags(&self, flags: i32) -> bool {
        self.flags & flags == flags
    }

    /// Returns the range of byte addresses.
    fn get_address_range(&self) -> std::ops::Range<usize> {
        let (start, byte_count) = match self.elements {
            Elements::F32(cells) => (cells.as_ptr().addr(), size_of_val(cells)),
            Elements::F64(cells) => (cells.as_ptr().addr(), size_of_val(cells)),
        };
        start..start + byte_count
    }

    /// Whether the shapes are equal and the memory ranges are either identical or disjoint, so that
    /// an elementwise update of `target` is correct.
    #[inline(always)]
    fn is_compatible_with(&self, target: &Self) -> bool {
        let (range, target_range) = (self.get_address_range(), target.get_address_range());
        self.shape.iter().eq(target.shape)
            && (range == target_range
                || range.end <= target_range.start
                || target_range.end <= range.start)
    }
}

#[inline(always)]
fn run_detached_if_large<T: Send>(
    py: Python,
    len: usize,
    operation: impl FnOnce() -> T + Send,
) -> T {
    if len < MIN_DETACHED_LENGTH { operation() } else { py.detach(operation) }
}

/// The recursive-momentum update for one SIMD level.
#[pyclass(frozen, module = "storm_fast._core")]
pub struct MomentumKernel(Level);

#[pymethods]
impl MomentumKernel {
    #[new]
    fn new(simd: &str) -> PyResult<Self> {
        Ok(Self(parse_simd_level(simd)?))
    }

    #[pyo3(signature = (v, new, old, beta, /))]
    fn apply(
        &self,
        v: &Bound<PyAny>,
        new: &Bound<PyAny>,
        old: &Bound<PyAny>,
        beta: &Bound<PyAny>,
    ) -> bool {
        let (py, beta) = (v.py(), beta.cast::<PyFloat>().map(|beta| beta.value()));
        let (Some(v), Some(new), Some(old), Ok(beta @ 0.0..=1.0)) = (
            NumpyView::from_object(v),
            NumpyView::from_object(new),
            NumpyView::from_object(old),
            beta,
        ) else {
            return false;
        };
        let common_flags = v.flags & new.flags & old.flags;
        v.has_flags(NPY_ARRAY_WRITEABLE)
            && common_flags & CONTIGUOUS_FLAGS != 0
            && new.is_compatible_with(&v)
            && old.is_compatible_with(&v)
            && run_detached_if_large(py, v.len, move || {
                self.update_in_place(v, new, old, 1.0 - beta)
            })
    }
}

impl MomentumKernel {
    fn update_in_place(
        &self,
        v: NumpyView,
        new: NumpyView,
        old: NumpyView,
        one_minus_beta: f64,
    ) -> bool {
        use Elements::{F32, F64};
        match (v.elements, new.elements, old.elements) {
            (F64(v), F64(new), F64(old)) => update_momentum(self.0, v, [new, old], one_minus_beta),
            (F64(v), F32(new), F32(old)) => update_momentum(self.0, v, [new, old], one_minus_beta),
            (F32(v), F64(new), F64(old)) => update_momentum(self.0, v, [new, old], one_minus_beta),
            (F32(v), F32(new), F32(old)) => update_momentum(self.0, v, [new, old], one_minus_beta),
            _ => return false,
        }
        true
    }
}

/// The proximal map of one domain, for arrays of one shape.
#[pyclass(frozen, module = "storm_fast._core")]
pub struct ProjectionKernel {
    prox: Prox,
    shape: Vec<usize>,
    level: Level,
}

#[pymethods]
impl ProjectionKernel {
    #[new]
    fn new(block: PyBlock, shape: Vec<usize>, simd: &str) -> PyResult<Self> {
        let prox = Prox::new(vec![block.convert()?]).map_err(PyValueError::new_err)?;
        Ok(Self { prox, shape, level: parse_simd_level(simd)? })
    }

    #[pyo3(signature = (x, /))]
    fn apply(&self, x: &Bound<PyAny>) -> bool {
        let is_compatible = |x: &NumpyView| {
            x.has_flags(NPY_ARRAY_WRITEABLE | NPY_ARRAY_C_CONTIGUOUS)
                && x.len == self.prox.len()
                && x.shape.iter().eq(&self.shape)
        };
        let Some(view) = NumpyView::from_object(x).filter(is_compatible) else { return false };
        run_detached_if_large(x.py(), view.len, move || match view.elements() {
            Elements::F64(cells) => {
                // SAFETY: the array is writable, and this is the only access to its cells.
                let x = unsafe {
                    std::slice::from_raw_parts_mut(
                        get_cell_pointer(cells, cells.len()),
                        cells.len(),
                    )
                };
                self.prox.apply(self.level, x, 0.0);
            }
            Elements::F32(cells) => {
                let mut x: Vec<f64> = cells.iter().map(ReadF64::read_f64).collect();
                self.prox.apply(self.level, &mut x, 0.0);
                cells.iter().zip(x).for_each(|(cell, value)| cell.set(f32::from_f64(value)));
            }
        });
        true
    }
}
