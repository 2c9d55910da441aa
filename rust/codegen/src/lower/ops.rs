//! Unrolls the cheap ops of a plan into straight-line code, and calls the interpreter for the
//! others.

use storm_ir::layout::ModelLayout;
use storm_ir::plan::{Address, Factor, Op, Operand, RowTerm, Space};
use storm_numerics::elementwise::Real;

use super::rows::{RowBlock, select_block_size};
use super::store_cache::StoreCache;
use crate::vector_ir::{IrBuilder, MemoryOperand, Opcode, Predicate, TracedValue};

/// The maximum instruction count of an unrolled op outside a pass. Above it, call overhead is
/// negligible.
const MAX_UNROLLED_COST: usize = 160;

/// A slice operand that is read one vector at a time.
#[derive(Clone, Copy)]
pub(crate) enum SliceSource {
    Contiguous(Address),
    /// One scalar, broadcast to every element.
    Broadcast(Address),
    Row(MemoryOperand),
}

/// `constant * multiplier * source`.
#[derive(Clone, Copy)]
pub(crate) struct Term {
    pub constant: f64,
    pub multiplier: Option<SliceSource>,
    pub source: SliceSource,
}

impl Term {
    pub(crate) fn new(Factor { constant, multiplier }: Factor, source: SliceSource) -> Self {
        Self { constant, multiplier: multiplier.map(SliceSource::Broadcast), source }
    }

    pub(crate) fn from_source(source: SliceSource) -> Self {
        Self::new(Factor::ONE, source)
    }
}

pub(crate) struct PlanLowerer<'c> {
    pub model: &'c ModelLayout,
    pub field_addresses: &'c [usize],
    pub builder: &'c IrBuilder,
    pub store_cache: StoreCache<'c>,
    /// The current block of rows, inside a pass.
    pub block: RowBlock,
    /// Whether the current op writes few enough vectors to keep them in registers.
    pub should_cache_stores: bool,
}

impl<'c> PlanLowerer<'c> {
    pub(crate) fn new(
        model: &'c ModelLayout,
        field_addresses: &'c [usize],
        builder: &'c IrBuilder,
    ) -> Self {
        Self {
            model,
            field_addresses,
            builder,
            store_cache: StoreCache::new(builder, model),
            block: RowBlock::default(),
            should_cache_stores: true,
        }
    }

    /// Lowers `ops` for batches of `batch_size` rows, if that is fixed. A failed check returns
    /// `exit_code`.
    pub(crate) fn lower_plan(&mut self, ops: &[Op], batch_size: Option<usize>, exit_code: usize) {
        let (model, width) = (self.model, self.builder.width);
        let select_blocking = |op: &Op| match op {
            Op::Pass(pass) if !pass.is_chunked(batch_size?) => {
                batch_size.zip(select_block_size(model, pass, width, batch_size?))
            }
            _ => None,
        };
        let is_unrolled = |op: &Op| {
            estimate_op_cost(model, op, width, None).is_some_and(|cost| cost <= MAX_UNROLLED_COST)
        };
        let is_interpreted = |op: &Op| !is_unrolled(op) && select_blocking(op).is_none();
        for group in ops.chunk_by(|a, b| is_interpreted(a) && is_interpreted(b)) {
            match (&group[0], select_blocking(&group[0])) {
                (Op::Pass(pass), Some((batch_size, block_size))) => {
                    self.lower_batch(pass, batch_size, block_size)
                }
                (&Op::Check { source, lower, upper }, _) if is_unrolled(&group[0]) => {
                    for (element, lane_count) in self.iter_vectors(source.size) {
                        let value =
                            self.store_cache.read_vector(source.address + element, lane_count);
                        for pair in [[value.splat(lower), value], [value, value.splat(upper)]] {
                            let exit = Opcode::ExitIf {
                                predicate: Predicate::NotLessOrEqual,
                                lane_count,
                                exit_code,
                            };
                            self.builder.emit_effect(exit, &pair.map(|operand| operand.id));
                        }
                    }
                }
                (op, _) if is_unrolled(op) => self.lower_op(op),
                _ => {
                    self.store_cache.flush();
                    let has_checks = group.iter().any(|op| matches!(op, Op::Check { .. }));
                    let exit_code = has_checks.then_some(exit_code);
                    self.builder.emit_effect(
                        Opcode::Call { ops: group.as_ptr(), op_count: group.len(), exit_code },
                        &[],
                    );
                }
            }
        }
        self.store_cache.discard_space(Space::Temporaries);
    }

    /// Lowers an op for which [`estimate_op_cost`] returns `Some`.
    pub(crate) fn lower_op(&mut self, op: &Op) {
        let row_lane_count = (self.block.element_stride > 1).then_some(self.block.row_count);
        self.should_cache_stores =
            count_written_vectors(op, self.builder.width, row_lane_count) <= self.builder.width;
        match op {
            Op::Map { function, destination, args } => {
                for (slice_index, (start, len)) in self.iter_slices(*destination).enumerate() {
                    let args =
                        args.map(|arg| self.get_slice_source(arg, *destination, slice_index));
                    for (element, lane_count) in self.iter_vectors(len) {
                        let value = function
                            .visit(args.map(|arg| self.read_vector(arg, element, lane_count)));
                        self.store_cache.write_vector(
                            start + element,
                            lane_count,
                            value,
                            self.should_cache_stores,
                        );
                    }
                }
            }
            Op::LinearCombination { destination, size, terms, row } => {
                let mut terms: Vec<_> = terms
                    .iter()
                    .map(|&(factor, address)| Term::new(factor, SliceSource::Contiguous(address)))
                    .collect();
                if let &Some(RowTerm { factor, field }) = row {
                    let source = SliceSource::Row(self.emit_row_pointer(field, 0, 0));
                    terms.push(Term {
                        constant: 1.0,
                        multiplier: Some(SliceSource::Broadcast(factor)),
                        source,
                    });
                }
                self.lower_linear_combination(*destination, *size, &terms);
            }
            Op::WeightedSum { destination, terms } => {
                for (slice_index, (start, len)) in self.iter_slices(*destination).enumerate() {
                    let create_term = |&(factor, source): &(Factor, Operand)| {
                        let factor =
                            Factor { constant: factor.constant * self.block.scale, ..factor };
                        Term::new(factor, self.get_slice_source(source, *destination, slice_index))
                    };
                    // The previous point's term comes first, because its operands are available
                    // earlier.
                    let terms: Vec<Term> = terms.iter().rev().map(create_term).collect();
                    self.lower_linear_combination(start, len, &terms);
                }
            }
            Op::Gather { destination, source, indices } => {
                for (element, &source_index) in indices.iter().enumerate() {
                    self.lower_element_sum(
                        *destination,
                        element,
                        &[Term::from_source(self.get_element(*source, source_index))],
                    );
                }
            }
            Op::Scatter { destination, source, indices, is_max } => {
                let mut sources = vec![Vec::new(); destination.size];
                for (element, &target_index) in indices.iter().enumerate() {
                    sources[target_index]
                        .push(Term::from_source(self.get_element(*source, element)));
                }
                for (target_index, terms) in sources.iter().enumerate() {
                    if *is_max {
                        self.lower_element_max(*destination, target_index, terms)
                    } else {
                        self.lower_element_sum(*destination, target_index, terms)
                    }
                }
            }
            &Op::Matmul { destination, args: [a, b], shape } => {
                self.lower_matmul(destination, a, b, shape)
            }
            Op::Load { destination, read } => self.lower_load(*destination, read.field),
            Op::RowDot { pairs, read } => self.lower_row_dot(pairs, read.field),
            Op::Accumulate(accumulation) => self.lower_accumulation(accumulation),
            Op::Prox { x } => self.lower_simplex_projection(*x),
            _ => unreachable!("ops without a cost estimate are interpreted"),
        }
    }

    /// Splits `len` elements into vectors, and yields the offset and lane count of each.
    pub(crate) fn iter_vectors(
        &self,
        len: usize,
    ) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let width = self.builder.width;
        (0..len).step_by(width).map(move |element| (element, width.min(len - element)))
    }

    /// Converts the offset of a row value to that of the block's first row.
    pub(crate) fn resolve_address(&self, address: Address) -> Address {
        let stride = if address.space == Space::RowValues { self.block.element_stride } else { 1 };
        address.space.get_address(address.offset * stride)
    }

    /// Whether each element of `operand` has one lane for each row of the block.
    pub(crate) fn is_per_lane(&self, operand: Operand) -> bool {
        operand.address.space == Space::RowValues && self.block.element_stride > 1
    }

    /// Yields the address and length of each contiguous slice of `operand`.
    fn iter_slices(&self, operand: Operand) -> impl Iterator<Item = (Address, usize)> + use<> {
        let (count, len) = if self.is_per_lane(operand) {
            (operand.size, self.block.row_count)
        } else {
            (1, operand.size)
        };
        let (start, stride) = (self.resolve_address(operand.address), self.block.element_stride);
        (0..count).map(move |slice_index| (start + slice_index * stride, len))
    }

    /// Returns the input that `arg` supplies to one slice of the elementwise result `destination`.
    fn get_slice_source(
        &self,
        arg: Operand,
        destination: Operand,
        slice_index: usize,
    ) -> SliceSource {
        match arg.size {
            1 => self.get_element(arg, 0),
            _ if self.is_per_lane(destination) => self.get_element(arg, slice_index),
            _ => SliceSource::Contiguous(arg.address),
        }
    }

    /// Returns one element of `operand` for every row of the block.
    pub(crate) fn get_element(&self, operand: Operand, element: usize) -> SliceSource {
        if self.is_per_lane(operand) {
            SliceSource::Contiguous(self.resolve_address(operand.address + element))
        } else {
            SliceSource::Broadcast(operand.address + element)
        }
    }

    fn get_element_range(&self, operand: Operand, element: usize) -> (Address, usize) {
        if self.is_per_lane(operand) {
            (self.resolve_address(operand.address + element), self.block.row_count)
        } else {
            (operand.address + element, 1)
        }
    }

    fn lower_element_sum(&mut self, operand: Operand, element: usize, terms: &[Term]) {
        let (start, len) = self.get_element_range(operand, element);
        self.lower_linear_combination(start, len, terms);
    }

    fn lower_element_max(&mut self, operand: Operand, element: usize, terms: &[Term]) {
        let (start, len) = self.get_element_range(operand, element);
        for (element, lane_count) in self.iter_vectors(len) {
            let mut maximum =
                self.store_cache.read_vector(self.model.negative_infinity_address(), 1);
            for term in terms {
                let value = self.read_vector(term.source, element, lane_count);
                maximum = Real::select(maximum.less_than(value), value, maximum);
            }
            self.store_cache.write_vector(
                start + element,
                lane_count,
                maximum,
                self.should_cache_stores,
            );
        }
    }

    pub(crate) fn read_vector(
        &mut self,
        source: SliceSource,
        element: usize,
        lane_count: usize,
    ) -> TracedValue<'c> {
        match source {
            SliceSource::Contiguous(address) => {
                self.store_cache.read_vector(address + element, lane_count)
            }
            SliceSource::Broadcast(address) => self.store_cache.read_vector(address, 1),
            SliceSource::Row(operand) => {
                self.builder.emit_load(operand.add_elements(element), lane_count)
            }
        }
    }

    /// Emits the factor of `term.source`, or returns `None` if it is 1.
    fn emit_multiplier(
        &mut self,
        term: &Term,
        element: usize,
        lane_count: usize,
    ) -> Option<TracedValue<'c>> {
        let variable =
            term.multiplier.map(|variable| self.read_vector(variable, element, lane_count));
        let constant =
            (term.constant != 1.0).then(|| self.builder.emit_splat(term.constant.to_bits()));
        let one = self.builder.emit_splat(1.0_f64.to_bits()).id;
        variable
            .into_iter()
            .chain(constant)
            .filter(|factor| factor.id != one)
            .reduce(|variable, constant| variable * constant)
    }

    pub(crate) fn lower_linear_combination(
        &mut self,
        destination: Address,
        len: usize,
        terms: &[Term],
    ) {
        let mut multipliers = vec![None; terms.len()];
        for (element, lane_count) in self.iter_vectors(len) {
            let mut sum = None;
            for (term, multiplier) in terms.iter().zip(&mut multipliers) {
                if element == 0 || matches!(term.multiplier, Some(SliceSource::Contiguous(_))) {
                    *multiplier = self.emit_multiplier(term, element, lane_count);
                }
                accumulate_term(
                    &mut sum,
                    *multiplier,
                    self.read_vector(term.source, element, lane_count),
                );
            }
            self.store_cache.write_vector(
                destination + element,
                lane_count,
                sum.unwrap_or_else(|| self.builder.emit_splat(0)),
                self.should_cache_stores,
            );
        }
    }

    /// Emits the dot product of `a` with each `(source, destination)` of `others`.
    pub(crate) fn lower_dot_products(
        &mut self,
        a: SliceSource,
        others: &[(SliceSource, Address)],
        len: usize,
    ) {
        // Several short dependency chains have lower latency than one long chain.
        let chain_count = len.div_ceil(2 * self.builder.width).min(4);
        let mut sums = vec![vec![None; chain_count]; others.len()];
        for (vector_index, (element, lane_count)) in self.iter_vectors(len).enumerate() {
            let vector = self.read_vector(a, element, lane_count).truncate_lanes(lane_count);
            for (sums, &(other, _)) in sums.iter_mut().zip(others) {
                let other = self.read_vector(other, element, lane_count).truncate_lanes(lane_count);
                accumulate_term(&mut sums[vector_index % chain_count], Some(vector), other);
            }
        }
        for (sums, &(_, destination)) in sums.into_iter().zip(others) {
            let sum = sum_pairwise(sums.into_iter().flatten().collect()).reduce_sum();
            self.store_cache.write_vector(destination, 1, sum, true);
        }
    }

    fn lower_matmul(
        &mut self,
        destination: Operand,
        a: Operand,
        b: Operand,
        [m, k, n]: [usize; 3],
    ) {
        for i in 0..m {
            let create_term = |lowerer: &Self, j: usize, source| Term {
                constant: 1.0,
                multiplier: Some(lowerer.get_element(a, i * k + j)),
                source,
            };
            if self.is_per_lane(destination) {
                for column in 0..n {
                    let terms: Vec<_> = (0..k)
                        .map(|j| create_term(self, j, self.get_element(b, j * n + column)))
                        .collect();
                    self.lower_element_sum(destination, i * n + column, &terms);
                }
            } else if n == 1 {
                self.lower_dot_products(
                    SliceSource::Contiguous(a.address + i * k),
                    &[(SliceSource::Contiguous(b.address), destination.address + i)],
                    k,
                );
            } else {
                let terms: Vec<_> = (0..k)
                    .map(|j| create_term(self, j, SliceSource::Contiguous(b.address + j * n)))
                    .collect();
                self.lower_linear_combination(destination.address + i * n, n, &terms);
            }
        }
    }
}

/// `sum += multiplier * term`, where `None` represents a sum of 0 or a multiplier of 1.
pub(crate) fn accumulate_term<'c>(
    sum: &mut Option<TracedValue<'c>>,
    multiplier: Option<TracedValue<'c>>,
    term: TracedValue<'c>,
) {
    *sum = Some(match (*sum, multiplier) {
        (None, None) => term,
        (None, Some(multiplier)) => multiplier * term,
        (Some(sum), None) => sum + term,
        (Some(sum), Some(multiplier)) => multiplier.mul_add(term, sum),
    });
}

/// Sums `terms`, which must not be empty, as a balanced tree.
pub(crate) fn sum_pairwise(mut terms: Vec<TracedValue>) -> TracedValue {
    while terms.len() > 1 {
        terms =
            terms.chunks(2).filter_map(|pair| pair.iter().copied().reduce(|a, b| a + b)).collect();
    }
    terms[0]
}

fn count_vectors(operand: Operand, width: usize, row_lane_count: Option<usize>) -> usize {
    row_lane_count
        .map_or(operand.size.div_ceil(width), |count| operand.size * count.div_ceil(width))
}

fn count_written_vectors(op: &Op, width: usize, row_lane_count: Option<usize>) -> usize {
    match *op {
        Op::Map { destination, .. }
        | Op::WeightedSum { destination, .. }
        | Op::Load { destination, .. } => count_vectors(destination, width, row_lane_count),
        Op::Gather { destination, .. }
        | Op::Scatter { destination, .. }
        | Op::Matmul { destination, .. } => count_vectors(destination, width, row_lane_count),
        Op::LinearCombination { size, .. } => size.div_ceil(width),
        _ => 0,
    }
}

/// Estimates the instruction count of `op`, or returns `None` if it cannot be lowered.
/// `row_lane_count` is the row count if `op` is vectorized over rows.
pub(crate) fn estimate_op_cost(
    model: &ModelLayout,
    op: &Op,
    width: usize,
    row_lane_count: Option<usize>,
) -> Option<usize> {
    let row_count = row_lane_count.unwrap_or(1);
    let count_row_vectors = |field: usize| {
        let field = &model.field_layouts[field];
        let is_addressable = field.is_dense && field.stride < 1 << 20;
        is_addressable.then(|| field.width.div_ceil(width))
    };
    let (written_count, vectors_per_element) =
        (count_written_vectors(op, width, row_lane_count), row_count.div_ceil(width));
    Some(match op {
        Op::Map { function, .. } => written_count * function.cost(),
        Op::LinearCombination { terms, row, .. } => {
            written_count * (1 + terms.len())
                + row.map_or(Some(0), |row| count_row_vectors(row.field))?
        }
        Op::WeightedSum { .. } => 2 * written_count,
        Op::Gather { indices, .. } | Op::Scatter { indices, .. } => {
            2 * indices.len() * vectors_per_element + written_count
        }
        Op::Matmul { shape: [m, k, n], .. } if row_lane_count.is_some() => {
            2 * m * k * n * vectors_per_element
        }
        Op::Matmul { shape: [m, k, 1], .. } => m * (2 * k.div_ceil(width) + 10),
        Op::Matmul { shape: [_, k, _], .. } => 2 * k * written_count,
        Op::Prox { .. } => super::simplex::estimate_projection_cost(model)?,
        Op::Check { source, .. } => 8 * count_vectors(*source, width, None),
        Op::Load { destination, read } => {
            count_row_vectors(read.field)?
                + if row_lane_count.is_some() { row_count * (2 + 2 * destination.size) } else { 0 }
        }
        Op::RowDot { pairs, read } => {
            row_count * (2 + (count_row_vectors(read.field)? + 2) * (1 + pairs.len()))
        }
        Op::Accumulate(accumulation)
            if accumulation.group_keys.is_empty() && !accumulation.target.is_max =>
        {
            match accumulation.outer_field {
                Some(read) => {
                    row_count
                        * (2 + accumulation.source.size
                            + count_row_vectors(read.field)? * (1 + accumulation.source.size))
                }
                None => accumulation.source.size * (vectors_per_element + 10),
            }
        }
        _ => return None,
    })
}
