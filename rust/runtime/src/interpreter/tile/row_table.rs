//! Row descriptors for tiles: the row's weight in each run, and the address of each dense field.
//!
//! Dataset rows, replacement rows and sketch rows all use the same descriptor of a few words. No
//! pointer leaves this module without a lifetime.

use std::ops::Range;

use storm_ir::tile::{RowLayout, WEIGHTS_WORD};
use storm_numerics::simd::StorageFloat;

use super::stage::TilePass;
use crate::data::{Field, FloatArray};
use crate::kernels::tile::Lanes;
use crate::kernels::value::Value;

type DescriptorWord = *const f64;
/// The fields of a row's model, and its index. A sketch row has no fields.
pub(crate) type RowSource<'a> = (&'a [Field], usize);

/// A row's weight in each lane, followed by a bit mask of the lanes where it is nonzero.
#[repr(C)]
struct LaneWeights(Lanes, Lanes);

/// The weights of rows that are appended to a table. One table must use only one variant.
#[derive(Clone, Copy)]
pub enum RowWeights<'a> {
    /// One for each row, which applies to all lanes.
    PerRow(&'a [f64]),
    /// One for each lane, which applies to all rows.
    PerLane(&'a Lanes),
}

/// Consecutive descriptors in the layout of `pass`.
struct Segment<'a> {
    pass: &'a TilePass,
    words: Range<usize>,
    rows: Range<usize>,
}

/// Descriptors, and the elements and weights that they point to. The words of every segment are
/// valid: they point into data that lives for `'a`, or into vectors that never reallocate.
#[derive(Default)]
pub struct RowTable<'a> {
    segments: Vec<Segment<'a>>,
    words: Vec<DescriptorWord>,
    sources: Vec<RowSource<'a>>,
    elements: Vec<f64>,
    weights: Vec<LaneWeights>,
}

impl<'a> RowTable<'a> {
    /// Clears the table, and reserves `element_count` elements and `weight_count` weights.
    pub fn reset(&mut self, element_count: usize, weight_count: usize) {
        self.segments.clear();
        self.words.clear();
        self.sources.clear();
        self.elements.clear();
        self.weights.clear();
        self.elements.reserve(element_count);
        self.weights.reserve(weight_count);
    }

    #[inline(always)]
    pub fn has_capacity(&self, element_count: usize, weight_count: usize) -> bool {
        self.elements.len() + element_count <= self.elements.capacity()
            && self.weights.len() + weight_count <= self.weights.capacity()
    }

    /// Starts the segment to which rows are appended, and returns its index.
    #[inline(always)]
    pub fn begin_segment(&mut self, pass: &'a TilePass) -> usize {
        let (word, row) = (self.words.len(), self.sources.len());
        self.segments.push(Segment { pass, words: word..word, rows: row..row });
        self.segments.len() - 1
    }

    /// Appends `rows` of the model that has these `fields`.
    #[inline(always)]
    pub fn push_rows(&mut self, fields: &'a [Field], rows: &[usize], weights: RowWeights) {
        self.extend_segment(|table, layout| {
            let (start, word_stride) = (table.words.len(), layout.word_count);
            table.words.resize(start + rows.len() * word_stride, std::ptr::null());
            table.sources.extend(rows.iter().map(|&row| (fields, row)));
            for position in 0..rows.len() {
                table.words[start + position * word_stride + WEIGHTS_WORD] = match weights {
                    RowWeights::PerRow(weights) => table.store_uniform_weight(weights[position]),
                    RowWeights::PerLane(weights) => table.store_weights(*weights),
                };
            }
            for &field in &layout.dense_fields {
                let ((word, width), field) = (locate_dense_field(layout, field), &fields[field]);
                for (position, &row) in rows.iter().enumerate() {
                    let offset = row * field.stride + field.start;
                    table.words[start + position * word_stride + word] = match &field.values {
                        FloatArray::F64(values) => values[offset..][..width].as_ptr(),
                        FloatArray::F32(values) => table.store_elements(&values[offset..][..width]),
                    };
                }
            }
        });
    }

    /// Appends a row that has only dense fields, concatenated in `elements`.
    pub fn push_dense_row(&mut self, elements: &[f64], weight: f64) {
        self.extend_segment(|table, layout| {
            let weight_word = table.store_uniform_weight(weight);
            table.words.push(weight_word);
            table.sources.push((&[], 0));
            let mut word = table.store_elements(&elements[..layout.element_count]);
            for &field in &layout.dense_fields {
                table.words.push(word);
                word = word.wrapping_add(locate_dense_field(layout, field).1);
            }
        });
    }

    /// Adds what `append` appends to the last segment. If `append` panics, the segment is lost, so
    /// that no incomplete descriptor is reachable.
    #[inline(always)]
    fn extend_segment(&mut self, append: impl FnOnce(&mut Self, &RowLayout)) {
        let mut segment = self.segments.pop().expect("`begin_segment` precedes the rows");
        assert!((segment.words.end, segment.rows.end) == (self.words.len(), self.sources.len()));
        append(self, segment.pass.layout());
        (segment.words.end, segment.rows.end) = (self.words.len(), self.sources.len());
        self.segments.push(segment);
    }

    #[inline(always)]
    pub(crate) fn get_segment(&self, index: usize) -> (&'a TilePass, DescriptorBlock<'_>) {
        let Segment { pass, words, rows } = &self.segments[index];
        let (words, sources) = (&self.words[words.clone()], &self.sources[rows.clone()]);
        (
            pass,
            DescriptorBlock { words, sources, layout: pass.layout(), element_stride: rows.len() },
        )
    }

    /// Resets the table, and returns `block` with weight zero at each `(position, lane)` of `masks`.
    pub(crate) fn mask_weights<'b>(
        &'b mut self,
        block: DescriptorBlock<'b>,
        masks: impl ExactSizeIterator<Item = (usize, usize)>,
    ) -> DescriptorBlock<'b> {
        self.reset(0, masks.len());
        self.words.extend_from_slice(block.words);
        for (position, lane) in masks {
            let mut weights =
                *DescriptorBlock { words: &self.words, ..block }.get_weights(position);
            weights.0[lane] = 0.0;
            self.words[position * block.layout.word_count + WEIGHTS_WORD] =
                self.store_weights(weights);
        }
        DescriptorBlock { words: &self.words, ..block }
    }

    #[inline(always)]
    fn store_weights(&mut self, weights: Lanes) -> DescriptorWord {
        assert!(self.has_capacity(0, 1), "`RowTable::reset` reserved too little capacity");
        let mask = weights.0.map(|weight| f64::from_bits(if weight == 0.0 { 0 } else { u64::MAX }));
        self.weights.push(LaneWeights(weights, Lanes(mask)));
        self.get_last_weight_word()
    }

    #[inline(always)]
    fn store_uniform_weight(&mut self, weight: f64) -> DescriptorWord {
        let is_cached = self.weights.last().is_some_and(|LaneWeights(last, _)| last.0[0] == weight);
        if is_cached {
            self.get_last_weight_word()
        } else {
            self.store_weights(Lanes::splat(weight))
        }
    }

    #[inline(always)]
    fn get_last_weight_word(&self) -> DescriptorWord {
        self.weights.as_ptr().wrapping_add(self.weights.len() - 1).cast()
    }

    #[inline(always)]
    fn store_elements(&mut self, elements: &[impl StorageFloat]) -> DescriptorWord {
        assert!(
            self.has_capacity(elements.len(), 0),
            "`RowTable::reset` reserved too little capacity"
        );
        let start = self.elements.len();
        self.elements.extend(elements.iter().map(|element| element.to_f64()));
        self.elements.as_ptr().wrapping_add(start)
    }
}

/// The descriptor word and the width of a dense `field`.
#[inline(always)]
fn locate_dense_field(layout: &RowLayout, field: usize) -> (usize, usize) {
    layout.locate_field(field).expect("the layout has each dense field of its pass")
}

/// Rows that are processed together. `words` has one valid descriptor for each of `sources`.
#[derive(Clone, Copy)]
pub(crate) struct DescriptorBlock<'a> {
    words: &'a [DescriptorWord],
    sources: &'a [RowSource<'a>],
    layout: &'a RowLayout,
    pub element_stride: usize,
}

impl<'a> DescriptorBlock<'a> {
    /// The block of ops outside a pass.
    #[inline(always)]
    pub(crate) fn new_empty() -> Self {
        static LAYOUT: RowLayout = RowLayout::EMPTY;
        Self { words: &[], sources: &[], layout: &LAYOUT, element_stride: 1 }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.sources.len()
    }

    #[inline(always)]
    pub(crate) fn layout(&self) -> &'a RowLayout {
        self.layout
    }

    #[inline(always)]
    pub(crate) fn sources(&self) -> &'a [RowSource<'a>] {
        self.sources
    }

    /// The address of the descriptors, for machine code.
    #[inline(always)]
    pub(crate) fn get_address(&self) -> usize {
        self.words.as_ptr().expose_provenance()
    }

    /// The rows at `positions`, with their count as the element stride.
    #[inline(always)]
    pub(crate) fn slice(&self, positions: Range<usize>) -> Self {
        let words = &self.words[positions.start * self.layout.word_count..];
        let sources = &self.sources[positions];
        Self { words, sources, element_stride: sources.len(), ..*self }
    }

    #[inline(always)]
    pub(crate) fn get_weights(&self, position: usize) -> &'a Lanes {
        assert!(position < self.len());
        let word = self.words[position * self.layout.word_count + WEIGHTS_WORD];
        // SAFETY: a weight word points to `LaneWeights`, which is `repr(C)` and starts with the
        // weights.
        unsafe { &*word.cast() }
    }

    #[inline(always)]
    pub(crate) fn get_dense_row(&self, field: usize, position: usize) -> &'a [f64] {
        assert!(position < self.len());
        let rows = self.get_dense_rows(field);
        // SAFETY: `position` is in range, and a field's word points to `width` elements.
        unsafe { std::slice::from_raw_parts(rows.get_row(position), rows.width) }
    }

    #[inline(always)]
    pub(crate) fn get_dense_rows(&self, field: usize) -> DenseRows<'a> {
        let (word, width) = locate_dense_field(self.layout, field);
        DenseRows {
            words: &self.words[word..],
            word_stride: self.layout.word_count,
            row_count: self.len(),
            width,
        }
    }
}

/// One dense field of a [`DescriptorBlock`].
#[derive(Clone, Copy)]
pub(crate) struct DenseRows<'a> {
    words: &'a [DescriptorWord],
    word_stride: usize,
    row_count: usize,
    width: usize,
}

impl DenseRows<'_> {
    #[inline(always)]
    pub(crate) fn row_count(self) -> usize {
        self.row_count
    }

    #[inline(always)]
    pub(crate) fn width(self) -> usize {
        self.width
    }

    /// Returns a pointer to the `width` elements of a row.
    ///
    /// # Safety
    /// `position` must be below `row_count`.
    #[inline(always)]
    pub(crate) unsafe fn get_row(self, position: usize) -> *const f64 {
        // SAFETY: the word is within the descriptor at `position`.
        unsafe { *self.words.get_unchecked(position * self.word_stride) }
    }
}
