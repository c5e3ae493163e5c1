"""The worker threads that help a launch. They run machine code (`jit/thread_pool.py`) and never need the GIL.

A `ThreadPoolExecutor` takes some 80 µs longer to start and join a launch. With it, on two cores, group norm of
2×320×64×64 takes 1.7 times as long, layer norm of 4096×768 1.3 times, and batch norm of 1×64×56×56 8 times.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p

import numpy as np

from normserve.backends.base import DeviceFault
from normserve.backends.cpu.abi import CALL_ADDRESSES, CALL_TASK, CLOSED, LINE, TEAM_MEMBER, WAKE_LOCK, WORKERS
from normserve.backends.cpu.loader import load
from normserve.tensors import address_of, aligned_bytes

# CPython's own locks are the one portable way to sleep that both Python and the machine code can reach.
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


def pack_task(routine: int, units: int, arguments: tuple) -> bytes:
    """`arguments` is one of the named tuples of `abi`, which `jit.intrinsics.unpack` reads back."""
    codes = "".join("d" if kind is float else "q" for kind in type(arguments).__annotations__.values())
    return struct.pack(f"qq{codes}", routine, units, *arguments)


def call_packer(task: bytes, operands: int) -> Callable[..., bytes]:
    """Returns `pack(state, threads, team, scratch, *addresses, task)`, which lays out a call as `abi` describes it."""
    words = CALL_ADDRESSES + 1 + operands
    return struct.Struct(f"{words}q{8 * (CALL_TASK - words)}x{len(task)}s").pack


class ThreadPool:
    """`run(call)` takes what `call_packer` packed, releases the GIL, and returns when every unit is done.

    Any number of threads may call it at once. The `threads − 1` workers help one of them at a time.
    """

    def __init__(self, threads: int) -> None:
        self._state = aligned_bytes(8 * (WORKERS + threads * LINE)).view(np.int64)
        self._state[:] = 0
        self._state[TEAM_MEMBER] = load(("team_member",))
        self.state_address = address = address_of(self._state)
        self.run = ctypes.CFUNCTYPE(None, c_char_p)(load(("run_task",)))
        worker_loop = ctypes.CFUNCTYPE(None, c_void_p, c_int64)(load(("worker_loop",)))

        # The finalizer is made before any worker starts, because the shared state must outlive them all.
        workers: dict[int, threading.Thread] = {}
        self.close = weakref.finalize(self, _stop, self._state, workers)
        for index in range(1, threads):
            self._state[WORKERS + index * LINE + WAKE_LOCK] = wake_lock = _new_lock()
            _acquire(wake_lock, 0)
            worker = threading.Thread(target=worker_loop, args=(address, index), name=f"cpu-{index}", daemon=True)
            try:
                worker.start()
            except RuntimeError as error:
                self.close()
                raise DeviceFault(f"the system started only {index} of {threads} threads; use fewer threads") from error
            workers[wake_lock] = worker


def _stop(state: np.ndarray, workers: dict[int, threading.Thread]) -> None:
    """End the workers. A launch that is under way, or comes later, does all its units itself."""
    state[CLOSED] = 1
    for wake_lock, worker in workers.items():
        _release(wake_lock)
        worker.join()
