"""A thread pool whose queue lets small jobs overtake large ones, and which can tell when a job has hung.

Unlike the threads of `ThreadPoolExecutor`, these are daemons, so a hung driver cannot keep the process from exiting.
"""

import asyncio
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from normserve.errors import Busy

T = TypeVar("T")

_BYTES_PER_SECOND = 50e6
"""The rate that converts a job's size into a delay in the queue.

Jobs are ordered by their arrival time plus this delay, so small jobs can overtake a large one only for a bounded time.
"""


@dataclass(order=True)
class _Job:
    turn: tuple[float, int]
    work: Callable[[], Any] | None = field(compare=False)
    future: Future = field(compare=False)
    timeout: float = field(compare=False)
    overdue_at: float = field(compare=False, default=math.inf)


class Executor:
    """A pool of at most `threads` threads, which start when jobs need them. `on_submit` is called for each job."""

    def __init__(self, name: str, threads: int, on_submit: Callable[[], None] = lambda: None) -> None:
        self.name, self._on_submit = name, on_submit
        self._threads, self._most_threads = 0, threads
        self.jobs = 0
        """The number of jobs that are queued or running. `nbytes` is their total size."""
        self.nbytes = 0
        self._queue: list[_Job] = []
        self._running: dict[int, _Job] = {}
        self._order = itertools.count()
        self._lock = threading.RLock()
        self._wake_ups: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """What idle threads wait on: a None for each queued job, and the callbacks of `call_when_idle`."""
        self._closed: Callable[[], Exception] | None = None

    def submit(self, work: Callable[[], T], nbytes: int = 0, timeout: float = math.inf) -> "Future[T]":
        """Queues `work`. Cancelling the future drops the job if it has not started.

        The executor does not enforce `timeout`. It only reports, through `overdue`, that a job has exceeded it.
        """
        future: Future[T] = Future()
        job = _Job((time.monotonic() + nbytes / _BYTES_PER_SECOND, next(self._order)), work, future, timeout)

        def settle(_: Future) -> None:
            with self._lock:
                job.work = None
                self.jobs -= 1
                self.nbytes -= nbytes

        with self._lock:
            if self._closed:
                raise self._closed()
            if self._threads < min(self._most_threads, len(self._queue) + len(self._running) + 1):
                self._add_thread()
            self.jobs += 1
            self.nbytes += nbytes
            future.add_done_callback(settle)
            heapq.heappush(self._queue, job)
            self._wake_ups.put(None)
        self._on_submit()
        return future

    @property
    def is_idle(self) -> bool:
        """Whether it has a thread, and no job."""
        return bool(self._threads) and not self.jobs

    def call_when_idle(self, callback: Callable[[], None]) -> None:
        """Has the next idle thread call `callback`, which must not raise or block. `close` calls those that are left.

        Unlike `submit`, this is safe on a thread that Ctrl-C can interrupt, so that thread's callback does the
        submitting. It needs a thread that has been started: see `is_idle`.
        """
        self._wake_ups.put(callback)
        if self._closed:
            raise self._closed()

    def _add_thread(self) -> None:
        index = self._threads
        try:
            threading.Thread(target=self._serve, args=(index,), name=f"{self.name}-{index}", daemon=True).start()
        except RuntimeError:  # The system allows no more threads, so the job waits for one of those that exist.
            if not self._threads:
                raise Busy("The system allows no more threads just now; try again shortly") from None
        else:
            self._threads += 1

    async def run(self, work: Callable[[], T], nbytes: int = 0, timeout: float = math.inf) -> T:
        return await asyncio.wrap_future(self.submit(work, nbytes, timeout))

    def overdue(self) -> bool:
        """Whether a job has run for longer than its timeout."""
        with self._lock:
            return any(job.overdue_at < time.monotonic() for job in self._running.values())

    def close(self, error: Callable[[], Exception]) -> None:
        """Fails every queued, running and future job with `error()`. Each thread ends when its current work returns."""
        with self._lock:
            self._closed = error
            futures, self._queue = [job.future for job in (*self._queue, *self._running.values())], []
            callbacks = []
            with suppress(Empty):
                while True:
                    callbacks.append(self._wake_ups.get_nowait())
            for _ in range(self._threads):
                self._wake_ups.put(None)
        for callback in filter(None, callbacks):
            callback()
        for future in futures:
            with suppress(InvalidStateError):
                future.set_exception(error())

    def _serve(self, index: int) -> None:
        while self._serve_one(index):
            pass

    def _serve_one(self, index: int) -> bool:
        # This is a separate function so that its locals are freed, and an idle thread holds no request's memory.
        if callback := self._wake_ups.get():
            callback()
            return True
        with self._lock:
            if self._closed:
                return False
            job = heapq.heappop(self._queue)
            if (work := job.work) is None or not job.future.set_running_or_notify_cancel():
                return True
            job.overdue_at = time.monotonic() + job.timeout
            self._running[index] = job
        with suppress(InvalidStateError):
            try:
                job.future.set_result(work())
            except BaseException as error:  # A panic in a Rust library raises a BaseException that is not an Exception.
                job.future.set_exception(error)
        # The future refers to the job through its callback. Break that cycle, or it would keep the result alive.
        with self._lock:
            del self._running[index], job.future
        return True
