"""The device: buffers are host memory, and a launch returns when its work is done."""

import struct
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char

import numpy as np

from normserve.backends.base import Buffer, CompileError, Device, Launch, OutOfDeviceMemory
from normserve.backends.compiled import CompiledCode
from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import CACHE_LINE, Structure
from normserve.backends.cpu.loader import load
from normserve.backends.cpu.thread_pool import ThreadPool, pack_task
from normserve.backends.cpu.tiling import Tiling, tile
from normserve.kernels import Kernel
from normserve.tensors import DType


class HostBuffer(Buffer):
    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        # The first way takes a quarter of the time, which shows in a small run.
        self.address = addressof(c_char.from_buffer(memory.data)) if memory.flags.writeable else memory.ctypes.data

    def write(self, host: np.ndarray) -> None:
        self.memory[:] = host

    def read(self, host: np.ndarray) -> None:
        host[:] = self.memory

    def release(self) -> None:
        vars(self).clear()  # The address goes with the memory, so that a later launch raises.


class CpuDevice(Device):
    is_host = True
    # One job has the thread pool. The other runs alone beside it, so that a small one need not wait.
    concurrent_jobs = 2

    def __init__(self, threads: int, threads_now: Callable[[], int] | None = None) -> None:
        """`threads_now` says how many of the threads a launch may use just now, where processes share the cores.

        Each launch that is large enough for several threads calls it once. Results do not depend on its answer.
        """
        self._threads, self._threads_now = threads, threads_now
        self._pool = ThreadPool(threads)
        self._routines: CompiledCode[Structure, int] = CompiledCode(4096)

    def check(self, kernel: Kernel) -> str | None:
        if DType.FLOAT16 in (kernel.dtype, kernel.output_dtype) and not processor.CONVERTS_FLOAT16:
            return "this processor has no float16 conversions (F16C); use float32 or bfloat16"
        return None

    def compile(self, kernel: Kernel) -> Launch:
        tiling = tile(kernel, self._threads)
        return self._launch(kernel, tiling, self._routines.get(tiling.structure, lambda: _build(tiling.structure)))

    def bind(self, kernel: Kernel) -> Launch | None:
        tiling = tile(kernel, self._threads)
        routine = self._routines.find(tiling.structure)
        return self._launch(kernel, tiling, routine) if routine else None

    def _launch(self, kernel: Kernel, tiling: Tiling, routine: int) -> Launch:
        apart = in_place = [pack_task(routine, tiling.units, arguments) for arguments in tiling.passes]
        if (passes := tiling.passes_in_place) != tiling.passes:
            in_place = [pack_task(routine, tiling.units, arguments) for arguments in passes]
        pack = struct.Struct(f"{1 + len(kernel.inputs) + len(kernel.outputs)}P").pack
        run, scratch_bytes = self._pool.run, tiling.scratch_bytes
        most_threads, threads_now = tiling.threads, self._threads_now if tiling.threads > 1 else None

        def launch(inputs: Sequence[HostBuffer], outputs: Sequence[HostBuffer]) -> None:
            scratch = self.allocate(scratch_bytes) if scratch_bytes else None
            held, words = [], [scratch.address if scratch else 0]
            for buffer in (*inputs, *outputs):
                held.append(buffer.memory)  # Another thread may release the buffer while the kernel runs.
                words.append(buffer.address)
            addresses = pack(*words)
            threads = max(1, min(threads_now(), most_threads)) if threads_now else most_threads
            for task in in_place if inputs[0].address == outputs[0].address else apart:
                run(task, addresses, threads)

        return launch  # type: ignore[return-value]

    def allocate(self, nbytes: int) -> HostBuffer:
        try:
            memory = np.empty(nbytes + CACHE_LINE, np.uint8)
        except MemoryError as error:
            raise OutOfDeviceMemory(f"the host cannot allocate {nbytes:,} bytes") from error
        start = -memory.ctypes.data % CACHE_LINE
        return HostBuffer(memory[start : start + nbytes])

    def borrow(self, host: np.ndarray) -> HostBuffer:
        return HostBuffer(host)

    def finish(self) -> None:
        """Launches are synchronous."""

    def trim(self) -> None:
        """Nothing is pooled."""

    def close(self) -> None:
        self._pool.close()


def _build(structure: Structure) -> int:
    try:
        return load(structure)
    except (MemoryError, OSError):  # These may pass, so they are not held against the structure.
        raise
    except Exception as error:  # LLVM raises RuntimeError, and Numba has classes of its own.
        raise CompileError(f"{' '.join(structure)} did not compile: {error}") from error
