//! The layout of a tile: coupled runs that execute in lockstep, one per SIMD lane.

use crate::layout::ModelLayout;

/// The number of runs in a tile: two vectors of the maximum width.
pub const TILE_WIDTH: usize = 16;

/// A row descriptor is a pointer to the row's weight in each lane, followed by a pointer to each
/// dense field.
pub const WEIGHTS_WORD: usize = 0;

/// The layout of the row descriptors of a tile pass.
pub struct RowLayout {
    pub word_count: usize,
    /// The dense fields whose elements the pass reads.
    pub dense_fields: Vec<usize>,
    /// For each field in `dense_fields`, indexed by field: its descriptor word and its width.
    field_locations: Vec<Option<(usize, usize)>>,
    /// The total width of `dense_fields`.
    pub element_count: usize,
}

impl RowLayout {
    /// The layout for operations that read no rows.
    pub const EMPTY: Self = Self {
        word_count: 0,
        dense_fields: Vec::new(),
        field_locations: Vec::new(),
        element_count: 0,
    };

    pub fn new(model: &ModelLayout, dense_fields: Vec<usize>) -> Self {
        let mut field_locations = vec![None; model.field_layouts.len()];
        for (word, &field) in (WEIGHTS_WORD + 1..).zip(&dense_fields) {
            field_locations[field] = Some((word, model.field_layouts[field].width));
        }
        let element_count =
            dense_fields.iter().map(|&field| model.field_layouts[field].width).sum();
        Self {
            word_count: WEIGHTS_WORD + 1 + dense_fields.len(),
            dense_fields,
            field_locations,
            element_count,
        }
    }

    #[inline(always)]
    pub fn locate_field(&self, field: usize) -> Option<(usize, usize)> {
        self.field_locations[field]
    }
}
