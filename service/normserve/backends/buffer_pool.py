"""A pool that keeps freed blocks of memory for the next job. The host and each driver have one."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

Block = TypeVar("Block")

MAX_IDLE_HOST_BYTES = 64 * 2**20
"""The most idle memory for a device that shares the host's memory. The server's memory budget does not count it."""

_MAX_BLOCKS = 256
_SIZE = attrgetter("size")


def size_class(nbytes: int, spare: int = 0) -> int:
    """Rounds `nbytes` up to a block size. Sizes are multiples of 256, with eight of them per power of two.

    `spare` bytes are added to every block size, so that a request just above a round size does not take the next one.
    """
    step = max(256, 1 << nbytes.bit_length() >> 4)
    return -((spare - nbytes) // step) * step + spare


class _Idle(NamedTuple, Generic[Block]):
    size: int
    kind: Hashable
    block: Block


class BufferPool(Generic[Block]):
    """Keeps up to `cap` bytes. Beyond that it drops the blocks that have been idle longest, and passes each to
    `free`.
    """

    def __init__(self, cap: int, free: Callable[[Block], object] | None = None) -> None:
        self.cap = cap
        self._free = free
        self._idle: list[_Idle[Block]] = []
        """The idle blocks, with the one that has been idle longest first."""
        self._returned: deque[_Idle[Block]] = deque()
        self._lock = threading.Lock()

    @property
    def idle_bytes(self) -> int:
        """Computed from the list, so that an interrupt cannot make the two disagree."""
        return sum(map(_SIZE, self._idle))

    def take(self, size: int, kind: Hashable = None) -> Block | None:
        """The most recently used idle block of exactly this size and kind."""
        with self._lock:
            self._collect(self.cap)
            for at in reversed(range(len(self._idle))):
                if self._idle[at][:2] == (size, kind):
                    return self._idle.pop(at).block
        return None

    def give(self, block: Block, size: int, kind: Hashable = None) -> None:
        """Returns a block to the pool.

        A finalizer may call this on a thread that already holds the lock. The block then joins the pool at the next
        call.
        """
        self._returned.append(_Idle(size, kind, block))
        if not self._lock.locked():
            with self._lock:
                self._collect(self.cap)

    def shrink(self, nbytes: int = 0) -> None:
        with self._lock:
            self._collect(nbytes)

    def _collect(self, cap: int) -> None:
        while self._returned:
            entry = self._returned.popleft()
            # A block that is over the cap by itself goes first, so that it does not push the others out.
            self._idle.insert(0 if entry.size > cap else len(self._idle), entry)
        idle_bytes = self.idle_bytes
        while self._idle and (idle_bytes > cap or len(self._idle) > _MAX_BLOCKS):
            entry = self._idle.pop(0)
            idle_bytes -= entry.size
            if self._free:
                self._free(entry.block)
