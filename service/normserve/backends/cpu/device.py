"""The device: buffers are host memory, and a launch returns when its work is done."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from normserve.backends.base import Buffer, CompileError, Device, HostLaunch, Launch, OutOfDeviceMemory
from normserve.backends.compiled import CompiledCode
from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import Structure
from normserve.backends.cpu.loader import load
from normserve.backends.cpu.thread_pool import ThreadPool, call_packer, pack_task
from normserve.backends.cpu.tiling import Tiling, tile
from normserve.kernels import Kernel
from normserve.tensors import CACHE_LINE, DType, address_of, aligned_bytes


class HostBuffer(Buffer):
    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory

    def write(self, host: np.ndarray) -> None:
        self.memory[:] = host

    def read(self, host: np.ndarray) -> None:
        host[:] = self.memory

    def release(self) -> None:
        vars(self).clear()  # A later launch on this buffer raises.


class CpuLaunch(HostLaunch):
    def __init__(
        self, kernel: Kernel, tiling: Tiling, routine: int, pool: ThreadPool, threads_now: Callable[[], int] | None
    ) -> None:
        apart = in_place = [pack_task(routine, tiling.units, arguments) for arguments in tiling.passes]
        if (passes := tiling.passes_in_place) != tiling.passes:
            in_place = [pack_task(routine, tiling.units, arguments) for arguments in passes]
        first_output, scratch_bytes, most_threads = len(kernel.inputs), tiling.scratch_bytes, tiling.threads
        pack = call_packer(apart[0], first_output + len(kernel.outputs))
        threads_now = threads_now if most_threads > 1 else None

        def at(team: int, *addresses: int) -> None:
            scratch_address = 0
            if scratch_bytes:
                scratch = np.empty(scratch_bytes + CACHE_LINE, np.uint8)
                scratch_address = (address_of(scratch) + CACHE_LINE) & -CACHE_LINE
            threads = max(1, min(threads_now(), most_threads)) if threads_now else most_threads
            for task in in_place if addresses[0] == addresses[first_output] else apart:
                pool.run(pack(pool.state_address, threads, team, scratch_address, *addresses, task))

        state, task, task_in_place = pool.state_address, apart[0], in_place[0]

        def at_in_one_pass(team: int, *addresses: int) -> None:
            """The usual case, in which the steps above would take a tenth of a small call's time."""
            chosen = task_in_place if addresses[0] == addresses[first_output] else task
            pool.run(pack(state, most_threads, team, 0, *addresses, chosen))

        self.threads = most_threads
        self.at = at if scratch_bytes or threads_now or len(apart) > 1 else at_in_one_pass

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        # The arrays are held here, because another thread may release a buffer while the kernel runs.
        held = [cast(HostBuffer, buffer).memory for buffer in (*inputs, *outputs)]
        self.at(0, *map(address_of, held))


class CpuDevice(Device):
    is_host = True
    # One job uses the thread pool. A second runs on its own thread, so that a small job need not wait for a large one.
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
        return CpuLaunch(kernel, tiling, routine, self._pool, self._threads_now)

    def allocate(self, nbytes: int) -> HostBuffer:
        try:
            return HostBuffer(aligned_bytes(nbytes))
        except MemoryError as error:
            raise OutOfDeviceMemory(f"the host cannot allocate {nbytes:,} bytes") from error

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
    except (MemoryError, OSError):  # These errors may be temporary, so they are not cached as a failure to compile.
        raise
    except Exception as error:  # LLVM raises RuntimeError, and Numba has classes of its own.
        raise CompileError(f"{' '.join(structure)} did not compile: {error}") from error
