//! Norm constraints, by a search for their Lagrange multipliers. A ball's multiplier acts as an L2
//! term, and an L1 ball's as an L1 term, so each trial is a polyhedral subproblem.

use super::Step;
use super::active_set::{Candidate, PolyhedralModel, Solution};
use super::quadratic::{Failure, Quadratic};
use crate::feasible_set::{BlockConstraint, ConstraintKind, FeasibleSet};
use crate::vector::{add_scaled, compute_max_norm, displace, dot, subtract};

struct Options {
    /// The search ends at a duality gap of this fraction of the predicted decrease.
    gap_fraction: f64,
    max_trial_count: usize,
    /// The limit on cycles through several balls.
    max_cycle_count: usize,
    /// The first relative change of a multiplier, before its root is bracketed.
    first_change: f64,
    change_growth: f64,
}

const OPTIONS: Options = Options {
    gap_fraction: 1e-2,
    max_trial_count: 60,
    max_cycle_count: 30,
    first_change: 0.05,
    change_growth: 8.0,
};

/// The subproblem with its balls replaced by their multipliers' penalties.
struct Lagrangian<'a> {
    set: &'a FeasibleSet,
    x: &'a [f64],
    gradient: &'a [f64],
    balls: Vec<&'a BlockConstraint>,
    multipliers: Vec<f64>,
    polyhedron: FeasibleSet,
    ridge: Vec<f64>,
}

impl<'a> Lagrangian<'a> {
    fn new(set: &'a FeasibleSet, x: &'a [f64], gradient: &'a [f64]) -> Self {
        let mut polyhedron = set.clone();
        polyhedron.constraints.retain(|constraint| constraint.kind == ConstraintKind::Sum);
        let balls: Vec<_> =
            set.constraints.iter().filter(|ball| ball.kind != ConstraintKind::Sum).collect();
        let (multipliers, ridge) = (vec![0.0; balls.len()], vec![0.0; x.len()]);
        let mut lagrangian = Self { set, x, gradient, balls, multipliers, polyhedron, ridge };
        for index in 0..lagrangian.balls.len() {
            let multiplier = set.estimate_ball_multiplier(lagrangian.balls[index], x, gradient);
            lagrangian.set_multiplier(index, multiplier);
        }
        lagrangian
    }

    fn set_multiplier(&mut self, index: usize, multiplier: f64) {
        self.multipliers[index] = multiplier;
        for j in self.balls[index].variables.clone() {
            match self.balls[index].kind {
                ConstraintKind::Ball => self.ridge[j] = multiplier,
                _ => self.polyhedron.l1[j] = self.set.l1[j] + multiplier,
            }
        }
    }

    fn as_model(&self) -> PolyhedralModel<'_> {
        PolyhedralModel {
            set: &self.polyhedron,
            ridge: &self.ridge,
            x: self.x,
            gradient: self.gradient,
        }
    }

    /// The decrease of the model without the multipliers' penalties.
    fn compute_primal_decrease(&self, candidate: &Candidate) -> f64 {
        let ridge = vec![0.0; self.x.len()];
        PolyhedralModel { set: self.set, ridge: &ridge, ..self.as_model() }
            .compute_decrease(candidate)
    }

    /// The change of the model that rounding a point onto the balls can cause.
    fn estimate_rounding_error(&self) -> f64 {
        let compute_term = |(ball, multiplier): (&&BlockConstraint, &f64)| {
            multiplier
                * ball.bound
                * if ball.kind == ConstraintKind::Ball { ball.bound } else { 1.0 }
        };
        f64::EPSILON * self.balls.iter().zip(&self.multipliers).map(compute_term).sum::<f64>()
    }

    /// An upper bound on the decrease at any feasible point, from the Lagrangian's minimiser.
    fn compute_dual_decrease(&self, solution: &Solution) -> f64 {
        let compute_slack = |(ball, multiplier): (&&BlockConstraint, &f64)| {
            let norm = ball.evaluate(self.x);
            let factor =
                if ball.kind == ConstraintKind::Ball { norm.midpoint(ball.bound) } else { 1.0 };
            multiplier * factor * (ball.bound - norm).max(0.0)
        };
        let slack: f64 = self.balls.iter().zip(&self.multipliers).map(compute_slack).sum();
        self.as_model().compute_decrease(&solution.candidate) + slack
    }
}

struct MultiplierSearch<'a, 'b> {
    lagrangian: Lagrangian<'a>,
    quadratic: &'a mut Quadratic<'b>,
    /// The minimiser at the current multipliers.
    solution: Solution,
    /// The best feasible point.
    step: Step,
    dual_decrease: f64,
    dual_remainder: f64,
}

/// A multiplier, its minimiser, and a violation of the ball that is nearly linear in it.
struct Trial {
    multiplier: f64,
    candidate: Candidate,
    violation: f64,
}

pub(super) fn solve(
    quadratic: &mut Quadratic,
    set: &FeasibleSet,
    x: &[f64],
    gradient: &[f64],
) -> Result<Step, Failure> {
    let lagrangian = Lagrangian::new(set, x, gradient);
    let start = Candidate { z: x.to_vec(), product: vec![0.0; x.len()] };
    let solution = lagrangian.as_model().minimize(quadratic, start)?;
    let Solution { remainder, has_negative_curvature, .. } = solution;
    let mut step =
        Step { x: x.to_vec(), predicted_decrease: 0.0, remainder, has_negative_curvature };
    if lagrangian.balls.is_empty() {
        step.predicted_decrease =
            lagrangian.as_model().compute_decrease(&solution.candidate).max(0.0);
        return Ok(Step { x: solution.candidate.z, ..step });
    }
    let (dual_decrease, dual_remainder) = (f64::INFINITY, f64::INFINITY);
    MultiplierSearch { lagrangian, quadratic, solution, step, dual_decrease, dual_remainder }
        .search_multipliers()
}

pub(super) fn find_negative_curvature(
    quadratic: &mut Quadratic,
    set: &FeasibleSet,
    x: &[f64],
    gradient: &[f64],
    mut random_residual: Vec<f64>,
) -> Result<Option<Vec<f64>>, Failure> {
    let lagrangian = Lagrangian::new(set, x, gradient);
    let basis = lagrangian.as_model().build_basis(x, quadratic.diagonal());
    quadratic.scale_random_residual(&mut random_residual);
    Ok(quadratic
        .solve_on_face(&basis, &lagrangian.ridge, &random_residual, 0.0)?
        .negative_curvature)
}

impl MultiplierSearch<'_, '_> {
    fn search_multipliers(mut self) -> Result<Step, Failure> {
        self.record_solution()?;
        let ball_count = self.lagrangian.balls.len();
        let cycle_count = if ball_count == 1 { 1 } else { OPTIONS.max_cycle_count };
        for index in (0..ball_count).cycle().take(cycle_count * ball_count) {
            self.find_multiplier(index)?;
        }
        let gap = (self.dual_decrease - self.step.predicted_decrease).max(0.0);
        Ok(Step { remainder: self.dual_remainder + gap, ..self.step })
    }

    fn is_finished(&self) -> bool {
        let tolerance = self.quadratic.tolerance().unwrap_or(0.0);
        let gap = self.dual_decrease - self.step.predicted_decrease;
        gap <= tolerance
            .max(OPTIONS.gap_fraction * self.step.predicted_decrease)
            .max(self.lagrangian.estimate_rounding_error())
            || self.quadratic.is_budget_exhausted()
    }

    fn record_solution(&mut self) -> Result<(), Failure> {
        let dual_decrease = self.lagrangian.compute_dual_decrease(&self.solution);
        if dual_decrease < self.dual_decrease {
            (self.dual_decrease, self.dual_remainder) = (dual_decrease, self.solution.remainder);
        }
        self.step.has_negative_curvature |= self.solution.has_negative_curvature;
        self.record_candidate(self.solution.candidate.clone())
    }

    /// Scales the candidate into every ball, and keeps it if it is the best so far.
    fn record_candidate(&mut self, mut candidate: Candidate) -> Result<(), Failure> {
        let mut z = candidate.z.clone();
        for ball in &self.lagrangian.balls {
            let scale = (ball.bound / ball.evaluate(&z)).min(1.0);
            z[ball.variables.clone()].iter_mut().for_each(|value| *value *= scale);
        }
        if z != candidate.z {
            candidate.product = self.quadratic.multiply(&subtract(&z, self.lagrangian.x))?;
            candidate.z = z;
        }
        let decrease = self.lagrangian.compute_primal_decrease(&candidate);
        if decrease > self.step.predicted_decrease {
            (self.step.x, self.step.predicted_decrease) = (candidate.z, decrease);
        }
        Ok(())
    }

    fn build_trial(&self, index: usize) -> Trial {
        let (ball, candidate) = (self.lagrangian.balls[index], self.solution.candidate.clone());
        let ratio = ball.evaluate(&candidate.z) / ball.bound;
        let violation = if ratio > 1.0 || ball.kind == ConstraintKind::Ball && ratio > 0.1 {
            1.0 - ratio.recip()
        } else {
            ratio - 1.0
        };
        Trial { multiplier: self.lagrangian.multipliers[index], candidate, violation }
    }

    /// Brackets the multiplier of one ball, and narrows the bracket by regula falsi and bisection.
    fn find_multiplier(&mut self, index: usize) -> Result<(), Failure> {
        let ball = self.lagrangian.balls[index];
        let (mut infeasible, mut feasible): (Option<Trial>, Option<Trial>) = (None, None);
        let (mut change, mut was_infeasible) = (OPTIONS.first_change, None);
        for _ in 0..OPTIONS.max_trial_count {
            let trial = self.build_trial(index);
            let (current, is_infeasible) = (trial.multiplier, trial.violation > 0.0);
            if self.is_finished() || current == 0.0 && !is_infeasible {
                break;
            }
            *if is_infeasible { &mut infeasible } else { &mut feasible } = Some(trial);
            let repeats_side = was_infeasible.replace(is_infeasible) == Some(is_infeasible);
            let multiplier = match (&infeasible, &feasible) {
                (Some(low), Some(high)) => {
                    self.record_candidate(interpolate_to_boundary(
                        ball,
                        &high.candidate,
                        &low.candidate,
                    ))?;
                    let width = high.multiplier - low.multiplier;
                    if self.is_finished() || width <= 4.0 * f64::EPSILON * high.multiplier {
                        break;
                    }
                    if repeats_side {
                        (low.multiplier.max(1e-4 * high.multiplier) * high.multiplier).sqrt()
                    } else {
                        low.multiplier + width * low.violation / (low.violation - high.violation)
                    }
                }
                (Some(_), None) if current == 0.0 => {
                    change = 1.0;
                    let gradient = &self.lagrangian.gradient[ball.variables.clone()];
                    let scale = match ball.kind {
                        ConstraintKind::Ball => dot(gradient, gradient).sqrt() / ball.bound,
                        _ => compute_max_norm(gradient),
                    };
                    if scale > 0.0 { scale } else { 1.0 }
                }
                (Some(_), None) => current * (1.0 + change),
                _ if change > 1e2 => 0.0,
                _ => current / (1.0 + change),
            };
            change *= OPTIONS.change_growth;
            self.lagrangian.set_multiplier(index, multiplier);
            // An infeasible minimiser may be too far away to be an accurate start.
            let x = self.lagrangian.x;
            let origin = || Candidate { z: x.to_vec(), product: vec![0.0; x.len()] };
            let start = feasible.as_ref().map_or_else(origin, |trial| trial.candidate.clone());
            self.solution = self.lagrangian.as_model().minimize(self.quadratic, start)?;
            self.record_solution()?;
        }
        Ok(())
    }
}

/// A feasible point near the ball's boundary, on the segment between two candidates.
fn interpolate_to_boundary(
    ball: &BlockConstraint,
    feasible: &Candidate,
    infeasible: &Candidate,
) -> Candidate {
    let [inner, outer] = [feasible, infeasible].map(|candidate| ball.evaluate(&candidate.z));
    // A norm is convex, so its linear interpolation errs on the feasible side.
    let fraction = (ball.bound - inner) / (outer - inner);
    let mut product = feasible.product.clone();
    add_scaled(&mut product, fraction, &subtract(&infeasible.product, &feasible.product));
    Candidate { z: displace(&feasible.z, fraction, &subtract(&infeasible.z, &feasible.z)), product }
}
