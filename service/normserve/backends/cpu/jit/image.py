"""The routine for Image kernels. In either layout, a vector holds one channel of consecutive pixels."""

from dataclasses import replace
from typing import Any

from llvmlite import ir

from normserve.backends.cpu.abi import Pixels
from normserve.backends.cpu.jit.conversions import decode, encode
from normserve.backends.cpu.jit.intrinsics import KERNEL_SIGNATURE, Routine, buffer_reader, minimum, udivmod, unpack
from normserve.backends.cpu.jit.memory import Cursor, write_results
from normserve.backends.cpu.jit.simd import INT32, INT64, Lanes, call, concatenated, loop, mangled
from normserve.backends.cpu.jit.vector_loops import Iteration, emitted, iterations, width_of
from normserve.backends.cpu.processor import VECTOR_BYTES
from normserve.tensors import DType, Layout


def _coefficients(by_channel: Cursor, channel: ir.Value, n: Any) -> list[ir.Value]:
    """The centre, scale and shift of an output channel."""
    builder = by_channel.builder
    rows = (by_channel.at(builder.mul(n.channels, INT64(row))) for row in range(3))
    return [builder.load(row.at(channel).pointer) for row in rows]


def _transform(raw: Lanes, dtype: DType, coefficients: list[ir.Value], output_dtype: DType, n: Any) -> Lanes:
    centre, scale, shift = coefficients
    return encode((decode(raw, dtype) - centre).fma(scale, shift), output_dtype, n)


def _mirrored(builder: ir.IRBuilder, channel: ir.Value, n: Any) -> ir.Value:
    """The output channel for an input channel, or the reverse. The two differ only if the channel order is reversed."""
    opposite = builder.sub(builder.sub(n.channels, INT64(1)), channel)
    return builder.select(builder.icmp_signed("!=", n.reverse, INT64(0)), opposite, channel)


def _in_plane(start: Cursor, channel: ir.Value, iteration: Iteration, n: Any) -> Cursor:
    """One channel of an iteration's pixels, in NCHW."""
    there = start.at(start.builder.mul(channel, n.pixels)).at(iteration.index)
    return replace(there, width=iteration.width, mask=iteration.mask)


def _interleaved(start: Cursor, channels: int, iteration: Iteration) -> Cursor:
    """All channels of an iteration's pixels, in NHWC."""
    index, width, mask = iteration
    mask = mask and mask.shuffle([lane // channels for lane in range(width * channels)])
    return replace(start.at(start.builder.mul(index, INT64(channels))), width=width * channels, mask=mask)


def _few_channels(dtype: DType, source_layout: Layout, target_layout: Layout, channels: int) -> Any:
    """Returns a loop that processes all channels in each iteration, and separates or interleaves them by shuffles."""

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> None:
        source, target, by_channel, n = bind(Iteration(INT64(0), 1))
        # Shuffles need constant indices. So channels are numbered in the order of the NHWC tensor, and a reversal is
        # done by choosing different planes of the NCHW tensor.
        own = [INT64(channel) for channel in range(channels)]
        mirrored = [_mirrored(builder, channel, n) for channel in own]
        coefficients = [_coefficients(by_channel, c, n) for c in (own if target_layout is Layout.NHWC else mirrored)]
        # Streaming is fastest where each store fills a cache line.
        widths = sorted({width_of(dtype), VECTOR_BYTES // target.dtype.itemsize}, reverse=True)
        for iteration in iterations(builder, count, widths):
            width = iteration.width
            if source_layout is Layout.NHWC:
                sources = [_interleaved(source, channels, iteration)]
                packed = sources[0].load_raw()
                planes = [packed.shuffle(range(channel, width * channels, channels)) for channel in range(channels)]
                if target_layout is Layout.NHWC:  # An Image kernel from NHWC to NHWC always reverses the channels.
                    planes.reverse()
            else:
                sources = [_in_plane(source, channel, iteration, n) for channel in mirrored]
                planes = [plane.load_raw() for plane in sources]
            results = [_transform(x, dtype, c, target.dtype, n) for x, c in zip(planes, coefficients, strict=True)]
            if target_layout is Layout.NHWC:
                targets = [_interleaved(target, channels, iteration)]
                order = [channel * width + pixel for pixel in range(width) for channel in range(channels)]
                results = [concatenated(results).shuffle(order)]
            else:
                targets = [_in_plane(target, channel, iteration, n) for channel in mirrored]
            source_ahead, ahead = (builder.mul(n.ahead, INT64(side[0].width // width)) for side in (sources, targets))
            write_results(targets, results, [cursor.at(source_ahead) for cursor in sources], ahead, n)

    return emitted(emit)


def _lane_pointers(start: Cursor, channel: ir.Value, iteration: Iteration, n: Any) -> tuple[ir.Value, ir.Value]:
    """For a gather or a scatter in NHWC: the address of one channel of each of an iteration's pixels, and the mask."""
    builder, width = start.builder, iteration.width
    first = start.at(builder.mul(iteration.index, n.channels)).at(channel).pointer
    lanes = Lanes(builder, ir.VectorType(INT64, width)(list(range(width))))
    addresses = lanes * start.dtype.itemsize * n.channels + builder.ptrtoint(first, INT64)
    mask = iteration.mask or lanes >= 0
    return builder.inttoptr(addresses.value, ir.VectorType(first.type, width)), mask.value


def _many_channels(dtype: DType, source_layout: Layout, target_layout: Layout) -> Any:
    """Returns a loop over one channel at a time, with gathers and scatters for NHWC. A unit's pixels stay in cache."""

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> None:
        source, target, by_channel, n = bind(Iteration(INT64(0), 1))
        with loop(builder, INT64(0), n.channels) as channel:
            origin, coefficients = _mirrored(builder, channel, n), _coefficients(by_channel, channel, n)
            for iteration in iterations(builder, count, [width_of(dtype)]):
                if source_layout is Layout.NHWC:
                    kind = ir.VectorType(source.pointer.type.pointee, iteration.width)
                    pointers, mask = _lane_pointers(source, origin, iteration, n)
                    name = f"llvm.masked.gather.{mangled(kind)}.v{iteration.width}p0"
                    raw = Lanes(builder, call(builder, name, kind, pointers, INT32(1), mask, kind(None)))
                else:
                    raw = _in_plane(source, origin, iteration, n).load_raw()
                result = _transform(raw, dtype, coefficients, target.dtype, n)
                if target_layout is Layout.NHWC:
                    pointers, mask = _lane_pointers(target, channel, iteration, n)
                    name = f"llvm.masked.scatter.{mangled(result.value.type)}.v{iteration.width}p0"
                    call(builder, name, ir.VoidType(), result.value, pointers, INT32(1), mask)
                else:
                    _in_plane(target, channel, iteration, n).store_raw(result)

    return emitted(emit)


def image(dtype: DType, output_dtype: DType, source_layout: Layout, target_layout: Layout, channels: str) -> Routine:
    """`channels` is the number of channels as text, or "many" for the routine that works with any number."""
    buffers, layouts = buffer_reader(dtype, output_dtype, dtype.compute), (source_layout, target_layout)
    move = _few_channels(dtype, *layouts, int(channels)) if channels.isdigit() else _many_channels(dtype, *layouts)
    source_interleaved, target_interleaved = (layout is Layout.NHWC for layout in layouts)

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Pixels)
        (target, source), by_channel, _ = buffers(addresses)
        group, block = udivmod(unit, n.blocks)
        first = block * n.block
        source_offset = first * n.channels if source_interleaved else first
        target_offset = first * n.channels if target_interleaved else first
        for item in range(group * n.items, minimum((group + 1) * n.items, n.batch)):
            start, count = item * n.channels * n.pixels, minimum(n.block, n.pixels - first)
            move(count, source + (start + source_offset), target + (start + target_offset), by_channel, n)

    return KERNEL_SIGNATURE, routine
