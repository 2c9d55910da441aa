use storm_numerics::prox::Domain;

use super::*;
use crate::hessian::HessianRequest;
use crate::lower_bound::compute_duality_gap;
use crate::oracle::Rows;
use crate::testing::{Regression, build_set, build_simplex};

const DIMENSION: usize = 40;

fn list_sets() -> Vec<(FeasibleSet, f64)> {
    let bounds = |value: f64| vec![value; DIMENSION];
    let domains = [
        Domain::Box { lower: bounds(-0.1), upper: bounds(0.3) },
        build_simplex(DIMENSION),
        Domain::Simplex { total: 1.0, lower: bounds(-0.1), upper: bounds(0.1) },
        Domain::Ball { radius: 0.5 },
        Domain::L1Ball { radius: 2.0 },
    ];
    domains
        .iter()
        .flat_map(|domain| [0.0, 0.02].map(|l1| (build_set(domain.clone(), DIMENSION, l1), l1)))
        .collect()
}

/// Takes one step on least squares. Returns it with the actual decrease and the duality gap after it.
fn take_step(set: &FeasibleSet, l1: f64, row_count: usize, is_dense: bool) -> (Step, f64, f64) {
    let mut oracle = Regression::least_squares(row_count, DIMENSION);
    oracle.l1 = l1;
    let iterate =
        oracle.evaluate(set.project(&[0.0; DIMENSION], &[1.0; DIMENSION]), Rows::All).unwrap();
    let request = HessianRequest {
        iterate: &iterate,
        rows: Rows::All,
        imputation_row_count: row_count,
        value_scale: 1.0,
        previous: None,
    };
    let exact = ExactCurvature {
        iterate: &iterate,
        rows: Rows::All,
        tolerance: 1e-12,
        curvature_floor: 1e-23,
        raised_floor_margin: 0.0,
        min_preconditioner_ratio: 1.0,
        strong_convexity: &[],
        difference_scale: 1.0,
        max_product_count: 100_000,
    };
    let (model, curvature) = if is_dense {
        (request.compute_dense(&mut oracle, (0..DIMENSION).collect()), Curvature::Dense(exact))
    } else {
        (request.compute_diagonal(&mut oracle, set, &[]), Curvature::Exact(exact))
    };
    let step = Subproblem { oracle: &mut oracle, set, model: &mut model.unwrap() }
        .solve(&iterate, curvature)
        .unwrap();
    let next = oracle.evaluate(step.x.clone(), Rows::All).unwrap();
    (step, iterate.value - next.value, compute_duality_gap(set, &[], &next.x, &next.gradient))
}

#[test]
fn one_step_minimizes_quadratic_on_every_domain() {
    for (index, (set, l1)) in list_sets().iter().enumerate() {
        for (row_count, is_dense) in [(200, true), (200, false), (15, true), (15, false)] {
            let (step, decrease, gap) = take_step(set, *l1, row_count, is_dense);
            let case = format!("set {index}, {row_count} rows, dense: {is_dense}");
            let has_ball = set
                .constraints
                .iter()
                .any(|ball| ball.kind != crate::feasible_set::ConstraintKind::Sum);
            assert!((step.predicted_decrease - decrease).abs() < 1e-9, "{case}");
            assert!(step.remainder <= 0.2 * decrease, "{case}: remainder {}", step.remainder);
            assert!(has_ball || gap < 1e-5, "{case}: gap {gap}");
            crate::testing::assert_close(&set.project(&step.x, &[1.0; DIMENSION]), &step.x, 1e-12);
        }
    }
}

#[test]
fn working_set_holds_support_and_largest_violators() {
    let set = build_set(Domain::Free, 1000, 1.0);
    let mut iterate = Iterate {
        x: vec![0.0; 1000],
        value: 0.0,
        gradient: (0..1000).map(|j| f64::from(j) / 500.0).collect(),
    };
    iterate.x[3] = 1.0;
    let variables = working_set::select(&set, &iterate, false).variables;
    assert_eq!(variables, [3].into_iter().chain(936..1000).collect::<Vec<_>>());
    assert!(working_set::is_outdated(&set, &iterate, &variables));
    assert!(working_set::select(&set, &iterate, true).variables.contains(&501));
}
