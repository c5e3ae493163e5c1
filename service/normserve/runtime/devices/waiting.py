"""Runs one piece of logic either on an event loop or on a plain thread.

The logic is a generator that yields each future that it has to wait for, and is sent the future's result.
"""

import asyncio
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from normserve.errors import DeadlinePassed

T = TypeVar("T")
Waiting = Generator[Future[Any], Any, T]


async def on_event_loop(logic: Waiting[T]) -> T:
    """Cancelling the coroutine cancels the future that it waits for."""
    future: Future[Any] | None = None
    try:
        future = next(logic)
        while True:
            try:
                result = await asyncio.wrap_future(future)
            except Exception as error:
                future = logic.throw(error)
            else:
                future = logic.send(result)
    except StopIteration as end:
        return end.value
    finally:
        logic.close()
        future = None  # Its exception refers to this frame, and that cycle would keep the job's arrays alive.


def on_this_thread(logic: Waiting[T], deadline: float) -> T:
    """Blocks until the logic ends, or until `deadline`, which is a value of `time.monotonic`."""
    future: Future[Any] | None = None
    try:
        future = next(logic)
        while wait([future], min(deadline - time.monotonic(), threading.TIMEOUT_MAX)).done:
            try:
                result = future.result()
            except Exception as error:
                future = logic.throw(error)
            else:
                future = logic.send(result)
        raise DeadlinePassed("The deadline passed while the job waited for its device")
    except StopIteration as end:
        return end.value
    finally:
        logic.close()
        if future:
            future.cancel()
        future = None  # as in `on_event_loop`
