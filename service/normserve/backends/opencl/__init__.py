"""The OpenCL back end: GPUs of any vendor, and PoCL on the host's processors."""

import os
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from normserve.backends.base import Adapter, BackendAbsent, Device
from normserve.backends.forks import loading_driver
from normserve.backends.mesa import reserve_cache_index

if TYPE_CHECKING:
    import pyopencl as cl

_INSTALL_FOR_GPU = (
    "For a GPU, install its vendor's driver (NVIDIA's includes OpenCL; intel-opencl-icd; rocm-opencl-runtime; "
    "mesa-opencl-icd) and check that /etc/OpenCL/vendors lists it. Mesa lists no device unless RUSTICL_ENABLE names "
    "its driver, such as iris, radeonsi or panfrost."
)
_INSTALL = f"{_INSTALL_FOR_GPU} To run OpenCL on the CPU, pip install 'normserve[pocl]' or install pocl-opencl-icd."


def discover(threads: int) -> list[Adapter]:
    # Drivers cache their own builds, and pyopencl's cache raises where no folder is writable.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", str(threads))
    _turn_off_pocl_specialization()
    reserve_cache_index()
    try:
        import pyopencl as cl

        platforms = cl.get_platforms()
    except Exception as error:  # ImportError, or pyopencl's own, which cannot be named if the import failed.
        raise BackendAbsent(f"No OpenCL driver was found ({error}). {_INSTALL}") from error

    from normserve.backends.opencl.pocl import PLATFORM

    found: dict[tuple[str, int], Adapter] = {}
    pocl_too_old = False
    for platform in platforms:
        # One GPU can be listed under two platforms, while two of one model are listed under the same.
        seen: Counter[str] = Counter()
        with suppress(cl.Error):  # A driver without hardware must not hide the others.
            for device in filter(_usable, platform.get_devices()):
                is_host = platform.name == PLATFORM and device.type & cl.device_type.CPU
                if is_host and "x86_64" in device.version and device.version.endswith("-generic"):
                    pocl_too_old = True
                    continue
                name = PLATFORM if is_host else device.name  # Two builds of PoCL name one processor differently.
                seen[name] += 1
                found.setdefault((name, seen[name]), _adapter(device, threads))
    if pocl_too_old and not found:
        raise BackendAbsent(
            "This build of PoCL is older than the processor, and can compile nothing for it: install the system's "
            f"own (pocl-opencl-icd on Debian). {_INSTALL_FOR_GPU}"
        )
    if not found:
        names = ", ".join(platform.name for platform in platforms) or "none"
        raise BackendAbsent(
            f"The OpenCL drivers ({names}) list no device with an OpenCL C 1.2 compiler. PoCL lists none when it "
            f"cannot write its cache folder: set POCL_CACHE_DIR or XDG_CACHE_HOME to a writable one. {_INSTALL}"
        )
    return sorted(found.values(), key=lambda adapter: adapter.emulated)


def open_in_context(context: "cl.Context", device: "cl.Device") -> Device:
    """Opens a device within a context that the caller has made, so that kernels can use the caller's buffers."""
    _turn_off_pocl_specialization()
    with loading_driver("opencl"):
        if not _usable(device):
            raise BackendAbsent(f"{device.name} has no OpenCL C 1.2 compiler")
        return _adapter(device, 1, context).open()


def _turn_off_pocl_specialization() -> None:
    """Otherwise PoCL would compile again for each class of launch size, and would do so in this process.

    pocl.py explains why it must compile in a child process.
    """
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def _usable(device: "cl.Device") -> bool:
    modern = not device.opencl_c_version.startswith(("OpenCL C 1.0", "OpenCL C 1.1"))
    return bool(modern and device.available and device.compiler_available and device.endian_little)


def _adapter(device: "cl.Device", threads: int, context: "cl.Context | None" = None) -> Adapter:
    import pyopencl as cl

    from normserve.backends.opencl import pocl
    from normserve.backends.opencl.device import OpenCLDevice

    emulated = bool(device.type & cl.device_type.CPU)
    details: dict[str, str | int] = {
        "platform": device.platform.name,
        "driver": device.driver_version,
        "compute_units": device.max_compute_units,
        "memory_bytes": device.global_mem_size,
    }
    compiler = pocl.PoclCompiler(device.name) if device.platform.name == pocl.PLATFORM else None
    open_device = partial(OpenCLDevice, device, threads, emulated, compiler, context)
    return Adapter(device.name.strip(), open_device, emulated, details)
