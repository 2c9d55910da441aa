use std::time::Duration;

use storm_numerics::prox::Domain;

use super::*;
use crate::oracle::Rows;
use crate::testing::{Regression, build_set};
use crate::vector::{compute_max_norm, sample_uniform};

fn build_solver(oracle: Regression, is_convex: bool) -> Solver<Regression> {
    let dimension = oracle.features[0].len();
    let structure = Structure { is_convex, ridge: vec![0.0; dimension], ..Structure::default() };
    let settings =
        Settings { tol: 1e-6, seed: 0, x0: vec![0.0; dimension], start: vec![0.0; dimension] };
    let domain = build_set(Domain::Free, dimension, oracle.l1);
    Solver::new(oracle, structure, domain, settings).unwrap()
}

fn solve(mut solver: Solver<Regression>) -> (Solver<Regression>, f64) {
    solver.advance(10_000, Duration::MAX).unwrap();
    let value = solver.get_solution(true).unwrap().1;
    (solver, value)
}

#[test]
fn tall_problem_converges_in_few_passes() {
    let (mut solver, _) = solve(build_solver(Regression::logistic(200_000, 5), true));
    assert_eq!(solver.status(), Some(Status::Converged));
    assert!(solver.rows_read() < 5 * 200_000, "{} rows", solver.rows_read());
    let iterate = solver.oracle.evaluate(solver.x().to_vec(), Rows::All).unwrap();
    assert!(compute_max_norm(&iterate.gradient) < 1e-4);
}

#[test]
fn verification_finds_direction_between_nearly_equal_columns() {
    for (separation, dense_cost_factor) in
        [(1e-4, 1.0), (1e-9, 1.0), (1e-4, f64::INFINITY), (1e-7, f64::INFINITY)]
    {
        let mut oracle = Regression::least_squares(500, 30);
        let expected = solve(build_solver(oracle.clone(), true)).1;
        oracle.features.iter_mut().for_each(|row| row[1] = row[0] + separation * row[1]);
        oracle.dense_cost_factor = dense_cost_factor;
        let (solver, value) = solve(build_solver(oracle, true));
        assert!(solver.status().unwrap().is_converged(), "{separation}: {:?}", solver.status());
        assert!((value / expected - 1.0).abs() < 1e-6, "{separation}: {value} != {expected}");
    }
}

#[test]
fn start_at_maximum_is_left() {
    let mut oracle = Regression::least_squares(50, 1);
    oracle.features.fill(vec![1.0]);
    oracle.loss = |z, _| [(z * z - 1.0).powi(2) + 1.0, 4.0 * z * (z * z - 1.0), 12.0 * z * z - 4.0];
    let (solver, value) = solve(build_solver(oracle, false));
    assert_eq!(solver.status(), Some(Status::Converged));
    assert!(value - 1.0 < 1e-6);
}

#[test]
fn linear_objective_is_unbounded() {
    let mut oracle = Regression::least_squares(50, 3);
    oracle.loss = |z, _| [z, 1.0, 0.0];
    assert_eq!(solve(build_solver(oracle, true)).0.status(), Some(Status::Unbounded));
}

#[test]
fn interrupted_run_resumes_to_identical_result() {
    let mut oracle = Regression::logistic(400, 150);
    oracle.l1 = 0.01;
    let expected = solve(build_solver(oracle.clone(), true)).0;
    for fraction in sample_uniform(0, 0, 12) {
        let poll_count = usize::MAX - expected.oracle.remaining_poll_count;
        let mut interrupted = build_solver(oracle.clone(), true);
        interrupted.oracle.remaining_poll_count = 1 + (fraction.abs() * poll_count as f64) as usize;
        assert!(interrupted.advance(10_000, Duration::MAX).is_err());
        let mut resumed = build_solver(oracle.clone(), true);
        let snapshot = Snapshot::decode(&interrupted.save_snapshot().encode());
        resumed.resume(snapshot, interrupted.step_count(), 0).unwrap();
        assert_eq!(solve(resumed).0.x(), expected.x());
    }
}
