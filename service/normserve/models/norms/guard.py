"""Writes a guard: the nodes that divide each row of a norm's input by its own size, so that float16 can square it.

A norm gives the same output for x / s as for x, if its epsilon is divided by s² too. The guard uses

    s = max(size of the row / target, floor)

The size of a row is its largest magnitude, or its range if the norm subtracts the mean. `target` is the size that a row
is scaled to, and `floor` keeps a tiny row from being enlarged without limit. `normalize` spells a norm out behind a
guard, and computes the epsilon for each row, which is exact. `OperatorGuard` goes in front of a norm operator.

Everything that is written here keeps to these limits of real runtimes and converters:

    no sum passes 65,504, since WebGPU adds up in float16;
    every divisor lies between 2⁻¹⁴ and 16,384, since Qualcomm's HTP multiplies by a float16 reciprocal;
    no constant passes 10,000, where onnxconverter-common clamps;
    no result that matters is subnormal, since WGSL may flush it to zero;
    there is no Abs, Min or Neg, which Core ML or RKNN lack.

An operator's guard has 7 nodes. If the norm subtracts the mean it has 17, or 22 on rows longer than 768, because it
first moves the row towards 0, which keeps the digits of a row with a large mean. For RMSNormalization and
LpNormalization it has about 14, since it also bounds the sum of squares.
"""

import math
from dataclasses import dataclass
from typing import Self

from normserve.models.norms.builder import NodeBuilder, Ref, unbiased
from normserve.models.norms.formula import FLOAT16_SMALLEST, FLOAT16_SMALLEST_NORMAL, Epsilon, Formula, SquareStatistic

MAX_CONSTANT = 2.0**13
"""The largest power of two that onnxconverter-common does not clamp."""
MIN_FLOOR = 1 / MAX_CONSTANT
MIN_TARGET = 4.0
"""The smallest size that rows are scaled to. A row that holds 65,504 then needs a divisor of just under 16,384."""
MAX_SUM = 60_000
"""The limit for a sum of squares. It leaves room for an epsilon, and for the rounding errors of a float16 sum."""
MAX_EPSILON = 2.0**12
"""The most that a scaled epsilon adds to a sum of squares."""
LONGEST_AXIS = 2**16
"""The length assumed for a row whose length is chosen at run time."""

WIDEST_ROW = 2**13
"""A longer row is summed one axis at a time, and each dynamic axis of such a row is assumed to be this long."""
_SHORT_ROW = 768
"""Up to this length, a row that reaches 0 loses less than 0.5% if it is rounded before its mean is subtracted."""
_MAX_OUTER_EPSILON = 2.0**8
_USUAL_DRIFT = 2e-6
"""The drifts of a model's norms add up, so each is kept far below the 1e-4 that a repair may cost in float32."""
_MAX_TARGET = 240.0
"""The square of this fits in float16."""


@dataclass(frozen=True)
class ScaledRows:
    """The rows of a tensor, each divided by its own scale."""

    rows: Ref
    divisors: tuple[Ref, ...]
    """The product of these is each row's scale."""
    floor: Ref
    """The smallest value that the first divisor can have."""

    def shrink(self, build: NodeBuilder) -> Ref:
        """floor / scale, which is 1 for the smallest rows. An epsilon is multiplied by it."""
        return build("Div", self.floor, self.divisors[0])


def scale_rows(build: NodeBuilder, x: Ref, axes: tuple[int, ...], target: float, floor: float) -> ScaledRows:
    """Scales each row to a peak of `target`, but by no more than 1 / floor. With no axes, each element is a row."""
    scale = build.clip(build("Mul", _extremes(build, x, axes)[2], 1 / target), floor, None)
    return ScaledRows(build("Div", x, scale), (scale,), floor)


def _extremes(build: NodeBuilder, x: Ref, axes: tuple[int, ...]) -> tuple[Ref, Ref, Ref]:
    """The largest value of each row, the smallest, and the largest magnitude."""
    high, low = (build.along(kind, x, axes) if axes else x for kind in ("ReduceMax", "ReduceMin"))
    return high, low, build("Max", high, build("Mul", low, -1.0))


def guard_rows(build: NodeBuilder, x: Ref, formula: Formula, target: float, floor: float) -> ScaledRows:
    """Like `scale_rows`. But if the norm subtracts the mean, it shifts each row towards 0, and scales its range."""
    if not formula.centred:
        return scale_rows(build, x, formula.axes, target, floor)
    high, low, peak = _extremes(build, x, formula.axes)
    # A row far from 0 must be shifted before it is rounded, and a tiny row must be enlarged before it is shifted, or
    # the differences would be subnormal. So a power of two comes first, which rounds nothing: 1/16 for a peak of up to
    # 2,046, and otherwise 1 or 2. Float16 has only whole numbers there, and the row's range cannot overflow after it.
    power = build.clip(build("Sub", peak, 2046.0), 1 / 16, 2.0)
    x, high, low = (build("Div", each, power) for each in (x, high, low))
    x, span = build("Sub", x, build("Max", low, build.clip(high, None, 0.0))), build("Sub", high, low)
    least = build("Div", floor, power)
    scale = build("Max", build("Mul", span, 1 / target), least)
    if _SHORT_ROW < (formula.count or 0) <= MAX_SUM:
        # The row now reaches 0, but its mean can still be √n standard deviations away. So a rough mean is taken out.
        share = build.along("ReduceMean", build("Mul", build("Div", x, scale), 1 / target), formula.axes)
        x = build("Sub", x, build("Mul", share, span))
    return ScaledRows(build("Div", x, scale), (scale, power), least)


def damping(count: int) -> float:
    """The factor by which rows of the size `MIN_TARGET` must shrink, so that `count` squares sum to under `MAX_SUM`."""
    return min(1.0, math.sqrt(MAX_SUM / count) / MIN_TARGET)


def floor_for(least: float) -> float:
    """The smallest floor that is at least `least`. It is a power of two, so that dividing by it rounds nothing."""
    return 2.0 ** math.ceil(math.log2(min(max(least, MIN_FLOOR), MAX_CONSTANT)))


def normalize(build: NodeBuilder, x: Ref, formula: Formula) -> tuple[Ref, Ref]:
    """Spells the formula out behind a guard. Returns its output, and its square root at the scale of `x`."""
    *leading, (last_axes, length) = steps = _summing_steps(formula)
    damp = damping(max(count or (WIDEST_ROW if leading else LONGEST_AXIS) for _, count in steps))
    # The last reduction is a sum where the length is known, because a mean of squares may be subnormal. Its result
    # times `ratio` is the statistic that the formula asks for.
    count, summed = formula.count, formula.statistic is SquareStatistic.SUM
    ratio = ((count or 1) if summed else 1) / (length or 1)
    if formula.statistic is SquareStatistic.UNBIASED and count:
        ratio *= count / (count - 1)
    damped = formula.for_input_times(damp / math.sqrt(ratio))
    inner, outer = (each.value if each else 0 for each in (damped.inner, damped.outer))
    floor = floor_for(max(math.sqrt(inner / MAX_EPSILON), outer / _MAX_OUTER_EPSILON))
    inner, outer = inner / floor**2, outer / floor

    scaled = guard_rows(build, x, formula, MIN_TARGET, floor)
    rows, shrink = build.times(scaled.rows, damp), scaled.shrink(build)
    for _ in range(2 * formula.centred):  # the second round takes out the rounding error of the first mean
        mean = rows
        for axes, _ in steps:
            mean = build.along("ReduceMean", mean, axes)
        rows = build("Sub", rows, mean)
    total = build("Mul", rows, rows)
    for axes, _ in leading:
        total = build.along("ReduceMean", total, axes)
    total = build.along("ReduceSum" if length or summed else "ReduceMean", total, last_axes)
    if formula.statistic is SquareStatistic.UNBIASED and not count:
        total = unbiased(build, total, rows, formula)

    root = build("Sqrt", _with_epsilon(build, total, formula.inner, inner, shrink, shrink))
    spread = build.times(_with_epsilon(build, root, formula.outer, outer, shrink), math.sqrt(ratio))
    on_zeros = max(math.sqrt(inner) if inner >= MIN_FLOOR else 0, outer if outer >= MIN_FLOOR else 0)
    if on_zeros * math.sqrt(ratio) < MIN_FLOOR:  # the epsilon is too small to keep a row of zeros from giving 0 / 0
        spread = build.clip(spread, FLOAT16_SMALLEST_NORMAL, None)
    root = build.times(root, math.sqrt(ratio) / damp)
    for divisor in scaled.divisors[::-1]:
        root = build("Mul", root, divisor)
    return build("Div", rows, spread), root


def _summing_steps(formula: Formula) -> list[tuple[tuple[int, ...], int | None]]:
    """The axes of each reduction over a row, with its number of elements. A large plane takes one for each axis."""
    long = formula.count > WIDEST_ROW if formula.count else formula.statistic is not SquareStatistic.SUM
    if not long or not formula.extents:
        return [(formula.axes, formula.count)]
    steps = [((axis,), extent) for axis, extent in zip(formula.axes, formula.extents, strict=True) if extent != 1]
    return sorted(steps, key=lambda step: step[1] or 0)


def _with_epsilon(build: NodeBuilder, x: Ref, epsilon: Epsilon | None, value: float, *factors: Ref) -> Ref:
    """Applies an epsilon that is `value` times the `factors`, which have one number for each row."""
    if epsilon is None:
        return x
    # ONNX Runtime must not fuse this norm, because it would replace the epsilon by its default. Its fusions look for
    # an Add, so the epsilon is negated and subtracted instead.
    term: Ref = -value if epsilon.added else value
    for factor in factors:
        term = build("Mul", factor, term)
    return build("Sub" if epsilon.added else "Max", x, term)


@dataclass(frozen=True)
class OperatorGuard:
    """The guard of a norm operator, whose epsilon is one constant for all rows.

    All rows below the floor are multiplied by the same `gain`, and the constant is exact for them. Larger rows are
    scaled to the target, and for them it is a little too large. This "drift" moves the output of a row of n elements by
    at most n · epsilon · gain² / (2 · target²). A gain of 8 or 16 lifts rows of 1e-4 clear of the subnormal numbers.
    """

    formula: Formula
    target: float
    gain: float
    by_length: bool
    """Whether the size of a row is its L2 length. That takes more nodes, and bounds the sum of its squares."""

    @classmethod
    def design(cls, formula: Formula, count: int, *, narrow_sum: bool, exact: bool) -> Self | None:
        """The guard for rows of `count` elements, or None if every guard would drift too far.

        `narrow_sum` says that the operator may add up in float16. `exact` allows almost no drift.
        """
        if formula.statistic is SquareStatistic.SUM:  # LpNormalization has no epsilon
            return cls(formula, _MAX_TARGET, 1 / MIN_FLOOR, True)
        if formula.inner is None:
            return None

        def drift(gain: float, count: int) -> float:
            return count * epsilon * gain**2 / (2 * _MAX_TARGET**2)

        # The operator gets epsilon · gain². `least` is the smallest gain at which float16 holds that to within 0.4%.
        epsilon = max(formula.inner.value, FLOAT16_SMALLEST * MIN_FLOOR**2)
        least = min(2.0 ** max(0, math.ceil(math.log2(2.0**-17 / epsilon) / 2)), 1 / MIN_FLOOR)
        gain = min(max(4 * least, 16.0), 1 / MIN_FLOOR)
        # A gain of 8 is enough unless the row is short, so a larger one is kept only while its drift is negligible.
        enough = 8 if count >= 256 else 16
        while gain > least and drift(gain, count) > (1e-6 if exact else _USUAL_DRIFT if gain > enough else 6e-5):
            gain /= 2
        # `drift` is the worst case, which is a row with one large value and zeros otherwise. A row as long as a whole
        # image is unlikely to look like that, so its length is capped here.
        if drift(gain, min(count, LONGEST_AXIS)) > (1e-6 if exact else 9e-5):
            return None
        target = _MAX_TARGET
        if not (narrow_sum or exact):  # a smaller target, where the drift allows one, keeps the sum of squares small
            wanted = max(
                math.sqrt(MAX_SUM / count), _MAX_TARGET * math.sqrt(drift(gain, count) / _USUAL_DRIFT), MIN_TARGET
            )
            target = min(float(math.ceil(wanted)), _MAX_TARGET)
        scaled = Formula(formula.axes, formula.count, formula.centred, inner=Epsilon(epsilon * gain**2))
        return cls(scaled, target, gain, narrow_sum)

    def write(self, build: NodeBuilder, x: Ref) -> Ref:
        """Adds the guard's nodes, and returns the rows that the operator is to read."""
        axes = self.formula.axes
        if not self.by_length:
            return guard_rows(build, x, self.formula, self.target, 1 / self.gain).rows
        scaled, damp = scale_rows(build, x, axes, MIN_TARGET, MIN_FLOOR), damping(self.formula.count or LONGEST_AXIS)
        damped = build.times(scaled.rows, damp)
        length = build("Sqrt", build.along("ReduceSum", build("Mul", damped, damped), axes))
        least = build("Div", 1 / self.gain, scaled.divisors[0])
        return build("Div", scaled.rows, build("Max", build("Mul", length, 1 / (self.target * damp)), least))
