"""Evaluates a smoothed program outside the solver."""

import numpy as np
from storm_fast._backends.cpu import bind_model
from storm_fast._compiler.solver_programs import build_solver_programs
from storm_fast._ir.program import Instruction


def build_programs(problem):
    return build_solver_programs(problem.objective, problem.datasets)


def bind_smoothed_model(problem, parameter):
    """Return the smoothed model with every smoothing parameter fixed, or None if it is smooth."""
    program, terms, _, _ = build_programs(problem)
    if not program:
        return None
    constant = Instruction("constant", (), 1, floats=np.array([parameter]))
    tape = [
        constant if item.op == "input" and item.ints[0] >= program.state_size - len(terms) else item
        for item in program.tape
    ]
    objective = problem.objective._replace(program=program._replace(tape=tape))
    return bind_model(objective, problem.datasets)
