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
    """One kernel structure fails to compile on this device, or compiles to wrong code. Other kernels still run
    there.
    """


class OutOfDeviceMemory(Exception):
    """The device ran out of memory but still works. The job may be tried again after `Device.trim`."""


class Buffer(ABC):
    """Memory that a device's kernels can use. `host` is always flat uint8 of exactly the buffer's size."""

    @abstractmethod
    def write(self, host: np.ndarray) -> None:
        """Copies `host` into the buffer, and returns once `host` is no longer needed."""

    @abstractmethod
    def read(self, host: np.ndarray) -> None:
        """Waits for earlier launches, copies the buffer into `host`, and returns once `host` is filled."""

    @abstractmethod
    def release(self) -> None:
        """Frees the memory. It never raises or waits for the device, and it is safe to call after `Device.close`."""


Launch = Callable[[Sequence[Buffer], Sequence[Buffer]], None]
"""Queues a kernel on (inputs, outputs): a buffer for each of `kernel.inputs` and `kernel.outputs`."""


@dataclass(frozen=True)
class DriverLaunch:
    """A launch of programs that a driver compiled. The runtime checks them on known answers before their first use."""

    programs: frozenset[Hashable]
    """A key for each program that the launch runs. Equal keys mean the same source and the same preprocessor
    defines.
    """
    enqueue: Launch

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self.enqueue(inputs, outputs)


class HostLaunch(ABC):
    """A launch on the host's own processors, which can also be given its operands as bare addresses."""

    threads: int
    """The most threads that it uses."""
    at: Callable[..., None]
    """`at(team, *addresses)` returns when the kernel is done. The caller keeps the operands alive until then.

    There is an address for each of `kernel.inputs` and `kernel.outputs`. `team` is 0 to use the device's own threads,
    or else the address of a `backends.cpu.openmp.Team`. Results do not depend on that choice.
    """

    @abstractmethod
    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None: ...


class Device(ABC):
    """An open device. It runs launches in order."""

    concurrent_jobs: int = 1
    """How many jobs the device can usefully run at once. The runtime launches jobs on at most this many threads.

    In addition, a thread that has just compiled a `DriverLaunch` runs small known-answer trials of it.
    """
    is_host: bool = False
    """Whether this is the host's CPU, with no driver. It borrows every array, and each launch is a `HostLaunch`."""

    @abstractmethod
    def check(self, kernel: Kernel) -> str | None:
        """Why this kernel cannot run here, or None. Makes no call to the driver."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> Launch:
        """Compiles the kernel's structure, and returns a launch with the kernel's arguments. Only a new structure is
        slow.

        All compiling happens here and none in the launch. A launch holds no device memory between calls.
        """

    def bind(self, kernel: Kernel) -> Launch | None:
        """Like `compile` if the kernel's structure is already compiled, and otherwise None. It never waits for a
        compile.
        """
        return None

    def bind_in_pieces(self, kernel: Kernel, elements: int) -> Launch | None:
        """Like `bind`, but splits the tensor as if the driver allowed only about `elements` elements per dispatch.

        A small tensor can thus test the code that splits huge ones. Returns None if the device never splits a tensor.
        """
        return None

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of `nbytes` > 0 with arbitrary contents."""

    def borrow(self, host: np.ndarray) -> Buffer | None:
        """Wraps `host` as a buffer without copying it, or returns None if kernels cannot use host memory directly.

        `host` is flat uint8, and is aligned to the size of the tensor's elements. It may be read-only if it is never an
        output. A launch that uses the buffer returns only when it has finished and its results are in `host`.
        """
        return None

    def pin(self, nbytes: int) -> np.ndarray | None:
        """Allocates pinned host memory as flat uint8, or returns None. The memory is valid while the array is
        referenced.
        """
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
    """Whether this is a GPU interface that runs on the host's processors, such as PoCL or llvmpipe."""
    details: Mapping[str, str | int] = field(default_factory=dict)
