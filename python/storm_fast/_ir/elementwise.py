"""The table of elementwise operations: everything that the compiler knows about each.

Every optional field of `OpSpec` has a conservative default. A rule that builds nodes receives the
module `build` as its first argument, because that module folds constants with this table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from math import inf
from operator import itemgetter
from typing import Literal, NamedTuple, Protocol

import numpy as np

from .._utils.types import Floats
from . import convexity
from .graph import Node

# An "even" function increases with the magnitude of its argument.
type Monotonicity = Literal["increasing", "decreasing", "even", "any"]


class GraphBuilder(Protocol):
    def constant(self, values: float, /) -> Node: ...
    def get_scalar_value(self, a: Node, /) -> float | None: ...
    def broadcast(self, a: Node, size: int, /) -> Node: ...
    def apply_op(self, op: str, /, *args: Node) -> Node: ...
    def to_mask(self, a: Node, /) -> Node: ...
    def add(self, a: Node, b: Node, /) -> Node: ...
    def sub(self, a: Node, b: Node, /) -> Node: ...
    def mul(self, a: Node, b: Node, /) -> Node: ...
    def div(self, a: Node, b: Node, /) -> Node: ...
    def power(self, a: Node, b: Node, /) -> Node: ...
    def scale(self, factor: float, a: Node, /) -> Node: ...


class Domain(NamedTuple):
    """The operation or its derivative is not finite where one argument is at `boundary`."""

    boundary: float
    # "open" and "closed": it is defined above `boundary`. "pole": it is defined on both sides.
    kind: Literal["open", "closed", "pole"]
    argument: int = 0


class Smoothing(NamedTuple):
    # "breakpoint": the derivative is discontinuous where the argument, or the difference of the
    # two, is 0. "root": it is unbounded at 0. "narrow": curvature is confined to a short interval.
    kind: Literal["breakpoint", "root", "narrow"]
    # Maps the builder, the smoothing parameter and the arguments to the smoothed form.
    build: Callable[..., Node]


class OpSpec(NamedTuple):
    # The NumPy definition. It is None for a composite operation.
    evaluate: Callable[..., Floats] | None
    # For each argument, a function of the builder, the adjoint g, the result y and the arguments,
    # that returns the argument's adjoint. None means that the derivative is 0.
    vjps: tuple[Callable[..., Node] | None, ...]
    # An interval that contains every result.
    bounds: tuple[float, float] = (-inf, inf)
    # Whether the result is nonnegative, given whether each argument is.
    preserves_sign: Callable[[Sequence[bool]], bool] | None = None
    # How the result changes with each argument. An omitted argument is a constant or is derived
    # from the first. None: in either direction, for all arguments.
    monotonicity: tuple[Monotonicity, ...] | None = None
    # Maps the arguments' convexity, degree and range to the result's. Without it the result is
    # neither convex nor concave, and lies within `bounds`.
    infer_properties: Callable[..., convexity.Properties] | None = None
    # Whether finite arguments give finite values and derivatives, unless a product overflows.
    is_finite: bool = False
    # Whether the result is not finite wherever it depends on an infinite argument.
    preserves_infinity: bool = False
    domain: Domain | None = None
    smoothing: Smoothing | None = None
    # Builds a composite operation from primitives. Backends see only this expansion.
    expand: Callable[..., Node] | None = None


def _compute_huber(a: Floats, delta: Floats) -> Floats:
    clipped: Floats = np.clip(a, -delta, delta)
    return clipped * (a - clipped / 2)


def _build_base_vjp(ir: GraphBuilder, g: Node, y: Node, a: Node, b: Node) -> Node:
    exponent = ir.get_scalar_value(b)
    if exponent is not None and not exponent.is_integer():
        return ir.mul(g, ir.mul(b, ir.apply_op("divide_or_zero", y, a)))
    # Lowering a zero exponent by sign(b)² = 0 avoids 0 * inf at a = 0.
    lowered_exponent = ir.sub(b, ir.to_mask(b))
    lowered_power = ir.power(a, lowered_exponent)
    if exponent is None or exponent < 0:
        # The derivative is infinite at a = 0 for b < 1. It is defined as 0 there, as for `sqrt`.
        is_bounded = ir.apply_op("heaviside", lowered_exponent, ir.constant(0))
        mask = ir.apply_op("sign", ir.add(ir.to_mask(a), is_bounded))
        lowered_power = _divide_by_mask(ir, lowered_power, mask)
    return ir.mul(g, ir.mul(b, lowered_power))


def _build_exponent_vjp(ir: GraphBuilder, g: Node, y: Node, a: Node, _b: Node) -> Node:
    # At a = 0 the logarithm is replaced by 0, and so is y, which is infinite for b < 0.
    is_nonzero = ir.to_mask(a)
    logarithm = ir.apply_op("log", ir.add(a, ir.sub(ir.constant(1), is_nonzero)))
    return ir.mul(g, ir.mul(_divide_by_mask(ir, y, is_nonzero), logarithm))


def _build_unmasked_base_vjp(ir: GraphBuilder, g: Node, _y: Node, a: Node, b: Node) -> Node:
    return ir.mul(g, ir.mul(b, ir.power(a, ir.sub(b, ir.to_mask(b)))))


def _build_unmasked_exponent_vjp(ir: GraphBuilder, g: Node, y: Node, a: Node, _b: Node) -> Node:
    is_zero = ir.sub(ir.constant(1), ir.to_mask(a))
    return ir.mul(g, ir.mul(y, ir.apply_op("log", ir.add(a, is_zero))))


def _divide_by_mask(ir: GraphBuilder, a: Node, mask: Node) -> Node:
    """Return `a` where `mask` is 1, and 0 where it is 0, even if `a` is not finite."""
    return a if ir.get_scalar_value(mask) == 1 else ir.apply_op("divide_or_zero", a, mask)


def _build_sigmoid_vjp(ir: GraphBuilder, g: Node, _y: Node, _a: Node, exp_neg_abs: Node) -> Node:
    denominator = ir.apply_op("square", ir.add(ir.constant(1), exp_neg_abs))
    return ir.mul(g, ir.div(exp_neg_abs, denominator))


def _build_erf_vjp(ir: GraphBuilder, g: Node, _y: Node, a: Node) -> Node:
    gaussian = ir.apply_op("exp", ir.scale(-1, ir.apply_op("square", a)))
    return ir.mul(g, ir.scale(2 / math.sqrt(math.pi), gaussian))


def _build_nan_vjp(ir: GraphBuilder, g: Node, _y: Node, mask: Node, _a: Node) -> Node:
    nan_or_zero = ir.apply_op("nonnegative", ir.scale(-1, ir.to_mask(g)))
    return ir.apply_op("multiply_or_zero", ir.sub(ir.constant(1), mask), nan_or_zero)


def _add_square(ir: GraphBuilder, a: Node, addend: Node) -> Node:
    return ir.apply_op("add", ir.apply_op("square", a), addend)


def _smooth_root(ir: GraphBuilder, parameter: Node, a: Node, exponent: Node) -> Node:
    shift = ir.apply_op("pow", parameter, ir.apply_op("div", ir.constant(1), exponent))
    return ir.apply_op("pow", ir.apply_op("add", a, shift), exponent)


def _smooth_huber(ir: GraphBuilder, parameter: Node, a: Node, delta: Node) -> Node:
    """Widen the quadratic part to `parameter`, and blend in the pseudo-Huber function, whose
    curvature is positive everywhere. Both are lower bounds with the same asymptotic derivative."""
    apply = ir.apply_op
    width = apply("max", delta, parameter)
    widened = apply("div", apply("huber", a, width), width)
    root = apply("sqrt", apply("add", apply("square", a), apply("square", width)))
    pseudo = apply("div", apply("square", a), apply("add", root, width))
    weight = apply("div", parameter, apply("add", parameter, delta))
    return ir.mul(delta, apply("add", widened, ir.mul(weight, apply("sub", pseudo, widened))))


def _create_breakpoint_smoothing(op: str) -> Smoothing:
    return Smoothing(
        "breakpoint",
        lambda ir, parameter, *args: ir.apply_op(op, *args, ir.apply_op("square", parameter)),
    )


def _build_smooth_sign_vjp(ir: GraphBuilder, g: Node, _y: Node, a: Node, shift: Node) -> Node:
    radicand = _add_square(ir, a, shift)
    ratio = ir.apply_op("divide_or_zero", shift, radicand)
    return ir.mul(g, ir.apply_op("divide_or_zero", ratio, ir.apply_op("sqrt", radicand)))


def _create_smooth_extremum(op: Literal["max", "min"]) -> OpSpec:
    """Return (a + b ± smooth_abs(a - b)) / 2, in a form without cancellation."""
    sign = 1 if op == "max" else -1

    def expand(ir: GraphBuilder, a: Node, b: Node, shift: Node) -> Node:
        difference = ir.sub(a, b)
        denominator = ir.apply_op(
            "add", ir.apply_op("smooth_abs", difference, shift), ir.apply_op("abs", difference)
        )
        excess = ir.apply_op("divide_or_zero", ir.scale(sign / 2, shift), denominator)
        return ir.apply_op("add", ir.apply_op(op, a, b), excess)

    def create_vjp(direction: int) -> Callable[..., Node]:
        def build_vjp(ir: GraphBuilder, g: Node, _y: Node, a: Node, b: Node, shift: Node) -> Node:
            smooth_sign = ir.scale(direction, ir.apply_op("smooth_sign", ir.sub(a, b), shift))
            return ir.mul(g, ir.scale(0.5, ir.add(ir.constant(1), smooth_sign)))

        return build_vjp

    return OpSpec(None, (create_vjp(sign), create_vjp(-sign), None), expand=expand)


# The convexity and monotonicity of products and quotients depend on both operands, so `inference`
# and `monotonicity` derive them.
OPS: dict[str, OpSpec] = {
    "add": OpSpec(
        np.add,
        (lambda ir, g, y, a, b: g, lambda ir, g, y, a, b: g),
        preserves_sign=all,
        monotonicity=("increasing", "increasing"),
        infer_properties=convexity.infer_addition,
        is_finite=True,
        preserves_infinity=True,
    ),
    "sub": OpSpec(
        np.subtract,
        (lambda ir, g, y, a, b: g, lambda ir, g, y, a, b: ir.scale(-1, g)),
        monotonicity=("increasing", "decreasing"),
        infer_properties=lambda a, b: convexity.infer_addition(a, convexity.infer_negation(b)),
        is_finite=True,
        preserves_infinity=True,
    ),
    "mul": OpSpec(
        np.multiply,
        (lambda ir, g, y, a, b: ir.mul(g, b), lambda ir, g, y, a, b: ir.mul(g, a)),
        preserves_sign=all,
        is_finite=True,
        preserves_infinity=True,
    ),
    "square": OpSpec(
        np.square,
        (lambda ir, g, y, a: ir.scale(2, ir.mul(g, a)),),
        bounds=(0, inf),
        monotonicity=("even",),
        is_finite=True,
        preserves_infinity=True,
    ),
    "div": OpSpec(
        np.divide,
        (
            lambda ir, g, y, a, b: ir.div(g, b),
            lambda ir, g, y, a, b: ir.scale(-1, ir.mul(g, ir.div(y, b))),
        ),
        preserves_sign=all,
        domain=Domain(0.0, "pole", argument=1),
    ),
    # `get_domain` refines the domain by the exponent. Only powers in (0, 1) are smoothed.
    "pow": OpSpec(
        np.power,
        (_build_base_vjp, _build_exponent_vjp),
        infer_properties=convexity.infer_pow,
        domain=Domain(0.0, "open"),
        smoothing=Smoothing("root", _smooth_root),
    ),
    # The derivative at 0 is defined as 0.
    "sqrt": OpSpec(
        np.sqrt,
        (lambda ir, g, y, a: ir.mul(g, ir.apply_op("divide_or_zero", ir.constant(0.5), y)),),
        bounds=(0, inf),
        monotonicity=("increasing",),
        infer_properties=lambda a: convexity.infer_power(a, 0.5),
        domain=Domain(0.0, "closed"),
        smoothing=Smoothing(
            "root", lambda ir, parameter, a: ir.apply_op("sqrt", _add_square(ir, parameter, a))
        ),
        preserves_infinity=True,
    ),
    "exp": OpSpec(
        np.exp,
        (lambda ir, g, y, a: ir.mul(g, y),),
        bounds=(0, inf),
        monotonicity=("increasing",),
        infer_properties=convexity.infer_exp,
    ),
    # Outside a logarithm's domain the derivative is NaN, like the value.
    "log": OpSpec(
        np.log,
        (lambda ir, g, y, a: ir.div(g, ir.apply_op("nonnegative", a)),),
        monotonicity=("increasing",),
        infer_properties=convexity.infer_log,
        domain=Domain(0.0, "open"),
        preserves_infinity=True,
    ),
    "log1p": OpSpec(
        np.log1p,
        (lambda ir, g, y, a: ir.div(g, ir.apply_op("nonnegative", ir.add(ir.constant(1), a))),),
        monotonicity=("increasing",),
        infer_properties=lambda a: convexity.infer_log(convexity.infer_addition(a, convexity.ONE)),
        domain=Domain(-1.0, "open"),
        preserves_infinity=True,
    ),
    "tanh": OpSpec(
        np.tanh,
        (lambda ir, g, y, a: ir.mul(g, ir.sub(ir.constant(1), ir.mul(y, y))),),
        bounds=(-1, 1),
        monotonicity=("increasing",),
        is_finite=True,
    ),
    "expm1": OpSpec(
        np.expm1,
        (lambda ir, g, y, a: ir.mul(g, ir.apply_op("exp", a)),),
        bounds=(-1, inf),
        preserves_sign=all,
        monotonicity=("increasing",),
        infer_properties=convexity.infer_expm1,
    ),
    "sin": OpSpec(
        np.sin,
        (lambda ir, g, y, a: ir.mul(g, ir.apply_op("cos", a)),),
        bounds=(-1, 1),
        is_finite=True,
    ),
    "cos": OpSpec(
        np.cos,
        (lambda ir, g, y, a: ir.scale(-1, ir.mul(g, ir.apply_op("sin", a))),),
        bounds=(-1, 1),
        is_finite=True,
    ),
    "arctan": OpSpec(
        np.arctan,
        (lambda ir, g, y, a: ir.div(g, _add_square(ir, a, ir.constant(1))),),
        bounds=(-math.pi / 2, math.pi / 2),
        preserves_sign=all,
        monotonicity=("increasing",),
        is_finite=True,
    ),
    "erf": OpSpec(
        np.vectorize(math.erf, otypes=[float]),
        (_build_erf_vjp,),
        bounds=(-1, 1),
        preserves_sign=all,
        monotonicity=("increasing",),
        is_finite=True,
    ),
    "abs": OpSpec(
        np.abs,
        (lambda ir, g, y, a: ir.mul(g, ir.apply_op("sign", a)),),
        bounds=(0, inf),
        monotonicity=("even",),
        infer_properties=convexity.infer_even_loss,
        is_finite=True,
        smoothing=_create_breakpoint_smoothing("smooth_abs"),
        preserves_infinity=True,
    ),
    "max": OpSpec(
        np.maximum,
        (
            lambda ir, g, y, a, b: ir.mul(g, ir.apply_op("heaviside", a, b)),
            lambda ir, g, y, a, b: ir.mul(g, ir.apply_op("heaviside", b, a)),
        ),
        preserves_sign=any,
        monotonicity=("increasing", "increasing"),
        infer_properties=convexity.infer_maximum,
        is_finite=True,
        smoothing=_create_breakpoint_smoothing("smooth_max"),
    ),
    "min": OpSpec(
        np.minimum,
        (
            lambda ir, g, y, a, b: ir.mul(g, ir.apply_op("heaviside", b, a)),
            lambda ir, g, y, a, b: ir.mul(g, ir.apply_op("heaviside", a, b)),
        ),
        preserves_sign=all,
        monotonicity=("increasing", "increasing"),
        infer_properties=convexity.infer_minimum,
        is_finite=True,
        smoothing=_create_breakpoint_smoothing("smooth_min"),
    ),
    "exp_neg_abs": OpSpec(
        lambda a: np.exp(-np.abs(a)),
        (lambda ir, g, y, a: ir.scale(-1, ir.mul(g, ir.mul(y, ir.apply_op("sign", a)))),),
        bounds=(0, 1),
        is_finite=True,
    ),
    # The second argument of these two is `exp_neg_abs` of the first, which they share.
    "softplus": OpSpec(
        lambda a, exp_neg_abs: np.maximum(a, 0) + np.log1p(exp_neg_abs),
        (lambda ir, g, y, a, exp_neg_abs: ir.mul(g, ir.apply_op("sigmoid", a, exp_neg_abs)), None),
        bounds=(0, inf),
        monotonicity=("increasing",),
        infer_properties=lambda a, _: convexity.infer_maximum(a, convexity.ZERO),
        is_finite=True,
    ),
    "sigmoid": OpSpec(
        lambda a, exp_neg_abs: np.where(a > 0, 1, exp_neg_abs) / (1 + exp_neg_abs),
        (_build_sigmoid_vjp, None),
        bounds=(0, 1),
        monotonicity=("increasing",),
        is_finite=True,
    ),
    # The second argument of these two is positive, and independent of the variables.
    "huber": OpSpec(
        _compute_huber,
        (lambda ir, g, y, a, delta: ir.mul(g, ir.apply_op("clip", a, delta)), None),
        bounds=(0, inf),
        monotonicity=("even",),
        infer_properties=lambda a, _: convexity.infer_even_loss(a),
        is_finite=True,
        smoothing=Smoothing("narrow", _smooth_huber),
        preserves_infinity=True,
    ),
    "clip": OpSpec(
        lambda a, delta: np.clip(a, -delta, delta),
        (
            lambda ir, g, y, a, delta: ir.mul(
                g, ir.apply_op("heaviside", delta, ir.apply_op("abs", a))
            ),
            None,
        ),
        is_finite=True,
    ),
    # The first argument is a mask: it is 0 or 1, and has no derivative.
    "multiply_or_zero": OpSpec(
        lambda mask, a: np.where(mask == 0, 0, mask * a),
        (None, lambda ir, g, y, mask, a: ir.apply_op("multiply_or_zero", mask, g)),
        preserves_sign=itemgetter(1),
        monotonicity=("any", "increasing"),
        infer_properties=convexity.infer_masked,
        is_finite=True,
        preserves_infinity=True,
    ),
    # The following primitives occur only in derivatives and comparisons.
    "sign": OpSpec(np.sign, (None,), bounds=(-1, 1), is_finite=True),
    "heaviside": OpSpec(
        lambda a, b: np.where(a > b, 1, np.where(a == b, 0.5, 0)),
        (None, None),
        bounds=(0, 1),
        is_finite=True,
    ),
    "divide_or_zero": OpSpec(
        lambda a, b: np.where(b == 0, 0, a / b),
        (
            lambda ir, g, y, a, b: ir.apply_op("divide_or_zero", g, b),
            lambda ir, g, y, a, b: ir.scale(-1, ir.mul(g, ir.apply_op("divide_or_zero", y, b))),
        ),
    ),
    "nonnegative": OpSpec(lambda a: np.where(a < 0, np.nan, a), (lambda ir, g, y, a: g,)),
    # The value of `a`, with no derivative where `mask` is 0.
    "detach": OpSpec(
        None,
        (None, lambda ir, g, y, mask, a: ir.apply_op("multiply_or_zero", mask, g)),
        preserves_sign=itemgetter(1),
        expand=lambda ir, mask, a: ir.broadcast(a, max(mask.size, a.size)),
    ),
    # The value 0. It passes NaN to `a` where `mask` is 0 and the adjoint is not.
    "nan_adjoint": OpSpec(
        None,
        (None, _build_nan_vjp),
        bounds=(0, 0),
        expand=lambda ir, mask, a: ir.broadcast(ir.constant(0), max(mask.size, a.size)),
    ),
    # Only for the hashes of older checkpoints: see `_compiler/unmasked.py`.
    "unmasked_pow": OpSpec(
        None,
        (_build_unmasked_base_vjp, _build_unmasked_exponent_vjp),
        expand=lambda ir, a, b: ir.apply_op("pow", a, b),
    ),
    # Composite operations of smoothed programs. `shift` is the squared smoothing parameter.
    "smooth_abs": OpSpec(
        None,
        (lambda ir, g, y, a, shift: ir.mul(g, ir.apply_op("smooth_sign", a, shift)), None),
        bounds=(0, inf),
        expand=lambda ir, a, shift: ir.apply_op("sqrt", _add_square(ir, a, shift)),
    ),
    "smooth_sign": OpSpec(
        None,
        (_build_smooth_sign_vjp, None),
        expand=lambda ir, a, shift: ir.apply_op(
            "divide_or_zero", a, ir.apply_op("smooth_abs", a, shift)
        ),
    ),
    # The logarithm of a value that is at least 1, which needs no guard.
    "unguarded_log": OpSpec(
        None, (lambda ir, g, y, a: ir.div(g, a),), expand=lambda ir, a: ir.apply_op("log", a)
    ),
    "smooth_max": _create_smooth_extremum("max"),
    "smooth_min": _create_smooth_extremum("min"),
}

# The NumPy definition of each operation that the backends implement.
PRIMITIVES = {name: spec.evaluate for name, spec in OPS.items() if spec.evaluate}
