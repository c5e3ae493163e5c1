"""Finds the devices to test, and runs a kernel on one with its memory watched."""

import os
from contextlib import ExitStack
from functools import cache
from itertools import combinations

import numpy as np
import pytest

from normserve.backends import discover
from normserve.backends.base import BackendAbsent
from normserve.tensors import Descriptor, raw_bytes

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


def callers_queue(properties=0):
    """A queue in a new context on the first OpenCL device, as a user of pyopencl would make it."""
    name = adapter("opencl:0").name
    import pyopencl as cl

    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    context = cl.Context([next(device for device in devices if device.name.strip() == name)])
    return cl.CommandQueue(context, properties=properties)


class _Memory:
    """A device's buffer that starts as `contents`: lent host memory between guards where possible, else its own."""

    def __init__(self, device, contents, *, lend, writable):
        self.like, self.buffer = contents, None
        if lend:
            # One element past a cache line is all the alignment that a request's body promises. OpenCL needs a vector.
            self.guarded = np.full(contents.nbytes + 3 * GUARD, POISON, np.uint8)
            start = GUARD + -self.guarded.ctypes.data % 64 + (contents.itemsize if device.is_host else 16)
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


def run_operands(device, launch, inputs, outputs, *, overwrite=(), lend=False):
    """The results of one launch, which must leave all else as it was.

    `outputs` has a descriptor for each, and `overwrite` the positions at which an output takes its input's memory.
    """
    with ExitStack() as stack:

        def place(contents, writable):
            memory = _Memory(device, contents, lend=lend, writable=writable)
            stack.callback(memory.buffer.release)
            return memory

        sources = [place(array, position in overwrite) for position, array in enumerate(inputs)]
        targets = [
            sources[position] if position in overwrite else place(_poison(output), True)
            for position, output in enumerate(outputs)
        ]
        launch([memory.buffer for memory in sources], [memory.buffer for memory in targets])
        device.finish()
        for memory in set(sources) - set(targets):
            assert same_bits(memory.read(), memory.like), "the kernel changed an input"
        results = zip(targets, outputs, strict=True)
        return [raw_bytes(memory.read()).view(output.dtype.numpy).reshape(output.shape) for memory, output in results]


def _poison(tensor):
    return np.full(tensor.nbytes, POISON, np.uint8).view(tensor.dtype.numpy)


def run(device, launch, data, table, *, in_place=False, lend=False):
    """The same for a kernel whose one output is like its data."""
    inputs = [data] if table is None else [data, table]
    return run_operands(device, launch, inputs, [Descriptor.of(data)], overwrite=[0] * in_place, lend=lend)[0]


def lowered(case):
    return case.model.lower(case.descriptors(case.tensors))


def _parameters(case, values):
    return {slot.name: values[slot.name] for slot in case.model.slots if not slot.streamed and slot.name in values}


def kernel_inputs(case, values):
    streamed = [values[slot.name] for slot in case.model.slots if slot.streamed and slot.name in values]
    table = case.model.coefficients(_parameters(case, values), case.dtype, case.quantization)
    return streamed if table is None else [*streamed, table]


def hold_to(case, device):
    """Runs a case on the device's own memory, on lent memory, and with each choice of outputs written in place."""
    values, kernel, model = case.values(), lowered(case), case.model
    assert device.check(kernel) is None
    inputs, parameters = kernel_inputs(case, values), _parameters(case, values)
    derived = {name: case.dtype.compute.round(value) for name, value in model.derive(parameters).items()}
    outputs = {
        name: each for name, each in model.infer_outputs(case.descriptors(values)).items() if name not in derived
    }

    may = [position for position in range(len(outputs)) if kernel.may_overwrite(position)]
    ways = [{}] + [{"lend": True}] * borrows(device)
    ways += [{"overwrite": chosen, "lend": True} for count in (1, 2) for chosen in combinations(may, count)]
    launch, checked = device.compile(kernel), None
    for way in ways:
        print(kernel, way)
        results = run_operands(device, launch, inputs, outputs.values(), **way)
        if checked is None or not all(map(same_bits, results, checked)):
            case.check(values, dict(zip(outputs, results, strict=True)) | derived)
            checked = results


def same_bits(one, other):
    return np.array_equal(raw_bytes(one), raw_bytes(other))
