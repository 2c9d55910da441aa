//! One iteration of the solver.

use storm_numerics::error::Result;

use super::Solver;
use crate::null_variables::is_step_suspect;
use crate::oracle::Oracle;
use crate::verification::Check;

impl<O: Oracle> Solver<O> {
    pub(super) fn run_iteration(&mut self) -> Result<()> {
        let mut step = self.compute_step()?;
        let is_verification_due = self.is_verification_due(&step)?;
        if !is_verification_due && self.update_hessian(&step)? || self.leave_stage(&step)? {
            return Ok(());
        }
        let (model_decrease, mut verified_gap) = (step.predicted_decrease, None);
        if is_verification_due
            && let Check::Measured { step: newton_step, gap } = self.verify(&step)?
        {
            if gap <= self.compute_subproblem_gap() {
                return self.finish_subproblem(&newton_step, gap);
            }
            (step, verified_gap) = (newton_step, Some(gap));
        }
        if is_step_suspect(self.x(), &step.x) && self.fix_null_variables()? {
            return Ok(());
        }
        let is_newton_step = verified_gap.is_some();
        let end_point = self.refine_step(&step, is_newton_step)?;
        let search = self.search_line(&end_point, &step, is_newton_step)?;
        match search.accepted {
            _ if search.has_negative_infinity && search.accepted.is_none() => {
                self.handle_unbounded()
            }
            Some((iterate, length)) if !(is_newton_step && self.has_stalled()) => {
                self.accept_step(iterate, &step, length, model_decrease)
            }
            _ => self.handle_failed_step(&step, verified_gap),
        }
    }
}
