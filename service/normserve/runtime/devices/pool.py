"""Finds the devices, chooses one for each job, and moves a job to another device after a fault.

A device selector is a device's id, a back end's name or `auto`. Any thread may call any method, but on a thread that
Ctrl-C can interrupt, only `run_on_this_thread` is a safe way to run a job.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol, TypeVar, cast

from normserve import backends, messages
from normserve.backends.base import (
    Adapter,
    BackendAbsent,
    CompileError,
    DeviceFault,
    HostLaunch,
    Launch,
    OutOfDeviceMemory,
)
from normserve.errors import Busy, Unavailable, Unsupported
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.managed import ManagedDevice, Timeouts
from normserve.runtime.devices.session import Result, Session
from normserve.runtime.executor import Executor
from normserve.runtime.memory import Memory, Reservation, mebibytes
from normserve.runtime.plan import Plan, PlanSummary
from normserve.runtime.schedule import Schedule
from normserve.runtime.shared_counters import SMALL_REQUEST

log = logging.getLogger(__name__)

T = TypeVar("T")


class Caller(Protocol):
    """How a thread that Ctrl-C can interrupt has other threads work for it. Both methods wait for the result."""

    def call(self, start: Callable[[], Awaitable[T]], /) -> T:
        """Runs a coroutine on the event loop."""

    def hand_over(self, executor: Executor, submit: Callable[[], Future[T]], /) -> T:
        """Has one of the executor's own threads call `submit`, which saves the trips to the event loop and back."""


INLINE_WORK = 2**20
"""The most `Schedule.work` that the event loop runs itself on the CPU.

A job of this size takes about as long as handing it to a thread and back.
"""
_INLINE_STEPS = 16
"""The most kernels that the event loop binds or launches itself."""
_SLOWEST_WORK_PER_SECOND = 20e6
_JOB_BYTES = 2**16
"""Each job counts this many bytes in a queue in addition to its data, so that the number of tiny jobs is bounded too.
"""
_DISCOVERY_SECONDS = 10
_START_SECONDS = 25
_POLL_SECONDS = 0.02


class Pool:
    def __init__(
        self,
        memory: Memory,
        *,
        threads: int,
        queue_bytes: int,
        enabled: Sequence[str] = backends.BACKENDS,
        timeouts: Timeouts = Timeouts(),  # noqa: B008
        discover: Callable[[str, int], list[Adapter]] = backends.discover,
    ) -> None:
        self.absent = {name: "it is turned off by --backends" for name in backends.BACKENDS if name not in enabled}
        """For each back end that has no device, the reason why."""
        self.devices: list[ManagedDevice] = []
        self._has_choice = False
        """Whether `auto` has several real devices to choose from. Costs are recorded only if it does."""
        self._memory, self._queue_bytes, self._timeouts = memory, queue_bytes, timeouts
        self._searching = [name for name in backends.BACKENDS if name in enabled]
        self._started = time.monotonic()
        self._closed = False
        threading.Thread(target=self._search, args=(discover, threads), name="discovery", daemon=True).start()

    def _search(self, discover: Callable[[str, int], list[Adapter]], threads: int) -> None:
        for backend in list(self._searching):
            try:
                adapters = [] if self._closed else discover(backend, threads)
            except Exception as error:
                self.absent[backend] = str(error) if isinstance(error, BackendAbsent) else repr(error)
                log.info("%s is absent: %s", backend, self.absent[backend])
            else:
                found = [
                    ManagedDevice(f"{backend}:{n}", a, self._memory, self._timeouts) for n, a in enumerate(adapters)
                ]
                self._has_choice = sum(not device.adapter.emulated for device in (*self.devices, *found)) > 1
                self.devices = [*self.devices, *found]
            self._searching.remove(backend)
        if self._closed:
            self.close(0)

    @property
    def ready(self) -> bool:
        """Whether `auto` can run a job. A GPU may still be starting; a job that names it waits."""
        searched = not self._searching or time.monotonic() - self._started > _DISCOVERY_SECONDS
        hosts = [device for device in self.devices if device.backend == "cpu"] or self.devices
        settled = any(device.settled.is_set() for device in hosts)
        return searched and settled and any(device.session for device in self.devices)

    def close(self, seconds: float = 2) -> bool:
        """Closes every device, and returns whether they all closed within `seconds`."""
        self._closed = True
        for device in self.devices:
            device.close()
        deadline = time.monotonic() + seconds
        return all([device.join(max(0, deadline - time.monotonic())) for device in self.devices])  # noqa: C419

    def _selected(self, selector: str) -> list[ManagedDevice]:
        return [device for device in self.devices if selector in ("auto", device.backend, device.name)]

    def _is_starting(self, selector: str | None) -> bool:
        if selector is None and time.monotonic() - self._started > _START_SECONDS:
            return False
        if selector == "auto" and self.devices and self.devices[0].backend == "cpu":
            return not self.devices[0].settled.is_set()
        searching = self._searching if selector in (None, "auto") else selector.partition(":")[0] in self._searching
        return bool(searching) or not all(device.settled.is_set() for device in self._selected(selector or "auto"))

    async def settled(self, selector: str | None = None) -> None:
        """Waits while the selected devices are starting.

        With no selector it waits for all devices, but only for a limited time, in case one hangs.
        """
        while self._is_starting(selector):
            await asyncio.sleep(_POLL_SECONDS)

    def support(self, plan: Plan, schedule: Schedule | None) -> list[messages.Support]:
        reasons = {device.name: device.why_cannot_run(plan, schedule) for device in self.devices}
        return [{"id": name, "supported": reason is None, "reason": reason} for name, reason in reasons.items()]

    def why_unavailable(self, selector: str, plan: PlanSummary, schedule: Schedule | None = None) -> str | None:
        """Why no selected device is up and able to run the plan, or None if one is. It calls no driver."""
        try:
            self.candidates(selector, plan, schedule)
        except (Unavailable, Unsupported) as error:
            return f"{selector} is still starting" if self._is_starting(selector) else error.detail
        return None

    def candidates(
        self, selector: str, plan: PlanSummary, schedule: Schedule | None, failed: Collection[ManagedDevice] = ()
    ) -> list[ManagedDevice]:
        """The selected devices that can run the plan, except those in `failed`.

        Emulated devices are returned only if no real one can run it. If none can, it raises `Unavailable` or
        `Unsupported`.
        """
        selected = self._selected(selector)
        if not selected:
            have = ", ".join(device.name for device in self.devices) or "none"
            reason = self.absent.get(selector.partition(":")[0], "there is no such device")
            message = f"{selector} is absent: {reason.rstrip('.')}. Devices here: {have}"
            raise Unavailable.at("device", "device_absent", message)
        up = [device for device in selected if device.session and device not in failed]
        refusals = {device: device.why_cannot_run(plan, schedule) for device in up}
        if able := [device for device in up if refusals[device] is None]:
            return [device for device in able if not device.adapter.emulated] or able
        if down := [device for device in selected if device not in up or not device.session]:
            reasons = "; ".join(f"{device.name} is down: {device.last_fault}" for device in down)
            raise Unavailable.at("device", "device_down", f"{reasons}. It will be reopened automatically")
        reasons = "; ".join(f"{device.name} cannot run this: {reason}" for device, reason in refusals.items())
        raise Unsupported.at("device", "unsupported", reasons)

    async def prepare(self, selector: str, plan: Plan, schedule: Schedule | None) -> None:
        """Compiles the schedule on the device that would be chosen, so that the first run does not have to."""
        await self.settled(selector)
        while True:
            device = self.candidates(selector, plan, schedule)[0]
            try:
                if schedule and (session := device.session):
                    await self._launches(session, schedule)
            except CompileError:
                continue  # The device now refuses this schedule, so it is no candidate the next time round.
            except (DeviceFault, OutOfDeviceMemory) as fault:
                if selector != "auto":
                    raise Unavailable.at("device", "device_down", f"{device.name} failed: {fault}") from None
            return

    async def _launches(self, session: Session, schedule: Schedule) -> list[Launch]:
        """Returns the schedule's launches. It waits in the compiler's queue only if a kernel is not yet compiled."""
        launches = session.cached(schedule)
        if launches is None and len(schedule.steps) <= _INLINE_STEPS:
            launches = session.bind(schedule)
        elif launches is None:
            launches = await session.runner.run(lambda: session.bind(schedule), timeout=self._timeouts.compile)
        if launches is None:
            timeout = self._timeouts.compile + len(schedule.steps)
            launches = await session.compiler.run(lambda: session.compile(schedule), timeout=timeout)
        return launches

    def _choose(self, selector: str, job: Job, failed: Collection[ManagedDevice]) -> ManagedDevice:
        best, fallback = self._rank(selector, job, failed)
        if best is not fallback and (session := best.session) and not self._is_compiled(session, job.schedule):
            # The estimate may be wrong, so this job runs on the fallback device instead of waiting for the compiler.
            # Compilation continues in the background for later jobs.
            if not session.compiler.jobs:
                with suppress(DeviceFault):
                    session.compiler.submit(lambda: session.compile(job.schedule), timeout=self._timeouts.compile)
            return fallback
        return best

    def _rank(self, selector: str, job: Job, failed: Collection[ManagedDevice]) -> tuple[ManagedDevice, ManagedDevice]:
        """Returns the best device for the job, and the one to use until the best has compiled the job's kernels.

        This method has no side effects.
        """
        if selector == "auto" and (ranked := self._fastest_and_first(job, failed)):
            return ranked
        devices = self.candidates(selector, job.plan, job.schedule, failed)
        least_busy = min(devices, key=lambda device: device.session.runner.nbytes if device.session else 0)
        return least_busy, least_busy

    def _fastest_and_first(
        self, job: Job, failed: Collection[ManagedDevice]
    ) -> tuple[ManagedDevice, ManagedDevice] | None:
        """Of the real devices that can run the job, the one that should finish it soonest, and the first listed."""
        first = best = None
        least = math.inf
        for device in self.devices:
            # Asking a GPU whether it can run a job takes as long as a tiny job, so a device that cannot be the fastest
            # is skipped first.
            if device.adapter.emulated or device.costs.fixed >= least or device in failed:
                continue
            seconds = device.costs.backlog + device.costs.estimate(job.schedule) if self._has_choice else 0
            if seconds < least and device.why_cannot_run(job.plan, job.schedule) is None:
                first, best, least = first or device, device, seconds
        return (best, first) if best and first else None

    @staticmethod
    def _is_compiled(session: Session, schedule: Schedule) -> bool:
        with suppress(CompileError, DeviceFault, OutOfDeviceMemory):
            return (session.bind if len(schedule.steps) <= _INLINE_STEPS else session.cached)(schedule) is not None
        return False

    async def run(self, selector: str, job: Job, reservation: Reservation) -> Result:
        """Run on a selected device. After a fault the job moves to another selected device, if it can."""
        await self.settled(selector)
        failed: list[ManagedDevice] = []
        short_of_memory = ""
        while True:
            try:
                device = self._choose(selector, job, failed)
            except Unavailable:
                if short_of_memory:
                    raise Busy(f"{short_of_memory} is out of memory just now; try again, or split the batch") from None
                raise
            try:
                return await self._run_on(device, job, reservation)
            except CompileError:
                continue  # The device now refuses this schedule, so the next pass chooses another device or raises.
            except OutOfDeviceMemory:
                short_of_memory, failure = device.name, "it is out of memory"
            except DeviceFault as fault:
                failure = str(fault)
            failed.append(device)
            if job.input_overwritten:
                raise _send_again(device, failure)

    def run_on_this_thread(self, selector: str, job: Job, reservation: Reservation, caller: Caller) -> Result | None:
        """Runs the job without the event loop, or returns None, and then `run` must run it.

        A CPU job runs here, whatever its size. A job for an idle driver that has run its schedule before goes straight
        to that driver's thread. An exception at any point leaves the pool intact; see `normserve.interrupt_safe`.
        """
        if self._is_starting(selector):
            caller.call(lambda: self.settled(selector))
        device = self._rank(selector, job, ())[0]
        if (session := device.session) is None:
            return None
        launches, is_host = session.cached(job.schedule), session.device.is_host
        if not is_host and (launches is None or not session.runner.is_idle):
            return None
        try:
            ready = caller.call(lambda: self._launches(session, job.schedule)) if launches is None else launches
        except (CompileError, DeviceFault, OutOfDeviceMemory):
            return None
        reserved, queued = _reserve(device, session, job, reservation), time.perf_counter()
        try:
            self._add_to_backlog(device, session, job)
            if is_host:
                result = session.run(job, ready, on_callers_thread=True)
            else:
                result = caller.hand_over(session.runner, lambda: self._enqueue(session, job, ready, reservation))
        except (DeviceFault, OutOfDeviceMemory) as fault:
            reservation.shrink(reserved)
            if job.input_overwritten:
                raise _send_again(device, str(fault)) from None
            return None
        finally:
            device.costs.unfinished.pop(job, None)
        return self._record_times(device, job, result, queued)

    def settled_host_launches(self, selector: str, job: Job) -> list[HostLaunch] | None:
        """The job's launches on the CPU, if later jobs of its schedule need not choose a device again.

        That is so when the CPU is the only choice, or is still the best one after its speed has been measured.
        """
        device = self._rank(selector, job, ())[0]
        if (session := device.session) is None or not session.device.is_host:
            return None
        if selector == "auto" and self._has_choice and device.costs.measured(job.schedule) is None:
            return None
        return cast("list[HostLaunch] | None", session.cached(job.schedule))

    async def _run_on(self, device: ManagedDevice, job: Job, reservation: Reservation) -> Result:
        if (session := device.session) is None:
            raise DeviceFault(device.last_fault)
        schedule = job.schedule
        reserved, queued = _reserve(device, session, job, reservation), time.perf_counter()
        try:
            self._add_to_backlog(device, session, job)
            launches = session.schedule_launches.get(schedule) or await self._launches(session, schedule)
            if session.device.is_host and schedule.work <= INLINE_WORK and len(schedule.steps) <= _INLINE_STEPS:
                result = session.run(job, launches)
            else:
                result = await asyncio.wrap_future(self._enqueue(session, job, launches, reservation))
        except (CompileError, DeviceFault, OutOfDeviceMemory):
            reservation.shrink(reserved)
            raise
        finally:
            device.costs.unfinished.pop(job, None)
        return self._record_times(device, job, result, queued)

    def _add_to_backlog(self, device: ManagedDevice, session: Session, job: Job) -> None:
        if self._has_choice:
            device.costs.unfinished[job] = device.costs.estimate(job.schedule) / session.device.concurrent_jobs

    def _record_times(self, device: ManagedDevice, job: Job, result: Result, queued: float) -> Result:
        seconds = sum(result.seconds.values())
        if self._has_choice:
            device.costs.record(job.schedule, seconds)
        result.seconds["queue"] = max(0.0, time.perf_counter() - queued - seconds)
        return result

    def _enqueue(self, session: Session, job: Job, launches: list[Launch], reservation: Reservation) -> Future[Result]:
        def work() -> Result:
            with reservation:  # held here too, since the request may end before the job does
                return session.run(job, launches)

        nbytes = job.schedule.upload_bytes + _JOB_BYTES
        # A small job may exceed the limit by a sixteenth, so that large jobs cannot keep it out of the queue.
        bound = self._queue_bytes + (self._queue_bytes // 16 if nbytes <= SMALL_REQUEST else 0)
        if session.runner.jobs and session.runner.nbytes + nbytes > bound:
            raise Busy(f"{session.name}'s queue of {mebibytes(self._queue_bytes)} is full just now; try again shortly")
        timeout = self._timeouts.job + job.schedule.work / _SLOWEST_WORK_PER_SECOND
        return session.runner.submit(work, nbytes, timeout)


def _reserve(device: ManagedDevice, session: Session, job: Job, reservation: Reservation) -> int:
    """Reserves the host memory that a run on this device needs beyond its inputs, and returns how much that is."""
    schedule = job.schedule
    if session.device.is_host:
        buffers = schedule.intermediate_bytes if job.targets else schedule.scratch_bytes
    elif device.adapter.emulated:  # An emulated device's buffers are in host memory too.
        buffers = schedule.upload_bytes + schedule.download_bytes + schedule.scratch_bytes
    else:
        buffers = schedule.download_bytes
    reservation.grow(buffers + schedule.host_bytes, leased=not schedule.host_bytes)
    return buffers + schedule.host_bytes


def _send_again(device: ManagedDevice, failure: str) -> Unavailable:
    """The error for a job that cannot move to another device, because it has overwritten its input."""
    return Unavailable.at("device", "device_down", f"{device.name} failed: {failure}. Send the request again")
