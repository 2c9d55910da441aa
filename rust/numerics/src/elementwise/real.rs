//! The arithmetic that function bodies are generic over, and its SIMD implementation.

use std::ops::{Add, Div, Mul, Neg, Sub};

use fearless_simd::prelude::*;

/// A function that machine code can call.
pub type ScalarFunction = extern "C" fn(f64) -> f64;

/// A vector of `f64` lanes with lane-wise arithmetic.
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    type Mask: Copy;
    /// Whether `self` is several interleaved vectors, which hide latency but use more registers.
    #[inline(always)]
    fn has_register_pressure(self) -> bool {
        false
    }
    /// Calls the function `name` of the target's C math library, if it has one. Only CUDA does.
    #[inline(always)]
    fn call_builtin(_name: &str, _args: &[Self]) -> Option<Self> {
        None
    }
    /// Broadcasts `value` to every lane. `self` only supplies the SIMD token or the IR builder.
    fn splat(self, value: f64) -> Self;
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    fn less_than(self, other: Self) -> Self::Mask;
    fn equals(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;
    /// Applies `function` to each lane where `mask` is true. The other lanes of the result are
    /// unspecified. This is a slow path for rare arguments.
    fn map_lanes(self, mask: Self::Mask, function: ScalarFunction) -> Self;
    /// Wrapping integer addition on the bit pattern of each lane. The shifts use it likewise.
    fn add_bits(self, bits: u64) -> Self;
    fn shift_left(self, bit_count: u32) -> Self;
    fn shift_right(self, bit_count: u32) -> Self;
}

/// The widest vector of instruction set `S`.
#[derive(Clone, Copy)]
pub struct NativeVector<S: Simd>(pub S::f64s);

macro_rules! impl_binary_operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<S: Simd> $trait for NativeVector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}
impl_binary_operators!(Add add, Sub sub, Mul mul, Div div);

impl<S: Simd> Neg for NativeVector<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(-self.0)
    }
}

impl<S: Simd> Real for NativeVector<S> {
    type Mask = <S::f64s as SimdBase<S>>::Mask;

    #[inline(always)]
    fn splat(self, value: f64) -> Self {
        Self(S::f64s::splat(self.0.token(), value))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.sqrt())
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(self.0.abs())
    }

    #[inline(always)]
    fn less_than(self, other: Self) -> Self::Mask {
        self.0.simd_lt(other.0)
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self::Mask {
        self.0.simd_eq(other.0)
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Self(mask.select(if_true.0, if_false.0))
    }

    #[inline(always)]
    fn map_lanes(mut self, mask: Self::Mask, function: ScalarFunction) -> Self {
        if mask.any_true() {
            std::hint::cold_path();
            self.0.as_mut_slice().iter_mut().for_each(|lane| *lane = function(*lane));
        }
        self
    }

    #[inline(always)]
    fn add_bits(self, bits: u64) -> Self {
        Self((self.0.bitcast::<S::u64s>() + bits).bitcast())
    }

    #[inline(always)]
    fn shift_left(self, bit_count: u32) -> Self {
        Self((self.0.bitcast::<S::u64s>() << bit_count).bitcast())
    }

    #[inline(always)]
    fn shift_right(self, bit_count: u32) -> Self {
        Self((self.0.bitcast::<S::u64s>() >> bit_count).bitcast())
    }
}
