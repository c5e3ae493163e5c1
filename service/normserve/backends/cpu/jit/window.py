"""The routines for Window kernels (local response normalization).

Each window is summed from its own terms, because a sliding sum would lose all precision after one huge value.
"""

import math
from typing import Any

from normserve.backends.cpu.abi import CACHE_LINE, STAGE, TAPS, Windows
from normserve.backends.cpu.jit.conversions import encode
from normserve.backends.cpu.jit.intrinsics import (
    KERNEL_SIGNATURE,
    Routine,
    buffer_reader,
    maximum,
    minimum,
    stack_array,
    udivmod,
    unpack,
)
from normserve.backends.cpu.jit.memory import Cursor, write_results
from normserve.backends.cpu.jit.simd import DOUBLE, INT64, Lanes, Variable, loop
from normserve.backends.cpu.jit.vector_loops import next_cache_line, vector_loop, width_of
from normserve.backends.cpu.jit.vector_math import POWERS
from normserve.kernels import NEGLIGIBLE
from normserve.tensors import DType


def _sum(first: Cursor, stride: Any, count: Any, squared: bool) -> Lanes:
    x = first.load()
    total = Variable(x * x if squared else x)
    for tap in first.at(stride).every(stride, first.builder.sub(count, count.type(1))):
        x = tap.load()
        total.set(x.fma(x, total.get()) if squared else total.get() + x)
    return total.get()


def _sum_in_blocks(first: Cursor, stride: Any, count: Any, squared: bool) -> Lanes:
    """Sums in blocks of TAPS terms. In one running sum, the rounding errors of 255 equal terms would add up."""
    builder, total = first.builder, Variable(first.load().like(0.0))
    with loop(builder, INT64(0), count, TAPS) as begin:
        left = builder.sub(count, begin)
        taps = builder.select(builder.icmp_signed("<", left, INT64(TAPS)), left, INT64(TAPS))
        block = _sum(first.at(builder.mul(begin, stride)), stride, taps, squared)
        total.set(total.get() + block)
    return total.get()


_SUMS = {"short": _sum, "long": _sum_in_blocks}


def _normalizer(dtype: DType, power: str, length: str, is_direct: bool) -> Any:
    """The loop that finishes a window. If `is_direct`, its taps are the source's elements, and else sums of squares."""

    # The lines of `staged` are often short, so it has a loop of two vectors between those of four and of one.
    @vector_loop(dtype, unroll=4, then=1 if is_direct else 2)
    def normalize(source: Cursor, target: Cursor, taps: Cursor, stride: Any, count: Any, common: Any) -> None:
        n, source_ahead = common
        if not is_direct or target.width * dtype.itemsize < CACHE_LINE:  # It could stream only parts of cache lines.
            n = n._replace(streaming=INT64(0))
        base = _SUMS[length](taps, stride, count, is_direct).fma(n.coeff, n.kappa)
        if source.mask is not None:
            base = base.like(1.0).replaced_where(source.mask, base)
        result = Variable(POWERS[power](base, n.beta) * source.load())

        with source.builder.if_then(base.any_outside(n.least, n.most, width_of(dtype)), likely=False):
            x = source.load()
            y = x.like(x.to(DOUBLE) / base.to(DOUBLE).each("pow", n.beta))
            overflowed = (abs(base) >= math.inf) & (abs(x) > n.largest_zeroed)
            underflowed = (abs(base) < n.least_base) & ((abs(x) > NEGLIGIBLE) | (abs(y) > NEGLIGIBLE))
            y = y.replaced_where(overflowed | underflowed, math.nan)
            # Lanes in range keep their result, so that it does not depend on which elements share a vector.
            result.set(y.replaced_where((base > n.least) & (base < n.most), result.get()))
        write_results([target], [encode(result.get(), dtype)], [source.at(source_ahead)], n.ahead, n)

    return normalize


def direct(dtype: DType, power: str, length: str) -> Routine:
    """The routine for a window on one axis whose positions are far apart. It sums straight from the source."""
    normalize = _normalizer(dtype, power, length, is_direct=True)
    buffers = buffer_reader(dtype, dtype, None)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Windows)
        target, source = buffers(addresses)[0]
        rest, span = udivmod(unit, n.spans)
        block, depth = udivmod(rest, n.depths)
        first, last = depth * n.depth, minimum((depth + 1) * n.depth, n.inner)
        common = n, n.ahead + n.right * n.inner
        for line in range(block * n.block, minimum((block + 1) * n.block, n.lines)):
            for w in range(span * n.span, minimum((span + 1) * n.span, n.width)):
                at = (line * n.width + w) * n.inner
                below = minimum(n.left, w)
                taps = below + 1 + minimum(n.right, n.width - 1 - w)
                start, aligned, stop = first, first, last
                if n.streaming:
                    # Units then meet at the start of a cache line. The first unit also takes the elements before its
                    # first whole line, in a call of their own.
                    stop = minimum(next_cache_line(last, target + at), n.inner)
                    aligned = minimum(next_cache_line(first, target + at), stop)
                    start = aligned if first else 0
                while start < stop:
                    end, x = aligned if start < aligned else stop, source + (at + start)
                    normalize(end - start, x, target + (at + start), x + -below * n.inner, n.inner, taps, common)
                    start = end

    return KERNEL_SIGNATURE, routine


def staged(dtype: DType, power: str, length: str) -> Routine:
    """The routine for other windows. It sums squares along the height into a zero-padded tile, then along the width."""
    room, normalize = stack_array(dtype.compute, STAGE), _normalizer(dtype, power, length, is_direct=False)
    clear = vector_loop(dtype)(lambda sums: sums.store(sums.load().like(0.0)))

    @vector_loop(dtype, unroll=2)
    def sum_down(source: Cursor, sums: Cursor, stride: Any, count: Any) -> None:
        sums.store(_SUMS[length](source, stride, count, squared=True))

    buffers = buffer_reader(dtype, dtype, None)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Windows)
        target, source = buffers(addresses)[0]
        rest, span = udivmod(unit, n.spans)
        block, depth = udivmod(rest, n.depths)
        first, deep = span * n.span, minimum(n.depth, n.inner - depth * n.depth)
        positions = minimum(n.span, n.width - first)
        low, high = maximum(first - n.left, 0), minimum(first + positions + n.right, n.width)
        # With all of `inner` in the tile, its positions follow one another in memory and make one run.
        whole = n.depths == 1
        runs_in, count_in = (1, (high - low) * deep) if whole else (high - low, deep)
        runs_out, count_out = (1, positions * deep) if whole else (positions, deep)
        taps, stride = n.left + 1 + n.right, n.width * n.inner
        pitch = (positions + taps - 1) * deep
        common = n, n.ahead + minimum(n.after, n.height - 1) * stride

        sums = room()
        clear(n.batch * pitch, sums)
        line, stop = block * n.block, minimum((block + 1) * n.block, n.lines)
        h = udivmod(line, n.height)[1]
        while line < stop:
            batch, origin = minimum(n.batch, stop - line), line * stride + depth * n.depth
            for i in range(batch):
                above = minimum(n.before, h)
                rows = above + 1 + minimum(n.after, n.height - 1 - h)
                h = 0 if h + 1 == n.height else h + 1
                at, to = origin + (i - above) * stride + low * n.inner, i * pitch + (low - first + n.left) * deep
                for run in range(runs_in):
                    sum_down(count_in, source + (at + run * n.inner), sums + (to + run * deep), stride, rows)
            for i in range(batch):
                for run in range(runs_out):
                    at = origin + i * stride + (first + run) * n.inner
                    normalize(count_out, source + at, target + at, sums + (i * pitch + run * deep), deep, taps, common)
            line += batch

    return KERNEL_SIGNATURE, routine
