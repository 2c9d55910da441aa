//! The policy that selects the time, the form and the sample size of a Hessian update.
//!
//! A new Hessian is computed when convergence is slow, and the steps since the last one have cost a
//! comparable amount.

use crate::cost::{CostModel, NEGLIGIBLE_COST};
use crate::hessian::HessianModel;
use crate::history::History;

struct Options {
    /// The smallest sample for a dense Hessian.
    rows_per_variable: usize,
    min_row_count: usize,
    /// Accurate steps that leave less than this fraction of the gap need no new Hessian.
    fast_rate: f64,
    /// The maximum ratio of a new Hessian's cost to that of the steps since the last update.
    cost_ratio: f64,
    /// `cost_ratio` for a first dense Hessian that may be indefinite, and then saves few steps.
    nonconvex_cost_ratio: f64,
    /// `cost_ratio` under smoothing, where curvature changes faster than secant pairs can follow.
    smoothed_cost_ratio: f64,
    /// The fractions of a pass that a Hessian may always cost, and may cost on the last sample.
    pass_fraction: f64,
    last_sample_pass_fraction: f64,
    /// The maximum cost, in passes, of an initial dense Hessian at its working set's potential size.
    potential_pass_count: f64,
    /// The steps that remain to be taken after a new dense Hessian.
    newton_step_count: f64,
    /// The number of steps over which a diagonal model's rate is measured.
    rate_step_count: usize,
    /// The ratio of the steps' cost to a diagonal's cost at which the diagonal is recomputed.
    diagonal_cost_ratio: f64,
    /// The first diagonal reads this fraction of the rows, and at least this many.
    diagonal_sample_divisor: usize,
    min_diagonal_row_count: usize,
    /// The growth of a Hessian's cost after an accurate step, and after an inaccurate one.
    sample_growth: [f64; 2],
}

const OPTIONS: Options = Options {
    rows_per_variable: 10,
    min_row_count: 500,
    fast_rate: 0.03,
    cost_ratio: 4.0,
    nonconvex_cost_ratio: 1.0,
    smoothed_cost_ratio: 30.0,
    pass_fraction: 1.0 / 32.0,
    last_sample_pass_fraction: 0.3,
    potential_pass_count: 30.0,
    newton_step_count: 2.0,
    rate_step_count: 3,
    diagonal_cost_ratio: 6.0,
    diagonal_sample_divisor: 10,
    min_diagonal_row_count: 1000,
    sample_growth: [4.0, 16.0],
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HessianUpdate {
    Dense {
        row_count: usize,
    },
    Diagonal,
    /// A diagonal on a sample, which is enough for a preconditioner unless a column is rare.
    SampledDiagonal {
        row_count: usize,
    },
}

pub(crate) struct HessianUpdatePolicy<'a> {
    pub(crate) costs: CostModel<'a>,
    pub(crate) history: &'a History,
    /// The rows that steps read at present.
    pub(crate) row_count: usize,
    /// The size of the working set that a dense Hessian would have.
    pub(crate) variable_count: usize,
    /// The size to which that working set could grow.
    pub(crate) potential_variable_count: usize,
    pub(crate) is_convex: bool,
    pub(crate) is_smoothed: bool,
    pub(crate) is_last_sample: bool,
    pub(crate) is_quadratic: bool,
}

/// The minimum row count of a useful dense Hessian.
fn compute_min_row_count(variable_count: usize) -> usize {
    OPTIONS.min_row_count.max(OPTIONS.rows_per_variable * variable_count)
}

impl HessianUpdatePolicy<'_> {
    /// The Hessian to use where there is none, or where its working set is outdated.
    pub(crate) fn select_replacement(&self, was_dense: bool) -> HessianUpdate {
        let budget = (3.0 * NEGLIGIBLE_COST)
            .max(self.costs.estimate_pass())
            .max(OPTIONS.cost_ratio * self.history.total_cost());
        let max_potential_cost =
            budget.max(OPTIONS.potential_pass_count * self.costs.estimate_pass());
        if !was_dense && self.estimate_potential_dense() > max_potential_cost {
            return self.select_first_diagonal();
        }
        let preferred_cost = self.compute_base_budget().max(self.history.cost_since_hessian());
        self.select_dense(0, budget, preferred_cost).unwrap_or_else(|| self.select_first_diagonal())
    }

    fn select_first_diagonal(&self) -> HessianUpdate {
        let row_count =
            OPTIONS.min_diagonal_row_count.max(self.row_count / OPTIONS.diagonal_sample_divisor);
        let [sample_cost, full_cost] =
            [row_count, self.row_count].map(|count| self.costs.estimate_diagonal(count));
        if self.history.steps().is_empty() && 3.0 * sample_cost < full_cost {
            HessianUpdate::SampledDiagonal { row_count }
        } else {
            HessianUpdate::Diagonal
        }
    }

    /// `tolerance` is the predicted decrease at which steps end.
    pub(crate) fn select_update(
        &self,
        model: &HessianModel,
        predicted_decrease: f64,
        tolerance: f64,
    ) -> Option<HessianUpdate> {
        let is_dense = model.dense().is_some();
        let is_constant =
            self.is_quadratic && model.row_count() >= self.clamp_row_count(usize::MAX);
        if model.age() == 0 || is_constant && is_dense {
            return None;
        }
        let rate = self
            .history
            .compute_rate(predicted_decrease, if is_dense { 1 } else { OPTIONS.rate_step_count });
        let was_accurate = self.history.was_accurate();
        if is_dense && was_accurate && self.is_last_sample && rate.is_none() {
            // This Hessian is reused for the passes over all rows too.
            let cost =
                NEGLIGIBLE_COST.max(OPTIONS.last_sample_pass_fraction * self.costs.estimate_pass());
            return self.select_dense(model.row_count(), f64::MAX, cost);
        }
        let is_sampled = self.row_count < self.costs.oracle.row_count();
        if is_dense
            && was_accurate
            && (is_sampled || rate.is_none_or(|rate| rate < OPTIONS.fast_rate))
        {
            return None;
        }
        let accumulated_cost =
            if is_dense { self.history.cost_since_hessian() } else { self.history.total_cost() };
        let budget = if self.is_smoothed && is_dense {
            OPTIONS.smoothed_cost_ratio * accumulated_cost
        } else {
            (if self.is_convex || is_dense {
                OPTIONS.cost_ratio
            } else {
                OPTIONS.nonconvex_cost_ratio
            } * accumulated_cost)
                .min(self.estimate_savings(is_dense, rate, tolerance / predicted_decrease))
        };
        let budget = budget.max(self.compute_base_budget());
        let min_row_count = if is_dense { model.row_count() } else { 0 };
        let growth = OPTIONS.sample_growth[usize::from(!was_accurate)];
        let preferred_cost = growth * self.estimate_dense(self.clamp_row_count(min_row_count));
        let diagonal_cost =
            OPTIONS.diagonal_cost_ratio * self.costs.estimate_diagonal(self.row_count);
        let is_diagonal_due =
            !is_dense && !is_constant && self.history.cost_since_hessian() >= diagonal_cost;
        self.select_dense(min_row_count, budget, preferred_cost.min(budget))
            .filter(|_| is_dense || self.estimate_potential_dense() <= budget)
            .or(is_diagonal_due.then_some(HessianUpdate::Diagonal))
    }

    /// The cost of the steps that a new dense Hessian would make unnecessary.
    fn estimate_savings(&self, is_dense: bool, rate: Option<f64>, reduction: f64) -> f64 {
        if is_dense && !self.history.was_accurate() {
            return f64::INFINITY;
        }
        let step_count =
            rate.map_or(0.0, |rate| reduction.clamp(1e-30, 1.0).ln() / rate.min(0.99).ln());
        let step_cost = self.costs.estimate_step(self.costs.oracle.row_count(), 0);
        (step_count - OPTIONS.newton_step_count) * step_cost
    }

    fn compute_base_budget(&self) -> f64 {
        NEGLIGIBLE_COST.max(OPTIONS.pass_fraction * self.costs.estimate_pass())
    }

    /// The cost of a dense Hessian once its working set has grown, which the rows limit too.
    fn estimate_potential_dense(&self) -> f64 {
        let variable_count =
            self.potential_variable_count.min(self.row_count).max(self.variable_count);
        self.costs.estimate_dense(self.clamp_row_count(0), variable_count)
    }

    fn estimate_dense(&self, row_count: usize) -> f64 {
        self.costs.estimate_dense(row_count, self.variable_count)
    }

    fn clamp_row_count(&self, row_count: usize) -> usize {
        let max_row_count = self.row_count.min(self.costs.oracle.max_sample_size());
        row_count.max(compute_min_row_count(self.variable_count)).min(max_row_count)
    }

    /// A dense update within `budget`, with more than the minimum row count if `preferred_cost` allows.
    fn select_dense(
        &self,
        min_row_count: usize,
        budget: f64,
        preferred_cost: f64,
    ) -> Option<HessianUpdate> {
        let min_row_count = self.clamp_row_count(min_row_count);
        let min_cost = self.estimate_dense(min_row_count);
        // Where the factorisation dominates, more rows are nearly free.
        let preferred_cost = preferred_cost.max(1.3 * min_cost);
        let mut row_count = self.clamp_row_count(usize::MAX);
        while row_count > min_row_count && self.estimate_dense(row_count) > preferred_cost {
            row_count = min_row_count.max(row_count / 3 * 2);
        }
        (min_cost <= budget).then_some(HessianUpdate::Dense { row_count })
    }
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::history::StepRecord;
    use crate::oracle::{Oracle, Rows};
    use crate::testing::{Regression, build_dense_model, build_set};

    const ROW_COUNT: usize = 100;
    const DIMENSION: usize = 3;

    fn build_policy<'a>(oracle: &'a Regression, history: &'a History) -> HessianUpdatePolicy<'a> {
        HessianUpdatePolicy {
            costs: CostModel::new(oracle, &build_set(Domain::Free, DIMENSION, 0.0)),
            history,
            row_count: ROW_COUNT,
            variable_count: DIMENSION,
            potential_variable_count: DIMENSION,
            is_convex: true,
            is_smoothed: false,
            is_last_sample: false,
            is_quadratic: false,
        }
    }

    #[test]
    fn replacement_is_dense_only_within_budget() {
        let (mut oracle, history) =
            (Regression::least_squares(ROW_COUNT, DIMENSION), History::default());
        let update = build_policy(&oracle, &history).select_replacement(false);
        assert_eq!(update, HessianUpdate::Dense { row_count: ROW_COUNT });
        oracle.dense_cost_factor = 1e6;
        assert_eq!(
            build_policy(&oracle, &history).select_replacement(false),
            HessianUpdate::Diagonal
        );
    }

    #[test]
    fn dense_hessian_is_updated_only_if_stale_and_convergence_is_slow() {
        let (mut oracle, mut history) =
            (Regression::logistic(ROW_COUNT, DIMENSION), History::default());
        let iterate = oracle.evaluate(vec![0.0; DIMENSION], Rows::All).unwrap();
        let mut model = build_dense_model(&mut oracle, &iterate, Rows::All);
        history.add_step(StepRecord { predicted_decrease: 1.0, actual_decrease: 1.0, length: 1.0 });
        let policy = build_policy(&oracle, &history);
        assert_eq!(policy.select_update(&model, 0.5, 1e-6), None);
        model.mark_stale();
        assert_eq!(policy.select_update(&model, 1e-3, 1e-6), None);
        assert_eq!(
            policy.select_update(&model, 0.5, 1e-6),
            Some(HessianUpdate::Dense { row_count: ROW_COUNT })
        );
        let quadratic_policy = HessianUpdatePolicy { is_quadratic: true, ..policy };
        assert_eq!(quadratic_policy.select_update(&model, 0.5, 1e-6), None);
    }
}
