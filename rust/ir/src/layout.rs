//! The memory layout of a program and of the fields that it reads.

use storm_numerics::buffer::Buffer;
use storm_numerics::error::Result;
use storm_numerics::prox::Prox;
use storm_numerics::simd::MAX_LANES;

use crate::analysis::{InstructionInfo, analyze_program};
use crate::plan::{Address, Space};
use crate::program::{Operation, Program};

/// Data up to this size fits in the per-core caches, where prefetching is pure overhead.
const PRIVATE_CACHE_BYTES: usize = 1 << 20;

/// The storage format of one field, without its data.
#[derive(Clone, Copy, Debug)]
pub struct FieldLayout {
    /// Bytes per stored element: 4 for `f32`, 8 for `f64`, and 0 if no element is stored.
    pub element_size: usize,
    /// Elements between consecutive rows of a dense field.
    pub stride: usize,
    pub width: usize,
    pub is_dense: bool,
    /// The mean number of elements read per row.
    pub elements_per_row: usize,
}

impl FieldLayout {
    pub fn is_f32(&self) -> bool {
        self.element_size == size_of::<f32>()
    }
}

/// An analyzed program, with every size and offset that lowering and code generation need.
pub struct ModelLayout {
    pub program: Program,
    pub prox: Prox,
    pub instruction_info: Vec<InstructionInfo>,
    pub field_layouts: Vec<FieldLayout>,
    /// The number of rows of each dataset.
    pub row_counts: Vec<usize>,
    /// The state vector holds the program's state, the search direction, and then its squared norm.
    pub direction_offset: usize,
    pub squared_norm_offset: usize,
    pub constants: Buffer,
    stream_offsets: Vec<usize>,
    row_bytes: Vec<usize>,
}

impl ModelLayout {
    /// `program` must be validated. `group_fractions` has, for each field, the fraction of the rows
    /// in each of its groups.
    pub fn new(
        mut program: Program,
        prox: Prox,
        row_counts: Vec<usize>,
        field_layouts: Vec<FieldLayout>,
        group_fractions: &[&[f64]],
    ) -> Result<Self> {
        let mut row_bytes = vec![0; row_counts.len()];
        for (layout, shape) in field_layouts.iter().zip(&program.fields) {
            row_bytes[shape.dataset] += layout.elements_per_row * layout.element_size;
        }
        let (instruction_info, constants) = analyze_program(&mut program, group_fractions)?;
        let direction_offset = program.state_size.next_multiple_of(MAX_LANES);
        let squared_norm_offset = direction_offset + program.dimension();
        let mut stream_offsets = vec![0];
        for level in &program.levels {
            stream_offsets.push(stream_offsets[stream_offsets.len() - 1] + level.datasets.len());
        }
        Ok(Self {
            program,
            prox,
            instruction_info,
            field_layouts,
            row_counts,
            direction_offset,
            squared_norm_offset,
            constants,
            stream_offsets,
            row_bytes,
        })
    }

    #[inline]
    pub fn dimension(&self) -> usize {
        self.prox.len()
    }

    pub fn level_count(&self) -> usize {
        self.program.levels.len()
    }

    pub fn state_size(&self) -> usize {
        self.squared_norm_offset + 1
    }

    /// The state offset of the objective, which is the value of the last level.
    pub fn objective_offset(&self) -> usize {
        self.program.levels[self.level_count() - 1].values[0].offset
    }

    /// Yields `(dataset, stream)` for each dataset that `level` reads.
    pub fn iter_streams(&self, level: usize) -> impl Iterator<Item = (usize, usize)> {
        self.program.levels[level].datasets.iter().copied().zip(self.stream_offsets[level]..)
    }

    /// The dataset of each stream.
    pub fn iter_stream_datasets(&self) -> impl Iterator<Item = usize> {
        self.program.levels.iter().flat_map(|level| level.datasets.iter().copied())
    }

    pub fn get_row_bytes(&self, dataset: usize) -> usize {
        self.row_bytes[dataset]
    }

    pub fn is_cache_resident(&self) -> bool {
        self.data_bytes() <= PRIVATE_CACHE_BYTES
    }

    pub fn data_bytes(&self) -> usize {
        self.row_counts
            .iter()
            .zip(&self.row_bytes)
            .map(|(row_count, bytes)| row_count * bytes)
            .sum()
    }

    /// The value of a scalar constant.
    pub fn get_scalar_constant(&self, instruction: usize) -> Option<f64> {
        match &self.program.instructions[instruction].operation {
            Operation::Constant(values) if values.len() == 1 => Some(values[0]),
            _ => None,
        }
    }

    pub fn is_constant(&self, instruction: usize) -> bool {
        matches!(self.program.instructions[instruction].operation, Operation::Constant(_))
    }

    pub fn get_constant_address(&self, instruction: usize) -> Address {
        Space::Constants.get_address(self.instruction_info[instruction].constant_offset)
    }

    /// The address of negative infinity in the constant pool.
    pub fn negative_infinity_address(&self) -> Address {
        Space::Constants.get_address(0)
    }

    /// The address of 1 in the constant pool.
    pub fn one_address(&self) -> Address {
        Space::Constants.get_address(1)
    }
}
