//! A tile pass over long rows. The matrix products run as kernels, and the ops between them as
//! machine code.

use std::sync::Arc;

use fearless_simd::Simd;
use storm_codegen::SpillLayout;
use storm_ir::plan::{Op, Operand, Space};
use storm_ir::tile::RowLayout;

use super::row_table::DescriptorBlock;
use crate::executable::CompiledTile;
use crate::interpreter::execute_ops;
use crate::kernels::tile::Lanes;
use crate::model::Model;
use crate::spaces::Spaces;

const BLOCK_ROW_COUNT: usize = 32;
/// Odd, to avoid cache set conflicts between the values of one row.
const SPILL_STRIDE: usize = BLOCK_ROW_COUNT + 1;

pub(super) struct SplitPass {
    row_dots: Vec<Op>,
    /// Machine code for the ops between the products, by decreasing block size down to 1.
    compiled_blocks: Vec<CompiledTile>,
    accumulations: Vec<Op>,
    /// The number of values per row that are passed between the three phases in memory.
    spill_count: usize,
}

impl SplitPass {
    /// `ops` use row-value offsets `0..value_count`. Returns `None` if the ops between the products
    /// cannot be compiled.
    pub(super) fn new(
        model: &Model,
        (ops, layout): (&[Op], &Arc<RowLayout>),
        value_count: usize,
        batch_size: usize,
    ) -> Option<Self> {
        let (mut row_dots, mut inner_ops, mut accumulations) = (Vec::new(), Vec::new(), Vec::new());
        let mut spill_count = 0;
        let create_copy_op = |destination, source, size| {
            let [destination, source] =
                [destination, source].map(|address| Operand { address, size });
            Op::Gather { destination, source, indices: (0..size).collect() }
        };
        for mut op in ops.iter().cloned() {
            match &mut op {
                Op::RowDot { pairs, .. } => {
                    for (_, destination) in pairs {
                        inner_ops.push(create_copy_op(
                            *destination,
                            Space::RowValues.get_address(value_count + spill_count),
                            1,
                        ));
                        *destination = Space::RowValues.get_address(spill_count);
                        spill_count += 1;
                    }
                    row_dots.push(op);
                }
                Op::Accumulate(accumulation)
                    if accumulation.outer_field.is_some()
                        || !accumulation.group_keys.is_empty() =>
                {
                    let Operand { address, size, .. } = accumulation.source;
                    inner_ops.push(create_copy_op(
                        Space::RowValues.get_address(value_count + spill_count),
                        address,
                        size,
                    ));
                    accumulation.source.address = Space::RowValues.get_address(spill_count);
                    spill_count += size;
                    accumulations.push(op);
                }
                _ => inner_ops.push(op),
            }
        }
        let spill_layout = SpillLayout { first_value: value_count, stride: SPILL_STRIDE };
        let compiled_blocks = CompiledTile::compile_blocks(
            model,
            (&inner_ops, layout),
            batch_size,
            Some(spill_layout),
        );
        (compiled_blocks.last()?.block_size() == 1).then_some(Self {
            row_dots,
            compiled_blocks,
            accumulations,
            spill_count,
        })
    }

    pub(super) fn row_values_size(&self) -> usize {
        SPILL_STRIDE * self.spill_count
    }

    #[inline(always)]
    pub(super) fn execute_rows<S: Simd>(
        &self,
        simd: S,
        spaces: &Spaces<Lanes>,
        rows: DescriptorBlock,
    ) {
        for start in (0..rows.len()).step_by(BLOCK_ROW_COUNT) {
            let mut block = rows.slice(start..rows.len().min(start + BLOCK_ROW_COUNT));
            block.element_stride = SPILL_STRIDE;
            execute_ops(simd, &self.row_dots, spaces, &block);
            let (mut shifted_spaces, mut position) = (*spaces, 0);
            for compiled_tile in &self.compiled_blocks {
                while position + compiled_tile.block_size() <= block.len() {
                    let row_values = spaces.get_space(Space::RowValues).get(position..);
                    shifted_spaces.set_space(Space::RowValues, row_values.unwrap_or_default());
                    position += compiled_tile.execute(
                        &shifted_spaces,
                        &block.slice(position..block.len()),
                        1,
                    );
                }
            }
            execute_ops(simd, &self.accumulations, spaces, &block);
        }
    }
}
