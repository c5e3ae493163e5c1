"""Where plan files are kept. Every change is atomic, and durable once it has returned."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Pieces = Sequence[bytes | np.ndarray]
"""A file's contents, to be written one after another."""
Contents = bytearray | memoryview
Allocate = Callable[[int], Contents]
"""Gives a buffer of a file's size to read it into, or raises if there is no memory for one."""


class FileStart(NamedTuple):
    """The first bytes of a stored file."""

    data: bytes
    file_size: int


_FILE = re.compile(r"([a-z0-9][a-z0-9._-]*?)(?:~([0-9a-f]+))?\.safetensors")


def file_name(name: str) -> str:
    """The name in lower case, then a bit mask of its capitals: some disks take `Conv` and `conv` for one file."""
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
    """Methods block, and raise `Unavailable` while the store is down and `StoreFull` when it has no room.

    `read`, `read_start` and `version` raise `DamagedPlan` for a file that cannot be read while the others can.
    """

    @abstractmethod
    def create(self, name: str, pieces: Pieces) -> str | None:
        """Write a new file. Gives its version, or None if the name is taken: of racing writers, exactly one wins."""

    @abstractmethod
    def replace(self, name: str, pieces: Pieces) -> str:
        """Write a file, whether or not the name is taken. Gives its version."""

    @abstractmethod
    def read(self, name: str, allocate: Allocate = bytearray) -> tuple[Contents, str] | None:
        """The file's contents and version, or None if there is no such file."""

    @abstractmethod
    def read_start(self, name: str, nbytes: int) -> FileStart | None:
        """At most the first `nbytes` of the file. The rest is not transferred."""

    @abstractmethod
    def version(self, name: str) -> str | None:
        """A tag that changes whenever the file's contents do, or None if there is no such file."""

    @abstractmethod
    def delete(self, name: str) -> bool:
        """Remove the file. Gives whether it existed."""

    @abstractmethod
    def names(self) -> list[str]: ...
