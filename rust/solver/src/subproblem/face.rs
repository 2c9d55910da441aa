//! A basis for the directions within one face of the feasible set.

use std::ops::Range;

use crate::feasible_set::FeasibleSet;

/// Each sum constraint is eliminated by one dependent variable, which offsets the others' changes.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct FaceBasis {
    /// The independent free variables, ascending.
    pub(crate) independent: Vec<usize>,
    /// Each dependent variable, and the positions in `independent` that share its constraint.
    pub(crate) dependent: Vec<(usize, Range<usize>)>,
}

impl FaceBasis {
    /// Variables with equal bounds in `face` are fixed, and all its constraints are sums.
    pub(crate) fn new(face: &FeasibleSet, diagonal: &[f64]) -> Self {
        let is_free = |&j: &usize| face.lower[j] < face.upper[j];
        let mut independent: Vec<usize> = (0..face.dimension()).filter(is_free).collect();
        let mut dependent = Vec::new();
        for constraint in &face.constraints {
            let [start, end] = [constraint.variables.start, constraint.variables.end]
                .map(|limit| independent.partition_point(|&j| j < limit));
            // The variable of minimum curvature minimises the rounding error added to the others.
            let get_curvature = |position: &usize| diagonal[independent[*position]];
            if let Some(position) =
                (start..end).min_by(|a, b| get_curvature(a).total_cmp(&get_curvature(b)))
            {
                dependent.push((independent.remove(position), start..end - 1));
            }
        }
        Self { independent, dependent }
    }

    /// The reduced gradient, with zeros at dependent and fixed variables.
    pub(crate) fn reduce(&self, gradient: &[f64]) -> Vec<f64> {
        let mut reduced = vec![0.0; gradient.len()];
        self.independent.iter().for_each(|&j| reduced[j] = gradient[j]);
        for (dependent, positions) in &self.dependent {
            for &j in &self.independent[positions.clone()] {
                reduced[j] -= gradient[*dependent];
            }
        }
        reduced
    }

    /// Sets the dependent elements of `direction`, so that it preserves every sum.
    pub(crate) fn fill_dependent(&self, direction: &mut [f64]) {
        for (dependent, positions) in &self.dependent {
            let sum: f64 = self.independent[positions.clone()].iter().map(|&j| direction[j]).sum();
            direction[*dependent] = -sum;
        }
    }
}
