"""An open OpenCL device."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl

from normserve.backends.base import Buffer, CompileError, Device, DriverLaunch, Launch, OutOfDeviceMemory
from normserve.backends.buffer_pool import MAX_IDLE_HOST_BYTES, BufferPool, size_class
from normserve.backends.opencl import affine, image, lookup, statistics, window
from normserve.backends.opencl.dispatch import (
    MAX_ELEMENTS,
    VECTOR_BYTES,
    Dispatch,
    GroupLimits,
    Role,
    power_of_two_within,
)
from normserve.backends.opencl.errors import translated
from normserve.backends.opencl.pocl import PoclCompiler
from normserve.backends.opencl.programs import Program, Programs
from normserve.backends.opencl.transfers import Transfers
from normserve.kernels import Affine, Image, Kernel, Lookup, Statistics, Window
from normserve.tensors import DType

MAX_IDLE_BYTES = 4 * 2**30

ProgramOf = Callable[[Dispatch], Program | None]


def dispatches_of(kernel: Kernel, limits: GroupLimits) -> list[Dispatch]:
    match kernel:
        case Affine():
            return affine.dispatches(kernel, limits)
        case Window():
            return window.dispatches(kernel, limits)
        case Statistics():
            return statistics.dispatches(kernel, limits)
        case Image():
            return image.dispatches(kernel, limits)
        case Lookup():
            return lookup.dispatches(kernel, limits)


@dataclass(frozen=True)
class OpenCLLaunch(DriverLaunch):
    on_queue: Callable[..., Iterator[cl.Event]]
    """`on_queue(queue, inputs, outputs, scratch, after)` queues the dispatches in turn, and yields the event of each.

    It takes pyopencl's own buffers and any queue of their context. The first dispatch waits for the events `after`.
    """
    scratch_bytes: int


class OpenCLBuffer(Buffer):
    def __init__(self, device: "OpenCLDevice", memory: cl.Buffer, size: int, borrowed: bool = False) -> None:
        self._device, self._size, self.borrowed = device, size, borrowed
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
        if memory is not None and not self.borrowed:
            self._device.pool.give(memory, self._size)


class OpenCLDevice(Device):
    """Every launch goes through one queue, in order, so memory can return to the pool while it is still in use."""

    def __init__(
        self,
        device: cl.Device,
        threads: int,
        emulated: bool,
        pocl: PoclCompiler | None,
        callers_context: cl.Context | None = None,
    ) -> None:
        """The buffers of `callers_context` are not padded to whole vectors, so kernels treat them as borrowed."""
        with translated("open the device"):
            context = self._context = callers_context or cl.Context([device])
            group = min(device.max_work_group_size, device.max_work_item_sizes[0])
            subnormals = bool(device.single_fp_config & cl.device_fp_config.DENORM)
            self.limits = GroupLimits(power_of_two_within(group), device.local_mem_size, subnormals)
            self._largest = device.max_mem_alloc_size // VECTOR_BYTES * VECTOR_BYTES
            shared = self._shares_memory = emulated or bool(device.host_unified_memory)
            cap = min(device.global_mem_size // 4, MAX_IDLE_HOST_BYTES if shared else MAX_IDLE_BYTES)
            self.queue = cl.CommandQueue(context)
            # The driver frees a buffer that the pool drops once the launches that use it have ended.
            self.pool: BufferPool[cl.Buffer] = BufferPool(cap)
            self._programs = Programs(context, pocl, borrows=shared or bool(callers_context))
            self.transfers = Transfers(context, stagers=0 if shared else threads)
        self.concurrent_jobs = 1 if shared else 3  # One job uploads and another downloads while a third computes.
        self._launching = threading.Lock()
        self.events: list[cl.Event] = []
        """The events of the latest launch."""

    def check(self, kernel: Kernel) -> str | None:
        if kernel.dtype is DType.FLOAT64:
            return "float64 runs on cpu only"
        if kernel.size > MAX_ELEMENTS:
            return f"{kernel.size:,} elements are more than the {MAX_ELEMENTS:,} that OpenCL kernels index; use cpu"
        scratch_bytes = max(dispatch.scratch_bytes for dispatch in dispatches_of(kernel, self.limits))
        needed = max(scratch_bytes, *(operand.nbytes for operand in (*kernel.inputs, *kernel.outputs)))
        if needed > self._largest:
            return f"it needs a buffer of {needed:,} bytes, and this device allows {self._largest:,}; use cpu"
        return None

    def compile(self, kernel: Kernel) -> Launch:
        launch = self._launch_of(kernel, self._programs.compile)
        assert launch is not None
        return launch

    def bind(self, kernel: Kernel) -> Launch | None:
        return self._launch_of(kernel, self._programs.find)

    def _launch_of(self, kernel: Kernel, program_of: ProgramOf) -> Launch | None:
        if (prepared := self._prepare(kernel, program_of)) is None:
            return None
        scratch_bytes = max(dispatch.scratch_bytes for dispatch, _ in prepared)

        has_table = kernel.coefficients is not None

        def on_queue(
            queue: cl.CommandQueue, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any, after: list[cl.Event]
        ) -> Iterator[cl.Event]:
            residual, sums = (inputs[1], outputs[1]) if kernel.residual else (None, None)
            # In the order of Role.
            operands = inputs[0], residual, outputs[0], sums, inputs[-1] if has_table else None, scratch
            for dispatch, program in prepared:
                arguments: list[Any] = [operands[each] if type(each) is Role else each for each in dispatch.arguments]
                after = [program.enqueue(queue, dispatch.items, arguments, after)]
                yield after[0]

        def launch(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
            scratch = self.allocate(scratch_bytes) if scratch_bytes else None
            sources, targets = ([_own(buffer).memory for buffer in buffers] for buffers in (inputs, outputs))
            try:
                with self._launching, translated("launch a kernel"):
                    events: list[cl.Event] = []
                    for event in on_queue(self.queue, sources, targets, _own(scratch).memory if scratch else None, []):
                        # Recorded after each dispatch, so that `finish` covers a launch that fails halfway.
                        self.events = events = [*events, event]
                    self.queue.flush()
                    for output in map(_own, outputs):
                        if output.borrowed and output.memory:
                            self._show_to_host(output.memory)
            finally:
                if scratch:
                    scratch.release()
                if any(_own(buffer).borrowed for buffer in (*inputs, *outputs)):
                    self.finish()  # The caller may free its arrays as soon as this returns.

        return OpenCLLaunch(frozenset(dispatch.structure for dispatch, _ in prepared), launch, on_queue, scratch_bytes)

    def _show_to_host(self, memory: cl.Buffer) -> None:
        """Maps the buffer, since OpenCL updates a borrowed array only then. If the kernel wrote there, nothing is
        copied.
        """
        # pyopencl's annotations leave out the event that comes with the array.
        mapped: Any = cl.enqueue_map_buffer(
            self.queue, memory, cl.map_flags.READ, 0, (memory.size,), np.dtype(np.uint8)
        )
        mapped[0].base.release(self.queue).wait()

    def _prepare(self, kernel: Kernel, program_of: ProgramOf) -> list[tuple[Dispatch, Program]] | None:
        """The dispatches with their programs, for the largest work-groups that the driver allows each program."""
        limits = self.limits
        while limits.group:
            prepared = []
            for dispatch in dispatches_of(kernel, limits):
                if (program := program_of(dispatch)) is None:
                    return None
                if not program.fits:
                    limits = replace(limits, group=dispatch.structure.group // 2)
                    break
                prepared.append((dispatch, program))
            else:
                return prepared
        raise CompileError("the OpenCL driver allows this kernel no work-items at all")

    def allocate(self, nbytes: int) -> Buffer:
        with translated(f"allocate {nbytes:,} bytes"):
            if nbytes > self._largest:
                raise OutOfDeviceMemory(
                    f"{nbytes:,} bytes are more than the {self._largest:,} of this device's buffers"
                )
            # This is a whole number of vectors, because kernels load the end of a tensor as a full vector.
            size = min(size_class(nbytes), self._largest)
            memory = self.pool.take(size) or cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            return OpenCLBuffer(self, memory, size)

    def borrow(self, host: np.ndarray) -> Buffer | None:
        if not self._shares_memory or host.ctypes.data % VECTOR_BYTES:
            return None
        access = cl.mem_flags.READ_WRITE if host.flags.writeable else cl.mem_flags.READ_ONLY
        with translated(f"borrow {host.size:,} bytes"):
            memory = cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        return OpenCLBuffer(self, memory, host.size, borrowed=True)

    def pin(self, nbytes: int) -> np.ndarray | None:
        if not self._shares_memory:
            with suppress(cl.Error):  # Pinned memory is scarce, and ordinary memory still works.
                return self.transfers.pin(nbytes)
        return None

    def finish(self) -> None:
        with translated("finish a kernel"):
            for event in self.events:
                event.wait()

    def trim(self) -> None:
        self.pool.shrink()

    def close(self) -> None:
        """Closes without waiting, since the device may hang. The context lives until its last buffer or pinned array
        goes.
        """
        self.pool.cap = 0
        self.pool.shrink()
        self._programs.close()
        self.transfers.close()


def _own(buffer: Buffer) -> OpenCLBuffer:
    assert isinstance(buffer, OpenCLBuffer) and buffer.memory is not None  # noqa: PT018
    return buffer
