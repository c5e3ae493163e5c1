"""The interface of a plan store, and the mapping between plan names and file names."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Pieces = Sequence[bytes | np.ndarray]
"""A file's contents, as pieces that are written one after another."""
Contents = bytearray | memoryview
Allocate = Callable[[int], Contents]
"""Takes a file's size and returns a buffer to read the file into. It raises an error if there is no memory."""


class FileStart(NamedTuple):
    """The first bytes of a stored file."""

    data: bytes
    file_size: int


_FILE = re.compile(r"([a-z0-9][a-z0-9._-]*?)(?:~([0-9a-f]+))?\.safetensors")


def file_name(name: str) -> str:
    """The name of a plan's file. Some file systems ignore case, so `Conv` and `conv` must differ in another way.

    The name is put in lower case, and followed by a hexadecimal bit mask of the positions of its capitals. `Conv`
    becomes `conv~1.safetensors`.
    """
    capitals = sum(1 << at for at, letter in enumerate(name) if letter.isupper())
    return name.lower() + (f"~{capitals:x}" if capitals else "") + ".safetensors"


def plan_name(file: str) -> str | None:
    """The inverse of `file_name`, or None for a file that is not a plan's."""
    if not (match := _FILE.fullmatch(file)):
        return None
    capitals = int(match[2] or "0", 16)
    name = "".join(letter.upper() if capitals >> at & 1 else letter for at, letter in enumerate(match[1]))
    return name if file_name(name) == file else None


class Store(ABC):
    """Keeps one file for each plan name. Every change is atomic, and is durable once its method has returned.

    All methods block. They raise `Unavailable` while the store is down, and `StoreFull` when it has no room. `read`,
    `read_start` and `version` raise `DamagedPlan` if one file is unreadable while the store itself works.
    """

    @abstractmethod
    def create(self, name: str, pieces: Pieces) -> str | None:
        """Write a new file and return its version, or return None if the name is taken.

        If several writers create the same name at once, exactly one succeeds.
        """

    @abstractmethod
    def replace(self, name: str, pieces: Pieces) -> str:
        """Write a file, whether or not the name is taken, and return its version."""

    @abstractmethod
    def read(self, name: str, allocate: Allocate = bytearray) -> tuple[Contents, str] | None:
        """The file's contents and version, or None if there is no such file."""

    @abstractmethod
    def read_start(self, name: str, nbytes: int) -> FileStart | None:
        """Read at most the first `nbytes` of the file, without transferring the rest. Return None if it is missing."""

    @abstractmethod
    def version(self, name: str) -> str | None:
        """A tag that changes whenever the file's contents do, or None if there is no such file."""

    @abstractmethod
    def delete(self, name: str) -> bool:
        """Remove the file, and return whether it existed."""

    @abstractmethod
    def names(self) -> list[str]: ...
