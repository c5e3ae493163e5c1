"""Host memory: one budget over all requests, and a pool of buffers within it."""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import numpy as np

from normserve.backends.buffer_pool import BufferPool, size_class
from normserve.errors import Busy, TooLarge

SMALL_REQUEST = 2**20
_POOLED_FROM = 2**16
_PAGE = 4096

Pin = Callable[[int], np.ndarray | None]


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes:,.0f} bytes"


class Memory:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.reserved = 0
        self.leased = 0
        self._lock = threading.Lock()
        self._pool: BufferPool[tuple[np.ndarray, bool]] = BufferPool(budget)
        """Idle blocks, each with whether it is pinned."""
        # Finalizers run wherever the collector does, even under our lock, so they only append here.
        self._returned: deque[tuple[np.ndarray, bool]] = deque()

    @property
    def pooled(self) -> int:
        return self._pool.idle_bytes

    def check_fits(self, nbytes: int, what: str) -> None:
        if nbytes > self.budget:
            raise TooLarge(
                f"{what} needs {mebibytes(nbytes)}, more than the whole memory budget of {mebibytes(self.budget)}; "
                "split the batch, or raise --memory-budget"
            )

    def charge(self, nbytes: int) -> None:
        """Count memory that is already allocated, and so cannot be refused. A negative amount gives it back."""
        with self._lock:
            self.reserved += nbytes

    def has_room(self, more: int, held: int = 0) -> bool:
        # The last sixteenth is for small requests, so that large ones cannot starve them. One that cannot do without
        # it runs when only small ones are beside it.
        ceiling = self.budget - self.budget // 16
        return self.reserved + more <= (ceiling if SMALL_REQUEST < held + more <= ceiling else self.budget)

    def _reserve(self, held: int, more: int) -> None:
        if not self.has_room(more, held):
            self.check_fits(held + more, "This request")
            raise Busy(f"The memory budget of {mebibytes(self.budget)} is full just now; try again shortly")
        self.reserved += more

    def _collect(self) -> None:
        while self._returned:
            block, pinned = entry = self._returned.popleft()
            self._pool.give(entry, block.nbytes, pinned)
            self.leased -= block.nbytes

    def _shrink(self) -> None:
        self._pool.shrink(self.budget - max(self.reserved, self.leased))

    def tidy(self) -> None:
        """Count the buffers that have come back, and drop those that the budget has no room for."""
        with self._lock:
            self._collect()
            self._shrink()

    def unreserved_bytes(self) -> int:
        """What buffers take beyond all reservations: they are rounded up, and may outlive a request by a moment."""
        with self._lock:
            self._collect()
            return max(0, self.leased - self.reserved)

    def lease(self, nbytes: int, pin: Pin | None = None) -> np.ndarray:
        """Flat uint8 with arbitrary contents. It returns to the pool when it and every view of it have died.

        The socket may still read a reply after the handler has returned, and a kernel may still write after a 504.
        """
        if nbytes < _POOLED_FROM:
            return np.empty(nbytes, np.uint8)
        size = size_class(nbytes, spare=_PAGE)  # room for a file's header, so that a body and its output trade blocks
        with self._lock:
            self._collect()
            entry = self._pool.take(size, kind=True) or (None if pin else self._pool.take(size, kind=False))
            self.leased += size
            if entry is None:
                self._shrink()
        try:
            if entry is None:
                block = pin(size) if pin else None
                entry = (_map(size), False) if block is None else (block, True)
        except BaseException:
            with self._lock:
                self.leased -= size
            raise
        # NumPy points a view at the memory's first owner. The memoryview stops that at `leased`.
        leased = np.frombuffer(entry[0].data[:nbytes], np.uint8)
        weakref.finalize(leased, self._returned.append, entry).atexit = False
        return leased


def _map(nbytes: int) -> np.ndarray:
    """Unlike malloc's, these pages go back to the system when they are dropped."""
    try:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    with suppress(AttributeError, OSError):  # only Linux has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Reservation:
    """One request's share of the budget. It is given back when the last `with` block on it ends, on any thread."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.nbytes = 0
        self.wanted = 0
        """The most that it has needed at once, granted or not."""
        self._used = 0
        self._holders = 0

    def reserve_ahead(self, nbytes: int) -> None:
        """Hold this much in all, for `grow` to draw on."""
        with self.memory._lock:
            self._hold(nbytes)

    def _hold(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            self.memory._reserve(self.nbytes, nbytes - self.nbytes)
            self.nbytes = nbytes

    def grow(self, nbytes: int, *, leased: bool = False) -> None:
        """Idle buffers make way, unless they may be what is about to be `leased`."""
        if nbytes > 0:
            with self.memory._lock:
                self.wanted = max(self.wanted, used := self._used + nbytes)
                self._hold(used)
                self._used = used
            if not leased and self._used >= SMALL_REQUEST:
                self.memory.tidy()

    def reuse(self, nbytes: int) -> None:
        """This much is no longer in use, and stays held for `grow` to draw on."""
        with self.memory._lock:
            self._used -= min(nbytes, self._used)

    def shrink(self, nbytes: int) -> None:
        with self.memory._lock:
            nbytes = min(nbytes, self._used)
            self._used -= nbytes
            self.nbytes -= nbytes
            self.memory.reserved -= nbytes

    def __enter__(self) -> Self:
        with self.memory._lock:
            self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self.memory._lock:
            self._holders -= 1
            if not self._holders:
                self.memory.reserved -= self.nbytes
                self.nbytes = self._used = 0
