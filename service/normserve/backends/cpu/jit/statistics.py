"""The routines for Statistics kernels. They *measure* a statistic, then *apply* it while the elements are in cache.

A *line* is the elements that share one statistic. If a line is split into parts for several threads, there are two
passes: the first saves the moments of each part, and the second merges them and normalizes. A statistic that is too
large or too small for the compute type is measured again on rescaled elements.
"""

from typing import Any

from normserve.backends.cpu.abi import APPLY, BANDS, MEASURE, MOMENTS, PITCH, Moments
from normserve.backends.cpu.jit import moments
from normserve.backends.cpu.jit.affine import tile_applier
from normserve.backends.cpu.jit.bands import rows_from
from normserve.backends.cpu.jit.broadcast import broadcaster
from normserve.backends.cpu.jit.column_moments import column_measurer
from normserve.backends.cpu.jit.conversions import encode
from normserve.backends.cpu.jit.intrinsics import (
    KERNEL_SIGNATURE,
    Routine,
    buffer_reader,
    minimum,
    stack_array,
    subroutine,
    udivmod,
    unpack,
)
from normserve.backends.cpu.jit.line_moments import band_measurer, line_measurer
from normserve.backends.cpu.jit.memory import Tensors, write_results
from normserve.backends.cpu.jit.moments import (
    COUNT,
    FACTOR,
    MEAN,
    SQUARES,
    clear,
    merge_saved,
    reset_factors,
    save,
    to_coefficients,
)
from normserve.backends.cpu.jit.vector_loops import vector_loop
from normserve.backends.cpu.jit.vector_math import EPILOGUES
from normserve.kernels import EpilogueFunction
from normserve.tensors import DType

_state_room = stack_array(DType.FLOAT64, MOMENTS * PITCH)


@subroutine
def _line_coefficients(coefficients: Any) -> Any:
    """One statistic's centre, scale, shift and factor."""
    return coefficients[0], coefficients[PITCH], coefficients[2 * PITCH], coefficients[3 * PITCH]


def along(dtype: DType, function: EpilogueFunction, output_dtype: DType, residual: str) -> Routine:
    """The routine in which a vector holds consecutive `columns` of one statistic, as in layer norm."""
    buffers = buffer_reader(dtype, output_dtype, dtype.compute, residual)
    room = stack_array(dtype.compute, MOMENTS * PITCH)
    measure, choose_factors = line_measurer(dtype), moments.factor_chooser(dtype)
    measure_bands = band_measurer(dtype)

    @vector_loop(dtype, unroll=4)
    def add_residual(tensors: Tensors, n: Any) -> None:
        if tensors.has_residual:
            builder = tensors.builder
            with builder.if_then(builder.icmp_signed("!=", n.ahead, n.ahead.type(0))):
                tensors.at(n.ahead).prefetch()
            tensors.read()

    def transform(tensors: Tensors, scale: Any, shift: Any, lines: list[list[Any]], ahead: Any, n: Any) -> None:
        """Normalizes one vector from each of several consecutive lines. `lines` holds each line's coefficients."""
        rows, results = rows_from(tensors, n.columns, len(lines)), []
        for row, own in zip(rows, lines, strict=True):
            x = row.normalized.load()
            centre, gain, rest, factor = map(x.like, own)
            y = x.fma(factor, -centre).fma(gain, rest).fma(scale, shift)
            results.append(encode(EPILOGUES[function](y, n.a, n.b), output_dtype, n))
        upcoming = [cursor.spanning(len(lines)).at(n.next_batch) for cursor in tensors.inputs]
        write_results([row.output for row in rows], results, upcoming, ahead, n)

    apply = vector_loop(dtype, unroll=4)(transform)
    apply_to_bands = vector_loop(dtype, unroll=2 if output_dtype.itemsize == 2 else 1)(transform)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Moments)
        tensors, scales, scratch = buffers(addresses)
        state, coefficients = _state_room(), room()
        part, tile = udivmod(unit, n.tiles)
        stride = n.kept * n.columns
        # This part of each statistic starts at `column` of `row`, and is `length` long.
        row, column = udivmod(part * n.part, n.columns)
        length = minimum(n.part, n.rows * n.columns - part * n.part)
        skipped, into = udivmod(column, n.repeat)
        per_line = udivmod(n.columns, n.repeat)[0] if n.entries > 1 else 0
        shifts, ahead = scales + n.entries, 0 if n.next_batch else n.ahead
        shared = n.repeat == 1 and n.kept == 1  # Whether all lines use the same per-column scales and shifts.

        line, stop = tile * n.tile, minimum((tile + 1) * n.tile, n.outer * n.kept)
        while line < stop:
            batch = minimum(n.batch, stop - line)
            item, first = udivmod(line, n.kept)
            origin = (item * n.rows + row) * stride
            line += batch

            if n.phases & MEASURE:
                # With a residual, the lines of a batch are consecutive in memory.
                add_residual(batch * length, tensors + (origin + column), n)
                reset_factors(batch, state)
                rescaled = False
                while True:
                    base, k, done = origin, first, 0
                    for i in range(batch):
                        here = tensors + (base + k * n.columns)
                        if n.banded and not rescaled and i % BANDS == 0 and i + BANDS <= batch:
                            done = i + measure_bands(here, state + i, n)
                        if i >= done:
                            found = measure(here, column, length, state[FACTOR + i], n)
                            state[COUNT + i], state[MEAN + i], state[SQUARES + i] = found
                        base, k = (base + n.rows * stride, 0) if k + 1 == n.kept else (base, k + 1)
                    if rescaled or not choose_factors(batch, state, n):
                        break
                    rescaled = True
                if not n.phases & APPLY:
                    save(1, state, scratch + MOMENTS * (tile * n.parts + part), 1)
                    return
            else:
                merge_saved(1, state, scratch + MOMENTS * tile * n.parts, 1, n.parts)

            to_coefficients(batch, state, coefficients, 1.0, 0.0, n)
            done = 0
            while n.banded and shared and done + BANDS <= batch:
                at = coefficients + done
                lines = (
                    _line_coefficients(at),
                    _line_coefficients(at + 1),
                    _line_coefficients(at + 2),
                    _line_coefficients(at + 3),
                )
                apply_to_bands(length, tensors + (origin + done * stride), scales, shifts, lines, ahead, n)
                done += BANDS
            base, k = origin + done * stride, first
            for i in range(done, batch):
                own = (_line_coefficients(coefficients + i),)
                start, c, left = base + k * n.columns, column, length
                j, run = k * per_line + skipped, n.repeat - into
                while left > 0:
                    here, size = tensors + (start + c), minimum(left, n.columns - c)
                    if n.repeat == 1 and not n.shifts_differ:
                        apply(size, here, scales + j, shifts[0], own, ahead, n)
                    elif n.repeat == 1:
                        apply(size, here, scales + j, shifts + j, own, ahead, n)
                    else:
                        size = minimum(size, run)
                        apply(size, here, scales[j], shifts[j], own, ahead, n)
                    left, c, j, run = left - size, c + size, j + 1, n.repeat
                    if c == n.columns:
                        start, c, j = start + stride, 0, k * per_line
                base, k = (base + n.rows * stride, 0) if k + 1 == n.kept else (base, k + 1)

    return KERNEL_SIGNATURE, routine


@subroutine
def _pool_columns(state: Any, width: int, columns: int, folds: int, count: int) -> None:
    """Merges the moments of the columns that share a statistic, and gives each of those columns the result.

    A statistic covers `columns` neighbouring columns in each of the `folds` rows that were joined into one.
    """
    first = 0
    while first < width:
        pivot, total, squares = state[MEAN + first], 0.0, 0.0
        for fold in range(folds):
            for i in range(fold * width + first, fold * width + first + columns):
                total += state[COUNT + i] * (state[MEAN + i] - pivot)
        mean = pivot + total / count
        for fold in range(folds):
            for i in range(fold * width + first, fold * width + first + columns):
                gap = state[MEAN + i] - mean
                squares += state[SQUARES + i] + state[COUNT + i] * gap * gap
        for fold in range(folds):
            for i in range(fold * width + first, fold * width + first + columns):
                state[COUNT + i], state[MEAN + i], state[SQUARES + i] = count, mean, squares
        first += columns


def across(dtype: DType, function: EpilogueFunction, output_dtype: DType, residual: str) -> Routine:
    """The routine in which the lanes of a vector belong to different statistics, as in instance norm in NHWC.

    It treats `batch` narrow rows as one long row. Its kernels never have a residual.
    """
    buffers, broadcast = buffer_reader(dtype, output_dtype, dtype.compute, residual), broadcaster(dtype.compute)
    room = stack_array(dtype.compute, (MOMENTS + 2) * PITCH)
    measure, choose_factors = column_measurer(dtype), moments.factor_chooser(dtype)
    apply = tile_applier(dtype, function, rescaled=True)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Moments)
        tensors, by_channel, scratch = buffers(addresses)
        state, coefficients = _state_room(), room()
        group, part = udivmod(unit, n.parts)
        item, tile = udivmod(group, n.tiles)
        first, width = tile * n.tile * n.columns, minimum(n.tile, n.kept - tile * n.tile) * n.columns
        row = n.kept * n.columns
        span, stride, pitch = n.batch * width, n.batch * row, n.batch * n.tile * n.columns
        start = (item * n.rows + part * n.part) * row + first
        part_rows = minimum(n.part, n.rows - part * n.part)
        full, odd = udivmod(part_rows, n.batch)
        size = full * stride + odd * width

        if n.phases & MEASURE:
            reset_factors(span, state)
            rescaled = False
            while True:
                clear(span, state)
                measure(size, span, stride, tensors[-1] + start, state, n)
                if n.columns * n.batch > 1:
                    _pool_columns(state, width, n.columns, n.batch, part_rows * n.columns)
                if rescaled or not choose_factors(span, state, n):
                    break
                rescaled = True
            if not n.phases & APPLY:
                save(span, state, scratch + MOMENTS * pitch * unit, pitch)
                return
        else:
            merge_saved(span, state, scratch + MOMENTS * pitch * group * n.parts, pitch, n.parts)

        scales, shifts = coefficients + MOMENTS * PITCH, coefficients + (MOMENTS + 1) * PITCH
        for i in range(2):
            broadcast(by_channel + i * n.entries, n.entries, n.repeat, first, span, scales + i * PITCH)
        to_coefficients(span, state, coefficients, scales, shifts, n)
        apply(size, span, stride, tensors + start, coefficients, n)

    return KERNEL_SIGNATURE, routine
