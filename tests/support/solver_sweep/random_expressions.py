"""Random compositions of operations in two variables, which test the curvature rules."""

from __future__ import annotations

import numpy as np

from tests.support.solver_sweep.data import choose_option
from tests.support.solver_sweep.formula import Block, FormulaCase

UNARY_OPERATIONS = {
    "-({})": lambda m, a: -a,
    "({})**2": lambda m, a: a**2,
    "exp(({}) / 3)": lambda m, a: np.exp(a / 3),
    "abs({})": lambda m, a: m.abs(a),
    "tanh({})": lambda m, a: np.tanh(a),
    "softplus({})": lambda m, a: m.softplus(a),
    "huber({}, delta=1)": lambda m, a: m.huber(a, delta=1),
    "maximum({}, 0)": lambda m, a: m.maximum(a, 0),
    "log1p(({})**2)": lambda m, a: np.log1p(a**2),
    "sqrt(1 + ({})**2)": lambda m, a: np.sqrt(1 + a**2),
    "1 / (1 + exp({}))": lambda m, a: 1 / (1 + np.exp(a)),
    "({}) - 1": lambda m, a: a - 1,
}
BINARY_OPERATIONS = {
    "({}) + ({})": lambda m, a, b: a + b,
    "({}) - ({})": lambda m, a, b: a - b,
    "({}) * ({})": lambda m, a, b: a * b,
    "maximum({}, {})": lambda m, a, b: m.maximum(a, b),
    "log(exp({}) + exp({}))": lambda m, a, b: np.log(np.exp(a) + np.exp(b)),
}
LEAVES = {
    "x @ w": lambda d, w: d["x"] @ w,
    "x @ w - y": lambda d, w: d["x"] @ w - d["y"],
    "w[0] - y": lambda d, w: w[0] - d["y"],
    "w[1] - y": lambda d, w: w[1] - d["y"],
}


def draw_expression(rng, depth):
    """Return the text of a value per row, and a function of (operations, columns, w)."""
    if depth == 0:
        text = choose_option(rng, *LEAVES)
        return text, lambda m, d, w: LEAVES[text](d, w)
    if rng.random() < 0.1:
        text, evaluate = draw_expression(rng, depth - 1)
        # Without the square, the mean of the centred value would be rounding error alone.
        return (
            f"(({text}) - mean({text}))**2",
            lambda m, d, w: ((a := evaluate(m, d, w)) - m.mean(a)) ** 2,
        )
    table, operand_count = (UNARY_OPERATIONS, 1) if rng.random() < 0.7 else (BINARY_OPERATIONS, 2)
    template = choose_option(rng, *table)
    operands = [draw_expression(rng, depth - 1) for _ in range(operand_count)]
    return (
        template.format(*(text for text, _ in operands)),
        lambda m, d, w: table[template](m, *(evaluate(m, d, w) for _, evaluate in operands)),
    )


def generate_expression_case(rng):
    columns = {"x": rng.standard_normal((30, 2)), "y": rng.standard_normal(30)}
    text, evaluate = draw_expression(rng, choose_option(rng, 2, 3, 3, 4))
    sign, l2 = choose_option(rng, 1, 1, -1), choose_option(rng, 0, 0.01, 0.3)
    return FormulaCase(
        objective=lambda m, d, w: sign * m.mean(evaluate(m, d, w)) + l2 * (w @ w),
        blocks=(Block(2, lower=-2.0, upper=2.0),),
        datasets=(columns,),
        is_local=True,
        sample_points=rng.uniform(-2.4, 2.4, (100, 2)).clip(-2, 2),
        description=f"{sign} * mean({text}) + {l2} * w @ w",
    )
