//! The unit of each nonsmooth term's smoothing parameter.
//!
//! It is the typical magnitude of the term's argument, raised until all terms have comparable effects
//! on the objective. A term that is much sharper than the others would have a large curvature at its
//! breakpoint, so the Newton decrement would underestimate the gap.

use std::ops::Range;

use storm_numerics::error::Result;

use crate::oracle::{Oracle, Rows, SmoothingTrigger};
use crate::vector::sample_uniform;

struct Options {
    /// The magnitudes are also measured at `probe_distance` from the start. A term that is
    /// below `vanishing_ratio` of its value there is 0 at the start, up to rounding.
    probe_distance: f64,
    vanishing_ratio: f64,
    /// The minimum effect of the first smoothing, relative to |F|, if all terms are 0 at the start.
    min_effect_fraction: f64,
    max_scale_growth: f64,
    /// The ratios of actual to intended effect at which a raised scale is accepted.
    effect_ratios: Range<f64>,
    rows: Rows,
}

const OPTIONS: Options = Options {
    probe_distance: 1e-3,
    vanishing_ratio: 1e-6,
    min_effect_fraction: 0.03,
    max_scale_growth: 1e12,
    effect_ratios: 1e-2..1e2,
    rows: Rows::Sample { size: 1000, sample_index: 0 },
};

#[derive(Default)]
pub(crate) struct TermScales {
    pub(crate) scales: Vec<f64>,
    /// Whether a norm over rows is 0 at the start.
    pub(crate) has_collapsed_norm: bool,
}

impl TermScales {
    /// Leaves the oracle's smoothing parameters at arbitrary values.
    pub(crate) fn measure_scales(
        oracle: &mut dyn Oracle,
        triggers: &[SmoothingTrigger],
        start: &[f64],
        first_smoothing: f64,
    ) -> Result<Self> {
        if triggers.is_empty() {
            return Ok(Self::default());
        }
        let displace =
            |(x, change): (&f64, f64)| x + OPTIONS.probe_distance * change * (x.abs() + 1.0);
        let nearby: Vec<f64> =
            start.iter().zip(sample_uniform(0, 0, start.len())).map(displace).collect();
        let nearby_scales = oracle.measure_nonsmooth_terms(&nearby)?;
        let mut scales = oracle.measure_nonsmooth_terms(start)?;
        let is_valid = |scale: &f64| (1e-100..1e100).contains(scale);
        let (mut vanishing_count, mut has_collapsed_norm) = (0, false);
        for ((scale, nearby_scale), trigger) in scales.iter_mut().zip(nearby_scales).zip(triggers) {
            if !is_valid(scale) || *scale < OPTIONS.vanishing_ratio * nearby_scale {
                *scale = Some(nearby_scale / OPTIONS.probe_distance)
                    .filter(is_valid)
                    .map_or(1.0, |scale| scale.min(1.0));
                vanishing_count += 1;
                has_collapsed_norm |= *trigger == SmoothingTrigger::Collapse;
            }
        }
        // A Huber function's effect is bounded, and it has no breakpoint.
        let terms: Vec<usize> = (0..triggers.len())
            .filter(|&term| triggers[term] != SmoothingTrigger::ShortSteps)
            .collect();
        if terms.len() > 1 || vanishing_count > 0 {
            let min_fraction =
                if vanishing_count >= terms.len() { OPTIONS.min_effect_fraction } else { 0.0 };
            equalize_effects(oracle, start, &terms, &mut scales, first_smoothing, min_fraction)?;
        }
        Ok(Self { scales, has_collapsed_norm })
    }
}

fn equalize_effects(
    oracle: &mut dyn Oracle,
    start: &[f64],
    terms: &[usize],
    scales: &mut [f64],
    first_smoothing: f64,
    min_fraction: f64,
) -> Result<()> {
    let term_count = scales.len();
    let mut evaluate = |term: usize, scale: f64| {
        let mut parameters = vec![0.0; term_count];
        parameters[term] = first_smoothing * scale;
        oracle.set_smoothing(&parameters);
        oracle.evaluate(start.to_vec(), OPTIONS.rows).map(|iterate| iterate.value)
    };
    let value = evaluate(0, 0.0)?;
    let effects = terms
        .iter()
        .map(|&term| Ok((evaluate(term, scales[term])? - value).abs()))
        .collect::<Result<Vec<f64>>>()?;
    let largest = effects.iter().copied().fold(min_fraction * value.abs(), f64::max);
    let intended = largest / terms.len() as f64;
    for (&term, effect) in terms.iter().zip(effects).filter(|&(_, effect)| effect < intended) {
        let scale = scales[term] * (intended / effect).min(OPTIONS.max_scale_growth);
        let ratio = (evaluate(term, scale)? - value).abs() / intended;
        if OPTIONS.effect_ratios.contains(&ratio) {
            scales[term] = scale;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Regression, assert_close, compute_squared_loss};

    fn measure_terms(terms: &[[f64; 2]], trigger: SmoothingTrigger) -> TermScales {
        let mut oracle = Regression::from_scalar_loss(compute_squared_loss, vec![0.0]);
        oracle.nonsmooth_terms = terms.to_vec();
        TermScales::measure_scales(&mut oracle, &vec![trigger; terms.len()], &[0.0], 0.3).unwrap()
    }

    #[test]
    fn weak_term_is_scaled_to_comparable_effect() {
        let terms = [[2.0, 1.0], [3.0, 1e-3]];
        // The second effect becomes half of the first: 1e-3 * scale = 2 / 2.
        assert_close(&measure_terms(&terms, SmoothingTrigger::Start).scales, &[2.0, 1e3], 1e-12);
        assert_eq!(measure_terms(&terms, SmoothingTrigger::ShortSteps).scales, [2.0, 3.0]);
    }

    #[test]
    fn zero_norm_has_unit_scale_and_is_collapsed() {
        let result = measure_terms(&[[0.0, 1.0]], SmoothingTrigger::Collapse);
        assert_eq!((result.scales, result.has_collapsed_norm), (vec![1.0], true));
    }
}
