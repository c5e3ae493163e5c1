"""Keeps a forked child away from the OpenCL and GLES drivers that its parent has loaded.

A driver's threads do not exist in the child, but the driver still believes that they do. A driver stays loaded after
its last device is closed, so the child can never use it.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from normserve.backends.base import BackendAbsent

_FORK_WAIT_SECONDS = 30
_loaded_by: dict[str, int] = {}
"""For each back end whose driver is loaded, the id of the process that loaded it."""


def fork_safe_lock() -> AbstractContextManager[object]:
    """A lock that `os.fork` waits for, so that a child inherits neither a held lock nor the half-done work under it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        acquire = partial(lock.acquire, timeout=_FORK_WAIT_SECONDS)  # A driver that hangs must not hang the fork too.
        os.register_at_fork(before=acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_loading = fork_safe_lock()
"""Held while a driver is loaded. That imports modules, and a child would wait forever for a half-imported one."""


@contextmanager
def loading_driver(backend: str) -> Iterator[None]:
    """Wraps the search for a back end's devices. It raises `BackendAbsent` if a driver came through a fork."""
    # Mesa serves both OpenCL and GLES, so either driver in the parent rules out both in the child.
    if inherited := [name for name, process in _loaded_by.copy().items() if process != os.getpid()]:
        raise BackendAbsent(
            f"this process was forked from one that had opened {' and '.join(inherited)}, and GPU drivers do not "
            "survive a fork. Start it with multiprocessing's spawn method, or give the parent backends='cpu'"
        )
    with _loading:
        was_loaded = backend in _loaded_by
        _loaded_by[backend] = os.getpid()
        try:
            yield
        except BackendAbsent:
            if not was_loaded:
                del _loaded_by[backend]
            raise


def _skip_inherited_exit_handlers(libc: ctypes.CDLL) -> None:
    """Mesa's exit handler joins its threads, which crashes or hangs in a child, where they do not exist.

    A handler cannot be removed, but C runs the newest first. So the child adds one that flushes C's open files and then
    ends the process with the right status. Python's own cleanup, and any handler that the child adds, run before it.
    """
    if _loaded_by:
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork") and hasattr(_libc := ctypes.CDLL(None), "on_exit"):  # only glibc has on_exit
    os.register_at_fork(after_in_child=partial(_skip_inherited_exit_handlers, _libc))
