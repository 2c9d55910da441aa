//! Groups of traced values whose instructions are interleaved.
//!
//! A transcendental function is a long dependency chain that loads a constant for nearly every
//! instruction. Interleaving independent evaluations hides the latency and shares the loads.

use std::ops::{Add, Div, Mul, Neg, Sub};

use storm_numerics::elementwise::{Real, ScalarFunction};
use storm_numerics::simd::MAX_LANES;

use crate::vector_ir::{IrBuilder, TracedValue};

pub(super) const INTERLEAVE_FACTOR: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Interleaved<'c> {
    builder: &'c IrBuilder,
    values: [Option<TracedValue<'c>>; INTERLEAVE_FACTOR],
}

impl<'c> Interleaved<'c> {
    pub(super) fn new(
        builder: &'c IrBuilder,
        mut values: impl Iterator<Item = TracedValue<'c>>,
    ) -> Self {
        Self { builder, values: std::array::from_fn(|_| values.next()) }
    }

    pub(super) fn into_values(self) -> impl Iterator<Item = TracedValue<'c>> {
        self.values.into_iter().flatten()
    }

    fn map_values(
        self,
        transform: impl Fn(TracedValue<'c>, usize) -> Option<TracedValue<'c>>,
    ) -> Self {
        Self { values: std::array::from_fn(|i| transform(self.values[i]?, i)), ..self }
    }
}

macro_rules! impl_binary_operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Interleaved<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.map_values(|value, i| Some(value.$method(other.values[i]?)))
            }
        }
    )*};
}
impl_binary_operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Interleaved<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map_values(|value, _| Some(-value))
    }
}

impl<'c> Real for Interleaved<'c> {
    type Mask = [Option<<TracedValue<'c> as Real>::Mask>; INTERLEAVE_FACTOR];

    fn has_register_pressure(self) -> bool {
        self.builder.width < MAX_LANES
    }

    fn splat(self, value: f64) -> Self {
        let loaded = self.builder.emit_load(
            self.builder.intern_constant([value.to_bits(); MAX_LANES]),
            self.builder.width,
        );
        self.map_values(|_, _| Some(loaded))
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.map_values(|value, i| Some(value.mul_add(factor.values[i]?, addend.values[i]?)))
    }

    fn sqrt(self) -> Self {
        self.map_values(|value, _| Some(value.sqrt()))
    }

    fn abs(self) -> Self {
        self.map_values(|value, _| Some(value.abs()))
    }

    fn less_than(self, other: Self) -> Self::Mask {
        std::array::from_fn(|i| Some(self.values[i]?.less_than(other.values[i]?)))
    }

    fn equals(self, other: Self) -> Self::Mask {
        std::array::from_fn(|i| Some(self.values[i]?.equals(other.values[i]?)))
    }

    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        if_true.map_values(|if_true, i| {
            Some(TracedValue::select(mask[i]?, if_true, if_false.values[i]?))
        })
    }

    fn map_lanes(self, mask: Self::Mask, function: ScalarFunction) -> Self {
        self.map_values(|value, i| Some(value.map_lanes(mask[i]?, function)))
    }

    fn add_bits(self, bits: u64) -> Self {
        self.map_values(|value, _| Some(value.add_bits(bits)))
    }

    fn shift_left(self, bit_count: u32) -> Self {
        self.map_values(|value, _| Some(value.shift_left(bit_count)))
    }

    fn shift_right(self, bit_count: u32) -> Self {
        self.map_values(|value, _| Some(value.shift_right(bit_count)))
    }
}
