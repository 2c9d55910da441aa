"""Numerical checks of the properties that the compiler claims for random formulas."""

import numpy as np
import pytest
import storm_fast as sf

from .smoothed_model import bind_smoothed_model, build_programs

LEAVES = ["w", "w", "w[0]", "(x @ w - y)", "(x * w)", "(1 - w[::-1])", "sum(w)"]
UNARY_TEMPLATES = [
    *(
        f"{name}({{}})"
        for name in [
            "abs",
            "exp",
            "log",
            "log1p",
            "sqrt",
            "softplus",
            "sigmoid",
            "sum",
            "logsumexp",
            *("sin", "cos", "arctan", "erf", "expm1"),
        ]
    ),
    *(f"({{}} ** {exponent})" for exponent in (2, 2, 2, 3, 4, 1.5, 0.4, -1, -2, -0.5)),
    *(f"({factor} * {{}})" for factor in ("-1", "-1", "0.3", "y", "y**2", "c", "(c - 1)")),
    *(
        "({} + 1)",
        "({} - 1)",
        "maximum({}, 0)",
        "minimum({}, 0)",
        "(c * {}).max()",
        "(c + {}).min()",
    ),
    *("average({})", "average({})", "mean(x + {}, by=g)[g]", "log(mean(exp(y + {})))"),
    *("sqrt(sum({} ** 2))", "sqrt(average({} ** 2))", "({0} * log({0}))", "({0} - average({0}))"),
]
BINARY_TEMPLATES = [
    *["({} + {})"] * 4,
    *("({} - {})", "({} * {})", "({} / {})", "maximum({}, {})", "minimum({}, {})"),
    *("where(y > 0, {}, {})", "where(c > 0.7, {}, {})"),
    *("np.logaddexp({}, {})", "stack([sum({}), sum({}), 1])"),
]
RIDGE_TERMS = ["w @ w", "c @ w**2 / 3", "sum((2 * w[1:] - 1) ** 2)", "mean(y + w @ (c * w))"]


def generate_formula(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    if rng.random() < 0.7:
        return rng.choice(UNARY_TEMPLATES).format(generate_formula(rng, depth - 1))
    operands = [generate_formula(rng, rng.integers(depth)) for _ in range(2)]
    return rng.choice(BINARY_TEMPLATES).format(*operands)


def build_problem(formula, rng, domain):
    data = sf.Dataset(x=rng.normal(size=(6, 3)), y=rng.normal(size=6), g=np.arange(6) % 2)
    namespace = {name: getattr(sf, name) for name in sf.__all__} | {
        name: data[name] for name in "xyg"
    }
    namespace |= {"np": np, "w": sf.Variable(3, domain), "c": np.array([0.5, 1, 2])}
    namespace["average"] = lambda e: sf.mean(e) if "per row" in repr(e) else e
    return sf.Problem(eval(formula, namespace))._compiled


def check_segment(model, structure, start, end, formula):
    points = np.linspace(start, end, 4)
    values = np.array([model.evaluate(point, False, 1)[0] for point in points])
    if not (np.abs(values) < 1e100).all():
        return
    tolerance = 1e-9 * (1 + np.abs(values).max())
    if structure.is_nonnegative:
        assert values.min() >= -tolerance, formula
    if structure.is_quadratic:
        assert abs(np.diff(values, 3)[0]) <= tolerance, formula
    if structure.is_convex:
        assert np.diff(values - points**2 @ structure.ridge / 2, 2).min() >= -tolerance, formula


@pytest.mark.parametrize("seed", range(4))
def test_claimed_properties_hold_numerically(seed):
    rng = np.random.default_rng(seed)
    claim_counts = np.zeros(3)
    for _ in range(150):
        formula = f"sum(average({generate_formula(rng, rng.integers(1, 5))}))"
        if rng.random() < 0.3:
            formula += " + " + rng.choice(RIDGE_TERMS)
        lower, upper = [(-2, 2), (-2, 2), (0, 2), (-2, 0)][rng.integers(4)]
        problem = build_problem(formula, rng, None if lower == -upper else sf.Box(lower, upper))
        structure = build_programs(problem).structure
        claim_counts += structure[:3]
        for model in filter(None, (problem.model, bind_smoothed_model(problem, 0.3))):
            for _ in range(15):
                start, direction = rng.uniform(lower, upper, (2, 3))
                end = start + rng.choice([0.1, 1]) * (direction - start)
                check_segment(model, structure, start, end, formula)
    assert claim_counts.all()
