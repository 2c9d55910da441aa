//! Validates the sizes and indices of a program, on which the unchecked reads of the kernels rely.

use crate::program::{FieldShape, Instruction, Level, Operation, Output, Program, RescaledMean};

#[cfg(test)]
mod tests;

/// The maximum size of a vector. The product of two sizes therefore cannot overflow.
const MAX_SIZE: usize = 1 << 28;

/// The error is a message, to which each caller prepends its context.
type Validation<T = ()> = Result<T, String>;

impl Program {
    /// Checks that all sizes and indices are consistent, and reports the first violation.
    pub fn validate(&self, dataset_count: usize) -> storm_numerics::error::Result<()> {
        check_at_most("state size", self.state_size, MAX_SIZE)?;
        for (index, field) in self.fields.iter().enumerate() {
            validate_field(field, dataset_count)
                .map_err(|message| format!("field {index}: {message}"))?;
        }
        for (index, instruction) in self.instructions.iter().enumerate() {
            self.validate_instruction(index, instruction, dataset_count)
                .map_err(|message| format!("instruction {index}: {message}"))?;
        }
        self.validate_gradient().map_err(|message| format!("gradient: {message}"))?;
        for (index, level) in self.levels.iter().enumerate() {
            self.validate_level(level, dataset_count)
                .map_err(|message| format!("level {index}: {message}"))?;
        }
        let last_level =
            self.levels.last().ok_or_else(|| "the program has no levels".to_owned())?;
        Ok(check_equal("last level: value count", last_level.values.len(), 1)?)
    }

    fn validate_instruction(
        &self,
        index: usize,
        instruction: &Instruction,
        dataset_count: usize,
    ) -> Validation {
        let size = instruction.size;
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(format!("size {size}, expected 1 to {MAX_SIZE}"));
        }
        check_indices("operand index", &instruction.args, index)?;
        let operand_sizes: Vec<usize> =
            instruction.args.iter().map(|&arg| self.instructions[arg].size).collect();
        let check_arity = |arity| check_equal("operand count", operand_sizes.len(), arity);
        match &instruction.operation {
            Operation::Constant(values) => {
                check_arity(0)?;
                check_equal("value count", values.len(), size)
            }
            Operation::Input { offset } => {
                check_arity(0)?;
                self.check_state_range(*offset, size)
            }
            Operation::InverseGroupFractions { field } | Operation::OneHot { field } => {
                check_arity(0)?;
                check_equal("size", size, self.get_field(*field)?.cardinality)
            }
            Operation::Load { field } => {
                check_arity(0)?;
                check_equal("size", size, self.get_field(*field)?.width)
            }
            Operation::RowDot { field } => {
                check_arity(1)?;
                check_equal("operand size", operand_sizes[0], self.get_field(*field)?.width * size)
            }
            Operation::Lookup { field } => {
                check_arity(1)?;
                let table_size = self.get_field(*field)?.cardinality * size;
                check_equal("operand size", operand_sizes[0], table_size)
            }
            Operation::Map(function) => {
                check_arity(function.arity())?;
                // Scalar operands are broadcast.
                (operand_sizes.iter().filter(|&&operand_size| operand_size != 1))
                    .try_for_each(|&operand_size| check_equal("operand size", operand_size, size))
            }
            Operation::Gather(indices) => {
                check_arity(1)?;
                check_equal("index count", indices.len(), size)?;
                check_indices("gather index", indices, operand_sizes[0])
            }
            Operation::Scatter { indices, .. } => {
                check_arity(1)?;
                check_equal("index count", indices.len(), operand_sizes[0])?;
                check_indices("scatter index", indices, size)
            }
            Operation::Concat => check_equal("size", size, operand_sizes.iter().sum()),
            &Operation::Matmul { m, k, n } => {
                check_arity(2)?;
                check_equal("left operand size", operand_sizes[0], multiply_sizes(m, k)?)?;
                check_equal("right operand size", operand_sizes[1], multiply_sizes(k, n)?)?;
                check_equal("size", size, multiply_sizes(m, n)?)
            }
            Operation::BatchReduction(reduction) => {
                check_arity(1)?;
                check_index("dataset index", reduction.dataset, dataset_count)?;
                let get_field = |field| self.get_dataset_field(field, reduction.dataset);
                let mut expected_size = operand_sizes[0];
                for &key in &reduction.group_keys {
                    expected_size = multiply_sizes(expected_size, get_field(key)?.cardinality)?;
                }
                if let Some(field) = reduction.outer_field {
                    expected_size = multiply_sizes(expected_size, get_field(field)?.width)?;
                }
                check_equal("size", size, expected_size)
            }
            Operation::Call { call, .. } => {
                check_index("callback index", call.callback_index, self.callbacks.len())?;
                let Some(dataset) = call.dataset else {
                    return check_equal("field count without a dataset", call.fields.len(), 0);
                };
                check_index("dataset index", dataset, dataset_count)?;
                (call.fields.iter())
                    .try_for_each(|&field| self.get_dataset_field(field, dataset).map(drop))
            }
        }
    }

    fn validate_gradient(&self) -> Validation {
        let outputs = self.gradient.iter().chain(&self.folded_gradient);
        // `dimension` indexes the instructions of the outputs, so those are validated first.
        outputs.clone().try_for_each(|&output| self.validate_output(output))?;
        let dimension = self.dimension();
        for &output in outputs {
            check_at_most("output end offset", self.get_state_range(output).end, dimension)?;
        }
        check_at_most("dimension", dimension, self.state_size)
    }

    fn validate_level(&self, level: &Level, dataset_count: usize) -> Validation {
        check_indices("dataset index", &level.datasets, dataset_count)?;
        for &output in level.values.iter().chain(&level.jacobians) {
            self.validate_output(output)?;
        }
        for offsets in self.iter_jacobian_entries(level) {
            check_indices("Jacobian state offset", &offsets, self.state_size)?;
        }
        check_equal("squared norm size", self.get_size(level.squared_norm_instruction)?, 1)?;
        for check in &level.checks {
            let size = self.get_size(check.instruction)?;
            for &(element, offset) in &check.dependencies {
                check_index("bounds check element index", element, size)?;
                check_index("bounds check state offset", offset, self.state_size)?;
            }
        }
        for &RescaledMean { mean_offset, batch_max } in &level.rescaled_means {
            self.validate_output(batch_max)?;
            self.validate_output(Output { offset: mean_offset, ..batch_max })?;
        }
        Ok(())
    }

    fn validate_output(&self, Output { instruction, offset }: Output) -> Validation {
        self.check_state_range(offset, self.get_size(instruction)?)
            .map_err(|message| format!("output of instruction {instruction}: {message}"))
    }

    fn check_state_range(&self, offset: usize, size: usize) -> Validation {
        let state_size = self.state_size;
        if offset.saturating_add(size) > state_size {
            return Err(format!(
                "offset {offset} plus size {size} exceeds state size {state_size}"
            ));
        }
        Ok(())
    }

    fn get_size(&self, instruction: usize) -> Validation<usize> {
        check_index("instruction index", instruction, self.instructions.len())?;
        Ok(self.instructions[instruction].size)
    }

    fn get_field(&self, field: usize) -> Validation<FieldShape> {
        check_index("field index", field, self.fields.len())?;
        Ok(self.fields[field])
    }

    fn get_dataset_field(&self, field: usize, dataset: usize) -> Validation<FieldShape> {
        let shape = self.get_field(field)?;
        check_equal("dataset", shape.dataset, dataset)
            .map_err(|message| format!("field {field}: {message}"))?;
        Ok(shape)
    }
}

fn validate_field(field: &FieldShape, dataset_count: usize) -> Validation {
    check_index("dataset index", field.dataset, dataset_count)?;
    check_at_most("width", field.width, MAX_SIZE)?;
    check_at_most("cardinality", field.cardinality, MAX_SIZE)
}

fn check_equal(name: &str, actual: usize, expected: usize) -> Validation {
    if actual == expected { Ok(()) } else { Err(format!("{name} {actual}, expected {expected}")) }
}

fn check_at_most(name: &str, actual: usize, limit: usize) -> Validation {
    if actual <= limit { Ok(()) } else { Err(format!("{name} {actual}, expected at most {limit}")) }
}

fn check_index(name: &str, index: usize, len: usize) -> Validation {
    if index < len { Ok(()) } else { Err(format!("{name} {index}, expected less than {len}")) }
}

fn check_indices(name: &str, indices: &[usize], len: usize) -> Validation {
    indices.iter().try_for_each(|&index| check_index(name, index, len))
}

fn multiply_sizes(a: usize, b: usize) -> Validation<usize> {
    a.checked_mul(b).ok_or_else(|| format!("size {a} * {b} overflows"))
}
