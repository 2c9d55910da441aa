//! Executes small programs through the public interface.

use std::sync::Arc;

use fearless_simd::Level as SimdLevel;
use storm_ir::lower::tasks::{EstimateSpec, Task};
use storm_ir::plan::{SPACE_COUNT, Space};
use storm_ir::program::{
    BatchReduction, FieldShape, Instruction, Level, Operation, Output, Program,
};
use storm_numerics::buffer::Buffer;
use storm_numerics::dispatch;
use storm_numerics::elementwise::Function;
use storm_numerics::prox::{Domain, Prox, VariableBlock};
use storm_numerics::simd::{detect_simd_levels, get_jit_vector_width};

use crate::data::{Field, FloatArray, Table};
use crate::executor::Executor;
use crate::interpreter::tile::row_table::{RowTable, RowWeights};
use crate::interpreter::tile::stage::Stage;
use crate::kernels::tile::Lanes;
use crate::kernels::value::Value;
use crate::model::Model;
use crate::parallel::ParallelContext;
use crate::tile::TileExecutor;

/// Creates a model of the mean over `rows` of `function(w * row, w) + w * row`. The state is `w`,
/// then that mean.
fn create_model(function: Function, rows: &[f64], simd: SimdLevel) -> Arc<Model> {
    let mean = BatchReduction { dataset: 0, outer_field: None, group_keys: vec![], is_max: false };
    let instructions = [
        (Operation::Input { offset: 0 }, vec![]),
        (Operation::Load { field: 0 }, vec![]),
        (Operation::Map(Function::Mul), vec![0, 1]),
        (Operation::Map(function), [2, 0][..function.arity()].to_vec()),
        (Operation::Map(Function::Add), vec![3, 2]),
        (Operation::BatchReduction(mean), vec![4]),
    ];
    let level = Level {
        datasets: vec![0],
        values: vec![Output { instruction: 5, offset: 1 }],
        jacobians: vec![],
        jacobian_indices: vec![],
        squared_norm_instruction: 0,
        checks: vec![],
        rescaled_means: vec![],
    };
    let program = Program {
        instructions: instructions
            .map(|(operation, args)| Instruction { operation, args, size: 1 })
            .into(),
        fields: vec![FieldShape { dataset: 0, width: 1, cardinality: 0 }],
        levels: vec![level],
        gradient: vec![Output { instruction: 0, offset: 0 }],
        folded_gradient: vec![],
        state_size: 2,
        callbacks: vec![],
    };
    let field = Field {
        values: FloatArray::F64(rows.to_vec().into()),
        csr_index: None,
        stride: 1,
        start: 0,
        width: 1,
        cardinality: 0,
        group_fractions: vec![],
    };
    let prox = Prox::new(vec![VariableBlock { len: 1, domain: Domain::Free, l1: vec![] }]).unwrap();
    let tables = vec![Table::new(rows.len(), None).unwrap()];
    Arc::new(Model::new(program, tables, vec![field], vec![], prox, simd).unwrap())
}

fn create_executor(model: &Arc<Model>) -> Executor {
    let mut executor = Executor::new(model.clone(), ParallelContext::new(1, Box::new(|| false)));
    executor.current[0] = 0.5;
    executor.streams.set_samplers(0, None).unwrap();
    executor
}

fn create_mean_task() -> Task {
    Task::Estimate(EstimateSpec::new_values_only(0))
}

/// The mean in one lane of a tile, with machine code if `batch_size` is set.
fn compute_tile_mean(
    model: &Model,
    rows: &[usize],
    batch_size: Option<usize>,
    space_size: usize,
) -> f64 {
    let stages =
        Stage::build_stages(model, &model.get_plan(create_mean_task()).unwrap().ops, batch_size)
            .unwrap();
    let mut tile = TileExecutor::new(model, model, vec![], [space_size; SPACE_COUNT]);
    tile.get_space_mut(Space::Current)[0] = Lanes::splat(0.5);
    let mut table = RowTable::default();
    table.reset(0, 1);
    for stage in &stages {
        if let Stage::Pass(pass) = stage {
            let (segment, weights) =
                (table.begin_segment(pass), vec![1.0 / rows.len() as f64; rows.len()]);
            table.push_rows(&model.fields, rows, RowWeights::PerRow(&weights));
            dispatch!(model.simd, simd => tile.execute_pass(simd, &table, segment, &[], false));
        } else {
            dispatch!(model.simd, simd => tile.execute_stage(simd, stage));
        }
    }
    tile.get_space(Space::Current)[1].0[5]
}

fn iter_jit_levels() -> impl Iterator<Item = SimdLevel> {
    let levels = detect_simd_levels().into_iter().map(|(_, level)| level);
    levels.filter(|&level| get_jit_vector_width(level).is_some())
}

#[test]
fn interpreter_machine_code_and_tiles_agree_on_every_function() {
    // The large rows take the scalar path of `sin` and `cos`.
    for rows in [[0.25, 1.5, 3.0, 7.0], [0.25, 3e7, 5e8, 7.0]] {
        for (&function, simd) in Function::ALL
            .iter()
            .flat_map(|function| iter_jit_levels().map(move |simd| (function, simd)))
        {
            for batch_size in [1, 7, 83] {
                let model = create_model(function, &rows, simd);
                let mut executor = create_executor(&model);
                executor.streams.sample_batches(0, batch_size, false).unwrap();
                executor.run_task(create_mean_task()).unwrap();
                let expected = std::mem::take(&mut executor.current[1]);
                let step = model.get_compiled_step(&[create_mean_task()], Some(batch_size));
                executor.repeat_compiled_step(&step.unwrap(), |_| false).unwrap();
                let indices = executor.streams.get_batch(0).get_row_indices().unwrap();
                let [tile, compiled_tile] = [None, Some(batch_size)]
                    .map(|size| compute_tile_mean(&model, indices, size, 256));
                let means = [executor.current[1], tile, compiled_tile];
                let is_close =
                    |mean: f64| mean == expected || (mean / expected - 1.0).abs() < 1e-14;
                assert!(
                    means.into_iter().all(is_close),
                    "{function:?} on {batch_size} rows: {means:?}, expected {expected}"
                );
            }
        }
    }
}

#[test]
#[should_panic = "the plan belongs to another model"]
fn executor_rejects_plan_of_another_model() {
    let [model, other] =
        [(); 2].map(|()| create_model(Function::Exp, &[1.0], SimdLevel::baseline()));
    let _ = create_executor(&model).execute_plan(&other.get_plan(create_mean_task()).unwrap());
}

/// Returns the message with which `operation` panics.
fn catch_panic<T>(operation: impl FnOnce() -> T) -> &'static str {
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(operation));
    result.err().and_then(|payload| payload.downcast_ref().copied()).unwrap_or_default()
}

#[test]
fn machine_code_rejects_other_model_wrong_batch_and_short_space() {
    for simd in iter_jit_levels() {
        let [model, other] = [(); 2].map(|()| create_model(Function::Exp, &[1.0], simd));
        let step = model.get_compiled_step(&[create_mean_task()], Some(4)).unwrap();
        let execute_step = |executor: &mut Executor| {
            catch_panic(|| executor.repeat_compiled_step(&step, |_| false))
        };
        assert_eq!(execute_step(&mut create_executor(&other)), "the step belongs to another model");

        let mut executor = create_executor(&model);
        assert_eq!(execute_step(&mut executor), "a batch does not fit the step");
        executor.streams.sample_batches(0, 3, false).unwrap();
        assert_eq!(execute_step(&mut executor), "a batch does not fit the step");

        executor.streams.sample_batches(0, 4, false).unwrap();
        executor.previous = Buffer::default();
        let expected = "a space is too short for machine code";
        assert_eq!(execute_step(&mut executor), expected);
        assert_eq!(catch_panic(|| compute_tile_mean(&model, &[0], Some(1), 1)), expected);
    }
}
