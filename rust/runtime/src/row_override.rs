//! Executes plans with one row of a dataset substituted.

use std::convert::Infallible;
use std::sync::Arc;

use storm_ir::plan::Op;
use storm_ir::program::Operation;
use storm_numerics::buffer::Buffer;
use storm_numerics::simd::MAX_LANES;

use crate::batch::Rows;
use crate::callback::RowSubstitution;
use crate::frame::Frame;
use crate::interpreter::call::invoke_callback;
use crate::interpreter::pass::PassExecution;
use crate::interpreter::row_block::RowBlock;
use crate::model::Model;
use crate::spaces::Spaces;

pub struct RowOverride {
    dataset: usize,
    row: usize,
    replacement_model: Arc<Model>,
    replacement_row: usize,
    /// A modified copy of the model's constants, if the substitution changes the group fractions.
    pub constants: Option<Buffer>,
}

impl RowOverride {
    /// Substitutes `replacement_row` of `replacement_model` for `row` of `dataset`. The two models
    /// must have the same program and field shapes.
    pub fn new(
        model: &Model,
        dataset: usize,
        row: usize,
        replacement_model: &Arc<Model>,
        replacement_row: usize,
    ) -> Self {
        let table = &model.tables[dataset];
        assert!(
            row < table.row_count()
                && replacement_row < replacement_model.tables[dataset].row_count()
        );
        let weight = table.weights().map_or(1.0 / table.row_count() as f64, |weights| weights[row]);
        let mut constants = None;
        for (instruction_index, instruction) in model.program.instructions.iter().enumerate() {
            if let Operation::InverseGroupFractions { field } = instruction.operation
                && model.program.fields[field].dataset == dataset
                && let (old_group, new_group) = (
                    model.fields[field].get_index(row),
                    replacement_model.fields[field].get_index(replacement_row),
                )
                && old_group != new_group
            {
                let fractions = &model.fields[field].group_fractions;
                let constants = constants.get_or_insert_with(|| model.constants.clone());
                let inverse_fractions =
                    &mut constants[model.get_constant_address(instruction_index).offset..];
                inverse_fractions[old_group] = 1.0 / (fractions[old_group] - weight);
                inverse_fractions[new_group] = 1.0 / (fractions[new_group] + weight);
            }
        }
        Self {
            dataset,
            row,
            replacement_model: replacement_model.clone(),
            replacement_row,
            constants,
        }
    }

    pub fn has_modified_constants(&self) -> bool {
        self.constants.is_some()
    }

    /// [`Frame::execute_ops`] with the substitution.
    #[inline(never)]
    pub(crate) fn execute_ops(&self, ops: &[Op], frame: &mut Frame) -> bool {
        let mut checks_passed = true;
        for op in ops {
            let (spaces, streams, _) = frame.split_borrows();
            match op {
                Op::Pass(pass)
                    if pass.dataset == self.dataset
                        && let batch = streams.get_batch(pass.stream)
                        && batch.get_row_indices().is_none_or(|rows| rows.contains(&self.row)) =>
                {
                    self.execute_pass(
                        PassExecution { pass, model: streams.model(), batch },
                        spaces,
                    );
                }
                Op::Call(call) if call.call_site.dataset == Some(self.dataset) => {
                    let Self { row, ref replacement_model, replacement_row, .. } = *self;
                    let substitution = RowSubstitution { row, replacement_model, replacement_row };
                    invoke_callback(call, frame, Some(substitution));
                }
                _ => checks_passed &= frame.execute_ops(std::slice::from_ref(op)),
            }
        }
        checks_passed
    }

    /// Executes a pass on the unchanged rows block by block, then on the replacement row with the
    /// total weight of the replaced row.
    fn execute_pass(&self, execution: PassExecution, spaces: &Spaces<f64>) {
        let PassExecution { pass, model, batch } = execution;
        let execute_block = |model: &Model, rows: &[usize], weights: &[f64]| {
            let block = RowBlock {
                fields: &model.fields,
                rows: Rows::new(rows, model.row_counts[self.dataset]),
                weights: Some(weights),
                element_stride: pass.block_size,
                ..RowBlock::EMPTY
            };
            execution.execute_block(spaces, &block);
        };
        // Padded, because kernels read the weights in full SIMD vectors.
        let (mut unchanged_rows, mut block_weights) =
            (Vec::new(), vec![0.0; pass.block_size + MAX_LANES]);
        let mut replaced_weight = 0.0;
        let visit_chunk = |rows: Rows, row_weights: &[f64]| {
            unchanged_rows.clear();
            for (&row, &weight) in rows.iter().zip(row_weights) {
                if row == self.row {
                    replaced_weight += weight;
                } else {
                    block_weights[unchanged_rows.len()] = weight;
                    unchanged_rows.push(row);
                }
            }
            if !unchanged_rows.is_empty() {
                execute_block(model, &unchanged_rows, &block_weights);
            }
            Ok::<(), Infallible>(())
        };
        let Ok(()) =
            batch.for_each_chunk(&model.tables[self.dataset], pass.block_size, visit_chunk);
        if replaced_weight > 0.0 {
            block_weights[0] = replaced_weight;
            execute_block(&self.replacement_model, &[self.replacement_row], &block_weights);
        }
    }
}
