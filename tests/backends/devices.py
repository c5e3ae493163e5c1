"""Finds the devices to test, and runs a kernel on one with its memory watched."""

import os
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

from normserve.backends import discover
from normserve.backends.base import BackendAbsent
from normserve.tensors import raw_bytes

# Phones have GLES 3.1, and Mesa would offer 3.2.
os.environ.setdefault("MESA_GLES_VERSION_OVERRIDE", "3.1")

POISON = 0x7B  # huge but finite in every dtype, so that it passes for no right answer, not even NaN
GUARD = 256


@cache
def _discovered(backend):
    try:
        return discover(backend, threads=2)
    except Exception as error:  # told by that back end's own tests, so that the others still run
        return error


def device_ids(*backends):
    """`cpu:0` and so on. A back end that has no device keeps one id, under which its tests say why."""
    counts = {name: len(found) if isinstance(found := _discovered(name), list) else 1 for name in backends}
    return [f"{name}:{index}" for name, count in counts.items() for index in range(count)]


def adapter(device_id):
    """Skips the test if the back end is absent, or fails it if REQUIRE_BACKENDS names that one."""
    backend, index = device_id.split(":")
    found = _discovered(backend)
    if isinstance(found, BackendAbsent):
        required = os.environ.get("REQUIRE_BACKENDS", "").lower().replace(",", " ").split()
        (pytest.fail if backend in required else pytest.skip)(f"{backend} is absent: {found}")
    if isinstance(found, Exception):
        raise found
    return found[int(index)]


class _Memory:
    """A device's buffer that starts as `contents`: lent host memory between guards where possible, else its own."""

    def __init__(self, device, contents, *, lend, writable):
        self.like, self.buffer = contents, None
        if lend:
            # One element past a cache line: all the alignment that a request's body promises.
            self.guarded = np.full(contents.nbytes + 3 * GUARD, POISON, np.uint8)
            start = GUARD + -self.guarded.ctypes.data % 64 + contents.itemsize
            self.inside = slice(start, start + contents.nbytes)
            host = self.guarded[self.inside]
            host[:] = raw_bytes(contents)
            host.flags.writeable = writable
            self.buffer = device.borrow(host)
        self.lent = self.buffer is not None
        if not self.lent:
            self.buffer = device.allocate(contents.nbytes)
            self.buffer.write(raw_bytes(contents))

    def read(self):
        if self.lent:
            assert (self.guarded[: self.inside.start] == POISON).all(), "the kernel wrote before a buffer"
            assert (self.guarded[self.inside.stop :] == POISON).all(), "the kernel wrote past a buffer"
            found = self.guarded[self.inside].copy()
        else:
            self.buffer.read(found := np.empty(self.like.nbytes, np.uint8))
        return found.view(self.like.dtype).reshape(self.like.shape)


def borrows(device):
    if buffer := device.borrow(np.zeros(64, np.uint8)):
        buffer.release()
    return buffer is not None


def run(device, launch, data, table, *, in_place=False, lend=False):
    """The result of one launch, which must leave all but its target as it was."""
    with ExitStack() as stack:

        def place(contents, writable):
            memory = _Memory(device, contents, lend=lend, writable=writable)
            stack.callback(memory.buffer.release)
            return memory

        source = place(data, in_place)
        poison = np.full(data.nbytes, POISON, np.uint8).view(data.dtype).reshape(data.shape)
        target = source if in_place else place(poison, True)
        coefficients = None if table is None else place(table, False)
        launch([memory.buffer for memory in (source, coefficients) if memory], [target.buffer])
        device.finish()
        for memory in {source, coefficients} - {target, None}:
            assert same_bits(memory.read(), memory.like), "the kernel changed its source or its table"
        return target.read()


def same_bits(one, other):
    return np.array_equal(raw_bytes(one), raw_bytes(other))
