"""The guard: a few nodes in front of a norm that scale each row to where float16 can square it.

A norm gives the same output for x · f as for x, if its epsilon is scaled by f² too. The guard uses

    f = target / clip(size of the row, floor, 65504)

Rows below the floor all get the same factor, the guard's `gain`, and one constant epsilon is exact for them. Larger
rows are shrunk to the target, where that constant is a little too large: it moves the output of a row of n elements by
at most n · epsilon / target². Where that is too much, the epsilon is computed for each row instead.

Some hardware also adds the squares up in float16. So n · target² stays within 65,504 as far as that bound allows.

The size of a row is its largest magnitude, or for a centred norm its range, which an offset does not inflate.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normserve.models.norms.builder import NodeBuilder, Ref
from normserve.models.norms.facts import Facts
from normserve.models.norms.formula import FLOAT16_LEAST, FLOAT16_LEAST_NORMAL, FLOAT16_MAX, Formula, Statistic
from normserve.models.onnx.graph import op, operands

_MAX_TARGET = 120
"""A range can be twice the 65,504 that is seen of it, and 240² still fits."""
_USUAL_DRIFT = 5e-6
"""How far a constant epsilon may move the worst row, which has one large value and no other."""
_MAX_DRIFT = 6e-5
"""The same, where the target cannot grow any more."""
_OPEN_COUNT = 2**16
"""Assumed of a row whose length is chosen at run time, where that keeps an operator whole."""
_LEAST_EPSILON = 2.0**-17
"""Float16 holds this to 0.4%, and so the squares that matter beside it."""
_MAX_FACTOR = 2.0**15


@dataclass(frozen=True)
class Guard:
    formula: Formula
    """What the norm behind the guard computes."""
    target: float
    gain: float
    shifts: bool
    """Whether each row is first moved to touch zero. Else a gain above 1 could overflow a large, flat row."""
    varies: bool
    """Whether the epsilon is computed for each row, which no norm operator can do."""

    @property
    def floor(self) -> float:
        return self.target / self.gain


def design(formula: Formula, *, operator: bool, exact: bool, offset: bool) -> Guard:
    """The cheapest guard for a norm. `exact` allows no drift, and `offset` says that rows lie far from zero."""
    summed = formula.statistic is Statistic.SUM
    inner, outer = formula.inner, formula.outer
    gain = _gain(formula)
    scaled = formula.for_input_times(gain)
    if scaled.inner and not scaled.outer:  # a row of zeros must not give 0 / 0
        scaled = replace(scaled, inner=replace(scaled.inner, value=max(scaled.inner.value, FLOAT16_LEAST)))

    count = formula.count or (_OPEN_COUNT if operator else math.inf)
    weight = count * max(scaled.inner.value if scaled.inner else 0, _LEAST_EPSILON)  # the drift is weight / target²
    target = int(min(math.sqrt(max(FLOAT16_MAX / count, weight / _USUAL_DRIFT)), _MAX_TARGET))
    target = 1 if summed else _MAX_TARGET if outer else target  # squares up to 1 have a sum that fits

    inside, outside = (bool(each and each.added and each.value) for each in (inner, outer))
    varies = outside or (inside and (exact or summed or weight / target**2 > _MAX_DRIFT))
    return Guard(scaled, float(target), gain, formula.centred and (gain > 1 or offset), varies)


def _gain(formula: Formula) -> float:
    """The power of two that lifts epsilon, and the rows that it matters to, to where float16 keeps their digits."""
    inner, outer, summed = formula.inner, formula.outer, formula.statistic is Statistic.SUM
    if inner is None and outer is None:
        return 1 / FLOAT16_LEAST_NORMAL if summed else _MAX_FACTOR
    most = 1 / FLOAT16_LEAST  # float16 then still holds the floor exactly
    level = max(math.sqrt(inner.value) if inner else 0, outer.value if outer else 0)  # the spread that epsilon equals
    # Where many small squares add up, or meet an epsilon that is not squared, the squares too must keep their digits.
    wanted = 0.25 if summed or outer else math.sqrt(_LEAST_EPSILON)
    return min(most, 2.0 ** max(0, math.ceil(math.log2(wanted / level)))) if level else most


@dataclass(frozen=True)
class Guarded:
    rows: Ref
    """The input times target / size."""
    size: Ref
    shrink: Ref | None
    """floor / size, where the epsilon varies."""


def write(build: NodeBuilder, x: Ref, guard: Guard) -> Guarded:
    axes = guard.formula.axes
    if guard.formula.centred:
        high, low = build.along("ReduceMax", x, axes), build.along("ReduceMin", x, axes)
        size = build("Sub", high, low)
        if guard.shifts:  # by the point of [low, high] that is nearest to zero, which can never overflow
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
    if not guard.varies:
        return Guarded(rows, size, None)
    return Guarded(rows, size, factor if guard.gain == 1 and factor is not None else build("Div", guard.floor, size))


@dataclass(frozen=True)
class Found:
    """A guard that an earlier repair wrote."""

    input: ir.Value
    size: ir.Value
    floor: float
    gain: float
    shifts: bool
    nodes: frozenset[ir.Node]


def find(facts: Facts, rows: ir.Value) -> Found | None:
    """The guard that gives `rows`, if there is one."""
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
    return Found(x, size, floor, target / floor, any(op(node) == "Min" for node in nodes), frozenset(nodes))


def varying_epsilon(facts: Facts, value: ir.Value, guard: Found) -> tuple[float, set[ir.Node]] | None:
    """What an epsilon that `spell_out` computes for each row is at the guard's floor, and the nodes that compute it."""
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
