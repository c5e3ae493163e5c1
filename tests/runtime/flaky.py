"""A fake GPU that fails or hangs when a test says so. It runs the CPU's kernels on memory of its own."""

import threading
from collections import Counter

import numpy as np

from normserve import backends
from normserve.backends.base import Adapter, Buffer, Device, DeviceFault


class Script:
    """The failures and hangs to inject at each step, such as "launch". They also apply to a reopened device."""

    def __init__(self, emulated=False):
        self.actions, self.calls = {}, Counter()
        self.live_buffers = 0
        self.released = threading.Event()
        self.wrong = ()
        """The dtypes whose results are wrong."""
        self.binds = False
        """Whether a known structure is bound without the step "compile"."""
        self.adapter = Adapter("flaky", lambda: FlakyDevice(self), emulated)

    def step(self, name):
        self.calls[name] += 1
        if action := self.actions.get(name):
            action()

    def fail(self, step, error=DeviceFault, times=1):
        def action():
            nonlocal times
            if (times := times - 1) <= 0:
                del self.actions[step]
            raise error(f"injected at {step}")

        self.actions[step] = action

    def hang(self, step):
        """The event is set once a thread is stuck."""
        stuck = threading.Event()

        def action():
            del self.actions[step]
            stuck.set()
            self.released.wait()

        self.actions[step] = action
        return stuck


class FlakyBuffer(Buffer):
    def __init__(self, script, nbytes):
        self.script, self.memory = script, np.full(nbytes, 0x7B, np.uint8)
        script.live_buffers += 1

    def write(self, host):
        self.script.step("upload")
        self.memory[:] = host

    def read(self, host):
        host[:] = 0x7B  # A failed download has already overwritten part of the host's array.
        self.script.step("download")
        host[:] = self.memory

    def release(self):
        self.script.live_buffers -= 1
        del self.memory


class FlakyDevice(Device):
    def __init__(self, script):
        script.step("open")
        self.script, self.cpu = script, backends.discover("cpu", 1)[0].open()

    def check(self, kernel):
        return "float64 runs on cpu" if kernel.dtype == "float64" else None

    def compile(self, kernel):
        self.script.step("compile")
        return self._launch(kernel, self.cpu.compile(kernel))

    def bind(self, kernel):
        real = self.script.binds and self.cpu.bind(kernel)
        return self._launch(kernel, real) if real else None

    def _launch(self, kernel, real):
        def launch(inputs, outputs):
            real(*([self.cpu.borrow(buffer.memory) for buffer in buffers] for buffers in (inputs, outputs)))
            if kernel.dtype in self.script.wrong:
                outputs[0].memory[-1] ^= 0x40
            self.script.step("launch")

        return launch

    def allocate(self, nbytes):
        self.script.step("allocate")
        return FlakyBuffer(self.script, nbytes)

    def finish(self):
        self.script.step("finish")

    def trim(self):
        self.script.step("trim")

    def close(self):
        self.script.step("close")
        self.cpu.close()
