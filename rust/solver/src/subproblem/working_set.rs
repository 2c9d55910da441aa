//! The variables that a step may change: the free ones, and those nearest to leaving their bounds.

use crate::feasible_set::{ConstraintKind, FeasibleSet};
use crate::oracle::Iterate;

/// The working set has `max(MIN_EXTRA_COUNT, free variable count)` variables besides the free ones.
const MIN_EXTRA_COUNT: usize = 64;
/// A working set that is not smaller than this fraction of all variables is replaced by them all.
const MAX_FRACTION: f64 = 0.7;

/// Each variable's violation of the optimality conditions. It is negative where a bound or an L1
/// term is strictly active.
pub(crate) fn compute_violations(set: &FeasibleSet, iterate: &Iterate) -> Vec<f64> {
    let Iterate { x, gradient, .. } = iterate;
    let compute_rates = |j: usize| set.compute_descent_rates(j, x[j], gradient[j]);
    let mut violations: Vec<f64> = (0..x.len())
        .map(compute_rates)
        .map(|[increase, decrease]| increase.max(decrease))
        .collect();
    for constraint in &set.constraints {
        let variables = constraint.variables.clone();
        match constraint.kind {
            ConstraintKind::Sum => {
                let multiplier = estimate_sum_multiplier(variables.clone().map(compute_rates));
                for j in variables {
                    let [increase, decrease] = compute_rates(j);
                    violations[j] = (increase - multiplier).max(decrease + multiplier);
                }
            }
            ConstraintKind::L1Ball => {
                let multiplier = set.estimate_ball_multiplier(constraint, x, gradient);
                variables.for_each(|j| {
                    violations[j] = if x[j] == 0.0 {
                        violations[j] - multiplier
                    } else {
                        (violations[j] - multiplier).abs()
                    }
                });
            }
            ConstraintKind::Ball => {}
        }
    }
    violations
}

/// The mean rate of the interior variables, or else the largest rate of increase.
fn estimate_sum_multiplier(rates: impl Iterator<Item = [f64; 2]>) -> f64 {
    let (mut count, mut sum, mut max_increase) = (0.0, 0.0, f64::MIN);
    for [increase, decrease] in rates {
        max_increase = max_increase.max(increase);
        if increase == -decrease {
            (count, sum) = (count + 1.0, sum + increase);
        }
    }
    if count > 0.0 { sum / count } else { max_increase }
}

pub(crate) struct WorkingSet {
    /// Ascending.
    pub(crate) variables: Vec<usize>,
    /// The size that it would have with every violator.
    pub(crate) potential_size: usize,
}

/// The working set of a dense Hessian.
pub(crate) fn select(
    set: &FeasibleSet,
    iterate: &Iterate,
    needs_every_violator: bool,
) -> WorkingSet {
    let dimension = set.dimension();
    let select_all =
        || WorkingSet { variables: (0..dimension).collect(), potential_size: dimension };
    if set.is_unconstrained || dimension <= 2 * MIN_EXTRA_COUNT {
        return select_all();
    }
    let violations = compute_violations(set, iterate);
    let is_free = |&j: &usize| {
        let is_in_l1_ball =
            || set.find_constraint(j).is_some_and(|ball| ball.kind == ConstraintKind::L1Ball);
        set.is_interior(j, iterate.x[j]) && !(iterate.x[j] == 0.0 && is_in_l1_ball())
    };
    let mut variables: Vec<usize> = (0..dimension).filter(is_free).collect();
    let violator_count = (0..dimension).filter(|j| violations[*j] >= 0.0 && !is_free(j)).count();
    let mut extra_count =
        (violator_count + MIN_EXTRA_COUNT).min(MIN_EXTRA_COUNT.max(variables.len()));
    if needs_every_violator {
        extra_count = violator_count + MIN_EXTRA_COUNT;
    }
    if (variables.len() + extra_count) as f64 >= MAX_FRACTION * dimension as f64 {
        return select_all();
    }
    let potential_size = variables.len() + violator_count;
    variables.extend(select_largest(&violations, extra_count, |j| !is_free(j)));
    // At a vertex of a simplex, a violator can move only together with another variable.
    for constraint in set.constraints.iter().filter(|sum| sum.kind == ConstraintKind::Sum) {
        variables.extend(constraint.variables.clone().find(|&j| violations[j] == 0.0));
    }
    variables.sort_unstable();
    variables.dedup();
    WorkingSet { variables, potential_size }
}

/// The indices of the `count` largest eligible `values`, in memory that does not grow with the rest.
fn select_largest(
    values: &[f64],
    count: usize,
    is_eligible: impl Fn(&usize) -> bool,
) -> Vec<usize> {
    let (mut indices, mut threshold) = (Vec::new(), None);
    let keep_largest = |indices: &mut Vec<usize>| {
        let next =
            *indices.select_nth_unstable_by(count, |&a, &b| values[b].total_cmp(&values[a])).1;
        indices.truncate(count);
        values[next]
    };
    for (j, &value) in values.iter().enumerate() {
        if threshold.is_none_or(|threshold| value > threshold) && is_eligible(&j) {
            indices.push(j);
            if indices.len() > 2 * count {
                threshold = Some(keep_largest(&mut indices));
            }
        }
    }
    if indices.len() > count {
        keep_largest(&mut indices);
    }
    indices
}

/// Whether every variable outside `variables` has an active bound, with a margin that a Newton step
/// on those inside cannot plausibly remove.
pub(crate) fn is_sufficient(set: &FeasibleSet, iterate: &Iterate, variables: &[usize]) -> bool {
    const MARGIN_FACTOR: f64 = 100.0;
    let (inside, outside) = compute_max_violations(set, iterate, variables);
    outside < -MARGIN_FACTOR * inside
}

pub(crate) fn has_outside_violator(
    set: &FeasibleSet,
    iterate: &Iterate,
    variables: &[usize],
) -> bool {
    compute_max_violations(set, iterate, variables).1 > 0.0
}

fn compute_max_violations(set: &FeasibleSet, iterate: &Iterate, variables: &[usize]) -> (f64, f64) {
    if variables.len() == set.dimension() {
        return (0.0, f64::NEG_INFINITY);
    }
    let mut violations = compute_violations(set, iterate);
    let take = |&j: &usize| std::mem::replace(&mut violations[j], f64::NEG_INFINITY);
    (
        variables.iter().map(take).fold(0.0, f64::max),
        violations.into_iter().fold(f64::NEG_INFINITY, f64::max),
    )
}

/// Whether a variable outside `variables` has a violation comparable to the largest inside.
pub(crate) fn is_outdated(set: &FeasibleSet, iterate: &Iterate, variables: &[usize]) -> bool {
    const COMPARABLE_FRACTION: f64 = 0.3;
    let (inside, outside) = compute_max_violations(set, iterate, variables);
    outside > COMPARABLE_FRACTION * inside
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::{assert_close, build_set, build_simplex};

    #[test]
    fn simplex_violations_are_relative_to_multiplier() {
        let iterate =
            Iterate { x: vec![0.5, 0.5, 0.0, 0.0], value: 0.0, gradient: vec![1.0, 3.0, 0.5, 6.0] };
        let violations = compute_violations(&build_set(build_simplex(4), 4, 0.0), &iterate);
        // The mean gradient of the interior variables is 2.
        assert_close(&violations, &[1.0, 1.0, 1.5, -4.0], 1e-15);
    }

    #[test]
    fn selection_equals_sorting() {
        let values = crate::vector::sample_uniform(0, 0, 1000);
        let mut expected: Vec<usize> = (0..1000).step_by(2).collect();
        expected.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
        let mut selected = select_largest(&values, 20, |j| j % 2 == 0);
        selected.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
        assert_eq!(selected, expected[..20]);
    }

    #[test]
    fn lasso_working_set_has_free_variables_and_largest_violators() {
        const DIMENSION: usize = 1000;
        let set = build_set(Domain::Free, DIMENSION, 899.5);
        // Variable 0 is free, and the last 100 gradients exceed the L1 weight.
        let gradient = (0..DIMENSION).map(|j| j as f64).collect();
        let mut iterate = Iterate { x: vec![0.0; DIMENSION], value: 0.0, gradient };
        (iterate.x[0], iterate.gradient[0]) = (1.0, -899.5);
        for (needs_every_violator, extra_count) in
            [(false, MIN_EXTRA_COUNT), (true, 100 + MIN_EXTRA_COUNT)]
        {
            let working_set = select(&set, &iterate, needs_every_violator);
            let expected: Vec<usize> =
                [0].into_iter().chain(DIMENSION - extra_count..DIMENSION).collect();
            assert_eq!(
                (working_set.variables, working_set.potential_size),
                (expected.clone(), 101)
            );
            assert_eq!(is_outdated(&set, &iterate, &expected), !needs_every_violator);
        }
    }
}
