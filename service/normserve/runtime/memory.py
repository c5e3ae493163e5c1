"""The memory budget that all requests of all workers share, and a pool of reusable host buffers within it.

Memory is counted in three ways. *Reserved* bytes are promised to requests, and a request is refused if they would
exceed the budget. *Leased* bytes are pool buffers that are in use. *Pooled* bytes are idle buffers, which are freed
when the budget needs their room.
"""

import mmap
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import numpy as np

from normserve.backends.buffer_pool import BufferPool, size_class
from normserve.errors import Busy, TooLarge
from normserve.runtime.shared_counters import SMALL_REQUEST, SharedCounters

_POOLED_FROM = 2**16
_PAGE = 4096
_HANDOVER_SECONDS = 0.05
"""How long to wait for other workers to free their idle buffers. After that, this worker allocates anyway."""

T = TypeVar("T")
Pin = Callable[[int], np.ndarray | None]


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes:,.0f} bytes"


@dataclass(eq=False)
class _Lease:
    """A block of the pool that is in use."""

    size: int
    block: np.ndarray | None = None
    """None until the block has been allocated."""
    pinned: bool = False


class Memory:
    """One worker's view of the memory budget.

    The in-process client calls it on the user's thread, so it follows the rules in `normserve.interrupt_safe`.
    """

    def __init__(self, budget: int, counters: SharedCounters | None = None) -> None:
        self.budget = budget
        self._counters = counters or SharedCounters()
        self._reserved, self._index = self._counters.reserved, self._counters.index
        self.leased = 0
        self._lock = threading.Lock()
        self._pool: BufferPool[tuple[np.ndarray, bool]] = BufferPool(budget)
        """Idle blocks, each with whether it is pinned."""
        self._returned: dict[_Lease, object] = {}
        """The leases whose arrays have been garbage-collected.

        The callback of a weak reference adds to this dict, on any thread and without the lock.
        """
        self._leases: dict[_Lease, weakref.ref[np.ndarray] | None] = {}
        """The leases that `leased` counts, each with the weak reference that reports the death of its array."""
        self._granted: dict[Reservation, int] = {}
        """The bytes that each reservation holds. Removing its entry gives them back, in one uninterruptible step."""

    @property
    def reserved(self) -> int:
        """The bytes that this worker has reserved. `leased` and `pooled` also count this worker only."""
        return sum(self._granted.values()) + self._counters.charged[self._index]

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
        """Counts memory that is already allocated, and so cannot be refused. A negative amount gives it back."""
        with self._lock:
            self._counters.charged[self._index] += nbytes
            self._publish_reserved()

    def has_room(self, more: int, held: int = 0) -> bool:
        """Whether a request that has reserved `held` bytes could reserve `more` now."""
        with self._lock:
            self._publish_reserved()
        return sum(self._reserved) + more <= self._ceiling(held + more)

    def _ceiling(self, request_bytes: int) -> int:
        # The last sixteenth of the budget is kept for small requests, so that large ones cannot starve them. A request
        # that needs more than the other fifteen sixteenths may use it too, and so runs when only small ones are active.
        ceiling = self.budget - self.budget // 16
        return ceiling if SMALL_REQUEST < request_bytes <= ceiling else self.budget

    def _grant(self, reservation: "Reservation", nbytes: int) -> None:
        """Raises the reservation to `nbytes` in all, or raises `TooLarge` or `Busy`. The caller holds the lock."""
        if nbytes <= (held := self._granted.get(reservation, 0)):
            return
        self.check_fits(nbytes, "This request")
        ceiling, more = self._ceiling(nbytes), nbytes - held
        own = self._publish_reserved()
        # Check before publishing the bytes, or other workers would refuse small requests because of bytes that are
        # never granted.
        if sum(self._reserved) + more <= ceiling:
            self._reserved[self._index] = own + more
            # Check again, so that two workers cannot both take the last of the room.
            if sum(self._reserved) <= ceiling:
                self._granted[reservation] = nbytes
                return
            self._reserved[self._index] = own
        raise self.busy()

    def busy(self) -> Busy:
        return Busy(f"The memory budget of {mebibytes(self.budget)} is full just now; try again shortly")

    def _collect(self) -> None:
        """Moves the blocks of dead arrays back to the pool. The caller holds the lock."""
        for lease in self._returned.copy():
            del self._returned[lease]
            if lease in self._leases:
                del self._leases[lease]
                # Ctrl-C cannot separate this statement from the two before it, because no call lies between them.
                self.leased -= lease.size
                if lease.block is not None:
                    self._pool.give((lease.block, lease.pinned), lease.size, lease.pinned)

    def _shrink(self) -> bool:
        """Frees the idle buffers that the budget has no room for. Returns False if the budget is still exceeded."""
        counters = self._counters
        others = sum(counters.held(index) for index in range(counters.workers) if index != self._index)
        self._pool.shrink(room := self.budget - others - max(self.reserved, self.leased))
        self._publish()
        return room >= 0

    def _publish_reserved(self) -> int:
        self._reserved[self._index] = reserved = self.reserved
        return reserved

    def _publish(self) -> None:
        """Writes this worker's buffer totals to the counters that the other workers read."""
        self._counters.leased[self._index], self._counters.pooled[self._index] = self.leased, self.pooled

    def tidy(self) -> bool:
        """Takes back the buffers that are no longer in use, and frees those that the budget has no room for.

        Returns False if the workers together still hold more than the budget.
        """
        with self._lock:
            self._collect()
            return self._shrink()

    def make_room(self) -> None:
        """Frees idle buffers before an allocation.

        This worker's buffers go first. If that is not enough, the other workers are asked to free theirs.
        """
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not self.tidy() and self._counters.wake_others() and time.monotonic() < deadline:
            time.sleep(0.0005)

    def unreserved_bytes(self) -> int:
        """The bytes of all workers' leased buffers that no reservation covers.

        This happens because a buffer's size is rounded up, and because a buffer may outlive its request.
        """
        with self._lock:
            self._collect()
            self._publish()
            self._publish_reserved()
        return sum(map(max, self._counters.leased, self._reserved)) - sum(self._reserved)

    def can_admit(self, nbytes: int) -> bool:
        """Whether a new request of `nbytes` fits now.

        If it does not, the other workers are woken, because only they can take back their own buffers that have become
        free.
        """
        if not (room := self.has_room(nbytes + self.unreserved_bytes())):
            self._counters.wake_others()
        return room

    def has_turn(self, nbytes: int) -> bool:
        """Like `can_admit`, for a request that polls until it fits.

        It returns False while another worker that holds less memory is also waiting, so that workers take turns.
        """
        turn = not self._counters.another_goes_first() and self.can_admit(nbytes)
        self._counters.set_waiting(not turn)
        return turn

    def lease(self, nbytes: int, pin: Pin | None = None) -> np.ndarray:
        """Returns an uninitialized flat uint8 array from the pool.

        Its memory returns to the pool when the array and all its views have been freed. There is no explicit release,
        because the socket may still be reading a reply after the handler has returned, and a kernel may still be
        writing after a timeout. `pin` allocates memory that a device can transfer faster.
        """
        if nbytes < _POOLED_FROM:
            return np.empty(nbytes, np.uint8)
        # The spare page fits a file's header, so that a request body and an output of the same shape can reuse each
        # other's blocks.
        size = size_class(nbytes, spare=_PAGE)
        lease = _Lease(size)
        try:
            with self._lock:
                self._collect()
                idle = self._pool.take(size, kind=True) or (None if pin else self._pool.take(size, kind=False))
                self._leases[lease] = None
                self.leased += size
                self._publish()
            if idle is None:
                self.make_room()
                block = pin(size) if pin else None
                idle = (_map(size), False) if block is None else (block, True)
            lease.block, lease.pinned = idle
            # NumPy makes a view refer to the array that owns the memory. Going through a memoryview makes `leased` that
            # owner, so that every view keeps it alive.
            leased = np.frombuffer(idle[0].data[:nbytes], np.uint8)
            self._leases[lease] = weakref.ref(leased, partial(self._returned.__setitem__, lease))
            return leased
        except BaseException:
            self._returned[lease] = None
            self.tidy()
            raise


def _map(nbytes: int) -> np.ndarray:
    """Allocates with mmap. Unlike memory from malloc, these pages go back to the system as soon as they are freed."""
    try:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    with suppress(AttributeError, OSError):  # Only Linux has MADV_HUGEPAGE.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Reservation:
    """One request's share of the budget.

    Several threads may hold it in `with` blocks. Its bytes return to the budget when the last block ends.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.wanted = 0
        """The largest total that the request has asked for, whether or not it was granted."""
        self._used = 0
        self._holders = 0
        self._held_by_caller = False

    @property
    def nbytes(self) -> int:
        return self.memory._granted.get(self, 0)

    def reserve_ahead(self, nbytes: int) -> None:
        """Raises the reservation to `nbytes` in advance. `grow` uses that up before it asks the budget for more."""
        with self.memory._lock:
            self.memory._grant(self, nbytes)

    def grow(self, nbytes: int, *, leased: bool = False) -> None:
        """Reserves `nbytes` more, or raises `Busy` or `TooLarge`.

        Idle buffers are freed to make room, unless `leased` says that the bytes will come from `Memory.lease`, which
        may reuse them.
        """
        if nbytes > 0:
            with self.memory._lock:
                self.wanted = max(self.wanted, used := self._used + nbytes)
                self.memory._grant(self, used)
                self._used = used
            if not leased and self._used >= SMALL_REQUEST:
                self.memory.make_room()

    def reuse(self, nbytes: int) -> None:
        """Marks `nbytes` as no longer in use, but keeps them reserved for a later `grow`."""
        with self.memory._lock:
            self._used -= min(nbytes, self._used)

    def shrink(self, nbytes: int) -> None:
        """Gives `nbytes` back to the budget."""
        with self.memory._lock:
            nbytes = min(nbytes, self._used)
            self._used -= nbytes
            if self in self.memory._granted:
                self.memory._granted[self] = max(0, self.nbytes - nbytes)
            self.memory._publish_reserved()

    def hold_during(self, work: Callable[..., T], *arguments: object) -> T:
        """Calls `work` while holding the reservation, for a thread that Ctrl-C can interrupt.

        A `with` block is not safe on such a thread, because the interrupt can arrive just as `__exit__` starts.
        """
        try:
            self._held_by_caller = True
            return work(*arguments)
        finally:
            # This method and `__exit__` each clear their own flag before they read the other's, so at least one of them
            # releases the reservation.
            self._held_by_caller = False
            if not self._holders:
                self._used = 0
                # The new total is not published, because an in-process client has no other workers.
                self.memory._granted.pop(self, None)

    def __enter__(self) -> Self:
        with self.memory._lock:
            self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self.memory._lock:
            self._holders -= 1
            if not self._holders and not self._held_by_caller:
                self._used = 0
                self.memory._granted.pop(self, None)
                self.memory._publish_reserved()
