"""Triton's system shared memory extension, in which tensors pass through /dev/shm and not through the socket.

The server reads and writes the shared objects with system calls, and never maps them. If a client shrank a mapped
object, touching the mapping would kill the server with SIGBUS.
"""

import os
import re
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from typing_extensions import TypedDict

from normserve.engine.requests.schema import Text
from normserve.errors import Conflict, Forbidden, Invalid, NotFound, TooLarge, quoted
from normserve.operators.fields import Integer

MAX_REGIONS = 256
"""Each region holds a file descriptor, and a process is often limited to 1,024 of those."""
_MAX_NAME = 255
_KEY = re.compile(r"/?([^/\0]+)")

Count = Annotated[Integer, Field(ge=0), WithJsonSchema({"type": "integer", "minimum": 0})]


class _Message(BaseModel):
    model_config = ConfigDict(defer_build=True)


class SharedMemoryParameters(_Message):
    shared_memory_region: Text | None = None
    shared_memory_byte_size: Count | None = None
    shared_memory_offset: Count | None = Field(None, description="Added to the region's own offset.")


class Registration(_Message):
    key: Text = Field(description="The name of a POSIX shared memory object, such as /tensors.")
    offset: Count = 0
    byte_size: Count


class RegionStatus(TypedDict):
    name: str
    key: str
    offset: int
    byte_size: int


class Region:
    """A registered part of a shared memory object. Its file stays open until no request uses it any more."""

    def __init__(self, name: str, registration: Registration, descriptor: int) -> None:
        self.name, self.registration, self.descriptor = name, registration, descriptor
        self.offset, self.nbytes = registration.offset, registration.byte_size
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.identity = os.fstat(descriptor).st_ino
        """The object's inode, which shows whether two regions lie in the same object."""

    @classmethod
    def open(cls, name: str, registration: Registration) -> Self:
        key = quoted(registration.key)
        if not (match := _KEY.fullmatch(registration.key)):
            raise Invalid(f"key {key} must be a POSIX shared memory name, with no slash except at its start")
        try:
            descriptor = os.open(f"/dev/shm/{match[1]}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise Invalid(
                f"key {key} cannot be opened: {error.strerror}. The server must share /dev/shm with the client, "
                "and be allowed to read and write the object, which must not be a link"
            ) from None
        region, status = cls(name, registration, descriptor), os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise Invalid(f"key {key} is a link or a special file, not a shared memory object")
        if (end := region.offset + region.nbytes) > status.st_size:
            raise Invalid(f"offset and byte_size reach byte {end:,}, but the object {key} has {status.st_size:,}")
        return region

    def status(self) -> RegionStatus:
        return {"name": self.name, "key": self.registration.key, "offset": self.offset, "byte_size": self.nbytes}


@dataclass(frozen=True)
class Span:
    """The range of bytes that one tensor occupies in a region's shared memory object."""

    region: Region
    start: int
    nbytes: int

    def read_into(self, buffer: np.ndarray) -> None:
        self._transfer(os.preadv, buffer.data)

    def write(self, buffer: np.ndarray) -> None:
        self._transfer(os.pwritev, buffer.data)

    def _transfer(self, move: Callable[[int, list[memoryview], int], int], rest: memoryview) -> None:
        region, position = self.region, self.start
        end = position + len(rest)
        try:
            while rest:
                # Check the size first, because a write past the end would grow the object instead of failing.
                if (size := os.fstat(region.descriptor).st_size) < end:
                    raise Invalid(
                        f"The object of the region {quoted(region.name)} has shrunk to {size:,} bytes, "
                        f"and the tensor ends at byte {end:,}"
                    )
                moved = move(region.descriptor, [rest], position)
                rest, position = rest[moved:], position + moved
        except OSError as error:
            raise Invalid(f"The region {quoted(region.name)} cannot be used: {error.strerror}") from None


class Regions:
    """The regions that are registered with this replica."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._regions: dict[str, Region] = {}

    @property
    def registered(self) -> dict[str, Region]:
        """The regions by name. Raises `Forbidden` if the extension is turned off."""
        if not self._enabled:
            raise Forbidden("System shared memory is off; start the server with --shared-memory")
        return self._regions

    def add(self, name: str, registration: Registration) -> None:
        if name in self.registered:
            raise Conflict(f"The region {quoted(name)} is already registered; unregister it first")
        if len(name) > _MAX_NAME:
            raise Invalid(f"The region's name has {len(name):,} characters; the limit is {_MAX_NAME}")
        if len(self.registered) >= MAX_REGIONS:
            raise TooLarge(
                f"The limit of {MAX_REGIONS} regions is reached; unregister some, or put several tensors in one region"
            )
        self.registered[name] = Region.open(name, registration)

    def remove(self, name: str | None) -> None:
        """Unregister a region, or all of them if `name` is None. An unknown name is not an error."""
        if name is None:
            self.registered.clear()
        else:
            self.registered.pop(name, None)

    def all(self) -> list[Region]:
        return list(self._regions.values())

    def get(self, name: str) -> Region:
        if (region := self.registered.get(name)) is None:
            raise NotFound(f"There is no region {quoted(name)}; register it with this replica first")
        return region

    def span(self, tensor: str, parameters: SharedMemoryParameters | None) -> Span | None:
        """The place in shared memory that a tensor's parameters name, or None if they name none.

        `tensor` is how error messages refer to the tensor.
        """
        if parameters is None:
            return None
        name, nbytes = parameters.shared_memory_region, parameters.shared_memory_byte_size
        if name is None and nbytes is None:
            return None
        if name is None or nbytes is None:
            raise Invalid(f"{tensor} needs both shared_memory_region and shared_memory_byte_size, or neither")
        region, offset = self.get(name), parameters.shared_memory_offset or 0
        if (end := offset + nbytes) > region.nbytes:
            raise Invalid(f"{tensor} reaches byte {end:,} of the region {quoted(name)}, which has {region.nbytes:,}")
        return Span(region, region.offset + offset, nbytes)
