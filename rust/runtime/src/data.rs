//! Zero-copy views of dataset columns.

use std::any::Any;
use std::sync::Arc;

use once_cell::race::OnceBox;
use storm_ir::layout::FieldLayout;
use storm_numerics::error::{Result, require};
use storm_numerics::prefetch::prefetch_range;
use storm_numerics::random::RowSampler;
use storm_numerics::simd::StorageFloat;

/// A read-only view of memory that another object, such as a NumPy array, owns.
#[derive(Clone)]
pub struct ArrayView<T> {
    start: *const T,
    len: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the memory is only read, and its owner is Send and Sync.
unsafe impl<T: Sync> Send for ArrayView<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for ArrayView<T> {}

impl<T> ArrayView<T> {
    /// # Safety
    /// `values` must remain valid at the same address for as long as `owner` is alive.
    pub unsafe fn new(values: &[T], owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start: values.as_ptr(), len: values.len(), _owner: owner }
    }
}

impl<T: Send + Sync + 'static> From<Vec<T>> for ArrayView<T> {
    fn from(values: Vec<T>) -> Self {
        let owner = Arc::new(values);
        // SAFETY: the vector is never mutated behind the `Arc`, so its elements do not move.
        unsafe { Self::new(&owner, owner.clone()) }
    }
}

impl<T> std::ops::Deref for ArrayView<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: by the contract of `new`, the memory is valid while `_owner` is alive.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

#[derive(Clone)]
pub enum FloatArray {
    F32(ArrayView<f32>),
    F64(ArrayView<f64>),
}

/// Evaluates `$body` with `$values` bound to the typed view inside `$floats`.
#[macro_export]
macro_rules! with_floats {
    ($floats:expr, $values:ident => $body:expr) => {
        match $floats {
            $crate::data::FloatArray::F32($values) => $body,
            $crate::data::FloatArray::F64($values) => $body,
        }
    };
}

/// The index arrays of a matrix in compressed sparse row (CSR) format.
#[derive(Clone)]
pub struct CsrIndex {
    pub row_starts: ArrayView<i64>,
    pub columns: ArrayView<i32>,
}

/// Elements `start..start + width` of each row of a column with `stride` elements per row.
#[derive(Clone)]
pub struct Field {
    pub values: FloatArray,
    pub csr_index: Option<CsrIndex>,
    pub stride: usize,
    pub start: usize,
    pub width: usize,
    /// The number of distinct values of an index field; 0 for other fields.
    pub cardinality: usize,
    /// For a group key, the weighted fraction of the rows in each group.
    pub group_fractions: Vec<f64>,
}

impl Field {
    pub fn validate(&self, row_count: usize) -> Result<()> {
        let stored_count = with_floats!(&self.values, values => values.len());
        let has_valid_length = match &self.csr_index {
            Some(csr_index) => {
                csr_index.row_starts.len() - 1 == row_count
                    && csr_index.columns.len() == stored_count
                    && self.cardinality == 0
            }
            None => row_count.checked_mul(self.stride) == Some(stored_count),
        };
        let is_in_bounds = self.width > 0 && self.start.saturating_add(self.width) <= self.stride;
        require(
            has_valid_length && is_in_bounds,
            "a column's length or width does not match its field",
        )
    }

    /// The average number of elements read per row.
    pub fn elements_per_row(&self) -> usize {
        self.csr_index.as_ref().map_or(self.width, |csr_index| {
            1 + csr_index.columns.len() / csr_index.row_starts.len()
        })
    }

    pub(crate) fn layout(&self) -> FieldLayout {
        FieldLayout {
            element_size: with_floats!(&self.values, values => size_of_val(&values[..values.len().min(1)])),
            stride: self.stride,
            width: self.width,
            is_dense: self.csr_index.is_none(),
            elements_per_row: self.elements_per_row(),
        }
    }

    /// The address of the field's first element in row 0.
    pub(crate) fn base_address(&self) -> usize {
        with_floats!(&self.values, values => values.as_ptr().wrapping_add(self.start).addr())
    }

    /// The field's elements in a dense `row`. `values` is the content of `self.values`.
    #[inline(always)]
    pub fn get_row<'a, T>(&self, values: &'a [T], row: usize) -> &'a [T] {
        &values[row * self.stride + self.start..][..self.width]
    }

    /// Reads the index in `row`. It is clamped, because the user can still modify the array.
    #[inline(always)]
    pub fn get_index(&self, row: usize) -> usize {
        let offset = row * self.stride + self.start;
        with_floats!(&self.values, values => values[offset] as usize).min(self.cardinality - 1)
    }

    /// Calls `visit` with the position and value of each stored element of a sparse `row`.
    #[inline(always)]
    pub fn for_each_nonzero(
        &self,
        csr_index: &CsrIndex,
        row: usize,
        mut visit: impl FnMut(usize, f64),
    ) {
        let range = csr_index.row_starts[row] as usize..csr_index.row_starts[row + 1] as usize;
        let columns = csr_index.columns.get(range.clone()).unwrap_or_default();
        with_floats!(&self.values, values => {
            for (&column, &value) in columns.iter().zip(values.get(range).unwrap_or_default()) {
                let position = (column as usize).wrapping_sub(self.start);
                if position < self.width {
                    visit(position, StorageFloat::to_f64(value));
                }
            }
        });
    }

    /// Prefetches the leading elements of `row`.
    #[inline(always)]
    pub fn prefetch_row(&self, row: usize) {
        with_floats!(&self.values, values => match &self.csr_index {
            None => prefetch_range(
                values.as_ptr().wrapping_add(row * self.stride + self.start),
                self.width,
            ),
            Some(csr_index) => {
                let row_start = csr_index.row_starts[row] as usize;
                let nonzero_count =
                    (csr_index.row_starts[row + 1] as usize).wrapping_sub(row_start);
                prefetch_range(values.as_ptr().wrapping_add(row_start), nonzero_count);
                prefetch_range(csr_index.columns.as_ptr().wrapping_add(row_start), nonzero_count);
            }
        });
    }
}

/// The row count, row weights and sampler of a dataset.
pub struct Table {
    row_count: usize,
    weights: Option<ArrayView<f64>>,
    /// Initialised without a lock, which a child of `fork` could inherit.
    sampler: OnceBox<Result<RowSampler>>,
    pub(crate) simd: fearless_simd::Level,
}

impl Table {
    /// `weights`, if any, sum to 1.
    pub fn new(row_count: usize, weights: Option<ArrayView<f64>>) -> Result<Self> {
        require(row_count > 0, "a dataset has no rows")?;
        require(
            weights.as_ref().is_none_or(|weights| weights.len() == row_count),
            "the weight count differs from the row count",
        )?;
        Ok(Self {
            row_count,
            weights,
            sampler: OnceBox::new(),
            simd: fearless_simd::Level::baseline(),
        })
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub fn weights(&self) -> Option<&[f64]> {
        self.weights.as_deref()
    }

    pub fn get_sampler(&self) -> Result<&RowSampler> {
        let build_sampler = || match self.weights() {
            None => Ok(RowSampler::new_uniform(self.row_count)?.with_simd(self.simd)),
            Some(weights) => {
                let mut sum = 0.0;
                let mut cumulative_weights: Vec<f64> =
                    weights.iter().map(|weight| (sum += weight, sum).1).collect();
                cumulative_weights
                    .iter_mut()
                    .for_each(|cumulative_weight| *cumulative_weight /= sum);
                Ok(RowSampler::new_weighted(cumulative_weights)?)
            }
        };
        self.sampler.get_or_init(|| Box::new(build_sampler())).as_ref().map_err(Clone::clone)
    }
}
