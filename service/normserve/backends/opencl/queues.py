"""Queues work on a caller's own command queue, for `pyopencl.array.Array`. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array

from normserve.backends.buffer_pool import BufferPool, size_class
from normserve.backends.opencl.device import OpenCLLaunch
from normserve.backends.opencl.dispatch import VECTOR_BYTES

Temporaries = BufferPool[tuple[cl.Buffer, cl.Event]]
"""Idle buffers that no caller ever sees, each with the event after which it may be written again."""

_HOST_MEMORY = cl.mem_flags.USE_HOST_PTR
_HOST_MEMORY_OR_READ_ONLY = _HOST_MEMORY | cl.mem_flags.READ_ONLY
_PARENT = cl.mem_info.ASSOCIATED_MEMOBJECT


class BufferSpan(NamedTuple):
    """The bytes of an array, within the buffer that holds them. A sub-buffer counts as a part of its parent."""

    buffer: int
    start: int
    end: int

    @classmethod
    def of(cls, array: Any) -> "BufferSpan":
        memory, start = array.base_data, array.offset
        if (parent := memory.get_info(_PARENT)) is not None:
            memory, start = parent, start + memory.get_info(cl.mem_info.OFFSET)
        return cls(memory.int_ptr, start, start + array.nbytes)

    def overlaps(self, other: "BufferSpan") -> bool:
        return self.buffer == other.buffer and self.start < other.end and other.start < self.end


def is_in_a_buffer(array: Any) -> bool:
    """False for an array in shared virtual memory. An empty array has no memory at all."""
    return array.base_data is None or isinstance(array.base_data, cl.MemoryObjectHolder)


def is_usable_directly(array: Any) -> bool:
    """Whether a kernel can take the array's buffer as it is: the offset is 0, and the memory is aligned for vectors."""
    memory = array.base_data
    if array.offset:
        return False
    return not memory.flags & _HOST_MEMORY or not memory.get_host_array((1,), np.uint8).ctypes.data % VECTOR_BYTES


def plain_buffer(array: Any) -> Any:
    """The array's buffer, or None for an array with an offset, or in a read-only buffer, sub-buffer or host memory."""
    memory = array.base_data
    if array.offset or not isinstance(memory, cl.MemoryObjectHolder):
        return None
    is_plain = not memory.flags & _HOST_MEMORY_OR_READ_ONLY and memory.get_info(_PARENT) is None
    return memory if is_plain else None


def new_result(queue: cl.CommandQueue, allocator: Callable[[int], Any] | None, nbytes: int) -> Any:
    """Allocates a result for the caller to keep. It uses the input's allocator, as pyopencl's own operations do.

    We keep no pool for this. Another of the caller's queues may still be reading a buffer that Python has dropped, and
    only the driver knows when that ends.
    """
    return allocator(nbytes) if allocator else cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)


def is_read_only(array: Any) -> bool:
    return array.base_data is not None and bool(array.base_data.flags & cl.mem_flags.READ_ONLY)


def upload(context: cl.Context, host: np.ndarray) -> cl.Buffer:
    """A new buffer with a copy of flat bytes. It uses no queue, and so waits for none."""
    return cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=host)


class Commands:
    """The commands of one run. Each waits for the one before, so the queue may be an out-of-order one."""

    def __init__(
        self, queue: cl.CommandQueue, allocator: Callable[[int], Any] | None, after: list[cl.Event], pool: Temporaries
    ) -> None:
        self._queue, self._allocator, self._after, self._pool = queue, allocator, after, pool
        self._temporaries: list[tuple[cl.Buffer, int]] = []

    def result(self, nbytes: int) -> Any:
        return new_result(self._queue, self._allocator, nbytes)

    def temporary(self, nbytes: int) -> cl.Buffer:
        size = size_class(nbytes)
        if idle := self._pool.take(size):
            memory, last_use = idle
            self._after.append(last_use)
        else:
            memory = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)
        self._temporaries.append((memory, size))
        return memory

    def copy(self, target: Any, source: Any, nbytes: int, target_offset: int = 0, source_offset: int = 0) -> None:
        offsets = {"dst_offset": target_offset, "src_offset": source_offset}
        self._after = [cl.enqueue_copy(self._queue, target, source, byte_count=nbytes, wait_for=self._after, **offsets)]

    def launch(self, launch: OpenCLLaunch, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        scratch = self.temporary(launch.scratch_bytes) if launch.scratch_bytes else None
        for event in launch.on_queue(self._queue, inputs, outputs, scratch, self._after):
            self._after = [event]

    def submit(self) -> list[cl.Event]:
        """Sends the commands to the device, and returns the events to wait for until they have all finished."""
        self._queue.flush()
        for memory, size in self._temporaries:
            self._pool.give((memory, self._after[0]), size)
        return self._after

    def array(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return pyopencl.array.Array(
            self._queue, shape, dtype, allocator=self._allocator, data=memory, events=self._after.copy()
        )
