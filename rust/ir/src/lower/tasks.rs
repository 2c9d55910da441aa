//! The tasks that compose an optimization step, and their lowering to plans.

use storm_numerics::elementwise::Function;
use storm_numerics::error::Result;

use super::PlanBuilder;
use crate::layout::ModelLayout;
use crate::plan::{Factor, Op, Operand, Plan, Setting, Space, UpdateRule};

/// The outputs to estimate at one level, and their update rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EstimateSpec {
    pub level: usize,
    pub value_rule: Option<UpdateRule>,
    pub jacobian_rule: Option<UpdateRule>,
    /// Whether a radius is in use. Without one, a constant Jacobian needs no estimate.
    pub has_radius: bool,
    /// Whether every batch is one row.
    pub is_single_row: bool,
    /// Whether the minibatch Jacobian is also written to the scratch state.
    pub with_batch_jacobian: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// `x' = prox(x - step_size * direction)`. If `is_averaged`, the result is `beta x' + (1 -
    /// beta) x`.
    ProximalStep {
        is_averaged: bool,
    },
    Estimate(EstimateSpec),
    /// Fails if one of the level's bounds checks is violated.
    Check {
        level: usize,
    },
    /// Scales the level's Jacobian down to the radius.
    ClipJacobian {
        level: usize,
    },
    /// Writes the maximum exponent of each rescaled mean to the scratch state, at its shift's
    /// offset.
    BatchMax {
        level: usize,
    },
    /// Estimates the direction from the product of the Jacobians, and takes its squared norm.
    Direction {
        rule: UpdateRule,
        has_radius: bool,
    },
}

impl Task {
    pub fn build_plan(self, model: &ModelLayout) -> Result<Plan> {
        let levels = &model.program.levels;
        let mut builder = match self {
            Self::Estimate(spec) => PlanBuilder::new(model, Some(spec.level), spec.is_single_row),
            Self::BatchMax { level } => PlanBuilder::new(model, Some(level), false),
            _ => PlanBuilder::new(model, None, false),
        };
        match self {
            Self::ProximalStep { is_averaged } => {
                lower_proximal_step(&mut builder, model, is_averaged)
            }
            Self::Estimate(spec) => lower_estimate(&mut builder, model, spec)?,
            Self::Check { level } => {
                let checks = &levels[level].checks;
                let instructions: Vec<usize> =
                    checks.iter().map(|check| check.instruction).collect();
                for (source, check) in
                    builder.lower_assignments(&instructions)?.into_iter().zip(checks)
                {
                    builder.push_op(Op::Check { source, lower: check.lower, upper: check.upper });
                }
            }
            Self::ClipJacobian { level } => lower_jacobian_clip(&mut builder, model, level)?,
            Self::BatchMax { level } => {
                for batch_max in
                    levels[level].rescaled_means.iter().map(|rescaled| rescaled.batch_max)
                {
                    builder.add_assignment(
                        batch_max.instruction,
                        Space::Current,
                        Space::Scratch.get_address(batch_max.offset),
                    );
                }
                builder.lower_assignments(&[])?;
            }
            Self::Direction { rule, has_radius } => {
                lower_direction(&mut builder, model, rule, has_radius)?
            }
        }
        Ok(builder.finish())
    }
}

fn lower_proximal_step(builder: &mut PlanBuilder, model: &ModelLayout, is_averaged: bool) {
    let (x, previous, size) =
        (Space::Current.get_address(0), Space::Previous.get_address(0), model.dimension());
    let descent =
        (Factor::from_setting(-1.0, Setting::StepSize), previous + model.direction_offset);
    builder.push_op(Op::LinearCombination {
        destination: x,
        size,
        terms: vec![(Factor::ONE, previous), descent],
        row: None,
    });
    if !model.prox.is_identity() {
        builder.push_op(Op::Prox { x });
    }
    if is_averaged {
        let terms = vec![
            (Factor::from_setting(1.0, Setting::Beta), x),
            (Factor::from_setting(1.0, Setting::OneMinusBeta), previous),
        ];
        builder.push_op(Op::LinearCombination { destination: x, size, terms, row: None });
    }
    for rescaled in model.program.levels.iter().flat_map(|level| &level.rescaled_means) {
        let shift = model.program.get_state_range(rescaled.batch_max);
        let terms = vec![(Factor::ONE, previous + shift.start)];
        builder.push_op(Op::LinearCombination {
            destination: x + shift.start,
            size: shift.len(),
            terms,
            row: None,
        });
    }
}

fn lower_estimate(
    builder: &mut PlanBuilder,
    model: &ModelLayout,
    spec: EstimateSpec,
) -> Result<()> {
    let level = &model.program.levels[spec.level];
    for output in &level.values {
        if let Some(rule) = spec.value_rule {
            builder.add_estimate(output.instruction, output.offset, rule);
        }
    }
    for output in &level.jacobians {
        let is_required = spec.has_radius || !model.is_constant(output.instruction);
        if let Some(rule) = spec.jacobian_rule.filter(|_| is_required) {
            builder.add_estimate(output.instruction, output.offset, rule);
        }
        if spec.with_batch_jacobian {
            builder.add_assignment(
                output.instruction,
                Space::Current,
                Space::Scratch.get_address(output.offset),
            );
        }
    }
    builder.lower_assignments(&[]).map(drop)
}

fn lower_jacobian_clip(builder: &mut PlanBuilder, model: &ModelLayout, level: usize) -> Result<()> {
    let level = &model.program.levels[level];
    let create_scalar = |address| Operand { address, size: 1 };
    let (one, clip_flag) = (create_scalar(model.one_address()), Setting::ClipFlag.address());
    let squared_norm = builder.lower_assignments(&[level.squared_norm_instruction])?[0];
    let norm = builder.push_map(Function::Sqrt, [squared_norm; 2]);
    let ratio = builder.push_map(Function::Div, [create_scalar(Setting::Radius.address()), norm]);
    let factor = builder.push_map(Function::Min, [one, ratio]);
    for &output in &level.jacobians {
        let (destination, size) = (
            Space::Current.get_address(output.offset),
            model.program.get_state_range(output).len(),
        );
        let terms = vec![(Factor { constant: 1.0, multiplier: Some(factor.address) }, destination)];
        builder.push_op(Op::LinearCombination { destination, size, terms, row: None });
    }
    let clipped_fraction = builder.push_map(Function::Sub, [one, factor]);
    let terms = vec![(Factor::ONE, clip_flag), (Factor::ONE, clipped_fraction.address)];
    builder.push_op(Op::LinearCombination { destination: clip_flag, size: 1, terms, row: None });
    Ok(())
}

fn lower_direction(
    builder: &mut PlanBuilder,
    model: &ModelLayout,
    rule: UpdateRule,
    has_radius: bool,
) -> Result<()> {
    let program = &model.program;
    for output in if has_radius { &program.gradient } else { &program.folded_gradient } {
        builder.add_estimate(output.instruction, model.direction_offset + output.offset, rule);
    }
    builder.lower_assignments(&[])?;
    let size = model.dimension();
    let direction = Operand { address: Space::Current.get_address(model.direction_offset), size };
    let destination =
        Operand { address: Space::Current.get_address(model.squared_norm_offset), size: 1 };
    builder.push_op(Op::Matmul { destination, args: [direction; 2], shape: [1, size, 1] });
    Ok(())
}

impl EstimateSpec {
    /// Estimates only the values of `level`, from the minibatch.
    pub fn new_values_only(level: usize) -> Self {
        let value_rule = Some(UpdateRule::Minibatch);
        Self {
            level,
            value_rule,
            jacobian_rule: None,
            has_radius: false,
            is_single_row: false,
            with_batch_jacobian: false,
        }
    }

    /// Estimates the same outputs from a minibatch of any size, ignoring previous estimates.
    pub fn reinitialize(self) -> Self {
        let to_minibatch = |rule: Option<UpdateRule>| rule.map(|_| UpdateRule::Minibatch);
        Self {
            value_rule: to_minibatch(self.value_rule),
            jacobian_rule: to_minibatch(self.jacobian_rule),
            is_single_row: false,
            ..self
        }
    }
}
