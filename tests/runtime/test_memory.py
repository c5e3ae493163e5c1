import threading

import numpy as np
import pytest

from normserve.errors import Busy, TooLarge
from normserve.runtime.memory import Memory, Reservation

MIB = 2**20


@pytest.fixture
def memory():
    return Memory(64 * MIB)


def test_a_full_budget_is_busy_and_more_than_all_of_it_is_too_large(memory):
    with Reservation(memory) as first, Reservation(memory) as second:
        first.grow(40 * MIB)
        with pytest.raises(Busy):
            second.grow(30 * MIB)
        with pytest.raises(TooLarge):
            first.grow(25 * MIB)
        assert memory.reserved == 40 * MIB
    assert memory.reserved == 0


def test_the_last_sixteenth_is_for_small_requests(memory):
    Reservation(memory).grow(60 * MIB)
    with pytest.raises(Busy):
        Reservation(memory).grow(MIB + 1)
    for _ in range(4):
        Reservation(memory).grow(MIB)
    with pytest.raises(Busy):
        Reservation(memory).grow(1)


def test_a_request_of_nearly_the_whole_budget_runs_beside_small_ones(memory):
    Reservation(memory).grow(1000)
    Reservation(memory).grow(63 * MIB)
    assert memory.reserved == 63 * MIB + 1000


def test_memory_that_was_reserved_ahead_or_is_reused_cannot_be_refused(memory):
    with Reservation(memory) as reservation:
        reservation.reserve_ahead(30 * MIB)
        Reservation(memory).grow(30 * MIB)
        reservation.grow(25 * MIB)
        reservation.reuse(20 * MIB)
        reservation.grow(22 * MIB)
        assert (reservation.nbytes, reservation.wanted) == (30 * MIB, 27 * MIB)
    assert memory.reserved == 30 * MIB


def test_a_reservation_lasts_until_its_last_holder_ends(memory):
    with Reservation(memory) as reservation:
        reservation.grow(MIB)
        reservation.__enter__()
    assert memory.reserved == MIB
    reservation.__exit__()
    assert memory.reserved == 0


@pytest.mark.parametrize("view", [lambda a: a[8:].view(np.float32).reshape(2, -1)[1], lambda a: a[1:].data[5:]])
def test_a_buffer_is_reused_only_when_its_last_view_has_died(memory, view):
    leased = memory.lease(MIB)
    address, kept = leased.ctypes.data, view(leased)
    del leased
    other = memory.lease(MIB)
    assert other.ctypes.data != address
    del kept
    assert memory.lease(MIB).ctypes.data == address


@pytest.mark.parametrize("nbytes", [0, 1, 2**16 - 1, 2**16, MIB - 1, MIB + 4096, MIB + 4097, 3_211_392])
def test_a_lease_has_its_size_and_wastes_little(memory, nbytes):
    leased = memory.lease(nbytes)
    leased[:] = 1
    assert leased.shape == (nbytes,)
    assert memory.leased <= nbytes * 9 // 8 + 4096


def test_idle_buffers_are_freed_for_other_sizes_and_for_unpooled_memory(memory):
    for size in range(10, 50, 3):
        with Reservation(memory) as reservation:
            reservation.grow(size * MIB, leased=True)
            memory.lease(size * MIB)
            assert memory.pooled + memory.leased <= memory.budget
    memory.tidy()
    assert memory.pooled > 40 * MIB
    Reservation(memory).grow(30 * MIB)
    assert memory.pooled <= 34 * MIB


def test_a_device_gets_pinned_buffers_and_they_are_pooled_too(memory):
    pinned = []

    def pin(nbytes):
        pinned.append(np.empty(nbytes, np.uint8))
        return pinned[-1]

    memory.lease(MIB)
    assert [memory.lease(MIB, pin).ctypes.data for _ in range(2)] == [pinned[0].ctypes.data] * 2


def test_a_buffer_that_outlives_its_request_counts_as_unreserved(memory):
    with Reservation(memory) as reservation:
        reservation.grow(2 * MIB, leased=True)
        leased = memory.lease(MIB)
        assert memory.unreserved_bytes() == 0
    assert memory.unreserved_bytes() >= MIB
    del leased
    assert memory.unreserved_bytes() == 0


def test_a_failed_allocation_is_not_counted(memory):
    with pytest.raises(MemoryError):
        memory.lease(2**60)
    assert memory.leased == 0


def test_threads_never_share_a_buffer_and_give_all_back(memory):
    wrong = []

    def work(mark):
        for _ in range(300):
            with Reservation(memory) as reservation:
                reservation.grow(2**17, leased=True)
                leased = memory.lease(2**17)
                leased[:] = mark
                wrong.append((leased != mark).any())

    threads = [threading.Thread(target=work, args=(mark,)) for mark in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    memory.tidy()
    assert (len(wrong), any(wrong), memory.reserved, memory.leased) == (1200, False, 0, 0)
