"""Host memory: one budget over all requests of all workers, and a pool of buffers within it."""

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
"""How long another worker may take to give up its idle buffers, before this one allocates regardless."""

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
    """A client's own thread calls this class, so it follows the rules in `normserve.interrupt_safe`."""

    def __init__(self, budget: int, counters: SharedCounters | None = None) -> None:
        self.budget = budget
        self._counters = counters or SharedCounters()
        self._reserved, self._index = self._counters.reserved, self._counters.index
        self.leased = 0
        self._lock = threading.Lock()
        self._pool: BufferPool[tuple[np.ndarray, bool]] = BufferPool(budget)
        """Idle blocks, each with whether it is pinned."""
        self._returned: dict[_Lease, object] = {}
        """The leases whose arrays have died. A weak reference's callback adds to it, on any thread and with no lock."""
        self._leases: dict[_Lease, weakref.ref[np.ndarray] | None] = {}
        """The leases that `leased` counts, each with the weak reference that reports the death of its array."""
        self._granted: dict[Reservation, int] = {}
        """The bytes that each reservation holds. Removing its entry gives them back, in one uninterruptible step."""

    @property
    def reserved(self) -> int:
        """By this worker, as `leased` and `pooled` are."""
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
        """Count memory that is already allocated, and so cannot be refused. A negative amount gives it back."""
        with self._lock:
            self._counters.charged[self._index] += nbytes
            self._publish_reserved()

    def has_room(self, more: int, held: int = 0) -> bool:
        with self._lock:
            self._publish_reserved()
        return sum(self._reserved) + more <= self._ceiling(held + more)

    def _ceiling(self, request_bytes: int) -> int:
        # The last sixteenth is for small requests, so that large ones cannot starve them. One that cannot do without
        # it runs when only small ones are beside it.
        ceiling = self.budget - self.budget // 16
        return ceiling if SMALL_REQUEST < request_bytes <= ceiling else self.budget

    def _grant(self, reservation: "Reservation", nbytes: int) -> None:
        """Raises the reservation to `nbytes` in all, or raises `TooLarge` or `Busy`. The caller holds the lock."""
        if nbytes <= (held := self._granted.get(reservation, 0)):
            return
        self.check_fits(nbytes, "This request")
        ceiling, more = self._ceiling(nbytes), nbytes - held
        own = self._publish_reserved()
        # Checked before it is counted, or other workers would refuse small requests for bytes that are never granted.
        if sum(self._reserved) + more <= ceiling:
            self._reserved[self._index] = own + more
            if sum(self._reserved) <= ceiling:  # and after, so that two workers cannot both take the last of the room
                self._granted[reservation] = nbytes
                return
            self._reserved[self._index] = own
        raise self.busy()

    def busy(self) -> Busy:
        return Busy(f"The memory budget of {mebibytes(self.budget)} is full just now; try again shortly")

    def _collect(self) -> None:
        for lease in self._returned.copy():
            del self._returned[lease]
            if lease in self._leases:
                del self._leases[lease]
                self.leased -= lease.size  # No call comes between these three statements, so no interrupt can.
                if lease.block is not None:
                    self._pool.give((lease.block, lease.pinned), lease.size, lease.pinned)

    def _shrink(self) -> bool:
        """Drop the idle buffers that the budget has no room for. False if that is not enough."""
        counters = self._counters
        others = sum(counters.held(index) for index in range(counters.workers) if index != self._index)
        self._pool.shrink(room := self.budget - others - max(self.reserved, self.leased))
        self._publish()
        return room >= 0

    def _publish_reserved(self) -> int:
        self._reserved[self._index] = reserved = self.reserved
        return reserved

    def _publish(self) -> None:
        self._counters.leased[self._index], self._counters.pooled[self._index] = self.leased, self.pooled

    def tidy(self) -> bool:
        """Count the buffers that have come back, and drop those that the budget has no room for.

        False if the workers together still hold more than the budget.
        """
        with self._lock:
            self._collect()
            return self._shrink()

    def make_room(self) -> None:
        """For memory that is about to be allocated: idle buffers make way, first this worker's and then the others'."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not self.tidy() and self._counters.wake_others() and time.monotonic() < deadline:
            time.sleep(0.0005)

    def unreserved_bytes(self) -> int:
        """What all workers' buffers take beyond their reservations: they are rounded up, and may outlive a request."""
        with self._lock:
            self._collect()
            self._publish()
            self._publish_reserved()
        return sum(map(max, self._counters.leased, self._reserved)) - sum(self._reserved)

    def can_admit(self, nbytes: int) -> bool:
        """If not, the other workers are woken, since only they can count the buffers that have come back to them."""
        if not (room := self.has_room(nbytes + self.unreserved_bytes())):
            self._counters.wake_others()
        return room

    def has_turn(self, nbytes: int) -> bool:
        """As `can_admit`, for a request that will ask again until it is so, and that lets other workers go first."""
        turn = not self._counters.another_goes_first() and self.can_admit(nbytes)
        self._counters.set_waiting(not turn)
        return turn

    def lease(self, nbytes: int, pin: Pin | None = None) -> np.ndarray:
        """Flat uint8 with arbitrary contents. It returns to the pool when it and every view of it have died.

        The socket may still read a reply after the handler has returned, and a kernel may still write after a 504.
        """
        if nbytes < _POOLED_FROM:
            return np.empty(nbytes, np.uint8)
        size = size_class(nbytes, spare=_PAGE)  # room for a file's header, so that a body and its output trade blocks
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
            # NumPy points a view at the memory's first owner. The memoryview stops that at `leased`.
            leased = np.frombuffer(idle[0].data[:nbytes], np.uint8)
            self._leases[lease] = weakref.ref(leased, partial(self._returned.__setitem__, lease))
            return leased
        except BaseException:
            self._returned[lease] = None
            self.tidy()
            raise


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
        self.wanted = 0
        """The most that it has needed at once, granted or not."""
        self._used = 0
        self._holders = 0
        self._held_by_caller = False

    @property
    def nbytes(self) -> int:
        return self.memory._granted.get(self, 0)

    def reserve_ahead(self, nbytes: int) -> None:
        """Hold this much in all, for `grow` to draw on."""
        with self.memory._lock:
            self.memory._grant(self, nbytes)

    def grow(self, nbytes: int, *, leased: bool = False) -> None:
        """Idle buffers make way, unless they may be what is about to be `leased`."""
        if nbytes > 0:
            with self.memory._lock:
                self.wanted = max(self.wanted, used := self._used + nbytes)
                self.memory._grant(self, used)
                self._used = used
            if not leased and self._used >= SMALL_REQUEST:
                self.memory.make_room()

    def reuse(self, nbytes: int) -> None:
        """This much is no longer in use, and stays held for `grow` to draw on."""
        with self.memory._lock:
            self._used -= min(nbytes, self._used)

    def shrink(self, nbytes: int) -> None:
        with self.memory._lock:
            nbytes = min(nbytes, self._used)
            self._used -= nbytes
            if self in self.memory._granted:
                self.memory._granted[self] = max(0, self.nbytes - nbytes)
            self.memory._publish_reserved()

    def hold_during(self, work: Callable[..., T], *arguments: object) -> T:
        """Like a `with` block around `work`, for one thread that Ctrl-C can interrupt even as `__exit__` starts."""
        try:
            self._held_by_caller = True
            return work(*arguments)
        finally:
            # This and `__exit__` each clear their own mark before they read the other's, so one of them gives it back.
            self._held_by_caller = False
            if not self._holders:
                self._used = 0
                self.memory._granted.pop(self, None)  # A client has no other workers to publish the new total to.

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
