"""One opening of a device: its threads, what is compiled and resident on it, and what its failures mean."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from normserve.backends.base import Device, DeviceFault, Launch, OutOfDeviceMemory
from normserve.errors import NormserveError
from normserve.kernels import Kernel
from normserve.runtime.devices.execution import Execution, Job, Resident
from normserve.runtime.executor import Executor
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Schedule

T = TypeVar("T")


@dataclass
class Result:
    values: dict[str, np.ndarray]
    device: str
    seconds: dict[str, float] = field(default_factory=dict)
    """By stage: queue, upload, kernel, download."""


class Session:
    def __init__(self, name: str, device: Device, memory: Memory) -> None:
        self.name, self.device, self._memory = name, device, memory
        self.shares_memory = device.borrow(np.zeros(8, np.uint8)) is not None
        self.runner = Executor(name, device.workers)
        self.compiler = Executor(f"{name}-compiler", 2)
        self.ended = threading.Event()
        self.fault = ""
        self.launches: LRUCache[Kernel, Launch] = LRUCache(4096)
        self._residents: weakref.WeakKeyDictionary[Plan, Resident] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def end(self, fault: str) -> None:
        """Fail all that is queued or running."""
        with self._lock:
            self.fault = self.fault or fault
        self.ended.set()
        for executor in (self.runner, self.compiler):
            executor.close(lambda: DeviceFault(self.fault))

    def compiled(self, schedule: Schedule) -> list[Launch] | None:
        with self._lock:
            try:
                return [self.launches[step.kernel] for step in schedule.steps]
            except KeyError:
                return None

    def compile(self, schedule: Schedule) -> list[Launch]:
        kernels = dict.fromkeys(step.kernel for step in schedule.steps)
        launches = self._guarded(lambda: {kernel: self.device.compile(kernel) for kernel in kernels})
        with self._lock:
            self.launches.update(launches)
        return [launches[step.kernel] for step in schedule.steps]

    def run(self, job: Job, launches: list[Launch]) -> Result:
        start = perf_counter()
        values, tables = job.compute_on_host()  # unguarded, because a failure on the host is no fault of the device's
        on_host = perf_counter() - start

        def attempt() -> Result:
            start = perf_counter()
            resident = self._residents.get(job.plan) or self._residents.setdefault(job.plan, Resident())
            execution = Execution(job, self.device, self.shares_memory, self._memory, resident, dict(values))
            try:
                execution.upload(tables)
                uploaded = perf_counter()
                execution.launch(launches, lambda: self._spoil(job))
                computed = perf_counter()
                kept = execution.download()
            finally:
                execution.close()
            seconds = {
                "queue": 0.0,
                "upload": uploaded - start,
                "kernel": on_host + computed - uploaded,
                "download": perf_counter() - computed,
            }
            return Result(kept, self.name, seconds)

        return self._guarded(attempt, may_repeat=lambda: not job.input_overwritten)

    def _guarded(self, work: Callable[[], T], may_repeat: Callable[[], bool] = lambda: True) -> T:
        """A lack of memory is met once by freeing the caches. Any other failure ends the session."""
        try:
            try:
                return work()
            except OutOfDeviceMemory:
                self._residents.clear()
                self.device.trim()
                if not may_repeat():
                    raise
            return work()
        except (OutOfDeviceMemory, MemoryError, NormserveError):
            raise
        except Exception as error:
            self.end(str(error) if isinstance(error, DeviceFault) else repr(error))
            raise DeviceFault(self.fault) from error

    def _spoil(self, job: Job) -> None:
        # Set first and check second: whoever sees the session ended and the job unspoiled may then use its inputs.
        job.input_overwritten = True
        if self.ended.is_set():
            raise DeviceFault(self.fault)
