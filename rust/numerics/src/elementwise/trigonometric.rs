//! Trigonometric functions.

use std::f64::consts::{FRAC_1_PI, FRAC_PI_2, FRAC_PI_4, SQRT_2};

use super::exponential::{ROUNDING_BIAS, evaluate_horner};
use super::{Real, ScalarFunction};

/// Cody-Waite split of π. The first three parts have 30 bits, so their products with a multiple of
/// 1/2 below 2^22 are exact, even without a fused multiply-add.
const PI_PARTS: [f64; 4] =
    [3.141592651605606, 1.9841871583270443e-09, 1.03403659577805e-18, 5.807711947958721e-28];
/// The largest argument that [`PI_PARTS`] can reduce. Larger ones use the scalar library function.
const MAX_REDUCIBLE_ARGUMENT: f64 = 1.3e7;

/// Least-squares fit of (sin(r) - r) / r³ in r², on |r| <= π / 2.
const SIN_COEFFICIENTS: [f64; 8] = [
    -0.16666666666666666,
    0.008333333333333208,
    -0.00019841269841213365,
    2.7557319211743336e-06,
    -2.5052106921462932e-08,
    1.6058941893066305e-10,
    -7.643043127743674e-13,
    2.7216737920861873e-15,
];

/// Least-squares fit of (atan(t) - t) / t³ in t², on |t| <= tan(π / 8).
const ARCTAN_COEFFICIENTS: [f64; 11] = [
    -0.33333333333333187,
    0.19999999999951162,
    -0.14285714279986597,
    0.11111110774144752,
    -0.09090897515236795,
    0.07692056255596419,
    -0.06663062308672647,
    0.05847605334984511,
    -0.050381006125094815,
    0.038035620935304756,
    -0.01787709907094219,
];

#[inline(always)]
pub(super) fn sin<R: Real>(x: R) -> R {
    extern "C" fn compute_scalar_sin(x: f64) -> f64 {
        x.sin()
    }
    if let Some(y) = R::call_builtin("sin", &[x]) {
        return y;
    }
    evaluate_shifted_sin(x, 0.0, compute_scalar_sin)
}

#[inline(always)]
pub(super) fn cos<R: Real>(x: R) -> R {
    extern "C" fn compute_scalar_cos(x: f64) -> f64 {
        x.cos()
    }
    if let Some(y) = R::call_builtin("cos", &[x]) {
        return y;
    }
    evaluate_shifted_sin(x, 0.5, compute_scalar_cos)
}

/// sin(x + `phase` π), which `fallback` must compute as well.
#[inline(always)]
fn evaluate_shifted_sin<R: Real>(x: R, phase: f64, fallback: ScalarFunction) -> R {
    // With k = round(x / π + phase), the result is (-1)^k sin(x - (k - phase) π).
    let shifted = x.mul_add(x.splat(FRAC_1_PI), x.splat(phase)) + x.splat(ROUNDING_BIAS);
    let multiple = (shifted - x.splat(ROUNDING_BIAS)) - x.splat(phase);
    let sign = shifted.shift_left(63).add_bits(1.0_f64.to_bits());
    let mut r = x;
    for part in PI_PARTS {
        r = multiple.mul_add(x.splat(-part), r);
    }
    let y = evaluate_odd_polynomial(r * sign, &SIN_COEFFICIENTS);
    let is_large = x.splat(MAX_REDUCIBLE_ARGUMENT).less_than(x.abs());
    R::select(is_large, x.map_lanes(is_large, fallback), y)
}

/// x + x³ p(x²), where p has the given coefficients.
#[inline(always)]
fn evaluate_odd_polynomial<R: Real>(x: R, coefficients: &[f64]) -> R {
    let square = x * x;
    evaluate_horner(square, coefficients).mul_add(square * x, x)
}

#[inline(always)]
pub(super) fn arctan<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("atan", &[x]) {
        return y;
    }
    // Subtract the nearest multiple of π / 4 from the angle.
    let (zero, one, a) = (x.splat(0.0), x.splat(1.0), x.abs());
    let is_medium = x.splat(SQRT_2 - 1.0).less_than(a);
    let is_large = x.splat(SQRT_2 + 1.0).less_than(a);
    let numerator = R::select(is_large, x.splat(-1.0), R::select(is_medium, a - one, a));
    let denominator = R::select(is_large, a, R::select(is_medium, a + one, one));
    let offset =
        R::select(is_large, x.splat(FRAC_PI_2), R::select(is_medium, x.splat(FRAC_PI_4), zero));
    let magnitude = offset + evaluate_odd_polynomial(numerator / denominator, &ARCTAN_COEFFICIENTS);
    R::select(x.less_than(zero), -magnitude, magnitude)
}
