//! A cache-line-aligned `f64` buffer.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, must_cast_slice, must_cast_slice_mut};

use crate::simd::MAX_LANES;

/// An `f64` array aligned to a cache line, with trailing padding for one full SIMD vector.
#[derive(Clone, Default)]
pub struct Buffer {
    cache_lines: Vec<CacheLine>,
    len: usize,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f64; MAX_LANES]);

impl Buffer {
    pub fn zeros(len: usize) -> Self {
        Self { cache_lines: vec![CacheLine::default(); len / MAX_LANES + 2], len }
    }

    /// Grows the buffer to at least `len` elements.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) {
        if len > self.len || self.cache_lines.is_empty() {
            self.cache_lines.resize(len / MAX_LANES + 2, CacheLine::default());
            self.len = len;
        }
    }

    /// The elements, followed by the padding.
    #[inline(always)]
    pub fn get_padded_mut(&mut self) -> &mut [f64] {
        must_cast_slice_mut(&mut self.cache_lines)
    }

    /// The address of the elements and their count, including the padding.
    #[inline(always)]
    pub fn get_raw_parts(&self) -> (*const f64, usize) {
        (self.cache_lines.as_ptr().cast(), self.cache_lines.len() * MAX_LANES)
    }
}

impl Deref for Buffer {
    type Target = [f64];

    #[inline(always)]
    fn deref(&self) -> &[f64] {
        &must_cast_slice(&self.cache_lines)[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f64] {
        &mut must_cast_slice_mut(&mut self.cache_lines)[..self.len]
    }
}
