use crate::program::{FieldShape, Instruction, Level, Operation, Output, Program};

fn create_instruction(name: &str, ints: &[i64], args: &[usize], size: usize) -> Instruction {
    let operation = Operation::parse(name, ints, &[]).unwrap();
    Instruction { operation, args: args.to_vec(), size }
}

/// The batch mean of `row · x`, for three variables and one dataset.
fn create_program() -> Program {
    let gradient = vec![Output { instruction: 3, offset: 0 }];
    Program {
        instructions: vec![
            create_instruction("input", &[0], &[], 3),
            create_instruction("row_dot", &[0], &[0], 1),
            create_instruction("batch_mean", &[0, -1], &[1], 1),
            create_instruction("batch_mean", &[0, 0], &[1], 3),
        ],
        fields: vec![FieldShape { dataset: 0, width: 3, cardinality: 0 }],
        levels: vec![Level {
            datasets: vec![0],
            values: vec![Output { instruction: 2, offset: 3 }],
            jacobians: Vec::new(),
            jacobian_indices: Vec::new(),
            squared_norm_instruction: 2,
            checks: Vec::new(),
            rescaled_means: Vec::new(),
        }],
        folded_gradient: gradient.clone(),
        gradient,
        state_size: 4,
        callbacks: Vec::new(),
    }
}

#[track_caller]
fn assert_rejected(mutate: impl FnOnce(&mut Program), message: &str) {
    let mut program = create_program();
    mutate(&mut program);
    assert_eq!(program.validate(1).unwrap_err().to_string(), message);
}

#[test]
fn accepts_consistent_program_with_scalar_broadcast() {
    let mut program = create_program();
    program.instructions.push(create_instruction("mul", &[], &[0, 2], 3));
    program.validate(1).unwrap();
}

#[test]
fn reports_index_and_values_of_invalid_instruction() {
    let assert_error = |name, ints: &[i64], args: &[usize], size, message: &str| {
        assert_rejected(
            |program| program.instructions.push(create_instruction(name, ints, args, size)),
            &format!("instruction 4: {message}"),
        );
    };
    assert_error("add", &[], &[0, 0], 4, "operand size 3, expected 4");
    assert_error("add", &[], &[0], 3, "operand count 1, expected 2");
    assert_error("exp", &[], &[4], 1, "operand index 4, expected less than 4");
    assert_error("concat", &[], &[], 0, "size 0, expected 1 to 268435456");
    assert_error("input", &[2], &[], 3, "offset 2 plus size 3 exceeds state size 4");
    assert_error("load", &[1], &[], 3, "field index 1, expected less than 1");
    assert_error("row_dot", &[0], &[0], 2, "operand size 3, expected 6");
    assert_error("gather", &[0, 3], &[0], 2, "gather index 3, expected less than 3");
    assert_error("scatter", &[0, 1, 2], &[0], 2, "scatter index 2, expected less than 2");
    assert_error("matmul", &[1, 3, 2], &[0, 0], 2, "right operand size 3, expected 6");
    assert_error("batch_mean", &[1, -1], &[1], 1, "dataset index 1, expected less than 1");
    assert_error("call", &[0, -1], &[0], 1, "callback index 0, expected less than 0");
}

#[test]
fn rejects_negative_parameters_without_overflow() {
    for instruction in [
        create_instruction("input", &[-1], &[], 2),
        create_instruction("gather", &[-1], &[0], 1),
        create_instruction("matmul", &[-1, -3, -1], &[0, 0], 1),
    ] {
        let mut program = create_program();
        program.instructions.push(instruction);
        assert!(program.validate(1).is_err());
    }
}

#[test]
fn reports_invalid_fields_levels_and_gradients() {
    assert_rejected(
        |program| program.fields[0].dataset = 1,
        "field 0: dataset index 1, expected less than 1",
    );
    assert_rejected(
        |program| program.gradient[0].instruction = 9,
        "gradient: instruction index 9, expected less than 4",
    );
    assert_rejected(
        |program| program.folded_gradient[0].offset = 1,
        "gradient: output end offset 4, expected at most 3",
    );
    assert_rejected(
        |program| program.levels[0].values[0].offset = 4,
        "level 0: output of instruction 2: offset 4 plus size 1 exceeds state size 4",
    );
    assert_rejected(|program| program.levels.clear(), "the program has no levels");
}
