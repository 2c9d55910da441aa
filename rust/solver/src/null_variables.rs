//! Finds variables that cancel in the objective, as an intercept does in a covariance.
//!
//! Their gradient and curvature are both rounding error, so a Newton step would move them until the
//! objective loses all precision.

use storm_numerics::error::Result;

use crate::feasible_set::FeasibleSet;
use crate::oracle::{Iterate, Oracle, Rows};
use crate::vector::{displace, sample_uniform};

/// Displacements are relative to |x| + 1.
struct Options {
    /// A step of this size causes a search.
    min_suspect_displacement: f64,
    /// Changes only the rounding of the gradient.
    noise_displacement: f64,
    noise_sample_count: u64,
    /// The limit on a null variable's gradient, relative to its rounding error and to |F|.
    max_noise_ratio: f64,
    max_value_ratio: f64,
    min_value_ratio: f64,
}

const OPTIONS: Options = Options {
    min_suspect_displacement: 1e3,
    noise_displacement: 1e-11,
    noise_sample_count: 8,
    max_noise_ratio: 100.0,
    max_value_ratio: 1e-9,
    min_value_ratio: 1e-3,
};

pub(crate) fn is_step_suspect(from: &[f64], to: &[f64]) -> bool {
    let is_large = |(from, to): (&f64, &f64)| {
        (to - from).abs() > OPTIONS.min_suspect_displacement * (from.abs() + 1.0)
    };
    from.iter().zip(to).any(is_large)
}

pub(crate) struct NullVariableSearch<'a> {
    pub(crate) oracle: &'a mut dyn Oracle,
    pub(crate) set: &'a FeasibleSet,
    pub(crate) iterate: &'a Iterate,
    pub(crate) rows: Rows,
}

impl NullVariableSearch<'_> {
    pub(crate) fn find_variables(&mut self) -> Result<Vec<usize>> {
        let (gradient, distant) = (&self.iterate.gradient, self.evaluate_distant(0)?);
        let is_free = |&j: &usize| {
            self.set.find_constraint(j).is_none() && self.set.lower[j] < self.set.upper[j]
        };
        let mut variables: Vec<usize> = (0..gradient.len())
            .filter(is_free)
            .filter(|&j| self.is_negligible(j, &distant))
            .collect();
        if variables.is_empty() {
            return Ok(variables);
        }
        let mut noise = vec![0.0_f64; gradient.len()];
        let mut magnitude: Vec<f64> = gradient.iter().map(|value| value.abs()).collect();
        for index in 1..=OPTIONS.noise_sample_count {
            let nearby = self.evaluate_distant(index)?.gradient;
            for &j in &variables {
                noise[j] = noise[j].max((nearby[j] - distant.gradient[j]).abs());
                magnitude[j] = magnitude[j].max(nearby[j].abs());
            }
        }
        variables.retain(|&j| magnitude[j] < OPTIONS.max_noise_ratio * noise[j]);
        Ok(variables)
    }

    /// Whether `variables` still have no effect, as they may on other rows or at another point.
    pub(crate) fn confirm_variables(&mut self, variables: &[usize]) -> Result<bool> {
        let distant = self.evaluate_distant(0)?;
        Ok(variables.iter().all(|&j| self.is_negligible(j, &distant)))
    }

    fn is_negligible(&self, variable: usize, distant: &Iterate) -> bool {
        // F may be 0 at the iterate.
        let min_value = OPTIONS.min_value_ratio * distant.value.abs().min(1.0);
        [self.iterate, distant].iter().all(|Iterate { x, value, gradient }| {
            gradient[variable].abs() * (x[variable].abs() + 1.0)
                <= OPTIONS.max_value_ratio * value.abs().max(min_value)
        })
    }

    /// A distant point, whose last digits depend on `sample_index`.
    fn evaluate_distant(&mut self, sample_index: u64) -> Result<Iterate> {
        let x = &self.iterate.x;
        let noise = sample_uniform(1, sample_index, x.len());
        let changes = displace(&sample_uniform(0, 0, x.len()), OPTIONS.noise_displacement, &noise);
        let point: Vec<f64> =
            x.iter().zip(changes).map(|(x, change)| x + change * (x.abs() + 1.0)).collect();
        let point = self.set.project(&point, &vec![1.0; x.len()]);
        self.oracle.evaluate(point, self.rows)
    }
}

#[cfg(test)]
mod tests {
    use storm_numerics::prox::Domain;

    use super::*;
    use crate::testing::{Regression, build_set};

    #[test]
    fn small_column_is_not_null() {
        let mut oracle = Regression::least_squares(50, 3);
        oracle.features.iter_mut().for_each(|row| row[0] *= 1e-14);
        let iterate = oracle.evaluate(vec![0.0; 3], Rows::All).unwrap();
        let set = build_set(Domain::Free, 3, 0.0);
        let mut search = NullVariableSearch {
            oracle: &mut oracle,
            set: &set,
            iterate: &iterate,
            rows: Rows::All,
        };
        assert!(search.find_variables().unwrap().is_empty());
    }
}
