"""The routine for Image kernels. In either layout, a vector holds one channel of consecutive pixels."""

from dataclasses import replace
from typing import Any

from llvmlite import ir

from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import CACHE_LINE, Pixels
from normserve.backends.cpu.jit.conversions import decode, encode
from normserve.backends.cpu.jit.intrinsics import KERNEL_SIGNATURE, Routine, buffer_reader, minimum, udivmod, unpack
from normserve.backends.cpu.jit.memory import Cursor, write_results
from normserve.backends.cpu.jit.simd import FLOAT, INT32, INT64, Lanes, call, concatenated, loop, mangled
from normserve.backends.cpu.jit.vector_loops import Iteration, emitted, iterations, next_cache_line, width_of
from normserve.tensors import DType, Layout

LEAST_PLANE = 1024
"""With fewer pixels, the partly filled vectors at both ends of each plane cost more than `_plane_by_plane` gains."""
_ZERO = -128
"""The index with which a byte shuffle gives 0."""


def _coefficients(by_channel: Cursor, channel: ir.Value, n: Any) -> list[ir.Value]:
    """The centre, scale and shift of an output channel."""
    builder = by_channel.builder
    rows = (by_channel.at(builder.mul(n.channels, INT64(row))) for row in range(3))
    return [builder.load(row.at(channel).pointer) for row in rows]


def _transform(x: Lanes, coefficients: list[ir.Value], output_dtype: DType, n: Any) -> Lanes:
    centre, scale, shift = coefficients
    return encode((x - centre).fma(scale, shift), output_dtype, n)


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


def _load_channel(pixels: Cursor, channel: int, channels: int) -> Lanes:
    """One channel of interleaved pixels, as floats."""
    if processor.VECTORS != "AVX2" or pixels.dtype.itemsize > 1 or pixels.mask is not None:
        return decode(pixels.load_raw().shuffle(range(channel, pixels.width, channels)), pixels.dtype)
    # AVX2 shuffles bytes only within each half of a register. So each half is loaded with the 16 bytes around four
    # pixels, and one shuffle then both picks the channel and widens it. LLVM would use five instructions for that.
    registers = []
    for first in range(0, pixels.width, 8 * channels):
        halves, picks = [], []
        for start in first, first + 4 * channels:
            offset = min(start, first + 8 * channels - 16)
            halves.append(replace(pixels.at(offset), width=16).load_raw())
            for pixel in range(4):
                pick = start - offset + pixel * channels + channel
                picks += [_ZERO] * 3 + [pick] if pixels.dtype is DType.INT8 else [pick] + [_ZERO] * 3
        both = concatenated(halves).value
        words = Lanes(pixels.builder, call(pixels.builder, "llvm.x86.avx2.pshuf.b", both.type, both, both.type(picks)))
        registers.append(words.view(INT32) >> 24 if pixels.dtype is DType.INT8 else words.view(INT32))
    return concatenated(registers).to(FLOAT)


def _widths(dtype: DType, output_dtype: DType) -> list[int]:
    """The pixels in an iteration of each loop. The first loop fills whole cache lines, which streaming needs."""
    line = CACHE_LINE if processor.VECTORS.startswith("AVX") else processor.VECTOR_BYTES
    return sorted({width_of(dtype), line // output_dtype.itemsize}, reverse=True)


def _few_channels(dtype: DType, source_layout: Layout, target_layout: Layout, channels: int) -> Any:
    """Returns a loop that processes all channels in each iteration, and separates or interleaves them by shuffles."""

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> None:
        source, target, by_channel, n = bind(Iteration(INT64(0), 1))
        # Shuffles need constant indices. So channels are numbered in the order of the NHWC tensor, and a reversal is
        # done by choosing different planes of the NCHW tensor.
        own = [INT64(channel) for channel in range(channels)]
        mirrored = [_mirrored(builder, channel, n) for channel in own]
        coefficients = [_coefficients(by_channel, c, n) for c in (own if target_layout is Layout.NHWC else mirrored)]
        for iteration in iterations(builder, count, _widths(dtype, target.dtype)):
            width = iteration.width
            if source_layout is Layout.NHWC:
                sources = [_interleaved(source, channels, iteration)]
                planes = [_load_channel(sources[0], channel, channels) for channel in range(channels)]
                if target_layout is Layout.NHWC:  # An Image kernel from NHWC to NHWC always reverses the channels.
                    planes.reverse()
            else:
                sources = [_in_plane(source, channel, iteration, n) for channel in mirrored]
                planes = [plane.load() for plane in sources]
            results = [_transform(x, c, target.dtype, n) for x, c in zip(planes, coefficients, strict=True)]
            if target_layout is Layout.NHWC:
                targets = [_interleaved(target, channels, iteration)]
                order = [channel * width + pixel for pixel in range(width) for channel in range(channels)]
                results = [concatenated(results).shuffle(order)]
            else:
                targets = [_in_plane(target, channel, iteration, n) for channel in mirrored]
            source_ahead, ahead = (builder.mul(n.ahead, INT64(side[0].width // width)) for side in (sources, targets))
            write_results(targets, results, [cursor.at(source_ahead) for cursor in sources], ahead, n)

    return emitted(emit)


def _plane_by_plane(dtype: DType, channels: int) -> Any:
    """Returns a loop from NHWC to NCHW for streamed results, which finishes one plane before it starts the next.

    Each plane can then start at a cache line of its own, whatever the number of pixels, and memory receives one
    sequential stream. A unit's pixels stay in cache from one plane to the next.
    """

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> None:
        source, target, by_channel, n = bind(Iteration(INT64(0), 1))
        for channel in range(channels):
            destination = _mirrored(builder, INT64(channel), n)
            coefficients = _coefficients(by_channel, destination, n)
            head = _in_plane(target, destination, Iteration(INT64(0), 1), n).elements_to_cache_line()
            head = builder.select(builder.icmp_signed("<", head, count), head, count)
            widest = _widths(dtype, target.dtype)[0]
            # The loop below runs twice: for the pixels before the plane's first cache line, and for the others.
            with loop(builder, INT64(0), INT64(2)) as turn:
                is_head = builder.icmp_signed("==", turn, INT64(0))
                start, stop = builder.select(is_head, INT64(0), head), builder.select(is_head, head, count)
                for each in iterations(builder, builder.sub(stop, start), _widths(dtype, target.dtype)):
                    iteration = each._replace(index=builder.add(start, each.index))
                    pixels, plane = (
                        _interleaved(source, channels, iteration),
                        _in_plane(target, destination, iteration, n),
                    )
                    result = _transform(_load_channel(pixels, channel, channels), coefficients, target.dtype, n)
                    if iteration.width < widest or iteration.mask is not None:
                        plane.store_raw(result)
                        continue
                    # Each plane prefetches its share of the next unit's pixels, so that reading never pauses.
                    share = builder.add(builder.mul(count, INT64(channels + channel)), iteration.index)
                    write_results([plane], [result], [replace(source.at(share), width=widest)], n.ahead, n)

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
                result = _transform(decode(raw, dtype), coefficients, target.dtype, n)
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
    by_planes = processor.STREAMS and channels.isdigit() and layouts == (Layout.NHWC, Layout.NCHW)
    fills_lines = processor.VECTOR_BYTES >= CACHE_LINE
    stream = _plane_by_plane(dtype, int(channels)) if by_planes else move

    def routine(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Pixels)
        (target, source), by_channel, _ = buffers(addresses)
        group, block = udivmod(unit, n.blocks)
        first = block * n.block
        source_offset = first * n.channels if source_interleaved else first
        target_offset = first * n.channels if target_interleaved else first
        for item in range(group * n.items, minimum((group + 1) * n.items, n.batch)):
            start, count = item * n.channels * n.pixels, minimum(n.block, n.pixels - first)
            operands = source + (start + source_offset), target + (start + target_offset), by_channel, n
            # All planes can be streamed at once only if every store is a whole, aligned cache line.
            plane = operands[1]
            at_once = fills_lines and next_cache_line(0, plane) == 0 and next_cache_line(n.pixels, plane) == n.pixels
            if by_planes and n.streaming and not at_once and count >= LEAST_PLANE:
                stream(count, *operands)
            else:
                move(count, *operands)

    return KERNEL_SIGNATURE, routine
