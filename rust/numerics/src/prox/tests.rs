use fearless_simd::Level;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Domain, Prox, VariableBlock};

const INF: f64 = f64::INFINITY;

fn detect_levels() -> Vec<Level> {
    let best = Level::new();
    let mut levels = vec![best, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(best.as_sse4_2().map(Level::Sse4_2));
    #[cfg(target_arch = "x86_64")]
    levels.extend(best.as_avx2().map(Level::Avx2));
    levels.dedup_by_key(|level| std::mem::discriminant(level));
    levels
}

/// Applies the proximal map, and asserts that the result is equal at every SIMD level.
fn apply_prox(domain: &Domain, l1: &[f64], x: &[f64], step: f64) -> Vec<f64> {
    let block = VariableBlock { len: x.len(), domain: domain.clone(), l1: l1.to_vec() };
    let prox = Prox::new(vec![block]).unwrap();
    let mut results = detect_levels().into_iter().map(|level| {
        let mut result = x.to_vec();
        prox.apply(level, &mut result, step);
        result
    });
    let first = results.next().unwrap();
    for other in results {
        assert!(first.iter().zip(&other).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())));
    }
    first
}

fn create_simplex(total: f64, lower: f64, upper: f64, len: usize) -> Domain {
    Domain::Simplex { total, lower: vec![lower; len], upper: vec![upper; len] }
}

/// Solves the optimality conditions by bisection on the constraint's multiplier.
fn solve_by_bisection(domain: &Domain, l1: &[f64], x: &[f64], step: f64) -> Vec<f64> {
    let soft_threshold = |i: usize, shift: f64, extra_threshold: f64| {
        let (value, threshold) = (x[i] - shift, step * l1.get(i).unwrap_or(&0.0) + extra_threshold);
        value.signum() * (value.abs() - threshold).max(0.0)
    };
    let compute_element = |i: usize, t: f64| match domain {
        Domain::Free => soft_threshold(i, 0.0, 0.0),
        Domain::Box { lower, upper } => soft_threshold(i, 0.0, 0.0).clamp(lower[i], upper[i]),
        Domain::Ball { .. } => soft_threshold(i, 0.0, 0.0) / (1.0 + t.max(0.0)),
        Domain::L1Ball { .. } => soft_threshold(i, 0.0, t.max(0.0)),
        Domain::Simplex { lower, upper, .. } => soft_threshold(i, t, 0.0).clamp(lower[i], upper[i]),
    };
    let compute_point = |t: f64| (0..x.len()).map(|i| compute_element(i, t)).collect::<Vec<_>>();
    let (mut low, mut high) = (-1e6, 1e6);
    for _ in 0..80 {
        let middle = 0.5 * (low + high);
        *(if compute_residual(domain, &compute_point(middle)) > 0.0 {
            &mut low
        } else {
            &mut high
        }) = middle;
    }
    compute_point(high)
}

fn compute_residual(domain: &Domain, x: &[f64]) -> f64 {
    match domain {
        Domain::Free | Domain::Box { .. } => 0.0,
        Domain::Ball { radius } => x.iter().map(|x| x * x).sum::<f64>().sqrt() - radius,
        Domain::L1Ball { radius } => x.iter().map(|x| x.abs()).sum::<f64>() - radius,
        Domain::Simplex { total, .. } => x.iter().sum::<f64>() - total,
    }
}

fn assert_feasible(domain: &Domain, x: &[f64]) {
    assert!(x.iter().all(|x| x.is_finite()), "{x:?}");
    if let Domain::Box { lower, upper } | Domain::Simplex { lower, upper, .. } = domain {
        assert!((0..x.len()).all(|i| lower[i] <= x[i] && x[i] <= upper[i]), "{x:?}");
    }
    let residual = compute_residual(domain, x);
    let violation =
        if matches!(domain, Domain::Simplex { .. }) { residual.abs() } else { residual };
    assert!(
        violation <= 1e-12 * x.iter().fold(1.0, |sum, x| sum + x.abs()),
        "constraint violation {violation}: {x:?}"
    );
}

fn generate_domains(len: usize) -> impl Strategy<Value = Domain> {
    let generate_margin = || prop_oneof![1 => Just(0.0), 8 => 0.0..1.0, 1 => Just(INF)];
    let intervals =
        prop::collection::vec((-1.0..1.0f64, generate_margin(), generate_margin()), len);
    (0..9, 0.01..5.0f64, intervals).prop_map(move |(kind, size, intervals)| {
        let lower = intervals.iter().map(|(center, below, _)| center - below).collect();
        let upper = intervals.iter().map(|(center, _, above)| center + above).collect();
        match kind {
            0 => Domain::Free,
            1 => Domain::Box { lower, upper },
            2 => Domain::Box { lower: vec![-size; len], upper: vec![0.5; len] },
            3 => Domain::Ball { radius: size },
            4 => Domain::L1Ball { radius: size },
            5 if len > 0 => create_simplex(size, 0.0, INF, len),
            6 if len > 0 => create_simplex(1.0, 0.0, (1.0 + size.floor()) / len as f64, len),
            7 if len > 0 => create_simplex(0.0, -size, size, len),
            _ => Domain::Simplex {
                total: intervals.iter().map(|interval| interval.0).sum(),
                lower,
                upper,
            },
        }
    })
}

/// A domain, L1 weights and a point with ties and zeros.
fn generate_cases() -> impl Strategy<Value = (Domain, Vec<f64>, Vec<f64>)> {
    prop_oneof![0..=16usize, 0..=200usize].prop_flat_map(|len| {
        let weights = prop::collection::vec(prop_oneof![Just(0.0), 0.0..1.0], len);
        let element = prop_oneof![6 => -1.0..1.0, 1 => Just(0.0), 1 => Just(0.5)];
        (
            generate_domains(len),
            prop_oneof![Just(vec![]), weights],
            prop::collection::vec(element, len),
        )
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn prox_matches_bisection(
        (domain, l1, x) in generate_cases(),
        scale in prop::sample::select(vec![1e-6, 0.01, 1.0, 300.0]),
        step in 0.0..1.0,
        is_near_domain: bool,
    ) {
        let start =
            if is_near_domain { apply_prox(&domain, &[], &x, 0.0) } else { vec![0.0; x.len()] };
        let x: Vec<f64> = x.iter().rev().zip(start).map(|(x, start)| start + scale * x).collect();
        let result = apply_prox(&domain, &l1, &x, step * scale);
        assert_feasible(&domain, &result);
        let reference = solve_by_bisection(&domain, &l1, &x, step * scale);
        for (actual, expected) in result.iter().zip(reference) {
            let error = (actual - expected).abs();
            prop_assert!(error <= 1e-12 * (1.0 + scale), "got {actual}, expected {expected}");
            // At a non-differentiable point, rounding determines whether the element is zero.
            prop_assert!(expected != 0.0 || *actual == 0.0 || actual.abs() < 1e-14 * (1.0 + scale));
        }
    }

    #[test]
    fn large_input_yields_feasible_point(
        (domain, l1, x) in generate_cases(),
        scale in prop::sample::select(vec![1.0, 1e9, 1e17, 1e300]),
        shift in prop::sample::select(vec![0.0, 1e6, -1e17, 1e17, 1e300]),
        step in prop::sample::select(vec![1.0, 1e17]),
    ) {
        let x: Vec<f64> = x.iter().map(|x| shift + scale * x).collect();
        assert_feasible(&domain, &apply_prox(&domain, &l1, &x, step));
    }

    #[test]
    fn non_finite_input_stays_non_finite(
        (domain, l1, mut x) in generate_cases(),
        non_finite in prop::sample::select(vec![f64::NAN, INF, -INF]),
        index: usize,
    ) {
        prop_assume!(!x.is_empty());
        let index = index % x.len();
        x[index] = non_finite;
        prop_assert!(!apply_prox(&domain, &l1, &x, 0.5)[index].is_finite());
    }
}

#[test]
fn sorting_networks_sort_all_binary_patterns() {
    // By the zero-one principle, a network that sorts all binary inputs sorts all inputs.
    for len in 1..=14 {
        for pattern in 1..1u32 << len {
            let x: Vec<f64> = (0..len).map(|i| f64::from(2 * (pattern >> i & 1))).collect();
            let scale = 0.5 / f64::from(pattern.count_ones());
            let result = apply_prox(&create_simplex(1.0, 0.0, INF, len), &[], &x, 0.0);
            assert!(result.iter().zip(&x).all(|(actual, x)| (actual - x * scale).abs() < 1e-14));
        }
    }
}

#[test]
fn thresholded_elements_are_exactly_zero() {
    let (x, l1) = ([0.9, 0.05, -0.05, 0.7], [0.5; 4]);
    let box_domain = Domain::Box { lower: vec![-1.0; 4], upper: vec![1.0; 4] };
    let balls = [Domain::Ball { radius: 0.1 }, Domain::L1Ball { radius: 0.5 }];
    let simplices = [create_simplex(1.0, 0.0, INF, 4), create_simplex(1.0, -1.0, 0.55, 4)];
    for domain in [[Domain::Free, box_domain], balls, simplices].as_flattened() {
        let result = apply_prox(domain, &l1, &x, 1.0);
        assert_eq!([result[1].to_bits(), result[2].to_bits()], [0, 0], "{domain:?}");
    }
}

#[test]
fn large_tied_elements_project_to_equal_values() {
    for len in [4, 16, 128] {
        for large in [1e17, -1e17, f64::MAX, f64::MIN] {
            for domain in [create_simplex(1.0, 0.0, INF, len), create_simplex(1.0, -1.0, 0.5, len)]
            {
                assert_eq!(
                    apply_prox(&domain, &[], &vec![large; len], 0.0),
                    vec![1.0 / len as f64; len]
                );
            }
        }
    }
    let asymmetric = Domain::Simplex { total: 1.0, lower: vec![0.4, 0.0], upper: vec![INF; 2] };
    assert_eq!(apply_prox(&asymmetric, &[], &[1e17; 2], 0.0), [0.5; 2]);
    assert_eq!(apply_prox(&Domain::Ball { radius: 2.0 }, &[], &[f64::MAX; 4], 0.0), [1.0; 4]);
    assert_eq!(apply_prox(&Domain::L1Ball { radius: 2.0 }, &[], &[1e17, -1e17], 0.0), [1.0, -1.0]);
}

#[test]
fn blocks_cover_consecutive_ranges() {
    let free = VariableBlock { len: 1, domain: Domain::Free, l1: vec![0.0] };
    assert!(Prox::new(vec![free.clone()]).unwrap().is_identity());
    let weights = VariableBlock { len: 2, domain: create_simplex(1.0, 0.0, INF, 2), l1: vec![] };
    let lasso = VariableBlock { len: 2, domain: Domain::Free, l1: vec![1.0, 2.0] };
    let prox = Prox::new(vec![free, weights, lasso]).unwrap();
    let mut x = [7.0, 1.0, 0.5, -3.0, 0.5];
    assert_eq!((prox.len(), prox.is_identity(), prox.compute_penalty(&x)), (5, false, 4.0));
    prox.apply(Level::new(), &mut x, 0.5);
    assert_eq!(x, [7.0, 0.75, 0.25, -2.5, 0.0]);
}

#[test]
fn rejects_infeasible_or_invalid_blocks() {
    let is_rejected = |domain, l1| Prox::new(vec![VariableBlock { len: 2, domain, l1 }]).is_err();
    for domain in [
        create_simplex(1.0, 0.6, INF, 2),
        create_simplex(1.0, 0.0, 0.4, 2),
        create_simplex(f64::NAN, 0.0, INF, 2),
        create_simplex(1.0, 0.0, INF, 3),
        Domain::Box { lower: vec![1.0; 2], upper: vec![0.0; 2] },
        Domain::Box { lower: vec![INF; 2], upper: vec![INF; 2] },
        Domain::Ball { radius: -1.0 },
        Domain::L1Ball { radius: f64::NAN },
    ] {
        assert!(is_rejected(domain, vec![]));
    }
    assert!(is_rejected(Domain::Free, vec![1.0]) && is_rejected(Domain::Free, vec![1.0, -1.0]));
}
