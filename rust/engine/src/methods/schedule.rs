//! Hyperparameter schedules.

use super::MAX_BATCH_SIZE;

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    Constant(f64),
    /// `initial (1 + t / offset)^-power`.
    Power {
        initial: f64,
        power: f64,
        offset: f64,
    },
    /// One value per step. The last value is used for all later steps.
    Sequence(Vec<f64>),
    /// STORM's adaptive schedule: a step size of `k / (w + squared_norm_sum)^(1/3)`, or a beta of
    /// `min(1, c * step_size^2)`.
    Adaptive {
        k: f64,
        w: f64,
        c: f64,
    },
}

impl Schedule {
    /// Returns the value at index `t`. `squared_norm_sum` is the cumulative sum of the minibatch
    /// gradients' squared norms.
    #[inline(always)]
    pub fn get_value(&self, t: u64, squared_norm_sum: f64) -> f64 {
        match self {
            Self::Constant(value) => *value,
            Self::Power { initial, power, offset } => {
                initial * (1.0 + t as f64 / offset).powf(-power)
            }
            Self::Sequence(values) => {
                *values.get(t as usize).or(values.last()).unwrap_or(&f64::NAN)
            }
            Self::Adaptive { k, w, .. } => k / (w + squared_norm_sum).cbrt(),
        }
    }

    /// Returns the value at index `t`, rounded up to a valid batch size.
    #[inline(always)]
    pub fn get_batch_size(&self, t: u64) -> usize {
        let batch_size = self.get_value(t, 0.0);
        let truncated_size = batch_size as usize;
        truncated_size
            .saturating_add(usize::from((truncated_size as f64) < batch_size))
            .clamp(1, MAX_BATCH_SIZE)
    }

    /// Returns beta at index `t`. Only the adaptive schedule depends on `step_size`.
    #[inline(always)]
    pub fn get_beta(&self, t: u64, step_size: f64) -> f64 {
        match self {
            Self::Adaptive { c, .. } => (c * step_size * step_size).min(1.0),
            _ => self.get_value(t, 0.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Schedule;

    #[test]
    fn power_schedule_decays_from_initial_value() {
        let schedule = Schedule::Power { initial: 3.0, power: 0.5, offset: 10.0 };
        assert_eq!(schedule.get_value(0, 0.0), 3.0);
        assert!((schedule.get_value(30, 0.0) - 1.5).abs() < 1e-15);
    }

    #[test]
    fn sequence_schedule_repeats_last_value() {
        let schedule = Schedule::Sequence(vec![0.5, 0.25]);
        assert_eq!([0, 1, 2, 1000].map(|t| schedule.get_value(t, 0.0)), [0.5, 0.25, 0.25, 0.25]);
    }

    #[test]
    fn adaptive_schedule_follows_gradient_norms_and_clamps_beta() {
        let schedule = Schedule::Adaptive { k: 1.0, w: 1.0, c: 2.0 };
        assert!((schedule.get_value(5, 7.0) - 0.5).abs() < 1e-15);
        assert_eq!(schedule.get_beta(5, 0.5), 0.5);
        assert_eq!(schedule.get_beta(5, 1.0), 1.0);
    }
}
