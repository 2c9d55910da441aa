use std::f64::consts::FRAC_PI_2;

use fearless_simd::prelude::*;

use super::{Function, NativeVector, generate_cuda_functions};
use crate::dispatch;
use crate::simd::detect_simd_levels;

const SPECIAL_VALUES: [f64; 8] =
    [0.0, 1.0, -1.0, 5e-324, f64::MAX, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

/// Applies `transform` to a low-discrepancy sequence in (-1, 1), and appends the special values.
fn generate_inputs(transform: fn(f64) -> f64) -> Vec<f64> {
    let generate_uniform = |index| (f64::from(index) * 0.618_033_988_749_895).fract() * 2.0 - 1.0;
    (1..=10_000).map(generate_uniform).map(transform).chain(SPECIAL_VALUES).collect()
}

/// Inputs of both signs and of all magnitudes.
fn generate_wide_inputs() -> Vec<f64> {
    let transforms: [fn(f64) -> f64; 5] =
        [|u| 1.3 * u, |u| 7.0 * u, |u| 706.9 * u, |u| (720.0 * u).exp(), |u| -(40.0 * u).exp()];
    transforms.into_iter().flat_map(generate_inputs).collect()
}

fn apply_function<S: Simd>(simd: S, function: Function, inputs: &[f64]) -> Vec<f64> {
    let apply_to_chunk = |chunk: &[f64]| {
        let vector = NativeVector::<S>(S::f64s::from_fn(simd, |lane| chunk[lane % chunk.len()]));
        function.visit([vector; 2]).0.as_slice()[..chunk.len()].to_vec()
    };
    inputs.chunks(S::f64s::LEN).flat_map(apply_to_chunk).collect()
}

/// Checks `function` on `inputs` to within `max_ulps` units in the last place, at every SIMD level.
fn check_function(function: Function, reference: fn(f64) -> f64, inputs: &[f64], max_ulps: f64) {
    for (name, level) in detect_simd_levels() {
        let outputs = dispatch!(level, simd => apply_function(simd, function, inputs));
        for (&x, actual) in inputs.iter().zip(outputs) {
            let expected = reference(x);
            let ulp = expected.abs().next_up() - expected.abs();
            let is_accurate = actual == expected
                || (actual.is_nan() && expected.is_nan())
                || (actual - expected).abs() <= max_ulps * ulp;
            assert!(
                is_accurate,
                "{function:?}({x:e}) at {name} is {actual:e}, expected {expected:e}"
            );
        }
    }
}

#[test]
fn exponentials_meet_ulp_bounds() {
    let inputs =
        [generate_inputs(|u| 706.9 * u), generate_inputs(|u| 1.3 * u), vec![709.78, 709.79]]
            .concat();
    check_function(Function::Exp, f64::exp, &inputs, 2.0);
    check_function(Function::ExpNegAbs, |x| (-x.abs()).exp(), &inputs[..inputs.len() - 2], 2.0);
    let inputs = [inputs, generate_wide_inputs()].concat();
    check_function(Function::Expm1, f64::exp_m1, &inputs, 3.0);
    check_function(Function::Tanh, f64::tanh, &inputs, 4.0);
    check_function(Function::Erf, libm::erf, &inputs, 3.0);
}

#[test]
fn logarithms_meet_ulp_bounds() {
    let inputs = [generate_wide_inputs(), generate_inputs(|u| 1.0 + 0.7 * u)].concat();
    check_function(Function::Log, f64::ln, &inputs, 3.0);
    check_function(Function::Log1p, f64::ln_1p, &inputs, 3.0);
}

#[test]
fn trigonometric_functions_meet_ulp_bounds() {
    // Argument reduction cancels most digits near the multiples of π / 2.
    let near_roots = generate_inputs(|u| (1e7 * u).round() * FRAC_PI_2);
    let inputs = [generate_wide_inputs(), generate_inputs(|u| 2e7 * u), near_roots].concat();
    check_function(Function::Sin, libm::sin, &inputs, 3.0);
    check_function(Function::Cos, libm::cos, &inputs, 3.0);
    check_function(Function::Arctan, libm::atan, &inputs, 3.0);
}

#[test]
fn degree_rules_identify_polynomials() {
    assert_eq!(Function::Sub.compute_degree([1, 2]), Some(2));
    assert_eq!(Function::Square.compute_degree([2, 2]), Some(4));
    assert_eq!(Function::Div.compute_degree([1, 0]), Some(1));
    assert_eq!(Function::Div.compute_degree([0, 1]), None);
    assert_eq!(Function::Sin.compute_degree([0, 0]), Some(0));
    assert_eq!(Function::Sin.compute_degree([1, 1]), None);
}

#[test]
fn cuda_source_defines_every_function_and_calls_builtins() {
    let source = generate_cuda_functions();
    for function in Function::ALL {
        assert!(source.contains(&format!("INLINE double {}(", function.name())), "{function:?}");
    }
    assert!(
        source.contains("arctan(double v0, double v1) { const auto v2 = ::atan(v0); return v2; }")
    );
}
