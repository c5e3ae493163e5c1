"""A cache of a device's compiled code, keyed by the kernel's structure."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from normserve.backends.base import CompileError

Structure = TypeVar("Structure", bound=Hashable)
Code = TypeVar("Code")

MAX_STRUCTURES = 256


class CompiledCode(Generic[Structure, Code]):
    """Compiles each structure once. It remembers a `CompileError` too, so that a retry does not compile again."""

    def __init__(self, capacity: int = MAX_STRUCTURES) -> None:
        self._code: LRUCache[Structure, Code] = LRUCache(capacity)
        self._errors: LRUCache[Structure, str] = LRUCache(capacity)
        self._compiling: set[Structure] = set()
        self._changed = threading.Condition()

    def find(self, structure: Structure) -> Code | None:
        """The code, or None if it is not compiled yet. It never waits for a compile."""
        with self._changed:
            if structure in self._errors:
                raise CompileError(self._errors[structure])
            return self._code.get(structure)

    def get(self, structure: Structure, build: Callable[[], Code]) -> Code:
        """The code, built if necessary. Threads that need one structure share one build, which blocks no other
        thread.
        """
        with self._changed:
            self._changed.wait_for(lambda: structure not in self._compiling)
            if (code := self.find(structure)) is not None:
                return code
            self._compiling.add(structure)
        try:
            code = build()
            with self._changed:
                self._code[structure] = code
            return code
        except CompileError as error:
            with self._changed:
                self._errors[structure] = str(error)
            raise
        finally:
            with self._changed:
                self._compiling.remove(structure)
                self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._code.clear()
