"""First and second derivatives of powers at a base of 0."""

import numpy as np
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from storm_fast._compiler.derivatives import compute_gradients
from storm_fast._modeling.expression import as_expression, get_node

DOSES = np.array([0, 0.5, 0, 2, 3])
FORMULAS = {
    "power": lambda x, a, b: (x / a) ** b,
    "constant_exponent": lambda x, a, b: (x / a) ** 0.3 * b + (x * a) ** 1.5,
    "data_exponent": lambda x, a, b: (x * a) ** (x + 0.5) * b,
    "square_root": lambda x, a, b: sf.sqrt(x * a) * b,
    "nested": lambda x, a, b: sf.sqrt((x * a) ** b) + sf.sqrt(x * a) ** b,
    "weibull": lambda x, a, b: 1 - sf.exp(-((x / a) ** b)),
    "hill": lambda x, a, b: (x / a) ** b / (1 + (x / a) ** b),
    "negative_exponent": lambda x, a, b: 1 / (1 + (x / a) ** -b),
}


def compute_hessian(objective, variable, point):
    """Differentiate the gradient graph again, as the default solver does."""
    one, node = get_node(as_expression(1)), get_node(variable)
    gradient = sf.Expression(compute_gradients([(one, get_node(objective))])[node], variable.shape)
    return [sf.Problem(element + 0 * variable[0]).gradient(point) for element in gradient]


@pytest.mark.parametrize("exponent", [0.5, 1, 1.5, 2])
@pytest.mark.parametrize("name", FORMULAS)
def test_zero_base_contributes_zero_to_derivatives(name, exponent):
    formula, w, point = FORMULAS[name], sf.Variable(2), np.array([1.3, exponent])
    nonzero_rows = sf.Problem(sf.sum(formula(as_expression(DOSES[DOSES > 0]), *w)) / len(DOSES))
    problem = sf.Problem(sf.mean(formula(sf.Dataset(x=DOSES)["x"], *w)))
    assert_allclose(problem.gradient(point), nonzero_rows.gradient(point), rtol=1e-13)

    differences = [
        (nonzero_rows.gradient(point + step) - nonzero_rows.gradient(point - step)) / 2e-6
        for step in 1e-6 * np.eye(2)
    ]
    objective = sf.sum(formula(as_expression(DOSES), *w)) / len(DOSES)
    assert_allclose(compute_hessian(objective, w, point), differences, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("exponent", "first_derivative", "second_derivative"), [(0, 0, 0), (1, 1, 0), (2, 0, 2)]
)
def test_finite_derivatives_at_zero_base_are_exact(exponent, first_derivative, second_derivative):
    w = sf.Variable(2)
    assert sf.Problem(w[0] ** w[1]).gradient([0, exponent])[0] == first_derivative
    assert compute_hessian(w[0] ** w[1], w, [0, exponent])[0][0] == second_derivative


@pytest.mark.parametrize("exponent", [0.5, 1.5])
def test_default_solver_fits_hill_curve_with_zero_dose(exponent):
    doses = np.linspace(0, 10, 30)
    data, a, b = sf.Dataset(x=doses, y=FORMULAS["hill"](doses, 2, exponent)), *sf.Variable(2)
    problem = sf.Problem(sf.mean((FORMULAS["hill"](data["x"], a, b) - data["y"]) ** 2))
    result = sf.minimize(problem, x0=[1, 0.5])
    assert result.success
    assert_allclose(result.x, [2, exponent], rtol=1e-3)
