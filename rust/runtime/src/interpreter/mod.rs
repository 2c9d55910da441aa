//! Interprets the ops of a plan. Every access is bounds-checked.
//!
//! A [`Block`] supplies the rows and the type of a value, and thereby the vector axis: the elements
//! of one row, the rows of a block, or the runs of a tile.

pub(crate) mod call;
mod field_ops;
pub(crate) mod pass;
pub(crate) mod row_block;
pub mod tile;

use std::cell::Cell;

use fearless_simd::Simd;
use fearless_simd_macros::simd;
use storm_ir::plan::{Address, Factor, FieldRead, Op, Operand, RowTerm, Space};
use storm_numerics::elementwise::Real;
use storm_numerics::simd::StorageFloat;

use crate::data::Field;
use crate::kernels::lanes::{self, MapKernel, StridedView, iter_vectors};
use crate::kernels::tile::LaneMask;
use crate::kernels::value::{Term, Value, map_vectors};
use crate::spaces::Spaces;
use crate::with_floats;

type Vector<B, S> = <<B as Block>::Value as Value>::Vector<S>;
type Cells<'a, B> = &'a [Cell<<B as Block>::Value>];

/// The rows that the ops of a pass process together, with the kernels that read dense fields.
pub(crate) trait Block: Sized {
    type Value: Value;

    fn row_count(&self) -> usize;
    /// Row values are element-major: each element is stored for all rows, with this stride.
    fn element_stride(&self) -> usize;
    /// Whether reductions write to [`Space::PartialSums`].
    fn is_chunked(&self) -> bool;
    fn is_sparse(&self, field: usize) -> bool;
    /// The field, and the index in it of the row at `position`.
    fn get_source(&self, field: usize, position: usize) -> (&Field, usize);
    fn prefetch_rows(&self, read: FieldRead);

    /// Multiplies `factor` by the part of the weight that all rows share.
    fn scale_factor(&self, factor: Self::Value) -> Self::Value;
    /// Multiplies `vector`, which starts at row `position`, by the remaining part of the weights.
    fn apply_weights<S: Simd>(
        &self,
        simd: S,
        vector: Vector<Self, S>,
        position: usize,
    ) -> Vector<Self, S>;

    fn load_rows(&self, read: FieldRead, destination: Cells<Self>);
    /// Computes the dot product of each row for each `(weights, destination)` of `pairs`.
    fn compute_row_dots<S: Simd>(
        &self,
        simd: S,
        spaces: &Spaces<Self::Value>,
        pairs: &[(Address, Address)],
        read: FieldRead,
    );
    /// Adds each row, multiplied by each element of `factors`, at that element's offset.
    fn accumulate_rows<S: Simd>(
        &self,
        simd: S,
        read: FieldRead,
        factors: Cells<Self>,
        destination: (Cells<Self>, &[usize]),
    );
    /// Adds the row at `position`, multiplied by the first of `factors`.
    fn accumulate_row<S: Simd>(
        &self,
        simd: S,
        field: usize,
        position: usize,
        factors: Cells<Self>,
        destination: Cells<Self>,
    );

    /// The cells from `address` to the end of its space.
    #[inline(always)]
    fn get_cells<'a>(&self, spaces: &Spaces<'a, Self::Value>, address: Address) -> Cells<'a, Self> {
        let stride = if address.space == Space::RowValues { self.element_stride() } else { 1 };
        &spaces.get_space(address.space)[address.offset * stride..]
    }
}

/// Executes `ops` on `block`, and returns the runs in which a bounds check failed.
#[simd]
#[inline(never)]
pub(crate) fn execute_ops<S: Simd, B: Block>(
    simd: S,
    ops: &[Op],
    spaces: &Spaces<B::Value>,
    block: &B,
) -> LaneMask {
    let (interpreter, mut failed_lanes) = (Interpreter { simd, spaces, block }, 0);
    for op in ops {
        failed_lanes |= interpreter.execute_op(op);
    }
    failed_lanes
}

struct Interpreter<'a, S, B: Block> {
    simd: S,
    spaces: &'a Spaces<'a, B::Value>,
    block: &'a B,
}

impl<'a, S: Simd, V: Value, B: Block<Value = V>> Interpreter<'a, S, B> {
    #[inline(always)]
    fn execute_op(&self, op: &Op) -> LaneMask {
        match op {
            &Op::Map { function, destination, args: [a, b] } => {
                let (destination, args, element_count) = self.create_views(destination, [a, b]);
                function.visit(MapKernel { simd: self.simd, destination, args, element_count });
            }
            Op::LinearCombination { destination, size, terms, row } => {
                let destination = &self.get_cells(*destination)[..*size];
                let &Some(RowTerm { factor, field }) = row else {
                    self.combine_linearly::<f64, 0>(destination, terms, []);
                    return 0;
                };
                let (factor, (field, row)) =
                    (self.get_cells(factor)[0].get(), self.block.get_source(field, 0));
                with_floats!(&field.values, values => {
                    self.combine_linearly(destination, terms, [(factor, field.get_row(values, row))]);
                });
            }
            Op::Gather { destination, source, indices } => {
                self.gather(*destination, *source, indices)
            }
            Op::Scatter { destination, source, indices, is_max } => {
                self.scatter(*destination, *source, indices, *is_max)
            }
            &Op::Matmul { destination, args: [a, b], shape } if self.has_row_lanes(destination) => {
                let (destination, args, _) = self.create_views(destination, [a, b]);
                lanes::matmul(self.simd, destination, args, shape);
            }
            &Op::Matmul { destination, args: [a, b], shape } => {
                let args = [self.get_cells(a.address), self.get_cells(b.address)];
                V::matmul(self.simd, self.get_cells(destination.address), args, shape);
            }
            &Op::Check { source, lower, upper } => {
                let mut failed_lanes = 0;
                for value in &self.get_cells(source.address)[..source.size] {
                    failed_lanes |= value.get().find_violations(lower, upper);
                }
                return failed_lanes;
            }
            Op::WeightedSum { destination, terms } => match terms[..] {
                [a] => self.compute_weighted_sum(*destination, [a]),
                [a, b] => self.compute_weighted_sum(*destination, [a, b]),
                _ => unreachable!("a weighted sum has one or two terms"),
            },
            &Op::Load { destination, read } => self.load_field(destination, read),
            Op::RowDot { pairs, read } => self.compute_row_dots(pairs, *read),
            &Op::Lookup { destination, table, read } => self.look_up(destination, table, read),
            &Op::OneHot { destination, read } => self.encode_one_hot(destination, read),
            Op::Accumulate(accumulation) => self.accumulate(accumulation),
            Op::Prox { .. } | Op::Pass(_) | Op::Call(_) => {
                unreachable!("the caller executes the ops that need the model")
            }
        }
        0
    }

    #[inline(always)]
    fn get_cells(&self, address: Address) -> &'a [Cell<V>] {
        self.block.get_cells(self.spaces, address)
    }

    /// Whether the lanes of an op that writes `operand` are rows. Otherwise they are elements.
    #[inline(always)]
    fn has_row_lanes(&self, operand: Operand) -> bool {
        operand.address.space == Space::RowValues && self.block.element_stride() > 1
    }

    /// Views the operands of an elementwise op. Also returns the element count of the views.
    #[inline(always)]
    fn create_views<const N: usize>(
        &self,
        destination: Operand,
        args: [Operand; N],
    ) -> (StridedView<'a, V>, [StridedView<'a, V>; N], usize) {
        let (has_row_lanes, element_stride) =
            (self.has_row_lanes(destination), self.block.element_stride());
        let (element_count, lane_count) = if has_row_lanes {
            (destination.size, self.block.row_count())
        } else {
            (1, destination.size)
        };
        let vector_len = V::get_vector_len::<S>();
        let lane_count = lane_count.next_multiple_of(vector_len);
        let destination =
            StridedView { cells: self.get_cells(destination.address), element_stride, lane_count };
        let mut views = [destination; N];
        for (view, arg) in views.iter_mut().zip(args) {
            let is_row_value = arg.address.space == Space::RowValues;
            let has_lanes = if has_row_lanes { is_row_value } else { arg.size > 1 };
            let stride = if is_row_value { element_stride } else { 1 };
            *view = StridedView {
                cells: self.get_cells(arg.address),
                element_stride: if arg.size == 1 { 0 } else { stride },
                lane_count: if has_lanes { lane_count } else { 1 },
            };
        }
        (destination, views, element_count)
    }

    /// The row count and the element stride of `operand`.
    #[inline(always)]
    fn get_row_layout(&self, operand: Operand) -> (usize, usize) {
        if self.has_row_lanes(operand) {
            (self.block.row_count(), self.block.element_stride())
        } else {
            (1, 1)
        }
    }

    #[inline(always)]
    fn evaluate_factor(&self, Factor { constant, multiplier }: Factor) -> V {
        match multiplier {
            Some(Address { space, offset }) => {
                V::splat(constant).multiply(self.simd, &self.spaces.get_space(space)[offset].get())
            }
            None => V::splat(constant),
        }
    }

    #[inline(always)]
    fn resolve_term(&self, (factor, Address { space, offset }): (Factor, Address)) -> Term<'a, V> {
        // Linear combinations of row values occur only with an element stride of 1.
        (self.evaluate_factor(factor), &self.spaces.get_space(space)[offset..])
    }

    /// `destination = Σ terms + Σ rows`, at most four terms at a time. Only the first four may alias
    /// `destination`.
    #[inline(always)]
    fn combine_linearly<T: StorageFloat, const M: usize>(
        &self,
        destination: &'a [Cell<V>],
        terms: &[(Factor, Address)],
        rows: [Term<V, T>; M],
    ) {
        // Each arm resolves its own terms, because factors that live across arms are spilled.
        macro_rules! combine {
            ($rows:expr, [$($partial_sum:ident)?] $(, $term:ident)*) => {{
                let terms = [$($partial_sum,)? $(self.resolve_term($term)),*];
                V::combine_linearly::<S, T, _, _>(self.simd, destination, terms, $rows)
            }};
        }
        match *terms {
            [] => combine!(rows, []),
            [a] => combine!(rows, [], a),
            [a, b] => combine!(rows, [], a, b),
            [a, b, c] => combine!(rows, [], a, b, c),
            [a, b, c, d] => combine!(rows, [], a, b, c, d),
            [a, b, c, d, ref remaining_terms @ .., last] => {
                combine!([], [], a, b, c, d);
                let partial_sum = (V::splat(1.0), destination);
                let (chunks, remainder) = remaining_terms.as_chunks();
                for &[a, b, c] in chunks {
                    combine!([], [partial_sum], a, b, c);
                }
                for &a in remainder {
                    combine!([], [partial_sum], a);
                }
                combine!(rows, [partial_sum], last);
            }
        }
    }

    #[inline(always)]
    fn gather(&self, destination: Operand, source: Operand, indices: &[usize]) {
        let (row_count, stride) = self.get_row_layout(destination);
        let (destination, source) =
            (self.get_cells(destination.address), self.get_cells(source.address));
        if stride == 1 {
            for (cell, &index) in destination[..indices.len()].iter().zip(indices) {
                cell.set(source[index].get());
            }
            return;
        }
        let lane_count = row_count.next_multiple_of(V::get_vector_len::<S>());
        for (element, &index) in indices.iter().enumerate() {
            let source = &source[index * stride..][..lane_count];
            for (offset, cells) in
                iter_vectors::<S, V>(&destination[element * stride..][..lane_count])
            {
                V::write_vector::<S>(V::read_vector(self.simd, source, offset), cells);
            }
        }
    }

    /// Reduces element `i` of `source` into element `indices[i]` of `destination`.
    #[inline(always)]
    fn scatter(&self, destination: Operand, source: Operand, indices: &[usize], is_max: bool) {
        let ((row_count, stride), source) =
            (self.get_row_layout(destination), self.get_cells(source.address));
        let destination =
            self.fill_operand(destination, if is_max { f64::NEG_INFINITY } else { 0.0 });
        for (element, &index) in indices.iter().enumerate() {
            let pairs =
                destination[index * stride..].iter().zip(&source[element * stride..][..row_count]);
            if is_max {
                for (cell, value) in pairs {
                    cell.set(cell.get().select_max(self.simd, &value.get()));
                }
            } else {
                for (cell, value) in pairs {
                    cell.set(cell.get().add(self.simd, &value.get()));
                }
            }
        }
    }

    /// Sets all of `operand` to `value`, and returns its cells.
    #[inline(always)]
    fn fill_operand(&self, operand: Operand, value: f64) -> &'a [Cell<V>] {
        let cells =
            &self.get_cells(operand.address)[..operand.size * self.get_row_layout(operand).1];
        for cell in cells {
            cell.set(V::splat(value));
        }
        cells
    }

    /// `destination = Σ factor * operand`, scaled by the row weights.
    #[inline(always)]
    fn compute_weighted_sum<const N: usize>(
        &self,
        destination: Operand,
        terms: [(Factor, Operand); N],
    ) {
        let (simd, has_row_lanes) = (self.simd, self.has_row_lanes(destination));
        let (mut factors, mut sources) = ([V::default().broadcast(simd); N], [destination; N]);
        for (i, (factor, source)) in terms.into_iter().enumerate() {
            factors[i] = self.block.scale_factor(self.evaluate_factor(factor)).broadcast(simd);
            sources[i] = source;
        }
        let (destination, sources, element_count) = self.create_views(destination, sources);
        for element in 0..element_count {
            let mut lanes = [destination.cells; N];
            for i in 0..N {
                lanes[i] = sources[i].get_lanes(element);
            }
            for (offset, cells) in iter_vectors::<S, V>(destination.get_lanes(element)) {
                let first = V::read_vector(simd, lanes[0], offset);
                let mut sum = map_vectors!(V, simd, [&first, &factors[0]], |[a, b]| a * b);
                for i in 1..N {
                    let args = [&V::read_vector(simd, lanes[i], offset), &factors[i], &sum];
                    sum = map_vectors!(V, simd, args, |[a, b, sum]| a.mul_add(b, sum));
                }
                let position = if has_row_lanes { offset } else { 0 };
                V::write_vector::<S>(self.block.apply_weights(simd, sum, position), cells);
            }
        }
    }
}
