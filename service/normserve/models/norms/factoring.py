"""Rewrites a sum of squares, and the nodes after it, so that float16 never has to hold the sum itself.

A guard divides the rows of each summed tensor by their scale s, so that

    Σ x² = s² · Σ (x / s)²

The two factors then pass through the following nodes as separate tensors, which together are a `_Factored` value. A
square root halves the exponent of s, an epsilon is divided by the power of s, and a division may cancel s. At any other
node the factors are multiplied together, which gives the value that the original graph had there.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from normserve.models.norms import guard
from normserve.models.norms.builder import NodeBuilder, Ref
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import FLOAT16_SMALLEST_NORMAL, NO_BOUND
from normserve.models.norms.frozen_batch_norm import root_exponent
from normserve.models.onnx.graph import attribute, op, operands
from normserve.models.refusals import CannotRewrite

SUMS = ("ReduceSum", "ReduceMean")
PASS_THROUGH = ("Cast", "CastLike", "Identity")
RESHAPES = ("Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
BOUNDS = ("Add", "Clip", "Max", "Min", "Relu")
_MAX_EPSILON = 256
"""The most that a scaled epsilon may be."""
_MAX_ROOT_SCALE = 128.0
"""The root of a guarded sum is below 256, so it still fits in float16 when it is multiplied by this."""


@dataclass(frozen=True)
class SumOfProducts:
    """What a node adds up along `axes`: the product of one or two `factors`, times the `masks`."""

    factors: tuple[ir.Value, ...]
    axes: tuple[int, ...]
    """Empty for a square that is added to another element by element, as in the magnitude of a spectrum."""
    masks: tuple[ir.Value, ...] = ()
    """The other factors beside a square, such as a padding mask or the weights of a weighted sum."""


@dataclass(frozen=True)
class _Factored:
    """The value `stored` · `gain` · Π scale ^ exponent. Float16 holds each of these, but perhaps not their product."""

    stored: Ref
    scales: dict[Ref, float] = field(default_factory=dict)
    gain: float = 1
    aligned: bool = False
    """Whether the scales have the shape of `stored`, so that they can be reshaped and reduced with it."""
    positive: bool = False
    """Whether the value is known never to be negative."""

    @property
    def degree(self) -> float:
        return sum(self.scales.values())


def _product(one: dict[Ref, float], other: dict[Ref, float], power: int = 1) -> dict[Ref, float]:
    return {key: total for key in one | other if (total := one.get(key, 0) + power * other.get(key, 0))}


def multiplied_out(build: NodeBuilder, value: _Factored) -> Ref:
    """The value as one tensor. Scales with opposite exponents are first divided by each other."""
    up, down = ([key for key, power in value.scales.items() for _ in range(int(sign * power))] for sign in (1, -1))
    result = value.stored
    while up and down:
        result = build("Mul", result, build("Div", up.pop(0), down.pop(0)))
    for scale in down:
        result = build("Div", result, scale)
    result = build.times(result, value.gain)
    for scale in up:
        result = build("Mul", result, scale)
    return result


def _magnitude(build: NodeBuilder, x: Ref) -> Ref:
    """|x| without an Abs or a Neg, which some runtimes lack."""
    return build("Max", x, build("Mul", x, -1.0))


def _roots_of_mask(facts: GraphFacts, build: NodeBuilder, mask: ir.Value) -> tuple[Ref, Ref]:
    """√|mask| and sign(mask) · √|mask|, whose product is the mask. They are one value if it is never negative."""
    value = build.cast(mask)
    if facts.constants.stored(mask) is not None and (facts.constants.read(mask) >= 0).all():
        return (root := build("Sqrt", value)), root
    above, below = (build("Sqrt", build("Relu", each)) for each in (value, build("Mul", value, -1.0)))
    return build("Add", above, below), build("Sub", above, below)


def _divided(build: NodeBuilder, x: Ref, scale: Ref, divisor: Ref) -> Ref:
    """x / (scale · divisor), in two steps of which the first overflows only if the result does.

    Dividing by a small scale first could overflow, and dividing by a large divisor first could underflow. So where the
    scale is small, the first step divides by the whole product, or by 1 if the product is larger than that.
    """
    first = build("Max", scale, build.clip(build("Mul", scale, divisor), None, 1.0))
    return build("Div", build("Div", x, first), build("Mul", divisor, build("Div", scale, first)))


def _times_tensor(build: NodeBuilder, value: _Factored, tensor: Ref, power: int) -> _Factored | None:
    """The value times an ordinary tensor, or divided by it if `power` is −1.

    The stored part may be far larger than the value itself, so it must not grow. The part of the tensor that would
    enlarge it goes into a scale instead.
    """
    scale, exponent = next(iter(value.scales.items()))
    if exponent not in (1, 2):
        return None
    low, high = (1.0, guard.MAX_CONSTANT) if power == 1 else (guard.MIN_FLOOR, 1.0)
    kind, part = "Mul" if power == 1 else "Div", build.clip(_magnitude(build, tensor), low, high)
    larger = build(kind, scale, part if exponent == 1 else build("Sqrt", part))
    scales = _product(value.scales, {scale: -exponent, larger: exponent})
    return _Factored(build(kind, value.stored, build("Div", tensor, part)), scales, value.gain)


class Factoring:
    """Rewrites nodes one by one, in the graph's order, so that they compute `_Factored` values."""

    def __init__(self, facts: GraphFacts, sums: dict[ir.Node, SumOfProducts], floor: float, multiplies: bool) -> None:
        self.facts, self.sums, self.floor, self.multiplies = facts, sums, floor, multiplies
        self.values: dict[ir.Value, _Factored] = {}
        self.floors: dict[ir.Node, float] = {}
        """For each node that applies an epsilon, the floor that keeps the scaled epsilon small enough."""
        self.products: set[ir.Node] = set()
        self._guards: dict[object, tuple[Ref, Ref, Ref]] = {}
        """For each guarded factor: its scaled rows, their scale, and that scale in the shape of the sum."""

    def is_factored(self, value: ir.Value) -> bool:
        return value in self.values and bool(self.values[value].scales)

    def step(self, build: NodeBuilder, node: ir.Node) -> bool:
        """Rewrites the node if it can, and says whether it did."""
        result = None
        if node in self.sums:
            result = self._guarded_sum(build, node, self.sums[node])
        elif any(map(self.is_factored, operands(node))) and self.facts.is_float(node.outputs[0]):
            with suppress(CannotRewrite):  # an epsilon that cannot be computed
                result = self._carry(build, node)
        if result and all(power == int(power) for power in result.scales.values()):
            self.values[node.outputs[0]] = result
        return node.outputs[0] in self.values

    def _guarded_sum(self, build: NodeBuilder, node: ir.Node, summed: SumOfProducts) -> _Factored:
        axes, shape = summed.axes, self.facts.shape(operands(node)[0])
        extents = [shape[axis] if shape and -len(shape) <= axis < len(shape) else None for axis in axes]
        count = math.prod(extents) if all(isinstance(each, int) for each in extents) else guard.LONGEST_AXIS  # type: ignore[arg-type]
        damp = guard.damping(max(count, 1) * (4 if self.multiplies else 1))
        damp = damp if len(summed.factors) == 2 else min(1, guard.MAX_SUM / guard.MIN_TARGET / max(count, 1))
        parts, scales = list[Ref](), dict[Ref, float]()
        roots = [_roots_of_mask(self.facts, build, mask) for mask in summed.masks]
        is_signed = any(root is not signed for root, signed in roots)
        for factor in summed.factors:
            key = factor, summed.masks, axes, attribute(node, "keepdims", 1), damp, node.graph
            if key not in self._guards:
                # The masks are applied first, because the elements that they drop must not decide the scale.
                x = reduce(partial(build, "Mul"), [root for root, _ in roots], build.cast(factor))
                scaled = guard.scale_rows(build, x, axes, guard.MIN_TARGET, self.floor)
                [scale] = scaled.divisors
                self._guards[key] = build.times(scaled.rows, damp), scale, self._as_reduced(build, node, scale)
            rows, scale, reduced_scale = self._guards[key]
            if is_signed and parts:  # The second factor of the square carries the signs of the masks.
                x = reduce(partial(build, "Mul"), [signed for _, signed in roots], build.cast(factor))
                rows = build.times(build("Div", x, scale), damp)
            parts.append(rows)
            scales = _product(scales, {reduced_scale: 1})
        total = build("Mul", *parts) if len(parts) == 2 else parts[0]
        if axes:
            kind = "ReduceMean" if op(node) == "ReduceMean" else "ReduceSum"
            total = build.along(kind, total, axes, keepdims=attribute(node, "keepdims", 1))
        is_square = len(parts) == 2 and len(scales) == 1
        result = _Factored(
            total, scales, damp ** -len(parts), is_square or len(parts) == 1, is_square and not is_signed
        )
        return self._raised(build, result, 0.5) if op(node) == "ReduceL2" else result

    def _as_reduced(self, build: NodeBuilder, node: ir.Node, scale: Ref) -> Ref:
        """Drops the axes of a scale that the reduction `node` drops."""
        if attribute(node, "keepdims", 1):
            return scale
        axes = self.facts.integers(node, "axes", 1)
        return build.along("Squeeze", scale, axes) if axes else build("Squeeze", scale)

    def _carry(self, build: NodeBuilder, node: ir.Node) -> _Factored | None:
        kind, given = op(node), operands(node)
        if kind in ("Mul", "Div") and len(given) == 2:
            return self._multiplied(build, node)
        if kind in BOUNDS:
            return self._bounded(build, node)
        if not self.is_factored(given[0]):
            return None
        value = self.values[given[0]]
        if kind in PASS_THROUGH:
            return value
        if exponent := -1 if kind == "Reciprocal" else root_exponent(self.facts, node):
            return self._raised(build, value, exponent)
        if kind in RESHAPES and value.aligned:
            attributes = {name: each.value for name, each in node.attributes.items()}
            moved = [build.node(kind, [each, *node.inputs[1:]], attributes) for each in (value.stored, *value.scales)]
            return replace(value, stored=moved[0], scales=dict(zip(moved[1:], value.scales.values(), strict=True)))
        axes = self.facts.integers(node, "axes", 1) if kind in SUMS else None
        if axes and value.aligned and len(value.scales) == 1 and value.degree > 0:
            return self._across_rows(build, node, value, tuple(axes))
        return None

    def _raised(self, build: NodeBuilder, value: _Factored, exponent: float) -> _Factored:
        if abs(exponent) == 0.5:
            value = replace(value, stored=build("Sqrt", value.stored), positive=True)
        stored = value.stored if exponent > 0 else build("Reciprocal", self._divisor(build, value))
        scales = {key: power * exponent for key, power in value.scales.items()}
        return replace(value, stored=stored, scales=scales, gain=value.gain**exponent)

    def _divisor(self, build: NodeBuilder, value: _Factored, gain: float = 1) -> Ref:
        """The stored tensor times `gain`, with a lower bound, because float16 may have rounded the epsilon to 0."""
        stored = build.times(value.stored, gain)
        return build.clip(stored, FLOAT16_SMALLEST_NORMAL, None) if value.positive else stored

    def _across_rows(self, build: NodeBuilder, node: ir.Node, value: _Factored, axes: tuple[int, ...]) -> _Factored:
        """Sums values that have different scales, as GRN does over its channels. They first get a common one."""
        [(scale, power)] = value.scales.items()
        common, stored = guard.scale_rows(build, scale, axes, 256.0 if power == 1 else 1.0, self.floor), value.stored
        for _ in range(int(power)):
            stored = build("Mul", stored, common.rows)
        scaled = guard.scale_rows(build, stored, axes, guard.MIN_TARGET, self.floor)
        total = build.along(op(node), scaled.rows, axes, keepdims=attribute(node, "keepdims", 1))
        outer, inner = (self._as_reduced(build, node, each.divisors[0]) for each in (common, scaled))
        return replace(value, stored=total, scales={outer: power, inner: 1})

    def _multiplied(self, build: NodeBuilder, node: ir.Node) -> _Factored | None:
        given, power = operands(node), -1 if op(node) == "Div" else 1
        if power == 1 and not self.is_factored(given[0]):
            given.reverse()
        left, right = (self.values[v] if self.is_factored(v) else _Factored(build.cast(v)) for v in given)
        numbers = [number if 0 < (number := self.facts.scalar(v) or 0) < NO_BOUND else None for v in given]
        if numbers[1]:
            return replace(left, gain=left.gain * numbers[1] ** power)
        if numbers[0]:
            return replace(inverse := self._raised(build, right, -1), gain=inverse.gain * numbers[0])
        scales, gain = _product(left.scales, right.scales, power), left.gain * right.gain**power
        if power == -1 and right.scales:
            divisor = self._divisor(build, right, 1 / gain)
            if list(scales.values()) == [-1]:
                return _Factored(_divided(build, left.stored, next(iter(scales)), divisor))
            if left.positive and list(scales.values()) == [1, -1]:
                # The ratio of two roots may fit where that of their scales does not. So the upper root is multiplied
                # out first, as far as float16 holds it.
                upper, lower = scales
                part = build.clip(upper, None, _MAX_ROOT_SCALE)
                ratio = _divided(build, build("Mul", left.stored, part), lower, divisor)
                return _Factored(build("Mul", ratio, build("Div", upper, part)))
            return _Factored(build("Div", multiplied_out(build, _Factored(left.stored, scales)), divisor))
        if left.degree < 0 and not right.scales and given[1] not in self.facts.constants:
            if list(scales.values()) == [-1]:
                divisor = build("Reciprocal", build.times(left.stored, gain))
                return _Factored(_divided(build, right.stored, next(iter(scales)), divisor))
            rows = multiplied_out(build, _Factored(right.stored, scales))
            return _Factored(build("Mul", rows, build.times(left.stored, gain)))
        if left.positive and left.degree == 1 and not right.scales:
            return None  # A root fits in float16, so it is multiplied out and the original node stays.
        if min(left.scales.values(), default=0) > 0 and not right.scales:
            return _times_tensor(build, left, right.stored, power)
        stored = [left.stored, right.stored]
        if right.scales:
            self.products.add(node)
            if min(left.degree, right.degree) >= 2:  # the product of two sums would overflow
                stored, gain = [build.times(each, 1 / 64) for each in stored], gain * 64**2
        return _Factored(build(op(node), *stored), scales, gain, positive=left.positive and right.positive)

    def _bounded(self, build: NodeBuilder, node: ir.Node) -> _Factored | None:
        """An Add or a lower bound, whose other operand is an epsilon or a second factored value."""
        kind, given = op(node), sorted(operands(node), key=self.is_factored, reverse=True)
        value = self.values[given[0]]
        if kind == "Relu":
            return replace(value, stored=build("Relu", value.stored))
        if kind == "Clip":
            low, high = self.facts.bounds(node)
            epsilon = (
                np.array(low) if low is not None and (high or 0) > NO_BOUND and given[0] is node.inputs[0] else None
            )
        elif len(given) != 2:
            return None
        elif kind == "Min":
            return value if (self.facts.scalar(given[1]) or 0) > NO_BOUND else None
        elif self.is_factored(given[1]):
            return self._with_common_scale(build, kind, value, self.values[given[1]])
        else:
            epsilon = self.facts.constants.exact(given[1]) if given[1] in self.facts.constants else None
        if epsilon is None or not np.isfinite(epsilon).all() or min(value.scales.values()) < 0:
            return None
        self.floors[node] = (np.abs(epsilon).max(initial=0) / value.gain / _MAX_EPSILON) ** (1 / value.degree)
        term = build.constant((epsilon / value.gain / self.floor**value.degree).astype(build.dtype))
        for scale, power in value.scales.items():
            shrink = build("Div", self.floor, scale)
            for _ in range(int(power)):
                term = build("Mul", shrink, term)
        stored = build("Add" if kind == "Add" else "Max", value.stored, term)
        positive = value.positive and bool((epsilon >= 0).all())
        return replace(value, stored=stored, aligned=value.aligned and epsilon.size == 1, positive=positive)

    def _with_common_scale(self, build: NodeBuilder, kind: str, *values: _Factored) -> _Factored | None:
        if any(len(each.scales) != 1 or each.degree != values[0].degree or each.degree < 0 for each in values):
            return None
        scales = [next(iter(each.scales)) for each in values]
        common, gain, parts = build("Max", *scales), 2 * max(each.gain for each in values), []
        for value, scale in zip(values, scales, strict=True):
            share = _Factored(value.stored, _product({scale: value.degree}, {common: -value.degree}), value.gain / gain)
            parts.append(multiplied_out(build, share))
        aligned, positive = all(each.aligned for each in values), all(each.positive for each in values)
        return _Factored(build(kind, *parts), {common: values[0].degree}, gain, aligned, positive)
