//! Partitions the ops of a step into the stages that a tile executes.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::Simd;
use storm_ir::plan::{Op, Operand, Pass, Space};
use storm_ir::tile::RowLayout;
use storm_numerics::simd::get_jit_vector_width;

use super::row_table::DescriptorBlock;
use super::split_pass::SplitPass;
use crate::executable::CompiledTile;
use crate::interpreter::execute_ops;
use crate::kernels::tile::Lanes;
use crate::model::Model;
use crate::spaces::Spaces;

/// The degree assigned to any function that is not a polynomial of degree 2 or less.
const NON_QUADRATIC_DEGREE: usize = 3;
const MAX_INTERPRETED_BLOCK_SIZE: usize = 32;
/// The size limit that keeps the row values of an interpreted block in the L1 cache.
const MAX_BLOCK_BYTES: usize = 24 << 10;

pub enum Stage {
    /// Ops that read no rows.
    Interpreted(Vec<Op>),
    Compiled(CompiledTile),
    Prox,
    /// A proximal map that consists only of simplex projections: the range and total of each.
    Simplices(Vec<(Range<usize>, f64)>),
    Pass(Box<TilePass>),
}

pub struct TilePass {
    pub dataset: usize,
    pub stream: usize,
    pub fields: Vec<usize>,
    /// The highest polynomial degree of its sums in the elements of a dense row, capped at 3.
    pub degree: usize,
    layout: Arc<RowLayout>,
    ops: Vec<Op>,
    /// The row count of an interpreted block.
    block_size: usize,
    /// The number of row values for each row.
    value_count: usize,
    /// Machine code by block size, largest first.
    compiled_blocks: Vec<CompiledTile>,
    /// Replaces `compiled_blocks` for long rows.
    split_pass: Option<SplitPass>,
}

impl Stage {
    /// Returns `None` if tiles do not support one of `ops`. With a `batch_size`, stages are
    /// compiled where possible, tuned for about that size.
    pub fn build_stages(model: &Model, ops: &[Op], batch_size: Option<usize>) -> Option<Vec<Self>> {
        let is_mergeable = |op: &Op| !matches!(op, Op::Pass(_) | Op::Prox { .. });
        let should_compile = |op: &Op| {
            batch_size.is_some()
                && storm_codegen::is_unrollable_op(get_jit_vector_width(model.simd), op)
        };
        let is_same_stage = |a: &Op, b: &Op| {
            is_mergeable(a) && is_mergeable(b) && should_compile(a) == should_compile(b)
        };
        let build_stage = |ops: &[Op]| match &ops[0] {
            Op::Pass(pass) => TilePass::new(model, pass, batch_size).map(Box::new).map(Self::Pass),
            Op::Prox { .. } => Some(model.prox.get_simplices().map_or(Self::Prox, Self::Simplices)),
            first_op => ops.iter().all(is_row_independent).then(|| {
                let compiled =
                    should_compile(first_op).then(|| CompiledTile::from_ops(model, ops)).flatten();
                compiled.map_or_else(|| Self::Interpreted(ops.to_vec()), Self::Compiled)
            }),
        };
        ops.chunk_by(is_same_stage).map(build_stage).collect()
    }

    /// The required size of [`Space::RowValues`].
    pub fn row_values_size(&self) -> usize {
        let Self::Pass(pass) = self else { return 0 };
        pass.split_pass
            .as_ref()
            .map_or(pass.block_size * pass.value_count, SplitPass::row_values_size)
    }
}

fn is_row_independent(op: &Op) -> bool {
    matches!(op, Op::LinearCombination { row: None, .. } | Op::Check { .. } | Op::Map { .. })
        || matches!(op, Op::Gather { .. } | Op::Scatter { .. } | Op::Matmul { .. })
}

/// The outputs and inputs of an op in a pass, or `None` if tiles do not support it.
fn get_operands(op: &Op) -> Option<(Vec<Operand>, Vec<Operand>)> {
    Some(match *op {
        Op::Map { destination, args, .. } | Op::Matmul { destination, args, .. } => {
            (vec![destination], args.into())
        }
        Op::Gather { destination, source, .. } | Op::Scatter { destination, source, .. } => {
            (vec![destination], vec![source])
        }
        Op::Load { destination, .. }
        | Op::Lookup { destination, .. }
        | Op::OneHot { destination, .. } => (vec![destination], vec![]),
        Op::RowDot { ref pairs, .. } => {
            (pairs.iter().map(|&(_, address)| Operand { address, size: 1 }).collect(), vec![])
        }
        Op::WeightedSum { destination, ref terms } => {
            (vec![destination], terms.iter().map(|term| term.1).collect())
        }
        Op::Accumulate(ref accumulation) if !accumulation.target.is_max => {
            (vec![], vec![accumulation.source])
        }
        _ => return None,
    })
}

/// The polynomial degree of the result of `op` in the row's elements, given those of its inputs.
fn compute_degree(op: &Op, arg_degrees: &[usize]) -> usize {
    let max_arg_degree = arg_degrees.iter().copied().max().unwrap_or(0);
    match op {
        Op::Load { .. } | Op::RowDot { .. } => 1,
        Op::Map { function, .. } => function
            .compute_degree([arg_degrees[0], arg_degrees[1]])
            .unwrap_or(NON_QUADRATIC_DEGREE),
        Op::Gather { .. } | Op::Scatter { is_max: false, .. } | Op::WeightedSum { .. } => {
            max_arg_degree
        }
        Op::Matmul { .. } => arg_degrees[0] + arg_degrees[1],
        Op::Accumulate(accumulation) if accumulation.group_keys.is_empty() => {
            max_arg_degree + usize::from(accumulation.outer_field.is_some())
        }
        _ => NON_QUADRATIC_DEGREE,
    }
    .min(NON_QUADRATIC_DEGREE)
}

impl TilePass {
    fn new(model: &Model, pass: &Pass, batch_size: Option<usize>) -> Option<Self> {
        let (ops, mut dense_fields) = (pass.ops.clone(), Vec::new());
        let value_count = pass.row_value_count.max(1);
        let mut degrees = vec![0; value_count];
        let is_dense = pass.fields.iter().all(|&field| model.fields[field].csr_index.is_none());
        let mut max_degree = if is_dense { 0 } else { NON_QUADRATIC_DEGREE };
        for op in &ops {
            let (outputs, inputs) = get_operands(op)?;
            let get_range = |Operand { address, size }| {
                (address.space == Space::RowValues).then_some(address.offset..address.offset + size)
            };
            let outputs = outputs.into_iter().map(get_range).collect::<Option<Vec<_>>>()?;
            let get_degree = |input| degrees[get_range(input)?].iter().copied().max();
            let arg_degrees: Vec<usize> =
                inputs.into_iter().map(|input| get_degree(input).unwrap_or(0)).collect();
            let degree = compute_degree(op, &arg_degrees);
            outputs.into_iter().for_each(|range| degrees[range].fill(degree));
            max_degree = max_degree.max(degree);
            dense_fields.extend(match op {
                Op::Load { read, .. } | Op::RowDot { read, .. } => Some(read.field),
                Op::Accumulate(accumulation) => accumulation.outer_field.map(|read| read.field),
                _ => None,
            });
        }
        dense_fields.retain(|&field| model.fields[field].csr_index.is_none());
        dense_fields.sort_unstable();
        dense_fields.dedup();
        let layout = Arc::new(RowLayout::new(model, dense_fields));
        let block_size = 1
            << (MAX_BLOCK_BYTES / (value_count * size_of::<Lanes>()))
                .clamp(1, MAX_INTERPRETED_BLOCK_SIZE)
                .ilog2();
        let batch_size =
            batch_size.map_or(0, |batch_size| if max_degree <= 1 { 1 } else { batch_size });
        let (mut compiled_blocks, mut split_pass) = (Vec::new(), None);
        if storm_codegen::should_unroll_products(
            get_jit_vector_width(model.simd),
            &layout,
            batch_size.min(storm_codegen::TILE_BLOCK_SIZE),
        ) {
            compiled_blocks =
                CompiledTile::compile_blocks(model, (&ops, &layout), batch_size, None);
        }
        if compiled_blocks.is_empty() {
            split_pass = SplitPass::new(model, (&ops, &layout), value_count, batch_size);
        }
        let (dataset, stream, fields) = (pass.dataset, pass.stream, pass.fields.clone());
        Some(Self {
            dataset,
            stream,
            fields,
            layout,
            degree: max_degree,
            ops,
            block_size,
            value_count,
            compiled_blocks,
            split_pass,
        })
    }

    #[inline(always)]
    pub fn layout(&self) -> &RowLayout {
        &self.layout
    }

    /// Adds `rows` to the sums of the tile.
    #[inline(always)]
    pub(crate) fn execute_rows<S: Simd>(
        &self,
        simd: S,
        spaces: &Spaces<Lanes>,
        mut rows: DescriptorBlock,
    ) {
        if let Some(split_pass) = &self.split_pass {
            return split_pass.execute_rows(simd, spaces, rows);
        }
        for compiled_tile in &self.compiled_blocks {
            let row_count = compiled_tile.execute(spaces, &rows, usize::MAX);
            if row_count == rows.len() {
                return;
            }
            rows = rows.slice(row_count..rows.len());
        }
        let mut start = 0;
        while start < rows.len() {
            let end = rows.len().min(start + self.block_size);
            execute_ops(simd, &self.ops, spaces, &rows.slice(start..end));
            start = end;
        }
    }
}
