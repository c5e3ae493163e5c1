"""The dispatches of the window_*.cl kernels."""

import math
from dataclasses import replace

import numpy as np

from normserve.backends.opencl.dispatch import (
    MAX_LANES,
    Arguments,
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    divisor,
    floats,
    uint,
    vector_lanes,
)
from normserve.kernels import NEGLIGIBLE, Window
from normserve.tensors import DType, ceil_div

GROUP = 128
SMALL_REACH = 4
"""A window that extends at most this far to each side, and so has up to 9 terms per axis, is unrolled."""
STRIP_DEPTH = 6
"""Lines for each work-item. A longer strip reads its halo less often, and needs more registers."""
ACROSS_GROUP, ACROSS_DEPTH = 64, 5
"""The work-group size and strip depth for a 2-D window in window_strips.cl, which needs many registers."""
PLANE_DEPTH, NARROW_PLANE_DEPTH = 4, 12
"""Rows per work-item, which must be a multiple of 4. The second is for work-items with under four elements per row."""
CHANNEL_LANES, CHANNEL_SPAN = 4, 2
"""In NHWC, a work-item processes CHANNEL_LANES channels in each of CHANNEL_SPAN columns."""
ITEMS_PER_SLAB = 16
"""A work-group spans at least this many work-items along a row, so that neighbouring work-groups overlap only a
little.
"""
QUICK_RANGE = 16.0
"""The fast 2^t has a relative error below 4e-6 while |t| is below this."""
MAX_QUICK_BETA = 8
"""The largest beta for the fast power. A larger one would magnify the error of log2 near 1 beyond the tolerance."""
TINY = float(np.finfo(np.float32).tiny)


def dispatches(kernel: Window, limits: GroupLimits) -> list[Dispatch]:
    """The passes, each with the numbers of the power as its last argument."""
    least_base = kernel.least_base(subnormals=limits.subnormals)
    quick_range = QUICK_RANGE if abs(kernel.beta) <= MAX_QUICK_BETA else 0
    if least_base:  # A smaller base must take the careful path. The margin covers the logarithm's error.
        quick_range = min(quick_range, abs(kernel.beta) * (-math.log2(least_base) - 1))
    guards = kernel.largest_zeroed, least_base, NEGLIGIBLE, quick_range
    power = floats(kernel.kappa, kernel.coeff, kernel.beta, *guards, 0)

    # With a positive base, the error of 2^t stays far below the last place of a half type.
    ordinary = kernel.kappa >= TINY and kernel.coeff >= 0 and TINY <= kernel.beta <= MAX_QUICK_BETA
    careful = kernel.dtype is DType.FLOAT32 or not ordinary or kernel.largest_zeroed < math.inf or least_base > 0
    return [
        replace(
            each,
            structure=replace(each.structure, macros=(*each.structure.macros, *["CAREFUL"] * careful)),
            arguments=(*each.arguments, power),
        )
        for each in _passes(kernel, limits)
    ]


def _passes(kernel: Window, limits: GroupLimits) -> list[Dispatch]:
    group, small = min(limits.group, GROUP), max(kernel.before, kernel.after) <= SMALL_REACH
    if kernel.height == 1:
        if not small:
            return [_loop(kernel, group, kernel.width, kernel.inner)]
        return [(_lines if kernel.inner <= vector_lanes(kernel) else _strips)(kernel, group)]
    # window_planes.cl would store an odd row one element at a time, and 2-byte stores are slow.
    if small and kernel.inner == 1 and kernel.width % 2 and kernel.width > vector_lanes(kernel) == MAX_LANES:
        return [_strips(kernel, min(group, ACROSS_GROUP))]
    if small and (dispatch := _planes(kernel, limits)):
        return [dispatch]
    return [
        _loop(kernel, group, kernel.width, kernel.inner, "TO_SUMS"),
        _loop(kernel, group, kernel.height, kernel.width * kernel.inner, "FROM_SUMS"),
    ]


def _lines(kernel: Window, group: int) -> Dispatch:
    lanes, width = vector_lanes(kernel), kernel.width * kernel.inner
    macros = [*_reach(kernel), f"INNER={kernel.inner}"]
    if width % lanes == 0:
        macros.append("ALIGNED")
        width //= lanes
    arguments = Role.SOURCE, Role.TARGET, uint(kernel.size), divisor(width)
    return Dispatch(_structure(kernel, "lines", macros, lanes, group), ceil_div(kernel.size, lanes), arguments)


def _strips(kernel: Window, group: int) -> Dispatch:
    across = kernel.height > 1
    inner, depth = (kernel.width, ACROSS_DEPTH) if across else (kernel.inner, STRIP_DEPTH)
    lanes, block = vector_lanes(kernel), kernel.size // kernel.outer
    pitch = (inner + (lanes - 1) // 2) // lanes
    skew = inner - pitch * lanes
    strips = ceil_div(block + (lanes - 1 if skew else 0), lanes * pitch * depth)
    shape = uint(kernel.outer), uint(block), *map(divisor, (strips, pitch, inner))
    macros = [*_reach(kernel), f"SKEW=({skew})", *["ACROSS"] * across]
    structure = _structure(kernel, "strips", macros, lanes, group, depth)
    return Dispatch(structure, kernel.outer * strips * pitch, (Role.SOURCE, Role.TARGET, *shape))


def _planes(kernel: Window, limits: GroupLimits) -> Dispatch | None:
    """None if the device's work-groups are too small to overlap."""
    macros, inner = _reach(kernel), kernel.inner
    if inner == 1:
        macros.append("ADJACENT")
        lanes = span = vector_lanes(kernel, kernel.width)
        channels = 1
    else:
        lanes = channels = vector_lanes(kernel, inner, CHANNEL_LANES)
        span, inner = CHANNEL_SPAN, inner // lanes
    depth = PLANE_DEPTH if span * channels >= 4 else NARROW_PLANE_DEPTH
    side = ceil_div(max(kernel.before, kernel.after), span)
    group = min(GROUP, limits.group_for(4 * depth * channels * span))
    if group < ITEMS_PER_SLAB:
        return None
    spans, strips = ceil_div(kernel.width, span), ceil_div(kernel.height, depth)
    slabs = ceil_div(inner, group // ITEMS_PER_SLAB)
    slab = ceil_div(inner, slabs)
    items = kernel.outer * strips * slabs * spans * slab
    arguments: Arguments = (
        *(Role.SOURCE, Role.TARGET),
        *map(uint, (items, kernel.height, kernel.width, inner)),
        *map(divisor, (strips, spans, slabs, slab)),
    )
    groups = ceil_div(items, group - 2 * side * slab)
    structure = _structure(kernel, "planes", [*macros, f"SPAN={span}"], lanes, group, depth)
    return Dispatch(structure, groups * group, arguments)


def _loop(kernel: Window, group: int, length: int, line: int, *stage: str) -> Dispatch:
    lanes = vector_lanes(kernel, line)
    vectors = kernel.size // lanes
    arguments = (
        *(Role.SOURCE, Role.TARGET, Role.SCRATCH, uint(vectors), divisor(length), divisor(line // lanes)),
        *(uint(kernel.before), uint(kernel.after)),
    )
    scratch_bytes = kernel.size * kernel.dtype.compute.itemsize if stage else 0
    return Dispatch(_structure(kernel, "loop", [*stage], lanes, group), vectors, arguments, scratch_bytes)


def _reach(kernel: Window) -> list[str]:
    return [f"BEFORE={kernel.before}", f"AFTER={kernel.after}"]


def _structure(kernel: Window, name: str, macros: list[str], lanes: int, group: int, depth: int = 1) -> Structure:
    return Structure(("window", f"window_{name}"), tuple(macros), kernel.dtype, kernel.dtype, lanes, group, depth)
