"""The dispatch of image.cl."""

from normserve.backends.opencl.dispatch import (
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    divisor,
    quantization,
    uint,
    vector_lanes,
)
from normserve.kernels import Image
from normserve.tensors import Layout, ceil_div

GROUP = 128
MOST_CHANNELS = 4
"""Up to this many channels, their count is compiled in, and the pixels move in whole vectors."""
BLOCK = 8
"""With more than MOST_CHANNELS channels, a work-item processes this many channels of one pixel."""
DEPTH = {1: 4, 2: 2, 4: 1, 8: 2}
"""How many vectors of each channel a work-item processes, by the number of lanes in a vector."""


def dispatches(kernel: Image, limits: GroupLimits) -> list[Dispatch]:
    switches = {
        "PLANAR_INPUT": kernel.input_layout is Layout.NCHW,
        "PLANAR_OUTPUT": kernel.output_layout is Layout.NCHW,
        "REVERSE": kernel.reverse,
        "BLOCKS": kernel.channels > MOST_CHANNELS,
    }
    if switches["BLOCKS"]:
        held, lanes, depth = BLOCK, 1, 1
    else:
        held, lanes = kernel.channels, vector_lanes(kernel, kernel.pixels)
        depth = DEPTH[lanes]
    group, plane, blocks = min(limits.group, GROUP), kernel.pixels // lanes, ceil_div(kernel.channels, held)
    items = kernel.batch * blocks * plane
    macros = f"CHANNELS={held}", *(name for name, on in switches.items() if on)
    arguments = (
        *(Role.SOURCE, Role.TARGET, Role.TABLE, uint(items), uint(kernel.channels)),
        *(divisor(plane), divisor(blocks), quantization(kernel)),
    )
    structure = Structure(("image",), macros, kernel.dtype, kernel.output_dtype, lanes, group, depth)
    return [Dispatch(structure, ceil_div(items, group * depth) * group, arguments)]
