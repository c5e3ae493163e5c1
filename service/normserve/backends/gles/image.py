"""The commands of an Image kernel."""

import itertools
from collections.abc import Iterator

from normserve.backends.gles.commands import (
    Command,
    DriverLimits,
    Shader,
    ShaderDispatch,
    Uniform,
    conversion_uniforms,
    divisor,
    storage_flags,
    table_part,
)
from normserve.kernels import Image
from normserve.tensors import Layout, ceil_div

MOST_CHANNELS = 4
"""Up to this many channels, their count is compiled in, and the pixels move in whole quads."""
QUADS = 2


def image_commands(kernel: Image, limits: DriverLimits) -> Iterator[Command]:
    to_planes = (kernel.input_layout, kernel.output_layout) == (Layout.NHWC, Layout.NCHW)
    in_quads = kernel.channels <= MOST_CHANNELS and kernel.pixels % 4 == 0
    if to_planes and in_quads and kernel.channels * kernel.pixels <= limits.tile:
        return _to_planes(kernel, limits)
    return _gather(kernel, limits)


def _runs(extent: int, most: int) -> list[range]:
    most = max(most, 1)
    return [range(start, min(start + most, extent)) for start in range(0, extent, most)]


def _to_planes(kernel: Image, limits: DriverLimits) -> Iterator[Command]:
    image_size = kernel.channels * kernel.pixels
    flags = *storage_flags(kernel.dtype, kernel.output_dtype), f"CHANNELS {kernel.channels}"
    shader = Shader("image_planes", flags, QUADS)
    for images in _runs(kernel.batch, limits.tile // image_size):
        start, size, count = images.start * image_size, len(images) * image_size, len(images) * kernel.pixels // 4
        ranges = {
            0: limits.range("source", start, size, kernel.dtype.itemsize),
            1: limits.range("target", start, size, kernel.output_dtype.itemsize),
            2: limits.range("table", 0, 3 * kernel.channels, 4),
        }
        uniforms: dict[str, Uniform] = {
            "lead": limits.lead(start) // 4,
            "count": count,
            "plane": divisor(kernel.pixels // 4),
            "reverse": kernel.reverse,
        }
        yield ShaderDispatch(
            shader, ceil_div(count, QUADS * shader.width), ranges, uniforms | conversion_uniforms(kernel)
        )


def _gather(kernel: Image, limits: DriverLimits) -> Iterator[Command]:
    """The commands for any shape and layouts. Each dispatch fills one box of images, channels and pixels.

    A box is either whole images, or a part of one image that spans at most a tile in both layouts.
    """
    image_size, planar = kernel.channels * kernel.pixels, kernel.output_layout is Layout.NCHW
    flags = *storage_flags(kernel.dtype, kernel.output_dtype), "ANY_ENTRIES", *["PLANAR"] * planar
    shader = Shader("image_gather", flags)

    def steps(layout: Layout) -> tuple[int, int]:
        """The strides between channels and between pixels, in elements."""
        return (kernel.pixels, 1) if layout is Layout.NCHW else (1, kernel.channels)

    def span(layout: Layout, images: range, channels: range, pixels: range) -> tuple[int, int]:
        """The box's first element, and how many there are up to its last."""
        channel_step, pixel_step = steps(layout)
        first, last = (
            images[end] * image_size + channels[end] * channel_step + pixels[end] * pixel_step for end in (0, -1)
        )
        return first, last - first + 1

    def bounded(step: int) -> int:
        """Limits a stride to the tile's length. A longer stride is never used, and might not fit in an int."""
        return min(step, limits.tile)

    for images, channels, pixels in itertools.product(
        _runs(kernel.batch, limits.tile // image_size),
        _runs(kernel.channels, limits.tile // kernel.pixels),
        _runs(kernel.pixels, limits.tile // kernel.channels),
    ):
        mirrored = range(kernel.channels - channels.stop, kernel.channels - channels.start)
        source_start, source_size = span(kernel.input_layout, images, mirrored if kernel.reverse else channels, pixels)
        start, size = span(kernel.output_layout, images, channels, pixels)
        channel_step, pixel_step = map(bounded, steps(kernel.input_layout))
        first = limits.lead(source_start)
        if kernel.reverse:
            first, channel_step = first + (len(channels) - 1) * channel_step, -channel_step
        copies, table, uniforms = table_part(3, kernel.channels, channels.start, len(channels), limits)
        ranges = {
            0: limits.range("source", source_start, source_size, kernel.dtype.itemsize),
            1: limits.range("target", start, size, kernel.output_dtype.itemsize),
            2: table,
        }
        uniforms |= conversion_uniforms(kernel) | {
            "lead": limits.lead(start),
            "count": size,
            "image_size": divisor(bounded(image_size)),
            "line_size": divisor(bounded(max(steps(kernel.output_layout)))),
            "minors": len(pixels if planar else channels),
            "source_start": first,
            "major_step": channel_step if planar else pixel_step,
            "minor_step": pixel_step if planar else channel_step,
        }
        yield from copies
        yield ShaderDispatch(shader, ceil_div(limits.lead(start) + size, 4 * shader.width), ranges, uniforms)
