"""Computes the moments of each column of a tile, and reads the tile only once.

A block of rows is summed in the compute type as deviations from a *pivot*, which is an estimate of the mean. The sums
are then merged into the float64 state that `moments` describes. The first block is one row from each band, and its
pivot is the mean of those rows. Each later block uses the mean so far, and has no more rows than all earlier blocks
together. Its sum of squares is then at most twice what it adds to the state's, so cancellation loses little. Blocks
that grow faster would save a tenth of the time on 49 rows, but would double the error of the mean.
"""

from typing import Any

from normserve.backends.cpu.abi import BANDS, PITCH
from normserve.backends.cpu.jit.bands import cut_into_bands, rows_from
from normserve.backends.cpu.jit.intrinsics import maximum, minimum, stack_array, subroutine
from normserve.backends.cpu.jit.memory import Cursor
from normserve.backends.cpu.jit.moments import COUNT, FACTOR, MEAN, SQUARES, merged, summed
from normserve.backends.cpu.jit.simd import DOUBLE, concatenated
from normserve.backends.cpu.jit.vector_loops import vector_loop
from normserve.tensors import DType

MOST_STEPS = 16
"""The most additions to a block's sums in the compute type. Each step adds one row from each band."""


def _block_arrays(block: Cursor) -> list[Cursor]:
    """For each column: the factor, the pivot, Σd and Σd², where d = x · factor − pivot."""
    return [block.at(i * PITCH) for i in range(4)]


def _begin(source: Cursor, state: Cursor, block: Cursor, gap: Any, n: Any) -> None:
    rows = concatenated([row.load() for row in rows_from(source, gap, BANDS)])
    factor, zero = block.load().like(state.at(FACTOR)), block.load().like(0.0)
    first_mean = (rows * concatenated([factor * (1 / BANDS)] * BANDS)).halved().halved()
    mean = first_mean.replaced_where(zero.like(state.at(COUNT)) > 0.0, state.at(MEAN))
    pivot = mean.replaced_where(zero.like(n.centred) < 1.0, n.origin)
    for array, lanes in zip(_block_arrays(block), (factor, pivot, zero, zero), strict=True):
        array.store(lanes)


def _adder(dtype: DType, bands: int) -> Any:
    @vector_loop(dtype)
    def add(source: Cursor, block: Cursor, gap: Any, ahead: Any) -> None:
        factor, pivot, total, squares = _block_arrays(block)
        rows = rows_from(source, gap, bands)
        for row in rows:
            row.at(ahead).prefetch()
        deviations = [row.load().fma(factor, -pivot.load()) for row in rows]
        for array, more in zip((total, squares), summed(deviations), strict=True):
            array.store(array.load() + more)

    return add


def _end(state: Cursor, block: Cursor, rows: Any, n: Any) -> None:
    _, pivot, total, squares = (array.load().to(DOUBLE) for array in _block_arrays(block))
    total = total.replaced_where(total.like(n.centred) < 1.0, 0.0)
    offset = total * (1.0 / total.like(rows))
    arrays = [state.at(at) for at in (COUNT, MEAN, SQUARES)]
    count, mean, so_far = (array.load() for array in arrays)
    own = total.like(rows), pivot + offset, squares - offset * total
    for array, lanes in zip(arrays, merged(count, mean, so_far, *own), strict=True):
        array.store(lanes)


def column_measurer(dtype: DType) -> Any:
    """A subroutine that adds rows to the state of each column."""
    begin, end, room = vector_loop(dtype)(_begin), vector_loop(dtype)(_end), stack_array(dtype.compute, 4 * PITCH)
    add_one_row, add_several_rows = _adder(dtype, 1), _adder(dtype, BANDS)

    @subroutine
    def measure(size: int, width: int, stride: int, source: Any, state: Any, n: Any) -> None:
        """Adds rows of `width` elements that start `stride` apart, up to the offset `size`. The last may be shorter."""
        block, at, done = room(), 0, 0
        band, ahead = cut_into_bands(size, width, stride, n)
        gap = band * stride
        while at < size:
            count = minimum(width, size - at)
            begin(count, source + at, state, block, 0 if at else gap, n)
            if done < band:
                steps = minimum(band - done, minimum(maximum(done, 1), MOST_STEPS))
                for _ in range(steps):
                    add_several_rows(width, source + at, block, gap, ahead)
                    at += stride
                done, rows = done + steps, BANDS * steps
                if done == band:
                    at = BANDS * gap
            else:
                add_one_row(count, source + at, block, gap, ahead)
                at, rows = at + stride, 1
            end(count, state, block, rows, n)

    return measure
