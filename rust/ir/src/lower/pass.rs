//! Builds a pass, and selects its block size, chunk size and prefetch distance.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use storm_numerics::prefetch::CACHE_LINE_BYTES;
use storm_numerics::simd::MAX_LANES;

use crate::layout::ModelLayout;
use crate::plan::{
    Accumulation, Address, FieldRead, MAX_BLOCK_SIZE, MIN_LONG_ROW_WIDTH, MIN_MATRIX_COLUMN_COUNT,
    Op, Operand, Pass, ReductionTarget, Space,
};

/// The working set of a block, sized to fit in the L1 cache.
const BLOCK_BYTES: usize = 24 << 10;
/// The same for a pass with a matrix product, whose register tiles need more rows: the L2 cache.
const MATRIX_BLOCK_BYTES: usize = 256 << 10;
const MAX_MATRIX_BLOCK_SIZE: usize = 64;
/// A per-row value of at least this size is vectorized over its elements instead of over rows.
const MIN_WIDE_VALUE_SIZE: usize = 48;
/// The maximum prefetch distance, in rows.
const MAX_PREFETCH_DISTANCE: usize = 128;
/// The approximate number of in-flight cache lines that saturates memory bandwidth.
const PREFETCHED_LINES: usize = 160;
const SHARED_CACHE_BYTES: usize = 16 << 20;
const PAGE_BYTES: usize = 4096;
/// The number of elements processed per chunk: about 0.2 ms of work.
const CHUNK_ELEMENT_COUNT: usize = 1 << 19;

impl Pass {
    /// Creates an empty pass. `sizes` lists the sizes of its per-row values, and `column_count` is
    /// the largest number of products with one dense row.
    pub(crate) fn new(
        model: &ModelLayout,
        dataset: usize,
        stream: usize,
        sizes: &[usize],
        column_count: usize,
        is_single_row: bool,
    ) -> Self {
        static NEXT_PASS_ID: AtomicUsize = AtomicUsize::new(0);
        let bytes = model.get_row_bytes(dataset) + 8 * sizes.iter().sum::<usize>();
        let has_matrix_product = column_count >= MIN_MATRIX_COLUMN_COUNT;
        let is_wide = |&size: &usize| size >= MIN_WIDE_VALUE_SIZE.max(2 * column_count);
        let block_size = if is_single_row || sizes.iter().any(is_wide) {
            1
        } else if has_matrix_product {
            1 << (MATRIX_BLOCK_BYTES / bytes).clamp(MAX_LANES, MAX_MATRIX_BLOCK_SIZE).ilog2()
        } else {
            1 << (BLOCK_BYTES / bytes.max(1)).clamp(MAX_LANES, MAX_BLOCK_SIZE).ilog2()
        };
        let (ops, fields, targets) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            dataset,
            stream,
            ops,
            block_size,
            row_value_count: 0,
            fields,
            targets,
            partial_sums_size: 0,
            prefetch_distance: 0,
            chunk_size: 0,
            is_constant: false,
            writes_state: false,
            has_two_reads: false,
            id: NEXT_PASS_ID.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub(crate) fn allocate_row_values(&mut self, size: usize) -> Operand {
        let address = Space::RowValues.get_address(self.row_value_count);
        // Kernels that vectorize over elements write full vectors.
        self.row_value_count +=
            if self.block_size == 1 { size.next_multiple_of(MAX_LANES) } else { size };
        Operand { address, size }
    }

    pub(crate) fn add_field_read(&mut self, field: usize) -> FieldRead {
        let should_prefetch = !self.fields.contains(&field);
        self.fields.extend(should_prefetch.then_some(field));
        FieldRead { field, should_prefetch }
    }

    /// Merges `new_pairs` into the field's single `RowDot` op, so that each row is read once.
    pub(crate) fn add_row_dots(
        &mut self,
        read: FieldRead,
        new_pairs: impl Iterator<Item = (Address, Address)>,
    ) {
        let existing = self.ops.iter_mut().find_map(|op| match op {
            Op::RowDot { pairs, read: existing } if existing.field == read.field => Some(pairs),
            _ => None,
        });
        match existing {
            Some(pairs) => pairs.extend(new_pairs),
            None => self.ops.push(Op::RowDot { pairs: new_pairs.collect(), read }),
        }
    }

    pub(crate) fn add_target(&mut self, target: ReductionTarget) -> ReductionTarget {
        if let Some(existing) =
            self.targets.iter().find(|existing| existing.destination == target.destination)
        {
            return *existing;
        }
        self.targets.push(ReductionTarget { partial_offset: self.partial_sums_size, ..target });
        self.partial_sums_size += target.size.next_multiple_of(MAX_LANES);
        self.targets[self.targets.len() - 1]
    }

    pub(crate) fn finalize(mut self, model: &ModelLayout) -> Self {
        let elements_per_row: usize =
            self.fields.iter().map(|&f| model.field_layouts[f].elements_per_row).sum();
        let row_cost = 2 * elements_per_row + self.row_value_count + 1;
        // Clearing and reducing the partial sums must be a small fraction of a chunk's cost.
        let target_chunk_size =
            (CHUNK_ELEMENT_COUNT.max(16 * self.partial_sums_size) / row_cost).max(1);
        // Minimize the remainder, because only full chunks run compiled code.
        let row_count = model.row_counts[self.dataset].max(target_chunk_size);
        self.chunk_size = (row_count / (row_count / target_chunk_size) / self.block_size).max(1)
            * self.block_size;
        let (mut dot_fields, mut accumulated_fields) = (BTreeSet::new(), BTreeSet::new());
        for op in &self.ops {
            match op {
                Op::RowDot { read, .. } => dot_fields.insert(read.field),
                Op::Accumulate(Accumulation { outer_field: Some(read), .. }) => {
                    accumulated_fields.insert(read.field)
                }
                _ => false,
            };
        }
        self.has_two_reads = dot_fields == accumulated_fields;
        // The hardware prefetcher tracks several long rows, but stalls while they are reread.
        let is_streamed = !self.has_two_reads && model.get_row_bytes(self.dataset) >= PAGE_BYTES;
        let is_hardware_prefetched = elements_per_row >= MIN_LONG_ROW_WIDTH
            && (model.data_bytes() <= SHARED_CACHE_BYTES || is_streamed);
        self.prefetch_distance = if is_hardware_prefetched && self.block_size > 1 {
            0
        } else {
            Self::compute_prefetch_distance(model, self.dataset)
        };
        self.is_constant = self.ops.iter().all(is_state_independent);
        self
    }

    pub fn compute_prefetch_distance(model: &ModelLayout, dataset: usize) -> usize {
        if model.is_cache_resident() {
            return 0;
        }
        (PREFETCHED_LINES / (1 + model.get_row_bytes(dataset) / CACHE_LINE_BYTES))
            .clamp(MAX_LANES, MAX_PREFETCH_DISTANCE)
    }
}

fn is_state_independent(op: &Op) -> bool {
    let is_row_or_constant =
        |address: &Address| matches!(address.space, Space::RowValues | Space::Constants);
    match op {
        Op::Load { .. } | Op::OneHot { .. } | Op::Accumulate(_) => true,
        Op::Map { args, .. } | Op::Matmul { args, .. } => {
            args.iter().all(|arg| is_row_or_constant(&arg.address))
        }
        Op::Gather { source, .. } | Op::Scatter { source, .. } => {
            is_row_or_constant(&source.address)
        }
        Op::Lookup { table, .. } => is_row_or_constant(table),
        Op::WeightedSum { terms, .. } => terms.iter().all(|(factor, source)| {
            factor.multiplier.is_none() && is_row_or_constant(&source.address)
        }),
        _ => false,
    }
}
