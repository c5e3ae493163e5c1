"""The queue of a server's model jobs, such as fold, inspect and repair.

It limits the number of waiting jobs and the disk space of their uploads, and lets one job run at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from normserve.errors import Busy
from normserve.runtime.shared_counters import SharedCounters

MAX_JOBS = 16
MAX_OPTION_BYTES = 2**21
"""The limit on a job's form apart from its model and samples: the options, the boundaries and the headers."""
_SPOOLED_MODELS = 2
"""The uploads on disk may add up to this many models of the largest size."""


class JobQueue:
    """Admits model jobs and makes them take turns. Only the event loop may use it."""

    def __init__(self, max_model_bytes: int, counters: SharedCounters | None = None) -> None:
        self._counters = counters or SharedCounters()
        self._room = _SPOOLED_MODELS * (max_model_bytes + MAX_OPTION_BYTES)
        self._spooled: dict[object, int] = {}
        running = asyncio.Lock()
        self.turn: Callable[[], AbstractAsyncContextManager[object]] = lambda: running
        """Returns the lock that a job holds while it runs. A worker process replaces this with the supervisor's lock.
        """

    @asynccontextmanager
    async def place(self, nbytes: int) -> AsyncIterator[Callable[[int], None]]:
        """Holds a place in the queue for an upload of `nbytes`, and yields a function that updates that size.

        Both this method and that function raise `Busy` if the queue is full.
        """
        job = object()
        try:
            self._claim(job, nbytes)
            yield partial(self._claim, job)
        finally:
            del self._spooled[job]
            self._publish()

    def _publish(self) -> None:
        counters = self._counters
        counters.model_jobs[counters.index] = len(self._spooled)
        counters.spooled[counters.index] = sum(self._spooled.values())

    def _claim(self, job: object, nbytes: int) -> None:
        # Cap the size, because Content-Length may not fit in the 64-bit shared counter.
        self._spooled[job] = min(nbytes, self._room + 1)
        self._publish()
        if sum(self._counters.model_jobs) > MAX_JOBS or sum(self._counters.spooled) > self._room:
            raise Busy("Models are worked on one at a time, and too many are waiting; try again shortly")
