"""Every device that was found, and the choice of one for each job. Its coroutines run on one event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from normserve import backends
from normserve.backends.base import Adapter, BackendAbsent, DeviceFault, Launch, OutOfDeviceMemory
from normserve.errors import Busy, Unavailable, Unsupported
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.managed import ManagedDevice, Timeouts
from normserve.runtime.devices.session import Result, Session
from normserve.runtime.memory import Memory, Reservation, mebibytes
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Schedule

log = logging.getLogger(__name__)

INLINE_WORK = 2**20
"""A CPU job of up to this much work takes about as long as handing it to a thread and back."""
_SLOWEST_WORK_PER_SECOND = 20e6
_JOB_BYTES = 2**16
"""What a job counts for in a queue beside its data, so that tiny ones are bounded too."""
_DISCOVERY_SECONDS = 10
_START_SECONDS = 25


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
                self.devices = [*self.devices, *found]
            self._searching.remove(backend)
        if self._closed:
            self.close(0)

    @property
    def ready(self) -> bool:
        """Whether `auto` can run a job. A GPU may still be starting; a job that names it waits."""
        searched = not self._searching or time.monotonic() - self._started > _DISCOVERY_SECONDS
        hosts = [device for device in self.devices if device.backend == "cpu"] or self.devices
        return searched and any(m.settled.is_set() for m in hosts) and any(m.session for m in self.devices)

    def close(self, seconds: float = 2) -> bool:
        """Whether every device closed in time."""
        self._closed = True
        for device in self.devices:
            device.close()
        deadline = time.monotonic() + seconds
        return all([device.join(max(0, deadline - time.monotonic())) for device in self.devices])  # noqa: C419

    def _named(self, selector: str) -> list[ManagedDevice]:
        return [device for device in self.devices if selector in ("auto", device.backend, device.name)]

    async def settled(self, selector: str | None = None) -> None:
        """Wait while what `selector` names is starting; with none, while any device is, but not for one that hangs."""

        def starting() -> bool:
            if selector is None and time.monotonic() - self._started > _START_SECONDS:
                return False
            if selector == "auto" and self.devices and self.devices[0].backend == "cpu":
                return not self.devices[0].settled.is_set()
            searching = self._searching if selector in (None, "auto") else selector.partition(":")[0] in self._searching
            return bool(searching) or not all(device.settled.is_set() for device in self._named(selector or "auto"))

        while starting():
            await asyncio.sleep(0.02)

    def support(self, plan: Plan, schedule: Schedule | None) -> list[dict[str, Any]]:
        obstacles = {device.name: device.why_cannot_run(plan, schedule) for device in self.devices}
        return [{"id": name, "supported": reason is None, "reason": reason} for name, reason in obstacles.items()]

    def candidates(
        self, selector: str, plan: Plan, schedule: Schedule | None, tried: Collection[ManagedDevice] = ()
    ) -> list[ManagedDevice]:
        """The devices that `selector` names and that can run this. An emulated one is a last resort."""
        named = self._named(selector)
        if not named:
            have = ", ".join(device.name for device in self.devices) or "none"
            reason = self.absent.get(selector.partition(":")[0], "there is no such device")
            raise Unavailable.at(
                "device", "device_absent", f"{selector} is absent: {reason.rstrip('.')}. Devices here: {have}"
            )
        up = [device for device in named if device.session and device not in tried]
        obstacles = {device: device.why_cannot_run(plan, schedule) for device in up}
        if able := [device for device in up if obstacles[device] is None]:
            return [device for device in able if not device.adapter.emulated] or able
        if down := [device for device in named if device not in up or not device.session]:
            reasons = "; ".join(f"{device.name} is down: {device.last_fault}" for device in down)
            raise Unavailable.at("device", "device_down", f"{reasons}. It is tried again by itself")
        reasons = "; ".join(f"{device.name} cannot run this: {reason}" for device, reason in obstacles.items())
        raise Unsupported.at("device", "unsupported", reasons)

    async def prepare(self, selector: str, plan: Plan, schedule: Schedule | None) -> None:
        """Compile on the device that would be chosen, so that the first run need not."""
        await self.settled(selector)
        device = self.candidates(selector, plan, schedule)[0]
        if schedule and (session := device.session):
            try:
                await self._launches(session, schedule)
            except (DeviceFault, OutOfDeviceMemory) as fault:
                if selector != "auto":
                    raise Unavailable.at("device", "device_down", f"{device.name} failed: {fault}") from None

    async def _launches(self, session: Session, schedule: Schedule) -> list[Launch]:
        launches = session.compiled(schedule)
        if launches is None:
            timeout = self._timeouts.compile + len(schedule.steps)
            launches = await session.compiler.run(lambda: session.compile(schedule), timeout=timeout)
        return launches

    def _first_is_unbeatable(self, job: Job) -> bool:
        """Whether it would be done before another had begun. Weighing them all takes as long as a tiny job."""
        if (
            not self.devices
            or (first := self.devices[0]).adapter.emulated
            or first.why_cannot_run(job.plan, job.schedule)
        ):
            return False
        floors = [other.costs.fixed for other in self.devices[1:] if not other.adapter.emulated]
        return not floors or first.backlog + first.costs.estimate(job.schedule) <= min(floors)

    def _choose(self, selector: str, job: Job, tried: Collection[ManagedDevice]) -> ManagedDevice:
        if selector == "auto" and not tried and self._first_is_unbeatable(job):
            return self.devices[0]
        devices = self.candidates(selector, job.plan, job.schedule, tried)
        if len(devices) == 1:
            return devices[0]
        if selector != "auto":
            return min(devices, key=lambda device: device.session.runner.nbytes if device.session else 0)
        best = min(devices, key=lambda device: device.backlog + device.costs.estimate(job.schedule))
        if best is not devices[0] and (session := best.session) and session.compiled(job.schedule) is None:
            # No request waits for a compile that only a guess asks for.
            if not session.compiler.jobs:
                with suppress(DeviceFault):
                    session.compiler.submit(lambda: session.compile(job.schedule), timeout=self._timeouts.compile)
            return devices[0]
        return best

    async def run(self, selector: str, job: Job, reservation: Reservation) -> Result:
        """Run where `selector` says. After a fault the job moves to another device that it covers, if it can."""
        await self.settled(selector)
        tried: list[ManagedDevice] = []
        short_of_memory = ""
        while True:
            try:
                device = self._choose(selector, job, tried)
            except Unavailable:
                if short_of_memory:
                    raise Busy(f"{short_of_memory} is out of memory just now; try again, or split the batch") from None
                raise
            tried.append(device)
            try:
                return await self._run_on(device, job, reservation)
            except OutOfDeviceMemory:
                short_of_memory, failure = device.name, "it is out of memory"
            except DeviceFault as fault:
                failure = str(fault)
            if job.input_overwritten:
                raise Unavailable.at(
                    "device", "device_down", f"{device.name} failed: {failure}. Send the request again"
                )

    async def _run_on(self, device: ManagedDevice, job: Job, reservation: Reservation) -> Result:
        if (session := device.session) is None:
            raise DeviceFault(device.last_fault)
        schedule = job.schedule
        moved = schedule.upload_bytes + schedule.download_bytes
        if session.shares_memory:
            needed = schedule.scratch_bytes
        else:
            needed = moved + schedule.scratch_bytes if device.adapter.emulated else schedule.download_bytes
        reservation.grow(needed + schedule.host_bytes, leased=not schedule.host_bytes)
        queued = time.perf_counter()
        estimate = device.costs.estimate(schedule) / session.device.workers
        device.backlog += estimate
        try:
            launches = await self._launches(session, schedule)
            if session.shares_memory and schedule.work <= INLINE_WORK and len(launches) <= 16:
                result = session.run(job, launches)
            else:
                result = await self._enqueue(session, job, launches, reservation)
        except (DeviceFault, OutOfDeviceMemory):
            reservation.shrink(needed + schedule.host_bytes)
            raise
        finally:
            device.backlog = max(0.0, device.backlog - estimate)
        seconds = sum(result.seconds.values())
        device.costs.record(schedule, seconds)
        result.seconds["queue"] = max(0.0, time.perf_counter() - queued - seconds)
        return result

    async def _enqueue(self, session: Session, job: Job, launches: list[Launch], reservation: Reservation) -> Result:
        def work() -> Result:
            with reservation:  # the request may end first
                return session.run(job, launches)

        nbytes = job.schedule.upload_bytes + _JOB_BYTES
        # A small job may pass the bound by a sixteenth, so that large ones cannot keep it out.
        bound = self._queue_bytes + (self._queue_bytes // 16 if nbytes <= 2**20 else 0)
        if session.runner.jobs and session.runner.nbytes + nbytes > bound:
            raise Busy(f"{session.name}'s queue of {mebibytes(self._queue_bytes)} is full just now; try again shortly")
        timeout = self._timeouts.job + job.schedule.work / _SLOWEST_WORK_PER_SECOND
        return await session.runner.run(work, nbytes, timeout)
