"""The fuzz targets. Each calls storm_fast through `try_call`, which returns None on rejection."""

import contextlib
import hashlib
import io
import json
import math
import operator
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import storm_fast as sf
from numpy.testing import assert_allclose
from scipy import sparse
from storm_fast import _core, reference
from storm_fast._optimize import checkpoint_file
from storm_fast._problem.problem import get_compiled
from storm_fast.schedules import Adaptive, PowerDecay

from tests.support.random_formulas import OPERATIONS, select_by_column

VALIDATION_ERRORS = (ValueError, TypeError, IndexError, KeyError, sf.DivergenceError)
# Sizes around the SIMD widths, the block sizes and the long-row threshold.
LENGTHS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 48, 65, 129, 300]
ROW_COUNTS = [1, 2, 3, 7, 20, 64, 129, 700, 5000]
# A problem with more operations in one pass over its rows could exceed the case timeout.
MAX_OPERATION_COUNT = 2e8
EXTREME_VALUES = [0.0, -0.0, 1.0, -1.0, 5e-324, 1e-300, 1e-150, 1e-20, 1e20, 1e154, -1e200, 1.7e308]
ARBITRARY_VALUES = [
    *EXTREME_VALUES,
    *(math.nan, math.inf, -math.inf, 0, -1, 1, 2, 0.5, 2**31, 2**53, 2**63, 2**64, 10**400),
    *(None, True, "", "last", 1j, b"1", [], [1], [[1, 2], [3]], [0.1, None], (1, 2, 3), {}, {1: 2}),
    *(np.float32(0.5), np.int8(3), np.array(2), np.ones((2, 2)), np.zeros(0), object()),
]
# Operations with poles or nonsmooth points, which `OPERATIONS` avoids.
SINGULAR_OPERATIONS = [
    *(lambda lib, a, name=name: getattr(lib, name)(a) for name in ("exp", "log", "log1p", "sqrt")),
    lambda lib, a: lib.expm1(a),
    lambda lib, a: lib.sin(1e300 * a),
    lambda lib, a, b: lib.where(a, lib.log(b), b),
    lambda lib, a, b: 1 / (1 + (a / b) ** 1.5),
    *(lambda lib, a, p=p: a**p for p in (-1, 0, 0.5, -0.5, 1, 2, 17, 1e9)),
    lambda lib, a: a * lib.log(a),
    lambda lib, a: 0 * a,
    lambda lib, a: a - a,
    lambda lib, a: lib.abs(a),
    lambda lib, a: a.max(),
    lambda lib, a: a > 0,
    lambda lib, a, b: a / b,
    lambda lib, a, b: a**b,
    lambda lib, a, b: lib.maximum(a, b),
    lambda lib, a, b: a + 0.1 * lib.norm1(b),
]


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def replace_randomly(rng, probability, value, replacements=ARBITRARY_VALUES):
    return choose_option(rng, replacements) if rng.random() < probability else value


def generate_values(rng, shape, is_extreme):
    array = rng.uniform(-1, 1, shape)
    if is_extreme and rng.random() < 0.3:
        scale = choose_option(rng, EXTREME_VALUES)
        variants = [array * scale, array.round(), np.where(array > 0.8, scale, array), abs(array)]
        return np.asarray(choose_option(rng, variants))
    return array


def choose_domain(rng, is_extreme):
    """Return a domain's constructor, followed by its arguments."""
    size = abs(replace_randomly(rng, 0.3 * is_extreme, 1.0, EXTREME_VALUES))
    constructors = [(sf.Ball, size), (sf.L1Ball, size), (sf.Box, -size, size), (sf.Box, size, None)]
    constructors += [(sf.Simplex, size), (sf.Simplex, size, -size, size), (sf.Simplex, 0, None)]
    return choose_option(rng, constructors) if rng.random() < 0.4 else (lambda: None,)


def compute_tanh_level(u, *batch):
    with np.errstate(all="ignore"):
        factor = batch[0]["0"].mean() if batch else 1.0
        return factor * np.tanh(u).sum(), factor * (1 - np.tanh(u) ** 2)


def generate_problem(rng, try_call, is_extreme):
    a, b, c = (choose_option(rng, LENGTHS[: choose_option(rng, [8, 15, None])]) for _ in range(3))
    b = min(b, 600 // a)
    shapes = [(), (a,), (b,), (c,), (a, b), (b, a)]
    all_datasets, columns = [], []
    for _ in range(choose_option(rng, [1, 1, 2, 3])):
        n = choose_option(rng, ROW_COUNTS[: -1 if a * b > 30 else None])
        arrays = {
            str(i): generate_values(rng, (n, *shape), is_extreme)
            for i, shape in enumerate(shapes[:5])
        }
        for name, array in arrays.items():
            if rng.random() < 0.2 and np.abs(array).max() < 1e30:
                arrays[name] = array.astype(np.float32)
            if array.ndim == 2 and rng.random() < 0.25:
                arrays[name] = sparse.csr_array(arrays[name] * (rng.random(array.shape) < 0.3))
        weights = np.abs(generate_values(rng, n, is_extreme)) * (rng.random(n) < 0.8)
        labels = {
            "i": rng.integers(a, size=n),
            "g": rng.integers(choose_option(rng, [1, b]), size=n),
        }
        data = try_call(
            sf.Dataset, arrays, **labels, row_weights=replace_randomly(rng, 0.7, weights, [None])
        )
        if data is not None:
            all_datasets.append(data)
            columns += [data[name] for name in arrays]
    expressions = [
        try_call(
            lambda: sf.Variable(
                choose_option(rng, shapes), operator.call(*choose_domain(rng, is_extreme))
            )
        )
        for _ in "abc"
    ]
    variables = expressions = [e for e in expressions[: rng.integers(1, 4)] if e is not None]
    if not (all_datasets and expressions):
        return None

    def average_expression(e, grouped=False):
        datasets = e._node.datasets
        return sf.mean(e, by=datasets[0]["g"] if grouped else None) if datasets else e

    def extend_expression(e):
        selector, data = rng.random(), choose_option(rng, e._node.datasets or all_datasets)
        if selector < 0.15:
            return average_expression(e, selector < 0.04)
        if selector < 0.2:
            return sf.log(
                average_expression(
                    sf.exp(e * replace_randomly(rng, is_extreme, 1, [1, 1e3])), selector < 0.16
                )
            )
        if selector < 0.27:
            return e[data[choose_option(rng, "ig")]]
        if selector < 0.29:
            return sf.Level(compute_tanh_level, data=choose_option(rng, [None, data]))(
                average_expression(e)
            )
        if selector < 0.33:
            return select_by_column(sf, e, data[choose_option(rng, "01234")])
        if selector < 0.5:
            row = data[choose_option(rng, "01234")]
            return choose_option(rng, [operator.matmul, operator.mul])(
                *[row, e][:: choose_option(rng, [1, -1])]
            )
        operation = choose_option(
            rng, SINGULAR_OPERATIONS if is_extreme and selector < 0.7 else OPERATIONS
        )
        operand = choose_option(
            rng,
            choose_option(
                rng, [expressions, columns, variables, [generate_values(rng, e.shape, is_extreme)]]
            ),
        )
        if operation.__code__.co_argcount - len(operation.__defaults__ or ()) == 2:
            return operation(sf, e)
        # NumPy arithmetic on an extreme constant may warn before storm_fast is involved.
        with np.errstate(**{"over": "ignore"} if isinstance(operand, np.ndarray) else {}):
            return operation(sf, *[e, operand][:: choose_option(rng, [1, -1])])

    for _ in range(choose_option(rng, [2, 4, 8, 16, 40, 40, 400])):
        with contextlib.suppress(FloatingPointError), np.errstate(all="warn", under="ignore"):
            e = try_call(extend_expression, choose_option(rng, expressions[-3:]))
        if e is not None and e.size <= 600 and len(e._node.datasets) < 2:
            expressions = [*expressions, e]
    objective = try_call(lambda: sum(sf.sum(average_expression(e)) for e in expressions[-2:]))
    if objective is None:
        return None
    objective += choose_option(rng, [0, 1, 1]) * sum(sf.sum(e * e) for e in variables)
    objective += choose_option(rng, [0, 0, 0.1 * sf.norm1(variables[0])])
    with mock.patch.dict(
        os.environ, STORM_FAST_SIMD=choose_option(rng, _core.detect_simd_levels())
    ):
        problem = try_call(sf.Problem, objective)
    return problem if problem is None or count_operations(problem) < MAX_OPERATION_COUNT else None


def count_operations(problem):
    compiled = get_compiled(problem)
    return compiled.row_count * sum(instruction.size for instruction in compiled.program.tape)


def generate_method(rng, try_call, level_count, corruption_rate=0.0):
    def choose_setting(*valid_values):
        return replace_randomly(rng, corruption_rate, choose_option(rng, valid_values))

    def generate_decay(initial):
        return (
            try_call(
                PowerDecay,
                choose_setting(initial),
                choose_setting(0.5, -0.2),
                choose_setting(1, 10),
            )
            or initial
        )

    step = choose_setting(1e-3, 1e-3, 1e-2, 0.3, generate_decay(0.01))
    beta = choose_setting(0, 0.1, 0.1, 1, generate_decay(1))
    batch = choose_setting(1, 1, 2, 5, 8, 33, 130, generate_decay(9), rng.integers(1, 20, 1200))
    options = {"init_batch": choose_setting(None, 1, 50), "radius": choose_setting(None, None, 1.0)}
    # These batch sizes are valid, but would exceed the case timeout.
    if any(
        type(size) in (int, float) and 1e4 < size < 2**28 for size in (batch, options["init_batch"])
    ):
        return None
    method_types = [sf.SVMR, sf.SVMR, sf.SCGD, sf.SCSC, sf.NASA, sf.SGD]
    method_type = choose_option(
        rng, method_types + 2 * {1: [sf.STORM], 2: [sf.COVER, sf.SARAHC] * 2}.get(level_count, [])
    )
    if method_type is sf.SARAHC:
        return try_call(
            method_type,
            step,
            batch,
            choose_setting(1, 3, 50),
            choose_setting(None, 9, (5, 20, 3), (9, 1, 1)),
        )
    if method_type is sf.STORM and rng.random() < 0.5:
        step = beta = try_call(
            Adaptive, choose_setting(0.01), choose_setting(1), choose_setting(10)
        )
    return try_call(method_type, step, *[beta] * (method_type is not sf.SGD), batch, **options)


def run_minimize(try_call, problem, method, **options):
    result = try_call(sf.minimize, problem, method, **{"max_time": 0.15, **options})
    if result is not None:
        repr(result)
        assert result.x.shape == (problem.size,)
        assert not result.success or np.isfinite([*result.x, result.fun]).all(), result
    return result


def run_study(rng, try_call, problem, method, corruption_rate=0.0, **options):
    study = choose_option(
        rng, [sf.stability] * 3 + [sf.convergence, sf.estimator_error, sf.generalization_gap]
    )
    options = {
        "steps": choose_option(rng, [0, 1, 9, 40]),
        "repeats": choose_option(rng, [1, 2, 3]),
        **options,
    }
    study_options = {"at": None, "every": None, "confidence": 0.9}
    if study is sf.stability:
        dataset_count = len(problem.datasets)
        study_options |= {
            "dataset": rng.integers(dataset_count or 1),
            "rows": choose_option(rng, [1, 5, 20, [0, 0]]),
        }
        study_options |= {"fresh": choose_option(rng, [None, *problem.datasets])}
    if study is sf.generalization_gap:
        study_options |= {"test": choose_option(rng, [None, 0.5, *problem.datasets])}
    options |= {
        name: replace_randomly(rng, corruption_rate, value) for name, value in study_options.items()
    }
    options.setdefault("max_time", 0.5)
    if rng.random() < 0.2:
        over = {
            choose_option(rng, ["step", "batch", "n", "seed"]): [
                1,
                replace_randomly(rng, 3 * corruption_rate, 2),
            ]
        }
        result = try_call(
            sf.sweep,
            study,
            problem,
            method,
            over=replace_randomly(rng, corruption_rate, over),
            **options,
        )
    else:
        result = try_call(study, problem, method, **options)
    repr(result)


def run_entry_points(rng, try_call, problem):
    repr(problem)
    x0 = choose_option(rng, [None, None, generate_values(rng, problem.size, True)])
    if (result := run_minimize(try_call, problem, None, x0=x0)) is not None:
        run_minimize(try_call, problem, None, resume=result.state, steps=5, tol=1e-9)
    for jit_threshold in (_core.JIT_THRESHOLD, 0):
        if method := generate_method(rng, try_call, problem.levels):
            with mock.patch.object(_core, "JIT_THRESHOLD", jit_threshold):
                run_minimize(try_call, problem, method, x0=x0, steps=jit_threshold + 50)
                run_study(rng, try_call, problem, method, x0=x0)


def fuzz_regular_formulas(rng, try_call):
    """On finite, well-conditioned cases, also compare the engine with the reference."""
    if (problem := generate_problem(rng, try_call, is_extreme=False)) is None:
        return
    run_entry_points(rng, try_call, problem)
    method = generate_method(rng, try_call, problem.levels)
    options = {"x0": rng.uniform(-1, 1, problem.size) / problem.size**0.5, "steps": 3}
    if method is None or get_compiled(problem).model.state_size > 2000:
        return
    with np.errstate(all="ignore"):
        try:
            expected = reference.minimize(problem, method, **options)
            options["x0"] = (x0 := options["x0"]) * (1 + 1e-13 * rng.normal(size=problem.size))
            perturbed, options["x0"] = reference.minimize(problem, method, **options), x0
        except FloatingPointError:
            return
    if not (abs(expected.fun) < 1e6 and np.abs(perturbed.x - expected.x).max() < 1e-11):
        return
    for jit_threshold in (2**62, 0):
        with mock.patch.object(_core, "JIT_THRESHOLD", jit_threshold):
            result = try_call(sf.minimize, problem, method, **options)
        if result is not None and not any(result.guards):
            assert_allclose(result.x, expected.x, rtol=1e-6, atol=1e-7)


def fuzz_extreme_formulas(rng, try_call):
    if (problem := generate_problem(rng, try_call, is_extreme=True)) is not None:
        run_entry_points(rng, try_call, problem)


def generate_irregular_array(rng, shape):
    shape = replace_randomly(
        rng, 0.1, shape, [(), (0,), (0, 3), (shape[0], 0), (*shape, 1), (2,) * 4]
    )
    array = np.array(generate_values(rng, shape, True))
    if array.size and rng.random() < 0.1:
        array.flat[rng.integers(array.size)] = choose_option(rng, [math.nan, math.inf])
    dtypes = [
        "f2",
        "f4",
        ">f4",
        ">f8",
        "g",
        "?",
        "i1",
        "u8",
        ">i8",
        "c16",
        "U3",
        "M8[s]",
        "m8",
        "O",
    ]
    with np.errstate(all="ignore"):
        array = array.astype(replace_randomly(rng, 0.4, "f8", dtypes))

    def build_unaligned():
        return np.frombuffer(b"-" + array.tobytes(), array.dtype, offset=1).reshape(shape)

    def build_frame():
        import pandas

        return pandas.DataFrame(array)

    def build_with_arbitrary_value():
        objects = array.astype(object)
        objects.flat[0] = choose_option(rng, ARBITRARY_VALUES)
        return choose_option(rng, [objects, objects.tolist()])

    def build_corrupt_sparse():
        matrix = choose_option(rng, [sparse.csr_array, sparse.csc_matrix])(array)
        index_array = choose_option(rng, [matrix.indices, matrix.indptr])
        index_array[rng.integers(len(index_array))] = choose_option(rng, [-1, 0, 1, 2**30])
        return matrix

    builders = [
        *(
            array.copy,
            array.tolist,
            build_unaligned,
            build_frame,
            build_with_arbitrary_value,
            build_corrupt_sparse,
        ),
        lambda: np.asfortranarray(array),
        lambda: array[::-1],
        lambda: np.broadcast_to(array[:1], shape),
        lambda: np.ma.masked_array(array, rng.random(shape) < 0.02),
        lambda: array.view([("a", array.dtype)]),
        lambda: sparse.coo_array(array).asformat(
            choose_option(rng, ["coo", "csc", "bsr", "dok", "lil"])
        ),
    ]
    try:
        return choose_option(rng, builders)()
    except (ValueError, TypeError, IndexError, KeyError, OverflowError, Warning):
        return array


def fuzz_arrays(rng, try_call):
    n, d = choose_option(rng, ROW_COUNTS[:-1]), choose_option(rng, LENGTHS[:12])
    defaults = {"x": rng.normal(size=(n, d)), "y": rng.normal(size=n), "g": rng.integers(2, size=n)}
    defaults |= {"row_weights": np.ones(n), "constant": np.ones(d), "x0": np.ones(d)}
    inputs = defaults | {"lower": -np.ones(d), "indices": rng.integers(n, size=(4, 2))}
    for name in rng.choice([*inputs], 2, replace=False):
        inputs[name] = replace_randomly(
            rng, 0.15, generate_irregular_array(rng, inputs[name].shape)
        )
    constant, x0, lower, indices = map(inputs.pop, ["constant", "x0", "lower", "indices"])
    data = try_call(sf.Dataset, **inputs)
    w = try_call(lambda: sf.Variable(d, choose_option(rng, [sf.Box, sf.Simplex])(lower=lower)))
    if data is None or w is None:
        return

    def build_problem():
        loss = (data["x"] @ (w * constant) - data["y"]) ** 2
        return sf.Problem(sf.logsumexp(sf.mean(loss, by=data["g"])) + sf.sqrt(sf.mean(loss)))

    if (problem := try_call(build_problem)) is not None:
        try_call(problem.value_and_gradient, x0)
        run_minimize(try_call, problem, sf.COVER(0.01, 0.1, 2), x0=x0, indices=[indices])
        run_entry_points(rng, try_call, problem)
        replacement = try_call(sf.Dataset, **inputs | {"x": generate_irregular_array(rng, (n, d))})
        try_call(lambda: problem.with_data({data: replacement}).gradient(np.ones(d)))
        try_call(sf.stability, problem, sf.SGD(1e-3, 4), fresh=replacement, steps=9, repeats=1)


def generate_simple_problem(rng):
    n = choose_option(rng, [40, 40, 20_000])
    data, w = sf.Dataset(x=rng.normal(size=(n, 3)), y=rng.normal(size=n)), sf.Variable(3)
    error = data["x"] @ w - data["y"]
    objectives = [
        sf.mean(sf.softplus(error) + error**2),
        sf.mean(sf.abs(error)) + 0.01 * sf.norm1(w),
        sf.log(sf.mean(sf.exp(error**2 / 9))),
        sf.sqrt(sf.mean((error - sf.mean(error)) ** 4)) + w[0] * w[1] / 9,
    ]
    return sf.Problem(choose_option(rng, objectives))


def fuzz_settings(rng, try_call):
    problem = generate_simple_problem(rng)
    for _ in range(10):
        method = generate_method(
            rng, try_call, replace_randomly(rng, 0.1, problem.levels, [1, 2]), corruption_rate=0.1
        )
        names = ["x0", "steps", "seed", "output", "mu", "indices", "every", "threads", "device"]
        names += ["tol", "resume", "callback", "repeats", "n", "executor"]
        options = {
            name: choose_option(rng, ARBITRARY_VALUES)
            for name in rng.choice(names, rng.integers(3))
        }
        if rng.random() < 0.3:
            options |= {"output": choose_option(rng, ["average", "uniform", "weighted"])}
            options |= (
                {"mu": replace_randomly(rng, 0.3, 1.0)} if options["output"] == "weighted" else {}
            )
        if options.keys().isdisjoint(["repeats", "n", "executor"]):
            run_minimize(
                try_call, problem, replace_randomly(rng, 0.2, method, [None, "svmr"]), **options
            )
        run_study(rng, try_call, problem, method, corruption_rate=0.1, max_time=0.1, **options)


def mutate_record(rng, record):
    """Change one field of a checkpoint record, in place."""
    key = choose_option(rng, [*record, *["estimates"] * 9] if "estimates" in record else [*record])
    field = record[key]
    if isinstance(field, dict) and field and rng.random() < 0.8:
        mutate_record(rng, field)
    elif isinstance(field, np.ndarray) and field.size and rng.random() < 0.9:
        if rng.random() < 0.15:
            record[key] = np.resize(field, rng.integers(2 * field.size))
        else:
            values = [*EXTREME_VALUES, math.nan, math.inf, -math.inf, 2, 3, 7, 31, 1e6, 2.0**53]
            for index in rng.integers(field.size, size=choose_option(rng, [1, 1, 4])):
                field[index] = choose_option(rng, values)
    elif isinstance(field, list) and field and rng.random() < 0.8:
        field[rng.integers(len(field))] = choose_option(
            rng, [0, 1, -1, 2**31, 2**53, 2**62, 2**63, None]
        )
    elif rng.random() < 0.2:
        del record[key]
    else:
        for value in [
            choose_option(
                rng, [*ARBITRARY_VALUES, {"floats": -1}, {"floats": 2**62}, {"kind": "svmr"}]
            )
        ]:
            with contextlib.suppress(TypeError, ValueError):
                record[key] = json.loads(json.dumps(value, allow_nan=False))


def fuzz_checkpoints(rng, try_call):
    problem = generate_simple_problem(rng)
    method = choose_option(rng, [None, generate_method(rng, try_call, problem.levels)])
    output = choose_option(rng, ["last", "average", "uniform"]) if method else None
    if not (
        partial := run_minimize(
            try_call, problem, method, steps=choose_option(rng, [0, 2, 5]), output=output
        )
    ):
        return
    with tempfile.TemporaryDirectory() as directory:
        partial.state.save(path := Path(directory, "state"))
        original = path.read_bytes()
        for _ in range(25):
            if rng.random() < 0.2:
                content = bytearray(original[:-32])
                offset = rng.integers(len(content))
                content[offset : offset + choose_option(rng, [0, 1, 1, 9, 10**6])] = rng.bytes(
                    rng.integers(2)
                )
                content += choose_option(
                    rng, [original[-32:], *[hashlib.sha256(content).digest()] * 3]
                )
            else:
                mutate_record(rng, record := checkpoint_file.decode_record(io.BytesIO(original)))
                content = checkpoint_file.encode_record(record)
            path.write_bytes(content)
            if state := try_call(sf.State.load, path):
                repr(state)
                # A mutated state can yield any result, so the result is not checked.
                if result := try_call(sf.minimize, problem, resume=state, steps=30):
                    result.state.save(path)


FUZZ_TARGETS = {
    "regular_formulas": fuzz_regular_formulas,
    "extreme_formulas": fuzz_extreme_formulas,
    "arrays": fuzz_arrays,
    "settings": fuzz_settings,
    "checkpoints": fuzz_checkpoints,
}
