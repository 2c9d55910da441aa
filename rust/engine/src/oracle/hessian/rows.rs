//! One dataset's part of the Hessian, with respect to the coefficients that its rows read.
//!
//! A row depends on the coefficients only through a few linear predictors, such as `x @ w`. Its
//! Hessian in those is small, and is spread over the coefficients by the row's data.

use faer::Mat;
use storm_numerics::error::Result;
use storm_numerics::random::CounterRng;
use storm_runtime::model::Model;
use storm_solver::Computation;

use super::block::RowBlock;
use super::gram::GramAccumulator;
use super::program::HessianProgram;
use crate::oracle::Evaluator;
use crate::oracle::sample::Sample;

/// The input segments and results of a row program.
const SHARED_VALUES: usize = 0;
const DIRECTION: usize = 1;
const GRADIENT: usize = 0;
const PRODUCT: usize = 1;

/// With more predictor elements than this, a diagonal is estimated from one random direction a row.
const MAX_EXACT_DIAGONAL_SIZE: usize = 64;
/// A block's rows should stay in the second-level cache between their uses.
const MAX_CACHED_ELEMENT_COUNT: usize = 1 << 14;
/// A Gram update is interrupted only between blocks, which take at most this many operations.
const MAX_GRAM_OPERATION_COUNT: usize = 1 << 31;
const MAX_GRAM_PANEL_ELEMENT_COUNT: usize = 1 << 21;
/// The limit on the per-row values that are stored for later products at the same point: 32 MB.
const MAX_STORED_ELEMENT_COUNT: usize = 1 << 22;

#[derive(Clone, Copy, PartialEq)]
pub enum PredictorKind {
    /// The coefficients themselves, as for an intercept.
    Direct,
    /// Their products with a field.
    RowDot { field: usize },
    /// The coefficients that an index field selects.
    Lookup { field: usize },
}

/// A vector of `size` linear functions of the coefficients from `coefficient_offset` on.
#[derive(Clone, Copy)]
pub struct Predictor {
    pub kind: PredictorKind,
    pub size: usize,
    pub coefficient_offset: usize,
}

pub struct RowHessian {
    dataset: usize,
    predictors: Vec<Predictor>,
    program: HessianProgram,
    fields: Vec<usize>,
    /// The per-row values that do not depend on the direction, block by block, once a product has
    /// computed them.
    stored_values: Option<Vec<f64>>,
}

/// The diagonal in the coefficients, and the full columns of some of them.
pub(super) struct CoefficientDiagonal {
    pub(super) diagonal: Vec<f64>,
    pub(super) columns: Vec<(usize, Vec<f64>)>,
}

impl RowHessian {
    pub fn new(dataset: usize, predictors: Vec<Predictor>, program: HessianProgram) -> Self {
        let multiplied = predictors.iter().filter_map(|predictor| match predictor.kind {
            PredictorKind::RowDot { field } => Some(field),
            _ => None,
        });
        let mut fields: Vec<usize> = program.iter_multiplied_fields().chain(multiplied).collect();
        fields.sort_unstable();
        fields.dedup();
        Self { dataset, predictors, program, fields, stored_values: None }
    }

    pub(super) fn get_shared_values_mut(&mut self) -> &mut [f64] {
        self.stored_values = None;
        self.program.get_segment_mut(SHARED_VALUES)
    }

    pub(super) fn iter_direct_coefficients(&self) -> impl Iterator<Item = usize> {
        let direct =
            self.predictors.iter().filter(|predictor| predictor.kind == PredictorKind::Direct);
        direct.flat_map(|predictor| {
            predictor.coefficient_offset..predictor.coefficient_offset + predictor.size
        })
    }

    fn count_predictor_elements(&self) -> usize {
        self.program.get_segment_size(DIRECTION)
    }

    /// Approximate nanoseconds, if a dense Hessian covers `fraction` of the coefficients.
    pub(super) fn estimate_cost(
        &self,
        model: &Model,
        computation: Computation,
        row_count: usize,
        fraction: f64,
        max_intercept_count: usize,
    ) -> f64 {
        let (mut dense_count, mut scattered_count) = (0.0, 0.0);
        for Predictor { kind, size, .. } in &self.predictors {
            match *kind {
                PredictorKind::RowDot { field } if model.fields[field].csr_index.is_none() => {
                    dense_count += (size * model.fields[field].width) as f64
                }
                PredictorKind::RowDot { field } => {
                    scattered_count += (size * model.fields[field].elements_per_row()) as f64
                }
                PredictorKind::Lookup { .. } => scattered_count += *size as f64,
                PredictorKind::Direct => {}
            }
        }
        let element_count = self.count_predictor_elements();
        let intercept_count = Some(self.iter_direct_coefficients().count())
            .filter(|&count| {
                matches!(computation, Computation::DiagonalHessian) && count <= max_intercept_count
            })
            .unwrap_or(0);
        let direction_count = match computation {
            Computation::DenseHessian { .. } => element_count,
            Computation::DiagonalHessian
                if element_count <= MAX_EXACT_DIAGONAL_SIZE || intercept_count > 0 =>
            {
                element_count
            }
            _ => 1,
        } as f64;
        let program_cost = 0.4
            * (self.program.count_elements(0..1) as f64
                + direction_count * (self.program.count_elements(1..2) + element_count) as f64);
        let mut cost = 12.0 + program_cost + 1.3 * dense_count + 4.0 * scattered_count;
        cost +=
            intercept_count.saturating_sub(1) as f64 * (0.15 * dense_count + 1.5 * scattered_count);
        if let Computation::DenseHessian { .. } = computation {
            let (dense_count, scattered_count) =
                (fraction * dense_count, fraction * scattered_count);
            cost += dense_count * (dense_count / 32.0 + 0.3 * direction_count)
                + scattered_count * (0.4 * dense_count + 1.5 * scattered_count);
        }
        cost * row_count.min(model.tables[self.dataset].row_count()) as f64
    }

    /// Calls `visit` for each block of at most `max_row_count` rows, once the values that
    /// `result` needs are computed. Its last argument is scratch space for one value of each
    /// predictor element and row.
    fn for_each_block(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        max_row_count: usize,
        result: usize,
        mut visit: impl FnMut(&mut HessianProgram, &[Predictor], &RowBlock, &mut [f64]),
    ) -> Result<()> {
        self.program.select_result(result);
        self.load_blocks(evaluator, sample, max_row_count, |program, predictors, block, factors| {
            program.evaluate_segments(SHARED_VALUES..DIRECTION, block);
            visit(program, predictors, block, factors);
        })
    }

    /// `for_each_block` without computing any value.
    fn load_blocks(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        max_row_count: usize,
        mut visit: impl FnMut(&mut HessianProgram, &[Predictor], &RowBlock, &mut [f64]),
    ) -> Result<()> {
        let (model, lane_count) = (evaluator.model.clone(), self.program.lane_count);
        let capacity =
            max_row_count.clamp(1, lane_count).min(model.tables[self.dataset].row_count());
        let mut block = RowBlock::new(&model, lane_count, &self.fields);
        let mut factors = vec![0.0; self.count_predictor_elements() * lane_count];
        let mut rows = sample.iter_rows(&model, self.dataset);
        while block.load(rows.by_ref().take(capacity)) {
            evaluator.estimators.executor.poll_interrupt()?;
            evaluator.rows_read += block.rows.len() as u64;
            visit(&mut self.program, &self.predictors, &block, &mut factors);
        }
        Ok(())
    }

    /// The number of rows that have `element_count` dense elements between them.
    fn count_rows_within(&self, model: &Model, element_count: usize) -> usize {
        let fields = self.fields.iter().map(|&field| &model.fields[field]);
        (element_count / (1 + fields.map(|field| field.elements_per_row()).sum::<usize>())).max(8)
    }

    pub(super) fn add_gradient(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        gradient: &mut [f64],
    ) -> Result<()> {
        let block_size = self.count_rows_within(&evaluator.model, MAX_CACHED_ELEMENT_COUNT);
        self.for_each_block(
            evaluator,
            sample,
            block_size,
            GRADIENT,
            |program, predictors, block, factors| {
                program.read_weighted_result(GRADIENT, &block.weights, factors);
                accumulate(predictors, block, factors, gradient, false);
            },
        )
    }

    pub(super) fn add_product(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        direction: &[f64],
        product: &mut [f64],
    ) -> Result<()> {
        let block_size = self.count_rows_within(&evaluator.model, MAX_CACHED_ELEMENT_COUNT);
        self.program.select_result(PRODUCT);
        let inputs = self.program.list_row_inputs(PRODUCT, DIRECTION);
        let row_count = sample.count_rows(&evaluator.model, self.dataset);
        let should_store = inputs.len() * row_count <= MAX_STORED_ELEMENT_COUNT;
        let (stored, mut computed) = (self.stored_values.take(), Vec::new());
        let mut unread = stored.as_deref();
        self.load_blocks(evaluator, sample, block_size, |program, predictors, block, factors| {
            if unread.is_none() {
                program.evaluate_segments(SHARED_VALUES..DIRECTION, block);
            }
            for &offset in inputs.iter().filter(|_| should_store) {
                let lanes = program.get_lanes_mut(offset, block.rows.len());
                match &mut unread {
                    Some(unread) => lanes.copy_from_slice(
                        unread.split_off(..lanes.len()).expect("the blocks are the same"),
                    ),
                    None => computed.extend_from_slice(lanes),
                }
            }
            let mut remaining = program.get_segment_mut(DIRECTION);
            for &Predictor { kind, size, coefficient_offset } in predictors {
                let coefficients = &direction[coefficient_offset..];
                let output = remaining
                    .split_off_mut(..size * block.lane_count)
                    .expect("the segment holds every predictor");
                match kind {
                    PredictorKind::Direct => output
                        .chunks_mut(block.lane_count)
                        .zip(coefficients)
                        .for_each(|(lanes, &value)| lanes.fill(value)),
                    PredictorKind::RowDot { field } => block.multiply(field, coefficients, output),
                    PredictorKind::Lookup { field } => block.look_up(field, coefficients, output),
                }
            }
            program.evaluate_segments(DIRECTION..DIRECTION + 1, block);
            program.read_weighted_result(PRODUCT, &block.weights, factors);
            accumulate(predictors, block, factors, product, false);
        })?;
        self.stored_values = stored.or(should_store.then_some(computed));
        Ok(())
    }

    /// Each coefficient in `sums.columns` must be that of a direct predictor.
    pub(super) fn add_diagonal(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        sums: &mut CoefficientDiagonal,
    ) -> Result<()> {
        let block_size = self.count_rows_within(&evaluator.model, MAX_CACHED_ELEMENT_COUNT);
        let element_count = self.count_predictor_elements();
        let mut diagonal_factors = vec![0.0; element_count * self.program.lane_count];
        // Centring subtracts nearly equal numbers, which an estimate's error would exceed.
        let is_exact = element_count <= MAX_EXACT_DIAGONAL_SIZE || !sums.columns.is_empty();
        self.for_each_block(
            evaluator,
            sample,
            block_size,
            PRODUCT,
            |program, predictors, block, factors| {
                let elements = predictors
                    .iter()
                    .flat_map(|predictor| (0..predictor.size).map(move |index| (predictor, index)));
                for (element, (predictor, index)) in elements.enumerate() {
                    let is_column = |column: &&mut (usize, Vec<f64>)| {
                        predictor.kind == PredictorKind::Direct
                            && column.0 == predictor.coefficient_offset + index
                    };
                    let column = sums.columns.iter_mut().find(is_column);
                    if is_exact || column.is_some() {
                        compute_column(program, block, element, factors);
                        let lanes = element * block.lane_count..(element + 1) * block.lane_count;
                        diagonal_factors[lanes.clone()].copy_from_slice(&factors[lanes]);
                    }
                    if let Some((_, column)) = column {
                        accumulate(predictors, block, factors, column, false);
                    }
                }
                if !is_exact {
                    estimate_diagonal(program, block, &mut diagonal_factors);
                }
                accumulate(predictors, block, &diagonal_factors, &mut sums.diagonal, true);
            },
        )
    }

    /// Adds to `half` a matrix whose sum with its transpose is the Hessian in `coefficients`.
    pub(super) fn add_dense(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        coefficients: &[usize],
        half: &mut Mat<f64>,
    ) -> Result<()> {
        let block_size = (MAX_GRAM_OPERATION_COUNT / (1 + coefficients.len().pow(2)))
            .min(self.count_rows_within(&evaluator.model, MAX_GRAM_PANEL_ELEMENT_COUNT));
        let mut accumulator =
            GramAccumulator::new(&evaluator.model, &self.predictors, coefficients);
        self.for_each_block(evaluator, sample, block_size, PRODUCT, |program, _, block, factors| {
            accumulator.add_block(block, half, factors, |element, factors| {
                compute_column(program, block, element, factors)
            });
        })
    }
}

/// Writes one column of each row's weighted Hessian in its predictors.
fn compute_column(
    program: &mut HessianProgram,
    block: &RowBlock,
    element: usize,
    factors: &mut [f64],
) {
    let direction = program.get_segment_mut(DIRECTION);
    direction.fill(0.0);
    direction[element * block.lane_count..][..block.lane_count].fill(1.0);
    program.evaluate_segments(DIRECTION..DIRECTION + 1, block);
    program.read_weighted_result(PRODUCT, &block.weights, factors);
}

/// Hutchinson's estimate of each row's diagonal. Its errors cancel over the rows.
fn estimate_diagonal(program: &mut HessianProgram, block: &RowBlock, factors: &mut [f64]) {
    let rng = CounterRng::new(0, 0);
    let draw_sign =
        |slot: usize| 1.0 - 2.0 * (rng.generate_bits(block.rows[0] as u64, slot as u64) & 1) as f64;
    let signs: Vec<f64> = (0..factors.len()).map(draw_sign).collect();
    program.get_segment_mut(DIRECTION).copy_from_slice(&signs);
    program.evaluate_segments(DIRECTION..DIRECTION + 1, block);
    program.read_weighted_result(PRODUCT, &block.weights, factors);
    factors.iter_mut().zip(signs).for_each(|(factor, sign)| *factor *= sign);
}

/// Adds per-row derivatives in the predictors to `sums`, which is indexed by coefficient.
fn accumulate(
    predictors: &[Predictor],
    block: &RowBlock,
    mut factors: &[f64],
    sums: &mut [f64],
    is_squared: bool,
) {
    for &Predictor { kind, size, coefficient_offset } in predictors {
        let sums = &mut sums[coefficient_offset..];
        let factors =
            factors.split_off(..size * block.lane_count).expect("factors hold every predictor");
        match kind {
            PredictorKind::Direct => {
                sums.iter_mut()
                    .zip(factors.chunks(block.lane_count))
                    .for_each(|(sum, lanes)| *sum += lanes[..block.rows.len()].iter().sum::<f64>());
            }
            PredictorKind::RowDot { field } => block.accumulate(field, factors, sums, is_squared),
            PredictorKind::Lookup { field } => block.accumulate_by_index(field, factors, sums),
        }
    }
}
