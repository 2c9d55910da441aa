//! Second derivatives of a model, from the programs of `_compiler/curvature.py`.
//!
//! With each mean's adjoint as its multiplier, the objective has the curvature of a Lagrangian in
//! the variables and the means. `rows` computes the part that depends on rows. The shared program
//! adds the remaining terms, and the levels' Jacobians eliminate the means.

mod block;
mod gram;
mod program;
mod rows;

use block::RowBlock;
pub(super) use block::for_each_element;
use faer::Mat;
pub use program::{HessianProgram, ProgramSource};
use rows::CoefficientDiagonal;
pub use rows::{Predictor, PredictorKind, RowHessian};
use storm_ir::program::Level;
use storm_numerics::error::Result;
use storm_runtime::model::Model;
use storm_solver::vector::{add_scaled, allocate_square_matrix, gather, sample_uniform, scatter};
use storm_solver::{Computation, DiagonalHessian};

use super::Evaluator;
use super::sample::Sample;

/// The input segments of the shared program.
const STATE: usize = 0;
const ADJOINTS: usize = 1;
const COEFFICIENT_GRADIENT: usize = 3;
const DIRECTION: usize = 4;
const COEFFICIENT_PRODUCT: usize = 5;
/// Its results. The values that each dataset's rows read follow them.
const PRODUCT: usize = 0;
const COEFFICIENT_DIRECTION: usize = 1;
const FIRST_SHARED_VALUES: usize = 2;

/// The limit on the coefficients of a dense Hessian, beyond one for each of its variables.
const MAX_EXTRA_COEFFICIENT_COUNT: usize = 5000;
/// Each intercept adds a column of the Hessian. Beyond a few, their total size is limited.
const INTERCEPT_COUNT_RANGE: [usize; 2] = [32, 256];
const MAX_INTERCEPT_ELEMENT_COUNT: usize = 1 << 22;
const DIAGONAL_PROBE_COUNT: u64 = 8;

/// An element of a level's Jacobian, by the state offsets of its output and input.
struct JacobianEntry {
    mean: usize,
    input: usize,
    value: f64,
}

/// A Hessian in which each coefficient depends on one variable, and the shared part is diagonal.
struct SeparableHessian {
    /// For each coefficient, the position of its variable and its derivative in that.
    sources: Vec<(usize, f64)>,
    diagonal: Vec<f64>,
}

pub struct LagrangianHessian {
    shared: HessianProgram,
    datasets: Vec<RowHessian>,
    /// The Jacobians of all levels but the last, at the point of linearisation.
    jacobian: Vec<JacobianEntry>,
    max_intercept_count: usize,
}

fn get_inner_levels(model: &Model) -> &[Level] {
    &model.program.levels[..model.level_count() - 1]
}

impl LagrangianHessian {
    pub fn new(
        shared: HessianProgram,
        datasets: Vec<RowHessian>,
        model: &Model,
        is_convex: bool,
    ) -> Self {
        // The diagonal of a non-convex objective is recomputed often, so it must be cheap.
        let element_count = if is_convex { MAX_INTERCEPT_ELEMENT_COUNT } else { 0 };
        let [lower, upper] = INTERCEPT_COUNT_RANGE;
        let max_intercept_count = (element_count / model.dimension().max(1)).clamp(lower, upper);
        Self { shared, datasets, jacobian: Vec::new(), max_intercept_count }
    }

    fn coefficient_count(&self) -> usize {
        self.shared.get_segment_size(COEFFICIENT_PRODUCT)
    }

    pub(super) fn estimate_cost(
        &self,
        evaluator: &Evaluator,
        computation: Computation,
        row_count: usize,
    ) -> f64 {
        let (model, coefficient_count) = (&evaluator.model, self.coefficient_count());
        let (product_count, fraction) = match computation {
            Computation::DenseHessian { .. }
                if coefficient_count > model.dimension() + MAX_EXTRA_COEFFICIENT_COUNT =>
            {
                return f64::INFINITY;
            }
            Computation::DenseHessian { variable_count } => {
                // A single level is nearly always separable.
                let product_count = if model.level_count() == 1 { 3 } else { variable_count };
                (product_count, variable_count as f64 / model.dimension() as f64)
            }
            Computation::DiagonalHessian => (6, 1.0),
            _ => (1, 1.0),
        };
        let entry_count: usize =
            get_inner_levels(model).iter().map(|level| level.jacobian_indices.len()).sum();
        let product_cost = 150
            + self.shared.count_elements(DIRECTION..COEFFICIENT_PRODUCT + 1) / 3
            + 4 * (coefficient_count + entry_count);
        let reads_levels =
            model.level_count() > 1 && !matches!(computation, Computation::HessianProduct);
        self.datasets
            .iter()
            .map(|rows| {
                rows.estimate_cost(
                    model,
                    computation,
                    row_count,
                    fraction,
                    self.max_intercept_count,
                )
            })
            .sum::<f64>()
            + (product_count * product_cost) as f64
            + if reads_levels { evaluator.estimate_cost(row_count) } else { 0.0 }
    }

    /// Computes the values that are shared by all products at `x` on `sample`.
    pub(super) fn linearize(
        &mut self,
        evaluator: &mut Evaluator,
        x: &[f64],
        sample: &Sample,
    ) -> Result<()> {
        let model = evaluator.model.clone();
        if model.level_count() > 1 {
            evaluator.update_state(x, sample, true)?;
        } else {
            evaluator.set_point(x)?;
        }
        let state = evaluator.state();
        let entries = get_inner_levels(&model)
            .iter()
            .flat_map(|level| model.program.iter_jacobian_entries(level));
        self.jacobian = entries
            .map(|[entry, mean, input]| JacobianEntry { mean, input, value: state[entry] })
            .collect();
        let segment = self.shared.get_segment_mut(STATE);
        segment.copy_from_slice(&state[..segment.len()]);
        let adjoints = self.shared.get_segment_mut(ADJOINTS);
        adjoints.fill(0.0);
        adjoints[model.objective_offset()] = 1.0;
        if model.level_count() > 1 {
            for [entry, _, input] in
                model.program.iter_jacobian_entries(&model.program.levels[model.level_count() - 1])
            {
                adjoints[input] += state[entry];
            }
        }
        apply_vjp(&self.jacobian, adjoints);
        let no_rows = RowBlock::new(&model, 1, &[]);
        self.shared.evaluate_segments(STATE..COEFFICIENT_GRADIENT, &no_rows);
        let needs_gradient = self.shared.reads_segment(COEFFICIENT_GRADIENT);
        let mut gradient = vec![0.0; if needs_gradient { self.coefficient_count() } else { 0 }];
        for (rows, result) in self.datasets.iter_mut().zip(FIRST_SHARED_VALUES..) {
            let values = rows.get_shared_values_mut();
            values.fill(0.0);
            self.shared.add_result(result, values);
            if needs_gradient {
                rows.add_gradient(evaluator, sample, &mut gradient)?;
            }
        }
        self.shared.get_segment_mut(COEFFICIENT_GRADIENT)[..gradient.len()]
            .copy_from_slice(&gradient);
        self.shared.evaluate_segments(COEFFICIENT_GRADIENT..DIRECTION, &no_rows);
        Ok(())
    }

    /// Starts a product with a direction in the variables, and returns the coefficients' direction.
    /// Unless `varies_means`, the means are constants.
    fn begin_product(
        &mut self,
        model: &Model,
        varies_means: bool,
        write_direction: impl FnOnce(&mut [f64]),
    ) -> Vec<f64> {
        let direction = self.shared.get_segment_mut(DIRECTION);
        direction.fill(0.0);
        write_direction(&mut direction[..model.dimension()]);
        for entry in self.jacobian.iter().filter(|_| varies_means) {
            direction[entry.mean] += entry.value * direction[entry.input];
        }
        self.shared
            .evaluate_segments(DIRECTION..COEFFICIENT_PRODUCT, &RowBlock::new(model, 1, &[]));
        let mut coefficient_direction = vec![0.0; self.coefficient_count()];
        self.shared.add_result(COEFFICIENT_DIRECTION, &mut coefficient_direction);
        coefficient_direction
    }

    /// Completes that product, given the rows' Hessian times the coefficients' direction.
    fn finish_product(
        &mut self,
        model: &Model,
        varies_means: bool,
        coefficient_product: &[f64],
    ) -> Vec<f64> {
        self.shared.get_segment_mut(COEFFICIENT_PRODUCT).copy_from_slice(coefficient_product);
        self.shared.evaluate_segments(
            COEFFICIENT_PRODUCT..COEFFICIENT_PRODUCT + 1,
            &RowBlock::new(model, 1, &[]),
        );
        let mut product = vec![0.0; self.shared.get_segment_size(DIRECTION)];
        self.shared.add_result(PRODUCT, &mut product);
        if varies_means {
            apply_vjp(&self.jacobian, &mut product);
        }
        product.truncate(model.dimension());
        product
    }

    pub(super) fn multiply(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        direction: &[f64],
    ) -> Result<Vec<f64>> {
        let direction = self.begin_product(&evaluator.model, true, |destination| {
            destination.copy_from_slice(direction)
        });
        let mut product = vec![0.0; direction.len()];
        for rows in &mut self.datasets {
            rows.add_product(evaluator, sample, &direction, &mut product)?;
        }
        Ok(self.finish_product(&evaluator.model, true, &product))
    }

    pub(super) fn compute_dense(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
        variables: &[usize],
    ) -> Result<Mat<f64>> {
        let model = evaluator.model.clone();
        // A random direction reveals the coefficients that these variables affect.
        let random_direction = sample_uniform(0, 0, variables.len());
        let affected = self.begin_product(&model, true, |direction| {
            variables.iter().zip(&random_direction).for_each(|(&j, value)| direction[j] = *value)
        });
        let coefficients: Vec<usize> =
            (0..affected.len()).filter(|&index| affected[index] != 0.0).collect();
        let mut gram = allocate_square_matrix(coefficients.len(), || {
            evaluator.estimators.executor.poll_interrupt()
        })?;
        for rows in &mut self.datasets {
            rows.add_dense(evaluator, sample, &coefficients, &mut gram)?;
        }
        symmetrize(&mut gram, 1.0, evaluator)?;
        let separable = self.find_separable_structure(&model, variables, &coefficients);
        if let Some(SeparableHessian { sources, diagonal }) = &separable
            && sources.iter().copied().eq((0..variables.len()).map(|position| (position, 1.0)))
        {
            diagonal.iter().enumerate().for_each(|(j, value)| gram[(j, j)] += value);
            return Ok(gram);
        }
        let mut matrix = allocate_square_matrix(variables.len(), || {
            evaluator.estimators.executor.poll_interrupt()
        })?;
        if let Some(SeparableHessian { sources, diagonal }) = separable {
            diagonal.into_iter().enumerate().for_each(|(j, value)| matrix[(j, j)] = value);
            for (column, &(position, column_factor)) in sources.iter().enumerate() {
                evaluator.estimators.executor.poll_interrupt()?;
                let sums = matrix.col_as_slice_mut(position);
                for (&(row, row_factor), value) in sources.iter().zip(gram.col_as_slice(column)) {
                    sums[row] += row_factor * column_factor * value;
                }
            }
            return Ok(matrix);
        }
        for (position, &j) in variables.iter().enumerate() {
            evaluator.estimators.executor.poll_interrupt()?;
            let direction = self.begin_product(&model, true, |direction| direction[j] = 1.0);
            let mut product = vec![0.0; coefficients.len()];
            for (column, &index) in
                coefficients.iter().enumerate().filter(|&(_, &index)| direction[index] != 0.0)
            {
                add_scaled(&mut product, direction[index], gram.col_as_slice(column));
            }
            let product = self.finish_product(
                &model,
                true,
                &scatter(vec![0.0; direction.len()], &coefficients, &product),
            );
            matrix.col_as_slice_mut(position).copy_from_slice(&gather(&product, variables));
        }
        symmetrize(&mut matrix, 0.5, evaluator)?;
        Ok(matrix)
    }

    /// Detects from a few products that no product is needed for each variable, as in a linear model.
    fn find_separable_structure(
        &mut self,
        model: &Model,
        variables: &[usize],
        coefficients: &[usize],
    ) -> Option<SeparableHessian> {
        const RELATIVE_TOLERANCE: f64 = 1e-14;
        if !self.jacobian.is_empty() {
            return None;
        }
        let zeros = vec![0.0; self.coefficient_count()];
        let mut probe = |values: &[f64]| {
            let write_direction = |direction: &mut [f64]| {
                variables.iter().zip(values).for_each(|(&j, value)| direction[j] = *value)
            };
            let direction =
                gather(&self.begin_product(model, false, write_direction), coefficients);
            (direction, gather(&self.finish_product(model, false, &zeros), variables))
        };
        let (factors, diagonal) = probe(&vec![1.0; variables.len()]);
        // Each variable's tag identifies it, and no mixture of tags is likely to equal one.
        let random_direction = sample_uniform(0, 1, variables.len());
        let tags: Vec<f64> = random_direction
            .iter()
            .zip(1_u32..)
            .map(|(noise, index)| f64::from(index) + 0.25 * noise)
            .collect();
        let (tagged_factors, tagged_diagonal) = probe(&tags);
        let is_close = |actual: f64, expected: f64| {
            (actual - expected).abs() <= RELATIVE_TOLERANCE * expected.abs()
        };
        let find_source = |(&factor, tagged): (&f64, f64)| {
            let position = ((tagged / factor).round() as usize).checked_sub(1)?;
            is_close(tagged, factor * tags.get(position)?).then_some((position, factor))
        };
        let sources = factors.iter().zip(tagged_factors).map(find_source).collect::<Option<_>>()?;
        (0..variables.len())
            .all(|j| is_close(tagged_diagonal[j], diagonal[j] * tags[j]))
            .then_some(SeparableHessian { sources, diagonal })
    }

    pub(super) fn compute_diagonal(
        &mut self,
        evaluator: &mut Evaluator,
        sample: &Sample,
    ) -> Result<DiagonalHessian> {
        let model = evaluator.model.clone();
        let intercepts = self.find_intercepts(&model);
        let mut sums = CoefficientDiagonal {
            diagonal: vec![0.0; self.coefficient_count()],
            columns: Vec::new(),
        };
        for &j in &intercepts {
            let direction = self.begin_product(&model, false, |direction| direction[j] = 1.0);
            for index in (0..direction.len()).filter(|&index| direction[index] != 0.0) {
                if sums.columns.iter().all(|column| column.0 != index) {
                    sums.columns.push((index, vec![0.0; direction.len()]));
                }
            }
        }
        for rows in &mut self.datasets {
            rows.add_diagonal(evaluator, sample, &mut sums)?;
        }
        let mut columns = Vec::new();
        for &j in &intercepts {
            evaluator.estimators.executor.poll_interrupt()?;
            let direction = self.begin_product(&model, false, |direction| direction[j] = 1.0);
            let mut product = vec![0.0; direction.len()];
            sums.columns
                .iter()
                .for_each(|(index, column)| add_scaled(&mut product, direction[*index], column));
            columns.push((j, self.finish_product(&model, false, &product)));
        }
        // Centring subtracts nearly equal numbers, so the diagonal must treat the means as the columns do.
        let diagonal = self.estimate_diagonal(evaluator, &sums.diagonal, intercepts.is_empty())?;
        Ok(DiagonalHessian { diagonal, columns })
    }

    /// The variables that affect only direct predictors, unless there are too many.
    fn find_intercepts(&mut self, model: &Model) -> Vec<usize> {
        let direct: Vec<usize> =
            self.datasets.iter().flat_map(RowHessian::iter_direct_coefficients).collect();
        if direct.is_empty() {
            return direct;
        }
        let random_direction = sample_uniform(0, 0, self.coefficient_count());
        let direct_weights = scatter(
            vec![0.0; random_direction.len()],
            &direct,
            &gather(&random_direction, &direct),
        );
        let other_weights = scatter(random_direction, &direct, &vec![0.0; direct.len()]);
        self.begin_product(model, false, |_| {});
        let [direct_effect, other_effect] = [direct_weights, other_weights]
            .map(|weights| self.finish_product(model, false, &weights));
        let intercepts: Vec<usize> = (0..model.dimension())
            .filter(|&j| direct_effect[j] != 0.0 && other_effect[j] == 0.0)
            .collect();
        if intercepts.len() <= self.max_intercept_count { intercepts } else { Vec::new() }
    }

    /// The norm of each row of the Hessian with the rows' part reduced to its diagonal, from products
    /// with random signs. That matrix is usually diagonal, which two products show.
    fn estimate_diagonal(
        &mut self,
        evaluator: &mut Evaluator,
        coefficient_diagonal: &[f64],
        varies_means: bool,
    ) -> Result<Vec<f64>> {
        let model = evaluator.model.clone();
        let mut norms = vec![0.0; model.dimension()];
        for probe in 0..DIAGONAL_PROBE_COUNT {
            evaluator.estimators.executor.poll_interrupt()?;
            let write_signs = |direction: &mut [f64]| match probe {
                0 => direction.fill(1.0),
                _ => direction
                    .iter_mut()
                    .zip(sample_uniform(0, probe, model.dimension()))
                    .for_each(|(sign, value)| *sign = value.signum()),
            };
            let mut product = self.begin_product(&model, varies_means, write_signs);
            product
                .iter_mut()
                .zip(coefficient_diagonal)
                .for_each(|(product, diagonal)| *product *= diagonal);
            let product = self.finish_product(&model, varies_means, &product);
            if probe == 1 && norms.iter().zip(&product).all(|(norm, value)| *norm == value.abs()) {
                break;
            }
            // The first probe has equal signs, so it only detects a diagonal matrix.
            let weight = 1.0 / probe.max(1) as f64;
            for (norm, value) in norms.iter_mut().zip(product) {
                *norm = if probe <= 1 {
                    value.abs()
                } else {
                    ((1.0 - weight) * *norm * *norm + weight * value * value).sqrt()
                };
            }
        }
        Ok(norms)
    }
}

/// Adds each mean's element of `vector` to those of the inputs that the mean depends on.
fn apply_vjp(jacobian: &[JacobianEntry], vector: &mut [f64]) {
    jacobian.iter().rev().for_each(|entry| vector[entry.input] += entry.value * vector[entry.mean]);
}

/// Replaces `matrix` by `factor` times its sum with its transpose.
fn symmetrize(matrix: &mut Mat<f64>, factor: f64, evaluator: &mut Evaluator) -> Result<()> {
    const TILE_SIZE: usize = 16;
    let size = matrix.nrows();
    for start in (0..size).step_by(TILE_SIZE) {
        evaluator.estimators.executor.poll_interrupt()?;
        for i in start..size {
            for j in start..(start + TILE_SIZE).min(i + 1) {
                let value = factor * (matrix[(i, j)] + matrix[(j, i)]);
                (matrix[(i, j)], matrix[(j, i)]) = (value, value);
            }
        }
    }
    Ok(())
}
