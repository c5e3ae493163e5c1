"""The moments of statistics whose elements lie along the vectors.

Elements are summed in the compute type about a pivot, which is a guess at their mean. Squares about a pivot far from
the mean would cancel, so then they are summed again from the mean just found.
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
    """Keeps memory busy. A short batch was prefetched while the last one was applied, so now its output is."""
    builder = first.builder
    with (
        builder.if_then(builder.icmp_signed("!=", n.ahead, INT64(0))),
        builder.if_else(builder.icmp_signed("!=", n.next_batch, INT64(0))) as (short, long),
    ):
        with short, builder.if_then(builder.icmp_signed("==", n.streaming, INT64(0))):
            first.output.faster(lines).prefetch(writing=True)
        with long:
            first.normalized.faster(lines).at(n.ahead).prefetch()


def _zeros(builder: ir.IRBuilder, dtype: DType, width: int) -> Lanes:
    """Of the compute type."""
    return Lanes(builder, ir.VectorType(DOUBLE if dtype is DType.FLOAT64 else FLOAT, width)(None))


class _Sums:
    """Σd and Σd² of a line, lane by lane. Every loop adds in this order, so a line gives the same bits in any batch."""

    def __init__(self, builder: ir.IRBuilder, dtype: DType) -> None:
        self.width = width_of(dtype)
        zero = _zeros(builder, dtype, self.width)
        self.total, self.squares = Variable(zero), Variable(zero)

    def add(self, deviations: Lanes, mask: Lanes | None) -> None:
        if mask is not None:
            deviations = deviations.like(0.0).unless(mask, deviations)
        for variable, more in zip((self.total, self.squares), summed(deviations.split(self.width)), strict=True):
            variable.set(variable.get() + more)


def _sample_means(lines: list[Tensors], count: ir.Value, factor: Any) -> Lanes:
    """A lane for each line: the mean of a vector at each of four places, times the factor. Exact if all are equal."""
    builder, width = lines[0].builder, lines[0].normalized.width
    last = builder.sub(count, INT64(width))
    places = INT64(0), builder.lshr(last, INT64(2)), builder.lshr(last, INT64(1)), last
    raw = concatenated([line.normalized.at(place).load_raw() for place in places for line in lines])
    x = decode(raw, lines[0].normalized.dtype)
    return (x * (x.like(factor) * (0.25 / width))).halved().halved().totals(len(lines))


def _guess_means(dtype: DType, lines: int, count: ir.Value, bind: Any, factor: Any) -> Lanes:
    """For so many lines in a row, from the first operand on. A nearer pivot makes the mean's rounding error smaller."""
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
    """A subroutine that fills the states of the next BANDS statistics at once, and says how many it did: all, or none.

    The lines follow one another, and their factors are 1. It does none if they are not short, or if a pivot
    proves far from its mean. Each must then be measured alone, which overwrites what this left in its state.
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
        total = total.unless(total.like(n.centred) < 1.0, 0.0)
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
