//! Samples that grow geometrically up to all rows.

use crate::cost::NEGLIGIBLE_COST;
use crate::history::History;
use crate::oracle::{Computation, Oracle, Rows};
use crate::snapshot::persist_fields;

struct Options {
    growth_factor: usize,
    /// The size of the smallest sample.
    rows_per_variable: usize,
    min_row_count: usize,
    /// A stage is complete once a step would add less than this fraction to its progress.
    progress_fraction: f64,
    /// A sample that needs more steps than this is not representative of all rows.
    max_step_count: usize,
}

const OPTIONS: Options = Options {
    growth_factor: 4,
    rows_per_variable: 32,
    min_row_count: 1000,
    progress_fraction: 0.01,
    max_step_count: 15,
};

/// The uses of a sample within one step, each of which draws other rows.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Hessian,
    Verification,
    SamplingError,
    VarianceReduction(usize),
}

/// `size` rows for one use in step `step_count`, or all rows if there are no more.
pub(crate) fn draw_rows(
    oracle: &dyn Oracle,
    size: usize,
    step_count: usize,
    purpose: Purpose,
) -> Rows {
    // Lower draws are those of the stages.
    const FIRST_SAMPLE_INDEX: usize = 64;
    const SAMPLES_PER_STEP: usize = 16;
    let offset = match purpose {
        Purpose::Hessian => 0,
        Purpose::Verification => 1,
        Purpose::SamplingError => 2,
        Purpose::VarianceReduction(iteration) => 3 + iteration,
    };
    let sample_index = (FIRST_SAMPLE_INDEX + SAMPLES_PER_STEP * step_count + offset) as u64;
    if size < oracle.row_count() { Rows::Sample { size, sample_index } } else { Rows::All }
}

#[derive(Clone, Default)]
pub(crate) struct SampleSchedule {
    /// The sizes of the remaining samples. The last is the current one.
    sizes: Vec<usize>,
}

persist_fields!(SampleSchedule { sizes });

impl SampleSchedule {
    pub(crate) fn new(oracle: &dyn Oracle, dimension: usize) -> Self {
        if oracle.estimate_cost(Computation::Gradient, oracle.row_count()) < NEGLIGIBLE_COST {
            return Self::default();
        }
        let min_size = OPTIONS.min_row_count.max(OPTIONS.rows_per_variable * dimension);
        let largest = (oracle.row_count() / OPTIONS.growth_factor).min(oracle.max_sample_size());
        let sizes = std::iter::successors(Some(largest), |size| Some(size / OPTIONS.growth_factor));
        Self { sizes: sizes.take_while(|&size| size >= min_size).collect() }
    }

    pub(crate) fn rows(&self) -> Rows {
        let sample_index = self.sizes.len() as u64;
        self.sizes.last().map_or(Rows::All, |&size| Rows::Sample { size, sample_index })
    }

    pub(crate) fn is_sampled(&self) -> bool {
        !self.sizes.is_empty()
    }

    pub(crate) fn is_last_sample(&self) -> bool {
        self.sizes.len() == 1
    }

    pub(crate) fn get_row_count(&self, oracle: &dyn Oracle) -> usize {
        self.sizes.last().copied().unwrap_or_else(|| oracle.row_count())
    }

    /// Whether a step adds little to `progress`, the scale of the decrease so far.
    pub(crate) fn is_step_small(predicted_decrease: f64, progress: f64) -> bool {
        predicted_decrease <= OPTIONS.progress_fraction * progress
    }

    pub(crate) fn is_stage_complete(
        &self,
        history: &History,
        predicted_decrease: f64,
        progress: f64,
    ) -> bool {
        let is_converged =
            history.was_accurate() && Self::is_step_small(predicted_decrease, progress);
        self.is_sampled() && (is_converged || history.steps().len() >= OPTIONS.max_step_count)
    }

    pub(crate) fn increase_sample_size(&mut self) {
        self.sizes.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Regression;

    #[test]
    fn samples_grow_fourfold_to_all_rows() {
        let oracle = Regression::least_squares(64_000, 2);
        let mut schedule = SampleSchedule::new(&oracle, 2);
        for expected in [1000, 4000, 16_000, 64_000] {
            assert_eq!(schedule.get_row_count(&oracle), expected);
            schedule.increase_sample_size();
        }
        assert_eq!(schedule.rows(), Rows::All);
    }

    #[test]
    fn small_data_is_not_sampled() {
        assert!(!SampleSchedule::new(&Regression::least_squares(3000, 2), 2).is_sampled());
    }
}
