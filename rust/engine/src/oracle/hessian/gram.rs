//! Accumulates the rows' dense Hessian on a subset of the coefficients.

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, ColRef, Mat, MatRef, Par};
use storm_runtime::model::Model;
use storm_solver::vector::add_scaled;

use super::block::{RowBlock, for_each_element, get_column};
use super::rows::{Predictor, PredictorKind};

/// One element of a predictor, and its derivatives with respect to the selected coefficients.
struct Element {
    /// Its index among all predictor elements.
    index: usize,
    design: DesignMatrix,
}

/// Positions are those of the selected coefficients.
enum DesignMatrix {
    Direct {
        position: usize,
    },
    /// The `columns` of a dense field, from position `start` on. `subset` holds a block's values of
    /// them, unless they are all of the field's columns.
    Dense {
        field: usize,
        start: usize,
        columns: Vec<usize>,
        subset: Option<Mat<f64>>,
    },
    /// A sparse field or a lookup. For a block, `entries` holds each row's positions and values.
    Scattered {
        predictor: Predictor,
        offset: usize,
        entries: Vec<(usize, f64)>,
        row_starts: Vec<usize>,
    },
}

pub(super) struct GramAccumulator {
    /// Direct elements come first and dense ones last. Each is paired with itself and later ones.
    elements: Vec<Element>,
    /// The position of each coefficient, if it is selected.
    positions: Vec<Option<u32>>,
    scaled: Mat<f64>,
}

impl GramAccumulator {
    /// `coefficients` is ascending.
    pub(super) fn new(model: &Model, predictors: &[Predictor], coefficients: &[usize]) -> Self {
        let mut positions = vec![None; coefficients.last().map_or(0, |last| last + 1)];
        coefficients
            .iter()
            .zip(0..)
            .for_each(|(&coefficient, position)| positions[coefficient] = Some(position));
        let find_position =
            |coefficient: usize| coefficients.partition_point(|&selected| selected < coefficient);
        let build_design = |predictor: Predictor, offset: usize| match predictor.kind {
            PredictorKind::Direct => coefficients
                .binary_search(&(predictor.coefficient_offset + offset))
                .ok()
                .map(|position| DesignMatrix::Direct { position }),
            PredictorKind::RowDot { field } if model.fields[field].csr_index.is_none() => {
                let width = model.fields[field].width;
                let first = predictor.coefficient_offset + offset * width;
                let (start, end) = (find_position(first), find_position(first + width));
                let columns: Vec<usize> = coefficients[start..end]
                    .iter()
                    .map(|coefficient| coefficient - first)
                    .collect();
                let subset = (columns.len() < width).then(Mat::new);
                (start < end).then_some(DesignMatrix::Dense { field, start, columns, subset })
            }
            _ => Some(DesignMatrix::Scattered {
                predictor,
                offset,
                entries: Vec::new(),
                row_starts: Vec::new(),
            }),
        };
        let designs = predictors.iter().flat_map(|&predictor| {
            (0..predictor.size).map(move |offset| build_design(predictor, offset))
        });
        let mut elements: Vec<Element> = designs
            .enumerate()
            .filter_map(|(index, design)| Some(Element { index, design: design? }))
            .collect();
        elements.sort_by_key(|element| match element.design {
            DesignMatrix::Direct { .. } => 0,
            DesignMatrix::Scattered { .. } => 1,
            DesignMatrix::Dense { .. } => 2,
        });
        Self { elements, positions, scaled: Mat::new() }
    }

    /// `compute_column` writes a column of each row's Hessian in the predictors to `factors`.
    pub(super) fn add_block(
        &mut self,
        block: &RowBlock,
        half: &mut Mat<f64>,
        factors: &mut [f64],
        mut compute_column: impl FnMut(usize, &mut [f64]),
    ) {
        self.elements.iter_mut().for_each(|element| element.design.load(block, &self.positions));
        for (order, first) in self.elements.iter().enumerate() {
            compute_column(first.index, factors);
            for second in &self.elements[order..] {
                let factors = &mut factors[second.index * block.lane_count..][..block.rows.len()];
                if factors.iter().all(|&factor| factor == 0.0) {
                    continue;
                }
                let is_diagonal = first.index == second.index;
                if let (Some(left), Some(right)) =
                    (second.design.get_panel(block), first.design.get_panel(block))
                {
                    add_dense_product(half, [left, right], factors, is_diagonal, &mut self.scaled);
                    continue;
                }
                if is_diagonal {
                    factors.iter_mut().for_each(|factor| *factor *= 0.5);
                }
                add_columns(half, [&first.design, &second.design], factors, block);
            }
        }
    }
}

/// A block's values of a dense design, with one column for each row, and its first position.
type Panel<'a> = (MatRef<'a, f64>, usize);

impl DesignMatrix {
    fn load(&mut self, block: &RowBlock, positions: &[Option<u32>]) {
        match self {
            Self::Dense { field, columns, subset: Some(subset), .. } => {
                let panel = block.find_panel(*field).expect("a dense field has a panel");
                subset.resize_with(columns.len(), block.rows.len(), |_, _| 0.0);
                for lane in 0..block.rows.len() {
                    let row = get_column(panel, lane);
                    subset
                        .col_as_slice_mut(lane)
                        .iter_mut()
                        .zip(&*columns)
                        .for_each(|(copy, &column)| *copy = row[column]);
                }
            }
            Self::Scattered {
                predictor: Predictor { kind, size, coefficient_offset },
                offset,
                entries,
                row_starts,
            } => {
                entries.clear();
                row_starts.clear();
                for &row in &block.rows {
                    row_starts.push(entries.len());
                    let mut push = |index: usize, value: f64| {
                        entries.extend(
                            positions
                                .get(*coefficient_offset + index)
                                .copied()
                                .flatten()
                                .map(|position| (position as usize, value)),
                        );
                    };
                    match *kind {
                        PredictorKind::Lookup { field } => {
                            push(block.model.fields[field].get_index(row) * *size + *offset, 1.0)
                        }
                        PredictorKind::RowDot { field } => {
                            let field = &block.model.fields[field];
                            for_each_element(field, row, |column, value| {
                                push(*offset * field.width + column, value)
                            });
                        }
                        PredictorKind::Direct => {}
                    }
                }
                row_starts.push(entries.len());
            }
            _ => {}
        }
    }

    fn get_panel<'a>(&'a self, block: &'a RowBlock) -> Option<Panel<'a>> {
        let Self::Dense { field, start, subset, .. } = self else { return None };
        Some((subset.as_ref().map(Mat::as_ref).or_else(|| block.find_panel(*field))?, *start))
    }

    fn get_entries(&self, lane: usize) -> &[(usize, f64)] {
        let Self::Scattered { entries, row_starts, .. } = self else { return &[] };
        &entries[row_starts[lane]..row_starts[lane + 1]]
    }
}

/// Adds `second * factors * firstᵀ`, where `first` is direct or scattered.
fn add_columns(
    half: &mut Mat<f64>,
    [first, second]: [&DesignMatrix; 2],
    factors: &[f64],
    block: &RowBlock,
) {
    let panel = second.get_panel(block);
    let add_row = |column: &mut [f64], lane: usize, factor: f64| match panel {
        Some((panel, start)) => add_scaled(&mut column[start..], factor, get_column(panel, lane)),
        None => second
            .get_entries(lane)
            .iter()
            .for_each(|&(position, value)| column[position] += factor * value),
    };
    match (first, second, panel) {
        (&DesignMatrix::Direct { position: column }, &DesignMatrix::Direct { position }, _) => {
            half[(position, column)] += factors.iter().sum::<f64>()
        }
        (&DesignMatrix::Direct { position }, _, Some((panel, start))) => {
            let sums = half.get_mut(start..start + panel.nrows(), position..position + 1);
            matmul(
                sums,
                Accum::Add,
                panel.get(.., ..factors.len()),
                ColRef::from_slice(factors).as_mat(),
                1.0,
                Par::Seq,
            );
        }
        (&DesignMatrix::Direct { position }, ..) => {
            factors
                .iter()
                .enumerate()
                .for_each(|(lane, &factor)| add_row(half.col_as_slice_mut(position), lane, factor));
        }
        _ => {
            for (lane, &factor) in factors.iter().enumerate().filter(|(_, factor)| **factor != 0.0)
            {
                for &(position, value) in first.get_entries(lane) {
                    add_row(half.col_as_slice_mut(position), lane, factor * value);
                }
            }
        }
    }
}

/// Adds `left * factors * rightᵀ`. Of a symmetric product it adds the lower triangle, with half of
/// the diagonal.
fn add_dense_product(
    half: &mut Mat<f64>,
    [(left, row_start), (right, column_start)]: [Panel; 2],
    factors: &[f64],
    is_symmetric: bool,
    scaled: &mut Mat<f64>,
) {
    scaled.resize_with(right.nrows(), factors.len(), |_, _| 0.0);
    for (lane, factor) in factors.iter().enumerate() {
        scaled
            .col_as_slice_mut(lane)
            .iter_mut()
            .zip(get_column(right, lane))
            .for_each(|(product, value)| *product = factor * value);
    }
    let mut sums = half
        .get_mut(row_start..row_start + left.nrows(), column_start..column_start + right.nrows());
    let (left, right): (MatRef<f64>, _) = (left.get(.., ..factors.len()), scaled.transpose());
    if !is_symmetric {
        return matmul(sums, Accum::Add, left, right, 1.0, Par::Seq);
    }
    (0..left.nrows()).for_each(|j| sums[(j, j)] *= 2.0);
    let (lower, full) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
    triangular::matmul(sums.as_mut(), lower, Accum::Add, left, full, right, full, 1.0, Par::Seq);
    (0..left.nrows()).for_each(|j| sums[(j, j)] *= 0.5);
}
