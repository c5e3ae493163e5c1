"""The commands of a Lookup kernel, which needs one dispatch per tile."""

from collections.abc import Iterator

from normserve.backends.gles.commands import Command, DriverLimits, Range, Shader, over_tile, storage_flags, tiles
from normserve.kernels import Lookup
from normserve.tensors import DType

QUADS = 8


def lookup_commands(kernel: Lookup, limits: DriverLimits) -> Iterator[Command]:
    shader = Shader("lookup", storage_flags(DType.UINT8, DType.UINT8), QUADS)
    for tile in tiles((kernel.size,), limits.tile):
        yield over_tile(shader, tile, kernel, limits, {2: Range("table", 0, kernel.coefficients.nbytes)}, {})
