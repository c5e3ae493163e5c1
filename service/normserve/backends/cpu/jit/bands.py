"""Support for loops that process BANDS rows at once, so that the rows share coefficient loads and loop overhead.

A tile's rows are divided into BANDS bands of consecutive rows, and such a loop takes one row from each band.
"""

from typing import Any, TypeVar

from normserve.backends.cpu.abi import BANDS
from normserve.backends.cpu.jit.intrinsics import subroutine, udivmod
from normserve.backends.cpu.jit.memory import Cursor, Tensors

Row = TypeVar("Row", Cursor, Tensors)


def rows_from(first: Row, gap: Any, count: int) -> list[Row]:
    """Cursors at the same column of `count` rows that start `gap` elements apart."""
    first = first.opaque() if count > 1 else first
    return [first.at(first.builder.mul(gap, gap.type(i))) for i in range(count)]


@subroutine
def cut_into_bands(size: int, width: int, stride: int, n: Any) -> tuple[int, int]:
    """How many of a tile's rows each band has, and how far ahead to prefetch. A few rows may be left over.

    The rows are `width` long and lie `stride` apart, up to the offset `size`.
    """
    rows = udivmod(size + stride - width, BANDS * stride)[0]
    if rows >= 32:  # Bands that lie a large power of two apart would collide in the caches.
        rows = (rows - 1) | 1
    return rows, n.ahead if width == stride else udivmod(n.ahead + width - 1, width)[0] * stride
