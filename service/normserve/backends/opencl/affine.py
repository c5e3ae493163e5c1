"""The dispatch of affine.cl."""

import math

from normserve.backends.opencl.dispatch import (
    Arguments,
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    divisor,
    floats,
    quantization,
    uint,
    vector_lanes,
)
from normserve.kernels import Affine
from normserve.tensors import ceil_div

GROUP = 128
CACHE_LINE = 8
"""The size of a GPU's cache line, in vectors."""


def dispatches(kernel: Affine, limits: GroupLimits) -> list[Dispatch]:
    lanes, group = vector_lanes(kernel), min(limits.group, GROUP)
    vectors = ceil_div(kernel.size, lanes)
    # The narrower the input, the more loads must be in flight to keep the memory busy.
    depth = 4 // kernel.dtype.itemsize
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
    macros = mode, epilogue.function.name, *["RESIDUAL"] * kernel.residual
    structure = Structure(("epilogue", "affine"), macros, kernel.dtype, kernel.output_dtype, lanes, group, depth)
    arguments: Arguments = (
        *(Role.SOURCE, Role.RESIDUAL, Role.TARGET, Role.SUM, Role.TABLE),
        *map(uint, (kernel.size, kernel.groups * kernel.channels)),
        *map(divisor, (inner, kernel.channels, outer * period, stride)),
        *map(floats, (epilogue.a, epilogue.b)),
        quantization(kernel),
    )
    return [Dispatch(structure, ceil_div(vectors, stride * depth) * stride, arguments)]
