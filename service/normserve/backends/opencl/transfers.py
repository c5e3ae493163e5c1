"""Copies between the host and a device. Each direction has its own queue, so two jobs can use the bus at once."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

STAGE_BYTES = 4 * 2**20
MAX_STAGERS = 8

Mover = Callable[[cl.Buffer, np.ndarray, int], None]
Pieces = SimpleQueue[tuple[Callable[[], None], Future[None]] | None]
"""The queue of pieces to copy. A None tells one stager thread to exit."""


class Transfers:
    """Uploads and downloads for one device.

    A driver copies pageable memory through a pinned buffer on a single thread. For large arrays, `stagers` threads do
    that copying in parallel instead, each through its own pinned buffer.
    """

    def __init__(self, context: cl.Context, stagers: int) -> None:
        self._context = context
        self._up, self._down, self._maps = (cl.CommandQueue(context) for _ in range(3))
        self._pinned: dict[int, int] = {}
        self._own = threading.local()
        self._stagers = min(stagers, MAX_STAGERS) if stagers > 1 else 0
        self._pieces: Pieces = SimpleQueue()
        self._closing = threading.Lock()
        # Daemons, unlike an executor's threads, so that a driver that hangs cannot hold up the exit.
        for _ in range(self._stagers):
            threading.Thread(target=_serve, args=(self._pieces,), name="opencl-stager", daemon=True).start()

    def close(self) -> None:
        """Lets the stager threads finish their queued pieces and exit. Later transfers go straight to the driver."""
        with self._closing:
            for _ in range(self._stagers):
                self._pieces.put(None)
            self._stagers = 0

    def pin(self, nbytes: int) -> np.ndarray:
        """The array keeps the mapping alive, and the mapping its buffer and context."""
        memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
        # pyopencl's annotations leave out the event that comes with the array.
        mapped: Any = cl.enqueue_map_buffer(self._maps, memory, both_ways, 0, (nbytes,), np.dtype(np.uint8))
        array = mapped[0]
        self._pinned[array.ctypes.data] = nbytes
        weakref.finalize(array, self._pinned.pop, array.ctypes.data, None)
        return array

    def upload(self, memory: cl.Buffer, host: np.ndarray) -> None:
        self._move(memory, host, self._write, self._write_staged)

    def download(self, memory: cl.Buffer, host: np.ndarray) -> None:
        self._move(memory, host, self._read, self._read_staged)

    def _move(self, memory: cl.Buffer, host: np.ndarray, direct: Mover, staged: Mover) -> None:
        pieces: list[Future[None]] = []
        with self._closing:
            if self._stagers and host.size >= 2 * STAGE_BYTES and not self._is_pinned(host):
                for at in range(0, host.size, STAGE_BYTES):
                    pieces.append(Future())
                    self._pieces.put((partial(staged, memory, host[at : at + STAGE_BYTES], at), pieces[-1]))
        if not pieces:
            return direct(memory, host, 0)
        wait(pieces)  # Even after a failure: no piece may touch `host` once this returns.
        for piece in pieces:
            piece.result()

    def _is_pinned(self, host: np.ndarray) -> bool:
        address = host.ctypes.data
        return any(start <= address < start + size for start, size in self._pinned.copy().items())

    def _write(self, memory: cl.Buffer, host: np.ndarray, offset: int) -> None:
        cl.enqueue_copy(self._up, memory, host, dst_offset=offset, is_blocking=False).wait()

    def _read(self, memory: cl.Buffer, host: np.ndarray, offset: int) -> None:
        cl.enqueue_copy(self._down, host, memory, src_offset=offset, is_blocking=False).wait()

    def _write_staged(self, memory: cl.Buffer, host: np.ndarray, offset: int) -> None:
        stage = self._stage(host.size)
        np.copyto(stage, host)
        self._write(memory, stage, offset)

    def _read_staged(self, memory: cl.Buffer, host: np.ndarray, offset: int) -> None:
        stage = self._stage(host.size)
        self._read(memory, stage, offset)
        np.copyto(host, stage)

    def _stage(self, nbytes: int) -> np.ndarray:
        if not hasattr(self._own, "stage"):
            self._own.stage = self.pin(STAGE_BYTES)
        return self._own.stage[:nbytes]


def _serve(pieces: Pieces) -> None:
    while piece := pieces.get():
        move, done = piece
        try:
            move()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)
        del piece, move, done  # A pooled host array returns to its pool only when the last reference is gone.
