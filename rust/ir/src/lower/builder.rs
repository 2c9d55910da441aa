//! Builds a plan from the instructions that some outputs need.

use std::collections::{BTreeSet, HashMap};

use storm_numerics::elementwise::Function;
use storm_numerics::error::{Error, Result};
use storm_numerics::simd::MAX_LANES;

use super::terms::{ScatterLayout, Term, expand_terms, is_contiguous_range};
use crate::layout::ModelLayout;
use crate::plan::{
    Accumulation, Address, CallbackOp, Factor, FieldRead, Op, Operand, OutputRequest, Pass, Plan,
    ReductionTarget, RowTerm, SETTING_SLOT_COUNT, Setting, Space, UpdateRule,
};
use crate::program;
use crate::program::{BatchReduction, Operation};

/// An instruction index, and the state space from which its inputs are read.
type ValueKey = (usize, Space);

/// `destination = carry + Σ factor * instruction(point)`.
struct Assignment {
    instruction: usize,
    points: Vec<(Factor, Space)>,
    carry: Option<(Factor, Address)>,
    destination: Address,
}

/// Collects assignments, then lowers them to a prologue, passes over the rows, and an epilogue.
pub struct PlanBuilder<'a> {
    model: &'a ModelLayout,
    /// The `(dataset, stream)` pairs that the plan may read.
    streams: Vec<(usize, usize)>,
    /// Whether every batch will be exactly one row.
    is_single_row: bool,
    assignments: Vec<Assignment>,
    values: HashMap<ValueKey, Operand>,
    /// Reductions that are stored in temporaries. Sums read those instead of the rows.
    materialized_reductions: BTreeSet<usize>,
    prologue: Vec<Op>,
    passes: Vec<Pass>,
    epilogue: Vec<Op>,
    temporaries_size: usize,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(model: &'a ModelLayout, level: Option<usize>, is_single_row: bool) -> Self {
        let streams = level.map(|level| model.iter_streams(level).collect()).unwrap_or_default();
        let (prologue, passes, epilogue) = (Vec::new(), Vec::new(), Vec::new());
        let (assignments, values) = (Vec::new(), HashMap::new());
        Self {
            model,
            streams,
            is_single_row,
            assignments,
            values,
            materialized_reductions: BTreeSet::new(),
            prologue,
            passes,
            epilogue,
            temporaries_size: SETTING_SLOT_COUNT,
        }
    }

    /// Updates the estimate at `offset` of the state by `rule`.
    pub fn add_estimate(&mut self, instruction: usize, offset: usize, rule: UpdateRule) {
        let current = (Factor::ONE, Space::Current);
        let carry = Some((
            Factor::from_setting(1.0, Setting::OneMinusBeta),
            Space::Previous.get_address(offset),
        ));
        let (points, carry) = match rule {
            UpdateRule::Minibatch => (vec![current], None),
            UpdateRule::MovingAverage => {
                (vec![(Factor::from_setting(1.0, Setting::Beta), Space::Current)], carry)
            }
            UpdateRule::RecursiveMomentum => (
                vec![current, (Factor::from_setting(-1.0, Setting::OneMinusBeta), Space::Previous)],
                carry,
            ),
            UpdateRule::TwoPoint => {
                self.add_assignment(
                    instruction,
                    Space::Previous,
                    Space::Previous.get_address(offset),
                );
                (vec![current], None)
            }
        };
        self.assignments.push(Assignment {
            instruction,
            points,
            carry,
            destination: Space::Current.get_address(offset),
        });
    }

    /// Writes the value of `instruction` at `point` to `destination`.
    pub fn add_assignment(&mut self, instruction: usize, point: Space, destination: Address) {
        let points = vec![(Factor::ONE, point)];
        self.assignments.push(Assignment { instruction, points, carry: None, destination });
    }

    /// Lowers the pending assignments. Returns an operand for each of `outputs` at the current
    /// point.
    pub fn lower_assignments(&mut self, outputs: &[usize]) -> Result<Vec<Operand>> {
        let assignments = std::mem::take(&mut self.assignments);
        let mut required = self.find_required_values(&assignments, outputs);
        let is_reduction = |&i: &usize| {
            matches!(self.model.program.instructions[i].operation, Operation::BatchReduction(_))
        };
        self.materialized_reductions =
            required.iter().map(|key| key.0).filter(is_reduction).collect();
        if !self.materialized_reductions.is_empty() {
            required = self.find_required_values(&assignments, outputs);
        }
        self.create_passes(&required);
        for key in required {
            let value = self.lower_instruction(key)?;
            self.values.insert(key, value);
        }
        for Assignment { instruction, points, carry, destination } in assignments {
            self.lower_sum(destination, instruction, &self.get_terms(instruction), &points, carry)?;
        }
        outputs
            .iter()
            .map(|&instruction| self.get_uniform_value(instruction, Space::Current))
            .collect()
    }

    /// Returns the values that must be materialized, as opposed to fused into a sum.
    fn find_required_values(
        &self,
        assignments: &[Assignment],
        outputs: &[usize],
    ) -> BTreeSet<ValueKey> {
        let mut worklist: Vec<ValueKey> =
            outputs.iter().map(|&i| self.get_key(i, Space::Current)).collect();
        for assignment in assignments {
            let terms = self.get_terms(assignment.instruction);
            for &(_, point) in &assignment.points {
                worklist.extend(self.iter_term_inputs(&terms).map(|i| self.get_key(i, point)));
            }
        }
        let mut required = BTreeSet::new();
        while let Some((instruction, point)) = worklist.pop() {
            if required.insert((instruction, point)) {
                let inputs: Vec<usize> = match self.expand_as_sum(instruction) {
                    Some(terms) => self.iter_term_inputs(&terms).collect(),
                    None => self.model.program.instructions[instruction].args.clone(),
                };
                worklist.extend(inputs.into_iter().map(|i| self.get_key(i, point)));
            }
        }
        required
    }

    fn get_terms(&self, instruction: usize) -> Vec<Term> {
        expand_terms(self.model, instruction, &|reduction| {
            self.materialized_reductions.contains(&reduction)
        })
    }

    /// Appends `op` to the epilogue.
    pub fn push_op(&mut self, op: Op) {
        self.epilogue.push(op);
    }

    /// Appends an elementwise function of row-independent operands to the epilogue.
    pub fn push_map(&mut self, function: Function, args: [Operand; 2]) -> Operand {
        let destination = self.allocate_temporary(args[0].size.max(args[1].size));
        self.push_op(Op::Map { function, destination, args });
        destination
    }

    pub fn finish(mut self) -> Plan {
        self.passes.retain(|pass| !pass.ops.is_empty());
        let row_values_size = self.passes.iter().map(Pass::row_values_size).max().unwrap_or(0);
        let passes = self.passes.into_iter().map(|pass| Op::Pass(pass.finalize(self.model)));
        let ops = self.prologue.into_iter().chain(passes).chain(self.epilogue).collect();
        Plan { ops, temporaries_size: self.temporaries_size, row_values_size }
    }

    fn get_key(&self, instruction: usize, point: Space) -> ValueKey {
        (
            instruction,
            if self.model.instruction_info[instruction].depends_on_state {
                point
            } else {
                Space::Current
            },
        )
    }

    fn get_value(&self, instruction: usize, point: Space) -> Operand {
        self.values[&self.get_key(instruction, point)]
    }

    /// Returns the value of `instruction`, or an error if it varies by row.
    fn get_uniform_value(&self, instruction: usize, point: Space) -> Result<Operand> {
        if let Some(dataset) = self.model.instruction_info[instruction].dataset {
            return Err(format!(
                "instruction {instruction}: row of dataset {dataset} outside a reduction"
            )
            .into());
        }
        Ok(self.get_value(instruction, point))
    }

    /// Returns the terms of `instruction` if it expands to a non-trivial sum.
    fn expand_as_sum(&self, instruction: usize) -> Option<Vec<Term>> {
        let info = &self.model.instruction_info[instruction];
        let is_materialized = |reduction| {
            reduction != instruction && self.materialized_reductions.contains(&reduction)
        };
        let terms = info
            .dataset
            .is_none()
            .then(|| expand_terms(self.model, instruction, &is_materialized))?;
        (terms[0].source != instruction || terms[0].layout.is_some()).then_some(terms)
    }

    fn iter_term_inputs(&self, terms: &[Term]) -> impl Iterator<Item = usize> {
        let instructions = &self.model.program.instructions;
        terms.iter().flat_map(|term| {
            let source =
                if term.layout.is_some() { instructions[term.source].args[0] } else { term.source };
            term.multiplier.into_iter().chain([source])
        })
    }

    fn create_passes(&mut self, required: &BTreeSet<ValueKey>) {
        for &(dataset, stream) in &self.streams {
            let model = self.model;
            let instructions = (required.iter())
                .filter(|key| model.instruction_info[key.0].dataset == Some(dataset))
                .map(|key| &model.program.instructions[key.0]);
            let sizes: Vec<usize> =
                instructions.clone().map(|instruction| instruction.size).collect();
            let column_count =
                instructions.fold(0, |count, instruction| match instruction.operation {
                    Operation::RowDot { field } if model.field_layouts[field].is_dense => {
                        count.max(instruction.size)
                    }
                    _ => count,
                });
            self.passes.push(Pass::new(
                model,
                dataset,
                stream,
                &sizes,
                column_count,
                self.is_single_row,
            ));
        }
    }

    fn get_pass(&mut self, dataset: usize) -> Result<&mut Pass> {
        let pass = self.passes.iter_mut().find(|pass| pass.dataset == dataset);
        pass.ok_or_else(|| Error::Invalid(format!("the level has no stream for dataset {dataset}")))
    }

    fn allocate_temporary(&mut self, size: usize) -> Operand {
        let address = Space::Temporaries.get_address(self.temporaries_size);
        self.temporaries_size += size.next_multiple_of(MAX_LANES);
        Operand { address, size }
    }

    fn lower_instruction(&mut self, (instruction, point): ValueKey) -> Result<Operand> {
        let model = self.model;
        let (definition, info) =
            (&model.program.instructions[instruction], &model.instruction_info[instruction]);
        let size = definition.size;
        if let Some(terms) = self.expand_as_sum(instruction) {
            let destination = self.allocate_temporary(size);
            self.lower_sum(
                destination.address,
                instruction,
                &terms,
                &[(Factor::ONE, point)],
                None,
            )?;
            return Ok(destination);
        }
        let args: Vec<Operand> =
            definition.args.iter().map(|&arg| self.get_value(arg, point)).collect();
        let has_row_lanes = match info.dataset {
            Some(dataset) => self.get_pass(dataset)?.block_size > 1,
            None => false,
        };
        let create_alias = |address| Ok(Operand { address, size });
        match &definition.operation {
            Operation::Input { offset } => return create_alias(point.get_address(*offset)),
            Operation::Constant(_) | Operation::InverseGroupFractions { .. } => {
                return create_alias(model.get_constant_address(instruction));
            }
            Operation::Gather(indices) if !has_row_lanes && is_contiguous_range(indices) => {
                return create_alias(args[0].address + indices[0]);
            }
            Operation::Call { call, is_jacobian } => {
                return self.lower_call(call, *is_jacobian, (instruction, point));
            }
            _ => {}
        }
        let destination = match info.dataset {
            Some(dataset) => self.get_pass(dataset)?.allocate_row_values(size),
            None => self.allocate_temporary(size),
        };
        let mut ops = Vec::new();
        match definition.operation.clone() {
            Operation::Map(function) => {
                ops.push(Op::Map { function, destination, args: [args[0], args[args.len() - 1]] });
            }
            Operation::Gather(indices) => {
                ops.push(Op::Gather { destination, source: args[0], indices })
            }
            Operation::Scatter { indices, is_max } => {
                ops.push(Op::Scatter { destination, source: args[0], indices, is_max });
            }
            Operation::Matmul { m, k, n } => {
                ops.push(Op::Matmul { destination, args: [args[0], args[1]], shape: [m, k, n] });
            }
            Operation::Concat => {
                let mut address = destination.address;
                for arg in args {
                    ops.push(if has_row_lanes {
                        let destination = Operand { address, size: arg.size };
                        Op::Map { function: Function::Broadcast, destination, args: [arg; 2] }
                    } else {
                        let terms = vec![(Factor::ONE, arg.address)];
                        Op::LinearCombination {
                            destination: address,
                            size: arg.size,
                            terms,
                            row: None,
                        }
                    });
                    address = address + arg.size;
                }
            }
            operation => self.lower_field_read(
                &operation,
                destination,
                definition.args.first().map(|&a| (a, point)),
            )?,
        }
        match info.dataset {
            Some(dataset) => self.get_pass(dataset)?.ops.extend(ops),
            None if info.depends_on_reduction => self.epilogue.extend(ops),
            None => self.prologue.extend(ops),
        }
        Ok(destination)
    }

    /// Lowers a callback, merging it into an existing op with the same call site and arguments. By
    /// then the arguments have been computed at every point.
    fn lower_call(
        &mut self,
        call_site: &program::CallSite,
        is_jacobian: bool,
        (instruction, point): ValueKey,
    ) -> Result<Operand> {
        let definition = &self.model.program.instructions[instruction];
        let inputs = definition
            .args
            .iter()
            .map(|&arg| self.get_uniform_value(arg, point))
            .collect::<Result<_>>()?;
        let stream =
            call_site.dataset.map(|dataset| self.get_pass(dataset).map(|pass| pass.stream));
        let (stream, destination) = (stream.transpose()?, self.allocate_temporary(definition.size));
        let ops = if self.model.instruction_info[instruction].depends_on_reduction {
            &mut self.epilogue
        } else {
            &mut self.prologue
        };
        let request = OutputRequest { point, inputs, value: None, jacobian: None };
        let existing = ops.iter_mut().find_map(|op| match op {
            Op::Call(call) if (&call.call_site, &call.args) == (call_site, &definition.args) => {
                Some(call)
            }
            _ => None,
        });
        if let Some(call) = existing {
            call.add_request(request, is_jacobian, destination);
        } else {
            let (call_site, args) = (call_site.clone(), definition.args.clone());
            let mut call = CallbackOp { call_site, args, stream, requests: Vec::new() };
            call.add_request(request, is_jacobian, destination);
            ops.push(Op::Call(call));
        }
        Ok(destination)
    }

    fn lower_field_read(
        &mut self,
        operation: &Operation,
        destination: Operand,
        arg: Option<ValueKey>,
    ) -> Result<()> {
        let field = operation.field().ok_or_else(|| {
            Error::Invalid(format!("operation {operation:?} is not a field read"))
        })?;
        let shape = self.model.program.fields[field];
        let arg = arg.map(|(arg, point)| self.get_uniform_value(arg, point)).transpose()?;
        let pass = self.get_pass(shape.dataset)?;
        let read = pass.add_field_read(field);
        match (operation, arg) {
            (Operation::Lookup { .. }, Some(table)) => {
                pass.ops.push(Op::Lookup { destination, table: table.address, read })
            }
            (Operation::OneHot { .. }, _) => pass.ops.push(Op::OneHot { destination, read }),
            (_, None) => pass.ops.push(Op::Load { destination, read }),
            (_, Some(weights)) => {
                let get_pair =
                    |i: usize| (weights.address + i * shape.width, destination.address + i);
                pass.add_row_dots(read, (0..destination.size).map(get_pair));
            }
        }
        Ok(())
    }

    /// Emits `destination = carry + Σ over points of factor * Σ terms`, for the terms of
    /// `instruction`.
    fn lower_sum(
        &mut self,
        destination: Address,
        instruction: usize,
        terms: &[Term],
        points: &[(Factor, Space)],
        carry: Option<(Factor, Address)>,
    ) -> Result<()> {
        let model = self.model;
        let size = model.program.instructions[instruction].size;
        let has_reductions = terms.iter().any(|term| term.layout.is_some());
        let is_in_epilogue =
            !has_reductions && model.instruction_info[instruction].depends_on_reduction;
        let mut initial_terms: Vec<_> = carry.into_iter().collect();
        let mut deferred_ops: Vec<Op> = Vec::new();
        let mut reductions = Vec::new();
        for term in terms {
            let factors: Vec<(Factor, Space)> = points
                .iter()
                .map(|&(factor, point)| Ok((self.combine_factors(factor, term, point)?, point)))
                .collect::<Result<_>>()?;
            if let Some(layout) = &term.layout {
                reductions.push((term, layout, factors));
                continue;
            }
            let length = model.program.instructions[term.source].size;
            let scaled_sources = factors
                .iter()
                .map(|&(f, point)| Ok((f, self.get_uniform_value(term.source, point)?.address)));
            let scaled_sources = scaled_sources.collect::<Result<Vec<_>>>()?;
            if length == size
                && (is_in_epilogue || !model.instruction_info[term.source].depends_on_reduction)
            {
                initial_terms.extend(scaled_sources);
            } else {
                let destination = destination + term.offset;
                let terms =
                    [(Factor::ONE, destination)].into_iter().chain(scaled_sources).collect();
                deferred_ops.push(Op::LinearCombination {
                    destination,
                    size: length,
                    terms,
                    row: None,
                });
            }
        }
        let mut initializer = Some(initial_terms);
        let is_only_reduction = reductions.len() == 1;
        for (term, layout, factors) in reductions {
            self.lower_reduction(
                destination,
                size,
                term,
                layout,
                &factors,
                &mut initializer,
                is_only_reduction,
            )?;
        }
        let initializer =
            initializer.map(|terms| Op::LinearCombination { destination, size, terms, row: None });
        if is_in_epilogue { &mut self.epilogue } else { &mut self.prologue }.extend(initializer);
        if has_reductions || is_in_epilogue { &mut self.epilogue } else { &mut self.prologue }
            .extend(deferred_ops);
        Ok(())
    }

    /// Multiplies the update rule's factor for `point` by the factor of `term`.
    fn combine_factors(
        &mut self,
        rule_factor: Factor,
        term: &Term,
        point: Space,
    ) -> Result<Factor> {
        let term_multiplier = term
            .multiplier
            .map(|multiplier| self.get_uniform_value(multiplier, point))
            .transpose()?;
        let multiplier = match (rule_factor.multiplier, term_multiplier) {
            (Some(address), Some(term_multiplier)) => {
                let destination = self.allocate_temporary(1);
                let args = [Operand { address, ..term_multiplier }, term_multiplier];
                self.prologue.push(Op::Map { function: Function::Mul, destination, args });
                Some(destination.address)
            }
            (multiplier, term_multiplier) => {
                multiplier.or(term_multiplier.map(|term_multiplier| term_multiplier.address))
            }
        };
        Ok(Factor { constant: rule_factor.constant * term.constant, multiplier })
    }

    /// Emits the accumulation of each row's contribution into `destination`, whose initial value is
    /// the sum of `initializer`. Takes `initializer` if the emitted ops include or replace it.
    #[expect(clippy::too_many_arguments)]
    fn lower_reduction(
        &mut self,
        destination: Address,
        size: usize,
        term: &Term,
        layout: &ScatterLayout,
        factors: &[(Factor, Space)],
        initializer: &mut Option<Vec<(Factor, Address)>>,
        is_only_reduction: bool,
    ) -> Result<()> {
        let (model, is_single_row) = (self.model, self.is_single_row);
        let definition = &model.program.instructions[term.source];
        let Operation::BatchReduction(BatchReduction { dataset, outer_field, group_keys, is_max }) =
            &definition.operation
        else {
            return Err(
                format!("instruction {}: scatter layout on a non-reduction", term.source).into()
            );
        };
        let terms: Vec<_> = factors
            .iter()
            .map(|&(f, point)| (f, self.get_value(definition.args[0], point)))
            .collect();
        if *is_max {
            *initializer = None;
            let negative_infinity = Operand { address: model.negative_infinity_address(), size: 1 };
            let destination = Operand { address: destination, size };
            self.prologue.push(Op::Gather {
                destination,
                source: negative_infinity,
                indices: vec![0; size],
            });
        }
        let pass = self.get_pass(*dataset)?;
        let source = pass.allocate_row_values(terms[0].1.size);
        pass.ops.push(if *is_max {
            Op::Map { function: Function::Broadcast, destination: source, args: [terms[0].1; 2] }
        } else {
            Op::WeightedSum { destination: source, terms }
        });
        let covers_destination = is_single_row
            && is_only_reduction
            && group_keys.is_empty()
            && definition.size == size
            && !is_max;
        let is_contiguous = is_contiguous_range(&layout.offsets);
        let row =
            outer_field.filter(|&field| source.size == 1 && model.field_layouts[field].is_dense);
        let outer_field = outer_field.map(|field| pass.add_field_read(field));
        if covers_destination && (row.is_some() || (outer_field.is_none() && is_contiguous)) {
            let mut terms = initializer.take().unwrap_or_default();
            terms.extend(row.is_none().then_some((Factor::ONE, source.address)));
            let row = row.map(|field| RowTerm { factor: source.address, field });
            pass.ops.push(Op::LinearCombination { destination, size, terms, row });
            pass.writes_state = true;
            return Ok(());
        }
        let group_keys: Vec<(FieldRead, usize)> = group_keys
            .iter()
            .zip(&layout.strides)
            .map(|(&field, &stride)| (pass.add_field_read(field), stride))
            .collect();
        let offsets = layout.offsets.iter().map(|offset| offset + term.offset).collect();
        let target = pass.add_target(ReductionTarget {
            destination,
            size,
            partial_offset: 0,
            is_max: *is_max,
        });
        pass.ops.push(Op::Accumulate(Accumulation {
            source,
            outer_field,
            group_keys,
            offsets,
            is_contiguous,
            target,
        }));
        Ok(())
    }
}
