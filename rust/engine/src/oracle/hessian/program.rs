//! Interprets a program of `_compiler/curvature.py` on a block of rows, and keeps each row's results.
//!
//! Its inputs are divided into segments. An instruction is run again only when the last segment that
//! it depends on has changed, so the work that all directions share is done once.

use std::ops::Range;

use storm_ir::program::{Instruction, Operation, Output};
use storm_numerics::buffer::Buffer;
use storm_numerics::elementwise::Function;
use storm_numerics::error::{Error, Result};
use storm_numerics::simd::MAX_LANES;
use storm_runtime::kernels::lanes::{BufferOperand, map_in_buffer};
use storm_runtime::model::Model;
use storm_solver::vector::{add_scaled, dot};

use super::block::{RowBlock, for_each_element};

const MAX_LANE_COUNT: usize = 256;
/// The values of a block should stay in the second-level cache.
const MAX_BLOCK_ELEMENT_COUNT: usize = 1 << 16;

pub struct ProgramSource {
    pub instructions: Vec<Instruction>,
    pub segment_sizes: Vec<usize>,
    /// Vectors, each made of outputs at their offsets.
    pub results: Vec<Vec<Output>>,
}

/// Where an instruction's values are stored: element by element, with `lane_count` lanes for each.
#[derive(Clone, Copy)]
struct Slot {
    offset: usize,
    size: usize,
    lane_count: usize,
    segment: usize,
}

pub struct HessianProgram {
    source: ProgramSource,
    slots: Vec<Slot>,
    /// Whether each instruction contributes to the selected result. All do until one is selected.
    is_live: Vec<bool>,
    segments: Vec<Range<usize>>,
    /// The segments, and then every instruction's values. It is allocated on first use.
    values: Buffer,
    value_count: usize,
    pub(super) lane_count: usize,
}

impl HessianProgram {
    /// With `reads_rows`, the last segment has a lane for each row.
    pub fn new(source: ProgramSource, model: &Model, reads_rows: bool) -> Result<Self> {
        let is_input =
            |instruction: &&Instruction| matches!(instruction.operation, Operation::Input { .. });
        let element_count: usize = source
            .instructions
            .iter()
            .filter(|instruction| !is_input(instruction))
            .map(|instruction| instruction.size)
            .sum();
        let lane_count = 1
            << (MAX_BLOCK_ELEMENT_COUNT / (element_count + 1))
                .clamp(MAX_LANES, MAX_LANE_COUNT)
                .ilog2();
        let count_lanes = |segment: usize| {
            if reads_rows && segment + 1 == source.segment_sizes.len() { lane_count } else { 1 }
        };
        let (mut segments, mut end) = (Vec::new(), 0);
        for (segment, size) in source.segment_sizes.iter().enumerate() {
            segments.push(end..end + size * count_lanes(segment));
            end = segments[segment].end.next_multiple_of(MAX_LANES);
        }
        let mut slots: Vec<Slot> = Vec::new();
        for (index, Instruction { operation, args, size }) in source.instructions.iter().enumerate()
        {
            let reject =
                |reason: &str| Error::Invalid(format!("Hessian instruction {index}: {reason}"));
            let mut slot = Slot { offset: end, size: *size, lane_count: 1, segment: 0 };
            for &arg in args {
                let is_valid = |arg: &&Slot| {
                    !matches!(operation, Operation::Map(_)) || arg.size == 1 || arg.size == *size
                };
                let arg =
                    slots.get(arg).filter(is_valid).ok_or_else(|| reject("invalid operand"))?;
                (slot.lane_count, slot.segment) =
                    (slot.lane_count.max(arg.lane_count), slot.segment.max(arg.segment));
            }
            if let Operation::Input { mut offset } = *operation {
                let is_within = |&segment_size: &usize| {
                    offset
                        .checked_sub(segment_size)
                        .inspect(|&remainder| offset = remainder)
                        .is_none()
                };
                slot.segment = source
                    .segment_sizes
                    .iter()
                    .position(is_within)
                    .ok_or_else(|| reject("invalid offset"))?;
                slot.lane_count = count_lanes(slot.segment);
                slot.offset = segments[slot.segment].start + offset * slot.lane_count;
            } else {
                if let Some(field) = operation.field() {
                    model.fields.get(field).ok_or_else(|| reject("invalid field"))?;
                    slot.lane_count = lane_count;
                }
                end += (size * slot.lane_count).next_multiple_of(MAX_LANES);
            }
            slots.push(slot);
        }
        Ok(Self {
            source,
            is_live: vec![true; slots.len()],
            slots,
            segments,
            values: Buffer::default(),
            value_count: end,
            lane_count,
        })
    }

    pub(super) fn get_segment_mut(&mut self, segment: usize) -> &mut [f64] {
        self.values.reserve(self.value_count);
        &mut self.values[self.segments[segment].clone()]
    }

    pub(super) fn get_segment_size(&self, segment: usize) -> usize {
        self.source.segment_sizes[segment]
    }

    pub(super) fn reads_segment(&self, segment: usize) -> bool {
        self.slots.iter().any(|slot| slot.segment == segment)
    }

    /// The number of elements that are computed, for one row, when one of `segments` changes.
    pub(super) fn count_elements(&self, segments: Range<usize>) -> usize {
        let count = |(instruction, slot): (&Instruction, &Slot)| match instruction.operation {
            _ if !segments.contains(&slot.segment) => 0,
            Operation::Input { .. } => 0,
            Operation::Matmul { m, k, n } => m * k * n,
            _ => slot.size,
        };
        self.source.instructions.iter().zip(&self.slots).map(count).sum()
    }

    /// Restricts evaluation to the instructions that `result` depends on.
    pub(super) fn select_result(&mut self, result: usize) {
        self.is_live.fill(false);
        self.source.results[result]
            .iter()
            .for_each(|output| self.is_live[output.instruction] = true);
        for (index, instruction) in self.source.instructions.iter().enumerate().rev() {
            if self.is_live[index] {
                instruction.args.iter().for_each(|&arg| self.is_live[arg] = true);
            }
        }
    }

    /// The offset of each per-row element that the selected result reads, directly or through
    /// `segment`, from the earlier segments.
    pub(super) fn list_row_inputs(&self, result: usize, segment: usize) -> Vec<usize> {
        let readers = (0..self.slots.len())
            .filter(|&index| self.is_live[index] && self.slots[index].segment == segment);
        let mut instructions: Vec<usize> = readers
            .flat_map(|index| self.source.instructions[index].args.iter().copied())
            .chain(self.source.results[result].iter().map(|output| output.instruction))
            .collect();
        instructions.sort_unstable();
        instructions.dedup();
        (instructions.into_iter().map(|index| self.slots[index]))
            .filter(|slot| slot.segment < segment && slot.lane_count > 1)
            .flat_map(|slot| {
                (0..slot.size).map(move |element| slot.offset + element * slot.lane_count)
            })
            .collect()
    }

    pub(super) fn get_lanes_mut(&mut self, offset: usize, lane_count: usize) -> &mut [f64] {
        &mut self.values[offset..][..lane_count]
    }

    /// The fields that are multiplied by coefficients.
    pub(super) fn iter_multiplied_fields(&self) -> impl Iterator<Item = usize> {
        self.source.instructions.iter().filter_map(|instruction| match instruction.operation {
            Operation::RowDot { field } => Some(field),
            _ => None,
        })
    }

    /// Writes a per-row result, times each row's weight.
    pub(super) fn read_weighted_result(&self, result: usize, weights: &[f64], output: &mut [f64]) {
        output.fill(0.0);
        for &Output { instruction, offset } in &self.source.results[result] {
            let slot = self.slots[instruction];
            let elements =
                self.values[slot.offset..][..slot.size * slot.lane_count].chunks(slot.lane_count);
            for (lanes, output) in
                elements.zip(output[offset * self.lane_count..].chunks_mut(self.lane_count))
            {
                match *lanes {
                    [value] => add_scaled(output, value, weights),
                    _ => output
                        .iter_mut()
                        .zip(lanes)
                        .zip(weights)
                        .for_each(|((output, value), weight)| *output += value * weight),
                }
            }
        }
    }

    /// Adds a result that depends on no row.
    pub(super) fn add_result(&self, result: usize, sums: &mut [f64]) {
        for output in &self.source.results[result] {
            let Slot { offset, size, .. } = self.slots[output.instruction];
            add_scaled(&mut sums[output.offset..], 1.0, &self.values[offset..][..size]);
        }
    }

    /// Recomputes the instructions that depend on one of `segments`, and on none after them.
    pub(super) fn evaluate_segments(&mut self, segments: Range<usize>, block: &RowBlock) {
        self.values.reserve(self.value_count);
        let instructions = self.source.instructions.iter().zip(&self.slots).zip(&self.is_live);
        for ((Instruction { operation, args, .. }, &slot), &is_live) in instructions {
            match *operation {
                _ if !is_live || !segments.contains(&slot.segment) => {}
                Operation::Input { .. } => {}
                Operation::Map(function) => {
                    let args = [args[0], args[args.len() - 1]].map(|arg| self.slots[arg]);
                    apply_elementwise(function, &mut self.values, slot, args, block);
                }
                _ => {
                    let (earlier, output) = self.values.split_at_mut(slot.offset);
                    let mut args = args.iter().map(|&arg| {
                        let Slot { offset, size, lane_count, .. } = self.slots[arg];
                        (&earlier[offset..][..size * lane_count], lane_count)
                    });
                    let output = &mut output[..slot.size * slot.lane_count];
                    if operation.field().is_some() {
                        read_field(operation, block, args.next().unwrap_or_default().0, output);
                    } else {
                        rearrange(block.model, operation, args, output, slot.lane_count);
                    }
                }
            }
        }
    }
}

fn apply_elementwise(
    function: Function,
    values: &mut Buffer,
    slot: Slot,
    args: [Slot; 2],
    block: &RowBlock,
) {
    let args = args.map(|arg| match slot.lane_count {
        // A vector that depends on no row is spread across the SIMD lanes.
        1 => BufferOperand { offset: arg.offset, element_stride: 0, has_lanes: arg.size > 1 },
        _ => BufferOperand {
            offset: arg.offset,
            element_stride: usize::from(arg.size > 1) * arg.lane_count,
            has_lanes: arg.lane_count > 1,
        },
    });
    let shape = if slot.lane_count == 1 { [1, slot.size] } else { [slot.size, block.rows.len()] };
    let destination =
        BufferOperand { offset: slot.offset, element_stride: slot.lane_count, has_lanes: true };
    map_in_buffer(block.model.simd, function, values, destination, args, shape);
}

fn read_field(operation: &Operation, block: &RowBlock, coefficients: &[f64], output: &mut [f64]) {
    match *operation {
        Operation::RowDot { field } => block.multiply(field, coefficients, output),
        Operation::Lookup { field } => block.look_up(field, coefficients, output),
        Operation::Load { field } | Operation::OneHot { field } => {
            output.fill(0.0);
            let data = &block.model.fields[field];
            for (lane, &row) in block.rows.iter().enumerate() {
                let mut write_element =
                    |element: usize, value: f64| output[element * block.lane_count + lane] += value;
                match operation {
                    Operation::Load { .. } => for_each_element(data, row, write_element),
                    _ => write_element(data.get_index(row), 1.0),
                }
            }
        }
        _ => {}
    }
}

/// An operation that is not elementwise and reads no row. Each argument comes with its lane count.
fn rearrange<'a>(
    model: &Model,
    operation: &Operation,
    mut args: impl Iterator<Item = (&'a [f64], usize)>,
    output: &mut [f64],
    lane_count: usize,
) {
    if let Operation::Concat = operation {
        let mut elements = output.chunks_mut(lane_count);
        for (source, source_lane_count) in args {
            for (source, element) in source.chunks(source_lane_count).zip(&mut elements) {
                if source_lane_count == 1 {
                    element.fill(source[0])
                } else {
                    element.copy_from_slice(source)
                }
            }
        }
        return;
    }
    let first @ (source, _) = args.next().unwrap_or_default();
    match *operation {
        Operation::Constant(ref values) => output.copy_from_slice(values),
        Operation::InverseGroupFractions { field } => {
            output
                .iter_mut()
                .zip(&model.fields[field].group_fractions)
                .for_each(|(output, fraction)| *output = fraction.recip());
        }
        Operation::Gather(ref indices) if lane_count == 1 => {
            output.iter_mut().zip(indices).for_each(|(output, &index)| *output = source[index]);
        }
        Operation::Gather(ref indices) => {
            for (output, index) in output.chunks_mut(lane_count).zip(indices) {
                output.copy_from_slice(&source[index * lane_count..][..lane_count]);
            }
        }
        Operation::Scatter { ref indices, is_max } => {
            output.fill(if is_max { f64::NEG_INFINITY } else { 0.0 });
            for (source, index) in source.chunks(lane_count).zip(indices) {
                for (output, &value) in output[index * lane_count..].iter_mut().zip(source) {
                    *output = if is_max { output.max(value) } else { *output + value };
                }
            }
        }
        Operation::Matmul { m, k, n } => multiply_matrices(
            output,
            [first, args.next().unwrap_or_default()],
            [m, k, n],
            lane_count,
        ),
        _ => {}
    }
}

fn multiply_matrices(
    output: &mut [f64],
    [(a, a_lane_count), (b, b_lane_count)]: [(&[f64], usize); 2],
    [m, k, n]: [usize; 3],
    lane_count: usize,
) {
    output.fill(0.0);
    for i in 0..m {
        let row = &mut output[i * n * lane_count..][..n * lane_count];
        if lane_count == 1 && n == 1 {
            row[0] = dot(&a[i * k..][..k], b);
            continue;
        }
        for (a, b) in a[i * k * a_lane_count..].chunks(a_lane_count).zip(b.chunks(n * b_lane_count))
        {
            if a_lane_count == 1 {
                add_scaled(row, a[0], b);
                continue;
            }
            for (sums, b) in row.chunks_mut(lane_count).zip(b.chunks(b_lane_count)) {
                match *b {
                    [b] => add_scaled(sums, b, a),
                    _ => sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b),
                }
            }
        }
    }
}
