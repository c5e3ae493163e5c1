"""Idle memory that is kept for the next job. The host and every driver keep theirs in one of these."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

Block = TypeVar("Block")

MAX_IDLE_HOST_BYTES = 64 * 2**20
"""The cap for a device that takes its memory from the host, where the server's budget does not count it."""

_MAX_BLOCKS = 256


def size_class(nbytes: int, spare: int = 0) -> int:
    """The size of the block that serves `nbytes`: a multiple of 256, and one of eight sizes to each power of two.

    Each class is `spare` bytes larger than its round number, so that a size just past that number still falls in it.
    """
    step = max(256, 1 << nbytes.bit_length() >> 4)
    return -((spare - nbytes) // step) * step + spare


class _Idle(NamedTuple, Generic[Block]):
    size: int
    kind: Hashable
    block: Block


class BufferPool(Generic[Block]):
    """Past `cap` bytes, the blocks that have been idle the longest are dropped, and passed to `free` if it is given."""

    def __init__(self, cap: int, free: Callable[[Block], object] | None = None) -> None:
        self.cap = cap
        self.idle_bytes = 0
        self._free = free
        self._idle: list[_Idle[Block]] = []
        """The longest idle first."""
        self._returned: deque[_Idle[Block]] = deque()
        self._lock = threading.Lock()

    def take(self, size: int, kind: Hashable = None) -> Block | None:
        """The most recently used idle block of exactly this size and kind."""
        with self._lock:
            self._collect(self.cap)
            for at in reversed(range(len(self._idle))):
                if self._idle[at][:2] == (size, kind):
                    self.idle_bytes -= size
                    return self._idle.pop(at).block
        return None

    def give(self, block: Block, size: int, kind: Hashable = None) -> None:
        """Never waits, since a finalizer may call it on a thread that holds the lock. The next call then collects."""
        self._returned.append(_Idle(size, kind, block))
        if self._lock.acquire(blocking=False):
            try:
                self._collect(self.cap)
            finally:
                self._lock.release()

    def shrink(self, nbytes: int = 0) -> None:
        with self._lock:
            self._collect(nbytes)

    def _collect(self, cap: int) -> None:
        while self._returned:
            entry = self._returned.popleft()
            # A block that is over the cap by itself goes first, so that it does not push the others out.
            self._idle.insert(0 if entry.size > cap else len(self._idle), entry)
            self.idle_bytes += entry.size
        while self._idle and (self.idle_bytes > cap or len(self._idle) > _MAX_BLOCKS):
            entry = self._idle.pop(0)
            self.idle_bytes -= entry.size
            if self._free:
                self._free(entry.block)
