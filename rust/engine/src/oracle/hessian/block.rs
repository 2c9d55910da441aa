//! A block of rows, and its products with coefficients.
//!
//! Per-row values are stored element by element, with `lane_count` lanes for each element.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use storm_numerics::simd::StorageFloat;
use storm_runtime::data::{Field, FloatArray};
use storm_runtime::model::Model;
use storm_runtime::with_floats;

const PREFETCH_DISTANCE: usize = 6;

/// Calls `visit` with the column and value of each stored element of one row.
#[inline(always)]
pub(in crate::oracle) fn for_each_element(
    field: &Field,
    row: usize,
    mut visit: impl FnMut(usize, f64),
) {
    match &field.csr_index {
        Some(csr_index) => field.for_each_nonzero(csr_index, row, visit),
        None => with_floats!(&field.values, values => {
            let elements = &values[row * field.stride + field.start..][..field.width];
            elements.iter().enumerate().for_each(|(column, value)| visit(column, value.to_f64()));
        }),
    }
}

pub(super) fn get_column(panel: MatRef<'_, f64>, lane: usize) -> &[f64] {
    panel.col(lane).try_as_col_major().expect("a panel's columns are contiguous").as_slice()
}

pub(super) struct RowBlock<'a> {
    pub(super) model: &'a Model,
    pub(super) lane_count: usize,
    pub(super) rows: Vec<usize>,
    pub(super) weights: Vec<f64>,
    is_consecutive: bool,
    /// A float64 copy of each dense field that cannot be borrowed.
    panels: Vec<(usize, Mat<f64>)>,
}

impl<'a> RowBlock<'a> {
    /// The dense ones among `fields` get panels.
    pub(super) fn new(model: &'a Model, lane_count: usize, fields: &[usize]) -> Self {
        let dense = fields.iter().filter(|&&field| model.fields[field].csr_index.is_none());
        let panels = dense.map(|&field| (field, Mat::new())).collect();
        Self {
            model,
            lane_count,
            rows: Vec::new(),
            weights: Vec::new(),
            is_consecutive: false,
            panels,
        }
    }

    /// Replaces the block's rows. Returns false if there are none.
    pub(super) fn load(&mut self, rows: impl Iterator<Item = (usize, f64)>) -> bool {
        self.rows.clear();
        self.weights.clear();
        for (row, weight) in rows {
            self.rows.push(row);
            self.weights.push(weight);
        }
        if self.rows.is_empty() {
            return false;
        }
        self.is_consecutive = self.rows.is_sorted_by(|row, next| row + 1 == *next);
        for index in 0..self.panels.len() {
            if self.borrow_panel(self.panels[index].0).is_some() {
                continue;
            }
            let (field, panel) = &mut self.panels[index];
            let field = &self.model.fields[*field];
            panel.resize_with(field.width, self.rows.len(), |_, _| 0.0);
            for (lane, &row) in self.rows.iter().enumerate() {
                self.rows.get(lane + PREFETCH_DISTANCE).inspect(|&&next| field.prefetch_row(next));
                with_floats!(&field.values, values => {
                    let source = &values[row * field.stride + field.start..];
                    panel.col_as_slice_mut(lane).iter_mut().zip(source).for_each(|(copy, value)| *copy = value.to_f64());
                });
            }
        }
        true
    }

    /// Consecutive float64 rows of a dense field need no copy.
    fn borrow_panel(&self, field: usize) -> Option<MatRef<'a, f64>> {
        let field = &self.model.fields[field];
        let FloatArray::F64(values) = &field.values else { return None };
        self.is_consecutive.then(|| {
            MatRef::from_column_major_slice_with_stride(
                &values[self.rows[0] * field.stride + field.start..],
                field.width,
                self.rows.len(),
                field.stride,
            )
        })
    }

    /// A dense field's values, with one column for each row.
    pub(super) fn find_panel(&self, field: usize) -> Option<MatRef<'_, f64>> {
        let (_, copy) = self.panels.iter().find(|(key, _)| *key == field)?;
        Some(self.borrow_panel(field).unwrap_or(copy.as_ref()))
    }

    /// Per-row values as a matrix with one row for each row of the block.
    fn view_lanes<'b>(&self, values: &'b [f64]) -> MatRef<'b, f64> {
        MatRef::from_column_major_slice(values, self.lane_count, values.len() / self.lane_count)
            .get(..self.rows.len(), ..)
    }

    /// Writes the product of each row with each `width` consecutive `coefficients`.
    pub(super) fn multiply(&self, field: usize, coefficients: &[f64], output: &mut [f64]) {
        let (data, output_count) = (&self.model.fields[field], output.len() / self.lane_count);
        if let Some(panel) = self.find_panel(field) {
            let output = MatMut::from_column_major_slice_mut(output, self.lane_count, output_count);
            let coefficients = MatRef::from_column_major_slice(
                &coefficients[..data.width * output_count],
                data.width,
                output_count,
            );
            let rows = panel.get(.., ..self.rows.len()).transpose();
            return matmul(
                output.get_mut(..self.rows.len(), ..),
                Accum::Replace,
                rows,
                coefficients,
                1.0,
                Par::Seq,
            );
        }
        for (output, coefficients) in
            output.chunks_mut(self.lane_count).zip(coefficients.chunks(data.width))
        {
            for (output, &row) in output.iter_mut().zip(&self.rows) {
                let mut sum = 0.0;
                for_each_element(data, row, |column, value| sum += value * coefficients[column]);
                *output = sum;
            }
        }
    }

    /// The transpose of `multiply`, added to `sums`. With `is_squared`, the rows' elements are squared.
    pub(super) fn accumulate(
        &self,
        field: usize,
        factors: &[f64],
        sums: &mut [f64],
        is_squared: bool,
    ) {
        let (data, output_count) = (&self.model.fields[field], factors.len() / self.lane_count);
        let panel = self.find_panel(field);
        if let Some(panel) = panel.filter(|_| !is_squared) {
            let sums = MatMut::from_column_major_slice_mut(
                &mut sums[..data.width * output_count],
                data.width,
                output_count,
            );
            return matmul(
                sums,
                Accum::Add,
                panel.get(.., ..self.rows.len()),
                self.view_lanes(factors),
                1.0,
                Par::Seq,
            );
        }
        for (factors, sums) in factors.chunks(self.lane_count).zip(sums.chunks_mut(data.width)) {
            for (lane, (&factor, &row)) in factors
                .iter()
                .zip(&self.rows)
                .enumerate()
                .filter(|(_, (factor, _))| **factor != 0.0)
            {
                match panel {
                    Some(panel) => sums
                        .iter_mut()
                        .zip(get_column(panel, lane))
                        .for_each(|(sum, value)| *sum += factor * value * value),
                    None if is_squared => for_each_element(data, row, |column, value| {
                        sums[column] += factor * value * value
                    }),
                    None => {
                        for_each_element(data, row, |column, value| sums[column] += factor * value)
                    }
                }
            }
        }
    }

    /// Writes the part of `table` that each row's index selects.
    pub(super) fn look_up(&self, field: usize, table: &[f64], output: &mut [f64]) {
        let size = output.len() / self.lane_count;
        for (lane, &row) in self.rows.iter().enumerate() {
            let part = &table[self.model.fields[field].get_index(row) * size..][..size];
            part.iter()
                .enumerate()
                .for_each(|(element, &value)| output[element * self.lane_count + lane] = value);
        }
    }

    /// The transpose of `look_up`, added to `table`.
    pub(super) fn accumulate_by_index(&self, field: usize, factors: &[f64], table: &mut [f64]) {
        let size = factors.len() / self.lane_count;
        for (lane, &row) in self.rows.iter().enumerate() {
            let part = &mut table[self.model.fields[field].get_index(row) * size..][..size];
            part.iter_mut()
                .enumerate()
                .for_each(|(element, sum)| *sum += factors[element * self.lane_count + lane]);
        }
    }
}
