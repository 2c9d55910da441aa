"""Abstract interpretation of a graph by the rules of `convexity`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from math import inf

import numpy as np

from .._ir import convexity as rules
from .._ir.convexity import DATA, ONE, UNKNOWN, ZERO, Properties, create_properties
from .._ir.elementwise import OPS
from .._ir.graph import Node
from .._ir.patterns import match_chain, match_logaddexp, match_segment_max

# Limits the cost of the Cholesky factorisation that proves a quadratic form convex.
_MAX_FACTORED_SIZE = 1000


def infer_properties(
    order: list[Node], variable_bounds: Mapping[Node, tuple[float, float]]
) -> dict[Node, Properties]:
    """Return the properties of each node of a graph that is given in post-order."""
    return _Interpreter(variable_bounds).infer_all(order)


def infer_radicand_bounds(order: list[Node]) -> dict[Node, float]:
    """Return each node's lower bound for any x, assuming semidefinite quadratic forms."""
    properties = _Interpreter({}, assumes_semidefinite=True).infer_all(order)
    return {node: value.lower for node, value in properties.items()}


class _Interpreter:
    def __init__(
        self,
        variable_bounds: Mapping[Node, tuple[float, float]],
        *,
        assumes_semidefinite: bool = False,
    ) -> None:
        self._variable_bounds, self._assumes_semidefinite = variable_bounds, assumes_semidefinite
        self._properties: dict[Node, Properties] = {}
        # The base and exponent of each integer power, which is compiled to products.
        self._powers: dict[Node, tuple[Node, float]] = {}

    def infer_all(self, order: list[Node]) -> dict[Node, Properties]:
        for node in order:
            self._properties[node] = self._infer_node(node)
        return self._properties

    def _infer_node(self, node: Node) -> Properties:
        args = [self._properties[arg] for arg in node.args]
        match node.op:
            case "constant":
                if node.size == 1:
                    return create_properties(0, node.attributes.item(), node.attributes.item())
                return create_properties(
                    0, node.attributes.min().item(), node.attributes.max().item()
                )
            case "slot":
                return create_properties(0, *node.attributes.bounds)
            case "variable":
                return create_properties(1, *self._variable_bounds.get(node, (-inf, inf)))
            case "load":
                return DATA
            case "onehot":
                return create_properties(0, 0.0, 1.0)
            case "inverse_group_fractions":
                return create_properties(0, 0.0)
            case "mul" | "square":
                return self._infer_product(node.args[0], node.args[-1], node)
            case "add" if maximum := match_logaddexp(node):
                return self._properties[maximum]
            case "div":
                return self._infer_division(node)
            case "gather" | "repeat" | "lookup":
                return args[0]
            case "row_dot":
                return create_properties(args[0].degree)
            case "mean":
                return rules.infer_sum(args[0], 0, 1) if node.attributes.group_keys else args[0]
            case "matmul":
                return self._infer_matmul(node)
            case "scatter":
                count = node.attributes.size
                return rules.infer_sum(args[0], count if node.size == 1 else 0, count)
            case "concat":
                return rules.infer_concatenation(args)
            case "scatter_max" | "shift":
                # Both cancel out of a logarithm. `_infer_division` handles the only other use.
                return ZERO
        if (spec := OPS.get(node.op)) is None:
            return UNKNOWN
        if spec.infer_properties is None:
            return rules.infer_bounded(args, *spec.bounds)
        result = spec.infer_properties(*args)
        if node.op == "sub" and (
            self._is_cross_entropy(*node.args) or self._is_variance(*node.args)
        ):
            return result._replace(lower=max(result.lower, 0.0))
        return result

    @staticmethod
    def _is_cross_entropy(left: Node, right: Node) -> bool:
        """Whether `left` is logsumexp(a) and `right` is the element of a that a label selects."""
        maximum = match_chain(left, "add", "scatter_max")
        if maximum is None or maximum.size != 1 or right.op != "matmul":
            return False
        selector, logits = right.args
        return left.args[0].op == "log" and selector.op == "onehot" and maximum.args == (logits,)

    def _is_variance(self, left: Node, right: Node) -> bool:
        """Whether `left` - `right` is assumed to be mean(z ** 2) - mean(z) ** 2, from its form."""
        if not self._assumes_semidefinite:
            return False
        left, right = self._split_factor(left)[1], self._split_factor(right)[1]
        is_nonnegative = self._properties[left].lower >= 0
        return right.op == "square" and is_nonnegative and left.depth > 0 and right.depth > 0

    def _infer_division(self, node: Node) -> Properties:
        properties = self._properties
        if maximum := match_segment_max(node):
            elements = properties[maximum.args[0]]
            return rules.infer_maximum(elements, elements)
        numerator, denominator = node.args
        base, exponent = self._powers.get(denominator, (denominator, 1.0))
        reciprocal = rules.infer_power(properties[base], -exponent)
        return rules.infer_product(properties[numerator], reciprocal)

    def _infer_product(self, left: Node, right: Node, node: Node | None = None) -> Properties:
        """An elementwise product. If it is an integer power, it is recorded under `node`."""
        properties, powers = self._properties, self._powers
        if left is not right and not (properties[left].degree and properties[right].degree):
            return rules.infer_product(properties[left], properties[right])
        (left_factor, a), (right_factor, b) = map(self._split_factor, (left, right))
        if left is right:
            left_factor, right_factor, a, b = ONE, ONE, left, right
        (base, p), (other_base, q) = powers.get(a, (a, 1.0)), powers.get(b, (b, 1.0))
        if base is other_base:
            result = rules.infer_power(properties[base], p + q)
            if left_factor is right_factor is ONE:
                if node is not None:
                    powers[node] = (base, p + q)
                return result
        elif self._is_entropy(a, b) or self._is_entropy(b, a):
            result = create_properties(inf, is_convex=True)
        else:
            return rules.infer_product(properties[left], properties[right])
        return rules.infer_product(rules.infer_product(left_factor, right_factor), result)

    def _split_factor(self, node: Node) -> tuple[Properties, Node]:
        """Return a constant factor of `node`, and the remaining node."""
        for factor, operand in (node.args, node.args[::-1]) if node.op == "mul" else ():
            if self._properties[factor].degree == 0:
                return self._properties[factor], operand
        return ONE, node

    def _is_entropy(self, x: Node, logarithm: Node) -> bool:
        """Whether the factors are an affine x and log(c * x), for a constant c >= 0."""
        properties = self._properties
        if logarithm.op != "log" or properties[x].degree != 1:
            return False
        (argument,) = logarithm.args
        if argument.op == "add":
            offset = properties[argument.args[1]]
            if offset.lower == offset.upper == sys.float_info.min:
                argument = argument.args[0]
        if argument.op == "div" and argument.args[0] is x:
            factor, operand = properties[argument.args[1]], x
        else:
            factor, operand = self._split_factor(argument)
        return argument is x or (operand is x and factor.degree == 0 and factor.lower >= 0)

    def _infer_matmul(self, node: Node) -> Properties:
        (left, right), term_count = node.args, node.attributes[1]
        if node.size > 1:
            product = rules.infer_product(self._properties[left], self._properties[right])
        elif form := self._infer_form(left, right) or self._infer_form(right, left):
            return form
        else:
            product = self._infer_product(left, right)
        return rules.infer_sum(product, term_count, term_count)

    def _infer_form(self, vector: Node, image: Node) -> Properties | None:
        """The inner product of `vector` and `image`, if that is a semidefinite quadratic form."""
        properties = self._properties
        image_factor, image = self._split_scalar(image)
        if image.op != "matmul" or not properties[vector].degree:
            return None
        vector_factor, vector = self._split_scalar(vector)
        matrix, operand = sorted(image.args, key=lambda arg: properties[arg].degree)
        operand_factor, operand = self._split_scalar(operand)
        size = vector.size
        if operand is not vector or properties[matrix].degree or matrix.size != size * size:
            return None
        degree = 2 * properties[vector].degree
        if self._assumes_semidefinite:
            form = create_properties(degree, 0.0)
        elif image.attributes[1] == size and _is_positive_definite(matrix, size):
            form = create_properties(degree, 0.0, root_order=2.0 if degree == 2 else 0.0)
        else:
            return None
        for factor in (image_factor, vector_factor, operand_factor):
            form = rules.infer_product(factor, form)
        return form

    def _split_scalar(self, node: Node) -> tuple[Properties, Node]:
        factor, operand = self._split_factor(node)
        return (factor, operand) if factor.lower == factor.upper else (ONE, node)


def _is_positive_definite(node: Node, size: int) -> bool:
    if node.op != "constant" or size > _MAX_FACTORED_SIZE:
        return False
    matrix = node.attributes.reshape(size, size)
    try:
        np.linalg.cholesky(matrix + matrix.T)
    except np.linalg.LinAlgError:
        return False
    return True
