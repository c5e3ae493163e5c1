"""A forked child that makes an in-process client of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")

PROGRAM = """if True:
    import atexit, ctypes, gc, os, signal, sys
    from normserve.client import Client
    from normserve.errors import Unavailable

    backend, state = sys.argv[1:]
    relu = {"input": [-1, 2], "activation": "relu"}
    parent = Client.in_process(backends=["cpu", backend])
    if state != "starting":
        if not any(device["backend"] == backend for device in parent.devices()):
            sys.exit(77)
        parent.run_once("activation", **relu, device=backend)
    if state == "closed":
        parent.close()
        del parent
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if state == "open":
            parent.run_once("activation", **relu, device=backend)
        print("status", status)
        sys.exit()
    signal.alarm(100)
    parent = None
    gc.collect()
    atexit.register(print, "atexit ran")
    client = Client.in_process()
    assert client.run_once("activation", **relu)["output"].tolist() == [0, 2]
    print("backends", *sorted({device["backend"] for device in client.devices()}))
    for name in ("opencl", "gles"):
        try:
            client.run_once("activation", **relu, device=name)
        except Unavailable as error:
            print(error.detail)
    ctypes.CDLL(None).puts(b"C's buffer was flushed")
    sys.exit(5)"""


def fork(backend, state):
    done = subprocess.run([sys.executable, "-c", PROGRAM, backend, state], capture_output=True, text=True, timeout=300)
    if done.returncode == 77:
        pytest.skip(f"there is no {backend} device")
    assert done.returncode == 0, done.stderr
    for line in ("atexit ran", "C's buffer was flushed", "status 5"):
        assert line in done.stdout, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("backend", ["opencl", "gles"])
@pytest.mark.parametrize("state", [pytest.param("open", marks=pytest.mark.slow), "closed"])
def test_the_child_of_a_process_that_opened_a_driver_gets_the_cpu_and_exits_cleanly(backend, state):
    output = fork(backend, state)
    assert "backends cpu\n" in output
    for name in ("opencl", "gles"):
        assert f"{name} is absent: this process was forked from one that had opened {backend}" in output


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["opencl", "gles"])
def test_a_fork_while_a_driver_is_loading_is_safe(backend):
    assert "backends cpu" in fork(backend, "starting")


@pytest.mark.slow
def test_the_child_of_a_process_that_used_only_the_cpu_may_open_drivers():
    assert "forked" not in fork("cpu", "open")
