"""Ctrl-C at every point where CPython can deliver it, during each call of `Client.in_process`."""

import _thread
import gc
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest

from normserve import backends, errors
from normserve.client import Client
from normserve.runtime.store.memory import MemoryStore
from tests import marks
from tests.backends.devices import callers_queue
from tests.runtime.flaky import Script
from tests.servers import wait_for

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="it needs SIGUSR1")

RELU = {"input": {"shape": [-1]}, "activation": "relu"}
X = np.tile(np.float32([-1, 2]), 2**14)  # large enough for a pooled buffer
Y = np.maximum(X, 0)


class Alarm(Exception):
    """What a program's own handler for a timeout might raise."""


def interrupt(call, point, error=KeyboardInterrupt, times=1):
    """Raises `error` at the call's `point`-th check for signals. Returns False if the call ended before that.

    The handler makes its own signal pending again as its last step, so CPython runs it at every check in turn.
    """
    checks, active = 0, True

    def handler(*_):
        nonlocal checks
        if active:
            checks += 1
            if checks < point + times:
                (_,) = map(
                    _thread.interrupt_main, [signal.SIGUSR1]
                )  # Unlike a call, unpacking is followed by no check.
            if checks > point:
                raise error

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        try:
            _thread.interrupt_main(signal.SIGUSR1)
            call()
        finally:
            active = False
    except error:
        pass
    finally:
        signal.signal(signal.SIGUSR1, previous)
    return checks > point


def every_point(call, stride=1, **options):
    """Yields after each interrupted call, until one runs to its end."""
    for point in itertools.count(0, stride):
        if not interrupt(call, point, **options):
            assert point > 2
            return
        yield point


@pytest.fixture(autouse=True)
def no_hangs_and_no_stray_errors(monkeypatch):
    """Python discards an interrupt that lands in a finalizer. Any other discarded error fails the test."""

    def hung(*_):
        pytest.fail("a call hangs")

    discarded = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: discarded.append(report.exc_type))
    previous = signal.signal(signal.SIGALRM, hung)
    signal.alarm(600)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
    assert set(discarded) <= {KeyboardInterrupt, Alarm}


def engine_of(client):
    return client._transport._engine


def assert_idle(client):
    engine = engine_of(client)

    def is_idle():
        engine.memory.tidy()
        busy = [device.costs.backlog or device.session.runner.jobs for device in engine.pool.devices]
        return not (engine.memory.reserved or engine.memory.leased or any(busy))

    deadline = time.monotonic() + 10
    for attempt in itertools.count(1):
        if is_idle():
            break
        assert time.monotonic() < deadline, (engine.memory.reserved, engine.memory.leased)
        time.sleep(0.001)
        if not attempt % 20:
            gc.collect()
    assert all(device.state == "ready" and not device.faults for device in engine.pool.devices)


@pytest.fixture
def gpu(monkeypatch):
    """Makes `opencl` a stand-in for a real GPU, so that `auto` has a choice and keeps each device's costs."""
    script, discover = Script(), backends.discover
    monkeypatch.setattr(
        backends, "discover", lambda name, *a, **k: [script.adapter] if name == "opencl" else discover(name, *a, **k)
    )
    yield script
    script.released.set()


def open_client(names="cpu", **settings):
    client = Client.in_process(backends=names, threads=2, **{"memory_budget": "8MiB"} | settings)
    client.devices()  # waits until every device has started
    return client


def check_runs(client, device, **options):
    plan = client.configure("activation", **RELU, device=device)
    kept = client.run(plan, X)["output"]
    for _ in every_point(lambda: client.run(plan, -X), **options):
        # This run may overlap the abandoned one, which must not write to its output.
        result = client.run(plan, X)["output"]
        np.testing.assert_array_equal(result, Y)
        del result
    np.testing.assert_array_equal(kept, Y)
    del kept
    assert_idle(client)


@pytest.mark.parametrize("device", ["cpu", "auto", "opencl"])
@pytest.mark.parametrize(("error", "times"), [(KeyboardInterrupt, 1), (KeyboardInterrupt, 2), (Alarm, 1)])
def test_an_interrupted_run_leaves_nothing_behind(gpu, device, error, times):
    with open_client("cpu,opencl") as client:
        check_runs(client, device, error=error, times=times)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["opencl", "gles"])
def test_an_interrupted_run_leaves_nothing_behind_on_a_real_driver(backend):
    with open_client(f"cpu,{backend}") as client:
        if len(client.devices()) == 1:
            pytest.skip(f"there is no {backend} device")
        check_runs(client, backend)
        fields = {"input": X.reshape(-1, 8), "gamma": np.ones(8, np.float32), "epsilon": 1e-5, "device": backend}
        for _ in every_point(lambda: client.run_once("rms_normalization", **fields), stride=3):
            pass
        assert client.run_once("rms_normalization", **fields, verify=True).within_tolerance
        assert_idle(client)


@pytest.mark.parametrize(("error", "times"), [(KeyboardInterrupt, 1), (KeyboardInterrupt, 2), (Alarm, 1)])
@pytest.mark.parametrize("device", ["cpu", "auto", "opencl"])
def test_an_interrupted_function_goes_on_giving_right_results(gpu, device, error, times):
    with open_client("cpu,opencl") as client:
        relu, out = client.function(client.configure("activation", **RELU), device=device), np.empty_like(X)
        kept = [relu(X) for _ in range(5)]
        for call in (lambda: relu(-X), lambda: relu(-X, out=out), lambda: relu(input=-X, out={"output": out})):
            for _ in every_point(call, 1 if device == "cpu" else stride(), error=error, times=times):
                assert relu(X).tobytes() == relu(X, out=out).tobytes() == Y.tobytes()
        assert all(result.tobytes() == Y.tobytes() for result in kept)
        del kept
        assert_idle(client)


def test_an_interrupted_first_call_of_a_function_leaves_it_usable():
    with open_client() as client:
        relu, sizes = client.function(client.configure("activation", **RELU)), itertools.count(2**14, 300)
        for _ in every_point(lambda: relu(np.ones(next(sizes), np.float32)), stride()):
            size = next(sizes) - 300  # the shape that was interrupted
            for _ in range(2):
                assert relu(np.resize(X, size)).tobytes() == np.resize(Y, size).tobytes()
        assert_idle(client)


def test_an_interrupted_function_on_a_pyopencl_array_goes_on_giving_right_results():
    queue = callers_queue()
    from pyopencl.array import to_device

    with open_client() as client:
        relu, x = client.function(client.configure("activation", **RELU)), to_device(queue, X)
        relu(x[2:], out=(out := x.copy())[2:])  # These slices need temporary buffers.
        for _ in every_point(lambda: relu(x[2:], out=out[2:]), stride()):
            assert relu(x[2:]).get().tobytes() == Y[2:].tobytes()
        assert_idle(client)


def stride():
    """The quick tests take a sample of the points of long calls."""
    return 1 if marks.with_slow else 13


def test_an_interrupted_run_of_a_new_shape_leaves_the_caches_usable():
    with open_client() as client:
        plan, sizes = client.configure("activation", **RELU), itertools.count(2**14)
        for _ in every_point(lambda: client.run(plan, np.ones(next(sizes), np.float32)), stride()):
            assert client.run(plan, X[: (size := next(sizes))])["output"].tobytes() == Y[:size].tobytes()
        assert_idle(client)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.run_once("activation", input=X, activation="relu", verify=True),
        lambda client: client.validate("activation", **RELU),
        lambda client: client.compare("activation", input=X[:8], output=Y[:8], activation="relu"),
        lambda client: (client.plans(), client.plan("p"), client.devices(), client.info()),
    ],
    ids=["run_once", "validate", "compare", "listings"],
)
def test_other_interrupted_calls_leave_nothing_behind(call):
    with open_client(memory_budget="64MiB") as client:
        client.configure("activation", **RELU, name="p")
        call(client)
        settings = np.geterr()
        for _ in every_point(lambda: call(client), stride()):
            assert np.geterr() == settings
        call(client)
        assert_idle(client)


def test_an_interrupted_change_never_undoes_a_later_one():
    def configure(activation):
        return client.configure("activation", input={"shape": [-1]}, activation=activation, name="p", replace=True)

    with open_client() as client:
        configure("abs")
        for change, step in ((lambda: configure("abs"), stride()), (lambda: client.delete("p"), 1)):
            configure("relu")
            for _ in every_point(change, step):
                digest = configure("relu")["digest"]
                assert client.run("p", X).digest == client.plans()[0]["digest"] == digest
        assert_idle(client)


def press_ctrl_c_when(event):
    def press():
        event.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()


def test_a_change_waits_for_an_interrupted_one_that_is_still_in_the_store(monkeypatch):
    deleting, deleted, delete = threading.Event(), threading.Event(), MemoryStore.delete

    def slow_delete(store, name):
        deleting.set()
        time.sleep(0.3)
        try:
            return delete(store, name)
        finally:
            deleted.set()

    monkeypatch.setattr(MemoryStore, "delete", slow_delete)
    with open_client() as client:
        client.configure("activation", **RELU, name="p")
        press_ctrl_c_when(deleting)
        with pytest.raises(KeyboardInterrupt):
            client.delete("p")
        client.configure("activation", **RELU, name="p", replace=True)
        assert deleted.wait(10)
        assert [plan["id"] for plan in client.plans()] == ["p"]


def test_a_job_that_outlives_its_call_keeps_its_memory_until_it_ends(gpu):
    with open_client("cpu,opencl") as client:
        plan = client.configure("activation", **RELU)
        client.run(plan, X, device="opencl")
        press_ctrl_c_when(gpu.hang("download"))
        with pytest.raises(KeyboardInterrupt):
            client.run(plan, -X, device="opencl")
        result = client.run(plan, X, device="cpu")["output"]
        assert engine_of(client).memory.reserved >= X.nbytes
        gpu.released.set()
        wait_for(lambda: not engine_of(client).memory.reserved)
        np.testing.assert_array_equal(result, Y)


def test_a_repeated_gpu_run_skips_the_event_loop_and_still_moves_after_a_fault(gpu, monkeypatch):
    with open_client("cpu,opencl") as client:
        plan, (cpu, flaky) = client.configure("activation", **RELU), engine_of(client).pool.devices
        client.run(plan, X, device="opencl")
        with monkeypatch.context() as patch:
            patch.setattr(engine_of(client), "run", None)
            wait_for(lambda: flaky.session.runner.is_idle)
            assert client.run(plan, X, device="opencl")["output"].tobytes() == Y.tobytes()
        wait_for(lambda: flaky.session.runner.is_idle)
        monkeypatch.setattr(cpu.costs, "estimate", lambda _: 1e3)
        gpu.fail("launch")
        outputs = client.run(plan, X)
        assert (outputs.device, outputs["output"].tobytes()) == ("cpu:0", Y.tobytes())
        assert "launch" not in gpu.actions


def test_an_interrupt_as_results_and_plans_are_freed_leaks_no_memory(gpu):
    fields = {"input": {"shape": [-1, 2**15]}, "gamma": np.abs(X), "epsilon": 1e-5, "name": "p"}
    with open_client("cpu,opencl") as client:
        engine, buffers = engine_of(client), gpu.live_buffers
        for point in itertools.count():
            client.configure("rms_normalization", **fields)
            held = [client.run("p", X[None], device=device) for device in ("cpu", "opencl")]
            held.append(engine.registry.peek("p"))
            client.delete("p")
            if not interrupt(held.clear, point):
                break
            held.clear()
            assert_idle(client)
        assert point > 2
        thread = client._transport._thread
        thread.call(thread._pause)  # what a run does when it finds the budget full
        assert engine.registry.cache._live_bytes == 0
        assert not any(device.session._residents._values for device in engine.pool.devices)
        assert buffers <= gpu.live_buffers < buffers + point  # The stand-in does not count buffers that are dropped.


def test_an_interrupted_start_or_close_leaves_no_thread():
    open_client().close()
    before = set(threading.enumerate())
    for point in itertools.count():
        client = open_client()
        interrupted = interrupt(client.close, point)
        client.close()
        with pytest.raises(errors.Unavailable, match="closed"):
            client.plans()
        if not interrupted or point > 20:  # Later points repeat those of the wait.
            break
    for _ in every_point(lambda: Client.in_process(backends="cpu", threads=2, memory_budget="8MiB"), stride()):
        pass
    gc.collect()
    wait_for(lambda: set(threading.enumerate()) <= before)
