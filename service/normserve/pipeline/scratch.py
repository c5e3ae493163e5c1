"""Makes the folders that hold uploads and unfinished results, and removes those that a killed process left behind.

A folder's owner holds a lock on a file inside it, and the operating system drops that lock however the owner ends. So
any number of processes may share a parent folder, even from containers in which their process ids are the same.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX = "normserve-scratch-"
_LOCK_FILE = "normserve.lock"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Gives a new folder that is removed when the block ends. It is hidden in `parent`, or else it is in TMPDIR."""
    sweep(parent)
    while True:
        try:
            folder = Path(tempfile.mkdtemp(prefix=_prefix(parent), dir=parent))
        except OSError as error:
            if parent:  # The user has named the parent, and has never heard of the hidden folder.
                error.filename = os.fspath(parent)
            raise
        try:
            with (folder / _LOCK_FILE).open("xb") as lock:
                if not _was_swept(folder, lock):
                    try:
                        yield folder
                    finally:
                        _empty(folder)
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path | None = None) -> None:
    """Removes the scratch folders in `parent`, or in TMPDIR, whose owners are gone."""
    with suppress(OSError):  # There may be no folder for temporary files at all.
        for folder in (parent or Path(tempfile.gettempdir())).glob(f"{_prefix(parent)}*"):
            # Opening or locking fails for a folder that is in use, is another user's, or is not one of ours.
            with suppress(OSError), (folder / _LOCK_FILE).open("r+b") as lock:
                _lock(lock)
                shutil.rmtree(folder)  # It refuses a symbolic link.


def _prefix(parent: Path | None) -> str:
    return f".{_PREFIX}" if parent else _PREFIX


def _empty(folder: Path) -> None:
    """Removes all but the lock file, so that a folder whose removal is interrupted can still be swept."""
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != _LOCK_FILE:
                path.unlink()


def _was_swept(folder: Path, lock: BinaryIO) -> bool:
    """Locks a new folder, and says whether another process's sweep got to it first."""
    try:
        _lock(lock)
    except BlockingIOError:
        return True
    except OSError:
        return False  # This file system has no locks, so no sweep can take the folder either.
    return not (folder / _LOCK_FILE).exists()


def _lock(file: BinaryIO) -> None:
    try:
        import fcntl
    except ModuleNotFoundError:  # Windows has no such locks.
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK)) from None
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
