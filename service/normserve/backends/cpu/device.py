"""The device: buffers are host memory, and a launch returns when its work is done."""

from collections.abc import Sequence

import numpy as np

from normserve.backends.base import Buffer, CompileError, Device, Launch, OutOfDeviceMemory
from normserve.backends.compiled import CompiledCode
from normserve.backends.cpu import processor
from normserve.backends.cpu.loader import Structure, load
from normserve.backends.cpu.team import Team, order
from normserve.backends.cpu.tiling import Tiling, tile
from normserve.kernels import Kernel
from normserve.tensors import DType

CACHE_LINE = 64


class HostBuffer(Buffer):
    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.address = memory.ctypes.data

    def write(self, host: np.ndarray) -> None:
        self.memory[:] = host

    def read(self, host: np.ndarray) -> None:
        host[:] = self.memory

    def release(self) -> None:
        vars(self).clear()  # The address goes with the memory, so that a later launch raises.


class CpuDevice(Device):
    workers = 2  # One job has the team. The other runs beside it, so that a small one need not wait.

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._team = Team(threads)
        self._routines: CompiledCode[Structure, int] = CompiledCode(4096)

    def check(self, kernel: Kernel) -> str | None:
        if kernel.dtype is DType.FLOAT16 and not processor.CONVERTS_FLOAT16:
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
        orders = [order(routine, tiling.units, tiling.threads, numbers) for numbers in tiling.passes]
        team, scratch_bytes = self._team, tiling.scratch_bytes

        def launch(inputs: Sequence[HostBuffer], outputs: Sequence[HostBuffer]) -> None:
            source, target, table = inputs[0], outputs[0], inputs[-1] if kernel.coefficients else None
            held = source.memory, target.memory, table and table.memory  # Another thread may release the buffers.
            scratch = self.allocate(scratch_bytes) if scratch_bytes else None
            for each in orders:
                team.run(each, source.address, target.address, table and table.address, scratch and scratch.address)
            del held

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
        self._team.close()


def _build(structure: Structure) -> int:
    try:
        return load(structure)
    except (MemoryError, OSError):  # These may pass, so they are not held against the structure.
        raise
    except Exception as error:  # LLVM raises RuntimeError, and Numba has classes of its own.
        raise CompileError(f"{' '.join(structure)} did not compile: {error}") from error
