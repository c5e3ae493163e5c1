"""Recognizes the many ways in which Python and native libraries report that memory has run out."""

import errno
import mmap
import os
import re
from importlib.util import find_spec

_HAS_LIMITS = find_spec("resource") is not None  # Windows has none.
if _HAS_LIMITS:
    import resource  # Imported now, since there may be no room for it once memory has run out.

_BYTES_TO_START = 160 * 2**20
"""The approximate memory needed to load the libraries that every command imports."""
_SYMPTOMS = re.compile(
    r"failed to map segment|cannot map zero-fill|can't start new thread|bad_alloc|pthread_create|alloc failed"
    r"|(cannot|can't|could not|failed to|unable to) allocate|without (setting an )?exception",
    re.IGNORECASE,
)
"""What the dynamic loader, the threading module, C++ libraries and C extensions say when an allocation fails."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the exception, or one that led to it, comes from a lack of memory."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        if memory_is_limited() and _SYMPTOMS.search(str(error)):
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def memory_is_limited() -> bool:
    return process_memory_limit() is not None


def process_memory_limit() -> int | None:
    """The bytes that a limit such as `ulimit -v` or `ulimit -d` allows this process, or None if there is no limit."""
    if not _HAS_LIMITS:
        return None
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def prepare_for_memory_limit() -> None:
    """Makes native libraries reserve less memory if the process has a memory limit. Call it before importing NumPy.

    OpenBLAS reserves a buffer for each thread when it loads, and if that fails, it ends the process with status 1. The
    C library also reserves 64 MiB of address space for each thread that allocates, in child processes too. This
    function raises OSError if the limit leaves too little room to start at all.
    """
    if memory_is_limited():
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("MALLOC_ARENA_MAX", "1")
        mmap.mmap(-1, _BYTES_TO_START, flags=mmap.MAP_PRIVATE).close()
