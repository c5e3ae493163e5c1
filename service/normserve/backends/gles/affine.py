"""The commands of an Affine kernel: one dispatch to a tile."""

from collections.abc import Iterator

from normserve.backends.gles.commands import (
    Command,
    DriverLimits,
    Shader,
    channel_uniforms,
    epilogue_uniforms,
    over_tile,
    table_flag,
    table_part,
    tiles,
)
from normserve.kernels import Affine

QUADS = 2


def affine_commands(kernel: Affine, limits: DriverLimits) -> Iterator[Command]:
    flags = (kernel.dtype.name, kernel.epilogue.function.name, table_flag(kernel.inner, kernel.channels))
    shader = Shader("affine", flags, QUADS)
    for tile in tiles((kernel.groups, kernel.outer, kernel.channels, kernel.inner), limits.tile):
        (group, _, channel, _), (groups, outer, channels, inner) = tile.origin, tile.shape
        first = group * kernel.channels + channel
        copies, table, uniforms = table_part(3, kernel.groups * kernel.channels, first, groups * channels, limits)
        uniforms |= channel_uniforms(outer, channels, inner) | epilogue_uniforms(kernel.epilogue)
        yield from copies
        yield over_tile(shader, tile, kernel.dtype.itemsize, limits, {2: table}, uniforms)
