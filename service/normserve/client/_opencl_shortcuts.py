"""Repeats a run of one kernel on one `pyopencl.array.Array` without repeating its checks, as `_shortcuts` does.

The checks matter even beside a long kernel: if the caller waits for each result, the device is idle while they run.
"""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from normserve.backends.opencl.device import OpenCLLaunch
from normserve.backends.opencl.queues import new_result, plain_buffer
from normserve.interrupt_safe import put_bounded

_MAX_SHORTCUTS = 256


class _QueueShortcut(NamedTuple):
    launch: OpenCLLaunch
    table: tuple[cl.Buffer, ...]
    """The coefficients, if the kernel has any."""
    may_overwrite: bool
    shape: tuple[int, ...]
    """This and the fields below describe the result."""
    dtype: np.dtype
    strides: tuple[int, ...]
    nbytes: int


def _key(array: Any, out: Any) -> Hashable:
    """A launch keeps its context alive, so no other context can come to have the same address."""
    form = array.context.int_ptr, array.queue.device.int_ptr, array.shape, array.strides, array.dtype
    return form if out is None else (form, out.context.int_ptr, out.shape, out.strides, out.dtype)


class QueueShortcuts:
    def __init__(self) -> None:
        self._known: dict[Hashable, _QueueShortcut] = {}
        """Only writing takes the lock."""
        self._lock = threading.Lock()

    def learn(
        self, array: Any, result: Any, is_out: bool, launch: OpenCLLaunch, table: Any, may_overwrite: bool
    ) -> None:
        form = result.shape, result.dtype, result.strides, result.nbytes
        shortcut = _QueueShortcut(launch, () if table is None else (table,), may_overwrite, *form)
        with self._lock:
            put_bounded(self._known, _key(array, result if is_out else None), shortcut, _MAX_SHORTCUTS)

    def run_one(self, array: Any, out: Any) -> Any:
        """Queues the kernel and returns its result, or does nothing and returns None."""
        if type(array) is not Array or (queue := array.queue) is None or not (out is None or type(out) is Array):
            return None
        if (known := self._known.get(_key(array, out))) is None or (source := plain_buffer(array)) is None:
            return None
        try:
            if out is None:
                target, after = new_result(queue, array.allocator, known.nbytes), array.events
            elif (target := plain_buffer(out)) is None or (
                target.int_ptr == source.int_ptr and not known.may_overwrite
            ):
                return None
            else:
                after = array.events + out.events
            *_, event = known.launch.on_queue(queue, (source, *known.table), (target,), None, after)
        except cl.Error:  # Nothing has been queued. The full run meets the same failure, and reports it.
            return None
        queue.flush()
        if out is None:
            fields: dict[str, Any] = {"allocator": array.allocator, "data": target, "strides": known.strides}
            return Array(queue, known.shape, known.dtype, events=[event], **fields)
        out.events[:] = [event]
        return out
