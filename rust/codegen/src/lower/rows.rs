//! Unrolls a pass over a block of rows, with prefetches of later rows distributed evenly.

use storm_ir::layout::ModelLayout;
use storm_ir::plan::{Accumulation, Address, MEMORY_STREAM_COUNT, Operand, Pass, Space};
use storm_numerics::prefetch::CACHE_LINE_BYTES;
use storm_numerics::simd::MAX_LANES;

use super::ops::{PlanLowerer, SliceSource, Term, accumulate_term, estimate_op_cost, sum_pairwise};
use crate::vector_ir::{
    BaseRegister, Instruction, MemoryOperand, Opcode, POINTER_COUNT, TracedValue,
};

/// A longer loop body would exceed the µop cache.
const MAX_BLOCK_COST: usize = 2000;
/// Enough independent vectors of rows to hide the latency of exp and division.
const VECTORS_PER_BLOCK: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum RowOrder {
    #[default]
    Indexed,
    Consecutive,
}

/// Returns the number of rows to unroll, or `None` if the pass must be interpreted.
pub(crate) fn select_block_size(
    model: &ModelLayout,
    pass: &Pass,
    width: usize,
    batch_size: usize,
) -> Option<usize> {
    let max_block_size = pass.block_size.min(width * VECTORS_PER_BLOCK);
    let mut sizes = std::iter::successors(Some(max_block_size), |&block_size| {
        (block_size > POINTER_COUNT.into()).then_some(block_size / 2)
    });
    sizes.find(|&block_size| {
        let costs = pass.ops.iter().map(|op| {
            estimate_op_cost(
                model,
                op,
                width,
                (pass.block_size > 1).then_some(block_size.min(batch_size)),
            )
        });
        costs.sum::<Option<usize>>().is_some_and(|cost| cost <= MAX_BLOCK_COST)
    })
}

#[derive(Clone, Copy)]
pub(crate) struct RowBlock {
    pub row_count: usize,
    /// The stride between the elements of a per-lane operand.
    pub element_stride: usize,
    /// The weight of each row in the batch mean.
    pub scale: f64,
    order: RowOrder,
    /// Consecutive rows are read round-robin from the memory streams, `run_len` rows at a time.
    run_len: usize,
    /// The distance between memory streams, in rows.
    stream_gap: usize,
    /// Whether sums accumulate into `Space::PartialSums`.
    is_chunked: bool,
    /// The field and row position that each pointer register currently addresses.
    pointers: [Option<(usize, usize)>; POINTER_COUNT as usize],
}

impl RowBlock {
    fn get_consecutive_row_offset(&self, position: usize) -> usize {
        let (run_index, run_offset) = (position / self.run_len, position % self.run_len);
        run_index % MEMORY_STREAM_COUNT * self.stream_gap
            + run_index / MEMORY_STREAM_COUNT * self.run_len
            + run_offset
    }
}

impl Default for RowBlock {
    fn default() -> Self {
        let pointers = Default::default();
        Self {
            row_count: 1,
            element_stride: 1,
            scale: 1.0,
            order: RowOrder::Indexed,
            run_len: 1,
            stream_gap: 0,
            is_chunked: false,
            pointers,
        }
    }
}

impl<'c> PlanLowerer<'c> {
    /// Lowers a pass over an indexed batch, in blocks of `block_size` rows.
    pub(crate) fn lower_batch(&mut self, pass: &Pass, batch_size: usize, block_size: usize) {
        self.builder.emit_effect(Opcode::SelectBatch { stream: pass.stream }, &[]);
        let block = RowBlock {
            row_count: block_size,
            element_stride: pass.block_size,
            scale: 1.0 / batch_size as f64,
            ..RowBlock::default()
        };
        let mut remainder = batch_size;
        if batch_size > block_size {
            self.lower_block_loop(pass, block, Some(batch_size / block_size));
            remainder %= block_size;
        }
        if remainder > 0 {
            self.lower_block(pass, RowBlock { row_count: remainder, ..block });
        }
    }

    /// Lowers a loop over the blocks of a chunk, with a run-time trip count.
    pub(crate) fn lower_chunk(&mut self, pass: &Pass, block_size: usize, order: RowOrder) {
        let block = RowBlock {
            row_count: block_size,
            element_stride: pass.block_size,
            order,
            // Read short rows in runs, so that streams do not alternate within a cache line.
            run_len: if self.model.get_row_bytes(pass.dataset) <= CACHE_LINE_BYTES {
                block_size.div_ceil(MEMORY_STREAM_COUNT)
            } else {
                1
            },
            stream_gap: pass.chunk_size / MEMORY_STREAM_COUNT,
            is_chunked: true,
            ..RowBlock::default()
        };
        self.lower_block_loop(pass, block, None);
    }

    fn lower_block_loop(&mut self, pass: &Pass, block: RowBlock, trip_count: Option<usize>) {
        self.store_cache.flush();
        self.builder.emit_effect(Opcode::LoopBegin(trip_count), &[]);
        self.lower_block(pass, block);
        self.store_cache.flush();
        let increment = if block.order == RowOrder::Indexed {
            block.row_count * size_of::<usize>()
        } else {
            block.row_count.div_ceil(MEMORY_STREAM_COUNT)
        };
        self.builder.emit_effect(Opcode::LoopEnd { increment }, &[]);
    }

    fn lower_block(&mut self, pass: &Pass, block: RowBlock) {
        self.block = block;
        let start = self.builder.function.borrow().instructions.len();
        pass.ops.iter().for_each(|op| self.lower_op(op));
        self.store_cache.discard_space(Space::RowValues);
        let prefetches = self.build_prefetches(pass);
        let instructions = &mut self.builder.function.borrow_mut().instructions;
        let (body, mut emitted_count) = (instructions.split_off(start), 0);
        for (position, instruction) in body.iter().enumerate() {
            let target_count = ((position + 1) * prefetches.len()).div_ceil(body.len());
            instructions.extend(
                prefetches[emitted_count..target_count]
                    .iter()
                    .map(|&opcode| Instruction::new_effect(opcode, &[])),
            );
            instructions.push(*instruction);
            emitted_count = target_count;
        }
        self.block = RowBlock::default();
    }

    fn build_prefetches(&self, pass: &Pass) -> Vec<Opcode> {
        let mut prefetches = Vec::new();
        let row_count = if pass.prefetch_distance > 0 && self.block.order == RowOrder::Indexed {
            self.block.row_count
        } else {
            0
        };
        let create_prefetch = |byte_offset: usize| {
            Opcode::Prefetch(MemoryOperand {
                base: BaseRegister::Pointer(POINTER_COUNT),
                byte_offset,
                is_f32: false,
            })
        };
        for position in pass.prefetch_distance..pass.prefetch_distance + row_count {
            for &field_index in &pass.fields {
                let field = &self.model.field_layouts[field_index];
                // A masked load accesses every cache line that the full vector spans.
                let lane_count = if field.width == 1 { 1 } else { self.builder.width };
                let last_byte_offset =
                    (field.width.next_multiple_of(lane_count) - 1) * field.element_size;
                prefetches.push(self.build_set_pointer(field_index, position, POINTER_COUNT));
                prefetches.extend(
                    (0..last_byte_offset)
                        .step_by(CACHE_LINE_BYTES)
                        .chain([last_byte_offset])
                        .map(create_prefetch),
                );
            }
        }
        prefetches
    }

    fn build_set_pointer(&self, field: usize, position: usize, pointer: u8) -> Opcode {
        let (base_address, field) = (self.field_addresses[field], &self.model.field_layouts[field]);
        let (base_address, stride) = (
            self.builder.intern_constant([base_address as u64; MAX_LANES]),
            field.stride * field.element_size,
        );
        let position = (self.block.order == RowOrder::Indexed).then_some(position);
        Opcode::SetPointer { pointer, base_address, stride, position }
    }

    /// Returns the operand of `field` for the row at `position`, valid until `pointer` is
    /// reassigned.
    pub(crate) fn emit_row_pointer(
        &mut self,
        field: usize,
        position: usize,
        pointer: u8,
    ) -> MemoryOperand {
        let layout = &self.model.field_layouts[field];
        let (pointer, pointer_position, element_offset) = match self.block.order {
            RowOrder::Indexed => (pointer, position, 0),
            RowOrder::Consecutive => {
                (0, 0, self.block.get_consecutive_row_offset(position) * layout.stride)
            }
        };
        if self.block.pointers[usize::from(pointer)].replace((field, pointer_position))
            != Some((field, pointer_position))
        {
            self.builder.emit_effect(self.build_set_pointer(field, position, pointer), &[]);
        }
        let is_f32 = layout.is_f32();
        MemoryOperand { base: BaseRegister::Pointer(pointer), byte_offset: 0, is_f32 }
            .add_elements(element_offset)
    }

    pub(crate) fn lower_load(&mut self, destination: Operand, field: usize) {
        let (row_count, stride) = (self.block.row_count, self.block.element_stride);
        let destination =
            Operand { address: self.resolve_address(destination.address), ..destination };
        let is_contiguous = self.block.order == RowOrder::Consecutive
            && self.model.field_layouts[field].stride == 1;
        if !self.is_per_lane(destination) {
            let row = SliceSource::Row(self.emit_row_pointer(field, 0, 0));
            return self.lower_linear_combination(
                destination.address,
                destination.size,
                &[Term::from_source(row)],
            );
        }
        if is_contiguous && self.block.run_len == self.builder.width {
            for (offset, lane_count) in self.iter_vectors(row_count) {
                let row = SliceSource::Row(self.emit_row_pointer(field, offset, 0));
                self.lower_linear_combination(
                    destination.address + offset,
                    lane_count,
                    &[Term::from_source(row)],
                );
            }
            return;
        }
        // Gather through general-purpose registers, which leaves the vector ports free.
        let is_f32 = self.model.field_layouts[field].is_f32();
        let get_staging_operand = |element: usize| MemoryOperand {
            is_f32,
            ..(destination.address + element * stride).into()
        };
        // The copies clobber the last pointer register.
        self.block.pointers[usize::from(POINTER_COUNT) - 1] = None;
        for position in 0..row_count {
            let row = self.emit_row_pointer(field, position, 0);
            for element in 0..destination.size {
                let copy = Opcode::Copy {
                    source: row.add_elements(element),
                    destination: get_staging_operand(element).add_elements(position),
                };
                self.builder.emit_effect(copy, &[]);
            }
        }
        for element in (0..destination.size).filter(|_| is_f32) {
            // Iterate in reverse, because the conversion from `f32` to `f64` is in place.
            for (offset, lane_count) in
                self.iter_vectors(row_count).collect::<Vec<_>>().into_iter().rev()
            {
                let value = self
                    .builder
                    .emit_load(get_staging_operand(element).add_elements(offset), lane_count);
                self.store_cache.write_vector(
                    destination.address + element * stride + offset,
                    lane_count,
                    value,
                    self.should_cache_stores,
                );
            }
        }
    }

    pub(crate) fn lower_row_dot(&mut self, pairs: &[(Address, Address)], field: usize) {
        let len = self.model.field_layouts[field].width;
        if self.block.element_stride == 1 {
            let row = SliceSource::Row(self.emit_row_pointer(field, 0, 0));
            for pairs in pairs.chunks(2) {
                let others: Vec<_> = pairs
                    .iter()
                    .map(|&(weights, destination)| (SliceSource::Contiguous(weights), destination))
                    .collect();
                self.lower_dot_products(row, &others, len);
            }
            return;
        }
        let should_cache =
            pairs.len() * self.block.row_count.div_ceil(self.builder.width) <= self.builder.width;
        // Limit the weight vectors per group, so that accumulators and operands fit in registers.
        for pairs in pairs.chunks(self.builder.width / 2) {
            let mut weights = vec![vec![None; len.div_ceil(self.builder.width)]; pairs.len()];
            for (offset, row_count) in self.iter_vectors(self.block.row_count) {
                let mut partial_sums = vec![Vec::new(); pairs.len()];
                for start in (offset..offset + row_count).step_by(POINTER_COUNT.into()) {
                    let positions =
                        start..(offset + row_count).min(start + usize::from(POINTER_COUNT));
                    let sums = self.lower_partial_dots(pairs, &mut weights, field, positions);
                    for (partial_sums, sums) in partial_sums.iter_mut().zip(sums) {
                        let pairs: Vec<_> =
                            sums.chunks(2).map(|pair| self.builder.sum_pairs(pair, 0)).collect();
                        partial_sums.push(self.builder.sum_pairs(&pairs, 1));
                    }
                }
                for (parts, &(_, destination)) in partial_sums.iter().zip(pairs) {
                    let sums = if self.builder.width == MAX_LANES {
                        self.builder.sum_pairs(parts, 2)
                    } else {
                        parts[0]
                    };
                    self.store_cache.write_vector(
                        self.resolve_address(destination) + offset,
                        row_count,
                        sums,
                        should_cache,
                    );
                }
            }
        }
    }

    /// Returns, for each weight vector and row, a vector whose lanes sum to their dot product.
    /// `weights` caches the loaded weights if they fit in registers.
    fn lower_partial_dots(
        &mut self,
        pairs: &[(Address, Address)],
        weights: &mut [Vec<Option<TracedValue<'c>>>],
        field: usize,
        positions: std::ops::Range<usize>,
    ) -> Vec<Vec<TracedValue<'c>>> {
        let rows: Vec<MemoryOperand> = positions
            .zip(0..)
            .map(|(position, i)| self.emit_row_pointer(field, position, i))
            .collect();
        let fits_in_registers = weights.iter().map(Vec::len).sum::<usize>() <= self.builder.width;
        let mut sums = vec![vec![None; rows.len()]; pairs.len()];
        for (vector_index, (element, lane_count)) in
            self.iter_vectors(self.model.field_layouts[field].width).enumerate()
        {
            for (weights, pair) in weights.iter_mut().zip(pairs) {
                if !fits_in_registers || weights[vector_index].is_none() {
                    weights[vector_index] = Some(
                        self.store_cache
                            .read_vector(pair.0 + element, lane_count)
                            .truncate_lanes(lane_count),
                    );
                }
            }
            for (i, row) in rows.iter().enumerate() {
                // Data is finite, so the zeroed weight lanes cancel the extra lanes of a broadcast.
                let elements = self.builder.emit_load(row.add_elements(element), lane_count);
                for (sums, weights) in sums.iter_mut().zip(&*weights) {
                    accumulate_term(&mut sums[i], weights[vector_index], elements);
                }
            }
        }
        sums.into_iter().map(|sums| sums.into_iter().flatten().collect()).collect()
    }

    pub(crate) fn lower_accumulation(
        &mut self,
        Accumulation { source, outer_field, offsets, is_contiguous, target, .. }: &Accumulation,
    ) {
        let destination = if self.block.is_chunked {
            Space::PartialSums.get_address(target.partial_offset)
        } else {
            target.destination
        };
        if let Some(read) = outer_field {
            return self.lower_outer_product(*source, read.field, destination, offsets);
        }
        if !self.is_per_lane(*source) && *is_contiguous {
            let (destination, terms) =
                (destination + offsets[0], [destination + offsets[0], source.address]);
            return self.lower_linear_combination(
                destination,
                source.size,
                &terms.map(|address| Term::from_source(SliceSource::Contiguous(address))),
            );
        }
        for (element, &target_offset) in offsets.iter().enumerate() {
            let slice = self.get_element(*source, element);
            let sum = if self.is_per_lane(*source) {
                let vectors = self.iter_vectors(self.block.row_count);
                let vectors = vectors.map(|(offset, lane_count)| {
                    self.read_vector(slice, offset, lane_count).truncate_lanes(lane_count)
                });
                sum_pairwise(vectors.collect()).reduce_sum()
            } else {
                self.read_vector(slice, 0, 1)
            };
            let sum = self.store_cache.read_vector(destination + target_offset, 1) + sum;
            self.store_cache.write_vector(destination + target_offset, 1, sum, true);
        }
    }

    /// Adds each row's `field`, multiplied by element `i` of `source`, at `destination +
    /// offsets[i]`.
    fn lower_outer_product(
        &mut self,
        source: Operand,
        field: usize,
        destination: Address,
        offsets: &[usize],
    ) {
        let vectors: Vec<_> = self.iter_vectors(self.model.field_layouts[field].width).collect();
        let (row_count, max_accumulator_count) =
            (self.block.row_count, 2 * self.builder.width.min(6));
        let elements: Vec<usize> = (0..offsets.len()).collect();
        let is_disjoint =
            offsets.is_sorted_by(|a, b| a + self.model.field_layouts[field].width <= *b);
        for elements in elements.chunks(self.builder.width / 2) {
            let strip_count = (vectors.len() * elements.len()).div_ceil(max_accumulator_count);
            for strip in vectors.chunks(vectors.len().div_ceil(strip_count)) {
                let chain_count = (MAX_LANES / (strip.len() * elements.len())).clamp(1, 4);
                let mut sums = vec![vec![None; chain_count]; strip.len() * elements.len()];
                let get_target = |i: usize| {
                    let (offset, lane_count) = strip[i / elements.len()];
                    (destination + offsets[elements[i % elements.len()]] + offset, lane_count)
                };
                for (i, sums) in sums.iter_mut().enumerate().filter(|_| is_disjoint) {
                    sums[0] = Some(self.store_cache.read_vector(get_target(i).0, get_target(i).1));
                }
                for position in 0..row_count {
                    let row = self.emit_row_pointer(
                        field,
                        position,
                        (position % usize::from(POINTER_COUNT)) as u8,
                    );
                    let read_factor =
                        |&element: &usize| self.read_factor(source, element, position);
                    let factors: Vec<_> = elements.iter().map(read_factor).collect();
                    for (&(offset, lane_count), sums) in
                        strip.iter().zip(sums.chunks_mut(elements.len()))
                    {
                        let vector = self.builder.emit_load(row.add_elements(offset), lane_count);
                        for (sums, &factor) in sums.iter_mut().zip(&factors) {
                            accumulate_term(
                                &mut sums[position % chain_count],
                                Some(factor),
                                vector,
                            );
                        }
                    }
                }
                for (i, sums) in sums.into_iter().enumerate() {
                    let (destination, lane_count) = get_target(i);
                    let previous = (!is_disjoint)
                        .then(|| self.store_cache.read_vector(destination, lane_count));
                    let sum = sum_pairwise(sums.into_iter().flatten().chain(previous).collect());
                    self.store_cache.write_vector(
                        destination,
                        lane_count,
                        sum,
                        vectors.len() * offsets.len() <= self.builder.width,
                    );
                }
            }
        }
    }

    fn read_factor(&mut self, source: Operand, element: usize, position: usize) -> TracedValue<'c> {
        self.store_cache.read_vector(self.resolve_address(source.address + element) + position, 1)
    }
}
