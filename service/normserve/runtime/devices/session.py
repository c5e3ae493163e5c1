"""A session is one open device until its first fault, with its threads, cached launches and uploaded constants."""

import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar, cast

import numpy as np
from cachetools import LRUCache

from normserve.backends.base import (
    CompileError,
    Device,
    DeviceFault,
    DriverLaunch,
    HostLaunch,
    Launch,
    OutOfDeviceMemory,
)
from normserve.backends.compiled import CompiledCode
from normserve.errors import NormserveError
from normserve.interrupt_safe import WeakKeyMap
from normserve.kernels import Kernel
from normserve.runtime.devices.execution import Execution, Job, Resident, run_on_host
from normserve.runtime.devices.proof import prove
from normserve.runtime.executor import Executor
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Schedule

log = logging.getLogger(__name__)

T = TypeVar("T")
MaybeLaunch = TypeVar("MaybeLaunch", Launch, Launch | None)

_MAX_LOG_CHARACTERS = 2000
"""How much of a compiler's log goes into a reply."""


@dataclass
class Result:
    values: dict[str, np.ndarray]
    device: str
    seconds: dict[str, float] = field(default_factory=dict)
    """The time spent in each stage: queue, upload, kernel and download."""


class Session:
    def __init__(self, name: str, device: Device, memory: Memory) -> None:
        self.name, self.device, self._memory = name, device, memory
        self._stirred = threading.Event()
        """Set when a job is submitted, and when the session ends."""
        self.runner = Executor(name, device.concurrent_jobs, self._stir)
        self.compiler = Executor(f"{name}-compiler", 2, self._stir)
        self.ended = threading.Event()
        self.fault = ""
        self.launches: LRUCache[Kernel, Launch] = LRUCache(4096)
        self.schedule_launches: WeakKeyMap[Schedule, list[Launch]] = WeakKeyMap()
        """The launches of schedules that have run here, so that the next run need not check or look up a kernel."""
        self._compile_errors: LRUCache[Kernel, str] = LRUCache(4096)
        self._proofs: CompiledCode[frozenset[Hashable], bool] = CompiledCode(4096)
        """The sets of programs that have been tested on known answers. Looking up a failed set raises its error."""
        self._residents: WeakKeyMap[Plan, Resident] = WeakKeyMap()
        self._lock = threading.Lock()

    def end(self, fault: str) -> None:
        """Fail every job that is queued or running."""
        with self._lock:
            self.fault = self.fault or fault
        self.ended.set()
        self._stirred.set()
        for executor in (self.runner, self.compiler):
            executor.close(lambda: DeviceFault(self.fault))

    def _stir(self) -> None:
        if not self._stirred.is_set():
            self._stirred.set()

    def wait_while_idle(self) -> None:
        """Returns when the session has a job or has ended. An idle device's watchdog sleeps here."""
        self._stirred.clear()
        if not (self.runner.jobs or self.compiler.jobs or self.ended.is_set()):
            self._stirred.wait()

    def why_cannot_run(self, kernel: Kernel) -> str | None:
        if self._compile_errors:
            with self._lock:
                if error := self._compile_errors.get(kernel):
                    return error
        return self.device.check(kernel)

    def cached(self, schedule: Schedule) -> list[Launch] | None:
        """The schedule's launches if all its kernels, with the same arguments, are cached. Otherwise None."""
        if (launches := self.schedule_launches.get(schedule)) is None:
            with self._lock, suppress(KeyError):
                self.schedule_launches[schedule] = launches = [self.launches[step.kernel] for step in schedule.steps]
        return launches

    def bind(self, schedule: Schedule) -> list[Launch] | None:
        """The schedule's launches if all its programs are compiled and tested, and otherwise None.

        This never waits for the driver.
        """
        launches = []
        for step in schedule.steps:
            if (launch := self._launch(step.kernel, self._bind_if_proved)) is None:
                return None
            launches.append(launch)
        return launches

    def compile(self, schedule: Schedule) -> list[Launch]:
        return [self._launch(step.kernel, self._compile_and_prove) for step in schedule.steps]

    def _bind_if_proved(self, kernel: Kernel) -> Launch | None:
        launch = self.device.bind(kernel)
        return None if isinstance(launch, DriverLaunch) and not self._proofs.find(launch.programs) else launch

    def _compile_and_prove(self, kernel: Kernel) -> Launch:
        launch = self.device.compile(kernel)
        if isinstance(launch, DriverLaunch):

            def proved() -> bool:
                prove(self.device, kernel, launch.programs)
                return True

            self._proofs.get(launch.programs, proved)
        return launch

    def _launch(self, kernel: Kernel, make: Callable[[Kernel], MaybeLaunch]) -> Launch | MaybeLaunch:
        with self._lock:
            if cached := self.launches.get(kernel):
                return cached
        try:
            launch = self._guarded(lambda: make(kernel))
        except CompileError as error:
            log.error("%s refuses a kernel: %s", self.name, error)
            with self._lock:
                self._compile_errors[kernel] = str(error)[:_MAX_LOG_CHARACTERS] or "the kernel did not compile"
            raise
        if launch is not None:
            with self._lock:
                self.launches[kernel] = launch
        return launch

    def run(self, job: Job, launches: list[Launch], *, on_callers_thread: bool = False) -> Result:
        """Runs the job.

        With `on_callers_thread`, no exception counts as a device fault, because the caller's signal handler can raise
        any exception on that thread.
        """
        start = perf_counter()
        # This runs outside `_guarded`, because a failure on the host must not end the device's session.
        values, coefficients = job.compute_on_host()
        on_host = perf_counter() - start

        def attempt_on_host() -> Result:
            start, host_launches = perf_counter(), cast("list[HostLaunch]", launches)
            kept = run_on_host(job, host_launches, dict(values), coefficients, self._memory, self._before_overwriting)
            seconds = {"queue": 0.0, "upload": 0.0, "kernel": on_host + perf_counter() - start, "download": 0.0}
            return Result(kept, self.name, seconds)

        def attempt_on_driver() -> Result:
            start = perf_counter()
            if (resident := self._residents.get(job.plan)) is None:
                resident = self._residents.setdefault(job.plan, Resident())
            execution = Execution(job, self.device, self._memory, resident, dict(values))
            try:
                execution.upload(coefficients)
                uploaded = perf_counter()
                execution.launch(launches)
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

        attempt = attempt_on_host if self.device.is_host else attempt_on_driver
        if on_callers_thread:
            return attempt()
        return self._guarded(attempt, may_repeat=lambda: not job.input_overwritten)

    def _guarded(self, work: Callable[[], T], may_repeat: Callable[[], bool] = lambda: True) -> T:
        """Calls `work`. If device memory runs out, frees the caches and tries once more. A fault ends the session."""
        try:
            try:
                return work()
            except OutOfDeviceMemory:
                self._residents.clear()
                self.device.trim()
                if not may_repeat():
                    raise
            return work()
        except (CompileError, OutOfDeviceMemory, MemoryError, NormserveError):
            raise
        except Exception as error:
            self.end(str(error) if isinstance(error, DeviceFault) else repr(error))
            raise DeviceFault(self.fault) from error

    def _before_overwriting(self, job: Job) -> None:
        # The flag is set before the session is checked. So a thread that sees the session ended and the flag unset
        # knows that the inputs will stay intact, and can run the job elsewhere.
        job.input_overwritten = True
        if self.ended.is_set():
            raise DeviceFault(self.fault)
