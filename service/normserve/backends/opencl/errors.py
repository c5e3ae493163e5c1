"""Translates the driver's errors into those of the back-end interface."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from normserve.backends.base import DeviceFault, OutOfDeviceMemory

# OUT_OF_RESOURCES is not among them: NVIDIA gives it for a context that a kernel has broken.
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        kind = OutOfDeviceMemory if error.code in _OUT_OF_MEMORY else DeviceFault
        raise kind(f"OpenCL could not {action}: {error}") from error
