"""Recognizes the guard that an earlier repair put in front of a norm.

The code that writes a guard also describes it: it is run on a builder that records a pattern instead of adding nodes.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.norms import guard
from normserve.models.norms.builder import NodeBuilder, Ref
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import FLOAT16_MAX, Formula
from normserve.models.onnx.graph import op, operands

_INPUT, _CONSTANT = "input", "constant"
_TINY = 2.0**-100
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / (b or math.nan),
    "Max": max,
    "Cast": float,
}


@dataclass(frozen=True)
class ExistingGuard:
    input: ir.Value
    gain: float
    """The factor by which it multiplies the smallest rows."""
    outdated: bool
    """Whether it has the form of an earlier release. Such a guard lets sums overflow, and fails on Qualcomm's HTP."""
    nodes: frozenset[ir.Node]


class _PatternBuilder(NodeBuilder):
    """Describes a node as a list of its operator and its inputs."""

    def node(self, op_type: str, inputs: Sequence[Ref], attributes: dict[str, Any]) -> Ref:
        return [op_type, *filter(None, inputs)]

    def constant(self, array: np.ndarray) -> Ref:
        return _CONSTANT


@cache
def _patterns(opset: int) -> list[tuple[Ref, bool]]:
    """Each form of a guard, with whether it is outdated."""
    build, axes = _PatternBuilder(opset, np.dtype(np.float32)), (0,)
    current = [guard.OperatorGuard(Formula(axes, count, False), 1, 1, True).write(build, _INPUT) for count in (2, None)]
    formulas = (Formula(axes, None, False), Formula(axes, None, True), Formula(axes, guard.WIDEST_ROW, True))
    current += [guard.guard_rows(build, _INPUT, formula, 1, 1.0).rows for formula in formulas]
    current.append(guard.scale_rows(build, _INPUT, (), 1, 1.0).rows)
    return [(each, False) for each in current] + [(each, True) for each in _outdated_patterns(build, axes)]


def _outdated_patterns(build: NodeBuilder, axes: tuple[int, ...]) -> Iterator[Ref]:
    high, low = build.along("ReduceMax", _INPUT, axes), build.along("ReduceMin", _INPUT, axes)
    shifted, span = build("Sub", _INPUT, build("Min", high, build("Relu", low))), build("Sub", high, low)
    for x, size in ((_INPUT, build.along("ReduceMax", build("Abs", _INPUT), axes)), (_INPUT, span), (shifted, span)):
        size = build.clip(size, 1.0, 1.0)
        yield from (build("Div", x, size), build("Mul", x, build("Div", 1.0, size)))


def find(facts: GraphFacts, rows: ir.Value) -> ExistingGuard | None:
    """The guard that computes `rows`, if there is one. It may end by damping the rows and subtracting their mean."""
    value, last = rows, set()
    if (node := value.producer()) is not None and op(node) == "Sub" and len(operands(node)) == 2:
        (value, mean), last = operands(node), {node}
        while mean is not value:
            if (node := mean.producer()) is None or op(node) != "ReduceMean" or not operands(node):
                return None
            mean, last = operands(node)[0], last | {node}
    if (node := value.producer()) is not None and op(node) == "Mul" and facts.scalar(node.inputs[-1]):
        value, last = operands(node)[0], last | {node}
    for pattern, outdated in _patterns(facts.opset):
        inputs: set[ir.Value] = set()
        nodes = set(last)
        if not _matches(facts, value, pattern, inputs, nodes) or len(inputs) != 1:
            continue
        # Other people's code may look like the short outdated forms, but would not clip at these bounds.
        if outdated and any(facts.bounds(n)[1] not in (FLOAT16_MAX, 1e4) for n in nodes if op(n) == "Clip"):
            continue
        [x] = inputs
        gain = _on_tiny_rows(facts, rows, {x: _TINY}, frozenset(nodes), set()) / _TINY
        return ExistingGuard(x, gain, outdated, frozenset(nodes)) if 0 < gain < math.inf else None
    return None


def _matches(facts: GraphFacts, value: ir.Value, pattern: Ref, inputs: set[ir.Value], nodes: set[ir.Node]) -> bool:
    """Whether the pattern computes `value`. Its nodes are added to `nodes`, and what it reads to `inputs`."""
    if pattern is _CONSTANT:
        return value in facts.constants
    if pattern is _INPUT:
        inputs.add(value)
        return True
    if (node := value.producer()) is None:
        return False
    nodes.add(node)
    # A converter to float16 puts Casts around the operators that it keeps in float32.
    op_type, *parts = ("Cast", pattern) if op(node) == "Cast" else pattern
    if op(node) != op_type or len(operands(node)) != len(parts):
        return False
    return all(_matches(facts, *pair, inputs, nodes) for pair in zip(operands(node), parts, strict=True))


def varying_epsilon(facts: GraphFacts, value: ir.Value, found: ExistingGuard) -> tuple[float, set[ir.Node]] | None:
    """Recognizes an epsilon that is computed for each row. Returns its value on the smallest rows, and its nodes."""
    nodes: set[ir.Node] = set()
    epsilon = _on_tiny_rows(facts, value, {}, found.nodes, nodes)
    return None if math.isnan(epsilon) else (epsilon, nodes - found.nodes)


def _on_tiny_rows(
    facts: GraphFacts, value: ir.Value, given: dict[ir.Value, float], inside: frozenset[ir.Node], seen: set[ir.Node]
) -> float:
    """Evaluates `value` for a row so small that every reduction in the guard gives 0.

    The result is NaN if the value depends on anything but the guard and constants. `inside` holds the guard's nodes.
    The nodes that the value is computed by are added to `seen`.
    """
    number, node = given.get(value, facts.scalar(value)), value.producer()
    if number is not None or node is None:
        return math.nan if number is None else number
    if node in inside and op(node) not in (*_ARITHMETIC, "Clip"):
        return 0.0
    seen.add(node)
    if node not in inside and (op(node) not in ("Mul", "Div", "Cast") or len(seen - inside) > 5):
        return math.nan
    numbers = [_on_tiny_rows(facts, each, given, inside, seen) for each in operands(node)]
    if op(node) == "Clip":
        return float(np.clip(numbers[0], *facts.bounds(node)))
    return _ARITHMETIC[op(node)](*numbers)
