"""What oclgrind runs: `python -m tests.backends.opencl.simulated float32 | bfloat16 | cases`."""

import sys

from normserve.backends import discover
from normserve.backends.opencl import device as opencl_device
from normserve.kernels import Lookup
from normserve.tensors import DType, Layout
from tests.backends.devices import hold_to, lowered
from tests.backends.opencl.variants import ACTIVATIONS, JOBS, verify
from tests.cases import CASES

MOST_ELEMENTS = 6000
"""oclgrind interprets each instruction of each work-item."""


def unlike_the_jobs(limits):
    """The cases that convert, add a residual or rescale: of those that share their programs, the largest."""
    chosen = {}
    for case in sorted(CASES, key=lambda case: case.size):
        if case.dtype is DType.FLOAT64 or not 0 < case.size <= MOST_ELEMENTS:
            continue
        kernel, extreme = lowered(case), "extreme" in case.label
        if kernel.conversion or kernel.residual or isinstance(kernel, Lookup) or extreme:
            structures = [dispatch.structure for dispatch in opencl_device.dispatches_of(kernel, limits)]
            chosen[
                extreme, kernel.dtype.itemsize, kernel.output_dtype.itemsize, *(each.macros for each in structures)
            ] = case
    return list(chosen.values())


if __name__ == "__main__":
    opencl_device.size_class = lambda nbytes: nbytes  # Spare room would hide an overrun.
    [adapter] = discover("opencl", 1)
    device = adapter.open()
    if sys.argv[1] == "cases":
        for case in unlike_the_jobs(device.limits):
            print(adapter.name, case.id, flush=True)
            hold_to(case, device)
    else:
        dtype = DType(sys.argv[1])
        for job in JOBS + ACTIVATIONS * (dtype is DType.FLOAT32):
            print(adapter.name, job, flush=True)
            verify(device, *job.draw(dtype), Layout(job.layout), guard=0)
