//! Compares the kernels with scalar code, for every instruction set that the processor supports.

use fearless_simd::prelude::*;
use storm_numerics::random::CounterRng;
use storm_numerics::simd::{MAX_LANES, StorageFloat, as_cells, detect_simd_levels};
use storm_numerics::{dispatch, vector};

use super::long_rows::PrefetchRange;
use super::rows::DenseBlock;
use super::{long_rows, matrix, rows};
use crate::batch::Rows;
use crate::data::{Field, FloatArray};

const LENGTHS: std::ops::RangeInclusive<usize> = 0..=200;

/// Pseudorandom values in [-1, 1) that are exactly representable as `f32`.
fn generate_values(seed: u64, len: usize) -> Vec<f64> {
    let rng = CounterRng::new(seed, 0);
    (0..len as u64)
        .map(|i| (rng.generate_bits(0, i) >> 44) as f64 / f64::from(1 << 19) - 1.0)
        .collect()
}

fn create_block<'a, T>(
    values: &'a [T],
    [stride, width]: [usize; 2],
    row_indices: &'a [usize],
) -> DenseBlock<'a, T> {
    let field = Field {
        values: FloatArray::F64(Vec::new().into()),
        csr_index: None,
        stride,
        start: 0,
        width,
        cardinality: 0,
        group_fractions: Vec::new(),
    };
    let bound = row_indices.iter().max().map_or(0, |row| row + 1);
    DenseBlock::new(&field, values, Rows::new(row_indices, bound), row_indices)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], case: impl std::fmt::Debug) {
    let is_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12);
    assert!(
        is_close && actual.len() >= expected.len(),
        "{case:?}: got {actual:?}, expected {expected:?}"
    );
}

#[test]
fn vector_kernels_match_scalar_code_at_every_length() {
    for (name, level) in detect_simd_levels() {
        for len in LENGTHS {
            let [mut a, mut b, row] = [1, 2, 3].map(|seed| generate_values(seed, len));
            let row_f32: Vec<f32> = row.iter().map(|&element| element as f32).collect();
            let mut destination = vec![7.0; len + 1];
            let (dots, sum) = dispatch!(level, simd => {
                let terms = [(2.0, as_cells(&mut a)), (-3.0, as_cells(&mut b))];
                vector::combine_linearly(simd, as_cells(&mut destination[..len]), terms, [(0.5, &row_f32[..])]);
                (vector::compute_dot_products(simd, &row_f32, [&a, &b]), vector::sum(simd, &a))
            });
            let combined = (0..len).map(|i| 2.0 * a[i] - 3.0 * b[i] + 0.5 * row[i]);
            assert_close(&destination, &combined.chain([7.0]).collect::<Vec<_>>(), (name, len));
            assert_close(&dots, &[dot(&row, &a), dot(&row, &b)], (name, len));
            assert_close(&[sum], &[a.iter().sum()], (name, len));
        }
    }
}

fn check_row_kernels<S: Simd, T: StorageFloat>(
    simd: S,
    to_storage: fn(f64) -> T,
    width: usize,
    use_long_row_kernels: bool,
) {
    let (stride, row_count) = (width + 3, 1 + width % 19);
    let matrix = generate_values(4, 20 * stride);
    let stored: Vec<T> = matrix.iter().copied().map(to_storage).collect();
    let row_indices: Vec<usize> = (0..row_count).map(|i| 7 * i % 20).collect();
    let get_row = |i: usize| &matrix[row_indices[i] * stride..][..width];
    let block = create_block(&stored, [stride, width], &row_indices);
    let ([mut current, mut previous], mut factors) =
        ([5, 6].map(|seed| generate_values(seed, width)), generate_values(7, row_count));
    let (mut products, mut sums) = ([[0.0; 24]; 2], vec![1.0; width + 1]);
    let [first, second] = products.each_mut().map(|output| as_cells(output));
    let pairs = [(as_cells(&mut current), first), (as_cells(&mut previous), second)];
    let (factor_cells, sum_cells) = (as_cells(&mut factors), as_cells(&mut sums));
    if use_long_row_kernels {
        long_rows::compute_row_dots::<S, T, 2, 4>(simd, block, PrefetchRange::FirstHalf, pairs);
        long_rows::accumulate_rows::<S, T, 8>(
            simd,
            block,
            PrefetchRange::SecondHalf,
            factor_cells,
            sum_cells,
        );
    } else {
        rows::compute_row_dots::<S, S::f64s, T, 2>(simd, block, pairs);
        rows::accumulate_rows::<S, S::f64s, T, _>(simd, block, factor_cells, sum_cells);
    }
    for (actual, weights) in products.iter().zip([&current, &previous]) {
        assert_close(
            actual,
            &(0..row_count).map(|i| dot(get_row(i), weights)).collect::<Vec<_>>(),
            width,
        );
    }
    let sum_column =
        |j: usize| 1.0 + (0..row_count).map(|i| factors[i] * get_row(i)[j]).sum::<f64>();
    assert_close(&sums, &(0..width).map(sum_column).chain([1.0]).collect::<Vec<_>>(), width);
}

#[test]
fn row_kernels_match_scalar_code_at_every_width() {
    for (_, level) in detect_simd_levels() {
        for (width, use_long_row_kernels) in
            LENGTHS.skip(1).flat_map(|width| [(width, false), (width + MAX_LANES, true)])
        {
            dispatch!(level, simd => {
                check_row_kernels(simd, |element| element, width, use_long_row_kernels);
                check_row_kernels(simd, |element| element as f32, width, use_long_row_kernels);
            });
        }
    }
}

#[test]
fn matrix_kernel_matches_scalar_code_at_every_shape() {
    const ROW_INDICES: [usize; 5] = [4, 0, 2, 2, 1];
    for (name, level) in detect_simd_levels() {
        for (width, output_count) in
            (MAX_LANES..40).flat_map(|width| (1..15).map(move |count| (width, count)))
        {
            let (values, mut factors) =
                (generate_values(5, 5 * width), generate_values(6, 8 * output_count));
            let block = create_block(&values, [width; 2], &ROW_INDICES);
            let offsets: Vec<usize> = (0..output_count).map(|output| output * width).collect();
            let mut sums = vec![7.0; output_count * width];
            let (inputs, outputs) =
                ((as_cells(&mut factors), 8), (as_cells(&mut sums), &offsets[..]));
            dispatch!(level, simd => matrix::accumulate_outer_products(simd, block, inputs, outputs));
            let compute_expected = |index: usize| {
                let column = ROW_INDICES.map(|row| values[row * width + index % width]);
                7.0 + dot(&column, &factors[index / width * 8..])
            };
            let expected: Vec<f64> = (0..sums.len()).map(compute_expected).collect();
            assert_close(&sums, &expected, (name, width, output_count));
        }
    }
}

#[test]
#[should_panic = "a row exceeds its field"]
fn dense_block_rejects_row_beyond_values() {
    create_block(&[0.0; 11], [4, 4], &[2]);
}

#[test]
#[should_panic = "a row index is not below 3"]
fn rows_reject_index_at_bound() {
    Rows::new(&[0, 3, 1], 3);
}
