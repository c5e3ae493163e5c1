"""The commands of a Window kernel.

Most windows take one pass. A large 2-D window takes two, which sum along the width and then along the height. A *tap*
is one position in the window. If the taps are too far apart for one bound range, several dispatches each add a run of
them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from normserve.backends.gles.commands import (
    Command,
    DriverLimits,
    Shader,
    Tile,
    Uniform,
    divisor,
    over_tile,
    round_to_float32,
    storage_flags,
    tiles,
)
from normserve.kernels import NEGLIGIBLE, Window

MOST_PLANAR_TAPS = 25
_HEIGHT, _WIDTH = 1, 2
_LEAST_NORMAL = float(np.finfo(np.float32).tiny)


def window_commands(kernel: Window, limits: DriverLimits) -> Iterator[Command]:
    along_width = replace(kernel, outer=kernel.outer * kernel.height, height=1)
    along_height = replace(kernel, height=1, width=kernel.height, inner=kernel.width * kernel.inner)
    size = kernel.before + kernel.after + 1
    if kernel.width == 1:
        yield from _pass(kernel, along_height, limits)
    elif kernel.height == 1 or (
        size**2 <= MOST_PLANAR_TAPS and (size - 1) * (kernel.width + 1) * kernel.inner <= _reach(limits)
    ):
        yield from _pass(kernel, kernel, limits)
    else:
        yield from _pass(kernel, along_width, limits, sums="lines", finish=False)
        yield from _pass(kernel, along_height, limits, terms="lines")


def _reach(limits: DriverLimits) -> int:
    """The greatest distance between the taps of one dispatch: the floats that a bound range holds besides one tile."""
    return 3 * limits.tile


def _pass(
    whole: Window,
    kernel: Window,
    limits: DriverLimits,
    *,
    terms: str = "source",
    sums: str = "sums",
    finish: bool = True,
) -> Iterator[Command]:
    """The commands of one pass. `kernel` describes the part of the window of `whole` that this pass sums."""
    view = (kernel.outer, kernel.height, kernel.width, kernel.inner)
    line = kernel.width * kernel.inner
    storage = storage_flags(kernel.dtype, kernel.dtype)
    run = _reach(limits) // kernel.inner + 1
    for tile in tiles(view, limits.tile):
        rows, all_columns = _taps(kernel, view, tile, _HEIGHT), _taps(kernel, view, tile, _WIDTH)
        for begin in range(0, len(all_columns), run):
            columns = all_columns[begin : begin + run]
            switches = {
                "SQUARES": terms == "source",
                "RESUME": begin > 0,
                "FINISH": finish and columns[-1] == all_columns[-1],
                "ALIGNED": kernel.inner % 4 == 0,
                "PLANAR": kernel.height > 1,
                "GUARDED": kernel.largest_zeroed < math.inf,
            }
            switches["TINY"] = switches["FINISH"] and whole.least_base(subnormals=False) > 0
            shader = Shader("window", (*storage, *(flag for flag, on in switches.items() if on)))

            lowest = rows[0] * line + columns[0] * kernel.inner
            start = max(tile.start + lowest, 0)
            stop = min(tile.start + tile.size + rows[-1] * line + columns[-1] * kernel.inner, kernel.size)
            itemsize = kernel.dtype.itemsize if switches["SQUARES"] else 4
            ranges = {2: limits.range(terms, start, stop - start, itemsize)}
            if switches["RESUME"] or not switches["FINISH"]:
                ranges[3] = limits.range(sums, tile.start, tile.size, 4)
            uniforms = {
                "terms_offset": tile.start - limits.lead(tile.start) + lowest - ranges[2].offset // itemsize,
                "last_term_quad": ranges[2].nbytes // (4 * itemsize) - 1,
                **_axis_uniforms("width", view, tile, _WIDTH, columns),
                **(_axis_uniforms("height", view, tile, _HEIGHT, rows) if switches["PLANAR"] else {}),
                **_power_uniforms(kernel),
                **(_underflow_uniforms(whole) if switches["TINY"] else {}),
            }
            yield over_tile(shader, tile, kernel, limits, ranges, uniforms)


def _taps(kernel: Window, view: tuple[int, ...], tile: Tile, axis: int) -> range:
    """The tap offsets along `axis` that fall inside the tensor for at least one element of the tile."""
    first, last = tile.origin[axis], tile.origin[axis] + tile.shape[axis] - 1
    return range(-min(kernel.before, last), min(kernel.after, view[axis] - 1 - first) + 1)


def _axis_uniforms(name: str, view: tuple[int, ...], tile: Tile, axis: int, taps: range) -> dict[str, Uniform]:
    # The shader gets only the part of the axis that these taps touch, so that its indices fit in an int.
    start = tile.origin[axis] + taps[0]
    stop = min(tile.origin[axis] + tile.shape[axis] + taps[-1], view[axis])
    return {
        f"{name}.tile_stride": divisor(math.prod(tile.shape[axis + 1 :])),
        f"{name}.tile_extent": divisor(tile.shape[axis]),
        f"{name}.start": min(start, 0),
        f"{name}.extent": stop - max(start, 0),
        f"{name}.taps": len(taps),
        f"{name}.stride": math.prod(view[axis + 1 :]) if len(taps) > 1 else 0,
    }


def _underflow_uniforms(kernel: Window) -> dict[str, Uniform]:
    """The underflow limits. They are at least the smallest normal number, as power.glsl treats a subnormal base as
    0.
    """
    return {
        "least_base": round_to_float32(max(kernel.least_base(subnormals=True), _LEAST_NORMAL)),
        "least_flushed_base": round_to_float32(max(kernel.least_base(subnormals=False), _LEAST_NORMAL)),
        "negligible": NEGLIGIBLE,
    }


def _power_uniforms(kernel: Window) -> dict[str, Uniform]:
    fraction, exponent = math.frexp(kernel.beta)
    high = math.ldexp(math.trunc(fraction * 2**16), exponent - 16)
    return {
        "kappa": round_to_float32(kernel.kappa),
        "coeff": round_to_float32(kernel.coeff),
        "beta": round_to_float32(kernel.beta),
        "largest_zeroed": round_to_float32(kernel.largest_zeroed),
        "beta_high": round_to_float32(high),
        "beta_low": round_to_float32(kernel.beta - high),
        "negative_power": {0.0: 1.0, 1.0: -1.0}.get(abs(kernel.beta) % 2, math.nan),
    }
