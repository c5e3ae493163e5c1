"""The dispatch of lookup.cl."""

from normserve.backends.opencl.dispatch import VECTOR_BYTES, Dispatch, GroupLimits, Role, Structure, uint
from normserve.kernels import Lookup
from normserve.tensors import DType, ceil_div

GROUP = 128
DEPTH = 2


def dispatches(kernel: Lookup, limits: GroupLimits) -> list[Dispatch]:
    group = min(limits.group, GROUP)
    structure = Structure(("lookup",), (), DType.UINT8, DType.UINT8, VECTOR_BYTES, group, DEPTH)
    items = ceil_div(kernel.size, VECTOR_BYTES * group * DEPTH) * group
    return [Dispatch(structure, items, (Role.SOURCE, Role.TARGET, Role.TABLE, uint(kernel.size)))]
