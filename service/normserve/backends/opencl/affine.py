"""The launch of affine.cl."""

import math

from normserve.backends.opencl.dispatch import (
    Arguments,
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    ceil_div,
    divisor,
    floats,
    lanes_dividing,
    uint,
)
from normserve.kernels import Affine

GROUP = 128
DEPTH = {4: 1, 8: 2}
"""Vectors for each work-item, by lanes."""
CACHE_LINE = 8
"""In vectors."""


def dispatches(kernel: Affine, limits: GroupLimits) -> list[Dispatch]:
    lanes, group = lanes_dividing(kernel.dtype), min(limits.group, GROUP)
    vectors, depth = ceil_div(kernel.size, lanes), DEPTH[lanes]
    outer, inner = (1, kernel.outer * kernel.inner) if kernel.channels == 1 else (kernel.outer, kernel.inner)
    period = kernel.channels * inner
    if inner >= lanes:
        mode, stride = "PLANES", group
    else:
        mode = "CHANNELS" if inner == 1 and period % lanes == 0 else "GATHER"
        if kernel.groups > 1:  # Coefficients repeat only within a group.
            depth = 1
        whole = math.lcm(period // math.gcd(period, lanes), CACHE_LINE)
        stride = min(ceil_div(group, whole) * whole, vectors)
    epilogue = kernel.epilogue
    structure = Structure(("epilogue", "affine"), (mode, epilogue.function.name), kernel.dtype, lanes, group, depth)
    arguments: Arguments = (
        *(Role.SOURCE, Role.TARGET, Role.TABLE),
        *map(uint, (kernel.size, kernel.groups * kernel.channels)),
        *map(divisor, (inner, kernel.channels, outer * period, stride)),
        *map(floats, (epilogue.a, epilogue.b)),
    )
    return [Dispatch(structure, ceil_div(vectors, stride * depth) * stride, arguments)]
