"""Designs, writes and recognizes a guard: a few nodes before a norm that scale each row so that float16 can square it.

A norm gives the same output for x · f as for x, if its epsilon is scaled by f² too. The guard uses

    f = target / clip(size of the row, floor, 65504)

The size of a row is its largest magnitude. If the norm subtracts the mean, the size is the row's range instead, which a
large mean does not inflate.

All rows smaller than the floor get the same factor, which is called the guard's `gain`. One constant epsilon is exact
for them. Larger rows are shrunk to the target size, and for them that constant is a little too large. This "drift"
moves the output of a row of n elements by at most n · epsilon / target². If that is too much, the epsilon is computed
for each row instead.

Some hardware also adds the squares up in float16. So n · target² is kept within 65,504, as far as the drift allows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normserve.models.norms.builder import NodeBuilder, Ref
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import (
    FLOAT16_MAX,
    FLOAT16_SMALLEST,
    FLOAT16_SMALLEST_NORMAL,
    Formula,
    SquareStatistic,
)
from normserve.models.onnx.graph import op, operands

_MAX_TARGET = 120
"""A row's range can be twice the 65,504 that its size is clipped to. It is then scaled to 240, whose square fits."""
_USUAL_DRIFT = 5e-6
"""The drift that the target is chosen for. The worst case is a row with one large value and zeros otherwise."""
_MAX_DRIFT = 6e-5
"""The drift that is still accepted when the target has reached its maximum."""
_DYNAMIC_ROW_LENGTH = 2**16
"""The length assumed for a row of dynamic length, if that lets a norm operator stay one node."""
_MIN_EPSILON = 2.0**-17
"""Float16 holds this number to within 0.4%, and likewise any square that is large enough to matter beside it."""
_MAX_FACTOR = 2.0**15
"""The largest power of two that float16 holds."""


@dataclass(frozen=True)
class GuardDesign:
    """The numbers of one guard. The module's docstring defines `target`, `gain` and `floor`."""

    formula: Formula
    """What the norm after the guard computes, with its epsilon scaled."""
    target: float
    gain: float
    shifts: bool
    """Whether each row is first shifted towards 0. Otherwise a gain above 1 could overflow a large, constant row."""
    per_row_epsilon: bool
    """Whether the epsilon is computed for each row, which no norm operator can do."""

    @property
    def floor(self) -> float:
        return self.target / self.gain


def design(formula: Formula, *, operator: bool, exact: bool, offset: bool) -> GuardDesign:
    """Chooses the cheapest guard for a norm.

    `operator` says that the norm is one node, `exact` allows no drift, and `offset` says that rows have a large mean.
    """
    summed = formula.statistic is SquareStatistic.SUM
    inner, outer = formula.inner, formula.outer
    gain = _gain(formula)
    scaled = formula.for_input_times(gain)
    if scaled.inner and not scaled.outer:  # a row of zeros must not give 0 / 0
        scaled = replace(scaled, inner=replace(scaled.inner, value=max(scaled.inner.value, FLOAT16_SMALLEST)))

    count = formula.count or (_DYNAMIC_ROW_LENGTH if operator else math.inf)
    weight = count * max(scaled.inner.value if scaled.inner else 0, _MIN_EPSILON)  # the drift is weight / target²
    target = int(min(math.sqrt(max(FLOAT16_MAX / count, weight / _USUAL_DRIFT)), _MAX_TARGET))
    target = 1 if summed else _MAX_TARGET if outer else target  # a sum of squares of at most 1 fits in float16

    inside, outside = (bool(each and each.added and each.value) for each in (inner, outer))
    per_row_epsilon = outside or (inside and (exact or summed or weight / target**2 > _MAX_DRIFT))
    return GuardDesign(scaled, float(target), gain, formula.centred and (gain > 1 or offset), per_row_epsilon)


def _gain(formula: Formula) -> float:
    """The power of two that scales small rows up until float16 holds their squares and the epsilon precisely."""
    inner, outer, summed = formula.inner, formula.outer, formula.statistic is SquareStatistic.SUM
    if inner is None and outer is None:
        return 1 / FLOAT16_SMALLEST_NORMAL if summed else _MAX_FACTOR
    most = 1 / FLOAT16_SMALLEST  # up to this gain, float16 holds the floor exactly
    level = max(math.sqrt(inner.value) if inner else 0, outer.value if outer else 0)  # epsilon as a standard deviation
    # In a sum, or with an epsilon outside the root, much smaller squares still matter, so the gain must be larger.
    wanted = 0.25 if summed or outer else math.sqrt(_MIN_EPSILON)
    return min(most, 2.0 ** max(0, math.ceil(math.log2(wanted / level)))) if level else most


@dataclass(frozen=True)
class GuardOutputs:
    """The values that a guard computes."""

    rows: Ref
    """The input multiplied by target / size."""
    size: Ref
    shrink: Ref | None
    """floor / size, which a per-row epsilon is scaled by. None if the epsilon is constant."""


def write(build: NodeBuilder, x: Ref, guard: GuardDesign) -> GuardOutputs:
    """Adds the guard's nodes for the input `x`."""
    axes = guard.formula.axes
    if guard.formula.centred:
        high, low = build.along("ReduceMax", x, axes), build.along("ReduceMin", x, axes)
        size = build("Sub", high, low)
        if guard.shifts:  # subtract the point of [low, high] that is nearest to zero, which can never overflow
            x = build("Sub", x, build("Min", high, build("Relu", low)))
    else:
        size = build.along("ReduceMax", build("Abs", x), axes)
    size = build.clip(size, guard.floor, FLOAT16_MAX)
    factor = None
    if guard.target == 1:
        rows = build("Div", x, size)
    elif guard.gain > _MAX_FACTOR:  # the factor itself would overflow
        rows = build("Mul", build("Div", x, size), guard.target)
    else:
        rows = build("Mul", x, factor := build("Div", guard.target, size))
    if not guard.per_row_epsilon:
        return GuardOutputs(rows, size, None)
    return GuardOutputs(
        rows, size, factor if guard.gain == 1 and factor is not None else build("Div", guard.floor, size)
    )


@dataclass(frozen=True)
class ExistingGuard:
    """A guard that an earlier repair wrote."""

    input: ir.Value
    size: ir.Value
    floor: float
    gain: float
    shifts: bool
    nodes: frozenset[ir.Node]


def find(facts: GraphFacts, rows: ir.Value) -> ExistingGuard | None:
    """Recognizes the nodes that `write` adds, if they are what computes `rows`."""
    nodes: set[ir.Node] = set()

    def parts(value: ir.Value, op_type: str, count: int = 1) -> list[ir.Value]:
        node = value.producer()
        if node is None or op(node) != op_type or len(operands(node)) < count:
            raise LookupError
        nodes.add(node)
        return operands(node)[:count]

    try:
        if op(rows.producer()) == "Div":
            (x, size), target = parts(rows, "Div", 2), 1.0
        else:
            x, factor = parts(rows, "Mul", 2)
            if target := facts.scalar(factor) or 0:
                x, size = parts(x, "Div", 2)
            else:
                numerator, size = parts(factor, "Div", 2)
                target = facts.scalar(numerator) or 0
        [measure] = parts(size, "Clip")
        floor, ceiling = facts.bounds(size.producer())  # type: ignore[arg-type]
        if op(measure.producer()) == "Sub":
            high, low = parts(measure, "Sub", 2)
            sources = {*parts(high, "ReduceMax"), *parts(low, "ReduceMin")}
            if x not in sources:
                x, shift = parts(x, "Sub", 2)
                parts(parts(shift, "Min", 2)[1], "Relu")
        else:
            sources = set(parts(parts(measure, "ReduceMax")[0], "Abs"))
    except LookupError:
        return None
    if sources != {x} or not 1 <= target <= _MAX_TARGET or ceiling != FLOAT16_MAX or not floor or floor < 0:
        return None
    return ExistingGuard(x, size, floor, target / floor, any(op(node) == "Min" for node in nodes), frozenset(nodes))


def varying_epsilon(facts: GraphFacts, value: ir.Value, guard: ExistingGuard) -> tuple[float, set[ir.Node]] | None:
    """Recognizes a per-row epsilon that `spell_out` wrote. Returns its value at the guard's floor, and its nodes."""
    nodes: set[ir.Node] = set()

    def at_floor(value: ir.Value, depth: int) -> float:
        node = value.producer()
        if value is guard.size:
            return guard.floor
        if (number := facts.scalar(value)) is not None:
            return number
        if node is None or op(node) not in ("Mul", "Div") or len(operands(node)) != 2 or not depth:
            return np.nan
        nodes.add(node)
        left, right = (at_floor(each, depth - 1) for each in operands(node))
        return left * right if op(node) == "Mul" else left / (right or np.nan)

    found = at_floor(value, 3)
    return None if np.isnan(found) else (found, nodes)
