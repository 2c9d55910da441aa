//! Evaluates a callback on a batch, at each requested point.

use storm_ir::plan::{CallbackOp, Operand, OutputRequest};
use storm_numerics::error::{Error, Result};

use crate::callback::{CallbackBatch, CallbackPoint, RowSubstitution};
use crate::frame::Frame;
use crate::parallel::ParallelContext;
use crate::streams::Streams;

/// Limits on one invocation, which copies its rows and may allocate much more for each row.
const MAX_CALL_ELEMENTS: usize = 1 << 19;
const MAX_CALL_ROWS: usize = 1 << 14;

/// If the callback fails, stores its error in the context; the results of the plan are then invalid.
#[inline(never)]
pub(crate) fn invoke_callback(
    call: &CallbackOp,
    frame: &mut Frame,
    substitution: Option<RowSubstitution>,
) {
    let (spaces, streams, context) = frame.split_borrows();
    if context.error.is_some() {
        return;
    }
    let get_cells =
        |Operand { address, size }| &spaces.get_space(address.space)[address.offset..][..size];
    let create_point = |request: &OutputRequest| {
        let inputs: Vec<_> = request.inputs.iter().copied().map(get_cells).collect();
        // Non-finite inputs skip the callback and yield NaN, which the safeguards detect later.
        let are_inputs_finite = inputs.iter().copied().flatten().all(|cell| cell.get().is_finite());
        let (value, jacobian) = (request.value.map(get_cells), request.jacobian.map(get_cells));
        for output in value.into_iter().chain(jacobian) {
            output.iter().for_each(|cell| cell.set(if are_inputs_finite { 0.0 } else { f64::NAN }));
        }
        are_inputs_finite.then_some(CallbackPoint { inputs, value, jacobian })
    };
    let points: Vec<CallbackPoint> = call.requests.iter().filter_map(create_point).collect();
    context.error = accumulate_chunks(call, streams, substitution, &points, context).err();
}

/// Calls the callback on each chunk of its batch, polling for interrupts between chunks.
fn accumulate_chunks(
    call: &CallbackOp,
    streams: &Streams,
    substitution: Option<RowSubstitution>,
    points: &[CallbackPoint],
    context: &mut ParallelContext,
) -> Result<()> {
    let (model, fields) = (&**streams.model(), &call.call_site.fields[..]);
    let callback = &model.callbacks[call.call_site.callback_index];
    let signature = model.program.callbacks[call.call_site.callback_index];
    let Some((dataset, stream)) = call.call_site.dataset.zip(call.stream) else {
        return callback.accumulate(1.0, None, points);
    };
    let mut is_first_chunk = true;
    let mut accumulate = |chunk_weight: f64, row_indices: &[usize], weights: Option<&[f64]>| {
        if !std::mem::take(&mut is_first_chunk) && (context.poll)() {
            return Err(Error::Interrupted);
        }
        callback.accumulate(
            chunk_weight,
            Some(&CallbackBatch { model, fields, row_indices, weights, substitution }),
            points,
        )
    };
    let elements_per_row: usize =
        fields.iter().map(|&field| model.fields[field].elements_per_row()).sum();
    let chunk_size = (MAX_CALL_ELEMENTS / elements_per_row.max(1)).clamp(1, MAX_CALL_ROWS);
    let batch = streams.get_batch(stream);
    let mut accumulate_rows = |rows: &[usize], weights: Option<&[f64]>| {
        let Some(weights) = weights.map(|weights| &weights[..rows.len()]) else {
            return accumulate(rows.len() as f64 / batch.row_count as f64, rows, None);
        };
        if signature.accepts_weights {
            let chunk_weight: f64 = weights.iter().sum();
            let normalized_weights: Vec<f64> =
                weights.iter().map(|weight| weight / chunk_weight).collect();
            return accumulate(chunk_weight, rows, Some(&normalized_weights));
        }
        // The callback computes unweighted means, so each call gets rows of equal weight.
        let mut weighted_rows: Vec<(f64, usize)> =
            weights.iter().copied().zip(rows.iter().copied()).collect();
        weighted_rows.sort_by(|a, b| a.0.total_cmp(&b.0));
        weighted_rows.chunk_by(|a, b| a.0 == b.0).try_for_each(|group| {
            let rows: Vec<usize> = group.iter().map(|&(_, row)| row).collect();
            accumulate(group[0].0 * rows.len() as f64, &rows, None)
        })
    };
    if let Some(rows) = batch.get_row_indices() {
        return rows.chunks(chunk_size).try_for_each(|rows| accumulate_rows(rows, None));
    }
    let len = chunk_size.min(batch.row_count);
    model.tables[dataset].for_each_block(
        0..batch.row_count,
        &mut vec![0; len],
        &mut vec![0.0; len],
        |rows, weights| accumulate_rows(&rows, weights),
    )
}
