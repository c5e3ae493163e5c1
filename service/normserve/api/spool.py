"""The folders in TMPDIR that hold uploads, and the sweep of those that a killed server left.

A folder's owner holds a lock on it, which the kernel drops however the owner ends. So any number of servers may share
TMPDIR, also from containers in which their process ids are the same.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "normserve-fold-"


@contextmanager
def spool_folder() -> Iterator[Path]:
    """A new folder, which is removed when the block ends."""
    with ExitStack() as stack:
        while True:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            with suppress(BlockingIOError, FileNotFoundError):  # another server's sweep came before our lock
                stack.enter_context(_owned(folder))
                break
        yield folder


def sweep() -> None:
    """Removes the folders whose owners are gone."""
    with suppress(OSError):  # there may be no folder for temporary files at all
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError), _owned(folder):  # one that is in use, or another user's, cannot be owned
                pass


@contextmanager
def _owned(folder: Path) -> Iterator[None]:
    """Locks the folder without waiting, and removes it at the end."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.stat()  # the last owner may have removed it since we opened it
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)
