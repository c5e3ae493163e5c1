"""The CPU back end: vector kernels on the host's own processors.

`tiling` picks a routine for a kernel and cuts the work into units. `loader` finds the routine's machine code, on the
disk or from `jit/`, which alone imports Numba. `thread_pool` runs the units. `abi` is what all of them agree on.
"""

from collections.abc import Callable
from functools import partial

from normserve.backends.base import Adapter
from normserve.backends.cpu import processor
from normserve.backends.cpu.device import CpuDevice


def discover(threads: int, threads_now: Callable[[], int] | None = None) -> list[Adapter]:
    details: dict[str, str | int] = {"threads": threads, "vectors": processor.VECTORS}
    return [Adapter(processor.model(), partial(CpuDevice, threads, threads_now), details=details)]
