"""Computes the moments of lines, for kernels in which a whole vector belongs to one statistic.

Elements are summed in the compute type as deviations from a *pivot*, which is an estimate of their mean. If the pivot
turns out to be far from the mean, the variance would lose digits to cancellation. The elements are then summed again,
with the mean that was just found as the pivot.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from normserve.backends.cpu.abi import BANDS, SHORT_LINE
from normserve.backends.cpu.jit.bands import rows_from
from normserve.backends.cpu.jit.conversions import STORED, decode
from normserve.backends.cpu.jit.intrinsics import minimum, subroutine
from normserve.backends.cpu.jit.memory import Tensors
from normserve.backends.cpu.jit.moments import COUNT, MEAN, SQUARES, merged, summed
from normserve.backends.cpu.jit.simd import DOUBLE, FLOAT, INT64, Lanes, Variable, concatenated
from normserve.backends.cpu.jit.vector_loops import Iteration, emitted, iterations, width_of
from normserve.tensors import DType

SEGMENT = 2048
"""The most elements of a line that are summed in the compute type."""
FAR = 0.7
"""A pivot is far from the mean if their distance makes up more than this share of the squares."""

subroutine(merged)


def _prefetch(first: Tensors, lines: int, n: Any) -> None:
    """Prefetches during the measuring pass, so that the memory bus is not idle.

    The input of a batch of short lines was prefetched while the previous batch was applied, so its output is prefetched
    here. For a long line, the input further ahead is prefetched.
    """
    builder = first.builder
    with (
        builder.if_then(builder.icmp_signed("!=", n.ahead, INT64(0))),
        builder.if_else(builder.icmp_signed("!=", n.next_batch, INT64(0))) as (short, long),
    ):
        with short, builder.if_then(builder.icmp_signed("==", n.streaming, INT64(0))):
            first.output.spanning(lines).prefetch(writing=True)
        with long:
            first.normalized.spanning(lines).at(n.ahead).prefetch()


def _zeros(builder: ir.IRBuilder, dtype: DType, width: int) -> Lanes:
    """A vector of zeros in the compute type of `dtype`."""
    return Lanes(builder, ir.VectorType(DOUBLE if dtype is DType.FLOAT64 else FLOAT, width)(None))


class _Sums:
    """Σd and Σd² of a line, lane by lane. Every loop adds in this order, so a line gives the same bits in any batch."""

    def __init__(self, builder: ir.IRBuilder, dtype: DType) -> None:
        self.width = width_of(dtype)
        zero = _zeros(builder, dtype, self.width)
        self.total, self.squares = Variable(zero), Variable(zero)

    def add(self, deviations: Lanes, mask: Lanes | None) -> None:
        if mask is not None:
            deviations = deviations.like(0.0).replaced_where(mask, deviations)
        for variable, more in zip((self.total, self.squares), summed(deviations.split(self.width)), strict=True):
            variable.set(variable.get() + more)


def _sample_means(lines: list[Tensors], count: ir.Value, factor: Any) -> Lanes:
    """Estimates each line's mean, times `factor`, from four vectors of it. It is exact if those elements are all
    equal.
    """
    builder, width = lines[0].builder, lines[0].normalized.width
    last = builder.sub(count, INT64(width))
    places = INT64(0), builder.lshr(last, INT64(2)), builder.lshr(last, INT64(1)), last
    raw = concatenated([line.normalized.at(place).load_raw() for place in places for line in lines])
    x = decode(raw, lines[0].normalized.dtype)
    return (x * (x.like(factor) * (0.25 / width))).halved().halved().totals(len(lines))


def _guess_means(dtype: DType, lines: int, count: ir.Value, bind: Any, factor: Any) -> Lanes:
    """Estimates the means of `lines` consecutive lines, which start at the loop's first operand.

    The closer a pivot is to the mean, the smaller the rounding error of the computed mean.
    """
    builder, width = bind(Iteration(INT64(0), 1))[0].builder, width_of(dtype)
    guesses = Variable(_zeros(builder, dtype, lines))
    with builder.if_else(builder.icmp_signed("<", count, INT64(width))) as branches:
        for branch, lanes in zip(branches, (1, width), strict=True):
            with branch:
                first = bind(Iteration(INT64(0), lanes))[0]
                guesses.set(_sample_means(rows_from(first, count, lines), count, factor))
    return guesses.get()


@cache
def line_measurer(dtype: DType) -> Any:
    """A subroutine that gives the moments of one statistic, or of a part of one."""
    real, width = STORED[dtype.compute], width_of(dtype)

    def emit_guess(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> ir.Value:
        _, factor = bind(Iteration(INT64(0), 1))
        return _guess_means(dtype, 1, count, bind, factor).total()

    def emit_sums(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> list[ir.Value]:
        """Σd and Σd², where d = x · factor − pivot."""
        sums = _Sums(builder, dtype)
        for iteration in iterations(builder, count, [4 * width, width]):
            line, factor, pivot, n = bind(iteration)
            _prefetch(line, 1, n)
            x = line.normalized.load()
            sums.add(x.fma(factor, -x.like(pivot)), iteration.mask)
        return [sums.total.get().total(), sums.squares.get().total()]

    guess, deviations = emitted(emit_guess, real), emitted(emit_sums, types.UniTuple(real, 2))

    @subroutine
    def measure_segment(x: Any, size: int, factor: float, n: Any) -> tuple[float, float, float]:
        if not n.centred and factor == 1 and n.origin == 0:  # With these constants, the loop only sums squares.
            return float(size), 0.0, float(deviations(size, x, 1.0, 0.0, n)[1])
        pivot, share = guess(size, x, factor) if n.centred else real(n.origin), n.centred / size
        for last in (False, True):
            total, squares = deviations(size, x, factor, pivot, n)
            offset = total * share if n.centred else 0.0
            if last or not offset * total > FAR * squares:
                break
            pivot = real(pivot + offset)
        return float(size), pivot + offset, squares - offset * total if n.centred else float(squares)

    @subroutine
    def measure(row: Any, column: int, left: int, factor: float, n: Any) -> Any:
        """The moments of `left` elements of one statistic, starting at `column` of `row`."""
        found = 0.0, 0.0, 0.0
        while left > 0:
            size = minimum(minimum(SEGMENT, left), n.columns - column)
            own = measure_segment(row + column, size, factor, n)
            found = merged(*found, *own) if found[0] else own
            left, column = left - size, column + size
            if column == n.columns:
                row, column = row + n.kept * n.columns, 0
        return found

    return measure


def band_measurer(dtype: DType) -> Any:
    """Returns a subroutine that measures the next BANDS statistics at once. That returns BANDS, or 0 if it gave up.

    The lines must be consecutive in memory, and their rescaling factors must be 1. The subroutine gives up if the lines
    are longer than SHORT_LINE, or if a pivot turns out to be far from its mean. The caller must then measure each line
    alone, which overwrites whatever was left in that line's state.
    """
    width = width_of(dtype)

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> ir.Value:
        *_, n = bind(Iteration(INT64(0), 1))
        chosen = Variable(_zeros(builder, dtype, BANDS).like(n.origin))
        with builder.if_then(builder.icmp_signed("!=", n.centred, INT64(0))):
            chosen.set(_guess_means(dtype, BANDS, count, bind, 1.0))
        pivots = chosen.get()
        sums = [_Sums(builder, dtype) for _ in range(BANDS)]
        for iteration in iterations(builder, count, [4 * width, width]):
            first = bind(iteration)[0]
            _prefetch(first, BANDS, n)
            for i, line in enumerate(rows_from(first, count, BANDS)):
                sums[i].add(line.normalized.load() - pivots.shuffle([i] * iteration.width), iteration.mask)
        totals = concatenated([each.total.get() for each in sums] + [each.squares.get() for each in sums])
        total, squares = totals.totals(2 * BANDS).to(DOUBLE).split(BANDS)
        total = total.replaced_where(total.like(n.centred) < 1.0, 0.0)
        offset = total * (1.0 / total.like(count))
        state = bind(Iteration(INT64(0), BANDS))[1]
        for at, lanes in (COUNT, total.like(count)), (MEAN, offset + pivots), (SQUARES, squares - offset * total):
            state.at(at).store(lanes)
        return (offset * total > squares * FAR).any()

    any_is_far = emitted(emit, types.boolean)

    @subroutine
    def measure(first: Any, state: Any, n: Any) -> int:
        return BANDS if n.columns <= SHORT_LINE and not any_is_far(n.columns, first, state, n) else 0

    return measure
