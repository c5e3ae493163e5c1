"""Runs an engine on threads of its own, where Ctrl-C cannot interrupt it, and hands the caller's work to them.

Starting and closing the engine, changes to plans, compiles and GPU runs all happen there. The caller only posts a
request and waits on a lock of its own, so an interrupt can at worst abandon the wait. See `normserve.interrupt_safe`.
"""

import _thread
import asyncio
import atexit
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from normserve.engine import startup
from normserve.engine.context import Context, deadline_passed
from normserve.engine.lifecycle import Engine
from normserve.engine.settings import EngineSettings
from normserve.errors import Busy, Unavailable
from normserve.runtime.executor import Executor
from normserve.runtime.result_pool import ResultPool

T = TypeVar("T")

_START_SECONDS = 600
_CLOSE_SECONDS = 10
_BUSY_PAUSE = 0.005
_POLL_SECONDS = 0.1
"""A waiting caller wakes this often to see if the engine has closed. On Windows that also lets Ctrl-C through."""


_running: set["EngineThread"] = set()


def _close_inherited() -> None:
    while _running:
        _running.pop().closed = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _locked() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


def _closed() -> Unavailable:
    return Unavailable("This client is closed")


@dataclass(eq=False)
class _Call:
    """One piece of work that a caller waits for."""

    start: Callable[[], Any]
    """Returns a coroutine for the event loop or, in `hand_over`, the future of a job."""
    changes_plans: bool
    done: threading.Lock = field(default_factory=_locked)
    """It is released when the work has ended."""
    task: asyncio.Task[Any] | None = None
    result: Any = None
    error: BaseException | None = None
    abandoned: bool = False
    """Whether the caller has stopped waiting."""


def _submit(call: _Call) -> None:
    """Runs on an executor's thread."""

    def finish(future: Future[Any]) -> None:
        if not call.abandoned:
            call.error = future.exception()
            call.result = None if call.error else future.result()
        call.done.release()

    try:
        if not call.abandoned:
            call.start().add_done_callback(finish)
    except Exception as error:
        call.error = error
        call.done.release()


class EngineThread:
    engine: Engine
    _loop: asyncio.AbstractEventLoop

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._process = settings, os.getpid()
        self.closed = False
        """Also true in a forked child, so that a call has only this to check."""
        self.results = ResultPool(settings.memory_budget // 4)
        self._stop_requests: SimpleQueue[object] = SimpleQueue()
        self._created, self._stopped = _locked(), False
        self._start_error: BaseException | None = None
        self._changes: set[_Call] = set()
        """The calls that are changing a plan now. Only the event loop uses it."""

    def start(self, owner: object) -> None:
        """Returns when the engine is ready. It closes with `close`, when `owner` is collected, or at exit."""
        self._owner = weakref.ref(owner, self._stop_requests.put)
        thread = threading.Thread(target=self._own_engine, name="normserve-owner", daemon=True)
        try:
            # `Thread.start` waits on an Event, so it is called from a short-lived thread that no signal interrupts.
            _thread.start_new_thread(self._start_owner, (thread,))
            while not self._created.acquire(timeout=_POLL_SECONDS):
                pass
            if self._start_error:
                raise self._start_error
            self.call(lambda: startup.start(self.engine), _START_SECONDS)
        except BaseException as error:
            self._stop_requests.put(None)
            if isinstance(error, Exception):
                self.close()
            raise

    def close(self) -> None:
        """Once the first two statements have run, the engine closes even if the wait for that is interrupted."""
        self.closed = True
        self._stop_requests.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        while os.getpid() == self._process and not self._stopped and time.monotonic() < deadline:
            time.sleep(0.001)

    def check_open(self) -> None:
        if self.closed and os.getpid() != self._process:
            raise Unavailable("An engine's threads do not survive a fork; call Client.in_process in the child")
        if self.closed:
            raise _closed()

    def call(self, start: Callable[[], Awaitable[T]], seconds: float | None = None, changes_plans: bool = False) -> T:
        """Runs the coroutine `start()` on the event loop, and waits up to `seconds` for its result.

        If the wait is interrupted, the coroutine is cancelled. But one that `changes_plans` goes on to its end, since a
        write to the store cannot be called back, and later changes wait for it so that they cannot be overwritten.
        """
        return self._wait(_Call(start, changes_plans), partial(self._post, self._begin), seconds)

    def hand_over(self, executor: Executor, submit: Callable[[], Future[T]]) -> T:
        """Has an idle thread of the executor call `submit`, and waits for the result of the job that it submits."""
        return self._wait(_Call(submit, False), lambda call: executor.call_when_idle(partial(_submit, call)), None)

    def _wait(self, call: _Call, post: Callable[[_Call], None], seconds: float | None) -> Any:
        self.check_open()
        seconds = seconds or self._settings.request_seconds
        deadline = time.monotonic() + seconds
        try:
            post(call)
            while not call.done.acquire(timeout=max(0, min(_POLL_SECONDS, deadline - time.monotonic()))):
                if self._loop.is_closed():
                    raise _closed()
                if time.monotonic() >= deadline:
                    call.changes_plans = False  # A call that is too late is cancelled, as a server would cancel it.
                    raise deadline_passed(seconds)
        except BaseException:
            call.abandoned = True
            self._post(self._cancel, call)
            raise
        try:
            if call.error:
                raise call.error
            return call.result
        finally:
            call.error = call.result = None  # The error refers to this frame, and the cycle would keep arrays alive.

    def call_reserved(self, context: Context, start: Callable[[], Awaitable[T]], changes_plans: bool = False) -> T:
        """Like `call`. The coroutine holds the request's reservation too, since it may outlast the wait."""

        async def reserved() -> T:
            with context.reservation:
                return await start()

        return self.call(reserved, changes_plans=changes_plans)

    def attempt(self, work: Callable[[Context], T]) -> T:
        """Runs one request on the caller's thread.

        While other threads fill the memory budget, it tries again until the deadline, as the HTTP client does.
        """
        self.check_open()
        context, is_first = self.engine.context(), True
        while True:
            try:
                # In a copy of the context variables, so that an interrupt cannot leave `np.errstate` changed.
                return contextvars.copy_context().run(context.reservation.hold_during, work, context)
            except Busy:
                if time.monotonic() + _BUSY_PAUSE > context.deadline:
                    raise
            self.call(self._free_plans if is_first else self._pause)
            is_first = False

    def _post(self, callback: Callable[[_Call], None], call: _Call) -> None:
        with suppress(RuntimeError):  # the loop has closed, which `call` notices
            self._loop.call_soon_threadsafe(callback, call)

    # The methods below run on the engine's threads.

    async def _pause(self) -> None:
        self.engine.registry.cache.settle()  # in case an interrupt stopped a plan that died from asking for this
        await asyncio.sleep(_BUSY_PAUSE)

    async def _free_plans(self) -> None:
        """With no store, `Registry.watch` does not run, so plans that take room in the budget are freed on demand."""
        if not self._settings.store:
            self.engine.registry.cache.drop_oversized(unused_since=time.monotonic())
            self.engine.registry.cache.collect_garbage()
        await self._pause()

    def _begin(self, call: _Call) -> None:
        if not call.abandoned:
            call.task = self._loop.create_task(self._run(call))

    def _cancel(self, call: _Call) -> None:
        if call.task and not call.changes_plans:
            call.task.cancel()
            call.task = None  # A task that never started would keep the call alive through its exception.

    async def _run(self, call: _Call) -> None:
        try:
            if call.changes_plans:
                unfinished = [earlier.task for earlier in self._changes if earlier.abandoned and earlier.task]
                self._changes.add(call)
                if unfinished:
                    await asyncio.wait(unfinished)
            call.result = await call.start()
        except asyncio.CancelledError:
            call.error = _closed()
        except BaseException as error:  # a panic in a Rust library is no Exception
            call.error = None if call.abandoned else error
        finally:
            self._changes.discard(call)
            call.task = None
            call.done.release()

    def _start_owner(self, thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError as error:  # the system allows no more threads
            self._start_error = error
            self._created.release()
            self._stopped = True

    def _own_engine(self) -> None:
        """Creates the engine and its event loop, waits for a request to stop, and closes both."""
        # Closing at exit keeps a driver from being unloaded while a thread still compiles in it.
        atexit.register(self.close)
        _running.add(self)
        try:
            try:
                self.engine, self._loop = Engine(self._settings), asyncio.new_event_loop()
                threading.Thread(target=self._run_loop, name="normserve", daemon=True).start()
            except BaseException as error:
                self._start_error = error
                return
            finally:
                self._created.release()
            self._stop_requests.get()
            self.closed = True
            self.results.close()
            self.engine.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
        finally:
            _running.discard(self)
            atexit.unregister(self.close)
            self._stopped = True

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # leaving it cancels all tasks, and closes the loop
            watch = self._loop.create_task(self.engine.registry.watch()) if self._settings.store else None
            self._loop.run_forever()
            if watch:
                watch.cancel()
