"""Generates random formulas over every operation, with their values according to NumPy."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import storm_fast as sf
from scipy import sparse, special

NUMPY_LIBRARY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "sqrt", "abs", "tanh")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "stack", "sum")},
    **{name: getattr(np, name) for name in ("sin", "cos", "arctan", "expm1", "where")},
    erf=special.erf,
    sigmoid=special.expit,
    softplus=lambda a: np.logaddexp(0, a),
    logsumexp=special.logsumexp,
    huber=lambda a, delta: special.huber(delta, a),
    norm2=lambda a: np.linalg.norm(np.ravel(a)),
)
SHAPES = [(), (2,), (3,), (2, 3), (3, 2), (3, 3)]

# Each takes the library (storm_fast or NumPy) and the operands, and avoids singularities.
OPERATIONS = [
    lambda lib, a: -a,
    lambda lib, a: 0.7 * a - 0.2,
    lambda lib, a: lib.exp(a / 3),
    lambda lib, a: lib.log(1 + lib.exp(a)),
    lambda lib, a: lib.log(0.5 + a**2),
    lambda lib, a: lib.log(lib.sigmoid(a)),
    lambda lib, a: lib.log1p(a * a),
    lambda lib, a: lib.sqrt(1 + a**2),
    lambda lib, a: lib.abs(a + 0.123),
    lambda lib, a: lib.tanh(a),
    lambda lib, a: lib.sin(a),
    lambda lib, a: lib.cos(2 * a),
    lambda lib, a: lib.arctan(a),
    lambda lib, a: lib.erf(a),
    lambda lib, a: lib.expm1(a / 3),
    lambda lib, a: lib.where(np.arange(a.size).reshape(a.shape) % 2, lib.log(2 + a * a), a),
    lambda lib, a: lib.sigmoid(a),
    lambda lib, a: lib.softplus(a),
    lambda lib, a: lib.maximum(a, 0.123),
    lambda lib, a: lib.huber(a, 0.321),
    lambda lib, a: lib.norm2(a + 0.123),
    lambda lib, a: a**3,
    lambda lib, a: lib.log(1 - 1 / (1 + lib.exp(a / 3))),
    lambda lib, a: lib.log((lib.exp(a) / lib.sum(lib.exp(a)))[0]),
    lambda lib, a: a.max(axis=0) - a.min(),
    lambda lib, a: (1 + a**2) ** -2,
    lambda lib, a: (1 + a**2) ** 0.7,
    lambda lib, a: 1.5**a,
    lambda lib, a: a.T,
    lambda lib, a: a[1],
    lambda lib, a: a[1:],
    lambda lib, a: a[::-1],
    lambda lib, a: a[..., [1, 0, 1]],
    lambda lib, a: a[:, None],
    lambda lib, a: a.reshape(-1),
    lambda lib, a: lib.sum(a),
    lambda lib, a: lib.sum(a, axis=0),
    lambda lib, a: lib.sum(a, axis=-1, keepdims=True),
    lambda lib, a: lib.logsumexp(a),
    lambda lib, a: lib.logsumexp(a, axis=0),
    lambda lib, a: lib.log(lib.sum(lib.exp(a), axis=-1)),
    *[
        lambda lib, a, b: a + b,
        lambda lib, a, b: a - b,
        lambda lib, a, b: a * b,
        lambda lib, a, b: a @ b,
        lambda lib, a, b: a @ b.T,
        lambda lib, a, b: lib.sum(a * b, axis=-1),
    ]
    * 4,
    *[
        lambda lib, a, b: a / (1 + b**2),
        lambda lib, a, b: (1 + a**2) ** lib.tanh(b),
        lambda lib, a, b: lib.maximum(a, b + 0.0123),
        lambda lib, a, b: lib.minimum(a, b + 0.0123),
        lambda lib, a, b: np.logaddexp(a, b),
        lambda lib, a, b: lib.log(2 * lib.exp(a) ** 2 + lib.sqrt(lib.exp(b))),
        lambda lib, a, b: lib.stack([a, b]),
        lambda lib, a, b: lib.stack([a, b, a], axis=-1),
    ]
    * 2,
]


def select_by_column(lib, a, column):
    """The first branch is undefined where it is not selected."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return lib.where(column > 0.1, lib.log(column * (1 + a * a)), lib.sin(a) * column)


# Affine maps to apply to a column before its product with the weights.
AFFINE_OPERATIONS = [
    lambda lib, a, b: a - b,
    lambda lib, a, b: 1 + a * b,
    lambda lib, a, b: a / (1 + b**2),
    lambda lib, a, b: a[::-1],
    lambda lib, a, b: a @ b,
]


class Table(NamedTuple):
    data: sf.Dataset
    weights: Any
    labels: Any


class Term(NamedTuple):
    """A formula and its NumPy values: one per row of `table`, or one in all if it is None."""

    formula: Any
    values: list
    table: Table | None = None


def generate_leaves(rng):
    variables = [
        Term(sf.Variable(shape), [rng.uniform(-1, 1, shape)])
        for shape in (SHAPES[i] for i in rng.permutation(len(SHAPES))[:3])
    ]
    columns = []
    for n in (7, 19):
        arrays = {str(i): rng.uniform(-1, 1, (n, *shape)) for i, shape in enumerate(SHAPES)}
        stored_arrays = {name: a.astype(rng.choice(["f4", "f8"])) for name, a in arrays.items()}
        arrays = {name: a.astype(float) for name, a in stored_arrays.items()}
        if rng.random() < 0.3:
            arrays["2"] *= arrays["2"] > 0
            stored_arrays["2"] = sparse.csr_array(arrays["2"])
        weights = rng.uniform(0.2, 1, n) if rng.random() < 0.3 else None
        labels = rng.permutation(n) % 2
        data = sf.Dataset(stored_arrays, label=labels, row_weights=weights)
        table = Table(data, np.ones(n) if weights is None else weights, labels)
        columns += [Term(data[name], list(a), table) for name, a in arrays.items()]
    return variables, columns


def apply_operation(operation, *terms):
    """Return the new term, or None if it is invalid, mixes datasets or is too large."""
    tables = {id(term.table): term.table for term in terms if term.table}
    row_count = max(len(term.values) for term in terms)
    rows = zip(*(term.values * (row_count // len(term.values)) for term in terms), strict=False)
    try:
        values = [np.asarray(operation(NUMPY_LIBRARY, *row)) for row in rows]
    except (ValueError, IndexError, TypeError):
        return None
    first_value = values[0]
    if (
        len(tables) > 1
        or first_value.ndim > 2
        or not 0 < first_value.size < 20
        or np.abs(values).max() > 20
    ):
        return None
    formula = operation(sf, *(term.formula for term in terms))
    assert formula.shape == first_value.shape
    return Term(formula, values, *tables.values())


def average_term(term, grouped=False):
    data, weights, labels = term.table
    if not grouped:
        return Term(sf.mean(term.formula), [np.average(term.values, 0, weights)])
    means = np.array([np.average(term.values, 0, weights * (labels == g)) for g in (0, 1)])
    return Term(sf.mean(term.formula, by=data["label"]), [means])


def index_by_label(term, table):
    values = term.values * (len(table.labels) // len(term.values))
    selected_values = [value[label] for value, label in zip(values, table.labels, strict=True)]
    return Term(term.formula[table.data["label"]], selected_values, table)


def generate_random_problem(seed):
    """Return a problem, a point, and the objective at that point according to NumPy."""
    rng = np.random.default_rng(seed)
    variables, columns = generate_leaves(rng)
    terms = list(variables)

    def choose_option(options):
        return options[rng.integers(len(options))]

    for _ in range(rng.integers(5, 45)):
        term, selector = choose_option(terms[-3:]), rng.random()
        if selector < 0.2 and term.table:
            new_term = average_term(term, grouped=selector < 0.06 and term.formula.ndim < 2)
        elif selector < 0.25 and term.table:
            exponential = apply_operation(lambda lib, a: lib.exp(a / 2), term)
            new_term = exponential and apply_operation(
                lambda lib, a: lib.log(a),
                average_term(exponential, selector < 0.22 and not term.formula.ndim),
            )
        elif selector > 0.92 and term.formula.shape[:1] >= (2,):
            new_term = index_by_label(term, term.table or choose_option(columns).table)
        elif 0.87 < selector < 0.92:
            new_term = apply_operation(select_by_column, term, choose_option(columns))
        elif 0.25 < selector < 0.45 and not term.table:
            row, coefficient = choose_option(columns), choose_option(variables + terms[:9])
            for _ in range(rng.integers(3)):
                row = apply_operation(choose_option(AFFINE_OPERATIONS), row, coefficient) or row
            factor_pair = [row, term][:: rng.choice([1, -1])]
            new_term = apply_operation(lambda lib, a, b: a @ b, *factor_pair)
        else:
            operation, constant = (
                choose_option(OPERATIONS),
                rng.uniform(-1, 1, choose_option(SHAPES)),
            )
            operand = choose_option(
                choose_option([terms, columns, columns, variables, [Term(constant, [constant])]])
            )
            operands = [term, operand][: operation.__code__.co_argcount - 1]
            new_term = apply_operation(operation, *operands[:: rng.choice([1, -1])])
        terms += [new_term] if new_term else []

    objective, value = 0, 0.0
    for term in [*terms[-2:], *variables]:
        term = average_term(term) if term.table else term
        factors = rng.uniform(-1, 1, term.formula.shape)
        objective += sf.sum(factors * term.formula)
        value += np.sum(factors * term.values[0])
    return sf.Problem(objective), np.concatenate([v.values[0] for v in variables], None), value
