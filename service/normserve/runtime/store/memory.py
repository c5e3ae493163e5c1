"""A plan store in this process's memory, for an engine that was given no store. Its plans are lost at exit."""

import itertools
import threading

from normserve.runtime.store.base import Allocate, Contents, FileStart, Pieces, Store


class MemoryStore(Store):
    def __init__(self) -> None:
        self._files: dict[str, tuple[bytes, str]] = {}
        """Each file's contents and version."""
        self._versions = itertools.count(1)
        self._lock = threading.RLock()

    def create(self, name: str, pieces: Pieces) -> str | None:
        with self._lock:
            return None if name in self._files else self.replace(name, pieces)

    def replace(self, name: str, pieces: Pieces) -> str:
        with self._lock:
            version = str(next(self._versions))
            self._files[name] = b"".join(pieces), version  # type: ignore[arg-type]
            return version

    def read(self, name: str, allocate: Allocate = bytearray) -> tuple[Contents, str] | None:
        if (found := self._files.get(name)) is None:
            return None
        contents = allocate(len(found[0]))
        contents[:] = found[0]
        return contents, found[1]

    def read_start(self, name: str, nbytes: int) -> FileStart | None:
        found = self._files.get(name)
        return FileStart(found[0][:nbytes], len(found[0])) if found else None

    def version(self, name: str) -> str | None:
        found = self._files.get(name)
        return found[1] if found else None

    def delete(self, name: str) -> bool:
        with self._lock:
            return self._files.pop(name, None) is not None

    def names(self) -> list[str]:
        with self._lock:
            return list(self._files)
