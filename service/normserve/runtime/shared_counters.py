"""Counters in shared memory, through which the worker processes of one server coordinate.

Each counter has one slot for every worker, and only that worker writes it. No lock is needed, so a worker that is
killed cannot leave one held. A server with a single process uses the same counters, with one slot.
"""

import ctypes
import mmap
import operator
import os
import secrets
import tempfile
import time
import zlib
from collections.abc import Sequence
from typing import BinaryIO, Self

SMALL_REQUEST = 2**20
"""A request is small if it reserves at most this many bytes."""
_WAITING_NANOSECONDS = 50_000_000
"""A worker no longer counts as waiting for memory if it has not asked for this long. It is then busy or hung."""
_COUNTERS = 10
_STAMPS = 4096
"""The number of stamps. A stamp is a random number that changes whenever a worker changes a plan.

Plan names are hashed to stamps, so a change to one plan also reloads the plans that share its stamp.
"""
_FLAGS = 2
_MFD_CLOEXEC = 1


def memory_file(label: str) -> BinaryIO:
    """A new file that has no path and is never written to a disk, to pass to worker processes. It needs Linux.

    This calls the C library, because Pythons that are built for old systems, such as conda-forge's, have no
    `os.memfd_create`. It prefers that call to /dev/shm, which is small in a container and which clients may fill.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):  # glibc before 2.27
        return tempfile.TemporaryFile(dir="/dev/shm")
    if (descriptor := libc.memfd_create(label.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b")


class SharedFlag:
    """A fact about the whole server that any worker may set. It stays set, even after that worker has died."""

    def __init__(self, word: memoryview | None = None) -> None:
        """Without a word of shared memory, the flag is private to this process."""
        self._word = memoryview(bytearray(1)) if word is None else word

    def is_set(self) -> bool:
        return bool(self._word[0])

    def set(self) -> None:
        self._word[0] = 1


def _nbytes(workers: int) -> int:
    return 8 * (_COUNTERS * workers + _STAMPS + _FLAGS)


def _stamp_index(plan_name: str) -> int:
    return zlib.crc32(plan_name.encode()) % _STAMPS  # `hash` differs from process to process


class SharedCounters:
    def __init__(self, descriptors: Sequence[int] = (), index: int = 0) -> None:
        """`descriptors` are the file descriptors that `create` opened, and `index` is this worker's slot."""
        self.descriptors, self.index, self._wake_ups = descriptors, index, descriptors[1:]
        self.workers = count = len(self._wake_ups) or 1
        memory = mmap.mmap(descriptors[0], _nbytes(count)) if descriptors else bytearray(_nbytes(count))
        words = memoryview(memory).cast("q")
        counters = (words[at * count : (at + 1) * count] for at in range(_COUNTERS))
        self.started = next(counters)
        """Whether a worker has ever started in this slot. It is the only counter that is not cleared when the worker
        dies.
        """
        self._counters = list(counters)
        self.reserved, self.charged, self.leased, self.pooled = self._counters[:4]
        """Bytes of the memory budget; see `Memory`. `charged` is the part of `reserved` that belongs to no request."""
        self.model_jobs, self.spooled = self._counters[4:6]
        """Each worker's number of model jobs, and the bytes of uploaded models that it has on disk. See `JobQueue`."""
        self.ready, self.closed_connections = self._counters[6:8]
        self._waited_at = self._counters[8]
        """When the worker last asked for memory and got none, or 0. All processes read the same monotonic clock."""
        self._stamps = words[_COUNTERS * count : -_FLAGS]
        self.store_folder_seen = SharedFlag(words[-2:-1])
        """Whether the plan store's folder has existed at some time since the server started."""
        self.declared_plans_stored = SharedFlag(words[-1:])
        """Whether a worker has written the plans of `--plans` to the store."""

    @classmethod
    def create(cls, workers: int) -> Self:
        with memory_file("normserve-counters") as file:
            file.truncate(_nbytes(workers))
            memory = os.dup(file.fileno())
        return cls([memory, *(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) for _ in range(workers))])

    def clear(self, index: int) -> None:
        """Forget what a worker held, once it has died."""
        for counter in self._counters:
            counter[index] = 0

    @property
    def wake_up(self) -> int:
        """An eventfd that becomes readable when this worker should give up idle buffers."""
        return self._wake_ups[self.index]

    def wake_others(self) -> bool:
        """Asks each other worker that holds more than it reserved to free idle buffers. False if there is none."""
        holders = [at for at in range(self.workers) if at != self.index and self.held(at) > self.reserved[at]]
        for index in holders:
            os.eventfd_write(self._wake_ups[index], 1)
        return bool(holders)

    def held(self, index: int) -> int:
        """The bytes of the memory budget that a worker occupies, including its idle buffers."""
        return max(self.reserved[index], self.leased[index]) + self.pooled[index]

    def set_waiting(self, waiting: bool) -> None:
        self._waited_at[self.index] = time.monotonic_ns() if waiting else 0

    def another_goes_first(self) -> bool:
        """Whether another worker is waiting for memory, and its requests hold less of the budget than this worker's.

        Without this rule, the worker that frees memory would always notice first and take it again, and the other
        workers would starve.
        """
        requested, since = self._requested(), time.monotonic_ns() - _WAITING_NANOSECONDS
        own = requested[self.index]
        return any(at > since and nbytes < own for at, nbytes in zip(self._waited_at, requested, strict=True))

    def _requested(self) -> list[int]:
        return list(map(operator.sub, self.reserved, self.charged))

    def thread_share(self, threads: int) -> int:
        """How many of the server's CPU threads a large job of this worker may use now.

        Each other worker with a small request takes one thread, and those with large requests divide the rest.
        """
        others = [nbytes for index, nbytes in enumerate(self._requested()) if nbytes and index != self.index]
        small = sum(nbytes <= SMALL_REQUEST for nbytes in others)
        return max(1, (threads - small) // (1 + len(others) - small))

    def stamp(self, plan_name: str) -> int:
        """A number that changes whenever any worker changes this plan in the store."""
        return self._stamps[_stamp_index(plan_name)] if self._wake_ups else 0

    def renew_stamp(self, plan_name: str) -> None:
        # Any worker may write a stamp. A random value never repeats, so the order of two workers' writes does not
        # matter.
        self._stamps[_stamp_index(plan_name)] = secrets.randbits(63)
