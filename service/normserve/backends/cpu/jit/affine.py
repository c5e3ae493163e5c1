"""The routines for Affine kernels: batch norm, activations, and the fusing of a batch norm into weights."""

import math
from typing import Any

import numpy as np

from normserve.backends.cpu.abi import BANDS, PITCH, ChannelRuns, Columns
from normserve.backends.cpu.jit.bands import cut_into_bands, rows_from
from normserve.backends.cpu.jit.broadcast import broadcaster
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
from normserve.backends.cpu.jit.memory import Cursor, Tensors, write_results
from normserve.backends.cpu.jit.vector_loops import vector_loop, width_of
from normserve.backends.cpu.jit.vector_math import COSTLY, EPILOGUES
from normserve.kernels import EpilogueFunction
from normserve.tensors import DType


def _subnormal_tester(function: EpilogueFunction) -> Any:
    """Returns `never_subnormal(shift, n)`, which is true if no result with this shift can be subnormal.

    The product of two float32 values has 48 significant bits. So adding it to the shift gives either 0, or at least
    about 2⁻⁴⁸ times the shift.
    """
    known, least = function in (EpilogueFunction.IDENTITY, EpilogueFunction.CLAMP), 2.0**-70

    @subroutine
    def never_subnormal(shift: float, n: Any) -> bool:
        a, b = abs(n.a), abs(n.b)
        return known & ((a == 0) | (a >= least)) & ((b == 0) | (b >= least)) & (abs(shift) >= np.float32(least))

    return never_subnormal


def _transform(
    function: EpilogueFunction,
    rows: list[Tensors],
    coefficients: list[Any],
    normal: Any,
    n: Any,
    ahead: Any,
    factor: Any = None,
) -> None:
    """Applies the Affine formula to one vector of each row, and stores the results.

    If `factor` is given, the data is multiplied by it first. `normal` is passed on to `encode`.
    """
    loaded = [row.read() for row in rows]
    centre, scale, shift = map(loaded[0].like, coefficients)
    results = []
    for x in loaded:
        centred = x - centre if factor is None else x.fma(factor, -centre)
        results.append(
            encode(EPILOGUES[function](centred.fma(scale, shift), n.a, n.b), rows[0].output.dtype, n, normal)
        )
    write_results([row.output for row in rows], results, [row.at(ahead) for row in rows], ahead, n)


def runs(dtype: DType, function: EpilogueFunction, output_dtype: DType, residual: str) -> Routine:
    """The routine for channels with long runs of consecutive elements.

    It always processes whole vectors. A vector that spans two runs gets a blend of both channels' coefficients.
    """
    width, buffers = width_of(dtype), buffer_reader(dtype, output_dtype, dtype.compute, residual)
    never_subnormal = _subnormal_tester(function)
    is_costly, (usual_a, usual_b) = function in COSTLY, COSTLY.get(function, (0.0, 0.0))
    unroll = 4 if is_costly or dtype is DType.BFLOAT16 else 2

    @subroutine
    def is_plain(coefficients: Any, n: Any) -> bool:
        """Whether the run is a costly activation alone, with its usual parameters. Only adding −0 changes nothing."""
        centre, scale, shift = coefficients
        zeros = (centre == 0) & (math.copysign(1, centre) > 0) & (shift == 0) & (math.copysign(1, shift) < 0)
        return is_costly & zeros & (scale == 1) & (n.a == usual_a) & (n.b == usual_b)

    @vector_loop(dtype, unroll)
    def plain_run(tensors: Tensors, n: Any) -> None:
        """With these constants LLVM drops up to four instructions per vector, and the results keep every bit."""
        if is_costly:
            _transform(function, [tensors], [0.0, 1.0, -0.0], None, n._replace(a=usual_a, b=usual_b), n.ahead)

    @vector_loop(dtype, unroll)
    def within_run(tensors: Tensors, coefficients: list[Any], normal: Any, n: Any) -> None:
        _transform(function, [tensors], coefficients, normal, n, n.ahead)

    @vector_loop(dtype)
    def across_border(tensors: Tensors, border: Any, old: list[Any], new: list[Any], normal: Any, n: Any) -> None:
        x = tensors.data.load()
        blended = [
            x.like(after).replaced_where(x.indices() < border, before) for before, after in zip(old, new, strict=True)
        ]
        _transform(function, [tensors], blended, normal, n, n.ahead)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, ChannelRuns)
        tensors, coefficients, _ = buffers(addresses)
        channels, entries, at = n.channels, n.entries, unit * n.step
        stop = minimum(at + n.step, n.size)
        run, into = udivmod(at, n.inner)
        row, channel = udivmod(run, channels)
        group, row = udivmod(row, n.outer)
        k, border = group * channels + channel, at - into + n.inner
        # When k reaches `wrap`, it returns to this group's first channel, or moves on to the next group.
        wrap = k - channel + channels
        new = coefficients[k], coefficients[entries + k], coefficients[2 * entries + k]
        while at < stop:
            old, normal = new, never_subnormal(new[2], n)
            if is_plain(old, n):
                count = (minimum(border, stop) - at) & -(unroll * width)
                plain_run(count, tensors + at, n)
                at += count
            count = (minimum(border, stop) - at) & -width
            within_run(count, tensors + at, old, normal, n)
            at += count
            k += 1
            if k == wrap:
                row += 1
                if row < n.outer or k == entries:
                    k -= channels
                else:
                    row, wrap = 0, wrap + channels
            new = coefficients[k], coefficients[entries + k], coefficients[2 * entries + k]
            if at < border:
                if at + width <= stop:
                    across_border(width, tensors + at, border - at, old, new, normal & never_subnormal(new[2], n), n)
                else:
                    within_run((stop - at) & (width - 1), tensors + at, old, normal, n)
                at += width
            border += n.inner

    return KERNEL_SIGNATURE, routine


def tile_applier(dtype: DType, function: EpilogueFunction, rescaled: bool = False) -> Any:
    """Returns a subroutine that applies the Affine formula to many rows, with separate coefficients for each column.

    The coefficients are arrays that lie PITCH apart: centres, scales, shifts and, if `rescaled`, factors for the data.
    """

    def in_bands(bands: int) -> Any:
        # Half types are unrolled so that each store writes a full register.
        @vector_loop(dtype, unroll=2 if dtype.itemsize == 2 and bands > 1 else 1)
        def transform(tensors: Tensors, centres: Cursor, gap: Any, ahead: Any, normal: Any, n: Any) -> None:
            rows = rows_from(tensors, gap, bands)
            factor = centres.at(3 * PITCH).load() if rescaled else None
            _transform(function, rows, [centres.at(i * PITCH) for i in range(3)], normal, n, ahead, factor)

        return transform

    one_row, several_rows = in_bands(1), in_bands(BANDS)
    never_subnormal = _subnormal_tester(function)

    @subroutine
    def apply(size: int, width: int, stride: int, tensors: Any, coefficients: Any, n: Any) -> None:
        """Processes rows of `width` elements that start `stride` apart, up to the offset `size`."""
        normal = True
        for column in range(width):
            normal &= never_subnormal(coefficients[2 * PITCH + column], n)
        band, ahead = cut_into_bands(size, width, stride, n)
        at, gap = 0, band * stride
        while at < gap:
            several_rows(width, tensors + at, coefficients, gap, ahead, normal, n)
            at += stride
        at = BANDS * gap
        while at < size:
            one_row(minimum(width, size - at), tensors + at, coefficients, gap, ahead, normal, n)
            at += stride

    return apply


def columns(dtype: DType, function: EpilogueFunction, output_dtype: DType, residual: str) -> Routine:
    """The routine for channels with short runs. It expands the coefficients to one per column, then processes rows."""
    buffers, room = buffer_reader(dtype, output_dtype, dtype.compute, residual), stack_array(dtype.compute, 3 * PITCH)
    broadcast, apply = broadcaster(dtype.compute), tile_applier(dtype, function)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Columns)
        tensors, coefficients, _ = buffers(addresses)
        block, tile = udivmod(unit, n.tiles)
        group, block = udivmod(block, n.blocks)
        first = tile * n.tile
        width = minimum(n.tile, n.span - first)
        by_column = room()
        for i in range(3):
            by_channel = coefficients + (i * n.entries + group * n.channels)
            broadcast(by_channel, n.channels, n.inner, first, width, by_column + i * PITCH)
        start = block * n.rows * n.span + first
        size = minimum(n.rows * n.span, n.group_size - start)
        apply(size, width, n.span, tensors + (group * n.group_size + start), by_column, n)

    return KERNEL_SIGNATURE, routine
