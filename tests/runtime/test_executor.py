import asyncio
import gc
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest

from normserve.errors import Unavailable
from normserve.runtime.executor import Executor
from tests.servers import wait_for


@pytest.fixture
def executor():
    gc.disable()
    yield (opened := Executor("test", 1))
    opened.close(partial(Unavailable, "closed"))
    gc.enable()


def block(executor, **options):
    """Occupies the executor's thread until the event is set."""
    began, release = threading.Event(), threading.Event()
    future = executor.submit(lambda: (began.set(), release.wait(60)), **options)
    began.wait(60)
    return release, future


def test_a_small_job_passes_a_large_one_but_not_for_ever(executor):
    (release, _), order = block(executor), []
    futures = [
        executor.submit(partial(order.append, "huge"), 10**10),
        executor.submit(partial(order.append, "large"), 10**6),
    ]
    time.sleep(0.05)
    futures += [executor.submit(partial(order.append, name)) for name in ("small", "next")]
    assert (executor.jobs, executor.nbytes) == (5, 10**10 + 10**6)
    release.set()
    for future in futures:
        future.result(60)
    assert order == ["large", "small", "next", "huge"]
    wait_for(lambda: (executor.jobs, executor.nbytes) == (0, 0))


def test_a_cancelled_job_never_runs_and_lets_go_of_its_data_at_once(executor):
    (release, _), ran = block(executor), []

    async def give_up():
        alive = weakref.ref(data := np.zeros(8))
        task = asyncio.create_task(executor.run(partial(ran.append, data), 64))
        del data
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return alive

    assert asyncio.run(give_up())() is None
    assert (executor.jobs, executor.nbytes) == (1, 0)
    release.set()
    executor.submit(int).result(60)
    assert not ran


def test_an_idle_thread_holds_no_result(executor):
    alive = weakref.ref(executor.submit(partial(np.zeros, 8)).result(60))
    assert wait_for(lambda: alive() is None, 10)


@pytest.mark.parametrize("kind", [ValueError, BaseException])
def test_an_error_reaches_the_caller_and_the_thread_goes_on(executor, kind):
    def fail():
        raise kind

    assert type(executor.submit(fail).exception(60)) is kind
    assert executor.submit(lambda: 7).result(60) == 7


def test_only_a_running_job_can_be_overdue(executor):
    release, _ = block(executor, timeout=60)
    waiting = executor.submit(int, timeout=0)
    assert not executor.overdue()
    release.set()
    waiting.result(60)
    release, _ = block(executor, timeout=0.01)
    assert wait_for(executor.overdue)
    release.set()


def test_closing_fails_jobs_that_run_wait_or_come_later(executor):
    release, running = block(executor)
    waiting = executor.submit(int)
    executor.close(partial(Unavailable, "closed"))
    assert [type(future.exception(60)) for future in (running, waiting)] == [Unavailable] * 2
    with pytest.raises(Unavailable):
        executor.submit(int)
    release.set()
    assert executor.jobs == 0
