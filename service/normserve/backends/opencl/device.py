"""An open OpenCL device."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyopencl as cl

from normserve.backends.base import Buffer, Device, DeviceFault, Launch, OutOfDeviceMemory
from normserve.backends.opencl import affine, statistics, window
from normserve.backends.opencl.faults import translated
from normserve.backends.opencl.pool import Pool
from normserve.backends.opencl.programs import Program, Programs
from normserve.backends.opencl.steps import MAX_ELEMENTS, VECTOR_BYTES, Limits, Operand, Step, power_of_two_within
from normserve.backends.opencl.transfers import Transfers
from normserve.kernels import Affine, Kernel, Statistics, Window
from normserve.tensors import DType

MAX_IDLE_BYTES = 4 * 2**30
MAX_IDLE_HOST_BYTES = 64 * 2**20
"""For a device whose memory is the host's, where the server's budget does not count it."""


def plan(kernel: Kernel, limits: Limits) -> list[Step]:
    match kernel:
        case Affine():
            return affine.steps(kernel, limits)
        case Window():
            return window.steps(kernel, limits)
        case Statistics():
            return statistics.steps(kernel, limits)
    raise NotImplementedError(kernel)


class OpenCLBuffer(Buffer):
    def __init__(self, device: "OpenCLDevice", memory: cl.Buffer) -> None:
        self._device = device
        self.memory: cl.Buffer | None = memory

    def write(self, host: np.ndarray) -> None:
        assert self.memory is not None
        self._device.finish()  # A launch may still be using this memory, also for its last owner.
        with translated(f"upload {host.size:,} bytes"):
            self._device.transfers.upload(self.memory, host)

    def read(self, host: np.ndarray) -> None:
        assert self.memory is not None
        self._device.finish()
        with translated(f"download {host.size:,} bytes"):
            self._device.transfers.download(self.memory, host)

    def release(self) -> None:
        memory, self.memory = self.memory, None
        if memory is not None:
            self._device.pool.give(memory)


class OpenCLDevice(Device):
    """Every launch goes through one queue, in order, so memory can return to the pool while it is still in use."""

    def __init__(self, device: cl.Device, threads: int, emulated: bool) -> None:
        with translated("open the device"):
            context = cl.Context([device])
            group = min(device.max_work_group_size, device.max_work_item_sizes[0])
            self.limits = Limits(power_of_two_within(group), device.local_mem_size)
            self._largest = device.max_mem_alloc_size // VECTOR_BYTES * VECTOR_BYTES
            shared = emulated or device.host_unified_memory
            cap = min(device.global_mem_size // 4, MAX_IDLE_HOST_BYTES if shared else MAX_IDLE_BYTES)
            self.queue = cl.CommandQueue(context)
            self.pool = Pool(context, self._largest, cap)
            self._programs = Programs(context)
            self.transfers = Transfers(context, stagers=0 if shared else threads)
        self.workers = 1 if shared else 3  # One job uploads and another downloads while a third computes.
        self._emulated = emulated
        self._launching = threading.Lock()
        self.events: list[cl.Event] = []
        """Those of the latest launch."""

    def check(self, kernel: Kernel) -> str | None:
        if kernel.dtype is DType.FLOAT64:
            return "float64 runs on cpu only"
        if kernel.conversion or kernel.residual or not isinstance(kernel, Affine | Window | Statistics):
            return "OpenCL has no kernels for integers, output_dtype, images or residuals; use cpu"
        if kernel.size > MAX_ELEMENTS:
            return f"{kernel.size:,} elements are more than the {MAX_ELEMENTS:,} that OpenCL kernels index; use cpu"
        scratch_bytes = max(step.scratch_bytes for step in plan(kernel, self.limits))
        needed = max(scratch_bytes, *(operand.nbytes for operand in (*kernel.inputs, *kernel.outputs)))
        if needed > self._largest:
            return f"it needs a buffer of {needed:,} bytes, and this device allows {self._largest:,}; use cpu"
        return None

    def compile(self, kernel: Kernel) -> Launch:
        prepared = self._prepare(kernel)
        scratch_bytes = max(step.scratch_bytes for step, _ in prepared)

        def launch(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
            source, target, table = inputs[0], outputs[0], inputs[-1] if kernel.coefficients else None
            scratch = self.allocate(scratch_bytes) if scratch_bytes else None
            operands = [_memory(buffer) for buffer in (source, target, table, scratch)]
            try:
                with self._launching, translated("launch a kernel"):
                    events: list[cl.Event] = []
                    for step, program in prepared:
                        arguments = [operands[each] if isinstance(each, Operand) else each for each in step.arguments]
                        # Recorded step by step, so that `finish` covers a launch that fails halfway.
                        self.events = events = [*events, program.enqueue(self.queue, step.items, arguments)]
                    self.queue.flush()
            finally:
                if scratch:
                    scratch.release()

        return launch

    def _prepare(self, kernel: Kernel) -> list[tuple[Step, Program]]:
        limits = self.limits
        while limits.group:
            prepared = []
            for step in plan(kernel, limits):
                if not (program := self._programs.prepare(step)):
                    limits = replace(limits, group=step.structure.group // 2)
                    break
                prepared.append((step, program))
            else:
                return prepared
        raise DeviceFault("the OpenCL driver allows this kernel no work-items at all")

    def allocate(self, nbytes: int) -> Buffer:
        with translated(f"allocate {nbytes:,} bytes"):
            if nbytes > self._largest:
                raise OutOfDeviceMemory(
                    f"{nbytes:,} bytes are more than the {self._largest:,} of this device's buffers"
                )
            return OpenCLBuffer(self, self.pool.take(nbytes))

    def pin(self, nbytes: int) -> np.ndarray | None:
        if not self._emulated:
            with suppress(cl.Error):  # Pinned memory is scarce, and ordinary memory still works.
                return self.transfers.pin(nbytes)
        return None

    def finish(self) -> None:
        with translated("finish a kernel"):
            for event in self.events:
                event.wait()

    def trim(self) -> None:
        self.pool.clear()

    def close(self) -> None:
        """Waits for nothing, as the device may hang. The context ends with the last buffer or pinned array."""
        self.pool.cap = 0
        self.pool.clear()
        self._programs.clear()
        self.transfers.close()


def _memory(buffer: Buffer | None) -> cl.Buffer | None:
    if buffer is None:
        return None
    assert isinstance(buffer, OpenCLBuffer) and buffer.memory is not None  # noqa: PT018
    return buffer.memory
