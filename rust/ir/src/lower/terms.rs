//! Expands an instruction into a sum of terms, so that one fused loop can compute it.

use storm_numerics::elementwise::Function;

use crate::layout::ModelLayout;
use crate::program::{BatchReduction, Operation};

/// The maximum recursion depth of the expansion. Deeper operands are materialized.
const MAX_EXPANSION_DEPTH: usize = 8;

/// `constant * multiplier * source`, added to the destination at `offset`.
#[derive(Clone, Debug)]
pub(super) struct Term {
    pub constant: f64,
    pub multiplier: Option<usize>,
    pub source: usize,
    pub offset: usize,
    /// Set if `source` is a batch reduction that accumulates directly into the destination.
    pub layout: Option<ScatterLayout>,
}

/// The destination offsets of a batch reduction: `offsets[element] + Σ key * stride`, plus the
/// column of the outer field.
#[derive(Clone, Debug)]
pub(super) struct ScatterLayout {
    pub offsets: Vec<usize>,
    pub strides: Vec<usize>,
}

pub(super) fn is_contiguous_range(indices: &[usize]) -> bool {
    indices.windows(2).all(|pair| pair[1] == pair[0] + 1)
}

/// Returns the terms of instruction `root`, possibly only `root` itself. A materialized reduction
/// is treated as an ordinary vector.
pub(super) fn expand_terms(
    model: &ModelLayout,
    root: usize,
    is_materialized: &dyn Fn(usize) -> bool,
) -> Vec<Term> {
    let root_term = Term { constant: 1.0, multiplier: None, source: root, offset: 0, layout: None };
    let mut terms = Vec::new();
    expand_term(model, root_term, 0, is_materialized, &mut terms);
    terms
}

fn expand_term(
    model: &ModelLayout,
    term: Term,
    depth: usize,
    is_materialized: &dyn Fn(usize) -> bool,
    terms: &mut Vec<Term>,
) {
    let instructions = &model.program.instructions;
    let (instruction, info) = (&instructions[term.source], &model.instruction_info[term.source]);
    let args = &instruction.args[..];
    let has_full_size = |arg: usize| instructions[arg].size == instruction.size;
    let mut recurse = |term: Term| expand_term(model, term, depth + 1, is_materialized, terms);
    // A shared subexpression is cheaper to compute once than to expand at each use.
    let is_single_use = depth == 0 || info.use_count == 1;
    match (&instruction.operation, args) {
        (Operation::BatchReduction(reduction), _)
            if !is_materialized(term.source) && (!reduction.is_max || depth == 0) =>
        {
            let layout =
                compute_scatter_layout(model, reduction, instructions[args[0]].size, |index| index);
            return terms.push(Term { layout, ..term });
        }
        _ if depth >= MAX_EXPANSION_DEPTH => {}
        (Operation::Map(function @ (Function::Add | Function::Sub)), &[a, b])
            if is_single_use && has_full_size(a) && has_full_size(b) =>
        {
            let sign = if *function == Function::Add { 1.0 } else { -1.0 };
            recurse(Term { source: a, ..term.clone() });
            return recurse(Term { source: b, constant: sign * term.constant, ..term });
        }
        (Operation::Map(Function::Mul), &[a, b]) => {
            for (scalar, source) in [(a, b), (b, a)] {
                if let Some(value) =
                    model.get_scalar_constant(scalar).filter(|_| has_full_size(source))
                {
                    return recurse(Term { source, constant: value * term.constant, ..term });
                }
            }
            for (scalar, source) in [(a, b), (b, a)] {
                let is_prologue_scalar = instructions[scalar].size == 1
                    && !model.instruction_info[scalar].depends_on_reduction;
                if is_single_use && is_prologue_scalar && term.multiplier.is_none() {
                    return recurse(Term { source, multiplier: Some(scalar), ..term });
                }
            }
        }
        (Operation::Scatter { indices, is_max: false }, &[source]) if is_single_use => {
            if is_contiguous_range(indices) {
                return recurse(Term { source, offset: term.offset + indices[0], ..term });
            }
            if let Operation::BatchReduction(reduction @ BatchReduction { is_max: false, .. }) =
                &instructions[source].operation
                && !is_materialized(source)
            {
                let element_count = instructions[instructions[source].args[0]].size;
                if let layout @ Some(_) =
                    compute_scatter_layout(model, reduction, element_count, |index| indices[index])
                {
                    return terms.push(Term { source, layout, ..term });
                }
            }
        }
        _ => {}
    }
    terms.push(term);
}

/// Returns the strided layout that maps each `index` of `reduction` to `get_offset(index)`, if one
/// exists.
fn compute_scatter_layout(
    model: &ModelLayout,
    reduction: &BatchReduction,
    element_count: usize,
    get_offset: impl Fn(usize) -> usize,
) -> Option<ScatterLayout> {
    let fields = &model.program.fields;
    let width = reduction.outer_field.map_or(1, |field| fields[field].width);
    let offsets: Vec<usize> =
        (0..element_count).map(|element| get_offset(element * width)).collect();
    let is_contiguous = |index: usize| get_offset(index) == offsets[index / width] + index % width;
    let mut span = element_count * width;
    if !(0..span).all(is_contiguous) {
        return None;
    }
    let mut strides = vec![0; reduction.group_keys.len()];
    for (stride, &key) in strides.iter_mut().zip(&reduction.group_keys).rev() {
        let cardinality = fields[key].cardinality;
        if cardinality > 1 {
            *stride = get_offset(span).checked_sub(get_offset(0))?;
        }
        if !(span..span * cardinality)
            .all(|index| get_offset(index) == get_offset(index - span) + *stride)
        {
            return None;
        }
        span *= cardinality;
    }
    Some(ScatterLayout { offsets, strides })
}
