"""Reads plans from a store and writes them to it, within the memory budget. These functions block."""

import logging
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from normserve.errors import Conflict, NotFound, StoreFull, TooLarge, quoted
from normserve.runtime import document, estimates
from normserve.runtime.memory import Memory, Reservation, mebibytes
from normserve.runtime.plan import Plan, PlanSummary
from normserve.runtime.store.base import Contents, Store

log = logging.getLogger(__name__)
T = TypeVar("T")

DIGEST_PREFIX = "sha256-"
_FIRST_READ_BYTES = 2**16
"""The size of the first read of a plan's file.

It covers the whole file of most plans, and the header of all but the largest graphs.
"""
_MAPPED_FROM = 2**18
_ROOM_SECONDS = 0.8
"""How long a load waits for room in the budget before it is refused."""
_POLL_SECONDS = 0.005
_WRITE_ATTEMPTS = 5
_RECOUNT_SECONDS = 10
_QUOTA_SHARES = 32


class StoredPlanRefused(Conflict):
    """The error that a request gets for a plan whose stored file is damaged, or cannot be read by this release."""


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
        raise StoredPlanRefused.at("id", "damaged_plan", message) from None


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
    """A buffer for a file. A large one uses mmap, because malloc keeps some freed memory for each thread."""
    return bytearray(size) if size < _MAPPED_FROM else memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


class PlanFiles:
    def __init__(self, store: Store, memory: Memory, max_plans: int) -> None:
        self._store, self._memory, self._max_plans = store, memory, max_plans
        self._quota = 0
        """How many more plans may be created before the store's plans are counted again."""
        self._counted_at = 0.0

    def load(self, name: str, reservation: Reservation, asked_at: float) -> tuple[Plan, str]:
        """Returns the plan, verified against its digest, and its file's version. `reservation` grows to cover it."""

        def allocate(size: int) -> Contents:
            # Count the wait from when the plan was requested. Otherwise the waits of queued loads would add up.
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
        """Reads a plan's summary from its header.

        A small file is verified in full. For a large one, only the header and the file's size are checked.
        """
        deadline = time.monotonic() + _ROOM_SECONDS
        with Reservation(self._memory) as reservation, _reporting_damage(name):
            _reserve(name, reservation, _FIRST_READ_BYTES, deadline)
            start = _found(name, self._store.read_start(name, _FIRST_READ_BYTES))
            # This repeats only if the file is replaced between two reads.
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
        """Stores the plan, and returns the file's version and whether the name is new.

        The caller must have reserved twice the size of the plan's constants.
        """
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
                continue  # Another writer created this name first.
            except (StoredPlanRefused, TooLarge):
                if not replace:
                    raise
            if replace:
                return self._store.replace(name, pieces), False
            if held != plan.digest:
                message = f"'{name}' holds another plan (digest {held[:12]}…); rename, or set \"replace\": true"
                raise Conflict.at("name", "name_taken", message)
        raise Conflict.at("name", "name_taken", f"'{name}' is being changed by others just now; try again")

    def _version_if_intact(self, name: str, digest: str) -> str | None:
        """Reads the whole file, so that configure never reports success for damaged tensors, and returns its version.

        Returns None if the name has been given to another plan in the meantime.
        """
        with _reporting_damage(name):
            contents, version = _found(name, self._store.read(name, _buffer))
            return version if document.decode(contents)[2] == digest else None

    def _take_quota(self) -> None:
        """Raises `StoreFull` if the store has reached its limit on plans.

        Counting the plans lists the whole store, so it is not done for every write. Each count allows this process a
        small share of the free places, and it counts again when that share is used up.
        """
        if self._quota <= 0 or time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            free = self._max_plans - len(self._store.names())
            if free <= 0:
                raise StoreFull(f"The store holds its limit of {self._max_plans:,} plans; delete some")
            self._quota, self._counted_at = free // _QUOTA_SHARES, time.monotonic()
        self._quota -= 1
