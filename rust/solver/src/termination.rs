//! The status of a run that cannot continue, or that needs to continue no further.

use storm_numerics::error::Result;

use crate::history::History;
use crate::oracle::{Iterate, Oracle, Rows};
use crate::snapshot::Persist;
use crate::vector::{compute_max_norm, dot, sample_uniform, subtract};

struct Options {
    /// An unbounded objective has decreased to this multiple of its initial magnitude.
    unbounded_value_ratio: f64,
    /// The growth of x that is also required, if the decrease has not slowed.
    unbounded_growth: f64,
    /// Replaces `unbounded_growth` where rounding ends the run.
    imprecise_growth: f64,
    /// Beyond `max_growth` or below `min_value`, any objective counts as unbounded.
    max_growth: f64,
    min_value: f64,
    /// A stall is `stall_window` steps that achieve less than `stall_fraction` of the tolerance.
    stall_window: usize,
    stall_fraction: f64,
    /// A decrease below this multiple of the rounding error cannot be observed.
    noise_margin: f64,
    noise_sample_count: u64,
}

const OPTIONS: Options = Options {
    unbounded_value_ratio: 1e6,
    unbounded_growth: 1e15,
    imprecise_growth: 1e9,
    max_growth: 1e100,
    min_value: -1e200,
    stall_window: 20,
    stall_fraction: 1e-3,
    noise_margin: 50.0,
    noise_sample_count: 3,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Converged,
    /// The verified gap exceeds `tol`, but is within the objective's rounding error.
    ConvergedToRounding,
    /// The objective does not fall along a Newton step.
    NoDescent,
    /// Rounding error in the objective exceeds the tolerance.
    Imprecise,
    /// No step decreases the objective, and no check has bounded the gap.
    Unverified,
    Unbounded,
    /// The objective or its gradient is not finite at x0.
    Undefined,
}

impl Status {
    const ALL: [Self; 7] = [
        Self::Converged,
        Self::ConvergedToRounding,
        Self::NoDescent,
        Self::Imprecise,
        Self::Unverified,
        Self::Unbounded,
        Self::Undefined,
    ];

    pub fn is_converged(self) -> bool {
        matches!(self, Self::Converged | Self::ConvergedToRounding)
    }
}

impl Persist for Status {
    fn write(&self, output: &mut Vec<f64>) {
        (*self as usize).write(output);
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        Self::ALL.get(usize::read(input)?).copied()
    }
}

pub(crate) struct Termination<'a> {
    pub(crate) iterate: &'a Iterate,
    pub(crate) start: &'a [f64],
    pub(crate) start_value: f64,
}

impl Termination<'_> {
    fn compute_growth(&self) -> f64 {
        compute_max_norm(&self.iterate.x) / (1.0 + compute_max_norm(self.start))
    }

    fn has_fallen_far(&self) -> bool {
        self.iterate.value < -OPTIONS.unbounded_value_ratio * self.start_value.abs().min(1e100)
    }

    /// `decrease` is that of the last step.
    pub(crate) fn is_unbounded(&self, decrease: f64) -> bool {
        let (growth, value) = (self.compute_growth(), self.iterate.value);
        growth > OPTIONS.unbounded_growth && self.has_fallen_far() && decrease > -0.1 * value
            || growth > OPTIONS.max_growth
            || value < OPTIONS.min_value
    }

    /// Replaces the `status` of a run that rounding has ended, if it was following an unbounded
    /// direction or approaching a pole.
    pub(crate) fn classify(&self, status: Status) -> Status {
        let growth = self.compute_growth();
        let is_unbounded = self.has_fallen_far()
            && match status {
                Status::Converged => false,
                Status::ConvergedToRounding => growth > OPTIONS.unbounded_growth,
                Status::Imprecise if self.start_value != 0.0 => true,
                _ => growth > OPTIONS.imprecise_growth,
            };
        if is_unbounded { Status::Unbounded } else { status }
    }
}

/// The smallest decrease that the objective's rounding error leaves observable.
pub(crate) fn measure_resolution(
    oracle: &mut dyn Oracle,
    iterate: &Iterate,
    seed: u64,
) -> Result<f64> {
    let Iterate { x, value, gradient } = iterate;
    let mut noise = f64::EPSILON * value.abs();
    for sample_index in 0..OPTIONS.noise_sample_count {
        let factors = sample_uniform(seed, u64::MAX - sample_index, x.len());
        let perturbed =
            x.iter().zip(factors).map(|(x, factor)| x + 8.0 * f64::EPSILON * factor * x);
        let trial = oracle.evaluate(perturbed.collect(), Rows::All)?;
        let change = (trial.value - value).abs().max(dot(gradient, &subtract(&trial.x, x)).abs());
        noise = noise.max(if change.is_finite() { change } else { 0.0 });
    }
    Ok(OPTIONS.noise_margin * noise)
}

pub(crate) fn has_stalled(history: &History, max_gap: f64) -> bool {
    let recent_steps = history.steps().iter().rev().take(OPTIONS.stall_window);
    recent_steps.len() == OPTIONS.stall_window
        && recent_steps.map(|step| step.actual_decrease).sum::<f64>()
            <= OPTIONS.stall_fraction * max_gap
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(x: f64, value: f64, status: Status) -> Status {
        let iterate = Iterate { x: vec![x], value, gradient: vec![1.0] };
        Termination { iterate: &iterate, start: &[0.0], start_value: 1.0 }.classify(status)
    }

    #[test]
    fn rounding_far_below_start_is_unbounded() {
        assert_eq!(classify(1e14, -1e7, Status::NoDescent), Status::Unbounded);
        assert_eq!(classify(1.0, -1e15, Status::Imprecise), Status::Unbounded);
    }

    #[test]
    fn bounded_runs_keep_their_status() {
        assert_eq!(classify(1e14, 0.5, Status::Imprecise), Status::Imprecise);
        assert_eq!(classify(1e20, -1e20, Status::Converged), Status::Converged);
    }
}
