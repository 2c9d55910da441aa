//! The Hessian model: a dense or diagonal initial Hessian, its regularisation, and L-BFGS pairs.

mod dense;
mod diagonal;
mod secant;
mod update;

use std::borrow::Cow;
use std::sync::Arc;

pub(crate) use dense::{DenseFactor, DenseHessian, FactorKey};
pub(crate) use diagonal::CenteredDiagonal;
pub(crate) use secant::{LowRankCorrection, SecantPairs};
use storm_numerics::error::Result;
pub(crate) use update::HessianRequest;

use crate::oracle::{Iterate, Oracle};
use crate::snapshot::{Persist, persist_fields};
use crate::subproblem::FaceBasis;
use crate::vector::{dot, subtract};

/// Shifts are relative to the Hessian's diagonal.
struct Options {
    /// Exceeds the rounding error of a Gram matrix.
    min_shift: f64,
    /// A larger shift is not explained by rounding.
    indefinite_shift: f64,
    max_shift: f64,
    /// A Newton step that the line search shortens below this raises the shift.
    short_step_length: f64,
    shift_decay: f64,
    /// One variable's predicted decrease is at most this many times the objective's scale.
    max_decrease_ratio: f64,
}

const OPTIONS: Options = Options {
    min_shift: 1e-12,
    indefinite_shift: 1e-9,
    max_shift: 1e30,
    short_step_length: 0.1,
    shift_decay: 0.1,
    max_decrease_ratio: 1e3,
};

#[derive(Clone)]
pub(crate) enum InitialHessian {
    Dense(Arc<DenseHessian>),
    Diagonal(Arc<CenteredDiagonal>),
}

impl Persist for InitialHessian {
    fn write(&self, output: &mut Vec<f64>) {
        matches!(self, Self::Dense(_)).write(output);
        match self {
            Self::Dense(dense) => dense.write(output),
            Self::Diagonal(diagonal) => diagonal.write(output),
        }
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        if bool::read(input)? {
            Persist::read(input).map(Self::Dense)
        } else {
            Persist::read(input).map(Self::Diagonal)
        }
    }
}

#[derive(Clone)]
pub(crate) struct HessianModel {
    initial: InitialHessian,
    /// The number of rows on which `initial` was computed.
    row_count: usize,
    /// The number of steps and changes of objective since `initial` was computed.
    age: usize,
    /// Regularises a dense initial Hessian.
    shift: f64,
    /// The shift for the next dense Hessian. Changing `shift` itself would discard the factor.
    next_shift: f64,
    /// Multiplies a diagonal initial Hessian.
    scale: f64,
    pairs: SecantPairs,
    factor: Option<Arc<DenseFactor>>,
}

persist_fields!(HessianModel { initial, row_count, age, shift, next_shift, scale, pairs; factor });

impl HessianModel {
    pub(crate) fn new(initial: InitialHessian, row_count: usize, previous: Option<&Self>) -> Self {
        let shift = previous.map_or(OPTIONS.min_shift, |model| model.next_shift);
        let mut model = Self {
            initial,
            row_count,
            age: 0,
            shift,
            next_shift: shift,
            scale: 1.0,
            pairs: SecantPairs::default(),
            factor: None,
        };
        // A new diagonal has none of the correlations that the pairs hold.
        if let Some(previous) = previous.filter(|_| model.dense().is_none()) {
            model.pairs = previous.pairs.clone();
            model.update_scale();
        }
        model
    }

    pub(crate) fn initial(&self) -> &InitialHessian {
        &self.initial
    }

    pub(crate) fn dense(&self) -> Option<&DenseHessian> {
        if let InitialHessian::Dense(dense) = &self.initial { Some(dense) } else { None }
    }

    pub(crate) fn row_count(&self) -> usize {
        self.row_count
    }

    pub(crate) fn age(&self) -> usize {
        self.age
    }

    pub(crate) fn shift(&self) -> f64 {
        self.shift
    }

    pub(crate) fn scale(&self) -> f64 {
        self.scale
    }

    pub(crate) fn pairs(&self) -> &SecantPairs {
        &self.pairs
    }

    /// The ratio of the shift to the largest one that rounding explains. At most 1 for a convex model,
    /// once `clear_corrections` has removed the damping.
    pub(crate) fn indefiniteness(&self) -> f64 {
        self.dense().map_or(0.0, |_| self.shift / OPTIONS.indefinite_shift)
    }

    /// The factor of a dense initial Hessian on a face, or None if the shift is too small for it.
    pub(crate) fn factorize(
        &mut self,
        dense: &DenseHessian,
        basis: &FaceBasis,
        ridge: &[f64],
        oracle: &mut dyn Oracle,
    ) -> Result<Option<Arc<DenseFactor>>> {
        let key = FactorKey { basis: basis.clone(), shift: self.shift, ridge: ridge.to_vec() };
        if self.factor.take_if(|factor| factor.key != key).is_some() || self.factor.is_none() {
            self.factor = dense.factorize(key, oracle)?.map(Arc::new);
        }
        Ok(self.factor.clone())
    }

    pub(crate) fn discard_factor(&mut self) {
        self.factor = None;
    }

    /// Raises the shift after a failed factorisation. Returns false if it is at its maximum.
    pub(crate) fn increase_shift(&mut self) -> bool {
        self.shift *= match self.shift {
            ..1e-7 => 100.0,
            ..10.0 => 8.0,
            _ => 1e3,
        };
        self.next_shift = self.shift;
        self.shift < OPTIONS.max_shift
    }

    /// Removes the pairs and the damping, which leaves the initial Hessian.
    pub(crate) fn clear_corrections(&mut self) {
        (self.shift, self.next_shift) = (OPTIONS.min_shift, OPTIONS.min_shift);
        self.pairs = SecantPairs::default();
    }

    /// `iterate` with the gradient that it would have after optimising a diagonal's intercepts. Only
    /// that gradient shows which variables should leave their bounds.
    pub(crate) fn center_iterate<'a>(&self, iterate: &'a Iterate) -> Cow<'a, Iterate> {
        let mut centered = Cow::Borrowed(iterate);
        if let InitialHessian::Diagonal(diagonal) = &self.initial
            && diagonal.has_intercepts()
        {
            diagonal.center_gradient(&mut centered.to_mut().gradient);
        }
        centered
    }

    /// Records that the rows or the smoothing have changed.
    pub(crate) fn mark_stale(&mut self) {
        self.age += 1;
    }

    /// Adds the secant pair of an accepted step, and adapts the damping to its `length`.
    pub(crate) fn add_step(&mut self, from: &Iterate, to: &Iterate, length: f64) {
        if length >= 1.0 {
            self.next_shift = (OPTIONS.shift_decay * self.next_shift).max(OPTIONS.min_shift);
        } else if length < OPTIONS.short_step_length && self.age == 0 {
            let damped = self.shift.max(OPTIONS.indefinite_shift) / length.max(1e-3);
            self.next_shift = damped.min(self.shift.max(1.0));
        }
        self.age += 1;
        let (step, change) = (subtract(&to.x, &from.x), subtract(&to.gradient, &from.gradient));
        let curvature = dot(&step, &change);
        if curvature > 0.0 && curvature.is_normal() {
            self.pairs.push(step, change, curvature);
            self.update_scale();
        }
    }

    /// Matches a diagonal initial Hessian to the latest pair, on the variables that it moved.
    fn update_scale(&mut self) {
        let (InitialHessian::Diagonal(diagonal), Some(pair)) = (&self.initial, self.pairs.latest())
        else {
            return;
        };
        let mut change = pair.gradient_change.clone();
        diagonal.center_gradient(&mut change);
        let terms = change.iter().zip(&diagonal.centered).zip(&pair.step);
        let norm: f64 = terms
            .map(|((change, diagonal), step)| f64::from(*step != 0.0) * change * change / diagonal)
            .sum();
        self.scale =
            Some(norm / pair.curvature).filter(|scale| scale.is_normal()).unwrap_or(self.scale);
    }
}

/// A positive replacement for a Hessian's `diagonal`, which may vanish or be negative.
fn compute_scaling(diagonal: &[f64], gradient: &[f64], value_scale: f64) -> Vec<f64> {
    let floor_factor = (OPTIONS.max_decrease_ratio * value_scale).recip();
    let apply_floor = |(diagonal, gradient): (&f64, &f64)| {
        let floor = gradient * (gradient * floor_factor);
        if diagonal.is_finite() { diagonal.abs().max(floor) } else { floor }
    };
    let is_usable = |value: &f64| (1e-250..1e250).contains(value);
    let mut scaling: Vec<f64> = diagonal.iter().zip(gradient).map(apply_floor).collect();
    let (count, sum) = (scaling.iter().copied().filter(is_usable))
        .fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    let fallback =
        if count > 0.0 { sum / count } else { Some(value_scale).filter(is_usable).unwrap_or(1.0) };
    scaling.iter_mut().filter(|value| !is_usable(value)).for_each(|value| *value = fallback);
    scaling
}
