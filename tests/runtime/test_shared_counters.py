import os
import select
import sys
import threading

import pytest

from normserve.errors import Busy
from normserve.runtime import memory, shared_counters
from normserve.runtime.memory import Memory, Reservation
from normserve.runtime.shared_counters import SharedCounters
from tests.servers import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

SMALL, LARGE = 4096, 2**24


@pytest.mark.parametrize(
    ("others", "share"),
    [((0, 0, 0), 16), ((SMALL, SMALL, 0), 14), ((LARGE, 0, 0), 8), ((LARGE, SMALL, LARGE), 5), ((LARGE,) * 20, 1)],
)
def test_a_large_job_gets_the_threads_that_other_workers_leave(others, share):
    counters = SharedCounters.create(1 + len(others))
    counters.reserved[0] = LARGE
    for index, nbytes in enumerate(others, 1):
        SharedCounters(counters.descriptors, index).reserved[index] = nbytes
    assert counters.thread_share(16) == share


@pytest.mark.parametrize("old_libc", [False, True])
def test_counters_are_shared_on_a_system_with_no_memfd_create(monkeypatch, old_libc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if old_libc:
        monkeypatch.setattr(shared_counters.ctypes, "CDLL", lambda *_, **__: object())
    counters = SharedCounters.create(2)
    theirs = SharedCounters(counters.descriptors, 1)
    theirs.reserved[1] = 7
    theirs.store_folder_seen.set()
    assert list(counters.reserved) == [0, 7]
    counters.clear(1)
    assert (counters.store_folder_seen.is_set(), counters.declared_plans_stored.is_set()) == (True, False)


def test_a_large_plan_in_an_idle_workers_cache_takes_no_threads():
    counters = SharedCounters.create(2)
    Memory(2 * LARGE, SharedCounters(counters.descriptors, 1)).charge(LARGE)
    assert counters.thread_share(16) == 16


def test_other_workers_never_see_the_bytes_of_a_refused_request():
    class Watched(list):
        most = 0

        def __setitem__(self, index, nbytes):
            super().__setitem__(index, nbytes)
            self.most = max(self.most, sum(self))

    counters = SharedCounters.create(2)
    counters.reserved = Watched([0, LARGE])
    with pytest.raises(Busy):
        Reservation(Memory(LARGE + SMALL, counters)).grow(LARGE)
    assert counters.reserved.most <= LARGE


def test_freed_room_goes_to_the_waiting_worker_that_holds_least(monkeypatch):
    monkeypatch.setattr(shared_counters, "_WAITING_NANOSECONDS", 60 * 10**9)
    counters = SharedCounters.create(2)
    busy, idle = (Memory(LARGE * 5 // 2, SharedCounters(counters.descriptors, index)) for index in range(2))
    (held := Reservation(busy)).grow(2 * LARGE)
    assert not idle.has_turn(LARGE)
    held.shrink(LARGE)
    assert not busy.has_turn(LARGE)
    assert idle.has_turn(LARGE)
    assert busy.has_turn(LARGE)


def test_a_worker_that_has_stopped_waiting_for_memory_delays_no_other():
    counters = SharedCounters.create(2)
    busy, hung = (Memory(LARGE * 5 // 2, SharedCounters(counters.descriptors, index)) for index in range(2))
    Reservation(busy).grow(LARGE)
    assert not hung.has_turn(2 * LARGE)
    wait_for(lambda: busy.has_turn(LARGE), 5)


@pytest.fixture
def two_workers():
    """Two workers. The second has an idle buffer, which leaves no room in the budget for another."""
    counters = SharedCounters.create(2)
    theirs = SharedCounters(counters.descriptors, 1)
    first, second = Memory(LARGE * 3 // 2, counters), Memory(LARGE * 3 // 2, theirs)
    second.lease(LARGE)
    assert second.tidy()
    return first, second, theirs.wake_up


def test_a_worker_allocates_only_when_another_has_given_up_its_idle_buffer(two_workers, monkeypatch):
    monkeypatch.setattr(memory, "_HANDOVER_SECONDS", 60)
    first, second, wake_up = two_workers

    def answer_late():
        select.select([wake_up], [], [], 60)
        threading.Timer(0.05, second.tidy).start()

    threading.Thread(target=answer_late).start()
    first.lease(LARGE)
    assert second.pooled == 0


def test_a_worker_that_does_not_answer_holds_up_no_other(two_workers):
    first, second, _ = two_workers
    assert first.lease(LARGE).nbytes == LARGE
    assert second.pooled >= LARGE


def test_a_buffer_that_outlives_its_request_counts_in_every_worker(two_workers):
    first, second, wake_up = two_workers
    reply = second.lease(LARGE)
    assert not first.can_admit(LARGE)
    assert select.select([wake_up], [], [], 0)[0]
    del reply
    second.tidy()
    assert first.can_admit(LARGE)
