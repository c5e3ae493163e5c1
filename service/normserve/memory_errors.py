"""Recognizes the many ways in which Python and native libraries report that memory has run out."""

import errno
import re
import sys

if sys.platform != "win32":
    import resource  # Imported now, since there may be no room for it once memory has run out.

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
    """Whether this process runs under a limit such as `ulimit -v` or `ulimit -d`."""
    if sys.platform == "win32":
        return False
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)
