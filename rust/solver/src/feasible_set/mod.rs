//! Domains and L1 terms in one form: bounds and L1 weights for each variable, and at most one
//! constraint on each block of variables.

mod projection;

use std::ops::Range;

use storm_numerics::prox::{Domain, VariableBlock};

use crate::vector::{dot, gather};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ConstraintKind {
    Sum,
    L1Ball,
    Ball,
}

#[derive(Clone)]
pub(crate) struct BlockConstraint {
    pub(crate) variables: Range<usize>,
    pub(crate) kind: ConstraintKind,
    /// The total or the radius.
    pub(crate) bound: f64,
}

impl BlockConstraint {
    /// The sum or the norm that `bound` applies to.
    pub(crate) fn evaluate(&self, x: &[f64]) -> f64 {
        let block = &x[self.variables.clone()];
        match self.kind {
            ConstraintKind::Sum => block.iter().sum(),
            ConstraintKind::L1Ball => block.iter().map(|value| value.abs()).sum(),
            ConstraintKind::Ball => dot(block, block).sqrt(),
        }
    }
}

#[derive(Clone, Default)]
pub struct FeasibleSet {
    pub(crate) lower: Vec<f64>,
    pub(crate) upper: Vec<f64>,
    pub(crate) l1: Vec<f64>,
    pub(crate) constraints: Vec<BlockConstraint>,
    /// Whether there is no domain and no L1 term.
    pub(crate) is_unconstrained: bool,
}

impl FeasibleSet {
    /// `blocks` must be valid arguments of `Prox::new`.
    pub fn new(blocks: Vec<VariableBlock>) -> Self {
        let mut set = Self::default();
        for VariableBlock { len, domain, l1 } in blocks {
            let variables = set.l1.len()..set.l1.len() + len;
            let (bounds, constraint) = match domain {
                Domain::Free => (None, None),
                Domain::Box { lower, upper } => (Some((lower, upper)), None),
                Domain::Ball { radius: 0.0 } | Domain::L1Ball { radius: 0.0 } => {
                    (Some((vec![0.0; len], vec![0.0; len])), None)
                }
                Domain::Ball { radius } => (None, Some((ConstraintKind::Ball, radius))),
                Domain::L1Ball { radius } => (None, Some((ConstraintKind::L1Ball, radius))),
                Domain::Simplex { total, lower, upper } => {
                    (Some((lower, upper)), Some((ConstraintKind::Sum, total)))
                }
            };
            let (lower, upper) = bounds.unwrap_or_default();
            for (destination, values, default) in [
                (&mut set.lower, lower, f64::NEG_INFINITY),
                (&mut set.upper, upper, f64::INFINITY),
                (&mut set.l1, l1, 0.0),
            ] {
                destination.extend(values);
                destination.resize(variables.end, default);
            }
            set.constraints.extend(constraint.map(|(kind, bound)| BlockConstraint {
                variables,
                kind,
                bound,
            }));
        }
        set.is_unconstrained = (0..set.dimension()).all(|j| set.is_variable_unconstrained(j));
        set
    }

    pub fn dimension(&self) -> usize {
        self.l1.len()
    }

    pub(crate) fn find_constraint(&self, j: usize) -> Option<&BlockConstraint> {
        self.constraints.iter().find(|constraint| constraint.variables.contains(&j))
    }

    pub(crate) fn is_variable_unconstrained(&self, j: usize) -> bool {
        (self.lower[j], self.upper[j], self.l1[j]) == (f64::NEG_INFINITY, f64::INFINITY, 0.0)
            && self.find_constraint(j).is_none()
    }

    /// Whether `value` is on no bound of variable `j`, and its L1 term is differentiable there.
    #[inline(always)]
    pub(crate) fn is_interior(&self, j: usize, value: f64) -> bool {
        (value != 0.0 || self.l1[j] == 0.0) && self.lower[j] < value && value < self.upper[j]
    }

    /// The rate at which the objective falls as variable `j` increases, and as it decreases. A
    /// direction that a bound blocks has the rate -∞.
    #[inline(always)]
    pub(crate) fn compute_descent_rates(&self, j: usize, value: f64, gradient: f64) -> [f64; 2] {
        let l1 = self.l1[j];
        let increase = -gradient - if value >= 0.0 { l1 } else { -l1 };
        let decrease = gradient - if value <= 0.0 { l1 } else { -l1 };
        [
            if value < self.upper[j] { increase } else { f64::NEG_INFINITY },
            if value > self.lower[j] { decrease } else { f64::NEG_INFINITY },
        ]
    }

    /// The L1 terms at `to` minus those at `from`.
    pub(crate) fn compute_penalty_change(&self, from: &[f64], to: &[f64]) -> f64 {
        if self.is_unconstrained {
            return 0.0;
        }
        self.l1.iter().zip(from).zip(to).map(|((l1, from), to)| l1 * (to.abs() - from.abs())).sum()
    }

    /// The multiplier that a ball would have if `x` were optimal.
    pub(crate) fn estimate_ball_multiplier(
        &self,
        ball: &BlockConstraint,
        x: &[f64],
        gradient: &[f64],
    ) -> f64 {
        const BOUNDARY_FRACTION: f64 = 0.99;
        let norm = ball.evaluate(x);
        if norm < BOUNDARY_FRACTION * ball.bound {
            return 0.0;
        }
        let radial_derivative: f64 =
            ball.variables.clone().map(|j| gradient[j] * x[j] + self.l1[j] * x[j].abs()).sum();
        let divisor = if ball.kind == ConstraintKind::Ball { norm * norm } else { norm };
        (-radial_derivative / divisor).max(0.0)
    }

    /// The set of the ascending `variables`, with all others fixed at `x`. Those must be 0 in a ball.
    pub(crate) fn restrict(&self, variables: &[usize], x: &[f64]) -> Self {
        let find_position = |j: usize| variables.partition_point(|&variable| variable < j);
        let restrict_constraint = |constraint: &BlockConstraint| {
            let positions =
                find_position(constraint.variables.start)..find_position(constraint.variables.end);
            let mut bound = constraint.bound;
            if constraint.kind == ConstraintKind::Sum
                && positions.len() < constraint.variables.len()
            {
                let selected: f64 = variables[positions.clone()].iter().map(|&j| x[j]).sum();
                bound -= constraint.evaluate(x) - selected;
            }
            (!positions.is_empty()).then_some(BlockConstraint {
                variables: positions,
                kind: constraint.kind,
                bound,
            })
        };
        Self {
            lower: gather(&self.lower, variables),
            upper: gather(&self.upper, variables),
            l1: gather(&self.l1, variables),
            constraints: self.constraints.iter().filter_map(restrict_constraint).collect(),
            is_unconstrained: self.is_unconstrained,
        }
    }
}
