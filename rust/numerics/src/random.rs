//! Row indices as a pure function of (seed, stream, step, slot).
//!
//! The generator is stateless, so resuming, parallelizing or prefetching a run does not change its
//! samples.

use std::sync::Arc;

use fearless_simd::Level;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Simd;

const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
const STEP_STRIDE: u64 = 0xD134_2543_DE82_EF95;

/// The SplitMix64 finalizer for a scalar or a vector. `$multiply` is wrapping multiplication.
macro_rules! mix_bits {
    ($z:expr, $multiply:path) => {{
        let z = $multiply($z ^ ($z >> 30), 0xBF58_476D_1CE4_E5B9_u64);
        let z = $multiply(z ^ (z >> 27), 0x94D0_49BB_1331_11EB_u64);
        z ^ (z >> 31)
    }};
}

#[inline(always)]
fn mix_bits(z: u64) -> u64 {
    mix_bits!(z, u64::wrapping_mul)
}

/// One stream of random bits.
#[derive(Clone, Copy, Debug)]
pub struct CounterRng(u64);

impl CounterRng {
    pub fn new(seed: u64, stream: u64) -> Self {
        let offset = stream.wrapping_add(1).wrapping_mul(GOLDEN_GAMMA);
        Self(mix_bits(mix_bits(seed.wrapping_add(GOLDEN_GAMMA)).wrapping_add(offset)))
    }

    #[inline(always)]
    pub fn generate_bits(self, step: u64, slot: u64) -> u64 {
        mix_bits(self.get_counter(step).wrapping_add(slot.wrapping_mul(GOLDEN_GAMMA)))
    }

    #[inline(always)]
    fn get_counter(self, step: u64) -> u64 {
        self.0.wrapping_add(step.wrapping_mul(STEP_STRIDE))
    }
}

/// An immutable list of row indices that is cheap to clone and to bounds-check.
#[derive(Clone, Debug)]
pub struct RowIndices {
    indices: Arc<Vec<usize>>,
    max_index: Option<usize>,
}

impl RowIndices {
    pub fn new(indices: Vec<usize>) -> Self {
        Self { max_index: indices.iter().copied().max(), indices: Arc::new(indices) }
    }

    pub fn as_slice(&self) -> &[usize] {
        &self.indices
    }

    /// Whether the list is non-empty and every index is below `row_count`.
    pub fn is_valid_for(&self, row_count: usize) -> bool {
        self.max_index.is_some_and(|index| index < row_count)
    }
}

/// Samples row indices of one dataset with replacement. Every index is below the row count.
#[derive(Clone, Debug)]
pub struct RowSampler(Distribution, Level);

#[derive(Clone, Debug)]
enum Distribution {
    Uniform(u64),
    Weighted(GuideTable),
}

impl RowSampler {
    pub fn new_uniform(row_count: usize) -> Result<Self, String> {
        if row_count == 0 {
            return Err("cannot sample from a dataset with 0 rows".into());
        }
        Ok(Self(Distribution::Uniform(row_count as u64), Level::baseline()))
    }

    /// `cumulative` is the cumulative distribution over the rows, and must end at exactly 1.
    pub fn new_weighted(cumulative: Vec<f64>) -> Result<Self, String> {
        GuideTable::new(cumulative)
            .map(|table| Self(Distribution::Weighted(table), Level::baseline()))
    }

    /// Selects the SIMD level, which does not affect the samples.
    pub fn with_simd(self, level: Level) -> Self {
        Self(self.0, level)
    }

    /// Samples the batch of `step` into `rows`.
    #[inline]
    pub fn fill_batch(&self, rng: CounterRng, step: u64, rows: &mut [usize]) {
        self.fill_batches(rng, step, rows.len(), rows);
    }

    /// Samples the batches of consecutive steps into `rows`. The last batch may be truncated.
    pub fn fill_batches(
        &self,
        rng: CounterRng,
        first_step: u64,
        batch_size: usize,
        rows: &mut [usize],
    ) {
        // A run is a range with a constant counter stride: one batch, or all batches of size 1.
        let (run_len, stride) = if batch_size <= 1 {
            (rows.len().max(1), STEP_STRIDE)
        } else {
            (batch_size, GOLDEN_GAMMA)
        };
        let get_first_counter =
            move |run_index: u64| rng.get_counter(first_step.wrapping_add(run_index));
        // Only AVX-512 multiplies 64-bit lanes.
        #[cfg(target_arch = "x86_64")]
        if let (&Distribution::Uniform(n), Some(simd), 4..) = (&self.0, self.1.as_avx512(), run_len)
            && let Ok(n) = u32::try_from(n)
        {
            return simd.vectorize(
                #[inline(always)]
                move || fill_uniform_simd(simd, rows, (run_len, stride), get_first_counter, n),
            );
        }
        for (rows, run_index) in rows.chunks_mut(run_len).zip(0..) {
            self.fill_run(rows, get_first_counter(run_index), stride);
        }
    }

    #[inline(always)]
    fn fill_run(&self, rows: &mut [usize], first_counter: u64, stride: u64) {
        let generate_bits =
            move |i: u64| mix_bits(first_counter.wrapping_add(i.wrapping_mul(stride)));
        match &self.0 {
            &Distribution::Uniform(n) => {
                for (i, row) in rows.iter_mut().enumerate() {
                    *row = ((u128::from(generate_bits(i as u64)) * u128::from(n)) >> 64) as usize;
                }
            }
            Distribution::Weighted(table) => {
                // Two passes let the cache misses of different samples overlap.
                for (i, row) in rows.iter_mut().enumerate() {
                    *row = table.get_first_candidate(generate_bits(i as u64));
                }
                for (i, row) in rows.iter_mut().enumerate() {
                    *row = table.search_from(*row, generate_bits(i as u64));
                }
            }
        }
    }
}

/// Samples eight uniform indices at a time. The high half of `bits * n` uses two 32-bit products.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn fill_uniform_simd(
    simd: impl Simd,
    rows: &mut [usize],
    (run_len, stride): (usize, u64),
    get_first_counter: impl Fn(u64) -> u64,
    n: u32,
) {
    use fearless_simd::{prelude::*, u64x8};
    let (offsets, n) = (u64x8::from_fn(simd, |i| stride.wrapping_mul(i as u64)), u64::from(n));
    let (len, mut start, mut run_index) = (rows.len(), 0, 0);
    while start < len {
        let (mut counters, mut offset) = (offsets + get_first_counter(run_index), start);
        (start, run_index) = (len.min(start + run_len), run_index + 1);
        while offset < start {
            let bits = mix_bits!(counters, std::ops::Mul::mul);
            let samples = ((bits >> 32) * n + (((bits & u64::from(u32::MAX)) * n) >> 32)) >> 32;
            let samples = samples.to_array().map(|row| row as usize);
            // Lanes that extend into the next run are overwritten by that run.
            match rows[offset..].first_chunk_mut() {
                Some(chunk) => *chunk = samples,
                None => copy_tail(&mut rows[offset..], samples),
            }
            (counters, offset) = (counters + stride.wrapping_mul(8), offset + 8);
        }
    }

    // If inlined, this would be merged with the full-vector copy into one `memcpy` call.
    #[cold]
    #[inline(never)]
    fn copy_tail(tail: &mut [usize], samples: [usize; 8]) {
        tail.copy_from_slice(&samples[..tail.len()]);
    }
}

/// Inverts a cumulative distribution. There are at least as many equiprobable buckets as rows, so a
/// search advances by at most one row on average for any weights.
#[derive(Clone, Debug)]
struct GuideTable {
    cumulative: Vec<f64>,
    /// The row at which each bucket starts.
    bucket_starts: Vec<u32>,
    /// The right shift that maps 64 random bits to a bucket index.
    shift: u32,
}

impl GuideTable {
    fn new(cumulative: Vec<f64>) -> Result<Self, String> {
        if cumulative.last() != Some(&1.0) || !cumulative.is_sorted() || cumulative[0] < 0.0 {
            return Err(
                "cumulative weights must be non-negative, non-decreasing and end at exactly 1"
                    .into(),
            );
        }
        if u32::try_from(cumulative.len()).is_err() {
            return Err(format!("a weighted dataset can have at most {} rows", u32::MAX));
        }
        // Extra buckets improve branch prediction, and are free while the table fits in cache.
        let bucket_count =
            cumulative.len().max((4 * cumulative.len()).min(1 << 14)).next_power_of_two();
        let mut row = 0;
        let find_bucket_start = |bucket: usize| {
            while cumulative[row] <= bucket as f64 / bucket_count as f64 {
                row += 1;
            }
            row as u32
        };
        let bucket_starts = (0..bucket_count).map(find_bucket_start).collect();
        Ok(Self { cumulative, bucket_starts, shift: 64 - bucket_count.ilog2() })
    }

    #[inline(always)]
    fn get_first_candidate(&self, bits: u64) -> usize {
        self.bucket_starts[(bits >> self.shift) as usize] as usize
    }

    #[inline(always)]
    fn search_from(&self, mut row: usize, bits: u64) -> usize {
        // The target is below 1, so the last row stops every search.
        let target = (bits >> 11) as f64 / (1u64 << 53) as f64;
        // The first comparison is unpredictable, so it is branchless.
        row += usize::from(self.cumulative[row] <= target);
        while self.cumulative[row] <= target {
            row += 1;
        }
        row
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn compute_cumulative_weights(weights: &[f64]) -> Vec<f64> {
        let total: f64 = weights.iter().sum();
        let add = |sum: &mut f64, weight: &f64| {
            *sum += weight;
            Some(*sum / total)
        };
        weights.iter().scan(0.0, add).collect()
    }

    #[test]
    fn sampling_matches_fixture_vectors() {
        let weighted =
            RowSampler::new_weighted(vec![0.0, 0.125, 0.125, 0.5, 0.625, 1.0, 1.0]).unwrap();
        let lines = include_str!("../../../tests/fixtures/sampling_vectors.txt").lines();
        let cases: Vec<Vec<u64>> = lines
            .filter(|line| !line.starts_with('#'))
            .map(|line| line.split(' ').map(|field| field.parse().unwrap()).collect())
            .collect();
        assert!(!cases.is_empty());
        for case in cases {
            let [seed, stream, step, slot, bits, n, row, weighted_row] = case.try_into().unwrap();
            let rng = CounterRng::new(seed, stream);
            assert_eq!(rng.generate_bits(step, slot), bits);
            let mut rows = vec![0; slot as usize + 1];
            RowSampler::new_uniform(n as usize).unwrap().fill_batch(rng, step, &mut rows);
            assert_eq!(rows[slot as usize] as u64, row);
            weighted.fill_batch(rng, step, &mut rows);
            assert_eq!(rows[slot as usize] as u64, weighted_row);
        }
    }

    #[test]
    fn rejects_invalid_distributions() {
        assert!(RowSampler::new_uniform(0).is_err());
        let invalid: [&[f64]; 6] =
            [&[], &[0.5], &[-0.1, 1.0], &[0.6, 0.5, 1.0], &[f64::NAN, 1.0], &[2.0, 1.0]];
        for cumulative in invalid {
            assert!(RowSampler::new_weighted(cumulative.to_vec()).is_err(), "{cumulative:?}");
        }
    }

    #[test]
    fn extreme_bits_skip_zero_weight_rows() {
        let table = GuideTable::new(vec![0.0, 0.5, 0.5, 1.0, 1.0]).unwrap();
        for (bits, row) in [(0, 1), ((1 << 63) - 1, 1), (1 << 63, 3), (u64::MAX, 3)] {
            assert_eq!(table.search_from(table.get_first_candidate(bits), bits), row);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(0),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn weighted_sampling_matches_binary_search(
            weights in prop::collection::vec(prop_oneof![Just(0.0), 0.0..1e-6, 0.0..1.0], 1..200),
            seed: u64,
        ) {
            prop_assume!(weights.iter().any(|&weight| weight > 0.0));
            let cumulative = compute_cumulative_weights(&weights);
            let rng = CounterRng::new(seed, 0);
            let mut rows = [0; 300];
            RowSampler::new_weighted(cumulative.clone()).unwrap().fill_batch(rng, 3, &mut rows);
            for (slot, &row) in rows.iter().enumerate() {
                let target = (rng.generate_bits(3, slot as u64) >> 11) as f64 * 2f64.powi(-53);
                prop_assert_eq!(row, cumulative.partition_point(|&sum| sum <= target));
                prop_assert!(weights[row] > 0.0);
            }
        }

        #[test]
        fn multi_step_fill_matches_single_step_fills(
            batch_size in 1..9usize,
            len in 0..60usize,
            first_step: u64,
        ) {
            let rng = CounterRng::new(1, 2);
            let weighted = RowSampler::new_weighted(vec![0.2, 0.3, 0.7, 1.0]);
            for sampler in [RowSampler::new_uniform(1000), weighted] {
                let sampler = sampler.unwrap();
                let (mut combined, mut separate) = (vec![0; len], vec![0; len]);
                sampler.fill_batches(rng, first_step, batch_size, &mut combined);
                for (offset, rows) in separate.chunks_mut(batch_size).enumerate() {
                    sampler.fill_batch(rng, first_step.wrapping_add(offset as u64), rows);
                }
                prop_assert_eq!(combined, separate);
            }
        }
    }
}
