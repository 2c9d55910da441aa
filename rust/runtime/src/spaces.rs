//! The buffers that a plan addresses.

use std::cell::Cell;
use std::marker::PhantomData;

use storm_ir::plan::{SPACE_COUNT, Space};

/// One slice of cells for each [`Space`]. It is split into two arrays, so that machine code can
/// read the pointers.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Spaces<'a, V> {
    pointers: [*const Cell<V>; SPACE_COUNT],
    lengths: [usize; SPACE_COUNT],
    slices: PhantomData<&'a [Cell<V>]>,
}

impl<'a, V> Spaces<'a, V> {
    #[inline(always)]
    pub(crate) fn new(slices: [&'a [Cell<V>]; SPACE_COUNT]) -> Self {
        Self {
            pointers: slices.map(<[_]>::as_ptr),
            lengths: slices.map(<[_]>::len),
            slices: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn get_space(&self, space: Space) -> &'a [Cell<V>] {
        // SAFETY: the pointer and the length come from one slice that lives for `'a`.
        unsafe {
            std::slice::from_raw_parts(self.pointers[space as usize], self.lengths[space as usize])
        }
    }

    #[inline(always)]
    pub(crate) fn set_space(&mut self, space: Space, cells: &'a [Cell<V>]) {
        (self.pointers[space as usize], self.lengths[space as usize]) =
            (cells.as_ptr(), cells.len());
    }

    #[inline(always)]
    pub(crate) fn has_lengths(&self, min_lengths: &[usize; SPACE_COUNT]) -> bool {
        // Scalar comparisons, because a vector load of newly stored lengths would stall.
        (0..SPACE_COUNT).all(|space| self.lengths[space] >= min_lengths[space])
    }
}

/// The buffers of a tile. Its stages are too short to build their [`Spaces`] for each.
pub(crate) struct OwnedSpaces<V: 'static> {
    /// Never resized, so `spaces` stays valid. It is lent only during an exclusive borrow.
    buffers: [Vec<V>; SPACE_COUNT],
    spaces: Spaces<'static, V>,
}

impl<V: Clone + Default> OwnedSpaces<V> {
    pub(crate) fn new(mut lengths: [usize; SPACE_COUNT]) -> Self {
        let mut buffers = lengths.map(|len| vec![V::default(); len]);
        let mut pointers = buffers.each_mut().map(|buffer| buffer.as_mut_ptr().cast_const().cast());
        // Tiles have no partial sums, so machine code addresses the constants through that space.
        let [alias, constants] = [Space::PartialSums as usize, Space::Constants as usize];
        (pointers[alias], lengths[alias]) = (pointers[constants], lengths[constants]);
        Self { buffers, spaces: Spaces { pointers, lengths, slices: PhantomData } }
    }

    #[inline(always)]
    pub(crate) fn borrow_cells(&mut self) -> &Spaces<'_, V> {
        &self.spaces
    }

    #[inline(always)]
    pub(crate) fn get_space(&self, space: Space) -> &[V] {
        &self.buffers[space as usize]
    }

    #[inline(always)]
    pub(crate) fn get_space_mut(&mut self, space: Space) -> &mut [V] {
        &mut self.buffers[space as usize]
    }

    #[inline(always)]
    pub(crate) fn swap_states(&mut self) {
        let [current, previous] = [Space::Current as usize, Space::Previous as usize];
        self.buffers.swap(current, previous);
        self.spaces.pointers.swap(current, previous);
        self.spaces.lengths.swap(current, previous);
    }
}
