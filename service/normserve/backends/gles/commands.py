"""Splits a kernel into commands that each stay within the driver's limits. Nothing here calls the driver.

A tensor is one buffer of any size, but a shader can bind only a limited range of it, so a kernel runs one *tile* at a
time. Shaders load and store *quads*, which are groups of four elements. Whatever the shape, no shader loops more than a
few hundred times, because llvmpipe silently ends a long loop.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from normserve.kernels import Epilogue, Kernel
from normserve.tensors import DType, ceil_div

BINDINGS = 4
WIDTH = 128
"""Every ES 3.1 driver allows at least BINDINGS storage blocks, and at least WIDTH invocations in a work group."""
RESIDUAL_BINDINGS = 6
"""The storage blocks that a kernel with a residual may need."""

GIVEN = ("source", "residual", "target", "sum", "table")
"""The roles of a launch's own buffers. Any other role names a scratch buffer."""

Divisor = tuple[int, int, int]
Uniform = int | float | Divisor


class Range(NamedTuple):
    role: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class DriverLimits:
    block_bytes: int
    alignment: int
    groups: int
    width: int
    bindings: int = BINDINGS

    @property
    def granule(self) -> int:
        """Bound ranges begin at a multiple of this many elements, so that quads line up between tensors of any
        types.
        """
        return max(4, self.alignment)

    @property
    def tile(self) -> int:
        """The most elements in a tile, in whole quads.

        A bound range must have room for 16 bytes per element, which holds a set of moments, three coefficients, or a
        float and its neighbours. The driver must also allow one invocation per element, and 16 times an element's index
        must fit in an int.
        """
        return (min(self.block_bytes // 16, self.groups * WIDTH, 1 << 27) - 2 * self.granule) // 4 * 4

    def with_tile(self, elements: int) -> "DriverLimits":
        """These limits, lowered so that a tile has at most so many elements, but at least a quad."""
        return replace(self, block_bytes=min(self.block_bytes, 16 * (max(elements, 4) + 2 * self.granule)))

    def lead(self, start: int) -> int:
        """The number of elements between the aligned start of a bound range and the element `start`."""
        return start % self.granule

    def range(self, role: str, start: int, count: int, itemsize: int) -> Range:
        lead = self.lead(start)
        return Range(role, (start - lead) * itemsize, ceil_div(lead + count, 4) * 4 * itemsize)


class Shader(NamedTuple):
    """Identifies a program by its .comp file, its #defines, its quads per invocation and its work group size."""

    name: str
    flags: tuple[str, ...]
    quads: int = 1
    width: int = WIDTH


class ShaderDispatch(NamedTuple):
    shader: Shader
    groups: int
    ranges: Mapping[int, Range]
    uniforms: Mapping[str, Uniform]


class Copy(NamedTuple):
    source: Range
    target: Range


Command = ShaderDispatch | Copy


class Tile(NamedTuple):
    """A rectangular part of a tensor that is contiguous in memory, and begins at the element `start`."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def tiles(view: tuple[int, ...], most: int) -> Iterator[Tile]:
    """Yields tiles of at most `most` elements, by splitting the outermost axis whose single slices are that small."""
    strides = [math.prod(view[axis + 1 :]) for axis in range(len(view))]
    axis = next(axis for axis, stride in enumerate(strides) if stride <= most)
    step, rest = most // strides[axis], view[axis + 1 :]
    for *above, at in itertools.product(*map(range, view[:axis]), range(0, view[axis], step)):
        origin = (*above, at, *[0] * len(rest))
        shape = (*[1] * axis, min(step, view[axis] - at), *rest)
        yield Tile(origin, shape, sum(index * stride for index, stride in zip(origin, strides, strict=True)))


def over_tile(
    shader: Shader,
    tile: Tile,
    kernel: Kernel,
    limits: DriverLimits,
    ranges: Mapping[int, Range],
    uniforms: Mapping[str, Uniform],
) -> ShaderDispatch:
    """A dispatch of a shader that includes tile.glsl, with invocations for all the tile's quads."""
    lead = limits.lead(tile.start)
    streams = {0: ("source", kernel.dtype), 1: ("target", kernel.output_dtype)}
    if kernel.residual:
        streams |= {3: ("residual", kernel.dtype), 4: ("sum", kernel.dtype)}
    tensors = {at: limits.range(role, tile.start, tile.size, dtype.itemsize) for at, (role, dtype) in streams.items()}
    groups = ceil_div(lead + tile.size, 4 * shader.quads * shader.width)
    uniforms = {"lead": lead, "count": tile.size, **conversion_uniforms(kernel), **uniforms}
    return ShaderDispatch(shader, groups, {**tensors, **ranges}, uniforms)


def storage_flags(dtype: DType, output_dtype: DType, residual: bool = False) -> tuple[str, ...]:
    """The #defines that storage.glsl and tile.glsl need."""
    return f"INPUT {dtype.name}", f"OUTPUT {output_dtype.name}", *["RESIDUAL"] * residual


def conversion_uniforms(kernel: Kernel) -> dict[str, Uniform]:
    if not (kernel.conversion and kernel.output_dtype.is_integer):
        return {}
    return {
        "multiplier": round_to_float32(kernel.conversion.multiplier),
        "output_zero_point": kernel.conversion.zero_point,
    }


def table_part(
    sections: int, length: int, first: int, count: int, limits: DriverLimits
) -> tuple[list[Copy], Range, dict[str, Uniform]]:
    """The copies, range and uniforms with which table.glsl reads `count` entries from each section of the table.

    A section holds one kind of coefficient. If the table is too large to bind, the entries are first copied out.
    """
    whole = limits.range("table", 0, sections * length, 4)
    if sections * length <= 4 * limits.tile:
        return [], whole, {"table_start": first, "table_pitch": length}
    copies = [
        Copy(Range("table", 4 * (section * length + first), 4 * count), Range("part", 4 * section * count, 4 * count))
        for section in range(sections)
    ]
    return copies, limits.range("part", 0, sections * count, 4), {"table_start": 0, "table_pitch": count}


def table_flag(repeat: int, period: int) -> str:
    """The #define that says which table entries a quad needs.

    Each entry serves `repeat` consecutive elements, and the entries start over after `period` of them.
    """
    if repeat % 4 == 0:
        return "ONE_ENTRY"
    return "CONSECUTIVE_ENTRIES" if repeat == 1 and period % 4 == 0 else "ANY_ENTRIES"


def channel_uniforms(outer: int, channels: int, inner: int) -> dict[str, Uniform]:
    """The uniforms that channels.glsl needs."""
    return {"group_size": divisor(outer * channels * inner), "channels": divisor(channels), "inner": divisor(inner)}


def epilogue_uniforms(epilogue: Epilogue) -> dict[str, Uniform]:
    return {"a": round_to_float32(epilogue.a), "b": round_to_float32(epilogue.b)}


def scratch_sizes(commands: Iterable[Command]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for command in commands:
        for role, offset, nbytes in command.ranges.values() if isinstance(command, ShaderDispatch) else command:
            if role not in GIVEN:
                sizes[role] = max(sizes.get(role, 0), offset + nbytes)
    return sizes


def divisor(value: int) -> Divisor:
    """Granlund and Montgomery's multiplier and shift, for `quotient` in arithmetic.glsl. The multiplier is signed."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return value, multiplier - (multiplier >> 31 << 32), shift


def round_to_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))
