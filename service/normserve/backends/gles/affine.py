"""The commands of an Affine kernel, which needs one dispatch per tile."""

from collections.abc import Iterator

from normserve.backends.gles.commands import (
    Command,
    DriverLimits,
    Shader,
    channel_uniforms,
    epilogue_uniforms,
    over_tile,
    storage_flags,
    table_flag,
    table_part,
    tiles,
)
from normserve.kernels import Affine

QUADS = {4: 2, 2: 4, 1: 4}
"""Quads per invocation, by the input's item size. Narrower types need more loads in flight to keep the memory busy."""


def affine_commands(kernel: Affine, limits: DriverLimits) -> Iterator[Command]:
    storage = storage_flags(kernel.dtype, kernel.output_dtype, kernel.residual)
    flags = (*storage, kernel.epilogue.function.name, table_flag(kernel.inner, kernel.channels))
    shader = Shader("affine", flags, QUADS[kernel.dtype.itemsize])
    for tile in tiles((kernel.groups, kernel.outer, kernel.channels, kernel.inner), limits.tile):
        (group, _, channel, _), (groups, outer, channels, inner) = tile.origin, tile.shape
        first = group * kernel.channels + channel
        copies, table, uniforms = table_part(3, kernel.groups * kernel.channels, first, groups * channels, limits)
        uniforms |= channel_uniforms(outer, channels, inner) | epilogue_uniforms(kernel.epilogue)
        yield from copies
        yield over_tile(shader, tile, kernel, limits, {2: table}, uniforms)
