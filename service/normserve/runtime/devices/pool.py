"""Every device that was found, and the choice of one for each job.

A device selector is a device's id, a back end's name or `auto`. Any thread may call any method.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress

from normserve import backends, messages
from normserve.backends.base import Adapter, BackendAbsent, CompileError, DeviceFault, Launch, OutOfDeviceMemory
from normserve.errors import Busy, DeadlinePassed, Unavailable, Unsupported
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.managed import ManagedDevice, Timeouts
from normserve.runtime.devices.session import Result, Session
from normserve.runtime.devices.waiting import Waiting, on_event_loop, on_this_thread
from normserve.runtime.memory import Memory, Reservation, mebibytes
from normserve.runtime.plan import Plan
from normserve.runtime.plan_summary import PlanSummary
from normserve.runtime.schedule import Schedule
from normserve.runtime.shared_counters import SMALL_REQUEST

log = logging.getLogger(__name__)

INLINE_WORK = 2**20
"""A CPU job of up to this much work takes about as long as handing it to a thread and back."""
_INLINE_STEPS = 16
"""The most kernels that the event loop binds or launches itself."""
_SLOWEST_WORK_PER_SECOND = 20e6
_JOB_BYTES = 2**16
"""What a job counts for in a queue beside its data, so that tiny ones are bounded too."""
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
        """Why each back end that has no device has none."""
        self.devices: list[ManagedDevice] = []
        self._has_choice = False
        """Whether `auto` has several devices to choose from. Until then, nobody needs their costs."""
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
        """Whether every device closed in time."""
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
        """Wait while the selected devices are starting. With no selector, wait for all, but not for one that hangs."""
        while self._is_starting(selector):
            await asyncio.sleep(_POLL_SECONDS)

    def settled_sync(self, selector: str | None = None, deadline: float = math.inf) -> None:
        while self._is_starting(selector):
            if time.monotonic() > deadline:
                raise DeadlinePassed("The deadline passed while the device was starting")
            time.sleep(_POLL_SECONDS)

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
        """The selected devices that can run this, but for those in `failed`. Emulated ones are a last resort."""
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
            raise Unavailable.at("device", "device_down", f"{reasons}. It is tried again by itself")
        reasons = "; ".join(f"{device.name} cannot run this: {reason}" for device, reason in refusals.items())
        raise Unsupported.at("device", "unsupported", reasons)

    async def prepare(self, selector: str, plan: Plan, schedule: Schedule | None) -> None:
        """Compile on the device that would be chosen, so that the first run need not."""
        await self.settled(selector)
        await on_event_loop(self._prepare(selector, plan, schedule))

    async def run(self, selector: str, job: Job, reservation: Reservation) -> Result:
        """Run on a selected device. After a fault the job moves to another selected device, if it can."""
        await self.settled(selector)
        return await on_event_loop(self._run(selector, job, reservation, INLINE_WORK, _INLINE_STEPS))

    def run_sync(self, selector: str, job: Job, reservation: Reservation, deadline: float = math.inf) -> Result:
        """As `run`, on a thread that has nothing else to do, and so runs a CPU job of any size itself.

        `deadline` is a value of `time.monotonic`.
        """
        self.settled_sync(selector, deadline)
        return on_this_thread(self._run(selector, job, reservation, math.inf, math.inf), deadline)

    def _prepare(self, selector: str, plan: Plan, schedule: Schedule | None) -> Waiting[None]:
        while True:
            device = self.candidates(selector, plan, schedule)[0]
            try:
                if schedule and (session := device.session):
                    yield from self._launches(session, schedule)
            except CompileError:
                continue  # The device now refuses this schedule, so it is no candidate the next time round.
            except (DeviceFault, OutOfDeviceMemory) as fault:
                if selector != "auto":
                    raise Unavailable.at("device", "device_down", f"{device.name} failed: {fault}") from None
            return

    def _launches(self, session: Session, schedule: Schedule) -> Waiting[list[Launch]]:
        """Only a structure that is not compiled yet waits in the compiler's queue."""
        launches = session.cached(schedule)
        if launches is None and len(schedule.steps) <= _INLINE_STEPS:
            launches = session.bind(schedule)
        elif launches is None:
            launches = yield session.runner.submit(lambda: session.bind(schedule), timeout=self._timeouts.compile)
        if launches is None:
            timeout = self._timeouts.compile + len(schedule.steps)
            launches = yield session.compiler.submit(lambda: session.compile(schedule), timeout=timeout)
        return launches

    def _choose(self, selector: str, job: Job, failed: Collection[ManagedDevice]) -> ManagedDevice:
        if selector == "auto" and (fastest := self._fastest(job, failed)):
            return fastest
        devices = self.candidates(selector, job.plan, job.schedule, failed)
        return min(devices, key=lambda device: device.session.runner.nbytes if device.session else 0)

    def _fastest(self, job: Job, failed: Collection[ManagedDevice]) -> ManagedDevice | None:
        """Of the devices that are not emulated and can run the job, the one that should finish it first."""
        first = best = None
        least = math.inf
        for device in self.devices:
            # Asking a GPU whether it can run a job takes as long as a tiny job, so one that cannot win is not asked.
            if device.adapter.emulated or device.costs.fixed >= least or device in failed:
                continue
            seconds = device.costs.backlog + device.costs.estimate(job.schedule) if self._has_choice else 0
            if seconds < least and device.why_cannot_run(job.plan, job.schedule) is None:
                first, best, least = first or device, device, seconds
        if best is not first and best and (session := best.session) and not self._is_compiled(session, job.schedule):
            # The estimate may be wrong, so the job does not wait for this compile. A later job gains from it.
            if not session.compiler.jobs:
                with suppress(DeviceFault):
                    session.compiler.submit(lambda: session.compile(job.schedule), timeout=self._timeouts.compile)
            return first
        return best

    @staticmethod
    def _is_compiled(session: Session, schedule: Schedule) -> bool:
        with suppress(CompileError, DeviceFault, OutOfDeviceMemory):
            return (session.bind if len(schedule.steps) <= _INLINE_STEPS else session.cached)(schedule) is not None
        return False

    def _run(
        self, selector: str, job: Job, reservation: Reservation, inline_work: float, inline_steps: float
    ) -> Waiting[Result]:
        inline = job.schedule.work <= inline_work and len(job.schedule.steps) <= inline_steps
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
                return (yield from self._run_on(device, job, reservation, inline))
            except CompileError:
                continue  # as in `_prepare`
            except OutOfDeviceMemory:
                short_of_memory, failure = device.name, "it is out of memory"
            except DeviceFault as fault:
                failure = str(fault)
            failed.append(device)
            if job.input_overwritten:
                message = f"{device.name} failed: {failure}. Send the request again"
                raise Unavailable.at("device", "device_down", message)

    def _run_on(self, device: ManagedDevice, job: Job, reservation: Reservation, inline: bool) -> Waiting[Result]:
        if (session := device.session) is None:
            raise DeviceFault(device.last_fault)
        schedule, costs = job.schedule, device.costs
        moved = schedule.upload_bytes + schedule.download_bytes
        if session.device.is_host:
            needed = schedule.scratch_bytes
        else:
            needed = moved + schedule.scratch_bytes if device.adapter.emulated else schedule.download_bytes
        reservation.grow(needed + schedule.host_bytes, leased=not schedule.host_bytes)
        queued = time.perf_counter()
        if estimate := costs.estimate(schedule) / session.device.concurrent_jobs if self._has_choice else 0:
            costs.add_backlog(estimate)
        try:
            launches = session.schedule_launches.get(schedule) or (yield from self._launches(session, schedule))
            if inline and session.device.is_host:
                result = session.run(job, launches)
            else:
                result = yield self._enqueue(session, job, launches, reservation)
        except (CompileError, DeviceFault, OutOfDeviceMemory):
            reservation.shrink(needed + schedule.host_bytes)
            raise
        finally:
            if estimate:
                costs.add_backlog(-estimate)
        seconds = sum(result.seconds.values())
        if self._has_choice:
            costs.record(schedule, seconds)
        result.seconds["queue"] = max(0.0, time.perf_counter() - queued - seconds)
        return result

    def _enqueue(self, session: Session, job: Job, launches: list[Launch], reservation: Reservation) -> Future[Result]:
        def work() -> Result:
            with reservation:  # held here too, since the request may end before the job does
                return session.run(job, launches)

        nbytes = job.schedule.upload_bytes + _JOB_BYTES
        # A small job may pass the bound by a sixteenth, so that large ones cannot keep it out.
        bound = self._queue_bytes + (self._queue_bytes // 16 if nbytes <= SMALL_REQUEST else 0)
        if session.runner.jobs and session.runner.nbytes + nbytes > bound:
            raise Busy(f"{session.name}'s queue of {mebibytes(self._queue_bytes)} is full just now; try again shortly")
        timeout = self._timeouts.job + job.schedule.work / _SLOWEST_WORK_PER_SECOND
        return session.runner.submit(work, nbytes, timeout)
