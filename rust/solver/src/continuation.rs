//! Solves a nonsmooth objective as a sequence of smooth ones.
//!
//! The compiler replaces |a| by sqrt(a² + μ²). At the minimum of the smoothed objective, its excess
//! over the true one is a duality gap, since the smoothed derivatives are dual feasible. A variable
//! with an unbounded derivative, such as x in `x log x`, is bounded away from it by a decreasing margin.

use std::sync::Arc;

use storm_numerics::error::Result;

use crate::feasible_set::{ConstraintKind, FeasibleSet};
use crate::history::History;
use crate::oracle::{Oracle, Singularity, SmoothingTrigger, Structure};
use crate::snapshot::persist_fields;
use crate::term_scales::TermScales;
use crate::vector::{displace, dot, gather, subtract};

/// Smoothing parameters are relative to each term's typical magnitude, and margins to the domain.
struct Options {
    first_smoothing: f64,
    smoothing_factor: f64,
    min_smoothing: f64,
    max_restart_count: usize,
    first_margin: f64,
    margin_factor: f64,
    min_margin: f64,
    /// A norm over rows is smoothed once it has fallen to this fraction of its initial value.
    collapsed_norm_fraction: f64,
    /// Smoothing starts after `short_step_count` steps shorter than `short_step_length`.
    short_step_count: usize,
    short_step_length: f64,

    /// The gap of a subproblem relative to the smoothing error, before the last subproblem and in it. The
    /// curvature of a smoothed term holds only nearby, so the Newton decrement needs this margin.
    gap_fractions: [f64; 2],
    /// The limit on the true objective's change between the last two subproblems, in tolerances.
    /// Convex and concave terms can cancel in the smoothing error.
    max_final_change: f64,
}

const OPTIONS: Options = Options {
    first_smoothing: 0.3,
    smoothing_factor: 0.15,
    min_smoothing: 1e-40,
    max_restart_count: 6,
    first_margin: 1e-2,
    margin_factor: 0.03,
    min_margin: 1e-200,
    collapsed_norm_fraction: 1e-3,
    short_step_count: 4,
    short_step_length: 0.1,

    gap_fractions: [1e-2, 1e-3],
    max_final_change: 10.0,
};

/// A point and the true objective there.
#[derive(Clone)]
pub(crate) struct Solution {
    pub(crate) x: Arc<Vec<f64>>,
    pub(crate) value: f64,
}

persist_fields!(Solution { x, value });

#[derive(Clone, Default)]
pub(crate) struct Continuation {
    term_scales: Vec<f64>,
    smoothing: f64,
    margin: f64,
    /// The smoothed objective minus the true one, when both were last evaluated.
    smoothing_error: f64,
    previous: Option<Solution>,
    /// The gap of the last solved subproblem's solution.
    previous_gap: Option<f64>,
    restart_count: usize,
}

persist_fields!(Continuation {
    term_scales,
    smoothing,
    margin,
    smoothing_error,
    previous,
    previous_gap,
    restart_count
});

pub(crate) enum ContinuationAction {
    Finished {
        gap: f64,
    },
    /// The subproblem has changed, and this is an estimate of its minimiser.
    Subproblem(Vec<f64>),
    /// The smoothing is at rounding level.
    Exhausted,
}

impl Continuation {
    pub(crate) fn new(
        oracle: &mut dyn Oracle,
        structure: &Structure,
        start: &[f64],
    ) -> Result<Self> {
        let triggers = &structure.smoothing_triggers;
        let TermScales { scales: term_scales, has_collapsed_norm } =
            TermScales::measure_scales(oracle, triggers, start, OPTIONS.first_smoothing)?;
        let needs_smoothing = has_collapsed_norm || triggers.contains(&SmoothingTrigger::Start);
        let smoothing = if needs_smoothing { OPTIONS.first_smoothing } else { 0.0 };
        Ok(Self {
            term_scales,
            smoothing,
            margin: OPTIONS.first_margin,
            smoothing_error: f64::INFINITY,
            ..Self::default()
        })
    }

    pub(crate) fn is_smoothed(&self) -> bool {
        self.smoothing > 0.0
    }

    pub(crate) fn term_count(&self) -> usize {
        self.term_scales.len()
    }

    pub(crate) fn previous_gap(&self) -> f64 {
        self.previous_gap.unwrap_or(f64::INFINITY)
    }

    pub(crate) fn compute_smoothing_parameters(&self) -> Vec<f64> {
        self.term_scales.iter().map(|scale| scale * self.smoothing).collect()
    }

    /// `domain` with a margin around each singularity.
    pub(crate) fn shrink_domain(&self, domain: &FeasibleSet, structure: &Structure) -> FeasibleSet {
        let mut set = domain.clone();
        for &Singularity { variable: j, location, is_lower_bound } in &structure.singularities {
            let mut width = (domain.upper[j] - domain.lower[j]).min(1.0);
            match domain.find_constraint(j) {
                Some(sum) if sum.kind == ConstraintKind::Sum => {
                    let slack = |bounds: &[f64]| (sum.evaluate(bounds) - sum.bound).abs();
                    width = width.min(
                        slack(&domain.lower).min(slack(&domain.upper)) / sum.variables.len() as f64,
                    );
                }
                Some(_) => continue,
                None => {}
            }
            // Next to a singularity other than 0, a smaller margin would be rounded away.
            let margin = (self.margin * width).max(4.0 * f64::EPSILON * location.abs());
            if is_lower_bound {
                set.lower[j] = set.lower[j].max(location + margin).min(set.upper[j]);
            } else {
                set.upper[j] = set.upper[j].min(location - margin).max(set.lower[j]);
            }
            set.is_unconstrained = false;
        }
        set
    }

    /// The gap to which the current subproblem must be solved.
    pub(crate) fn compute_subproblem_gap(&self, max_gap: f64) -> f64 {
        if !self.is_smoothed() {
            return max_gap;
        }
        OPTIONS.gap_fractions[usize::from(self.is_smoothing_error_within(max_gap))]
            * self.smoothing_error.max(0.1 * max_gap)
    }

    /// Whether the smoothing no longer matters, so that this subproblem may be the last.
    pub(crate) fn is_smoothing_error_within(&self, max_gap: f64) -> bool {
        self.smoothing_error <= max_gap
    }

    pub(crate) fn set_smoothing_error(&mut self, smoothing_error: f64) {
        self.smoothing_error = smoothing_error.abs();
    }

    /// Starts the smoothing if a term's trigger condition is met at `x`, or if `is_forced`.
    /// Returns whether it started.
    pub(crate) fn start_smoothing(
        &mut self,
        oracle: &mut dyn Oracle,
        structure: &Structure,
        history: &History,
        x: &[f64],
        is_forced: bool,
    ) -> Result<bool> {
        let triggers = &structure.smoothing_triggers;
        if self.is_smoothed() || triggers.is_empty() {
            return Ok(false);
        }
        let short_steps =
            history.steps().iter().filter(|step| step.length < OPTIONS.short_step_length);
        let mut is_triggered = is_forced || short_steps.count() >= OPTIONS.short_step_count;
        if !is_triggered && triggers.contains(&SmoothingTrigger::Collapse) {
            let magnitudes = oracle.measure_nonsmooth_terms(x)?;
            let has_collapsed = |term: usize| {
                triggers[term] == SmoothingTrigger::Collapse
                    && magnitudes[term] <= OPTIONS.collapsed_norm_fraction * self.term_scales[term]
            };
            is_triggered = (0..triggers.len()).any(has_collapsed);
        }
        self.smoothing = if is_triggered { OPTIONS.first_smoothing } else { 0.0 };
        Ok(is_triggered)
    }

    /// Reduces a smoothing that leaves some function's domain. Returns false if it is already minimal.
    pub(crate) fn reduce_smoothing(&mut self) -> bool {
        self.smoothing *= OPTIONS.smoothing_factor.powi(2);
        self.smoothing > OPTIONS.min_smoothing
    }

    /// Restarts with less smoothing than any earlier start. Returns false after too many starts.
    pub(crate) fn restart(&mut self) -> bool {
        self.restart_count += 1;
        if self.is_smoothed() {
            let exponent = 2 * self.restart_count as i32;
            self.smoothing = OPTIONS.first_smoothing * OPTIONS.smoothing_factor.powi(exponent);
        }
        (self.previous, self.previous_gap) = (None, None);
        self.restart_count <= OPTIONS.max_restart_count
    }

    /// Continues from the `solution` of a subproblem, which is within `subproblem_gap` of its minimum.
    pub(crate) fn update_subproblem(
        &mut self,
        solution: Solution,
        subproblem_gap: f64,
        max_gap: f64,
        is_on_margin: bool,
    ) -> ContinuationAction {
        let change = self
            .previous
            .as_ref()
            .map_or(f64::INFINITY, |previous| (previous.value - solution.value).abs());
        let mut gap = subproblem_gap;
        if self.is_smoothed() {
            gap += self.smoothing_error.max(change / OPTIONS.max_final_change);
        }
        if is_on_margin {
            gap += change;
        }
        if gap <= max_gap || !(self.is_smoothed() || is_on_margin) {
            return ContinuationAction::Finished { gap };
        }
        self.previous_gap = Some(gap.min(self.previous_gap()));
        if self.is_smoothed() && self.smoothing < OPTIONS.min_smoothing
            || self.margin < OPTIONS.min_margin
        {
            return ContinuationAction::Exhausted;
        }
        self.smoothing *= OPTIONS.smoothing_factor;
        self.smoothing_error *= OPTIONS.smoothing_factor;
        if is_on_margin {
            self.margin *= OPTIONS.margin_factor;
        }
        let x = solution.x.clone();
        ContinuationAction::Subproblem(match self.previous.replace(solution) {
            // The minimiser is nearly linear in the smoothing parameter.
            Some(previous) if self.is_smoothed() => {
                displace(&x, OPTIONS.smoothing_factor, &subtract(&x, &previous.x))
            }
            _ => x.to_vec(),
        })
    }

    /// The limit of the final `x`: groups that shrink with the smoothing are 0, and variables on a
    /// margin are on their bounds. Returns None if that is `x`.
    pub(crate) fn extrapolate_limit(
        &self,
        x: &[f64],
        [domain, set]: [&FeasibleSet; 2],
        structure: &Structure,
    ) -> Option<Vec<f64>> {
        let (previous, mut limit) = (self.previous.as_ref()?, x.to_vec());
        let compute_squared_norm =
            |x: &[f64], group: &[usize]| dot(&gather(x, group), &gather(x, group));
        for group in &structure.penalized_groups {
            if compute_squared_norm(x, group)
                <= OPTIONS.smoothing_factor * compute_squared_norm(&previous.x, group)
            {
                group.iter().for_each(|&j| limit[j] = 0.0);
            }
        }
        for singularity in list_active_margins(x, [domain, set], structure) {
            limit[singularity.variable] = singularity.location;
        }
        let mut face = domain.clone();
        for j in (0..x.len()).filter(|&j| limit[j] != x[j] || !domain.is_interior(j, x[j])) {
            let value = limit[j].max(domain.lower[j]).min(domain.upper[j]);
            (face.lower[j], face.upper[j]) = (value, value);
        }
        let is_sum_attainable = |sum: &crate::feasible_set::BlockConstraint| {
            sum.kind != ConstraintKind::Sum || sum.evaluate(&face.upper) >= sum.bound
        };
        (limit != x && domain.constraints.iter().all(is_sum_attainable))
            .then(|| face.project(&limit, &vec![1.0; x.len()]))
    }
}

/// The singularities whose margins in `set` hold a variable of `x`.
pub(crate) fn list_active_margins<'a>(
    x: &'a [f64],
    [domain, set]: [&'a FeasibleSet; 2],
    structure: &'a Structure,
) -> impl Iterator<Item = &'a Singularity> {
    structure.singularities.iter().filter(move |singularity| {
        let j = singularity.variable;
        let [outer, inner] = [domain, set]
            .map(|set| if singularity.is_lower_bound { set.lower[j] } else { set.upper[j] });
        // A step that ends at the optimal margin may stop just short of it.
        inner != outer && (x[j] - inner).abs() <= 3.0 * (inner - singularity.location).abs()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_set, build_simplex};

    fn build_solution(x: f64, value: f64) -> Solution {
        Solution { x: Arc::new(vec![x]), value }
    }

    #[test]
    fn smoothing_ends_once_excess_and_change_are_small() {
        let mut continuation = Continuation {
            smoothing: 0.3,
            margin: 1.0,
            smoothing_error: 1e-9,
            ..Continuation::default()
        };
        let mut update =
            |value| continuation.update_subproblem(build_solution(0.0, value), 0.0, 1e-6, false);
        assert!(matches!(update(2.0), ContinuationAction::Subproblem(_)));
        assert!(matches!(update(1.0), ContinuationAction::Subproblem(_)));
        assert!(matches!(update(1.0), ContinuationAction::Finished { gap } if gap < 1e-9));
    }

    #[test]
    fn margins_keep_simplex_feasible() {
        let singularities =
            (0..1000).map(|variable| Singularity { variable, location: 0.0, is_lower_bound: true });
        let structure =
            Structure { singularities: singularities.collect(), ..Structure::default() };
        let continuation = Continuation { margin: OPTIONS.first_margin, ..Continuation::default() };
        let set =
            continuation.shrink_domain(&build_set(build_simplex(1000), 1000, 0.0), &structure);
        assert!(set.lower[0] > 0.0 && set.lower.iter().sum::<f64>() < 0.02);
    }
}
