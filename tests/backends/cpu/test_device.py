"""Buffers, and launches from several threads."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from normserve.backends import discover
from normserve.backends.base import DeviceFault, OutOfDeviceMemory
from normserve.backends.cpu.abi import CALL_THREADS
from normserve.kernels import Affine
from normserve.tensors import raw_bytes
from tests.cases.case import F32

BACKENDS = ("cpu",)


def counter(device, size):
    """An array of zeros, and a call that adds 1 to it in place: a unit that runs twice or never shows for good."""
    data, table = np.zeros(size, np.float32), device.borrow(raw_bytes(np.float32([0, 1, 1])))
    launch, buffer = device.compile(Affine(F32, 1, 1, 1, size)), device.borrow(raw_bytes(data))
    return data, lambda: launch([buffer, table], [buffer])


def test_the_adapter_tells_what_it_is():
    (adapter,) = discover("cpu", 3)
    assert adapter.name
    assert not adapter.emulated
    assert adapter.details["threads"] == 3


@pytest.mark.parametrize("threads", [1, 4])
def test_threads_start_with_the_device_and_end_with_it(threads):
    before = set(threading.enumerate())
    device = discover("cpu", threads)[0].open()
    data, add = counter(device, 500_000)
    add()
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == threads - 1
    device.close()
    device.close()
    assert not any(helper.is_alive() for helper in helpers)
    add()
    assert (data == 2).all()


def test_no_thread_outlives_a_device_that_could_not_start_them_all(monkeypatch):
    start, started = threading.Thread.start, []

    def only_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        start(thread)
        started.append(thread)

    monkeypatch.setattr(threading.Thread, "start", only_two)
    with pytest.raises(DeviceFault, match="fewer threads"):
        discover("cpu", 4)[0].open()
    assert [thread.is_alive() for thread in started] == [False, False]


def test_launches_from_many_threads_while_the_helpers_sleep_and_wake():
    device = discover("cpu", 4)[0].open()

    def count(size):
        data, add = counter(device, size)
        for turn in range(300):
            add()
            assert data[0] == data[-1] == turn + 1
            time.sleep(turn % 3 * 2e-4)
        return np.unique(data).tolist()

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(count, [100, 40_001, 70_003, 300_007, 1_000_003])) == [[300]] * 5
    device.close()


def test_a_launch_uses_as_many_threads_as_it_is_allowed_just_then():
    allowed, used = iter([4, 1, 2, 99, 0]), []
    device = discover("cpu", 4, lambda: next(allowed))[0].open()
    run = device._pool.run
    device._pool.run = lambda call: (used.append(np.frombuffer(call, np.int64)[CALL_THREADS]), run(call))
    data, add = counter(device, 500_000)
    for _ in range(5):
        add()
    counter(device, 100)[1]()  # too small to ask
    device.close()
    assert used == [4, 1, 2, 4, 1, 1]
    assert (data == 5).all()


def test_python_runs_while_a_kernel_does(device):
    data, add = counter(device, 20_000_000)
    seen_midway, stop = False, time.monotonic() + 30
    with ThreadPoolExecutor(1) as pool:
        while not seen_midway and time.monotonic() < stop:
            launched = pool.submit(add)
            while not launched.done():
                samples = data[::1_000_000].tolist()  # One step for the interpreter: no launch fits inside it.
                seen_midway |= len(set(samples)) > 1
    assert seen_midway


def test_a_released_buffer_lets_go_of_its_memory_and_cannot_be_launched_on(device):
    host = np.zeros(64, np.uint8)
    buffer, watch = device.borrow(host), weakref.ref(host)
    del host
    assert watch() is not None
    buffer.release()
    buffer.release()
    assert watch() is None
    with pytest.raises(AttributeError):
        device.compile(Affine(F32, 1, 1, 1, 16))([buffer, device.allocate(12)], [buffer])


def test_too_much_memory_is_no_fault(device):
    with pytest.raises(OutOfDeviceMemory):
        device.allocate(2**60)
