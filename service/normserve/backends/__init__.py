"""The back ends. Each loads its driver only when it is asked for."""

from collections.abc import Callable
from importlib import import_module

from normserve.backends.base import Adapter
from normserve.backends.forks import loading_driver
from normserve.kernels import BACKENDS

__all__ = ["BACKENDS", "discover"]


def discover(backend: str, threads: int, threads_now: Callable[[], int] | None = None) -> list[Adapter]:
    """Lists the back end's devices, or raises `BackendAbsent`.

    `threads` is how many of the host's processors a device may use. Only `CpuDevice` uses `threads_now`.
    """
    if backend == "cpu":
        return import_module(f"{__name__}.cpu").discover(threads, threads_now)
    with loading_driver(backend):
        return import_module(f"{__name__}.{backend}").discover(threads)
