//! Unrolls the short stages of a tile, keeping per-row values in registers.

use std::ops::Range;

use storm_ir::layout::ModelLayout;
use storm_ir::plan::{Accumulation, Address, Factor, Op, Operand, Space};
use storm_ir::program::{Instruction, Operation};
use storm_ir::tile::{RowLayout, TILE_WIDTH, WEIGHTS_WORD};
use storm_numerics::elementwise::{Function as Elementwise, select_max};
use storm_numerics::simd::MAX_LANES;

use super::interleaved::{INTERLEAVE_FACTOR, Interleaved};
use super::ops::accumulate_term;
use crate::vector_ir::{
    BaseRegister, IrBuilder, MemoryOperand, Opcode, POINTER_COUNT, TracedValue,
};

/// The number of rows unrolled per block: one per pointer register.
pub const TILE_BLOCK_SIZE: usize = POINTER_COUNT as usize;
/// Longer code would exceed the µop cache.
const MAX_INSTRUCTIONS: usize = 5000;
/// The number of vectors of runs that are processed at once in a multi-row block.
const VECTORS_PER_BLOCK: usize = 2;
const MAX_VECTORS: usize = TILE_WIDTH / 4;

/// The per-row values that compiled code exchanges with the interpreter through memory: those from
/// `first_value` on, stored `stride` apart from the start of `Space::RowValues`.
#[derive(Clone, Copy)]
pub struct SpillLayout {
    pub first_value: usize,
    pub stride: usize,
}

/// Estimates the number of elements that `op` processes per row; `None` if it cannot be lowered.
fn estimate_element_count(op: &Op, layout: Option<&RowLayout>) -> Option<usize> {
    let get_width = |field: usize| Some(layout?.locate_field(field)?.1);
    Some(match op {
        Op::Map { destination, .. }
        | Op::WeightedSum { destination, .. }
        | Op::Gather { destination, .. } => destination.size,
        Op::LinearCombination { size, terms, row: None, .. } => size * terms.len().max(1),
        Op::Scatter { destination, source, .. } => destination.size + source.size,
        Op::Matmul { shape, .. } => shape.iter().product(),
        Op::Load { read, .. } => get_width(read.field)?,
        Op::RowDot { pairs, read } => pairs.len() * get_width(read.field)?,
        Op::Accumulate(accumulation) if accumulation.group_keys.is_empty() => {
            accumulation.source.size
                * accumulation.outer_field.map_or(Some(1), |read| get_width(read.field))?
        }
        _ => return None,
    })
}

/// Whether one element of a tile is two vectors. With more, unrolled code exceeds the µop cache.
fn has_widest_vectors(vector_width: Option<usize>) -> bool {
    vector_width == Some(MAX_LANES)
}

/// Whether an op outside a pass is faster unrolled than interpreted.
pub fn is_unrollable_op(vector_width: Option<usize>, op: &Op) -> bool {
    let max_element_count = if has_widest_vectors(vector_width) { 96 } else { 32 };
    estimate_element_count(op, None).is_some_and(|element_count| element_count <= max_element_count)
}

/// Whether the matrix products of a block of `row_count` rows are faster unrolled than as loops.
pub fn should_unroll_products(
    vector_width: Option<usize>,
    layout: &RowLayout,
    row_count: usize,
) -> bool {
    has_widest_vectors(vector_width) || layout.element_count * row_count <= 12 * TILE_BLOCK_SIZE
}

/// Lowers a loop over a row table, in blocks of `row_count` rows.
pub(crate) fn lower_loop(
    builder: &IrBuilder,
    model: &ModelLayout,
    (ops, layout): (&[Op], &RowLayout),
    row_count: usize,
    spill_layout: Option<SpillLayout>,
) -> Option<()> {
    let element_count: usize =
        ops.iter().map(|op| estimate_element_count(op, Some(layout))).sum::<Option<_>>()?;
    (element_count * row_count * VECTORS_PER_BLOCK <= MAX_INSTRUCTIONS).then_some(())?;
    builder.emit_effect(Opcode::LoopBegin(None), &[]);
    lower_ops(builder, model, (ops, Some(layout)), row_count, spill_layout)?;
    builder.emit_effect(
        Opcode::LoopEnd { increment: row_count * layout.word_count * size_of::<usize>() },
        &[],
    );
    Some(())
}

pub(crate) fn lower_ops(
    builder: &IrBuilder,
    model: &ModelLayout,
    (ops, layout): (&[Op], Option<&RowLayout>),
    row_count: usize,
    spill_layout: Option<SpillLayout>,
) -> Option<()> {
    let vector_count = if row_count == 1 { TILE_WIDTH / builder.width } else { VECTORS_PER_BLOCK };
    let is_group_fractions = |instruction: &Instruction| {
        matches!(instruction.operation, Operation::InverseGroupFractions { .. })
    };
    let constants = (!model.program.instructions.iter().any(is_group_fractions))
        .then_some(&model.constants[..]);
    for first_lane in (0..TILE_WIDTH).step_by(vector_count * builder.width) {
        let (values, pointers) = Default::default();
        let mut lowerer = TileLowerer {
            builder,
            layout,
            constants,
            spill_layout,
            row_count,
            active_rows: 0..0,
            first_lane,
            vector_count,
            values,
            pointers,
        };
        let is_per_row = |op: &Op| !matches!(op, Op::RowDot { .. } | Op::Accumulate(_));
        for group in ops.chunk_by(|a, b| is_per_row(a) && is_per_row(b)) {
            // Lower the op group for a few rows at a time, so that divisions overlap with later
            // rows.
            let group_row_count = if is_per_row(&group[0]) {
                INTERLEAVE_FACTOR / VECTORS_PER_BLOCK
            } else {
                row_count
            };
            for (first_row, op) in
                iter_product((0..row_count).step_by(group_row_count), group.iter())
            {
                lowerer.active_rows = first_row..row_count.min(first_row + group_row_count);
                lowerer.lower_op(op)?;
                (lowerer.get_instruction_count() <= MAX_INSTRUCTIONS).then_some(())?;
            }
        }
    }
    Some(())
}

/// A row index in the block, and the index of a vector of runs.
type Cell = (usize, usize);

/// Returns the index of a cell's `value` in a flat array.
fn get_slot(value: usize, (row, vector): Cell) -> usize {
    (value * TILE_BLOCK_SIZE + row) * MAX_VECTORS + vector
}

struct TileLowerer<'c> {
    builder: &'c IrBuilder,
    layout: Option<&'c RowLayout>,
    /// The constant pool, or `None` if constants can differ between runs.
    constants: Option<&'c [f64]>,
    spill_layout: Option<SpillLayout>,
    row_count: usize,
    /// The rows for which per-row ops are currently lowered.
    active_rows: Range<usize>,
    first_lane: usize,
    vector_count: usize,
    /// The per-row values, which are stored to memory only when spilled.
    values: Vec<Option<TracedValue<'c>>>,
    /// The descriptor word that each row's pointer register currently holds.
    pointers: [Option<usize>; TILE_BLOCK_SIZE],
}

impl<'c> TileLowerer<'c> {
    fn get_instruction_count(&self) -> usize {
        self.builder.function.borrow().instructions.len()
    }

    fn iter_cells(&self) -> impl Iterator<Item = Cell> + Clone + use<> {
        iter_product(self.active_rows.clone(), 0..self.vector_count)
    }

    fn get_lane(&self, vector: usize) -> usize {
        self.first_lane + vector * self.builder.width
    }

    /// Returns `None` for a per-row value that is stored in a register.
    fn get_memory_operand(&self, address: Address, (row, vector): Cell) -> Option<MemoryOperand> {
        let (space, position) = match address.space {
            Space::RowValues => {
                let SpillLayout { first_value, stride } = self.spill_layout?;
                (address.space, address.offset.checked_sub(first_value)? * stride + row)
            }
            // Tiles have no partial sums, so that base register addresses the constants.
            Space::Constants => (Space::PartialSums, address.offset),
            _ => (address.space, address.offset),
        };
        Some(MemoryOperand::new(
            BaseRegister::Space(space),
            position * TILE_WIDTH + self.get_lane(vector),
        ))
    }

    fn read_value(&self, address: Address, cell: Cell) -> TracedValue<'c> {
        match (address.space, self.constants, self.get_memory_operand(address, cell)) {
            (Space::Constants, Some(constants), _) => {
                self.builder.emit_splat(constants[address.offset].to_bits())
            }
            (.., Some(operand)) => self.builder.emit_load(operand, self.builder.width),
            _ => self.values[get_slot(address.offset, cell)]
                .expect("a row value is written before it is read"),
        }
    }

    fn read_element(&self, operand: Operand, element: usize, cell: Cell) -> TracedValue<'c> {
        self.read_value(operand.address + if operand.size == 1 { 0 } else { element }, cell)
    }

    fn write_value(&mut self, address: Address, cell: Cell, value: TracedValue<'c>) {
        if let Some(destination) = self.get_memory_operand(address, cell) {
            self.builder.emit_effect(
                Opcode::Store { destination, lane_count: self.builder.width },
                &[value.id],
            );
        } else {
            let slot = get_slot(address.offset, cell);
            self.values.resize(self.values.len().max(slot + 1), None);
            self.values[slot] = Some(value);
        }
    }

    /// Writes each element of `destination` in every cell.
    fn write_elements(
        &mut self,
        destination: Operand,
        compute_value: impl Fn(&Self, usize, Cell) -> TracedValue<'c>,
    ) {
        for (element, cell) in iter_product(0..destination.size, self.iter_cells()) {
            self.write_value(
                destination.address + element,
                cell,
                compute_value(self, element, cell),
            );
        }
    }

    /// Writes `function(args)` to `destination`, interleaving several cells.
    fn lower_map(&mut self, destination: Operand, function: Elementwise, args: [Operand; 2]) {
        let elements: Vec<_> = iter_product(0..destination.size, self.iter_cells()).collect();
        for chunk in elements.chunks(INTERLEAVE_FACTOR) {
            let interleave = |arg: Operand| {
                Interleaved::new(
                    self.builder,
                    chunk.iter().map(|&(element, cell)| self.read_element(arg, element, cell)),
                )
            };
            let first = interleave(args[0]);
            let second = if function.arity() == 2 { interleave(args[1]) } else { first };
            let values = function.visit([first, second]).into_values();
            for (&(element, cell), value) in chunk.iter().zip(values) {
                self.write_value(destination.address + element, cell, value);
            }
        }
    }

    /// Loads descriptor `word` of `row` into the row's pointer register, and returns its operand.
    fn emit_row_pointer(&mut self, row: usize, word: usize) -> Option<MemoryOperand> {
        if self.pointers[row].replace(word) != Some(word) {
            let (base_address, position) = (
                self.builder.intern_constant([0; MAX_LANES]),
                row * self.layout?.word_count + word,
            );
            let set_pointer = Opcode::SetPointer {
                pointer: row as u8,
                base_address,
                stride: 1,
                position: Some(position),
            };
            self.builder.emit_effect(set_pointer, &[]);
        }
        Some(MemoryOperand::new(BaseRegister::Pointer(row as u8), 0))
    }

    /// Returns the operand of the dense `field` for each active row, and the field's width.
    fn emit_field_pointers(&mut self, field: usize) -> Option<(Vec<MemoryOperand>, usize)> {
        let (word, width) = self.layout?.locate_field(field)?;
        Some((
            self.active_rows
                .clone()
                .map(|row| self.emit_row_pointer(row, word))
                .collect::<Option<_>>()?,
            width,
        ))
    }

    /// Emits the factor for each vector of runs; `None` represents 1.
    fn emit_multipliers(
        &self,
        Factor { constant, multiplier }: Factor,
    ) -> Vec<Option<TracedValue<'c>>> {
        let emit_multiplier = |vector| {
            let constant = (constant != 1.0).then(|| self.builder.emit_splat(constant.to_bits()));
            multiplier
                .map(|multiplier| self.read_value(multiplier, (0, vector)))
                .into_iter()
                .chain(constant)
                .reduce(|a, b| a * b)
        };
        (0..self.vector_count).map(emit_multiplier).collect()
    }

    fn emit_sum(
        &self,
        terms: impl Iterator<Item = (Option<TracedValue<'c>>, TracedValue<'c>)>,
    ) -> TracedValue<'c> {
        let sum = terms.fold(None, |sum, (multiplier, term)| Some(add_term(sum, multiplier, term)));
        sum.unwrap_or_else(|| self.builder.emit_splat(0))
    }

    fn lower_op(&mut self, op: &Op) -> Option<()> {
        match op {
            Op::Map { function, destination, args } => {
                self.lower_map(*destination, *function, *args)
            }
            Op::LinearCombination { destination, size, terms, .. } => {
                let multipliers: Vec<_> =
                    terms.iter().map(|term| self.emit_multipliers(term.0)).collect();
                self.write_elements(
                    Operand { address: *destination, size: *size },
                    |lowerer, element, cell| {
                        let terms = terms.iter().zip(&multipliers);
                        lowerer.emit_sum(terms.map(|(term, multipliers)| {
                            (multipliers[cell.1], lowerer.read_value(term.1 + element, cell))
                        }))
                    },
                );
            }
            Op::WeightedSum { destination, terms } => {
                let multipliers: Vec<_> =
                    terms.iter().map(|term| self.emit_multipliers(term.0)).collect();
                let rows =
                    self.active_rows.clone().map(|row| self.emit_row_pointer(row, WEIGHTS_WORD));
                let rows: Vec<MemoryOperand> = rows.collect::<Option<_>>()?;
                self.write_elements(*destination, |lowerer, element, cell| {
                    let terms = terms.iter().zip(&multipliers);
                    let sum = lowerer.emit_sum(terms.map(|(t, multipliers)| {
                        (multipliers[cell.1], lowerer.read_element(t.1, element, cell))
                    }));
                    let weights = rows[cell.0 - lowerer.active_rows.start]
                        .add_elements(lowerer.get_lane(cell.1));
                    let load = |operand: MemoryOperand| {
                        lowerer.builder.emit_load(operand, lowerer.builder.width)
                    };
                    (sum * load(weights)).apply_mask(load(weights.add_elements(TILE_WIDTH)))
                });
            }
            Op::Gather { destination, source, indices } => {
                self.write_elements(*destination, |lowerer, element, cell| {
                    lowerer.read_element(*source, indices[element], cell)
                });
            }
            Op::Scatter { destination, source, indices, is_max } => {
                self.write_elements(*destination, |lowerer, target_index, cell| {
                    let inputs =
                        (0..indices.len()).filter(|&element| indices[element] == target_index);
                    let inputs = inputs.map(|element| lowerer.read_element(*source, element, cell));
                    if *is_max {
                        let negative_infinity =
                            lowerer.builder.emit_splat(f64::NEG_INFINITY.to_bits());
                        inputs
                            .fold(negative_infinity, |maximum, value| select_max([maximum, value]))
                    } else {
                        lowerer.emit_sum(inputs.map(|value| (None, value)))
                    }
                })
            }
            &Op::Matmul { destination, args: [a, b], shape: [_, k, n] } => {
                self.write_elements(destination, |lowerer, element, cell| {
                    // Two accumulators halve the length of the multiply-add dependency chain.
                    let mut sums = [None; 2];
                    for inner in 0..k {
                        let left = lowerer.read_element(a, element / n * k + inner, cell);
                        let right = lowerer.read_element(b, inner * n + element % n, cell);
                        sums[inner % 2] = Some(add_term(sums[inner % 2], Some(left), right));
                    }
                    lowerer.emit_sum(sums.into_iter().flatten().map(|sum| (None, sum)))
                })
            }
            Op::Load { destination, read } => {
                let (rows, width) = self.emit_field_pointers(read.field)?;
                for (element, (row, operand)) in
                    iter_product(0..width, self.active_rows.clone().zip(&rows))
                {
                    let value = self.builder.emit_load(operand.add_elements(element), 1);
                    (0..self.vector_count).for_each(|v| {
                        self.write_value(destination.address + element, (row, v), value)
                    });
                }
            }
            Op::RowDot { pairs, read } => self.lower_row_dot(pairs, read.field)?,
            Op::Accumulate(accumulation) => self.lower_accumulation(accumulation)?,
            _ => return None,
        }
        Some(())
    }

    fn lower_row_dot(&mut self, pairs: &[(Address, Address)], field: usize) -> Option<()> {
        let (rows, width) = self.emit_field_pointers(field)?;
        // Accumulators use half of the registers. Unused ones split the sums to hide latency.
        let accumulator_count = 2 * self.builder.width / (self.vector_count * self.row_count);
        for chunk in pairs.chunks(accumulator_count) {
            let chain_count = (accumulator_count / chunk.len()).min(2);
            let mut sums = vec![None; get_slot(chunk.len() * chain_count, (0, 0))];
            for element in 0..width {
                let combinations = iter_product(chunk.iter().enumerate(), 0..self.vector_count);
                let weights: Vec<_> = combinations
                    .map(|((i, pair), v)| (i, v, self.read_value(pair.0 + element, (0, v))))
                    .collect();
                for (row, operand) in rows.iter().enumerate() {
                    let field_value = self.builder.emit_load(operand.add_elements(element), 1);
                    for &(i, vector, weight) in &weights {
                        let sum = &mut sums
                            [get_slot(i * chain_count + element % chain_count, (row, vector))];
                        accumulate_term(sum, Some(field_value), weight);
                    }
                }
            }
            for (cell, (i, pair)) in iter_product(self.iter_cells(), chunk.iter().enumerate()) {
                let parts = (0..chain_count)
                    .filter_map(|chain| sums[get_slot(i * chain_count + chain, cell)]);
                self.write_value(pair.1, cell, self.emit_sum(parts.map(|part| (None, part))));
            }
        }
        Some(())
    }

    fn lower_accumulation(
        &mut self,
        Accumulation { source, outer_field, offsets, target, .. }: &Accumulation,
    ) -> Option<()> {
        let (rows, width) = outer_field
            .map_or(Some((Vec::new(), 1)), |read| self.emit_field_pointers(read.field))?;
        for ((element, &offset), column) in iter_product(offsets.iter().enumerate(), 0..width) {
            let destination = target.destination + offset + column;
            let mut sums: Vec<_> =
                (0..self.vector_count).map(|v| self.read_value(destination, (0, v))).collect();
            for row in 0..self.row_count {
                let field_value = rows
                    .get(row)
                    .map(|operand| self.builder.emit_load(operand.add_elements(column), 1));
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = add_term(
                        Some(*sum),
                        field_value,
                        self.read_element(*source, element, (row, vector)),
                    );
                }
            }
            sums.into_iter()
                .enumerate()
                .for_each(|(vector, sum)| self.write_value(destination, (0, vector), sum));
        }
        Some(())
    }
}

/// Returns `sum + multiplier * term`, where `None` represents a sum of 0 or a multiplier of 1.
fn add_term<'c>(
    mut sum: Option<TracedValue<'c>>,
    multiplier: Option<TracedValue<'c>>,
    term: TracedValue<'c>,
) -> TracedValue<'c> {
    accumulate_term(&mut sum, multiplier, term);
    sum.unwrap_or(term)
}

/// Yields the Cartesian product of `outer` and `inner`.
fn iter_product<A: Copy, B, I: Iterator<Item = A> + Clone, J: Iterator<Item = B> + Clone>(
    outer: I,
    inner: J,
) -> impl Iterator<Item = (A, B)> + Clone {
    outer.flat_map(move |a| inner.clone().map(move |b| (a, b)))
}
