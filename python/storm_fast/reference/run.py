"""Runs a recursion and reduces its iterates to the requested output."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._ir.variables import VariableSpec
from .._methods.named import Method
from .._methods.settings import ALL_ROWS
from .._modeling.domains import Domain
from .._modeling.expression import Variable
from .._optimize.result import Iterate as NamedIterate
from .._optimize.settings import get_initial_point, select_initial_batch_size
from .._problem.points import Point
from .._problem.problem import Problem, get_compiled
from .levels import Array, Level, compute_exact_value
from .projections import Prox, build_prox
from .recursions import Iterate, generate_iterates
from .sampling import Indices, is_iterate_selected
from .tape import build_levels, build_problem_prox, compute_l1_penalty

OUTPUTS = ("last", "average", "weighted", "uniform")


@dataclass(frozen=True)
class Result:
    """The output `x`, and the exact objective `fun` at `x`. `result[w]` is variable w's value."""

    x: Array
    fun: float
    _variables: list[VariableSpec] = field(repr=False)

    def __getitem__(self, variable: Variable | str) -> Any:
        return NamedIterate(self.x, 0, 0.0, self._variables)[variable]


def minimize(
    problem: Problem | Sequence[Level],
    method: Method,
    *,
    x0: Point | None = None,
    steps: int,
    seed: int = 0,
    indices: Indices | None = None,
    output: str = "last",
    mu: float | None = None,
    domain: Domain | Prox | None = None,
) -> Result:
    """Run `method` on a `Problem`, or on a list of user-defined levels, innermost first.

    The arguments are those of `storm_fast.minimize`, and the same `seed` samples the same rows. The
    recursion has no safeguards, so it matches the engine only while none of the engine's `guards`
    is triggered.

    A list of levels requires `x0`. Its `domain` applies to all of x, and may also be a proximal
    operator ``prox(x, step)``.
    """
    source_problem = problem if isinstance(problem, Problem) else None
    if isinstance(problem, Problem):
        if domain is not None:
            raise ValueError("domain must be None for a Problem; set it on each Variable")
        levels: Sequence[Level] = build_levels(problem)
        compiled = get_compiled(problem)
        if x0 is None or compiled.tail_risks:
            x0 = get_initial_point(compiled, x0, 1)
        else:
            x0 = compiled.flatten_point(x0, "x0")
        domain = build_problem_prox(problem)
    elif x0 is None:
        raise TypeError("x0 is required when problem is a list of levels")
    else:
        levels = problem
    if not levels:
        raise ValueError("problem must contain at least one level")
    method.check(len(levels), repr(source_problem) if source_problem else "a list of levels")
    if steps < 0:
        raise ValueError(f"steps must be at least 0, not {steps}")
    if output not in OUTPUTS:
        raise ValueError(f"output must be one of {OUTPUTS}, not {output!r}")
    if (output == "weighted") != (mu is not None):
        raise ValueError('output="weighted" requires mu, and no other output accepts it')
    if mu is not None and not 0 <= mu < math.inf:
        raise ValueError(f"mu must be finite and at least 0, not {mu}")
    x = np.array(x0, np.float64).reshape(-1)
    if not np.isfinite(x).all():
        raise ValueError("x0 must be finite")
    x = build_prox(domain, len(x))(x, 0.0)

    starts_from_all_rows = (
        source_problem is not None
        and select_initial_batch_size(compiled, method, indices) == ALL_ROWS
    )
    trajectory = generate_iterates(
        levels,
        method,
        x,
        seed=seed,
        indices=indices,
        domain=domain,
        starts_from_all_rows=starts_from_all_rows,
    )
    x = compute_output(x, itertools.islice(trajectory, steps), output, mu or 0.0, seed)
    if source_problem is None:
        return Result(x, compute_exact_value(levels, x), [])
    if compiled.tail_risks:
        # The levels compute an upper bound, which depends on the auxiliary variables.
        value = compiled.compute_value(x, 1)
    else:
        value = compute_exact_value(levels, x) + compute_l1_penalty(source_problem, x)
    return Result(x[: compiled.dimension], value, compiled.variables)


def compute_output(
    x0: Array, trajectory: Iterable[Iterate], output: str, mu: float, seed: int
) -> Array:
    """Reduce x_1, …, x_T to `output`. "average" is "weighted" with mu = 0."""
    x_output, total_weight = x0, 0.0
    for t, (x, eta, _) in enumerate(trajectory, 1):
        if not np.isfinite(x).all():
            raise FloatingPointError(f"x is not finite after step {t}; try a smaller step")
        if output in ("average", "weighted"):
            if mu * eta > 2:
                raise ValueError(f"mu * step is above 2 at step {t}, so weights would be negative")
            total_weight = (1 - mu * eta / 2) * total_weight + 1
            x_output = x_output + (x - x_output) / total_weight
        elif output == "last" or is_iterate_selected(seed, t):
            x_output = x
    return x_output
