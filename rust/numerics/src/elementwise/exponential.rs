//! Exponentials, logarithms and the functions derived from them.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use super::{Real, select_max};

/// Adding this constant rounds to the nearest integer and stores it in the low mantissa bits.
pub(super) const ROUNDING_BIAS: f64 = 1.5 * (1_u64 << 52) as f64;
/// Cody-Waite split of ln 2: products of the high part with an exponent are exact.
const LN_2_HIGH: f64 = 0.6931471803691238;
const LN_2_LOW: f64 = 1.9082149292705877e-10;
const EXPONENT_BIAS: u64 = 1023;
const FRACTION_BITS: u32 = 52;
/// Below this argument, `exp` flushes to 0, because subnormals are slow and imprecise.
const EXP_UNDERFLOW: f64 = -707.0;
const EXP_OVERFLOW: f64 = 709.782712893384;
/// Below this argument, `expm1` rounds to -1.
const EXPM1_SATURATION: f64 = -80.0;

/// Chebyshev fit of (exp(r) - 1 - r) / r² on |r| <= ln 2 / 2.
const EXP_COEFFICIENTS: [f64; 10] = [
    0.5000000000000001,
    0.16666666666666669,
    0.041666666666624164,
    0.008333333333330065,
    0.0013888888917196719,
    0.00019841269863040545,
    2.4801521322368692e-05,
    2.7557268480310024e-06,
    2.7620075879983367e-07,
    2.5100375832561234e-08,
];

/// Chebyshev fit of (2 atanh(s) - 2s) / s³ in s², on |s| <= 3 - 2√2.
const LOG_COEFFICIENTS: [f64; 7] = [
    0.666666666666667,
    0.39999999999899505,
    0.28571428625975487,
    0.2222221113479508,
    0.18182889125261723,
    0.15331721600556042,
    0.14616449685043406,
];

/// Evaluates one linear term of Estrin's scheme, which shortens the dependency chain.
#[inline(always)]
fn evaluate_pair<R: Real>(x: R, coefficients: &[f64], index: usize) -> R {
    x.mul_add(x.splat(coefficients[index + 1]), x.splat(coefficients[index]))
}

/// Horner's scheme has a long dependency chain, but needs only one accumulator register.
#[inline(always)]
pub(super) fn evaluate_horner<R: Real>(x: R, coefficients: &[f64]) -> R {
    let degree = coefficients.len() - 1;
    let mut sum = x.splat(coefficients[degree]);
    for index in (0..degree).rev() {
        sum = sum.mul_add(x, x.splat(coefficients[index]));
    }
    sum
}

/// Returns `(p, s)` such that exp(x) = (1 + p) s 2^`exponent_offset`.
#[inline(always)]
fn decompose_exp<R: Real>(x: R, exponent_offset: u64) -> (R, R) {
    let shifted = x.mul_add(x.splat(LOG2_E), x.splat(ROUNDING_BIAS));
    let k = shifted - x.splat(ROUNDING_BIAS);
    let r = k.mul_add(x.splat(-LN_2_LOW), k.mul_add(x.splat(-LN_2_HIGH), x));
    let p = if r.has_register_pressure() {
        (evaluate_horner(r, &EXP_COEFFICIENTS) * r).mul_add(r, r)
    } else {
        let r2 = r * r;
        let r4 = r2 * r2;
        let low = evaluate_pair(r, &EXP_COEFFICIENTS, 0).mul_add(r2, r);
        let middle = evaluate_pair(r, &EXP_COEFFICIENTS, 4)
            .mul_add(r2, evaluate_pair(r, &EXP_COEFFICIENTS, 2));
        let high = evaluate_pair(r, &EXP_COEFFICIENTS, 8)
            .mul_add(r2, evaluate_pair(r, &EXP_COEFFICIENTS, 6));
        high.mul_add(r4, middle).mul_add(r4, low)
    };
    (p, shifted.add_bits(EXPONENT_BIAS - exponent_offset).shift_left(FRACTION_BITS))
}

#[inline(always)]
pub(super) fn exp<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("exp", &[x]) {
        return flush_underflow(x, y);
    }
    // The scale is halved because 2^1024 overflows even where (1 + p) 2^1024 is finite.
    let (p, half_scale) = decompose_exp(x, 1);
    let y = flush_underflow(x, p.mul_add(half_scale, half_scale) * x.splat(2.0));
    R::select(x.splat(EXP_OVERFLOW).less_than(x), x.splat(f64::INFINITY), y)
}

#[inline(always)]
fn flush_underflow<R: Real>(x: R, exp_x: R) -> R {
    R::select(x.less_than(x.splat(EXP_UNDERFLOW)), x.splat(0.0), exp_x)
}

#[inline(always)]
pub(super) fn expm1<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("expm1", &[x]) {
        return y;
    }
    let (p, half_scale) = decompose_exp(select_max([x, x.splat(EXPM1_SATURATION)]), 1);
    let y = p.mul_add(half_scale, half_scale - x.splat(0.5)) * x.splat(2.0);
    R::select(x.splat(EXP_OVERFLOW).less_than(x), x.splat(f64::INFINITY), y)
}

/// exp(-|x|).
#[inline(always)]
pub(super) fn exp_neg_abs<R: Real>(x: R) -> R {
    let x = -x.abs();
    if let Some(y) = R::call_builtin("exp", &[x]) {
        return flush_underflow(x, y);
    }
    let (p, scale) = decompose_exp(x, 0);
    flush_underflow(x, p.mul_add(scale, scale))
}

#[inline(always)]
pub(super) fn tanh<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("tanh", &[x]) {
        return y;
    }
    let exponent = x.abs() * x.splat(-2.0);
    let (p, scale) = decompose_exp(select_max([exponent, x.splat(EXPM1_SATURATION)]), 0);
    let expm1 = p.mul_add(scale, scale - x.splat(1.0));
    let magnitude = expm1 / (x.splat(-2.0) - expm1);
    R::select(x.less_than(x.splat(0.0)), -magnitude, magnitude)
}

/// k ln 2 + 2 atanh(s), which is log(2^k (1 + s) / (1 - s)).
#[inline(always)]
fn reconstruct_log<R: Real>(k: R, s: R) -> R {
    let z = s * s;
    if s.has_register_pressure() {
        return k.mul_add(
            s.splat(LN_2),
            evaluate_horner(z, &LOG_COEFFICIENTS).mul_add(z, s.splat(2.0)) * s,
        );
    }
    let z2 = z * z;
    let low =
        evaluate_pair(z, &LOG_COEFFICIENTS, 2).mul_add(z2, evaluate_pair(z, &LOG_COEFFICIENTS, 0));
    let high = z2.mul_add(s.splat(LOG_COEFFICIENTS[6]), evaluate_pair(z, &LOG_COEFFICIENTS, 4));
    k.mul_add(s.splat(LN_2), high.mul_add(z2 * z2, low).mul_add(s * z, s + s))
}

#[inline(always)]
pub(super) fn log<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("log", &[x]) {
        return y;
    }
    let (zero, one) = (x.splat(0.0), x.splat(1.0));
    let is_subnormal = x.less_than(x.splat(f64::MIN_POSITIVE));
    let normal = R::select(is_subnormal, x * x.splat((1_u64 << 54) as f64), x);
    // Decompose x as 2^k m, with m in [√½, √2).
    let shifted = normal.add_bits(1.0_f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let biased = shifted.shift_right(FRACTION_BITS).add_bits(ROUNDING_BIAS.to_bits());
    let bias = ROUNDING_BIAS + EXPONENT_BIAS as f64;
    let k = biased - R::select(is_subnormal, x.splat(bias + 54.0), x.splat(bias));
    let fraction = shifted.shift_left(64 - FRACTION_BITS).shift_right(64 - FRACTION_BITS);
    let m = fraction.add_bits(FRAC_1_SQRT_2.to_bits());
    let y = reconstruct_log(k, (m - one) / (m + one));
    let y = R::select(x.less_than(x.splat(f64::INFINITY)), y, x);
    let y = R::select(x.equals(zero), x.splat(f64::NEG_INFINITY), y);
    R::select(x.less_than(zero), x.splat(f64::NAN), y)
}

#[inline(always)]
pub(super) fn log1p<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("log1p", &[x]) {
        return y;
    }
    let sum = x + x.splat(1.0);
    // First-order correction for the rounding of `sum`. NaN only where log(sum) is not finite.
    let correction = (x - (sum - x.splat(1.0))) / sum;
    log(sum) + R::select(correction.equals(correction), correction, x.splat(0.0))
}

/// log(1 + t) for t in [0, 1].
#[inline(always)]
pub(super) fn log1p_unit_interval<R: Real>(t: R) -> R {
    if let Some(y) = R::call_builtin("log1p", &[t]) {
        return y;
    }
    let k = R::select(t.splat(SQRT_2 - 1.0).less_than(t), t.splat(1.0), t.splat(0.0));
    reconstruct_log(k, (t - k) / (t + t.splat(2.0) + k))
}

#[inline(always)]
pub(super) fn pow<R: Real>(a: R, b: R) -> R {
    if let Some(y) = R::call_builtin("pow", &[a, b]) {
        return y;
    }
    let (zero, one) = (a.splat(0.0), a.splat(1.0));
    let magnitude = exp(b * log(a.abs()));
    let half = b * a.splat(0.5);
    let non_even_power = R::select(is_integer(b), -magnitude, a.splat(f64::NAN));
    let signed = R::select(
        a.less_than(zero),
        R::select(is_integer(half), magnitude, non_even_power),
        magnitude,
    );
    R::select(b.equals(zero), one, R::select(a.equals(one), one, signed))
}

#[inline(always)]
fn is_integer<R: Real>(x: R) -> R::Mask {
    x.equals((x + x.splat(ROUNDING_BIAS)) - x.splat(ROUNDING_BIAS))
}

/// Least-squares fit of erf(x) / x - 1 in x², on |x| <= 1.
const ERF_COEFFICIENTS: [f64; 12] = [
    0.12837916709551256,
    -0.3761263890318347,
    0.11283791670943219,
    -0.026866170643026575,
    0.005223977605729029,
    -0.000854832591965114,
    0.0001205529346521502,
    -1.4924712509522804e-05,
    1.6447154868122808e-06,
    -1.6206608356867929e-07,
    1.3712628814674872e-08,
    -7.783072047256754e-10,
];

/// Least-squares fit of log(erfc(x)) in x - 1, weighted by erfc(x), on 1 <= x <= 6.
const LOG_ERFC_COEFFICIENTS: [f64; 16] = [
    -1.8496055099332491,
    -2.6389675142345284,
    -0.8431072563718378,
    -0.04156109778363656,
    0.010033822775230225,
    -0.0019778870879698963,
    0.00023726315582292394,
    2.643229428847911e-05,
    -2.7442085806608047e-05,
    9.982772222500174e-06,
    -2.421253426277529e-06,
    4.0055641503412913e-07,
    -3.7967169910285215e-08,
    1.9197972777413137e-10,
    3.859280663869887e-10,
    -3.090553340336299e-11,
];

#[inline(always)]
pub(super) fn erf<R: Real>(x: R) -> R {
    if let Some(y) = R::call_builtin("erf", &[x]) {
        return y;
    }
    let (one, magnitude) = (x.splat(1.0), x.abs());
    let central = evaluate_horner(x * x, &ERF_COEFFICIENTS).mul_add(x, x);
    // From 6 on, erf rounds to 1.
    let clamped = R::select(x.splat(6.0).less_than(magnitude), x.splat(6.0), magnitude);
    let (p, scale) = decompose_exp(evaluate_horner(clamped - one, &LOG_ERFC_COEFFICIENTS), 0);
    let tail = one - p.mul_add(scale, scale);
    R::select(one.less_than(magnitude), R::select(x.less_than(one), -tail, tail), central)
}
