//! Dependence analysis of a program, and the layout of its constants.

use storm_numerics::buffer::Buffer;
use storm_numerics::elementwise::Function;
use storm_numerics::error::Result;
use storm_numerics::simd::MAX_LANES;

use crate::program::{Operation, Program};

/// The properties of an instruction that are inferred from its operands.
#[derive(Clone, Copy, Default)]
pub struct InstructionInfo {
    /// The dataset over whose rows the value varies, if any.
    pub dataset: Option<usize>,
    /// Whether it depends on the state.
    pub depends_on_state: bool,
    /// Whether it depends on a batch mean.
    pub depends_on_reduction: bool,
    pub use_count: usize,
    pub(crate) constant_offset: usize,
}

/// Returns the properties of each instruction, and the constant pool.
pub(crate) fn analyze_program(
    program: &mut Program,
    group_fractions: &[&[f64]],
) -> Result<(Vec<InstructionInfo>, Buffer)> {
    let mut infos: Vec<InstructionInfo> = Vec::with_capacity(program.instructions.len());
    let mut constants = vec![f64::NEG_INFINITY, 1.0];
    for index in 0..program.instructions.len() {
        let (preceding, [instruction, ..]) = program.instructions.split_at_mut(index) else {
            break;
        };
        if let (Operation::Map(Function::Broadcast), &[arg]) =
            (&instruction.operation, &instruction.args[..])
            && let Operation::Constant(values) = &preceding[arg].operation
        {
            instruction.operation = Operation::Constant(vec![values[0]; instruction.size]);
            instruction.args.clear();
        }
        let dataset = instruction.operation.field().map(|field| program.fields[field].dataset);
        let mut info = InstructionInfo { dataset, ..InstructionInfo::default() };
        for &arg in &instruction.args {
            let arg = &mut infos[arg];
            arg.use_count += 1;
            info.dataset = info.dataset.or(arg.dataset);
            if let (Some(actual), Some(expected)) = (arg.dataset, info.dataset)
                && actual != expected
            {
                return Err(format!(
                    "instruction {index}: operand dataset {actual}, expected {expected}"
                )
                .into());
            }
            info.depends_on_state |= arg.depends_on_state;
            info.depends_on_reduction |= arg.depends_on_reduction;
        }
        let reads_rows =
            info.dataset.is_some() || matches!(instruction.operation, Operation::BatchReduction(_));
        if reads_rows && info.depends_on_reduction {
            return Err(format!(
                "instruction {index}: a per-row value depends on a reduction of the same batch"
            )
            .into());
        }
        let mut append_constant = |values: &mut dyn Iterator<Item = f64>| {
            constants
                .resize(constants.len().next_multiple_of(instruction.size.min(MAX_LANES)), 0.0);
            info.constant_offset = constants.len();
            constants.extend(values);
        };
        match &instruction.operation {
            Operation::Input { .. } => info.depends_on_state = true,
            Operation::Constant(values) => append_constant(&mut values.iter().copied()),
            Operation::InverseGroupFractions { field } => {
                let fractions = group_fractions[*field];
                if fractions.len() != instruction.size {
                    return Err(format!(
                        "instruction {index}: group fraction count {}, expected {}",
                        fractions.len(),
                        instruction.size
                    )
                    .into());
                }
                append_constant(&mut fractions.iter().map(|fraction| 1.0 / fraction));
            }
            Operation::BatchReduction(reduction) => {
                if let Some(actual) = info.dataset
                    && actual != reduction.dataset
                {
                    return Err(format!(
                        "instruction {index}: operand dataset {actual}, expected {}",
                        reduction.dataset
                    )
                    .into());
                }
                (info.dataset, info.depends_on_reduction) = (None, true);
            }
            _ => {}
        }
        infos.push(info);
    }
    let mut buffer = Buffer::zeros(constants.len());
    buffer.copy_from_slice(&constants);
    Ok((infos, buffer))
}
