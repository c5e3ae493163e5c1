"""A plan store in a folder, which several replicas may share."""

import errno
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from normserve.errors import StoreFull, Unavailable
from normserve.runtime.document import DamagedPlan
from normserve.runtime.shared_counters import SharedFlag
from normserve.runtime.store.base import Allocate, Contents, FileStart, Pieces, Store, file_name, plan_name

_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")
_ABANDONED_SECONDS = 3600
_ERRORS_OF_ONE_FILE = (errno.EACCES, errno.EISDIR, errno.ELOOP)
"""These errors mean that one plan's file is damaged, and not that the store is down."""


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"


class FolderStore(Store):
    def __init__(self, folder: Path, *, read_only: bool = False, seen: SharedFlag | None = None) -> None:
        """`seen` records whether the folder has ever existed. All workers of one server share that flag.

        Once the folder has been seen, its absence is an outage, and it is never created again: an empty folder in
        its place would tell every worker that all plans had been deleted. A read-only server creates no folder, and
        has no stored plans until one appears.
        """
        self._folder, self._read_only, self._seen = folder, read_only, seen or SharedFlag()
        if self._seen.is_set():
            return
        if os.path.isdir(folder):
            self._seen.set()
        elif not read_only:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                _sync_folder(folder.parent)
            except OSError as error:
                raise Unavailable(
                    f"Cannot make the folder {folder}: {error.strerror}. Choose another --store"
                ) from None
            self._seen.set()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StoreFull(f"The plan store is full ({error.strerror}); delete plans, or give it room") from None
            raise Unavailable(f"The plan store's folder cannot be used: {error.strerror}") from None

    @contextmanager
    def _suppress_missing_file(self) -> Iterator[None]:
        """End the block quietly if a file is missing. If the whole folder is missing, raise `Unavailable`."""
        with self._translate_errors():
            try:
                yield
                self._seen.set()
            except FileNotFoundError:
                if self._seen.is_set():
                    self._folder.stat()  # raises if the folder is missing
                elif self._folder.is_dir():
                    self._seen.set()

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """Yield the path of a plan's file, and tell a damaged file from a missing one and from an outage."""
        path = self._folder / file_name(name)
        with self._suppress_missing_file():
            try:
                yield path
            except OSError as error:
                # If we lack permission for the folder itself, `is_symlink` raises, and the store counts as down.
                if path.is_symlink() or error.errno in _ERRORS_OF_ONE_FILE:
                    raise DamagedPlan(f"its file cannot be read ({error.strerror})") from None
                raise

    @contextmanager
    def _staged(self, pieces: Pieces) -> Iterator[tuple[Path, str]]:
        """Write a temporary file and sync it to the disk. Yield its path and version.

        The caller's block links or renames it to its final name, and the folder is synced after that.
        """
        temporary = self._folder / f".{uuid.uuid4().hex}.tmp"
        with self._translate_errors():
            try:
                with temporary.open("xb") as file:
                    file.writelines(pieces)  # type: ignore[arg-type]
                    file.flush()
                    # Set a precise modification time. Inodes are reused and the file system's own timestamps are
                    # coarse, so two files could otherwise get the same version.
                    os.utime(temporary, ns=(time.time_ns(),) * 2)
                    os.fsync(file.fileno())
                    version = _version(os.fstat(file.fileno()))
                yield temporary, version
            finally:
                temporary.unlink(missing_ok=True)
            _sync_folder(self._folder)

    def create(self, name: str, pieces: Pieces) -> str | None:
        with self._staged(pieces) as (temporary, version):
            try:
                os.link(temporary, self._folder / file_name(name))  # unlike a rename, this fails if the name is taken
            except FileExistsError:
                return None
        return version

    def replace(self, name: str, pieces: Pieces) -> str:
        with self._staged(pieces) as (temporary, version):
            temporary.replace(self._folder / file_name(name))
        return version

    def read(self, name: str, allocate: Allocate = bytearray) -> tuple[Contents, str] | None:
        with self._reading(name) as path, path.open("rb") as file:
            # Take the version first, so that an edit during the read counts as a newer version.
            status = os.fstat(file.fileno())
            contents = allocate(status.st_size)
            if file.readinto(contents) != status.st_size:
                raise DamagedPlan("its file was cut short while it was read")
            return contents, _version(status)
        return None

    def read_start(self, name: str, nbytes: int) -> FileStart | None:
        with self._reading(name) as path, path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return FileStart(file.read(min(nbytes, size)), size)
        return None

    def version(self, name: str) -> str | None:
        # Opening the file makes an NFS client ask its server, while a plain stat may be answered from its cache.
        with self._reading(name) as path, path.open("rb", buffering=0) as file:
            return _version(os.fstat(file.fileno()))
        return None

    def delete(self, name: str) -> bool:
        with self._suppress_missing_file():
            (self._folder / file_name(name)).unlink()
            _sync_folder(self._folder)
            return True
        return False

    def names(self) -> list[str]:
        files = []
        with self._suppress_missing_file():
            files = os.listdir(self._folder)
        if not self._read_only:
            self._remove_abandoned_files(files)
        return [name for file in files if (name := plan_name(file))]

    def _remove_abandoned_files(self, files: list[str]) -> None:
        """Remove the temporary files of writers that were killed."""
        for leftover in (self._folder / file for file in files if _TEMPORARY.fullmatch(file)):
            with suppress(OSError):
                if leftover.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    leftover.unlink()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
