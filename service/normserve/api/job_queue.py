"""The model jobs of one server: how many may wait, how many bytes they may spool, and that one runs at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from normserve.errors import Busy
from normserve.runtime.shared_counters import SharedCounters

MAX_JOBS = 16
MAX_OPTION_BYTES = 2**21
"""For all of a job's form but its model and samples: the options, the boundaries and the headers."""
_SPOOLED_MODELS = 2
"""The uploads on disk may add up to this many models of the largest size."""


class JobQueue:
    """Only the event loop touches it."""

    def __init__(self, max_model_bytes: int, counters: SharedCounters | None = None) -> None:
        self._counters = counters or SharedCounters()
        self._room = _SPOOLED_MODELS * (max_model_bytes + MAX_OPTION_BYTES)
        self._spooled: dict[object, int] = {}
        running = asyncio.Lock()
        self.turn: Callable[[], AbstractAsyncContextManager[object]] = lambda: running
        """Waits until no other job runs. One worker of several waits for the supervisor's lock instead."""

    @asynccontextmanager
    async def place(self, nbytes: int) -> AsyncIterator[Callable[[int], None]]:
        """Holds a place for an upload, and gives a function that restates its size. Either may raise Busy."""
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
        self._spooled[job] = min(nbytes, self._room + 1)  # a counter has 64 bits, and Content-Length may have more
        self._publish()
        if sum(self._counters.model_jobs) > MAX_JOBS or sum(self._counters.spooled) > self._room:
            raise Busy("Models are worked on one at a time, and too many are waiting; try again shortly")
