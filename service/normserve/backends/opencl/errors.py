"""Translates the driver's errors into those of the back-end interface."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from normserve.backends.base import DeviceFault, OutOfDeviceMemory

# OUT_OF_RESOURCES does not count as running out of memory, because NVIDIA reports it after a kernel breaks the context.
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        kind = OutOfDeviceMemory if error.code in _OUT_OF_MEMORY else DeviceFault
        raise kind(f"OpenCL could not {action}: {error}") from error
