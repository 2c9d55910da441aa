//! Vector arithmetic with a fixed summation order, so that a resumed run repeats exactly.

use faer::Mat;
use storm_numerics::error::Result;

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    const LANE_COUNT: usize = 16;
    let (a_chunks, a_tail) = a.as_chunks::<LANE_COUNT>();
    let (b_chunks, b_tail) = b[..a.len()].as_chunks::<LANE_COUNT>();
    let mut sums = [0.0; LANE_COUNT];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        (0..LANE_COUNT).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    let tail: f64 = a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum();
    if a_chunks.is_empty() { tail } else { tail + sums.iter().sum::<f64>() }
}

/// `destination += factor * source`.
#[inline(always)]
pub fn add_scaled(destination: &mut [f64], factor: f64, source: &[f64]) {
    destination.iter_mut().zip(source).for_each(|(sum, term)| *sum += factor * term);
}

pub fn subtract(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// `origin + length * direction`.
pub fn displace(origin: &[f64], length: f64, direction: &[f64]) -> Vec<f64> {
    origin.iter().zip(direction).map(|(origin, direction)| origin + length * direction).collect()
}

pub fn compute_max_norm(vector: &[f64]) -> f64 {
    vector.iter().fold(0.0, |norm, value| if value.abs() > norm { value.abs() } else { norm })
}

pub fn is_finite(vector: &[f64]) -> bool {
    vector.iter().fold(true, |is_finite, value| is_finite & value.is_finite())
}

pub fn gather(vector: &[f64], indices: &[usize]) -> Vec<f64> {
    indices.iter().map(|&index| vector[index]).collect()
}

/// Overwrites the elements of `destination` at `indices`.
pub fn scatter(mut destination: Vec<f64>, indices: &[usize], values: &[f64]) -> Vec<f64> {
    indices.iter().zip(values).for_each(|(&index, &value)| destination[index] = value);
    destination
}

/// A matrix of zeros. It polls for interrupts, since the page faults of a large one take long.
pub fn allocate_square_matrix(
    size: usize,
    mut poll: impl FnMut() -> Result<()>,
) -> Result<Mat<f64>> {
    const COLUMNS_PER_POLL: usize = 256;
    let mut matrix = Mat::with_capacity(size, size);
    for start in (0..size).step_by(COLUMNS_PER_POLL) {
        poll()?;
        matrix.resize_with(size, size.min(start + COLUMNS_PER_POLL), |_, _| 0.0);
    }
    Ok(matrix)
}

/// A reproducible vector with elements in [-1, 1].
pub fn sample_uniform(seed: u64, sample_index: u64, size: usize) -> Vec<f64> {
    // Distinct from every stream of row indices.
    const STREAM: u64 = 1 << 34;
    let rng = storm_numerics::random::CounterRng::new(seed, STREAM);
    (0..size as u64)
        .map(|slot| rng.generate_bits(sample_index, slot) as i64 as f64 / i64::MAX as f64)
        .collect()
}
