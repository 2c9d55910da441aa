//! The output point of a run, which is updated incrementally.

use storm_numerics::random::CounterRng;

/// The random stream that selects the uniform output. It is distinct from all data streams.
pub const OUTPUT_STREAM: u64 = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputRule {
    Last,
    /// The weighted mean of the iterates after `x0`. Each step multiplies the earlier weights by `1
    /// - mu * step_size / 2`.
    Weighted {
        mu: f64,
    },
    /// An iterate after `x0`, sampled uniformly.
    Uniform,
}

impl OutputRule {
    /// Updates the output `point` and its `total_weight` with the iterate `x` of step `t`.
    #[inline(always)]
    pub fn update_average(
        self,
        point: &mut [f64],
        total_weight: &mut f64,
        x: &[f64],
        (seed, t): (u64, u64),
        step_size: f64,
    ) {
        match self {
            Self::Last => {}
            Self::Weighted { mu } => {
                *total_weight = *total_weight * (1.0 - 0.5 * mu * step_size) + 1.0;
                let weight = 1.0 / *total_weight;
                point.iter_mut().zip(x).for_each(|(mean, x)| *mean += weight * (x - *mean));
            }
            Self::Uniform => {
                // Reservoir sampling: the product fits in 64 bits with probability 1/t.
                if CounterRng::new(seed, OUTPUT_STREAM).generate_bits(t, 0).checked_mul(t).is_some()
                {
                    point.copy_from_slice(x);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::OutputRule;

    fn compute_output(rule: OutputRule, iterates: &[f64], seed: u64) -> f64 {
        let (mut point, mut total_weight) = ([-1.0], 0.0);
        for (t, &x) in (1..).zip(iterates) {
            rule.update_average(&mut point, &mut total_weight, &[x], (seed, t), 1.0);
        }
        point[0]
    }

    #[test]
    fn weighted_output_matches_closed_form() {
        // With a step size of 1, each step multiplies the earlier weights by 1 - mu / 2.
        for (mu, expected) in [(0.0, 14.0 / 3.0), (1.0, (0.25 * 2.0 + 0.5 * 4.0 + 8.0) / 1.75)] {
            let actual = compute_output(OutputRule::Weighted { mu }, &[2.0, 4.0, 8.0], 0);
            assert!((actual - expected).abs() < 1e-14, "mu = {mu}: {actual} != {expected}");
        }
    }

    #[test]
    fn uniform_output_selects_iterates_with_equal_probability() {
        let mut counts = [0_u32; 4];
        for seed in 0..4000 {
            counts[compute_output(OutputRule::Uniform, &[0.0, 1.0, 2.0, 3.0], seed) as usize] += 1;
        }
        // The standard deviation of each count is 27.
        assert!(counts.iter().all(|count| count.abs_diff(1000) < 120), "{counts:?}");
    }
}
