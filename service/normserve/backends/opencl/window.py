"""The launches of the window_*.cl kernels."""

import numpy as np

from normserve.backends.opencl.dispatch import (
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    ceil_div,
    divisor,
    floats,
    lanes_dividing,
    power_of_two_within,
    uint,
)
from normserve.kernels import Window
from normserve.tensors import DType

GROUP = 128
SMALL_REACH = 4
"""Windows of up to 9 are unrolled."""
STRIP_DEPTH = 6
"""Lines for each work-item. A longer strip reads its halo less often, and needs more registers."""
PLANE_GROUP = 256
PLANE_LOCAL_BYTES = 24 * 1024
"""A work-group that takes more leaves room for too few others."""
ITEMS_PER_SLAB = 32
"""A work-group spans at least this many positions of a plane, so that the overlap of two is a small part."""
GENTLE_BETA = 8
"""A larger one magnifies the logarithm's error near base 1 past the tolerance."""
TINY = float(np.finfo(np.float32).tiny)


def dispatches(kernel: Window, limits: GroupLimits) -> list[Dispatch]:
    group, small = min(limits.group, GROUP), max(kernel.before, kernel.after) <= SMALL_REACH
    if kernel.height == 1:
        if not small:
            return [_loop(kernel, group, kernel.width, kernel.inner)]
        return [(_lines if kernel.inner <= lanes_dividing(kernel.dtype) else _strips)(kernel, group)]
    if small and (dispatch := _planes(kernel, limits)):
        return [dispatch]
    return [
        _loop(kernel, group, kernel.width, kernel.inner, "TO_SUMS"),
        _loop(kernel, group, kernel.height, kernel.width * kernel.inner, "FROM_SUMS"),
    ]


def _lines(kernel: Window, group: int) -> Dispatch:
    lanes, width = lanes_dividing(kernel.dtype), kernel.width * kernel.inner
    macros = [*_reach(kernel), f"INNER={kernel.inner}"]
    if width % lanes == 0:
        macros.append("ALIGNED")
        width //= lanes
    arguments = Role.SOURCE, Role.TARGET, uint(kernel.size), divisor(width), _power(kernel)
    return Dispatch(_structure(kernel, "lines", macros, lanes, group), ceil_div(kernel.size, lanes), arguments)


def _strips(kernel: Window, group: int) -> Dispatch:
    lanes, block = lanes_dividing(kernel.dtype), kernel.width * kernel.inner
    pitch = (kernel.inner + (lanes - 1) // 2) // lanes
    skew = kernel.inner - pitch * lanes
    strips = ceil_div(block + (lanes - 1 if skew else 0), lanes * pitch * STRIP_DEPTH)
    shape = uint(kernel.outer), uint(block), divisor(strips), divisor(pitch)
    structure = _structure(kernel, "strips", [*_reach(kernel), f"SKEW=({skew})"], lanes, group, STRIP_DEPTH)
    return Dispatch(structure, kernel.outer * strips * pitch, (Role.SOURCE, Role.TARGET, *shape, _power(kernel)))


def _planes(kernel: Window, limits: GroupLimits) -> Dispatch | None:
    """None if the device's work-groups are too small to overlap."""
    macros, width, inner, side = _reach(kernel), kernel.width, kernel.inner, max(kernel.before, kernel.after)
    lanes = lanes_dividing(kernel.dtype, inner if inner > 1 else width)
    if inner > 1:
        inner //= lanes
    else:
        macros.append("ADJACENT")
        width, side = width // lanes, ceil_div(side, lanes)
    depth = 12 if lanes <= 2 else 4 if kernel.inner == 1 else 6
    sums_bytes = 4 * lanes * depth
    group = min(PLANE_GROUP, power_of_two_within(PLANE_LOCAL_BYTES // sums_bytes), limits.group_for(sums_bytes))
    if group < ITEMS_PER_SLAB:
        return None
    strips, slabs = ceil_div(kernel.height, depth), ceil_div(inner, group // ITEMS_PER_SLAB)
    slab = ceil_div(inner, slabs)
    items = kernel.outer * strips * slabs * width * slab
    arguments = (
        *(Role.SOURCE, Role.TARGET, uint(items), uint(kernel.height), divisor(strips), divisor(width)),
        *(uint(inner), divisor(slabs), divisor(slab), _power(kernel)),
    )
    groups = ceil_div(items, group - 2 * side * slab)
    return Dispatch(_structure(kernel, "planes", macros, lanes, group, depth), groups * group, arguments)


def _loop(kernel: Window, group: int, length: int, line: int, *stage: str) -> Dispatch:
    lanes = lanes_dividing(kernel.dtype, line)
    vectors = kernel.size // lanes
    arguments = (
        *(Role.SOURCE, Role.TARGET, Role.SCRATCH, uint(vectors), divisor(length), divisor(line // lanes)),
        *(uint(kernel.before), uint(kernel.after), _power(kernel)),
    )
    scratch_bytes = kernel.size * kernel.dtype.compute.itemsize if stage else 0
    return Dispatch(_structure(kernel, "loop", [*stage], lanes, group), vectors, arguments, scratch_bytes)


def _reach(kernel: Window) -> list[str]:
    return [f"BEFORE={kernel.before}", f"AFTER={kernel.after}"]


def _power(kernel: Window) -> np.ndarray:
    # 2^t is within 4e-6 while |t| is below 16.
    return floats(kernel.kappa, kernel.coeff, kernel.beta, 16 if abs(kernel.beta) <= GENTLE_BETA else 0)


def _structure(kernel: Window, name: str, macros: list[str], lanes: int, group: int, depth: int = 1) -> Structure:
    # With a positive base, the error of 2^t stays far below the last place of a half type.
    ordinary = kernel.kappa >= TINY and kernel.coeff >= 0 and TINY <= kernel.beta <= GENTLE_BETA
    if kernel.dtype is DType.FLOAT32 or not ordinary:
        macros = [*macros, "CAREFUL"]
    return Structure(("window", f"window_{name}"), tuple(macros), kernel.dtype, lanes, group, depth)
