//! The part of a plan that invokes a callback.

use super::{Operand, Space};
use crate::program;

/// All requests to one callback with the same arguments, merged so that rows are gathered once.
#[derive(Clone, Debug)]
pub struct CallbackOp {
    pub call_site: program::CallSite,
    /// The indices of the argument instructions.
    pub args: Vec<usize>,
    /// The stream of its dataset, if it has one.
    pub stream: Option<usize>,
    pub requests: Vec<OutputRequest>,
}

#[derive(Clone, Debug)]
pub struct OutputRequest {
    pub point: Space,
    pub inputs: Vec<Operand>,
    pub value: Option<Operand>,
    pub jacobian: Option<Operand>,
}

impl CallbackOp {
    /// Requests the value or the Jacobian at `request.point`, merging with an existing request.
    pub(crate) fn add_request(
        &mut self,
        request: OutputRequest,
        is_jacobian: bool,
        destination: Operand,
    ) {
        let existing = self.requests.iter().position(|existing| existing.point == request.point);
        let index = existing.unwrap_or(self.requests.len());
        self.requests.extend(existing.is_none().then_some(request));
        let request = &mut self.requests[index];
        *if is_jacobian { &mut request.jacobian } else { &mut request.value } = Some(destination);
    }
}
