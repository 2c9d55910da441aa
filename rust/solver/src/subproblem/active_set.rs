//! An active-set method for bounds, L1 terms and sum constraints.
//!
//! Each round frees the variables that violate the optimality conditions, and minimises on the
//! enlarged face. Block pivoting is tried first, since it changes many variables for each
//! factorisation. A monotone method is the fallback where that does not decrease the model.

use super::FaceBasis;
use super::quadratic::{FaceStep, Failure, Quadratic};
use crate::feasible_set::FeasibleSet;
use crate::vector::{add_scaled, displace, subtract};

struct Options {
    /// The limits on rounds, and on faces in a round, for an approximate quadratic form.
    approximate_round_count: usize,
    approximate_face_count: usize,
    max_round_count: usize,
    max_block_pivot_count: usize,
    min_release_count: usize,
    /// A round that adds less than this fraction to the decrease is the last.
    step_tolerance: f64,
    verification_tolerance: f64,
    /// The step lengths that are projected before the monotone method stops at the first bound.
    projected_lengths: [f64; 3],
}

const OPTIONS: Options = Options {
    approximate_round_count: 1,
    approximate_face_count: 3,
    max_round_count: 200,
    max_block_pivot_count: 25,
    min_release_count: 16,
    step_tolerance: 1e-4,
    verification_tolerance: 1e-6,
    projected_lengths: [0.5, 0.1, 0.01],
};

/// A feasible point of the subproblem.
#[derive(Clone)]
pub(super) struct Candidate {
    pub(super) z: Vec<f64>,
    /// The quadratic form times `z - x`.
    pub(super) product: Vec<f64>,
}

pub(super) struct Solution {
    pub(super) candidate: Candidate,
    pub(super) remainder: f64,
    pub(super) has_negative_curvature: bool,
}

/// The model `gradient·d + dᵀ B d / 2 + l1(z) + Σ ridge z² / 2` with `d = z - x`, on a set whose
/// constraints are all sums.
pub(super) struct PolyhedralModel<'a> {
    pub(super) set: &'a FeasibleSet,
    pub(super) ridge: &'a [f64],
    pub(super) x: &'a [f64],
    pub(super) gradient: &'a [f64],
}

/// The intervals on which the free variables' L1 terms are linear. Fixed variables have equal bounds.
#[derive(Clone)]
struct Face(FeasibleSet);

impl Face {
    fn is_free(&self, j: usize) -> bool {
        self.0.lower[j] < self.0.upper[j]
    }

    fn fix_variable(&mut self, j: usize, value: f64) {
        (self.0.lower[j], self.0.upper[j]) = (value, value);
    }

    /// Frees variable `j` on the side of `value` that `direction` points to.
    fn release(&mut self, set: &FeasibleSet, j: usize, value: f64, direction: f64) {
        (self.0.lower[j], self.0.upper[j]) = (set.lower[j], set.upper[j]);
        if set.l1[j] > 0.0 && (value > 0.0 || value == 0.0 && direction > 0.0) {
            self.0.lower[j] = set.lower[j].max(0.0);
        } else if set.l1[j] > 0.0 {
            self.0.upper[j] = set.upper[j].min(0.0);
        }
    }

    fn get_bound(&self, j: usize, direction: f64) -> f64 {
        if direction > 0.0 { self.0.upper[j] } else { self.0.lower[j] }
    }
}

impl PolyhedralModel<'_> {
    /// The decrease of the model from `x` to the candidate.
    pub(super) fn compute_decrease(&self, Candidate { z, product }: &Candidate) -> f64 {
        let compute_term = |j: usize| {
            let average_gradient =
                self.gradient[j] + 0.5 * (product[j] + self.ridge[j] * (z[j] + self.x[j]));
            average_gradient * (self.x[j] - z[j]) + self.set.l1[j] * (self.x[j].abs() - z[j].abs())
        };
        (0..z.len()).map(compute_term).sum()
    }

    fn compute_gradient(&self, candidate: &Candidate, j: usize) -> f64 {
        self.gradient[j] + candidate.product[j] + self.ridge[j] * candidate.z[j]
    }

    /// The basis of the face on which `z` lies.
    pub(super) fn build_basis(&self, z: &[f64], diagonal: &[f64]) -> FaceBasis {
        FaceBasis::new(&self.build_face(z).0, diagonal)
    }

    fn build_face(&self, z: &[f64]) -> Face {
        let mut face = Face(self.set.clone());
        for (j, &value) in z.iter().enumerate() {
            if self.set.is_interior(j, value) {
                face.release(self.set, j, value, 0.0);
            } else {
                face.fix_variable(j, value);
            }
        }
        face
    }

    /// Frees the `max_count` largest violators in `face`, and returns the number of all violators.
    fn release_violators(
        &self,
        face: &mut Face,
        candidate: &Candidate,
        quadratic: &Quadratic,
        max_count: usize,
    ) -> usize {
        let (z, diagonal) = (&candidate.z, quadratic.diagonal());
        let mut gradient: Vec<f64> =
            (0..z.len()).map(|j| self.compute_gradient(candidate, j)).collect();
        quadratic.center_gradient(&mut gradient);
        let compute_rates = |j: usize| self.set.compute_descent_rates(j, z[j], gradient[j]);
        let mut multipliers = vec![0.0; z.len()];
        for constraint in &self.set.constraints {
            let variables = constraint.variables.clone();
            let free = variables.clone().filter(|&j| face.is_free(j));
            // At a vertex, the variable with the steepest descent on an increase sets the multiplier.
            let reference =
                (free.min_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b]))).or_else(|| {
                    variables
                        .clone()
                        .max_by(|&a, &b| compute_rates(a)[0].total_cmp(&compute_rates(b)[0]))
                });
            if let Some(j) = reference {
                multipliers[variables].fill(compute_rates(j)[0]);
                if z[j] < self.set.upper[j] {
                    face.release(self.set, j, z[j], 1.0);
                }
            }
        }
        let mut violators: Vec<(f64, usize, f64)> = Vec::new();
        for j in (0..z.len()).filter(|&j| !face.is_free(j)) {
            let [increase, decrease] = compute_rates(j);
            let (increase, decrease) = (increase - multipliers[j], decrease + multipliers[j]);
            let rate = increase.max(decrease);
            if rate > 0.0 && rate.is_finite() {
                violators.push((
                    rate * rate / diagonal[j],
                    j,
                    if increase > 0.0 { 1.0 } else { -1.0 },
                ));
            }
        }
        if violators.len() > max_count {
            violators.select_nth_unstable_by(max_count, |a, b| b.0.total_cmp(&a.0));
        }
        for &(_, j, direction) in violators.iter().take(max_count) {
            face.release(self.set, j, z[j], direction);
        }
        violators.len()
    }

    pub(super) fn minimize(
        &self,
        quadratic: &mut Quadratic,
        start: Candidate,
    ) -> Result<Solution, Failure> {
        let is_approximate = quadratic.is_approximate();
        let mut search = ActiveSet {
            model: self,
            quadratic,
            remainder: f64::INFINITY,
            recurrence_decrease: 0.0,
            has_negative_curvature: false,
        };
        let (mut decrease, mut candidate) = (self.compute_decrease(&start), start);
        let interior_count =
            (0..self.x.len()).filter(|&j| self.set.is_interior(j, candidate.z[j])).count();
        let mut release_count =
            if is_approximate { usize::MAX } else { interior_count.max(OPTIONS.min_release_count) };
        let round_count =
            if is_approximate { OPTIONS.approximate_round_count } else { OPTIONS.max_round_count };
        let mut is_finished = false;
        for round in 0..round_count {
            let mut face = self.build_face(&candidate.z);
            let violator_count =
                self.release_violators(&mut face, &candidate, search.quadratic, release_count);
            is_finished = round > 0 && violator_count == 0;
            if is_finished
                || search.quadratic.is_budget_exhausted()
                || search.has_negative_curvature
            {
                break;
            }
            let released_all = violator_count <= release_count;
            let (next, used_block_pivots) = search.minimize_on_face(face, &candidate)?;
            release_count = if used_block_pivots {
                release_count.saturating_mul(2)
            } else {
                (release_count / 2).max(1)
            };
            let improvement = self.compute_decrease(&next) - decrease;
            if improvement > 0.0 {
                (candidate, decrease) = (next, decrease + improvement);
            } else {
                // Inconsistent products can lose a decrease, which then remains to be achieved.
                search.remainder += search.recurrence_decrease;
            }
            let threshold = match search.quadratic.tolerance() {
                Some(tolerance) => OPTIONS.verification_tolerance * decrease.max(tolerance),
                None => OPTIONS.step_tolerance * decrease,
            };
            if improvement.is_nan() || improvement <= threshold && (round > 0 || improvement <= 0.0)
            {
                is_finished = released_all;
                if released_all {
                    break;
                }
                release_count = usize::MAX;
            }
        }
        let ActiveSet { remainder, has_negative_curvature, .. } = search;
        let remainder =
            if is_finished || has_negative_curvature { remainder } else { f64::INFINITY };
        Ok(Solution { candidate, remainder, has_negative_curvature })
    }
}

struct ActiveSet<'a, 'b> {
    model: &'a PolyhedralModel<'a>,
    quadratic: &'a mut Quadratic<'b>,
    /// The remainder on the last face, and the decrease that its solve has claimed.
    remainder: f64,
    recurrence_decrease: f64,
    has_negative_curvature: bool,
}

impl ActiveSet<'_, '_> {
    /// Returns the minimiser on a subface of `face`, and whether block pivoting found it.
    fn minimize_on_face(
        &mut self,
        face: Face,
        start: &Candidate,
    ) -> Result<(Candidate, bool), Failure> {
        let step = self.solve_newton_system(&face, start)?;
        let decrease = self.model.compute_decrease(start);
        match self.pivot_blocks(face.clone(), start, &step)? {
            Some((candidate, pivot_count))
                if pivot_count == 0 || self.model.compute_decrease(&candidate) > decrease =>
            {
                Ok((candidate, true))
            }
            _ => Ok((self.descend_monotonically(face, start.clone(), step)?, false)),
        }
    }

    fn solve_newton_system(
        &mut self,
        face: &Face,
        candidate: &Candidate,
    ) -> Result<FaceStep, Failure> {
        let model = self.model;
        let compute_descent = |j: usize| {
            let sign = if face.0.lower[j] >= 0.0 { 1.0 } else { -1.0 };
            -model.compute_gradient(candidate, j) - sign * model.set.l1[j]
        };
        let descent: Vec<f64> = (0..candidate.z.len()).map(compute_descent).collect();
        let basis = FaceBasis::new(&face.0, self.quadratic.diagonal());
        let decrease = model.compute_decrease(candidate);
        let step = self.quadratic.solve_on_face(&basis, model.ridge, &descent, decrease)?;
        (self.remainder, self.recurrence_decrease) = (step.remainder, step.recurrence_decrease);
        self.has_negative_curvature |= step.negative_curvature.is_some();
        Ok(step)
    }

    fn move_to(&mut self, start: &Candidate, z: Vec<f64>) -> Result<Candidate, Failure> {
        let mut product = self.quadratic.multiply(&subtract(&z, &start.z))?;
        add_scaled(&mut product, 1.0, &start.product);
        Ok(Candidate { z, product })
    }

    /// Fixes every variable that the Newton step takes past a bound, and repeats until none is.
    fn pivot_blocks(
        &mut self,
        mut face: Face,
        start: &Candidate,
        step: &FaceStep,
    ) -> Result<Option<(Candidate, usize)>, Failure> {
        let advance = |from: &Candidate, step: &FaceStep| Candidate {
            z: displace(&from.z, 1.0, &step.direction),
            product: displace(&from.product, 1.0, &step.product),
        };
        let mut candidate = advance(start, step);
        let max_count = if self.quadratic.is_approximate() {
            OPTIONS.approximate_face_count
        } else {
            OPTIONS.max_block_pivot_count
        };
        for pivot_count in 0..=max_count {
            // Restarting from `start` avoids the rounding error of a very long step.
            let (mut z, mut is_feasible) = (start.z.clone(), true);
            for (j, &value) in candidate.z.iter().enumerate() {
                if value < face.0.lower[j] || value > face.0.upper[j] {
                    is_feasible &= !face.is_free(j);
                    face.fix_variable(j, face.get_bound(j, value - face.0.lower[j]));
                }
                if !face.is_free(j) {
                    z[j] = face.0.lower[j];
                }
            }
            if is_feasible {
                return Ok(Some((candidate, pivot_count)));
            }
            if pivot_count == max_count {
                break;
            }
            for constraint in &face.0.constraints {
                let diagonal = self.quadratic.diagonal();
                let free = constraint.variables.clone().filter(|&j| face.is_free(j));
                let Some(j) = free.min_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b])) else {
                    if (constraint.evaluate(&z) - constraint.evaluate(&start.z)) != 0.0 {
                        return Ok(None);
                    }
                    continue;
                };
                z[j] += constraint.bound - constraint.evaluate(&z);
            }
            let from = self.move_to(start, z)?;
            candidate = advance(&from, &self.solve_newton_system(&face, &from)?);
        }
        Ok(None)
    }

    /// Follows Newton steps while they lower the model, and fixes the variables that reach a bound.
    fn descend_monotonically(
        &mut self,
        mut face: Face,
        mut candidate: Candidate,
        mut step: FaceStep,
    ) -> Result<Candidate, Failure> {
        for face_count in 1.. {
            let compute_limit = |(j, &direction): (usize, &f64)| match direction {
                0.0 => f64::INFINITY,
                _ => ((face.get_bound(j, direction) - candidate.z[j]) / direction).abs(),
            };
            let limits: Vec<f64> = step.direction.iter().enumerate().map(compute_limit).collect();
            let length = limits.iter().copied().fold(1.0, f64::min);
            let mut next = Candidate {
                z: displace(&candidate.z, length, &step.direction),
                product: displace(&candidate.product, length, &step.product),
            };
            for (j, z) in next.z.iter_mut().enumerate() {
                let is_blocking = limits[j] <= length;
                *z = if is_blocking {
                    face.get_bound(j, step.direction[j])
                } else {
                    z.max(face.0.lower[j]).min(face.0.upper[j])
                };
            }
            if length >= 1.0 {
                return Ok(next);
            }
            candidate = self.search_projected_path(&face, &candidate, &step, length, next)?;
            for (j, &direction) in step.direction.iter().enumerate() {
                if direction != 0.0 && candidate.z[j] == face.get_bound(j, direction) {
                    face.fix_variable(j, candidate.z[j]);
                }
            }
            let is_at_limit = self.quadratic.is_approximate()
                && face_count >= OPTIONS.approximate_face_count
                && length > 0.0;
            if is_at_limit || face_count > limits.len() || self.quadratic.is_budget_exhausted() {
                self.remainder = f64::INFINITY;
                break;
            }
            step = self.solve_newton_system(&face, &candidate)?;
        }
        Ok(candidate)
    }

    /// A projected point beyond the first bound, if one is lower than `blocked`, which lies on it.
    fn search_projected_path(
        &mut self,
        face: &Face,
        start: &Candidate,
        step: &FaceStep,
        blocked_length: f64,
        blocked: Candidate,
    ) -> Result<Candidate, Failure> {
        let decrease = self.model.compute_decrease(&blocked);
        for length in
            OPTIONS.projected_lengths.into_iter().filter(|&length| length > blocked_length)
        {
            let z = face
                .0
                .project(&displace(&start.z, length, &step.direction), self.quadratic.diagonal());
            let candidate = self.move_to(start, z)?;
            if self.model.compute_decrease(&candidate) > decrease {
                return Ok(candidate);
            }
        }
        Ok(blocked)
    }
}
