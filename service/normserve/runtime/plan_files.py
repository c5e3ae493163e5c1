"""Reading plans from a store and writing them to it, within the memory budget. Everything here blocks."""

import logging
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from normserve.errors import Conflict, NotFound, StoreFull, TooLarge, quoted
from normserve.runtime import document, estimates
from normserve.runtime.memory import Memory, Reservation, mebibytes
from normserve.runtime.plan import Plan
from normserve.runtime.plan_summary import PlanSummary
from normserve.runtime.store.base import Contents, Store

log = logging.getLogger(__name__)
T = TypeVar("T")

DIGEST_PREFIX = "sha256-"
_FIRST_READ_BYTES = 2**16
"""Holds the header of all but the largest graphs, and the whole file of most plans."""
_MAPPED_FROM = 2**18
_ROOM_SECONDS = 0.8
"""How long a load waits for room in the budget before it is refused."""
_POLL_SECONDS = 0.005
_WRITE_ATTEMPTS = 5
_RECOUNT_SECONDS = 10
_QUOTA_SHARES = 32


class Damaged(Conflict):
    """The stored file of a plan is refused."""


def name_from_digest(digest: str) -> str:
    """The id of a plan that was given no name."""
    return DIGEST_PREFIX + digest[:32]


def no_such_plan(name: str) -> NotFound:
    return NotFound(f"There is no plan {quoted(name, 128)}; GET /v1/plans lists them, and configure makes one")


def _found(name: str, answer: T | None) -> T:
    if answer is None:
        raise no_such_plan(name)
    return answer


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except document.DamagedPlan as error:
        log.error("The stored plan %s is refused: %s", name, error)
        message = f"The stored plan '{name}' is refused: {error}. Delete it, or configure it again with replace"
        raise Damaged.at("id", "damaged_plan", message) from None


def _check_name_fits(name: str, digest: str) -> None:
    if name.startswith(DIGEST_PREFIX) and name != name_from_digest(digest):
        raise document.DamagedPlan("it holds another plan than its name says")


def _reserve(name: str, reservation: Reservation, nbytes: int, deadline: float) -> None:
    """Grow the reservation. If the budget is full, wait for room until the deadline, and then raise `Busy`."""
    memory = reservation.memory
    if (needed := reservation.nbytes + nbytes) > memory.budget:
        raise TooLarge(
            f"Opening the plan '{name}' needs {mebibytes(needed)}, more than the whole memory budget of "
            f"{mebibytes(memory.budget)}; raise --memory-budget"
        )
    while not memory.has_room(nbytes, reservation.nbytes) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    reservation.grow(nbytes)


def _buffer(size: int) -> Contents:
    """A large one is mapped, so that it returns to the system when it is freed. malloc keeps some for each thread."""
    return bytearray(size) if size < _MAPPED_FROM else memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


class PlanFiles:
    def __init__(self, store: Store, memory: Memory, max_plans: int) -> None:
        self._store, self._memory, self._max_plans = store, memory, max_plans
        self._quota = 0
        """How many more plans may be created before the store's plans are counted again."""
        self._counted_at = 0.0

    def load(self, name: str, reservation: Reservation, asked_at: float) -> tuple[Plan, str]:
        """The plan, verified against its digest, and its file's version. `reservation` grows to cover the plan."""

        def allocate(size: int) -> Contents:
            # Counted from when it was asked for, or a queue of loads would wait one after another.
            _reserve(name, reservation, size, asked_at + _ROOM_SECONDS)
            return _buffer(size)

        with _reporting_damage(name):
            contents, version = _found(name, self._store.read(name, allocate))
            deadline = time.monotonic() + _ROOM_SECONDS
            _reserve(name, reservation, estimates.header_bytes(document.header_size(contents, len(contents))), deadline)
            graph, device, digest = document.decode(contents)
            _check_name_fits(name, digest)
        _reserve(name, reservation, estimates.plan_bytes(graph), deadline)
        return Plan(graph, device, digest), version

    def summarize(self, name: str) -> PlanSummary:
        """From the file's header. A small file is verified whole, and a large one only in its header and size."""
        deadline = time.monotonic() + _ROOM_SECONDS
        with Reservation(self._memory) as reservation, _reporting_damage(name):
            _reserve(name, reservation, _FIRST_READ_BYTES, deadline)
            start = _found(name, self._store.read_start(name, _FIRST_READ_BYTES))
            # More than once only if the file is replaced between two reads.
            while (size := document.header_size(*start)) > len(start.data):
                _reserve(name, reservation, size, deadline)
                start = _found(name, self._store.read_start(name, size))
                if len(start.data) < min(size, start.file_size):
                    raise document.DamagedPlan("it is not a whole plan file")
            _reserve(name, reservation, estimates.header_bytes(size), deadline)
            whole = len(start.data) == start.file_size
            graph, device, digest = document.decode(start.data) if whole else document.decode_header(*start)
            _check_name_fits(name, digest)
            return PlanSummary(graph, device, digest)

    def write(self, plan: Plan, name: str, *, replace: bool) -> tuple[str, bool]:
        """The file's version, and whether the name was new. The caller has reserved twice the plan's constants."""
        pieces = document.encode(plan.graph, plan.device, plan.digest)
        for _ in range(_WRITE_ATTEMPTS):
            try:
                held = self.summarize(name).digest
                if held == plan.digest and (version := self._version_if_intact(name, plan.digest)) is not None:
                    return version, False
            except NotFound:
                self._take_quota()
                if (created := self._store.create(name, pieces)) is not None:
                    return created, True
                continue  # another writer came first
            except (Damaged, TooLarge):
                if not replace:
                    raise
            if replace:
                return self._store.replace(name, pieces), False
            if held != plan.digest:
                message = f"'{name}' holds another plan (digest {held[:12]}…); rename, or set \"replace\": true"
                raise Conflict.at("name", "name_taken", message)
        raise Conflict.at("name", "name_taken", f"'{name}' is being changed by others just now; try again")

    def _version_if_intact(self, name: str, digest: str) -> str | None:
        """Configure must not report success over damaged tensors. None if the name has since got another plan."""
        with _reporting_damage(name):
            contents, version = _found(name, self._store.read(name, _buffer))
            return version if document.decode(contents)[2] == digest else None

    def _take_quota(self) -> None:
        """Counting lists the whole store, so one count serves for a share of the free places that it showed."""
        if self._quota <= 0 or time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            free = self._max_plans - len(self._store.names())
            if free <= 0:
                raise StoreFull(f"The store holds its limit of {self._max_plans:,} plans; delete some")
            self._quota, self._counted_at = free // _QUOTA_SHARES, time.monotonic()
        self._quota -= 1
