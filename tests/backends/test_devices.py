"""The harness itself: that it notices what a bad kernel does, and an absent back end."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from normserve.backends.base import BackendAbsent
from tests.backends import devices

DATA = np.arange(5, dtype=np.float32)
HOST = SimpleNamespace(
    is_host=True,
    borrow=lambda host: SimpleNamespace(address=host.ctypes.data, release=lambda: None),
    finish=lambda: None,
)


def copy(inputs, outputs):
    ctypes.memmove(outputs[0].address, inputs[0].address, DATA.nbytes)


@pytest.mark.parametrize(
    ("victim", "offset", "message"),
    [(1, -1, "before a buffer"), (1, DATA.nbytes, "past a buffer"), (0, 0, "an input"), (2, 0, "an input")],
)
def test_a_stray_write_is_noticed(victim, offset, message):
    def launch(inputs, outputs):
        copy(inputs, outputs)
        buffers = inputs[0], outputs[0], inputs[1]
        ctypes.memset(buffers[victim].address + offset, 1, 1)

    assert devices.same_bits(devices.run(HOST, copy, DATA, DATA, lend=True), DATA)
    with pytest.raises(AssertionError, match=message):
        devices.run(HOST, launch, DATA, DATA, lend=True)


def test_what_is_not_written_stays_poison():
    assert (devices.run(HOST, lambda *buffers: None, DATA, None, lend=True) > 1e36).all()


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("cpu", pytest.skip), ("cpu, GLES", pytest.fail)])
def test_an_absent_back_end_is_skipped_unless_required(monkeypatch, required, outcome):
    monkeypatch.setattr(devices, "_discovered", lambda backend: BackendAbsent("no EGL"))
    monkeypatch.setenv("REQUIRE_BACKENDS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="gles is absent: no EGL") as caught:
        devices.adapter(*devices.device_ids("gles"))
    assert caught.type is outcome.Exception
