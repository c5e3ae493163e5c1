"""What a back end provides. Every method may be called from any thread, and translates its driver's errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from normserve.kernels import Kernel


class BackendAbsent(Exception):
    """No device was found. The text says why, and what to install."""


class DeviceFault(Exception):
    """A transfer or launch failed, or the driver can no longer work. The device is closed and opened afresh."""


class CompileError(Exception):
    """One structure does not compile on this device, or compiles to wrong code. The device serves the others still."""


class OutOfDeviceMemory(Exception):
    """No fault: the job may be tried again after `Device.trim`."""


class Buffer(ABC):
    """Memory that a device's kernels can use. `host` is always flat uint8 of exactly the buffer's size."""

    @abstractmethod
    def write(self, host: np.ndarray) -> None:
        """Copy in; returns once `host` is no longer needed."""

    @abstractmethod
    def read(self, host: np.ndarray) -> None:
        """Copy out, after all that was launched; returns once `host` is filled."""

    @abstractmethod
    def release(self) -> None:
        """Give the memory back. Never raises or waits for the device, and is harmless after `Device.close`."""


Launch = Callable[[Sequence[Buffer], Sequence[Buffer]], None]
"""Queues a kernel on (inputs, outputs): a buffer for each of `kernel.inputs` and `kernel.outputs`."""


@dataclass(frozen=True)
class DriverLaunch:
    """A launch of programs that a driver compiled. The runtime checks them on known answers before their first use."""

    programs: frozenset[Hashable]
    """A key for each program that it runs. Equal keys mean the same source and the same defines."""
    enqueue: Launch

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self.enqueue(inputs, outputs)


class HostLaunch(ABC):
    """A launch on the host's own processors, which can also be given its operands as bare addresses."""

    at: Callable[..., None]
    """`at(team, *addresses)` returns when the kernel is done. The caller keeps the operands alive until then.

    There is an address for each of `kernel.inputs` and `kernel.outputs`. `team` is 0 to use the device's own threads,
    or else an OpenMP team from `backends.cpu.thread_pool.openmp_team`. Results do not depend on that choice.
    """

    @abstractmethod
    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None: ...


class Device(ABC):
    """An open device. It runs launches in order."""

    concurrent_jobs: int = 1
    """How many jobs it can usefully run at once. No more threads than that are given jobs to launch on it.

    Beside them, a thread that has compiled a `DriverLaunch` runs small trials of it.
    """
    is_host: bool = False
    """Whether no driver stands between: it borrows every array, and each of its launches is a `HostLaunch`."""

    @abstractmethod
    def check(self, kernel: Kernel) -> str | None:
        """Why this kernel cannot run here, or None. Makes no call to the driver."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> Launch:
        """Bind a kernel's numbers to its compiled code. Slow the first time that a structure is seen, then cheap.

        All compiling happens here and none in the launch. A launch holds no device memory between calls.
        """

    def bind(self, kernel: Kernel) -> Launch | None:
        """As `compile` if the kernel's structure is compiled already, and None if not. It never waits for a compile."""
        return None

    def bind_in_pieces(self, kernel: Kernel, elements: int) -> Launch | None:
        """As `bind`, but as if the driver's limits allowed only about so many elements at a time.

        This lets a small tensor reach the code that is there for huge ones. It is None if the device never cuts one up.
        """
        return None

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of `nbytes` > 0 with arbitrary contents."""

    def borrow(self, host: np.ndarray) -> Buffer | None:
        """`host` itself as a buffer, if kernels can work on it where it lies.

        It is flat uint8, aligned to its elements' size, and may be read-only if it is never an output.
        A launch that uses it has ended when it returns, and its results are then in `host`.
        """
        return None

    def pin(self, nbytes: int) -> np.ndarray | None:
        """Flat uint8 host memory that transfers faster, if there is such. It stays valid for as long as it is held."""
        return None

    @abstractmethod
    def finish(self) -> None:
        """Wait for all that was launched."""

    @abstractmethod
    def trim(self) -> None:
        """Free pooled memory."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class Adapter:
    """A device that was found. A back end's `discover(threads)` returns a list of these, or raises `BackendAbsent`."""

    name: str
    open: Callable[[], Device]
    emulated: bool = False
    """A GPU interface that runs on the host's processors, such as PoCL or llvmpipe."""
    details: Mapping[str, str | int] = field(default_factory=dict)
