"""The CPU back end: vector kernels on the host's own processors.

A *routine* is a compiled function, and a *unit* is the piece of a tensor that one call of it processes. `tiling` picks
the routine for a kernel and cuts the work into units. `loader` gets the routine's machine code from the disk cache or
from `jit/`, the only part that imports Numba. `thread_pool` runs the units. `abi` defines the data that they share.
"""

from collections.abc import Callable
from functools import partial

from normserve.backends.base import Adapter
from normserve.backends.cpu import processor
from normserve.backends.cpu.device import CpuDevice


def discover(threads: int, threads_now: Callable[[], int] | None = None) -> list[Adapter]:
    details: dict[str, str | int] = {"threads": threads, "vectors": processor.VECTORS}
    return [Adapter(processor.model(), partial(CpuDevice, threads, threads_now), details=details)]
