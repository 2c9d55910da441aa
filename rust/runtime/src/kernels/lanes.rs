//! Kernels that treat every lane alike. A lane is an element or a row, in each run of a [`Value`].
//!
//! They process full vectors, so operands are padded.

use std::cell::Cell;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use storm_numerics::buffer::Buffer;
use storm_numerics::dispatch;
use storm_numerics::elementwise::{Function, FunctionVisitor, NativeVector, Real};
use storm_numerics::simd::as_cells;

use super::value::{Value, map_vectors};

/// A two-dimensional view indexed by element and lane.
#[derive(Clone, Copy)]
pub(crate) struct StridedView<'a, V> {
    pub cells: &'a [Cell<V>],
    /// 0 broadcasts the first element.
    pub element_stride: usize,
    /// A multiple of the vector length, or 1 to broadcast a value to all lanes.
    pub lane_count: usize,
}

impl<'a, V> StridedView<'a, V> {
    #[inline(always)]
    pub(crate) fn get_lanes(self, element: usize) -> &'a [Cell<V>] {
        &self.cells[element * self.element_stride..][..self.lane_count]
    }
}

/// Yields the offset and the cells of each vector of `lanes`.
#[inline(always)]
pub(crate) fn iter_vectors<S: Simd, V: Value>(
    lanes: &[Cell<V>],
) -> impl Iterator<Item = (usize, &[Cell<V>])> {
    let len = V::get_vector_len::<S>();
    lanes.chunks_exact(len).enumerate().map(move |(index, cells)| (index * len, cells))
}

/// `destination = f(args)`, for the function passed to [`FunctionVisitor::call`].
pub(crate) struct MapKernel<'a, S, V> {
    pub simd: S,
    pub destination: StridedView<'a, V>,
    pub args: [StridedView<'a, V>; 2],
    pub element_count: usize,
}

impl<S: Simd, V: Value> FunctionVisitor<NativeVector<S>> for MapKernel<'_, S, V> {
    type Output = ();

    #[inline(always)]
    fn call(self, function: impl Fn(NativeVector<S>, NativeVector<S>) -> NativeVector<S>) {
        let Self { simd, destination, args: [a, b], element_count } = self;
        for element in 0..element_count {
            let (a, b) = (a.get_lanes(element), b.get_lanes(element));
            for (offset, cells) in iter_vectors::<S, V>(destination.get_lanes(element)) {
                let args = [&V::read_vector(simd, a, offset), &V::read_vector(simd, b, offset)];
                V::write_vector::<S>(map_vectors!(V, simd, args, |[a, b]| function(a, b)), cells);
            }
        }
    }
}

/// `destination = a b` in each lane, where `a` has shape (m, k) and `b` has shape (k, n).
#[inline(always)]
pub(crate) fn matmul<S: Simd, V: Value>(
    simd: S,
    destination: StridedView<V>,
    [a, b]: [StridedView<V>; 2],
    [m, k, n]: [usize; 3],
) {
    let zero = V::default().broadcast(simd);
    for i in 0..m {
        for j in 0..n {
            for (offset, cells) in iter_vectors::<S, V>(destination.get_lanes(i * n + j)) {
                let (mut sum, mut other_sum) = (zero, zero);
                for inner in 0..k {
                    let left = V::read_vector(simd, a.get_lanes(i * k + inner), offset);
                    let right = V::read_vector(simd, b.get_lanes(inner * n + j), offset);
                    sum = map_vectors!(V, simd, [&left, &right, &sum], |[a, b, sum]| a
                        .mul_add(b, sum));
                    if V::HAS_TWO_ACCUMULATORS {
                        (sum, other_sum) = (other_sum, sum);
                    }
                }
                V::write_vector::<S>(
                    map_vectors!(V, simd, [&sum, &other_sum], |[a, b]| a + b),
                    cells,
                );
            }
        }
    }
}

/// An operand of [`map_in_buffer`], given by its offset in the buffer.
#[derive(Clone, Copy)]
pub struct BufferOperand {
    pub offset: usize,
    pub element_stride: usize,
    /// Whether lanes are consecutive elements. Otherwise one element is broadcast to all lanes.
    pub has_lanes: bool,
}

/// Applies `function` to `element_count` elements of `lane_count` lanes each, within `buffer`.
///
/// # Panics
/// If an operand exceeds the buffer.
pub fn map_in_buffer(
    level: fearless_simd::Level,
    function: Function,
    buffer: &mut Buffer,
    destination: BufferOperand,
    args: [BufferOperand; 2],
    shape: [usize; 2],
) {
    let cells = as_cells(buffer.get_padded_mut());
    dispatch!(level, simd => map_cells(simd, function, cells, [destination, args[0], args[1]], shape));
}

#[simd]
fn map_cells<S: Simd>(
    simd: S,
    function: Function,
    cells: &[Cell<f64>],
    operands: [BufferOperand; 3],
    [element_count, lane_count]: [usize; 2],
) {
    let [destination, a, b] = operands.map(|operand| StridedView {
        cells: &cells[operand.offset..],
        element_stride: operand.element_stride,
        lane_count: if operand.has_lanes { lane_count.next_multiple_of(S::f64s::LEN) } else { 1 },
    });
    function.visit(MapKernel { simd, destination, args: [a, b], element_count });
}
