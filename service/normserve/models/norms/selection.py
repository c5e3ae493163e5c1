"""Recognizes the conditional nodes that exporters put around a norm's corner cases, so that terms.py can skip them.

JAX selects NaN as the variance of no elements, and exactly 0 as the deviation of a constant row. TensorFlow selects 0
as the length of a row of zeros. None of these changes what the norm computes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from normserve.models.norms.facts import GraphFacts
from normserve.models.onnx.graph import attribute, op, operands

_MAX_DEPTH = 3


@dataclass(frozen=True)
class Selection:
    """`if_true` where the condition holds, and `if_false` elsewhere."""

    condition: ir.Value
    if_true: ir.Value
    if_false: ir.Value
    nodes: frozenset[ir.Node] = frozenset()
    """The nodes between the two values and the node that gives the selection's result."""


def selection(node: ir.Node) -> Selection | None:
    """Reads the node as a selection: a Where, or tf2onnx's form of one, Cast(c) · a + Cast(Not(c)) · b."""
    if op(node) == "Where" and len(operands(node)) == 3:
        return Selection(*operands(node))  # type: ignore[arg-type]
    if op(node) != "Add" or len(operands(node)) != 2:
        return None
    for first, second in (operands(node), operands(node)[::-1]):
        for condition, if_true in _masked(first):
            for negation, if_false in _masked(second):
                if _operands_of(negation, "Not") == [condition]:
                    products = frozenset(filter(None, (first.producer(), second.producer())))
                    return Selection(condition, if_true, if_false, products)
    return None


def _operands_of(value: ir.Value, *op_types: str) -> list[ir.Value]:
    """The inputs of the value's producer, if that is one of these operators. Otherwise the list is empty."""
    node = value.producer()
    return operands(node) if node is not None and op(node) in op_types else []


def _masked(product: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each way to read `product` as Cast(condition) · value."""
    factors = _operands_of(product, "Mul")
    for mask, value in zip(factors, factors[::-1], strict=True):
        yield from ((condition, value) for condition in _operands_of(mask, "Cast"))


def is_zero(facts: GraphFacts, value: ir.Value) -> bool:
    """Whether the value is known to be all zeros."""
    node = value.producer()
    if node is not None and op(node) == "ConstantOfShape":
        return "value" not in node.attributes or not attribute(node, "value").numpy().any()
    array = facts.small_constant((_operands_of(value, "Expand") or [value])[0])
    return array is not None and not array.any()


def equalities(condition: ir.Value, depth: int = _MAX_DEPTH) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The pairs of values that are equal wherever the condition holds, each in both orders."""
    for part in _operands_of(condition, "And") if depth else ():
        yield from equalities(part, depth - 1)
    sides = _operands_of(condition, "Equal")
    yield from zip(sides, sides[::-1], strict=True)
