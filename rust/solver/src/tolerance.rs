//! The optimality gap at which a run may end.

use storm_numerics::error::Result;

use crate::oracle::Iterate;
use crate::sample_schedule::{Purpose, draw_rows};
use crate::snapshot::persist_fields;
use crate::subproblem::{Curvature, Subproblem};
use crate::vector::{displace, subtract};

struct Options {
    /// The statistical rule applies at this `tol` and below.
    default_tol: f64,
    /// The gap must be below this fraction of the sampling error, whatever constant F includes.
    sampling_error_fraction: f64,
    /// The limit of that rule, relative to |F|.
    min_statistical_tolerance: f64,
    sampling_error_row_count: usize,
    min_rows_per_variable: usize,
    /// A gap below this fraction of the total decrease, and of 1, counts as 0.
    vanishing_fraction: f64,
    /// The relative accuracy of a smooth objective's value, and of a smoothed one's minimum.
    rounding_fraction: f64,
    smoothing_fraction: f64,
}

const OPTIONS: Options = Options {
    default_tol: 1e-6,
    sampling_error_fraction: 1e-3,
    min_statistical_tolerance: 1e-14,
    sampling_error_row_count: 1000,
    min_rows_per_variable: 4,
    vanishing_fraction: 1e-24,
    rounding_fraction: 1e-14,
    smoothing_fraction: 1e-10,
};

#[derive(Clone)]
pub(crate) struct Tolerance {
    tol: f64,
    /// F at the default start, from which the decrease is counted. Infinite until it is known.
    start_value: f64,
    /// The effect of the first smoothing, which is a scale for F if the start is optimal.
    initial_gap: f64,
    /// `tr(H⁻¹ Σ) / n` for the covariance Σ of the rows' gradients, if it has been estimated.
    sampling_error: Option<f64>,
    /// Whether that estimate was made near enough to the minimum to be final.
    is_sampling_error_final: bool,
}

persist_fields!(Tolerance {
    tol,
    start_value,
    initial_gap,
    sampling_error,
    is_sampling_error_final
});

impl Tolerance {
    pub(crate) fn new(tol: f64) -> Self {
        Self {
            tol,
            start_value: f64::INFINITY,
            initial_gap: 0.0,
            sampling_error: None,
            is_sampling_error_final: false,
        }
    }

    pub(crate) fn tol(&self) -> f64 {
        self.tol
    }

    pub(crate) fn start_value(&self) -> f64 {
        self.start_value
    }

    pub(crate) fn set_start_value(&mut self, value: f64) {
        self.start_value = if value.is_finite() { value } else { f64::INFINITY };
    }

    /// The smaller of |F| and the decrease from the start, to which `tol` is relative.
    pub(crate) fn compute_progress(&self, value: f64) -> f64 {
        value.abs().min((self.start_value - value).max(0.0))
    }

    /// The larger of the two, or 1 if both vanish.
    pub(crate) fn compute_value_scale(&self, value: f64) -> f64 {
        let scale = value.abs().max(self.compute_decrease(value));
        if scale.is_normal() { scale } else { 1.0 }
    }

    fn compute_decrease(&self, value: f64) -> f64 {
        if self.start_value.is_finite() { (self.start_value - value).max(0.0) } else { 0.0 }
    }

    pub(crate) fn compute_max_gap(&self, value: f64) -> f64 {
        let mut gap = self.tol * self.compute_progress(value);
        if let Some(error) = self.sampling_error {
            let floor = OPTIONS.min_statistical_tolerance * value.abs();
            gap = gap.min((OPTIONS.sampling_error_fraction * error).max(floor));
            gap = gap.max(
                f64::EPSILON
                    * (OPTIONS.sampling_error_fraction * error)
                        .min(self.compute_value_scale(value)),
            );
        }
        let vanishing = OPTIONS.vanishing_fraction * self.compute_range(value).min(1.0);
        gap.max(2.0 * f64::EPSILON * value.abs()).max(vanishing)
    }

    /// The largest gap that counts as convergence if rounding prevents any further decrease.
    pub(crate) fn compute_max_rounding_gap(&self, value: f64) -> f64 {
        let relative = self.tol.max(OPTIONS.default_tol) * self.compute_progress(value);
        relative.max(compute_attainable_gap(
            value,
            self.compute_range(value),
            OPTIONS.rounding_fraction,
        ))
    }

    /// The same if the smoothing can be reduced no further.
    pub(crate) fn compute_max_smoothing_gap(&self, value: f64) -> f64 {
        // A large range may come from a squared term, whose rounding error at the optimum is smaller.
        let range = self.compute_range(value);
        compute_attainable_gap(value, range.min(range.sqrt()), OPTIONS.smoothing_fraction)
    }

    /// The decrease that cancellation in a difference of large terms can round to 0.
    pub(crate) fn compute_min_resolution(&self, value: f64) -> f64 {
        0.1 * OPTIONS.rounding_fraction * value.abs().max(self.compute_range(value).min(1.0))
    }

    fn compute_range(&self, value: f64) -> f64 {
        Some(self.compute_decrease(value))
            .filter(|&decrease| decrease > 0.0)
            .unwrap_or(self.initial_gap)
    }

    pub(crate) fn set_initial_gap(&mut self, gap: f64) {
        self.initial_gap = if gap.is_finite() { gap.abs() } else { 0.0 };
    }

    /// Estimates the sampling error from the difference between a sample's gradient and `iterate`'s.
    pub(crate) fn estimate_sampling_error(
        &mut self,
        subproblem: &mut Subproblem,
        iterate: &Iterate,
        predicted_decrease: f64,
        step_count: usize,
    ) -> Result<()> {
        let row_count = subproblem.oracle.row_count();
        let size = OPTIONS.sampling_error_row_count.min(row_count / 4);
        // With few rows for each variable, the rows are nearly interpolated and show no error.
        let has_enough_rows = row_count >= OPTIONS.min_rows_per_variable * iterate.x.len().max(2);
        if self.is_sampling_error_final || self.tol > OPTIONS.default_tol || !has_enough_rows {
            return Ok(());
        }
        let rows = draw_rows(subproblem.oracle, size, step_count, Purpose::SamplingError);
        let sample = subproblem.oracle.evaluate(iterate.x.clone(), rows)?;
        let weight = (size as f64 / (row_count - size) as f64).sqrt();
        let noise = subtract(&sample.gradient, &iterate.gradient);
        // A second difference removes the part of the decrease that is due to the gradient itself.
        let mut error = -2.0 * predicted_decrease;
        for weight in [weight, -weight] {
            let perturbed =
                Iterate { gradient: displace(&iterate.gradient, weight, &noise), ..sample.clone() };
            error += subproblem.solve(&perturbed, Curvature::QuasiNewton)?.predicted_decrease;
        }
        if (0.0..f64::INFINITY).contains(&error) {
            self.sampling_error = Some(error);
        }
        // Away from the minimum, the rows' gradients include the error of x.
        self.is_sampling_error_final =
            predicted_decrease <= 0.1 * error * row_count as f64 / iterate.x.len() as f64;

        Ok(())
    }
}

/// `fraction` of |F|, or of the `range` of F's values if F is 0 at that resolution.
fn compute_attainable_gap(value: f64, range: f64, fraction: f64) -> f64 {
    let resolution = fraction * range;
    if value.abs() <= resolution { resolution } else { fraction * value.abs() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gap_is_relative_to_smaller_of_value_and_decrease() {
        let mut tolerance = Tolerance::new(0.5);
        tolerance.set_start_value(10.0);
        assert_eq!([9.0, 2.0].map(|value| tolerance.compute_max_gap(value)), [0.5, 1.0]);
    }

    #[test]
    fn sampling_error_tightens_gap() {
        let tolerance =
            Tolerance { start_value: 0.0, sampling_error: Some(1e-4), ..Tolerance::new(1e-6) };
        assert!((tolerance.compute_max_gap(-1e6) - 1e-7).abs() < 1e-20);
    }
}
