//! The element type of an interpreter's memory: `f64` for one run, and [`Lanes`] for a tile.
//!
//! [`Lanes`]: super::tile::Lanes

use std::cell::Cell;

use fearless_simd::prelude::*;
use storm_numerics::elementwise::NativeVector;
use storm_numerics::simd::{FloatVector, StorageFloat};
use storm_numerics::vector;

use super::tile::LaneMask;

/// A factor and the values that it multiplies.
pub type Term<'a, V, T = Cell<V>> = (V, &'a [T]);

pub trait Value: Copy + Default + 'static {
    /// The consecutive values that one iteration of a vectorized loop processes.
    type Vector<S: Simd>: Copy;
    /// Whether a matrix product alternates between two accumulators, to hide latency.
    const HAS_TWO_ACCUMULATORS: bool;

    fn splat(value: f64) -> Self;
    fn add<S: Simd>(&self, simd: S, other: &Self) -> Self;
    fn multiply<S: Simd>(&self, simd: S, other: &Self) -> Self;
    /// `self + a b`.
    fn add_product<S: Simd>(&self, simd: S, a: &Self, b: &Self) -> Self;
    /// The maximum, ignoring NaN in `other`.
    fn select_max<S: Simd>(&self, simd: S, other: &Self) -> Self;
    /// The runs in which the value is NaN or outside the bounds.
    fn find_violations(&self, lower: f64, upper: f64) -> LaneMask;

    /// The number of values in a vector.
    fn get_vector_len<S: Simd>() -> usize;
    fn broadcast<S: Simd>(self, simd: S) -> Self::Vector<S>;
    /// Reads the vector at `offset`. A `source` with a single value is broadcast.
    fn read_vector<S: Simd>(simd: S, source: &[Cell<Self>], offset: usize) -> Self::Vector<S>;
    fn write_vector<S: Simd>(vector: Self::Vector<S>, destination: &[Cell<Self>]);
    /// Applies `function` to `args`, one SIMD register at a time.
    fn map_vectors<S: Simd, const N: usize>(
        simd: S,
        args: [&Self::Vector<S>; N],
        function: impl Fn([NativeVector<S>; N]) -> NativeVector<S>,
    ) -> Self::Vector<S>;

    /// `self + Σ values`.
    fn add_sum<S: Simd>(self, simd: S, values: &[Cell<Self>]) -> Self;
    /// `destination = Σ terms + Σ rows`, elementwise. A term may be `destination` itself.
    fn combine_linearly<S: Simd, T: StorageFloat, const N: usize, const M: usize>(
        simd: S,
        destination: &[Cell<Self>],
        terms: [Term<Self>; N],
        rows: [Term<Self, T>; M],
    );
    /// The product of two contiguous matrices, with `shape` equal to `[m, k, n]`.
    fn matmul<S: Simd>(
        simd: S,
        destination: &[Cell<Self>],
        args: [&[Cell<Self>]; 2],
        shape: [usize; 3],
    );
}

impl Value for f64 {
    type Vector<S: Simd> = NativeVector<S>;
    const HAS_TWO_ACCUMULATORS: bool = false;

    #[inline(always)]
    fn splat(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn add<S: Simd>(&self, _: S, other: &Self) -> Self {
        self + other
    }

    #[inline(always)]
    fn multiply<S: Simd>(&self, _: S, other: &Self) -> Self {
        self * other
    }

    #[inline(always)]
    fn add_product<S: Simd>(&self, _: S, a: &Self, b: &Self) -> Self {
        self + a * b
    }

    #[inline(always)]
    fn select_max<S: Simd>(&self, _: S, other: &Self) -> Self {
        if other > self { *other } else { *self }
    }

    #[inline(always)]
    fn find_violations(&self, lower: f64, upper: f64) -> LaneMask {
        (!(lower..=upper).contains(self)).into()
    }

    #[inline(always)]
    fn get_vector_len<S: Simd>() -> usize {
        S::f64s::LEN
    }

    #[inline(always)]
    fn broadcast<S: Simd>(self, simd: S) -> NativeVector<S> {
        NativeVector(S::f64s::splat(simd, self))
    }

    #[inline(always)]
    fn read_vector<S: Simd>(simd: S, source: &[Cell<Self>], offset: usize) -> NativeVector<S> {
        // The bounds check doubles as the test for a broadcast.
        match source.get(offset..offset + S::f64s::LEN) {
            Some(values) => NativeVector(S::f64s::load(simd, values)),
            None => source[0].get().broadcast(simd),
        }
    }

    #[inline(always)]
    fn write_vector<S: Simd>(vector: NativeVector<S>, destination: &[Cell<Self>]) {
        vector.0.store(destination);
    }

    #[inline(always)]
    fn map_vectors<S: Simd, const N: usize>(
        _: S,
        args: [&NativeVector<S>; N],
        function: impl Fn([NativeVector<S>; N]) -> NativeVector<S>,
    ) -> NativeVector<S> {
        let mut vectors = [*args[0]; N];
        for i in 1..N {
            vectors[i] = *args[i];
        }
        function(vectors)
    }

    #[inline(always)]
    fn add_sum<S: Simd>(self, simd: S, values: &[Cell<Self>]) -> Self {
        self + vector::sum(simd, values)
    }

    #[inline(always)]
    fn combine_linearly<S: Simd, T: StorageFloat, const N: usize, const M: usize>(
        simd: S,
        destination: &[Cell<Self>],
        terms: [Term<Self>; N],
        rows: [Term<Self, T>; M],
    ) {
        vector::combine_linearly(simd, destination, terms, rows);
    }

    #[inline(always)]
    fn matmul<S: Simd>(
        simd: S,
        destination: &[Cell<Self>],
        args: [&[Cell<Self>]; 2],
        shape: [usize; 3],
    ) {
        vector::matmul(simd, destination, args, shape);
    }
}

/// [`Value::map_vectors`] with an inlined function, which thereby gets the caller's target features.
macro_rules! map_vectors {
    ($value:ty, $simd:expr, $args:expr, |$vectors:pat_param| $body:expr) => {
        <$value>::map_vectors(
            $simd,
            $args,
            #[inline(always)]
            |$vectors| $body,
        )
    };
}
pub(crate) use map_vectors;
